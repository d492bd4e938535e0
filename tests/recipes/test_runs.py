"""Resuming, best-checkpoint selection, requeueing and stale-file removal in `lfmmi-train`."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from lhotse import CutSet
from recipe_cases import (
    EARLY_EXIT_OVERRIDES,
    TINY_OVERRIDES,
    evaluate_checkpoint,
    read_directory_files,
    train_tiny_recipe,
)
from toy_model import load_events

from lfmmi_plugin.recipes.cli.train import main
from lfmmi_plugin.recipes.data.features import FbankExtractor
from lfmmi_plugin.recipes.trained import TrainedModel, read_recipe_checkpoint
from lfmmi_plugin.recipes.training.recogniser import Recogniser
from lfmmi_plugin.recipes.training.resuming import RunRegistry, get_run_state

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


class SimulatedKill(BaseException):
    """A simulated fatal signal: nothing in the command catches a `BaseException`."""


@contextmanager
def patch_step(step_name, action):
    """Call `action(model, batch)` before each call of the `Recogniser` method `step_name`."""
    original = getattr(Recogniser, step_name)

    def run_patched_step(model, batch, index):
        action(model, batch)
        return original(model, batch, index)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recogniser, step_name, run_patched_step)
        yield


def raise_kill(*_):
    raise SimulatedKill


def read_seed(results):
    return read_recipe_checkpoint(results["checkpoint"])["lfmmi_recipe"]["run"]["seed"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    train_tiny_recipe(run_directory := tmp_path_factory.mktemp("finished"))
    return run_directory


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_resume_last_selects_the_latest_run_even_if_unsaved_or_copied(run_directory, capsys):
    original_files = read_directory_files(run_directory / "checkpoints")
    with pytest.raises(SimulatedKill), patch_step("training_step", raise_kill):
        train_tiny_recipe(run_directory, "seed=1")
    assert read_seed(train_tiny_recipe(run_directory, "seed=1", "resume=last")) == "1"
    assert "so it restarts" in capsys.readouterr().out
    assert read_directory_files(run_directory / "checkpoints").items() > original_files.items()

    with pytest.raises(SystemExit, match="not a tag"):  # A rejected command registers no run.
        train_tiny_recipe(run_directory, "monitor=val/werr")
    # Copying a directory gives its files arbitrary modification times.
    os.utime(run_directory / "checkpoints/last-v1.ckpt", (0, 0))
    results = train_tiny_recipe(
        run_directory, "seed=1", "resume=last", "trainer.max_epochs=2", "prepare.train=7"
    )
    assert results["checkpoint"] == str(run_directory / "checkpoints/best-v1.ckpt")
    assert read_directory_files(run_directory / "checkpoints").items() > original_files.items()
    changed_settings = [
        line.split(":")[0] for line in capsys.readouterr().out.splitlines() if " -> " in line
    ]
    assert changed_settings == [
        "  prepare.train",
        "  the utterances of data.train",
        "  trainer.max_epochs",
    ]


def test_run_without_a_checkpoint_restarts_from_its_origin(run_directory, tmp_path):
    origin = run_directory / "checkpoints/best.ckpt"
    first_start = RunRegistry(run_directory).register_run(str(origin), {})
    second_start = RunRegistry(run_directory.rename(tmp_path / "moved")).register_run("last", {})
    assert (second_start.id, second_start.is_continuation) == (first_start.id, False)
    assert second_start.checkpoint == tmp_path / "moved/checkpoints/best.ckpt"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_directory_without_a_registry_resumes_its_highest_checkpoint_version(tmp_path, version):
    (directory := tmp_path / "checkpoints").mkdir()
    for name in "last-v10", "last-v9", "last":
        shutil.copy(STORED_DIRECTORY / f"recipe_format_{version}.ckpt", directory / f"{name}.ckpt")
    run = RunRegistry(tmp_path).register_run("last", {})
    assert (run.checkpoint.name, run.is_continuation) == ("last-v10.ckpt", True)
    assert RunRegistry(tmp_path).register_run("last", {}) == run
    assert TrainedModel.load(run.checkpoint).frame_shift == pytest.approx(0.03)


def convert_to_format_2_callbacks(path):
    """Rewrite the checkpoint `path` with the states of format 2's two `ModelCheckpoint`s."""
    checkpoint, legacy_states = (
        torch.load(path),
        torch.load(STORED_DIRECTORY / "recipe_format_2.ckpt")["callbacks"],
    )
    run_state = checkpoint["callbacks"].pop("Checkpoints")
    best_key, last_key = (key for key in legacy_states if key.startswith("ModelCheckpoint"))
    # No later weights can beat this score.
    best_fields = {
        "best_model_score": torch.tensor(-1.0),
        "best_model_path": run_state["best_model_path"],
    }
    checkpoint["callbacks"] |= {
        best_key: legacy_states[best_key] | best_fields,
        last_key: legacy_states[last_key],
    }
    torch.save(checkpoint, path)


