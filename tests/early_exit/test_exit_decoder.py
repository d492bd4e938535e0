"""Tests of reference-free confidences, exit rules and streams."""

import gc
import itertools
import math
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
from word_lm_cases import WordLMCase, enumerate_sentences

from lfmmi_plugin import (
    AllOf,
    EndOfUtterance,
    ExitDecoder,
    GraphCompiler,
    KaldiEndpoint,
    Lexicon,
    LFMMILoss,
    Margin,
    NgramLM,
    Patience,
    PosteriorThreshold,
    TrailingBlanks,
)

pytestmark = pytest.mark.filterwarnings("ignore:Left out of the loss")

LETTERS = Lexicon({word: [[word]] for word in "abcd"})
BIGRAM = NgramLM.estimate([list("abcd"), list("dcba")], 2)


def create_path_scores(compiler, frames, peak=12.0):
    """Create scores for `frames`, one unit per character: "-" is the blank, "." the end token."""
    path = [compiler.outputs.index({"-": "<blk>", ".": "<eou>"}.get(x, x)) for x in frames]
    return peak * torch.eye(compiler.num_outputs)[path][None]


def decode_frames(compiler, rule, frames, **options):
    decoder = ExitDecoder(compiler, rule, **options)
    return decoder.decide(create_path_scores(compiler, frames), [len(frames)])[0]


@pytest.mark.parametrize("seed", range(48))
def test_confidences_equal_enumeration(seed, tmp_path):
    case = WordLMCase(seed, tmp_path, frame_count=3)
    (trace,) = ExitDecoder(case.compiler, beam=math.inf, out_of_grammar=0).traces(
        case.scores[None], [3]
    )
    sentences = case.sentences if case.is_grammar else enumerate_sentences(4)
    for t in range(3):
        expected = case.compute_expected_curves(t + 1, sentences)
        for hypothesis, curve in (trace.ended, 0), (trace.predictive, 2):
            second, best = sorted(posteriors[curve] for posteriors in expected.values())[-2:]
            assert (hypothesis.confidence[t], hypothesis.runner_up[t]) == pytest.approx(
                (best, second)
            )
            assert not best or expected[hypothesis.words[t]][curve] == pytest.approx(best)
    assert trace.dropped[-1] < 1e-12


@pytest.mark.parametrize("factor", [1, 10])
@pytest.mark.parametrize("seed", [s for s in range(24) if s // 3 % 2])
def test_small_grammar_is_exact_by_default(seed, factor, tmp_path):
    case = WordLMCase(seed, tmp_path, frame_count=12)
    scores, texts = factor * case.scores[None] + 1000, [" ".join(s) for s in case.sentences]
    loss = LFMMILoss(case.compiler, acoustic_scale=0.7)
    curves = loss(scores.expand(len(texts), -1, -1), [12] * len(texts), texts).curves
    (trace,) = ExitDecoder(loss.compiler, out_of_grammar=0).traces(scores, [12])
    for hypothesis, curve in (trace.predictive, curves.predictive), (trace.ended, curves.ended):
        top = curve.exp().topk(2, dim=0).values.numpy()
        np.testing.assert_allclose([hypothesis.confidence, hypothesis.runner_up], top, atol=1e-9)


def build_large_grammar(unused_unit_count=0, **options):
    """Build a grammar whose words share prefixes and have two spellings, with distinct weights.

    The unused units sort between "a" and "b", and are in no command.
    """
    rng = random.Random(0)
    spellings = [list(x) for n in (1, 2, 3, 4) for x in itertools.product("abc", repeat=n)]
    entries = {f"w{i}": rng.sample(spellings, 2) for i in range(60)}
    lexicon = Lexicon(entries | {f"u{i}": [[f"a{i}"]] for i in range(unused_unit_count)})
    texts = [" ".join(rng.choices(list(entries), k=rng.randint(1, 3))) for _ in range(150)]
    weights = {text: 1 + rng.random() for text in texts}
    return GraphCompiler.from_grammar(weights, lexicon=lexicon, **options), list(weights)


@pytest.mark.parametrize("max_active", [None, 10**6])  # `max_active` disables the static graph.
@pytest.mark.parametrize("spread", [0.5, 20])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"topology": "chain", "silence": "S", "end_token": True},
        {"unused_unit_count": 61},  # "c" takes the last bit of a prefix's 64-bit child mask.
        {"unused_unit_count": 63},  # "a" and "b" share a bit.
    ],
)
def test_large_grammar_is_exact_at_low_posteriors(options, spread, max_active):
    compiler, texts = build_large_grammar(**options)
    scores = spread * torch.randn(1, 20, compiler.num_outputs, dtype=torch.float64)
    curves = LFMMILoss(compiler)(scores.expand(len(texts), -1, -1), [20] * len(texts), texts).curves
    decoder = ExitDecoder(compiler, out_of_grammar=0, max_active=max_active)
    (trace,) = decoder.traces(scores, [20])
    for hypothesis, curve, atol in (
        (trace.predictive, curves.predictive, 1e-15),
        (trace.ended, curves.ended, 1e-200),
    ):
        top = curve.exp().topk(2, dim=0).values.numpy()
        np.testing.assert_allclose([hypothesis.confidence, hypothesis.runner_up], top, 1e-3, atol)


