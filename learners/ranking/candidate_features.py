"""The count-based features of a query's candidates, which need no trained model.

They are computed for `SIMD_WIDTH` candidates at a time, in a tile with one row for each feature.
"""

import math
from typing import NamedTuple

import numpy as np

from trailcast.learners.catalog.arrays import CatalogArrays, get_successor_range
from trailcast.learners.catalog.statistics import FAST_DECAY_SECONDS, MAX_VISITS_PER_VISITOR, SLOW_DECAY_SECONDS
from trailcast.learners.catalog.traffic_clock import get_traffic_seconds
from trailcast.learners.core.local_time import SECONDS_PER_DAY, SECONDS_PER_HOUR
from trailcast.learners.kernels.alignment import SIMD_WIDTH, pad_to_simd_width
from trailcast.learners.kernels.jit import (
    compile_inline_kernel,
    compile_internal_kernel,
)
from trailcast.learners.kernels.linalg import fill_rows
from trailcast.learners.kernels.matrix_access import allocate_on_stack, load_vector, store_vector, transpose_block
from trailcast.learners.kernels.prefetch import CACHE_LINE_BYTES, prefetch_item
from trailcast.learners.kernels.simd import elementwise_max, elementwise_min, sum_elements
from trailcast.learners.kernels.top_k import mark_top_k
from trailcast.learners.ranking import candidates
from trailcast.learners.ranking.activity import decay_visit_count
from trailcast.learners.ranking.candidates import CandidatePool
from trailcast.learners.ranking.features import (
    FEATURE_SCALES,
    MODEL_FEATURES_START,
    USER_FEATURES_STOP,
    Feature,
    quantize_vector,
)
from trailcast.learners.ranking.poi_columns import (
    POI_COLUMN_COUNT,
    PoiColumn,
    compute_decayed_counts,
    compute_gravity_masses,
    compute_proximities,
    compute_squared_km,
    measure_distances_km,
    store_poi_columns,
)

_FREQUENT_POI_COUNT = 32
_FEATURES_WIDTH = pad_to_simd_width(MODEL_FEATURES_START)
_SHARED_START = USER_FEATURES_STOP // SIMD_WIDTH * SIMD_WIDTH  # The first vector that is not only user features.
_SCALES = FEATURE_SCALES[None, :_FEATURES_WIDTH].copy()
_IS_OTHER = np.eye(1, _FEATURES_WIDTH, Feature.IS_OTHER, np.float32)
# The user features that the category features sum over the POIs of a category, in the order of their columns.
_CATEGORY_SOURCES = (
    int(Feature.VISITS_FRACTION),
    int(Feature.AFTER_SIMILAR_FRACTION),
    int(Feature.AFTER_APPS_FRACTION),
    int(Feature.VISITS_TODAY),
)
CATEGORY_FEATURE_COUNT = len(_CATEGORY_SOURCES)
_CATEGORY_FEATURES_START = int(Feature.CATEGORY_FRACTION)
_X, _Y, _Z, _WEIGHT, _RECENT_WEIGHT, _POOL_INDEX, _CENTER_FIELD_COUNT = range(7)


class UserPois(NamedTuple):
    """The catalog rows of a user's POIs, and the result of `fill_user_features`, which has a spare last row."""

    rows: np.ndarray
    features: np.ndarray


class CandidateScratch(NamedTuple):
    """Memory that all queries of a batch reuse.

    Attributes:
        category_sums: A row of `CATEGORY_FEATURE_COUNT` columns for each vocabulary index. It is zero between queries.
        weights: An element for each of the user's POIs, and then for each candidate, padded to `SIMD_WIDTH`.
        is_frequent: An element for each of the user's POIs.
    """

    category_sums: np.ndarray
    weights: np.ndarray
    is_frequent: np.ndarray


@compile_inline_kernel
def _select_centers(pois: np.ndarray, user: UserPois, scratch: CandidateScratch, centers: np.ndarray) -> int:
    """Write the positions and weights of the user's frequent POIs to the rows of `centers`, and return their count."""
    weights, total_weight = scratch.weights[0, : len(user.rows)], np.float32(0)
    for index in range(len(user.rows)):
        weights[index] = pois[user.rows[index]].located * math.sqrt(user.features[index, Feature.VISITS_LONG_RANGE])
        total_weight += weights[index]
        scratch.is_frequent[index] = False
    mark_top_k(weights, np.int64(_FREQUENT_POI_COUNT), scratch.is_frequent)
    count = 0
    for index in range(len(user.rows)):
        if scratch.is_frequent[index]:
            xyz = pois[user.rows[index]].xyz
            centers[count, _X], centers[count, _Y], centers[count, _Z] = xyz[0], xyz[1], xyz[2]
            centers[count, _WEIGHT], centers[count, _POOL_INDEX] = weights[index] / total_weight, index
            centers[count, _RECENT_WEIGHT] = user.features[index, Feature.VISITS_SHORT_RANGE] / 8
            count += 1
    return count


