"""Float16 overflows: skipped under a GradScaler, and an error otherwise."""

import math

import pytest
import pytorch_lightning as pl
import torch
from toy_model import (
    ToyModel,
    collate_batch,
    create_loader,
    create_trainer,
    create_utterance,
    generate_corpus,
)

from lfmmi_plugin import EarlyExitCallback, LFMMILoss, PrefixCurveCallback, RescoringCallback

pytestmark = pytest.mark.filterwarnings("ignore:.*GradScaler skips")

OVERFLOWING_ITEM = create_utterance("loud", "go on")
OVERFLOWING_ITEM["inputs"] *= 1e6
ERROR_PATTERN = "'loud': frame 0 has a score of NaN"


def run_float16_step(model, items):
    with torch.autocast("cpu", torch.float16):
        return model.training_step(collate_batch(items))


@pytest.mark.parametrize("init_scale", [1.0, 1024.0])
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "boost": 0.1, "ctc_warmup": 5}])
def test_the_scaler_skips_only_the_overflowing_step(compiler, init_scale, options):
    model, scaler = ToyModel(compiler, 1.0), torch.amp.GradScaler("cpu", init_scale)
    model.loss, optimizer = LFMMILoss(compiler, **options), model.configure_optimizers()
    weights_changed = []
    for items in [*generate_corpus(2), OVERFLOWING_ITEM], generate_corpus(2):
        optimizer.zero_grad()
        scaler.scale(run_float16_step(model, items).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        weights_changed.append(not torch.equal(model.net.weight, torch.eye(5)))
    assert (weights_changed, scaler.get_scale()) == ([False, True], init_scale / 2)
    assert model.net.weight.isfinite().all()


def test_overflow_in_float32_scores_outside_autocast_gives_nan_gradients(compiler):
    scaler, scores = torch.amp.GradScaler("cpu"), torch.full((1, 9, 5), math.inf).requires_grad_()
    scaler.scale(LFMMILoss(compiler)(scores, [9], ["go"]).loss).backward()
    assert scores.grad.isnan().all()


def test_overflow_raises_without_an_active_scaler(compiler):
    model, scaler = ToyModel(compiler, 1.0), torch.amp.GradScaler("cpu", enabled=False)
    with pytest.raises(ValueError, match=ERROR_PATTERN):
        run_float16_step(model, [OVERFLOWING_ITEM])
    scaler = torch.amp.GradScaler("cpu")  # The scaler is enabled, but this loop does not use it.
    with pytest.raises(ValueError, match=ERROR_PATTERN):
        run_float16_step(model, [OVERFLOWING_ITEM]).backward()
    with pytest.raises(ValueError, match="NaN"):
        model.loss(torch.full((1, 9, 5), math.nan), [9], ["go"])
    assert scaler.is_enabled()
    assert model.net.weight.grad is None


def test_too_many_consecutive_overflows_raise(compiler, monkeypatch):
    monkeypatch.setattr("lfmmi_plugin.inputs.overflow._MAX_CONSECUTIVE_OVERFLOWS", 2)
    model, _scaler = ToyModel(compiler, 1.0), torch.amp.GradScaler("cpu")
    for items in [OVERFLOWING_ITEM], generate_corpus(1), [OVERFLOWING_ITEM], [OVERFLOWING_ITEM]:
        run_float16_step(model, items)
    with pytest.raises(ValueError, match=ERROR_PATTERN):
        run_float16_step(model, [OVERFLOWING_ITEM])


def test_lightning_training_with_callbacks_skips_overflows(compiler, tmp_path):
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 16.0))
    callbacks = (
        PrefixCurveCallback(train_every_n_steps=1, utterances=["loud"]),
        RescoringCallback(),
        EarlyExitCallback(look_ahead=0.0),
    )
    model = ToyModel(compiler, 15.0)
    batches = create_loader([*generate_corpus(3), OVERFLOWING_ITEM], 2)
    trainer = create_trainer(
        tmp_path, *callbacks, plugins=plugin, max_epochs=1, num_sanity_val_steps=0
    )
    with pytest.warns(UserWarning, match=ERROR_PATTERN):
        trainer.fit(model, batches, batches)
    assert model.net.weight.isfinite().all()
    assert plugin.scaler.get_scale() == 8
    assert trainer.callback_metrics["val/infeasible"] == 0.25
    assert 0 < trainer.callback_metrics["val/wer"] < 1
