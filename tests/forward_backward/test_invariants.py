"""Invariants that hold for every topology, denominator and backend."""

import itertools
import math

import pytest
import torch
from oracles import (
    BackoffLMOracle,
    assert_gradients_close,
    assert_nearly_equal,
    assert_values_close,
    compute_alignment_weights,
    compute_log,
    enumerate_token_sequences,
)
from word_lm_cases import LEXICON, WordLMCase

from lfmmi_plugin import GraphCompiler, LFMMILoss
from lfmmi_plugin.graphs.topology import TOPOLOGIES

pytestmark = [
    pytest.mark.filterwarnings("ignore:Left out of the loss"),
    pytest.mark.parametrize("topology", TOPOLOGIES),
]
# The topologies that `oracles.py` and `word_lm_cases.py` implement, in `WordLMCase`'s order.
ORACLE_TOPOLOGIES = ["ctc", "hmm", "chain"]


@pytest.fixture(params=["native", pytest.param("k2", marks=pytest.mark.k2)])
def run_loss(request, backend, device):
    """A function that runs a loss on the tested backend, returning result, curves and gradient."""

    def run_loss(compiler, scores, lengths, texts, **options):
        options = {"backend": backend if request.param == "native" else "k2"} | options
        leaf = scores.to(device).clone().requires_grad_()
        result = LFMMILoss(compiler, reduction="sum", ctc_warmup=0, **options)(leaf, lengths, texts)
        result.loss.backward()
        curves = [result.curves.ended, result.curves.on_track, result.curves.predictive]
        return result, torch.stack(curves, dim=1).detach().cpu(), leaf.grad.cpu()

    return run_loss


@pytest.fixture
def has_oracle(topology):
    if topology not in ORACLE_TOPOLOGIES:
        pytest.skip("the oracles lack this topology, so only test_topologies.py enumerates it")


@pytest.mark.usefixtures("has_oracle")
@pytest.mark.parametrize("has_fillers", [False, True])
def test_token_level_curves_equal_their_definitions(run_loss, topology, has_fillers, tmp_path):
    options = {"silence": "S", "end_token": True} if has_fillers else {}
    texts, ending = ["x w", "z", "w w", ""], ("<eou>",) * has_fillers
    compiler = GraphCompiler.from_texts(texts, lexicon=LEXICON, topology=topology, **options)
    compiler.token_lm.to_arpa(tmp_path / "lm.arpa")
    lm = BackoffLMOracle((tmp_path / "lm.arpa").read_text())
    tokens = ["a", "b", "S"][: 2 + has_fillers]
    unit_indices = {token: compiler.outputs.index(token) for token in (*tokens, *ending)}
    scores = 2 * torch.randn(4, compiler.num_outputs).double()
    _, curves, _ = run_loss(compiler, scores.expand(4, -1, -1), [4] * 4, texts)

    def compute_prefix_weight(u):
        lm_tokens = ["</s>" if token == "<eou>" else token for token in u]
        return 0.0 if "</s>" in lm_tokens[:-1] else lm.compute_prefix_probability(lm_tokens, tokens)

    def compute_sentence_weight(u):
        return (
            compute_prefix_weight(u) * (u[-1:] == ending)
            if has_fillers
            else compute_prefix_weight((*u, "</s>"))
        )

    choices = {**LEXICON, "pause": [[], ["S"]] if has_fillers else [[]], "end": [ending]}
    for t, (row, text) in itertools.product(range(4), enumerate(texts)):
        acoustic = compute_alignment_weights(scores[: t + 1].tolist(), topology, unit_indices)
        slots = ["pause", *(slot for word in text.split() for slot in (word, "pause")), "end"]
        spellings = enumerate_token_sequences(choices, slots)
        prefixes = [(w, w[:i]) for w in spellings for i in range(len(w) + 1)]
        ongoing, ended = (
            sum(f(u) * a for u, a in acoustic.items())
            for f in (compute_prefix_weight, compute_sentence_weight)
        )
        expected = (
            sum(compute_sentence_weight(w) * acoustic[w] for w in spellings) / ended,
            sum(compute_prefix_weight(u) * acoustic[u] for u in {u for _, u in prefixes}) / ongoing,
            sum(compute_sentence_weight(w) * acoustic[u] for w, u in prefixes) / ongoing,
        )
        assert_values_close(curves[row, :, t], list(map(compute_log, expected)))


