"""Forced alignment."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..graphs.compiler import GraphCompiler
from ..inputs.blank_check import BlankCheck
from ..inputs.scores import Lengths, format_utterance_name, require_texts, split_batch_scores
from ..utils.threads import get_thread_count, map_on_threads, validate_threads
from ..utils.validation import LFMMIError, validate_frame_shift
from .hypothesis import Hypothesis
from .spans import WordAlignment, find_best_alignment
from .word_confidence import WordVerdict, judge_words


def align(
    compiler: GraphCompiler,
    scores: Tensor,
    lengths: Lengths,
    texts: Sequence[str],
    *,
    ids: Sequence[str] | None = None,
    frame_shift: float | None = None,
    threads: int | None = None,
) -> list[Hypothesis | None]:
    """Return the best alignment of each of `texts`, over all pronunciations and without pruning.

    >>> import torch
    >>> compiler = GraphCompiler.from_texts(["go on"])
    >>> frames = [compiler.outputs.index(unit) for unit in [*"ggo", "<space>", *"on"]]
    >>> scores = 20 * torch.eye(compiler.num_outputs)[None, frames]
    >>> align(compiler, scores, [6], ["go on"])[0].times
    [(0.0, 3.0), (4.0, 6.0)]
    >>> [round(p, 1) for p in align(compiler, scores, [6], ["go no"])[0].confidences]
    [1.0, 0.0]

    Args:
        compiler: provides the lexicon and the topology.
        scores: (B, T, V) float, natural log.
        lengths: (B,) frame counts.
        texts: the transcripts. The result has their own words, less any that are only
            punctuation or a tag. A word that the units cannot spell gets the speech between its
            neighbours.
        ids: names for the utterances, used in messages.
        frame_shift: seconds per frame. Without it, word times are in frames.
        threads: the number of CPU threads, as for `LFMMILoss`.

    Returns:
        For each utterance, a hypothesis with an `lm_score` of 0, or None if the transcript does not
        fit the frames. Its confidences are those of `WordScore`. So are its times, if a
        wrong word would move right ones away from their audio.
    """
    shift = validate_frame_shift(frame_shift) or 1
    threads = get_thread_count(validate_threads(threads))
    utterances = split_batch_scores(scores, lengths, compiler.num_outputs)
    BlankCheck(compiler)(utterances)
    alignments = find_alignments(compiler, utterances, texts, ids, threads)

    def create_hypothesis(row: int) -> Hypothesis | None:
        if (alignment := alignments.get(row)) is None:
            return None
        verdicts = judge_words(compiler, utterances[row], alignment) if alignment.words else []
        verdicts = [verdict for verdict in verdicts if verdict.word]
        confidences = [verdict.confidence for verdict in verdicts]
        spans = _select_spans(alignment.spans, verdicts)
        times = list(map(tuple, (spans * float(shift)).tolist()))
        return Hypothesis(alignment.words, times, confidences, alignment.score, 0.0)

    return map_on_threads(create_hypothesis, range(len(texts)), threads)


def _select_spans(forced_spans: np.ndarray, verdicts: list[WordVerdict]) -> np.ndarray:
    """Return `forced_spans`, unless a wrong word has moved a right one away from its audio."""
    spans = np.array([(verdict.start, verdict.end) for verdict in verdicts]).reshape(-1, 2)
    is_disjoint = (spans[:, 0] >= forced_spans[:, 1]) | (spans[:, 1] <= forced_spans[:, 0])
    confidences = np.array([verdict.confidence for verdict in verdicts])
    is_right = confidences > 0.99  # Above the prior of 0.98, the audio supports the word.
    # If few words are right, their matches may be accidental.
    is_mostly_right = 2 * is_right.sum() >= len(verdicts)
    is_displaced = is_mostly_right and (is_disjoint & is_right).any() and (confidences < 0.5).any()
    return spans if is_displaced else forced_spans


def find_alignments(
    compiler: GraphCompiler,
    utterances: list[np.ndarray],
    texts: Sequence[str],
    ids: Sequence[str] | None,
    threads: int,
) -> dict[int, WordAlignment]:
    """Return the best alignment, without confidences, for each row whose text fits its frames."""
    require_texts(texts, len(utterances))

    def align_row(row: int) -> WordAlignment | None:
        try:
            return find_best_alignment(compiler.token_table, utterances[row], texts[row])
        except LFMMIError as error:
            raise LFMMIError(f"{format_utterance_name(ids, row)}: {error}") from None

    alignments = map_on_threads(align_row, range(len(texts)), threads)
    return {row: alignment for row, alignment in enumerate(alignments) if alignment is not None}
