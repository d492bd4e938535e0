"""Finding the shell commands that reading a corpus would run."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from lfmmi_plugin.files import read_lines

_LOCATION_KEYS = {"source", "storage_path", "storage_key"}
_SHELL_SYNTAX = re.compile(r"[;&|`$<>()\n]")


def format_command_error(command: str) -> str:
    return (
        f"reading this would run the shell command {command!r:.200}. If you trust the file, set "
        "data.allow_commands=true in lfmmi-train, or allow_commands=true in lfmmi-eval."
    )


def _find_command_in_path(path: str) -> str | None:
    """Return the command that lhotse would run to open `path`, or None."""
    if "pipe:" in path and (name := str(Path(path))).startswith("pipe:"):
        return name.removeprefix("pipe:")
    # lhotse does not quote the path, and its transforms load audio without our decoders.
    if _SHELL_SYNTAX.search(path) and (name := str(Path(path))).lower().endswith(".sph"):
        return f"sph2pipe {name}"
    return None


def find_commands(entry: dict[str, Any]) -> Iterator[str]:
    """Yield the commands that lhotse would run to load the data of the manifest `entry`."""
    nodes: list[Any] = [entry]
    visited_ids = set()  # YAML's anchors can form a cycle.
    for parent in nodes:  # This loop extends the list, which is faster than recursion.
        if id(parent) in visited_ids:
            continue
        visited_ids.add(id(parent))
        children = parent.values() if type(parent) is dict else parent
        nodes += [child for child in children if type(child) is dict or type(child) is list]
        if type(parent) is list or _LOCATION_KEYS.isdisjoint(parent):
            continue
        if parent.get("type") == "command":
            yield str(parent.get("source"))
        names = [str(value) for key, value in parent.items() if key in _LOCATION_KEYS]
        yield from filter(None, map(_find_command_in_path, names))
        if parent.get("storage_type") == "kaldiio":
            yield from filter(None, map(_find_kaldi_pipe, names))


@lru_cache(maxsize=16)  # Many cuts refer to the same table.
def _find_kaldi_pipe(name: str) -> str | None:
    """Return the first pipe command in `name` or the scp table that it names, or None."""
    table_lines = read_lines(name) if name.endswith(".scp") and Path(name).is_file() else ()
    return name if "|" in name else next((text for _, text in table_lines if "|" in text), None)
