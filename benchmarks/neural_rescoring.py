"""The WER and time of rescoring a trigram's output with a small causal LM, on speechocean762.

The LM scale and the word penalty are tuned on speakers that are not in the evaluation set.
"""

import time

import real_speech
import transformers
from common import describe_machine

from lfmmi_plugin import GraphCompiler, Lexicon, NeuralLM, NgramLM, TwoPassDecoder
from lfmmi_plugin.decoding.evaluation.error_rates import ErrorMetric
from lfmmi_plugin.decoding.evaluation.evaluator import DecodingEvaluator
from lfmmi_plugin.decoding.evaluation.sweep import (
    DEFAULT_LM_SCALE_FACTORS,
    DEFAULT_WORD_PENALTIES,
    LMWeights,
    LMWeightSweep,
)

NBEST = 20


def main() -> None:
    lexicon = Lexicon.from_tokenizer(
        transformers.AutoTokenizer.from_pretrained(real_speech.MODEL_NAME)
    )
    texts = map(" ".join, real_speech.read_sentences(with_novels=False))
    compiler = GraphCompiler.from_texts(texts, lexicon=lexicon)
    trigram = NgramLM.from_arpa(real_speech.prepare_trigram_file(with_novels=True))
    sweep = LMWeightSweep(
        LMWeights(1.0, 0.0), list(DEFAULT_LM_SCALE_FACTORS), list(DEFAULT_WORD_PENALTIES)
    )
    (fold,) = real_speech.build_folds("speechocean", noisy=False)
    print(f"{describe_machine()}\n| Second pass | WER | Seconds per utterance |")
    for name in None, "distilbert/distilgpt2":
        two_pass = TwoPassDecoder(compiler, trigram, name and NeuralLM(name), nbest=NBEST)
        start, results = time.perf_counter(), []
        for utterances in fold:
            evaluator = DecodingEvaluator(two_pass, ErrorMetric.wer, sweep)
            for i, utterance in enumerate(utterances):
                evaluator.update(
                    utterance.scores[None], [len(utterance.scores)], [utterance.text], [str(i)]
                )
            results.append(evaluator.compute())
        seconds = (time.perf_counter() - start) / sum(map(len, fold))
        rate = results[1].error_rates[sweep.grid.index(results[0].best_weights)]
        print(f"| {name} | {rate:.2%} | {seconds:.3f} |")


if __name__ == "__main__":
    main()
