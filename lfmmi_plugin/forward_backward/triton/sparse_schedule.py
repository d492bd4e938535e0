"""The assignment of a graph's arcs to threads, balanced so that each has about the same work.

In each frame every node sums over its incoming arcs. A *tile* assigns a node to each of `TILE_SIZE`
threads, and holds their arcs in *chunks* of `CHUNK_WIDTH` per thread. Nodes are sorted by degree,
so the chunks have little padding. A node must be computed after the epsilon states that it reads,
so tiles are grouped in *levels*. Level 0 has the emitting states, and is computed last. A node's
*slot* is its thread's index over all tiles.

A *plan* is this schedule for one direction, in one int32 array:

    header   the number of levels, and the offsets of the last three sections
    levels   the first tile of each level, and then the number of tiles
    tiles    the first chunk of each tile, and then the number of chunks
    states   (slots, 2) the state and its unit; -1 for an epsilon state or for padding
    chunks   (chunks, 3, TILE_SIZE, CHUNK_WIDTH) each arc's source slot, and `m` and `e`
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_function, compile_kernel
from ...graphs.arcs import Arcs, remove_epsilons
from ...graphs.graph import Graph
from .number_format import EXPONENT_BIAS, MAX_TERMS, encode_factors

TILE_SIZE, CHUNK_WIDTH = 256, 4
_CHUNK_SIZE = TILE_SIZE * CHUNK_WIDTH
LEVEL_COUNT, TILES, STATES, CHUNKS, LEVELS = HEADER_FIELDS = range(5)  # indices in a plan
# A graph within these limits stays in one program's registers. A larger one needs a launch for each
# level of each frame, and can then use all multiprocessors.
MAX_RESIDENT_SLOTS, MAX_RESIDENT_ARCS = 4096, 200_000
# Estimated run times, in chunks. They only select among plans that compute the same sums.
_TILE_COST, _LAUNCH_COST = 2, 30
_PROGRAMS_PER_UTTERANCE = 4  # the programs that a GPU runs concurrently, for a typical batch size
_DEGREE_LIMITS = 8, 12, 16, 32, 128, 512, MAX_TERMS  # candidate limits on the arcs per thread


class PlanLayout(NamedTuple):
    """The slots of a plan's nodes, and the offsets of its sections."""

    slots: np.ndarray  # each node's slot, or -1 if the node is unused
    degrees: np.ndarray  # each node's in-degree
    first_tiles: np.ndarray  # each level's first tile, and then the number of tiles
    first_chunks: np.ndarray  # each tile's first chunk, and then the number of chunks
    states_offset: int
    chunks_offset: int
    size: int  # the plan's length in int32 entries, padded to a multiple of 16 bytes


def search_plans(graph: Graph) -> list[np.ndarray]:
    """Return the cheapest plans found for the forward and for the backward pass."""
    is_large = graph.num_nodes > MAX_RESIDENT_SLOTS or len(graph.arcs.src) > MAX_RESIDENT_ARCS
    level_cost = _LAUNCH_COST * _PROGRAMS_PER_UTTERANCE if is_large else _TILE_COST
    arcs = _remove_cheap_levels(graph, level_cost * TILE_SIZE * CHUNK_WIDTH)
    return [
        min(
            _iterate_plans(directed_arcs, graph, is_large),
            key=lambda plan: _estimate_cost(plan, is_large),
        )
        for directed_arcs in (arcs, arcs.reverse_direction())
    ]


def count_tiles_by_step(plan: np.ndarray) -> list[int]:
    """Return the number of tiles in each level of `plan`, in execution order."""
    emitting_tiles, *epsilon_tiles = np.diff(plan[LEVELS : LEVELS + plan[LEVEL_COUNT] + 1]).tolist()
    return [*epsilon_tiles, emitting_tiles]


def _remove_cheap_levels(graph: Graph, level_cost: float) -> Arcs:
    """Return `graph.arcs` without the epsilon levels that save at most `level_cost` arcs."""
    arcs, node_count = graph.arcs, graph.num_nodes
    if not graph.num_junctions:
        return arcs
    while True:
        in_degrees, out_degrees = (
            np.bincount(x, minlength=node_count) for x in (arcs.dst, arcs.src)
        )
        is_used = (np.arange(node_count) >= graph.num_states) & (in_degrees + out_degrees > 0)
        levels = _compute_levels(arcs, graph.num_states, node_count)
        # Removing an epsilon state replaces its arcs by one per pair of incoming and outgoing arcs.
        added_arcs = np.bincount(
            levels[is_used], (in_degrees * out_degrees - in_degrees - out_degrees)[is_used]
        )
        if not is_used.any() or added_arcs.min() > level_cost:
            return arcs.merge_parallel_arcs()
        arcs = remove_epsilons(arcs, is_used & (levels == added_arcs.argmin()))


