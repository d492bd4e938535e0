import doctest
import io
import json
import shutil
import socket
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from language_cases import train_sentencepiece
from lhotse import CutSet
from recipe_cases import compose_config, train_recipe
from toy_model import ToyModel, create_loader, create_trainer, generate_corpus, load_events

from lfmmi_plugin import NgramLM, load_compiler
from lfmmi_plugin.recipes import an4, demo, fsdd
from lfmmi_plugin.recipes.cli.schema import ModelOptions
from lfmmi_plugin.recipes.data.download import fetch_zip
from lfmmi_plugin.recipes.data.features import FbankExtractor, FeatureStore, find_speech_end
from lfmmi_plugin.recipes.manifests import read_utterances
from lfmmi_plugin.recipes.networks.tdnn import Tdnn

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly read CutSet")

COMMAND = Path(sys.executable).with_name("lfmmi-train")


@pytest.fixture(scope="module")
def manifest_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    demo.prepare(str(directory), train=40, valid=6, test=5)
    return directory


@pytest.fixture
def corpus_overrides(manifest_directory, tmp_path):
    paths = [
        f"data.{split}={manifest_directory}/{split}.jsonl.gz"
        for split in ("train", "valid", "test")
    ]
    small_model = ["model.width=16", "lfmmi.callbacks.prefix_curves.utterances=1"]
    return ["recipe=manifests", f"out={tmp_path}", *paths, *small_model]


def test_manifests_recipe_trains_resumes_and_reruns(corpus_overrides, manifest_directory, tmp_path):
    train_recipe(*corpus_overrides, "trainer.max_epochs=1")
    train_recipe(*corpus_overrides, "trainer.max_epochs=3", "resume=last")
    assert len(load_events(tmp_path / "tensorboard/version_1").Scalars("val/wer")) == 2
    assert load_compiler(tmp_path / "checkpoints/best.ckpt").lexicon.characters
    assert len((tmp_path / "test.hyp").read_text().splitlines()) == 5

    original_files = {path: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()}
    train_recipe(*corpus_overrides, "trainer.max_epochs=1", "data.test=null")
    assert {path: path.read_bytes() for path in original_files} == original_files
    assert "test/wer" not in json.loads((tmp_path / "results.json").read_text())

    phones = [
        "lfmmi/compiler=lexicon",
        f"lfmmi.compiler.lexicon.path={manifest_directory}/lexicon.txt",
    ]
    with pytest.raises(SystemExit, match="other units"):
        train_recipe(*corpus_overrides, *phones, "resume=last")


def test_training_by_steps_saves_a_model_that_was_never_validated(corpus_overrides, tmp_path):
    limits = ["trainer.max_epochs=-1", "+trainer.max_steps=9", "trainer.check_val_every_n_epoch=50"]
    train_recipe(*corpus_overrides, *limits)
    for name in "best", "last":
        saved = torch.load(tmp_path / f"checkpoints/{name}.ckpt", weights_only=True)
        assert saved["global_step"] == 9
        assert 0 < saved["optimizer_states"][0]["param_groups"][0]["lr"] < 1e-3
    for override in "model.width=24", "features.frame_shift=0.02":
        with pytest.raises(SystemExit, match=f"requires {override.partition('=')[0]}"):
            train_recipe(*corpus_overrides, "resume=last", override)


