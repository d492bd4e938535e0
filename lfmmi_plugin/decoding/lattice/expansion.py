"""N-gram rescoring by composition: each node is copied once per LM state that reaches it.

For each copy (p, h), an arc p -> q with the word w becomes

    (p, h) -> (q, the state after h and w),  with the LM score log P(w | h)
"""

import warnings
from collections.abc import Collection, Sequence

import numpy as np

from ...compat.jit import compile_function, compute_hash_slot
from ...language.ngram import NgramLM
from ...language.open_vocabulary import UNCOUNTED_UNK_ID, WordScorer, score_next_word
from ...language.vocabulary import FILLER_PATTERN, get_open_vocabulary_lm
from ...language.words import format_first_items
from .paths import compute_shortest_distance
from .table import NON_WORD_LABELS, NULL_LABEL, SENTENCE_END_LABELS, ArcTable

# Special word ids, for an arc without an LM score and for an arc that ends the sentence.
UNSCORED_WORD_ID, _SENTENCE_END_ID = UNCOUNTED_UNK_ID - 1, UNCOUNTED_UNK_ID - 2
_FINAL_LM_STATE = -1  # the LM state after the sentence end
# A copy of a node. `next` is the previous copy of the same node, and `id` its output node number.
_COMPOSED_NODE_DTYPE = np.dtype([(name, np.int64) for name in ("node", "state", "next", "id")])


