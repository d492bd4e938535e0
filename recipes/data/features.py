"""Log-mel feature extraction, the on-disk feature cache, and end-of-speech detection."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from lhotse import Fbank, FbankConfig
from lhotse.caching import AudioCache
from lhotse.cut import Cut
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from lfmmi_plugin.utils.validation import LFMMIError

from ..audio.decoders import split_archive_offset
from ..manifests import shar
from .audio import (
    WaveformExtractor,
    check_audio_files,
    iterate_mono_chunks,
    iterate_validated_chunks,
    require_recording,
)
from .samples import convert_samples

_BLOCK_FRAMES = 2000  # frames computed per block. Each needs 8 kB of working memory at 16 kHz.
_CACHE_VERSION = 2
# The manifest keys that features do not depend on.
_ANNOTATION_KEYS = {"id", "recording_id", "supervisions", "custom"}

_MEDIAN_FILTER_FRAMES = 3
_ABOVE_NOISE_DB, _BELOW_PEAK_DB = 12.0, 30.0
_DB_PER_NAT = 10 / np.log(10)


class CacheableExtractor(Protocol):
    """An extractor of (frames, feature_dim) float32, determined by a cut and `cache_key_fields`."""

    @property
    def feature_dim(self) -> int: ...

    @property
    def frame_shift(self) -> float: ...

    @property
    def cache_key_fields(self) -> dict[str, Any]: ...

    def __call__(self, cut: Cut) -> np.ndarray: ...


@dataclass(frozen=True)
class FbankExtractor:
    """An extractor of (frames, num_mel_bins) float32 log-mel features."""

    sampling_rate: int
    num_mel_bins: int
    frame_shift: float

    @property
    def feature_dim(self) -> int:
        return self.num_mel_bins

    @property
    def cache_key_fields(self) -> dict[str, Any]:
        return asdict(self)

    @cached_property
    def _fbank(self) -> Fbank:
        return Fbank(FbankConfig(**asdict(self)))

    @property
    def window_look_ahead(self) -> float:
        """The seconds by which a frame's window extends past the frame's end."""
        return max(self._fbank.config.frame_length - self.frame_shift, 0.0) / 2

    def __call__(self, cut: Cut) -> np.ndarray:
        """Compute the features of `cut`, or load its stored features if it has no recording."""
        if cut.has_recording:
            return self._extract_from_chunks(iterate_mono_chunks(cut, self.sampling_rate))
        stored_format = (cut.num_features, cut.frame_shift) if cut.has_features else None
        if stored_format != (self.num_mel_bins, self.frame_shift):
            raise LFMMIError(
                f"The cut {cut.id!r} has no recording, and its stored (dimension, frame shift) is "
                f"{stored_format}. Set features.num_mel_bins and features.frame_shift to match."
            )
        return next(iterate_validated_chunks(cut))[1].astype(np.float32)

    def of_samples(self, audio: ArrayLike | Tensor) -> np.ndarray:
        """Compute the features of `audio` at `sampling_rate`. See `convert_samples`."""
        return self._extract_from_chunks([convert_samples(audio)])

    def _extract_from_chunks(self, chunks: Iterable[np.ndarray]) -> np.ndarray:
        """Compute the features of consecutive audio `chunks`, one block of frames at a time.

        lhotse pads the audio by reflection. So each block is computed with `margin` extra frames on
        either side, which are then discarded.
        """
        rate, extract = self.sampling_rate, self._fbank.extract
        window, hop = round(self._fbank.config.frame_length * rate), int(self.frame_shift * rate)
        audio, margin, offset = np.zeros(0, np.float32), -(-window // hop), 0
        frames = bytearray()  # A list of blocks would fragment the heap, to five times their size.
        for chunk in chunks:
            audio = np.concatenate([audio, chunk]) if len(audio) else chunk
            while len(audio) >= (block_length := (offset + _BLOCK_FRAMES + margin) * hop):
                frames += extract(audio[:block_length], rate)[
                    offset : offset + _BLOCK_FRAMES
                ].tobytes()
                audio, offset = audio[block_length - 2 * margin * hop :], margin
        frames += extract(np.pad(audio, (0, max(window - len(audio), 0))), rate)[offset:].tobytes()
        return np.frombuffer(frames, np.float32).reshape(-1, self.num_mel_bins)


def pad_features(features: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
    """Return `features` as a zero-padded (B, frames, feature_dim) tensor, and their lengths."""
    inputs = pad_sequence([torch.from_numpy(matrix) for matrix in features], batch_first=True)
    return inputs, torch.tensor([len(matrix) for matrix in features])


def find_speech_end(features: np.ndarray, frame_shift: float) -> float:
    """Return the last time, in seconds, with energy 12 dB above noise and within 30 dB of the peak.

    Unlike an alignment, this time does not change when a model learns to emit its tokens early.
    """
    power = np.exp(features, dtype=np.float64).sum(axis=1)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(power, _MEDIAN_FILTER_FRAMES // 2, "edge"), _MEDIAN_FILTER_FRAMES
    )
    level = _DB_PER_NAT * np.log(np.median(windows, axis=1))  # The median ignores clicks.
    threshold = min(
        max(np.quantile(level, 0.05) + _ABOVE_NOISE_DB, level.max() - _BELOW_PEAK_DB), level.max()
    )
    return float(np.flatnonzero(level >= threshold)[-1] + 1) * frame_shift


class FeatureStore:
    """The features of a list of cuts, indexed by id, in a memory-mapped file.

    The cache key is a digest of the cuts' audio sources, the extractor's settings, and the size and
    modification time of the files that the cuts refer to. Changing any of them recomputes the
    features. Changing a transcript or an id does not.
    """

    def __init__(
        self, cuts: Sequence[Cut], extractor: CacheableExtractor, cache_directory: Path
    ) -> None:
        cut_dicts = [cut.to_dict() for cut in cuts]
        self._directory = cache_directory / _compute_cache_key(
            _CACHE_VERSION, extractor, _strip_annotations(cut_dicts)
        )
        if not self._directory.exists():
            # Version 1 stored the same files under a key that included the annotations.
            with suppress(FileNotFoundError):
                (cache_directory / _compute_cache_key(1, extractor, cut_dicts)).rename(
                    self._directory
                )
        if not self._directory.exists():
            _write_feature_cache(cuts, extractor, self._directory)
        self._feature_dim = extractor.feature_dim
        bounds = np.load(self._directory / "bounds.npy").tolist()
        if (self._directory / "frames.f32").stat().st_size != 4 * self._feature_dim * bounds[-1]:
            raise LFMMIError(
                f"The cached features in {self._directory} are truncated. Delete that directory."
            )
        self._frame_slices = {cut.id: slice(*bounds[i : i + 2]) for i, cut in enumerate(cuts)}

    def map_frames(self) -> np.ndarray:
        """Memory-map the frames of all cuts. The map is not stored, so pickling stays cheap."""
        return np.memmap(self._directory / "frames.f32", np.float32, "r").reshape(
            -1, self._feature_dim
        )

    def load_inputs(self, ids: Sequence[str]) -> list[np.ndarray]:
        frames = self.map_frames()
        return [np.array(frames[self._frame_slices[cut_id]]) for cut_id in ids]

    def select_cuts(self, ids: Sequence[str]) -> Self:
        """Return a store of only the cuts in `ids`, which shares the file."""
        subset = copy(self)
        subset._frame_slices = {cut_id: self._frame_slices[cut_id] for cut_id in ids}
        return subset


class AudioStore:
    """An uncached alternative to `FeatureStore`, which reads each cut's audio on demand."""

    def __init__(self, cuts: Sequence[Cut], extractor: WaveformExtractor) -> None:
        self._cuts, self._extractor = {cut.id: cut for cut in cuts}, extractor

    def load_inputs(self, ids: Sequence[str]) -> list[np.ndarray]:
        return [self._extractor(self._cuts[cut_id]) for cut_id in ids]

    def select_cuts(self, ids: Sequence[str]) -> AudioStore:
        """Return a store of only the cuts in `ids`."""
        return AudioStore([self._cuts[cut_id] for cut_id in ids], self._extractor)


