"""Kaldi data directories and the corpora that lhotse prepares, mostly with synthetic tones."""

import shutil

import numpy as np
import pytest
import sentencepiece
import soundfile
from recipe_cases import evaluate_checkpoint, train_recipe

from lfmmi_plugin import LFMMIError, load_compiler
from lfmmi_plugin.recipes import speechocean
from lfmmi_plugin.recipes.manifests import read_utterances

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly read CutSet", "ignore:.*bash command")

RAMP = np.arange(16000, dtype=np.int16)  # two seconds at 8 kHz; each sample equals its index


def train_without_curves(output_directory, *overrides):
    return train_recipe(f"out={output_directory}", *overrides, "lfmmi.callbacks.prefix_curves=null")


def write_tones(path, bits, rate):
    """Write a low or a high tone for each of `bits` to `path`, separated by silence."""
    times = np.arange(rate // 6) / rate
    segments = [
        segment
        for bit in bits
        for segment in (0 * times, np.sin(2 * np.pi * 600 * (1 + bit) * times))
    ]
    audio = 0.3 * np.concatenate([*segments, 0 * times])
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio + np.random.default_rng(bits).normal(0, 0.01, len(audio)), rate)


def read_ids(path):
    return [line.split()[0] for line in path.read_text().splitlines()]


@pytest.fixture
def write_kaldi_directory(tmp_path, write, monkeypatch):
    """A function that writes a data directory, which may refer to `a b.wav` and `stereo.flac`."""
    monkeypatch.chdir(tmp_path)
    soundfile.write("a b.wav", RAMP, 8000)
    soundfile.write("stereo.flac", np.stack([RAMP, -RAMP], axis=1), 16000)

    def write_files(wav, **files):
        for name, content in {"wav.scp": wav, **files}.items():
            write(content, name)
        return str(tmp_path)

    return write_files


def load_samples(cut):
    return (cut.load_audio() * 32768).tolist()


def test_segments_of_files_pipes_and_channels(write_kaldi_directory):
    directory = write_kaldi_directory(
        "file a b.wav\npipe\tcat 'a b.wav' |\r\n\nstereo stereo.flac\nunused absent.wav\n",
        segments="u1 file 0.5 1.25\nu2 pipe 1 -1\nu3 pipe 0 2.3\nu4 stereo .5 1 1\nu5 stereo 0 1\n",
        text="\ufeffu2 b  c\nu1 é\nu3\nu4 d\nu5 e\n",
        utt2spk="u1 ann\n",
    )
    cuts = read_utterances(directory, allow_commands=True)
    annotations = [(cut.id, cut.supervisions[0].text, cut.supervisions[0].speaker) for cut in cuts]
    assert annotations[:3] == [("u1", "é", "ann"), ("u2", "b  c", None), ("u3", "", None)]
    expected = [RAMP[4000:10000]], [RAMP[8000:]], [RAMP], [-RAMP[8000:]], [RAMP, -RAMP]
    assert list(map(load_samples, cuts)) == [np.array(channels).tolist() for channels in expected]


def test_segment_beyond_its_recording_is_truncated_with_a_warning(write_kaldi_directory):
    with pytest.warns(UserWarning, match="segments:1: 'r' ends at 2 s"):
        (cut,) = read_utterances(
            write_kaldi_directory("r a b.wav", segments="u r 1 3"), require_text=False
        )
    assert (cut.duration, cut.supervisions[0].text) == (1, None)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"wav": ""}, "wav.scp: the file has no entry"),
        ({"wav": "u feats.ark:12"}, "wav.scp:1: the wav.scp path 'feats.ark:12' does not exist"),
        ({"wav": "u text"}, "wav.scp:1: cannot read .*text' as audio"),
        ({"wav": "u cat absent.wav |"}, "wav.scp:1: the command failed .* absent.wav"),
        ({"wav": "u a b.wav\nv a b.wav"}, "wav.scp:2: .*text has no line for 'v'"),
        ({"text": "u go\nu no"}, "text:2: the id 'u' is also on line 1"),
        ({"text": "u go\nv no"}, "text:2: wav.scp has no entry for 'v'"),
        ({"reco2file_and_channel": "u sw1"}, "channel:1: expected a recording, a file"),
        ({"segments": "u u 0,5 1"}, "segments:1: expected an utterance"),
        ({"segments": "u r 0 1"}, "segments:1: wav.scp has no entry for recording 'r'"),
        ({"segments": "u u 1 nan"}, "segments:1: a segment requires 0 <= start < end"),
        ({"segments": "u u 0 1e-9"}, "segments:1: .*shorter than one sample"),
        ({"segments": "u u 2 3"}, "segments:1: 'u' ends at 2 s"),
        ({"segments": "u u 0 1 1"}, "segments:1: 'u' has only the channels"),
    ],
)
def test_data_directory_errors_report_their_line(write_kaldi_directory, files, message):
    with pytest.raises(ValueError, match=message):
        read_utterances(
            write_kaldi_directory(**{"wav": "u a b.wav", "text": "u go"} | files),
            allow_commands=True,
        )


