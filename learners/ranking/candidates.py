"""Candidate retrieval: the POIs to rank for a query. Its cost does not depend on the size of the catalog."""

from typing import Any, NamedTuple

import numpy as np

from trailcast.learners.catalog.arrays import (
    CELL_CAPACITY,
    CELL_DEGREES,
    POPULAR_CAPACITY,
    SUCCESSOR_SLOTS,
    CatalogArrays,
    compute_cell_key,
    get_successor_range,
)
from trailcast.learners.kernels.alignment import SIMD_WIDTH
from trailcast.learners.kernels.hash_index import find_key_index
from trailcast.learners.kernels.jit import (
    compile_inline_kernel,
    compile_internal_kernel,
    compile_kernel,
)
from trailcast.learners.kernels.linalg import fill_rows
from trailcast.learners.kernels.matrix_access import allocate_on_stack, load_vector, store_vector
from trailcast.learners.kernels.prefetch import CACHE_LINE_BYTES, prefetch_item
from trailcast.learners.kernels.simd import sum_elements
from trailcast.learners.kernels.top_k import fill_top_k, mark_top_k
from trailcast.learners.ranking.features import Feature
from trailcast.learners.ranking.poi_columns import (
    POI_COLUMN_COUNT,
    compute_gravity_masses,
    compute_proximities,
    store_poi_columns,
)

VISITED_CANDIDATE_COUNT = 56  # Candidates from the user's history.
UNVISITED_CANDIDATE_COUNT = 44  # Candidates from outside it.
_FREQUENT_POI_COUNT = 6
_RECENT_POI_COUNT = 3
_FAN_OUT = 8
_MIN_POPULAR_COUNT = 24
_MAX_SOURCE_COUNT = 1 + _FAN_OUT + _RECENT_POI_COUNT + _FREQUENT_POI_COUNT
_MAX_LIST_COUNT = 8 * len(CELL_DEGREES)
_MAX_UNVISITED_POOL_SIZE = (
    SUCCESSOR_SLOTS + _MAX_SOURCE_COUNT * _FAN_OUT + _MAX_LIST_COUNT * CELL_CAPACITY + POPULAR_CAPACITY
)
_EMPTY_SLOT = 2**31 - 1
_SCORE_BLOCK_SIZE = 2 * SIMD_WIDTH  # `mark_top_k` has no scalar remainder for a multiple of this length.

# Rows of `CandidatePool.scores`. The first four are the paths by which all users' transitions lead to a POI.
LINK_AFTER_CURRENT, LINK_TWO_HOP, LINK_AFTER_RECENT, LINK_AFTER_FREQUENT, _TOTAL_SCORE = range(5)
_LINK_COUNT = 4


class CandidatePool(NamedTuple):
    """The POIs from which a query's candidates are selected, starting with the user's. All queries of a batch reuse it.

    Attributes:
        slots: An open-addressing hash table from a catalog row to its index in `rows`. It is empty between queries.
        used_slots: The slot of each of `rows`.
    """

    slots: np.ndarray
    used_slots: np.ndarray
    rows: np.ndarray
    scores: np.ndarray
    is_selected: np.ndarray


@compile_kernel
def allocate_pool(extra_row_count: int) -> CandidatePool:
    """Return a pool for up to `extra_row_count` visited and required POIs."""
    capacity, slot_count = extra_row_count + _MAX_UNVISITED_POOL_SIZE + 2 * _SCORE_BLOCK_SIZE, 1
    while slot_count < 4 * capacity:
        slot_count *= 2
    slots = np.empty(slot_count, np.int32)
    for slot in range(slot_count):
        slots[slot] = _EMPTY_SLOT
    return CandidatePool(
        slots,
        np.empty(capacity, np.int64),
        np.empty(capacity, np.int64),
        np.zeros((_LINK_COUNT + 1, capacity), np.float32),
        np.zeros(capacity, np.bool_),
    )


@compile_inline_kernel
def _add_to_pool(pool: CandidatePool, size: int, row: int) -> tuple[int, int]:
    """Return the index of the catalog `row` in `pool`, appending it if it is absent, and the new `size`.

    An empty slot refers to the end of the pool, where `row` is written first. So the only branch is for a collision.
    """
    pool.rows[np.uint64(size)], mask = row, len(pool.slots) - 1
    slot = row & mask
    index: Any = min(np.int64(pool.slots[np.uint64(slot)]), size)
    while pool.rows[np.uint64(index)] != row:
        slot = (slot + 1) & mask
        index = min(np.int64(pool.slots[np.uint64(slot)]), size)
    pool.slots[np.uint64(slot)], pool.used_slots[np.uint64(index)] = index, slot
    return index, size + (index == size)


