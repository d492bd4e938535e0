"""The total scores of many numerators on one utterance, with pruning whose error is bounded.

Arc weights are first pushed by the completions `c`: an arc s -> q gets `a(s, q) c(q) / c(s)`. Let
`m(v)` be the largest sum of pushed weights over the arcs from one state into the unit `v`. Under
CTC it is at most 1. By induction from the last frame, every state then has

    beta_t(s) <= bound_t = product over later frames t' of sum_v m(v) e_t'(v).

So pruning a state at frame t lowers the total by at most `alpha_t(s) * bound_t`, and a pass prunes
the states for which that is below a threshold. The threshold requires a lower bound on the total.
That is estimated from the first graph's exact total, and a pass that ends below it is repeated.
"""

import math

import numpy as np

from ..compat.jit import compile_function
from ..forward_backward.cpu.batch_scores import BatchScores
from ..forward_backward.cpu.per_utterance import PerUtterancePass, compute_max_magnitudes
from ..graphs.batch import END_ARC, END_STATE, FIRST_ARC, FIRST_STATE, GraphBatch
from ..utils.threads import map_on_threads

MAX_RELATIVE_ERROR = 1e-6  # bound on the pruning error of a total score
# The expected distance of the candidates' totals below the first, in nats. It affects only speed.
_EXPECTED_SCORE_RANGE = 25.0


def compute_candidate_total_scores(
    graphs: GraphBatch, batch_scores: BatchScores, threads: int
) -> np.ndarray:
    """Return (N,) each graph's `ENDED` total score after the last frame.

    Args:
        graphs: numerators, with completions. The pass is fastest if the first has a high total.
        batch_scores: a batch of one utterance.
        threads: the number of CPU threads.
    """
    graph_count, (_, frame_count, unit_count) = len(graphs.bounds), batch_scores.scores.shape
    totals = np.full(graph_count, -np.inf)
    if not graph_count or not frame_count:
        return totals
    graphs, start_scores, multiplicities = _push_weights(graphs, unit_count)
    log_bounds = _compute_beta_bounds(batch_scores, multiplicities)
    dtype = batch_scores.select_dtype(0, max(compute_max_magnitudes(graphs)))
    repeated = batch_scores.repeat_utterance(graph_count)
    total_scores = np.empty((graph_count, 2, frame_count))
    # In the worst case, every state is pruned at every frame.
    margin = math.log(frame_count * int(graphs.state_counts.max()) / MAX_RELATIVE_ERROR)

    def run_passes(rows: np.ndarray, min_totals: np.ndarray) -> None:
        """Set `totals[rows]`. A total is accurate if its exact value is at least `min_totals`."""
        thresholds = min_totals - start_scores - margin

        def run_job(job: list[int]) -> None:
            kernel = PerUtterancePass(graphs, repeated, job, dtype, total_scores, int)
            totals[job] = start_scores[job] + kernel.compute_pruned_totals(thresholds, log_bounds)

        jobs = [rows[first::threads].tolist() for first in range(min(threads, len(rows)))]
        map_on_threads(run_job, jobs, threads)

    rows = np.arange(graph_count)
    run_passes(rows[:1], totals)
    assumed_min_total = totals[0] - _EXPECTED_SCORE_RANGE
    run_passes(rows[1:], np.full(graph_count, assumed_min_total))
    run_passes(rows[totals < assumed_min_total], totals)  # A pruned total is a lower bound.
    return totals


def _push_weights(graphs: GraphBatch, unit_count: int) -> tuple[GraphBatch, np.ndarray, np.ndarray]:
    """Return the pushed graphs, the potential of each start state, and `m(v)` for each unit."""
    # Any finite potential keeps the bound valid. This choice makes every final weight at most 1.
    potentials = np.maximum(graphs.completions, graphs.finals)
    potentials[potentials == -np.inf] = 0.0
    scores, multiplicities = np.empty_like(graphs.arcs.score), np.zeros(unit_count)
    _push_arc_weights(graphs, potentials, scores, multiplicities)
    pushed = graphs._replace(
        arcs=graphs.arcs._replace(score=scores), finals=graphs.finals - potentials
    )
    return pushed, potentials[graphs.bounds[:, FIRST_STATE]], multiplicities


@compile_function
def _push_arc_weights(
    graphs: GraphBatch, potentials: np.ndarray, scores: np.ndarray, multiplicities: np.ndarray
) -> None:
    """Fill `scores` with the pushed arc scores, and raise `multiplicities` to `m(v)`."""
    arcs, sums = graphs.arcs, np.zeros(len(multiplicities))
    for bounds in graphs.bounds:
        first_state, first_arc = bounds[FIRST_STATE], bounds[FIRST_ARC]
        # The arcs from each state form a linked list, terminated by -1.
        heads = np.full(bounds[END_STATE] - first_state, -1)
        links = np.empty(bounds[END_ARC] - first_arc, np.int64)
        for arc in range(first_arc, bounds[END_ARC]):
            src, dst = arcs.src[arc], first_state + arcs.dst[arc]
            scores[arc] = arcs.score[arc] + (potentials[dst] - potentials[first_state + src])
            if graphs.completions[dst] == -np.inf:  # No final state is reachable from `dst`.
                scores[arc] = -np.inf
            links[arc - first_arc], heads[src] = heads[src], arc
        for head in heads:
            arc = head
            while arc >= 0:
                unit = graphs.units[first_state + arcs.dst[arc]]
                sums[unit] += np.exp(scores[arc]) if scores[arc] else 1.0
                multiplicities[unit] = max(multiplicities[unit], sums[unit])
                arc = links[arc - first_arc]
            arc = head
            while arc >= 0:
                sums[graphs.units[first_state + arcs.dst[arc]]] = 0.0
                arc = links[arc - first_arc]


def _compute_beta_bounds(batch_scores: BatchScores, multiplicities: np.ndarray) -> np.ndarray:
    """Return (T,) `log bound_t`."""
    units = np.flatnonzero(multiplicities)
    scores = batch_scores.scale * batch_scores.scores[0, 1:][:, units].astype(np.float64)
    max_scores = scores.max(axis=1, initial=np.finfo(np.float64).min)
    with np.errstate(divide="ignore"):  # All of `units` may score -inf in a frame.
        sums = max_scores + np.log(
            (np.exp(scores - max_scores[:, None]) * multiplicities[units]).sum(axis=1)
        )
    return np.append(sums[::-1].cumsum()[::-1], 0.0)
