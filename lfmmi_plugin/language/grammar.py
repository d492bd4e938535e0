"""A list of sentences, as an n-gram model that never backs off."""

import itertools
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from ..utils.validation import LFMMIError
from .ngram import NgramLM
from .trie import ROOT, Ngrams, compute_parent_nodes, sum_over_ancestors
from .words import BOS, EOS

MAX_SENTENCE_WORDS = 200
MAX_TOTAL_WORDS = 2_000_000


def build_grammar_lm(sentences: Mapping[tuple[str, ...], float]) -> NgramLM:
    """Build an LM that gives each of `sentences` its normalised weight, and others probability 0.

    Its n-grams are the sentences' prefixes u, from `<s>` on. With m(u) the summed weight of the
    sentences that start with u, P(w | u) = m(u w) / m(u), and every back-off weight is 0.
    """
    if not any(sentences):
        raise LFMMIError(
            "sentences must contain at least one non-empty sentence, but has "
            f"{len(sentences)} sentences without words."
        )
    if (max_length := max(map(len, sentences))) > MAX_SENTENCE_WORDS:
        raise LFMMIError(
            f"Each item of sentences must have at most {MAX_SENTENCE_WORDS} words, not "
            f"{max_length}."
        )
    if (total_words := sum(map(len, sentences))) > MAX_TOTAL_WORDS:
        raise LFMMIError(
            f"sentences must have at most {MAX_TOTAL_WORDS:,} words in total, not "
            f"{total_words:,}. Estimate a word n-gram from the sentences instead."
        )
    words = [BOS, EOS, *sorted({word for sentence in sentences for word in sentence})]
    if len(set(words)) < len(words):
        raise LFMMIError(
            f"{BOS if BOS in words[2:] else EOS} occurs inside a sentence. Split the sentence "
            "there."
        )
    word_ids = {word: i for i, word in enumerate(words)}
    prefix_weights: list[dict[tuple[int, ...], float]] = [
        defaultdict(float) for _ in range(max_length + 2)
    ]
    for sentence, weight in sentences.items():
        sentence_ids = tuple(word_ids[word] for word in (BOS, *sentence, EOS))
        for n in range(len(sentence_ids)):
            prefix_weights[n][sentence_ids[: n + 1]] += weight

    num_words = len(words)  # The unigrams are unreachable, but the trie needs one per word.
    unigrams = Ngrams(
        np.arange(num_words)[:, None],
        np.full(num_words, -np.log(num_words - 1)),
        np.zeros(num_words),
    )
    unigrams.scores[0] = unigrams.backoffs[0] = -np.inf
    orders = [unigrams]
    for histories, ngrams in itertools.pairwise(prefix_weights):
        scores = np.log(
            [prefix_weight / histories[ngram[:-1]] for ngram, prefix_weight in ngrams.items()]
        )
        orders.append(Ngrams(np.array(list(ngrams)), scores, np.full(len(ngrams), -np.inf)))
    return NgramLM(words, orders)


def compute_min_sentence_probability(lm: NgramLM) -> float:
    """Return the probability of the least likely sentence of the grammar `lm`."""
    trie, parents = lm.trie, compute_parent_nodes(lm.trie)
    is_sentence = (trie.word == lm.eos) & (parents > ROOT)
    # Each n-gram begins with the unigram <s>, whose score does not count.
    scores = sum_over_ancestors(parents, np.where(parents > ROOT, trie.score, 0.0))
    return float(np.exp(scores[is_sentence & (scores > -np.inf)].min(initial=0.0)))
