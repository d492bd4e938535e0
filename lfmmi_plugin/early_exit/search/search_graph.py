"""The search graph: spellings, word-boundary weights, and the unknown-word model."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_inline_helper, int64
from ...decoding.search.alphabet import TOKEN_DTYPE, Alphabet, SymbolSequences
from ...decoding.search.prefix_tree import build_prefix_tree
from ...graphs.token_table import ABSENT_TOKEN, TokenTable
from ...graphs.topology import HmmTopology
from ...language.counting import EOS_ID
from ...language.ngram import NgramLM
from ...language.trie import Trie, find_word_index, look_up_ngrams
from ...language.vocabulary import get_open_vocabulary_lm
from .normalized_lm import NormalizedLM, build_normalized_lm

# The state types. A path is in a word of the LM, in an unknown word, or at a word boundary: on a
# word's last token, with or without a pending separator, or on a token between words.
KNOWN_WORD, UNKNOWN_WORD, BEFORE_SEPARATOR, AFTER_WORD, START, SEPARATOR, SILENCE, END = range(8)
BOUNDARY_WEIGHTS = np.dtype(
    [(name, np.float64) for name in ("separator", "silence", "word", "end")]
)

SPELLING = np.dtype(
    [
        ("probability", np.float64),  # P(spelling | word)
        ("word", np.int32),  # the word's id in the LM
        ("token_offset", np.int32),  # into `SearchGraph.tokens`, which omits a final separator
        ("boundary_type", np.int32),  # the state type on the spelling's last token
        ("next_rank", np.int32),  # the word's next spelling, in a circular list
    ],
    align=True,
)
# A node of the spellings' prefix tree. The ranks `first_rank` to `first_longer - 1` equal the
# prefix, and the ranks `first_longer` to `end_rank - 1` extend it.
PREFIX = np.dtype(
    [
        # Over the unigrams of the longer spellings: the sum of `NormalizedLM.sum_tree`, and the
        # maximum of `NormalizedLM.max_tree`. Every history backs off to these.
        ("unigram_sum", np.float64),
        ("unigram_maximum", np.float64),
        ("child_mask", np.int64),  # has the bit `token % 64` for the token of each child
        *((name, np.int32) for name in ("first_rank", "first_longer", "end_rank")),
        ("depth", np.int32),  # the number of tokens
        ("preorder", np.int32),  # the node's index in a depth-first traversal
        ("first_child", np.int32),
        ("end_child", np.int32),
    ],
    align=True,
)
# The root of the prefix tree, and a sink node for token sequences that start no spelling.
EMPTY_PREFIX, NO_PREFIX = 0, 1
# The positions that a token may take in an unknown word.
TOKEN_POSITIONS = np.dtype(
    [(name, np.bool_) for name in ("initial", "non_initial", "final", "non_final")]
)


class UnknownWordModel(NamedTuple):
    """The decoder's model of out-of-vocabulary words; see `language/open_vocabulary.py`."""

    is_open: bool
    spelling_trie: Trie
    start_state: int
    token_positions: np.ndarray  # `TOKEN_POSITIONS`, for each token
    tokens: np.ndarray  # `TOKEN_DTYPE`, with each token's range in `letters`
    letters: np.ndarray  # as ids in `spelling_trie`
    end_probabilities: np.ndarray  # P(word end | state), for each state of `spelling_trie`


class SearchGraph(NamedTuple):
    lm: NormalizedLM
    spellings: np.ndarray  # `SPELLING`, sorted by their tokens. A spelling's rank is its index.
    tokens: np.ndarray  # the tokens of all spellings, concatenated
    prefixes: np.ndarray  # `PREFIX`, sorted by parent and then by last token
    prefix_tokens: np.ndarray  # the last token of each prefix
    word_to_rank: np.ndarray  # for each word id, the rank of one of its spellings
    boundary_weights: np.ndarray  # `BOUNDARY_WEIGHTS` by state type: the weight of each successor
    unknown_model: UnknownWordModel
    garbage: np.ndarray  # `GARBAGE_ROW`
    # The two factors of a state's overlap weight, or empty; see `garbage_weights.py`.
    history_overlaps: np.ndarray
    prefix_overlaps: np.ndarray
    topology: HmmTopology
    num_outputs: int
    num_tokens: int  # without the end token
    separator: int  # a token or `ABSENT_TOKEN`, as are `silence` and `end_token`
    silence: int
    end_token: int


