"""The normalisation of transcripts to the text that a model's units can write.

Everything is derived from the lexicon, and text that the model writes is never changed. Otherwise:

1. Tags such as `[noise]` are dropped.
2. Each character that is no unit is replaced by a variant that is, or dropped if it is punctuation.
3. Each word takes the letter case in which the lexicon spells it.

What remains without a spelling, such as a numeral, is an *unspellable* word.
"""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from .characters import APOSTROPHES, is_punctuation, list_case_variants, replace_character
from .open_vocabulary import decode_token_text
from .spelling.speller import decode_byte_piece
from .units import UNKNOWN_NAMES, is_bracketed
from .words import (
    are_phrases,
    format_first_items,
    is_unspaced_script,
    split_unspaced_characters,
    split_words,
)

if TYPE_CHECKING:
    from .lexicon import Lexicon

_MAX_CACHED_SEGMENTS = 500_000
_MAX_DESCRIBED_TEXTS = 2000
_MAX_TURKISH_EXTRA_LETTERS = 12  # More non-ASCII letters indicate a multilingual model.
_MASK = "\x01"  # replaces a dropped character without moving others, and separates words

_TAG_PATTERN = re.compile(
    r"(\[[^\[\]]{2,80}\]|\[\w\](?![a-z])|\{[^{}]{2,80}\}"
    r"|</?[^\W\d][^<>]{0,80}>|\+\+[^\s+]{1,80}\+\+)"
)
# A pair of single quotation marks, or else one that cannot be an apostrophe.
_SINGLE_QUOTES_PATTERN = re.compile(
    r"(?<!\w)['\u2018\u2019](?=\w)(.{1,500}?)['\u2018\u2019](?!\w)"
    r"|(?<!\w)(?:\u2018|['\u2019](?!\w))"
)
_SPAN_START_PATTERN = re.compile(r"[\[{<\u2018'\u2019](?<!\w['\u2019])")  # of either of those two
_NUMBER_PUNCTUATION_PATTERN = re.compile(r"((?<=\d)[.,:/](?=\d))")
# An isolated apostrophe in an English contraction, or after an elided word such as French's "l".
_CONTRACTION_PATTERN = re.compile(
    r"(?<=\w) (['\u2019]) (?=(?:[stdm]|ll|re|ve)\b)|(?:(?<=\b[^\Wai])|(?<=qu)) (['\u2019]) (?=\w)",
    re.IGNORECASE,
)


class TranscriptSegment(NamedTuple):
    """A space-separated segment of a transcript, and the model's words for it."""

    original: str
    words: tuple[str, ...]


