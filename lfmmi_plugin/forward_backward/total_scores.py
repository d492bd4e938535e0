"""The total scores that every backend computes, and the interface that backends implement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Final, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..graphs.batch import GraphBatch
from ..graphs.graph import Graph


class _GraphSentinel(Enum):
    ALL_PATHS = "all paths"


# A sentinel graph that accepts every unit sequence with the weight 1. It normalises the scores.
ALL_PATHS: Final = _GraphSentinel.ALL_PATHS
GraphSet = Graph | GraphBatch | _GraphSentinel  # one shared graph, or per-utterance graphs
ArrayOrTensor = Any  # a NumPy array or a tensor, depending on the backend

# Indices on the weighting axis R of `GraphSetPass.total_scores`. A graph without completions has
# R = 2, so its `COMPLETED` equals its `ONGOING`.
ENDED, ONGOING, COMPLETED = 0, 1, -1

MAX_TOTAL_SCORE = 1e11  # Beyond it, float64 no longer resolves the differences between paths.
PRECISION_ERROR_MESSAGE = (
    f"the total score exceeds {MAX_TOTAL_SCORE:g} in magnitude, the limit for exact float64 "
    "posteriors. To mask a unit, set its score to -inf rather than a large negative score."
)


class TotalScores(NamedTuple):
    """`log sum_s alpha_t(s) * w(s)` in float64, for three weightings `w`.

    For `ENDED`, `w` is the final weight. For `ONGOING` it is 1, and for `COMPLETED` the LM mass of
    all continuations from the state.
    """

    total: Tensor  # (B,) `ENDED` after the last frame; -inf without frames
    curves: Tensor  # (3, B, T). Frames past an utterance's length repeat its last value.


@dataclass
class PrecisionHint:
    """The precision that a loss's last CPU backward pass needed, as a prediction for the next."""

    needs_float64: bool = False  # as under a GradScaler, which makes gradients large


class ForwardRequest(NamedTuple):
    """The arguments of a backend's forward pass, apart from the scores."""

    lengths: ArrayOrTensor  # (B,) int64, at most T. Only Triton takes a tensor.
    graph_sets: Sequence[GraphSet]  # Each graph set gets one forward pass.
    ids: Sequence[str] | None = None  # utterance ids, for error messages
    scale: float = 1.0  # the multiplier of the scores
    threads: int = 1  # the number of CPU threads
    needs_backward: bool = False  # whether a backward pass is likely to follow
    precision_hint: PrecisionHint | None = None


class GraphSetPass(Protocol):
    """The forward pass of a batch through one graph set, on scores that are already scaled."""

    total_scores: np.ndarray  # (B, R, T). Frames past an utterance's length are undefined.

    def backward(self, grad_output: np.ndarray, gradient: np.ndarray) -> None:
        """Backpropagate `grad_output` from `total_scores`, and add the result to `gradient`."""


class BackendBatch(Protocol):
    """A backend's result for a `ForwardRequest`. `host.py` builds one from `GraphSetPass`es."""

    totals: Tensor  # (N, B) the `TotalScores.total` of each of the request's N graph sets
    curves: Tensor  # (N, 3, B, T) the `TotalScores.curves` of each graph set

    def backward(
        self, grad_totals: Tensor | None, grad_curves: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Return the gradient of the scores, given `grad_totals` and `grad_curves`.

        A total score of -inf propagates no gradient. If an utterance's output gradient is not
        finite, its result is not finite either, which a `GradScaler` relies on.
        """


def stack_final_scores(graph: Graph) -> np.ndarray:
    """Return the (R, S) `log w(s)` for ended, ongoing and, in a numerator, completed."""
    completed = [] if graph.completions is None else [graph.completions]
    return np.array([graph.finals, np.zeros(graph.num_states), *completed])


def count_weightings(graphs: GraphSet) -> int:
    """Return R: 3 if all of `graphs` have completions, and otherwise 2."""
    if graphs is ALL_PATHS:
        return 2
    return 2 + (graphs.completions is not None and len(graphs.completions) > 0)


def is_beyond_precision(total_scores: ArrayOrTensor) -> ArrayOrTensor:
    """Return a mask of the `total_scores` that are too large in magnitude for exact posteriors."""
    return (total_scores != -math.inf) & ~(abs(total_scores) <= MAX_TOTAL_SCORE)


def compute_segment_length(length: int) -> int:
    """Return the frame count between checkpoints, the only alphas that the forward pass stores.

    The backward pass recomputes the other alphas, one segment at a time. Memory then grows with the
    square root of `length`, and a segment stays in the cache.
    """
    return math.isqrt(length) + 1
