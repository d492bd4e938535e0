"""Failure handling in `lfmmi-train` and `lfmmi-eval`: invalid options, reruns and interruptions."""

import json
import math
import shutil
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Recording
from lhotse.audio import AudioSource
from recipe_cases import (
    EARLY_EXIT_OVERRIDES,
    TINY_OVERRIDES,
    compose_config,
    evaluate_checkpoint,
    read_directory_files,
    train_tiny_recipe,
)

from lfmmi_plugin import EarlyExitCallback, PrefixCurveCallback, RescoringCallback
from lfmmi_plugin.recipes.cli.app import exit_on_user_error
from lfmmi_plugin.recipes.cli.schema import EvalOptions, TrainOptions, check_options
from lfmmi_plugin.recipes.data import corpus
from lfmmi_plugin.recipes.data.features import FbankExtractor, FeatureStore
from lfmmi_plugin.recipes.trained import TrainedModel
from lfmmi_plugin.recipes.training.checkpoints import SafeCheckpointIO
from lfmmi_plugin.recipes.training.recogniser import Recogniser


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """The directory of a finished run with a non-default `monitor`. Tests must not modify it."""
    output_directory = tmp_path_factory.mktemp("first")
    curve_override = "lfmmi.callbacks.prefix_curves.utterances=1"
    train_tiny_recipe(
        output_directory,
        "monitor=val/prefix_loss",
        "trainer.max_epochs=2",
        curve_override,
        base_overrides=EARLY_EXIT_OVERRIDES,
    )
    return output_directory


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("monitor=val/werr", "monitor=val/werr is not a tag.* val/wer"),
        ("+epochs=3", "epochs is not an option"),
        ("+lm=3gram.arpa", "lm is not an option"),  # although `${..rescoring.lm}` has the word
        ("+optimizer.lrr=1", "Try optimizer.lr"),
        ("+lfmmi.los.boost=1", "Try lfmmi.loss"),
        ("+lfmmi.loss.bost=1", "'bost'"),
        ("+lfmmi.callbacks.early_exit.bem=1", "'bem'"),
        ("+lfmmi.callbacks.earlyexit.beam=1", "earlyexit must be a node"),
        ("lfmmi.callbacks.early_exit.lm=absent.arpa", "absent.arpa: the file does not exist"),
        ("optimizer.lr=-1", "lr must be a number .*at least 0"),
        ("model.dropout=2", "dropout must be .* below 1"),
        ("+model.name=mine", "Pass model=huggingface"),
        ("seed=99999999999", "seed must be"),
        ("features.sampling_rate=16", "in Hz"),
        ("features.frame_shift=10", "in seconds"),
        ("trainer.devices=abc", "devices must be"),
        ("trainer.max_epochs=ten", "max_epochs must be an integer"),
        ("data.batch_seconds=0", "batch_seconds must be a number above 0"),
        ("model.dilations=[a,b,c]", "dilations must be a list of integers"),
        ("model.dilations=[1,0,4]", "dilations must be an integer of at least 1"),
        ("model.width='4'", "width must be an integer, not '4'"),
        ("model.causal=1", "causal must be true or false"),
        ("optimizer.lr=true", "lr must be a number, not True"),
        ("monitor=1", "monitor must be a string, or null"),
        ("resume=7", "resume must be a path, or null"),
        ("resume={}/stored/compiler_format_1.pt", "lfmmi-train did not write"),
    ],
)
def test_invalid_training_option_exits_before_the_first_step(tmp_path, override, message):
    with pytest.raises(SystemExit, match=message):
        train_tiny_recipe(
            tmp_path,
            override.format(Path(__file__).parents[1]),
            base_overrides=EARLY_EXIT_OVERRIDES,
        )
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+lattice=true", "Try lattices"),
        ("+decode.bem=1", "'bem'"),
        ("decode.rescore_lm=absent.arpa", "absent.arpa: the file does not exist"),
        ("+exit.treshold=1", "'treshold'"),
        ("exit.rule=Margin", "exit.rule must be a node"),
        ("exit.threshold=7", "threshold must be a number"),
    ],
)
def test_invalid_evaluation_option_exits_without_output(finished_run, tmp_path, override, message):
    with pytest.raises(SystemExit, match=message):
        evaluate_checkpoint(finished_run, tmp_path, override)
    assert not list(tmp_path.iterdir())


def test_option_error_in_fit_registers_no_run_and_stale_ctm_is_removed(tmp_path, capsys):
    ctm = "lfmmi.callbacks.rescoring.write=[ctm]", f"data.test={tmp_path}/data/test.jsonl.gz"
    train_tiny_recipe(tmp_path, *ctm)
    with pytest.raises(SystemExit, match="val_check_interval"):
        train_tiny_recipe(tmp_path, "+trainer.val_check_interval=1000")
    (tmp_path / "test.ctm").write_text("of-no-utterance 1 0.0 0.1 go 1.0\n")
    train_tiny_recipe(tmp_path, *ctm, "resume=last", "+trainer.limit_test_batches=0")
    assert "Resuming from" in capsys.readouterr().out
    assert not (tmp_path / "test.ctm").exists()


