import contextlib
import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from toy_model import (
    ToyModel,
    collate_batch,
    create_loader,
    create_trainer,
    create_utterance,
    generate_corpus,
    load_events,
)

from lfmmi_plugin import GraphCompiler, Lexicon, LFMMILoss, PrefixCurveCallback
from lfmmi_plugin.callbacks.curve_statistics import CURVE_NAMES, CurveHistory
from lfmmi_plugin.visualization import curves as figures

pytestmark = pytest.mark.filterwarnings("ignore:Left out of the loss")


def get_histories(callback):
    return callback.state_dict()["histories"]["val/curves"]


def test_scalars_equal_their_definitions(compiler, tmp_path):
    items = [
        *generate_corpus(4),
        create_utterance("wrong", "go", acoustic_text="no"),
        create_utterance("short", "go on", acoustic_text="g"),
    ]
    model = ToyModel(compiler, initial_logit=6.0)
    (logged,) = create_trainer(tmp_path, PrefixCurveCallback(threshold=0.6)).validate(
        model, create_loader(items)
    )

    rows, is_low_confidence = [], []
    for batch in (collate_batch([item]) for item in items[:5]):
        curves = model.loss(model.net(batch["inputs"]), batch["lengths"], batch["texts"]).curves
        ended = curves.ended[0].exp().tolist()
        settle_frames = next(
            (t + 1 for t in range(len(ended)) if min(ended[t:]) >= 0.6), len(ended)
        )
        log_posteriors = [0, *curves.on_track[0, :-1].tolist(), math.log(ended[-1])]
        window = len(ended) // len(batch["texts"][0].split())
        decreases = (
            max(log_posteriors[t:]) - max(log_posteriors[max(t - window, 0) :])
            for t in range(1, len(log_posteriors))
        )
        is_low_confidence += [decrease < math.log(0.6) for decrease in decreases]
        rows.append(
            {f"area_{name}": getattr(curves, name).exp().mean().item() for name in CURVE_NAMES}
            | {
                "log_posterior": math.log(ended[-1]),
                "prefix_loss": -curves.predictive.mean().item(),
            }
            | {"settle_time": 0.04 * settle_frames, "settle_share": settle_frames / len(ended)}
        )
    expected = {name: np.mean([row[name] for row in rows]) for name in rows[0]}
    expected |= {
        "infeasible": 1 / 6,
        "never_settles": 2 / 6,
        "time_in_doubt": np.mean(is_low_confidence),
    }
    word_count = sum(len(item["text"].split()) for item in items[:5])
    expected["word_posterior"] = math.exp(5 * expected["log_posterior"] / word_count)
    assert logged == pytest.approx({f"val/{name}": x for name, x in expected.items()}, rel=1e-5)


def test_every_scalar_improves_with_training(compiler, tmp_path):
    trainer, model = (
        create_trainer(tmp_path, PrefixCurveCallback(), max_epochs=4),
        ToyModel(compiler),
    )
    # Validate first, so that the fit reuses state that was created in inference mode.
    (before,) = trainer.validate(model, create_loader(generate_corpus(6)))
    trainer.fit(model, create_loader(generate_corpus(24)), create_loader(generate_corpus(6)))
    after = trainer.callback_metrics
    for name in "word_posterior", "log_posterior", "area_ended", "area_on_track", "area_predictive":
        assert after[f"val/{name}"] > before[f"val/{name}"]
    for name in "prefix_loss", "settle_time", "settle_share", "never_settles", "time_in_doubt":
        assert after[f"val/{name}"] < before[f"val/{name}"]


@pytest.mark.parametrize(("interval", "steps"), [(0, [2, 4, 6]), (math.inf, [2, 6])])
def test_figures_track_a_fixed_sample_of_utterances(compiler, tmp_path, interval, steps):
    callback = PrefixCurveCallback(utterances=2, figure_interval=interval)
    model = ToyModel(compiler)
    calls = []
    for module in model.net, model.loss:
        module.register_forward_hook(lambda *call: calls.append(call[0]))
    create_trainer(tmp_path, callback, max_epochs=3).fit(
        model, create_loader(generate_corpus(8)), create_loader(generate_corpus(7))
    )

    events = load_events(tmp_path / "events")
    tags = ["val/curves/all", *(f"val/curves/utterance_{name}" for name in get_histories(callback))]
    assert sorted(events.Tags()["images"]) == sorted(tags)
    assert [[image.step for image in events.Images(tag)] for tag in tags] == [steps] * 3
    assert [history["steps"] for history in get_histories(callback).values()] == [[2, 4, 6]] * 2
    # Each module runs once per batch, including the two batches of the sanity check.
    assert len(calls) == 2 * (2 + 3 * 4)
    assert len(model.loss._forward_hooks) == 1


