"""The Lightning hooks that all three callbacks share."""

import warnings
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Any, Generic, Protocol, TypeVar

from pytorch_lightning import LightningModule, Trainer

from ..files import StrPath, create_directory
from ..loss.module import LFMMILoss
from ..loss.result import LFMMIResult
from ..utils.validation import LFMMIError, validate_float, validate_int
from . import ranks
from .forward_hook import LossForwardHook
from .logger_adapters import DirectoryWriter
from .namespaces import Callback
from .reporter import FigureQueue, StageReporter
from .schedule import ValidationSchedule, run_final_validation
from .state import validate_state_version


class _HasRecords(Protocol):
    records: list[tuple[str, Any]]  # an id and a small picklable record for each utterance


Evaluator = TypeVar("Evaluator", bound=_HasRecords)


class LossListener(Callback, Generic[Evaluator]):
    """A callback that passes the loss's validation and test results to one evaluator per loader.

    A subclass implements `create_evaluator`, `on_loss_result` and `log_results`. The forward hook
    is registered only during a batch, and is inactive in copies of the module. The arguments are
    those of `RescoringCallback`.
    """

    has_tuned_settings = False  # whether testing uses a setting that validation chose

    def __init__(
        self,
        loss: str | None,
        name: str | None,
        figure_interval: float,
        every_n_runs: int = 1,
        output_dir: StrPath | None = None,
    ) -> None:
        for option, value in ("loss", loss), ("name", name):
            if not isinstance(value, str | None):
                raise LFMMIError(f"{option} must be a string, such as 'head2', not {value!r:.60}.")
        if not isinstance(output_dir, str | PathLike | None):
            raise LFMMIError(f"output_dir must be the path of a directory, not {output_dir!r:.60}.")
        self._name, self.output_dir = name or loss, output_dir
        self._loss_hook = LossForwardHook(loss, type(self).__name__)
        self._schedule = ValidationSchedule(validate_int("every_n_runs", every_n_runs, minimum=1))
        interval = validate_float("figure_interval", figure_interval, minimum=0, less_than=None)
        self._figure_queue = FigureQueue(interval)
        self._evaluators: dict[int, Evaluator] = {}  # by loader index
        self._logged_tags: dict[str, set[str]] = {}  # the scalars logged so far, by stage
        self._warnings: set[str] = set()

    # Methods that a subclass overrides.

    def configure_for_loss(self, loss: LFMMILoss) -> None:
        """Adapt to `loss` before each fit and run, so that invalid options fail before training."""

    def needs_batch(self, trainer: Trainer, batch_idx: int) -> bool:
        """Return whether to evaluate batch `batch_idx`. All ranks must agree for batch 0."""
        return self._schedule.is_due

    def create_evaluator(self, reporter: StageReporter) -> Evaluator:
        """Create an evaluator for the stage and the loader of `reporter`."""
        raise NotImplementedError

    def on_loss_result(self, evaluator: Evaluator, result: LFMMIResult, ids: Sequence[str]) -> None:
        """Update `evaluator` with a batch."""
        raise NotImplementedError

    def log_results(self, evaluator: Evaluator, reporter: StageReporter) -> None:
        """Log the metrics of `evaluator`, which holds the records of all ranks on every rank."""
        raise NotImplementedError

    def restore_state(self, state_dict: dict[str, Any]) -> None:
        """Restore the subclass's state from `state_dict`, whose version is already validated."""

    def list_output_files(self, reporter: StageReporter, ids: Iterable[str]) -> Sequence[StrPath]:
        """List the files that a run over the utterances `ids` writes."""
        return []

    # Helpers that a subclass may call.

    def warn_once(self, message: str, detail: str = "") -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(f"{type(self).__name__}: {message}{detail}", stacklevel=2)

    def create_reporter(self, trainer: Trainer, stage: str, loader_index: int = 0) -> StageReporter:
        batch_counts = {"val": trainer.num_val_batches, "test": trainer.num_test_batches}
        return StageReporter(
            trainer,
            stage,
            loader_index,
            prefix=stage if self._name is None else f"{stage}/{self._name}",
            suffix=f"/dataloader_idx_{loader_index}"
            if len(batch_counts.get(stage, [])) > 1
            else "",
            warn=self.warn_once,
            logged_tags=self._logged_tags.setdefault(stage, set()),
            directory_writer=None if self.output_dir is None else DirectoryWriter(self.output_dir),
        )

    # Lightning's hooks.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._schedule.is_stale = False
        self.restore_state(validate_state_version(state_dict, type(self).__name__))

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Create the directory now, so that an invalid `output_dir` fails before training.
        if self.output_dir is not None and trainer.is_global_zero:
            create_directory(self.output_dir)

    def on_test_start(self, trainer: Trainer, *_: Any) -> None:
        loses_settings = (
            self.has_tuned_settings and not trainer.ckpt_path and ranks.is_spawn_strategy(trainer)
        )
        if loses_settings and trainer.is_global_zero:
            self.warn_once(
                "this strategy spawns new processes for each call, so the settings tuned in "
                "validation are lost. Pass ckpt_path= to test, or use strategy='ddp'."
            )

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self._name)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._figure_queue.flush_pending(draw=False)
        self._schedule.is_stale = False
        self.configure_for_loss(self._loss_hook.find_loss(pl_module))

    def on_train_start(self, *_: Any) -> None:
        # The first run is always evaluated, so that a monitored tag exists.
        self._schedule.run_count = 0

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        self._schedule.run_count += not trainer.sanity_checking

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._loss_hook.remove_hook()
        if self._schedule.is_stale:
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            run_final_validation(
                trainer, [x._schedule for x in callbacks if isinstance(x, LossListener)]
            )
        self._schedule.resume_monitors()
        self._figure_queue.flush_pending(draw=True)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._loss_hook.remove_hook()
        self._schedule.resume_monitors()
        self._figure_queue.flush_pending(draw=isinstance(exception, KeyboardInterrupt))

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluators.clear()
        self.configure_for_loss(self._loss_hook.find_loss(pl_module))
        self._schedule.begin_run(trainer, self._logged_tags.get("val", ()))

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if trainer.sanity_checking or not self.needs_batch(trainer, batch_idx):
            return
        evaluator, seen_batches = self._get_evaluator(trainer, dataloader_idx), set()

        def handle_result(result: LFMMIResult) -> None:
            batch = result.ids, result.texts, *result.lengths.tolist()
            if batch in seen_batches and (result.ids or len(result.texts) > 1):
                raise LFMMIError(
                    f"The step calls the loss twice on one batch, so {type(self).__name__} "
                    "cannot determine which scores to log. Create one LFMMILoss per head, "
                    "and select one with loss=..."
                )
            seen_batches.add(batch)
            rows = range(len(evaluator.records), len(evaluator.records) + len(result.texts))
            positions = (row * trainer.world_size + trainer.global_rank for row in rows)
            ids = result.ids or list(map(str, positions))
            if result.ids is None and trainer.world_size > 1 and trainer.is_global_zero:
                self.warn_once(
                    "without ids= in the call to the loss, utterances that the sampler repeats "
                    "to pad the ranks cannot be deduplicated, and count twice."
                )
            self.on_loss_result(evaluator, result, ids)

        self._loss_hook.register_hook(handle_result)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._loss_hook.remove_hook()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or not self.needs_batch(trainer, 0):
            return
        local_records = {
            loader_index: local_evaluator.records
            for loader_index, local_evaluator in self._evaluators.items()
            if local_evaluator.records
        }
        gathered = ranks.all_gather_values(trainer, local_records)
        if not any(gathered):
            self.warn_once("the step never called LFMMILoss, so this callback logs no metrics.")
        for loader_index in sorted({loader_index for rank in gathered for loader_index in rank}):
            evaluator = self._get_evaluator(trainer, loader_index)
            evaluator.records = ranks.merge_records(
                [rank.get(loader_index, []) for rank in gathered], self.warn_once
            )
            self.log_results(
                evaluator, self.create_reporter(trainer, _get_stage(trainer), loader_index)
            )
        self._evaluators.clear()

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _get_evaluator(self, trainer: Trainer, loader_index: int) -> Evaluator:
        if loader_index not in self._evaluators:
            self._evaluators[loader_index] = self.create_evaluator(
                self.create_reporter(trainer, _get_stage(trainer), loader_index)
            )
        return self._evaluators[loader_index]


def _get_stage(trainer: Trainer) -> str:
    return "test" if trainer.testing else "val"
