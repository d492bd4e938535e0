"""The numerator for a word-level denominator.

`ended` and `predictive` need the paths of the transcript's words. `on_track` needs every path of
the denominator whose tokens are a prefix of a spelling of the transcript, whichever words those
tokens are parsed as. So the denominator is intersected with those spellings, and paths through
other words remain in the graph as dead ends, with no final score and no completion.

A path's word is determined only at the word's end. A state is then (q, h, k, u): the state q of
the transcript's spelling graph, the LM state h, the number k of transcript words matched so far,
and the tokens u of the current word. With the LM look-ahead in the log semiring

    m(h, u) = sum of P(word | h) P(spelling | word) over the spellings that are longer than u
              and start with it, and m = 1 between words,

a token x that continues a word has the weight m(h, ux) / m(h, u), and one that ends a word has
P(word | h) P(ux | word) / m(h, u). So each prefix has the same mass as in the denominator.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..compat.jit import compile_kernel
from ..language.lexicon import Spelling
from ..language.trie import Trie, look_up_ngram
from ..utils.validation import LFMMIError
from .arcs import Arcs
from .graph import Graph
from .numerator import build_graph_with_completions
from .token_table import ABSENT_TOKEN, TokenTable
from .word_model import WordModel

MAX_STATES = 1_000_000

_OTHER_WORDS = -1  # the value of k for a path whose words differ from the transcript's

# The remaining tokens of a spelling, the word id, and P(spelling | word).
_SpellingSuffix = tuple[Spelling, int, float]


class _SpellingTrieNode:
    """A node u of the trie of all spellings. Its children are created lazily.

    Attributes:
        completed_words: the words that are spelled u, each with P(u | word).
        words: the word of each longer spelling that starts with u.
        weights: P(spelling | word) for each of those longer spellings.
    """

    def __init__(self, entries: Sequence[_SpellingSuffix]) -> None:
        self.completed_words = [(word, p) for suffix, word, p in entries if not suffix]
        self._suffixes = [entry for entry in entries if entry[0]]
        self.words = np.array([word for _, word, _ in self._suffixes], np.int64)
        self.weights = np.array([p for _, _, p in self._suffixes])

    @cached_property
    def children(self) -> dict[int, _SpellingTrieNode]:
        groups = defaultdict(list)
        for suffix, word, p in self._suffixes:
            groups[suffix[0]].append((suffix[1:], word, p))
        return {token: _SpellingTrieNode(entries) for token, entries in groups.items()}


class WordNumeratorBuilder:
    """A builder of the numerators of one `WordModel`."""

    def __init__(self, word_model: WordModel, token_table: TokenTable) -> None:
        self._word_model, self._token_table = word_model, token_table
        self._word_ids = {word: i for i, word in enumerate(word_model.words)}
        self._root = _SpellingTrieNode(
            [
                (spelling, word, p)
                for word, spellings in enumerate(word_model.spellings)
                for spelling, p in spellings.items()
            ]
        )

    def __call__(self, transcript: Sequence[str], spellings: Graph) -> Graph:
        """Build the token graph of the numerator of `transcript`.

        Args:
            transcript: the words of the utterance.
            spellings: the transcript's token sequences, as a deterministic, top-sorted graph.
        """
        trie, eos, start = self._word_model.model
        log_mass, root = self._word_model.log_mass, self._root
        silence, end = self._token_table.silence, self._token_table.end
        reference_ids = list(map(self._word_ids.get, transcript))
        successors = defaultdict(list)
        for src, dst in zip(spellings.arcs.src.tolist(), spellings.arcs.dst.tolist(), strict=True):
            successors[src].append(dst)

        # `pending_states[q][h, k, u]` holds m(h, u), and each incoming arc's source and score.
        pending_states: list[dict] = [{} for _ in spellings.units]
        pending_states[0][start, 0, root] = 1.0, []
        tokens: list[int] = []
        finals, arcs = [], []

        def add_arc(q: int, key: tuple, probability: float, look_ahead: float = 1.0) -> None:
            """Add an arc from the most recently numbered state to the state `key` at `q`."""
            if probability > 0:
                incoming_arcs = pending_states[q].setdefault(key, (look_ahead, []))[1]
                incoming_arcs.append((len(tokens) - 1, math.log(probability)))

        for q, states in enumerate(pending_states):
            for (history, match_count, prefix), (look_ahead, incoming_arcs) in states.items():
                # 1. Number the state. Its incoming arcs are complete, as they come from smaller q.
                arcs += [(src, len(tokens), score) for src, score in incoming_arcs]
                tokens.append(spellings.units[q])

                # 2. `scale` converts LM probabilities to arc weights: it divides by Z(h) and
                #    m(h, u). In the start state, leading silence has half of the mass.
                allows_silence = q == 0 and silence != ABSENT_TOKEN
                normaliser = math.exp(-log_mass[history])
                scale = (0.5 if allows_silence else 1.0) * normaliser / look_ahead

                # 3. The sentence can end between words. Only the transcript's words are accepted.
                end_probability = (
                    _look_up_probability(trie, history, eos)[0] * scale if prefix is root else 0.0
                )
                final = end_probability if end == ABSENT_TOKEN else float(tokens[-1] == end)
                finals.append(
                    math.log(final) if final and match_count == len(reference_ids) else -math.inf
                )

                # 4. A token is the end token or leading silence, or it continues or ends a word.
                for next_q in successors[q]:
                    token = spellings.units[next_q]
                    if token == end:
                        add_arc(next_q, (start, match_count, root), end_probability)
                    if allows_silence and token == silence:
                        add_arc(next_q, (history, match_count, root), 0.5)
                    if (child := prefix.children.get(token)) is None:
                        continue
                    suffix_mass = _sum_word_probabilities(trie, history, child.words, child.weights)
                    add_arc(
                        next_q,
                        (history, match_count, child),
                        suffix_mass * scale,
                        suffix_mass * normaliser,
                    )
                    for word, weight in child.completed_words:
                        probability, state = _look_up_probability(trie, history, word)
                        is_next = (
                            0 <= match_count < len(reference_ids)
                            and reference_ids[match_count] == word
                        )
                        key = state, match_count + 1 if is_next else _OTHER_WORDS, root
                        add_arc(next_q, key, probability * weight * scale)
            if len(tokens) > MAX_STATES:
                raise LFMMIError(
                    "too many word sequences have the transcript's spelling: the numerator "
                    f"exceeds {MAX_STATES:,} states. Split the utterance."
                )

        arc_columns = np.array(sorted(arcs)).reshape(-1, 3).T.copy()
        graph_arcs = Arcs(
            arc_columns[0].astype(np.int32), arc_columns[1].astype(np.int32), arc_columns[2]
        )
        return build_graph_with_completions(
            np.array(tokens, np.int32), graph_arcs, np.array(finals)
        )


@compile_kernel
def _look_up_probability(trie: Trie, history: int, word: int) -> tuple[float, int]:
    """Return P(`word` | `history`) before division by Z(h), and the next LM state."""
    score, node = look_up_ngram(trie, history, word)
    return np.exp(score), trie.state[node]


@compile_kernel
def _sum_word_probabilities(
    trie: Trie, history: int, words: np.ndarray, weights: np.ndarray
) -> float:
    """Return the sum of `weights[i]` P(`words[i]` | `history`), before division by Z(h)."""
    total = 0.0
    for i in range(len(words)):
        total += _look_up_probability(trie, history, words[i])[0] * weights[i]
    return total
