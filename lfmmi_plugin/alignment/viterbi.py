"""The exact best path through a left-to-right graph, such as a transcript's.

    v_0(s) = 0 for the start state, and -inf for the others
    v_t(s) = x_t(unit(s)) + max over arcs r -> s of (v_{t-1}(r) + w(r, s))

There are no back-pointers. The traceback recomputes v from checkpoints.
"""

from typing import NamedTuple

import numpy as np

from ..compat.jit import compile_kernel
from ..graphs.arcs import Arcs
from ..graphs.graph import Graph


class _IncomingArcGraph(NamedTuple):
    """A graph in which the arcs into state `s` are those from `bounds[s]` to `bounds[s + 1]`."""

    arcs: Arcs
    bounds: np.ndarray
    units: np.ndarray  # of each state


def find_viterbi_path(
    graph: Graph, scores: np.ndarray, max_backward_jump: int
) -> tuple[np.ndarray, float]:
    """Return the best path's state at each frame, and its score, which is -inf if there is no path.

    Args:
        graph: an epsilon-free graph whose arcs lead to the same or a higher-numbered state.
        scores: (T, V) contiguous float32 or float64.
        max_backward_jump: the number of states by which an arc may lead backward nevertheless, as
            between the HMM states of a token.
    """
    state_count = graph.num_states
    arcs = graph.arcs.select_subset(np.argsort(graph.arcs.dst, kind="stable"))
    incoming_graph = _IncomingArcGraph(
        arcs, np.searchsorted(arcs.dst, np.arange(state_count + 1)), graph.units
    )
    max_jump = int((arcs.dst - arcs.src).max(initial=0))  # in states per frame
    # This length L minimises memory: T / L checkpoints, and L**2 * max_jump values for step 2.
    segment_length = int((len(scores) * state_count / (2 * max_jump + 1)) ** (1 / 3)) + 1
    starts = range(0, len(scores), segment_length)

    # 1. Run the forward pass in two alternating rows, over the states that are reachable so far.
    checkpoints = np.full((len(starts) + 1, state_count), -np.inf)  # v before each segment
    checkpoints[0, 0], rows = 0.0, np.full((2, state_count), -np.inf)
    for k, start in enumerate(starts):
        rows[0], frames = checkpoints[k], scores[start : start + segment_length]
        _advance_frames(
            incoming_graph,
            frames,
            0,
            min((start + segment_length) * max_jump + 1, state_count),
            rows,
            0,
        )
        checkpoints[k + 1] = rows[len(frames) % 2]
    totals = checkpoints[-1] + graph.finals

    # 2. Trace back. Recompute each segment for the band of states that can reach the path's state
    #    at the segment's end. `rows` also covers the states with arcs into that band.
    path, state = np.empty(len(scores), int), int(totals.argmax())
    for start in reversed(starts if totals[state] > -np.inf else ()):
        low = max(state - segment_length * max_jump, 0)
        high = min(state + max_backward_jump + 1, state_count)
        first_state, frame_range = max(low - max_jump, 0), slice(start, start + segment_length)
        checkpoint = checkpoints[start // segment_length, first_state : high + max_backward_jump]
        rows = np.full((segment_length + 1, len(checkpoint)), -np.inf)
        rows[0] = checkpoint
        _advance_frames(incoming_graph, scores[frame_range], low, high, rows, first_state)
        state = _backtrack_path(incoming_graph, rows, first_state, state, path[frame_range])
    return path, float(totals.max())


@compile_kernel
def _advance_frames(
    graph: _IncomingArcGraph,
    frames: np.ndarray,
    low: int,
    high: int,
    rows: np.ndarray,
    first_state: int,
) -> None:
    """Run the Viterbi recursion over `frames` for the states from `low` to `high - 1`.

    `rows` is a ring buffer whose column 0 is `first_state`. Indices are unsigned, which avoids
    Numba's check for negative indices.
    """
    arcs, bounds, units = graph
    for t in range(len(frames)):
        previous_row, next_row, frame = rows[t % len(rows)], rows[(t + 1) % len(rows)], frames[t]
        for state in range(np.uint64(low), np.uint64(high)):
            best = -np.inf
            for arc in range(np.uint64(bounds[state]), np.uint64(bounds[state + np.uint64(1)])):
                best = max(
                    best, previous_row[np.uint64(arcs.src[arc] - first_state)] + arcs.score[arc]
                )
            next_row[state - np.uint64(first_state)] = best + frame[np.uint32(units[state])]


@compile_kernel
def _backtrack_path(
    graph: _IncomingArcGraph, rows: np.ndarray, first_state: int, state: int, path: np.ndarray
) -> int:
    """Fill `path` backward from `state` by each frame's argmax, and return the preceding state."""
    arcs, bounds, _ = graph
    for t in range(len(path) - 1, -1, -1):
        path[t], best = state, -np.inf
        for arc in range(bounds[path[t]], bounds[path[t] + 1]):
            score = rows[t, arcs.src[arc] - first_state] + arcs.score[arc]
            if score > best:
                state, best = arcs.src[arc], score
    return state
