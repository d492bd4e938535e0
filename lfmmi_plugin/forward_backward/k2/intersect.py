"""k2's dense intersection, with checks of its size limits.

k2 checks few of these limits. It stores states, labels and frame counts in 16 bits, which wrap
around, and it narrows the beam of a lattice that exceeds `max_states` or `max_arcs`.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ...inputs.scores import format_utterance_name
from ...k2.arcs import Fsa, load_k2
from ...utils.validation import LFMMIError

# The limit on a graph's states, on the units, on the frames, and on the utterances of one call.
MAX_16_BIT_COUNT = 2**16 - 2
MAX_ARRAY_SIZE = 2**31 - 2  # the maximum length of an array in k2
# The array size at which a batch is split into groups. Larger calls only use more memory.
MAX_GROUP_ARRAY_SIZE = 2**24


def get_k2_device(scores: Tensor) -> torch.device:
    """Return the device of `scores` if k2 supports it, and otherwise the CPU."""
    return scores.device if scores.is_cuda and load_k2().with_cuda else torch.device("cpu")


def group_utterances(
    fsas: Sequence[Fsa], lengths: np.ndarray, unit_count: int, ids: Sequence[str] | None
) -> Iterator[list[int]]:
    """Yield the non-empty rows, longest first, in groups that fit `intersect_group`.

    Raises:
        LFMMIError: if a single utterance exceeds a limit of k2.
    """
    group: list[int] = []
    group_width = 0
    for row in np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)].tolist():
        # k2's arrays have `width` entries for each frame, and for a step at either end.
        step_count, state_count = int(lengths[row]) + 2, fsas[row].shape[0]
        width = max(state_count, fsas[row].num_arcs, unit_count + 1)
        for quantity, count, limit in (
            ("frames", step_count - 2, MAX_16_BIT_COUNT - 1),
            ("graph states", state_count - 1, MAX_16_BIT_COUNT - 1),
            ("units", unit_count, MAX_16_BIT_COUNT),
            ("frames times graph arcs", step_count * width, MAX_ARRAY_SIZE),
        ):
            if count > limit:
                raise LFMMIError(
                    f"{format_utterance_name(ids, row)}: k2 supports at most {limit:,} {quantity}, "
                    f"not {count:,}. Use backend='cpu', which has no such limit."
                )
        group_width += width
        is_too_large = group and (lengths[group[0]] + 2) * group_width > MAX_GROUP_ARRAY_SIZE
        if is_too_large or len(group) == MAX_16_BIT_COUNT:
            yield group
            group, group_width = [], width
        group.append(row)
    if group:
        yield group


def intersect_group(
    scores: Tensor, lengths: np.ndarray, fsas: Sequence[Fsa], rows: list[int], beam: float
) -> Fsa:
    """Return the lattices of the group `rows`, on the device of the float32 `scores`.

    Each arc has the attribute `frame`. States are in the order of their frames.
    """
    k2 = load_k2()
    segments = torch.tensor([(row, 0, lengths[row]) for row in rows], dtype=torch.int32)
    return k2.intersect_dense(
        k2.create_fsa_vec([fsas[row] for row in rows]).to(scores.device),
        k2.DenseFsaVec(scores, segments),
        output_beam=beam,
        max_states=MAX_ARRAY_SIZE,
        max_arcs=MAX_ARRAY_SIZE,
        frame_idx_name="frame",
    )


def compute_arc_fsa_indices(lattices: Fsa) -> Tensor:
    """Return the int64 index of each arc's Fsa in the FsaVec `lattices`."""
    return lattices.arcs.row_ids(1).long()[lattices.arcs.row_ids(2).long()]
