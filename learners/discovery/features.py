"""Inputs of the discovery ranker: some of the next-visit ranker's features, followed by those of `Feature`.

Column indices and scales are part of the stored formats of examples and models.
"""

from enum import IntEnum

import numpy as np

from trailcast.learners.catalog.arrays import CatalogArrays, get_successor_range
from trailcast.learners.catalog.statistics import QUARTER_DECAY_SECONDS, WEEK_DECAY_SECONDS
from trailcast.learners.discovery.retrieval import (
    REFERENCE_POI_COUNT,
    ReferencePois,
    compute_squared_distances,
    select_reference_pois,
)
from trailcast.learners.kernels.hash_index import build_hash_index, find_key_index
from trailcast.learners.kernels.jit import compile_kernel
from trailcast.learners.kernels.linalg import add_matrix_product, add_scaled_row, dot_rows
from trailcast.learners.ranking.activity import compute_inactive_seconds, estimate_current_time
from trailcast.learners.ranking.features import (
    TIME_FEATURES_START,
    USER_FEATURES_STOP,
    estimate_code,
    quantize_features,
)
from trailcast.learners.ranking.features import Feature as RankingFeature
from trailcast.learners.revamp.poi_vectors import PoiVectors, find_vector_row

# So that no feature reveals where another user has just been, the two-day count is omitted, and the features of
# inactivity are zero during the first two days.
_OMITTED_FEATURES = (RankingFeature.GLOBAL_FAST_DECAYED_VISITS, RankingFeature.IS_CURRENT)
_MIN_INACTIVE_HOURS_CODE = estimate_code(RankingFeature.INACTIVE_HOURS, 48)
_TIME_FEATURES = tuple(RankingFeature)[RankingFeature.AT_CATEGORY_FRACTION : RankingFeature.AT_SPEED + 1]
SHARED_FEATURES = tuple(
    feature
    for feature in tuple(RankingFeature)[USER_FEATURES_STOP:TIME_FEATURES_START] + _TIME_FEATURES
    if feature not in _OMITTED_FEATURES
)
"""The ranking features that apply to an unvisited POI. The last `TIME_FEATURE_COUNT` need a prediction time."""
TIME_FEATURE_COUNT = len(_TIME_FEATURES)


class Feature(IntEnum):
    """Indices of the discovery ranker's own features, which relate a candidate to the user's POIs and to others."""

    KM_FROM_NEAREST = 0
    METERS_FROM_CURRENT = 1
    NEARER_CANDIDATES = 2  # This and the next: the candidates that are at most as far from the current POI.
    NEARER_VISITORS = 3
    DENSITY_100_M = 4  # This and the next two: the reference POIs' weights, with a Cauchy kernel of this width.
    DENSITY_500_M = 5
    DENSITY_3_KM = 6
    VISITORS_100_M = 7  # This and the next: the visitors of the surrounding candidates, with such a kernel.
    VISITORS_1_KM = 8
    SAME_CATEGORY_CANDIDATES = 9
    CATEGORY_POI_FRACTION = 10  # Of the user's distinct POIs.
    AFTER_USER_POIS = 11  # This and the next: all users' transitions from the user's POIs to the candidate.
    AFTER_USER_POI_COUNT = 12
    BEFORE_USER_POIS_FRACTION = 13  # This and the next: those from the candidate to the user's POIs.
    BEFORE_USER_POI_COUNT = 14
    SIMILARITY_TO_MEAN = 15  # This and the next two: LocationTrails cosines.
    MAX_SIMILARITY = 16
    WEIGHTED_SIMILARITY = 17
    WEEK_DECAYED_VISITS = 18  # This and the next: all users' visits, which beside the 30-day count show a trend.
    QUARTER_DECAYED_VISITS = 19


SHARED_FEATURE_COUNT, _OWN_FEATURE_COUNT = len(SHARED_FEATURES), len(Feature)
FEATURE_COUNT = SHARED_FEATURE_COUNT + _OWN_FEATURE_COUNT
_SHARED_COLUMNS = np.array(SHARED_FEATURES)
_INACTIVITY_COLUMNS = tuple(map(SHARED_FEATURES.index, (RankingFeature.INACTIVE_HOURS, RankingFeature.MISSED_VISITS)))
_OWN_SCALES = [32, 0.2, 2, 1 / 4, 2000, 500, 100, 1 / 4, 1 / 16, 4, 100, 1000, 4, 100, 4, 1, 1, 1, 16, 16]
_SCALES = np.array([16] * SHARED_FEATURE_COUNT + _OWN_SCALES, np.float32)


def get_column(feature: RankingFeature | Feature) -> int:
    """Return the column of `feature` in the discovery ranker's codes."""
    return SHARED_FEATURE_COUNT + feature if isinstance(feature, Feature) else SHARED_FEATURES.index(feature)


