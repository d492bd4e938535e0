"""A graph as two sparse matrices, which the shared-graph kernels multiply by using `spmm.py`.

A *node* is an emitting state ("state" below) or an epsilon state. Row `s` of `forward_matrix` holds
`a(r, s)` for the arcs into node `s`, and row `s` of `backward_matrix` holds `a(s, q)` for the arcs
out of it. These are linear weights, not logs.

Nodes are renumbered: a state whose value is always 0, the start state, the other states by unit,
and then the epsilon states by depth. The epsilon states of one depth form one *step* of the
product, as do the states. A step's rows are partitioned into *tasks*, which threads run
concurrently (see `task_barrier.py`).

A step may have a dense block (see `dense.py`). Its other arcs are stored in a sliced ELLPACK
format. Long rows are split into *row chunks*, each within one *stripe* of the columns. Four chunks
of similar length form a *slice*, whose four independent accumulators hide instruction latency.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...graphs.arcs import Arcs, compute_epsilon_depths, concatenate_ranges
from ...graphs.graph import Graph
from .dense import MAX_SUM_TERMS, PANEL_ROWS, find_dense_block
from .simd import allocate_aligned

ZERO_NODE, START_NODE = 0, 1  # node indices

_SLICE_HEIGHT = 4  # row chunks per slice
_STRIPE_COLUMNS, _MIN_CHUNK_LENGTH = 600, 12  # Shorter chunks cost more than striping saves.
_UNITS_PER_BLOCK = 16  # the maximum lane count
_MAX_TASKS, _MIN_TASK_COST = 24, 40_000  # tasks per step, and arcs per task
_ROW_COST, _UNIT_COST = 3, 16  # the cost of a row and of a unit, in arcs


class TransitionMatrix(NamedTuple):
    """The arcs of a graph in one direction."""

    # The first four arrays have one row per step, task, slice or panel. A range is (start, end).
    steps: np.ndarray  # the ranges of its tasks, panels and dense columns; the states' step is last
    tasks: np.ndarray  # the range of its slices of first chunks, and the end of its other slices
    slices: np.ndarray  # the row of each of its chunks, and the range of its entries
    panels: np.ndarray  # its rows, and the offset of its weights
    columns: np.ndarray  # per sparse entry, with a slice's chunks interleaved; then dense columns
    weights: np.ndarray  # per sparse entry; then per panel, in column-major order


class GraphMatrices(NamedTuple):
    """The representation of a graph that the shared-graph kernels read.

    A *path* here starts at a state and passes through epsilon states only.
    """

    forward_matrix: TransitionMatrix
    backward_matrix: TransitionMatrix
    state_offsets: np.ndarray  # each unit's first state, followed by the state count
    task_unit_offsets: np.ndarray  # each task's first unit, followed by the unit count
    final_weights: np.ndarray  # one per state
    num_nodes: int
    min_score: float  # the minimum over the final scores and the scores of paths and their prefixes
    max_incoming_weight: float  # the maximum summed weight of the paths into a node
    max_outgoing_weight: float  # the maximum summed weight of the paths out of a node


def build_matrices(graph: Graph, dtype: type, *, with_dense: bool) -> GraphMatrices:
    """Build the forward and backward matrices of `graph`, with weights of `dtype`."""
    # 1. Renumber the nodes. No arc enters the start state, so its unit is arbitrary.
    state_count = graph.num_states
    units = np.append(0, graph.units[1:])
    is_epsilon = np.arange(graph.num_nodes) >= state_count
    depth = compute_epsilon_depths(graph.arcs, is_epsilon)[state_count:]
    by_unit = np.argsort(units, kind="stable")
    new_index = START_NODE + np.argsort(
        np.append(by_unit, state_count + np.argsort(depth, kind="stable"))
    )
    arcs = Arcs(new_index[graph.arcs.src], new_index[graph.arcs.dst], graph.arcs.score)
    finals = np.append(-np.inf, graph.finals[by_unit])

    # 2. Each step is a range of nodes. The backward matrix takes the deepest epsilon states first.
    level_offsets = START_NODE + state_count + np.append(0, np.bincount(depth).cumsum())
    levels, state_range = list(pairwise(level_offsets)), (ZERO_NODE, level_offsets[0])
    forward_matrix = _build_matrix(arcs, [*levels, state_range], dtype, with_dense)
    backward_matrix = _build_matrix(
        arcs.reverse_direction(), [*levels[::-1], state_range], dtype, with_dense
    )

    # 3. Partition the units into tasks, at block boundaries.
    state_offsets = np.append(ZERO_NODE, START_NODE + np.bincount(units).cumsum())
    block_offsets = np.append(np.arange(0, units.max() + 1, _UNITS_PER_BLOCK), units.max() + 1)
    block_costs = _ROW_COST * np.diff(state_offsets[block_offsets]) + _UNIT_COST * _UNITS_PER_BLOCK
    task_unit_offsets = block_offsets[_partition_by_cost(block_costs)]
    (min_score, max_incoming_weight) = _compute_path_bounds(arcs, levels)
    (_, max_outgoing_weight) = _compute_path_bounds(arcs.reverse_direction(), levels[::-1])
    min_score = min(min_score, float(finals[finals > -np.inf].min(initial=0)))
    final_weights: np.ndarray = np.exp(finals).astype(dtype)
    return GraphMatrices(
        forward_matrix,
        backward_matrix,
        state_offsets,
        task_unit_offsets,
        final_weights,
        int(level_offsets[-1]),
        min_score,
        max_incoming_weight,
        max_outgoing_weight,
    )


def _compute_path_bounds(arcs: Arcs, levels: list[tuple[int, int]]) -> tuple[float, float]:
    """Return the minimum score of a path from a state, and the maximum path weight into a node.

    The weight is summed over all paths into the node. `levels` are the ranges of epsilon states.
    """
    weight = np.ones(max(arcs.src.max(initial=0), arcs.dst.max(initial=0)) + 1)
    min_scores, sorted_arcs = np.zeros(len(weight)), arcs.select_subset(np.argsort(arcs.dst))
    for first, end in levels:
        weight[first:end], level = 0.0, slice(*np.searchsorted(sorted_arcs.dst, [first, end]))
        src, dst, score = sorted_arcs.select_subset(level)
        np.minimum.at(min_scores, dst, min_scores[src] + score)
        np.add.at(weight, dst, weight[src] * np.exp(score))
    incoming_weights = np.bincount(arcs.dst, weight[arcs.src] * np.exp(arcs.score))
    min_score = (min_scores[arcs.src] + arcs.score).min(initial=0)
    return float(min_score), float(incoming_weights.max(initial=0))


def _partition_by_cost(costs: np.ndarray) -> np.ndarray:
    """Partition `costs` into tasks of similar total cost. Return the task offsets and the end."""
    cumulative_costs = costs.cumsum()
    task_count = np.clip(cumulative_costs[-1] // _MIN_TASK_COST, 1, _MAX_TASKS)
    split_costs = cumulative_costs[-1] * np.arange(1, task_count) / task_count
    return np.unique([0, *np.searchsorted(cumulative_costs, split_costs), len(costs)])


def _build_matrix(
    arcs: Arcs, steps: list[tuple[int, int]], dtype: type, with_dense: bool
) -> TransitionMatrix:
    """Build the matrix whose row `s` holds the `arcs` into node `s`. `steps` are row ranges."""
    # 1. Extract each step's dense block from the arcs.
    node_count = max(end for _, end in steps)
    arcs = arcs.select_subset(np.argsort(arcs.dst * node_count + arcs.src, kind="stable"))
    is_sparse, blocks = np.ones(len(arcs.src), bool), []
    for step in map(slice, *np.searchsorted(arcs.dst, steps).T):
        rows, columns, dense_weights, is_dense = find_dense_block(
            arcs.select_subset(step if with_dense else slice(0))
        )
        is_sparse[step][np.flatnonzero(is_dense)] = False
        blocks.append((rows, columns, dense_weights))
    dense_rows, dense_columns, dense_weights = zip(*blocks, strict=True)
    tasks_per_step, tasks, slices, columns, weights = _build_sparse_part(
        arcs.select_subset(is_sparse), steps, node_count
    )

    # 2. Append the dense columns and weights to the sparse ones, with the weights cache-aligned.
    weights = np.append(weights, np.zeros(-len(weights) % PANEL_ROWS))
    panel_sizes = np.repeat(
        [PANEL_ROWS * len(block) for block in dense_columns], list(map(len, dense_rows))
    )
    all_weights = allocate_aligned(dtype, len(weights) + panel_sizes.sum())
    np.concatenate([weights, *(block.ravel() for block in dense_weights)], out=all_weights)
    ranges = (
        _compute_ranges(tasks_per_step),
        _compute_ranges(list(map(len, dense_rows))),
        len(columns) + _compute_ranges(list(map(len, dense_columns))),
    )
    return TransitionMatrix(
        np.hstack(ranges),
        tasks,
        slices,
        np.column_stack(
            [np.concatenate(dense_rows), len(weights) + _compute_ranges(panel_sizes)[:, 0]]
        ),
        np.concatenate([columns, *dense_columns]).astype(np.uint32),
        all_weights,
    )


def _compute_ranges(sizes: np.ndarray | list[int]) -> np.ndarray:
    """Return the (N, 2) start and end offsets of consecutive ranges with the given `sizes`."""
    ends = np.cumsum(sizes, dtype=np.int64)
    return np.column_stack([ends - sizes, ends])


def _build_sparse_part(
    arcs: Arcs, steps: list[tuple[int, int]], node_count: int
) -> tuple[np.ndarray, ...]:
    """Build the sparse arrays of a `TransitionMatrix` from `arcs`, which are sorted by row.

    Returns:
        The task count of each step, and the arrays `tasks`, `slices`, `columns` and `weights`.
    """
    # 1. Partition each step's rows into tasks.
    row_lengths = np.bincount(arcs.dst, minlength=node_count)
    task_offsets = [
        first + _partition_by_cost(row_lengths[first:end] + _ROW_COST) for first, end in steps
    ]
    first_rows = np.concatenate([array[:-1] for array in task_offsets])
    end_rows = np.concatenate([array[1:] for array in task_offsets])
    task_indices = np.empty(node_count, np.int64)
    task_indices[concatenate_ranges(first_rows, end_rows - first_rows)] = np.repeat(
        np.arange(len(first_rows)), end_rows - first_rows
    )

    # 2. Split the rows into chunks, each within one stripe. An empty row gets one empty chunk.
    column, _, score = arcs
    stripe = np.zeros(len(column), np.int64)
    for step in map(slice, *np.searchsorted(arcs.dst, steps).T):
        stripe[step] = _assign_stripes(arcs.select_subset(step))
    starts = np.flatnonzero(
        _compute_run_positions(arcs.dst * (stripe.max(initial=0) + 1) + stripe) % MAX_SUM_TERMS == 0
    )
    empty_rows = np.flatnonzero(row_lengths == 0)
    row, lengths = np.append(arcs.dst[starts], empty_rows), np.diff(starts, append=len(column))
    is_continuation = _compute_run_positions(row) > 0
    starts, lengths, stripe, first_column = (
        np.append(array, 0 * empty_rows)
        for array in (starts, lengths, stripe[starts], column[starts])
    )

    # 3. Group each task's first chunks into slices, then its other chunks, by stripe and longest
    #    first. Chunks that start in nearby columns tend to read the same columns.
    partitions = 2 * task_indices[row] + is_continuation
    order = np.lexsort((first_column, -lengths, stripe, partitions))
    row, starts, lengths, partitions, stripe = (
        x[order] for x in (row, starts, lengths, partitions, stripe)
    )
    slots = _compute_run_positions(partitions * (stripe.max() + 1) + stripe) % _SLICE_HEIGHT
    first_chunks, slice_indices = np.flatnonzero(slots == 0), np.cumsum(slots == 0) - 1
    slice_offsets = np.append(0, _SLICE_HEIGHT * lengths[first_chunks].cumsum())
    rows = row[first_chunks].repeat(_SLICE_HEIGHT).reshape(-1, _SLICE_HEIGHT)
    rows[slice_indices, slots] = row

    # 4. Fill in the entries. The padding entries of a slice read `ZERO_NODE`.
    columns, weights = np.full(slice_offsets[-1], ZERO_NODE, np.uint32), np.zeros(slice_offsets[-1])
    entries = concatenate_ranges(starts, lengths)
    chunk_offsets = slice_offsets[slice_indices] + slots - _SLICE_HEIGHT * starts
    entry_positions = chunk_offsets.repeat(lengths) + _SLICE_HEIGHT * entries
    columns[entry_positions], weights[entry_positions] = column[entries], np.exp(score[entries])
    partition_ranges = _compute_ranges(
        np.bincount(partitions[first_chunks], minlength=2 * len(first_rows))
    )
    return (
        np.array([len(array) - 1 for array in task_offsets]),
        np.column_stack([partition_ranges[::2], partition_ranges[1::2, 1]]),
        np.column_stack([rows, slice_offsets[:-1], slice_offsets[1:]]).astype(np.uint32),
        columns,
        weights,
    )


def _assign_stripes(arcs: Arcs) -> np.ndarray:
    """Return each arc's stripe: a range of columns whose vectors stay in the L1 cache together."""
    columns, index = np.unique(arcs.src, return_inverse=True)
    mean_length = len(arcs.dst) / (1 + np.count_nonzero(np.diff(arcs.dst)))
    stripe_count = min(-(-len(columns) // _STRIPE_COLUMNS), int(mean_length // _MIN_CHUNK_LENGTH))
    return index * stripe_count // max(len(columns), 1)


def _compute_run_positions(keys: np.ndarray) -> np.ndarray:
    """Return each key's index within its run of equal keys. `keys` must be non-negative."""
    index = np.arange(len(keys))
    return index - np.maximum.accumulate(np.where(np.diff(keys, prepend=-1) != 0, index, 0))
