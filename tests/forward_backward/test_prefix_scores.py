"""`prefix_scores` against the oracle, on every backend."""

import math
import random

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

from lfmmi_plugin import Graph, PrefixScores, prefix_scores

needs_full_speed = pytest.mark.usefixtures("full_speed")


@pytest.fixture(params=["shared", "per_utterance", pytest.param("k2", marks=pytest.mark.k2)])
def run_backend(request, backend, device):
    """`prefix_scores` on each kernel. A shared graph and a list of graphs use different kernels."""

    def run_backend(scores, lengths, graph):
        graphs = [graph] * len(scores) if request.param == "per_utterance" else graph
        backend_name = "k2" if request.param == "k2" else backend
        result = prefix_scores(scores.to(device), lengths, graphs, backend=backend_name)
        return PrefixScores(result.total.cpu(), result.ended.cpu(), result.ongoing.cpu())

    return run_backend


def test_worked_example_matches_known_values(run_backend):
    logits = torch.tensor(
        [[[0.1, 0.22, 0.28, 0.4], [0.1, 0.13, 0.07, 0.7], [0.6, 0.2, 0.05, 0.15]]]
    )
    result = run_backend(
        logits.log_softmax(-1), [3], Graph.from_arcs(ONE_TOKEN_ARCS, {1: 0.0, 2: 0.0})
    )
    assert result.ended[0].tolist() == pytest.approx([-1.4221, -1.9156, -2.4776], abs=5e-5)
    assert result.ongoing[0].tolist() == pytest.approx([-0.7872, -1.6523, -2.3095], abs=5e-5)
    assert result.total.item() == pytest.approx(-2.4776, abs=5e-5)
    assert result.total.dtype == result.ended.dtype == torch.float64


@pytest.mark.parametrize(
    ("seed", "scale", "offset", "weight_std"),
    [(0, 0, 0, 1), (5, 1, 0, 1), (6, 50, 0, 1), (7, 1, 1000, 1), (9, 1000, 0, 1000)],
)
def test_small_random_graphs_match_oracle(run_backend, seed, scale, offset, weight_std):
    scores = scale * torch.randn(2, 9, 5) + offset
    compare_with_reference(
        run_backend, scores, [4, 9], *generate_random_graph(random.Random(seed), weight_std)
    )


def test_masked_units_in_short_utterances(run_backend):
    scores = torch.randn(2, 6, 4).masked_fill(torch.rand(2, 6, 4) < 0.3, -math.inf)
    scores[0, 3] = -math.inf
    compare_with_reference(run_backend, scores, [6, 6], *generate_random_graph(random.Random(0)))


def test_path_with_8000_nat_deficit_later_dominates_total(run_backend):
    arcs = [(0, 1, 0, 0.0), (1, 1, 0, 0.0), (0, 2, 1, 0.0), (2, 2, 1, 0.0)]
    scores = torch.zeros(1, 9, 2)
    scores[0, :4, 1] = scores[0, 4:, 0] = -2000
    compare_with_reference(run_backend, scores, [9], arcs, {1: 0.0, 2: 0.0})


@needs_full_speed
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    ("scale", "weight_std"), [(1, 1), (50, 1), (1000, 1), (1, 100), (30, 1000)]
)
def test_random_graphs_match_oracle(run_backend, seed, scale, weight_std):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 24) for _ in range(rng.choice([1, 3, 9]))]
    scores = scale * torch.randn(len(lengths), 24, 5)
    compare_with_reference(run_backend, scores, lengths, *generate_random_graph(rng, weight_std))


@needs_full_speed
@pytest.mark.parametrize("seed", range(8))
def test_masked_units_match_oracle(run_backend, seed):
    scores = torch.randn(4, 12, 4).masked_fill(torch.rand(4, 12, 4) < 0.3, -math.inf)
    scores[0, 5] = -math.inf
    compare_with_reference(
        run_backend, scores, [12, 12, 7, 1], *generate_random_graph(random.Random(seed))
    )


