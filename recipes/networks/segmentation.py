"""Splitting a recording at its pauses, into windows like the clips that models are trained on.

A pretrained model normalises its whole input and attends to all of it. So long silence changes the
scores of the speech next to it, and silence alone is amplified until the model may emit words.

Pauses are found by stationarity instead of by level. That needs no estimate of the noise floor, and
does not discard a quiet speaker.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

_FRAME_SECONDS = 0.02  # the analysis frame, and the unit of the constants named *_FRAMES
_BAND_EDGES_HZ = 200, 800, 1400, 2000, 2800, 3600
_BLOCK_FRAMES = 3000  # frames per FFT call, which bounds the working memory
_MEDIAN_FRAMES = 9  # The median filter removes clicks of up to 80 ms.
_PEAK_FRAMES = 3001  # Levels are relative to the peak within 30 s on either side.
# The band level of 16-bit dither, for samples from -1 to 1. Lower levels are clamped to it.
_FLOOR_DB = -85.0

_MIN_PAUSE_FRAMES = 101  # 2 s. The length is odd, so that a sliding window has a centre.
_MARGIN_FRAMES = 25  # the part of a pause that stays with the adjacent speech
_PAUSE_RANGE_DB = 6.0  # the maximum variation of each band's level in a pause
_QUIET_DB = 20.0  # Quiet audio is at least this far below the peak.
_MIN_STEP_DB = 15.0  # the change of level at which adjacent segments are split
_RANGE_DB_PER_QUIET_DB = 0.5  # Further below the peak, a pause may vary more.
_MAX_PAUSE_RANGE_DB = 18.0  # Audio that varies more is no pause, however loud the peak is.

_MAX_UNSPLIT_FRAMES = 1500  # A longer segment is split into windows.
_MIN_WINDOW_FRAMES, _MAX_WINDOW_FRAMES = 350, 800
_CONTEXT_FRAMES = 100  # the overlap on either side of a window, whose scores are discarded
_CUT_FRAMES = 15  # A cut is centred in the quietest span of this length.


class Window(NamedTuple):
    """The output frames `start:end`, computed from the audio of `context_start:context_end`."""

    start: int
    end: int
    context_start: int
    context_end: int


def split_recording(samples: Tensor, sampling_rate: int, subsampling: int) -> list[list[Window]]:
    """Return the windows of each segment of the (N,) `samples`. Only pauses lie between segments.

    Args:
        subsampling: samples per output frame of the model.
    """
    hop = round(_FRAME_SECONDS * sampling_rate)
    frame_count, output_count = len(samples) // hop, -(-len(samples) // subsampling)
    if frame_count <= _MIN_PAUSE_FRAMES:
        return [[Window(0, output_count, 0, output_count)]]

    def convert_frame(frame: int) -> int:
        return output_count if frame == frame_count else frame * hop // subsampling

    power = _compute_band_power(samples[: frame_count * hop].view(-1, hop), sampling_rate)
    cut_costs = _extract_windows(power.sum(dim=0), _CUT_FRAMES).mean(dim=-1)
    return [
        [Window(*map(convert_frame, window)) for window in _split_segment(start, end, cut_costs)]
        for start, end in _find_segments(power, cut_costs)
    ]


def _compute_band_power(frames: Tensor, sampling_rate: int) -> Tensor:
    """Return the (bands, T) power of (T, hop) `frames`."""
    hop = frames.shape[1]
    frequencies, edges = torch.fft.rfftfreq(hop, 1 / sampling_rate), torch.tensor(_BAND_EDGES_HZ)
    filters = ((edges[:-1, None] <= frequencies) & (frequencies < edges[1:, None])).float()
    taper = torch.hann_window(hop)
    taper /= taper.norm()  # The power of each bin is then the variance of white noise.
    return torch.cat(
        [
            filters @ torch.fft.rfft(block.cpu().float() * taper).abs().square().T
            for block in frames.split(_BLOCK_FRAMES)
        ],
        dim=1,
    )


def _find_segments(power: Tensor, cut_costs: Tensor) -> list[tuple[int, int]]:
    """Return the frame spans between pauses. Long quiet spans become segments of their own."""
    power = _extract_windows(power, _MEDIAN_FRAMES).median(dim=-1).values
    band_levels = 10 * power.log10().clamp(min=_FLOOR_DB / 10)
    level = band_levels.amax(dim=0)
    peak = _compute_moving_max(level, _PEAK_FRAMES)

    # These describe the span of `_MIN_PAUSE_FRAMES` around each frame.
    band_maxima = _compute_moving_max(band_levels, _MIN_PAUSE_FRAMES)
    level_range = (band_maxima + _compute_moving_max(-band_levels, _MIN_PAUSE_FRAMES)).amax(dim=0)
    excess_depth = peak - band_maxima.amax(dim=0) - _QUIET_DB
    max_range = _PAUSE_RANGE_DB + _RANGE_DB_PER_QUIET_DB * excess_depth
    max_range = max_range.clamp(_PAUSE_RANGE_DB, _MAX_PAUSE_RANGE_DB)

    is_pause = _mark_spans(level_range < max_range, _MARGIN_FRAMES)
    if is_pause.all():  # Without any contrast, only the model can tell whether there is speech.
        return [(0, len(level))]
    is_quiet = _mark_spans(excess_depth > 0, _MARGIN_FRAMES) & ~is_pause
    # A short quiet span, such as reverberation, stays in the adjacent segment.
    is_quiet = _mark_spans(~_dilate_mask(~is_quiet, _MIN_PAUSE_FRAMES), 0)

    bounds = {0, len(level), *_find_edges(is_pause)}
    for edge in set(_find_edges(is_quiet)) - bounds:
        before, after = level[:edge][-_MIN_PAUSE_FRAMES:], level[edge:][:_MIN_PAUSE_FRAMES]
        if abs(before.max() - after.max()) >= _MIN_STEP_DB:  # Otherwise it is one speaker's speech.
            start = max(edge - _CUT_FRAMES, 0)
            bounds.add(start + int(cut_costs[start : edge + _CUT_FRAMES].argmin()))
    return [(start, end) for start, end in pairwise(sorted(bounds)) if not is_pause[start]]


def _find_edges(mask: Tensor) -> list[int]:
    """Return the indices at which `mask` differs from its previous value."""
    return (mask.diff().nonzero()[:, 0] + 1).tolist()


def _split_segment(start: int, end: int, cut_costs: Tensor) -> list[Window]:
    """Split the frames `start:end` at their quietest points. A point may still be in a word."""
    cuts = [start]
    if end - start > _MAX_UNSPLIT_FRAMES:
        while end - cuts[-1] > _MAX_WINDOW_FRAMES:
            earliest = cuts[-1] + _MIN_WINDOW_FRAMES
            latest = min(cuts[-1] + _MAX_WINDOW_FRAMES, end - _MIN_WINDOW_FRAMES)
            cuts.append(earliest + int(cut_costs[earliest:latest].argmin()))
    return [
        Window(a, b, max(a - _CONTEXT_FRAMES, start), min(b + _CONTEXT_FRAMES, end))
        for a, b in pairwise([*cuts, end])
    ]


def _mark_spans(is_centre: Tensor, margin: int) -> Tensor:
    """Return the union of the spans around `is_centre`, less `margin` frames at its inner ends."""
    is_centre = is_centre.clone()
    half_length = _MIN_PAUSE_FRAMES // 2  # A span that the recording truncates is too short.
    is_centre[:half_length] = is_centre[-half_length:] = False
    # One extra frame per side joins two spans across the frame in which the level steps.
    return ~_dilate_mask(~_dilate_mask(is_centre, _MIN_PAUSE_FRAMES + 2), 2 * margin + 3)


def _dilate_mask(mask: Tensor, length: int) -> Tensor:
    return _compute_moving_max(mask.float(), length).bool()


def _compute_moving_max(values: Tensor, length: int) -> Tensor:
    """Return the maximum of the odd number `length` of frames around each frame of `values`."""
    return max_pool1d(values[None], length, stride=1, padding=length // 2)[0]


def _extract_windows(values: Tensor, length: int) -> Tensor:
    """Return the odd number `length` of frames around each frame of `values`, in a new axis."""
    return pad(values[None], (length // 2, length // 2), "reflect")[0].unfold(-1, length, 1)
