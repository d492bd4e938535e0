"""The Free Spoken Digit Dataset, FSDD."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lhotse import MonoCut
from lhotse.cut import Cut

from lfmmi_plugin import GraphCompiler
from lfmmi_plugin.utils.validation import LFMMIError

from .data.audio import iterate_mono_chunks
from .data.corpus import create_cut, validate_corpus_root, write_audio, write_corpus
from .manifests.audio_files import read_audio_files
from .negatives import SAMPLING_RATE, ClipGenerator, WordClip

_PRONUNCIATIONS = {
    "zero": ["Z IH R OW", "Z IY R OW"],
    "one": ["W AH N"],
    "two": ["T UW"],
    "three": ["TH R IY"],
    "four": ["F AO R"],
    "five": ["F AY V"],
    "six": ["S IH K S"],
    "seven": ["S EH V AH N"],
    "eight": ["EY T"],
    "nine": ["N AY N"],
}
_FILE_NAME_PATTERN = re.compile(r"(\d)_(.+)_(\d+)\.(?:wav|flac)")
# The transcript of a non-word, and its one unit. It is in the lexicon, but not in the grammar.
_NON_WORD, _NON_WORD_UNIT = "other", "SPN"
_NON_WORDS_PER_SPLICED_WORD = 3
_MAX_RECORDINGS, _MIN_SECONDS, _MAX_SECONDS = 300, 0.25, 30.0  # of other speech
_TEST_INDICES = range(5)  # the corpus's official test split
_VALIDATION_STRIDE = 7  # Every seventh of the other indices is held out, starting with the first.


def prepare(
    folder: str,
    root: str,
    test_speaker: str | None = None,
    left_out: Sequence[str] = (),
    noise: int = 0,
    non_words: int = 0,
    other_speech: str | None = None,
) -> None:
    """Write FSDD's `train.jsonl.gz`, `valid.jsonl.gz`, `test.jsonl.gz` and `lexicon.txt`.

    For each speaker and digit, clips 0 to 4 are for testing, and every seventh of the others for
    validation. `lfmmi-train recipe=fsdd` calls this.

    Args:
        folder: the output directory.
        root: the corpus directory, or its subdirectory `recordings`.
        test_speaker: if set, the test set is exactly this speaker's clips, and training and
            validation exclude them.
        left_out: digits, as words, that occur only in the test set, and so are out of grammar.
        noise: the number of noise clips, with empty transcripts, to add for training. Most are made
            from the room noise in the training recordings.
        non_words: the number of out-of-grammar clips to add for training. They are spliced from the
            training recordings. A spliced digit is added for every three.
        other_speech: a directory of recordings of any speech, such as LibriSpeech's `dev-clean`. It
            then provides a third of the non-words, and more room noise.

    >>> prepare("data/fsdd", "free-spoken-digit-dataset", test_speaker="theo")  # doctest: +SKIP
    """
    corpus_directory = validate_corpus_root(root)
    files = sorted(
        [*corpus_directory.glob("recordings/*"), *corpus_directory.glob("*")],
        key=lambda file: file.name,
    )
    clips = {
        file.stem: (file, match)
        for file in files
        if (match := _FILE_NAME_PATTERN.fullmatch(file.name))
    }
    if not clips:
        raise LFMMIError(
            f"{corpus_directory} has no clips such as recordings/0_theo_0.wav. Check data.root."
        )
    speakers = sorted({match[2] for _, match in clips.values()})
    if test_speaker not in (None, *speakers):
        raise LFMMIError(f"prepare.test_speaker must be one of {speakers}, not {test_speaker!r}.")

    if unknown_words := [word for word in left_out if word not in _PRONUNCIATIONS]:
        raise LFMMIError(
            f"prepare.left_out must list digits such as nine, not {unknown_words[0]!r}."
        )

    words = list(_PRONUNCIATIONS)
    splits: dict[str, list[MonoCut]] = {"train": [], "valid": [], "test": []}
    for file, match in clips.values():
        digit, speaker, index = int(match[1]), match[2], int(match[3])
        split = (
            "train"
            if index in _TEST_INDICES or (index - len(_TEST_INDICES)) % _VALIDATION_STRIDE
            else "valid"
        )
        if speaker == test_speaker or (test_speaker is None and index in _TEST_INDICES):
            split = "test"
        if split == "test" or words[digit] not in left_out:
            splits[split].append(create_cut(file, words[digit], speaker))
    lexicon = {
        word: [phones.split() for phones in variants] for word, variants in _PRONUNCIATIONS.items()
    }
    if non_words:
        lexicon[_NON_WORD] = [[_NON_WORD_UNIT]]
    recordings = [] if other_speech is None else _read_other_speech(other_speech)
    splits["train"] += _synthesise_cuts(
        Path(folder, "audio"), splits["train"], recordings, noise, non_words
    )
    write_corpus(Path(folder), splits, lexicon)


def build_compiler(texts: Iterable[str], **options: Any) -> GraphCompiler:
    """Call `GraphCompiler.from_grammar` with `options`, for the `texts` that are no non-words."""
    return GraphCompiler.from_grammar([text for text in texts if text != _NON_WORD], **options)


def _synthesise_cuts(
    output_directory: Path,
    digit_cuts: list[MonoCut],
    other_speech: list[np.ndarray],
    noise_count: int,
    non_word_count: int,
) -> list[MonoCut]:
    """Write the clips of noise, non-words and spliced digits, and return their cuts."""
    if not digit_cuts or not (noise_count or non_word_count):
        return []
    generator = ClipGenerator(
        [
            WordClip(cut.supervisions[0].text, cut.supervisions[0].speaker, _read_samples(cut))
            for cut in digit_cuts
        ],
        other_speech,
    )

    def write_cut(name: str, text: str, samples: np.ndarray) -> MonoCut:
        pcm = np.round(samples / np.abs(samples).max(initial=1) * (2**15 - 1)).astype(np.int16)
        return create_cut(write_audio(output_directory / f"{name}.wav", pcm, SAMPLING_RATE), text)

    cuts = [write_cut(f"noise_{i}", "", generator.create_noise()) for i in range(noise_count)]
    for i in range(non_word_count):
        cuts.append(write_cut(f"non_word_{i}", _NON_WORD, generator.create_non_word()))
        if i % _NON_WORDS_PER_SPLICED_WORD == 0:
            word, _, samples = generator.create_spliced_word()
            cuts.append(write_cut(f"spliced_{i}", word, samples))
    return cuts


def _read_other_speech(path: str) -> list[np.ndarray]:
    """Read a sample of the recordings under `path`, except those shorter than a word."""
    try:
        cuts = [cut for cut in read_audio_files([path]) if cut.duration >= _MIN_SECONDS]
    except LFMMIError as error:
        raise LFMMIError(f"prepare.other_speech: {error}") from None
    if not cuts:
        raise LFMMIError(
            f"prepare.other_speech={path} has no recording of at least {_MIN_SECONDS} s. Pass a "
            "directory of longer recordings, or null."
        )
    return [
        _read_samples(cut.truncate(duration=min(cut.duration, _MAX_SECONDS)))
        for cut in cuts[:: len(cuts) // _MAX_RECORDINGS + 1]
    ]


def _read_samples(cut: Cut) -> np.ndarray:
    return np.concatenate(list(iterate_mono_chunks(cut, SAMPLING_RATE)), dtype=np.float64)
