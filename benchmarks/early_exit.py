"""The search for early exit on wav2vec 2.0's scores, with a trigram, on one thread."""

import math

import kaldialign
import numpy as np
import real_speech
import torch
import transformers
from common import describe_machine, measure_median_seconds

from lfmmi_plugin import Decoder, ExitDecoder, GraphCompiler, Lexicon, LFMMILoss, NgramLM
from lfmmi_plugin.decoding.evaluation.error_rates import ErrorMetric
from lfmmi_plugin.decoding.evaluation.evaluator import DecodingEvaluator
from lfmmi_plugin.decoding.evaluation.sweep import (
    DEFAULT_LM_SCALE_FACTORS,
    DEFAULT_WORD_PENALTIES,
    LMWeights,
    LMWeightSweep,
)
from lfmmi_plugin.decoding.two_pass import TwoPassDecoder
from lfmmi_plugin.early_exit.evaluation.evaluator import ExitEvaluator
from lfmmi_plugin.early_exit.rules import create_default_rules

FRAME_SHIFT, CHUNK_FRAMES = 0.02, 5  # seconds per frame, and frames per chunk of a stream


def make_batches(utterances):
    return [(utterance.scores[None], [len(utterance.scores)]) for utterance in utterances]


def decode_streaming(decoder, scores):
    stream = decoder.stream()
    for chunk in scores.split(CHUNK_FRAMES):
        stream.feed(chunk)
    return stream.finish()


def run_analysis(decoder, utterances, speech_ends=None):
    """Run `EarlyExitCallback`'s validation work, except drawing, with the five default rules."""
    evaluator, rules = ExitEvaluator(decoder, ErrorMetric.wer, 0.0), create_default_rules(True)
    for i, (batch, utterance) in enumerate(zip(make_batches(utterances), utterances, strict=True)):
        evaluator.update(*batch, [utterance.text], [str(i)], speech_ends=speech_ends)
    analysis = evaluator.compute()
    return analysis.compute_metrics(
        {name: analysis.tune_exit_rule(x, 0.01, 0.9) for name, x in rules.items()}
    )


def print_speed_row(compiler, lm, name, utterances):
    exit_decoder, decoder = (
        ExitDecoder(compiler, None, lm=lm, frame_shift=FRAME_SHIFT),
        Decoder(compiler, lm),
    )
    two_pass = TwoPassDecoder(compiler, lm)
    sweep = LMWeightSweep(LMWeights(1, 0), DEFAULT_LM_SCALE_FACTORS, DEFAULT_WORD_PENALTIES)

    def run_validation(_):
        evaluator = DecodingEvaluator(two_pass, ErrorMetric.wer, sweep)
        for i, (batch, utterance) in enumerate(
            zip(make_batches(utterances), utterances, strict=True)
        ):
            evaluator.update(*batch, [utterance.text], [str(i)])
        evaluator.compute()

    offline_seconds, stream_seconds, analysis_seconds, decoding_seconds = measure_median_seconds(
        3,
        lambda _: [exit_decoder.traces(*batch) for batch in make_batches(utterances)],
        lambda _: [decode_streaming(exit_decoder, utterance.scores) for utterance in utterances],
        lambda _: run_analysis(exit_decoder, utterances),
        run_validation,
    )
    audio_seconds, word_count = (
        FRAME_SHIFT * sum(len(x.scores) for x in utterances),
        count_words(utterances),
    )
    exit_texts = [exit_decoder.decide(*batch)[0].text for batch in make_batches(utterances)]
    decoder_texts = [decoder.best_paths(*batch)[0].text for batch in make_batches(utterances)]
    rates = (
        f"{real_speech.count_word_errors(utterances, x) / word_count:.1%}"
        for x in (exit_texts, decoder_texts)
    )
    speeds = (
        f"{audio_seconds / seconds:.0f}"
        for seconds in (offline_seconds, stream_seconds, analysis_seconds)
    )
    print(
        "",
        name,
        *speeds,
        f"{analysis_seconds / decoding_seconds:.1f}",
        *rates,
        "",
        sep=" | ",
        flush=True,
    )


def count_words(utterances):
    return sum(len(utterance.text.split()) for utterance in utterances)


