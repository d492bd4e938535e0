"""The reader for pronunciation dictionaries in Kaldi, CMUdict, Sphinx, HTK and MFA formats."""

import re
from collections import Counter
from itertools import chain
from typing import Any

from ...files import FormatError, StrPath, read_lines
from ...utils.validation import LFMMIError
from ..words import normalize_nfc, unescape_htk_word
from .extra_columns import TONE_PATTERN, drop_extra_columns, find_number_columns

_VARIANT_SUFFIX_PATTERN = re.compile(r"(?<=.)\(\d+\)$")
_DECIMAL_PATTERN = re.compile(r"\d*\.\d+(e[-+]?\d+)?|\d+\.|\d+e[-+]?\d+", re.IGNORECASE)
_INVALID_PROBABILITY_PATTERN = re.compile(r"-?\d+[.,]\d+")
_NUMBER_LIKE_PATTERN = re.compile(r"[-+]?(\d[\d.,\uff0e%]*|nan|inf(inity)?)|n/a", re.IGNORECASE)
_WHITESPACE_PATTERN = re.compile(r"[ \t]+")
_HTK_ESCAPE_PATTERN = re.compile(r"""^\\\W|\\(['"\\]|[0-3][0-7]{2})""")
_WORD_HEADER_PATTERN = re.compile(
    r"(word|headword|entry|grapheme|orthography|spelling)s?", re.IGNORECASE
)
_UNITS_HEADER_PATTERN = re.compile(
    r"(pronunciation|pron|phone|phoneme|phonetic|transcription|unit|token|ipa|arpabet)s?",
    re.IGNORECASE,
)
_ARPABET_PATTERN = re.compile(
    r"(A[AEHOWXY]|E[HRY]|I[HY]|O[WY]|U[HW])[012]?|[CDHJSTZ]H|NG|[BDFGKLMNPRSTVWYZ]"
)
_REMARK_PATTERN = re.compile(r"(?<= )(\(.*[^\W\d]{3}.*\)$|(//|;|--) ?[^\W\d]{3}.*)")
_LOWER_CASE_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]{4,}")
_COMMENT_PREFIXES = "#", ";;"

_LexiconLine = tuple[int, list[str]]


def read_entries(path: StrPath, case: str | None) -> dict[str, Any]:
    """Read a `Lexicon`'s `pronunciations` and `probabilities`, converting words to `case`."""
    if case not in (None, "upper", "lower"):
        raise LFMMIError(f"case must be 'upper', 'lower' or None, not {case!r}.")
    entries: dict[str, list[list[str]]] = {}
    probabilities: dict[str, list[float]] = {}
    for word, probability, units in _read_rows(path):
        if case and not (word.startswith("<") and word.endswith(">")):
            word = word.upper() if case == "upper" else word.lower()
        entries.setdefault(word, []).append(units)
        probabilities.setdefault(word, []).append(probability)
    return {"pronunciations": entries, "probabilities": probabilities}


def _read_rows(path: StrPath) -> list[tuple[str, float, list[str]]]:
    """Return (word, probability, units) for each entry. Silence probabilities are dropped."""
    texts = {line: normalize_nfc(text) for line, text in read_lines(path, bounded=True)}
    lines = [(line, _split_fields(path, line, text)) for line, text in texts.items()]
    lines = _strip_header_row(path, _strip_comments(path, lines))
    if not lines:
        raise FormatError(
            path, None, "the file contains no entries. Expected a word and its units per line."
        )
    if len(lines) > 1 and _is_symbol_table(lines):
        raise FormatError(
            path,
            lines[0][0],
            "each line is a symbol and its id, so this is a symbol table. "
            "Pass the lexicon, whose lines are a word and its units.",
        )
    if all(re.search(".[,;].", fields[0]) for _, fields in lines):
        raise FormatError(
            path,
            lines[0][0],
            f"the file appears to be CSV: the first field is {lines[0][1][0]!r:.60}. "
            "Separate fields by white space.",
        )
    # Numbers after the word are probabilities if any has a decimal point or all are 1; else units.
    has_probabilities = any(
        _DECIMAL_PATTERN.fullmatch(field) for _, fields in lines for field in fields[1:2]
    )
    has_probabilities |= all(
        len(fields) > 2 and fields[1] == "1" for _, fields in lines
    ) and not any(fields[2].isdecimal() for _, fields in lines)

    # `unweighted_lines` collects the lines that lack a probability although other lines have one.
    entries, unweighted_lines = [], []
    unit_fields = [
        _strip_probabilities(fields[1:]) if has_probabilities else fields[1:] for _, fields in lines
    ]
    column_rows = [
        (line, _group_by_column(texts[line], fields, len(units)))
        for (line, fields), units in zip(lines, unit_fields, strict=True)
    ]
    spellings = drop_extra_columns(path, column_rows, "pronunciation", keep_tones=True)
    for (line, (word, *fields)), remaining_fields, units in zip(
        lines, unit_fields, spellings, strict=True
    ):
        is_weighted = len(remaining_fields) < len(fields)
        if not units:
            problem = f"{word!r} has no pronunciation. List its units after it, or remove the line."
            raise FormatError(path, line, problem)
        if _INVALID_PROBABILITY_PATTERN.fullmatch(units[0]):
            problem = f"{units[0]!r} is neither a unit nor a probability such as 0.7. Correct it."
            raise FormatError(path, line, problem)
        if len(units) > 1 and units[0].startswith('"') and units[-1].endswith('"'):
            raise FormatError(
                path, line, f"the pronunciation is in quotes: {' '.join(units):.60}. Remove them."
            )
        probability = float(fields[0]) if is_weighted else 1.0
        entries.append((_VARIANT_SUFFIX_PATTERN.sub("", word), probability, units))
        if has_probabilities and not is_weighted:
            unweighted_lines.append((line, units))
    if unweighted_lines:
        _check_missing_probabilities(path, unweighted_lines, spellings)
    _check_unmarked_columns(path, lines, spellings)
    # In X-SAMPA a backslash is part of a phone, and so of a word that is written in phones.
    if any(
        _HTK_ESCAPE_PATTERN.search(word) and "\\" not in "".join(units)
        for word, _, units in entries
    ):
        return [
            (w if w == "".join(units) else unescape_htk_word(w), p, units)
            for w, p, units in entries
        ]
    return entries


