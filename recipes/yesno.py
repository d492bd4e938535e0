"""The yesno corpus: 60 clips in which one speaker says yes or no eight times, in Hebrew."""

from pathlib import Path

from lhotse.recipes import prepare_yesno

from lfmmi_plugin.utils.validation import LFMMIError

from .data.corpus import build_cuts, validate_corpus_root, write_corpus

_LEXICON = {"NO": [["N"]], "YES": [["Y"]]}
_CLIP_COUNT = 60
_VALIDATION_CLIPS = slice(2, None, 5)  # of lhotse's 30 training clips


def prepare(folder: str, root: str) -> None:
    """Write yesno's `train.jsonl.gz`, `valid.jsonl.gz`, `test.jsonl.gz` and `lexicon.txt`.

    The splits have 24, 6 and 30 clips. `lfmmi-train recipe=yesno` calls this.

    Args:
        folder: the output directory.
        root: the directory `waves_yesno`, which `lhotse download yesno DIR` downloads.

    >>> prepare("data/yesno", "waves_yesno")  # doctest: +SKIP
    """
    corpus_directory = validate_corpus_root(root)
    if (file_count := len(list(corpus_directory.glob("*.wav")))) != _CLIP_COUNT:
        raise LFMMIError(
            f"{corpus_directory} has {file_count} .wav files, not the {_CLIP_COUNT} of yesno. "
            "Set data.root to the directory waves_yesno, from `lhotse download yesno DIR`."
        )
    manifests = prepare_yesno(corpus_directory)
    train = build_cuts(manifests["train"])
    valid = train[_VALIDATION_CLIPS]
    del train[_VALIDATION_CLIPS]
    splits = {"train": train, "valid": valid, "test": build_cuts(manifests["test"])}
    write_corpus(Path(folder), splits, _LEXICON)
