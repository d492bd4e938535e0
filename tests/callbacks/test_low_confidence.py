"""The list of low-confidence transcripts, and the logger adapters for figures and tables."""

import csv
import json
import math
import pickle
import weakref
from types import SimpleNamespace

import numpy as np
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

from lfmmi_plugin import GraphCompiler, LFMMILoss, PrefixCurveCallback, RescoringCallback
from lfmmi_plugin.alignment import deferred_scores, low_confidence
from lfmmi_plugin.callbacks import logger_adapters
from lfmmi_plugin.graphs import word_numerator
from lfmmi_plugin.loss.result import Curves
from lfmmi_plugin.visualization import canvas, records

pytestmark = pytest.mark.filterwarnings(
    "ignore:Left out of the loss", "error:.*(Callback. could not|without word scores)"
)

MISLABELED = [
    create_utterance("swapped", "on go on", acoustic_text="onnoon"),
    create_utterance('a\t"b"', "go", acoustic_text="goan"),
    create_utterance("short", "go on", acoustic_text="g"),
]


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, dialect="excel-tab"))


@pytest.mark.parametrize("stage", ["train", "val"])
def test_mislabeled_transcripts_are_listed_first(compiler, tmp_path, stage):
    loader = create_loader([*generate_corpus(9), *MISLABELED, *generate_corpus(20)[9:]])
    callback = PrefixCurveCallback(doubts=4, output_dir=tmp_path)
    create_trainer(tmp_path, callback, max_epochs=1).fit(
        ToyModel(compiler, initial_logit=12.0), loader, loader
    )
    rows = read_table(tmp_path / f"{stage}_doubts.tsv")
    assert len(rows) == 4
    assert [list(row.values())[:1] + list(row.values())[2:6] for row in rows[:3]] == [
        ["short", "", "", "", ""],
        ['a\t"b"', "[missing]", "on", "0.2", "0.32"],
        ["swapped", "go", "no", "0.2", "0.32"],
    ]
    assert float(rows[2]["score"]) < -5 < -0.1 < float(rows[3]["score"])
    assert float(rows[2]["confidence"]) < 0.5 < 0.99 < float(rows[3]["confidence"])
    text = load_events(tmp_path / "events").Tensors(f"{stage}/doubts/text_summary")[0].tensor_proto
    assert b"swapped" in text.string_val[0]


def test_training_list_is_logged_at_each_validation_run_and_epoch_end(compiler, tmp_path):
    trainer = create_trainer(tmp_path, PrefixCurveCallback(figure_interval=0), val_check_interval=2)
    trainer.fit(
        ToyModel(compiler), create_loader(generate_corpus(12)), create_loader(generate_corpus(4))
    )
    logged = load_events(tmp_path / "events").Tensors("train/doubts/text_summary")
    row_counts = [event.tensor_proto.string_val[0].count(b"utt") for event in logged]
    assert ([event.step for event in logged], row_counts) == ([2, 3, 5, 6], [8, 12, 8, 12])


def test_doubts_of_zero_disables_the_list(compiler, tmp_path):
    trainer = create_trainer(tmp_path, PrefixCurveCallback(doubts=0, output_dir=tmp_path))
    trainer.fit(
        ToyModel(compiler), create_loader(generate_corpus(4)), create_loader(generate_corpus(4))
    )
    assert not list(tmp_path.glob("*.tsv"))


def test_list_is_bounded_and_keeps_the_latest_entry_per_id(compiler, monkeypatch):
    monkeypatch.setattr(low_confidence, "_MAX_PENDING_BYTES", 500)
    result = LFMMILoss(compiler)(torch.randn(1, 10, 5), [10], ["go"])
    rng = np.random.default_rng(0)
    ranking = low_confidence.LowestConfidenceUtterances(5)
    confidences = {}
    fetched = []

    def add_batch(batch):
        def fetch_scores(row):
            fetched.append(result.curves.defer_word_scores(0, list(batch)[row]))
            return fetched[-1]

        ranking.add_batch(list(batch), list(batch.values()), fetch_scores)

    for start in range(0, 1000, 8):
        batch = {str(i): -rng.random() for i in range(start, start + 8)}
        add_batch(batch)
        confidences |= batch
    lowest_ids = sorted(confidences, key=confidences.get)[:5]
    assert len(fetched) < 50
    assert (
        sum(entry.pending_bytes for entry in fetched if entry.utterance.name in lowest_ids) <= 500
    )
    assert {
        entry.name for entry in pickle.loads(pickle.dumps(ranking)).get_sorted_utterances()
    } == set(lowest_ids)
    add_batch({lowest_ids[0]: 0.0, "new": -0.5})
    assert {entry.name for entry in ranking.get_sorted_utterances()} == {*lowest_ids[1:], "new"}