@pytest.mark.filterwarnings("error:Be aware that when using")
@pytest.mark.parametrize(("change", "step"), [("seed=0", 1), ("monitor_mode=max", 2)])
def test_legacy_best_checkpoint_is_retained_if_its_score_is_comparable(run_directory, change, step):
    (run_directory / "runs.json").unlink()
    for path in (run_directory / "checkpoints").iterdir():
        convert_to_format_2_callbacks(path)
    results = train_tiny_recipe(run_directory, "resume=last", "trainer.max_epochs=2", change)
    assert read_recipe_checkpoint(results["checkpoint"])["global_step"] == step
    assert read_recipe_checkpoint(run_directory / "checkpoints/last.ckpt")["global_step"] == 2


@pytest.mark.parametrize("every_n_runs", [1, 2])
def test_mid_epoch_validation_keeps_the_best_logged_score(tmp_path, every_n_runs):
    step = Recogniser.training_step
    options = "data.batch_seconds=0.1", "+trainer.val_check_interval=1", "trainer.max_epochs=2"
    options += (
        "trainer.log_every_n_steps=1",
        f"lfmmi.callbacks.rescoring.every_n_runs={every_n_runs}",
    )
    with pytest.MonkeyPatch.context() as patch:  # With a negated loss, the best score is early.
        patch.setattr(Recogniser, "training_step", lambda m, b, i: -step(m, b, i))
        results = train_tiny_recipe(tmp_path, *options)
    logged = [
        event.value for event in load_events(tmp_path / "tensorboard/version_0").Scalars("val/wer")
    ]
    assert (len(logged) == 12) == (every_n_runs == 1)
    assert get_run_state(read_recipe_checkpoint(results["checkpoint"]))["best_model_score"] == min(
        logged
    )


def test_newer_run_registry_format_is_rejected(tmp_path, write):
    write('{"version": 2}', "runs.json")
    with pytest.raises(ValueError, match="Upgrade"):
        RunRegistry(tmp_path).register_run(None, {})


