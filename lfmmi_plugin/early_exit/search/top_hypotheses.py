"""Extraction of the two most probable sentences from the active states.

Under `ended`, a sentence's weight is the weight of its paths at a word boundary, times the LM's
end probability there. Under `predictive`, every path that is a prefix of the sentence contributes.
The sum of these contributions is the sentence's *support*:

    P(W | frames) = sum over those paths of weight * P(the rest of W | the path's words).

Candidates are inserted into a `TOP_TWO` record. A sentence may be inserted from several of its
prefixes. The longest prefix counts all the support, and so gives the highest value.
"""

from typing import Any

import numpy as np

from ...compat.jit import compile_inline_helper, compile_kernel, int64
from .cache import get_max_completion, get_word_probability
from .garbage_model import compute_garbage_masses, compute_overlap_mass
from .normalized_lm import (
    NONE,
    TOP_TWO,
    find_entries,
    find_entry_above,
    follow_backoff,
    prepend_to_fingerprint,
    update_top_two,
)
from .search_graph import END, KNOWN_WORD, START, UNKNOWN_WORD, SearchGraph
from .sequences import is_word_end
from .states import ALL_PATHS, PruningOptions, SearchBuffers, count_hmm_states, sum_weights
from .step import process_frame

# A hypothesis consists of `sequence`, `word`, and the best completion after `next_history`.
BEST_HYPOTHESIS = np.dtype([*TOP_TWO, ("sequence", np.int64)])
FRAME_STATS = np.dtype(
    [
        ("end_probability", np.float64),
        ("nonspeech_mass", np.float64),  # the mass of the paths on a blank or between words
        ("pre_speech_mass", np.float64),  # the mass of the paths on which no word has started
        ("garbage_mass", np.float64),
        ("retained_fraction", np.float64),
        ("committed", np.int64),
        ("pause", np.int64),
    ]
)

# Under `predictive`, weights below this fraction of the best sequence's are ignored. Without a beam
# most are that low, and computing their support would take ten times as long as the search.
MIN_RELATIVE_MASS = 1e-18


@compile_kernel
def advance_search(
    graph: SearchGraph,
    pruning: PruningOptions,
    buffers: SearchBuffers,
    frames: np.ndarray,
    frame_stats: np.ndarray,
    hypotheses: np.ndarray,
) -> int:
    """Process `frames` until a buffer is full, and return the number of frames processed.

    Each frame's results are written to its row of `frame_stats` and `hypotheses`.
    """
    for t in range(len(frames)):
        if not process_frame(graph, pruning, buffers, frames[t]):
            return t
        compute_frame_results(graph, buffers, frame_stats[t:], hypotheses[t])
    return len(frames)


@compile_kernel
def compute_initial_results(
    graph: SearchGraph,
    buffers: SearchBuffers,
    frame_stats: np.ndarray,
    hypotheses: np.ndarray,
) -> None:
    """Run `compute_frame_results` from Python, before the first frame."""
    compute_frame_results(graph, buffers, frame_stats, hypotheses)


