"""The graph of all token sequences, weighted by an n-gram with exact back-off.

With h' the history that h backs off to, and b(h) the back-off weight:

    P(x | h) = the listed value if (h, x) is listed, and b(h) P(x | h') if not.

An arc for every h and x would cost histories times tokens. The usual epsilon arc from h to h' is
small but inexact, since a listed token can also be reached by backing off. (Allauzen, Mohri and
Roark, "Generalized Algorithms for Constructing Statistical Language Models", 2003, give an exact
automaton too.) Here each history has a row of *entries*, or weighted arcs, of three types:

    back-off    b(h)                       leads to the row of h', minus the exclusive tokens of h
    shared      P(x | h) - b(h) P(x | h')  the back-off path adds the rest of P(x | h)
    exclusive   P(x | h)                   the back-off path must skip x

A listed token is shared if the direct path and the back-off path end in the same state and the
difference is non-negative, which is the usual case. So no weight is negative, and sums never
cancel. Skipped tokens split the row of h' into ranges. All entries are the leaves of one segment
tree, in which any range is a logarithmic number of subtrees. Each subtree that a range uses becomes
an epsilon state:

    state h -> range -> subtrees -> entry -> next state
                                          -> back-off state of h -> ranges in the row of h' ...
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..language.trie import ROOT, advance_lm_states, compute_parent_nodes
from ..utils.validation import LFMMIError
from .arcs import Arcs, check_graph_size
from .graph import Graph
from .token_model import TokenModel
from .token_table import TokenTable
from .topology import NO_TOKEN, expand_graph

MAX_NGRAMS = 20_000_000


class _HistoryEntries(NamedTuple):
    """Parallel arrays, sorted by history and token. The back-off entry has the token `eos`."""

    history: np.ndarray  # a trie node
    token: np.ndarray
    score: np.ndarray
    next_node: np.ndarray  # the trie node of the state that the token leads to
    is_exclusive: np.ndarray  # whether backing off must skip the token


def build_denominator(
    model: TokenModel, separate_repeats: bool = False
) -> tuple[Graph, np.ndarray]:
    """Return the token graph of `model`, and log Z(h) for each trie node h that is a state.

    Z(h) is the sum of P(x | h) over the tokens and the sentence end. The graph's weights are
    P(x | h) / Z(h), and numerators must use the same normaliser.

    With `separate_repeats`, a token follows itself only by a direct arc, which a topology can omit.
    """
    trie, eos = model.trie, model.eos
    check_graph_size(len(trie.word) - 1, MAX_NGRAMS, "n-grams")

    # 1. Create the start state, and a state for each distinct LM state that ends in a token.
    is_state = (trie.state == np.arange(len(trie.state))) & (trie.word >= 0) & (trie.word < eos)
    states = np.append(model.start, np.flatnonzero(is_state))
    state_count = len(states)
    node_to_state = np.zeros(len(trie.state), np.int32)
    node_to_state[states] = np.arange(state_count)
    repeat_states = states[1:] if separate_repeats else states[:0]
    repeat_scores, repeat_destinations = advance_lm_states(
        trie, repeat_states, trie.word[repeat_states]
    )

    # 2. List the entries and the ranges in use: each state's row, and its back-off ranges.
    #    Duplicate ranges are merged by packing start and end into one integer.
    entries = _list_entries(model, states, separate_repeats)
    row_start, row_end = _find_row_bounds(entries, states)
    history, low, high = _find_backoff_ranges(model, states, entries, repeat_states)
    packed_ranges = np.append(row_start, low) << 32 | np.append(row_end, high)
    ranges, range_indices = np.unique(packed_ranges, return_inverse=True)

    # 3. Cover each range with subtrees. Entry i is the tree node `leaf_count + i`.
    leaf_count = len(entries.token)
    covered_ranges, subtrees = _cover_ranges(
        (ranges >> 32) + leaf_count, (ranges & 0xFFFFFFFF) + leaf_count
    )
    subtree_roots, subtree_indices = np.unique(subtrees, return_inverse=True)
    enclosing_subtree = _find_smallest_subtrees(subtree_roots, 2 * leaf_count)
    nested = np.flatnonzero(enclosing_subtree[subtree_roots // 2] >= 0)

    # 4. Create the arcs. The node order is: emitting states, back-off states, subtrees, ranges.
    first_backoff = state_count
    first_subtree = 2 * state_count
    first_range = 2 * state_count + len(subtree_roots)
    num_nodes = first_range + len(ranges)
    range_sources = np.append(np.arange(state_count), first_backoff + node_to_state[history])
    targets = np.where(
        entries.token == eos,
        first_backoff + node_to_state[entries.history],
        node_to_state[entries.next_node],
    )
    entries.score[enclosing_subtree[leaf_count:] < 0] = -np.inf  # Drop entries in no range.
    arcs = Arcs.from_parts(
        (node_to_state[repeat_states], node_to_state[repeat_destinations], repeat_scores),
        (range_sources, first_range + range_indices, 0.0),
        (first_range + covered_ranges, first_subtree + subtree_indices, 0.0),
        (
            first_subtree + enclosing_subtree[subtree_roots[nested] // 2],
            first_subtree + nested,
            0.0,
        ),
        (first_subtree + enclosing_subtree[leaf_count:], targets, entries.score),
    )

    # 5. Normalise: divide the arcs that leave each state, and its final weight, by Z(h).
    finals, _ = advance_lm_states(trie, states, np.full(state_count, eos))
    mass = _compute_outgoing_mass(arcs, state_count, num_nodes) + np.exp(finals)
    if not ((mass > 0) & (mass < np.inf)).all():
        raise LFMMIError(
            "The LM has a history that assigns probability 0 to the sentence end and to "
            "every entry of the lexicon, so it cannot be normalised. Check that the LM "
            "matches the lexicon."
        )
    log_mass = np.log(mass)
    is_state_arc = arcs.src < state_count
    arcs.score[is_state_arc] -= log_mass[arcs.src[is_state_arc]]
    tokens = np.append(NO_TOKEN, trie.word[states[1:]]).astype(np.int32)
    graph = Graph(tokens, arcs, finals - log_mass, None, num_nodes - state_count)
    return graph, log_mass[node_to_state]


def _get_backoff_states(model: TokenModel, histories: np.ndarray) -> np.ndarray:
    """Return the back-off state h' of each h in `histories`. A unigram backs off to the root."""
    return model.trie.state[model.trie.suffix[histories]].astype(np.int64)


