"""SIMD vector types and intrinsics for Numba, whose auto-vectoriser fails on loops over arcs.

A vector is 64 bytes: 16 float32 lanes or 8 float64 lanes. LLVM lowers each vector operation to the
target's instructions: one with AVX-512, two with AVX2, or four with NEON.

An *intrinsic* is a Python function decorated with `@define_intrinsic`. It runs at compile time, on
symbolic `IRValue`, `ExtendedFloat` and `IRArray` arguments, and each operation on them emits an
LLVM instruction into the calling kernel. Its `if` and `for` statements therefore have no run-time
cost, and one source serves float32 and float64. It also compiles far faster than a Numba function.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba import config, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

VECTOR_BYTES = 64
# With AVX-512 the registers hold 32 vectors. With AVX2 or NEON they hold 8.
HAS_MANY_REGISTERS = "+avx512f" in (config.CPU_FEATURES or get_host_cpu_features().flatten())

INDEX_TYPE, LANE_INDEX_TYPE = ir.IntType(64), ir.IntType(32)
FLOAT_TYPES = {32: ir.FloatType(), 64: ir.DoubleType()}  # keyed by bit width

declare_function = cgutils.get_or_insert_function
allocate_on_stack = cgutils.alloca_once


@dataclass(frozen=True)
class IRValue:
    """A symbolic scalar or vector. A scalar is broadcast when the other operand is a vector."""

    builder: ir.IRBuilder
    llvm: ir.Value

    @property
    def lane_count(self) -> int:
        """The number of lanes, or 0 for a scalar."""
        return getattr(self.llvm.type, "count", 0)

    @property
    def element_type(self) -> ir.Type:
        return self.llvm.type.element if self.lane_count else self.llvm.type

    @property
    def bit_width(self) -> int:
        """The width of one lane in bits."""
        return getattr(
            self.element_type, "width", 32 if self.element_type == FLOAT_TYPES[32] else 64
        )

    def emit_instruction(self, instruction: str, *operands: Any, **options: Any) -> IRValue:
        """Emit `instruction` on `operands`, and return its result."""
        llvm_operands = (
            operand.llvm if isinstance(operand, IRValue) else operand for operand in operands
        )
        return IRValue(self.builder, getattr(self.builder, instruction)(*llvm_operands, **options))

    def call_intrinsic(self, name: str, *other_operands: IRValue) -> IRValue:
        """Call the LLVM intrinsic `name`, such as "fabs". All operands have this value's type."""
        suffix = f"v{self.lane_count}" * bool(self.lane_count) + f"f{self.bit_width}"
        function_type = ir.FunctionType(
            self.llvm.type, [self.llvm.type] * (1 + len(other_operands))
        )
        function = declare_function(self.builder.module, function_type, f"llvm.{name}.{suffix}")
        return self.emit_instruction(
            "call", function, [operand.llvm for operand in (self, *other_operands)]
        )

    def get_matching_type(self, element_type: ir.Type) -> ir.Type:
        """Return the LLVM type with this value's lane count and the given `element_type`."""
        return ir.VectorType(element_type, self.lane_count) if self.lane_count else element_type

    def to_float(self, bit_width: int) -> IRValue:
        """Convert each lane to a float of `bit_width` bits."""
        if isinstance(self.element_type, ir.IntType):
            return self.emit_instruction(
                "sitofp", self, self.get_matching_type(FLOAT_TYPES[bit_width])
            )
        if bit_width == self.bit_width:
            return self
        return self.emit_instruction(
            "fpext" if bit_width > self.bit_width else "fptrunc",
            self,
            self.get_matching_type(FLOAT_TYPES[bit_width]),
        )

    def coerce_operand(self, other: IRValue | float) -> IRValue:
        """Convert and broadcast `other` to the type of this value."""
        llvm_type = self.llvm.type
        if not isinstance(other, IRValue):
            constant = other if isinstance(self.element_type, ir.IntType) else float(other)
            return IRValue(
                self.builder,
                llvm_type([constant] * self.lane_count if self.lane_count else constant),
            )
        if other.element_type != self.element_type:
            other = other.to_float(self.bit_width)
        if other.lane_count == self.lane_count:
            return other
        vector = self.emit_instruction(
            "insert_element", llvm_type(ir.Undefined), other, LANE_INDEX_TYPE(0)
        )
        return vector.shuffle_lanes(vector, [0] * self.lane_count)

    def shuffle_lanes(self, other: IRValue, lane_indices: list[int]) -> IRValue:
        """Select `lane_indices` from the concatenation of this vector and `other`."""
        return self.emit_instruction(
            "shuffle_vector",
            self,
            other,
            ir.VectorType(LANE_INDEX_TYPE, len(lane_indices))(lane_indices),
        )

    def _broadcast_operands(self, other: IRValue | float) -> tuple[IRValue, IRValue]:
        if isinstance(other, IRValue) and other.lane_count > self.lane_count:
            return other.coerce_operand(self), other
        return self, self.coerce_operand(other)

    def _emit_arithmetic(self, name: str, other: IRValue | float) -> IRValue:
        a, b = self._broadcast_operands(other)
        if isinstance(a.element_type, ir.IntType):
            return a.emit_instruction(name, a, b)
        # The flag "contract" lets LLVM fuse a * b + c.
        return a.emit_instruction("f" + name, a, b, flags=["contract"])

    def __add__(self, other: IRValue | float) -> IRValue:
        return self._emit_arithmetic("add", other)

    def __sub__(self, other: IRValue | float) -> IRValue:
        return self._emit_arithmetic("sub", other)

    def __mul__(self, other: IRValue | float) -> IRValue:
        return self._emit_arithmetic("mul", other)

    def __truediv__(self, other: IRValue | float) -> IRValue:
        return self._emit_arithmetic("div", other)

    def __gt__(self, other: IRValue | float) -> IRValue:
        """Return a boolean for each lane, which is false if either operand is NaN."""
        return self.emit_instruction("fcmp_ordered", ">", *self._broadcast_operands(other))

    def __lt__(self, other: IRValue | float) -> IRValue:
        return self.emit_instruction("fcmp_ordered", "<", *self._broadcast_operands(other))


