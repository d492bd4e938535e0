"""Grammars and word n-grams as denominators."""

import copy
import itertools
import math
import pickle
import random

import pytest
import torch
from oracles import assert_nearly_equal
from word_lm_cases import LEXICON, WordLMCase

from lfmmi_plugin import (
    Decoder,
    GraphCompiler,
    Lexicon,
    LFMMILoss,
    NgramLM,
    load_compiler,
    prefix_scores,
)

pytestmark = pytest.mark.filterwarnings("ignore:Left out of the loss")


def compute_loss(compiler, scores, sentences, **options):
    texts = [s if isinstance(s, str) else " ".join(s) for s in sentences]
    batch = scores.expand(len(texts), -1, -1)
    return LFMMILoss(compiler, **options)(batch, [len(scores)] * len(texts), texts)


@pytest.mark.parametrize("seed", range(48))
def test_curves_equal_their_definitions(seed, tmp_path):
    case = WordLMCase(seed, tmp_path)
    sentences = case.sentences[:6] + random.Random(seed).sample(case.sentences[:85], 6)
    curves = compute_loss(case.compiler, case.scores, sentences).curves
    actual = torch.stack([curves.ended, curves.on_track, curves.predictive], dim=2)
    for t in range(len(case.scores)):
        expected = case.compute_expected_curves(t + 1, sentences)
        assert_nearly_equal(
            actual[:, t], torch.tensor([expected[s] for s in sentences], dtype=torch.float64).log()
        )