def _group_by_column(text: str, fields: list[str], unit_count: int) -> list[list[str]]:
    """Group the last `unit_count` of `fields`, a subsequence of the line `text`, by its tabs."""
    first_unit_index = len(fields) - unit_count
    if text.count("\t") < 2:  # The first tab precedes the units.
        return [fields[first_unit_index:]] if unit_count else []
    columns: dict[int, list[str]] = {}
    tokens = ((i, token) for i, cell in enumerate(text.split("\t")) for token in cell.split())
    for field_index, field in enumerate(fields):
        column_index = next(i for i, token in tokens if token == field)
        if field_index >= first_unit_index:
            columns.setdefault(column_index, []).append(field)
    return list(columns.values())


def _check_unmarked_columns(
    path: StrPath, lines: list[_LexiconLine], spellings: list[list[str]]
) -> None:
    """Reject counts and remarks that `drop_extra_columns` leaves among the units."""
    remedy = "Remove it, or move it to the end of the line after a #."
    for numbers in find_number_columns(spellings):
        phones = set(chain.from_iterable(spellings)) - set(numbers)
        is_english = all(map(_ARPABET_PATTERN.fullmatch, phones))
        if is_english or not all(map(TONE_PATTERN.fullmatch, numbers)):
            raise FormatError(
                path,
                lines[0][0],
                f"every line has a number such as {numbers[0]!r}, which could be a count column. "
                f"{remedy} If it is a tone, attach it to a unit, as in 'AH3'.",
            )
    has_upper_case_units = all(units[0].isupper() for units in spellings if len(units) > 1)
    for (line, (word, *_)), units in zip(lines, spellings, strict=True):
        remark = _REMARK_PATTERN.search(" ".join(units))
        if has_upper_case_units and len(units) > 1 and not remark:
            remark = _LOWER_CASE_WORD_PATTERN.fullmatch(units[-1])
        if remark and remark[0].replace(" ", "").lower() not in word.lower():
            raise FormatError(path, line, f"{remark[0]!r:.60} could be a remark or units. {remedy}")


def _strip_header_row(path: StrPath, lines: list[_LexiconLine]) -> list[_LexiconLine]:
    """Drop a header row of column names. Raise `FormatError` if the first row is ambiguous."""
    if len(lines) < 2:
        return lines
    (line, (word, *first_units)), other_lines = lines[0], lines[1:]
    unit_counts = Counter(unit for _, fields in other_lines for unit in set(fields[1:]))
    if "".join(first_units).endswith(word) or any(unit in unit_counts for unit in first_units):
        return lines
    if _WORD_HEADER_PATTERN.fullmatch(word) and any(
        map(_UNITS_HEADER_PATTERN.fullmatch, first_units)
    ):
        return other_lines
    # In a whole-word lexicon no two rows share a unit, so unique units do not imply a header.
    others_share_units = 2 * sum(
        any(unit_counts[u] > 1 for u in fields[1:]) for _, fields in other_lines
    ) > len(other_lines)
    max_unit_length = max([4, *map(len, unit_counts)])
    has_long_word = others_share_units and any(
        unit.isalpha() and len(unit) > max_unit_length for unit in first_units
    )
    if has_long_word or any(map(_UNITS_HEADER_PATTERN.fullmatch, first_units)):
        problem = (
            f"{' '.join([word, *first_units])[:60]!r} looks like a header row: "
            "no other word has its units"
        )
        raise FormatError(path, line, f"{problem}. Remove it, or move it down if it is an entry.")
    return lines


