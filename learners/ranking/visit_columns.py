"""A user's resolved visits as float32 columns, relative to the latest visit, so that SIMD vectors span visits."""

from enum import IntEnum
from typing import Any

import numpy as np

from trailcast.learners.catalog.arrays import compute_distance_km
from trailcast.learners.core.local_time import SECONDS_PER_HOUR
from trailcast.learners.core.visit_records import APP_SLOTS
from trailcast.learners.kernels.jit import (
    compile_inline_kernel,
    compile_internal_kernel,
)
from trailcast.learners.kernels.matrix_access import load_vector

SESSION_GAP_SECONDS = 6 * SECONDS_PER_HOUR  # A longer interval between two visits starts a new session.
NEVER = -1e12
"""The `EARLIER_OFFSET` of a first visit."""
PADDING = 2
"""The index of the first visit in a column, so that the two visits before any visit can be loaded."""
_MIN_DECAYED_WEIGHT = np.float32(1e-9)  # Avoids subnormal numbers, which are slow.


class VisitColumn(IntEnum):
    """The rows of the matrix of `fill_visit_columns`. A visit's *origin* is the visit before it."""

    POI = 0  # The index among the user's POIs.
    AGE = 1  # Seconds until the latest visit.
    OFFSET = 2  # Local time minus that of the latest visit.
    EARLIER_OFFSET = 3  # That of the previous visit to the same POI, or `NEVER`.
    GAP = 4  # Seconds since the origin.
    SQUARED_KM = 5  # From the origin, or 0 if that distance is unknown.
    ORIGIN_PROXIMITY = 6  # This and the next two: the similarity of the origin to the latest visit.
    ORIGIN_SAME_CATEGORY = 7
    ORIGIN_APP_OVERLAP = 8
    AFTER_CURRENT = 9  # This and the next: decayed since the last departure from the latest and the previous POI.
    AFTER_PREVIOUS = 10


class _PoiColumn(IntEnum):
    PROXIMITY = 0
    SAME_CATEGORY = 1
    LAST_OFFSET = 2


VISIT_COLUMN_COUNT = len(VisitColumn)


@compile_inline_kernel
def load_visit_column(columns: np.ndarray, column: int, visit_index: int) -> Any:
    """Return a SIMD vector of `column` from `visit_index` on. It is finite but arbitrary outside the history."""
    return load_vector(columns, column, visit_index + PADDING)


@compile_inline_kernel
def _compute_app_overlap(a: np.void, b: np.void) -> np.floating:
    """Return the squared Dice coefficient of the app categories of the visits `a` and `b`, which must have one."""
    common_count = total_count = 0
    for i in range(APP_SLOTS):
        key = a["apps"][i]
        total_count += (key != 0) + (b["apps"][i] != 0)
        for j in range(APP_SLOTS):
            common_count += (key != 0) & (key == b["apps"][j])
    coefficient = np.float32(2 * common_count) / np.float32(total_count)
    return coefficient * coefficient


@compile_internal_kernel
def fill_visit_columns(
    pois: np.ndarray, visits: np.ndarray, user_rows: np.ndarray, poi_columns: np.ndarray, columns: np.ndarray
) -> None:
    """Write `visits`, which must not be empty, to `columns[VisitColumn, PADDING + visit]`.

    `poi_columns` is overwritten. It needs a row for each of `user_rows`.
    """
    current, current_poi = visits[-1], pois[visits[-1].row]
    current_index, current_seconds, current_local = current.user_poi_index, current.seconds, current.local
    previous_index = visits[-2].user_poi_index if len(visits) > 1 else -1
    for index in range(len(user_rows)):
        poi = pois[user_rows[index]]
        proximity = 1 / (1 + 4 * compute_distance_km(current_poi, poi) ** 2)
        is_located = current_poi.located & poi.located
        poi_columns[index, _PoiColumn.PROXIMITY] = proximity if is_located else np.float64(index == current_index)
        poi_columns[index, _PoiColumn.SAME_CATEGORY] = (current_poi.categories[0] != 0) & (
            poi.categories[0] == current_poi.categories[0]
        )
        poi_columns[index, _PoiColumn.LAST_OFFSET] = NEVER
    after_current = after_previous = np.float32(0)
    for j in range(len(visits)):
        visit, origin, k = visits[j], visits[max(j - 1, 0)], np.uint64(j + PADDING)
        poi_index, origin_index = np.uint32(visit.user_poi_index), np.uint32(origin.user_poi_index)
        offset, gap_seconds = np.float32(visit.local - current_local), visit.seconds - origin.seconds
        age_seconds, poi, origin_poi = current_seconds - visit.seconds, pois[np.uint32(visit.row)], pois[origin.row]
        x, y, z = poi.xyz[0] - origin_poi.xyz[0], poi.xyz[1] - origin_poi.xyz[1], poi.xyz[2] - origin_poi.xyz[2]
        squared_km = (x * x + y * y + z * z) * np.float32(poi.located & origin_poi.located)
        decay = np.float32(0.2) + np.float32(0.4) * np.float32(gap_seconds < SESSION_GAP_SECONDS)
        after_current = max(after_current * decay, np.float32((origin_index == current_index) & (j > 0)))
        after_previous = max(after_previous * decay, np.float32((origin_index == previous_index) & (j > 0)))
        after_current, after_previous = after_current + _MIN_DECAYED_WEIGHT, after_previous + _MIN_DECAYED_WEIGHT
        columns[VisitColumn.POI, k], columns[VisitColumn.AGE, k] = poi_index, max(age_seconds, 0)
        columns[VisitColumn.OFFSET, k], columns[VisitColumn.GAP, k] = offset, gap_seconds
        columns[VisitColumn.EARLIER_OFFSET, k] = poi_columns[poi_index, _PoiColumn.LAST_OFFSET]
        poi_columns[poi_index, _PoiColumn.LAST_OFFSET] = offset
        columns[VisitColumn.SQUARED_KM, k] = squared_km
        columns[VisitColumn.ORIGIN_PROXIMITY, k] = poi_columns[origin_index, _PoiColumn.PROXIMITY]
        columns[VisitColumn.ORIGIN_SAME_CATEGORY, k] = poi_columns[origin_index, _PoiColumn.SAME_CATEGORY]
        columns[VisitColumn.AFTER_CURRENT, k], columns[VisitColumn.AFTER_PREVIOUS, k] = after_current, after_previous
    for j in range(1, len(visits) if current.apps[0] else 0):
        columns[VisitColumn.ORIGIN_APP_OVERLAP, j + PADDING] = _compute_app_overlap(visits[j - 1], current)
