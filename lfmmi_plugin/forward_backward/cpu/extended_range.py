"""Vectors of *extended-range* floats, and operations generic over those and *scaled* floats.

An extended-range float is `m * 2**n`, with one float each for the mantissa and the exponent. Like a
log-domain value it never underflows, but addition needs no `exp`. Zero has the exponent -inf.

An array of scaled (ordinary) floats has one axis. An extended-range array has the shape (2, size):
mantissas, then exponents. Numba specialises a kernel for each format, so one source serves both.
"""

import math
import operator

from ...compat.jit import compile_inline_helper
from ...compat.llvm_codegen import (
    ExtendedFloat,
    IRArray,
    IRValue,
    define_intrinsic,
    define_operator,
)
from . import simd
from .simd import compute_maximum, compute_minimum, compute_power_of_two, select_lanes

FloatVector = IRValue | ExtendedFloat

LN_2, LOG2_E = math.log(2), 1 / math.log(2)
_TAYLOR_TERMS = {32: 8, 64: 10}  # series length for 2**f, with errors below 1e-8 and 1e-11


def _add_numbers(x: FloatVector, y: FloatVector) -> FloatVector:
    if isinstance(x, IRValue):
        assert isinstance(y, IRValue)
        return x + y
    # x + y = (x.m * 2**(x.n - n) + y.m * 2**(y.n - n)) * 2**n, with n the larger exponent
    assert isinstance(y, ExtendedFloat)
    n = compute_maximum(x.exponent, y.exponent)
    return ExtendedFloat(
        x.mantissa * compute_power_of_two(x.exponent - n)
        + y.mantissa * compute_power_of_two(y.exponent - n),
        n,
    )


def _multiply_numbers(x: FloatVector, y: FloatVector) -> FloatVector:
    if isinstance(y, IRValue):
        return x * y if isinstance(x, IRValue) else ExtendedFloat(x.mantissa * y, x.exponent)
    assert isinstance(x, ExtendedFloat)
    return ExtendedFloat(x.mantissa * y.mantissa, x.exponent + y.exponent)


define_operator(operator.add, _add_numbers)
define_operator(operator.mul, _multiply_numbers)


def _is_extended(array: IRArray) -> bool:
    return len(array.shape) == 2


@define_intrinsic
def load_vector(array: IRArray, offset: IRValue) -> FloatVector:
    """Load the vector that starts at element `offset` of `array`."""
    vector = array.load_elements(offset, array.lane_count)
    return (
        ExtendedFloat(vector, array.load_elements(offset + array.shape[1], array.lane_count))
        if _is_extended(array)
        else vector
    )


@define_intrinsic
def store_vector(array: IRArray, offset: IRValue, x: FloatVector) -> None:
    array.store_elements(
        offset, array.splat_scalar(x.mantissa if isinstance(x, ExtendedFloat) else x)
    )
    if isinstance(x, ExtendedFloat):
        array.store_elements(offset + array.shape[1], x.exponent)


@define_intrinsic
def get_vector(array: IRArray, index: IRValue) -> FloatVector:
    """Load the vector that starts at element `index * lane_count` of `array`."""
    return load_vector(array, index * array.lane_count)


@define_intrinsic
def set_vector(array: IRArray, index: IRValue, x: FloatVector) -> None:
    store_vector(array, index * array.lane_count, x)


@define_intrinsic
def add_vectors(array: IRArray, first_index: IRValue, *addends: FloatVector) -> None:
    """Add `addends` to consecutive vectors of `array`, starting at vector `first_index`."""
    for i, x in enumerate(addends):
        set_vector(
            array,
            first_index + i,
            normalize_mantissa(_add_numbers(get_vector(array, first_index + i), x)),
        )


@define_intrinsic
def make_zero(prototype: IRArray) -> FloatVector:
    """Return a zero vector in the number format of `prototype`."""
    return (
        ExtendedFloat(prototype.splat_scalar(0), prototype.splat_scalar(-math.inf))
        if _is_extended(prototype)
        else prototype.splat_scalar(0)
    )


@define_intrinsic
def from_scaled(prototype: IRArray, x: IRValue) -> FloatVector:
    """Convert the scaled vector `x` to the number format of `prototype`."""
    return (
        normalize_mantissa(ExtendedFloat(x, x.coerce_operand(0))) if _is_extended(prototype) else x
    )


