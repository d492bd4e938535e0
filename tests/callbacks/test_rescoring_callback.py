import random
import tracemalloc
import warnings

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from synthetic_scores import TEXTS, build_letter_compiler, create_spike_scores
from toy_model import (
    ToyModel,
    create_loader,
    create_trainer,
    create_utterance,
    generate_corpus,
    load_events,
)

from lfmmi_plugin import (
    Decoder,
    GraphCompiler,
    Lattice,
    Lexicon,
    LFMMILoss,
    NgramLM,
    RescoringCallback,
    TwoPassDecoder,
)
from lfmmi_plugin.decoding.evaluation.error_rates import ErrorMetric
from lfmmi_plugin.decoding.evaluation.evaluator import DecodingEvaluator
from lfmmi_plugin.decoding.evaluation.sweep import GREEDY_WEIGHTS, LMWeights, LMWeightSweep

pytestmark = pytest.mark.filterwarnings("ignore:Left out of the loss")

# A substitution, an insertion and three deletions, against ten words.
MISRECOGNIZED = [
    create_utterance("a", "go no go no"),
    create_utterance("b", "go", acoustic_text="no"),
    create_utterance("c", "no no", acoustic_text="no no go"),
    create_utterance("d", "go go go", acoustic_text=""),
]
# The LM strongly favours "go", so a large scale decodes the audio of "no" as "go".
GO_LM = NgramLM.estimate([["go"]] * 50, 2, vocabulary=["no", "on"])
SWEEP = {"rescore_lm": GO_LM, "lm_scales": [0.1, 0.5, 2, 4], "lattice_beam": 20}


@pytest.mark.parametrize("batch_size", [1, 3])
def test_wer_is_a_ratio_of_sums_that_counts_infeasible_utterances(compiler, tmp_path, batch_size):
    trainer = create_trainer(tmp_path, RescoringCallback(output_dir=tmp_path))
    model, batches = (
        ToyModel(compiler, initial_logit=15.0),
        create_loader(MISRECOGNIZED, batch_size),
    )
    expected = {"wer": 0.5, "first_pass_wer": 0.5, "oracle_wer": 0.5, "lm_scale": 1}
    expected |= {"word_penalty": 0, "oov_rate": 0}
    expected |= {"insertions": 0.1, "deletions": 0.3, "substitutions": 0.1}
    for stage, call in ("val", trainer.validate), ("test", trainer.test):
        (logged,) = call(model, batches)
        assert logged.pop(f"{stage}/nce") < 0  # The scores do not indicate the errors.
        assert logged == pytest.approx({f"{stage}/{k}": x for k, x in expected.items()})
    assert (tmp_path / "test.hyp").read_text() == "a go no go no\nb no\nc no no go\nd\n"
    (event,) = load_events(tmp_path / "events").Tensors("val/hypotheses/text_summary")
    assert b"c\nREF: no no **\nHYP: no no go\n           I\n" in event.tensor_proto.string_val[0]


def test_character_error_rate(compiler, tmp_path):
    items = [create_utterance("a", "go no", acoustic_text="no no"), create_utterance("b", "no")]
    trainer = create_trainer(tmp_path, RescoringCallback(unit="character", lattice_beam=20))
    (logged,) = trainer.validate(ToyModel(compiler, initial_logit=15.0), create_loader(items))
    assert (logged["val/cer"], logged["val/oracle_cer"]) == pytest.approx((1 / 6, 0))


def test_checkpointing_and_early_stopping_can_monitor_wer(compiler, tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, monitor="val/wer")
    early_stopping = pl.callbacks.EarlyStopping("val/wer", patience=2)
    trainer = create_trainer(tmp_path, early_stopping, saver, RescoringCallback(), max_epochs=50)
    trainer.fit(
        ToyModel(compiler, initial_logit=-1.0),
        create_loader(generate_corpus(8)),
        create_loader(generate_corpus(6)),
    )
    rates = [event.value for event in load_events(tmp_path / "events").Scalars("val/wer")]
    assert saver.best_model_score == min(rates) == rates[-3] < rates[0]
    assert len(rates) == trainer.current_epoch < 50


