"""In-process runs of `lfmmi-train` and `lfmmi-eval`."""

import json
from pathlib import Path

from hydra import compose, initialize_config_module

from lfmmi_plugin.recipes.cli.app import exit_on_user_error
from lfmmi_plugin.recipes.evaluation.run import run_evaluation
from lfmmi_plugin.recipes.training.run import run_training

EARLY_EXIT_OVERRIDES = [
    *("recipe=demo", "prepare.train=6", "prepare.valid=2", "prepare.test=1", "data.test=null"),
    *("model.width=4", "model.channels=1", "validate_first=false", "trainer.max_epochs=1"),
    *("lfmmi.callbacks.prefix_curves.utterances=0", "lfmmi.callbacks.rescoring.lm_scales=null"),
]
TINY_OVERRIDES = [*EARLY_EXIT_OVERRIDES, "lfmmi.callbacks.early_exit=null"]  # the smallest run


def compose_config(command, *overrides):
    with initialize_config_module("lfmmi_plugin.configs", version_base="1.3"):
        return compose(command, list(overrides))


def train_recipe(*overrides):
    """Train with `overrides`, and return `results.json`. A user error raises `SystemExit`."""
    config = compose_config("train", *overrides, "trainer.enable_progress_bar=false")
    with exit_on_user_error(config):
        run_training(config)
    return json.loads(Path(config.out, "results.json").read_text())


def train_tiny_recipe(output_directory, *overrides, base_overrides=TINY_OVERRIDES):
    return train_recipe(*base_overrides, f"out={output_directory}", *overrides)


def evaluate_checkpoint(run_directory, output_directory, *overrides):
    """Evaluate the best checkpoint in `run_directory`, by default on the run's validation set."""
    input_overrides = (
        f"checkpoint={run_directory}/checkpoints/best.ckpt",
        f"cuts={run_directory}/data/valid.jsonl.gz",
    )
    with exit_on_user_error(
        config := compose_config("eval", *input_overrides, f"out={output_directory}", *overrides)
    ):
        run_evaluation(config)


def read_directory_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}
