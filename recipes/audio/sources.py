"""lhotse audio sources whose samples come from `decoders`, whatever backend lhotse has."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import soxr
from lhotse import AudioSource, Recording, compute_num_samples
from lhotse.cut import Cut, MixedCut
from lhotse.serialization import TarAsDirBackend

from lfmmi_plugin.compat.lhotse_internals import fetch_source_bytes

from .decoders import AudioDecodingError, Decoder, open_decoder

END_TOLERANCE_SECONDS = 0.5  # A segment may exceed its audio by this much without a warning.
_MIN_CHECKED_SECONDS = 0.01


class _NoSamplesError(AudioDecodingError):
    """A span that starts after the end of its file."""


class DecodedSource(AudioSource):
    """A source of any of lhotse's types."""

    def load_audio(
        self,
        offset: float = 0.0,
        duration: float | None = None,
        force_opus_sampling_rate: int | None = None,
    ) -> np.ndarray:
        ((_, samples),) = self.iterate_chunks(offset, duration)
        return np.ascontiguousarray(samples)

    def iterate_chunks(
        self,
        offset: float,
        duration: float | None,
        chunk_seconds: float | None = None,
        is_whole: bool = False,
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the file's sampling rate with each consecutive (channels, N) chunk of a span.

        If `is_whole`, the span extends to the end of the file, even beyond `duration`.
        """
        with open_decoder(self._fetch_location()) as decoder:
            rate, sample_count = decoder.sampling_rate, 0
            start = compute_num_samples(offset, rate)
            end = None if duration is None else start + compute_num_samples(duration, rate)
            chunk_length = None if chunk_seconds is None else round(chunk_seconds * rate)
            blocks = self._iterate_blocks(decoder, start, None if is_whole else end)
            for chunk in _regroup_blocks(blocks, chunk_length):
                sample_count += chunk.shape[1]
                yield rate, chunk
            if not sample_count:
                raise _NoSamplesError(f"it has no samples after {offset:g} s")
            if end is not None and end - start - sample_count > END_TOLERANCE_SECONDS * rate:
                self._report_early_end((start + sample_count) / rate, end / rate)

    def check_span(self, start: float, end: float) -> None:
        """Raise unless the file has audio until about `end` seconds. Little of it is decoded."""
        offset = max(end - END_TOLERANCE_SECONDS, start)
        list(self.iterate_chunks(offset, max(end - offset, _MIN_CHECKED_SECONDS)))

    def _fetch_location(self) -> str | bytes:
        """Return the path, or else the content, which lhotse gets from a command, URL or memory."""
        if self.type == "file" and ".tar/" in self.source and not Path(self.source).exists():
            return TarAsDirBackend().open(self.source).read()
        return self.source if self.type == "file" else fetch_source_bytes(self)

    def _iterate_blocks(
        self, decoder: Decoder, start: int, end: int | None
    ) -> Iterator[np.ndarray]:
        return decoder.iterate_blocks(start, end)

    def _report_early_end(self, audio_end: float, expected_end: float) -> None:
        raise AudioDecodingError(f"it ends at {audio_end:g} s, before {expected_end:g} s")


@dataclass(repr=False)
class UnopenedSource(DecodedSource):
    """A file whose header was not read, so its recording declares one channel and another's rate.

    Attributes:
        sampling_rate: the declared rate, to which only `load_audio` resamples.
        selected_channels: the file's channels to average. None selects all.
        end: the segment's end in seconds. If None, the file is read to its end.
    """

    sampling_rate: int = 0
    selected_channels: list[int] | None = None
    end: float | None = None

    def load_audio(
        self,
        offset: float = 0.0,
        duration: float | None = None,
        force_opus_sampling_rate: int | None = None,
    ) -> np.ndarray:
        if duration is None and self.end is not None:
            duration = self.end - offset
        ((rate, samples),) = self.iterate_chunks(offset, duration)
        if rate == self.sampling_rate:
            return samples
        return soxr.resample(samples.T, rate, self.sampling_rate).T

    def check_span(self, start: float, end: float) -> None:
        try:
            super().check_span(start, end)
        except _NoSamplesError:  # A segment that starts before the file ends is truncated.
            super().check_span(start, start)

    def _iterate_blocks(
        self, decoder: Decoder, start: int, end: int | None
    ) -> Iterator[np.ndarray]:
        channels = self.selected_channels
        if channels and not set(channels) <= set(range(decoder.channel_count)):
            raise AudioDecodingError(
                f"it has only the channels {[*range(decoder.channel_count)]}, not {channels}"
            )
        for block in decoder.iterate_blocks(start, end):
            yield block[channels or slice(None)].mean(axis=0, keepdims=True)

    def _report_early_end(self, audio_end: float, expected_end: float) -> None:
        message = f"{self.source!r} ends at {audio_end:g} s, so the segment is truncated."
        warnings.warn(message, stacklevel=2)


def _regroup_blocks(blocks: Iterator[np.ndarray], length: int | None) -> Iterator[np.ndarray]:
    """Yield chunks of `length` samples and the remainder, or one chunk if `length` is None."""
    pending, pending_length = [], 0
    for block in blocks:
        pending.append(block)
        pending_length += block.shape[1]
        while length and pending_length >= length:
            samples = np.concatenate(pending, axis=1) if len(pending) > 1 else pending[0]
            yield samples[:, :length]
            pending, pending_length = [samples[:, length:]], pending_length - length
    if pending_length:
        yield np.concatenate(pending, axis=1) if len(pending) > 1 else pending[0]


def read_recording(location: str | bytes, recording_id: str) -> Recording:
    """Return the recording of a path or of a file's content, with its true length."""
    with open_decoder(location) as decoder:
        if not (sample_count := decoder.count_samples()):
            raise AudioDecodingError("it has no samples")
    rate, channels = decoder.sampling_rate, list(range(decoder.channel_count))
    source = DecodedSource("file" if isinstance(location, str) else "memory", channels, location)
    return Recording(recording_id, [source], rate, sample_count, sample_count / rate)


def attach_decoders(cut: Cut) -> Cut:
    """Return a copy of `cut` in which every source of lhotse's own class is a `DecodedSource`."""
    if isinstance(cut, MixedCut):
        tracks = [replace(track, cut=attach_decoders(track.cut)) for track in cut.tracks]
        return replace(cut, tracks=tracks)
    if (recording := getattr(cut, "recording", None)) is None:
        return cut
    sources = [
        source if isinstance(source, DecodedSource) else DecodedSource(**vars(source))
        for source in recording.sources
    ]
    return replace(cut, recording=replace(recording, sources=sources))
