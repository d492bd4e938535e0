"""The callback that logs P(W|O_1:t) as figures and scalars, and low-confidence transcripts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from ..alignment.deferred_scores import DeferredWordScores
from ..alignment.low_confidence import LowestConfidenceUtterances, estimate_confidence
from ..files import StrPath
from ..language.lexicon import Lexicon
from ..language.words import format_first_items, require_list
from ..loss.module import LFMMILoss
from ..loss.result import NO_PREDICTIVE_MESSAGE, LFMMIResult
from ..utils.validation import validate_float, validate_int
from ..visualization import curves as figures
from ..visualization import tables
from ..visualization.records import Overview, Utterance
from ..visualization.tensorboard_tab.events import (
    LOW_CONFIDENCE_TAG,
    TRACKED_TAG,
    build_listing_records,
)
from . import curve_statistics, state
from .curve_statistics import CurveHistory, CurveSummary
from .listener import LossListener
from .ranks import all_gather_values
from .reporter import StageReporter, assign_tag_components, sample_ids


class _CurveRecord(NamedTuple):
    summary: CurveSummary | None
    unknown_word_count: int | None
    deferred_scores: DeferredWordScores | None  # None unless the utterance may be plotted


@dataclass
class _CurveAccumulator:
    """The records of one loader in one validation or test run."""

    figure_tag: str  # the tag of the figures, which is unique to a stage and a loader
    low_confidence: LowestConfidenceUtterances
    records: list[tuple[str, _CurveRecord]] = field(default_factory=list)
    figure_candidates: list[str] = field(default_factory=list)  # the ids selected so far
    indices_with_scores: set[int] = field(default_factory=set)  # indices into `records`


class PrefixCurveCallback(LossListener[_CurveAccumulator]):
    """A callback that logs the loss's curves as figures, and their statistics as scalars.

    It also lists the lowest-confidence transcripts of training and validation, under `doubts`.

    >>> from pytorch_lightning import Trainer
    >>> callback = PrefixCurveCallback(utterances=["an406-fcaw-b"])
    >>> trainer = Trainer(callbacks=[callback], logger=False)

    Args:
        utterances: the number of utterances to plot individually, or their ids.
        doubts: the number of low-confidence transcripts to list. 0 disables the list.
        threshold: the probability above which `ended` counts as converged, as in `settle_time`.
        figure_interval: the minimum seconds between two sets of figures in a fit, which bounds the
            cost of drawing when epochs are short. The first and the last validation run are always
            drawn, and every run adds a row to the heat maps.
        train_every_n_steps: the interval, in steps, at which the scalars of a training batch are
            also logged. None disables them.
        output_dir: a directory that also receives the latest figures and tables.
        loss: the name of the `LFMMILoss` in the module, if there are several.
        name: distinguishes two of these callbacks in tags, as in `val/name/...`.
    """

    def __init__(
        self,
        *,
        utterances: int | Sequence[str] = 4,
        doubts: int = 100,
        threshold: float = 0.5,
        figure_interval: float = 30.0,
        train_every_n_steps: int | None = None,
        output_dir: StrPath | None = None,
        loss: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(loss, name, figure_interval, output_dir=output_dir)
        self.utterances: int | list[str]
        if isinstance(utterances, Sequence):
            require_list(utterances, "utterances", "ids")
            self.utterances = list(map(str, utterances))
        else:
            self.utterances = validate_int("utterances", utterances, minimum=0)
        self.doubts = validate_int("doubts", doubts, minimum=0)
        self.threshold = validate_float("threshold", threshold, greater_than=0, less_than=1)
        if train_every_n_steps is not None:
            validate_int("train_every_n_steps", train_every_n_steps, minimum=1)
        self.train_every_n_steps = train_every_n_steps

        self._lexicon: Lexicon | None = None
        self._histories: dict[str, dict[str, CurveHistory]] = {}  # by `figure_tag`, then by id
        self._infeasible_count: Tensor | int = 0  # in the current training epoch
        self._train_utterance_count = 0
        self._low_confidence = LowestConfidenceUtterances(doubts)
        self._last_logged_step = -1

    def configure_for_loss(self, loss: LFMMILoss) -> None:
        self._lexicon = loss.compiler.lexicon if loss.has_compiler else None
        self._frame_shift = loss.frame_shift

    def create_evaluator(self, reporter: StageReporter) -> _CurveAccumulator:
        return _CurveAccumulator(
            reporter.format_tag("curves"), LowestConfidenceUtterances(self.doubts)
        )

    def on_loss_result(
        self, accumulator: _CurveAccumulator, result: LFMMIResult, ids: Sequence[str]
    ) -> None:
        if not result.curves.has_predictive:
            self.warn_once(f"logging two curves only. {NO_PREDICTIVE_MESSAGE}")
        summaries = self._summarize_batch(result)
        confidences = [summary.confidence if summary else -math.inf for summary in summaries]
        _add_candidates(accumulator.low_confidence, result, ids, confidences)

        feasible_ids = [name for name, summary in zip(ids, summaries, strict=True) if summary]
        accumulator.figure_candidates = self._select_utterances(
            [*accumulator.figure_candidates, *feasible_ids]
        )
        plotted_ids = {
            *accumulator.figure_candidates,
            *self._histories.get(accumulator.figure_tag, ()),
        }
        # `deferred_scores` holds all of an utterance's scores, so free it for evicted candidates.
        for index in list(accumulator.indices_with_scores):
            name, record = accumulator.records[index]
            if name not in plotted_ids:
                accumulator.records[index] = name, record._replace(deferred_scores=None)
                accumulator.indices_with_scores.remove(index)
        for row, (name, text) in enumerate(zip(ids, result.texts, strict=True)):
            is_plotted = name in plotted_ids and result.lengths[row]
            deferred_scores = result.curves.defer_word_scores(row, name) if is_plotted else None
            if deferred_scores:
                accumulator.indices_with_scores.add(len(accumulator.records))
            unknown_count = self._count_unknown_words(text) if result.has_words else None
            accumulator.records.append(
                (name, _CurveRecord(summaries[row], unknown_count, deferred_scores))
            )

    def _summarize_batch(self, result: LFMMIResult) -> list[CurveSummary | None]:
        return [
            curve_statistics.summarize_curves(curves, word_count, self.threshold)
            for curves, word_count in result.get_curves_and_word_counts()
        ]

    def _count_unknown_words(self, text: str) -> int | None:
        """Count the words of `text` without a spelling. Return None if the loss rejects those."""
        lexicon = self._lexicon
        if lexicon is None or (lexicon.written is None and not lexicon.takes_unknown):
            return None
        return sum(not lexicon.spellings(word) for word in lexicon.split(text))

    def _select_utterances(self, feasible_ids: Sequence[str]) -> list[str]:
        if isinstance(self.utterances, list):
            return self.utterances
        return sample_ids(set(feasible_ids), self.utterances)

    def log_results(self, accumulator: _CurveAccumulator, reporter: StageReporter) -> None:
        records = dict(accumulator.records)
        summaries = [record.summary for record in records.values()]
        metrics = curve_statistics.compute_curve_metrics(summaries, self._frame_shift)
        counts = (record.unknown_word_count for record in records.values())
        if unknown_counts := [count for count in counts if count is not None]:
            metrics["unknown_words"] = sum(unknown_counts)
        reporter.log_scalars(metrics)

        key, step = accumulator.figure_tag, reporter.trainer.global_step
        selected_ids = self._select_utterances(
            [name for name, record in records.items() if record.summary]
        )
        if isinstance(self.utterances, list):
            if missing_ids := [name for name in selected_ids if name not in records]:
                self.warn_once(
                    f"the loader of {key} has no utterance {format_first_items(missing_ids)}. "
                    "Check the ids in utterances=."
                )
        elif records.keys() & self._histories.get(key, ()):  # Keep the earlier selection.
            selected_ids = list(self._histories[key])
        else:
            self._histories.pop(key, None)
        deferred_scores = (
            records[name].deferred_scores for name in selected_ids if name in records
        )
        tracked = [scores.resolve_utterance() for scores in deferred_scores if scores]
        for utterance in tracked:
            histories = self._histories.setdefault(key, {})
            if utterance.name not in histories or histories[utterance.name].text != utterance.text:
                histories[utterance.name] = CurveHistory(utterance.text)
            histories[utterance.name].append_curves(step, utterance.curves)
        if tracked:
            reporter.log_records(TRACKED_TAG, lambda: build_listing_records(tracked), step)

        low_confidence = accumulator.low_confidence.merge_across_processes(
            partial(all_gather_values, reporter.trainer)
        )

        def draw_figures() -> None:
            overview = curve_statistics.build_overview(summaries)
            if overview:
                reporter.log_figure("curves/all", figures.plot_overview(overview, step), step)
            names = _assign_figure_names(self._histories.get(key, ()))
            for utterance in tracked:
                history = self._histories[key][utterance.name]
                figure = figures.plot_utterance(utterance, (history.steps, history.rows))
                reporter.log_figure(names[utterance.name], figure, step)
            self._log_low_confidence(
                reporter, step, low_confidence.get_sorted_utterances(), overview
            )

        self._figure_queue.submit_figures(reporter, draw_figures)

    def _log_low_confidence(
        self,
        reporter: StageReporter,
        step: int,
        utterances: list[Utterance],
        overview: Overview | None = None,
    ) -> None:
        if utterances:
            reporter.log_table("doubts", tables.build_low_confidence_table(utterances), step)
        reporter.log_records(
            LOW_CONFIDENCE_TAG, lambda: build_listing_records(utterances, overview), step
        )

    def list_output_files(self, reporter: StageReporter, ids: Iterable[str]) -> list[StrPath]:
        plotted_ids = {
            *self._select_utterances(list(ids)),
            *self._histories.get(reporter.format_tag("curves"), ()),
        }
        figure_names = (
            f"{name}.png" for name in ["curves/all", *_assign_figure_names(plotted_ids).values()]
        )
        return reporter.get_output_paths("doubts.tsv", *figure_names)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # The module's `on_train_epoch_start` may have replaced the loss.
        if not self._train_utterance_count:
            self._loss_hook.find_loss(pl_module)

        def handle_result(result: LFMMIResult) -> None:
            # Keep the count on the device, which avoids a synchronization.
            self._infeasible_count = self._infeasible_count + (~result.feasible).sum()
            self._train_utterance_count += len(result.texts)
            step, interval = trainer.global_step, self.train_every_n_steps
            if (
                interval
                and step % interval == 0
                and step != self._last_logged_step
                and result.texts
            ):
                self._last_logged_step = step  # `global_step` repeats in gradient accumulation.
                metrics = curve_statistics.compute_curve_metrics(
                    self._summarize_batch(result), self._frame_shift
                )
                del metrics["infeasible"]  # `on_train_epoch_end` logs it for the full epoch.
                self.create_reporter(trainer, "train").log_step_scalars(metrics)
            # After a float16 overflow the loss is NaN, and correct transcripts appear infeasible.
            if self.doubts and not result.loss.isnan().any():
                # A shuffled loader has no stable positions, so without ids the text is the id.
                ids = result.ids or result.texts
                confidences = [
                    estimate_confidence(curves, word_count)
                    for curves, word_count in result.get_curves_and_word_counts()
                ]
                _add_candidates(self._low_confidence, result, ids, confidences)

        self._loss_hook.register_hook(handle_result)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._loss_hook.remove_hook()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._loss_hook.remove_hook()  # A module can end an epoch between the hooks of a batch.
        infeasible_count, utterance_count = np.sum(
            all_gather_values(trainer, (int(self._infeasible_count), self._train_utterance_count)),
            axis=0,
        )
        self._infeasible_count = self._train_utterance_count = 0
        if utterance_count:
            self.create_reporter(trainer, "train").log_scalars(
                {"infeasible": infeasible_count / utterance_count}
            )
            self._log_train_low_confidence(trainer)
        self._low_confidence = LowestConfidenceUtterances(self.doubts)

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        """Log the training epoch's low-confidence list at each validation run within the epoch."""
        interval = trainer.val_check_interval
        is_within_epoch = not isinstance(interval, float) or interval < 1
        if is_within_epoch and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._log_train_low_confidence(trainer)

    def _log_train_low_confidence(self, trainer: Trainer) -> None:
        # A validation run can come before the epoch's first batch, or after the last epoch's end.
        if self.doubts and (
            low_confidence := self._low_confidence.merge_across_processes(
                partial(all_gather_values, trainer)
            )
        ):
            reporter, step = self.create_reporter(trainer, "train"), trainer.global_step
            self._figure_queue.submit_figures(
                reporter,
                lambda: self._log_low_confidence(
                    reporter, step, low_confidence.get_sorted_utterances()
                ),
            )

    def state_dict(self) -> dict[str, Any]:
        histories = {
            key: {name: history.state_dict() for name, history in group.items()}
            for key, group in self._histories.items()
        }
        return {"version": state.FORMAT_VERSION, "histories": histories}

    def restore_state(self, state_dict: dict[str, Any]) -> None:
        self._histories = {
            key: {name: CurveHistory.from_state_dict(history) for name, history in group.items()}
            for key, group in state_dict["histories"].items()
        }


def _add_candidates(
    lowest: LowestConfidenceUtterances,
    result: LFMMIResult,
    ids: Sequence[str],
    confidences: Sequence[float],
) -> None:
    """Offer the utterances of `result` to `lowest`, except those with an unspellable word."""
    rows = [row for row in range(len(ids)) if row not in result.unspellable_rows]
    lowest.add_batch(
        [ids[row] for row in rows],
        [confidences[row] for row in rows],
        lambda index: result.curves.defer_word_scores(rows[index], ids[rows[index]]),
    )


def _assign_figure_names(ids: Iterable[str]) -> dict[str, str]:
    return {key: f"curves/utterance_{name}" for key, name in assign_tag_components(ids).items()}
