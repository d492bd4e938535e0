"""A missing, leading or repeated word separator does not change the transcript."""

import itertools
import math
import random
import re

import pytest
import torch
from oracles import (
    BackoffLMOracle,
    assert_nearly_equal,
    compute_alignment_weights,
    compute_log,
    generate_random_arpa,
)
from synthetic_scores import (
    TEXTS,
    build_letter_compiler,
    build_subword_compiler,
    create_frame_scores,
    create_spike_scores,
)

from lfmmi_plugin import Decoder, ExitDecoder, GraphCompiler, Lexicon, LFMMILoss, NgramLM, align

SEPARATOR_VARIANTS = ["i am", "i am ", " i am", "i   am", "  i am  "]
LEXICON = Lexicon.from_characters(["a b"], word_end="|")
TOPOLOGIES = "ctc", "hmm", "chain"


def iterate_acoustic_weights(compiler, scores):
    """Yield the acoustic weights A_t(u) after each frame, with the tokens of u as one string."""
    names = {"<eou>": "$"}
    units = [unit for unit in dict.fromkeys(compiler.outputs) if unit != "<blk>"]
    unit_indices = {names.get(unit, unit): compiler.outputs.index(unit) for unit in units}
    for t in range(1, len(scores) + 1):
        weights = compute_alignment_weights(scores[:t].tolist(), compiler.topology, unit_indices)
        yield {"".join(tokens): weight for tokens, weight in weights.items()}


def compile_spelling_pattern(text, silence):
    gap = r"(\|+S?|S)" if silence else r"\|+"
    return re.compile(f"({gap})?{gap.join(text.split())}({gap})?" if text else f"({gap})?")


