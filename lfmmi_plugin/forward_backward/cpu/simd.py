"""Intrinsics on SIMD vectors of ordinary floats. `compat/llvm_codegen.py` defines both terms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from ...compat.llvm_codegen import (
    INDEX_TYPE,
    LANE_INDEX_TYPE,
    VECTOR_BYTES,
    IRArray,
    IRValue,
    allocate_on_stack,
    declare_function,
    define_intrinsic,
)

SimdVector = Any  # a vector in a kernel; an `IRValue` exists only at compile time

# The IEEE 754 layout (sign bit, biased exponent, mantissa), keyed by the float's bit width.
MANTISSA_BITS, EXPONENT_BIAS = {32: 23, 64: 52}, {32: 127, 64: 1023}


def count_lanes(dtype: type) -> int:
    """Return the number of lanes in a vector of `dtype`."""
    return VECTOR_BYTES // np.dtype(dtype).itemsize


def allocate_aligned(dtype: type, *shape: int) -> np.ndarray:
    """Allocate an array aligned to a cache line, so that no vector spans two cache lines."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(byte_count + VECTOR_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % VECTOR_BYTES)


@define_intrinsic
def get_alignment_offset(array: IRArray) -> IRValue:
    """Return the number of elements of `array` before the first cache-line boundary."""
    address = array.data.emit_instruction("ptrtoint", array.data, INDEX_TYPE)
    element_index = address.emit_instruction(
        "udiv", address, INDEX_TYPE(VECTOR_BYTES // array.lane_count)
    )
    return address.emit_instruction("and_", element_index * -1, INDEX_TYPE(array.lane_count - 1))


@define_intrinsic
def get_lane_count(array: IRArray) -> IRValue:
    """Return the lane count for the dtype of `array`, as a compile-time constant."""
    return IRValue(array.data.builder, INDEX_TYPE(array.lane_count))


@define_intrinsic
def splat_scalar(prototype: IRArray, scalar: IRValue) -> IRValue:
    """Return a vector with the dtype of `prototype` and with `scalar` in every lane."""
    return prototype.splat_scalar(scalar)


def _emit_masked_access(
    frame: IRArray, offset: IRValue, lane_count: int, operation: str, x: IRValue
) -> IRValue:
    """Emit a masked "load" or "store" at `offset`, for only the lanes that lie within `frame`."""
    positions = IRValue(
        offset.builder, ir.VectorType(INDEX_TYPE, lane_count)(list(range(lane_count)))
    )
    mask = offset.emit_instruction(
        "icmp_signed", "<", positions, positions.coerce_operand(frame.shape[0] - offset)
    )
    access_arguments = frame.get_pointer(offset, lane_count).llvm, LANE_INDEX_TYPE(4), mask.llvm
    arguments = [*access_arguments, x.llvm] if operation == "load" else [x.llvm, *access_arguments]
    result_type = x.llvm.type if operation == "load" else ir.VoidType()
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    intrinsic_name = f"llvm.masked.{operation}.v{lane_count}f{x.bit_width}.p0"
    return offset.emit_instruction(
        "call", declare_function(offset.builder.module, function_type, intrinsic_name), arguments
    )


def _is_in_bounds(frame: IRArray, offset: IRValue, lane_count: int) -> ir.Value:
    return offset.emit_instruction("icmp_signed", "<=", offset + lane_count, frame.shape[0]).llvm


@define_intrinsic
def read_scores(prototype: IRArray, frame: IRArray, offset: IRValue) -> IRValue:
    """Load one vector of `frame` at `offset`, padded with -inf. `prototype` sets the lane count."""
    fill_value = IRValue(
        offset.builder, ir.VectorType(frame.element_type, prototype.lane_count)(None)
    ).coerce_operand(-math.inf)
    slot = allocate_on_stack(offset.builder, fill_value.llvm.type)
    is_in_bounds = _is_in_bounds(frame, offset, prototype.lane_count)
    with offset.builder.if_else(is_in_bounds, likely=True) as (in_bounds, past_end):
        with in_bounds:
            offset.emit_instruction(
                "store", frame.load_elements(offset, prototype.lane_count), slot
            )
        with past_end:
            offset.emit_instruction(
                "store",
                _emit_masked_access(frame, offset, prototype.lane_count, "load", fill_value),
                slot,
            )
    return offset.emit_instruction("load", slot)


@define_intrinsic
def add_to_frame(frame: IRArray, offset: IRValue, x: IRValue) -> None:
    """Add `x` to `frame` at `offset`, in the dtype of `frame`. Lanes past its end are ignored."""
    is_in_bounds = _is_in_bounds(frame, offset, x.lane_count)
    with offset.builder.if_else(is_in_bounds, likely=True) as (in_bounds, past_end):
        with in_bounds:
            previous = frame.load_elements(offset, x.lane_count)
            frame.store_elements(offset, previous + x)
        with past_end:
            previous = _emit_masked_access(
                frame, offset, x.lane_count, "load", previous.coerce_operand(0)
            )
            _emit_masked_access(frame, offset, x.lane_count, "store", previous + x)


def _load_index(indices: IRArray, offset: IRValue) -> IRValue:
    index = indices.load_elements(offset)
    return index.emit_instruction("zext", index, INDEX_TYPE)


@define_intrinsic
def gather_scores(frame: IRArray, indices: IRArray, offset: IRValue, prototype: IRArray) -> IRValue:
    """Load `frame[indices[offset + i]]` into each lane i. `prototype` sets the lane count."""
    x = IRValue(
        offset.builder, ir.VectorType(frame.element_type, prototype.lane_count)(ir.Undefined)
    )
    for i in range(prototype.lane_count):
        x = x.emit_instruction(
            "insert_element",
            x,
            frame.load_elements(_load_index(indices, offset + i)),
            LANE_INDEX_TYPE(i),
        )
    return x


@define_intrinsic
def scatter_add(frame: IRArray, indices: IRArray, offset: IRValue, x: IRValue) -> None:
    """Add each lane i of `x` to `frame[indices[offset + i]]`.

    Additions to the same element are serialised. Under CTC every odd lane is the blank, so all
    lanes with the same index as lane 1 are summed first.
    """
    lane_targets = indices.load_elements(offset, x.lane_count)
    is_common = offset.emit_instruction(
        "icmp_unsigned",
        "==",
        lane_targets,
        lane_targets.shuffle_lanes(lane_targets, [1] * x.lane_count),
    )
    common_sum = reduce_sum(select_lanes(is_common, x, 0))
    other_lanes = select_lanes(is_common, x.coerce_operand(0), x)

    def add_lane(i: int, addend: IRValue) -> None:
        index = _load_index(indices, offset + i)
        frame.store_elements(index, frame.load_elements(index) + addend)

    for i in range(0, x.lane_count, 2):
        add_lane(i, extract_lane(other_lanes, LANE_INDEX_TYPE(i)))
    add_lane(1, common_sum)
    odd_lanes = range(3, x.lane_count, 2)
    with offset.builder.if_then(
        is_any_true(compute_absolute(other_lanes.shuffle_lanes(other_lanes, [*odd_lanes])) > 0).llvm
    ):
        for i in odd_lanes:
            add_lane(i, extract_lane(other_lanes, LANE_INDEX_TYPE(i)))


@define_intrinsic
def transpose_tile(tile: IRArray) -> None:
    """Transpose `tile`, a square array of one vector per lane, in place."""
    lane_count, half = tile.lane_count, tile.lane_count // 2
    rows = [tile.load_elements(i * lane_count, lane_count) for i in range(lane_count)]
    # A round interleaves row i with row half + i, into two rows. log2(lanes) rounds transpose.
    shuffle_masks = [
        [start + i // 2 + i % 2 * lane_count for i in range(lane_count)] for start in (0, half)
    ]
    for _ in range(lane_count.bit_length() - 1):
        rows = [
            rows[i].shuffle_lanes(rows[half + i], shuffle_mask)
            for i in range(half)
            for shuffle_mask in shuffle_masks
        ]
    for i, row in enumerate(rows):
        tile.store_elements(i * lane_count, row)


@define_intrinsic
def load_scalar(array: IRArray, offset: IRValue) -> IRValue:
    """Load `array[offset]` without Numba's check for a negative index."""
    return array.load_elements(offset)


@define_intrinsic
def prefetch_element(array: IRArray, offset: IRValue) -> None:
    """Prefetch `array[offset]` into the cache. An `offset` past the end of `array` is safe."""
    address = offset.emit_instruction(
        "bitcast", array.get_pointer(offset), ir.IntType(8).as_pointer()
    ).llvm
    # The constants select a read access, all cache levels, and the data cache.
    arguments = [address, LANE_INDEX_TYPE(0), LANE_INDEX_TYPE(3), LANE_INDEX_TYPE(1)]
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    offset.emit_instruction(
        "call",
        declare_function(offset.builder.module, function_type, "llvm.prefetch.p0"),
        arguments,
    )


@define_intrinsic
def extract_lane(x: IRValue, index: IRValue) -> IRValue:
    """Return lane `index` of `x` as a scalar."""
    return x.emit_instruction("extract_element", x, index)


@define_intrinsic
def select_lanes(condition: IRValue, if_true: IRValue, if_false: IRValue | float) -> IRValue:
    """Select `if_true` in the lanes where `condition` holds, and `if_false` elsewhere."""
    return if_true.emit_instruction("select", condition, if_true, if_true.coerce_operand(if_false))


@define_intrinsic
def is_any_true(condition: IRValue) -> IRValue:
    """Return whether `condition` holds in any lane."""
    mask = condition.emit_instruction("bitcast", condition, ir.IntType(condition.lane_count))
    return mask.emit_instruction("icmp_unsigned", "!=", mask, mask.coerce_operand(0))


@define_intrinsic
def compute_maximum(a: IRValue, b: IRValue | float) -> IRValue:
    """Return the lane-wise maximum of `a` and `b`, or `b` where either is NaN."""
    return select_lanes(a > b, a, b)


@define_intrinsic
def compute_minimum(a: IRValue, b: IRValue | float) -> IRValue:
    """Return the lane-wise minimum of `a` and `b`, or `b` where either is NaN."""
    return select_lanes(a < b, a, b)


@define_intrinsic
def compute_absolute(x: IRValue) -> IRValue:
    return x.call_intrinsic("fabs")


@define_intrinsic
def get_finite_magnitude(x: IRValue) -> IRValue:
    """Return `|x|`, or 0 in the lanes where `x` is -inf."""
    return select_lanes(x > -math.inf, compute_absolute(x), 0)


def _reduce_lanes(x: IRValue, combine: Callable[[IRValue, IRValue], IRValue]) -> IRValue:
    """Reduce `x` to a float64 scalar by repeatedly applying `combine` to its two halves."""
    while (half := x.lane_count // 2) > 0:
        x = combine(
            x.shuffle_lanes(x, [*range(half)]), x.shuffle_lanes(x, [*range(half, 2 * half)])
        )
    return extract_lane(x, LANE_INDEX_TYPE(0)).to_float(64)


@define_intrinsic
def reduce_max(x: IRValue) -> IRValue:
    """Return the maximum over the lanes of `x`."""
    return _reduce_lanes(x, compute_maximum)


@define_intrinsic
def reduce_sum(x: IRValue) -> IRValue:
    """Return the sum over the lanes of `x`, computed in float64."""
    return _reduce_lanes(x.to_float(64), IRValue.__add__)


def _apply_bit_operations(x: IRValue, *operations: tuple[str, int]) -> IRValue:
    """Apply `operations`, pairs of an integer instruction and a constant, to the bits of `x`."""
    bits = x.emit_instruction("bitcast", x, x.get_matching_type(ir.IntType(x.bit_width)))
    for instruction, constant in operations:
        bits = bits.emit_instruction(instruction, bits, bits.coerce_operand(constant))
    return bits.emit_instruction("bitcast", bits, x.llvm.type)


# For a small integer k, the low bits of the float `k + 2**MANTISSA_BITS` equal k. The next two
# functions use this identity instead of an integer conversion instruction.


@define_intrinsic
def compute_power_of_two(n: IRValue) -> IRValue:
    """Return `2**n` for integer `n` up to the exponent bias, or 0 on underflow and for NaN."""
    mantissa_bits, bias = MANTISSA_BITS[n.bit_width], EXPONENT_BIAS[n.bit_width]
    return _apply_bit_operations(
        compute_maximum(n, -bias) + (2**mantissa_bits + bias), ("shl", mantissa_bits)
    )


@define_intrinsic
def extract_exponent(x: IRValue) -> IRValue:
    """Return the integer `n` with `1 <= |x| / 2**n < 2`, or -inf where `x` is 0."""
    mantissa_bits, bias = MANTISSA_BITS[x.bit_width], EXPONENT_BIAS[x.bit_width]
    shifted = _apply_bit_operations(
        compute_absolute(x),
        ("lshr", mantissa_bits),
        ("or_", (bias + mantissa_bits) << mantissa_bits),
    )
    n = shifted - (2**mantissa_bits + bias)
    return select_lanes(n > -bias, n, -math.inf)


def extract_mantissa(x: IRValue) -> IRValue:
    """Return `x / 2**extract_exponent(x)`."""
    mantissa_bits, bias = MANTISSA_BITS[x.bit_width], EXPONENT_BIAS[x.bit_width]
    return _apply_bit_operations(
        x, ("and_", ~((2 * bias + 1) << mantissa_bits)), ("or_", bias << mantissa_bits)
    )