@compile_kernel
def _add_density_features(pois: np.ndarray, references: ReferencePois, rows: np.ndarray, features: np.ndarray) -> None:
    squared_distances, one = compute_squared_distances(pois, references.rows, rows), np.float32(1)
    sums, minimums = np.zeros((3, len(rows)), np.float32), squared_distances[0].copy()
    for reference, weight in enumerate(references.weights):
        for candidate in range(len(rows)):
            squared_km = squared_distances[reference, candidate]
            minimums[candidate] = min(minimums[candidate], squared_km)
            sums[0, candidate] += weight / (one + np.float32(100) * squared_km)
            sums[1, candidate] += weight / (one + np.float32(4) * squared_km)
            sums[2, candidate] += weight / (one + np.float32(1 / 9) * squared_km)
    for candidate in range(len(rows)):
        features[candidate, Feature.KM_FROM_NEAREST] = np.sqrt(minimums[candidate])
        features[candidate, Feature.DENSITY_100_M] = sums[0, candidate]
        features[candidate, Feature.DENSITY_500_M] = sums[1, candidate]
        features[candidate, Feature.DENSITY_3_KM] = sums[2, candidate]


@compile_kernel
def _add_competition_features(pois: np.ndarray, current_row: int, rows: np.ndarray, features: np.ndarray) -> None:
    """Fill the features of the other candidates: intervening opportunities (Stouffer, 1940) and agglomeration."""
    from_current = compute_squared_distances(pois, np.full(1, current_row), rows)[0]
    squared_distances, one, zero = compute_squared_distances(pois, rows, rows), np.float32(1), np.float32(0)
    visitor_counts, categories = np.empty(len(rows), np.float32), np.empty(len(rows), np.int32)
    for candidate, row in enumerate(rows):
        visitor_counts[candidate], categories[candidate] = pois[row].visitor_count, pois[row].categories[0]
    for candidate in range(len(rows)):
        nearer_count = nearer_visitors = visitors_100_m = visitors_1_km = same_category_count = zero
        for other in range(len(rows)):
            is_nearer = one if from_current[other] <= from_current[candidate] else zero
            nearer_count += is_nearer
            nearer_visitors += is_nearer * visitor_counts[other]
            visitors_100_m += visitor_counts[other] / (one + np.float32(100) * squared_distances[candidate, other])
            visitors_1_km += visitor_counts[other] / (one + squared_distances[candidate, other])
            same_category_count += one if categories[other] == categories[candidate] else zero
        features[candidate, Feature.METERS_FROM_CURRENT] = 1000 * np.sqrt(from_current[candidate])
        features[candidate, Feature.NEARER_CANDIDATES] = nearer_count - 1
        features[candidate, Feature.NEARER_VISITORS] = nearer_visitors
        features[candidate, Feature.VISITORS_100_M] = visitors_100_m
        features[candidate, Feature.VISITORS_1_KM] = visitors_1_km
        features[candidate, Feature.SAME_CATEGORY_CANDIDATES] = same_category_count


@compile_kernel
def _add_overlap_features(
    catalog: CatalogArrays, user_rows: np.ndarray, rows: np.ndarray, features: np.ndarray
) -> None:
    """Fill the features of the categories and transitions that link each candidate to the user's POIs."""
    user_keys, keys = catalog.keys[user_rows], catalog.keys[rows]
    user_index, candidate_index = build_hash_index(user_keys, 4 * len(user_keys)), build_hash_index(keys, 4 * len(keys))
    categories = np.empty(len(user_rows), np.int32)
    for index, row in enumerate(user_rows):
        poi = catalog.pois[row]
        categories[index] = poi.categories[0]
        start, stop = get_successor_range(catalog, row)
        for slot in range(start, stop):
            candidate = find_key_index(candidate_index, keys, catalog.successors[slot].key)
            if candidate >= 0:
                share = catalog.successors[slot].count / (poi.transition_count + 4)
                features[candidate, Feature.AFTER_USER_POIS] += share
                features[candidate, Feature.AFTER_USER_POI_COUNT] += 1
    for candidate, row in enumerate(rows):
        poi, same_category_count = catalog.pois[row], 0
        for index in range(len(categories) if poi.categories[0] else 0):
            same_category_count += categories[index] == poi.categories[0]
        features[candidate, Feature.CATEGORY_POI_FRACTION] = same_category_count / (len(categories) + 2)
        start, stop = get_successor_range(catalog, row)
        for slot in range(start, stop):
            if find_key_index(user_index, user_keys, catalog.successors[slot].key) >= 0:
                share = catalog.successors[slot].count / (poi.transition_count + 4)
                features[candidate, Feature.BEFORE_USER_POIS_FRACTION] += share
                features[candidate, Feature.BEFORE_USER_POI_COUNT] += 1