def test_static_graph_commits_match_dynamic_search():
    compiler, _ = build_large_grammar()
    scores = 6 * torch.randn(8, 20, compiler.num_outputs)
    static_traces, dynamic_traces = (
        ExitDecoder(compiler, commit=0.6, max_active=max_active).traces(scores, [20] * 8)
        for max_active in (None, 10**6)
    )
    assert any(trace.committed.any() for trace in static_traces)
    for static_trace, dynamic_trace in zip(static_traces, dynamic_traces, strict=True):
        assert static_trace.committed.tolist() == dynamic_trace.committed.tolist()
        assert static_trace.predictive.words.tolist() == dynamic_trace.predictive.words.tolist()
        np.testing.assert_allclose(static_trace.ended.confidence, dynamic_trace.ended.confidence)
        np.testing.assert_allclose(static_trace.outside, dynamic_trace.outside)


def test_trace_reports_pruned_mass(tmp_path):
    case = WordLMCase(0, tmp_path, frame_count=8)
    exact, pruned = (
        ExitDecoder(case.compiler, **options).traces(case.scores[None], [8])[0]
        for options in ({"beam": math.inf}, {"max_active": 3})
    )
    assert exact.dropped[-1] < 1e-12 < 0.1 < pruned.dropped[-1] < 1
    assert (np.diff(pruned.dropped) >= 0).all()
    assert exact.outside[-1] == 0 < pruned.outside[-1]


def test_unexpanded_words_count_as_pruned_mass():
    words = ["".join(letters) for letters in itertools.product("abcd", repeat=4)]
    compiler = GraphCompiler.from_grammar(dict.fromkeys(words, 1) | {"ddd": 50})
    (trace,) = ExitDecoder(compiler, beam=2).traces(torch.zeros(1, 3, compiler.num_outputs), [3])
    assert trace.dropped[-1] > 0.5


def get_state_capacity(stream):
    """Return the number of states that the buffers of `stream` are allocated for."""
    return len(stream._search._buffers.old.states)


HOMOPHONES = Lexicon({"to": [["T"]], "two": [["T"]], "too": [["T"]], "go": [["G"]]})


def test_homophones_do_not_grow_state_buffers():
    compiler = GraphCompiler.from_texts(["go"], lexicon=HOMOPHONES)
    stream = ExitDecoder(compiler, None, max_active=50).stream()
    assert len(stream.feed(create_path_scores(compiler, "T-" * 30)[0]).words) == 30
    assert get_state_capacity(stream) <= 256


def test_ambiguous_word_is_committed_after_max_pending_words():
    compiler = GraphCompiler.from_texts(["go"], lexicon=HOMOPHONES)
    stream = ExitDecoder(compiler, None, commit=0.99).stream()
    assert stream.feed(create_path_scores(compiler, "G-T-" + "G-" * 10)[0]).committed == ["go"]
    assert len(stream.feed(create_path_scores(compiler, "G-" * 15)[0]).committed) == 27


RULES = [
    PosteriorThreshold(0.6),
    Margin(1.0, curve="ended"),
    Patience(4),
    EndOfUtterance(0.5),
    TrailingBlanks(0.02) | (PosteriorThreshold(0.3) & Patience(3)),
    KaldiEndpoint(0.02, max_seconds=0.25),
    None,
]


@pytest.mark.parametrize("seed", range(4 * len(RULES)))
def test_streaming_equals_offline_and_is_causal(seed, tmp_path):
    case, rng = WordLMCase(seed, tmp_path, frame_count=30), random.Random(seed)
    options = {"frame_shift": 0.01, "look_ahead": 0.02, "commit": rng.choice([None, 0.7])}
    decoder = ExitDecoder(case.compiler, RULES[seed % len(RULES)], max_active=20, **options)
    (offline,) = decoder.decide(case.scores[None], [30], [0.295])
    (trace,) = decoder.traces(case.scores[None], [30])

    stream, offset = decoder.stream(), 0
    while offset < 30:
        partial = stream.feed(case.scores[offset : (offset := min(offset + rng.randint(0, 6), 30))])
        if offset and not partial.exited:
            assert tuple(partial.words) == trace.predictive.words[offset - 1]
            assert partial.confidence == trace.predictive.confidence[offset - 1]
            assert len(partial.committed) == trace.committed[offset - 1]
    assert stream.finish(0.295) == offline
    assert offline.time == min(0.01 * offline.frames + 0.02, 0.295)

    perturbed = case.scores.clone()
    perturbed[offline.frames :] = 9 * torch.randn_like(perturbed[offline.frames :])
    assert decoder.decide(perturbed[None], [30], [0.295]) == [offline]


