"""Parsing of whitespace-separated fields from bytes, without a Python object per field."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_function, compile_inline_helper, compile_kernel, compute_hash_slot

_TAB, _CARRIAGE_RETURN, _SPACE = b"\t\r "
_NEWLINE, _COMMENT, _MINUS, _POINT, _ZERO, _E = b"\n#-.0e"
_POWERS_OF_TEN = 10.0 ** np.arange(23)  # 10^22 is the largest that is exact in float64.
# Element n masks the lowest n bytes of an int64.
_LOW_BYTE_MASKS = np.array([(1 << 8 * num_bytes) - 1 for num_bytes in range(8)] + [-1])
_PADDING = b" " * 16  # so that sixteen bytes can be read from the start of any field


class TextFields(NamedTuple):
    """The fields of a byte buffer. Field `i` is `data[spans[i, 0]:spans[i, 1]]`."""

    data: np.ndarray
    spans: np.ndarray

    def get_bytes(self, index: int) -> bytes:
        return self.data[slice(*self.spans[index])].tobytes()


def split_lines(text: bytes) -> tuple[TextFields, np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of `text`, and each entry's line offset, first field index and field count.

    Blank lines and lines that start with "#" are not entries. Only spaces, tabs and line ends
    separate fields, so a form feed can be a word.
    """
    data = np.frombuffer(text + b"\n" + _PADDING, np.uint8)
    spans, lines = _find_field_spans(data)
    return TextFields(data, spans), lines[:, 0], lines[:, 1], lines[:, 2]