def concatenate_utterances(utterances, minutes):
    """Concatenate `utterances`, cycling through them, to a duration of at least `minutes`."""
    repeated = utterances * 20
    end_frames = np.cumsum([len(utterance.scores) for utterance in repeated])
    selected = repeated[: np.searchsorted(end_frames, minutes * 60 / FRAME_SHIFT) + 1]
    scores = torch.cat([utterance.scores for utterance in selected])
    return real_speech.ScoredUtterance(
        "", " ".join(utterance.text for utterance in selected), scores
    )


def measure_long_speech(compiler, lm, utterances):
    """Repeat a one-minute passage, so that every minute has the same difficulty."""
    minute = concatenate_utterances(utterances, 1)
    passage_words, reference = minute.text.split(), minute.text.split() * 60
    for commit in None, 0.99:
        decoder = ExitDecoder(compiler, None, lm=lm, frame_shift=FRAME_SHIFT, commit=commit)
        hypothesis = decode_streaming(decoder, minute.scores.repeat(60, 1)).words
        errors, position = np.zeros(60), 0
        for reference_word, hypothesis_word in kaldialign.align(reference, hypothesis, ""):
            errors[min(position // len(passage_words), 59)] += reference_word != hypothesis_word
            position += bool(reference_word)
        rates = ", ".join(f"{errors[i] / len(passage_words):.1%}" for i in (0, 3, 29, 59))
        print(f"commit={commit}: WER in minutes 1, 4, 30 and 60: {rates}")

        short, long = concatenate_utterances(utterances, 6), concatenate_utterances(utterances, 60)
        scalars = run_analysis(decoder, [short], [math.nan])
        print(
            {name: round(scalars[name], 2) for name in ("stable_delay", "final_delay", "revisions")}
        )
        for label, run in {
            "A stream": lambda clip, decoder=decoder: decode_streaming(decoder, clip.scores),
            "The analysis": lambda clip, decoder=decoder: run_analysis(decoder, [clip], [math.nan]),
        }.items():
            six, sixty = measure_median_seconds(
                1, *(lambda _, x=x, run=run: run(x) for x in (short, long))
            )
            print(f"{label}: {six:.1f} s for six minutes, {sixty / six:.1f} times that for an hour")


def measure_overconfidence(compiler, lm, utterances):
    """Compare confidences with the loss's posterior, which is exact under a closed vocabulary."""
    decoder, exact = ExitDecoder(compiler, None, lm=lm, open_vocabulary=False), []
    loss = LFMMILoss(compiler.with_word_lm(lm))
    decisions = [decoder.decide(*batch)[0] for batch in make_batches(utterances)]
    with torch.no_grad():
        for batch, decision in zip(make_batches(utterances), decisions, strict=True):
            exact.append(loss(*batch, [decision.text]).log_posterior.exp().item())
    excess = np.array([decision.confidence for decision in decisions]) - exact
    is_known = np.array(
        [None not in map(lm.index, utterance.text.split()) for utterance in utterances]
    )
    for label, errors in ("without", excess[is_known]), ("with", excess[~is_known]):
        print(
            f"Confidence less the exact posterior, over {len(errors)} clips {label} unknown words: "
            f"{errors.mean():.3f} on average, and at most {errors.max():.3f}"
        )


def main() -> None:
    torch.set_num_threads(1)
    lexicon = Lexicon.from_tokenizer(
        transformers.AutoTokenizer.from_pretrained(real_speech.MODEL_NAME)
    )
    texts = map(" ".join, real_speech.read_sentences(with_novels=False))
    compiler = GraphCompiler.from_texts(texts, lexicon=lexicon)
    lm = NgramLM.from_arpa(real_speech.prepare_trigram_file(with_novels=True))
    print(describe_machine(), lm)
    print("| Speech | Whole clips | Stream | Analysis | Against decoding | WER | Decoder's |")
    clean = real_speech.load_utterances("librispeech", noisy=False)
    print_speed_row(compiler, lm, "LibriSpeech", clean)
    print_speed_row(
        compiler,
        lm,
        "LibriSpeech with noise",
        real_speech.load_utterances("librispeech", noisy=True),
    )
    print_speed_row(
        compiler, lm, "speechocean762", real_speech.load_utterances("test", noisy=False)
    )
    measure_long_speech(compiler, lm, clean)
    bigram = NgramLM.estimate(real_speech.read_sentences(with_novels=False), 2)
    measure_overconfidence(compiler, bigram, clean[::3])


if __name__ == "__main__":
    main()
