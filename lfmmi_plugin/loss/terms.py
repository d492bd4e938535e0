"""The terms of the loss, one function each. Every term is (B,) float64."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.torch_internals import disable_compile
from ..forward_backward.cpu.batch_scores import scan_scores
from ..forward_backward.total_scores import TotalScores
from ..inputs.devices import copy_to_device
from ..inputs.scores import NotFiniteError, to_host_array
from .batch import LossBatch
from .result import Curves, compute_curves, compute_log_ratio
from .transcript_graphs import build_ctc_graphs

_MAX_FLOAT32_MAGNITUDE = 64  # Up to this magnitude, float32 resolves a score to 4e-6.


class MMITerm(NamedTuple):
    """The MMI objective and its by-products."""

    log_posterior: Tensor  # -inf for an infeasible utterance, whose gradient the caller must mask
    denominator_total: Tensor
    curves: Curves | Callable[[], Curves]  # a function if they need a pass of their own


def compute_mmi_term(batch: LossBatch, numerator: TotalScores, denominator: TotalScores) -> MMITerm:
    """Return log P(W | all frames) and the curves, from the totals of `batch`."""
    curves = compute_curves(numerator, denominator, batch.supervisions.compiler is not None)
    log_posterior = _subtract_totals(batch, numerator.total, denominator.total)
    return MMITerm(log_posterior, denominator.total, curves)


def compute_boosted_mmi_term(
    batch: LossBatch, scores: Tensor, numerator: TotalScores, boost: float
) -> MMITerm:
    """Like `compute_mmi_term`, but `boost` is added to the denominator's scores of wrong units.

    `scores` are those of `cast_for_boosting`, and `numerator` has their totals. The curves are
    not boosted, so they take another pass, which runs when they are first requested.
    """
    supervisions = batch.supervisions
    # Each score gains boost * (1 - its occupancy). The 1 is added to the total instead.
    occupancies = batch.compute_occupancies(scores, supervisions.numerators)
    boosted_scores = torch.add(scores, occupancies, alpha=-boost / batch.options.acoustic_scale)
    totals = batch.compute_totals(boosted_scores, denominator=supervisions.denominator)
    total = totals["denominator"].total
    total = total + boost * copy_to_device(batch.lengths, total.device).double()

    @disable_compile
    def compute_unboosted_curves() -> Curves:
        totals = batch.compute_totals(scores, denominator=supervisions.denominator)
        return compute_curves(numerator, totals["denominator"], supervisions.compiler is not None)

    return MMITerm(_subtract_totals(batch, numerator.total, total), total, compute_unboosted_curves)


def cast_for_boosting(batch: LossBatch) -> Tensor:
    """Return the scores in the dtype in which they are boosted and their gradients are summed.

    float32 rounds the boost away on large scores. Finding those would synchronise with a GPU.
    """
    scores = batch.scores
    if scores.device.type == "cpu" and scores.dtype != torch.float64:
        with suppress(NotFiniteError):  # The forward pass reports it.
            magnitudes = scan_scores(to_host_array(scores), batch.lengths.numpy()).max_magnitudes
            if magnitudes.max(initial=0) <= _MAX_FLOAT32_MAGNITUDE:
                return scores.float()
    return scores.double()


def compute_prefix_term(curves: Curves, frame_counts: Tensor) -> Tensor:
    """Return the mean of `curves.predictive` over each utterance's first `frame_counts` frames."""
    return _sum_frames(curves.predictive, frame_counts) / frame_counts.clamp(min=1)


def compute_ctc_term(transcript: TotalScores, all_paths: TotalScores) -> Tensor:
    """Return the CTC log-likelihood: the total of the `transcript` paths over `all_paths`."""
    return compute_log_ratio(transcript.total, all_paths.total, clamp_to_zero=False)


def compute_prior_normalized_ctc_term(batch: LossBatch, frame_counts: Tensor) -> Tensor:
    """Return the total of each transcript's paths, with unit probabilities divided by priors.

    A prior is a unit's mean probability in the utterance. Without a blank, a flat start tends to
    give nearly all frames to one token, such as silence. The priors remove that token's advantage.
    """
    scale, frame_count = batch.options.acoustic_scale, batch.scores.shape[1]
    is_padding = _create_padding_mask(frame_counts, frame_count)[:, :, None]
    log_probs = (batch.scores.double().masked_fill(is_padding, 0.0) * scale).log_softmax(dim=2)

    is_padding = _create_padding_mask(frame_counts.clamp(min=1), frame_count)[:, :, None]
    log_sums = log_probs.detach().masked_fill(is_padding, -math.inf).logsumexp(dim=1, keepdim=True)
    log_priors = (log_sums - (~is_padding).sum(dim=1, keepdim=True).log()).nan_to_num(neginf=0.0)

    graphs = build_ctc_graphs(batch.supervisions)
    return batch.compute_totals((log_probs - log_priors) / scale, ctc=graphs)["ctc"].total


def compute_l2_term(scores: Tensor, frame_counts: Tensor) -> Tensor:
    """Return half the summed squares of the finite `scores` in the first `frame_counts` frames."""
    return _sum_frames(_SummedSquares.apply(scores), frame_counts) / 2


class _SummedSquares(torch.autograd.Function):
    """(B, T) float64, of each frame's finite scores. It makes far fewer copies than autograd."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        finite = scores.to(torch.promote_types(scores.dtype, torch.float32)).nan_to_num(0, 0, 0)
        ctx.save_for_backward(finite)
        return torch.linalg.vector_norm(finite, dim=2).double().square()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        (finite,) = ctx.saved_tensors
        return finite * (2 * grad_output[:, :, None]).to(finite.dtype)


def _subtract_totals(batch: LossBatch, numerator: Tensor, denominator: Tensor) -> Tensor:
    """Like `compute_log_ratio`, with a cheaper backward pass that does not mask -inf."""
    difference = numerator - denominator
    values = difference.detach().nan_to_num_(-math.inf, -math.inf, -math.inf)
    if batch.supervisions.compiler is not None:
        values.clamp_(max=0.0)
    return difference


def _sum_frames(values: Tensor, frame_counts: Tensor) -> Tensor:
    """Sum `values` (B, T) over each utterance's first `frame_counts` frames."""
    return values.masked_fill(_create_padding_mask(frame_counts, values.shape[1]), 0.0).sum(dim=1)


def _create_padding_mask(frame_counts: Tensor, padded_count: int) -> Tensor:
    return torch.arange(padded_count, device=frame_counts.device) >= frame_counts[:, None]