def require_audio(cuts: Iterable[Cut]) -> None:
    """Raise if a cut has no valid audio, which an `AudioStore` might only detect hours later."""
    cut_list = list(cuts)
    for cut in cut_list:
        require_recording(cut)
    check_audio_files(cut_list)


@contextmanager
def enable_audio_cache() -> Iterator[None]:
    """Cache the output of audio commands in this context, or each segment reruns its command."""
    was_enabled = AudioCache.enabled()
    AudioCache.enable()
    try:
        yield
    finally:
        AudioCache.enable(was_enabled)


def _write_feature_cache(
    cuts: Sequence[Cut], extractor: CacheableExtractor, directory: Path
) -> None:
    directory.parent.mkdir(parents=True, exist_ok=True)
    required_bytes = (
        4 * extractor.feature_dim * sum(cut.duration for cut in cuts) / extractor.frame_shift
    )
    if required_bytes > (free_bytes := shutil.disk_usage(directory.parent).free):
        raise LFMMIError(
            f"the feature cache requires {required_bytes / 1000000000.0:.1f} GB, but "
            f"{directory.parent} has {free_bytes / 1000000000.0:.1f} GB free. Change "
            "data.cache or, for a pretrained model, set model.cache=false."
        )
    check_audio_files(cuts)
    if required_bytes > 1e9:
        print(f"Computing {required_bytes / 1e9:.1f} GB of features, once, into {directory.parent}")
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        staging_directory, bounds = Path(temporary_directory, "staging"), [0]
        staging_directory.mkdir()
        with (staging_directory / "frames.f32").open("wb") as file, enable_audio_cache():
            for cut in tqdm(cuts, desc="Features", unit="cut", leave=False, disable=None):
                features = extractor(cut)
                file.write(features.tobytes())
                bounds.append(bounds[-1] + len(features))
        np.save(staging_directory / "bounds.npy", bounds)
        if not directory.exists():  # A concurrent run that shares the cache may have created it.
            staging_directory.rename(directory)


