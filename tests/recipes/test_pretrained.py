"""Hugging Face models in the commands. The oracle is transformers itself."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hub_cases import (
    ARCHITECTURES,
    TEXTS,
    VOCABULARY,
    build_overrides,
    compute_transformers_scores,
    generate_noise,
    save_corpus,
    save_encoder,
    save_model,
    transformers,
)
from lhotse import CutSet
from recipe_cases import compose_config, exit_on_user_error, run_evaluation, train_recipe

from lfmmi_plugin import LFMMIError, NgramLM
from lfmmi_plugin.recipes.data.features import pad_features
from lfmmi_plugin.recipes.listening import ScoreStream
from lfmmi_plugin.recipes.manifests import read_utterances
from lfmmi_plugin.recipes.networks import hub
from lfmmi_plugin.recipes.networks.pretrained import HuggingFaceModel
from lfmmi_plugin.recipes.trained import TrainedModel

CPU = torch.device("cpu")
UNSPLIT_ARCHITECTURES = "adapter", "sew", "sew-d", "parakeet", "lasr", "omniasr"


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("hub") / "base")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return save_corpus(tmp_path_factory.mktemp("hub") / "corpus")


@pytest.fixture(scope="module")
def tuned_run(base_model, corpus, tmp_path_factory):
    """A finished run whose pretrained model is deleted, so only the checkpoint is available."""
    output_directory = tmp_path_factory.mktemp("tuned")
    source = shutil.copytree(base_model, output_directory / "source")
    train_recipe(*build_overrides(source, corpus, output_directory))
    shutil.rmtree(source)
    return output_directory


def evaluate_model(output_directory, *overrides):
    with exit_on_user_error(
        config := compose_config("eval", f"out={output_directory}", *overrides)
    ):
        run_evaluation(config)
    return (
        json.loads(path.read_text()) if (path := output_directory / "eval.json").exists() else None
    )


def find_changed_weights(
    original_directory, tuned_directory, auto_class=transformers.AutoModelForCTC
):
    original_weights, tuned_weights = (
        auto_class.from_pretrained(directory).state_dict()
        for directory in (original_directory, tuned_directory)
    )
    return {
        name
        for name in original_weights
        if not torch.equal(original_weights[name], tuned_weights[name])
    }


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_matches_transformers_and_has_gradients(tmp_path, corpus, name):
    directory = save_model(tmp_path / "model", name)
    model = TrainedModel.from_pretrained(directory)
    assert model.frame_shift == pytest.approx(ARCHITECTURES[name][-1])
    assert model.compiler.outputs[model.compiler.lexicon.blank] == "<pad>"
    assert hub.build_lexicon(model.net.description).units == model.compiler.outputs
    cuts = read_utterances(corpus)[:3]
    clips = list(map(model.extractor, cuts))
    expected = [compute_transformers_scores(directory, clip[:, 0]) for clip in clips]

    def assert_expected_scores(scores, lengths):
        assert lengths.tolist() == list(map(len, expected))
        for row, expected_scores in zip(scores, expected, strict=True):
            torch.testing.assert_close(
                row[: len(expected_scores)], expected_scores, atol=1e-4, rtol=1e-4
            )

    assert_expected_scores(*model.scores(clips))
    for layers in 0, 2, None:
        net = HuggingFaceModel(*hub.load_model(str(directory), {})[:2])
        net.freeze_layers(layers)
        frozen_extractor = net.create_frozen_extractor(CPU, "32-true")
        # Granite's output layer is also applied to a middle layer, whose output therefore changes.
        assert (frozen_extractor is None) == bool(
            layers is None or name == "granite" or (layers and name in UNSPLIT_ARCHITECTURES)
        )
        inputs = pad_features(
            clips if frozen_extractor is None else list(map(frozen_extractor, cuts))
        )
        assert_expected_scores(*net.eval()(*inputs))
        scores, lengths = net.train()(*inputs)
        assert (
            max(
                abs(n - len(expected_scores))
                for n, expected_scores in zip(lengths, expected, strict=True)
            )
            <= 1
        )
        scores[:, :, 0].sum().backward()
        assert all((weight.grad is not None) == weight.requires_grad for weight in net.parameters())


def test_padding_changes_no_cached_training_step(base_model, corpus):
    no_dropout = dict.fromkeys(["hidden_dropout", "attention_dropout", "activation_dropout"], 0.0)
    net = HuggingFaceModel(*hub.load_model(str(base_model), no_dropout)[:2])
    net.freeze_layers(2)
    hidden = list(map(net.create_frozen_extractor(CPU, "32-true"), read_utterances(corpus)))
    batched_scores, _ = net(*pad_features(hidden))
    single_scores, _ = net(*pad_features(hidden[:1]))
    torch.testing.assert_close(
        batched_scores[:1, : single_scores.shape[1]], single_scores, atol=1e-4, rtol=1e-4
    )


def test_only_top_layers_are_trained_and_export_matches_the_checkpoint(base_model, tuned_run):
    export, audio = tuned_run / "transformers", generate_noise(1.0)
    names = find_changed_weights(base_model, export)
    trained_modules = {
        name.split(".")[3] if ".layers." in name else name.split(".")[0] for name in names
    }
    assert trained_modules == {"1", "2", "lm_head"}
    model = TrainedModel.load(tuned_run / "checkpoints/best.ckpt")
    scores, _ = model.scores([model.extractor.of_samples(audio)])
    torch.testing.assert_close(scores[0], compute_transformers_scores(export, audio))
    assert transformers.AutoConfig.from_pretrained(export).layerdrop == 0.1
    hypothesis = transformers.pipeline("automatic-speech-recognition", str(export))(audio)["text"]
    assert hypothesis == transformers.AutoProcessor.from_pretrained(base_model).decode(
        scores[0].argmax(1)
    )


def test_evaluating_the_checkpoint_reproduces_its_validation(tuned_run, corpus, tmp_path):
    results = evaluate_model(
        tmp_path, f"checkpoint={tuned_run}/checkpoints/best.ckpt", f"cuts={corpus}"
    )
    validated = json.loads((tuned_run / "results.json").read_text())
    assert results["wer"] == pytest.approx(validated["val/wer"])
    assert results["curves/log_posterior"] == pytest.approx(validated["val/log_posterior"], 1e-4)


def test_pretrained_model_hypotheses_do_not_depend_on_the_references(base_model, corpus, tmp_path):
    results = evaluate_model(tmp_path, f"model.name={base_model}", f"cuts={corpus}")
    assert results["wer"] == results["greedy_wer"]
    assert len((tmp_path / "eval_doubts.tsv").read_text().splitlines()) == 1 + len(TEXTS)
    assert str(base_model) in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "exits.tsv").exists()
    evaluate_model(tmp_path / "blind", f"model.name={base_model}", f"audio={corpus.parent}")
    assert (tmp_path / "blind/eval.hyp").read_text() == (tmp_path / "eval.hyp").read_text()

    NgramLM.estimate(map(str.split, TEXTS), 2).to_arpa(lm := tmp_path / "lm.arpa")
    with_lm = evaluate_model(
        tmp_path, f"model.name={base_model}", f"cuts={corpus}", f"decode.lm={lm}"
    )
    assert (with_lm["lm_scale"], with_lm["oov_rate"]) == (0.3, 0)
    evaluate_model(tmp_path, f"model.name={base_model}", f"cuts={corpus}", "align=true")
    words = [line.split()[4] for line in (tmp_path / "aligned.ctm").read_text().splitlines()]
    assert words == " ".join(TEXTS).split()


def test_cache_changes_no_result_and_is_keyed_by_the_model(base_model, corpus, tmp_path):
    def train_model(model, *overrides):
        common_overrides = f"data.cache={tmp_path}/cache", "optimizer.lr=0", "model.export=null"
        results = train_recipe(
            *build_overrides(model, corpus, tmp_path), *common_overrides, *overrides
        )
        return results["val/log_posterior"], len(list((tmp_path / "cache").iterdir()))

    expected, cache_count = train_model(base_model)
    assert train_model(base_model, "model.cache=false") == (
        pytest.approx(expected, 1e-4),
        cache_count,
    )
    assert train_model(base_model, "+model.config.hidden_dropout=0.3") == (expected, cache_count)
    assert train_model(base_model, "model.trained_layers=1") == (
        pytest.approx(expected, 1e-4),
        2 * cache_count,
    )
    other = transformers.AutoModelForCTC.from_pretrained(base_model)
    other.wav2vec2.feature_projection.projection.weight.data *= 2
    other.save_pretrained(shutil.copytree(base_model, tmp_path / "other"))
    assert train_model(tmp_path / "other")[1] == 3 * cache_count


@pytest.mark.slow
def test_all_layers_of_an_encoder_are_trained_on_two_ranks_with_a_progress_bar(corpus, tmp_path):
    """DDP would wait for the weights that this model never uses. Only rank 0 has the bar."""
    model = save_encoder(tmp_path / "model", "conformer")
    overrides = [
        *build_overrides(model, corpus, tmp_path),
        "model.trained_layers=null",
        "trainer.devices=2",
    ]
    command = [sys.executable, "-m", "lfmmi_plugin.recipes.cli.train", "trainer.accelerator=cpu"]
    subprocess.run([*command, *overrides, "trainer.max_epochs=2"], check=True, timeout=300)
    names = find_changed_weights(model, tmp_path / "transformers", transformers.AutoModel)
    assert any(".layers.0." in name for name in names)
    assert not any("feature_extractor" in name for name in names)


def test_resuming_needs_the_same_pretrained_weights(base_model, corpus, tuned_run, tmp_path):
    resume_overrides = f"resume={tuned_run}/checkpoints/last.ckpt", "trainer.max_epochs=2"
    train_recipe(*build_overrides(base_model, corpus, tmp_path), *resume_overrides)
    assert find_changed_weights(tuned_run / "transformers", tmp_path / "transformers")
    with pytest.raises(SystemExit, match="whose weights differ from those of model"):
        train_recipe(
            *build_overrides(tuned_run / "transformers", corpus, tmp_path), *resume_overrides
        )
    with pytest.raises(SystemExit, match=r"requires model\.trained_layers=2"):
        train_recipe(
            *build_overrides(base_model, corpus, tmp_path),
            *resume_overrides,
            "model.trained_layers=1",
        )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.trained_layers=4", "has 3 layers"),
        ("model.trained_layers=-1", "at least 0"),
        ("model.trained_layers=most", "must be an integer"),
        ("+model.layers=1", "Try model.trained_layers"),
        ("+model.config.dropuot=0", "no key 'dropuot'"),
        ("+augment.tempo=0.1", "computes its own features"),
        ("lfmmi.compiler.end_token=true", "units of lfmmi.compiler differ"),
        ("lfmmi.compiler.topology=hmm", "units of lfmmi.compiler differ"),
        ("model.export={model}", "would overwrite"),
        ("model.export={model}/config.json", "must be a directory"),
        ("model.name={out}", "cannot be loaded"),
    ],
)
def test_invalid_option_exits_before_the_cache_is_computed(
    base_model, corpus, tmp_path, override, message
):
    with pytest.raises(SystemExit, match=message):
        train_recipe(
            *build_overrides(base_model, corpus, tmp_path),
            override.format(model=base_model, out=tmp_path),
        )
    assert not (tmp_path / "features").exists()


def test_missing_audio_and_a_full_disk_fail_before_training(base_model, tmp_path, monkeypatch):
    cuts = read_utterances(save_corpus(tmp_path / "corpus"))
    CutSet.from_cuts(cuts).to_file(manifest := tmp_path / "cuts.jsonl")
    (tmp_path / "corpus/u5.wav").unlink()
    with pytest.raises(SystemExit, match=r"u5\.wav.*No such file"):
        train_recipe(*build_overrides(base_model, manifest, tmp_path), "model.trained_layers=null")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20_000))
    with pytest.raises(SystemExit, match=r"model\.cache=false"):
        train_recipe(*build_overrides(base_model, manifest, tmp_path))
    assert not (tmp_path / "checkpoints").exists()


def copy_with_json_changes(base_model, directory, **files):
    """Copy `base_model` to `directory`, and update the JSON files whose stems `files` gives."""
    shutil.copytree(base_model, directory)
    for stem, changes in files.items():
        path = directory / f"{stem}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return directory


def test_the_blank_is_the_one_that_transformers_decodes_with(base_model, tmp_path):
    directory = copy_with_json_changes(base_model, tmp_path / "model", config={"pad_token_id": 1})
    assert TrainedModel.from_pretrained(directory).compiler.lexicon.blank == 5


@pytest.mark.parametrize(("bias", "blank"), [(50.0, "<s>"), (-50.0, "<pad>")])
def test_fairseq_blank_is_detected_and_exported(base_model, tmp_path, bias, blank):
    directory = copy_with_vocabulary(base_model, tmp_path, ["<s>", "<pad>", "|", "G", "N", "O"])
    network = transformers.AutoModelForCTC.from_pretrained(base_model, pad_token_id=1)
    network.lm_head.bias.data[0] = bias
    network.save_pretrained(directory)
    model = TrainedModel.from_pretrained(directory)
    assert model.compiler.outputs[model.compiler.lexicon.blank] == blank
    assert hub.build_lexicon(model.net.description).blank == model.compiler.lexicon.blank
    model.export(export := tmp_path / "export")
    assert transformers.AutoTokenizer.from_pretrained(export).pad_token == blank
    assert transformers.AutoConfig.from_pretrained(export).pad_token_id == (blank == "<pad>")


@pytest.mark.parametrize("delimiter", ["|", " "])
def test_a_space_in_the_vocabulary_separates_words(base_model, tmp_path, delimiter):
    directory = copy_with_vocabulary(
        base_model, tmp_path, [" ", *VOCABULARY[1:]], word_delimiter_token=delimiter
    )
    model = TrainedModel.from_pretrained(directory)
    for lexicon in model.compiler.lexicon, hub.build_lexicon(model.net.description):
        assert [lexicon.units.index(unit) for unit in lexicon["GO"][0]] == [1, 3, 0]


def copy_with_vocabulary(base_model, tmp_path, units, **options):
    directory = shutil.copytree(
        base_model, tmp_path / "model", ignore=shutil.ignore_patterns("*token*")
    )
    (directory / "vocab.json").write_text(json.dumps({unit: i for i, unit in enumerate(units)}))
    transformers.Wav2Vec2CTCTokenizer(directory / "vocab.json", **options).save_pretrained(
        directory
    )
    return directory


def test_nested_override_changes_only_its_key(tmp_path):
    directory = str(save_model(tmp_path / "model", "parakeet"))
    expected = hub.load_model(directory, {})[1]["config"]
    expected["encoder_config"]["dropout"] = 0.25
    network, description, _ = hub.load_model(directory, {"encoder_config": {"dropout": 0.25}})
    assert description["config"] == expected
    assert (len(network.encoder.layers), network.encoder.dropout) == (3, 0.25)
    with pytest.raises(LFMMIError, match=r"no key 'encoder_config\.dropuot'"):
        hub.load_model(directory, {"encoder_config": {"dropuot": 0.25}})


def test_every_ctc_architecture_is_tested():
    model_types = {config.model_type for config in transformers.MODEL_FOR_CTC_MAPPING.keys()}  # noqa: SIM118
    assert model_types == {model_type for model_type, *_ in ARCHITECTURES.values()}


def test_model_with_remote_code_is_rejected(base_model, tmp_path):
    directory = copy_with_json_changes(
        base_model, tmp_path / "model", config={"auto_map": {"AutoModelForCTC": "a.B"}}
    )
    with pytest.raises(LFMMIError, match="requires remote code"):
        TrainedModel.from_pretrained(directory)


def test_export_needs_no_lm_and_removes_stale_model_files(base_model, tmp_path):
    with_lm = {"processor_class": "Wav2Vec2ProcessorWithLM"}
    directory = copy_with_json_changes(
        base_model, tmp_path / "lm", tokenizer_config=with_lm, preprocessor_config=with_lm
    )
    export = save_model(tmp_path / "export", "8kHz")
    transformers.AutoProcessor.from_pretrained(export).save_pretrained(export)
    (export / "notes.txt").write_text("mine")
    TrainedModel.from_pretrained(directory).export(export)
    processor = transformers.AutoProcessor.from_pretrained(export)
    assert processor.feature_extractor.sampling_rate == 16000
    assert (export / "notes.txt").exists()


def test_checkpoint_cannot_load_code_or_write_outside_the_export(tuned_run, tmp_path):
    checkpoint = torch.load(tuned_run / "checkpoints/best.ckpt", weights_only=True)
    description = checkpoint["lfmmi_recipe"]["pretrained"]
    keys = "attn_implementation", "_attn_implementation", "_attn_implementation_internal"
    description["config"] |= dict.fromkeys(keys, "eager") | {"auto_map": {"AutoModelForCTC": "a.B"}}
    description["tokenizer"] |= dict.fromkeys(
        ["../../x.json", "a.py", "adapter_config.json"], torch.zeros(1).byte()
    )
    torch.save(checkpoint, path := tmp_path / "edited.ckpt")
    model = TrainedModel.load(path)
    assert model.net.model.config._attn_implementation == "sdpa"
    model.export(tmp_path / "export")
    assert "auto_map" not in (tmp_path / "export/config.json").read_text()
    assert [*tmp_path.rglob("x.json"), *tmp_path.rglob("a*.py"), *tmp_path.rglob("adapter*")] == []

    for group, change, message in [
        ("preprocessor", {"feature_extractor_type": "pipeline"}, "not a feature extractor"),
        ("config", {"part": {"model_type": "bert"}}, "submodel of type 'bert'"),
        ("config", {"model_type": "bert"}, "not a CTC model"),
    ]:
        description[group] |= change
        torch.save(checkpoint, path)
        with pytest.raises(LFMMIError, match=message):
            TrainedModel.load(path)


def test_short_clips_are_padded(base_model):
    model = TrainedModel.from_pretrained(base_model)
    clips = [generate_noise(seconds) for seconds in (3.0, 0.001, 0)]
    scores, lengths = model.scores(list(map(model.extractor.of_samples, clips)))
    assert lengths.tolist() == [149, 1, 1]
    torch.testing.assert_close(scores[0], compute_transformers_scores(base_model, clips[0]))


def test_stream_requires_look_ahead_and_emits_each_frame_once(base_model):
    model, audio = TrainedModel.from_pretrained(base_model), generate_noise(2.0)
    assert model.look_ahead == math.inf
    for create_stream in ScoreStream, TrainedModel.exit_decoder:
        with pytest.raises(LFMMIError, match="look_ahead="):
            create_stream(model)
    model.net.context_frames, stream = 20, ScoreStream(model, look_ahead=0.5)
    chunks = [stream.feed(audio[i : i + 4000], last=i == 28000) for i in range(0, 32000, 4000)]
    assert list(map(len, chunks)) == [0, 0, 12, 13, 12, 13, 12, 37]
    torch.testing.assert_close(
        chunks[2], compute_transformers_scores(base_model, audio[:12000])[:12]
    )


def test_stored_format_3_checkpoint_loads():
    model = TrainedModel.load(Path(__file__).parents[1] / "stored/recipe_format_3_huggingface.ckpt")
    scores, lengths = model.scores([model.extractor.of_samples(generate_noise(1.0))])
    assert lengths.tolist() == [49]
    assert scores[0, :3, 0].tolist() == pytest.approx([-8.9783, -5.3757, -0.6686], abs=1e-3)
