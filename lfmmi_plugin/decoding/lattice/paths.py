"""Shortest-distance, best-path, n-best and oracle algorithms on lattices.

Arcs are sorted by source, and each has `src < dst`. So one pass over them computes the forward
scores, and one pass in reverse the backward scores:

    alpha(0) = 0      alpha(q) = max over arcs p -> q of (alpha(p) + weight)
    beta(end) = 0     beta(p) = max over arcs p -> q of (weight + beta(q))

In the log semiring, a log-sum replaces the max.
"""

import heapq
from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_function, compile_inline_helper, compile_kernel
from ...utils.validation import LFMMIError

NO_SYMBOL = -1
MAX_NBEST_STEPS = 20_000_000  # per n-best search: expanded arcs plus the arcs of the output paths


class WeightedArcs(NamedTuple):
    """The arcs of an `ArcTable`, each with a single scaled weight."""

    src: np.ndarray
    dst: np.ndarray
    symbols: np.ndarray  # the label of an arc that has a word, and otherwise NO_SYMBOL
    weights: np.ndarray
    num_nodes: int


def compute_shortest_distance(
    src: np.ndarray,
    dst: np.ndarray,
    weights: np.ndarray,
    node_count: int,
    origin: int,
    *,
    backward: bool = False,
    log_semiring: bool = False,
) -> np.ndarray:
    """Return each node's alpha from `origin`, or with `backward` its beta to `origin`."""
    scores = np.full(node_count, -np.inf)
    scores[origin] = 0.0
    _relax_arcs((dst, src) if backward else (src, dst), weights, backward, log_semiring, scores)
    return scores


@compile_kernel
def _relax_arcs(
    endpoints: tuple[np.ndarray, ...],
    weights: np.ndarray,
    reverse: bool,
    log_semiring: bool,
    distances: np.ndarray,
) -> None:
    src, dst = endpoints
    for i in range(len(src)):
        arc = len(src) - 1 - i if reverse else i
        current, candidate = distances[dst[arc]], distances[src[arc]] + weights[arc]
        distances[dst[arc]] = (
            np.logaddexp(current, candidate)
            if log_semiring and current > -np.inf
            else max(current, candidate)
        )


@compile_function
def find_best_path(graph: WeightedArcs) -> np.ndarray:
    """Return the arcs of the best path. Ties between a node's arcs go to the first arc."""
    src, dst, _, weights, node_count = graph

    # 1. Compute beta, and record the best outgoing arc of each node.
    beta, best_arcs = np.empty(node_count), np.empty(node_count, np.int64)
    beta[node_count - 1] = 0.0
    for arc in range(len(src) - 1, -1, -1):
        score = weights[arc] + beta[dst[arc]]
        is_new_node = arc + 1 == len(src) or src[arc + 1] != src[arc]
        if is_new_node or score >= beta[src[arc]]:
            beta[src[arc]], best_arcs[src[arc]] = score, arc

    # 2. Follow the best arcs from the start. The path overwrites the entries of visited nodes.
    node, length = 0, 0
    while node != node_count - 1:
        best_arcs[length] = best_arcs[node]
        node = dst[best_arcs[length]]
        length += 1
    return best_arcs[:length]