def build_search_graph(
    words: list[str], lm: NgramLM, token_table: TokenTable, is_open: bool, garbage: np.ndarray
) -> SearchGraph:
    """Build the search graph for `words`, the words of `lm` that have a spelling.

    With `is_open`, the graph also spells out-of-vocabulary words.
    """
    rows = []
    for word in words:
        index = lm.index(word)
        for spelling, probability in token_table.compute_spelling_probabilities(word).items():
            stripped_spelling = token_table.strip_separator(spelling) or spelling
            rows.append(
                (
                    stripped_spelling,
                    probability,
                    index,
                    AFTER_WORD if stripped_spelling == spelling else BEFORE_SEPARATOR,
                )
            )
    rows.sort()
    spellings = np.zeros(len(rows), SPELLING)
    token_sequences, spellings["probability"], spellings["word"], spellings["boundary_type"] = zip(
        *rows, strict=True
    )
    lengths = np.fromiter(map(len, token_sequences), np.int64)
    spellings["token_offset"] = np.cumsum(lengths) - lengths
    tokens = np.fromiter(chain.from_iterable(token_sequences), np.int32)
    word_order = np.argsort(spellings["word"])
    ids = spellings["word"][word_order]
    is_last = np.append(ids[1:] != ids[:-1], True)
    next_indices = np.where(is_last, np.searchsorted(ids, ids), np.arange(1, len(ids) + 1))
    spellings["next_rank"][word_order] = word_order[next_indices]
    word_to_rank = np.zeros(len(lm.words), np.int32)
    word_to_rank[ids] = word_order
    normalized_lm = build_normalized_lm(
        get_open_vocabulary_lm(lm).scorer, spellings["word"], spellings["probability"], is_open
    )
    return SearchGraph(
        normalized_lm,
        spellings,
        tokens,
        *_build_prefixes(
            SymbolSequences(tokens, lengths),
            len(token_table.hmm_topology.unit_indices),
            normalized_lm,
        ),
        word_to_rank,
        _build_boundary_weights(token_table),
        _build_unknown_word_model(lm, token_table, is_open),
        garbage,
        np.zeros(0),
        np.zeros(0),
        token_table.hmm_topology,
        len(token_table.outputs),
        len(token_table.tokens),
        token_table.separator,
        token_table.silence,
        token_table.end,
    )


def _build_prefixes(
    spellings: SymbolSequences, token_count: int, lm: NormalizedLM
) -> tuple[np.ndarray, np.ndarray]:
    """Return `SearchGraph.prefixes` and `SearchGraph.prefix_tokens` for the sorted `spellings`."""
    ranks, first_inner = np.arange(len(spellings.lengths)), NO_PREFIX + 1
    tree = build_prefix_tree(spellings, np.full(len(ranks), EMPTY_PREFIX), first_inner, token_count)
    node_count, leaf_count = len(tree.parent), len(lm.sum_tree) // 2
    prefixes = np.zeros(node_count, PREFIX)
    end_ranks = np.zeros(node_count, np.int64)
    nodes = tree.end_nodes
    sums, maxima, depths = np.zeros(node_count), np.zeros(node_count), spellings.lengths
    prefixes["depth"][nodes] = depths
    np.maximum.at(end_ranks, nodes, ranks + 1)
    while (has_parent := depths > 0).any():  # Add each spelling to all its proper prefixes.
        nodes, ranks, depths = (x[has_parent] for x in (tree.parent[nodes], ranks, depths - 1))
        prefixes["depth"][nodes] = depths
        np.maximum.at(end_ranks, nodes, ranks + 1)
        np.add.at(sums, nodes, lm.sum_tree[leaf_count + ranks])
        np.maximum.at(maxima, nodes, lm.max_tree[leaf_count + ranks])
    prefixes["unigram_sum"], prefixes["unigram_maximum"] = sums, maxima
    prefixes["end_rank"] = end_ranks
    prefixes["first_longer"] = np.minimum(tree.first_sequence, end_ranks)
    prefixes["first_rank"] = prefixes["first_longer"] - np.bincount(
        tree.end_nodes, minlength=node_count
    )
    prefixes["preorder"][np.argsort(prefixes["first_rank"], kind="stable")] = np.arange(node_count)

    parents, tokens = tree.parent[first_inner:], tree.symbol[first_inner:]
    bounds = first_inner + np.searchsorted(parents, np.arange(node_count + 1))
    prefixes["first_child"], prefixes["end_child"] = bounds[:-1], bounds[1:]
    np.bitwise_or.at(prefixes["child_mask"], parents, 1 << tokens % 64)
    return prefixes, tree.symbol.astype(np.int32)


