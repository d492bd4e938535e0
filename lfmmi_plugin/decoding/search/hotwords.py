"""Hotword biasing: a score bonus for user-specified words and phrases.

The phrases form an Aho-Corasick automaton over the search symbols, so matches may start at any
position and may overlap. It is stored as an n-gram trie whose zero-cost back-off arcs are the
failure links. It is separate from the lexicon trie, which is not rebuilt when the hotwords change.

A rare word would be pruned before its bonus is added. So after k of its n symbols, a phrase has a
*partial bonus* of weight * (k / n)^2. The gain of a transition from state q to state r is

    (the weights of the phrases that end in r) + partial_bonus(r) - partial_bonus(q)

which cancels the partial bonus when the match completes or fails.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from itertools import chain, product
from math import inf, prod
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from ...compat.jit import compile_inline_helper, int64
from ...files import StrPath, wrap_format_errors
from ...language.lexicon import Lexicon
from ...language.trie import MAX_ORDER, Ngrams, Trie, build_trie, look_up_ngram
from ...language.words import require_list
from ...utils.validation import LFMMIError, validate_float
from .alphabet import Alphabet
from .hotword_file import HotwordFile
from .lexicon_trie import NO_WORD

# The default weight raises a phrase's LM score to `_LM_SCORE_MARGIN` above an average word's. A
# constant weight would either insert common words too often or be too low for rare names.
_LM_SCORE_MARGIN, _MIN_DEFAULT_WEIGHT = 2.0, 5.0
MAX_PRONUNCIATIONS = 10_000  # per phrase

_NO_SYMBOL = -1

Phrases = Iterable[str | tuple[str, float]] | Mapping[str, float | None]
Hotwords = Phrases | StrPath
PhraseWeights = dict[tuple[str, ...], float]


class HotwordAutomaton(NamedTuple):
    """A trie whose node score is the weight of the phrases that end there plus `partial_bonus`."""

    trie: Trie
    partial_bonus: np.ndarray  # per node, the maximum over the partially matched phrases
    start_state: int
    boundary_symbol: int  # the symbol that follows each word, or _NO_SYMBOL
    disambiguation_symbols: np.ndarray  # per word, to distinguish homophones; only for phones
    max_gain: np.ndarray  # per node, an upper bound on the gain of the next token
    is_empty: bool


def load_hotwords(hotwords: Hotwords | None) -> Phrases | None:
    """Read the phrases if `hotwords` is the path of a file. Otherwise return it unchanged."""
    return HotwordFile(hotwords) if isinstance(hotwords, str | PathLike) else hotwords


def parse_hotwords(
    hotwords: Hotwords | None,
    lexicon: Lexicon,
    score_phrase: Callable[[tuple[str, ...]], float],
    lm_weight: float,
) -> PhraseWeights:
    """Return a mapping from the words of each phrase to its weight.

    Args:
        hotwords: the user's `hotwords` argument.
        lexicon: splits each phrase into words.
        score_phrase: returns a phrase's LM score minus that of an average word. It raises an error
            if the search cannot produce the phrase.
        lm_weight: the LM scale relative to the acoustic scores, to which the weights are added.
    """
    if (entries := load_hotwords(hotwords)) is None:
        return {}
    require_list(entries, "hotwords", "words or phrases")
    phrases = {}
    for item in entries.items() if isinstance(entries, Mapping) else entries:
        text, weight = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
        with (
            wrap_format_errors(entries.path, entries.line_numbers.get(str(text)))
            if isinstance(entries, HotwordFile)
            else nullcontext()
        ):
            if not isinstance(text, str) or not (words := tuple(lexicon.split(text))):
                raise LFMMIError(
                    f"Each entry of hotwords must be a word or a phrase, not {text!r:.60}."
                )
            score_deficit = _LM_SCORE_MARGIN - score_phrase(words)
            if weight is None:
                weight = max(
                    lm_weight * score_deficit if score_deficit < inf else 0.0, _MIN_DEFAULT_WEIGHT
                )
            phrases[words] = validate_float(f"The weight of the hotword {text!r}", weight)
    return phrases


def build_hotword_automaton(
    phrases: PhraseWeights, lexicon: Lexicon, alphabet: Alphabet, word_to_index: Mapping[str, int]
) -> HotwordAutomaton:
    """Build the automaton of `phrases`, whose words must all have a spelling.

    It extends `alphabet` by a word boundary symbol, and then one disambiguation symbol per word.
    """
    # 1. Encode each word's spellings. Append its disambiguation symbol (phones) and the boundary.
    distinct_words = sorted({word for words in phrases for word in words})
    has_boundaries = alphabet.letters is None or alphabet.marks_word_boundaries
    boundary = [alphabet.symbol_count] * has_boundaries
    disambiguation_symbols = np.full(
        len(word_to_index) if alphabet.letters is None and distinct_words else 0,
        _NO_SYMBOL,
        np.int32,
    )
    spellings = {}
    for symbol, word in enumerate(distinct_words, alphabet.symbol_count + 1):
        if len(disambiguation_symbols):
            disambiguation_symbols[word_to_index[word]] = symbol
        symbols, lengths = alphabet.encode_spellings(lexicon.spellings(word))
        suffix_symbols = [symbol] * bool(len(disambiguation_symbols)) + boundary
        spellings[word] = {
            (*x.tolist(), *suffix_symbols) for x in np.split(symbols, np.cumsum(lengths)[:-1])
        }

    # 2. Each spelling of a phrase is a path with its weight, whose prefixes have partial bonuses.
    bonuses: dict[tuple[int, ...], float] = {}
    prefix_bonuses: dict[tuple[int, ...], float] = {
        (s,): 0.0 for s in range(alphabet.symbol_count + 1 + len(distinct_words))
    }
    for words, weight in phrases.items():
        max_length = sum(max(map(len, spellings[word])) for word in words)
        pronunciation_count = prod(len(spellings[word]) for word in words)
        if max_length >= MAX_ORDER or pronunciation_count > MAX_PRONUNCIATIONS:
            raise LFMMIError(
                f"The hotword {' '.join(words)!r:.60} is too long: it has {max_length} tokens "
                f"(limit: {MAX_ORDER - 1}) and {pronunciation_count:,} pronunciations (limit: "
                f"{MAX_PRONUNCIATIONS:,}). Split it into shorter phrases."
            )
        for word_spellings in product(*(spellings[word] for word in words)):
            path = (*boundary, *chain(*word_spellings))
            bonuses[path] = weight
            prefix_bonuses.setdefault(path, 0.0)
            for length in range(len(boundary) + 1, len(path)):
                # Squared, so that other words with a hotword's prefix add little search cost.
                prefix_bonus = (
                    weight * ((length - len(boundary)) / (len(path) - len(boundary))) ** 2
                )
                prefix_bonuses[path[:length]] = max(
                    prefix_bonuses.get(path[:length], 0.0), prefix_bonus
                )

    # 3. Build the trie. A node inherits the complete and partial matches of its suffix.
    paths = sorted(prefix_bonuses, key=lambda path: (len(path), path))  # the trie's node order
    completed_bonus = np.array([0.0, *(bonuses.get(path, 0.0) for path in paths)])
    partial_bonus = np.array([0.0, *(prefix_bonuses[path] for path in paths)])
    orders = [[path for path in paths if len(path) == n + 1] for n in range(len(paths[-1]))]
    trie = build_trie([Ngrams(np.array(x), np.zeros(len(x)), np.zeros(len(x))) for x in orders])
    for node, suffix in enumerate(trie.suffix.tolist()):
        completed_bonus[node] += completed_bonus[suffix]
        partial_bonus[node] = max(partial_bonus[node], partial_bonus[suffix])
    trie.score[:] = completed_bonus + partial_bonus
    # The start state is the state after a boundary symbol.
    start_state = int(trie.state[alphabet.symbol_count + 1]) if has_boundaries else 0
    max_gain = (
        _compute_max_gains(trie, partial_bonus, paths, alphabet) if phrases else partial_bonus
    )
    boundary_symbol = alphabet.symbol_count if has_boundaries else _NO_SYMBOL
    return HotwordAutomaton(
        trie,
        partial_bonus,
        start_state,
        boundary_symbol,
        disambiguation_symbols,
        max_gain,
        is_empty=not phrases,
    )


def _compute_max_gains(
    trie: Trie, partial_bonus: np.ndarray, paths: list[tuple[int, ...]], alphabet: Alphabet
) -> np.ndarray:
    """Return the maximum gain of one token from each node. `paths` are the nodes' symbols."""
    symbols = alphabet.symbols.tolist()
    tokens = {
        tuple(symbols[start:end]) for start, end in alphabet.tokens[["first", "end"]].tolist()
    }
    path_to_node = {path: node for node, path in enumerate([(), *paths])}
    max_gains = np.zeros(len(partial_bonus))
    max_token_length = max(map(len, tokens))
    for path in paths:  # Find each token that can end `path`, and the node before that token.
        end = len(path)
        # Skip disambiguation and boundary symbols, which belong to no token.
        while end and path[end - 1] >= alphabet.symbol_count:
            end -= 1
        for start in range(max(end - max_token_length, 0), end):
            if path[start:end] in tokens:
                node = path_to_node[path[:start]]
                max_gains[node] = max(
                    max_gains[node], trie.score[path_to_node[path]] - partial_bonus[node]
                )
    for node, suffix in enumerate(trie.suffix.tolist()):  # A token may also extend a suffix.
        max_gains[node] = max(max_gains[node], max_gains[suffix])
    return max_gains


