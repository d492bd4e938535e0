"""The interface of a speller, and the spellers for characters and for SentencePiece models."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...utils.validation import LFMMIError
from ..units import BLANK, is_bracketed, is_marker, unescape_unit_name
from ..words import format_first_items

_MAX_SAMPLE_WORDS = 2000  # for validating a tokenizer
_SAMPLE_WORDS_PER_SENTENCE = 8
_INNER_SPACE_PATTERN = re.compile(r"\S +\S")
_BYTE_PIECE_PATTERN = re.compile(r"<0x([0-9A-F]{2})>")
_PER_WORD_ENCODING_MESSAGE = (
    "Graphs encode a sentence word by word, so their targets would differ from the tokenizer's."
)
_SILENCE_UNITS = "sil", "SIL"  # excluded from spellings, so that "silver" does not start with one
_NORMALIZER_SPEC_TAG = 0x1A  # the protobuf tag of the last field that every SentencePiece model has


class Speller(ABC):
    """An encoder from arbitrary text to unit names.

    Attributes:
        unit_texts: the text of each unit that can occur in a transcript. A leading or trailing
            space marks a word boundary.
        unknown_unit: the unit for text that the other units cannot encode, or None.
        added_units: units that are extracted from a sentence before the remainder is encoded. That
            can change adjacent spaces, so each transcript that contains one is checked.
    """

    def __init__(
        self, texts: Mapping[str, str], unknown: str | None, added: Sequence[str] = ()
    ) -> None:
        self.unit_texts = {
            name: text
            for name, text in texts.items()
            if text and not is_marker(name) and _is_valid_transcript_text(text)
        }
        self.unknown_unit = unknown
        self.added_units = [name for name in added if name in self.unit_texts and name != unknown]
        if unknown is not None:
            self.unit_texts[unknown] = unknown

    @abstractmethod
    def encode_text(self, text: str) -> list[str]:
        """Return the unit names of a word or sentence. Names not in `unit_texts` are unknown."""

    def get_extra_unit_text(self, name: str) -> str:
        """Return the text of a unit that is in the user's table but not in `unit_texts`."""
        return ""

    def select_sample_words(self) -> list[str]:
        """Return words for validating the tokenizer: unit texts that it can encode as words."""
        texts = (
            text.strip() for name, text in self.unit_texts.items() if name != self.unknown_unit
        )
        known_units = self.unit_texts.keys() - {self.unknown_unit}
        words = [text for text in dict.fromkeys(texts) if text and text.isprintable()]
        return [
            word
            for word in words[:: len(words) // _MAX_SAMPLE_WORDS + 1]
            if not self.has_added_unit(word)
            and all(map(known_units.__contains__, self.encode_text(word)))
        ]

    def has_added_unit(self, text: str) -> bool:
        """Return whether any of `added_units` occurs in `text`."""
        return any(name in text for name in self.added_units)

    def find_separator(self) -> str | None:
        """Return the unit between two words, or None if the pieces mark word boundaries.

        Raise `LFMMIError` if a sentence's encoding differs from its word-by-word encoding.
        """
        if cross_word_pieces := self._find_cross_word_pieces():
            raise LFMMIError(
                "the tokenizer has pieces that cross words: "
                f"{format_first_items(cross_word_pieces)}. {_PER_WORD_ENCODING_MESSAGE} "
                "Train one that splits at white space (split_by_whitespace=true in SentencePiece)."
            )
        if not (words := self.select_sample_words()):
            raise LFMMIError("the tokenizer cannot encode any word. Pass a trained tokenizer.")
        # Encode a word once and twice. The unit between the two copies is the separator.
        single_units, repeated_units = (
            self.encode_text(words[0]),
            self.encode_text(f"{words[0]} {words[0]}"),
        )
        middle_units = repeated_units[len(single_units) : len(repeated_units) - len(single_units)]
        separator = (
            middle_units[0]
            if len(middle_units) == 1 and middle_units[0] != self.unknown_unit
            else None
        )
        for start in range(0, len(words), _SAMPLE_WORDS_PER_SENTENCE):
            self.require_per_word_encoding(
                [words[0], *words[start : start + _SAMPLE_WORDS_PER_SENTENCE]],
                separator,
                "Use one that marks the first word like the others (add_prefix_space=True in "
                "transformers, add_dummy_prefix=true in SentencePiece), and train with it.",
            )
        if separator is None and all(text == text.strip() for text in self.unit_texts.values()):
            raise LFMMIError(
                "the tokenizer does not mark where words begin or end. For a script without "
                "spaces, use Lexicon.from_characters(texts, units=vocabulary, spaces=False)."
            )
        return separator

    def require_per_word_encoding(
        self, words: Sequence[str], separator: str | None, remedy: str
    ) -> None:
        """Raise `LFMMIError` unless `words` encode as their own units joined by `separator`."""
        per_word_units: list[str] = []
        for index, word in enumerate(words):
            per_word_units += [separator] if index and separator else []
            per_word_units += self.encode_text(word)
        if (sentence_units := self.encode_text(sentence := " ".join(words))) != per_word_units:
            pairs = enumerate(zip(sentence_units, per_word_units, strict=False))
            start = max(next((i for i, (a, b) in pairs if a != b), len(sentence_units)) - 1, 0)
            raise LFMMIError(
                f"the tokenizer encodes {sentence!r:.80} with "
                f"{format_first_items(sentence_units[start:], 3)}, but its separate words with "
                f"{format_first_items(per_word_units[start:], 3)}. "
                f"{_PER_WORD_ENCODING_MESSAGE} {remedy}"
            )

    def _find_cross_word_pieces(self) -> list[str]:
        """Return the pieces with an inner space, or with a space at the less common end."""
        texts = {name: text for name, text in self.unit_texts.items() if text != " "}
        leading_space_pieces = [name for name, text in texts.items() if text[0] == " "]
        trailing_space_pieces = [name for name, text in texts.items() if text[-1] == " "]
        inner_space_pieces = [
            name for name, text in texts.items() if _INNER_SPACE_PATTERN.search(text)
        ]
        return inner_space_pieces or min(leading_space_pieces, trailing_space_pieces, key=len)


class CharacterSpeller(Speller):
    """A speller that matches the longest unit from the left, as `Wav2Vec2CTCTokenizer` does.

    Args:
        units: the unit names, without the blank.
        word_end: the unit that encodes a space.
        unknown: the unit for unknown characters, or None.
        upper: whether lower-case text is spelled with upper-case units.
        special: units that occur in no word.
        strip: units whose adjacent spaces are removed.
    """

    def __init__(
        self,
        units: Iterable[str],
        word_end: str,
        unknown: str | None,
        *,
        upper: bool = False,
        special: Sequence[str] = (),
        strip: Sequence[str] = (),
    ) -> None:
        textless_units = {word_end, *special, *_SILENCE_UNITS}
        texts = [unescape_unit_name(name) for name in units if name not in textless_units]
        unit_texts = {text: text.lower() if upper else text for text in texts if " " not in text}
        super().__init__(unit_texts, unknown, strip)
        self._word_end, self._is_uppercase = unescape_unit_name(word_end), upper
        longest_first = sorted((x for x in self.unit_texts if len(x) > 1), key=len, reverse=True)
        patterns = [
            f" *{re.escape(name)} *" if name in self.added_units else re.escape(name)
            for name in longest_first
        ]
        self._multi_character_pattern = re.compile(f"({'|'.join(patterns)})") if patterns else None

    def encode_text(self, text: str) -> list[str]:
        units: list[str] = []
        # Splitting on a capture group alternates between unmatched text and the group's match.
        for index, part in enumerate(
            self._multi_character_pattern.split(text) if self._multi_character_pattern else [text]
        ):
            if index % 2:
                units.append(part.strip())
            else:
                units += part.upper() if self._is_uppercase else part
        return [self._word_end if x == " " else x for x in units] if " " in text else units


class SentencePieceSpeller(Speller):
    """A speller for the serialized SentencePiece model `model`.

    Attributes:
        piece_names: the pieces, in id order.
    """

    def __init__(self, model: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self._processor = processor = SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(model)
            self.piece_names: list[str] = processor.id_to_piece(
                list(range(processor.get_piece_size()))
            )
            is_complete = _NORMALIZER_SPEC_TAG in _iterate_field_tags(model)
        except (RuntimeError, UnicodeDecodeError):
            is_complete = False
        if not is_complete or not all(isinstance(name, str) for name in self.piece_names):
            raise LFMMIError(
                "the file is not a SentencePiece model, or is truncated. Pass the .model file."
            )
        texts = {
            name: (processor.is_byte(i) and decode_byte_piece(name)) or name.replace("\u2581", " ")
            for i, name in enumerate(self.piece_names)
            if not processor.is_control(i) and not processor.is_unused(i)
        }
        super().__init__(texts, self.piece_names[processor.unk_id()])

    def build_unit_table(self, blank: str | int | None) -> list[str]:
        """Return the pieces in id order, with a blank prepended unless they or `blank` give one."""
        is_index = blank is not None and not isinstance(blank, str)
        has_blank = is_index or {blank, BLANK, "<blank>"} & {*self.piece_names}
        return self.piece_names if has_blank else [BLANK, *self.piece_names]

    def encode_text(self, text: str) -> list[str]:
        return self._processor.encode(text, out_type=str)

    def get_extra_unit_text(self, name: str) -> str:
        """Return the text of `name`. WeNet lists as units what SentencePiece leaves unencoded."""
        is_symbol = is_marker(name) or (len(name) > 2 and is_bracketed(name))
        return "" if is_symbol or name in self.piece_names else name.replace("\u2581", " ")


def _iterate_field_tags(model: bytes) -> Iterator[int]:
    """Yield the tags of `model`'s protobuf fields, each a tag, a varint size and a payload.

    The tags reveal truncation at a field boundary. SentencePiece would accept such a file, and
    then encode differently.
    """
    offset = 0
    while offset < len(model):
        yield model[offset]
        field_size, shift = 0, 0
        while (offset := offset + 1) < len(model):
            field_size |= (model[offset] & 127) << shift
            shift += 7
            if model[offset] < 128:
                break
        offset += 1 + field_size


def decode_byte_piece(name: str) -> str | None:
    """Return the text of a byte piece such as `<0xC3>`, or None for other pieces."""
    match = _BYTE_PIECE_PATTERN.fullmatch(name)
    return bytes.fromhex(match[1]).decode(errors="surrogateescape") if match else None


def _is_valid_transcript_text(text: str) -> bool:
    """Return whether `text` has no white space but single spaces, as in a split transcript."""
    return not re.search(r"  |[^\S ]", text)
