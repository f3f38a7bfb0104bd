"""Reading of visits into arrays, for callers that need only the user, POI and time."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from pathlib import Path

import numpy as np

from trailcast.stream.files.chunk import RejectedRow, RowChunk
from trailcast.stream.files.reader import read_table_events
from trailcast.stream.files.table import InputTable, open_tables
from trailcast.stream.files.validation import MIN_SORT_KEY, RowValidator
from trailcast.stream.files.visit_resolver import VisitResolver
from trailcast.stream.schema.events import (
    ErasureEvent,
    Event,
    EventValidationError,
    PoiMerge,
    Position,
    Retraction,
    UserMerge,
    Visit,
)
from trailcast.stream.schema.timestamps import parse_timestamp
from trailcast.stream.schema.validation import MAX_FUTURE_MS, resolve_event_id
from trailcast.stream.schema.values import parse_coordinates, parse_id, parse_names
from trailcast.stream.settings.input import InputSettings

_POI_FIELDS = ("poi", "poi_categories", "lat", "lon")
_FAST_PATH_FIELDS = frozenset({"id", "user", "time", *_POI_FIELDS})
_ORDER_DEPENDENT_TYPES = frozenset({Position, Retraction, UserMerge, PoiMerge})
_MAX_CACHED_POI_ROWS = 200_000


@dataclass(frozen=True)
class VisitArrays:
    """Visits in time order, with one array element per visit.

    Attributes:
        users: The user ids in order of first visit, indexed by `user_indices`.
        pois: The POI ids in order of first visit, indexed by `poi_indices`.
    """

    users: list[str]
    pois: list[str]
    user_indices: np.ndarray
    poi_indices: np.ndarray
    timestamps_ms: np.ndarray
    utc_offsets_seconds: np.ndarray

    def __len__(self) -> int:
        return len(self.timestamps_ms)


def read_visits(paths: Sequence[str | Path], settings: InputSettings) -> VisitArrays:
    """Return the visits of `read_events` and those detected from its positions, corrected and without duplicates."""
    with open_tables(paths, settings) as tables:
        return (_read_in_file_order(tables) or _read_in_time_order(tables)).build_arrays()


def _read_in_file_order(tables: Sequence[InputTable]) -> "_VisitArraysBuilder | None":
    """Read without sorting events, or return None as soon as a row's effect depends on the time order."""
    if any(table.preset.collapses_repeated_visits for table in tables):
        return None
    builder, validator = _VisitArraysBuilder(), RowValidator()
    for table, chunk in validator.read_chunks(tables):
        if not builder.try_add_chunk(table, chunk, validator):
            keyed_events = list(validator.validate_chunk(table, chunk))
            if any(type(event) in _ORDER_DEPENDENT_TYPES for _, event in keyed_events):
                return None
            builder.add_events(keyed_events)
    return builder


def _read_in_time_order(tables: Sequence[InputTable]) -> "_VisitArraysBuilder":
    builder, resolver = _VisitArraysBuilder(), VisitResolver()
    for batch in read_table_events(tables):
        resolver.apply_events(batch)
    builder.add_events((visit.timestamp_ms, visit) for visit in resolver.get_visits())
    return builder


