"""Host-side definitions of the kernels' extended-range numbers, `m * 2**e` with two integers.

Consumer GPUs have few float64 units, and float32 has neither the range nor the precision for long
utterances. Integers are fast on all GPUs, and their sums do not depend on the order of the terms.

    a *number*   an alpha or a beta. `m` has 35 bits and a sign. It is one int64, with
                 `e + EXPONENT_BIAS` in the lowest `EXPONENT_BITS`, so the int64 0 represents 0.
    a *factor*   an arc weight, a final weight or an emission. `m` has 28 bits, so its product with
                 a number fits an int64. The factor 0 has the exponent `-EXPONENT_BIAS`.

Emissions are relative to their frame's maximum, so exponents decrease from 0. They are clamped at
`MIN_EXPONENT`, which overestimates a number. A clamped exponent can grow by a few times
`MAX_GROWTH` at most, so it adds nothing to a total above `MIN_EXACT_EXPONENT`. An utterance with a
lower total is recomputed on the CPU.
"""

import math

import numpy as np

EXPONENT_BITS = 28
EXPONENT_BIAS = 2**27
MIN_EXPONENT, MIN_EXACT_EXPONENT, MAX_GROWTH = -(2**25), -(2**24), 2**22
NUMBER_BITS, FACTOR_BITS = 34, 27  # the bits of `m` after the leading 1
PACKED_ONE = 2**NUMBER_BITS << EXPONENT_BITS | EXPONENT_BIAS - NUMBER_BITS

# A sum starts with this many unused high bits in its int64, which suffice for `MAX_TERMS` terms.
HEADROOM_BITS = 13
MAX_TERMS = 2**12


def encode_factors(scores: np.ndarray) -> np.ndarray:
    """Return (2, N) int32: `m` and `e` of `exp(scores)`."""
    powers = np.clip(scores * (1 / math.log(2)), MIN_EXPONENT, -MIN_EXPONENT)
    exponents, factors = np.floor(powers), np.empty((2, len(scores)), np.int32)
    factors[0] = np.exp2(powers - exponents + FACTOR_BITS) + 0.5
    factors[1] = exponents - FACTOR_BITS
    is_zero = scores == -np.inf
    np.copyto(factors[0], 0, where=is_zero)
    np.copyto(factors[1], -EXPONENT_BIAS, where=is_zero)
    return factors
