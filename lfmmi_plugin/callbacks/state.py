"""The format version of the callbacks' state in a checkpoint."""

from typing import Any

from ..utils.validation import LFMMIError

# Format 1 lacks the tuned word penalty, and its rules do not include a proposal rule. Formats 1 and
# 2 identify the search of the exit thresholds by a checksum that omits the LM's scores.
FORMAT_VERSION = 3


def validate_state_version(state: dict[str, Any], owner: str) -> dict[str, Any]:
    """Return `state`, or raise `LFMMIError` if its version is newer than `FORMAT_VERSION`."""
    if state.get("version", FORMAT_VERSION) > FORMAT_VERSION:
        raise LFMMIError(
            f"The checkpoint stores the state of {owner} in format {state['version']}, but this "
            f"release reads up to {FORMAT_VERSION}. Upgrade lfmmi-plugin."
        )
    return state
