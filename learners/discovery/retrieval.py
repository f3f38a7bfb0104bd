"""Retrieval of unvisited public POIs. Its cost does not depend on the size of the catalog."""

from typing import NamedTuple

import numpy as np

from trailcast.learners.catalog.arrays import (
    CELL_CAPACITY,
    CELL_DEGREES,
    POPULAR_CAPACITY,
    SUCCESSOR_SLOTS,
    CatalogArrays,
    compute_cell_key,
    find_poi_rows,
    get_successor_range,
)
from trailcast.learners.kernels.hash_index import allocate_hash_index, build_hash_index, find_key_index, find_slot
from trailcast.learners.kernels.jit import compile_kernel, compile_kernel_without_refcount
from trailcast.learners.kernels.top_k import mark_top_k, select_top_k
from trailcast.learners.ranking.activity import compute_gravity_mass, estimate_current_time
from trailcast.learners.ranking.features import Feature
from trailcast.learners.ranking.history import resolve_visits

CANDIDATE_COUNT = 96
REFERENCE_POI_COUNT = 32
_AREA_COUNT = 6  # The number of reference POIs whose surrounding grid cells are searched.
_MAX_POOL_SIZE = (
    REFERENCE_POI_COUNT * SUCCESSOR_SLOTS + _AREA_COUNT * 4 * len(CELL_DEGREES) * CELL_CAPACITY + POPULAR_CAPACITY
)


class ReferencePois(NamedTuple):
    """The catalog rows of the POIs that represent a user's area and taste, the latest first, and their weights."""

    rows: np.ndarray
    weights: np.ndarray


class _Pool(NamedTuple):
    """A set of POI keys, of which the first are the visited ones. `size` has one element."""

    hash_index: np.ndarray
    keys: np.ndarray
    transition_scores: np.ndarray
    size: np.ndarray


@compile_kernel
def select_reference_pois(visits: np.ndarray, user_rows: np.ndarray) -> ReferencePois:
    """Return the user's most recent and frequent POIs. A weight grows slowly with repeated visits."""
    weights = np.zeros(len(user_rows), np.float32)
    for index in range(len(visits)):
        weights[visits[index].user_poi_index] += 1 / (1 + (len(visits) - 1 - index) / 20)
    current_weight, weights[visits[-1].user_poi_index] = weights[visits[-1].user_poi_index], np.inf
    indices = select_top_k(weights, REFERENCE_POI_COUNT)
    weights[indices[0]] = current_weight
    reference_weights = np.sqrt(weights[indices])
    return ReferencePois(user_rows[indices], reference_weights / reference_weights.sum())


