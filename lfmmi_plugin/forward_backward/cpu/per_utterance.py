"""The forward and backward passes over per-utterance graphs.

Weights are extended-range floats (see `extended_range.py`), because a numerator's final states can
be thousands of nats below the best state of a frame. `diagonals.py` defines blocks and positions.
Every range of positions is aligned to block boundaries.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...compat.jit import (
    compile_allocating_helper,
    compile_function,
    compile_inline_helper,
    compile_kernel,
    compile_subroutine,
)
from ...graphs.arcs import Arcs
from ...graphs.batch import END_ARC, END_STATE, FIRST_ARC, FIRST_STATE, GraphBatch, slice_arcs
from ..total_scores import COMPLETED, ENDED, ONGOING
from . import simd
from .batch_scores import BatchScores
from .diagonals import (
    DiagonalMatrix,
    allocate_zeros,
    build_diagonal_matrix,
    clear_arrays,
    copy_range,
    exponentiate_scores,
    multiply_block,
)
from .extended_range import (
    LN_2,
    compute_drift_correction,
    compute_exp,
    get_expected_sum,
    get_exponent,
    load_vector,
    make_zero,
    normalize_mantissa,
    shift_exponent,
    store_vector,
    to_scaled,
)
from .simd import allocate_aligned, count_lanes, get_lane_count

# Applies to a term relative to the largest in its total score, and to an occupancy relative to the
# largest output gradient g_t.
_PRUNING_THRESHOLD = 1e-14
_LOG2_PRUNING_THRESHOLD = math.log2(_PRUNING_THRESHOLD)


class _UtteranceInputs(NamedTuple):
    """The inputs of both passes for one utterance."""

    arcs: Arcs
    scores: np.ndarray  # (T, V)
    scale: float  # the factor applied to `scores`
    total_scores: np.ndarray  # (R, T or more) log Z_t, which the forward pass writes
    segment_length: int  # the frames between checkpoints


class _SavedForBackward(NamedTuple):
    """A graph in block layout, and the arrays that the forward pass saves for the backward pass."""

    forward_matrix: DiagonalMatrix
    units: np.ndarray  # the unit index at each position
    final_weights: np.ndarray  # (R, 2, padded_size) w(s)
    spans: np.ndarray  # (R, T, 2) the range of positions that contribute to each Z_t
    checkpoints: np.ndarray  # the alphas before each segment


class _AlphaBand(NamedTuple):
    """The alphas of a segment, restricted to the positions that a backward traversal can read."""

    alphas: np.ndarray  # the alphas before the segment, followed by those after each frame
    offset: int  # Position p of the first row is at `offset + p`.
    width: int  # the stride between consecutive frames


class _PerUtteranceWorkspace(NamedTuple):
    """The arrays of `_SavedForBackward` that persist between the passes, for N utterances."""

    jobs: np.ndarray  # (N, 3) each utterance's row, segment length, and offset in `checkpoints`
    spans: np.ndarray  # (N, R, T, 2)
    checkpoints: np.ndarray  # flat; its dtype is the compute dtype


class PerUtterancePass:
    """The passes of the utterances `rows`, each of which has at least one frame.

    Each pass is one compiled call, preparation included, so that threads rarely need the GIL.

    Args:
        graphs: the graphs of the full batch.
        batch_scores: the scores of the full batch.
        rows: the batch rows of the utterances.
        dtype: the compute dtype.
        total_scores: (B, R, T) the output array, for the first R weightings.
        get_segment_length: maps an utterance's length to the frame count between checkpoints.
    """

    def __init__(
        self,
        graphs: GraphBatch,
        batch_scores: BatchScores,
        rows: list[int],
        dtype: type,
        total_scores: np.ndarray,
        get_segment_length: Callable[[int], int],
    ) -> None:
        lane_count = count_lanes(dtype)
        lengths = batch_scores.lengths.tolist()
        bounds = graphs.bounds.tolist()
        jobs, offset = [], 0
        for row in rows:
            segment_length = get_segment_length(lengths[row])
            jobs.append((row, segment_length, offset))
            block_count = -((bounds[row][FIRST_STATE] - bounds[row][END_STATE]) // lane_count) + 2
            offset += -(-lengths[row] // segment_length) * 2 * block_count * lane_count
        spans = np.empty((len(rows), *total_scores.shape[1:], 2), np.int64)
        workspace = _PerUtteranceWorkspace(np.array(jobs), spans, allocate_aligned(dtype, offset))
        self._arguments = graphs, batch_scores, total_scores, workspace

    def forward(self) -> None:
        run_forward(*self._arguments)

    def backward(self, grad_output: np.ndarray, gradient: np.ndarray) -> None:
        """Backpropagate `grad_output` (B, R, T), and add the result to `gradient` (B, T, V)."""
        run_backward(*self._arguments, grad_output, gradient)

    def find_greedy_path(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a state s_t and log alpha_t(s_t) for each frame of the first utterance.

        The backtrace selects the predecessor that contributes the most weight to each state. The
        graph must accept the utterance.
        """
        _, batch_scores, _, workspace = self._arguments
        length = batch_scores.lengths[workspace.jobs[0, 0]]
        states, log_alphas = np.empty(length, np.int64), np.empty(length)
        _backtrace_path(*self._arguments, states, log_alphas)
        return states, log_alphas

    def compute_pruned_totals(self, thresholds: np.ndarray, log_bounds: np.ndarray) -> np.ndarray:
        """Return each utterance's last `ENDED` total score, from a pruned variant of `forward`.

        A state s may be pruned at frame t if `log alpha_t(s) + log_bounds[t]` is below its
        utterance's entry in `thresholds` (B,).
        """
        totals = np.empty(len(self._arguments[-1].jobs))
        _run_pruned_forward(*self._arguments, thresholds, log_bounds, totals)
        return totals


