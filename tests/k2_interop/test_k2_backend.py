"""The k2 backend and `k2_lattices`. Tests of `prefix_scores` and the curves run on k2 too."""

import math
import pickle
import subprocess
import sys

import pytest
import torch
from conftest import get_k2_skip_reason
from graph_cases import ONE_TOKEN_ARCS, compare_with_reference, get_total_scores, stack_curves
from oracles import (
    assert_gradients_close,
    assert_nearly_equal,
    assert_values_close,
    compute_forward_scores,
    make_all_states_final,
)
from toy_model import ToyModel, create_callbacks, create_loader, create_trainer, generate_corpus

from lfmmi_plugin import Graph, GraphCompiler, LFMMILoss, k2_lattices, prefix_scores
from lfmmi_plugin.forward_backward.backends import compute_total_scores
from lfmmi_plugin.forward_backward.k2 import intersect
from lfmmi_plugin.graphs.batch import pack_graphs

if not get_k2_skip_reason():
    import k2

pytestmark = [pytest.mark.k2, pytest.mark.filterwarnings("ignore:Left out of the loss")]

# Unsorted lengths, including a zero length, an infeasible length and an empty transcript.
TEXTS, LENGTHS = ["no", "go on no", "go", "on on", "no no", ""], [5, 20, 0, 13, 3, 7]


def compute_k2_prefix_scores(scores, lengths, graphs):
    return prefix_scores(scores, lengths, graphs, backend="k2")


def compute_gradient(value, scores):
    return torch.autograd.grad(value[value.isfinite()].sum(), scores)[0]


@pytest.mark.parametrize("group_size", [intersect.MAX_GROUP_ARRAY_SIZE, 2000, 1])
@pytest.mark.parametrize(("scale", "offset"), [(0, 0), (1, 0), (50, 1000)])
def test_loss_matches_cpu_backend(compiler, monkeypatch, group_size, scale, offset):
    monkeypatch.setattr(intersect, "MAX_GROUP_ARRAY_SIZE", group_size)
    scores = (scale * torch.randn(6, 20, 5) + offset).requires_grad_()
    options = {"prefix_weight": 0.5, "ctc_weight": 0.3, "reduction": "none"}
    actual, expected = (
        LFMMILoss(compiler, backend=backend, **options)(scores, LENGTHS, TEXTS)
        for backend in ("k2", "cpu")
    )
    assert actual.feasible.tolist() == [True, True, False, True, False, True]
    assert_values_close(stack_curves(actual), stack_curves(expected))
    torch.testing.assert_close(actual.loss, expected.loss)
    assert_gradients_close(
        compute_gradient(actual.loss, scores), compute_gradient(expected.loss, scores)
    )


def test_graph_with_epsilon_states_matches_cpu_backend():
    texts = ["the quick brown fox", "jumps over the lazy dog"]
    graph = GraphCompiler.from_texts(texts, order=3).denominator
    assert graph.num_junctions
    scores = torch.randn(2, 9, 28)
    assert_values_close(
        compute_k2_prefix_scores(scores, [4, 9], graph).ended,
        prefix_scores(scores, [4, 9], graph).ended,
    )


def test_curve_matches_one_intersection_per_prefix(compiler):
    scores, texts = torch.randn(2, 12, 5, requires_grad=True), ["go on", "no"]

    def compute_prefix_total(graph, row, t):
        dense = k2.DenseFsaVec(scores, torch.tensor([[row, 0, t]], dtype=torch.int32))
        return get_total_scores(k2.intersect_dense(k2.create_fsa_vec([graph.to_k2()]), dense, 1e4))

    expected = torch.cat(
        [
            compute_prefix_total(compiler.numerator(text), row, t)
            - compute_prefix_total(compiler.denominator, row, t)
            for row, text in enumerate(texts)
            for t in range(1, 13)
        ]
    ).view(2, 12)
    curve = LFMMILoss(compiler, backend="k2")(scores, [12, 12], texts).curves.ended
    assert_values_close(curve, expected)
    assert_gradients_close(compute_gradient(curve, scores), compute_gradient(expected, scores))


def test_dead_end_paths_contribute_to_earlier_frames():
    arcs = [(0, 1, 0, -1.0), (0, 2, 1, 0.5), (2, 3, 0, 0.0), (3, 4, 1, 0.0)]
    compare_with_reference(
        compute_k2_prefix_scores, torch.randn(2, 6, 2), [2, 6], arcs, {1: 0.0, 3: -1.0}
    )


