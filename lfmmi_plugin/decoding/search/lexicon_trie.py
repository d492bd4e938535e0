"""The lexicon trie: a prefix tree over the words' symbols, with one arc per token.

A *grammar state* is a state of the `WordAcceptor`. An n-gram has one, and a grammar one per
sentence prefix. State `p` has the nodes `3 * p + PAUSE_NODE`, `3 * p + WORD_END_NODE` and
`3 * p + NEEDS_BOUNDARY_NODE`, and the first is the root of the words that may follow. Word-internal
nodes are numbered after all of these. The last node, `oov_node`, represents every OOV word that
has left the tree.

The arc of a word's last token outputs the word, so the LM scores it as early as possible. Before
that, nodes and arcs carry the LM look-ahead L that `__init__.py` describes.
"""

from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_kernel
from ...graphs.arcs import concatenate_ranges, find_equal_pairs
from ...language.lexicon import Lexicon, Spelling
from ...language.ngram import NgramLM
from ...language.open_vocabulary import SpellingModel, score_next_character, score_word_end
from ...language.trie import Trie
from ...language.vocabulary import Vocabulary
from .alphabet import Alphabet, SymbolSequences
from .prefix_tree import SymbolPrefixTree, build_prefix_tree, find_token_spans

PAUSE_NODE = 0  # after a blank or a filler token, or at the start
WORD_END_NODE = 1  # in the last token of a word; the next word may start immediately
NEEDS_BOUNDARY_NODE = 2  # after a word; the next word requires a token that marks a boundary
NODES_PER_GRAMMAR_STATE = 3

NO_WORD = NO_INDEX = -1
OOV_WORD = -2  # a word that is not in the vocabulary
NO_LM_ID = -2  # the `lm_id` of an arc without an LM score

NODE_DTYPE = np.dtype(
    [
        ("first_arc", np.int32),
        ("end_arc", np.int32),
        ("row_offset", np.int32),  # start of its row in `token_arc_offsets`, or NO_INDEX
        ("best_word", np.int32),  # the most probable word below this node, or NO_WORD
        ("lm_lookahead", np.float32),  # L: unigram score of `best_word`, or the OOV score if higher
        ("best_arc_lookahead", np.float32),  # the maximum `lm_lookahead` of the outgoing arcs
        ("spelling_score", np.float64),  # the spelling model's score of the prefix
        ("spelling_state", np.int32),  # the spelling model's state after the prefix
        ("is_word", np.bool_),  # whether the prefix is a word that may end a sentence
    ],
    align=True,
)
ARC_DTYPE = np.dtype(
    [
        ("token", np.int32),
        ("lm_lookahead", np.float32),  # L of the destination node, or the unigram score of `word`
        ("node", np.int32),
        ("word", np.int32),  # the word that ends here: a vocabulary index, OOV_WORD or NO_WORD
        ("lm_id", np.int32),  # the id that the LM scores on this arc, or NO_LM_ID
        ("pronunciation_score", np.float32),  # log probability of this pronunciation of `word`
        ("spelling_score", np.float64),  # the spelling model's score, if `word` is not in the LM
    ],
    align=True,
)

# A node gets a row in `token_arc_offsets` if its out-degree is at least this, and at least the
# number of tokens divided by this.
_MIN_INDEXED_ARCS = 8
# The maximum scaled look-ahead cost of a vocabulary word. It is well below the default beam,
# because a rare word can be probable in its context.
_MAX_LOOKAHEAD_COST = 12.0
# The look-ahead of a node from which no word is reachable. Finite, because `lm_scale` may be 0.
_LOOKAHEAD_LOG_ZERO = -1e30


class LexiconTrie(NamedTuple):
    """`NODE_DTYPE` and `ARC_DTYPE` records, and their index arrays. Node 0 is the start."""

    nodes: np.ndarray
    arcs: np.ndarray  # sorted by source and token
    is_final: np.ndarray  # per grammar state, whether a sentence may end there
    token_arc_offsets: np.ndarray  # a row per indexed node: each token's first arc, then the end
    token_lookaheads: np.ndarray  # same layout: the maximum `lm_lookahead` of each token's arcs
    first_word_node: int  # the first word-internal node
    oov_node: int  # the last node
    max_out_degree: int


class WordAcceptor(NamedTuple):
    """An acceptor over words, whose states are the grammar states. State 0 is the start."""

    src: np.ndarray
    dst: np.ndarray
    word: np.ndarray  # an index into the vocabulary
    is_final: np.ndarray  # per state


