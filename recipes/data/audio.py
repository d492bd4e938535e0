"""Chunked reading of a cut's audio, because one hour at 48 kHz in stereo takes 1.4 GB."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import numpy as np
import soxr
from lhotse import MonoCut, MultiCut, compute_num_samples
from lhotse.cut import Cut, MixedCut
from numpy.typing import ArrayLike
from torch import Tensor
from tqdm import tqdm

from lfmmi_plugin.utils.validation import LFMMIError

from ..audio.sources import END_TOLERANCE_SECONDS, DecodedSource, UnopenedSource, attach_decoders
from ..manifests import shar
from .samples import convert_samples

_CHUNK_SECONDS = 60


@dataclass(frozen=True)
class WaveformExtractor:
    """An extractor of (N, 1) float32 samples, for a network that computes features itself."""

    sampling_rate: int

    @property
    def frame_shift(self) -> float:
        return 1 / self.sampling_rate

    def __call__(self, cut: Cut) -> np.ndarray:
        require_recording(cut)
        return np.concatenate(list(iterate_mono_chunks(cut, self.sampling_rate)))[:, None]

    def of_samples(self, audio: ArrayLike | Tensor) -> np.ndarray:
        return convert_samples(audio)[:, None]


def require_recording(cut: Cut) -> None:
    if not cut.has_recording:
        raise LFMMIError(
            f"The cut {cut.id!r} has no recording. A pretrained model (model.name) requires audio."
        )


def iterate_mono_chunks(cut: Cut, sampling_rate: int) -> Iterator[np.ndarray]:
    """Yield the channel mean of `cut` at `sampling_rate`, as consecutive (N,) float32 arrays."""
    rated_chunks = iterate_validated_chunks(cut)
    file_rate, _ = first_chunk = next(rated_chunks)
    chunks = (
        chunk.mean(axis=0, dtype=np.float32) for _, chunk in chain([first_chunk], rated_chunks)
    )
    if file_rate == sampling_rate:
        yield from chunks
    else:
        resampler = soxr.ResampleStream(file_rate, sampling_rate, num_channels=1)
        yield from map(resampler.resample_chunk, chunks)
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def iterate_validated_chunks(cut: Cut) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the sampling rate with each finite (channels, N) audio chunk of `cut`.

    The rate is that of the file, which may differ from `cut.sampling_rate`. For a cut without
    audio, the only chunk is its features.
    """
    with _wrap_loading_errors(cut):
        for rate, chunk in _read_chunks(attach_decoders(shar.fill_placeholders(cut))):
            if not np.isfinite(chunk).all():  # Batch normalisation would spread it to other cuts.
                break
            yield rate, chunk
        else:
            return
    raise LFMMIError(f"The cut {cut.id!r} contains NaN or infinity. Repair or remove it.")


def check_audio_files(cuts: Iterable[Cut]) -> None:
    """Raise unless the audio files of `cuts` can be decoded, without decoding them in full.

    Each file is read where its last cut ends, which detects truncation.
    """
    last_cuts: dict[tuple[str, str], tuple[Cut, DecodedSource]] = {}
    for cut in sorted(chain.from_iterable(map(_iterate_tracks, cuts)), key=lambda cut: cut.end):
        for source in attach_decoders(cut).recording.sources:
            if source.type == "file" and not set(source.channels).isdisjoint(_get_channels(cut)):
                channels = getattr(source, "selected_channels", None)
                last_cuts[source.source, str(channels)] = cut, source

    def check_file(cut: Cut, source: DecodedSource) -> None:
        with _wrap_loading_errors(cut):
            # A speed change makes the times of a cut differ from those of its file.
            source.check_span(*((0, 0) if cut.recording.transforms else (cut.start, cut.end)))

    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda pair: check_file(*pair), last_cuts.values(), buffersize=64)
        for _ in tqdm(results, "Checking audio", len(last_cuts), False, delay=1, disable=None):
            pass


def _iterate_tracks(cut: Cut) -> Iterator[Cut]:
    """Yield the unmixed cuts with audio that `cut` consists of."""
    if isinstance(cut, MixedCut):
        for track in cut.tracks:
            yield from _iterate_tracks(track.cut)
    elif isinstance(cut, MonoCut | MultiCut) and cut.has_recording:
        yield cut


def _get_channels(cut: Cut) -> list[int]:
    return cut.channel if isinstance(cut.channel, list) else [cut.channel]


@contextmanager
def _wrap_loading_errors(cut: Cut) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # lhotse's storages and transforms raise different exception types.
        raise LFMMIError(f"The cut {cut.id!r} cannot be loaded: {error}") from error


def _read_chunks(cut: Cut) -> Iterator[tuple[int, np.ndarray]]:
    if not cut.has_recording:
        yield cut.sampling_rate, cut.load_features()
        return
    if not isinstance(cut, MonoCut | MultiCut) or not _is_streamable(cut):
        yield cut.sampling_rate, cut.load_audio()
        return
    channels, is_long = _get_channels(cut), cut.duration >= 2 * _CHUNK_SECONDS
    sources = [source for source in cut.recording.sources if {*source.channels} & {*channels}]
    # A manifest's duration may be an underestimate, as libsndfile's is for some MP3 files.
    is_whole = cut.start == 0 and abs(cut.duration - cut.recording.duration) < 0.001
    is_whole &= getattr(sources[0], "end", None) is None
    streams = [
        source.iterate_chunks(
            cut.start, cut.duration, _CHUNK_SECONDS if is_long else None, is_whole
        )
        for source in sources
    ]
    for source_chunks in zip(*streams, strict=False):
        rate, length = source_chunks[0][0], min(chunk.shape[1] for _, chunk in source_chunks)
        rows = [
            chunk[index, :length]
            for source, (_, chunk) in zip(sources, source_chunks, strict=True)
            for index in range(len(chunk))
            if index >= len(source.channels) or source.channels[index] in channels
        ]
        samples = np.stack(rows) if len(rows) > 1 else rows[0][None]
        if not is_long and not isinstance(sources[0], UnopenedSource):
            samples = _fit_declared_length(samples, rate, cut.duration)
        yield rate, samples


def _is_streamable(cut: Cut) -> bool:
    """Return whether the samples of `cut` are those of its files, with no need for lhotse."""
    recording = cut.recording
    has_channels = set(_get_channels(cut)) <= set(recording.channel_ids)
    return has_channels and not recording.transforms and not recording.has_video


def _fit_declared_length(samples: np.ndarray, sampling_rate: int, duration: float) -> np.ndarray:
    """Trim or pad `samples` as lhotse does, if `duration` is within the tolerance."""
    length = compute_num_samples(duration, sampling_rate)
    if abs(missing_count := length - samples.shape[1]) > END_TOLERANCE_SECONDS * sampling_rate:
        return samples
    if missing_count > 0:
        return np.pad(samples, ((0, 0), (0, missing_count)), "reflect")
    return samples[:, :length]
