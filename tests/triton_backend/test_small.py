"""Small cases for Triton's interpreter, which takes milliseconds per tile and frame."""

import math
import random
from dataclasses import replace

import pytest
import torch
from graph_cases import ONE_TOKEN_ARCS, compare_with_reference, generate_random_graph
from oracles import (
    assert_gradients_close,
    assert_nearly_equal,
    assert_values_close,
    compute_forward_scores,
    make_all_states_final,
)
from parity import (
    HISTORY_LIMIT_TARGET,
    MAX_RESIDENT_SLOTS,
    assert_identical,
    build_skewed_graph,
    compare_with_cpu,
    compute_values_and_gradient,
)

from lfmmi_plugin import Graph, GraphCompiler, LFMMILoss, prefix_scores
from lfmmi_plugin.forward_backward.cpu.backend import CpuBatch
from lfmmi_plugin.forward_backward.total_scores import ALL_PATHS
from lfmmi_plugin.forward_backward.triton import sparse_plan, sparse_schedule

pytestmark = pytest.mark.filterwarnings("ignore:Some utterances are out of the GPU")


@pytest.fixture
def graph_sets(compiler):
    return [[compiler.numerator(text) for text in ("go on", "no", "")], compiler.denominator]


@pytest.fixture
def fallback_rows(monkeypatch):
    """The rows that were recomputed by the CPU fallback."""
    rows = []

    def record_fallback(scores, request):
        rows.extend(request.lengths.nonzero()[0].tolist())
        return CpuBatch(scores, request)

    monkeypatch.setattr("lfmmi_plugin.forward_backward.triton.backend.CpuBatch", record_fallback)
    return rows


def create_triton_scorer(device):
    def compute_prefix_scores(scores, lengths, graph):
        result = prefix_scores(scores.to(device), lengths, graph, backend="triton")
        return replace(result, **{name: value.cpu() for name, value in vars(result).items()})

    return compute_prefix_scores


@pytest.mark.filterwarnings("ignore:Left out of the loss")
def test_loss_matches_cpu(device):
    compiler = GraphCompiler.from_texts(["turn on the light", "turn off a radio"], order=3)
    scores = 5 * torch.randn(3, 9, compiler.num_outputs, dtype=torch.float64)
    results = []
    for backend, target_device in ("triton", device), ("cpu", "cpu"):
        loss = LFMMILoss(
            compiler, prefix_weight=0.5, ctc_weight=0.1, acoustic_scale=0.3, backend=backend
        )
        leaf = scores.to(target_device).requires_grad_()
        result = loss(leaf, [9, 2, 6], ["turn on", "light", "off"])
        assert result.feasible.tolist() == [True, False, True]
        (gradient,) = torch.autograd.grad(result.loss, leaf)
        curves = result.curves.ended, result.curves.on_track, result.curves.predictive
        results.append([result.loss.double(), *curves, gradient])
    for actual, expected in zip(*results, strict=True):
        assert actual.device.type == device.type
        assert_nearly_equal(actual.cpu(), expected.detach())


@pytest.mark.parametrize("tile_cost", [-1, 0.3, 1000])
def test_skewed_degrees_and_epsilon_chain_match_cpu(device, monkeypatch, tile_cost):
    """The three values of `tile_cost` keep all, some and none of the epsilon states."""
    monkeypatch.setattr(sparse_schedule, "_TILE_COST", tile_cost)
    compare_with_cpu(torch.randn(1, 3, 5), [3], [build_skewed_graph(300, 20, 2000)], device)


def test_non_resident_graph_matches_cpu(device):
    compare_with_cpu(torch.randn(1, 2, 5), [2], [build_skewed_graph(4200, 3, 3000)], device)


@pytest.mark.parametrize(
    ("scale", "offset", "mask"),
    [(0, 0, 0), (1000, 0, 0), (1, 1e9, 0), (1, 0, -1e4), (1, 0, -3e38), (1, 0, -math.inf)],
)
def test_extreme_scores_need_no_cpu_fallback(device, fallback_rows, scale, offset, mask):
    arcs = [(src, dst, dst, -0.3 * src - dst) for src in range(3) for dst in range(3)]
    scores = scale * torch.randn(1, 6, 3).double() + offset
    scores[0, 1:4, 1] += mask
    compare_with_reference(create_triton_scorer(device), scores, [6], arcs, {1: -700.0, 2: 0.5})
    assert not fallback_rows


def test_only_out_of_range_utterance_falls_back_to_cpu(device, fallback_rows):
    """Every accepted path of row 1 has a score of -1e8. Row 0 must stay bitwise identical."""
    scores, graph = torch.randn(2, 4, 2).double(), Graph.from_arcs(ONE_TOKEN_ARCS, {2: 0.0})
    before = compute_values_and_gradient(scores.to(device), [4, 3], [graph], "triton")
    scores[1, :, 1] -= 1e8
    after = compute_values_and_gradient(scores.to(device), [4, 3], [graph], "triton")
    assert fallback_rows == [1]
    assert_identical((before[0][:, 0], before[1][0]), (after[0][:, 0], after[1][0]))
    compare_with_reference(create_triton_scorer(device), scores, [4, 3], ONE_TOKEN_ARCS, {2: 0.0})


def test_large_arc_weight_triggers_cpu_fallback(device, fallback_rows):
    arcs = [(0, 1, 0, 0.0), (1, 1, 0, 0.0), (0, 2, 1, -1e8), (2, 1, 0, 3e7)]
    compare_with_reference(create_triton_scorer(device), torch.randn(1, 3, 2), [3], arcs, {1: 0.0})
    assert fallback_rows == [0]


