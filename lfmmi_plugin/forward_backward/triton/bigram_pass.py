"""Buffer allocation and launches for the kernels in `bigram_kernels.py`."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ...graphs.graph import Graph
from ...inputs.devices import copy_to_device, record_current_stream
from ..bigram import extract_bigram
from . import bigram_kernels
from .launch import MAX_GRID_HEIGHT, DeviceScores, prepare_launch

# Up to this unit count, one program holds the matrix, always in float64.
MAX_SINGLE_TILE_UNITS = 128
# Up to this unit count, a float32 matrix stays in the programs' shared memory.
_MAX_RESIDENT_UNITS = 512
# Beyond these limits, float32 rounding could exceed the tolerances, so the product uses float64.
MAX_FLOAT32_FRAMES, MAX_FLOAT32_GRADIENT = 4000, 256.0
# If True, a bigram of several tiles takes one launch instead of one per frame. A faulty barrier
# would deadlock, so it is disabled until its test in `make test-gpu` has passed on hardware.
USE_GRID_BARRIER = False


class DeviceBigram(NamedTuple):
    """A `DenseBigram` on the device, padded to the kernels' width."""

    matrix: Tensor
    transposed: Tensor
    self_loop_weights: Tensor
    is_used: Tensor  # 1 or 0
    start_index: int
    blank_index: int  # -1 if there is no blank


class Tiling(NamedTuple):
    """The kernels' constexpr tile arguments, and their compilation options."""

    column_count: int
    row_count: int
    block_size: int
    is_resident: bool
    precision: str
    warp_count: int
    stage_count: int


_bigram_cache: WeakKeyDictionary[Graph, dict[object, DeviceBigram | None]] = WeakKeyDictionary()


def get_bigram(graph: Graph, device: torch.device, needs_float64: bool) -> DeviceBigram | None:
    """Return `graph` on `device`, or None if it is not a smoothed bigram. The upload is cached."""
    uploads = _bigram_cache.setdefault(graph, {})
    key = device, needs_float64
    is_new = key not in uploads
    if is_new:
        uploads[key] = _upload_bigram(graph, device, needs_float64)
    if (bigram := uploads[key]) is not None:
        # The other tensors of `bigram` are views of the same allocation.
        record_current_stream(bigram.matrix, is_new)
    return bigram


def evict_float64_bigram(graph: Graph, device: torch.device) -> None:
    """Drop the cached float64 upload of `graph` on `device`, if there is one."""
    _bigram_cache.get(graph, {}).pop((device, True), None)


