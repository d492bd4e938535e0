"""The storage format of a per-utterance graph, for the kernels in `per_utterance.py`.

A SIMD vector holds a *block* of consecutive states. The arcs into a block are grouped into
*diagonals* of the transition matrix: arcs with the same `dst - src`. Their sources are consecutive
too, so a diagonal is one multiply-add. Most blocks of a CTC numerator have three diagonals:
self-loops, arcs to the next state, and arcs that skip a blank.

State `s` is stored at *position* `s + lane_count`, which pads each end of an array with one block
of zeros that diagonals may read. `block_start` is the first position of a block. All weights are
extended-range floats (see `extended_range.py`).
"""

from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_allocating_helper, compile_inline_helper, compile_subroutine
from ...graphs.arcs import Arcs
from . import simd
from .extended_range import (
    FloatVector,
    compute_exp,
    get_vector,
    load_vector,
    make_zero,
    store_vector,
)
from .simd import get_lane_count


class DiagonalMatrix(NamedTuple):
    """A transition matrix, stored as the diagonals into each block."""

    block_offsets: np.ndarray  # block b has diagonals block_offsets[b] to block_offsets[b + 1] - 1
    source_offsets: np.ndarray  # the position of each diagonal's first source state
    weights: np.ndarray  # one vector per diagonal, with 0 in the lanes without an arc


@compile_inline_helper
def multiply_block(
    diagonals: DiagonalMatrix, block_start: int, x: np.ndarray, offset: int
) -> FloatVector:
    """Return `sum_r x(r) * a(r, s)` for the block at `block_start`. `x` starts at `offset`."""
    block_offsets, source_offsets, weights = diagonals
    # Unsigned indices avoid Numba's check for negative indices.
    block = np.uint64(block_start) // np.uint64(get_lane_count(x))
    i, end = np.uint64(block_offsets[block]), np.uint64(block_offsets[block + np.uint64(1)])
    if i == end:
        return make_zero(x)
    result = load_vector(x, offset + source_offsets[i]) * get_vector(weights, i)
    while i + np.uint64(1) < end:
        i += np.uint64(1)
        result = result + load_vector(x, offset + source_offsets[i]) * get_vector(weights, i)
    return result


@compile_allocating_helper
def build_diagonal_matrix(prototype: np.ndarray, arcs: Arcs, padded_size: int) -> DiagonalMatrix:
    """Group the `arcs` into each block by `dst - src`. Weights have the dtype of `prototype`."""
    # 1. Build a linked list of the arcs into each block. The index -1 terminates a list.
    arc_count, lane_count = len(arcs.src), get_lane_count(prototype)
    list_heads, next_arcs = np.empty(padded_size, np.int64), np.empty(arc_count, np.int64)
    last_diagonals = np.empty(padded_size, np.int64)  # the latest diagonal for each source offset
    for i in range(padded_size):
        list_heads[i] = last_diagonals[i] = -1
    for arc in range(arc_count):
        block = arcs.dst[arc] // lane_count + 1
        next_arcs[arc], list_heads[block] = list_heads[block], arc

    # 2. Assign each arc to its block's diagonal with the matching source offset. Create a diagonal
    #    if none exists or if a parallel arc occupies the lane. `lane_masks` has one bit per lane.
    block_offsets = np.empty(padded_size // lane_count + 1, np.int64)
    source_offsets, lane_masks = np.empty(arc_count, np.int64), np.empty(arc_count, np.int64)
    slots = np.empty(arc_count, np.int64)  # each arc's index in `weights`
    block_offsets[0] = diagonal_count = 0
    for block in range(padded_size // lane_count):
        arc = list_heads[block]
        while arc >= 0:
            lane = arcs.dst[arc] % lane_count
            source_offset = arcs.src[arc] + lane_count - lane
            diagonal = last_diagonals[source_offset]
            if diagonal < block_offsets[block] or lane_masks[diagonal] >> lane & 1:
                diagonal = last_diagonals[source_offset] = diagonal_count
                source_offsets[diagonal_count], lane_masks[diagonal_count] = source_offset, 0
                diagonal_count += 1
            lane_masks[diagonal] |= 1 << lane
            slots[arc] = diagonal * lane_count + lane
            arc = next_arcs[arc]
        block_offsets[block + 1] = diagonal_count

    # 3. Fill in the weights.
    log_weights = np.empty(diagonal_count * lane_count, np.float64)
    weights = allocate_zeros(prototype, 1, diagonal_count * lane_count)[0]
    for slot in range(len(log_weights)):
        log_weights[slot] = -np.inf
    for arc in range(arc_count):
        log_weights[slots[arc]] = arcs.score[arc]
    exponentiate_scores(log_weights, weights, 0)
    return DiagonalMatrix(block_offsets, source_offsets, weights)


@compile_subroutine
def exponentiate_scores(scores: np.ndarray, weights: np.ndarray, start: int) -> None:
    """Write `exp(scores)` into `weights`, starting at position `start`."""
    for offset in range(0, len(scores), get_lane_count(weights)):
        store_vector(
            weights,
            start + offset,
            compute_exp(weights, simd.read_scores(weights, scores, offset), 1.0, 0.0),
        )


@compile_allocating_helper
def allocate_zeros(prototype: np.ndarray, array_count: int, length: int) -> np.ndarray:
    """Allocate `array_count` zeroed extended-range arrays of `length`, aligned to a cache line."""
    memory = np.empty(array_count * 2 * length + get_lane_count(prototype), prototype.dtype)
    start = simd.get_alignment_offset(memory)
    arrays = memory[start : start + array_count * 2 * length].reshape(array_count, 2, length)
    clear_arrays(arrays)
    return arrays


@compile_subroutine
def clear_arrays(arrays: np.ndarray) -> None:
    """Set every element of the extended-range `arrays` to 0."""
    for i in range(len(arrays)):
        for offset in range(0, arrays.shape[2], get_lane_count(arrays)):
            store_vector(arrays[i], offset, make_zero(arrays[i]))


@compile_inline_helper
def copy_range(source: np.ndarray, target: np.ndarray, offset: int, start: int, end: int) -> None:
    """Copy positions `start` to `end` of `source` into `target`, shifted by `offset`."""
    for position in range(start, end, get_lane_count(source)):
        store_vector(target, offset + position, load_vector(source, position))
