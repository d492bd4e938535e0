"""The table of low-confidence transcripts, and the text format of a word score."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..files import StrPath, write_text
from .records import Utterance, WordScore

# Placeholders for an empty transcript word and for an empty hypothesis.
MISSING_WORD_LABEL, EMPTY_HYPOTHESIS_LABEL = "[missing]", "[nothing]"

# A spreadsheet may evaluate text that starts like this. Leading apostrophes are included, so that
# escaping keeps distinct cells distinct.
_FORMULA_PATTERN = re.compile(r"""[\s'"]*[=+\-@\uff1d\uff0b\uff0d\uff20]""")
_NUMBER_PATTERN = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


class ReportTable(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]  # None is an empty cell.

    def escape_rows(self) -> list[list[Any]]:
        """Return `rows` with an apostrophe before any text that a spreadsheet would evaluate."""
        return [[f"'{cell}" if _is_formula(cell) else cell for cell in row] for row in self.rows]

    def write_tsv(self, path: StrPath) -> None:
        """Write the table to `path` as TSV with a header. Fields with tabs or quotes are quoted."""
        with write_text(path) as file:
            writer = csv.writer(file, "excel-tab", lineterminator="\n")
            writer.writerows([self.columns, *self.escape_rows()])


def _is_formula(cell: Any) -> bool:
    return (
        isinstance(cell, str)
        and _FORMULA_PATTERN.match(cell) is not None
        and _NUMBER_PATTERN.fullmatch(cell) is None
    )


def build_low_confidence_table(utterances: Sequence[Utterance]) -> ReportTable:
    """Build a table with a row for each of `utterances`, describing its least confident word."""
    unit = "frames" if any(utterance.unit == "frames" for utterance in utterances) else "seconds"
    columns = [
        "id",
        "score",
        "word",
        "heard",
        f"start_{unit}",
        f"end_{unit}",
        "log_posterior",
        "text",
        "confidence",
    ]
    return ReportTable(columns, list(map(_build_row, utterances)))


def _build_row(utterance: Utterance) -> list[Any]:
    lowest_word = utterance.least_confident_word
    word_cells: list[Any] = [None] * 4
    if lowest_word is not None:
        word_cells = [
            lowest_word.word or MISSING_WORD_LABEL,
            lowest_word.heard or EMPTY_HYPOTHESIS_LABEL,
            *_round_values(lowest_word.start, lowest_word.end),
        ]
    score = lowest_word.score if lowest_word else utterance.log_posterior
    score, log_posterior = _round_values(score, utterance.log_posterior)
    confidence = float(f"{math.exp(utterance.get_sort_key()[0]):.3g}")
    return [utterance.name, score, *word_cells, log_posterior, utterance.text, confidence]


def _round_values(*values: float) -> Iterable[float]:
    return (round(value, 3) + 0.0 for value in values)  # Adding 0 turns -0 into 0.


def format_word_score(word: WordScore, unit: str) -> str:
    """Format the time range, confidence and competing hypothesis of `word` as one line."""
    hypothesis_suffix = f", heard {word.heard or EMPTY_HYPOTHESIS_LABEL}" * (
        word.has_low_confidence
    )
    time_range = f"{word.start:g} to {word.end:g} {unit}"
    return (
        f"{word.word or MISSING_WORD_LABEL}, {time_range}: "
        f"confidence {word.confidence:.3g}{hypothesis_suffix}"
    )


def is_error_rate(tag: str) -> bool:
    """Return whether the scalar `tag` is an error rate, which is displayed in percent."""
    return any(component.rpartition("_")[2] in ("wer", "cer") for component in tag.split("/"))
