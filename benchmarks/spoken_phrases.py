"""Speech for `benchmarks/wake_phrases.py`: spoken phrases, other speech, and clips without speech.

The "tuning" and "evaluation" parts have disjoint speakers. wav2vec 2.0 scores each clip once, and
the scores are cached under `runs/`. New clips are scored in bfloat16, which takes half the time.
Run as a script, this module only fills that cache.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import real_speech
import soundfile
import soxr
import torch
import transformers
from common import get_data_directory
from exit_recipes import generate_non_speech
from real_speech import CACHE_DIRECTORY, MODEL_NAME, ScoredUtterance

from lfmmi_plugin import GraphCompiler, Lexicon, align

SAMPLING_RATE, FRAME_SHIFT = 16000, 0.02
LENGTH_STEP, BATCH_SAMPLES = 4000, 160_000  # samples
AN4_COMMANDS = ["YES", "NO", "GO", "STOP", "START", "REPEAT", "HELP"]
MIN_PHRASE_LETTERS = 11  # as in "HEY COMPUTER"
PADDING_SECONDS = 0.2  # of faint noise, on both sides of a phrase that is cut from a recording
HARPER_VALLEY_SPEAKERS = {
    "tuning": {4, 10, 11, 13, 15, 25, 26, 41, 51},
    "evaluation": {0, 5, 7, 21, 30, 31, 32, 43, 49, 52, 54, 58},
}
SPEECHOCEAN_SPLITS = {"tuning": "train", "evaluation": "test"}


class Clip(NamedTuple):
    speaker: str
    text: str
    samples: np.ndarray


@cache
def load_lexicon() -> Lexicon:
    return Lexicon.from_tokenizer(transformers.AutoProcessor.from_pretrained(MODEL_NAME))


def load_other_speech(part: str) -> dict[str, list[ScoredUtterance]]:
    """Load the full utterances of `part`, by corpus."""
    return {
        "LibriSpeech": _select_part(real_speech.load_utterances("librispeech", False), part),
        "speechocean762": real_speech.load_utterances(SPEECHOCEAN_SPLITS[part], False),
        "Harper Valley": _score_clips(f"harper_valley_{part}", _read_harper_valley_clips(part)),
        "AN4": _score_clips(f"an4_{part}", _read_an4_clips(part, are_commands=False)),
    }


def load_commands(part: str) -> list[ScoredUtterance]:
    """Load the AN4 utterances of `part` that are one of `AN4_COMMANDS`."""
    return _score_clips(f"commands_{part}", _read_an4_clips(part, are_commands=True))


def load_phrases(part: str) -> dict[str, list[ScoredUtterance]]:
    """Load phrases that were cut from the utterances of `part` and scored alone, by corpus."""
    split = SPEECHOCEAN_SPLITS[part]
    librispeech = _select_part(real_speech.load_utterances("librispeech", False), part)
    speechocean = real_speech.load_utterances(split, False)[::3]
    return {
        "LibriSpeech": _score_clips(
            f"librispeech_phrases_{part}",
            _cut_phrases(librispeech, real_speech._list_librispeech_clips(), max_count=100),
        ),
        "speechocean762": _score_clips(
            f"speechocean_phrases_{part}",
            _cut_phrases(speechocean, real_speech._list_speechocean_clips(split), max_count=1),
        ),
    }


def load_non_speech() -> list[ScoredUtterance]:
    """Load silence and noise. An utterance's `speaker` is its category."""
    clips = (
        Clip(category, "", samples)
        for category, category_clips in generate_non_speech(SAMPLING_RATE).items()
        for samples in category_clips[:30]
    )
    return _score_clips("non_speech", clips)


def _select_part(items: list, part: str) -> list:
    """Return the `items` of every second speaker."""
    speakers = sorted({item.speaker for item in items})[part == "evaluation" :: 2]
    return [item for item in items if item.speaker in speakers]


def _read_an4_clips(part: str, are_commands: bool) -> Iterator[Clip]:
    root, clips = get_data_directory() / "an4", []
    for split in "train", "test":
        stems, lines = (
            (root / f"etc/an4_{split}.{suffix}").read_text().splitlines()
            for suffix in ("fileids", "transcription")
        )
        for stem, line in zip(stems, lines, strict=True):
            text = " ".join(word for word in line.split() if word[0] not in "<(")
            clips.append(Clip(stem.split("/")[1], text, root / f"wav/{stem}.flac"))
    clips = [x for x in _select_part(clips, part) if (x.text in AN4_COMMANDS) == are_commands]
    for speaker, text, path in clips if are_commands else clips[:: 8 if part == "tuning" else 4]:
        yield Clip(speaker, text, soundfile.read(path)[0])