def build_low_confidence_list(compiler, capacity, confidences):
    result = LFMMILoss(compiler)(torch.zeros(1, 10, 5), [10], ["go"])
    ranking = low_confidence.LowestConfidenceUtterances(capacity)
    for name, confidence in confidences.items():
        ranking.add_batch(
            [name], [confidence], lambda _, name=name: result.curves.defer_word_scores(0, name)
        )
    return ranking


@pytest.mark.parametrize(("feasible", "listed"), [("", "abcd"), ("x", "abcx"), ("xyz", "abyz")])
def test_half_of_the_list_is_reserved_for_feasible_utterances(compiler, feasible, listed):
    confidences = dict.fromkeys("abcdef", -math.inf) | {x: -float(ord(x)) for x in feasible}
    for order in confidences, dict(reversed(confidences.items())):
        assert [
            utterance.name
            for utterance in build_low_confidence_list(compiler, 4, order).get_sorted_utterances()
        ] == [*listed]


def test_a_process_sends_only_globally_selected_entries(compiler):
    remote_values, sent = iter([[("a", -9.0), ("c", -8.0), ("z", -7.0)], {}]), []

    def gather_values(value):
        sent.append(value)
        return [value, next(remote_values)]

    build_low_confidence_list(
        compiler, 4, {"a": -1.0, "b": -6.0, "c": -8.5, "d": -2.0}
    ).merge_across_processes(gather_values)
    assert sent[1].keys() == {"b", "c"}


def test_only_figure_candidates_retain_their_scores(compiler, tmp_path, monkeypatch):
    references, live_counts, defer_word_scores = [], [], Curves.defer_word_scores

    def defer_and_track(*arguments):
        references.append(weakref.ref(scores := defer_word_scores(*arguments)))
        return scores

    class LiveCounter(pl.Callback):
        def on_validation_batch_end(self, *_):
            live_counts.append(sum(reference() is not None for reference in references))

    monkeypatch.setattr(Curves, "defer_word_scores", defer_and_track)
    trainer = create_trainer(
        tmp_path, PrefixCurveCallback(utterances=2, doubts=0), LiveCounter(), logger=False
    )
    trainer.validate(ToyModel(compiler), create_loader(generate_corpus(60)), verbose=False)
    assert len(references) > max(live_counts) == 2


@pytest.mark.filterwarnings("ignore:.*GradScaler skips")
def test_an_overflowed_batch_is_excluded_from_the_list(compiler, tmp_path):
    class NanSkippingModel(ToyModel):
        def training_step(self, batch, *_):
            loss = super().training_step(batch)
            return None if loss.isnan() else loss

    scaler, overflowing = torch.amp.GradScaler("cpu"), create_utterance("loud", "go")
    overflowing["inputs"] *= math.inf
    trainer = create_trainer(tmp_path, PrefixCurveCallback(output_dir=tmp_path), max_epochs=1)
    trainer.fit(NanSkippingModel(compiler), create_loader([overflowing, *generate_corpus(1)], 1))
    assert scaler.is_enabled()
    assert [row["id"] for row in read_table(tmp_path / "train_doubts.tsv")] == ["utt0"]


