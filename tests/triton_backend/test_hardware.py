"""Tests that need a real GPU: full problem sizes, data races, streams and multiple devices."""

import random
import warnings

import pytest
import torch
from oracles import assert_gradients_close, assert_values_close
from parity import (
    HISTORY_LIMIT_TARGET,
    USE_GRID_BARRIER,
    assert_identical,
    build_bigram_compiler,
    build_skewed_graph,
    compare_training_gradient,
    compare_with_cpu,
    compute_values_and_gradient,
)

from lfmmi_plugin import GraphCompiler, LFMMILoss, prefix_scores
from lfmmi_plugin.forward_backward.triton.bigram_pass import (
    MAX_FLOAT32_FRAMES,
    MAX_FLOAT32_GRADIENT,
)

pytestmark = pytest.mark.usefixtures("full_speed")


def generate_texts(text_count, length, token_count):
    rng, characters = random.Random(0), [chr(0x4E00 + i) for i in range(token_count)]
    weights = [1 / rank for rank in range(1, token_count + 1)]
    return ["".join(rng.choices(characters, weights, k=length)) for _ in range(text_count)]


def generate_batch(batch_size=16, frame_count=200, token_count=40, order=3):
    """Return scores, lengths, and the numerators and denominator of a token n-gram."""
    texts = generate_texts(max(batch_size, 100), min(frame_count // 3, 300), token_count)
    compiler = GraphCompiler.from_texts(texts, order=order)
    graph_sets = [[compiler.numerator(text) for text in texts[:batch_size]], compiler.denominator]
    lengths = [
        frame_count,
        *torch.randint(frame_count // 2, frame_count, (batch_size - 1,)).tolist(),
    ]
    return torch.randn(batch_size, frame_count, compiler.num_outputs), lengths, graph_sets


@pytest.mark.parametrize(("token_count", "order"), [(70, 2), (500, 2), (40, 4)])
@pytest.mark.parametrize(("scale", "offset"), [(0, 0), (1, 0), (50, 0), (1, 1000)])
def test_ngram_denominators_match_cpu(device, token_count, order, scale, offset):
    scores, lengths, graph_sets = generate_batch(4, 375, token_count, order)
    compare_with_cpu(scale * scores + offset, lengths, graph_sets, device)


@pytest.mark.parametrize(("scale", "offset"), [(0, 0), (50, 0), (1, 1000)])
def test_ten_thousand_frames_match_cpu(device, scale, offset):
    scores, lengths, graph_sets = generate_batch(2, 10_000, order=2)
    compare_with_cpu(scale * scores + offset, lengths, graph_sets, device)


@pytest.mark.parametrize("token_count", [200, 499, 1000, 5000])
def test_float32_bigrams_match_cpu_near_the_gradient_limit(device, token_count):
    graph = build_bigram_compiler(token_count, blank=7).denominator
    scales = torch.tensor([0.0, 1, 3, 6, 50])[:, None, None]
    scores = scales * torch.randn(5, 200, token_count + 1) + 1000 * (scales == 1)
    gradient_scale = 0.9 * MAX_FLOAT32_GRADIENT
    compare_training_gradient(graph, scores, [200, 150, 200, 1, 199], device, gradient_scale)


@pytest.mark.parametrize("frame_count", [MAX_FLOAT32_FRAMES, 10_000])
@pytest.mark.parametrize("scale", [0, 3, 50])
def test_long_utterance_with_large_bigram_matches_cpu(device, frame_count, scale):
    """The path has the likeliest tokens, so curves stay near 0, where the tolerance is tightest."""
    compiler = build_bigram_compiler(300)
    path = torch.randint(3, (1, frame_count))
    scores = (scale * torch.nn.functional.one_hot(path, 301)).float()
    score_per_frame = (
        prefix_scores(scores.double(), [frame_count], compiler.denominator).total / frame_count
    )
    compare_training_gradient(
        compiler.denominator, scores - score_per_frame.item(), [frame_count], device
    )


@pytest.mark.parametrize("token_count", [70, 499])
def test_gradient_of_curve_sum_matches_cpu(device, token_count):
    """The numerator's and the denominator's gradients are in the hundreds, and nearly cancel."""
    compiler, text = build_bigram_compiler(token_count), "t1 t2 t3 t9 " * 10
    path = torch.tensor(
        [2, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 10, 0, 0, 0, 0, 0] * 10
    )
    one_hot_path = torch.nn.functional.one_hot(path, token_count + 1)
    scores = torch.tensor([5.0, 8, 12])[:, None, None] * one_hot_path + 2 * torch.randn(
        3, *one_hot_path.shape
    )
    results = []
    for leaf, backend in (scores.to(device), "triton"), (scores.double(), "cpu"):
        loss = LFMMILoss(compiler, backend=backend)
        curve = loss(leaf.requires_grad_(), [240] * 3, [text] * 3).curves.predictive
        results.append((curve.cpu(), torch.autograd.grad(curve.sum(), leaf)[0].cpu()))
    assert_values_close(results[0][0], results[1][0])
    assert_gradients_close(results[0][1], results[1][1])


@pytest.mark.parametrize(("token_count", "batch_size"), [(499, 100), (1000, 70), (2100, 130)])
def test_grid_barrier_gives_bitwise_identical_results(device, monkeypatch, token_count, batch_size):
    """The batch takes several cooperative launches, and its reference has a launch per frame."""
    graph = build_bigram_compiler(token_count).denominator
    scores, lengths = torch.randn(batch_size, 60, token_count + 1), torch.randint(61, (batch_size,))

    def compute_results():
        leaf = scores.to(device).requires_grad_()
        result = prefix_scores(leaf, lengths, graph, backend="triton")
        return result.ended, result.ongoing, *torch.autograd.grad(result.total.sum(), leaf)

    expected = compute_results()
    monkeypatch.setattr(USE_GRID_BARRIER, True)
    for _ in range(20):
        assert_identical(compute_results(), expected)


def test_hundred_thousand_states_match_cpu(device):
    graph = build_skewed_graph(100_000, 20, 300_000)
    compare_with_cpu(torch.randn(2, 30, 5), [30, 17], [graph], device)


@pytest.mark.parametrize("state_count", [3000, 6000])  # resident in one program, and not resident
@pytest.mark.parametrize("history_bytes", [0, 2**40])
def test_repeated_runs_are_bitwise_identical(device, monkeypatch, history_bytes, state_count):
    """A data race would change the result. Oversubscribing the GPU varies the programs' timing."""
    monkeypatch.setattr(HISTORY_LIMIT_TARGET, lambda device: history_bytes)
    scores, lengths, graph_sets = generate_batch(batch_size=300, frame_count=60, order=2)
    scores, graph_sets = (
        scores.to(device),
        [*graph_sets, build_skewed_graph(state_count, 3, 50_000)],
    )
    first = compute_values_and_gradient(scores, lengths, graph_sets, "triton")
    for _ in range(20):
        assert_identical(compute_values_and_gradient(scores, lengths, graph_sets, "triton"), first)
    single_row = compute_values_and_gradient(
        scores[:1], lengths[:1], [graph_sets[0][:1], *graph_sets[1:]], "triton"
    )
    assert torch.equal(single_row[0], first[0][:, :1])


@pytest.mark.parametrize(("token_count", "order"), [(40, 3), (40, 2), (500, 2)])
def test_deterministic_mode_gives_identical_results(device, token_count, order):
    scores, lengths, graph_sets = generate_batch(token_count=token_count, order=order)
    expected = compute_values_and_gradient(scores.to(device), lengths, graph_sets, "triton")
    torch.use_deterministic_algorithms(True)  # It also fills uninitialised memory with NaN.
    try:
        assert_identical(
            compute_values_and_gradient(scores.to(device), lengths, graph_sets, "triton"), expected
        )
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("token_count", "order"), [(40, 3), (500, 2)])
def test_kernels_run_on_the_current_stream(device, token_count, order):
    scores, lengths, graph_sets = generate_batch(token_count=token_count, order=order)
    scores = scores.to(device)
    expected = compute_values_and_gradient(scores, lengths, graph_sets, "triton")
    with torch.cuda.stream(torch.cuda.Stream()):
        delayed_scores = torch.zeros_like(scores)
        torch.cuda._sleep(10**9)  # clock cycles, during which any other stream would read zeros
        assert_identical(
            compute_values_and_gradient(
                delayed_scores.copy_(scores), lengths, graph_sets, "triton"
            ),
            expected,
        )


def test_kernels_run_on_a_non_current_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    scores, lengths, graph_sets = generate_batch()
    for index in 0, 1:
        compare_with_cpu(scores, lengths, graph_sets, torch.device("cuda", index))


@pytest.mark.filterwarnings("error:The LF-MMI loss copies")
@pytest.mark.parametrize("options", [{}, {"ctc_weight": 0.1, "prefix_weight": 1, "boost": 0.1}])
def test_auto_backend_synchronizes_once_after_parity_check(device, options):
    texts = generate_texts(8, 30, 40)
    loss = LFMMILoss(GraphCompiler.from_texts(texts), **options)
    scores = torch.randn(8, 100, loss.compiler.num_outputs, device=device, requires_grad=True)
    lengths = torch.arange(93, 101, device=device)
    first = torch.autograd.grad(loss(scores, lengths, texts).loss, scores)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            second = torch.autograd.grad(loss(scores, lengths, texts).loss, scores)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
    assert_identical(first, second)


def test_offsets_beyond_32_bits_do_not_overflow(device):
    if torch.cuda.mem_get_info()[0] < 2**33:
        pytest.skip("needs 8 GiB of free GPU memory")
    scores, lengths, graph_sets = generate_batch(batch_size=3)
    scores = scores.to(device, torch.float16)
    strided_scores = scores.new_empty_strided(
        scores.shape, (2**30 + 8, *scores.stride()[1:])
    ).copy_(scores)
    assert_identical(
        *(
            compute_values_and_gradient(x, lengths, graph_sets, "triton")
            for x in (strided_scores, scores)
        )
    )


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_lightning_training_reduces_the_loss(device, compiler, tmp_path, precision):
    toy = pytest.importorskip("toy_model", reason="needs Lightning and TensorBoard")
    model, items = toy.ToyModel(compiler), toy.generate_corpus(16)
    model.loss = LFMMILoss(compiler, backend="triton")
    options = {"accelerator": device.type, "devices": 1, "precision": precision}
    trainer = toy.create_trainer(tmp_path, max_epochs=5, **options)
    trainer.validate(model, toy.create_loader(items), verbose=False)
    trainer.fit(model, toy.create_loader(items))
    model.loss = LFMMILoss(compiler)
    full_batch = toy.collate_batch(items)
    assert model.cpu().training_step(full_batch) < 0.1 * toy.ToyModel(compiler).training_step(
        full_batch
    )