def test_float32_min_mask_on_avoidable_units(run_backend):
    scores = torch.randn(1, 9, 2)
    scores[0, 2:5, 1] = torch.finfo(torch.float32).min
    compare_with_reference(run_backend, scores, [9], ONE_TOKEN_ARCS, {1: 0.0, 2: 0.0})


@needs_full_speed
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("max_backward_step", [0, 12])
def test_sparse_output_gradient_on_long_chain_graph(run_backend, seed, max_backward_step):
    """Most states have a negligible occupancy at each frame, so the backward pass prunes them."""
    rng, scale = random.Random(seed), [0.1, 5, 50][seed % 3]
    links = [(s, s + step) for s in range(80) for step in (0, 1)]
    links += [
        (s, min(80, max(0, s + rng.randint(-max_backward_step, 20))))
        for s in rng.sample(range(80), 8)
    ]
    arcs = [(src, dst, dst % 4, rng.gauss(0, 1)) for src, dst in links]
    scores = (scale * torch.randn(1, 150, 4)).double().requires_grad_()
    result = run_backend(scores, [150], Graph.from_arcs(arcs, {80: 0.0}))
    ended, ongoing = compute_forward_scores(
        scores[0], arcs, [{80: 0.0}, make_all_states_final(arcs)]
    )
    t, weight = rng.randrange(150), seed % 2
    actual = result.total[0] - weight * result.ongoing[0, t]
    expected = ended[-1] - weight * ongoing[t]
    assert_gradients_close(*(torch.autograd.grad(x, scores)[0] for x in (actual, expected)))


@needs_full_speed
@pytest.mark.parametrize("gap", [5.0, 14.0, 30.0, 700.0])
def test_initially_low_scoring_path_later_dominates_total(run_backend, gap):
    arcs = [(0, 1, 0, 0.0), (1, 1, 0, 0.0), (0, 2, 1, 0.0), (2, 2, 1, 0.0)]
    scores = torch.zeros(2, 101, 2)
    scores[0, :50, 1] = scores[0, 50:, 0] = -gap
    compare_with_reference(run_backend, scores, [101, 101], arcs, {1: 0.0, 2: 0.0})


@needs_full_speed
@pytest.mark.parametrize("name", ["den_fsm_wsj.txt", "num_fsm_wsj.txt"])
@pytest.mark.parametrize("scale", [0, 1, 50])
def test_wsj_graphs_match_oracle(run_backend, data, name, scale):
    path = data / "graphs" / name
    rows = [line.split() for line in path.read_text().splitlines()]
    arcs = [
        (int(row[0]), int(row[1]), int(row[2]) - 1, -float(row[4]) if row[4:] else 0.0)
        for row in rows
        if len(row) > 2
    ]
    finals = {int(row[0]): -float(row[1]) if row[1:] else 0.0 for row in rows if len(row) <= 2}
    scores = scale * torch.randn(1, 250, 84)
    compare_with_reference(run_backend, scores, [250], arcs, finals)
    total = run_backend(scores, [250], Graph.from_openfst(path)).total
    assert total.isfinite().all()
    assert_values_close(total, compute_forward_scores(scores[0], arcs, [finals])[:, -1])


@needs_full_speed
def test_gradients_against_finite_differences(run_backend, request, backend):
    graph = Graph.from_arcs(ONE_TOKEN_ARCS, {1: -0.5, 2: 0.25})

    def compute_outputs(scores):
        result = run_backend(scores, [5, 3], graph)
        return result.total, result.ended, result.ongoing

    # k2's arcs are float32 and Triton's alphas have 37 bits, so a smaller step is lost to rounding.
    step = 1e-2 if request.node.get_closest_marker("k2") else 1e-3 if backend == "triton" else 1e-6
    assert torch.autograd.gradcheck(
        compute_outputs, torch.randn(2, 5, 2).double().requires_grad_(), eps=step
    )