@compile_inline_kernel
def _store_catalog_fields(
    catalog: CatalogArrays, current: np.void, row: int, current_time: float, tile: np.ndarray, element: int
) -> None:
    """Write the inputs of the catalog `row` to the rows of their features, in which the vector kernels replace them."""
    poi, hour = catalog.pois[np.uint64(row)], current["local"] // SECONDS_PER_HOUR
    category, current_key = poi.categories[0], catalog.keys[current["row"]]
    tile[Feature.GLOBAL_FAST_DECAYED_VISITS, element] = poi.fast_decayed_count
    first_visit_time = get_traffic_seconds(catalog.day_starts, poi.first_visit_seconds)
    tile[Feature.POI_AGE_HOURS, element] = current_time - first_visit_time
    tile[Feature.IS_CURRENT, element] = row == current["row"]
    tile[Feature.SAME_CATEGORY, element] = (category != 0) & (category == catalog.pois[current["row"]].categories[0])
    counts = poi.hourly_counts
    tile[Feature.GLOBAL_NEXT_HOURS_FRACTION, element] = (
        counts[hour % 24] + counts[(hour + 1) % 24] + counts[(hour + 2) % 24]
    )
    start, stop = get_successor_range(catalog, row)
    tile[Feature.GLOBAL_BEFORE_CURRENT, element] = 0
    for position in range(start, stop):
        if catalog.successors[np.uint64(position)].key == current_key:
            tile[Feature.GLOBAL_BEFORE_CURRENT, element] = catalog.successors[np.uint64(position)]["count"]
            break


@compile_inline_kernel
def _compute_popularity_features(columns: np.ndarray, tile: np.ndarray) -> None:
    """Compute the features of all users' visits to each candidate. Their intervals are in traffic time."""
    visit_counts = load_vector(columns, PoiColumn.VISITS, 0)
    has_visits = visit_counts > 0
    inactive_seconds = load_vector(columns, PoiColumn.INACTIVE_SECONDS, 0) * has_visits
    age_seconds = elementwise_max(load_vector(tile, Feature.POI_AGE_HOURS, 0) * has_visits, inactive_seconds)
    own_counts = elementwise_min(load_vector(tile, Feature.OTHERS_VISITS, 0), MAX_VISITS_PER_VISITOR)
    fast_counts = load_vector(tile, Feature.GLOBAL_FAST_DECAYED_VISITS, 0)
    # Approximately the inverse of the interval that `slow_decayed_count` covers.
    inverse_windows = 1 / (age_seconds - inactive_seconds + SECONDS_PER_DAY) + 1 / SLOW_DECAY_SECONDS
    missed_counts = (load_vector(columns, PoiColumn.SLOW_DECAYED_COUNT, 0) - 1) * inactive_seconds * inverse_windows
    next_hours_counts = load_vector(tile, Feature.GLOBAL_NEXT_HOURS_FRACTION, 0)
    store_vector(tile, Feature.VISITORS, 0, load_vector(columns, PoiColumn.VISITORS, 0) * has_visits)
    store_vector(tile, Feature.OTHERS_VISITS, 0, visit_counts - own_counts)
    fast_counts = decay_visit_count(fast_counts, inactive_seconds, FAST_DECAY_SECONDS)
    store_vector(tile, Feature.GLOBAL_FAST_DECAYED_VISITS, 0, fast_counts * has_visits)
    store_vector(tile, Feature.GLOBAL_SLOW_DECAYED_VISITS, 0, compute_decayed_counts(columns) * has_visits)
    store_vector(tile, Feature.INACTIVE_HOURS, 0, inactive_seconds * (1 / SECONDS_PER_HOUR))
    store_vector(tile, Feature.MISSED_VISITS, 0, missed_counts)
    store_vector(tile, Feature.POI_AGE_HOURS, 0, age_seconds * (1 / SECONDS_PER_HOUR))
    store_vector(tile, Feature.GLOBAL_NEXT_HOURS_FRACTION, 0, (next_hours_counts + 0.5) / (visit_counts + 4))


