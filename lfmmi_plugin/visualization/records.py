"""The serializable records that figures and tables display."""

import json
import math
import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..utils.validation import LFMMIError

FORMAT_VERSION = 2  # of the serialization. Version 2 added `WordScore.confidence`.
CURVE_NAMES = "ended", "on_track", "predictive"
NORMALIZED_TIMES = np.linspace(0, 1, 51)  # the curves' sample points, as fractions of the duration

_MAX_STORED_FRAMES = 1000


@dataclass(frozen=True)
class WordScore:
    """A word's confidence and its contribution to log P(W | O), from `LFMMIResult.word_scores`.

    >>> WordScore("home", -20.0, "cat", 0.4, 0.7, confidence=0.01).has_low_confidence
    True

    Attributes:
        word: the transcript's word. It is empty for a gap in which a word seems to be missing.
        score: a natural log, at most 0. An utterance's scores add up to its `log_posterior`.
        heard: if the confidence is below 0.5, the model's greedy hypothesis, which may be empty.
            Phones that spell no word are enclosed in slashes. Otherwise the word itself.
        start, end: the word's start and end times: in seconds if the loss has a frame shift, else
            in frames.
        confidence: the probability that the word is right, or for a gap that no word is missing.
            If it is omitted, `exp(score)`.
    """

    word: str
    score: float
    heard: str
    start: float
    end: float
    confidence: float = math.nan

    def __post_init__(self) -> None:
        if math.isnan(self.confidence):
            object.__setattr__(self, "confidence", math.exp(self.score))

    @property
    def has_low_confidence(self) -> bool:
        """Whether `confidence` is below 0.5."""
        return self.confidence < 0.5

    @property
    def log_confidence(self) -> float:
        """The natural log of `confidence`, or `score` if `confidence` underflows."""
        return math.log(self.confidence) if self.confidence else self.score


@dataclass(frozen=True)
class Utterance:
    """The curves of a transcript and, if it could be aligned, its words.

    Attributes:
        unit: the unit of all times, "s" or "frames".
        times: (T,) the duration of the audio prefix at each column of `curves`.
        curves: (3, T) the log posteriors of `CURVE_NAMES`. An undefined value is NaN.
        cuts: (words + 1,) the boundaries of the intervals that are attributed to each word.
        by_word: (2, T) `on_track` and `predictive` of the current word alone, from
            `WordAttribution.curves`.
    """

    name: str
    text: str
    log_posterior: float
    unit: str
    times: np.ndarray
    curves: np.ndarray
    words: list[WordScore] = field(default_factory=list)
    cuts: np.ndarray = field(default_factory=lambda: np.zeros(0))
    by_word: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))

    @property
    def least_confident_word(self) -> WordScore | None:
        return min(self.words, key=lambda word: word.log_confidence, default=None)

    def get_sort_key(self) -> tuple[float, str]:
        """Return a key that sorts utterances by ascending confidence, and then by name."""
        word = self.least_confident_word
        return word.log_confidence if word else self.log_posterior, self.name

    def downsample_frames(self, max_frames: int = _MAX_STORED_FRAMES) -> "Utterance":
        """Return a copy with at most `max_frames` evenly spaced frames."""
        frame_indices = (
            np.linspace(len(self.times) - 1, 0, min(len(self.times), max_frames))
            .round()
            .astype(int)
        )
        frame_indices = frame_indices[::-1]
        by_word = self.by_word[:, frame_indices] if self.words else self.by_word
        return replace(
            self,
            times=self.times[frame_indices],
            curves=self.curves[:, frame_indices],
            by_word=by_word,
        )


@dataclass(frozen=True)
class Overview:
    """Statistics of the curves of many utterances, each resampled at `NORMALIZED_TIMES`.

    Each array is (4, len(NORMALIZED_TIMES)): the three curves of `CURVE_NAMES`, and the decrease
    of `on_track` over a sliding window.
    """

    count: int
    probability: np.ndarray  # the mean posterior
    log: np.ndarray  # the mean log posterior
    low: np.ndarray  # the 10th percentile of the log posteriors
    high: np.ndarray  # the 90th percentile of the log posteriors

    @classmethod
    def from_profiles(cls, profiles: np.ndarray) -> "Overview":
        """Aggregate `profiles`, which are (utterances, 4, len(NORMALIZED_TIMES)) log posteriors."""
        low, high = np.quantile(profiles, [0.1, 0.9], axis=0, method="nearest")
        return cls(len(profiles), np.exp(profiles).mean(axis=0), profiles.mean(axis=0), low, high)


@dataclass(frozen=True)
class Listing:
    """The utterances of a table, without their curves, and the overview of their dataset."""

    utterances: list[Utterance]
    overview: Overview | None = None


@dataclass(frozen=True)
class Frontier:
    """The error rate against the audio saved, both as fractions.

    Attributes:
        metric: "wer" or "cer".
        full_rate: the error rate on complete clips.
        look_ahead: the network's look-ahead, if known.
        rules: the names of the exit rules.
        sweeps: for each rule, (thresholds, 2) the audio saved and the error rate.
        chosen: (rules, 2) the audio saved and the error rate at the configured thresholds.
    """

    metric: str
    full_rate: float
    look_ahead: float | None
    rules: list[str]
    sweeps: list[np.ndarray]
    chosen: np.ndarray


Record = Utterance | Listing | Frontier

_RECORD_TYPES = {
    record_type.__name__: record_type
    for record_type in (WordScore, Utterance, Overview, Listing, Frontier)
}


def encode_record(record: Record) -> bytes:
    """Serialize `record` as compressed JSON, with arrays rounded to four decimals."""

    def to_json_object(value: Any) -> dict[str, Any]:
        if isinstance(value, np.ndarray):
            return {"kind": "array", "values": value.astype(np.float64).round(4).tolist()}
        return {"kind": type(value).__name__, **vars(value)}

    return zlib.compress(json.dumps([FORMAT_VERSION, record], default=to_json_object).encode(), 3)


def decode_record(blob: bytes) -> Any:
    """Deserialize a record from the output of `encode_record`."""

    def from_json_object(fields: dict[str, Any]) -> Any:
        type_name = fields.pop("kind")
        return (
            np.array(fields["values"])
            if type_name == "array"
            else _RECORD_TYPES[type_name](**fields)
        )

    text = zlib.decompress(blob)
    if (version := json.loads(text[1 : text.index(b",")])) > FORMAT_VERSION:
        raise LFMMIError(
            f"A newer release wrote these logs in format {version}, but this release reads up to "
            f"{FORMAT_VERSION}. Upgrade lfmmi-plugin."
        )
    return json.loads(text, object_hook=from_json_object)[1]
