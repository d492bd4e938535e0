"""Conversion of a batch of lhotse's `K2SpeechRecognitionDataset` to the arguments of the loss."""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from ..compat.torch_internals import disable_compile
from ..utils.validation import LFMMIError, validate_float
from .devices import copy_to_device
from .scores import Lengths, format_utterance_name, validate_lengths

# The frames that a network may drop at the edges of its input: a constant plus a fraction.
_TOLERANCE_FRAMES, _TOLERANCE_FRACTION = 8, 0.2


class Utterances(TypedDict):
    """The keyword arguments for a call of the loss, with N utterances.

    Attributes:
        scores: (N, T, V) each utterance's frames, padded.
        lengths: (N,) int64 frame counts, on the CPU.
        texts: the transcripts.
        ids: the supervisions' ids, or None if the batch has none.
    """

    scores: Tensor  # (supervisions, frames, V)
    lengths: Tensor  # (supervisions,) int64, on the CPU
    texts: list[str]
    ids: list[str] | None


@disable_compile
def split_supervisions(
    scores: Tensor,
    supervisions: Mapping[str, Any],
    *,
    subsampling: float,
    lengths: Lengths | None = None,
) -> Utterances:
    """Split `scores` into one utterance per supervision, to be passed as `loss(**utterances)`.

    An utterance gets every frame that its supervision overlaps, and gradients flow to `scores`.

    >>> supervisions = {"text": ["go", "stop"], "sequence_idx": [0, 0],
    ...                 "start_frame": [0, 50], "num_frames": [40, 50]}
    >>> split_supervisions(torch.zeros(1, 24, 5), supervisions, subsampling=4)["lengths"]
    tensor([10, 12])

    Args:
        scores: (cuts, T, V) the network's output for `batch["inputs"]`.
        supervisions: `batch["supervisions"]`. It has ids only if the dataset has
            `return_cuts=True`. They are the supervisions' ids, which do not change when a sampler
            duplicates a cut to balance the ranks.
        subsampling: input frames per frame of the scores, or samples if the input is audio.
        lengths: (cuts,) the frame count of each cut in `scores`. By default T for every cut.
    """
    lengths = [scores.shape[1]] * len(scores) if lengths is None else lengths
    frame_counts = validate_lengths(scores, lengths)
    factor = validate_float("subsampling", subsampling, greater_than=0)
    rows, offsets, durations = _read_intervals(supervisions)
    if rows.max(initial=-1) >= len(scores):
        raise LFMMIError(
            f"supervisions refers to {rows.max() + 1} cuts but scores has {len(scores)} rows. "
            "Pass the network's output for the full batch, with the cuts on the first axis."
        )
    ids, cut_lengths = _read_supervision_ids(supervisions, rows), frame_counts[rows]
    ends = np.ceil((offsets + durations) / factor).astype(np.int64)
    max_ends = cut_lengths * (1 + _TOLERANCE_FRACTION) + _TOLERANCE_FRAMES
    if (overlong_rows := np.flatnonzero(ends > max_ends)).size:
        row = int(overlong_rows[0])
        raise LFMMIError(
            f"{format_utterance_name(ids, row)} ends at frame {ends[row]}, but its cut has "
            f"{cut_lengths[row]} frames of scores. Check that the network's subsampling is "
            f"{factor:g}."
        )
    ends = np.minimum(ends, cut_lengths)
    starts = np.floor(offsets / factor).astype(np.int64).clip(0, ends)
    frames = starts[:, None] + np.arange((ends - starts).max(initial=0))
    index = rows[:, None], frames.clip(max=scores.shape[1] - 1)
    return Utterances(
        scores=scores[tuple(copy_to_device(axis_index, scores.device) for axis_index in index)],
        lengths=torch.from_numpy(ends - starts),
        texts=list(supervisions["text"]),
        ids=ids,
    )


def _read_intervals(supervisions: Mapping[str, Any]) -> list[np.ndarray]:
    """Return each supervision's row, start and duration, in input frames or samples."""
    time_unit = "sample" if "start_sample" in supervisions else "frame"
    keys = "sequence_idx", f"start_{time_unit}", f"num_{time_unit}s"
    if missing_keys := [key for key in ("text", *keys) if key not in supervisions]:
        raise LFMMIError(
            f"supervisions has no key {missing_keys[0]!r}. Pass batch['supervisions'] of a "
            "K2SpeechRecognitionDataset."
        )
    return [torch.as_tensor(supervisions[key]).long().cpu().numpy() for key in keys]


def _read_supervision_ids(supervisions: Mapping[str, Any], rows: np.ndarray) -> list[str] | None:
    """Return the supervisions' ids, or None if `supervisions` has no cuts.

    A batch lists each cut once per supervision, in the order of the cut's supervisions.
    """
    if "cut" not in supervisions:
        return None
    cuts = dict(zip(rows.tolist(), supervisions["cut"], strict=True))
    remaining = {row: iter(cut.supervisions) for row, cut in cuts.items()}
    return [next(remaining[row]).id for row in rows.tolist()]
