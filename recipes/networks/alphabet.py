"""The units of a new output layer, and the check that an existing one suits the transcripts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain

from lfmmi_plugin import Lexicon
from lfmmi_plugin.language.characters import APOSTROPHES, list_case_variants
from lfmmi_plugin.language.normalization import TextNormalizer
from lfmmi_plugin.language.words import (
    collect_text_segments,
    format_first_items,
    is_unspaced_script,
    normalize_nfc,
)
from lfmmi_plugin.utils.validation import LFMMIError

_BLANK, _SEPARATOR = "<pad>", "|"  # the defaults of `Wav2Vec2CTCTokenizer`
# Ligatures, presentation forms, and full-width and half-width forms are variants of other letters.
_VARIANT_PATTERN = re.compile("[\ufb00-\uffef]+")
_EMOJI_MARKS = "\ufe0e\ufe0f\u20e3"
_MAX_MISSING_FRACTION = 0.25  # of the transcripts' letters
_MIN_WORD_FRACTION = 0.02  # A digit or an outer apostrophe is orthographic if this frequent.


def build_alphabet(texts: Collection[str]) -> list[str]:
    """Return the blank, the word separator unless `texts` are unspaced, and their characters.

    >>> build_alphabet(["Don\\u2019t [noise] go, 2!"])
    ['<pad>', '|', "'", 'd', 'g', 'n', 'o', 't']

    The letters are in lower case, unless most are in upper case. Digits are units only where they
    are part of the orthography, as tone numbers are.
    """
    # Normalising with all characters that may become units removes tags, as training will.
    segments, _ = collect_text_segments(texts)
    candidates = (
        _VARIANT_PATTERN.sub(lambda match: unicodedata.normalize("NFKC", match[0]), segment)
        for segment in segments
    )
    letters = _collect_letters([*candidates, "a"])  # A lexicon requires at least one letter.
    normalizer = _create_normalizer(Lexicon.from_tokenizer([_BLANK, _SEPARATOR, "'", *letters]))
    transcripts = list(map(normalizer.split_segments, texts))
    # Punctuation splits a segment into words, but is no space.
    _, is_unspaced = collect_text_segments(
        " ".join("".join(segment.words) for segment in transcript) for transcript in transcripts
    )
    transcript_words = [[word for x in segments for word in x.words] for segments in transcripts]
    words = list(chain.from_iterable(transcript_words))

    counts = Counter("".join(words))
    is_upper = sum(count * (x.isupper() - x.islower()) for x, count in counts.items()) > 0
    convert_case, has_dotless_i = str.upper if is_upper else str.lower, "\u0131" in counts
    characters = _collect_letters(
        next(x for x in list_case_variants(word, has_dotless_i) if x == convert_case(x))
        for word in set(words)
    )
    if not characters:
        raise LFMMIError(
            "the transcripts of data.train contain no letters, so the new output layer would have "
            "no units. Check data.train."
        )
    has_apostrophe = _has_orthographic_apostrophe(transcript_words)
    has_separator = not (is_unspaced and is_unspaced_script("".join(characters)))
    digits = _collect_orthographic_digits(words)
    return [_BLANK, *[_SEPARATOR] * has_separator, *["'"] * has_apostrophe, *digits, *characters]


def check_script(texts: Iterable[str], lexicon: Lexicon) -> None:
    """Raise if the pretrained model's `lexicon` lacks too many of the letters in `texts`."""
    words = chain.from_iterable(map(_create_normalizer(lexicon).split_text, texts))
    counts = Counter(filter(str.isalpha, "".join(words)))
    missing = {x: count for x, count in counts.most_common() if not lexicon.spellings(x)}
    if sum(missing.values()) > _MAX_MISSING_FRACTION * counts.total():
        raise LFMMIError(
            f"the units of model.name lack {sum(missing.values()) / counts.total():.0%} of the "
            f"letters in data.train, such as {format_first_items(list(missing))}. Set "
            "model.new_head=true to train a new output layer on the transcripts' characters."
        )


def _has_orthographic_apostrophe(transcript_words: Collection[list[str]]) -> bool:
    """Return whether any word has an inner apostrophe, or many have an outer one (a glottal stop).

    Quotation marks do not count, because their opening and closing counts in a transcript cancel.
    """
    if any(re.search(r"\S'\w", word) for word in set(chain.from_iterable(transcript_words))):
        return True
    unpaired_count = sum(
        abs(sum(word.startswith("'") - word.endswith("'") for word in words))
        for words in transcript_words
    )
    return unpaired_count >= _MIN_WORD_FRACTION * sum(map(len, transcript_words))


def _collect_orthographic_digits(words: Collection[str]) -> list[str]:
    """Return the sorted digits of the `words` that also have cased letters, if these are frequent.

    In Chinese, Japanese or Korean script, a digit next to a letter is an ordinary numeral.
    """
    mixed_words = [
        word
        for word in words
        if re.search(r"\d", word) and word.lower() != word.upper() and not is_unspaced_script(word)
    ]
    if len(mixed_words) < _MIN_WORD_FRACTION * len(words):
        return []
    return sorted(filter(str.isdecimal, set("".join(mixed_words))))


def _collect_letters(words: Iterable[str]) -> list[str]:
    """Return the distinct letters and marks of `words`, sorted."""
    characters = set("".join(map(normalize_nfc, words))) - {*APOSTROPHES, *_EMOJI_MARKS}
    return sorted(x for x in characters if unicodedata.category(x)[0] in "LM")


def _create_normalizer(lexicon: Lexicon) -> TextNormalizer:
    """Return a normaliser for `lexicon` that does not warn. The compiler reports the changes."""
    normalizer = TextNormalizer(lexicon)
    normalizer.has_reported = True
    return normalizer
