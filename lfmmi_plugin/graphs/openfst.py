"""OpenFst's text and binary formats.

They are parsed here because the OpenFst bindings terminate the process on a malformed file, and do
not read the log semiring.
"""

import math
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..files import MAX_FILE_BYTES, FormatError, StrPath, read_bytes, read_lines, wrap_format_errors
from ..utils.validation import LFMMIError

MAGIC = struct.pack("<i", 2125659606)

_ARC_DTYPE = np.dtype([("label", "<i4"), ("output", "<i4"), ("cost", "<f4"), ("dst", "<i4")])
_CONST_STATE_DTYPE = np.dtype(
    [("cost", "<f4"), ("first", "<u4"), ("arcs", "<u4"), ("epsilons", "<u8")]
)
_HAS_SYMBOLS, _IS_ALIGNED = (1, 2), 4  # header flags: input and output symbol tables, alignment
_EPSILON_MESSAGE = (
    "input label 0 is an epsilon, but every arc must consume a frame. Labels are unit + 1: shift "
    "them if they are not, or remove the epsilons in the log semiring."
)

_Fst = tuple[list[tuple[int, int, int, float]], dict[int, float], int]  # arcs, finals, start


def read_openfst(path: StrPath, acceptor: bool | None) -> _Fst:
    """Read the FST at `path`, and return the arguments for `Graph.from_arcs`."""
    if not (content := read_bytes(path)).startswith(MAGIC):
        return _read_text(path, acceptor)
    with wrap_format_errors(path):
        return _read_binary(BinaryReader([content]))


def _read_text(path: StrPath, acceptor: bool | None) -> _Fst:
    lines = [
        (line_number, text.split()) for line_number, text in read_lines(path) if text[0] != "#"
    ]
    if not lines:
        raise FormatError(
            path, None, "the file contains no arcs or final states. Export the graph again."
        )
    arc_field_count = 3 if (_is_acceptor(path, lines) if acceptor is None else acceptor) else 4
    arcs, finals = [], {}
    for line_number, fields in lines:
        integer_count = 1 if len(fields) <= 2 else arc_field_count
        try:
            numbers = [int(field) for field in fields[:integer_count]]
            (cost,) = map(float, fields[integer_count:] or ["0"])
            is_valid = len(numbers) == integer_count and min(numbers) >= 0
        except ValueError:
            is_valid = False
        if not is_valid or not cost > -math.inf:
            raise FormatError(
                path,
                line_number,
                f"expected an arc ({arc_field_count} integers and an optional cost) or a final "
                f"state, found {' '.join(fields)[:60]!r}. "
                "Print the FST without symbol tables.",
            )
        if max(numbers) >= 2**31:
            raise FormatError(
                path,
                line_number,
                f"states and labels must be below 2**31, not {max(numbers)}. Renumber them.",
            )
        if integer_count == 1:
            finals[numbers[0]] = -cost
        elif numbers[2] == 0:
            raise FormatError(path, line_number, _EPSILON_MESSAGE)
        else:
            arcs.append((numbers[0], numbers[1], numbers[2] - 1, -cost))
    if not finals:
        raise FormatError(
            path, line_number, "no state is final. If the file is truncated, copy it again."
        )
    return arcs, finals, int(lines[0][1][0])


def _is_acceptor(path: StrPath, lines: list[tuple[int, list[str]]]) -> bool:
    """Return whether the fourth field of `lines` is a cost rather than an output label."""
    field_counts = {len(fields) for _, fields in lines}
    if field_counts & {3, 5}:
        return 5 not in field_counts
    unequal_labels = [
        (line_number, f[3]) for line_number, f in lines if len(f) == 4 and f[2] != f[3]
    ]
    if unequal_labels and all(fourth_field.isdecimal() for _, fourth_field in unequal_labels):
        message = "the fourth field could be a cost or an output label."
        raise FormatError(
            path, unequal_labels[0][0], f"{message} Pass acceptor=True or acceptor=False."
        )
    return bool(unequal_labels)


class CorruptFstError(LFMMIError):
    """Data that is not a valid binary FST. The caller adds the file name to the message."""

    def __init__(self, message: str = "the FST is corrupt or truncated. Copy it again.") -> None:
        super().__init__(message)


