"""Training options, imported graphs, and scores for other decoders."""

import math

import pytest
import torch
from oracles import assert_gradients_close, assert_nearly_equal
from toy_model import ToyModel, create_loader, create_trainer, generate_corpus, load_events

from lfmmi_plugin import (
    Decoder,
    Graph,
    GraphCompiler,
    HypothesisScorer,
    LFMMILoss,
    PrefixCurveCallback,
    RescoringCallback,
    checkpoint,
    load_compiler,
    prefix_scores,
)
from lfmmi_plugin.forward_backward.cpu.backend import CpuPass

TEXTS, LENGTHS = ["go on", "no"], [9, 6]
FRAME_MASK = (torch.arange(9) < torch.tensor(LENGTHS)[:, None])[:, :, None]


@pytest.fixture
def scores():
    return (2 * torch.randn(2, 9, 5)).double().requires_grad_()


def compute_loss(compiler, scores, training=True, weights=None, **options):
    loss = LFMMILoss(compiler, reduction="sum", **options).train(training)
    return loss(scores, LENGTHS, TEXTS, weights=weights)


def compute_totals(compiler, scores, denominator_scores=None):
    numerator = prefix_scores(scores, LENGTHS, list(map(compiler.numerator, TEXTS))).total
    return numerator, prefix_scores(
        scores if denominator_scores is None else denominator_scores, LENGTHS, compiler.denominator
    ).total


def assert_same_loss(actual, expected, scores):
    torch.testing.assert_close(actual, expected.sum().float())
    assert_gradients_close(*(torch.autograd.grad(x.sum(), scores)[0] for x in (actual, expected)))


def test_denominator_scale_l2_and_weights(compiler, scores):
    numerator, denominator = compute_totals(compiler, scores)
    utterance_losses = (
        0.6 * denominator - numerator + 0.05 * (scores.square() * FRAME_MASK).sum(dim=(1, 2))
    )
    result = compute_loss(compiler, scores, den_scale=0.6, l2_weight=0.1, weights=[2, 0.5])
    assert_same_loss(result.loss, utterance_losses * torch.tensor([2, 0.5]), scores)
    for weights in [1], [1, -1], torch.tensor([1, math.nan]):
        with pytest.raises(ValueError, match="weights must be 2 finite numbers"):
            compute_loss(compiler, scores, weights=weights)


def test_occupancies_equal_path_posteriors(compiler, scores):
    with torch.inference_mode():
        occupancies = LFMMILoss(compiler).occupancies(scores.detach() + 0, LENGTHS, TEXTS)
    masked_scores = scores.detach().clone()
    masked_scores[:, 3, [0, 1, 2, 4]] = -math.inf
    for occupancy, masked_total, total in zip(
        occupancies,
        compute_totals(compiler, masked_scores),
        compute_totals(compiler, scores),
        strict=True,
    ):
        assert_nearly_equal(occupancy[:, 3, 3], (masked_total - total).exp().detach())
        assert_nearly_equal(occupancy.sum(dim=2, keepdim=True), FRAME_MASK)


def test_boosting_matches_definition_in_training_only(compiler, scores, monkeypatch):
    reference, _ = LFMMILoss(compiler).occupancies(scores, LENGTHS, TEXTS)
    numerator, boosted = compute_totals(compiler, scores, scores + 0.5 * (1 - reference))
    baseline, passes, original_init = compute_loss(compiler, scores), [], CpuPass.__init__
    monkeypatch.setattr(CpuPass, "__init__", lambda *a: (passes.append(a[1]), original_init(*a))[1])
    result = compute_loss(compiler, scores, boost=0.5)
    assert_same_loss(result.loss, boosted - numerator, scores)
    assert result.loss > baseline.loss
    assert passes.count(compiler.denominator) == 1
    assert_nearly_equal(result.log_posterior, baseline.log_posterior.detach())
    assert passes.count(compiler.denominator) == 2
    assert compute_loss(compiler, scores, training=False, boost=0.5).loss == baseline.loss


@pytest.mark.parametrize(
    "options",
    [
        {"boost": 1.0},
        {"boost": 1.0, "prefix_weight": 1.0},
        {"den_scale": 0.5},
        {"l2_weight": 1.0},
        {"ctc_warmup": 9},
    ],
)
def test_training_options_do_not_change_curves(compiler, scores, options):
    result, baseline = compute_loss(compiler, scores, **options), compute_loss(compiler, scores)
    assert result.loss != baseline.loss
    for name in "ended", "on_track", "predictive":
        assert_nearly_equal(getattr(result.curves, name), getattr(baseline.curves, name).detach())


def test_ctc_warmup_resumes_from_state_dict(compiler, scores):
    mmi = compute_loss(compiler, scores).loss
    ctc = compute_loss(compiler, scores, mmi_weight=0, ctc_weight=1).loss
    loss, resumed = (LFMMILoss(compiler, reduction="sum", ctc_warmup=4) for _ in range(2))
    losses = [loss(scores, LENGTHS, TEXTS).loss for _ in range(2)]
    assert loss.eval()(scores, LENGTHS, TEXTS).loss == mmi
    resumed.load_state_dict(loss.state_dict())
    losses += [resumed(scores, LENGTHS, TEXTS).loss for _ in range(4)]
    warmup_fraction = torch.tensor([0, 0.25, 0.5, 0.75, 1, 1])
    torch.testing.assert_close(
        torch.stack(losses), warmup_fraction * mmi + (1 - warmup_fraction) * ctc
    )


