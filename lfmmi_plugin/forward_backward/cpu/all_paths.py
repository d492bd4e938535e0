"""The passes for `ALL_PATHS`, in which any unit may follow any other with the weight 1.

`Z_t` is the product of the frames' summed emissions, and a frame's occupancies are its softmax.
"""

import numpy as np

from ...compat.jit import compile_kernel
from . import simd
from .batch_scores import BatchScores
from .extended_range import LN_2, compute_exp

# The maximum number of terms summed in one lane. A longer float32 sum would lose the small terms.
_MAX_TERMS_PER_LANE = 4


class AllPathsPass:
    """The passes of one utterance. `forward` writes to `total_scores`, of shape (R, T or more)."""

    def __init__(self, batch_scores: BatchScores, row: int, total_scores: np.ndarray) -> None:
        self._batch_scores, self._row, self._total_scores = batch_scores, row, total_scores
        self._frame_sums = np.empty(batch_scores.lengths[row], batch_scores.select_dtype(row))

    def forward(self) -> None:
        _run_forward(self._batch_scores, self._row, self._frame_sums, self._total_scores)

    def backward(self, grad_output: np.ndarray, gradient: np.ndarray) -> None:
        """Backpropagate `grad_output` (B, R, T), and add the result to `gradient` (B, T, V)."""
        _run_backward(
            self._batch_scores,
            self._row,
            self._frame_sums,
            grad_output[self._row],
            gradient[self._row],
        )


@compile_kernel
def _run_forward(
    batch_scores: BatchScores, row: int, frame_sums: np.ndarray, total_scores: np.ndarray
) -> None:
    """Fill `total_scores`, and `frame_sums` with each softmax denominator divided by `2**shift`."""
    log_z, chunk_length = 0.0, _MAX_TERMS_PER_LANE * simd.get_lane_count(frame_sums)
    for t in range(len(frame_sums)):
        frame, shift, total = batch_scores.scores[row, t], batch_scores.shifts[row, t], 0.0
        for chunk_start in range(0, len(frame), chunk_length):
            partial_sum = simd.splat_scalar(frame_sums, 0.0)
            for offset in range(
                chunk_start,
                min(chunk_start + chunk_length, len(frame)),
                simd.get_lane_count(frame_sums),
            ):
                partial_sum = partial_sum + compute_exp(
                    frame_sums,
                    simd.read_scores(frame_sums, frame, offset),
                    batch_scores.scale,
                    shift,
                )
            total += simd.reduce_sum(partial_sum)
        frame_sums[t] = total
        log_z += np.log(total) + shift * LN_2
        for weighting in range(len(total_scores)):
            total_scores[weighting, t] = log_z


@compile_kernel
def _run_backward(
    batch_scores: BatchScores,
    row: int,
    frame_sums: np.ndarray,
    grad_output: np.ndarray,
    gradient: np.ndarray,
) -> None:
    grad_suffix_sum = 0.0  # the sum of `grad_output` over frames t and later
    for t in range(len(frame_sums) - 1, -1, -1):
        for weighting in range(len(grad_output)):
            grad_suffix_sum += grad_output[weighting, t]
        frame, shift = batch_scores.scores[row, t], batch_scores.shifts[row, t]
        for offset in range(
            0, len(frame) if grad_suffix_sum else 0, simd.get_lane_count(frame_sums)
        ):
            emissions = compute_exp(
                frame_sums, simd.read_scores(frame_sums, frame, offset), batch_scores.scale, shift
            )
            simd.add_to_frame(gradient[t], offset, emissions * (grad_suffix_sum / frame_sums[t]))
