"""The thread count of the kernels and decoders."""

import os

import pytest
import torch
from toy_model import ToyModel, create_loader, create_trainer, generate_corpus

from lfmmi_plugin import (
    Decoder,
    EarlyExitCallback,
    ExitDecoder,
    LFMMILoss,
    RescoringCallback,
    TwoPassDecoder,
)
from lfmmi_plugin.utils import threads

BATCH_SCRIPT = {"SLURM_NTASKS": "16", "SLURM_NNODES": "2", "SLURM_CPUS_ON_NODE": "64"}
SLURM_STEP = BATCH_SCRIPT | {"SLURM_STEP_ID": "0"}


@pytest.mark.parametrize(
    ("environment", "core_count", "expected"),
    [
        ({}, 64, 3),
        ({"LOCAL_WORLD_SIZE": "1"}, 64, 3),
        ({"LOCAL_WORLD_SIZE": "8"}, 64, 8),
        ({"LOCAL_WORLD_SIZE": "8"}, 4, 1),
        (SLURM_STEP | {"SLURM_CPUS_PER_TASK": "8"}, 8, 8),  # Each task is pinned to 8 cores.
        (SLURM_STEP | {"SLURM_CPUS_PER_TASK": "6"}, 64, 6),
        (SLURM_STEP, 64, 8),
        (SLURM_STEP, 1, 1),
        (BATCH_SCRIPT | {"SLURM_CPUS_ON_NODE": "8"}, 8, 3),  # One process has the full allocation.
        (
            SLURM_STEP
            | {"SLURM_NTASKS": "2", "SLURM_CPUS_PER_TASK": "64", "LOCAL_WORLD_SIZE": "4"},
            64,
            16,
        ),
        ({"SLURM_NTASKS": "1", "SLURM_CPUS_PER_TASK": "64"}, 64, 3),
        ({"LOCAL_WORLD_SIZE": "many"}, 64, 3),
    ],
)
def test_default_thread_count_divides_cores_among_ranks(
    monkeypatch, environment, core_count, expected
):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(core_count), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert threads.get_thread_count(None) == expected
    assert threads.get_thread_count(5) == 5


@pytest.mark.parametrize("constructor", [LFMMILoss, Decoder, TwoPassDecoder, ExitDecoder])
@pytest.mark.parametrize("thread_count", [0, -1, 1.5, "2"])
def test_invalid_thread_count_is_rejected(compiler, constructor, thread_count):
    with pytest.raises(ValueError, match="threads"):
        constructor(compiler, threads=thread_count)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_callbacks_use_thread_count_of_loss(compiler, tmp_path, monkeypatch, thread_count):
    pool_calls, get_pool = [], threads._get_thread_pool
    monkeypatch.setattr(
        threads,
        "_get_thread_pool",
        lambda process_id: (pool_calls.append(1), get_pool(process_id))[1],
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4 - thread_count)
    model = ToyModel(compiler, initial_logit=15.0)
    model.loss.threads = thread_count
    for callback in RescoringCallback(), EarlyExitCallback(look_ahead=0.0):
        pool_calls.clear()
        create_trainer(tmp_path, callback).validate(model, create_loader(generate_corpus(4), 4))
        assert bool(pool_calls) == (thread_count > 1)
