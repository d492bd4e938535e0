"""Errors and speed on real speech, against pyctcdecode and flashlight-text, on one thread each.

Every decoder has its LM weight and word bonus tuned by the same search, on speakers that are not in
the evaluation set. All other options are defaults. Tuning the baselines takes about 20 minutes, so
the results are cached under `runs/`. Run it in `make test-k2`'s environment, after real_speech.py.
"""

import json
import logging
import statistics
import time
from functools import cache
from itertools import product

import ctc_baselines
import real_speech
import torch
import transformers
from common import describe_machine
from ctc_baselines import DecoderFactory
from real_speech import ScoredUtterance, count_word_errors

from lfmmi_plugin import Decoder, GraphCompiler, Lexicon, NgramLM

LM_WEIGHTS = 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8
WORD_BONUSES = -6.0, -4.5, -3.0, -1.5, 0.0, 1.5, 3.0, 4.5, 6.0
INITIAL_POINT = LM_WEIGHTS.index(0.7), WORD_BONUSES.index(0.0)
LFMMI = "ours"


def create_lfmmi_factory(compiler: GraphCompiler, lm: NgramLM) -> DecoderFactory:
    def create_decoder(lm_weight: float, word_bonus: float) -> ctc_baselines.DecodeFunction:
        decoder = Decoder(compiler, lm, lm_scale=lm_weight, word_penalty=word_bonus)
        return lambda utterances: [
            decoder.best_paths(scores[None], [len(scores)])[0].text for scores in utterances
        ]

    return create_decoder


def create_factories(with_novels: bool) -> dict[str, DecoderFactory]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_speech.MODEL_NAME)
    units = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    texts = list(map(" ".join, real_speech.read_sentences(with_novels=False)))
    compiler = GraphCompiler.from_texts(texts, lexicon=Lexicon.from_tokenizer(tokenizer))
    arpa = real_speech.prepare_trigram_file(with_novels)
    lm = NgramLM.from_arpa(arpa)
    words = [word for word in lm.words if set(word) <= set(units)]
    return {
        "pyctcdecode": ctc_baselines.create_pyctcdecode_factory(units, arpa),
        "flashlight, lexicon": ctc_baselines.create_flashlight_lexicon_factory(units, arpa, words),
        "flashlight, free": ctc_baselines.create_flashlight_lexicon_free_factory(
            units, real_speech.prepare_character_lm_file(with_novels)
        ),
        LFMMI: create_lfmmi_factory(compiler, lm),
        "greedy": ctc_baselines.create_greedy_factory(units),
    }


def tune_weights(factory: DecoderFactory, utterances: list[ScoredUtterance]) -> tuple[float, float]:
    """Hill-climb over the grid until none of the eight neighbours has fewer errors."""

    @cache
    def count_errors(point: tuple[int, int]) -> float:
        if not (0 <= point[0] < len(LM_WEIGHTS) and 0 <= point[1] < len(WORD_BONUSES)):
            return torch.inf
        decode = factory(LM_WEIGHTS[point[0]], WORD_BONUSES[point[1]])
        return count_word_errors(utterances, decode([utterance.scores for utterance in utterances]))

    point, best = None, INITIAL_POINT
    while best != point:
        point = best
        steps = product((0, -1, 1), repeat=2)
        best = min(((point[0] + i, point[1] + j) for i, j in steps), key=count_errors)
    return LM_WEIGHTS[best[0]], WORD_BONUSES[best[1]]


def load_or_tune_weights(
    key: str, factory: DecoderFactory, utterances: list[ScoredUtterance]
) -> tuple[float, float]:
    cache_path = real_speech.CACHE_DIRECTORY / "peers.json"
    cached = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    if key.startswith(LFMMI):
        return tune_weights(factory, utterances)
    if key not in cached:
        cached[key] = tune_weights(factory, utterances)
        cache_path.write_text(json.dumps(cached, indent=1))
    return cached[key]


def evaluate_decoders(
    condition: str, factories: dict[str, DecoderFactory], folds: list
) -> dict[str, tuple[float, float]]:
    """Return each decoder's WER and microseconds per frame. The timed calls are interleaved."""
    error_counts, seconds = dict.fromkeys(factories, 0), dict.fromkeys(factories, 0.0)
    for fold_index, (tuning, evaluation) in enumerate(folds):
        decoders = {
            name: factory(
                *load_or_tune_weights(f"{name} {condition} {fold_index}", factory, tuning)
            )
            for name, factory in factories.items()
        }
        for batch in (evaluation[i : i + 10] for i in range(0, len(evaluation), 10)):
            for name, decode in decoders.items():
                start = time.perf_counter()
                texts = decode([utterance.scores for utterance in batch])
                seconds[name] += time.perf_counter() - start
                error_counts[name] += count_word_errors(batch, texts)
    evaluation = [utterance for fold in folds for utterance in fold.evaluation]
    word_count = sum(len(utterance.text.split()) for utterance in evaluation)
    frame_count = sum(len(utterance.scores) for utterance in evaluation)
    return {
        name: (error_counts[name] / word_count, 1e6 * seconds[name] / frame_count)
        for name in factories
    }


def main() -> None:
    torch.set_num_threads(1)
    logging.getLogger("pyctcdecode").setLevel(logging.ERROR)
    factories_by_lm = {novels: create_factories(novels) for novels in (False, True)}
    baselines = [name for name in factories_by_lm[True] if name not in (LFMMI, "greedy")]
    print(describe_machine())
    print(f"| Speech, LM | Greedy | {' | '.join(baselines)} | Ours | Fewer errors |")
    gains = []
    for corpus, noisy, novels in product(("librispeech", "speechocean"), *[(False, True)] * 2):
        condition = f"{corpus}{', noisy' * noisy}{', novels' * novels}"
        results = evaluate_decoders(
            condition, factories_by_lm[novels], real_speech.build_folds(corpus, noisy)
        )
        wer, speed = results[LFMMI]
        gains.append(1 - wer / min(results[name][0] for name in baselines))
        cells = (f"{results[name][0]:.2%}, {results[name][1] / speed:.1f}x" for name in baselines)
        print(
            f"| {condition} | {results['greedy'][0]:.2%} | {' | '.join(cells)} "
            f"| {wer:.2%}, {speed:.1f} us a frame | {gains[-1]:.1%} |",
            flush=True,
        )
    print(f"Fewer errors than the best peer of each row, on average: {statistics.mean(gains):.1%}")


if __name__ == "__main__":
    main()
