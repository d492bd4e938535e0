"""Evaluation and tuning of exit rules on the traces of one pass over a data set."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple, TypeVar

import numpy as np

from ...decoding.evaluation.error_rates import ErrorMetric
from ...files import StrPath
from ...visualization.tables import ReportTable
from ..proposals import get_active_proposals
from ..rules import ENDED, PROPOSAL_RULE, ExitRule, TrailingBlanks, compute_verdicts
from ..sentences import EMPTY_SENTENCE
from ..trace import Trace
from . import risk_control

CALIBRATION_EDGES = np.array([0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97, 0.995, 1.0])


SweepResult = TypeVar("SweepResult")
# Rules by name: the main exit rule first, and any proposal rule under the key `PROPOSAL_RULE`.
ActiveRules = Mapping[str, ExitRule | None]


class StabilityCounts(NamedTuple):
    """Sums over the words of the final hypotheses; see `evaluator.py`."""

    word_count: int
    stable_frames: int
    final_frames: int
    revision_count: int  # the number of partial results that retracted a word


class UtteranceTrace(NamedTuple):
    """One utterance's trace, with the data needed to evaluate any rule on it."""

    trace: Trace  # includes the entry before the first frame
    errors: np.ndarray  # (2, entries) error counts of the `predictive` and `ended` hypotheses
    reference_length: int | None  # None without a reference
    duration: float
    speech_end: float  # NaN if unknown
    is_in_grammar: bool | None  # whether the grammar accepts the reference; None without a grammar
    stability: StabilityCounts


class ExitResults(NamedTuple):
    """The results of one exit rule, per utterance."""

    fired: np.ndarray
    entry_indices: np.ndarray  # into the joined traces
    sentence_ids: np.ndarray  # the hypothesis at each of `entry_indices`
    confidences: np.ndarray
    errors: np.ndarray
    times: np.ndarray  # an unknown or infinite look-ahead counts as 0


class ProposalResults(NamedTuple):
    """The results of one proposal rule, up to given exits."""

    entry_indices: np.ndarray  # the entry at which each proposal was made
    sentence_ids: np.ndarray  # the sentence of each proposal
    wasted_counts: np.ndarray  # the number of withdrawn proposals, per utterance
    times: np.ndarray  # per utterance: the time of the confirmed proposal, or else of the exit


