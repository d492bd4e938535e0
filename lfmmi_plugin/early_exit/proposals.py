"""Proposals: provisional results that may be withdrawn.

An eager rule *proposes* the best hypothesis that it would exit with. The proposal is active until
that best hypothesis changes, and is then withdrawn. A proposal that is active at the end is
confirmed if it equals the final result. Proposals do not affect the exit.
"""

from typing import NamedTuple

import numpy as np

from .rules import ENDED, WAIT
from .sentences import EMPTY_SENTENCE
from .trace import Trace


class ProposalEvent(NamedTuple):
    """A change in the status of a proposal, which is a provisional result that may be withdrawn.

    >>> kind, words, time = ProposalEvent("made", ["turn", "on"], 0.87)

    Attributes:
        kind: "made", "withdrawn" or "confirmed".
        words: the proposal's words.
        time: the amount of audio used when the event occurred, as in `Decision.time`.
    """

    kind: str
    words: list[str]
    time: float


def get_active_proposals(trace: Trace, verdicts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the active proposal's sentence id and verdict for each entry of `trace`.

    An entry without an active proposal has `EMPTY_SENTENCE` and `WAIT`.
    """
    index = np.arange(len(verdicts))
    last_fired_index = np.maximum.accumulate(np.where(verdicts != WAIT, index, 0))
    active_verdicts = verdicts[last_fired_index]
    durations = np.where(active_verdicts == ENDED, trace.ended.held, trace.predictive.held)
    active_verdicts = active_verdicts * (durations > index - last_fired_index)
    ids = np.where(active_verdicts == ENDED, trace.ended.ids, trace.predictive.ids)
    return np.where(active_verdicts == WAIT, EMPTY_SENTENCE, ids), active_verdicts
