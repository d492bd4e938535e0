"""Reading and writing files, compressed or not.

The writers accept fsspec URLs. The readers open only local files, so that a path stored in a data
file or a checkpoint cannot cause a network access. A caller that reads a URL from its own argument
uses `fetch_file`.
"""

import hashlib
import os
import posixpath
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO
from urllib.parse import quote
from uuid import uuid4

from .utils.validation import LFMMIError

StrPath = str | os.PathLike[str]

MAX_LINE_BYTES = 16 << 20
MAX_FILE_BYTES = 256 << 20  # the limit for a file that is loaded into memory in full

_BLOCK_BYTES = 1 << 20
_URL_PATTERN = re.compile(r"[a-zA-Z][\w+.:-]+://")  # also chained, as in simplecache::s3://


class FormatError(LFMMIError):
    """A malformed file. The message starts with `path:line:`."""

    def __init__(self, path: StrPath, line: int | None, problem: str) -> None:
        super().__init__(path, line, problem)

    def __str__(self) -> str:
        path, line, problem = self.args
        return f"{path}: {problem}" if line is None else f"{path}:{line}: {problem}"


class MissingFileError(FileNotFoundError, LFMMIError):
    """An argument names a file that does not exist."""


@contextmanager
def wrap_format_errors(path: StrPath, line: int | None = None) -> Iterator[None]:
    """Re-raise an `LFMMIError` from the `with` block as a `FormatError` at `path` and `line`."""
    try:
        yield
    except LFMMIError as error:
        raise FormatError(path, line, str(error)) from error.__cause__


def is_url(path: StrPath) -> bool:
    """Return whether `path` is an fsspec URL. A `Path` never is, because it collapses `//`."""
    return bool(_URL_PATTERN.match(str(path)))


def join_path(directory: StrPath, *names: str) -> StrPath:
    """Append `names` to `directory`, which is a local path or a URL."""
    return posixpath.join(str(directory), *names) if is_url(directory) else Path(directory, *names)


def create_directory(path: StrPath) -> None:
    """Create the directory at the local path or URL `path`, and any missing parents."""
    if is_url(path):
        file_system, remote_path = _resolve_url(path)
        file_system.makedirs(remote_path, exist_ok=True)
    else:
        Path(path).expanduser().mkdir(parents=True, exist_ok=True)


def _resolve_url(url: StrPath) -> tuple[Any, str]:
    """Return the fsspec file system of `url`, and the path within it."""
    from fsspec.core import url_to_fs

    try:
        return url_to_fs(str(url))
    except (ImportError, ValueError) as error:
        raise LFMMIError(
            f"{url}: fsspec cannot open this URL ({error}). Check its protocol, and install the "
            "package for that protocol."
        ) from error


@contextmanager
def fetch_file(path: StrPath) -> Iterator[StrPath]:
    """Yield `path` if it is local, or else the path of a temporary download of that URL."""
    if not is_url(path):
        yield path
        return
    file_system, remote_path = _resolve_url(path)
    if not file_system.isfile(remote_path):
        raise MissingFileError(f"{path}: the file does not exist. Check the URL, and its access.")
    with TemporaryDirectory() as directory:
        local_path = Path(directory, "download")
        file_system.get_file(remote_path, str(local_path))
        try:
            yield local_path
        except FormatError as error:
            raise FormatError(path, *error.args[1:]) from error.__cause__


def validate_file_path(path: StrPath) -> Path:
    """Return `path` with `~` expanded. Raise `MissingFileError` if it is not a local file."""
    if is_url(path):
        raise MissingFileError(f"{path}: this input must be a local file, not a URL. Download it.")
    file = Path(path).expanduser()
    if not file.exists() or file.is_dir():
        raise MissingFileError(f"{path}: the file does not exist. Check the path.")
    return file


def read_blocks(path: StrPath) -> Iterator[bytes]:
    """Yield the decompressed content of `path` in blocks of complete lines, without a BOM."""
    return validate_line_lengths(path, decompress_file(path))


