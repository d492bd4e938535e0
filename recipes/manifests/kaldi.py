"""Reading a Kaldi data directory.

lhotse's reader needs `utt2spk`, one known sampling rate, and a compiled package for pipes.
"""

import math
import os
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lhotse import Recording
from lhotse.cut import Cut

from lfmmi_plugin.files import FormatError, read_lines
from lfmmi_plugin.language.formats.extra_columns import drop_extra_columns, find_number_columns

from ..audio.decoders import AudioDecodingError, split_archive_offset
from ..audio.sources import DecodedSource, read_recording
from . import shell
from .locations import FILE_AND_CHANNEL
from .segments import ManifestEntry, RecordingSegment, create_cuts, read_file_recording


def read_data_dir(directory: Path, *, require_text: bool, allow_commands: bool) -> list[Cut]:
    """Read a cut for each line of `segments` in `directory`, or else of `wav.scp`."""
    sources = read_table(utterance_table_path := directory / "wav.scp")
    segments = {name: RecordingSegment(entry, name) for name, entry in sources.items()}
    if (directory / "segments").exists():
        entries = read_table(utterance_table_path := directory / "segments")
        segments = {name: _parse_segment(entry, sources) for name, entry in entries.items()}
    if not segments:
        raise FormatError(
            utterance_table_path, None, "the file has no entry. Expected one utterance per line."
        )
    texts, speakers = _read_transcripts(directory / "text"), read_table(directory / "utt2spk")
    for entry in *texts.values(), *speakers.values():
        if entry.name not in segments:
            raise entry.create_error(
                f"{utterance_table_path.name} has no entry for {entry.name!r}. Add it, or "
                "remove this line."
            )
    for name, segment in segments.items():
        if require_text and name not in texts:
            raise segment.entry.create_error(
                f"{directory / 'text'} has no line for {name!r}. Add it."
            )

    ctm_channels = read_table(directory / "reco2file_and_channel")
    for entry in ctm_channels.values():
        if len(entry.value.split()) != 2:
            raise entry.create_error(
                "expected a recording, a file and a channel, as in 'sw1-A sw1 A'. Found "
                f"{entry.value!r:.60} after the recording id."
            )

    required_recordings = {segment.recording for segment in segments.values()}
    required_sources = {
        name: entry for name, entry in sources.items() if name in required_recordings
    }
    command_ids = [name for name, entry in required_sources.items() if _get_pipe_command(entry)]
    if command_ids and not allow_commands:
        entry = sources[command_ids[0]]
        raise entry.create_error(shell.format_command_error(_get_pipe_command(entry).strip()))
    working_directory = str(Path.cwd())
    for name, entry in required_sources.items():
        if not _get_pipe_command(entry):
            required_sources[name] = _locate_file(entry, working_directory)
    durations = _read_durations(directory)
    annotated_segments = [
        RecordingSegment(
            *segment[:5],
            texts[name].value if name in texts else None,
            speakers[name].value if name in speakers else None,
            durations.get(segment.recording),
        )
        for name, segment in segments.items()
    ]
    cuts = create_cuts(annotated_segments, required_sources, _read_recording, command_ids)
    for cut in cuts:
        if cut.recording.id in ctm_channels:
            cut.custom = {FILE_AND_CHANNEL: ctm_channels[cut.recording.id].value.split()}
    return cuts


def _locate_file(entry: ManifestEntry, working_directory: str) -> ManifestEntry:
    """Return the wav.scp `entry` with an absolute path. Raise if its file does not exist."""
    name = os.path.join(working_directory, os.path.expanduser(entry.value))
    if not os.path.isfile(name) and not os.path.isfile(split_archive_offset(name)[0]):
        raise entry.create_error(
            f"the wav.scp path {entry.value!r} does not exist or is not a file. Specify an audio "
            "path relative to the working directory, ARCHIVE:OFFSET, or a command that ends in |."
        )
    return ManifestEntry(entry.path, entry.line, entry.name, name)


def _read_durations(directory: Path) -> dict[str, float]:
    """Return the recordings' durations. An invalid line only means that its file gets opened."""
    has_segments = (directory / "segments").exists()
    use_reco2dur = has_segments or (directory / "reco2dur").exists()
    path, durations = directory / ("reco2dur" if use_reco2dur else "utt2dur"), {}
    for _, text in read_lines(path) if path.exists() else ():
        with suppress(ValueError):
            name, field = text.split()
            if 0 < (duration := float(field)) < 1e9:
                durations[name] = duration
    return durations


