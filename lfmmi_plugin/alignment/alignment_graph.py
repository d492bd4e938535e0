"""The left-to-right graph of a transcript, and the word of each frame on its best path.

Besides the tokens, the graph can use a *wildcard*, which takes the best score of each frame. It
stands for an unspellable word. In a graph that tolerates errors, it also stands for speech that
the transcript lacks, and words can be skipped.
"""

import math
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from ..graphs.arcs import Arcs
from ..graphs.graph import Graph
from ..graphs.token_table import ABSENT_TOKEN, TokenTable
from ..graphs.topology import NO_TOKEN, HmmTopology, expand_graph
from .viterbi import find_viterbi_path

# The labels of states that belong to no word. Any other label is the index of a word.
FILLER_LABEL, EXTRA_SPEECH_LABEL = -1, -2

_WILDCARD_FRAME_PENALTY = 0.01  # so that a frame that a token or the blank fits is assigned to them
_MAX_SKIPPED_WORDS = 2  # between two frames

# The parts of a transcript's word after normalisation. Most words have one.
WordParts = Sequence[str]
_Sources = dict[int, float]  # the score of an arc from each state


class FramePath(NamedTuple):
    """The best path through an `AlignmentGraphBuilder`'s graph."""

    labels: np.ndarray  # (T,) the label of each frame's state
    is_token: np.ndarray  # (T,) bool, False for a blank, and for a wildcard that matches no text
    unit_scores: np.ndarray  # (T,) the score of each frame's unit


class AlignmentGraphBuilder:
    """A builder of the token graph of `words` in any spelling, each with its pronunciation score.

    Args:
        token_table: the tokens and the lexicon.
        words: the transcript.
        error_score: the score of skipping a word, and that of extra speech between two words.
        needs_separator: whether the separator, if any, must follow the last word.
        needs_end_token: whether the end token of `token_table`, if any, is required or optional.
    """

    def __init__(
        self,
        token_table: TokenTable,
        words: Sequence[WordParts],
        error_score: float = -math.inf,
        needs_separator: bool = False,
        needs_end_token: bool = True,
    ) -> None:
        self._table, self._error_score = token_table, error_score
        self._wildcard = len(token_table.hmm_topology.unit_indices) - 1
        self._tokens, self._labels = [NO_TOKEN], [FILLER_LABEL]
        self._arcs: list[tuple[int, int, float]] = []

        # `recent_ends[k]` has the states that precede the last k words.
        recent_ends = [self._add_gap({0: 0.0}, may_be_empty=True)]
        ends = recent_ends[0] = self._allow_extra_speech(recent_ends[0], is_last=not words)
        for index, parts in enumerate(words):
            is_last = index == len(words) - 1 and not needs_separator
            word_ends = self._add_gap(self._add_word(ends, parts, index), may_be_empty=is_last)
            skips = {
                state: score + skip_count * error_score
                for skip_count, states in enumerate(recent_ends[:_MAX_SKIPPED_WORDS], 1)
                for state, score in states.items()
                if error_score > -math.inf
            }
            word_ends = self._allow_extra_speech(word_ends, is_last, skips)
            ends, recent_ends = skips | word_ends, [word_ends, *recent_ends[:_MAX_SKIPPED_WORDS]]
        if token_table.end != ABSENT_TOKEN:
            ends = self._add_state(ends, token_table.end) | ({} if needs_end_token else ends)
        self._finals = np.full(len(self._tokens), -np.inf)
        self._finals[list(ends)] = list(ends.values())

    def build_frame_graph(self) -> Graph:
        """Expand the graph. A wildcard reads the two units that `_append_wildcard_scores` adds."""
        src, dst, scores = np.array(self._arcs).reshape(-1, 3).T
        arcs = Arcs(src.astype(np.int32), dst.astype(np.int32), scores.copy())
        token_graph = Graph(np.array(self._tokens, np.int32), arcs, self._finals)
        return expand_graph(token_graph, _add_wildcard_token(self._table))

    def find_best_path(self, scores: np.ndarray) -> FramePath | None:
        """Return the best path for validated (T, V) `scores`, or None if there is no path."""
        graph, is_blank = self.build_frame_graph(), self._table.hmm_topology.is_blank
        has_wildcard = self._wildcard in self._tokens
        all_scores = _append_wildcard_scores(self._table, scores) if has_wildcard else scores
        path, total = find_viterbi_path(graph, all_scores, max_backward_jump=len(is_blank) - 1)
        if total == -math.inf:
            return None
        # Each token state has become one state per HMM state.
        states, hmm_states = np.divmod(path, len(is_blank))
        units, is_token = graph.units[path], ~is_blank[hmm_states]
        if has_wildcard:
            frames = np.flatnonzero(units >= scores.shape[1])
            units[frames] = scores[frames].argmax(axis=1)
            is_token[frames] = find_text_units(self._table)[0][units[frames]]
        unit_scores = scores[np.arange(len(scores)), units]
        return FramePath(np.array(self._labels)[states], is_token, unit_scores)

    def _add_state(
        self, sources: _Sources, token: int, label: int = FILLER_LABEL, score: float = 0.0
    ) -> _Sources:
        """Add a state with arcs from `sources`, and return it as the source of further arcs."""
        state = len(self._tokens)
        self._arcs += [(source, state, weight + score) for source, weight in sources.items()]
        self._tokens.append(token)
        self._labels.append(label)
        return {state: 0.0}

    def _add_gap(self, ends: _Sources, may_be_empty: bool) -> _Sources:
        """Add the separator and silence states after `ends`, and return the new end states."""
        table, topology = self._table, self._table.hmm_topology
        gap_states: _Sources = {}
        has_self_loop = topology.transitions[0, 0] and topology.can_repeat[0]
        for filler in table.separator, table.silence:
            if filler != ABSENT_TOKEN:
                self_loop = {} if has_self_loop else {len(self._tokens): 0.0}
                gap_states |= self._add_state(ends | gap_states | self_loop, filler)
        return gap_states | ends if may_be_empty or table.separator == ABSENT_TOKEN else gap_states

    def _allow_extra_speech(
        self, ends: _Sources, is_last: bool, skips: _Sources | None = None
    ) -> _Sources:
        """Return `ends`, and the end states of an optional wildcard after `ends` or `skips`."""
        if self._error_score == -math.inf:
            return ends
        sources = (skips or {}) | ends
        state = self._add_state(sources, self._wildcard, EXTRA_SPEECH_LABEL, self._error_score)
        return ends | self._add_gap(state, may_be_empty=is_last)

    def _add_word(self, ends: _Sources, parts: WordParts, label: int) -> _Sources:
        if is_unspellable(self._table, parts):
            return self._add_state(ends, self._wildcard, label)
        for index, part in enumerate(parts):
            sources = self._add_gap(ends, may_be_empty=False) if index else ends
            ends = self._add_spellings(sources, part, label)
        return ends

    def _add_spellings(self, sources: _Sources, word: str, label: int) -> _Sources:
        lexicon, texts = self._table.lexicon, self._table.lexicon.written
        ends: _Sources = {}
        spellings, probabilities = lexicon.spell_transcript_word(word), lexicon.probabilities(word)
        for spelling, probability in zip(spellings, probabilities or repeat(1.0), strict=False):
            if probability:
                states, score = sources, math.log(probability)
                tokens = self._table.strip_separator(spelling)
                # A word's span excludes a bare "▁", unless the word has no other token.
                is_space = [texts is not None and texts[token] == " " for token in tokens]
                for token, is_filler in zip(tokens, is_space, strict=True):
                    token_label = FILLER_LABEL if is_filler and not all(is_space) else label
                    states, score = self._add_state(states, token, token_label, score), 0.0
                ends |= states
        return ends


