"""Telephone speech for the benchmarks: wav2vec 2.0's scores of Harper Valley segments.

A random sample of each split is scored once, in bfloat16, and cached under `runs/`. Run as a
script, this module only fills that cache.
"""

import json
import random
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import soundfile
import soxr
import torch
import transformers
from common import get_data_directory
from real_speech import CACHE_DIRECTORY, MODEL_NAME

SPEAKER_IDS = {
    "validation": {4, 10, 11, 13, 15, 25, 26, 41, 51},
    "test": {0, 5, 7, 21, 30, 31, 32, 43, 49, 52, 54, 58},
}
MINUTES_PER_SPLIT = 12.5
MIN_DURATION_MS = 100
SAMPLING_RATE = 16000
NON_SPEECH_TAG = re.compile(r"\[(noise|laughter|cough)\]")


class ScoredSegment(NamedTuple):
    speaker: str
    text: str  # the corrected transcript
    scores: torch.Tensor  # (T, V) log probabilities
    machine_text: str  # the transcript from the corpus's recogniser
    split: str
    id: str


class _Segment(NamedTuple):
    speaker_id: int
    audio_path: Path
    fields: dict


def load_segments(split: str) -> list[ScoredSegment]:
    """Load the scored segments of "validation" or "test". Their texts are in upper case."""
    cache_path = CACHE_DIRECTORY / f"harper_valley_{split}.pt"
    if not cache_path.exists():
        rows = [
            (
                str(segment.speaker_id),
                _normalize_text(segment.fields["human_transcript"]),
                _compute_scores(segment),
                _normalize_text(segment.fields["transcript"]),
                split,
                f"{segment.audio_path.stem}-{segment.fields['index']}",
            )
            for segment in _sample_segments(split)
        ]
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        torch.save(rows, cache_path)
    return [ScoredSegment(*row) for row in torch.load(cache_path, weights_only=True)]


def read_training_sentences() -> list[list[str]]:
    """Read the corrected transcripts of the speakers outside `SPEAKER_IDS`, for an LM."""
    held_out_ids = set().union(*SPEAKER_IDS.values())
    return [
        _normalize_text(segment.fields["human_transcript"]).split()
        for segment in _read_segments()
        if segment.speaker_id not in held_out_ids
    ]


def _normalize_text(text: str) -> str:
    return " ".join(NON_SPEECH_TAG.sub("", text).upper().split())


def _read_segments() -> Iterator[_Segment]:
    """Read the segments whose corrected transcript has words, all complete and intelligible."""
    root = get_data_directory() / "harper_valley/data"
    for path in sorted(root.glob("transcript/*.json")):
        metadata = json.loads((root / "metadata" / path.name).read_text())
        for fields in json.loads(path.read_text()):
            role = fields["speaker_role"]
            if re.fullmatch("[A-Z' ]+", _normalize_text(fields["human_transcript"])):
                audio_path = root / f"audio/{role}/{path.stem}.ogg"
                yield _Segment(metadata[role]["speaker_id"], audio_path, fields)


def _sample_segments(split: str) -> list[_Segment]:
    segments = [
        segment
        for segment in _read_segments()
        if segment.speaker_id in SPEAKER_IDS[split]
        and segment.fields["duration_ms"] >= MIN_DURATION_MS
        and segment.audio_path.exists()
    ]
    random.Random(0).shuffle(segments)
    sample, total_ms = [], 0
    while total_ms < MINUTES_PER_SPLIT * 60_000:
        sample.append(segments.pop())
        total_ms += sample[-1].fields["duration_ms"]
    return sample


@cache
def _load_network() -> torch.nn.Module:
    return transformers.AutoModelForCTC.from_pretrained(MODEL_NAME).eval().bfloat16()


@torch.no_grad()
def _compute_scores(segment: _Segment) -> torch.Tensor:
    samples, sampling_rate = soundfile.read(segment.audio_path)
    start, count = (segment.fields[x] * sampling_rate // 1000 for x in ("start_ms", "duration_ms"))
    samples = soxr.resample(samples[start : start + count], sampling_rate, SAMPLING_RATE)
    inputs = torch.tensor((samples - samples.mean()) / (samples.var() + 1e-7) ** 0.5)
    return _load_network()(inputs[None].bfloat16()).logits[0].float().log_softmax(dim=1)


if __name__ == "__main__":
    for split_name in SPEAKER_IDS:
        load_segments(split_name)