@compile_inline_kernel
def _list_sources(
    catalog: CatalogArrays, visits: np.ndarray, frequent_rows: np.ndarray, fractions: np.ndarray, sources: np.ndarray
) -> int:
    """Write the catalog row, link and weight of each POI whose successors are candidates, and return their count."""
    current_row, count = visits[-1].row, 1
    sources[0, 0], sources[0, 1], sources[0, 2] = current_row, LINK_AFTER_CURRENT, 1
    start, stop = get_successor_range(catalog, np.int64(current_row))
    for successor in catalog.successors[start : min(stop, start + _FAN_OUT)]:
        row = find_key_index(catalog.hash_index, catalog.keys, successor.key)
        probability = successor["count"] / (catalog.pois[current_row].transition_count + 1)
        sources[count, 0], sources[count, 1], sources[count, 2] = row, LINK_TWO_HOP, probability
        count += row >= 0
    for lag in range(2, min(_RECENT_POI_COUNT + 1, len(visits)) + 1):
        sources[count, 0], sources[count, 1], sources[count, 2] = visits[-lag].row, LINK_AFTER_RECENT, 1 / lag
        count += 1
    for index, row in enumerate(frequent_rows):
        sources[count, 0], sources[count, 1], sources[count, 2] = row, LINK_AFTER_FREQUENT, fractions[index]
        count += 1
    return count


@compile_inline_kernel
def _add_successors(catalog: CatalogArrays, pool: CandidatePool, size: int, sources: np.ndarray) -> int:
    """Add the most frequent successors of `sources`, and their weighted transition probabilities. Returns the size."""
    for source in range(len(sources)):
        start, _ = get_successor_range(catalog, np.int64(sources[source, 0]))
        prefetch_item(catalog.successors, start, 0)
        prefetch_item(catalog.successors, start, CACHE_LINE_BYTES)
    for source in range(len(sources)):
        source_row, link = np.int64(sources[source, 0]), np.uint64(sources[source, 1])
        weight = np.float32(sources[source, 2] / (catalog.pois[source_row].transition_count + 1))
        start, stop = get_successor_range(catalog, source_row)
        for position in range(start, min(stop, start + _FAN_OUT) if source else stop):
            successor = catalog.successors[np.uint64(position)]
            row = find_key_index(catalog.hash_index, catalog.keys, successor.key)
            if row >= 0:
                index, size = _add_to_pool(pool, size, np.int64(row))
                pool.scores[link, np.uint64(index)] += weight * successor["count"]
    return size


@compile_inline_kernel
def _add_popular_pois(pool: CandidatePool, size: int, entries: np.ndarray) -> int:
    """Add the POIs of the popularity list `entries` to `pool`, and return its size."""
    for index in range(len(entries)):
        if not entries[index].popularity:
            break
        _, size = _add_to_pool(pool, size, np.int64(entries[index].row))
    return size