@pytest.mark.parametrize(
    "override",
    [
        "data.valid=null",
        "+trainer.bogus=1",
        "+trainer.logger=false",
        "lfmmi.callbacks.rescoring=null",
    ],
)
def test_unsupported_options_fail_before_training(corpus_overrides, override):
    with pytest.raises(SystemExit, match=override.lstrip("+").partition("=")[0]):
        train_recipe(*corpus_overrides, override)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("recipe=manifests", "data.train=..."),
        ("recipe=fsdd out=x", "set data.root=... on"),
        ("recipe=demo out=x trainer.max_epoch=1", "max_epoch"),
        ("recipe=an4 out=x data.root=nowhere", "not the AN4 corpus"),
        ("recipe=manifests out=x data.train=absent.jsonl data.valid=b", "absent.jsonl"),
        ("-m recipe=demo out=x seed=1,2 trainer.devices=2", "sweep"),
    ],
)
def test_user_errors_exit_without_a_traceback(tmp_path, overrides, message):
    process = subprocess.run(
        [COMMAND, *overrides.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode != 0
    assert message in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_help_does_not_import_torch(command):
    module = f"lfmmi_plugin.recipes.cli.{command}"
    options = ["recipe=demo"] * (command == "train")
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", module, *options, "--help"],
        capture_output=True,
        text=True,
    )
    assert "allow_commands: false" in process.stdout
    assert "torch" not in process.stderr.split()


@pytest.mark.parametrize("function", [demo.prepare, read_utterances])
def test_doctests_pass(function):
    assert doctest.testmod(sys.modules[function.__module__]).failed == 0


def test_config_groups_work_in_an_external_hydra_app(tmp_path, write):
    lexicon = write("go G O\nno N O\non O N\non A N\n")
    write(
        "defaults:\n"
        "  - lfmmi/compiler: lexicon\n"
        "  - lfmmi/loss: default\n"
        "  - lfmmi/callbacks/prefix_curves: default\n"
        "  - lfmmi/callbacks/rescoring: default\n"
        "  - _self_\n"
        "hydra: {searchpath: ['pkg://lfmmi_plugin.configs']}\n",
        "config.yaml",
    )
    overrides = [f"compiler.lexicon.path={lexicon}", "callbacks.prefix_curves.utterances=[utt1]"]
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        config = compose("config", [f"lfmmi.{override}" for override in overrides]).lfmmi
    compiler = instantiate(config.compiler)(["go on", "no"])
    model = ToyModel(compiler, initial_logit=15.0)
    model.loss = instantiate(config.loss, compiler=compiler)
    callbacks = instantiate(config.callbacks).values()
    (logged,) = create_trainer(tmp_path, *callbacks).validate(
        model, create_loader(generate_corpus(4))
    )
    assert logged["val/wer"] == 0
    assert "val/curves/utterance_utt1" in load_events(tmp_path / "events").Tags()["images"]


def test_tdnn_has_a_fixed_look_ahead_and_is_batch_independent():
    options = ModelOptions(
        channels=2, width=8, subsampling=3, dilations=[1, 2], look_ahead=[1, 2], dropout=0.5
    )
    net = Tdnn(4, 3, options).eval()
    inputs = torch.randn(2, 90, 4)
    full_scores, lengths = net(inputs, torch.tensor([90, 31]))
    assert lengths.tolist() == [30, 11]
    torch.testing.assert_close(net(inputs[1:, :31], torch.tensor([31]))[0][0], full_scores[1, :11])
    prefix_scores, _ = net(inputs[:1, :60], torch.tensor([60]))
    assert (
        torch.isclose(prefix_scores[0], full_scores[0, :20], atol=1e-5).all(dim=1).tolist()
        == [True] * 15 + [False] * 5
    )


def test_feature_cache_is_invalidated_by_changed_audio_and_settings(tmp_path):
    demo.prepare(str(tmp_path), train=2, valid=1, test=1)
    cuts, cache = read_utterances(tmp_path / "train.jsonl.gz"), tmp_path / "cache"

    def load_features(bins=20):
        return FeatureStore(cuts, FbankExtractor(16000, bins, 0.01), cache).load_inputs(
            [cuts[1].id]
        )[0]

    original = load_features()
    assert np.array_equal(load_features(), original)
    assert len(list(cache.iterdir())) == 1
    assert load_features(bins=30).shape == (len(original), 30)
    soundfile.write(cuts[1].recording.sources[0].source, cuts[1].load_audio()[0] / 2, 16000)
    assert (original - load_features()).mean() == pytest.approx(np.log(4), abs=0.05)


def test_each_supervision_becomes_an_utterance(data, monkeypatch):
    monkeypatch.chdir(data / "manifests/lhotse")
    path = "test/fixtures/ami/cuts.json"
    cuts, (source_cut,) = read_utterances(path), CutSet.from_file(path)
    assert [(c.id, c.duration) for c in cuts] == [
        (s.id, s.duration) for s in source_cut.supervisions
    ]
    assert len(FbankExtractor(16000, 40, 0.01)(cuts[1])) == round(100 * cuts[1].duration)
    with pytest.raises(ValueError, match="not a CutSet"):
        read_utterances("test/fixtures/supervision.json")


def test_an4_holds_out_speakers(data, tmp_path):
    an4.prepare(str(tmp_path), root=str(data / "an4"))
    splits = [read_utterances(tmp_path / f"{name}.jsonl.gz") for name in ("train", "valid", "test")]
    speakers = [{cut.supervisions[0].speaker for cut in cuts} for cuts in splits]
    assert [len(splits[0]) + len(splits[1]), len(splits[2])] == [948, 130]
    assert [len(split_speakers) for split_speakers in speakers] == [67, 7, 10]
    assert len(set.union(*speakers)) == 84
    assert sum(len(cut.supervisions[0].text.split()) for cut in splits[2]) == 773
    assert splits[2][0].id == "an406-fcaw-b"


@pytest.mark.slow
def test_an4_learns(data, tmp_path):
    train_recipe(
        "recipe=an4",
        f"data.root={data / 'an4'}",
        f"out={tmp_path}",
        "trainer.max_epochs=10",
        "trainer.check_val_every_n_epoch=10",
        "data.test=null",
    )
    assert json.loads((tmp_path / "results.json").read_text())["val/wer"] < 0.3


def test_an4_tail_appends_background_noise(data, tmp_path):
    an4.prepare(str(tmp_path), root=str(data / "an4"), tail=2.0)
    cut, extractor = read_utterances(tmp_path / "test.jsonl.gz")[0], FbankExtractor(16000, 40, 0.01)
    assert cut.id == "an406-fcaw-b"
    assert 2.0 < cut.duration - find_speech_end(extractor(cut), 0.01) < 2.4


def test_fsdd_splits(data, tmp_path):
    def prepare_splits(**options):
        fsdd.prepare(str(tmp_path), str(data / "fsdd"), **options)
        names = "train", "valid", "test"
        return [CutSet.from_file(tmp_path / f"{name}.jsonl.gz").to_eager() for name in names]

    train, valid, test = prepare_splits()
    assert [len(train), len(valid), len(test)] == [2280, 420, 300]
    assert {cut.id[-2:] for cut in test} == {f"_{index}" for index in range(5)}
    assert test["7_theo_3"].supervisions[0].text == "seven"
    *training_splits, test = prepare_splits(test_speaker="theo")
    assert (test.speakers, len(test)) == ({"theo"}, 500)
    assert "theo" not in training_splits[0].speakers | training_splits[1].speakers
    train, valid, test = (
        {x.supervisions[0].text for x in cuts} for cuts in prepare_splits(left_out=["two"], noise=3)
    )
    assert (train - valid, test - valid) == ({""}, {"two"})
    with pytest.raises(ValueError, match="left_out must list digits"):
        prepare_splits(left_out=[2])
    with pytest.raises(ValueError, match="has no clips"):
        fsdd.prepare(str(tmp_path), str(tmp_path))


@pytest.mark.slow
def test_fsdd_learns_to_exit_early(data, tmp_path):
    fast_overrides = (
        "trainer.max_epochs=6",
        "model.width=128",
        "model.channels=16",
        "prepare.noise=50",
        "prepare.non_words=60",
    )
    budget = "lfmmi.callbacks.early_exit.error_budget=0.03"
    train_recipe(
        "recipe=fsdd", f"data.root={data / 'fsdd'}", f"out={tmp_path}", *fast_overrides, budget
    )
    rows = [line.split("\t") for line in (tmp_path / "exits.tsv").read_text().splitlines()[1:]]
    digits = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    assert sum(words == digits[int(name[0])] for name, _, _, words in rows) > 270
    assert sum(float(row[1]) for row in rows) < 0.7 * sum(float(row[2]) for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("topology", ["hmm", "chain"])
def test_the_demo_learns_under_every_topology(topology, tmp_path):
    options = [f"lfmmi.compiler.topology={topology}", "lfmmi.compiler.silence=SIL"]
    fast_overrides = [
        "validate_first=false",
        "trainer.max_epochs=10",
        "trainer.check_val_every_n_epoch=10",
        "data.test=null",
    ]
    train_recipe("recipe=demo", f"out={tmp_path}", *options, *fast_overrides)
    assert json.loads((tmp_path / "results.json").read_text())["val/wer"] < 0.05


@pytest.mark.parametrize(
    "overrides",
    [
        "lfmmi/compiler=grammar",
        "lfmmi/compiler=characters lfmmi.compiler.level=word lfmmi.compiler.max_ngrams=2",
        "lfmmi/compiler=lang lfmmi.compiler.lexicon.folder={0}",
        "lfmmi/compiler=sentencepiece lfmmi.compiler.lexicon.path={0}/pieces",
        "lfmmi/compiler=arpa lfmmi.compiler.lexicon.path={0}/lexicon.txt "
        "lfmmi.compiler.word_lm={0}/lm",
    ],
)
def test_every_compiler_config_builds_a_working_loss(overrides, tmp_path, write):
    write("turn t\non o n\n", "lexicon.txt")
    write("<blk> 0\nt 1\no 2\nn 3\n", "tokens.txt")
    train_sentencepiece(tmp_path / "pieces")
    NgramLM.estimate([["turn", "on"]], 2).to_arpa(tmp_path / "lm")
    config = compose_config("train", "recipe=manifests", *overrides.format(tmp_path).split()).lfmmi
    compiler = instantiate(config.compiler)
    compiler = compiler(["turn on"]) if callable(compiler) else compiler
    loss = instantiate(config.loss, compiler=compiler, ctc_warmup=0)
    assert loss(torch.zeros(1, 20, loss.compiler.num_outputs), [20], ["turn on"]).feasible.all()


@pytest.fixture
def server_url(tmp_path):
    """The URL of a local server for the files in `tmp_path`."""
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_an4_is_downloaded_once_without_root(tmp_path, server_url, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    audio = io.BytesIO()
    soundfile.write(audio, np.zeros(1600), 16000, format="wav")
    with zipfile.ZipFile(tmp_path / "an4.zip", "w") as archive:
        archive.writestr("top/etc/an4.dic", "GO G OW\n")
        for part in "train", "test":
            archive.writestr(f"top/etc/an4_{part}.fileids", f"{part}/s/{part}1\n")
            archive.writestr(f"top/etc/an4_{part}.transcription", f"<s> GO </s> ({part}1)\n")
            archive.writestr(f"top/wav/{part}/s/{part}1.wav", audio.getvalue())
    for _ in range(2):
        an4.prepare(str(tmp_path / "out"), url=f"{server_url}/an4.zip")
        (cut,) = read_utterances(tmp_path / "out/train.jsonl.gz")
        assert (cut.supervisions[0].text, cut.load_audio().size) == ("GO", 1600)
        (tmp_path / "an4.zip").unlink(missing_ok=True)


@pytest.mark.parametrize("name", ["absent.zip", "cut.zip"])
def test_failed_download_leaves_no_files(tmp_path, server_url, write, name):
    archive_path = Path(
        shutil.make_archive(str(tmp_path / "complete"), "zip", Path(__file__).parents[1], "stored")
    )
    write(archive_path.read_bytes()[:-30], "cut.zip")
    with pytest.raises(ValueError, match="Could not fetch"):
        fetch_zip(f"{server_url}/{name}", tmp_path / "cache/corpus")
    assert not list((tmp_path / "cache").iterdir())


def test_download_times_out_on_a_stalled_server(tmp_path, monkeypatch):
    monkeypatch.setattr("lfmmi_plugin.recipes.data.download._TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as stalled_server:
        url = f"http://127.0.0.1:{stalled_server.getsockname()[1]}/corpus.zip"
        with pytest.raises(ValueError, match=r"Could not fetch .*timed out"):
            fetch_zip(url, tmp_path / "corpus")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["../up", "top/../../../up", "top\\..\\..\\up", "{}/up"])
def test_archive_with_path_traversal_is_rejected(tmp_path, server_url, name):
    with zipfile.ZipFile(tmp_path / "corpus.zip", "w") as archive:
        archive.writestr("top/file", "")
        archive.writestr(name.format(tmp_path), "")
    with pytest.raises(ValueError, match="points outside the archive"):
        fetch_zip(f"{server_url}/corpus.zip", tmp_path / "cache/corpus")
    assert {path.name for path in tmp_path.rglob("*")} == {"corpus.zip", "cache"}


@pytest.mark.parametrize("fault", ["hang up", "garble"])
def test_interrupted_or_corrupt_download_can_be_retried(tmp_path, server_url, monkeypatch, fault):
    with zipfile.ZipFile(tmp_path / "corpus.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("top/file", "words " * 999)

    def send_corrupt_file(handler, source, connection):
        content = source.read()
        connection.write(
            content[:60] if fault == "hang up" else content[:38] + b"\xff" + content[39:]
        )

    with monkeypatch.context() as patch:
        patch.setattr(SimpleHTTPRequestHandler, "copyfile", send_corrupt_file)
        with pytest.raises(ValueError, match="Could not fetch"):
            fetch_zip(f"{server_url}/corpus.zip", tmp_path / "cache/corpus")
    assert not list((tmp_path / "cache").iterdir())
    directory = fetch_zip(f"{server_url}/corpus.zip", tmp_path / "cache/corpus")
    assert (directory / "file").read_text() == "words " * 999
