"""Tests of certifying that an error budget holds on new data."""

import math

import numpy as np
import pytest
from synthetic_scores import build_letter_compiler, create_spike_scores
from toy_model import ToyModel, create_loader, create_trainer, create_utterance

from lfmmi_plugin import EarlyExitCallback, ExitDecoder, Patience, PosteriorThreshold
from lfmmi_plugin.decoding.evaluation.error_rates import ErrorMetric
from lfmmi_plugin.early_exit.evaluation.evaluator import ExitEvaluator
from lfmmi_plugin.early_exit.evaluation.risk_control import (
    compute_mean_upper_bound,
    compute_p_value,
)


@pytest.mark.parametrize(("max_length", "deleted_words"), [(1, 1), (12, 1), (12, 4), (12, 12)])
def test_false_certification_rate_is_within_significance_level(max_length, deleted_words):
    """The bound holds for any number of words that one exit deletes."""
    rng, budget, pass_count = np.random.default_rng(deleted_words), 0.01, 0
    for _ in range(1000):
        reference_lengths = rng.integers(1, max_length + 1, 600)
        is_truncated = rng.random(600) < budget * (max_length + 1) / 2 / deleted_words
        pass_count += (
            compute_p_value(deleted_words * is_truncated, reference_lengths, max_length, budget)
            <= 0.1
        )
    assert pass_count <= 100


def test_one_word_utterances_use_the_binomial_test():
    added_errors = np.array([1, 1, -1] + [0] * 417)
    expected = sum(math.comb(420, k) * 0.015**k * 0.985 ** (420 - k) for k in range(3))
    assert compute_p_value(added_errors, np.ones(420, int), 1, 0.015) == pytest.approx(expected)


@pytest.mark.parametrize("utterance_count", [10, 100, 1000])
def test_upper_bound_of_zero_counts_matches_binomial_bound(utterance_count):
    expected = 1 - 0.1 ** (1 / utterance_count)
    assert compute_mean_upper_bound(np.zeros(utterance_count, int), 0.9) == pytest.approx(
        expected, rel=0.03
    )
    assert compute_mean_upper_bound(np.zeros(utterance_count, int), None) == 0


def test_sweep_cache_is_not_reused_after_rule_is_garbage_collected():
    evaluator = ExitEvaluator(ExitDecoder(build_letter_compiler()), ErrorMetric.wer, 0.0)
    evaluator.update(*create_spike_scores(build_letter_compiler(), "go"), ["go"], ["a"])
    analysis = evaluator.compute()
    for curve in ["predictive", "ended"] * 10:
        assert analysis.sweep_exit_rule(Patience(curve=curve))[0][0].curve == curve


def run_validation(compiler, output_directory, texts, rule=None, initial_logit=8.0, **options):
    callback = EarlyExitCallback(rule, grammar=sorted(set(texts)), look_ahead=0, **options)
    utterances = [create_utterance(str(i), text) for i, text in enumerate(texts)]
    (logged,) = create_trainer(output_directory, callback).validate(
        ToyModel(compiler, initial_logit=initial_logit), create_loader(utterances, 50)
    )
    return callback.rule, logged


def test_small_validation_set_warns_with_required_size(compiler, tmp_path):
    """0.95 ** 44 is above 0.1, and 0.95 ** 45 is below."""
    texts = ["go", "no"] * 23
    with pytest.warns(UserWarning, match=r"44 validation.* at least 45 similar.* at least 0\.051"):
        rule, logged = run_validation(compiler, tmp_path, texts[:44], error_budget=0.05)
    assert (rule, logged["val_exit/audio_saved"]) == (None, 0)
    assert "val_exit/threshold" not in logged

    rule, logged = run_validation(compiler, tmp_path, texts[:45], error_budget=0.05)
    assert logged["val_exit/wer"] == 0 < logged["val_exit/audio_saved"]
    assert rule.threshold == pytest.approx(logged["val_exit/threshold"])


def test_long_utterance_or_zero_budget_prevents_certification(compiler, tmp_path):
    with pytest.warns(UserWarning, match="so no rule exits"):
        assert not run_validation(
            compiler, tmp_path, ["go"] * 44 + ["no no no"], error_budget=0.05
        )[0]
    with pytest.warns(UserWarning, match="infinitely many"):
        assert not run_validation(compiler, tmp_path, ["go", "no"], error_budget=0)[0]


@pytest.mark.parametrize("confidence", [None, 0.9])
def test_threshold_that_never_fires_is_not_selected(compiler, tmp_path, confidence):
    inactive_rule = PosteriorThreshold() & Patience(50)
    options = {"error_budget": 0.2, "confidence": confidence}
    rule, logged = run_validation(compiler, tmp_path, ["go", "no"] * 10, inactive_rule, **options)
    assert (rule, logged["val_exit/never_fired"]) == (None, 1)
    assert "val_exit/threshold" not in logged
