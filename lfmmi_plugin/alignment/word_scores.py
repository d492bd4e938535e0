"""log P(W | O), split over the words of W and the gaps between them.

`on_track` counts every prefix of W, so after an error its decrease can be delayed by paths that lag
behind the audio. Here all frames first determine the position in W: s_t is the numerator state at
frame t on a likely complete path. With forward weights alpha, and the denominator's `ongoing` Z_t,

    G_t = log alpha_t(s_t) / Z_t      the posterior of state s_t, given the frames up to t
    C_t = max of G_u over u >= t      and of log P(W | O), which is also the last C

G decreases wherever a token's frame or pronunciation is uncertain, and recovers once those paths
merge. C, the suffix maximum, retains only the permanent decreases. It runs from 0 to log P(W | O),
and a word's score is the change of C over the word's frames. So no score is above 0, and the scores
sum to log P(W | O).
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..forward_backward.cpu.batch_scores import scan_scores
from ..forward_backward.cpu.per_utterance import PerUtterancePass, compute_max_magnitudes
from ..forward_backward.total_scores import ENDED, ONGOING, compute_segment_length
from ..graphs.batch import pack_graphs
from ..graphs.compiler import GraphCompiler
from ..graphs.graph import Graph
from ..visualization.records import WordScore
from .word_confidence import WordVerdict


class WordAttribution(NamedTuple):
    """The scored words of one utterance, including words that are missing from the transcript.

    Attributes:
        words: the word scores, with times in frames.
        boundaries: (words + 1,) the frames from `boundaries[i]` to `boundaries[i + 1]` are
            attributed to word `i`.
        curves: (2, T) log probabilities that reset to 0 at each boundary. Row 0 is the change of C
            since the boundary. Row 1 adds the LM log probability of the rest of the word.
    """

    words: list[WordScore]
    boundaries: np.ndarray
    curves: np.ndarray


class NumeratorPath(NamedTuple):
    """The results of one forward pass through a numerator, along the state sequence s_t."""

    totals: np.ndarray  # (2, T) the total scores `ENDED` and `ONGOING`
    alphas: np.ndarray  # (T,) log alpha_t(s_t)
    completions: np.ndarray  # (T,) the log LM mass of the paths from s_t to a final state


def apply_acoustic_scale(compiler: GraphCompiler, scores: np.ndarray) -> np.ndarray:
    """Multiply `scores` by `compiler.acoustic_scale`, as the loss does."""
    scale = compiler.acoustic_scale
    return scores if scale == 1 else np.multiply(scores, scale, dtype=np.float64)


def find_numerator_path(numerator: Graph, scores: np.ndarray) -> NumeratorPath | None:
    """Return a likely path of `numerator` for validated, scaled (T, V) `scores`, or None."""
    if not len(scores):
        return None
    total_scores = np.empty((1, 2, len(scores)))
    batch_scores = scan_scores(scores[None], np.array([len(scores)]))
    graphs, totals = pack_graphs([numerator]), total_scores[0]
    dtype = batch_scores.select_dtype(0, compute_max_magnitudes(graphs)[0])
    # The traceback recomputes only a narrow band of states, so long segments save memory.
    forward_pass = PerUtterancePass(
        graphs, batch_scores, [0], dtype, total_scores, lambda n: 4 * compute_segment_length(n)
    )
    forward_pass.forward()
    if totals[ENDED, -1] == -math.inf:
        return None
    states, alphas = forward_pass.find_greedy_path()
    assert numerator.completions is not None
    return NumeratorPath(totals, alphas, numerator.completions[states])


def split_posterior(
    path: NumeratorPath, verdicts: list[WordVerdict], curves: np.ndarray
) -> WordAttribution:
    """Split the log posterior of a feasible transcript into word scores.

    Args:
        path: the path through the transcript's numerator.
        verdicts: the transcript's words, and any that it lacks.
        curves: (2 or more, T) `ended` and `on_track`.
    """
    totals, alphas, completions = path
    log_z = totals[ONGOING] - curves[ONGOING]  # `on_track` is the ratio of the two `ongoing`.
    # C, before the first frame and after each frame.
    suffix_max = compute_suffix_max(alphas - log_z, curves[ENDED, -1])
    verdicts = verdicts or [
        WordVerdict("", 1.0, "", 0, len(alphas), (0, len(alphas)))
    ]  # for an empty transcript
    inner_boundaries = (_find_boundary(*pair) for pair in pairwise(verdicts))
    boundaries = np.maximum.accumulate([0, *inner_boundaries, len(alphas)])
    words = [
        WordScore(x.word, score, x.heard, x.start, x.end, x.confidence)
        for x, score in zip(verdicts, np.diff(suffix_max[boundaries]).tolist(), strict=True)
    ]

    frame_counts = np.diff(boundaries)
    partial_scores = suffix_max[1:] - np.repeat(suffix_max[boundaries[:-1]], frame_counts)
    word_completions = np.minimum(
        completions - np.repeat(completions[boundaries[1:] - 1], frame_counts), 0
    )
    return WordAttribution(
        words, boundaries, np.array([partial_scores, partial_scores + word_completions])
    )


def compute_suffix_max(curve: np.ndarray, final_value: float) -> np.ndarray:
    """Return the (T + 1,) suffix maximum of the (T,) `curve`, from 0 down to `final_value`."""
    padded_curve = np.concatenate([[0.0], np.minimum(curve[:-1], 0), [final_value]])
    return np.maximum.accumulate(padded_curve[::-1])[::-1]


def _find_boundary(before: WordVerdict, after: WordVerdict) -> int:
    """Return the first frame of `after`. The frames between two words go to the less confident."""
    end, start = before.score_span[1], after.score_span[0]
    if before.confidence >= after.confidence:
        return min(end, start)
    # A low LM probability of the token after a wrong word is evidence against that word.
    return max(end, start + (before.confidence < 0.5 <= after.confidence))
