"""Reading manifests with a row per utterance that names an audio file.

The rows are NeMo's or Hugging Face's JSON objects, or come from `tables`.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lhotse.cut import Cut

from lfmmi_plugin.files import FormatError, read_lines
from lfmmi_plugin.utils.validation import LFMMIError, describe_value

from .segments import ManifestEntry, RecordingSegment, assign_file_ids, create_cuts

# Each in order of precedence. In NeMo's rows, "duration" selects a segment.
_NEMO_AUDIO_KEYS = "audio_filepath", "audio_filename", "audio_file"
AUDIO_KEYS = *_NEMO_AUDIO_KEYS, "file_name", "audio_file_name", "path"
TEXT_KEYS = "text", "text_filepath", "transcription", "sentence", "transcript", "normalized_text"
SPEAKER_KEYS = "speaker", "speaker_id", "client_id"
_START_KEYS, _END_KEYS = ("start", "start_time"), ("end", "end_time")
SECONDS_KEYS = "offset", "duration", "expected_duration", *_START_KEYS, *_END_KEYS


class _Row(NamedTuple):
    line: int | None
    file: str
    start: float
    end: float
    channels: list[int] | None
    text: str | None
    speaker: str | None
    expected_duration: float | None


def is_row(item: Any) -> bool:
    return isinstance(item, dict) and any(key in item for key in AUDIO_KEYS)


def read_rows(
    path: Path, items: Iterable[tuple[int | None, Any]], require_text: bool
) -> Iterator[tuple[int | None, Cut]]:
    """Yield the line number and the cut of each row in `items`, the content of `path`.

    A cut's id is that of its audio file. If the file has several segments, the start and end in
    milliseconds are appended, and if it has several channel selections, the channels.
    """
    directories = [str(path.parent), ""]
    # Common Voice's audio is in a subdirectory, which is tried first for its TSV files.
    subdirectories = [str(x) for name in ("clips", "audios") if (x := path.parent / name).is_dir()]
    is_tsv = ".tsv" in path.suffixes
    directories = subdirectories + directories if is_tsv else directories + subdirectories
    rows = []
    for line, item in items:
        try:
            rows.append(_parse_row(line, item, directories, require_text))
        except (ValueError, OSError) as error:
            raise FormatError(path, line, str(error)) from None
    segment_counts = Counter(file for file, _, _ in {row[1:4] for row in rows})
    selections = {(row.file, str(row.channels)) for row in rows}
    selection_counts = Counter(file for file, _ in selections)
    file_ids, working_directory = assign_file_ids(segment_counts), str(Path.cwd())
    sources, segments = {}, []
    for line, file, start, end, channels, text, speaker, duration in rows:
        recording_id = file_ids[file]
        if recording_id not in sources:
            absolute_path = os.path.join(working_directory, file)
            sources[recording_id] = ManifestEntry(path, line, recording_id, absolute_path)
        entry = ManifestEntry(path, line, recording_id, "")
        segments.append(
            RecordingSegment(entry, recording_id, start, end, channels, text, speaker, duration)
        )
    for row, cut in zip(rows, create_cuts(segments, sources), strict=True):
        if segment_counts[row.file] > 1:
            end = min(row.end, cut.recording.duration)
            cut.id += f"-{1000 * row.start:08.0f}-{1000 * end:08.0f}"
        if selection_counts[row.file] > 1 and row.channels:
            cut.id += f"-channel{'+'.join(map(str, row.channels))}"
        cut.supervisions[0].id = cut.id
        yield row.line, cut


def _parse_row(line: int | None, item: Any, directories: list[str], require_text: bool) -> _Row:
    audio_key = _find_key(item, AUDIO_KEYS) if isinstance(item, dict) else None
    if audio_key is None or not isinstance(item[audio_key], str):
        actual = item.get(audio_key) if isinstance(item, dict) else item
        raise LFMMIError(
            f'the entry must have a string "{audio_key or AUDIO_KEYS[0]}", but found '
            f"{describe_value(actual)}."
        )
    text_key = _find_key(item, TEXT_KEYS) or TEXT_KEYS[0]
    if not isinstance(text := item.get(text_key), str) and (require_text or text is not None):
        raise LFMMIError(
            f'the entry must have a string "{text_key}", but found {describe_value(text)}. A '
            f"transcript is read from the first of {', '.join(TEXT_KEYS)}."
        )
    if text_key == "text_filepath":
        text_file = _find_file(text_key, item[text_key], directories)
        text = " ".join(text_line for _, text_line in read_lines(text_file, bounded=True))
    file = _find_file(audio_key, item[audio_key], directories)
    start, end, expected_duration = _parse_times(item, is_nemo=audio_key in _NEMO_AUDIO_KEYS)
    speaker_key = _find_key(item, SPEAKER_KEYS)
    return _Row(
        line,
        file,
        start,
        end,
        _parse_channels(item.get("channel_selector")),
        text,
        speaker_key and str(item[speaker_key]),
        expected_duration,
    )


def _parse_times(item: dict[str, Any], *, is_nemo: bool) -> tuple[float, float, float | None]:
    """Return the segment's start and end, and the file's stated duration if the end is infinite."""
    start, duration = _parse_seconds(item, "offset"), _parse_seconds(item, "duration")
    if duration and (is_nemo or "offset" in item):
        return start, start + duration, None
    duration = duration or _parse_seconds(item, "expected_duration")
    if start_key := _find_key(item, ("offset", *_START_KEYS)):
        start = _parse_seconds(item, start_key)
    if end_key := _find_key(item, _END_KEYS):
        if (end := _parse_seconds(item, end_key)) <= start:
            raise LFMMIError(f'"{end_key}" must be after the start, {start:g} s, but is {end:g}.')
        return start, end, None
    if start_key and duration:
        return start, start + duration, None
    return start, math.inf, duration or None


def _find_key(item: dict[str, Any], keys: Sequence[str]) -> str | None:
    for key in keys:
        if item.get(key) is not None:
            return key
    return None


def _find_file(key: str, name: str, directories: list[str]) -> str:
    """Return the path of `name` in the first of `directories` that has it.

    This uses `os.path`, because pathlib takes longer than everything else that a row requires.
    """
    expanded_name = os.path.expanduser(name) if name.startswith("~") else name
    for directory in directories:
        if os.path.isfile(file := os.path.join(directory, expanded_name)):
            return file if ".." in file else os.path.normpath(file)
    raise LFMMIError(
        f"{key}={name!r} does not exist or is not a file. Set it to a path relative to the "
        "manifest or the working directory. Extract a tarred dataset first."
    )


def _parse_seconds(item: dict[str, Any], key: str) -> float:
    """Return `item[key]` as seconds, or 0 if it is missing or null."""
    if (value := item.get(key)) is None:
        return 0.0
    if type(value) not in (int, float) or not 0 <= value < 1e9:
        raise LFMMIError(
            f'"{key}" must be an unquoted number of seconds from 0 to below 1e9, not {value!r:.40}.'
        )
    return float(value)


def _parse_channels(selector: Any) -> list[int] | None:
    if selector is None or selector == "average":
        return None
    channels = selector if isinstance(selector, list) else [selector]
    if not channels or not all(type(channel) is int and channel >= 0 for channel in channels):
        raise LFMMIError(
            '"channel_selector" must be a channel index from 0, a list of them, or "average", '
            f"not {selector!r:.40}."
        )
    return sorted(set(channels))