def _read_transcripts(path: Path) -> dict[str, ManifestEntry]:
    """Read Kaldi's `text`, dropping columns of numbers and rejecting those of remarks."""
    table = read_table(path)
    entries = list(table.values())
    rows = [
        (entry.line or 0, [*filter(None, map(str.split, entry.value.split("\t")))])
        for entry in entries
    ]
    token_rows = drop_extra_columns(path, rows, "transcript")
    cell_rows = [cells for (_, cells), tokens in zip(rows, token_rows, strict=True) if tokens]
    word_counts = [str(len(tokens) - 1) for tokens in token_rows if tokens]
    for numbers in find_number_columns(token_rows):
        # Other numbers are numerals in the transcripts, as in "CHANNEL 5".
        are_decimals = 2 * sum("." in number.rstrip(".") for number in numbers) > len(numbers)
        are_cells = all([x] in cells for x, cells in zip(numbers, cell_rows, strict=True))
        if are_decimals or are_cells or numbers == word_counts:
            raise entries[0].create_error(
                f"every transcript starts or ends with a number such as {numbers[0]!r}, which "
                "could be a column of counts or times. Remove it, or write spoken numbers as words."
            )
    # Phone transcripts may have a "#" between words, and so several on a line.
    if max((tokens.count("#") for tokens in token_rows), default=0) == 1:
        entry = next(x for x, tokens in zip(entries, token_rows, strict=True) if "#" in tokens)
        raise entry.create_error(
            f"the # in {entry.value!r:.80} could start a remark, but this file has no comments. "
            "Remove the remark, or write the symbol as a word."
        )
    for entry, tokens in zip(entries, token_rows, strict=True):
        if "\t" in entry.value:
            table[entry.name] = entry._replace(value=" ".join(tokens))
    return table


def read_table(path: Path) -> dict[str, ManifestEntry]:
    """Read the Kaldi table at `path` as entries by id. A missing file gives an empty dict."""
    table: dict[str, ManifestEntry] = {}
    for line, text in read_lines(path) if path.exists() else ():
        name, *rest = text.split(maxsplit=1)
        entry = ManifestEntry(path, line, name, "".join(rest))
        if (first_entry := table.setdefault(name, entry)) is not entry:
            raise entry.create_error(
                f"the id {name!r} is also on line {first_entry.line}. Remove or rename one."
            )
    return table


def _parse_segment(entry: ManifestEntry, sources: dict[str, ManifestEntry]) -> RecordingSegment:
    try:
        recording, start_field, end_field, *extra_fields = entry.value.split()
        (channel,) = map(int, extra_fields) if extra_fields else (None,)
        start, end = float(start_field), math.inf if float(end_field) == -1 else float(end_field)
    except ValueError:
        raise entry.create_error(
            "expected an utterance id, a recording id, the start and end in seconds, and an "
            "optional channel, as in 'utt1 rec1 0.5 2.25'. "
            f"Found {entry.value!r:.60} after the utterance id."
        ) from None
    if recording not in sources:
        raise entry.create_error(
            f"wav.scp has no entry for recording {recording!r}. Add it, or remove this line."
        )
    if not 0 <= start < end:
        raise entry.create_error(
            f"a segment requires 0 <= start < end, but has start {start_field} and end "
            f"{end_field}. Correct the times."
        )
    return RecordingSegment(entry, recording, start, end, None if channel is None else [channel])


def _get_pipe_command(entry: ManifestEntry) -> str:
    return entry.value[:-1] if entry.value.endswith("|") else ""


def _read_recording(entry: ManifestEntry) -> Recording:
    if not (command := _get_pipe_command(entry)):
        return read_file_recording(entry)
    process = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True)
    if process.returncode:
        stderr_tail = process.stderr.decode(errors="replace").strip()[-300:]
        raise entry.create_error(
            f"the command failed with status {process.returncode}. {stderr_tail}"
        )
    try:
        recording = read_recording(process.stdout, entry.name)
    except AudioDecodingError as error:
        raise entry.create_error(
            f"the command {command.strip()!r:.200} ran, but {error}"
        ) from error
    return replace(recording, sources=[DecodedSource("command", recording.channel_ids, command)])