def compute_max_magnitudes(graphs: GraphBatch) -> list[float]:
    """Return each graph's maximum magnitude of a finite arc score or final score."""
    magnitudes = np.empty(len(graphs.bounds))
    _write_max_magnitudes(graphs.bounds, graphs.arcs.score, graphs.finals, magnitudes)
    return magnitudes.tolist()


@compile_kernel
def _write_max_magnitudes(
    bounds: np.ndarray, arc_scores: np.ndarray, finals: np.ndarray, magnitudes: np.ndarray
) -> None:
    for row in range(len(bounds)):
        max_magnitude = simd.splat_scalar(finals, 0.0)
        for scores in (
            arc_scores[bounds[row, FIRST_ARC] : bounds[row, END_ARC]],
            finals[bounds[row, FIRST_STATE] : bounds[row, END_STATE]],
        ):
            for offset in range(0, len(scores), get_lane_count(scores)):
                max_magnitude = simd.compute_maximum(
                    simd.get_finite_magnitude(simd.read_scores(scores, scores, offset)),
                    max_magnitude,
                )
        magnitudes[row] = simd.reduce_max(max_magnitude)


@compile_function
def run_forward(
    graphs: GraphBatch,
    batch_scores: BatchScores,
    total_scores: np.ndarray,
    workspace: _PerUtteranceWorkspace,
) -> None:
    for job in range(len(workspace.jobs)):
        utterance, saved = _prepare_utterance(graphs, batch_scores, total_scores, workspace, job)
        _run_utterance_forward(utterance, saved)


@compile_function
def run_backward(
    graphs: GraphBatch,
    batch_scores: BatchScores,
    total_scores: np.ndarray,
    workspace: _PerUtteranceWorkspace,
    grad_output: np.ndarray,
    gradient: np.ndarray,
) -> None:
    for job in range(len(workspace.jobs)):
        utterance, saved = _prepare_utterance(graphs, batch_scores, total_scores, workspace, job)
        row = workspace.jobs[job, 0]
        _run_utterance_backward(utterance, saved, grad_output[row], gradient[row])