class BinaryReader:
    """A reader of binary data in blocks, so that an archive need not fit in memory."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks, self._buffer = iter(blocks), b""
        # The number of consumed bytes that are still in the buffer, and that were discarded.
        self._offset = self._discarded_bytes = 0

    def _fill_buffer(self, byte_count: int) -> bool:
        """Buffer at least `byte_count` unread bytes. Return False if the data ends first."""
        while len(self._buffer) - self._offset < byte_count:
            if not (block := next(self._blocks, b"")):
                return False
            self._discarded_bytes += self._offset
            self._buffer, self._offset = self._buffer[self._offset :] + block, 0
        return True

    def is_at_end(self) -> bool:
        return not self._fill_buffer(1)

    def read_bytes(self, byte_count: int) -> bytes:
        if not 0 <= byte_count <= MAX_FILE_BYTES or not self._fill_buffer(byte_count):
            raise CorruptFstError
        self._offset += byte_count
        return self._buffer[self._offset - byte_count : self._offset]

    def read_struct(self, layout: struct.Struct) -> tuple:
        return layout.unpack(self.read_bytes(layout.size))

    def read_numbers(self, format_string: str) -> tuple:
        return self.read_struct(struct.Struct(f"<{format_string}"))

    def read_string(self) -> str:
        return self.read_bytes(*self.read_numbers("i")).decode(errors="replace")

    def read_array(self, dtype: np.dtype, count: int, aligned: bool = False) -> np.ndarray:
        self.read_bytes(-(self._discarded_bytes + self._offset) % 16 if aligned else 0)
        return np.frombuffer(self.read_bytes(count * dtype.itemsize), dtype)

    def skip_symbol_table(self) -> None:
        _magic, _name = self.read_numbers("i"), self.read_string()
        _next_key, symbol_count = self.read_numbers("qq")
        for _ in range(symbol_count):
            _symbol, _key = self.read_string(), self.read_numbers("q")


class FstHeader(NamedTuple):
    """The header of a binary FST."""

    fst_type: str  # "vector" or "const"
    arc_type: str  # names the semiring
    is_aligned: bool  # whether arrays start at multiples of 16 bytes
    start: int
    num_states: int
    num_arcs: int


def read_header(stream: BinaryReader) -> FstHeader:
    """Read the header of a binary FST from `stream`, and skip its symbol tables."""
    if stream.read_bytes(len(MAGIC)) != MAGIC:
        raise CorruptFstError
    fst_type, arc_type = stream.read_string(), stream.read_string()
    version, flags, _properties, *start_and_counts = stream.read_numbers("iiQqqq")
    for flag in _HAS_SYMBOLS:
        if flags & flag:
            stream.skip_symbol_table()
    return FstHeader(
        fst_type, arc_type, bool(flags & _IS_ALIGNED) or version == 1, *start_and_counts
    )


def _read_binary(stream: BinaryReader) -> _Fst:
    fst_type, semiring, is_aligned, start, num_states, num_arcs = read_header(stream)
    if fst_type not in ("vector", "const") or semiring not in ("standard", "log"):
        raise LFMMIError(f"a {fst_type} FST with {semiring} arcs is not supported. Use fstprint.")
    if not 0 <= start < num_states:
        raise LFMMIError(
            f"the FST has no start state: start is {start}, with {num_states} states. Write the "
            "graph again."
        )

    if fst_type == "const":
        states = stream.read_array(_CONST_STATE_DTYPE, num_states, is_aligned)
        arc_table = stream.read_array(_ARC_DTYPE, num_arcs, is_aligned)
        arc_counts = states["arcs"].astype(np.int64)
        if (
            arc_counts.sum() != num_arcs
            or (states["first"] != np.cumsum(arc_counts) - arc_counts).any()
        ):
            raise CorruptFstError
        rows = [
            (cost, arc_table[first_arc : first_arc + arc_count])
            for cost, first_arc, arc_count, _ in states.tolist()
        ]
    else:
        headers = (stream.read_numbers("fq") for _ in range(num_states))
        rows = [(cost, stream.read_array(_ARC_DTYPE, arc_count)) for cost, arc_count in headers]
    if not stream.is_at_end():
        raise LFMMIError(
            "the file contains trailing data after the FST. Store one FST per file, and "
            "copy it again."
        )
    arcs = [
        (src, dst, label - 1, -cost)
        for src, (_, row) in enumerate(rows)
        for label, _output, cost, dst in row.tolist()
    ]
    if any(unit == -1 for _, _, unit, _ in arcs):
        raise LFMMIError(_EPSILON_MESSAGE)
    if invalid_states := [dst for _, dst, _, _ in arcs if not 0 <= dst < num_states]:
        raise LFMMIError(
            f"an arc leads to a state that does not exist: {invalid_states[0]}, with {num_states} "
            "states. Copy the file again."
        )
    finals = {state: -cost for state, (cost, _) in enumerate(rows)}
    scores = [*finals.values(), *(score for *_, score in arcs)]
    has_negative_label = any(unit < 0 for _, _, unit, _ in arcs)
    if has_negative_label or not all(score < math.inf for score in scores):
        raise LFMMIError(
            f"{'a label is negative' if has_negative_label else 'a cost is NaN or -inf'}, but "
            "labels must be positive and costs above -inf. Write the graph again."
        )
    return arcs, finals, start
