"""Detection of a trained network whose blank index differs from the lexicon's."""

import warnings
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from ..graphs.compiler import GraphCompiler
from ..graphs.token_table import END_TOKEN

_MIN_FRAMES, _MAX_FRAMES = 20, 500
_CONFIDENCE_THRESHOLD = 0.9  # A frame is confident if its best unit exceeds this probability.
_MIN_CONFIDENT_FRACTION = (
    0.4  # A suspected blank is confident in more than this fraction of frames.
)


class BlankCheck:
    """A check of the blank index on the first scores that it receives. It warns at most once.

    A trained CTC network confidently predicts the blank in more frames than any other unit. If it
    predicts one unit far more often than the lexicon's blank, the unit order differs, and all
    results are invalid. Only a separator, silence or the end token may fill pauses instead.
    """

    def __init__(self, compiler: GraphCompiler) -> None:
        self._outputs, self._blank = compiler.outputs, compiler.lexicon.blank
        self._filler_units = {compiler.lexicon.word_end, compiler.silence, END_TOKEN}
        self.is_done = not compiler.has_blank

    def __call__(self, utterances: Iterable[np.ndarray | Tensor]) -> None:
        """Check `utterances`, each (T, V) scores without padding, and warn about a wrong blank."""
        if self.is_done:
            return
        confident_counts = np.zeros(len(self._outputs), int)  # confident frames per unit
        frame_count = 0
        for scores in utterances:
            if (remaining_frames := _MAX_FRAMES - frame_count) <= 0:
                break
            frames = scores[:remaining_frames]
            log_scores = (
                frames.detach().cpu().float().numpy() if isinstance(frames, Tensor) else frames
            )
            with np.errstate(invalid="ignore"):
                max_probabilities = 1 / np.exp(
                    log_scores - log_scores.max(axis=1, keepdims=True)
                ).sum(axis=1)
            confident_counts += np.bincount(
                log_scores.argmax(axis=1)[max_probabilities > _CONFIDENCE_THRESHOLD],
                minlength=len(confident_counts),
            )
            frame_count += len(log_scores)
        self.is_done = frame_count >= _MIN_FRAMES
        unit_index = int(confident_counts.argmax())
        name, blank_count = self._outputs[unit_index], confident_counts[self._blank]
        is_misplaced = confident_counts[unit_index] > max(
            _MIN_CONFIDENT_FRACTION * frame_count, 2 * blank_count
        )
        if self.is_done and is_misplaced and name not in self._filler_units:
            warnings.warn(
                f"The network confidently predicts unit {unit_index} ({name!r}) in "
                f"{confident_counts[unit_index] / frame_count:.0%} of the frames, and the "
                f"lexicon's blank, unit {self._blank}, in {blank_count / frame_count:.0%}. So the "
                f"network's blank index is probably {unit_index}, and the results are invalid. "
                "Build the lexicon with the network's unit order: use Lexicon.from_tokenizer, or "
                "pass units= and blank=.",
                stacklevel=3,
            )
