"""Intrinsics that move SIMD vectors to and from the rows of C-contiguous matrices. None checks bounds.

They are written in portable LLVM instructions, as those in `simd` are.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from trailcast.learners.kernels.alignment import FLOAT_BYTES, SIMD_WIDTH
from trailcast.learners.kernels.simd import SimdVector, emit_broadcast, intrinsic

_VECTOR = SimdVector(SIMD_WIDTH)
_FLOATS = ir.VectorType(ir.FloatType(), SIMD_WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(32), SIMD_WIDTH)
_BYTES = ir.VectorType(ir.IntType(8), SIMD_WIDTH)
_BLOCK_SIZE = 8
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
# The three rounds of a transposition. Each combines the rows at a distance, with one shuffle mask for each of the two.
_TRANSPOSITION_ROUNDS = (
    (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
    (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
    (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
)
_TRANSPOSED_ROW_ORDER = 0, 2, 1, 3, 4, 6, 5, 7


def _emit_pointer(context: Any, builder: Any, matrix_type: Any, args: Any, value_type: Any) -> Any:
    """Emit a pointer to a `value_type` at the element `[args[1], args[2]]` of the matrix `args[0]`."""
    matrix = context.make_array(matrix_type)(context, builder, args[0])
    element_pointer = cgutils.get_item_pointer(context, builder, matrix_type, matrix, args[1:3])
    return builder.bitcast(element_pointer, value_type.as_pointer())


def _emit_integers(value: int) -> Any:
    return _INTEGERS([value] * SIMD_WIDTH)


@intrinsic
def load_vector(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return `matrix[row, column : column + SIMD_WIDTH]` as a SIMD vector. `matrix` has float32 or uint8 elements."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if matrix.dtype == types.uint8:
            pointer = _emit_pointer(context, builder, matrix, args, _BYTES)
            return builder.uitofp(builder.load(pointer, align=1), _FLOATS)
        return builder.load(_emit_pointer(context, builder, matrix, args, _FLOATS), align=FLOAT_BYTES)

    return _VECTOR(matrix, types.intp, types.intp), generate_code


@intrinsic
def store_vector(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """Set `matrix[row, column : column + SIMD_WIDTH]` to `value`, which is a SIMD vector or a scalar to broadcast.

    For a matrix of uint8, the elements must be from 0 to 255, and are truncated.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = emit_broadcast(context, builder, args[3], signature.args[3], _VECTOR)
        if matrix.dtype == types.uint8:
            builder.store(builder.fptoui(vector, _BYTES), _emit_pointer(context, builder, matrix, args, _BYTES), 1)
        else:
            builder.store(vector, _emit_pointer(context, builder, matrix, args, _FLOATS), align=FLOAT_BYTES)

    return types.none(matrix, types.intp, types.intp, value), generate_code


@intrinsic
def transpose_block(_: Any, out: Any, source: Any, row: Any, column: Any) -> Any:
    """Compute `out[column : column + 8, row : row + 8] = source[row : row + 8, column : column + 8].T`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def emit_row_pointer(matrix_index: int, first_row: Any, offset: int, first_column: Any) -> Any:
            element = args[matrix_index], builder.add(first_row, first_row.type(offset)), first_column
            row_type = ir.VectorType(ir.FloatType(), _BLOCK_SIZE)
            return _emit_pointer(context, builder, signature.args[matrix_index], element, row_type)

        rows = [builder.load(emit_row_pointer(1, args[2], i, args[3]), align=FLOAT_BYTES) for i in range(_BLOCK_SIZE)]
        mask_type = ir.VectorType(ir.IntType(32), _BLOCK_SIZE)
        for distance, *masks in _TRANSPOSITION_ROUNDS:
            rows = [
                builder.shuffle_vector(
                    rows[i & ~distance], rows[i | distance], mask_type(list(masks[bool(i & distance)]))
                )
                for i in range(_BLOCK_SIZE)
            ]
        for offset, values in zip(_TRANSPOSED_ROW_ORDER, rows, strict=True):
            builder.store(values, emit_row_pointer(0, args[3], offset, args[2]), align=FLOAT_BYTES)

    return types.none(out, source, types.intp, types.intp), generate_code


@intrinsic
def get_column_indices(_: Any, start: Any) -> Any:
    """Return the SIMD vector `start, start + 1, ...`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        offsets = _FLOATS([float(offset) for offset in range(SIMD_WIDTH)])
        return builder.fadd(emit_broadcast(context, builder, args[0], types.intp, _VECTOR), offsets)

    return _VECTOR(types.intp), generate_code


@intrinsic
def approximate_log2(_: Any, vector: Any, fraction_bits: Any) -> Any:
    """Return the exponent of each element, followed by the `fraction_bits` highest bits of its mantissa, as an integer.

    For a positive element, that is about `2 ** fraction_bits × log2(element)`, rounded down. It is exact for 0 bits.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bit_count = fraction_bits.literal_value
        bits = builder.ashr(builder.bitcast(args[0], _INTEGERS), _emit_integers(_MANTISSA_BITS - bit_count))
        return builder.sitofp(builder.sub(bits, _emit_integers(_EXPONENT_BIAS << bit_count)), _FLOATS)

    return (vector(vector, fraction_bits), generate_code) if isinstance(fraction_bits, types.Literal) else None


@intrinsic
def get_mantissas(_: Any, vector: Any) -> Any:
    """Return each positive element, divided by the power of two that leaves it in [1, 2)."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.and_(builder.bitcast(args[0], _INTEGERS), _emit_integers((1 << _MANTISSA_BITS) - 1))
        return builder.bitcast(builder.or_(bits, _emit_integers(_EXPONENT_BIAS << _MANTISSA_BITS)), _FLOATS)

    return vector(vector), generate_code


@intrinsic
def allocate_on_stack(_: Any, row_count: Any, column_count: Any, dtype: Any) -> Any:
    """Return an uninitialized matrix of a constant shape. It is valid until the calling kernel returns.

    Unlike `np.empty`, it needs no reference counting, and LLVM knows its strides and that no other array aliases it.
    """
    if not isinstance(row_count, types.Literal) or not isinstance(column_count, types.Literal):
        return None
    matrix_type, shape = types.Array(dtype.dtype, 2, "C"), (row_count.literal_value, column_count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element_type = context.get_data_type(matrix_type.dtype)
        element_bytes = context.get_abi_sizeof(element_type)
        with builder.goto_entry_block():
            data = builder.alloca(element_type, size=shape[0] * shape[1])
        data.align = FLOAT_BYTES * SIMD_WIDTH
        matrix = context.make_array(matrix_type)(context, builder)
        lengths, strides = (
            [context.get_constant(types.intp, value) for value in values]
            for values in (shape, (shape[1] * element_bytes, element_bytes))
        )
        populate_array(matrix, data=data, shape=lengths, strides=strides, itemsize=element_bytes, meminfo=None)
        return matrix._getvalue()

    return matrix_type(row_count, column_count, dtype), generate_code
