"""The backward pass for a group of utterances, after `shared_graph_forward.run_forward`."""

import numpy as np

from ...compat.jit import compile_inline_helper, compile_kernel
from ..total_scores import ENDED, ONGOING
from . import simd
from .batch_scores import BatchScores
from .dense import MAX_SUM_TERMS
from .extended_range import (
    compute_drift_correction,
    compute_exp,
    divide_gradient,
    flush_underflow,
    get_expected_sum,
    get_vector,
    make_zero,
    mask_unreachable,
    normalize_mantissa,
    set_vector,
    to_scaled,
)
from .matrices import GraphMatrices
from .shared_graph_forward import (
    PREFETCH_UNITS,
    WEIGHTING_COUNT,
    ScalingLimits,
    SharedGraphWorkspace,
    UtteranceGroup,
    advance_alphas,
    load_score_tile,
)
from .simd import get_lane_count, splat_scalar
from .spmm import SkipCondition, multiply_matrix
from .task_barrier import TASK, WorkerState, claim_task

# A frame's factors are its output gradients, then the expected sum of the next frame's occupancies.
_EXPECTED_SUM = WEIGHTING_COUNT
FACTOR_COUNT = WEIGHTING_COUNT + 1
_BETA_SCALE = 1024.0  # the magnitude of each lane's largest output gradient after scaling


