"""Augmented CutSets, Shar, NeMo manifests, shell commands, batching, and CTM output."""

import json
import pickle
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import toy_model
from lhotse import CutSet, Fbank, Recording, SupervisionSegment
from lhotse.features.io import NumpyFilesWriter
from lhotse.shar import SharWriter
from manifest_cases import CUTS, JSONL
from recipe_cases import compose_config

from lfmmi_plugin import Hypothesis
from lfmmi_plugin.decoding import outputs
from lfmmi_plugin.decoding.outputs import SegmentLocation
from lfmmi_plugin.recipes.data import features
from lfmmi_plugin.recipes.data.audio import WaveformExtractor
from lfmmi_plugin.recipes.data.batches import CutsDataModule
from lfmmi_plugin.recipes.data.features import AudioStore, FbankExtractor, FeatureStore
from lfmmi_plugin.recipes.manifests import get_transcript, read_utterances
from lfmmi_plugin.recipes.manifests.locations import locate_cuts

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly read CutSet", "ignore:Found cut with")

EXTRACTOR = FbankExtractor(16000, 80, 0.01)


def write_noise_recording(path, seconds, seed=0):
    path.parent.mkdir(exist_ok=True)
    samples = np.random.default_rng(seed).uniform(-0.3, 0.3, round(16000 * seconds))
    soundfile.write(path, samples, 16000)
    return Recording.from_file(path)


@pytest.fixture
def talk_cuts(tmp_path):
    """Two cuts of one recording, whose utterances start at 0.25 s and 2.25 s."""
    full_cut = write_noise_recording(tmp_path / "talk.wav", 4).to_cut()
    return CutSet.from_cuts(
        replace(
            full_cut.truncate(offset=start, duration=2),
            id=f"cut.{name}",
            supervisions=[SupervisionSegment(name, "talk", 0.25, 1.5, text=text)],
        )
        for name, start, text in [("u", 0, "go"), ("v", 2, "no")]
    )


def round_trip_cuts(cuts, directory):
    cuts.to_file(directory / "cuts.jsonl")
    return read_utterances(directory / "cuts.jsonl")


@pytest.mark.parametrize(
    "copy_method", ["repeat", "repeat with ids", "mix", "mix with ids", "music"]
)
def test_copies_of_an_utterance_are_numbered(talk_cuts, tmp_path, copy_method):
    hum = write_noise_recording(tmp_path / "hum.wav", 3, seed=1).to_cut()
    if copy_method == "music":  # MUSAN's music has supervisions without text.
        hum.supervisions = [SupervisionSegment("tune", "hum", 0, 3)]
    if copy_method.startswith("repeat"):
        doubled = talk_cuts.repeat(2, preserve_id="ids" in copy_method)
    else:
        doubled = talk_cuts + talk_cuts.mix(
            CutSet([hum]), preserve_id="left" if "ids" in copy_method else None
        )
    cuts = round_trip_cuts(doubled, tmp_path)
    actual = [(cut.id, cut.supervisions[0].id, get_transcript(cut)) for cut in cuts]
    assert actual == [
        ("u", "u", "go"),
        ("v", "v", "no"),
        ("u#2", "u#2", "go"),
        ("v#2", "v#2", "no"),
    ]
    assert list(locate_cuts(cuts).values()) == [
        SegmentLocation(recording, "1", start)
        for recording in ("talk", "talk#2")
        for start in (0.25, 2.25)
    ]
    clean, copy = FeatureStore(cuts, EXTRACTOR, tmp_path / "cache").load_inputs(["v", "v#2"])
    assert clean.shape == copy.shape == (150, 80)
    assert np.array_equal(clean, copy) == copy_method.startswith("repeat")
    FeatureStore(read_utterances(tmp_path / "cuts.jsonl"), EXTRACTOR, tmp_path / "cache")
    assert len(list((tmp_path / "cache").iterdir())) == 1


@pytest.mark.parametrize("fields", [{"recording": "flac"}, {"features": "numpy"}])
def test_shar_data_is_loaded_lazily_and_damage_is_reported(talk_cuts, tmp_path, fields):
    if "features" in fields:
        stored = talk_cuts.compute_and_store_features(
            Fbank(), tmp_path / "feats", storage_type=NumpyFilesWriter, progress_bar=False
        )
        talk_cuts = stored.drop_recordings()
    (directory := tmp_path / "shar").mkdir()
    talk_cuts.to_shar(directory, fields, shard_size=1)
    cuts, reference_cuts = read_utterances(directory), round_trip_cuts(talk_cuts, tmp_path)
    assert [(cut.id, get_transcript(cut)) for cut in cuts] == [("u", "go"), ("v", "no")]
    actual = FeatureStore(cuts, EXTRACTOR, tmp_path / "cache").load_inputs(["u", "v"])
    np.testing.assert_allclose(actual, list(map(EXTRACTOR, reference_cuts)), atol=1e-3)
    assert len(json.dumps(cuts[0].to_dict())) < 2000  # The cut does not embed its audio.
    assert [cut.id for cut in read_utterances(directory / "cuts.000001.jsonl.gz")] == ["v"]

    archive = directory / f"{next(iter(fields))}.000001.tar"
    archive.write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(ValueError, match=f"{archive.name}.* again"):
        read_utterances(directory)
    archive.unlink()
    with pytest.raises(ValueError, match=f"'v' cannot be loaded.*{archive.name}"):
        EXTRACTOR(read_utterances(directory)[1])