def _find_unique_keys(keys: np.ndarray) -> np.ndarray:
    """Return the sorted unique `keys`. From NumPy 2.3, `np.unique` hashes and is far slower."""
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) > 0]


def _find_row_bounds(entries: _HistoryEntries, histories: np.ndarray) -> np.ndarray:
    """Return (2, N) indices into `entries`: the start and end of the row of each of `histories`."""
    return np.searchsorted(entries.history, [histories, histories + 1])


def _list_entries(model: TokenModel, states: np.ndarray, separate_repeats: bool) -> _HistoryEntries:
    """Return the entries of `states` and of the empty history."""
    trie, eos = model.trie, model.eos
    key_stride = eos + 1  # The key of a history and a token is `history * key_stride + token`.

    def look_up_scores(history: np.ndarray, token: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return log P(x | h), the next state, log b(h) P(x | h'), and whether x is exclusive."""
        score, next_state = advance_lm_states(trie, history, token)
        backoff_score, backoff_next_state = advance_lm_states(
            trie, _get_backoff_states(model, history), token
        )
        backoff_score += trie.backoff[history]
        needs_exclusive = (
            (history == ROOT) | (next_state != backoff_next_state) | (score < backoff_score)
        )
        return score, next_state, backoff_score, needs_exclusive

    # 1. Collect the listed tokens, except for repeats that get a direct arc.
    parent, token = compute_parent_nodes(trie)[1:], trie.word[1:]
    is_listed = (token < eos) & ((token != trie.word[parent]) | (not separate_repeats))
    parent, token = parent[is_listed], token[is_listed]
    keys = parent * key_stride + token

    # 2. Find the exclusive tokens. To skip x in the row of h', one entry there must carry all of
    #    P(x | h'). So x is exclusive in h' too, listed or not, and recursively down to the root.
    exclusive = [keys[look_up_scores(parent, token)[-1]]]
    while (non_root_keys := exclusive[-1][exclusive[-1] // key_stride != ROOT]).size:
        exclusive.append(
            _find_unique_keys(
                _get_backoff_states(model, non_root_keys // key_stride) * key_stride
                + non_root_keys % key_stride
            )
        )
    exclusive_keys = np.concatenate(exclusive)

    # 3. Add each state's back-off entry, and weight all entries as in the module docstring.
    keys = _find_unique_keys(np.concatenate([keys, exclusive_keys, states * key_stride + eos]))
    history, token = np.divmod(keys, key_stride)
    is_exclusive = np.zeros(len(keys), bool)
    is_exclusive[np.searchsorted(keys, exclusive_keys)] = True
    score, next_state, backoff_score, _ = look_up_scores(history, token)
    is_shared = ~is_exclusive & (token != eos) & (score > -np.inf)
    with np.errstate(divide="ignore"):  # log(p - q) = log p + log(1 - q / p)
        score[is_shared] += np.log(-np.expm1(backoff_score[is_shared] - score[is_shared]))
    score[token == eos] = trie.backoff[history[token == eos]]
    return _HistoryEntries(history, token, score, next_state, is_exclusive)


def _find_backoff_ranges(
    model: TokenModel, states: np.ndarray, entries: _HistoryEntries, repeat_states: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ranges of `entries` that `states` back off to, as arrays of state, start, end."""
    # 1. Find the entries to skip in the row of h': the exclusive tokens of h. If repeats have
    #    direct arcs, a unigram state also skips its token. Only the root's row lists repeats then.
    key_stride = model.eos + 1
    keys = entries.history * key_stride + entries.token
    exclusive = entries.is_exclusive & (entries.history != ROOT)
    unigrams = repeat_states[_get_backoff_states(model, repeat_states) == ROOT]
    history = np.concatenate([entries.history[exclusive], unigrams])
    token = np.concatenate([entries.token[exclusive], model.trie.word[unigrams]])
    skipped = np.searchsorted(keys, _get_backoff_states(model, history) * key_stride + token)

    # 2. A range starts at the row's start or after a skipped entry, and ends at a skipped entry or
    #    at the row's end. Sorting a state's starts and ends separately pairs them.
    row_start, row_end = _find_row_bounds(entries, _get_backoff_states(model, states))
    range_states = np.append(states, history)
    low, high = np.append(row_start, skipped + 1), np.append(row_end, skipped)
    low_order, high_order = np.lexsort((low, range_states)), np.lexsort((high, range_states))
    return range_states[low_order], low[low_order], high[high_order]


def _cover_ranges(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cover the leaves `low` to `high - 1` with subtrees. Node n has the children 2n and 2n + 1.

    Each iteration emits each boundary node whose sibling is outside the range, and ascends a level.

    Returns:
        For each subtree, the index of its range and its root node.
    """
    index = np.arange(len(low))
    ranges, nodes = [index[:0]], [index[:0]]
    while (is_nonempty := low < high).any():
        index, low, high = index[is_nonempty], low[is_nonempty], high[is_nonempty]
        ranges += [index[low % 2 == 1], index[high % 2 == 1]]
        nodes += [low[low % 2 == 1], high[high % 2 == 1] - 1]
        low, high = (low + 1) // 2, high // 2
    return np.concatenate(ranges), np.concatenate(nodes)


def _find_smallest_subtrees(subtree_roots: np.ndarray, num_nodes: int) -> np.ndarray:
    """Return each tree node's nearest self or ancestor, as an index in `subtree_roots`, or -1."""
    enclosing_subtree = np.full(num_nodes, -1, np.int32)
    enclosing_subtree[subtree_roots] = np.arange(len(subtree_roots))
    for depth in range(1, num_nodes.bit_length()):
        level = enclosing_subtree[1 << depth : 2 << depth]
        parent_level = enclosing_subtree[1 << depth - 1 : 1 << depth]
        np.copyto(level, parent_level.repeat(2)[: len(level)], where=level < 0)
    return enclosing_subtree


def _compute_outgoing_mass(arcs: Arcs, num_states: int, num_nodes: int) -> np.ndarray:
    """Return, for each emitting state, the total probability of the epsilon paths that leave it."""
    direct_mass = np.bincount(arcs.src, np.exp(arcs.score) * (arcs.dst < num_states), num_nodes)
    src, dst, score = arcs.select_subset(arcs.dst >= num_states)
    mass, weight = direct_mass, np.exp(score)
    # Each iteration propagates the mass back by one epsilon state. It ends as they form no cycle.
    while True:
        next_mass = direct_mass + np.bincount(src, weight * mass[dst], num_nodes)
        if np.array_equal(next_mass, mass, equal_nan=True):
            return mass[:num_states]
        mass = next_mass


def build_frame_denominator(model: TokenModel, token_table: TokenTable) -> tuple[Graph, np.ndarray]:
    """Call `build_denominator`, then append the end token and expand the graph with the topology.

    CTC forbids a token x to follow itself without a blank. `separate_repeats` supports that, at the
    cost of a back-off path that skips each token. In a bigram, the forbidden repeat and x's
    self-loop connect the same states. So the repeat can remain if the self-loop's weight is reduced
    from 1 to 1 - P(x | x): the two weights sum to 1, the correct weight of the self-loop.
    """
    topology, trie = token_table.hmm_topology, model.trie
    is_bigram = (trie.state <= model.start).all()  # No state is longer than a unigram.
    loop_absorbs_repeat = is_bigram and topology.transitions[0, 0] and topology.can_repeat[1:].all()
    separate_repeats = not (loop_absorbs_repeat or topology.can_repeat.all())
    token_graph, log_mass = build_denominator(model, separate_repeats)
    graph = expand_graph(token_table.append_end_token(token_graph), topology)
    if loop_absorbs_repeat and not topology.can_repeat[0]:
        state_tokens = token_graph.units[1:]  # The unigram of the token x is the trie node x + 1.
        repeat_scores = np.append(
            -np.inf,
            advance_lm_states(trie, state_tokens + 1, state_tokens)[0] - log_mass[state_tokens + 1],
        )
        src, dst, score = graph.arcs
        hmm_state_count = len(topology.is_blank)
        is_self_loop = (
            (src == dst)
            & (src % hmm_state_count == 0)
            & (src < hmm_state_count * token_graph.num_states)
        )
        with np.errstate(divide="ignore"):
            score[is_self_loop] = np.log(
                -np.expm1(repeat_scores[src[is_self_loop] // hmm_state_count].clip(max=0))
            )
        graph = replace(graph, arcs=Arcs.from_parts(graph.arcs))  # Drop self-loops of weight 0.
    return graph.simplified(), log_mass
