"""The options of the two commands, with their types and ranges.

The files in `configs/` give the defaults and document each option. A new option needs a line there
and a field here.

OmegaConf checks a value against its field's type. `Annotated` adds a further check, which is called
with the option's name and its value. These classes are not registered with Hydra, which would
convert values silently, and reject the keys that users add for interpolations.
"""

from collections.abc import Callable, Container, Iterator
from copy import deepcopy
from dataclasses import dataclass, is_dataclass
from difflib import get_close_matches
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, get_args

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lfmmi_plugin.files import is_url
from lfmmi_plugin.utils.validation import LFMMIError, validate_float, validate_int

from .app import flatten_options, to_container


def _create_check(requirement: str, predicate: Callable[[Any], bool]) -> Callable[[str, Any], None]:
    def check_value(name: str, value: Any) -> None:
        if not predicate(value):
            raise LFMMIError(f"{name} must be {requirement}, not {value!r}.")

    return check_value


def _check_target_nodes(name: str, group: dict[str, Any]) -> None:
    for key in filter(group.get, group):  # A null node is disabled.
        _check_target_node(f"{name}.{key}", group[key])


_check_target_node = _create_check(
    "a node with a _target_", lambda x: isinstance(x, dict) and "_target_" in x
)
_check_devices = _create_check(
    "a count, a list or auto", lambda x: x == "auto" or set(str(x)) <= set("0123456789-, []")
)
_check_duration = _create_check(
    "DD:HH:MM:SS, or a mapping such as {hours: 4}", lambda x: isinstance(x, str | dict | None)
)
check_local_path = _create_check("a local path", lambda x: not is_url(x))

OptionGroup = dict[str, Any]  # Its keys are passed to a function, which validates them.
NonNegativeInt = Annotated[int, partial(validate_int, minimum=0)]
PositiveInt = Annotated[int, partial(validate_int, minimum=1)]
NonNegativeFloat = Annotated[float, partial(validate_float, minimum=0)]
Fraction = Annotated[float, partial(validate_float, minimum=0, less_than=1)]
CountLimit = Annotated[int | None, partial(validate_int, minimum=-1)]  # -1 is no limit.
BatchLimit = Annotated[float | None, partial(validate_float, minimum=0)]


@dataclass
class DataOptions:
    root: Path | None
    train: Path
    valid: Path
    test: Path | None
    allow_commands: bool
    cache: Path
    batch_seconds: Annotated[float, partial(validate_float, greater_than=0, less_than=None)]
    num_workers: NonNegativeInt


@dataclass
class FeatureOptions:
    sampling_rate: Annotated[int | None, _create_check("at least 1000, in Hz", lambda x: x >= 1000)]
    num_mel_bins: Annotated[int, partial(validate_int, minimum=4)]
    frame_shift: Annotated[
        float, _create_check("from 0.001 to 1, in seconds", lambda x: 0.001 <= x < 1)
    ]


@dataclass
class AugmentOptions:
    """Documented in `data.augment.FeatureAugmenter`."""

    tempo: Fraction
    warp: Fraction
    ripple: float
    gain: float
    tilt: float
    band_masks: NonNegativeInt
    band_width: NonNegativeFloat
    time_masks: NonNegativeFloat
    time_width: NonNegativeInt
    noise: NonNegativeFloat


@dataclass
class ModelOptions:
    """Documented in `networks.tdnn.Tdnn`."""

    channels: PositiveInt
    width: PositiveInt
    subsampling: PositiveInt
    dilations: Annotated[list[int], partial(validate_int, minimum=1)]  # for each element
    look_ahead: Annotated[list[int], partial(validate_int, minimum=0)]
    dropout: Fraction
    causal: bool = False  # Checkpoints of format 1 lack it.


@dataclass
class PretrainedOptions:
    name: Path
    new_head: bool
    trained_layers: Annotated[int | None, partial(validate_int, minimum=0)]
    cache: bool
    config: OptionGroup
    export: Path | None


@dataclass
class OptimizerOptions:
    lr: NonNegativeFloat
    weight_decay: NonNegativeFloat
    warmup: NonNegativeFloat


