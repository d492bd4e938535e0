"""The forward step of the garbage model, a token loop that `garbage_weights.py` defines.

It starts with the prior of out-of-grammar speech, and receives the weight of every pruned path. If
later audio matches none of the active words, the garbage model takes the posterior, so pruning a
hypothesis's competitors does not inflate its confidence.
"""

from typing import Any

import numpy as np

from ...compat.jit import compile_inline_helper
from ...graphs.topology import can_transition
from .garbage_weights import PRE_SPEECH, SPEECH
from .search_graph import END, SearchGraph
from .states import SearchBuffers, count_hmm_states, sum_weights


@compile_inline_helper
def advance_garbage_model(graph: SearchGraph, buffers: SearchBuffers) -> None:
    """Propagate the garbage weights along the loop's arcs. The caller applies the emissions."""
    old, new = buffers.old.garbage, buffers.new.garbage
    topology, rows, hmm_state_count = graph.topology, graph.garbage, count_hmm_states(buffers.old)
    pre_speech_weight = speech_weight = 0.0
    for index, row in enumerate(rows):
        weight = sum_weights(old[index]) * (row.token != graph.end_token)
        pre_speech_weight += weight * (row.group == PRE_SPEECH)
        speech_weight += weight * (row.group == SPEECH)
    for index, row in enumerate(rows):
        blocked_weight = 0.0  # of this row's paths that cannot start the same token again
        for next_hmm_state in range(hmm_state_count):
            new[index].weights[next_hmm_state] = 0.0
            for hmm_state in range(hmm_state_count):
                if can_transition(topology, row.token, hmm_state, next_hmm_state):
                    new[index].weights[next_hmm_state] += old[index].weights[hmm_state]
            can_repeat = topology.can_repeat[next_hmm_state] and row.can_repeat
            if not can_repeat and row.token != graph.end_token:
                blocked_weight += old[index].weights[next_hmm_state]
        for group, weight in enumerate((pre_speech_weight, speech_weight)):
            source_weight = max(weight - blocked_weight * (group == row.group), 0.0)
            new[index].weights[0] += row.entry_weights[group] * source_weight


@compile_inline_helper
def compute_garbage_masses(
    graph: SearchGraph, weights: np.ndarray, stats: Any
) -> tuple[float, float]:
    """Write the garbage model's share of the fields of `stats`, a `FRAME_STATS` record.

    Returns the weight of the rows that can be the result, under `predictive` and under `ended`.
    """
    topology, result_mass, final_result_mass = graph.topology, 0.0, 0.0
    stats.garbage_mass = stats.end_probability = stats.pre_speech_mass = stats.nonspeech_mass = 0.0
    for index, row in enumerate(graph.garbage):
        mass = sum_weights(weights[index])
        stats.garbage_mass += mass
        stats.end_probability += mass * row.end_weight
        stats.pre_speech_mass += mass * (row.group == PRE_SPEECH)
        result_mass += mass * row.can_be_result
        final_result_mass += mass * row.end_weight * row.can_be_result
        for hmm_state in range(len(weights[index].weights)):
            stats.nonspeech_mass += weights[index].weights[hmm_state] * (
                row.is_filler | topology.is_blank[hmm_state]
            )
    return result_mass, final_result_mass


@compile_inline_helper
def compute_overlap_mass(graph: SearchGraph, buffers: SearchBuffers) -> float:
    """Return the weight of other speech that has so far spelled the start of a sentence."""
    total = 0.0
    for i in range(buffers.status[0].state_count if len(graph.history_overlaps) else 0):
        state = buffers.old.states[i]
        weight = graph.history_overlaps[state.history] * graph.prefix_overlaps[state.prefix]
        total += state.mass * weight * (state.state_type != END)
    return total


@compile_inline_helper
def sum_rows(rows: np.ndarray) -> float:
    """Return the sum of the weights in `rows`. NumPy's sum would allocate."""
    total = 0.0
    for row in range(len(rows)):
        total += sum_weights(rows[row])
    return total