@compile_inline_helper
def compute_frame_results(
    graph: SearchGraph,
    buffers: SearchBuffers,
    frame_stats: np.ndarray,
    hypotheses: np.ndarray,
) -> None:
    """Write the last frame's results to `frame_stats[0]` and `hypotheses` (predictive, ended)."""
    status, stats, garbage = buffers.status[0], frame_stats[0], buffers.old.garbage
    predictive, ended, eos = hypotheses[0], hypotheses[1], graph.lm.scorer.eos
    result_mass, final_result_mass = compute_garbage_masses(graph, garbage, stats)
    garbage_final_mass = stats.end_probability
    stats.retained_fraction = status.retained_fraction
    stats.committed = status.committed
    _accumulate_state_masses(graph, buffers, stats)
    stats.pause = status.pause = status.pause + 1 if stats.nonspeech_mass > 0.5 else 0
    for hypothesis in hypotheses:
        hypothesis.best = hypothesis.second = 0.0
        hypothesis.fingerprint[0] = hypothesis.fingerprint[1] = 0
        hypothesis.word, hypothesis.sequence = eos, status.committed
    ended.sequence = NONE

    active_count, min_depth = _collect_active_sequences(graph, buffers, stats)
    active, nodes = buffers.active_sequences[:active_count], buffers.sequences.nodes
    _build_branches(graph, buffers, active)
    for sequence in active:
        node = nodes[sequence]
        if update_top_two(ended, node.final_mass, node.fingerprint, eos, 0):
            ended.sequence = sequence
        if node.boundary_mass or node.end_token_mass or node.first_branch < node.end_branch:
            _add_completion_candidates(graph, buffers, predictive, sequence, min_depth)
    for sequence in active:  # This runs last, because a high `second` prunes most words.
        _add_partial_word_candidates(graph, buffers, predictive, sequence, min_depth)

    overlap_mass = compute_overlap_mass(graph, buffers)  # It is not part of the frame's sum of 1.
    total, stats.garbage_mass = 1 + overlap_mass, stats.garbage_mass + overlap_mass
    _normalize_posteriors(
        buffers, predictive, total, stats.garbage_mass, result_mass + overlap_mass
    )
    _normalize_posteriors(
        buffers, ended, stats.end_probability, garbage_final_mass, final_result_mass
    )
    stats.garbage_mass /= total
    stats.end_probability /= total


@compile_inline_helper
def _normalize_posteriors(
    buffers: SearchBuffers, hypothesis: Any, total: float, garbage_mass: float, result_mass: float
) -> None:
    """Convert the weights of `hypothesis` to posteriors, by dividing them by `total`.

    `result_mass` is the part of `garbage_mass` that can be the result. If its posterior exceeds
    0.5, the empty sentence is the best.
    """
    factor = 1 / total if total else 0.0
    status = buffers.status[0]
    scale = status.sequence_scale
    best, garbage_mass = min(hypothesis.best * scale * factor, 1.0), min(garbage_mass * factor, 1.0)
    if result_mass * factor > 0.5 and not status.committed:
        hypothesis.best, hypothesis.second = min(result_mass * factor, 1.0), best
        hypothesis.sequence, hypothesis.word = 0, NONE  # the empty sentence
    else:
        hypothesis.best = best
        hypothesis.second = min(max(hypothesis.second * scale * factor, garbage_mass), best)


@compile_inline_helper
def _accumulate_state_masses(graph: SearchGraph, buffers: SearchBuffers, stats: Any) -> None:
    """Add the states to the sequence-independent fields of `stats`."""
    old = buffers.old
    topology = graph.topology
    end_probability = stats.end_probability
    nonspeech_mass = stats.nonspeech_mass
    for i in range(buffers.status[0].state_count):
        state = old.states[i]
        end_probability += state.mass * compute_end_probability(graph, state)
        for hmm_state in range(count_hmm_states(old)):
            nonspeech_mass += old.rows[i, ALL_PATHS].weights[hmm_state] * (
                (state.state_type >= START) | topology.is_blank[hmm_state]
            )
    stats.end_probability = min(end_probability, 1.0)
    stats.nonspeech_mass = nonspeech_mass


@compile_inline_helper
def compute_end_probability(graph: SearchGraph, state: Any) -> float:
    """Return the probability that a path in `state` has completed its sentence."""
    if graph.end_token >= 0:
        return 1.0 if state.state_type == END else 0.0
    return (
        graph.boundary_weights[state.state_type].end
        * graph.lm.histories[state.history].end_probability
    )


