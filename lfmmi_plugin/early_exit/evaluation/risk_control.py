"""Statistical tests of whether a budget holds on new data, given a validation set and a confidence.

An utterance of `n` words has `d` more errors with an exit than on the full clip. The budget holds
if `E[d] <= budget * E[n]`. The independent samples are utterances, not words, because one early
exit can delete many words at once.
"""

import math
from bisect import bisect_left
from statistics import NormalDist

import numpy as np

# The fraction of the wealth that the betting test stakes per utterance. High fractions have more
# power if added errors are rare or small, and low ones if many utterances show a small margin. The
# results are averaged. 1.0 counts twice, as it needs the fewest utterances if no error is added.
_BETTING_FRACTIONS = np.array([0.1, 0.3, 0.6, 0.8, 0.9, 1.0, 1.0])[:, None]
_MAX_UTTERANCES = 10**9


def compute_p_value(
    added_errors: np.ndarray, reference_lengths: np.ndarray, max_added_errors: int, budget: float
) -> float:
    """Return the p-value of the null hypothesis that a rule exceeds `budget`.

    Args:
        added_errors: `d` for each utterance.
        reference_lengths: `n` for each utterance.
        max_added_errors: the upper bound of `d`.
        budget: the permitted increase of the error rate.
    """
    (added_errors, reference_lengths), counts = np.unique(
        [added_errors, reference_lengths], axis=1, return_counts=True
    )
    return _compute_p_value_from_counts(
        added_errors, reference_lengths, counts, max_added_errors, budget
    )


def _compute_p_value_from_counts(
    added_errors: np.ndarray,
    reference_lengths: np.ndarray,
    counts: np.ndarray,
    max_added_errors: int,
    budget: float,
) -> float:
    if max_added_errors == 1 and (reference_lengths == 1).all():
        return _compute_binomial_cdf(int(counts[added_errors > 0].sum()), int(counts.sum()), budget)
    # Bet that each utterance adds at most `budget` errors per word. If the budget is exceeded on
    # average, the expected wealth does not grow. By Markov's inequality, the wealth then reaches
    # 1 / p with a probability of at most p.
    with np.errstate(divide="ignore"):
        log_wealth = (
            counts
            * np.log1p(
                _BETTING_FRACTIONS * (budget * reference_lengths - added_errors) / max_added_errors
            )
        ).sum(axis=1)
    return math.exp(min(math.log(len(_BETTING_FRACTIONS)) - np.logaddexp.reduce(log_wealth), 0.0))


def _compute_binomial_cdf(success_count: int, trial_count: int, probability: float) -> float:
    """Return P(at most `success_count` successes): the exact test for one-word utterances."""
    if not probability:
        return 1.0
    successes = np.arange(success_count)
    # The log ratios of successive terms of the sum.
    ratios = np.log((trial_count - successes) / (successes + 1) * probability / (1 - probability))
    return float(
        np.exp(trial_count * math.log1p(-probability) + np.append(0, ratios.cumsum())).sum()
    )


def compute_min_sample_size(
    reference_lengths: np.ndarray, max_added_errors: int, budget: float, confidence: float
) -> float:
    """Return the number of utterances needed to certify `budget` for a rule that adds no error.

    The utterance lengths are assumed to be distributed like `reference_lengths`.
    """
    distinct_lengths, counts = np.unique(reference_lengths, return_counts=True)

    def is_sufficient(utterance_count: int) -> bool:
        scaled_counts = counts * utterance_count / len(reference_lengths)
        return (
            _compute_p_value_from_counts(
                0 * distinct_lengths, distinct_lengths, scaled_counts, max_added_errors, budget
            )
            <= 1 - confidence
        )

    min_count = bisect_left(range(_MAX_UTTERANCES), True, key=is_sufficient)
    return min_count if min_count < _MAX_UTTERANCES else math.inf


def compute_min_budget(
    reference_lengths: np.ndarray, max_added_errors: int, confidence: float
) -> float:
    """Return the smallest budget that these utterances can certify, rounded up to 0.001."""

    def is_sufficient(per_mille: int) -> bool:
        return (
            compute_p_value(
                0 * reference_lengths, reference_lengths, max_added_errors, per_mille / 1000
            )
            <= 1 - confidence
        )

    return bisect_left(range(1000), True, key=is_sufficient) / 1000


def compute_mean_upper_bound(counts: np.ndarray, confidence: float | None) -> float:
    """Return an upper confidence bound on the mean of `counts`, by the normal approximation.

    If `confidence` is None, return the sample mean.
    """
    if confidence is None:
        return float(counts.mean())
    # All-zero counts have no variance, so even a few would certify any budget. With an extra count
    # of 1, their bound at a confidence of 0.9 is close to the binomial bound, 2.3 / n.
    counts = np.append(counts, 1)
    margin = NormalDist().inv_cdf(confidence) * counts.std()
    return float(counts.mean() + margin / math.sqrt(len(counts)))
