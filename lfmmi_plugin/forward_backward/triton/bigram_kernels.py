"""The recursions for a smoothed bigram, as one matrix product per frame. See `../bigram.py`.

Alphas are scaled floats. Each frame is multiplied by a power of 2, `c_t`, that brings the sum of
the previous frame's alphas to about `2**_ALPHA_BITS`. With `seed = g_t / Z_t`, the backward
recursion is:

    r_t          = c_t * e_t * beta_token_t
    beta_blank_t = W @ r_{t+1} + c_{t+1} * e_{t+1}[blank] * beta_blank_{t+1} + seed of `ongoing`
    beta_token_t = beta_blank_t + self_loops * r_{t+1}

Column `start_index` of `W` holds the final weights. So the forward product also computes the total
score `ended`, and the backward product adds the seed of `ended`, stored in `r[start_index]`.

A program has a tile of COLUMNS units and ROWS utterances, and the grid is (unit tiles, utterance
tiles). The programs of an utterance tile exchange each frame's vector through memory. With several
unit tiles, a multi-step launch needs a barrier across programs, and so a cooperative launch.
"""

import triton
import triton.language as tl

from .extended_range import (
    INFINITY,
    compute_exp2,
    compute_power_of_two,
    pack_extended,
    unpack_extended,
)
from .launch import INTERPRETED, define_kernel

_INTERPRETED, _ALPHA_BITS = tl.constexpr(INTERPRETED), tl.constexpr(40)
OCCUPANCY_BITS = tl.constexpr(20)  # Betas are scaled by 2**20, to the middle of float32's range.


@triton.jit
def _signal_programs(counter, IS_SINGLE_TILE: tl.constexpr):
    """Arrive at the barrier across the grid's first axis, which publishes all earlier stores."""
    tl.debug_barrier()
    if not IS_SINGLE_TILE:
        tl.atomic_add(counter, 1, sem="release")


@triton.jit
def _wait_for_programs(counter, signal_count, IS_SINGLE_TILE: tl.constexpr):
    """Wait until every program has signalled `signal_count` times."""
    if not IS_SINGLE_TILE:
        while tl.atomic_add(counter, 0, sem="acquire") < signal_count * tl.num_programs(0):
            pass
        tl.debug_barrier()


