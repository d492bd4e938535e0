"""The forward pass for a group of utterances that share a graph.

Each utterance has one SIMD lane, so an arc is one multiply-add for the group. Alphas are first
computed as *scaled* floats: probabilities that are rescaled by a power of 2 at every frame, to keep
their sum near `2**target_exponent`.

An alpha below `alpha_floor` is flushed to 0. That is about 100 nats below the frame's sum in
float32, and 900 in float64. An *error bound* on the mass missing from each state is propagated
through the graph too. It is discarded where it is below the rounding error of the state's alpha, so
it is nonzero only in the few states near underflow, and costs little. If it becomes significant in
a total score, the utterance *fails* and is rerun in a number format with more range. The same code
handles extended-range floats, without rescaling or flushing.

Under a smoothed bigram (see `../bigram.py`) flushed mass cannot become significant, so no error
bound is tracked. An utterance then fails only if a frame's alphas sum to less than `min_total`.

An array of alphas, betas or error bounds has one vector per node: the states, then the epsilon
states. Any number of threads can run a kernel together (see `task_barrier.py`).
`shared_graph_backward.py` has the backward pass.
"""

from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_inline_helper, compile_kernel, compile_subroutine
from ..total_scores import ENDED, ONGOING
from . import simd
from .batch_scores import BatchScores
from .dense import MAX_SUM_TERMS
from .extended_range import (
    LN_2,
    add_vectors,
    compute_exp,
    compute_lane_log,
    compute_rescaling_shift,
    flush_underflow,
    from_scaled,
    get_vector,
    make_zero,
    normalize_mantissa,
    set_vector,
    to_scaled,
)
from .matrices import START_NODE, GraphMatrices
from .simd import get_lane_count, select_lanes, splat_scalar
from .spmm import SkipCondition, multiply_matrix
from .task_barrier import TASK, WorkerState, claim_task

WEIGHTING_COUNT = 2  # ended and ongoing
# A task's partial sums are the weighted sums of its alphas and, from this offset, of error bounds.
_ERROR_BOUND_OFFSET = WEIGHTING_COUNT
PARTIAL_SUM_COUNT = 2 * WEIGHTING_COUNT
PREFETCH_UNITS = 64  # One memory stream per lane exceeds the hardware prefetcher's capacity.
UNDERFLOW_TOLERANCE = 1e-8  # the maximum fraction of Z_t that may have been flushed to 0


class ScalingLimits(NamedTuple):
    """The limits that keep scaled floats within the range of their dtype."""

    target_exponent: float  # log2 of the sum of a frame's alphas after rescaling
    alpha_floor: float  # An unflushed alpha times any path weight is at least `beta_floor`.
    beta_floor: float  # Its reciprocal is an upper bound on betas, so they cannot overflow.
    min_emission: float  # An emission below this may become 0.
    rounding_threshold: float  # An error bound below this fraction of its alpha is discarded.
    min_total: float = 0.0  # the minimum sum of a frame's alphas; if not 0, replaces error bounds


class UtteranceGroup(NamedTuple):
    """The utterances in the lanes, and the arrays that are saved for the backward pass."""

    rows: np.ndarray  # the batch row of each active lane
    lengths: np.ndarray  # the frame count of each active lane; set to 0 when the utterance fails
    shifts: np.ndarray  # (T, lanes) log2 of the divisor of each frame's emissions
    cumulative_shifts: np.ndarray  # (lanes,) float64, the running sum of `shifts`
    scaled_totals: np.ndarray  # each frame's scaled Z_t for `ENDED` and `ONGOING`
    checkpoints: np.ndarray  # the alphas after every `checkpoint_interval`-th frame, from frame 0
    checkpoint_interval: int


class SharedGraphWorkspace(NamedTuple):
    """The temporary buffers of a forward or backward pass."""

    alphas: np.ndarray  # a double buffer
    auxiliary_buffers: np.ndarray  # a double buffer for error bounds (forward) or betas (backward)
    partial_sums: np.ndarray  # `PARTIAL_SUM_COUNT` vectors for each task of units
    # (lanes,) An alpha above this makes any error bound negligible. Empty if none is tracked.
    skip_threshold: np.ndarray


