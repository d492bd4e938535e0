"""Loading a Hugging Face CTC model, describing it in a checkpoint, and exporting it.

A `ModelDescription` holds everything except the weights, so loading a checkpoint needs no download.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from lfmmi_plugin import Lexicon
from lfmmi_plugin.language.words import BOS
from lfmmi_plugin.utils.validation import LFMMIError

from ..cli.app import flatten_options
from . import alphabet

# With these keys, a configuration can make transformers fetch or import code.
_UNSAFE_KEY_PATTERN = re.compile(
    r"^_|implementation|kernel(s|_config)$|auto_map|quantization|custom_|remote|processor_class"
)
_SAFE_OPTIONS = {"trust_remote_code": False}
_TOKENIZER_FILES = {"tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json"}
_TOKENIZER_FILES |= {"added_tokens.json", "merges.txt", "special_tokens_map.json"}
# Stale copies of these files, from another model, would override the files that an export writes.
_OVERRIDING_FILES = {*_TOKENIZER_FILES, "processor_config.json", "model.safetensors.index.json"}
_VOCABULARY_FILES = "tokenizer.json", "vocab.json", "tokenizer.model"
_NEW_HEAD_STD = 0.01
_MASK_VECTOR = "masked_spec_embed"  # Only SpecAugment uses it, and many models lack it.


class ModelDescription(TypedDict):
    config: dict[str, Any]  # the model's configuration
    preprocessor: dict[str, Any]  # the settings of its feature extractor
    tokenizer: dict[str, Tensor]  # the bytes of each tokenizer file
    digest: str  # of the pretrained weights


class LoadedModel(NamedTuple):
    model: Any
    description: ModelDescription
    lexicon: Lexicon
    has_new_head: bool  # whether the output layer is untrained


@contextmanager
def _import_transformers() -> Iterator[Any]:
    """Yield the `transformers` module, with its progress bars and warnings disabled."""
    try:
        import transformers
    except ImportError:
        raise LFMMIError(
            "a pretrained model (model.name) requires the transformers package. Run `pip "
            "install transformers`."
        ) from None
    logging = transformers.logging
    level, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if had_progress_bars:
            logging.enable_progress_bar()


def load_model(name: str, overrides: dict[str, Any]) -> tuple[Any, ModelDescription, Lexicon]:
    """Return the CTC model with the hub name or directory `name`, its description and its lexicon.

    Args:
        overrides: new values for keys of the model's configuration, which may be nested.
    """
    return load_for_training(name, overrides, None)[:3]


def load_for_training(
    name: str, overrides: dict[str, Any], texts: Collection[str] | None, *, new_head: bool = False
) -> LoadedModel:
    """Load the model `name`. If it has no output layer or no tokenizer, create both for `texts`.

    Args:
        overrides: new values for keys of the model's configuration, which may be nested.
        texts: the training transcripts, or None to require a complete CTC model.
        new_head: whether to replace an existing output layer too.
    """
    source = str(Path(name).expanduser())
    with _import_transformers() as library:
        with _wrap_loading_errors(name):
            config = library.AutoConfig.from_pretrained(source, **_SAFE_OPTIONS).to_dict()
            _check_config(config)
            config = _merge_config(_remove_unsafe_keys(config), overrides) | {"dtype": "float32"}
            config["vocab_size"] = config.get("vocab_size") or 1  # An encoder may leave it unset.
            model, loading_info = _load_weights(library, source, config)
            missing_keys = {key for key in loading_info["missing_keys"] if _MASK_VECTOR not in key}
            head_keys = _get_head_keys(model)
            if encoder_keys := sorted(missing_keys - head_keys):
                raise LFMMIError(f"its encoder has no weights for {encoder_keys[0]}.")
            preprocessor = library.AutoFeatureExtractor.from_pretrained(source, **_SAFE_OPTIONS)
            digest = _hash_weights(model, missing_keys)
            is_complete = not missing_keys and any(
                library.utils.has_file(source, file_name) for file_name in _VOCABULARY_FILES
            )
            if has_new_head := new_head or not is_complete:
                tokenizer = None
            else:
                tokenizer = library.AutoTokenizer.from_pretrained(source, **_SAFE_OPTIONS)
        if tokenizer is not None:
            if _has_bos_blank(model, preprocessor, tokenizer):
                # transformers trains and decodes with the padding token as the blank.
                tokenizer.pad_token = BOS
                config["pad_token_id"] = tokenizer.pad_token_id
        elif texts is None:
            raise LFMMIError(
                f"model.name={name} has no {'CTC output layer' if missing_keys else 'tokenizer'}, "
                "so it cannot transcribe. Fine-tune it first: lfmmi-train recipe=manifests "
                f"model=huggingface model.name={name} data.train=... data.valid=..."
            )
        else:
            del model  # Otherwise two copies of the encoder would be in memory.
            units = alphabet.build_alphabet(texts)
            tokenizer, config = (
                _create_tokenizer(library, units),
                _resize_config(config, len(units)),
            )
            model = _load_with_new_head(library, source, config)
            config["architectures"] = [type(model).__name__]
    description = ModelDescription(
        config=config,
        preprocessor=_remove_unsafe_keys(json.loads(preprocessor.to_json_string())),
        tokenizer=_serialise_tokenizer(tokenizer),
        digest=digest,
    )
    lexicon = _convert_tokenizer(tokenizer, tokenizer.pad_token, config)
    return LoadedModel(model, description, lexicon, has_new_head)


def build_lexicon(description: ModelDescription) -> Lexicon:
    """Build the lexicon from the tokenizer files in `description`, without running transformers."""
    with tempfile.TemporaryDirectory() as directory:
        _write_tokenizer_files(description, Path(directory))
        config = json.loads(Path(directory, "tokenizer_config.json").read_text())
        return _convert_tokenizer(directory, config.get("pad_token"), description["config"])


def get_head(model: nn.Module) -> nn.Linear | nn.Conv1d:
    """Return the output layer of the CTC model `model`."""
    *_, head = (child for child in model.children() if isinstance(child, nn.Linear | nn.Conv1d))
    return head


def build_untrained_model(description: ModelDescription) -> Any:
    """Build the model of `description` with random weights, to load a checkpoint into."""
    with _import_transformers() as library:
        config = _build_config(library, description["config"])
        return library.AutoModelForCTC.from_config(config, trust_remote_code=False)


def build_preprocessor(description: ModelDescription) -> Any:
    """Build the feature extractor of `description`. Only classes of transformers are allowed."""
    settings = _remove_unsafe_keys(description["preprocessor"])
    with _import_transformers() as library:
        extractor_class: Any = getattr(
            library, name := str(settings["feature_extractor_type"]), None
        )
        if library.SequenceFeatureExtractor not in getattr(extractor_class, "__mro__", ()):
            raise LFMMIError(f"{name!r} is not a feature extractor of this transformers release.")
        return extractor_class.from_dict(settings)


def export_model(model: Any, description: ModelDescription, directory: Path) -> None:
    """Write the files that `from_pretrained(directory)` reads, each atomically."""
    directory.mkdir(parents=True, exist_ok=True)
    with (
        _import_transformers(),
        tempfile.TemporaryDirectory(dir=directory, prefix=".") as temporary_directory,
    ):
        _write_tokenizer_files(description, Path(temporary_directory))
        model.save_pretrained(temporary_directory)
        build_preprocessor(description).save_pretrained(temporary_directory)
        # `model.config` has LayerDrop disabled, so the original configuration is written instead.
        config = _remove_unsafe_keys(description["config"])
        Path(temporary_directory, "config.json").write_text(json.dumps(config, indent=2))
        written_names = {
            path.replace(directory / path.name).name for path in Path(temporary_directory).iterdir()
        }
    for name in _OVERRIDING_FILES - written_names:
        (directory / name).unlink(missing_ok=True)


def _write_tokenizer_files(description: ModelDescription, directory: Path) -> None:
    for name in _TOKENIZER_FILES & description["tokenizer"].keys():
        content = description["tokenizer"][name].numpy().tobytes()
        if name == "tokenizer_config.json":
            content = json.dumps(_remove_unsafe_keys(json.loads(content)), indent=2).encode()
        (directory / name).write_bytes(content)


@contextmanager
def _wrap_loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers, the hub and safetensors raise different types.
        is_directory = Path(name).expanduser().is_dir()
        detail = "" if is_directory else " is not a directory, and from the hub it"
        raise LFMMIError(f"model.name={name}{detail} cannot be loaded: {error}") from error


def _load_weights(
    library: Any, source: str, config: dict[str, Any], **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Return the CTC model with the weights in `source`, and transformers' loading info."""
    return library.AutoModelForCTC.from_pretrained(
        source,
        config=_build_config(library, config),
        dtype=torch.float32,
        output_loading_info=True,
        **_SAFE_OPTIONS | options,
    )


