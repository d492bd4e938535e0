"""The kernels before and after the recursions, which process all frames in parallel.

    forward    `scan_scores`, the recursions, `write_total_scores`
    backward   `write_seeds`, the recursions, `write_gradient`

A batch has N graph sets, each with three weightings. The recursions write each `Z_t` to `sums`
(N, 3, B, T), and read each `g_t / Z_t` from `seeds`, as extended-range numbers. `ALL_PATHS` needs
no recursion, so these kernels compute it directly, as the graph set `all_paths_index`.
"""

import triton.language as tl

from .. import total_scores
from .bigram_kernels import OCCUPANCY_BITS
from .extended_range import (
    INFINITY,
    LN_2,
    MAX_GROWTH,
    MIN_EXACT_EXPONENT,
    PACKED_ONE,
    pack_extended,
    unpack_extended,
)
from .launch import define_kernel
from .sparse_kernels import FIXED_POINT_BITS

_MAX_TOTAL_SCORE = tl.constexpr(total_scores.MAX_TOTAL_SCORE)
# The tile shape of a program that reads scores.
TILE_FRAMES, TILE_UNITS = tl.constexpr(4), tl.constexpr(128)
_BLOCK_FRAMES = tl.constexpr(512)  # the frames per loop iteration of a per-utterance program