@pytest.mark.parametrize("seed", range(12))
def test_token_lm_curves_sum_over_all_separator_variants(write, seed):
    rng, silence = random.Random(seed), "S" if seed >= 9 else None
    torch.manual_seed(seed)
    tokens = [*"ab|", *(silence or "")]
    arpa = generate_random_arpa(rng, tokens, order=seed // 3 + 1)
    options = {"topology": TOPOLOGIES[seed % 3], "silence": silence}
    compiler, lm = GraphCompiler(LEXICON, write(arpa), **options), BackoffLMOracle(arpa)
    scores = 2 * torch.randn(4, compiler.num_outputs).double()

    def compute_prefix_mass(u):
        return lm.compute_prefix_probability(list(u), tokens)

    def compute_sentence_mass(u):
        return lm.compute_prefix_probability([*u, "</s>"], tokens)

    for text in "", "a", "a b", "ab":
        # Runs of up to 59 separators have all but a negligible fraction of the mass.
        runs = ["|" * n for n in range(1, 60)]
        gaps = runs + [run + "S" for run in ["", *runs]] * bool(silence)
        curves = LFMMILoss(compiler)(scores[None], [4], [text]).curves
        is_member = compile_spelling_pattern(text, silence).fullmatch
        suffixes = [*"ab|S", "", "ab", "|b", "a|b"]
        for t, weights in enumerate(iterate_acoustic_weights(compiler, scores)):
            ended = sum(compute_sentence_mass(u) * a for u, a in weights.items() if is_member(u))
            ended /= sum(compute_sentence_mass(u) * a for u, a in weights.items())
            on_track = sum(
                compute_prefix_mass(u) * a
                for u, a in weights.items()
                if any(is_member(u + suffix) for suffix in suffixes)
            )
            ongoing = sum(compute_prefix_mass(u) * a for u, a in weights.items())
            assert_nearly_equal(curves.ended[0, t], compute_log(ended))
            assert_nearly_equal(curves.on_track[0, t], compute_log(on_track / ongoing))
            if not text:
                prefix_weights = (
                    (u, sum(weights.get(u[:i], 0) for i in range(5) if i <= len(u)))
                    for u in ["", *gaps]
                )
                predictive = (
                    sum(compute_sentence_mass(u) * weight for u, weight in prefix_weights) / ongoing
                )
                assert curves.predictive[0, t].exp() == pytest.approx(predictive, rel=1e-4)


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("silence", [None, "S"])
@pytest.mark.parametrize("end_token", [False, True])
def test_grammar_loss_and_early_exit_match_enumeration(topology, silence, end_token):
    grammar = {"a": 1.0, "a b": 2.0, "ab": 3.0, "b a": 1.5}
    options = {"topology": topology, "silence": silence, "end_token": end_token}
    compiler = GraphCompiler.from_grammar(grammar, lexicon=LEXICON, **options)
    scores = 2 * torch.randn(5, compiler.num_outputs).double()
    curves = LFMMILoss(compiler)(scores.expand(4, -1, -1), [5] * 4, list(grammar)).curves
    assert_nearly_equal(curves.predictive.logsumexp(dim=0), torch.zeros(5))

    def compute_lm_weight(text, u):
        """Return the LM weight of `u` for `text`. Each optional silence has probability 0.5."""
        # With "hmm", a repeated separator is counted as a self-loop instead.
        is_self_loop = topology == "hmm" and "||" in u
        is_spelling = u.endswith("$") == end_token and compile_spelling_pattern(
            text, silence
        ).fullmatch(u.removesuffix("$"))
        return (
            grammar[text]
            * (0.5 ** len(text.split()) if silence else 1)
            * bool(is_spelling)
            * (not is_self_loop)
        )

    (trace,) = ExitDecoder(compiler, out_of_grammar=0).traces(scores[None], [5])
    for t, weights in enumerate(iterate_acoustic_weights(compiler, scores)):
        masses = [
            sum(compute_lm_weight(text, u) * a for u, a in weights.items()) for text in grammar
        ]
        assert_nearly_equal(
            curves.ended[:, t], [compute_log(mass / (sum(masses) or 1)) for mass in masses]
        )
        for best_hypothesis, curve in (
            (trace.ended, curves.ended),
            (trace.predictive, curves.predictive),
        ):
            assert best_hypothesis.confidence[t] == pytest.approx(curve[:, t].max().exp().item())


@pytest.mark.parametrize("variant", SEPARATOR_VARIANTS)
@pytest.mark.parametrize("options", [{}, {"order": 4}, {"level": "word"}, {"silence": "<space>"}])
def test_loss_and_decoders_accept_every_separator_variant(variant, options):
    compiler = build_letter_compiler([*TEXTS, "i am", "i among"], **options)
    scores = create_spike_scores(compiler, variant)
    lm = NgramLM.estimate([["i", "am"], *[["i", "among"]] * 9], 2)
    assert LFMMILoss(compiler)(*scores, ["i am"]).log_posterior.exp() > 0.99
    assert LFMMILoss(compiler)(*scores, ["i among"]).log_posterior.exp() < 0.01
    letter_times = [2 * variant.index(letter) for letter in "iam"]
    times = [(letter_times[0], letter_times[0] + 1), (letter_times[1], letter_times[2] + 1)]
    grammar = compiler.with_grammar(["i am", "i among"])
    hypotheses = [align(compiler, *scores, ["i am"])[0], Decoder(grammar).best_paths(*scores)[0]]
    with pytest.warns(UserWarning, match="cannot be recognised"):
        decoders = [Decoder(compiler, lm, open_vocabulary=is_open) for is_open in (True, False)]
    for best in hypotheses + [decoder.best_paths(*scores)[0] for decoder in decoders]:
        assert (best.text, best.partial, best.times) == ("i am", False, times)
    (decision,) = ExitDecoder(grammar, None, out_of_grammar=0).decide(*scores)
    assert (decision.text, decision.confidence) == ("i am", pytest.approx(1))


def test_words_without_a_separator_between_them_are_another_transcript():
    compiler = build_letter_compiler()
    assert (
        LFMMILoss(compiler)(*create_spike_scores(compiler, "gohome"), ["go home"]).log_posterior
        < -10
    )


def test_word_end_and_pause_duration_exclude_the_separator():
    compiler = build_letter_compiler()
    scores = create_frame_scores(compiler, "go" + "_" * 9 + " " + "_" * 5 + "home_ _")
    for (best,) in align(compiler, *scores, ["go home"]), Decoder(compiler).best_paths(*scores):
        assert best.times == [(0, 2), (17, 21)]
    (trace,) = ExitDecoder(compiler, grammar=["go home"], out_of_grammar=0).traces(*scores)
    assert trace.pause[[16, 23]].tolist() == [15, 3]


def test_word_times_exclude_a_bare_boundary_piece():
    pytest.importorskip("tokenizers")
    compiler = build_subword_compiler([*"▁goz", "▁go"], ["go z"])
    scores = create_frame_scores(compiler, ["▁go", "▁", *"____z"])
    for (best,) in align(compiler, *scores, ["go z"]), Decoder(compiler).best_paths(*scores):
        assert best.times == [(0, 1), (6, 7)]


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_the_ctc_term_counts_each_path_once(topology):
    compiler = GraphCompiler.from_texts(["a b"], lexicon=LEXICON, topology=topology)
    scores = torch.randn(5, compiler.num_outputs).double().log_softmax(dim=1)
    *_, weights = iterate_acoustic_weights(compiler, scores)
    members = [u for u in weights if compile_spelling_pattern("a b", None).fullmatch(u)]
    expected = sum(weights[u] for u in members if topology != "hmm" or "||" not in u)
    loss = LFMMILoss(compiler, mmi_weight=0, ctc_weight=1, reduction="sum").eval()
    assert loss(scores[None], [5], ["a b"]).loss.item() == pytest.approx(-math.log(expected))


def test_the_estimated_lm_scores_separator_variants_similarly():
    rng = random.Random(0)
    compiler = build_letter_compiler([" ".join(rng.choices(TEXTS, k=2)) for _ in range(2000)])
    token_sequences = (
        ["<space>" if c == " " else c for c in text]
        for text in ("we walk ", "we walk", " we walk", "we  walk")
    )
    for lower_score, higher_score in itertools.pairwise(
        sorted(map(compiler.token_lm.score, token_sequences))
    ):
        assert higher_score - lower_score < 3