@pytest.mark.parametrize(
    "options", [{}, {"method": "nbest"}, {"method": "posterior"}, {"rescore_lm": GO_LM.score}]
)
def test_the_scale_is_chosen_on_validation_and_never_on_test_data(compiler, tmp_path, options):
    model = ToyModel(compiler, initial_logit=6.0)
    trainer = create_trainer(tmp_path, RescoringCallback(**SWEEP | options))
    (logged,) = trainer.validate(
        model, create_loader([create_utterance("a", "go", acoustic_text="no")])
    )
    rates = [logged[f"val/{name}"] for name in ("first_pass_wer", "oracle_wer", "wer", "lm_scale")]
    assert rates == [1, 0, 0, 2]
    assert load_events(tmp_path / "events").Tags()["images"] == [
        "val/wer_by_scale",
        "val/reliability",
    ]
    trainer.save_checkpoint(tmp_path / "model.ckpt")

    restored = create_trainer(tmp_path, RescoringCallback(**SWEEP | options))
    (logged,) = restored.test(
        model, create_loader([create_utterance("b", "no")]), tmp_path / "model.ckpt"
    )
    assert (logged["test/lm_scale"], logged["test/wer"], logged["test/first_pass_wer"]) == (2, 1, 0)


def read_ctm_confidences(path):
    return np.array([float(line.split()[5]) for line in path.read_text().splitlines()])


def test_the_calibration_is_fitted_in_validation_and_applied_in_testing(compiler, tmp_path):
    # Every word has the same scores, and three in four are correct.
    items = [create_utterance(f"{i:03}", "go" if i % 4 else "on", "go") for i in range(200)]
    model, options = (
        ToyModel(compiler, initial_logit=12.0),
        {"output_dir": tmp_path, "write": ["ctm"]},
    )
    trainer = create_trainer(tmp_path, callback := RescoringCallback(**options), logger=False)
    (logged,) = trainer.validate(model, create_loader(items, 100))
    confidences = read_ctm_confidences(tmp_path / "val.ctm")
    assert confidences == pytest.approx(0.75, abs=0.05)
    likelihoods = np.where(np.arange(200) % 4, confidences, 1 - confidences)
    expected_nce = 1 - np.log(likelihoods).mean() / (0.75 * np.log(0.75) + 0.25 * np.log(0.25))
    assert logged["val/nce"] == pytest.approx(expected_nce, abs=1e-3)
    trainer.save_checkpoint(tmp_path / "model.ckpt")

    restored = create_trainer(tmp_path, RescoringCallback(**options), logger=False)
    (logged,) = restored.test(model, create_loader(items[1:2]), tmp_path / "model.ckpt")
    assert "test/nce" not in logged  # It is undefined without errors.
    assert (tmp_path / "figures/test_reliability.png").exists()
    decoder = Decoder(compiler, calibration=callback.calibration)
    (best,) = decoder.best_paths(12 * items[1]["inputs"][None], [5])
    assert read_ctm_confidences(tmp_path / "test.ctm") == pytest.approx(best.confidences, abs=1e-3)
    assert best.confidences == pytest.approx([0.75], abs=0.05)


@pytest.mark.parametrize("peak_logit", [4.0, 8.0])
def test_confidences_of_a_sweep_use_the_selected_weights(peak_logit):
    compiler = build_letter_compiler()
    two_pass = TwoPassDecoder(compiler, NgramLM.estimate(map(str.split, TEXTS), 2))
    scores, lengths = create_spike_scores(compiler, "the cat sat", peak_logit)
    evaluator = DecodingEvaluator(
        two_pass, ErrorMetric.wer, LMWeightSweep(LMWeights(1, 0), [0.5, 0.6], [0])
    )
    evaluator.update(scores, lengths, ["the cat sat"], ["a"])
    results, ((_, lattice),) = evaluator.compute(), two_pass(scores, lengths)
    expected = lattice.best_path(**results.best_weights._asdict())
    assert results.best_weights.lm_scale != 1
    assert results.confidences.confidences == pytest.approx(expected.confidences, abs=0.02)