def test_utterance_selection_is_independent_of_batching(compiler, tmp_path):
    callbacks = PrefixCurveCallback(), PrefixCurveCallback()
    for callback, batches in zip(
        callbacks,
        [create_loader(generate_corpus(20), 3), create_loader(generate_corpus(20)[::-1], 20)],
        strict=True,
    ):
        create_trainer(tmp_path, callback, logger=False).validate(ToyModel(compiler), batches)
    assert len(get_histories(callbacks[0])) == 4
    assert list(get_histories(callbacks[0])) == list(get_histories(callbacks[1]))


def test_explicit_ids_and_special_characters_are_plotted(tmp_path):
    words = {r"$\frac{$": [["G", "O"]], "<b>_x_": [["N", "A"]]}
    compiler = GraphCompiler.from_texts(list(words), lexicon=Lexicon(words))
    items = [
        create_utterance("a/$b c$", " ".join(words), acoustic_text="gona"),
        create_utterance("short", "<b>_x_", ""),
    ]
    callback = PrefixCurveCallback(utterances=["a/$b c$", "short", "absent"])
    with pytest.warns(UserWarning, match="no utterance 'absent'"):
        create_trainer(tmp_path, callback).test(
            ToyModel(compiler, frame_shift=None), create_loader(items)
        )
    figure_names = {
        tag.removeprefix("test/curves/")
        for tag in load_events(tmp_path / "events").Tags()["images"]
    }
    assert figure_names == {"all", "utterance_a_$b_c$", "utterance_short"}


def test_a_figure_shows_the_curves_and_their_history(compiler):
    result = LFMMILoss(compiler)(create_utterance("utt", "go")["inputs"][None], [5], ["go"])
    utterance = result.curves.defer_word_scores(0).resolve_utterance()

    def render_figure(first, last):
        history = [0, 10], [np.full((3, 5), first), np.full((3, 5), last)]
        return figures.plot_utterance(
            replace(utterance, curves=history[1][1]), history
        ).render_pixels()

    def find_changed_rows(other):
        return np.flatnonzero((render_figure(-3.0, -1.0) != other).any(axis=(1, 2))) / len(other)

    assert find_changed_rows(render_figure(-2.0, -1.0)).min() > 0.5  # Only the heat maps differ.
    assert find_changed_rows(render_figure(-3.0, -0.1)).min() < 0.3


def test_resuming_continues_the_heat_maps(compiler, tmp_path):
    def fit_model(epochs, **options):
        callback = PrefixCurveCallback(utterances=1)
        saver = pl.callbacks.ModelCheckpoint(tmp_path, f"after{epochs}")
        trainer = create_trainer(tmp_path, callback, saver, max_epochs=epochs, logger=False)
        trainer.fit(
            ToyModel(compiler),
            create_loader(generate_corpus(8)),
            create_loader(generate_corpus(5)),
            **options,
        )
        return next(iter(get_histories(callback).values()))

    first = fit_model(2)
    assert torch.load(tmp_path / "after2.ckpt", weights_only=True)["epoch"] == 1
    resumed = fit_model(4, ckpt_path=tmp_path / "after2.ckpt")
    assert resumed["steps"] == [2, 4, 6, 8]
    assert torch.equal(resumed["rows"][:2], first["rows"])


def test_history_is_bounded_and_evenly_spaced():
    history = CurveHistory("go")
    for step in range(2000):
        history.append_curves(step, np.zeros((3, 2)))
    assert (len(history.rows), history.steps[0], history.steps[-1]) == (128, 0, 1999)
    assert np.diff(history.steps).max() <= 32


def test_training_batches_are_sampled_once_per_step_and_counted(compiler, tmp_path):
    items = [*generate_corpus(15), create_utterance("short", "go on", acoustic_text="g")]
    callback = PrefixCurveCallback(train_every_n_steps=2)
    trainer = create_trainer(tmp_path, callback, accumulate_grad_batches=2, max_epochs=1)
    trainer.fit(ToyModel(compiler), create_loader(items, 2))
    events = load_events(tmp_path / "events")
    assert [event.step for event in events.Scalars("train/log_posterior")] == [0, 2]
    assert [event.value for event in events.Scalars("train/infeasible")] == [1 / 16]


def test_hook_attaches_to_a_loss_replaced_at_epoch_start(compiler, tmp_path):
    class Curriculum(ToyModel):
        def on_train_epoch_start(self):
            self.loss = LFMMILoss(compiler, prefix_weight=0.1 * self.current_epoch)

    items = [*generate_corpus(3), create_utterance("short", "go on", acoustic_text="g")]
    create_trainer(tmp_path, PrefixCurveCallback()).fit(Curriculum(compiler), create_loader(items))
    logged = load_events(tmp_path / "events").Scalars("train/infeasible")
    assert [event.value for event in logged] == [0.25, 0.25]


def test_only_fractions_are_logged_if_all_utterances_are_infeasible(compiler, tmp_path):
    items = [create_utterance("short", "go on", acoustic_text="g")]
    (logged,) = create_trainer(tmp_path, PrefixCurveCallback()).validate(
        ToyModel(compiler), create_loader(items)
    )
    assert logged == {"val/infeasible": 1.0, "val/never_settles": 1.0}


