"""Fine-tuning with a new output layer, whose units come from the training transcripts."""

import shutil

import pytest
import torch
from hub_cases import (
    ARCHITECTURES,
    TEXTS,
    build_overrides,
    compute_transformers_scores,
    generate_noise,
    save_corpus,
    save_encoder,
    save_model,
    transformers,
)
from recipe_cases import train_recipe

from lfmmi_plugin import LFMMIError
from lfmmi_plugin.recipes.networks import hub
from lfmmi_plugin.recipes.networks.alphabet import build_alphabet
from lfmmi_plugin.recipes.networks.pretrained import HuggingFaceModel
from lfmmi_plugin.recipes.trained import TrainedModel

pytestmark = pytest.mark.filterwarnings("ignore:.*normalised to what")

RUSSIAN_TEXTS = ["Да, да!", "Нет [noise].", "Да нет?"]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Don\u2019t [noise] go, 2!", "<laugh> {cough} on"], "|'dgnot"),
        (["'GO' ON-ON", "\u2018NO\u2019 Go"], "|GNO"),
        (["Cafe\u0301 \ufb01n \uff21 \u2764\ufe0f"], "|acfiné"),
        (["\u0130ş \u0131ş\u0131k Is"], "|iks\u0131ş"),
        (["ni3 hao3 ma5", "wo3 ai4 ni\u00b3 19"], "|345ahimnow"),
        (["go on " * 50, "go mp3"], "|gmnop"),
        (["有3个"], "个有"),
        (["ka' ma' ta'"], "|'akmt"),
        (["'okina 'ohana"], "|'ahikno"),
        (["'go on' 'no'"], "|gno"),
        (["हिंदी है।"], "|ंदहिीै"),
        (["你好。", "好\uff0c你呢\uff1f[noise]"], "你呢好"),
        (["「コーヒー」です。", "人々、です"], "々すでコヒー人"),
    ],
)
def test_alphabet_has_the_letters_in_one_case(texts, expected):
    assert build_alphabet(texts) == ["<pad>", *expected]


def test_transcripts_without_letters_are_rejected():
    with pytest.raises(LFMMIError, match="contain no letters"):
        build_alphabet(["1 2", "[noise]", ""])


@pytest.mark.parametrize(
    ("architecture", "model_class"),
    [
        ("large", "AutoModelForPreTraining"),
        ("hubert", "AutoModel"),
        ("wavlm", "AutoModel"),
        ("bert", "AutoModel"),
    ],
)
def test_encoder_keeps_its_weights_and_gets_the_same_head_on_each_rank(
    tmp_path, architecture, model_class
):
    directory = save_encoder(tmp_path, architecture, model_class)
    first, second = (hub.load_for_training(str(directory), {}, TEXTS) for _ in range(2))
    assert first.has_new_head
    assert first.lexicon.units == ["<pad>", "|", "G", "N", "O"]
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict())
    assert first.description["digest"] == second.description["digest"]
    expected = transformers.AutoModel.from_pretrained(directory).state_dict()
    torch.testing.assert_close(first.model.base_model.state_dict(), expected)
    with pytest.raises(LFMMIError, match=r"has no CTC output layer.*lfmmi-train"):
        TrainedModel.from_pretrained(directory)


@pytest.mark.parametrize("architecture", ["parakeet", "omniasr", "granite", "adapter"])
def test_replaced_head_is_exported_for_transformers(tmp_path, architecture):
    directory = save_model(tmp_path / "model", architecture)
    model, description, lexicon, _ = hub.load_for_training(
        str(directory), {}, ["你好。"], new_head=True
    )
    assert (lexicon.units, lexicon.blank, lexicon.spaces) == (["<pad>", "你", "好"], 0, False)
    net, audio = HuggingFaceModel(model, description), generate_noise(1.0)
    net.export_model(export := tmp_path / "export")
    scores = net.compute_logits([audio])[0].log_softmax(dim=1)
    torch.testing.assert_close(scores, compute_transformers_scores(export, audio))
    reloaded = TrainedModel.from_pretrained(export)
    assert reloaded.compiler.lexicon.settings() == lexicon.settings()
    assert reloaded.frame_shift == pytest.approx(ARCHITECTURES[architecture][-1])