class OovSpellingOptions(NamedTuple):
    """The models that score an OOV word that ends inside the trie or leaves it."""

    spelling_model: SpellingModel
    unk_id: int  # the LM id of OOV words
    unk_unigram_score: float


def build_word_loop_acceptor(word_count: int) -> WordAcceptor:
    """Build an acceptor of all sequences over `word_count` words."""
    return WordAcceptor(
        np.zeros(word_count, int),
        np.zeros(word_count, int),
        np.arange(word_count),
        np.array([True]),
    )


def build_grammar_acceptor(lm: NgramLM, vocabulary: Vocabulary) -> WordAcceptor:
    """Build the prefix tree of a grammar's sentences, so that no other path occupies the beam."""
    lm_id_to_index = {word: i for i, word in enumerate(vocabulary.ids.tolist())}
    edges, is_final, lm_nodes = [], [], [lm.start]
    for src, lm_node in enumerate(lm_nodes):
        first, end = lm.trie.children[lm_node : lm_node + 2]
        next_words = lm.trie.word[first:end].tolist()
        is_final.append(lm.eos in next_words)
        for node, word in enumerate(next_words, first):
            if word in lm_id_to_index:
                edges.append((src, len(lm_nodes), lm_id_to_index[word]))
                lm_nodes.append(node)
    sources, destinations, words = np.array(edges, int).reshape(-1, 3).T
    return WordAcceptor(sources, destinations, words, np.array(is_final))


def build_lexicon_trie(
    acceptor: WordAcceptor,
    vocabulary: Vocabulary,
    unigram_scores: np.ndarray,
    lexicon: Lexicon,
    alphabet: Alphabet,
    extra_arcs: list[tuple[np.ndarray, np.ndarray]],
    oov_options: OovSpellingOptions | None,
    lm_scale: float,
) -> LexiconTrie:
    """Build the lexicon trie that spells the words of `acceptor`.

    Args:
        acceptor: the allowed word sequences.
        vocabulary: the words.
        unigram_scores: a context-independent estimate of each word's LM score.
        lexicon: the spellings of the words, in tokens.
        alphabet: the symbols of the tokens.
        extra_arcs: results of `create_filler_arcs`.
        oov_options: None for a closed vocabulary.
        lm_scale: the LM scale of the search.
    """
    # 1. Insert each pronunciation of each word below the root of its source grammar state.
    first_word_node = NODES_PER_GRAMMAR_STATE * len(acceptor.is_final)
    edges, sequences, pronunciation_scores = _expand_pronunciations(
        acceptor, vocabulary, unigram_scores, lexicon, alphabet
    )
    tree = build_prefix_tree(
        sequences,
        NODES_PER_GRAMMAR_STATE * acceptor.src[edges],
        first_word_node,
        alphabet.symbol_count,
    )
    words = acceptor.word[edges]
    clipped_scores = unigram_scores.clip(-_MAX_LOOKAHEAD_COST / max(lm_scale, 1.0))

    # 2. A node's look-ahead is the best score of the vocabulary words below it. If its prefix can
    #    start an OOV word, L = max(that score, log P(<unk>) + log P(prefix)).
    nodes = np.zeros(len(tree.parent) + 1, NODE_DTYPE)
    nodes["best_word"] = np.append(np.append(words, NO_WORD)[tree.first_sequence], NO_WORD)
    nodes["best_word"][:first_word_node] = NO_WORD
    nodes["is_word"][tree.end_nodes[acceptor.is_final[acceptor.dst[edges]]]] = True
    lm_lookahead = np.append(clipped_scores, _LOOKAHEAD_LOG_ZERO)[nodes["best_word"]]
    if oov_options is not None:
        assert alphabet.letters is not None
        spelling_model = oov_options.spelling_model
        oov_scores = np.empty(len(tree.parent))
        nodes["spelling_state"] = spelling_model.start
        _compute_spelling_scores(
            spelling_model.trie,
            spelling_model.encode_characters(alphabet.letters),
            tree,
            first_word_node,
            nodes,
            oov_scores,
        )
        if alphabet.marks_word_boundaries:
            lm_lookahead = np.maximum(
                lm_lookahead, oov_options.unk_unigram_score + nodes["spelling_score"]
            )
    nodes["lm_lookahead"][first_word_node:-1] = lm_lookahead[first_word_node:-1]

    # 3. Add a word-internal arc wherever a token's symbols lead from `src` to `dst`.
    src, token, dst = find_token_spans(tree, first_word_node, alphabet)
    ends_word = alphabet.tokens["closes"][token] & alphabet.marks_word_boundaries
    boundary_node = np.where(
        ends_word | (not alphabet.marks_word_boundaries), WORD_END_NODE, NEEDS_BOUNDARY_NODE
    )
    continues_word = ~ends_word & (lm_lookahead[dst] > _LOOKAHEAD_LOG_ZERO)
    internal_arcs = _create_arcs(
        token[continues_word],
        dst[continues_word],
        lm_lookahead=nodes["lm_lookahead"][dst[continues_word]],
    )

    # 4. Add an arc to the next grammar state for each word that ends in `dst`. If no word does, add
    #    an arc that ends an OOV word.
    span, entry = find_equal_pairs(dst, tree.end_nodes)
    word = words[entry]
    word_end_arcs = _create_arcs(
        token[span],
        NODES_PER_GRAMMAR_STATE * acceptor.dst[edges[entry]] + boundary_node[span],
        word=word,
        lm_id=vocabulary.ids[word],
        lm_lookahead=clipped_scores[word],
        pronunciation_score=pronunciation_scores[entry],
        spelling_score=vocabulary.spelling_scores[word],
    )
    arc_groups = [(src[continues_word], internal_arcs), (src[span], word_end_arcs)]
    if oov_options is not None:
        is_oov = ~np.isin(dst, tree.end_nodes) & (
            alphabet.marks_word_boundaries | (src < first_word_node)
        )
        oov_arcs = _create_arcs(
            token[is_oov], boundary_node[is_oov], word=OOV_WORD, lm_id=oov_options.unk_id
        )
        oov_arcs["spelling_score"] = oov_scores[dst[is_oov]]
        oov_arcs["lm_lookahead"] = oov_options.unk_unigram_score + oov_arcs["spelling_score"]
        arc_groups.append((src[is_oov], oov_arcs))

    # 5. From a NEEDS_BOUNDARY_NODE, only a word-initial token such as "▁the" can start a word.
    sources, arcs = map(np.concatenate, zip(*arc_groups, strict=True))
    if alphabet.marks_word_boundaries:
        starts_word = (sources < first_word_node) & alphabet.tokens["opens"][arcs["token"]]
        extra_arcs = [*extra_arcs, (sources[starts_word] + NEEDS_BOUNDARY_NODE, arcs[starts_word])]
    sources, arcs = map(np.concatenate, zip((sources, arcs), *extra_arcs, strict=True))
    return _assemble_trie(nodes, sources, arcs, acceptor.is_final, len(alphabet.tokens))