@compile_inline_helper
def _collect_active_sequences(
    graph: SearchGraph, buffers: SearchBuffers, stats: Any
) -> tuple[int, int]:
    """Fill `buffers.active_sequences`, and return their count and their minimum depth.

    Each sequence with nonzero weight gets its mass sums, and in `end_branch` the number of its
    states within known words. The empty sequence's boundary mass is added to
    `stats.pre_speech_mass`.
    """
    old = buffers.old
    status = buffers.status[0]
    sequence_count = 0
    min_depth = len(buffers.sequences.nodes)
    status.generation += 1
    for i in range(status.state_count):
        state = old.states[i]
        end_probability = compute_end_probability(graph, state)
        for k in range(1, state.row_count):
            sequence, mass = old.rows[i, k].sequence, sum_weights(old.rows[i, k])
            node = buffers.sequences.nodes[sequence]
            if node.visited != status.generation:
                node.visited, node.end_branch, node.support = status.generation, 0, -1.0
                node.boundary_mass = node.final_mass = node.end_token_mass = 0.0
                buffers.active_sequences[sequence_count] = sequence
                min_depth = min(min_depth, node.depth)
                sequence_count += 1
            node.final_mass += mass * end_probability
            if sequence == 0 and state.state_type >= START:
                stats.pre_speech_mass += mass * status.sequence_scale
            if mass < MIN_RELATIVE_MASS:
                continue
            if state.state_type == KNOWN_WORD:
                node.end_branch += 1
            elif state.state_type == END:
                node.end_token_mass += mass
            else:
                node.boundary_mass += (
                    mass / state.lookahead if state.state_type == UNKNOWN_WORD else mass
                )
    return sequence_count, min_depth


@compile_inline_helper
def _build_branches(graph: SearchGraph, buffers: SearchBuffers, active: np.ndarray) -> None:
    """Build the branches `first_branch` to `end_branch - 1` of each `active` sequence, in preorder.

    Two branches are either disjoint, or one encloses the other and precedes it. The states are
    sorted once, by the `preorder` of their prefixes, so each branch is only appended.
    """
    old, nodes, branches, branch_count = buffers.old, buffers.sequences.nodes, buffers.branches, 0
    for sequence in active:
        node = nodes[sequence]
        node.first_branch, branch_count = branch_count, branch_count + node.end_branch
        node.end_branch = node.first_branch
    keys, key_count = buffers.indices, 0
    for i in range(buffers.status[0].state_count):
        keys[key_count] = int64(graph.prefixes[old.states[i].prefix].preorder) << 32 | i
        key_count += old.states[i].state_type == KNOWN_WORD
    _sort_keys(keys, key_count)
    for position in range(key_count):
        index = keys[position] & 0xFFFFFFFF
        state, rows = old.states[index], old.rows[index]
        first_rank = graph.prefixes[state.prefix].first_longer
        end_rank = graph.prefixes[state.prefix].end_rank
        for k in range(1, state.row_count):
            node, mass = nodes[rows[k].sequence], sum_weights(rows[k])
            if mass >= MIN_RELATIVE_MASS:
                branch, last_branch = branches[node.end_branch], node.end_branch - 1
                branch.prefix = state.prefix
                branch.first_rank = first_rank
                branch.end_rank = end_rank
                branch.enclosing = _find_enclosing_branch(
                    branches, last_branch if last_branch >= node.first_branch else NONE, first_rank
                )
                branch.weight = mass / state.lookahead
                if branch.enclosing != NONE:
                    branch.weight += branches[branch.enclosing].weight
                node.end_branch += 1


@compile_inline_helper
def _sort_keys(keys: np.ndarray, key_count: int) -> None:
    """Sort `keys[:key_count]` in place, by Shellsort. NumPy's sort would allocate."""
    gap = key_count
    while gap > 1:
        gap = gap // 5 if gap > 100 else 1
        for index in range(gap, key_count):
            key, target = keys[index], index
            while target >= gap and keys[target - gap] > key:
                keys[target] = keys[target - gap]
                target -= gap
            keys[target] = key


@compile_inline_helper
def _find_enclosing_branch(branches: np.ndarray, branch_index: int, rank: int) -> int:
    """Return the smallest branch that contains `rank`, or NONE.

    `branch_index` is the last branch that starts at or before `rank`.
    """
    while branch_index != NONE and branches[branch_index].end_rank <= rank:
        branch_index = branches[branch_index].enclosing
    return branch_index


@compile_inline_helper
def _compute_partial_word_support(
    graph: SearchGraph, buffers: SearchBuffers, node: Any, word: int
) -> float:
    """Return the support for `word` from the paths of the sequence `node` that are within it."""
    if word < 0 or node.first_branch == node.end_branch:
        return 0.0
    total, branches, rank = 0.0, buffers.branches, graph.word_to_rank[word]
    while True:
        low, high = int64(node.first_branch), int64(node.end_branch)
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if branches[middle].first_rank <= rank else (low, middle)
        branch_index = _find_enclosing_branch(
            branches, low - 1 if low > node.first_branch else NONE, rank
        )
        if branch_index != NONE:
            total += branches[branch_index].weight * graph.spellings[rank].probability
        rank = graph.spellings[rank].next_rank
        if rank == graph.word_to_rank[word]:
            return total