@dataclass
class LfmmiOptions:
    compiler: Annotated[OptionGroup, _check_target_node]
    loss: Annotated[OptionGroup, _check_target_node]
    callbacks: Annotated[OptionGroup, _check_target_nodes]


@dataclass
class TrainerOptions:
    """The arguments that Lightning validates too late or too obscurely. Others pass unchecked."""

    devices: Annotated[Any, _check_devices]
    max_epochs: CountLimit
    min_epochs: CountLimit
    max_steps: CountLimit
    min_steps: CountLimit
    max_time: Annotated[Any, _check_duration]
    limit_train_batches: BatchLimit
    limit_val_batches: BatchLimit
    limit_test_batches: BatchLimit
    accumulate_grad_batches: PositiveInt
    gradient_clip_val: float | None
    log_every_n_steps: NonNegativeInt
    check_val_every_n_epoch: Annotated[int | None, partial(validate_int, minimum=1)]
    num_sanity_val_steps: Annotated[int, partial(validate_int, minimum=-1)]
    enable_progress_bar: bool


@dataclass
class TrainOptions:
    out: Path
    seed: Annotated[int, partial(validate_int, minimum=0, maximum=2**32 - 1)]
    resume: Path | None
    monitor: str | None
    monitor_mode: Annotated[str | None, _create_check("min or max", lambda x: x in ("min", "max"))]
    blank_prior: bool
    validate_first: bool
    prepare: Annotated[OptionGroup | None, _check_target_node]
    data: DataOptions
    features: FeatureOptions
    augment: AugmentOptions
    model: OptionGroup  # `check_options` selects the schema by the model type.
    optimizer: OptimizerOptions
    word_lm_orders: Annotated[list[int], partial(validate_int, minimum=1)]
    lfmmi: LfmmiOptions
    trainer: TrainerOptions


@dataclass
class EvalOptions:
    checkpoint: Path | None
    model: OptionGroup
    cuts: Path | None
    audio: Any
    allow_commands: bool
    out: Path
    align: bool
    lattices: bool
    doubts: NonNegativeInt
    unit: Any
    device: Any
    decode: OptionGroup
    exit: Annotated[
        Any, _create_check("a group of options, or null", lambda x: type(x) is dict or not x)
    ]


_COMMAND_SCHEMAS: dict[str, type] = {"train": TrainOptions, "eval": EvalOptions}
_PATH_TYPES = Path, Path | None
_URL_OPTIONS = {"checkpoint"}  # the path options that accept an fsspec URL
# With a pretrained model, these may be "auto". Their values depend on whether its head is new.
_AUTO_OPTIONS = ("model", "trained_layers"), ("optimizer", "lr"), ("trainer", "max_epochs")
_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    Path: "a path",
    list[int]: "a list of integers",
}


def check_options(config: DictConfig, command: str) -> None:
    """Reject unused keys in `config`, and values of the wrong type or range. Nothing is converted.

    Args:
        command: "train" or "eval".
    """
    options = to_container(config)
    has_model = command == "train" and isinstance(options.get("model"), dict)
    model_type = get_model_type(config.model) if has_model else None
    if model_type == "huggingface":
        for group, key in _AUTO_OPTIONS:
            if isinstance(options.get(group), dict) and options[group].get(key) == "auto":
                del options[group][key]
    _check_group(config, _COMMAND_SCHEMAS[command], options, "")
    if model_type == "tdnn":
        _check_group(config, ModelOptions, to_container(config.model), "model.")
    elif model_type == "huggingface":
        _check_pretrained_options(config, options["model"])


def list_path_options(command: str) -> set[str]:
    """Return the dotted names of the options of `command` whose value is a path."""

    def iterate_names(schema: Any, prefix: str) -> Iterator[str]:
        for key, hint in schema.__annotations__.items():
            if is_dataclass(hint):
                yield from iterate_names(hint, f"{prefix}{key}.")
            elif hint in _PATH_TYPES or key == "audio":
                yield prefix + key

    return {
        *iterate_names(_COMMAND_SCHEMAS[command], ""),
        *iterate_names(PretrainedOptions, "model."),
    }


