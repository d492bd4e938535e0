"""The forward step of the beam search, for one frame of scores."""

from typing import Any

import numpy as np

from ...compat.jit import compile_inline_helper
from ...graphs.topology import HmmTopology, can_start_token, can_transition, get_unit_index
from .arcs import list_arcs
from .commit import commit_words
from .garbage_model import advance_garbage_model, sum_rows
from .normalized_lm import NONE
from .search_graph import SearchGraph
from .sequences import extend_sequence
from .states import (
    ALL_PATHS,
    PruningOptions,
    SearchBuffers,
    add_sequence,
    compute_emitted_mass,
    count_hmm_states,
    find_or_add_state,
    sum_weights,
)

MIN_WEIGHT = 1e-280  # Smaller weights would become denormal, which is slow and loses precision.
# The maximum ratio of garbage mass to state mass. It keeps the states above `MIN_WEIGHT`.
_MAX_GARBAGE_RATIO = 1e100


@compile_inline_helper
def process_frame(
    graph: SearchGraph, pruning: PruningOptions, buffers: SearchBuffers, frame: np.ndarray
) -> bool:
    """Advance `buffers.old` by `frame`. If a buffer is full, return False without advancing."""
    status, states = buffers.status[0], buffers.old.states[: buffers.status[0].state_count]
    status.generation += 1
    status.new_state_count = status.is_full = 0
    status.max_mass = status.pruned_mass = 0.0

    # 1. Expand the transitions within each token.
    max_score = fill_emissions(buffers, frame)
    _expand_self_loops(graph.topology, buffers)
    advance_garbage_model(graph, buffers)

    # 2. Select the tokens that can start within the beam, at least from the best state.
    best_index, best_mass = 0, 0.0
    for i in range(len(states)):
        best_index = i if states[i].mass > best_mass else best_index
        best_mass = max(best_mass, states[i].mass)
    min_emission = status.min_mass_ratio * status.max_mass / best_mass
    candidate_count, excluded_emission = _select_candidate_tokens(
        graph, pruning, buffers, min_emission
    )

    # 3. Expand the arcs that start a token. The best state is first, to raise the cutoff early.
    for position in range(len(states)):
        source = best_index if position == 0 else 0 if position == best_index else position
        mass, token_count = states[source].mass, 0 if pruning.max_tokens else candidate_count
        # The minimum emission that keeps a path from this state within the beam.
        threshold = status.min_mass_ratio * status.max_mass / mass
        while (
            token_count < candidate_count
            and _get_emission(graph, buffers, buffers.candidate_tokens[token_count]) >= threshold
        ):
            token_count += 1
        # Estimate the pruned mass by assuming a uniform LM probability for the skipped tokens.
        skipped_emission = (candidate_count - token_count) * threshold + excluded_emission
        status.pruned_mass += mass * skipped_emission / graph.num_tokens
        if token_count:
            arc_count = list_arcs(
                graph, buffers, states[source], buffers.candidate_tokens[:token_count]
            )
            for arc in range(arc_count):
                _expand_arc(graph, buffers, source, buffers.arcs[arc])
    if status.is_full:
        return False

    # 4. Multiply by the emissions, and prune.
    _apply_emissions(graph, buffers, frame, max_score)
    if pruning.commit_threshold < 1:
        commit_words(buffers, pruning.commit_threshold)
    prune_states(pruning, buffers)
    return True


@compile_inline_helper
def fill_emissions(buffers: SearchBuffers, frame: np.ndarray) -> float:
    """Set `buffers.emissions` relative to the maximum score of `frame`, and return that score."""
    max_score = -np.inf
    for score in frame:
        max_score = max(max_score, score)
    for unit in range(len(frame)):
        buffers.emissions[unit] = np.exp(frame[unit] - max_score) if max_score > -np.inf else 0.0
    return max_score


@compile_inline_helper
def _get_emission(graph: SearchGraph, buffers: SearchBuffers, token: int) -> float:
    return buffers.emissions[get_unit_index(graph.topology, token, 0)]


