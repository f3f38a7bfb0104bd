"""Candidate features from the outputs of REVAMP and LocationTrails."""

import numpy as np

from trailcast.learners.catalog.arrays import POI_DTYPE
from trailcast.learners.kernels.alignment import SIMD_WIDTH, pad_to_simd_width
from trailcast.learners.kernels.jit import compile_inline_kernel, compile_kernel, compile_kernel_without_refcount
from trailcast.learners.kernels.linalg import add_scaled_row, apply_row_softmax, dot_rows, fill_rows
from trailcast.learners.kernels.matrix_access import load_vector, store_vector
from trailcast.learners.kernels.prefetch import CACHE_LINE_BYTES, prefetch_item
from trailcast.learners.kernels.simd import elementwise_max, sum_elements
from trailcast.learners.ranking.features import (
    FEATURE_SCALES,
    MODEL_FEATURES_START,
    TIME_FEATURES_START,
    Feature,
    quantize_vector,
)
from trailcast.learners.revamp.inference import CategoryVectors
from trailcast.learners.revamp.poi_vectors import PoiVectors, find_vector_row

RECENT_VISIT_COUNT = 10
CATEGORIES_OFFSET = POI_DTYPE.fields["categories"][1]  # type: ignore[index]
_FEATURE_COUNT = TIME_FEATURES_START - MODEL_FEATURES_START
_POI_PROBABILITY = Feature.REVAMP_PROBABILITY - MODEL_FEATURES_START
_CATEGORY_PROBABILITY = Feature.REVAMP_CATEGORY_PROBABILITY - MODEL_FEATURES_START
_SIMILARITY_TO_CURRENT = Feature.SIMILARITY_TO_CURRENT - MODEL_FEATURES_START
_SIMILARITY_TO_RECENT = Feature.SIMILARITY_TO_RECENT - MODEL_FEATURES_START
_find_vector_row = compile_inline_kernel(find_vector_row.py_func)


@compile_inline_kernel
def _compute_poi_logit(
    poi: np.void, vectors: np.ndarray, vector_row: int, category_vectors: np.ndarray, state: np.ndarray
) -> np.floating:
    """Evaluate Eq. 21 for the first row of `state`. A POI that the model lacks has only its categories' vectors."""
    category_logit, category_count = np.float32(0), np.float32(0)
    for category in poi["categories"]:
        if category:
            category_logit += dot_rows(category_vectors, np.int64(category), state, 0)
            category_count += np.float32(1)
    return dot_rows(vectors, vector_row, state, 0) + category_logit / max(category_count, np.float32(1))


@compile_inline_kernel
def _fill_similarities(
    poi_keys: np.ndarray,
    poi_vectors: PoiVectors,
    recent_visits: np.ndarray,
    vector_rows: np.ndarray,
    recent_mean: np.ndarray,
    features: np.ndarray,
) -> None:
    """Fill the features of the LocationTrails cosine between each candidate and the current and recent POIs."""
    vectors, current_row = poi_vectors.trails, 0
    fill_rows(recent_mean, 0, 1, 0.0)
    for visit in recent_visits:
        current_row = np.int64(find_vector_row(poi_vectors, poi_keys[visit.row]))  # type: ignore[assignment]
        add_scaled_row(recent_mean, 0, vectors, current_row, 1 / len(recent_visits))
    for candidate in range(len(vector_rows)):
        to_current = to_recent = load_vector(recent_mean, 0, 0) * 0
        for column in range(0, vectors.shape[1], SIMD_WIDTH):
            values = load_vector(vectors, vector_rows[candidate], column)
            to_current += values * load_vector(vectors, current_row, column)
            to_recent += values * load_vector(recent_mean, 0, column)
        features[_SIMILARITY_TO_CURRENT, candidate] = sum_elements(to_current)
        features[_SIMILARITY_TO_RECENT, candidate] = sum_elements(to_recent)
    for feature in (_SIMILARITY_TO_CURRENT, _SIMILARITY_TO_RECENT):
        for start in range(0, len(vector_rows), SIMD_WIDTH):
            cosines = elementwise_max(load_vector(features, feature, start), 0.0)
            store_vector(features, feature, start, 8 * cosines * cosines * cosines)


