"""Measurement of a network's look-ahead (right context)."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.validation import LFMMIError, describe_value, validate_float, validate_int

_MAX_EDGES = 8  # the number of receptive-field edges to locate
# Magnitudes of an output change, relative to the largest output.
_ROUNDING_TOLERANCE = 2e-5  # the rounding error that later input can cause through a float32 FFT
_WEAK_CHANGE_THRESHOLD = 1e-3  # moderately above `_ROUNDING_TOLERANCE`
_PRECISION_THRESHOLD = 1e-5  # moderately above the resolution of float32
_PERTURBATION_SCALE = 30.0  # the magnitude of the input noise, in standard deviations of the input


def measure_look_ahead(
    network: Callable[..., Any],
    inputs: Tensor,
    *args: Any,
    input_shift: float = 1.0,
    subsampling: int | None = None,
) -> float:
    """Measure the maximum amount of input that `network` needs beyond the end of an output frame.

    `inputs` is perturbed from some frame on, and the first output frame that changes depends on
    that input. Bisection finds the last input frame of several output frames or chunks.
    Rounding errors, as from a convolution by FFT, are ignored.

    >>> centred = nn.Conv1d(4, 4, kernel_size=5, padding=2)
    >>> measure_look_ahead(lambda x: centred(x.mT).mT, torch.randn(1, 50, 4), input_shift=0.01)
    0.02

    Args:
        network: returns (B, T, V) scores, or a tuple that starts with them. A module is in
            `eval()` mode during the measurement.
        inputs: (B, frames, ...) real features or samples, several times as long as
            the look-ahead.
        *args: further arguments of the network, such as the lengths.
        input_shift: seconds per input frame or sample. By default the result is in input frames.
        subsampling: input frames per output frame. By default it is measured too.

    Returns:
        The look-ahead, or infinity if the first output frame depends on the end of the input.
    """
    validate_float("input_shift", input_shift, greater_than=0)
    if not isinstance(inputs, Tensor) or inputs.ndim < 2 or inputs.shape[1] < 8:
        raise LFMMIError(
            "inputs must be a tensor (batch, frames, ...) with at least 8 frames, not "
            f"{describe_value(inputs)}."
        )
    modules = list(network.modules()) if isinstance(network, nn.Module) else []
    modes = [module.training for module in modules]
    uses_cudnn = torch.backends.cudnn.enabled
    try:
        # cuDNN's FFT and Winograd convolutions let later input affect the rounding of earlier
        # output, in any precision.
        torch.backends.cudnn.enabled = False
        for module in modules:
            module.training = False
        with torch.no_grad():
            return (
                _measure_look_ahead_frames(
                    lambda x: _extract_scores(network(x, *args)), inputs, subsampling
                )
                * input_shift
            )
    finally:
        torch.backends.cudnn.enabled = uses_cudnn
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode


def _extract_scores(output: Any) -> Tensor:
    scores = output[0] if isinstance(output, tuple | list) else output
    if not isinstance(scores, Tensor) or scores.ndim != 3:
        raise LFMMIError(
            "network must return (batch, frames, units) scores, or a tuple that starts with them. "
            f"Got {describe_value(scores)}."
        )
    return scores


def _measure_look_ahead_frames(
    run_network: Callable[[Tensor], Tensor], inputs: Tensor, subsampling: int | None
) -> float:
    baseline = run_network(inputs.clone())
    if len(baseline) != len(inputs):
        raise LFMMIError(
            f"network returns shape {tuple(baseline.shape)} for a batch of {len(inputs)}. Its "
            "input and scores must be batch-first: wrap it in a function that transposes them."
        )
    if baseline.isnan().any():
        raise LFMMIError("The output of network contains NaN. Check its weights and inputs.")
    if not torch.equal(baseline, run_network(inputs.clone())):
        raise LFMMIError(
            "The output of network differs between two calls with the same inputs. Call "
            "network.eval() first."
        )
    noise = torch.randn(inputs.shape, generator=torch.Generator().manual_seed(0)).to(inputs)
    noise *= _PERTURBATION_SCALE * (float(inputs.std()) or 1.0)

    magnitude = float(baseline.nan_to_num(0, 0, 0).abs().max())
    tolerance = (
        _ROUNDING_TOLERANCE * magnitude
        + torch.finfo(baseline.dtype).eps * baseline.float().nan_to_num(0, 0, 0).abs()
    )

    @cache
    def find_first_change(start: int, exact: bool, factor: float = 1.0) -> tuple[int, float]:
        """Perturb the input from `start` on. Return the first changed frame and its change."""
        perturbed = torch.cat([inputs[:, :start], inputs[:, start:] + factor * noise[:, start:]], 1)
        output = run_network(perturbed)
        is_changed, distance = output != baseline, (output - baseline).abs()
        if not exact:
            is_changed &= ~(distance <= tolerance)
        if not len(frames := is_changed.any(dim=2).any(dim=0).nonzero()):
            return baseline.shape[1], 0.0
        return int(frames[0]), float(distance[:, frames[0]].nan_to_num().max())

    def find_edges(exact: bool) -> list[tuple[int, int, float]]:
        """Return edges as (output frame, last input frame it depends on, change magnitude)."""
        edges: list[tuple[int, int, float]] = []
        frame, last_input = baseline.shape[1], inputs.shape[1]
        while len(edges) < _MAX_EDGES and frame:
            last_input = (
                bisect_left(
                    range(last_input), frame, key=lambda index: find_first_change(index, exact)[0]
                )
                - 1
            )
            if last_input < 0:
                break
            frame, strength = find_first_change(last_input, exact)
            edges.append((frame, last_input, strength))
        return edges

    # If the receptive field has a sharp edge, the small changes beyond it are rounding errors.
    # If the dependence decays gradually instead, even a change in the last bit counts.
    edges = find_edges(exact=False)
    if max((edge[2] for edge in edges), default=0) < _WEAK_CHANGE_THRESHOLD * magnitude:
        edges = find_edges(exact=True)
    if not edges:
        raise LFMMIError("The output of network does not depend on its first argument, inputs.")

    # A mean over a long input changes measurably only if much of the input is perturbed. A backward
    # recurrence decays below float precision but is unbounded, which a NaN perturbation reveals.
    if edges[0][0] == 0 or find_first_change(inputs.shape[1] * 7 // 8, False)[0] == 0:
        return math.inf
    is_decaying = max(edge[2] for edge in edges) < _PRECISION_THRESHOLD * magnitude
    if is_decaying and find_first_change(edges[0][1], True, math.nan)[0] == 0:
        return math.inf
    if subsampling is None:
        # Use only inner edges, because the ends of the input truncate the others.
        inner_edges = [edge for edge in edges[1:] if edge[0]]
        if len(inner_edges) > 1:
            frames = inner_edges[0][0] - inner_edges[-1][0]
            input_frames = inner_edges[0][1] - inner_edges[-1][1]
        else:
            frames, input_frames = baseline.shape[1], inputs.shape[1]
        subsampling = max(round(input_frames / frames), 1)
    validate_int("subsampling", subsampling, minimum=1)
    return max(0, *(last_input + 1 - (frame + 1) * subsampling for frame, last_input, _ in edges))
