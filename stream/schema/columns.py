"""Mapping of input columns and JSON keys to event fields."""

import re
from collections.abc import Iterable, Sequence

# Space-separated column names per field, by descending priority. Matching ignores case, spaces and punctuation.
COLUMN_ALIASES = {
    "type": "type",
    "id": "id visit_id checkin_id event_id",
    "user": "user user_id uid user_name customer_id customer member_id visitor_id person_id device_id",
    "poi": "poi poi_id venue_id place_id location_id loc_id spot_id fsq_id fsq_place_id business_id item_id store_id "
    "venue place location",
    "time": "time timestamp datetime checkin_time visit_time event_time visited_at checked_in_at started_at start_time "
    "arrival_time arrived_at local_time tracked_at recorded_at ts created_at start",
    "end": "end end_time ended_at finished_at departure_time departed_at left_at checkout_time checked_out_at "
    "exit_time end_timestamp",
    "utc_time": "utc_time utc_timestamp time_utc timestamp_utc datetime_utc utc",
    "date": "date visit_date checkin_date",
    "timezone": "timezone tz timezone_offset utc_offset tz_offset",
    "name": "name poi_name venue_name place_name location_name title",
    "poi_categories": "poi_categories poi_category poi_catname venue_category_name venue_category venue_categories "
    "place_category category_name categories category",
    "app_categories": "app_categories app_category",
    "lat": "lat latitude",
    "lon": "lon longitude lng long",
    "accuracy": "accuracy horizontal_accuracy gps_accuracy accuracy_m accuracy_meters",
    **{field: field for field in ("hidden", "visibility", "tags", "opening_hours", "radius", "deleted")},
    **{field: field for field in ("ids", "from", "to", "into")},
}
TIME_FIELDS = frozenset({"time", "utc_time"})

_ALIAS_PAIRS = [(field, alias) for field, aliases in COLUMN_ALIASES.items() for alias in aliases.split()]


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, with letters and digits only."""
    return re.sub(r"[\W_]+", "", name.casefold())


def match_columns(column_names: Sequence[str], column_pairs: Iterable[tuple[str, str]] = ()) -> dict[str, int]:
    """Return the index into `column_names` of each field that is present.

    The explicit (field, column name) `column_pairs` take precedence over `COLUMN_ALIASES`.

    >>> match_columns(["Member", "Venue ID", "Timestamp"], [("user", "member")])
    {'user': 0, 'poi': 1, 'time': 2}
    """
    # Later entries overwrite earlier ones, so exact names and the first of duplicate columns take precedence.
    reversed_columns = list(enumerate(column_names))[::-1]
    index_by_name = {key: index for index, name in reversed_columns if (key := normalize_column_name(name))}
    index_by_name |= {name: index for index, name in reversed_columns if name}

    column_indices: dict[str, int] = {}
    explicit_fields: set[str] = set()
    parent_indices = set()  # An object that contains a mapped path is not a field itself.
    for field, name in column_pairs:
        parent_indices.add(index_by_name.get(name.partition(".")[0]) if "." in name else None)
        index = index_by_name.get(name, index_by_name.get(normalize_column_name(name)))
        if field not in explicit_fields and (index is not None or not name):
            explicit_fields |= TIME_FIELDS if field in TIME_FIELDS else {field}
            if index is not None:
                column_indices[field] = index
    for field, alias in _ALIAS_PAIRS:
        index = index_by_name.get(alias, index_by_name.get(alias.replace("_", "")))
        if (
            field not in explicit_fields
            and index is not None
            and index not in (*column_indices.values(), *parent_indices)
        ):
            column_indices.setdefault(field, index)

    if column_indices.keys() >= TIME_FIELDS:
        del column_indices["time" if "timezone" in column_indices else "utc_time"]
    return column_indices
