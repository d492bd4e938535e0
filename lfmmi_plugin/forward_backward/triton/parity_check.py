"""Checks that the Triton kernels can run on a device, and that they agree with the CPU backend."""

import re
import warnings
from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from ...graphs.graph import Graph
from ...inputs.devices import (
    GPU_DEVICE_TYPE,
    DeferredChecks,
    copy_to_device,
)
from ...utils.validation import LFMMIError
from ..cpu.backend import CpuBatch
from ..total_scores import MAX_TOTAL_SCORE, ForwardRequest

if TYPE_CHECKING:
    from .backend import TritonBatch

_MIN_TRITON_VERSION = 3, 6  # major, minor


@cache
def get_unavailable_reason(device: torch.device) -> str | None:
    """Return why the kernels cannot run on `device`, with the remedy, or None if they can."""
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}). Run pip install 'lfmmi-plugin[triton]'"
    version = getattr(triton, "__version__", "0")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _MIN_TRITON_VERSION:
        return (
            f"the kernels need Triton {_MIN_TRITON_VERSION[0]}.{_MIN_TRITON_VERSION[1]} or later, "
            f"and this is {version}. Install a newer CUDA build of torch, which includes Triton"
        )
    try:
        from .launch import INTERPRETED

        if INTERPRETED:  # The interpreter would dereference GPU addresses on the host.
            return (
                "Triton is in interpreter mode. Unset TRITON_INTERPRET"
                if device.type == "cuda"
                else None
            )
        if device.type != GPU_DEVICE_TYPE or torch.version.hip:
            return f"the scores are on {device}, which is not an NVIDIA GPU. Move them to one"
        triton.runtime.driver.active.get_current_target()  # This builds Triton's C module.
    except Exception as error:  # A missing driver, compiler or header each raises a different type.
        return f"Triton failed to initialise ({error}). Install a C compiler and Python's headers"
    return None


class TritonParityCheck:
    """The verification state of the Triton kernels on one GPU, for `backend="auto"`.

    Attributes:
        is_disabled: whether the kernels have failed on this GPU, so that the CPU backend is used.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self.is_disabled = device, False
        # For each kernel variant, the shared graphs on which it has matched the CPU backend.
        self._verified_graphs: dict[object, WeakSet[Graph]] = {}
        if (reason := get_unavailable_reason(device)) is not None:
            self._disable_triton(reason)

    def run_batch(
        self, scores: Tensor, request: ForwardRequest, deferred_checks: DeferredChecks | None
    ) -> "TritonBatch | CpuBatch":
        """Return the Triton kernels' batch, or the CPU backend's if they raise or mismatch."""
        from .backend import TritonBatch

        try:
            batch = TritonBatch(scores, request, deferred_checks)
            if self._is_verified(batch):
                return batch
            if (
                deferred_checks is None
                and (mismatch := _find_cpu_mismatch(batch, scores, request)) is None
            ):
                self._verified_graphs.setdefault(batch.variant, WeakSet()).update(
                    batch.shared_graphs
                )
                return batch
        except (LFMMIError, Warning, MemoryError, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:  # Triton's compiler and launcher raise many exception types.
            mismatch = f"raised {type(error).__name__}: {str(error)[-300:]}"
        if deferred_checks is not None:  # With all lengths 0, no kernel runs.
            deferred_checks.has_failed = True
            return TritonBatch(scores, request._replace(lengths=np.zeros(len(scores), np.int64)))
        self._disable_triton(f"the GPU kernels {mismatch}. Please report this")
        return CpuBatch(scores, request)

    def _is_verified(self, batch: "TritonBatch") -> bool:
        graphs = self._verified_graphs.get(batch.variant)
        return batch.variant is None or (
            graphs is not None and graphs.issuperset(batch.shared_graphs)
        )

    def _disable_triton(self, reason: str) -> None:
        self.is_disabled = True
        warnings.warn(
            f"The LF-MMI loss copies scores from {self._device} to the CPU from now on, because "
            f"{reason}, or pass backend='cpu' to silence this warning.",
            stacklevel=2,
        )


get_parity_check = cache(TritonParityCheck)


def _find_cpu_mismatch(batch: "TritonBatch", scores: Tensor, request: ForwardRequest) -> str | None:
    """Describe how `batch` differs from the CPU result, or return None. Both may have errors."""
    from .bigram_pass import MAX_FLOAT32_GRADIENT, evict_float64_bigram

    reference = CpuBatch(scores, request._replace(precision_hint=None))
    expected = reference.curves
    if not torch.allclose(batch.curves.cpu(), expected, atol=2e-3, rtol=2e-5):
        return "computed curves that differ from the CPU backend's"

    # A gradient for every weighting and frame. As in training, signs differ only between sets.
    weights = np.outer(np.resize([-1.0, 0.5], len(expected)), [1.0, 0.25, 0.5]) / scores.shape[1]
    grad_curves = torch.from_numpy(weights)[:, :, None, None] * (expected.abs() <= MAX_TOTAL_SCORE)
    expected_gradient = reference.backward(None, grad_curves, torch.float32)
    # The second factor selects the float64 bigram kernels, which a later gradient may need.
    factors = [1.0, 1024 * MAX_FLOAT32_GRADIENT] if batch.has_float32_bigram else [1.0]
    for factor in factors:
        grad_output = copy_to_device(factor * grad_curves, scores.device)
        gradient = batch.backward(None, grad_output, torch.float32).cpu().div_(factor)
        # Compare row by row, since `allclose` makes several copies of its arguments.
        rows = zip(gradient, expected_gradient, strict=True)
        if not all(torch.allclose(*pair, atol=2e-4, rtol=2e-4) for pair in rows):
            return "computed a gradient that differs from the CPU backend's"
    for graph in batch.shared_graphs if len(factors) > 1 else ():
        evict_float64_bigram(graph, scores.device)
    return None
