"""A model for inference, loaded from a checkpoint of `lfmmi-train` or from a pretrained model."""

import math
import warnings
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lfmmi_plugin import ExitDecoder, ExitRule, GraphCompiler, NgramLM
from lfmmi_plugin.callbacks.state import validate_state_version
from lfmmi_plugin.checkpoint import load_compiler, read_checkpoint
from lfmmi_plugin.early_exit.fingerprint import FingerprintMatch
from lfmmi_plugin.early_exit.options import SearchOptions
from lfmmi_plugin.early_exit.rules import (
    PROPOSAL_RULE,
    apply_thresholds,
    create_default_rules,
    deserialize_rule,
)
from lfmmi_plugin.files import FormatError, StrPath
from lfmmi_plugin.language.vocabulary import build_word_loop_lm
from lfmmi_plugin.utils.validation import LFMMIError

from .cli.schema import ModelOptions, get_model_type
from .data.audio import WaveformExtractor
from .data.features import FbankExtractor, pad_features
from .networks import hub
from .networks.base import AcousticModel, FbankModel
from .networks.custom import CustomModel, merge_model_config
from .networks.pretrained import HuggingFaceModel
from .networks.tdnn import Tdnn
from .training.lm_files import describe_missing_lm, resolve_lm_paths

# Format 2 added "early_exit". Format 3 added "run", and other networks than the Tdnn.
SETTINGS_KEY, SETTINGS_VERSION = "lfmmi_recipe", 3

LOOK_AHEAD_REQUIRED_MESSAGE = (
    "this network depends on the full clip, so its look-ahead is infinite. For streaming, pass a "
    "limit in seconds, as in look_ahead=1.0."
)


