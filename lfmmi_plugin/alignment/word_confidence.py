"""The probability that each word of a transcript is right.

A word's share of log P(W | O) is no such probability, since one error changes how all later words
align. So each word is judged on its own frames:

1. The transcript is aligned with a graph that can skip words and absorb speech between them. An
   error then leaves its neighbours in place.
2. A word's *window* reaches to the word boundaries on either side. Its *evidence* is the posterior
   of its spellings in that window, summed over their alignments, against all other outputs.
3. A network errs more often where it is unsure, and in a longer word. So the evidence's log odds
   are divided by 3 + 2 H + L / 2, for the summed entropy H of the window's frames and L tokens.
4. A network is also unsure on noise, where it outputs nothing. So a second feature is whether the
   greedy path has any token in the word's window.
5. A logistic map turns both features into a probability.

Speech between words is judged in the same way, as a window in which the transcript has no word.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ..forward_backward.api import occupancies
from ..forward_backward.backends import compute_total_scores
from ..graphs.batch import pack_graphs
from ..graphs.compiler import GraphCompiler
from ..graphs.graph import Graph
from ..graphs.token_table import TokenTable
from ..utils.validation import LFMMIError
from .alignment_graph import (
    EXTRA_SPEECH_LABEL,
    AlignmentGraphBuilder,
    FramePath,
    WordParts,
    find_text_units,
    is_unspellable,
)
from .greedy_transcript import get_transcriber
from .spans import WordAlignment, find_word_spans

# confidence = sigmoid(WEIGHTS . (evidence feature, is spoken)). There is no other constant term, so
# a word that is not spoken starts below 0.5. `benchmarks/word_confidence.py` fits the weights.
WEIGHTS = 3.0, 3.9

_ERROR_SCORE = -5.0  # of a skipped word, and of extra speech
_GAP_PRIOR = 0.5  # replaces "is spoken" for extra speech, which a right transcript rarely has
_MAX_CTC_ENTROPY = 0.3  # the mean per frame, in nats
_MAX_WINDOW_MARGIN = 10  # frames beyond a word's tokens, so that a long pause does not count
_MIN_LOG_POSTERIOR = -50.0  # of a unit, which also keeps every transcript alignable
_MIN_EVIDENCE = -200.0  # for a word that does not fit its window
_MIN_CHUNK_WORDS = 50
_MAX_CACHED_GRAPHS = 20_000
_MAX_PADDED_SCORES = 1 << 22  # in one batch of windows


class WordVerdict(NamedTuple):
    """The judgement of a transcript's word, or of speech that the transcript lacks."""

    word: str  # empty for missing speech
    confidence: float
    heard: str  # the greedy hypothesis if the confidence is below 0.5, and otherwise `word`
    start: int  # in frames, in the alignment that tolerates errors
    end: int
    score_span: tuple[int, int]  # the frames whose fall of the posterior is due to the word


class _Window(NamedTuple):
    word_index: int | None  # None for extra speech
    start: int
    end: int
    span: tuple[int, int] | None  # the token frames, or None for a skipped word
    has_separator: bool = False  # whether it includes the boundary to the next word


