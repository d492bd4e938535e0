"""Unit tables, which map the names of output units to indices."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from os import PathLike

from ..files import FormatError, StrPath, iterate_lines, read_bytes, wrap_format_errors
from ..utils.validation import LFMMIError
from .words import BOS, EOS, format_first_items, is_word, normalize_nfc

BLANK = "<blk>"
WORD_END = "<space>"

UnitTable = StrPath | Sequence[str] | Mapping[str, int]

# The blank's name in icefall, WeNet and ESPnet, Kaldi, Hugging Face and SpeechBrain, by priority.
BLANK_NAMES = BLANK, "<blank>", "<eps>", "<pad>", "[PAD]", "<b>"
UNKNOWN_NAMES = "<unk>", "[UNK]", "<UNK>", "\u2047"  # The last is pyctcdecode's.
_DISAMBIGUATION_PATTERN = re.compile(r"#\d+")
_MARKER_PATTERN = re.compile(r"</?s>|<(sos/eos|[sbe]os|eou|unused_\d+)>|\[unused\d+\]")
_CODE_POINTS_PATTERN = re.compile(r"<U((?:\+(?:10|[0-9A-F])?[0-9A-F]{4})+)>")
_INTEGER_PATTERN = re.compile(r"\d{1,18}")


def load_unit_names(table: UnitTable) -> list[str]:
    """Return the unit names of `table` in index order, without trailing disambiguation symbols."""
    if isinstance(table, str | PathLike):
        entries = _read_unit_table(table)
        with wrap_format_errors(table):
            return load_unit_names(entries)
    if isinstance(table, Mapping):
        require_flat_unit_table(table)
        if missing := sorted(set(range(len(table))) - set(table.values())):
            raise LFMMIError(
                f"no unit has the index {missing[0]}. Use consecutive, unique indices from 0."
            )
        table = sorted(table, key=table.__getitem__)
    if not all(isinstance(name, str) for name in table):
        raise LFMMIError(
            "unit names must be strings, not "
            f"{next(name for name in table if not isinstance(name, str))!r:.60}."
        )
    names = _escape_unit_names(table)
    while names and _DISAMBIGUATION_PATTERN.fullmatch(names[-1]):
        names.pop()
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise LFMMIError(
            f"units must be unique, but contains duplicates: {format_first_items(duplicates)}."
        )
    return names


def require_flat_unit_table(table: Mapping[str, object]) -> None:
    """Raise `LFMMIError` if `table` is nested by language, as in MMS, or has an invalid index."""
    if table and all(isinstance(value, Mapping) for value in table.values()):
        raise LFMMIError(
            f"the vocabulary has a table per language: {format_first_items(list(table))}. "
            f"Pass one of them, as in vocabulary[{next(iter(table))!r}], or a tokenizer whose "
            "target_lang is set."
        )
    for name, unit_index in table.items():
        if not _is_unit_index(unit_index):
            raise LFMMIError(
                f"the unit {name!r:.40} has the invalid index {unit_index!r:.40}. "
                "Use integers from 0."
            )


def _escape_unit_names(units: Sequence[str]) -> list[str]:
    """Return names for `units` that stay distinct after whitespace splitting and NFC, as in LMs.

    The empty string becomes the blank, and a space `<space>`. Other units with white space or an
    NFC collision are named by their code points, as in `<U+00A0>`.
    """
    spaces = [unit for unit in units if unit.isspace()]
    space = " " if " " in spaces or WORD_END in units else next(iter(spaces), " ")
    nfc_counts = Counter(map(normalize_nfc, set(units)))

    def escape_unit(unit: str) -> str:
        if unit in ("", space):
            return WORD_END if unit else BLANK
        has_nfc_collision = unit != normalize_nfc(unit) and nfc_counts[normalize_nfc(unit)] > 1
        if has_nfc_collision or not is_word(unit):
            return f"<U{''.join(f'+{ord(character):04X}' for character in unit)}>"
        return unit

    return list(map(escape_unit, units))


def unescape_unit_name(name: str) -> str:
    """Return the tokenizer's form of the unit that `load_unit_names` named `name`."""
    if match := _CODE_POINTS_PATTERN.fullmatch(name):
        return "".join(chr(int(code, 16)) for code in match[1].split("+")[1:])
    return " " if name == WORD_END else name


def build_unit_lookup(names: Sequence[str]) -> Callable[[str], int | None]:
    """Return a function from a unit name to its index, which falls back to comparing in NFC."""
    index = {normalize_nfc(name): i for i, name in enumerate(names)}
    index |= {key: i for i, name in enumerate(names) for key in (unescape_unit_name(name), name)}
    return lambda name: index.get(name, index.get(normalize_nfc(name)))


