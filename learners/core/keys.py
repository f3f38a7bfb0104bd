"""Integer keys of ids and category names, and lookup in sorted arrays of keys.

Keys are hashes, so every shard and site derives the same key from the same text without a shared vocabulary. The key 0
is reserved for padding.
"""

import numpy as np
from xxhash import xxh3_64_intdigest, xxh32_intdigest


def hash_id(text: str) -> int:
    """Return the positive 63-bit key of a user id or a POI id.

    >>> hash_id("p9") == hash_id("p9") != hash_id("P9")
    True
    """
    return xxh3_64_intdigest(text.encode()) >> 1 or 1


def hash_category(name: str) -> int:
    """Return the non-zero 32-bit key of a POI category or an app category."""
    return xxh32_intdigest(name.encode()) or 1


def find_sorted_keys(sorted_keys: np.ndarray, query_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Look up `query_keys` in `sorted_keys`, and return `(indices, is_present)`.

    The index of a missing key is arbitrary, but in bounds unless `sorted_keys` is empty.

    >>> indices, is_present = find_sorted_keys(np.array([3, 5, 8]), np.array([8, 4, 3, 9]))
    >>> indices[is_present].tolist(), is_present.tolist()
    ([2, 0], [True, False, True, False])
    """
    if not len(sorted_keys):
        return np.zeros(np.shape(query_keys), np.intp), np.zeros(np.shape(query_keys), bool)
    indices = np.searchsorted(sorted_keys, query_keys).clip(max=len(sorted_keys) - 1)
    return indices, sorted_keys[indices] == query_keys


def merge_sorted_keys(key_arrays: list[np.ndarray]) -> np.ndarray:
    """Return the sorted union of the sorted `key_arrays`, in linear time."""
    keys = np.sort(np.concatenate(key_arrays), kind="stable")
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return keys[is_first]
