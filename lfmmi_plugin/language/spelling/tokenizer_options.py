"""Conversion of any supported tokenizer object or file to the arguments of `Lexicon`."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from ...files import FormatError, MissingFileError, StrPath, read_bytes, wrap_format_errors
from ...utils.validation import LFMMIError, describe_value, validate_int
from ..units import (
    BLANK,
    UNKNOWN_NAMES,
    WORD_END,
    format_unused_unit_name,
    is_marker,
    load_unit_names,
    require_flat_unit_table,
    resolve_blank,
)
from ..words import format_first_items, is_unspaced_script
from .speller import CharacterSpeller, SentencePieceSpeller, Speller
from .subwords import HuggingFaceSpeller

_TOKENIZER_FILE_NAMES = "tokenizer.json", "vocab.json"  # from `save_pretrained`, by priority
_MAX_UNUSED_UNITS = 100_000  # outputs without a token
_MAX_COMPARED_WORDS = 200


@dataclass(frozen=True)
class _TokenizerSpec:
    """The parts of a tokenizer that a lexicon needs. Each `_convert_*` function returns one.

    Attributes:
        speller: the encoder from a word to the tokenizer's units.
        vocabulary: the id of each unit.
        lexicon_options: the arguments of `Lexicon` that spell as `speller` does.
        pad_token: the padding token, which is the blank of a Hugging Face CTC model.
        added_tokens: the units that were added to the trained vocabulary.
    """

    speller: Speller
    vocabulary: Mapping[str, int]
    lexicon_options: dict[str, Any]
    pad_token: str | None = None
    added_tokens: Collection[str] = ()


def build_lexicon_options(
    tokenizer: Any, blank: str | int | None, num_outputs: int | None
) -> dict[str, Any]:
    """Translate the arguments of `Lexicon.from_tokenizer` into those of `Lexicon`."""
    if num_outputs is not None:
        num_outputs = validate_int("num_outputs", num_outputs, minimum=2)
    is_path = isinstance(tokenizer, str | PathLike)
    spec = _read_tokenizer_file(tokenizer) if is_path else _convert_tokenizer_object(tokenizer)
    units = _build_unit_names(spec, num_outputs)
    # Word-piece networks may have a blank in addition to the padding token.
    has_blank = not isinstance(spec.speller, CharacterSpeller) and {BLANK, "<blank>"} & {*units}
    if blank is None and spec.pad_token is not None and not has_blank:
        blank = spec.vocabulary.get(spec.pad_token)
    if isinstance(blank, Integral) and num_outputs is not None and blank >= num_outputs:
        raise LFMMIError(
            f"num_outputs={num_outputs} excludes the blank, whose index is {blank}. "
            "Increase num_outputs, or set blank= to the blank's name or index."
        )
    units, blank_index = resolve_blank(load_unit_names(units), blank)
    if units[blank_index] == format_unused_unit_name(blank_index) and BLANK not in units:
        units[blank_index] = BLANK
    options = spec.lexicon_options | {"units": units, "blank": blank_index}
    if options.get("unknown") not in {*units} - {units[blank_index]}:
        options["unknown"] = None
    return options


def read_sentencepiece_options(path: StrPath) -> dict[str, Any]:
    """Return the `Lexicon` arguments for a SentencePiece model, which must encode word by word."""
    model = read_bytes(path)
    with wrap_format_errors(path):
        return _convert_sentencepiece_model(model).lexicon_options


def _infer_separator_options(speller: Speller) -> dict[str, Any]:
    """Return the options of a character lexicon if `speller` has a separator unit, or else {}."""
    separator = speller.find_separator()
    return {} if separator is None else {"characters": True, "word_end": separator}


def _build_unit_names(spec: _TokenizerSpec, num_outputs: int | None) -> list[str]:
    """Return the name of each network output. Outputs without a token get a placeholder name."""
    names: dict[int, str] = {}
    for name, unit_index in spec.vocabulary.items():
        if names.setdefault(unit_index, name) != name:
            raise LFMMIError(
                f"the units {names[unit_index]!r} and {name!r} both have the id {unit_index}. "
                "Keep one."
            )
    num_units = max(names) + 1 if num_outputs is None else num_outputs
    if num_units > len(names) + _MAX_UNUSED_UNITS:
        raise LFMMIError(
            f"{num_units} outputs exceed the {len(names)} named units by more than "
            f"{_MAX_UNUSED_UNITS}. Check num_outputs and the unit ids."
        )
    required_units = set(spec.speller.unit_texts) - {*spec.added_tokens}
    if excluded_units := [
        name
        for unit_index, name in sorted(names.items())
        if unit_index >= num_units and name in required_units
    ]:
        raise LFMMIError(
            f"num_outputs={num_units} excludes {format_first_items(excluded_units)}, which "
            "occur in word spellings. Only added tokens can be excluded: use the tokenizer "
            "that the network was trained with."
        )
    return [
        names.get(unit_index, format_unused_unit_name(unit_index))
        for unit_index in range(num_units)
    ]


def _convert_tokenizer_object(tokenizer: Any) -> _TokenizerSpec:
    if isinstance(tokenizer, Mapping):
        return _convert_character_vocabulary(tokenizer, {})
    if isinstance(tokenizer, list | tuple):
        return _convert_character_vocabulary(
            {name: i for i, name in enumerate(load_unit_names(tokenizer))}, {}
        )
    if hasattr(tokenizer, "serialized_model_proto"):
        return _convert_sentencepiece_model(tokenizer.serialized_model_proto())
    if hasattr(tokenizer, "convert_tokens_to_ids"):
        spec = _convert_transformers_tokenizer(tokenizer)
        _require_same_ids(spec, tokenizer)
        return spec
    if hasattr(tokenizer, "to_str"):
        return _convert_tokenizer_json(tokenizer.to_str(), None)
    if hasattr(tokenizer, "tokenizer"):  # a processor, or NeMo's wrapper
        return _convert_tokenizer_object(tokenizer.tokenizer)
    raise LFMMIError(
        f"from_tokenizer cannot use a {type(tokenizer).__name__}. Pass a Hugging Face tokenizer or "
        "processor, a SentencePieceProcessor, a vocabulary of characters, or the path of one."
    )


def _convert_transformers_tokenizer(tokenizer: Any) -> _TokenizerSpec:
    pad_token = tokenizer.pad_token
    if hasattr(tokenizer, "backend_tokenizer"):
        return _convert_tokenizer_json(tokenizer.backend_tokenizer.to_str(), pad_token)
    if hasattr(tokenizer, "sp_model"):
        spec = _convert_sentencepiece_model(tokenizer.sp_model.serialized_model_proto())
        return _TokenizerSpec(spec.speller, tokenizer.get_vocab(), spec.lexicon_options, pad_token)
    if hasattr(tokenizer, "phonemize") or not hasattr(tokenizer, "word_delimiter_token"):
        raise LFMMIError(
            f"a {type(tokenizer).__name__} encodes words with custom Python code, which cannot be "
            "stored. Use its fast version if it has one. Otherwise list each word's tokens, as in "
            "Lexicon({word: [tokenizer.tokenize(word)]}, units=tokenizer.get_vocab())."
        )
    roles = "pad_token", "unk_token", "bos_token", "eos_token", "word_delimiter_token"
    config = {name: getattr(tokenizer, name, None) for name in (*roles, "do_lower_case")}
    config["added_tokens_decoder"] = {
        token_id: {key: getattr(token, key) for key in ("content", "special", "lstrip", "rstrip")}
        for token_id, token in tokenizer.added_tokens_decoder.items()
    }
    return _convert_character_vocabulary(
        getattr(tokenizer, "encoder", None) or tokenizer.get_vocab(), config
    )


def _require_same_ids(spec: _TokenizerSpec, tokenizer: Any) -> None:
    """Raise `LFMMIError` if `tokenizer` alters text in Python, which a checkpoint cannot store."""
    words = spec.speller.select_sample_words()
    words = words[:: len(words) // _MAX_COMPARED_WORDS + 1]
    unknown_id = spec.vocabulary.get(spec.speller.unknown_unit or "")
    # Even if the vocabulary has a space, the tokenizer encodes it as its delimiter.
    has_space = spec.lexicon_options.get("word_end") == " "
    delimiter_id = getattr(tokenizer, "word_delimiter_token_id", None)
    space_ids = {delimiter_id: spec.vocabulary[" "]} if has_space else {}
    for text in " ".join(words[:8]), *words, *map(str.swapcase, words):
        speller_ids = [
            spec.vocabulary.get(name, unknown_id) for name in spec.speller.encode_text(text)
        ]
        if unknown_id in speller_ids:
            continue
        tokenizer_ids = [
            space_ids.get(token_id, token_id)
            for token_id in tokenizer.encode(text, add_special_tokens=False)
        ]
        if speller_ids != tokenizer_ids:
            raise LFMMIError(
                f"this {type(tokenizer).__name__} encodes {text!r} as the ids "
                f"{tokenizer_ids}, but its vocabulary and settings produce {speller_ids}. "
                "It transforms the text with custom Python code, which cannot be stored. "
                "Apply that transformation to the transcripts, and pass the tokenizer's "
                "file."
            )


def _read_tokenizer_file(path: StrPath) -> _TokenizerSpec:
    file = Path(path).expanduser()
    if not file.exists():
        raise MissingFileError(
            f"{path}: the file or directory does not exist. For a model on Hugging Face's "
            "hub, pass transformers.AutoTokenizer.from_pretrained(name)."
        )
    if file.is_dir():
        file = next(
            filter(Path.exists, (file / name for name in _TOKENIZER_FILE_NAMES)),
            file / _TOKENIZER_FILE_NAMES[0],
        )
    content = read_bytes(file)
    if ".json" not in file.suffixes and not content.lstrip(b" \r\t").startswith(b"{"):
        return _convert_sentencepiece_model(content)
    description = _parse_json_object(file, content)
    # `save_pretrained` stores the special tokens and the options in sibling files.
    config: dict[str, Any] = {"word_delimiter_token": "|"}
    for name in "special_tokens_map.json", "tokenizer_config.json":
        if (sibling_path := file.with_name(name)).exists():
            config |= _parse_json_object(sibling_path, read_bytes(sibling_path))
    if isinstance(model := description.get("model"), dict) and "vocab" in model:
        return _convert_tokenizer_json(
            json.dumps(description), _get_special_token(config, "pad_token")
        )
    if isinstance(table := description.get(str(config.get("target_lang"))), dict):
        description = table
    if (sibling_path := file.with_name("added_tokens.json")).exists():
        added_tokens = _parse_json_object(sibling_path, read_bytes(sibling_path))
        config.setdefault(
            "added_tokens_decoder", {i: {"content": x} for x, i in added_tokens.items()}
        )
    return _convert_character_vocabulary(description, config)


def _parse_json_object(path: Path, content: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(content.decode())
    except (ValueError, RecursionError) as error:
        problem = f"this is not JSON in UTF-8, or is truncated ({error}). Save it again."
        raise FormatError(path, getattr(error, "lineno", None), problem) from None
    if not isinstance(parsed, dict):
        raise FormatError(
            path,
            None,
            "expected a JSON object, as in tokenizer.json or vocab.json, but found "
            f"{describe_value(parsed)}.",
        )
    return parsed


def _get_special_token(config: Mapping[str, Any], role: str) -> str | None:
    """Return the special token `role`, which `config` stores as a string or in a mapping."""
    token = config.get(role)
    token = token.get("content") if isinstance(token, Mapping) else token
    return None if token is None else str(token)


def _convert_sentencepiece_model(model: bytes) -> _TokenizerSpec:
    speller = SentencePieceSpeller(model)
    options = {"pieces": model, **_infer_separator_options(speller)}
    return _TokenizerSpec(speller, {name: i for i, name in enumerate(speller.piece_names)}, options)


def _convert_tokenizer_json(content: str, pad_token: str | None) -> _TokenizerSpec:
    speller = HuggingFaceSpeller(content)
    options = {"tokenizer": {"json": content}, **_infer_separator_options(speller)}
    return _TokenizerSpec(speller, speller.vocabulary, options, pad_token, speller.added_tokens)


def _convert_character_vocabulary(
    table: Mapping[str, int], config: Mapping[str, Any]
) -> _TokenizerSpec:
    """Convert a character vocabulary. `config` is a `Wav2Vec2CTCTokenizer`'s saved config."""
    require_flat_unit_table(table)
    if not table or not all(isinstance(name, str) for name in table):
        raise LFMMIError(
            "the vocabulary in tokenizer must map units to their ids, as in {'<pad>': 0, "
            f"'a': 1}}. Got {table!r:.60}."
        )
    boundary_marks = "\u2581", "\u0120", "##"  # of SentencePiece, byte-level BPE and WordPiece
    if pieces := [
        x
        for x in table
        if x not in boundary_marks and (x.startswith(boundary_marks) or "</w>" in x)
    ]:
        raise LFMMIError(
            f"the vocabulary has word pieces ({format_first_items(pieces, 3)}), but not the rules "
            "that split a word into them. Pass the tokenizer, its tokenizer.json or its .model "
            "file."
        )
    try:
        added_tokens = {int(i): dict(x) for i, x in config.get("added_tokens_decoder", {}).items()}
        used_ids = set(table.values())
        vocabulary = {x["content"]: i for i, x in added_tokens.items() if i not in used_ids} | dict(
            table
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LFMMIError(
            f"the list of added tokens is malformed (added_tokens_decoder: {error!r:.100}). Save "
            "the tokenizer again."
        ) from None

    def find_special_token(role: str, *default_names: str) -> str | None:
        return next(
            (
                x
                for x in (_get_special_token(config, role), *default_names)
                if x and x in vocabulary
            ),
            None,
        )

    # A delimiter that is only an added token has no output in most networks.
    delimiters = _get_special_token(config, "word_delimiter_token"), " ", WORD_END, "|", "\u2581"
    delimiter = next((name for name in delimiters if name in table), None)
    unspaced_flags = [is_unspaced_script(name) for name in table if not is_marker(name)]
    if delimiter is None and 2 * sum(unspaced_flags) <= len(unspaced_flags):
        raise LFMMIError(
            "the vocabulary has no unit between words, such as '|' or a space. Specify it "
            "with Lexicon.from_characters(texts, units=vocabulary, word_end=...), or pass "
            "spaces=False."
        )
    if vocabulary.get("|", -1) == vocabulary.get(" "):  # Some scripts give "|" the id of the space.
        del vocabulary["|" if delimiter == " " else " "]
    unknown, pad_token = (
        find_special_token("unk_token", *UNKNOWN_NAMES),
        find_special_token("pad_token"),
    )
    special_tokens = {x["content"] for x in added_tokens.values() if x.get("special")}
    special_tokens |= {
        _get_special_token(config, role) for role in ("pad_token", "bos_token", "eos_token")
    }
    settings: dict[str, Any] = {
        "upper": bool(config.get("do_lower_case")),
        "special": sorted((special_tokens - {unknown, delimiter}) & vocabulary.keys()),
        "strip": [
            x["content"] for x in added_tokens.values() if x.get("lstrip") or x.get("rstrip")
        ],
    }
    word_end = delimiter or WORD_END
    speller = CharacterSpeller(vocabulary, word_end, unknown, **settings)
    options = {"characters": True, "spaces": delimiter is not None, "word_end": word_end}
    options |= {"unknown": unknown, "tokenizer": settings}
    return _TokenizerSpec(speller, vocabulary, options, pad_token, vocabulary.keys() - table.keys())
