"""Allocation, initialisation and garbage collection of the search buffers."""

from typing import Any

import numpy as np

from ...compat.jit import compile_kernel
from ...graphs.topology import NO_TOKEN
from ...utils.validation import LFMMIError
from .arcs import ARC, compute_max_arcs
from .cache import CACHE_ENTRY, CACHE_SIZE
from .search_graph import EMPTY_PREFIX, START, SearchGraph
from .sequences import (
    WordSequenceTree,
    clear_hash_table,
    compact_sequences,
    create_sequence_tree,
    rebuild_hash_table,
)
from .states import (
    BRANCH,
    STATE,
    STATUS,
    ActiveStates,
    PruningOptions,
    SearchBuffers,
    make_row_dtype,
)

MAX_WEIGHTS = 50_000_000  # per frame, over all states and sequences
INITIAL_CAPACITY = 256  # states


def create_search_buffers(
    graph: SearchGraph, pruning: PruningOptions, capacity: int, sequences: WordSequenceTree
) -> SearchBuffers:
    """Create the buffers for `capacity` states, with only the start state active."""
    status = np.zeros(1, STATUS)
    initial_status = status[0]
    initial_status["min_mass_ratio"] = pruning.min_mass_ratio
    initial_status["retained_fraction"] = 1
    initial_status["sequence_scale"] = 1
    initial_status["state_count"] = 1
    initial_status["pause"] = -1  # `compute_initial_results` increments it to 0.
    buffer_fields = allocate_state_buffers(graph, pruning, capacity)
    old = buffer_fields["old"]
    start, mass = old.states[0], 1 - pruning.garbage_prior
    start["mass"], start["lookahead"], start["history"] = mass, 1, graph.lm.scorer.start
    start["state_type"], start["token"], start["prefix"] = START, NO_TOKEN, EMPTY_PREFIX
    start["row_count"] = 2  # The start state tracks sequence 0.
    old.rows["weights"][0, :2, 0], old.garbage["weights"][0, 0] = mass, pruning.garbage_prior
    candidates = np.zeros(graph.num_tokens + 2, np.int64)
    arcs = np.empty(compute_max_arcs(graph), ARC)
    buffer_fields |= {
        "emissions": np.empty(graph.num_outputs),
        "cache": np.zeros(CACHE_SIZE, CACHE_ENTRY),
    }
    return SearchBuffers(
        status, sequences=sequences, candidate_tokens=candidates, arcs=arcs, **buffer_fields
    )


def allocate_state_buffers(
    graph: SearchGraph, pruning: PruningOptions, capacity: int
) -> dict[str, Any]:
    """Allocate the fields of `SearchBuffers` whose sizes depend on the state `capacity`."""
    garbage_row_count, hmm_state_count = len(graph.garbage), len(graph.topology.is_blank)
    max_sequences = pruning.max_sequences
    if capacity * (1 + max_sequences) * hmm_state_count > MAX_WEIGHTS:
        raise LFMMIError(
            f"The search requires more than {MAX_WEIGHTS:,} weights per frame for its "
            f"active word sequences: {capacity * (1 + max_sequences) * hmm_state_count:,}. "
            "Lower beam or max_active."
        )
    old, new = (
        ActiveStates(
            np.zeros(capacity, STATE),
            np.zeros((capacity, 1 + max_sequences), make_row_dtype(hmm_state_count)),
            np.zeros(garbage_row_count, make_row_dtype(hmm_state_count)),
        )
        for _ in range(2)
    )
    return {
        "old": old,
        "new": new,
        "hash_table": np.zeros(2 * capacity, np.int64),
        "indices": np.empty(capacity, np.int64),
        "masses": np.empty(capacity),
        "active_sequences": np.empty(capacity * max_sequences, np.int64),
        "branches": np.empty(capacity * max_sequences, BRANCH),
    }


def garbage_collect_sequences(buffers: SearchBuffers, must_grow: bool) -> SearchBuffers:
    """Remove the sequences that no state tracks, and renumber the remaining ones.

    The tree's capacity is doubled if `must_grow`, or if more than a quarter of it stays in use.
    """
    sequences = buffers.sequences
    _remove_unused_sequences(sequences, buffers.status, buffers.old.states, buffers.old.rows)
    if must_grow or 4 * sequences.size[0] > len(sequences.nodes):
        node_count, resized = sequences.size[0], create_sequence_tree(2 * len(sequences.nodes), 0)
        resized.nodes[:node_count] = sequences.nodes[:node_count]
        resized.size[0], sequences = node_count, resized
    rebuild_hash_table(sequences)
    return buffers._replace(sequences=sequences)


@compile_kernel
def _remove_unused_sequences(
    sequences: WordSequenceTree, statuses: np.ndarray, states: np.ndarray, rows: np.ndarray
) -> None:
    status, new_indices = statuses[0], sequences.hash_table
    clear_hash_table(sequences)
    new_indices[status.committed] = 0
    for i in range(status.state_count):
        for k in range(1, states[i].row_count):
            new_indices[rows[i, k].sequence] = 0
    compact_sequences(sequences)
    status.committed = new_indices[status.committed]
    for i in range(status.state_count):
        for k in range(1, states[i].row_count):
            rows[i, k].sequence = new_indices[rows[i, k].sequence]
