"""The CPU backend, which schedules a batch on the kernels and threads."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from ...graphs.batch import pack_graphs
from ...graphs.graph import Graph
from ...inputs.scores import to_host_array
from ...utils.threads import map_on_threads
from ..host import HostBatch
from ..total_scores import (
    ALL_PATHS,
    ForwardRequest,
    GraphSet,
    compute_segment_length,
    count_weightings,
)
from .all_paths import AllPathsPass
from .batch_scores import BatchScores, scan_scores
from .bigram import CpuBigramPass, get_small_bigram
from .group_pass import NUMBER_FORMATS, GroupPass, get_prepared_graph, split_into_groups
from .per_utterance import PerUtterancePass, compute_max_magnitudes

KernelJob = Callable[[], None]

# Cost is measured in shared-graph arcs times frames. Below this cost, waking a thread is slower.
_MIN_COST_PER_THREAD = 500_000
_JOBS_PER_THREAD = 4  # for per-utterance kernels; more jobs improve load balancing
_STATE_COST = 3  # the cost of one state of a per-utterance graph


class CpuBatch(HostBatch):
    """The `BackendBatch` of the CPU backend.

    It avoids torch operations: after a large one, torch's idle threads spin for milliseconds on
    the cores that the kernels need.
    """

    def __init__(self, scores: Tensor, request: ForwardRequest) -> None:
        lengths, graph_sets, ids, scale, max_threads, needs_backward, precision_hint = request
        batch_scores = scan_scores(to_host_array(scores), lengths, scale, max_threads, ids)
        if needs_backward and precision_hint is not None and precision_hint.needs_float64:
            # Otherwise the backward pass would have to repeat the forward pass in float64.
            batch_scores = batch_scores.force_float64()
        super().__init__(
            run_passes(graph_sets, batch_scores, max_threads, needs_backward), scores.shape, request
        )


def run_passes(
    graph_sets: Sequence[GraphSet],
    batch_scores: BatchScores,
    max_threads: int,
    needs_backward: bool = False,
) -> list["CpuPass"]:
    """Run the forward passes over all `graph_sets` concurrently."""
    passes = [CpuPass(graphs, batch_scores, max_threads, needs_backward) for graphs in graph_sets]
    while pending_passes := [cpu_pass for cpu_pass in passes if cpu_pass.schedule_jobs()]:
        _run_jobs(
            [
                (group_pass.create_forward_job(cpu_pass.total_scores), group_pass)
                for cpu_pass in pending_passes
                for group_pass in cpu_pass.group_passes
            ],
            [
                utterance_pass.forward
                for cpu_pass in pending_passes
                for utterance_pass in cpu_pass.utterance_passes
            ],
            min(max_threads, sum(cpu_pass.thread_count for cpu_pass in pending_passes)),
        )
    return passes


def _run_jobs(
    group_jobs: list[tuple[KernelJob, GroupPass]],
    utterance_jobs: list[KernelJob],
    thread_count: int,
) -> None:
    """Run `group_jobs`, then `utterance_jobs`. Idle threads then join the unfinished group jobs."""
    helper_jobs = [
        job
        for thread_index in range(1, thread_count)
        for job, group_pass in group_jobs[::-1]
        if thread_index < group_pass.thread_count
    ]
    map_on_threads(
        lambda job: job(),
        [*(job for job, _ in group_jobs), *utterance_jobs, *helper_jobs],
        thread_count,
    )


class CpuPass:
    """A `GraphSetPass`, valid once `run_passes` has run all jobs that it schedules.

    Attributes:
        group_passes: the most recently scheduled passes of utterance groups over a shared graph.
        utterance_passes: the most recently scheduled passes that process one utterance at a time.
        thread_count: the number of threads that the estimated cost justifies.
    """

    def __init__(
        self, graphs: GraphSet, batch_scores: BatchScores, max_threads: int, needs_backward: bool
    ) -> None:
        self._graphs, self._batch_scores = graphs, batch_scores
        self._max_threads, self._needs_backward = max_threads, needs_backward
        batch_size, frame_count, unit_count = batch_scores.scores.shape
        self.total_scores = np.full((batch_size, count_weightings(graphs), frame_count), -np.inf)
        is_shared = isinstance(graphs, Graph) and graphs.completions is None
        self._is_small_bigram = isinstance(graphs, Graph) and bool(get_small_bigram(graphs))
        self._number_formats = iter(
            NUMBER_FORMATS if is_shared and not self._is_small_bigram else ()
        )
        self.group_passes: list[GroupPass] = []
        self.utterance_passes: list[PerUtterancePass | CpuBigramPass | AllPathsPass] = []
        self._finished_passes: list[GroupPass] = []
        lengths = batch_scores.lengths.tolist()
        self._pending_rows = [row for row in range(batch_size) if lengths[row]]

        if isinstance(graphs, Graph):
            cost = max(lengths, default=0) * len(graphs.arcs.src) * (1 + batch_size // 16)
        elif graphs is ALL_PATHS:
            cost = sum(lengths) * unit_count // 2
        else:
            cost = _STATE_COST * int(batch_scores.lengths @ graphs.state_counts)
        self.thread_count = min(max_threads, cost // _MIN_COST_PER_THREAD)

    def schedule_jobs(self) -> bool:
        """Set `group_passes` and `utterance_passes` to the next jobs. Return whether any exist."""
        rows = self._pending_rows + [
            row for group in self.group_passes for row in group.get_failed_rows()
        ]
        self._finished_passes += [group for group in self.group_passes if group.has_results()]
        self.group_passes = []
        self._pending_rows = []
        batch_scores = self._batch_scores
        graphs = self._graphs
        if not rows:
            return False
        # Sorting gives the utterances of a group similar lengths.
        rows.sort(key=batch_scores.lengths.__getitem__, reverse=True)

        # 1. A shared graph runs in groups, in the fastest number format first. Utterances that
        #    exceed the range of a format are retried in the next format.
        for dtype, is_extended in self._number_formats:
            assert isinstance(graphs, Graph)
            eligible_rows = [
                row
                for row in rows
                if dtype is np.float64 or batch_scores.select_dtype(row) is dtype
            ]
            if eligible_rows and (
                prepared_graph := get_prepared_graph(graphs, (dtype, is_extended))
            ):
                for group in split_into_groups(prepared_graph, eligible_rows, self._max_threads):
                    self.group_passes.append(
                        GroupPass(prepared_graph, batch_scores, group, self._needs_backward)
                    )
                self._pending_rows = sorted(set(rows) - set(eligible_rows))
                return True

        # 2. The remaining rows run one utterance at a time.
        if graphs is ALL_PATHS:
            self.utterance_passes = [
                AllPathsPass(batch_scores, row, self.total_scores[row]) for row in rows
            ]
            return True
        if self._is_small_bigram:
            assert isinstance(graphs, Graph)
            for dtype, job_rows in self._split_rows(rows, [0.0] * len(self.total_scores)):
                bigram = get_small_bigram(graphs)[dtype]
                self.utterance_passes.append(
                    CpuBigramPass(bigram, batch_scores, job_rows, self.total_scores)
                )
            return True
        if isinstance(graphs, Graph):
            graphs = pack_graphs([graphs] * len(self.total_scores))
        get_segment_length = compute_segment_length if self._needs_backward else int
        self.utterance_passes = [
            PerUtterancePass(
                graphs, batch_scores, job_rows, dtype, self.total_scores, get_segment_length
            )
            for dtype, job_rows in self._split_rows(rows, compute_max_magnitudes(graphs))
        ]
        return True

    def _split_rows(self, rows: list[int], magnitudes: list[float]) -> list[tuple[type, list[int]]]:
        """Split `rows` into jobs of similar cost, and return each job's dtype and rows.

        `magnitudes[row]` is the maximum score magnitude in that row's graph, for `select_dtype`.
        """
        rows_by_dtype: dict[type, list[int]] = {}
        for row in rows:
            dtype = self._batch_scores.select_dtype(row, magnitudes[row])
            rows_by_dtype.setdefault(dtype, []).append(row)
        job_count = _JOBS_PER_THREAD * self.thread_count if self.thread_count > 1 else 1
        return [
            (dtype, dtype_rows[job_index::job_count])
            for dtype, dtype_rows in rows_by_dtype.items()
            for job_index in range(min(job_count, len(dtype_rows)))
        ]

    def backward(self, grad_output: np.ndarray, gradient: np.ndarray) -> None:
        """Backpropagate `grad_output` (B, R, T), and add the result to `gradient` (B, T, V).

        A float32 forward pass is first repeated in float64 if `gradient` is float64, or if an
        utterance's `grad_output` has both signs, since its sum then cannot correct float32 drift.
        """
        if not grad_output.any():
            return
        forward_pass = self
        batch_scores = self._batch_scores
        has_both_signs = (
            (grad_output.min(axis=(1, 2)) < 0) & (grad_output.max(axis=(1, 2)) > 0)
        ).any()
        needs_float64 = gradient.dtype == np.float64 or has_both_signs
        if needs_float64 and np.float32 in map(batch_scores.select_dtype, range(len(grad_output))):
            (forward_pass,) = run_passes(
                [self._graphs], batch_scores.force_float64(), self._max_threads, True
            )
        _run_jobs(
            [
                (group.create_backward_job(grad_output, gradient), group)
                for group in forward_pass._finished_passes
            ],
            [
                partial(utterance_pass.backward, grad_output, gradient)
                for utterance_pass in forward_pass.utterance_passes
            ],
            self.thread_count,
        )
