"""The word confidences of a decoded set of utterances: their calibration and their quality."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from ...alignment.hypothesis import Hypothesis
from ..lattice.confidence import Calibration
from ..lattice.lattice import Lattice
from .calibration import (
    compute_nce,
    cross_validate_confidences,
    fit_calibration,
    mark_correct_words,
)


class PathRecord(NamedTuple):
    """A hypothesis, with the features from which any `Calibration` computes its confidences."""

    hypothesis: Hypothesis
    features: np.ndarray  # (words, weights of `Calibration`)

    @classmethod
    def from_arcs(cls, lattice: Lattice, arcs: np.ndarray) -> PathRecord:
        """Return the record of the path `arcs`, under the scales of `lattice`."""
        return cls(lattice.hypotheses_of([arcs])[0], lattice.compute_word_features(arcs))

    @classmethod
    def from_best_path(cls, lattice: Lattice) -> PathRecord:
        """Return the record of the best path, under the scales of `lattice`."""
        (arcs,), _ = lattice.best_arcs_at([lattice.scales[1:]])
        return cls.from_arcs(lattice, arcs)


class ConfidenceResults(NamedTuple):
    """The hypotheses, and the confidences of those N words whose utterance has a reference."""

    hypotheses: dict[str, Hypothesis]  # by utterance id
    confidences: np.ndarray  # (N,)
    is_correct: np.ndarray  # (N,)
    nce: float | None  # see `compute_nce`
    calibration: Calibration | None  # the fit to all N words, if one was requested


def evaluate_confidences(
    paths: Mapping[str, PathRecord],
    references: Mapping[str, list[str]],
    to_symbols: Callable[[str], list[str]],
    fits_calibration: bool,
) -> ConfidenceResults:
    """Compare the confidences of `paths` with `references`. Both are keyed by utterance id.

    Args:
        to_symbols: converts a decoded word to symbols like those of `references`.
        fits_calibration: whether to fit a `Calibration`. Cross-validated confidences then replace
            the decoder's, so no word is evaluated by a fit that included it.
    """
    hypotheses = {name: path.hypothesis for name, path in paths.items()}
    names, to_symbols = sorted(references), cache(to_symbols)
    labels = [
        mark_correct_words(references[name], list(map(to_symbols, hypotheses[name].words)))
        for name in names
    ]
    is_correct, calibration = np.concatenate([np.zeros(0, bool), *labels]), None
    if fits_calibration and len(is_correct):
        features = np.concatenate([paths[name].features for name in names])
        calibration, word_counts = fit_calibration(features, is_correct), list(map(len, labels))
        held_out = cross_validate_confidences(features, is_correct, word_counts)
        for name, values in zip(names, np.split(held_out, np.cumsum(word_counts)), strict=False):
            hypotheses[name] = replace(hypotheses[name], confidences=values.tolist())
    confidences = np.array([x for name in names for x in hypotheses[name].confidences])
    nce = compute_nce(confidences, is_correct)
    return ConfidenceResults(hypotheses, confidences, is_correct, nce, calibration)
