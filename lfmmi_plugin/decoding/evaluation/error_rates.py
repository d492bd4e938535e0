"""Counting and formatting of recognition errors."""

import unicodedata
from collections.abc import Sequence
from enum import Enum
from typing import NoReturn

import kaldialign
import numpy as np

from ...utils.validation import LFMMIError

ERROR_KINDS = "insertions", "deletions", "substitutions"


class ErrorMetric(Enum):
    """The unit of an error rate. The value is the option `unit`, and the name is the logged tag."""

    wer = "word"
    cer = "character"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise LFMMIError(f"unit must be one of {[metric.value for metric in cls]}, not {value!r}.")

    def to_symbols(self, words: Sequence[str]) -> list[str]:
        """Return the symbols to compare: `words`, or their characters without spaces."""
        return list("".join(words) if self is ErrorMetric.cer else words)

    def count_errors(self, reference: Sequence[str], hypothesis: Sequence[str]) -> np.ndarray:
        """Return the count of each of `ERROR_KINDS` between two word sequences."""
        counts = kaldialign.edit_distance(self.to_symbols(reference), self.to_symbols(hypothesis))
        return np.array([counts["ins"], counts["del"], counts["sub"]])


def format_alignment(reference: Sequence[str], hypothesis: Sequence[str]) -> str:
    """Format three aligned lines: `reference`, `hypothesis`, and I, D or S under each error."""
    columns = []
    for reference_symbol, hypothesis_symbol in kaldialign.align(reference, hypothesis, ""):
        error_code = (
            ""
            if reference_symbol == hypothesis_symbol
            else "I"
            if not reference_symbol
            else "D"
            if not hypothesis_symbol
            else "S"
        )
        width = max(
            _compute_display_width(reference_symbol), _compute_display_width(hypothesis_symbol), 1
        )
        cells = reference_symbol or "*" * width, hypothesis_symbol or "*" * width, error_code
        columns.append([cell + " " * (width - _compute_display_width(cell)) for cell in cells])
    rows = zip(("REF:", "HYP:", "    "), *columns, strict=True)
    return "\n".join(" ".join(row).rstrip() for row in rows).rstrip()


def _compute_display_width(text: str) -> int:
    """Return the width of `text` in a monospace font, where wide characters take two columns."""
    base_characters = (character for character in text if not unicodedata.combining(character))
    return sum(
        1 + (unicodedata.east_asian_width(character) in "WF") for character in base_characters
    )
