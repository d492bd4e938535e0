"""The graphs of a batch's utterances, packed into flat arrays for compiled code."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compat.jit import compile_allocating_helper
from .arcs import Arcs
from .graph import Graph

FIRST_STATE, END_STATE, FIRST_ARC, END_ARC = range(4)  # the columns of `GraphBatch.bounds`


class GraphBatch(NamedTuple):
    """One epsilon-free graph per utterance, like k2's `FsaVec`.

    Each graph occupies a range of the states and a range of the arcs, and numbers its states from
    0. Utterances with the same graph may share their ranges. The other fields are as in `Graph`.
    """

    bounds: np.ndarray  # (B, 4) int64
    units: np.ndarray
    arcs: Arcs
    finals: np.ndarray
    completions: np.ndarray  # empty unless all graphs have them

    @property
    def state_counts(self) -> np.ndarray:
        """(B,) the number of states of each graph."""
        return self.bounds[:, END_STATE] - self.bounds[:, FIRST_STATE]

    def unpack_graphs(self) -> list[Graph]:
        """Return one `Graph` per utterance, as views of this batch's arrays."""
        return [
            Graph(
                self.units[first_state:end_state],
                self.arcs.select_subset(slice(first_arc, end_arc)),
                self.finals[first_state:end_state],
                self.completions[first_state:end_state] if len(self.completions) else None,
            )
            for first_state, end_state, first_arc, end_arc in self.bounds.tolist()
        ]

    def remove_weights(self) -> "GraphBatch":
        """Return a copy of the batch in which every path has score 0."""
        graph = Graph(self.units, self.arcs, self.finals).unweighted()
        return GraphBatch(self.bounds, graph.units, graph.arcs, graph.finals, np.empty(0))


def pack_graphs(graphs: Sequence[Graph]) -> GraphBatch:
    """Concatenate `graphs` after epsilon removal. A repeated graph is stored once."""
    indices = {graph: index for index, graph in enumerate(dict.fromkeys(graphs))}
    unique_graphs = [graph.without_junctions() for graph in indices]
    sizes = np.array([(g.num_states, len(g.arcs.src)) for g in unique_graphs], np.int64).reshape(
        -1, 2
    )
    ends = sizes.cumsum(axis=0)
    bounds = np.stack([ends - sizes, ends], axis=2).reshape(-1, 4)
    completions = [graph.completions for graph in unique_graphs if graph.completions is not None]
    return GraphBatch(
        bounds[[indices[graph] for graph in graphs]],
        _concatenate_arrays([graph.units for graph in unique_graphs], np.int32),
        Arcs(
            _concatenate_arrays([graph.arcs.src for graph in unique_graphs], np.int32),
            _concatenate_arrays([graph.arcs.dst for graph in unique_graphs], np.int32),
            _concatenate_arrays([graph.arcs.score for graph in unique_graphs], np.float64),
        ),
        _concatenate_arrays([graph.finals for graph in unique_graphs], np.float64),
        _concatenate_arrays(
            completions if len(completions) == len(unique_graphs) else [], np.float64
        ),
    )


def _concatenate_arrays(arrays: list[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *arrays])


@compile_allocating_helper  # It returns arrays, so it needs reference counting.
def slice_arcs(arcs: Arcs, first: int, end: int) -> Arcs:
    """Return a view of the arcs `first` to `end - 1`, in compiled code."""
    return Arcs(arcs.src[first:end], arcs.dst[first:end], arcs.score[first:end])