@pytest.mark.parametrize("seed", [s for s in range(24) if s // 3 % 2])
def test_predictive_sums_to_one_over_a_grammar(seed, tmp_path):
    case = WordLMCase(seed, tmp_path, frame_count=40)
    curves = compute_loss(case.compiler, 3 * case.scores, case.sentences).curves
    assert_nearly_equal(curves.predictive.logsumexp(dim=0), torch.zeros(40))
    assert_nearly_equal(curves.ended[:, -1].logsumexp(dim=0), 0.0)


def test_homophones_divide_the_posterior_by_their_weights():
    lexicon = Lexicon({"two": [["T", "U"]], "too": [["T", "U"]], "no": [["N", "O"]]})
    compiler = GraphCompiler.from_grammar({"two": 3, "too": 1, "no": 4}, lexicon=lexicon)
    scores = torch.eye(5)[[3, 4, 0]].log()
    curves = compute_loss(compiler, scores, ["two", "too", "no"]).curves
    assert_nearly_equal(curves.predictive[:, -1].exp(), [0.75, 0.25, 0.0])
    assert_nearly_equal(curves.on_track[:, -1].exp(), [1.0, 1.0, 0.0])


def test_sentence_scores_are_exact_with_deep_epsilon_states():
    """Each sentence has the LM's probability, provided that a blank separates repeated tokens."""
    rng, units = random.Random(0), "abcde"
    spellings = {f"w{i}": "".join(rng.choices(units, k=2)) for i in range(60)}
    lexicon = Lexicon({word: [[s[0], word, s[1]]] for word, s in spellings.items()})
    corpus = [rng.choices(list(spellings), k=6) for _ in range(80)]
    lm = NgramLM.estimate(corpus, 3, vocabulary=spellings)
    compiler = GraphCompiler.from_word_lm(lm, lexicon=lexicon)
    assert compiler.denominator.num_junctions
    for words in corpus[:30] + [rng.choices(list(spellings), k=6) for _ in range(30)]:
        tokens = [unit for word in words for unit in lexicon[word][0]]
        has_repeats = any(a == b for a, b in itertools.pairwise(tokens))
        for frames, is_feasible in (
            (tokens, not has_repeats),
            ([u for t in tokens for u in (t, "<blk>")], True),
        ):
            scores = torch.eye(len(lexicon.units))[[lexicon.units.index(u) for u in frames]].log()
            total = prefix_scores(scores[None], [len(frames)], compiler.denominator).total
            assert_nearly_equal(total, [lm.score(words) if is_feasible else -math.inf])


def test_the_ctc_term_counts_each_token_sequence_once():
    scores, grammar = torch.randn(9, 3), ["x y", "w x x", "y y"]
    ctc_options = {"mmi_weight": 0, "ctc_weight": 1, "reduction": "none"}
    compilers = (
        factory(grammar, lexicon=LEXICON)
        for factory in (GraphCompiler.from_grammar, GraphCompiler.from_texts)
    )
    torch.testing.assert_close(
        *(compute_loss(compiler, scores, grammar, **ctc_options).loss for compiler in compilers)
    )


def test_an_out_of_grammar_transcript_is_infeasible():
    compiler = GraphCompiler.from_grammar(["w x", ["y"], "y"], lexicon=LEXICON)
    with pytest.warns(UserWarning, match="grammar assign the transcript probability 0"):
        result = compute_loss(compiler, torch.zeros(6, 3), ["w", "z", "y", ""])
    assert result.feasible.tolist() == [False, False, True, False]


def test_an_oov_word_gets_the_probability_of_unk():
    lexicon = Lexicon({"go": [["G"]], "<unk>": [["X"]]}, unknown="<unk>")
    lm = NgramLM.estimate([["go", "<unk>"]], 2)
    compiler = GraphCompiler.from_word_lm(lm, lexicon=lexicon)
    assert_nearly_equal(
        compute_loss(compiler, torch.eye(3)[[1, 2]].log(), ["go away"]).log_posterior, [0.0]
    )


@pytest.mark.parametrize("seed", [0, 4, 20, 21])
def test_word_level_compiler_round_trips_through_checkpoint_copy_and_pickle(seed, tmp_path):
    case = WordLMCase(seed, tmp_path)
    loss = LFMMILoss(case.compiler, acoustic_scale=0.5)
    expected = compute_loss(loss.compiler, case.scores, case.sentences[:4]).curves.predictive
    copies = (
        load_compiler(loss.state_dict()),
        copy.deepcopy(loss).compiler,
        pickle.loads(pickle.dumps(loss)).compiler,
    )
    for compiler_copy in copies:
        assert_nearly_equal(
            compute_loss(compiler_copy, case.scores, case.sentences[:4]).curves.predictive, expected
        )


def test_decoding_is_constrained_by_the_grammar():
    """Tokens that the grammar excludes at a frame get no gradient, so may have any score."""
    compiler = GraphCompiler.from_grammar(["go", "no go"])
    path = [compiler.outputs.index(unit) for unit in ["g", "o", "<space>", "<blk>", "<blk>"]]
    scores = 15 * torch.eye(compiler.num_outputs)[path]
    scores[3:, compiler.outputs.index("n")] = 90.0
    (best,) = Decoder(compiler).best_paths(scores[None], [5])
    assert (best.words, best.partial, best.lm_score) == (
        ["go"],
        False,
        pytest.approx(math.log(0.5)),
    )
    path = [compiler.outputs.index(unit) for unit in ["n", "o", "<space>"]]
    (truncated,) = Decoder(compiler).best_paths(
        50 * torch.eye(compiler.num_outputs)[path][None], [3]
    )
    assert (truncated.words, truncated.partial) == (["no"], True)


@pytest.mark.parametrize(
    ("sentences", "message"),
    [
        ("w x", "list of strings"),
        ([], "at least one non-empty sentence"),
        (["w q"], "'w q', with words that are not in lexicon: 'q'"),
        ({"w": -1}, "weight of 'w'"),
        ([True], "must be a string"),
        (["w " * 300], "must have at most 200 words"),
    ],
)
def test_from_grammar_rejects_invalid_sentences(sentences, message):
    with pytest.raises(ValueError, match=message):
        GraphCompiler.from_grammar(sentences, lexicon=LEXICON)
