"""The arcs that start a new token, generated on demand when a state is expanded."""

from typing import Any

import numpy as np

from ...compat.jit import compile_inline_helper, int64
from ...language.trie import ROOT
from .cache import get_letters_probability, get_lookahead, get_word_probability
from .normalized_lm import NONE, find_entries
from .search_graph import (
    AFTER_WORD,
    BEFORE_SEPARATOR,
    EMPTY_PREFIX,
    END,
    KNOWN_WORD,
    NO_PREFIX,
    SEPARATOR,
    SILENCE,
    UNKNOWN_WORD,
    SearchGraph,
    extend_prefix,
    get_spelling_token,
)
from .sequences import encode_unknown_label
from .states import STATE, SearchBuffers

ARC = np.dtype(
    [
        ("target", STATE),
        ("weight", np.float64),  # the probability, excluding the LM look-ahead of both states
        ("label", np.int64),  # the label to append to a sequence, or NONE
        ("lm_probability", np.float64),  # the LM probability of `label`
    ],
    align=True,
)


def compute_max_arcs(graph: SearchGraph) -> int:
    """Return an upper bound on the number of arcs that `list_arcs` generates."""
    return len(graph.spellings) + 3 * (graph.num_tokens + 1)


@compile_inline_helper
def list_arcs(graph: SearchGraph, buffers: SearchBuffers, state: Any, tokens: np.ndarray) -> int:
    """Fill `buffers.arcs` with the arcs from `state` on any of `tokens`, and return the count."""
    history = int64(state.history)
    boundary_weights = graph.boundary_weights[state.state_type]
    arc_count = 0
    for token, state_type, boundary_weight in (
        (graph.separator, SEPARATOR, boundary_weights.separator),
        (graph.silence, SILENCE, boundary_weights.silence),
        (graph.end_token, END, boundary_weights.end),
    ):
        if boundary_weight and token >= 0 and _has_token(graph, token, tokens):
            if state_type == END:
                boundary_weight *= graph.lm.histories[history].end_probability
            _initialize_arc(buffers.arcs[arc_count], history, state_type, token, boundary_weight)
            arc_count += 1
    weight = 1.0 if state.state_type in (KNOWN_WORD, UNKNOWN_WORD) else boundary_weights.word
    if weight and state.state_type != UNKNOWN_WORD:
        arc_count = _add_known_word_arcs(graph, buffers, state, tokens, weight, arc_count)
    if weight and state.state_type != KNOWN_WORD and graph.unknown_model.is_open:
        arc_count = _add_unknown_word_arcs(graph, buffers, state, tokens, weight, arc_count)
    return arc_count


@compile_inline_helper
def _has_token(graph: SearchGraph, token: int, tokens: np.ndarray) -> bool:
    if len(tokens) == len(graph.topology.unit_indices) - 1:  # All tokens: skip the linear search.
        return True
    index = 0
    while index < len(tokens) and tokens[index] != token:
        index += 1
    return index < len(tokens)


