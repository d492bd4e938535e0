"""Graphs as k2 acceptors. A label is a unit index, so label 0 consumes a frame like any other."""

import numpy as np
import torch

from .arcs import (
    FINAL_LABEL,
    Fsa,
    load_k2,
    make_fsa,
    read_arcs,
    use_k2_settings,
    validate_single_fsa,
)


@use_k2_settings()
def from_k2(fsa: Fsa) -> tuple[list[tuple[int, int, int, float]], dict[int, float]]:
    """Convert `fsa` to the `arcs` and `finals` arguments of `Graph.from_arcs`."""
    src, _, label, score = columns = read_arcs(validate_single_fsa(fsa))
    is_final_arc = label == FINAL_LABEL  # A state's final score is the log-sum of its final arcs.
    states, index = np.unique(src[is_final_arc], return_inverse=True)
    finals = np.full(len(states), -np.inf)
    np.logaddexp.at(finals, index, score[is_final_arc])
    arcs = list(zip(*(column[~is_final_arc].tolist() for column in columns), strict=True))
    return arcs, dict(zip(states.tolist(), finals.tolist(), strict=True))


@use_k2_settings()
def to_k2(
    arcs: tuple[np.ndarray, ...], units: np.ndarray, finals: np.ndarray, *, exact: bool = False
) -> Fsa:
    """Return an arc-sorted Fsa with a graph's states, followed by k2's final state.

    Args:
        arcs: the sources, destinations and scores, without epsilon states.
        units: (S,) the unit of each state, which labels the arcs into it.
        finals: (S,) the final scores.
        exact: whether arcs also get the attributes `source`, their source state, and `weight`,
            their score in float64.
    """
    final_states = np.flatnonzero(finals > -np.inf)
    if not final_states.size:  # An Fsa needs an arc into its last state, even one of score -inf.
        final_states = np.zeros(1, np.int64)
    final_arcs = final_states, np.full(len(final_states), len(units)), finals[final_states]
    src, dst, score = map(np.append, arcs, final_arcs)
    order = np.argsort(src, kind="stable")
    src, dst, score = src[order], dst[order], score[order]
    fsa = make_fsa(src, dst, np.append(units, FINAL_LABEL)[dst], score)
    if exact:
        fsa.source, fsa.weight = torch.from_numpy(src).int(), torch.from_numpy(score)
    return load_k2().arc_sort(fsa)
