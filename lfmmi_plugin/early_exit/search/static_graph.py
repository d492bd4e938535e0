"""The forward step for a grammar that is searched without a beam.

Nearly every state is then active in every frame, and `step.py` would regenerate the same arcs each
time. A grammar has few states, each with a single word sequence. So they are enumerated once, and
each frame is one forward step over that graph. Only the states that can affect the best hypotheses
are copied to `SearchBuffers`, where the beam search's code commits words and extracts the results.
"""

from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_inline_helper, compile_kernel
from ...graphs.arcs import Arcs
from ...graphs.graph import Graph
from ...graphs.topology import expand_graph
from .arcs import list_arcs
from .buffers import INITIAL_CAPACITY, create_search_buffers
from .commit import commit_words, find_marked_ancestor
from .garbage_model import advance_garbage_model
from .normalized_lm import NONE
from .search_graph import SearchGraph
from .sequences import WordSequenceTree, create_sequence_tree, extend_sequence
from .states import ALL_PATHS, PruningOptions, SearchBuffers, count_hmm_states, find_or_add_state
from .step import (
    MIN_WEIGHT,
    apply_garbage_emissions,
    fill_emissions,
    normalize_weight,
    prune_states,
)
from .top_hypotheses import MIN_RELATIVE_MASS, compute_end_probability, compute_frame_results


class StaticGraph(NamedTuple):
    """All N states of a grammar. State i has the P HMM states from index i * P on."""

    states: np.ndarray  # (N,) `STATE`
    sequence_ids: np.ndarray  # (N,) the word sequence of each state
    end_probabilities: np.ndarray  # (N,) the result of `compute_end_probability` for each state
    final_states: np.ndarray  # the indices of the nonzero `end_probabilities`
    units: np.ndarray  # (N * P,) the unit index of each HMM state
    # The arcs between HMM states. Unsigned indices avoid Numba's check for negative indices.
    src: np.ndarray
    dst: np.ndarray
    arc_probabilities: np.ndarray


class StaticGraphWeights(NamedTuple):
    """One utterance's forward weights in a `StaticGraph`."""

    old: np.ndarray  # (N * P,) as in `SearchBuffers`
    new: np.ndarray
    masses: np.ndarray  # (N,) `new`, summed over each state's HMM states


def build_static_graph(
    graph: SearchGraph, pruning: PruningOptions
) -> tuple[StaticGraph, WordSequenceTree]:
    """Enumerate the states, arcs and word sequences of the grammar `graph`."""
    capacity, arc_count = INITIAL_CAPACITY // 2, NONE
    while arc_count == NONE:
        capacity *= 2
        buffers = create_search_buffers(
            graph, pruning, capacity, create_sequence_tree(capacity, graph.lm.scorer.start)
        )
        arcs = Arcs(
            np.empty(2 * capacity, np.int32),
            np.empty(2 * capacity, np.int32),
            np.empty(2 * capacity),
        )
        buffers.candidate_tokens[:] = np.arange(len(buffers.candidate_tokens))
        end_probabilities = np.empty(capacity)
        arc_count = _enumerate_states(graph, buffers, arcs, end_probabilities)
    # Sort the states by sequence and prefix. The start stays first.
    states = buffers.new.states[: buffers.status[0]["new_state_count"]]
    prefixes = graph.prefixes[states["prefix"]]
    sequence_ids = buffers.new.rows["sequence"][:, ALL_PATHS + 1]
    order = np.lexsort(
        (-prefixes["end_rank"], prefixes["first_longer"], sequence_ids[: len(states)])
    )
    states = states[order]
    sequence_ids = sequence_ids[order]
    end_probabilities = end_probabilities[order]
    new_indices = np.argsort(order).astype(np.int32)
    arcs = Arcs(
        new_indices[arcs.src[:arc_count]], new_indices[arcs.dst[:arc_count]], arcs.score[:arc_count]
    )
    hmm_graph = expand_graph(Graph(states["token"].copy(), arcs, end_probabilities), graph.topology)
    src, dst, scores = hmm_graph.arcs
    unit_indices, src, dst = (array.astype(np.uint32) for array in (hmm_graph.units, src, dst))
    static_graph = StaticGraph(
        states,
        sequence_ids,
        end_probabilities,
        np.flatnonzero(end_probabilities),
        unit_indices,
        src,
        dst,
        np.exp(scores),
    )
    return static_graph, buffers.sequences


