"""A scan of a batch's scores, which rejects NaN and +inf and selects float32 or float64."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_kernel
from ...inputs.scores import create_not_finite_error
from ...utils.threads import map_on_threads
from . import simd
from .extended_range import LOG2_E

# float32 is twice as fast, and is accurate within these limits. Its rounding error grows with the
# frame count, and it represents integer exponents exactly only up to 2**24.
_MAX_FLOAT32_FRAMES = 2000
_MAX_FLOAT32_MAGNITUDE = 2e6  # the limit on the magnitude of any path score

_SCORES_PER_THREAD = 200_000


class BatchScores(NamedTuple):
    """The scores of a batch, with the statistics that `scan_scores` computes."""

    scores: np.ndarray  # (B, T, V) float32 or float64, contiguous within each utterance
    lengths: np.ndarray  # (B,) int64, at most T
    scale: float  # the factor that the kernels apply to each score
    shifts: np.ndarray  # (B, T) log2 of each frame's maximum emission, rounded
    max_magnitudes: np.ndarray  # (B,) the maximum magnitude of a finite score, after scaling

    def select_dtype(self, row: int, max_graph_magnitude: float = 0.0) -> type:
        """Return the compute dtype of `row`, given the maximum score magnitude in its graph."""
        length = self.lengths[row]
        is_in_range = (length + 1) * (
            self.max_magnitudes[row] + max_graph_magnitude
        ) <= _MAX_FLOAT32_MAGNITUDE
        return (
            self.scores.dtype.type if is_in_range and length <= _MAX_FLOAT32_FRAMES else np.float64
        )

    def repeat_utterance(self, row_count: int) -> "BatchScores":
        """Broadcast a single-utterance batch to `row_count` rows, without a copy or a rescan."""
        scores = np.broadcast_to(self.scores, (row_count, *self.scores.shape[1:]))
        lengths, shifts, max_magnitudes = (
            array.repeat(row_count, axis=0)
            for array in (self.lengths, self.shifts, self.max_magnitudes)
        )
        return BatchScores(scores, lengths, self.scale, shifts, max_magnitudes)

    def force_float64(self) -> "BatchScores":
        """Return a shallow copy for which `select_dtype` always returns float64."""
        return self._replace(max_magnitudes=np.full(len(self.max_magnitudes), np.inf))


def scan_scores(
    scores: np.ndarray,
    lengths: np.ndarray,
    scale: float = 1.0,
    thread_count: int = 1,
    ids: Sequence[str] | None = None,
) -> BatchScores:
    """Validate `scores` and compute their per-frame shifts and maximum magnitudes in one scan.

    Raises:
        NotFiniteError: if a frame within its utterance's length holds NaN or +inf.
    """
    batch_scores = BatchScores(
        scores, lengths, float(scale), np.empty(scores.shape[:2]), np.empty(len(scores))
    )
    thread_count = min(thread_count, 1 + scores.size // _SCORES_PER_THREAD)
    invalid_positions = map_on_threads(
        lambda first_row: _scan_rows(batch_scores, first_row, thread_count),
        range(thread_count),
        thread_count,
    )
    row, t = min(invalid_positions)
    if row < len(scores):
        raise create_not_finite_error(ids, row, t)
    return batch_scores


@compile_kernel
def _scan_rows(batch_scores: BatchScores, first_row: int, stride: int) -> tuple[int, int]:
    """Fill `shifts` and `max_magnitudes` for every `stride`-th row, starting at `first_row`.

    Returns:
        The row and frame of the first NaN or +inf, or (B, 0) if there is none.
    """
    scores, lengths, scale, shifts, max_magnitudes = batch_scores
    for row in range(first_row, len(scores), stride):
        max_magnitude = is_invalid = simd.splat_scalar(scores, 0.0)
        for t in range(lengths[row]):
            frame, max_score = scores[row, t], simd.splat_scalar(scores, -np.inf)
            for offset in range(0, len(frame), simd.get_lane_count(scores)):
                x = simd.read_scores(scores, frame, offset)
                max_score = simd.compute_maximum(x, max_score)
                max_magnitude = simd.compute_maximum(simd.get_finite_magnitude(x), max_magnitude)
                is_invalid = simd.select_lanes(x < np.inf, is_invalid, 1.0)
            if simd.is_any_true(is_invalid > 0.0):
                return row, t
            shifts[row, t] = np.rint(simd.reduce_max(max_score) * (scale * LOG2_E))
        max_magnitudes[row] = simd.reduce_max(max_magnitude) * scale
    return len(scores), 0
