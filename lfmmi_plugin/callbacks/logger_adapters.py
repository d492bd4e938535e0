"""Adapters that write figures, tables and text to each type of logger, or to a directory."""

import io
import re
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

from ..files import StrPath, encode_file_stem, join_path, write_atomically, write_text
from ..visualization.records import Record
from ..visualization.tables import ReportTable
from ..visualization.tensorboard_tab.events import build_summary

_MAX_TEXT_ROWS = 20
_MAX_STEM_BYTES = 200  # A file name has 255 bytes at most. W&B and temporary files each add a hash.


class LoggerAdapter:
    """The interface for logging under a tag. Only TensorBoard logs records, for its plugin tab."""

    def log_image(self, tag: str, png: bytes, step: int) -> None:
        raise NotImplementedError

    def log_text(self, tag: str, text: str, step: int) -> None:
        raise NotImplementedError

    def log_table(self, tag: str, table: ReportTable, step: int) -> None:
        raise NotImplementedError

    def log_records(self, tag: str, records: Callable[[], Sequence[Record]], step: int) -> None:
        pass


class TensorBoardAdapter(LoggerAdapter):
    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def log_image(self, tag: str, png: bytes, step: int) -> None:
        """Write `png` unchanged. `add_image` takes pixels, and would compress them again."""
        width, height = Image.open(io.BytesIO(png)).size
        image = {"width": width, "height": height, "colorspace": 3, "encoded_image_string": png}
        self._writer._get_file_writer().add_summary(
            Summary(value=[{"tag": tag, "image": image}]), step
        )

    def log_text(self, tag: str, text: str, step: int) -> None:
        """Write `text` in a code fence, so that TensorBoard does not render it as Markdown."""
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        self._writer.add_text(tag, f"{fence}\n{text}\n{fence}", step)

    def log_table(self, tag: str, table: ReportTable, step: int) -> None:
        """Write the first `_MAX_TEXT_ROWS` rows as text. The plugin tab shows all rows."""
        rows = [table.columns, *table.escape_rows()[:_MAX_TEXT_ROWS]]
        cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
        widths = [*(max(map(len, column)) for column in zip(*cells, strict=True))][:-1]
        lines = ("  ".join(map(str.ljust, row, [*widths, 0])) for row in cells)
        self.log_text(tag, "\n".join(lines), step)

    def log_records(self, tag: str, records: Callable[[], Sequence[Record]], step: int) -> None:
        self._writer._get_file_writer().add_summary(build_summary(tag, records()), step)
        self._writer.flush()  # The writer would otherwise buffer the records for two minutes.


class WandbAdapter(LoggerAdapter):
    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def log_image(self, tag: str, png: bytes, step: int) -> None:
        self._logger.log_image(
            self._sanitize_tag(tag), [np.asarray(Image.open(io.BytesIO(png)))], step
        )

    def log_text(self, tag: str, text: str, step: int) -> None:
        self.log_table(tag, ReportTable(["text"], [[block] for block in text.split("\n\n")]), step)

    def log_table(self, tag: str, table: ReportTable, step: int) -> None:
        self._logger.log_table(
            self._sanitize_tag(tag), table.columns, table.escape_rows(), step=step
        )

    def _sanitize_tag(self, tag: str) -> str:
        """Encode each component of `tag` as a file stem, because W&B names files after tags."""
        return "/".join(encode_file_stem(part, _MAX_STEM_BYTES) for part in tag.split("/"))


class DirectoryWriter(LoggerAdapter):
    """A writer that keeps the latest value of each tag in a file named after the tag."""

    def __init__(self, directory: StrPath) -> None:
        self._directory = directory

    def get_path(self, tag: str, suffix: str) -> StrPath:
        directory = join_path(self._directory, "figures") if suffix == ".png" else self._directory
        stem = encode_file_stem(tag.replace("/", "_"), _MAX_STEM_BYTES)
        return join_path(directory, stem + suffix)

    def log_image(self, tag: str, png: bytes, step: int) -> None:
        with write_atomically(self.get_path(tag, ".png")) as temporary_path:
            temporary_path.write_bytes(png)

    def log_text(self, tag: str, text: str, step: int) -> None:
        with write_text(self.get_path(tag, ".txt")) as file:
            print(text, file=file)

    def log_table(self, tag: str, table: ReportTable, step: int) -> None:
        table.write_tsv(self.get_path(tag, ".tsv"))


class MLflowAdapter(LoggerAdapter):
    """An adapter that logs the files of a `DirectoryWriter` as artifacts, grouped by step."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def log_image(self, tag: str, png: bytes, step: int) -> None:
        self._log_artifacts(lambda writer: writer.log_image(tag, png, step), step)

    def log_text(self, tag: str, text: str, step: int) -> None:
        self._log_artifacts(lambda writer: writer.log_text(tag, text, step), step)

    def log_table(self, tag: str, table: ReportTable, step: int) -> None:
        self._log_artifacts(lambda writer: writer.log_table(tag, table, step), step)

    def _log_artifacts(self, write: Callable[[DirectoryWriter], None], step: int) -> None:
        with tempfile.TemporaryDirectory() as directory:
            write(DirectoryWriter(directory))
            client, run_id = self._logger.experiment, self._logger.run_id
            client.log_artifacts(run_id, directory, f"lfmmi/step_{step:09d}")


def create_adapter(logger: Any) -> LoggerAdapter | None:
    """Create the adapter for `logger`, or return None if it supports only scalars.

    Detection uses the methods of the logger's class, because Lightning has two packages with
    unrelated classes, and a dummy instance accepts any attribute.
    """
    experiment = getattr(logger, "experiment", None)
    if hasattr(type(experiment), "_get_file_writer"):
        return TensorBoardAdapter(experiment)
    if hasattr(type(logger), "log_table") and hasattr(type(logger), "log_image"):
        return WandbAdapter(logger)
    if hasattr(type(experiment), "log_artifacts") and hasattr(type(logger), "run_id"):
        return MLflowAdapter(logger)
    directory = getattr(logger, "log_dir", None)
    return DirectoryWriter(directory) if directory else None