def create_filler_arcs(
    src: np.ndarray, dst: np.ndarray | int, token: int, lm_id: int = NO_LM_ID
) -> tuple[np.ndarray, np.ndarray]:
    """Return the source nodes and the arcs of filler `token`, from grammar state `src` to `dst`."""
    arcs = _create_arcs(
        np.full(len(src), token), NODES_PER_GRAMMAR_STATE * dst + PAUSE_NODE, lm_id=lm_id
    )
    sources = [NODES_PER_GRAMMAR_STATE * src + node for node in (PAUSE_NODE, NEEDS_BOUNDARY_NODE)]
    return np.concatenate(sources), np.concatenate([arcs, arcs])


def _create_arcs(
    token: np.ndarray, node: np.ndarray | int, **fields: np.ndarray | float
) -> np.ndarray:
    arcs = np.zeros(len(token), ARC_DTYPE)
    defaults = {"token": token, "node": node, "word": NO_WORD, "lm_id": NO_LM_ID}
    for name, values in (defaults | fields).items():
        arcs[name] = values
    return arcs


def _expand_pronunciations(
    acceptor: WordAcceptor,
    vocabulary: Vocabulary,
    unigram_scores: np.ndarray,
    lexicon: Lexicon,
    alphabet: Alphabet,
) -> tuple[np.ndarray, SymbolSequences, np.ndarray]:
    """Return the edge index, symbols and score of each pronunciation of each edge of `acceptor`.

    The entries are sorted by descending unigram score.
    """
    word_indices: list[int] = []
    spellings: list[Spelling] = []
    probabilities: list[float] = []
    for i, word in enumerate(vocabulary.words):
        word_spellings = lexicon.spellings(word)
        word_indices += [i] * len(word_spellings)
        spellings += word_spellings
        probabilities += (
            lexicon.probabilities(word) if len(word_spellings) > 1 else [1.0] * len(word_spellings)
        )
    symbols, lengths = alphabet.encode_spellings(spellings)
    weights = np.array(probabilities)
    order = np.argsort(-unigram_scores[acceptor.word], kind="stable")
    rank, variant = find_equal_pairs(acceptor.word[order], np.array(word_indices, int))
    is_valid = (lengths[variant] > 0) & (weights[variant] > 0)
    rank, variant = rank[is_valid], variant[is_valid]
    sequences = SymbolSequences(
        symbols[concatenate_ranges((np.cumsum(lengths) - lengths)[variant], lengths[variant])],
        lengths[variant],
    )
    return order[rank], sequences, np.log(weights[variant])


