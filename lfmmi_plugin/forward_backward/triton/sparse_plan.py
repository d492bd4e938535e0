"""The device layout of graphs for `sparse_kernels.py`: one int32 buffer.

The buffer has three arrays for each graph: the plan of each direction, which `sparse_schedule.py`
describes, and the final weights.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numba.typed import List
from torch import Tensor

from ...compat.jit import compile_allocating_helper, compile_function, compile_kernel
from ...graphs.arcs import Arcs
from ...graphs.batch import END_ARC, END_STATE, FIRST_ARC, FIRST_STATE, GraphBatch, slice_arcs
from ...graphs.graph import Graph
from ...inputs.devices import copy_to_device, record_current_stream
from .number_format import EXPONENT_BIAS, FACTOR_BITS, HEADROOM_BITS, MAX_TERMS, encode_factors
from .sparse_schedule import (
    CHUNK_WIDTH,
    MAX_RESIDENT_ARCS,
    MAX_RESIDENT_SLOTS,
    TILE_SIZE,
    PlanLayout,
    compute_layout,
    count_tiles_by_step,
    search_plans,
    write_plan,
)


class DeviceGraphs(NamedTuple):
    """One shared graph, or per-utterance graphs. Only `data` is on the device."""

    data: Tensor
    directory: np.ndarray  # (graphs, 4) the addresses of the three arrays, and the state count
    max_exponent_growth: float  # an upper bound on the increase of an exponent in one frame
    tile_counts: tuple[list[int], list[int]]  # forward and backward: the maximum in each step
    slot_count: int  # the slot count of the largest plan
    can_be_resident: bool  # whether each graph is small enough for one program


_shared_graphs: WeakKeyDictionary[Graph, dict[torch.device, DeviceGraphs]] = WeakKeyDictionary()


def get_device_graphs(graphs: Graph | GraphBatch, device: torch.device) -> DeviceGraphs:
    """Return `graphs` on `device`. A shared graph's upload is cached for the graph's lifetime."""
    if isinstance(graphs, GraphBatch):
        return _upload_batch(graphs, device)
    uploads = _shared_graphs.setdefault(graphs, {})
    is_new = device not in uploads
    if is_new:
        uploads[device] = _upload_graphs([graphs], device)
    record_current_stream(uploads[device].data, is_new)
    return uploads[device]


def merge_tile_counts(tile_counts: Iterable[list[int]]) -> list[int]:
    """Return, for each step of a frame, the maximum of several plans' `tile_counts`."""
    return list(map(max, zip_longest(*tile_counts, fillvalue=0)))


def _upload_batch(graphs: GraphBatch, device: torch.device) -> DeviceGraphs:
    """Upload per-utterance `graphs`. As every step does so, only large ones get a plan search."""
    rows: np.ndarray | slice = slice(None)
    if graphs.state_counts.sum() > len(graphs.units):  # A repeated graph is uploaded once.
        bounds, inverse = np.unique(graphs.bounds, axis=0, return_inverse=True)
        graphs, rows = graphs._replace(bounds=bounds), inverse.ravel()
    if (graphs.bounds[:, END_ARC] - graphs.bounds[:, FIRST_ARC]).max() > MAX_TERMS:
        result = _upload_graphs(graphs.unpack_graphs(), device)
    else:
        layouts, sizes = _compute_layouts(graphs)
        data = _allocate_host_buffer(sizes.sum(), device)
        factors = encode_factors(graphs.arcs.score)
        _write_batch(data.numpy(), graphs, layouts, factors, *_encode_state_weights(graphs))
        data, directory = _upload_data(data, sizes, graphs.state_counts, device)
        tile_count = math.ceil(graphs.state_counts.max() / TILE_SIZE)
        slot_count, growth = tile_count * TILE_SIZE, _compute_max_exponent_growth(graphs, 1)
        tile_counts, can_be_resident = (
            ([tile_count], [tile_count]),
            slot_count <= MAX_RESIDENT_SLOTS,
        )
        result = DeviceGraphs(data, directory, growth, tile_counts, slot_count, can_be_resident)
    return result._replace(directory=result.directory[rows])


def _upload_graphs(graphs: Sequence[Graph], device: torch.device) -> DeviceGraphs:
    arrays, tile_counts, growth = [], [], 0.0
    for graph in graphs:
        plans = search_plans(graph)
        final_weights = np.empty(2 * CHUNK_WIDTH * graph.num_states, np.int32)
        _write_final_weights(final_weights, *_encode_state_weights(graph), 0, graph.num_states)
        arrays += [*plans, final_weights]
        tile_counts.append(list(map(count_tiles_by_step, plans)))
        growth = max(growth, _compute_max_exponent_growth(graph, max(map(len, tile_counts[-1]))))
    sizes = np.array(list(map(len, arrays)))
    data = _allocate_host_buffer(sizes.sum(), device)
    np.concatenate(arrays, out=data.numpy())
    data, directory = _upload_data(data, sizes, [graph.num_states for graph in graphs], device)
    forward, backward = map(merge_tile_counts, zip(*tile_counts, strict=True))
    slot_count = TILE_SIZE * max(sum(counts) for pair in tile_counts for counts in pair)
    arc_count = max(len(graph.arcs.src) for graph in graphs)
    can_be_resident = slot_count <= MAX_RESIDENT_SLOTS and arc_count <= MAX_RESIDENT_ARCS
    return DeviceGraphs(data, directory, growth, (forward, backward), slot_count, can_be_resident)


