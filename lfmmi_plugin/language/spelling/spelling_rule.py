"""A speller combined with a unit table, which may index its units differently or lack some."""

from collections.abc import Sequence

from ...utils.validation import LFMMIError
from ..units import UNKNOWN_NAMES, build_unit_lookup, is_bracketed, unescape_unit_name
from ..words import format_first_items, normalize_nfc
from .speller import CharacterSpeller, Speller
from .unicode_forms import UnicodeForms

Spelling = tuple[int, ...]  # indices into `lexicon.tokens`


class SpellingRule:
    """The rule that spells a lexicon's unlisted words.

    Args:
        speller: the encoder from a word to unit names.
        tokens: the names of the lexicon's tokens.
        separator: the token that ends each spelling, or None.

    Attributes:
        unknown_token: the token for characters that the speller lacks and pieces that the table
            lacks.
        token_texts: the text of each token.
    """

    def __init__(self, speller: Speller, tokens: Sequence[str], separator: int | None) -> None:
        self._speller, self._token_names = speller, tokens
        self._separator_suffix: Spelling = () if separator is None else (separator,)
        self._separator = None if separator is None else unescape_unit_name(tokens[separator])
        find_token = build_unit_lookup(tokens)
        unknown_candidates = map(
            find_token, [speller.unknown_unit, *UNKNOWN_NAMES] if speller.unknown_unit else []
        )
        self.unknown_token = next(
            (token for token in unknown_candidates if token is not None), None
        )
        self.token_texts = [""] * len(tokens)
        self._word_token_indices: dict[str, int] = {}  # tokens that can occur in a word, by name
        for name, text in speller.unit_texts.items():
            if (token := find_token(name)) is not None and token not in (
                self.unknown_token,
                separator,
            ):
                self._word_token_indices[name], self.token_texts[token] = token, text
        for token, name in enumerate(tokens):  # the units that the table has and the speller lacks
            is_extra_unit = not self.token_texts[token] and token not in (
                self.unknown_token,
                separator,
            )
            if is_extra_unit and (text := speller.get_extra_unit_text(name)):
                self._word_token_indices[name], self.token_texts[token] = token, text
        self._unicode_forms = UnicodeForms("".join(self.token_texts))
        if self.unknown_token is not None:
            self.token_texts[self.unknown_token] = tokens[self.unknown_token]

    def find_text_tokens(self) -> set[str]:
        """Return the names of the tokens whose text is not empty."""
        return {
            name for name, text in zip(self._token_names, self.token_texts, strict=True) if text
        }

    def compute_spellings(self, word: str) -> tuple[Spelling, ...]:
        """Return a spelling for each Unicode form of `word` that needs no unknown unit."""
        spellings: list[Spelling] = []
        for form in self._unicode_forms(word):
            try:
                tokens = tuple(
                    map(self._word_token_indices.__getitem__, self._speller.encode_text(form))
                )
            except KeyError:
                continue
            if tokens and (spelling := tokens + self._separator_suffix) not in spellings:
                spellings.append(spelling)
        return tuple(spellings)

    def spell_with_unknown_token(self, word: str) -> Spelling | None:
        """Spell `word` with `unknown_token` for missing units, or return None if that is None."""
        tokens = []
        for name in self._encode_word(word) or [""]:
            is_separator = name == self._separator
            token = (
                self._separator_suffix[0]
                if is_separator
                else self._word_token_indices.get(name, self.unknown_token)
            )
            if token is None:
                return None
            tokens.append(token)
        return (*tokens, *self._separator_suffix)

    def format_spelling_error(self, word: str, unit_type: str) -> str:
        """Explain why `word` cannot be spelled. `unit_type` is "character" or "piece"."""
        missing = [name for name in self._encode_word(word) if name not in self._word_token_indices]
        if (
            not missing
            or missing[0] == self._speller.unknown_unit
            or self._is_unknown_text(missing[0])
        ):
            return (
                "It has a character that the tokenizer lacks, and there is no unit for unknown "
                "characters: remove it from the text."
            )
        return (
            f"Its {unit_type} {missing[0]!r} is not a unit, as the table of units lacks it or has "
            "it as its blank. Remove it from the text, or use a table with it or with an unknown "
            "unit, as in from_characters(..., unknown='<unk>')."
        )

    def _is_unknown_text(self, name: str) -> bool:
        """Return whether `name` is not a piece, but text that the tokenizer returned unencoded."""
        return (
            not isinstance(self._speller, CharacterSpeller) and name not in self._speller.unit_texts
        )

    def _encode_word(self, word: str) -> list[str]:
        return self._speller.encode_text(self._unicode_forms(normalize_nfc(word))[0])

    def require_compatible_table(self, blank: str) -> None:
        """Raise `LFMMIError` if the table lacks most pieces, or if `blank` is a word piece."""
        # A character speller's units are the table's by construction.
        if isinstance(self._speller, CharacterSpeller):
            return
        pieces = [name for name in self._speller.unit_texts if name != self._speller.unknown_unit]
        is_symbol = is_bracketed(blank) or blank in self._speller.added_units
        if unescape_unit_name(blank) in pieces and not is_symbol:
            raise LFMMIError(
                f"the blank cannot be {blank!r}, which occurs in word spellings. Set blank= "
                "to the index that the network was trained with, which may be one past the "
                "last unit."
            )
        missing = [name for name in pieces if name not in self._word_token_indices]
        if 2 * len(missing) > len(pieces):
            raise LFMMIError(
                f"units lacks {len(missing)} of the {len(pieces)} pieces that spell words: "
                f"{format_first_items(missing)}. Use the table that was created for this "
                "tokenizer."
            )

    def require_per_word_encoding(self, words: Sequence[str]) -> None:
        """Raise `LFMMIError` if an added token in `words` changes its adjacent spaces."""
        if self._speller.added_units and self._speller.has_added_unit(" ".join(words)):
            self._speller.require_per_word_encoding(
                words,
                self._separator,
                "Its added tokens change adjacent spaces. If the network was trained with those "
                "spaces and its units are characters, pass tokenizer.get_vocab() instead of the "
                "tokenizer. Otherwise remove the added token from the transcripts.",
            )
