"""Scoring of out-of-vocabulary (OOV) words with a word n-gram.

    P(word | history) = P(<unk> | history) * P(spelling of the word)

The spelling model is a character n-gram, estimated from the LM's vocabulary. The score therefore
depends only on the LM, and is the same in a search and in rescoring.

The first factor needs an `<unk>` that is *counted*: estimated from OOV words in the LM's training
text. Otherwise `<unk>` gets the unigram score `estimate_unk_score`, and is reached by backing off.

A search computes the factors incrementally: the first with `score_next_word`, the second with
`score_next_character` and `score_word_end`. Words are spelled in NFD, because some unit tables have
accents as separate units.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..compat.jit import compile_inline_helper, compile_kernel, int64
from .counting import BOS_ID, EOS_ID, NgramCounter
from .estimation import estimate_kneser_ney
from .trie import ROOT, Trie, build_trie, look_up_ngram
from .words import normalize_nfc, normalize_nfd, to_code_points

SPELLING_ORDER = 6
UNCOUNTED_UNK_ID = -1  # the id of <unk> in a model without a counted <unk>

_UNSEEN_CHARACTER_ID = 2  # the id of any character that is absent from the LM's words
_LARGE_VOCABULARY_SIZE = 1000  # With fewer words, any <unk> with a finite score is deemed counted.
_MAX_UNK_PROBABILITY = 0.2  # the upper bound in `estimate_unk_score`
_UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x1f\x7f]|[^\S ]")  # invalid in a word of an output file


class WordScorer(NamedTuple):
    """A word n-gram in the form that compiled code uses."""

    trie: Trie
    start: int  # the state at the start of a sentence
    eos: int  # the id of the sentence end
    unk: int  # the id of <unk>, or UNCOUNTED_UNK_ID
    unk_unigram: float  # the unigram score of <unk>


def is_unk_counted(unk_score: float, unigram_scores: np.ndarray) -> bool:
    """Return whether `unk_score` estimates the OOV rate, given the words' `unigram_scores`.

    KenLM and other toolkits list an `<unk>` that never occurred, with the smoothed probability of
    a single unseen word. Such an `<unk>` is no more probable than the rarest word of a large
    vocabulary.
    """
    finite_scores = unigram_scores[unigram_scores > -np.inf]
    return unk_score > (
        finite_scores.min() if len(finite_scores) >= _LARGE_VOCABULARY_SIZE else -np.inf
    )


def estimate_unk_score(unigram_scores: np.ndarray) -> float:
    """Estimate the unigram score of an uncounted `<unk>` from the words' `unigram_scores`.

        P(<unk>) = min(number of words * P(a rare word), 0.2)

    A rare word has a count of about 1, so this is roughly the type-token ratio. Like the OOV rate,
    it falls as the text grows. "Rare" is the 10% quantile, which is robust to outliers.
    """
    if not len(finite_scores := unigram_scores[unigram_scores > -np.inf]):
        return math.log(_MAX_UNK_PROBABILITY)
    rare_word_score = float(np.quantile(finite_scores, 0.1, method="lower"))
    return min(rare_word_score + math.log(len(finite_scores)), math.log(_MAX_UNK_PROBABILITY))


@compile_inline_helper
def score_next_word(lm: WordScorer, history: int, word: int) -> tuple[float, int]:
    """Return the score of the id `word`, which may be `UNCOUNTED_UNK_ID`, and the next state."""
    if word != UNCOUNTED_UNK_ID:
        score, node = look_up_ngram(lm.trie, history, word)
        return score, int64(lm.trie.state[node])
    score = lm.unk_unigram  # No n-gram has this word, so add every back-off down to the root.
    while history != ROOT:
        score += lm.trie.backoff[history]
        history = lm.trie.suffix[history]
    return score, int64(ROOT)


@compile_kernel
def score_word_sequence(lm: WordScorer, words: np.ndarray) -> float:
    """Return the total score of the word ids `words`, starting from the empty history."""
    total, history = 0.0, ROOT
    for word in words:
        score, history = score_next_word(lm, history, word)
        total += score
    return total


def decode_token_text(token_text: str) -> str:
    """Convert concatenated token texts to valid text, joining byte pieces' surrogate escapes."""
    text = token_text.encode(errors="surrogateescape").decode(errors="replace")
    return normalize_nfc(_UNPRINTABLE_PATTERN.sub("\ufffd", text))


class SpellingModel:
    """A character n-gram for P(spelling) of an OOV word, estimated from the vocabulary `words`.

    Attributes:
        trie: the character n-gram, whose initial state is `start`.
    """

    def __init__(self, words: Iterable[str]) -> None:
        nfd_words = sorted(set(map(normalize_nfd, words))) or [""]
        self._alphabet = np.unique(to_code_points("".join(nfd_words)))
        character_ids = np.arange(len(self._alphabet) + _UNSEEN_CHARACTER_ID + 1, dtype=np.int32)
        counter = NgramCounter(SPELLING_ORDER)
        counter.add_sentences(self._encode_words(nfd_words))
        self.trie = build_trie(estimate_kneser_ney(counter.build_sorted_counts(character_ids)))
        self.start = int(self.trie.state[BOS_ID + 1])

    def encode_characters(self, characters: str) -> np.ndarray:
        """Return the id of each of `characters`, for `score_next_character`."""
        code_points = to_code_points(characters)
        character_ids = np.searchsorted(self._alphabet, code_points) + _UNSEEN_CHARACTER_ID + 1
        return np.where(
            np.isin(code_points, self._alphabet), character_ids, _UNSEEN_CHARACTER_ID
        ).astype(np.int32)

    def score_words(self, words: Sequence[str]) -> np.ndarray:
        """Return the log probability of the spelling of each of `words`."""
        scores = np.zeros(len(words))
        if words:
            _score_words_kernel(
                self.trie, self.start, self._encode_words(list(map(normalize_nfd, words))), scores
            )
        return scores

    def _encode_words(self, nfd_words: list[str]) -> np.ndarray:
        """Return the concatenated character ids, with each word between `BOS_ID` and `EOS_ID`."""
        ends = np.cumsum(list(map(len, nfd_words)))
        marker_positions = np.column_stack([np.append(0, ends[:-1]), ends]).ravel()
        return np.insert(
            self.encode_characters("".join(nfd_words)),
            marker_positions,
            np.tile([BOS_ID, EOS_ID], len(ends)),
        )


@compile_inline_helper
def score_next_character(spelling: Trie, state: int, character_id: int) -> tuple[float, int]:
    """Return the score of `character_id` in a spelling model, and the next state."""
    score, node = look_up_ngram(spelling, state, character_id)
    return score, int64(spelling.state[node])


@compile_inline_helper
def score_word_end(spelling: Trie, state: int) -> float:
    """Return the score of ending the word in `state`."""
    return look_up_ngram(spelling, state, EOS_ID)[0]


@compile_kernel
def _score_words_kernel(
    spelling: Trie, start: int, character_ids: np.ndarray, scores: np.ndarray
) -> None:
    """Accumulate each word's score in `scores`, from the ids of `SpellingModel._encode_words`."""
    word_index, state = -1, start
    for character_id in character_ids:
        if character_id == BOS_ID:
            word_index, state = word_index + 1, start
        else:
            score, state = score_next_character(spelling, state, character_id)
            scores[word_index] += score
