"""Synthetic spoken commands."""

from pathlib import Path

import numpy as np
from lhotse import MonoCut

from .data.corpus import create_cut, write_audio, write_corpus
from .data.synthesiser import SAMPLING_RATE, synthesise_speech

_PRONUNCIATIONS = {
    "down": ["D AW N"],
    "fan": ["F AE N"],
    "four": ["F AO R", "F OW R"],
    "go": ["G OW"],
    "left": ["L EH F T"],
    "light": ["L AY T"],
    "off": ["AO F"],
    "on": ["AA N", "AO N"],
    "one": ["W AH N"],
    "right": ["R AY T"],
    "stop": ["S T AA P"],
    "three": ["TH R IY"],
    "turn": ["T ER N"],
    "two": ["T UW"],
    "up": ["AH P"],
}
LEXICON = {
    word: [phones.split() for phones in variants] for word, variants in _PRONUNCIATIONS.items()
}

# Each command takes one word from each of its slots.
_COMMANDS = [
    ["go turn", "left right up down"],
    ["go", "left right up down", "one two three four"],
    ["turn", "on off up down", "light fan"],
    ["turn", "on off", "light fan", "one two three four"],
    ["stop", "light fan"],
]


def prepare(folder: str, train: int, valid: int, test: int) -> None:
    """Synthesise spoken commands, and write their audio, three manifests and `lexicon.txt`.

    The corpus is deterministic. `lfmmi-train recipe=demo` calls this.

    Args:
        folder: the output directory.
        train: the number of training utterances.
        valid: the number of validation utterances.
        test: the number of test utterances.

    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as directory:
    ...     prepare(directory, train=2, valid=1, test=1)
    ...     sorted(path.name for path in Path(directory).iterdir())
    ['audio', 'lexicon.txt', 'test.jsonl.gz', 'train.jsonl.gz', 'valid.jsonl.gz']
    """
    audio_directory = Path(folder, "audio")
    splits = {}
    for seed, (split, utterance_count) in enumerate(
        {"train": train, "valid": valid, "test": test}.items()
    ):
        rng = np.random.default_rng(seed)
        splits[split] = [
            _synthesise_cut(audio_directory / f"{split}-{i:04}.wav", rng)
            for i in range(utterance_count)
        ]
    write_corpus(Path(folder), splits, LEXICON)


def _synthesise_cut(path: Path, rng: np.random.Generator) -> MonoCut:
    words = [str(rng.choice(slot.split())) for slot in _COMMANDS[rng.integers(len(_COMMANDS))]]
    phones = [LEXICON[word][rng.integers(len(LEXICON[word]))] for word in words]
    return create_cut(
        write_audio(path, synthesise_speech(phones, rng), SAMPLING_RATE), " ".join(words)
    )
