"""Weighted acceptors over frames."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np

from ..files import StrPath
from ..utils.validation import LFMMIError, describe_value, validate_int
from .arcs import MAX_ARCS, Arcs, find_reachable_nodes, remove_epsilons, simplify_epsilon_states
from .openfst import read_openfst

if TYPE_CHECKING:
    from k2 import Fsa


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A weighted acceptor whose paths consume one output unit per frame.

    Build one with `from_arcs`, `from_openfst` or a `GraphCompiler`. Its representation minimises
    the cost per frame. All arcs into a state have the same unit, so the state stores the unit.
    State 0 is the start state, and no arc enters it. Where many states share their successors,
    arcs pass through epsilon states, which consume no frame and which this class calls
    *junctions*. Epsilon states are numbered after the emitting states, in topological order.

    >>> Graph.from_arcs([(0, 1, 7, 0.0), (1, 1, 7, -0.5)], finals={1: 0.0})
    Graph(states=2, junctions=0, arcs=2)

    Attributes:
        units: (S,) int32, the unit of each state.
        arcs: arrays of sources, destinations and scores.
        finals: (S,) the final score of each state; -inf for a non-final state.
        completions: (S,) for a numerator, the log LM mass of all paths from each state to a final
            state. None where that mass is 1 or undefined.
        num_junctions: the number of epsilon states.
    """

    units: np.ndarray
    arcs: Arcs
    finals: np.ndarray
    completions: np.ndarray | None = None
    num_junctions: int = 0

    @classmethod
    def from_arcs(
        cls,
        arcs: Iterable[tuple[int, int, int, float]],
        finals: Mapping[int, float],
        start: int = 0,
    ) -> Graph:
        """Build a graph from `(src, dst, unit, score)` arcs and `{state: score}` final scores.

        Scores are natural logs. States are any non-negative integers, and are renumbered. A state
        whose incoming arcs have different units is split:

        >>> Graph.from_arcs([(5, 9, 3, 0.0), (5, 9, 4, -1.0)], finals={9: 0.0}, start=5).units
        array([0, 3, 4], dtype=int32)

        Args:
            arcs: each consumes one frame, and adds that frame's score of `unit`.
            finals: the score of each final state.
            start: the start state.
        """
        if not isinstance(finals, Mapping):
            raise LFMMIError(
                "finals must map each final state to its score, as in {2: 0.0}. Got "
                f"{describe_value(finals)}."
            )
        arc_rows = _validate_rows(arcs, "arcs", ("src", "dst", "unit"))
        final_rows = _validate_rows(finals.items(), "finals", ("state",))
        start = validate_int("start", start, minimum=0)
        state_ids = np.concatenate([arc_rows[:, 0], arc_rows[:, 1], final_rows[:, 0], [start]])
        nodes, index = np.unique(state_ids, return_inverse=True)
        src, dst, final_nodes, start_node = np.split(index, [len(arc_rows), 2 * len(arc_rows), -1])

        # Each input state becomes an epsilon state. The emitting states are the start state and the
        # distinct (destination, unit) pairs, each packed into one integer. Emitting state s has one
        # arc, to the epsilon state `successors[s]`.
        pairs, pair_indices = np.unique(
            dst << 31 | arc_rows[:, 2].astype(np.int64), return_inverse=True
        )
        successors, units = np.append(start_node, pairs >> 31), np.append(0, pairs & (2**31 - 1))
        state_count = len(units)
        final_scores = np.full(len(nodes), -np.inf)
        final_scores[final_nodes] = final_rows[:, 1]
        all_arcs = Arcs.from_parts(
            (np.arange(state_count), state_count + successors, 0.0),
            (state_count + src, 1 + pair_indices, arc_rows[:, 3]),
        )
        graph = cls(units.astype(np.int32), all_arcs, final_scores[successors], None, len(nodes))
        return graph.simplified()

    @classmethod
    def from_openfst(cls, path: StrPath, *, acceptor: bool | None = None) -> Graph:
        """Read an OpenFst file, text or binary. Input labels are unit + 1; weights are costs.

        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "graph.txt")
        ...     _ = path.write_text("0 1 8 8 0.5\\n1 1 8 8 0.25\\n1\\n")
        ...     Graph.from_openfst(path)
        Graph(states=2, junctions=0, arcs=2)

        Args:
            path: the file, which may be compressed.
            acceptor: whether a text file has one label per arc rather than two. Required only if
                every arc has four integers, which is ambiguous.
        """
        return cls.from_arcs(*read_openfst(path, acceptor))

    @classmethod
    def from_k2(cls, fsa: Fsa) -> Graph:
        """Convert a `k2.Fsa`. Labels are units, so 0 consumes a frame; `aux_labels` are ignored.

        >>> import k2  # doctest: +SKIP
        >>> Graph.from_k2(k2.ctc_topo(2))  # doctest: +SKIP
        Graph(states=4, junctions=1, arcs=11)

        Args:
            fsa: one Fsa, or an FsaVec of one, without true epsilon arcs.
        """
        from ..k2.graphs import from_k2

        return cls.from_arcs(*from_k2(fsa))

    def to_k2(self) -> Fsa:
        """Convert the graph to an arc-sorted `k2.Fsa` with float32 scores. Labels are units."""
        from ..k2.graphs import to_k2

        self.validate()
        return to_k2(self.without_junctions().arcs.merge_parallel_arcs(), self.units, self.finals)

    def validate(self) -> None:
        """Raise `LFMMIError` if fields that were set directly violate the class's invariants."""
        if self._validation_error:
            raise LFMMIError(
                f"This Graph is malformed: {self._validation_error}. Use Graph.from_arcs."
            )

    @cached_property
    def _validation_error(self) -> str | None:
        if not isinstance(self.arcs, Arcs) or not _is_vector(self.arcs.src, np.int32):
            return "arcs must be Arcs of int32 sources and destinations, and float64 scores"
        src, dst, score = self.arcs
        if not (_is_vector(dst, np.int32, len(src)) and _is_vector(score, np.float64, len(src))):
            return "each arc needs an int32 destination and a float64 score"
        if not _is_vector(self.units, np.int32) or not len(self.units) or self.units.min() < 0:
            return "units must be an int32 array with a non-negative unit index for each state"
        for scores in self.finals, self.finals if self.completions is None else self.completions:
            if not _is_vector(scores, np.float64, self.num_states) or not scores.max() < np.inf:
                return "finals and completions need a float64 score below +inf for each state"
        if not isinstance(self.num_junctions, Integral) or not 0 <= self.num_junctions <= MAX_ARCS:
            return (
                f"num_junctions must be an integer from 0 to {MAX_ARCS:,}, not "
                f"{self.num_junctions!r:.60}"
            )
        if not ((src >= 0) & (dst > 0) & (np.maximum(src, dst) < self.num_nodes)).all():
            return f"arcs must connect nodes 0 to {self.num_nodes - 1}, and none may enter node 0"
        if ((dst >= self.num_states) & (dst <= src)).any():
            return "an arc that enters an epsilon state must come from a lower-numbered node"
        return None if np.isfinite(score).all() else "the scores of arcs must be finite"

    @property
    def num_states(self) -> int:
        """The number of emitting states, including the start state."""
        return len(self.units)

    @property
    def num_nodes(self) -> int:
        """The number of emitting and epsilon states."""
        return self.num_states + self.num_junctions

    def simplified(self) -> Graph:
        """Return an equivalent graph with only the epsilon states that save arcs, in order."""
        arcs, num_junctions = simplify_epsilon_states(self.arcs, self.num_states, self.num_nodes)
        return replace(self, arcs=arcs, num_junctions=num_junctions)

    def reachable_part(self) -> Graph:
        """Return an equivalent graph without the nodes that the start state cannot reach."""
        is_reachable = find_reachable_nodes(self.arcs, self.num_nodes)
        node_ids = np.cumsum(is_reachable, dtype=np.int32) - 1
        state_mask = is_reachable[: self.num_states]
        src, dst, score = self.arcs.select_subset(is_reachable[self.arcs.src])
        return Graph(
            self.units[state_mask],
            Arcs(node_ids[src], node_ids[dst], score),
            self.finals[state_mask],
            None if self.completions is None else self.completions[state_mask],
            int(is_reachable.sum() - state_mask.sum()),
        )

    def without_junctions(self) -> Graph:
        """Return an equivalent graph without epsilon states."""
        if not self.num_junctions:
            return self
        is_epsilon = np.arange(self.num_nodes) >= self.num_states
        return replace(self, arcs=remove_epsilons(self.arcs, is_epsilon), num_junctions=0)

    def mixed(self, other: Graph, share: float) -> Graph:
        """Return the union of both graphs, weighting `other` by `share` and this by `1 - share`."""
        state_count = self.num_states + other.num_states - 1
        log_weights = np.log([1 - share, share])
        # Merge the two start states. Other nodes keep their order, with this graph's first.
        self_ids = np.r_[: self.num_states, state_count : state_count + self.num_junctions]
        other_ids = np.r_[
            0, self.num_states : state_count, np.arange(other.num_junctions) + len(self_ids)
        ]
        other_ids[other.num_states :] += other.num_states - 1
        arc_groups = (
            (node_ids[src], node_ids[dst], score + log_weight * (src == 0))
            for (src, dst, score), node_ids, log_weight in zip(
                (self.arcs, other.arcs), (self_ids, other_ids), log_weights, strict=True
            )
        )

        def merge_state_scores(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            return np.r_[
                np.logaddexp(first[0] + log_weights[0], second[0] + log_weights[1]),
                first[1:],
                second[1:],
            ]

        completions = None
        if self.completions is not None and other.completions is not None:
            completions = merge_state_scores(self.completions, other.completions)
        units = np.append(self.units, other.units[1:])
        finals = merge_state_scores(self.finals, other.finals)
        epsilon_count = self.num_junctions + other.num_junctions
        return Graph(units, Arcs.from_parts(*arc_groups), finals, completions, epsilon_count)

    def unweighted(self) -> Graph:
        """Return a copy of the graph in which every path has score 0."""
        arcs = self.arcs._replace(score=np.zeros_like(self.arcs.score))
        finals = np.where(self.finals > -np.inf, 0.0, -np.inf)
        return replace(self, arcs=arcs, finals=finals, completions=None)

    def __repr__(self) -> str:
        sizes = f"states={self.num_states}, junctions={self.num_junctions}"
        return f"Graph({sizes}, arcs={len(self.arcs.src)})"


def _is_vector(array: object, dtype: type, length: int | None = None) -> bool:
    if not isinstance(array, np.ndarray) or array.ndim != 1:
        return False
    return array.dtype == dtype and length in (None, len(array))


def _validate_rows(
    rows: Iterable[tuple[float, ...]], name: str, integer_fields: tuple[str, ...]
) -> np.ndarray:
    """Validate `rows`, each the `integer_fields` and a score, and return a float64 matrix."""
    rows, row_format = list(rows), f"({', '.join(integer_fields)}, score)"
    try:
        table = np.array(rows, np.float64).reshape(len(rows), len(integer_fields) + 1)
    except (TypeError, ValueError, OverflowError) as error:
        raise LFMMIError(
            f"Each item of {name} must be a tuple of numbers {row_format}: {error}."
        ) from None
    integer_values = table[:, :-1]
    is_valid = (
        (integer_values >= 0)
        & (integer_values < 2**31)
        & (integer_values == np.floor(integer_values))
    ).all(axis=1)
    if (invalid_rows := np.flatnonzero(~is_valid | ~(table[:, -1] < np.inf))).size:
        raise LFMMIError(
            f"{name} contains {rows[invalid_rows[0]]}. In {row_format}, the score must be below "
            "+inf and the other fields must be integers from 0 to 2**31 - 1. Every arc consumes a "
            "frame, so remove epsilon arcs first."
        )
    return table