@dataclass(frozen=True)
class ExtendedFloat:
    """A vector of floats `mantissa * 2**exponent`. `extended_range.py` defines the arithmetic."""

    mantissa: IRValue
    exponent: IRValue


@dataclass(frozen=True)
class IRArray:
    """A symbolic contiguous array. Offsets are flat element indices, whatever its shape."""

    data: IRValue
    element_type: ir.Type
    shape: list[IRValue]

    @property
    def lane_count(self) -> int:
        """The number of lanes in a vector of `element_type`."""
        return VECTOR_BYTES // (4 if self.element_type == FLOAT_TYPES[32] else 8)

    def get_pointer(self, offset: IRValue | int, lane_count: int = 0) -> IRValue:
        """Return a pointer to the element at `offset`, or to a vector if `lane_count` is not 0."""
        pointer = self.data.emit_instruction(
            "gep", self.data, [offset.llvm if isinstance(offset, IRValue) else INDEX_TYPE(offset)]
        )
        pointee_type = (
            ir.VectorType(self.element_type, lane_count) if lane_count else self.element_type
        )
        return pointer.emit_instruction("bitcast", pointer, pointee_type.as_pointer())

    def load_elements(self, offset: IRValue | int, lane_count: int = 0) -> IRValue:
        return self.data.emit_instruction("load", self.get_pointer(offset, lane_count), align=4)

    def store_elements(self, offset: IRValue | int, x: IRValue) -> None:
        x.emit_instruction("store", x, self.get_pointer(offset, x.lane_count), align=4)

    def splat_scalar(self, scalar: IRValue | float) -> IRValue:
        """Return a vector of `element_type` with `scalar` in every lane."""
        return IRValue(
            self.data.builder, ir.VectorType(self.element_type, self.lane_count)(None)
        ).coerce_operand(scalar)