def test_model_without_tokenizer_files_gets_a_new_head(tmp_path):
    directory = shutil.copytree(
        save_model(tmp_path / "model"),
        tmp_path / "bare",
        ignore=shutil.ignore_patterns("*token*", "vocab.json"),
    )
    assert hub.load_for_training(str(directory), {}, ["on"]).lexicon.units[2:] == ["n", "o"]
    with pytest.raises(LFMMIError, match="has no tokenizer"):
        TrainedModel.from_pretrained(directory)


def test_missing_encoder_weights_are_rejected(tmp_path):
    with pytest.raises(LFMMIError, match=r"encoder has no weights for .*layers\.3"):
        hub.load_for_training(str(save_encoder(tmp_path)), {"num_hidden_layers": 4}, TEXTS)


def test_unspellable_transcripts_are_counted_before_training(tmp_path, capsys):
    source = save_model(tmp_path / "model")
    half_corpus = save_corpus(tmp_path / "half", ["GO", "GO 1965"])
    overrides = build_overrides(source, half_corpus, tmp_path / "run")
    for split, texts, count in ("train", ["GO", "7", "NO 8"], 2), ("valid", ["7"], 1):
        corpus = save_corpus(tmp_path / split, texts)
        with pytest.raises(SystemExit, match=rf"{count} of {len(texts)} .* data\.{split} .*'7'"):
            train_recipe(*overrides, f"data.{split}={corpus}")
    with pytest.warns(UserWarning, match="1965"):
        train_recipe(*overrides)
    assert capsys.readouterr().out.count("The loss excludes 1 of 2 utterances of data.train") == 1


def test_another_script_is_trained_resumed_and_exported(tmp_path):
    source, corpus = save_model(tmp_path / "model"), save_corpus(tmp_path / "ru", RUSSIAN_TEXTS)
    overrides = build_overrides(source, corpus, output_directory := tmp_path / "run")
    with pytest.raises(SystemExit, match=r"lack 100% .* model\.new_head=true"):
        train_recipe(*overrides)
    validation_corpus = save_corpus(tmp_path / "valid", ["Да, нет", "Да, мы"])  # with new letters
    overrides += ["model.new_head=true", f"data.valid={validation_corpus}"]
    train_recipe(*overrides, "optimizer.lr=0")
    train_recipe(
        *overrides,
        "resume=last",
        "trainer.max_epochs=auto",
        "optimizer.lr=auto",
        "+trainer.max_steps=2",
    )
    checkpoint = torch.load(output_directory / "checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["global_step"] == 2
    assert checkpoint["lfmmi_recipe"]["optimizer"]["lr"] == 1e-4
    assert checkpoint["lfmmi_recipe"]["model"]["trained_layers"] == 1  # a third of the layers

    model = TrainedModel.load(output_directory / "checkpoints/best.ckpt")
    assert model.compiler.outputs == ["<pad>", *"|адент"]
    export, audio = output_directory / "transformers", generate_noise(1.0)
    scores = model.scores([model.extractor.of_samples(audio)])[0][0]
    torch.testing.assert_close(scores, compute_transformers_scores(export, audio))
    units = [model.compiler.outputs[unit] for unit in scores.argmax(1).unique_consecutive()]
    expected = "".join(units).replace("<pad>", "").replace("|", " ").strip()
    pipeline = transformers.pipeline("automatic-speech-recognition", str(export))
    assert pipeline(audio)["text"] == expected != ""

    other_corpus = save_corpus(tmp_path / "other", ["да нет нам"])
    with pytest.raises(SystemExit, match="differ from the checkpoint's units in"):
        train_recipe(*overrides, "resume=last", f"data.train={other_corpus}")