def create_initial_weights(
    static_graph: StaticGraph, pruning: PruningOptions
) -> StaticGraphWeights:
    """Create the weights of `static_graph` before the first frame."""
    old, new = np.zeros((2, len(static_graph.units)))
    old[0] = 1 - pruning.garbage_prior
    return StaticGraphWeights(old, new, np.zeros(len(static_graph.states)))


@compile_kernel
def _enumerate_states(
    graph: SearchGraph, buffers: SearchBuffers, arcs: Arcs, end_probabilities: np.ndarray
) -> int:
    """Add all states to `buffers.new`, and return the arc count, or NONE if a buffer is full."""
    status = buffers.status[0]
    new = buffers.new
    tokens = buffers.candidate_tokens[: len(graph.topology.unit_indices) - 1]
    status.generation += 1
    new.rows[find_or_add_state(buffers, buffers.old.states[0]), ALL_PATHS + 1].sequence = 0
    source = arc_count = 0
    while source < status.new_state_count:
        state = new.states[source]
        end_probabilities[source] = compute_end_probability(graph, state)
        for arc in buffers.arcs[: list_arcs(graph, buffers, state, tokens)]:
            if status.new_state_count == len(new.states) or arc_count == len(arcs.src):
                return NONE
            weight = arc.weight * arc.target.lookahead / state.lookahead
            if weight:
                target = find_or_add_state(buffers, arc.target)
                sequence = new.rows[source, ALL_PATHS + 1].sequence
                if arc.label != NONE:
                    history = arc.target.history
                    sequence = extend_sequence(
                        buffers.sequences, sequence, arc.label, arc.lm_probability, history
                    )
                new.rows[target, ALL_PATHS + 1].sequence = sequence
                arcs.src[arc_count] = source
                arcs.dst[arc_count] = target
                arcs.score[arc_count] = np.log(weight)
                arc_count += 1
        source += 1
    return arc_count


@compile_kernel
def advance_static_search(
    static_graph: StaticGraph,
    weights: StaticGraphWeights,
    graph: SearchGraph,
    pruning: PruningOptions,
    buffers: SearchBuffers,
    frames: np.ndarray,
    frame_stats: np.ndarray,
    hypotheses: np.ndarray,
) -> int:
    """Process `frames` as `advance_search` does. `buffers` must have capacity for all states."""
    status, hmm_state_count = buffers.status[0], count_hmm_states(buffers.new)
    for t in range(len(frames)):
        # 1. Propagate the weights along all arcs, and multiply them by the emissions.
        advance_garbage_model(graph, buffers)
        max_mass = _propagate_weights(static_graph, weights, graph, buffers, frames[t])

        # 2. Commit words and normalise, using only the states that can affect the results.
        _gather_active_states(static_graph, weights, pruning, buffers, max_mass)
        if pruning.commit_threshold < 1:
            previous_committed = status.committed
            commit_words(buffers, pruning.commit_threshold)
            if status.committed != previous_committed:
                _gather_active_states(
                    static_graph,
                    weights,
                    pruning,
                    buffers,
                    _prune_conflicting_states(static_graph, weights, buffers, hmm_state_count),
                )
        total = prune_states(pruning, buffers)
        for index in range(len(weights.old)):
            weights.old[index] = normalize_weight(weights.new[index], total)
        compute_frame_results(graph, buffers, frame_stats[t:], hypotheses[t])
    return len(frames)