def _compute_cache_key(version: int, extractor: CacheableExtractor, cut_dicts: list[Any]) -> str:
    inputs = [
        version,
        extractor.cache_key_fields,
        cut_dicts,
        list(_iterate_file_signatures(cut_dicts)),
    ]
    return hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()[:24]


def _strip_annotations(node: Any) -> Any:
    if isinstance(node, dict):
        return {
            key: _strip_annotations(value)
            for key, value in node.items()
            if key not in _ANNOTATION_KEYS
        }
    return list(map(_strip_annotations, node)) if isinstance(node, list) else node


def _iterate_mappings(node: Any) -> Iterator[dict[str, Any]]:
    """Yield every mapping that is nested in `node`, a serialised cut or a list of them."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _iterate_mappings(child)


def _iterate_file_signatures(cut_dicts: Any) -> Iterator[tuple[int, int]]:
    """Yield the size and modification time of each audio or feature file in `cut_dicts`."""
    for node in _iterate_mappings(cut_dicts):
        names: list[str | Path] = []
        if node.get("type") == "file":
            names = [split_archive_offset(node["source"])[0]]
        if node.get("type") == "command":  # Any of its words, quoted or not, may name a file.
            words = re.findall(r"""'([^']*)'|"([^"]*)"|([^\s'"|<]+)""", node["source"])
            names = list(map("".join, words))
        if node.get("type") == shar.STORAGE_TYPE:
            names = [shar.TarMember.from_string(node["source"]).archive]
        if isinstance(node.get("storage_path"), str):
            names = [node["storage_path"], Path(node["storage_path"], str(node["storage_key"]))]
        for file in map(Path, filter(os.path.isfile, names)):
            yield file.stat().st_size, file.stat().st_mtime_ns
