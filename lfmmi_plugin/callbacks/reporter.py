"""Writing scalars, figures, tables and text under one stage's tags."""

import hashlib
import heapq
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pytorch_lightning import Trainer

from ..files import StrPath, join_path, reserve_name
from ..visualization.canvas import Canvas
from ..visualization.records import Record
from ..visualization.tables import ReportTable
from .logger_adapters import DirectoryWriter, LoggerAdapter, create_adapter


@dataclass(frozen=True)
class StageReporter:
    """A writer of one stage's tags.

    Scalars go to every logger. Figures, tables and text go to the loggers that support them, and to
    `directory_writer`.
    """

    trainer: Trainer
    stage: str
    loader_index: int
    prefix: str
    suffix: str
    warn: Callable[..., None]  # `LossListener.warn_once`
    logged_tags: set[str]  # `log_scalars` adds its tags to this set
    directory_writer: DirectoryWriter | None

    def format_tag(self, name: str) -> str:
        return f"{self.prefix}/{name}{self.suffix}"

    def create_section(self, name: str) -> "StageReporter":
        """Return a reporter whose tags form a separate TensorBoard group, such as `val_exit`."""
        return replace(self, prefix=self.prefix.replace(self.stage, f"{self.stage}_{name}", 1))

    def format_file_stem(self) -> str:
        """Return a file stem that is unique to the stage, loader and callback."""
        return (self.prefix + self.suffix).replace("/", "_")

    def get_path_stem(self, directory: StrPath) -> StrPath:
        """Return `format_file_stem()` in `directory`, which is a local path or a URL."""
        return join_path(directory, self.format_file_stem())

    def log_scalars(
        self, values: Mapping[str, float], *, prog_bar: bool = False, logger: bool | None = None
    ) -> None:
        """Log `values` at the end of an epoch, so that other callbacks can monitor them."""
        self.logged_tags.update(map(self.format_tag, values))
        # Every rank holds the same values, so reducing with max is exact, whereas a mean can round.
        self.trainer.lightning_module.log_dict(
            {self.format_tag(name): float(value) for name, value in values.items()},
            prog_bar=prog_bar,
            logger=logger,
            batch_size=1,
            sync_dist=True,
            reduce_fx="max",
            add_dataloader_idx=False,
        )
        if self.stage == "train":
            # Lightning synchronizes a value on its first read, so all ranks read it now. Otherwise
            # rank 0's progress bar would, while the other ranks are in another collective call.
            _ = self.trainer.callback_metrics

    def log_step_scalars(self, values: Mapping[str, float]) -> None:
        """Log this rank's `values` at the current step, immediately and without synchronization."""
        tagged = {self.format_tag(name): float(value) for name, value in values.items()}
        for logger in self.trainer.loggers:
            logger.log_metrics(tagged, step=self.trainer.global_step)

    def create_adapters(self) -> list[LoggerAdapter]:
        if not self.trainer.is_global_zero:
            return []
        adapters = list(
            filter(None, [*map(create_adapter, self.trainer.loggers), self.directory_writer])
        )
        if (
            self.trainer.loggers
            and not adapters
            and not getattr(self.trainer, "fast_dev_run", False)
        ):
            self.warn(
                "the logger supports only scalars (found "
                f"{', '.join(type(logger).__name__ for logger in self.trainer.loggers)}). For "
                "figures and tables, pass output_dir=."
            )
        return adapters

    def get_output_paths(self, *names: str) -> list[StrPath]:
        """Return the paths where `directory_writer` writes `names`, which include file suffixes."""
        if self.directory_writer is None:
            return []
        return [
            self.directory_writer.get_path(self.format_tag(name[:-4]), name[-4:]) for name in names
        ]

    @contextmanager
    def warn_on_error(self, action: str) -> Iterator[None]:
        """Convert an exception to a warning, so that a logging failure does not stop training."""
        try:
            yield
        except Exception as error:
            # The exception's text can vary, so pass it as `detail`, which deduplication ignores.
            self.warn(f"could not {action}.", f" {type(error).__name__}: {error}")

    def _write_to_adapters(self, name: str, write: Callable[[LoggerAdapter, str], None]) -> None:
        for adapter in self.create_adapters():
            destination = type(adapter).__name__.removesuffix("Adapter")
            with self.warn_on_error(f"write {self.format_tag(name)} to {destination}"):
                write(adapter, self.format_tag(name))

    def log_figure(self, name: str, figure: Canvas, step: int) -> None:
        png = figure.render_png()
        self._write_to_adapters(name, lambda adapter, tag: adapter.log_image(tag, png, step))

    def log_table(self, name: str, table: ReportTable, step: int) -> None:
        self._write_to_adapters(name, lambda adapter, tag: adapter.log_table(tag, table, step))

    def log_text(self, name: str, text: str) -> None:
        self._write_to_adapters(
            name, lambda adapter, tag: adapter.log_text(tag, text, self.trainer.global_step)
        )

    def log_records(self, name: str, records: Callable[[], Sequence[Record]], step: int) -> None:
        """Log the data of the TensorBoard tab. `records` is called only for TensorBoard loggers."""
        self._write_to_adapters(name, lambda adapter, tag: adapter.log_records(tag, records, step))


class FigureQueue:
    """A rate limiter that draws at most once per `interval` seconds of a fit."""

    def __init__(self, interval: float) -> None:
        self.interval = interval
        # Both dictionaries are keyed by tag prefix.
        self._pending: dict[str, Callable[[], None]] = {}
        self._last_draw_times: dict[str, float] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FigureQueue, (self.interval,)

    def submit_figures(self, reporter: StageReporter, draw: Callable[[], None]) -> None:
        """Call `draw` now, or in `flush_pending` unless a newer submission replaces it."""
        if not reporter.create_adapters():
            return
        key = reporter.format_tag("")
        self._pending[key] = reporter.warn_on_error(f"draw the figures of {reporter.prefix}")(draw)
        elapsed = time.monotonic() - self._last_draw_times.get(key, -math.inf)
        if reporter.trainer.state.fn != "fit" or elapsed >= self.interval:
            self._pending.pop(key)()
            self._last_draw_times[key] = time.monotonic()

    def flush_pending(self, *, draw: bool) -> None:
        """Draw or discard the pending figures, and reset the rate limit."""
        while draw and self._pending:
            self._pending.popitem()[1]()
        self._pending.clear()
        self._last_draw_times.clear()


def assign_tag_components(ids: Iterable[str]) -> dict[str, str]:
    """Map each of `ids` to a distinct component of a tag, without slashes or whitespace.

    The result is independent of the order. If "a_b" is present, "a/b" becomes "a_b#2".
    """
    escaped = {utterance_id: re.sub(r"[/\s]", "_", utterance_id) for utterance_id in ids}
    owners: dict[str, str] = {}
    return {
        utterance_id: reserve_name(owners, utterance_id, escaped[utterance_id])
        for utterance_id in sorted(escaped, key=lambda x: (escaped[x] != x, x))
    }


def sample_ids(ids: Iterable[str], count: int) -> list[str]:
    """Sample `count` of `ids` by hash, independently of their order and of the number of ranks."""

    def compute_digest(utterance_id: str) -> bytes:
        return hashlib.sha1(utterance_id.encode(errors="surrogatepass")).digest()

    return heapq.nsmallest(count, ids, key=compute_digest)
