"""The forward and backward passes of a batch through all its graph sets."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ...graphs.batch import GraphBatch
from ...graphs.graph import Graph
from ...inputs.devices import copy_to_device
from ..total_scores import ALL_PATHS, ArrayOrTensor, GraphSet
from . import bigram_pass, frame_kernels
from .bigram_pass import TritonBigramPass, get_bigram
from .launch import DeviceScores, launch_kernel
from .number_format import MAX_GROWTH
from .sparse_pass import SparsePass


class TritonBatchPass:
    """A batch whose forward pass is queued on the device. The constructor does not synchronise.

    Args:
        scores: (B, T, V) with any strides, and not empty.
        lengths: (B,) int64, at most T. An array that is not all 0, or a tensor on the device.
        graph_sets: each is one shared graph, or per-utterance graphs.
        scale: the multiplier of the scores.

    Attributes:
        curves: (N, 3, B, T) the total scores of each graph set. The padding repeats the last frame.
        totals: (N, B) the last frame of each graph set's `ended`.
        out_of_range_flags: (B,) int64, 1 for an out-of-range row, whose results are undefined.
        variant: a key that is equal for batches that run the same paths of the same compiled code.
    """

    def __init__(
        self,
        scores: Tensor,
        lengths: ArrayOrTensor,
        graph_sets: Sequence[GraphSet],
        scale: float = 1.0,
    ) -> None:
        scores = scores if scores.stride(2) == 1 else scores.contiguous()
        batch_size, frame_count, unit_count = scores.shape
        input_lengths, lengths = lengths, copy_to_device(lengths, scores.device).contiguous()
        frame_shifts = scores.new_empty(2, batch_size, frame_count, dtype=torch.float64)
        (scale_bits,) = struct.unpack("q", struct.pack("d", scale / math.log(2)))
        row_stride, frame_stride, _ = scores.stride()
        self._scores = DeviceScores(
            scores,
            row_stride,
            frame_stride,
            scale_bits,
            lengths,
            frame_shifts,
            batch_size,
            frame_count,
            unit_count,
        )

        # 1. Select each graph set's kernels, and upload its graphs to the device.
        self._graph_sets, self._all_paths_index, self._bigram_index = graph_sets, -1, -1
        self._bigram_pass: TritonBigramPass | None = None
        bigram, sparse_sets = None, dict[int, Graph | GraphBatch]()
        needs_float64 = (
            scores.dtype == torch.float64 or frame_count > bigram_pass.MAX_FLOAT32_FRAMES
        )
        for index, graphs in enumerate(graph_sets):
            if graphs is ALL_PATHS:
                self._all_paths_index = index
            elif (
                bigram is None
                and isinstance(graphs, Graph)
                and (bigram := get_bigram(graphs, scores.device, needs_float64))
            ):
                self._bigram_pass = TritonBigramPass(self._scores, bigram)
                self._bigram_index = index
            else:
                sparse_sets[index] = graphs
        self._sparse_pass = sparse = (
            SparsePass(self._scores, input_lengths, sparse_sets) if sparse_sets else None
        )
        variants = (graph_pass and graph_pass.variant for graph_pass in (self._bigram_pass, sparse))
        self.variant = scores.dtype, self._all_paths_index >= 0, *variants

        # 2. Scan the scores, run the recursions, and take logs.
        self.out_of_range_flags = lengths.new_zeros(batch_size)
        self._packed_totals = lengths.new_empty(len(graph_sets), 3, batch_size, frame_count)
        self.curves = frame_shifts.new_empty(self._packed_totals.shape)
        self.totals = frame_shifts.new_empty(len(graph_sets), batch_size)
        with self._select_device():
            launch_kernel(
                frame_kernels.scan_scores,
                self._get_frame_grid(),
                *self._scores,
                bigram and bigram.is_used,
                len(bigram.is_used) if bigram else 0,
                int(MAX_GROWTH / (sparse.max_exponent_growth if sparse else 1)),
                self.out_of_range_flags,
                bigram is not None,
                self._all_paths_index >= 0,
            )
            self._run_passes(
                lambda graph_pass: graph_pass.run_forward(self._packed_totals),
                lambda graph_pass: graph_pass.run_forward(self._packed_totals[self._bigram_index]),
            )
            launch_kernel(
                frame_kernels.write_total_scores,
                (batch_size, 3 * len(graph_sets)),
                lengths,
                frame_shifts,
                batch_size,
                frame_count,
                self._all_paths_index,
                self._packed_totals,
                self.curves,
                self.totals,
                self.out_of_range_flags,
            )

    def run_backward(self, grad_curves: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the gradient of the scores, given `grad_curves`, which is contiguous."""
        scores, has_sparse = self._scores, self._sparse_pass is not None
        batch_size, set_count = scores.batch_size, len(self._graph_sets)
        seeds = torch.empty_like(self._packed_totals)
        norms = scores.frame_shifts.new_empty(1 + set_count, batch_size)
        suffix_sums = scores.frame_shifts.new_empty(set_count, batch_size, scores.frame_count)
        occupancies = seeds.new_zeros(scores.scores.shape if has_sparse else 1)
        with self._select_device():
            write_seeds = partial(
                launch_kernel,
                frame_kernels.write_seeds,
                (batch_size,),
                scores.lengths,
                batch_size,
                scores.frame_count,
                set_count,
                grad_curves,
                self._packed_totals,
                seeds,
                suffix_sums,
                norms,
            )
            write_seeds()
            if self._needs_float64(norms):
                self._repeat_bigram_in_float64()
                write_seeds()
            self._run_passes(
                partial(SparsePass.run_backward, seeds=seeds, occupancies=occupancies),
                lambda graph_pass: graph_pass.run_backward(seeds[self._bigram_index]),
            )
            bigram = self._bigram_pass
            gradient = seeds.new_empty(
                scores.scores.shape, dtype=dtype if dtype == torch.float64 else torch.float32
            )
            launch_kernel(
                frame_kernels.write_gradient,
                self._get_frame_grid(),
                *scores,
                gradient,
                norms,
                suffix_sums,
                occupancies,
                self._all_paths_index,
                self._bigram_index,
                *(bigram.history[:2] if bigram else (None, None)),
                bigram.bigram.blank_index if bigram else -1,
                has_sparse,
                self._all_paths_index >= 0,
                bigram.width if bigram else 0,
            )
        for graph_pass in self._sparse_pass, self._bigram_pass:
            if graph_pass is not None:
                graph_pass.release_history()
        del occupancies  # Free the buffer before the cast allocates another.
        return gradient.to(dtype)

    @property
    def has_float32_bigram(self) -> bool:
        """Whether a large gradient would make `run_backward` switch to the float64 kernels."""
        bigram_pass = self._bigram_pass
        return bigram_pass is not None and bigram_pass.bigram.matrix.dtype == torch.float32

    def _needs_float64(self, norms: Tensor) -> bool:
        """Return whether a float32 bigram's gradient is too large or has both signs.

        Reading `norms` synchronises with the device.
        """
        if not self.has_float32_bigram:
            return False
        total_norms, *set_norms = norms.cpu().numpy()
        is_large = set_norms[self._bigram_index] > bigram_pass.MAX_FLOAT32_GRADIENT
        return bool((is_large & np.isfinite(total_norms)).any())

    def _repeat_bigram_in_float64(self) -> None:
        index, graph = self._bigram_index, self._graph_sets[self._bigram_index]
        assert isinstance(graph, Graph)
        bigram = get_bigram(graph, self.out_of_range_flags.device, needs_float64=True)
        assert bigram is not None
        self._bigram_pass = None  # Free the float32 history first.
        self._bigram_pass = TritonBigramPass(self._scores, bigram)
        self._bigram_pass.run_forward(self._packed_totals[index])

    def _get_frame_grid(self) -> tuple[int]:
        block_count = math.ceil(self._scores.frame_count / frame_kernels.TILE_FRAMES.value)
        return (self._scores.batch_size * block_count,)

    def _run_passes(
        self,
        run_sparse: Callable[[SparsePass], None],
        run_bigram: Callable[[TritonBigramPass], None],
    ) -> None:
        """Run the sparse and the bigram pass on two streams, since one leaves most of a GPU idle.

        The side stream starts after the current stream's queued work, and the current stream then
        waits for it. The large buffers are allocated before and freed after, in the current
        stream's memory pool.
        """
        device = self.out_of_range_flags.device
        sparse = self._sparse_pass
        bigram = self._bigram_pass
        if device.type != "cuda" or sparse is None or bigram is None:
            if sparse is not None:
                run_sparse(sparse)
            if bigram is not None:
                run_bigram(bigram)
            return
        current_stream = torch.cuda.current_stream(device)
        side_stream, event = _get_side_stream(current_stream), current_stream.record_event()
        run_sparse(sparse)
        side_stream.wait_event(event)
        try:
            with torch.cuda.stream(side_stream):
                run_bigram(bigram)
        finally:
            current_stream.wait_stream(side_stream)

    @contextmanager
    def _select_device(self) -> Iterator[None]:
        """Select the scores' device for launches, and silence the interpreter's NaN warnings."""
        with torch.cuda.device_of(self.out_of_range_flags), np.errstate(all="ignore"):
            yield


@cache
def _get_side_stream(current_stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(current_stream.device)
