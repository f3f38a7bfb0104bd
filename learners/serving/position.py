"""The effect of the user's present position on scores, as the likelihood term of Bayes' rule."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from trailcast.learners.catalog.arrays import to_cartesian_km
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.statistics import Coordinates
from trailcast.learners.kernels.jit import compile_kernel

HALF_WEIGHT_KM = 0.5
_DISTANCE_EXPONENT = 6
_DISTANT_WEIGHT = 0.001
"""The user may be about to travel, so no POI's weight is lower. It also applies to POIs without coordinates."""


@compile_kernel
def measure_distances_km(pois: np.ndarray, rows: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """Return the chord length from the Earth-centered `xyz` to each of `rows`, or infinity without coordinates."""
    distances_km = np.full(len(rows), np.inf, np.float32)
    for index, row in enumerate(rows):
        poi = pois[row]
        if poi.located:
            x, y, z = poi.xyz[0] - xyz[0], poi.xyz[1] - xyz[1], poi.xyz[2] - xyz[2]
            distances_km[index] = np.sqrt(x * x + y * y + z * z)
    return distances_km


def compute_distances_km(catalog: Catalog, rows: np.ndarray, position: Coordinates) -> np.ndarray:
    """Return the distance from `position` to each of the catalog `rows`, or infinity without coordinates."""
    return measure_distances_km(catalog.arrays.pois, rows, np.array(to_cartesian_km(*position), np.float32))


@register_jitable
def compute_nearby_weight(distance_km: Any) -> Any:
    """Return the part of the position weight that falls with `distance_km`, a number or an array."""
    return 1 / (1 + np.square(distance_km / HALF_WEIGHT_KM) ** (_DISTANCE_EXPONENT // 2))


def compute_position_weights(catalog: Catalog, rows: np.ndarray, position: Coordinates) -> np.ndarray:
    """Return the relative likelihood that a user is at `position` before visiting each of `rows`."""
    return compute_nearby_weight(compute_distances_km(catalog, rows, position)) + np.float32(_DISTANT_WEIGHT)


def select_nearby_rows(catalog: Catalog, rows: np.ndarray, position: Coordinates, count: int) -> np.ndarray:
    """Return the `count` of `rows` with the highest product of position weight and the root of the visitor count."""
    if len(rows) <= count:
        return rows
    weights = compute_nearby_weight(compute_distances_km(catalog, rows, position))
    return rows[np.argpartition(-weights * np.sqrt(catalog.arrays.pois["visitor_count"][rows] + 1), count)[:count]]


def apply_position(catalog: Catalog, rows: np.ndarray, scores: np.ndarray, position: Coordinates) -> np.ndarray:
    """Condition `scores`, the probabilities of `rows` and last of all other POIs, on `position`."""
    weighted_scores = scores * np.append(compute_position_weights(catalog, rows, position), np.float32(_DISTANT_WEIGHT))
    return weighted_scores / weighted_scores.sum()
