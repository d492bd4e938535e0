"""The ARPA file writer."""

import re
from collections.abc import Sequence

import numpy as np

from ...compat.jit import compile_inline_helper, compile_kernel
from ...files import StrPath, write_text
from ...utils.validation import LFMMIError
from ..trie import Ngrams
from .arpa import LN_10, LOG10_ZERO

_FIELD_PATTERN = re.compile(r"[^ \t\r\n]+")
_DECIMALS, _MAX_NUMBER_WIDTH = 9, 24
_KENLM_MAX_ORDER = 6  # in KenLM's default build
_LINES_PER_CHUNK = 100_000
_TAB, _NEWLINE, _SPACE, _MINUS, _POINT, _ZERO = b"\t\n -.0"


def write_arpa(path: StrPath, words: Sequence[str], orders: Sequence[Ngrams]) -> None:
    """Write an ARPA file to `path`, with tab-separated columns as KenLM requires."""
    for word in words:
        if not _FIELD_PATTERN.fullmatch(word):
            raise LFMMIError(
                f"{path}: an ARPA file cannot store the word {word!r:.60}. "
                "Use words without spaces, tabs and line ends."
            )
    if len(orders) == 1:  # KenLM needs a section of 2-grams, even an empty one.
        orders = [*orders, Ngrams(np.zeros((0, 2), np.int32), np.zeros(0), np.zeros(0))]
    encoded = [word.encode() for word in words]
    word_bytes, word_lengths = (
        np.frombuffer(b"".join(encoded), np.uint8),
        np.array(list(map(len, encoded))),
    )
    word_offsets = np.append(0, word_lengths.cumsum())
    with write_text(path) as file:
        file.write("\\data\\\n")
        file.writelines(f"ngram {n}={len(ngrams.scores)}\n" for n, ngrams in enumerate(orders, 1))
        for n, ngrams in enumerate(orders, 1):
            file.write(f"\n\\{n}-grams:\n")
            for start in range(0, len(ngrams.scores), _LINES_PER_CHUNK):
                ids, scores, backoffs = (
                    array[start : start + _LINES_PER_CHUNK] for array in ngrams
                )
                buffer = np.empty(
                    word_lengths[ids].sum() + len(ids) * (n + 2 * _MAX_NUMBER_WIDTH), np.uint8
                )
                columns = (
                    np.ascontiguousarray(ids, np.int32),
                    _to_arpa_log10(scores),
                    _to_arpa_log10(backoffs),
                )
                file.write(
                    buffer[: _format_ngram_lines(*columns, word_bytes, word_offsets, buffer)]
                    .tobytes()
                    .decode()
                )
        file.write("\n\\end\\\n")


def add_suffix_ngrams(grammar: Sequence[Ngrams]) -> list[Ngrams]:
    """Return the n-grams of `grammar` plus their suffixes, which are unused but required by KenLM.

    A grammar whose order exceeds `_KENLM_MAX_ORDER` is returned unchanged.
    """
    orders = list(grammar)
    if len(orders) <= _KENLM_MAX_ORDER:
        for n in range(len(orders) - 2, 0, -1):
            words = np.unique(orders[n + 1].words[:, 1:], axis=0)
            suffix_ngrams = words, orders[0].scores[words[:, -1]], np.zeros(len(words))
            orders[n] = Ngrams(*map(np.concatenate, zip(orders[n], suffix_ngrams, strict=True)))
    return orders


def _to_arpa_log10(scores: np.ndarray) -> np.ndarray:
    """Convert `scores` to log10. -inf becomes `LOG10_ZERO`; finite scores are shifted off it."""
    log10_scores, resolution = (scores / LN_10).clip(-1e9, 1e9), 10.0**-_DECIMALS
    log10_scores[np.abs(log10_scores - LOG10_ZERO) < resolution] = LOG10_ZERO + resolution
    return np.where(scores > -np.inf, log10_scores, LOG10_ZERO)


@compile_kernel
def _format_ngram_lines(
    ids: np.ndarray,
    scores: np.ndarray,
    backoffs: np.ndarray,
    word_bytes: np.ndarray,
    word_offsets: np.ndarray,
    buffer: np.ndarray,
) -> int:
    """Write a line for each n-gram into `buffer`, and return the number of bytes.

    The word `w` is `word_bytes[word_offsets[w] : word_offsets[w + 1]]`.
    """
    offset = 0
    for i in range(len(ids)):
        offset = _write_number(scores[i], buffer, offset)
        for k in range(ids.shape[1]):
            buffer[offset], offset = _SPACE if k else _TAB, offset + 1
            for byte_index in range(word_offsets[ids[i, k]], word_offsets[ids[i, k] + 1]):
                buffer[offset], offset = word_bytes[byte_index], offset + 1
        if backoffs[i]:
            buffer[offset] = _TAB
            offset = _write_number(backoffs[i], buffer, offset + 1)
        buffer[offset], offset = _NEWLINE, offset + 1
    return offset


@compile_inline_helper
def _write_number(value: float, buffer: np.ndarray, offset: int) -> int:
    """Write `value` at `buffer[offset]`, without trailing zeros. Return the end offset."""
    digits, decimals = round(abs(value) * 10**_DECIMALS), _DECIMALS
    if value < 0 and digits:
        buffer[offset], offset = _MINUS, offset + 1
    while decimals and digits % 10 == 0:
        digits, decimals = digits // 10, decimals - 1
    num_digits, remainder = 0, digits  # Count the digits, with at least one before the point.
    while remainder or num_digits <= decimals:
        num_digits, remainder = num_digits + 1, remainder // 10
    end = offset + num_digits + (decimals > 0)
    for position in range(end - 1, offset - 1, -1):
        if decimals and position == end - 1 - decimals:
            buffer[position] = _POINT
        else:
            buffer[position], digits = _ZERO + digits % 10, digits // 10
    return end
