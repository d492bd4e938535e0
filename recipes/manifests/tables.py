"""Reading CSV and TSV manifests: Common Voice's splits and an audiofolder's `metadata.csv`."""

import csv
import re
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from lfmmi_plugin.files import FormatError, iterate_lines, read_blocks, read_lines

from .rows import AUDIO_KEYS, SECONDS_KEYS, TEXT_KEYS

_DELIMITERS = "\t", ",", ";"
_QUOTED_FIELD_PATTERN = re.compile(r'"((?:[^"]|"")*)"')
_FILE_NAME_PATTERN = re.compile(r"\n\S+\.[a-z]\w{2,3}[,;]", re.IGNORECASE)
_DURATION_TABLE_NAME = "clip_durations.tsv"  # Common Voice's clip names and milliseconds


def is_table(path: Path) -> bool:
    """Return whether `path` has the suffix of a table, or a header row with an audio column."""
    _, first_line = next(read_lines(path), (1, ""))
    return not first_line.startswith(("{", "[")) and (
        not {".csv", ".tsv"}.isdisjoint(path.suffixes) or _parse_header(first_line) is not None
    )


def iterate_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the line number of each row of `path`, and its values by column as in JSON."""
    lines = iterate_lines(path, read_blocks(path))
    header_line, header = next((line for line in lines if line[1].strip()), (1, ""))
    if (parsed_header := _parse_header(header)) is None:
        raise FormatError(
            path,
            header_line,
            f"the first row must name the columns, including one of {', '.join(AUDIO_KEYS)}, but "
            f"is {header!r:.80}.",
        )
    delimiter, columns = parsed_header
    used_indices = [i for i, column in enumerate(columns) if column in AUDIO_KEYS + TEXT_KEYS]
    if len({columns[i] for i in used_indices}) < len(used_indices):
        raise FormatError(path, header_line, f"two columns have one name in {header!r:.80}.")
    if len(columns) > 1 and set(columns).isdisjoint(TEXT_KEYS):
        message = f"no column is named {' or '.join(TEXT_KEYS)}, so there are no transcripts."
        warnings.warn(str(FormatError(path, header_line, message)), stacklevel=2)
    durations = _read_clip_durations(path.with_name(_DURATION_TABLE_NAME))
    rows = _split_tsv(lines) if delimiter == "\t" else _split_csv(path, lines, delimiter)
    for line, fields in rows:
        if not any(map(str.strip, fields)) or fields == columns:  # Tables get concatenated.
            continue
        # An editor may strip the delimiters of empty fields from the end of a line.
        if len(fields) <= used_indices[-1] or any(map(str.strip, fields[len(columns) :])):
            raise FormatError(
                path,
                line,
                f"the row has {len(fields)} fields, but the header has {len(columns)}. Complete "
                f"the row, or check for an unquoted {delimiter!r} in a field.",
            )
        row: dict[str, Any] = dict(zip(columns, map(str.strip, fields), strict=False))
        for key in *SECONDS_KEYS, "channel_selector":
            if key in row:
                row[key] = _parse_number(row[key])
        if "offset" not in row:
            milliseconds = _parse_number(row.get("duration_ms") or durations.get(row.get("path")))
            duration = row.pop("duration", None) if milliseconds is None else milliseconds
            if isinstance(duration, int | float) and 0 < duration < 1e9:
                row["expected_duration"] = duration / (1 if milliseconds is None else 1000)
        yield line, row


def _parse_header(text: str) -> tuple[str, list[str]] | None:
    """Return the delimiter and column names of `text`, or None if it names no audio column."""
    for delimiter in _DELIMITERS:
        columns = [name.strip(' "').lower().replace(" ", "_") for name in text.split(delimiter)]
        if not set(columns).isdisjoint(AUDIO_KEYS):
            return delimiter, columns
    return None


def _split_tsv(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
    """Split each line at its tabs. Common Voice does not escape quotes, which may be unbalanced."""
    for line, text in lines:
        fields = text.split("\t")
        if '"' in text:
            # A CSV writer quotes every field, or those in which it has doubled a quote.
            is_all_quoted = sum(field.startswith('"') for field in fields) > 1
            fields = [
                match[1].replace('""', '"')
                if (match := _QUOTED_FIELD_PATTERN.fullmatch(field))
                and (is_all_quoted or '""' in match[1])
                else field
                for field in fields
            ]
        yield line, fields


def _split_csv(
    path: Path, lines: Iterator[tuple[int, str]], delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    for line, text in lines:
        # The reader takes further lines only while a quoted field is open.
        record_lines = chain([text + "\n"], (following + "\n" for _, following in lines))
        try:
            reader = csv.reader(
                record_lines, delimiter=delimiter, strict=True, skipinitialspace=True
            )
            fields = next(reader)
            if reader.line_num > 1 and any(map(_FILE_NAME_PATTERN.search, fields)):
                raise csv.Error("a quoted field includes the next row")
        except csv.Error as error:
            raise FormatError(
                path,
                line,
                f"the row is not valid CSV ({error}). Enclose a field that contains a quote in "
                "quotes, and double the inner one.",
            ) from None
        yield line, fields


def _parse_number(text: str | None) -> int | float | str | None:
    """Return `text` as a number, None if it is empty, or else unchanged."""
    try:
        return (int(text) if text.isdecimal() else float(text)) if text else None
    except ValueError:
        return text


def _read_clip_durations(path: Path) -> dict[str | None, str]:
    lines = read_lines(path) if path.is_file() else ()
    return {clip: duration for clip, _, duration in (text.partition("\t") for _, text in lines)}
