"""Validation and merging of lexicon entries."""

from collections.abc import Iterable, Mapping, Sequence

from ..utils.validation import LFMMIError, validate_float
from .units import BLANK
from .words import BOS, EOS, format_first_items, is_word, normalize_nfc

MAX_PRONUNCIATIONS = 10_000  # per word


def merge_entries(
    pronunciations: Mapping[str, Iterable[Sequence[str]]],
    probabilities: Mapping[str, Sequence[float]],
) -> dict[str, dict[tuple[str, ...], float]]:
    """Return a mapping from each word to its distinct pronunciations and their probabilities."""
    if not isinstance(pronunciations, Mapping):
        raise LFMMIError(
            "pronunciations must be a mapping of words, not "
            f"{type(pronunciations).__name__}. For a file, use Lexicon.from_file."
        )
    if unlisted_words := [word for word in probabilities if word not in pronunciations]:
        raise LFMMIError(
            f"probabilities has words without pronunciations: {format_first_items(unlisted_words)}."
        )
    entries: dict[str, dict[tuple[str, ...], float]] = {}
    for word, variants in pronunciations.items():
        if word in (BOS, EOS):
            continue
        validated_variants = _validate_pronunciations(word, variants)
        weights = probabilities.get(word, [1.0] * len(validated_variants))
        if not isinstance(weights, Sequence) or len(weights) != len(validated_variants):
            raise LFMMIError(
                f"probabilities[{word!r}] must have length {len(validated_variants)} (one "
                f"per pronunciation), not {weights!r:.60}."
            )
        entry = entries.setdefault(normalize_nfc(word), {})
        for units, weight in zip(validated_variants, weights, strict=True):
            if weight != 1:
                weight = validate_float(f"A probability of {word!r}", weight, minimum=0)
            entry[units] = max(entry.get(units, 0.0), weight)
    return entries


def _validate_pronunciations(word: str, variants: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    if not is_word(word):
        raise LFMMIError(
            f"{word!r} is not a valid word: use strings without white space. "
            "In YAML, put yes, no, on, off and numbers in quotes."
        )
    variants = list(variants)
    if not variants or any(isinstance(units, str) or not len(units) for units in variants):
        raise LFMMIError(
            f"pronunciations[{word!r}] must be a list of pronunciations, each a list of at "
            f"least one unit, such as [['K', 'AE', 'T']]. Found {variants!r:.60}."
        )
    if len(variants) > MAX_PRONUNCIATIONS:
        raise LFMMIError(
            f"pronunciations[{word!r}] has {len(variants):,} entries. Keep at most the "
            f"{MAX_PRONUNCIATIONS:,} most probable."
        )
    return [tuple(units) for units in variants]


def require_unit_names(names: Iterable[object]) -> None:
    """Raise `LFMMIError` if any of `names` is reserved or cannot be stored in an LM file."""
    for name in names:
        if not is_word(name) or name in (BLANK, BOS, EOS):
            raise LFMMIError(
                f"{name!r} is not a valid unit name. Use a string without white space, "
                f"other than {BLANK}, {BOS} and {EOS}."
            )
