"""A word n-gram, indexed for queries over all the words whose spellings share a prefix.

Spellings are sorted, so those words form a range of *ranks*. Each history stores its successors as
*entries*, sorted by rank. Two segment trees over the entries give, for any range, the summed
probability and the words with the most probable completions.
"""

from typing import Any, NamedTuple

import numpy as np

from ...compat.jit import compile_inline_helper, compile_kernel, int64
from ...graphs.arcs import concatenate_ranges
from ...language.open_vocabulary import WordScorer, score_next_word
from ...language.trie import ROOT, compute_parent_nodes, look_up_ngrams

NONE = -1

# The two best of a set of sentences, identified by fingerprints; see `prepend_to_fingerprint`.
TOP_TWO = [
    ("best", np.float64),
    ("second", np.float64),
    ("fingerprint", np.int64, 2),
    ("word", np.int64),  # the next word of the best sentence
    ("next_history", np.int64),  # the history after `word`
]
# The `TOP_TWO` fields hold the two best sentence completions after the history.
HISTORY = np.dtype(
    [
        *TOP_TWO,
        ("end_probability", np.float64),  # P(end | history)
        ("unk_probability", np.float64),  # P(<unk> | history)
        ("unk_next_history", np.int64),  # the history after `<unk>`
    ]
)
# The fields that a query reads for each history on its backoff chain. They fill half a cache line.
CONTEXT = np.dtype(
    [
        ("scale", np.float64),  # normalises the history's probabilities
        ("backoff", np.float64),  # as a probability, and 0 for the empty history
        ("first_entry", np.int64),
        ("entry_count", np.int32),
        ("suffix", np.int32),  # the next shorter history
    ]
)

FINGERPRINT_MULTIPLIER = 0x2545F4914F6CDD1D  # the base of the polynomial hash


class NormalizedLM(NamedTuple):
    """An n-gram with each history renormalised over the spellable words and the sentence end."""

    scorer: WordScorer
    histories: np.ndarray  # `HISTORY`
    contexts: np.ndarray  # `CONTEXT`, for each history
    ranks: np.ndarray  # the spelling rank of each entry
    ngrams: np.ndarray  # the trie's node for each entry
    # In the trees, entry i is node len(tree) // 2 + i, and node n has the children 2n and 2n + 1.
    sum_tree: np.ndarray  # sums of P(spelling | history) minus its backoff probability
    max_tree: np.ndarray  # maxima of P(word | history) * P(the best completion after the word)


def build_normalized_lm(
    scorer: WordScorer, words: np.ndarray, spelling_probabilities: np.ndarray, is_open: bool
) -> NormalizedLM:
    """Build the `NormalizedLM` of `scorer`.

    For each rank, `words` holds the LM's word id and `spelling_probabilities` P(spelling | word).
    """
    trie, word_order = scorer.trie, np.argsort(words)
    spelling_counts = np.bincount(words, minlength=trie.children[1] - 1)
    entry_counts = spelling_counts[trie.word[1:]]
    ngrams = np.arange(1, len(trie.word), dtype=np.int32).repeat(entry_counts)
    ranks = word_order[
        concatenate_ranges(
            (np.cumsum(spelling_counts) - spelling_counts)[trie.word[1:]], entry_counts
        )
    ]
    history = compute_parent_nodes(trie)[ngrams]
    order = np.argsort(history * len(words) + ranks, kind="stable")  # fast on nearly sorted input
    ngrams, ranks = ngrams[order], ranks[order]

    backoff_scores = look_up_ngrams(trie, trie.suffix[history], trie.word[ngrams])[0]
    backoff_scores = np.where(history == ROOT, -np.inf, backoff_scores + trie.backoff[history])
    leaf_count, num_histories = 1 << len(ranks).bit_length(), int(trie.state.max()) + 1
    sum_tree = np.zeros(2 * leaf_count)
    sum_tree[leaf_count:][: len(ranks)] = (
        np.exp(trie.score[ngrams]) - np.exp(backoff_scores)
    ) * spelling_probabilities[ranks]
    for level in range(leaf_count.bit_length() - 2, -1, -1):
        sum_tree[1 << level : 2 << level] = (
            sum_tree[2 << level : 4 << level].reshape(-1, 2).sum(axis=1)
        )

    histories, contexts = np.zeros(num_histories, HISTORY), np.zeros(num_histories, CONTEXT)
    bounds = np.searchsorted(history, np.arange(num_histories + 1))
    contexts["first_entry"], contexts["entry_count"] = bounds[:-1], np.diff(bounds)
    contexts["suffix"] = trie.suffix[:num_histories]
    contexts["backoff"][ROOT + 1 :] = np.exp(trie.backoff[ROOT + 1 : num_histories])
    lm = NormalizedLM(
        scorer,
        histories,
        contexts,
        ranks.astype(np.int32),
        ngrams,
        sum_tree,
        np.zeros(2 * leaf_count),
    )
    _normalize_histories(lm, is_open, np.zeros((num_histories, 3)))
    max_increased = np.zeros(num_histories)
    while _relax_completions(lm, max_increased):
        pass
    return lm