@compile_kernel
def _add_trend_features(catalog: CatalogArrays, current_time: float, rows: np.ndarray, features: np.ndarray) -> None:
    for candidate, row in enumerate(rows):
        poi = catalog.pois[row]
        inactive_seconds = compute_inactive_seconds(catalog.day_starts, poi, current_time)
        week_count = poi.week_decayed_count * np.exp(-inactive_seconds / WEEK_DECAY_SECONDS)
        quarter_count = poi.quarter_decayed_count * np.exp(-inactive_seconds / QUARTER_DECAY_SECONDS)
        features[candidate, Feature.WEEK_DECAYED_VISITS] = week_count
        features[candidate, Feature.QUARTER_DECAYED_VISITS] = quarter_count


@compile_kernel
def _add_embedding_features(
    keys: np.ndarray,
    poi_vectors: PoiVectors,
    references: ReferencePois,
    user_rows: np.ndarray,
    rows: np.ndarray,
    features: np.ndarray,
) -> None:
    """Fill the LocationTrails features. They are exponentiated, so that their codes are about linear in the cosine."""
    vectors, width = poi_vectors.trails, poi_vectors.trails.shape[1]
    mean_vector, reference_columns = (
        np.zeros((1, width), np.float32),
        np.zeros((width, REFERENCE_POI_COUNT), np.float32),
    )
    for row in user_rows:
        add_scaled_row(mean_vector, 0, vectors, find_vector_row(poi_vectors, keys[row]), 1.0)
    mean_norm = np.sqrt(dot_rows(mean_vector, 0, mean_vector, 0)) + 1e-6
    for reference, row in enumerate(references.rows):
        vector_row = find_vector_row(poi_vectors, keys[row])
        for column in range(width):
            reference_columns[column, reference] = vectors[vector_row, column]
    candidate_vectors = np.zeros((len(rows), width), np.float32)
    for candidate, row in enumerate(rows):
        add_scaled_row(candidate_vectors, candidate, vectors, find_vector_row(poi_vectors, keys[row]), 1.0)
    cosines = np.zeros((len(rows), REFERENCE_POI_COUNT), np.float32)
    add_matrix_product(cosines, candidate_vectors, reference_columns, np.int64(0), width)
    for candidate in range(len(rows)):
        max_cosine = power_sum = np.float32(0)
        for reference, weight in enumerate(references.weights):
            max_cosine = max(max_cosine, cosines[candidate, reference])
            power_sum += weight * cosines[candidate, reference] ** 4
        mean_cosine = dot_rows(candidate_vectors, candidate, mean_vector, 0) / mean_norm
        features[candidate, Feature.SIMILARITY_TO_MEAN] = np.exp2(np.float32(12 * mean_cosine))
        features[candidate, Feature.MAX_SIMILARITY] = np.exp2(np.float32(12) * max_cosine)
        features[candidate, Feature.WEIGHTED_SIMILARITY] = 2000 * power_sum


@compile_kernel
def compute_discovery_codes(
    catalog: CatalogArrays,
    poi_vectors: PoiVectors,
    visits: np.ndarray,
    rows: np.ndarray,
    ranking_codes: np.ndarray,
    use_embeddings: bool,
) -> np.ndarray:
    """Return the codes of the unvisited catalog `rows` and, last, of all other POIs. `visits` must not be empty.

    `ranking_codes` holds the next-visit ranker's codes of the same rows.
    """
    user_rows, user_poi_count = np.empty(len(visits), np.int64), 0
    for visit in visits:
        user_rows[visit.user_poi_index], user_poi_count = visit.row, max(user_poi_count, visit.user_poi_index + 1)
    user_rows = user_rows[:user_poi_count]
    references, features = (
        select_reference_pois(visits, user_rows),
        np.zeros((len(rows) + 1, _OWN_FEATURE_COUNT), np.float32),
    )
    _add_density_features(catalog.pois, references, rows, features)
    _add_competition_features(catalog.pois, references.rows[0], rows, features)
    _add_overlap_features(catalog, user_rows, rows, features)
    _add_trend_features(catalog, estimate_current_time(catalog, visits), rows, features)
    if use_embeddings:
        _add_embedding_features(catalog.keys, poi_vectors, references, user_rows, rows, features)
    codes = np.empty((len(features), FEATURE_COUNT), np.uint8)
    for candidate in range(len(codes)):
        for column in range(SHARED_FEATURE_COUNT):
            codes[candidate, column] = ranking_codes[candidate, _SHARED_COLUMNS[column]]
        if ranking_codes[candidate, RankingFeature.INACTIVE_HOURS] < _MIN_INACTIVE_HOURS_CODE:
            for column in _INACTIVITY_COLUMNS:
                codes[candidate, column] = 0
    quantize_features(features, _SCALES, codes, SHARED_FEATURE_COUNT)
    return codes
