"""An n-gram, restricted to the units or the words of a lexicon."""

import warnings
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from ..language.ngram import NgramLM
from ..language.trie import ROOT, Ngrams, Trie, build_trie
from ..language.words import BOS, format_first_items
from ..utils.validation import LFMMIError


class TokenModel(NamedTuple):
    """An n-gram whose word ids are the tokens, then the sentence end, then the sentence start.

    Every state has at least one token of history, so it determines the token that a topology needs.
    """

    trie: Trie
    eos: int  # also the number of tokens
    start: int  # the state at the start of a sentence


def restrict_lm(
    lm: NgramLM, tokens: Sequence[str], required_tokens: Container[str | None] = ()
) -> TokenModel:
    """Return the n-grams of `lm` that can occur in a sentence of `tokens`, without renormalising.

    A token that `lm` lacks has probability 0, unless it is in `required_tokens`.
    """
    # 1. Renumber the words. Drop n-grams with any other word, or with a misplaced sentence marker.
    eos, bos = len(tokens), len(tokens) + 1
    lm_ids = [*map(lm.index, tokens), lm.eos, lm.index(BOS)]
    id_map = np.full(len(lm.words), -1, np.int32)
    for new_id, old_id in enumerate(lm_ids):
        if old_id is not None:
            id_map[old_id] = new_id
    orders = []
    for words, scores, backoffs in lm.ngrams():
        words = id_map[words]
        is_usable = (
            (words >= 0).all(1) & (words[:, :-1] != eos).all(1) & (words[:, 1:] != bos).all(1)
        )
        orders.append(Ngrams(words[is_usable], scores[is_usable], backoffs[is_usable]))

    # 2. Give every token a unigram, as the trie requires.
    unigrams = Ngrams(np.arange(bos + 1)[:, None], np.full(bos + 1, -np.inf), np.zeros(bos + 1))
    if missing_ids := [
        i for i, token in enumerate(tokens) if lm_ids[i] is None and token in required_tokens
    ]:
        unigrams.scores[missing_ids] = _get_missing_token_score(
            lm, [tokens[i] for i in missing_ids], len(tokens)
        )
    listed_ids = orders[0].words[:, 0]
    unigrams.scores[listed_ids], unigrams.backoffs[listed_ids] = (
        orders[0].scores,
        orders[0].backoffs,
    )

    # 3. Where the LM state would be the root, use the last token's unigram (node token + 1).
    trie = build_trie([unigrams, *orders[1:]])
    trie.state[:] = np.where(trie.state == ROOT, trie.word + 1, trie.state)
    return TokenModel(trie, eos, bos + 1)


def _get_missing_token_score(lm: NgramLM, missing_tokens: list[str], num_tokens: int) -> float:
    message = (
        f"The token LM lacks {len(missing_tokens)} of the lexicon's units: "
        f"{format_first_items(missing_tokens)}."
    )
    if lm.unk is None or 2 * len(missing_tokens) > num_tokens:
        raise LFMMIError(
            f"{message} It must be an LM over units, not words, in the same letter case. "
            "NgramLM.estimate(..., vocabulary=lexicon.tokens) covers units that never occur."
        )
    warnings.warn(f"{message} Each gets the unigram probability of <unk>.", stacklevel=4)
    return lm.trie.score[lm.unk + 1]