def _iterate_plans(arcs: Arcs, graph: Graph, is_large: bool) -> Iterator[np.ndarray]:
    """Yield plans for `arcs` in order of increasing maximum degree and decreasing level count."""
    for max_degree in _DEGREE_LIMITS[-3:] if is_large else _DEGREE_LIMITS:
        split_arcs, node_count = arcs, graph.num_nodes
        while (degrees := np.bincount(split_arcs.dst, minlength=node_count)).max() > max_degree:
            levels = _compute_levels(split_arcs, graph.num_states, node_count)
            split_arcs, node_count = _split_nodes(split_arcs, levels, degrees, max_degree)
        layout = compute_layout(split_arcs, graph.num_states, node_count)
        plan = np.empty(layout.size, np.int32)
        mantissas, exponents = encode_factors(split_arcs.score)
        write_plan(plan, layout, split_arcs, mantissas, exponents, graph.units)
        yield plan
        if split_arcs is arcs:
            return


def _estimate_cost(plan: np.ndarray, is_large: bool) -> tuple[bool, float]:
    """Return whether `plan` needs a launch per step, which binds both directions, and its cost."""
    steps = count_tiles_by_step(plan)
    chunks = np.diff(plan[plan[TILES] :][: sum(steps) + 1])
    if is_large or len(chunks) * TILE_SIZE > MAX_RESIDENT_SLOTS:
        work = chunks.max() + chunks.sum() / _PROGRAMS_PER_UTTERANCE
        return True, _LAUNCH_COST * len(steps) + work
    return False, _TILE_COST * len(chunks) + chunks.sum()


def _split_nodes(
    arcs: Arcs, levels: np.ndarray, degrees: np.ndarray, max_degree: int
) -> tuple[Arcs, int]:
    """Route the arcs into high-degree nodes through new epsilon states, `max_degree` through each.

    The arcs from the highest levels stay direct, so that no chain of epsilon states gets longer.

    Returns:
        The arcs, and the new number of nodes.
    """
    arcs = arcs.select_subset(np.lexsort((arcs.src, levels[arcs.src], arcs.dst)))
    new_counts = np.maximum(degrees - 1, 0) // max_degree
    group = (np.arange(len(arcs.dst)) - (degrees.cumsum() - degrees)[arcs.dst]) // max_degree
    epsilon_state = len(degrees) + (new_counts.cumsum() - new_counts)[arcs.dst] + group
    dst = np.where(group < new_counts[arcs.dst], epsilon_state, arcs.dst)
    parent_nodes = np.arange(len(degrees)).repeat(new_counts)
    new_arcs = len(degrees) + np.arange(len(parent_nodes)), parent_nodes, 0.0
    return Arcs.from_parts((arcs.src, dst, arcs.score), new_arcs), len(degrees) + len(parent_nodes)


@compile_function
def _compute_levels(arcs: Arcs, state_count: int, node_count: int) -> np.ndarray:
    """Return, for each node, the length of the longest chain of epsilon states into it."""
    levels, has_changed = np.zeros(node_count, np.int64), node_count > state_count
    while has_changed:
        has_changed = False
        for arc in range(len(arcs.src)):
            src, dst = arcs.src[arc], arcs.dst[arc]
            if src >= state_count and levels[dst] <= levels[src]:
                levels[dst], has_changed = levels[src] + 1, True
    return levels


