"""The speed of streaming, graph and LM building, alignment and n-best, through the public API."""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from batches import (
    build_compiler,
    build_subword_lexicon,
    load_phone_lexicon,
    load_transcripts,
    make_batch,
)
from common import describe_machine, measure_median_seconds

from lfmmi_plugin import (
    Decoder,
    ExitDecoder,
    GraphCompiler,
    HypothesisScorer,
    LFMMILoss,
    NgramLM,
    align,
)

FRAME_SHIFT = 0.03


def print_timing(
    label: str, function: Callable[[], object], round_count: int = 1, audio_seconds: float = 0
) -> None:
    (seconds,) = measure_median_seconds(round_count, lambda _: function())
    speed = f"{audio_seconds / seconds:,.0f} times real time" if audio_seconds else ""
    print(f"| {label} | {seconds * 1e3:,.1f} | {speed} |", flush=True)


def generate_scores(compiler: GraphCompiler, text: str) -> torch.Tensor:
    """Generate noisy scores, with three frames per phone and 0.5 s of silence at either end."""
    tokens = [unit for word in text.split() for unit in compiler.lexicon[word][0]]
    path = (
        [0] * 16 + [x for unit in tokens for x in (compiler.outputs.index(unit), 0, 0)] + [0] * 16
    )
    return (
        10 * torch.eye(compiler.num_outputs)[path] + torch.randn(len(path), compiler.num_outputs)
    ).log_softmax(1)


def time_streaming() -> None:
    """Stream 90 ms chunks on one thread, without an exit rule, so that every frame is searched."""
    train_texts, held_out = load_transcripts()
    commands = list(dict.fromkeys(" ".join(text.split()[:4]) for text in train_texts if text))[
        :1000
    ]
    grammar = GraphCompiler.from_grammar(commands, lexicon=load_phone_lexicon())
    lm = NgramLM.estimate(map(str.split, train_texts), 3, vocabulary=load_phone_lexicon())
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    for label, decoder, texts in [
        *(
            (f"{n} commands", ExitDecoder(grammar, None, grammar=commands[:n]), commands[:n][:20])
            for n in (10, 100, 300)
        ),
        ("1,000 commands", ExitDecoder(grammar, None), commands[::50]),
        ("1,000 commands, exact", ExitDecoder(grammar, None, beam=np.inf), commands[::50]),
        (
            "a trigram of 11,000 words",
            ExitDecoder(grammar, None, lm=lm, commit=0.99),
            held_out[:10],
        ),
    ]:
        clips = [generate_scores(grammar, text) for text in texts]

        def stream_clips(decoder: ExitDecoder = decoder, clips: list = clips) -> None:
            for clip in clips:
                stream = decoder.stream()
                for chunk in clip.split(3):
                    stream.feed(chunk)
                stream.finish()

        print_timing(f"Streaming, {label}", stream_clips, 3, FRAME_SHIFT * sum(map(len, clips)))
    torch.set_num_threads(thread_count)
    print_timing(
        "`from_grammar` and its `ExitDecoder`, 1,000 commands",
        lambda: ExitDecoder(GraphCompiler.from_grammar(commands, lexicon=load_phone_lexicon())),
    )
    print_timing("`ExitDecoder`, the trigram", lambda: ExitDecoder(grammar, lm=lm))


def time_building() -> None:
    held_out = load_transcripts()[1]
    words, rng = np.array(list(load_phone_lexicon()), object), np.random.default_rng(0)
    zipf = 1 / np.arange(3, len(words) + 3)
    sentences = words[rng.choice(len(words), (500_000, 20), p=zipf / zipf.sum())].tolist()
    print_timing(
        "`NgramLM.estimate`, a trigram from ten million words",
        lambda: NgramLM.estimate(sentences, 3),
    )
    lm = NgramLM.estimate(sentences[:100_000], 3)
    print_timing(f"`prune` of {lm} to a tenth", lambda: lm.prune(300_000))
    with tempfile.TemporaryDirectory() as directory:
        print_timing("`to_arpa` of the same", lambda: lm.to_arpa(Path(directory, "lm.arpa")))
    texts, word_pieces = list(map(" ".join, sentences[:100_000])), build_subword_lexicon(5000)
    print_timing(
        "`from_texts`, phone bigram, two million words",
        lambda: GraphCompiler.from_texts(texts, lexicon=load_phone_lexicon()),
    )
    print_timing(
        "`from_texts`, phone 4-gram, 54,000 words",
        lambda: build_compiler(load_phone_lexicon(), order=4),
    )
    print_timing("`from_texts`, 5,000 pieces, 54,000 words", lambda: build_compiler(word_pieces))
    print_timing(
        "A word bigram of 11,000 words as denominator",
        lambda: build_compiler(load_phone_lexicon(), level="word").denominator,
    )
    word_compiler, new_texts = build_compiler(load_phone_lexicon(), level="word"), iter(held_out)
    print_timing("One numerator under it", lambda: word_compiler.numerator(next(new_texts)), 50)


def time_searching() -> None:
    compiler = build_compiler(load_phone_lexicon())
    loss = LFMMILoss(compiler)
    lm = NgramLM.estimate(map(str.split, load_transcripts()[0]), 3, vocabulary=load_phone_lexicon())
    batch = make_batch(load_phone_lexicon(), [375] * 32, 10)
    long_batch = make_batch(load_phone_lexicon(), [15_000], 10)
    for name, inputs in ("B=32, T=375", batch), ("ten minutes", long_batch):
        arguments = (inputs.scores.detach(), inputs.lengths, inputs.texts)
        audio_seconds = 0.04 * int(inputs.lengths.sum())
        print_timing(f"`align`, {name}", lambda a=arguments: align(compiler, *a), 1, audio_seconds)
        print_timing(
            f"`occupancies`, {name}", lambda a=arguments: loss.occupancies(*a), 1, audio_seconds
        )
    (lattice,) = Decoder(compiler, lm).lattices(batch.scores[:1].detach(), [375])
    for count in 100, 10_000:
        print_timing(f"`nbest({count})` of {lattice}", lambda n=count: lattice.nbest(n))
    candidates = [best.text for best in lattice.nbest(100)]
    print_timing(
        "`HypothesisScorer`, 100 candidates, T=375",
        lambda: HypothesisScorer(compiler, batch.scores[0]).prefix_scores(candidates),
        3,
    )


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    print(f"{describe_machine()}\n| Work | ms | |\n|---|---|---|")
    time_streaming()
    time_building()
    time_searching()
