"""N-gram counting over a chunked text. Memory grows only with the number of distinct n-grams.

The n-grams h w of each order get ids in order of first occurrence. A hash table maps the word w and
the id of the history h in the next lower order to that id. A unigram's id is its word id.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..compat.jit import compile_inline_helper, compile_kernel, compute_hash_slot
from ..utils.validation import LFMMIError
from .trie import MAX_NGRAMS
from .words import BOS, EOS, is_word, normalize_nfc

BOS_ID, EOS_ID = 0, 1
CHUNK_SIZE = 1 << 16  # the number of words counted per kernel call

_HISTORY_COLUMN, _WORD_COLUMN, _SUFFIX_COLUMN = range(3)  # columns of `_NgramHashTable.ngrams`
_NO_NGRAM = -1  # the sentinel id of an empty slot, or of an n-gram that crosses sentences


class WordIds(dict[str, int]):
    """A mapping that assigns word ids on first look-up. All Unicode forms of a word share an id.

    Attributes:
        words: the word of each id.
    """

    def __init__(self, vocabulary: Iterable[str]) -> None:
        super().__init__({BOS: BOS_ID, EOS: EOS_ID})
        self.words = [BOS, EOS]
        for word in vocabulary:
            self.__missing__(word)

    def __missing__(self, word: str) -> int:
        if not is_word(word):
            raise LFMMIError(f"{word!r} is not a valid word: use strings without white space.")
        self[word] = self.setdefault(normalize_nfc(word), len(self.words))
        if self[word] == len(self.words):
            self.words.append(normalize_nfc(word))
        return self[word]


class NgramCounts(NamedTuple):
    """The n-grams h w of one order, sorted by their words."""

    words: np.ndarray
    occurrences: np.ndarray
    history: np.ndarray  # the index of h in the next lower order
    suffix: np.ndarray  # the index, in the next lower order, of h w without its first word


class NgramCounter:
    """An incremental counter of the n-grams of orders 1 to `order`."""

    def __init__(self, order: int) -> None:
        self._unigram_counts = np.zeros(0, np.int64)
        self._higher_order_tables = [_NgramHashTable() for _ in range(order - 1)]

    def add_sentences(self, word_ids: np.ndarray) -> None:
        """Count the n-grams of `word_ids`: complete sentences, each from `BOS_ID` to `EOS_ID`."""
        # `ngram_ids[i]` is the id of the n-gram that starts at position i.
        word_ids = ngram_ids = word_ids.astype(np.int32)
        unigrams = np.bincount(word_ids, minlength=len(self._unigram_counts))
        unigrams[: len(self._unigram_counts)] += self._unigram_counts
        self._unigram_counts = unigrams
        for n, table in enumerate(self._higher_order_tables, 1):
            ngram_ids = table.add_ngrams(ngram_ids[:-1], word_ids[n:], ngram_ids[1:])

    def build_sorted_counts(self, new_word_ids: np.ndarray) -> list[NgramCounts]:
        """Return the sorted counts of each order, with word w renumbered to `new_word_ids[w]`.

        Every word gets a unigram, even if its count is 0.
        """
        num_words, root = len(new_word_ids), np.zeros(len(new_word_ids), np.int32)
        unigrams = np.zeros(num_words, np.int64)
        unigrams[new_word_ids[: len(self._unigram_counts)]] = self._unigram_counts
        levels = [NgramCounts(np.arange(num_words, dtype=np.int32)[:, None], unigrams, root, root)]
        sorted_indices = new_word_ids  # maps an n-gram id to its sorted index within its order
        for table in self._higher_order_tables:
            history, word, suffix = table.ngrams[: table.size].T
            keys = sorted_indices[history].astype(np.int64) * num_words + new_word_ids[word]
            sort_order = np.argsort(keys)
            history, word = (
                array.astype(np.int32) for array in np.divmod(keys[sort_order], num_words)
            )
            words = np.column_stack([levels[-1].words[history], word])
            levels.append(
                NgramCounts(
                    words,
                    table.occurrences[sort_order],
                    history,
                    sorted_indices[suffix][sort_order],
                )
            )
            sorted_indices = np.empty(table.size, np.int32)
            sorted_indices[sort_order] = np.arange(table.size, dtype=np.int32)
        return levels


class _NgramHashTable:
    """A hash table of the n-grams of one order. The first `size` rows of its arrays are in use."""

    def __init__(self) -> None:
        self.ngrams, self.occurrences = np.zeros((0, 3), np.int32), np.zeros(0, np.int64)
        self.slots, self.size = np.zeros(0, np.int32), 0

    def add_ngrams(
        self, histories: np.ndarray, words: np.ndarray, suffixes: np.ndarray
    ) -> np.ndarray:
        """Count the n-grams given by `histories` and `words`, and return their ids."""
        ngram_ids = np.empty(len(words), np.int32)
        for start in range(0, len(words), CHUNK_SIZE):
            chunks = [
                array[start : start + CHUNK_SIZE]
                for array in (histories, words, suffixes, ngram_ids)
            ]
            if (required_capacity := self.size + len(chunks[0])) > len(self.ngrams):
                self._grow_capacity(required_capacity)
            self.size = _count_ngrams(self.slots, self.ngrams, self.occurrences, self.size, *chunks)
        return ngram_ids

    def _grow_capacity(self, required_capacity: int) -> None:
        if required_capacity > MAX_NGRAMS:
            raise LFMMIError(
                f"The text has more than {MAX_NGRAMS:,} n-grams: at least "
                f"{required_capacity:,}. Reduce order."
            )
        capacity, used = 1 << required_capacity.bit_length(), slice(self.size)
        ngrams, occurrences = np.zeros((capacity, 3), np.int32), np.zeros(capacity, np.int64)
        ngrams[used], occurrences[used] = self.ngrams[used], self.occurrences[used]
        self.ngrams, self.occurrences = ngrams, occurrences
        self.slots = np.full(2 * capacity, _NO_NGRAM, np.int32)
        _rehash_ngrams(self.slots, ngrams[used])


@compile_inline_helper
def _find_slot(slots: np.ndarray, ngrams: np.ndarray, history: int, word: int) -> int:
    """Return the slot of the n-gram (`history`, `word`), or the empty slot for inserting it."""
    slot = compute_hash_slot(history, word, len(slots))
    while slots[slot] != _NO_NGRAM:
        if (
            ngrams[slots[slot], _HISTORY_COLUMN] == history
            and ngrams[slots[slot], _WORD_COLUMN] == word
        ):
            break
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@compile_kernel
def _rehash_ngrams(slots: np.ndarray, ngrams: np.ndarray) -> None:
    """Insert the id of each row of `ngrams` into the empty table `slots`."""
    for ngram_id in range(len(ngrams)):
        slots[
            _find_slot(
                slots, ngrams, ngrams[ngram_id, _HISTORY_COLUMN], ngrams[ngram_id, _WORD_COLUMN]
            )
        ] = ngram_id


@compile_kernel
def _count_ngrams(
    slots: np.ndarray,
    ngrams: np.ndarray,
    occurrences: np.ndarray,
    num_ngrams: int,
    histories: np.ndarray,
    words: np.ndarray,
    suffixes: np.ndarray,
    ngram_ids: np.ndarray,
) -> int:
    """Run `_NgramHashTable.add_ngrams` with sufficient capacity. Return the new `num_ngrams`."""
    for i in range(len(words)):
        history, word, ngram_id = histories[i], words[i], _NO_NGRAM
        if history != _NO_NGRAM and word != BOS_ID:  # The n-gram lies within one sentence.
            slot = _find_slot(slots, ngrams, history, word)
            if slots[slot] == _NO_NGRAM:
                ngrams[num_ngrams, _HISTORY_COLUMN], ngrams[num_ngrams, _WORD_COLUMN] = (
                    history,
                    word,
                )
                ngrams[num_ngrams, _SUFFIX_COLUMN], slots[slot] = suffixes[i], num_ngrams
                num_ngrams += 1
            ngram_id = slots[slot]
            occurrences[ngram_id] += 1
        ngram_ids[i] = ngram_id
    return num_ngrams
