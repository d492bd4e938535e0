"""KenLM models, for rescoring n-best lists."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..files import FormatError, validate_file_path
from .formats.arpa import LN_10
from .open_vocabulary import SpellingModel, estimate_unk_score, is_unk_counted

_MAGIC = b"mmap lm http://kheafield.com/code"
# KenLM gives <unk> the log10 probability -100 if the model lacks it.
_MISSING_UNK_LOG10_THRESHOLD = -99


def is_kenlm(lm: object) -> bool:
    """Return whether `lm` is a `kenlm.Model` or the path of a KenLM binary file."""
    if not isinstance(lm, str | os.PathLike):
        return hasattr(lm, "full_scores")
    with validate_file_path(lm).open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


class KenLMScorer:
    """A callable that maps words to their natural log probability, consistently with `NgramLM`.

    Args:
        model: a `kenlm.Model`, or the path of a KenLM binary file.
        words: the first pass's vocabulary. A binary file does not list its vocabulary.
        open_vocabulary: whether an OOV word gets its spelling score in addition to `<unk>`.

    Attributes:
        known_words: the subset of `words` in the model's vocabulary.
    """

    def __init__(self, model: Any, words: Sequence[str], open_vocabulary: bool) -> None:
        self._model = model = (
            _load_kenlm_model(model) if isinstance(model, str | os.PathLike) else model
        )
        self.known_words = [word for word in words if word in model]
        self._spelling_model = SpellingModel(self.known_words) if open_vocabulary else None

        def get_unigram_score(word: str) -> float:
            log10 = model.score(word, bos=False, eos=False)
            return log10 * LN_10 if log10 > _MISSING_UNK_LOG10_THRESHOLD else -math.inf

        unigram_scores = np.array(list(map(get_unigram_score, self.known_words)))
        is_counted = is_unk_counted(get_unigram_score("<unk>"), unigram_scores)
        listed_unk_score = model.score("<unk>", bos=False, eos=False) * LN_10
        # KenLM gives an OOV word the listed <unk> score. If uncounted, replace it by the estimate.
        self._unk_correction = (
            0.0 if is_counted else estimate_unk_score(unigram_scores) - listed_unk_score
        )

    def __call__(self, words: list[str]) -> float:
        word_scores = list(self._model.full_scores(" ".join(words)))
        total = LN_10 * sum(log10 for log10, _, _ in word_scores)
        if self._spelling_model is None:
            return total
        oov_words = [
            word for word, (_, _, is_oov) in zip(words, word_scores, strict=False) if is_oov
        ]
        return total + float(
            (self._spelling_model.score_words(oov_words) + self._unk_correction).sum()
        )


def _load_kenlm_model(path: Any) -> Any:
    try:
        import kenlm
    except ImportError:
        problem = "this is a KenLM binary, which only KenLM can read."
        remedy = "Install kenlm as docs/decoding.md describes, or pass the ARPA file."
        raise FormatError(path, None, f"{problem} {remedy}") from None
    try:
        return kenlm.Model(str(validate_file_path(path)))
    except OSError as error:
        raise FormatError(path, None, f"KenLM cannot load it. {error}") from None
