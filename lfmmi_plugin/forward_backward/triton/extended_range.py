"""Arithmetic on the numbers of `number_format.py`, for Triton kernels."""

import math

import triton
import triton.language as tl

from . import number_format

# A kernel can access only those globals that are constexpr.
EXPONENT_BITS = tl.constexpr(number_format.EXPONENT_BITS)
EXPONENT_BIAS = tl.constexpr(number_format.EXPONENT_BIAS)
MIN_EXPONENT = tl.constexpr(number_format.MIN_EXPONENT)
MIN_EXACT_EXPONENT = tl.constexpr(number_format.MIN_EXACT_EXPONENT)
MAX_GROWTH = tl.constexpr(number_format.MAX_GROWTH)
PACKED_ONE = tl.constexpr(number_format.PACKED_ONE)
INFINITY, LN_2 = tl.constexpr(math.inf), tl.constexpr(math.log(2))

_NUMBER_BITS = tl.constexpr(number_format.NUMBER_BITS)
_HEADROOM_BITS = tl.constexpr(number_format.HEADROOM_BITS)


@triton.jit
def split_number(number):
    """Return the mantissa `m` and the exponent `e` of the packed `number`."""
    return number >> EXPONENT_BITS, (number.to(tl.int32) & (2 * EXPONENT_BIAS - 1)) - EXPONENT_BIAS


@triton.jit
def round_to_number(m, e):
    """Return the number nearest to `m * 2**e`, for any int64 `m`."""
    # The exponent of `excess` is the bit count to drop. With 1 added, the rounded `m` still fits.
    excess = ((tl.abs(m) >> _NUMBER_BITS).to(tl.int32) + 1).to(tl.float32)
    shift = (excess.to(tl.int32, bitcast=True) >> 23) - 127
    rounded = (m + (1 << shift >> 1)) >> shift
    biased = tl.maximum(e + shift, MIN_EXPONENT) + EXPONENT_BIAS
    return tl.where(m == 0, 0, rounded << EXPONENT_BITS | biased)


@triton.jit
def add_products(total, total_exponent, terms, factor_m, factor_e):
    """Add each row's sum of `terms` times factors to `total * 2**total_exponent`."""
    m, e = split_number(terms)
    e += factor_e
    exponent = tl.maximum(total_exponent, tl.max(e, 1) + _HEADROOM_BITS)
    aligned = m * factor_m.to(tl.uint32).to(tl.int64) >> tl.minimum(exponent[:, None] - e, 63)
    return (total >> tl.minimum(exponent - total_exponent, 63)) + tl.sum(aligned, 1), exponent


@triton.jit
def unpack_extended(number):
    """Return a float64 value near 1 and an exponent, with `number = value * 2**exponent`."""
    m, e = split_number(number)
    return m.to(tl.float64) * 0.5**_NUMBER_BITS, e + _NUMBER_BITS


@triton.jit
def pack_extended(value, exponent):
    """Return the number nearest to the float64 `value * 2**exponent`. A denormal counts as 0."""
    bits = value.to(tl.int64, bitcast=True)
    biased = (bits >> 52).to(tl.int32) & 0x7FF
    magnitude = tl.where(biased > 0, bits & (2**52 - 1) | 2**52, 0)
    return round_to_number(tl.where(bits < 0, -magnitude, magnitude), exponent + biased - 1075)


@triton.jit
def compute_power_of_two(exponent):
    """Return `2**exponent` as a float64, for an int32 up to 1023. The result is 0 below -1022."""
    return ((tl.maximum(exponent, -1023) + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def compute_exp2(power, dtype: tl.constexpr):
    """Return `2**power` of a float64, as a value with the precision of `dtype` and an exponent.

    The value is 0 for -inf and for NaN.
    """
    clamped = tl.where(power > MIN_EXPONENT, tl.minimum(power, -MIN_EXPONENT), MIN_EXPONENT)
    integer = tl.floor(clamped)
    value = tl.exp2((clamped - integer).to(dtype))
    return tl.where(power > -INFINITY, value, 0.0), integer.to(tl.int32)
