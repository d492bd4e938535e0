"""Audio files of many formats, compared with the signal that was encoded."""

import io
import os
import warnings

import av
import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Recording

from lfmmi_plugin import LFMMIError
from lfmmi_plugin.recipes.data import audio
from lfmmi_plugin.recipes.manifests import read_utterances
from lfmmi_plugin.recipes.manifests.audio_files import read_audio_files

SECONDS = 6


def generate_chirp(rate):
    """Return a rising tone, in which no two spans are alike."""
    times = np.arange(SECONDS * rate) / rate
    return (0.4 * np.sin(2 * np.pi * (200 * times + 25 * times**2))).astype(np.float32)


def encode_with_libsndfile(rate=16000, **options):
    soundfile.write(file := io.BytesIO(), generate_chirp(rate), rate, **options)
    return file.getvalue()


def encode_with_ffmpeg(container_format, codec, rate, has_video=False, **options):
    with av.open(file := io.BytesIO(), "w", container_format, options=options) as container:
        video = has_video and container.add_stream("mpeg4", rate=1, width=16, height=16)
        stream = container.add_stream(codec, rate=rate, layout="mono")
        if video:
            container.mux(video.encode(av.VideoFrame(16, 16, "yuv420p")) + video.encode(None))
        frame = av.AudioFrame.from_ndarray(generate_chirp(rate)[None], "flt", "mono")
        frame.rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def encode_vbr_mp3_without_xing_frame():
    data = encode_with_libsndfile(44100, format="mp3", bitrate_mode="VARIABLE")
    return data.replace(b"Xing", bytes(4), 1)


def encode_flac_of_unknown_length():
    data = encode_with_libsndfile(format="flac")
    return data[:21] + bytes([data[21] & 0xF0]) + bytes(20) + data[42:]


def encode_wav_of_unknown_length():
    data = encode_with_libsndfile(format="wav")
    return data[:4] + bytes(4) + data[8:40] + bytes(4) + data[44:]


ENCODERS = {
    "vbr.mp3": encode_vbr_mp3_without_xing_frame,
    "piped.flac": encode_flac_of_unknown_length,
    "piped.wav": encode_wav_of_unknown_length,
    "gsm.wav": lambda: encode_with_libsndfile(8000, format="wav", subtype="GSM610"),
    "g721.wav": lambda: encode_with_libsndfile(8000, format="wav", subtype="G721_32"),
    "raw.gsm": lambda: encode_with_libsndfile(8000, format="raw", subtype="GSM610"),
    "memo.aiff": lambda: encode_with_libsndfile(format="aiff"),
    "call (1);.sph": lambda: encode_with_libsndfile(format="nist"),
    "memo.opus": lambda: encode_with_libsndfile(format="ogg", subtype="opus"),
    "memo.oga": lambda: encode_with_ffmpeg("ogg", "flac", 16000),
    "memo.m4a": lambda: encode_with_ffmpeg("ipod", "aac", 16000),
    "live.webm": lambda: encode_with_ffmpeg("webm", "libopus", 48000, live="1"),
    "video.mp4": lambda: encode_with_ffmpeg("mp4", "aac", 16000, has_video=True),
    "concat:renamed|m4a.wav": lambda: encode_with_ffmpeg("ipod", "alac", 16000),
    "no_suffix": lambda: encode_with_libsndfile(format="flac"),
}


def load_mono(cut, rate=8000):
    return np.concatenate(list(audio.iterate_mono_chunks(cut, rate)))


