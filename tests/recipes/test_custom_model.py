"""A user-defined network class in `lfmmi-train` and `lfmmi-eval`."""

import json

import pytest
import torch
from recipe_cases import EARLY_EXIT_OVERRIDES, evaluate_checkpoint, train_recipe

from lfmmi_plugin import LFMMIError
from lfmmi_plugin.recipes.listening import ScoreStream
from lfmmi_plugin.recipes.networks.custom import CustomModel, merge_model_config
from lfmmi_plugin.recipes.trained import TrainedModel

BASE_OVERRIDES = [option for option in EARLY_EXIT_OVERRIDES if not option.startswith("model.")]
TARGET_OVERRIDE = f"model._target_={__name__}.Recurrent"


class Recurrent(torch.nn.Module):
    instance_count = 0

    def __init__(self, num_inputs, num_outputs, size=4, bidirectional=False):
        super().__init__()
        Recurrent.instance_count += 1
        self.rnn = torch.nn.GRU(num_inputs, size, batch_first=True, bidirectional=bidirectional)
        self.last = torch.nn.Linear(size * (1 + bidirectional), num_outputs)

    def forward(self, inputs, lengths):
        return self.last(self.rnn(inputs[:, ::4])[0]), (lengths + 3) // 4


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("custom")
    train_recipe(
        *BASE_OVERRIDES, "model=custom", TARGET_OVERRIDE, "+model.size=6", f"out={output_directory}"
    )
    return output_directory


def test_evaluating_a_custom_model_requires_its_target_and_matches_validation(
    run_directory, tmp_path
):
    initial_count = Recurrent.instance_count
    with pytest.raises(SystemExit, match=r"Pass model\._target_ again.*Recurrent"):
        evaluate_checkpoint(run_directory, tmp_path)
    assert Recurrent.instance_count == initial_count
    evaluate_checkpoint(run_directory, tmp_path, TARGET_OVERRIDE)
    actual, expected = (
        json.loads(path.read_text())
        for path in (tmp_path / "eval.json", run_directory / "results.json")
    )
    assert actual["wer"] == pytest.approx(expected["val/wer"])
    assert actual["curves/log_posterior"] == pytest.approx(expected["val/log_posterior"], 1e-4)
    assert (tmp_path / "exits.tsv").exists()
    with pytest.raises(SystemExit, match="do not match the model"):
        evaluate_checkpoint(run_directory, tmp_path, TARGET_OVERRIDE, "+model.size=5")


def test_custom_model_streaming_scores_match_offline_scores(run_directory):
    model = TrainedModel.load(
        run_directory / "checkpoints/best.ckpt", model={"_target_": Recurrent}
    )
    assert model.frame_shift == pytest.approx(0.04)
    audio, stream = torch.randn(16000).numpy() / 10, ScoreStream(model)
    chunks = [stream.feed(audio[i : i + 2000], last=i == 14000) for i in range(0, 16000, 2000)]
    offline_scores, _ = model.scores([model.extractor.of_samples(audio)])
    torch.testing.assert_close(torch.cat(chunks), offline_scores[0], atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:look_ahead is inf")
def test_bidirectional_network_disables_early_exit(tmp_path):
    train_recipe(
        *BASE_OVERRIDES,
        "model=custom",
        TARGET_OVERRIDE,
        "+model.bidirectional=true",
        f"out={tmp_path}",
    )
    evaluate_checkpoint(tmp_path, tmp_path / "eval", TARGET_OVERRIDE)
    assert not (tmp_path / "eval/exits.tsv").exists()
    with pytest.raises(SystemExit, match="full clip"):
        evaluate_checkpoint(tmp_path, tmp_path / "eval", TARGET_OVERRIDE, "exit.threshold=0.5")


def test_class_with_wrong_signature_is_rejected():
    with pytest.raises(LFMMIError, match=r"must take num_inputs.*'num_inputs'"):
        CustomModel.from_config(3, 3, {"_target_": "torch.nn.ReLU"})


def test_resuming_a_different_network_is_rejected(run_directory, tmp_path):
    resume = f"out={tmp_path}", f"resume={run_directory}/checkpoints/last.ckpt"
    with pytest.raises(SystemExit, match=r"without model\.bidirectional"):
        train_recipe(
            *BASE_OVERRIDES,
            "model=custom",
            TARGET_OVERRIDE,
            "+model.size=6",
            "+model.bidirectional=true",
            *resume,
        )
    with pytest.raises(SystemExit, match="requires model=custom"):
        train_recipe(*EARLY_EXIT_OVERRIDES, *resume)


@pytest.mark.parametrize(
    "value", [{"_target_": "a.B"}, [{"x": {"_target_": "a.B"}}], "${oc.env:A}"]
)
def test_checkpoint_supplies_only_literal_arguments(value):
    stored = {"_target_": "a.A", "size": 3, "part": value}
    with pytest.raises(LFMMIError, match=r"Pass model\.part again"):
        merge_model_config(stored, {"_target_": "b.B"})
    overrides = {"_target_": "b.B", "part": 1}
    assert merge_model_config(stored, overrides) == overrides | {"size": 3}


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x, n: x, r"must return \(scores, lengths\)"),
        (lambda x, n: (x.transpose(0, 1), n), r"must be \(batch, frames, num_outputs\)"),
        (lambda x, n: (x[:, ::2], n), "after subsampling"),
        (lambda x, n: (x[:, ::2], n / 2), "after subsampling"),
        (lambda x, n: (x[:, :5], n.clamp(max=5)), "0 more output frames"),
    ],
)
def test_invalid_forward_output_is_rejected(forward, message):
    module = torch.nn.Module()
    module.forward = forward
    with pytest.raises(LFMMIError, match=message):
        CustomModel(3, 3, module)
