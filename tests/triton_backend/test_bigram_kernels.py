"""Comparisons of the bigram kernels with the CPU's float64 kernel, sized for the interpreter."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from parity import (
    assert_identical,
    build_bigram_compiler,
    compare_training_gradient,
    compare_with_cpu,
)

from lfmmi_plugin import prefix_scores
from lfmmi_plugin.forward_backward.triton import bigram_pass


@pytest.fixture
def forward_dtypes(monkeypatch):
    """The dtype of each forward pass through the bigram kernels."""
    dtypes, run_forward = [], bigram_pass.TritonBigramPass.run_forward

    def record_dtype(self, sums):
        dtypes.append(self.bigram.self_loop_weights.dtype)
        run_forward(self, sums)

    monkeypatch.setattr(bigram_pass.TritonBigramPass, "run_forward", record_dtype)
    return dtypes


@pytest.fixture
def wide_tiles(monkeypatch, device):
    """Widen the tiles in the interpreter, whose run time is proportional to the program count."""
    if device.type == "cpu":
        choose_tiling = bigram_pass.choose_tiling
        monkeypatch.setattr(
            bigram_pass,
            "choose_tiling",
            lambda width, dtype: choose_tiling(width, dtype)._replace(column_count=min(width, 128)),
        )


@pytest.mark.parametrize(("blank", "topology"), [(0, "ctc"), (3, "ctc"), (6, "ctc"), (0, "hmm")])
@pytest.mark.parametrize("scale", [1, 300])
def test_single_tile_matches_cpu_for_any_blank_index(
    device, forward_dtypes, blank, topology, scale
):
    compiler = build_bigram_compiler(6, blank=blank, topology=topology)
    scores = scale * torch.randn(3, 4, compiler.num_outputs + 2).double()
    compare_with_cpu(scores, [4, 0, 2], [compiler.denominator], device)
    assert forward_dtypes == [torch.float64]


@pytest.mark.usefixtures("wide_tiles")
@pytest.mark.parametrize(("token_count", "blank"), [(140, 0), (140, 140), (1030, 500)])
def test_multiple_float32_tiles_match_cpu(device, forward_dtypes, token_count, blank):
    compiler = build_bigram_compiler(token_count, blank=blank)
    scales = torch.tensor([0.0, 1, 3, 30, 300])[:, None, None]
    scores = scales * torch.randn(5, 3, compiler.num_outputs)
    compare_training_gradient(compiler.denominator, scores, [3, 0, 1, 2, 3], device)
    assert forward_dtypes == [torch.float32]


@pytest.mark.usefixtures("wide_tiles")
@pytest.mark.parametrize("token_count", [6, 140])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_time_major_half_precision_matches_contiguous_float32(device, token_count, dtype):
    graph = build_bigram_compiler(token_count).denominator
    scores = (5 * torch.randn(3, 2, token_count + 1, device=device)).to(dtype).transpose(0, 1)
    results = []
    for leaf in scores.requires_grad_(), scores.detach().float().contiguous().requires_grad_():
        total = prefix_scores(leaf, [3, 2], graph, backend="triton").total
        results.append((total, torch.autograd.grad(total.sum(), leaf)[0].to(dtype)))
    assert_identical(*results)


@pytest.mark.usefixtures("wide_tiles")
def test_large_or_mixed_sign_gradients_use_float64(device, forward_dtypes):
    graph, scores = build_bigram_compiler(140).denominator, torch.randn(2, 3, 141)
    compare_training_gradient(graph, scores, [3, 2], device, gradient_scale=1e5)
    assert forward_dtypes == [torch.float32, torch.float64]
    compare_with_cpu(scores, [3, 2], [graph], device)
    assert forward_dtypes == [torch.float32, torch.float64] * 2


@pytest.mark.usefixtures("wide_tiles")
@pytest.mark.parametrize("token_count", [6, 140])
def test_scores_of_minus_infinity_match_cpu(device, token_count):
    """One frame allows a single token, one allows only the blank, and one allows no unit."""
    compiler = build_bigram_compiler(token_count)
    scores = torch.randn(2, 5, compiler.num_outputs)
    scores[:, 1, :-1] = scores[0, 2, 1:] = scores[1, 3] = -math.inf
    compare_training_gradient(compiler.denominator, scores, [5, 5], device)


@pytest.mark.usefixtures("wide_tiles")
@pytest.mark.parametrize("token_count", [6, 140])
def test_unused_unit_may_have_the_maximum_score(device, forward_dtypes, token_count):
    graph = build_bigram_compiler(token_count).denominator
    graph = replace(graph, units=np.where(graph.units > 2, graph.units + 1, graph.units))
    scores = torch.randn(1, 3, token_count + 3)
    scores[0, 0, 3] = scores[0, 1, -1] = 5000.0
    compare_training_gradient(graph, scores, [3], device)
    assert len(forward_dtypes) == 1
