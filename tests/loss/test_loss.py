import copy
import math
import multiprocessing
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from oracles import assert_gradients_close, assert_nearly_equal

from lfmmi_plugin import GraphCompiler, Lexicon, LFMMILoss

TEXTS, LENGTHS = ["no", "go on no", "on on", ""], [5, 20, 13, 7]


def compute_loss_and_gradient(loss, scores, lengths, texts):
    scores = scores.clone().requires_grad_()
    result = loss(scores, lengths, texts)
    result.loss.sum().backward()
    return result, scores.grad


def test_per_utterance_loss_and_reductions(compiler):
    scores = torch.randn(4, 20, 5)
    results = {
        name: LFMMILoss(compiler, prefix_weight=0.3, reduction=name)(scores, LENGTHS, TEXTS)
        for name in ("none", "sum", "mean", "frame_mean")
    }
    result = results["none"]
    means = torch.stack(
        [row[:n].mean() for row, n in zip(result.curves.predictive, LENGTHS, strict=True)]
    )
    expected = (-result.log_posterior - 0.3 * means).float()
    torch.testing.assert_close(result.loss, expected)
    for name, divisor in {"sum": 1, "mean": 4, "frame_mean": 45}.items():
        torch.testing.assert_close(results[name].loss, expected.sum() / divisor)
    assert result.log_posterior.dtype == result.curves.on_track.dtype == torch.float64


def test_ctc_term_matches_torch_summed_over_pronunciations(compiler):
    scores = (3 * torch.randn(1, 9, 5).double() + 100).requires_grad_()
    units = compiler.lexicon.units
    ctc_losses = [
        torch.nn.functional.ctc_loss(
            scores[0, :8].log_softmax(-1),
            torch.tensor([units.index(u) for u in spelling]),
            (8,),
            (4,),
            reduction="sum",
        )
        for spelling in ("GOON", "GOAN")
    ]
    expected = -0.5 * (-torch.stack(ctc_losses)).logsumexp(dim=0)
    loss = LFMMILoss(compiler, ctc_weight=0.5, mmi_weight=0, reduction="sum")
    term = loss(scores, [8], ["go on"]).loss
    assert term.item() == pytest.approx(expected.item(), abs=1e-4)
    assert_gradients_close(*(torch.autograd.grad(x, scores)[0] for x in (term, expected)))