def _allocate_host_buffer(element_count: int, device: torch.device) -> Tensor:
    return torch.empty(
        int(element_count), dtype=torch.int32, pin_memory=device.type == "cuda", device="cpu"
    )


def _upload_data(
    data: Tensor, sizes: np.ndarray, state_counts: np.ndarray | list[int], device: torch.device
) -> tuple[Tensor, np.ndarray]:
    """Return `DeviceGraphs.data` and `directory` for arrays of `sizes`, without synchronising."""
    data = copy_to_device(data, device)
    addresses = data.data_ptr() + 4 * (sizes.cumsum() - sizes).reshape(-1, 3)
    return data, np.column_stack([addresses, state_counts])


def _compute_max_exponent_growth(graphs: Graph | GraphBatch, level_count: int) -> float:
    """Return an upper bound on the increase of an exponent in one frame.

    Each level and the total score multiply by a weight, and sum up to `MAX_TERMS` terms.
    """
    arrays = graphs.arcs.score, graphs.finals, graphs.completions
    max_score = max(scores.max(initial=0) for scores in arrays if scores is not None)
    return (level_count + 1) * (max_score / math.log(2) + HEADROOM_BITS)


def _encode_state_weights(graphs: Graph | GraphBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors of the final weights and of the completions, which default to 1."""
    completions = graphs.completions
    if completions is None or not len(completions):
        completions = np.zeros(len(graphs.finals))
    return encode_factors(graphs.finals), encode_factors(completions)


@compile_function
def _compute_layouts(graphs: GraphBatch) -> tuple[Sequence[PlanLayout], np.ndarray]:
    """Return each graph's layout in both directions, and the sizes of its three arrays."""
    layouts, sizes = List(), np.empty(3 * len(graphs.bounds), np.int64)
    for row, bounds in enumerate(graphs.bounds):
        state_count = bounds[END_STATE] - bounds[FIRST_STATE]
        for direction in range(2):
            layouts.append(
                compute_layout(_get_arcs(graphs, row, direction), state_count, state_count)
            )
            sizes[3 * row + direction] = layouts[-1].size
        sizes[3 * row + 2] = 2 * CHUNK_WIDTH * state_count
    return layouts, sizes


@compile_function
def _write_batch(
    data: np.ndarray,
    graphs: GraphBatch,
    layouts: Sequence[PlanLayout],
    arc_factors: np.ndarray,
    finals: np.ndarray,
    completions: np.ndarray,
) -> None:
    """Fill `data` with the three arrays of each graph. No degree may exceed `MAX_TERMS`."""
    for row, bounds in enumerate(graphs.bounds):
        first, end, first_arc = bounds[FIRST_STATE], bounds[END_STATE], bounds[FIRST_ARC]
        mantissas, exponents = arc_factors[0, first_arc:], arc_factors[1, first_arc:]
        for direction in range(2):
            layout, arcs = layouts[2 * row + direction], _get_arcs(graphs, row, direction)
            write_plan(data, layout, arcs, mantissas, exponents, graphs.units[first:end])
            data = data[layout.size :]
        _write_final_weights(data, finals, completions, first, end)
        data = data[2 * CHUNK_WIDTH * (end - first) :]


@compile_allocating_helper
def _get_arcs(graphs: GraphBatch, row: int, direction: int) -> Arcs:
    """Return a view of one graph's arcs, reversed if `direction` is 1."""
    arcs = slice_arcs(graphs.arcs, graphs.bounds[row, FIRST_ARC], graphs.bounds[row, END_ARC])
    return Arcs(arcs.dst, arcs.src, arcs.score) if direction else arcs


@compile_kernel
def _write_final_weights(
    data: np.ndarray, finals: np.ndarray, completions: np.ndarray, first: int, end: int
) -> None:
    """Write the final weights of the states `first` to `end - 1` to `data`.

    Each state gets four mantissas and then their exponents: those of `finals`, of the constant 1,
    of `completions`, and of a padding 0. The layout is a flat (S, 2, CHUNK_WIDTH), so that a
    kernel sums them like a chunk of arcs.
    """
    for state in range(first, end):
        row = data[2 * CHUNK_WIDTH * (state - first) :]
        row[0], row[1], row[2], row[3] = finals[0, state], 2**FACTOR_BITS, completions[0, state], 0
        row[4], row[5], row[6], row[7] = (
            finals[1, state],
            -FACTOR_BITS,
            completions[1, state],
            -EXPONENT_BIAS,
        )
