"""Synthetic training clips for a model of isolated words: other speech, and noise.

Speech from another corpus differs from the words in voice, microphone and room, so a network could
reject it by those alone. Non-words that are spliced from one speaker's words differ only in their
phones. Two takes of the same word are spliced too, so that the splice itself is no cue.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

SAMPLING_RATE = 8000

_FRAME_LENGTH = 80  # samples per frame of the energy contour
_VOWEL_DB = 8.0  # A vowel starts at the first frame that is within this many dB of the peak.
_CROSSFADE_LENGTH = 80  # samples
_NOISE_WINDOW_LENGTH = 800  # samples
_NOISE_DB = 28.0  # A window is room noise if it is at least this many dB below the peak.


class WordClip(NamedTuple):
    word: str
    speaker: str
    samples: np.ndarray


class ClipGenerator:
    """A seeded source of clips at `SAMPLING_RATE`.

    Args:
        clips: recordings of isolated words.
        other_speech: recordings of any other speech, of any length.
    """

    def __init__(self, clips: Sequence[WordClip], other_speech: Sequence[np.ndarray]) -> None:
        self._clips, self._other_speech, self._rng = clips, other_speech, np.random.default_rng(0)
        self._clips_by_speaker: dict[str, list[WordClip]] = defaultdict(list)
        for clip in clips:
            self._clips_by_speaker[clip.speaker].append(clip)
        rooms = map(find_room_noise, [*(clip.samples for clip in clips), *other_speech])
        self._rooms = [room for room in rooms if room is not None]

    def create_spliced_word(self) -> WordClip:
        """Splice two takes of one word."""
        first = self._choose_item(self._clips)
        second = self._choose_partner(first, is_same_word=True)
        return first._replace(samples=splice_words(first.samples, second))

    def create_non_word(self) -> np.ndarray:
        """Create a word-sized clip of speech that is none of the words."""
        rng, clip = self._rng, self._choose_item(self._clips)
        first, second = clip.samples, self._choose_partner(clip, is_same_word=False)
        if self._other_speech and rng.random() < 1 / 3:
            excerpt = self._cut_excerpt(self._choose_item(self._other_speech))
            if rng.random() < 0.6:
                return splice_words(first, excerpt)
            return excerpt * first.std() / (excerpt.std() + 1e-10)
        match rng.integers(10):
            case 0:
                return first[::-1]
            case 1:
                return splice_words(first[::-1], second)
            case 2:
                return splice_words(first, second[::-1])
            case 3 | 4:
                return splice_words(first, second)
            case 5 | 6:
                return splice_words(first, second, int(rng.uniform(0.04, 0.16) * SAMPLING_RATE))
            case _:  # Resampling moves the formants, which creates vowels that no word has.
                rate = SAMPLING_RATE * rng.uniform(1.2, 1.5) ** rng.choice([-1, 1])
                second = self._choose_partner(clip, is_same_word=rng.random() < 0.3)
                return splice_words(first, soxr.resample(second, SAMPLING_RATE, rate))

    def create_noise(self) -> np.ndarray:
        """Filter white noise or real room noise at random, at a level from silence to speech."""
        rng = self._rng
        sample_count = int(rng.uniform(0.2, 1.0) * SAMPLING_RATE)
        source, min_tilt = rng.normal(size=sample_count), -25.0
        if self._rooms and rng.random() < 0.7:
            room = self._choose_item(self._rooms)
            source, min_tilt = np.resize(np.append(room, room[::-1]), sample_count), -8.0
        frequencies = np.fft.rfftfreq(sample_count, 1 / SAMPLING_RATE) + 30
        gains_db = rng.uniform(min_tilt, 5) * np.log10(frequencies)  # a tilt, then random ripple
        ripple_frequencies = np.geomspace(30, SAMPLING_RATE / 2, 10)
        gains_db += np.interp(frequencies, ripple_frequencies, rng.normal(0, 4, 10))
        spectrum = np.fft.rfft(source - source.mean()) * 10 ** (gains_db / 20)
        samples = np.fft.irfft(spectrum, sample_count)
        return samples * 10 ** rng.uniform(-5.5, -1) / (samples.std() + 1e-20)

    def _choose_item[Item](self, items: Sequence[Item]) -> Item:
        return items[int(self._rng.integers(len(items)))]

    def _choose_partner(self, clip: WordClip, is_same_word: bool) -> np.ndarray:
        """Return a take by the speaker of `clip`, or else, for lack of other words, its reverse."""
        takes = self._clips_by_speaker[clip.speaker]
        partners = [take.samples for take in takes if (take.word == clip.word) == is_same_word]
        return self._choose_item(partners or [clip.samples[::-1]])

    def _cut_excerpt(self, samples: np.ndarray) -> np.ndarray:
        """Return a word-sized excerpt of `samples` that starts 0.1 s before a loud frame."""
        energies = compute_energies_db(samples)
        loud_frame = self._rng.choice(np.flatnonzero(energies > energies.max() - _VOWEL_DB))
        start = max(int(loud_frame) * _FRAME_LENGTH - SAMPLING_RATE // 10, 0)
        return samples[start : start + int(self._rng.uniform(0.3, 0.55) * SAMPLING_RATE)]


def compute_energies_db(samples: np.ndarray, window_length: int = 3 * _FRAME_LENGTH) -> np.ndarray:
    """Return the energy of each window of `samples`. Windows start `_FRAME_LENGTH` apart."""
    padded = np.pad(samples, (0, max(window_length - len(samples), 0)))
    windows = sliding_window_view(padded, window_length)[::_FRAME_LENGTH]
    return 10 * np.log10(windows.var(axis=1) + 1e-12)


def find_vowel_start(samples: np.ndarray) -> int:
    """Return the index of the sample at which the first vowel of a word starts."""
    energies = compute_energies_db(samples)
    return (int((energies > energies.max() - _VOWEL_DB).argmax()) + 1) * _FRAME_LENGTH


def splice_words(first: np.ndarray, second: np.ndarray, second_offset: int = 0) -> np.ndarray:
    """Join the onset of `first` to `second`, from `second_offset` samples into its vowel on."""
    head = first[: find_vowel_start(first) + _CROSSFADE_LENGTH // 2]
    start = find_vowel_start(second) - _CROSSFADE_LENGTH // 2 + second_offset
    tail = second[max(min(start, len(second) - 10 * _FRAME_LENGTH), 0) :]
    tail = tail * 10 ** ((compute_energies_db(first).max() - compute_energies_db(tail).max()) / 20)
    overlap = min(_CROSSFADE_LENGTH, len(head), len(tail))
    ramp = np.linspace(0, np.pi / 2, overlap)
    crossfade = head[len(head) - overlap :] * np.cos(ramp) + tail[:overlap] * np.sin(ramp)
    return np.concatenate([head[: len(head) - overlap], crossfade, tail[overlap:]])


def find_room_noise(samples: np.ndarray) -> np.ndarray | None:
    """Return the quietest window of `samples`, or None if that is too loud to be free of speech."""
    energies = compute_energies_db(samples, _NOISE_WINDOW_LENGTH)
    if energies.min() > energies.max() - _NOISE_DB:
        return None
    return samples[energies.argmin() * _FRAME_LENGTH :][:_NOISE_WINDOW_LENGTH]