@compile_inline_helper
def _compute_support(
    graph: SearchGraph, buffers: SearchBuffers, sequence: int, min_depth: int
) -> float:
    """Return the support for any continuation of `sequence`, from its paths and its ancestors'."""
    nodes, generation = buffers.sequences.nodes, buffers.status[0].generation
    node, probability = nodes[sequence], 1.0
    if node.support >= 0:
        return node.support
    total = node.boundary_mass
    while node.depth > min_depth:
        parent = nodes[node.parent]
        probability *= node.lm_probability
        if parent.visited == generation:
            support = parent.support if parent.support >= 0 else parent.boundary_mass
            total += probability * (
                support + _compute_partial_word_support(graph, buffers, parent, node.label)
            )
            if parent.support >= 0:  # The cached value includes the earlier ancestors.
                break
        node = parent
    nodes[sequence].support = total
    return total


@compile_inline_helper
def _add_completion_candidates(
    graph: SearchGraph, buffers: SearchBuffers, top: Any, sequence: int, min_depth: int
) -> None:
    """Insert into `top` the two best completions of `sequence`, and `sequence` as a sentence."""
    node, eos = buffers.sequences.nodes[sequence], graph.lm.scorer.eos
    if sequence and not is_word_end(node.label):
        return
    history = graph.lm.histories[node.history]
    support = _compute_support(graph, buffers, sequence, min_depth)
    if support * history.best + node.end_token_mass <= top.second:
        return
    for i, probability in enumerate((history.best, history.second)):
        fingerprint = node.fingerprint + node.power * history.fingerprint[i]
        if update_top_two(
            top, support * probability, fingerprint, history.word, history.next_history
        ):
            top.sequence = sequence
    fingerprint = node.fingerprint + node.power * prepend_to_fingerprint(eos, 0)
    if update_top_two(
        top, support * history.end_probability + node.end_token_mass, fingerprint, eos, 0
    ):
        top.sequence = sequence


@compile_inline_helper
def _add_partial_word_candidates(
    graph: SearchGraph, buffers: SearchBuffers, top: Any, sequence: int, min_depth: int
) -> None:
    """Insert into `top` the words that paths of `sequence` are within, with their completions."""
    lm, node = graph.lm, buffers.sequences.nodes[sequence]
    if node.first_branch == node.end_branch:
        return
    history = int64(node.history)
    prefix_support = _compute_support(graph, buffers, sequence, min_depth)
    for branch in buffers.branches[node.first_branch : node.end_branch]:
        support = prefix_support + branch.weight
        if support * lm.histories[history].best <= top.second:
            continue
        if support * get_max_completion(graph, buffers.cache, history, branch.prefix) <= top.second:
            continue

        # At each n-gram order, try the branch's words that can exceed `top.second`.
        backoff_history, weight = history, support * lm.contexts[history].scale
        while weight > 0:
            entry, end_entry = find_entries(lm, backoff_history, branch.first_rank, branch.end_rank)
            entry = find_entry_above(lm, entry, end_entry, top.second / weight)
            while entry < end_entry:
                word = int64(graph.spellings[lm.ranks[entry]].word)
                probability, next_history = get_word_probability(
                    graph, buffers.cache, history, word
                )
                probability *= prefix_support + _compute_partial_word_support(
                    graph, buffers, node, word
                )
                completions = lm.histories[next_history]
                for i, completion_probability in enumerate((completions.best, completions.second)):
                    fingerprint = node.power * prepend_to_fingerprint(
                        word, completions.fingerprint[i]
                    )
                    if update_top_two(
                        top,
                        probability * completion_probability,
                        node.fingerprint + fingerprint,
                        word,
                        next_history,
                    ):
                        top.sequence = sequence
                entry = find_entry_above(lm, entry + 1, end_entry, top.second / weight)
            backoff_history, weight = follow_backoff(lm, backoff_history, weight)
