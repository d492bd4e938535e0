"""The autograd function that wraps any backend's passes as one differentiable operation."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..compat.torch_internals import is_graph_retained
from .total_scores import BackendBatch


class ForwardBackward(torch.autograd.Function):
    """An autograd function that returns the `totals` and `curves` of a `BackendBatch`.

    All graph sets share one function, so that their gradients are summed before they are cast to
    half precision. The gradients of a numerator and a denominator nearly cancel.
    """

    @staticmethod
    def forward(ctx: Any, scores: Tensor, batch: BackendBatch) -> tuple[Tensor, Tensor]:
        # `batch` may alias `scores`. Saving `scores` makes autograd detect later in-place writes.
        ctx.save_for_backward(scores)
        ctx.set_materialize_grads(False)
        ctx.batch = batch
        # Returning the tensors of `batch` without `detach` would create a reference cycle.
        return batch.totals.detach(), batch.curves.detach()

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_totals: Tensor | None, grad_curves: Tensor | None
    ) -> tuple[Tensor, None]:
        (scores,) = ctx.saved_tensors
        batch = ctx.batch
        # Like torch's saved tensors, `batch` must not outlive the backward pass.
        if not is_graph_retained():
            del ctx.batch
        return batch.backward(grad_totals, grad_curves, scores.dtype).to(scores.device), None
