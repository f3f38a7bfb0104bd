"""Buffered visit records, and the fixed-length windows of them that REVAMP trains on."""

from typing import NamedTuple

import numpy as np

from trailcast.learners.catalog.arrays import CATEGORY_SLOTS
from trailcast.learners.core.keys import hash_category
from trailcast.learners.core.visit_records import VISIT_DTYPE, TrainingTrail, decode_visits

RECORD_DTYPE = np.dtype([("visit", VISIT_DTYPE), ("categories", "<u4", CATEGORY_SLOTS)])
"""A visit and its zero-padded POI category keys. Shard checkpoints store this layout."""
_CATEGORY_PADDING = (0,) * CATEGORY_SLOTS


def build_visit_records(trails: list[TrainingTrail]) -> tuple[np.ndarray, np.ndarray]:
    """Return the user key and the `RECORD_DTYPE` record of each visit in `trails`."""
    visit_counts = [len(trail.history) // VISIT_DTYPE.itemsize for trail in trails]
    user_keys = np.repeat([trail.user for trail in trails], visit_counts)
    records = np.zeros(len(user_keys), RECORD_DTYPE)
    records["visit"] = decode_visits(b"".join(trail.history for trail in trails))
    records["categories"] = [
        (*map(hash_category, names[:CATEGORY_SLOTS]), *_CATEGORY_PADDING)[:CATEGORY_SLOTS]
        for trail in trails
        for names in trail.poi_categories
    ]
    return user_keys.astype(np.int64), records


class Windows(NamedTuple):
    """A batch of windows of consecutive visits. A window continues from one user to the next, so it has no padding.

    Attributes:
        visit_indices: Record indices `[batch, length + 1]`. The extra column gives each input its target.
        positions: The position `[batch, length]` of each input, which restarts at 0 for each user.
        loss_mask: False `[batch, length]` where the target belongs to another user than the input.
    """

    visit_indices: np.ndarray
    positions: np.ndarray
    loss_mask: np.ndarray


class Timeline:
    """An index of the buffered visits, sorted by user and then by time."""

    def __init__(self, user_keys: np.ndarray, seconds: np.ndarray) -> None:
        # This is several times as fast as `np.lexsort`. Only the low bits of a user's key, a hash, take part.
        time_order, index_bits = np.argsort(seconds, kind="stable"), len(seconds).bit_length()
        sort_keys = np.sort(user_keys[time_order] << index_bits | np.arange(len(seconds)))
        self._order = time_order[sort_keys & (1 << index_bits) - 1]
        self._ranks = np.empty_like(self._order)
        self._ranks[self._order] = np.arange(len(user_keys))
        self._sorted_users = sort_keys >> index_bits

    def build_windows(self, target_indices: np.ndarray, length: int) -> Windows:
        """Return, for each record index in `target_indices`, the window of `length` inputs whose last target it is.

        >>> windows = Timeline(np.array([5, 6, 5, 6]), np.arange(4)).build_windows(np.array([3]), 3)
        >>> windows.visit_indices.tolist(), windows.positions.tolist(), windows.loss_mask.tolist()
        ([[0, 2, 1, 3]], [[0, 1, 0]], [[True, False, True]])
        """
        ranks = (self._ranks[target_indices, None] + np.arange(-length, 1)) % len(self._order)
        predecessor_counts = ranks - np.searchsorted(self._sorted_users, self._sorted_users[ranks])
        return Windows(
            visit_indices=self._order[ranks],
            positions=np.minimum(predecessor_counts[:, :-1], np.arange(length)),
            loss_mask=predecessor_counts[:, 1:] > 0,
        )
