"""Records as TensorBoard summaries: blob sequences whose elements can be read individually."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tensorboard.compat.proto import summary_pb2, tensor_pb2, tensor_shape_pb2, types_pb2

from ..records import Listing, Overview, Record, Utterance, encode_record

PLUGIN_NAME = "lfmmi"

# The tag components that identify the record type. The first two hold `build_listing_records`.
LOW_CONFIDENCE_TAG = "tab_listed"  # the lowest-confidence utterances, whenever figures are drawn
TRACKED_TAG = "tab_followed"  # the tracked utterances, which have figures, at every validation run
FRONTIER_TAG = "tab_frontier"


def build_listing_records(
    utterances: Sequence[Utterance], overview: Overview | None = None
) -> list[Record]:
    """Return a `Listing` without curves, followed by each of `utterances` with its curves."""
    empty = np.zeros((0, 0))
    rows = [replace(x, times=empty, curves=empty, cuts=empty, by_word=empty) for x in utterances]
    return [Listing(rows, overview), *(utterance.downsample_frames() for utterance in utterances)]


def build_summary(tag: str, records: Sequence[Record]) -> Any:
    shape = tensor_shape_pb2.TensorShapeProto(dim=[{"size": len(records)}])
    blobs = tensor_pb2.TensorProto(
        dtype=types_pb2.DT_STRING, tensor_shape=shape, string_val=map(encode_record, records)
    )
    metadata = summary_pb2.SummaryMetadata(
        plugin_data={"plugin_name": PLUGIN_NAME}, data_class=summary_pb2.DATA_CLASS_BLOB_SEQUENCE
    )
    return summary_pb2.Summary(value=[{"tag": tag, "metadata": metadata, "tensor": blobs}])