@compile_inline_kernel
def _add_nearby_pois(catalog: CatalogArrays, pool: CandidatePool, size: int, current_row: int, home_row: int) -> int:
    """Add the popular POIs of the four nearest grid cells: at all levels for `current_row`, and two for `home_row`."""
    for step in range(len(CELL_DEGREES) + 2 * (home_row != current_row)):
        poi = catalog.pois[current_row if step < len(CELL_DEGREES) else home_row]
        level = step if step < len(CELL_DEGREES) else step - len(CELL_DEGREES) + 1
        for corner in range(4 if poi.located else 0):
            lat = poi.lat + (corner // 2 - 0.5) * CELL_DEGREES[level]
            lon = poi.lon + (corner % 2 - 0.5) * CELL_DEGREES[level]
            cell = find_key_index(catalog.cell_hash_index, catalog.cell_keys, compute_cell_key(level, lat, lon))
            if cell > 0:
                size = _add_popular_pois(pool, size, catalog.cells[cell])
    return size


@compile_inline_kernel
def _score_unvisited_pois(
    catalog: CatalogArrays, pool: CandidatePool, start: int, stop: int, origin_rows: tuple[int, int], time: float
) -> None:
    """Estimate the probability of a first visit to each POI of `pool` from `start` to `stop`, at the current `time`.

    Private and hidden POIs score zero. `origin_rows` are the catalog rows of the user's latest and most frequent POI.
    """
    columns, is_shown = allocate_on_stack(POI_COLUMN_COUNT, SIMD_WIDTH, np.float32), pool.scores[_TOTAL_SCORE]
    totals = load_vector(pool.scores, _TOTAL_SCORE, start) * 0
    fill_rows(columns, 0, POI_COLUMN_COUNT, 0.0)
    for index in range(start, stop):
        prefetch_item(catalog.pois, pool.rows[np.uint64(index)], 0)
        prefetch_item(catalog.pois, pool.rows[np.uint64(index)], CACHE_LINE_BYTES - 1)
    for first in range(start, stop, SIMD_WIDTH):
        for element in range(min(SIMD_WIDTH, stop - first)):
            poi = catalog.pois[np.uint64(pool.rows[np.uint64(first + element)])]
            store_poi_columns(catalog, poi, time, columns, element)
            is_shown[np.uint64(first + element)] = poi.public & (not poi.hidden)
        proximities = compute_proximities(columns, catalog.pois[origin_rows[0]])
        proximities += 0.3 * compute_proximities(columns, catalog.pois[origin_rows[1]])
        scores = (compute_gravity_masses(columns) * proximities + 1e-9) * load_vector(pool.scores, _TOTAL_SCORE, first)
        store_vector(pool.scores, _TOTAL_SCORE, first, scores)
        totals += scores
    scale = 1 / (sum_elements(totals) + 1e-9)
    for first in range(start, stop, SIMD_WIDTH):
        scores = load_vector(pool.scores, _TOTAL_SCORE, first)
        transitions = 0.6 * load_vector(pool.scores, LINK_AFTER_CURRENT, first)
        for link in range(LINK_TWO_HOP, _LINK_COUNT):
            transitions += 0.3 * load_vector(pool.scores, link, first)
        store_vector(pool.scores, _TOTAL_SCORE, first, scores * scale + transitions * (scores > 0))


@compile_inline_kernel
def _select_top_scores(pool: CandidatePool, start: int, stop: int, count: int) -> int:
    """Select the `count` best POIs from `start` to `stop`, and return their number. Later scores must be zero."""
    stop += (start - stop) % _SCORE_BLOCK_SIZE
    return mark_top_k(pool.scores[_TOTAL_SCORE, start:stop], count, pool.is_selected[start:stop])


@compile_internal_kernel
def retrieve_candidates(
    catalog: CatalogArrays,
    visits: np.ndarray,
    user_rows: np.ndarray,
    user_features: np.ndarray,
    required_rows: np.ndarray,
    min_candidate_count: int,
    current_time: float,
    pool: CandidatePool,
    pool_indices: np.ndarray,
) -> tuple[int, int]:
    """Write the candidates' indices in `pool` to `pool_indices`, in order, and return their count and the pool's size.

    `required_rows` are always included. Popular POIs extend the result to `min_candidate_count`, if enough exist.
    `visits` must not be empty, and `current_time` is the result of `estimate_current_time`. Call `clear_pool` before
    the next query.
    """
    size = 0
    for index in range(len(user_rows)):
        _, size = _add_to_pool(pool, size, user_rows[index])
        score = user_features[index, Feature.VISITS_LONG_RANGE] + user_features[index, Feature.AFTER_SIMILAR]
        score += np.float32(0.05) * user_features[index, Feature.VISITS]
        pool.scores[_TOTAL_SCORE, index] = 0 if catalog.pois[user_rows[index]].hidden else score
    visited_count = _select_top_scores(pool, np.int64(0), size, max(VISITED_CANDIDATE_COUNT, min_candidate_count))
    frequent_rows = allocate_on_stack(1, _FREQUENT_POI_COUNT, np.int64)[0]
    fractions = allocate_on_stack(1, _FREQUENT_POI_COUNT, np.float32)[0]
    sources = allocate_on_stack(_MAX_SOURCE_COUNT, 3, np.float64)
    frequent_count = fill_top_k(pool.scores[_TOTAL_SCORE, :size], frequent_rows)
    for rank in range(frequent_count):
        index = frequent_rows[rank]
        frequent_rows[rank], fractions[rank] = user_rows[index], user_features[index, Feature.VISITS_FRACTION]
    current_row = np.int64(visits[-1].row)
    home_row = frequent_rows[0] if frequent_count else current_row
    source_count = _list_sources(catalog, visits, frequent_rows[:frequent_count], fractions, sources)
    size = _add_successors(catalog, pool, size, sources[:source_count])
    size = _add_nearby_pois(catalog, pool, size, current_row, home_row)
    is_large = size > len(user_rows) + 2 * max(UNVISITED_CANDIDATE_COUNT, min_candidate_count)
    size = _add_popular_pois(pool, size, catalog.popular[: _MIN_POPULAR_COUNT if is_large else POPULAR_CAPACITY])
    _score_unvisited_pois(catalog, pool, len(user_rows), size, (current_row, home_row), current_time)
    _select_top_scores(pool, len(user_rows), size, max(UNVISITED_CANDIDATE_COUNT, min_candidate_count - visited_count))
    for row in required_rows:
        index, size = _add_to_pool(pool, size, row)
        pool.is_selected[index] = True
    candidate_count = 0
    for index in range(size):
        pool_indices[np.uint64(candidate_count)] = index
        candidate_count += pool.is_selected[index]
    return candidate_count, size


@compile_inline_kernel
def clear_pool(pool: CandidatePool, size: int) -> None:
    """Remove the first `size` POIs, which must be all of them."""
    for index in range(size):
        pool.slots[np.uint64(pool.used_slots[index])] = _EMPTY_SLOT
    for index in range(size):
        pool.is_selected[index] = False
    for row in range(len(pool.scores)):
        for start in range(0, size, SIMD_WIDTH):
            store_vector(pool.scores, row, start, 0.0)
