"""speechocean762: English sentences, read by people whose first language is Mandarin."""

from pathlib import Path

from lhotse import MonoCut

from lfmmi_plugin.utils.validation import LFMMIError

from .data.corpus import create_cut, validate_corpus_root, write_corpus
from .manifests import get_transcript
from .manifests.kaldi import read_table

_VALIDATION_SPEAKERS = slice(2, None, 5)  # of the training speakers, sorted: 13 of 67
_MIN_ADULT_AGE = 18  # years


def prepare(folder: str, root: str) -> None:
    """Write `train.jsonl.gz`, `valid.jsonl.gz` and `test.jsonl.gz` for the adult speakers.

    Every fifth training speaker goes to the validation set. Some prompts were read by speakers of
    two sets. The training set excludes those, so that no LM estimated from its transcripts contains
    a validation or test prompt. `lfmmi-train recipe=speechocean` calls this.

    Args:
        folder: the output directory.
        root: the corpus directory (OpenSLR resource 101), with `train/`, `test/` and `WAVE/`.

    >>> prepare("data/speechocean", root="/path/to/speechocean762")  # doctest: +SKIP
    """
    candidates, test = (
        _read_adult_cuts(validate_corpus_root(root), split) for split in ("train", "test")
    )
    validation_speakers = sorted({cut.supervisions[0].speaker for cut in candidates})[
        _VALIDATION_SPEAKERS
    ]
    valid = [cut for cut in candidates if cut.supervisions[0].speaker in validation_speakers]
    evaluation_prompts = set(map(get_transcript, valid + test))
    train = [cut for cut in candidates if get_transcript(cut) not in evaluation_prompts]
    write_corpus(Path(folder), {"train": train, "valid": valid, "test": test})


def _read_adult_cuts(corpus_directory: Path, split: str) -> list[MonoCut]:
    files = [corpus_directory / split / name for name in ("wav.scp", "text", "utt2spk", "spk2age")]
    for file in files:
        if not file.is_file():
            raise LFMMIError(
                f"{file} does not exist. Set data.root to the directory speechocean762."
            )
    (audio_entries, texts, speakers, ages), cuts = map(read_table, files), []
    for name, entry in audio_entries.items():
        if name not in texts or name not in speakers:
            raise entry.create_error(
                f"{'utt2spk' if name in texts else 'text'} has no line for {name!r}. Restore it."
            )
        age = ages.get(speaker := speakers[name].value)
        if age is None or not age.value.isdecimal():
            raise (age or speakers[name]).create_error(
                f"spk2age must specify the age of {speaker!r} as an integer number of "
                f"years, not {age and age.value!r:.40}."
            )
        if int(age.value) >= _MIN_ADULT_AGE:
            if not (corpus_directory / entry.value).is_file():
                raise entry.create_error(
                    f"the audio file {corpus_directory / entry.value} does not exist. Restore it."
                )
            cuts.append(
                create_cut(
                    corpus_directory / entry.value, " ".join(texts[name].value.split()), speaker
                )
            )
    if not cuts:
        raise LFMMIError(
            f"{corpus_directory / split} has no utterance by an adult speaker. Restore its files."
        )
    return cuts
