"""Handling of float16 overflow, so that a `GradScaler` can skip the step.

A scaler skips any step whose gradients are not finite. Without a scaler, such a step would fill the
weights with NaN, so the loss must detect whether one is active.
"""

import gc
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compat.old_pickles import create_class_resolver
from .scores import NotFiniteError, create_not_finite_error

__getattr__ = create_class_resolver(__name__)

_MAX_CONSECUTIVE_OVERFLOWS = 25  # training batches, after which the network will not recover
# Under a larger scale, the gradient of the loss is not 1 even after averaging over batches.
_MIN_DETECTABLE_SCALE = 1024


class Overflow(NamedTuple):
    """The utterances of a batch that have a score of NaN or +inf."""

    mask: np.ndarray  # (B,) bool
    losses: Tensor  # (B,) float32 to add to the losses: NaN with a NaN gradient in `mask`, else 0


class OverflowHandler:
    """The policy for scores of NaN or +inf: skip the step, or raise an error.

    Attributes:
        consecutive_count: the training batches that overflowed since the loss last set this to 0.
    """

    def __init__(self) -> None:
        self.consecutive_count = 0
        self._has_warned = False

    def find_overflow(
        self, scores: Tensor, lengths: np.ndarray, ids: Sequence[str] | None
    ) -> Overflow | None:
        """Return the utterances that overflowed within their `lengths`, or None if none did.

        Raises:
            NotFiniteError: if an utterance overflowed, and no `GradScaler` will skip the step.
        """
        detached_scores = scores.detach().float() if scores.element_size() == 1 else scores.detach()
        is_overflow = ~(detached_scores < math.inf).all(dim=2).cpu().numpy()
        is_overflow &= np.arange(scores.shape[1]) < lengths[:, None]
        if not is_overflow.any():
            return None
        error = create_not_finite_error(ids, *np.argwhere(is_overflow)[0].tolist())
        is_training = scores.requires_grad and torch.is_grad_enabled()
        self.consecutive_count += is_training
        # A training step may have cast its scores to float32 and left autocast.
        scales = _find_grad_scaler_scales() if is_training or _is_float16(scores) else []
        if not scales or self.consecutive_count > _MAX_CONSECUTIVE_OVERFLOWS:
            raise error
        message = str(error)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{message} The GradScaler skips such steps, and validation counts such "
                "utterances as infeasible. If float16 overflows often, use bfloat16.",
                stacklevel=2,
            )

        def require_scaling(gradient: Tensor) -> None:
            """Raise `NotFiniteError` during `backward` if `gradient` shows an unscaled loss."""
            if min(scales) > _MIN_DETECTABLE_SCALE and (gradient == 1).all():
                raise NotFiniteError(message)  # The scalers belong to another training loop.

        mask = is_overflow.any(axis=1)
        is_finite = torch.from_numpy(~mask).to(scores.device)
        losses = (scores.float().sum(dim=(1, 2)) * math.nan).masked_fill(is_finite, 0.0)
        if is_training:
            losses.register_hook(require_scaling)
        return Overflow(mask, losses)


def _is_float16(scores: Tensor) -> bool:
    """Return whether `scores` is float16, or autocast computes matrix products in float16."""
    probe = torch.zeros(1, 1, dtype=torch.float32, device=scores.device)
    return torch.float16 in (scores.dtype, (probe @ probe).dtype)


def _find_grad_scaler_scales() -> list[float]:
    """Return the scale of each enabled `GradScaler` in this process.

    torch has no registry of scalers, so this scans the garbage collector's objects. The scan is
    slow, but runs only for a batch that has overflowed.
    """
    gc.collect()  # Exclude the unreachable scalers of finished trainers.
    scalers = [obj for obj in gc.get_objects() if torch.amp.GradScaler in type(obj).__mro__]
    return [scaler.get_scale() for scaler in scalers if scaler.is_enabled()]
