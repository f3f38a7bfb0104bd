"""A mutable map from non-zero integer keys to reusable rows, for use inside Numba kernels."""

from typing import NamedTuple

import numpy as np

from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.hash_index import build_hash_index, find_slot
from trailcast.learners.kernels.jit import compile_kernel_without_refcount

_LARGE_CAPACITY = 4096
"""From here on, a table grows fourfold: unused rows take no memory, but the allocator keeps outgrown arrays."""


class KeyTable(NamedTuple):
    """`keys` has the key of each row, or 0. `counts` has the number of rows ever used, and of `free_rows`.

    >>> table = reserve_keys(create_key_table(), 2)
    >>> add_key(table, 7), add_key(table, 9), add_key(table, 7), remove_row(table, 0), add_key(table, 8)
    (0, 1, 0, None, 0)
    """

    hash_index: np.ndarray
    keys: np.ndarray
    free_rows: np.ndarray
    counts: np.ndarray


def create_key_table(capacity: int = 256) -> KeyTable:
    keys = np.zeros(capacity, np.int64)
    return KeyTable(build_hash_index(keys[:0], capacity), keys, np.zeros(capacity, np.int32), np.zeros(2, np.int64))


def extend_array(array: np.ndarray, length: int) -> np.ndarray:
    """Return `array` if it has `length` rows, or else a copy whose added rows are zero and use no memory yet."""
    if len(array) >= length:
        return array
    extended = np.zeros((length, *array.shape[1:]), array.dtype)
    extended.view(np.uint8)[: len(array) * (array.itemsize if array.ndim == 1 else 1)] = array.view(np.uint8)
    return extended


def reserve_keys(table: KeyTable, count: int) -> KeyTable:
    """Return `table` if it has `count` free rows, or else a larger copy."""
    capacity = len(table.keys)
    required_capacity = capacity - count_free_rows(table) + count
    if required_capacity <= capacity:
        return table
    while capacity < required_capacity:
        capacity *= 2 if capacity < _LARGE_CAPACITY else 4
    keys, free_rows = extend_array(table.keys, capacity), extend_array(table.free_rows, capacity)
    return KeyTable(build_hash_index(table.keys, capacity), keys, free_rows, table.counts.copy())


@compile_kernel_without_refcount
def count_free_rows(table: KeyTable) -> int:
    return len(table.keys) - table.counts[0] + table.counts[1]


@compile_kernel_without_refcount
def add_key(table: KeyTable, key: int) -> int:
    """Return the row of `key`, allocating one if it is new. The table must have a free row."""
    slot = find_slot(table.hash_index, table.keys, key)
    if table.hash_index[slot] < 0:
        if table.counts[1]:
            table.counts[1] -= 1
            table.hash_index[slot] = table.free_rows[table.counts[1]]
        else:
            table.hash_index[slot] = table.counts[0]
            table.counts[0] += 1
        table.keys[table.hash_index[slot]] = key
    return to_int(table.hash_index[slot])


@compile_kernel_without_refcount
def remove_row(table: KeyTable, row: int) -> None:
    """Free `row`, and insert the rest of its probe sequence again, so that no slot stays occupied."""
    hash_index, keys = table.hash_index, table.keys
    slot = find_slot(hash_index, keys, keys[row])
    hash_index[slot], keys[row] = -1, 0
    table.free_rows[table.counts[1]] = row
    table.counts[1] += 1
    slot = (slot + 1) & (len(hash_index) - 1)
    while hash_index[slot] >= 0:
        other_row, hash_index[slot] = hash_index[slot], -1
        hash_index[find_slot(hash_index, keys, keys[other_row])] = other_row
        slot = (slot + 1) & (len(hash_index) - 1)