def test_predictive_curve_avoids_premature_exit_of_ended_curve():
    compiler = GraphCompiler.from_grammar(["a", "b c d", "b c a"], lexicon=LETTERS)
    early = decode_frames(
        compiler, PosteriorThreshold(0.99, curve="ended"), "-b-c-d--", out_of_grammar=0
    )
    correct = decode_frames(compiler, PosteriorThreshold(0.99), "-b-c-d--")
    assert (early.text, early.frames) == ("a", 2)
    assert (correct.text, correct.frames, correct.exited) == ("b c d", 6, True)


def test_exit_can_precede_remaining_words():
    compiler = GraphCompiler.from_grammar(["a b c d", "b"], lexicon=LETTERS)
    decision = decode_frames(compiler, Margin(5), "-a-b-c-d", frame_shift=0.04, look_ahead=0.05)
    assert (decision.text, decision.time) == ("a b c d", pytest.approx(0.13))


def test_prefix_command_exits_on_pause_or_end_token():
    compiler = GraphCompiler.from_grammar(["a", "a b"], lexicon=LETTERS)
    ambiguous = decode_frames(compiler, PosteriorThreshold(0.9), "a------")
    assert (ambiguous.text, ambiguous.exited, ambiguous.time) == ("a", False, 7)

    rule = PosteriorThreshold(0.9) | (PosteriorThreshold(0.9, "ended") & TrailingBlanks(0.09))
    paused, longer = (
        decode_frames(compiler, rule, x, frame_shift=0.03) for x in ("a------", "a--b---")
    )
    assert (paused.text, paused.frames, longer.text, longer.frames) == ("a", 4, "a b", 4)

    end_token_compiler = GraphCompiler.from_grammar(["a", "a b"], lexicon=LETTERS, end_token=True)
    for rule in PosteriorThreshold(0.9), EndOfUtterance(0.9):
        decision = decode_frames(end_token_compiler, rule, "a--.---")
        assert (decision.text, decision.frames) == ("a", 4)


@pytest.mark.parametrize(
    ("end_probability", "frames", "seconds"),
    [
        (0.5, "-" * 80, 5.0),
        (0.2, "a" + "-" * 80, 0.6),
        (0.01, "a" + "-" * 80, 1.1),
        (1e-5, "a" + "-" * 80, 2.1),
        (0.5, "ab" * 120, 20.0),
    ],
)
def test_kaldi_endpoint_rules(end_probability, frames, seconds):
    lm = {"a": end_probability, "a b " * 100: 1 - end_probability}
    options = {"grammar": lm, "out_of_grammar": 0} if "b" not in frames else {}
    compiler = GraphCompiler.from_texts(["a"], lexicon=LETTERS)
    decoder = ExitDecoder(compiler, KaldiEndpoint(), frame_shift=0.1, **options)
    (decision,) = decoder.decide(create_path_scores(compiler, frames, peak=40), [len(frames)])
    assert decision.exited
    assert decision.time == pytest.approx(seconds)


def test_patience_counts_from_the_last_change():
    compiler = GraphCompiler.from_grammar({"a": 2, "b": 1}, lexicon=LETTERS)
    assert decode_frames(compiler, Patience(3), "--b-----").frames == 5
    assert decode_frames(compiler, Patience(2), "--b-----").frames == 4
    assert decode_frames(compiler, Patience(2), "---a----").frames == 4  # not on the prior


def test_words_are_committed_incrementally_in_constant_memory():
    compiler = GraphCompiler.from_texts(["a"], lexicon=LETTERS)
    stream = ExitDecoder(compiler, None, lm=BIGRAM, commit=0.99).stream()
    committed = [
        stream.feed(frame[None]).committed for frame in create_path_scores(compiler, "-a-cc-b")[0]
    ]
    assert ["".join(words) for words in committed] == ["", "a", "a", "ac", "ac", "ac", "acb"]
    initial_capacity = get_state_capacity(stream)
    assert len(stream.feed(create_path_scores(compiler, "-a-b" * 2000)[0]).committed) == 4003
    assert get_state_capacity(stream) == initial_capacity


