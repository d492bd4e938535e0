"""The lexicon, which spells words in the network's output units."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from ..files import FormatError, MissingFileError, StrPath, validate_file_path, wrap_format_errors
from ..utils.immutable import Immutable
from ..utils.validation import LFMMIError
from .formats.lexicon_file import read_entries
from .lexicon_entries import merge_entries, require_unit_names
from .normalization import TextNormalizer
from .spelling.speller import CharacterSpeller, SentencePieceSpeller, Speller
from .spelling.spelling_rule import Spelling, SpellingRule
from .spelling.subwords import HuggingFaceSpeller
from .spelling.tokenizer_options import build_lexicon_options, read_sentencepiece_options
from .units import (
    WORD_END,
    UnitTable,
    build_default_units,
    build_unit_lookup,
    load_unit_names,
    resolve_blank,
    select_tokens,
)
from .words import (
    collect_text_segments,
    format_first_items,
    is_unspaced_script,
    normalize_nfc,
    require_list,
)


class UnspellableWordError(LFMMIError):
    """A word has a character that the lexicon's characters or word pieces cannot write."""


class Lexicon(Immutable, Mapping[str, list[list[str]]]):
    """A read-only mapping from words to their pronunciations.

    >>> lexicon = Lexicon({"a": [["AH"], ["EY"]], "bee": [["B", "IY"]]})
    >>> lexicon.units
    ['<blk>', 'AH', 'B', 'EY', 'IY']
    >>> lexicon["a"]
    [['AH'], ['EY']]

    Args:
        pronunciations: for each word, a list of lists of unit names. Entries for the sentence
            markers `<s>` and `</s>` are ignored. If this is a `Lexicon`, it also supplies the
            defaults of the other arguments, except `probabilities`.
        probabilities: for any of the words, the relative probability of each pronunciation.
        unknown: the entry whose pronunciation is used for unlisted words. Without one, an
            unlisted word in a transcript is an error. In a character lexicon, it can instead be
            the unit that replaces unknown characters.
        units: a custom unit table: a list of names, a mapping to indices, or the path of a table.
        blank: the blank's name or index, unless `units` has a standard name such as `<blk>`. The
            index may be one past the last unit.
        spaces: whether transcripts have white space between all words, as by default. If not, they
            are split into listed words by longest match.
        characters: whether units are characters, so that words need not be listed.
        word_end: the unit that follows the characters of a word, by default `<space>`.
        pieces: a serialized SentencePiece model, which spells unlisted words.
        tokenizer: the Hugging Face tokenizer settings that `from_tokenizer` stores, which spell
            unlisted words.

    Attributes:
        units: by default the blank, then the other units in sorted order. Under CTC, a unit's
            index is its output index.
        blank: the blank's index.
        tokens: the units that can occur in spellings: all but the blank and sentence markers.
        separator: the index among `tokens` of the unit that follows each word of a character
            lexicon, or None.
        unknown: the entry that replaces unlisted words, or None.
        spoken: the tokens that a token LM must cover.
        pieces: the speller of a word-piece lexicon, or None.
    """

    units: list[str]
    blank: int
    spaces: bool
    characters: bool
    word_end: str

    def __init__(
        self,
        pronunciations: Mapping[str, Iterable[Sequence[str]]],
        *,
        probabilities: Mapping[str, Sequence[float]] | None = None,
        unknown: str | None = None,
        units: UnitTable | None = None,
        blank: str | int | None = None,
        spaces: bool | None = None,
        characters: bool | None = None,
        word_end: str | None = None,
        pieces: bytes | None = None,
        tokenizer: Mapping[str, Any] | None = None,
    ) -> None:
        # 1. Resolve the options.
        entries = merge_entries(pronunciations, probabilities or {})
        arguments = unknown, units, blank, spaces, characters, word_end, pieces, tokenizer
        if isinstance(source := pronunciations, Lexicon):
            if units is None:
                units, blank = source.units, source.units[source.blank] if blank is None else blank
            unknown = source._constructor_options["unknown"] if unknown is None else unknown
            pieces = source._constructor_options["pieces"] if pieces is None else pieces
            tokenizer = source._constructor_options["tokenizer"] if tokenizer is None else tokenizer
            spaces = source.spaces if spaces is None else spaces
            characters = source.characters if characters is None else characters
            word_end = source.word_end if word_end is None else word_end
        elif (
            type(source) is OrderedDict
            and not source
            and all(argument is None for argument in arguments)
        ):
            # To log a hyperparameter that is a `Mapping`, Lightning rebuilds it from its items, as
            # `type(x)(OrderedDict(items))`. That must not fail for a lexicon that lists no word.
            characters = True
        self.spaces = spaces = True if spaces is None else spaces
        self.characters = characters = characters or False
        self.word_end = WORD_END if word_end is None or word_end == " " else word_end
        self._constructor_options: dict[str, Any] = {
            "unknown": unknown,
            "pieces": pieces,
            "tokenizer": tokenizer,
        }
        if not entries and pieces is None and not (characters or tokenizer):
            raise LFMMIError(
                "pronunciations must contain at least one word unless the lexicon spells "
                "words with characters or a tokenizer."
            )

        # 2. Create the tokenizer's speller, if there is a tokenizer.
        speller: Speller | None = None
        if pieces is not None:
            speller = SentencePieceSpeller(pieces)
            units = speller.build_unit_table(blank) if units is None else units
        elif tokenizer and "json" in tokenizer:
            speller = HuggingFaceSpeller(**tokenizer)

        # 3. Build the unit table, and find the blank and the tokens in it.
        used_units = {
            unit for variants in entries.values() for spelling in variants for unit in spelling
        }
        used_units.update([self.word_end] if characters and spaces else [])
        require_unit_names(used_units)
        if units is None:
            extra_units = {self.word_end} if characters else set()
            extra_units.update(
                [unknown] if characters and unknown and unknown not in entries else []
            )
            units = build_default_units(used_units | extra_units, blank)
        self.units, self.blank = resolve_blank(load_unit_names(units), blank)
        self.tokens = select_tokens(self.units, self.blank, used_units)
        find_token = build_unit_lookup(self.tokens)
        self.separator = find_token(self.word_end) if characters and spaces else None

        # 4. Build the spelling rule for unlisted words. A character speller uses the unit table.
        #    `unknown` names an entry that replaces words, or else a unit that replaces characters.
        is_unknown_unit = (
            unknown is not None and unknown not in entries and find_token(unknown) is not None
        )
        if speller is None and characters:
            unit = unknown if is_unknown_unit else None
            speller = CharacterSpeller(self.tokens, self.word_end, unit, **tokenizer or {})
        self.pieces = None if characters else speller
        self._spelling_rule = (
            SpellingRule(speller, self.tokens, self.separator) if speller else None
        )
        token_indices: dict[str, Any] = {unit: find_token(unit) for unit in used_units}
        self.spoken = {self.tokens[token] for token in token_indices.values()}
        if self._spelling_rule and (pieces or tokenizer):
            self._spelling_rule.require_compatible_table(self.units[self.blank])
            self.spoken |= self._spelling_rule.find_text_tokens()
        elif is_unknown_unit and characters and unknown:
            self.spoken.add(unknown)

        # 5. Convert the entries to token indices. Store probabilities only if they are not uniform.
        self._spellings: dict[str, tuple[Spelling, ...]] = {
            word: tuple(tuple(map(token_indices.__getitem__, units)) for units in variants)
            for word, variants in entries.items()
        }
        self._probabilities = {
            word: tuple(variants.values())
            for word, variants in entries.items()
            if len(set(variants.values())) > 1
        }
        self.unknown = (
            None if is_unknown_unit and speller and speller.unknown_unit == unknown else unknown
        )
        if self.unknown is not None and not self.spellings(self.unknown):
            raise LFMMIError(
                f"unknown={unknown!r:.60} is not in the lexicon. Add it to pronunciations."
            )

    @classmethod
    def from_file(
        cls,
        path: StrPath,
        *,
        case: str | None = None,
        unknown: str | None = None,
        units: UnitTable | None = None,
        blank: str | int | None = None,
        spaces: bool = True,
    ) -> Lexicon:
        """Read a file whose lines are a word and its units, one line per pronunciation.

        >>> lexicon = Lexicon.from_file("cmudict.dict", case="upper")  # doctest: +SKIP
        >>> lexicon["A"]  # doctest: +SKIP
        [['AH0'], ['EY1']]

        Args:
            path: the file, which may be compressed.
            case: "upper" or "lower" converts the words, to match the transcripts.
            unknown: the entry whose pronunciation is used for unlisted words.
            units: a custom unit table: a list of names, a mapping to indices, or a table's path.
            blank: the blank's name or index, unless it has a standard name such as `<blk>`.
            spaces: if false, transcripts are split into listed words by longest match.
        """
        options = read_entries(path, case)
        return cls._from_file_options(
            path, unknown=unknown, units=units, blank=blank, spaces=spaces, **options
        )

    @classmethod
    def from_characters(
        cls,
        texts: Iterable[str],
        *,
        unknown: str | None = None,
        units: UnitTable | None = None,
        blank: str | int | None = None,
        spaces: bool | None = None,
        word_end: str | None = None,
    ) -> Lexicon:
        """Build a lexicon that spells any word, in `texts` or not, as its characters and `<space>`.

        >>> Lexicon.from_characters(["on", "off"])["no"]
        [['n', 'o', '<space>']]

        Args:
            texts: the transcripts.
            unknown: the unit that replaces unknown characters. Without one, their word is
                unspellable.
            units: a custom unit table: a list of names, a mapping to indices, or a table's path.
            blank: the blank's name or index, unless it has a standard name such as `<blk>`.
            spaces: if false, each character is a word, and `<space>` is unused. That is the
                default for unspaced text in a script such as Chinese, Japanese or Thai.
            word_end: the unit that follows each word, if it is not `<space>`.
        """
        require_list(texts, "texts", "transcripts")
        segments, is_unspaced = collect_text_segments(texts := list(texts))
        spaces = not is_unspaced if spaces is None else spaces
        words = segments if spaces else set(chain.from_iterable(segments))
        if not words:
            raise LFMMIError("texts must contain at least one word, but contains none.")
        build_lexicon = partial(cls, unknown=unknown, blank=blank, spaces=spaces, word_end=word_end)
        if units is None:
            word_suffix = [(word_end or "").strip() or WORD_END] if spaces else []
            return build_lexicon(
                {word: [[*word, *word_suffix]] for word in sorted(words)}, characters=True
            )
        return cls(build_lexicon({}, units=units, characters=True).list_words_of(texts, segments))

    @classmethod
    def from_sentencepiece(
        cls,
        path: StrPath,
        *,
        unknown: str | None = None,
        units: UnitTable | None = None,
        blank: str | int | None = None,
        spaces: bool = True,
    ) -> Lexicon:
        """Build a lexicon that spells any word with the SentencePiece model at `path`.

        A piece's unit index is its id if the model has a blank piece, as icefall's do, or if
        `blank` is a piece or an index. Otherwise it is its id + 1.

        >>> lexicon = Lexicon.from_sentencepiece("tokenizer.model", blank=1024)  # doctest: +SKIP

        Args:
            path: the `.model` file.
            unknown: a word whose spelling is used for words that the pieces cannot encode.
            units: a custom unit table: a list of names, a mapping to indices, or a table's path.
            blank: the blank's name or index, unless it has a standard name such as `<blk>`.
            spaces: if false, transcripts are split into listed words by longest match.
        """
        options: dict[str, Any] = {"pronunciations": {}, **read_sentencepiece_options(path)}
        return cls._from_file_options(
            path, unknown=unknown, units=units, blank=blank, spaces=spaces, **options
        )

    @classmethod
    def from_tokenizer(
        cls, tokenizer: Any, *, blank: str | int | None = None, num_outputs: int | None = None
    ) -> Lexicon:
        """Build a lexicon that spells any word as `tokenizer` does, with its ids as unit indices.

        >>> Lexicon.from_tokenizer({"<pad>": 0, "|": 1, "O": 2, "N": 3})["NO"]
        [['N', 'O', '|']]

        Args:
            tokenizer: a Hugging Face tokenizer or processor, a `SentencePieceProcessor`, or a
                vocabulary of characters. Or the path of a `tokenizer.json`, `vocab.json` or
                `.model` file, or of the directory that a tokenizer was saved in.
            blank: the blank's name or index. By default the padding token, or a standard name.
            num_outputs: the network's output size, if it differs from the tokenizer's size.
        """
        try:
            return cls({}, **build_lexicon_options(tokenizer, blank, num_outputs))
        except (FormatError, MissingFileError):  # These messages already include the path.
            raise
        except LFMMIError as error:
            if isinstance(tokenizer, str | PathLike):
                raise FormatError(tokenizer, None, str(error)) from None
            raise

    @classmethod
    def from_lang(
        cls,
        folder: StrPath,
        *,
        case: str | None = None,
        unknown: str | None = None,
        units: UnitTable | None = None,
        blank: str | int | None = None,
        spaces: bool = True,
    ) -> Lexicon:
        """Read an icefall `lang` directory: `tokens.txt`, with `lexicon.txt`, `bpe.model` or both.

        >>> lexicon = Lexicon.from_lang("data/lang_bpe_500")  # doctest: +SKIP

        Args:
            folder: the `lang` directory.
            case: "upper" or "lower" converts the words of `lexicon.txt`.
            unknown: the entry whose pronunciation is used for unlisted words.
            units: a unit table to use instead of `tokens.txt`.
            blank: the blank's name or index, unless it has a standard name such as `<blk>`.
            spaces: if false, transcripts are split into listed words by longest match.
        """
        lang_directory = Path(folder).expanduser()
        units = units or validate_file_path(lang_directory / "tokens.txt")
        lexicon_paths = [
            lang_directory / name
            for name in ("lexiconp.txt", "lexicon.txt", "lexicon_disambig.txt")
        ]
        model_path = lang_directory / "bpe.model"
        path = next(
            filter(Path.exists, [*lexicon_paths, model_path]), lang_directory / "lexicon.txt"
        )
        options = read_sentencepiece_options(model_path) if model_path.exists() else {}
        options |= {"pronunciations": {}} if path == model_path else read_entries(path, case)
        return cls._from_file_options(
            path, unknown=unknown, units=units, blank=blank, spaces=spaces, **options
        )

    @classmethod
    def _from_file_options(cls, path: StrPath, units: UnitTable | None, **options: Any) -> Lexicon:
        """Call the constructor, attributing errors to `path`. Unit table errors name the table."""
        names = None if units is None else load_unit_names(units)
        with wrap_format_errors(path):
            return cls(units=names, **options)

    def settings(self) -> dict[str, Any]:
        """Return the constructor arguments that rebuild this lexicon."""
        return {
            "pronunciations": dict(self),
            "probabilities": self._probabilities,
            "units": self.units,
            "blank": self.units[self.blank],
            "spaces": self.spaces,
            "characters": self.characters,
            "word_end": self.word_end,
            **self._constructor_options,
        }

    def listing(self, words: Iterable[str]) -> Lexicon:
        """Return a copy that also lists the spellable `words`, so that decoders can output them."""
        if not self.spaces and self.characters:
            words = self.words_in(words)
        extended = copy.copy(self)
        words = sorted(map(normalize_nfc, words))
        added_spellings = {word: spellings for word in words if (spellings := self.spellings(word))}
        extended._spellings = self._spellings | added_spellings
        for cached_name in "_segmentation_index", "normalizer":
            vars(extended).pop(cached_name, None)
        return extended

    def list_words_of(self, texts: Sequence[str], segments: Collection[str]) -> Lexicon:
        """Apply `listing` to the words of `texts`, whose distinct segments are `segments`.

        :meta private:
        """
        words = self.normalizer.collect_words(texts, segments)
        extended = self.listing(words)
        extended.normalizer.has_reported = self.normalizer.has_reported
        unspellable = sorted(word for word in words if not extended.spellings(word))
        letter_words = [word for word in unspellable if word.isalpha()]
        if 2 * len(letter_words) > len(words):
            raise LFMMIError(
                f"{len(unspellable)} of the {len(words)} words in texts have characters that "
                f"the lexicon's units lack: {format_first_items(letter_words)}. Use the script "
                "of the units, or a model for this language."
            )
        return extended

    @property
    def takes_unknown(self) -> bool:
        """Whether `lexicon[word]` covers any word, by word pieces or an `unknown` entry or unit."""
        return bool(self.pieces or self._constructor_options["unknown"])

    @property
    def explicit_unknown(self) -> str | None:
        """The `unknown` argument, unless it is only a tokenizer's own unknown unit.

        :meta private:
        """
        options = self._constructor_options
        return self.unknown if options["tokenizer"] else options["unknown"]

    @property
    def has_tokenizer(self) -> bool:
        """Whether a tokenizer defines the units."""
        return bool(self._constructor_options["tokenizer"] or self._constructor_options["pieces"])

    @cached_property
    def normalizer(self) -> TextNormalizer:
        return TextNormalizer(self)

    @cached_property
    def written(self) -> list[str] | None:
        """The text of each of `tokens`, or None if the units have no text, as with phones.

        A leading or trailing space marks a word boundary, so the separator's text is " ". A token
        that occurs in no word, such as `<sos/eos>`, has the text "". The unknown unit's text is
        its name, and a non-ASCII byte's text is its `surrogateescape` character.
        """
        if self._spelling_rule is None:
            return None
        pairs = zip(self.tokens, self._spelling_rule.token_texts, strict=True)
        return [" " if self.characters and name == self.word_end else text for name, text in pairs]

    def split(self, text: str) -> list[str]:
        """Split the transcript `text` into words, normalised to what the units can write.

        >>> Lexicon.from_characters(["DON'T GO"]).split("Don't [noise] go!")
        ["DON'T", 'GO']
        """
        words = self.normalizer.split_text(text)
        if self._spelling_rule and self.spaces:
            self._spelling_rule.require_per_word_encoding(words)
        return words

    def known_words(self, text: str) -> list[str]:
        """Split `text` into words, and replace unspellable words by the `unknown` entry."""
        words = self.split(text)
        if all(map(self._spellings.__contains__, words)):
            return words
        for word in words:
            self.spell_transcript_word(word)  # Raises if it has no spelling and no fallback.
        return [word if self.spellings(word) else self.unknown or word for word in words]

    def words_in(self, runs: Iterable[str]) -> set[str]:
        """Return the distinct words in `runs`, which are text segments without spaces."""
        return set(runs if self.spaces else chain.from_iterable(map(self.segment_text, runs)))

    def is_listed(self, word: str) -> bool:
        """Return whether `word` has an entry, rather than only a spelling by rule."""
        return word in self._spellings

    def is_unspellable(self, word: str) -> bool:
        """Return whether `word` needs a character that the units lack, with no `unknown` set."""
        return self.written is not None and not (self.explicit_unknown or self.spellings(word))

    def spell_transcript_word(self, word: str) -> tuple[Spelling, ...]:
        """Like `spell`, but never with a tokenizer's unknown unit, which a model would learn.

        :meta private:
        """
        if spellings := self.spellings(word):
            return spellings
        if self.is_unspellable(word):
            missing = [x for x in word if not self.spellings(x)] or [word]
            raise UnspellableWordError(
                f"the model's units cannot spell the word {word!r:.60}, because they lack "
                f"{missing[0]!r:.60}. Write the word as it is spoken."
            )
        return self._spell_unknown_word(word)

    def segment_text(self, segment: str) -> Iterable[str]:
        """Split `segment` by longest match from the left, falling back to single characters.

        :meta private:
        """
        is_word_by_prefix, initials = self._segmentation_index
        if not initials or initials.isdisjoint(segment):
            return segment
        words, start = [], 0
        while start < len(segment):
            end = prefix_end = start + 1
            while (
                prefix_end < len(segment)
                and (is_word := is_word_by_prefix.get(segment[start : prefix_end + 1])) is not None
            ):
                prefix_end += 1
                end = prefix_end if is_word else end
            words.append(segment[start:end])
            start = end
        return words

    @cached_property
    def _segmentation_index(self) -> tuple[dict[str, bool], set[str]]:
        """A map from each word prefix to whether it is a word, and the set of first characters."""
        words = {*self, *map(normalize_nfc, self.written or [] if self.characters else [])}
        prefixes = {word[:end] for word in words for end in range(2, len(word) + 1)}
        return {prefix: prefix in words for prefix in prefixes}, {prefix[0] for prefix in prefixes}

    def spellings(self, word: str) -> tuple[Spelling, ...]:
        """Return the distinct spellings of `word`, as indices into `tokens`.

        The result is empty if `word` needs an unknown entry or unit.
        """
        if word not in self._spellings:
            word = normalize_nfc(word)
        if word in self._spellings:
            return self._spellings[word]
        return self._spelling_rule.compute_spellings(word) if self._spelling_rule else ()

    def probabilities(self, word: str) -> tuple[float, ...]:
        """Return the probability of each of `spellings(word)`, relative to the most probable."""
        weights = self._probabilities.get(normalize_nfc(word), (1.0,) * len(self.spellings(word)))
        return tuple(weight / max(weights) for weight in weights)

    def spell(self, words: Sequence[str]) -> list[tuple[Spelling, ...]]:
        """Return the spellings of each of `words`, falling back to the unknown entry or unit."""
        return [self.spellings(word) or self._spell_unknown_word(word) for word in words]

    def _spell_unknown_word(self, word: str) -> tuple[Spelling, ...]:
        """Return the fallback spellings of `word`, or raise `LFMMIError` with a remedy."""
        if self.unknown is not None:
            return self.spellings(self.unknown)
        if self._spelling_rule and (spelling := self._spelling_rule.spell_with_unknown_token(word)):
            return (spelling,)
        if self._spelling_rule:
            remedy = self._spelling_rule.format_spelling_error(
                word, "character" if self.characters else "piece"
            )
        elif self.spaces and is_unspaced_script(word):
            remedy = "If it is several words, pass spaces=False to the lexicon. Otherwise add it."
        else:
            remedy = "Add it, or name an entry for such words with Lexicon(..., unknown=...)."
        raise LFMMIError(f"the word {word!r} is not in the lexicon. {remedy}")

    def __getitem__(self, word: str) -> list[list[str]]:
        has_unknown_unit = (
            self._spelling_rule is not None and self._spelling_rule.unknown_token is not None
        )
        if not isinstance(word, str) or not (has_unknown_unit or self.spellings(word)):
            raise KeyError(word)
        return [[self.tokens[token] for token in spelling] for spelling in self.spell([word])[0]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._spellings)

    def __len__(self) -> int:
        return len(self._spellings)

    def __bool__(self) -> bool:
        return True  # even if it has no entries and spells all words by rule

    def __repr__(self) -> str:
        return f"Lexicon(words={len(self)}, units={len(self.units)})"