def test_greedy_path_outside_the_lattice_competes_with_the_lattice():
    compiler = build_letter_compiler()
    lm = NgramLM.estimate([["cat"]] * 100, 2)
    scores = torch.logaddexp(
        create_spike_scores(compiler, "qat")[0], create_spike_scores(compiler, "cat")[0] - 0.1
    )
    two_pass = TwoPassDecoder(compiler, lm, lattice_beam=1)
    assert [x.text for x in two_pass(scores, [9])[0][1].nbest(9)] == ["cat"]
    sweep = LMWeightSweep.from_fixed_weights(GREEDY_WEIGHTS)
    evaluator = DecodingEvaluator(two_pass, ErrorMetric.wer, sweep)
    evaluator.update(scores, [9], [None], ["a"])
    greedy = evaluator.compute().confidences.hypotheses["a"]
    (expected,) = Decoder(compiler, lm_scale=0).best_paths(scores, [9])
    assert (greedy.words, greedy.times) == (["qat"], expected.times)
    assert greedy.confidences == pytest.approx(expected.confidences, abs=1e-4)


@pytest.mark.parametrize(("options", "scale"), [({}, 3), ({"lm_scale": 1}, 1)])
def test_only_an_explicit_scale_overrides_the_stored_scale(options, scale):
    callback = RescoringCallback(**options)
    callback.load_state_dict({"version": 1, "chosen_scale": 3.0})
    assert (callback.chosen_scale, callback.calibration) == (scale, None)


def test_character_oracle_memory_is_bounded_for_an_untrained_model(tmp_path):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=rng.randint(2, 9))) for _ in range(3000)]
    compiler = GraphCompiler.from_texts(words)
    batches = create_score_loader(
        (torch.randn(1, 900, compiler.num_outputs), " ".join(words[:200]))
    )
    callback = RescoringCallback(unit="character", open_vocabulary=False, lm_scale=1)
    tracemalloc.start()
    (logged,) = create_trainer(tmp_path, callback).validate(IdentityModel(compiler), batches)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert logged["val/oracle_cer"] < logged["val/first_pass_cer"]
    assert peak < 400e6


def test_posterior_rescoring_matches_the_loss_posteriors(compiler):
    scores = torch.randn(1, 9, 5)
    ((first, final),) = TwoPassDecoder(compiler, method="posterior", nbest=6)(scores, [9])
    hypotheses = final.nbest(99, lm_scale=0)
    assert {h.text for h in hypotheses} == {h.text for h in first.nbest(6)}
    expected = LFMMILoss(compiler)(scores.expand(6, -1, -1), [9] * 6, [h.text for h in hypotheses])
    assert [h.am_score for h in hypotheses] == pytest.approx(expected.log_posterior.tolist())


def test_ctm_and_lattice_files_are_written(compiler, tmp_path):
    callback = RescoringCallback(output_dir=tmp_path / "out", write=["ctm", "lattices"])
    create_trainer(tmp_path, callback).test(
        ToyModel(compiler, initial_logit=15.0), create_loader([create_utterance("../a b", "go no")])
    )
    lines = (tmp_path / "out/test.ctm").read_text().splitlines()
    assert [line[:-1] for line in lines] == [
        "../a_b 1 0.040 0.120 go 0.99",
        "../a_b 1 0.200 0.120 no 0.99",
    ]
    (path,) = (tmp_path / "out/test_lattices").iterdir()
    lattice = Lattice.read_slf(path)
    assert (lattice.name, lattice.best_words()) == ("../a b", ["go", "no"])