def test_unknown_words_are_counted(compiler, tmp_path):
    lexicon = Lexicon({**compiler.lexicon, "<unk>": [["A"]]}, unknown="<unk>")
    model = ToyModel(GraphCompiler(lexicon, compiler.token_lm))
    items = [
        create_utterance("a", "go far away", acoustic_text="goaa"),
        create_utterance("b", "no"),
    ]
    (logged,) = create_trainer(tmp_path, PrefixCurveCallback()).validate(
        model, create_loader(items)
    )
    assert logged["val/unknown_words"] == 2


def test_several_losses_require_the_loss_option(compiler, tmp_path):
    model = ToyModel(compiler)
    model.second = LFMMILoss(compiler)
    with pytest.raises(ValueError, match=r"\['loss', 'second'\]"):
        create_trainer(tmp_path, PrefixCurveCallback()).fit(
            model, create_loader(generate_corpus(4))
        )
    callbacks = (PrefixCurveCallback(loss=name, utterances=0) for name in ("loss", "second"))
    with pytest.warns(UserWarning, match="never called"):
        (logged,) = create_trainer(tmp_path, *callbacks).validate(
            model, create_loader(generate_corpus(4))
        )
    assert {tag.rpartition("/")[0] for tag in logged} == {"val/loss"}
    assert not copy.deepcopy(model.loss)._forward_hooks


def test_a_second_test_set_selects_new_utterances(compiler, tmp_path):
    trainer = create_trainer(tmp_path, PrefixCurveCallback(utterances=1))
    for name in "clean", "other":
        trainer.test(ToyModel(compiler), create_loader([create_utterance(name, "go")]))
    assert "test/curves/utterance_other" in load_events(tmp_path / "events").Tags()["images"]


def test_name_separates_the_tags_of_two_callbacks(compiler, tmp_path):
    callbacks = PrefixCurveCallback(), PrefixCurveCallback(threshold=0.999999, name="strict")
    trainer = create_trainer(tmp_path, *callbacks, logger=False)
    (logged,) = trainer.validate(
        ToyModel(compiler, initial_logit=8.0), create_loader(generate_corpus(4))
    )
    assert (logged["val/never_settles"], logged["val/strict/never_settles"]) == (0, 1)


@pytest.mark.parametrize("with_ids", [False, True])
def test_two_loss_calls_on_one_batch_raise(compiler, tmp_path, with_ids):
    class SharedLossModel(ToyModel):
        def validation_step(self, batch, _):
            self.training_step(batch), self.training_step(batch)

    model = SharedLossModel(compiler, with_ids=with_ids)
    with pytest.raises(ValueError, match="one LFMMILoss per head"):
        create_trainer(tmp_path, PrefixCurveCallback()).validate(
            model, create_loader(generate_corpus(4))
        )
    assert not model.loss._forward_hooks


def test_keyboard_interrupt_flushes_pending_figures(compiler, tmp_path):
    class Interrupt(pl.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 3:
                raise KeyboardInterrupt

    run = create_trainer(tmp_path, PrefixCurveCallback(utterances=0), Interrupt(), max_epochs=9)
    with pytest.raises(SystemExit):
        run.fit(
            ToyModel(compiler), create_loader(generate_corpus(4)), create_loader(generate_corpus(4))
        )
    images = load_events(tmp_path / "events").Images("val/curves/all")
    assert [image.step for image in images] == [1, 3]


@pytest.mark.parametrize("text", ["gone", [2, 4]], ids=["custom numerators", "phone indices"])
def test_words_that_cannot_be_aligned_are_drawn_without_labels(compiler, tmp_path, text):
    model = ToyModel(compiler, initial_logit=6.0)
    numerators = [compiler.numerator("go")] if isinstance(text, str) else None
    model.training_step = lambda batch: model.loss(
        model.net(batch["inputs"]), batch["lengths"], [text], ids=["a"], numerators=numerators
    )
    with contextlib.nullcontext() if numerators is None else pytest.warns(match="two curves"):
        create_trainer(tmp_path, PrefixCurveCallback()).validate(
            model, create_loader([create_utterance("a", "go")])
        )
    assert "val/curves/utterance_a" in load_events(tmp_path / "events").Tags()["images"]


def test_words_with_an_unknown_character_are_counted(tmp_path):
    lexicon = Lexicon.from_characters(["go"], units=["<blk>", "<unk>", *" go"], unknown="<unk>")
    model = ToyModel(GraphCompiler.from_texts(["go"], lexicon=lexicon))
    items = [create_utterance("a", "go2, og go3!", acoustic_text="gogogogo")]
    (logged,) = create_trainer(tmp_path, PrefixCurveCallback()).validate(
        model, create_loader(items)
    )
    assert logged["val/unknown_words"] == 2