@pytest.mark.parametrize("threads", [1, 3])
def test_utterance_result_is_independent_of_batch(compiler, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    loss = LFMMILoss(compiler, prefix_weight=1, ctc_weight=0.1, reduction="none")
    texts, lengths = TEXTS * 5, LENGTHS * 5  # unsorted, and enough for more than two SIMD groups
    scores = torch.randn(20, 20, 5) * torch.tensor([1, 1000, 10, 0.0, 100] * 4)[:, None, None]
    batch, gradient = compute_loss_and_gradient(loss, scores, lengths, texts)
    for row, length in enumerate(lengths):
        single_result, single_gradient = compute_loss_and_gradient(
            loss, scores[row : row + 1, :length], [length], [texts[row]]
        )
        assert_nearly_equal(
            batch.curves.predictive[row, :length], single_result.curves.predictive[0].detach()
        )
        torch.testing.assert_close(batch.loss[row], single_result.loss[0])
        assert_gradients_close(gradient[row, :length], single_gradient[0])
        assert (batch.curves.ended[row, length:] == batch.log_posterior[row]).all()
        assert not gradient[row, length:].any()


def test_loss_is_non_negative_and_curves_are_non_positive(compiler):
    path = torch.tensor([0, 2, 4, 0, 1, 3, 3, 0] + [0] * 50)
    scores = torch.nn.functional.one_hot(path, 5) * torch.linspace(20, 900, 30)[:, None, None]
    result = LFMMILoss(compiler, reduction="none")(scores + 1000, [58] * 30, ["go on"] * 30)
    assert 0 <= result.loss.min() <= result.loss.max() < 1e-6
    curves = result.curves
    assert max(x.max() for x in (curves.ended, curves.on_track, curves.predictive)) <= 0


@pytest.mark.parametrize("reduction", ["mean", "frame_mean"])
def test_infeasible_utterances_are_excluded_with_one_warning(compiler, reduction):
    loss = LFMMILoss(compiler, prefix_weight=1, ctc_weight=1, reduction=reduction)
    scores = torch.randn(3, 8, 5, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            result = loss(scores, [3, 8, 0], ["go on", "no", ""], ids=["short", "fine", "empty"])
    (message,) = (str(warning.message) for warning in caught)
    assert ["'short'" in message, "'fine'" in message, "'empty'" in message] == [True, False, True]
    assert result.feasible.tolist() == [False, True, False]
    assert result.log_posterior[[0, 2]].tolist() == [-math.inf] * 2
    assert result.curves.predictive[0].isfinite().all()
    assert (result.curves.predictive[2] == -math.inf).all()

    result.loss.backward()
    single_result, gradient = compute_loss_and_gradient(loss, scores.detach()[1:2], [8], ["no"])
    torch.testing.assert_close(result.loss, single_result.loss)
    assert_gradients_close(scores.grad[1], gradient[0])
    assert not scores.grad[[0, 2]].any()


@pytest.mark.filterwarnings("ignore:Left out of the loss")
@pytest.mark.parametrize("shape", [(2, 1), (2, 0), (0, 4)])
def test_infeasible_or_empty_batch_gives_differentiable_zero(compiler, shape):
    batch_size, frame_count = shape
    loss = LFMMILoss(compiler, prefix_weight=1, ctc_weight=1)
    result, gradient = compute_loss_and_gradient(
        loss, torch.randn(*shape, 5), [frame_count] * batch_size, ["go"] * batch_size
    )
    assert result.loss.item() == 0
    assert not gradient.any()


def test_flat_start_with_many_units_has_finite_loss():
    characters = [chr(0x4E00 + i) for i in range(1250)]
    texts = ["".join(characters[i : i + 25]) for i in range(0, 1250, 25)]
    loss = LFMMILoss(GraphCompiler.from_texts(texts))
    result, gradient = compute_loss_and_gradient(
        loss, torch.zeros(2, 100, 1252), [100, 60], texts[:2]
    )
    assert 0 < result.loss < math.inf
    assert gradient.sum(dim=2).abs().max() < 1e-7


def test_oov_word_raises_or_maps_to_unknown(compiler):
    scores = torch.randn(2, 9, 5)
    with pytest.raises(ValueError, match="utterance 'b': the word 'stop' is not in the lexicon"):
        LFMMILoss(compiler)(scores, [9, 9], ["go", "go stop"], ids=["a", "b"])
    lexicon = Lexicon({**compiler.lexicon, "<unk>": [["A"]]}, unknown="<unk>")
    loss = LFMMILoss(GraphCompiler(lexicon, compiler.token_lm))
    assert (
        loss(scores, [9, 9], ["go", "go stop"]).loss
        == loss(scores, [9, 9], ["go", "go <unk>"]).loss
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lengths": [4, 480]}, r"utterance 'b': lengths\[1\] is 480 .* after subsampling"),
        ({"scores": torch.zeros(2, 4, 6)}, "6 units per frame but the compiler has 5"),
        ({"scores": torch.tensor([0, math.nan]).view(2, 1, 1).expand(2, 4, 5)}, "'b'.*NaN"),
        ({"texts": "go"}, "list of 2 transcripts"),
        ({"texts": ["go", ["no"]]}, "'b': a transcript must be a string"),
        ({"ids": ["a"]}, "one id for each"),
    ],
)
def test_invalid_batches_are_rejected(compiler, overrides, message):
    batch = {
        "scores": torch.zeros(2, 4, 5),
        "lengths": [4, 4],
        "texts": ["go"] * 2,
        "ids": ["a", "b"],
    }
    with pytest.raises(ValueError, match=message):
        LFMMILoss(compiler)(**batch | overrides)


@pytest.mark.parametrize(
    "option",
    [
        {"reduction": "avg"},
        {"prefix_weight": -1},
        {"ctc_weight": "1"},
        {"frame_shift": 0},
        {"backend": "x"},
    ],
)
def test_invalid_options_are_rejected(compiler, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        LFMMILoss(compiler, **option)


def test_deepcopy_and_pickle_preserve_loss_value(compiler):
    loss, scores = LFMMILoss(compiler), torch.randn(4, 20, 5)
    expected = loss(scores, LENGTHS, TEXTS).loss
    for clone in copy.deepcopy(loss), pickle.loads(pickle.dumps(loss)):
        assert clone(scores, LENGTHS, TEXTS).loss == expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_loss_runs_in_forked_process(compiler):
    loss, scores = LFMMILoss(compiler), torch.randn(4, 20, 5)
    expected = loss(scores, LENGTHS, TEXTS).loss
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int(loss(scores, LENGTHS, TEXTS).loss != expected)), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("name", "dependency"),
    [("NgramLM", "torch"), ("Lattice", "torch"), ("LFMMILoss", "pytorch_lightning")],
)
def test_import_does_not_load_unneeded_dependency(name, dependency):
    code = f"import sys; from lfmmi_plugin import {name}; sys.exit({dependency!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
