"""A lattice's scales, and its arc table, whose topological order allows one-pass algorithms."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...language.words import BOS, EOS, normalize_nfc
from ...utils.validation import LFMMIError, describe_value, validate_float
from .paths import compute_shortest_distance

NULL_LABEL = "!NULL"
SENTENCE_END_LABELS = frozenset([EOS, "</S>", "!EXIT", "!SENT_END"])
NON_WORD_LABELS = SENTENCE_END_LABELS | {NULL_LABEL, "<eps>", BOS, "<S>", "!ENTER", "!SENT_START"}

Scale = float | None  # as an argument, None means the current value


class Scales(NamedTuple):
    """A path scores `acoustic_scale * am + lm_scale * lm + word_penalty * words`."""

    acoustic_scale: float = 1.0
    lm_scale: float = 1.0
    word_penalty: float = 0.0

    def apply_overrides(
        self, acoustic_scale: Scale, lm_scale: Scale, word_penalty: Scale
    ) -> Scales:
        """Return a validated copy in which each argument that is not None replaces its field."""
        overrides = acoustic_scale, lm_scale, word_penalty
        am, lm, penalty = (
            self[i] if override is None else override for i, override in enumerate(overrides)
        )
        return Scales(
            validate_float("acoustic_scale", am, minimum=0),
            validate_float("lm_scale", lm, minimum=0),
            validate_float("word_penalty", penalty),
        )


class Arc(NamedTuple):
    """One arc of a lattice. Scores are unscaled natural logs."""

    src: int
    dst: int
    word: str
    am_score: float
    lm_score: float


class ArcTable(NamedTuple):
    """Arcs sorted by source. Each has `src < dst`, and lies on a path from node 0 to the last."""

    src: np.ndarray  # (A,) int64, like `dst` and `label`
    dst: np.ndarray
    label: np.ndarray  # an index into `labels`
    am: np.ndarray  # (A,) float64
    lm: np.ndarray
    times: np.ndarray  # (N,) node times; NaN if unknown
    labels: tuple[str, ...]
    acoustic_cost: np.ndarray | None = None  # (A,) from a decoder; see `confidence.py`

    def select_arcs(self, arcs: np.ndarray) -> ArcTable:
        """Return a table of `arcs`, an index array or a mask. The nodes are unchanged."""
        src, dst, label, am, lm = (column[arcs] for column in self[:5])
        costs = None if self.acoustic_cost is None else self.acoustic_cost[arcs]
        return ArcTable(src, dst, label, am, lm, self.times, self.labels, costs)

    def iterate_arcs(self) -> Iterator[tuple[int, int, int, float, float]]:
        """Return an iterator over each arc's `(src, dst, label, am, lm)`, as Python numbers."""
        return zip(*(column.tolist() for column in self[:5]), strict=True)

    def compute_word_mask(self) -> np.ndarray:
        """Return a mask of the arcs whose label is a word, not `!NULL` or a sentence marker."""
        return np.array([label not in NON_WORD_LABELS for label in self.labels])[self.label]


def find_arc_table_violation(table: object) -> str | None:
    """Return the first invariant of the kernels that `table` violates, or None if it is valid."""
    if not isinstance(table, ArcTable):
        return f"its type is {type(table).__name__}"
    for name, array, dtype_kind in zip(table._fields, table[:6], "iiifff", strict=False):
        if not isinstance(array, np.ndarray) or (array.ndim, array.dtype.kind) != (1, dtype_kind):
            expected_type = "integer" if dtype_kind == "i" else "float"
            return f"{name} must be a 1-D {expected_type} array, not {describe_value(array)}"
    src, dst, label, _, _, times, labels, costs = table
    if set(lengths := [len(array) for array in table[:5]]) != {len(src)} or not len(src):
        return f"src, dst, label, am and lm must have one positive length, not {lengths}"
    if costs is not None and np.shape(costs) != src.shape:
        return f"acoustic_cost must be None or of shape {src.shape}, not {np.shape(costs)}"
    last_node, src_increments = len(times) - 1, np.diff(src)
    is_consecutive = ((src_increments == 0) | (src_increments == 1)).all()
    if (src[0], src[-1]) != (0, last_node - 1) or not is_consecutive:
        return f"src must be sorted, and contain exactly the nodes 0 to {last_node - 1}"
    if not (src < dst).all():
        return f"each arc needs src < dst, but arc {np.argmin(src < dst)} has src >= dst"
    if label.min() < 0 or label.max() >= len(labels):
        return f"label must be from 0 to {len(labels) - 1}, not {label.min()} to {label.max()}"
    if dst.max() != last_node or not np.bincount(dst)[1:].all():
        return f"dst must contain exactly the nodes 1 to {last_node}"
    return None


def connect_and_sort(table: ArcTable, start: int, end: int) -> ArcTable:
    """Sort the arcs, which need `src < dst`, and remove those on no path from `start` to `end`."""
    table = table.select_arcs(np.argsort(table.src, kind="stable"))
    src, dst = table.src, table.dst
    node_count, zeros = len(table.times), np.zeros(len(src))
    is_accessible = compute_shortest_distance(src, dst, zeros, node_count, start) == 0
    is_connected = is_accessible & (
        compute_shortest_distance(src, dst, zeros, node_count, end, backward=True) == 0
    )
    if start == end or not is_connected[end]:
        raise LFMMIError(
            "no path leads from the start node to the end "
            f"node{', because they are the same node' if start == end else ''}. Check arcs, "
            "start and end."
        )
    table = table.select_arcs(is_connected[src] & is_connected[dst])
    new_id = np.cumsum(is_connected) - 1
    return table._replace(
        src=new_id[table.src], dst=new_id[table.dst], times=table.times[is_connected]
    )


