"""The speller for Hugging Face's `tokenizers` library, built from a `tokenizer.json`."""

import json as json_format
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...utils.validation import LFMMIError
from .speller import Speller, decode_byte_piece

# Byte-level BPE maps a printable byte to itself, and the others to code points from U+0100 on.
_PRINTABLE_BYTES = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_CHARACTER_TO_BYTE = {chr(byte): byte for byte in _PRINTABLE_BYTES}
_CHARACTER_TO_BYTE |= {
    chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE_BYTES}))
}


class MissingLibraryError(ImportError, LFMMIError):
    """The error raised if the `tokenizers` library is missing or too old."""


class HuggingFaceSpeller(Speller):
    """A BPE, unigram, WordPiece or whole-word tokenizer.

    Args:
        json: the content of the `tokenizer.json` file.

    Attributes:
        vocabulary: the id of each token.
        added_tokens: the tokens added to the trained vocabulary, which a network may lack.
    """

    def __init__(self, json: str) -> None:
        self.json = json
        try:
            description = json_format.loads(json)
            model, added_tokens = description["model"], description.get("added_tokens") or []
            # Targets must be untruncated, unpadded and deterministic.
            description |= {"truncation": None, "padding": None}
            model |= {"dropout": None} if "dropout" in model else {}
        except (ValueError, KeyError, TypeError) as error:
            raise LFMMIError(
                f"the file is not a tokenizer.json ({error}). Save it again."
            ) from None
        self._tokenizer = _load_tokenizer(description)
        self.vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self._id_to_token = {token_id: name for name, token_id in self.vocabulary.items()}
        self.added_tokens = [token["content"] for token in added_tokens]

        unknown = self._id_to_token.get(model.get("unk_id"), model.get("unk_token"))
        decode_token = self._build_token_decoder(description)
        texts = {name: decode_token(name) for _, name in sorted(self._id_to_token.items())}
        # An added token is matched in the raw text, so it has no boundary or byte-level marks.
        is_word_initial = model.get("type") in ("WordPiece", "WordLevel")
        for token in added_tokens:
            name = token["content"]
            text = texts.get(name, "") if is_word_initial else name.replace("\u2581", " ")
            texts[name] = "" if token.get("special") else text
        super().__init__(texts, unknown if unknown in self.vocabulary else None, self.added_tokens)

    def encode_text(self, text: str) -> list[str]:
        try:
            ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        except Exception:  # The library raises a bare `Exception` for an unencodable character.
            return []
        return [self._id_to_token[token_id] for token_id in ids]

    def _build_token_decoder(self, description: dict[str, Any]) -> Callable[[str], str]:
        """Return a function that maps a token to its text, decoding boundary marks and bytes."""
        model = description["model"]
        stages = list(_iterate_pipeline_stages([v for k, v in description.items() if k != "model"]))
        prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
        space_symbol = next(
            (stage["replacement"] for stage in stages if "replacement" in stage), "\u2581"
        )
        preprocessing_stages = _iterate_pipeline_stages(
            [description.get("normalizer"), description.get("pre_tokenizer")]
        )
        is_byte_level = model.get("byte_level") or any(
            x["type"] == "ByteLevel" for x in preprocessing_stages
        )
        is_word_level = model.get("type") == "WordLevel" and self._is_whitespace_dropped()

        def decode_token(name: str) -> str:
            if model.get("byte_fallback") and (byte := decode_byte_piece(name)):
                return byte
            starts_word = is_word_level or (bool(prefix) and not name.startswith(prefix))
            ends_word = bool(suffix) and name.endswith(suffix)
            text = name.removeprefix(prefix or "").removesuffix(suffix or "")
            if is_byte_level and all(character in _CHARACTER_TO_BYTE for character in text):
                text = bytes(map(_CHARACTER_TO_BYTE.__getitem__, text)).decode(
                    errors="surrogateescape"
                )
            elif space_symbol in text:
                return text.replace(space_symbol, " ")
            return text + " " * ends_word if suffix else " " * starts_word + text

        return decode_token

    def _is_whitespace_dropped(self) -> bool:
        """Return whether some token, repeated with a space between, encodes as only two tokens."""
        return any(self.encode_text(f"{x} {x}") == [x, x] for x in self.vocabulary if x.isalpha())

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.json,)


def _load_tokenizer(description: dict[str, Any]) -> Any:
    """Return an object with `encode_text` and `get_vocab`, under `tokenizers` 0.x or 1.x."""
    try:
        import tokenizers
    except ImportError as error:
        raise MissingLibraryError(
            "This lexicon requires the tokenizers package, which cannot be imported: pip "
            "install tokenizers"
        ) from error
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(json_format.dumps(description))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # 1.x, or 0.x
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust panic does not derive from `Exception`.
        if "Unknown tokenizer version" in str(error):
            raise MissingLibraryError(
                f"The tokenizer was saved by a newer release than tokenizers "
                f"{tokenizers.__version__}: pip install --upgrade tokenizers"
            ) from None
        raise LFMMIError(
            f"tokenizers cannot load this tokenizer ({error!s:.200}). Save it again."
        ) from None


def _iterate_pipeline_stages(nodes: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """Yield each normaliser, pre-tokenizer and decoder in `nodes`, including nested ones."""
    for node in nodes:
        if isinstance(node, dict):
            yield from [node] if "type" in node else []
            yield from _iterate_pipeline_stages(list(node.values()))
        elif isinstance(node, list):
            yield from _iterate_pipeline_stages(node)
