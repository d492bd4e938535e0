"""The robustness of the loss and the callbacks in long runs: memory, errors and unusual text."""

import csv
import gc
import math
import random
import tracemalloc
import weakref

import pytest
import pytorch_lightning as pl
import torch
from toy_model import (
    ToyModel,
    create_loader,
    create_trainer,
    create_utterance,
    generate_corpus,
    load_events,
)

from lfmmi_plugin import (
    EarlyExitCallback,
    GraphCompiler,
    Lattice,
    Lexicon,
    LFMMILoss,
    NgramLM,
    PrefixCurveCallback,
    RescoringCallback,
    TwoPassDecoder,
    align,
)
from lfmmi_plugin.graphs import compiler as compiler_module


def create_callbacks(**options):
    curves = PrefixCurveCallback(utterances=1, doubts=8, train_every_n_steps=1)
    return curves, RescoringCallback(**options), EarlyExitCallback(look_ahead=0.0, **options)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("level", ["token", "word"])
@pytest.mark.parametrize(
    "options", [{}, {"boost": 0.5}, {"ctc_warmup": 5}, {"mmi_weight": 0, "l2_weight": 1}]
)
def test_a_non_finite_score_is_reported_even_in_an_infeasible_utterance(
    compiler, level, options, value
):
    compiler = GraphCompiler.from_texts(["go on"], lexicon=compiler.lexicon, level=level)
    scores = torch.zeros(2, 9, 5)
    scores[1, 1, 4] = value
    with pytest.raises(ValueError, match="utterance 'b': frame 1 has a score of NaN or"):
        LFMMILoss(compiler, **options)(scores, [9, 2], ["go", "go on"], ids=["a", "b"])