class TextNormalizer:
    """The normaliser of `lexicon`. Use `lexicon.normalizer`, so that changes are reported once."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._cached_segments: dict[str, TranscriptSegment] = {}
        self._unchanged_segments: set[str] = set()
        self._replacements: dict[str, str] = {}
        self.has_reported = False

    def split_text(self, text: str) -> list[str]:
        """Return the normalised words of `text`."""
        segments = split_words(text)
        if self._unchanged_segments.issuperset(segments):
            return segments
        self.report_changes([text])
        return [word for segment in self._normalize_segments(segments) for word in segment.words]

    def split_segments(self, text: str) -> list[TranscriptSegment]:
        """Return the segments of `text` that have words, and report the first change."""
        self.report_changes([text])
        segments = self._normalize_segments(split_words(text))
        if not self._lexicon.spaces:
            return [TranscriptSegment(word, (word,)) for _, words in segments for word in words]
        return [segment for segment in segments if segment.words]

    def normalize_hypothesis(self, words: Sequence[str]) -> list[str]:
        """Return a decoder's `words` as the model writes them. No error is corrected or dropped."""
        if self._lexicon.written is None or not self._lexicon.spaces:
            return list(words)
        text = " ".join(
            word if word in self._unchanged_segments else self._get_written_form(word) or word
            for word in words
        )
        return (_join_apostrophes(text) if self._isolates_apostrophes else text).split()

    def normalize_lm_word(self, word: str) -> str:
        """Return `word` as the model writes it, unless that is not one spellable word."""
        words = self._normalize_segment(word).words
        return words[0] if len(words) == 1 and self._lexicon.spellings(words[0]) else word

    def split_for_scoring(self, words: Sequence[str]) -> list[str]:
        """Return the symbols of the word error rate for the normalised `words`.

        An apostrophe at either end of a word may be a quotation mark, and is ignored. In a script
        without spaces the symbols are characters, unless the model was built for segmented words.
        """
        if self._lexicon.written is not None:
            words = list(filter(None, (word.strip("'\u2019") for word in words)))
        if all(map(str.isascii, words)) or self._has_segmented_words:
            return list(words)
        return list(chain.from_iterable(map(split_unspaced_characters, words)))

    def collect_words(self, texts: Sequence[str], segments: Collection[str]) -> set[str]:
        """Return the normalised words of `texts`, whose distinct segments are `segments`."""
        words = {word for segment in segments for word in self._normalize_segment(segment).words}
        if self._unchanged_segments.issuperset(segments):
            return words
        self.report_changes(texts)
        return set(chain.from_iterable(map(self.split_text, texts)))

    def report_changes(self, texts: Sequence[str]) -> None:
        """Warn with a summary of the changes to `texts`, unless changes were reported before."""
        if self.has_reported:
            return
        changed = [x for x in map(split_words, texts) if self._has_changes(x)]
        sample = changed[:: len(changed) // _MAX_DESCRIBED_TEXTS + 1]
        segments = chain.from_iterable(map(self._normalize_segments, sample))
        if counts := Counter(filter(_is_changed, segments)):
            self.has_reported = True
            extent = f"{len(changed):,} of {len(texts):,} transcripts are"
            warnings.warn(
                f"{extent if len(texts) > 1 else 'Transcripts are'} normalised to what the "
                f"model's units can write. {_describe_changes(counts)}",
                stacklevel=2,
            )

    def _normalize_segments(self, segments: list[str]) -> list[TranscriptSegment]:
        """Normalise a transcript's `segments`. Tags and quotations may span several of them."""
        text, get_cached = " ".join(segments), self._cached_segments.get
        if not _SPAN_START_PATTERN.search(text):
            return [get_cached(x) or self._normalize_segment(x) for x in segments]
        text = _TAG_PATTERN.sub(self._mask_tag, text)
        if not self._is_writable('"'):
            text = _SINGLE_QUOTES_PATTERN.sub(self._mask_quotes, text)
        return [
            TranscriptSegment(segment, self._normalize_segment(masked).words)
            for segment, masked in zip(segments, text.split(), strict=True)
        ]

    def _has_changes(self, segments: list[str]) -> bool:
        if self._unchanged_segments.issuperset(segments):
            return False
        return any(map(_is_changed, self._normalize_segments(segments)))

    def _mask_tag(self, match: re.Match[str]) -> str:
        """Mask a tag of several segments, unless the lexicon lists its first segment."""
        segments = match[0].split()
        is_kept = len(segments) == 1 or self._lexicon.is_listed(segments[0])
        return match[0] if is_kept else " ".join(_MASK for _ in segments)

    def _mask_quotes(self, match: re.Match[str]) -> str:
        """Mask single quotation marks, unless the first is part of a listed word."""
        first_segment = match.string[match.start() :].split(maxsplit=1)[0]
        words = self._normalize_segment(first_segment).words
        is_listed = words and words[0][0] in APOSTROPHES and self._lexicon.is_listed(words[0])
        return match[0] if is_listed else f"{_MASK}{match[1] or ''}{_MASK}"

    def _normalize_segment(self, segment: str) -> TranscriptSegment:
        if (normalized := self._cached_segments.get(segment)) is None:
            if len(self._cached_segments) >= _MAX_CACHED_SEGMENTS:
                self._cached_segments, self._unchanged_segments = {}, set()
            words = tuple(self._normalize_text(segment).split())
            if not self._lexicon.spaces:
                words = tuple(chain.from_iterable(map(self._lexicon.segment_text, words)))
            normalized = self._cached_segments[segment] = TranscriptSegment(segment, words)
            is_final = self._lexicon.is_listed(segment) or not _SPAN_START_PATTERN.search(segment)
            if words == (segment,) and is_final:  # Otherwise, later segments may change it.
                self._unchanged_segments.add(segment)
        return normalized

    def _normalize_text(self, segment: str) -> str:
        """Return the normalised words of `segment`, separated by spaces."""
        if _MASK in segment:
            return " ".join(map(self._normalize_text, segment.replace(_MASK, " ").split()))
        if self._lexicon.is_listed(segment):
            return segment
        # Splitting on a capture group alternates between other text and the group's match.
        return " ".join(
            self._normalize_tag(part) if index % 2 else self._normalize_word(part)
            for index, part in enumerate(_TAG_PATTERN.split(segment))
            if part
        )

    def _normalize_tag(self, tag: str) -> str:
        """Return the tag as the model writes it, or "" if it is dropped."""
        lexicon = self._lexicon
        for variant in list_case_variants(tag):
            if lexicon.is_listed(variant) or variant == lexicon.explicit_unknown:
                return variant
            # Word pieces can spell out any tag, but a model writes only one that is a piece.
            is_written = lexicon.characters or variant in self._token_texts
            if is_written and variant not in UNKNOWN_NAMES and lexicon.spellings(variant):
                return variant
        return "" if lexicon.unknown is None else tag  # As in Kaldi, it gets the unknown entry.

    def _normalize_word(self, word: str) -> str:
        """Replace the characters of `word` that are no units, and match the case of each part."""
        if (form := self._find_case_variant(word)) is not None:
            return form
        # A numeral stays one word if it cannot be spelled anyway.
        parts = [word] if self._is_writable("1") else _NUMBER_PUNCTUATION_PATTERN.split(word)
        parts[::2] = ("".join(map(self._replace_character, part)) for part in parts[::2])
        return " ".join(map(self._match_word, "".join(parts).split()))

    def _match_word(self, word: str) -> str:
        """Return the variant of `word` that the lexicon spells, or else the closest one."""
        if (form := self._find_case_variant(word)) is not None:
            return form
        if self._lexicon.written is not None:
            variants = list_case_variants(word, self._has_dotless_i)
            return max(variants, key=lambda form: sum(map(self._alphabet.__contains__, form)))
        # A word list has punctuation only in some words. Remove it from the outside inwards.
        marks = "".join(filter(is_punctuation, word))
        other_marks = "".join(mark for mark in marks if mark not in APOSTROPHES)
        for stripped in word.strip(other_marks), word.strip(marks):
            if stripped != word:
                return self._match_word(stripped) if stripped else ""
        if other_marks and not _NUMBER_PUNCTUATION_PATTERN.search(word):
            parts = word.translate(dict.fromkeys(map(ord, other_marks), " ")).split()
            return " ".join(map(self._match_word, parts))
        return word

    def _find_case_variant(self, word: str) -> str | None:
        forms = map(self._get_written_form, list_case_variants(word, self._has_dotless_i))
        form = next(filter(None, forms), None)
        if form is None and self._lexicon.written is None:  # as for a listed "iPhone"
            return self._words_by_folded_case.get(word.casefold())
        return form

    def _get_written_form(self, word: str) -> str | None:
        """Return the text that the model writes for `word`, or None if it has no spelling.

        The two differ if the tokenizer changes letter case, or isolates punctuation.
        """
        lexicon = self._lexicon
        if lexicon.is_listed(word) or word == lexicon.explicit_unknown:
            return word
        if lexicon.written is None:
            parts = [word] if lexicon.spaces else lexicon.segment_text(word)
            return word if all(map(lexicon.is_listed, parts)) else None
        return _join_apostrophes(self._decode_spelling(word)) or None

    def _decode_spelling(self, word: str) -> str:
        """Return the text of the first spelling of `word`, or "" if the model writes none."""
        token_texts, spellings = self._lexicon.written, self._lexicon.spellings(word)
        if token_texts is None or not spellings:
            return ""
        text = decode_token_text("".join(token_texts[token] for token in spellings[0])).strip()
        # Byte fallback is for rare letters. Common characters that need it were not trained on.
        if self._has_byte_fallback and any(
            character not in self._alphabet and (character.isascii() or is_punctuation(character))
            for character in text
        ):
            return ""
        return text

    def _replace_character(self, character: str) -> str:
        if (replacement := self._replacements.get(character)) is None:
            replacement = replace_character(character, self._is_writable)
            self._replacements[character] = replacement
        return replacement

    def _is_writable(self, character: str) -> bool:
        """Return whether the model writes `character`, in either letter case."""
        variants = list_case_variants(character)
        if self._lexicon.written is None:
            return any(map(self._alphabet.issuperset, variants))
        return any(map(self._decode_spelling, variants))

    @cached_property
    def _alphabet(self) -> set[str]:
        """The characters of the tokens or else of the listed words, without tags and bytes."""
        lexicon = self._lexicon
        names = list(lexicon) if lexicon.written is None else lexicon.tokens
        return {
            character
            for name, text in zip(names, lexicon.written or names, strict=True)
            if not is_bracketed(name) or text == " "  # The separator is <space>.
            for character in text
        }

    @cached_property
    def _token_texts(self) -> set[str]:
        return {text.strip() for text in self._lexicon.written or ()}

    @cached_property
    def _words_by_folded_case(self) -> dict[str, str]:
        return {word.casefold(): word for word in self._lexicon}

    @cached_property
    def _has_segmented_words(self) -> bool:
        """Whether the lexicon was built from words in a script without spaces, not from phrases."""
        lexicon = self._lexicon
        words = [word for word in lexicon if not word.isascii() and is_unspaced_script(word)]
        return not lexicon.spaces or not (lexicon.has_tokenizer or are_phrases(words))

    @cached_property
    def _has_byte_fallback(self) -> bool:
        return any(map(decode_byte_piece, self._lexicon.tokens))

    @cached_property
    def _has_dotless_i(self) -> bool:
        """Whether the alphabet is Turkish, Azerbaijani or similar."""
        letters = {x.lower() for x in self._alphabet if x.isalpha() and not x.isascii()}
        has_pair = not self._alphabet.isdisjoint("\u0130\u0131")
        return has_pair and len(letters) <= _MAX_TURKISH_EXTRA_LETTERS

    @cached_property
    def _isolates_apostrophes(self) -> bool:
        """Whether the tokenizer makes an apostrophe a word of its own, as BERT's does."""
        return " " in self._decode_spelling("''")


def _join_apostrophes(text: str) -> str:
    return _CONTRACTION_PATTERN.sub(r"\1\2", text)


def _is_changed(segment: TranscriptSegment) -> bool:
    return "".join(segment.words) != segment.original


def _describe_changes(counts: Counter[TranscriptSegment]) -> str:
    """Describe each kind of change in `counts`, with the most frequent examples."""
    recased, tags = [], []
    characters: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for (original, words), count in counts.most_common():
        text = " ".join(words)
        example = f"{original[:30]!r} to {text[:30]!r}"
        dropped_tags = [x for x in _TAG_PATTERN.findall(original) if x.lower() not in text.lower()]
        tags += dropped_tags
        for character in set(_TAG_PATTERN.sub("", original) if text or dropped_tags else original):
            if character.casefold() not in text.casefold():
                characters[character] += count if text or not character.isalnum() else 0
                examples.setdefault(character, example)
            elif character not in text:
                recased.append(example)
    sentences = [f"Letter case is converted, as in {recased[0]}."] if recased else []
    if replaced := [character for character, _ in (+characters).most_common()]:
        sentences.append(
            f"The characters {format_first_items(replaced, 12)} are replaced or dropped, as in "
            f"{examples[replaced[0]]}."
        )
    if tags:
        sentences.append(f"The tags {format_first_items(list(dict.fromkeys(tags)))} are dropped.")
    return " ".join(sentences)
