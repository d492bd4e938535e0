"""Tensor transfers between the host and a GPU, with minimal synchronisation."""

import numpy as np
import torch
from torch import Tensor

# Values of `torch.device.type`.
GPU_DEVICE_TYPE = "cuda"  # NVIDIA's, and AMD's too
NO_FLOAT64_DEVICE_TYPE = "mps"


def get_result_device(scores: Tensor) -> torch.device:
    """Return the device for float64 results: that of `scores`, or the CPU if it lacks float64."""
    return torch.device("cpu") if scores.device.type == NO_FLOAT64_DEVICE_TYPE else scores.device


def as_tensor(array: Tensor | np.ndarray) -> Tensor:
    """Convert `array` to a tensor. Unlike `torch.as_tensor`, ignore the default device."""
    return array if isinstance(array, Tensor) else torch.from_numpy(array)


def copy_to_device(array: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device`. A copy to a GPU is asynchronous, on the current stream."""
    tensor = as_tensor(array)
    if device.type == GPU_DEVICE_TYPE and tensor.device.type == "cpu":
        # Torch keeps pinned memory until the GPU has read it.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def record_current_stream(tensor: Tensor, is_new: bool) -> None:
    """Make the cached `tensor` safe to use on the current stream, whichever stream uploaded it."""
    if tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.device)
        if is_new:
            stream.synchronize()
        tensor.record_stream(stream)


def copy_to_host(scores: Tensor) -> Tensor:
    """Copy `scores` to the CPU once for several consumers, which validate a non-tensor later."""
    return scores.detach().cpu() if isinstance(scores, Tensor) else scores


class DeferredChecks:
    """Checks that would each synchronise with a GPU, postponed until all work is in its queue.

    That work proceeds as if every check passes. If one fails, the caller discards the results and
    repeats the work with immediate checks, which raise the error or fall back to the CPU.

    Attributes:
        is_open: whether checks can still be added.
        has_failed: whether a check is known to have failed. It is final after `evaluate_checks`.
    """

    def __init__(self) -> None:
        self.is_open, self.has_failed = True, False
        self._failure_masks: list[Tensor] = []

    def add_check(self, failure_mask: Tensor) -> None:
        """Add the check that `failure_mask` (B,) is all 0."""
        self._failure_masks.append(failure_mask)

    def evaluate_checks(self, *tensors: Tensor) -> list[np.ndarray]:
        """Evaluate the checks, and return `tensors`, each (B,) integers, as arrays.

        All tensors on a GPU are transferred to the host in one copy.
        """
        self.is_open = False
        rows = [tensor.long() for tensor in (*tensors, *self._failure_masks)]
        device_rows = [row for row in rows if row.device.type != "cpu"]
        copies = iter(torch.stack(device_rows).cpu() if device_rows else ())
        arrays = [(row if row.device.type == "cpu" else next(copies)).numpy() for row in rows]
        self.has_failed |= any(mask.any() for mask in arrays[len(tensors) :])
        return arrays[: len(tensors)]
