"""Lazy computation of an utterance's word scores from the inputs of the loss."""

import math
import warnings
from dataclasses import replace

import numpy as np

from ..graphs.compiler import GraphCompiler
from ..utils.validation import LFMMIError
from ..visualization.records import Utterance
from .spans import find_best_alignment
from .word_confidence import judge_words
from .word_scores import WordAttribution, apply_acoustic_scale, find_numerator_path, split_posterior


class DeferredWordScores:
    """An utterance whose word scores, which need an alignment, are computed by `resolve_utterance`.

    Pickling calls `resolve_utterance`, so the network's scores are never sent to another process.

    Args:
        name: the utterance's id.
        text: the transcript.
        curves: (3, T) `ended`, `on_track` and `predictive`, on the host.
        scores: (T, V) the network's scores.
        compiler: the compiler of the loss, or None if the words are unknown.
        frame_shift: seconds per frame, if known.
    """

    def __init__(
        self,
        name: str,
        text: str,
        curves: np.ndarray,
        scores: np.ndarray,
        compiler: GraphCompiler | None,
        frame_shift: float | None,
    ) -> None:
        times = np.arange(1, curves.shape[1] + 1) * float(frame_shift or 1)
        log_posterior = float(curves[0, -1]) if curves.size else -math.inf
        unit = "s" if frame_shift else "frames"
        self.utterance = Utterance(name, text, log_posterior, unit, times, curves)
        self._pending_inputs = (
            (compiler, scores) if compiler is not None and log_posterior > -math.inf else None
        )

    @property
    def pending_bytes(self) -> int:
        """The number of bytes that `resolve_utterance` would free."""
        return self._pending_inputs[1].nbytes if self._pending_inputs else 0

    def resolve_utterance(self) -> Utterance:
        """Return the utterance, with word scores if its transcript can be aligned."""
        if self._pending_inputs and (
            attribution := self._compute_word_scores(*self._pending_inputs)
        ):
            frame_shift = self.utterance.times[0].item()
            words = [
                replace(word, start=word.start * frame_shift, end=word.end * frame_shift)
                for word in attribution.words
            ]
            self.utterance = replace(
                self.utterance,
                words=words,
                cuts=attribution.boundaries * frame_shift,
                by_word=attribution.curves,
            )
        self._pending_inputs = None
        return self.utterance

    def _compute_word_scores(
        self, compiler: GraphCompiler, scores: np.ndarray
    ) -> WordAttribution | None:
        text, curves = self.utterance.text, self.utterance.curves
        try:
            alignment = find_best_alignment(compiler.token_table, scores, text)
            path = alignment and find_numerator_path(
                compiler.numerator(text), apply_acoustic_scale(compiler, scores)
            )
            if alignment and path:
                return split_posterior(path, judge_words(compiler, scores, alignment), curves)
        except LFMMIError:
            pass  # A target of unit indices can decode to a text that the lexicon cannot spell.
        except Exception as error:  # such as `MemoryError`, which must not abort a training run
            warnings.warn(f"An utterance is reported without word scores: {error!r}", stacklevel=2)
        return None

    def __getstate__(self) -> dict[str, object]:
        self.resolve_utterance()
        return vars(self)
