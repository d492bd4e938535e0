"""Tests of the pruned `HypothesisScorer.log_posteriors` against unpruned references."""

import math
import random

import numpy as np
import pytest
import torch
from oracles import assert_nearly_equal, assert_values_close, compute_forward_scores

from lfmmi_plugin import GraphCompiler, HypothesisScorer, Lexicon, TwoPassDecoder
from lfmmi_plugin.decoding.total_scores import _compute_beta_bounds, _push_weights
from lfmmi_plugin.forward_backward.cpu.batch_scores import scan_scores
from lfmmi_plugin.graphs.batch import pack_graphs

WORDS = ["ab", "ba", "cab", "acca", "bbc", "c", "dad", "add"]
TEXTS = [" ".join(WORDS), " ".join(WORDS[::-1])]
PHONES = Lexicon({word: [list(word), list(word[::-1] + "e")] for word in WORDS})
COMPILERS = {
    "ctc": lambda: GraphCompiler.from_texts(TEXTS),
    "hmm": lambda: GraphCompiler.from_texts(TEXTS, topology="hmm"),
    "chain": lambda: GraphCompiler.from_texts(TEXTS, topology="chain", order=3),
    "phones": lambda: GraphCompiler.from_texts(TEXTS, lexicon=PHONES, silence="s", end_token=True),
    "words": lambda: GraphCompiler.from_texts(TEXTS, level="word"),
    "scaled": lambda: GraphCompiler.from_texts(TEXTS).scaled(0.3),
}


@pytest.fixture(scope="module", params=COMPILERS)
def compiler(request):
    return COMPILERS[request.param]()


def create_noisy_scores(compiler, words, peak, frames_per_token=3):
    """Return noisy (T, V) scores that peak at the first spelling of each of `words`."""
    units = [unit for word in words for unit in compiler.lexicon[word][0]]
    path = []
    for unit_index in map(compiler.outputs.index, units + ["<eou>"] * compiler.end_token):
        continuation_unit = 0 if compiler.has_blank else unit_index + (compiler.topology == "chain")
        path += [unit_index] + [continuation_unit] * (frames_per_token - 1)
    one_hot = torch.eye(compiler.num_outputs, dtype=torch.float64)[path]
    return peak * one_hot + torch.randn_like(one_hot)


def generate_candidates(rng, words):
    """Return `words`, single-word edits of it, and texts with very different alignments."""
    candidates = [words]
    for _ in range(4):
        index = rng.randrange(len(words))
        replacement = rng.choices(WORDS, k=rng.randrange(3))
        candidates.append(words[:index] + replacement + words[index + 1 :])
    half = len(words) // 2
    candidates += [words[half:], words[:half], words[half:] + words[:half], words * 4, []]
    return list(map(" ".join, candidates))


def compute_oracle_total(graph, scores):
    graph = graph.without_junctions()
    src, dst, weights = (column.tolist() for column in graph.arcs)
    arcs = list(zip(src, dst, graph.units[dst].tolist(), weights, strict=True))
    return compute_forward_scores(scores, arcs, [dict(enumerate(graph.finals.tolist()))])[0, -1]


