"""Decoders from an audio or video file to (channels, N) float32 samples.

FFmpeg decodes every format, but some containers have no exact length or timestamps. So libsndfile
decodes the files whose header gives an exact length, where it seeks to a sample in constant time.
"""

import io
import os
import re
import shlex
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, groupby
from pathlib import Path
from typing import BinaryIO, Protocol, cast

import av
import numpy as np
import soundfile
from lhotse.audio.backend import read_sph

from lfmmi_plugin.utils.validation import LFMMIError

_ARCHIVE_OFFSET_PATTERN = re.compile(r"(.+):(\d+)")
_LIBSNDFILE_SIGNATURES = b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b"fLaC", b"NIST", b"OggS"
_UNKNOWN_LENGTH = 2**63 - 1  # libsndfile's SF_COUNT_MAX
_MAX_OGG_PAGE_BYTES = 65307
_BLOCK_SAMPLES = 1 << 20
# Audio that is decoded before a seek target, because a lossy frame depends on earlier frames.
_PREROLL_SECONDS = 2
_DAMAGE_TOLERANCE_SECONDS = 0.25  # A tag between concatenated MP3 files invalidates one packet.


class AudioDecodingError(LFMMIError):
    """A file that cannot be decoded as audio."""


class Decoder(Protocol):
    """An open audio file. Call only one of its methods, once."""

    sampling_rate: int
    channel_count: int

    def count_samples(self) -> int: ...

    def iterate_blocks(self, start: int, end: int | None) -> Iterator[np.ndarray]:
        """Yield the samples from `start` to `end`, or to the end of the file if that is earlier."""


def split_archive_offset(name: str) -> tuple[str, int | None]:
    """Split Kaldi's `FILE:OFFSET`. The offset is None if `name` is an ordinary path."""
    if (match := _ARCHIVE_OFFSET_PATTERN.fullmatch(name)) and not Path(name).exists():
        return match[1], int(match[2])
    return name, None


@contextmanager
def open_decoder(source: str | bytes) -> Iterator[Decoder]:
    """Open a path, Kaldi's `FILE:OFFSET`, or a file's content. The content selects the format.

    Raises:
        AudioDecodingError: if opening fails, or decoding fails within the `with` block.
    """
    name = repr(source) if isinstance(source, str) else "the data"
    try:
        with ExitStack() as stack:
            yield _create_decoder(stack.enter_context(_open_file(source)), name, stack)
    except (av.FFmpegError, soundfile.LibsndfileError, OSError, AudioDecodingError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "error_string", error)
        error_class = type(error) if isinstance(error, AudioDecodingError) else AudioDecodingError
        raise error_class(
            f"cannot read {name} as audio ({str(cause).rstrip('.')}). Repair or remove it."
        ) from error


def _open_file(source: str | bytes) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    path, offset = split_archive_offset(source)
    if offset is None:
        return Path(path).open("rb", buffering=0)
    with Path(path).open("rb") as archive:
        archive_size = archive.seek(0, os.SEEK_END)
        archive.seek(min(offset, archive_size))
        header = archive.read(16)
        if header.startswith(b"RIFF"):
            size = 8 + int.from_bytes(header[4:8], "little")
        elif header[:-1].startswith(b"AUDIO"):  # ESPnet: the size's byte count, the size, any file
            size = int.from_bytes(header[6 : 6 + header[5]], "little")
            offset += 6 + header[5]
        else:
            raise AudioDecodingError(f"the archive has no audio entry at byte {offset}")
        if offset + size > archive_size:
            raise AudioDecodingError(f"the archive is truncated to {archive_size} bytes")
        archive.seek(offset)
        return io.BytesIO(archive.read(size))


def _create_decoder(file: BinaryIO, name: str, stack: ExitStack) -> Decoder:
    if not (header := file.read(1024)):
        raise AudioDecodingError("the file is empty")
    if header.startswith(b"NIST") and b"embedded-shorten" in header:
        if isinstance(file, io.FileIO) and shutil.which("sph2pipe"):
            return _Sph2pipeDecoder(Path(str(file.name)))
        if b"law" in header:
            raise AudioDecodingError("shortened mu-law SPHERE requires sph2pipe on the PATH")
    if header.startswith(_LIBSNDFILE_SIGNATURES) and not _is_chained_ogg(file, header):
        file.seek(0)
        with suppress(soundfile.LibsndfileError):  # FFmpeg has more codecs.
            # libsndfile reads a file object through callbacks, and closes a descriptor on failure.
            handle = os.dup(file.fileno()) if isinstance(file, io.FileIO) else file
            sound = stack.enter_context(soundfile.SoundFile(handle))
            # libsndfile estimates the length of MP3 in WAV, and cannot seek in GSM.
            if 0 < sound.frames < _UNKNOWN_LENGTH and not sound.subtype.startswith(("MPEG", "GSM")):
                return _LibsndfileDecoder(sound)
    return _FFmpegDecoder(file, name, stack)


def _is_chained_ogg(file: BinaryIO, header: bytes) -> bool:
    """Return whether the last Ogg page is of another stream, which libsndfile would ignore."""
    if not header.startswith(b"OggS"):
        return False
    file.seek(max(file.seek(0, os.SEEK_END) - _MAX_OGG_PAGE_BYTES, 0))
    last_serial_number = file.read().rpartition(b"OggS\0")[2][9:13]
    return last_serial_number != header[14:18]


