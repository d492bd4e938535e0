"""Passes over a shared graph: the choice of number format, and the checkpointing of alphas."""

import math
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ...compat.llvm_codegen import VECTOR_BYTES
from ...graphs.graph import Graph
from ..bigram import extract_bigram
from ..factoring import factor_equal_states
from ..total_scores import compute_segment_length
from . import shared_graph_backward, shared_graph_forward
from .batch_scores import BatchScores
from .dense import UTTERANCES_PER_TILE
from .extended_range import LOG2_E
from .matrices import GraphMatrices, build_matrices
from .shared_graph_forward import ScalingLimits, SharedGraphWorkspace, UtteranceGroup
from .simd import allocate_aligned, count_lanes
from .task_barrier import ParallelKernelLaunch

# The range of arc and final scores that the shared-graph kernel supports.
_MIN_GRAPH_SCORE, _MAX_GRAPH_SCORE = -340.0, 20.0

# Each dtype's (max_exponent, min_exponent) of alphas. A beta can reach 2**-min_exponent times the
# scaled output gradients, which are at most 2**22, and must not overflow. Betas below
# 2**min_exponent are flushed to 0, which loses only occupancies below
# 2**(max_exponent + min_exponent).
_ALPHA_BITS: dict[type, tuple[int, int]] = {np.float32: (70, -100), np.float64: (560, -800)}

_CACHE_BYTES = 12 << 20
_SMALL_HISTORY_BYTES = 1 << 20  # Beyond this size, page faults cost more than recomputing alphas.
_MAX_HISTORY_BYTES = 320 << 20  # per group
# With at least this many arcs per state, the matrix product dominates a frame's time. Loading
# stored alphas is then faster than recomputing them, and splitting a frame among threads is faster
# too. With fewer arcs, transferring the alphas between cores would dominate.
_COMPUTE_BOUND_ARCS_PER_STATE = 32
_ARCS_PER_THREAD = 150_000

# Pairs of (dtype, is_extended), fastest first.
NUMBER_FORMATS: tuple[tuple[type, bool], ...] = (
    (np.float32, False),
    (np.float64, False),
    (np.float64, True),
)


class PreparedGraph(NamedTuple):
    """A graph's matrices and scaling limits in one number format."""

    dtype: type
    is_extended: bool
    matrices: GraphMatrices
    limits: ScalingLimits
    is_compute_bound: bool


_prepared_graph_cache: WeakKeyDictionary[Graph, dict[tuple[type, bool], PreparedGraph | None]] = (
    WeakKeyDictionary()
)


def get_prepared_graph(graph: Graph, number_format: tuple[type, bool]) -> PreparedGraph | None:
    """Return `graph` in `number_format`, or None if its scores exceed that format's range."""
    by_format = _prepared_graph_cache.setdefault(graph, {})
    if number_format not in by_format:
        by_format[number_format] = _prepare_graph(graph, *number_format)
    return by_format[number_format]


def _prepare_graph(graph: Graph, dtype: type, is_extended: bool) -> PreparedGraph | None:
    scores = np.concatenate([graph.arcs.score, graph.finals[graph.finals > -np.inf], [0.0]])
    if scores.min() < _MIN_GRAPH_SCORE or scores.max() > _MAX_GRAPH_SCORE:
        return None
    matrices = build_matrices(factor_equal_states(graph), dtype, with_dense=not is_extended)
    is_compute_bound = len(graph.arcs.src) >= _COMPUTE_BOUND_ARCS_PER_STATE * graph.num_states
    if is_extended:
        return PreparedGraph(
            dtype, True, matrices, ScalingLimits(0.0, 0.0, 0.0, 0.0, 1.0), is_compute_bound
        )

    # Alphas stay between 2**min_exponent and 2**max_exponent. They can grow for two frames before
    # a rescaling takes effect.
    max_exponent, min_exponent = _ALPHA_BITS[dtype]
    floor_exponent = min_exponent - matrices.min_score * LOG2_E
    if floor_exponent > -8 or not max(
        matrices.max_incoming_weight, matrices.max_outgoing_weight
    ) < 2.0 ** (max_exponent / 2):
        return None
    dtype_info: np.finfo = np.finfo(dtype)
    limits = ScalingLimits(
        target_exponent=max_exponent
        - 2.0 * math.ceil(math.log2(max(matrices.max_outgoing_weight, 1))),
        alpha_floor=2.0**floor_exponent,
        beta_floor=2.0**min_exponent,
        min_emission=4 * float(dtype_info.tiny),
        # The error bounds discarded in 1000 frames then sum to at most one rounding error.
        rounding_threshold=float(dtype_info.eps) / 1024,
    )
    if bigram := extract_bigram(graph, np.float32):
        min_probability = bigram.find_min_probability()
        # Each state drops at most `alpha_floor`, or its incoming mass times a flushed emission.
        max_dropped_mass = (
            graph.num_states * limits.alpha_floor + limits.min_emission * 2.0**max_exponent
        )
        min_total = max_dropped_mass / (min_probability * shared_graph_forward.UNDERFLOW_TOLERANCE)
        # A larger `min_total` could reject typical frames that the error bound would accept.
        if min_total < 2.0**limits.target_exponent * min_probability:
            limits = limits._replace(min_total=min_total)
    return PreparedGraph(dtype, False, matrices, limits, is_compute_bound)


def split_into_groups(
    prepared_graph: PreparedGraph, rows: list[int], thread_count: int
) -> list[list[int]]:
    """Split `rows` into groups of at most one utterance per lane.

    Groups are smaller if a dense block makes them faster and there are idle threads.
    """
    group_size = count_lanes(prepared_graph.dtype)
    if (
        len(prepared_graph.matrices.forward_matrix.panels)
        and choose_thread_count(prepared_graph) == 1
    ):
        group_size = min(
            group_size,
            UTTERANCES_PER_TILE * math.ceil(len(rows) / thread_count / UTTERANCES_PER_TILE),
        )
    return [rows[start : start + group_size] for start in range(0, len(rows), group_size)]


