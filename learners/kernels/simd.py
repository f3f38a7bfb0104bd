"""SIMD vectors as Numba values, so that a table row stays in registers from its load to its store.

Numba vectorizes one loop at a time and keeps nothing in registers between loops. Here a row is an LLVM vector, which
LLVM splits across the registers that the CPU has. The row length is part of the array's type (see
`alignment.view_as_simd_rows`), so each length is compiled and cached separately. No intrinsic checks bounds.

Arithmetic operators, `abs`, `math.floor` and `math.sqrt` apply to each element, and a scalar operand is broadcast.
A comparison gives 1 or 0 for each element.

An intrinsic is called with the Numba types of its arguments, and returns a signature and a code generator.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from trailcast.learners.kernels.alignment import FLOAT_BYTES, SIMD_WIDTH

intrinsic: Any = extending.intrinsic  # Numba's own annotations count the typing context as an argument.

_FLOAT32 = ir.FloatType()
_INT32 = ir.IntType(32)
_FASTMATH_FLAGS = ("contract", "reassoc", "nnan", "nsz")
_ROW_ALIGNMENT_BYTES = FLOAT_BYTES * SIMD_WIDTH


class SimdVector(types.Type):
    """The Numba type of `length` float32 values in registers."""

    def __init__(self, length: int) -> None:
        self.length = length
        super().__init__(f"SimdVector({length})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        super().__init__(manager, vector_type, ir.VectorType(_FLOAT32, vector_type.length))


def _get_row_type(table_type: Any) -> SimdVector:
    return SimdVector(table_type.dtype.size // FLOAT_BYTES)


def _emit_row_pointer(context: Any, builder: Any, signature: Any, args: Any, column: Any = None) -> Any:
    """Emit a pointer to row `args[1]` of the table `args[0]`, or to the element `column` of that row."""
    table_type = signature.args[0]
    data = context.make_array(table_type)(context, builder, args[0]).data
    row_pointer = builder.gep(data, [context.cast(builder, args[1], signature.args[1], types.intp)])
    if column is None:
        return builder.bitcast(row_pointer, context.get_value_type(_get_row_type(table_type)).as_pointer())
    return builder.gep(builder.bitcast(row_pointer, _FLOAT32.as_pointer()), [column])


def emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: SimdVector) -> Any:
    """Emit a vector with the scalar `value` in every element. A vector `value` is returned unchanged."""
    if isinstance(value_type, SimdVector):
        return value
    undefined = ir.Constant(context.get_value_type(vector_type), ir.Undefined)
    vector = builder.insert_element(undefined, context.cast(builder, value, value_type, types.float32), _INT32(0))
    return builder.shuffle_vector(vector, undefined, ir.Constant(ir.VectorType(_INT32, vector_type.length), None))


def _emit_slice(builder: Any, vector: Any, start: int, length: int) -> Any:
    indices = ir.Constant(ir.VectorType(_INT32, length), list(range(start, start + length)))
    return builder.shuffle_vector(vector, vector, indices)


@intrinsic
def load_row(_: Any, table: Any, row: Any) -> Any:
    """Return `table[row]` as a SIMD vector."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_row_pointer(context, builder, signature, args), align=_ROW_ALIGNMENT_BYTES)

    return _get_row_type(table)(table, row), generate_code


@intrinsic
def store_row(_: Any, table: Any, row: Any, value: Any) -> Any:
    """Set `table[row]` to `value`, which is a SIMD vector or a scalar to broadcast."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = emit_broadcast(context, builder, args[2], value, _get_row_type(table))
        builder.store(vector, _emit_row_pointer(context, builder, signature, args), align=_ROW_ALIGNMENT_BYTES)

    return types.none(table, row, value), generate_code


@intrinsic
def get_element(_: Any, table: Any, row: Any, column: Any) -> Any:
    """Return `table[row][column]`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_row_pointer(context, builder, signature, args, args[2]))

    return types.float32(table, row, types.intp), generate_code


@intrinsic
def set_element(_: Any, table: Any, row: Any, column: Any, value: Any) -> Any:
    """Set `table[row][column]` to `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _emit_row_pointer(context, builder, signature, args, args[2]))

    return types.none(table, row, types.intp, types.float32), generate_code


@intrinsic
def prefetch_row(_: Any, table: Any, row: Any) -> Any:
    """Prefetch every cache line of `table[row]` for writing."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for_write, highest_locality, data_cache = _INT32(1), _INT32(3), _INT32(1)
        for column in range(0, _get_row_type(table).length, SIMD_WIDTH):
            pointer = _emit_row_pointer(context, builder, signature, args, _INT32(column))
            function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
            function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
            builder.call(function, [pointer, for_write, highest_locality, data_cache])

    return types.none(table, row), generate_code


