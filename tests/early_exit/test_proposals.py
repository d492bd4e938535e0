"""Tests of proposals: provisional results that may be withdrawn."""

import random
from dataclasses import replace

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from synthetic_scores import build_letter_compiler, create_frame_scores
from toy_model import (
    ToyModel,
    create_loader,
    create_trainer,
    create_utterance,
    generate_corpus,
    load_events,
)
from word_lm_cases import WordLMCase

from lfmmi_plugin import (
    EarlyExitCallback,
    EndOfUtterance,
    ExitDecoder,
    Margin,
    Patience,
    TrailingBlanks,
)


def test_proposal_is_made_withdrawn_and_confirmed():
    compiler = build_letter_compiler()
    rules = {"rule": TrailingBlanks(5), "propose": TrailingBlanks(2)}
    stream = ExitDecoder(compiler, **rules, frame_shift=1, look_ahead=0.5).stream()
    decisions = [
        stream.feed(frame[None])
        for frame in create_frame_scores(compiler, "__go___ home_______")[0][0]
    ]
    assert [event for decision in decisions for event in decision.events] == [
        ("made", ["go"], 6.5),
        ("withdrawn", ["go"], 9.5),
        ("made", ["go", "home"], 14.5),
        ("confirmed", ["go", "home"], 17.5),
    ]
    proposal_lengths = [len(decision.proposal or ()) for decision in decisions]
    assert proposal_lengths == [0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 0, 0, 0, 2, 2, 2, 0, 0, 0]
    assert stream.finish().events == []


def compute_expected_proposals(trace, verdicts, end):
    """Return the frame and words of each proposal before the entry `end`, by a reference loop."""
    proposals, active = [], None
    for t in range(end):
        hypotheses = {1: trace.predictive.words[t], 2: trace.ended.words[t]}
        previous_words = active and active[1]
        if verdicts[t]:
            active = verdicts[t], hypotheses[verdicts[t]]
        elif active and hypotheses[active[0]] != active[1]:
            active = None
        if active and active[1] and active[1] != previous_words:
            proposals.append((t + 1, list(active[1])))
    return proposals


@pytest.mark.parametrize("seed", range(24))
def test_events_are_chunk_invariant_and_do_not_affect_the_result(seed, tmp_path):
    case, rng = WordLMCase(seed, tmp_path, frame_count=30), random.Random(seed)
    rule = rng.choice([None, Patience(7), Margin(2.0, curve="ended")])
    propose = rng.choice([Patience(2), EndOfUtterance(0.05), Margin(0.3) | Patience(2, "ended")])
    decoder, batch = ExitDecoder(case.compiler, rule, propose=propose), (case.scores[None], [30])
    (offline,), (trace,) = decoder.decide(*batch), decoder.traces(*batch)
    assert [offline] == ExitDecoder(case.compiler, rule).decide(*batch)
    proposals = [(time, words) for kind, words, time in offline.events if kind == "made"]
    assert proposals == compute_expected_proposals(
        trace, propose.decide(trace, None), offline.frames - offline.exited
    )
    for start, end in zip(offline.events[::2], offline.events[1::2], strict=True):
        assert (start.kind, start.words) == ("made", end.words)
        assert (end.kind == "confirmed") == (
            end is offline.events[-1] and end[1:] == (offline.words, offline.time)
        )

    stream, offset, events = decoder.stream(), 0, []
    while offset < 30:
        events += stream.feed(case.scores[offset : (offset := offset + rng.randint(0, 6))]).events
    final = stream.finish()
    assert (events + final.events, replace(final, events=[])) == (offline.events, offline)


def test_proposal_table_and_metrics_match_streams(compiler, tmp_path):
    items = sorted(generate_corpus(12), key=lambda item: item["id"])
    for item in items:
        item["inputs"] += 0.3 * torch.randn_like(item["inputs"])
    rules = {"propose": Margin(0.5, curve="ended"), "look_ahead": 0.02}
    speech_ends = {item["id"]: 0.0 for item in items}
    callback = EarlyExitCallback(Patience(5), **rules, speech_ends=speech_ends, output_dir=tmp_path)
    (logged,) = create_trainer(tmp_path, callback).test(
        ToyModel(compiler, initial_logit=4.0), create_loader(items)
    )

    decoder, rows, times = ExitDecoder(compiler, Patience(5), **rules, frame_shift=0.04), [], []
    for item in items:
        (final,) = decoder.decide(4 * item["inputs"][None], [len(item["inputs"])])
        proposals = [event for event in final.events if event.kind == "made"]
        rows += [
            f"{item['id']}\t{round(time, 6)}\t{' '.join(words)}" for _, words, time in proposals
        ]
        times.append(
            (proposals[-1].time, 1) if final.events[-1].kind == "confirmed" else (final.time, 0)
        )
    assert (tmp_path / "proposals.tsv").read_text().splitlines() == [
        "id\ttime_seconds\twords",
        *rows,
    ]
    latencies, confirmed = torch.tensor(times).T
    assert logged["test_exit/wasted_proposals"] == pytest.approx((len(rows) - confirmed.sum()) / 12)
    assert logged["test_exit/proposal_latency_p90"] == pytest.approx(latencies.quantile(0.9))
    assert logged["test_exit/proposal_latency_median"] == pytest.approx(latencies.quantile(0.5))
    assert "test_exit/proposals" in load_events(tmp_path / "events").Tags()["images"]


def create_utterance_with_pauses(name, text, gap_frames):
    """Create an utterance with `gap_frames` blanks before each word, and nine after the last."""
    words = [create_utterance(name, word)["inputs"][1:-1] for word in text.split()]
    blank = torch.eye(5)[:1]
    segments = [segment for word in words for segment in (blank.expand(gap_frames, -1), word)]
    return {"id": name, "text": text, "inputs": torch.cat([*segments, blank.expand(9, -1)])}


@pytest.mark.parametrize(("budget", "frames"), [(0.0, 6), (0.3, 4), (0.5, 2)])
def test_validation_tunes_threshold_and_checkpoint_restores_it(compiler, tmp_path, budget, frames):
    def create_callback():
        options = {"waste_budget": budget, "confidence": None, "look_ahead": 0}
        return EarlyExitCallback(TrailingBlanks(0.3), propose=TrailingBlanks(), **options)

    loader = create_loader(
        [
            create_utterance_with_pauses("a", "go", 1),
            *(
                create_utterance_with_pauses(str(gap_frames), "go no", gap_frames)
                for gap_frames in (1, 3, 5)
            ),
        ]
    )
    model = ToyModel(compiler, initial_logit=20.0)
    callback = create_callback()
    checkpoint = ModelCheckpoint(tmp_path)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.0)
    create_trainer(tmp_path, callback, checkpoint, max_epochs=1).fit(model, loader, loader)
    assert 0.04 * (frames - 1) < callback.propose.seconds <= 0.04 * frames
    assert callback.rule == TrailingBlanks(0.3)

    restored = create_callback()
    (logged,) = create_trainer(tmp_path, restored).test(
        model, loader, ckpt_path=checkpoint.best_model_path
    )
    assert restored.propose == callback.propose
    assert logged["test_exit/wasted_proposals"] <= budget
    assert logged["test_exit/proposal_latency_median"] == pytest.approx(0.04 * frames)