@compile_kernel
def _normalize_histories(lm: NormalizedLM, is_open: bool, masses: np.ndarray) -> None:
    """Set each history's `scale`, `end_probability` and `unk_probability`.

    `masses` is a scratch buffer for each history's probabilities of any word, the end and `<unk>`.
    """
    scorer, trie, leaf_count = lm.scorer, lm.scorer.trie, len(lm.sum_tree) // 2
    for node, history in enumerate(lm.histories):
        context = lm.contexts[node]
        for i in range(3):  # The suffix history has a lower index, so its masses are complete.
            masses[node, i] = context.backoff * masses[context.suffix, i]
        for entry in range(*_get_entry_range(lm, node)):
            masses[node, 0] += lm.sum_tree[leaf_count + entry]
        for child in range(trie.children[node], trie.children[node + 1]):
            if trie.word[child] == scorer.eos or trie.word[child] == scorer.unk:
                masses[node, 1 + (trie.word[child] == scorer.unk)] = np.exp(trie.score[child])
        if node == ROOT:
            masses[node, 2] = np.exp(scorer.unk_unigram)
        total = max(masses[node, 0], 0.0) + masses[node, 1] + masses[node, 2] * is_open
        context.scale = 1 / total if total > 0 and trie.state[node] == node else 0.0
        history.end_probability, history.word = masses[node, 1] * context.scale, scorer.eos
        history.unk_probability, history.unk_next_history = compute_word_probability(
            lm, node, scorer.unk
        )
        update_top_two(
            history,
            history.end_probability,
            prepend_to_fingerprint(scorer.eos, 0),
            scorer.eos,
            ROOT,
        )


@compile_kernel
def _relax_completions(lm: NormalizedLM, max_increased: np.ndarray) -> bool:
    """Run one relaxation pass over each history's two best sentence completions.

        completion(h) = max(P(end | h), max_w P(w | h) * completion(h, w))

    Long histories are processed first, so a grammar converges in one pass. For each history,
    `max_increased` holds the largest `max_tree` value that increased in its last pass. Returns
    whether any value changed.
    """
    trie = lm.scorer.trie
    histories = lm.histories
    max_tree = lm.max_tree
    changed = False
    for history in range(len(histories) - 1, ROOT - 1, -1):
        # 1. Update `max_tree` with the entries of this history.
        max_increased[history] = 0.0
        for entry in range(*_get_entry_range(lm, history)):
            ngram, tree_index = lm.ngrams[entry], len(max_tree) // 2 + entry
            value = np.exp(trie.score[ngram]) * histories[trie.state[ngram]].best
            if max_tree[tree_index] < value:
                max_increased[history], changed = max(max_increased[history], value), True
            while tree_index and max_tree[tree_index] < value:
                max_tree[tree_index] = value
                tree_index >>= 1

        # 2. The second-best completion may start with the same word as the best.
        top = histories[history]
        previous_top = top.best, top.second
        if top.word != lm.scorer.eos:
            _add_word_candidates(lm, history, top.word)

        # 3. At each order where a value increased, try the words that can exceed `top.second`.
        node, weight = history, lm.contexts[history].scale
        while weight > 0:
            entry, end_entry = _get_entry_range(lm, node)
            if weight * max_increased[node] > top.second:
                entry = find_entry_above(lm, entry, end_entry, top.second / weight)
                while entry < end_entry:
                    _add_word_candidates(lm, history, int64(trie.word[lm.ngrams[entry]]))
                    entry = find_entry_above(lm, entry + 1, end_entry, top.second / weight)
            node, weight = follow_backoff(lm, node, weight)
        changed |= (top.best, top.second) != previous_top
    return changed


@compile_inline_helper
def _add_word_candidates(lm: NormalizedLM, history: int, word: int) -> None:
    """Insert the two best completions that start with `word` into the record of `history`."""
    probability, next_history = compute_word_probability(lm, history, word)
    top, completions = lm.histories[history], lm.histories[next_history]
    best_fingerprint, second_fingerprint = completions.fingerprint[0], completions.fingerprint[1]
    update_top_two(
        top,
        probability * completions.best,
        prepend_to_fingerprint(word, best_fingerprint),
        word,
        next_history,
    )
    update_top_two(
        top,
        probability * completions.second,
        prepend_to_fingerprint(word, second_fingerprint),
        word,
        next_history,
    )


@compile_inline_helper
def prepend_to_fingerprint(word: int, suffix_fingerprint: int) -> int:
    """Return the fingerprint of `word` followed by the words of `suffix_fingerprint`.

    A fingerprint is a polynomial in `FINGERPRINT_MULTIPLIER`, modulo 2**64. It therefore does not
    depend on where a sentence is split into a prefix and a completion.
    """
    return (word * 2 + 1) * 0x5851F42D4C957F2D + FINGERPRINT_MULTIPLIER * suffix_fingerprint


