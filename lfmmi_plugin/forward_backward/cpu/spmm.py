"""The product of a `TransitionMatrix` with one vector per node: a shared graph's main cost."""

from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_inline_helper, compile_subroutine
from .dense import PANEL_ROWS, add_panel_product
from .extended_range import (
    add_vectors,
    get_vector,
    make_zero,
    normalize_mantissa,
    set_vector,
    to_scaled,
)
from .matrices import TransitionMatrix
from .simd import is_any_true, prefetch_element
from .task_barrier import TASK, WorkerState, claim_task

# In matrix entries: the cache capacity, the cache line size, and the prefetch distance.
_MAX_CACHED_ENTRIES, _CACHE_LINE_ENTRIES, _PREFETCH_DISTANCE = 200_000, 16, 512


class SkipCondition(NamedTuple):
    """Permits a product to skip rows where a reference product reaches `threshold` in all lanes."""

    x: np.ndarray  # `x` and `y` of the reference product
    y: np.ndarray
    threshold: np.ndarray  # (lanes,), or empty to skip nothing


@compile_subroutine
def multiply_matrix(
    matrix: TransitionMatrix,
    x: np.ndarray,
    y: np.ndarray,
    active_lanes: int,
    skip_condition: SkipCondition,
    worker: WorkerState,
) -> None:
    """Propagate the states of `x` to the epsilon states of `x`, and then to the states of `y`.

    Each node gets its row's sum of `weight * x[column]`, in at least the first `active_lanes`.
    """
    steps, tasks, slices, panels, columns, weights = matrix
    threshold, should_prefetch = skip_condition.threshold, len(columns) > _MAX_CACHED_ENTRIES
    # Unsigned indices avoid Numba's check for negative indices.
    one, two, three, four = np.uint64(1), np.uint64(2), np.uint64(3), np.uint64(4)
    for k in range(len(steps)):
        step = steps[k]
        sums, reference = (y, skip_condition.y) if k == len(steps) - 1 else (x, skip_condition.x)

        # 1. Multiply by the sparse slices.
        while claim_task(worker, step[1] - step[0]):
            task = tasks[step[0] + worker.local_counters[TASK]]
            first_chunks_end = task[1]
            for slice_index in range(task[0], task[2]):
                row_slice = slices[np.uint64(slice_index)]
                rows = row_slice[0], row_slice[1], row_slice[2], row_slice[3]
                i, end = np.uint64(row_slice[4]), np.uint64(row_slice[5])
                a = b = c = d = make_zero(x)
                if not (len(threshold) and _are_rows_at_threshold(reference, rows, threshold)):
                    for line in range(
                        row_slice[4], row_slice[5] if should_prefetch else 0, _CACHE_LINE_ENTRIES
                    ):
                        prefetch_element(columns, line + _PREFETCH_DISTANCE)
                        prefetch_element(weights, line + _PREFETCH_DISTANCE)
                    while i < end:
                        a = a + get_vector(x, columns[i]) * weights[i]
                        b = b + get_vector(x, columns[i + one]) * weights[i + one]
                        c = c + get_vector(x, columns[i + two]) * weights[i + two]
                        d = d + get_vector(x, columns[i + three]) * weights[i + three]
                        i += four
                # Padding chunks repeat rows[0], so `a` must be written last.
                if slice_index < first_chunks_end:
                    set_vector(sums, rows[3], normalize_mantissa(d))
                    set_vector(sums, rows[2], normalize_mantissa(c))
                    set_vector(sums, rows[1], normalize_mantissa(b))
                    set_vector(sums, rows[0], normalize_mantissa(a))
                else:
                    add_vectors(sums, rows[0], a)
                    add_vectors(sums, rows[1], b)
                    add_vectors(sums, rows[2], c)
                    add_vectors(sums, rows[3], d)

        # 2. Multiply by the dense block. Extended-range matrices have none.
        if x.ndim == 1:
            while step[3] > step[2] and claim_task(worker, step[3] - step[2]):
                panel = panels[step[2] + worker.local_counters[TASK]]
                if not (
                    len(threshold)
                    and _are_rows_at_threshold(reference, panel[:PANEL_ROWS], threshold)
                ):
                    dense_weights = weights[panel[PANEL_ROWS] :]
                    dense_columns = columns[step[4] : step[5]]
                    add_panel_product(
                        panel, dense_columns, dense_weights, x, sums, active_lanes, worker.scratch
                    )


@compile_inline_helper
def _are_rows_at_threshold(
    x: np.ndarray, rows: np.ndarray | tuple[int, ...], threshold: np.ndarray
) -> bool:
    """Return whether no lane of `x` is below `threshold` in any of `rows`. Row -1 is padding."""
    is_below = False
    for row in rows:
        is_below |= row >= 0 and is_any_true(
            to_scaled(get_vector(x, row)) < get_vector(threshold, 0)
        )
    return not is_below