@compile_kernel
def _compute_spelling_scores(
    spelling_trie: Trie,
    letter_ids: np.ndarray,
    tree: SymbolPrefixTree,
    first_word_node: int,
    nodes: np.ndarray,
    word_scores: np.ndarray,
) -> None:
    """Score each prefix with the spelling model. Store its score as a word in `word_scores`."""
    for i in range(first_word_node, len(tree.parent)):
        parent = nodes[tree.parent[i]]
        score, state = score_next_character(
            spelling_trie, parent.spelling_state, letter_ids[tree.symbol[i]]
        )
        nodes[i].spelling_score, nodes[i].spelling_state = parent.spelling_score + score, state
        word_scores[i] = nodes[i].spelling_score + score_word_end(spelling_trie, state)


def _assemble_trie(
    nodes: np.ndarray, sources: np.ndarray, arcs: np.ndarray, is_final: np.ndarray, num_tokens: int
) -> LexiconTrie:
    """Build the `LexiconTrie` from `nodes` and `arcs`, whose source nodes are `sources`."""
    # 1. Sort the arcs, and store each node's arc range and maximum arc look-ahead.
    keys = sources * num_tokens + arcs["token"]
    order = np.argsort(keys, kind="stable")
    keys, sources, arcs = keys[order], sources[order], arcs.take(order)
    arc_offsets = np.append(0, np.bincount(sources, minlength=len(nodes)).cumsum())
    nodes["first_arc"], nodes["end_arc"] = arc_offsets[:-1], arc_offsets[1:]
    lookaheads = arcs["lm_lookahead"].copy()  # `maximum.at` is faster on contiguous arrays.
    best_lookaheads = np.full(len(nodes), _LOOKAHEAD_LOG_ZERO, np.float32)
    np.maximum.at(best_lookaheads, sources, lookaheads)
    nodes["best_arc_lookahead"], nodes["row_offset"] = best_lookaheads, NO_INDEX

    # 2. Build a row of arc offsets by token for each node with a high out-degree.
    indexed_nodes = np.flatnonzero(
        np.diff(arc_offsets) >= max(_MIN_INDEXED_ARCS, num_tokens // _MIN_INDEXED_ARCS)
    )
    nodes["row_offset"][indexed_nodes] = np.arange(len(indexed_nodes)) * (num_tokens + 1)
    query_keys = (indexed_nodes[:, None] * num_tokens + np.arange(num_tokens + 1)).ravel()
    token_arc_offsets = np.searchsorted(keys, query_keys).astype(np.int32)
    token_lookaheads = np.full(len(query_keys), _LOOKAHEAD_LOG_ZERO, np.float32)
    row_offsets = nodes["row_offset"][sources]
    is_indexed = row_offsets != NO_INDEX
    np.maximum.at(
        token_lookaheads, (row_offsets + arcs["token"])[is_indexed], lookaheads[is_indexed]
    )

    # 3. A WORD_END_NODE shares the arcs of the PAUSE_NODE of its grammar state.
    first_word_node = NODES_PER_GRAMMAR_STATE * len(is_final)
    nodes[WORD_END_NODE:first_word_node:NODES_PER_GRAMMAR_STATE] = nodes[
        PAUSE_NODE:first_word_node:NODES_PER_GRAMMAR_STATE
    ]
    max_out_degree = int(np.diff(arc_offsets).max())
    return LexiconTrie(
        nodes,
        arcs,
        is_final,
        token_arc_offsets,
        token_lookaheads,
        first_word_node,
        len(nodes) - 1,
        max_out_degree,
    )
