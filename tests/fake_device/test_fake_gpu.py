"""Tests on the fake GPU. `test_triton.py` runs them in a subprocess, with Triton's interpreter."""

import math
import sys
from functools import cache

import pytest
import pytorch_lightning as pl
import torch
import toy_model
from fake_gpu import FAKE_DEVICE, FakeDeviceMode
from oracles import assert_gradients_close, assert_values_close
from triton_backend.parity import HISTORY_LIMIT_TARGET, build_bigram_compiler

from lfmmi_plugin import (
    Decoder,
    ExitDecoder,
    GraphCompiler,
    LFMMILoss,
    PosteriorThreshold,
    TwoPassDecoder,
    align,
    measure_look_ahead,
    occupancies,
    prefix_scores,
)
from lfmmi_plugin.forward_backward import backends
from lfmmi_plugin.forward_backward.triton import (
    backend,
    batch_pass,
    frame_kernels,
    parity_check,
    sparse_pass,
)
from lfmmi_plugin.inputs import devices

pytestmark = pytest.mark.filterwarnings("error:The LF-MMI loss copies", "ignore:Left out")

LENGTHS, TEXTS = [4, 1, 3], ["go", "no", "on"]  # The second utterance is infeasible.
COMBINED_OPTIONS = {
    "prefix_weight": 0.5,
    "ctc_weight": 0.2,
    "l2_weight": 0.1,
    "acoustic_scale": 0.7,
}
OPTIONS = [{}, COMBINED_OPTIONS | {"den_scale": 0.9}, {"boost": 0.3, "acoustic_scale": 0.7}]


@pytest.fixture
def fake_gpu():
    with FakeDeviceMode() as mode:
        yield mode


@pytest.fixture(params=[True, False], ids=["like AMD", "like Apple"])
def unsupported_gpu(request, fake_gpu, monkeypatch):
    """A GPU that Triton does not support, so that the CPU backend runs; with or without float64."""
    fake_gpu.has_float64 = request.param
    if not fake_gpu.has_float64:
        monkeypatch.setattr(devices, "NO_FLOAT64_DEVICE_TYPE", FAKE_DEVICE.type)
    return fake_gpu


@pytest.fixture
def nvidia_gpu(fake_gpu, monkeypatch):
    """The fake GPU, patched to be treated as an NVIDIA GPU with no parity check done yet."""
    monkeypatch.setattr(devices, "GPU_DEVICE_TYPE", FAKE_DEVICE.type)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(
        parity_check, "get_unavailable_reason", parity_check.get_unavailable_reason.__wrapped__
    )
    monkeypatch.setattr(backends, "get_parity_check", cache(parity_check.TritonParityCheck))
    return fake_gpu


def run_training_step(loss, scores, lengths=LENGTHS, **keywords):
    leaf = scores.detach().requires_grad_()
    result = loss(leaf, lengths, TEXTS, **keywords)
    result.loss.backward()
    return result, leaf.grad


def assert_matches_cpu(outcome, loss, scores, **keywords):
    result, gradient = outcome
    expected, expected_gradient = run_training_step(loss, scores, **keywords)
    assert result.loss.device == gradient.device == result.scores.device == FAKE_DEVICE
    assert result.lengths.tolist() == LENGTHS
    assert result.feasible.tolist() == [True, False, True]
    assert_values_close(result.loss.cpu().double(), expected.loss)
    assert_values_close(result.curves.predictive.cpu(), expected.curves.predictive)
    assert_gradients_close(gradient.cpu(), expected_gradient)


def get_score_dtypes(transfers):
    """Return the dtypes of the `transfers` whose last dimension is the unit count."""
    return [dtype for shape, dtype in transfers if len(shape) > 1 and shape[-1] == 5]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [*OPTIONS, {"ctc_warmup": 9}])
def test_cpu_backend_copies_scores_and_gradient_once(compiler, unsupported_gpu, dtype, options):
    scores = torch.randn(3, 4, 5).to(dtype)
    device_scores, lengths = scores.to(FAKE_DEVICE), torch.tensor(LENGTHS).to(FAKE_DEVICE)
    with unsupported_gpu.record_transfers() as transfer_log:
        result, gradient = run_training_step(LFMMILoss(compiler, **options), device_scores, lengths)
        assert torch.equal(result.host_scores, scores)
        assert result.word_scores(0)
    assert (
        get_score_dtypes(transfer_log.downloads)
        == get_score_dtypes(transfer_log.uploads)
        == [dtype]
    )
    assert result.curves.ended.device.type == ("fake_gpu" if unsupported_gpu.has_float64 else "cpu")
    assert_matches_cpu((result, gradient), LFMMILoss(compiler, **options), scores)


