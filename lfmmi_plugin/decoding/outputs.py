"""Writers for recognition results: hypothesis, CTM and lattice files."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import NamedTuple

from ..alignment.hypothesis import Hypothesis
from ..files import StrPath, encode_file_stem, join_path, reserve_name, write_text

RESULT_FILE_KINDS = "hyp", "ctm", "lattices"

_MAX_STEM_LENGTH = 240  # File systems allow names of 255 bytes.


class SegmentLocation(NamedTuple):
    """An utterance's recording, channel and start time in seconds."""

    recording: str
    channel: str = "1"
    start: float = 0.0


def escape_field(name: str) -> str:
    """Return the utterance id `name` as a single field without whitespace."""
    return "_".join(name.split()) or "_"


def iterate_field_candidates(name: str) -> Iterable[str]:
    """Return an iterator over the escaped `name`, then numbered variants to resolve collisions."""
    return chain([escape_field(name)], (f"{escape_field(name)}#{n}" for n in count(2)))


def assign_unique_fields(names: Collection[str]) -> dict[str, str]:
    """Map each id in `names` to a unique field. If "a_b" is present, "a b" becomes "a_b#2"."""
    fields = {name: name for name in names if escape_field(name) == name}
    used_fields = set(fields)
    for name in sorted(set(names) - used_fields):
        fields[name] = next(x for x in iterate_field_candidates(name) if x not in used_fields)
        used_fields.add(fields[name])
    return fields


def encode_lattice_stem(owners: dict[str, str], name: str) -> str:
    """Return the file stem for the utterance id `name`. `owners` is as for `reserve_name`."""
    return encode_file_stem(reserve_name(owners, name, name), _MAX_STEM_LENGTH)


def format_ctm_lines(name: str, hypothesis: Hypothesis) -> list[str]:
    """Format `hypothesis` as NIST CTM lines: id, channel, start, duration, word and confidence."""
    return [
        line for _, line in _iterate_ctm_entries(SegmentLocation(escape_field(name)), hypothesis)
    ]


@dataclass(frozen=True)
class ResultFiles:
    """The files `STEM.hyp`, `STEM.ctm` and `STEM_lattices/ID.slf.gz`, as selected by `kinds`."""

    stem: StrPath = ""  # a local path or a URL
    kinds: Collection[str] = ()  # a subset of `RESULT_FILE_KINDS`
    lattice_owners: dict[str, str] = field(default_factory=dict)  # the state of `reserve_name`

    def get_lattice_path(self, name: str) -> StrPath:
        """Return the lattice path of utterance `name`. No id can escape the lattice directory."""
        stem = encode_lattice_stem(self.lattice_owners, name)
        return join_path(f"{self.stem}_lattices", f"{stem}.slf.gz")

    def list_output_paths(self, names: Iterable[str]) -> list[StrPath]:
        """Return the paths of all output files for the utterance ids `names`."""
        text_paths = [join_path(f"{self.stem}.{kind}") for kind in self.kinds if kind != "lattices"]
        return text_paths + [
            self.get_lattice_path(name) for name in names if "lattices" in self.kinds
        ]

    def write_hypotheses(
        self,
        words: Mapping[str, Sequence[str]],
        timed_hypotheses: Mapping[str, Hypothesis],
        locations: Mapping[str, SegmentLocation] | None,
    ) -> None:
        """Write the `.hyp` and `.ctm` files. Each `.hyp` line has an id and its words."""
        if "hyp" in self.kinds:
            fields = assign_unique_fields(words)
            with write_text(f"{self.stem}.hyp") as file:
                for name in sorted(words):
                    print(fields[name], *words[name], file=file)
        if "ctm" in self.kinds:
            write_ctm(f"{self.stem}.ctm", timed_hypotheses, locations)


def write_ctm(
    path: StrPath,
    hypotheses: Mapping[str, Hypothesis],
    locations: Mapping[str, SegmentLocation] | None = None,
) -> None:
    """Write `hypotheses` as CTM. Without `locations`, each utterance is a separate recording."""
    locations = locations or {name: SegmentLocation(name) for name in hypotheses}
    fields = assign_unique_fields({location.recording for location in locations.values()})
    lines: list[tuple[SegmentLocation, str]] = []
    for name, hypothesis in hypotheses.items():
        lines += _iterate_ctm_entries(
            locations[name]._replace(recording=fields[locations[name].recording]), hypothesis
        )
    with write_text(path) as file:  # sclite requires sorting by recording, channel and time.
        file.writelines(line for _, line in sorted(lines, key=lambda entry: entry[0]))


def _iterate_ctm_entries(
    location: SegmentLocation, hypothesis: Hypothesis
) -> Iterable[tuple[SegmentLocation, str]]:
    """Yield the location and the CTM line of each word of `hypothesis`."""
    rows = zip(hypothesis.words, hypothesis.times, hypothesis.confidences, strict=True)
    for word, (start, end), confidence in rows:
        word_location = location._replace(start=location.start + start)
        word_fields = f"{end - start:.3f} {escape_field(word)} {confidence:.3f}"
        recording, channel, start_time = word_location
        yield word_location, f"{recording} {channel} {start_time:.3f} {word_fields}\n"
