"""Memoised LM queries. Consecutive frames and neighbouring states repeat most of them.

The cache is direct-mapped: a key has one slot, and overwrites whatever key was there. Each value
is a pure function of its key, so a hit and a miss give the same result.
"""

import numpy as np

from ...compat.jit import compile_inline_helper, compute_hash_slot, int64
from ...language.open_vocabulary import score_next_character
from .normalized_lm import compute_lm_lookahead, compute_max_completion, compute_word_probability
from .search_graph import SearchGraph

CACHE_ENTRY = np.dtype(
    [
        ("key", np.int64),  # 0 in an empty slot
        ("probability", np.float64),
        ("next_state", np.int64),  # a state of the word LM or of the spelling model
    ]
)
CACHE_SIZE = 4096  # slots; a power of two

_WORD_QUERY, _LOOKAHEAD_QUERY, _MAX_COMPLETION_QUERY, _LETTERS_QUERY = range(4)  # the query types


@compile_inline_helper
def _claim_slot(cache: np.ndarray, query: int, state: int, symbol: int) -> tuple[int, bool]:
    """Return the slot of a key, and whether it is a miss. On a miss, the caller must fill the slot.

    `state` and `symbol` are non-negative int32 values. Consecutive symbols get consecutive slots.
    """
    key = int64(state) << 33 | (int64(symbol) + 1) << 2 | query
    slot = (compute_hash_slot(int64(state), query, len(cache)) + symbol) & (len(cache) - 1)
    is_miss, cache[slot].key = cache[slot].key != key, key
    return slot, is_miss


@compile_inline_helper
def get_word_probability(
    graph: SearchGraph, cache: np.ndarray, history: int, word: int
) -> tuple[float, int]:
    """Return P(word | history), and the history after `word`."""
    slot, is_miss = _claim_slot(cache, _WORD_QUERY, history, word)
    entry = cache[slot]
    if is_miss:
        entry.probability, entry.next_state = compute_word_probability(graph.lm, history, word)
    return entry.probability, entry.next_state


@compile_inline_helper
def get_lookahead(graph: SearchGraph, cache: np.ndarray, history: int, prefix: int) -> float:
    """Return `compute_lm_lookahead` for `prefix`, an index into `graph.prefixes`."""
    slot, is_miss = _claim_slot(cache, _LOOKAHEAD_QUERY, history, prefix)
    entry = cache[slot]
    if is_miss:
        entry.probability = compute_lm_lookahead(graph.lm, history, graph.prefixes[prefix])
    return entry.probability


@compile_inline_helper
def get_max_completion(graph: SearchGraph, cache: np.ndarray, history: int, prefix: int) -> float:
    """Return `compute_max_completion` for `prefix`, an index into `graph.prefixes`."""
    slot, is_miss = _claim_slot(cache, _MAX_COMPLETION_QUERY, history, prefix)
    entry = cache[slot]
    if is_miss:
        entry.probability = compute_max_completion(graph.lm, history, graph.prefixes[prefix])
    return entry.probability


@compile_inline_helper
def get_letters_probability(
    graph: SearchGraph, cache: np.ndarray, state: int, token: int
) -> tuple[float, int]:
    """Return P(the letters of `token` | `state`) under the spelling model, and its next state."""
    slot, is_miss = _claim_slot(cache, _LETTERS_QUERY, state, token)
    entry = cache[slot]
    if is_miss:
        unknown_model, score = graph.unknown_model, 0.0
        for index in range(unknown_model.tokens[token].first, unknown_model.tokens[token].end):
            letter_score, state = score_next_character(
                unknown_model.spelling_trie, state, unknown_model.letters[index]
            )
            score += letter_score
        entry.probability, entry.next_state = np.exp(score), state
    return entry.probability, entry.next_state
