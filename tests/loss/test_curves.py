"""The three curves against their definitions, and on extreme inputs."""

import math
import random

import pytest
import torch
from graph_cases import stack_curves
from oracles import (
    BackoffLMOracle,
    assert_gradients_close,
    assert_nearly_equal,
    assert_values_close,
    compute_bigram_curves,
    enumerate_curves,
    enumerate_token_sequences,
    generate_random_arpa,
)

from lfmmi_plugin import GraphCompiler, Lexicon, LFMMILoss, NgramLM, prefix_scores

# Shared prefixes, a repeated token, and two ways to spell "a b c" for the words "x y".
PRONUNCIATIONS = {
    "x": [["a"], ["a", "b"]],
    "y": [["b", "c"], ["c"]],
    "z": [["a", "a"], ["a"], ["c", "a"]],
}

pytestmark = pytest.mark.filterwarnings("ignore:Left out of the loss")


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("seed", range(5))
def test_curves_match_path_enumeration(write, order, seed):
    arpa = generate_random_arpa(
        random.Random(seed), ["a", "b", "c", "<unk>"], order, 0.1 + 0.2 * seed
    )
    lexicon = Lexicon(PRONUNCIATIONS)
    loss = LFMMILoss(GraphCompiler(lexicon, NgramLM.from_arpa(write(arpa))))
    texts = ["x y", "z z", "y", "x z y", "", "z x y y z x"]
    scores = 2 * torch.randn(len(texts), 5, 4, dtype=torch.float64)
    curves = stack_curves(loss(scores, [5] * len(texts), texts))
    for row, text in enumerate(texts):
        spellings = enumerate_token_sequences(PRONUNCIATIONS, text.split())
        expected = enumerate_curves(
            scores[row].tolist(), lexicon.units, BackoffLMOracle(arpa), spellings
        )
        assert_nearly_equal(curves[row], expected)


@pytest.mark.parametrize("order", [2, 3, 5])
def test_curves_with_estimated_lm_match_path_enumeration(tmp_path, order):
    lexicon = Lexicon(PRONUNCIATIONS)
    compiler = GraphCompiler.from_texts(["x y", "z z x", "y"], lexicon=lexicon, order=order)
    compiler.token_lm.to_arpa(tmp_path / "lm.arpa")
    lm = BackoffLMOracle((tmp_path / "lm.arpa").read_text())
    scores = torch.randn(1, 6, 4, dtype=torch.float64)
    spellings = enumerate_token_sequences(PRONUNCIATIONS, ["z", "x", "y"])
    expected = enumerate_curves(scores[0].tolist(), lexicon.units, lm, spellings)
    assert_nearly_equal(stack_curves(LFMMILoss(compiler)(scores, [6], ["z x y"]))[0], expected)


def test_ended_curve_equals_posterior_of_truncated_scores(compiler):
    loss, scores = LFMMILoss(compiler), 3 * torch.randn(1, 30, 5)
    ended = loss(scores, [30], ["go on no"]).curves.ended[0]
    truncated = [loss(scores[:, :t], [t], ["go on no"]).log_posterior for t in range(1, 31)]
    assert_nearly_equal(ended, torch.cat(truncated))
    assert ended[:6].tolist() == [-math.inf] * 6


def test_prefix_scores_of_compiled_graphs_match_curves(compiler):
    scores = torch.randn(1, 12, 5)
    numerator = prefix_scores(scores, [12], compiler.numerator("go on"))
    denominator = prefix_scores(scores, [12], [compiler.denominator])
    curves = LFMMILoss(compiler)(scores, [12], ["go on"]).curves
    assert_nearly_equal(curves.ended, numerator.ended - denominator.ended)
    assert_nearly_equal(curves.on_track, numerator.ongoing - denominator.ongoing)


def test_gradients_against_finite_differences(compiler):
    loss = LFMMILoss(compiler)

    def compute_outputs(scores):
        result = loss(scores, [8, 6], ["go on", "no"])
        return result.log_posterior, stack_curves(result).clamp(min=-1000)

    assert torch.autograd.gradcheck(compute_outputs, torch.randn(2, 8, 5).double().requires_grad_())


EXTREME_SCORES = {
    "flat": lambda: torch.zeros(200, 5),
    "times 50": lambda: 50 * torch.randn(200, 5),
    "times 5000": lambda: 5000 * torch.randn(200, 5),
    "offset by 1000": lambda: torch.randn(2000, 5) + 1000,
    "10,000 frames": lambda: (5 * torch.randn(10_000, 5)).log_softmax(-1),
    "float16": lambda: (20 * torch.randn(200, 5)).half(),
    "bfloat16": lambda: (20 * torch.randn(200, 5)).bfloat16(),
}


@pytest.mark.parametrize("name", EXTREME_SCORES)
@pytest.mark.parametrize("backend", ["cpu", pytest.param("k2", marks=pytest.mark.k2)])
def test_extreme_scores_against_float64(compiler, tmp_path, name, backend):
    compiler.token_lm.to_arpa(tmp_path / "lm.arpa")
    lm = BackoffLMOracle((tmp_path / "lm.arpa").read_text())
    frames = EXTREME_SCORES[name]().requires_grad_()
    words = random.Random(0).choices(["go", "no"], k=40)
    loss = LFMMILoss(compiler, backend=backend)
    curves = stack_curves(loss(frames[None], [len(frames)], [" ".join(words)]))[0]

    float64_frames = frames.detach().double().requires_grad_()
    expected = compute_bigram_curves(
        float64_frames, compiler.lexicon.units, lm, "".join(words).upper()
    )
    assert_values_close(curves, expected)
    assert curves.max() <= 0

    # Summing over all frames makes the numerator and denominator gradients large and nearly equal.
    grad_output = torch.rand_like(expected) * expected.isfinite()
    curves.backward(grad_output)
    expected.backward(grad_output)
    if frames.dtype == torch.float32:
        assert_gradients_close(frames.grad, float64_frames.grad)
    else:
        torch.testing.assert_close(frames.grad, float64_frames.grad.to(frames.dtype))