def validate_line_lengths(path: StrPath, blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield `blocks` unchanged. Raise `FormatError` if a line exceeds `MAX_LINE_BYTES`."""
    line_number = 1
    for block in blocks:
        start = block.rfind(b"\n", 0, -1) + 1  # Only a block's last line can be long.
        if len(block) - start > MAX_LINE_BYTES:
            problem = f"the line is longer than {MAX_LINE_BYTES >> 20} MiB."
            remedy = "Check the path, and that the file has line terminators."
            raise FormatError(
                path, line_number + block.count(b"\n", 0, start), f"{problem} {remedy}"
            )
        line_number += block.count(b"\n")
        yield block


def decompress_file(path: StrPath) -> Iterator[bytes]:
    """Yield the decompressed content of `path` in blocks.

    Each block extends to the next newline, if there is one within `MAX_LINE_BYTES`.
    """
    from xopen import xopen  # Imported lazily, because the loss does not require it.

    file = validate_file_path(path)
    try:
        with xopen(file, "rb", threads=0) as stream:
            block = stream.read(_BLOCK_BYTES).removeprefix(BOM_UTF8)
            while block:
                yield block + stream.readline(MAX_LINE_BYTES + 1)
                block = stream.read(_BLOCK_BYTES)
    except Exception as error:  # Each decompressor raises different exception classes.
        problem = f"cannot be read ({error}). If the file is corrupt or truncated, copy it again."
        raise FormatError(path, None, problem) from error


def read_bytes(path: StrPath) -> bytes:
    """Return the decompressed content of `path`, which must not exceed `MAX_FILE_BYTES`."""
    blocks, byte_count = [], 0
    for block in read_blocks(path):
        if (byte_count := byte_count + len(block)) > MAX_FILE_BYTES:
            problem = f"the content exceeds {MAX_FILE_BYTES >> 20} MiB, the limit for this format."
            raise FormatError(path, None, f"{problem} Check the path, or use a smaller file.")
        blocks.append(block)
    return b"".join(blocks)


def compute_digest(path: StrPath) -> str:
    """Return the SHA-256 hex digest of the decompressed content of `path`."""
    digest = hashlib.sha256()
    for block in read_blocks(path):
        digest.update(block)
    return digest.hexdigest()


def decode_utf8(text: bytes, path: StrPath, line: int) -> str:
    """Decode `text` as UTF-8. `path` and `line` give its location for the error message."""
    with suppress(UnicodeDecodeError):
        if b"\0" not in text:
            return text.decode()
    problem = f"{text[:60]!r} is not UTF-8 text. Save the file as UTF-8, not in a binary format."
    raise FormatError(path, line, problem)


def iterate_lines(path: StrPath, blocks: Iterable[bytes]) -> Iterator[tuple[int, str]]:
    """Yield the line number and text of each line in `blocks`, the content of `path`."""
    lines = (line for block in blocks for line in block.splitlines())
    for line_number, line in enumerate(lines, 1):
        # Concatenated files can have a byte-order mark at the start of any line.
        yield line_number, decode_utf8(line.removeprefix(BOM_UTF8), path, line_number)


def read_lines(path: StrPath, *, bounded: bool = False) -> Iterator[tuple[int, str]]:
    """Yield the line number and stripped text of each non-blank line of `path`.

    If `bounded` is true, the file size is first checked against `MAX_FILE_BYTES`.
    """
    for line_number, line in iterate_lines(
        path, [read_bytes(path)] if bounded else read_blocks(path)
    ):
        if text := line.strip():
            yield line_number, text


def encode_file_stem(name: str, max_length: int) -> str:
    """Percent-encode `name` as a file stem. Beyond `max_length`, truncate and append a hash."""
    stem = quote(name, safe="", errors="surrogatepass")
    if len(stem) > max_length:
        stem = f"{stem[: max_length - 17]}-{hashlib.sha256(stem.encode()).hexdigest()[:16]}"
    return stem


def reserve_name(owners: dict[str, str], key: str, preferred_name: str) -> str:
    """Return `preferred_name` for `key`, with "#2", "#3"... appended if another key has that name.

    Letter case is ignored, as by the file systems of macOS and Windows. `owners` maps the reserved
    names to their keys, and is updated.
    """
    names = chain([preferred_name], (f"{preferred_name}#{number}" for number in count(2)))
    return next(name for name in names if owners.setdefault(name.casefold(), key) == key)


@contextmanager
def write_text(path: StrPath) -> Iterator[TextIO]:
    """Yield a text stream that atomically replaces `path`, whose suffix selects the compression."""
    from xopen import xopen

    with (
        write_atomically(path) as temporary_path,
        xopen(temporary_path, "wt", encoding="utf-8", newline="\n", threads=0) as stream,
    ):
        yield stream


@contextmanager
def write_atomically(path: StrPath) -> Iterator[Path]:
    """Yield a local temporary path with the same suffixes, and move it to `path` on success.

    If `path` is a URL, the complete file is uploaded, which is atomic in an object store.
    """
    temporary_name = f".{uuid4().hex}{''.join(Path(str(path)).suffixes[-2:])}"
    if is_url(path):
        file_system, remote_path = _resolve_url(path)
        with TemporaryDirectory() as directory:
            yield (temporary_path := Path(directory, temporary_name))
            file_system.makedirs(posixpath.dirname(remote_path), exist_ok=True)
            file_system.put_file(str(temporary_path), remote_path)
        return
    file = Path(path).expanduser()
    create_directory(file.parent)
    temporary_path = file.with_name(temporary_name)
    try:
        yield temporary_path
        temporary_path.replace(file)
    finally:
        temporary_path.unlink(missing_ok=True)
