"""The interface of user-supplied sentence scorers."""

import math
from collections.abc import Callable, Iterable
from typing import Protocol, runtime_checkable

import numpy as np

from ...utils.validation import LFMMIError


@runtime_checkable
class ListScorer(Protocol):
    """A scorer that takes a full n-best list in one call, like `NeuralLM`."""

    def score_sentences(self, sentences: list[list[str]]) -> Iterable[float]:
        """Return the natural log score of each word list in `sentences`."""


Scorer = Callable[[list[str]], float] | ListScorer


def is_scorer(candidate: object) -> bool:
    """Return whether `candidate` is a `Scorer`."""
    return callable(candidate) or isinstance(candidate, ListScorer)


def compute_sentence_scores(scorer: Scorer, sentences: list[list[str]]) -> np.ndarray:
    """Apply `scorer` to `sentences`, and return the validated scores."""
    if isinstance(scorer, ListScorer):
        raw_scores = scorer.score_sentences(sentences)
    else:
        raw_scores = map(scorer, sentences)
    scores = np.array([float(score) for score in raw_scores])
    if len(scores) != len(sentences):
        raise LFMMIError(
            f"The scorer returned {len(scores)} scores for {len(sentences)} sentences. "
            "Expected one score per sentence."
        )
    if not (scores < math.inf).all():
        raise LFMMIError(
            f"The scorer returned NaN or +inf: {scores[~(scores < math.inf)][0]}. Return natural "
            "log probabilities."
        )
    return scores
