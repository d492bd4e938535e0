"""Targets as token indices, and a blank index that differs from the lexicon's."""

import warnings

import pytest
import torch
from oracles import assert_nearly_equal
from synthetic_scores import (
    LETTERS,
    TEXTS,
    build_letter_compiler,
    build_subword_compiler,
    create_spike_scores,
)

from lfmmi_plugin import Decoder, ExitDecoder, GraphCompiler, LFMMILoss, align

ROWS = [[LETTERS.index(c) for c in text] for text in ("go home ", "we walk", "")]
LENGTHS = [len(row) for row in ROWS]


def pad_targets(padding_value):
    return torch.tensor([row + [padding_value] * (8 - len(row)) for row in ROWS])


@pytest.mark.parametrize("level", ["token", "word"])
@pytest.mark.parametrize(
    ("targets", "target_lengths"),
    [
        (ROWS, None),
        ([torch.tensor(row, dtype=torch.long) for row in ROWS], None),
        (pad_targets(-100), None),  # Hugging Face's padding value
        (pad_targets(27).numpy(), None),  # the blank index
        (pad_targets(0), torch.tensor(LENGTHS)),
        (torch.tensor([index for row in ROWS for index in row]), LENGTHS),
    ],
)
def test_index_targets_match_text_targets_and_torch_ctc_loss(level, targets, target_lengths):
    compiler, scores = build_letter_compiler(level=level), torch.randn(3, 20, 28).log_softmax(dim=2)
    result = LFMMILoss(compiler)(scores, [20] * 3, targets, target_lengths=target_lengths)
    assert result.texts == ("go home", "we walk", "")
    expected = LFMMILoss(compiler)(scores, [20] * 3, result.texts)
    assert_nearly_equal(result.curves.predictive, expected.curves.predictive)

    ctc = LFMMILoss(compiler, mmi_weight=0, ctc_weight=1, reduction="none")
    torch.testing.assert_close(
        ctc(scores, [20] * 3, targets, target_lengths=target_lengths).loss,
        torch.nn.functional.ctc_loss(
            scores.transpose(0, 1), pad_targets(0), [20] * 3, LENGTHS, 27, "none"
        ),
    )


def test_subword_indices_keep_their_segmentation():
    pytest.importorskip("tokenizers")
    compiler = build_subword_compiler([*"▁go", "▁go"], ["go"])
    result = LFMMILoss(compiler)(*create_spike_scores(compiler, "▁go"), [[1, 2, 3]])
    assert (result.texts, result.log_posterior.exp().item()) == (("go",), pytest.approx(1))


def test_a_final_separator_that_does_not_fit_leaves_the_loss_finite():
    scores = torch.randn(1, 2, 28, requires_grad=True)
    LFMMILoss(build_letter_compiler(), ctc_weight=1)(scores, [2], [[7, 15, 0]]).loss.backward()
    assert scores.grad.isfinite().all()
    assert scores.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ([[7, 27, 15]], {}, "index 27, which is the unit '<blk>'"),
        ([[7, 28]], {}, "index 28, which is out of range"),
        ([[7.0]], {}, "a string or a list of token indices"),
        ([["g", "o"]], {}, "a string or a list of token indices"),
        ([[7]], {"target_lengths": [2]}, "at least target_lengths"),
        (["go"], {"target_lengths": [2]}, "at least target_lengths"),
    ],
)
def test_invalid_index_targets_are_rejected(targets, options, message):
    with pytest.raises(ValueError, match=message):
        LFMMILoss(build_letter_compiler())(torch.zeros(1, 9, 28), [9], targets, **options)


@pytest.mark.parametrize(
    "call_api",
    [
        lambda compiler, *scores: LFMMILoss(compiler)(*scores, ["we walk"]),
        lambda compiler, *scores: Decoder(compiler).best_paths(*scores),
        lambda compiler, *scores: ExitDecoder(compiler).decide(*scores),
        lambda compiler, *scores: align(compiler, *scores, ["we walk"]),
    ],
)
def test_a_mismatched_blank_index_warns(call_api):
    matching_compiler = build_letter_compiler()
    mismatched_compiler = GraphCompiler.from_texts([*TEXTS, "".join(LETTERS[1:-1])])
    scores = create_spike_scores(matching_compiler, "we walked home")
    with pytest.warns(UserWarning, match="blank index is probably 27"):
        call_api(mismatched_compiler, *scores)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        call_api(matching_compiler, *scores)
        call_api(mismatched_compiler, torch.randn(1, 99, 28), [99])


def test_index_targets_are_rejected_with_an_imported_denominator(compiler):
    loss, graphs = LFMMILoss(compiler.denominator), [compiler.numerator("go")] * 2
    with pytest.raises(ValueError, match="utterance 'b': with numerators="):
        loss(torch.zeros(2, 9, 5), [9, 9], ["go", [1, 2]], ids=["a", "b"], numerators=graphs)
