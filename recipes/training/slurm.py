"""Saving and requeueing when SLURM signals that a job is about to end.

Lightning would save from inside the signal handler, in the middle of any step, and every later
call to a Trainer in that directory would load the file. Here the run's last checkpoint is saved
between two batches, and `resuming.py` resumes the requeued job from it.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import forkserver
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins.environments import SLURMEnvironment

from lfmmi_plugin.compat.lightning_internals import get_cluster_environment


def get_job_id() -> str | None:
    """Return the job id for `scontrol`, which stays the same when the job is requeued."""
    if array_job_id := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array_job_id}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


class RequeueCallback(Callback):
    """A callback that requeues the SLURM job on its requeue signal, SIGUSR1 by default.

    In the training loop, it first finishes the current batch and saves a checkpoint. Outside that
    loop, it requeues the job immediately.

    Args:
        save_checkpoint: writes the run's last checkpoint. All ranks call it collectively.
    """

    def __init__(self, save_checkpoint: Callable[[Trainer], None]) -> None:
        self._save_checkpoint = save_checkpoint
        self._signal_number: int | None = None  # set once the handler is installed
        self._signal_received = self._is_in_training_loop = False

    @contextmanager
    def install_signal_handler(self, trainer: Trainer) -> Iterator[None]:
        """Handle the requeue signal of a SLURM job in this context, instead of Lightning."""
        cluster = get_cluster_environment(trainer)
        if not (isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue):
            yield
            return

        def handle_signal(*_: Any) -> None:
            self._signal_received = True
            if not self._is_in_training_loop:
                self._requeue_job(trainer)

        signal_number = self._signal_number = cluster.requeue_signal or signal.SIGUSR1
        previous_handler = signal.signal(signal_number, handle_signal)
        try:
            yield
        finally:
            signal.signal(signal_number, previous_handler)

    def block_signal_in_workers(self) -> None:
        """Start the forkserver with the signal blocked.

        Call this inside `install_signal_handler`, before any worker starts.

        SLURM signals every process of the job, and the default action terminates a process. The
        server, its resource tracker and the DataLoader workers inherit the mask, so the signal is
        blocked during their imports too.
        """
        if self._signal_number is None:
            return
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [self._signal_number])
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def on_train_batch_start(self, *_: Any) -> None:
        self._is_in_training_loop = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._signal_number is None:
            return
        # The signal may reach the ranks in different batches.
        is_signalled = trainer.strategy.reduce_boolean_decision(self._signal_received, all=False)
        # Validation follows an epoch's last batch, and no checkpoint can be saved during it.
        if is_signalled or trainer.is_last_batch:
            self._save_checkpoint(trainer)
        if is_signalled:
            self._requeue_job(trainer)

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        self._is_in_training_loop = False
        if self._signal_received:
            self._requeue_job(trainer)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self.on_validation_start(trainer)

    def _requeue_job(self, trainer: Trainer) -> None:
        """Request a requeue from SLURM, which ends the job. If that fails, training continues."""
        self._signal_received = False
        if trainer.is_global_zero:
            try:
                subprocess.run(["scontrol", "requeue", str(get_job_id())], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"Requeue failed ({error}). Continue with resume=last.", file=sys.stderr)
