"""`LFMMIError`, the base class of user errors, and validators for numeric options."""

import math
from numbers import Integral, Real


class LFMMIError(ValueError):
    """An invalid argument, option or file. The message names the cause and the remedy.

    Any other exception from this package is a bug, and the commands print its traceback.

    >>> from lfmmi_plugin import Lexicon
    >>> try:
    ...     Lexicon({})
    ... except LFMMIError as error:
    ...     print(error)  # doctest: +ELLIPSIS
    pronunciations must contain at least one word unless ...
    """


def describe_value(value: object) -> str:
    """Describe `value` for an error message, without reading the elements of an array or tensor.

    >>> describe_value([1, 2]), describe_value("go")
    ('a list of length 2', "'go'")
    """
    type_name = type(value).__name__
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return f"an array of shape {tuple(shape)} and dtype {getattr(value, 'dtype', None)}"
    if isinstance(value, list | tuple | set | dict):
        return f"a {type_name} of length {len(value)}"
    is_scalar = value is None or isinstance(value, str | Real)
    return f"{value!r:.60}" if is_scalar else f"an object of type {type_name}"


def validate_float(
    name: str,
    value: object,
    *,
    minimum: float = -math.inf,
    greater_than: float = -math.inf,
    less_than: float | None = math.inf,
) -> float:
    """Return `value` as a float, or raise if it is out of range. `less_than=None` allows +inf."""
    if isinstance(value, Real) and not isinstance(value, bool):
        x = float(value)
        if x >= minimum and x > greater_than and (less_than is None or x < less_than):
            return x
    bounds = {"at least": minimum, "above": greater_than, "below": less_than or math.inf}
    expected_range = " and".join(
        f" {relation} {x:g}" for relation, x in bounds.items() if math.isfinite(x)
    )
    raise LFMMIError(f"{name} must be a number{expected_range}, not {value!r:.60}.")


def validate_int(name: str, value: object, *, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an int, or raise if it is not an integer from `minimum` to `maximum`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum:
        if maximum is not None and int(value) > maximum:
            raise LFMMIError(f"{name} must be at most {maximum:,}, not {value!r}.")
        return int(value)
    raise LFMMIError(f"{name} must be an integer of at least {minimum}, not {value!r:.60}.")


def validate_frame_shift(value: object) -> float | None:
    """Validate `frame_shift`: seconds per frame, or None to report times in frames."""
    return None if value is None else validate_float("frame_shift", value, greater_than=0)