@triton.jit
def _load_resident_weights(
    matrix, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, RESIDENT: tl.constexpr
):
    """Load this program's tile of `matrix` if `RESIDENT`, and otherwise return its row pointers.

    `matrix` is (outputs, inputs), or (inputs, outputs) if there is a single tile: the threads of a
    warp then have different outputs, and sum without shuffles.
    """
    output = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if COLUMNS == WIDTH:
        return tl.load(matrix + output[:, None] * WIDTH + output[None, :])
    elif RESIDENT:  # (WIDTH / BLOCK, COLUMNS, BLOCK): each warp takes a block of the inputs.
        first = tl.arange(0, WIDTH // BLOCK)[:, None, None] * BLOCK
        inputs = first + tl.arange(0, BLOCK)[None, None, :]
        return tl.load(matrix + output[None, :, None] * WIDTH + inputs)
    else:
        return matrix + output[:, None] * WIDTH


@triton.jit
def _add_pairs(first_left, second_left, first_right, second_right):
    return first_left + first_right, second_left + second_right


@triton.jit
def _multiply_tile(
    weights, vectors, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    RESIDENT: tl.constexpr, PRECISION: tl.constexpr, WITH_SUMS: tl.constexpr,
):  # fmt: skip
    """Return the (COLUMNS, ROWS) tile of `weights` times the vectors at the pointers `vectors`.

    `vectors` is (1, ROWS). The second result has the shape of the first, and holds each vector's
    sum if `WITH_SUMS`.
    """
    dtype: tl.constexpr = vectors.dtype.element_ty
    if COLUMNS == WIDTH:
        vector = tl.load(vectors + tl.arange(0, WIDTH)[:, None])
        products, terms = weights * vector, tl.broadcast_to(vector, weights.shape)
    elif RESIDENT:
        first = tl.arange(0, WIDTH // BLOCK)[:, None, None] * BLOCK
        inputs = first + tl.arange(0, BLOCK)[None, :, None]
        block = tl.load(vectors[None, :, :] + inputs, cache_modifier=".cg")
        products = tl.dot(weights, block, input_precision=PRECISION)
        terms = tl.dot(tl.full(weights.shape, 1, dtype), block, input_precision=PRECISION)
    else:
        index = tl.arange(0, BLOCK)
        product = tl.zeros([COLUMNS, vectors.shape[1]], dtype)
        terms = tl.zeros([BLOCK, vectors.shape[1]], dtype)
        for first in range(0, WIDTH, BLOCK):
            block = tl.load(vectors + first + index[:, None], cache_modifier=".cg")
            tile = tl.load(weights + first + index[None, :])
            product += tl.dot(tile, block, input_precision=PRECISION, out_dtype=dtype)
            terms += block
        sums = tl.broadcast_to(tl.sum(terms, 0, keep_dims=True), product.shape)

    if RESIDENT:
        # A fused reduction needs half the barriers of two, but is slow in the interpreter.
        if WITH_SUMS and not _INTERPRETED:
            product, sums = tl.reduce((products, terms), 0, _add_pairs)
        else:
            product, sums = tl.sum(products, 0), tl.sum(terms, 0)
        if COLUMNS == WIDTH:
            product, sums = product[:, None], sums[:, None]
    return product, sums


@triton.jit
def _is_below(index, limit):
    """Return `0 <= index < limit`. Triton's interpreter rejects a scalar comparison as a mask."""
    return tl.minimum(index, limit - 1 - index) >= 0


@triton.jit
def _load_frame(scores, frame_stride, frame_shifts, unit, is_start, blank, unit_count, t, length):
    """Load frame `t`'s token and blank scores, or -inf out of bounds, and its `frame_shifts`."""
    is_valid = _is_below(t, length)
    scores += t.to(tl.int64) * frame_stride
    is_token = is_valid & (unit < unit_count) & ~is_start
    token_score = tl.load(scores + unit, is_token, -INFINITY)
    blank_score = tl.load(scores + blank, _is_below(blank, is_valid * unit_count), -INFINITY)
    return token_score, blank_score, tl.load(frame_shifts + t, is_valid, 0.0)


@triton.jit
def _compute_emission(score, scale, frame_shift, dtype: tl.constexpr):
    """Return `exp(scale * score) / 2**frame_shift`, clamped for units that no path reads."""
    value, exponent = compute_exp2(score.to(tl.float64) * scale - frame_shift, dtype)
    return value * compute_power_of_two(tl.minimum(exponent, 1)).to(dtype)


@triton.jit
def _load_seed(seeds, t, length, exponent, dtype: tl.constexpr):
    """Load frame `t`'s seed, scaled for alphas that are stored divided by `2**exponent`."""
    value, seed_exponent = unpack_extended(tl.load(seeds + t, _is_below(t, length), 0))
    return (value * compute_power_of_two(seed_exponent + exponent + OCCUPANCY_BITS)).to(dtype)


@define_kernel("start_index", "blank", "first_row", "first_step", "end_step")
def run_forward(
    scores, row_stride, frame_stride, scale_bits, lengths, frame_shifts, batch_size, frame_count,
    unit_count, matrix, self_loops, start_index, blank, tokens, totals, exponents, sums, counters,
    first_row, first_step, end_step, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, RESIDENT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Run the steps `first_step` to `end_step - 1`, within -1 to T. Step -1 only initialises.

    Step `t` writes the total scores of frame `t - 1` to `sums` (3, B, T), and computes frame `t`.
    Its alphas go to `tokens[:, t]` and `totals[:, t + 1]`, divided by `2**exponents[:, t + 1]`.
    These three buffers have T + 1 frames. `blank` is negative if there is no blank.
    """
    dtype: tl.constexpr = matrix.dtype.element_ty
    unit = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    index = first_row + tl.program_id(1) * ROWS + tl.arange(0, ROWS)[None, :]
    row = tl.minimum(index, batch_size - 1).to(tl.int64)
    length = tl.load(lengths + row, index < batch_size, -1).to(tl.int32)
    scale, self_loop = scale_bits.to(tl.float64, bitcast=True), tl.load(self_loops + unit)
    weights = _load_resident_weights(matrix, WIDTH, COLUMNS, BLOCK, RESIDENT)
    scores += row * row_stride
    frame_shifts += row * frame_count
    sums += row * frame_count
    tokens += row * (frame_count + 1) * WIDTH
    totals += row * (frame_count + 1) * WIDTH
    exponents += row * (frame_count + 1)
    weighting_stride = batch_size.to(tl.int64) * frame_count
    is_start, counter = unit == start_index, counters + first_row + tl.program_id(1)

    start = tl.maximum(first_step, 0).to(tl.int64)
    is_resumed = _is_below(start - 1, length)
    token = tl.load(tokens + (start - 1) * WIDTH + unit, is_resumed, 0.0)
    total = tl.load(totals + start * WIDTH + unit, is_resumed, 0.0)
    total = tl.where(is_start & (start == 0), 2.0**_ALPHA_BITS, total)
    exponent = tl.load(exponents + start + unit * 0, is_resumed, -_ALPHA_BITS)
    if first_step < 0:
        tl.store(totals + unit, total, length >= 0)
        tl.store(exponents + unit * 0, exponent, is_start & (length >= 0))
        _signal_programs(counter, COLUMNS == WIDTH)

    next_frame = _load_frame(
        scores, frame_stride, frame_shifts, unit, is_start, blank, unit_count, start, length
    )
    for step in range(tl.minimum(end_step, tl.max(length) + 1) - start):
        t = start + step
        token_score, blank_score, frame_shift = next_frame
        next_frame = _load_frame(
            scores, frame_stride, frame_shifts, unit, is_start, blank, unit_count, t + 1, length
        )
        emission = _compute_emission(token_score, scale, frame_shift, dtype)
        blank_emission = _compute_emission(blank_score, scale, frame_shift, dtype)
        _wait_for_programs(counter, t - first_step, COLUMNS == WIDTH)
        vectors = totals + t * WIDTH
        product, norm = _multiply_tile(
            weights, vectors, WIDTH, COLUMNS, BLOCK, RESIDENT, PRECISION, True
        )

        norm = tl.where(t <= length, norm, 0.0).to(tl.float64)
        norm_exponent = (norm.to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023
        shift = tl.where(norm > 0, norm_exponent - _ALPHA_BITS, 0)
        factor = compute_power_of_two(-shift).to(dtype)
        token = (product + token * self_loop) * factor * emission
        total = token + total * factor * blank_emission
        tl.store(totals + (t + 1) * WIDTH + unit, total, t < length)
        _signal_programs(counter, COLUMNS == WIDTH)

        tl.store(tokens + t * WIDTH + unit, token, t < length)
        has_frame, ongoing = is_start & _is_below(t - 1, length), pack_extended(norm, exponent)
        frame_sums = sums + (t - 1) + unit * 0
        tl.store(frame_sums, pack_extended(product.to(tl.float64), exponent), has_frame)
        tl.store(frame_sums + weighting_stride, ongoing, has_frame)
        tl.store(frame_sums + 2 * weighting_stride, ongoing, has_frame)
        exponent += shift
        tl.store(exponents + (t + 1) + unit * 0, exponent, is_start & (t < length))


@define_kernel("start_index", "blank", "first_row", "first_step", "end_step")
def run_backward(
    scores, row_stride, frame_stride, scale_bits, lengths, frame_shifts, batch_size, frame_count,
    unit_count, matrix, self_loops, start_index, blank, tokens, totals, exponents, seeds, exchange,
    counters, first_row, first_step, end_step, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, RESIDENT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Run the steps `end_step - 1` down to `first_step`, within T to 0.

    Step `t` replaces `tokens[:, t]` by the occupancies of frame `t`'s token states, and
    `totals[:, t]` by those of its blank states. `exchange` (B, 3, WIDTH) holds a double buffer for
    `r`, followed by the blank's term of `beta_blank`.
    """
    dtype: tl.constexpr = matrix.dtype.element_ty
    unit = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    index = first_row + tl.program_id(1) * ROWS + tl.arange(0, ROWS)[None, :]
    row = tl.minimum(index, batch_size - 1).to(tl.int64)
    length = tl.load(lengths + row, index < batch_size, -1).to(tl.int32)
    scale, self_loop = scale_bits.to(tl.float64, bitcast=True), tl.load(self_loops + unit)
    weights = _load_resident_weights(matrix, WIDTH, COLUMNS, BLOCK, RESIDENT)
    scores += row * row_stride
    frame_shifts += row * frame_count
    seeds += row * frame_count
    tokens += row * (frame_count + 1) * WIDTH
    totals += row * (frame_count + 1) * WIDTH
    exponents += row * (frame_count + 1)
    exchange += row * 3 * WIDTH
    weighting_stride = batch_size.to(tl.int64) * frame_count
    is_start, counter = unit == start_index, counters + first_row + tl.program_id(1)

    last = tl.minimum(end_step - 1, tl.max(length)).to(tl.int64)
    r = tl.load(exchange + (last + 1) % 2 * WIDTH + unit, last < length, 0.0)
    blank_term = tl.load(exchange + 2 * WIDTH + unit, last < length, 0.0)
    exponent = tl.load(exponents + last + 1, last < length, 0)
    next_frame = _load_frame(
        scores, frame_stride, frame_shifts, unit, is_start, blank, unit_count, last, length
    )
    for step in range(last + 1 - first_step):
        t = last - step
        token_score, blank_score, frame_shift = next_frame
        next_frame = _load_frame(
            scores, frame_stride, frame_shifts, unit, is_start, blank, unit_count, t - 1, length
        )
        token = tl.load(tokens + t * WIDTH + unit, t < length, 0.0)
        previous_total = tl.load(totals + t * WIDTH + unit, t < length, 0.0)
        previous_exponent = tl.load(exponents + t, t <= length, 0)
        previous_ended_seed = _load_seed(seeds, t - 1, length, previous_exponent, dtype)
        seed = _load_seed(seeds + weighting_stride, t, length, exponent, dtype)
        seed += _load_seed(seeds + 2 * weighting_stride, t, length, exponent, dtype)
        emission = _compute_emission(token_score, scale, frame_shift, dtype)
        blank_emission = _compute_emission(blank_score, scale, frame_shift, dtype)
        _wait_for_programs(counter, step, COLUMNS == WIDTH)
        vectors = exchange + (t + 1) % 2 * WIDTH
        product, _ = _multiply_tile(
            weights, vectors, WIDTH, COLUMNS, BLOCK, RESIDENT, PRECISION, False
        )

        factor = compute_power_of_two(tl.where(t < length, previous_exponent - exponent, 0)).to(
            dtype
        )
        beta_blank = tl.where(t < length, product + blank_term + seed, 0.0)
        beta_token = beta_blank + self_loop * r
        r = tl.where(is_start, previous_ended_seed, beta_token * emission * factor)
        blank_term = beta_blank * blank_emission * factor
        tl.store(exchange + t % 2 * WIDTH + unit, r, length >= 0)
        _signal_programs(counter, COLUMNS == WIDTH)

        tl.store(tokens + t * WIDTH + unit, token * beta_token, t < length)
        tl.store(totals + t * WIDTH + unit, previous_total * blank_term, t < length)
        exponent = previous_exponent
    tl.store(exchange + 2 * WIDTH + unit, blank_term, length >= 0)
