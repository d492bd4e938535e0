"""The recursions for any graph, on the integers of `number_format.py`.

Only `run_recursion` is sequential, and it uses no float64. The other kernels are frame-parallel.

A *job* is one utterance and one graph. `run_recursion` and `sum_weighted_alphas` both take:

    jobs          an int64 row for each job, with the columns below
    history       for each job, the alphas of the segment as a (frames, states) matrix
    start, stop   the segment's frame range
    frame_count   T, the frames of the padded batch
"""

import triton
import triton.language as tl

from . import number_format, sparse_schedule
from .extended_range import (
    EXPONENT_BIAS,
    EXPONENT_BITS,
    INFINITY,
    add_products,
    compute_exp2,
    round_to_number,
    split_number,
)
from .launch import define_kernel

# The columns of a job: the addresses of its two plans and of its final weights, its state count,
# its utterance's row and length, the offset of its first total in `sums` (N, 3, B, T), the stride
# between its three totals there, and its offset in `history`.
FORWARD_PLAN, BACKWARD_PLAN, FINAL_WEIGHTS, STATE_COUNT, ROW = map(tl.constexpr, range(5))
LENGTH, SUMS_OFFSET, SUMS_STRIDE, HISTORY_OFFSET, JOB_SIZE = map(tl.constexpr, range(5, 10))

_LEVEL_COUNT, _TILES, _STATES, _CHUNKS, _LEVELS = map(tl.constexpr, sparse_schedule.HEADER_FIELDS)
_TILE_SIZE = tl.constexpr(sparse_schedule.TILE_SIZE)
_CHUNK_WIDTH = tl.constexpr(sparse_schedule.CHUNK_WIDTH)
_FACTOR_BITS = tl.constexpr(number_format.FACTOR_BITS)

# Occupancies are summed as integers, scaled so that an utterance's `g_t` sum to at most 2**56.
FIXED_POINT_BITS = tl.constexpr(56)
# The tile shape of the frame-parallel kernels.
TILE_FRAMES, _BLOCK = tl.constexpr(8), tl.constexpr(128)


@triton.jit
def _load_address(column):
    """Return the int32 pointer that is stored at `column`, a pointer into a row of `jobs`."""
    return tl.multiple_of(tl.load(column).to(tl.pointer_type(tl.int32)), 16)


@triton.jit
def _load_chunk(chunks, chunk, end):
    """Return the sources of a chunk's arcs, and `m` and `e` of their weights, if `chunk < end`."""
    chunk_size: tl.constexpr = _TILE_SIZE * _CHUNK_WIDTH
    sources = chunks + chunk * (3 * chunk_size) + tl.arange(0, chunk_size)
    # Triton's interpreter rejects a scalar mask.
    mask = tl.full([chunk_size], 0, tl.int32) + chunk < end
    m = tl.reshape(tl.load(sources + chunk_size, mask), [_TILE_SIZE, _CHUNK_WIDTH])
    e = tl.reshape(tl.load(sources + 2 * chunk_size, mask), [_TILE_SIZE, _CHUNK_WIDTH])
    return tl.load(sources, mask), m, e


