"""Word separators in word-level graphs.

Every word is spelled with one trailing separator, which keeps P(spelling | W) normalised. Networks
differ in where they emit separators, so `add_optional_separators` accepts all variants as
*alignments* of that one spelling. Alignments have no weight, so the curves keep their definitions.

With a token LM the variants are distinct token sequences: see `TokenTable.list_gap_spellings`.
"""

import numpy as np

from .arcs import Arcs, find_equal_pairs
from .graph import Graph
from .token_table import ABSENT_TOKEN, TokenTable


def add_optional_separators(token_graph: Graph, token_table: TokenTable, start: int = 0) -> Graph:
    """Allow leading and repeated separators, and none before silence, the end token or the end.

    Args:
        token_graph: a token graph with no epsilon state directly before a separator state, or
            between a separator state and silence or the end token.
        token_table: the tokens of `token_graph`.
        start: the start state. The state for a leading separator is inserted after it.
    """
    if token_table.separator == ABSENT_TOKEN:
        return token_graph
    # 1. Insert the state for a leading separator, with the start state's final score and arcs.
    leading_state = start + 1
    units = np.insert(token_graph.units, leading_state, token_table.separator)
    finals = np.insert(token_graph.finals, leading_state, token_graph.finals[start])
    completions = token_graph.completions
    if completions is not None:
        completions = np.insert(completions, leading_state, completions[start])
    src, dst, score = token_graph.arcs
    arcs = Arcs(src + (src >= leading_state), dst + (dst >= leading_state), score)

    # 2. To make a separator optional, compose each arc into its state with that state's final
    #    score, and with each arc from that state to silence or the end token.
    #    Epsilon states get `ABSENT_TOKEN - 1`, which equals no token.
    node_tokens = np.append(units, np.full(token_graph.num_junctions, ABSENT_TOKEN - 1))
    separator_arcs = arcs.select_subset(node_tokens[arcs.dst] == token_table.separator)
    closing_arcs = arcs.select_subset(
        np.isin(node_tokens[arcs.dst], [token_table.silence, token_table.end])
    )
    separator_indices, closing_indices = find_equal_pairs(separator_arcs.dst, closing_arcs.src)
    first_arcs = separator_arcs.select_subset(separator_indices)
    second_arcs = closing_arcs.select_subset(closing_indices)
    np.logaddexp.at(finals, separator_arcs.src, separator_arcs.score + finals[separator_arcs.dst])

    # 3. To let a separator repeat, add a self-loop to its state.
    start_arcs = arcs.select_subset(arcs.src == start)
    loop_states = np.flatnonzero(units == token_table.separator)
    if token_table.hmm_topology.transitions[0, 0] and token_table.hmm_topology.can_repeat[0]:
        loop_states = loop_states[:0]  # The HMM's self-loop is the same path, which counts once.
    arcs = Arcs.from_parts(
        arcs,
        (first_arcs.src, second_arcs.dst, first_arcs.score + second_arcs.score),
        ([start], leading_state, 0.0),
        (leading_state, start_arcs.dst, start_arcs.score),
        (loop_states, loop_states, 0.0),
    )
    return Graph(units, arcs, finals, completions, token_graph.num_junctions)
