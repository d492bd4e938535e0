"""The loss and the callbacks in common single-process training configurations."""

import copy
import pickle
import subprocess
import sys

import pytest
import pytorch_lightning as pl
import torch
from toy_model import (
    ToyModel,
    create_callbacks,
    create_loader,
    create_trainer,
    create_utterance,
    generate_corpus,
    load_events,
)

from lfmmi_plugin import LFMMILoss, PrefixCurveCallback

ITEMS = [create_utterance("wrong", "go go", acoustic_text="no"), *generate_corpus(6)]


def to_comparable(state):
    """Convert the tensors in a callback's `state` to lists, so that `==` compares two states."""
    if isinstance(state, dict):
        return {key: to_comparable(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, torch.Tensor) else state


def get_states(listeners):
    return [to_comparable(listener.state_dict()) for listener in listeners]


def fit_model(model, directory, *listeners, **options):
    """Fit `model`, by default for two epochs, and return the logged scalars."""
    trainer = create_trainer(directory, *listeners, logger=False, **options)
    trainer.fit(model, create_loader(ITEMS), create_loader(ITEMS))
    return {tag: float(value) for tag, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])
def test_metrics_are_equal_in_every_precision(compiler, tmp_path, precision):
    """Weights of 6 and features of 0 and 1 are exact in every dtype, so the metrics must match."""
    batches, model = create_loader(generate_corpus(6)), ToyModel(compiler, initial_logit=6.0)
    if precision == "64-true":  # The kernels round float64 scores less than those of other dtypes.
        model.net.register_forward_hook(lambda *call: call[-1].double())
    (expected,) = create_trainer(tmp_path, *create_callbacks(), logger=False).validate(
        model, batches
    )
    trainer = create_trainer(tmp_path, *create_callbacks(), precision=precision, max_epochs=1)
    assert trainer.validate(model, batches) == [pytest.approx(expected, rel=1e-6)]
    if precision != "16-true":  # Adam underflows in float16.
        trainer.fit(model, batches, batches)
        assert trainer.callback_metrics["val/log_posterior"] > expected["val/log_posterior"]


def test_float16_autocast_with_a_gradient_scaler(compiler):
    """Emulate Lightning's 16-mixed precision, which is available only on a GPU."""
    batch, gradients = next(iter(create_loader(generate_corpus(4)))), []
    for enabled in False, True:
        model = ToyModel(compiler, initial_logit=3.0)
        scaler = torch.amp.GradScaler("cpu", enabled=enabled)
        with torch.autocast("cpu", torch.float16, enabled):
            loss = model.training_step(batch)
        scaler.scale(loss).backward()
        scaler.unscale_(model.configure_optimizers())
        gradients.append(model.net.weight.grad)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=2e-3)


@pytest.fixture(scope="module")
def unified_lightning():
    """`lightning.pytorch`, and the toy model built on it."""
    package = pytest.importorskip("lightning.pytorch")

    class UnifiedModel(package.LightningModule):
        def __init__(self, compiler):
            super().__init__()
            toy_model = ToyModel(compiler)
            self.net, self.loss, self.with_ids = toy_model.net, toy_model.loss, True

        training_step, configure_optimizers = ToyModel.training_step, ToyModel.configure_optimizers
        validation_step = test_step = ToyModel.validation_step

    return package, UnifiedModel


def test_both_namespaces_log_and_restore_the_same(compiler, tmp_path, unified_lightning):
    results = []
    for package, model_class in (pl, ToyModel), unified_lightning:
        directory = tmp_path / package.__name__
        trained = create_callbacks()
        restored = create_callbacks()
        logger = package.loggers.TensorBoardLogger(directory, "", "")
        options = {"accelerator": "cpu", "enable_progress_bar": False, "log_every_n_steps": 1}
        saver = package.callbacks.ModelCheckpoint(
            directory, monitor="val/log_posterior", mode="max"
        )
        trainer = package.Trainer(
            callbacks=[*trained, saver], logger=logger, max_epochs=1, **options
        )
        trainer.fit(model_class(compiler), create_loader(ITEMS), create_loader(ITEMS))
        trainer = package.Trainer(callbacks=[*restored, saver], logger=False, **options)
        tested = trainer.test(model_class(compiler), create_loader(ITEMS), saver.best_model_path)
        assert get_states(restored)[1:] == get_states(trained)[1:]
        assert get_states(restored)[0]["histories"]["val/curves"]["utt1"]["steps"] == [2]
        results.append((load_events(directory).Tags(), tested))
    assert results[0] == results[1]
    images = {"val/curves/utterance_utt1", "val/wer_by_scale", "val_exit/frontier"}
    assert images <= set(results[1][0]["images"])


@pytest.mark.parametrize(
    ("index", "tag"), list(enumerate(["val/infeasible", "val/wer", "val_exit/wer"]))
)
def test_both_trainers_accept_a_callback_without_a_list(compiler, unified_lightning, index, tag):
    for package, model_class in (pl, ToyModel), unified_lightning:
        trainer = package.Trainer(
            callbacks=create_callbacks()[index], logger=False, accelerator="cpu"
        )
        assert tag in trainer.validate(model_class(compiler), create_loader(ITEMS))[0]


