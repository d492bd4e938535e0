"""Detection of smoothed bigrams, and the CPU kernel for small bigrams."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from oracles import (
    assert_gradients_close,
    assert_values_close,
    compute_forward_scores,
    make_all_states_final,
)
from triton_backend.parity import build_bigram_compiler

from lfmmi_plugin import Graph, GraphCompiler, prefix_scores
from lfmmi_plugin.forward_backward.bigram import MIN_PROBABILITY, extract_bigram
from lfmmi_plugin.forward_backward.cpu.bigram import get_small_bigram

TEXTS = ["turn on", "turn off"]


@pytest.mark.parametrize(("blank", "topology"), [(0, "ctc"), (4, "ctc"), (0, "hmm")])
def test_bigram_matrix_matches_lm_probabilities(blank, topology):
    compiler = build_bigram_compiler(9, blank=blank, topology=topology)
    matrix, _, is_used, start, has_blank = extract_bigram(compiler.denominator, np.float64)
    assert (has_blank, start) == ((True, blank) if topology == "ctc" else (False, 9))
    assert is_used.all()
    first, second = map(compiler.outputs.index, ["t0", "t5"])
    probability = matrix[start, first] * matrix[first, second] * matrix[second, start]
    assert math.log(probability) == pytest.approx(compiler.token_lm.score(["t0", "t5"]), abs=1e-5)


@pytest.mark.parametrize(
    "options", [{"order": 3}, {"end_token": True}, {"topology": "chain"}, {"level": "word"}]
)
def test_extract_bigram_rejects_other_denominators(options):
    assert (
        extract_bigram(GraphCompiler.from_texts(TEXTS, **options).denominator, np.float64) is None
    )


def test_each_perturbed_weight_matches_oracle():
    """Each graph is either rejected as a bigram, or matches the oracle on the bigram kernel."""
    graph, scores = build_bigram_compiler(3).denominator.without_junctions(), torch.randn(1, 5, 4)
    is_bigram = []
    for index in range(len(graph.arcs.src) + graph.num_states):
        weights = np.append(graph.arcs.score, graph.finals)
        weights[index] -= 0.3
        arc_scores, finals = np.split(weights, [len(graph.arcs.src)])
        perturbed_graph = replace(graph, arcs=graph.arcs._replace(score=arc_scores), finals=finals)
        is_bigram.append(bool(get_small_bigram(perturbed_graph)))
        compare_with_oracle(perturbed_graph, scores)
    assert 0 < sum(is_bigram) < len(is_bigram)


def compare_with_oracle(graph, scores):
    """Compare `prefix_scores` on `graph` and `scores`, and its gradient, with the oracle.

    The output gradient is small and positive, so float32 scores are computed in float32.
    """
    src, dst, score = (array.tolist() for array in graph.without_junctions().arcs)
    arcs = list(zip(src, dst, graph.units[dst].tolist(), score, strict=True))
    finals = dict(enumerate(graph.finals.tolist()))
    leaf = scores.clone().requires_grad_()
    result = prefix_scores(leaf, [scores.shape[1]] * len(scores), graph)
    curves = torch.stack([result.ended, result.ongoing], dim=1)
    grad_output = torch.rand_like(curves) / scores.shape[1]
    curves.backward(grad_output)
    for row, frames in enumerate(scores.double()):
        expected = compute_forward_scores(
            frames.requires_grad_(), arcs, [finals, make_all_states_final(arcs)]
        )
        expected.backward(grad_output[row])
        assert_values_close(curves[row], expected)
        assert_gradients_close(leaf.grad[row], frames.grad)


def generate_extreme_scores(unit_count, dtype):
    scales = torch.tensor([0.0, 1, 10, 30, 60, 100, 3000], dtype=dtype)[:, None, None]
    scores = scales * torch.randn(7, 25, unit_count, dtype=dtype) + 1000 * (scales == 1)
    scores[::2] = scores[::2].masked_fill(torch.rand(4, 25, unit_count) < 0.3, -math.inf)
    scores[2, 20] = -math.inf
    return scores


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("token_count", "blank", "topology"),
    [(5, 0, "ctc"), (16, 16, "ctc"), (20, 3, "ctc"), (16, 0, "hmm")],
)
def test_extreme_scores_with_unused_units_match_oracle(token_count, blank, topology, dtype):
    graph = build_bigram_compiler(token_count, blank=blank, topology=topology).denominator
    graph = replace(graph, units=np.where(graph.units > 1, graph.units + 1, graph.units))
    assert get_small_bigram(graph)
    compare_with_oracle(graph, generate_extreme_scores(token_count + 4, dtype))


@pytest.mark.parametrize(("factor", "is_bigram"), [(1.1, True), (0.9, False)])
def test_min_probability_limits_bigram_detection(factor, is_bigram):
    """Every token change has `min_score`, so each frame can scale the alphas down maximally."""
    min_score = math.log(factor * MIN_PROBABILITY)
    arcs = [
        (src, dst, dst - 1, min_score * (src != dst)) for src in range(4) for dst in range(1, 4)
    ]
    graph = Graph.from_arcs(arcs, {0: min_score, 1: min_score, 2: 0.0, 3: min_score})
    assert bool(get_small_bigram(graph)) == is_bigram
    compare_with_oracle(graph, generate_extreme_scores(3, torch.float32))
