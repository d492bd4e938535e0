"""Insertion of epsilon states into an imported graph, so that the kernels sum fewer arcs.

In a denominator from Kaldi, both states of a phone have the same outgoing arcs. Routing such states
through one epsilon state nearly halves the arc count, and changes no path's weight.
"""

from dataclasses import replace

import numpy as np

from ..graphs.arcs import Arcs
from ..graphs.graph import Graph

_MIN_SAVED_ARCS = 4  # the approximate cost of an epsilon state, in arcs


def factor_equal_states(graph: Graph) -> Graph:
    """Return `graph` with an epsilon state for each group of states with equal outgoing arcs."""
    # 1. Group the states by their arcs, sorted by destination. A group's first state is its label.
    state_count, arcs = graph.num_states, graph.arcs
    arcs = arcs.select_subset(np.argsort(arcs.src.astype(np.int64) << 32 | arcs.dst, kind="stable"))
    offsets = np.searchsorted(arcs.src, np.arange(state_count + 1))
    degrees, labels = np.diff(offsets), np.arange(state_count)
    first_states: dict[tuple[bytes, bytes], int] = {}
    for state in np.flatnonzero(degrees > 2).tolist():
        _, dst, score = arcs.select_subset(slice(offsets[state], offsets[state + 1]))
        labels[state] = first_states.setdefault((dst.tobytes(), score.tobytes()), state)

    # 2. An epsilon state replaces m * n arcs by m + n. Its sources are all emitting states, so it
    #    is numbered before the existing epsilon states.
    member_counts = np.bincount(labels, minlength=state_count)
    has_epsilon_state = member_counts * degrees - member_counts - degrees >= _MIN_SAVED_ARCS
    if not (epsilon_count := int(has_epsilon_state.sum())):
        return graph
    epsilon_states, members = (
        state_count + np.cumsum(has_epsilon_state) - 1,
        np.flatnonzero(has_epsilon_state[labels]),
    )
    new_nodes = np.r_[:state_count, state_count + epsilon_count : graph.num_nodes + epsilon_count]
    new_sources = new_nodes.copy()
    new_sources[members] = np.where(has_epsilon_state[members], epsilon_states[members], -1)
    src, dst, score = arcs.select_subset(new_sources[arcs.src] >= 0)
    arcs = Arcs.from_parts(
        (members, epsilon_states[labels[members]], 0.0), (new_sources[src], new_nodes[dst], score)
    )
    return replace(graph, arcs=arcs, num_junctions=graph.num_junctions + epsilon_count)
