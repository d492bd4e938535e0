"""Blocking of token repeats along epsilon paths.

With CTC, a word that ends in `x` needs a blank before a word that starts with `x`. An epsilon state
does not record the preceding token, so paths from `x` enter a copy of the epsilon states that has
no arcs into `x`. Only the epsilon states on a path from `x` to `x` are copied.
"""

import numpy as np

from ..compat.jit import compile_kernel
from .arcs import MAX_ARCS, Arcs, check_graph_size
from .graph import Graph

_LEADS_TO_TOKEN, _COPIED = 1, 2  # values in `marks`; an unmarked node has 0


def block_repeated_tokens(graph: Graph) -> tuple[Arcs, np.ndarray, int]:
    """Add the copied epsilon states to the token graph `graph`, which must be `simplified`.

    Returns:
        The arcs; `no_repeat_dst`, each arc's destination if its source's token may not repeat; and
        the number of epsilon states.
    """
    # 1. Partition the arcs by source: emitting or epsilon state. Find the tokens that occur both
    #    before and after an epsilon state.
    arcs = graph.arcs.select_subset(np.argsort(graph.arcs.src, kind="stable"))
    tokens = np.append(graph.units, np.full(graph.num_junctions, -2, np.int32))  # -2 is no token
    first_epsilon_arc = int(np.searchsorted(arcs.src, graph.num_states))
    state_arcs = arcs.select_subset(slice(first_epsilon_arc))
    epsilon_arcs = arcs.select_subset(slice(first_epsilon_arc, None))
    enters_epsilon = state_arcs.dst >= graph.num_states
    repeatable_tokens = np.intersect1d(
        tokens[state_arcs.src[enters_epsilon]], tokens[epsilon_arcs.dst]
    )

    no_repeat_dst, copies = state_arcs.dst.copy(), []
    node_count, num_arcs = graph.num_nodes, len(arcs.src)
    for token in repeatable_tokens.tolist():
        # 2. Find the epsilon states on a path from `token` to `token`.
        sources = np.flatnonzero(enters_epsilon & (tokens[state_arcs.src] == token))
        marks = (tokens == token).astype(np.int8)
        _mark_nodes_to_copy(epsilon_arcs, state_arcs.dst[sources], marks)
        is_copied = (marks == _COPIED) & (tokens != token)
        # 3. Copy them with their arcs, except arcs into `token`, and redirect `sources` there.
        node_ids = np.where(
            is_copied, node_count + np.cumsum(is_copied) - 1, np.arange(len(tokens))
        )
        copied_arcs = epsilon_arcs.select_subset(
            is_copied[epsilon_arcs.src] & (tokens[epsilon_arcs.dst] != token)
        )
        check_graph_size(num_arcs := num_arcs + len(copied_arcs.src), MAX_ARCS, "arcs")
        copies.append((node_ids[copied_arcs.src], node_ids[copied_arcs.dst], copied_arcs.score))
        no_repeat_dst[sources] = node_ids[state_arcs.dst[sources]]
        node_count += int(is_copied.sum())
    arcs = Arcs.from_parts(arcs, *copies)
    return (
        arcs,
        np.append(no_repeat_dst, arcs.dst[first_epsilon_arc:]),
        node_count - graph.num_states,
    )


@compile_kernel
def _mark_nodes_to_copy(epsilon_arcs: Arcs, entry_nodes: np.ndarray, marks: np.ndarray) -> None:
    """Mark as `_COPIED` the nodes on a path from `entry_nodes` to a state that is set in `marks`.

    `epsilon_arcs` is in topological order, so one backward and one forward pass suffice.
    """
    for arc in range(len(epsilon_arcs.src) - 1, -1, -1):
        if marks[epsilon_arcs.dst[arc]]:
            marks[epsilon_arcs.src[arc]] = _LEADS_TO_TOKEN
    for node in entry_nodes:
        if marks[node]:
            marks[node] = _COPIED
    for arc in range(len(epsilon_arcs.src)):
        if marks[epsilon_arcs.src[arc]] == _COPIED and marks[epsilon_arcs.dst[arc]]:
            marks[epsilon_arcs.dst[arc]] = _COPIED
