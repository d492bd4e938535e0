"""The search vocabulary of a lexicon and an LM."""

import math
import re
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary, proxy

import numpy as np

from ..files import StrPath
from ..utils.validation import LFMMIError
from .lexicon import Lexicon
from .ngram import NgramLM
from .open_vocabulary import (
    UNCOUNTED_UNK_ID,
    SpellingModel,
    WordScorer,
    estimate_unk_score,
    is_unk_counted,
)
from .trie import Ngrams
from .words import BOS, EOS, format_first_items, normalize_nfc

# Entries for noise or silence, such as [NOISE], ++UM++, <sil> and !SIL.
FILLER_PATTERN = re.compile(r"\[.+\]|\+\+.+\+\+|<(?!unk>).+>|!(?!unk$)\w+", re.IGNORECASE)

# The minimum overlap of a compatible lexicon and LM, as a fraction of the smaller vocabulary.
_MIN_OVERLAP_FRACTION = 0.1
_SAMPLE_WORD_COUNT = 500  # the words of an LM that decide whether to normalise all


class Vocabulary(NamedTuple):
    """Words with their LM ids. A word's score is the LM score of its id plus its spelling score."""

    words: list[str]
    ids: np.ndarray
    spelling_scores: np.ndarray  # 0 for words in the LM's vocabulary


class OpenVocabularyLM:
    """A word n-gram that also scores OOV words, as `open_vocabulary.py` describes.

    Use `get_open_vocabulary_lm`, which caches one instance per LM.
    """

    def __init__(self, lm: NgramLM) -> None:
        self._lm = proxy(lm)  # A strong reference would keep the weak-key cache entry alive.
        self._special_word_ids = _get_special_word_ids(lm)
        unigram_scores, unk = lm.trie.score[1 : len(lm.words) + 1], lm.unk
        word_scores = np.delete(
            unigram_scores, [i for i in self._special_word_ids if i is not None]
        )
        if unk is None or not is_unk_counted(unigram_scores[unk], word_scores):
            unk = UNCOUNTED_UNK_ID
        unk_score = (
            estimate_unk_score(word_scores)
            if unk == UNCOUNTED_UNK_ID
            else float(unigram_scores[unk])
        )
        self.scorer = WordScorer(lm.trie, lm.start, lm.eos, unk, unk_score)

    @cached_property
    def spelling_model(self) -> SpellingModel:
        """The character n-gram of the LM's words. Estimation is slow, so it is built lazily."""
        return SpellingModel(_list_non_special_words(self._lm))

    def build_vocabulary(self, words: Sequence[str]) -> Vocabulary:
        """Return the LM id and the spelling score of each of `words`."""
        lm_ids = list(map(self._lm.index, words))
        oov_indices = [i for i, index in enumerate(lm_ids) if index in self._special_word_ids]
        ids = np.array(
            [self.scorer.unk if i in self._special_word_ids else i for i in lm_ids], np.int64
        )
        spelling_scores = np.zeros(len(words))
        if oov_indices:
            spelling_scores[oov_indices] = self.spelling_model.score_words(
                [words[i] for i in oov_indices]
            )
        return Vocabulary(list(words), ids, spelling_scores)


_open_vocabulary_lm_cache: WeakKeyDictionary[NgramLM, OpenVocabularyLM] = WeakKeyDictionary()


def get_open_vocabulary_lm(lm: NgramLM) -> OpenVocabularyLM:
    """Return the cached `OpenVocabularyLM` of `lm`, which is valid for the lifetime of `lm`."""
    if lm not in _open_vocabulary_lm_cache:
        _open_vocabulary_lm_cache[lm] = OpenVocabularyLM(lm)
    return _open_vocabulary_lm_cache[lm]


def build_word_loop_lm(words: list[str]) -> NgramLM:
    """Build a uniform unigram LM over `words` and the sentence end."""
    if not words:
        raise LFMMIError(
            "The lexicon lists no words, but a word loop requires at least one. Pass a "
            "word LM as lm=."
        )
    num_words = len(words) + 1
    ids, scores = (
        np.arange(num_words, dtype=np.int32)[:, None],
        np.full(num_words, -math.log(num_words)),
    )
    return NgramLM([*words, EOS], [Ngrams(ids, scores, np.zeros(num_words))])


def _get_special_word_ids(lm: NgramLM) -> set[int | None]:
    """Return the results of `lm.index` for OOV words, the sentence markers and `<unk>`."""
    return {None, lm.index(BOS), lm.eos, lm.unk}