@compile_inline_helper
def _select_candidate_tokens(
    graph: SearchGraph, pruning: PruningOptions, buffers: SearchBuffers, min_emission: float
) -> tuple[int, float]:
    """Fill `buffers.candidate_tokens`, and return their count and the others' summed emission.

    Tokens below `min_emission` come last, and stay unsorted if all tokens fit in `max_tokens`.
    """
    candidate_count = 0
    excluded_emission = 0.0
    max_tokens = pruning.max_tokens
    candidates = buffers.candidate_tokens
    # An insertion sort that retains the top `max_tokens`. With no limit, nothing is sorted.
    token_count = len(graph.topology.unit_indices) - 1
    for token in range(token_count):
        emission, index = _get_emission(graph, buffers, token), candidate_count
        is_sorted = max_tokens and (token_count > max_tokens or emission >= min_emission)
        while (
            is_sorted and index and emission > _get_emission(graph, buffers, candidates[index - 1])
        ):
            candidates[index] = candidates[index - 1]
            index -= 1
        candidates[index] = token
        if candidate_count < max_tokens or not max_tokens:
            candidate_count += 1
        else:
            excluded_emission += _get_emission(graph, buffers, candidates[candidate_count])
    return candidate_count, excluded_emission


@compile_inline_helper
def _expand_self_loops(topology: HmmTopology, buffers: SearchBuffers) -> None:
    """Copy each old state to the new state of the same index, and apply its HMM transitions."""
    old = buffers.old
    new = buffers.new
    status = buffers.status[0]
    hmm_state_count = count_hmm_states(buffers.old)
    for i in range(status.state_count):
        state = old.states[i]
        find_or_add_state(buffers, state)
        new.states[i].row_count, token = state.row_count, state.token
        for k in range(state.row_count):
            source, target = old.rows[i, k], new.rows[i, k]
            target.sequence = source.sequence
            for next_hmm_state in range(hmm_state_count):
                total = 0.0
                for hmm_state in range(hmm_state_count):
                    if can_transition(topology, token, hmm_state, next_hmm_state):
                        total += source.weights[hmm_state]
                target.weights[next_hmm_state] = total
        status.max_mass = max(
            status.max_mass, compute_emitted_mass(topology, buffers, token, new.rows[i, ALL_PATHS])
        )


@compile_inline_helper
def _expand_arc(graph: SearchGraph, buffers: SearchBuffers, source: int, arc: Any) -> None:
    """Propagate the old state `source` along `arc`, unless the result is outside the beam."""
    status, new, target, topology = buffers.status[0], buffers.new, arc.target, graph.topology
    state, rows, sequences = buffers.old.states[source], buffers.old.rows[source], buffers.sequences
    weight = arc.weight * target.lookahead / state.lookahead
    path_weight = weight * _sum_outgoing_weight(
        topology, state.token, rows[ALL_PATHS], target.token
    )
    mass = path_weight * _get_emission(graph, buffers, target.token)
    if not path_weight or mass < status.min_mass_ratio * status.max_mass:
        new.garbage[1 + target.token].weights[0] += path_weight
        status.pruned_mass += mass
        return
    status.is_full |= status.new_state_count == len(new.states)
    status.is_full |= sequences.size[0] + state.row_count - 1 > len(sequences.nodes)
    if status.is_full:
        return
    index = find_or_add_state(buffers, target)
    new.rows[index, ALL_PATHS].weights[0] += path_weight
    status.max_mass = max(status.max_mass, mass)
    for k in range(1, state.row_count):
        sequence_weight = weight * _sum_outgoing_weight(
            topology, state.token, rows[k], target.token
        )
        if sequence_weight:
            sequence = rows[k].sequence
            if arc.label != NONE:
                sequence = extend_sequence(
                    sequences, sequence, arc.label, arc.lm_probability, target.history
                )
            add_sequence(topology, buffers, index, sequence, sequence_weight)


@compile_inline_helper
def _sum_outgoing_weight(topology: HmmTopology, token: int, row: Any, next_token: int) -> float:
    """Return the weight of `row` in the HMM states of `token` that `next_token` may follow."""
    total = 0.0
    for hmm_state in range(len(row.weights)):
        if can_start_token(topology, token, hmm_state, next_token):
            total += row.weights[hmm_state]
    return total


