"""The difference between two versions of a table, as the new rows and the key ranges that have become empty."""

from typing import NamedTuple

import numpy as np

from trailcast.learners.core.keys import find_sorted_keys
from trailcast.learners.core.weights import Rows

NO_RANGES = np.zeros((0, 2), np.int64)
_KEY_BIT_COUNT = 63


class TableChange(NamedTuple):
    """`removed_ranges` has sorted, disjoint, inclusive key ranges. They apply before `rows`.

    A range is as wide as the remaining keys allow, so that it does not store the key of an erased POI.
    """

    rows: Rows
    removed_ranges: np.ndarray = NO_RANGES


TableChanges = dict[str, TableChange]


def compute_table_change(previous: Rows, current: Rows) -> TableChange:
    """Return the change that turns `previous` into `current`.

    >>> table = Rows(np.array([2, 21, 40]), np.zeros((3, 1)))
    >>> compute_table_change(table, table.select_rows(np.array([0, 2]))).removed_ranges.tolist()
    [[16, 31]]
    """
    keys = current.keys
    removed_keys = previous.keys[~find_sorted_keys(keys, previous.keys)[1]]
    masks = np.zeros(len(removed_keys), np.int64)
    for bit_count in range(1, _KEY_BIT_COUNT + 1 if len(removed_keys) else 0):
        mask = (1 << bit_count) - 1
        is_empty = np.searchsorted(keys, removed_keys & ~mask) == np.searchsorted(keys, removed_keys | mask, "right")
        masks[is_empty] = mask
    ranges = np.unique(np.stack([removed_keys & ~masks, removed_keys | masks], axis=1), axis=0)
    return TableChange(current.select_changed_rows(previous), ranges)


def find_removed_keys(keys: np.ndarray, removed_ranges: np.ndarray) -> np.ndarray:
    """Return for each of `keys` whether it is in one of the non-empty `removed_ranges`."""
    indices = np.searchsorted(removed_ranges[:, 0], keys, "right") - 1
    return (indices >= 0) & (keys <= removed_ranges[indices, 1])


def apply_table_change(table: Rows | None, change: TableChange) -> Rows:
    """Return `table` after `change`. None stands for an empty table."""
    if table is None or not len(table.keys):
        return change.rows
    if len(change.removed_ranges):
        table = table.select_rows(~find_removed_keys(table.keys, change.removed_ranges))
    return table.replace_rows(change.rows) if len(change.rows.keys) else table
