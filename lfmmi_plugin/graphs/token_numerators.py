"""Transcript encoding for the subset construction, and numerators weighted by a token LM."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from ..language.lexicon import Spelling
from .batch import GraphBatch, pack_graphs
from .graph import Graph
from .numerator import EncodedTranscript, build_numerators, encode_word
from .token_model import TokenModel
from .token_table import ABSENT_TOKEN, TokenTable
from .topology import expand_batch

_MAX_CACHED_WORDS = 200_000


class TokenNumeratorBuilder:
    """A builder of the numerators of one token LM.

    Args:
        model: the token LM.
        log_mass: log Z(h) for each history h of `model`.
        token_table: the tokens of `model`, with their lexicon and topology.
        order: the n-gram order of `model`.
    """

    def __init__(
        self, model: TokenModel, log_mass: np.ndarray, token_table: TokenTable, order: int
    ) -> None:
        self._model, self._log_mass, self._token_table = model, log_mass, token_table
        # A run of order - 1 separators fills the LM history. Further separators are a self-loop.
        self._gap_spellings = token_table.list_gap_spellings(max(order - 1, 1))
        self._optional_prefix = encode_word(self._gap_spellings) if self._gap_spellings else b""
        self._code_cache: dict[tuple[str, bool] | str, bytes] = {}  # the results of `_encode_word`

    def encode_text(self, text: str) -> EncodedTranscript:
        """Encode all token sequences that spell `text`."""
        words, codes = self._token_table.lexicon.split(text), self._code_cache
        encoded = [codes.get(word) or self._encode_word(word, False) for word in words]
        if words and self._token_table.separator != ABSENT_TOKEN:
            encoded[-1] = codes.get((words[-1], True)) or self._encode_word(words[-1], True)
        return EncodedTranscript(encoded, self._optional_prefix, self._token_table.separator)

    def encode_tokens(self, tokens: Spelling) -> EncodedTranscript:
        """Encode `tokens`, allowing leading, repeated and missing final separators."""
        separator = self._token_table.separator
        if separator == ABSENT_TOKEN or self._token_table.silence in tokens:
            return encode_exact_tokens(tokens)
        runs = groupby(tokens, lambda token: token == separator)
        words = [[(*run, separator)] for is_gap, run in runs if not is_gap]
        encoded = [self._encode_spellings(word, is_last=word is words[-1]) for word in words]
        return EncodedTranscript(encoded, self._optional_prefix, separator)

    def build_frame_graphs(self, transcripts: Sequence[EncodedTranscript]) -> GraphBatch:
        """Build the numerator of each transcript."""
        return expand_batch(self._build_token_graphs(transcripts), self._token_table.hmm_topology)

    def build_spelling_graph(self, words: list[str]) -> Graph:
        """Build the token graph of `words`, each followed by one separator if there is one."""
        silence, add_silence = self._token_table.silence, self._token_table.add_optional_silence
        spellings = self._token_table.lexicon.spell(words)
        encoded = [encode_word(add_silence(dict.fromkeys(variants, 1.0))) for variants in spellings]
        leading_silence = b"" if silence == ABSENT_TOKEN else encode_word([(silence,)])
        return self._build_token_graphs(
            [EncodedTranscript(encoded, leading_silence)]
        ).unpack_graphs()[0]

    def _build_token_graphs(self, transcripts: Sequence[EncodedTranscript]) -> GraphBatch:
        graphs = build_numerators(transcripts, self._model, self._log_mass)
        if self._token_table.end == ABSENT_TOKEN:
            return graphs
        return pack_graphs(
            [self._token_table.append_end_token(graph) for graph in graphs.unpack_graphs()]
        )

    def _encode_word(self, word: str, is_last: bool) -> bytes:
        """Encode the spellings of `word`, and cache the result."""
        if len(self._code_cache) >= _MAX_CACHED_WORDS:
            self._code_cache.clear()
        code = self._encode_spellings(
            self._token_table.lexicon.spell_transcript_word(word), is_last
        )
        self._code_cache[(word, True) if is_last else word] = code
        return code

    def _encode_spellings(self, spellings: Iterable[Spelling], is_last: bool) -> bytes:
        """Encode one word: each spelling, followed by each token sequence that can fill the gap.

        The gap may be empty if `is_last`, and after a spelling that has no separator.
        """
        variants = []
        for spelling in spellings:
            word_tokens = self._token_table.strip_separator(spelling)
            gaps = (
                [(), *self._gap_spellings]
                if is_last or word_tokens == spelling
                else self._gap_spellings
            )
            variants += [word_tokens + gap for gap in gaps]
        return encode_word(dict.fromkeys(variants))


def encode_exact_tokens(tokens: Spelling) -> EncodedTranscript:
    """Encode exactly the sequence `tokens`, with no optional separators or silence."""
    return EncodedTranscript([encode_word([tokens])] if tokens else [])
