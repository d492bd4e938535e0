"""Skipping validation runs, and pausing the monitors of the tags that a skipped run does not log.

Lightning retains a tag's last value indefinitely, and treats a missing tag as an error. So in a run
that logs no new value, `EarlyStopping` and `ReduceLROnPlateau` would detect a plateau, and
`ModelCheckpoint` would rank new weights by the score of old ones.
"""

import sys
from collections.abc import Collection
from typing import Any

from pytorch_lightning import Trainer


class ValidationSchedule:
    """The schedule of the validation runs of a fit that a callback evaluates.

    Args:
        every_n_runs: the interval between evaluated runs. The first and last are always evaluated.

    Attributes:
        run_count: the number of completed validation runs in this fit.
        is_due: whether the callback evaluates the current run.
        is_stale: whether the callback skipped the latest validation run.
        is_final_run: whether the current run is the extra one of `run_final_validation`.
    """

    def __init__(self, every_n_runs: int) -> None:
        self.every_n_runs, self.run_count = every_n_runs, 0
        self.is_due, self.is_stale, self.is_final_run = True, False, False
        # (monitor, attribute name, original value) for each overridden attribute
        self._paused_monitors: list[tuple[Any, str, Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_paused_monitors": []}

    def begin_run(self, trainer: Trainer, tags: Collection[str]) -> None:
        """Set `is_due` for the starting run. If it is skipped, pause the monitors of `tags`."""
        self.resume_monitors()
        monitors = _find_monitors(trainer, tags)
        if trainer.state.fn != "fit":
            self.is_due = True
        elif self.is_final_run:
            self.is_due = self.is_stale
        else:
            is_last_run = (
                trainer.current_epoch + 1 == trainer.max_epochs
                or trainer.global_step == trainer.max_steps
                or trainer.should_stop
            )
            can_pause = all(_is_checked_once_per_run(trainer, monitor) for monitor in monitors)
            self.is_due = self.run_count % self.every_n_runs == 0 or is_last_run or not can_pause
        if trainer.validating:  # False in testing and in the sanity check.
            self.is_stale = not self.is_due and not self.is_final_run
            for monitor in [] if self.is_due else monitors:
                for name, value in _get_pause_overrides(monitor).items():
                    self._paused_monitors.append((monitor, name, vars(monitor).get(name)))
                    setattr(monitor, name, value)

    def resume_monitors(self) -> None:
        while self._paused_monitors:
            monitor, name, value = self._paused_monitors.pop()
            if value is None:
                delattr(monitor, name)  # The instance attribute shadowed the class's method.
            else:
                setattr(monitor, name, value)


def run_final_validation(trainer: Trainer, schedules: Collection[ValidationSchedule]) -> None:
    """Run validation once more, for the `schedules` that skipped the last run of the fit.

    This is needed when the fit ends unpredictably, as with `EarlyStopping` on another tag.
    """
    for schedule in schedules:
        schedule.is_final_run = True
    try:
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True
    finally:
        for schedule in schedules:
            schedule.is_final_run = False


def _find_monitors(trainer: Trainer, tags: Collection[str]) -> list[Any]:
    """Return the callbacks and the LR scheduler configs that monitor one of `tags`."""
    candidates = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
    candidate_tags = ((candidate, getattr(candidate, "monitor", None)) for candidate in candidates)
    return [candidate for candidate, tag in candidate_tags if isinstance(tag, str) and tag in tags]


def _is_checked_once_per_run(trainer: Trainer, monitor: Any) -> bool:
    """Return whether `monitor` reads its tag once after each validation run.

    Pausing a monitor with any other schedule could prevent it from ever reading a new value.
    """
    one_run_per_epoch = isinstance(trainer.val_check_interval, float) and (
        trainer.val_check_interval == 1
    )
    if hasattr(monitor, "scheduler"):
        has_same_frequency = monitor.frequency == trainer.check_val_every_n_epoch
        return monitor.interval == "epoch" and has_same_frequency and one_run_per_epoch
    at_epoch_end = any(getattr(monitor, f"_{x}_on_train_epoch_end", 0) for x in ("check", "save"))
    return getattr(monitor, "every_n_epochs", 1) == 1 and (one_run_per_epoch or not at_epoch_end)


def _get_pause_overrides(monitor: Any) -> dict[str, Any]:
    if hasattr(monitor, "scheduler"):
        return {"frequency": sys.maxsize}
    if hasattr(monitor, "save_top_k"):  # `save_last`, and -1 for all, do not depend on the value.
        return {"save_top_k": min(monitor.save_top_k, 0)}
    return {"on_validation_end": _ignore_event, "on_train_epoch_end": _ignore_event}


def _ignore_event(*_: Any) -> None:
    pass
