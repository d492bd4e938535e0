"""Fitting a `Calibration` to decoded words, and measuring the quality of their confidences."""

from collections.abc import Sequence

import kaldialign
import numpy as np

from ..lattice.confidence import Calibration

# Of the Gaussian prior on each weight, whose mean is the default `Calibration`.
_PRIOR_STANDARD_DEVIATIONS = 0.3, 0.07, 0.07, 0.3, 0.07, 0.3
_FOLD_COUNT = 5
_MAX_NEWTON_STEPS, _MIN_NEWTON_STEP = 100, 1e-7
_MIN_PROBABILITY = 1e-7  # as in sclite, so that one confident error does not make the NCE infinite


def mark_correct_words(reference: Sequence[str], words: Sequence[Sequence[str]]) -> np.ndarray:
    """Return for each of `words` whether all its symbols align with equal ones in `reference`."""
    symbols = [symbol for word in words for symbol in word]
    pairs = kaldialign.align(reference, symbols, "")
    is_error = [expected != symbol for expected, symbol in pairs if symbol]
    word_indices = np.repeat(np.arange(len(words)), np.array(list(map(len, words)), np.int64))
    return np.bincount(word_indices, is_error, len(words)) == 0


def compute_nce(confidences: np.ndarray, is_correct: np.ndarray) -> float | None:
    """Return the normalised cross-entropy, which is 1 at best and 0 for the best constant.

    It is undefined, and so None, unless there are both correct and incorrect words.
    """
    if is_correct.all() or not is_correct.any():
        return None

    def sum_log_likelihoods(probabilities: np.ndarray) -> float:
        likelihoods = np.where(is_correct, probabilities, 1 - probabilities)
        return float(np.log(np.maximum(likelihoods, _MIN_PROBABILITY)).sum())

    return 1 - sum_log_likelihoods(confidences) / sum_log_likelihoods(is_correct.mean())


def fit_logistic_weights(
    features: np.ndarray, is_correct: np.ndarray, means: np.ndarray, deviations: np.ndarray
) -> np.ndarray:
    """Return the MAP weights of a logistic regression with a Gaussian prior, by Newton's method."""
    signed_features, precisions = np.where(is_correct, 1, -1)[:, None] * features, deviations**-2.0

    def compute_loss(weights: np.ndarray) -> float:
        penalty = precisions @ (weights - means) ** 2 / 2
        return float(np.logaddexp(0, -signed_features @ weights).sum() + penalty)

    weights = means
    for _ in range(_MAX_NEWTON_STEPS):
        residuals = np.exp(-np.logaddexp(0, signed_features @ weights))
        hessian = (features.T * residuals * (1 - residuals)) @ features + np.diag(precisions)
        gradient = precisions * (weights - means) - residuals @ signed_features
        step, loss = np.linalg.solve(hessian, -gradient), compute_loss(weights)
        while abs(step).max() > _MIN_NEWTON_STEP and compute_loss(weights + step) > loss:
            step /= 2
        if abs(step).max() <= _MIN_NEWTON_STEP:
            break
        weights = weights + step
    return weights


def fit_calibration(features: np.ndarray, is_correct: np.ndarray) -> Calibration:
    """Fit the weights to words with `features`. Few words leave them near the defaults."""
    prior = np.array(Calibration()), np.array(_PRIOR_STANDARD_DEVIATIONS)
    return Calibration(*fit_logistic_weights(features, is_correct, *prior).tolist())


def cross_validate_confidences(
    features: np.ndarray, is_correct: np.ndarray, word_counts: Sequence[int]
) -> np.ndarray:
    """Return each word's confidence under a calibration that was fitted without its utterance.

    Args:
        features, is_correct: as for `fit_calibration`.
        word_counts: the number of words in each utterance. A fold is a run of consecutive
            utterances, so that sorting them by id keeps most speakers within one fold.
    """
    utterance_folds = np.arange(len(word_counts)) * _FOLD_COUNT // max(len(word_counts), 1)
    folds = np.repeat(utterance_folds, np.array(word_counts, np.int64))
    confidences = np.empty(len(folds))
    for fold in np.unique(folds):
        is_held_out = folds == fold
        calibration = fit_calibration(features[~is_held_out], is_correct[~is_held_out])
        confidences[is_held_out] = calibration.compute_confidences(features[is_held_out])
    return confidences