@compile_inline_helper
def _apply_emissions(
    graph: SearchGraph, buffers: SearchBuffers, frame: np.ndarray, max_score: float
) -> None:
    """Multiply the new weights by the emissions. `max_score` is the maximum of `frame`."""
    new = buffers.new
    state_count = buffers.status[0].new_state_count
    unit_indices = graph.topology.unit_indices
    max_reachable_score, hmm_state_count = -np.inf, count_hmm_states(new)
    for i in range(state_count):
        for hmm_state in range(hmm_state_count):
            if new.rows[i, ALL_PATHS].weights[hmm_state] > MIN_WEIGHT:
                max_reachable_score = max(
                    max_reachable_score, frame[unit_indices[1 + new.states[i].token, hmm_state]]
                )
        if max_reachable_score == max_score:
            break
    apply_garbage_emissions(graph, buffers, frame, max_reachable_score, max_score)
    for i in range(state_count):
        state, max_sequence_mass = new.states[i], 0.0
        for k in range(state.row_count):
            for hmm_state in range(hmm_state_count):
                new.rows[i, k].weights[hmm_state] *= buffers.emissions[
                    unit_indices[1 + state.token, hmm_state]
                ]
            max_sequence_mass = max(
                max_sequence_mass, sum_weights(new.rows[i, k]) if k != ALL_PATHS else 0.0
            )
        state.mass, state.max_sequence_mass = sum_weights(new.rows[i, ALL_PATHS]), max_sequence_mass


@compile_inline_helper
def apply_garbage_emissions(
    graph: SearchGraph,
    buffers: SearchBuffers,
    frame: np.ndarray,
    max_reachable_score: float,
    max_score: float,
) -> None:
    """Rescale the emissions, and set the old garbage weights to the new ones times the emissions.

    The emissions become relative to the best unit that any path reaches, so that scores of any
    magnitude stay in range. `max_reachable_score` is the maximum over the units that the states
    reach, and `max_score` is the maximum of `frame`.
    """
    garbage = buffers.new.garbage
    emissions = buffers.emissions
    unit_indices = graph.topology.unit_indices
    hmm_state_count = count_hmm_states(buffers.new)
    for row in range(len(garbage) if max_reachable_score < max_score else 0):
        for hmm_state in range(hmm_state_count):
            if garbage[row].weights[hmm_state] > MIN_WEIGHT:
                unit = unit_indices[1 + graph.garbage[row].token, hmm_state]
                max_reachable_score = max(max_reachable_score, frame[unit])
    if -np.inf < max_reachable_score < max_score:
        for unit in range(len(frame)):
            emissions[unit] = np.exp(min(frame[unit] - max_reachable_score, 0.0))
        buffers.status[0].pruned_mass *= np.exp(min(max_score - max_reachable_score, 100.0))
    for row in range(len(garbage)):
        for hmm_state in range(hmm_state_count):
            buffers.old.garbage[row].weights[hmm_state] = (
                garbage[row].weights[hmm_state]
                * emissions[unit_indices[1 + graph.garbage[row].token, hmm_state]]
            )


