"""A distribution over sentences and their spellings, and its denominator.

This is Kaldi's L o G. Each word's spellings form a trie, with one node per token prefix.
With m(u) the summed P(spelling | word) of the spellings that start with the tokens u:

    entry(u) = m(u) / m(u without its last token)    the weight of the arc into u
    exit(u)  = P(u | word) / m(u)                    the weight of ending the word at u

Their product along a spelling is P(spelling | word), and the weights that leave a node sum to 1.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..language.ngram import NgramLM
from ..language.vocabulary import build_closed_vocabulary
from .arcs import MAX_STATES, Arcs, check_graph_size, concatenate_ranges
from .denominator import build_denominator
from .graph import Graph
from .token_model import restrict_lm
from .token_table import ABSENT_TOKEN, TokenTable, WeightedSpellings
from .topology import NO_TOKEN

NO_PARENT = -1  # the parent of a trie node at which a word begins


class PronunciationTrie(NamedTuple):
    """The tries of all words, as arrays with one item per node. Parents precede their children.

    After the words come the sentence end, which has the end token if there is one, and the
    sentence start, which has `NO_TOKEN` and then any leading silence.
    """

    bounds: np.ndarray  # word w has the nodes from bounds[w] to bounds[w + 1] - 1
    token: np.ndarray  # the last token of the node's prefix
    parent: np.ndarray  # relative to the word's first node
    entry_probability: np.ndarray  # the probability of the node, given its parent
    exit_probability: np.ndarray  # the probability that the word ends, given the node


class WordModel:
    """P(W) P(spelling | W), with each history of `lm` renormalised over the words and the end.

    Attributes:
        words: the words of `lm` that the lexicon can spell. A word's id is its index.
        spellings: for each word, P(spelling | word).
        model: the n-gram LM, with `words` as its tokens.
        log_mass: log Z(h) for each history h of `model`, as `build_denominator` defines it.
        pronunciation_trie: the tries of `spellings`.
    """

    def __init__(self, lm: NgramLM, token_table: TokenTable) -> None:
        self.words = words = build_closed_vocabulary(token_table.lexicon, lm)
        self.spellings = [
            token_table.add_optional_silence(token_table.compute_spelling_probabilities(word))
            for word in words
        ]
        self.model = restrict_lm(lm, words)
        self._word_graph, self.log_mass = build_denominator(self.model)
        end_spellings: WeightedSpellings = (
            {} if token_table.end == ABSENT_TOKEN else {(token_table.end,): 1.0}
        )
        self.pronunciation_trie = _build_pronunciation_trie(
            [*self.spellings, end_spellings, token_table.add_optional_silence({(NO_TOKEN,): 1.0})]
        )

    def build_token_graph(self) -> Graph:
        """Build the token graph, by replacing each LM state with the trie of its last word.

        A word's probability is applied on its first token. The paths that leave any state then have
        mass 1, so the paths that spell `u` have the mass of the spellings that start with `u`.
        """
        # 1. Copy a trie for each state of `word_graph`. Each copied trie node is an emitting state.
        word_graph, trie = self._word_graph.reachable_part(), self.pronunciation_trie
        word = np.append(self.model.eos + 1, word_graph.units[1:])  # State 0 is the sentence start.
        node_counts = np.diff(trie.bounds)[word]
        check_graph_size(node_counts.sum(), MAX_STATES, "states")
        # For each new state, the trie node that it copies and the word state that it belongs to.
        trie_node = concatenate_ranges(trie.bounds[word], node_counts)
        word_state = np.arange(len(word)).repeat(node_counts)
        state = np.arange(len(trie_node))
        with np.errstate(divide="ignore"):
            entry_scores = np.log(trie.entry_probability[trie_node])
            exit_scores = np.log(trie.exit_probability[trie_node])

        # 2. Node i of `word_graph` becomes the epsilon state `input_offset + i`. If node i is
        #    emitting, its trie leads from there to a second epsilon state, `output_offset + i`.
        input_offset, output_offset = len(state), len(state) + word_graph.num_nodes
        parent = (np.cumsum(node_counts) - node_counts)[word_state] + trie.parent[trie_node]
        parent = np.where(trie.parent[trie_node] == NO_PARENT, input_offset + word_state, parent)
        src, dst, score = word_graph.arcs
        # The arc groups: into each trie node except the start state, out of each trie, and the LM.
        arcs = Arcs.from_parts(
            (parent[1:], state[1:], entry_scores[1:]),
            (state, output_offset + word_state, exit_scores),
            (
                np.where(src < len(word), output_offset, input_offset) + src,
                input_offset + dst,
                score,
            ),
        )
        finals = exit_scores + word_graph.finals[word_state]
        return Graph(trie.token[trie_node], arcs, finals, None, word_graph.num_nodes + len(word))


def _build_pronunciation_trie(words: Sequence[WeightedSpellings]) -> PronunciationTrie:
    """Build the tries of `words`, by the equations in the module docstring, where `mass` is m."""
    bounds, rows = [0], []
    for spellings in words:
        mass: WeightedSpellings = defaultdict(float)
        for spelling, probability in spellings.items():
            for length in range(1, len(spelling) + 1):
                mass[spelling[:length]] += probability
        index = {prefix: i for i, prefix in enumerate(mass)}
        rows += [
            (
                u[-1],
                index.get(u[:-1], NO_PARENT),
                p / mass.get(u[:-1], 1.0),
                spellings.get(u, 0.0) / p,
            )
            for u, p in mass.items()
        ]
        bounds.append(len(rows))
    token, parent, entry, exit_ = np.array(rows).T.copy()
    return PronunciationTrie(
        np.array(bounds), token.astype(np.int32), parent.astype(np.int32), entry, exit_
    )
