"""The result type of decoding and forced alignment."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hypothesis:
    """A word sequence with its best alignment, as from `Decoder`, `Lattice` or `align`.

    >>> from lfmmi_plugin import Lattice
    >>> arcs = [(0, 1, "turn", -1.0, -2.0), (1, 2, "on", -0.5, -1.0)]
    >>> best = Lattice.from_arcs(arcs, times={0: 0.0, 1: 0.4, 2: 0.7}).best_path()
    >>> best.text, best.times, best.am_score
    ('turn on', [(0.0, 0.4), (0.4, 0.7)], -1.5)

    Attributes:
        words: the words, without `!NULL` and sentence markers.
        times: the start and end of each word: in seconds if a frame shift was given, else in
            frames. A word lasts from its first token's first frame to the end of its last
            token's last frame. NaN if the lattice has no times.
        confidences: for each word, the probability that it is correct. From a lattice that no
            `Decoder` returned, such as one from a file, its lattice posterior instead.
        am_score: the sum of the network's scores along the alignment, unscaled.
        lm_score: the log probability of the words and the sentence end, unscaled.
        partial: whether the utterance appears to end mid-word. The last word is then the most
            likely completion of the recognised tokens.
    """

    words: list[str]
    times: list[tuple[float, float]]
    confidences: list[float]
    am_score: float
    lm_score: float
    partial: bool = False

    @property
    def text(self) -> str:
        """The words, joined by spaces."""
        return " ".join(self.words)
