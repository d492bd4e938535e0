"""Prefix trees over symbol sequences, built level by level, and the token spans in them."""

from typing import NamedTuple

import numpy as np

from ...graphs.arcs import find_equal_pairs
from .alphabet import Alphabet, SymbolSequences


class SymbolPrefixTree(NamedTuple):
    """A prefix tree. The first three arrays have one entry per node, including the roots."""

    parent: np.ndarray
    symbol: np.ndarray  # the label of the edge from the parent
    first_sequence: np.ndarray  # first sequence that continues past the node, or len(end_nodes)
    end_nodes: np.ndarray  # the last node of each sequence


def build_prefix_tree(
    sequences: SymbolSequences, roots: np.ndarray, node_count: int, symbol_count: int
) -> SymbolPrefixTree:
    """Insert each sequence below its root. New nodes are numbered from `node_count`.

    A node's key is `parent * symbol_count + symbol`. The nodes of a level are the sorted, distinct
    keys of the sequences that are long enough to reach it.
    """
    keys, first_sequences = [np.zeros(node_count, np.int64)], [np.zeros(0, np.int64)]
    end_nodes = roots.astype(np.int64)  # the current node of each sequence
    offsets = np.cumsum(sequences.lengths) - sequences.lengths
    active = np.arange(len(roots))  # the sequences with remaining symbols
    num_roots = node_count
    for depth in range(sequences.lengths.max(initial=0)):
        active = active[sequences.lengths[active] > depth]
        sequence_keys = (
            end_nodes[active] * symbol_count + sequences.symbols[offsets[active] + depth]
        )
        level_keys, first_sequence, node = np.unique(
            sequence_keys, return_index=True, return_inverse=True
        )
        keys.append(level_keys)
        first_sequences.append(active[first_sequence])
        end_nodes[active] = node_count + node
        node_count += len(level_keys)
    parent, symbol = np.divmod(np.concatenate(keys), max(symbol_count, 1))
    first_sequence = np.full(node_count, len(roots))
    np.minimum.at(first_sequence, parent[num_roots:], np.concatenate(first_sequences))
    return SymbolPrefixTree(parent, symbol, first_sequence, end_nodes)


def find_token_spans(
    tree: SymbolPrefixTree, root_count: int, alphabet: Alphabet
) -> tuple[np.ndarray, ...]:
    """Return `(src, token, dst)` for each path in `tree` that spells a token.

    The search runs backward from every `dst` in parallel. `src` moves towards the root, while
    `token_node` follows the same symbols in a tree of the reversed tokens. Where a token ends,
    `src` is its source. Nodes below `root_count` are roots, and a word-initial token needs one.
    """
    lengths = (alphabet.tokens["end"] - alphabet.tokens["first"])[::-1].astype(np.int64)
    reversed_tokens = SymbolSequences(alphabet.symbols[::-1], lengths)
    token_tree = build_prefix_tree(
        reversed_tokens, np.zeros(len(lengths), int), 1, alphabet.symbol_count
    )
    keys = np.append(
        (token_tree.parent * alphabet.symbol_count + token_tree.symbol)[1:], np.iinfo(np.int64).max
    )

    dst = src = np.arange(root_count, len(tree.parent))
    token_node = np.zeros(len(src), np.int64)
    spans = [(src[:0], src[:0], src[:0])]
    while len(src):
        query_keys = token_node * alphabet.symbol_count + tree.symbol[src]
        position = np.searchsorted(keys, query_keys)
        is_match = keys[position] == query_keys
        dst, src, token_node = dst[is_match], tree.parent[src[is_match]], position[is_match] + 1
        row, token = find_equal_pairs(token_node, token_tree.end_nodes[::-1])
        is_allowed = (src[row] < root_count) | ~alphabet.tokens["opens"][token]
        spans.append((src[row[is_allowed]], token[is_allowed], dst[row[is_allowed]]))
        dst, token_node, src = (
            dst[src >= root_count],
            token_node[src >= root_count],
            src[src >= root_count],
        )
    return tuple(map(np.concatenate, zip(*spans, strict=True)))