def test_every_n_runs_and_max_batches_limit_decoding(compiler, tmp_path):
    callback = RescoringCallback(every_n_runs=3, max_batches=1, output_dir=tmp_path)
    trainer = create_trainer(
        tmp_path, callback, pl.callbacks.ModelCheckpoint(tmp_path, monitor="val/wer"), max_epochs=6
    )
    trainer.fit(
        ToyModel(compiler), create_loader(generate_corpus(4)), create_loader(generate_corpus(6))
    )
    events = load_events(tmp_path / "events").Scalars("val/wer")
    assert [event.step for event in events] == [0, 3, 5]
    trainer.test(ToyModel(compiler), create_loader(generate_corpus(6)))
    hypothesis_files = tmp_path / "val.hyp", tmp_path / "test.hyp"
    assert [len(path.read_text().splitlines()) for path in hypothesis_files] == [4, 6]


def test_lattices_of_an_untrained_model_are_pruned_to_max_rescored_arcs(compiler, tmp_path, caplog):
    lm = NgramLM.estimate([item["text"].split() for item in generate_corpus(99)], 4)
    trainer = create_trainer(tmp_path, RescoringCallback(rescore_lm=lm, max_rescored_arcs=2000))
    noise = create_utterance("a", "go no " * 30) | {"inputs": torch.randn(300, 5)}
    (logged,) = trainer.validate(ToyModel(compiler, initial_logit=1.0), create_loader([noise]))
    assert 0 < logged["val/pruned"] < 1
    assert "Pruned" not in caplog.text  # The callback logs one scalar, not a line per utterance.
    assert logged["val/oracle_wer"] < logged["val/wer"]


def test_lm_selects_among_homophones_and_markdown_is_escaped(tmp_path):
    lexicon = Lexicon({"```": [["N", "O"]], "_no_": [["N", "O"]], "x": [["A", "G"]]})
    model = ToyModel(GraphCompiler.from_texts(["x"], lexicon=lexicon), initial_logit=15.0)
    NgramLM.estimate([["```"]], 2, vocabulary=lexicon).to_arpa(tmp_path / "lm.arpa")
    trainer = create_trainer(tmp_path, RescoringCallback(lm=str(tmp_path / "lm.arpa")))
    trainer.validate(model, create_loader([create_utterance("a", "_no_", acoustic_text="no")]))
    (event,) = load_events(tmp_path / "events").Tensors("val/hypotheses/text_summary")
    assert event.tensor_proto.string_val == [b"````\na\nREF: _no_\nHYP: ```\n     S\n````"]


def test_loaders_are_evaluated_separately_and_the_first_tunes_the_scale(compiler, tmp_path):
    callback = RescoringCallback(**SWEEP)
    trainer = create_trainer(tmp_path, callback)
    loaders = [
        create_loader([create_utterance("a", text, acoustic_text="no")]) for text in ("no", "go")
    ]
    trainer.validate(ToyModel(compiler, initial_logit=6.0), loaders)
    scales = [trainer.callback_metrics[f"val/lm_scale/dataloader_idx_{i}"] for i in (0, 1)]
    assert (scales, callback.chosen_scale) == ([0.5, 2], 0.5)


@pytest.mark.filterwarnings("ignore:.*ids repeat")
@pytest.mark.parametrize("with_ids", [False, True])
def test_missing_or_duplicate_ids_drop_no_utterance(compiler, tmp_path, with_ids):
    items = [item | {"id": "same"} for item in MISRECOGNIZED]
    model = ToyModel(compiler, initial_logit=15.0, with_ids=with_ids)
    (logged,) = create_trainer(tmp_path, RescoringCallback()).validate(
        model, create_loader(items, 3)
    )
    assert logged["val/wer"] == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lm": "absent.arpa"}, r"absent\.arpa"),
        (
            {"rescore_lm": NgramLM.estimate([["go", "no"]], 1), "open_vocabulary": False},
            "lacks 1 words .* 'on'",
        ),
        ({"rescore_lm": NgramLM.estimate([["da", "net", "<unk>"]], 1)}, "share only 0 words"),
        ({"rescore_lm": len, "method": "lattice"}, "nbest"),
        ({"method": "lattice"}, "requires a rescore_lm"),
        ({"frame_shift": 0}, "frame_shift must be a number above 0"),
    ],
)
def test_invalid_options_fail_before_training(compiler, tmp_path, options, message):
    trainer = create_trainer(tmp_path, RescoringCallback(**options))
    with pytest.raises(ValueError, match=message):
        trainer.fit(
            ToyModel(compiler), create_loader(generate_corpus(4)), create_loader(generate_corpus(4))
        )
    assert trainer.global_step == 0