def _get_head_keys(model: nn.Module) -> set[str]:
    head = get_head(model)
    prefix = next(name for name, child in model.named_children() if child is head)
    return set(head.state_dict(prefix=f"{prefix}."))


def _load_with_new_head(library: Any, source: str, config: dict[str, Any]) -> Any:
    """Load the encoder in `source`, and initialise all weights that depend on the units.

    They are drawn from a fixed seed, so they are equal on all ranks.
    """
    model, loading_info = _load_weights(library, source, config, ignore_mismatched_sizes=True)
    resized_keys = {key for key, *_ in loading_info["mismatched_keys"]}
    generator = torch.Generator().manual_seed(0)
    for key in sorted(resized_keys | _get_head_keys(model)):
        nn.init.normal_(model.get_parameter(key), std=_NEW_HEAD_STD, generator=generator)
    return model


def _create_tokenizer(library: Any, units: list[str]) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "vocab.json")
        path.write_text(json.dumps({unit: index for index, unit in enumerate(units)}))
        return library.Wav2Vec2CTCTokenizer(path, bos_token=None, eos_token=None, unk_token=None)


def _resize_config(config: dict[str, Any], unit_count: int) -> dict[str, Any]:
    """Return `config` for a new output layer with `unit_count` units, whose first is the blank."""
    changes: dict[str, int | None] = {"vocab_size": unit_count, "pad_token_id": 0}
    changes |= {"blank_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    return {
        key: _resize_config(value, unit_count)
        if isinstance(value, dict)
        else changes.get(key, value)
        for key, value in config.items()
        if key != "tokenizer_class"
    }