def is_unspellable(token_table: TokenTable, parts: WordParts) -> bool:
    """Return whether the word with `parts` is aligned as a wildcard."""
    return any(map(token_table.lexicon.is_unspellable, parts))


def _add_wildcard_token(token_table: TokenTable) -> HmmTopology:
    """Return the topology with one more token, whose first HMM state reads the first new unit."""
    topology, unit_count = token_table.hmm_topology, len(token_table.outputs)
    units = np.full((1, len(topology.is_blank)), unit_count + 1, np.int32)
    units[0, 0] -= units.size > 1
    return topology._replace(unit_indices=np.concatenate([topology.unit_indices, units]))


def _append_wildcard_scores(token_table: TokenTable, scores: np.ndarray) -> np.ndarray:
    """Append to `scores` each frame's best score of a unit that starts a word, and of any unit."""
    is_initial = find_text_units(token_table)[1]
    best_scores = [scores.max(axis=1, where=mask, initial=-np.inf) for mask in (is_initial, True)]
    return np.column_stack([scores, np.stack(best_scores, axis=1) - _WILDCARD_FRAME_PENALTY])


def find_text_units(token_table: TokenTable) -> tuple[np.ndarray, np.ndarray]:
    """Return (V,) masks of the units that are part of a word, and of those that can start one."""
    lexicon, topology = token_table.lexicon, token_table.hmm_topology
    texts = lexicon.written or lexicon.tokens
    units = topology.unit_indices[1 : 1 + len(texts), ~topology.is_blank]
    is_word_token = np.array([text not in ("", " ") for text in texts])
    is_word_token &= np.arange(len(texts)) != token_table.silence
    is_marked = np.array([text[:1] == " " for text in texts])
    is_initial_token = is_marked if (is_marked & is_word_token).any() else is_word_token
    is_text, is_initial = np.zeros((2, len(token_table.outputs)), bool)
    is_text[units[is_word_token]] = is_initial[units[is_initial_token, 0]] = True
    return is_text, is_initial
