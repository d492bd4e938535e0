"""Exit rules, which decide when to stop decoding.

A rule evaluates each entry of a trace independently. It is therefore causal, and its decision does
not depend on how the frames are split into chunks.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ..utils.validation import LFMMIError, validate_float, validate_int
from .sentences import EMPTY_SENTENCE
from .trace import Leader, Trace

WAIT, PREDICTIVE, ENDED = 0, 1, 2  # verdicts: continue, or exit with that curve's best hypothesis
PROPOSAL_RULE = "(propose)"  # the key of the proposal rule in a mapping of exit rules

_VERDICT_BY_CURVE = {"predictive": PREDICTIVE, "ended": ENDED}
# From 0.1 to 0.999999 in equal log-odds steps, with 1 - p rounded to two significant digits.
_PROBABILITY_GRID = tuple(
    sorted({round(1 - float(f"{1 / (1 + math.exp(x / 4)):.2g}"), 9) for x in range(-9, 56)})
)


class ExitRule:
    """The base class of rules that decide when an `ExitDecoder` stops and returns its result.

    Rules combine with `&` and `|`. A subclass implements `decide`. A sweep evaluates a rule at many
    values of one parameter, as `EarlyExitCallback` does to tune a threshold.

    >>> class StableForTenFrames(ExitRule):
    ...     def decide(self, trace, frame_shift):
    ...         return trace.predictive.held >= 10

    Attributes:
        swept: the name of the attribute that a sweep varies, or None if there is none.
        grid: the values that a sweep evaluates, from the most eager to the most cautious.
    """

    swept: ClassVar[str | None] = None
    grid: ClassVar[Sequence[float]] = ()

    def decide(self, trace: Trace, frame_shift: float | None) -> np.ndarray:
        """Return a verdict per entry: `WAIT` (or False), `PREDICTIVE` (or True) or `ENDED`.

        `PREDICTIVE` and `ENDED` exit with the best hypothesis of that curve of `trace`. All three
        constants are in `lfmmi_plugin.early_exit.rules`. `PREDICTIVE` is ignored unless that
        hypothesis has words and `trace.has_evidence`, so a timeout must return `ENDED`.
        """
        raise NotImplementedError

    @property
    def setting(self) -> float:
        """The swept value, or NaN if there is none."""
        return math.nan if self.swept is None else getattr(self, self.swept)

    def at(self, setting: float) -> ExitRule:
        """Return this rule with its swept attribute set to `setting`."""
        if self.swept is None:
            return self
        if is_dataclass(self) and self.swept in {field.name for field in fields(self)}:
            return replace(self, **{self.swept: setting})  # `__post_init__` validates the value.
        rule_copy = copy.copy(self)
        object.__setattr__(rule_copy, self.swept, setting)
        return rule_copy

    def sweep(self) -> list[ExitRule]:
        """Return the rule at each value of `grid` and at its `setting`, the most eager first."""
        grid = list(self.grid)
        is_descending = bool(grid) and bool(grid[0] > grid[-1])
        return [
            self.at(_to_python_scalar(x))
            for x in sorted({*grid, self.setting}, reverse=is_descending)
        ]

    def __and__(self, other: ExitRule) -> ExitRule:
        return AllOf([self, other])

    def __or__(self, other: ExitRule) -> ExitRule:
        return AnyOf([self, other])


class _BestHypothesisRule(ExitRule):
    """A rule that tests the best hypothesis of `curve`, and exits with it."""

    curve: str

    def __post_init__(self) -> None:
        if self.curve not in _VERDICT_BY_CURVE:
            raise LFMMIError(f"curve must be one of {list(_VERDICT_BY_CURVE)}, not {self.curve!r}.")

    def decide(self, trace: Trace, frame_shift: float | None) -> np.ndarray:
        verdict = _VERDICT_BY_CURVE[self.curve]
        hypothesis = getattr(trace, self.curve)
        # Under `ended`, an incomplete sentence is other speech, so a rejection would be premature.
        can_exit = trace.has_evidence & (hypothesis.ids != EMPTY_SENTENCE)
        return (self.compute_exit_mask(hypothesis) & can_exit) * np.int8(verdict)

    def compute_exit_mask(self, hypothesis: Leader) -> np.ndarray:
        """Return whether to exit at each entry of `hypothesis`."""
        raise NotImplementedError


@dataclass(frozen=True)
class PosteriorThreshold(_BestHypothesisRule):
    """Exit when the best hypothesis's posterior reaches `threshold`.

    >>> PosteriorThreshold(0.9).at(0.95)
    PosteriorThreshold(threshold=0.95, curve='predictive')

    Args:
        threshold: a probability between 0 and 1.
        curve: "predictive" scores sentences given that more audio may follow, and "ended" as if
            the audio ended here.
    """

    threshold: float = 0.99
    curve: str = "predictive"
    swept, grid = "threshold", _PROBABILITY_GRID

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_float("threshold", self.threshold, greater_than=0, less_than=1)

    def compute_exit_mask(self, hypothesis: Leader) -> np.ndarray:
        return hypothesis.confidence >= self.threshold


@dataclass(frozen=True)
class Margin(_BestHypothesisRule):
    """Exit when the best hypothesis's log posterior is `nats` above the runner-up's.

    >>> Margin(nats=4, curve="ended").setting
    4

    Args:
        nats: the margin to exceed, as a difference of natural logs.
        curve: "predictive" scores sentences given that more audio may follow, and "ended" as if
            the audio ended here.
    """

    nats: float = 5.0
    curve: str = "predictive"
    swept, grid = "nats", tuple(x / 4 for x in range(1, 61))

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_float("nats", self.nats, minimum=0)

    def compute_exit_mask(self, hypothesis: Leader) -> np.ndarray:
        return hypothesis.confidence * math.exp(-self.nats) > hypothesis.runner_up


@dataclass(frozen=True)
class Patience(_BestHypothesisRule):
    """Exit when the best hypothesis is unchanged for `frames` frames, which may all be silent.

    >>> rule = PosteriorThreshold(0.9) & Patience(frames=3)

    Args:
        frames: the required number of consecutive frames with the same best hypothesis.
        curve: "predictive" scores sentences given that more audio may follow, and "ended" as if
            the audio ended here.
    """

    frames: int = 5
    curve: str = "predictive"
    swept, grid = "frames", (*range(1, 20), *range(20, 50, 3), *range(50, 101, 10))

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_int("frames", self.frames, minimum=1)

    def compute_exit_mask(self, hypothesis: Leader) -> np.ndarray:
        return (hypothesis.held >= self.frames) & (hypothesis.confidence > 0)


@dataclass(frozen=True)
class EndOfUtterance(ExitRule):
    """Exit when the probability that the sentence is complete reaches `threshold`, for any words.

    The rule needs a compiler with an end token. Without one, only the LM predicts the end.

    >>> rule = EndOfUtterance(0.9) | TrailingBlanks(1.0)
    """

    threshold: float = 0.99
    swept, grid = "threshold", (0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08, *_PROBABILITY_GRID)

    def __post_init__(self) -> None:
        validate_float("threshold", self.threshold, greater_than=0, less_than=1)

    def decide(self, trace: Trace, frame_shift: float | None) -> np.ndarray:
        return ((trace.ending >= self.threshold) & trace.spoke) * np.int8(ENDED)


@dataclass(frozen=True)
class TrailingBlanks(ExitRule):
    """Exit after a pause of `seconds`.

    >>> rule = TrailingBlanks(0.3, max_cost=2.3)  # and an end probability of at least 10%

    Args:
        seconds: the minimum duration of the pause.
        max_cost: the maximum of `-log P(the sentence is complete)`, like Kaldi's relative cost.
        after_speech: whether a word must precede the pause.
    """

    seconds: float = 0.5
    max_cost: float = math.inf
    after_speech: bool = True
    swept, grid = "seconds", (*(x / 100 for x in range(1, 100)), *(x / 10 for x in range(10, 31)))

    def __post_init__(self) -> None:
        validate_float("seconds", self.seconds, greater_than=0)
        validate_float("max_cost", self.max_cost, minimum=0, less_than=None)

    def decide(self, trace: Trace, frame_shift: float | None) -> np.ndarray:
        fires = trace.pause >= _convert_seconds_to_frames(self, self.seconds, frame_shift)
        fires &= trace.ending >= math.exp(-self.max_cost)
        return (fires & trace.spoke if self.after_speech else fires) * np.int8(ENDED)


@dataclass(frozen=True)
class KaldiEndpoint(ExitRule):
    """Kaldi's five endpoint rules, with their pauses multiplied by `scale`.

    The rules are: 5 s of silence; after a word, a pause of 0.5 s if the final cost is at most 2, of
    1 s if it is at most 8, or else of 2 s; and a total duration of `max_seconds`.

    >>> faster_rule = KaldiEndpoint(scale=0.5)
    """

    scale: float = 1.0
    max_seconds: float = 20.0
    swept, grid = "scale", (*(x / 50 for x in range(1, 50)), *(x / 4 for x in range(4, 13)))

    def __post_init__(self) -> None:
        validate_float("scale", self.scale, greater_than=0)
        validate_float("max_seconds", self.max_seconds, greater_than=0, less_than=None)

    def decide(self, trace: Trace, frame_shift: float | None) -> np.ndarray:
        too_long = trace.heard >= _convert_seconds_to_frames(self, self.max_seconds, frame_shift)
        pauses = (5.0, math.inf, False), (0.5, 2.0, True), (1.0, 8.0, True), (2.0, math.inf, True)
        rules = [
            TrailingBlanks(self.scale * time, cost, after_speech)
            for time, cost, after_speech in pauses
        ]
        return np.maximum(AnyOf(rules).decide(trace, frame_shift), too_long * np.int8(ENDED))


@dataclass(frozen=True)
class _CompositeRule(ExitRule):
    """A combination of `rules`. A sweep varies only the first rule."""

    rules: Sequence[ExitRule]

    def __post_init__(self) -> None:
        if not isinstance(self.rules, Sequence) or not self.rules:
            raise LFMMIError(
                f"{type(self).__name__}.rules must be a list of at least one rule, not "
                f"{self.rules!r:.60}."
            )
        object.__setattr__(self, "rules", tuple(map(validate_rule, self.rules)))

    @property
    def setting(self) -> float:
        return self.rules[0].setting

    def at(self, setting: float) -> ExitRule:
        return type(self)([self.rules[0].at(setting), *self.rules[1:]])

    def sweep(self) -> list[ExitRule]:
        return [self.at(rule.setting) for rule in self.rules[0].sweep()]


class AllOf(_CompositeRule):
    """Exit when all of `rules` fire, with the result of the first rule.

    >>> AllOf([Margin(), Patience()]) == Margin() & Patience()
    True
    """

    def decide(self, trace: Trace, frame_shift: float | None) -> np.ndarray:
        rule_verdicts = np.array([rule.decide(trace, frame_shift) for rule in self.rules])
        return rule_verdicts[0] * rule_verdicts.all(axis=0)


class AnyOf(_CompositeRule):
    """Exit when any of `rules` fires, with the result of the first rule that fires.

    >>> AnyOf([Margin(), TrailingBlanks()]) == Margin() | TrailingBlanks()
    True
    """

    def decide(self, trace: Trace, frame_shift: float | None) -> np.ndarray:
        rule_verdicts = [compute_verdicts(rule, trace, frame_shift) for rule in self.rules]
        return np.select([verdicts != WAIT for verdicts in rule_verdicts], rule_verdicts, WAIT)


def compute_verdicts(rule: ExitRule | None, trace: Trace, frame_shift: float | None) -> np.ndarray:
    """Return the verdict of `rule` at each entry of `trace`, in a new array.

    The verdict is `WAIT` before the first frame, and at every entry if `rule` is None. It also
    replaces `PREDICTIVE` where the best hypothesis is empty, or has no evidence from the audio.
    """
    if rule is None:
        return np.zeros(len(trace.heard), np.int8)
    verdicts = np.asarray(rule.decide(trace, frame_shift), np.int8)
    return verdicts * np.where(
        verdicts == PREDICTIVE, _can_exit_predictively(trace), trace.heard > 0
    )


def _can_exit_predictively(trace: Trace) -> np.ndarray:
    """Return where `predictive` has words with evidence. Later audio can overturn a rejection."""
    return trace.has_evidence & (trace.predictive.ids != EMPTY_SENTENCE)


def create_default_rules(has_frame_shift: bool) -> dict[str, ExitRule]:
    timed = {"trailing_blanks": TrailingBlanks(), "kaldi": KaldiEndpoint()}
    untimed: dict[str, ExitRule] = {
        "posterior": PosteriorThreshold(),
        "margin": Margin(),
        "patience": Patience(),
    }
    return untimed | timed if has_frame_shift else untimed


def assign_rule_names(
    rules: ExitRule | Sequence[ExitRule] | Mapping[str, ExitRule | None],
) -> dict[str, ExitRule]:
    """Return `rules` by name, omitting None. An unnamed rule gets the name of its class.

    At least one rule is required.
    """
    if isinstance(rules, Mapping):
        rules_by_name = {
            str(name): validate_rule(rule) for name, rule in rules.items() if rule is not None
        }
    else:
        rules_by_name = {}
        rule_list = rules if isinstance(rules, Sequence) and not isinstance(rules, str) else [rules]
        for rule in rule_list:
            name = type(validate_rule(rule)).__name__
            rules_by_name[f"{name}_{len(rules_by_name)}" if name in rules_by_name else name] = rule
    if not rules_by_name:
        raise LFMMIError(
            f"rules must contain at least one rule other than None, but is {rules!r:.60}."
        )
    return rules_by_name


def apply_thresholds(
    rules: Mapping[str, ExitRule], thresholds: Mapping[str, float | None]
) -> dict[str, ExitRule | None]:
    """Return each rule at its value in `thresholds`, if it has one. None disables the rule."""
    settings = {name: thresholds.get(name, rule.setting) for name, rule in rules.items()}
    return {name: None if x is None else rules[name].at(x) for name, x in settings.items()}


def serialize_rule(rule: ExitRule) -> dict[str, Any]:
    """Convert `rule` to built-in types, for storage in a checkpoint."""
    if isinstance(rule, _CompositeRule):
        return {"class": type(rule).__name__, "rules": list(map(serialize_rule, rule.rules))}
    names = [field.name for field in fields(rule)] if is_dataclass(rule) else vars(rule)
    attributes = {
        name: _to_python_scalar(getattr(rule, name)) for name in names if not name.startswith("_")
    }
    scalars = {name: x for name, x in attributes.items() if type(x) in (bool, int, float, str)}
    return {"class": type(rule).__name__, **scalars}


def _to_python_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to a Python scalar, so that a checkpoint with it loads safely."""
    return value.item() if isinstance(value, np.generic) else value


