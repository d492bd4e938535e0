"""A parser that splits a Kaldi archive, text or binary, into the arcs of each lattice."""

import itertools
import re
from collections.abc import Iterable, Iterator
from struct import Struct
from typing import NamedTuple

from ....files import FormatError, StrPath, decompress_file, iterate_lines, validate_line_lengths
from ....graphs.openfst import MAGIC, BinaryReader, CorruptFstError, read_header

SUPERFINAL_STATE = -1  # the common destination of all final states

_MAX_KEY_LENGTH = 4096
_KEY_PATTERN = re.compile(rb"\s*([^\0- ]+) ")  # no control characters
# For each type of arc: the layout of its two costs, and whether an alignment follows them.
_ARC_TYPES = {
    "lattice4": ("ff", False),
    "lattice8": ("dd", False),
    "compactlattice44": ("ff", True),
    "compactlattice84": ("dd", True),
}
_INT32, _INT32_PAIR, _INT64 = Struct("<i"), Struct("<ii"), Struct("<q")


class KaldiArc(NamedTuple):
    """An arc of a Kaldi lattice. A final weight is an arc to `SUPERFINAL_STATE`."""

    src: int
    dst: int
    label: str  # "0" if there is no word
    am_score: float
    lm_score: float
    frame_count: int
    line_number: int | None


class KaldiArchiveEntry(NamedTuple):
    """One lattice of an archive. Its first arc leaves the start state."""

    key: str
    line_number: int | None
    arcs: Iterable[KaldiArc]  # Iteration raises a FormatError if the lattice is malformed.


def is_binary_archive(first_block: bytes) -> bool:
    key = _KEY_PATTERN.match(first_block)
    return key is not None and first_block.startswith(MAGIC, key.end())


def read_entries(path: StrPath) -> Iterator[KaldiArchiveEntry]:
    # Open the file only once, because it may be a pipe.
    remaining_blocks = decompress_file(path)
    first_block = next(remaining_blocks, b"")
    blocks = itertools.chain([first_block], remaining_blocks)
    if is_binary_archive(first_block):
        return _read_binary_entries(path, BinaryReader(blocks))
    return _read_text_entries(path, validate_line_lengths(path, blocks))


def _read_binary_entries(path: StrPath, stream: BinaryReader) -> Iterator[KaldiArchiveEntry]:
    while not stream.is_at_end():
        key = ""
        try:
            key = _read_binary_key(stream)
            rows = _read_binary_arcs(stream)
        except CorruptFstError as error:  # There is no delimiter at which to resume.
            location = f"in the lattice {key!r:.60}" if key else "in a lattice's key"
            raise FormatError(path, None, f"{error} ({location})") from None
        yield KaldiArchiveEntry(key, None, rows)


def _read_binary_key(stream: BinaryReader) -> str:
    text = b""
    while not text.endswith(b" ") and len(text) < _MAX_KEY_LENGTH:
        text += stream.read_bytes(1)
    if not (key := _KEY_PATTERN.fullmatch(text)):
        raise CorruptFstError
    return key[1].decode(errors="backslashreplace")


def _read_binary_arcs(stream: BinaryReader) -> list[KaldiArc]:
    header = read_header(stream)
    if header.fst_type != "vector" or header.arc_type not in _ARC_TYPES:
        description = f"a {header.fst_type:.20} FST with {header.arc_type:.20} arcs"
        raise CorruptFstError(f"{description} is not a lattice. Check the path.")
    if not -1 <= header.start < header.num_states:
        raise CorruptFstError
    layout, is_compact = _ARC_TYPES[header.arc_type]
    cost_struct = Struct(f"<{layout}")

    def read_weight() -> tuple[float, float, int]:
        graph_cost, acoustic_cost = stream.read_struct(cost_struct)
        (frame_count,) = stream.read_struct(_INT32) if is_compact else (0,)
        stream.read_bytes(_INT32.size * frame_count)  # a transition id for each frame
        return -acoustic_cost, -graph_cost, frame_count

    rows = []
    for src in range(header.num_states):
        final = KaldiArc(src, SUPERFINAL_STATE, "0", *read_weight(), None)
        (num_arcs,) = stream.read_struct(_INT64)
        if num_arcs < 0:
            raise CorruptFstError
        for _ in range(num_arcs):
            transition, word = stream.read_struct(_INT32_PAIR)
            am, lm, frame_count = read_weight()
            (dst,) = stream.read_struct(_INT32)
            if word < 0 or not 0 <= dst < header.num_states:
                raise CorruptFstError
            frame_count = frame_count if is_compact else int(transition != 0)
            rows.append(KaldiArc(src, dst, str(word), am, lm, frame_count, None))
        rows.append(final)
    return sorted(rows, key=lambda row: row.src != header.start) if header.start >= 0 else []


