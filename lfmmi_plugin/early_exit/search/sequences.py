"""Word sequences, as a prefix tree in which each node is stored once, after its parent.

An unknown word has one node for each of its tokens. See `encode_unknown_label`.
"""

from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_inline_helper, compile_kernel, compute_hash_slot, int64
from .normalized_lm import FINGERPRINT_MULTIPLIER, NONE, prepend_to_fingerprint

SEQUENCE = np.dtype(
    [
        ("lm_probability", np.float64),  # P(last label | the preceding labels)
        ("fingerprint", np.int64),  # the polynomial hash of the labels
        ("power", np.int64),  # the multiplier for the fingerprint of a completion
        ("label", np.int32),  # a word's id in the LM, or from `encode_unknown_label`
        ("parent", np.int32),
        ("depth", np.int32),
        ("history", np.int32),
        ("sentence_id", np.int32),  # the id in the `SentenceTree`, or NONE until one is needed
        # The remaining fields are scratch data, valid for the generation `visited`.
        ("visited", np.int64),
        ("first_branch", np.int32),  # starts the sequence's range in `SearchBuffers.branches`
        ("end_branch", np.int32),
        ("boundary_mass", np.float64),
        ("final_mass", np.float64),
        ("end_token_mass", np.float64),
        ("support", np.float64),  # negative until it is computed
    ],
    align=True,
)


class WordSequenceTree(NamedTuple):
    """A prefix tree of word sequences. Node 0 is the empty sequence."""

    nodes: np.ndarray  # `SEQUENCE`, with spare capacity
    size: np.ndarray  # (1,) the number of nodes in use
    hash_table: np.ndarray  # node indices by parent and label, with a load factor of at most 0.5


def create_sequence_tree(capacity: int, history: int) -> WordSequenceTree:
    """Create a tree whose root has the LM state `history`. `capacity` is a power of two."""
    nodes = np.zeros(capacity, SEQUENCE)
    root = nodes[0]
    root["power"], root["parent"], root["history"] = 1, NONE, history
    return WordSequenceTree(nodes, np.ones(1, np.int64), np.full(2 * capacity, NONE, np.int32))


@compile_inline_helper
def encode_unknown_label(token: int, is_last: bool) -> int:
    """Return the label of `token` in an unknown word. It is below NONE, and odd if `is_last`."""
    return -2 * token - 2 - is_last


@compile_inline_helper
def is_word_end(label: int) -> bool:
    return label >= 0 or label & 1 == 1


@compile_inline_helper
def extend_sequence(
    sequences: WordSequenceTree, parent: int, label: int, lm_probability: float, history: int
) -> int:
    """Return the index of `parent` followed by `label`, adding it if new. A node must be free."""
    slot = _find_slot(sequences, parent, label)
    if sequences.hash_table[slot] == NONE:
        parent_node, node = sequences.nodes[parent], sequences.nodes[sequences.size[0]]
        node.parent, node.label, node.depth = parent, label, parent_node.depth + 1
        node.lm_probability, node.history = lm_probability, history
        node.fingerprint = parent_node.fingerprint + parent_node.power * prepend_to_fingerprint(
            label, 0
        )
        node.power = parent_node.power * FINGERPRINT_MULTIPLIER
        node.sentence_id, node.visited = NONE, NONE
        sequences.hash_table[slot] = sequences.size[0]
        sequences.size[0] += 1
    return int64(sequences.hash_table[slot])


@compile_inline_helper
def _find_slot(sequences: WordSequenceTree, parent: int, label: int) -> int:
    table = sequences.hash_table
    slot = compute_hash_slot(int64(parent), int64(label), len(table))
    while table[slot] != NONE:
        node = sequences.nodes[table[slot]]
        if node.parent == parent and node.label == label:
            break
        slot = (slot + 1) & (len(table) - 1)
    return slot


@compile_inline_helper
def compact_sequences(sequences: WordSequenceTree) -> None:
    """Remove each unmarked sequence that no marked sequence extends.

    On entry, `hash_table[i]` is NONE if sequence i is unmarked. On return, it is the new index of
    each remaining sequence, so the caller must then call `rebuild_hash_table`.
    """
    nodes, new_indices, node_count = sequences.nodes, sequences.hash_table, 1
    for index in range(sequences.size[0] - 1, 0, -1):
        if new_indices[index] != NONE:
            new_indices[nodes[index].parent] = 0
    new_indices[0] = 0
    for index in range(1, sequences.size[0]):
        if new_indices[index] != NONE:
            nodes[node_count] = nodes[index]
            nodes[node_count].parent = new_indices[nodes[node_count].parent]
            new_indices[index] = node_count
            node_count += 1
    sequences.size[0] = node_count


@compile_inline_helper
def clear_hash_table(sequences: WordSequenceTree) -> None:
    for slot in range(len(sequences.hash_table)):
        sequences.hash_table[slot] = NONE


@compile_kernel
def rebuild_hash_table(sequences: WordSequenceTree) -> None:
    """Fill `sequences.hash_table` from the nodes."""
    clear_hash_table(sequences)
    for index in range(1, sequences.size[0]):
        node = sequences.nodes[index]
        sequences.hash_table[_find_slot(sequences, node.parent, node.label)] = index
