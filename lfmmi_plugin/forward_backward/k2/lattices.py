"""The lattices of a batch's paths through graphs, as k2 Fsas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ...compat.torch_internals import disable_compile
from ...graphs.graph import Graph
from ...inputs.scores import Lengths, validate_host_scores, validate_lengths
from ...k2.arcs import FINAL_LABEL, load_k2, make_fsa, use_k2_settings
from ...utils.validation import LFMMIError, validate_float
from ..api import validate_graphs
from .intersect import (
    MAX_ARRAY_SIZE,
    compute_arc_fsa_indices,
    get_k2_device,
    group_utterances,
    intersect_group,
)

if TYPE_CHECKING:
    from k2 import Fsa


@use_k2_settings()
@disable_compile
def k2_lattices(
    scores: Tensor, lengths: Lengths, graphs: Graph | Sequence[Graph], *, beam: float = math.inf
) -> Fsa:
    """Return each utterance's accepted paths, as a k2 FsaVec in batch order.

    Labels are units, and arcs have the attribute `frame`. Arc scores are float32, and
    differentiable in `scores`. An utterance without an accepted path has a total of -inf.

    >>> graph = Graph.from_arcs([(0, 0, 0, 0.0), (0, 0, 1, 0.0)], finals={0: 0.0})
    >>> lattices = k2_lattices(torch.zeros(2, 3, 2), [3, 1], graph)  # doctest: +SKIP
    >>> lattices.get_tot_scores(True, log_semiring=True).exp().round().tolist()  # doctest: +SKIP
    [8.0, 2.0]

    Args:
        scores: (B, T, V) float, natural log; they need not be normalised.
        lengths: (B,) frame counts, in any order. Later frames are ignored.
        graphs: one graph for the whole batch, such as `compiler.denominator`, or one for each
            utterance, such as its `compiler.numerator(text)`.
        beam: arcs are kept if they lie on a path whose score is within `beam` of the best.
    """
    k2 = load_k2()
    beam = validate_float("beam", beam, greater_than=0, less_than=None)
    frame_counts = validate_lengths(scores, lengths)
    graph_list = validate_graphs(scores, graphs, "graphs")
    if not graph_list:
        raise LFMMIError(
            "scores has a batch size of 0, but a k2 FsaVec requires at least one utterance."
        )
    validate_host_scores(scores, frame_counts)
    graph_fsas = {graph: graph.to_k2() for graph in set(graph_list)}
    fsas = [graph_fsas[graph] for graph in graph_list]
    shifted, frame_maxima = _subtract_frame_maxima(scores.to(get_k2_device(scores)), frame_counts)

    # k2 needs the utterances sorted by decreasing length, so `order` records each lattice's row.
    order = np.flatnonzero(frame_counts == 0).tolist()
    lattice_groups = [_build_empty_path_fsa(graph_list[row]).to(shifted.device) for row in order]
    for rows in group_utterances(fsas, frame_counts, scores.shape[2], None):
        lattices = intersect_group(shifted, frame_counts, fsas, rows, beam)
        lattices.scores = (
            lattices.scores
            + frame_maxima[rows][compute_arc_fsa_indices(lattices), lattices.frame.long()]
        )
        order += rows
        lattice_groups.append(lattices)
        if (arc_count := sum(lattices.num_arcs for lattices in lattice_groups)) > MAX_ARRAY_SIZE:
            raise LFMMIError(
                f"k2 supports at most {MAX_ARRAY_SIZE:,} arcs, but the lattices have at least "
                f"{arc_count:,}. Pass a smaller beam or batch."
            )
    inverse_order = torch.from_numpy(np.argsort(order)).to(shifted.device, torch.int32)
    return k2.index_fsa(k2.cat(lattice_groups), inverse_order)


def _subtract_frame_maxima(scores: Tensor, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return `scores` minus each frame's maximum, and the (B, T + 1) maxima, 0 past `lengths`.

    k2 prunes by float32 sums, which are too imprecise when the scores have a large offset.
    """
    padded_scores = torch.nn.functional.pad(scores.double(), (0, 0, 0, 1))
    is_padding = torch.from_numpy(np.arange(padded_scores.shape[1]) >= lengths[:, None]).to(
        scores.device
    )
    frame_maxima = (
        padded_scores.detach().amax(dim=2).masked_fill(is_padding, 0.0).nan_to_num(neginf=0.0)
    )
    return (padded_scores - frame_maxima[:, :, None]).float(), frame_maxima.float()


def _build_empty_path_fsa(graph: Graph) -> Fsa:
    """Return an FsaVec of only the empty path, which k2's intersection cannot produce."""
    fsa = make_fsa(np.array([0]), np.array([1]), np.array([FINAL_LABEL]), graph.finals[:1])
    fsa.frame = torch.zeros(1, dtype=torch.int32)
    return load_k2().create_fsa_vec([fsa])
