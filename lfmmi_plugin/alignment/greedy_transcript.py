"""Conversion of per-frame unit indices, such as the greedy path, to words."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..graphs.token_table import TokenTable
from ..language.open_vocabulary import decode_token_text


class RecognizedWord(NamedTuple):
    """A word, or a phone if the lexicon's units have no text, with its frame range."""

    text: str
    start: int
    end: int


class UnitTranscriber:
    """A converter from unit indices to words. `get_transcriber` returns a cached instance."""

    def __init__(self, token_table: TokenTable) -> None:
        self._lexicon = lexicon = token_table.lexicon
        # The blank and the outputs of HMM states after the first have no text.
        self._unit_texts = [""] * len(token_table.outputs)
        token_texts = lexicon.written or [f" {phone} " for phone in lexicon.tokens]
        for token, unit_index in enumerate(token_table.hmm_topology.unit_indices[1:, 0].tolist()):
            is_text = token < len(token_texts) and token != token_table.silence
            self._unit_texts[unit_index] = token_texts[token] if is_text else " "

    def __call__(self, unit_indices: np.ndarray) -> list[RecognizedWord]:
        """Return the words that the (T,) `unit_indices` spell."""
        # 1. Collapse each run of equal indices, and look up its text.
        run_bounds = np.append(
            np.flatnonzero(np.diff(unit_indices, prepend=-1)), len(unit_indices)
        ).tolist()
        texts = [
            self._unit_texts[unit_index] for unit_index in unit_indices[run_bounds[:-1]].tolist()
        ]
        character_runs = [run for run, text in enumerate(texts) for _ in text]

        # 2. Split the text at spaces. In a script without spaces, the lexicon segments it further.
        hypothesis, is_segmented = [], self._lexicon.spaces or self._lexicon.written is None
        for match in re.finditer("[^ ]+", "".join(texts)):
            words = (
                [decode_token_text(match[0])]
                if is_segmented
                else self._lexicon.split(decode_token_text(match[0]))
            )
            start = match.start()
            for i, word in enumerate(words, 1):
                end = match.end() if i == len(words) else min(start + len(word), match.end())
                frames = (
                    run_bounds[character_runs[min(start, end - 1)]],
                    run_bounds[character_runs[end - 1] + 1],
                )
                hypothesis.append(RecognizedWord(word, *frames))
                start = end
        return hypothesis

    def format_text(self, hypothesis: Sequence[RecognizedWord], expected: str) -> str:
        """Return the text of `hypothesis`.

        Phones are formatted as `expected` if they spell it, or else as any word that they spell.
        """
        texts = [word.text for word in hypothesis]
        if self._lexicon.written is not None:
            text = (" " if self._lexicon.spaces else "").join(texts)
            return expected if text.casefold() == expected.casefold() else text
        if texts in self._lexicon.get(expected, ()):
            return expected
        phones = " ".join(texts)
        return self._pronunciation_to_word.get(phones, phones and f"/{phones}/")

    @cached_property
    def _pronunciation_to_word(self) -> dict[str, str]:
        """A mapping from each pronunciation to one of its words."""
        return {
            " ".join(phones): word
            for word, pronunciations in self._lexicon.items()
            for phones in pronunciations
        }


_transcriber_cache: WeakKeyDictionary[TokenTable, UnitTranscriber] = WeakKeyDictionary()


def get_transcriber(token_table: TokenTable) -> UnitTranscriber:
    """Return the transcriber of `token_table`, which is cached for the table's lifetime."""
    if token_table not in _transcriber_cache:
        _transcriber_cache[token_table] = UnitTranscriber(token_table)
    return _transcriber_cache[token_table]