@define_intrinsic
def compute_exp(prototype: IRArray, x: IRValue, scale: IRValue, shift: IRValue) -> FloatVector:
    """Return `exp(scale * x) / 2**shift` in the format of `prototype`. `shift` is an integer."""
    # 1. exp(scale * x) = 2**(n + f), with integer n and |f| < 3/4. Computing f requires float64,
    #    or the exact product of a fused multiply-add, with `factor` split into two floats.
    factor = scale * LOG2_E
    if x.lane_count and x.bit_width == 32 and prototype.splat_scalar(0).bit_width == 32:
        factor_high = factor.to_float(32)
        n = (x * factor_high).call_intrinsic("rint")
        f = x.call_intrinsic("fma", x.coerce_operand(factor_high), n * -1) + x * (
            factor - factor_high
        )
    else:
        power = x.to_float(64) * factor
        rounded_power = power.call_intrinsic("rint")
        n, f = (
            prototype.splat_scalar(0).coerce_operand(term)
            for term in (rounded_power, power - rounded_power)
        )
    f = compute_minimum(
        compute_maximum(f, -0.75), 0.75
    )  # The clamp affects only -inf and huge magnitudes.

    # 2. m = 2**f, from its Taylor series by Horner's rule.
    *lower_coefficients, leading_coefficient = (
        LN_2**k / math.factorial(k) for k in range(_TAYLOR_TERMS[f.bit_width])
    )
    m = f.coerce_operand(leading_coefficient)
    for coefficient in reversed(lower_coefficients):
        m = m * f + coefficient
    return (
        ExtendedFloat(m, n - shift)
        if _is_extended(prototype)
        else m * compute_power_of_two(n - shift)
    )


@define_intrinsic
def compute_lane_log(x: FloatVector, index: IRValue) -> IRValue:
    """Return the natural log of lane `index` of `x`, as a float64."""
    if isinstance(x, IRValue):
        return simd.extract_lane(x, index).to_float(64).call_intrinsic("log")
    return (
        compute_lane_log(x.mantissa, index)
        + simd.extract_lane(x.exponent, index).to_float(64) * LN_2
    )


@define_intrinsic
def get_exponent(x: ExtendedFloat) -> IRValue:
    return x.exponent


@define_intrinsic
def shift_exponent(x: ExtendedFloat, shift: IRValue) -> ExtendedFloat:
    """Return `x / 2**shift`."""
    return ExtendedFloat(x.mantissa, x.exponent - shift)


@define_intrinsic
def normalize_mantissa(x: FloatVector) -> FloatVector:
    """Return `x` with each mantissa in [1, 2), so that it cannot overflow or underflow later."""
    return (
        x
        if isinstance(x, IRValue)
        else ExtendedFloat(
            simd.extract_mantissa(x.mantissa), simd.extract_exponent(x.mantissa) + x.exponent
        )
    )


@define_intrinsic
def to_scaled(x: FloatVector) -> IRValue:
    """Convert `x` to scaled floats, clamping the exponent so that the result is finite."""
    if isinstance(x, IRValue):
        return x
    return x.mantissa * compute_power_of_two(
        compute_minimum(x.exponent, simd.EXPONENT_BIAS[x.exponent.bit_width] * 7 // 8)
    )


@define_intrinsic
def flush_underflow(x: FloatVector, floor: IRValue) -> FloatVector:
    """Flush scaled floats of magnitude below `floor` to 0, keeping NaN. Normalise extended ones."""
    if isinstance(x, ExtendedFloat):
        return normalize_mantissa(x)
    return select_lanes(simd.compute_absolute(x) < floor, x.coerce_operand(0), x)


@define_intrinsic
def compute_rescaling_shift(x: FloatVector, target_exponent: IRValue) -> IRValue:
    """Return the `n` for which `x / 2**n` has `target_exponent`, or 0 if `x` is extended-range."""
    if isinstance(x, ExtendedFloat):
        return x.exponent.coerce_operand(0)
    return compute_maximum(
        simd.extract_exponent(x) - target_exponent, 2 - simd.EXPONENT_BIAS[x.bit_width]
    )


@define_intrinsic
def divide_gradient(g: IRValue, z: FloatVector) -> FloatVector:
    """Return `g / z`, or 0 in the lanes where `g` is 0."""
    is_nonzero = simd.compute_absolute(g) > 0
    if isinstance(z, IRValue):
        return select_lanes(is_nonzero, g / z, 0)
    return normalize_mantissa(
        ExtendedFloat(
            select_lanes(is_nonzero, g / z.mantissa, 0),
            select_lanes(is_nonzero, z.exponent * -1, -math.inf),
        )
    )


@compile_inline_helper
def get_expected_sum(total: float, magnitude_sum: float) -> float:
    """Return `total`, a sum of output gradients, or 0 if their signs differ.

    The result is the `expected` argument of `compute_drift_correction`.
    """
    return total if abs(total) == magnitude_sum else 0.0


@define_intrinsic
def compute_drift_correction(expected: IRValue, actual: IRValue) -> IRValue:
    """Return `expected / actual` where that ratio is within 1e-3 of 1, and 1 elsewhere.

    A frame's occupancies sum to the output gradients of that frame and all later frames. In
    float32, rounding would make them drift from that sum by up to 1e-7 per frame.
    """
    ratio = actual.coerce_operand(expected) / actual
    return select_lanes(simd.compute_absolute(ratio - 1) < 1e-3, ratio, 1)


@define_intrinsic
def mask_unreachable(alpha: FloatVector, x: FloatVector) -> FloatVector:
    """Return `x`, with 0 in the lanes where `alpha` is 0. A scaled `x` may be inf or NaN there."""
    if isinstance(alpha, IRValue):
        return select_lanes(alpha > 0, x, 0)
    assert isinstance(x, ExtendedFloat)
    return normalize_mantissa(
        ExtendedFloat(x.mantissa, select_lanes(alpha.exponent > -math.inf, x.exponent, -math.inf))
    )
