"""Code shared by both commands: Hydra start-up, sweeps, and concise messages for user errors."""

import argparse
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lfmmi_plugin.utils.validation import LFMMIError

from .arguments import quote_overrides
lazy from .schema import check_local_path, list_path_options  # That module imports this one.

TRAINED = "trained"  # the option value that selects the setting used in validation

_IGNORED_WARNINGS = [
    ".*does not have many workers",  # Features are cached, so loading takes little time.
    ".*in eval mode at the start of training",  # A pretrained model's frozen layers stay in eval().
    ".*smaller than the logging interval",  # Steps are counted across epochs.
    ".*eagerly read CutSet",
    ".*LeafSpec",  # Lightning uses a class that torch has deprecated.
    ".*your dataloader is not resumable",  # `CutsDataModule` skips the completed batches.
]

# A task function returns the objective for Hydra's sweepers.
type TaskFunction = Callable[[DictConfig], float | None]


def define_command(config_name: str) -> Callable[[TaskFunction], Callable[[], None]]:
    """Return a decorator that applies `hydra.main` with this package's config `config_name`."""

    def decorate_task(task: TaskFunction) -> Callable[[], None]:
        app = hydra.main("pkg://lfmmi_plugin.configs", config_name, version_base="1.3")(task)

        @wraps(task)
        def main() -> None:
            # argparse rejects a help text that is not a string, and Hydra passes one.
            parser: Any = argparse.ArgumentParser
            check_help, parser._check_help = parser._check_help, lambda *_: None
            original_argv = sys.argv
            try:
                _check_output_argument(sys.argv[1:])
                # Hydra reads `sys.argv`, and Lightning passes it to the other ranks.
                path_options = list_path_options(config_name)
                sys.argv = [sys.argv[0], *quote_overrides(sys.argv[1:], path_options)]
                app()
            finally:
                parser._check_help, sys.argv = check_help, original_argv

        return main

    return decorate_task


def _check_output_argument(arguments: list[str]) -> None:
    """Exit if `out` is a URL, before Hydra creates a local directory with that name."""
    for key, _, value in (argument.partition("=") for argument in arguments):
        if key == "out":
            with exit_on_user_error(OmegaConf.create()):
                check_local_path(key, value)


def is_multirun() -> bool:
    """Return whether this is a job of a Hydra multirun (`-m`)."""
    return HydraConfig.get().mode == RunMode.MULTIRUN


def use_job_directory(config: DictConfig) -> None:
    """Set `config.out` to the directory that Hydra created for this job of a sweep."""
    config.out = HydraConfig.get().runtime.output_dir


def to_container(node: DictConfig) -> dict[str, Any]:
    """Convert `node` to built-in containers, which a checkpoint can store."""
    return cast(dict[str, Any], OmegaConf.to_container(node, resolve=True))


def flatten_options(group: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each option in the nested mapping `group`."""
    for key, value in group.items():
        if isinstance(value, dict):
            yield from flatten_options(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@contextmanager
def exit_on_user_error(config: DictConfig) -> Iterator[None]:
    """Exit with one message on an invalid option or file, and suppress irrelevant log output."""
    for logger_name in "pytorch_lightning.utilities.rank_zero", "lightning_fabric.utilities.seed":
        logging.getLogger(logger_name).setLevel(logging.WARNING)
    for pattern in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", pattern)
    try:
        # Nothing is resolved yet, since an interpolation of a missing value would fail.
        options = flatten_options(cast(dict[str, Any], OmegaConf.to_container(config)))
        if missing_keys := sorted(name for name, value in options if value == MISSING):
            settings = ", ".join(f"{key}=..." for key in missing_keys)
            sys.exit(f"error: set {settings} on the command line.")
        yield
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__  # Hydra wraps whatever a constructor raises.
        if not _is_user_error(cause, config):
            raise cause from cause.__cause__  # Hydra would omit the traceback of `cause`.
        sys.exit(f"error: {cause}")


def _is_user_error(error: BaseException, config: DictConfig) -> bool:
    """Return whether the user's input caused `error`, so that a traceback would not help."""
    if isinstance(error, TypeError):  # It is a user error if `config` names the argument or class.
        match = re.search(
            r"unexpected keyword argument '(\w+)'|^(\w+)\.__init__.. missing", str(error)
        )
        return bool(match and re.search(rf"\b{match[1] or match[2]}\b", OmegaConf.to_yaml(config)))
    # Lightning's class is matched by name, because importing it takes seconds.
    is_lightning_error = type(error).__name__ == "MisconfigurationException"
    # An invalid `_target_` raises ImportError.
    config_errors = OmegaConfBaseException | InstantiationException | ImportError
    return is_lightning_error or isinstance(error, LFMMIError | OSError | config_errors)


def format_error_rates(results: dict[str, Any], prefix: str, metric: str, scope: str = "") -> str:
    """Format the error rate `metric` from `results`, with the greedy decoding rate if present."""
    text = f"{metric.upper()}: {results[prefix + metric]:.2%}{scope}"
    greedy = results.get(f"{prefix}greedy_{metric}")
    return text if greedy is None else f"{text} (greedy decoding: {greedy:.2%})"


def format_exit_metrics(results: dict[str, Any], prefix: str, metric: str) -> str:
    """Format the early-exit scalars in `results` as one line, plus one for any proposals."""
    names = metric, f"full_{metric}", "audio_saved"
    exit_rate, full_rate, audio_saved = (results[f"{prefix}exit/{name}"] for name in names)
    rates = f"{metric.upper()} {exit_rate:.2%} against {full_rate:.2%} in the same search without"
    text = f"With early exit: {audio_saved:.0%} of the audio saved, at {rates}"
    if (latency := results.get(f"{prefix}exit/proposal_latency_median")) is not None:
        wasted_proposals = results[f"{prefix}exit/wasted_proposals"]
        text += (
            f"\nWith proposals: a median latency of {latency:.2f} s, "
            f"{wasted_proposals:.2f} wasted per clip"
        )
    return text
