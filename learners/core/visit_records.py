"""Visits as fixed-size binary records, so that a history is stored and scored without parsing.

A history is the concatenation of one user's visit records, oldest first.
"""

from collections.abc import Sequence
from itertools import accumulate, zip_longest
from struct import Struct
from typing import NamedTuple

import msgspec
import numpy as np

from trailcast.learners.core.keys import hash_category

APP_SLOTS = 4
"""The maximum number of app categories in a visit record."""
VISIT_DTYPE = np.dtype([("poi", "<i8"), ("seconds", "<u4"), ("offset", "<i4"), ("apps", "<u4", APP_SLOTS)])
"""A stored layout: POI key, Unix time in seconds, UTC offset in seconds, and zero-padded app category keys."""

_STAY_END_BYTES = 4
_APP_PADDING = (0,) * APP_SLOTS
_encode_with_apps = Struct(f"<qIi{APP_SLOTS}I").pack
_encode_without_apps = Struct(f"<qIi{4 * APP_SLOTS}x").pack


def encode_visit(poi_key: int, timestamp_ms: int, utc_offset_seconds: int, app_categories: Sequence[str] = ()) -> bytes:
    """Return one `VISIT_DTYPE` record. It holds the last `APP_SLOTS` app categories; a negative time becomes 0.

    >>> int(decode_visits(encode_visit(7, 60_000, 0) + encode_visit(9, 120_000, 0))["poi"][-1])
    9
    """
    seconds = timestamp_ms // 1000 if timestamp_ms > 0 else 0
    if not app_categories:
        return _encode_without_apps(poi_key, seconds, utc_offset_seconds)
    app_keys = (*map(hash_category, app_categories[-APP_SLOTS:]), *_APP_PADDING)[:APP_SLOTS]
    return _encode_with_apps(poi_key, seconds, utc_offset_seconds, *app_keys)


def decode_visits(history: bytes) -> np.ndarray:
    """Return `history` as a read-only array of `VISIT_DTYPE`, without copying it."""
    return np.frombuffer(history, VISIT_DTYPE)


class HistoryBatch(NamedTuple):
    """Several histories in shared arrays. History `i` is `records[starts[i] : stops[i]]`.

    `stay_ends` has the UTC end of each record's stay in seconds, or 0 if it is unknown.
    """

    records: np.ndarray
    stay_ends: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def select_histories(self, indices: Sequence[int] | np.ndarray) -> "HistoryBatch":
        return HistoryBatch(self.records, self.stay_ends, self.starts.take(indices), self.stops.take(indices))

    def get_last_visits(self) -> np.ndarray:
        """Return the last record of each history. None may be empty."""
        return self.records.take(self.stops - 1)


def join_histories(histories: Sequence[bytes], stay_ends: Sequence[bytes] = ()) -> HistoryBatch:
    """Concatenate `histories`. `stay_ends` is empty, or has for each a little-endian uint32 per visit, or no bytes.

    >>> join_histories([encode_visit(7, 0, 0) * 2, encode_visit(9, 0, 0)], [b"", b"\\5\\0\\0\\0"])[1:]
    (array([0, 0, 5], dtype=uint32), array([0, 2]), array([2, 3]))
    """
    records, bounds = decode_visits(b"".join(histories)), np.array([0, *accumulate(map(len, histories))])
    bounds //= VISIT_DTYPE.itemsize
    if len(ends := b"".join(stay_ends)) != _STAY_END_BYTES * len(records):
        counts = (bounds[1:] - bounds[:-1]).tolist()
        ends = b"".join(own or bytes(_STAY_END_BYTES * count) for count, own in zip_longest(counts, stay_ends))
    return HistoryBatch(records, np.frombuffer(ends, "<u4"), bounds[:-1], bounds[1:])


class TrainingTrail(msgspec.Struct, array_like=True, tag=0, gc=False):
    """One user's visits on one local day, as sent to a learner. The field order is part of the stored format.

    Attributes:
        id: The key by which a shard deduplicates trails.
        user: The user key.
        weekend: Whether the local day is a Saturday or a Sunday.
        history: The day's visit records.
        poi_categories: The POI category names of each visit.
        app_categories: The app category names of each visit.
    """

    id: int
    user: int
    weekend: bool
    history: bytes
    poi_categories: list[tuple[str, ...]]
    app_categories: list[tuple[str, ...]]
