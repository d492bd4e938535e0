"""The k2 backend: total scores and their gradients, from the forward scores of k2's lattices.

A lattice state is a graph state at a frame, so its forward score is that frame's `alpha`, provided
that the lattice lacks no path. But k2 keeps only paths that reach a final state. So every state is
made final, dead-end states get a self-loop, and the intersection runs on all-zero scores. The
lattice then has every path of every prefix, and its arcs are given their real scores afterwards.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ...graphs.arcs import Arcs
from ...graphs.batch import GraphBatch
from ...graphs.graph import Graph
from ...inputs.scores import to_host_array
from ...k2.arcs import FINAL_LABEL, Fsa, use_k2_settings
from ...k2.graphs import to_k2
from ..cpu.backend import run_passes
from ..cpu.batch_scores import scan_scores
from ..host import HostBatch
from ..total_scores import ALL_PATHS, COMPLETED, ENDED, ONGOING, ForwardRequest, stack_final_scores
from .intersect import compute_arc_fsa_indices, get_k2_device, group_utterances, intersect_group

# Scores are clamped to stay finite in float32. A total this large exceeds `MAX_TOTAL_SCORE` anyway.
_MAX_SCORE = 1e30


class K2Batch(HostBatch):
    """A `BackendBatch` with its lattices on the scores' device, and its results on the CPU."""

    def __init__(self, scores: Tensor, request: ForwardRequest) -> None:
        lengths, graph_sets, ids, scale, threads, *_ = request
        batch_scores = scan_scores(
            to_host_array(scores), lengths, scale, threads, ids
        ).force_float64()
        scaled_scores = np.multiply(batch_scores.scores, scale, dtype=np.float64)
        passes = [
            run_passes([graphs], batch_scores, threads)[0]
            if graphs is ALL_PATHS
            else K2Pass(graphs, scaled_scores, lengths, ids, get_k2_device(scores))
            for graphs in graph_sets
        ]
        super().__init__(passes, scores.shape, request._replace(precision_hint=None))


class K2Pass:
    """A `GraphSetPass` that builds each utterance's k2 lattice once and keeps it for `backward`."""

    @use_k2_settings()
    def __init__(
        self,
        graphs: Graph | GraphBatch,
        scores: np.ndarray,
        lengths: np.ndarray,
        ids: Sequence[str] | None,
        device: torch.device,
    ) -> None:
        graph_list = [graphs] * len(scores) if isinstance(graphs, Graph) else graphs.unpack_graphs()
        all_final_fsas = {graph: _make_all_states_final(graph) for graph in set(graph_list)}
        fsas = [all_final_fsas[graph] for graph in graph_list]
        device_scores = torch.tensor(scores, device=device).double().clamp(max=_MAX_SCORE)
        zeros = torch.zeros_like(device_scores, dtype=torch.float32)
        self.total_scores = np.full((len(scores), 3, scores.shape[1]), -np.inf)
        self._lattice_groups = [
            _LatticeGroup(
                intersect_group(zeros, lengths, fsas, rows, math.inf),
                rows,
                graph_list,
                device_scores,
            )
            for rows in group_utterances(fsas, lengths, scores.shape[2], ids)
        ]
        for group in self._lattice_groups:
            group.write_total_scores(self.total_scores)

    @use_k2_settings()
    def backward(self, grad_output: np.ndarray, gradient: np.ndarray) -> None:
        """Backpropagate `grad_output` from `total_scores`, and add the result to `gradient`."""
        for group in self._lattice_groups:
            gradient += group.backward(self.total_scores, grad_output, gradient.size).reshape(
                gradient.shape
            )


