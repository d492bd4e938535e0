"""LibriSpeech, or Mini LibriSpeech."""

from collections.abc import Sequence
from pathlib import Path

from lhotse.recipes import prepare_librispeech

from lfmmi_plugin.utils.validation import LFMMIError

from .data.corpus import build_cuts, validate_corpus_root, write_corpus

DatasetParts = str | Sequence[str]


def prepare(
    folder: str, root: str, train: DatasetParts, valid: DatasetParts, test: DatasetParts | None
) -> None:
    """Write `train.jsonl.gz`, `valid.jsonl.gz` and `test.jsonl.gz` for parts of LibriSpeech.

    `lfmmi-train recipe=librispeech` calls this.

    Args:
        folder: the output directory.
        root: the directory `LibriSpeech`, which `lhotse download librispeech DIR` downloads.
        train: a subdirectory of `root`, such as "train-clean-100", or a list of them.
        valid: the subdirectory or subdirectories for validation.
        test: the subdirectory or subdirectories for testing, or None.

    >>> prepare("data", "LibriSpeech", "train-clean-5", "dev-clean-2", None)  # doctest: +SKIP
    """
    corpus_directory = validate_corpus_root(root).resolve()
    split_arguments = {"train": train, "valid": valid, "test": test}
    splits = {
        split: [argument] if isinstance(argument, str) else list(argument or ())
        for split, argument in split_arguments.items()
    }
    for split, parts in splits.items():
        for part in parts:
            if not any((corpus_directory / part).glob("*/*/*.trans.txt")):
                raise LFMMIError(
                    f"{corpus_directory / part} has no transcripts. Correct data.root or "
                    f"prepare.{split}, or run `lhotse download librispeech DIR`."
                )
    requested_parts = sorted({part for parts in splits.values() for part in parts})
    manifests = prepare_librispeech(corpus_directory, dataset_parts=requested_parts)
    cuts = {
        split: [cut for part in parts for cut in build_cuts(manifests[part])]
        for split, parts in splits.items()
    }
    write_corpus(Path(folder), cuts)
