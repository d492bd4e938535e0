"""Saving the best and the last checkpoint of a run, and selecting the weights to test."""

import math
import os
import re
import warnings
from itertools import count
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.utilities.seed import isolate_rng

from lfmmi_plugin import PrefixCurveCallback, RescoringCallback
from lfmmi_plugin.callbacks.listener import LossListener
from lfmmi_plugin.checkpoint import read_checkpoint
from lfmmi_plugin.files import StrPath, write_atomically
from lfmmi_plugin.utils.validation import LFMMIError

from ..trained import SETTINGS_KEY, read_recipe_checkpoint
from .ranks import run_on_rank_zero
from .resuming import STATE_KEY, RunStart, format_corpus_key, get_run_state

_HIGHER_IS_BETTER = re.compile(r"/(log_posterior|area_\w+|accuracy|audio_saved)$")


class SafeCheckpointIO(TorchCheckpointIO):
    """Checkpoint I/O that writes atomically, and runs no code from a checkpoint that it loads.

    Lightning's default may unpickle, and overwrites the old file if /tmp is on another disk.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: StrPath, *_: Any, **__: Any
    ) -> None:
        with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())

    def load_checkpoint(self, path: StrPath, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint = read_checkpoint(path)
        get_run_state(checkpoint)  # This converts legacy states, of which Lightning would warn.
        return checkpoint


class CheckpointCallback(Checkpoint):
    """A callback that keeps `best.ckpt` and `last.ckpt` up to date.

    Call `begin_run` before the fit, and `select_best_checkpoint` after it.

    A run replaces only its own two files. If their names are in use, they get a version suffix.
    That is why there is no `load_state_dict`: the paths in a checkpoint may be another run's.

    Args:
        directory: the checkpoint directory.
        monitor: the logged tag by which checkpoints are ranked.
        mode: "min" or "max". None infers it for this package's tags, and is otherwise "min".
    """

    state_key = STATE_KEY
    save_top_k = 1  # A callback that skips a validation run sets 0, since its tags are then stale.

    def __init__(self, directory: Path, monitor: str, mode: str | None = None) -> None:
        self._directory, self.monitor = directory.expanduser().resolve(), monitor
        self._mode = mode or ("max" if _HIGHER_IS_BETTER.search(monitor) else "min")
        self._run_id = self._best_path = self._last_path = ""  # A path is chosen when first needed.
        self._best_score: float | None = None
        self._pending_score: float | None = None  # validated, but not yet compared with the best

    def state_dict(self) -> dict[str, Any]:
        best = {"best_model_path": self._best_path, "best_model_score": self._best_score}
        return {"run": self._run_id, "monitor": self.monitor, "mode": self._mode, **best}

    def begin_run(self, trainer: Trainer, run: RunStart, settings: dict[str, str]) -> None:
        """Set the run id, and inherit the paths and best score of `run.checkpoint`, if any."""
        self._run_id = run.id
        if (resume_path := run.checkpoint) is not None:
            self._last_path = str(resume_path) if run.is_continuation else ""
            inherited = run_on_rank_zero(
                trainer, lambda: self._inherit_best_checkpoint(resume_path, run, settings)
            )
            self._best_path, self._best_score = inherited

    def _inherit_best_checkpoint(
        self, resume_path: Path, run: RunStart, settings: dict[str, str]
    ) -> tuple[str, float | None]:
        """Return the best checkpoint so far and its score, if future scores are comparable."""
        resumed_state, validation_key = (
            get_run_state(read_recipe_checkpoint(resume_path)),
            format_corpus_key("valid"),
        )
        expected_state = {
            "run": resumed_state.get("run"),
            "monitor": self.monitor,
            "mode": self._mode,
        }
        stored_best_path = Path(resumed_state.get("best_model_path", ""))
        # Search the resumed checkpoint's directory first, because it may have moved.
        for path in filter(
            Path.is_file, [resume_path.parent / stored_best_path.name, stored_best_path]
        ):
            best_checkpoint = read_recipe_checkpoint(path)
            state, best_settings = (
                get_run_state(best_checkpoint),
                best_checkpoint[SETTINGS_KEY].get("run", {}),
            )
            if any(state.get(key) != value for key, value in expected_state.items()):
                continue
            score = state["best_model_score"]
            if (
                score is None
                or best_settings.get(validation_key, settings[validation_key])
                != settings[validation_key]
            ):
                continue
            # Another run's file is copied, and the copy gets this run's id. Format 1 stores no id,
            # so even this run's file is rewritten.
            is_own_checkpoint = run.is_continuation and path.parent == self._directory
            if not is_own_checkpoint or state.get("run") != run.id:
                path = path if is_own_checkpoint else Path(self._find_unused_path("best"))
                state |= {"run": run.id, "best_model_path": str(path)}
                SafeCheckpointIO().save_checkpoint(best_checkpoint, path)
            return str(path), float(score)
        return "", None

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self.save_top_k:
            self._pending_score = float(trainer.callback_metrics.get(self.monitor, math.nan))
            if not trainer.is_last_batch:  # Otherwise `on_train_epoch_end` saves a complete epoch.
                self._save_checkpoint_if_best(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        self._save_checkpoint_if_best(trainer)
        self.save_last_checkpoint(trainer)

    def save_last_checkpoint(self, trainer: Trainer) -> None:
        """Save the run's last checkpoint. All ranks must call this collectively."""
        self._last_path = self._last_path or trainer.strategy.broadcast(
            self._find_unused_path("last")
        )
        trainer.save_checkpoint(self._last_path, weights_only=False)

    def _save_checkpoint_if_best(self, trainer: Trainer) -> None:
        score, self._pending_score = self._pending_score, None
        is_best = score is not None and self._to_cost(score) < self._to_cost(self._best_score)
        if trainer.strategy.reduce_boolean_decision(is_best):
            self._best_score = score
            trainer.save_checkpoint(self._assign_best_path(trainer), weights_only=False)

    def _to_cost(self, score: float | None) -> float:
        """Convert `score` so that lower is better in either mode. NaN and None give infinity."""
        if score is None or math.isnan(score):
            return math.inf
        return score if self._mode == "min" else -score

    def _assign_best_path(self, trainer: Trainer) -> str:
        self._best_path = self._best_path or trainer.strategy.broadcast(
            self._find_unused_path("best")
        )
        return self._best_path

    def _find_unused_path(self, name: str) -> str:
        """Return the first of NAME.ckpt, NAME-v1.ckpt and so on that does not exist."""
        suffixes = (f"-v{version}" if version else "" for version in count())
        paths = (self._directory / f"{name}{suffix}.ckpt" for suffix in suffixes)
        return str(next(path for path in paths if not path.exists()))

    def check_monitor(
        self, trainer: Trainer, model: LightningModule, data: LightningDataModule
    ) -> None:
        """Validate one batch without side effects, and raise if `monitor` is not logged."""
        states = [(callback, callback.state_dict()) for callback in _get_listeners(trainer)]
        writers = [
            (x, x.write) for x in _get_listeners(trainer) if isinstance(x, RescoringCallback)
        ]
        for writer, _ in writers:
            writer.write = set()
        original_options = trainer.loggers, trainer.limit_val_batches
        trainer.loggers, trainer.limit_val_batches = [], 1
        with isolate_rng(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*cannot certify")  # One batch is too small.
            (metrics,) = trainer.validate(model, data, verbose=False)
        trainer.loggers, trainer.limit_val_batches = original_options
        for listener, state in states:
            listener.restore_state(state)
        for writer, files in writers:
            writer.write = files
        if self.monitor not in metrics:
            raise LFMMIError(
                f"monitor={self.monitor} is not a tag that validation logs. "
                f"Choose one of {', '.join(sorted(metrics))}."
            )

    def select_best_checkpoint(
        self, trainer: Trainer, model: LightningModule, data: LightningDataModule
    ) -> str:
        """After a fit, load the best weights into `model`, validate them, and return their path.

        The final weights are candidates too, validated or not. They win a tie, as trained longest.
        """
        # The last checkpoint stores this path, even if the file does not exist yet.
        path = self._assign_best_path(trainer)
        self.save_last_checkpoint(trainer)
        loggers, trainer.loggers = trainer.loggers, []  # These validations are not training steps.
        (metrics,) = trainer.validate(model, data, verbose=False)
        if self._to_cost(metrics[self.monitor]) <= self._to_cost(self._best_score):
            self._best_score = metrics[self.monitor]
            trainer.save_checkpoint(path, weights_only=False)
        else:
            trainer.validate(model, data, path, verbose=False)
            _store_tuned_settings(trainer, path)
        trainer.loggers = loggers
        return path


def _get_listeners(trainer: Trainer) -> list[LossListener[Any]]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in callbacks if isinstance(callback, LossListener)]


def _store_tuned_settings(trainer: Trainer, path: str) -> None:
    """Write the LM scale, exit thresholds and settings of the latest validation into `path`.

    The stored values may be stale, if a callback skipped that epoch or another run saved the file.
    """
    checkpoint = trainer.strategy.load_checkpoint(path)
    trainer.lightning_module.on_save_checkpoint(checkpoint)
    for listener in _get_listeners(trainer):
        if not isinstance(listener, PrefixCurveCallback):  # That callback tunes no setting.
            checkpoint["callbacks"][listener.state_key] = listener.state_dict()
    trainer.strategy.barrier()  # Every rank must have read the file before it is replaced.
    trainer.strategy.save_checkpoint(checkpoint, path)
