"""Word normalisation, splitting and escaping, shared by lexicons, LMs and transcripts."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from ..utils.validation import LFMMIError

BOS = "<s>"
EOS = "</s>"

# Thai, Lao, Tibetan, Myanmar, Khmer, Japanese kana, and Chinese characters.
_UNSPACED_SCRIPTS = (
    "\u0e00-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af"
)
_UNSPACED_SCRIPT_PATTERN = re.compile(f"[{_UNSPACED_SCRIPTS}]+")
_UNSPACED_SYMBOL_PATTERN = re.compile(f"[{_UNSPACED_SCRIPTS}]|[^{_UNSPACED_SCRIPTS}]+")
# Segments of at least this mean length are phrases. A Chinese or Japanese character counts as 2.5.
_MIN_PHRASE_LENGTH = 10
_HTK_ESCAPE_PATTERN = re.compile(rb"\\([0-3][0-7]{2}|[^\w])")
_HTK_SPECIAL_PATTERN = re.compile(r"""^['"]|[\\\s]""")


def normalize_nfc(text: str) -> str:
    """Return `text` in NFC, the Unicode form in which words are compared."""
    return unicodedata.normalize("NFC", text)


def normalize_nfd(text: str) -> str:
    """Return `text` in NFD, in which each accent is a separate character."""
    return unicodedata.normalize("NFD", text)


def to_code_points(text: str) -> np.ndarray:
    """Return the code point of each character of `text`."""
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def is_word(text: object) -> bool:
    """Return whether `text` is a non-empty string without white space."""
    return isinstance(text, str) and text.split() == [text]


def split_words(text: str) -> list[str]:
    """Split the transcript `text` into words, dropping leading and trailing sentence markers."""
    if not isinstance(text, str):
        raise LFMMIError(f"a transcript must be a string, not {text!r:.60}")
    return strip_sentence_markers(normalize_nfc(text).split())


def is_unspaced_script(segment: str) -> bool:
    """Return whether most letters of `segment` are in a script without spaces between words."""
    remainder = _UNSPACED_SCRIPT_PATTERN.sub("", segment)
    return sum(map(str.isalpha, remainder)) < len(segment) - len(remainder)


def are_phrases(segments: Collection[str]) -> bool:
    """Return whether `segments`, in a script without spaces, are too long to be words."""
    length = sum(2.5 if character >= "\u3000" else 1 for character in "".join(segments))
    return length >= _MIN_PHRASE_LENGTH * len(segments)


def split_unspaced_characters(word: str) -> list[str]:
    """Split `word` into each character of a script without spaces, and the runs between them."""
    return _UNSPACED_SYMBOL_PATTERN.findall(word)


def collect_text_segments(texts: Iterable[str]) -> tuple[set[str], bool]:
    """Return the space-separated segments of `texts`, and whether most texts are unspaced."""
    segments: set[str] = set()
    votes = 0
    for text in texts:
        segments.update(words := split_words(text))
        is_unspaced = not text.isascii() and is_unspaced_script(text)
        votes += 1 if is_unspaced and (len(words) == 1 or are_phrases(words)) else -bool(words)
    return segments, votes > 0


def strip_sentence_markers(words: Iterable[str]) -> list[str]:
    """Return `words` without a leading `<s>` and a trailing `</s>`."""
    words = list(words)
    start = 1 if words[:1] == [BOS] else 0
    return words[start:-1] if words[-1:] == [EOS] else words[start:]


def unescape_htk_word(word: str) -> str:
    r"""Undo HTK's escapes: `\'` for a quote and `\303\251` for bytes."""
    if "\\" not in word:
        return word
    raw = _HTK_ESCAPE_PATTERN.sub(
        lambda m: bytes([int(m[1], 8)]) if m[1][1:] else m[1], word.encode()
    )
    return normalize_nfc(raw.decode(errors="backslashreplace"))


def escape_htk_word(word: str) -> str:
    """Escape `word` so that it is one field of an HTK file."""

    def escape_match(match: re.Match[str]) -> str:
        if match[0].isspace():
            return "".join(f"\\{byte:03o}" for byte in match[0].encode())
        return f"\\{match[0]}"

    return _HTK_SPECIAL_PATTERN.sub(escape_match, word)


def require_list(items: Iterable[object], name: str, item_description: str) -> None:
    """Raise `LFMMIError` if `items` is not iterable, or is a string, which iterates characters."""
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise LFMMIError(f"{name} must be a list of {item_description}, not {items!r:.60}.")


def format_first_items(items: Sequence[object], max_items: int = 5) -> str:
    """Format the first `max_items` of `items` for an error or warning message."""
    return ", ".join(map(repr, items[:max_items])) + (", ..." if len(items) > max_items else "")
