"""Features of the CPU kernels: float32, dense blocks, and multithreading within a frame."""

import gc
import random

import numpy as np
import pytest
import torch
from graph_cases import generate_random_graph, stack_curves
from oracles import (
    assert_gradients_close,
    assert_values_close,
    compute_forward_scores,
    make_all_states_final,
)

from lfmmi_plugin import Graph, GraphCompiler, Lexicon, LFMMILoss, prefix_scores
from lfmmi_plugin.forward_backward.cpu import group_pass
from lfmmi_plugin.forward_backward.cpu.bigram import CpuBigramPass
from lfmmi_plugin.forward_backward.factoring import factor_equal_states
from lfmmi_plugin.graphs.arcs import Arcs


@pytest.fixture
def job_dtypes(monkeypatch):
    """A list that records the dtype of each shared-graph job, in order of creation."""
    dtypes = []
    init_group_pass = group_pass.GroupPass.__init__
    init_bigram_pass = CpuBigramPass.__init__
    monkeypatch.setattr(
        CpuBigramPass,
        "__init__",
        lambda *a: (dtypes.append(a[1].vectors.dtype.type), init_bigram_pass(*a))[1],
    )
    monkeypatch.setattr(
        group_pass.GroupPass,
        "__init__",
        lambda *a: (dtypes.append(a[1].dtype), init_group_pass(*a))[1],
    )
    return dtypes


def compare_in_float32(scores, arcs, finals, start=0, *, is_shared):
    """Compare `prefix_scores` on float32 `scores`, and its gradient, with the float64 oracle.

    The output gradient is small and positive, as in training, so the backward pass uses float32.
    """
    graph, leaf = Graph.from_arcs(arcs, finals, start), scores.clone().requires_grad_()
    result = prefix_scores(
        leaf, [scores.shape[1]] * len(scores), graph if is_shared else [graph] * len(scores)
    )
    curves = torch.stack([result.ended, result.ongoing], dim=1)
    grad_output = torch.rand_like(curves) / scores.shape[1]
    grad_output[:, 0, -1] = 1
    curves.backward(grad_output)
    for row, frames in enumerate(scores.double()):
        expected = compute_forward_scores(
            frames.requires_grad_(), arcs, [finals, make_all_states_final(arcs)], start
        )
        expected.backward(grad_output[row])
        assert_values_close(curves[row], expected)
        assert_gradients_close(leaf.grad[row], frames.grad)


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("seed", range(16))
def test_random_graphs_within_and_beyond_float32_range(seed, is_shared):
    scales = torch.tensor([0.0, 1, 4, 8, 12, 20, 35, 60, 100, 300])[:, None, None]
    scores = scales * torch.randn(10, 30, 4) + 100 * (seed % 3)
    scores[1::3] = scores[1::3].masked_fill(torch.rand(3, 30, 4) < 0.1, -np.inf)
    graph = generate_random_graph(random.Random(seed), weight_std=[1, 8][seed % 2])
    compare_in_float32(scores, *graph, is_shared=is_shared)


@pytest.mark.parametrize("cross_arc_score", [None, -5.0, -25.0, -60.0])
@pytest.mark.parametrize("step_count", [1, 10])
def test_path_near_underflow_later_dominates_total(cross_arc_score, step_count):
    """An arc from the best path, with `cross_arc_score`, may make the flushed mass negligible."""
    arcs = [(0, 1, 0, 0.0), (1, 1, 0, 0.0), (0, 2, 1, 0.0), (2, 2, 1, 0.0)]
    arcs += [] if cross_arc_score is None else [(1, 2, 1, cross_arc_score)]
    gaps = torch.linspace(50, 140, 19)[:, None] / step_count
    scores = torch.zeros(19, 2 * step_count + 3, 2)
    scores[:, :step_count, 1] = scores[:, step_count:, 0] = -gaps
    compare_in_float32(scores, arcs, {1: 0.0, 2: 0.0}, is_shared=True)


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("score_std", [0, 5, 50, 500])
def test_smoothed_ngram_needs_no_float64_fallback(job_dtypes, order, score_std):
    compiler = GraphCompiler.from_texts(["turn on the light", "what is it"], order=order)
    scores = (score_std * torch.randn(1, 300, compiler.num_outputs)).requires_grad_()
    LFMMILoss(compiler, prefix_weight=1.0)(scores, [300], ["turn it on"]).loss.backward()
    assert job_dtypes == [np.float32]


