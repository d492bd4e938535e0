import math
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from toy_model import ToyModel, create_loader, create_trainer, generate_corpus, load_events

from lfmmi_plugin import (
    EarlyExitCallback,
    ExitDecoder,
    ExitRule,
    LFMMILoss,
    Margin,
    Patience,
    PosteriorThreshold,
)

GRAMMAR = {"grammar": ["go", "no"], "out_of_grammar": 0}


def create_clip(name, text, *frames):
    """Build ten frames: `frames` scores the blank, G and N, and then come O and blanks."""
    inputs = torch.full((10, 5), -30.0)
    inputs[: len(frames), [0, 2, 3]] = torch.tensor(frames, dtype=torch.float32)
    inputs[len(frames), 4] = inputs[len(frames) + 1 :, 0] = 0.0
    return {"id": name, "text": text, "inputs": inputs}


BLANK, G, N = (0, -30, -30), (-30, 0, -30), (-30, -30, 0)
CLIPS = [
    create_clip("quick", "go", G),
    create_clip("slow", "no", BLANK, BLANK, BLANK, N),
    # "go" is the best hypothesis at frame 0, with a posterior of 0.953, but not at frame 1.
    create_clip("misleading", "no", (-30, 0, -3), N),
    create_clip("unsure", "go", (-30, 0, -1)),
]


def run_stage(compiler, directory, callback, stage="validate", clips=CLIPS, **model_options):
    trainer = create_trainer(directory, callback)
    getattr(trainer, stage)(
        ToyModel(compiler, initial_logit=1.0, **model_options), create_loader(clips, 3)
    )
    return {key.split("_exit/")[1]: float(value) for key, value in trainer.callback_metrics.items()}


def test_metrics_and_figures_of_a_fixed_rule(compiler, tmp_path):
    callback = EarlyExitCallback(PosteriorThreshold(0.9), **GRAMMAR, look_ahead=0.02)
    # Exits come after 1, 4 and 1 frames of 0.04 s, and never. Speech ends after 2, 5, 3 and 2.
    assert run_stage(compiler, tmp_path, callback) == pytest.approx(
        {
            "full_wer": 0.0,
            "wer": 0.25,
            "accuracy": 0.75,
            "audio_saved": 1 - (0.06 + 0.18 + 0.06 + 0.4) / 1.6,
            "latency_median": -0.02,
            "latency_p90": -0.02 + 0.7 * 0.34,
            "cut_off": 0.25,
            "never_fired": 0.25,
            "threshold": 0.9,
            "dropped": 0.0,
            "misses": 0.0,
            # A word appears after 2, 4, 2 and 2 frames, is stable by then, and is never committed.
            "stable_delay": 0.0,
            "final_delay": 0.04 * (8 + 6 + 8 + 8) / 4,
            "revisions": 2 / 4,
        },
        abs=1e-6,
    )
    assert load_events(tmp_path / "events").Tags()["images"] == [
        "val_exit/frontier",
        "val_exit/calibration",
    ]


def test_tuned_thresholds_are_restored_from_the_checkpoint_for_testing(compiler, tmp_path):
    def create_callback(rule=None):
        rules = {"main": rule or PosteriorThreshold(), "$other$": Margin()}
        return EarlyExitCallback(
            rules, **GRAMMAR, look_ahead=0.0, error_budget=0.1, confidence=None, output_dir=tmp_path
        )

    model = ToyModel(compiler, initial_logit=1.0)
    callback = create_callback()
    saver = ModelCheckpoint(tmp_path)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.0)
    create_trainer(tmp_path, callback, saver).fit(model, create_loader(CLIPS), create_loader(CLIPS))
    assert 0.9526 < callback.rule.threshold < 0.965
    torch.load(saver.best_model_path, weights_only=True)

    restored, test_clips = create_callback(), [create_clip("a\tb", "no", (-30, 0, -5), N), CLIPS[3]]
    test_trainer = create_trainer(tmp_path, restored)
    test_trainer.test(model, create_loader(test_clips), ckpt_path=saver.best_model_path)
    logged = test_trainer.callback_metrics
    assert restored.rule == callback.rule
    assert (logged["test_exit/wer"], logged["test_exit/$other$/threshold"]) == (0.5, 3.0)
    assert (tmp_path / "exits.tsv").read_text().splitlines() == [
        "id\texit_seconds\tduration_seconds\twords",
        '"a\tb"\t0.04\t0.4\tgo',
        "unsure\t0.4\t0.4\tgo",
    ]

    other_grammar = EarlyExitCallback(
        {"main": PosteriorThreshold()}, look_ahead=0.0, error_budget=0.1
    )
    with pytest.warns(UserWarning, match=r"for another grammar|no validation run"):
        create_trainer(tmp_path, other_grammar).test(
            model, create_loader(test_clips), ckpt_path=saver.best_model_path
        )
    assert other_grammar.rule == PosteriorThreshold()

    stricter = create_callback()
    stricter.error_budget /= 2
    with pytest.warns(UserWarning, match="no validation run has chosen"):
        create_trainer(tmp_path, stricter).test(
            model, create_loader(test_clips), ckpt_path=saver.best_model_path
        )
    assert stricter.rule != callback.rule

    other_rule = create_callback(Patience(2))
    with pytest.warns(UserWarning, match="no validation run has chosen"):
        create_trainer(tmp_path, other_rule).test(
            model, create_loader(test_clips), ckpt_path=saver.best_model_path
        )
    assert other_rule.rule == Patience(2)


