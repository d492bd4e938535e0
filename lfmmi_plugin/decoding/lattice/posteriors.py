"""Arc posteriors, word posteriors and posterior-based pruning."""

from collections.abc import Iterator

import numpy as np

from .paths import NO_SYMBOL, WeightedArcs, compute_shortest_distance, find_best_path


def _compute_relative_arc_scores(graph: WeightedArcs, *, log_semiring: bool) -> np.ndarray:
    """Return alpha(src) + weight + beta(dst) - alpha(end) for each arc.

    With `log_semiring` this is the arc's log posterior, and otherwise its negated extra cost.
    """
    src, dst, _, weights, node_count = graph
    alpha = compute_shortest_distance(src, dst, weights, node_count, 0, log_semiring=log_semiring)
    beta = compute_shortest_distance(
        src, dst, weights, node_count, node_count - 1, backward=True, log_semiring=log_semiring
    )
    path_scores = alpha[src] + weights + beta[dst]
    return np.minimum(path_scores - alpha[-1], 0.0) if alpha[-1] > -np.inf else path_scores


def compute_arc_posteriors(graph: WeightedArcs) -> np.ndarray:
    """Return the posterior of each arc of `graph`."""
    return np.exp(_compute_relative_arc_scores(graph, log_semiring=True))


def compute_pruning_mask(graph: WeightedArcs, threshold: float, max_arcs: int | None) -> np.ndarray:
    """Return a mask of the arcs that `Lattice.prune` keeps."""
    best_path = find_best_path(graph)
    keep_mask = (
        compute_arc_posteriors(graph) >= threshold if threshold else np.ones(len(graph.src), bool)
    )
    keep_mask[best_path] = True
    if max_arcs is not None and keep_mask.sum() > max_arcs:
        extra_costs = -_compute_relative_arc_scores(graph, log_semiring=False)
        extra_costs[best_path] = -np.inf
        ranked = np.flatnonzero(keep_mask)[np.argsort(extra_costs[keep_mask], kind="stable")]
        keep_mask[ranked[max(max_arcs, len(best_path)) :]] = False
    return keep_mask


def restrict_to_beam(graph: WeightedArcs, beam: float) -> WeightedArcs:
    """Give a weight of -inf to each arc that is on no path within `beam` of the best path."""
    is_kept = _compute_relative_arc_scores(graph, log_semiring=False) > -beam
    return graph._replace(weights=np.where(is_kept, graph.weights, -np.inf))


def compute_word_posteriors(
    graph: WeightedArcs, times: np.ndarray, sentences: list[np.ndarray]
) -> Iterator[np.ndarray]:
    """Yield the word posteriors of each of `sentences`, which are arrays of word arcs.

    A word's interval extends to the midpoints of the gaps on both sides. Its posterior is the
    summed posterior of the arcs with the same word whose midpoint is in that interval. So the
    posteriors of alignments that differ by a few frames add up. If `times` are unknown, word
    positions replace them.
    """
    src, dst, symbols, _, node_count = graph
    is_word = symbols != NO_SYMBOL
    if not (times[dst] > times[src])[is_word].all():
        times = compute_shortest_distance(src, dst, 1.0 * is_word, node_count, 0)
    starts, ends = times[src], times[dst]
    midpoints = ((starts + ends) / 2)[is_word]
    words, posteriors = symbols[is_word], compute_arc_posteriors(graph)[is_word]
    for arcs in sentences:
        if not len(arcs):
            yield np.zeros(0)
            continue
        word_indices = np.searchsorted((ends[arcs[:-1]] + starts[arcs[1:]]) / 2, midpoints)
        sums = np.bincount(
            word_indices, posteriors * (words == symbols[arcs][word_indices]), len(arcs)
        )
        yield np.minimum(sums, 1.0)
