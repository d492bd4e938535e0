"""Validation of a batch of scores, and conversion to the layout that the kernels read."""

from collections.abc import Sequence, Sized

import numpy as np
import torch
from torch import Tensor

from ..utils.validation import LFMMIError, describe_value

Lengths = Tensor | np.ndarray | Sequence[int] | Sequence[Tensor]


class NotFiniteError(LFMMIError):
    """A frame has a score of NaN or +inf."""


def format_utterance_name(ids: Sequence[str] | None, row: int) -> str:
    """Return the name of utterance `row` for error messages: its id, or else its index."""
    return f"utterance {row} of the batch" if ids is None else f"utterance {ids[row]!r}"


def validate_lengths(
    scores: Tensor, lengths: Lengths, ids: Sequence[str] | None = None
) -> np.ndarray:
    """Validate `lengths` and `ids` against `scores`, and return `lengths` as (B,) int64."""
    if not isinstance(scores, Tensor) or scores.ndim != 3 or not scores.is_floating_point():
        actual = (
            f"{scores.dtype} {tuple(scores.shape)}" if isinstance(scores, Tensor) else type(scores)
        )
        raise LFMMIError(f"scores must be a float tensor (batch, frames, units), not {actual}.")
    batch_size, max_frames, _ = scores.shape
    frame_counts = np.array(_convert_tensors_to_lists(lengths))
    if frame_counts.shape != (batch_size,):
        raise LFMMIError(
            f"scores has the shape {tuple(scores.shape)}, so lengths must have ({batch_size},), "
            f"not {frame_counts.shape}. Unlike in torch's CTC loss, the batch is the first axis of "
            "scores."
        )
    if batch_size and frame_counts.dtype.kind not in "iu":
        raise LFMMIError(f"lengths must be integer frame counts, not {frame_counts.dtype} values.")
    if ids is not None and (isinstance(ids, str) or len(ids) != batch_size):
        raise LFMMIError(
            f"ids must be a list with one id for each of the {batch_size} utterances, not "
            f"{describe_value(ids)}."
        )
    if invalid_rows := [
        row for row, length in enumerate(frame_counts.tolist()) if not 0 <= length <= max_frames
    ]:
        row = invalid_rows[0]
        raise LFMMIError(
            f"{format_utterance_name(ids, row)}: lengths[{row}] is {frame_counts[row]} but scores "
            f"has {max_frames} frames. Pass lengths measured after subsampling."
        )
    return frame_counts.astype(np.int64)


def _convert_tensors_to_lists(value: object) -> object:
    """Convert a tensor or a sequence of tensors to Python numbers: NumPy cannot read GPU memory."""
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [item.tolist() if isinstance(item, Tensor) else item for item in value]
    return value


def require_texts(texts: Sequence[str], batch_size: int) -> None:
    if isinstance(texts, str) or not isinstance(texts, Sized) or len(texts) != batch_size:
        raise LFMMIError(
            f"texts must be a list of {batch_size} transcripts: one per utterance. Got "
            f"{describe_value(texts)}."
        )


def require_num_outputs(scores: Tensor, num_outputs: int) -> None:
    if scores.shape[2] != num_outputs:
        raise LFMMIError(
            f"scores has {scores.shape[2]} units per frame but the compiler has "
            f"{num_outputs}. Set the network's output dimension (the last axis) to "
            "compiler.num_outputs."
        )


def create_not_finite_error(ids: Sequence[str] | None, row: int, frame: int) -> NotFiniteError:
    return NotFiniteError(
        f"{format_utterance_name(ids, row)}: frame {frame} has a score of NaN or +inf. "
        "Check its features, or lower the learning rate if training has diverged."
    )


def to_host_array(scores: Tensor) -> np.ndarray:
    """Return `scores` as a contiguous float32 or float64 array, which must not be modified."""
    dtype = torch.float64 if scores.dtype == torch.float64 else torch.float32
    return scores.detach().cpu().to(dtype).contiguous().numpy()


def validate_host_scores(
    scores: Tensor, lengths: np.ndarray, ids: Sequence[str] | None = None
) -> np.ndarray:
    """Return `to_host_array(scores)` after checking for NaN and +inf.

    Raises:
        NotFiniteError: if a frame within its utterance's length holds NaN or +inf.
    """
    array = to_host_array(scores)
    for row, length in enumerate(lengths.tolist()):
        if not (frames := array[row, :length]).max(initial=0) < np.inf:
            raise create_not_finite_error(ids, row, int(np.argmin(frames.max(axis=1) < np.inf)))
    return array


def split_batch_scores(scores: Tensor, lengths: Lengths, num_outputs: int) -> list[np.ndarray]:
    """Validate `scores`, and return each utterance's (frames, V) scores without padding."""
    frame_counts = validate_lengths(scores, lengths)
    require_num_outputs(scores, num_outputs)
    array = validate_host_scores(scores, frame_counts)
    return [array[row, :length] for row, length in enumerate(frame_counts)]


def validate_utterance_scores(scores: Tensor, num_outputs: int, name: str) -> np.ndarray:
    """Validate one utterance's (frames, V) `scores`. Errors refer to the argument as `name`."""
    if not isinstance(scores, Tensor) or scores.ndim != 2:
        raise LFMMIError(
            f"{name} must be a float tensor (frames, units), with no batch axis. Got "
            f"{describe_value(scores)}."
        )
    return split_batch_scores(scores[None], [len(scores)], num_outputs)[0]
