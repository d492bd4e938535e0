"""Fine-tune wav2vec 2.0 on speechocean762 with LF-MMI and with CTC, and compare their errors.

Both use `recipe=speechocean`, and differ only in the loss. Each is decoded with the recipe's
trigram, and with one from 100 times as much text. Finished runs under `runs/` are reused.
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import kaldialign
import numpy as np
from common import get_data_directory
from real_speech import read_sentences

from lfmmi_plugin import NgramLM
from lfmmi_plugin.recipes import speechocean
from lfmmi_plugin.recipes.manifests import read_utterances

OUTPUT_DIRECTORY = Path("runs/benchmarks/versus_ctc")
SEEDS = 0, 1, 2
CTC_OVERRIDES = [
    "lfmmi.loss.mmi_weight=0",
    "lfmmi.loss.ctc_weight=1",
    "lfmmi.loss.acoustic_scale=null",
]
LOSSES = {"ctc": CTC_OVERRIDES, "recipe": []}
DECODERS = {"test": "The recipe's LM", "test/large": "The large LM"}  # by tag prefix
RESAMPLE_COUNT = 10_000


def prepare_large_lm(splits: dict[str, list]) -> Path:
    """Estimate a trigram on LibriSpeech, novels and the training set, without evaluation texts."""
    if not (path := OUTPUT_DIRECTORY / "large.arpa").exists():
        evaluation_texts = {supervision.text for supervision in splits["valid"] + splits["test"]}
        texts = read_sentences(with_novels=True) + [
            supervision.text.split() for supervision in splits["train"]
        ]
        NgramLM.estimate([x for x in texts if " ".join(x) not in evaluation_texts], 3).to_arpa(path)
    return path


def train_model(loss: str, seed: int, lm: Path) -> Path:
    if not ((run_directory := OUTPUT_DIRECTORY / f"{loss}{seed}") / "results.json").exists():
        large_lm_callback = f"{{_target_: lfmmi_plugin.RescoringCallback, name: large, lm: {lm}}}"
        options = [
            *("recipe=speechocean", f"data.root={get_data_directory() / 'speechocean762'}"),
            *(
                f"out={run_directory}",
                f"seed={seed}",
                f"data.cache={OUTPUT_DIRECTORY / 'features'}",
                "model.export=null",
            ),
            *(
                f"+lfmmi.callbacks.large={large_lm_callback}",
                f"+lfmmi.callbacks.large.output_dir={run_directory}",
            ),
        ]
        command = [sys.executable, "-m", "lfmmi_plugin.recipes.cli.train"]
        subprocess.run([*command, *options, *LOSSES[loss]], check=True)
    return run_directory


def count_errors_by_speaker(hypothesis_path: Path, references: list) -> np.ndarray:
    hypotheses = {
        name: words for name, *words in map(str.split, hypothesis_path.read_text().splitlines())
    }
    errors = Counter()
    for supervision in references:
        errors[supervision.speaker] += kaldialign.edit_distance(
            supervision.text.split(), hypotheses[supervision.id]
        )["total"]
    return np.array(list(errors.values()))


def format_error_reduction(lfmmi_errors: np.ndarray, ctc_errors: np.ndarray) -> str:
    """Format the relative error reduction and its 95% bootstrap interval.

    Both arguments are (seeds, speakers) error counts. Each resample draws the same speakers for
    both systems, and the seeds independently.
    """
    rng, (seed_count, speaker_count) = np.random.default_rng(0), lfmmi_errors.shape
    sampled_speakers = rng.integers(speaker_count, size=(RESAMPLE_COUNT, 1, speaker_count))
    totals = [
        errors[
            rng.integers(seed_count, size=(RESAMPLE_COUNT, seed_count, 1)), sampled_speakers
        ].sum(axis=(1, 2))
        for errors in (lfmmi_errors, ctc_errors)
    ]
    low, high = np.quantile(1 - totals[0] / totals[1], [0.025, 0.975])
    return f"{1 - lfmmi_errors.sum() / ctc_errors.sum():.1%} ({low:.1%} to {high:.1%})"


def read_splits() -> dict[str, list]:
    """Return the supervisions of each split."""
    speechocean.prepare(OUTPUT_DIRECTORY / "data", get_data_directory() / "speechocean762")
    return {
        name: [
            cut.supervisions[0]
            for cut in read_utterances(OUTPUT_DIRECTORY / f"data/{name}.jsonl.gz")
        ]
        for name in ("train", "valid", "test")
    }


def main() -> None:
    lm = prepare_large_lm(splits := read_splits())
    runs = {loss: [train_model(loss, seed, lm) for seed in SEEDS] for loss in LOSSES}
    for loss, run_directories in runs.items():
        results = [
            json.loads((run_directory / "results.json").read_text())
            for run_directory in run_directories
        ]
        for tag in "val/wer", "val/greedy_wer", "test/wer", "test/large/wer", "test/greedy_wer":
            rates = [result[tag] for result in results]
            print(f"{loss:6} {tag:16} {np.mean(rates):.2%} ", *(f"{x:.2%}" for x in rates))
    for tag, name in DECODERS.items():
        file = f"{tag.replace('/', '_')}.hyp"
        errors = {
            loss: np.stack(
                [
                    count_errors_by_speaker(run_directory / file, splits["test"])
                    for run_directory in run_directories
                ]
            )
            for loss, run_directories in runs.items()
        }
        reduction = format_error_reduction(errors["recipe"], errors["ctc"])
        print(f"{name}: {reduction} fewer errors than CTC")


if __name__ == "__main__":
    main()
