"""The acoustic costs of lattice arcs, for word confidences.

An arc's acoustic cost approximates `-log P(tokens | frames)`, where each frame's scores are
normalised. It is the sum of two terms over the arc's frames:

1. The score of the frame's best unit, minus that of the arc's unit.
2. The frame's *uncertainty*: `-log` of the probability of the units that leave the greedy token
   sequence unchanged. So an uncertain token has a cost, but an uncertain token boundary has none.

LF-MMI does not normalise each frame, so a network that it trained from scratch can be accurate
with uncertain frames everywhere. An utterance's *flatness* is 1 if even its most certain frames
are uncertain, and 0 for the peaky scores of a CTC model. It scales down the second term.
"""

import math
from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_kernel
from ...graphs.compiler import GraphCompiler

_NO_TEXT = -1  # replaces the token of the blank, of optional silence and of the end token
_MIN_RELATIVE_SCORE = -16.0  # Units further below the best are skipped, which saves their `exp`.
# Flatness rises from 0 to 1 between these logs of the 10% quantile of the frames' uncertainties.
_PEAKY_LOG_UNCERTAINTY, _FLAT_LOG_UNCERTAINTY = -9.0, -5.0
_MAX_UNCERTAINTY_DISCOUNT = 0.9  # below 1, so that no word matches uniform scores


class FrameCosts(NamedTuple):
    """The data of one utterance from which the acoustic cost of any arc follows."""

    prefix_sums: np.ndarray  # (T + 1,) of each frame's scaled best score plus its uncertainty
    acoustic_scale: float
    flatness: float

    def compute_arc_costs(
        self, starts: np.ndarray, ends: np.ndarray, network_scores: np.ndarray
    ) -> np.ndarray:
        """Return the cost of each arc, from its frame range and its unscaled sum of scores."""
        costs = self.prefix_sums[ends] - self.prefix_sums[starts]
        return np.maximum(costs - self.acoustic_scale * network_scores, 0.0)


class AcousticCostModel:
    """A calculator of `FrameCosts` for the network outputs of `compiler`."""

    def __init__(self, compiler: GraphCompiler) -> None:
        table, topology = compiler.token_table, compiler.token_table.hmm_topology
        token_units = topology.unit_indices[1:, ~topology.is_blank]
        self._unit_tokens = np.full(compiler.num_outputs, _NO_TEXT)
        self._unit_tokens[token_units] = np.arange(len(token_units))[:, None]
        self._unit_tokens[np.isin(self._unit_tokens, [table.silence, table.end])] = _NO_TEXT
        self._scale = compiler.acoustic_scale

    def compute_frame_costs(self, scores: np.ndarray) -> FrameCosts:
        """Analyse one utterance's `scores` (T, V)."""
        if not len(scores):
            return FrameCosts(np.zeros(1), self._scale, 0.0)
        best_scores, uncertainties = columns = np.zeros((2, len(scores)))
        _compute_frame_terms(scores, scores.argmax(axis=1), self._unit_tokens, self._scale, columns)
        quantile = np.sort(uncertainties)[len(scores) // 10]
        flatness = (math.log(quantile or math.ulp(0)) - _PEAKY_LOG_UNCERTAINTY) / (
            _FLAT_LOG_UNCERTAINTY - _PEAKY_LOG_UNCERTAINTY
        )
        flatness = min(max(flatness, 0.0), 1.0)
        terms = best_scores + (1 - _MAX_UNCERTAINTY_DISCOUNT * flatness) * uncertainties
        prefix_sums = np.zeros(len(scores) + 1)
        terms.cumsum(out=prefix_sums[1:])
        return FrameCosts(prefix_sums, self._scale, flatness)


@compile_kernel
def _compute_frame_terms(
    scores: np.ndarray, best_units: np.ndarray, tokens: np.ndarray, scale: float, terms: np.ndarray
) -> None:
    """Fill `terms` (2, T) with the best score and the uncertainty of `scale * scores` (T, V)."""
    for t in range(len(scores)):
        best_score = np.float64(scores[t, best_units[t]])
        if best_score == -np.inf:  # No finite path exists, and the terms must stay finite.
            continue
        current = tokens[best_units[t]]
        previous = tokens[best_units[t - 1]] if t else _NO_TEXT
        following = tokens[best_units[t + 1]] if t + 1 < len(scores) else _NO_TEXT
        # At a boundary, either neighbour or the blank gives the same token sequence.
        is_boundary = previous != following and current in (previous, following, _NO_TEXT)
        cutoff = best_score + _MIN_RELATIVE_SCORE / scale
        equivalent_mass, competing_mass = 0.0, 0.0
        for unit in range(scores.shape[1]):
            if scores[t, unit] >= cutoff:
                relative_score = np.float32(scale * (scores[t, unit] - best_score))  # for speed
                mass, token = np.exp(relative_score), tokens[unit]
                if token == current or (is_boundary and token in (previous, following, _NO_TEXT)):
                    equivalent_mass += mass
                else:
                    competing_mass += mass
        terms[0, t], terms[1, t] = scale * best_score, np.log1p(competing_mass / equivalent_mass)
