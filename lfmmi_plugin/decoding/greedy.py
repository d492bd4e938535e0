"""Greedy decoding: the highest-scoring unit of each frame, as is usual for CTC models."""

import numpy as np

from ..alignment.greedy_transcript import get_transcriber
from ..graphs.compiler import GraphCompiler
from .lattice.lattice import Lattice
from .lattice.table import NULL_LABEL, ArcTable
from .search.acoustic_costs import AcousticCostModel


class GreedyDecoder:
    """A decoder that transcribes each frame's best unit. It requires `is_applicable(compiler)`."""

    def __init__(self, compiler: GraphCompiler, frame_shift: float) -> None:
        self._read_words, self._frame_shift = get_transcriber(compiler.token_table), frame_shift
        self._cost_model = AcousticCostModel(compiler)

    @staticmethod
    def is_applicable(compiler: GraphCompiler) -> bool:
        """Return whether the units map to text, and a blank separates repeated tokens."""
        return compiler.has_blank and compiler.lexicon.written is not None

    def __call__(self, scores: np.ndarray) -> Lattice:
        """Return a single-path lattice for `scores` (T, V), with LM scores of 0."""
        # Each word, each preceding pause and the final pause is an arc.
        best_units = scores.argmax(axis=1)
        labels, frames = [], [0]
        for word, start, end in self._read_words(best_units):
            labels += [NULL_LABEL, word]
            frames += [start, end]
        bounds = np.maximum.accumulate([*frames, len(best_units)])
        arcs, lm = np.arange(len(bounds) - 1), np.zeros(len(bounds) - 1)
        am = np.bincount(np.repeat(arcs, np.diff(bounds)), scores.max(axis=1), len(arcs)).astype(
            float
        )
        costs = self._cost_model.compute_frame_costs(scores).compute_arc_costs(
            bounds[:-1], bounds[1:], am
        )
        distinct_labels, label = np.unique([*labels, NULL_LABEL], return_inverse=True)
        times = bounds * float(self._frame_shift)
        return Lattice(
            ArcTable(arcs, arcs + 1, label, am, lm, times, tuple(distinct_labels.tolist()), costs)
        )
