"""Reading MessagePack of a known schema inside Numba kernels. Truncated data reads as zeros, never out of bounds.

Each function takes the bytes and a position, and returns the position after what it has read as its last result.
"""

import numpy as np

from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.jit import compile_kernel_without_refcount

NIL = 0xC0


@compile_kernel_without_refcount
def read_byte(data: np.ndarray, position: int) -> int:
    return to_int(data[position]) if position < len(data) else 0


@compile_kernel_without_refcount
def _read_big_endian(data: np.ndarray, position: int, size: int) -> tuple[int, int]:
    value = 0
    for index in range(position, position + size):
        value = value << 8 | read_byte(data, index)
    return value, position + size


@compile_kernel_without_refcount
def read_integer(data: np.ndarray, position: int) -> tuple[int, int]:
    """Read an integer, a boolean, nil as 0, the bits of a float, or the length in the header of any other type.

    >>> read_integer(np.frombuffer(b"\\xd1\\xff\\x00", np.uint8), 0)
    (-256, 3)
    """
    tag = read_byte(data, position)
    position += 1
    if tag < 0x80:
        return tag, position
    if tag < NIL:  # The header of a short map, array or string.
        return tag & (0x0F if tag < 0xA0 else 0x1F), position
    if tag >= 0xE0:
        return tag - 0x100, position
    if tag < 0xCA:  # Nil, false or true.
        return to_int(tag == 0xC3), position
    if tag < 0xCC:
        size = 4 << (tag & 1)
    elif tag < 0xD4:
        size = 1 << (tag & 3)
    else:
        size = 1 << ((tag - 1) & 3) if tag < 0xDC else 2 << (tag & 1)
    value, position = _read_big_endian(data, position, size)
    unused_bit_count = 64 - 8 * size if 0xD0 <= tag < 0xD4 else 0
    return value << unused_bit_count >> unused_bit_count, position


@compile_kernel_without_refcount
def read_length(data: np.ndarray, position: int) -> tuple[int, int]:
    """Read the header of a string, an array or a map. The length is at most the number of remaining bytes."""
    length, position = read_integer(data, position)
    return max(min(length, len(data) - position), 0), position


@compile_kernel_without_refcount
def read_float(data: np.ndarray, position: int) -> tuple[float, int]:
    """Read a 64-bit float or an integer."""
    value, stop = read_integer(data, position)
    return to_int(value).view(np.float64) if read_byte(data, position) == 0xCB else np.float64(value), stop


@compile_kernel_without_refcount
def skip_value(data: np.ndarray, position: int) -> int:
    """Skip one value, with all that it contains.

    >>> skip_value(np.frombuffer(b"\\x81\\xa1a\\x92\\x01\\xc0\\x07", np.uint8), 0)
    6
    """
    remaining_count = 1
    while remaining_count and position < len(data):
        tag = read_byte(data, position)
        length, position = read_length(data, position)
        remaining_count -= 1
        if 0xA0 <= tag < NIL or 0xD9 <= tag <= 0xDB:
            position += length
        elif 0x80 <= tag < 0xA0 or 0xDC <= tag <= 0xDF:
            remaining_count += length * (2 if tag < 0x90 or tag >= 0xDE else 1)
    return position