def judge_words(
    compiler: GraphCompiler, scores: np.ndarray, alignment: WordAlignment
) -> list[WordVerdict]:
    """Judge each word of `alignment`, which is for (T, V) `scores`, and find missing words.

    A long transcript is cut at its longest pauses, so that the time is linear in its length.
    """
    words, parts, spans, _ = alignment
    pauses, cuts = spans[1:, 0] - spans[:-1, 1], [(0, 0)]  # Each cut is a word index and a frame.
    while (first := cuts[-1][0] + _MIN_CHUNK_WORDS) + 2 * _MIN_CHUNK_WORDS < len(words):
        index = first + int(pauses[first : first + _MIN_CHUNK_WORDS].argmax())
        cuts.append((index + 1, int(spans[index, 1] + pauses[index] // 2)))
    verdicts = []
    for (first, start), (last, end) in pairwise([*cuts, (len(words), len(scores))]):
        chunk = WordAlignment(words[first:last], parts[first:last], spans[first:last] - start, 0.0)
        verdicts += [
            WordVerdict(*x[:3], x.start + start, x.end + start, _shift_span(x.score_span, start))
            for x in _judge_chunk(compiler, scores[start:end], chunk)
        ]
    return verdicts


def _shift_span(span: tuple[int, int], offset: int) -> tuple[int, int]:
    return span[0] + offset, span[1] + offset


def _judge_chunk(
    compiler: GraphCompiler, scores: np.ndarray, alignment: WordAlignment
) -> list[WordVerdict]:
    table, log_posteriors = compiler.token_table, compute_frame_posteriors(compiler, scores)
    windows, features = compute_features(table, log_posteriors, alignment)
    confidences = np.exp(-np.logaddexp(0, -features @ WEIGHTS))
    transcriber = get_transcriber(table)
    hypothesis = transcriber(log_posteriors.argmax(axis=1)) if (confidences < 0.5).any() else []
    starts, ends = [x.start for x in hypothesis], [x.end for x in hypothesis]

    verdicts = []
    for (index, start, end, span, _), confidence, is_spoken in zip(
        windows, confidences.tolist(), features[:, 1], strict=True
    ):
        word, parts = (
            ("", ()) if index is None else (alignment.words[index], alignment.parts[index])
        )
        if is_unspellable(table, parts):  # Silence refutes such a word, and nothing confirms it.
            confidence = 0.5 if is_spoken else 0.0
        heard = word
        if confidence < 0.5:
            overlapping = slice(np.searchsorted(ends, start, "right"), np.searchsorted(starts, end))
            expected = " ".join(parts)
            text = transcriber.format_text(hypothesis[overlapping] if start < end else [], expected)
            heard = word if text == expected else text
        score_span = span
        if index is not None and (span is None or confidence < 0.5):
            score_span = forced_start, forced_end = tuple(alignment.spans[index].tolist())
            overlap = max(forced_start, start), min(forced_end, end)
            span = span or (overlap if overlap[0] < overlap[1] else (start, end))
        if span and score_span and (word or heard):
            verdicts.append(WordVerdict(word, confidence, heard, *span, score_span))
    return verdicts


def compute_frame_posteriors(compiler: GraphCompiler, scores: np.ndarray) -> np.ndarray:
    """Return (T, V) the log posterior of each unit, whose argmax is the greedy hypothesis.

    A network that was trained with CTC gives these by itself, and a token LM only distorts them.
    One trained with LF-MMI alone leaves much to its denominator. It is recognised by diffuse
    scores, which the denominator makes far more certain.
    """
    scaled = torch.from_numpy(scores).double() * compiler.acoustic_scale
    log_posteriors = _clip_log_posteriors(scaled.log_softmax(dim=1))
    if (entropy := _compute_entropies(log_posteriors).sum()) > _MAX_CTC_ENTROPY * len(scores):
        denominator = compiler.token_denominator
        if compiler.lexicon.written is None:  # Phones may have been trained with a word LM.
            with suppress(LFMMIError):  # Its denominator can be too large to build.
                denominator = compiler.denominator
        posteriors = occupancies(scaled[None], [len(scores)], denominator)[0]
        candidate = _clip_log_posteriors(posteriors.log())
        if 2 * _compute_entropies(candidate).sum() < entropy:
            return candidate
    return log_posteriors


def _clip_log_posteriors(values: torch.Tensor) -> np.ndarray:
    return values.nan_to_num(_MIN_LOG_POSTERIOR).clamp(min=_MIN_LOG_POSTERIOR).numpy()


def _compute_entropies(log_posteriors: np.ndarray) -> np.ndarray:
    return -np.einsum("tv,tv->t", np.exp(log_posteriors), log_posteriors)


def compute_features(
    table: TokenTable, log_posteriors: np.ndarray, alignment: WordAlignment
) -> tuple[list[_Window], np.ndarray]:
    """Return the windows of the words and of any extra speech, and (windows, 2) their features."""
    builder = AlignmentGraphBuilder(table, alignment.parts, _ERROR_SCORE, needs_end_token=False)
    path = builder.find_best_path(log_posteriors)
    if path is None:  # There are no frames.
        return [], np.zeros((0, 2))
    windows = list(_iterate_windows(path, alignment.spans))
    parts = [() if x.word_index is None else alignment.parts[x.word_index] for x in windows]
    graphs = [
        _get_window_graph(table, *x)
        for x in zip(parts, (x.has_separator for x in windows), strict=True)
    ]
    evidence = _compute_window_totals(log_posteriors, windows, graphs).clip(_MIN_EVIDENCE, -1e-12)
    log_odds = evidence - np.log(-np.expm1(evidence))
    frame_entropies = _compute_entropies(log_posteriors)
    entropies = np.array([frame_entropies[x.start : x.end].sum() for x in windows])
    divisors = 3 + 2 * entropies + np.array([_count_tokens(table, x) for x in parts]) / 2
    evidence_features = np.arcsinh(log_odds / divisors)  # to bound an outlier's effect

    is_text = find_text_units(table)[0][log_posteriors.argmax(axis=1)]
    priors = [
        _GAP_PRIOR if x.word_index is None else float(is_text[x.start : x.end].any())
        for x in windows
    ]
    return windows, np.column_stack([evidence_features, priors])


def _iterate_windows(path: FramePath, forced_spans: np.ndarray) -> Iterator[_Window]:
    """Yield the window of each word, and of extra speech that replaces no word, in order."""
    word_count, frame_count = len(forced_spans), len(path.labels)
    word_spans = find_word_spans(path, word_count).tolist()
    matched = [(i, tuple(span)) for i, span in enumerate(word_spans) if span[0] >= 0]
    is_extra = path.labels == EXTRA_SPEECH_LABEL
    filler_scores = np.where(path.is_token & ~is_extra, path.unit_scores, -np.inf)

    def find_boundary(start: int, end: int) -> int:
        """Return the frame of the best separator or silence in the range, or else its middle."""
        best = start + int(filler_scores[start:end].argmax()) if start < end else start
        return best if best < end and filler_scores[best] > -np.inf else (start + end) // 2

    window_start = 0
    padded = [(-1, (0, 0)), *matched, (word_count, (frame_count, frame_count))]
    for (index, span), (next_index, next_span) in pairwise(padded):
        # 1. Find where the word's window ends, and where the next word's starts.
        gap_start, gap_end = span[1], next_span[0]
        extra_frames = gap_start + np.flatnonzero((is_extra & path.is_token)[gap_start:gap_end])
        if extra_frames.size:
            extra_span = int(extra_frames[0]), int(extra_frames[-1]) + 1
            window_end = find_boundary(gap_start, extra_span[0])
            next_start = find_boundary(extra_span[1], gap_end)
            gap_start, gap_end = window_end, next_start
        else:
            window_end = gap_end if next_index == word_count else find_boundary(gap_start, gap_end)
            next_start = gap_start if index < 0 else window_end
        if index >= 0:
            start = max(window_start, span[0] - _MAX_WINDOW_MARGIN)
            end = min(window_end, span[1] + _MAX_WINDOW_MARGIN)
            has_separator = end == window_end < frame_count and filler_scores[end] > -np.inf
            yield _Window(index, start, end + int(has_separator), span, bool(has_separator))
        window_start = next_start

        # 2. Skipped words divide the gap as in the forced alignment.
        if skipped := range(index + 1, next_index):
            inner_bounds = forced_spans[skipped.start + 1 : skipped.stop, 0].clip(
                gap_start, gap_end
            )
            bounds = [gap_start, *inner_bounds.tolist(), gap_end]
            for word_index, (start, end) in zip(skipped, pairwise(bounds), strict=True):
                is_followed = bool(extra_frames.size) and extra_frames[-1] >= end
                yield _Window(word_index, start, end, None, bool(is_followed))
        elif extra_frames.size:
            yield _Window(None, gap_start, gap_end, extra_span)


def _count_tokens(table: TokenTable, parts: WordParts) -> int:
    first_spellings = (x for part in parts for x in table.lexicon.spellings(part)[:1])
    return sum(len(table.strip_separator(spelling)) for spelling in first_spellings)


_graph_caches: WeakKeyDictionary[TokenTable, dict[tuple[WordParts, bool], Graph]] = (
    WeakKeyDictionary()
)


def _get_window_graph(table: TokenTable, parts: WordParts, has_separator: bool) -> Graph:
    """Return the cached graph of one word. An unspellable word gets the graph of no word."""
    cache = _graph_caches.setdefault(table, {})
    if (graph := cache.get((parts, has_separator))) is None:
        if len(cache) >= _MAX_CACHED_GRAPHS:
            cache.clear()
        words = [parts] if parts and not is_unspellable(table, parts) else []
        graph = cache[parts, has_separator] = AlignmentGraphBuilder(
            table, words, needs_separator=has_separator, needs_end_token=False
        ).build_frame_graph()
    return graph


def _compute_window_totals(
    log_posteriors: np.ndarray, windows: Sequence[_Window], graphs: Sequence[Graph]
) -> np.ndarray:
    """Return the total score of each of `graphs` on its window of `log_posteriors`."""
    lengths = np.array([window.end - window.start for window in windows], np.int64)
    totals, frames = np.full(len(windows), -np.inf), torch.from_numpy(log_posteriors)
    pending = [row for row in np.argsort(-lengths).tolist() if lengths[row] > 0]
    while pending:
        batch_size = max(_MAX_PADDED_SCORES // (lengths[pending[0]] * frames.shape[1]), 1)
        rows, pending = pending[:batch_size], pending[batch_size:]
        scores = pad_sequence([frames[windows[i].start : windows[i].end] for i in rows], True)
        batch = pack_graphs([graphs[row] for row in rows])
        (result,) = compute_total_scores(scores, lengths[rows], [batch], None, "cpu", threads=1)
        totals[rows] = result.total.numpy()
    return totals
