"""Committing words, and pruning the sequences that conflict with them."""

import numpy as np

from ...compat.jit import compile_inline_helper, int64
from .garbage_model import sum_rows
from .search_graph import BEFORE_SEPARATOR
from .sequences import is_word_end
from .states import ALL_PATHS, SearchBuffers, count_hmm_states, sum_weights

MAX_PENDING_WORDS = 20  # A word is committed regardless of its posterior after this many more.


@compile_inline_helper
def commit_words(buffers: SearchBuffers, threshold: float) -> None:
    """Commit the longest prefix of the best new sequence whose posterior reaches `threshold`."""
    new, status, nodes = buffers.new, buffers.status[0], buffers.sequences.nodes

    # 1. Mark the best sequence and its ancestors, back to the last committed word.
    best_sequence, max_mass = int64(status.committed), 0.0
    for i in range(status.new_state_count):
        for k in range(1, new.states[i].row_count * (new.states[i].max_sequence_mass > max_mass)):
            mass = sum_weights(new.rows[i, k])
            if mass > max_mass:
                best_sequence, max_mass = new.rows[i, k].sequence, mass
    status.generation += 1
    node = best_sequence
    while node >= status.committed:  # A sequence has a higher index than its ancestors.
        nodes[node].visited, nodes[node].boundary_mass = status.generation, 0.0
        node = int64(nodes[node].parent)

    # 2. Add each sequence's mass to its nearest marked ancestor.
    total = sum_rows(buffers.old.garbage) / status.sequence_scale
    for i in range(status.new_state_count):
        for k in range(1, new.states[i].row_count):
            mass, node = sum_weights(new.rows[i, k]), new.rows[i, k].sequence
            if new.states[i].state_type == BEFORE_SEPARATOR and node != status.committed:
                node = int64(nodes[node].parent)  # Another letter could still extend the last word.
            nodes[find_marked_ancestor(nodes, node, status.generation)].boundary_mass += mass
            total += mass

    # 3. Ascend the marked nodes until `prefix_mass` reaches the threshold, or `pending_count`
    #    reaches `MAX_PENDING_WORDS`.
    node, prefix_mass, pending_count = best_sequence, 0.0, 0
    while node != status.committed:
        prefix_mass += nodes[node].boundary_mass
        if is_word_end(nodes[node].label):
            if prefix_mass >= threshold * total or pending_count == MAX_PENDING_WORDS:
                _prune_conflicting_sequences(buffers, node)
                return
            pending_count += 1
        node = int64(nodes[node].parent)


@compile_inline_helper
def find_marked_ancestor(nodes: np.ndarray, node: int, generation: int) -> int:
    node = int64(node)
    while nodes[node].visited != generation:
        node = int64(nodes[node].parent)
    return node


@compile_inline_helper
def _prune_conflicting_sequences(buffers: SearchBuffers, committed: int) -> None:
    """Keep only the sequences that extend `committed`, and set each state's weight to their sum."""
    new, status, nodes = buffers.new, buffers.status[0], buffers.sequences.nodes
    status.committed, hmm_state_count = committed, count_hmm_states(new)
    for i in range(status.new_state_count):
        state, rows, row_count = new.states[i], new.rows[i], 1
        state.max_sequence_mass = 0.0
        for hmm_state in range(hmm_state_count):
            rows[ALL_PATHS].weights[hmm_state] = 0.0
        for k in range(1, state.row_count):
            if find_marked_ancestor(nodes, rows[k].sequence, status.generation) >= committed:
                rows[row_count] = rows[k]
                row_count += 1
                state.max_sequence_mass = max(state.max_sequence_mass, sum_weights(rows[k]))
                for hmm_state in range(hmm_state_count):
                    rows[ALL_PATHS].weights[hmm_state] += (
                        rows[k].weights[hmm_state] * status.sequence_scale
                    )
        state.mass, state.row_count = sum_weights(rows[ALL_PATHS]), row_count
