"""A trigram of ten million n-grams over 200,000 words: loading it, and decoding with it.

The text is random, with Zipf's law for the words. kenlm loads the same ARPA file with its defaults.
The n-grams are shuffled, which is the worst case for `from_arpa`: toolkits do not write them in
trie order. It runs in the environment of `make test-k2`.
"""

import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import kenlm
import numpy as np
import torch
from common import describe_machine, measure_median_seconds

from lfmmi_plugin import Decoder, ExitDecoder, GraphCompiler, Lexicon, NgramLM
from lfmmi_plugin.language.formats.arpa_writer import write_arpa
from lfmmi_plugin.language.trie import Ngrams

WORD_COUNT, SENTENCE_COUNT = 200_000, 370_000


def call_and_print_time(name, function):
    start = time.perf_counter()
    result = function()
    print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)
    return result


def main() -> None:
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    unique_words = dict.fromkeys(
        "".join(rng.choice(letters, n)) for n in rng.integers(3, 12, 2 * WORD_COUNT)
    )
    words = np.array(list(unique_words)[:WORD_COUNT], dtype=object)
    zipf = 1 / np.arange(3, WORD_COUNT + 3)
    sentences = words[rng.choice(WORD_COUNT, (SENTENCE_COUNT, 17), p=zipf / zipf.sum())].tolist()
    print(describe_machine())
    lm = call_and_print_time(
        "Estimating", lambda: NgramLM.estimate(sentences, 3, vocabulary=[*words, "<unk>"])
    )
    print(lm)

    with tempfile.TemporaryDirectory() as directory:
        path, kenlm_config = Path(directory, "lm.arpa"), kenlm.Config()
        kenlm_config.show_progress, kenlm_config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
        shuffled = [
            Ngrams(*(array[order] for array in ngrams))
            for ngrams in lm.ngrams()[1:]
            for order in [rng.permutation(len(ngrams.scores))]
        ]
        call_and_print_time(
            "Writing", lambda: write_arpa(path, lm.words, [lm.ngrams()[0], *shuffled])
        )
        lfmmi_seconds, kenlm_seconds = measure_median_seconds(
            3, lambda _: NgramLM.from_arpa(path), lambda _: kenlm.Model(str(path), kenlm_config)
        )
        print(
            f"Loading: {lfmmi_seconds:.1f} s, against kenlm's {kenlm_seconds:.1f} s: "
            f"{lfmmi_seconds / kenlm_seconds:.2f} times"
        )
        tracemalloc.start()
        loaded = NgramLM.from_arpa(path)
        retained, peak = np.divide(tracemalloc.get_traced_memory(), len(loaded.trie.word) - 1)
        tracemalloc.stop()
        print(f"Bytes per n-gram: {retained:.1f} once loaded, {peak:.0f} at the peak")

    lexicon = Lexicon({word: [list(word)] for word in words})
    compiler = GraphCompiler.from_texts(map(" ".join, sentences[:1000]), lexicon=lexicon)
    decoder = call_and_print_time("Building the Decoder", lambda: Decoder(compiler, loaded))
    character_compiler = GraphCompiler.from_texts(map(" ".join, sentences[:1000]))
    ExitDecoder(character_compiler)  # Load the compiled kernels before timing.
    for max_ngrams in len(loaded.trie.word), 2_000_000:
        pruned = loaded.prune(max_ngrams)
        call_and_print_time(
            f"Building the ExitDecoder, {pruned}",
            partial(ExitDecoder, character_compiler, lm=pruned),
        )
    units = [unit for c in "".join(sentences[0]) for unit in (lexicon.units.index(c), 0)]
    scores = 8 * torch.eye(compiler.num_outputs)[units] + torch.randn(
        len(units), compiler.num_outputs
    )
    (seconds,) = measure_median_seconds(3, lambda _: decoder.lattices(scores[None], [len(units)]))
    print(f"Decoding: {len(units) / seconds:.0f} frames per second")


if __name__ == "__main__":
    main()
