"""The incremental search for the best hypothesis of one utterance."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...language.open_vocabulary import decode_token_text
from ..sentences import SentenceTree
from ..trace import Leader, Trace
from .buffers import (
    INITIAL_CAPACITY,
    allocate_state_buffers,
    create_search_buffers,
    garbage_collect_sequences,
)
from .normalized_lm import NONE
from .overload import Overload
from .search_graph import SearchGraph
from .sequences import WordSequenceTree, create_sequence_tree
from .states import PruningOptions
from .static_graph import StaticGraph, create_initial_weights
from .top_hypotheses import BEST_HYPOTHESIS, FRAME_STATS, compute_initial_results

_ROUNDING_TOLERANCE = 1e-12  # the relative error of a posterior


class OutputSymbols(NamedTuple):
    words: Sequence[str]  # indexed by the LM's word id
    token_texts: Sequence[str]  # the text of each token, for spelling unknown words


class _FieldViews(NamedTuple):
    """Fields of `SEQUENCE` and `HISTORY`. Python indexes these far faster than record arrays."""

    sentence_ids: memoryview
    parents: memoryview
    labels: memoryview
    words: memoryview
    next_histories: memoryview


class StreamingSearch:
    """The search state of one utterance. It stores no per-frame data.

    Args:
        graph, symbols, pruning: the search graph, its output symbols, and the pruning options.
        precompiled: the states and sequences of a grammar that is searched without a beam, or None.
        advance_kernel: `advance_static_search` with `precompiled`, and otherwise `advance_search`.

    Attributes:
        sentences: every sentence that has been a best hypothesis so far.
    """

    def __init__(
        self,
        graph: SearchGraph,
        symbols: OutputSymbols,
        pruning: PruningOptions,
        precompiled: tuple[StaticGraph, WordSequenceTree] | None,
        advance_kernel: Overload,
    ) -> None:
        self._graph, self._symbols, self._pruning = graph, symbols, pruning
        self.sentences = SentenceTree()
        self._advance_kernel: Callable[..., int] = advance_kernel
        if precompiled is None:
            capacity = INITIAL_CAPACITY
            sequences = create_sequence_tree(4 * INITIAL_CAPACITY, graph.lm.scorer.start)
        else:
            static_graph, shared_sequences = precompiled
            capacity = len(static_graph.states)
            sequences = shared_sequences._replace(
                nodes=shared_sequences.nodes[: shared_sequences.size[0]].copy()
            )
            self._advance_kernel = partial(
                advance_kernel, static_graph, create_initial_weights(static_graph, pruning)
            )
        self._buffers = create_search_buffers(graph, pruning, capacity, sequences)

        # The last entry of each trace is stored, to become the first entry of the next trace.
        frame_stats, hypotheses = np.zeros(1, FRAME_STATS), np.zeros((1, 2), BEST_HYPOTHESIS)
        compute_initial_results(graph, self._buffers, frame_stats, hypotheses[0])
        self._last_stats = frame_stats.tobytes()
        self._last_hypotheses = hypotheses.tobytes()
        self._num_frames = 0
        self._last_entry = next(_iterate_entries(frame_stats, hypotheses))
        initial_ids = self._resolve_entry_ids(self._create_field_views(), *self._last_entry)
        self._last_ids_and_durations = [*initial_ids, 0, 0]
        # The best hypothesis under the prior alone, and a bound on its prior.
        self._prior_id = initial_ids[0]
        self._prior_confidence = hypotheses["best"][0, 0] * (1 + _ROUNDING_TOLERANCE)

    def process_scores(self, scores: np.ndarray) -> Trace:
        """Return the trace of the (T, V) float64 `scores`. Its entry 0 precedes the first frame."""
        entry_count = len(scores) + 1
        # Repeating bytes is many times faster than assigning to records.
        frame_stats = np.ndarray(
            entry_count, FRAME_STATS, bytearray(self._last_stats) * entry_count
        )
        hypotheses = np.ndarray(
            (entry_count, 2), BEST_HYPOTHESIS, bytearray(self._last_hypotheses) * entry_count
        )
        ids_and_durations, offset, last_stop_offset = self._last_ids_and_durations.copy(), 1, 0
        while offset < entry_count:
            remaining_arrays = scores[offset - 1 :], frame_stats[offset:], hypotheses[offset:]
            processed = slice(
                offset,
                offset
                + self._advance_kernel(
                    self._graph, self._pruning, self._buffers, *remaining_arrays
                ),
            )
            self._append_sentence_ids(
                frame_stats[processed], hypotheses[processed], ids_and_durations
            )
            if (offset := processed.stop) < entry_count:
                self._ensure_capacity(is_retry=offset == last_stop_offset)
                last_stop_offset = offset
        self._last_stats = frame_stats[-1].tobytes()
        self._last_hypotheses = hypotheses[-1].tobytes()
        self._last_ids_and_durations = ids_and_durations[-5:]
        self._num_frames = self._num_frames + len(scores)

        columns = (
            np.fromiter(ids_and_durations, np.int64, 5 * entry_count).reshape(entry_count, 5).T
        )
        ids, durations = columns[:3].astype(np.int32), columns[3:]
        best, second = hypotheses["best"].T.copy(), hypotheses["second"].T.copy()
        spoke = frame_stats["pre_speech_mass"] < 0.5
        return Trace(
            predictive=Leader(self.sentences, ids[0], best[0], second[0], durations[0]),
            ended=Leader(self.sentences, ids[1], best[1], second[1], durations[1]),
            heard=np.arange(self._num_frames - len(scores), self._num_frames + 1),
            pause=frame_stats["pause"],
            spoke=spoke,
            ending=frame_stats["end_probability"],
            committed=ids[2],
            dropped=1 - frame_stats["retained_fraction"],
            outside=frame_stats["garbage_mass"],
            has_evidence=spoke & ((ids[0] != self._prior_id) | (best[0] > self._prior_confidence)),
        )

    def _append_sentence_ids(
        self, frame_stats: np.ndarray, hypotheses: np.ndarray, ids_and_durations: list[int]
    ) -> None:
        """Append five integers per entry to `ids_and_durations`.

        They are the three results of `_resolve_entry_ids`, and for each best hypothesis the number
        of consecutive frames in which it has been the best.
        """
        fields, previous_entry = None, self._last_entry
        predictive_id, ended_id, committed_count, predictive_duration, ended_duration = (
            ids_and_durations[-5:]
        )
        for entry in _iterate_entries(frame_stats, hypotheses):
            if entry != previous_entry:
                fields, previous_entry = fields or self._create_field_views(), entry
                ids = self._resolve_entry_ids(fields, *entry)
                predictive_duration *= ids[0] == predictive_id
                ended_duration *= ids[1] == ended_id
                predictive_id, ended_id, committed_count = ids
            predictive_duration, ended_duration = predictive_duration + 1, ended_duration + 1
            ids_and_durations += (
                predictive_id,
                ended_id,
                committed_count,
                predictive_duration,
                ended_duration,
            )
        self._last_entry = previous_entry

    def _create_field_views(self) -> _FieldViews:
        nodes, histories = self._buffers.sequences.nodes, self._graph.lm.histories
        node_fields = nodes["sentence_id"].data, nodes["parent"].data, nodes["label"].data
        return _FieldViews(*node_fields, histories["word"].data, histories["next_history"].data)

    def _resolve_entry_ids(
        self,
        fields: _FieldViews,
        sequence: int,
        word: int,
        next_history: int,
        ended_sequence: int,
        committed_sequence: int,
    ) -> tuple[int, int, int]:
        """Return the sentence ids of both best hypotheses, and the number of committed words."""
        predictive_id, eos = self._resolve_sentence_id(fields, sequence), self._graph.lm.scorer.eos
        while word not in (NONE, eos):  # Append `word` and the best completion after it.
            predictive_id = self.sentences.append_word(predictive_id, self._symbols.words[word])
            word, next_history = fields.words[next_history], fields.next_histories[next_history]
        committed_count = self.sentences.word_counts[
            self._resolve_sentence_id(fields, committed_sequence)
        ]
        return (
            predictive_id,
            predictive_id
            if ended_sequence == NONE
            else self._resolve_sentence_id(fields, ended_sequence),
            committed_count,
        )

    def _resolve_sentence_id(self, fields: _FieldViews, sequence: int) -> int:
        """Return the id of `sequence` in `sentences`. Only nodes without an id are visited."""
        sentence_ids, unresolved = fields.sentence_ids, []
        if (sentence := sentence_ids[sequence]) != NONE:
            return sentence
        while (sentence := sentence_ids[sequence]) == NONE:
            unresolved.append(sequence)
            sequence = fields.parents[sequence]
        word_text = ""
        for sequence in reversed(unresolved):
            label = fields.labels[sequence]
            token, is_last = divmod(-2 - label, 2)  # the inverse of `encode_unknown_label`
            if label < 0:
                word_text += self._symbols.token_texts[token]
            if label >= 0 or is_last:
                word = (
                    self._symbols.words[label]
                    if label >= 0
                    else decode_token_text(word_text.strip(" "))
                )
                sentence = sentence_ids[sequence] = self.sentences.append_word(sentence, word)
                word_text = ""
        return sentence

    def _ensure_capacity(self, is_retry: bool) -> None:
        """Double the state buffers if they are full, and otherwise garbage-collect the sequences.

        `is_retry` means that this method was already called for the same frame.
        """
        buffers, capacity = self._buffers, len(self._buffers.new.states)
        if buffers.status[0]["new_state_count"] == capacity:
            self._buffers = buffers._replace(
                **allocate_state_buffers(self._graph, self._pruning, 2 * capacity)
            )
            for target, source in zip(self._buffers.old, buffers.old, strict=True):
                target[: len(source)] = source
        else:
            self._buffers = garbage_collect_sequences(buffers, must_grow=is_retry)
            self._last_entry = ()  # The sequences have been renumbered.


def _iterate_entries(frame_stats: np.ndarray, hypotheses: np.ndarray) -> Iterator[tuple[int, ...]]:
    """Iterate over the arguments of `StreamingSearch._resolve_entry_ids` for each entry."""
    predictive = hypotheses[:, 0]
    columns = (
        predictive["sequence"],
        predictive["word"],
        predictive["next_history"],
        hypotheses["sequence"][:, 1],
    )
    return zip(*map(np.ndarray.tolist, (*columns, frame_stats["committed"])), strict=True)