def test_warmup_without_blank_copies_scores_and_gradient_once(fake_gpu):
    compiler = GraphCompiler.from_texts(TEXTS, topology="hmm")
    scores = torch.randn(3, 6, compiler.num_outputs).half().to(FAKE_DEVICE)
    with fake_gpu.record_transfers() as transfer_log:
        run_training_step(LFMMILoss(compiler), scores)
    for transfers in transfer_log.downloads, transfer_log.uploads:
        assert [transfer for transfer in transfers if len(transfer[0]) > 1] == [
            (scores.shape, torch.float16)
        ]


SCORE_CONSUMERS = {
    "prefix_scores": lambda c, x, n: prefix_scores(x, n, c.denominator).ended.tolist(),
    "occupancies": lambda c, x, n: occupancies(x, n, c.denominator).sum(dim=1)[:, 0].tolist(),
    "both": lambda c, x, n: [y[:, :, 0].tolist() for y in LFMMILoss(c).occupancies(x, n, TEXTS)],
    "decoder": lambda c, x, n: Decoder(c).best_paths(x, n),
    "two passes": lambda c, x, n: [
        final.best_words() for _, final in TwoPassDecoder(c, method="posterior")(x, n)
    ],
    "exits": lambda c, x, n: [
        d.words for d in ExitDecoder(c, PosteriorThreshold(0.9)).decide(x, n)
    ],
    "align": lambda c, x, n: align(c, x, n, TEXTS),
}


@pytest.mark.parametrize("name", SCORE_CONSUMERS)
def test_score_consumers_download_scores_once(compiler, name, unsupported_gpu):
    scores, lengths = torch.randn(3, 4, 5).half(), torch.tensor(LENGTHS)
    with unsupported_gpu.record_transfers() as transfer_log:
        actual = SCORE_CONSUMERS[name](compiler, scores.to(FAKE_DEVICE), lengths.to(FAKE_DEVICE))
    assert actual == SCORE_CONSUMERS[name](compiler, scores, lengths)
    assert get_score_dtypes(transfer_log.downloads) == [torch.float16]


def test_measure_look_ahead_accepts_device_tensors(fake_gpu):
    assert measure_look_ahead(lambda x: x.roll(-2, 1), torch.randn(1, 30, 2).to(FAKE_DEVICE)) == 2