@compile_inline_kernel
def _compute_distance_features(pois: np.ndarray, visits: np.ndarray, columns: np.ndarray, tile: np.ndarray) -> None:
    """Relate each candidate to the user's last two POIs."""
    current_poi, previous_poi = pois[visits[-1].row], pois[visits[max(len(visits) - 2, 0)].row]
    distances_km, is_known = measure_distances_km(columns, current_poi)
    previous_km, _ = measure_distances_km(columns, previous_poi if previous_poi.located else current_poi)
    store_vector(tile, Feature.LOCATED, 0, is_known)
    store_vector(tile, Feature.KM_FROM_CURRENT, 0, distances_km)
    store_vector(tile, Feature.KM_FROM_PREVIOUS, 0, previous_km * is_known)


@compile_inline_kernel
def _compute_neighborhood_features(centers: np.ndarray, columns: np.ndarray, tile: np.ndarray) -> None:
    """Compute the density of the user's visits around each candidate, excluding visits to the candidate itself."""
    pool_indices = load_vector(tile, Feature.KM_FROM_FREQUENT, 0)
    block = district = recent = inverse_squares = pool_indices * 0
    for center in range(len(centers)):
        squared_km = compute_squared_km(columns, centers[center, _X], centers[center, _Y], centers[center, _Z])
        # One division gives the inverses of these four divisors.
        a, b, c, d = 1 + 10 * squared_km, 1 + 0.1 * squared_km, 1 + squared_km, 1e-4 + squared_km
        ab, cd = a * b, c * d
        inverse = (pool_indices != centers[center, _POOL_INDEX]) / (ab * cd)
        inverse_ab, inverse_cd = inverse * cd * centers[center, _WEIGHT], inverse * ab
        block, district = block + inverse_ab * b, district + inverse_ab * a
        recent += inverse_cd * d * centers[center, _RECENT_WEIGHT]
        inverse_squares += inverse_cd * c
    is_known = load_vector(columns, PoiColumn.LOCATED, 0) * (inverse_squares > 0)
    store_vector(tile, Feature.BLOCK_FRACTION, 0, block * is_known)
    store_vector(tile, Feature.DISTRICT_FRACTION, 0, district * is_known)
    store_vector(tile, Feature.RECENT_NEARBY_FRACTION, 0, recent * is_known)
    store_vector(tile, Feature.KM_FROM_FREQUENT, 0, is_known / math.sqrt(inverse_squares + 1e-20))


@compile_inline_kernel
def _store_user_fields(
    user: UserPois, pool: CandidatePool, pool_index: int, transition_count: float, tile: np.ndarray, element: int
) -> None:
    """Write the inputs that depend on the user, as `_store_catalog_fields` does."""
    index, user_index = np.uint64(pool_index), np.uint64(min(pool_index, len(user.rows)))
    after_current = pool.scores[candidates.LINK_AFTER_CURRENT, index]
    own_transition_count = user.features[user_index, Feature.AFTER_CURRENT]
    tile[Feature.OTHERS_VISITS, element] = user.features[user_index, Feature.VISITS]
    tile[Feature.KM_FROM_FREQUENT, element] = pool_index
    tile[Feature.GLOBAL_AFTER_CURRENT_FRACTION, element] = after_current
    tile[Feature.OTHERS_AFTER_CURRENT, element] = (
        after_current * (transition_count + np.float32(1)) - own_transition_count
    )
    tile[Feature.GLOBAL_TWO_HOP_FRACTION, element] = pool.scores[candidates.LINK_TWO_HOP, index]
    tile[Feature.GLOBAL_AFTER_RECENT_FRACTION, element] = pool.scores[candidates.LINK_AFTER_RECENT, index]
    tile[Feature.GLOBAL_AFTER_FREQUENT_FRACTION, element] = pool.scores[candidates.LINK_AFTER_FREQUENT, index]


@compile_inline_kernel
def _store_codes(user: UserPois, pool_indices: np.ndarray, tile: np.ndarray, codes: np.ndarray) -> None:
    """Quantize `tile`, and the user features of `pool_indices`, to the first rows of `codes`."""
    features = allocate_on_stack(SIMD_WIDTH, _FEATURES_WIDTH, np.float32)
    for row in range(_SHARED_START, _FEATURES_WIDTH, 8):
        for column in range(0, SIMD_WIDTH, 8):
            transpose_block(features, tile, row, column)
    for element in range(len(pool_indices)):
        user_index = min(pool_indices[element], len(user.rows))
        for column in range(0, _SHARED_START if user_index < len(user.rows) else 0, SIMD_WIDTH):
            values = load_vector(user.features, user_index, column)
            store_vector(codes, element, column, quantize_vector(values * load_vector(_SCALES, 0, column)))
        for column in range(_SHARED_START, _FEATURES_WIDTH, SIMD_WIDTH):
            values = load_vector(features, element, column)
            if column == _SHARED_START:
                values += load_vector(user.features, user_index, column)
            store_vector(codes, element, column, quantize_vector(values * load_vector(_SCALES, 0, column)))


