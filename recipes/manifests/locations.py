"""The recording, channel and start time of utterances, for CTM files."""

from collections import Counter
from collections.abc import Iterable

from lhotse.cut import Cut, MixedCut, PaddingCut

from lfmmi_plugin.decoding.outputs import SegmentLocation

FILE_AND_CHANNEL = "file_and_channel"  # a cut's custom field, from reco2file_and_channel


def locate_cut(cut: Cut) -> SegmentLocation:
    """Return the location of `cut`, with 1-based channels. A mix uses its supervised track."""
    if isinstance(cut, MixedCut):
        track = next(
            (candidate for candidate in cut.tracks if candidate.cut.supervisions), cut.tracks[0]
        )
        track_location = locate_cut(track.cut)
        return track_location._replace(start=round(track_location.start - track.offset, 6))
    if isinstance(cut, PaddingCut):
        return SegmentLocation(cut.id)
    first_channel = cut.channel[0] if isinstance(cut.channel, list) else cut.channel
    recording_ids = (supervision.recording_id for supervision in cut.supervisions)
    recording = cut.recording.id if cut.has_recording else next(recording_ids, cut.id)
    recording, channel = (cut.custom or {}).get(
        FILE_AND_CHANNEL, (recording, int(first_channel) + 1)
    )
    return SegmentLocation(str(recording), str(channel), round(cut.start, 6))


def locate_cuts(cuts: Iterable[Cut]) -> dict[str, SegmentLocation]:
    """Return the locations of `cuts` by id.

    Copies of an utterance get the recording RECORDING#2 and so on, to avoid duplicate CTM words.
    """
    locations: dict[str, SegmentLocation] = {}
    occurrence_counts: Counter[tuple[str, SegmentLocation]] = Counter()
    for cut in cuts:
        location = locate_cut(cut)
        key = cut.id.partition("#")[0], location
        occurrence_counts[key] += 1
        suffix = f"#{occurrence_counts[key]}" if occurrence_counts[key] > 1 else ""
        locations[cut.id] = location._replace(recording=location.recording + suffix)
    return locations
