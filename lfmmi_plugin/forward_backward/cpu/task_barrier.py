"""A ticket scheduler with a spin barrier, for threads that split a frame's microseconds of work.

Every thread runs the same kernel, in which each *step* has this form:

    while claim_task(worker, task_count):
        run_task(worker.local_counters[TASK])

Each task runs on one thread, and no thread leaves the loop until all tasks are finished. Tasks are
assigned by numbered tickets, so the barrier never waits for a thread without a ticket. A single
thread runs all tasks, and a thread that starts late skips the finished steps and then takes part.
The tasks do not depend on the thread count, so the results are bitwise reproducible.
"""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from ...compat.jit import compile_inline_helper
from ...compat.llvm_codegen import INDEX_TYPE, IRArray, IRValue, declare_function, define_intrinsic
from .simd import allocate_aligned

# Indices into `WorkerState.shared_counters`, spaced so that each has its own cache line.
_ISSUED, _FINISHED = 16, 32
# Indices into `local_counters`: the current task or -1, its ticket, and the step's first ticket.
TASK, _TICKET, _FIRST_TICKET = range(3)
_MAX_SPINS = 2000  # After this many spins, a waiting thread yields its core.


class WorkerState(NamedTuple):
    """The state of one thread in a `ParallelKernelLaunch`."""

    shared_counters: np.ndarray  # shared by all threads of the launch
    local_counters: np.ndarray  # thread-local
    scratch: np.ndarray  # thread-local memory for two square tiles


class ParallelKernelLaunch:
    """One launch of a kernel. Any number of threads may call it, and each returns on completion.

    Args:
        kernel: called with the arguments, followed by a `WorkerState`.
        build_arguments: called by the first thread, so that the arguments are allocated lazily.
        dtype: the kernel's compute dtype.
    """

    def __init__(
        self, kernel: Callable[..., None], build_arguments: Callable[[], tuple], dtype: type
    ) -> None:
        self._kernel, self._build_arguments, self._dtype = kernel, build_arguments, dtype
        self._arguments: tuple | None = None  # empty after the kernel has finished
        self._counters, self._lock = np.zeros(3 * _ISSUED, np.int64), threading.Lock()

    def __call__(self) -> None:
        with self._lock:
            if self._arguments is None:
                self._arguments = self._build_arguments()
            arguments = self._arguments
        if arguments:
            local_counters = np.full(_ISSUED, -1)  # padded to prevent false sharing
            local_counters[_FIRST_TICKET] = 0
            scratch = allocate_aligned(self._dtype, 2, 16 * 16)
            self._kernel(*arguments, WorkerState(self._counters, local_counters, scratch))
            self._arguments = ()


@define_intrinsic
def _increment_atomically(array: IRArray, index: IRValue) -> IRValue:
    """Increment `array[index]` atomically, and return its previous value."""
    return index.emit_instruction(
        "atomic_rmw", "add", array.get_pointer(index), INDEX_TYPE(1), "acq_rel"
    )


@define_intrinsic
def _load_acquire(array: IRArray, index: IRValue) -> IRValue:
    """Load `array[index]` with acquire ordering: writes before its increment become visible."""
    return index.emit_instruction("load_atomic", array.get_pointer(index), "acquire", 8)


@define_intrinsic
def _yield_core(any_value: IRValue) -> None:
    name = "SwitchToThread" if os.name == "nt" else "sched_yield"
    function_type = ir.FunctionType(ir.IntType(32), [])
    any_value.emit_instruction(
        "call", declare_function(any_value.builder.module, function_type, name), []
    )


@compile_inline_helper
def claim_task(worker: WorkerState, task_count: int) -> bool:
    """Mark the current task finished and claim another. Return False when the step is complete."""
    shared_counters, local_counters = worker.shared_counters, worker.local_counters
    if local_counters[TASK] >= 0:
        _increment_atomically(shared_counters, _FINISHED)
    if local_counters[TASK] >= 0 or local_counters[_TICKET] < 0:
        local_counters[_TICKET] = _increment_atomically(shared_counters, _ISSUED)
    local_counters[TASK] = local_counters[_TICKET] - local_counters[_FIRST_TICKET]
    if local_counters[TASK] < task_count:
        return True

    # The ticket belongs to a later step. Keep it, and wait for this step's remaining tasks.
    local_counters[TASK] = -1
    local_counters[_FIRST_TICKET] += task_count
    spin_count = 0
    while _load_acquire(shared_counters, _FINISHED) < local_counters[_FIRST_TICKET]:
        spin_count += 1
        if spin_count > _MAX_SPINS:
            _yield_core(spin_count)
    return False