@pytest.mark.parametrize("level", ["token", "word"])
def test_new_transcripts_leak_no_memory_or_autograd_graphs(compiler, tmp_path, monkeypatch, level):
    # Lower the limit, so that a few steps fill the numerator cache.
    monkeypatch.setattr(compiler_module, "_MAX_CACHED_STATES", 200)
    compiler = GraphCompiler.from_texts(["go on", "no"], lexicon=compiler.lexicon, level=level)
    model, rng, saved_tensors, reference_counts = ToyModel(compiler), random.Random(0), [], []
    texts = (" ".join(rng.choices(["go", "no", "on"], k=12)) for _ in range(135))
    items = [create_utterance(f"u{i}", text) for i, text in enumerate(texts)]

    class SavedTensor:
        """A wrapper that lives as long as the autograd graph that saved `tensor`."""

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            saved_tensors.append(weakref.ref(self))

    class LeakChecker(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step in (30, 130):
                gc.collect()
                assert saved_tensors
                assert not any(reference() for reference in saved_tensors)
                saved_tensors.clear()
                reference_counts.append(len(gc.get_referents(*gc.get_objects())))

    # With `retain_graph`, the backward pass does not free the saved tensors itself.
    model.backward = lambda loss: loss.backward(retain_graph=True)
    run = create_trainer(
        tmp_path,
        *create_callbacks(),
        LeakChecker(),
        max_epochs=1,
        val_check_interval=25,
        logger=False,
    )
    with torch.autograd.graph.saved_tensors_hooks(SavedTensor, lambda saved: saved.tensor):
        run.fit(model, create_loader(items, 1), create_loader(generate_corpus(2)))
    # A leak would add at least one reference in each of the 100 steps.
    assert reference_counts[1] - reference_counts[0] < 100


def test_special_characters_are_escaped_in_every_file_and_figure(tmp_path):
    words = {'"$\\x{$"': [["G", "O"]], "<img>*_`": [["N", "A"]]}
    model = ToyModel(
        GraphCompiler.from_texts(list(words), lexicon=Lexicon(words)), initial_logit=15.0
    )
    ids = ["../../up", 'a\tb\n"c"', "$\\frac{$", "```", "語" * 40 + "1", "語" * 40 + "2", ""]
    items = [create_utterance(name, " ".join(words), acoustic_text="gona") for name in ids]
    output_directory = tmp_path / "a/b"
    listeners = [
        PrefixCurveCallback(utterances=ids[2:3]),
        RescoringCallback(output_dir=output_directory, write=["hyp", "ctm", "lattices"]),
        EarlyExitCallback(look_ahead=0.0, output_dir=output_directory),
    ]
    create_trainer(tmp_path, *listeners).test(model, create_loader(items))

    with (output_directory / "exits.tsv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, dialect="excel-tab"))
    assert [row["id"] for row in rows] == sorted(ids)
    assert {row["words"] for row in rows} == {" ".join(words)}
    hyp, ctm = (
        (output_directory / f"test.{x}").read_text("utf-8").splitlines() for x in ("hyp", "ctm")
    )
    assert [line.split()[1:] for line in hyp] == [list(words)] * len(ids)
    assert [line.split()[4] for line in ctm] == list(words) * len(ids)
    lattices = list(tmp_path.rglob("*.slf.gz"))
    assert [path.parent for path in lattices] == [output_directory / "test_lattices"] * len(ids)
    assert {Lattice.read_slf(path).name for path in lattices} >= set(ids[:-1])
    logged = load_events(tmp_path / "events")
    assert "test/curves/utterance_$\\frac{$" in logged.Tags()["images"]
    (text,) = logged.Tensors("test/hypotheses/text_summary")[0].tensor_proto.string_val
    assert text.split(b"\n")[0] == text.split(b"\n")[-1] == b"````"


def test_an_invalid_output_directory_fails_before_training(compiler, tmp_path, write):
    trainer = create_trainer(tmp_path, EarlyExitCallback(output_dir=write("") / "out"))
    with pytest.raises(OSError, match=r"file\.txt"):
        trainer.fit(
            ToyModel(compiler), create_loader(generate_corpus(2)), create_loader(generate_corpus(2))
        )
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    "callback_class", [PrefixCurveCallback, RescoringCallback, EarlyExitCallback]
)
def test_a_newer_state_format_is_rejected(callback_class):
    with pytest.raises(ValueError, match=f"{callback_class.__name__} in format 4.*Upgrade"):
        callback_class().load_state_dict({"version": 4})


def test_checkpoint_loading_respects_weights_only_false(compiler, tmp_path):
    model, path = ToyModel(compiler, initial_logit=15.0), tmp_path / "plain.ckpt"
    version = {"pytorch-lightning_version": pl.__version__}
    torch.save({"state_dict": model.state_dict(), "an_object": tmp_path, **version}, path)
    trainer = create_trainer(tmp_path, RescoringCallback())
    (metrics,) = trainer.test(
        model, create_loader(generate_corpus(2)), ckpt_path=path, weights_only=False
    )
    assert metrics["test/wer"] == 0


def test_memory_does_not_depend_on_the_scores():
    characters = [chr(0x4E00 + i) for i in range(1250)]
    texts = ["".join(characters[i : i + 25]) for i in range(0, 1250, 25)]
    loss = LFMMILoss(GraphCompiler.from_texts(texts))

    def measure_peak_bytes(scale):
        scores = (scale * torch.randn(2, 100, 1252)).requires_grad_()
        tracemalloc.start()
        try:
            loss(scores, [100, 100], texts[:2]).loss.backward()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Warm up: the first call in each number format prepares the graph for that format.
    measure_peak_bytes(0), measure_peak_bytes(5000)
    peaks = [measure_peak_bytes(3), measure_peak_bytes(5000)]
    assert peaks == pytest.approx([measure_peak_bytes(0)] * 2, rel=0.05)


def test_every_hypothesis_has_times_and_confidences(compiler):
    scores = 3 * create_utterance("a", "go no")["inputs"][None]
    lm = NgramLM.estimate([["go", "on", "no"]], 2)
    hypotheses = align(compiler, scores, [9], ["go no"])
    for method in "one_best", "nbest", "lattice", "posterior":
        ((_, final),) = TwoPassDecoder(compiler, None, lm, method=method)(scores, [9])
        hypotheses += [final.best_path(), *final.nbest(3)]
    assert len(hypotheses) > 10
    for hypothesis in hypotheses:
        assert len(hypothesis.words) == len(hypothesis.times) == len(hypothesis.confidences)
        assert all(0 <= start < end <= 9 for start, end in hypothesis.times)
        assert all(0 < confidence <= 1 for confidence in hypothesis.confidences)
