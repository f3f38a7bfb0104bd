"""Intrinsics that control when loads happen. A loop with unpredictable branches otherwise waits for each miss."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from trailcast.learners.kernels.simd import intrinsic

CACHE_LINE_BYTES = 64
_INT32 = ir.IntType(32)


@intrinsic
def prefetch_item(_: Any, array: Any, index: Any, byte_offset: Any) -> Any:
    """Start to load the cache line at `byte_offset` in `array[index]`. An address outside the array is harmless."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        struct = context.make_array(array)(context, builder, args[0])
        offset = builder.add(builder.mul(args[1], builder.extract_value(struct.strides, 0)), args[2])
        pointer = cgutils.pointer_add(builder, struct.data, offset, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for_read, highest_locality, data_cache = _INT32(0), _INT32(3), _INT32(1)
        builder.call(function, [pointer, for_read, highest_locality, data_cache])

    return types.none(array, types.intp, types.intp), generate_code


@intrinsic
def order_loads(_: Any) -> Any:
    """Keep LLVM from moving a load across this point. It generates no instruction."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    return types.none(), generate_code
