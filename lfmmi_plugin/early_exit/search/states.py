"""The active states of one frame, their weights, and the word sequences that each tracks."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...compat.jit import compile_inline_helper, compute_hash_slot, int64
from ...graphs.topology import HmmTopology, get_unit_index
from .sequences import WordSequenceTree

STATE = np.dtype(
    [
        ("mass", np.float64),  # the weight, summed over the HMM states
        ("max_sequence_mass", np.float64),  # valid in a new state, once `mass` is set
        ("lookahead", np.float64),  # the LM look-ahead factor that `mass` includes
        ("history", np.int32),
        ("state_type", np.int32),
        ("token", np.int32),
        ("prefix", np.int32),  # the word's tokens so far, as an index into `SearchGraph.prefixes`
        ("spelling_state", np.int32),  # in an unknown word, the state of the spelling model
        ("row_count", np.int32),  # rows used in `ActiveStates.rows`: 1 + the tracked sequences
    ],
    align=True,
)
STATUS = np.dtype(
    [
        ("min_mass_ratio", np.float64),  # the last frame's cutoff, relative to its maximum mass
        ("max_mass", np.float64),  # the running maximum in the frame being built
        ("pruned_mass", np.float64),  # the mass pruned from the frame being built
        ("retained_fraction", np.float64),  # the product over frames of the unpruned mass fraction
        ("sequence_scale", np.float64),  # factored out of the sequence weights, against underflow
        ("state_count", np.int64),
        ("new_state_count", np.int64),
        ("generation", np.int64),  # incremented to invalidate all scratch data
        ("committed", np.int64),  # the index of the committed sequence
        ("pause", np.int64),  # as in `Trace`
        ("is_full", np.int64),  # whether the frame being built exceeded a buffer's capacity
    ]
)
# The rank range of the spellings that paths of one sequence have partly emitted.
BRANCH = np.dtype(
    [
        ("weight", np.float64),  # excludes the LM look-ahead, and includes the enclosing branches
        ("prefix", np.int32),  # as in `STATE`
        ("first_rank", np.int32),  # starts the range of the spellings that extend `prefix`
        ("end_rank", np.int32),
        ("enclosing", np.int32),  # the sequence's smallest branch that contains this one, or NONE
    ]
)
ALL_PATHS = 0  # the row of `ActiveStates.rows` that holds the sum over all paths


@cache
def make_row_dtype(hmm_state_count: int) -> np.dtype:
    """Return the dtype of `ActiveStates.rows`, and of `garbage`, which leaves `sequence` unused.

    `hmm_state_count` is part of the type, so the compiler unrolls every loop over the HMM states.
    """
    return np.dtype([("weights", np.float64, (hmm_state_count,)), ("sequence", np.int64)])


class PruningOptions(NamedTuple):
    min_mass_ratio: float  # the cutoff, relative to the best state's mass: exp(-beam)
    max_active: int
    max_tokens: int  # tokens that may start in one frame, or 0 for no limit
    max_sequences: int  # sequences per state
    commit_threshold: float  # the posterior at which a word is committed; infinity disables it
    garbage_prior: float  # the prior probability of out-of-grammar speech
    can_reject: bool  # whether other speech can be the result, or only lowers confidences


class ActiveStates(NamedTuple):
    """The states of one frame: at most N, each with P HMM states and K sequences."""

    states: np.ndarray  # (N,) `STATE`
    rows: np.ndarray  # (N, 1 + K) P weights for `ALL_PATHS`, then P for each sequence
    garbage: np.ndarray  # P weights for each row of `SearchGraph.garbage`


class SearchBuffers(NamedTuple):
    status: np.ndarray  # one `STATUS`
    old: ActiveStates  # the last completed frame
    new: ActiveStates  # the frame being built
    sequences: WordSequenceTree
    cache: np.ndarray  # `CACHE_ENTRY`
    # The remaining fields are scratch buffers.
    hash_table: np.ndarray  # a hash table of the new states: `generation << 32 | index`
    emissions: np.ndarray  # (V,)
    candidate_tokens: np.ndarray  # that may start in this frame; sorted by emission under a beam
    arcs: np.ndarray  # the outgoing arcs of one state
    indices: np.ndarray  # (N,) state indices
    masses: np.ndarray  # (N,) the masses of the new states, contiguous for fast scans
    active_sequences: np.ndarray  # (N * K,) the sequences with nonzero weight
    branches: np.ndarray  # (N * K,) the `BRANCH` records of `active_sequences`


@compile_inline_helper
def count_hmm_states(frame: ActiveStates) -> int:
    """Return the number of HMM states per token, which is a compile-time constant."""
    return len(frame.rows[0, ALL_PATHS].weights)


@compile_inline_helper
def find_or_add_state(buffers: SearchBuffers, key: Any) -> int:
    """Return the index of the new state that equals `key`. If absent, add it with weight 0."""
    status, new, table = buffers.status[0], buffers.new, buffers.hash_table
    word_position = int64(key.prefix) + (int64(key.spelling_state) << 20)
    slot = compute_hash_slot(
        (int64(key.history) << 20) + key.token * 8 + key.state_type, word_position, len(table)
    )
    while table[slot] >> 32 == status.generation:
        index = table[slot] & 0xFFFFFFFF
        state = new.states[index]
        if (
            state.history == key.history
            and state.prefix == key.prefix
            and state.token == key.token
            and state.state_type == key.state_type
            and state.spelling_state == key.spelling_state
        ):
            return index
        slot = (slot + 1) & (len(table) - 1)
    index, status.new_state_count = status.new_state_count, status.new_state_count + 1
    table[slot] = status.generation << 32 | index
    new.states[index] = key
    new.states[index].row_count = 1
    for hmm_state in range(count_hmm_states(new)):
        new.rows[index, ALL_PATHS].weights[hmm_state] = 0.0
    return index


@compile_inline_helper
def add_sequence(
    topology: HmmTopology, buffers: SearchBuffers, index: int, sequence: int, weight: float
) -> None:
    """Add `weight` to `sequence` in HMM state 0 of the new state `index`.

    If that state has no free row, the sequence with the lowest mass is evicted.
    """
    state, rows = buffers.new.states[index], buffers.new.rows[index]
    target = int64(state.row_count)
    for k in range(1, target):
        if rows[k].sequence == sequence:
            rows[k].weights[0] += weight
            return
    if target < len(rows):
        state.row_count += 1
    else:
        target = ALL_PATHS
        min_mass = weight * buffers.emissions[get_unit_index(topology, state.token, 0)]
        for k in range(1, len(rows)):
            mass = compute_emitted_mass(topology, buffers, state.token, rows[k])
            target, min_mass = k if mass < min_mass else target, min(min_mass, mass)
        if target == ALL_PATHS:
            return
    rows[target].sequence = sequence
    for hmm_state in range(count_hmm_states(buffers.new)):
        rows[target].weights[hmm_state] = 0.0 if hmm_state else weight


@compile_inline_helper
def compute_emitted_mass(
    topology: HmmTopology, buffers: SearchBuffers, token: int, row: Any
) -> float:
    """Return the mass of a new state's `row` after multiplication by the frame's emissions."""
    total = 0.0
    for hmm_state in range(len(row.weights)):
        total += (
            row.weights[hmm_state] * buffers.emissions[get_unit_index(topology, token, hmm_state)]
        )
    return total


@compile_inline_helper
def sum_weights(row: Any) -> float:
    total = row.weights[0]
    for hmm_state in range(1, len(row.weights)):
        total += row.weights[hmm_state]
    return total
