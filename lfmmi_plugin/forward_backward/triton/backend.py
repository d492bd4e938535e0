"""The Triton backend: it synchronises, and recomputes out-of-range utterances on the CPU."""

import math
import warnings
from functools import cache

import torch
from torch import Tensor

from ...graphs.graph import Graph
from ...inputs.devices import DeferredChecks, copy_to_device
from ..cpu.backend import CpuBatch
from ..total_scores import ENDED, ForwardRequest
from .batch_pass import TritonBatchPass


class TritonBatch:
    """A `BackendBatch` on the device of the scores, whose work is queued on the current stream.

    With `deferred_checks` it does not synchronise, and `request.lengths` may be a device tensor.

    Attributes:
        variant: a key for the compiled kernels that ran. None if no result comes from them.
        shared_graphs: the graphs that all utterances share.
    """

    def __init__(
        self, scores: Tensor, request: ForwardRequest, deferred_checks: DeferredChecks | None = None
    ) -> None:
        scores, lengths = scores.detach(), request.lengths
        self._shape, self._device = scores.shape, scores.device
        if scores.element_size() == 1:  # Few GPUs can load 8-bit floats.
            scores = scores.float()
        self.shared_graphs = [graphs for graphs in request.graph_sets if isinstance(graphs, Graph)]
        self._pass: TritonBatchPass | None = None
        # A (B,) mask of the rows that were recomputed on the CPU, and their batch.
        self._cpu_fallback: tuple[Tensor, CpuBatch] | None = None
        self.variant: object = None
        if not scores.numel() or not (isinstance(lengths, Tensor) or lengths.any()):
            shape = len(request.graph_sets), 3, *scores.shape[:2]
            self.curves = scores.new_full(shape, -math.inf, dtype=torch.float64)
            self.totals = self.curves.new_full((len(request.graph_sets), len(scores)), -math.inf)
            return

        self._pass = batch_pass = TritonBatchPass(
            scores, lengths, request.graph_sets, request.scale
        )
        self.totals, self.curves, self.variant = (
            batch_pass.totals,
            batch_pass.curves,
            batch_pass.variant,
        )
        if deferred_checks is not None:
            deferred_checks.add_check(batch_pass.out_of_range_flags)
        elif (is_out_of_range := batch_pass.out_of_range_flags.cpu().numpy()).any():
            # The CPU backend also raises for NaN scores, and names the utterance.
            cpu_batch = CpuBatch(scores, request._replace(lengths=lengths * is_out_of_range))
            row_mask = batch_pass.out_of_range_flags > 0
            self._cpu_fallback = row_mask, cpu_batch
            self.totals = torch.where(
                row_mask, copy_to_device(cpu_batch.totals, self._device), self.totals
            )
            self.curves = torch.where(
                row_mask[:, None], copy_to_device(cpu_batch.curves, self._device), self.curves
            )
            if not lengths[is_out_of_range == 0].any():
                self.variant = None
            _warn_out_of_range()

    @property
    def has_float32_bigram(self) -> bool:
        """Whether a large gradient would make `backward` switch to the float64 kernels."""
        return self._pass is not None and self._pass.has_float32_bigram

    def backward(
        self, grad_totals: Tensor | None, grad_curves: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if self._pass is None:
            return torch.zeros(self._shape, dtype=dtype, device=self._device)
        grad_sum = torch.zeros_like(self.curves)
        if grad_curves is not None:
            grad_sum += grad_curves
        if grad_totals is not None:
            grad_sum[:, ENDED, :, -1].add_(grad_totals)
        if self._cpu_fallback is None:
            return self._pass.run_backward(grad_sum, dtype)
        row_mask, cpu_batch = self._cpu_fallback
        cpu_gradient = cpu_batch.backward(
            None, grad_sum.masked_fill(~row_mask[:, None], 0.0).cpu(), dtype
        )
        cpu_gradient = copy_to_device(cpu_gradient, self._device)
        if self.variant is None:  # `TritonParityCheck` has not verified the backward kernels.
            return cpu_gradient
        gradient = self._pass.run_backward(grad_sum.masked_fill(row_mask[:, None], 0.0), dtype)
        return torch.where(row_mask[:, None, None], cpu_gradient, gradient)


@cache
def _warn_out_of_range() -> None:
    warnings.warn(
        "Some utterances are out of the GPU kernels' range, and are recomputed on the CPU, which "
        "is slow. They have tens of thousands of frames, or too wide a range of scores or graph "
        "weights. To mask a unit, set its score to -inf rather than a large negative score.",
        stacklevel=2,
    )
