"""Conversion of a user's array of audio samples to mono float32."""

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from lfmmi_plugin.utils.validation import LFMMIError, describe_value

_MAX_CHANNELS = 8
_MAX_FLOAT_AMPLITUDE = 10.0  # Lossy codecs and mixing exceed 1, but not by 20 dB.
_PCM_TYPES = np.uint8, np.int8, np.int16, np.int32


def convert_samples(samples: ArrayLike | Tensor) -> np.ndarray:
    """Return `samples` as (N,) float32 with a full scale of 1, averaged over the channels.

    >>> convert_samples(np.array([[16384, 0], [-32768, -32768]], np.int16)).tolist()
    [0.25, -1.0]

    Args:
        samples: an array, tensor or list of shape (N,), (N, channels) or (channels, N). It holds
            floats between -1 and 1, or PCM that spans the range of its integer type.
    """
    if isinstance(samples, Tensor):
        samples = (samples.float() if samples.is_floating_point() else samples).numpy(force=True)
    if isinstance(samples, bytes | bytearray):
        raise LFMMIError(
            "the audio samples are bytes, whose encoding is unknown. For 16-bit PCM, pass "
            "numpy.frombuffer(data, numpy.int16).reshape(-1, channel_count)."
        )
    try:
        array = np.asarray(samples)
    except ValueError as error:
        raise LFMMIError(f"the audio samples must form an array: {error}") from None
    if array.dtype.kind not in "fiu":
        raise LFMMIError(
            f"the audio samples must be floats or integers, not {describe_value(samples)}."
        )
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > _MAX_CHANNELS):
        raise LFMMIError(
            "the audio samples must have the shape (N,), (N, channels) or (channels, N), with at "
            f"most {_MAX_CHANNELS} channels, not {array.shape}."
        )
    if not array.size:
        return np.zeros(0, np.float32)
    audio = _scale_samples(array)
    if audio.ndim == 1:
        return audio
    return audio.mean(axis=1 if audio.shape[1] <= _MAX_CHANNELS else 0)


def _scale_samples(array: np.ndarray) -> np.ndarray:
    """Return the non-empty `array` as float32 with a full scale of 1."""
    peak = max(float(array.max()), -float(array.min()))
    if not np.isfinite(peak):
        raise LFMMIError("the audio samples contain NaN or infinity. Repair or remove them.")
    if array.dtype.kind == "f":
        if peak <= _MAX_FLOAT_AMPLITUDE:
            return array.astype(np.float32, copy=False)
    elif array.dtype.type in _PCM_TYPES and not _is_widened_int16(array, peak):
        limits = np.iinfo(array.dtype.type)
        full_scale = (limits.max - limits.min + 1) // 2
        return (array.astype(np.float32) - (limits.min + full_scale)) / full_scale
    elif peak == 0:
        return array.astype(np.float32)
    raise LFMMIError(
        f"the audio samples are {array.dtype.name} with a peak of {peak:g}, so their full scale is "
        "unknown. Pass floats between -1 and 1 (divide 16-bit values by 32768), or an int16 array."
    )


def _is_widened_int16(array: np.ndarray, peak: float) -> bool:
    """Return whether `array` may be int16 values in int32. In 24-bit PCM the low byte is 0."""
    return array.dtype.type is np.int32 and peak <= 2**15 and bool((array & 0xFF).any())
