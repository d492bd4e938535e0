"""A reader of the callbacks' logs, through TensorBoard's data provider."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from tensorboard import context
from tensorboard.data.provider import RunTagFilter

from ..records import decode_record
from .events import PLUGIN_NAME

_MAX_POINTS = 500  # per tag


class LogEntry(NamedTuple):
    """The records that were written under one tag at one step."""

    provider: Any
    blob_keys: tuple[str, ...]  # one per record
    wall_time: float  # part of the cache key, because a rewritten step reuses its blob keys

    def read_record(self, index: int) -> Any:
        return _read_blob(self.provider, self.blob_keys[index], self.wall_time)


@lru_cache(maxsize=256)
def _read_blob(provider: Any, blob_key: str, wall_time: float) -> Any:
    return decode_record(provider.read_blob(context.RequestContext(), blob_key=blob_key))


class LogReader:
    """A view of the logs for one HTTP request.

    Attributes:
        tag_times_by_run: for each run that has records, the last write time of each record tag.
    """

    def __init__(self, provider: Any, experiment: str) -> None:
        self._provider, self._experiment = provider, experiment
        self.tag_times_by_run: dict[str, dict[str, float]] = {
            run: {tag: series.max_wall_time or 0.0 for tag, series in tags.items()}
            for run, tags in self._query_provider("list_blob_sequences", PLUGIN_NAME).items()
        }

    def read_entries(self, run: str, tag: str) -> dict[int, LogEntry]:
        """Return the entries of `tag` in `run` by step, with the newest last."""
        events = self._read_series("read_blob_sequences", PLUGIN_NAME, run, [tag]).get(tag, [])
        return {
            event.step: LogEntry(
                self._provider, tuple(blob.blob_key for blob in event.values), event.wall_time
            )
            for event in events
        }

    def read_latest_record(self, run: str, tag: str) -> tuple[int | None, Any]:
        """Return the last step of `tag` and its first record, or (None, None)."""
        for step, entry in reversed(self.read_entries(run, tag).items()):
            return step, entry.read_record(0)
        return None, None

    def list_scalar_tags(self, run: str) -> dict[str, float]:
        """Return the last write time of each scalar tag of `run`."""
        series_by_run = self._query_provider(
            "list_scalars", "scalars", run_tag_filter=RunTagFilter([run])
        )
        return {tag: series.max_wall_time for tag, series in series_by_run.get(run, {}).items()}

    def read_scalars(self, run: str, tags: Collection[str]) -> dict[str, np.ndarray]:
        """Return (points, 2) steps and values for each of `tags` that `run` has."""
        series_by_tag = self._read_series("read_scalars", "scalars", run, tags)
        return {
            tag: np.array([(event.step, event.value) for event in series])
            for tag, series in series_by_tag.items()
        }

    def _read_series(
        self, method: str, plugin: str, run: str, tags: Collection[str]
    ) -> dict[str, Any]:
        tag_filter = RunTagFilter([run], list(tags))
        return self._query_provider(
            method, plugin, run_tag_filter=tag_filter, downsample=_MAX_POINTS
        ).get(run, {})

    def _query_provider(self, method: str, plugin: str, **options: Any) -> Any:
        scope = {"experiment_id": self._experiment, "plugin_name": plugin}
        return getattr(self._provider, method)(context.RequestContext(), **scope, **options)
