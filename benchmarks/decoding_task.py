"""Decoding 10,000 words with a trigram, on one thread.

The scores are synthetic: an alignment of each transcript, plus noise.
"""

import random
from collections import Counter
from collections.abc import Callable

import kaldialign
import torch
from common import load_cmudict, measure_median_seconds, read_librispeech_transcripts

from lfmmi_plugin import Decoder, GraphCompiler, Lexicon, NgramLM

WORD_COUNT, UTTERANCE_COUNT, PEAK, NOISE = 10_000, 100, 7.0, 2.25
LM_SCALES = [tenths / 10 for tenths in range(6, 16)]


def generate_noisy_scores(text: str, lexicon: Lexicon) -> torch.Tensor:
    """Generate scores for `text` with about three frames per phone, as at a 30 ms frame shift."""
    path = [0]
    for word in text.split():
        for token in random.choice(lexicon.spellings(word)):
            path += [token + 1] * random.randint(1, 2) + [0] * random.randint(1, 2)
    logits = NOISE * torch.randn(len(path), len(lexicon.units))
    logits[torch.arange(len(path)), path] += PEAK
    return logits.log_softmax(dim=1)


class DecodingTask:
    def __init__(self) -> None:
        random.seed(0)
        torch.manual_seed(0)
        torch.set_num_threads(1)
        cmudict = load_cmudict()
        texts = read_librispeech_transcripts("dev_clean", cmudict)
        texts += read_librispeech_transcripts("test_clean", cmudict)
        counts = Counter(word for text in texts for word in text.split())
        self.lexicon = lexicon = Lexicon(
            {word: cmudict[word] for word, _ in counts.most_common(WORD_COUNT)}
        )
        texts = [text for text in texts if text and all(word in lexicon for word in text.split())]
        random.shuffle(texts)
        self.references = texts[:UTTERANCE_COUNT]
        sentences = [text.split() for text in texts[UTTERANCE_COUNT:]]
        self.trigram, self.fourgram = (
            NgramLM.estimate(sentences, n, vocabulary=lexicon) for n in (3, 4)
        )
        self.compiler = GraphCompiler.from_texts(texts[UTTERANCE_COUNT:], lexicon=lexicon)
        self.utterances = [generate_noisy_scores(text, lexicon) for text in self.references]
        self.scores = torch.nn.utils.rnn.pad_sequence(self.utterances, batch_first=True)
        self.lengths = [len(scores) for scores in self.utterances]

    def decode_best_words(self, decoder: Decoder) -> list[list[str]]:
        return [best.words for best in decoder.best_paths(self.scores, self.lengths)]

    def print_timing_row(
        self, name: str, beam: float, decode: Callable[[], list[list[str]]], round_count: int = 3
    ) -> None:
        results = []
        (seconds,) = measure_median_seconds(round_count, lambda _: results.append(decode()))
        pairs = zip(map(str.split, self.references), results[0], strict=True)
        error_count = sum(kaldialign.edit_distance(*pair)["total"] for pair in pairs)
        wer = error_count / sum(len(text.split()) for text in self.references)
        print(f"| {name} | {beam} | {wer:.2%} | {seconds:.3f} |", flush=True)
