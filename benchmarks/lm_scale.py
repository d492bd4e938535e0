"""WER against the LM scale for wav2vec 2.0, a CTC-trained model: the basis of `Decoder`'s default.

Each corpus has validation speakers, on which the default was chosen, and other speakers for the
test. The network's scores are cached under `runs/`. Pass "validation" or "test" to run only that.
"""

import sys
from collections.abc import Iterator

import harper_valley_speech
import real_speech
import torch
import transformers
from real_speech import ScoredUtterance, count_word_errors

from lfmmi_plugin import Decoder, GraphCompiler, Lexicon, NgramLM

LM_SCALES = 0.2, 0.3, 0.4, 0.5, 0.7, 1.0, 1.4
TINY_LM_STRIDE = 20  # About 270 sentences, as when the LM comes from a small training set.


def iterate_conditions(split: str) -> Iterator[tuple[str, list[ScoredUtterance], NgramLM]]:
    """Yield the name, utterances and trigram of each combination of a corpus and an LM."""
    small_lm, large_lm = (
        NgramLM.from_arpa(real_speech.prepare_trigram_file(novels)) for novels in (False, True)
    )
    tiny_lm = NgramLM.estimate(real_speech.read_sentences(with_novels=False)[::TINY_LM_STRIDE], 3)
    for name, corpus, noisy in (
        ("LibriSpeech", "librispeech", False),
        ("LibriSpeech with noise", "librispeech", True),
        ("speechocean762", "speechocean", False),
    ):
        fold = real_speech.build_folds(corpus, noisy)[0]
        utterances = fold.tuning if split == "validation" else fold.evaluation
        yield f"{name}, tiny LM", utterances, tiny_lm
        yield f"{name}, small LM", utterances, small_lm
        yield f"{name}, large LM", utterances, large_lm
    sentences = harper_valley_speech.read_training_sentences()
    utterances = [ScoredUtterance(*x[:3]) for x in harper_valley_speech.load_segments(split)]
    yield "Harper Valley, small LM", utterances, small_lm
    yield "Harper Valley, in-domain LM", utterances, NgramLM.estimate(sentences, 3)


def main() -> None:
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_speech.MODEL_NAME)
    texts = list(map(" ".join, real_speech.read_sentences(with_novels=False)))
    compiler = GraphCompiler.from_texts(texts, lexicon=Lexicon.from_tokenizer(tokenizer))
    for split in sys.argv[1:] or ("validation", "test"):
        print(f"| {split} | Words | Greedy | {' | '.join(map(str, LM_SCALES))} |")
        for name, utterances, lm in iterate_conditions(split):
            scores = [utterance.scores for utterance in utterances]
            hypotheses = [[tokenizer.decode(x.argmax(dim=1).tolist()) for x in scores]]
            for scale in LM_SCALES:
                decoder = Decoder(compiler, lm, lm_scale=scale)
                hypotheses.append([decoder.best_paths(x[None], [len(x)])[0].text for x in scores])
            word_count = sum(len(utterance.text.split()) for utterance in utterances)
            cells = (f"{count_word_errors(utterances, x) / word_count:.1%}" for x in hypotheses)
            print(f"| {name} | {word_count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
