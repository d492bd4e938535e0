"""Download of a corpus as a ZIP archive.

lhotse's `resumable_download` has no timeout, and its `safe_extract` reads only tar files. So this
module uses the standard library.
"""

import os
import shutil
import tempfile
import zipfile
import zlib
from http.client import HTTPException
from pathlib import Path, PureWindowsPath
from urllib.request import urlopen

from tqdm import tqdm

from lfmmi_plugin.utils.validation import LFMMIError

_TIMEOUT_SECONDS = 60  # the maximum time without data from the server
_DOWNLOAD_ERRORS = OSError, EOFError, ValueError, HTTPException, zipfile.BadZipFile, zlib.error


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lfmmi-plugin").expanduser()


def fetch_zip(url: str, output_directory: Path) -> Path:
    """Extract the single directory in the archive at `url` as `output_directory`, if it is absent.

    The directory is created atomically, so an interrupted download is repeated by the next call.
    """
    if output_directory.exists():
        return output_directory
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary_directory:
        archive, extraction_directory = (
            Path(temporary_directory, "archive.zip"),
            Path(temporary_directory, "content"),
        )
        try:
            with (
                urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
                tqdm.wrapattr(
                    response, "read", response.length, desc=output_directory.name
                ) as source,
                archive.open("wb") as file,
            ):
                shutil.copyfileobj(source, file)
            root_directory = _extract_archive(archive, extraction_directory)
        except _DOWNLOAD_ERRORS as error:
            raise LFMMIError(
                f"Could not fetch {url} ({error}). Retry, or extract the corpus manually and "
                "pass its directory as data.root."
            ) from error
        if not output_directory.exists():  # A concurrent run may have created it.
            root_directory.rename(output_directory)
    return output_directory


def _extract_archive(archive: Path, extraction_directory: Path) -> Path:
    """Extract `archive` into `extraction_directory`, and return its single top-level directory."""
    with zipfile.ZipFile(archive) as zip_file:
        for name in zip_file.namelist():
            # A Windows path is split at both slashes and backslashes.
            if (path := PureWindowsPath(name)).anchor or ".." in path.parts:
                raise LFMMIError(f"its entry {name!r} points outside the archive")
        zip_file.extractall(extraction_directory)
    root_directory, *other_entries = extraction_directory.iterdir()
    if other_entries or not root_directory.is_dir():
        raise LFMMIError(
            "the archive must contain exactly one top-level directory, but has "
            f"{[entry.name for entry in (root_directory, *other_entries[:4])]}"
        )
    return root_directory