def test_wenet_data_directory_is_read(data, monkeypatch):
    monkeypatch.chdir(data / "manifests/wenet")
    chinese, english = read_utterances("test/resources/dataset")
    assert chinese.supervisions[0].text == "广州市房地产中介协会分析"
    assert np.array_equal(english.load_audio()[0], soundfile.read(f"{english.id}.wav")[0])
    with pytest.raises(ValueError, match=r"no wav\.scp"):
        read_utterances("test/resources")


def test_training_and_decoding_a_data_directory(write_kaldi_directory, tmp_path):
    directory = write_kaldi_directory(
        "file a b.wav\npipe cat stereo.flac |",
        segments="u1 file 0 1\nu2 file 1 2\nu3 pipe 0 1",
        text="u1 go\nu2 no\nu3 go on",
        reco2file_and_channel="pipe sw1 B",
    )
    overrides = [f"data.{split}={directory}" for split in ("train", "valid", "test")]
    overrides += [
        "data.allow_commands=true",
        "blank_prior=false",
        "lfmmi.callbacks.rescoring.write=[hyp,ctm]",
    ]
    train_without_curves(tmp_path / "run", "recipe=manifests", *overrides, "trainer.max_epochs=1")
    run_directory, output_directory = tmp_path / "run", tmp_path / "eval"
    with pytest.raises(SystemExit, match=r"wav.scp:2: .*shell command 'cat stereo.flac'"):
        evaluate_checkpoint(run_directory, output_directory, f"cuts={directory}")
    evaluate_checkpoint(run_directory, output_directory, f"cuts={directory}", "allow_commands=true")
    evaluate_checkpoint(
        run_directory, output_directory, f"cuts={directory}", "allow_commands=true", "align=true"
    )
    rows = [line.split() for line in (tmp_path / "eval/aligned.ctm").read_text().splitlines()]
    assert [
        (name, channel, int(float(start)), word) for name, channel, start, _, word, _ in rows
    ] == [
        *[("file", "1", 0, "go"), ("file", "1", 1, "no")],
        *[("sw1", "B", 0, "go"), ("sw1", "B", 0, "on")],
    ]
    assert set(read_ids(tmp_path / "run/test.ctm")) == {"file", "sw1"}
    assert (tmp_path / "eval/eval.ctm").read_text() == (tmp_path / "run/test.ctm").read_text()
    assert read_ids(tmp_path / "eval/eval.hyp") == ["u1", "u2", "u3"]
    assert (tmp_path / "eval/eval.hyp").read_text() == (tmp_path / "run/test.hyp").read_text()


@pytest.mark.slow
def test_yesno_learns_two_tones(tmp_path):
    for number in np.random.default_rng(0).choice(256, 60, replace=False):
        bits = list(map(int, f"{number:08b}"))
        write_tones(tmp_path / f"waves_yesno/{'_'.join(map(str, bits))}.wav", bits, 8000)
    output_directory, root = tmp_path / "run", f"data.root={tmp_path / 'waves_yesno'}"
    results = train_without_curves(output_directory, "recipe=yesno", root, "trainer.max_epochs=15")
    splits = [
        read_utterances(output_directory / f"data/{split}.jsonl.gz")
        for split in ("train", "valid", "test")
    ]
    assert list(map(len, splits)) == [24, 6, 30]
    assert len({cut.id for cuts in splits for cut in cuts}) == 60
    assert results["test/wer"] < 0.05


@pytest.mark.slow
def test_yesno_learns_the_real_corpus(data, tmp_path):
    fast_overrides = "lfmmi.callbacks.early_exit=null", "trainer.check_val_every_n_epoch=160"
    results = train_without_curves(
        tmp_path, "recipe=yesno", f"data.root={data}/yesno/waves_yesno", *fast_overrides
    )
    assert round(240 * results["test/wer"]) <= 1


@pytest.mark.slow
def test_blank_prior_prevents_single_token_collapse_with_short_context(data, tmp_path):
    """With blank_prior=false, this gives a WER of 85%."""
    short_context = ["model.dilations=[1,2,2,3]", "model.look_ahead=[1,2,2,2]", "augment.noise=0"]
    fast_overrides = ["lfmmi.callbacks.early_exit=null", "data.test=null", "trainer.max_epochs=40"]
    root = f"data.root={data}/yesno/waves_yesno"
    assert (
        train_without_curves(tmp_path, "recipe=yesno", root, *short_context, *fast_overrides)[
            "val/wer"
        ]
        < 0.05
    )


