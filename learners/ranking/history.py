"""A user's history, resolved against the catalog."""

import numpy as np

from trailcast.learners.catalog.arrays import CatalogArrays, find_poi_row
from trailcast.learners.catalog.traffic_clock import get_traffic_seconds
from trailcast.learners.core.visit_records import APP_SLOTS
from trailcast.learners.kernels.hash_index import allocate_hash_index, find_key_index, find_slot
from trailcast.learners.kernels.jit import compile_internal_kernel, compile_kernel, compile_kernel_without_refcount
from trailcast.learners.ranking.time_kernels import SECONDS_PER_WEEK

_MIN_OUTAGE_SECONDS = 4 * SECONDS_PER_WEEK
RESOLVED_VISIT_DTYPE = np.dtype(
    [
        ("user_poi_index", "i4"),  # The index among the user's POIs, which are ordered by first visit.
        ("row", "i4"),  # The POI's row in the catalog.
        ("seconds", "i8"),  # UTC.
        ("local", "i8"),  # Local time in seconds.
        ("apps", "u4", APP_SLOTS),  # App category keys, padded with zeros.
    ]
)


@compile_kernel_without_refcount
def _remove_outages(day_starts: np.ndarray, visits: np.ndarray) -> None:
    """Move `visits` forward over each long interval in which the site had no traffic, by whole weeks.

    History that was imported long before live traffic began then counts as recent, with its weekdays and hours.
    """
    shift_seconds = 0
    for index in range(len(visits) - 2, -1, -1):
        start_seconds, stop_seconds = visits[index].seconds, visits[index + 1].seconds - shift_seconds
        if stop_seconds - start_seconds >= _MIN_OUTAGE_SECONDS:
            traffic_seconds = get_traffic_seconds(day_starts, stop_seconds) - get_traffic_seconds(
                day_starts, start_seconds
            )
            outage_seconds = stop_seconds - start_seconds - traffic_seconds
            if outage_seconds >= _MIN_OUTAGE_SECONDS:
                week_count = min(
                    round(outage_seconds / SECONDS_PER_WEEK), (stop_seconds - start_seconds) // SECONDS_PER_WEEK
                )
                shift_seconds += week_count * SECONDS_PER_WEEK
        visits[index].seconds += shift_seconds
        visits[index].local += shift_seconds


@compile_internal_kernel
def fill_resolved_visits(
    catalog: CatalogArrays,
    history: np.ndarray,
    hash_index: np.ndarray,
    keys: np.ndarray,
    visits: np.ndarray,
    user_rows: np.ndarray,
) -> tuple[int, int]:
    """Write the results of `resolve_visits` to the start of `visits` and `user_rows`, and return their lengths.

    `hash_index` must be empty. It and `keys` are overwritten.
    """
    visit_count = poi_count = max_gap_seconds = 0
    previous_seconds = 2**32
    for index in range(len(history)):
        record = history[index]
        poi_index = find_key_index(hash_index, keys, record.poi)
        if poi_index < 0:
            row = find_poi_row(catalog, record.poi)
            if row < 0:
                continue
            slot = find_slot(hash_index, keys, catalog.keys[row])
            if hash_index[slot] < 0:
                hash_index[slot], keys[poi_count], user_rows[poi_count] = poi_count, catalog.keys[row], row
                poi_count += 1
            poi_index = hash_index[slot]
        visit, seconds = visits[np.uint64(visit_count)], np.int64(record.seconds)
        visit.user_poi_index, visit.row = poi_index, user_rows[poi_index]
        visit.seconds, visit.local = seconds, seconds + record.offset
        for i in range(APP_SLOTS):
            visit.apps[i] = record.apps[i]
        max_gap_seconds, previous_seconds = max(max_gap_seconds, seconds - previous_seconds), seconds  # type: ignore[assignment]
        visit_count += 1
    if max_gap_seconds >= _MIN_OUTAGE_SECONDS:
        _remove_outages(catalog.day_starts, visits[:visit_count])
    return visit_count, poi_count


@compile_kernel
def resolve_visits(catalog: CatalogArrays, history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `history` as `RESOLVED_VISIT_DTYPE`, and the catalog rows of the user's POIs.

    Unknown POIs are skipped, and merged POIs are replaced. Only the last visit is certain to keep its true time.
    """
    visits, user_rows = np.empty(len(history), RESOLVED_VISIT_DTYPE), np.empty(len(history), np.int64)
    keys, hash_index = np.empty(len(history), np.int64), allocate_hash_index(len(history))
    visit_count, poi_count = fill_resolved_visits(catalog, history, hash_index, keys, visits, user_rows)
    return visits[:visit_count], user_rows[:poi_count]
