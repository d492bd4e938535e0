"""The normalised cross-entropy (NCE) of decoded words' confidences, against other measures.

Each cell has the NCE of a measure as it is, and after a logistic fit on other speakers of the
corpus. `--fit-defaults` instead prints the default `Calibration`, from tuning speakers without
LibriSpeech. Each argument is the output directory of a recipe, whose model is then included.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import harper_valley_speech
import numpy as np
import real_speech
import torch
import transformers
from real_speech import Fold, ScoredUtterance

from lfmmi_plugin import Decoder, GraphCompiler, Lexicon, NgramLM
from lfmmi_plugin.decoding.evaluation import calibration
from lfmmi_plugin.decoding.lattice.confidence import CONFIDENCE_BEAM, Calibration
from lfmmi_plugin.language.vocabulary import build_word_loop_lm
from lfmmi_plugin.recipes.manifests import get_transcript, read_utterances
from lfmmi_plugin.recipes.trained import TrainedModel

BASELINES = "Lattice posterior", "Maximum probability", "Entropy"
TSALLIS_ALPHA = 0.33  # NeMo's default
WEAK_PRIOR_DEVIATION = 10.0


class Condition(NamedTuple):
    name: str
    decoder: Decoder
    folds: list[Fold]


class DecodedWords(NamedTuple):
    is_correct: np.ndarray  # (N,)
    features: np.ndarray  # (N, weights of `Calibration`)
    confidences: np.ndarray  # (N,)
    baselines: np.ndarray  # (N, len(BASELINES))


def iterate_wav2vec2_conditions() -> Iterator[Condition]:
    lexicon = Lexicon.from_tokenizer(
        transformers.AutoTokenizer.from_pretrained(real_speech.MODEL_NAME)
    )
    compiler = GraphCompiler(lexicon, build_word_loop_lm(lexicon.tokens))
    lms = {
        "book": NgramLM.from_arpa(real_speech.prepare_trigram_file(with_novels=False)),
        "bank": NgramLM.estimate(harper_valley_speech.read_training_sentences(), 3),
    }

    @cache
    def create_decoder(lm_name: str | None, **options: float) -> Decoder:
        return Decoder(compiler, lms.get(lm_name), lattice_beam=CONFIDENCE_BEAM, **options)

    segments = map(harper_valley_speech.load_segments, ("validation", "test"))
    harper_valley_fold = Fold(*([ScoredUtterance(*x[:3]) for x in split] for split in segments))
    for corpus, folds, lm_name, other_lm_name in (
        ("LibriSpeech", real_speech.build_folds("librispeech", False), "book", "bank"),
        ("LibriSpeech with noise", real_speech.build_folds("librispeech", True), "book", "bank"),
        ("speechocean762", real_speech.build_folds("speechocean", False), "book", "bank"),
        ("Harper Valley", [harper_valley_fold], "bank", "book"),
    ):
        decoders = {
            "no LM": create_decoder(None, lm_scale=0.0),
            "trigram at scale 0.3": create_decoder(lm_name, lm_scale=0.3),
            "trigram at scale 1": create_decoder(lm_name, lm_scale=1.0),
            "closed vocabulary": create_decoder(lm_name, open_vocabulary=False),
            "closed, other domain": create_decoder(other_lm_name, open_vocabulary=False),
        }
        for name, decoder in decoders.items():
            yield Condition(f"{corpus}, {name}", decoder, folds)


def iterate_recipe_conditions(directory: Path) -> Iterator[Condition]:
    model = TrainedModel.load(directory / "checkpoints/best.ckpt")

    def score_split(split: str) -> list[ScoredUtterance]:
        cuts = read_utterances(directory / f"data/{split}.jsonl.gz")
        scores = (model.scores([model.extractor(cut)])[0][0] for cut in cuts)
        return [
            ScoredUtterance("", get_transcript(cut), x) for cut, x in zip(cuts, scores, strict=True)
        ]

    folds = [Fold(score_split("valid"), score_split("test"))]
    words = sorted(model.compiler.lexicon)
    lms = {
        "word loop": None,
        "n-gram": min(directory.glob("lm/*.arpa")),
        "a tenth of the words missing": build_word_loop_lm(sorted(set(words) - set(words[::10]))),
    }
    for name, lm in lms.items():
        decoder = Decoder(model.compiler, lm, open_vocabulary=False, lattice_beam=CONFIDENCE_BEAM)
        yield Condition(f"{directory.name}, {name}", decoder, folds)


def compute_nemo_confidences(scores: torch.Tensor, times: list, blank: int) -> np.ndarray:
    """Return two of NeMo's measures for each word, from the word's frames that are not blank.

    These are the product of the normalised maximum probabilities, and the minimum of the
    exponentially normalised Tsallis entropies, as in its `asr_confidence_utils.py`.
    """
    probabilities, unit_count = scores.double().softmax(dim=1).numpy(), scores.shape[1]
    maxima = (probabilities.max(axis=1) * unit_count - 1) / (unit_count - 1)
    floor = math.exp((1 - unit_count ** (1 - TSALLIS_ALPHA)) / (1 - TSALLIS_ALPHA))
    negentropies = (1 - (probabilities**TSALLIS_ALPHA).sum(axis=1)) / (1 - TSALLIS_ALPHA)
    entropy_confidences = (np.exp(negentropies) - floor) / (1 - floor)
    rows = []
    for start, end in times:
        frames = np.arange(int(start), int(end))
        if (is_token := probabilities[frames].argmax(axis=1) != blank).any():
            frames = frames[is_token]
        rows.append((maxima[frames].prod(), entropy_confidences[frames].min()))
    return np.reshape(rows, (-1, 2))


def decode_words(decoder: Decoder, utterances: list[ScoredUtterance]) -> DecodedWords:
    rows = []
    for _, text, scores in utterances:
        (lattice,) = decoder.lattices(scores[None], [len(scores)])
        (arcs,), _ = lattice.best_arcs_at([lattice.scales[1:]])
        (best,) = lattice.hypotheses_of([arcs])
        (uncalibrated,) = replace(lattice, calibration=None).hypotheses_of([arcs])
        nemo = compute_nemo_confidences(scores, best.times, decoder.compiler.lexicon.blank)
        rows.append(
            DecodedWords(
                calibration.mark_correct_words(text.split(), [[word] for word in best.words]),
                lattice.compute_word_features(arcs),
                np.array(best.confidences),
                np.column_stack([uncalibrated.confidences, nemo]),
            )
        )
    return concatenate_words(rows)


def concatenate_words(parts: list[DecodedWords]) -> DecodedWords:
    return DecodedWords(*map(np.concatenate, zip(*parts, strict=True)))


def fit_and_apply(tuning: DecodedWords, evaluation: DecodedWords) -> np.ndarray:
    """Return the (N, 4) confidences of `evaluation` after a fit: each baseline's, then ours."""

    def compute_features(probabilities: np.ndarray) -> np.ndarray:
        clipped = probabilities.clip(1e-7, 1 - 1e-7)
        return np.column_stack([np.ones(len(clipped)), np.log(clipped / (1 - clipped))])

    columns, prior = [], (np.zeros(2), np.full(2, WEAK_PRIOR_DEVIATION))
    for fitted, held_out in zip(tuning.baselines.T, evaluation.baselines.T, strict=True):
        weights = calibration.fit_logistic_weights(
            compute_features(fitted), tuning.is_correct, *prior
        )
        columns.append(1 / (1 + np.exp(-compute_features(held_out) @ weights)))
    fit = calibration.fit_calibration(tuning.features, tuning.is_correct)
    return np.column_stack([*columns, fit.compute_confidences(evaluation.features)])