@pytest.mark.parametrize(("topology", "warmup_batches"), [("ctc", 0), ("hmm", 300), ("chain", 300)])
def test_topologies_without_a_blank_warm_up_by_default(compiler, topology, warmup_batches):
    compiler = GraphCompiler.from_texts(TEXTS, lexicon=compiler.lexicon, topology=topology)
    scores = torch.randn(2, 9, compiler.num_outputs)
    default, explicit, baseline = (
        compute_loss(compiler, scores, ctc_warmup=n) for n in (None, warmup_batches, 0)
    )
    assert LFMMILoss(compiler).ctc_warmup == warmup_batches
    assert default.loss == explicit.loss
    assert torch.equal(default.log_posterior, baseline.log_posterior)
    assert torch.equal(default.curves.predictive, baseline.curves.predictive)

    # Load a checkpoint from a release that had no default warm-up.
    resumed = LFMMILoss(compiler, reduction="sum")
    stored = torch.tensor(list(checkpoint.pack_archive(compiler)), dtype=torch.uint8)
    resumed.load_state_dict({checkpoint.LEGACY_COMPILER_KEY: stored})
    assert resumed(scores, LENGTHS, TEXTS).loss == baseline.loss


def test_acoustic_scale_is_stored_and_used_in_decoding(compiler, scores):
    loss = LFMMILoss(compiler, acoustic_scale=0.3, prefix_weight=1.0, reduction="sum")
    scaled = compute_loss(compiler, 0.3 * scores, prefix_weight=1.0)
    assert_same_loss(loss(scores, LENGTHS, TEXTS).loss, scaled.loss, scores)
    assert compiler.acoustic_scale == 1

    stored = load_compiler(loss.state_dict())
    assert_nearly_equal(
        HypothesisScorer(stored, scores[0]).log_posteriors(TEXTS[:1]),
        scaled.log_posterior[:1].detach(),
    )
    actual = Decoder(stored).best_paths(scores, LENGTHS)
    expected = Decoder(compiler).best_paths(0.3 * scores, LENGTHS)
    assert [
        (hypothesis.words, pytest.approx(0.3 * hypothesis.am_score)) for hypothesis in actual
    ] == [(hypothesis.words, hypothesis.am_score) for hypothesis in expected]


class ImportedGraphModel(ToyModel):
    def __init__(self, compiler):
        super().__init__(compiler.denominator, initial_logit=4.0)
        self.numerator = compiler.numerator

    def training_step(self, batch, *_):
        graphs = list(map(self.numerator, batch["texts"]))
        return self.loss(
            self.net(batch["inputs"]), batch["lengths"], batch["texts"], numerators=graphs
        ).loss


def test_imported_graphs_have_no_predictive_curve(compiler, scores, tmp_path):
    loss = LFMMILoss(compiler.denominator, reduction="sum")
    result = loss(scores, LENGTHS, TEXTS, numerators=list(map(compiler.numerator, TEXTS)))
    assert_same_loss(result.loss, compute_loss(compiler, scores).loss, scores)
    for invalid_call, message in [
        (lambda: result.curves.predictive, "does not define `predictive`"),
        (lambda: LFMMILoss(compiler.denominator, prefix_weight=1), "does not define `predictive`"),
        (lambda: loss(scores, LENGTHS, TEXTS), "Pass numerators="),
        (lambda: loss(scores[:, :, :3], LENGTHS, TEXTS, numerators=[]), "uses unit 4"),
        (
            lambda: create_trainer(tmp_path, RescoringCallback()).validate(
                ImportedGraphModel(compiler), create_loader(generate_corpus(2))
            ),
            "no lexicon",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            invalid_call()

    trainer = create_trainer(tmp_path, PrefixCurveCallback(utterances=1))
    batches = create_loader(generate_corpus(4))
    with pytest.warns(UserWarning, match="logging two curves only"):
        trainer.fit(ImportedGraphModel(compiler), batches, batches)
    logged = load_events(tmp_path / "events").Tags()
    assert "val/area_ended" in logged["scalars"]
    assert not {"val/area_predictive", "val/prefix_loss"} & set(logged["scalars"])
    assert len(logged["images"]) == 2


def test_log_posterior_of_kaldi_graphs_is_difference_of_totals(data):
    numerator, denominator = (
        Graph.from_openfst(data / f"graphs/{x}_fsm_wsj.txt") for x in ("num", "den")
    )
    scores = torch.randn(1, 250, 84).double()
    result = LFMMILoss(denominator)(scores, [250], [""], numerators=[numerator])
    numerator_total, denominator_total = (
        prefix_scores(scores, [250], graph).total for graph in (numerator, denominator)
    )
    assert result.feasible.all()
    assert_nearly_equal(result.log_posterior, numerator_total - denominator_total)


@pytest.mark.filterwarnings("ignore:Left out of the loss")
def test_candidates_share_one_denominator(compiler, scores):
    texts = ["go", "go on", "", "no no no no no"]
    expected = LFMMILoss(compiler)(scores[:1].detach().expand(4, -1, -1), [9] * 4, texts)
    scorer = HypothesisScorer(compiler, scores[0])
    for name in "ended", "on_track", "predictive":
        assert_nearly_equal(getattr(scorer.curves(texts), name), getattr(expected.curves, name))
    assert_nearly_equal(scorer.log_posteriors(texts), expected.log_posterior)
    assert_nearly_equal(scorer.prefix_scores(texts), expected.curves.ended.exp().sum(dim=1).log())
    assert scorer.prefix_scores([]).shape == (0,)

    from_names, from_indices, from_text, from_prefix = scorer.prefix_scores(
        [["G", "O"], torch.tensor([2, 4]), "go", ["G"]]
    )
    assert from_names == from_indices == from_text != from_prefix
    with pytest.raises(ValueError, match="cannot contain 0"):
        scorer.curves([[2, 0]])