def look_up_word_ids(
    labels: Sequence[str], lm: NgramLM, fillers: Collection[str], is_open_vocabulary: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's id in `lm` or `UNSCORED_WORD_ID`, and its OOV spelling score or 0."""

    def is_skipped(label: str) -> bool:
        if label in NON_WORD_LABELS or label in fillers:
            return True
        return (
            not is_open_vocabulary
            and lm.index(label) is None
            and bool(FILLER_PATTERN.fullmatch(label))
        )

    ids, spelling_scores = np.full(len(labels), UNSCORED_WORD_ID), np.zeros(len(labels))
    scored_indices = [i for i, label in enumerate(labels) if not is_skipped(label)]
    words = [labels[i] for i in scored_indices]
    if is_open_vocabulary:
        _, ids[scored_indices], spelling_scores[scored_indices] = get_open_vocabulary_lm(
            lm
        ).build_vocabulary(words)
    else:
        ids[scored_indices] = list(map(lm.index_or_unk, words))
    return ids, spelling_scores


def warn_on_high_oov_rate(labels: Collection[str], lm: NgramLM) -> None:
    """Warn if more than half of the words among `labels` are not in `lm`."""
    words = [
        label
        for label in labels
        if label not in NON_WORD_LABELS and not FILLER_PATTERN.fullmatch(label)
    ]
    oov_words = [word for word in words if lm.index(word) is None]
    if 2 * len(oov_words) > len(words):
        warnings.warn(
            f"{len(oov_words)} of the lattice's {len(words)} words are scored as <unk>: "
            f"{format_first_items(oov_words)}. "
            "Check that the LM has the same letter case and language.",
            stacklevel=3,
        )


def expand_lattice(
    table: ArcTable,
    lm: NgramLM,
    fillers: Collection[str],
    is_open_vocabulary: bool,
    weight: float,
    max_arcs: int,
) -> ArcTable | None:
    """Return `table` rescored with `lm`, or None if the result would exceed `max_arcs` arcs.

    The arguments are as for `Lattice.rescore`.
    """
    # 1. Look up each arc's word id. Final arcs must have no word, as they score the sentence end.
    used_labels, label = np.unique(table.label, return_inverse=True)
    ids, spelling_scores = look_up_word_ids(
        [table.labels[i] for i in used_labels], lm, fillers, is_open_vocabulary
    )
    words = ids[label]
    arc_spelling_scores = np.append(spelling_scores[label], 0.0)  # 0 for an appended final arc
    if (words[table.dst == len(table.times) - 1] != UNSCORED_WORD_ID).any():
        table, words = _append_final_arc(table), np.append(words, UNSCORED_WORD_ID)

    # 2. Score the sentence end on its marker if no word can follow, and otherwise on the last arc.
    node_count = len(table.times)
    remaining_words = compute_shortest_distance(
        table.src,
        table.dst,
        1.0 * (words != UNSCORED_WORD_ID),
        node_count,
        node_count - 1,
        backward=True,
    )
    is_end_marker = np.array([label in SENTENCE_END_LABELS for label in table.labels])[table.label]
    words[(table.dst == node_count - 1) | (is_end_marker & (remaining_words[table.dst] == 0))] = (
        _SENTENCE_END_ID
    )

    # 3. Compose. If the arcs overflow, retry with four times the capacity.
    lattice = np.searchsorted(table.src, np.arange(node_count + 1)), table.dst, words
    capacity = len(table.src)
    while True:
        capacity = min(4 * capacity, max_arcs)
        slots = np.full(4 << capacity.bit_length() - 1, -1, np.int32)
        arcs, scores, origins = _compose_with_lm(
            lattice, get_open_vocabulary_lm(lm).scorer, capacity, slots
        )
        if len(scores):
            src, dst, arc = arcs.T.copy()
            scores = interpolate_scores(table.lm[arc], scores + arc_spelling_scores[arc], weight)
            times = table.times[origins]
            return table.select_arcs(arc)._replace(src=src, dst=dst, lm=scores, times=times)
        if capacity == max_arcs:
            return None


def interpolate_scores(old: np.ndarray, new: np.ndarray, weight: float) -> np.ndarray:
    """Interpolate `old` and `new` log-linearly. A term with weight 0 is ignored, even if -inf."""
    return new if weight == 1 else old if weight == 0 else (1 - weight) * old + weight * new


def _append_final_arc(table: ArcTable) -> ArcTable:
    end = len(table.times) - 1
    appended_values = end, end + 1, len(table.labels), 0.0, 0.0, table.times[end]
    src, dst, label, am, lm, times = map(np.append, table[:6], appended_values)
    costs = None if table.acoustic_cost is None else np.append(table.acoustic_cost, 0.0)
    return ArcTable(src, dst, label, am, lm, times, (*table.labels, NULL_LABEL), costs)


@compile_function
def _compose_with_lm(
    lattice: tuple[np.ndarray, ...], lm: WordScorer, capacity: int, slots: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Create the node copies and their arcs.

    Args:
        lattice: each node's first arc, each arc's destination, and each arc's word id.
        lm: the word scorer.
        capacity: the maximum number of arcs. If it is exceeded, the results are empty.
        slots: an empty hash table from (node, LM state) to the index of the copy.

    Returns:
        Rows of (src, dst, original arc), their LM scores, and each new node's original node.
    """
    first_arc, dst, words = lattice
    arcs, scores = np.empty((capacity, 3), np.int64), np.empty(capacity)
    copies, origins = np.empty(capacity + 1, _COMPOSED_NODE_DTYPE), np.empty(capacity + 1, np.int64)
    last_copy = np.empty(len(first_arc) - 1, np.int64)  # the most recent copy of each node
    last_copy[:] = -1
    copies[0].node, copies[0].state, copies[0].next, last_copy[0] = 0, lm.start, -1, 0
    copy_count, visited_count, arc_count = 1, 0, 0
    for node in range(len(last_copy)):
        # 1. All incoming arcs are processed, so all copies of this node exist. Number them.
        copy = last_copy[node]
        while copy >= 0:
            copies[copy].id, origins[visited_count] = visited_count, node
            if arc_count + first_arc[node + 1] - first_arc[node] > capacity:
                return arcs[:0], scores[:0], origins[:0]
            for arc in range(first_arc[node], first_arc[node + 1]):
                # 2. Score the arc's word in the copy's LM state.
                score, state, dst_node = 0.0, copies[copy].state, dst[arc]
                if words[arc] > UNSCORED_WORD_ID:
                    score, state = score_next_word(lm, state, words[arc])
                elif words[arc] == _SENTENCE_END_ID and state != _FINAL_LM_STATE:
                    score, state = score_next_word(lm, state, lm.eos)[0], _FINAL_LM_STATE

                # 3. Find or create the copy of the destination node for the new LM state.
                slot = compute_hash_slot(state, dst_node, len(slots))
                while slots[slot] >= 0:
                    if copies[slots[slot]].node == dst_node and copies[slots[slot]].state == state:
                        break
                    slot = (slot + 1) & (len(slots) - 1)
                if slots[slot] < 0:
                    new_copy = copies[copy_count]
                    new_copy.node, new_copy.state, new_copy.next = (
                        dst_node,
                        state,
                        last_copy[dst_node],
                    )
                    slots[slot] = last_copy[dst_node] = copy_count
                    copy_count += 1
                arcs[arc_count, 0], arcs[arc_count, 1], arcs[arc_count, 2], scores[arc_count] = (
                    visited_count,
                    slots[slot],
                    arc,
                    score,
                )
                arc_count += 1
            visited_count += 1
            copy = copies[copy].next

    # 4. Replace each arc's destination copy index by its node number, which is now assigned.
    for i in range(arc_count):
        arcs[i, 1] = copies[arcs[i, 1]].id
    return arcs[:arc_count], scores[:arc_count], origins[:copy_count]
