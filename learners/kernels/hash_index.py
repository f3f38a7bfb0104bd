"""An open-addressing hash index over an array of integer keys, for use inside Numba kernels.

The index is an int32 array whose length is a power of two. Each slot holds an index into the key array, or -1.
"""

import numpy as np

from trailcast.learners.kernels.jit import compile_inline_kernel, compile_kernel, compile_kernel_without_refcount

_MIN_SLOT_COUNT = 16
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


@compile_inline_kernel
def get_slot_count(capacity: int) -> int:
    """Return the length of a hash index that holds `capacity` keys at a load factor of at most 0.5."""
    slot_count = _MIN_SLOT_COUNT
    while slot_count < 2 * capacity:
        slot_count *= 2
    return slot_count


@compile_kernel
def allocate_hash_index(capacity: int) -> np.ndarray:
    """Return an empty hash index for `capacity` keys."""
    return np.full(get_slot_count(capacity), -1, np.int32)


@compile_kernel_without_refcount
def find_slot(hash_index: np.ndarray, keys: np.ndarray, key: int) -> int:
    """Return the slot that refers to `key`, or else the empty slot at which to insert it, by linear probing."""
    mask = len(hash_index) - 1
    slot = ((key * _HASH_MULTIPLIER) >> 32) & mask
    while hash_index[np.uint64(slot)] >= 0 and keys[hash_index[np.uint64(slot)]] != key:
        slot = (slot + 1) & mask
    return slot


@compile_kernel_without_refcount
def find_key_index(hash_index: np.ndarray, keys: np.ndarray, key: int) -> int:
    """Return the index of `key` in `keys`, or -1 if it is missing."""
    return hash_index[np.uint64(find_slot(hash_index, keys, key))]


@compile_kernel
def build_hash_index(keys: np.ndarray, capacity: int) -> np.ndarray:
    """Return a hash index of the non-zero `keys`, sized for `capacity` keys in total.

    >>> keys = np.array([7, 0, 9])
    >>> hash_index = build_hash_index(keys, 3)
    >>> find_key_index(hash_index, keys, 9), find_key_index(hash_index, keys, 8)
    (2, -1)
    """
    hash_index = allocate_hash_index(capacity)
    for key_index in range(len(keys)):
        if keys[key_index]:
            hash_index[find_slot(hash_index, keys, keys[key_index])] = key_index
    return hash_index