@pytest.fixture
def scontrol_log(tmp_path, write, monkeypatch):
    """The file in which a mock `scontrol` logs its calls, in a simulated SLURM environment."""
    write(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n', "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    job = {"JOB_ID": "7", "JOB_NAME": "asr", "NTASKS": "1", "PROCID": "0", "LOCALID": "0"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "calls"


def test_requeued_job_resumes_at_the_next_batch_and_tests_its_best_checkpoint(
    scontrol_log, tmp_path, monkeypatch
):
    run_directory, trained_ids, tested_weights = tmp_path / "run", [], []
    options = "trainer.max_epochs=3", "data.batch_seconds=0.1", "data.test=${data.valid}"

    def preempt_job(model, batch):
        if scontrol_log.exists():
            scontrol_log.rename(tmp_path / f"call{len(trained_ids)}")
            raise SimulatedKill
        if model.training:
            trained_ids.extend(batch["ids"])
        if (len(trained_ids), model.training) in signal_points:
            signal_points.remove((len(trained_ids), model.training))
            signal.raise_signal(signal.SIGUSR1)

    def run_job():
        with patch_step("training_step", preempt_job), patch_step("validation_step", preempt_job):
            return train_tiny_recipe(run_directory, *options)

    signal_points = [(2, True), (12, False)]  # in the first epoch, and in the second's validation
    for restarts in "1", "2":
        with pytest.raises(SimulatedKill):
            run_job()
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
    assert [(tmp_path / f"call{n}").read_text() for n in (2, 12)] == ["requeue 7\n"] * 2

    with monkeypatch.context() as patch:  # Meanwhile, an unrelated job uses the same directory.
        patch.setenv("SLURM_JOB_ID", "8")
        (tmp_path / "hpc_ckpt_1.ckpt").write_text("Lightning would load this automatically.")
        unrelated = read_recipe_checkpoint(train_tiny_recipe(run_directory)["checkpoint"])
    assert unrelated["global_step"] == 1

    with patch_step(
        "test_step", lambda model, _: tested_weights.append(model.net.last.weight.clone())
    ):
        best = read_recipe_checkpoint(run_job()["checkpoint"])
    assert [len(set(trained_ids[i : i + 6])) for i in range(0, len(trained_ids), 6)] == [6, 6, 6]
    last = read_recipe_checkpoint(run_directory / "checkpoints/last.ckpt")
    assert (
        get_run_state(best)["run"] == get_run_state(last)["run"] != get_run_state(unrelated)["run"]
    )
    assert last["global_step"] == 18
    assert torch.equal(tested_weights[0], best["state_dict"]["net.last.weight"])
    assert len(read_directory_files(run_directory / "checkpoints")) == 4


# Like SLURM, this script signals every process of the job. The test starts it in a new session.
SIGNALLED_JOB = """
import os, signal
from lfmmi_plugin.recipes.cli.train import main
from lfmmi_plugin.recipes.training.recogniser import Recogniser

def send_signal(model):
    if model.global_step == 1:
        os.killpg(os.getpid(), signal.SIGUSR1)

Recogniser.on_after_backward = send_signal
main()
"""


@pytest.mark.slow
def test_workers_survive_the_requeue_signal_and_share_their_imports(scontrol_log, tmp_path):
    options = "trainer.max_epochs=2", "data.batch_seconds=0.1", "trainer.enable_progress_bar=false"
    arguments = *TINY_OVERRIDES, *options, "data.num_workers=2", "out=workers"
    job = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", SIGNALLED_JOB, *arguments],
        start_new_session=True,
        capture_output=True,
        text=True,
    )
    import_counts = Counter(re.findall(r"(?m)^import time:.*\| +(\S+)$", job.stderr))
    messages = re.sub(r"(?m)^import time:.*\n", "", job.stderr)
    assert job.returncode == 0, messages
    assert "resource_tracker" not in messages
    assert scontrol_log.read_text() == "requeue 7\n"
    # Once in the main process and once in the forkserver, and never in a worker.
    assert [import_counts[name] for name in ("torch", "lhotse", "pytorch_lightning")] == [2, 2, 2]

    train_tiny_recipe(tmp_path / "no_workers", *options)
    actual, expected = (
        read_recipe_checkpoint(tmp_path / name / "checkpoints/last.ckpt")["state_dict"]
        for name in ("workers", "no_workers")
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("tag", ["val/log_posterior", "val/area_on_track"])
def test_higher_is_better_monitor_keeps_the_maximum(tmp_path, tag):
    results = train_tiny_recipe(tmp_path, f"monitor={tag}", "trainer.max_epochs=4")
    logged = [event.value for event in load_events(tmp_path / "tensorboard/version_0").Scalars(tag)]
    assert results[tag] == pytest.approx(max(logged)) != min(logged)


def test_rerun_removes_only_stale_files_of_the_same_command(run_directory):
    def list_result_files():
        paths = [
            *run_directory.glob("*.hyp"),
            *run_directory.glob("*.tsv"),
            *run_directory.glob("*_lattices/*"),
        ]
        return {path.name for path in paths}

    lattices = "lfmmi.callbacks.rescoring.write=[hyp,lattices]"
    train_tiny_recipe(
        run_directory, lattices, "data.test=${data.valid}", base_overrides=EARLY_EXIT_OVERRIDES
    )
    assert {"exits.tsv", "test.hyp", "valid-0001.slf.gz"} < list_result_files()
    (run_directory / "val_lattices/mine.slf.gz").touch()
    evaluate_checkpoint(run_directory, run_directory, "exit=null", "lattices=true")
    evaluate_checkpoint(run_directory, run_directory, "exit=null")
    assert not (run_directory / "eval_lattices").exists()
    assert "exits.tsv" in list_result_files()

    train_tiny_recipe(run_directory, lattices, "prepare.valid=1")
    confidence_tables = {f"{stage}_doubts.tsv" for stage in ("train", "val", "eval")}
    assert list_result_files() == {
        "val.hyp",
        "eval.hyp",
        "valid-0000.slf.gz",
        "mine.slf.gz",
        *confidence_tables,
    }
    assert not list(run_directory.glob("figures/*_exit_*"))


def test_transcript_typo_fails_before_features_and_its_fix_reuses_the_cache(
    run_directory, tmp_path, monkeypatch
):
    cuts = CutSet.from_file(run_directory / "data/valid.jsonl.gz").to_eager()
    options = "prepare=null", f"lfmmi.compiler.lexicon.path={run_directory}/data/lexicon.txt"
    options += (
        f"data.train={run_directory}/data/train.jsonl.gz",
        f"data.valid={tmp_path}/valid.jsonl",
    )
    original_caches = sorted((run_directory / "features").iterdir())
    monkeypatch.setattr(FbankExtractor, "__call__", raise_kill)

    cuts[1].supervisions[0].text = "go lfet"
    cuts.to_file(tmp_path / "valid.jsonl")
    with pytest.raises(SystemExit, match=r"valid-0001.*lfet"):
        train_tiny_recipe(run_directory, *options, f"data.cache={tmp_path}/empty")
    cuts[1].supervisions[0].text = "go left left"
    cuts.to_file(tmp_path / "valid.jsonl")
    train_tiny_recipe(run_directory, *options)
    assert sorted((run_directory / "features").iterdir()) == original_caches


class ObjectiveRecorder(Callback):
    """A Hydra callback that records each job's return value, as a sweeper receives it."""

    def on_job_end(self, config, job_return, **_):
        Path(config.hydra.runtime.output_dir, "objective").write_text(str(job_return.return_value))


def test_each_sweep_job_has_a_directory_and_returns_its_objective(
    finished_run, tmp_path, monkeypatch
):
    callback_override = "+hydra.callbacks.note._target_=test_runs.ObjectiveRecorder"
    sweep = "-m", f"out={tmp_path}", "seed=1,2", "monitor=val/log_posterior", callback_override
    sweep += ("trainer.enable_progress_bar=false",)
    monkeypatch.setattr(
        sys, "argv", ["lfmmi-train", *sweep, *TINY_OVERRIDES, f"prepare.folder={finished_run}/data"]
    )
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    assert main() is None  # The return value becomes the exit status.
    for job, seed in enumerate("12"):
        results = json.loads((tmp_path / f"{job}/results.json").read_text())
        assert read_seed(results) == seed
        assert float((tmp_path / f"{job}/objective").read_text()) == results["val/log_posterior"]
    assert len(list((tmp_path / "features").iterdir())) == 2