@compile_allocating_helper
def _prepare_utterance(
    graphs: GraphBatch,
    batch_scores: BatchScores,
    total_scores: np.ndarray,
    workspace: _PerUtteranceWorkspace,
    job: int,
) -> tuple[_UtteranceInputs, _SavedForBackward]:
    """Build the block layout of the graph of `workspace.jobs[job]`. Caching it would be slower."""
    jobs, spans, checkpoint_buffer = workspace
    row, segment_length, offset = jobs[job, 0], jobs[job, 1], jobs[job, 2]
    first, end = graphs.bounds[row, FIRST_STATE], graphs.bounds[row, END_STATE]
    arcs = slice_arcs(graphs.arcs, graphs.bounds[row, FIRST_ARC], graphs.bounds[row, END_ARC])
    state_units = graphs.units[first:end]
    scores = batch_scores.scores[row, : batch_scores.lengths[row]]
    lane_count = get_lane_count(checkpoint_buffer)
    padded_size = (-(-len(state_units) // lane_count) + 2) * lane_count
    forward_matrix = build_diagonal_matrix(checkpoint_buffer, arcs, padded_size)
    units = np.empty(padded_size, np.uint32)
    for position in range(padded_size):
        units[position] = (
            state_units[position - lane_count]
            if 0 <= position - lane_count < len(state_units)
            else 0
        )
    final_weights = allocate_zeros(checkpoint_buffer, total_scores.shape[1], padded_size)
    exponentiate_scores(graphs.finals[first:end], final_weights[ENDED], lane_count)
    for position in range(lane_count, lane_count + len(state_units)):
        final_weights[ONGOING, 0, position], final_weights[ONGOING, 1, position] = 1.0, 0.0
    if len(final_weights) == 3:
        exponentiate_scores(graphs.completions[first:end], final_weights[COMPLETED], lane_count)
    checkpoint_count = -(-len(scores) // segment_length)
    checkpoints = checkpoint_buffer[offset : offset + checkpoint_count * 2 * padded_size].reshape(
        checkpoint_count, 2, padded_size
    )
    return (
        _UtteranceInputs(arcs, scores, batch_scores.scale, total_scores[row], segment_length),
        _SavedForBackward(forward_matrix, units, final_weights, spans[job], checkpoints),
    )


@compile_allocating_helper
def _run_utterance_forward(utterance: _UtteranceInputs, saved: _SavedForBackward) -> None:
    """Fill `utterance.total_scores`, `saved.spans` and `saved.checkpoints`."""
    arcs, scores, scale, total_scores, segment_length = utterance
    forward_matrix, units, final_weights, spans, checkpoints = saved

    # 1. `w(s)` is 0 for most states under `ENDED`, so find each weighting's first nonzero block.
    lane_count = get_lane_count(final_weights)
    padded_size = len(units)
    first_positions = np.empty(len(total_scores), np.int64)
    for weighting in range(len(final_weights)):
        first_positions[weighting] = lane_count
        while first_positions[weighting] < padded_size and not _has_nonzero(
            final_weights[weighting], first_positions[weighting]
        ):
            first_positions[weighting] += lane_count

    # 2. Initialise alpha to 1 * 2**0 in state 0. All alphas from `active_end` on are 0.
    clear_arrays(checkpoints)
    alphas = allocate_zeros(final_weights[0, 0], 2, padded_size)
    alphas[0, 0, lane_count], alphas[0, 1, lane_count] = 1.0, 0.0
    active_end, forward_bandwidth = 2 * lane_count, _compute_bandwidths(arcs, lane_count)[1]
    for t in range(len(scores)):
        # 3. Save a checkpoint before each segment. A path advances by at most `forward_bandwidth`
        #    positions per frame.
        previous = alphas[t % 2]
        current = alphas[1 - t % 2]
        end = min(active_end + forward_bandwidth, padded_size - lane_count)
        if t % segment_length == 0:
            copy_range(previous, checkpoints[t // segment_length], 0, lane_count, active_end)
        _advance_alphas(
            forward_matrix, units, scores[t], scale, (previous, 0), (current, 0), lane_count, end
        )
        for block_start in range(active_end, end, lane_count):
            active_end = (
                block_start + lane_count if _has_nonzero(current, block_start) else active_end
            )
        for weighting in range(len(final_weights)):
            total_scores[weighting, t] = _compute_total_score(
                current,
                final_weights[weighting],
                first_positions[weighting],
                active_end,
                spans[weighting, t],
            )


@compile_function
def _run_pruned_forward(
    graphs: GraphBatch,
    batch_scores: BatchScores,
    total_scores: np.ndarray,
    workspace: _PerUtteranceWorkspace,
    thresholds: np.ndarray,
    log_bounds: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Fill `totals` for `compute_pruned_totals`. Alphas outside `low` to `high` are 0."""
    for job in range(len(workspace.jobs)):
        utterance, saved = _prepare_utterance(graphs, batch_scores, total_scores, workspace, job)
        scores = utterance.scores
        finals = saved.final_weights[ENDED]
        threshold = thresholds[workspace.jobs[job, 0]]
        lane_count, padded_size = get_lane_count(finals), len(saved.units)
        alphas = allocate_zeros(finals[0], 2, padded_size)
        (backward_bandwidth, forward_bandwidth) = _compute_bandwidths(utterance.arcs, lane_count)
        alphas[0, 0, lane_count], alphas[0, 1, lane_count] = 1.0, 0.0
        low, high = lane_count, 2 * lane_count
        for t in range(len(scores)):
            previous, current = alphas[t % 2], alphas[1 - t % 2]
            first = max(low - backward_bandwidth, lane_count)
            end = min(high + forward_bandwidth, padded_size - lane_count)
            _advance_alphas(
                saved.forward_matrix,
                saved.units,
                scores[t],
                batch_scores.scale,
                (previous, 0),
                (current, 0),
                first,
                end,
            )
            for block_start in range(low, high, lane_count):
                store_vector(previous, block_start, make_zero(previous))

            # Prune the blocks at either end whose alphas are all below `cutoff`. One bit of its
            # margin covers the mantissa, which is below 2, and one covers rounding to float32.
            low, high, cutoff = first, end, (threshold - log_bounds[t]) / LN_2 - 2
            while low < high and not _has_exponent_above(current, low, cutoff):
                store_vector(current, low, make_zero(current))
                low += lane_count
            while low < high and not _has_exponent_above(current, high - lane_count, cutoff):
                high -= lane_count
                store_vector(current, high, make_zero(current))
            if low == high:
                break
        totals[job] = _compute_total_score(
            alphas[len(scores) % 2], finals, low, high, saved.spans[ENDED, 0]
        )


@compile_inline_helper
def _has_exponent_above(array: np.ndarray, block_start: int, exponent: float) -> bool:
    """Return whether any exponent in the block at `block_start` exceeds `exponent`."""
    return simd.is_any_true(get_exponent(load_vector(array, block_start)) > exponent)


@compile_inline_helper
def _has_nonzero(array: np.ndarray, block_start: int) -> bool:
    """Return whether the block at `block_start` has a nonzero element."""
    return _has_exponent_above(array, block_start, -np.inf)


@compile_subroutine
def _advance_alphas(
    forward_matrix: DiagonalMatrix,
    units: np.ndarray,
    frame: np.ndarray,
    scale: float,
    previous: tuple[np.ndarray, int],
    current: tuple[np.ndarray, int],
    first: int,
    end: int,
) -> None:
    """Compute `alpha_t(s) = e_t(s) * sum_r alpha_{t-1}(r) * a(r, s)` from `first` to `end`.

    `previous` and `current` are each a pair of an array and the frame's offset in that array.
    """
    # Two short loops allow more instruction-level parallelism than one long loop.
    alphas, offset = current
    for block_start in range(first, end, get_lane_count(alphas)):
        store_vector(
            alphas,
            offset + block_start,
            compute_exp(alphas, simd.gather_scores(frame, units, block_start, alphas), scale, 0.0),
        )
    for block_start in range(first, end, get_lane_count(alphas)):
        alpha = multiply_block(forward_matrix, block_start, *previous) * load_vector(
            alphas, offset + block_start
        )
        store_vector(alphas, offset + block_start, normalize_mantissa(alpha))


@compile_inline_helper
def _compute_total_score(
    alphas: np.ndarray, weights: np.ndarray, first: int, end: int, span: np.ndarray
) -> float:
    """Return `log sum_s alpha_t(s) * w(s)` over the positions `first` to `end`.

    `span` receives the range of positions whose terms are not negligible.
    """
    # 1. Find the largest exponent of any term.
    lane_count, n = get_lane_count(alphas), simd.splat_scalar(alphas, -np.inf)
    for block_start in range(first, end, lane_count):
        n = simd.compute_maximum(
            n, get_exponent(load_vector(alphas, block_start) * load_vector(weights, block_start))
        )
    max_exponent = simd.reduce_max(n)

    # 2. Sum the terms relative to 2**max_exponent, in the blocks where they are not negligible.
    #    The range from `low` to `high` is initially empty.
    total, low, high = simd.splat_scalar(alphas, 0.0), weights.shape[1], lane_count
    for block_start in range(first, end, lane_count):
        term = shift_exponent(
            load_vector(alphas, block_start) * load_vector(weights, block_start), max_exponent
        )
        if simd.is_any_true(get_exponent(term) > _LOG2_PRUNING_THRESHOLD):
            total = total + to_scaled(term)
            low = min(low, block_start)
            high = block_start + lane_count
    span[0], span[1] = low, high
    return np.log(simd.reduce_sum(total)) + max_exponent * LN_2


@compile_allocating_helper
def _run_utterance_backward(
    utterance: _UtteranceInputs,
    saved: _SavedForBackward,
    grad_output: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Add each frame's occupancies, `alpha_t(s) * beta_t(s)`, to `gradient`.

    A state contributes at most its own occupancy to earlier frames. The pass therefore keeps only
    the *active range* of positions, `low` to `high`, where the occupancy is not negligible.
    """
    arcs, scores, scale, total_scores, segment_length = utterance
    _, units, final_weights, spans, checkpoints = saved
    max_gradient = 0.0
    for weighting in range(len(final_weights)):
        for t in range(len(scores)):
            max_gradient = max(max_gradient, abs(grad_output[weighting, t]))
    if not max_gradient:
        return

    prototype = final_weights[0, 0]
    lane_count = get_lane_count(final_weights)
    padded_size = len(units)
    backward_matrix = build_diagonal_matrix(
        prototype, Arcs(arcs.dst, arcs.src, arcs.score), padded_size
    )
    (backward_bandwidth, forward_bandwidth) = _compute_bandwidths(arcs, lane_count)
    earliest_sources = _find_earliest_sources(arcs, lane_count, padded_size)
    buffers = allocate_zeros(prototype, 2, padded_size)
    # beta_t / max_gradient, and the same for frame t + 1 multiplied by that frame's emissions
    betas, next_betas = buffers[0], buffers[1]
    states_end = padded_size - lane_count
    low, high = states_end, lane_count  # an empty range
    # The sums of g and of |g| over the later frames, and of the next frame's occupancies.
    grad_suffix_sum = grad_magnitude_sum = occupancy_sum = 0.0
    for segment_index in range(len(checkpoints) - 1, -1, -1):
        # 1. Recompute the segment's alphas at the positions that can reach the active range or a
        #    span. Without arcs to an earlier block, no such position lies beyond those ranges.
        start = segment_index * segment_length
        stop = min(len(scores), (segment_index + 1) * segment_length)
        band_start, band_end = low, states_end if backward_bandwidth else high
        for t in range(stop - 1, start - 1, -1):
            band_start, band_end = _extend_to_spans(
                grad_output, spans, t, earliest_sources[band_start], band_end
            )
        band_start -= band_start % lane_count
        band = _recompute_alphas(
            utterance, saved, segment_index, band_start, band_end, forward_bandwidth
        )

        for t in range(stop - 1, start - 1, -1):
            # 2. beta_t(s) = sum_q a(s, q) * e_{t+1}(q) * beta_{t+1}(q), at the positions that have
            #    an arc into the active range or that contribute to a total score.
            first = max(low - forward_bandwidth, band_start)
            end = min(high + backward_bandwidth, states_end)
            first, end = _extend_to_spans(grad_output, spans, t, first, end)
            drift_correction = compute_drift_correction(
                get_expected_sum(grad_suffix_sum, grad_magnitude_sum),
                simd.splat_scalar(betas, occupancy_sum),
            )
            for block_start in range(first, end, lane_count):
                store_vector(
                    betas,
                    block_start,
                    multiply_block(backward_matrix, block_start, next_betas, 0) * drift_correction,
                )

            # 3. Each weighting adds w(s) * g_t / Z_t.
            for weighting in range(len(final_weights)):
                if grad_output[weighting, t] != 0.0:
                    g = grad_output[weighting, t] / max_gradient
                    grad_suffix_sum = grad_suffix_sum + g
                    grad_magnitude_sum = grad_magnitude_sum + abs(g)
                    factor = normalize_mantissa(
                        compute_exp(betas, total_scores[weighting, t], -1.0, 0.0) * g
                    )
                    for block_start in range(first, end, lane_count):
                        store_vector(
                            betas,
                            block_start,
                            load_vector(betas, block_start)
                            + factor * load_vector(final_weights[weighting], block_start),
                        )

            # 4. Accumulate the occupancies above `_PRUNING_THRESHOLD`, and update the active range.
            low = states_end
            high = lane_count
            frame = gradient[t]
            total = simd.splat_scalar(betas, 0.0)
            offset = band.offset + (t - start + 1) * band.width
            for block_start in range(first, end, lane_count):
                beta = load_vector(betas, block_start)
                occupancy = to_scaled(beta * load_vector(band.alphas, offset + block_start))
                if simd.is_any_true(simd.compute_absolute(occupancy) > _PRUNING_THRESHOLD):
                    low = min(low, block_start)
                    high = block_start + lane_count
                    total = total + occupancy
                    emission = compute_exp(
                        next_betas,
                        simd.gather_scores(scores[t], units, block_start, next_betas),
                        scale,
                        0.0,
                    )
                    store_vector(next_betas, block_start, normalize_mantissa(beta * emission))
                    simd.scatter_add(frame, units, block_start, occupancy * max_gradient)
                else:
                    store_vector(next_betas, block_start, make_zero(next_betas))
            occupancy_sum = simd.reduce_sum(total)


@compile_inline_helper
def _extend_to_spans(
    grad_output: np.ndarray, spans: np.ndarray, t: int, first: int, end: int
) -> tuple[int, int]:
    """Extend `first` and `end` to cover each span of frame `t` that has a nonzero `grad_output`."""
    for weighting in range(len(grad_output)):
        if grad_output[weighting, t] != 0.0:
            first, end = min(first, spans[weighting, t, 0]), max(end, spans[weighting, t, 1])
    return first, end


@compile_allocating_helper
def _recompute_alphas(
    utterance: _UtteranceInputs,
    saved: _SavedForBackward,
    segment_index: int,
    first: int,
    end: int,
    forward_bandwidth: int,
) -> _AlphaBand:
    """Recompute one segment's alphas, for the paths that stay within positions `first` to `end`.

    The range may be empty.
    """
    # Diagonals read up to `forward_bandwidth` plus one block before the range, and one block after.
    segment_scores = utterance.scores[
        segment_index * utterance.segment_length : (segment_index + 1) * utterance.segment_length
    ]
    checkpoint, lane_count = saved.checkpoints[segment_index], get_lane_count(saved.checkpoints)
    margin = min(forward_bandwidth + lane_count, first)
    offset, width = margin - first, margin + max(end - first, 0) + lane_count
    alphas = allocate_zeros(checkpoint[0], 1, (len(segment_scores) + 1) * width)[0]
    copy_range(checkpoint, alphas, offset, first - margin, end)
    for t in range(len(segment_scores)):
        previous, current = (alphas, offset + t * width), (alphas, offset + (t + 1) * width)
        _advance_alphas(
            saved.forward_matrix,
            saved.units,
            segment_scores[t],
            utterance.scale,
            previous,
            current,
            first,
            end,
        )
    return _AlphaBand(alphas, offset, width)


@compile_subroutine
def _compute_bandwidths(arcs: Arcs, lane_count: int) -> tuple[int, int]:
    """Return the maximum backward and forward distance, in positions, between an arc's blocks."""
    backward_bandwidth = forward_bandwidth = 0
    for arc in range(len(arcs.src)):
        distance = (arcs.dst[arc] & -lane_count) - (arcs.src[arc] & -lane_count)
        backward_bandwidth = max(backward_bandwidth, -distance)
        forward_bandwidth = max(forward_bandwidth, distance)
    return backward_bandwidth, forward_bandwidth


@compile_allocating_helper
def _find_earliest_sources(arcs: Arcs, lane_count: int, padded_size: int) -> np.ndarray:
    """Return, for each position p, the minimum of p and the sources of all arcs to p or beyond."""
    earliest_sources = np.empty(padded_size, np.int64)
    for position in range(padded_size):
        earliest_sources[position] = position
    for arc in range(len(arcs.src)):
        position = arcs.dst[arc] + lane_count
        earliest_sources[position] = min(earliest_sources[position], arcs.src[arc] + lane_count)
    for position in range(padded_size - 2, -1, -1):
        earliest_sources[position] = min(earliest_sources[position], earliest_sources[position + 1])
    return earliest_sources


@compile_function
def _backtrace_path(
    graphs: GraphBatch,
    batch_scores: BatchScores,
    total_scores: np.ndarray,
    workspace: _PerUtteranceWorkspace,
    states: np.ndarray,
    log_alphas: np.ndarray,
) -> None:
    """Fill `states` and `log_alphas` for `find_greedy_path`."""
    utterance, saved = _prepare_utterance(graphs, batch_scores, total_scores, workspace, 0)
    arcs, scores, _, _, segment_length = utterance
    (block_offsets, source_offsets, weights), units, final_weights, spans, checkpoints = saved
    padded_size, lane_count, position = len(units), get_lane_count(final_weights), 0
    (backward_bandwidth, forward_bandwidth) = _compute_bandwidths(arcs, lane_count)
    earliest_sources = _find_earliest_sources(arcs, lane_count, padded_size)
    for segment_index in range(len(checkpoints) - 1, -1, -1):
        # 1. Recompute the segment's alphas at the positions that can reach the path. For the last
        #    segment, these are the positions that can reach the final states.
        start = segment_index * segment_length
        frame_count = min(segment_length, len(scores) - segment_index * segment_length)
        if segment_index == len(checkpoints) - 1:
            position, end = spans[ENDED, len(scores) - 1, 0], spans[ENDED, len(scores) - 1, 1]
        else:
            end = position - position % lane_count + lane_count
        first = position
        for _ in range(frame_count):
            first = earliest_sources[first]
        first = first - first % lane_count
        end = padded_size - lane_count if backward_bandwidth else end
        alphas, offset, width = _recompute_alphas(
            utterance, saved, segment_index, first, end, forward_bandwidth
        )

        # 2. The last state has the largest alpha times final weight.
        max_weight = -np.inf
        for final_position in range(position, end if segment_index == len(checkpoints) - 1 else 0):
            weight = _read_log_weight(
                alphas, offset + frame_count * width + final_position
            ) + _read_log_weight(final_weights[ENDED], final_position)
            if weight > max_weight:
                position, max_weight = final_position, weight

        # 3. Each earlier state r has the largest alpha_{t-1}(r) * a(r, s).
        for t in range(frame_count - 1, -1, -1):
            states[start + t] = position - lane_count
            log_alphas[start + t] = _read_log_weight(alphas, offset + (t + 1) * width + position)
            block, lane, max_weight = position // lane_count, position % lane_count, -np.inf
            for i in range(block_offsets[block], block_offsets[block + 1]):
                source = source_offsets[i] + lane
                weight = _read_log_weight(alphas, offset + t * width + source) + _read_log_weight(
                    weights, i * lane_count + lane
                )
                if weight > max_weight:
                    position, max_weight = source, weight


@compile_inline_helper
def _read_log_weight(array: np.ndarray, position: int) -> float:
    """Return the natural log of the extended-range float at `position` in `array`."""
    m, n = np.float64(array[0, position]), np.float64(array[1, position])
    return -np.inf if n == -np.inf else np.log(m) + n * LN_2
