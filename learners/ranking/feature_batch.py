"""Retrieval and the count-based features for a batch of histories, in one kernel call."""

import numpy as np

from trailcast.learners.catalog.arrays import CatalogArrays
from trailcast.learners.kernels.alignment import SIMD_WIDTH
from trailcast.learners.kernels.hash_index import allocate_hash_index, get_slot_count
from trailcast.learners.kernels.jit import compile_kernel
from trailcast.learners.ranking import candidates
from trailcast.learners.ranking.activity import estimate_current_time
from trailcast.learners.ranking.candidate_features import (
    CATEGORY_FEATURE_COUNT,
    CandidateScratch,
    UserPois,
    fill_candidate_codes,
)
from trailcast.learners.ranking.context_features import fill_context
from trailcast.learners.ranking.features import CONTEXT_COUNT, CONTEXT_SCALES, FEATURE_COUNT, quantize_features
from trailcast.learners.ranking.history import RESOLVED_VISIT_DTYPE, fill_resolved_visits
from trailcast.learners.ranking.user_features import USER_FEATURES_WIDTH, fill_user_features
from trailcast.learners.ranking.visit_columns import PADDING, VISIT_COLUMN_COUNT, fill_visit_columns

OTHER_ROW = -1
"""The catalog row of the last entry of each list of candidates, which represents all other POIs."""


@compile_kernel
def compute_candidate_features(
    catalog: CatalogArrays,
    category_count: int,
    records: np.ndarray,
    record_starts: np.ndarray,
    record_stops: np.ndarray,
    required_rows: np.ndarray,
    min_candidate_count: int,
) -> tuple[np.ndarray, ...]:
    """Return the resolved visits, the candidates' catalog rows, their feature codes, and the context codes.

    History `i` is `records[record_starts[i] : record_stops[i]]`, and none overlap. The visits and the candidates of
    all histories are concatenated, and their start indices are returned after each. The model and time columns are
    zero. A history with no known POI has no candidates.

    `category_count` is the size of the POI vocabulary. The last two parameters are as in `retrieve_candidates`.
    """
    query_count, max_length = len(record_starts), 0
    for query in range(query_count):
        max_length = max(max_length, record_stops[query] - record_starts[query])
    max_count = len(required_rows) + max(candidates.VISITED_CANDIDATE_COUNT, min_candidate_count) + 1
    max_count += candidates.UNVISITED_CANDIDATE_COUNT
    visits, visit_starts = np.empty(len(records), RESOLVED_VISIT_DTYPE), np.zeros(query_count + 1, np.int64)
    rows, starts = np.empty(query_count * max_count, np.int64), np.zeros(query_count + 1, np.int64)
    codes, contexts = np.zeros((len(rows), FEATURE_COUNT), np.uint8), np.zeros((query_count, CONTEXT_COUNT), np.float32)
    hash_index, keys = allocate_hash_index(max_length), np.empty(max_length, np.int64)
    user_rows, pool_indices = np.empty(max_length, np.int64), np.empty(max_count, np.int64)
    columns = np.zeros((VISIT_COLUMN_COUNT, PADDING + max_length + 2 * SIMD_WIDTH), np.float32)
    user_features = np.empty((max_length + 1, USER_FEATURES_WIDTH), np.float32)
    pool = candidates.allocate_pool(max_length + len(required_rows))
    scratch = CandidateScratch(
        np.zeros((category_count, CATEGORY_FEATURE_COUNT), np.float32),
        np.zeros((1, max_length + max_count + SIMD_WIDTH), np.float32),
        np.zeros(max_length, np.bool_),
    )
    for query in range(query_count):
        history, start = records[record_starts[query] : record_stops[query]], starts[query]
        slots, user_visits = hash_index[: get_slot_count(len(history))], visits[visit_starts[query] :]
        for slot in range(len(slots)):
            slots[slot] = -1
        visit_count, poi_count = fill_resolved_visits(catalog, history, slots, keys, user_visits, user_rows)
        count = 0
        if visit_count:
            user_visits, user = (
                user_visits[:visit_count],
                UserPois(user_rows[:poi_count], user_features[: poi_count + 1]),
            )
            current_time = estimate_current_time(catalog, user_visits)
            fill_visit_columns(catalog.pois, user_visits, user.rows, user.features, columns)
            fill_user_features(user_visits, columns, keys, user.features)
            fill_context(catalog.pois, user_visits, poi_count, columns, contexts[query])
            count, pool_size = candidates.retrieve_candidates(
                catalog,
                user_visits,
                user.rows,
                user.features,
                required_rows,
                min_candidate_count,
                current_time,
                pool,
                pool_indices,
            )
            fill_candidate_codes(
                catalog, user_visits, user, pool, pool_indices[:count], current_time, scratch, codes[start:]
            )
            for candidate in range(count):
                rows[start + candidate] = pool.rows[pool_indices[candidate]]
            candidates.clear_pool(pool, pool_size)
        rows[start + count] = OTHER_ROW
        visit_starts[query + 1], starts[query + 1] = visit_starts[query] + visit_count, start + count + 1
    context_codes = np.zeros(contexts.shape, np.uint8)
    quantize_features(contexts, CONTEXT_SCALES, context_codes, np.int64(0))
    return visits, visit_starts, rows[: starts[-1]], starts, codes[: starts[-1]], context_codes
