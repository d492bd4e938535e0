"""Arc arrays, and epsilon removal.

An *epsilon state* consumes no frame, like a non-emitting state of an HMM. It connects m states to
the same n successors with m + n arcs rather than m * n. A *node* is a state of either kind, and an
*epsilon path* leads from one emitting state to the next through any number of epsilon states.
Epsilon states form no cycle.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..utils.validation import LFMMIError

MAX_ARCS = 100_000_000
MAX_STATES = 20_000_000  # of a token graph, before the topology expands it


def check_graph_size(count: int, limit: int, item_name: str) -> None:
    """Raise `LFMMIError` if a graph would need more than `limit` arcs or states."""
    if count > limit:
        raise LFMMIError(
            f"This graph requires at least {count:,} {item_name}, but the limit is "
            f"{limit:,}. Reduce the LM's order, or prune it with lm.prune(max_ngrams)."
        )


class Arcs(NamedTuple):
    """Parallel arrays, one entry per arc."""

    src: np.ndarray  # int32
    dst: np.ndarray  # int32
    score: np.ndarray  # float64, finite

    @classmethod
    def from_parts(cls, *groups: tuple[ArrayLike, ArrayLike, ArrayLike]) -> Arcs:
        """Concatenate `(src, dst, score)` groups, broadcasting each, and drop arcs scored -inf."""
        src, dst, score = zip(*(np.broadcast_arrays(*group) for group in groups), strict=True)
        arcs = cls(
            np.concatenate(src, dtype=np.int32),
            np.concatenate(dst, dtype=np.int32),
            np.concatenate(score, dtype=np.float64),
        )
        is_possible = arcs.score > -np.inf
        return arcs if is_possible.all() else arcs.select_subset(is_possible)

    def select_subset(self, selection: np.ndarray | slice) -> Arcs:
        """Return the arcs that `selection` selects: an index array, a boolean mask or a slice."""
        return Arcs(self.src[selection], self.dst[selection], self.score[selection])

    def merge_parallel_arcs(self) -> Arcs:
        """Return one arc per (source, destination) pair, with the log-sum of the pair's scores."""
        order = np.lexsort((self.dst, self.src))
        src, dst, score = self.select_subset(order)
        group_starts = np.flatnonzero(np.diff(src, prepend=-1) | np.diff(dst, prepend=-1))
        return Arcs(
            src[group_starts], dst[group_starts], np.logaddexp.reduceat(score, group_starts)
        )

    def reverse_direction(self) -> Arcs:
        """Return the arcs with sources and destinations swapped."""
        return Arcs(self.dst, self.src, self.score)


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenate the ranges from `starts[i]` to `starts[i] + counts[i] - 1`.

    >>> concatenate_ranges(np.array([5, 0]), np.array([2, 3])).tolist()
    [5, 6, 0, 1, 2]
    """
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def find_reachable_nodes(arcs: Arcs, num_nodes: int) -> np.ndarray:
    """Return a mask of the nodes that are reachable from the start state, node 0."""
    is_reachable = np.arange(num_nodes) == 0
    while (has_reachable_src := is_reachable[arcs.src]).any():
        is_reachable[arcs.dst[has_reachable_src]] = True
        arcs = arcs.select_subset(~has_reachable_src)
    return is_reachable


def remove_epsilons(arcs: Arcs, is_epsilon: np.ndarray) -> Arcs:
    """Replace each path through the nodes in the mask `is_epsilon` by a direct arc.

    This is epsilon removal, except that parallel arcs are not merged.
    """
    # 1. Separate the arcs that enter an epsilon state, and sort them by destination.
    enters_epsilon = is_epsilon[arcs.dst]
    entering_arcs = arcs.select_subset(enters_epsilon)
    entering_arcs = entering_arcs.select_subset(np.argsort(entering_arcs.dst, kind="stable"))
    fan_in = np.bincount(entering_arcs.dst, minlength=len(is_epsilon))
    offsets = np.cumsum(fan_in) - fan_in
    arcs = arcs.select_subset(~enters_epsilon)

    # 2. Replace each arc j -> q by p -> q for every p -> j, until no arc leaves an epsilon state j.
    direct_arcs, arc_count = [], 0
    while (leaves_epsilon := is_epsilon[arcs.src]).any():
        direct_arcs.append(arcs.select_subset(~leaves_epsilon))
        arcs = arcs.select_subset(leaves_epsilon)
        counts = fan_in[arcs.src]
        arc_count += len(direct_arcs[-1].src)
        check_graph_size(arc_count + counts.sum(), MAX_ARCS, "arcs")
        predecessors = entering_arcs.select_subset(concatenate_ranges(offsets[arcs.src], counts))
        arcs = Arcs(
            predecessors.src,
            arcs.dst.repeat(counts),
            predecessors.score + arcs.score.repeat(counts),
        )
    return Arcs.from_parts(*direct_arcs, arcs)


def compute_epsilon_depths(arcs: Arcs, is_epsilon: np.ndarray) -> np.ndarray:
    """Return, for each node in `is_epsilon`, the length of its longest chain of such ancestors."""
    depth = np.zeros(len(is_epsilon), np.int64)
    epsilon_arcs = arcs.select_subset(is_epsilon[arcs.src] & is_epsilon[arcs.dst])
    while (is_too_shallow := depth[epsilon_arcs.dst] <= depth[epsilon_arcs.src]).any():
        depth[epsilon_arcs.dst[is_too_shallow]] += 1
    return depth


def simplify_epsilon_states(arcs: Arcs, num_states: int, num_nodes: int) -> tuple[Arcs, int]:
    """Remove epsilon states of in-degree or out-degree 0 or 1, and sort the others topologically.

    Returns:
        The arcs, and the number of remaining epsilon states.
    """
    is_epsilon = np.arange(num_nodes) >= num_states
    # Such a state saves no arc: m + n > m * n if m or n is 1. Its removal can make others
    # redundant, so iterate to a fixed point.
    epsilon_count = -1
    while epsilon_count != is_epsilon.sum():
        epsilon_count = int(is_epsilon.sum())
        for _ in ("in degree", "out degree"):  # The second pass runs on the reversed arcs.
            is_redundant = is_epsilon & (np.bincount(arcs.dst, minlength=num_nodes) <= 1)
            arcs = (
                remove_epsilons(arcs, is_redundant) if is_redundant.any() else arcs
            ).reverse_direction()
            is_epsilon &= ~is_redundant

    depth = compute_epsilon_depths(arcs, is_epsilon)
    epsilon_states = np.flatnonzero(is_epsilon)
    node_ids = np.arange(num_nodes, dtype=np.int32)
    node_ids[epsilon_states[np.argsort(depth[epsilon_states], kind="stable")]] = (
        np.arange(epsilon_count) + num_states
    )
    return Arcs(node_ids[arcs.src], node_ids[arcs.dst], arcs.score), len(epsilon_states)


def find_equal_pairs(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return all index pairs `(i, j)` with `left[i] == right[j]`, for arrays of small integers.

    >>> [indices.tolist() for indices in find_equal_pairs(np.array([7, 3]), np.array([3, 7, 3]))]
    [[0, 1, 1], [1, 0, 2]]
    """
    counts = np.bincount(right, minlength=left.max(initial=0) + 1)
    sorted_indices = concatenate_ranges((np.cumsum(counts) - counts)[left], counts[left])
    return np.repeat(np.arange(len(left)), counts[left]), np.argsort(right, kind="stable")[
        sorted_indices
    ]
