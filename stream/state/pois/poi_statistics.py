"""A partition's contribution to the catalog: the rows that it publishes to all workers.

The rows hold cumulative values, never increments, so publishing one twice is harmless.
"""

from functools import lru_cache, partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.input_store import DECLARED_PARTITION_INDEX
from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.learners.catalog.statistics import CategoryStatistics, PoiMetadata, PoiStatistics
from trailcast.stream.schema.codec import VersionedCodec
from trailcast.stream.state.legacy_rows import CategoryNamesV1, PoiStatisticsV1, upgrade_statistics
from trailcast.stream.state.storage.rows import ROW_HEADER, Row, RowStore
from trailcast.stream.state.storage.table import CachedTable
from trailcast.stream.state.totals import TOTALS_CODEC, TOTALS_KEY

STATISTICS_TAG = b"p"
METADATA_TAG = b"f"
CATEGORY_TAG = b"k"
DAILY_USERS_KEY = b"d"
LEGACY_NAMES_KEY = b"n"
POI_ROW_TAGS = (STATISTICS_TAG, METADATA_TAG, CATEGORY_TAG, DAILY_USERS_KEY, LEGACY_NAMES_KEY, TOTALS_KEY)
"""The first key byte of the rows that are published."""
_CATALOG_INPUT_TAGS, _CATALOG_INPUT_VERSION = (STATISTICS_TAG, METADATA_TAG), 2
"""The catalog reads these rows without decoding them, if they have this format version."""

_METADATA_CODEC: VersionedCodec[PoiMetadata] = VersionedCodec("a POI metadata row", 2, PoiMetadata)
_CATEGORY_CODEC: VersionedCodec[CategoryStatistics] = VersionedCodec("a category row", 1, CategoryStatistics)
_DAILY_USERS_CODEC: VersionedCodec[dict[int, int]] = VersionedCodec("a daily user counts row", 1, dict[int, int])
_LEGACY_NAMES_CODEC: VersionedCodec[CategoryNamesV1] = VersionedCodec("a category names row", 1, CategoryNamesV1)


@lru_cache(maxsize=16)
def _build_statistics_codec(private_categories: PrivateCategories) -> VersionedCodec[PoiStatistics]:
    upgrade = partial(upgrade_statistics, private_categories=private_categories)
    return VersionedCodec("a POI statistics row", 2, PoiStatistics, (PoiStatisticsV1, upgrade))


def encode_poi_key(poi_key: int) -> bytes:
    return poi_key.to_bytes(8, "little")


def decode_poi_key(encoded_key: bytes) -> int:
    return int.from_bytes(encoded_key, "little")


def apply_poi_row(catalog: Catalog, partition_index: int, key: bytes, encoded: bytes | None) -> None:
    """Apply a state row of any partition to `catalog`. Rows of other tables are ignored."""
    tag, row_key, start = key[:1], int.from_bytes(key[1:], "little"), ROW_HEADER.size
    if tag in _CATALOG_INPUT_TAGS and (not encoded or encoded[start] == _CATALOG_INPUT_VERSION):
        input_index = partition_index if tag == STATISTICS_TAG else DECLARED_PARTITION_INDEX
        catalog.set_encoded_input(input_index, row_key, encoded[start + 1 :] if encoded else b"")
    elif tag == STATISTICS_TAG and encoded:
        codec = _build_statistics_codec(catalog.private_categories)
        catalog.set_statistics(partition_index, row_key, codec.decode(encoded, start))
    elif tag == METADATA_TAG and encoded:
        catalog.set_metadata_override(row_key, _METADATA_CODEC.decode(encoded, start))
    elif tag == CATEGORY_TAG:
        statistics = _CATEGORY_CODEC.decode(encoded, start) if encoded else None
        catalog.set_category_statistics(partition_index, row_key, statistics)
    elif tag == DAILY_USERS_KEY:
        catalog.set_daily_user_counts(partition_index, _DAILY_USERS_CODEC.decode(encoded, start) if encoded else {})
    elif tag == LEGACY_NAMES_KEY and encoded:
        catalog.register_app_categories(sorted(_LEGACY_NAMES_CODEC.decode(encoded, start).app_categories))


def apply_poi_rows(catalog: Catalog, partition_index: int, keys: list[bytes], values: list[bytes]) -> None:
    """Call `apply_poi_row` for each row, at a fraction of the cost for thousands. An empty value deletes a row."""
    key_bytes, data = (
        np.frombuffer(b"".join(keys) + bytes(8), np.uint8),
        b"".join([*values, bytes(ROW_HEADER.size + 1)]),
    )
    key_lengths, lengths = (np.fromiter(map(len, parts), np.int64, len(parts)) for parts in (keys, values))
    key_starts, stops = np.cumsum(key_lengths) - key_lengths, np.cumsum(lengths)
    tags, version_indices = key_bytes[key_starts], stops - lengths + ROW_HEADER.size
    is_input = (tags == ord(STATISTICS_TAG)) | (tags == ord(METADATA_TAG))
    if (is_input & (lengths > 0) & (np.frombuffer(data, np.uint8)[version_indices] != _CATALOG_INPUT_VERSION)).any():
        is_input[:] = False
    for index in np.flatnonzero(~is_input).tolist():
        apply_poi_row(catalog, partition_index, keys[index], values[index])
    poi_keys = sliding_window_view(key_bytes, 8)[key_starts + 1].view("<i8")[:, 0]
    input_indices = np.where(tags == ord(STATISTICS_TAG), partition_index, DECLARED_PARTITION_INDEX)
    fields = np.stack([poi_keys, input_indices, np.minimum(version_indices + 1, stops), stops], axis=1)
    catalog.set_encoded_inputs(fields[is_input], data)


class PoiTables:
    """The published tables. `daily_users`, `legacy_names` and `totals` have one row each, with an empty key."""

    def __init__(self, store: RowStore, private_categories: PrivateCategories) -> None:
        self.private_categories = private_categories
        self.statistics = CachedTable(store, STATISTICS_TAG, _build_statistics_codec(private_categories))
        self.metadata = CachedTable(store, METADATA_TAG, _METADATA_CODEC)
        self.categories = CachedTable(store, CATEGORY_TAG, _CATEGORY_CODEC)
        self.daily_users = CachedTable(store, DAILY_USERS_KEY, _DAILY_USERS_CODEC)
        self.legacy_names = CachedTable(store, LEGACY_NAMES_KEY, _LEGACY_NAMES_CODEC)
        self.totals = CachedTable(store, TOTALS_KEY, TOTALS_CODEC)
        self._tables: tuple[CachedTable, ...] = (
            self.daily_users,
            self.legacy_names,
            self.categories,
            self.metadata,
            self.statistics,
            self.totals,
        )

    def take_changes(self) -> list[Row]:
        return [row for table in self._tables if table.change_count for row in table.take_changes()]

    def shrink_cache(self, max_bytes: int) -> None:
        self.statistics.shrink_cache(max_bytes * 3 // 4)
        self.metadata.shrink_cache(max_bytes // 8)
        self.categories.shrink_cache(max_bytes // 8)