@compile_function
def compute_layout(arcs: Arcs, state_count: int, node_count: int) -> PlanLayout:
    """Return the layout of the plan that sums `arcs` into their destinations."""
    levels = _compute_levels(arcs, state_count, node_count)
    degrees, is_used = np.zeros(node_count, np.int64), np.zeros(node_count, np.bool_)
    for arc in range(len(arcs.src)):
        degrees[arcs.dst[arc]] += 1
        is_used[arcs.src[arc]] = is_used[arcs.dst[arc]] = True

    # A counting sort by level, and then by decreasing chunk count. The start state gets slot 0.
    ranks, level_count, max_rank = np.zeros(node_count, np.int64), 1, 0
    for node in range(node_count):
        levels[node] += 1
        if node < state_count:
            levels[node], is_used[node] = 0, True
        ranks[node] = -(-degrees[node] // CHUNK_WIDTH)
        level_count = max(level_count, is_used[node] * levels[node] + 1)
        max_rank = max(max_rank, ranks[node])
    ranks[0] = max_rank
    cursors = np.zeros((level_count, max_rank + 1), np.int64)  # counts, then each group's next slot
    for node in range(node_count):
        if is_used[node]:
            cursors[levels[node], ranks[node]] += 1
    first_tiles = np.zeros(level_count + 1, np.int64)
    for level in range(level_count):
        slot = first_tiles[level] * TILE_SIZE
        for rank in range(max_rank, -1, -1):
            cursors[level, rank], slot = slot, slot + cursors[level, rank]
        first_tiles[level + 1] = -(-slot // TILE_SIZE)
    slots = np.full(node_count, -1)
    for node in range(node_count):
        if is_used[node]:
            slots[node] = cursors[levels[node], ranks[node]]
            cursors[levels[node], ranks[node]] += 1

    # A tile has as many chunks as its highest degree needs.
    tile_count = first_tiles[-1]
    first_chunks = np.zeros(tile_count + 1, np.int64)
    for node in range(node_count):
        next_tile = slots[node] // TILE_SIZE + 1
        first_chunks[next_tile] = max(first_chunks[next_tile], -(-degrees[node] // CHUNK_WIDTH))
    for tile in range(tile_count):
        first_chunks[tile + 1] += first_chunks[tile]
    states_offset = -(-(LEVELS + len(first_tiles) + len(first_chunks)) // 4) * 4
    chunks_offset = states_offset + 2 * tile_count * TILE_SIZE
    plan_size = chunks_offset + 3 * _CHUNK_SIZE * first_chunks[-1]
    return PlanLayout(
        slots, degrees, first_tiles, first_chunks, states_offset, chunks_offset, plan_size
    )


@compile_kernel
def write_plan(
    plan: np.ndarray,
    layout: PlanLayout,
    arcs: Arcs,
    mantissas: np.ndarray,
    exponents: np.ndarray,
    units: np.ndarray,
) -> None:
    """Fill `plan[:layout.size]` with `arcs` and their encoded weights. Zero `layout.degrees`."""
    slots, degrees, first_tiles, first_chunks, states_offset, chunks_offset, plan_size = layout
    tiles_offset = LEVELS + len(first_tiles)
    plan[:states_offset] = 0
    plan[LEVEL_COUNT] = len(first_tiles) - 1
    plan[TILES], plan[STATES], plan[CHUNKS] = tiles_offset, states_offset, chunks_offset
    for level, tile in enumerate(first_tiles):
        plan[LEVELS + level] = tile
    for tile, chunk in enumerate(first_chunks):
        plan[tiles_offset + tile] = chunk
    plan[states_offset:chunks_offset] = -1
    for state, unit in enumerate(units):
        plan[states_offset + 2 * slots[state]], plan[states_offset + 2 * slots[state] + 1] = (
            state,
            unit,
        )

    # Each arc takes a free entry of its destination. The other entries keep the weight 0.
    for chunk_offset in range(chunks_offset, plan_size, 3 * _CHUNK_SIZE):
        entries = plan[chunk_offset:]
        for index in range(2 * _CHUNK_SIZE):
            entries[index] = 0
        for index in range(2 * _CHUNK_SIZE, 3 * _CHUNK_SIZE):
            entries[index] = -EXPONENT_BIAS
    for arc, dst in enumerate(arcs.dst):
        degrees[dst] -= 1
        slot, rank = slots[dst], degrees[dst]
        chunk = first_chunks[slot // TILE_SIZE] + rank // CHUNK_WIDTH
        offset = chunks_offset + 3 * _CHUNK_SIZE * chunk
        offset += slot % TILE_SIZE * CHUNK_WIDTH + rank % CHUNK_WIDTH
        plan[offset], plan[offset + _CHUNK_SIZE] = slots[arcs.src[arc]], mantissas[arc]
        plan[offset + 2 * _CHUNK_SIZE] = exponents[arc]
