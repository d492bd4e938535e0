"""Real speech for the decoding benchmarks: wav2vec 2.0's scores, and trigrams of other text.

The network runs once, and its scores are cached under `runs/`. Run as a script, this module only
computes those scores, for the environment of `make test-k2`, whose torch cannot run the network.
"""

import gzip
import zlib
from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import kaldialign
import numpy as np
import soundfile
import torch
import transformers
from common import get_data_directory

from lfmmi_plugin import NgramLM

MODEL_NAME = "facebook/wav2vec2-base-960h"
CACHE_DIRECTORY = Path("runs/benchmarks")
NOISE_DB = 12  # the signal-to-noise ratio of the added white noise
UTTERANCES_PER_SPEAKER = {"train": 3, "test": 5}  # utterances of speechocean762


class ScoredUtterance(NamedTuple):
    speaker: str
    text: str
    scores: torch.Tensor  # (T, V) log probabilities


class Fold(NamedTuple):
    """A tuning set and an evaluation set with disjoint speakers."""

    tuning: list[ScoredUtterance]
    evaluation: list[ScoredUtterance]


def build_folds(corpus: str, noisy: bool) -> list[Fold]:
    """Return the folds of `corpus`. LibriSpeech has only six speakers here, so it has two folds."""
    if corpus == "speechocean":
        return [Fold(load_utterances("train", noisy), load_utterances("test", noisy))]
    utterances = load_utterances("librispeech", noisy)
    first_speakers = sorted({utterance.speaker for utterance in utterances})[::2]
    halves = [
        [u for u in utterances if (u.speaker in first_speakers) == side] for side in (True, False)
    ]
    return [Fold(*halves), Fold(*halves[::-1])]


def load_utterances(split: str, noisy: bool) -> list[ScoredUtterance]:
    """Load the scored utterances of "librispeech", or of speechocean762's "train" or "test"."""
    cache_path = CACHE_DIRECTORY / f"{split}_{'noisy' if noisy else 'clean'}.pt"
    if not cache_path.exists():
        clips = (
            _list_librispeech_clips() if split == "librispeech" else _list_speechocean_clips(split)
        )
        rows = [(speaker, text, _compute_scores(path, noisy)) for speaker, text, path in clips]
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        torch.save(rows, cache_path)
    return [ScoredUtterance(*row) for row in torch.load(cache_path, weights_only=True)]


def _list_librispeech_clips() -> list[tuple[str, str, Path]]:
    transcript_paths = sorted((get_data_directory() / "librispeech").rglob("*.trans.txt"))
    return [
        (name.split("-")[0], text, transcript_path.with_name(f"{name}.flac"))
        for transcript_path in transcript_paths
        for name, text in _read_table(transcript_path).items()
    ]


def _list_speechocean_clips(split: str) -> list[tuple[str, str, Path]]:
    root, speaker_counts, clips = get_data_directory() / "speechocean762", Counter(), []
    speakers, texts, paths = (_read_table(root / split / x) for x in ("utt2spk", "text", "wav.scp"))
    for name, speaker in speakers.items():
        speaker_counts[speaker] += 1
        if speaker_counts[speaker] <= UTTERANCES_PER_SPEAKER[split]:
            clips.append((speaker, texts[name], root / paths[name]))
    return clips


def _read_table(path: Path) -> dict[str, str]:
    return dict(line.split(maxsplit=1) for line in path.read_text().splitlines())


@cache
def _load_network() -> torch.nn.Module:
    return transformers.AutoModelForCTC.from_pretrained(MODEL_NAME).eval()


def _compute_scores(path: Path, noisy: bool) -> torch.Tensor:
    audio, _ = soundfile.read(path)
    if noisy:
        noise = np.random.default_rng(zlib.crc32(path.stem.encode())).normal(size=len(audio))
        audio = audio + noise * audio.std() * 10 ** (-NOISE_DB / 20)
    return compute_sample_scores(audio)


@torch.no_grad()
def compute_sample_scores(audio: np.ndarray) -> torch.Tensor:
    inputs = torch.tensor((audio - audio.mean()) / audio.std(), dtype=torch.float32)
    return _load_network()(inputs[None]).logits[0].log_softmax(dim=1)


def read_sentences(with_novels: bool) -> list[list[str]]:
    """Read LibriSpeech's dev-clean and test-clean transcripts, and optionally three novels."""
    id_field_counts = {"librispeech_dev_clean": 1, "librispeech_test_clean": 1}
    sentences = []
    for name, id_field_count in (id_field_counts | ({"novels": 0} if with_novels else {})).items():
        with gzip.open(get_data_directory() / f"text/{name}.txt.gz", "rt") as file:
            sentences += [line.split()[id_field_count:] for line in file]
    return sentences


def prepare_trigram_file(with_novels: bool) -> Path:
    """Return a trigram's ARPA path. As in KenLM, `<unk>` has only the mass from smoothing."""
    path = CACHE_DIRECTORY / f"{'novels' if with_novels else 'transcripts'}.arpa"
    if not path.exists():
        NgramLM.estimate(read_sentences(with_novels), 3, vocabulary=["<unk>"]).to_arpa(path)
    return path


def prepare_character_lm_file(with_novels: bool) -> Path:
    """Return the ARPA path of a character 6-gram, KenLM's usual maximum. Words end in "|"."""
    path = CACHE_DIRECTORY / f"{'novels' if with_novels else 'transcripts'}_characters.arpa"
    if not path.exists():
        spelled = ([*"|".join(words), "|"] for words in read_sentences(with_novels))
        NgramLM.estimate(spelled, 6, vocabulary=["<unk>"]).to_arpa(path)
    return path


def count_word_errors(utterances: list[ScoredUtterance], texts: list[str]) -> int:
    pairs = zip(utterances, texts, strict=True)
    return sum(kaldialign.edit_distance(u.text.split(), x.split())["total"] for u, x in pairs)


if __name__ == "__main__":
    for split, noisy in product(("librispeech", *UTTERANCES_PER_SPEAKER), (False, True)):
        load_utterances(split, noisy)
