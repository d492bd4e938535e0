"""The grid search over LM scales and word penalties during validation."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...language.words import require_list
from ...utils.validation import LFMMIError, validate_float

DEFAULT_LM_SCALE_FACTORS = 0.5, 0.7, 1.0, 1.4, 2.0  # relative to the first-pass LM scale
DEFAULT_WORD_PENALTIES = -2.0, -1.0, 0.0, 1.0, 2.0

# The grid is extended by these factors of its minimum scale, and these offsets from its penalties.
_LOWER_SCALE_FACTORS, _PENALTY_OFFSETS = (0.7, 0.5, 0.25, 0.1), (1, 2, 4, 6, 10)
# Scales are extended by factors of 1.4 up to this, or to 4 times the maximum scale if higher.
_MAX_LM_SCALE = 8.0


class LMWeights(NamedTuple):
    lm_scale: float
    word_penalty: float


GREEDY_WEIGHTS = LMWeights(0.0, 0.0)


class LMWeightSweep:
    """A grid of `LMWeights`, and an extended grid that applies only if the optimum is at an edge.

    Evaluating a grid point on a lattice is cheap, and storing lattices is not. So each utterance is
    scored on the extended grid immediately, and `select_best_index` decides whether to use it.

    Args:
        first_pass: the weights that generated the lattices. Ties go to the nearest grid point.
        lm_scales: in ascending order. A single value is not extended.
        word_penalties: in ascending order. A single value is not extended.

    Attributes:
        grid: the extended grid. If the scale is swept, the last point is `GREEDY_WEIGHTS`.
    """

    def __init__(
        self, first_pass: LMWeights, lm_scales: list[float], word_penalties: list[float]
    ) -> None:
        self._lm_scales = scales = lm_scales
        self._word_penalties = penalties = word_penalties
        if len(scales) > 1:
            step_count = math.ceil(2 * math.log2(max(_MAX_LM_SCALE / scales[-1], 4)))
            factors = [(scales[0], factor) for factor in _LOWER_SCALE_FACTORS]
            factors += [(scales[-1], 2 ** (n / 2)) for n in range(1, step_count + 1)]
            scales = sorted(
                {*scales, *(float(f"{edge_scale * factor:.2g}") for edge_scale, factor in factors)}
            )
        if len(penalties) > 1:
            edges = (penalties[0], -1), (penalties[-1], 1)
            outer_penalties = (
                edge_penalty + sign * offset
                for edge_penalty, sign in edges
                for offset in _PENALTY_OFFSETS
            )
            penalties = sorted({*penalties, *outer_penalties})
        self.grid = [LMWeights(scale, penalty) for scale in scales for penalty in penalties]
        self.grid += [GREEDY_WEIGHTS] * (len(scales) > 1)
        self.first_pass_weights = first_pass

    @classmethod
    def from_fixed_weights(cls, weights: LMWeights) -> "LMWeightSweep":
        """Return a sweep whose only grid point is `weights`."""
        return cls(weights, [weights.lm_scale], [weights.word_penalty])

    def select_best_index(self, errors: np.ndarray, allow_greedy: bool) -> int:
        """Return the grid index with the fewest `errors`. `allow_greedy` admits the greedy one."""
        scales, penalties = np.array(self.grid).T
        in_inner_grid = np.isin(scales, self._lm_scales) & np.isin(penalties, self._word_penalties)
        is_at_edge = np.zeros(len(errors), bool)
        for coordinates, inner_values in (
            (scales, self._lm_scales),
            (penalties, self._word_penalties),
        ):
            is_at_edge |= (len(inner_values) > 1) & np.isin(
                coordinates, [inner_values[0], inner_values[-1]]
            )
        allowed = (
            in_inner_grid
            | (in_inner_grid & is_at_edge & (errors == errors[in_inner_grid].min())).any()
        )
        if len(self._lm_scales) > 1:
            allowed[-1] = allow_greedy

        # On an average word, a change of 1 in the penalty equals about 0.2 in the LM scale.
        scale, penalty = self.first_pass_weights
        distance = abs(scales - scale) + abs(penalties - penalty) / 5
        return int(np.lexsort((distance, ~in_inner_grid, errors, ~allowed))[0])

    @property
    def initial_weights(self) -> LMWeights:
        """The weights to use before any grid point has been evaluated."""
        return self.grid[self.select_best_index(np.zeros(len(self.grid)), allow_greedy=False)]


def validate_sweep_values(
    name: str, values: Iterable[float], at_least: float = -math.inf
) -> list[float]:
    """Validate the list or array `values`, and return its distinct numbers in ascending order."""
    value_list = getattr(values, "tolist", lambda: values)()
    require_list(value_list, name, "numbers")
    if not (
        distinct_values := {
            validate_float(f"Each of {name}", value, minimum=at_least) for value in value_list
        }
    ):
        raise LFMMIError(f"{name} must be a list of numbers, not {values!r}.")
    return sorted(distinct_values)
