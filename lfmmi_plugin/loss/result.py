"""`LFMMIResult` and `Curves`, the results of the loss."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..alignment.deferred_scores import DeferredWordScores
from ..forward_backward.total_scores import COMPLETED, ENDED, ONGOING, TotalScores
from ..graphs.compiler import GraphCompiler
from ..inputs.devices import get_result_device
from ..inputs.scores import validate_host_scores
from ..utils.validation import LFMMIError
from ..visualization.records import WordScore

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NO_PREDICTIVE_MESSAGE = (
    "An imported graph does not define `predictive`. That curve needs the LM mass of all "
    "completions of the transcript, which cannot be derived from a frame-level graph's weights. "
    "Use `ended`, or build the graphs with a GraphCompiler."
)


class _CurveInputs(NamedTuple):
    """The inputs from which a `Curves` was computed."""

    scores: Tensor
    lengths: Tensor
    texts: tuple[str, ...]
    ids: tuple[str, ...] | None
    compiler: GraphCompiler | None  # None if the loss has no word information
    frame_shift: float | None


@dataclass(frozen=True, eq=False)
class Curves:
    """Log posteriors of the transcript W, each (B, T) float64 and differentiable.

    Index `t` covers frames `0..t`. Indices past an utterance's length repeat its last value.

    Here the first frame is blank and the second spells "a", which decides between two sentences:

    >>> import torch
    >>> from lfmmi_plugin import GraphCompiler, Lexicon, LFMMILoss
    >>> lexicon = Lexicon({"a": [["A"]], "b": [["B"]]})
    >>> loss = LFMMILoss(GraphCompiler.from_grammar(["a", "b"], lexicon=lexicon))
    >>> curves = loss(torch.eye(3)[None, :2].log(), [2], ["a"]).curves
    >>> [curve.exp().float() for curve in (curves.ended, curves.on_track, curves.predictive)]
    [tensor([[0., 1.]]), tensor([[1., 1.]]), tensor([[0.5000, 1.0000]])]

    Attributes:
        ended: the log probability of W, if the audio ends after frame `t`.
        on_track: the log probability that the speech up to frame `t` is a prefix of W.
    """

    ended: Tensor
    on_track: Tensor
    _predictive: Tensor | None
    _inputs: _CurveInputs | None = field(default=None, repr=False)

    @property
    def has_predictive(self) -> bool:
        """Whether `predictive` is defined. It is not for imported graphs."""
        return self._predictive is not None

    @property
    def predictive(self) -> Tensor:
        """The log probability of W, given that more audio may follow."""
        if self._predictive is None:
            raise LFMMIError(NO_PREDICTIVE_MESSAGE)
        return self._predictive

    def plot(self, row: int = 0) -> "Figure":
        """Plot one utterance's curves and words. The figure shows in notebooks and has `savefig`.

        Args:
            row: the utterance's index in the batch.
        """
        from ..visualization import curves

        return curves.plot_utterance(self.defer_word_scores(row).resolve_utterance())

    def on_host(self, lengths: Iterable[int]) -> list[np.ndarray]:
        """Return each utterance's curves as a (3, frames) array. An undefined curve is NaN."""
        return [
            curves[:, :length] for curves, length in zip(self._host_curves, lengths, strict=True)
        ]

    @cached_property
    def _host_curves(self) -> np.ndarray:
        """The (B, 3, T) curves on the CPU. All callbacks share this one copy."""
        predictive = self.ended * math.nan if self._predictive is None else self._predictive
        return torch.stack([self.ended, self.on_track, predictive], dim=1).detach().cpu().numpy()

    def defer_word_scores(self, row: int, name: str | None = None) -> DeferredWordScores:
        """Copy the inputs that the word scores and the figure of utterance `row` need."""
        assert self._inputs is not None
        scores, lengths, texts, ids, compiler, frame_shift = self._inputs
        if not isinstance(row, int | np.integer) or not -len(texts) <= row < len(texts):
            raise LFMMIError(
                f"row must be an integer index below the batch size {len(texts)}, not {row!r}."
            )
        frame_count = int(lengths[row])
        scores_copy = validate_host_scores(
            scores[row, None, :frame_count], np.array([frame_count])
        )[0].copy()
        curves = self._host_curves[row, :, :frame_count].copy()
        name = (ids[row] if ids else str(row)) if name is None else name
        return DeferredWordScores(name, texts[row], curves, scores_copy, compiler, frame_shift)