def _read_harper_valley_clips(part: str) -> Iterator[Clip]:
    """Read every second (for tuning, third) segment that has words and no tag."""
    root, segment_count = get_data_directory() / "harper_valley/data", 0
    for path in sorted(root.glob("audio/*/*.ogg")):
        role = path.parent.name
        speaker = json.loads((root / f"metadata/{path.stem}.json").read_text())[role]["speaker_id"]
        if speaker not in HARPER_VALLEY_SPEAKERS[part]:
            continue
        samples = soxr.resample(*soundfile.read(path), SAMPLING_RATE)
        for segment in json.loads((root / f"transcript/{path.stem}.json").read_text()):
            text = segment["human_transcript"].upper()
            if segment["speaker_role"] != role or not text or set(text) & set("[<~"):
                continue
            segment_count += 1
            start, count = (segment[x] * SAMPLING_RATE // 1000 for x in ("start_ms", "duration_ms"))
            clip = Clip(str(speaker), text, samples[start : start + count])
            if segment_count % (3 if part == "tuning" else 2) == 0 and len(clip.samples) >= 1600:
                yield clip


def _cut_phrases(utterances: list[ScoredUtterance], clips: list, max_count: int) -> Iterator[Clip]:
    """Split `utterances` into phrases of `MIN_PHRASE_LETTERS` or more, by forced alignment."""
    paths = {(speaker, text): path for speaker, text, path in clips}
    compiler = GraphCompiler.from_texts([x.text for x in utterances], lexicon=load_lexicon())
    rng = np.random.default_rng(0)
    for speaker, text, scores in utterances:
        (alignment,) = align(compiler, scores[None], [len(scores)], [text], frame_shift=FRAME_SHIFT)
        samples, times = soundfile.read(paths[speaker, text])[0], alignment.times
        # A boundary is between two words, and at most 0.2 s from the phrase's own word.
        middles = [0, *((a[1] + b[0]) / 2 for a, b in pairwise(times)), np.inf]
        first, phrase_count, words = 0, 0, text.split()
        for last in range(len(words)):
            phrase = words[first : last + 1]
            if len("".join(phrase)) >= MIN_PHRASE_LETTERS and phrase_count < max_count:
                start = max(middles[first], times[first][0] - 0.2)
                end = min(middles[last + 1], times[last][1] + 0.2)
                cut = samples[round(start * SAMPLING_RATE) : round(end * SAMPLING_RATE)]
                cut = np.pad(cut, round(PADDING_SECONDS * SAMPLING_RATE))
                yield Clip(speaker, " ".join(phrase), cut + rng.normal(0, 1e-4, len(cut)))
                first, phrase_count = last + 1, phrase_count + 1


@cache
def _load_network() -> torch.nn.Module:
    return transformers.AutoModelForCTC.from_pretrained(MODEL_NAME).eval().bfloat16()


@torch.no_grad()
def _score_clips(name: str, clips: Iterable[Clip]) -> list[ScoredUtterance]:
    """Return the scores of `clips`, which are only read if the cache lacks `name`."""
    cache_path = CACHE_DIRECTORY / f"wake_{name}.pt"
    if not cache_path.exists():
        rows, clips_by_length = [], defaultdict(list)
        for clip in clips:  # Clips are padded with silence to share batches.
            clips_by_length[len(clip.samples) + -len(clip.samples) % LENGTH_STEP].append(clip)
        for length, group in sorted(clips_by_length.items()):
            batch_size = max(BATCH_SAMPLES // length, 1)
            for batch in (group[i : i + batch_size] for i in range(0, len(group), batch_size)):
                padded = [np.pad(x.samples, (0, length - len(x.samples))) for x in batch]
                inputs = torch.layer_norm(torch.tensor(np.array(padded)), [length], eps=1e-7)
                scores = _load_network()(inputs.bfloat16()).logits.float().log_softmax(dim=2)
                rows += [(x.speaker, x.text, y.clone()) for x, y in zip(batch, scores, strict=True)]
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        torch.save(rows, cache_path)
    return [ScoredUtterance(*row) for row in torch.load(cache_path, weights_only=True)]


if __name__ == "__main__":
    for part_name in HARPER_VALLEY_SPEAKERS:
        load_commands(part_name)
        load_phrases(part_name)
        load_other_speech(part_name)
    load_non_speech()