TRANSFORMS = {
    "peaked": lambda scores: scores,
    "flat": torch.zeros_like,
    "sharp": lambda scores: 50 * scores,
    "offset": lambda scores: scores + 1000 * torch.randn(len(scores), 1),
    "masked": lambda scores: scores.masked_fill(scores < -1.5, -math.inf),
    "random": lambda scores: 20 * torch.randn_like(scores),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_pruned_posteriors_equal_the_oracle(compiler, transform):
    rng = random.Random(transform)
    torch.manual_seed(rng.randrange(1000))
    words = rng.choices(WORDS, k=20)
    scores = TRANSFORMS[transform](create_noisy_scores(compiler, words, peak=12))
    candidates, scaled = generate_candidates(rng, words), compiler.acoustic_scale * scores
    totals = torch.stack(
        [compute_oracle_total(compiler.numerator(text), scaled) for text in candidates]
    )
    expected = totals - compute_oracle_total(compiler.denominator, scaled)
    assert expected[0] > -math.inf == expected[-2]

    scorer = HypothesisScorer(compiler, scores)
    for shift in range(len(candidates)):  # The first candidate sets the others' threshold.
        actual = scorer.log_posteriors(candidates[shift:] + candidates[:shift])
        assert_nearly_equal(actual, expected.roll(-shift))
    assert_values_close(
        HypothesisScorer(compiler, scores.float()).log_posteriors(candidates), expected
    )


def test_pruning_keeps_path_that_is_temporarily_hundreds_of_nats_worse(compiler):
    """The scores contain the text twice, with higher peaks in the second occurrence."""
    torch.manual_seed(0)
    scores = torch.cat([create_noisy_scores(compiler, WORDS * 2, peak) for peak in (10, 20)])
    text = " ".join(WORDS * 2)
    scorer, candidates = HypothesisScorer(compiler, scores), [text, text, f"{text} c"]
    assert_nearly_equal(scorer.log_posteriors(candidates), scorer.curves(candidates).ended[:, -1])


def test_beta_bound_covers_ambiguous_alignments_of_repeated_tokens():
    """Under "hmm" a unit sequence has many paths, so the emission scores alone are no bound."""
    compiler = GraphCompiler.from_texts(["aab", "abb"], topology="hmm")
    scores = torch.full((1, 101, compiler.num_outputs), -50.0, dtype=torch.float64)
    scores[..., compiler.outputs.index("a")] = 0.0
    graph = compiler.numerator("a" * 50)
    _, (start_score,), multiplicities = _push_weights(pack_graphs([graph]), compiler.num_outputs)
    log_bounds = _compute_beta_bounds(scan_scores(scores.numpy(), np.array([101])), multiplicities)
    assert 50 < compute_oracle_total(graph, scores[0, 1:]) - start_score <= log_bounds[0]


def test_long_utterance_posteriors_equal_curves_for_any_thread_count():
    rng, compiler = random.Random(0), COMPILERS["ctc"]()
    torch.manual_seed(0)
    words = rng.choices(WORDS, k=300)
    scores, candidates = (
        create_noisy_scores(compiler, words, peak=8).float(),
        generate_candidates(rng, words),
    )
    serial, parallel = (HypothesisScorer(compiler, scores, threads=n) for n in (1, 3))
    assert len(scores) > 3000
    assert_values_close(serial.log_posteriors(candidates), serial.curves(candidates).ended[:, -1])
    assert torch.equal(serial.log_posteriors(candidates), parallel.log_posteriors(candidates))


def test_degenerate_inputs_score_minus_infinity():
    compiler = COMPILERS["ctc"]()
    scores = create_noisy_scores(compiler, WORDS, peak=12)
    assert HypothesisScorer(compiler, scores).log_posteriors([]).shape == (0,)
    assert HypothesisScorer(compiler, scores[:0]).log_posteriors(TEXTS).tolist() == [-math.inf] * 2
    scores[5] = -math.inf
    assert HypothesisScorer(compiler, scores).log_posteriors(TEXTS).tolist() == [-math.inf] * 2


def test_posterior_rescoring_of_a_long_utterance_equals_the_curves():
    compiler = COMPILERS["scaled"]()
    torch.manual_seed(0)
    scores = create_noisy_scores(compiler, WORDS * 6, peak=12)
    decoder = TwoPassDecoder(compiler, method="posterior", nbest=20)
    hypotheses = decoder(scores[None], [len(scores)])[0][1].nbest(20)
    assert len(hypotheses) == 20
    curves = HypothesisScorer(compiler, scores).curves(
        [hypothesis.text for hypothesis in hypotheses]
    )
    actual = torch.tensor([hypothesis.am_score for hypothesis in hypotheses], dtype=torch.float64)
    assert_nearly_equal(actual * compiler.acoustic_scale, curves.ended[:, -1])