@compile_kernel
def run_forward(
    graph: GraphMatrices,
    batch_scores: BatchScores,
    group: UtteranceGroup,
    limits: ScalingLimits,
    workspace: SharedGraphWorkspace,
    total_scores: np.ndarray,
    is_last: np.ndarray,
    worker: WorkerState,
) -> None:
    """Run the forward pass, filling `total_scores` (B, 2, T) and the arrays of `group`.

    `is_last` (T,) signals to all threads that no utterance remains after a frame.
    """
    alphas, error_bounds, partial_sums, skip_threshold = workspace
    scaled_totals, zeros = group.scaled_totals, splat_scalar(skip_threshold, 0.0)

    # 1. Initialise alpha to 1 in the start state, and all error bounds to 0.
    while claim_task(worker, 1):
        for node in range(graph.num_nodes):
            set_vector(alphas[0], node, make_zero(alphas[0]))
            set_vector(error_bounds[0], node, make_zero(alphas[0]))
        set_vector(alphas[0], START_NODE, from_scaled(alphas[0], zeros + 1.0))
        if len(skip_threshold):
            set_vector(skip_threshold, 0, zeros)
        _set_shifts(
            batch_scores,
            group,
            0,
            compute_rescaling_shift(get_vector(alphas[0], START_NODE), limits.target_exponent),
        )

    for t in range(len(scaled_totals)):
        # 2. Advance the alphas by one frame, and reduce the tasks' partial sums.
        saved_alphas = (
            group.checkpoints[t // group.checkpoint_interval :]
            if t % group.checkpoint_interval == 0
            else group.checkpoints[:0]
        )
        advance_alphas(graph, batch_scores, group, limits, workspace, t, saved_alphas, worker)
        while claim_task(worker, 1):
            has_failed = zeros
            for weighting in range(WEIGHTING_COUNT):
                total = error_bound = make_zero(alphas[0])
                for task in range(len(partial_sums)):
                    total = total + get_vector(partial_sums[task], weighting)
                    error_bound = error_bound + get_vector(
                        partial_sums[task], _ERROR_BOUND_OFFSET + weighting
                    )
                set_vector(scaled_totals[t], weighting, total)

                # 3. A lane fails if it overflows, or if its error bound exceeds the tolerance.
                has_failed = select_lanes(to_scaled(total) < np.inf, has_failed, 1.0)
                has_failed = select_lanes(
                    to_scaled(error_bound) > to_scaled(total) * UNDERFLOW_TOLERANCE,
                    zeros + 1.0,
                    has_failed,
                )
                if weighting == ONGOING:
                    has_failed = select_lanes(
                        to_scaled(total) < limits.min_total, zeros + 1.0, has_failed
                    )
                if weighting == ONGOING and len(skip_threshold):
                    # No node receives more than `max_incoming_weight` times the summed error bound.
                    set_vector(
                        skip_threshold,
                        0,
                        to_scaled(error_bound)
                        * (graph.max_incoming_weight / limits.rounding_threshold),
                    )
            is_last[t] = _write_total_scores(group, t, has_failed, total_scores)
            if not is_last[t]:
                _set_shifts(
                    batch_scores,
                    group,
                    t + 1,
                    compute_rescaling_shift(
                        get_vector(scaled_totals[t], ONGOING), limits.target_exponent
                    ),
                )
        if is_last[t]:
            return


@compile_inline_helper
def _set_shifts(
    batch_scores: BatchScores, group: UtteranceGroup, t: int, rescaling: simd.SimdVector
) -> None:
    """Set `group.shifts[t]` to `rescaling` plus log2 of each lane's maximum emission."""
    shifts = group.shifts[t]
    set_vector(shifts, 0, rescaling)
    for lane in range(len(group.rows)):
        if t < group.lengths[lane] and batch_scores.shifts[group.rows[lane], t] > -np.inf:
            shifts[lane] += batch_scores.shifts[group.rows[lane], t]


@compile_inline_helper
def _write_total_scores(
    group: UtteranceGroup, t: int, has_failed: simd.SimdVector, total_scores: np.ndarray
) -> bool:
    """Write `log Z_t`, and deactivate the lanes in `has_failed`. Return whether no lane remains."""
    is_last = True
    for lane in range(len(group.rows)):
        if t < group.lengths[lane]:
            group.cumulative_shifts[lane] += group.shifts[t, lane]
            for weighting in range(WEIGHTING_COUNT):
                log_scaled_total = compute_lane_log(
                    get_vector(group.scaled_totals[t], weighting), lane
                )
                total_scores[group.rows[lane], weighting, t] = (
                    log_scaled_total + LN_2 * group.cumulative_shifts[lane]
                )
            if simd.extract_lane(has_failed, lane):
                group.lengths[lane] = 0
        is_last &= group.lengths[lane] <= t + 1
    return is_last


@compile_subroutine
def advance_alphas(
    graph: GraphMatrices,
    batch_scores: BatchScores,
    group: UtteranceGroup,
    limits: ScalingLimits,
    workspace: SharedGraphWorkspace,
    t: int,
    saved_alphas: np.ndarray,
    worker: WorkerState,
) -> None:
    """Advance the alphas and error bounds through frame `t`.

    The alphas are also written to `saved_alphas[0]`, unless `saved_alphas` is empty.
    """
    alphas, error_buffers, partial_sums, skip_threshold = workspace
    previous, current, error_bounds = alphas[t % 2], alphas[1 - t % 2], error_buffers[1 - t % 2]
    active_lanes = len(group.rows)
    multiply_matrix(
        graph.forward_matrix,
        previous,
        current,
        active_lanes,
        SkipCondition(previous, current, skip_threshold[:0]),
        worker,
    )
    if len(skip_threshold):
        multiply_matrix(
            graph.forward_matrix,
            error_buffers[t % 2],
            error_bounds,
            active_lanes,
            SkipCondition(previous, current, skip_threshold),
            worker,
        )

    while claim_task(worker, len(graph.task_unit_offsets) - 1):
        task = worker.local_counters[TASK]
        for sum_index in range(PARTIAL_SUM_COUNT):
            set_vector(partial_sums[task], sum_index, make_zero(current))
        for first_unit in range(
            graph.task_unit_offsets[task],
            graph.task_unit_offsets[task + 1],
            get_lane_count(current),
        ):
            load_score_tile(batch_scores, group, t, first_unit, worker.scratch[0])
            arrays = current, error_bounds, partial_sums[task], worker.scratch[0], group.shifts[t]
            _apply_emissions(
                graph,
                batch_scores.scale,
                limits,
                first_unit,
                arrays,
                saved_alphas,
                len(skip_threshold) > 0,
            )


@compile_inline_helper
def _apply_emissions(
    graph: GraphMatrices,
    scale: float,
    limits: ScalingLimits,
    first_unit: int,
    arrays: tuple[np.ndarray, ...],
    saved_alphas: np.ndarray,
    tracks_error_bounds: bool,
) -> None:
    """Multiply the incoming sums by the emissions, for the block of units at `first_unit`.

    Weighted alphas are summed per chunk of states and then per block, to keep float32 sums short.
    """
    alphas, error_bounds, partial_sums, scores, shifts = arrays
    state_offsets = graph.state_offsets
    block_ended = make_zero(alphas)
    block_ongoing = make_zero(alphas)
    for unit in range(first_unit, min(first_unit + get_lane_count(alphas), len(state_offsets) - 1)):
        # 1. A score of -inf, as after an utterance's last frame, gives an exact 0 and no error.
        score = get_vector(scores, unit - first_unit)
        emission = compute_exp(alphas, score, scale, get_vector(shifts, 0))
        floor = select_lanes(score > -np.inf, splat_scalar(alphas, limits.alpha_floor), 0.0)
        first = state_offsets[unit]
        while first < state_offsets[unit + 1]:
            end = min(first + MAX_SUM_TERMS, state_offsets[unit + 1])
            ended = ongoing = make_zero(alphas)
            for state in range(first, end):
                # 2. alpha_t(s) = e_t(s) * sum_r alpha_{t-1}(r) * a(r, s), or 0 below `floor`
                arc_sum = get_vector(alphas, state)
                final_weight = simd.load_scalar(graph.final_weights, state)
                alpha = flush_underflow(arc_sum * emission, floor)
                set_vector(alphas, state, alpha)
                if len(saved_alphas):
                    set_vector(saved_alphas[0], state, alpha)
                ended, ongoing = ended + normalize_mantissa(alpha * final_weight), ongoing + alpha
                if not tracks_error_bounds:
                    continue

                # 3. bound_t(s) = e_t(s) * sum_r bound_{t-1}(r) * a(r, s), plus the mass that may
                #    be flushed here: `floor`, or the incoming sum times an underflowed emission.
                scaled_arc_sum = to_scaled(arc_sum)
                error_bound = to_scaled(get_vector(error_bounds, state))
                error_bound = select_lanes(
                    error_bound > scaled_arc_sum * limits.rounding_threshold, error_bound, 0.0
                )
                uncertain_mass = error_bound + select_lanes(
                    to_scaled(alpha) < floor, scaled_arc_sum, 0.0
                )
                set_vector(error_bounds, state, make_zero(alphas))
                if simd.is_any_true(uncertain_mass > 0.0):
                    flushed_mass = select_lanes(
                        uncertain_mass > 0.0, uncertain_mass * limits.min_emission + floor, 0.0
                    )
                    bound = select_lanes(
                        floor > 0.0, error_bound * to_scaled(emission) + flushed_mass, 0.0
                    )
                    new_bound = from_scaled(alphas, bound)
                    set_vector(error_bounds, state, new_bound)
                    add_vectors(
                        partial_sums, _ERROR_BOUND_OFFSET, new_bound * final_weight, new_bound
                    )
            first, block_ended, block_ongoing = end, block_ended + ended, block_ongoing + ongoing
    add_vectors(partial_sums, ENDED, block_ended, block_ongoing)


@compile_inline_helper
def load_score_tile(
    batch_scores: BatchScores, group: UtteranceGroup, t: int, first_unit: int, tile: np.ndarray
) -> None:
    """Fill `tile` with one vector of scores per unit from `first_unit`. Inactive lanes get -inf."""
    for lane in range(get_lane_count(tile)):
        if lane < len(group.rows) and t < group.lengths[lane]:
            frame = batch_scores.scores[group.rows[lane], t]
            simd.prefetch_element(frame, first_unit + PREFETCH_UNITS)
            set_vector(tile, lane, simd.read_scores(tile, frame, first_unit))
        else:
            set_vector(tile, lane, splat_scalar(tile, -np.inf))
    simd.transpose_tile(tile)
