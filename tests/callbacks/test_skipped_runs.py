"""`every_n_runs`: monitors never read stale values, and a fit's last run is always evaluated."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from toy_model import ToyModel, create_loader, create_trainer, generate_corpus

from lfmmi_plugin import EarlyExitCallback, Patience, PrefixCurveCallback


class StepRecordingCallback(EarlyExitCallback):
    def __init__(self, every_n_runs):
        super().__init__(
            Patience(99),
            error_budget=0.5,
            confidence=None,
            look_ahead=0,
            every_n_runs=every_n_runs,
        )
        self.steps = []

    def log_results(self, evaluator, reporter):
        self.steps.append(reporter.trainer.global_step)
        super().log_results(evaluator, reporter)


def fit_model(model, directory, *callbacks, batches=1, **options):
    """Fit `model`, which has no errors from the start, so that its WER is constant."""
    trainer = create_trainer(directory, *callbacks, **{"logger": False, "max_epochs": 30} | options)
    trainer.fit(
        model, create_loader(generate_corpus(batches), 1), create_loader(generate_corpus(2))
    )
    return trainer


@pytest.mark.parametrize(("batches", "interval"), [(1, 1.0), (2, 0.5)])
def test_early_stopping_patience_counts_only_evaluated_runs(compiler, tmp_path, batches, interval):
    callback, early_stopping = (
        StepRecordingCallback(3),
        EarlyStopping("val_exit/full_wer", patience=2),
    )
    fit_model(
        ToyModel(compiler, 15.0),
        tmp_path,
        early_stopping,
        callback,
        batches=batches,
        val_check_interval=interval,
    )
    assert callback.steps == [1, 4, 7]
    assert "on_validation_end" not in vars(early_stopping)


@pytest.mark.parametrize(
    ("options", "saved"),
    [({"save_top_k": 3}, [1, 4, 6]), ({"save_top_k": 3, "every_n_epochs": 2}, [2, 4, 6])],
)
def test_checkpoints_are_ranked_only_in_evaluated_runs(compiler, tmp_path, options, saved):
    callback, saver = (
        StepRecordingCallback(3),
        ModelCheckpoint(tmp_path, "{step}", "val_exit/full_wer", **options),
    )
    fit_model(ToyModel(compiler, 15.0), tmp_path, callback, saver, max_epochs=6)
    assert sorted(int(path.stem[5:]) for path in tmp_path.glob("step*")) == saved
    assert set(saved) <= set(callback.steps)
    assert saver.save_top_k == 3


@pytest.mark.parametrize("frequency", [1, 2])
def test_a_plateau_scheduler_steps_only_after_evaluated_runs(compiler, tmp_path, frequency):
    callback, scheduler_steps = StepRecordingCallback(3), []

    class ScheduledModel(ToyModel):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            config = {"scheduler": scheduler, "monitor": "val_exit/wer", "frequency": frequency}
            return [optimizer], [config]

        def lr_scheduler_step(self, scheduler, metric):
            scheduler_steps.append(self.global_step)

    fit_model(ScheduledModel(compiler, 15.0), tmp_path, callback, max_epochs=6)
    assert len(scheduler_steps) == 3
    assert set(scheduler_steps) <= set(callback.steps)


@pytest.mark.parametrize(
    ("options", "last"),
    [
        ({"max_steps": 2}, 2),
        ({"max_steps": 5, "batches": 2}, 5),
        ({"max_epochs": 5, "check_val_every_n_epoch": 2}, 5),
    ],
)
def test_the_last_run_of_a_fit_is_evaluated(compiler, tmp_path, options, last):
    callback = StepRecordingCallback(9)
    fit_model(ToyModel(compiler, 15.0), tmp_path, callback, **options)
    assert callback.steps[1:] == [last]
    assert callback.rule.frames < 99


def test_early_stopping_on_another_tag_triggers_a_final_validation(compiler, tmp_path):
    callback, curves = StepRecordingCallback(9), PrefixCurveCallback(utterances=["utt0"])
    early_stopping = EarlyStopping("val/infeasible", patience=2)
    fit_model(ToyModel(compiler, 15.0), tmp_path, curves, callback, early_stopping)
    assert callback.steps == [1, 3]
    assert callback.rule.frames < 99
    assert curves.state_dict()["histories"]["val/curves"]["utt0"]["steps"] == [1, 2, 3]


def test_an_interrupted_fit_clears_the_rule_and_resumes_monitors(compiler, tmp_path):
    class Crash(pl.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 2:
                raise RuntimeError("out of memory")

    callback, saver = StepRecordingCallback(9), ModelCheckpoint(tmp_path, monitor="val_exit/wer")
    with pytest.raises(RuntimeError, match="out of memory"):
        fit_model(ToyModel(compiler, 15.0), tmp_path, callback, saver, Crash())
    assert (callback.rule, saver.save_top_k) == (None, 1)
