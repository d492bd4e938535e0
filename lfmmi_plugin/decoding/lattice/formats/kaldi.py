"""A reader for Kaldi lattice archives: text or binary, and compact or frame-level."""

import math
from collections.abc import Callable, Iterator

from ....files import FormatError, StrPath, read_lines
from ....utils.validation import LFMMIError
from ..table import NULL_LABEL, ArcTable, build_arc_table
from .kaldi_entries import SUPERFINAL_STATE, KaldiArc, read_entries


def read_kaldi_archive(
    path: StrPath,
    words: StrPath | None,
    frame_shift: float,
    on_error: Callable[[LFMMIError], None] | None,
) -> Iterator[tuple[str, ArcTable]]:
    """Yield the key and the arc table of each lattice in the archive at `path`."""
    symbols = None if words is None else _read_symbol_table(words)
    for key, line, rows in read_entries(path):
        try:
            table = _convert_to_arc_table(
                [_resolve_word_label(row, symbols, path) for row in rows], frame_shift
            )
        except LFMMIError as error:
            line_number, message = (
                error.args[1:] if isinstance(error, FormatError) else (line, error)
            )
            located_error = FormatError(
                path, line_number, f"{message} (in the lattice {key!r:.60})"
            )
            if on_error is None:
                raise located_error from None
            on_error(located_error)
        else:
            yield key, table


def _read_symbol_table(path: StrPath) -> dict[str, str]:
    symbols: dict[str, str] = {}
    for line, text in read_lines(path, bounded=True):
        fields = text.split()
        if len(fields) != 2 or not fields[1].isdecimal():
            raise FormatError(
                path,
                line,
                "expected a word and its integer id, as in Kaldi's words.txt, but found "
                f"{text.strip()!r:.60}.",
            )
        if (first_word := symbols.setdefault(fields[1], fields[0])) != fields[0]:
            raise FormatError(
                path, line, f"id {fields[1]} is already assigned to {first_word!r}. Remove one."
            )
    return symbols


def _resolve_word_label(row: KaldiArc, symbols: dict[str, str] | None, path: StrPath) -> KaldiArc:
    if row.label == "0":
        return row._replace(label=NULL_LABEL)
    if symbols is None:
        return row
    if row.label not in symbols:
        message = f"the word table has no id {row.label}. Pass the words.txt of this lattice."
        raise FormatError(path, row.line_number, message)
    return row._replace(label=symbols[row.label])


def _convert_to_arc_table(rows: list[KaldiArc], frame_shift: float) -> ArcTable:
    # A final weight with an infinite cost marks a non-final state.
    arcs = [
        row
        for row in rows
        if row.dst != SUPERFINAL_STATE or row.am_score + row.lm_score != -math.inf
    ]
    if not any(row.dst == SUPERFINAL_STATE for row in arcs):
        raise LFMMIError("the lattice has no final state, so it is empty or truncated.")
    outgoing_arcs: dict[int, list[KaldiArc]] = {}
    for row in arcs:
        outgoing_arcs.setdefault(row.src, []).append(row)
    start = rows[0].src
    frame_counts, queue = {start: 0}, [start]
    for node in queue:
        for row in outgoing_arcs.get(node, []):
            if row.dst not in frame_counts:
                frame_counts[row.dst] = frame_counts[node] + row.frame_count
                queue.append(row.dst)
    shift = frame_shift if any(frame_counts.values()) else math.nan
    times = {node: frame_count * shift for node, frame_count in frame_counts.items()}
    return build_arc_table((row[:5] for row in arcs), start, SUPERFINAL_STATE, times)