@compile_function
def find_best_paths_for_grid(
    graph: WeightedArcs, lm: np.ndarray, grid: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Find the best path for each row (LM scale, word penalty) of `grid`, without duplicates.

    The weights of `graph` are the acoustic part. Rows with the same best words share a path.

    Returns:
        The concatenated arcs of all paths, their boundary offsets, and each row's path index.
    """
    src, dst, symbols, am, node_count = graph
    path_indices, weights = np.empty(len(grid), np.int64), np.empty(len(src))
    # Numba needs a first item to infer each list's type.
    paths, sequences = [path_indices[:0]], [symbols[:0]]
    for row in range(len(grid)):
        scale, penalty = grid[row]
        for arc in range(len(src)):
            lm_score = scale * lm[arc] if scale else 0.0
            weights[arc] = am[arc] + lm_score + penalty * (symbols[arc] != NO_SYMBOL)
        path = find_best_path(WeightedArcs(src, dst, symbols, weights, node_count))
        labels = symbols[path]
        sequence = labels[labels != NO_SYMBOL]
        match_index = len(paths) - 1  # Search the earlier paths for `sequence`; 0 means no match.
        while match_index and not _is_same_sequence(sequences[match_index], sequence):
            match_index -= 1
        if not match_index:
            match_index = len(paths)
            paths.append(path.copy())
            sequences.append(sequence)
        path_indices[row] = match_index - 1
    offsets = np.cumsum(np.array([len(path) for path in paths]))
    return np.array([arc for path in paths for arc in path], np.int64), offsets, path_indices


@compile_inline_helper
def _is_same_sequence(first: np.ndarray, second: np.ndarray) -> bool:
    is_equal = len(first) == len(second)
    for i in range(len(first) if is_equal else 0):
        is_equal &= first[i] == second[i]
    return is_equal


def find_distinct_paths(graph: WeightedArcs, path_count: int) -> list[np.ndarray]:
    """Return the best path of each of the `path_count` best symbol sequences, best first."""
    src, dst, _, weights, node_count = graph
    beta = compute_shortest_distance(src, dst, weights, node_count, node_count - 1, backward=True)
    with np.errstate(invalid="ignore"):
        costs = beta[src] - (weights + beta[dst])
    first_arc = np.searchsorted(src, np.arange(node_count + 1))
    arcs, ends = _run_a_star_search(
        graph._replace(weights=costs), first_arc, path_count, MAX_NBEST_STEPS
    )
    if len(ends) and ends[-1] < 0:
        raise LFMMIError(
            f"Finding the {path_count:,} best paths requires more than {MAX_NBEST_STEPS:,} "
            "steps. Reduce n, prune the lattice, or rescore the full lattice."
        )
    return [path[::-1] for path in np.split(arcs, ends)[:-1]]


@compile_function
def _run_a_star_search(
    graph: WeightedArcs, first_arc: np.ndarray, path_count: int, max_steps: int
) -> tuple:
    """Run an A* search in which each symbol prefix visits each node once.

    The weight of an arc p -> q is here its cost relative to the best path from p:
    beta(p) - (score + beta(q)). These sum to a path's extra cost, so complete paths are found best
    first. Ties go to the most recent step, so they are searched depth first.

    Returns:
        The concatenated arcs of all paths, each reversed, and their end offsets. If `max_steps` is
        exceeded, the last offset is -1.
    """
    _, dst, symbols, costs, node_count = graph
    # Numba infers each collection's type from its first item.
    prefixes, visited = {-1: 0}, {-1: 0}
    steps = [(-1, -1, 0)]  # (arc, previous step, prefix id before the arc)
    heap = [(0.0, 0)]  # (accumulated extra cost, negated step index)
    arcs, ends = [0], [0]
    while heap and len(ends) <= path_count:
        if len(steps) + len(arcs) > max_steps:
            ends.append(-1)
            break

        # 1. Pop the step with the minimum cost, and look up the id of its symbol prefix.
        cost, step = heapq.heappop(heap)
        step = -step
        arc, _, prefix = steps[step]
        node = dst[arc] if step else 0
        if step and symbols[arc] != NO_SYMBOL:
            key = prefix * 2**31 + symbols[arc]
            if key not in prefixes:
                prefixes[key] = len(prefixes)
            prefix = prefixes[key]

        # 2. Expand its node, unless a better path with the same prefix has visited it.
        if prefix * node_count + node in visited:
            continue
        visited[prefix * node_count + node] = 0
        for arc in range(first_arc[node], first_arc[node + 1]):
            if costs[arc] < np.inf:
                heapq.heappush(heap, (cost + costs[arc], -len(steps)))
                steps.append((arc, step, prefix))

        # 3. A step into the end node completes the best path of a new symbol sequence.
        if node == node_count - 1:
            while step:
                arcs.append(steps[step][0])
                step = steps[step][1]
            ends.append(len(arcs) - 1)
    return np.array(arcs[1:]), np.array(ends[1:])


@compile_function
def find_oracle_path(graph: WeightedArcs, reference: np.ndarray) -> np.ndarray:
    """Return the path with the minimum edit distance to `reference`. Weights break ties.

    The weights are small costs. D(q, j) is the minimum cost of reaching node q with j reference
    symbols consumed. It is the minimum of these terms, over the arcs p -> q:

        D(p, j) + weight + 1                            an insertion; without a symbol, no + 1
        D(p, j - 1) + weight + (symbol != the j-th)     a match or a substitution
        D(q, j - 1) + 1                                 a deletion
    """
    src, dst, symbols, tie_breaks, node_count = graph
    width = len(reference) + 1

    # 1. Fill D, and record the backpointer of each entry.
    cost = np.empty((node_count, width))
    # 2 * arc + number of reference symbols consumed, or -1 for a deletion
    backpointers = np.empty((node_count, width), np.int32)
    cost[:] = np.inf
    for j in range(width):
        cost[0, j], backpointers[0, j] = j, -1
    for arc in range(len(src)):
        p, q, is_symbol = src[arc], dst[arc], symbols[arc] != NO_SYMBOL
        for j in range(width):
            best, backpointer = cost[p, j] + tie_breaks[arc] + is_symbol, 2 * arc
            if j and is_symbol:
                diagonal_cost = (
                    cost[p, j - 1] + tie_breaks[arc] + (symbols[arc] != reference[j - 1])
                )
                if diagonal_cost < best:
                    best, backpointer = diagonal_cost, 2 * arc + 1
            if j and cost[q, j - 1] + 1 < best:
                best, backpointer = cost[q, j - 1] + 1, -1
            if best < cost[q, j]:
                cost[q, j], backpointers[q, j] = best, backpointer

    # 2. Follow the backpointers from the end node, and fill `path` from the back.
    path, start = np.empty(node_count, np.int64), node_count
    node, j = node_count - 1, width - 1
    while node:
        backpointer = backpointers[node, j]
        j -= backpointer & 1  # The low bit of -1 is set too.
        if backpointer >= 0:
            start -= 1
            path[start] = backpointer >> 1
            node = src[path[start]]
    return path[start:]
