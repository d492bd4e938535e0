"""Unicode data for text normalisation: letter case, typographic variants and punctuation."""

import re
import unicodedata
from collections.abc import Callable

from .words import normalize_nfc, normalize_nfd

APOSTROPHES = "'\u2019\u02bc\u2018\u201b`\u00b4\u2032"

# The characters of a group replace each other. The first one that the model has is preferred.
_VARIANT_GROUPS = (
    APOSTROPHES,
    '"\u201c\u201d\u201e\u201f\u00ab\u00bb\u2033',
    "-\u2010\u2011",  # hyphens, which join words
    "\u2014\u2013\u2015\u2012",  # dashes, which separate words
    ",\uff0c\u3001",
    ".\u3002\uff0e",
    "?\uff1f",
    "!\uff01",
    ":\uff1a",
    ";\uff1b",
    "\u0219\u015f",  # Romanian's s and t, with a comma or a cedilla
    "\u021b\u0163",
    "\u06cc\u064a",  # Persian's and Arabic's yeh and kaf
    "\u06a9\u0643",
)
_VARIANTS = {character: list(group) for group in _VARIANT_GROUPS for character in group}
_VARIANTS |= {"\u0153": ["oe"], "\u0152": ["OE"], "\u00e6": ["ae"], "\u00c6": ["AE"]}

_SPOKEN_SYMBOLS = "&%@#+=\u00b0\u00a7\u2030\u00d7\u00f7\u00b1"  # as are currency signs
# Accents, Hebrew and Arabic vowel points, the Arabic tatweel, and variation selectors. The marks of
# other scripts are vowels or consonants, which cannot be omitted.
_OPTIONAL_MARK_PATTERN = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u0652\u0670\ufe00-\ufe0f]"
)


def is_punctuation(character: str) -> bool:
    """Return whether `character` is a punctuation mark or a symbol that is not pronounced."""
    category = unicodedata.category(character)
    is_spoken = category == "Sc" or unicodedata.normalize("NFKC", character) in _SPOKEN_SYMBOLS
    return category[0] in "PS" and not is_spoken


def list_case_variants(word: str, has_dotless_i: bool = False) -> list[str]:
    """Return `word` unchanged, in lower case, in upper case and capitalised.

    With `has_dotless_i`, the letters i and I are converted as in Turkish.
    """
    lower = word.replace("\u0130", "i")
    lower = (lower.replace("I", "\u0131") if has_dotless_i else lower).lower()
    upper = (word.replace("i", "\u0130") if has_dotless_i else word).upper()
    return list(dict.fromkeys([word, lower, upper, upper[:1] + lower[1:]]))


def replace_character(character: str, is_writable: Callable[[str], bool]) -> str:
    """Return the text that stands for `character`, given which characters are writable.

    The result is a variant, a space for punctuation, or empty for a character that is invisible or
    optional. Any other character is returned unchanged, even if it is not writable.
    """
    for variant in character, *_VARIANTS.get(character, ()):
        if all(map(is_writable, variant)):
            return variant
    category = unicodedata.category(character)
    if character in APOSTROPHES or (category == "Cf" and character != "\u200b"):
        return ""
    base = unicodedata.normalize("NFKC", character)
    if category[0] == "S" and is_punctuation(character):  # NFKC would spell out some symbols.
        return " "
    if base == character:
        base = normalize_nfc(_OPTIONAL_MARK_PATTERN.sub("", normalize_nfd(character)))
    if base != character:
        return "".join(replace_character(part, is_writable) for part in base)
    return " " if is_punctuation(character) or category in ("Cc", "Cf") else character
