"""All POIs of a site: statistics summed over partitions, metadata from `poi` events, and who may see them.

The operator's `poi` events are authoritative. What visits say is shared only if several visitors agree on it.
"""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from trailcast.learners.catalog import description
from trailcast.learners.catalog.arrays import CatalogArrays, find_poi_rows
from trailcast.learners.catalog.columns import SHARED_POSITION, mark_keys
from trailcast.learners.catalog.id_column import IdColumn
from trailcast.learners.catalog.input_store import DECLARED_PARTITION_INDEX, read_inputs
from trailcast.learners.catalog.lookup import find_described_row, find_rule_codes, list_shared_categories
from trailcast.learners.catalog.names import NameRegistry
from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.learners.catalog.schedule import Schedule
from trailcast.learners.catalog.statistics import (
    CategoryStatistics,
    Coordinates,
    LegacyVotes,
    PoiMetadata,
    PoiStatistics,
)
from trailcast.learners.catalog.storage import CatalogStorage
from trailcast.learners.catalog.traffic_clock import TrafficClock
from trailcast.learners.catalog.visibility import PUBLIC_RULES, RULES_BY_CODE, VisibilityRule
from trailcast.learners.catalog.vocabulary import Vocabulary
from trailcast.learners.core.keys import hash_category, hash_id
from trailcast.learners.core.local_time import SECONDS_PER_DAY
from trailcast.learners.settings import PrivacySettings

_CLOCK_GROWTH_FACTOR = 1.25
_MAX_ROW_COUNT_DECAYED_AT_ONCE, _DECAYED_SLICE_ROW_COUNT = 16_384, 256
_LEGACY_PARTITION_INDEX = -1
_MAX_PENDING_BYTES = 2**20
_UNDECLARED = PoiMetadata(poi="")
_encode_input = msgspec.msgpack.Encoder().encode
_decode_metadata = msgspec.msgpack.Decoder(PoiMetadata).decode
_decode_statistics = msgspec.msgpack.Decoder(PoiStatistics).decode


class PoiDescription(NamedTuple):
    """What the catalog has decided about a POI.

    `metadata` holds only declared and agreed values. `position` is the input of features and filters, which for a
    private POI falls back to what its first visitor said.
    """

    metadata: PoiMetadata
    rule: VisibilityRule
    position: Coordinates | None