def _list_non_special_words(lm: NgramLM) -> list[str]:
    """Return the words of `lm` in NFC, without the sentence markers and `<unk>`."""
    special_ids = _get_special_word_ids(lm)
    return [normalize_nfc(word) for i, word in enumerate(lm.words) if i not in special_ids]


def is_token_lm(lm: NgramLM, lexicon: Lexicon) -> bool:
    """Return whether most words of `lm` are tokens of `lexicon`, some with a boundary mark."""
    if lexicon.written is None:
        return False
    pairs = zip(lexicon.tokens, lexicon.written, strict=True)
    lm_tokens = {token: text for token, text in pairs if lm.index(token) is not None}
    # A token whose name differs from its text has a mark such as WordPiece's ## or SentencePiece's
    # underscore, or is <space>. An LM over short words has no such token.
    has_boundary_mark = any(text and token != text.strip() for token, text in lm_tokens.items())
    return has_boundary_mark and 2 * len(lm_tokens) > len(_list_non_special_words(lm))


def load_lm_for_lexicon(lm: NgramLM | StrPath, lexicon: Lexicon) -> NgramLM:
    """Load `lm`, with its words normalised as transcripts are.

    Of several words with one normalised form, such as "the" and "THE", the most probable gets it.
    """
    lm, normalize_word = NgramLM.load(lm), lexicon.normalizer.normalize_lm_word
    special_ids = _get_special_word_ids(lm)
    ids = [i for i in range(len(lm.words)) if i not in special_ids]
    sample = [lm.words[i] for i in ids[:: len(ids) // _SAMPLE_WORD_COUNT + 1]]
    if all(normalize_word(word) == word for word in sample) or is_token_lm(lm, lexicon):
        return lm
    words, assigned_names = list(lm.words), set()
    indices = {word: index for index, word in enumerate(words)}
    for index in np.take(ids, np.argsort(-lm.trie.score[1:][ids], kind="stable")).tolist():
        if (name := normalize_word(old_name := words[index])) not in assigned_names:
            assigned_names.add(name)
            words[indices.get(name, index)] = old_name  # A rarer word with that name gives it up.
            words[index] = name
    return lm.rename_words(words)


def find_shared_words(lexicon: Lexicon, lm: NgramLM, role: str) -> list[str]:
    """Return the words of `lm` that `lexicon` can spell."""
    shared_words = [word for word in _list_non_special_words(lm) if lexicon.spellings(word)]
    require_vocabulary_overlap(list(lexicon) or lexicon.tokens, lm, len(shared_words), role)
    return shared_words


def build_closed_vocabulary(lexicon: Lexicon, lm: NgramLM) -> list[str]:
    """Return the words over which `lm` is renormalised if OOV words cannot be recognised."""
    words = find_shared_words(lexicon, lm, "word")
    warn_about_oov_words(lexicon, lm, "word")
    if lexicon.unknown is not None and lm.unk is not None and lm.index(lexicon.unknown) == lm.unk:
        words.append(lexicon.unknown)
    return words


def find_oov_words(lexicon: Lexicon, lm: NgramLM) -> list[str]:
    """Return the words of `lexicon` that `lm` lacks, except fillers and the unknown entry."""
    missing_words = (word for word in lexicon if lm.index(word) is None)
    return [
        word
        for word in missing_words
        if word != lexicon.unknown and not FILLER_PATTERN.fullmatch(word)
    ]


def warn_about_oov_words(lexicon: Lexicon, lm: NgramLM, role: str) -> None:
    """Warn about words of `lexicon` that `lm` lacks. `role` names the LM in the message."""
    if not lm.is_grammar and (missing := find_oov_words(lexicon, lm)):
        warnings.warn(
            f"{len(missing)} of the lexicon's {len(lexicon)} words are not in the {role} LM, "
            f"so they cannot be recognised: {format_first_items(missing)}.",
            stacklevel=3,
        )


def require_vocabulary_overlap(
    lexicon_words: list[str], lm: NgramLM, num_shared: int, role: str
) -> None:
    """Raise `LFMMIError` if `num_shared`, the overlap of `lexicon_words` and `lm`, is too small."""
    lm_words = _list_non_special_words(lm)
    if num_shared and num_shared >= _MIN_OVERLAP_FRACTION * min(len(lexicon_words), len(lm_words)):
        return
    raise LFMMIError(
        f"The lexicon ({format_first_items(lexicon_words, 3)}) and the {role} LM "
        f"({format_first_items(lm_words, 3)}) share only {num_shared} words. Use an LM over "
        "words, in the language and spelling of the lexicon."
    )
