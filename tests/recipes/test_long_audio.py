"""Chunked reading, feature extraction and scoring of long recordings, with unchanged results."""

import numpy as np
import pytest
import soundfile
import soxr
import torch
from lhotse import Fbank, FbankConfig, Recording

from lfmmi_plugin.recipes.cli.schema import ModelOptions
from lfmmi_plugin.recipes.data import audio, features
from lfmmi_plugin.recipes.networks.tdnn import Tdnn


def generate_noise(*shape):
    return np.random.default_rng(0).uniform(-0.3, 0.3, shape).astype(np.float32)


def compute_reference_fbank(samples, rate, shift=0.01):
    config = FbankConfig(sampling_rate=rate, num_mel_bins=20, frame_shift=shift)
    return Fbank(config).extract(samples, rate)


@pytest.mark.parametrize(("rate", "shift"), [(16000, 0.01), (22050, 0.01), (8000, 0.02)])
def test_blockwise_features_match_lhotse(monkeypatch, rate, shift):
    monkeypatch.setattr(features, "_BLOCK_FRAMES", 7)
    extractor = features.FbankExtractor(rate, 20, shift)
    for sample_count in range(600, 6000, 40):
        expected = compute_reference_fbank(generate_noise(sample_count), rate, shift)
        np.testing.assert_allclose(
            extractor.of_samples(generate_noise(sample_count)), expected, atol=1e-5
        )


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "aiff"])
@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (44100, 2)])
@pytest.mark.parametrize(("start", "duration"), [(0, 9.5), (1.2345, 6.0)])
def test_chunked_audio_gives_the_same_features(
    monkeypatch, tmp_path, suffix, rate, channels, start, duration
):
    monkeypatch.setattr(audio, "_CHUNK_SECONDS", 2)
    soundfile.write(
        path := tmp_path / f"long.{suffix}", generate_noise(rate * 19 // 2, channels), rate
    )
    cut = Recording.from_file(path).to_cut().truncate(offset=start, duration=duration)
    assert len(list(audio.iterate_validated_chunks(cut))) > 1
    samples = cut.load_audio().mean(axis=0)
    expected = compute_reference_fbank(
        samples if rate == 16000 else soxr.resample(samples, rate, 16000), 16000
    )
    np.testing.assert_allclose(features.FbankExtractor(16000, 20, 0.01)(cut), expected, atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_windowed_scores_match_a_full_forward_pass(causal):
    sizes = {"channels": 2, "width": 8, "subsampling": 3, "dropout": 0.0}
    options = ModelOptions(causal=causal, dilations=[1, 4], look_ahead=[2, 0], **sizes)
    net, clips = (
        Tdnn(20, 5, options).eval(),
        [generate_noise(frame_count, 20) for frame_count in (301, 100, 2)],
    )
    net.window_frames = 11
    scores, lengths = net.forward_in_windows(*features.pad_features(clips))
    expected, expected_lengths = net(*features.pad_features(clips))
    assert lengths.tolist() == expected_lengths.tolist()
    for row, length in enumerate(lengths):
        torch.testing.assert_close(scores[row, :length], expected[row, :length])
