"""Each feature through each interface, on one utterance, a typical batch, and ten times that.

The scores are wav2vec2's on LibriSpeech, and all options are at their defaults. "Ten times" is once
ten times as many utterances, and once utterances ten times as long. Times are per second of audio,
so a feature that scales linearly has similar values in all columns but the first. To run only some
rows, pass substrings of their names.
"""

import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
import transformers
from common import describe_machine, measure_median_seconds
from real_speech import MODEL_NAME, load_utterances, prepare_trigram_file, read_sentences
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import lfmmi_plugin as lfmmi

FRAME_SHIFT = 0.02
SIZES = {"One": (1, 1), "16": (16, 1), "160": (160, 1), "16, ten times as long": (16, 10)}


class Batch(NamedTuple):
    scores: torch.Tensor
    lengths: list[int]
    texts: list[str]


def make_batch(batch_size: int, clips_per_utterance: int) -> Batch:
    clips = load_utterances("librispeech", noisy=False) * 3
    groups = [
        clips[i * clips_per_utterance : (i + 1) * clips_per_utterance] for i in range(batch_size)
    ]
    scores = [torch.cat([clip.scores for clip in group]) for group in groups]
    texts = [" ".join(clip.text for clip in group) for group in groups]
    return Batch(pad_sequence(scores, batch_first=True), list(map(len, scores)), texts)


class PrecomputedScoresModel(pl.LightningModule):
    """A module that passes batches of precomputed scores to the loss."""

    def __init__(self, compiler: lfmmi.GraphCompiler) -> None:
        super().__init__()
        self.loss = lfmmi.LFMMILoss(compiler, frame_shift=FRAME_SHIFT)

    def validation_step(self, batch: Batch, _: int) -> None:
        self.loss(*batch)


def create_workloads(log_directory: str) -> dict[str, Callable[[Batch], object]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
    lexicon = lfmmi.Lexicon.from_tokenizer(tokenizer)
    texts = list(map(" ".join, read_sentences(False)))
    compiler, trigram_compiler = (
        lfmmi.GraphCompiler.from_texts(texts, lexicon=lexicon, order=order) for order in (2, 3)
    )
    lm, large_lm = (
        lfmmi.NgramLM.from_arpa(prepare_trigram_file(novels)) for novels in (False, True)
    )
    loss, decoder = lfmmi.LFMMILoss(compiler), lfmmi.Decoder(compiler, lm)
    exit_decoder = lfmmi.ExitDecoder(compiler, None, lm=lm, commit=0.99)

    def create_training_step(
        step_compiler: lfmmi.GraphCompiler = compiler, **options: Any
    ) -> Callable:
        step_loss = lfmmi.LFMMILoss(step_compiler, **options)
        return lambda b: step_loss(b.scores.clone().requires_grad_(), *b[1:]).loss.backward()

    def create_two_pass_step(method: str) -> Callable:
        two_pass_decoder = lfmmi.TwoPassDecoder(compiler, lm, large_lm, method=method)
        return lambda b: [final.best_path() for _, final in two_pass_decoder(*b[:2])]

    def compute_word_scores(batch: Batch) -> None:
        result = loss(*batch)
        for row in range(len(batch.texts)):
            result.word_scores(row)

    def decode_streaming(batch: Batch) -> None:
        for scores, length in zip(*batch[:2], strict=True):
            exit_stream = exit_decoder.stream()
            for chunk in scores[:length].split(5):
                exit_stream.feed(chunk)
            exit_stream.finish()

    def create_validation_step(callback: pl.Callback) -> Callable:
        trainer_options = {"enable_progress_bar": False, "enable_checkpointing": False}
        logger, model = (
            pl.loggers.TensorBoardLogger(log_directory),
            PrecomputedScoresModel(compiler),
        )
        trainer = pl.Trainer(
            accelerator="cpu", callbacks=[callback], logger=logger, **trainer_options
        )
        return lambda b: trainer.validate(model, DataLoader([b], batch_size=None), verbose=False)

    return {
        "Training step": create_training_step(),
        "Training step, trigram": create_training_step(trigram_compiler),
        "Training step, `ctc_weight`": create_training_step(ctc_weight=0.3),
        "Training step, `boost`": create_training_step(boost=0.1),
        "The loss without a gradient": lambda b: loss(*b).curves,
        "`occupancies`": lambda b: loss.occupancies(*b),
        "`word_scores`": compute_word_scores,
        "`align`": lambda b: lfmmi.align(compiler, *b),
        "`Decoder.best_paths`": lambda b: decoder.best_paths(*b[:2]),
        "`Decoder.lattices`": lambda b: decoder.lattices(*b[:2]),
        **{
            f"`TwoPassDecoder`, {x}": create_two_pass_step(x)
            for x in ("lattice", "nbest", "posterior")
        },
        "`ExitDecoder.decide`": lambda b: exit_decoder.decide(*b[:2]),
        "`ExitDecoder.stream`": decode_streaming,
        "Validation with `PrefixCurveCallback`": create_validation_step(
            lfmmi.PrefixCurveCallback()
        ),
        "Validation with `RescoringCallback`": create_validation_step(
            lfmmi.RescoringCallback(lm=lm, rescore_lm=large_lm)
        ),
        "Validation with `EarlyExitCallback`": create_validation_step(
            lfmmi.EarlyExitCallback(lm=lm, look_ahead=0.0)
        ),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    batches = [make_batch(*size) for size in SIZES.values()]
    print(f"{describe_machine()}\n| ms per second of audio | {' | '.join(SIZES)} |\n{'|---' * 5}|")
    with tempfile.TemporaryDirectory() as log_directory:
        for name, run in create_workloads(log_directory).items():
            if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
                times = measure_median_seconds(
                    1, *(lambda _, b=b, run=run: run(b) for b in batches)
                )
                costs = (
                    1e3 * t / (FRAME_SHIFT * sum(b.lengths))
                    for t, b in zip(times, batches, strict=True)
                )
                print(f"| {name} | {' | '.join(f'{cost:.3g}' for cost in costs)} |", flush=True)