def test_per_utterance_graphs_match_oracle():
    graph_specs = [generate_random_graph(random.Random(seed)) for seed in range(5)]
    scores = torch.randn(5, 6, 4)
    result = prefix_scores(
        scores, [6] * 5, [Graph.from_arcs(*graph_spec) for graph_spec in graph_specs]
    )
    for row, (arcs, finals, start) in enumerate(graph_specs):
        assert_nearly_equal(
            result.ended[row], compute_forward_scores(scores[row], arcs, [finals], start)[0]
        )


@pytest.mark.parametrize("frame_count", [0, 3])
def test_zero_length_utterance_returns_start_final_score(run_backend, frame_count):
    scores = torch.randn(1, frame_count, 2, requires_grad=True)
    result = run_backend(scores, [0], Graph.from_arcs(ONE_TOKEN_ARCS, {0: -2.0}))
    assert result.total.tolist() == [-2.0]
    assert result.ended.tolist() == result.ongoing.tolist() == [[-math.inf] * frame_count]
    result.total.sum().backward()
    assert not scores.grad.any()


def test_padding_is_ignored_and_inputs_are_unchanged(run_backend):
    graph = Graph.from_arcs(ONE_TOKEN_ARCS, {2: 0.0})
    scores = torch.randn(2, 6, 2)
    padded = scores.clone()
    padded[1, 4:] = torch.tensor([math.nan, math.inf])
    original = padded.clone()
    result = run_backend(padded.requires_grad_(), [6, 4], graph)
    result.ongoing.sum().backward()
    assert torch.equal(result.ended, run_backend(scores, [6, 4], graph).ended)
    assert padded.grad.isfinite().all()
    assert not padded.grad[1, 4:].any()
    torch.testing.assert_close(padded.detach(), original, equal_nan=True)


def test_in_place_modification_before_backward_raises(run_backend, device):
    scores = torch.randn(1, 4, 2, device=device, requires_grad=True) + 0
    total = run_backend(scores, [4], Graph.from_arcs(ONE_TOKEN_ARCS, {2: 0.0})).total
    scores += 1
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()


def test_backward_rejects_totals_beyond_float64_precision(run_backend):
    scores = torch.zeros(1, 3, 2)
    scores[0, 0, 1] = -1e30
    result = run_backend(scores.requires_grad_(), [3], Graph.from_arcs(ONE_TOKEN_ARCS, {1: 0.0}))
    with pytest.raises(ValueError, match=r"utterance 0.*set its score to -inf"):
        result.ended.sum().backward()


def test_infinite_output_gradient_propagates(run_backend):
    scores = torch.randn(2, 4, 2, requires_grad=True)
    run_backend(scores, [4, 4], Graph.from_arcs(ONE_TOKEN_ARCS, {2: 0.0})).total.backward(
        torch.tensor([math.inf, 1.0])
    )
    assert scores.grad.isfinite().flatten(1).all(dim=1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("scores", "lengths", "message"),
    [
        (torch.zeros(3, 2), [3], "batch, frames, units"),
        (torch.zeros(1, 3, 2, dtype=torch.long), [3], "float tensor"),
        (torch.zeros(3, 1, 2), [3], "batch is the first axis"),
        (torch.zeros(1, 3, 2), [0.5], "integer frame counts"),
        (torch.zeros(1, 3, 2), [-1], r"lengths\[0\] is -1"),
        (torch.zeros(1, 3, 1), [3], "uses unit 1"),
        (torch.full((1, 3, 2), -1e30), [3], "utterance 0.*set its score to -inf"),
        (torch.full((1, 3, 2), math.nan), [3], "utterance 0.*NaN"),
        (torch.full((1, 3, 2), math.inf), [3], r"utterance 0.*\+inf"),
    ],
)
def test_invalid_arguments_are_rejected(run_backend, scores, lengths, message):
    with pytest.raises(ValueError, match=message):
        run_backend(scores, lengths, Graph.from_arcs(ONE_TOKEN_ARCS, {2: 0.0}))