@compile_kernel
def run_backward(
    graph: GraphMatrices,
    batch_scores: BatchScores,
    group: UtteranceGroup,
    limits: ScalingLimits,
    workspace: SharedGraphWorkspace,
    grad_output: np.ndarray,
    factors: np.ndarray,
    segment_alphas: np.ndarray,
    occupancy_sums: np.ndarray,
    gradient: np.ndarray,
    worker: WorkerState,
) -> None:
    """Backpropagate `grad_output` (B, 2, T): add the occupancies to `gradient` (B, T, V).

    The other arrays are temporary buffers. `factors` is zero-filled, with one row per frame of the
    longest lane that has not failed, plus one. `segment_alphas` holds `checkpoint_interval - 1`
    frames. `occupancy_sums` holds each task's summed occupancies, double-buffered by frame.
    """
    alphas, betas = workspace.alphas, workspace.auxiliary_buffers
    length = len(factors) - 1
    interval = group.checkpoint_interval
    lane_count = get_lane_count(factors)

    # 1. Scale each lane's output gradients to a common magnitude, and store the scale in the last
    #    row of `factors`. The betas after the last frame are 0.
    while claim_task(worker, 1):
        for lane in range(len(group.rows)):
            lane_gradient, max_gradient = grad_output[group.rows[lane]], 1e-300
            for weighting in range(WEIGHTING_COUNT):
                for t in range(group.lengths[lane]):
                    max_gradient = max(max_gradient, abs(lane_gradient[weighting, t]))
            factors[length, lane] = max_gradient / _BETA_SCALE
            grad_suffix_sum = grad_magnitude_sum = 0.0
            for t in range(group.lengths[lane] - 1, -1, -1):
                factors[t, _EXPECTED_SUM * lane_count + lane] = get_expected_sum(
                    grad_suffix_sum, grad_magnitude_sum
                )
                for weighting in range(WEIGHTING_COUNT):
                    g = lane_gradient[weighting, t] / max_gradient * _BETA_SCALE
                    factors[t, weighting * lane_count + lane] = g
                    grad_suffix_sum = grad_suffix_sum + g
                    grad_magnitude_sum = grad_magnitude_sum + abs(g)
        for node in range(graph.num_nodes):
            set_vector(betas[length % 2], node, make_zero(betas[0]))

    for segment_index in range((length - 1) // interval, -1, -1):
        # 2. Recompute the segment's alphas from its checkpoint.
        start, end = segment_index * interval, min(length, (segment_index + 1) * interval)
        while claim_task(worker, int(end - start > 1)):
            for state in range(graph.state_offsets[-1]):
                set_vector(
                    alphas[1 - start % 2],
                    state,
                    get_vector(group.checkpoints[segment_index], state),
                )
        for t in range(start + 1, end):
            advance_alphas(
                graph,
                batch_scores,
                group,
                limits,
                workspace,
                t,
                segment_alphas[t - start - 1 :],
                worker,
            )

        # 3. Traverse the segment in reverse. After each frame, `betas` holds e_t(s) * beta_t(s).
        for t in range(end - 1, start - 1, -1):
            next_betas, current_betas = betas[1 - t % 2], betas[t % 2]
            multiply_matrix(
                graph.backward_matrix,
                next_betas,
                current_betas,
                len(group.rows),
                SkipCondition(next_betas, current_betas, workspace.skip_threshold[:0]),
                worker,
            )
            frame_alphas = (
                segment_alphas[t - start - 1] if t > start else group.checkpoints[segment_index]
            )
            while claim_task(worker, len(graph.task_unit_offsets) - 1):
                arrays = frame_alphas, current_betas, factors, occupancy_sums
                _accumulate_occupancies(
                    graph, batch_scores, group, limits, t, arrays, gradient, worker
                )


@compile_inline_helper
def _accumulate_occupancies(
    graph: GraphMatrices,
    batch_scores: BatchScores,
    group: UtteranceGroup,
    limits: ScalingLimits,
    t: int,
    arrays: tuple[np.ndarray, ...],
    gradient: np.ndarray,
    worker: WorkerState,
) -> None:
    """Compute one task's betas for frame `t`, and add its occupancies to `gradient`.

    On entry, `betas` holds `sum_q a(s, q) * e(q) * beta(q)`.
    """
    (alphas, betas, factors, occupancy_sums) = arrays
    state_offsets = graph.state_offsets
    task = worker.local_counters[TASK]
    score_tile = worker.scratch[0]
    occupancy_tile = worker.scratch[1]
    lane_count = get_lane_count(betas)
    shift, scale = get_vector(group.shifts[t], 0), get_vector(factors[-1], 0)
    ended = divide_gradient(
        get_vector(factors[t], ENDED), get_vector(group.scaled_totals[t], ENDED)
    )
    ongoing = divide_gradient(
        get_vector(factors[t], ONGOING), get_vector(group.scaled_totals[t], ONGOING)
    )

    # 1. Correct rounding drift, using the sum of the occupancies of frame t + 1.
    next_frame_sum = task_sum = splat_scalar(betas, 0.0)
    for task_index in range(len(occupancy_sums)):
        next_frame_sum = next_frame_sum + get_vector(occupancy_sums[task_index], 1 - t % 2)
    drift_correction = compute_drift_correction(
        get_vector(factors[t], _EXPECTED_SUM), next_frame_sum
    )
    for first_unit in range(
        graph.task_unit_offsets[task], graph.task_unit_offsets[task + 1], lane_count
    ):
        load_score_tile(batch_scores, group, t, first_unit, score_tile)
        block_sum = splat_scalar(betas, 0.0)
        for unit in range(first_unit, min(first_unit + lane_count, len(state_offsets) - 1)):
            emission = compute_exp(
                betas, get_vector(score_tile, unit - first_unit), batch_scores.scale, shift
            )
            first, unit_sum = state_offsets[unit], splat_scalar(betas, 0.0)
            while first < state_offsets[unit + 1]:
                end = min(first + MAX_SUM_TERMS, state_offsets[unit + 1])
                occupancy = splat_scalar(betas, 0.0)
                for state in range(first, end):
                    # 2. Each weighting adds w(s) * g_t / Z_t to beta_t(s).
                    seed = ongoing + normalize_mantissa(
                        ended * simd.load_scalar(graph.final_weights, state)
                    )
                    alpha = get_vector(alphas, state)
                    beta = mask_unreachable(
                        alpha, get_vector(betas, state) * drift_correction + seed
                    )

                    # 3. Add alpha_t(s) * beta_t(s) to the occupancy of the state's unit.
                    occupancy = occupancy + to_scaled(alpha * beta)
                    set_vector(betas, state, flush_underflow(beta * emission, limits.beta_floor))
                first, unit_sum = end, unit_sum + occupancy
            set_vector(occupancy_tile, unit - first_unit, unit_sum * scale)
            block_sum = block_sum + unit_sum
        task_sum = task_sum + block_sum

        # 4. Add each lane's occupancies to its row of `gradient`, which may have more units than
        #    the graph.
        simd.transpose_tile(occupancy_tile)
        for lane in range(len(group.rows)):
            if t < group.lengths[lane]:
                frame = gradient[group.rows[lane], t, : len(state_offsets) - 1]
                simd.prefetch_element(frame, first_unit + PREFETCH_UNITS)
                simd.add_to_frame(frame, first_unit, get_vector(occupancy_tile, lane))
    set_vector(occupancy_sums[task], t % 2, task_sum)
