"""Cuts from audio files and segment times, for every corpus format but lhotse's own."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from os.path import basename, splitext
from pathlib import Path
from typing import NamedTuple

from lhotse import MonoCut, MultiCut, Recording, SupervisionSegment
from lhotse.cut import Cut

from lfmmi_plugin.files import FormatError

from ..audio.decoders import AudioDecodingError
from ..audio.sources import END_TOLERANCE_SECONDS, UnopenedSource, read_recording

# The first files of a corpus are always opened, to detect a fault that all files have.
_OPENED_FILE_COUNT = 20


class ManifestEntry(NamedTuple):
    """A line of a table: its location, its id (`name`), and the remaining text (`value`)."""

    path: Path
    line: int | None
    name: str
    value: str

    def create_error(self, message: str) -> FormatError:
        return FormatError(self.path, self.line, message)


class RecordingSegment(NamedTuple):
    """The part of a recording that is the utterance `entry.name`.

    Attributes:
        channels: the channels to average. None selects all.
        expected_duration: the duration that the corpus states, if `end` is the recording's end.
    """

    entry: ManifestEntry
    recording: str
    start: float = 0.0
    end: float = math.inf
    channels: list[int] | None = None
    text: str | None = None
    speaker: str | None = None
    expected_duration: float | None = None


def assign_file_ids(files: Collection[str]) -> dict[str, str]:
    """Map each of `files` to its stem, or to its full path if the stem is not unique."""
    stems = [splitext(basename(file))[0] for file in files]
    stem_counts = Counter(stems)
    return {
        file: stem if stem_counts[stem] == 1 else file
        for file, stem in zip(files, stems, strict=True)
    }


def read_file_recording(entry: ManifestEntry) -> Recording:
    """Read the recording `entry.name` from the file `entry.value`."""
    try:
        return read_recording(str(Path(entry.value).resolve()), entry.name)
    except AudioDecodingError as error:
        raise entry.create_error(str(error)) from error


def create_cuts(
    segments: Sequence[RecordingSegment],
    sources: Mapping[str, ManifestEntry],
    read_source: Callable[[ManifestEntry], Recording] = read_file_recording,
    required_ids: Iterable[str] = (),
) -> list[Cut]:
    """Create a cut for each of `segments`, opening only the files whose duration is required.

    Args:
        sources: the entry of each recording by id, whose value is an absolute path.
        required_ids: the recordings that `read_source` must read in any case.
    """

    def read_sources(recording_ids: Iterable[str]) -> dict[str, Recording]:
        unique_ids = dict.fromkeys(recording_ids)
        with ThreadPoolExecutor() as pool:
            results = pool.map(read_source, map(sources.__getitem__, unique_ids), buffersize=64)
            return dict(zip(unique_ids, results, strict=True))

    recordings = read_sources([*islice(sources, _OPENED_FILE_COUNT), *required_ids])
    # Stated durations may be in another unit, or stale.
    are_durations_valid = all(
        abs(segment.expected_duration - recordings[segment.recording].duration)
        < END_TOLERANCE_SECONDS
        for segment in segments
        if segment.expected_duration and segment.recording in recordings
    )
    recordings |= read_sources(
        segment.recording
        for segment in segments
        if segment.end == math.inf
        and not (are_durations_valid and segment.expected_duration)
        and segment.recording not in recordings
    )
    sampling_rate = next(iter(recordings.values())).sampling_rate
    return [
        _create_cut(segment, recordings[segment.recording])
        if segment.recording in recordings
        else _create_unopened_cut(segment, sources[segment.recording].value, sampling_rate)
        for segment in segments
    ]


def _create_cut(segment: RecordingSegment, recording: Recording) -> Cut:
    entry, audio_end = segment.entry, recording.duration
    if segment.start >= audio_end:
        raise entry.create_error(
            f"{recording.id!r} ends at {audio_end:g} s, before the segment starts at "
            f"{segment.start:g} s. Correct the times."
        )
    if audio_end + END_TOLERANCE_SECONDS < segment.end < math.inf:
        message = f"{recording.id!r} ends at {audio_end:g} s, so the segment is truncated."
        warnings.warn(str(entry.create_error(message)), stacklevel=2)
    channels = segment.channels or recording.channel_ids
    if not set(channels) <= set(recording.channel_ids):
        raise entry.create_error(
            f"{recording.id!r} has only the channels {recording.channel_ids}, not {channels}."
        )
    return _build_cut(segment, recording, channels)


def _create_unopened_cut(segment: RecordingSegment, file: str, sampling_rate: int) -> Cut:
    end = segment.end if segment.end < math.inf else None
    duration, channels = end or segment.expected_duration or 0, (segment.channels or [0])[:1]
    source = UnopenedSource("file", channels, file, None, sampling_rate, segment.channels, end)
    sample_count = round(duration * sampling_rate)
    recording = Recording(
        segment.recording, [source], sampling_rate, sample_count, duration, channels
    )
    return _build_cut(segment, recording, channels)


def _build_cut(segment: RecordingSegment, recording: Recording, channels: list[int]) -> Cut:
    entry, rate = segment.entry, recording.sampling_rate
    duration = min(segment.end, recording.duration) - segment.start
    if duration * rate < 1:
        raise entry.create_error(
            f"the segment is shorter than one sample: {duration:g} s at {rate} Hz. Correct the "
            "times."
        )
    start, duration = _round_to_samples(segment.start, rate), _round_to_samples(duration, rate)
    cut_class, channel = (MonoCut, channels[0]) if len(channels) == 1 else (MultiCut, channels)
    supervision = SupervisionSegment(
        entry.name, recording.id, 0, duration, channel, segment.text, speaker=segment.speaker
    )
    return cut_class(entry.name, start, duration, channel, [supervision], recording=recording)


def _round_to_samples(seconds: float, sampling_rate: int) -> float:
    """Round as lhotse's `compute_num_samples` does, without its slow decimal arithmetic."""
    return math.floor(seconds * sampling_rate + 0.5 + 5e-9) / sampling_rate