@compile_function
def _find_field_spans(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the spans of all fields, and one row per entry as `split_lines` describes."""
    edges = np.empty(len(data) + 2, np.int64)  # alternately starts and ends
    lines = np.empty((len(data) // 2 + 1, 3), np.int64)
    num_edges, line_first_edge = 0, 0
    num_entries, line, was_in_field = 0, 0, False
    for i in range(len(data)):
        byte = data[i]
        is_in_field = (byte != _SPACE) & ((byte < _TAB) | (byte > _CARRIAGE_RETURN))
        # A vertical tab or a form feed counts as white space only at the start of a line.
        if _NEWLINE < byte < _CARRIAGE_RETURN:
            is_in_field = num_edges > line_first_edge
        edges[num_edges] = i  # Written unconditionally to avoid a branch; kept only at an edge.
        num_edges += is_in_field != was_in_field
        was_in_field = is_in_field
        if byte == _NEWLINE:
            if num_edges > line_first_edge and data[edges[line_first_edge]] != _COMMENT:
                lines[num_entries, 0] = line
                lines[num_entries, 1], lines[num_entries, 2] = (
                    line_first_edge // 2,
                    (num_edges - line_first_edge) // 2,
                )
                num_entries += 1
            line, line_first_edge = line + 1, num_edges
    return edges[:num_edges].reshape(-1, 2), lines[:num_entries]


def parse_floats(fields: TextFields, field_indices: np.ndarray) -> np.ndarray:
    """Parse the fields at `field_indices` as float64, with NaN for non-numeric fields."""
    values = np.empty(len(field_indices))
    _parse_decimals(fields, field_indices, values)
    for i in np.flatnonzero(np.isnan(values)):  # the slow path, for "-inf" and other rare formats
        with contextlib.suppress(ValueError):
            values[i] = float(fields.get_bytes(field_indices[i]))
    return values


@compile_kernel
def _parse_decimals(fields: TextFields, field_indices: np.ndarray, values: np.ndarray) -> None:
    """Parse fields like -1.25 and 3e-05 as digits / 10^exponent. Others become NaN."""
    data = fields.data
    for k in range(len(field_indices)):
        start, end = fields.spans[field_indices[k], 0], fields.spans[field_indices[k], 1]
        i, digits, exponent = start + (data[start] == _MINUS), 0.0, 0
        digits_start = i
        while _ZERO <= data[i] <= _ZERO + 9:
            digits, i = 10 * digits + (data[i] - _ZERO), i + 1
        if data[i] == _POINT and i > digits_start:
            fraction_start = i = i + 1
            while _ZERO <= data[i] <= _ZERO + 9:
                digits, i = 10 * digits + (data[i] - _ZERO), i + 1
            exponent = i - fraction_start
        if end - i == 4 and i > digits_start and data[i] | 32 == _E and data[i + 1] == _MINUS:
            tens, ones = data[i + 2] - _ZERO, data[i + 3] - _ZERO
            if 0 <= tens <= 9 and 0 <= ones <= 9:
                exponent, i = exponent + 10 * tens + ones, end
        value = (
            digits / _POWERS_OF_TEN[exponent]
            if i == end > digits_start and exponent < 23
            else np.nan
        )
        values[k] = -value if digits_start > start else value


class WordHashTable(NamedTuple):
    """A hash table from the bytes of a word to its index.

    A slot holds the word's length and first 15 bytes, so most look-ups touch nothing else.
    """

    words: TextFields
    slots: np.ndarray  # rows of (low key, high key, word index)

    @classmethod
    def from_words(cls, words: Sequence[bytes]) -> "WordHashTable":
        """Build the table of `words`, which must be distinct."""
        ends = np.cumsum([len(word) for word in words])
        spans = np.column_stack([np.append(0, ends[:-1]), ends])
        slots = np.full((2 << len(words).bit_length(), 3), -1, np.int64)
        table = cls(TextFields(np.frombuffer(b"".join(words) + _PADDING, np.uint8), spans), slots)
        table.find_indices(table.words, np.arange(len(words)), insert=True)
        return table

    def find_indices(
        self, fields: TextFields, field_indices: np.ndarray, *, insert: bool = False
    ) -> np.ndarray:
        """Return the word index of each field at `field_indices`, or -1 if it is absent."""
        int64_view = np.ndarray(len(fields.data) - 7, "<i8", fields.data, strides=(1,))
        keys, word_indices = (
            np.empty((len(field_indices), 3), np.int64),
            np.empty(len(field_indices), np.int32),
        )
        _look_up_fields(self, fields, int64_view, field_indices, insert, keys, word_indices)
        return word_indices


@compile_kernel
def _look_up_fields(
    table: WordHashTable,
    fields: TextFields,
    int64_view: np.ndarray,
    field_indices: np.ndarray,
    insert: bool,
    keys: np.ndarray,
    word_indices: np.ndarray,
) -> None:
    """Look up fields by linear probing. `int64_view[i]` is `fields.data[i : i + 8]` as an int64.

    A key is `low`, the first 8 bytes, and `high`, the next 7 bytes and the length capped at 16.
    Only words of 16 bytes or more need a full comparison.
    """
    slots = table.slots
    for k in range(len(field_indices)):  # Hash first, so that the cache misses below overlap.
        start, end = fields.spans[field_indices[k], 0], fields.spans[field_indices[k], 1]
        length = end - start
        low = int64_view[start] & _LOW_BYTE_MASKS[min(length, 8)]
        high = (
            int64_view[start + 8] & _LOW_BYTE_MASKS[min(max(length - 8, 0), 7)]
            | min(length, 16) << 56
        )
        hash_input = low + 31 * high + (int64_view[end - 8] if length > 15 else 0)
        keys[k, 0], keys[k, 1], keys[k, 2] = (
            low,
            high,
            compute_hash_slot(hash_input >> 32, hash_input, len(slots)),
        )
    for k in range(len(field_indices)):
        low, high, slot = keys[k, 0], keys[k, 1], keys[k, 2]
        while slots[slot, 2] >= 0:
            is_key_equal = (slots[slot, 0] == low) & (slots[slot, 1] == high)
            if is_key_equal and (
                high >> 56 < 16
                or _is_equal_field(table.words, slots[slot, 2], fields, field_indices[k])
            ):
                break
            slot = (slot + 1) & (len(slots) - 1)
        if insert:
            slots[slot, 0], slots[slot, 1], slots[slot, 2] = low, high, k
        word_indices[k] = slots[slot, 2]


@compile_inline_helper
def _is_equal_field(left: TextFields, i: int, right: TextFields, j: int) -> bool:
    left_start, right_start, length = (
        left.spans[i, 0],
        right.spans[j, 0],
        left.spans[i, 1] - left.spans[i, 0],
    )
    if length != right.spans[j, 1] - right_start:
        return False
    difference = 0
    for k in range(length):
        difference |= left.data[left_start + k] ^ right.data[right_start + k]
    return difference == 0
