"""The private lhotse API that the recipes use."""

from typing import Any


def fetch_source_bytes(source: Any) -> bytes:
    """Return the encoded audio of an `AudioSource` whose type is not "file", through its cache."""
    return source._prepare_for_reading(offset=0.0, duration=None).getvalue()