class ExitAnalysis:
    """The evaluation of rules on the traces of a set of utterances. The rule None never fires.

    Args:
        utterances: the traces, by utterance id.
        frame_shift: seconds per frame. Without it, times are in frames.
        look_ahead: as for `ExitEvaluator`.
        metric: the error metric.
    """

    def __init__(
        self,
        utterances: Mapping[str, UtteranceTrace],
        frame_shift: float | None,
        look_ahead: float | None,
        metric: ErrorMetric,
    ) -> None:
        self.frame_shift, self.look_ahead, self.metric = frame_shift, look_ahead, metric.name
        self._utterance_ids = sorted(utterances)
        records = [utterances[utterance_id] for utterance_id in self._utterance_ids]
        self._trace = Trace.join([record.trace for record in records])
        self._errors = np.hstack([record.errors for record in records])
        self.reference_lengths = np.array([record.reference_length or 0 for record in records])
        self._total_reference_length = max(self.reference_lengths.sum(), 1)
        self._durations = np.array([record.duration for record in records])
        self._speech_ends = np.array([record.speech_end for record in records])
        self._is_in_grammar = np.array([record.is_in_grammar is True for record in records])
        self.is_out_of_grammar = np.array([record.is_in_grammar is False for record in records])
        self._stability = StabilityCounts(*np.sum([record.stability for record in records], axis=0))
        self._first_entries = np.flatnonzero(self._trace.heard == 0)
        self._last_entries = np.append(self._first_entries[1:], len(self._trace.heard)) - 1
        self._full_errors = self._errors[1, self._last_entries]
        # Keyed by `id(rule)`, as a rule need not be hashable. Storing the rule prevents id reuse.
        self._sweep_cache: dict[int, tuple[ExitRule, list[tuple[ExitRule, ExitResults]]]] = {}

    @property
    def is_streamable(self) -> bool:
        """Whether the network's look-ahead is known and finite."""
        return self.look_ahead is not None and self.look_ahead < math.inf

    @property
    def full_error_rate(self) -> float:
        """The error rate without any exit."""
        return float(self._full_errors.sum() / self._total_reference_length)

    # Exits.

    def compute_exits(self, rule: ExitRule | None) -> ExitResults:
        trace, verdicts = self._trace, compute_verdicts(rule, self._trace, self.frame_shift)
        firings = np.append(np.flatnonzero(verdicts), len(verdicts))
        first_firings = firings[np.searchsorted(firings, self._first_entries)]
        fired = first_firings <= self._last_entries
        entry = np.minimum(first_firings, self._last_entries)
        uses_ended = ~fired | (verdicts[entry] == ENDED)
        return ExitResults(
            fired,
            entry,
            np.where(uses_ended, trace.ended.ids[entry], trace.predictive.ids[entry]),
            np.where(uses_ended, trace.ended.confidence[entry], trace.predictive.confidence[entry]),
            self._errors[uses_ended.astype(int), entry],
            np.where(fired, self._compute_times(entry), self._durations),
        )

    def sweep_exit_rule(self, rule: ExitRule) -> list[tuple[ExitRule, ExitResults]]:
        """Return `rule` at each of its settings, the most eager first, with its results."""
        if id(rule) not in self._sweep_cache:  # Tuning and plotting both use the sweep.
            self._sweep_cache[id(rule)] = (
                rule,
                [(candidate, self.compute_exits(candidate)) for candidate in rule.sweep()],
            )
        return self._sweep_cache[id(rule)][1]

    def compute_operating_point(self, exits: ExitResults) -> tuple[float, float]:
        """Return the fraction of the audio that `exits` save, and their error rate."""
        total = self._durations.sum()
        saved = 1 - exits.times.sum() / total if total else 0.0
        return float(saved), float(exits.errors.sum() / self._total_reference_length)

    @cached_property
    def max_added_errors(self) -> int:
        """The bound on errors added by one exit: the longest reference or the observed maximum."""
        added_errors = (
            np.maximum.reduceat(self._errors.max(axis=0), self._first_entries) - self._full_errors
        )
        return int(max(added_errors.max(), self.reference_lengths.max(), 1))

    def tune_exit_rule(
        self, rule: ExitRule, budget: float, confidence: float | None
    ) -> ExitRule | None:
        """Return `rule` at the most eager setting that adds at most `budget` to the error rate.

        With a `confidence`, the budget must hold on new data, and otherwise on these utterances.
        """

        def meets_budget(exits: ExitResults) -> bool:
            added_errors = exits.errors - self._full_errors
            if confidence is None:
                return bool(added_errors.sum() <= budget * self._total_reference_length + 1e-9)
            return (
                risk_control.compute_p_value(
                    added_errors, self.reference_lengths, self.max_added_errors, budget
                )
                <= 1 - confidence
            )

        selected = _find_last_passing_setting(self.sweep_exit_rule(rule), meets_budget)
        return selected[0] if selected and selected[1].fired.any() else None

    # Proposals.

    def compute_proposals(self, rule: ExitRule | None, exits: ExitResults) -> ProposalResults:
        ids, _ = get_active_proposals(
            self._trace, compute_verdicts(rule, self._trace, self.frame_shift)
        )
        last_entries = exits.entry_indices - exits.fired  # No proposal is made at the exit itself.
        proposal_entries = np.flatnonzero(
            (np.diff(ids, prepend=EMPTY_SENTENCE) != 0) & (ids != EMPTY_SENTENCE)
        )
        proposal_entries = proposal_entries[
            proposal_entries <= last_entries[self._find_utterance_indices(proposal_entries)]
        ]
        confirmed = (ids[last_entries] == exits.sentence_ids) & (
            ids[last_entries] != EMPTY_SENTENCE
        )
        counts = np.bincount(
            self._find_utterance_indices(proposal_entries), minlength=len(last_entries)
        )
        latest_entries = np.append(0, proposal_entries)[counts.cumsum()]
        times = np.where(confirmed, self._compute_times(latest_entries), exits.times)
        return ProposalResults(proposal_entries, ids[proposal_entries], counts - confirmed, times)

    def sweep_proposal_rule(
        self, rule: ExitRule, exits: ExitResults
    ) -> list[tuple[ExitRule, ProposalResults]]:
        """Return the proposal rule `rule` at each of its settings, with its results."""
        return [(candidate, self.compute_proposals(candidate, exits)) for candidate in rule.sweep()]

    def tune_proposal_rule(
        self, rule: ExitRule, exits: ExitResults, budget: float, confidence: float | None
    ) -> ExitRule | None:
        """Return the most eager `rule` setting within `budget` wasted proposals per utterance."""

        def meets_budget(proposals: ProposalResults) -> bool:
            return (
                risk_control.compute_mean_upper_bound(proposals.wasted_counts, confidence)
                <= budget + 1e-9
            )

        selected = _find_last_passing_setting(self.sweep_proposal_rule(rule, exits), meets_budget)
        return selected[0] if selected and selected[1].entry_indices.size else None

    def compute_latencies(self, times: np.ndarray) -> dict[str, float]:
        """Return latency quantiles from the end of speech to `times`, where that end is known."""
        latencies = (times - self._speech_ends)[np.isfinite(self._speech_ends)]
        quantiles = np.quantile(latencies, [0.5, 0.9]).tolist() if latencies.size else []
        return dict(zip(("latency_median", "latency_p90"), quantiles, strict=False))

    # Results.

    def compute_rejection_rates(
        self, exits: ExitResults, min_confidence: float = 0.0
    ) -> dict[str, float]:
        """Return the rates of false accepts (out-of-grammar speech) and misses (commands).

        A hypothesis that is empty, or whose confidence is below `min_confidence`, is a rejection.
        """
        accepted = (exits.sentence_ids != EMPTY_SENTENCE) & (exits.confidences >= min_confidence)
        outcomes = {
            "false_accepts": accepted[self.is_out_of_grammar],
            "misses": ~accepted[self._is_in_grammar],
        }
        return {name: float(mask.mean()) for name, mask in outcomes.items() if mask.size}

    def compute_metrics(self, active_rules: ActiveRules) -> dict[str, float]:
        """Return all metrics of the first rule and of proposals, and the main ones of the rest."""
        (_, main_rule), *other_rules = (
            pair for pair in active_rules.items() if pair[0] != PROPOSAL_RULE
        )
        exits = self.compute_exits(main_rule)
        word_count, stable_frames, final_frames, revision_count = self._stability
        delay_scale = (self.frame_shift or 1) / max(word_count, 1)
        metrics = {
            f"full_{self.metric}": self.full_error_rate,
            "dropped": self._trace.dropped[self._last_entries].mean(),
            "stable_delay": stable_frames * delay_scale,
            "final_delay": final_frames * delay_scale,
            "revisions": revision_count / max(word_count, 1),
            "accuracy": np.mean(exits.errors == 0),
            "cut_off": np.mean(exits.errors > self._full_errors),
            "never_fired": np.mean(~exits.fired),
            **self.compute_rejection_rates(exits),
            **self._compute_rule_metrics(main_rule),
        }
        for name, rule in other_rules:
            rule_metrics = self._compute_rule_metrics(rule).items()
            metrics |= {f"{name}/{tag}": x for tag, x in rule_metrics if "p90" not in tag}
        if PROPOSAL_RULE in active_rules:
            proposals = self.compute_proposals(active_rules[PROPOSAL_RULE], exits)
            metrics |= self._compute_proposal_metrics(active_rules[PROPOSAL_RULE], proposals)
            # The baseline is a pause rule that wastes no more proposals on these utterances.
            if self.frame_shift:
                pause_rule = self.tune_proposal_rule(
                    TrailingBlanks(), exits, proposals.wasted_counts.mean(), None
                )
                rule_metrics = self._compute_proposal_metrics(
                    pause_rule, self.compute_proposals(pause_rule, exits)
                ).items()
                metrics |= {f"pause/{tag}": x for tag, x in rule_metrics}
        if not self.reference_lengths.any():  # An error rate needs reference words.
            metrics = {name: x for name, x in metrics.items() if not name.endswith(self.metric)}
        # Omit NaN, such as the threshold of a rule without a swept attribute.
        return {name: float(x) for name, x in metrics.items() if not math.isnan(x)}

    def _compute_rule_metrics(self, rule: ExitRule | None) -> dict[str, float]:
        exits = self.compute_exits(rule)
        saved, rate = self.compute_operating_point(exits)
        metrics = {self.metric: rate, "threshold": rule.setting if rule else math.nan}
        metrics |= {"audio_saved": 0.0} if self.look_ahead == math.inf else {}
        return metrics | self._add_causal_suffix(
            {"audio_saved": saved, **self.compute_latencies(exits.times)}
        )

    def _compute_proposal_metrics(
        self, rule: ExitRule | None, proposals: ProposalResults
    ) -> dict[str, float]:
        times = self._add_causal_suffix(self.compute_latencies(proposals.times))
        return {
            "wasted_proposals": proposals.wasted_counts.mean(),
            "proposal_threshold": rule.setting if rule else math.nan,
            **{f"proposal_{name}": x for name, x in times.items()},
        }

    def _add_causal_suffix(self, metrics: dict[str, float]) -> dict[str, float]:
        """Append `_if_causal` to the names in `metrics`, unless the network is streamable."""
        return {name + "_if_causal" * (not self.is_streamable): x for name, x in metrics.items()}

    def compute_calibration(self) -> np.ndarray:
        """Return (2 curves, 3, bins): each bin's frame count, mean confidence and accuracy."""
        tables, bin_count = [], len(CALIBRATION_EDGES) - 1
        for hypothesis, errors in zip(self._trace[:2], self._errors, strict=True):
            is_counted = (self._trace.heard > 0) & (hypothesis.confidence > 0)
            confidence = hypothesis.confidence[is_counted]
            index = np.searchsorted(CALIBRATION_EDGES[1:-1], confidence)
            counts = np.bincount(index, minlength=bin_count)
            sums = (np.bincount(index, x, bin_count) for x in (confidence, errors[is_counted] == 0))
            tables.append([counts, *(bin_sums / np.maximum(counts, 1) for bin_sums in sums)])
        return np.array(tables)

    def write_exits(self, path: StrPath, active_rules: ActiveRules) -> None:
        """Write a table of each utterance's exit time, duration and hypothesis to `path`."""
        exits = self.compute_exits(next(iter(active_rules.values())))
        times = self._durations if self.look_ahead == math.inf else exits.times
        rows = zip(self._utterance_ids, times, self._durations, exits.sentence_ids, strict=True)
        self._write_table(path, ["exit", "duration"], rows)

    def write_proposals(self, path: StrPath, active_rules: ActiveRules) -> None:
        """Write a table of each proposal's utterance, time and words to `path`."""
        proposal_entries, sentences, *_ = self.compute_proposals(
            active_rules[PROPOSAL_RULE], self.compute_exits(next(iter(active_rules.values())))
        )
        utterance_indices = self._find_utterance_indices(proposal_entries)
        times = (
            self._durations[utterance_indices]
            if self.look_ahead == math.inf
            else self._compute_times(proposal_entries)
        )
        rows = zip(
            (self._utterance_ids[index] for index in utterance_indices),
            times,
            sentences,
            strict=True,
        )
        self._write_table(path, ["time"], rows)

    def _write_table(self, path: StrPath, columns: list[str], rows: Iterable[tuple]) -> None:
        """Write `rows` to `path`. Each has an id, a time for each of `columns`, and a sentence."""
        time_unit = "seconds" if self.frame_shift else "frames"
        get_words = self._trace.ended.sentences.get_words
        header = ["id", *(f"{column}_{time_unit}" for column in columns), "words"]
        cells = [
            [utterance_id, *(round(x, 6) for x in times), " ".join(get_words(sentence))]
            for utterance_id, *times, sentence in rows
        ]
        ReportTable(header, cells).write_tsv(path)

    def _find_utterance_indices(self, entries: np.ndarray) -> np.ndarray:
        """Return the utterance index of each of `entries`."""
        return np.searchsorted(self._last_entries, entries)

    def _compute_times(self, entries: np.ndarray) -> np.ndarray:
        """Return the time at which each of `entries` is available, capped at its clip's end."""
        times = self._trace.heard[entries] * (self.frame_shift or 1)
        look_ahead = self.look_ahead if self.is_streamable else 0
        return np.minimum(
            times + look_ahead, self._durations[self._find_utterance_indices(entries)]
        )


def _find_last_passing_setting(
    sweep: list[tuple[ExitRule, SweepResult]], meets_budget: Callable[[SweepResult], bool]
) -> tuple[ExitRule, SweepResult] | None:
    """Test `sweep` from the most cautious setting on, and return the last before the first failure.

    This is the fixed-sequence test of Learn then Test. A wrong selection requires the first setting
    that exceeds the budget to pass, so no correction for multiple testing is needed.
    """
    passed = list(takewhile(lambda pair: meets_budget(pair[1]), reversed(sweep)))
    return passed[-1] if passed else None