def deserialize_rule(description: Mapping[str, Any]) -> ExitRule:
    """Invert `serialize_rule`. Only this module's classes are built, so no other code can run."""
    options = dict(description)
    rule_class = globals().get(name := options.pop("class"))
    if not isinstance(rule_class, type) or not issubclass(rule_class, ExitRule):
        raise LFMMIError(f"The stored exit rule {name} is not built in. Pass the rule explicitly.")
    if "rules" in options:
        options["rules"] = list(map(deserialize_rule, options["rules"]))
    return rule_class(**options)


def validate_rule(rule: Any) -> ExitRule:
    if not isinstance(rule, ExitRule):
        raise LFMMIError(
            f"Expected an exit rule, such as PosteriorThreshold(0.99), not {rule!r:.60}."
        )
    if rule.swept is not None and not hasattr(rule, rule.swept):
        raise LFMMIError(
            f"{type(rule).__name__}.swept is {rule.swept!r}, but the rule has no such attribute. "
            "Set swept to the name of the attribute that a sweep varies."
        )
    return rule


def _convert_seconds_to_frames(rule: ExitRule, seconds: float, frame_shift: float | None) -> float:
    if frame_shift is None:
        raise LFMMIError(
            f"{type(rule).__name__} measures time in seconds, so it requires a frame_shift, "
            "but frame_shift is None. Pass the seconds per output frame."
        )
    return seconds / frame_shift - 1e-9  # The tolerance makes 0.09 s exactly 3 frames of 0.03 s.