def _build_boundary_weights(token_table: TokenTable) -> np.ndarray:
    """Return the boundary weights of a word-level denominator; see `graphs/separators.py`.

    If there is a silence token, a boundary has it with probability 0.5. A separator may start the
    sentence and may repeat, and is optional unless a word follows.
    """
    silence_probability = 0.0 if token_table.silence == ABSENT_TOKEN else 0.5
    can_lead = token_table.separator != ABSENT_TOKEN
    topology = token_table.hmm_topology
    # A separator repeats by an arc, unless its self-loop already accepts the same frames.
    can_repeat = not (topology.transitions[0, 0] and topology.can_repeat[0])
    weights = np.zeros(END + 1, BOUNDARY_WEIGHTS)
    weights[BEFORE_SEPARATOR] = 1, silence_probability, 0, 1 - silence_probability
    weights[AFTER_WORD] = 0, silence_probability, 1 - silence_probability, 1 - silence_probability
    weights[START] = can_lead, silence_probability, 1 - silence_probability, 1 - silence_probability
    weights[SEPARATOR] = (
        can_repeat,
        silence_probability,
        1 - silence_probability,
        1 - silence_probability,
    )
    weights[SILENCE] = 0, 0, 1, 1
    return weights


def _build_unknown_word_model(
    lm: NgramLM, token_table: TokenTable, is_open: bool
) -> UnknownWordModel:
    positions = np.zeros(len(token_table.hmm_topology.unit_indices) - 1, TOKEN_POSITIONS)
    if not is_open:
        empty_arrays = np.zeros(0, TOKEN_DTYPE), np.zeros(0, np.int32), np.zeros(0)
        return UnknownWordModel(False, lm.trie, 0, positions, *empty_arrays)
    alphabet, spelling_model = Alphabet(token_table), get_open_vocabulary_lm(lm).spelling_model
    tokens = alphabet.tokens
    is_word_token = ~np.isin(
        np.arange(len(positions)), [token_table.separator, token_table.silence, token_table.end]
    )
    has_text = is_word_token & (tokens["end"] > tokens["first"])
    # Word pieces mark either the first or the last token of a word, and characters mark neither.
    # In a script without spaces every token ends a word, so no start marker is required.
    starts_word, ends_word = is_word_token & tokens["opens"], has_text & tokens["closes"]
    needs_start_marker = (
        starts_word.any() and not ends_word.any() and token_table.separator == ABSENT_TOKEN
    )
    positions["initial"] = starts_word if needs_start_marker else has_text | starts_word
    positions["non_initial"] = has_text & ~starts_word
    positions["final"] = ends_word if ends_word.any() else has_text
    positions["non_final"] = is_word_token & ~ends_word
    letters = spelling_model.encode_characters(alphabet.letters or "")[alphabet.symbols]
    states = np.arange(spelling_model.trie.state.max() + 1)
    end_scores, _ = look_up_ngrams(spelling_model.trie, states, np.full(len(states), EOS_ID))
    return UnknownWordModel(
        True,
        spelling_model.trie,
        spelling_model.start,
        positions,
        tokens,
        letters,
        np.exp(end_scores),
    )


@compile_inline_helper
def get_spelling_token(graph: SearchGraph, rank: int, depth: int) -> int:
    return int64(graph.tokens[graph.spellings[rank].token_offset + depth])


@compile_inline_helper
def extend_prefix(graph: SearchGraph, prefix: int, token: int) -> int:
    """Return the child of `prefix` for `token`, or `NO_PREFIX`."""
    node = graph.prefixes[prefix]
    if not node.child_mask >> (token & 63) & 1:
        return NO_PREFIX
    if len(graph.topology.unit_indices) - 1 <= 64:  # The mask has a distinct bit for each child.
        return node.first_child + _count_bits(node.child_mask & ~(-1 << token))
    return max(
        find_word_index(graph.prefix_tokens, node.first_child, node.end_child, token), NO_PREFIX
    )


@compile_inline_helper
def _count_bits(bits: int) -> int:
    """Return the population count of `bits`. LLVM turns this loop into one instruction."""
    bit_count = 0
    while bits:
        bits, bit_count = bits & (bits - 1), bit_count + 1
    return bit_count
