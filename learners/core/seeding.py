"""Deterministic initial vectors. Every shard computes the same ones, so none is transmitted or stored."""

import numpy as np
from numpy.typing import NDArray

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_BLOCK_ROW_COUNT = 512  # Keeps the temporary arrays in the CPU cache.
_VALUES_PER_HASH = 4  # A 64-bit hash yields four 16-bit values.


def _mix_bits(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply the SplitMix64 finalizer to `state` in place, and return it."""
    state ^= state >> np.uint64(30)
    state *= np.uint64(0xBF58476D1CE4E5B9)
    state ^= state >> np.uint64(27)
    state *= np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return state


def generate_seeded_rows(keys: NDArray[np.int64], width: int, seed: int, salt: int) -> NDArray[np.float32]:
    """Return `width` values for each key, uniform in [-0.5, 0.5), as a pure function of `(key, seed, salt)`.

    Stored models are differences from these values, so any change to the result invalidates them.
    """
    base_state = _mix_bits(
        _mix_bits(np.array([seed % 2**64], np.uint64) + _SPLITMIX_INCREMENT) + np.uint64(salt % 2**64)
    )
    row_states = _mix_bits(np.asarray(keys, np.int64).view(np.uint64) ^ base_state)
    hash_count = (width + _VALUES_PER_HASH - 1) // _VALUES_PER_HASH
    increments = np.arange(1, hash_count + 1, dtype=np.uint64) * _SPLITMIX_INCREMENT
    rows = np.empty((len(row_states), width), np.float32)
    for start in range(0, len(row_states), _BLOCK_ROW_COUNT):
        block = slice(start, start + _BLOCK_ROW_COUNT)
        samples = _mix_bits(row_states[block, None] + increments).astype("<u8", copy=False).view("<i2")
        np.multiply(samples[:, :width], np.float32(2**-16), out=rows[block])
    return rows
