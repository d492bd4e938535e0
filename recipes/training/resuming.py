"""Selecting the run that a command resumes, and comparing its settings with the checkpoint's.

A run has an id, which its checkpoints store. `runs.json` lists a directory's runs in start order,
so a run is registered before it has saved anything, and file modification times are not used.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from omegaconf import DictConfig

from lfmmi_plugin.utils.validation import LFMMIError

from ..cli.app import flatten_options, to_container
from ..cli.output_manifest import read_versioned_json, write_versioned_json
from ..trained import read_recipe_checkpoint
from .slurm import get_job_id, is_requeued

CHECKPOINT_DIRECTORY = "checkpoints"  # under a run's `out`
STATE_KEY = "Checkpoints"  # the key of `CheckpointCallback`'s state in a checkpoint


@dataclass(frozen=True)
class RunStart:
    """The starting point of a training command.

    Attributes:
        id: the id of the run that the command belongs to.
        checkpoint: the checkpoint to resume from, or None to train from the start.
        is_continuation: whether `checkpoint` is this run's last checkpoint, which it may replace.
    """

    id: str
    checkpoint: Path | None = None
    is_continuation: bool = False


def get_run_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the mutable state of `CheckpointCallback` in `checkpoint`.

    Older checkpoints have the states of two `ModelCheckpoint`s instead, for the best and then the
    last checkpoint. They are converted in place.
    """
    states = checkpoint["callbacks"]
    legacy_keys = [key for key in states if key.startswith("ModelCheckpoint")][:2]
    if legacy_keys and STATE_KEY not in states:
        best_state, *_ = [states.pop(key) for key in legacy_keys]
        states[STATE_KEY] = best_state | {
            "mode": "max" if "'mode': 'max'" in legacy_keys[0] else "min"
        }
    return states.get(STATE_KEY, {})


class RunRegistry:
    """The list of the runs under `output_directory`. Only rank 0 uses it.

    Each entry has an "id", the "origin" checkpoint from `resume=PATH`, and the SLURM "jobs" that
    have executed the run.
    """

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory.expanduser().resolve()
        self._registry_path = self._output_directory / "runs.json"
        self._new_run_id: str | None = None

    def register_run(self, resume: str | None, settings: dict[str, Any]) -> RunStart:
        """Register and return the run that a command with `resume` and `settings` belongs to."""
        entries = self._read_entries()
        # One SLURM job may run several commands, so a digest of the command is part of its name.
        command_digest = hashlib.sha256(json.dumps([resume, settings]).encode()).hexdigest()[:12]
        job = get_job_id() and f"{get_job_id()} {command_digest}"
        if is_requeued() and (job_entries := [entry for entry in entries if job in entry["jobs"]]):
            return self._resolve_run_start(job_entries[-1])
        if resume and resume != "last" and self._is_latest_checkpoint(Path(resume), entries):
            resume = "last"
        if resume != "last":
            self._new_run_id = uuid4().hex
            entries.append(
                {"id": self._new_run_id, "origin": self._resolve_origin(resume), "jobs": []}
            )
        elif not entries:  # Releases before `runs.json` left only checkpoints.
            if not (last_paths := self._find_last_checkpoints()):
                directory = self._output_directory / CHECKPOINT_DIRECTORY
                raise LFMMIError(f"resume=last, but {directory} has no last.ckpt. Check out=.")
            entries.append({"id": self._read_run_id(last_paths[0]), "origin": None, "jobs": []})
        entries[-1]["jobs"] += [job] if job else []
        run = self._resolve_run_start(entries[-1])
        write_versioned_json(self._registry_path, runs=entries)
        return run

    def unregister_new_run(self) -> None:
        """Remove a new run that failed before training, so that resume=last skips it."""
        if self._new_run_id is not None:
            entries = [entry for entry in self._read_entries() if entry["id"] != self._new_run_id]
            write_versioned_json(self._registry_path, runs=entries)

    def _read_entries(self) -> list[dict[str, Any]]:
        return read_versioned_json(self._registry_path).get("runs", [])

    def _is_latest_checkpoint(self, path: Path, entries: list[dict[str, Any]]) -> bool:
        """Return whether `path` is the checkpoint that resume=last selects."""
        path, last_paths = path.expanduser().resolve(), self._find_last_checkpoints()
        if path not in last_paths:
            return False
        return self._read_run_id(path) == entries[-1]["id"] if entries else path == last_paths[0]

    def _resolve_origin(self, resume: str | None) -> str | None:
        """Return the path of `resume`: relative if under the output directory, which may move."""
        if resume is None:
            return None
        # This rejects any file that is not a recipe checkpoint, before the run is registered.
        read_recipe_checkpoint(resume)
        path = Path(resume).expanduser().resolve()
        return str(
            path.relative_to(self._output_directory)
            if path.is_relative_to(self._output_directory)
            else path
        )

    def _resolve_run_start(self, entry: dict[str, Any]) -> RunStart:
        """Return the start of the run `entry`: its last checkpoint if any, or else its origin."""
        if entry["id"] != self._new_run_id:
            for path in self._find_last_checkpoints():
                if self._read_run_id(path) == entry["id"]:
                    return RunStart(entry["id"], path, is_continuation=True)
            print(
                "The run to resume has no last checkpoint, so it restarts. "
                "To continue another run, pass its checkpoint: resume=PATH."
            )
        return RunStart(entry["id"], entry["origin"] and self._output_directory / entry["origin"])

    def _find_last_checkpoints(self) -> list[Path]:
        """Return the files last.ckpt, last-v1.ckpt and so on, in descending version order."""
        versions = {
            path: int(match[1] or 0)
            for path in (self._output_directory / CHECKPOINT_DIRECTORY).glob("last*.ckpt")
            if (match := re.fullmatch(r"last(?:-v(\d+))?", path.stem))
        }
        return sorted(versions, key=versions.__getitem__, reverse=True)

    def _read_run_id(self, path: Path) -> str:
        """Read the run id of the checkpoint `path`. Format 1 has none, so use the file name."""
        return get_run_state(read_recipe_checkpoint(path)).get("run") or path.name


def serialise_options(config: DictConfig) -> dict[str, str]:
    """Return each option as JSON, by dotted name. `out` is masked, so a run can be moved."""
    config = deepcopy(config)
    config.out = "OUT"
    options = (
        (name, value) for name, value in flatten_options(to_container(config)) if name != "resume"
    )
    return {name: json.dumps(value, default=str, ensure_ascii=False) for name, value in options}


def format_corpus_key(split: str) -> str:
    """Return the key under which the digest of `split` is stored, and shown if it differs."""
    return f"the utterances of data.{split}"


def compute_corpus_digests(texts: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Hash each split's ids and transcripts, which can change while its path stays the same."""
    return {
        format_corpus_key(split): _summarise_texts(split_texts)
        for split, split_texts in texts.items()
    }


def _summarise_texts(texts: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(sorted(texts.items())).encode()).hexdigest()[:8]
    return f"{len(texts)} (digest {digest})"


def diff_settings(previous: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Return a line for each setting that differs between `previous` and `current`."""
    pairs = {
        name: (previous.get(name, "null"), current.get(name, "null"))
        for name in {*previous, *current}
    }
    return [f"{name}: {old} -> {new}" for name, (old, new) in sorted(pairs.items()) if old != new]