def test_thresholds_of_another_search_are_never_kept_silently(compiler, tmp_path):
    def create_callback(**options):
        options = GRAMMAR | {"look_ahead": 0.0, "error_budget": 0.1, "confidence": None} | options
        return EarlyExitCallback(PosteriorThreshold(), **options)

    def restore_rule(state, loss=None, **options):
        callback = create_callback(**options)
        callback.load_state_dict(state)
        callback.configure_for_loss(loss or LFMMILoss(compiler))
        assert not callback.state_dict()["thresholds"] or callback.state_dict() == state | {
            "version": 3
        }
        return callback.rule

    run_stage(compiler, tmp_path, tuned := create_callback())
    state = tuned.state_dict()
    assert tuned.rule != PosteriorThreshold()
    with warnings.catch_warnings(action="error"):
        assert restore_rule(state, grammar={"no": 2, "go": 2}, beam=math.inf) == tuned.rule
    for options in (
        {"grammar": {"go": 1000, "no": 1}},
        {"loss": LFMMILoss(compiler, acoustic_scale=0.5)},
    ):
        with pytest.warns(UserWarning, match="so they are discarded"):
            assert restore_rule(state, **options) == PosteriorThreshold()
    with pytest.warns(UserWarning, match="earlier release"):
        assert restore_rule(state | {"version": 1, "search": None}) == tuned.rule


def test_an_unreachable_error_budget_disables_exits(compiler, tmp_path):
    callback = EarlyExitCallback(**GRAMMAR, look_ahead=0.0, error_budget=0.0, confidence=None)
    logged = run_stage(
        compiler,
        tmp_path,
        callback,
        clips=[create_clip("trap", "no", (-60, 0, -20), (-60, -60, 0))],
    )
    assert callback.rule is None
    assert (logged["wer"], logged["never_fired"], logged["audio_saved"]) == (0, 1, 0)


def test_audio_saved_requires_a_finite_look_ahead(compiler, tmp_path):
    with pytest.warns(UserWarning, match="exclude the network's look-ahead"):
        unknown = run_stage(compiler, tmp_path, EarlyExitCallback(**GRAMMAR))
    assert "audio_saved" not in unknown

    callback = EarlyExitCallback(**GRAMMAR, look_ahead=math.inf, output_dir=tmp_path)
    with pytest.warns(UserWarning, match="needs the full utterance"):
        unbounded = run_stage(compiler, tmp_path, callback, "test")
    assert (
        unbounded["audio_saved"]
        == 0
        < unbounded["audio_saved_if_causal"]
        == unknown["audio_saved_if_causal"]
    )
    rows = (tmp_path / "exits.tsv").read_text().splitlines()[1:]
    assert {tuple(row.split("\t")[1:3]) for row in rows} == {("0.4", "0.4")}


def test_exit_table_matches_streaming_and_times_are_within_durations(compiler, tmp_path):
    items, rule = sorted(generate_corpus(9), key=lambda item: item["id"]), Margin(1.0)
    durations = {item["id"]: 0.04 * len(item["inputs"]) - 0.01 for item in items}
    callback = EarlyExitCallback(rule, look_ahead=0.2, durations=durations, output_dir=tmp_path)
    run_stage(compiler, tmp_path, callback, "test", items)
    decoder = ExitDecoder(compiler, rule, frame_shift=0.04, look_ahead=0.2)
    rows = (tmp_path / "exits.tsv").read_text().splitlines()[1:]
    for item, row in zip(items, rows, strict=True):
        stream, (name, time, duration, words) = decoder.stream(), row.split("\t")
        stream.feed(item["inputs"])
        decision = stream.finish(durations[name])
        assert (words, float(time)) == (decision.text, pytest.approx(decision.time))
        assert float(time) <= float(duration)


