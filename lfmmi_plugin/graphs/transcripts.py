"""Derivation of the lexicon's word list and of the token LM from training transcripts."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import cycle, islice
from typing import Any

from ..language.counting import BOS_ID, EOS_ID, WordIds
from ..language.estimation import estimate_ngrams
from ..language.lexicon import Lexicon, UnspellableWordError
from ..language.ngram import NgramLM
from ..language.words import collect_text_segments, require_list, to_code_points
from ..utils.validation import LFMMIError
from .token_table import ABSENT_TOKEN, TokenTable, validate_lexicon

_TEXTS_PER_CHUNK = 256


def prepare_lexicon(
    texts: Iterable[Any], lexicon: Lexicon | None, silence: str | None
) -> tuple[list[str], Lexicon, str | None]:
    """Return `texts` as a list, with the lexicon and the silence unit to compile them with.

    The default lexicon has the characters of `texts` as units. An open-vocabulary lexicon is
    returned with the words of `texts` listed, so that a decoder can output them.
    """
    require_list(texts, "texts", "transcripts")
    texts = list(texts)
    if lexicon is None:
        return texts, Lexicon.from_characters(texts), silence
    segments, is_unspaced = collect_text_segments(texts)
    if validate_lexicon(lexicon).written is None:
        lexicon.normalizer.collect_words(texts, segments)  # to report the changes to all texts
        return texts, lexicon, silence
    if is_unspaced:
        lexicon, silence = make_separator_optional(lexicon, silence)
    return texts, lexicon.list_words_of(texts, segments), silence


def make_separator_optional(lexicon: Lexicon, silence: str | None) -> tuple[Lexicon, str | None]:
    """Return the lexicon and the silence unit for transcripts in a script without spaces.

    A tokenizer has a separator even for Chinese. Each character is still a word, and the separator
    is optional between any two words, like silence.
    """
    if lexicon.separator is None or len(lexicon):
        return lexicon, silence
    return Lexicon(lexicon, spaces=False), silence or lexicon.word_end


def estimate_word_lm(texts: Iterable[str], lexicon: Lexicon, order: int) -> NgramLM:
    """Estimate a word n-gram LM over `lexicon` from `texts`, skipping unspellable words."""

    def list_known_words(text: str) -> list[str]:
        try:
            return lexicon.known_words(text)
        except UnspellableWordError:
            return [word for word in lexicon.split(text) if not lexicon.is_unspellable(word)]

    return NgramLM.estimate(map(list_known_words, texts), order, vocabulary=lexicon)


def estimate_token_lm(texts: Iterable[str], token_table: TokenTable, order: int) -> NgramLM:
    """Estimate a token n-gram LM from `texts`. Every token gets a non-zero probability."""
    ids = WordIds(token_table.tokens)
    spelled_texts = _spell_texts(
        texts, token_table, [chr(ids[token]) for token in token_table.tokens]
    )
    chunks = iter(lambda: "".join(islice(spelled_texts, _TEXTS_PER_CHUNK)), "")
    return NgramLM(*estimate_ngrams(map(to_code_points, chunks), ids, order))


def _spell_texts(texts: Iterable[str], token_table: TokenTable, codes: list[str]) -> Iterator[str]:
    """Yield the tokens of each of `texts`, between sentence markers.

    Without alignments, the spoken pronunciations and silences are unknown. So the occurrences of a
    word cycle through its variants. Unspellable words are skipped.

    Each token is encoded as its character in `codes`, because strings join far faster than lists.
    """
    lexicon = token_table.lexicon
    silences = [""] if token_table.silence == ABSENT_TOKEN else [codes[token_table.silence], ""]

    @cache
    def get_variant_cycle(word: str) -> Iterator[str]:
        variants = [()] if lexicon.is_unspellable(word) else lexicon.spell_transcript_word(word)
        spellings = ["".join(codes[token] for token in variant) for variant in variants]
        return cycle([spelling + silence for silence in silences for spelling in spellings])

    for (index, text), silence in zip(enumerate(texts), cycle(silences)):
        try:
            tokens = silence + "".join(map(next, map(get_variant_cycle, lexicon.split(text))))
        except LFMMIError as error:
            raise LFMMIError(f"texts[{index}]: {error}") from None
        if (
            token_table.separator != ABSENT_TOKEN
            and (separator := codes[token_table.separator]) in tokens
        ):
            tokens = _vary_separators(tokens, separator, index)
        yield chr(BOS_ID) + tokens + chr(EOS_ID)


def _vary_separators(tokens: str, separator: str, text_index: int) -> str:
    """Vary the separators in `tokens` by `text_index`, so that the LM covers every convention."""
    if text_index % 2:  # Half of the texts lack the final separator.
        tokens = "".join(tokens.rsplit(separator, 1))
    if text_index % 8 == 2:  # An eighth of the texts have a doubled separator.
        tokens = tokens.replace(separator, 2 * separator, 1)
    if text_index % 8 == 5:  # An eighth of the texts have a leading separator.
        tokens = separator + tokens
    return tokens
