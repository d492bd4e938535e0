"""Detection of a smoothed token bigram in a `Graph`, and its conversion to a dense matrix.

Such a graph has one state for each token `v`, and under CTC a blank state after each. With
`token[v]` the token state's alpha, `total[v]` the sum of both alphas, and `W[u, v] = P(v | u)`:

    token_t = e_t * (total_{t-1} @ W + token_{t-1} * self_loop_weights)
    total_t = token_t + e_t[blank] * total_{t-1}

Every state can continue with every unit sequence, with at least `min(W)` times the weight that any
other state gives that sequence. So an alpha that underflows relative to the frame's maximum stays
negligible for any scores, -inf included, and kernels need no range checks. An end token breaks this
property, since no token may follow it, and so does a grammar.
"""

from typing import NamedTuple

import numpy as np

from ..compat.jit import compile_kernel
from ..graphs.arcs import Arcs
from ..graphs.graph import Graph

# Rescaling, the next frame and the total score each magnify an underflow by at most 1 / min(W).
# With alphas near 2**40 and float32's minimum value, the relative error stays under 1e-8.
MIN_PROBABILITY = 1e-14
MAX_UNITS = 8192  # The matrix then has 256 MB in float32.
_ROWS_PER_BLOCK = 256


class DenseBigram(NamedTuple):
    """The weights of a bigram, indexed by unit.

    `start_index` is not a token. As a row it is the sentence start, and as a column the sentence
    end. It is the blank's unit index, or one past the last unit under a topology without a blank.
    """

    matrix: np.ndarray  # (size, size) W
    self_loop_weights: np.ndarray  # (size,) the weight of a token's self-loop, beyond W[v, v]
    is_used: np.ndarray  # (size,) whether any path reads the unit
    start_index: int
    has_blank: bool

    def find_min_probability(self) -> float:
        """Return `min(W)` over the rows and columns that are used."""
        return float(self.matrix.min(initial=1, where=self.matrix > 0))


def extract_bigram(graph: Graph, dtype: type) -> DenseBigram | None:
    """Return `graph` as a `DenseBigram` of `dtype`, or None if it is not a smoothed bigram."""
    # 1. Only the blank may have several states.
    if graph.completions is not None or graph.num_states < 2 or graph.units.max() >= MAX_UNITS:
        return None
    state_counts = np.bincount(graph.units[1:])
    repeated_units = np.flatnonzero(state_counts > 1)
    if len(repeated_units) > 1:
        return None
    has_blank = len(repeated_units) == 1
    start_index = int(repeated_units[0]) if has_blank else len(state_counts)
    matrix_size = max(len(state_counts), start_index + 1)
    state_units = np.append(start_index, graph.units[1:])
    blank_states = _find_blank_states(graph, state_units == start_index) if has_blank else None
    if has_blank and blank_states is None:
        return None

    # 2. The tokens are the units reachable from the start state. Their states are the histories.
    arcs = graph.arcs.select_subset(np.argsort(graph.arcs.src, kind="stable"))
    with np.errstate(over="ignore"):
        arcs, finals = arcs._replace(score=np.exp(arcs.score)), np.exp(graph.finals)
    offsets = np.searchsorted(arcs.src, np.arange(graph.num_nodes + 1))

    def compute_rows(states: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(states), matrix_size))
        _add_transitions(arcs, offsets, state_units, states, np.zeros(graph.num_nodes), rows)
        rows[:, start_index] = finals[states]
        return rows

    is_used = compute_rows(np.zeros(1, np.int64))[0] > 0
    is_history = is_used[state_units] & (state_units != start_index)
    is_history[0] = is_used[start_index] = True
    histories = np.flatnonzero(is_history)
    if not np.isin(
        state_units[arcs.dst[arcs.dst < graph.num_states]], np.flatnonzero(is_used)
    ).all():
        return None

    # 3. A token's state must have the transitions of its blank state, except for its self-loop.
    matrix: np.ndarray = np.zeros((matrix_size, matrix_size), dtype)
    self_loop_weights = np.zeros(matrix_size)
    for block_start in range(0, len(histories), _ROWS_PER_BLOCK):
        states = histories[block_start : block_start + _ROWS_PER_BLOCK]
        rows = compute_rows(states if blank_states is None else blank_states[states])
        if not ((rows >= MIN_PROBABILITY * is_used) & (rows <= 2)).all():
            return None
        if blank_states is not None:
            difference = compute_rows(states) - rows
            diagonal = (range(len(states)), state_units[states])
            self_loop_weights[state_units[states]], difference[diagonal] = difference[diagonal], 0.0
            if not (np.abs(difference) <= 1e-12 * rows).all():
                return None
        matrix[state_units[states]] = rows
    if (
        self_loop_weights[start_index]
        or not ((self_loop_weights >= 0) & (self_loop_weights <= 1)).all()
    ):
        return None
    return DenseBigram(matrix, self_loop_weights.astype(dtype), is_used, start_index, has_blank)


def _find_blank_states(graph: Graph, is_blank: np.ndarray) -> np.ndarray | None:
    """Return each state's blank successor. None unless it is unique, of weight 1, and loops."""
    is_blank_node = np.append(is_blank, np.zeros(graph.num_junctions, bool))
    src, dst, score = graph.arcs.select_subset(is_blank_node[graph.arcs.dst])
    if score.any() or not np.array_equal(np.sort(src), np.arange(graph.num_states)):
        return None
    successors = dst[np.argsort(src)].astype(np.int64)
    return successors if np.array_equal(successors[successors], successors) else None


@compile_kernel
def _add_transitions(
    arcs: Arcs,
    offsets: np.ndarray,
    state_units: np.ndarray,
    states: np.ndarray,
    node_weights: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Add to `rows[i, v]` the weight of all paths from `states[i]` into a state of the unit `v`.

    `arcs` hold weights, not logs, and node `n` has the arcs `offsets[n]` to `offsets[n + 1] - 1`.
    `node_weights` is a scratch buffer that must hold a 0 for each node.
    """
    state_count = len(state_units)
    for row in range(len(states)):
        node_weights[states[row]] = 1.0
        for index in range(state_count - 1, len(node_weights)):
            node = states[row] if index < state_count else index
            weight, node_weights[node] = node_weights[node], 0.0
            for arc in range(offsets[node], offsets[node + 1] if weight else 0):
                dst = arcs.dst[arc]
                if dst < state_count:
                    rows[row, state_units[dst]] += weight * arcs.score[arc]
                else:
                    node_weights[dst] += weight * arcs.score[arc]
