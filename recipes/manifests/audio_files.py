"""Reading audio files, and directories of them, without a manifest."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from lhotse import Recording
from lhotse.cut import Cut

from lfmmi_plugin.files import validate_file_path
from lfmmi_plugin.utils.validation import LFMMIError

from ..audio.decoders import AudioDecodingError
from ..audio.sources import read_recording
from .segments import assign_file_ids

# Every file of a directory is tried. With these suffixes, a failure is an error.
_AUDIO_SUFFIXES = {
    *(".aac", ".aif", ".aiff", ".amr", ".au", ".caf", ".flac", ".m4a"),
    *(".mp3", ".oga", ".ogg", ".opus", ".sph", ".wav", ".wma"),
}
_LISTED_NAME_COUNT = 5  # per suffix, in the warning about skipped files


def read_audio_files(paths: Iterable[str]) -> list[Cut]:
    """Read a cut per audio file in `paths`, recursing into directories. See `assign_file_ids`."""
    recordings: dict[str, Recording] = {}
    for path in (Path(str(argument)).expanduser() for argument in paths):
        if path.is_dir():
            recordings |= _read_directory(path)
        else:
            recordings[str(path)] = read_recording(str(validate_file_path(path)), "")
    return [
        replace(recordings[file], id=recording_id).to_cut()
        for file, recording_id in assign_file_ids(recordings).items()
    ]


def _read_directory(directory: Path) -> dict[str, Recording]:
    files = sorted(_iterate_visible_files(directory, set()))
    recordings, skipped_names = {}, defaultdict(list)
    with ThreadPoolExecutor() as pool:
        for file, recording in zip(files, pool.map(_try_file, files, buffersize=64), strict=True):
            if recording is None:
                skipped_names[file.suffix.lower()].append(str(file.relative_to(directory)))
            else:
                recordings[str(file)] = recording
    skipped_text = "; ".join(map(_format_names, skipped_names.values()))
    if not recordings:
        raise LFMMIError(
            f"{directory}: this directory contains no audio file"
            f"{skipped_text and f', only {skipped_text}'}. Pass an audio file, or a directory of "
            "audio files."
        )
    if skipped_names:
        message = f"{directory}: skipped files without decodable audio: {skipped_text}."
        warnings.warn(message, stacklevel=2)
    return recordings


def _iterate_visible_files(directory: Path, visited_directories: set[Path]) -> Iterator[Path]:
    """Yield the files under `directory`, following symbolic links and omitting hidden names."""
    if (resolved_directory := directory.resolve()) in visited_directories:
        return
    visited_directories.add(resolved_directory)
    try:
        children = sorted(child for child in directory.iterdir() if not child.name.startswith("."))
    except OSError as error:
        message = f"{directory}: skipped this directory ({error.strerror})."
        warnings.warn(message, stacklevel=2)
        return
    for child in children:
        if child.is_dir():
            yield from _iterate_visible_files(child, visited_directories)
        else:
            yield child


def _try_file(file: Path) -> Recording | None:
    if file.exists() and not file.is_file():  # Opening a FIFO would block.
        return None
    try:
        return read_recording(str(file), "")
    except AudioDecodingError:
        if file.suffix.lower() in _AUDIO_SUFFIXES:
            raise
        return None


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _LISTED_NAME_COUNT
    listed_names = ", ".join(names[:_LISTED_NAME_COUNT])
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names
