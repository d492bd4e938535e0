"""The ARPA file format for back-off n-gram models."""

import math
import re
import warnings
from collections.abc import Iterator

import numpy as np

from ...files import FormatError, StrPath, read_blocks
from ..trie import MAX_NGRAMS, MAX_ORDER, Ngrams
from .field_parser import TextFields, WordHashTable, parse_floats, split_lines

LOG10_ZERO = -99.0  # the log10 value that encodes probability 0, as in SRILM
LN_10 = math.log(10)

_UNKNOWN_WORDS = "<unk>", "<UNK>"  # KenLM treats both as one word, whose 1-gram is optional.
_UNLISTED_UNKNOWN_SCORE = -100 * LN_10  # KenLM's score for <unk> if it has no 1-gram
_HEADING_PATTERN = re.compile(
    rb"\n[ \t]*\\(data\\|end\\|\d+-grams:)[ \t\r]*(?=\n|\Z)", re.IGNORECASE
)
_COUNT_PATTERN = re.compile(rb"ngram\s+(\d{1,30})\s*=\s*\+?(\d{1,30})(?:\s+\D.*)?", re.IGNORECASE)
_IRSTLM_PATTERN = re.compile(rb"\s*[iq]ARPA\b")


def read_arpa(path: StrPath) -> tuple[list[str], list[Ngrams]]:
    """Read the ARPA file `path`. Return its words in id order and its n-grams of each order."""
    reader = _ArpaReader(path)
    section = None  # 0 in the header, n in the section of n-grams
    line = 0
    for heading, line, text in _iterate_chunks(path):
        if section is None and heading != b"data\\":
            # IRSTLM's formats resemble ARPA, but their values have a different meaning.
            if line == 0 and _IRSTLM_PATTERN.match(text):
                problem = (
                    "this is IRSTLM's format, not ARPA. Convert it with compile-lm --text=yes."
                )
                raise FormatError(path, 1, problem)
            continue  # Skip the free-text preamble, which may contain heading-like lines.
        if heading is not None:
            section = 0 if section is None else section + 1
            reader.start_section(section, heading, line)
            if heading == b"end\\":
                return reader.finalize_model()
        if section:
            reader.read_ngrams(section, text, line)
        else:
            reader.read_counts(text, line)
    if section is None:
        raise FormatError(
            path,
            None,
            "the file has no \\data\\ line, so this is not an ARPA model in UTF-8. Convert a "
            "binary model to ARPA text with the toolkit that created it. A KenLM binary "
            "can also be passed directly as rescore_lm.",
        )
    line += text.rstrip().count(b"\n")
    raise FormatError(path, line, "the file is truncated before \\end\\. Copy it again.")


def _iterate_chunks(path: StrPath) -> Iterator[tuple[bytes | None, int, bytes]]:
    """Yield (heading or None, line number, text), splitting `path` at headings and block ends."""
    line = 1
    for block in read_blocks(path):
        block = block if b"\n" in block else block.replace(b"\r", b"\n")  # old Mac line ends
        parts = _HEADING_PATTERN.split(b"\n" + block) if b"\\" in block else [b"\n" + block]
        line -= 1  # Discount the prepended newline, which lets a heading match at the block start.
        for heading, text in zip([None, *parts[1::2]], parts[::2], strict=True):
            line += heading is not None
            yield heading and heading.lower(), line, text
            line += text.count(b"\n")


def _decode_word(encoded_word: bytes) -> str:
    r"""Decode a word, escaping invalid UTF-8 bytes as in `caf\xe9`. Web-text models have them."""
    return encoded_word.decode(errors="backslashreplace")