def build_path_union(table: ArcTable, paths: list[np.ndarray]) -> ArcTable:
    """Return the union of `paths`, sharing only the start and end nodes. Arcs are unsorted."""
    arcs = table.select_arcs(np.concatenate(paths))
    last_arcs = np.cumsum([len(path) for path in paths]) - 1
    src = np.arange(len(arcs.src))
    dst = src + 1
    src[last_arcs[:-1] + 1], dst[last_arcs] = 0, len(dst)
    return arcs._replace(src=src, dst=dst, times=table.times[np.append(0, arcs.dst)])


def add_parallel_path(table: ArcTable, path: ArcTable) -> tuple[ArcTable, np.ndarray]:
    """Return the union of a decoder's `table` and a single `path`, and the path's new arcs."""
    assert table.acoustic_cost is not None
    assert path.acoustic_cost is not None
    # The inner nodes of `path` are numbered before the new end node.
    old_end = len(table.times) - 1
    nodes = np.append(0, old_end + np.arange(len(path.src)))
    labels = {label: i for i, label in enumerate(table.labels)}
    label_indices = np.array([labels.setdefault(label, len(labels)) for label in path.labels])
    union = ArcTable(
        np.append(table.src, nodes[:-1]),
        np.append(np.where(table.dst == old_end, nodes[-1], table.dst), nodes[1:]),
        np.append(table.label, label_indices[path.label]),
        np.append(table.am, path.am),
        np.append(table.lm, path.lm),
        np.append(table.times[:-1], path.times[1:]),
        tuple(labels),
        np.append(table.acoustic_cost, path.acoustic_cost),
    )
    order = np.argsort(union.src, kind="stable")
    return union.select_arcs(order), np.flatnonzero(order >= len(table.src))


def expand_to_characters(table: ArcTable) -> ArcTable:
    """Replace each word arc by a chain of character arcs, the first of which has the scores."""
    spellings = [[label] if label in NON_WORD_LABELS else list(label) for label in table.labels]
    labels, characters = np.unique(
        [c for spelling in spellings for c in spelling], return_inverse=True
    )
    spelling_lengths = np.array([len(spelling) for spelling in spellings])
    chain_lengths = spelling_lengths[table.label]
    arcs = table.select_arcs(np.repeat(np.arange(len(chain_lengths)), chain_lengths))
    index = np.arange(len(arcs.src))
    position = index - np.repeat(np.cumsum(chain_lengths) - chain_lengths, chain_lengths)

    # A chain's inner nodes are numbered after its source, and before the next original node.
    new_id = np.searchsorted(arcs.src, np.arange(len(table.times)))
    src = np.where(position == 0, new_id[arcs.src], index)
    dst = np.where(position == spelling_lengths[arcs.label] - 1, new_id[arcs.dst], index + 1)
    label = characters[(np.cumsum(spelling_lengths) - spelling_lengths)[arcs.label] + position]
    am, lm = (np.where(position == 0, scores, 0.0) for scores in (arcs.am, arcs.lm))
    times = np.full(len(index) + 1, math.nan)
    return connect_and_sort(
        ArcTable(src, dst, label, am, lm, times, tuple(labels.tolist())), 0, len(index)
    )


def build_arc_table(
    rows: Iterable[Sequence], start: int | None, end: int | None, times: Mapping[int, float]
) -> ArcTable:
    """Build a table from `(src, dst, word, am, lm)` rows in any order, with any node numbers."""
    try:
        arcs = [
            Arc(src, dst, normalize_nfc(word), float(am), float(lm))
            for src, dst, word, am, lm in rows
        ]
    except (TypeError, ValueError) as error:
        raise LFMMIError(
            f"each arc must be (src, dst, word, am_score, lm_score): {error}."
        ) from None
    if not arcs:
        raise LFMMIError(
            f"arcs must contain at least one arc. An empty sentence is one {NULL_LABEL} arc."
        )
    for arc in arcs:
        if not (arc.am_score < math.inf and arc.lm_score < math.inf and arc.word):
            raise LFMMIError(
                f"{arc} must have a non-empty word, and an am_score and lm_score that are "
                "neither NaN nor +inf."
            )
    sources, destinations, words, am, lm = zip(*arcs, strict=True)
    new_id = {node: i for i, node in enumerate(_sort_nodes_topologically(arcs))}
    start = _get_unique_node(set(sources) - set(destinations), "start") if start is None else start
    end = _get_unique_node(set(destinations) - set(sources), "end") if end is None else end
    if start not in new_id or end not in new_id:
        raise LFMMIError(f"the start node {start} or the end node {end} is not on any arc.")
    labels = {word: i for i, word in enumerate(dict.fromkeys(words))}
    table = ArcTable(
        np.array([new_id[node] for node in sources]),
        np.array([new_id[node] for node in destinations]),
        np.array([labels[word] for word in words]),
        np.array(am),
        np.array(lm),
        np.array([times.get(node, math.nan) for node in new_id], np.float64),
        tuple(labels),
    )
    return connect_and_sort(table, new_id[start], new_id[end])


def _sort_nodes_topologically(arcs: list[Arc]) -> list[int]:
    if all(arc.src < arc.dst for arc in arcs):
        return sorted({node for arc in arcs for node in arc[:2]})
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for arc in arcs:
        sorter.add(arc.dst, arc.src)
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        raise LFMMIError(
            f"the nodes {error.args[1][:8]} form a cycle, but a lattice must be acyclic."
        ) from None


def _get_unique_node(nodes: set[int], role: str) -> int:
    if len(nodes) > 1:
        raise LFMMIError(
            f"each of the nodes {sorted(nodes)[:8]} is a candidate {role} node, but exactly "
            f"one is required. Pass {role}=."
        )
    return nodes.pop()