class IdentityModel(pl.LightningModule):
    """A module that passes its input to the loss as scores."""

    def __init__(self, compiler):
        super().__init__()
        self.loss = LFMMILoss(compiler)

    def validation_step(self, batch, _):
        scores, text = batch
        self.loss(scores, [scores.shape[1]], [text])

    test_step = validation_step


def create_score_loader(*pairs):
    return torch.utils.data.DataLoader(pairs, batch_size=None)


def test_default_wer_does_not_exceed_greedy_wer(tmp_path):
    """The scores favour the right units by a small margin, and the LM lacks most of the words."""
    compiler, texts = build_letter_compiler(), ["zq xjvk", "the qat", "wxyz"]
    batches = create_score_loader(
        *((create_spike_scores(compiler, text, peak_logit=0.3)[0], text) for text in texts)
    )
    options = {"output_dir": tmp_path, "write": ["hyp", "ctm", "lattices"]}
    trainer = create_trainer(tmp_path, RescoringCallback(**options))
    (logged,) = trainer.validate(IdentityModel(compiler), batches)
    assert logged["val/first_pass_wer"] > 0.5
    assert (logged["val/wer"], logged["val/greedy_wer"], logged["val/oov_rate"]) == pytest.approx(
        (0, 0, 0.8)
    )
    trainer.save_checkpoint(tmp_path / "model.ckpt")

    restored = create_trainer(tmp_path, RescoringCallback(**options))
    (logged,) = restored.test(IdentityModel(compiler), batches, tmp_path / "model.ckpt")
    assert (logged["test/wer"], logged["test/lm_scale"], logged["test/word_penalty"]) == (0, 0, 0)
    assert Lattice.read_slf(tmp_path / "test_lattices/0.slf.gz").best_words() == ["zq", "xjvk"]
    for stage in "val", "test":
        assert (tmp_path / f"{stage}.ctm").read_text().startswith("0 1 0.000 3.000 zq ")


@pytest.mark.parametrize("seed", range(4))
def test_greedy_wer_matches_framewise_argmax(tmp_path, seed):
    torch.manual_seed(seed)
    compiler, scores = build_letter_compiler(), 2 * torch.randn(1, 60, 28) + 2 * torch.eye(28)[0]
    units = scores[0].argmax(dim=1).unique_consecutive().tolist()
    hypothesis = "".join(compiler.outputs[unit] for unit in units if unit != 27)
    text = hypothesis.replace("<space>", " ") + " extra"
    (logged,) = create_trainer(tmp_path, RescoringCallback()).validate(
        IdentityModel(compiler), create_score_loader((scores, text))
    )
    assert logged["val/wer"] == logged["val/greedy_wer"] == pytest.approx(1 / len(text.split()))


def test_sweep_widens_while_the_optimum_is_at_a_boundary(compiler, tmp_path):
    model = ToyModel(compiler, initial_logit=6.0)
    batches = create_loader([create_utterance("a", "go", acoustic_text="no")])
    options = SWEEP | {"lm_scales": np.array([0.1, 0.2]), "word_penalty": 0}
    (logged,) = create_trainer(tmp_path, RescoringCallback(**options)).validate(model, batches)
    assert logged["val/wer"] == 0
    assert 0.5 < logged["val/lm_scale"] <= 2