@compile_kernel
def compute_squared_distances(pois: np.ndarray, reference_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the squared distance in km² [reference, row]. An unknown distance counts as 10 km."""
    xyz, squared_distances = (
        np.empty((4, len(rows)), np.float32),
        np.empty((len(reference_rows), len(rows)), np.float32),
    )
    for index, row in enumerate(rows):
        xyz[0, index], xyz[1, index], xyz[2, index] = pois[row].xyz[0], pois[row].xyz[1], pois[row].xyz[2]
        xyz[3, index] = pois[row].located
    for reference, row in enumerate(reference_rows):
        x, y, z, is_located = pois[row].xyz[0], pois[row].xyz[1], pois[row].xyz[2], np.float32(pois[row].located)
        for index in range(len(rows)):
            squared_km = (xyz[0, index] - x) ** 2 + (xyz[1, index] - y) ** 2 + (xyz[2, index] - z) ** 2
            squared_distances[reference, index] = squared_km if is_located * xyz[3, index] else np.float32(100)
    return squared_distances


@compile_kernel_without_refcount
def _add_key(pool: _Pool, key: int, transition_score: float) -> None:
    slot = find_slot(pool.hash_index, pool.keys, key)
    if pool.hash_index[slot] < 0:
        pool.hash_index[slot], pool.keys[pool.size[0]] = pool.size[0], key
        pool.size[0] += 1
    pool.transition_scores[pool.hash_index[slot]] += transition_score


@compile_kernel_without_refcount
def _add_list(catalog: CatalogArrays, pool: _Pool, entries: np.ndarray) -> None:
    for entry in entries:
        if entry.popularity:
            _add_key(pool, catalog.keys[entry.row], 0.0)


@compile_kernel_without_refcount
def _fill_pool(catalog: CatalogArrays, references: ReferencePois, pool: _Pool) -> None:
    """Add the successors of `references`, the popular POIs of the grid cells around the first, and of the site."""
    for reference, row in enumerate(references.rows):
        poi = catalog.pois[row]
        weight = (references.weights[reference] + 0.5 * (reference == 0)) / (poi.transition_count + 4)
        start, stop = get_successor_range(catalog, row)
        for slot in range(start, stop):
            _add_key(pool, catalog.successors[slot].key, weight * catalog.successors[slot].count)
        for level in range(len(CELL_DEGREES) if reference < _AREA_COUNT and poi.located else 0):
            for corner in range(4):
                lat = poi.lat + (corner // 2 - 0.5) * CELL_DEGREES[level]
                lon = poi.lon + (corner % 2 - 0.5) * CELL_DEGREES[level]
                cell = find_key_index(catalog.cell_hash_index, catalog.cell_keys, compute_cell_key(level, lat, lon))
                if cell > 0:
                    _add_list(catalog, pool, catalog.cells[cell])
    _add_list(catalog, pool, catalog.popular)


@compile_kernel
def retrieve_new_rows(catalog: CatalogArrays, history: np.ndarray, visited_keys: np.ndarray, count: int) -> np.ndarray:
    """Return the catalog rows of up to `count` public POIs that are neither in `history` nor in `visited_keys`.

    They have the highest sum of three normalized scores: popularity near the latest visit, popularity near the
    reference POIs, and all users' transitions from those.
    """
    visits, user_rows = resolve_visits(catalog, history)
    if not len(visits):
        return user_rows
    references, capacity = select_reference_pois(visits, user_rows), len(user_rows) + len(visited_keys) + _MAX_POOL_SIZE
    keys, transition_scores = np.empty(capacity, np.int64), np.zeros(capacity, np.float32)
    pool = _Pool(allocate_hash_index(capacity), keys, transition_scores, np.zeros(1, np.int64))
    for key in np.concatenate((catalog.keys[user_rows], visited_keys)):
        _add_key(pool, key, 0.0)
    visited_count, row_count = pool.size[0], 0
    _fill_pool(catalog, references, pool)
    rows, masses = np.empty(pool.size[0], np.int64), np.empty(pool.size[0], np.float32)
    current_time = estimate_current_time(catalog, visits)
    for index in range(visited_count, pool.size[0]):
        row = find_key_index(catalog.hash_index, catalog.keys, keys[index])
        if row >= 0 and catalog.pois[row].public and not catalog.pois[row].hidden:
            rows[row_count], transition_scores[row_count] = row, transition_scores[index]
            masses[row_count] = compute_gravity_mass(catalog.day_starts, catalog.pois[row], current_time) + 1e-6
            row_count += 1
    squared_distances = compute_squared_distances(catalog.pois, references.rows, rows[:row_count])
    near_current, near_references = np.empty(row_count, np.float32), np.zeros(row_count, np.float32)
    for reference, weight in enumerate(references.weights):
        for index in range(row_count):
            near_references[index] += weight * masses[index] / (np.float32(0.3) + squared_distances[reference, index])
    for index in range(row_count):
        near_current[index] = masses[index] / (0.15 + np.sqrt(squared_distances[0, index]))
    current_total, reference_total, is_selected = (
        near_current.sum(),
        near_references.sum(),
        np.zeros(row_count, np.bool_),
    )
    for index in range(row_count):
        transition_scores[index] += near_current[index] / current_total + near_references[index] / reference_total
    mark_top_k(transition_scores[:row_count], count, is_selected)
    return rows[:row_count][is_selected]


@compile_kernel
def select_new_candidates(
    catalog: CatalogArrays, rows: np.ndarray, codes: np.ndarray, visited_keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the public `rows` that have no visits in `codes` and are not in `visited_keys`, and their `codes`.

    The last row of `codes`, which represents all other POIs, is kept.
    """
    visited_rows = find_poi_rows(catalog, visited_keys) + 1  # A hash index skips the key 0, now an unknown POI.
    hash_index, is_new = build_hash_index(visited_rows, len(visited_rows)), np.ones(len(codes), np.bool_)
    for index, row in enumerate(rows):
        is_visited = codes[index, Feature.VISITS] > 0 or find_key_index(hash_index, visited_rows, row + 1) >= 0
        is_new[index] = catalog.pois[row].public and not is_visited
    return rows[is_new[:-1]], codes[is_new]
