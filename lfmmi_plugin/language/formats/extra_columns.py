"""Finding columns of counts or remarks beside pronunciations or transcripts."""

import re
from collections.abc import Sequence
from itertools import chain

from ...files import FormatError, StrPath

_NUMBER_PATTERN = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)(e[-+]?\d+)?%?", re.IGNORECASE)
TONE_PATTERN = re.compile(r"\d|[1-5]{2,3}")  # a tone's number, or its contour in Chao's digits
_MAX_PHONE_LENGTH = 3

# A line number, and the tokens of each non-empty tab-separated column after the word or id
ColumnRow = tuple[int, list[list[str]]]


def drop_extra_columns(
    path: StrPath, rows: Sequence[ColumnRow], content: str, *, keep_tones: bool = False
) -> list[list[str]]:
    """Return the tokens of each row, without tab-separated columns of numbers.

    Args:
        content: what the tokens of a row form, such as "pronunciation", for error messages.
        keep_tones: whether to keep a column in which every number matches `TONE_PATTERN`.

    Raises:
        FormatError: if a row has several other columns, since any of them could be the content.
    """
    cells = [cell for _, columns in rows for cell in columns]
    if max((len(columns) for _, columns in rows), default=0) < 2:
        return [columns[0] if columns else [] for _, columns in rows]
    if all(len(cell) == 1 for cell in cells) and _are_tabs_token_separators(rows, keep_tones):
        return [[token for (token,) in columns] for _, columns in rows]
    # A column of numbers is a count, unless the content could consist of numbers too.
    has_text = any(not _NUMBER_PATTERN.fullmatch(token) for cell in cells for token in cell)
    text_indices = {
        index
        for _, columns in rows
        for index, cell in enumerate(columns)
        if len(cell) > 1 or not (has_text and _NUMBER_PATTERN.fullmatch(cell[0]))
    }
    dropped_indices = {
        index
        for _, columns in rows
        for index, cell in enumerate(columns)
        if index not in text_indices and not (keep_tones and TONE_PATTERN.fullmatch(cell[0]))
    }
    token_rows = []
    for line, columns in rows:
        text_cells = [cell for index, cell in enumerate(columns) if index in text_indices]
        if len(text_cells) > 1:
            first_cell, second_cell = (" ".join(cell) for cell in text_cells[:2])
            raise FormatError(
                path,
                line,
                f"a tab separates the columns {first_cell!r:.60} and {second_cell!r:.60}, but "
                f"only one can be the {content}. Remove the extra column, or replace the tab by "
                "a space.",
            )
        if len(columns) == 1 and _NUMBER_PATTERN.fullmatch(" ".join(columns[0])):
            problem = (
                f"{columns[0][0]!r} could be the {content} or a count, as other lines have one."
            )
            raise FormatError(path, line, f"{problem} Remove the column of counts.")
        kept_cells = (cell for index, cell in enumerate(columns) if index not in dropped_indices)
        token_rows.append(list(chain.from_iterable(kept_cells)))
    return token_rows


def find_number_columns(token_rows: Sequence[list[str]]) -> list[list[str]]:
    """Return the first tokens of the non-empty rows if all are numbers, and likewise the last.

    Rows that consist only of numbers, such as token ids, have no such column.
    """
    rows = [tokens for tokens in token_rows if tokens]
    if len(rows) < 2 or all(_NUMBER_PATTERN.fullmatch(token) for row in rows for token in row):
        return []
    columns = ([tokens[index] for tokens in rows] for index in (0, -1))
    return [column for column in columns if all(map(_NUMBER_PATTERN.fullmatch, column))]


def _are_tabs_token_separators(rows: Sequence[ColumnRow], keep_tones: bool) -> bool:
    """Return whether `rows`, whose cells have no spaces, are token sequences and not a table.

    They are if their lengths vary freely, a token occurs in different columns, or all tokens look
    like phones: short, in one letter case, and no number except for tones.
    """
    indexed_tokens = {(cell[0], i) for _, columns in rows for i, cell in enumerate(columns)}
    tokens = {token for token, _ in indexed_tokens}
    phones = [x for x in tokens if not (keep_tones and TONE_PATTERN.fullmatch(x))]
    characters = "".join(phones)
    are_phones = characters in (characters.lower(), characters.upper()) and all(
        len(x) <= _MAX_PHONE_LENGTH and not _NUMBER_PATTERN.fullmatch(x) for x in phones
    )
    return (
        len({len(columns) for _, columns in rows if columns}) > 2
        or len(tokens) < len(indexed_tokens)
        or are_phones
    )