class _ArpaReader:
    """A parser for the sections of one ARPA file. It parses a block of lines at a time."""

    def __init__(self, path: StrPath) -> None:
        self.path = path
        self.header_counts: list[int] = []  # the declared n-gram count of each order
        self.word_ids: dict[str, int] = {}
        self.word_bytes: list[bytes] = []  # the bytes of each word, by id
        self.word_table: WordHashTable | None = None  # built from `word_bytes` after the 1-grams
        self.non_utf8_words: list[tuple[int, str]] = []  # (line number, escaped word)
        self.orders: list[Ngrams] = []
        self.chunks: list[Ngrams] = []  # the chunks of the order that is being read

    def finalize_model(self) -> tuple[list[str], list[Ngrams]]:
        if self.non_utf8_words:
            line, word = self.non_utf8_words[0]
            warnings.warn(
                f"{self.path}:{line}: {len(self.non_utf8_words)} word(s), such as {word}, are not "
                "UTF-8 and will match no transcript. If the file has another encoding, convert it.",
                stacklevel=4,
            )
        unigrams, *higher_orders = self.orders
        if (
            len(higher_orders) == 1
            and not len(higher_orders[0].scores)
            and not unigrams.backoffs.any()
        ):
            higher_orders = []  # KenLM needs an empty 2-gram section in a unigram model.
        return list(self.word_ids), [unigrams, *higher_orders]

    def start_section(self, section: int, heading: bytes, line: int) -> None:
        if section == 0:
            return
        if not self.header_counts or not self.header_counts[0]:
            raise FormatError(
                self.path,
                line,
                "the header must contain a line such as 'ngram 1=100', but declares no 1-grams.",
            )
        if section > 1:
            self._finish_order(section - 1, line)
        if heading == b"end\\" and not any(self.header_counts[section - 1 :]):
            return
        expected = "end\\" if section > len(self.header_counts) else f"{section}-grams:"
        if heading.decode() != expected:
            problem = f"found \\{heading.decode()} where the header requires \\{expected}"
            raise FormatError(self.path, line, f"{problem}. Correct one of them.")

    def _finish_order(self, n: int, line: int) -> None:
        self._check_ngram_count(n, line, complete=True)
        self.orders.append(Ngrams(*map(np.concatenate, zip(*self.chunks, strict=True))))
        self.chunks = []
        if n == 1:
            self.word_table = WordHashTable.from_words(self.word_bytes)
            # Of a word's repeated 1-grams KenLM uses the first, but for <unk> the last.
            ids = self.orders[0].words[:, 0]
            rows = np.unique(ids, return_index=True)[1]
            for unknown_id in (
                self.word_ids[word] for word in _UNKNOWN_WORDS if word in self.word_ids
            ):
                rows[unknown_id] = np.flatnonzero(ids == unknown_id)[-1]
            self.orders[0] = Ngrams(*(column[rows] for column in self.orders[0]))

    def _check_ngram_count(self, n: int, line: int, *, complete: bool) -> None:
        declared_count, actual_count = (
            self.header_counts[n - 1],
            sum(len(chunk.scores) for chunk in self.chunks),
        )
        if actual_count > declared_count or (complete and actual_count < declared_count):
            raise FormatError(
                self.path,
                line,
                f"the header declares {declared_count} {n}-grams but {actual_count} are listed up "
                "to this line. If the file was edited intentionally, correct the header.",
            )

    def read_counts(self, text: bytes, first_line: int) -> None:
        for line, raw_line in enumerate(text.split(b"\n"), first_line):
            if entry := raw_line.partition(b"#")[0].strip():
                match, n = _COUNT_PATTERN.fullmatch(entry), len(self.header_counts) + 1
                if not match or int(match[1]) != n:
                    excerpt = entry[:60].decode(errors="replace")
                    problem = f"expected 'ngram {n}=COUNT' or \\1-grams:, found {excerpt!r}."
                    raise FormatError(self.path, line, problem)
                self.header_counts.append(int(match[2]))
                if n > MAX_ORDER or sum(self.header_counts) > MAX_NGRAMS:
                    problem = (
                        f"a model is limited to {MAX_ORDER} orders and {MAX_NGRAMS:,} n-grams."
                    )
                    raise FormatError(self.path, line, f"{problem} Prune it, or correct the line.")

    def read_ngrams(self, n: int, text: bytes, first_line: int) -> None:
        """Parse lines of the form: log10 probability, n words, optional back-off."""
        self._check_ngram_count(n, first_line, complete=False)
        fields, lines, first_fields, field_counts = split_lines(text)
        lines += first_line
        if (invalid_rows := np.flatnonzero((field_counts <= n) | (field_counts > n + 2))).size:
            raise FormatError(
                self.path,
                lines[invalid_rows[0]],
                f"expected a log10 probability, {n} word(s) and an optional back-off, but found "
                f"{field_counts[invalid_rows[0]]} field(s). Correct the line, or copy the file "
                "again.",
            )
        if self.word_table is None:
            entries = zip(fields.spans[first_fields + 1].tolist(), lines.tolist(), strict=True)
            ids = [self._add_word(text[start:end], line) for (start, end), line in entries]
            words = np.array(ids, np.int32)
        else:
            field_indices = (first_fields[:, None] + np.arange(1, n + 1)).ravel()
            words = self.word_table.find_indices(fields, field_indices)
            for i in np.flatnonzero(words < 0):
                words[i] = self._resolve_unlisted_word(
                    fields.get_bytes(field_indices[i]), lines[i // n]
                )

        backoffs, has_backoff = np.zeros(len(first_fields)), field_counts == n + 2
        backoffs[has_backoff] = self._parse_scores(
            fields, first_fields[has_backoff] + n + 1, lines[has_backoff]
        )
        scores = self._parse_scores(fields, first_fields.copy(), lines)
        self.chunks.append(Ngrams(words.reshape(-1, n), scores, backoffs))

    def _add_word(self, encoded_word: bytes, line: int) -> int:
        """Return the id of a 1-gram's word, assigning a new id unless the 1-gram is a duplicate."""
        if (word := _decode_word(encoded_word)) not in self.word_ids:
            self.word_ids[word] = len(self.word_bytes)
            self.word_bytes.append(encoded_word)
            if word.encode() != encoded_word:
                self.non_utf8_words.append((line, word))
        return self.word_ids[word]

    def _resolve_unlisted_word(self, encoded_word: bytes, line: int) -> int:
        """Return the id of a word that matches no 1-gram exactly. Only `<unk>` is accepted."""
        if (word := _decode_word(encoded_word)) not in _UNKNOWN_WORDS:
            raise FormatError(
                self.path,
                line,
                f"{word!r} is not among the 1-grams. Add it to the 1-grams section.",
            )
        for spelling in _UNKNOWN_WORDS:
            if spelling in self.word_ids:
                return self.word_ids[spelling]
        self.orders[0] = self.orders[0].with_unigram(_UNLISTED_UNKNOWN_SCORE)
        return self._add_word(encoded_word, line)

    def _parse_scores(
        self, fields: TextFields, field_indices: np.ndarray, lines: np.ndarray
    ) -> np.ndarray:
        """Parse the log10 fields at `field_indices`, and return them as natural logs."""
        scores = parse_floats(fields, field_indices)
        scores[scores == LOG10_ZERO] = -np.inf
        with np.errstate(over="ignore"):
            scores *= LN_10
        if (invalid_rows := np.flatnonzero(~(scores < np.inf))).size:
            field_text = fields.get_bytes(field_indices[invalid_rows[0]]).decode(errors="replace")
            problem = (
                f"expected a log10 value such as -1.25, found {field_text!r}. Correct the line."
            )
            raise FormatError(self.path, lines[invalid_rows[0]], problem)
        return scores
