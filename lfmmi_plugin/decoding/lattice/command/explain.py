"""The word-by-word breakdown of a sentence's n-gram score."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ....compat.jit import compile_kernel
from ....language.ngram import NgramLM
from ....language.open_vocabulary import UNCOUNTED_UNK_ID, WordScorer, score_next_word
from ....language.trie import ROOT, look_up_ngrams
from ....language.vocabulary import get_open_vocabulary_lm
from ....language.words import EOS
from ..expansion import UNSCORED_WORD_ID, look_up_word_ids


class NgramScoreBreakdown(NamedTuple):
    """One word's natural log score: the score of an explicit n-gram plus the back-off weights.

    With an open vocabulary, the score of an OOV word includes its spelling score.
    """

    word: str
    ngram: list[str]  # empty for a filler, which the LM skips
    score: float
    backoff: float


def explain_ngram_scores(
    words: Sequence[str],
    lm: NgramLM,
    fillers: Collection[str] = (),
    is_open_vocabulary: bool = False,
) -> Iterator[NgramScoreBreakdown]:
    """Yield a score breakdown for each of `words`, and one for the sentence end."""
    state, (ids, spelling_scores) = (
        lm.start,
        look_up_word_ids(words, lm, fillers, is_open_vocabulary),
    )
    for word, word_id, spelling_score in zip(
        [*words, EOS], [*ids, lm.eos], [*spelling_scores, 0], strict=True
    ):
        if word_id == UNSCORED_WORD_ID:
            yield NgramScoreBreakdown(word, [], 0.0, 0.0)
        elif word_id == UNCOUNTED_UNK_ID:
            score, state = _score_next_word(get_open_vocabulary_lm(lm).scorer, state, word_id)
            yield NgramScoreBreakdown(
                word,
                ["<unk>"],
                score + spelling_score,
                score - get_open_vocabulary_lm(lm).scorer.unk_unigram,
            )
        else:
            (score,), (node,) = look_up_ngrams(lm.trie, np.array([state]), np.array([word_id]))
            yield NgramScoreBreakdown(
                word,
                _get_ngram_words(lm, node),
                score + spelling_score,
                score - lm.trie.score[node],
            )
            state = int(lm.trie.state[node])


@compile_kernel
def _score_next_word(lm: WordScorer, history: int, word: int) -> tuple[float, int]:
    return score_next_word(lm, history, word)


def _get_ngram_words(lm: NgramLM, node: int) -> list[str]:
    words = []
    while node != ROOT:
        words.append(lm.words[lm.trie.word[node]])
        node = int(np.searchsorted(lm.trie.children, node, side="right")) - 1
    return words[::-1]