def test_completions_of_minus_infinity_exclude_states():
    graph = Graph.from_arcs(ONE_TOKEN_ARCS, {2: 0.0})
    completions = torch.tensor([0.0, -math.inf, -1.0, -math.inf]).double().numpy()
    graph = Graph(graph.units, graph.arcs, graph.finals, completions, graph.num_junctions)
    scores, lengths = torch.randn(2, 5, 2, requires_grad=True), torch.tensor([3, 5]).numpy()
    ((from_k2,), (from_cpu,)) = (
        compute_total_scores(scores, lengths, [pack_graphs([graph] * 2)], None, backend)
        for backend in ("k2", "cpu")
    )
    actual, expected = from_k2.curves[2], from_cpu.curves[2]
    assert_nearly_equal(actual, expected.detach())
    assert_gradients_close(compute_gradient(actual, scores), compute_gradient(expected, scores))


def test_large_cancelling_gradients_match_cpu_backend(compiler):
    """Both graphs have the same few likely paths, and each gives early frames large gradients."""
    path = torch.tensor([2, 4, 0, 3, 4, 0] * 50).repeat_interleave(10)
    scores = 12 * torch.nn.functional.one_hot(path, 5) + torch.randn(1, 3000, 5).double()
    grad_output, gradients = 2 * torch.rand(1, 3000).double(), []
    graphs = compiler.numerator("go no " * 50), compiler.denominator
    for backend in "k2", "cpu":
        leaf = scores.clone().requires_grad_()
        # A graph in a list is a per-utterance graph, which uses the CPU's float64 kernel.
        numerator, denominator = (
            prefix_scores(leaf, [3000], [g], backend=backend).ongoing for g in graphs
        )
        (numerator - denominator).backward(grad_output)
        gradients.append(leaf.grad)
    assert_gradients_close(*gradients)


@pytest.mark.parametrize("shape", [(2, 0), (0, 4)])
def test_empty_batch_has_zero_loss(compiler, shape):
    batch_size, frame_count = shape
    scores = torch.randn(*shape, 5, requires_grad=True)
    loss = LFMMILoss(compiler, backend="k2")(
        scores, [frame_count] * batch_size, ["go"] * batch_size
    ).loss
    loss.backward()
    assert loss == 0
    assert scores.grad.shape == scores.shape


def test_unpickled_loss_reports_utterance_id_for_nan(compiler):
    loss = pickle.loads(pickle.dumps(LFMMILoss(compiler, backend="k2")))
    scores = torch.tensor([0, math.nan]).view(2, 1, 1).expand(2, 4, 5)
    with pytest.raises(ValueError, match=r"utterance 'b': frame 0 .* NaN"):
        loss(scores, [4, 4], ["go", "no"], ids=["a", "b"])


@pytest.mark.parametrize("score", [1e300, -1e35])
def test_out_of_range_totals_are_rejected(score):
    with pytest.raises(ValueError, match="set its score to -inf"):
        compute_k2_prefix_scores(
            torch.full((1, 3, 2), score, dtype=torch.float64), [3], build_loop_graph([0, 1])
        )


def build_chain_graph(state_count):
    return Graph.from_arcs([(s, s + 1, 0, -1.0) for s in range(state_count - 1)], {2: 0.0})


def build_loop_graph(units):
    return Graph.from_arcs([(0, 0, unit, 0.0) for unit in units], {0: 0.0})


@pytest.mark.parametrize("function", [compute_k2_prefix_scores, k2_lattices])
@pytest.mark.parametrize(
    ("frame_count", "unit_count", "build_graph", "message"),
    [
        (65_534, 1, lambda: build_loop_graph([0]), "65,533 frames"),
        (2, 1, lambda: build_chain_graph(65_534), "65,533 graph states"),
        (2, 65_535, lambda: build_loop_graph([0]), "65,534 units"),
        (60_000, 1, lambda: build_chain_graph(40_000), "frames times graph arcs"),
    ],
)
def test_sizes_above_k2_limits_are_rejected(
    function, frame_count, unit_count, build_graph, message
):
    with pytest.raises(ValueError, match=f"utterance 1 .*{message}"):
        function(torch.zeros(2, frame_count, unit_count), [0, frame_count], build_graph())


def test_sizes_at_k2_limits_are_accepted():
    assert (
        compute_k2_prefix_scores(
            torch.ones(1, 65_533, 1), [65_533], build_loop_graph([0])
        ).total.item()
        == 65_533
    )
    assert (
        compute_k2_prefix_scores(torch.zeros(1, 2, 1), [2], build_chain_graph(65_533)).total.item()
        == -2
    )
    scores = torch.randn(1, 2, 65_534)
    assert_nearly_equal(
        compute_k2_prefix_scores(scores, [2], build_loop_graph([65_533])).total,
        scores[:, :, -1].double().sum(dim=1),
    )