@pytest.mark.usefixtures("has_oracle")
@pytest.mark.parametrize("variant", [0, 7])  # an n-gram; a grammar with silence and an end token
def test_word_level_curves_equal_their_definitions(run_loss, topology, variant, tmp_path):
    case = WordLMCase(3 * variant + ORACLE_TOPOLOGIES.index(topology), tmp_path)
    sentences = case.sentences[1:4]
    batch, texts = case.scores.expand(3, -1, -1), map(" ".join, sentences)
    _, curves, _ = run_loss(case.compiler, batch, [4] * 3, list(texts))
    for t in range(4):
        expected = case.compute_expected_curves(t + 1, sentences)
        assert_values_close(
            curves[:, :, t], [list(map(compute_log, expected[words])) for words in sentences]
        )


def test_gradients_equal_finite_differences(run_loss, topology):
    compiler = GraphCompiler.from_texts(["x w", "z"], lexicon=LEXICON, topology=topology)
    scores = torch.randn(1, 5, compiler.num_outputs).double()
    _, _, gradient = run_loss(compiler, scores, [5], ["x w"], prefix_weight=2.0)
    perturbations = 1e-4 * torch.eye(scores.numel()).double().reshape(-1, *scores.shape[1:])

    def compute_losses(batch):
        curves = LFMMILoss(compiler)(batch, [5] * len(batch), ["x w"] * len(batch)).curves
        return -curves.ended[:, -1] - 2 * curves.predictive.mean(dim=1)

    assert_gradients_close(
        gradient.flatten(),
        (compute_losses(scores + perturbations) - compute_losses(scores - perturbations)) / 2e-4,
    )


def test_invariance_to_order_padding_offsets_and_future_frames(run_loss, topology):
    compiler = GraphCompiler.from_texts(["x w", "z"], lexicon=LEXICON, topology=topology)
    scores = 5 * torch.randn(4, 7, compiler.num_outputs).double()
    lengths, texts = [4, 7, 1, 0], ["x", "z w", "z z", "w"]
    result, curves, gradient = run_loss(compiler, scores, lengths, texts, prefix_weight=1.0)
    assert result.feasible.tolist() == [True, True, False, False]
    assert 0 <= result.loss < math.inf
    assert (curves <= 0).all()
    # The paths of `predictive` are a subset of the paths of `on_track`.
    assert (curves[:, 2] <= curves[:, 1] + 1e-6).all()
    assert not gradient[2:].any()
    assert not gradient[0, 4:].any()
    assert_gradients_close(gradient.sum(dim=2), torch.zeros(4, 7))

    transformed = scores[[1, 0]] + 1000 * torch.randn(2, 7, 1)
    transformed[1, 4:] = math.nan
    _, transformed_curves, transformed_gradient = run_loss(
        compiler, transformed, [3, 4], texts[1::-1], prefix_weight=1.0
    )
    assert_values_close(transformed_curves[1], curves[0])
    assert_values_close(transformed_curves[0, :, :3], curves[1, :, :3])
    assert_gradients_close(transformed_gradient[1], gradient[0])


def test_predictive_sums_to_one_over_a_grammar(run_loss, topology):
    texts = ["x", "y", "w w", "z w"]
    compiler = GraphCompiler.from_grammar(texts, lexicon=LEXICON, topology=topology)
    scores = 4 * torch.randn(1, 5, compiler.num_outputs).expand(4, -1, -1)
    _, curves, _ = run_loss(compiler, scores, [5] * 4, texts)
    assert_nearly_equal(curves[:, 2].logsumexp(dim=0), torch.zeros(5))
