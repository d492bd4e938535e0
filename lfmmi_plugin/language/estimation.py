"""Estimation of n-gram probabilities from text, and pruning of n-gram models.

Below, h is a history, h' is h without its first word, and b(h) is the back-off weight.
"""

import itertools
from collections.abc import Iterable

import numpy as np

from ..utils.validation import LFMMIError, validate_int
from .counting import BOS_ID, NgramCounter, NgramCounts, WordIds
from .trie import Ngrams, Trie, build_trie, compute_parent_nodes, iterate_ngrams, look_up_ngrams

MAX_ESTIMATED_ORDER = 32

# D(c) for counts of 0, 1, 2 and 3 or more, used if the corpus is too small to estimate them.
_DEFAULT_DISCOUNTS = np.array([0.0, 0.5, 1.0, 1.5])
_MIN_PROBABILITY_MASS = 1e-12  # the floor of the numerator and denominator in `_recompute_backoffs`


def estimate_ngrams(
    chunks: Iterable[np.ndarray], word_ids: WordIds, order: int
) -> tuple[list[str], list[Ngrams]]:
    """Estimate a model over all words of `word_ids`. Return the sorted words and the n-grams.

    Args:
        chunks: the text, as arrays for `NgramCounter.add_sentences`.
        word_ids: the text's vocabulary, which may grow while `chunks` is consumed.
        order: the maximum n-gram length.
    """
    counter = NgramCounter(validate_int("order", order, minimum=1, maximum=MAX_ESTIMATED_ORDER))
    text_length = 0
    for chunk in chunks:
        counter.add_sentences(chunk)
        text_length += len(chunk)
    if not text_length and len(word_ids.words) == 2:
        raise LFMMIError(
            "sentences must contain at least one sentence to estimate a language model, "
            "but is empty."
        )
    words = word_ids.words[:2] + sorted(word_ids.words[2:])
    levels = counter.build_sorted_counts(
        np.argsort([word_ids[word] for word in words]).astype(np.int32)
    )
    del counter
    return words, estimate_kneser_ney(levels)


def estimate_kneser_ney(levels: list[NgramCounts]) -> list[Ngrams]:
    """Estimate an interpolated, modified Kneser-Ney model, and return it in back-off form.

        P(w | h) = (c(h w) - D(c(h w))) / c(h) + b(h) P(w | h')
        b(h)     = sum_w D(c(h w)) / c(h),  where c(h) = sum_w c(h w)

    The discounts D are those of KenLM. SRILM's manual page ngram-discount explains back-off form.
    Unigrams are interpolated with a uniform distribution, so unseen words get a nonzero
    probability.
    """
    num_words, order = len(levels[0].words), len(levels)
    orders: list[Ngrams] = []
    # The probabilities of the last completed order. Below the unigrams they are uniform.
    probabilities = np.array([1 / (num_words - 1)])
    for n, level in enumerate(levels, 1):
        # 1. c is the raw count at the highest order and after <s>. Otherwise it is the
        #    continuation count: the number of distinct words that precede the n-gram.
        counts = level.occurrences
        if n < order:
            continuation_counts = np.bincount(levels[n].suffix, minlength=len(counts))
            counts = np.where(level.words[:, 0] == BOS_ID, counts, continuation_counts)
        counts = np.where(level.words[:, -1] == BOS_ID, 0, counts)  # <s> is never predicted.

        # 2. Discount the counts, and assign the discounted mass to the next lower order.
        discount = _estimate_discounts(counts)[np.minimum(counts, 3)]
        history_counts = np.bincount(level.history, counts, len(probabilities))
        discounted_mass = np.bincount(level.history, discount, len(probabilities))
        backoff = np.divide(
            discounted_mass,
            history_counts,
            out=np.ones(len(probabilities)),
            where=history_counts > 0,
        )
        discounted_ratio = (counts - discount) / np.maximum(history_counts[level.history], 1)
        probabilities = discounted_ratio + backoff[level.history] * probabilities[level.suffix]

        # 3. A word that is not listed after h gets only the second term, so b(h) is the back-off.
        if orders:
            orders[-1].backoffs[:] = np.log(backoff)
        orders.append(Ngrams(level.words, np.log(probabilities), np.zeros(len(probabilities))))
    orders[0].scores[BOS_ID] = -np.inf
    return orders