@pytest.mark.filterwarnings("error:.*index")
@pytest.mark.parametrize(("compressed", "suffix"), [(False, ".idx"), (True, ".gzidx")])
def test_shar_index_files_are_not_read_as_manifests(talk_cuts, tmp_path, compressed, suffix):
    (directory := tmp_path / "shar").mkdir()
    options = {"shard_size": 1, "compress_jsonl": compressed, "create_index": True}
    with SharWriter(directory, {"recording": "flac"}, **options) as writer:
        for cut in talk_cuts:
            writer.write(cut)
    assert len(list(directory.glob(f"cuts.*{suffix}"))) == 2
    cuts = read_utterances(directory)
    assert [(cut.id, get_transcript(cut)) for cut in cuts] == [("u", "go"), ("v", "no")]
    expected = list(map(EXTRACTOR, round_trip_cuts(talk_cuts, tmp_path)))
    np.testing.assert_allclose(list(map(EXTRACTOR, cuts)), expected, atol=1e-3)


def test_nemo_manifest_entries_become_cuts(tmp_path, write):
    for name in "long.wav", "a/1.wav", "b/1.wav":
        write_noise_recording(tmp_path / name, 2)
    entries = [
        {"audio_filepath": "long.wav", "offset": 1.25, "duration": 0.5, "text": "é"},
        {"audio_filepath": "long.wav", "offset": 0, "duration": 1, "text": "go"},
        {"audio_filepath": "a/1.wav", "duration": 2.01, "text": "no", "lang": "en"},
        {"audio_filepath": str(tmp_path / "b/1.wav"), "duration": None, "text": ""},
    ]
    cuts = read_utterances(write("\n".join(map(json.dumps, entries)), "train.json"))
    assert [(cut.id, cut.start, cut.duration, get_transcript(cut)) for cut in cuts] == [
        ("long-00001250-00001750", 1.25, 0.5, "é"),
        ("long-00000000-00001000", 0, 1, "go"),
        (f"{tmp_path}/a/1.wav", 0, 2, "no"),
        (f"{tmp_path}/b/1.wav", 0, 2, ""),
    ]
    expected = soundfile.read(tmp_path / "long.wav")[0][20000:28000]
    assert np.array_equal(cuts[0].load_audio()[0], expected)
    (cut,) = read_utterances(write('{"audio_filepath": "long.wav"}'), require_text=False)
    assert (cut.id, get_transcript(cut)) == ("long", None)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"audio_filepath": "absent.wav"}, "audio_filepath='absent.wav' does not exist"),
        ({"audio_filepath": "file.txt"}, "cannot read .* as audio"),
        ({"audio_filepath": None}, 'a string "audio_filepath"'),
        ({"text": None}, 'a string "text"'),
        ({"duration": "1,5"}, "unquoted number of seconds"),
        ({"offset": 7}, "ends at 1 s"),
    ],
)
def test_nemo_manifest_errors_report_their_line(tmp_path, write, entry, message):
    write_noise_recording(tmp_path / "a.wav", 1)
    valid_entry = {"audio_filepath": "a.wav", "text": "go"}
    with pytest.raises(ValueError, match=f"file.txt:2: .*{message}"):
        read_utterances(write(f"{json.dumps(valid_entry)}\n{json.dumps(valid_entry | entry)}"))


@pytest.mark.parametrize(
    "source",
    [
        {"type": "command", "source": "touch ran"},
        {"type": "url", "source": "pipe:touch ran"},
        {"type": "file", "source": "a;touch ran;.sph"},
        {"storage_type": "numpy_files", "storage_path": "pipe:touch ran", "storage_key": "a"},
        {"storage_type": "kaldiio", "storage_path": "touch ran |", "storage_key": "a"},
    ],
)
def test_manifest_with_a_shell_command_is_rejected(write, source):
    recording = CUTS[0]["recording"] | {"sources": [source]}
    inner = CUTS[0] | ({"recording": recording} if "type" in source else {"features": source})
    for cut in inner, {"id": "mix", "type": "MixedCut", "tracks": [{"cut": inner}]}:
        with pytest.raises(ValueError, match=r"txt:3: .*command .*touch ran.*allow_commands=true"):
            read_utterances(write(JSONL + json.dumps(cut)))


def test_wav_scp_commands_do_not_run_without_allow_commands(tmp_path, write):
    write_noise_recording(tmp_path / "a.wav", 1)
    write(f"u {tmp_path}/a.wav\nv touch {tmp_path}/ran |\nw touch {tmp_path}/ran2 |\n", "wav.scp")
    with pytest.raises(ValueError, match=r"wav.scp:2: .*command 'touch .*/ran'"):
        read_utterances(tmp_path, require_text=False)
    assert not list(tmp_path.glob("ran*"))