class _LatticeGroup:
    """The scored lattices of `rows` of the batch. Per-arc work runs on the device of `scores`."""

    def __init__(
        self, lattices: Fsa, rows: list[int], graphs: Sequence[Graph], scores: Tensor
    ) -> None:
        # 1. Score each arc: log a(r, s) + scores[row, t, unit]. `score_index` is the flat index.
        _, frame_count, unit_count = scores.shape
        arc_fsas = compute_arc_fsa_indices(lattices)
        row = torch.tensor(rows, device=scores.device)[arc_fsas]
        score_index = (row * frame_count + lattices.frame) * unit_count + lattices.labels
        is_final_arc = lattices.labels == FINAL_LABEL
        self._score_indices = score_index.masked_fill(is_final_arc, 0)  # These get no gradient.
        arc_scores = (lattices.weight + scores.take(self._score_indices)).masked_fill(
            is_final_arc, 0.0
        )

        # 2. The forward score of a lattice state is log alpha_t(s).
        self._residual_scores, alpha = _compute_forward_scores(lattices, arc_fsas, arc_scores)

        # 3. Read each lattice state's utterance, `t` and `s` from its first arc. This excludes
        #    k2's final states, which have no arc, and the start states, which precede frame 0.
        splits = lattices.arcs.row_splits(2).long()
        inner_states = (splits[:-1] < splits[1:]).nonzero()[:, 0]
        inner_states = inner_states[lattices.frame[splits[inner_states]] > 0]
        state_fsas, self._state_rows, frame_counts, state = (
            attribute[splits[inner_states]].cpu().numpy()
            for attribute in (arc_fsas, row, lattices.frame, lattices.source)
        )
        self._state_indices, self._state_frames = inner_states, frame_counts - 1

        # 4. A state's terms in the three total scores are log alpha_t(s) + log w(s).
        weight_tables = [
            stack_final_scores(graphs[row])[[ENDED, ONGOING, COMPLETED]].T for row in rows
        ]
        table_offsets = np.cumsum([0, *map(len, weight_tables)])
        self._log_terms = (
            alpha[inner_states, None].cpu().numpy()
            + np.vstack(weight_tables)[table_offsets[state_fsas] + state]
        )
        del lattices.frame, lattices.source, lattices.weight

    def write_total_scores(self, total_scores: np.ndarray) -> None:
        """Write log Z_t to `total_scores`. The states of one row and frame are consecutive."""
        starts = np.flatnonzero(
            np.diff(self._state_rows * total_scores.shape[2] + self._state_frames, prepend=-1)
        )
        sums = np.logaddexp.reduceat(self._log_terms, starts)
        total_scores[self._state_rows[starts], :, self._state_frames[starts]] = sums

    def backward(
        self, total_scores: np.ndarray, grad_output: np.ndarray, score_count: int
    ) -> np.ndarray:
        """Return the flattened gradient of the full batch's scores, of length `score_count`."""
        # 1. d loss / d log alpha_t(s) = sum_w g_t * alpha_t(s) * w(s) / Z_t
        index = self._state_rows, slice(None), self._state_frames
        posteriors = np.exp(self._log_terms - np.nan_to_num(total_scores[index]))
        grad_alphas = torch.zeros_like(self._residual_scores)
        grad_alphas[self._state_indices] = torch.from_numpy(
            (grad_output[index] * posteriors).sum(axis=1)
        ).to(grad_alphas.device)

        # 2. k2's backward pass propagates `grad_alphas` to the arcs, which are summed by score.
        #    It is called directly, because autograd would round the result to the arcs' float32.
        arc_gradients = cast(Any, self._residual_scores.grad_fn).apply(grad_alphas)[-1]
        return (
            grad_alphas.new_zeros(score_count)
            .index_add_(0, self._score_indices, arc_gradients)
            .cpu()
            .numpy()
        )


def _make_all_states_final(graph: Graph) -> Fsa:
    """Return `graph` as an Fsa with every state final, and a self-loop on each dead-end state.

    Its `scores` are all 0. The real scores are in `weight`, and are -inf for those self-loops.
    """
    graph = graph.without_junctions()
    dead_ends = np.setdiff1d(np.arange(graph.num_states), graph.arcs.src)
    self_loops = dead_ends, dead_ends, np.full(len(dead_ends), -np.inf)
    arcs = Arcs(*map(np.append, graph.arcs, self_loops))
    fsa = to_k2(arcs.merge_parallel_arcs(), graph.units, np.zeros(graph.num_states), exact=True)
    fsa.scores = torch.zeros_like(fsa.scores)
    return fsa


def _compute_forward_scores(
    lattices: Fsa, arc_fsas: Tensor, arc_scores: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute forward scores for the float64 `arc_scores`, although k2's arcs hold only float32.

    A first pass on the rounded scores gives an approximation. Adding its score at an arc's source,
    and subtracting its score at the destination, shifts all paths into a state equally. An arc's
    residual is then about the log of its fraction of the destination's alpha. That is small for
    every significant arc, so its float32 rounding error is negligible. A second pass, on the
    residuals, computes the correction to the first.

    Returns:
        The correction, which has the gradient of the exact forward scores; and the exact scores.
    """
    src = lattices.arcs.row_ids(2).long()
    dst = lattices.arcs.row_splits(1).long()[arc_fsas] + lattices.arcs.values()[:, 1]

    # 1. The approximate forward scores, from the arc scores rounded to float32.
    lattices.scores = arc_scores.float()
    approximate = lattices.get_forward_scores(use_double_scores=True, log_semiring=True)

    # 2. The correction, from the residual arc scores. An unreachable state gets a finite score
    #    here, because its zero gradient would otherwise be NaN.
    residuals = (approximate[src] + arc_scores - approximate[dst]).float()
    lattices.scores = residuals.masked_fill(approximate[dst] == -math.inf, 0.0).requires_grad_()
    with torch.enable_grad():
        correction = lattices.get_forward_scores(use_double_scores=True, log_semiring=True)
    return correction, approximate + correction.detach()
