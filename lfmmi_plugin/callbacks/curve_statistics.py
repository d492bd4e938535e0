"""Statistics of prefix curves: a summary per utterance, and histories of tracked utterances."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ..alignment.low_confidence import compute_windowed_decreases
from ..visualization.records import CURVE_NAMES, NORMALIZED_TIMES, Overview

_MAX_HISTORY_ROWS = 128  # per `CurveHistory`


class CurveSummary(NamedTuple):
    """The statistics of one feasible utterance. Their size is independent of the frame count."""

    profile: np.ndarray  # (4, len(NORMALIZED_TIMES)) float32, as in `Overview`
    areas: np.ndarray  # (3,) mean probabilities over the frames
    log_posterior: float
    prefix_loss: float
    convergence_frames: int | None  # the frame count when `ended` last rose above the threshold
    frame_count: int
    word_count: int
    # The number of frames where the windowed decrease of `on_track` is below log(threshold).
    low_confidence_frames: int
    confidence: float  # the ranking key of `LowestConfidenceUtterances`


def summarize_curves(curves: np.ndarray, word_count: int, threshold: float) -> CurveSummary | None:
    """Summarize (3, frames) log posteriors. Return None if the utterance is infeasible."""
    frame_count = curves.shape[1]
    if not frame_count or curves[0, -1] == -np.inf:
        return None
    probabilities = np.exp(curves)
    last_unconverged = np.flatnonzero(np.append(True, probabilities[0] < threshold))[-1]
    decreases = compute_windowed_decreases(curves, word_count)
    sampled_frames = np.rint(NORMALIZED_TIMES * (frame_count - 1)).astype(int)
    return CurveSummary(
        profile=np.vstack([curves, decreases])[:, sampled_frames].astype(np.float32),
        areas=probabilities.mean(axis=1),
        log_posterior=curves[0, -1],
        prefix_loss=-curves[2].mean(),
        convergence_frames=last_unconverged + 1 if last_unconverged < frame_count else None,
        frame_count=frame_count,
        word_count=word_count,
        low_confidence_frames=int((decreases < np.log(threshold)).sum()),
        confidence=decreases.min(),
    )


def compute_curve_metrics(
    summaries: Sequence[CurveSummary | None], frame_shift: float | None
) -> dict[str, float]:
    """Average `summaries` over utterances. If none is feasible, omit the metrics that need one."""
    feasible = [summary for summary in summaries if summary is not None]
    metrics: dict[str, Any] = {"infeasible": 1 - len(feasible) / len(summaries)}
    metrics["never_settles"] = np.mean([not (s and s.convergence_frames) for s in summaries])
    if feasible:
        areas = np.mean([s.areas for s in feasible], axis=0)
        metrics |= {f"area_{name}": area for name, area in zip(CURVE_NAMES, areas, strict=True)}
        metrics["log_posterior"] = np.mean([s.log_posterior for s in feasible])
        metrics["prefix_loss"] = np.mean([s.prefix_loss for s in feasible])
        # `word_posterior` and `time_in_doubt` are independent of the sentence length.
        word_count = max(sum(s.word_count for s in feasible), 1)
        metrics["word_posterior"] = np.exp(sum(s.log_posterior for s in feasible) / word_count)
        low_confidence_frames = sum(s.low_confidence_frames for s in feasible)
        metrics["time_in_doubt"] = low_confidence_frames / sum(s.frame_count for s in feasible)
        # An utterance that never converges counts with its full length. Excluding it would lower
        # `settle_time` for a model that fails on long utterances.
        convergence_frames = np.array([s.convergence_frames or s.frame_count for s in feasible])
        metrics["settle_time"] = convergence_frames.mean() * (frame_shift or 1)
        metrics["settle_share"] = np.mean(convergence_frames / [s.frame_count for s in feasible])
    return {name: value for name, value in metrics.items() if not np.isnan(value)}


def build_overview(summaries: Sequence[CurveSummary | None]) -> Overview | None:
    """Build the `Overview` of the feasible utterances, or return None if there are none."""
    profiles = [summary.profile for summary in summaries if summary]
    return Overview.from_profiles(np.array(profiles)) if profiles else None


@dataclass
class CurveHistory:
    """The curves of an utterance at each validation run.

    Attributes:
        text: the transcript.
        steps: the training step of each run.
        rows: the (3, frames) log posteriors of each run.
    """

    text: str
    steps: list[int] = field(default_factory=list)
    rows: list[np.ndarray] = field(default_factory=list)

    def append_curves(self, step: int, curves: np.ndarray) -> None:
        """Append `curves`. Beyond `_MAX_HISTORY_ROWS`, drop the row where the steps are densest."""
        if self.rows and self.rows[-1].shape != curves.shape:
            self.steps, self.rows = [], []
        while self.steps and self.steps[-1] >= step:
            del self.steps[-1], self.rows[-1]
        self.steps.append(step)
        self.rows.append(curves.astype(np.float32))
        if len(self.steps) > _MAX_HISTORY_ROWS:
            densest_index = 1 + int(np.subtract(self.steps[2:], self.steps[:-2]).argmin())
            del self.steps[densest_index], self.rows[densest_index]

    def state_dict(self) -> dict[str, Any]:
        """Return the history in types that `torch.load` accepts with `weights_only=True`."""
        rows = torch.from_numpy(np.array(self.rows, np.float32))
        return {"text": self.text, "steps": list(self.steps), "rows": rows}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "CurveHistory":
        return cls(state["text"], list(state["steps"]), list(state["rows"].cpu().float().numpy()))
