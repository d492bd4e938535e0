"""The CMU census corpus, AN4."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from lhotse import MonoCut

from lfmmi_plugin import Lexicon
from lfmmi_plugin.files import FormatError, read_lines
from lfmmi_plugin.language.words import split_words
from lfmmi_plugin.utils.validation import LFMMIError

from .data.corpus import create_cut, write_audio, write_corpus
from .data.download import fetch_zip, get_cache_directory

URL = "https://github.com/cmusphinx/an4/archive/b567d132f43304e70a2b2eca6077f22255311812.zip"

_VALIDATION_SPEAKERS = slice(4, None, 10)  # of the training speakers, sorted: 7 of 74
_NOISE_WINDOW_SECONDS = 0.15


def prepare(folder: str, root: str | None = None, url: str = URL, tail: float = 0.0) -> None:
    """Write AN4's `train.jsonl.gz`, `valid.jsonl.gz`, `test.jsonl.gz` and `lexicon.txt`.

    Every tenth training speaker goes to the validation set. `lfmmi-train recipe=an4` calls this.

    Args:
        folder: the output directory.
        root: the corpus directory, which contains `etc/` and `wav/`. If None, the corpus is
            downloaded once into `~/.cache/lfmmi-plugin`.
        url: the ZIP archive to download.
        tail: seconds of the clip's background noise to append to each validation and test clip.
            The clips end about 0.2 s after the speech, before any endpoint rule could trigger.

    >>> prepare("data/an4", root="/path/to/an4")  # doctest: +SKIP
    """
    corpus_directory = (
        fetch_zip(url, get_cache_directory() / "an4") if root is None else Path(root).expanduser()
    )
    if not (corpus_directory / "etc/an4.dic").is_file():
        raise LFMMIError(
            f"{corpus_directory} has no etc/an4.dic, so it is not the AN4 corpus. "
            "Correct data.root, or omit it to download the corpus."
        )
    cuts = list(_read_split(corpus_directory, "train"))
    valid_speakers = sorted({cut.supervisions[0].speaker for cut in cuts})[_VALIDATION_SPEAKERS]
    splits = {
        "train": [cut for cut in cuts if cut.supervisions[0].speaker not in valid_speakers],
        "valid": [cut for cut in cuts if cut.supervisions[0].speaker in valid_speakers],
        "test": list(_read_split(corpus_directory, "test")),
    }
    for split in ("valid", "test") if tail else ():
        splits[split] = [
            _append_background_noise(cut, tail, Path(folder, "audio")) for cut in splits[split]
        ]
    write_corpus(Path(folder), splits, Lexicon.from_file(corpus_directory / "etc/an4.dic"))


def _append_background_noise(cut: MonoCut, seconds: float, output_directory: Path) -> MonoCut:
    """Return `cut` extended by `seconds` of its lowest-variance window, mirrored and repeated."""
    (audio,), sampling_rate = cut.load_audio(), cut.sampling_rate
    window_length = round(_NOISE_WINDOW_SECONDS * sampling_rate)
    windows = np.lib.stride_tricks.sliding_window_view(audio, window_length)[:: window_length // 8]
    quietest_window = windows[windows.var(axis=1).argmin()]
    noise = np.resize(
        np.append(quietest_window, quietest_window[::-1]), round(seconds * sampling_rate)
    )
    path = write_audio(output_directory / f"{cut.id}.wav", np.append(audio, noise), sampling_rate)
    return create_cut(path, cut.supervisions[0].text, cut.supervisions[0].speaker)


def _read_split(corpus_directory: Path, split: str) -> Iterator[MonoCut]:
    stems = (
        corpus_directory / "wav" / text
        for _, text in read_lines(corpus_directory / f"etc/an4_{split}.fileids")
    )
    stems_by_id = {stem.name: stem for stem in stems}
    transcription_path = corpus_directory / f"etc/an4_{split}.transcription"
    for line_number, text in read_lines(transcription_path):
        match = re.fullmatch(r"(.*)\((\S+)\)", text)
        if not match or match[2] not in stems_by_id:
            message = f"expected the words, then in parentheses an id from an4_{split}.fileids."
            raise FormatError(transcription_path, line_number, message)
        stem = stems_by_id[match[2]]
        audio_paths = [
            file for suffix in (".wav", ".flac") if (file := stem.with_suffix(suffix)).exists()
        ]
        if not audio_paths:
            raise FormatError(
                transcription_path,
                line_number,
                f"the audio file {stem}.wav or .flac does not exist. Restore it.",
            )
        yield create_cut(audio_paths[0], " ".join(split_words(match[1])), speaker=stem.parent.name)