@compile_inline_kernel
def _store_gravity_codes(gravities: np.ndarray, count: int, codes: np.ndarray) -> None:
    """Normalize the first `count` of `gravities`, and quantize them to their column of `codes`."""
    store_vector(gravities, 0, count, 0.0)
    total = 1e-9
    for start in range(0, count, SIMD_WIDTH):
        total += sum_elements(load_vector(gravities, 0, start))
    scale = FEATURE_SCALES[Feature.GRAVITY_FRACTION] / total
    for start in range(0, count, SIMD_WIDTH):
        store_vector(gravities, 0, start, quantize_vector(load_vector(gravities, 0, start) * scale))
    for candidate in range(count):
        codes[candidate, Feature.GRAVITY_FRACTION] = gravities[0, candidate]


@compile_internal_kernel
def fill_candidate_codes(
    catalog: CatalogArrays,
    visits: np.ndarray,
    user: UserPois,
    pool: CandidatePool,
    pool_indices: np.ndarray,
    current_time: float,
    scratch: CandidateScratch,
    codes: np.ndarray,
) -> None:
    """Write the codes of the candidates at `pool_indices` to the rows of `codes`, then those of all other POIs.

    `visits` must not be empty, and `codes` must be zero.
    """
    tile = allocate_on_stack(_FEATURES_WIDTH, SIMD_WIDTH, np.float32)
    columns = allocate_on_stack(POI_COLUMN_COUNT, SIMD_WIDTH, np.float32)
    centers = allocate_on_stack(_FREQUENT_POI_COUNT, _CENTER_FIELD_COUNT, np.float32)
    for pool_index in pool_indices:
        first_successor, _ = get_successor_range(catalog, pool.rows[pool_index])
        for line in range(3):
            prefetch_item(catalog.pois, pool.rows[pool_index], (line + 1) * CACHE_LINE_BYTES)
            prefetch_item(catalog.successors, first_successor, line * CACHE_LINE_BYTES)
    center_count, current_poi = _select_centers(catalog.pois, user, scratch, centers), catalog.pois[visits[-1].row]
    fill_rows(tile, _SHARED_START, _FEATURES_WIDTH, 0.0)
    fill_rows(columns, 0, POI_COLUMN_COUNT, 0.0)
    for index in range(len(user.rows)):
        category = catalog.pois[user.rows[index]].categories[0]
        for i, source_column in enumerate(_CATEGORY_SOURCES):
            scratch.category_sums[category, i] += user.features[index, source_column] * np.float32(category != 0)
    for start in range(0, len(pool_indices), SIMD_WIDTH):
        tile_indices = pool_indices[start : start + SIMD_WIDTH]
        for element in range(len(tile_indices)):
            row = pool.rows[tile_indices[element]]
            poi = catalog.pois[np.uint64(row)]
            store_poi_columns(catalog, poi, current_time, columns, element)
            _store_catalog_fields(catalog, visits[-1], row, current_time, tile, element)
            _store_user_fields(user, pool, tile_indices[element], current_poi.transition_count, tile, element)
            for i in range(CATEGORY_FEATURE_COUNT):
                tile[_CATEGORY_FEATURES_START + i, element] = scratch.category_sums[np.uint32(poi.categories[0]), i]
        _compute_popularity_features(columns, tile)
        _compute_distance_features(catalog.pois, visits, columns, tile)
        _compute_neighborhood_features(centers[:center_count], columns, tile)
        gravities = compute_gravity_masses(columns) * compute_proximities(columns, current_poi)
        store_vector(scratch.weights, 0, start, gravities)
        _store_codes(user, tile_indices, tile, codes[start:])
    _store_gravity_codes(scratch.weights, len(pool_indices), codes)
    for column in range(0, _FEATURES_WIDTH, SIMD_WIDTH):
        scaled_values = load_vector(_IS_OTHER, 0, column) * load_vector(_SCALES, 0, column)
        store_vector(codes, len(pool_indices), column, quantize_vector(scaled_values))
    for row in user.rows:
        for i in range(CATEGORY_FEATURE_COUNT):
            scratch.category_sums[catalog.pois[row].categories[0], i] = 0
