"""The search space of a decoder: its vocabulary, lexicon trie and LM scorers."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...files import StrPath
from ...graphs.compiler import GraphCompiler
from ...graphs.token_table import ABSENT_TOKEN
from ...language.ngram import NgramLM
from ...language.open_vocabulary import score_word_sequence
from ...language.vocabulary import (
    build_word_loop_lm,
    find_oov_words,
    find_shared_words,
    get_open_vocabulary_lm,
    is_token_lm,
    load_lm_for_lexicon,
    warn_about_oov_words,
)
from ...utils.validation import LFMMIError
from .alphabet import Alphabet
from .lexicon_trie import (
    NO_LM_ID,
    OovSpellingOptions,
    build_grammar_acceptor,
    build_lexicon_trie,
    build_word_loop_acceptor,
    create_filler_arcs,
)
from .search_config import NO_OOV_SCORER, SPELLING_MODEL_SCORER, TOKEN_LM_SCORER, OovModel

_DEFAULT_WORD_ENTROPY = 7.0  # in nats, about that of English words: used if the LM is over tokens


class SearchSpace:
    """The parts of the search that are expensive to build. The arguments are as for `Decoder`.

    Attributes:
        vocabulary: the words in the lexicon trie. It is empty under a token LM.
        has_token_lm: whether the LM is over the lexicon's tokens instead of words.
        is_open_vocabulary: whether the search can produce words that are not in the LM.
        can_spell_oov: whether the search can produce any word that the tokens spell.
    """

    def __init__(
        self,
        compiler: GraphCompiler,
        lm: NgramLM | StrPath | None,
        open_vocabulary: bool | None,
        lm_scale: float,
    ) -> None:
        # 1. Select the vocabulary, and look up each word's LM id and unigram score.
        self._lexicon = lexicon = compiler.lexicon
        self.lm = lm = (
            _select_default_lm(compiler) if lm is None else load_lm_for_lexicon(lm, lexicon)
        )
        self.alphabet = alphabet = Alphabet(compiler.token_table)
        self.has_token_lm = has_token_lm = is_token_lm(lm, lexicon)
        self.is_open_vocabulary = _resolve_open_vocabulary(open_vocabulary, lm, has_token_lm)
        self.can_spell_oov = self.is_open_vocabulary and alphabet.letters is not None

        words = [] if has_token_lm else find_shared_words(lexicon, lm, "decoding")
        if not self.is_open_vocabulary:
            warn_about_oov_words(lexicon, lm, "decoding")
        elif not has_token_lm:
            words += find_oov_words(lexicon, lm)
        open_lm = get_open_vocabulary_lm(lm)
        self.word_scorer = open_lm.scorer
        self.vocabulary = open_lm.build_vocabulary(words)
        unk, unk_unigram = self.word_scorer.unk, self.word_scorer.unk_unigram
        ids = self.vocabulary.ids
        unigrams = np.where(ids == unk, unk_unigram, lm.trie.score[ids + 1])

        # 2. Select the OOV scorer. Kernels need arrays even in the fields that they ignore.
        is_token_allowed = alphabet.tokens["end"] > alphabet.tokens["first"]
        is_token_allowed[alphabet.filler_tokens] = False
        lm_ids = np.full(len(is_token_allowed), NO_LM_ID, np.int32)
        self.oov_model = OovModel(
            NO_OOV_SCORER, lm.trie, lm_ids, lm_ids, is_token_allowed, alphabet.marks_word_boundaries
        )
        oov_options = None
        if has_token_lm:
            token_ids = map(lm.index, compiler.token_table.tokens)
            lm_ids[: len(compiler.token_table.tokens)] = [
                unk if i is None else i for i in token_ids
            ]
            self.oov_model = self.oov_model._replace(scorer_kind=TOKEN_LM_SCORER)
        elif self.is_open_vocabulary and alphabet.letters is not None:
            oov_options = OovSpellingOptions(open_lm.spelling_model, unk, unk_unigram)
            self.oov_model = self.oov_model._replace(
                scorer_kind=SPELLING_MODEL_SCORER,
                spelling_trie=open_lm.spelling_model.trie,
                letter_ids=open_lm.spelling_model.encode_characters(alphabet.letters),
            )

        # 3. Build the lexicon trie, with self-loops for the filler tokens.
        acceptor = (
            build_grammar_acceptor(lm, self.vocabulary)
            if lm.is_grammar
            else build_word_loop_acceptor(len(words))
        )
        grammar_states = np.arange(len(acceptor.is_final))
        filler_arcs = [
            create_filler_arcs(grammar_states, grammar_states, token, lm_ids[token])
            for token in alphabet.filler_tokens
        ]
        end_token = compiler.token_table.end
        # Speech after the end token starts a new sentence.
        if end_token != ABSENT_TOKEN and lm.is_grammar:
            filler_arcs.append(
                create_filler_arcs(grammar_states[acceptor.is_final], 0, end_token, lm.eos)
            )
        self.lexicon_trie = build_lexicon_trie(
            acceptor,
            self.vocabulary,
            unigram_scores=unigrams + self.vocabulary.spelling_scores,
            lexicon=lexicon,
            alphabet=alphabet,
            extra_arcs=filler_arcs,
            oov_options=oov_options,
            lm_scale=lm_scale,
        )

    @cached_property
    def word_to_index(self) -> dict[str, int]:
        """The index of each word in the vocabulary."""
        return {word: i for i, word in enumerate(self.vocabulary.words)}

    def score_phrase(self, words: Sequence[str]) -> float:
        """Return the LM score of `words` minus that of an average word, both without context."""
        lexicon = self._lexicon
        for word in words:
            if word not in self.word_to_index and not (
                self.can_spell_oov and lexicon.spellings(word)
            ):
                lexicon.spell([word])  # Raises a more specific error if `word` has no spelling.
                raise LFMMIError(
                    f"The hotword {word!r} is not in the decoder's vocabulary. Check its "
                    "characters, and that open_vocabulary is enabled."
                )
        if self.has_token_lm:
            tokens = [token for word in words for token in lexicon.spellings(word)[0]]
            ids = self.oov_model.lm_ids[tokens].astype(np.int64)
            return score_word_sequence(self.word_scorer, ids) + _DEFAULT_WORD_ENTROPY
        _, ids, spelling_scores = get_open_vocabulary_lm(self.lm).build_vocabulary(words)
        return (
            score_word_sequence(self.word_scorer, ids)
            + float(spelling_scores.sum())
            + self._unigram_entropy
        )

    @cached_property
    def _unigram_entropy(self) -> float:
        """The entropy of the unigram distribution: the negated score of an average word."""
        unigrams = self.lm.trie.score[self.vocabulary.ids[self.vocabulary.spelling_scores == 0] + 1]
        unigrams = unigrams.clip(min=-100)
        return -float(np.average(unigrams, weights=np.exp(unigrams)))


def _select_default_lm(compiler: GraphCompiler) -> NgramLM:
    if compiler.word_lm is not None:
        return compiler.word_lm
    if compiler.token_lm is not None and not len(compiler.lexicon):
        return compiler.token_lm
    return build_word_loop_lm(list(compiler.lexicon))


def _resolve_open_vocabulary(open_vocabulary: bool | None, lm: NgramLM, has_token_lm: bool) -> bool:
    if open_vocabulary not in (None, True, False):
        raise LFMMIError(f"open_vocabulary must be True, False or None, not {open_vocabulary!r}.")
    if open_vocabulary and lm.is_grammar:
        raise LFMMIError("open_vocabulary=True is not supported with a grammar. Omit the argument.")
    if open_vocabulary is False and has_token_lm:
        raise LFMMIError(
            "open_vocabulary=False is not supported with an LM over tokens. Pass a word LM as lm=."
        )
    return not lm.is_grammar if open_vocabulary is None else bool(open_vocabulary)
