"""Float32 arrays that are aligned and padded for SIMD loads and stores."""

import numpy as np
from numba.extending import register_jitable

SIMD_WIDTH = 16
"""The number of float32 values in a SIMD vector, which is also one 64-byte cache line."""
FLOAT_BYTES = 4


@register_jitable
def pad_to_simd_width(length: int) -> int:
    """Round `length` up to a multiple of `SIMD_WIDTH`.

    >>> pad_to_simd_width(16), pad_to_simd_width(17)
    (16, 32)
    """
    return -(-length // SIMD_WIDTH) * SIMD_WIDTH


def allocate_aligned_rows(row_count: int, row_length: int) -> np.ndarray:
    """Return a zero float32 matrix of shape `(row_count, pad_to_simd_width(row_length))` with cache-aligned rows."""
    width = pad_to_simd_width(row_length)
    buffer = np.zeros(row_count * width + SIMD_WIDTH, np.float32)
    start = -buffer.ctypes.data // FLOAT_BYTES % SIMD_WIDTH
    return buffer[start : start + row_count * width].reshape(row_count, width)


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Return an unpadded float32 copy of `array` that starts on a cache line, so no SIMD load spans two lines."""
    copy = allocate_aligned_rows(1, array.size)[0, : array.size].reshape(array.shape)
    copy[:] = array
    return copy


def view_as_simd_rows(matrix: np.ndarray) -> np.ndarray:
    """Return a 1-D view of a matrix from `allocate_aligned_rows`, as the intrinsics in `simd` require.

    Each element is a record that holds one row, which makes the row length part of the array's Numba type.
    """
    return matrix.view([("values", np.float32, matrix.shape[1])])[:, 0]