@pytest.mark.slow
def test_librispeech_on_real_files(data, tmp_path):
    parts = "prepare.train=test-other", "prepare.valid=test-other", "prepare.test=null"
    fast_overrides = [
        "data.test=null",
        "data.batch_seconds=30",
        "data.num_workers=0",
        "model.width=8",
    ]
    fast_overrides += ["model.channels=2", "trainer.max_epochs=1", "+trainer.limit_val_batches=1"]
    fast_overrides += [
        "lfmmi.callbacks.rescoring.beam=6",
        "lfmmi.callbacks.rescoring.lm_scales=null",
    ]
    results = train_without_curves(
        tmp_path, "recipe=librispeech", f"data.root={data}/librispeech", *parts, *fast_overrides
    )
    cuts = {cut.id: cut for cut in read_utterances(tmp_path / "data/train.jsonl.gz")}
    transcript_paths = (data / "librispeech").glob("*/*/*/*.trans.txt")
    texts = dict(
        line.split(" ", 1) for file in transcript_paths for line in file.read_text().splitlines()
    )
    assert {name: cut.supervisions[0].text for name, cut in cuts.items()} == texts
    assert len(texts) == 60
    assert set(read_ids(tmp_path / "val.hyp")) < cuts.keys()
    assert "'" in load_compiler(results["checkpoint"]).outputs


@pytest.fixture(scope="module")
def librispeech_overrides(tmp_path_factory):
    root, texts = tmp_path_factory.mktemp("LibriSpeech"), ["IT'S ON", "NO IT IS NOT", "SO SOON"]
    for speaker, part in enumerate(
        ["train-clean-100", "train-other-500", "dev-clean", "test-clean"]
    ):
        chapter = root / f"{part}/{speaker}/7"
        for i in range(len(texts)):
            write_tones(chapter / f"{speaker}-7-{i:04}.flac", [i % 2, 1, 0, 1], 16000)
        lines = (f"{speaker}-7-{i:04} {text}\n" for i, text in enumerate(texts))
        (chapter / f"{speaker}-7.trans.txt").write_text("".join(lines))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=root / "bpe", vocab_size=12, model_type="bpe"
    )
    return ["recipe=librispeech", f"data.root={root}", "trainer.max_epochs=1", "data.num_workers=0"]


@pytest.mark.slow
@pytest.mark.parametrize("use_subwords", [False, True])
def test_librispeech_recipe_trains_on_characters_or_subwords(
    librispeech_overrides, tmp_path, use_subwords
):
    options = ["prepare.train=[train-clean-100,train-other-500]", "model.width=16"]
    options += [
        "lfmmi/compiler=sentencepiece",
        "lfmmi.compiler.lexicon.path=${data.root}/bpe.model",
    ]
    results = train_without_curves(
        tmp_path, *librispeech_overrides, *(options if use_subwords else [])
    )
    assert len(read_utterances(tmp_path / "data/train.jsonl.gz")) == (6 if use_subwords else 3)
    assert read_ids(tmp_path / "val.hyp") == ["2-7-0000", "2-7-0001", "2-7-0002"]
    assert read_ids(tmp_path / "test.hyp") == ["3-7-0000", "3-7-0001", "3-7-0002"]
    assert load_compiler(results["checkpoint"]).num_outputs == (13 if use_subwords else 8)


def test_librispeech_without_a_test_set(librispeech_overrides, tmp_path):
    parts = "prepare.train=train-other-500", "prepare.test=null", "data.test=null"
    results = train_without_curves(tmp_path, *librispeech_overrides, *parts, "model.width=16")
    assert read_utterances(tmp_path / "data/train.jsonl.gz")[0].id == "1-7-0000"
    assert ("val/wer" in results, "test/wer" in results) == (True, False)


def test_missing_dataset_part_and_spawn_strategy_are_rejected(librispeech_overrides, tmp_path):
    with pytest.raises(SystemExit, match="dev-other has no transcripts"):
        train_without_curves(tmp_path, *librispeech_overrides, "prepare.valid=dev-other")
    with pytest.raises(SystemExit, match=r"Use \+trainer.strategy=ddp\."):
        train_without_curves(tmp_path, *librispeech_overrides, "+trainer.strategy=ddp_spawn")


def test_speechocean_keeps_adults_and_excludes_evaluation_prompts_from_training(tmp_path, write):
    soundfile.write(tmp_path / "clip.WAV", RAMP, 16000)
    prompts = {"train": ["A", "B", "C", "C", "T", "F", "KID"], "test": ["T", "KID"]}
    for subset, texts in prompts.items():
        (tmp_path / subset).mkdir()
        rows = {f"{subset}{i}": text for i, text in enumerate(texts)}
        for name in rows:
            shutil.copy(tmp_path / "clip.WAV", tmp_path / f"{name}.WAV")
        ages = {name: 9 if text == "KID" else 18 for name, text in rows.items()}
        tables = {"text": rows, "utt2spk": {x: x for x in rows}, "spk2age": ages}
        for file, table in (tables | {"wav.scp": {x: f"{x}.WAV" for x in rows}}).items():
            write("".join(f"{key}\t{x}\r\n" for key, x in table.items()), f"{subset}/{file}")
    speechocean.prepare(tmp_path / "data", tmp_path)
    actual = {
        split: [
            x.supervisions[0].text for x in read_utterances(f"{tmp_path}/data/{split}.jsonl.gz")
        ]
        for split in ("train", "valid", "test")
    }
    assert actual == {"train": ["A", "B", "F"], "valid": ["C"], "test": ["T"]}
    write("test0 old\n", "test/spk2age")
    with pytest.raises(LFMMIError, match="age of 'test0'"):
        speechocean.prepare(tmp_path / "data", tmp_path)