def test_grammar_stream_uses_constant_memory(tmp_path):
    case = WordLMCase(3, tmp_path, frame_count=50)
    stream = ExitDecoder(case.compiler, None).stream()
    stream.feed(case.scores)
    tracemalloc.start()
    for _ in range(1000):
        stream.feed(case.scores)
    gc.collect()
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes < 4 * 50_000  # under 4 bytes per frame; Python's caches take 100 kB
    assert pickle.loads(pickle.dumps(stream)).finish() == stream.finish()


def test_empty_input_and_zero_probability_frames():
    compiler = GraphCompiler.from_grammar({"a": 3, "b": 1}, lexicon=LETTERS)
    scores = create_path_scores(compiler, "-b--").repeat(2, 1, 1)
    scores[1, 2] = -math.inf
    empty, impossible = ExitDecoder(compiler, None).decide(scores, [0, 4])
    assert (empty.text, empty.confidence, empty.time, empty.exited) == ("", 1.0, 0, False)
    assert (impossible.confidence, impossible.exited) == (0.0, False)
    assert decode_frames(compiler, Patience(1), "-a", look_ahead=math.inf).time == 2
    assert ExitDecoder(compiler).stream().decision.confidence == pytest.approx(0.75, abs=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_separator_weights_match_the_loss(seed):
    """Separators may be leading, repeated or omitted, and each topology repeats differently."""
    options = {"silence": "S" if seed & 1 else None, "end_token": bool(seed & 2)}
    texts = ["a", "a a", "ab", "b ab", "ab b a", "bb"]
    compiler = GraphCompiler.from_grammar(
        texts, topology=["ctc", "hmm", "chain"][seed % 3], **options
    )
    scores = 2 * torch.randn(1, 10, compiler.num_outputs).double()
    curves = LFMMILoss(compiler)(scores.expand(6, -1, -1), [10] * 6, texts).curves
    (trace,) = ExitDecoder(compiler, out_of_grammar=0).traces(scores, [10])
    for hypothesis, curve in (trace.predictive, curves.predictive), (trace.ended, curves.ended):
        top = curve.exp().topk(2, dim=0).values.numpy()
        np.testing.assert_allclose([hypothesis.confidence, hypothesis.runner_up], top, atol=1e-9)


@pytest.mark.parametrize("seed", [s for s in range(24) if not s // 3 % 2])
def test_pruned_confidence_never_exceeds_exact_posterior(seed, tmp_path):
    """A state tracks few sequences, so the many untracked ones here lower the confidence."""
    case = WordLMCase(seed, tmp_path, frame_count=25)
    scores = 3 * case.scores[None]
    (decision,) = ExitDecoder(case.compiler, None, beam=60, max_active=9999).decide(scores, [25])
    exact = LFMMILoss(case.compiler)(scores, [25], [decision.text]).log_posterior.exp().item()
    assert 0.5 * exact < decision.confidence <= exact * (1 + 1e-9)


def test_invalid_arguments_raise_value_error():
    compiler = GraphCompiler.from_grammar(["a"], lexicon=LETTERS)
    stream = ExitDecoder(compiler).stream()
    for call, message in [
        (lambda: ExitDecoder(compiler, TrailingBlanks()), "requires a frame_shift"),
        (lambda: ExitDecoder(compiler, 0.99), "Expected an exit rule"),
        (lambda: ExitDecoder(compiler, commit=0.4), "commit must be"),
        (lambda: ExitDecoder(compiler, propose=0.5), "Expected an exit rule"),
        (lambda: ExitDecoder(compiler, propose=TrailingBlanks()), "requires a frame_shift"),
        (lambda: ExitDecoder(compiler, open_vocabulary=True), "requires an n-gram"),
        (lambda: ExitDecoder(compiler, out_of_grammar=1), "out_of_grammar must be"),
        (lambda: ExitDecoder(compiler, lm=BIGRAM, out_of_grammar=0.1), "requires a grammar"),
        (lambda: PosteriorThreshold(99), "below 1"),
        (lambda: Margin(curve="on_track"), "curve must be"),
        (lambda: AllOf([]), "at least one rule"),
        (lambda: stream.feed(torch.zeros(1, 2, 5)), "no batch axis"),
        (lambda: stream.feed(torch.zeros(2, 4)), "4 units per frame"),
        (lambda: stream.feed(torch.full((2, 5), math.nan)), "NaN"),
        (lambda: (stream.finish(), stream.feed(torch.zeros(2, 5))), "is finished"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
