"""Splitting recordings at pauses for pretrained models. The oracle is transformers on each part."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hub_cases import VOCABULARY, compute_transformers_scores, generate_noise, save_model

from lfmmi_plugin.recipes.networks.segmentation import split_recording
from lfmmi_plugin.recipes.trained import TrainedModel

RATE, STEP = 16000, 320  # samples per second, and per output frame


def generate_speech(seconds):
    """Return noise with three syllables per second."""
    times = np.arange(round(seconds * RATE), dtype=np.float32) / RATE
    return generate_noise(seconds) * (0.01 + np.sin(3 * np.pi * times) ** 4)


def generate_background(name, seconds):
    times, noise = np.arange(seconds * RATE, dtype=np.float32) / RATE, generate_noise(seconds)
    return {
        "zeros": 0 * noise,
        "dither": np.round(noise / noise.std() / 2) / 32768,
        "faint": noise / 100,
        "loud": noise / 5,
        "rising": noise * times / seconds / 20 + noise / 100,
        "fluctuating": noise / 300 * (1 + np.sin(3 * times) / 2),
        "clicks": noise / 100 + (np.arange(len(times)) % 11111 == 0).astype(np.float32),
        "hum": noise / 100 + np.sin(2 * np.pi * 100 * times) / 10,
    }[name]


def find_segment_times(audio):
    segments = split_recording(torch.from_numpy(audio), RATE, STEP)
    return np.array([(windows[0].start, windows[-1].end) for windows in segments]) * STEP / RATE


@pytest.mark.parametrize(
    "background", ["zeros", "dither", "faint", "loud", "rising", "fluctuating", "clicks", "hum"]
)
@pytest.mark.parametrize(("seconds", "start"), [(45, 21), (30, 0), (12, 9)])
def test_sentence_is_cut_out_of_the_background(background, seconds, start):
    audio = generate_background(background, seconds)
    audio[start * RATE : (start + 3) * RATE] += generate_speech(3)
    ((actual_start, actual_end),) = find_segment_times(audio)
    assert start - 0.6 <= actual_start <= start
    assert start + 3 <= actual_end <= start + 3.6


def test_quiet_speaker_is_kept_in_a_separate_segment():
    speech, gap = generate_speech(5), np.zeros(RATE // 2, np.float32)
    times = find_segment_times(np.concatenate([speech, gap, speech / 100]))
    np.testing.assert_allclose(times, [(0, 5.25), (5.25, 10.5)], atol=0.25)


@pytest.mark.parametrize("gain_db", [-30, -50, -55])
@pytest.mark.parametrize("event", ["speech", "beep"])
def test_quiet_speech_is_kept_after_a_loud_event(event, gain_db):
    beep = 0.8 * np.sin(2 * np.pi * 1000 * np.arange(RATE, dtype=np.float32) / RATE)
    loud_audio = generate_speech(1) if event == "speech" else beep
    quiet_speech = generate_speech(6) * 10 ** (gain_db / 20)
    audio = np.concatenate([loud_audio, generate_background("zeros", 3), quiet_speech])
    np.testing.assert_allclose(find_segment_times(audio), [(0, 1.5), (3.5, 10)], atol=0.15)


@pytest.mark.parametrize("offset", [40, 80, 160, 240])
def test_step_from_digital_silence_to_noise_is_a_pause(offset):
    silence = np.zeros(4 * RATE + offset, np.float32)
    audio = np.concatenate([generate_speech(3), silence, generate_background("faint", 4)])
    np.testing.assert_allclose(find_segment_times(audio), [(0, 3.5)], atol=0.15)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("hub") / "base")


def compute_scores(model_directory, audio):
    model = TrainedModel.from_pretrained(model_directory)
    scores, lengths = model.scores([model.extractor.of_samples(audio)])
    assert lengths.tolist() == [len(audio) // STEP] == [scores.shape[1]]
    return scores[0]


def test_pauses_are_blank_and_separate_words(model_directory):
    audio = generate_background("faint", 20)
    for start in 0, 8, 14:
        audio[start * RATE : (start + 2) * RATE] += generate_speech(2)
    scores = compute_scores(model_directory, audio)
    units = [VOCABULARY[unit] for unit in scores.argmax(dim=1)]
    spans = (find_segment_times(audio) * RATE / STEP).round().astype(int)
    assert len(spans) == 3
    for start, end in spans:
        expected = compute_transformers_scores(model_directory, audio[start * STEP : end * STEP])
        torch.testing.assert_close(scores[start : start + len(expected)], expected)
    for (_, end), (next_start, _) in pairwise(spans):
        assert set(units[end : next_start - 1]) == {"<pad>"}
        assert [unit for unit in units[:next_start] if unit != "<pad>"][-1] == "|"
    assert set(units[spans[-1, 1] :]) == {"<pad>"}


def test_continuous_speech_is_cut_at_its_quietest_points_with_context(model_directory):
    audio = generate_speech(36)
    for time in 12, 25:
        audio[time * RATE - 2400 : time * RATE + 2400] = 0
    scores = compute_scores(model_directory, audio)
    ((first, second, third),) = split_recording(torch.from_numpy(audio), RATE, STEP)
    assert (first.start, first.end, second.end, third.end) == (0, second.start, third.start, 1800)
    assert (second.start, second.end) == pytest.approx((600, 1250), abs=1)
    context = audio[(second.start - 100) * STEP : (second.end + 100) * STEP]
    expected = compute_transformers_scores(model_directory, context)[100:-99]
    torch.testing.assert_close(scores[second.start : second.end], expected)
