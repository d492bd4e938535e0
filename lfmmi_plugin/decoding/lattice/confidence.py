"""The probability that a decoded word is correct, as a logistic function of its features.

A lattice posterior alone is overconfident: it is 1 for any word without a competitor, even if that
word does not match the audio. So each arc of a decoder's lattice also has an *acoustic cost*, which
approximates `-log P(tokens | frames)` without a lexicon or an LM (see `search/acoustic_costs.py`).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...compat.jit import compile_kernel
from ...utils.validation import LFMMIError, validate_float
from .paths import NO_SYMBOL, WeightedArcs
from .posteriors import compute_word_posteriors, restrict_to_beam
from .table import ArcTable

# Paths further below the best are ignored, so that any wider lattice gives the same confidences.
CONFIDENCE_BEAM = 5.0

_MIN_POSTERIOR = 1e-4
_MAX_POSTERIOR = 1 / (1 + np.exp(-CONFIDENCE_BEAM))  # as with one competitor at the beam's edge
# The last word of a partial hypothesis is a completion, whose competitors the lattice lacks.
_MAX_COMPLETION_POSTERIOR = 0.7
_MIN_COST, _MAX_COST = 1e-5, 40.0
_COST_SCALE = 10.0  # The match feature is logarithmic in lower costs, and quadratic in higher ones.
_MAX_LM_COST = 100.0


class Calibration(NamedTuple):
    """The weights of the features in the log odds that a word is correct.

    `benchmarks/decoder_confidence.py` fits the defaults, on several models and vocabularies.

    Attributes:
        bias: the constant term.
        posterior_weight: for the log odds of the word's lattice posterior.
        match_weight: for `-log(cost) - (cost / 10) ** 2`, where `cost` is the word's acoustic cost
            minus its log posterior.
        flatness_weight: for the flatness of the utterance's scores.
        flat_match_weight: for the product of the previous two features.
        lm_weight: for `log(1 - lm_scale * lm)`. Its best value depends on the LM's domain.
    """

    bias: float = -0.86
    posterior_weight: float = 0.53
    match_weight: float = 0.29
    flatness_weight: float = 1.33
    flat_match_weight: float = 0.24
    lm_weight: float = 0.0

    def compute_confidences(self, features: np.ndarray) -> np.ndarray:
        """Return the (N,) confidences of words with the (N, 6) `features`."""
        return np.exp(-np.logaddexp(0.0, -(features @ np.array(self))))


def validate_calibration(calibration: Any) -> Calibration:
    """Convert a sequence of weights to a `Calibration`. None means the default weights."""
    if calibration is None:
        return Calibration()
    names = Calibration._fields
    if not isinstance(calibration, list | tuple) or len(calibration) != len(names):
        raise LFMMIError(
            f"calibration must be None or a list of the weights {names}, not {calibration!r}. "
            "Pass the calibration of a RescoringCallback or a TrainedModel."
        )
    return Calibration(*map(validate_float, (f"calibration's {x}" for x in names), calibration))


def compute_word_features(
    table: ArcTable,
    graph: WeightedArcs,
    arc_paths: list[np.ndarray],
    lm_scale: float,
    flatness: float,
    partial: bool,
) -> Iterator[np.ndarray]:
    """Yield the (words, 6) features of each of `arc_paths`, in the order of `Calibration`.

    `flatness` and `partial` are those of the `Lattice`.
    """
    word_arc_paths = [arcs[graph.symbols[arcs] != NO_SYMBOL] for arcs in arc_paths]
    path_posteriors = compute_word_posteriors(
        restrict_to_beam(graph, CONFIDENCE_BEAM), table.times, word_arc_paths
    )
    columns = graph.symbols, table.acoustic_cost, table.lm
    for arcs, posteriors in zip(arc_paths, path_posteriors, strict=True):
        if partial:
            posteriors[-1:] = np.minimum(posteriors[-1:], _MAX_COMPLETION_POSTERIOR)
        features = np.empty((len(posteriors), len(Calibration._fields)))
        _fill_features(columns, arcs, posteriors, float(lm_scale), float(flatness), features)
        yield features


@compile_kernel
def _fill_features(
    columns: tuple[Any, ...],
    arcs: np.ndarray,
    posteriors: np.ndarray,
    lm_scale: float,
    flatness: float,
    features: np.ndarray,
) -> None:
    """Fill `features` for the words of the path `arcs`, which have the given `posteriors`."""
    symbols, acoustic_costs, lm_scores = columns
    word_index, pause_cost = 0, 0.0
    for i, arc in enumerate(arcs):
        if symbols[arc] == NO_SYMBOL:
            pause_cost += acoustic_costs[arc]
            continue
        # A pause may contain separators or skipped speech, so its two neighbours share its cost.
        for following in arcs[i + 1 :]:
            if symbols[following] != NO_SYMBOL:
                break
            pause_cost += acoustic_costs[following]

        # The posterior is part of the cost, because homophones match the audio equally well.
        posterior = max(posteriors[word_index], _MIN_POSTERIOR)
        cost = acoustic_costs[arc] + pause_cost / 2 - np.log(posterior) + _MIN_COST
        cost = min(cost, _MAX_COST)
        match = -np.log(cost) - (cost / _COST_SCALE) ** 2
        posterior = min(posterior, _MAX_POSTERIOR)

        row = features[word_index]
        row[0], row[1], row[2] = 1.0, np.log(posterior / (1 - posterior)), match
        row[3], row[4] = flatness, flatness * match
        row[5] = np.log1p(lm_scale * min(max(-lm_scores[arc], 0.0), _MAX_LM_COST))
        word_index, pause_cost = word_index + 1, 0.0