def test_large_opposite_gradients_cancel(device):
    """Summing the curves of long utterances gives such gradients. float32 would err by 0.01."""
    arcs, finals, start = generate_random_graph(random.Random(0))
    shifted = [(src, dst, unit, score + math.log(2)) for src, dst, unit, score in arcs]
    scores = torch.randn(1, 40, 4).double().requires_grad_()
    first, second = (
        create_triton_scorer(device)(
            scores, [40], Graph.from_arcs(graph_arcs, finals, start)
        ).ongoing
        for graph_arcs in (arcs, shifted)
    )
    assert_nearly_equal(
        first,
        compute_forward_scores(scores[0].detach(), arcs, [make_all_states_final(arcs)], start),
    )
    (2500 * (first - second).sum()).backward()
    assert_gradients_close(scores.grad, torch.zeros_like(scores))


def test_wsj_denominator_matches_cpu(device, data):
    graph = Graph.from_openfst(data / "graphs/den_fsm_wsj.txt")
    compare_with_cpu(50 * torch.randn(1, 5, 84), [5], [graph], device)


def test_batch_of_heterogeneous_graphs_matches_cpu(device):
    large_graph = build_skewed_graph(600, 2, 1500, unit_count=20)
    graphs = [
        Graph.from_arcs([], {0: 0.0}),
        large_graph,
        Graph.from_arcs(ONE_TOKEN_ARCS, {2: 0.0}),
        large_graph,
    ]
    compare_with_cpu(torch.randn(4, 3, 21), [2, 3, 3, 0], [graphs], device)


def test_reduction_over_multiple_frame_tiles_matches_cpu(device, graph_sets):
    compare_with_cpu(50 * torch.randn(1, 35, 5), [35], [graph_sets[0][:1]], device)


def test_all_paths_over_multiple_frame_blocks_matches_cpu(device):
    compare_with_cpu(torch.randn(2, 520, 3), [520, 9], [ALL_PATHS], device)


@pytest.mark.parametrize(
    ("use_checkpoints", "launch_per_step"), [(True, False), (False, True), (True, True)]
)
def test_checkpoints_and_per_step_launches_are_bitwise_identical(
    device, monkeypatch, use_checkpoints, launch_per_step
):
    scores, lengths = torch.randn(2, 5, 5, device=device), [5, 2]
    graphs = [build_skewed_graph(20, 3, 60), Graph.from_arcs(ONE_TOKEN_ARCS, {2: 0.0})]
    monkeypatch.setattr(sparse_schedule, "_TILE_COST", -1)
    expected = compute_values_and_gradient(scores, lengths, [graphs, graphs[0]], "triton")
    if use_checkpoints:
        monkeypatch.setattr(HISTORY_LIMIT_TARGET, lambda device: 0)
    if launch_per_step:
        monkeypatch.setattr(MAX_RESIDENT_SLOTS, 0)
    assert_identical(
        compute_values_and_gradient(scores, lengths, [graphs, graphs[0]], "triton"), expected
    )


def test_second_backward_pass_gives_identical_gradient(device, compiler):
    scores = torch.randn(1, 4, 5, device=device, requires_grad=True)
    total = prefix_scores(scores, [4], compiler.denominator, backend="triton").total
    first, second = (torch.autograd.grad(total, scores, retain_graph=True) for _ in range(2))
    assert_identical(first, second)
    assert_gradients_close(first[0].sum(dim=2).cpu(), torch.ones(1, 4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_strided_half_precision_matches_contiguous_float64(device, graph_sets, dtype):
    scores = (20 * torch.randn(3, 10, 3, device=device)).to(dtype).permute(2, 0, 1)[:, :, 1::2]
    values, gradient = compute_values_and_gradient(scores, [3, 2, 1], graph_sets, "triton")
    expected = compute_values_and_gradient(
        scores.double().contiguous(), [3, 2, 1], graph_sets, "triton"
    )
    assert_identical((values, gradient), (expected[0], expected[1].to(dtype)))


@pytest.mark.parametrize("invalid_score", [math.nan, math.inf])
def test_invalid_score_of_unused_unit_is_rejected(device, invalid_score):
    scores = torch.zeros(2, 3, 3, device=device)
    scores[0, 2] = scores[1, 1, 2] = invalid_score
    graph = Graph.from_arcs(ONE_TOKEN_ARCS, {2: 0.0})
    loss = LFMMILoss(graph, backend="triton")
    with pytest.raises(ValueError, match=r"utterance 'b': frame 1 has a score of NaN or \+inf"):
        loss(scores, [2, 3], ["", ""], ids=["a", "b"], numerators=[graph] * 2)


def test_empty_batch_has_zero_loss(device, compiler):
    scores = torch.zeros(0, 4, 5, device=device, requires_grad=True)
    result = LFMMILoss(compiler, backend="triton")(scores, [], [])
    result.loss.backward()
    assert result.loss.item() == 0


def test_shared_graph_upload_is_cached_in_inference_mode(device, monkeypatch):
    uploads, upload_graphs = [], sparse_plan._upload_graphs
    monkeypatch.setattr(
        sparse_plan,
        "_upload_graphs",
        lambda *arguments: uploads.append(arguments) or upload_graphs(*arguments),
    )
    graph, scores = Graph.from_arcs(ONE_TOKEN_ARCS, {1: 0.0}), torch.zeros(1, 2, 2, device=device)
    with torch.inference_mode():
        total = prefix_scores(scores, [2], graph, backend="triton").total
    assert_values_close(total.cpu(), [math.log(2)])
    compare_with_cpu(scores.cpu(), [2], [graph], device)
    assert len(uploads) == 1
