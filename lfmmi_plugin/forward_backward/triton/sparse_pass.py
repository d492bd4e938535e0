"""Buffer allocation and launches for the kernels in `sparse_kernels.py`."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ...graphs.batch import GraphBatch
from ...graphs.graph import Graph
from ...inputs.devices import copy_to_device
from ..total_scores import ArrayOrTensor, compute_segment_length
from . import sparse_kernels
from .launch import MAX_GRID_HEIGHT, DeviceScores, launch_kernel, prepare_launch
from .number_format import PACKED_ONE
from .sparse_plan import get_device_graphs, merge_tile_counts
from .sparse_schedule import TILE_SIZE

_MIN_RESIDENT_SLOTS = 1024  # Each power of two from this slot count up is compiled separately.
# Without `maxnreg`, the assembler spills a few registers to fit more programs.
_OPTIONS = {"num_warps": TILE_SIZE // 32, "num_stages": 1, "maxnreg": 255}


class SparsePass:
    """A batch's forward and backward passes through graph sets that share each launch.

    It stores all alphas if they fit `get_history_limit`, and otherwise a checkpoint for each
    segment of frames. The constructor launches no kernel.

    Args:
        scores: the batch's scores.
        lengths: (B,) the frame counts. If they are an array, they bound the memory for alphas.
        graph_sets: the graphs, by their index on the first axis of `sums` and `seeds`.

    Attributes:
        max_exponent_growth: an upper bound on the increase of an exponent in one frame.
        variant: a key that is equal for passes that run the same paths of the same compiled code.
    """

    def __init__(
        self,
        scores: DeviceScores,
        lengths: ArrayOrTensor,
        graph_sets: Mapping[int, Graph | GraphBatch],
    ) -> None:
        self._scores, device = scores, scores.scores.device
        batch_size, frame_count = scores.batch_size, scores.frame_count

        # 1. Upload the graphs. If any is too large to be register-resident, none is resident.
        self._graphs = graphs = [
            get_device_graphs(graph_set, device) for graph_set in graph_sets.values()
        ]
        self.max_exponent_growth = max(graph_set.max_exponent_growth for graph_set in graphs)
        self._tile_counts = [merge_tile_counts(x.tile_counts[i] for x in graphs) for i in (0, 1)]
        slot_count = max(graph_set.slot_count for graph_set in graphs)
        self._resident_slots = 0  # the slots in a program's registers; 0 for a launch per step
        if all(graph_set.can_be_resident for graph_set in graphs):
            self._resident_slots = max(_MIN_RESIDENT_SLOTS, 1 << (slot_count - 1).bit_length())
        self._slot_count = self._resident_slots or slot_count

        # 2. Split the frames into segments. Lengths that are only on the device may be up to T.
        length_bounds = np.full(batch_size, frame_count) if isinstance(lengths, Tensor) else lengths
        directory = np.vstack([np.broadcast_to(x.directory, (batch_size, 4)) for x in graphs])
        set_indices = np.repeat(list(graph_sets), batch_size)
        rows = np.arange(len(directory)) % batch_size
        state_counts, max_length = (
            directory[:, sparse_kernels.STATE_COUNT.value],
            int(length_bounds.max()),
        )
        # This ignores `lengths`, so that a batch has the same `variant` wherever they are.
        can_store_all = 8 * frame_count * state_counts.sum() <= get_history_limit(device)
        segment_length = min(
            max_length if can_store_all else compute_segment_length(max_length), MAX_GRID_HEIGHT
        )
        self._segments = [
            (t, min(t + segment_length, max_length)) for t in range(0, max_length, segment_length)
        ]
        self.variant = self._resident_slots, bool(can_store_all)

        # 3. Build the job table, by graph set, with each job's offsets in `sums` and the history.
        history_sizes = np.minimum(length_bounds[rows], segment_length) * state_counts
        self._history_size = int(history_sizes.sum())
        offsets = (3 * batch_size * set_indices + rows) * frame_count
        strides = np.full(len(rows), batch_size * frame_count)
        columns = (
            directory,
            rows,
            length_bounds[rows],
            offsets,
            strides,
            history_sizes.cumsum() - history_sizes,
        )
        self._jobs = copy_to_device(
            np.ascontiguousarray(np.column_stack(columns), np.int64), device
        )
        if isinstance(lengths, Tensor):
            self._jobs.view(len(graph_sets), batch_size, -1)[:, :, sparse_kernels.LENGTH.value] = (
                lengths
            )
        self._emissions = self._jobs.new_empty(scores.scores.shape)
        self._history: Tensor | None = self._jobs.new_empty(self._history_size)
        self._checkpoints: list[Tensor] = []

    def run_forward(self, sums: Tensor) -> None:
        """Write the total scores of the graph sets to `sums` (N, 3, B, T)."""
        scores = self._scores
        history = self._history
        frames_per_program = sparse_kernels.TILE_FRAMES.value
        assert history is not None
        grid = (scores.batch_size * math.ceil(scores.frame_count / frames_per_program),)
        launch_kernel(sparse_kernels.write_emissions, grid, *scores, self._emissions, **_OPTIONS)
        alphas = self._allocate_current()
        alphas[:, 0, 0].fill_(PACKED_ONE)
        for start, stop in self._segments:
            self._checkpoints.append(alphas[:, start % 2].clone())
            self._run_recursion(history, start, stop, alphas)
            launch_kernel(
                sparse_kernels.sum_weighted_alphas,
                (len(self._jobs), math.ceil((stop - start) / frames_per_program)),
                *(self._jobs, history, start, stop, scores.frame_count, sums),
                **_OPTIONS,
            )

    def run_backward(self, seeds: Tensor, occupancies: Tensor) -> None:
        """Accumulate into `occupancies` (B, T, V), given `seeds` (N, 3, B, T)."""
        has_all_alphas = self._history is not None and len(self._segments) == 1
        history = self._history
        if history is None:
            history = self._jobs.new_empty(self._history_size)
        betas = self._allocate_current()
        segments = zip(self._segments, self._checkpoints, strict=True)
        for (start, stop), checkpoint in reversed(list(segments)):
            if not has_all_alphas:
                alphas = self._allocate_current()
                alphas[:, start % 2] = checkpoint
                self._run_recursion(history, start, stop, alphas)
            self._run_recursion(history, start, stop, betas, (seeds, occupancies))

    def release_history(self) -> None:
        """Free the stored alphas. A later `run_backward` recomputes them."""
        self._history = None

    def _run_recursion(
        self,
        history: Tensor,
        start: int,
        stop: int,
        current: Tensor,
        backward_buffers: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """Advance `current` through a segment. `backward_buffers` is (seeds, occupancies)."""
        scores, jobs, is_backward = self._scores, self._jobs, backward_buffers is not None
        tile_counts, constants = self._tile_counts[is_backward], (is_backward, self._resident_slots)
        shared_arguments = (
            *(scores.frame_count, start, self._emissions, scores.unit_count),
            # The forward pass does not read the last two arguments.
            *(current, self._slot_count, *(backward_buffers or (history, history))),
        )
        arguments = jobs, history, start, stop, *shared_arguments, 0, len(tile_counts), *constants
        if self._resident_slots:
            launch_kernel(sparse_kernels.run_recursion, (len(jobs),), *arguments, **_OPTIONS)
            return
        kernel = prepare_launch(sparse_kernels.run_recursion, *arguments, **_OPTIONS)
        launches = [
            kernel[len(jobs), min(tile_count, MAX_GRID_HEIGHT), 1] for tile_count in tile_counts
        ]
        for t in range(start, stop)[:: -1 if is_backward else 1]:
            for step, launch in enumerate(launches):
                launch(jobs, history, t, t + 1, *shared_arguments, step, step + 1, *constants)

    def _allocate_current(self) -> Tensor:
        return self._jobs.new_zeros(len(self._jobs), 2, self._slot_count)


def get_history_limit(device: torch.device) -> int:
    """Return the maximum bytes of alphas that a batch may store to avoid recomputing them."""
    if device.type != "cuda":
        return 2**30
    return torch.cuda.get_device_properties(device).total_memory // 16