@compile_kernel
def _propagate_weights(
    static_graph: StaticGraph,
    weights: StaticGraphWeights,
    graph: SearchGraph,
    buffers: SearchBuffers,
    frame: np.ndarray,
) -> float:
    """Fill `weights.new` and `weights.masses` for `frame`, and return the maximum mass."""
    old, new, masses = weights
    unit_indices = static_graph.units
    hmm_state_count = count_hmm_states(buffers.new)
    for index in range(len(new)):
        new[index] = 0.0
    for arc in range(len(static_graph.src)):
        new[static_graph.dst[arc]] += (
            old[static_graph.src[arc]] * static_graph.arc_probabilities[arc]
        )

    max_score, max_reachable_score = fill_emissions(buffers, frame), -np.inf
    for index in range(len(new)):
        if new[index] > MIN_WEIGHT and frame[unit_indices[index]] > max_reachable_score:
            max_reachable_score = frame[unit_indices[index]]
            if max_reachable_score == max_score:
                break
    buffers.status[0].pruned_mass = max_mass = 0.0
    apply_garbage_emissions(graph, buffers, frame, max_reachable_score, max_score)
    for i in range(len(masses)):
        mass = 0.0
        for index in range(
            np.uint64(i * hmm_state_count), np.uint64(i * hmm_state_count + hmm_state_count)
        ):
            new[index] *= buffers.emissions[unit_indices[index]]
            mass += new[index]
        masses[i], max_mass = mass, max(max_mass, mass)
    return max_mass


@compile_kernel
def _gather_active_states(
    static_graph: StaticGraph,
    weights: StaticGraphWeights,
    pruning: PruningOptions,
    buffers: SearchBuffers,
    max_mass: float,
) -> None:
    """Copy the states that can affect `predictive` or `ended` to `buffers.new`.

    As in the beam search, a mass that is about to underflow is moved to the garbage model.
    """
    new, status, hmm_state_count = buffers.new, buffers.status[0], count_hmm_states(buffers.new)
    min_mass = max(pruning.min_mass_ratio, MIN_WEIGHT) * max_mass
    runner_up_bound = _compute_runner_up_bound(static_graph, weights)
    status.new_state_count, status.sequence_scale = 0, 1.0
    for i, mass in enumerate(weights.masses):
        if 0 < mass <= min_mass:
            status.pruned_mass += mass
            weights.masses[i] = 0.0
            for hmm_state in range(hmm_state_count):
                garbage_weights = buffers.old.garbage[1 + static_graph.states[i].token].weights
                garbage_weights[hmm_state] += weights.new[i * hmm_state_count + hmm_state]
                weights.new[i * hmm_state_count + hmm_state] = 0.0
        elif (
            mass > MIN_RELATIVE_MASS * max_mass
            or mass * static_graph.end_probabilities[i] > MIN_RELATIVE_MASS * runner_up_bound
        ):
            j, status.new_state_count = status.new_state_count, status.new_state_count + 1
            new.states[j] = static_graph.states[i]
            new.states[j].mass = new.states[j].max_sequence_mass = mass
            new.states[j].row_count = 2
            new.rows[j, ALL_PATHS + 1].sequence = static_graph.sequence_ids[i]
            # All paths into a grammar state have the same word sequence.
            for hmm_state in range(hmm_state_count):
                new.rows[j, ALL_PATHS].weights[hmm_state] = weights.new[
                    i * hmm_state_count + hmm_state
                ]
                new.rows[j, ALL_PATHS + 1].weights[hmm_state] = weights.new[
                    i * hmm_state_count + hmm_state
                ]


@compile_inline_helper
def _compute_runner_up_bound(static_graph: StaticGraph, weights: StaticGraphWeights) -> float:
    """Return a lower bound on the weight of the second-best sentence under `ended`."""
    best_sequence, best, second = NONE, 0.0, 0.0
    for i in static_graph.final_states:
        weight = weights.masses[i] * static_graph.end_probabilities[i]
        is_other = static_graph.sequence_ids[i] != best_sequence
        if weight > best:
            best_sequence, best, second = (
                static_graph.sequence_ids[i],
                weight,
                best if is_other else second,
            )
        elif weight > second and is_other:
            second = weight
    return second


@compile_inline_helper
def _prune_conflicting_states(
    static_graph: StaticGraph,
    weights: StaticGraphWeights,
    buffers: SearchBuffers,
    hmm_state_count: int,
) -> float:
    """Zero the states that conflict with the committed words. Return the maximum remaining mass."""
    status, nodes, max_mass = buffers.status[0], buffers.sequences.nodes, 0.0
    for i, mass in enumerate(weights.masses):
        if (
            mass
            and find_marked_ancestor(nodes, static_graph.sequence_ids[i], status.generation)
            < status.committed
        ):
            weights.masses[i] = 0.0
            for hmm_state in range(hmm_state_count):
                weights.new[i * hmm_state_count + hmm_state] = 0.0
        max_mass = max(max_mass, weights.masses[i])
    return max_mass
