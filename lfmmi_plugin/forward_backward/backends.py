"""Backend selection, and the dispatch of a batch to the selected backend."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..inputs import devices
from ..inputs.devices import DeferredChecks, get_result_device
from ..inputs.scores import NotFiniteError
from ..k2.arcs import load_k2
from ..utils.threads import get_thread_count
from ..utils.validation import LFMMIError
from .autograd import ForwardBackward
from .cpu.backend import CpuBatch
from .k2.backend import K2Batch
from .total_scores import (
    ArrayOrTensor,
    BackendBatch,
    ForwardRequest,
    GraphSet,
    PrecisionHint,
    TotalScores,
)
from .triton.parity_check import get_parity_check, get_unavailable_reason

BACKENDS = "auto", "cpu", "k2", "triton"


def require_backend(backend: str) -> None:
    """Raise if `backend` is not in `BACKENDS`, or is "k2" and k2 cannot be imported."""
    if backend not in BACKENDS:
        raise LFMMIError(f"backend must be one of {BACKENDS}, not {backend!r}.")
    if backend == "k2":
        load_k2()


def should_use_triton(backend: str, device: torch.device) -> bool:
    """Return whether `backend` selects the Triton kernels for scores on `device`."""
    if backend == "triton":
        if (reason := get_unavailable_reason(device)) is not None:
            raise LFMMIError(f"backend='triton' cannot run: {reason}, or use backend='cpu'.")
        return True
    is_nvidia = (
        backend == "auto" and device.type == devices.GPU_DEVICE_TYPE and not torch.version.hip
    )
    return is_nvidia and not get_parity_check(device).is_disabled


def move_to_backend_device(scores: Tensor, backend: str) -> Tensor:
    """Return `scores` on the device that `backend` reads, so that later steps share one copy."""
    if backend == "k2":
        return scores.to(get_result_device(scores))
    return scores if should_use_triton(backend, scores.device) else scores.cpu()


def compute_total_scores(
    scores: Tensor,
    lengths: ArrayOrTensor,
    graph_sets: Sequence[GraphSet],
    ids: Sequence[str] | None,
    backend: str,
    *,
    scale: float = 1.0,
    threads: int | None = None,
    precision_hint: PrecisionHint | None = None,
    deferred_checks: DeferredChecks | None = None,
) -> list[TotalScores]:
    """Run the forward pass of `scores`, multiplied by `scale`, through each of `graph_sets`.

    With `deferred_checks`, the Triton kernels do not synchronise, and scores that are not finite
    fail a check instead of raising. The totals are undefined if a check fails.

    Returns:
        The total scores of each graph set, on the device of `scores` if it supports float64.
    """
    device, uses_triton = scores.device, should_use_triton(backend, scores.device)
    is_async = uses_triton and deferred_checks is not None
    if isinstance(lengths, Tensor) and (lengths.device.type == "cpu" or not is_async):
        lengths = lengths.cpu().numpy()
    needs_backward = scores.requires_grad and torch.is_grad_enabled()
    request = ForwardRequest(
        lengths, graph_sets, ids, scale, get_thread_count(threads), needs_backward, precision_hint
    )
    batch: BackendBatch
    if not uses_triton:
        batch = _run_host_backend(backend, scores, request, deferred_checks)
    elif backend == "auto":
        batch = get_parity_check(device).run_batch(scores, request, deferred_checks)
    else:
        from .triton.backend import TritonBatch

        batch = TritonBatch(scores, request, deferred_checks)
    totals, curves = ForwardBackward.apply(scores, batch)
    if totals.device != device:
        totals, curves = totals.to(get_result_device(scores)), curves.to(get_result_device(scores))
    return [TotalScores(total, curves[index]) for index, total in enumerate(totals.unbind())]


def _run_host_backend(
    backend: str, scores: Tensor, request: ForwardRequest, deferred_checks: DeferredChecks | None
) -> BackendBatch:
    """Run the CPU or the k2 backend. Like Triton, it reports NaN and +inf to `deferred_checks`."""
    batch_class = K2Batch if backend == "k2" else CpuBatch
    try:
        return batch_class(scores, request)
    except NotFiniteError:
        if deferred_checks is None:
            raise
    deferred_checks.has_failed = True
    return batch_class(scores, request._replace(lengths=np.zeros(len(scores), np.int64)))