def resolve_blank(names: Sequence[str], blank: str | int | None) -> tuple[list[str], int]:
    """Return the unit names and the blank's index. `blank=len(names)` appends a blank."""
    if blank is None or isinstance(blank, str):
        candidate_names = BLANK_NAMES if blank is None else [blank or BLANK]
        for unit_index in map(build_unit_lookup(names), candidate_names):
            if unit_index is not None:
                return list(names), unit_index
        num_named_units = sum(
            name != format_unused_unit_name(unit_index) for unit_index, name in enumerate(names)
        )
        raise LFMMIError(
            f"units has no entry named {format_first_items(candidate_names, 6)}. Set blank= "
            f"to the blank's name or index: {num_named_units} is one past the last unit, as "
            "in NeMo, and 0 is SpeechBrain's. Under a topology without a blank, list "
            f"{BLANK} at any position: it is assigned no output."
        )
    if not _is_unit_index(blank) or blank > len(names):
        raise LFMMIError(
            f"blank must be a unit's name or an index from 0 to {len(names)}, which is one past "
            f"the last unit, not {blank!r}."
        )
    if blank == len(names) and BLANK in names:
        raise LFMMIError(
            f"blank={blank} adds a blank, but unit {names.index(BLANK)} is {BLANK} already. "
            "Omit blank=, or rename that unit."
        )
    return [*names, BLANK] if blank == len(names) else list(names), int(blank)


def _is_unit_index(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def format_unused_unit_name(unit_index: int) -> str:
    """Return the placeholder name of an output that has no token."""
    return f"<unused_{unit_index}>"


def is_marker(name: str) -> bool:
    """Return whether toolkits use `name` for a special unit that occurs in no word."""
    return name in BLANK_NAMES or bool(_MARKER_PATTERN.fullmatch(name))


def is_bracketed(name: str) -> bool:
    """Return whether `name` is in angle or square brackets, like `<noise>` or `[PAD]`."""
    return name[:1] + name[-1:] in ("<>", "[]")


def build_default_units(names: set[str], blank: str | int | None) -> list[str]:
    """Return `names` sorted, with the blank inserted at the index `blank`, by default 0."""
    units = sorted(names)
    unit_index = 0 if blank is None or isinstance(blank, str) else resolve_blank(units, blank)[1]
    return [*units[:unit_index], BLANK, *units[unit_index:]]


def select_tokens(units: Sequence[str], blank: int, used_units: set[str]) -> list[str]:
    """Return the `units` that can occur in a spelling. Raise if any of `used_units` is missing."""
    find_unit = build_unit_lookup(units)
    if missing := sorted(name for name in used_units if find_unit(name) in (None, blank)):
        raise LFMMIError(
            f"Word spellings use {format_first_items(missing)}, which units lacks or "
            "defines as the blank. Use the table that was created for this lexicon."
        )
    excluded_symbols = {BOS, EOS, *filter(_DISAMBIGUATION_PATTERN.fullmatch, units)} - used_units
    return [name for i, name in enumerate(units) if i != blank and name not in excluded_symbols]


def _read_unit_table(path: StrPath) -> dict[str, int]:
    """Read a table in which every line is a unit and its index, or every line is only a unit."""
    lines = [(line, text.split()) for line, text in iterate_lines(path, [read_bytes(path)]) if text]
    lines = [(line, fields) for line, fields in lines if not _is_comment(fields)]
    has_indices = any(len(fields) > 1 for _, fields in lines)
    if len(lines) > 1 and all(re.fullmatch(r"\S+[,;]\d+", " ".join(f)) for _, f in lines):
        raise FormatError(
            path, lines[0][0], "the file appears to be CSV. Separate fields by white space."
        )
    table: dict[str, int] = {}
    for line, fields in lines:
        if not has_indices and not fields:  # Skipping the unit " " would shift all later indices.
            problem = f"this white space could be a unit. Write {WORD_END}, or remove the line."
            raise FormatError(path, line, problem)
        if not fields:
            continue
        *name, index_text = fields if has_indices else (*fields, str(len(table)))
        if len(name) > 1 or not _INTEGER_PATTERN.fullmatch(index_text):
            problem = f"expected a unit and its index, found {' '.join(fields)[:60]!r}."
            raise FormatError(path, line, f"{problem} Specify an index for all units or for none.")
        unit = name[0] if name else WORD_END  # Some tools write the space unit literally.
        if unit in table:
            raise FormatError(path, line, f"the unit {unit!r} is listed twice. Keep one.")
        table[unit] = int(index_text)
    if not table:
        raise FormatError(
            path, None, "the file contains no units. Expected a unit and its index per line."
        )
    return table


def _is_comment(fields: list[str]) -> bool:
    """Return whether `fields` is a comment. "#" alone or before only an integer is a unit."""
    return (
        fields[:1] == ["#"]
        and len(fields) > 1
        and not _INTEGER_PATTERN.fullmatch(" ".join(fields[1:]))
    )