def _read_text_entries(path: StrPath, blocks: Iterable[bytes]) -> Iterator[KaldiArchiveEntry]:
    last_block = b""

    def iterate_blocks() -> Iterator[bytes]:
        nonlocal last_block
        for last_block in blocks:  # noqa: UP028
            yield last_block

    lines: list[tuple[int, str]] = []  # the current lattice's lines, with its key first
    after_blank = True
    for line, text in iterate_lines(path, iterate_blocks()):
        if text := text.strip():
            # A blank line ends a lattice. A key can look like a final state, but not like an arc.
            first_field, *other_fields = text.split()
            is_key = not (
                first_field.isdecimal()
                and other_fields
                and (other_fields[0].isdecimal() or "," in other_fields[0])
            )
            if not lines and not is_key:
                raise FormatError(
                    path,
                    line,
                    f"expected the utterance's key before its arcs, but found {first_field!r:.60}.",
                )
            if lines and is_key and after_blank:
                yield KaldiArchiveEntry(lines[0][1], lines[0][0], _parse_text_arcs(path, lines[1:]))
                lines = []
            lines.append((line, text))
        after_blank = not text
    if not lines:
        raise FormatError(path, None, "the archive contains no lattice.")
    rows = _parse_text_arcs(path, lines[1:])
    has_newline = last_block.endswith((b"\n", b"\r"))
    if not after_blank:
        rows = _validate_last_entry(path, lines[-1][0], rows, has_newline)
    yield KaldiArchiveEntry(lines[0][1], lines[0][0], rows)


def _validate_last_entry(
    path: StrPath, line: int, rows: Iterable[KaldiArc], has_newline: bool
) -> Iterator[KaldiArc]:
    """Yield the arcs of a last lattice without its blank line, if they are provably complete.

    Kaldi prints each state's arcs and then its final weight. So the arcs are complete if the last
    line is a complete final weight, and every destination state has been printed.
    """
    arcs = list(rows) if has_newline else []
    states = {SUPERFINAL_STATE, *(row.src for row in arcs)}
    if not arcs or arcs[-1].dst != SUPERFINAL_STATE or any(row.dst not in states for row in arcs):
        message = "the file ends before the blank line after the lattice, so it is truncated."
        raise FormatError(
            path, line, f"{message} Copy it again, or add the line if it is complete."
        )
    yield from arcs


def _parse_text_arcs(path: StrPath, lines: list[tuple[int, str]]) -> Iterator[KaldiArc]:
    for line, text in lines:
        fields = text.split()
        last_field = fields[-1]
        has_weight = len(fields) > 1 and 0 < last_field.count(",") < len(last_field)
        graph_cost, acoustic_cost, *alignment = (fields.pop() if has_weight else "0,0").split(",")
        try:
            if len(fields) not in (1, 3, 4) or not all(field.isdecimal() for field in fields[:2]):
                raise ValueError
            scores, src = (-float(acoustic_cost), -float(graph_cost)), int(fields[0])
            dst, label = (
                (SUPERFINAL_STATE, "0") if len(fields) == 1 else (int(fields[1]), fields[-1])
            )
        except ValueError:
            message = (
                "expected 'src dst word graph,acoustic,alignment' or a final state, but found "
                f"{text.strip()!r:.60}."
            )
            raise FormatError(path, line, f"{message} Check that Kaldi wrote this file.") from None
        if len(fields) == 4:
            frame_count = int(fields[2] != "0")
        else:
            frame_count = len("".join(alignment).replace("_", " ").split())
        yield KaldiArc(src, dst, label, *scores, frame_count, line)