class FakeAccelerator(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass


def fit_on_device_and_cpu(compiler, directory, fake_gpu, items):
    """Train with all callbacks on both devices, and return the shapes of the downloaded scores."""

    def run_fit(**options):
        trainer = toy_model.create_trainer(
            directory, *toy_model.create_callbacks(), max_epochs=1, logger=False, **options
        )
        trainer.fit(
            toy_model.ToyModel(compiler, initial_logit=5.0),
            toy_model.create_loader(items),
            toy_model.create_loader(items),
        )
        return {tag: float(value) for tag, value in trainer.callback_metrics.items()}

    with fake_gpu.record_transfers() as transfer_log:
        strategy = pl.strategies.SingleDeviceStrategy(FAKE_DEVICE, FakeAccelerator())
        logged = run_fit(accelerator="auto", strategy=strategy)
    assert logged == pytest.approx(run_fit(), abs=1e-4)
    assert {"val/wer", "val/log_posterior", "val_exit/full_wer"} <= logged.keys()
    return [shape for shape, _ in transfer_log.downloads if len(shape) == 3 and shape[2] == 5]


def test_callbacks_reuse_the_host_copy_of_the_loss(compiler, tmp_path, unsupported_gpu):
    # Two batches each of the sanity check, of training and of validation.
    items = toy_model.generate_corpus(8)
    assert len(fit_on_device_and_cpu(compiler, tmp_path, unsupported_gpu, items)) == 6


def test_decoding_callbacks_share_one_download_with_triton(compiler, tmp_path, nvidia_gpu):
    items = [toy_model.create_utterance("utt1", "go no"), toy_model.create_utterance("utt2", "on")]
    transfers = fit_on_device_and_cpu(compiler, tmp_path, nvidia_gpu, items)
    # The parity check downloads the first batch's scores and gradient, and the callbacks share the
    # third download. Single rows belong to the lowest-confidence utterances.
    assert [shape for shape in transfers if shape[0] > 1] == [(2, 9, 5)] * 3


@pytest.mark.parametrize("fixture_name", ["fake_gpu", "nvidia_gpu"])
@pytest.mark.filterwarnings("ignore:.*The GradScaler skips")
def test_overflow_propagates_nan_to_grad_scaler(compiler, request, fixture_name):
    request.getfixturevalue(fixture_name)
    scaler, scores = torch.amp.GradScaler("cpu", init_scale=4), torch.randn(3, 4, 5).half()
    scores[2, 1, 0] = math.inf
    result, gradient = run_training_step(LFMMILoss(compiler), scores.to(FAKE_DEVICE))
    assert scaler.is_enabled()
    assert result.loss.isnan()
    assert result.feasible.tolist() == [True, False, False]
    assert gradient[2].isnan().all()
    assert result.host_scores.isfinite().all()


def test_out_of_range_utterance_falls_back_to_cpu(compiler, nvidia_gpu):
    loss, scores = LFMMILoss(compiler), torch.randn(3, 4, 5).double()
    scores[0, :, compiler.outputs.index("G")] -= 1e8
    backend._warn_out_of_range.cache_clear()
    with pytest.warns(UserWarning, match="recomputed on the CPU"):
        assert_matches_cpu(run_training_step(loss, scores.to(FAKE_DEVICE)), loss, scores)


@pytest.mark.filterwarnings("ignore:Some utterances are out of the GPU")
def test_full_cpu_fallback_runs_no_unverified_kernel(compiler, nvidia_gpu, monkeypatch):
    monkeypatch.delattr(frame_kernels, "write_seeds")
    graph, scores = compiler.numerator("go"), torch.randn(2, 4, 5).double()
    scores[:, :, compiler.outputs.index("G")] -= 1e8
    actual = occupancies(scores.to(FAKE_DEVICE), [4, 0], graph)
    assert_gradients_close(actual.cpu(), occupancies(scores, [4, 0], graph))


@pytest.mark.parametrize("options", OPTIONS)
def test_training_step_synchronizes_once_with_triton(compiler, nvidia_gpu, options):
    loss, scores, weights = LFMMILoss(compiler, **options), torch.randn(3, 4, 5), torch.rand(3)
    device_scores = scores.to(FAKE_DEVICE)
    lengths = torch.tensor(LENGTHS).int().to(FAKE_DEVICE)
    device_weights = weights.to(FAKE_DEVICE)
    with nvidia_gpu.record_transfers() as first_log:
        loss(device_scores, [2, 1, 1], TEXTS)
    assert torch.float32 in get_score_dtypes(first_log.downloads)  # for the parity check
    loss._blank_check.is_done = True  # as it is after 20 frames
    with nvidia_gpu.record_transfers() as transfer_log:
        outcome = run_training_step(loss, device_scores, lengths, weights=device_weights)
    assert len(transfer_log.synchronizations) == 1
    assert transfer_log.synchronizations[0][0] == "down"
    assert not get_score_dtypes(transfer_log.downloads + transfer_log.uploads)
    assert_matches_cpu(outcome, loss, scores, weights=weights)


def test_numerators_are_uploaded_before_synchronization(compiler, nvidia_gpu, monkeypatch):
    loss, scores = LFMMILoss(compiler, backend="triton"), torch.randn(3, 4, 5).to(FAKE_DEVICE)
    lengths = torch.tensor(LENGTHS).to(FAKE_DEVICE)
    synchronizations_at_upload = []
    get_device_graphs = sparse_pass.get_device_graphs
    monkeypatch.setattr(
        sparse_pass,
        "get_device_graphs",
        lambda *x: (
            synchronizations_at_upload.append([*transfer_log.synchronizations])
            or get_device_graphs(*x)
        ),
    )
    with nvidia_gpu.record_transfers() as transfer_log:
        loss(scores, lengths, TEXTS)
    assert synchronizations_at_upload == [[]]


@pytest.mark.parametrize(
    ("lengths", "weight", "score", "message"),
    [
        ([2, 10**9, -1], 1, 0, r"utterance 'b': lengths\[1\] is 1000000000"),
        ([2.0, 1.0, 1.0], 1, 0, "integer frame counts"),
        ([2, 1], 1, 0, r"lengths must have \(3,\)"),
        ([2, 1, 1], -1, 0, "none negative"),
        ([2, 1, 1], 1, math.nan, "utterance 'a': frame 0 has a score of NaN"),
        ([2, 1, 1], 1, 1e20, "utterance 'a': the total score exceeds"),
    ],
)
@pytest.mark.filterwarnings("ignore:Some utterances are out of the GPU")
def test_deferred_checks_reject_invalid_inputs(
    compiler, nvidia_gpu, lengths, weight, score, message
):
    scores, weights = torch.full((3, 2, 5), float(score)), torch.full((3,), float(weight))
    device_inputs = [tensor.to(FAKE_DEVICE) for tensor in (scores, torch.tensor(lengths), weights)]
    with pytest.raises(ValueError, match=message):
        LFMMILoss(compiler, backend="triton")(
            *device_inputs[:2], TEXTS, ids=["a", "b", "c"], weights=device_inputs[2]
        )


def corrupt_curves(monkeypatch):
    original_init = batch_pass.TritonBatchPass.__init__
    monkeypatch.setattr(
        batch_pass.TritonBatchPass,
        "__init__",
        lambda self, x, *arguments: original_init(self, x + 0.01, *arguments),
    )


def corrupt_gradient(monkeypatch):
    backward = batch_pass.TritonBatchPass.run_backward
    monkeypatch.setattr(batch_pass.TritonBatchPass, "run_backward", lambda *x: 1.01 * backward(*x))


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (corrupt_curves, "curves that differ"),
        (corrupt_gradient, "gradient that differs"),
        (lambda patch: patch.delattr(frame_kernels, "write_seeds"), "raised AttributeError"),
        (lambda patch: patch.delattr(frame_kernels, "scan_scores"), "raised AttributeError"),
        (lambda patch: patch.setattr("triton.__version__", "3.5.1"), "3.6 or later.*is 3.5.1"),
        (lambda patch: patch.setitem(sys.modules, "triton", None), "cannot be imported"),
    ],
)
def test_auto_backend_warns_once_and_falls_back_to_cpu(
    compiler, nvidia_gpu, monkeypatch, inject_fault, message
):
    loss, scores = LFMMILoss(compiler), torch.randn(3, 4, 5)
    inject_fault(monkeypatch)
    with pytest.warns(UserWarning, match=f"copies scores from fake_gpu:0.*{message}"):
        assert_matches_cpu(run_training_step(loss, scores.to(FAKE_DEVICE)), loss, scores)
    device_scores = scores.to(FAKE_DEVICE)
    with nvidia_gpu.record_transfers() as transfer_log:
        outcome = run_training_step(loss, device_scores)  # Another warning would be an error.
    for transfers in transfer_log.downloads, transfer_log.uploads:
        assert get_score_dtypes(transfers) == [torch.float32]
    assert_matches_cpu(outcome, loss, scores)