def test_final_validation_after_early_stopping_preserves_the_training_list(compiler, tmp_path):
    class StopAfterEpoch(pl.Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.should_stop = True

    callbacks = (
        PrefixCurveCallback(utterances=0),
        RescoringCallback(every_n_runs=5),
        StopAfterEpoch(),
    )
    run = create_trainer(tmp_path, *callbacks, val_check_interval=1)
    run.fit(
        ToyModel(compiler), create_loader(generate_corpus(8)), create_loader(generate_corpus(4))
    )
    latest = load_events(tmp_path / "events").Tensors("train/tab_listed")[-1].tensor_proto
    assert len(records.decode_record(latest.string_val[0]).utterances) == 8


@pytest.mark.parametrize(
    ("owner", "attribute", "warning", "is_written"),
    [
        (deferred_scores, "split_posterior", "without word scores: OSError", True),
        (logger_adapters.TensorBoardAdapter, "log_table", "/doubts to TensorBoard. OSError", True),
        (canvas.Canvas, "render_pixels", "draw the figures of val. OSError", False),
    ],
)
def test_a_logging_error_warns_and_training_continues(
    compiler, tmp_path, monkeypatch, owner, attribute, warning, is_written
):
    def raise_os_error(*_):
        raise OSError("broken")

    monkeypatch.setattr(owner, attribute, raise_os_error)
    trainer = create_trainer(tmp_path, PrefixCurveCallback(utterances=0, output_dir=tmp_path))
    with pytest.warns(UserWarning, match=warning):
        trainer.fit(
            ToyModel(compiler), create_loader(generate_corpus(4)), create_loader(generate_corpus(4))
        )
    assert (trainer.global_step, (tmp_path / "val_doubts.tsv").exists()) == (2, is_written)


def test_records_are_stored_with_a_version(compiler, monkeypatch):
    result = LFMMILoss(compiler)(torch.randn(1, 3000, 5), [3000], ["go on"])
    original = result.curves.defer_word_scores(0, "\udc80é").resolve_utterance().downsample_frames()
    encoded = records.encode_record(original)
    decoded = records.decode_record(encoded)
    assert (decoded.name, decoded.words, decoded.times[-1]) == (original.name, original.words, 3000)
    assert decoded.curves.shape == (3, 1000)
    np.testing.assert_allclose(decoded.curves, original.curves, atol=1e-4)
    monkeypatch.setattr(records, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="newer release"):
        records.decode_record(encoded)


LONG_ID = "1." + "長" * 40
EXPECTED_FILES = {"val_curves_all.png", "val_curves_utterance_utt1.png", "val_wer_by_scale.png"}
EXPECTED_FILES |= {
    "val_exit_frontier.png",
    "val_doubts.tsv",
    "train_doubts.tsv",
    "val_hypotheses.txt",
}


def fit_model(compiler, directory, logger, **options):
    loader = create_loader([*generate_corpus(4), *MISLABELED])
    trainer = create_trainer(directory, *create_callbacks(**options), logger=logger, max_epochs=1)
    trainer.fit(ToyModel(compiler, initial_logit=8.0), loader, loader)


def list_file_names(directory):
    return {path.name for path in directory.rglob("*")}


def test_files_are_written_to_the_csv_logger_directory(compiler, tmp_path):
    fit_model(compiler, tmp_path, pl.loggers.CSVLogger(tmp_path, "", "csv"))
    assert list_file_names(tmp_path / "csv") >= EXPECTED_FILES
    assert "val/area_on_track" in (tmp_path / "csv/metrics.csv").read_text()


def test_lfmmi_eval_reports_and_counts_unspellable_transcripts(compiler, capsys, monkeypatch):
    lhotse = pytest.importorskip("lhotse")
    from lfmmi_plugin.recipes.evaluation.transcript_confidence import TranscriptConfidenceEvaluator

    def create_cut(name, text):
        supervisions = [lhotse.SupervisionSegment(name, name, 0, 1, text=text)] if text else []
        return lhotse.MonoCut(name, 0, 1, 0, supervisions=supervisions)

    evaluator = TranscriptConfidenceEvaluator(
        SimpleNamespace(compiler=compiler, frame_shift=0.04), 5
    )
    cuts = [create_cut("sound", "go"), create_cut("strange", "zebra"), create_cut("bare", None)]
    evaluator.update(cuts, torch.zeros(3, 9, 5), torch.tensor([9] * 3))
    assert [
        utterance.name for utterance in evaluator.lowest_confidence.get_sorted_utterances()
    ] == ["sound"]
    assert evaluator.compute_scalars()["curves/unspellable"] == 1
    assert "'strange': the word 'zebra'" in capsys.readouterr().err

    # A transcript of in-vocabulary words can also fail, if its numerator exceeds `MAX_STATES`.
    monkeypatch.setattr(word_numerator, "MAX_STATES", 20)
    word_compiler = GraphCompiler.from_texts(["go"], lexicon=compiler.lexicon, level="word")
    evaluator = TranscriptConfidenceEvaluator(
        SimpleNamespace(compiler=word_compiler, frame_shift=0.04), 5
    )
    evaluator.update(
        [create_cut("long", "go " * 30), *cuts], torch.zeros(4, 9, 5), torch.tensor([9] * 4)
    )
    assert [
        utterance.name for utterance in evaluator.lowest_confidence.get_sorted_utterances()
    ] == ["sound"]
    assert evaluator.compute_scalars()["curves/unspellable"] == 2
    assert "'long': too many word sequences" in capsys.readouterr().err


def test_output_dir_works_without_a_logger(compiler, tmp_path):
    fit_model(compiler, tmp_path, False, output_dir=tmp_path / "out")
    assert list_file_names(tmp_path / "out") >= EXPECTED_FILES


def test_long_ids_are_truncated_to_distinct_file_names(compiler, tmp_path):
    loader = create_loader([create_utterance(LONG_ID + end, "go") for end in "ab"])
    trainer = create_trainer(tmp_path, PrefixCurveCallback(output_dir=tmp_path))
    trainer.validate(ToyModel(compiler), loader, verbose=False)
    assert len(list(tmp_path.glob("figures/val_curves_utterance_1.*.png"))) == 2


def test_a_scalar_only_logger_triggers_a_warning(compiler, tmp_path):
    trainer = create_trainer(
        tmp_path, PrefixCurveCallback(), logger=pl.loggers.logger.DummyLogger()
    )
    with pytest.warns(UserWarning, match="only scalars"):
        trainer.validate(ToyModel(compiler), create_loader(generate_corpus(4)))


@pytest.mark.filterwarnings("error:.*only scalars")
def test_fast_dev_run_logs_metrics_without_a_logger_warning(compiler, tmp_path):
    trainer = create_trainer(tmp_path, *create_callbacks(), fast_dev_run=True)
    trainer.fit(
        ToyModel(compiler), create_loader(generate_corpus(4)), create_loader(generate_corpus(4))
    )
    assert "val/word_posterior" in trainer.callback_metrics


@pytest.mark.slow
def test_mlflow_receives_artifacts(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    pytest.importorskip("mlflow")
    logger = pl.loggers.MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri())
    fit_model(compiler, tmp_path, logger)
    (tmp_path / "got").mkdir()
    logger.experiment.download_artifacts(logger.run_id, "lfmmi/step_000000002", tmp_path / "got")
    assert list_file_names(tmp_path / "got") >= EXPECTED_FILES
    assert read_table(next(tmp_path.glob("got/**/val_doubts.tsv")))[0]["id"] == "short"


@pytest.mark.slow
def test_wandb_receives_images_and_tables(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "DATA", "CACHE", "CONFIG":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    wandb = pytest.importorskip("wandb")
    try:
        logger = pl.loggers.WandbLogger(save_dir=tmp_path, offline=True)
        fit_model(compiler, tmp_path, logger)
        logger_adapters.create_adapter(logger).log_image(
            f"long/{LONG_ID}", canvas.Canvas(20, 20, "").render_png(), 2
        )
    finally:
        wandb.teardown()
    (media,) = tmp_path.glob("wandb/offline-*/files/media")
    assert len(list(media.glob("images/val/curves/*.png"))) == 2
    assert list(media.glob("images/long/1.*.png"))
    assert list(media.glob("images/val_exit/frontier*.png"))
    logged = json.loads(next(media.glob("table/val/doubts*.json")).read_text())
    assert logged["columns"][:4] == ["id", "score", "word", "heard"]
    assert [row[0] for row in logged["data"][:3]] == ["short", 'a\t"b"', "swapped"]
