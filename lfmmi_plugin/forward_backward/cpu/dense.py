"""The dense block of a matrix: its highest-degree rows and columns, if they hold enough arcs.

A bigram from a large corpus has arcs between most pairs of frequent tokens. In the dense block, a
SIMD vector holds consecutive *rows* rather than utterances. An entry then needs no index, and the
cost is proportional to a group's utterance count, so a small batch is cheap and a large one can be
split.
"""

import numpy as np

from ...compat.jit import compile_inline_helper
from ...compat.llvm_codegen import HAS_MANY_REGISTERS
from ...graphs.arcs import Arcs
from . import simd
from .extended_range import add_vectors, get_vector, load_vector, set_vector

PANEL_ROWS = 32  # the number of rows in a panel, which is one task
UTTERANCES_PER_TILE = 4  # the number of utterances that the inner loop processes together
# The number of row vectors in the inner loop. All of its accumulators must stay in registers.
_VECTORS_PER_TILE = 2 if HAS_MANY_REGISTERS else 1
# The maximum length of a sequential sum. A longer float32 sum would lose the small terms.
MAX_SUM_TERMS = 64

_ENTRY_COST, _ROW_COST = 0.35, 10  # the cost of a dense entry and of a dense row, in sparse arcs
_MAX_PANELS = 128  # along each axis of the block


def find_dense_block(arcs: Arcs) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Find the dense block of `arcs` with the greatest estimated saving. It may be empty.

    Returns:
        The rows (panels, PANEL_ROWS), padded with -1; the columns; the weights
        (panels, columns, PANEL_ROWS); and a mask of the arcs in the block.
    """
    # 1. Rank the rows and columns by degree, and count the arcs between each pair of panels.
    nodes, ranks = [], []
    for endpoints in arcs.dst, arcs.src:
        unique_nodes, index, degrees = np.unique(endpoints, return_inverse=True, return_counts=True)
        by_degree = np.argsort(-degrees, kind="stable")
        nodes.append(unique_nodes[by_degree])
        ranks.append(np.argsort(by_degree)[index])
    grid_size = _MAX_PANELS + 2
    row_panel, column_panel = (1 + np.minimum(rank // PANEL_ROWS, _MAX_PANELS) for rank in ranks)
    arc_counts = np.bincount(row_panel * grid_size + column_panel, minlength=grid_size**2).reshape(
        grid_size, grid_size
    )

    # 2. Estimate the saving of each block of the first i row panels and first j column panels.
    block_sizes = PANEL_ROWS * np.arange(grid_size - 1)
    costs = np.outer(block_sizes, _ENTRY_COST * np.minimum(block_sizes, len(nodes[1])) + _ROW_COST)
    savings = arc_counts.cumsum(0).cumsum(1)[:-1, :-1] - costs
    i, j = np.unravel_index(savings.argmax(), savings.shape)

    # 3. Fill in the weights of the best block.
    rows = np.append(nodes[0], np.full(PANEL_ROWS, -1))[: block_sizes[i]]
    columns = nodes[1][: block_sizes[j]]
    is_dense = (row_panel <= i) & (column_panel <= j)
    row, column = (rank[is_dense] for rank in ranks)
    weights = np.zeros((i, len(columns), PANEL_ROWS))
    np.add.at(weights, (row // PANEL_ROWS, column, row % PANEL_ROWS), np.exp(arcs.score[is_dense]))
    return rows.reshape(i, PANEL_ROWS), columns, weights, is_dense


@compile_inline_helper
def add_panel_product(
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    x: np.ndarray,
    sums: np.ndarray,
    active_lanes: int,
    tiles: np.ndarray,
) -> None:
    """Add `sum_j weights[j * PANEL_ROWS + i] * x[columns[j]]` to each `sums[rows[i]]`.

    Only the first `active_lanes` lanes are computed. `tiles` is scratch memory.
    """
    lane_count = simd.get_lane_count(x)
    # One tile per vector of rows. It is indexed by lane, and by row after the transposition.
    upper, lower = tiles[0], tiles[1]
    for row in range(0, PANEL_ROWS, _VECTORS_PER_TILE * lane_count):
        for lane in range(lane_count):
            set_vector(upper, lane, simd.splat_scalar(x, 0.0))
            set_vector(lower, lane, simd.splat_scalar(x, 0.0))
        for first_column in range(0, len(columns), MAX_SUM_TERMS):
            for lane in range(0, active_lanes, UTTERANCES_PER_TILE):
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = simd.splat_scalar(x, 0.0)
                for j in range(first_column, min(first_column + MAX_SUM_TERMS, len(columns))):
                    a = load_vector(weights, j * PANEL_ROWS + row)
                    offset = columns[np.uint64(j)] * lane_count + lane
                    x0, x1 = simd.load_scalar(x, offset), simd.load_scalar(x, offset + 1)
                    x2, x3 = simd.load_scalar(x, offset + 2), simd.load_scalar(x, offset + 3)
                    a0, a1, a2, a3 = a0 + a * x0, a1 + a * x1, a2 + a * x2, a3 + a * x3
                    if _VECTORS_PER_TILE == 2:
                        b = load_vector(weights, j * PANEL_ROWS + row + lane_count)
                        b0, b1, b2, b3 = b0 + b * x0, b1 + b * x1, b2 + b * x2, b3 + b * x3
                add_vectors(upper, lane, a0, a1, a2, a3)
                if _VECTORS_PER_TILE == 2:
                    add_vectors(lower, lane, b0, b1, b2, b3)
        for half in range(_VECTORS_PER_TILE):
            simd.transpose_tile(tiles[half])
            for i in range(lane_count):
                node = rows[row + half * lane_count + i]
                if node >= 0:
                    set_vector(sums, node, get_vector(sums, node) + get_vector(tiles[half], i))
