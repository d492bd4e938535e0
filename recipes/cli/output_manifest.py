"""Tracking of output files, so that a run removes earlier runs' results and no other file."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lfmmi_plugin.files import FormatError, StrPath, is_url, read_bytes, write_text

_FORMAT_VERSION = 1

FileSignature = tuple[int, int] | None


def get_file_signature(path: Path) -> FileSignature:
    """Return the inode and modification time of `path`, or None if the file does not exist."""
    if not (path := path.expanduser()).exists():
        return None
    return path.stat().st_ino, path.stat().st_mtime_ns


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Read a file from `write_versioned_json`. Return an empty dict if `path` does not exist."""
    if not path.exists():
        return {}
    try:
        record = json.loads(read_bytes(path))
        is_newer = record["version"] > _FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise FormatError(
            path, None, f"this JSON file is corrupt ({error!r:.100}). Delete it."
        ) from None
    if is_newer:
        raise FormatError(
            path,
            None,
            f"its format is from a newer release: version {record['version']}, but this release "
            f"reads up to {_FORMAT_VERSION}. Upgrade lfmmi-plugin.",
        )
    return record


def write_versioned_json(path: Path, **content: Any) -> None:
    with write_text(path) as file:
        print(json.dumps({"version": _FORMAT_VERSION, **content}, indent=1), file=file)


class OutputManifest:
    """The file `.written.json`, which maps each result file to the command that wrote it.

    Create it before writing, and call `remove_stale_files` once the new results are complete, so
    that a run that fails or is killed removes nothing.

    Args:
        output_directory: the run's directory. Files outside it are never removed.
        command: the command's name. Commands that share a directory keep each other's files.
        expected_paths: the files that this run may write.
    """

    def __init__(
        self, output_directory: Path, command: str, expected_paths: Iterable[StrPath]
    ) -> None:
        self._output_directory, self._command = output_directory.expanduser().resolve(), command
        self._manifest_path = self._output_directory / ".written.json"
        names = filter(None, map(self._get_relative_path, expected_paths))
        self._initial_signatures = {
            name: get_file_signature(self._output_directory / name) for name in names
        }
        # New files are registered now, so that a later run can remove them if this one is killed.
        new_owners = {
            name: command
            for name, signature in self._initial_signatures.items()
            if signature is None
        }
        write_versioned_json(self._manifest_path, files=self._read_owners() | new_owners)

    def remove_stale_files(self) -> None:
        """Remove the files that this command wrote before, and this run has not written again."""
        written_names = {
            name
            for name, initial_signature in self._initial_signatures.items()
            if get_file_signature(self._output_directory / name) != initial_signature
        }
        owners = self._read_owners()
        for name in [
            name for name in owners.keys() - written_names if owners[name] == self._command
        ]:
            del owners[name]
            if (
                self._get_relative_path(path := self._output_directory / name) == name
                and path.is_file()
            ):
                path.unlink()
                with suppress(OSError):  # The directory is removed only if it is now empty.
                    path.parent.rmdir()
        write_versioned_json(
            self._manifest_path, files=owners | dict.fromkeys(sorted(written_names), self._command)
        )

    def _read_owners(self) -> dict[str, str]:
        """Read the mapping from each file to the command that wrote it."""
        return read_versioned_json(self._manifest_path).get("files", {})

    def _get_relative_path(self, path: StrPath) -> str | None:
        """Return `path` relative to the output directory, or None if it lies outside."""
        if is_url(path):
            return None
        path = Path(path).expanduser().resolve()
        return (
            path.relative_to(self._output_directory).as_posix()
            if path.is_relative_to(self._output_directory)
            else None
        )
