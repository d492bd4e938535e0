"""Reading lhotse manifests in every file format and encoding."""

import bz2
import gzip
import json
import shutil

import pytest
import yaml
from lhotse import CutSet, load_manifest
from manifest_cases import CUTS, JSONL

from lfmmi_plugin.recipes.manifests import read_utterances

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*eagerly read CutSet", "ignore:.*bash command", "ignore:.*earlier than v0.8"
)


MANIFEST_VARIANTS = {
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", " \r\n\r\n"),
    "joined.jsonl": JSONL.replace('{"id": "cut', '\ufeff{"id": "cut'),
    "comments.jsonl": "# my cuts\n" + JSONL,
    "lines.json": JSONL,
    "array.json": "\ufeff" + json.dumps(CUTS, indent=2),
    "array.jsonl": json.dumps(CUTS),
    "cuts.jsonl.gz": gzip.compress(JSONL.encode()),
    "cuts.jsonl.bz2": bz2.compress(JSONL.encode()),
    "cuts.yaml": yaml.safe_dump(CUTS),
}


def summarise_cuts(cuts):
    return [(c.id, c.start, c.duration, c.supervisions[0].text) for c in cuts]


@pytest.mark.parametrize("name", MANIFEST_VARIANTS)
def test_manifest_encodings_and_formats_give_the_same_cuts(write, name):
    cuts = read_utterances(write(MANIFEST_VARIANTS[name], name))
    assert summarise_cuts(cuts) == [("u", 0.5, 1.25, "go é"), ("v", 2.5, 1.25, "你好")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ": no cut has a supervision"),
        (JSONL[:-30], ":2: .*truncated"),
        ("\n" + json.dumps(CUTS, indent=1).replace('"start": 0,', '"start": 0'), ":6: .*JSON"),
        (JSONL.encode("utf-16"), ":1: .*UTF-8"),
        ('{"wav": "a.wav", "txt": "go"}', ":1: the manifest is not a CutSet"),
        (JSONL + JSONL.replace("go", "no"), ":3: two utterances have the id 'u'"),
        (JSONL + JSONL.replace("0.5", "0.6"), ":3: two utterances have the id 'u'"),
        (JSONL.replace('"go é"', "7"), ":1: the supervision 'u' has no text"),
        (JSONL.replace("1.25", "NaN"), ":1: .*'u' must have .* start=0.5 and duration=nan"),
        (JSONL.replace("0.5", "2.5"), ":1: .*'u' lies outside"),
        (JSONL.replace('"text"', '"txt"'), ":1: the cut 'cut-u' is malformed .*txt"),
    ],
)
def test_malformed_manifests_report_their_line(write, content, message):
    with pytest.raises(ValueError, match=f"file.txt{message}"):
        read_utterances(write(content))


@pytest.mark.parametrize(("start", "expected_span"), [("1.0", (3, 1)), ("-0.25", (2, 1))])
def test_supervision_slightly_beyond_its_cut_is_trimmed(write, start, expected_span):
    assert summarise_cuts(read_utterances(write(JSONL.replace("0.5", start))))[1] == (
        "v",
        *expected_span,
        "你好",
    )


@pytest.fixture
def fixture_directory(data, monkeypatch):
    monkeypatch.chdir(data / "manifests/lhotse")
    return data / "manifests/lhotse/test/fixtures"


@pytest.mark.parametrize(
    "name",
    [
        "ami/cuts.json",
        "ljspeech/cuts.json",
        "libri/cuts.json",
        "mix_cut_test/overlayed_audio_cut_manifest.json",
        "lsmix/cuts.000000.jsonl.gz",
    ],
)
def test_lhotse_fixture_cuts_keep_their_texts_and_durations(fixture_directory, name):
    supervisions = [
        supervision
        for cut in load_manifest(fixture_directory / name)
        for supervision in cut.supervisions
    ]
    cuts = read_utterances(fixture_directory / name)
    assert {c.id: c.supervisions[0].text for c in cuts} == {s.id: s.text for s in supervisions}
    durations = {s.id: s.duration for s in supervisions}
    assert {c.id: c.duration for c in cuts} == pytest.approx(durations, abs=1e-3)


def test_cut_with_only_features_is_read(fixture_directory):
    (cut,) = read_utterances(fixture_directory / "libri/cuts_no_recording.json", require_text=False)
    assert cut.load_features().shape == (1000, 40)


@pytest.mark.parametrize(
    "name",
    [
        "audio.json",
        "supervision.json",
        "ami/ES2011a_sups.jsonl.gz",
        "mini_librispeech2/lhotse/recordings.jsonl.gz",
        "mini_librispeech2/lhotse/supervisions.jsonl.gz",
    ],
)
def test_non_cut_manifests_are_rejected_with_the_conversion_command(fixture_directory, name):
    with pytest.raises(ValueError, match=r"not a CutSet.*lhotse cut simple"):
        read_utterances(fixture_directory / name)


def test_cuts_built_from_recordings_and_supervisions_are_read(fixture_directory, tmp_path):
    directory = fixture_directory / "mini_librispeech2/lhotse"
    recordings, supervisions = (
        load_manifest(directory / f"{stem}.jsonl.gz") for stem in ("recordings", "supervisions")
    )
    CutSet.from_manifests(recordings, supervisions).to_file(tmp_path / "cuts.jsonl")
    with pytest.warns(UserWarning, match="extends 0.98 s beyond its cut"):
        cuts = read_utterances(tmp_path / "cuts.jsonl", allow_commands=True)
    assert {c.id: c.supervisions[0].text for c in cuts} == {s.id: s.text for s in supervisions}


@pytest.mark.skipif(not shutil.which("sox"), reason="its wav.scp runs sox")
def test_data_directory_with_pipe_commands_is_read(fixture_directory):
    with pytest.warns(UserWarning, match="segments:1: .* ends at 19.89 s"):
        cuts = read_utterances(fixture_directory / "mini_librispeech2", allow_commands=True)
    assert (len(cuts), cuts[0].start, cuts[0].duration) == (3, 1, pytest.approx(18.89))
