"""Code shared by the backends that work on NumPy arrays."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..compat.jit import compile_kernel
from ..inputs.scores import format_utterance_name
from ..utils.threads import map_on_threads
from ..utils.validation import LFMMIError
from .total_scores import (
    ENDED,
    MAX_TOTAL_SCORE,
    PRECISION_ERROR_MESSAGE,
    ForwardRequest,
    GraphSetPass,
)

_BYTES_PER_THREAD = 2**21
_MAX_FLOAT32_GRADIENT_NORM = 8.0  # the L1 norm of an utterance's output gradients


class HostBatch:
    """A `BackendBatch` built from `passes`, one per graph set, for scores of `shape`."""

    def __init__(
        self, passes: Sequence[GraphSetPass], shape: torch.Size, request: ForwardRequest
    ) -> None:
        self._passes, self._shape, self._request = passes, shape, request
        totals, curves = np.empty((len(passes), shape[0])), np.empty((len(passes), 3, *shape[:2]))
        for index, graph_pass in enumerate(passes):
            # A last total above `MAX_TOTAL_SCORE` raises now. An earlier frame's total raises only
            # if it receives a gradient.
            self._check_precision_error(
                _write_total_scores(
                    graph_pass.total_scores, request.lengths, totals[index], curves[index]
                )
            )
        self.totals, self.curves = torch.from_numpy(totals), torch.from_numpy(curves)

    def backward(
        self, grad_totals: Tensor | None, grad_curves: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        # 1. Gather each pass's output gradients.
        request, grad_sum = self._request, np.zeros(self.curves.shape)
        if grad_curves is not None:
            grad_sum += grad_curves.numpy()
        if grad_totals is not None:
            grad_sum[:, ENDED, :, -1:] += grad_totals.numpy()[:, :, None]
        grad_outputs = [np.zeros(graph_pass.total_scores.shape) for graph_pass in self._passes]
        norms = np.zeros(self._shape[0])
        for index, graph_pass in enumerate(self._passes):
            arrays = (
                graph_pass.total_scores,
                request.lengths,
                grad_sum[index],
                grad_outputs[index],
                norms,
            )
            self._check_precision_error(_accumulate_grad_output(*arrays, request.scale))

        # 2. The passes require finite input, so zero the output gradients of overflowed rows.
        overflowed_rows = []
        if not math.isfinite(max_norm := norms.max(initial=0)):
            overflowed_rows = np.flatnonzero(~np.isfinite(norms)).tolist()
            for gradients in norms, *grad_outputs:
                gradients[overflowed_rows] = 0.0
            max_norm = norms.max()

        # 3. Accumulate each pass's gradient. float32 is faster, and its rounding error is within
        #    the tolerance unless `max_norm` is large. A float64 `dtype` always uses float64.
        can_use_float32 = dtype != torch.float64 and max_norm <= _MAX_FLOAT32_GRADIENT_NORM
        if request.precision_hint is not None and dtype != torch.float64:
            request.precision_hint.needs_float64 = not can_use_float32
        result = self._allocate_gradient(np.float32 if can_use_float32 else np.float64)
        for graph_pass, gradients in zip(self._passes, grad_outputs, strict=True):
            graph_pass.backward(gradients, result)
        for row in overflowed_rows:
            result[row] = math.nan
        if dtype != torch.float64:
            result = result.astype(np.float32, copy=False)
        return torch.from_numpy(result).to(dtype)

    def _allocate_gradient(self, dtype: type) -> np.ndarray:
        """Return a zero-filled array. A page of `np.zeros` would fault on read and on write."""
        gradient: np.ndarray = np.empty(self._shape, dtype)
        thread_count = min(self._request.threads, 1 + gradient.nbytes // _BYTES_PER_THREAD)
        map_on_threads(
            lambda first_row: gradient[first_row::thread_count].fill(0),
            range(thread_count),
            thread_count,
        )
        return gradient

    def _check_precision_error(self, imprecise_row: int) -> None:
        if imprecise_row >= 0:
            name = format_utterance_name(self._request.ids, imprecise_row)
            raise LFMMIError(f"{name}: {PRECISION_ERROR_MESSAGE}")


@compile_kernel
def _write_total_scores(
    total_scores: np.ndarray, lengths: np.ndarray, totals: np.ndarray, curves: np.ndarray
) -> int:
    """Fill `totals` (B,) and `curves` (3, B, T) from a pass's `total_scores` (B, R, T).

    Returns the first row whose last total score exceeds `MAX_TOTAL_SCORE` in magnitude, or -1.
    """
    for row, length in enumerate(lengths):
        for weighting in range(3):
            source, curve = (
                total_scores[row, min(weighting, total_scores.shape[1] - 1)],
                curves[weighting, row],
            )
            last_total = source[length - 1] if length else -np.inf
            if last_total != -np.inf and not abs(last_total) <= MAX_TOTAL_SCORE:
                return row
            for t in range(length):
                curve[t] = source[t]
            for t in range(length, len(curve)):
                curve[t] = last_total
            if weighting == ENDED:
                totals[row] = last_total
    return -1


@compile_kernel
def _accumulate_grad_output(
    total_scores: np.ndarray,
    lengths: np.ndarray,
    grad_curves: np.ndarray,
    grad_output: np.ndarray,
    norms: np.ndarray,
    scale: float,
) -> int:
    """Backpropagate `grad_curves * scale` through `_write_total_scores` into `grad_output`.

    Each row's L1 norm is added to `norms`. Returns the first row in which a total score beyond
    `MAX_TOTAL_SCORE` has a nonzero gradient, or -1.
    """
    for row, length in enumerate(lengths):
        for weighting in range(3):
            source = min(weighting, total_scores.shape[1] - 1)
            for t in range(grad_curves.shape[2] if length else 0):
                gradient, frame = grad_curves[weighting, row, t], min(t, length - 1)
                if gradient != 0 and total_scores[row, source, frame] != -np.inf:
                    if not abs(total_scores[row, source, frame]) <= MAX_TOTAL_SCORE:
                        return row
                    grad_output[row, source, frame] += gradient * scale
                    norms[row] += abs(gradient * scale)
    return -1
