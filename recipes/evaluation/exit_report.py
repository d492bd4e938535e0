"""The early-exit part of `lfmmi-eval`."""

from pathlib import Path
from typing import Any

import numpy as np
from hydra.utils import instantiate
from lhotse.cut import Cut
from omegaconf import DictConfig
from torch import Tensor

from lfmmi_plugin import NgramLM
from lfmmi_plugin.decoding.evaluation.error_rates import ErrorMetric
from lfmmi_plugin.early_exit.evaluation.evaluator import ExitEvaluator
from lfmmi_plugin.early_exit.evaluation.figures import FIGURE_NAMES, draw_figures
from lfmmi_plugin.early_exit.rules import PROPOSAL_RULE, validate_rule
from lfmmi_plugin.files import write_atomically
from lfmmi_plugin.utils.validation import LFMMIError
from lfmmi_plugin.visualization.canvas import Canvas

from ..cli.app import TRAINED, to_container
from ..data.features import find_speech_end
from ..manifests import get_transcript
from ..trained import TrainedModel


class ExitReport:
    """The test-time analysis of `EarlyExitCallback`, also for utterances without a usable text."""

    # The files that `write_files` may create.
    FILE_NAMES = ("exits.tsv", "proposals.tsv", *(f"exit_{name}.png" for name in FIGURE_NAMES))

    def __init__(
        self, model: TrainedModel, config: DictConfig, first_pass_lm: NgramLM, metric: ErrorMetric
    ):
        overrides = {key: value for key, value in to_container(config).items() if value != TRAINED}
        self._rules, self._active_rules = model.exit_rules()
        main_rule_name = next(iter(self._rules))
        for option, name in ("rule", main_rule_name), ("propose", PROPOSAL_RULE):
            node = overrides.pop(option, TRAINED)
            if node is None and name == PROPOSAL_RULE:
                self._rules.pop(name, None)
                self._active_rules.pop(name, None)
            elif isinstance(node, dict) and "_target_" in node:
                rule = validate_rule(instantiate(node, _convert_="all"))
                self._rules[name] = self._active_rules[name] = rule
            elif node != TRAINED:
                raise LFMMIError(
                    f"exit.{option} must be a node such as "
                    f"{{_target_: lfmmi_plugin.Margin, nats: 4}}, not {node!r}."
                )
        if "threshold" in overrides:
            self._active_rules[main_rule_name] = self._rules[main_rule_name].at(
                overrides.pop("threshold")
            )
        decoder = model.exit_decoder(fallback_lm=first_pass_lm, rule=None, **overrides)
        has_stored_proposals = config.propose == TRAINED and PROPOSAL_RULE in self._rules
        if config.rule == config.threshold == TRAINED or has_stored_proposals:
            model.check_thresholds(decoder)
        self._evaluator = ExitEvaluator(decoder, metric, model.look_ahead)
        self._feature_shift = model.extractor.frame_shift

    def update(
        self, cuts: list[Cut], scores: Tensor, lengths: Tensor, features: list[np.ndarray]
    ) -> None:
        texts, ids = list(map(get_transcript, cuts)), [cut.id for cut in cuts]
        speech_ends = [find_speech_end(matrix, self._feature_shift) for matrix in features]
        self._evaluator.update(
            scores, lengths, texts, ids, [cut.duration for cut in cuts], speech_ends
        )

    def write_files(self, output_directory: Path) -> tuple[dict[str, Any], list[Canvas]]:
        """Write the tables and, with references, the figures. Return the scalars and figures."""
        if full_analysis := self._evaluator.compute(scored_only=False):
            full_analysis.write_exits(output_directory / "exits.tsv", self._active_rules)
            if PROPOSAL_RULE in self._active_rules:
                full_analysis.write_proposals(
                    output_directory / "proposals.tsv", self._active_rules
                )
        if (analysis := self._evaluator.compute()) is None:
            return {}, []
        figures, _ = draw_figures(analysis, self._rules, self._active_rules)
        for name, figure in figures.items():
            with write_atomically(output_directory / f"exit_{name}.png") as temporary_path:
                temporary_path.write_bytes(figure.render_png())
        scalars = {
            f"exit/{name}": value
            for name, value in analysis.compute_metrics(self._active_rules).items()
        }
        return scalars, list(figures.values())
