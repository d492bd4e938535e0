"""Accepted types of `lengths`, and scores of excessive magnitude."""

import math

import pytest
import torch

from lfmmi_plugin import HypothesisScorer, LFMMILoss


class FakeDeviceTensor(torch.Tensor):
    """A tensor that NumPy cannot read, like a tensor on a GPU."""

    def __array__(self, *_, **__):
        raise TypeError("Use Tensor.cpu() to copy the tensor to host memory first.")


@pytest.mark.parametrize("tensor_type", [torch.Tensor, FakeDeviceTensor])
def test_lengths_can_be_a_list_of_tensors(compiler, tensor_type):
    scores, loss = torch.randn(2, 9, compiler.num_outputs), LFMMILoss(compiler)
    lengths = [torch.tensor(length).as_subclass(tensor_type) for length in (9, 7)]
    assert loss(scores, lengths, ["go", "no"]).loss == loss(scores, [9, 7], ["go", "no"]).loss


def test_scorer_and_loss_reject_the_same_score_magnitudes(compiler):
    scores = torch.randn(9, compiler.num_outputs)
    with pytest.raises(ValueError, match="the utterance: the total score exceeds"):
        HypothesisScorer(compiler, scores + 1e20)
    scores[:, compiler.outputs.index("G")] = -1e30
    scorer = HypothesisScorer(compiler, scores)
    with pytest.raises(ValueError, match="the total score exceeds"):
        LFMMILoss(compiler)(scores[None], [9], ["go"])
    with pytest.raises(ValueError, match="candidate 1: the total score exceeds"):
        scorer.log_posteriors(["no", "go"])
    scores[:, compiler.outputs.index("G")] = -math.inf
    expected = [scorer.log_posteriors(["no"]).item(), -math.inf]
    actual = HypothesisScorer(compiler, scores).log_posteriors(["no", "go"])
    assert actual.tolist() == pytest.approx(expected)
