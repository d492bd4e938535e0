import copy
import gc
from pathlib import Path

import pytest
import torch
from torch import nn

from lfmmi_plugin import (
    EarlyExitCallback,
    GraphCompiler,
    Lexicon,
    LFMMILoss,
    PosteriorThreshold,
    PrefixCurveCallback,
    RescoringCallback,
    checkpoint,
    load_compiler,
)
from lfmmi_plugin.recipes.trained import TrainedModel


def create_model(compiler, **extra_modules):
    return nn.ModuleDict({"net": nn.Linear(3, 5), "loss": LFMMILoss(compiler), **extra_modules})


@pytest.mark.parametrize(
    "lexicon", [None, Lexicon({"ab": [["A"], ["A", "B"]], "?": [["B"]]}, unknown="?")]
)
def test_compiler_round_trips_through_checkpoint(tmp_path, lexicon):
    compiler = GraphCompiler.from_texts(["ab ba", "ab"], lexicon=lexicon, order=3)
    torch.save({"state_dict": create_model(compiler).state_dict()}, tmp_path / "model.ckpt")
    loaded = load_compiler(tmp_path / "model.ckpt")
    scores = torch.randn(1, 12, compiler.num_outputs)
    expected, actual = (LFMMILoss(c)(scores, [12], ["ab bb"]).curves for c in (compiler, loaded))
    assert torch.equal(expected.predictive, actual.predictive)
    assert dict(loaded.lexicon) == dict(compiler.lexicon)


def test_compiler_format_1_loads():
    compiler = load_compiler(Path(__file__).parents[1] / "stored/compiler_format_1.pt")
    assert dict(compiler.lexicon) == {"a": [["A"], ["A", "B"]], "<unk>": [["B"]]}
    assert compiler.lexicon.unknown == "<unk>"
    rebuilt = GraphCompiler.from_texts(["a a", "b"], lexicon=compiler.lexicon, order=3)
    assert compiler.token_lm.score(list("ABA")) == pytest.approx(
        rebuilt.token_lm.score(list("ABA"))
    )


def test_state_dict_without_loss_entry_loads_strictly(compiler):
    source, target = nn.ModuleDict({"net": nn.Linear(3, 5)}), create_model(compiler)
    target.load_state_dict(source.state_dict(), strict=True)
    assert torch.equal(target.net.weight, source.net.weight)


def test_loading_does_not_mutate_state_dict(compiler):
    for module in create_model(compiler), LFMMILoss(compiler):
        state = module.state_dict()
        module.load_state_dict(state, strict=True)
        assert state.keys() == module.state_dict().keys()


@pytest.mark.parametrize("strict", [True, False])
def test_different_units_of_equal_count_are_rejected(strict):
    state = create_model(GraphCompiler.from_texts(["abc"])).state_dict()
    with pytest.raises(ValueError, match=r"other units.*\['c', 'd'\]"):
        create_model(GraphCompiler.from_texts(["abd"])).load_state_dict(state, strict=strict)


@pytest.mark.parametrize("blank", ["<b>", 3])
def test_different_blank_with_same_units_is_rejected(blank):
    units = ["<pad>", "G", "O", "<b>"]
    lexicons = (Lexicon({"go": [["G", "O"]]}, units=units, blank=x) for x in (None, blank))
    source, target = (create_model(GraphCompiler.from_texts(["go"], lexicon=x)) for x in lexicons)
    with pytest.raises(ValueError, match=r"blank '<pad>' at index 0, not '<b>' at index 3"):
        target.load_state_dict(source.state_dict())


@pytest.mark.parametrize("version", [1, 2])
def test_legacy_formats_load_only_with_matching_units(version):
    content = torch.load(Path(__file__).parents[1] / f"stored/compiler_format_{version}.pt")
    state = content.get("state_dict", content)
    (key,) = (key for key in state if key.endswith(checkpoint.LEGACY_COMPILER_KEY))
    loss = LFMMILoss(load_compiler(state), ctc_warmup=9)
    loss.load_state_dict(
        {checkpoint.LEGACY_COMPILER_KEY: state[key], "lfmmi_batches": torch.tensor(4)}
    )
    assert loss._warmup_batch_count == 4
    with pytest.raises(ValueError, match="other units"):
        LFMMILoss(GraphCompiler.from_texts(["xyz"])).load_state_dict(
            {checkpoint.LEGACY_COMPILER_KEY: state[key]}
        )


def test_compiler_format_3_loads_from_state_dict_and_hyperparameters():
    content = torch.load(Path(__file__).parents[1] / "stored/compiler_format_3.pt")
    hyperparameters = content["hyper_parameters"]
    for compiler in load_compiler(content), hyperparameters["compiler"]:
        assert (compiler.topology, compiler.acoustic_scale) == ("chain", 0.5)
        assert compiler.lexicon["NOON"] == [["N", "O", "O", "N", "|"]]
        scores = torch.arange(20.0 * compiler.num_outputs).sin().view(1, 20, -1)
        loss = LFMMILoss(compiler)
        loss.load_state_dict(
            {checkpoint.EXTRA_STATE_KEY: content["state_dict"]["loss._extra_state"]}
        )
        assert loss._warmup_batch_count == 2
        assert loss(scores, [20], ["GO ON"]).log_posterior.item() == pytest.approx(
            -6.6537, abs=1e-3
        )
    assert hyperparameters["lexicon"].units == ["<pad>", "|", "O", "N", "G"]
    assert hyperparameters["lm"].words == ("<s>", "</s>", "GO", "ON")