def format_row(condition: Condition) -> str:
    evaluations = [decode_words(condition.decoder, fold.evaluation) for fold in condition.folds]
    tunings = evaluations[::-1]  # With two folds, each evaluation set tunes the other.
    if len(condition.folds) == 1:
        tunings = [decode_words(condition.decoder, condition.folds[0].tuning)]
    fitted = np.concatenate(list(map(fit_and_apply, tunings, evaluations)))
    words = concatenate_words(evaluations)
    raw, is_wrong = np.column_stack([words.baselines, words.confidences]), ~words.is_correct
    cells = [
        ", ".join(
            f"{calibration.compute_nce(x[:, i], words.is_correct) or math.nan:.2f}"
            for x in (raw, fitted)
        )
        for i in range(raw.shape[1])
    ]
    overconfident_counts = (raw[is_wrong] > 0.9).sum(axis=0)
    return (
        f"| {condition.name} | {is_wrong.sum()} of {len(is_wrong):,} | {' | '.join(cells)} "
        f"| {overconfident_counts[0]}, {overconfident_counts[-1]} |"
    )


def fit_defaults(conditions: list[Condition]) -> Calibration:
    """Fit the weights to the tuning sets, with `lm_weight` fixed at 0."""
    words = concatenate_words(
        [
            decode_words(condition.decoder, condition.folds[0].tuning)
            for condition in conditions
            if not condition.name.startswith("LibriSpeech")
        ]
    )
    prior = np.zeros(5), np.full(5, WEAK_PRIOR_DEVIATION)
    weights = calibration.fit_logistic_weights(words.features[:, :-1], words.is_correct, *prior)
    return Calibration(*weights.round(2).tolist(), lm_weight=0.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit-defaults", action="store_true")
    parser.add_argument("recipe_directories", nargs="*", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    conditions = list(iterate_wav2vec2_conditions())
    for directory in arguments.recipe_directories:
        conditions += iterate_recipe_conditions(directory)
    if arguments.fit_defaults:
        print(fit_defaults(conditions))
        return
    print(
        f"| Speech, search | Wrong words | {' | '.join(BASELINES)} | Ours "
        "| Wrong and over 0.9: posterior, ours |"
    )
    for condition in conditions:
        print(format_row(condition), flush=True)


if __name__ == "__main__":
    main()