def compute_hotword_bonus(phrases: PhraseWeights, words: list[str]) -> float:
    """Return the total weight of the occurrences of `phrases` in `words`."""
    return sum(
        weight * (tuple(words[i : i + len(phrase)]) == phrase)
        for phrase, weight in phrases.items()
        for i in range(len(words))
    )


@compile_inline_helper
def _consume_symbol(
    automaton: HotwordAutomaton, gain: float, state: int, symbol: int
) -> tuple[float, int]:
    """Return `gain` plus the gain of `symbol` from `state`, and the next state."""
    score, node = look_up_ngram(automaton.trie, state, symbol)
    return gain + score - automaton.partial_bonus[state], int64(automaton.trie.state[node])


@compile_inline_helper
def consume_token(
    automaton: HotwordAutomaton, state: int, symbols: np.ndarray, token: Any, word: int
) -> tuple[float, int]:
    """Return the gain of `token` and the next state. `word` is the word it ends, or NO_WORD."""
    gain, state = 0.0, int64(state)
    for i in range(token.first, token.end):
        gain, state = _consume_symbol(automaton, gain, state, symbols[i])
    if (
        0 <= word < len(automaton.disambiguation_symbols)
        and automaton.disambiguation_symbols[word] != _NO_SYMBOL
    ):
        gain, state = _consume_symbol(
            automaton, gain, state, automaton.disambiguation_symbols[word]
        )
    if word != NO_WORD and automaton.boundary_symbol != _NO_SYMBOL:
        gain, state = _consume_symbol(automaton, gain, state, automaton.boundary_symbol)
    return gain, state
