"""Back-off n-gram language models."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike

import numpy as np

from ..files import StrPath, wrap_format_errors
from ..utils.immutable import Immutable
from ..utils.validation import LFMMIError, validate_int
from .counting import BOS_ID, CHUNK_SIZE, EOS_ID, WordIds
from .estimation import estimate_ngrams, prune_ngrams
from .formats.arpa import read_arpa
from .formats.arpa_writer import add_suffix_ngrams, write_arpa
from .trie import Ngrams, build_trie, iterate_ngrams, score_sequence, validate_ngrams
from .words import BOS, EOS, normalize_nfc, require_list, strip_sentence_markers

_SPECIAL_WORDS = BOS, EOS, "<unk>"


class NgramLM(Immutable):
    """A back-off n-gram model of any order, over words or tokens.

    >>> lm = NgramLM.estimate([["turn", "on"], ["turn", "off"]], order=2)
    >>> lm.score(["turn", "on"]) > lm.score(["on", "turn"])
    True

    Create one with `from_arpa` or `estimate`.

    Args:
        words: the vocabulary, which must have `</s>`.
        orders: for each order n from 1 on, arrays of (N, n) word ids, N scores and N back-offs,
            as `ngrams` returns them. Scores and back-offs are natural logs.

    Attributes:
        words: the vocabulary, with sentence markers. A word's id is its index.
        order: the length of the longest n-grams.
        trie: the n-grams.
        start: the state at the start of a sentence.
        eos: the id of the sentence end.
        unk: the id of `<unk>`, or None.
    """

    def __init__(self, words: Sequence[str], orders: Sequence[Ngrams]) -> None:
        require_list(words, "words", "strings")
        require_list(orders, "orders", "n-gram arrays")
        orders = list(orders)
        self.order = len(orders)
        self._set_words(words)
        self.trie = build_trie(validate_ngrams(orders, len(self.words)))
        self.start = int(self.trie.state[self._word_ids.get(BOS, -1) + 1])
        self.eos = self._word_ids[EOS]
        self.unk = self._word_ids.get("<unk>")

    def _set_words(self, words: Sequence[str]) -> None:
        self.words = tuple(words)
        self._word_ids = {word: i for i, word in enumerate(self.words) if isinstance(word, str)}
        if len(self._word_ids) < len(self.words):
            raise LFMMIError(
                f"words must be distinct strings, but only {len(self._word_ids)} of the "
                f"{len(self.words)} are."
            )
        # Add look-up keys: special words in lower case (<unk> for <UNK>), other words in NFC.
        for i, word in enumerate(self.words):
            self._word_ids.setdefault(
                word.lower() if word.lower() in _SPECIAL_WORDS else normalize_nfc(word), i
            )
        if EOS not in self._word_ids:
            raise LFMMIError(
                f"the model has no 1-gram {EOS}, so no sentence can end. Add {EOS} to the 1-grams."
            )

    def rename_words(self, words: Sequence[str]) -> NgramLM:
        """Return a model with the same n-grams, in which word `i` is named `words[i]`.

        :meta private:
        """
        renamed = copy.copy(self)
        renamed._set_words(words)
        return renamed

    @classmethod
    def from_arpa(cls, path: StrPath) -> NgramLM:
        """Read an ARPA file, which may be compressed.

        >>> lm = NgramLM.from_arpa("3-gram.pruned.3e-7.arpa.gz")  # doctest: +SKIP
        """
        words, orders = read_arpa(path)
        with wrap_format_errors(path):
            return cls(words, orders)._remove_unused_suffixes()

    @classmethod
    def load(cls, lm: NgramLM | StrPath) -> NgramLM:
        """Return `lm` if it is an `NgramLM`, and otherwise read the ARPA file at that path."""
        if not isinstance(lm, NgramLM | str | PathLike):
            raise LFMMIError(f"lm must be an NgramLM or the path of an ARPA file, not {lm!r:.60}.")
        return lm if isinstance(lm, NgramLM) else cls.from_arpa(lm)

    @classmethod
    def estimate(
        cls,
        sentences: Iterable[Sequence[str]],
        order: int,
        *,
        vocabulary: Iterable[str] | None = None,
    ) -> NgramLM:
        """Estimate an interpolated, modified Kneser-Ney model.

        >>> NgramLM.estimate([["turn", "on"], ["turn", "off"]], order=2, vocabulary=["up"])
        NgramLM(order=2, words=6, ngrams=11)

        Args:
            sentences: lists of words. Sentence markers are added where they are absent.
            order: the length of the longest n-grams.
            vocabulary: words that get a nonzero probability even if they never occur.
        """
        extra_words = [] if vocabulary is None else vocabulary
        require_list(extra_words, "vocabulary", "words")
        word_ids = WordIds(extra_words)
        return cls(*estimate_ngrams(_iterate_word_id_chunks(sentences, word_ids), word_ids, order))

    @property
    def is_grammar(self) -> bool:
        """Whether the model is a sentence list, whose n-grams start at `<s>` and never back off."""
        trie, higher_order_nodes = self.trie, slice(len(self.words) + 1, None)
        start, end = trie.children[self.start : self.start + 2]
        has_no_backoff = (trie.backoff[higher_order_nodes] == -np.inf) | (
            trie.word[higher_order_nodes] == self.eos
        )
        # All bigrams must be children of <s>.
        is_anchored_at_start = (start, end) == (
            trie.children[1],
            trie.children[higher_order_nodes.start],
        )
        return bool(
            trie.backoff[self.start] == -np.inf and is_anchored_at_start and has_no_backoff.all()
        )

    def prune(self, max_ngrams: int) -> NgramLM:
        """Return a model with all unigrams and the `max_ngrams` most important longer n-grams.

        >>> NgramLM.estimate([["turn", "on"], ["turn", "off"]], order=2).prune(1)
        NgramLM(order=2, words=5, ngrams=6)
        """
        ngram_limit = validate_int("max_ngrams", max_ngrams, minimum=0)
        if ngram_limit >= len(self.trie.word) - 1 - len(self.words):
            return self
        return NgramLM(
            self.words, prune_ngrams(self.trie, self.order, self.index(BOS), ngram_limit)
        )

    def index(self, word: str) -> int | None:
        """Return the id of `word`, or None if it is not in the vocabulary."""
        return self._word_ids.get(word, self._word_ids.get(normalize_nfc(word)))

    def score(self, words: Sequence[str]) -> float:
        """Return the natural log probability of the sentence `words`, with its start and end.

        An OOV word is scored as `<unk>`.
        """
        require_list(words, "words", "words")
        ids = np.array([*map(self.index_or_unk, strip_sentence_markers(words)), self.eos], np.int64)
        return score_sequence(self.trie, self.start, ids)

    def index_or_unk(self, word: str) -> int:
        """Return the id of `word`, or the id of `<unk>` if `word` is not in the vocabulary."""
        if (index := self.index(word)) is not None:
            return index
        if self.unk is None:
            raise LFMMIError(
                f"{word!r} is not in the language model, which has no <unk> either. "
                "Check the letter case, or add the word or <unk> to the model's vocabulary."
            )
        return self.unk

    def ngrams(self) -> list[Ngrams]:
        """Return the n-grams of each order, as arrays."""
        return list(iterate_ngrams(self.trie, self.order))

    def to_arpa(self, path: StrPath) -> None:
        """Write an ARPA file, compressed if `path` ends in `.gz`, `.bz2` or `.xz`."""
        words, orders = list(self.words), self.ngrams()
        words[self.eos] = EOS  # Other toolkits need both markers, and in lower case.
        if (bos := self.index(BOS)) is not None:
            words[bos] = BOS
        else:
            orders[0] = orders[0].with_unigram(-np.inf)
            words.append(BOS)
        write_arpa(path, words, add_suffix_ngrams(orders) if self.is_grammar else orders)

    def _remove_unused_suffixes(self) -> NgramLM:
        """Undo `add_suffix_ngrams` for a grammar written by `to_arpa`. Otherwise return `self`."""
        if self.trie.backoff[self.start] > -np.inf:
            return self
        unigrams, *higher_orders = self.ngrams()
        bos = self.index(BOS)
        anchored_orders = [
            Ngrams(*(column[ngrams.words[:, 0] == bos] for column in ngrams))
            for ngrams in higher_orders
        ]
        candidate = NgramLM(self.words, [unigrams, *anchored_orders])
        return candidate if candidate.is_grammar else self

    def __repr__(self) -> str:
        num_ngrams = len(self.trie.word) - 1
        return f"NgramLM(order={self.order}, words={len(self.words)}, ngrams={num_ngrams})"


def _iterate_word_id_chunks(
    sentences: Iterable[Sequence[str]], word_ids: WordIds
) -> Iterator[np.ndarray]:
    """Yield the word ids of `sentences`, with sentence markers, in chunks of about `CHUNK_SIZE`."""

    def validate_chunk(buffer: list[int], num_sentences: int) -> np.ndarray:
        chunk = np.fromiter(buffer, np.int32, len(buffer))
        if np.count_nonzero(chunk <= EOS_ID) != 2 * num_sentences:
            raise LFMMIError(
                f"{BOS} or {EOS} occurs inside a sentence: {num_sentences} sentences have "
                f"{np.count_nonzero(chunk <= EOS_ID)} markers instead of {2 * num_sentences}. "
                "Split the sentence there."
            )
        return chunk

    buffer: list[int] = []
    num_sentences = 0
    for sentence in sentences:
        require_list(sentence, "Each sentence", "words")
        buffer += [BOS_ID, *map(word_ids.__getitem__, strip_sentence_markers(sentence)), EOS_ID]
        num_sentences += 1
        if len(buffer) >= CHUNK_SIZE:
            yield validate_chunk(buffer, num_sentences)
            buffer, num_sentences = [], 0
    yield validate_chunk(buffer, num_sentences)
