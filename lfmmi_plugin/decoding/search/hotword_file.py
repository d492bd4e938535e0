"""The reader of hotword files, which have a phrase per line and an optional weight."""

import re

from ...files import FormatError, MissingFileError, StrPath, read_lines

# A colon starts the weight if it follows whitespace or precedes a number, except in "10:30".
# So does a tab that precedes a number.
_WEIGHTED_LINE_PATTERN = re.compile(
    r"(.*?)(?:(?<!\S)[:\uff1a]|(?:(?<!\d)[:\uff1a]|\t)(?=\s*[+-]?\.?\d))\s*(.*)"
)


class HotwordFile(dict[str, float | None]):
    """The weight of each phrase in the file `path`, or None for the default weight.

    Attributes:
        path, line_numbers: the source of each phrase, for error messages.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = path
        self.line_numbers: dict[str, int] = {}
        try:
            lines = list(read_lines(path, bounded=True))
        except MissingFileError as error:
            raise MissingFileError(
                f"hotwords: {error} To give the phrases directly, pass a list of words or phrases."
            ) from None
        for line_number, line in lines:
            if line.split()[0] == "#":
                continue
            phrase, weight = line, None
            if match := _WEIGHTED_LINE_PATTERN.fullmatch(line):
                phrase, weight = match[1].strip(), self._parse_weight(match[2], line_number)
            self[phrase], self.line_numbers[phrase] = weight, line_number

    def _parse_weight(self, text: str, line_number: int) -> float:
        try:
            return float(text)
        except ValueError:
            problem = f"the weight {text!r:.60} is not a number. Write a line as in NEW YORK :7.5"
            raise FormatError(self.path, line_number, problem) from None