def generate_dense_graph(state_count, dense_count, rng):
    """Return a bigram graph that is dense among its first `dense_count` states, and else sparse."""
    density = np.where(np.maximum.outer(*[np.arange(state_count)] * 2) < dense_count, 0.8, 0.1)
    src, dst = np.nonzero(
        (rng.random((state_count, state_count)) < density) & (np.arange(state_count) > 0)
    )
    arcs = Arcs(src.astype(np.int32), dst.astype(np.int32), rng.normal(-6, 2, len(src)))
    return Graph(
        rng.integers(state_count // 2, size=state_count, dtype=np.int32),
        arcs,
        rng.normal(size=state_count),
    )


@pytest.mark.parametrize(("state_count", "dense_count"), [(70, 70), (330, 150), (1500, 300)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dense_graphs_match_oracle_for_any_thread_count(state_count, dense_count, dtype):
    graph = generate_dense_graph(state_count, dense_count, np.random.default_rng(state_count))
    prepared_graph = group_pass.get_prepared_graph(graph, group_pass.NUMBER_FORMATS[0])
    assert len(prepared_graph.matrices.forward_matrix.panels)
    assert (group_pass.choose_thread_count(prepared_graph) > 1) == (state_count == 1500)
    score_stds = torch.tensor([0.0, 1, 3, 10, 40, 200] * 3 + [1])[:, None, None]
    scores = (score_stds * torch.randn(19, 9, state_count // 2 + 3)).to(dtype)
    lengths = [9, 4, 7] * 6 + [0]

    def run_forward_backward(rows, threads):
        leaf = scores[rows].clone().requires_grad_()
        result = prefix_scores(leaf, lengths[rows], graph, threads=threads)
        return result.ended, torch.autograd.grad(result.total.sum(), leaf)[0]

    ended, gradient = run_forward_backward(slice(None), 1)
    for rows, threads in (slice(None), 2), (slice(None), 7), (slice(2, 3), 3), (slice(3, 8), 1):
        assert all(
            map(torch.equal, run_forward_backward(rows, threads), (ended[rows], gradient[rows]))
        )
    src, dst, score = (array.tolist() for array in graph.arcs)
    arcs = list(zip(src, dst, graph.units[dst].tolist(), score, strict=True))
    for row in range(6):
        frames = scores[row, : lengths[row]].double().requires_grad_()
        (expected,) = compute_forward_scores(frames, arcs, [dict(enumerate(graph.finals.tolist()))])
        assert_values_close(ended[row, : lengths[row]], expected)
        assert_gradients_close(
            gradient[row, : lengths[row]], torch.autograd.grad(expected[-1], frames)[0]
        )


@pytest.mark.parametrize("unit_count", [40, 1200])
def test_rounding_error_is_bounded_at_max_float32_length(job_dtypes, unit_count):
    """A float32 sum loses the terms that are about 17 nats below its largest term."""
    rng, names = random.Random(0), [f"u{i}" for i in range(unit_count)]
    lexicon = Lexicon({name: [[name]] for name in names})
    texts = [" ".join(rng.choices(names, k=30)) for _ in range(300)]
    loss = LFMMILoss(
        GraphCompiler.from_texts(texts, lexicon=lexicon), reduction="sum", ctc_weight=1
    )
    reference, path = rng.choices(names, k=900), torch.zeros(2, 2000, dtype=torch.long)
    path[0, :1800:2] = torch.tensor([lexicon.units.index(name) for name in reference])
    one_hot = torch.nn.functional.one_hot(path, unit_count + 1)
    scores = torch.cat([peak * one_hot for peak in (15.0, 17.0, 19.0)]).log_softmax(dim=2)
    results = []
    for leaf in scores.clone().requires_grad_(), scores.double().requires_grad_():
        result = loss(leaf, [2000] * 6, [" ".join(reference), "u0"] * 3)
        results.append((stack_curves(result), *torch.autograd.grad(result.loss, leaf)))
    assert set(job_dtypes[: job_dtypes.index(np.float64)]) == {np.float32}
    assert_values_close(results[0][0], results[1][0])
    assert_gradients_close(results[0][1], results[1][1])


@pytest.mark.parametrize("unit_count", [3, 15, 16, 17, 40])
@pytest.mark.parametrize("scale", [0.3, 1.0])
def test_ctc_term_matches_torch_for_any_unit_count_and_scale(unit_count, scale):
    lexicon = Lexicon({f"u{i}": [[f"u{i}"]] for i in range(unit_count - 1)})
    compiler = GraphCompiler.from_texts(["u0 u1"], lexicon=lexicon)
    loss = LFMMILoss(compiler, mmi_weight=0, ctc_weight=1, acoustic_scale=scale, reduction="sum")
    scores = (4 * torch.randn(2, 9, unit_count) + 50).requires_grad_()
    targets = [[1, 2, 2], [2, 1, 0]]
    actual = loss(scores, [9, 5], targets).loss
    log_probabilities = (scale * scores.double()).log_softmax(dim=2).transpose(0, 1)
    expected = torch.nn.functional.ctc_loss(
        log_probabilities, torch.tensor(targets), (9, 5), (3, 2), reduction="sum"
    )
    assert_values_close(actual.double(), expected)
    assert_gradients_close(*(torch.autograd.grad(value, scores)[0] for value in (actual, expected)))


@pytest.mark.parametrize("unit_count", [5000, 32_000])
def test_ctc_term_includes_small_terms_of_large_softmax(unit_count):
    blank_graph = Graph.from_arcs([(0, 0, 0, 0.0)], {0: 0.0})
    loss = LFMMILoss(blank_graph, mmi_weight=0, ctc_weight=1, reduction="none")
    scores = torch.tensor([-16.5, -17.0, -18.5, -20.0])[:, None, None].repeat(1, 1, unit_count)
    scores[:, :, 0] = 0.0
    actual = loss(scores, [1] * 4, [""] * 4, numerators=[blank_graph] * 4).loss
    # Up to 2000 frames are computed in float32, and each may have the same rounding error.
    assert_values_close(2000 * actual.double(), 2000 * scores[:, 0].double().logsumexp(dim=1))


def test_occupancies_sum_to_one_for_tiny_ended_totals(monkeypatch):
    """This includes the first frame that the backward pass processes in a recomputed segment."""
    monkeypatch.setattr(group_pass, "_SMALL_HISTORY_BYTES", 0)
    graph = Graph.from_arcs([(0, 0, 0, 0.0), (0, 1, 1, 0.0)], {1: 0.0})
    scores = torch.zeros(6000, 400, 2)
    scores[:, :, 1].uniform_(-50, -30)
    total = prefix_scores(scores.requires_grad_(), [400] * 6000, graph).total
    assert_gradients_close(
        torch.autograd.grad(total.sum(), scores)[0].sum(dim=2), torch.ones(6000, 400)
    )


def test_large_gradient_selects_float64_for_next_step(compiler, job_dtypes):
    loss = LFMMILoss(compiler, reduction="sum", ctc_weight=1, prefix_weight=1)
    scores = torch.randn(2, 30, 5)

    def compute_gradient(leaf, factor):
        job_dtypes.clear()
        value = loss(leaf.requires_grad_(), [30, 21], ["go on", "no"]).loss
        return torch.autograd.grad(factor * value, leaf)[0], list(job_dtypes)

    reference_gradient, _ = compute_gradient(scores.double(), 1)
    single, double = [np.float32], [np.float64]
    steps = (1, single), (65536, single + double), (65536, double), (1, double), (1, single)
    for factor, expected in steps:
        gradient, used_dtypes = compute_gradient(scores.clone(), factor)
        assert_gradients_close(gradient, factor * reference_gradient)
        assert used_dtypes == expected


@pytest.mark.parametrize(("score_std", "offset"), [(0, 0), (3, 0), (3, 45), (3, 1000), (50, 0)])
@pytest.mark.parametrize("option", ["boost", "l2_weight"])
def test_loss_options_agree_between_float32_and_float64(compiler, option, score_std, offset):
    loss = LFMMILoss(compiler, reduction="none", den_scale=0.9, acoustic_scale=0.7, **{option: 0.3})
    scores = score_std * torch.randn(2, 1500, 5) + offset
    scores[0, 7, 2], scores[1, 900:] = -np.inf, np.nan
    results = []
    for leaf in scores.clone().requires_grad_(), scores.double().requires_grad_():
        value = loss(leaf, [1500, 900], ["go on " * 100, "no " * 50]).loss
        results.append((value.double(), *torch.autograd.grad(value.sum(), leaf)))
    assert_values_close(results[0][0], results[1][0])
    assert_gradients_close(results[0][1], results[1][1])


def test_backward_releases_saved_alphas(compiler):
    def count_live_passes():
        gc.collect()
        return sum(type(instance) is CpuBigramPass for instance in gc.get_objects())

    initial_count, scores = count_live_passes(), torch.randn(1, 9, 5, requires_grad=True)
    value = LFMMILoss(compiler)(scores, [9], ["go"]).loss
    (first_gradient,) = torch.autograd.grad(value, scores, retain_graph=True)
    assert count_live_passes() == initial_count + 1
    assert torch.equal(torch.autograd.grad(value, scores)[0], first_gradient)
    assert count_live_passes() == initial_count


@pytest.mark.parametrize("seed", range(4))
def test_states_with_equal_arcs_share_epsilon_state(seed):
    """States 3k and 3k + 1 have the same arcs, and those of 3k + 2 differ in one weight."""
    rng, arcs = random.Random(seed), []
    for first in range(0, 30, 3):
        row = [(dst, dst % 4, rng.gauss(-2, 1)) for dst in rng.sample(range(1, 30), 8)]
        arcs += [(first + offset, *arc) for offset in range(3) for arc in row]
        arcs[-1] = (*arcs[-1][:3], arcs[-1][3] - 1)
    arcs += [(src, 40, unit, -1.0) for src in range(3) for unit in range(2)]
    arcs += [(40, dst, dst % 4, -1.0) for dst in range(1, 9)]  # Node 40 becomes an epsilon state.
    graph = Graph.from_arcs(arcs, {1: 0.0, 5: -1.0})
    factored = factor_equal_states(graph)
    factored.validate()
    assert factored.num_junctions >= graph.num_junctions + 7 > 7
    np.testing.assert_array_equal(
        *(x.without_junctions().arcs.merge_parallel_arcs() for x in (graph, factored))
    )
    compare_in_float32(3 * torch.randn(2, 12, 4), arcs, {1: 0.0, 5: -1.0}, is_shared=True)