@intrinsic
def sum_elements(_: Any, vector: Any) -> Any:
    """Return the sum of the elements of `vector`.

    Blocks of `SIMD_WIDTH` elements are added first, so that the additions fuse with a preceding multiplication.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = _emit_slice(builder, args[0], 0, SIMD_WIDTH)
        for start in range(SIMD_WIDTH, vector.length, SIMD_WIDTH):
            sums = builder.fadd(sums, _emit_slice(builder, args[0], start, SIMD_WIDTH), flags=("contract",))
        for half in (8, 4, 2, 1):
            sums = builder.fadd(_emit_slice(builder, sums, 0, half), _emit_slice(builder, sums, half, half))
        return builder.extract_element(sums, _INT32(0))

    return types.float32(vector), generate_code


@intrinsic
def find_max_element(_: Any, vector: Any) -> Any:
    """Return the largest element of a vector of `SIMD_WIDTH` elements."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        maxima = args[0]
        for half in (8, 4, 2, 1):
            maxima = _emit_max(builder, _emit_slice(builder, maxima, 0, half), _emit_slice(builder, maxima, half, half))
        return builder.extract_element(maxima, _INT32(0))

    return types.float32(vector), generate_code


def _emit_max(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _emit_min(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _emit_arithmetic(instruction_name: str, builder: Any, left: Any, right: Any) -> Any:
    return getattr(builder, instruction_name)(left, right, flags=_FASTMATH_FLAGS)


def _emit_comparison(symbol: str, builder: Any, left: Any, right: Any) -> Any:
    return builder.uitofp(builder.fcmp_ordered(symbol, left, right), left.type)


def _define_binary_function(function: Any, emit_instruction: Callable[[Any, Any, Any], Any]) -> None:
    """Implement `function` for two vectors, and for a vector and a scalar, with `emit_instruction`."""

    def get_result_type(left: Any, right: Any) -> Any:
        return next((operand for operand in (left, right) if isinstance(operand, SimdVector)), None)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = (
            emit_broadcast(context, builder, value, value_type, signature.return_type)
            for value, value_type in zip(args, signature.args, strict=True)
        )
        return emit_instruction(builder, *operands)

    type_callable(function)(lambda _: get_result_type)
    for operand_types in ((SimdVector, SimdVector), (SimdVector, types.Number), (types.Number, SimdVector)):
        lower_builtin(function, *operand_types)(generate_code)


def _define_unary_function(function: Any, llvm_name: str) -> None:
    """Implement `function` for a vector with the LLVM intrinsic `llvm_name`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type, name = ir.FunctionType(args[0].type, [args[0].type]), f"{llvm_name}.v{args[0].type.count}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)

    type_callable(function)(lambda _: lambda vector: vector if isinstance(vector, SimdVector) else None)
    lower_builtin(function, SimdVector)(generate_code)


def elementwise_min(left: Any, right: Any) -> Any:
    """Return the minimum of each pair of elements. Kernels call its definition for SIMD vectors."""
    return np.minimum(left, right)


def elementwise_max(left: Any, right: Any) -> Any:
    """Return the maximum of each pair of elements. Kernels call its definition for SIMD vectors."""
    return np.maximum(left, right)


for _function, _emit_instruction in {
    operator.add: partial(_emit_arithmetic, "fadd"),
    operator.iadd: partial(_emit_arithmetic, "fadd"),
    operator.sub: partial(_emit_arithmetic, "fsub"),
    operator.mul: partial(_emit_arithmetic, "fmul"),
    operator.truediv: partial(_emit_arithmetic, "fdiv"),
    operator.lt: partial(_emit_comparison, "<"),
    operator.gt: partial(_emit_comparison, ">"),
    operator.eq: partial(_emit_comparison, "=="),
    operator.ne: partial(_emit_comparison, "!="),
    elementwise_min: _emit_min,
    elementwise_max: _emit_max,
}.items():
    _define_binary_function(_function, _emit_instruction)  # type: ignore[arg-type]
_define_unary_function(abs, "llvm.fabs")
_define_unary_function(math.floor, "llvm.floor")
_define_unary_function(math.sqrt, "llvm.sqrt")