def _convert_tokenizer(tokenizer: Any, pad_token: Any, config: dict[str, Any]) -> Lexicon:
    """Return the lexicon of `tokenizer`, an object or a directory, for the model of `config`."""
    blank = config.get("blank_token_id", config["pad_token_id"] if pad_token is None else None)
    return Lexicon.from_tokenizer(tokenizer, blank=blank, num_outputs=config["vocab_size"])


@torch.no_grad()
def _has_bos_blank(model: Any, preprocessor: Any, tokenizer: Any) -> bool:
    """Return whether the blank of `model` is `<s>`, as fairseq trains it.

    The converted files do not record that. So the model runs on noise, for which a CTC model
    predicts mostly blanks. It never predicts a real sentence marker in most frames.
    """
    if (index := tokenizer.get_vocab().get(BOS)) not in range(model.config.vocab_size):
        return False
    rate = preprocessor.sampling_rate
    noise = np.random.default_rng(0).normal(0, 0.1, rate).astype(np.float32)
    logits = model(**preprocessor(noise, sampling_rate=rate, return_tensors="pt")).logits[0]
    return bool(logits.softmax(dim=1)[:, index].mean() > 0.5)


def _check_config(config: dict[str, Any]) -> None:
    if config.get("auto_map"):
        raise LFMMIError(
            "the model requires remote code (auto_map is set). Load it in a custom training script."
        )
    if config.get("quantization_config"):
        raise LFMMIError(
            "the model is quantised (quantization_config is set). Load it in a custom "
            "training script."
        )


def _merge_config(
    config: dict[str, Any], overrides: dict[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Return `config` with the values of `overrides`. A nested key changes only its own value."""
    merged = dict(config)
    for key, value in overrides.items():
        if key not in config:
            raise LFMMIError(
                f"the model's configuration has no key {f'{prefix}{key}'!r}. Correct model.config."
            )
        is_group = isinstance(value, dict) and isinstance(config[key], dict)
        merged[key] = _merge_config(config[key], value, f"{prefix}{key}.") if is_group else value
    return _remove_unsafe_keys(merged)


def _build_config(library: Any, settings: dict[str, Any]) -> Any:
    """Build a model config from `settings`, without LayerDrop: DDP needs every layer in each step.

    Only a CTC model with its default submodel types is accepted. Some other models download code.
    """
    settings, config_classes = _remove_unsafe_keys(settings), library.CONFIG_MAPPING
    model_type = settings["model_type"]
    if (
        model_type not in config_classes
        or config_classes[model_type] not in library.MODEL_FOR_CTC_MAPPING
    ):
        raise LFMMIError(
            f"model_type={model_type!r} is not a CTC model of this transformers release."
        )
    default_types = _get_model_types(config_classes[model_type]().to_dict())
    if unexpected_types := _get_model_types(settings).items() - default_types.items():
        raise LFMMIError(
            f"a {model_type} model with a submodel of type {unexpected_types.pop()[1]!r} is not "
            "supported."
        )
    for group in settings, *(value for value in settings.values() if isinstance(value, dict)):
        if "layerdrop" in group:
            group["layerdrop"] = 0.0
    return library.AutoConfig.for_model(settings.pop("model_type"), **settings)


def _get_model_types(settings: dict[str, Any]) -> dict[str, str]:
    """Return the `model_type` of the model and of each submodel in `settings`, by dotted name."""
    return {
        name: str(value) for name, value in flatten_options(settings) if name.endswith("model_type")
    }


def _remove_unsafe_keys(settings: Any) -> Any:
    """Return a copy of `settings` without the keys that can name code."""
    if not isinstance(settings, dict):
        return settings
    return {
        key: _remove_unsafe_keys(value)
        for key, value in settings.items()
        if not _UNSAFE_KEY_PATTERN.search(str(key))
    }


def _serialise_tokenizer(tokenizer: Any) -> dict[str, Tensor]:
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        files = {
            path.name: bytearray(path.read_bytes())
            for path in Path(directory).iterdir()
            if path.is_file()
        }
    return {name: torch.frombuffer(content, dtype=torch.uint8) for name, content in files.items()}


def _hash_weights(model: Any, missing_keys: Collection[str]) -> str:
    digest = hashlib.sha256()
    for name, weights in sorted(model.state_dict().items()):
        if _MASK_VECTOR not in name and name not in missing_keys:
            digest.update(weights.contiguous().numpy())
    return digest.hexdigest()[:24]