@pytest.mark.parametrize(
    "error", [ValueError("bug"), TypeError("unexpected keyword argument 'qq'")]
)
def test_internal_error_keeps_its_traceback(error):
    with pytest.raises(type(error)), exit_on_user_error(compose_config("train", *TINY_OVERRIDES)):
        raise error


def test_every_recipe_passes_option_checks_with_a_user_defined_key():
    overrides = "data.root=${corpus}", "+corpus=here", "data.train=a", "data.valid=b"
    recipes = sorted((Path(__file__).parents[2] / "configs/recipe").glob("*.yaml"))
    for recipe in recipes:
        check_options(compose_config("train", f"recipe={recipe.stem}", *overrides), "train")
    assert len(recipes) >= 7


@pytest.mark.parametrize(
    "interpolation", ["${mine.root}", "${oc.select:mine.root,here}", "${oc.env:HOME,${mine.root}}"]
)
def test_interpolated_user_key_is_accepted_even_without_effect(interpolation):
    check_options(
        compose_config("train", *TINY_OVERRIDES, "+mine.root=here", f"data.root='{interpolation}'"),
        "train",
    )


@pytest.mark.parametrize(("command", "schema"), [("train", TrainOptions), ("eval", EvalOptions)])
def test_each_field_of_the_schema_has_a_default(command, schema):
    def assert_same_keys(schema, defaults):
        assert {field.name for field in fields(schema)} == set(defaults.keys())
        for field in fields(schema):
            # Lightning has the defaults of the other trainer options.
            if is_dataclass(field.type) and field.name != "trainer":
                assert_same_keys(field.type, defaults[field.name])

    assert_same_keys(schema, compose_config(command, *["recipe=manifests"] * (command == "train")))


def test_monitor_check_has_no_side_effects(finished_run, tmp_path):
    train_tiny_recipe(tmp_path, "trainer.max_epochs=2")
    unchecked, checked = (
        torch.load(run / "checkpoints/last.ckpt") for run in (tmp_path, finished_run)
    )
    torch.testing.assert_close(unchecked["state_dict"], checked["state_dict"], rtol=0, atol=0)
    groups = checked["callbacks"][PrefixCurveCallback().state_key]["histories"]
    assert [history["steps"] for history in groups["val/curves"].values()] == [[1, 2]]


def test_checkpoints_stay_usable_after_a_second_run_and_a_directory_move(tmp_path):
    output_directory, moved = tmp_path / "run", tmp_path / "moved"
    train_tiny_recipe(output_directory)
    original_files, lm = (
        read_directory_files(output_directory / "checkpoints"),
        (output_directory / "lm/3gram.arpa").read_bytes(),
    )
    assert train_tiny_recipe(output_directory, "prepare.train=7")["checkpoint"].endswith(
        "best-v1.ckpt"
    )
    assert read_directory_files(output_directory / "checkpoints").items() > original_files.items()
    assert (output_directory / "lm/3gram.arpa").read_bytes() != lm
    evaluate_checkpoint(output_directory, tmp_path / "eval", "exit=null")
    assert json.loads((tmp_path / "eval/eval.json").read_text())["scored"] == 2

    output_directory.rename(moved)
    lm_path = TrainedModel.load(moved / "checkpoints/best.ckpt").decoding["rescore_lm"]
    assert Path(lm_path).read_bytes() == lm
    results = train_tiny_recipe(moved, "prepare.train=7", "resume=last", "trainer.max_epochs=2")
    assert results["checkpoint"] == str(moved / "checkpoints/best-v1.ckpt")
    assert len(read_directory_files(moved / "checkpoints")) == 4


def test_resuming_from_a_path_keeps_the_old_best_and_replaces_nothing(
    finished_run, tmp_path, monkeypatch
):
    # The loss is negated, and scaled to outweigh AdamW's momentum, so that the model gets worse.
    step = Recogniser.training_step
    monkeypatch.setattr(Recogniser, "training_step", lambda m, b, i: -100 * step(m, b, i))
    output_directory = shutil.copytree(finished_run, tmp_path / "copy")
    original_files = read_directory_files(output_directory / "checkpoints")
    best_score = json.loads((finished_run / "results.json").read_text())["val/prefix_loss"]
    degrading_overrides = (
        "monitor=val/prefix_loss",
        "optimizer.lr=0.1",
        "trainer.gradient_clip_val=null",
        "trainer.max_epochs=4",
    )

    results = train_tiny_recipe(
        tmp_path / "new",
        *degrading_overrides,
        f"resume={output_directory}/checkpoints/last.ckpt",
        base_overrides=EARLY_EXIT_OVERRIDES,
    )
    assert results["checkpoint"] == str(tmp_path / "new/checkpoints/best.ckpt")
    assert results["val/prefix_loss"] == pytest.approx(best_score)
    stored = torch.load(results["checkpoint"])
    assert stored["global_step"] <= 2
    assert stored["lfmmi_recipe"]["decoding"]["rescore_lm"] == str(tmp_path / "new/lm/3gram.arpa")

    train_tiny_recipe(
        output_directory, "trainer.max_epochs=3", f"resume={output_directory}/checkpoints/best.ckpt"
    )
    assert read_directory_files(output_directory / "checkpoints").items() > original_files.items()


