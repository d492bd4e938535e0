"""The part of `lfmmi-eval` that finds low-confidence transcripts."""

import sys
import warnings
from collections.abc import Callable

import numpy as np
import torch
from lhotse.cut import Cut
from torch import Tensor
from tqdm import tqdm

from lfmmi_plugin import LFMMILoss
from lfmmi_plugin.alignment.low_confidence import LowestConfidenceUtterances
from lfmmi_plugin.callbacks.curve_statistics import (
    CurveSummary,
    build_overview,
    compute_curve_metrics,
    summarize_curves,
)
from lfmmi_plugin.utils.validation import LFMMIError
from lfmmi_plugin.visualization.records import Overview

from ..manifests import get_transcript
from ..trained import TrainedModel

_THRESHOLD = 0.5  # `PrefixCurveCallback`'s default
_MAX_REPORTED_ERRORS = 10  # the maximum number of unspellable transcripts to print


class TranscriptConfidenceEvaluator:
    """The test-time analysis of `PrefixCurveCallback`, for the transcripts that can be spelled."""

    def __init__(self, model: TrainedModel, max_utterances: int) -> None:
        self.lowest_confidence = LowestConfidenceUtterances(max_utterances)
        self._loss = LFMMILoss(model.compiler, frame_shift=model.frame_shift).eval()
        self._summaries: list[CurveSummary | None] = []
        self._unspellable_count = 0

    @torch.no_grad()
    def update(self, cuts: list[Cut], scores: Tensor, lengths: Tensor) -> None:
        compiler = self._loss.compiler
        rows = [row for row, cut in enumerate(cuts) if get_transcript(cut) is not None]
        rows = [row for row in rows if self._can_spell(cuts[row], compiler.lexicon.known_words)]
        try:
            self._score_transcripts(cuts, scores, lengths, rows)
        except LFMMIError:  # Rarely, a text of known words has no numerator. Check each text.
            rows = [row for row in rows if self._can_spell(cuts[row], compiler.numerator)]
            self._score_transcripts(cuts, scores, lengths, rows)

    def _score_transcripts(
        self, cuts: list[Cut], scores: Tensor, lengths: Tensor, rows: list[int]
    ) -> None:
        if not rows:
            return
        texts = [get_transcript(cuts[row]) or "" for row in rows]
        ids = [cuts[row].id for row in rows]
        with warnings.catch_warnings():  # The table lists the infeasible utterances.
            warnings.filterwarnings("ignore", "Left out of the loss")
            result = self._loss(scores[rows], lengths[rows], texts, ids=ids)
        summaries = [
            summarize_curves(*arguments, _THRESHOLD)
            for arguments in result.get_curves_and_word_counts()
        ]
        confidences = [summary.confidence if summary else -np.inf for summary in summaries]
        self.lowest_confidence.add_batch(ids, confidences, result.curves.defer_word_scores)
        self._summaries += summaries

    def compute_scalars(self) -> dict[str, float]:
        metrics = (
            compute_curve_metrics(self._summaries, self._loss.frame_shift)
            if self._summaries
            else {}
        )
        if self._unspellable_count:
            metrics["unspellable"] = self._unspellable_count
        return {f"curves/{name}": float(value) for name, value in metrics.items()}

    def compute_overview(self) -> Overview | None:
        return build_overview(self._summaries)

    def _can_spell(self, cut: Cut, spell: Callable[[str], object]) -> bool:
        if message := find_spelling_error(cut, spell):
            self._unspellable_count += 1
            if self._unspellable_count <= _MAX_REPORTED_ERRORS:
                tqdm.write(f"Excluded from the low-confidence list: {message}", sys.stderr)
        return not message


def find_spelling_error(cut: Cut, spell: Callable[[str], object]) -> str | None:
    """Return the error message if `spell` rejects the transcript of `cut`, and otherwise None."""
    try:
        spell(get_transcript(cut) or "")
    except LFMMIError as error:
        return f"utterance {cut.id!r}: {error}"
    return None
