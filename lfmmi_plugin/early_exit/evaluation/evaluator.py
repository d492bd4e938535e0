"""Tracing utterances, and scoring every best hypothesis against the reference transcript."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from ...alignment.forced_alignment import find_alignments
from ...decoding.evaluation.error_rates import ErrorMetric
from ...inputs.scores import Lengths, split_batch_scores
from ...utils.threads import get_thread_count
from ...utils.validation import LFMMIError
from ..decoder import ExitDecoder
from ..trace import Trace
from .analysis import ExitAnalysis, StabilityCounts, UtteranceTrace


class ExitEvaluator:
    """An accumulator of traces: `update` adds a batch, and `compute` returns an `ExitAnalysis`.

    Args:
        decoder: computes the traces. Its `rule` and `look_ahead` are ignored.
        metric: the error metric.
        look_ahead: the network's look-ahead. None if it is unknown, and infinity if the network
            depends on the entire utterance.

    Attributes:
        records: each utterance's id and trace. Distributed runs gather these before `compute`.
    """

    def __init__(self, decoder: ExitDecoder, metric: ErrorMetric, look_ahead: float | None) -> None:
        self.records: list[tuple[str, UtteranceTrace]] = []
        self._decoder, self._metric, self._look_ahead = decoder, metric, look_ahead

    def update(
        self,
        scores: Tensor,
        lengths: Lengths,
        texts: Sequence[str | None],
        names: Sequence[str],
        durations: Sequence[float] | None = None,
        speech_ends: Sequence[float] | None = None,
    ) -> None:
        """Trace a batch. An utterance whose text is None is not scored."""
        compiler, frame_shift = self._decoder.compiler, self._decoder.frame_shift
        transcripts = [text or "" for text in texts]
        if speech_ends is None:
            speech_ends = self._find_speech_ends(scores, lengths, transcripts)
        for row, trace in enumerate(self._decoder.traces(scores, lengths, with_prior=True)):
            reference = compiler.lexicon.split(transcripts[row])
            is_in_grammar = self._is_in_grammar(reference)
            # If the search can reject, the correct result for out-of-grammar speech is empty.
            expected_words = (
                []
                if is_in_grammar is False and self._decoder.search_factory.pruning.can_reject
                else reference
            )
            is_unspaced = len(compiler.lexicon.normalizer.split_for_scoring(reference)) > len(
                reference
            )
            metric = ErrorMetric.cer if is_unspaced else self._metric
            distances = trace.ended.sentences.compute_edit_distances(
                metric.to_symbols(expected_words), by_character=metric is ErrorMetric.cer
            )
            errors = distances[np.array([trace.predictive.ids, trace.ended.ids])].astype(np.int32)
            frames_duration = trace.heard[-1] * (frame_shift or 1)
            duration = frames_duration if durations is None else durations[row]
            if (
                not frames_duration / 2 - 10 * (frame_shift or 1)
                <= duration
                <= 2 * frames_duration + 20 * (frame_shift or 1)
            ):
                raise LFMMIError(
                    f"durations contains {duration} for a clip of {trace.heard[-1]} frames, "
                    f"but the expected duration is about {frames_duration:g}. Pass "
                    "durations in seconds if the loss has a frame_shift, and otherwise in "
                    "frames."
                )
            reference_length = None if texts[row] is None else len(metric.to_symbols(reference))
            times = duration, speech_ends[row]
            record = UtteranceTrace(
                trace, errors, reference_length, *times, is_in_grammar, _compute_stability(trace)
            )
            self.records.append((names[row], record))

    def compute(self, *, scored_only: bool = True) -> ExitAnalysis | None:
        """Return the analysis of the utterances so far, or None if there are none."""
        utterances = {
            name: record
            for name, record in self.records
            if record.reference_length is not None or not scored_only
        }
        timing = self._decoder.frame_shift, self._look_ahead
        return ExitAnalysis(utterances, *timing, self._metric) if utterances else None

    def _find_speech_ends(self, scores: Tensor, lengths: Lengths, texts: list[str]) -> list[float]:
        """Return when each text's last word ends in a forced alignment, or NaN without one."""
        decoder, ends = self._decoder, [math.nan] * len(texts)
        utterances = split_batch_scores(scores, lengths, decoder.compiler.num_outputs)
        threads = get_thread_count(decoder.threads)
        for row, alignment in find_alignments(
            decoder.compiler, utterances, texts, None, threads
        ).items():
            if alignment.words:
                ends[row] = float(alignment.spans[-1, 1] * (decoder.frame_shift or 1))
        return ends

    def _is_in_grammar(self, words: list[str]) -> bool | None:
        """Return whether the grammar accepts the sentence `words`, or None without a grammar."""
        lm = self._decoder.search_factory.lm
        if not self._decoder.search_factory.is_grammar:
            return None
        is_known = bool(words) and None not in map(lm.index, words)
        return is_known and lm.score(words) > -math.inf


def _compute_stability(trace: Trace) -> StabilityCounts:
    """Count the delays and revisions of the partial results in the `trace` of a full clip.

    A word *appears* when the best hypothesis of `ended` first has that many words. It is *stable*
    once all later partial results have it and its predecessors, and *final* once it is committed.
    """
    sentences = trace.ended.sentences
    partial_ids = trace.predictive.ids
    last_entry = len(trace.heard) - 1
    word_counts, final_id = np.array(sentences.word_counts), trace.ended.ids[-1]
    positions = np.arange(1, word_counts[final_id] + 1)
    is_counted = trace.spoke & (trace.ended.confidence > 0)
    max_word_counts = np.maximum.accumulate(word_counts[trace.ended.ids] * is_counted)
    stable_lengths = np.minimum.accumulate(
        sentences.compute_common_prefix_lengths(final_id)[partial_ids][::-1]
    )[::-1]
    appearance_frames, stable_frames, commit_frames = (
        np.searchsorted(lengths, positions).clip(max=last_entry)
        for lengths in (max_word_counts, stable_lengths, trace.committed)
    )
    distinct_partials = partial_ids[1:][np.diff(partial_ids[1:], prepend=-1) != 0].tolist()
    return StabilityCounts(
        word_count=len(positions),
        stable_frames=int((stable_frames - appearance_frames).clip(min=0).sum()),
        final_frames=int((commit_frames - appearance_frames).clip(min=0).sum()),
        revision_count=sum(
            not sentences.is_prefix(old, new) for old, new in pairwise(distinct_partials)
        ),
    )
