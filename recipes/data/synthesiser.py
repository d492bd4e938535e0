"""A small formant synthesiser: a pulse train through three time-varying resonances, plus noise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

SAMPLING_RATE = 16000
_HOP_LENGTH = 160  # samples between two updates of the formants
_BANDWIDTHS = np.array([90.0, 120.0, 170.0])  # Hz


class _PhoneSegment(NamedTuple):
    f1: float  # Hz
    f2: float
    f3: float
    voicing_amplitude: float
    noise_amplitude: float
    noise_frequency: float  # Hz
    seconds: float


def _create_voiced_segment(
    f1: float, f2: float, f3: float, voicing_amplitude: float = 1.0, seconds: float = 0.13
) -> _PhoneSegment:
    return _PhoneSegment(f1, f2, f3, voicing_amplitude, 0.0, 3000, seconds)


def _create_fricative_segment(
    f2: float, noise_frequency: float, noise_amplitude: float
) -> _PhoneSegment:
    return _PhoneSegment(350, f2, 2600, 0.0, noise_amplitude, noise_frequency, 0.11)


def _create_plosive_segments(
    f2: float, noise_frequency: float, voicing_amplitude: float
) -> list[_PhoneSegment]:
    """Create the closure and burst segments of a plosive."""
    return [
        _PhoneSegment(220, f2, 2500, voicing_amplitude, 0.0, noise_frequency, 0.05),
        _PhoneSegment(350, f2, 2500, voicing_amplitude, 0.3, noise_frequency, 0.03),
    ]


_SILENCE = _PhoneSegment(500, 1500, 2500, 0.0, 0.0, 3000, 1.0)
_PHONES = {
    "AA": [_create_voiced_segment(740, 1120, 2450)],
    "AE": [_create_voiced_segment(680, 1720, 2430)],
    "AH": [_create_voiced_segment(620, 1250, 2400, seconds=0.09)],
    "AO": [_create_voiced_segment(570, 860, 2420)],
    "AW": [
        _create_voiced_segment(740, 1200, 2450, seconds=0.1),
        _create_voiced_segment(440, 920, 2300, seconds=0.08),
    ],
    "AY": [
        _create_voiced_segment(740, 1200, 2450, seconds=0.1),
        _create_voiced_segment(380, 2050, 2650, seconds=0.08),
    ],
    "EH": [_create_voiced_segment(540, 1840, 2480, seconds=0.1)],
    "ER": [_create_voiced_segment(480, 1340, 1700)],
    "IY": [_create_voiced_segment(280, 2280, 3000)],
    "OW": [
        _create_voiced_segment(540, 980, 2400, seconds=0.09),
        _create_voiced_segment(380, 800, 2300, seconds=0.08),
    ],
    "UW": [_create_voiced_segment(310, 900, 2250)],
    "L": [_create_voiced_segment(370, 1080, 2850, 0.5, 0.07)],
    "N": [_create_voiced_segment(250, 1650, 2700, 0.25, 0.08)],
    "R": [_create_voiced_segment(340, 1080, 1450, 0.5, 0.07)],
    "W": [_create_voiced_segment(300, 640, 2200, 0.5, 0.07)],
    "F": [_create_fricative_segment(1100, 6500, 0.06)],
    "S": [_create_fricative_segment(1600, 5500, 0.3)],
    "TH": [_create_fricative_segment(1500, 4000, 0.05)],
    "D": _create_plosive_segments(1750, 3600, 0.1),
    "G": _create_plosive_segments(2000, 1900, 0.1),
    "P": _create_plosive_segments(900, 900, 0.0),
    "T": _create_plosive_segments(1750, 4400, 0.0),
}


def synthesise_speech(words: Sequence[Sequence[str]], rng: np.random.Generator) -> np.ndarray:
    """Synthesise `words`, each a list of phones, with a random speaker and noise level."""
    speaking_rate, formant_scale, pitch = (
        rng.uniform(0.8, 1.25),
        rng.uniform(0.9, 1.18),
        rng.uniform(90, 240),
    )
    segments = [_SILENCE._replace(seconds=rng.uniform(0.1, 0.3))]
    for phones in words:
        segments += [segment for phone in phones for segment in _PHONES[phone]]
        segments.append(_SILENCE._replace(seconds=rng.uniform(0.02, 0.1)))
    segments.append(_SILENCE._replace(seconds=rng.uniform(0.2, 0.4)))

    parameters = np.array(segments) * rng.normal(1, [0.04] * 3 + [0.15] * 4, (len(segments), 7))
    hop_counts = np.maximum(
        1, np.rint(parameters[:, -1] / speaking_rate * SAMPLING_RATE / _HOP_LENGTH)
    ).astype(int)
    track = np.pad(parameters.repeat(hop_counts, axis=0), [(2, 2), (0, 0)], mode="edge")
    track = np.lib.stride_tricks.sliding_window_view(track, 5, axis=0) @ np.hanning(7)[1:-1] / 3

    sample_count = (len(track) + 1) * _HOP_LENGTH
    pitch_contour = pitch * np.linspace(1.1, rng.uniform(0.8, 1.1), sample_count)
    pulses = np.diff(np.floor(np.cumsum(pitch_contour) / SAMPLING_RATE), prepend=0)
    frequencies = np.fft.rfftfreq(2 * _HOP_LENGTH, 1 / SAMPLING_RATE)
    detuning = (frequencies - formant_scale * track[:, :3, None]) / _BANDWIDTHS[:, None]
    resonances = np.array([1.0, 0.6, 0.3]) @ (1 / (1 + detuning**2))
    noise_gains = 1 / (1 + ((frequencies - formant_scale * track[:, 5:6]) / 900) ** 2)
    speech = _apply_spectral_gains(pulses, 12 * track[:, 3:4] * resonances)
    speech += _apply_spectral_gains(rng.normal(size=sample_count), track[:, 4:5] * noise_gains)

    noise = rng.normal(size=sample_count) * speech.std() * 10 ** (-rng.uniform(8, 30) / 20)
    audio = speech + noise
    return audio * rng.uniform(0.2, 0.9) / np.abs(audio).max()


def _apply_spectral_gains(source: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Filter `source` by overlap-add, with one row of spectral `gains` per hop."""
    frames = np.lib.stride_tricks.sliding_window_view(source, 2 * _HOP_LENGTH)[::_HOP_LENGTH]
    window = np.sin(np.pi * (np.arange(2 * _HOP_LENGTH) + 0.5) / (2 * _HOP_LENGTH))
    filtered = np.fft.irfft(np.fft.rfft(frames * window) * gains) * window
    return np.pad(filtered[:, :_HOP_LENGTH].ravel(), (0, _HOP_LENGTH)) + np.pad(
        filtered[:, _HOP_LENGTH:].ravel(), (_HOP_LENGTH, 0)
    )