@pytest.mark.filterwarnings("ignore:.*look-ahead", "ignore:Left out of the loss")
@pytest.mark.parametrize("frame_shift", [None, 0.04])
def test_default_options_handle_empty_and_silent_utterances(compiler, tmp_path, frame_shift):
    empty = {"id": "empty", "text": "go", "inputs": torch.zeros(0, 5)}
    clips = [*generate_corpus(3), empty, create_clip("silent", "", BLANK)]
    logged = run_stage(
        compiler,
        tmp_path,
        EarlyExitCallback(),
        clips=clips,
        frame_shift=frame_shift,
        with_ids=False,
    )
    assert all(map(math.isfinite, logged.values()))
    assert ("kaldi/wer" in logged) == bool(frame_shift)


@pytest.mark.parametrize("duration", [400, math.nan])
def test_durations_inconsistent_with_the_frame_count_are_rejected(compiler, tmp_path, duration):
    with pytest.raises(ValueError, match="clip of 10 frames, but the expected duration"):
        run_stage(
            compiler, tmp_path, EarlyExitCallback(durations={"quick": duration}), clips=CLIPS[:1]
        )


@pytest.mark.parametrize(
    "options",
    [
        {"baem": 3},
        {"beam": "wide"},
        {"max_active": 0.5},
        {"commit": 90},
        {"grammar": "go"},
        {"lm": 3},
        {"lm": "lm.arpa", **GRAMMAR},
        {"confidence": 90},
        {"waste_budget": 0.5},
        {"open_vocabulary": "yes"},
        {"durations": [0.4]},
        {"output_dir": True},
        {"loss": torch.nn.Identity()},
    ],
)
def test_invalid_options_raise_in_the_constructor(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        EarlyExitCallback(**options)


@dataclass(frozen=True, slots=True)
class MaxUncertainty(ExitRule):
    """A rule whose `grid` is a decreasing NumPy array."""

    limit: float = 0.001
    swept, grid = "limit", np.geomspace(0.4, 0.0004, 4)

    def decide(self, trace, frame_shift):
        return 1 - trace.predictive.confidence <= self.limit


class MinFrames(ExitRule):
    """A rule that is not a dataclass."""

    swept, grid = "frames", np.arange(1, 9)

    def __init__(self, frames):
        self.frames = frames

    def decide(self, trace, frame_shift):
        return trace.heard >= self.frames


class PauseAfterSpeech(ExitRule):
    """A rule without a swept parameter."""

    def decide(self, trace, frame_shift):
        return trace.spoke & (trace.pause > 0)


@pytest.mark.parametrize(
    ("rule", "setting"),
    [
        (MaxUncertainty(), 0.04),
        (MinFrames(np.int64(8)), 2),
        (PauseAfterSpeech(), math.nan),
        (PauseAfterSpeech() & MaxUncertainty(), math.nan),
    ],
)
def test_a_custom_rule_is_tuned_stored_and_resumed(compiler, tmp_path, rule, setting):
    def create_callback():
        return EarlyExitCallback(rule, error_budget=0.0, confidence=None, **GRAMMAR, look_ahead=0.0)

    trained, resumed, tested, saver = (
        create_callback(),
        create_callback(),
        create_callback(),
        ModelCheckpoint(tmp_path),
    )
    model, clips = ToyModel(compiler, initial_logit=1.0), create_loader(CLIPS)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.0)
    create_trainer(tmp_path, trained, saver, max_epochs=1).fit(model, clips, clips)
    path = saver.best_model_path
    create_trainer(tmp_path, resumed, logger=False).fit(model, clips, ckpt_path=path)
    (logged,) = create_trainer(tmp_path, tested, logger=False).test(model, clips, ckpt_path=path)
    for callback in trained, resumed, tested:
        assert type(callback.rule) is type(rule)
        assert callback.rule.setting == pytest.approx(setting, nan_ok=True)
    assert logged["test_exit/wer"] == 0 < logged["test_exit/audio_saved"]
    assert ("test_exit/threshold" in logged) != math.isnan(setting)


def test_phone_index_targets_are_rejected(compiler, tmp_path):
    with pytest.raises(ValueError, match=r"unit indices of phones.*as text"):
        run_stage(compiler, tmp_path, EarlyExitCallback(), clips=[create_clip("a", [2, 4], G)])
