"""Readers that convert a corpus, or individual audio files, to one lhotse cut per utterance.

This module detects the format, and reads lhotse's CutSets itself. `kaldi`, `rows`, `tables`, `shar`
and `audio_files` read the other formats, and `shell` finds the commands that reading would run.
"""

import gc
import json
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from lhotse.cut import Cut, MixedCut, MonoCut
from lhotse.cut.set import deserialize_cut
from lhotse.serialization import load_yaml

from lfmmi_plugin.files import (
    FormatError,
    StrPath,
    read_lines,
    validate_file_path,
    wrap_format_errors,
)
from lfmmi_plugin.utils.validation import LFMMIError, describe_value

from ..audio.sources import END_TOLERANCE_SECONDS
from . import rows, shar, shell, tables
from .kaldi import read_data_dir
from .locations import locate_cut

_METADATA_NAMES = "metadata.csv", "metadata.jsonl"  # of a Hugging Face audiofolder


def get_transcript(cut: Cut) -> str | None:
    """Return the transcript of `cut`, or None if it has none."""
    return cut.supervisions[0].text if cut.supervisions else None


def read_utterances(
    path: StrPath, *, require_text: bool = True, allow_commands: bool = False
) -> list[Cut]:
    """Read a corpus: a lhotse cut for each utterance, trimmed to its one supervision.

    A cut has its supervision's id. Copies of an utterance become ID#2, ID#3 and so on.

    Args:
        path: a lhotse CutSet or Shar directory, a NeMo manifest, a Kaldi data directory, a
            Common Voice TSV file, or a Hugging Face audiofolder or its metadata file.
        require_text: whether each utterance needs a transcript. If False, cuts without
            supervisions are returned too.
        allow_commands: whether audio and features may come from shell commands that the corpus
            names. Enable it only for files that you trust.

    Raises:
        LFMMIError: for a missing or malformed file, with its name and the line.

    >>> from tempfile import TemporaryDirectory
    >>> from lfmmi_plugin.recipes import demo
    >>> with TemporaryDirectory() as directory:
    ...     demo.prepare(directory, train=2, valid=1, test=1)
    ...     cuts = read_utterances(f"{directory}/train.jsonl.gz")
    >>> [(cut.id, cut.supervisions[0].text) for cut in cuts]
    [('train-0000', 'stop fan'), ('train-0001', 'stop light')]
    """
    with _pause_garbage_collection():
        if (directory := Path(path).expanduser()).joinpath("wav.scp").is_file():
            return read_data_dir(
                directory, require_text=require_text, allow_commands=allow_commands
            )
        cuts = _assign_unique_ids(
            utterance
            for file in (_find_manifests(directory) if directory.is_dir() else [path])
            for utterance in _read_manifest(file, require_text, allow_commands)
        )
    if not cuts:
        raise FormatError(
            path,
            None,
            "no cut has a supervision, or the table has no rows. Add rows, or in a CutSet "
            '"supervisions" entries with a "text" key.',
        )
    return cuts


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Pause the cycle collector, which would traverse the growing list of cuts again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _find_manifests(directory: Path) -> Sequence[StrPath]:
    """Return the manifests of a Shar directory or an audiofolder."""
    metadata_files = [file for name in _METADATA_NAMES if (file := directory / name).is_file()]
    if files := shar.find_shards(directory) or metadata_files[:1]:
        return files
    if (directory / "metadata.parquet").exists():
        raise FormatError(
            directory, None, "metadata.parquet is not supported. Convert it to metadata.csv."
        )
    patterns = "*.tsv", "*/metadata.*", "*/*/metadata.*", "*/wav.scp"
    candidates = sorted(
        str(file if file.suffix == ".tsv" else file.parent)
        for pattern in patterns
        for file in directory.glob(pattern)
    )
    remedy = (
        f"Pass one of its splits: {', '.join(candidates):.500}."
        if candidates
        else "Pass a corpus directory or a manifest file."
    )
    message = f"this directory has no wav.scp, {', '.join(_METADATA_NAMES)} or Shar shards."
    raise FormatError(directory, None, f"{message} {remedy}")


def _read_manifest(
    path: StrPath, require_text: bool, allow_commands: bool
) -> Iterator[tuple[StrPath, int | None, Cut]]:
    """Yield (file, line, cut) for each utterance of a CutSet, a Shar shard or a list of rows."""
    entries = _iterate_entries(path)
    if (first_entry := next(entries, None)) is None:
        return
    entries = chain([first_entry], entries)
    if rows.is_row(first_entry[1]):
        for line, cut in rows.read_rows(validate_file_path(path), entries, require_text):
            yield path, line, cut
        return
    archives = shar.ShardArchives(validate_file_path(path))
    for line, entry in entries:
        with wrap_format_errors(path, line):
            _check_entry(entry, allow_commands)
            archives.locate_members(entry)
            cuts = _parse_utterances(entry, require_text)
        for cut in cuts:
            yield path, line, cut


def _assign_unique_ids(utterances: Iterable[tuple[StrPath, int | None, Cut]]) -> list[Cut]:
    """Rename duplicates, which lhotse's `repeat` and `mix` create, to ID#2, ID#3 and so on."""
    cuts: dict[str, Cut] = {}
    copy_counts: Counter[str] = Counter()
    for path, line, cut in utterances:
        if (cut_id := cut.id) in cuts:
            if (get_transcript(cut), locate_cut(cut)) != (
                get_transcript(cuts[cut_id]),
                locate_cut(cuts[cut_id]),
            ):
                message = f"two utterances have the id {cut_id!r}, but differ in text or audio."
                raise FormatError(path, line, f"{message} Rename one.")
            while cut_id in cuts:
                copy_counts[cut.id] += 1
                cut_id = f"{cut.id}#{copy_counts[cut.id] + 1}"
        cuts[cut_id] = cut if cut_id == cut.id else _rename_cut(cut, cut_id)
    return list(cuts.values())