@compile_inline_kernel
def _store_model_codes(features: np.ndarray, codes: np.ndarray) -> None:
    """Quantize `features[feature, candidate]` to the model columns of `codes`, and set `features` to zero."""
    for feature in range(_FEATURE_COUNT):
        scale = FEATURE_SCALES[MODEL_FEATURES_START + feature]
        for start in range(0, len(codes), SIMD_WIDTH):
            store_vector(features, feature, start, quantize_vector(load_vector(features, feature, start) * scale))
    for candidate in range(len(codes)):
        for feature in range(_FEATURE_COUNT):
            codes[candidate, MODEL_FEATURES_START + feature] = np.int32(features[feature, candidate])
    fill_rows(features, 0, _FEATURE_COUNT, 0.0)


@compile_kernel_without_refcount
def _fill_model_codes(
    pois: np.ndarray,
    poi_keys: np.ndarray,
    poi_vectors: PoiVectors,
    categories: CategoryVectors,
    recent_visits: np.ndarray,
    rows: np.ndarray,
    state: np.ndarray,
    enabled: tuple[bool, bool],
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
    category_probabilities: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Do the work of `add_model_features` for one query, which has the first row of the matrices by query."""
    vector_rows, recent_mean, features = scratch
    for candidate in range(len(rows)):
        vector_rows[candidate] = poi_keys[rows[candidate]]
        prefetch_item(pois, rows[candidate], CATEGORIES_OFFSET)
    for candidate in range(len(rows)):
        vector_rows[candidate] = _find_vector_row(poi_vectors, vector_rows[candidate])
    for candidate in range(len(rows)):
        for matrix in (poi_vectors.revamp, poi_vectors.trails):
            for offset in range(0, matrix.strides[0], CACHE_LINE_BYTES):
                prefetch_item(matrix, vector_rows[candidate], offset)
    for category in range(len(categories.keys)):
        logit = dot_rows(categories.outputs, category, state, 0)
        category_probabilities[0, category] = logit if categories.keys[category] else np.float32(-1e9)
    apply_row_softmax(category_probabilities, np.int64(0), np.int64(0), len(categories.keys))
    if enabled[0]:
        for candidate in range(len(rows)):
            poi, vector_row = pois[rows[candidate]], vector_rows[candidate]
            logit = _compute_poi_logit(poi, poi_vectors.revamp, vector_row, categories.learned, state)
            features[_POI_PROBABILITY, candidate] = logit
            probability = category_probabilities[0, poi.categories[0]]
            features[_CATEGORY_PROBABILITY, candidate] = probability * np.float32(poi.categories[0] != 0)
        apply_row_softmax(features, np.int64(_POI_PROBABILITY), np.int64(0), len(rows))
    if enabled[1]:
        _fill_similarities(poi_keys, poi_vectors, recent_visits, vector_rows[: len(rows)], recent_mean, features)
    _store_model_codes(features, codes)


@compile_kernel
def add_model_features(
    pois: np.ndarray,
    poi_keys: np.ndarray,
    poi_vectors: PoiVectors,
    categories: CategoryVectors,
    visits: np.ndarray,
    visit_starts: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    codes: np.ndarray,
    states: np.ndarray,
    enabled: tuple[bool, bool],
) -> np.ndarray:
    """Fill the model columns of `codes`, and return the output of REVAMP's POI category head for each query.

    The arrays from `visits` to `codes` are results of `compute_candidate_features`, and `states` is that of
    `compute_last_states`. `enabled` says whether REVAMP and LocationTrails are used, in that order. The result has a
    column for each vocabulary index, and is zero for an empty history.
    """
    max_count = 0
    for query in range(len(states)):
        max_count = max(max_count, pad_to_simd_width(starts[query + 1] - starts[query]))
    category_probabilities = np.zeros((len(states), pad_to_simd_width(len(categories.keys))), np.float32)
    scratch = (
        np.empty(max_count, np.int64),
        np.empty((1, poi_vectors.trails.shape[1]), np.float32),
        np.zeros((_FEATURE_COUNT, max_count), np.float32),
    )
    for query in range(len(states)):
        start, stop, visit_stop = starts[query], starts[query + 1] - 1, visit_starts[query + 1]
        recent_visits = visits[max(visit_starts[query], visit_stop - RECENT_VISIT_COUNT) : visit_stop]
        if len(recent_visits):
            _fill_model_codes(
                pois,
                poi_keys,
                poi_vectors,
                categories,
                recent_visits,
                rows[start:stop],
                states[query:],
                enabled,
                scratch,
                category_probabilities[query:],
                codes[start:stop],
            )
    return category_probabilities
