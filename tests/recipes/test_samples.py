"""Sample arrays as users have them. The oracle is libsndfile's conversion of the same audio."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from lfmmi_plugin import LFMMIError
from lfmmi_plugin.recipes.data.audio import WaveformExtractor
from lfmmi_plugin.recipes.data.features import FbankExtractor
from lfmmi_plugin.recipes.data.samples import convert_samples
from lfmmi_plugin.recipes.listening import ScoreStream
from lfmmi_plugin.recipes.trained import TrainedModel

STEREO = np.random.default_rng(0).uniform(-0.5, 0.5, (8001, 2))


def encode_and_read(subtype, dtype, gain=1.0):
    soundfile.write(file := io.BytesIO(), gain * STEREO, 16000, subtype, format="wav")
    return soundfile.read(io.BytesIO(file.getvalue()), dtype=dtype)[0]


@pytest.mark.parametrize(
    ("subtype", "dtype", "gain"),
    [
        ("PCM_16", "int16", 1),
        ("PCM_32", "int32", 1),
        ("PCM_24", "int32", 1e-5),
        ("FLOAT", "float64", 3),
    ],
)
def test_types_and_layouts_give_the_same_audio(subtype, dtype, gain):
    samples, expected = (encode_and_read(subtype, name, gain) for name in (dtype, "float32"))
    big_endian = samples.astype(samples.dtype.newbyteorder(">"))
    for variant in samples, samples.T, torch.from_numpy(samples), big_endian:
        np.testing.assert_allclose(convert_samples(variant), expected.mean(1), atol=gain * 1e-6)
    for variant in samples[:, 0], samples[:, :1], samples.T[:1]:
        np.testing.assert_allclose(convert_samples(variant), expected[:, 0], atol=gain * 1e-6)


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (np.array([0, 128, 192], np.uint8), [-1, 0, 0.5]),
        ([0.5, -0.25], [0.5, -0.25]),
        ([0, 0], [0, 0]),
        (torch.tensor([0.5], dtype=torch.bfloat16, requires_grad=True), [0.5]),
        (np.zeros((0, 2), np.int16), []),
    ],
)
def test_other_containers_are_converted(samples, expected):
    audio = convert_samples(samples)
    assert (audio.dtype, audio.tolist()) == (np.float32, expected)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.array([3.0, -12000.0]), "float64 with a peak of 12000, so their full scale is unknown"),
        ([3, -12000], "int64 with a peak of 12000"),
        (np.array([3, -12000], np.int32), "int32 with a peak of 12000"),
        (b"\0\1", "numpy.frombuffer"),
        ([0.0, np.nan], "NaN"),
        (np.zeros((80, 100)), r"not \(80, 100\)"),
        (np.zeros((1, 2, 100)), r"not \(1, 2, 100\)"),
        ([[0.0], [0.0, 0.0]], "must form an array"),
        ("clip.wav", "floats or integers"),
    ],
)
def test_ambiguous_samples_are_rejected(samples, message):
    with pytest.raises(LFMMIError, match=message):
        convert_samples(samples)


def test_stream_of_stereo_pcm_matches_the_mono_clip():
    model = TrainedModel.load(Path(__file__).parents[1] / "stored/recipe_format_1.ckpt")
    mono = encode_and_read("PCM_16", "float32").mean(axis=1)
    expected = model.scores([model.extractor.of_samples(mono)])[0][0]
    stream, chunks = (
        ScoreStream(model),
        np.split(encode_and_read("PCM_16", "int16"), [0, 4000, 8000]),
    )
    scores = [stream.feed(chunk, last=len(chunk) == 1) for chunk in chunks]
    torch.testing.assert_close(torch.cat(scores), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("extractor", [FbankExtractor(16000, 40, 0.01), WaveformExtractor(16000)])
def test_extractors_convert_pcm_and_stereo(extractor):
    samples, floats = (encode_and_read("PCM_16", dtype) for dtype in ("int16", "float32"))
    expected = extractor.of_samples(floats.mean(axis=1))
    np.testing.assert_allclose(extractor.of_samples(samples), expected, atol=1e-4)
