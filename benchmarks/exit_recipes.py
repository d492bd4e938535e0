"""Measurements beyond `results.json` for runs of `recipe=fsdd` and `recipe=an4_endpoint`.

python benchmarks/exit_recipes.py BUDGET RUN...
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr
from common import get_data_directory

from lfmmi_plugin.decoding.evaluation.error_rates import ErrorMetric
from lfmmi_plugin.early_exit.evaluation.evaluator import ExitEvaluator
from lfmmi_plugin.recipes.data.features import find_speech_end
from lfmmi_plugin.recipes.manifests import get_transcript, read_utterances
from lfmmi_plugin.recipes.trained import TrainedModel

SPLIT_COUNT = 200


def build_evaluator(model, path):
    cuts = read_utterances(path)
    features = list(map(model.extractor, cuts))
    evaluator = ExitEvaluator(model.exit_decoder(), ErrorMetric.wer, model.look_ahead)
    speech_ends = [
        find_speech_end(cut_features, model.extractor.frame_shift) for cut_features in features
    ]
    ids, durations = [cut.id for cut in cuts], [cut.duration for cut in cuts]
    evaluator.update(
        *model.scores(features), list(map(get_transcript, cuts)), ids, durations, speech_ends
    )
    return evaluator


def compute_added_error_rate(analysis, rule):
    error_rate = analysis.compute_operating_point(analysis.compute_exits(rule))[1]
    return error_rate - analysis.full_error_rate


def evaluate_random_splits(valid, test, rule, budget):
    """Resample validation sets from the pool of `valid` and `test`, and tune `rule` on each.

    The guarantee applies to the sampled population. A test set of a few hundred utterances adds
    sampling noise, so violations are counted on both the full pool and the held-out utterances.
    """
    pool, valid_count, rng = (
        valid.records + test.records,
        len(valid.records),
        np.random.default_rng(0),
    )
    test.records = pool
    pool_analysis, counts = test.compute(), {0.9: np.zeros(3, int), None: np.zeros(3, int)}
    for _ in range(SPLIT_COUNT):
        sampled = rng.choice(len(pool), valid_count)
        valid.records = [(str(i), pool[row][1]) for i, row in enumerate(sampled)]
        test.records = [pool[row] for row in np.setdiff1d(np.arange(len(pool)), sampled)]
        tuning_analysis, held_out_analysis = valid.compute(), test.compute()
        for confidence in counts:
            tuned_rule = tuning_analysis.tune_exit_rule(rule, budget, confidence)
            exceeded = (
                compute_added_error_rate(analysis, tuned_rule) > budget + 1e-9
                for analysis in (pool_analysis, held_out_analysis)
            )
            counts[confidence] += [tuned_rule is not None, *exceeded]
    for confidence, (exit_count, pool_violations, held_out_violations) in counts.items():
        print(
            f"  confidence={confidence}: {exit_count} of {SPLIT_COUNT} exit. "
            f"The budget is exceeded {pool_violations} times on the pool, "
            f"and {held_out_violations} times on the rest"
        )


def generate_non_speech(sampling_rate):
    """Generate non-speech clips of 0.3 to 2 s that no recipe has trained on, by category."""
    rng = np.random.default_rng(0)
    sample_counts = (rng.uniform(0.3, 2, 100) * sampling_rate).astype(int)
    clips = {"digital silence": [np.zeros(sample_count) for sample_count in sample_counts[:10]]}
    for name, power in ("white", 0), ("pink", 0.5), ("brown", 1):
        spectra = (np.fft.rfft(rng.normal(size=sample_count)) for sample_count in sample_counts)
        noises = (np.fft.irfft(x / np.arange(1, len(x) + 1) ** power) for x in spectra)
        clips[f"{name} noise"] = [x / x.std() * 10 ** rng.uniform(-4, -1.3) for x in noises]
    for name, directory in ("AN4", "an4/wav"), ("LibriSpeech", "librispeech"):
        paths = sorted((get_data_directory() / directory).rglob("*.flac"))
        pairs = zip(paths[:: max(len(paths) // len(sample_counts), 1)], sample_counts, strict=False)
        clips[f"{name}'s rooms"] = [
            extract_room_noise(path, sampling_rate, sample_count) for path, sample_count in pairs
        ]
    return clips


def extract_room_noise(path, sampling_rate, sample_count):
    """Extend the quietest 1/7 s of the recording `path` to `sample_count` by mirroring."""
    audio, file_rate = soundfile.read(path)
    audio = soxr.resample(audio, file_rate, sampling_rate)
    windows = np.lib.stride_tricks.sliding_window_view(audio, sampling_rate // 7)[
        :: sampling_rate // 50
    ]
    min_variance_window = windows[windows.var(axis=1).argmin()]
    return np.resize(np.append(min_variance_window, min_variance_window[::-1]), sample_count)


def main() -> None:
    budget = float(sys.argv[1])
    for run_directory in map(Path, sys.argv[2:]):
        model = TrainedModel.load(run_directory / "checkpoints/best.ckpt")
        valid, test = (
            build_evaluator(model, run_directory / f"data/{x}.jsonl.gz") for x in ("valid", "test")
        )
        rule, analysis = next(iter(model.exit_rules()[0].values())), test.compute()
        tuned_rule = valid.compute().tune_exit_rule(rule, budget, 0.9)
        exits = analysis.compute_exits(tuned_rule)
        added_error_rate = compute_added_error_rate(analysis, tuned_rule)
        print(
            f"{run_directory}: {tuned_rule} adds {added_error_rate:.2%}",
            analysis.compute_latencies(exits.times),
        )
        points = [
            analysis.compute_operating_point(exits) for _, exits in analysis.sweep_exit_rule(rule)
        ]
        # These points are read from the test set's frontier, so they are not tuned settings.
        for fraction in 0.5, 0.75:
            if candidates := [(saved, rate) for saved, rate in points if saved >= fraction]:
                print(
                    f"  WER {analysis.full_error_rate:.2%}, "
                    f"and {min(candidates)[1]:.2%} at {fraction:.0%} saved"
                )
        for min_confidence in 0, 0.9, 0.99:
            print(
                f"  With a confidence of at least {min_confidence}:",
                analysis.compute_rejection_rates(exits, min_confidence),
            )
        evaluate_random_splits(valid, test, rule, budget)

        decoder = model.exit_decoder()
        for name, clips in generate_non_speech(model.extractor.sampling_rate).items():
            features = [model.extractor.of_samples(x.astype(np.float32)) for x in clips]
            answers = [x for x in decoder.decide(*model.scores(features)) if x.words]
            exit_count = sum(x.exited for x in answers)
            print(f"  {name}: {len(answers)} of {len(clips)} get words, {exit_count} by an exit")


if __name__ == "__main__":
    main()