def get_model_type(options: Container[str]) -> str:
    """Return the model type, "custom", "huggingface" or "tdnn", from the keys in `options`."""
    return "custom" if "_target_" in options else "huggingface" if "name" in options else "tdnn"


def _check_pretrained_options(config: DictConfig, options: OptionGroup) -> None:
    if "trained_layers" not in config.model:
        raise LFMMIError("model.name requires a pretrained model. Pass model=huggingface.")
    _check_group(config, PretrainedOptions, options, "model.")
    if groups := sorted({"features", "augment"} & config.keys()):
        raise LFMMIError(
            f"{groups[0]} is set, but a pretrained model computes its own features. Remove it, or "
            "use a recipe that supports such a model: manifests, librispeech, an4 or speechocean."
        )
    if config.lfmmi.callbacks.get("early_exit"):
        raise LFMMIError(
            "a pretrained model depends on the full clip, so it does not support early exit. "
            "Set lfmmi.callbacks.early_exit=null."
        )
    source, export = config.model.name, config.model.export
    if export and Path(source).expanduser().resolve() == Path(export).expanduser().resolve():
        raise LFMMIError(
            f"the fine-tuned model would overwrite model.name={source}. Change out or model.export."
        )
    if export and Path(export).expanduser().is_file():
        raise LFMMIError(f"model.export must be a directory, but {export} is a file.")


def _check_group(config: DictConfig, schema: type, options: OptionGroup, prefix: str) -> None:
    for key, value in options.items():
        name, hint = f"{prefix}{key}", schema.__annotations__.get(key)
        if is_dataclass(hint) and isinstance(value, dict):
            _check_group(config, hint, value, f"{name}.")  # type: ignore[arg-type]
        elif hint is not None:
            field_type, *checks = get_args(hint) if hasattr(hint, "__metadata__") else [hint]
            if not _has_field_type(schema, key, value):
                raise LFMMIError(f"{name} must be {_describe_type(field_type)}, not {value!r}.")
            if field_type in _PATH_TYPES and name not in _URL_OPTIONS:
                check_local_path(name, value)
            for check in checks if value is not None or field_type is Any else ():
                for element in value if field_type == list[int] else [value]:
                    check(name, element)
        elif schema is not TrainerOptions and not _is_interpolated(config, name, value):
            close_matches = get_close_matches(str(key), schema.__annotations__, 1)
            remedy = f"Try {prefix}{close_matches[0]}." if close_matches else "--help lists them."
            raise LFMMIError(f"{name} is not an option. {remedy}")


def _has_field_type(schema: type, key: str, value: Any) -> bool:
    """Return whether OmegaConf accepts `value` unconverted. It converts "3" to 3, and 1 to true."""
    try:
        converted = getattr(OmegaConf.merge(schema, {key: value}), key)
    except OmegaConfBaseException:
        return False
    if isinstance(converted, bool):
        return converted is value
    # A path may be a string, and 1 is accepted for 1.0.
    return isinstance(converted, Path) or converted == value


def _describe_type(field_type: Any) -> str:
    if type(None) in get_args(field_type):
        return f"{_describe_type(get_args(field_type)[0])}, or null"
    return _TYPE_DESCRIPTIONS.get(field_type, "a group of options")


def _is_interpolated(config: DictConfig, name: str, value: Any) -> bool:
    """Return whether another option interpolates the key `name`, or a key nested in it."""
    # Replacing the key by MISSING breaks an interpolation, unless that has a default. Replacing it
    # by another value detects that case.
    for key, placeholder in product(
        [name, *dict(flatten_options({name: value}))], [MISSING, "other"]
    ):
        unresolved, resolved = deepcopy(config), OmegaConf.create(to_container(config))
        for variant in unresolved, resolved:
            OmegaConf.update(variant, key, placeholder, force_add=True)
        try:
            if to_container(unresolved) != to_container(resolved):
                return True
        except OmegaConfBaseException:
            return True
    return False