@define_kernel("max_length", "used_count")
def scan_scores(
    scores, row_stride, frame_stride, scale_bits, lengths, frame_shifts, batch_size, frame_count,
    unit_count, is_used, used_count, max_length, out_of_range_flags,
    HAS_BIGRAM: tl.constexpr, HAS_ALL_PATHS: tl.constexpr,
):  # fmt: skip
    """Write each frame's log2 scaling to `frame_shifts`, and 0 past an utterance's length.

    `frame_shifts[0]` is an integer near the maximum scaled score, which all recursions subtract.
    With a bigram, the maximum is over the units that `is_used` (used_count,) flags.
    `frame_shifts[1]` is the frame's log-sum. `out_of_range_flags` (B,) is set for an utterance with
    a NaN or out-of-range score, or with more than `max_length` frames.
    """
    block_count = tl.cdiv(frame_count, TILE_FRAMES)
    row = (tl.program_id(0) // block_count).to(tl.int64)
    t = (tl.program_id(0) % block_count * TILE_FRAMES + tl.arange(0, TILE_FRAMES)).to(tl.int64)
    length, scale = tl.load(lengths + row), scale_bits.to(tl.float64, bitcast=True)
    is_valid = t < length
    scores += row * row_stride + t[:, None] * frame_stride
    frame_shifts += row * frame_count + t

    # 1. The maximum over all units, with NaN counted as +inf, and the maximum over the bigram's.
    dtype: tl.constexpr = tl.float64 if scores.dtype.element_ty == tl.float64 else tl.float32
    maxima = tl.full([TILE_FRAMES, TILE_UNITS], -INFINITY, dtype)
    used_maxima = maxima
    for first in range(0, unit_count, TILE_UNITS):
        unit = first + tl.arange(0, TILE_UNITS)[None, :]
        score = tl.load(scores + unit, is_valid[:, None] & (unit < unit_count), -INFINITY).to(dtype)
        maxima = tl.maximum(maxima, tl.where(score == score, score, INFINITY))
        if HAS_BIGRAM:
            is_counted = tl.load(is_used + unit, unit < used_count, 0) != 0
            used_maxima = tl.where(is_counted & (score > used_maxima), score, used_maxima)
    max_score = tl.max(maxima, 1).to(tl.float64) * scale
    frame_shift = max_score
    if HAS_BIGRAM:
        frame_shift = tl.max(used_maxima, 1).to(tl.float64) * scale
        frame_shift = tl.where(frame_shift > -INFINITY, frame_shift, max_score)
    is_empty = max_score == -INFINITY
    in_range = (tl.abs(max_score) * LN_2 <= _MAX_TOTAL_SCORE) & (
        (max_score - frame_shift) * length < MAX_GROWTH
    )
    if (tl.min((in_range | is_empty).to(tl.int32), 0) == 0) | (length > max_length):
        tl.store(out_of_range_flags + row, 1)
    tl.store(frame_shifts, tl.where(in_range, tl.floor(frame_shift), 0.0), t < frame_count)

    # 2. The log-sum.
    if HAS_ALL_PATHS:
        max_score = tl.where(in_range, max_score, 0.0)
        total = tl.zeros([TILE_FRAMES, TILE_UNITS], tl.float64)
        for first in range(0, unit_count, TILE_UNITS):
            unit = first + tl.arange(0, TILE_UNITS)[None, :]
            score = tl.load(scores + unit, is_valid[:, None] & (unit < unit_count), -INFINITY)
            total += tl.exp2(score.to(tl.float64) * scale - max_score[:, None])
        log_sum = tl.where(is_valid, tl.log2(tl.sum(total, 1)) + max_score, 0.0)
        tl.store(frame_shifts + batch_size.to(tl.int64) * frame_count, log_sum, t < frame_count)


@define_kernel("all_paths_index")
def write_total_scores(
    lengths,
    frame_shifts,
    batch_size,
    frame_count,
    all_paths_index,
    sums,
    curves,
    totals,
    out_of_range_flags,
):
    """Write each `log Z_t` to `curves` (N, 3, B, T), and the last of `ended` to `totals` (N, B).

    Frames past an utterance's length repeat its last value. `out_of_range_flags` is set where a
    `Z_t` is out of range. The grid is (B, 3 * N).
    """
    row, curve_index = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    length, is_all_paths = tl.load(lengths + row), curve_index // 3 == all_paths_index
    frame_shifts += (is_all_paths.to(tl.int64) * batch_size + row) * frame_count
    offset = (curve_index * batch_size + row) * frame_count
    shift_sum = tl.zeros([], tl.float64)
    for first in range(0, frame_count, _BLOCK_FRAMES):
        t = first + tl.arange(0, _BLOCK_FRAMES)
        in_bounds, last_frame = t < frame_count, tl.minimum(t, length - 1)
        frame_shift = tl.load(frame_shifts + t, in_bounds, 0.0)
        scaling = shift_sum + tl.cumsum(frame_shift, 0)
        shift_sum += tl.sum(frame_shift, 0)
        if is_all_paths:
            total = tl.where((scaling > -INFINITY) & (last_frame >= 0), PACKED_ONE, 0).to(tl.int64)
            tl.store(sums + offset + t, total, in_bounds)
        else:
            total = tl.load(sums + offset + last_frame, in_bounds & (last_frame >= 0), 0)
        value, exponent = unpack_extended(total)
        log_z = tl.where(total != 0, tl.log(value) + (scaling + exponent) * LN_2, -INFINITY)
        tl.store(curves + offset + t, log_z, in_bounds)
        is_total = t == tl.where(curve_index % 3 == 0, frame_count - 1, -1)
        tl.store(totals + curve_index // 3 * batch_size + row + t * 0, log_z, is_total)
        in_range = (exponent >= MIN_EXACT_EXPONENT) & (tl.abs(log_z) <= _MAX_TOTAL_SCORE)
        if tl.min((in_range | (total == 0)).to(tl.int32), 0) == 0:
            tl.store(out_of_range_flags + row, 1)


@define_kernel("set_count")
def write_seeds(
    lengths, batch_size, frame_count, set_count, grad_curves, sums, seeds, suffix_sums, norms
):
    """Write each `g_t / Z_t` to `seeds`, where `g` is `grad_curves` (N, 3, B, T) over its L1 norm.

    A total score of -inf gets no gradient, and the padding's gradient moves to the last frame.
    `suffix_sums` (N, B, T) gets each graph set's sum of `g` from each frame on. `norms` (1 + N, B)
    gets each utterance's norm, and then each graph set's norm, or inf if its signs are mixed.
    """
    row, weighting = tl.program_id(0).to(tl.int64), tl.arange(0, 4)[:, None]
    length, set_stride = tl.load(lengths + row), 3 * batch_size.to(tl.int64) * frame_count
    offset = (weighting * batch_size + row) * frame_count
    block_count = tl.cdiv(frame_count, _BLOCK_FRAMES)

    # 1. The norms.
    norm = tl.zeros([], tl.float64)
    for index in range(set_count):
        positive, negative = tl.zeros([], tl.float64), tl.zeros([], tl.float64)
        for block in range(block_count):
            t = block * _BLOCK_FRAMES + tl.arange(0, _BLOCK_FRAMES)[None, :]
            in_bounds, last_frame = (weighting < 3) & (t < frame_count), tl.minimum(t, length - 1)
            total = tl.load(
                sums + index * set_stride + offset + last_frame, in_bounds & (last_frame >= 0), 0
            )
            g = tl.load(grad_curves + index * set_stride + offset + t, total != 0, 0.0)
            positive += tl.sum(tl.where(g < 0, 0.0, g))
            negative -= tl.sum(tl.where(g < 0, g, 0.0))
        norm += positive + negative
        set_norm = tl.where((positive > 0) & (negative > 0), INFINITY, positive + negative)
        tl.store(norms + (1 + index) * batch_size + row, set_norm)
    tl.store(norms + row, norm)

    # 2. The seeds, in reverse frame order. They are 0 if `norm` is 0 or not finite.
    is_usable = (norm > 0) & (norm < INFINITY)
    for index in range(set_count):
        later_sum = tl.zeros([4, 1], tl.float64)
        for block in range(block_count - 1, -1, -1):
            t = block * _BLOCK_FRAMES + tl.arange(0, _BLOCK_FRAMES)[None, :]
            in_bounds, last_frame = (weighting < 3) & (t < frame_count), tl.minimum(t, length - 1)
            total = tl.load(
                sums + index * set_stride + offset + last_frame, in_bounds & (last_frame >= 0), 0
            )
            g = tl.load(grad_curves + index * set_stride + offset + t, total != 0, 0.0)
            g = tl.where(is_usable, g / norm, 0.0)
            suffix_sum = later_sum + tl.cumsum(g, 1, reverse=True)
            later_sum += tl.sum(g, 1, keep_dims=True)
            value, exponent = unpack_extended(total)
            ratio = tl.where(total != 0, tl.where(t == length - 1, suffix_sum, g) / value, 0.0)
            tl.store(
                seeds + index * set_stride + offset + t, pack_extended(ratio, -exponent), in_bounds
            )
            sums_offset = (index * batch_size + row) * frame_count + t
            tl.store(suffix_sums + sums_offset, tl.sum(suffix_sum, 0, True), t < frame_count)


@define_kernel("all_paths_index", "bigram_index", "blank")
def write_gradient(
    scores, row_stride, frame_stride, scale_bits, lengths, frame_shifts, batch_size, frame_count,
    unit_count, gradient, norms, suffix_sums, occupancies, all_paths_index, bigram_index,
    token_occupancies, blank_occupancies, blank,
    HAS_SPARSE: tl.constexpr, HAS_ALL_PATHS: tl.constexpr, BIGRAM_WIDTH: tl.constexpr,
):  # fmt: skip
    """Sum the occupancies of all graph sets in float64, and write `gradient` (B, T, V).

    `occupancies` (B, T, V) are those of the sparse kernels, in fixed point. The bigram's are
    (B, T + 1, BIGRAM_WIDTH) each. All `blank_occupancies` of a frame belong to the unit `blank`.
    """
    block_count = tl.cdiv(frame_count, TILE_FRAMES)
    row = (tl.program_id(0) // block_count).to(tl.int64)
    t = (tl.program_id(0) % block_count * TILE_FRAMES + tl.arange(0, TILE_FRAMES)[:, None]).to(
        tl.int64
    )
    is_valid, scale = t < tl.load(lengths + row), scale_bits.to(tl.float64, bitcast=True)
    frame, set_stride = row * frame_count + t, batch_size.to(tl.int64) * frame_count
    factor = tl.load(norms + row) * (scale * LN_2)

    if BIGRAM_WIDTH:
        token_occupancies += (frame + row) * BIGRAM_WIDTH
        blank_occupancies += (frame + row) * BIGRAM_WIDTH
        blanks = tl.zeros([TILE_FRAMES, TILE_UNITS], tl.float64)
        tokens = tl.zeros([TILE_FRAMES, TILE_UNITS], tl.float64)
        for first in range(0, BIGRAM_WIDTH, TILE_UNITS):
            unit = first + tl.arange(0, TILE_UNITS)[None, :]
            blanks += tl.load(blank_occupancies + unit, is_valid & (unit < BIGRAM_WIDTH), 0.0)
            tokens += tl.load(token_occupancies + unit, is_valid & (unit < BIGRAM_WIDTH), 0.0)
        blank_total = tl.sum(blanks, 1, keep_dims=True)
        bigram_factor = tl.full([TILE_FRAMES, 1], 0.5**OCCUPANCY_BITS, tl.float64)
        if token_occupancies.dtype.element_ty == tl.float32:
            # A frame's occupancies must sum to `expected`. Rescaling them removes float32 drift.
            expected = tl.load(suffix_sums + bigram_index * set_stride + frame, is_valid, 0.0)
            actual = blank_total + tl.sum(tokens, 1, keep_dims=True)
            bigram_factor = tl.where(actual != 0, expected / actual, 0.0)
    if HAS_ALL_PATHS:
        log_sum = tl.load(frame_shifts + set_stride + frame, is_valid, 0.0)
        softmax_factor = tl.load(suffix_sums + all_paths_index * set_stride + frame, is_valid, 0.0)

    for first in range(0, unit_count, TILE_UNITS):
        unit = first + tl.arange(0, TILE_UNITS)[None, :]
        is_score = is_valid & (unit < unit_count)
        total = tl.zeros([TILE_FRAMES, TILE_UNITS], tl.float64)
        if HAS_SPARSE:
            fixed_point = tl.load(occupancies + frame * unit_count + unit, is_score, 0)
            total += fixed_point.to(tl.float64) * 0.5**FIXED_POINT_BITS
        if BIGRAM_WIDTH:
            token = tl.load(token_occupancies + unit, is_valid & (unit < BIGRAM_WIDTH), 0.0)
            total += tl.where(unit == blank, blank_total, token.to(tl.float64)) * bigram_factor
        if HAS_ALL_PATHS:
            score = tl.load(
                scores + row * row_stride + t * frame_stride + unit, is_score, -INFINITY
            )
            softmax = tl.exp2(score.to(tl.float64) * scale - log_sum)
            total += tl.where(softmax_factor != 0, softmax * softmax_factor, 0.0)
        # A norm that is not finite gives NaN, so that a GradScaler detects the overflow.
        is_output = (t < frame_count) & (unit < unit_count)
        tl.store(gradient + frame * unit_count + unit, total * factor, is_output)