def test_word_penalty_is_tuned_and_restored_from_a_checkpoint(compiler, tmp_path):
    """The scores of "no" are so low that decoding it needs a penalty beyond the initial grid."""
    utterance = create_utterance("a", "go no")
    utterance["inputs"][5:, 0], utterance["inputs"][5:, 1:] = 1.0, 0.7 * utterance["inputs"][5:, 1:]
    callback = RescoringCallback(lm_scale=1, word_penalties=[-1, 0, 1])
    (logged,) = create_trainer(tmp_path, callback).validate(
        ToyModel(compiler, initial_logit=6.0), create_loader([utterance])
    )
    assert (logged["val/first_pass_wer"], logged["val/wer"], logged["val/word_penalty"]) == (
        0.5,
        0,
        5,
    )
    for options, penalty in ({}, 5), ({"word_penalty": -1}, -1), ({"lm_scale": 2}, 0):
        restored = RescoringCallback(**options)
        restored.load_state_dict(callback.state_dict())
        assert restored.chosen_penalty == penalty


def test_hotwords_change_between_runs(tmp_path):
    compiler = build_letter_compiler()
    scores = torch.logaddexp(
        *(create_spike_scores(compiler, text, 9)[0] for text in ("the cat", "the kat"))
    )
    callback, rates = RescoringCallback(NgramLM.estimate(map(str.split, TEXTS), 2), lm_scale=1), []
    for callback.hotwords in None, ["kat"]:
        (logged,) = create_trainer(tmp_path, callback).validate(
            IdentityModel(compiler), create_score_loader((scores, "the kat"))
        )
        rates.append(logged["val/wer"])
    assert rates == [0.5, 0]

    # Hotwords also apply when the checkpoint's setting is greedy decoding.
    callback = RescoringCallback(hotwords={"the kat": 5})
    callback.load_state_dict({"version": 2, "chosen_scale": 0.0, "chosen_penalty": 0.0})
    (logged,) = create_trainer(tmp_path, callback).test(
        IdentityModel(compiler), create_score_loader((scores, "the kat"))
    )
    assert (logged["test/wer"], logged["test/greedy_wer"]) == (0, 0.5)


def test_the_untuned_scale_depends_on_whether_the_loss_trained_the_network(tmp_path):
    compiler, lm = build_letter_compiler(), NgramLM.estimate(map(str.split, TEXTS), 2)
    scores, lengths = create_spike_scores(compiler, "the kat", peak_logit=5.0)
    loader, model = create_score_loader((scores, "the kat")), IdentityModel(compiler)

    def run_test(tested_model, **options):
        trainer = create_trainer(tmp_path, RescoringCallback(lm, **options), logger=False)
        (logged,) = trainer.test(tested_model, loader, verbose=False)
        return round(logged["test/lm_scale"], 6), logged["test/wer"]

    # At scale 1, the LM replaces the correct "kat" by "cat".
    assert run_test(model) == (0.3, 0)
    assert run_test(model, lm_scale=1) == (1, 0.5)
    model.loss.train()(scores, lengths, ["the cat"])
    restored_model = IdentityModel(compiler)
    restored_model.load_state_dict(model.state_dict())
    assert run_test(model) == run_test(restored_model) == (1, 0.5)


def test_an_unknown_option_raises_in_the_constructor():
    with pytest.raises(TypeError, match="baem"):
        RescoringCallback(baem=3)


@pytest.mark.parametrize("unit", ["word", "character"])
def test_the_letter_case_of_references_is_no_error(unit):
    compiler = build_letter_compiler()

    def evaluate_text(text):
        evaluator = DecodingEvaluator(
            TwoPassDecoder(compiler),
            ErrorMetric(unit),
            LMWeightSweep.from_fixed_weights(GREEDY_WEIGHTS),
        )
        evaluator.update(*create_spike_scores(compiler, "go home"), [text], ["a"])
        return evaluator.compute().scalars[ErrorMetric(unit).name]

    with pytest.warns(UserWarning, match="Letter case is converted"):
        assert evaluate_text("GO HOME") == 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert evaluate_text("GO AWAY") > 0
