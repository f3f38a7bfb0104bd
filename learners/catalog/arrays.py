"""The catalog as arrays for kernels: one record per POI, and popularity lists, overall and by grid cell."""

from math import cos, floor, log, radians, sin
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from trailcast.learners.catalog.statistics import (
    SLOW_DECAY_SECONDS,
)
from trailcast.learners.catalog.traffic_clock import get_traffic_seconds
from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.hash_index import find_key_index, find_slot
from trailcast.learners.kernels.jit import compile_kernel, compile_kernel_without_refcount
from trailcast.learners.kernels.top_k import select_top_k

EARTH_RADIUS_KM = 6371.0
CATEGORY_SLOTS = 4
SUCCESSOR_SLOTS = 32
CELL_DEGREES = (0.004, 0.016, 0.064, 0.256)  # The side of a cell at each grid level.
CELL_CAPACITY = 12
POPULAR_CAPACITY = 128
_MAX_MERGE_DEPTH = 16

SUCCESSOR_DTYPE = np.dtype([("key", "i8"), ("count", "f4")])
POI_DTYPE = np.dtype(
    [
        ("public", "?"),
        ("hidden", "?"),
        ("located", "?"),
        ("xyz", "f4", 3),  # Earth-centered coordinates in km, so that distances need no trigonometry.
        ("last_visit_seconds", "f8"),  # UTC. Days without other users' traffic are ignored.
        ("slow_decayed_count", "f4"),  # This and the next: decayed to the last visit, on the traffic clock.
        ("fast_decayed_count", "f4"),
        ("visitor_count", "f4"),
        ("visit_count", "f4"),
        ("categories", "i4", CATEGORY_SLOTS),  # Indices in the catalog's vocabulary, padded with zeros.
        ("first_visit_seconds", "f8"),
        ("confirmed_visit_seconds", "f8"),  # The latest time that one user's visits cannot have produced, or 0.
        ("merged_key", "i8"),  # The POI that replaces this one, or 0.
        ("lat", "f4"),
        ("lon", "f4"),
        ("weekend_count", "f4"),
        ("transition_count", "f4"),
        ("week_decayed_count", "f4"),  # This and the next: as `slow_decayed_count`.
        ("quarter_decayed_count", "f4"),
        ("hourly_counts", "f4", 24),
        ("successor_start", "i4"),
        ("successor_count", "i4"),
    ],
    align=True,
)
POPULARITY_ENTRY_DTYPE = np.dtype([("row", "i4"), ("popularity", "f4")])
"""An entry of a popularity list. The score is the log of the decayed count plus a time term, so it needs no aging."""


class CatalogArrays(NamedTuple):
    """All POIs. `keys` and `pois` have the same rows, as do `cell_keys` and `cells`. A free POI row has the key 0.

    Cell row 0 is unused: `cell_keys[0]` holds the number of cells in use.
    `day_starts` is the traffic clock.
    """

    hash_index: np.ndarray
    keys: np.ndarray
    pois: np.ndarray
    cell_hash_index: np.ndarray
    cell_keys: np.ndarray
    cells: np.ndarray
    popular: np.ndarray
    day_starts: np.ndarray
    successors: np.ndarray


@register_jitable
def to_cartesian_km(lat: float, lon: float) -> tuple[float, float, float]:
    """Convert `lat` and `lon`, in degrees, to Earth-centered coordinates in km."""
    parallel_radius_km = EARTH_RADIUS_KM * cos(radians(lat))
    return (
        parallel_radius_km * cos(radians(lon)),
        parallel_radius_km * sin(radians(lon)),
        EARTH_RADIUS_KM * sin(radians(lat)),
    )


@compile_kernel_without_refcount
def compute_distance_km(a: np.void, b: np.void) -> float:
    """Return the chord length in km between the POI records `a` and `b`, which must both be located."""
    x, y, z = a["xyz"][0] - b["xyz"][0], a["xyz"][1] - b["xyz"][1], a["xyz"][2] - b["xyz"][2]
    return np.sqrt(x * x + y * y + z * z)