def _upload_bigram(graph: Graph, device: torch.device, needs_float64: bool) -> DeviceBigram | None:
    is_float32 = not needs_float64 and graph.units.max() >= MAX_SINGLE_TILE_UNITS
    dtype = np.float32 if is_float32 else np.float64
    if (bigram := extract_bigram(graph, dtype)) is None:
        return None
    unit_count = len(bigram.self_loop_weights)
    width = (
        max(32, 1 << (unit_count - 1).bit_length())
        if unit_count <= _MAX_RESIDENT_UNITS
        else -(-unit_count // 128) * 128
    )
    weights = np.zeros((2 * width + 2, width), dtype)
    weights[:unit_count, :unit_count], weights[width : width + unit_count, :unit_count] = (
        bigram.matrix,
        bigram.matrix.T,
    )
    weights[-2, :unit_count], weights[-1, :unit_count] = bigram.self_loop_weights, bigram.is_used
    if not bigram.has_blank:
        weights[-1, bigram.start_index] = 0
    device_weights = copy_to_device(weights, device)
    blank = bigram.start_index if bigram.has_blank else -1
    return DeviceBigram(
        device_weights[:width],
        device_weights[width:-2],
        device_weights[-2],
        device_weights[-1],
        bigram.start_index,
        blank,
    )


def choose_tiling(width: int, dtype: torch.dtype) -> Tiling:
    """Return a tiling that fits the registers and shared memory of sm_80 and later GPUs."""
    if width <= MAX_SINGLE_TILE_UNITS:
        return Tiling(width, 1, width, True, "ieee", 8 if width == 128 else 4, 1)
    if dtype == torch.float64:
        return Tiling(16 if width <= 2048 else 64, 16, 32, False, "ieee", 8, 3)
    if width <= _MAX_RESIDENT_UNITS:
        return Tiling(16, 8, width // 8, True, "tf32x3", 8, 1)
    if width <= 2048:
        return Tiling(16, 16, 128, False, "tf32x3", 4, 3)
    return Tiling(64, 32, 64, False, "tf32x3", 8, 3)


class TritonBigramPass:
    """A batch's forward and backward passes through a bigram. The constructor launches no kernel.

    Attributes:
        history: `tokens`, `totals` and `exponents` of the kernels, until they are released.
        variant: a key that is equal for passes that run the same paths of the same compiled code.
    """

    def __init__(self, scores: DeviceScores, bigram: DeviceBigram) -> None:
        self._scores, self.bigram = scores, bigram
        self.width = len(bigram.self_loop_weights)
        self._tiling = choose_tiling(self.width, bigram.self_loop_weights.dtype)
        self.history = self._allocate_history()
        self.variant = self.width, bigram.self_loop_weights.dtype

    def run_forward(self, sums: Tensor) -> None:
        """Write the total scores to `sums` (3, B, T)."""
        steps = range(-1, self._scores.frame_count + 1)
        self._launch_steps(bigram_kernels.run_forward, steps, *self.history, sums)

    def run_backward(self, seeds: Tensor) -> None:
        """Replace the alphas in `history` by occupancies, given `seeds` (3, B, T)."""
        if not self.history:
            self.history = self._allocate_history()
            self.run_forward(torch.empty_like(seeds))
        exchange = self.bigram.self_loop_weights.new_empty(self._scores.batch_size, 3, self.width)
        steps = range(self._scores.frame_count, -1, -1)
        self._launch_steps(bigram_kernels.run_backward, steps, *self.history, seeds, exchange)

    def release_history(self) -> None:
        """Free `history`. A later `run_backward` recomputes it."""
        self.history = ()

    def _allocate_history(self) -> tuple[Tensor, ...]:
        self_loop_weights = self.bigram.self_loop_weights
        shape = (self._scores.batch_size, self._scores.frame_count + 1)
        tokens, totals = (
            self_loop_weights.new_empty(*shape, self.width),
            self_loop_weights.new_empty(*shape, self.width),
        )
        return tokens, totals, self_loop_weights.new_empty(shape, dtype=torch.int32)

    def _launch_steps(self, kernel: Any, steps: range, *buffers: Tensor) -> None:
        """Run `steps` in one launch if the programs can synchronise, and otherwise in one each."""
        scores, bigram, tiling = self._scores, self.bigram, self._tiling
        column_tiles = self.width // tiling.column_count
        row_tiles = -(-scores.batch_size // tiling.row_count)
        is_single_tile = column_tiles == 1
        resident_row_tiles = 0  # the row tiles whose programs are guaranteed to run concurrently
        if USE_GRID_BARRIER and not is_single_tile:
            properties = torch.cuda.get_device_properties(bigram.self_loop_weights.device)
            resident_row_tiles = properties.multi_processor_count // column_tiles
        step_ranges = [(step, step + 1) for step in steps]
        if is_single_tile or resident_row_tiles:
            step_ranges = [(min(steps[0], steps[-1]), max(steps[0], steps[-1]) + 1)]

        is_transposed = (kernel is bigram_kernels.run_forward) != is_single_tile
        weights = bigram.transposed if is_transposed else bigram.matrix
        counters = scores.lengths if is_single_tile else scores.lengths.new_zeros(scores.batch_size)
        shared_arguments = (
            *scores,
            weights,
            bigram.self_loop_weights,
            bigram.start_index,
            bigram.blank_index,
            *buffers,
            counters,
        )
        constants = self.width, *tiling[:5]
        compiled_kernel = prepare_launch(
            kernel,
            *(*shared_arguments, 0, 0, 0, *constants),
            num_warps=tiling.warp_count,
            num_stages=tiling.stage_count,
            maxnreg=min(2**11 // tiling.warp_count, 255),
            launch_cooperative_grid=resident_row_tiles > 0,
        )
        row_tiles_per_launch = resident_row_tiles or MAX_GRID_HEIGHT
        for first_tile in range(0, row_tiles, row_tiles_per_launch):
            launch = compiled_kernel[
                column_tiles, min(row_tiles_per_launch, row_tiles - first_tile), 1
            ]
            for step_range in step_ranges:
                launch(*shared_arguments, first_tile * tiling.row_count, *step_range, *constants)
