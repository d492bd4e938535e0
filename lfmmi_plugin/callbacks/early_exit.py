"""The callback that evaluates and tunes early-exit rules in validation and testing."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from ..decoding.evaluation.error_rates import ErrorMetric
from ..early_exit.decoder import ExitDecoder
from ..early_exit.evaluation import figures, risk_control
from ..early_exit.evaluation.analysis import ExitAnalysis
from ..early_exit.evaluation.evaluator import ExitEvaluator
from ..early_exit.fingerprint import FingerprintMatch
from ..early_exit.options import SearchOptions
from ..early_exit.rules import (
    PROPOSAL_RULE,
    AnyOf,
    ExitRule,
    apply_thresholds,
    assign_rule_names,
    create_default_rules,
    serialize_rule,
    validate_rule,
)
from ..files import StrPath, join_path
from ..graphs.compiler import GrammarSentences, GraphCompiler
from ..language.ngram import NgramLM
from ..loss.module import LFMMILoss
from ..loss.result import LFMMIResult
from ..utils.validation import LFMMIError, validate_float
from ..visualization.tensorboard_tab.events import FRONTIER_TAG
from . import state
from .listener import LossListener
from .reporter import StageReporter


class EarlyExitCallback(LossListener[ExitEvaluator]):
    """A callback that sweeps exit rules, and logs their latency and error rate under `val_exit/`.

    It reuses the scores that were passed to the loss, so the network does not run again.

    >>> from lfmmi_plugin import Margin
    >>> exits = EarlyExitCallback(Margin(), error_budget=0.01, look_ahead=0.03)
    >>> trainer = Trainer(callbacks=[exits], logger=False)

    Args:
        rules: one rule, a list, or a mapping from names to rules. The first is the active rule, and
            the others are for comparison. By default a posterior threshold and four others.
        error_budget: the maximum WER increase from exiting, as a fraction. Validation then tunes
            each rule's threshold, the checkpoint stores it, and testing uses it. With None, the
            thresholds in `rules` are unchanged.
        confidence: the required probability that the budgets hold on new data. If the validation
            set is too small to certify that, no rule exits. With None, the budgets are only met on
            the validation set.
        propose: a rule that fires earlier, and proposes answers that may be withdrawn.
        waste_budget: the maximum number of wrong proposals per utterance. Validation then tunes the
            threshold of `propose`. With None, that threshold is unchanged.
        look_ahead: the network's look-ahead, from `measure_look_ahead`: in seconds if the loss has
            a frame shift, else in frames. Without it, times are logged as `..._if_causal`.
        grammar: the possible sentences. By default those of the loss's compiler; see `ExitDecoder`.
        lm: a word n-gram to use instead of `grammar`, or the path of its ARPA file.
        open_vocabulary, out_of_grammar, beam, max_active, commit: as for `ExitDecoder`.
        durations: each clip's duration, by id. By default the duration of its frames.
        speech_ends: each clip's end of speech, by id. By default the end of the last token in the
            best alignment of the transcript.
        unit: "word", or "character" for languages without spaces.
        every_n_runs: evaluate only every nth validation run of a fit, and the last one.
        figure_interval: the minimum seconds between two sets of figures in a fit.
        output_dir: the directory for the figures and, in testing, `exits.tsv` and `proposals.tsv`.
        loss: the name of the `LFMMILoss` in the module, if there are several.
        name: distinguishes two of these callbacks in tags, as in `val_exit/name/...`.
    """

    def __init__(
        self,
        rules: ExitRule | Sequence[ExitRule] | Mapping[str, ExitRule | None] | None = None,
        *,
        error_budget: float | None = None,
        confidence: float | None = 0.9,
        propose: ExitRule | None = None,
        waste_budget: float | None = None,
        look_ahead: float | None = None,
        grammar: GrammarSentences | None = None,
        lm: NgramLM | StrPath | None = None,
        open_vocabulary: bool | None = None,
        out_of_grammar: float | None = None,
        beam: float | None = None,
        max_active: int | None = None,
        commit: float | None = None,
        durations: Mapping[str, float] | None = None,
        speech_ends: Mapping[str, float] | None = None,
        unit: str = "word",
        every_n_runs: int = 1,
        figure_interval: float = 30.0,
        output_dir: StrPath | None = None,
        loss: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(loss, name, figure_interval, every_n_runs, output_dir)
        self._user_rules = None if rules is None else assign_rule_names(rules)
        self._proposal_rules = {} if propose is None else {PROPOSAL_RULE: validate_rule(propose)}
        self.rules = (
            self._user_rules or create_default_rules(has_frame_shift=True)
        ) | self._proposal_rules
        if confidence is not None:
            validate_float("confidence", confidence, minimum=0.5, less_than=1)
        if waste_budget is not None:
            validate_float("waste_budget", waste_budget, minimum=0)
            if propose is None:
                raise LFMMIError(
                    "waste_budget requires a proposal rule, but propose is None. Pass a "
                    "rule as propose=, or omit waste_budget."
                )
        if error_budget is not None:
            validate_float("error_budget", error_budget, minimum=0, less_than=1)
        if look_ahead is not None:
            validate_float("look_ahead", look_ahead, minimum=0, less_than=None)
        self._search_options = SearchOptions(
            grammar=grammar,
            lm=lm,
            open_vocabulary=open_vocabulary,
            out_of_grammar=out_of_grammar,
            beam=beam,
            max_active=max_active,
            commit=commit,
        )
        for option, times in ("durations", durations), ("speech_ends", speech_ends):
            if times is not None and not hasattr(times, "keys"):
                raise LFMMIError(f"{option} must map utterance ids to times, not {times!r:.60}.")
        self.error_budget = error_budget
        self.look_ahead = look_ahead
        self._metric = ErrorMetric(unit)
        self.durations, self.speech_ends = durations, speech_ends
        self.confidence, self.waste_budget = confidence, waste_budget
        self.has_tuned_settings = error_budget is not None or waste_budget is not None
        self._configured_for: tuple[LFMMILoss, GraphCompiler] | None = None
        self._thresholds: dict[str, float | None] = {}
        # Identifies the search that `_thresholds` were tuned for. Formats 1 and 2 have no str.
        self._search_fingerprint: str | int | None = None

    @property
    def rule(self) -> ExitRule | None:
        """The first rule, at the threshold that validation chose.

        None if no threshold met the budget, or if a fit was interrupted after a skipped run.
        """
        if self.error_budget is not None and self._schedule.is_stale:
            return None
        return next(iter(apply_thresholds(self.rules, self._thresholds).values()))

    @property
    def propose(self) -> ExitRule | None:
        """The proposal rule, at the threshold that validation chose, or None as for `rule`."""
        if self.waste_budget is not None and self._schedule.is_stale:
            return None
        return apply_thresholds(self.rules, self._thresholds).get(PROPOSAL_RULE)

    def configure_for_loss(self, loss: LFMMILoss) -> None:
        if self._configured_for != (loss, loss.compiler):
            rules = self._user_rules or create_default_rules(loss.frame_shift is not None)
            self.rules = rules | self._proposal_rules
            # Passing all rules makes the decoder check that it supports each of them.
            combined_rule = AnyOf(list(self.rules.values()))
            self._decoder = ExitDecoder(
                loss.compiler,
                combined_rule,
                frame_shift=loss.frame_shift,
                threads=loss.threads,
                **vars(self._search_options),
            )
            self._configured_for = loss, loss.compiler
        if not self._thresholds:
            return
        match = self._decoder.search_factory.check_fingerprint(self._search_fingerprint)
        if match is FingerprintMatch.DIFFERENT:
            self.warn_once(
                "the stored thresholds were tuned for another grammar, LM, acoustic scale or "
                "search option, so they are discarded. Run validation to tune them again."
            )
            self._thresholds = {}
        elif match is FingerprintMatch.UNVERIFIED:
            self.warn_once(
                "the stored thresholds were tuned by the search of an earlier release, so their "
                "budgets may not hold. Run validation to tune them again."
            )

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_start(trainer, pl_module)
        if self._schedule.is_stale:
            # A checkpoint must not pair the current weights with thresholds tuned for older ones.
            self._thresholds = {}

    def create_evaluator(self, reporter: StageReporter) -> ExitEvaluator:
        return ExitEvaluator(self._decoder, self._metric, self.look_ahead)

    def on_loss_result(
        self, evaluator: ExitEvaluator, result: LFMMIResult, ids: Sequence[str]
    ) -> None:
        def look_up_times(times: Mapping[str, float] | None, option: str) -> list[float] | None:
            if times is not None and (
                missing_ids := [utterance_id for utterance_id in ids if utterance_id not in times]
            ):
                raise LFMMIError(
                    f"{option} has no entry for utterance {missing_ids[0]!r}. Pass ids= to "
                    "the loss."
                )
            return None if times is None else [float(times[utterance_id]) for utterance_id in ids]

        if not result.has_words:
            raise LFMMIError(
                "EarlyExitCallback compares words, but the loss received unit indices of phones, "
                "which do not determine the words. Pass the transcripts as text in validation and "
                "testing."
            )
        times = (
            look_up_times(self.durations, "durations"),
            look_up_times(self.speech_ends, "speech_ends"),
        )
        evaluator.update(result.host_scores, result.lengths, result.texts, ids, *times)

    def log_results(self, evaluator: ExitEvaluator, reporter: StageReporter) -> None:
        analysis = evaluator.compute()
        assert analysis is not None
        if not analysis.is_streamable and reporter.trainer.is_global_zero:
            self.warn_once(
                "look_ahead is inf: the network needs the full utterance, so streaming cannot "
                "save any audio."
                if self.look_ahead == math.inf
                else "look_ahead is None, so times exclude the network's look-ahead, and are "
                "logged as ..._if_causal. Pass look_ahead=measure_look_ahead(...)."
            )
        if reporter.stage == "val" and reporter.loader_index == 0:
            self._tune_thresholds(analysis, reporter)
        elif self.error_budget is not None and next(iter(self.rules)) not in self._thresholds:
            self.warn_once(
                "error_budget is set, but no validation run has chosen thresholds, so the rules "
                "keep their initial thresholds."
            )
        active_rules, step = (
            apply_thresholds(self.rules, self._thresholds),
            reporter.trainer.global_step,
        )
        metrics, section = analysis.compute_metrics(active_rules), reporter.create_section("exit")
        section.log_scalars({name: x for name, x in metrics.items() if "/" not in name})
        section.log_scalars({name: x for name, x in metrics.items() if "/" in name}, logger=False)

        def draw_figures() -> None:
            figures_by_name, frontier = figures.draw_figures(analysis, self.rules, active_rules)
            for name, figure in figures_by_name.items():
                section.log_figure(name, figure, step)
            section.log_records(FRONTIER_TAG, lambda: [frontier], step)

        self._figure_queue.submit_figures(reporter, draw_figures)
        paths = self._get_table_paths(reporter) if reporter.trainer.is_global_zero else []
        for write, path in zip(
            [analysis.write_exits, analysis.write_proposals], paths, strict=False
        ):
            write(path, active_rules)

    def _tune_thresholds(self, analysis: ExitAnalysis, reporter: StageReporter) -> None:
        """Set each rule that has a budget to the earliest-firing threshold within that budget."""
        budget, confidence = self.error_budget, self.confidence
        # Restored thresholds that have no budget here keep the fingerprint of their own search.
        if self.has_tuned_settings and (
            budget is not None or set(self._thresholds) <= {PROPOSAL_RULE}
        ):
            self._search_fingerprint = self._decoder.search_factory.fingerprint
        if budget is not None:
            for name, rule in self.rules.items():
                if name != PROPOSAL_RULE:
                    tuned_rule = analysis.tune_exit_rule(rule, budget, confidence)
                    self._thresholds[name] = None if tuned_rule is None else tuned_rule.setting
        if budget is not None and confidence is not None and reporter.trainer.is_global_zero:
            self._warn_if_too_few_utterances(analysis, budget, confidence)
        if self.waste_budget is not None:
            exits = analysis.compute_exits(self.rule)
            tuned_rule = analysis.tune_proposal_rule(
                self.rules[PROPOSAL_RULE], exits, self.waste_budget, confidence
            )
            self._thresholds[PROPOSAL_RULE] = None if tuned_rule is None else tuned_rule.setting

    def _warn_if_too_few_utterances(
        self, analysis: ExitAnalysis, budget: float, confidence: float
    ) -> None:
        lengths, max_errors = analysis.reference_lengths, analysis.max_added_errors
        min_sample_size = risk_control.compute_min_sample_size(
            lengths, max_errors, budget, confidence
        )
        if min_sample_size > len(lengths) and self.rule is None:
            requirement = (
                f"at least {min_sample_size:,} similar utterances"
                if min_sample_size < math.inf
                else "infinitely many utterances"
            )
            if (min_budget := risk_control.compute_min_budget(lengths, max_errors, confidence)) < 1:
                requirement += f", or a budget of at least {min_budget:g}"
            warnings.warn(
                f"{len(lengths)} validation utterances cannot certify an error_budget of "
                f"{budget:g} at a confidence of {confidence:g}, so no rule exits. "
                f"Certification requires {requirement}.",
                stacklevel=2,
            )

    def list_output_files(self, reporter: StageReporter, ids: Iterable[str]) -> list[StrPath]:
        figure_paths = reporter.create_section("exit").get_output_paths(
            *(f"{name}.png" for name in figures.FIGURE_NAMES)
        )
        return self._get_table_paths(reporter) + figure_paths

    def _get_table_paths(self, reporter: StageReporter) -> list[StrPath]:
        if self.output_dir is None or reporter.stage != "test":
            return []
        stem = reporter.format_file_stem()
        table_names = ["exits", *["proposals"] * len(self._proposal_rules)]
        return [
            join_path(self.output_dir, f"{stem}_{name}.tsv".removeprefix("test_"))
            for name in table_names
        ]

    def state_dict(self) -> dict[str, Any]:
        rules = {name: serialize_rule(rule) for name, rule in self.rules.items()}
        tuned_state = {"thresholds": dict(self._thresholds), "search": self._search_fingerprint}
        return {
            "version": state.FORMAT_VERSION,
            "rules": rules,
            "budgets": self._get_budgets(),
            **tuned_state,
        }

    def _get_budgets(self) -> dict[str, list[float | None]]:
        """Return the budget and the confidence that each rule's threshold is tuned for."""
        budgets = dict.fromkeys(self.rules, self.error_budget) | {PROPOSAL_RULE: self.waste_budget}
        return {name: [budget, self.confidence] for name, budget in budgets.items()}

    def restore_state(self, state_dict: dict[str, Any]) -> None:
        """Restore each threshold whose rule and budget match those in `state_dict`."""
        budgets = self._get_budgets()
        stored_budgets = state_dict.get("budgets", budgets)  # Format 1 has no "budgets" key.
        restores_exit_rules = self.error_budget is not None or self._user_rules is None
        self._search_fingerprint = state_dict.get("search")
        self._thresholds = {
            name: setting
            for name, setting in state_dict["thresholds"].items()
            if (self.waste_budget is not None if name == PROPOSAL_RULE else restores_exit_rules)
            and name in self.rules
            and state_dict["rules"][name] == serialize_rule(self.rules[name])
            and (budgets[name][0] is None or stored_budgets[name] == budgets[name])
        }
