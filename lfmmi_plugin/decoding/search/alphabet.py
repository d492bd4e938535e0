"""The symbol alphabet in which the search spells words.

For characters and word pieces, the symbols are the letters of the token texts, so that every
segmentation of a word has the same spelling. For phones, each token is a symbol.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ...graphs.arcs import concatenate_ranges
from ...graphs.token_table import ABSENT_TOKEN, TokenTable
from ...language.lexicon import Spelling
from ...language.words import normalize_nfd

TOKEN_DTYPE = np.dtype(
    [
        ("first", np.int32),  # start offset in `Alphabet.symbols`
        ("end", np.int32),
        ("opens", np.bool_),  # whether a word boundary precedes the token, as in "▁the"
        ("closes", np.bool_),  # whether a word boundary follows the token, as in "ing</w>"
    ],
    align=True,
)


class SymbolSequences(NamedTuple):
    """Concatenated symbol sequences, and their lengths."""

    symbols: np.ndarray
    lengths: np.ndarray


class Alphabet:
    """The symbols of a compiler's tokens.

    Attributes:
        letters: the character of each symbol, or None for phones.
        symbol_count: the number of distinct symbols.
        tokens: one `TOKEN_DTYPE` record per token, including the end token.
        symbols: the concatenated symbols of all tokens.
        marks_word_boundaries: whether a token must mark the boundary between two words.
        filler_tokens: the tokens that occur between words: separators, silence and the end token.
    """

    def __init__(self, token_table: TokenTable) -> None:
        lexicon, token_count = token_table.lexicon, len(token_table.hmm_topology.unit_indices) - 1
        self.tokens = np.zeros(token_count, TOKEN_DTYPE)
        self.filler_tokens = [
            token for token in (token_table.silence, token_table.end) if token != ABSENT_TOKEN
        ]
        self.letters: str | None = None
        self.marks_word_boundaries = lexicon.written is not None and lexicon.spaces
        if lexicon.written is None:
            self.symbol_count, self.symbols = token_count, np.arange(token_count, dtype=np.int32)
            lengths = np.ones(token_count, np.int64)
        else:
            token_texts = [*lexicon.written, *[""] * (token_count - len(lexicon.written))]
            texts = [normalize_nfd(text.strip(" ")) for text in token_texts]
            self.letters = "".join(sorted(set("".join(texts))))
            letter_to_index = {letter: i for i, letter in enumerate(self.letters)}
            self.symbol_count = len(letter_to_index)
            self.symbols = np.array(
                [letter_to_index[letter] for letter in "".join(texts)], np.int32
            )
            lengths = np.array(list(map(len, texts)))
            self.tokens["opens"] = [text.startswith(" ") for text in token_texts]
            self.tokens["closes"] = [
                text.endswith(" ") or not lexicon.spaces for text in token_texts
            ]
            space_tokens = (token for token, text in enumerate(token_texts) if text == " ")
            self.filler_tokens = sorted({*self.filler_tokens, *space_tokens})
        self.tokens["end"] = np.cumsum(lengths)
        self.tokens["first"] = self.tokens["end"] - lengths

    def encode_spellings(self, spellings: Sequence[Spelling]) -> SymbolSequences:
        """Return the symbols of each token sequence in `spellings`."""
        tokens = self.tokens[np.fromiter(chain.from_iterable(spellings), np.int64)]
        token_lengths = tokens["end"] - tokens["first"]
        spelling_indices = np.repeat(np.arange(len(spellings)), list(map(len, spellings)))
        lengths = np.bincount(spelling_indices, token_lengths, len(spellings)).astype(np.int64)
        return SymbolSequences(
            self.symbols[concatenate_ranges(tokens["first"], token_lengths)], lengths
        )
