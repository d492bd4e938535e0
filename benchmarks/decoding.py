"""Decoding against kaldi-decoder, on one thread each.

Both decoders search the same lexicon, LM and CTC topology. kaldi-decoder gets them as one
determinised graph, whose construction is not timed. Each decoder runs at several beams, so that
speeds can be compared at equal WER.
"""

import tempfile
import time
from pathlib import Path

import kaldi_decoder
import kaldifst
from common import describe_machine, measure_median_seconds
from decoding_task import LM_SCALES, DecodingTask
from kaldi_graph import build_graph

from lfmmi_plugin import Decoder


def main() -> None:
    task = DecodingTask()
    compiler = task.compiler
    trigram = task.trigram
    scores = task.scores
    lengths = task.lengths
    print_row = task.print_timing_row
    with tempfile.TemporaryDirectory() as directory:
        graph, word_table = build_graph(task.lexicon, trigram, Path(directory))

    def decode_with_kaldi(decoder, lattice: bool) -> list[list[str]]:
        results = []
        for frames in task.utterances:
            decoder.decode(kaldi_decoder.DecodableCtc(frames.numpy()))
            _, path = decoder.get_raw_lattice() if lattice else decoder.get_best_path()
            path = kaldifst.shortest_path(path) if lattice else path
            results.append([word_table[i] for i in kaldifst.get_linear_symbol_sequence(path)[2]])
        return results

    print(f"{describe_machine()}, {sum(lengths)} frames, {trigram}")
    print("| Decoder | Beam | WER | Seconds |\n|---|---|---|---|")
    for beam in 6, 7, 8, 9, 10, 12:
        faster = kaldi_decoder.FasterDecoder(
            graph, kaldi_decoder.FasterDecoderOptions(beam=beam, max_active=5000)
        )
        config = kaldi_decoder.LatticeSimpleDecoderConfig(beam=beam, lattice_beam=beam / 2)
        simple = kaldi_decoder.LatticeSimpleDecoder(graph, config)
        lfmmi_decoder = Decoder(compiler, trigram, beam=beam)
        print_row("FasterDecoder", beam, lambda d=faster: decode_with_kaldi(d, lattice=False))
        print_row("best_paths", beam, lambda d=lfmmi_decoder: task.decode_best_words(d))
        print_row("LatticeSimpleDecoder", beam, lambda d=simple: decode_with_kaldi(d, lattice=True))
        print_row(
            "lattices",
            beam,
            lambda d=lfmmi_decoder: [x.best_words() for x in d.lattices(scores, lengths)],
        )

    start = time.perf_counter()
    decoder = Decoder(compiler, trigram, beam=12)
    print(f"Building the Decoder: {time.perf_counter() - start:.2f} s")

    def decode_and_sweep(scales: list[float]) -> None:
        for lattice in decoder.lattices(scores, lengths):
            rescored = lattice.rescore(task.fourgram)
            for scale in scales:
                rescored.best_words(lm_scale=scale)

    one_scale_seconds, ten_scale_seconds = measure_median_seconds(
        5, lambda _: decode_and_sweep([1.0]), lambda _: decode_and_sweep(LM_SCALES)
    )
    print(
        "Decoding at beam 12 and 4-gram rescoring: "
        f"ten scales cost {ten_scale_seconds / one_scale_seconds:.2f} times one"
    )


if __name__ == "__main__":
    main()