def test_diverged_run_keeps_its_last_finite_checkpoint_and_resumes(
    finished_run, tmp_path, monkeypatch
):
    output_directory = shutil.copytree(finished_run, tmp_path / "copy")
    original_files = read_directory_files(output_directory / "checkpoints")
    options = "monitor=val/prefix_loss", "resume=last", "trainer.max_epochs=4"
    options += ("trainer.check_val_every_n_epoch=4", "lfmmi.callbacks.prefix_curves.utterances=1")
    with monkeypatch.context() as patch:
        step = Recogniser.training_step
        patch.setattr(Recogniser, "training_step", lambda m, b, i: step(m, b, i) * math.nan)
        with pytest.raises(SystemExit, match="weights contain NaN or infinity after step 3"):
            train_tiny_recipe(output_directory, *options, base_overrides=EARLY_EXIT_OVERRIDES)
    assert read_directory_files(output_directory / "checkpoints") == original_files

    train_tiny_recipe(output_directory, *options, base_overrides=EARLY_EXIT_OVERRIDES)
    states = torch.load(output_directory / "checkpoints/last.ckpt")["callbacks"]
    (history,) = states[PrefixCurveCallback().state_key]["histories"]["val/curves"].values()
    assert history["steps"] == [1, 2, 4]
    assert states[EarlyExitCallback().state_key]["thresholds"]


def test_nan_audio_error_names_the_cut(finished_run, tmp_path):
    soundfile.write(tmp_path / "odd.wav", np.full(8000, np.nan), 16000, "FLOAT")
    with pytest.raises(SystemExit, match="'odd' contains NaN"):
        evaluate_checkpoint(finished_run, tmp_path, "cuts=null", f"audio={tmp_path}/odd.wav")


def test_invalid_checkpoint_is_rejected_with_its_cause(finished_run, tmp_path):
    def save_edited_checkpoint(edit):
        checkpoint = torch.load(finished_run / "checkpoints/best.ckpt")
        edit(checkpoint)
        torch.save(checkpoint, tmp_path / "edited.ckpt")
        return tmp_path / "edited.ckpt"

    path = save_edited_checkpoint(lambda c: c["state_dict"]["net.last.bias"].fill_(math.nan))
    with pytest.raises(SystemExit, match=r"utterance 'valid-000.': frame 0 .* NaN"):
        evaluate_checkpoint(finished_run, tmp_path, f"checkpoint={path}", "exit=null")
    path = save_edited_checkpoint(
        lambda c: c["callbacks"][RescoringCallback().state_key].update(version=99)
    )
    with pytest.raises(SystemExit, match="Upgrade"):
        evaluate_checkpoint(finished_run, tmp_path, f"checkpoint={path}")
    path = save_edited_checkpoint(lambda c: c.update(an_object=tmp_path))
    with pytest.raises(SystemExit, match="object of the class pathlib"):
        train_tiny_recipe(tmp_path, f"resume={path}")
    with pytest.raises(ValueError, match="object of the class pathlib"):
        SafeCheckpointIO().load_checkpoint(path, weights_only=False)


def test_an_interrupted_write_leaves_the_old_file(finished_run, tmp_path):
    cuts = list(CutSet.from_file(finished_run / "data/train.jsonl.gz"))
    corpus.write_corpus(tmp_path, {"train": cuts})
    SafeCheckpointIO().save_checkpoint({"step": 1}, tmp_path / "last.ckpt")
    original_files = read_directory_files(tmp_path)
    cuts[1].custom = {"unwritable": object()}
    with pytest.raises(TypeError):
        corpus.write_corpus(tmp_path, {"train": cuts})
    with pytest.raises(TypeError):
        SafeCheckpointIO().save_checkpoint({"step": (x for x in ())}, tmp_path / "last.ckpt")
    assert read_directory_files(tmp_path) == original_files


def test_feature_cache_tracks_command_files_and_detects_truncation(tmp_path):
    noise, path = np.random.default_rng(0).uniform(-0.5, 0.5, 1600), tmp_path / "a b.wav"
    source = AudioSource("command", [0], f"cat '{path}'")
    cuts, cache = [Recording("a", [source], 16000, 1600, 0.1).to_cut()], tmp_path / "cache"

    def compute_features(samples):
        corpus.write_audio(path, samples, 16000)
        return FeatureStore(cuts, FbankExtractor(16000, 20, 0.01), cache).map_frames()

    full_scale_features = compute_features(noise)
    assert np.array_equal(compute_features(noise), full_scale_features)
    assert len(list(cache.iterdir())) == 1
    half_scale_features = compute_features(noise / 2)
    assert (full_scale_features - half_scale_features).mean() == pytest.approx(np.log(4), abs=0.05)
    Path(half_scale_features.filename).write_bytes(b"")
    with pytest.raises(ValueError, match="truncated"):
        compute_features(noise / 2)
