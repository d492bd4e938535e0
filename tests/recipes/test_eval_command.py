import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from hydra import compose, initialize_config_module
from lhotse import CutSet
from recipe_cases import train_recipe

from lfmmi_plugin import Lattice, NgramLM
from lfmmi_plugin.recipes.evaluation.run import run_evaluation
from lfmmi_plugin.recipes.listening import ScoreStream
from lfmmi_plugin.recipes.trained import TrainedModel

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*eagerly read CutSet")]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """The output directory of a short run of the demo recipe."""
    output_directory = tmp_path_factory.mktemp("run")
    sizes = ["prepare.train=200", "prepare.valid=20", "prepare.test=20", "trainer.max_epochs=8"]
    train_recipe(
        "recipe=demo",
        f"out={output_directory}",
        *sizes,
        "lfmmi.callbacks.rescoring.lm_scales=[1.5,2.5]",
        "lfmmi.callbacks.early_exit.error_budget=0.3",
    )
    return output_directory


@pytest.fixture
def evaluate_run(run_directory, tmp_path):
    def evaluate_run(*overrides):
        with initialize_config_module("lfmmi_plugin.configs", version_base="1.3"):
            run_evaluation(
                compose(
                    "eval",
                    [
                        f"checkpoint={run_directory}/checkpoints/best.ckpt",
                        f"out={tmp_path}",
                        *overrides,
                    ],
                )
            )

    return evaluate_run


def test_eval_reproduces_the_test_results_of_training(run_directory, evaluate_run, tmp_path):
    evaluate_run(f"cuts={run_directory}/data/test.jsonl.gz", "lattices=true")
    actual, expected = (
        json.loads(p.read_text()) for p in (tmp_path / "eval.json", run_directory / "results.json")
    )
    for key in "wer", "first_pass_wer", "oracle_wer", "lm_scale":
        assert actual[key] == pytest.approx(expected[f"test/{key}"])
    lines = (tmp_path / "eval.hyp").read_text().splitlines()
    assert lines == (run_directory / "test.hyp").read_text().splitlines()
    lattice = Lattice.read_slf(tmp_path / "eval_lattices/test-0000.slf.gz")
    assert [lattice.name, *lattice.best_words()] == lines[0].split()


def test_audio_files_of_any_rate_and_channels(run_directory, evaluate_run, tmp_path, capsys):
    (tmp_path / "audio").mkdir()
    original = shutil.copy(run_directory / "data/audio/train-0000.wav", tmp_path / "audio/a.wav")
    stereo = soxr.resample(soundfile.read(original)[0], 16000, 44100)[:, None].repeat(2, axis=1)
    soundfile.write(tmp_path / "audio/b c.flac", stereo, 44100)
    evaluate_run(f"audio={tmp_path}/audio", "decode.rescore_lm=null")
    text = CutSet.from_file(run_directory / "data/train.jsonl.gz")[0].supervisions[0].text
    assert capsys.readouterr().out.endswith(f"a {text}\nb_c {text}\n")


def test_references_may_be_absent_or_have_unknown_words(
    run_directory, evaluate_run, tmp_path, capsys
):
    cuts = list(CutSet.from_file(run_directory / "data/train.jsonl.gz"))[:3]
    cuts[0].supervisions, cuts[1].supervisions[0].text = [], "zebra"
    CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
    evaluate_run(f"cuts={tmp_path}/cuts.jsonl")
    results = json.loads((tmp_path / "eval.json").read_text())
    assert (results["utterances"], results["scored"], results["substitutions"] > 0) == (3, 2, True)

    evaluate_run(f"cuts={tmp_path}/cuts.jsonl", "align=true")
    assert "'train-0001': the word 'zebra'" in capsys.readouterr().err
    rows = [line.split() for line in (tmp_path / "aligned.ctm").read_text().splitlines()]
    assert " ".join(row[4] for row in rows) == cuts[2].supervisions[0].text
    edges = [
        edge for row in rows for edge in (float(row[2]), round(float(row[2]) + float(row[3]), 3))
    ]
    assert [0, *edges, cuts[2].duration] == sorted([0, *edges, cuts[2].duration])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "either cuts"),
        (["audio=absent.wav"], "absent.wav"),
        (["audio={}/results.json"], "cannot read .* as audio"),
        (["audio={}/data/audio/test-0000.wav", "align=true"], "requires transcripts"),
        (["audio={}/data/audio/test-0000.wav", "decode.lm=absent.arpa"], "absent.arpa"),
    ],
)
def test_invalid_options_raise_an_error(run_directory, evaluate_run, overrides, message):
    with pytest.raises(ValueError, match=message):
        evaluate_run(*(override.format(run_directory) for override in overrides))


def test_selected_lm_scale_is_not_applied_to_another_lm(
    run_directory, evaluate_run, tmp_path, request
):
    path = run_directory / "lm/3gram.arpa"
    request.addfinalizer(partial(path.write_text, path.read_text()))
    NgramLM.estimate([["go"]], 3).to_arpa(path)
    with pytest.raises(ValueError, match="has changed since"):
        evaluate_run(f"cuts={run_directory}/data/test.jsonl.gz")
    evaluate_run(f"cuts={run_directory}/data/test.jsonl.gz", "decode.method=one_best")
    assert json.loads((tmp_path / "eval.json").read_text())["lm_scale"] == 1


def read_exits(directory):
    header, *rows = (
        line.split("\t") for line in (directory / "exits.tsv").read_text().splitlines()
    )
    assert header == ["id", "exit_seconds", "duration_seconds", "words"]
    return {name: (float(time), float(duration), words) for name, time, duration, words in rows}


def test_eval_reproduces_the_early_exits_of_training(run_directory, evaluate_run, tmp_path):
    evaluate_run(f"cuts={run_directory}/data/test.jsonl.gz")
    assert read_exits(tmp_path) == read_exits(run_directory)
    actual, expected = (
        json.loads(p.read_text()) for p in (tmp_path / "eval.json", run_directory / "results.json")
    )
    for key in "wer", "audio_saved", "latency_p90", "kaldi/threshold", "wasted_proposals":
        assert actual[f"exit/{key}"] == pytest.approx(expected[f"test_exit/{key}"], abs=1e-6)
    assert (tmp_path / "proposals.tsv").read_text() == (run_directory / "proposals.tsv").read_text()
    assert (tmp_path / "exit_frontier.png").read_bytes().startswith(b"\x89PNG")

    rule = "exit.rule={_target_: lfmmi_plugin.KaldiEndpoint, max_seconds: 0.03}"
    evaluate_run(
        f"audio={run_directory}/data/audio/test-0000.wav",
        rule,
        "exit.threshold=1",
        "exit.grammar=[go up]",
    )
    duration = soundfile.info(run_directory / "data/audio/test-0000.wav").duration
    # One frame of 30 ms, one frame of look-ahead, and the look-ahead of the feature window.
    assert read_exits(tmp_path) == {"test-0000": (0.0675, pytest.approx(duration), "")}


def test_thresholds_selected_for_another_search_cause_a_warning(run_directory, evaluate_run):
    with pytest.warns(UserWarning, match="chosen for another grammar"):
        evaluate_run(f"audio={run_directory}/data/audio/test-0000.wav", "exit.grammar=[go up]")


def test_streaming_matches_the_offline_scores_and_exit(run_directory):
    checkpoint, path = (
        run_directory / "checkpoints/best.ckpt",
        run_directory / "data/audio/test-0001.wav",
    )
    model, audio = TrainedModel.load(checkpoint), soundfile.read(path, dtype="float32")[0]
    audio, stream = np.tile(audio, 3), ScoreStream(model)
    chunks = [
        stream.feed(audio[i : i + 700], last=i + 700 >= len(audio))
        for i in range(0, len(audio), 700)
    ]
    offline_scores = model.scores([model.extractor.of_samples(audio)])[0][0]
    torch.testing.assert_close(torch.cat(chunks), offline_scores, atol=1e-3, rtol=1e-4)

    example = Path(__file__).parents[2] / "examples/stream.py"
    stdout = subprocess.check_output([sys.executable, example, checkpoint, path], text=True)
    time, _, words = read_exits(run_directory)["test-0001"]
    proposal_count = (run_directory / "proposals.tsv").read_text().count("test-0001\t")
    assert stdout.count("proposal made") == proposal_count
    assert stdout.splitlines()[-1].startswith(f"{words!r} after {time:.2f} s")
