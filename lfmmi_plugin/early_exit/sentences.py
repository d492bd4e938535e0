"""A prefix tree of sentences, in which the cost of adding one does not depend on its length."""

from collections.abc import Sequence

import numpy as np

EMPTY_SENTENCE = 0


class SentenceTree:
    """Sentences with integer ids. An id exceeds its prefixes' ids, and equal ids mean equal words.

    Attributes:
        word_counts: the number of words of each sentence.
    """

    def __init__(self) -> None:
        self.word_counts, self._parents, self._words = [0], [EMPTY_SENTENCE], [""]
        self._ids: dict[tuple[int, str], int] = {}
        self._cached_path: list[int] = []  # the prefix ids of the last result of `get_words`
        self._cached_words: list[str] = []

    def append_word(self, sentence: int, word: str) -> int:
        """Return the id of `sentence` followed by `word`, adding it if it is new."""
        sentence_id = self._ids.setdefault((sentence, word), len(self.word_counts))
        if sentence_id == len(self.word_counts):
            self.word_counts.append(self.word_counts[sentence] + 1)
            self._parents.append(sentence)
            self._words.append(word)
        return sentence_id

    def get_words(self, sentence: int) -> list[str]:
        """Return the words of `sentence` as a new list, reusing the previous call's prefix."""
        path, uncached = self._cached_path, []
        while (
            sentence != EMPTY_SENTENCE
            and sentence not in path[(word_count := self.word_counts[sentence]) - 1 : word_count]
        ):
            uncached.append(sentence)
            sentence = self._parents[sentence]
        path[self.word_counts[sentence] :] = uncached[::-1]
        self._cached_words[self.word_counts[sentence] :] = [
            self._words[node] for node in uncached[::-1]
        ]
        return self._cached_words.copy()

    def is_prefix(self, prefix: int, sentence: int) -> bool:
        """Return whether `sentence` starts with all the words of `prefix`."""
        while self.word_counts[sentence] > self.word_counts[prefix]:
            sentence = self._parents[sentence]
        return sentence == prefix

    def compute_common_prefix_lengths(self, sentence: int) -> np.ndarray:
        """Return the length in words of each sentence's common prefix with `sentence`."""
        lengths = [0] * len(self.word_counts)
        while sentence != EMPTY_SENTENCE:
            lengths[sentence], sentence = self.word_counts[sentence], self._parents[sentence]
        for node, parent in enumerate(self._parents):
            lengths[node] = lengths[node] or lengths[parent]
        return np.array(lengths)

    def compute_edit_distances(self, reference: Sequence[str], by_character: bool) -> np.ndarray:
        """Return each sentence's edit distance from `reference`, in words or in characters.

        A sentence's column of the Levenshtein matrix follows from its parent's. As in Myers's
        bit-parallel algorithm, a column is two integers whose bits mark the deltas +1 and -1.
        """
        match_masks: dict[str, int] = {}
        for i, symbol in enumerate(reference):
            match_masks[symbol] = match_masks.get(symbol, 0) | 1 << i
        all_ones = (1 << len(reference)) - 1
        last_child = {p: i for i, p in enumerate(self._parents)}
        columns, distances = {EMPTY_SENTENCE: (all_ones, 0, 0)}, [len(reference)]
        for node, parent in enumerate(self._parents[1:], 1):
            vertical_plus, vertical_minus, top_value = (
                columns.pop(parent) if last_child[parent] == node else columns[parent]
            )
            for symbol in self._words[node] if by_character else [self._words[node]]:
                matches = match_masks.get(symbol, 0) | vertical_minus
                diagonal_zero = (
                    ((matches & vertical_plus) + vertical_plus) ^ vertical_plus
                ) | matches
                # The horizontal deltas are relative to the previous column.
                horizontal_plus = (vertical_minus | ~(diagonal_zero | vertical_plus)) << 1 | 1
                horizontal_minus = (vertical_plus & diagonal_zero) << 1
                vertical_plus = (horizontal_minus | ~(diagonal_zero | horizontal_plus)) & all_ones
                vertical_minus = horizontal_plus & diagonal_zero & all_ones
                top_value = top_value + 1
            distances.append(top_value + vertical_plus.bit_count() - vertical_minus.bit_count())
            if node in last_child:
                columns[node] = vertical_plus, vertical_minus, top_value
        return np.array(distances)

    def merge_tree(self, other: "SentenceTree") -> np.ndarray:
        """Add the sentences of `other`, and return their ids in this tree."""
        ids = [EMPTY_SENTENCE]
        for parent, word in zip(other._parents[1:], other._words[1:], strict=True):
            ids.append(self.append_word(ids[parent], word))
        return np.array(ids, np.int32)
