"""Baseline decoders for a pretrained CTC model, behind one interface.

A `DecoderFactory` maps an LM weight and a word bonus to a function from scores to texts.
Beams are each library's defaults, and for flashlight the defaults of torchaudio's wrapper.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import pyctcdecode
import torch
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

DecodeFunction = Callable[[Sequence[torch.Tensor]], list[str]]
DecoderFactory = Callable[[float, float], DecodeFunction]

BLANK, SEPARATOR = "<pad>", "|"
LN_10 = 2.302585  # flashlight weights log10 probabilities


def _collapse_path(units: list[str], path: torch.Tensor) -> str:
    collapsed = (units[unit_index] for unit_index in path.unique_consecutive().tolist())
    return "".join(unit for unit in collapsed if unit != BLANK).replace(SEPARATOR, " ")


def create_greedy_factory(units: list[str]) -> DecoderFactory:
    return lambda *_: (
        lambda utterances: [_collapse_path(units, x.argmax(dim=1)) for x in utterances]
    )


def create_pyctcdecode_factory(units: list[str], arpa: Path) -> DecoderFactory:
    decoder = pyctcdecode.build_ctcdecoder(units, str(arpa))

    def create_decoder(lm_weight: float, word_bonus: float) -> DecodeFunction:
        def decode_utterances(utterances: Sequence[torch.Tensor]) -> list[str]:
            decoder.reset_params(alpha=lm_weight, beta=word_bonus)
            return [decoder.decode(scores.numpy()) for scores in utterances]

        return decode_utterances

    return create_decoder


def _build_flashlight_options(units: list[str], lm_weight: float) -> dict:
    return {
        "beam_size": 50,
        "beam_size_token": len(units),
        "beam_threshold": 50,
        "lm_weight": lm_weight * LN_10,
        "log_add": False,
        "criterion_type": flashlight.CriterionType.CTC,
    }


def _decode_best(decoder, scores: torch.Tensor):
    return decoder.decode(scores.data_ptr(), *scores.shape)[0]


def create_flashlight_lexicon_factory(
    units: list[str], arpa: Path, words: list[str]
) -> DecoderFactory:
    """Return a factory of flashlight decoders whose lexicon is the LM's `words`."""
    dictionary, separator = Dictionary([*words, "<unk>"]), units.index(SEPARATOR)
    lm, trie = KenLM(str(arpa), dictionary), flashlight.Trie(len(units), separator)
    for i, word in enumerate(words):
        trie.insert([*map(units.index, word), separator], i, lm.score(lm.start(False), i)[1])
    trie.smear(flashlight.SmearingMode.MAX)

    def create_decoder(lm_weight: float, word_bonus: float) -> DecodeFunction:
        options = flashlight.LexiconDecoderOptions(
            word_score=word_bonus,
            unk_score=-torch.inf,
            sil_score=0,
            **_build_flashlight_options(units, lm_weight),
        )
        decoder = flashlight.LexiconDecoder(
            options, trie, lm, separator, units.index(BLANK), len(words), [], False
        )
        return lambda utterances: [
            " ".join(words[i] for i in _decode_best(decoder, scores).words if i >= 0)
            for scores in utterances
        ]

    return create_decoder


def create_flashlight_lexicon_free_factory(units: list[str], arpa: Path) -> DecoderFactory:
    """Return a factory of lexicon-free flashlight decoders, with the character n-gram `arpa`."""
    lm, blank = KenLM(str(arpa), Dictionary(units)), units.index(BLANK)

    def create_decoder(lm_weight: float, word_bonus: float) -> DecodeFunction:
        options = flashlight.LexiconFreeDecoderOptions(
            sil_score=word_bonus, **_build_flashlight_options(units, lm_weight)
        )
        decoder = flashlight.LexiconFreeDecoder(options, lm, units.index(SEPARATOR), blank, [])
        return lambda utterances: [
            _collapse_path(units, torch.tensor(_decode_best(decoder, scores).tokens))
            for scores in utterances
        ]

    return create_decoder