class Catalog:
    """Every POI that has a visitor or a `poi` event, stored in arrays that kernels read.

    Changes are applied in one batch by the next read, at a cost that depends on the number of changed POIs.

    >>> catalog = Catalog(PrivacySettings(min_visitors=2))
    >>> catalog.set_statistics(0, 9, PoiStatistics("p9", visitor_count=1, category_votes={"Café": 1}))
    >>> catalog.set_statistics(1, 9, PoiStatistics("p9", visitor_count=1, category_votes={"Café": 1}))
    >>> catalog.get_public_mask(np.array([9, 10])).tolist()
    [True, False]
    """

    def __init__(self, privacy: PrivacySettings) -> None:
        self.min_visitor_count = privacy.min_visitors
        self.private_categories = PrivateCategories(privacy.private_categories)
        self.app_vocabulary = Vocabulary(privacy.min_visitors)
        self._poi_vocabulary = Vocabulary(privacy.min_visitors)
        self._names = NameRegistry(self._poi_vocabulary, self.private_categories)
        self._clock = TrafficClock()
        self._storage = CatalogStorage(self._names, privacy.min_visitors, self._clock.day_starts)
        self._poi_ids = IdColumn()
        self._pending_fields: list[int] = []
        self._pending_data = bytearray()
        self._has_changes = False
        self._category_statistics: dict[tuple[int, int], CategoryStatistics] = {}
        self._withdrawn_poi_ids: set[str] = set()
        self._vacated_pois: dict[int, str] = {}
        self._federated_keys = np.zeros(0, np.int64)
        self._schedules: list[Schedule] = []
        self._schedule_indices: dict[Schedule, int] = {}
        self._decayed_at_time = 0.0
        self._legacy_row_count = self._undecayed_row_count = 0

    def __contains__(self, key: int) -> bool:
        return self._find_row(key) >= 0

    def __len__(self) -> int:
        return sum(self.count_pois_by_rule().values())

    @property
    def storage(self) -> CatalogStorage:
        self._apply_changes()
        return self._storage

    @property
    def arrays(self) -> CatalogArrays:
        return self.storage.arrays

    @property
    def poi_ids(self) -> IdColumn:
        self._apply_changes()
        return self._poi_ids

    @property
    def poi_vocabulary(self) -> Vocabulary:
        self._apply_changes()
        return self._poi_vocabulary

    def set_statistics(self, partition_index: int, key: int, statistics: PoiStatistics | None) -> None:
        """Replace one partition's statistics of the POI `key` with a copy of `statistics`. None removes them."""
        self.set_encoded_input(partition_index, key, _encode_input(statistics) if statistics else b"")

    def set_metadata_override(self, key: int, metadata: PoiMetadata | None) -> None:
        """Replace the metadata from `poi` events, which takes precedence over visits. None removes it."""
        self.set_encoded_input(DECLARED_PARTITION_INDEX, key, _encode_input(metadata) if metadata else b"")

    def set_encoded_input(self, partition_index: int, key: int, data: bytes) -> None:
        """Replace the MessagePack of a `PoiStatistics`, or of a `PoiMetadata` for `DECLARED_PARTITION_INDEX`."""
        start, self._has_changes = len(self._pending_data), True
        self._pending_data += data
        self._pending_fields += key, partition_index, start, start + len(data)
        if start > _MAX_PENDING_BYTES:
            self._store_pending_inputs()

    def set_encoded_inputs(self, fields: np.ndarray, data: bytes) -> None:
        """Call `set_encoded_input` for each row of `fields`: a key, a partition index, and a byte range of `data`."""
        self._store_pending_inputs()
        self._storage.store_batch(fields, data)
        self._has_changes = True

    def set_daily_user_counts(self, partition_index: int, user_counts: Mapping[int, int]) -> None:
        """Replace one partition's number of distinct users for each UTC day, which drives the traffic clock."""
        self._clock.set_user_counts(partition_index, user_counts)
        self._storage.arrays = self._storage.arrays._replace(day_starts=self._clock.day_starts)

    def set_category_statistics(self, partition_index: int, key: int, statistics: CategoryStatistics | None) -> None:
        """Replace one partition's user counts of the category name with the row key `key`. None removes them."""
        previous = self._category_statistics.pop((partition_index, key), None)
        if statistics:
            self._category_statistics[partition_index, key] = msgspec.structs.replace(statistics)
        if known := statistics or previous:
            old, new = previous or CategoryStatistics(known.name), statistics or CategoryStatistics(known.name)
            self.app_vocabulary.add_users(known.name, new.app_user_count - old.app_user_count)
            if names := self._poi_vocabulary.add_users(known.name, new.poi_user_count - old.poi_user_count):
                self._names.outdated_categories |= names
                self._has_changes = True

    def set_federated_keys(self, keys: np.ndarray) -> None:
        """Replace the POIs that need no more local visitors to be public, because other sites have counted theirs."""
        if not np.array_equal(keys, self._federated_keys):
            mark_keys(self._storage.columns, np.setxor1d(keys, self._federated_keys).astype(np.int64))
            self._federated_keys, self._has_changes = np.unique(keys).astype(np.int64), True

    def register_app_categories(self, names: Iterable[str]) -> None:
        """Add `names`, which version 1 stored without user counts, to the app vocabulary as private names."""
        self.app_vocabulary.replace_references({}, dict.fromkeys(names, False))

    def refresh_decayed_counts(self) -> None:
        """Decay all POIs' counts again if the traffic clock has grown by a quarter, as it does when state is loaded.

        Once a large catalog has been loaded, each call does that for a slice of the rows.
        """
        storage, clock_time = self._storage, self._clock.day_starts[-1]
        if clock_time > self._decayed_at_time * _CLOCK_GROWTH_FACTOR + SECONDS_PER_DAY:
            if self._decayed_at_time and len(self._poi_ids) > _MAX_ROW_COUNT_DECAYED_AT_ONCE:
                self._undecayed_row_count = len(self._poi_ids)
            else:
                storage.invalidate_rows()
            self._decayed_at_time, self._has_changes = clock_time, True
        if stop_row := self._undecayed_row_count:
            self._undecayed_row_count, self._has_changes = max(stop_row - _DECAYED_SLICE_ROW_COUNT, 0), True
            keys = storage.arrays.keys[self._undecayed_row_count : stop_row]
            mark_keys(storage.columns, keys[keys != 0])
        if (row_count := self.storage.totals["legacy_row_count"]) != self._legacy_row_count:
            self._legacy_row_count, counts = row_count, self._storage.legacy_day_counts
            days = np.flatnonzero(counts)
            self.set_daily_user_counts(
                _LEGACY_PARTITION_INDEX, dict(zip(days.tolist(), counts[days].tolist(), strict=True))
            )
            self.refresh_decayed_counts()

    def get_description(self, key: int) -> PoiDescription | None:
        """Return the description of the POI `key`, or None if the POI is unknown."""
        if (row := self._find_row(key)) < 0:
            return None
        summary = self._storage.columns.summaries[row]
        position = (float(summary["lat"]), float(summary["lon"])) if self.arrays.pois[row]["located"] else None
        lat, lon = position if position and summary["position_source"] == SHARED_POSITION else (None, None)
        (categories,) = self.get_shared_categories(np.array([key]))
        metadata = msgspec.structs.replace(
            self._read_declared_metadata(row), poi=self._poi_ids.get_id(row), categories=categories, lat=lat, lon=lon
        )
        return PoiDescription(metadata, RULES_BY_CODE[summary["rule_code"]], position)

    def get_shared_categories(self, keys: np.ndarray) -> list[tuple[str, ...]]:
        """Return the declared or agreed categories of each POI. An unknown POI has none."""
        stops, name_rows = list_shared_categories(self.storage.columns, keys.astype(np.int64))
        texts, bounds = tuple(map(self._names.texts.__getitem__, name_rows.tolist())), [0, *stops.tolist()]
        return [texts[start:stop] for start, stop in pairwise(bounds)]

    def get_metadata(self, key: int) -> PoiMetadata | None:
        """Return the declared and agreed metadata of the POI `key`, or None if the POI is unknown."""
        return described.metadata if (described := self.get_description(key)) else None

    def get_legacy_votes(self, key: int) -> LegacyVotes | None:
        """Return the categories and position that version 1 stored for the POI `key`, and showed to its visitors."""
        inputs = self._read_inputs(row) if (row := self._find_row(key)) >= 0 else {}
        partitions = [_decode_statistics(data) for index, data in inputs.items() if index != DECLARED_PARTITION_INDEX]
        partitions.sort(key=lambda statistics: statistics.created_time)
        return next((statistics.legacy_votes for statistics in partitions if statistics.legacy_votes), None)

    def get_rule_mask(self, keys: np.ndarray, rules: Iterable[VisibilityRule]) -> np.ndarray:
        """Return for each key whether the POI is known, and one of `rules` decided its visibility."""
        is_selected = np.zeros(len(RULES_BY_CODE), np.bool_)
        is_selected[list(map(RULES_BY_CODE.index, rules))] = True
        return is_selected[find_rule_codes(self.storage.columns, keys.astype(np.int64))]

    def get_public_mask(self, keys: np.ndarray) -> np.ndarray:
        """Return for each key whether the POI may be shown to users who have not visited it, or leave the site."""
        return self.get_rule_mask(keys, PUBLIC_RULES)

    def get_open_mask(self, rows: np.ndarray, utc_seconds: int, utc_offset_seconds: int) -> np.ndarray:
        """Return whether each of `rows`, which must have opening hours, is open. See `Schedule.is_open`."""
        indices = self.storage.columns.summaries["schedule_index"]
        for row in rows[indices[rows] == 0].tolist():
            if (described := self.get_description(int(self.arrays.keys[row]))) and described.metadata.opening_hours:
                schedule = Schedule.from_position(described.metadata.opening_hours, described.position)
                if schedule not in self._schedule_indices:
                    self._schedules.append(schedule)
                indices[row] = self._schedule_indices.setdefault(schedule, len(self._schedules))
        distinct_indices, inverse = np.unique(indices[rows], return_inverse=True)
        schedules = (self._schedules[index - 1] for index in distinct_indices.tolist())
        return np.array([schedule.is_open(utc_seconds, utc_offset_seconds) for schedule in schedules], bool)[inverse]

    def get_visited_mask(self, keys: np.ndarray) -> np.ndarray:
        """Return for each key whether the POI, or the one that it was merged into, has a visitor."""
        rows = find_poi_rows(self.arrays, keys.astype(np.int64))
        return (rows >= 0) & (self.arrays.pois["visitor_count"][rows] > 0)

    def get_known_category_keys(self, include_private: bool = True) -> np.ndarray:
        """Return the sorted keys of the POI and app category names that a user or the operator has."""
        names = self.poi_vocabulary.get_names(include_private) | self.app_vocabulary.get_names(include_private)
        return np.unique(np.fromiter(map(hash_category, names), np.int64))

    def find_rows(self, keys: Iterable[int]) -> np.ndarray:
        """Return the rows of `keys` in `arrays`, following merges and skipping unknown keys."""
        rows = find_poi_rows(self.arrays, np.fromiter(keys, np.int64))
        return rows[rows >= 0]

    def resolve_key(self, key: int) -> int:
        """Return the key of the known POI that `key` was merged into, or else `key`."""
        return next(iter(self.arrays.keys[self.find_rows((key,))].tolist()), key)

    def find_popular_position(self) -> Coordinates | None:
        """Return the position of the most popular public POI that has one."""
        entries = self.arrays.popular
        pois = self.arrays.pois[entries["row"][entries["popularity"] > 0]]
        return next(iter(pois[pois["public"] & pois["located"]][["lat", "lon"]].tolist()), None)

    def count_pois_by_rule(self) -> dict[VisibilityRule, int]:
        return dict(zip(VisibilityRule, self.storage.totals["rule_counts"][1:].tolist(), strict=False))

    def get_vacated_pois(self) -> dict[int, str]:
        """Return the keys of the POIs whose last visitor was erased, with the id if its metadata must be erased too."""
        self._apply_changes()
        return self._vacated_pois.copy()

    def take_withdrawn_names(self) -> set[str]:
        """Return and clear the POI ids and category names that were hidden or stopped being public."""
        sources = self._withdrawn_poi_ids, self.poi_vocabulary.withdrawn_names, self.app_vocabulary.withdrawn_names
        names = set[str]().union(*sources)
        for source in sources:
            source.clear()
        return names

    def _find_row(self, key: int) -> int:
        columns = self.storage.columns
        return find_described_row(columns.poi_table.hash_index, columns.poi_table.keys, columns.summaries, key)

    def _read_inputs(self, row: int) -> dict[int, bytes]:
        columns = self._storage.columns
        return read_inputs(columns.inputs, int(columns.summaries[row]["first_block"]))

    def _read_declared_metadata(self, row: int) -> PoiMetadata:
        data = self._read_inputs(row).get(DECLARED_PARTITION_INDEX)
        return _decode_metadata(data) if data else _UNDECLARED

    def _store_pending_inputs(self) -> None:
        if self._pending_fields:
            fields = np.array(self._pending_fields, np.int64).reshape(-1, 4)
            self._storage.store_batch(fields, bytes(self._pending_data))
            self._pending_fields, self._pending_data = [], bytearray()

    def _apply_changes(self) -> None:
        if not self._has_changes:
            return
        self._has_changes, storage = False, self._storage
        self._store_pending_inputs()
        self._poi_ids.extend_rows(int(storage.columns.poi_table.counts[0]))
        for notices in storage.update_changed_rows(self._federated_keys):
            self._apply_notices(notices)
        if storage.has_outdated_indexes():
            self._has_changes = True
            storage.invalidate_rows()
            self._apply_changes()

    def _apply_notices(self, notices: np.ndarray) -> None:
        with self._storage.columns.inputs.words.data.cast("B") as data:
            for flags, row, key, id_start, id_stop in zip(*notices.T.tolist(), strict=True):
                if flags != description.ID_CHANGED:
                    self._apply_flags(flags, row, key)
                if flags & description.ID_CHANGED:
                    self._poi_ids.set_id(row, data[id_start:id_stop])

    def _apply_flags(self, flags: int, row: int, key: int) -> None:
        declared = self._read_declared_metadata(row)
        if flags & description.WITHDRAWN:
            self._withdrawn_poi_ids.add(self._poi_ids.get_id(row))
        if flags & description.MERGED and declared.merged_into:
            self._storage.arrays.pois[row]["merged_key"] = hash_id(declared.merged_into)
        if flags & description.VACATED:
            self._vacated_pois[key] = declared.poi if flags & description.MAY_IDENTIFY_VISITOR else ""
        elif flags & description.VACANCY_CHANGED:
            del self._vacated_pois[key]
