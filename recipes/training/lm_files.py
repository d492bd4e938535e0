"""Writing a run's LM files, and locating those that a checkpoint refers to.

A checkpoint holds no word LM, only each file's path and digest. So an LM that a later run would
overwrite is kept as a backup in the same directory, with a prefix of its digest in its name.
"""

from functools import lru_cache
from pathlib import Path
from typing import Any

from lfmmi_plugin import NgramLM
from lfmmi_plugin.files import FormatError, compute_digest, write_atomically

LM_DIRECTORY = "lm"  # under a run's `out`
LM_OPTIONS = "lm", "rescore_lm"


def write_lm(lm: NgramLM, path: Path) -> None:
    """Write `lm` to `path` as ARPA. If `path` holds a different LM, rename that as a backup."""
    with write_atomically(path) as temporary_path:
        lm.to_arpa(temporary_path)
        if (old_digest := _try_hash_file(path)) not in (None, compute_digest(temporary_path)):
            path.replace(_get_backup_path(path, str(old_digest)))


def resolve_lm_paths(options: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Return `options` with current LM paths, which may be backups or under `run_directory`."""
    resolved_paths = {}
    for key in LM_OPTIONS:
        if expected_digest := options.get(f"{key}_digest"):
            locations = Path(options[key]), run_directory / LM_DIRECTORY / Path(options[key]).name
            paths = (
                path
                for location in locations
                for path in (_get_backup_path(location, expected_digest), location)
            )
            resolved_paths[key] = str(
                next(
                    (path for path in paths if _try_hash_file(path) == expected_digest),
                    locations[0],
                )
            )
    return options | resolved_paths


def describe_missing_lm(options: dict[str, Any], key: str) -> str | None:
    """Return an error message if the LM file `options[key]` is missing or changed, else None."""
    path, expected_digest = options[key], options.get(f"{key}_digest")
    if path is None or (expected_digest and _try_hash_file(Path(path)) == expected_digest):
        return None
    return f"validation used {key}={path}, which is missing or has changed since."


def _get_backup_path(path: Path, digest: str) -> Path:
    return path.with_stem(f"{path.stem}-{digest[:12]}")


def _try_hash_file(path: Path) -> str | None:
    """Return the digest of the file at `path`, or None if it is missing or corrupt."""
    if not path.is_file():
        return None
    status = path.stat()
    return _hash_file_cached(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=16)  # Several options may refer to one file of several gigabytes.
def _hash_file_cached(path: Path, *_signature: int) -> str | None:
    """Hash `path`. `_signature` is only part of the cache key, so a changed file is read again."""
    try:
        return compute_digest(path)
    except FormatError:
        return None