@compile_inline_helper
def _add_known_word_arcs(
    graph: SearchGraph,
    buffers: SearchBuffers,
    state: Any,
    tokens: np.ndarray,
    weight: float,
    arc_count: int,
) -> int:
    """Append the arcs from `state` into words of the LM, and return the new `arc_count`.

    Each token in `tokens` has one arc per word that it completes, plus one arc shared by all
    longer words with the extended prefix.
    """
    lm, history, parent = graph.lm, int64(state.history), graph.prefixes[state.prefix]
    # Without a beam all tokens are candidates. If fewer words can follow, iterate over the words:
    # the entries of `history` if it never backs off, as in a grammar, and otherwise the unigrams.
    first_entry, end_entry, token = 0, len(tokens), NONE
    if len(tokens) >= graph.num_tokens:
        source_history = int64(ROOT) if lm.contexts[history].backoff else history
        first_entry, end_entry = find_entries(
            lm, source_history, parent.first_longer, parent.end_rank
        )
    iterates_entries = end_entry - first_entry < len(tokens)
    for i in range(end_entry - first_entry if iterates_entries else len(tokens)):
        previous_token = token
        token = (
            get_spelling_token(graph, lm.ranks[first_entry + i], parent.depth)
            if iterates_entries
            else tokens[i]
        )
        prefix = extend_prefix(graph, state.prefix, token)
        if prefix == NO_PREFIX or token == previous_token:
            continue
        node = graph.prefixes[prefix]
        for rank in range(node.first_rank, node.first_longer):
            spelling, arc, arc_count = graph.spellings[rank], buffers.arcs[arc_count], arc_count + 1
            probability, next_history = get_word_probability(
                graph, buffers.cache, history, spelling.word
            )
            _initialize_arc(
                arc,
                next_history,
                spelling.boundary_type,
                token,
                weight * spelling.probability * probability,
            )
            arc.label, arc.lm_probability = spelling.word, probability
        if node.first_longer < node.end_rank:
            arc, arc_count = buffers.arcs[arc_count], arc_count + 1
            _initialize_arc(arc, history, KNOWN_WORD, token, weight)
            arc.target.prefix = prefix
            arc.target.lookahead = get_lookahead(graph, buffers.cache, history, prefix)
    return arc_count


@compile_inline_helper
def _add_unknown_word_arcs(
    graph: SearchGraph,
    buffers: SearchBuffers,
    state: Any,
    tokens: np.ndarray,
    weight: float,
    arc_count: int,
) -> int:
    """Append the arcs from `state` into unknown words, and return the new `arc_count`.

    The first token's weight includes P(<unk> | history), and each token's includes its letters.
    """
    unknown_model, is_first = graph.unknown_model, state.state_type != UNKNOWN_WORD
    history = int64(state.history)
    spelling_state = int64(state.spelling_state)
    unk_probability = 1.0
    if is_first:
        history_record, spelling_state = graph.lm.histories[history], unknown_model.start_state
        unk_probability, history = history_record.unk_probability, history_record.unk_next_history
    boundary_type = BEFORE_SEPARATOR if graph.separator >= 0 else AFTER_WORD
    for token in tokens:
        positions = unknown_model.token_positions[token]
        if not (positions.initial if is_first else positions.non_initial):
            continue
        probability, next_spelling_state = get_letters_probability(
            graph, buffers.cache, spelling_state, token
        )
        probability = probability * unk_probability
        end_probability = unknown_model.end_probabilities[next_spelling_state] * positions.final
        # Track the prefix of the known spellings, so that an unknown word cannot equal one.
        prefix = extend_prefix(graph, state.prefix, token)
        node = graph.prefixes[prefix]
        if positions.non_final:
            arc, arc_count = buffers.arcs[arc_count], arc_count + 1
            _initialize_arc(arc, history, UNKNOWN_WORD, token, weight * probability)
            arc.label, arc.lm_probability = encode_unknown_label(token, False), probability
            arc.target.prefix = prefix if node.first_longer < node.end_rank else NO_PREFIX
            arc.target.spelling_state = next_spelling_state
            arc.target.lookahead = 1 - end_probability
        if node.first_rank == node.first_longer:
            arc, arc_count = buffers.arcs[arc_count], arc_count + 1
            _initialize_arc(
                arc, history, boundary_type, token, weight * probability * end_probability
            )
            arc.label = encode_unknown_label(token, True)
            arc.lm_probability = probability * end_probability
    return arc_count


@compile_inline_helper
def _initialize_arc(arc: Any, history: int, state_type: int, token: int, weight: float) -> None:
    """Initialize `arc` with no label, and with a target state at `EMPTY_PREFIX`."""
    arc.weight, arc.label, target = weight, NONE, arc.target
    target.history, target.state_type, target.token = history, state_type, token
    target.prefix, target.spelling_state, target.lookahead = EMPTY_PREFIX, 0, 1.0
