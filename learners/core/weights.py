"""The container in which learners exchange models and updates.

Weights are always a difference. A model is the difference from the initial weights, which every learner and scorer
derives from the seed (and, for a table row, from its key). An update is the difference from a model. A missing array or
row is therefore zero, `Weights()` is the untrained model, and merging is independent of the network architectures.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from trailcast.learners.core.keys import find_sorted_keys

POI_TABLE_PREFIX = "poi."
"""Tables with this name prefix are keyed by POI. The privacy filter and eviction apply to their rows."""
_POOL_GROWTH_FACTOR = 1.5
_BLOCK_ROW_COUNT = 16_384


@dataclass
class _ValuePool:
    """Append-only row storage. The first `size` rows of `values` are in use."""

    values: np.ndarray
    size: int


class Rows:
    """An immutable sparse table: `keys` is sorted, unique and int64; `values` is float32, with one row for each key.

    A derived table shares the storage of unchanged rows, so that deriving it copies only keys and changed rows.

    >>> table = Rows(np.array([1, 5]), np.array([[1.0], [5.0]])).replace_rows(Rows(np.array([3]), np.array([[3.0]])))
    >>> table.keys.tolist(), table.take_values(np.array([1])).tolist()
    ([1, 3, 5], [[3.0]])
    """

    def __init__(self, keys: np.ndarray, values: np.ndarray) -> None:
        self.keys = keys
        self._pool = _ValuePool(values, len(keys))
        self._pool_indices: np.ndarray | None = None

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.keys, self.values))

    def __repr__(self) -> str:
        return f"Rows({self.keys!r}, {self.values!r})"

    @property
    def values(self) -> np.ndarray:
        """All rows, which a derived table has to copy. Use `take_values` to read some of them."""
        return self._pool.values if self._pool_indices is None else self._pool.values[self._pool_indices]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self._pool.values.shape[1:]

    def take_values(self, indices: np.ndarray) -> np.ndarray:
        """Return a copy of `values[indices]`."""
        return self._pool.values.take(indices if self._pool_indices is None else self._pool_indices[indices], axis=0)

    def select_rows(self, selection: np.ndarray | slice) -> "Rows":
        """Return the rows that a mask, a slice or ascending indices select."""
        return self._derive_table(self.keys[selection], self._pool, self._get_pool_indices()[selection])

    def intersect_keys(self, keys: np.ndarray) -> "Rows":
        """Return the rows of those of the sorted, unique `keys` that the table has."""
        indices, is_present = find_sorted_keys(self.keys, keys)
        return Rows(keys[is_present], self.take_values(indices[is_present]))

    def replace_rows(self, rows: "Rows") -> "Rows":
        """Return the union of both tables, in which `rows` take precedence."""
        pool, pool_indices = self._pool, self._get_pool_indices().copy()
        if pool.size + len(rows.keys) > len(pool.values):
            capacity = int(_POOL_GROWTH_FACTOR * (len(self.keys) + len(rows.keys)))
            pool = _ValuePool(np.empty((capacity, *self.row_shape), pool.values.dtype), len(self.keys))
            self._pool.values.take(pool_indices, axis=0, out=pool.values[: pool.size], mode="clip")
            pool_indices = np.arange(pool.size)
        new_indices = np.arange(pool.size, pool.size + len(rows.keys))
        pool.values[new_indices] = rows.values
        pool.size += len(new_indices)
        indices, is_present = find_sorted_keys(self.keys, rows.keys)
        pool_indices[indices[is_present]] = new_indices[is_present]
        insertion_indices = np.searchsorted(self.keys, new_keys := rows.keys[~is_present])
        pool_indices = np.insert(pool_indices, insertion_indices, new_indices[~is_present])
        return self._derive_table(np.insert(self.keys, insertion_indices, new_keys), pool, pool_indices)

    def select_changed_rows(self, previous: "Rows") -> "Rows":
        """Return the rows that are missing from `previous` or have other bytes there."""
        indices, is_equal = find_sorted_keys(previous.keys, self.keys)
        uncertain = np.flatnonzero(is_equal)
        if self._pool is previous._pool:
            is_moved = self._get_pool_indices()[uncertain] != previous._get_pool_indices()[indices[uncertain]]
            uncertain = uncertain[is_moved]
        for start in range(0, len(uncertain), _BLOCK_ROW_COUNT):
            block = uncertain[start : start + _BLOCK_ROW_COUNT]
            values = self.take_values(block), previous.take_values(indices[block])
            new, old = (array.reshape(len(block), -1).view(f"u{array.itemsize}") for array in values)
            is_equal[block] = new.shape == old.shape and (new == old).all(axis=1)
        return self.select_rows(~is_equal)

    def _get_pool_indices(self) -> np.ndarray:
        return np.arange(len(self.keys)) if self._pool_indices is None else self._pool_indices

    @staticmethod
    def _derive_table(keys: np.ndarray, pool: _ValuePool, pool_indices: np.ndarray) -> "Rows":
        table = Rows(keys, pool.values)
        table._pool, table._pool_indices = pool, pool_indices
        return table


@dataclass(frozen=True)
class Weights:
    """Named arrays, grouped by how they are merged.

    Attributes:
        dense: Arrays that are averaged.
        tables: Tables that are merged row by row.
        overwrite_tables: Tables whose rows replace earlier rows with the same key.
    """

    dense: dict[str, np.ndarray] = field(default_factory=dict)
    tables: dict[str, Rows] = field(default_factory=dict)
    overwrite_tables: dict[str, Rows] = field(default_factory=dict)

    def __or__(self, other: "Weights") -> "Weights":
        """Return the union of both sets of arrays, as when two learners contribute to one update."""
        return Weights(
            dense=self.dense | other.dense,
            tables=self.tables | other.tables,
            overwrite_tables=self.overwrite_tables | other.overwrite_tables,
        )