@pytest.mark.parametrize("group_size", [intersect.MAX_GROUP_ARRAY_SIZE, 1])
def test_lattices_give_the_posterior_and_its_gradient(compiler, monkeypatch, group_size):
    monkeypatch.setattr(intersect, "MAX_GROUP_ARRAY_SIZE", group_size)
    scores = torch.randn(6, 20, 5)
    scores[0, 5:] = math.nan
    scores.requires_grad_()
    numerators = k2_lattices(scores, LENGTHS, [compiler.numerator(text) for text in TEXTS])
    denominators = k2_lattices(scores, LENGTHS, compiler.denominator)
    assert_values_close(
        get_total_scores(denominators), prefix_scores(scores, LENGTHS, compiler.denominator).total
    )
    assert [int(denominators[row].frame.max()) for row in range(6)] == LENGTHS

    posterior = get_total_scores(numerators) - get_total_scores(denominators)
    expected = LFMMILoss(compiler)(scores, LENGTHS, TEXTS).log_posterior
    assert_values_close(posterior, expected)
    assert_gradients_close(compute_gradient(posterior, scores), compute_gradient(expected, scores))


@pytest.mark.parametrize(
    ("batch_size", "beam", "message"),
    [(0, 8, "batch size of 0"), (1, 0, "beam must"), (9, 8, "30 arcs")],
)
def test_k2_lattices_rejects_invalid_batch_size_and_beam(monkeypatch, batch_size, beam, message):
    monkeypatch.setattr("lfmmi_plugin.forward_backward.k2.lattices.MAX_ARRAY_SIZE", 30)
    with pytest.raises(ValueError, match=message):
        k2_lattices(
            torch.zeros(batch_size, 3, 1), [3] * batch_size, build_loop_graph([0]), beam=beam
        )


def test_beam_pruning_is_invariant_to_score_offset(compiler):
    scores = 3 * torch.randn(1, 2000, 5).double()
    unpruned = k2_lattices(scores, [2000], compiler.denominator)
    pruned, shifted = (
        k2_lattices(scores + offset, [2000], compiler.denominator, beam=4) for offset in (0, 1e3)
    )
    assert pruned.num_arcs < unpruned.num_arcs / 2
    assert torch.equal(pruned.labels, shifted.labels)
    assert_values_close(get_total_scores(shifted) - get_total_scores(pruned), [2e6])
    assert_values_close(pruned.get_tot_scores(True, False), unpruned.get_tot_scores(True, False))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_k2_backend_runs_in_inference_mode(dtype):
    graph = Graph.from_arcs(ONE_TOKEN_ARCS, {2: -1.0})
    with torch.inference_mode():
        scores = torch.randn(1, 7, 2).to(dtype)
        expected = compute_forward_scores(
            scores[0], ONE_TOKEN_ARCS, [{2: -1.0}, make_all_states_final(ONE_TOKEN_ARCS)]
        )
        assert_nearly_equal(
            compute_k2_prefix_scores(scores, [7], Graph.from_k2(graph.to_k2())).ongoing,
            expected[1:],
        )
        assert_values_close(get_total_scores(k2_lattices(scores, [7], graph)), expected[0, -1:])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
def test_validate_then_fit_with_the_callbacks(compiler, tmp_path, precision):
    batches, model = create_loader(generate_corpus(6)), ToyModel(compiler, initial_logit=6.0)
    (expected,) = create_trainer(tmp_path, *create_callbacks(), logger=False).validate(
        model, batches
    )
    model.loss = LFMMILoss(compiler, frame_shift=0.04, backend="k2")
    trainer = create_trainer(tmp_path, *create_callbacks(), precision=precision, max_epochs=1)
    assert trainer.validate(model, batches) == [pytest.approx(expected, abs=1e-5)]
    trainer.fit(model, batches, batches)
    assert trainer.callback_metrics["val/log_posterior"] > expected["val/log_posterior"]


def test_torch_version_mismatch_error_names_the_required_wheel():
    code = """if True:
        import sys, torch
        from lfmmi_plugin import GraphCompiler, LFMMILoss
        compiler = GraphCompiler.from_texts(["a"])
        LFMMILoss(compiler)
        assert "k2" not in sys.modules
        torch.__version__ = "9.9.9"
        LFMMILoss(compiler, backend="k2")
    """
    stderr = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True).stderr
    assert "k2 cannot be imported: k2 was built using PyTorch" in stderr
    assert "Install the k2 wheel that was built for torch 9.9.9" in stderr