class _VisitArraysBuilder:
    """Accumulates visits and erasures in input order."""

    def __init__(self) -> None:
        self._index_by_user: dict[str, int] = defaultdict(count().__next__)
        self._index_by_poi: dict[str, int] = defaultdict(count().__next__)
        self._user_indices = array("i")
        self._poi_indices = array("i")
        self._utc_offsets_seconds = array("i")
        self._timestamps_ms = array("q")
        self._event_hashes = array("q")
        # A user's visits are erased if their (timestamp_ms, row index) is less than the cutoff.
        self._erasure_cutoffs: dict[str, tuple[int, int]] = {}
        self._validated_poi_rows: set[tuple[object, ...]] = set()

    def add_events(self, keyed_events: Iterable[tuple[int, Event | RejectedRow]]) -> None:
        """Add the visits and erasures among (sort key, event) pairs."""
        rows = []
        for timestamp_ms, event in keyed_events:
            if type(event) is Visit:
                rows.append((event.user, event.id, event.poi, timestamp_ms, event.utc_offset_seconds))
            elif type(event) is ErasureEvent:
                cutoff = timestamp_ms, len(self._timestamps_ms) + len(rows)
                self._erasure_cutoffs[event.user] = max(cutoff, self._erasure_cutoffs.get(event.user, cutoff))
        if rows:
            self._append_columns(*zip(*rows, strict=True))

    def try_add_chunk(self, table: InputTable, chunk: RowChunk, validator: RowValidator) -> bool:
        """Add `chunk` without constructing events if it contains only valid visits, and return whether it does.

        The event validation rules are applied to the extreme ids only, and once to each distinct POI row.
        """
        if not table.is_delimited or chunk.errors or not chunk.columns.keys() <= _FAST_PATH_FIELDS:
            return False
        users, event_ids, pois = chunk.get_column("user"), chunk.get_column("id"), chunk.get_column("poi")
        zone = table.time_parser.zone
        try:
            self._validate_poi_rows(chunk)
            parse_id(min(users), "user")  # An empty id sorts first.
            parse_id(max(users, key=len), "user")
            parsed_times = map(
                parse_timestamp, chunk.get_column("time"), repeat(zone), repeat(table.time_parser.time_format)
            )
            _, timestamps_ms, utc_offsets_seconds = zip(*parsed_times, strict=True)
            if all(event_ids):
                parse_id(max(event_ids, key=len), "id")
            else:
                event_ids = list(map(resolve_event_id, event_ids, pois, timestamps_ms, repeat(())))
        except EventValidationError:
            return False
        if zone is None and "lat" in chunk.columns and 0 in utc_offsets_seconds:
            return False  # The coordinates may decide the zone.
        if (max_timestamp_ms := max(timestamps_ms)) > validator.now_ms + MAX_FUTURE_MS:
            return False
        validator.record_timestamp(max_timestamp_ms)
        self._append_columns(users, event_ids, pois, timestamps_ms, utc_offsets_seconds)
        return True

    def build_arrays(self) -> VisitArrays:
        """Sort the visits by time, apply the erasures, and keep the first visit per (user, event id)."""
        user_indices, timestamps_ms = np.asarray(self._user_indices), np.asarray(self._timestamps_ms)
        order = np.argsort(timestamps_ms, kind="stable")
        if self._erasure_cutoffs:
            cutoffs = [self._erasure_cutoffs.get(user, (MIN_SORT_KEY, 0)) for user in self._index_by_user]
            cutoff_ms, cutoff_rows = np.array(cutoffs).reshape(-1, 2).T
            is_earlier_row = np.arange(len(timestamps_ms)) < cutoff_rows[user_indices]
            is_erased = timestamps_ms < cutoff_ms[user_indices]
            is_erased |= (timestamps_ms == cutoff_ms[user_indices]) & is_earlier_row
            order = order[~is_erased[order]]
        order = order[np.sort(np.unique(np.asarray(self._event_hashes)[order], return_index=True)[1])]
        users, user_indices = _reindex_ids(list(self._index_by_user), user_indices[order])
        pois, poi_indices = _reindex_ids(list(self._index_by_poi), np.asarray(self._poi_indices)[order])
        return VisitArrays(
            users=users,
            pois=pois,
            user_indices=user_indices,
            poi_indices=poi_indices,
            timestamps_ms=timestamps_ms[order],
            utc_offsets_seconds=np.asarray(self._utc_offsets_seconds)[order],
        )

    def _append_columns(
        self,
        users: Sequence[str],
        event_ids: Sequence[str],
        pois: Sequence[str],
        timestamps_ms: Sequence[int],
        utc_offsets_seconds: Sequence[int],
    ) -> None:
        self._user_indices.fromlist(list(map(self._index_by_user.__getitem__, users)))
        self._poi_indices.fromlist(list(map(self._index_by_poi.__getitem__, pois)))
        self._event_hashes.fromlist(list(map(hash, zip(users, event_ids, strict=True))))
        self._timestamps_ms.fromlist(list(timestamps_ms))
        self._utc_offsets_seconds.fromlist(list(utc_offsets_seconds))

    def _validate_poi_rows(self, chunk: RowChunk) -> None:
        """Validate each new combination of `_POI_FIELDS` cells."""
        if new_rows := set(zip(*map(chunk.get_column, _POI_FIELDS), strict=True)) - self._validated_poi_rows:
            for poi, poi_categories, lat, lon in new_rows:
                parse_id(poi, "poi")
                parse_names(poi_categories, "poi_categories")
                parse_coordinates(lat, lon)
            if len(self._validated_poi_rows) < _MAX_CACHED_POI_ROWS:
                self._validated_poi_rows |= new_rows


def _reindex_ids(ids: list[str], indices: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the `ids` that occur in `indices`, in order of first occurrence, and the remapped `indices`.

    This makes the numbering independent of the order of the input rows and files.
    """
    first_occurrences = np.full(len(ids), len(indices))
    np.minimum.at(first_occurrences, indices, np.arange(len(indices)))
    order = np.argsort(first_occurrences)
    used_id_count = np.sum(first_occurrences < len(indices))
    return [ids[index] for index in order[:used_id_count]], np.argsort(order).astype(np.int32)[indices]