@dataclass(frozen=True)
class TrainedModel:
    """A network with its decoding settings. Create one with `load` or `from_pretrained`.

    Attributes:
        extractor: computes the network's input from a lhotse cut, or with `of_samples` from an
            array.
        net: the network.
        compiler: the `GraphCompiler`, with the network's units and the denominator.
        decoding: the options of `RescoringCallback` in validation.
        chosen_scale: the LM scale that validation selected.
        chosen_penalty: the word penalty that validation selected.
        early_exit: the options and the state of `EarlyExitCallback`.
        calibration: the weights for word confidences that validation fitted, for `Decoder`.
    """

    extractor: FbankExtractor | WaveformExtractor
    net: AcousticModel
    compiler: GraphCompiler
    decoding: dict[str, Any] = field(default_factory=dict)
    chosen_scale: float | None = None
    chosen_penalty: float | None = None
    early_exit: dict[str, Any] = field(default_factory=dict)
    calibration: list[float] | None = None

    @classmethod
    def from_pretrained(cls, name: StrPath, device: str = "cpu") -> TrainedModel:
        """Load an unmodified Hugging Face CTC model by its hub name or directory, `name`.

        Its denominator is uniform over the tokens, and its lexicon lists no words.
        """
        _check_device(device)
        model, description, lexicon = hub.load_model(str(name), {})
        net = HuggingFaceModel(model, description)
        compiler = GraphCompiler(lexicon, build_word_loop_lm(lexicon.tokens))
        return cls(net.extractor, net.to(device).eval(), compiler)

    @classmethod
    def load(
        cls, path: StrPath, device: str = "cpu", model: dict[str, Any] | None = None
    ) -> TrainedModel:
        """Rebuild the model in a checkpoint of `lfmmi-train`. No code that the file names is run.

        Args:
            path: the checkpoint file.
            device: the device on which the network runs.
            model: for a custom network, its class, as in `{"_target_": "mine.Net"}`. The other
                arguments come from the checkpoint.
        """
        _check_device(device)
        checkpoint = read_recipe_checkpoint(path)
        settings, state = checkpoint[SETTINGS_KEY], checkpoint["state_dict"]
        compiler = load_compiler(state)
        extractor, net = _build_network(settings, compiler.num_outputs, model or {})
        weights = {k.removeprefix("net."): v for k, v in state.items() if k.startswith("net.")}
        try:
            net.load_state_dict(weights)
        except RuntimeError as error:
            raise FormatError(path, None, f"the weights do not match the model. {error}") from None
        run_directory = Path(path).expanduser().resolve().parent.parent
        decoding, exit_options = (
            resolve_lm_paths(settings.get(k, {}), run_directory) for k in ("decoding", "early_exit")
        )
        rescoring_state = _get_callback_state(checkpoint, "RescoringCallback", decoding)
        scale, penalty = rescoring_state.get("chosen_scale"), rescoring_state.get("chosen_penalty")
        exit_state = _get_callback_state(checkpoint, "EarlyExitCallback", exit_options)
        exit_options |= {
            key: exit_state[key] for key in ("rules", "thresholds", "search") if key in exit_state
        }
        return cls(
            extractor,
            net.to(device).eval(),
            compiler,
            decoding,
            scale,
            penalty,
            exit_options,
            rescoring_state.get("calibration"),
        )

    @property
    def frame_shift(self) -> float:
        """Seconds per frame of the scores."""
        return self.extractor.frame_shift * self.net.subsampling

    @cached_property
    def look_ahead(self) -> float:
        """The seconds of future audio that a score depends on; infinity for the full clip."""
        if isinstance(self.net, FbankModel) and isinstance(self.extractor, FbankExtractor):
            return self.net.estimate_look_ahead(self.extractor)
        return math.inf

    @torch.no_grad()
    def scores(self, features: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Compute the (B, T, V) scores and their lengths for `features`, outputs of `extractor`."""
        device = next(self.net.parameters()).device
        return self.net.forward_in_windows(
            *(tensor.to(device) for tensor in pad_features(features))
        )

    def export(self, folder: StrPath) -> None:
        """Write a Hugging Face model to the directory `folder`, for `transformers` to load."""
        if not isinstance(self.net, HuggingFaceModel):
            raise LFMMIError(
                "export requires a Hugging Face model (model=huggingface), not a "
                f"{type(self.net).__name__}."
            )
        self.net.export_model(Path(folder).expanduser())

    def exit_rules(self) -> tuple[dict[str, ExitRule], dict[str, ExitRule | None]]:
        """Return validation's exit rules twice: as configured, and at the selected thresholds."""
        stored_rules, thresholds = (
            self.early_exit.get("rules", {}),
            self.early_exit.get("thresholds", {}),
        )
        rules = {
            name: deserialize_rule(serialised_rule)
            for name, serialised_rule in stored_rules.items()
        } or create_default_rules(True)
        return rules, apply_thresholds(rules, thresholds)

    def exit_decoder(self, fallback_lm: NgramLM | None = None, **options: Any) -> ExitDecoder:
        """Create an `ExitDecoder` with the settings of validation, overridden by `options`.

        Args:
            fallback_lm: used if the checkpoint names no LM or grammar, or a missing LM file.
        """
        if options.get("look_ahead", self.look_ahead) == math.inf:
            raise LFMMIError(LOOK_AHEAD_REQUIRED_MESSAGE)
        option_names = {field.name for field in fields(SearchOptions)}
        stored_options = {
            name: value for name, value in self.early_exit.items() if name in option_names
        }
        if options.keys() & {"grammar", "lm"}:
            stored_options |= dict.fromkeys(["grammar", "lm", "open_vocabulary", "out_of_grammar"])
        elif "lm" not in self.early_exit:
            stored_options["lm"] = fallback_lm
        elif message := describe_missing_lm(self.early_exit, "lm"):
            if fallback_lm is None:
                raise LFMMIError(f"{message} Pass lm=PATH.")
            warnings.warn(f"{message} Early exit uses the first-pass LM instead.", stacklevel=2)
            stored_options["lm"] = fallback_lm
        if "rule" not in options:
            active_rules = self.exit_rules()[1]
            stored_options |= {
                "rule": next(iter(active_rules.values())),
                "propose": active_rules.get(PROPOSAL_RULE),
            }
        timing_options: dict[str, Any] = {
            "frame_shift": self.frame_shift,
            "look_ahead": self.look_ahead,
        }
        decoder = ExitDecoder(self.compiler, **stored_options | timing_options | options)
        if "rule" not in options:
            self.check_thresholds(decoder)
        return decoder

    def check_thresholds(self, decoder: ExitDecoder) -> None:
        """Warn if validation selected the thresholds for another search than that of `decoder`."""
        if all(x is None for x in self.early_exit.get("thresholds", {}).values()):
            return
        match = decoder.search_factory.check_fingerprint(self.early_exit.get("search"))
        if match is not FingerprintMatch.SAME:
            warnings.warn(
                "The stored thresholds were chosen for another grammar, LM, acoustic scale or "
                "search option, so their budgets do not hold for this search."
                if match is FingerprintMatch.DIFFERENT
                else "The stored thresholds were chosen by the search of an earlier release, so "
                "their budgets may not hold. Resume the run to validate them again.",
                stacklevel=3,
            )


def _check_device(device: str) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise LFMMIError(f"device={device} cannot be used: {error}") from None


def _build_network(
    settings: dict[str, Any], num_outputs: int, overrides: dict[str, Any]
) -> tuple[FbankExtractor | WaveformExtractor, AcousticModel]:
    """Build the extractor and the untrained network from a checkpoint's `settings`."""
    model_type = get_model_type(settings["model"])
    if overrides and model_type != "custom":
        raise LFMMIError(
            f"model.{min(overrides)} cannot be overridden, because the checkpoint's model type is "
            f"{model_type!r}. Only 'custom' accepts overrides."
        )
    if model_type == "huggingface":
        net = HuggingFaceModel(
            hub.build_untrained_model(settings["pretrained"]), settings["pretrained"]
        )
        return net.extractor, net
    extractor = FbankExtractor(**settings["features"])
    dimensions = extractor.feature_dim, num_outputs
    if model_type == "custom":
        return extractor, CustomModel.from_config(
            *dimensions, merge_model_config(settings["model"], overrides)
        )
    return extractor, Tdnn(*dimensions, ModelOptions(**settings["model"]))


def read_recipe_checkpoint(path: StrPath) -> dict[str, Any]:
    """Read the checkpoint at `path`, and check that `lfmmi-train` wrote it in a known format."""
    checkpoint = read_checkpoint(path)
    if SETTINGS_KEY not in checkpoint:
        raise FormatError(
            path,
            None,
            "lfmmi-train did not write this checkpoint, so its network is unknown. "
            "Use your own model with the callbacks or with Decoder.",
        )
    if (version := checkpoint[SETTINGS_KEY]["version"]) > SETTINGS_VERSION:
        raise FormatError(
            path,
            None,
            f"its format is from a newer release: version {version}, but this release reads up to "
            f"{SETTINGS_VERSION}. Upgrade lfmmi-plugin.",
        )
    return checkpoint


def _get_callback_state(
    checkpoint: dict[str, Any], class_name: str, options: dict[str, Any]
) -> dict[str, Any]:
    """Return the state of the callback with these `options`. A run may have several per class."""
    key = class_name + repr({"name": options.get("name") or options.get("loss")})
    return validate_state_version(checkpoint["callbacks"].get(key, {}), class_name)