def _check_missing_probabilities(
    path: StrPath, unweighted_lines: list[_LexiconLine], spellings: list[list[str]]
) -> None:
    """Reject a malformed probability that would parse as a unit. As in MFA, one may be omitted."""
    weighted_unit_counts = Counter(unit for units in spellings for unit in units)
    weighted_unit_counts.subtract(unit for _, units in unweighted_lines for unit in units)
    for line, units in unweighted_lines:
        for unit in units:
            if not weighted_unit_counts[unit] and _NUMBER_LIKE_PATTERN.fullmatch(unit):
                problem = f"{unit!r} could be a unit or a probability, as other lines have one."
                raise FormatError(path, line, f"{problem} Write one such as 0.7 after the word.")


def _split_fields(path: StrPath, line: int, text: str) -> list[str]:
    """Split `text` into fields. Raise `FormatError` if several words precede the first tab."""
    word = text.split("\t")[0] if "\t" in text else _WHITESPACE_PATTERN.split(text)[0]
    extra_parts = word.split()[1:]
    if (
        extra_parts
        and not _is_probability(extra_parts[0])
        and "#" not in word
        and not word.startswith(";;")
    ):
        problem = f"the word {word!r} has white space in it. Join its parts, as with '_',"
        raise FormatError(path, line, f"{problem} or remove the column after the pronunciation.")
    return text.split()


def _is_probability(field: str) -> bool:
    return field in ("0", "1") or bool(_DECIMAL_PATTERN.fullmatch(field))


def _strip_probabilities(fields: list[str]) -> list[str]:
    """Drop the leading probabilities: one in Kaldi's format, or four with silence probabilities."""
    if all(map(_is_probability, fields[:4])) and any(map(_DECIMAL_PATTERN.fullmatch, fields[1:4])):
        return fields[4:]
    return fields[1:] if fields and _is_probability(fields[0]) else fields


def _strip_comments(path: StrPath, lines: list[_LexiconLine]) -> list[_LexiconLine]:
    """Drop comments, Kaldi's disambiguation symbols (`#1`) and HTK's output symbols (`[x]`).

    Words such as "#HASH-MARK" exist. They differ from comments in being followed by units.
    """
    # 1. Cut each line at its first "#" after the word, and drop an output symbol.
    trailing_comments = {}
    for line, fields in lines:
        hash_indices = [i for i, field in enumerate(fields) if i and field[0] == "#"]
        # In "C# C #", the lone "#" is a unit.
        if hash_indices and not (fields[hash_indices[0]] == "#" and "#" in fields[0]):
            fields[:], trailing_comments[line] = (
                fields[: hash_indices[0]],
                fields[hash_indices[0] + 1 :],
            )
        if len(fields) > 2 and fields[1].startswith("[") and fields[1].endswith("]"):
            del fields[1]

    # 2. A line with a comment prefix is an entry if all other fields are units, and a comment if at
    #    most half are. Other fractions are ambiguous, as is a trailing comment of only units.
    uncommented_lines = (
        fields for _, fields in lines if not fields[0].startswith(_COMMENT_PREFIXES)
    )
    units = {unit for fields in uncommented_lines for unit in fields[1:]}

    def compute_unit_fraction(fields: list[str]) -> float:
        return sum(f in units or _is_probability(f) for f in fields) / max(len(fields), 1)

    entry_lines = []
    for line, fields in lines:
        unit_fraction = (
            compute_unit_fraction(fields[1:]) if fields[0].startswith(_COMMENT_PREFIXES) else 1
        )
        if 0.5 < unit_fraction < 1 or (
            unit_fraction == 1 and compute_unit_fraction(trailing_comments.get(line, [])) == 1
        ):
            problem = "what follows the comment mark could be a comment or units"
            raise FormatError(path, line, f"{problem}. Remove the mark or the comment.")
        if unit_fraction == 1:
            entry_lines.append((line, fields))
    return entry_lines


def _is_symbol_table(lines: list[_LexiconLine]) -> bool:
    has_symbol_id_pairs = all(len(fields) == 2 and fields[1].isdecimal() for _, fields in lines)
    return has_symbol_id_pairs and any(
        fields[0][0] == "<" and fields[1] == "0" for _, fields in lines
    )