@compile_kernel_without_refcount
def get_successor_range(catalog: CatalogArrays, row: int) -> tuple[int, int]:
    """Return the start and stop index in `catalog.successors` of the POIs that follow `row`, by descending count."""
    start = to_int(catalog.pois[row].successor_start)
    return start, start + catalog.pois[row].successor_count


@compile_kernel_without_refcount
def compute_cell_key(level: int, lat: float, lon: float) -> int:
    """Return the key of the grid cell that contains (`lat`, `lon`) at `level`, an index into `CELL_DEGREES`."""
    cell_degrees = CELL_DEGREES[level]
    return (level + 1 << 48) + (floor((lat + 91) / cell_degrees) << 24) + floor((lon + 181) / cell_degrees)


@compile_kernel_without_refcount
def _update_popularity_list(entries: np.ndarray, row: int, popularity: float) -> None:
    """Keep `entries` sorted by descending popularity: move `row` within it, or let it replace the last entry."""
    index = 0
    while index < len(entries) - 1 and entries[index].popularity and entries[index].row != row:
        index += 1
    if entries[index].row != row and entries[index].popularity >= popularity:
        return
    while index and entries[index - 1].popularity < popularity:
        entries[index] = entries[index - 1]
        index -= 1
    while index < len(entries) - 1 and entries[index + 1].popularity > popularity:
        entries[index] = entries[index + 1]
        index += 1
    entries[index].row, entries[index].popularity = row, popularity


@compile_kernel_without_refcount
def compute_popularity(catalog: CatalogArrays, row: int) -> np.floating:
    """Return the score of `row` in the popularity lists, which is at least 1."""
    poi = catalog.pois[row]
    last_visit_time = get_traffic_seconds(catalog.day_starts, poi.last_visit_seconds)
    return np.float32(1 + log(1 + poi.slow_decayed_count) + last_visit_time / SLOW_DECAY_SECONDS)


@compile_kernel
def select_popular_rows(catalog: CatalogArrays, rows: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` of `rows` with the highest decayed visit counts, in descending order."""
    scores = np.empty(len(rows), np.float32)
    for index, row in enumerate(rows):
        scores[index] = compute_popularity(catalog, row)
    return rows[select_top_k(scores, min(count, len(rows)))]


@compile_kernel_without_refcount
def find_poi_row(catalog: CatalogArrays, key: int) -> int:
    """Return the row of the POI `key`, or of the POI that it was merged into. -1 if that POI is unknown."""
    for _ in range(_MAX_MERGE_DEPTH):
        row = find_key_index(catalog.hash_index, catalog.keys, key)
        if row < 0 or not catalog.pois[row].merged_key:
            return row
        key = catalog.pois[row].merged_key
    return -1


@compile_kernel
def find_poi_rows(catalog: CatalogArrays, keys: np.ndarray) -> np.ndarray:
    """Apply `find_poi_row` to each of `keys`."""
    rows = np.empty(len(keys), np.int64)
    for index, key in enumerate(keys):
        rows[index] = find_poi_row(catalog, key)
    return rows


@compile_kernel_without_refcount
def update_popularity_lists(catalog: CatalogArrays, row: int, popularity: float) -> None:
    """Enter the public POI `row` in the lists of the site and of its cells. Each level must have a free cell."""
    poi, hash_index, keys = catalog.pois[row], catalog.cell_hash_index, catalog.cell_keys
    _update_popularity_list(catalog.popular, row, popularity)
    for level in range(len(CELL_DEGREES) if poi.located else 0):
        key = compute_cell_key(level, poi.lat, poi.lon)
        slot = find_slot(hash_index, keys, key)
        if hash_index[slot] < 0:
            keys[0] += 1
            hash_index[slot], keys[keys[0]] = keys[0], key
        _update_popularity_list(catalog.cells[hash_index[slot]], row, popularity)
