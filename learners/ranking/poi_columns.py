"""The catalog fields of up to `SIMD_WIDTH` POIs as float32 columns, so that SIMD vectors span POIs."""

import math
from enum import IntEnum
from typing import Any

import numpy as np

from trailcast.learners.catalog.arrays import CatalogArrays
from trailcast.learners.catalog.statistics import SLOW_DECAY_SECONDS
from trailcast.learners.kernels.jit import compile_inline_kernel
from trailcast.learners.kernels.matrix_access import load_vector
from trailcast.learners.ranking.activity import compute_inactive_seconds, decay_visit_count, estimate_gravity_mass


class PoiColumn(IntEnum):
    """The rows of the matrix of `store_poi_columns`."""

    X = 0
    Y = 1
    Z = 2
    LOCATED = 3
    INACTIVE_SECONDS = 4
    SLOW_DECAYED_COUNT = 5  # At the POI's last visit.
    VISITORS = 6
    VISITS = 7


POI_COLUMN_COUNT = len(PoiColumn)


@compile_inline_kernel
def store_poi_columns(
    catalog: CatalogArrays, poi: np.void, current_time: float, columns: np.ndarray, element: int
) -> None:
    """Write the catalog record `poi` to `columns[PoiColumn, element]`."""
    xyz = poi["xyz"]
    columns[PoiColumn.X, element], columns[PoiColumn.Y, element], columns[PoiColumn.Z, element] = xyz[0], xyz[1], xyz[2]
    columns[PoiColumn.LOCATED, element] = poi["located"]
    columns[PoiColumn.INACTIVE_SECONDS, element] = compute_inactive_seconds(catalog.day_starts, poi, current_time)
    columns[PoiColumn.SLOW_DECAYED_COUNT, element] = poi["slow_decayed_count"]
    columns[PoiColumn.VISITORS, element], columns[PoiColumn.VISITS, element] = poi["visitor_count"], poi["visit_count"]


@compile_inline_kernel
def compute_decayed_counts(columns: np.ndarray) -> Any:
    """Return each POI's slowly decayed visit count at the current time."""
    counts = load_vector(columns, PoiColumn.SLOW_DECAYED_COUNT, 0)
    return decay_visit_count(counts, load_vector(columns, PoiColumn.INACTIVE_SECONDS, 0), SLOW_DECAY_SECONDS)


@compile_inline_kernel
def compute_gravity_masses(columns: np.ndarray) -> Any:
    visitors, visits = load_vector(columns, PoiColumn.VISITORS, 0), load_vector(columns, PoiColumn.VISITS, 0)
    return estimate_gravity_mass(compute_decayed_counts(columns), visitors, visits)


@compile_inline_kernel
def compute_squared_km(columns: np.ndarray, x: float, y: float, z: float) -> Any:
    """Return each POI's squared distance from a point in Earth-centered coordinates, located or not."""
    dx, dy = load_vector(columns, PoiColumn.X, 0) - x, load_vector(columns, PoiColumn.Y, 0) - y
    dz = load_vector(columns, PoiColumn.Z, 0) - z
    return dx * dx + dy * dy + dz * dz


@compile_inline_kernel
def measure_distances_km(columns: np.ndarray, origin: np.void) -> tuple[Any, Any]:
    """Return each POI's distance from the catalog record `origin`, or 0 if it is unknown, and 1 if it is known."""
    is_known = load_vector(columns, PoiColumn.LOCATED, 0) * np.float32(origin["located"])
    xyz = origin["xyz"]
    return is_known * math.sqrt(compute_squared_km(columns, xyz[0], xyz[1], xyz[2])), is_known


@compile_inline_kernel
def compute_proximities(columns: np.ndarray, origin: np.void) -> Any:
    """Return the gravity model's distance factor. An unknown distance from `origin` counts as 10 km."""
    distances_km, is_known = measure_distances_km(columns, origin)
    return 1 / (0.3 + distances_km + 10 * (1 - is_known))
