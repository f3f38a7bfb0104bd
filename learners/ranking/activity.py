"""How active a POI is at the time of a query. All times are on the traffic clock, whose table is `day_starts`."""

import math
from typing import Any

import numpy as np

from trailcast.learners.catalog.arrays import CELL_CAPACITY, CELL_DEGREES, CatalogArrays, compute_cell_key
from trailcast.learners.catalog.statistics import SLOW_DECAY_SECONDS
from trailcast.learners.catalog.traffic_clock import get_traffic_seconds
from trailcast.learners.kernels.hash_index import find_key_index
from trailcast.learners.kernels.jit import compile_inline_kernel, compile_kernel_without_refcount

_UNVISITED_GRAVITY_MASS = 0.3  # A POI with a single recent visit has 0.7.


@compile_kernel_without_refcount
def estimate_current_time(catalog: CatalogArrays, visits: np.ndarray) -> float:
    """Return the later of the user's last visit and the confirmed visits to the popular POIs of that area.

    An area whose traffic is older than that of the rest of the site, as during a backfill, thus has its own time.
    `visits` is a result of `resolve_visits`.
    """
    utc_seconds, entries = 0.0, catalog.popular[:CELL_CAPACITY]
    if len(visits):
        utc_seconds, poi = np.float64(visits[-1].seconds), catalog.pois[visits[-1].row]
        if poi.located:
            cell_key = compute_cell_key(len(CELL_DEGREES) - 1, poi.lat, poi.lon)
            entries = catalog.cells[max(find_key_index(catalog.cell_hash_index, catalog.cell_keys, cell_key), 0)]
    for entry in entries:
        if entry.popularity:
            utc_seconds = max(utc_seconds, catalog.pois[entry.row].confirmed_visit_seconds)
    return get_traffic_seconds(catalog.day_starts, utc_seconds)


@compile_inline_kernel
def compute_inactive_seconds(day_starts: np.ndarray, poi: np.void, current_time: float) -> float:
    """Return the time from the last visit to `poi` until `current_time`, or 0 if that visit is later."""
    return max(current_time - get_traffic_seconds(day_starts, poi["last_visit_seconds"]), 0.0)


@compile_inline_kernel
def decay_visit_count(count: Any, inactive_seconds: Any, decay_seconds: float) -> Any:
    """Age a decayed `count` by `inactive_seconds`. Both are scalars or SIMD vectors."""
    divisor = 1 + inactive_seconds * (1 / decay_seconds)
    return count / (divisor * divisor)


@compile_inline_kernel
def estimate_gravity_mass(decayed_count: Any, visitor_count: Any, visit_count: Any) -> Any:
    """Return a POI's mass in a gravity model of first visits. The counts are scalars or SIMD vectors."""
    mass = visitor_count * math.sqrt(decayed_count / (visit_count + 1))
    return mass * (visit_count > 0) + _UNVISITED_GRAVITY_MASS * (visit_count == 0)


@compile_inline_kernel
def compute_decayed_visit_count(day_starts: np.ndarray, poi: np.void, current_time: float) -> float:
    """Return the slowly decayed visit count of `poi`, aged to `current_time`."""
    inactive_seconds = compute_inactive_seconds(day_starts, poi, current_time)
    return decay_visit_count(poi["slow_decayed_count"], inactive_seconds, SLOW_DECAY_SECONDS)


@compile_inline_kernel
def compute_gravity_mass(day_starts: np.ndarray, poi: np.void, current_time: float) -> float:
    """Return `estimate_gravity_mass` for `poi` at `current_time`. It grows with the number of recent visitors."""
    decayed_count = compute_decayed_visit_count(day_starts, poi, current_time)
    return estimate_gravity_mass(decayed_count, poi["visitor_count"], poi["visit_count"])