def test_newer_format_version_is_rejected(compiler, monkeypatch):
    state = create_model(compiler).state_dict()
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="Upgrade"):
        create_model(compiler).load_state_dict(state)


def test_load_compiler_accepts_state_dict_and_rejects_text_file(compiler, write):
    assert load_compiler(create_model(compiler).state_dict()).lexicon == compiler.lexicon
    with pytest.raises(ValueError, match="not a checkpoint"):
        load_compiler(write("hello world"))


def test_load_compiler_selects_loss_by_name(compiler, tmp_path):
    path = tmp_path / "model.pt"
    torch.save(
        create_model(compiler, extra=LFMMILoss(GraphCompiler.from_texts(["a"]))).state_dict(), path
    )
    with pytest.raises(ValueError, match=r"\['loss', 'extra'\]"):
        load_compiler(path)
    assert load_compiler(path, loss="extra").num_outputs == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weight": torch.zeros(1)}, "no compiler"),
        ({"loss.lfmmi_compiler": torch.ones(99, dtype=torch.uint8)}, "corrupt"),
        ({"hyper_parameters": Path("an object")}, "class pathlib.*save_hyperparameters"),
    ],
)
def test_checkpoint_without_valid_compiler_is_rejected(tmp_path, content, message):
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=message):
        load_compiler(tmp_path / "model.pt")


def test_recipe_format_1_loads_with_callback_state():
    path = Path(__file__).parents[1] / "stored/recipe_format_1.ckpt"
    create_model = TrainedModel.load(path)
    scores, _ = create_model.net(torch.zeros(1, 9, 40), torch.tensor([9]))
    assert scores[0, :, 0].tolist() == pytest.approx([-3.5955, -3.5477, -3.5955], abs=1e-3)

    curve_callback = PrefixCurveCallback()
    rescoring_callback = RescoringCallback()
    states = torch.load(path)["callbacks"]
    for callback in curve_callback, rescoring_callback:
        callback.load_state_dict(states[callback.state_key])
    (history,) = curve_callback.state_dict()["histories"]["val/curves"].values()
    assert (len(history["steps"]), history["rows"].shape[:2]) == (2, (2, 3))
    assert rescoring_callback.chosen_scale == create_model.chosen_scale == 0.5


def test_compiler_format_2_loads_with_word_lm_end_token_and_subwords():
    compiler = load_compiler(Path(__file__).parents[1] / "stored/compiler_format_2.pt")
    assert (compiler.num_outputs, compiler.outputs[-1]) == (26, "<eou>")
    assert (compiler.acoustic_scale, compiler.word_lm.order) == (0.5, 3)
    # Only the subword model can spell this word.
    assert compiler.lexicon.spellings("lift") == ((7, 18, 17, 13, 8),)
    assert compiler.word_lm.score(["turn", "on", "the", "fan"]) == pytest.approx(-5.33775)
    scores = torch.arange(30.0 * 26).sin().view(1, 30, 26)
    result = LFMMILoss(compiler)(scores, [30], ["turn on the fan"])
    assert result.log_posterior.item() == pytest.approx(-5.8379, abs=1e-3)


def test_recipe_format_2_loads_with_exit_thresholds():
    path = Path(__file__).parents[1] / "stored/recipe_format_2.ckpt"
    create_model = TrainedModel.load(path)
    scores, _ = create_model.net(torch.zeros(1, 9, 40), torch.tensor([9]))
    assert scores[0, :, 0].tolist() == pytest.approx([-4.1662, -4.4929, -4.2432], abs=1e-3)
    assert (create_model.chosen_scale, create_model.early_exit["error_budget"]) == (0.5, 0.1)
    rules, calibrated_rules = create_model.exit_rules()
    assert [rule.setting for rule in rules.values()] == [0.99, 5.0, 5, 0.5, 1.0]
    assert [rule.setting for rule in calibrated_rules.values()] == [0.1, 0.25, 1, 0.01, 0.02]

    curve_callback = PrefixCurveCallback()
    exit_callback = EarlyExitCallback(rules, error_budget=0.1)
    for callback in curve_callback, exit_callback:
        callback.load_state_dict(torch.load(path)["callbacks"][callback.state_key])
    (history,) = curve_callback.state_dict()["histories"]["val/curves"].values()
    assert history["steps"] == [24, 48]
    assert exit_callback.rule == create_model.exit_decoder().rule == PosteriorThreshold(0.1)


@pytest.mark.parametrize(("version", "has_penalty"), [(2, False), (3, True)])
def test_stored_lm_scale_and_penalty_load(version, has_penalty):
    """Recipe formats 2 and 3 store the callback state in its formats 1 and 2, respectively."""
    path = Path(__file__).parents[1] / f"stored/recipe_format_{version}.ckpt"
    callback = RescoringCallback()
    state = torch.load(path, weights_only=True)["callbacks"][callback.state_key]
    callback.load_state_dict(state)
    assert ("chosen_penalty" in state) == has_penalty
    assert callback.chosen_scale == state["chosen_scale"]
    assert callback.chosen_penalty == state.get("chosen_penalty", 0)


def test_a_shallow_copy_loads_a_state_dict_into_itself(compiler):
    trained = LFMMILoss(compiler, ctc_warmup=5)
    trained(torch.zeros(1, 6, 5), [6], ["go"])
    duplicate = copy.copy(LFMMILoss(compiler, ctc_warmup=5))
    gc.collect()
    duplicate.load_state_dict(trained.state_dict())
    assert torch.equal(duplicate.get_extra_state(), trained.get_extra_state())