def _estimate_discounts(counts: np.ndarray) -> np.ndarray:
    """Return Chen and Goodman's D(0) to D(3), or the defaults unless D(1) to D(3) are positive.

    With n_k n-grams of count k, D(k) = k - (k + 1) Y n_(k+1) / n_k, and Y = n_1 / (n_1 + 2 n_2).
    """
    n = np.bincount(np.minimum(counts, 5), minlength=6)[1:5]  # n-grams seen 1, 2, 3 and 4 times
    if not n.all():
        return _DEFAULT_DISCOUNTS
    k = np.arange(1, 4)
    discounts = k - (k + 1) * n[0] / (n[0] + 2 * n[1]) * n[1:] / n[:-1]
    return np.append(0.0, discounts) if (discounts > 0).all() else _DEFAULT_DISCOUNTS


def prune_ngrams(trie: Trie, order: int, bos_id: int | None, max_ngrams: int) -> list[Ngrams]:
    """Keep all unigrams and the `max_ngrams` most important longer n-grams. Recompute back-offs.

        importance(h w) = P(h w) |log P(w | h) - log b(h) P(w | h')|

    That is the n-gram's probability in running text, times the change in its score if it were
    backed off. Unlike the relative entropy of Stolcke's "Entropy-based Pruning of Backoff Language
    Models" (1998), it omits the change in b(h).

    Args:
        trie: the model.
        order: the model's maximum n-gram length.
        bos_id: the word id of the sentence start, whose unigram probability is meaningless.
        max_ngrams: the number of n-grams of order 2 or more to keep.
    """
    orders = list(iterate_ngrams(trie, order))
    bounds = np.cumsum([1, *(len(ngrams.scores) for ngrams in orders)])
    levels = [slice(first, end) for first, end in itertools.pairwise(bounds)]
    parent = compute_parent_nodes(trie)

    # 1. Compute log P(h w) by the chain rule. `levels` has the slice of trie nodes of each order.
    joint_scores = trie.score.copy()
    if bos_id is not None:  # Approximate P(<s>) by the highest unigram probability.
        joint_scores[bos_id + 1] = joint_scores[levels[0]].max()
    for level in levels[1:]:
        joint_scores[level] += joint_scores[parent[level]]

    # 2. Compute the importance. It is infinite for unigrams, and a history's is at least that of
    #    each of its continuations.
    with np.errstate(invalid="ignore"):
        score_change = np.abs(
            trie.score - trie.backoff[parent] - _compute_lower_order_scores(trie, parent)
        )
    importance = np.exp(joint_scores) * np.nan_to_num(score_change, posinf=1e3)
    importance[: bounds[1]] = np.inf
    for level in levels[:1:-1]:
        np.maximum.at(importance, parent[level], importance[level])

    # 3. Keep the most important n-grams, and renormalise. The stable sort favours histories.
    keep_mask = np.zeros(len(importance), bool)
    keep_mask[np.argsort(-importance, kind="stable")[: bounds[1] + max_ngrams]] = True
    orders = [
        Ngrams(*(field[keep_mask[level]] for field in ngrams))
        for ngrams, level in zip(orders, levels, strict=True)
        if keep_mask[level].any()
    ]
    return list(iterate_ngrams(_recompute_backoffs(build_trie(orders), orders), len(orders)))


def _recompute_backoffs(trie: Trie, orders: list[Ngrams]) -> Trie:
    """Set b(h) = (1 - sum P(w | h)) / (1 - sum P(w | h')), summed over the w listed after h."""
    parent, level_start = compute_parent_nodes(trie), 1
    listed_mass = np.bincount(parent[1:], np.exp(trie.score[1:]), len(parent))
    for ngrams in orders[:-1]:  # Shorter histories first, because longer ones depend on them.
        level = slice(level_start, level_start + len(ngrams.scores))
        level_start = level.stop
        lower_order_mass = np.bincount(
            parent[1:], np.exp(_compute_lower_order_scores(trie, parent)[1:]), len(parent)
        )
        numerator, denominator = (
            np.maximum(1 - mass[level], _MIN_PROBABILITY_MASS)
            for mass in (listed_mass, lower_order_mass)
        )
        trie.backoff[level] = np.log(numerator / denominator)
    return trie


def _compute_lower_order_scores(trie: Trie, parent: np.ndarray) -> np.ndarray:
    """Return log P(w | h') for each node h w."""
    return look_up_ngrams(trie, trie.suffix[parent], trie.word.clip(min=0))[0]