def _rename_cut(cut: Cut, cut_id: str) -> Cut:
    return cut.with_id(cut_id).map_supervisions(lambda supervision: replace(supervision, id=cut_id))


def _iterate_entries(path: StrPath) -> Iterator[tuple[int | None, Any]]:
    """Yield each entry of the manifest at `path`, with its line number if it has one.

    lhotse's loader reports no line or cause, and stops at a blank line or a byte-order mark.
    """
    if {".yaml", ".yml"} & {*(file := validate_file_path(path)).suffixes}:
        try:
            yield from ((None, entry) for entry in load_yaml(file))
        except Exception as error:  # The parser and the decompressors raise different types.
            raise FormatError(path, None, f"the file is not a valid YAML list: {error}") from error
        return
    if tables.is_table(file):
        yield from tables.iterate_rows(file)
        return
    lines = (
        numbered_line for numbered_line in read_lines(path) if not numbered_line[1].startswith("#")
    )
    for line, text in lines:
        if text.startswith("["):  # One JSON array spans the rest of the file.
            yield from ((None, entry) for entry in _parse_json(path, [(line, text), *lines]))
        else:
            yield line, _parse_json(path, [(line, text)])


def _parse_json(path: StrPath, lines: list[tuple[int, str]]) -> Any:
    try:
        return json.loads("\n".join(text for _, text in lines))
    except (ValueError, RecursionError) as error:
        line, cause = lines[getattr(error, "lineno", 1) - 1][0], getattr(error, "msg", error)
        message = (
            f"the manifest is not valid JSON ({cause}). If the file is truncated, copy it again."
        )
        raise FormatError(path, line, message) from None


def _check_entry(entry: Any, allow_commands: bool) -> None:
    if not isinstance(entry, dict) or not str(entry.get("type")).endswith("Cut"):
        is_dict = isinstance(entry, dict)
        actual = f"type={describe_value(entry.get('type'))}" if is_dict else describe_value(entry)
        raise LFMMIError(
            "the manifest is not a CutSet: expected an entry whose type is a cut, but "
            f"found {actual}. Create one with `lhotse cut simple -r ... -s ... OUT`."
        )
    if not allow_commands and (command := next(shell.find_commands(entry), None)):
        raise LFMMIError(shell.format_command_error(command))


def _parse_utterances(entry: dict[str, Any], require_text: bool) -> list[Cut]:
    """Parse `entry`, one cut of a CutSet, into one cut per utterance."""
    try:
        cut = deserialize_cut(entry)
        cuts = _split_utterances(cut)
        for utterance in cuts:
            locate_cut(utterance)  # An invalid channel or start must fail before decoding.
    except Exception as error:  # lhotse checks little, and fails wherever a field is first used.
        message = f"the cut {entry.get('id')!r} is malformed ({type(error).__name__}: {error})."
        raise LFMMIError(f"{message} Correct it, or write the manifest again.") from error
    for utterance in cuts:
        if not isinstance(text := get_transcript(utterance), str) and (
            require_text or text is not None
        ):
            raise LFMMIError(
                f"the supervision {utterance.id!r} has no text: found {describe_value(text)}. Add "
                "it, as a string."
            )
    return cuts if cuts or require_text else [cut.with_id(str(cut.id))]


def _split_utterances(cut: Cut) -> list[Cut]:
    """Return a cut for each supervision of `cut`, with its span and id."""
    if not cut.supervisions:
        return []
    if isinstance(cut, MixedCut) and any(supervision.text for supervision in cut.supervisions):
        # Noise that was mixed in can have supervisions too, but without text.
        cut = cut.filter_supervisions(lambda supervision: supervision.text is not None)
    cut = _trim_supervisions(cut)
    if type(cut) is MonoCut and len(cut.supervisions) == 1:
        (span,) = cut.supervisions
        if (span.start, span.duration, span.channel) == (0, cut.duration, cut.channel):
            cut.id = span.id = str(span.id)  # lhotse's trimming is slow, and would change nothing.
            return [cut]
    trimmed_cuts = cut.trim_to_supervisions(keep_overlapping=False)
    return [_rename_cut(utterance, str(utterance.supervisions[0].id)) for utterance in trimmed_cuts]


def _trim_supervisions(cut: Cut) -> Cut:
    """Trim the supervisions of `cut` to its bounds. lhotse fails on those that exceed them."""
    for span in cut, *cut.supervisions:
        if not (0 < span.duration < math.inf and math.isfinite(span.start)):
            raise LFMMIError(
                f"supervision {span.id!r} must have a finite start and a finite duration "
                f"above 0, not start={span.start} and duration={span.duration}"
            )
    overhanging_ids = set()
    for span in cut.supervisions:
        if (excess := max(-span.start, span.end - cut.duration)) >= span.duration:
            raise LFMMIError(
                f"{span.id!r} lies outside the cut; times are relative to its start, and the "
                f"supervision spans {span.start:g} to {span.end:g} s in a cut of {cut.duration:g} "
                "s"
            )
        if excess > END_TOLERANCE_SECONDS:
            message = f"The supervision {span.id!r} extends {excess:.3g} s beyond its cut"
            warnings.warn(f"{message}, so its audio may lack some of its words.", stacklevel=2)
        if excess > 0:
            overhanging_ids.add(span.id)
    if not overhanging_ids:
        return cut
    return cut.map_supervisions(lambda s: s.trim(cut.duration) if s.id in overhanging_ids else s)