@define_kernel()
def write_emissions(
    scores, row_stride, frame_stride, scale_bits, lengths, frame_shifts, batch_size, frame_count,
    unit_count, emissions,
):  # fmt: skip
    """Write `exp(scale * scores) / 2**frame_shifts` to `emissions` (B, T, V), as packed factors."""
    block_count = tl.cdiv(frame_count, TILE_FRAMES)
    row = (tl.program_id(0) // block_count).to(tl.int64)
    t = (tl.program_id(0) % block_count * TILE_FRAMES + tl.arange(0, TILE_FRAMES)[:, None]).to(
        tl.int64
    )
    is_valid, scale = t < tl.load(lengths + row), scale_bits.to(tl.float64, bitcast=True)
    frame_shift = tl.load(frame_shifts + row * frame_count + t, is_valid, 0.0)
    for first in range(0, unit_count, _BLOCK):
        unit = first + tl.arange(0, _BLOCK)[None, :]
        is_score = is_valid & (unit < unit_count)
        score = tl.load(scores + row * row_stride + t * frame_stride + unit, is_score, -INFINITY)
        value, exponent = compute_exp2(score.to(tl.float64) * scale - frame_shift, tl.float64)
        m = (value * 2.0**_FACTOR_BITS + 0.5).to(tl.int64)
        emission = tl.where(
            m == 0, 0, m << EXPONENT_BITS | exponent + (EXPONENT_BIAS - _FACTOR_BITS)
        )
        tl.store(emissions + (row * frame_count + t) * unit_count + unit, emission, is_score)


@define_kernel("start", "stop", "history_start", "slot_count", "first_step", "end_step")
def run_recursion(
    jobs, history, start, stop, frame_count, history_start, emissions, unit_count, current,
    slot_count, seeds, occupancies, first_step, end_step,
    BACKWARD: tl.constexpr, RESIDENT_SLOTS: tl.constexpr,
):  # fmt: skip
    """Advance each job's numbers in `current` (jobs, 2, slot_count) from `start` to `stop`.

    In the forward pass they are alphas, which are also written to `history`, whose first frame is
    `history_start`. With `BACKWARD` they are `e_t(s) * beta_t(s)`, the frame order is reversed,
    `seeds` (N, 3, B, T) has each `g_t / Z_t`, and the results are added to `occupancies` (B, T, V).
    The kernel runs the steps `first_step` to `end_step - 1` of each frame.

    `current` is a double buffer, and frame `t` reads the states in buffer `t % 2`. It has a step
    for each level of epsilon states, which writes to that buffer, and a last step for the emitting
    states, which writes to the other. A step must see the writes of all earlier steps. Neither of
    the two modes needs an explicit barrier for that:

    - If `RESIDENT_SLOTS` is `slot_count`, one program runs all frames of a job, with both buffers
      in its registers. Threads exchange numbers only through `tl.gather`.
    - If it is 0, a launch runs one step of one frame, and the grid's second axis splits the tiles.
      No step reads the slots that it writes.
    """
    job = jobs + tl.program_id(0) * JOB_SIZE
    plan = _load_address(job + (BACKWARD_PLAN if BACKWARD else FORWARD_PLAN))
    level_count, tiles = tl.load(plan + _LEVEL_COUNT), plan + tl.load(plan + _TILES)
    states = plan + tl.load(plan + _STATES)
    chunks = plan + tl.multiple_of(tl.load(plan + _CHUNKS), 4)
    row, state_count = tl.load(job + ROW), tl.load(job + STATE_COUNT)
    history += tl.load(job + HISTORY_OFFSET)
    current += tl.program_id(0).to(tl.int64) * 2 * slot_count
    length = tl.minimum(tl.load(job + LENGTH).to(tl.int32), stop) - start
    if BACKWARD:
        final_weights = _load_address(job + FINAL_WEIGHTS)
        weighting = tl.arange(0, _CHUNK_WIDTH)[None, :]
        seeds += tl.load(job + SUMS_OFFSET) + weighting * tl.load(job + SUMS_STRIDE)
    if RESIDENT_SLOTS:
        slot = tl.arange(0, RESIDENT_SLOTS)
        buffer_index = (start + length + 1 if BACKWARD else start) % 2
        previous_values = tl.load(current + buffer_index * slot_count + slot)
        next_values = previous_values

    for index in range(length):
        t = start + (length - 1 - index if BACKWARD else index)
        frame = (row * frame_count + t) * unit_count
        alphas = history + (t - history_start) * state_count
        for step in range(first_step, tl.minimum(end_step, level_count)):
            level = (step + 1) % level_count  # Level 0 has the emitting states.
            first, end = tl.load(plan + _LEVELS + level), tl.load(plan + _LEVELS + level + 1)
            for tile in range(first + tl.program_id(1), end, tl.num_programs(1)):
                # 1. Each thread loads a node. Epsilon states and padding have the state -1.
                node = tile * _TILE_SIZE + tl.arange(0, _TILE_SIZE)
                state, unit = tl.load(states + 2 * node), tl.load(states + 2 * node + 1)
                is_state = state >= 0
                emission = tl.load(emissions + frame + unit, is_state, 0)
                if BACKWARD:
                    alpha = tl.load(alphas + state, is_state, 0)

                # 2. Sum previous_values(r) * a(r, s) over the node's arcs.
                total = tl.full([_TILE_SIZE], 0, tl.int64)
                exponent = tl.full([_TILE_SIZE], -2 * EXPONENT_BIAS, tl.int32)
                first_chunk, end_chunk = tl.load(tiles + tile), tl.load(tiles + tile + 1)
                prefetched = _load_chunk(chunks, first_chunk, end_chunk)
                for chunk in range(first_chunk, end_chunk):
                    sources, a_m, a_e = prefetched
                    prefetched = _load_chunk(chunks, chunk + 1, end_chunk)
                    if RESIDENT_SLOTS:
                        terms = tl.gather(previous_values, sources, 0)
                    else:
                        terms = tl.load(current + t % 2 * slot_count + sources)
                    terms = tl.reshape(terms, [_TILE_SIZE, _CHUNK_WIDTH])
                    total, exponent = add_products(total, exponent, terms, a_m, a_e)

                # 3. A state's beta also gets g_t * w(s) / Z_t for each weighting w.
                # `BACKWARD` is resolved at compile time, and `level` at run time.
                if BACKWARD:  # noqa: SIM102
                    if level == 0:
                        w = final_weights + tl.maximum(state, 0)[:, None] * (2 * _CHUNK_WIDTH)
                        w_m, w_e = tl.load(w + weighting), tl.load(w + _CHUNK_WIDTH + weighting)
                        ratios = tl.load(seeds + t, weighting < 3, 0)
                        total, exponent = add_products(total, exponent, ratios, w_m, w_e)
                number = round_to_number(total, exponent)

                # 4. A state adds alpha_t(s) * beta_t(s) to its unit, and multiplies by e_t(s).
                if level == 0:
                    m, e = split_number(number)
                    if BACKWARD:
                        # The product of two mantissas has 70 bits, so the lowest 7 are dropped.
                        alpha_m, alpha_e = split_number(alpha)
                        product = alpha_m * (m >> 7) + (alpha_m * (m & 127) >> 7)
                        shift = -(alpha_e + e + (7 + FIXED_POINT_BITS))
                        occupancy = product >> tl.minimum(tl.maximum(shift, 0), 63)
                        mask = is_state & (shift < 63)
                        tl.atomic_add(occupancies + frame + unit, occupancy, mask, sem="relaxed")
                    emission_m, emission_e = split_number(emission)
                    number = round_to_number(m * emission_m, e + emission_e)
                    if not BACKWARD:
                        tl.store(alphas + state, number, is_state)

                # 5. Store the result for the later steps.
                if RESIDENT_SLOTS:
                    broadcast = tl.gather(number, slot % _TILE_SIZE, 0)
                    is_in_tile = slot // _TILE_SIZE == tile
                    previous_values = tl.where(
                        is_in_tile & (level != 0), broadcast, previous_values
                    )
                    next_values = tl.where(is_in_tile, broadcast, next_values)
                else:
                    tl.store(current + (t + (level == 0)) % 2 * slot_count + node, number)
        if RESIDENT_SLOTS:
            previous_values = next_values

    if RESIDENT_SLOTS:
        buffer_index = (start + 1 if BACKWARD else start + length) % 2
        tl.store(current + buffer_index * slot_count + slot, previous_values, slot * 0 < length)


@define_kernel("start", "stop")
def sum_weighted_alphas(jobs, history, start, stop, frame_count, sums):
    """Write each `Z_t = sum_s alpha_t(s) * w(s)` to `sums`. The grid is (jobs, frame tiles)."""
    job = jobs + tl.program_id(0) * JOB_SIZE
    first_frame = start + tl.program_id(1) * TILE_FRAMES
    stop = tl.minimum(tl.load(job + LENGTH).to(tl.int32), stop)
    if first_frame >= stop:
        return
    t, state_count = first_frame + tl.arange(0, TILE_FRAMES), tl.load(job + STATE_COUNT)
    alphas = history + tl.load(job + HISTORY_OFFSET) + (t - start)[:, None] * state_count
    final_weights = _load_address(job + FINAL_WEIGHTS)
    sums += tl.load(job + SUMS_OFFSET) + t
    for weighting in range(3):
        total = tl.full([TILE_FRAMES], 0, tl.int64)
        exponent = tl.full([TILE_FRAMES], -2 * EXPONENT_BIAS, tl.int32)
        for first in range(0, state_count, _BLOCK):
            state = first + tl.arange(0, _BLOCK)[None, :]
            w = final_weights + state * (2 * _CHUNK_WIDTH) + weighting
            is_state = state < state_count
            terms = tl.load(alphas + state, (t < stop)[:, None] & is_state, 0)
            w_m, w_e = tl.load(w, is_state, 0), tl.load(w + _CHUNK_WIDTH, is_state, -EXPONENT_BIAS)
            total, exponent = add_products(total, exponent, terms, w_m, w_e)
            carry = (total >> 62).to(tl.int32)  # Halve a sum that is about to overflow.
            total, exponent = total >> carry, exponent + carry
        offset = weighting * tl.load(job + SUMS_STRIDE)
        tl.store(sums + offset, round_to_number(total, exponent), t < stop)