def test_device_lengths_of_cpu_scores_are_validated_before_any_kernel(
    compiler, fake_gpu, monkeypatch
):
    monkeypatch.delattr(backends, "CpuBatch")
    lengths = torch.tensor([4, 10**9, 3]).to(FAKE_DEVICE)
    with pytest.raises(ValueError, match=r"lengths\[1\] is 1000000000"):
        LFMMILoss(compiler)(torch.zeros(3, 4, 5), lengths, TEXTS)


def test_parity_check_covers_the_float64_kernels_of_a_large_bigram(nvidia_gpu, monkeypatch):
    def raise_error(_):
        raise RuntimeError("no float64 kernel")

    graph, scores = build_bigram_compiler(130).denominator, torch.randn(1, 1, 131)
    monkeypatch.setattr(batch_pass.TritonBatchPass, "_repeat_bigram_in_float64", raise_error)
    with pytest.warns(UserWarning, match="no float64 kernel"):
        prefix_scores(scores.to(FAKE_DEVICE), [1], graph)


@pytest.mark.parametrize("lengths_device", ["cpu", FAKE_DEVICE], ids=["host", "device"])
def test_a_padded_batch_near_the_history_limit_is_not_repeated(
    compiler, nvidia_gpu, monkeypatch, lengths_device
):
    """The alphas of the real frames fit the limit, and those of the padded batch do not."""
    loss, scores = LFMMILoss(compiler), torch.randn(3, 8, 5).to(FAKE_DEVICE)
    state_count = sum(compiler.numerator(text).num_states for text in TEXTS)
    monkeypatch.setattr(HISTORY_LIMIT_TARGET, lambda device: 8 * state_count * max(LENGTHS))
    lengths, pass_lengths = torch.tensor(LENGTHS).to(lengths_device), []
    loss(scores, lengths, TEXTS)

    def create_pass(device_scores, lengths, graph_sets):
        pass_lengths.append(lengths)
        return sparse_pass.SparsePass(device_scores, lengths, graph_sets)

    monkeypatch.setattr(batch_pass, "SparsePass", create_pass)
    loss(scores, lengths, TEXTS)
    assert [isinstance(x, torch.Tensor) for x in pass_lengths] == [lengths_device != "cpu"]


def test_parity_check_runs_once_per_denominator_and_dtype(compiler, nvidia_gpu):
    unweighted, scores = compiler.denominator.unweighted(), torch.randn(1, 1, 5).to(FAKE_DEVICE)
    has_downloaded = []
    for graph, input_scores in 2 * [
        (compiler.denominator, scores),
        (unweighted, scores),
        (unweighted, scores.half()),
    ]:
        with nvidia_gpu.record_transfers() as transfer_log:
            prefix_scores(input_scores, [1], graph)
        has_downloaded.append(bool(get_score_dtypes(transfer_log.downloads)))
    assert has_downloaded == [True] * 3 + [False] * 3
