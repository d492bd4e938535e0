"""The canonically equivalent forms of a word over a given alphabet.

Words are compared in NFC, but a network outputs the form that its training transcripts had: Hindi
letters with a nukta as one character, Korean as jamo, an Arabic shadda before its vowel.
"""

import math
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import permutations, product

from ..words import normalize_nfc, normalize_nfd

_MAX_FORMS = 32  # per word. Above this limit, all letters of a form use the same variant.
_MAX_DECOMPOSED_LENGTH = 6  # A letter with more code points in NFD is spelled only in NFC.


class UnicodeForms:
    """A callable that maps a word in NFC to the equivalent strings to try spelling.

    >>> [len(form) for form in UnicodeForms("cafe\\u0301")("caf\\xe9")]
    [5, 4]

    Forms over `alphabet` come first. The word itself is always included, since a tokenizer may
    encode it through its normaliser or through byte pieces.
    """

    def __init__(self, alphabet: Iterable[str]) -> None:
        self._characters_by_nfd: dict[str, list[str]] = {}
        for character in sorted(set(alphabet)):
            self._characters_by_nfd.setdefault(normalize_nfd(character), []).append(character)
        self._is_ascii_unambiguous = all(
            characters == [decomposed]
            for decomposed, characters in self._characters_by_nfd.items()
            if decomposed.isascii()
        )
        self._forms_cache: dict[str, list[str]] = {}

    def __call__(self, word: str) -> list[str]:
        if self._is_ascii_unambiguous and word.isascii():
            return [word]
        forms_by_letter = [
            self._forms_cache.get(letter) or self._compute_forms(letter)
            for letter in _split_combining_sequences(word)
        ]
        if math.prod(map(len, forms_by_letter)) <= _MAX_FORMS:
            return list(map("".join, product(*forms_by_letter)))
        # There are too many combinations. Take every letter's first form, then its second, etc.
        ranks = range(max(map(len, forms_by_letter)))
        uniform_forms = (
            "".join(forms[min(rank, len(forms) - 1)] for forms in forms_by_letter) for rank in ranks
        )
        return list(dict.fromkeys([*uniform_forms, word]))

    def _compute_forms(self, letter: str) -> list[str]:
        """Return the forms of `letter`, with its marks, over the alphabet, shortest first."""
        decomposed = normalize_nfd(letter)
        forms: set[str] = set()
        if len(decomposed) <= _MAX_DECOMPOSED_LENGTH:
            for permutation in map("".join, permutations(decomposed)):
                if normalize_nfc(permutation) == letter:
                    forms.update(self._iterate_compositions(permutation))
        sorted_forms = sorted(forms, key=lambda form: (len(form), form != letter, form))
        self._forms_cache[letter] = sorted_forms if letter in forms else [*sorted_forms, letter]
        return self._forms_cache[letter]

    def _iterate_compositions(self, decomposed: str) -> Iterator[str]:
        """Yield the strings over the alphabet whose characters decompose into `decomposed`."""
        if not decomposed:
            yield ""
        for end in range(1, len(decomposed) + 1):
            for first in self._characters_by_nfd.get(decomposed[:end], ()):
                yield from (
                    first + suffix for suffix in self._iterate_compositions(decomposed[end:])
                )


def _split_combining_sequences(word: str) -> list[str]:
    """Split `word` into base characters, each with its following combining marks."""
    letters: list[str] = []
    for character in word:
        if letters and unicodedata.category(character).startswith("M"):
            letters[-1] += character
        else:
            letters.append(character)
    return letters