@compile_inline_helper
def prune_states(pruning: PruningOptions, buffers: SearchBuffers) -> float:
    """Copy the states within the beam to `buffers.old`, and move the rest to the garbage model.

    All weights are divided by their sum, which is returned. The sequence weights are divided by
    their maximum.
    """
    old, new, status = buffers.old, buffers.new, buffers.status[0]
    states = new.states[: status.new_state_count]
    masses = buffers.masses[: status.new_state_count]
    max_mass = 0.0
    for i, state in enumerate(states):
        masses[i], max_mass = state.mass, max(max_mass, state.mass)
    low, high = _compute_cutoffs(pruning, masses, max_mass)
    free_slots = pruning.max_active - _count_masses_above(masses, high)
    # An arc of the next frame would not survive far below this frame's cutoff.
    status.min_mass_ratio = (
        max(pruning.min_mass_ratio, low / max_mass / 10) if max_mass else pruning.min_mass_ratio
    )

    # 1. Select the states.
    state_count, retained_mass, max_sequence_mass = 0, 0.0, 0.0
    for i, state in enumerate(states):
        if state.mass > high or (state.mass > low and free_slots > 0):
            free_slots -= state.mass <= high
            buffers.indices[state_count], state_count = i, state_count + 1
            retained_mass = retained_mass + state.mass
            max_sequence_mass = max(max_sequence_mass, state.max_sequence_mass)
        else:
            status.pruned_mass += state.mass
            for hmm_state in range(count_hmm_states(new)):
                old.garbage[1 + state.token].weights[hmm_state] += new.rows[i, ALL_PATHS].weights[
                    hmm_state
                ]
    if status.pruned_mass:
        status.retained_fraction *= retained_mass / (retained_mass + status.pruned_mass)

    # 2. Each out-of-vocabulary word raises the garbage mass relative to the states. Unless the
    #    search can reject, cap that ratio, or the states would underflow and lose the transcript.
    garbage_mass, garbage_scale = sum_rows(old.garbage), 1.0
    if not pruning.can_reject and 0 < _MAX_GARBAGE_RATIO * retained_mass < garbage_mass:
        garbage_scale = _MAX_GARBAGE_RATIO * retained_mass / garbage_mass

    # 3. Normalise.
    total = retained_mass + garbage_scale * garbage_mass
    status.state_count = state_count
    status.sequence_scale = status.sequence_scale * (max_sequence_mass / total if total else 0.0)
    for i in range(state_count):
        _copy_surviving_state(
            buffers, i, pruning.min_mass_ratio * max_mass, total, max_sequence_mass
        )
    for row in range(len(old.garbage)):
        for hmm_state in range(count_hmm_states(old)):
            old.garbage[row].weights[hmm_state] = normalize_weight(
                garbage_scale * old.garbage[row].weights[hmm_state], total
            )
    return total


@compile_inline_helper
def _copy_surviving_state(
    buffers: SearchBuffers, index: int, cutoff: float, total: float, max_sequence_mass: float
) -> None:
    """Copy the new state `buffers.indices[index]` to the old state `index`, and normalise it.

    A sequence is dropped unless `state.mass * its mass / state.max_sequence_mass > cutoff`.
    """
    buffers.old.states[index] = buffers.new.states[buffers.indices[index]]
    source, target = buffers.new.rows[buffers.indices[index]], buffers.old.rows[index]
    state, row_count = buffers.old.states[index], 1
    min_mass = cutoff / state.mass * state.max_sequence_mass
    for hmm_state in range(count_hmm_states(buffers.old)):
        target[ALL_PATHS].weights[hmm_state] = normalize_weight(
            source[ALL_PATHS].weights[hmm_state], total
        )
    for k in range(1, state.row_count):
        target[row_count].sequence = source[k].sequence
        for hmm_state in range(count_hmm_states(buffers.old)):
            target[row_count].weights[hmm_state] = normalize_weight(
                source[k].weights[hmm_state], max_sequence_mass
            )
        row_count += sum_weights(source[k]) > min_mass
    state.mass, state.row_count = state.mass / total, row_count


@compile_inline_helper
def _compute_cutoffs(
    pruning: PruningOptions, masses: np.ndarray, max_mass: float
) -> tuple[float, float]:
    """Return the cutoffs `(low, high)` for `masses`.

    All states above `high` survive. States between the two survive up to `pruning.max_active`.
    """
    low, high = max(pruning.min_mass_ratio, MIN_WEIGHT) * max_mass, max_mass
    if len(masses) > pruning.max_active and _count_masses_above(masses, low) > pruning.max_active:
        for _ in range(12):  # bisection, in the log domain
            middle = np.sqrt(low) * np.sqrt(high)
            if _count_masses_above(masses, middle) > pruning.max_active:
                low = middle
            else:
                high = middle
    return low, high


@compile_inline_helper
def _count_masses_above(masses: np.ndarray, cutoff: float) -> int:
    state_count = 0
    for i in range(len(masses)):
        state_count += masses[i] > cutoff
    return state_count


@compile_inline_helper
def normalize_weight(weight: float, total: float) -> float:
    return weight / total if weight > MIN_WEIGHT * total else 0.0