class _LibsndfileDecoder:
    def __init__(self, sound: soundfile.SoundFile) -> None:
        self._sound = sound
        self.sampling_rate, self.channel_count = sound.samplerate, sound.channels

    def count_samples(self) -> int:
        return self._sound.frames

    def iterate_blocks(self, start: int, end: int | None) -> Iterator[np.ndarray]:
        end = self._sound.frames if end is None else min(end, self._sound.frames)
        if 0 < start < end and self._sound.seekable():
            self._sound.seek(start)
        elif 0 < start < end:  # G.721 and G.723, whose bit order FFmpeg reverses
            self._sound.read(start, "int16")
        for position in range(start, end, _BLOCK_SAMPLES):
            yield self._sound.read(min(end - position, _BLOCK_SAMPLES), "float32", True).T


class _Sph2pipeDecoder:
    """A decoder for shortened SPHERE files, whose mu-law variant no library supports."""

    def __init__(self, path: Path) -> None:
        self._argument = shlex.quote(str(path.absolute()))  # lhotse passes it to a shell.
        samples, self.sampling_rate = self._run_sph2pipe(0, 0.01)
        self.channel_count = len(samples)

    def count_samples(self) -> int:
        return self._run_sph2pipe(0, None)[0].shape[1]

    def iterate_blocks(self, start: int, end: int | None) -> Iterator[np.ndarray]:
        rate = self.sampling_rate
        yield self._run_sph2pipe(start / rate, None if end is None else (end - start) / rate)[0]

    def _run_sph2pipe(self, offset: float, duration: float | None) -> tuple[np.ndarray, int]:
        try:
            return read_sph(self._argument, offset, duration)
        except subprocess.CalledProcessError as error:
            raise AudioDecodingError(error.stderr.decode(errors="replace").strip()) from error


class _FFmpegDecoder:
    def __init__(self, file: BinaryIO, name: str, stack: ExitStack) -> None:
        self._file, self._name, self._stack = file, name, stack
        self._open_container()
        self._layout, self.sampling_rate = self._stream.cctx.layout, self._stream.cctx.sample_rate
        self.channel_count = self._layout.nb_channels

    def _open_container(self) -> None:
        self._file.seek(0)
        # Given a file object and no protocol, FFmpeg opens nothing that a name or playlist names.
        options = {"protocol_whitelist": "none"}
        container = self._stack.enter_context(av.open(self._file, "r", container_options=options))
        stream = cast(av.AudioStream | None, container.streams.best("audio"))
        if (
            stream is None
            or stream.cctx is None
            or not stream.cctx.sample_rate * stream.cctx.channels
        ):
            raise AudioDecodingError("it has no audio stream with a supported codec")
        self._container, self._stream = container, stream

    def count_samples(self) -> int:
        return sum(block.shape[1] for block in self.iterate_blocks(0, None))

    def iterate_blocks(self, start: int, end: int | None) -> Iterator[np.ndarray]:
        position, frames = self._seek_frames(start)
        for block in self._convert_frames(frames):
            if end is not None and position >= end:
                return
            if position + block.shape[1] > start:
                yield block[:, max(start - position, 0) : None if end is None else end - position]
            position += block.shape[1]

    def _seek_frames(self, start: int) -> tuple[int, Iterator[av.AudioFrame]]:
        """Return a sample index of at most `start`, and the frames from that index on."""
        frames, rate = self._decode_frames(), self.sampling_rate
        # Timestamps restart in each stream of a chained Ogg file.
        if start < 2 * _PREROLL_SECONDS * rate or self._container.format.name == "ogg":
            return 0, frames
        if (first_frame := next(frames, None)) is None:
            return 0, frames
        if first_frame.pts is not None and (time_base := self._stream.time_base):
            with suppress(av.FFmpegError, StopIteration):
                seek_offset = int((start / rate - _PREROLL_SECONDS) / float(time_base))
                self._container.seek(first_frame.pts + seek_offset, stream=self._stream)
                frame = next(frames := self._decode_frames())
                if frame.pts is not None and frame.rate == rate:
                    position = round((frame.pts - first_frame.pts) * float(time_base) * rate)
                    if 0 <= position <= start:
                        return position, chain([frame], frames)
        self._open_container()  # The format has no usable index.
        return 0, self._decode_frames()

    def _decode_frames(self) -> Iterator[av.AudioFrame]:
        """Yield the frames. An invalid packet becomes silence, so that later times are correct."""
        damaged_seconds = 0.0
        for packet in self._container.demux(self._stream):
            try:
                yield from self._stream.decode(packet)
            except av.InvalidDataError:
                seconds = (packet.duration or 0) * float(packet.time_base or 0)
                if damaged_seconds <= _DAMAGE_TOLERANCE_SECONDS < damaged_seconds + seconds:
                    message = f"{self._name} is damaged. Its invalid packets are read as silence."
                    warnings.warn(message, stacklevel=2)
                damaged_seconds += seconds
                if sample_count := round(seconds * self.sampling_rate):
                    zeros = np.zeros((1, sample_count * self.channel_count), np.float32)
                    silence = av.AudioFrame.from_ndarray(zeros, "flt", self._layout)
                    silence.rate, silence.pts = self.sampling_rate, packet.pts
                    yield silence

    def _convert_frames(self, frames: Iterator[av.AudioFrame]) -> Iterator[np.ndarray]:
        """Convert `frames` to the stream's first rate and layout, which may change midway."""
        for _, run in groupby(frames, lambda x: (x.rate, x.layout.name, x.format.name)):
            resampler = av.AudioResampler("flt", self._layout, self.sampling_rate)
            for frame in chain(run, [None]):
                for converted in resampler.resample(frame):
                    yield converted.to_ndarray().reshape(-1, self.channel_count).T
