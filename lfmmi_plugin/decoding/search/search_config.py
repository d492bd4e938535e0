"""The search configuration, and the terms of the step score w, for the search and its lattice.

A step is stored as the index of its lexicon trie arc, or as one of the three negative codes below.
All scores in this module are unscaled.
"""

from typing import Any, NamedTuple

import numpy as np

from ...compat.jit import compile_inline_helper, int64
from ...graphs.topology import HmmTopology
from ...language.open_vocabulary import (
    WordScorer,
    score_next_character,
    score_next_word,
    score_word_end,
)
from ...language.trie import Trie
from ..lattice.table import Scales
from .hotwords import HotwordAutomaton, consume_token
from .lexicon_trie import NO_LM_ID, NO_WORD, OOV_WORD, LexiconTrie

NO_NEW_TOKEN = -1  # the step starts no token
OOV_TOKEN = -2  # the step starts a token of an OOV word, without a trie arc
OOV_LAST_TOKEN = -3  # as OOV_TOKEN, and the token ends the word

# The model that scores tokens without a trie arc. NO_OOV_SCORER disallows such tokens.
NO_OOV_SCORER, SPELLING_MODEL_SCORER, TOKEN_LM_SCORER = range(3)


class OovModel(NamedTuple):
    """The model that spells and scores the words that are not in the lexicon trie.

    A hyp in such a word has the node `trie.oov_node + spelling_state`.
    """

    scorer_kind: int  # NO_OOV_SCORER, SPELLING_MODEL_SCORER or TOKEN_LM_SCORER
    spelling_trie: Trie  # the spelling model: an n-gram over letters
    letter_ids: np.ndarray  # the spelling model's id of each symbol
    lm_ids: np.ndarray  # each token's id in a token LM, or NO_LM_ID
    is_token_allowed: np.ndarray  # whether each token can be part of an OOV word
    marks_word_boundaries: bool  # If False, as for Chinese, an OOV word is a single token.


class SearchConfig(NamedTuple):
    """All search inputs except the scores. `Decoder` documents the scales and limits."""

    trie: LexiconTrie
    topology: HmmTopology
    tokens: np.ndarray  # `Alphabet.tokens`
    symbols: np.ndarray  # `Alphabet.symbols`
    lm: WordScorer
    oov_model: OovModel
    hotwords: HotwordAutomaton
    scales: Scales
    beam: float
    token_beam: float  # a token more than this below the frame's best unit is not started
    max_active: int
    lattice_beam: float
    max_arcs: int


@compile_inline_helper
def get_trie_node(trie: LexiconTrie, node_index: int) -> Any:
    """Return the record of `node_index`. All indices from `oov_node` on share the last record."""
    return trie.nodes[min(node_index, trie.oov_node)]


@compile_inline_helper
def compute_arc_lm_score(config: SearchConfig, history: int, arc: Any) -> tuple[float, int]:
    """Return the LM score of `arc` and the next history. A sentence end resets the history."""
    if arc.lm_id == NO_LM_ID:
        return 0.0, int64(history)
    score, next_history = score_next_word(config.lm, history, arc.lm_id)
    return (
        score + arc.spelling_score,
        config.lm.start if arc.lm_id == config.lm.eos else next_history,
    )


@compile_inline_helper
def score_oov_start(config: SearchConfig, history: int, node_index: int) -> tuple[float, int, int]:
    """Score the current prefix as an OOV word: log P(<unk> | history) + log P(prefix).

    The score is 0 if `node_index` is already an OOV node, or under a token LM.

    Returns:
        The score, the next LM history and the spelling state.
    """
    if node_index >= config.trie.oov_node or config.oov_model.scorer_kind == TOKEN_LM_SCORER:
        return 0.0, int64(history), max(node_index - config.trie.oov_node, 0)
    score, next_history = score_next_word(config.lm, history, config.lm.unk)
    node = config.trie.nodes[node_index]
    return score + node.spelling_score, next_history, int64(node.spelling_state)


@compile_inline_helper
def score_oov_token(
    config: SearchConfig, history: int, spelling_state: int, token: int
) -> tuple[float, int, int]:
    """Return the LM score of `token` in an OOV word, the next history and the spelling state."""
    oov_model = config.oov_model
    if oov_model.scorer_kind == TOKEN_LM_SCORER:
        total, history = score_next_word(config.lm, history, oov_model.lm_ids[token])
        return total, history, spelling_state
    total = 0.0
    for i in range(config.tokens[token].first, config.tokens[token].end):
        score, spelling_state = score_next_character(
            oov_model.spelling_trie, spelling_state, oov_model.letter_ids[config.symbols[i]]
        )
        total += score
    return total, history, spelling_state


@compile_inline_helper
def score_oov_end(config: SearchConfig, spelling_state: int) -> float:
    """Return the LM score of ending an OOV word in `spelling_state`."""
    return (
        0.0
        if config.oov_model.scorer_kind == TOKEN_LM_SCORER
        else score_word_end(config.oov_model.spelling_trie, spelling_state)
    )


@compile_inline_helper
def get_step_word(config: SearchConfig, step: int) -> int:
    """Return the word that `step` ends: a vocabulary index, OOV_WORD or NO_WORD."""
    if step >= 0:
        return config.trie.arcs[step].word
    return OOV_WORD if step == OOV_LAST_TOKEN else NO_WORD


@compile_inline_helper
def compute_hotword_gain(
    config: SearchConfig, hotword_state: int, token: int, node: int, word: int
) -> tuple[float, int]:
    """Return the hotword gain and next state for `token`, which enters `node` and ends `word`."""
    if config.hotwords.is_empty or (node < config.trie.first_word_node and word == NO_WORD):
        return 0.0, int64(hotword_state)  # Filler tokens consume no symbols.
    return consume_token(config.hotwords, hotword_state, config.symbols, config.tokens[token], word)


@compile_inline_helper
def compute_step_scores(
    config: SearchConfig, previous_hyp: Any, hyp: Any, step: int
) -> tuple[float, float]:
    """Return the acoustic and LM parts of w for `step` into `hyp`, without the look-ahead.

    Hotword and pronunciation scores count as acoustic, so that LM rescoring preserves them.
    """
    if step == NO_NEW_TOKEN:
        return 0.0, 0.0
    gain, _ = compute_hotword_gain(
        config, previous_hyp.hotword_state, hyp.token, hyp.node, get_step_word(config, step)
    )
    if step >= 0:
        arc = config.trie.arcs[step]
        return gain + arc.pronunciation_score, compute_arc_lm_score(
            config, previous_hyp.history, arc
        )[0]
    start_score, history, spelling_state = score_oov_start(
        config, previous_hyp.history, previous_hyp.node
    )
    token_score, _, spelling_state = score_oov_token(config, history, spelling_state, hyp.token)
    end_score = score_oov_end(config, spelling_state) if step == OOV_LAST_TOKEN else 0.0
    return gain, start_score + token_score + end_score
