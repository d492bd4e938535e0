"""Common Voice, audiofolders, NeMo's keys, Kaldi's archives and columns, and large manifests."""

import json

import numpy as np
import pytest
import soundfile

from lfmmi_plugin import LFMMIError
from lfmmi_plugin.recipes.data.audio import iterate_mono_chunks
from lfmmi_plugin.recipes.data.features import FbankExtractor, FeatureStore, require_audio
from lfmmi_plugin.recipes.manifests import get_transcript, read_utterances, segments

RAMP = np.arange(16000, dtype=np.int16)  # two seconds at 8 kHz; each sample equals its index


@pytest.fixture(autouse=True)
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    soundfile.write(tmp_path / "clips/a.wav", RAMP, 8000)
    soundfile.write(tmp_path / "clips/b.flac", np.stack([RAMP, 0 * RAMP], axis=1), 16000)


@pytest.fixture(params=["opened", "unopened"])
def opened_file_count(request, monkeypatch):
    """Run a test with b.flac opened by the reader, and as if it were late in a large corpus."""
    if request.param == "unopened":
        monkeypatch.setattr(segments, "_OPENED_FILE_COUNT", 1)


def load_samples(cut, rate):
    return (np.concatenate(list(iterate_mono_chunks(cut, rate))) * 32768).tolist()


def format_jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


TABLES = {
    "test.tsv": 'client_id\tpath\tsentence\tage\ns\ta.wav\t"Go, on\t\ns\tb.flac\tNo.\tteens\n',
    "excel.tsv": 'path\tsentence\r\na.wav\t"""Go, on"\r\n\t\r\nb.flac\tNo.\r\n',
    "metadata.csv": 'file_name,transcription\n./clips/a.wav,"""Go, on"\nclips/b.flac,No.\n',
    "semicolons.csv": '\ufeffText;File name\n"""Go, on";a.wav\nNo.;b.flac',
    "metadata.jsonl": format_jsonl(
        {"file_name": "clips/a.wav", "text": '"Go, on'}, {"file_name": "b.flac", "sentence": "No."}
    ),
    "nemo.json": format_jsonl(
        {"audio_filename": "clips/a.wav", "normalized_text": '"Go, on'},
        {"audio_file": "clips/b.flac", "text_filepath": "b.txt", "normalized_text": "no"},
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_formats_give_the_same_utterances(write, tmp_path, name):
    write("No.\n", "b.txt")
    path = write(TABLES[name], name)
    cuts = read_utterances(tmp_path if name.startswith("metadata") else path)
    actual = [(cut.id, cut.duration, get_transcript(cut)) for cut in cuts]
    assert actual == [("a", 2, '"Go, on'), ("b", 1, "No.")]
    assert load_samples(cuts[0], 8000) == RAMP.tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file_name,text\na.wav,go, on\n", ":2: the row has 3 fields"),
        ("file_name,text\na.wav\n", ":2: the row has 1 fields"),
        ('file_name,text\na.wav,"go\nb.flac,no\n', ":2: the row is not valid CSV"),
        ('file_name,text\na.wav,"go\nb.flac,no"\n', ":2: .*includes the next row"),
        ("file_name,text,start,end\na.wav,go,1,0.5\n", ':2: "end" must be after the start'),
        ("file_name,text,start,end\na.wav,go,0:01,0:02\n", ':2: "start" must be .* seconds'),
        ("a.wav,go\n", ":1: the first row must name the columns"),
        ('file_name,text\na.wav,"go\non"\nc.wav,no\n', ":4: file_name='c.wav' does not exist"),
        ("file_name,text,channel_selector\na.wav,go,left\n", ':2: "channel_selector" must be'),
    ],
)
def test_table_errors_report_their_line(write, content, message):
    with pytest.raises(LFMMIError, match=f"metadata.csv{message}"):
        read_utterances(write(content, "metadata.csv"))


@pytest.mark.parametrize(
    "content",
    [
        "file_name,text,start,end\na.wav,go,0.5,1.25\n",
        "path\ttext\tStart time\tEnd time\tduration\na.wav\tgo\t0.5\t1.25\t2\n",
        "audio_filepath,text,start,duration\na.wav,go,0.5,0.75\n",
        format_jsonl({"file_name": "a.wav", "text": "go", "start": 0.5, "end": 1.25}),
        format_jsonl({"path": "a.wav", "text": "go", "offset": 0.5, "duration": 0.75, "end": 9}),
    ],
)
def test_start_and_end_select_a_segment(write, content):
    (cut,) = read_utterances(write(content))
    assert load_samples(cut, 8000) == RAMP[4000:10000].tolist()


def test_invalid_expected_duration_reports_its_line(write):
    row = {"file_name": "a.wav", "text": "go", "expected_duration": "x"}
    with pytest.raises(LFMMIError, match=r':1: "expected_duration" must be .* seconds'):
        read_utterances(write(format_jsonl(row)))


def test_directory_of_splits_lists_them(write, tmp_path):
    write(TABLES["test.tsv"], "test.tsv")
    with pytest.raises(LFMMIError, match=r"one of its splits: .*test\.tsv"):
        read_utterances(tmp_path)


