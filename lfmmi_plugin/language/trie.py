"""N-grams as a trie in flat arrays, and back-off look-ups in it.

A node is an n-gram, and also the history of its children. With h' the suffix of h:

    log P(w | h) = score[h w]                    if h w is a node
                   backoff[h] + log P(w | h')    if not

An LM *state* is a node that represents all histories with the same predictions. To score a
sentence, alternate `score, node = look_up_ngram(trie, state, word)` and `state = trie.state[node]`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..compat.jit import compile_function, compile_inline_helper, compile_kernel
from ..utils.validation import LFMMIError

ROOT = 0
MAX_ORDER = 256  # large, because a grammar's n-grams are complete sentences
MAX_NGRAMS = 2_000_000_000  # Node indices are int32.


class Ngrams(NamedTuple):
    """The N n-grams of one order n. Scores are natural logs."""

    words: np.ndarray  # (N, n) int32 word ids
    scores: np.ndarray  # (N,) the log probability of the last word, given the others
    backoffs: np.ndarray  # (N,) added to the score of a word that is not listed after this n-gram

    def with_unigram(self, score: float) -> "Ngrams":
        """Return these unigrams plus one with `score` for a new word, which gets the next id."""
        words = np.append(self.words, np.int32(len(self.words)))[:, None]
        return Ngrams(words, np.append(self.scores, score), np.append(self.backoffs, 0.0))


class Trie(NamedTuple):
    """One node per n-gram, 32 bytes each, sorted by order and then by words.

    Node 0 is the empty history and node `w + 1` the unigram of word `w`.
    """

    word: np.ndarray  # the n-gram's last word
    score: np.ndarray  # the natural log probability of that word, given the others
    backoff: np.ndarray  # the natural log back-off weight of the n-gram as a history
    children: np.ndarray  # the children of `node` are children[node] to children[node + 1] - 1
    suffix: np.ndarray  # the longest proper suffix that is a node
    state: np.ndarray  # the shortest suffix that predicts every word as this n-gram does


def validate_ngrams(orders: Sequence[Ngrams], num_words: int) -> list[Ngrams]:
    """Return `orders` as arrays, after checking the preconditions of `build_trie`."""
    if not 1 <= len(orders) <= MAX_ORDER:
        raise LFMMIError(f"orders must contain from 1 to {MAX_ORDER} orders, not {len(orders)}.")
    validated = []
    for n, ngrams in enumerate(orders, 1):
        try:
            words, *weights = ngrams
            ids = np.asarray(words)
            scores, backoffs = (np.asarray(array, np.float64) for array in weights)
            is_shape_valid = (
                ids.shape == (len(scores), n) and scores.shape == backoffs.shape == ids.shape[:1]
            )
        except (TypeError, ValueError):
            is_shape_valid = False
        if not is_shape_valid or ids.dtype.kind not in "iu":
            raise LFMMIError(
                f"orders[{n - 1}] must contain integer word ids of shape (N, {n}), and scores and "
                f"back-off weights of shape (N,), not {ngrams!r:.100}."
            )
        if ids.min(initial=0) < 0 or ids.max(initial=0) >= num_words:
            raise LFMMIError(
                f"the {n}-grams must have word ids from 0 to {num_words - 1}, but they range from "
                f"{ids.min()} to {ids.max()}."
            )
        if not (scores.max(initial=0) < np.inf and backoffs.max(initial=0) < np.inf):
            raise LFMMIError(
                f"the {n}-grams contain NaN or +inf in their "
                f"{'back-offs' if scores.max(initial=0) < np.inf else 'scores'}. Use log "
                "probabilities."
            )
        validated.append(Ngrams(ids.astype(np.int32, copy=False), scores, backoffs))
    if not np.array_equal(np.sort(validated[0].words[:, 0]), np.arange(num_words)):
        raise LFMMIError(
            f"each of the {num_words} words must have exactly one 1-gram. Got "
            f"{len(validated[0].words)} 1-grams for {len(np.unique(validated[0].words))} "
            "words."
        )
    return validated


def build_trie(orders: Sequence[Ngrams]) -> Trie:
    """Build a trie from the n-grams of orders 1, 2, ... Every word id must have a unigram.

    If an n-gram's history is not listed, the history is added with its backed-off score. Of
    duplicate n-grams the first is used, as in KenLM.
    """
    # A node's *key* is `parent << shift | word`, where `parent` is an index within its order.
    shift = len(orders[0].scores).bit_length()
    words, scores, backoffs = ([np.array([x])] for x in (-1, 0.0, 0.0))  # the root node
    children, num_nodes = [np.array([1])], 1
    # For the n-grams of each order, their first n words as an index among the n-grams of order n.
    prefixes = [np.zeros(len(ngrams.scores), np.int64) for ngrams in orders]
    for n, ngrams in enumerate(orders):
        # 1. Sort this order by key, which makes each parent's children contiguous.
        keys = prefixes[n] << shift | ngrams.words[:, n]
        sort_order = _find_sorted_unique_indices(keys)
        keys, score, backoff = (
            keys[sort_order],
            ngrams.scores[sort_order],
            ngrams.backoffs[sort_order],
        )

        # 2. Find the prefix of every longer n-gram in this order. Insert missing prefixes with the
        #    score NaN, which `_compute_suffix_links` replaces, and search a second time.
        higher_orders = range(n + 1, len(orders))
        while True:
            word = (keys & (1 << shift) - 1).astype(np.int32)
            child_offsets = np.append(
                0, np.bincount(keys >> shift, minlength=len(words[-1])).cumsum()
            )
            prefix_indices = [
                _find_child_indices(
                    word, child_offsets, prefixes[m], orders[m].words[:, n].astype(np.int32)
                )
                for m in higher_orders
            ]
            missing_keys = [
                prefixes[m][indices < 0] << shift | orders[m].words[indices < 0, n]
                for m, indices in zip(higher_orders, prefix_indices, strict=True)
                if indices.min(initial=0) < 0
            ]
            if not missing_keys:
                break
            indices = np.searchsorted(keys, added_keys := np.unique(np.concatenate(missing_keys)))
            keys = np.insert(keys, indices, added_keys)
            score, backoff = np.insert(score, indices, np.nan), np.insert(backoff, indices, 0.0)
        prefixes[n + 1 :] = prefix_indices

        # 3. Append the order. The highest order has no back-off weights.
        words.append(word)
        scores.append(score)
        backoffs.append(backoff if higher_orders else np.zeros(len(keys)))
        children.append(num_nodes + child_offsets[1:])
        if (num_nodes := num_nodes + len(keys)) > MAX_NGRAMS + 1:
            raise LFMMIError(
                f"the model has more than {MAX_NGRAMS:,} n-grams: at least "
                f"{num_nodes - 1:,}. Prune it."
            )

    trie = Trie(
        word=np.concatenate(words, dtype=np.int32),
        score=np.concatenate(scores),
        backoff=np.concatenate(backoffs),
        children=np.concatenate([*children, np.full(len(words[-1]), num_nodes)], dtype=np.int32),
        suffix=np.zeros(num_nodes, np.int32),
        state=np.zeros(num_nodes, np.int32),
    )
    _compute_suffix_links(trie)
    return trie


def _find_sorted_unique_indices(keys: np.ndarray) -> np.ndarray | slice:
    """Return the index of each distinct key's first occurrence, in ascending order of key."""
    if (keys[1:] > keys[:-1]).all():
        return slice(None)
    sort_order = np.argsort(keys)  # A stable sort is slower, and only duplicates need one.
    return sort_order if np.diff(keys[sort_order]).all() else np.unique(keys, return_index=True)[1]


