"""The output of a `prepare` function: manifests and a lexicon in one directory."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from lhotse import CutSet, MonoCut, Recording, SupervisionSegment

from lfmmi_plugin.files import write_atomically, write_text
from lfmmi_plugin.utils.validation import LFMMIError


def validate_corpus_root(root: str | None) -> Path:
    """Return `root` as a path, or raise if it is None: Hydra keeps null over a recipe's `???`."""
    if root is None:
        raise LFMMIError(
            "data.root is null, but this corpus requires a directory: set data.root=... on "
            "the command line."
        )
    return Path(root).expanduser()


def write_audio(path: Path, samples: np.ndarray, sampling_rate: int) -> Path:
    """Write `samples` as WAV, unless `path` is already identical, so cached features stay valid."""
    wav = io.BytesIO()
    soundfile.write(wav, samples, sampling_rate, format="wav")
    if not path.exists() or path.read_bytes() != wav.getvalue():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(wav.getvalue())
    return path


def create_cut(audio_path: Path, text: str, speaker: str | None = None) -> MonoCut:
    """Create a cut for the full file `audio_path` with transcript `text`. The id is the stem."""
    recording = Recording.from_file(audio_path.resolve(), recording_id=audio_path.stem)
    supervision = SupervisionSegment(
        audio_path.stem, recording.id, 0, recording.duration, text=text, speaker=speaker
    )
    return MonoCut(audio_path.stem, 0, recording.duration, 0, [supervision], recording=recording)


def build_cuts(manifests: Mapping[str, Any]) -> list[MonoCut]:
    """Build cuts, sorted by id, from a lhotse recipe's recording and supervision `manifests`."""
    cut_set = CutSet.from_manifests(manifests["recordings"], manifests["supervisions"])
    cuts = (cut.with_id(cut.recording_id) for cut in cut_set)
    return sorted(cuts, key=lambda cut: cut.id)


def write_corpus(
    output_directory: Path,
    splits: Mapping[str, Iterable[MonoCut]],
    lexicon: Mapping[str, list[list[str]]] | None = None,
) -> None:
    """Write `NAME.jsonl.gz` for each split, and `lexicon.txt` if there is a lexicon."""
    if lexicon is not None:
        with write_text(output_directory / "lexicon.txt") as file:
            for word, pronunciations in lexicon.items():
                file.writelines(f"{word} {' '.join(units)}\n" for units in pronunciations)
    for split, cuts in splits.items():
        with write_atomically(output_directory / f"{split}.jsonl.gz") as temporary_path:
            CutSet.from_cuts(cuts).to_file(temporary_path)