@dataclass(frozen=True, eq=False)
class LFMMIResult:
    """The outputs of `LFMMILoss` for a batch, together with its inputs.

    >>> import torch
    >>> from lfmmi_plugin import GraphCompiler, LFMMILoss
    >>> compiler = GraphCompiler.from_texts(["yes", "no"])
    >>> scores = torch.zeros(2, 10, compiler.num_outputs)
    >>> result = LFMMILoss(compiler, reduction="sum")(scores, [10, 6], ["yes", "no"])
    >>> result.feasible.tolist(), result.curves.ended.shape
    ([True, True], torch.Size([2, 10]))
    >>> torch.allclose(result.loss, -result.log_posterior.sum().float())
    True

    Attributes:
        loss: float32; a scalar, or (B,) with `reduction="none"`.
        feasible: (B,) bool, whether the transcript fits the frames.
        scores: (B, T, V) the network's scores, detached. They are 0 for an utterance that
            overflowed under a `GradScaler`.
        lengths: (B,) int64, on the CPU.
        texts: the transcripts, as text even if they were given as unit indices.
        ids: the utterances' ids, if they were given.
        has_words: False if the transcripts were given as the unit indices of phones. `texts` then
            holds the phone names.
        unspellable_rows: the utterances that are infeasible because the units cannot spell a word.
    """

    loss: Tensor
    feasible: Tensor
    scores: Tensor
    lengths: Tensor
    texts: tuple[str, ...]
    ids: tuple[str, ...] | None
    has_words: bool
    _curves: Curves | Callable[[], Curves] = field(repr=False)
    unspellable_rows: frozenset[int] = frozenset()
    _compiler: GraphCompiler | None = field(default=None, repr=False)
    _frame_shift: float | None = field(default=None, repr=False)
    _host_copy: Tensor | None = field(default=None, repr=False)  # any copy of `scores` on the CPU

    @cached_property
    def curves(self) -> Curves:
        """The posteriors after every frame. After a boosted step, they need one more pass."""
        curves = self._curves() if callable(self._curves) else self._curves
        device = get_result_device(self.scores)
        predictive = curves.predictive.to(device) if curves.has_predictive else None
        # Curves without `predictive` come from user-supplied numerators, whose words are unknown.
        compiler = self._compiler if self.has_words and curves.has_predictive else None
        scores = self.scores if self._host_copy is None else self._host_copy
        inputs = _CurveInputs(
            scores, self.lengths, self.texts, self.ids, compiler, self._frame_shift
        )
        return Curves(curves.ended.to(device), curves.on_track.to(device), predictive, inputs)

    def word_scores(self, row: int = 0) -> list[WordScore]:
        """Split `log_posterior[row]` over the transcript's words and any likely omitted words.

        The list is empty if the utterance is infeasible, or if the loss has no word information.

        Args:
            row: the utterance's index in the batch.
        """
        return self.curves.defer_word_scores(row).resolve_utterance().words

    def get_curves_and_word_counts(self) -> list[tuple[np.ndarray, int]]:
        """Return each utterance's curves, as from `Curves.on_host`, and its word count."""
        split = self._compiler.lexicon.split if self._compiler and self.has_words else str.split
        curves = self.curves.on_host(self.lengths.tolist())
        return list(zip(curves, (len(split(text)) for text in self.texts), strict=True))

    @cached_property
    def host_scores(self) -> Tensor:
        """`scores` on the CPU. All callbacks that decode share this one copy."""
        return self.scores.cpu() if self._host_copy is None else self._host_copy

    @property
    def log_posterior(self) -> Tensor:
        """(B,) float64, log P(W | all frames); -inf for an infeasible utterance."""
        return get_last_frame(self.curves.ended)


def compute_curves(
    numerator: TotalScores, denominator: TotalScores, has_compiled_graphs: bool
) -> Curves:
    """Return the log ratios of the total scores of `numerator` and `denominator`.

    `has_compiled_graphs` states that one compiler built both graphs.
    """
    ratios: Tensor | list[Tensor]
    if numerator.curves.device.type == "cpu":
        # One operation on all curves would start torch's threads, which spin for milliseconds.
        pairs = zip(numerator.curves.unbind(), denominator.curves.unbind(), strict=True)
        ratios = [compute_log_ratio(*pair, has_compiled_graphs) for pair in pairs]
    else:
        ratios = compute_log_ratio(numerator.curves, denominator.curves, has_compiled_graphs)
    return Curves(
        ratios[ENDED], ratios[ONGOING], ratios[COMPLETED] if has_compiled_graphs else None
    )


def compute_log_ratio(numerator: Tensor, denominator: Tensor, clamp_to_zero: bool) -> Tensor:
    """Return `numerator - denominator`, with -inf for 0/0, and at most 0 with `clamp_to_zero`."""
    difference = (numerator - denominator).nan_to_num(-math.inf, -math.inf, -math.inf)
    if clamp_to_zero:
        difference.detach().clamp_(max=0.0)  # in place, so that the gradient is unchanged
    return difference


def get_last_frame(curve: Tensor) -> Tensor:
    """Return the last frame of the (B, T) `curve`, or -inf if T is 0."""
    return (curve if curve.shape[1] else nn.functional.pad(curve, (1, 0), value=-math.inf))[:, -1]
