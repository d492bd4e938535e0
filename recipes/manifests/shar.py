"""Reading lhotse Shar: shards of cuts, each with tar files of their audio or features.

lhotse's reader is sequential, and embeds the audio in each cut. A corpus of such cuts would not fit
in memory, so the cuts here only store the archive and offset of their bytes.
"""

import tarfile
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from lhotse.cut import Cut, MixedCut, PaddingCut
from lhotse.shar.readers.discovery import discover_shar_fields
from lhotse.shar.utils import fill_shar_placeholder

from lfmmi_plugin.utils.validation import LFMMIError

STORAGE_TYPE = "shar"  # the type of a source or storage that is in a tar file

_METADATA_SUFFIXES = ".json", ".nodata", ".nometa"


class TarMember(NamedTuple):
    """The location of a member's bytes in a tar archive."""

    offset: int
    size: int
    suffix: str
    archive: str

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @classmethod
    def from_string(cls, text: str) -> TarMember:
        offset, size, suffix, archive = text.split(":", maxsplit=3)
        return cls(int(offset), int(size), suffix, archive)

    def fill_placeholder(self, manifest: Any) -> None:
        with Path(self.archive).open("rb") as file:
            file.seek(self.offset)
            fill_shar_placeholder(manifest, file.read(self.size), f"member{self.suffix}")


def find_shards(directory: Path) -> list[Path]:
    """Return the cut manifests in `directory`, or an empty list if it is not a Shar directory."""
    try:
        _, paths_by_field = discover_shar_fields(directory)
    except AssertionError:  # lhotse asserts that the directory has a manifest.
        return []
    return paths_by_field["cuts"]


class ShardArchives:
    """The tar archives of one shard, such as recording.000007.tar for cuts.000007.jsonl.gz."""

    def __init__(self, manifest: Path) -> None:
        self._directory = manifest.parent.resolve()
        self._shard = manifest.name.partition(".jsonl")[0].removeprefix("cuts")
        self._members: dict[str, dict[str, TarMember]] = {}

    def locate_members(self, cut: dict[str, Any]) -> None:
        """Write each tar member's location into the placeholders of the manifest entry `cut`."""
        match cut:
            case {"recording": {"sources": [{"type": "shar"} as source]} as recording}:
                source["source"] = str(self._find_member("recording", cut.get("id")))
                recording["id"] = cut["id"]  # Shar keeps no offset, so each cut is a recording.
        match cut:
            case {"features": {"storage_type": "shar"} as features}:
                member = self._find_member("features", cut.get("id"))
                features |= {"storage_path": member.archive, "storage_key": str(member)}

    def _find_member(self, field: str, cut_id: Any) -> TarMember:
        archive = self._directory / f"{field}{self._shard}.tar"
        if not archive.exists():  # The field may be unused. Otherwise, loading reports the file.
            return TarMember(0, 0, "", str(archive))
        if field not in self._members:
            self._members[field] = _index_archive(archive)
        if (member := self._members[field].get(str(cut_id))) is None:
            raise LFMMIError(
                f"{archive} lacks the cut {cut_id!r}. If the file is truncated, copy it again."
            )
        return member


def _index_archive(archive: Path) -> dict[str, TarMember]:
    """Return the members of `archive` by cut id, reading only the headers."""
    try:
        with tarfile.open(archive, "r:") as tar:
            members = [(member, Path(member.name).suffix) for member in tar]
    except (OSError, tarfile.TarError) as error:
        raise LFMMIError(f"{archive} cannot be read ({error}). Copy it again.") from None
    return {
        member.name.removesuffix(suffix): TarMember(
            member.offset_data, member.size, suffix, str(archive)
        )
        for member, suffix in members
        if suffix not in _METADATA_SUFFIXES
    }


def fill_placeholders(cut: Cut) -> Cut:
    """Return `cut` or, if its data is in a tar archive, a copy with the bytes loaded."""
    if isinstance(cut, MixedCut | PaddingCut):  # Shar stores neither.
        return cut
    if cut.has_recording and cut.recording.sources[0].type == STORAGE_TYPE:
        cut = deepcopy(cut)
        TarMember.from_string(cut.recording.sources[0].source).fill_placeholder(cut.recording)
    elif not cut.has_recording and cut.features.storage_type == STORAGE_TYPE:
        cut = deepcopy(cut)
        TarMember.from_string(cut.features.storage_key).fill_placeholder(cut.features)
    return cut