@pytest.mark.parametrize("name", ENCODERS)
def test_file_is_decoded_to_its_end_and_segments_are_located(write, monkeypatch, name):
    (cut,) = read_audio_files([write(ENCODERS[name](), name).parent])
    assert SECONDS <= cut.duration < SECONDS + 0.1
    monkeypatch.setattr(audio, "_CHUNK_SECONDS", 2)
    samples, expected = load_mono(cut), generate_chirp(8000)
    assert abs(len(samples) - 8000 * cut.duration) <= 1
    # Without a Xing frame, the encoder's delay is part of the audio.
    delay = np.correlate(samples[:12000], expected[:10000]).argmax()
    assert np.corrcoef(samples[delay:][:47000], expected[:47000])[0, 1] > 0.95

    rate, whole = cut.sampling_rate, cut.load_audio()[0]
    segment = load_mono(cut.truncate(offset=4.5, duration=1), rate)
    max_shift = rate // 1000 if name.endswith("webm") else 0
    starts = range(rate * 9 // 2 - max_shift, rate * 9 // 2 + max_shift + 1)
    assert min(np.abs(segment - whole[start:][:rate]).max() for start in starts) < 1e-3


@pytest.mark.parametrize("file_format", ["mp3", "ogg"])
def test_concatenated_files_are_decoded_in_full(write, file_format):
    parts = [encode_with_libsndfile(format=file_format) for _ in range(2)]
    (cut,) = read_audio_files([write(b"".join(parts), f"joined.{file_format}")])
    assert 2 * SECONDS <= cut.duration < 2 * SECONDS + 0.25
    assert load_mono(cut)[-8000:-2000].std() == pytest.approx(0.4 / 2**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("file_format", "subtype"), [("wav", "FLOAT"), ("flac", "PCM_24"), ("nist", "ULAW")]
)
def test_lossless_segments_have_the_samples_of_libsndfile(write, file_format, subtype):
    path = write(encode_with_libsndfile(format=file_format, subtype=subtype))
    (cut,) = read_audio_files([path])
    samples = load_mono(cut.truncate(offset=4.5, duration=1.25), 16000)
    assert np.array_equal(samples, soundfile.read(path, dtype="float32")[0][72000:92000])


def test_cut_set_with_an_underestimated_duration_is_decoded_in_full(write, tmp_path):
    (cut,) = read_audio_files([write(encode_vbr_mp3_without_xing_frame(), "a.mp3")])
    recording = Recording("a", cut.recording.sources, 44100, 88200, 2.0)
    CutSet([recording.to_cut()]).to_file(tmp_path / "cuts.jsonl")
    (cut,) = read_utterances(tmp_path / "cuts.jsonl", require_text=False)
    assert len(load_mono(cut)) >= 8000 * SECONDS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.wav", "ffconcat version 1.0\nfile other.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\nother.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_playlist_opens_no_other_file(write, tmp_path, monkeypatch, name, content):
    monkeypatch.chdir(tmp_path)
    write(encode_with_ffmpeg("mpegts", "aac", 16000), "other.ts")
    write(content, name)
    with av.open(name) as container:  # FFmpeg follows the playlist by default.
        assert next(container.decode(audio=0)).samples
    with pytest.raises(LFMMIError, match=f"cannot read '{name}' as audio"):
        read_audio_files([name])


def test_directory_ignores_hidden_files_and_names_skipped_ones(tmp_path):
    directory, clip = tmp_path / "clips", encode_with_libsndfile(format="flac")
    contents = {"clips/a.flac": clip, "clips/._a.flac": bytes(4096), "clips/.trash/b.flac": clip}
    for name, content in (contents | {"other/c.flac": clip, "clips/d.pcm": bytes(99)}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (directory / "link").symlink_to(tmp_path / "other")
    (directory / "loop").symlink_to(directory)
    os.mkfifo(directory / "fifo")
    with pytest.warns(UserWarning, match=r"without decodable audio: d\.pcm; fifo"):
        assert [cut.id for cut in read_audio_files([directory])] == ["a", "c"]
    (directory / "e.m4a").write_bytes(b"")
    with pytest.raises(LFMMIError, match=r"e\.m4a' as audio .the file is empty"):
        read_audio_files([directory])


def test_damaged_packets_become_silence_with_a_warning(write):
    data = encode_with_ffmpeg("ipod", "aac", 16000)
    with warnings.catch_warnings(action="error"):
        (intact_cut,) = read_audio_files([write(data, "intact.m4a")])
    third = len(data) // 3
    path = write(data[:third] + bytes(third) + data[2 * third :], "damaged.m4a")
    with pytest.warns(UserWarning, match=r"damaged\.m4a' is damaged"):
        assert read_audio_files([path])[0].duration == intact_cut.duration