@pytest.mark.usefixtures("opened_file_count")
def test_channels_and_segments_are_read_at_the_rate_of_their_file(write):
    row = {"audio_filepath": "b.flac", "text": "go", "offset": 0, "duration": 0.25}
    rows = [row | {"channel_selector": selector} for selector in (0, [1], "average")]
    _, *cuts = read_utterances(write(format_jsonl(row | {"audio_filepath": "a.wav"}, *rows)))
    assert [cut.id for cut in cuts] == ["b-channel0", "b-channel1", "b"]
    expected = [(RAMP[:4000] * gain).tolist() for gain in (1, 0, 0.5)]
    assert [load_samples(cut, 16000) for cut in cuts] == expected
    assert cuts[0].load_audio().shape == (1, cuts[0].num_samples)


@pytest.mark.usefixtures("opened_file_count")
@pytest.mark.parametrize("milliseconds", [2000, 2])
def test_stated_durations_never_shorten_a_clip(write, milliseconds):
    write(f"clip\tduration[ms]\na.wav\t{milliseconds}\nb.flac\t300\n", "clip_durations.tsv")
    _, cut = read_utterances(write(TABLES["test.tsv"], "test.tsv"))
    assert load_samples(cut, 16000) == (RAMP / 2).tolist()


@pytest.mark.parametrize(
    ("fields", "size", "message"),
    [
        ({}, 0, "the file is empty"),
        ({}, 20, "as audio"),
        ({}, -400, "as audio"),
        ({"offset": 7}, None, "no samples after 7 s"),
        ({"channel_selector": 2}, None, r"only the channels \[0, 1\]"),
    ],
)
def test_bad_file_of_a_large_manifest_is_reported_before_training(
    write, tmp_path, monkeypatch, fields, size, message
):
    monkeypatch.setattr(segments, "_OPENED_FILE_COUNT", 1)
    write((tmp_path / "clips/b.flac").read_bytes()[:size], "bad.flac")
    row = {"audio_filepath": "a.wav", "text": "go", "duration": 1}
    cuts = read_utterances(write(format_jsonl(row, row | {"audio_filepath": "bad.flac"} | fields)))
    with pytest.raises(LFMMIError, match=f"'bad' cannot be loaded: .*bad.flac.*{message}"):
        require_audio(cuts)


def test_archive_entries_of_kaldi_and_espnet_are_read(write, tmp_path):
    wav, flac = ((tmp_path / "clips" / name).read_bytes() for name in ("a.wav", "b.flac"))
    first_entry = b"u " + wav + b"v "
    content = first_entry + b"AUDIO\x02" + len(flac).to_bytes(2, "little") + flac + b"w " + wav
    archive = write(content, "wav.ark")
    write(f"u {archive}:2\nv {archive}:{len(first_entry)}\n", "wav.scp")
    cuts = read_utterances(tmp_path, require_text=False)
    assert load_samples(cuts[0], 8000) == RAMP.tolist()
    assert load_samples(cuts[1], 16000) == (RAMP / 2).tolist()

    for suffix in b"", b"x ":  # A change of the archive invalidates the feature cache.
        write(content + suffix, "wav.ark")
        FeatureStore(cuts, FbankExtractor(8000, 20, 0.01), tmp_path / "cache")
    assert len(list((tmp_path / "cache").iterdir())) == 2
    write(f"u {archive}:1\n", "wav.scp")
    with pytest.raises(LFMMIError, match=r"wav.scp:1: .*no audio entry at byte 1"):
        read_utterances(tmp_path, require_text=False)


@pytest.fixture
def read_kaldi_text(write, tmp_path):
    def read_transcripts(content):
        write(f"u {tmp_path}/clips/a.wav\nv {tmp_path}/clips/b.flac\n", "wav.scp")
        write(content, "text")
        return list(map(get_transcript, read_utterances(tmp_path)))

    return read_transcripts


@pytest.mark.parametrize(
    "content",
    [
        "u room 12\nv stop\n",
        "u\troom 12\t3\nv\tstop\t120\n",
        "u room 12\t3\nv stop\n",
        "u\t0.5\t2.0\troom 12\nv\t0\t1\tstop\n",
    ],
)
def test_number_columns_of_kaldi_text_are_dropped(read_kaldi_text, content):
    assert read_kaldi_text(content) == ["room 12", "stop"]


@pytest.mark.parametrize("texts", [["CHANNEL 5", "VOLUME 10"], ["3 MEN", "2.5 MILES"]])
def test_numerals_in_kaldi_text_are_kept(read_kaldi_text, texts):
    assert read_kaldi_text("u {}\nv\t{}\n".format(*texts)) == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("u go on\nv stop\tnoisy\n", ":2: .*columns 'stop' and 'noisy'"),
        ("u\t你好\tchecked\nv\t再见\n", ":1: .*columns '你好' and 'checked'"),
        ("u go on 2\nv stop 1\n", ":1: .*could be a column of counts"),
        ("u 5 men 0.93\nv 7 up 0.5\n", ":1: .*'0.93', which could be a column"),
        ("u\tgo\ton\t30\nv\ton\t12\n", ":1: .*could be a column of counts"),
        ("u go on\nv stop # check this\n", ":2: .*could start a remark"),
    ],
)
def test_ambiguous_columns_of_kaldi_text_are_rejected(read_kaldi_text, content, message):
    with pytest.raises(LFMMIError, match=f"text{message}"):
        read_kaldi_text(content)