def test_a_manual_loop_gives_the_same_weights_as_a_trainer(compiler, tmp_path):
    manual_model, trainer_model = ToyModel(compiler), ToyModel(compiler)
    optimizer = manual_model.configure_optimizers()
    for batch in [*create_loader(ITEMS)] * 2:
        optimizer.zero_grad()
        manual_model.loss(
            manual_model.net(batch["inputs"]), batch["lengths"], batch["texts"]
        ).loss.backward()
        optimizer.step()
    fit_model(trainer_model, tmp_path, *create_callbacks())
    assert manual_model.net.weight.abs().max() > 0.5
    assert torch.equal(manual_model.net.weight, trainer_model.net.weight)


def test_a_manual_loop_imports_neither_lightning_nor_dynamo():
    program = """
import sys, torch
from lfmmi_plugin import GraphCompiler, LFMMILoss, split_supervisions
scores = torch.zeros(1, 9, 4, requires_grad=True)
LFMMILoss(GraphCompiler.from_texts(["go"]))(scores, [9], ["go"]).loss.backward()
print(*{"pytorch_lightning", "lightning", "lhotse", "torch._dynamo"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


class TwoHeads(ToyModel):
    def __init__(self, compiler):
        super().__init__(compiler, initial_logit=6.0)
        self.early = ToyModel(compiler, initial_logit=1.0)

    def training_step(self, batch, *_):
        return super().training_step(batch) + self.early.training_step(batch)


def test_two_heads_have_independent_metrics_and_state_keys(compiler, tmp_path):
    last, early = create_callbacks(loss="loss"), create_callbacks(loss="early.loss")
    joint_metrics = fit_model(TwoHeads(compiler), tmp_path, *last, *early)
    for name, initial_logit in ("loss", 6.0), ("early.loss", 1.0):
        single_metrics = fit_model(ToyModel(compiler, initial_logit), tmp_path, *create_callbacks())
        assert {
            tag: joint_metrics[tag.replace("/", f"/{name}/", 1)] for tag in single_metrics
        } == single_metrics
    assert joint_metrics["val/loss/log_posterior"] != joint_metrics["val/early.loss/log_posterior"]
    assert len({listener.state_key for listener in (*last, *early)}) == 6


def test_gradient_accumulation_matches_one_batch_and_logs_once_per_step(compiler, tmp_path):
    weights = []
    for batch_size in 4, 2:
        model, curves = ToyModel(compiler, 1.0), PrefixCurveCallback(train_every_n_steps=1)
        model.loss = LFMMILoss(compiler, reduction="mean")
        trainer = create_trainer(
            tmp_path / str(batch_size), curves, accumulate_grad_batches=4 // batch_size
        )
        trainer.fit(model, create_loader(generate_corpus(8), batch_size))
        logged = load_events(tmp_path / f"{batch_size}/events").Scalars("train/log_posterior")
        assert [event.step for event in logged] == [0, 1, 2, 3]
        weights.append(model.net.weight)
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("part", ["net", "loss", "module"])
def test_compiling_changes_no_value_and_traces_only_the_network(compiler, tmp_path, part):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph.code)
        return graph.forward

    torch.compiler.reset()
    expected = fit_model(ToyModel(compiler), tmp_path, *create_callbacks(loss="loss"), max_epochs=4)
    model = ToyModel(compiler)
    if part == "module":
        model = torch.compile(model, backend=record_graph, dynamic=True)
    else:
        setattr(
            model, part, torch.compile(getattr(model, part), backend=record_graph, dynamic=True)
        )
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert fit_model(model, tmp_path, *create_callbacks(loss="loss"), max_epochs=4) == expected
    assert all("linear" in code for code in graphs)
    # One graph with gradients and one without. Compiling the module needs both per batch size.
    assert len(graphs) == {"net": 2, "loss": 0, "module": 4}[part]


def test_new_transcripts_do_not_recompile_a_step_that_reads_boosted_curves(compiler):
    model = ToyModel(compiler, initial_logit=2.0)
    loss = LFMMILoss(compiler, boost=0.1)

    def run_step(batch):
        result = loss(
            model.net(batch["inputs"]), batch["lengths"], batch["texts"], ids=batch["ids"]
        )
        return result.loss, result.log_posterior

    torch.compiler.reset()
    compiled = torch.compile(run_step, backend="aot_eager", dynamic=True)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for batch in create_loader(generate_corpus(48)):
            torch.testing.assert_close(compiled(batch), run_step(batch))


COPY_FUNCTIONS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("duplicate", COPY_FUNCTIONS, ids=["deepcopy", "pickle"])
def test_copies_made_during_a_batch_work_and_do_not_trigger_hooks(compiler, tmp_path, duplicate):
    listeners, copies = create_callbacks(), []

    class Copier(pl.Callback):
        """A callback that copies while the hooks are registered and a figure is pending."""

        def on_validation_batch_start(self, trainer, pl_module, batch, *_):
            copies.append(duplicate((pl_module, listeners)))
            copies[-1][0].validation_step(batch, 0)

    model = ToyModel(compiler)
    run = create_trainer(tmp_path, *listeners, Copier(), max_epochs=3)
    run.fit(model, create_loader(ITEMS), create_loader(ITEMS))
    logged = {tag: float(value) for tag, value in run.callback_metrics.items()}
    assert logged == fit_model(ToyModel(compiler), tmp_path, *create_callbacks(), max_epochs=3)

    copied_model, copied_listeners = copies[-1]
    assert get_states(copied_listeners)[0]["histories"]["val/curves"]["utt1"]["steps"] == [2, 4]
    (revalidated,) = create_trainer(tmp_path, *copied_listeners, logger=False).validate(
        copied_model, create_loader(ITEMS)
    )
    assert revalidated == {
        tag: value for tag, value in logged.items() if tag.startswith("val") and tag.count("/") == 1
    }
