"""The frame range of each word of a transcript in its best alignment."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..graphs.token_table import TokenTable
from .alignment_graph import AlignmentGraphBuilder, FramePath, WordParts, is_unspellable


class WordAlignment(NamedTuple):
    words: list[str]  # as the transcript has them, without those that normalisation drops
    parts: list[WordParts]  # each word after normalisation
    spans: np.ndarray  # (words, 2) the start frame and the exclusive end frame of each word
    score: float  # the sum of the scores along the path


def find_best_alignment(
    token_table: TokenTable, scores: np.ndarray, text: str
) -> WordAlignment | None:
    """Return the forced alignment of `text` to validated (T, V) `scores`, or None if infeasible.

    An unspellable word takes whatever speech lies between its neighbours.
    """
    segments = token_table.lexicon.normalizer.split_segments(text)
    words, parts = [x.original for x in segments], [x.words for x in segments]
    path = AlignmentGraphBuilder(token_table, parts).find_best_path(scores)
    if path is None:
        return None
    spans = find_word_spans(path, len(words))
    is_wildcard = [is_unspellable(token_table, x) for x in parts]
    for is_wildcard_run, run in groupby(range(len(words)), is_wildcard.__getitem__):
        if is_wildcard_run and len(indices := list(run)) > 1:
            spans[indices] = _divide_span(spans[indices], [len(words[i]) for i in indices])
    return WordAlignment(words, list(parts), spans, float(path.unit_scores.sum(dtype=np.float64)))


def find_word_spans(path: FramePath, word_count: int) -> np.ndarray:
    """Return (words, 2) the range of each word's token frames, or (-1, -1) for a skipped word."""
    spans = np.full((word_count, 2), -1)
    for is_included in True, path.is_token:  # A wildcard may have no token frame.
        frames = np.flatnonzero((path.labels >= 0) & is_included)
        indices, firsts, counts = np.unique(path.labels[frames], True, return_counts=True)
        spans[indices] = np.stack([frames[firsts], frames[firsts + counts - 1] + 1], axis=1)
    return spans


def _divide_span(spans: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """Divide the union of `spans` in proportion to `lengths`, with a frame or more for each."""
    start, end = spans[0, 0], spans[-1, 1]
    extra_frames = np.cumsum([0, *lengths]) * (end - start - len(spans)) // sum(lengths)
    bounds = start + np.arange(len(spans) + 1) + extra_frames
    return np.stack([bounds[:-1], bounds[1:]], axis=1)