def choose_thread_count(prepared_graph: PreparedGraph) -> int:
    """Return the number of threads that can efficiently split each frame of one group."""
    return (
        1
        + prepared_graph.is_compute_bound
        * len(prepared_graph.matrices.forward_matrix.columns)
        // _ARCS_PER_THREAD
    )


class GroupPass:
    """The passes of a group of utterances over a shared graph, with one SIMD lane per utterance.

    Args:
        prepared_graph: the graph, in the number format to compute in.
        batch_scores: the scores of the full batch.
        rows: the batch rows of the utterances, longest first.
        needs_backward: whether a backward pass is likely to follow.

    Attributes:
        thread_count: the maximum useful number of threads for this group's jobs.
    """

    def __init__(
        self,
        prepared_graph: PreparedGraph,
        batch_scores: BatchScores,
        rows: list[int],
        needs_backward: bool,
    ) -> None:
        self._prepared_graph = prepared_graph
        self._batch_scores = batch_scores
        self._lane_count = count_lanes(prepared_graph.dtype)
        lengths, self.thread_count = batch_scores.lengths[rows], choose_thread_count(prepared_graph)
        max_length = int(lengths[0])
        self._num_states = state_count = int(prepared_graph.matrices.state_offsets[-1])

        # Store the alphas of every frame, or of each segment's first frame only. The interval is
        # reduced by up to a factor of 3 if a segment then fits in the cache.
        frame_bytes = state_count * VECTOR_BYTES * (1 + prepared_graph.is_extended)
        cache_frames, interval = _CACHE_BYTES // frame_bytes, compute_segment_length(max_length)
        should_store_all = (
            prepared_graph.is_compute_bound and max_length * frame_bytes <= _MAX_HISTORY_BYTES
        )
        if not needs_backward:
            interval = max_length
        elif (
            max_length <= interval
            or max_length * frame_bytes <= _SMALL_HISTORY_BYTES
            or should_store_all
        ):
            interval = 1
        elif interval / 3 <= cache_frames < interval:
            interval = cache_frames
        self._group = UtteranceGroup(
            rows=np.array(rows),
            lengths=lengths,
            shifts=np.empty((max_length, self._lane_count), prepared_graph.dtype),
            cumulative_shifts=np.zeros(self._lane_count),
            scaled_totals=self._allocate_arrays(max_length, 2),
            checkpoints=self._allocate_arrays(-(-max_length // interval), state_count),
            checkpoint_interval=interval,
        )

    def create_forward_job(self, total_scores: np.ndarray) -> ParallelKernelLaunch:
        """Return the job that runs the forward pass and fills `total_scores` (B, 2, T)."""
        is_last = np.empty(len(self._group.scaled_totals), bool)
        skip_threshold_size = 0 if self._prepared_graph.limits.min_total else self._lane_count
        build_arguments = partial(self._build_arguments, skip_threshold_size, total_scores, is_last)
        return ParallelKernelLaunch(
            shared_graph_forward.run_forward, build_arguments, self._prepared_graph.dtype
        )

    def get_failed_rows(self) -> list[int]:
        """Return the rows that exceeded the range of this number format."""
        return self._group.rows[self._group.lengths == 0].tolist()

    def has_results(self) -> bool:
        """Return whether at least one row stayed within the range of this number format."""
        return bool(self._group.lengths.any())

    def create_backward_job(
        self, grad_output: np.ndarray, gradient: np.ndarray
    ) -> ParallelKernelLaunch:
        """Return the job that backpropagates `grad_output` (B, 2, T) into `gradient` (B, T, V)."""

        def build_arguments() -> tuple:
            dtype, length = self._prepared_graph.dtype, self._group.lengths.max()
            factors = np.zeros(
                (length + 1, shared_graph_backward.FACTOR_COUNT * self._lane_count), dtype
            )
            segment_alphas = self._allocate_arrays(
                self._group.checkpoint_interval - 1, self._num_states
            )
            task_count = len(self._prepared_graph.matrices.task_unit_offsets) - 1
            occupancy_sums: np.ndarray = np.zeros((task_count, 2 * self._lane_count), dtype)
            return self._build_arguments(
                0, grad_output, factors, segment_alphas, occupancy_sums, gradient
            )

        return ParallelKernelLaunch(
            shared_graph_backward.run_backward, build_arguments, self._prepared_graph.dtype
        )

    def _build_arguments(self, skip_threshold_size: int, *extra_arguments: np.ndarray) -> tuple:
        dtype, _, graph, limits, _ = self._prepared_graph
        node_buffers = self._allocate_arrays(4, graph.num_nodes)
        partial_sums = self._allocate_arrays(
            len(graph.task_unit_offsets) - 1, shared_graph_forward.PARTIAL_SUM_COUNT
        )
        workspace = SharedGraphWorkspace(
            node_buffers[:2], node_buffers[2:], partial_sums, np.empty(skip_threshold_size, dtype)
        )
        return graph, self._batch_scores, self._group, limits, workspace, *extra_arguments

    def _allocate_arrays(self, array_count: int, vector_count: int) -> np.ndarray:
        """Allocate `array_count` arrays of `vector_count` vectors in this pass's number format."""
        planes = [2] if self._prepared_graph.is_extended else []
        return allocate_aligned(
            self._prepared_graph.dtype, array_count, *planes, vector_count * self._lane_count
        )