class NumbaVectorType(types.Type):
    """The Numba type of a vector `IRValue` or of an `ExtendedFloat`."""

    def __init__(self, element_type: ir.Type, lane_count: int, is_extended: bool) -> None:
        vector_type = ir.VectorType(element_type, lane_count)
        self.is_extended = is_extended
        self.llvm_type = ir.ArrayType(vector_type, 2) if is_extended else vector_type
        super().__init__(name=f"lfmmi_{'extended_' * is_extended}{lane_count}_{element_type}")


@register_model(NumbaVectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: NumbaVectorType) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


def _wrap_argument(context: Any, builder: ir.IRBuilder, numba_type: Any, llvm: ir.Value) -> Any:
    """Wrap the LLVM value `llvm`, of `numba_type`, as a symbolic argument of an intrinsic."""
    value = IRValue(builder, llvm)
    if isinstance(numba_type, types.Array):
        array = context.make_array(numba_type)(context, builder, llvm)
        shape = [IRValue(builder, extent) for extent in cgutils.unpack_tuple(builder, array.shape)]
        return IRArray(IRValue(builder, array.data), context.get_data_type(numba_type.dtype), shape)
    if isinstance(numba_type, types.Integer):
        return IRValue(builder, context.cast(builder, llvm, numba_type, types.int64))
    if isinstance(numba_type, NumbaVectorType) and numba_type.is_extended:
        return ExtendedFloat(
            value.emit_instruction("extract_value", value, 0),
            value.emit_instruction("extract_value", value, 1),
        )
    return value


def _get_numba_type(result: IRValue | ExtendedFloat | None) -> Any:
    if result is None:
        return types.none
    value = result.mantissa if isinstance(result, ExtendedFloat) else result
    if value.lane_count:
        return NumbaVectorType(
            value.element_type, value.lane_count, isinstance(result, ExtendedFloat)
        )
    type_names = {"i1": "boolean", "i64": "int64", "float": "float32", "double": "float64"}
    return getattr(types, type_names[str(value.element_type)])


def _register_intrinsic(name: Any, function: Callable[..., Any], *accepted_types: Any) -> None:
    """Register `function` as the implementation of `name` for arguments of `accepted_types`."""

    def emit_body(context: Any, builder: ir.IRBuilder, numba_types: Any, arguments: Any) -> Any:
        pairs = zip(numba_types, arguments, strict=True)
        return function(*(_wrap_argument(context, builder, *pair) for pair in pairs))

    @cache
    def infer_result_type(*numba_types: Any) -> Any:
        """Infer the Numba result type by emitting the body into a temporary LLVM function."""
        context = cpu_target.target_context
        signature = ir.FunctionType(ir.VoidType(), map(context.get_value_type, numba_types))
        scratch = ir.Function(ir.Module(), signature, "scratch")
        builder = ir.IRBuilder(scratch.append_basic_block())
        return _get_numba_type(emit_body(context, builder, numba_types, scratch.args))

    class TypingTemplate(AbstractTemplate):
        key = name

        def generic(self, argument_types: Any, _: Any) -> Any:
            numba_types = [types.unliteral(numba_type) for numba_type in argument_types]
            is_applicable = name is function or isinstance(numba_types[0], NumbaVectorType)
            return infer_result_type(*numba_types)(*numba_types) if is_applicable else None

    infer_global(name, types.Function(TypingTemplate))

    @lower_builtin(name, *accepted_types)
    def lower_call(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        result = emit_body(context, builder, signature.args, arguments)
        if isinstance(result, ExtendedFloat):
            return cgutils.pack_array(builder, [result.mantissa.llvm, result.exponent.llvm])
        return context.get_dummy_value() if result is None else result.llvm


def define_intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` callable from kernels. Other intrinsics call it as plain Python."""
    _register_intrinsic(function, function, types.VarArg(types.Any))
    return function


def define_operator(python_operator: Callable[..., Any], function: Callable[..., Any]) -> None:
    """Implement the binary `python_operator` with `function` when the left operand is a vector."""
    _register_intrinsic(python_operator, function, NumbaVectorType, types.Any)


for _operator in operator.sub, operator.gt, operator.lt:  # `extended_range.py` defines + and *.
    define_operator(_operator, _operator)