@compile_inline_helper
def find_word_index(words: np.ndarray, start: int, end: int, word: int) -> int:
    """Return the index of `word` in the sorted range `words[start:end]`, or -1."""
    index, length = start, end - start
    if word < length and words[index + word] == word:  # the fast path for dense ids, as in unigrams
        return index + word
    while length > 1:  # Branchless binary search, because the comparison is unpredictable.
        half = length >> 1
        index += half * (words[index + half] <= word)
        length -= half
    return index if length and words[index] == word else -1


@compile_function
def _find_child_indices(
    words: np.ndarray, child_offsets: np.ndarray, parents: np.ndarray, target_words: np.ndarray
) -> np.ndarray:
    """Return the index of each of `target_words` among the children of its parent, or -1."""
    indices = np.empty(len(target_words), np.int64)
    for i in range(len(target_words)):
        indices[i] = find_word_index(
            words, child_offsets[parents[i]], child_offsets[parents[i] + 1], target_words[i]
        )
    return indices


def compute_parent_nodes(trie: Trie) -> np.ndarray:
    """Return the parent (history) of each node. The root's parent is the root."""
    return np.append(ROOT, np.repeat(np.arange(len(trie.word)), np.diff(trie.children)))


def sum_over_ancestors(parents: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each node's value plus its ancestors', by pointer jumping. The root's must be 0."""
    while parents.any():
        values, parents = values + values[parents], parents[parents]
    return values


def iterate_ngrams(trie: Trie, order: int) -> Iterator[Ngrams]:
    """Yield the n-grams of orders 1 to `order`. This inverts `build_trie`."""
    words = np.zeros((1, 0), np.int32)
    first, last = ROOT, ROOT + 1
    for _ in range(order):
        histories = np.repeat(words, np.diff(trie.children[first : last + 1]), axis=0)
        first, last = trie.children[first], trie.children[last]
        words = np.column_stack([histories, trie.word[first:last]])
        yield Ngrams(words, trie.score[first:last], trie.backoff[first:last])


@compile_inline_helper
def look_up_ngram(trie: Trie, history: int, word: int) -> tuple[float, int]:
    """Return the score of `word` after the node `history`, and the matched n-gram's node."""
    score = 0.0
    while history != ROOT:
        child = find_word_index(trie.word, trie.children[history], trie.children[history + 1], word)
        if child >= 0:  # The n-gram is listed.
            return score + trie.score[child], child
        score += trie.backoff[history]  # The n-gram is not listed, so back off.
        history = trie.suffix[history]
    return score + trie.score[word + 1], word + 1  # Every word has a unigram.


@compile_kernel
def _compute_suffix_links(trie: Trie) -> None:
    """Set `suffix`, `state`, and the scores of inserted histories, which are NaN on entry.

    Shorter n-grams come first, so the look-ups visit only nodes that are already complete.
    """
    parent = ROOT
    for node in range(1, len(trie.word)):
        while trie.children[parent + 1] <= node:
            parent += 1
        if parent != ROOT:  # The suffix of h w is the node that gives P(w | h').
            score, trie.suffix[node] = look_up_ngram(trie, trie.suffix[parent], trie.word[node])
            if np.isnan(trie.score[node]):
                trie.score[node] = trie.backoff[parent] + score
        # A node without children or a back-off weight has the same predictions as its suffix.
        is_state = trie.children[node] < trie.children[node + 1] or trie.backoff[node] != 0.0
        trie.state[node] = node if is_state else trie.state[trie.suffix[node]]


def look_up_ngrams(
    trie: Trie, histories: np.ndarray, words: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Apply `look_up_ngram` to each pair of `histories` and `words`."""
    scores, nodes = np.empty(len(words)), np.empty(len(words), np.int64)
    _look_up_ngrams_kernel(trie, histories.astype(np.int64), words.astype(np.int64), scores, nodes)
    return scores, nodes


@compile_kernel
def _look_up_ngrams_kernel(
    trie: Trie, histories: np.ndarray, words: np.ndarray, scores: np.ndarray, nodes: np.ndarray
) -> None:
    for i in range(len(words)):
        scores[i], nodes[i] = look_up_ngram(trie, histories[i], words[i])


def advance_lm_states(
    trie: Trie, states: np.ndarray, words: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the score and the next state for each pair of `states` and `words`."""
    scores, nodes = look_up_ngrams(trie, states, words)
    return scores, trie.state[nodes]


@compile_kernel
def score_sequence(trie: Trie, state: int, words: np.ndarray) -> float:
    """Return the total score of `words`, starting from `state`."""
    total = 0.0
    for word in words:
        score, node = look_up_ngram(trie, state, word)
        total += score
        state = trie.state[node]
    return total