def test_version_1_feature_cache_is_reused(talk_cuts, tmp_path):
    cuts, cache = round_trip_cuts(talk_cuts, tmp_path), tmp_path / "cache"
    FeatureStore(cuts, EXTRACTOR, cache)
    (directory,) = cache.iterdir()
    modification_time = (directory / "frames.f32").stat().st_mtime_ns
    directory.rename(
        cache / features._compute_cache_key(1, EXTRACTOR, [cut.to_dict() for cut in cuts])
    )
    FeatureStore(cuts, EXTRACTOR, cache)
    assert list(cache.iterdir()) == [directory]
    assert (directory / "frames.f32").stat().st_mtime_ns == modification_time


def test_an_epoch_is_shuffled_beyond_the_samplers_buffer(write, monkeypatch):
    monkeypatch.setattr("lfmmi_plugin.recipes.data.batches._SHUFFLE_BUFFER_SIZE", 100)
    lines = (
        json.dumps(CUTS[0]).replace('"u"', f'"{i}"').replace("1.25", str(1 + i % 40 / 100))
        for i in range(800)
    )
    manifest = write("\n".join(lines))
    overrides = f"data.train={manifest}", "data.valid=null", "data.batch_seconds=5"
    data = CutsDataModule(compose_config("train", "recipe=manifests", *overrides).data)
    first, second = (
        [int(x) for ids in data.sample_batches("train", n) for x in ids] for n in (0, 1)
    )
    assert sorted(first) == list(range(800))
    assert abs(np.corrcoef(first, range(800))[0, 1]) < 0.2
    assert len({*first[:100]} & {*second[:100]}) < 40


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_worker_receives_only_the_cuts_of_its_batch(talk_cuts, tmp_path, is_cached):
    cuts = round_trip_cuts(talk_cuts.repeat(100), tmp_path)
    overrides = f"data.train={tmp_path}/cuts.jsonl", "data.valid=null", "data.batch_seconds=3"
    data = CutsDataModule(compose_config("train", "recipe=manifests", *overrides).data)
    store = (
        FeatureStore(cuts, EXTRACTOR, tmp_path)
        if is_cached
        else AudioStore(cuts, WaveformExtractor(8000))
    )
    data.stores, data.trainer = {"train": store}, toy_model.create_trainer(tmp_path)
    loader = data.train_dataloader()
    message = pickle.dumps((loader.dataset, loader.collate_fn, next(iter(loader.sampler))))
    assert len(message) < len(pickle.dumps(store)) / 5
    dataset, _, request = pickle.loads(message)
    batch = dataset[request]
    assert batch["ids"] == data.sample_batches("train", 0)[0]
    assert batch["texts"] == [data.texts["train"][name] for name in batch["ids"]]
    np.testing.assert_array_equal(batch["inputs"], store.load_inputs(batch["ids"]))


def create_hypothesis(*words):
    return Hypothesis(
        list(words), [(i / 2, i / 2 + 0.25) for i in range(len(words))], [1] * len(words), 0, 0
    )


def test_ids_do_not_collide(tmp_path):
    words_by_id = {"a b": "one", "a_b": "two", "a\tb": "three", "c d": "four"}
    expected = {"a_b#3": "one", "a_b": "two", "a_b#2": "three", "c_d": "four"}
    hypotheses = {name: create_hypothesis(word) for name, word in words_by_id.items()}
    files = outputs.ResultFiles(tmp_path / "x", ["hyp", "ctm"])
    files.write_hypotheses({name: [word] for name, word in words_by_id.items()}, hypotheses, None)
    for name, column in ("x.hyp", 1), ("x.ctm", 4):
        rows = map(str.split, (tmp_path / name).read_text().splitlines())
        assert {row[0]: row[column] for row in rows} == expected


@pytest.fixture
def ctm_path(tmp_path):
    """A CTM file for three utterances of one recording, whose ids are not in time order."""
    hypotheses = {
        "a": create_hypothesis("late"),
        "b b": create_hypothesis("go", "on"),
        "c": create_hypothesis("no"),
    }
    locations = {
        "a": SegmentLocation("r", "1", 10),
        "b b": SegmentLocation("r", "1", 2),
        "c": SegmentLocation("r", "2", 1),
    }
    outputs.write_ctm(path := tmp_path / "placed.ctm", hypotheses, locations)
    return path


def test_ctm_file_is_sorted_and_uses_recording_times(ctm_path):
    assert ctm_path.read_text().splitlines() == [
        "r 1 2.000 0.250 go 1.000",
        "r 1 2.500 0.250 on 1.000",
        "r 1 10.000 0.250 late 1.000",
        "r 2 1.000 0.250 no 1.000",
    ]


@pytest.mark.skipif(not shutil.which("sclite"), reason="NIST's sclite is not on the path")
def test_sclite_scores_a_ctm_file(ctm_path, write):
    stm = write("r 1 ann 2 4 go on\nr 1 ann 10 11 late\nr 2 bob 1 2 no\n")
    command = ["sclite", "-r", stm, "stm", "-h", ctm_path, "ctm", "-o", "dtl", "stdout"]
    assert "Percent Word Accuracy     =  100.0%" in subprocess.check_output(command, text=True)
