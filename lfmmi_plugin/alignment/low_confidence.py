"""The lowest-confidence utterances of a corpus, in bounded memory.

Word scores cost several times as much as the loss. So utterances are ranked by a cheap estimate,
the largest decrease of `on_track` within a mean word length, and only those selected are scored.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ..visualization.records import Utterance
from .deferred_scores import DeferredWordScores
from .word_scores import compute_suffix_max

_MAX_PENDING_BYTES = 64 << 20  # of stored scores, above which word scores are computed eagerly


def compute_windowed_decreases(curves: np.ndarray, word_count: int) -> np.ndarray:
    """Return (T,) permanent changes of `on_track` over the mean word length up to each frame.

    `curves` (3, T) must belong to a feasible utterance.
    """
    suffix_max, frame_count = compute_suffix_max(curves[1], curves[0, -1]), curves.shape[1]
    window = max(frame_count // max(word_count, 1), 1)
    return suffix_max[1:] - np.concatenate(
        [np.zeros(window - 1), suffix_max[: frame_count - window + 1]]
    )


def estimate_confidence(curves: np.ndarray, word_count: int) -> float:
    """Estimate the score of an utterance's lowest-scoring word from its (3, T) `curves`."""
    is_feasible = curves.size and curves[0, -1] > -math.inf
    return compute_windowed_decreases(curves, word_count).min() if is_feasible else -math.inf


class LowestConfidenceUtterances:
    """The `capacity` utterances of lowest confidence. A repeated name replaces its earlier entry.

    A large corpus can have more than `capacity` infeasible utterances. So they fill at most half of
    the entries, unless there are too few feasible utterances.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[str, tuple[float, DeferredWordScores]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def add_batch(
        self,
        names: Sequence[str],
        confidences: Sequence[float],
        fetch_row: Callable[[int], DeferredWordScores],
    ) -> None:
        """Add a batch of candidates. `fetch_row` is called only for the rows that are selected."""
        rows = {name: row for row, name in enumerate(names)}
        candidates = dict(zip(names, confidences, strict=True))
        self._entries = {
            name: (confidence, fetch_row(rows[name])) if name in rows else self._entries[name]
            for name, confidence in self._select_lowest_confidences(
                self._get_confidences() | candidates
            )
        }
        # Resolve the lowest-confidence entries first, as they are the least likely to be evicted.
        excess_bytes = (
            sum(deferred.pending_bytes for _, deferred in self._entries.values())
            - _MAX_PENDING_BYTES
        )
        for _, deferred in self._entries.values():
            if excess_bytes <= 0:
                break
            excess_bytes -= deferred.pending_bytes
            deferred.resolve_utterance()

    def merge_across_processes(
        self, gather: Callable[[Any], list[Any]]
    ) -> "LowestConfidenceUtterances":
        """Merge the entries of all processes, using the all-gather function `gather`.

        The confidences are exchanged first, so that only the selected utterances are aligned and
        sent, whatever the number of processes. For a duplicate name, the lowest confidence counts.
        """
        confidences: dict[str, float] = {}
        for name, confidence in chain.from_iterable(gather(list(self._get_confidences().items()))):
            confidences[name] = min(confidence, confidences.get(name, math.inf))
        selected = set(self._select_lowest_confidences(confidences))
        local_entries = {
            name: entry for name, entry in self._entries.items() if (name, entry[0]) in selected
        }
        merged = LowestConfidenceUtterances(self._capacity)
        merged._entries = {
            name: entry for entries in gather(local_entries) for name, entry in entries.items()
        }
        return merged

    def get_sorted_utterances(self) -> list[Utterance]:
        """Return the utterances with their word scores, sorted by their lowest word score."""
        return sorted(
            (deferred.resolve_utterance() for _, deferred in self._entries.values()),
            key=Utterance.get_sort_key,
        )

    def _get_confidences(self) -> dict[str, float]:
        return {name: confidence for name, (confidence, _) in self._entries.items()}

    def _select_lowest_confidences(self, confidences: dict[str, float]) -> list[tuple[str, float]]:
        ranked = sorted(confidences.items(), key=lambda item: item[::-1])
        infeasible_count = sum(confidence == -math.inf for confidence in confidences.values())
        quota = min(infeasible_count, math.ceil(self._capacity / 2))
        return [*ranked[:quota], *ranked[infeasible_count:], *ranked[quota:infeasible_count]][
            : self._capacity
        ]
