"""Two-pass decoding: a beam search followed by lattice or n-best rescoring."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..files import StrPath
from ..graphs.compiler import GraphCompiler
from ..inputs.devices import copy_to_host
from ..inputs.scores import Lengths, split_batch_scores
from ..language.kenlm_binary import KenLMScorer, is_kenlm
from ..language.ngram import NgramLM
from ..language.vocabulary import (
    FILLER_PATTERN,
    is_token_lm,
    load_lm_for_lexicon,
    require_vocabulary_overlap,
)
from ..language.words import format_first_items
from ..utils.threads import get_thread_count, map_on_threads
from ..utils.validation import LFMMIError, validate_float, validate_int
from .candidates import HypothesisScorer
from .decoder import Decoder
from .lattice.lattice import Lattice
from .lattice.scorers import ListScorer, Scorer, is_scorer
from .search.hotwords import Hotwords, compute_hotword_bonus

RESCORING_METHODS = "one_best", "nbest", "lattice", "posterior"

_DEFAULT_NEURAL_LM_WEIGHT = 0.5


@dataclass(frozen=True, kw_only=True)
class TwoPassOptions:
    """The arguments of `TwoPassDecoder` that a callback stores until its compiler is available."""

    lm: NgramLM | StrPath | None
    rescore_lm: NgramLM | StrPath | Scorer | None
    rescore_weight: float | None
    method: str | None
    nbest: int
    max_rescored_arcs: int
    open_vocabulary: bool | None
    hotwords: Hotwords | None
    beam: float | None
    max_active: int | None
    lattice_beam: float | None
    max_arcs: int
    acoustic_scale: float | None
    lm_scale: float | None
    word_penalty: float
    frame_shift: float | None


class TwoPassDecoder:
    """A decoder that searches with one LM, rescores with another, and returns both lattices.

    >>> compiler = GraphCompiler.from_texts(["on", "no"])
    >>> biased_lm = NgramLM.estimate([["no"]] * 9 + [["on"]], order=2)
    >>> two_pass = TwoPassDecoder(compiler, rescore_lm=biased_lm, open_vocabulary=False)
    >>> ((first, final),) = two_pass(torch.zeros(1, 2, compiler.num_outputs), [2])
    >>> final.best_words()
    ['no']

    Args:
        compiler: provides the lexicon and the topology.
        lm: the first-pass LM, as for `Decoder`.
        rescore_lm: an n-gram or the path of its ARPA file; a KenLM model or the path of its binary
            file; a function from words to a score; or a `NeuralLM` or any other object with a
            `score_sentences` method.
        rescore_weight: the interpolation weight of `rescore_lm` in the final LM score. The first
            pass has `1 - rescore_weight`. By default 0.5 with `score_sentences`, and otherwise 1.
        method: "one_best" does not rescore. "lattice" rescores the full lattice with an n-gram,
            and "nbest" the best word sequences with any `rescore_lm`. "posterior" replaces their
            acoustic scores by their LF-MMI log posteriors. By default "lattice" if `rescore_lm`
            supports it, otherwise "nbest", or "one_best" without `rescore_lm`.
        nbest: the number of word sequences that "nbest" and "posterior" rescore.
        max_rescored_arcs: the `max_arcs` of `Lattice.rescore`. A lattice's `pruned` is the fraction
            of arcs removed to meet it.
        open_vocabulary, hotwords: the first pass's vocabulary and biasing, as for `Decoder`.
        beam, max_active, lattice_beam, max_arcs: the limits of the first pass, as for `Decoder`.
        acoustic_scale, lm_scale, word_penalty: the weights in the first pass, as for `Decoder`.
        calibration, frame_shift, threads: as for `Decoder`.
    """

    def __init__(
        self,
        compiler: GraphCompiler,
        lm: NgramLM | StrPath | None = None,
        rescore_lm: NgramLM | StrPath | Scorer | None = None,
        *,
        rescore_weight: float | None = None,
        method: str | None = None,
        nbest: int = 100,
        max_rescored_arcs: int = 1_000_000,
        open_vocabulary: bool | None = None,
        hotwords: Hotwords | None = None,
        beam: float | None = None,
        max_active: int | None = None,
        lattice_beam: float | None = None,
        max_arcs: int = 100_000,
        acoustic_scale: float | None = None,
        lm_scale: float | None = None,
        word_penalty: float = 0.0,
        calibration: Sequence[float] | None = None,
        frame_shift: float | None = None,
        threads: int | None = None,
    ) -> None:
        is_sentence_scorer = is_scorer(rescore_lm) or is_kenlm(rescore_lm)
        if method is None and rescore_lm is None:
            method = "one_best"
        elif method is None:
            method = "nbest" if is_sentence_scorer else "lattice"
        if method not in RESCORING_METHODS:
            raise LFMMIError(f"method must be one of {RESCORING_METHODS}, not {method!r}.")
        if method == "lattice" and is_sentence_scorer:
            raise LFMMIError(
                "method='lattice' requires an ARPA n-gram as rescore_lm, not a sentence scorer. "
                "Use method='nbest'."
            )
        if method in ("lattice", "nbest") and rescore_lm is None:
            raise LFMMIError(
                f"method={method!r} requires a rescore_lm, but rescore_lm is None. Pass "
                "one, or omit method."
            )
        if rescore_weight is None:
            rescore_weight = (
                _DEFAULT_NEURAL_LM_WEIGHT if isinstance(rescore_lm, ListScorer) else 1.0
            )
        self._rescore_weight = validate_float("rescore_weight", rescore_weight, minimum=0)
        if self._rescore_weight > 1:
            raise LFMMIError(f"rescore_weight must be at most 1, not {rescore_weight}.")
        self.method = method
        self.decoder = Decoder(
            compiler,
            lm,
            open_vocabulary=open_vocabulary,
            hotwords=hotwords,
            beam=beam,
            max_active=max_active,
            lattice_beam=lattice_beam,
            max_arcs=max_arcs,
            acoustic_scale=acoustic_scale,
            lm_scale=lm_scale,
            word_penalty=word_penalty,
            calibration=calibration,
            frame_shift=frame_shift,
            threads=threads,
        )
        self._nbest = validate_int("nbest", nbest, minimum=1)
        self._max_rescored_arcs = validate_int("max_rescored_arcs", max_rescored_arcs, minimum=1)
        self._rescore_lm = (
            None if method == "one_best" else _load_rescore_lm(rescore_lm, self.decoder)
        )

    def __call__(self, scores: Tensor, lengths: Lengths) -> list[tuple[Lattice, Lattice]]:
        """Return the first-pass and the final lattice of each utterance of `scores` (B, T, V)."""
        scores = copy_to_host(scores)
        first_lattices, compiler = self.decoder.lattices(scores, lengths), self.decoder.compiler
        # A user-supplied scorer runs on the calling thread.
        threads = 1 if is_scorer(self._rescore_lm) else get_thread_count(self.decoder.threads)
        final_lattices = map_on_threads(self._rescore_with_lm, first_lattices, threads)
        if self.method == "posterior":
            frames = split_batch_scores(scores, lengths, compiler.num_outputs)
            final_lattices = list(map(self._rescore_by_posterior, final_lattices, frames))
        return list(zip(first_lattices, final_lattices, strict=True))

    def _rescore_by_posterior(self, lattice: Lattice, scores: np.ndarray) -> Lattice:
        if lattice.partial:  # Its last word has no complete alignment, and so no posterior.
            return lattice
        scorer = _PosteriorScorer(self.decoder, scores)
        rescored = lattice.rescore_nbest(scorer, self._nbest, field="am_score")
        return rescored if scorer.scored_count else lattice

    def _rescore_with_lm(self, lattice: Lattice) -> Lattice:
        if isinstance(self._rescore_lm, NgramLM):
            source = lattice.best_sequences(self._nbest) if self.method == "nbest" else lattice
            return source.rescore(
                self._rescore_lm,
                weight=self._rescore_weight,
                max_arcs=self._max_rescored_arcs,
                quiet=True,
            )
        if self._rescore_lm is None:
            return lattice
        return lattice.rescore_nbest(self._rescore_lm, self._nbest, weight=self._rescore_weight)


class _PosteriorScorer:
    """A `ListScorer` that returns unscaled LF-MMI log posteriors plus the hotword bonus.

    Attributes:
        scored_count: the number of sentences that the lexicon can spell. The others score -inf:
            a token sequence can spell a word that its tokenizer rejects.
    """

    def __init__(self, decoder: Decoder, scores: np.ndarray) -> None:
        self._decoder, self._scores, self.scored_count = decoder, torch.from_numpy(scores), 0

    def score_sentences(self, sentences: list[list[str]]) -> np.ndarray:
        decoder, compiler = self._decoder, self._decoder.compiler
        vocabulary = set().union(*sentences)
        unspellable = {word for word in vocabulary if not compiler.lexicon.spellings(word)}
        rows = [row for row, words in enumerate(sentences) if unspellable.isdisjoint(words)]
        scores, self.scored_count = np.full(len(sentences), -np.inf), len(rows)
        if rows:
            scorer = HypothesisScorer(compiler, self._scores, threads=decoder.threads)
            scores[rows] = scorer.log_posteriors([" ".join(sentences[row]) for row in rows]).numpy()
        bonuses = [compute_hotword_bonus(decoder.hotword_weights, words) for words in sentences]
        return scores / compiler.acoustic_scale + bonuses


def _load_rescore_lm(rescore_lm: Any, decoder: Decoder) -> NgramLM | Scorer | None:
    """Load `rescore_lm` and validate its vocabulary, so that it cannot fail during validation."""
    if rescore_lm is None or is_scorer(rescore_lm):
        return rescore_lm
    words = decoder.search_space.vocabulary.words or list(decoder.compiler.lexicon)
    if is_kenlm(rescore_lm):
        scorer = KenLMScorer(rescore_lm, words, decoder.open_vocabulary)
        if words and not scorer.known_words:
            raise LFMMIError(
                "The KenLM model in rescore_lm contains none of the first pass's words, such as "
                f"{format_first_items(words)}. Use an LM over words, in the same letter case."
            )
        return scorer

    lm = load_lm_for_lexicon(rescore_lm, decoder.compiler.lexicon)
    if is_token_lm(lm, decoder.compiler.lexicon):
        raise LFMMIError(
            "rescore_lm must be over words, but its vocabulary is the lexicon's tokens. Pass an "
            "LM over tokens as the first-pass lm instead."
        )
    missing = [word for word in words if lm.index(word) is None]
    if words:
        require_vocabulary_overlap(words, lm, len(words) - len(missing), "rescoring")
    missing = [word for word in missing if not FILLER_PATTERN.fullmatch(word)]
    if missing and lm.unk is None and not decoder.open_vocabulary:
        raise LFMMIError(
            f"rescore_lm has no <unk>, and lacks {len(missing)} words of the first-pass "
            f"vocabulary: {format_first_items(missing)}. Use the same vocabulary for both LMs."
        )
    return lm
