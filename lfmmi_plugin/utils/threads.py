"""The thread count and the thread pool of the CPU kernels and decoders."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

from .validation import validate_int

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 1024


def validate_threads(threads: int | None) -> int | None:
    """Validate the option `threads`. None selects the default of `get_thread_count`."""
    return (
        None if threads is None else min(validate_int("threads", threads, minimum=1), _MAX_THREADS)
    )


def get_thread_count(threads: int | None) -> int:
    """Return `threads`, or if it is None, the number of cores allocated to this process.

    A standalone process uses torch's thread count. That count is 1 under torchrun, and also under
    Lightning with SLURM, where Lightning divides cores that SLURM has already divided.
    """
    if threads is not None:
        return threads
    rank_count = _read_environment_int("LOCAL_WORLD_SIZE")
    if rank_count > 1:  # All ranks that torchrun starts have the same CPU affinity.
        return max(1, _count_available_cores() // rank_count)
    task_count = _read_environment_int("SLURM_NTASKS")
    node_count = max(1, _read_environment_int("SLURM_NNODES"))
    if task_count > node_count:
        tasks_per_node = math.ceil(task_count / node_count)
        core_count = _read_environment_int("SLURM_CPUS_ON_NODE") // tasks_per_node
        core_count = _read_environment_int("SLURM_CPUS_PER_TASK") or core_count
        core_count = max(1, min(core_count, _count_available_cores()))
        if "SLURM_STEP_ID" in os.environ:
            return core_count
        # A batch script has these variables too, even if it runs one program without `srun`.
        return max(core_count, torch.get_num_threads())
    return torch.get_num_threads()


def _read_environment_int(name: str) -> int:
    """Return the environment variable `name` as an integer, or 0 if it is unset or invalid."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _count_available_cores() -> int:
    """Return the number of cores in this process's CPU affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of `process_id`, whose threads start lazily and do not survive a fork."""
    return ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="lfmmi")


def map_on_threads(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """Apply `function` to each of `items`, on this thread and at most `threads - 1` others."""
    if min(threads, len(items)) < 2:
        return list(map(function, items))
    tasks, results = enumerate(items), {}  # All threads consume this shared iterator.

    def run_tasks() -> None:
        for i, item in tasks:
            results[i] = function(item)

    futures = [
        _get_thread_pool(os.getpid()).submit(run_tasks) for _ in range(min(threads, len(items)) - 1)
    ]
    try:
        run_tasks()
    finally:
        for _ in tasks:  # After Ctrl-C or an error, drain the iterator so that no new task starts.
            pass
        for future in futures:
            if not future.cancel():
                future.result()
    return [results[i] for i in range(len(items))]