@compile_inline_helper
def update_top_two(top: Any, value: float, fingerprint: int, word: int, next_history: int) -> bool:
    """Insert a sentence into `top`, unless it is there with a higher `value`.

    Returns whether the sentence became the best.
    """
    if value > top.best:
        if fingerprint != top.fingerprint[0]:
            top.second, top.fingerprint[1] = top.best, top.fingerprint[0]
        top.best, top.fingerprint[0] = value, fingerprint
        top.word, top.next_history = word, next_history
        return True
    if value > top.second and fingerprint != top.fingerprint[0]:
        top.second, top.fingerprint[1] = value, fingerprint
    return False


@compile_inline_helper
def compute_word_probability(lm: NormalizedLM, history: int, word: int) -> tuple[float, int]:
    """Return P(word | history), and the history after `word`."""
    score, next_history = score_next_word(lm.scorer, int64(history), int64(word))
    return np.exp(score) * lm.contexts[history].scale, next_history


@compile_inline_helper
def compute_lm_lookahead(lm: NormalizedLM, history: int, prefix: Any) -> float:
    """Return the probability after `history` that the next word's spelling extends `prefix`.

    A word with an entry has its explicit probability instead of its backoff probability, so

        mass(h) = sum over h's entries of (P(w | h) - backoff(h) P(w | h')) + backoff(h) mass(h').
    """
    total, leaf_count = 0.0, len(lm.sum_tree) // 2
    node, weight = history, lm.contexts[history].scale
    while node != ROOT and weight > 0:
        low, high = find_entries(lm, node, prefix.first_longer, prefix.end_rank)
        low, high = low + leaf_count, high + leaf_count
        while low < high:  # Ascend the tree, adding the subtrees at both ends of the range.
            total += weight * (low & 1) * lm.sum_tree[low]
            total += weight * (high & 1) * lm.sum_tree[high - 1]
            low, high = (low + 1) >> 1, high >> 1
        node, weight = follow_backoff(lm, node, weight)
    return max(total + weight * prefix.unigram_sum, 0.0)


@compile_inline_helper
def compute_max_completion(lm: NormalizedLM, history: int, prefix: Any) -> float:
    """Return an upper bound on P(word | history) * P(the best completion after the word).

    The bound holds for each word with a spelling that extends `prefix`.
    """
    maximum, leaf_count = 0.0, len(lm.max_tree) // 2
    node, weight = history, lm.contexts[history].scale
    while node != ROOT and weight > 0:
        low, high = find_entries(lm, node, prefix.first_longer, prefix.end_rank)
        low, high = low + leaf_count, high + leaf_count
        while low < high:
            maximum = max(maximum, weight * max(lm.max_tree[low], lm.max_tree[high - 1]))
            low, high = (low + 1) >> 1, high >> 1
        node, weight = follow_backoff(lm, node, weight)
    return max(maximum, weight * prefix.unigram_maximum)


@compile_inline_helper
def follow_backoff(lm: NormalizedLM, node: int, weight: float) -> tuple[int, float]:
    """Return the suffix history of `node`, and `weight` times its backoff weight (0 at `ROOT`)."""
    return int64(lm.contexts[node].suffix), weight * lm.contexts[node].backoff


@compile_inline_helper
def _get_entry_range(lm: NormalizedLM, node: int) -> tuple[int, int]:
    context = lm.contexts[node]
    return context.first_entry, context.first_entry + context.entry_count


@compile_inline_helper
def find_entries(lm: NormalizedLM, node: int, first_rank: int, end_rank: int) -> tuple[int, int]:
    """Return the range of the entries of `node` with ranks from `first_rank` to `end_rank - 1`."""
    if node == ROOT:  # The root has an entry for every rank.
        return int64(first_rank), int64(end_rank)
    ranks, low = lm.ranks, lm.contexts[node].first_entry
    high, range_length = low, int64(lm.contexts[node].entry_count)
    while range_length > 1:  # Two binary searches in one loop, without unpredictable branches.
        half = range_length >> 1
        low += half * (ranks[np.uint64(low + half - 1)] < first_rank)
        high += half * (ranks[np.uint64(high + half - 1)] < end_rank)
        range_length -= half
    if range_length:
        low, high = low + (ranks[low] < first_rank), high + (ranks[high] < end_rank)
    return low, high


@compile_inline_helper
def find_entry_above(lm: NormalizedLM, entry: int, end_entry: int, threshold: float) -> int:
    """Return the first entry at or after `entry` whose `max_tree` value exceeds `threshold`.

    The result is at least `end_entry` if the range has no such entry.
    """
    max_tree, leaf_count = lm.max_tree, len(lm.max_tree) // 2
    tree_index, subtree_size = leaf_count + entry, 1
    threshold *= 1 + 1e-9  # Otherwise rounding could let thousands of equally likely words pass.
    # Skip subtrees of increasing size, from left to right.
    while entry < end_entry and max_tree[tree_index] <= threshold:
        tree_index, entry = tree_index + 1, entry + subtree_size
        while not tree_index & 1:
            tree_index, subtree_size = tree_index >> 1, subtree_size * 2
    if entry >= end_entry:
        return entry
    while tree_index < leaf_count:  # Descend to the first entry above `threshold`.
        tree_index = 2 * tree_index + (max_tree[2 * tree_index] <= threshold)
    return tree_index - leaf_count
