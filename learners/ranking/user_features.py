"""Features of each POI in a user's history. Most are sums of one term for each of the user's visits to the POI."""

import numpy as np

from trailcast.learners.core.local_time import SECONDS_PER_DAY, SECONDS_PER_HOUR
from trailcast.learners.kernels.alignment import SIMD_WIDTH, pad_to_simd_width
from trailcast.learners.kernels.jit import (
    compile_inline_kernel,
    compile_internal_kernel,
)
from trailcast.learners.kernels.linalg import add_scaled_row, fill_rows, transpose_matrix
from trailcast.learners.kernels.matrix_access import allocate_on_stack, get_column_indices, load_vector, store_vector
from trailcast.learners.ranking.features import USER_FEATURES_STOP, Feature
from trailcast.learners.ranking.time_kernels import (
    SECONDS_PER_WEEK,
    compute_cauchy_kernel,
    get_day_offsets,
    match_day_type,
    wrap_offsets,
    wrap_offsets_forward,
)
from trailcast.learners.ranking.visit_columns import (
    NEVER,
    PADDING,
    SESSION_GAP_SECONDS,
    VisitColumn,
    load_visit_column,
)

USER_FEATURES_WIDTH = pad_to_simd_width(USER_FEATURES_STOP)
_TERM_COUNT = pad_to_simd_width(Feature.AFTER_APPS_AT_CURRENT + 1)
_SECONDS_PER_MONTH = 30 * SECONDS_PER_DAY
# Pairs of a fraction feature and the feature that it normalizes over the user's POIs.
_FRACTION_COLUMNS = (
    (int(Feature.VISITS_FRACTION), int(Feature.VISITS)),
    (int(Feature.VISITS_WEEK_FRACTION), int(Feature.VISITS_WEEK)),
    (int(Feature.AFTER_CURRENT_FRACTION), int(Feature.AFTER_CURRENT_RECENT)),
    (int(Feature.AFTER_SIMILAR_FRACTION), int(Feature.AFTER_SIMILAR)),
    (int(Feature.NEXT_ON_OTHER_DAYS_FRACTION), int(Feature.NEXT_ON_OTHER_DAYS)),
    (int(Feature.AFTER_APPS_FRACTION), int(Feature.AFTER_APPS)),
)


@compile_inline_kernel
def _fill_visit_terms(visits: np.ndarray, columns: np.ndarray, start: int, terms: np.ndarray) -> None:
    """Fill the terms that depend on when the visits from `start` on were."""
    local_seconds, lags = visits[-1].local, len(visits) - 1 - get_column_indices(start)
    ages = load_visit_column(columns, VisitColumn.AGE, start)
    offsets = load_visit_column(columns, VisitColumn.OFFSET, start)
    days = get_day_offsets(offsets, local_seconds)
    earlier_days = get_day_offsets(load_visit_column(columns, VisitColumn.EARLIER_OFFSET, start), local_seconds)
    weights = (ages > SESSION_GAP_SECONDS) / (1 + ages * (1 / _SECONDS_PER_MONTH))
    hours = wrap_offsets_forward(offsets, SECONDS_PER_DAY) * (1 / SECONDS_PER_HOUR)
    week_hours = wrap_offsets_forward(offsets, SECONDS_PER_WEEK) * (1 / SECONDS_PER_HOUR)
    store_vector(terms, Feature.VISITS, 0, 1.0)
    store_vector(terms, Feature.VISITS_DAY, 0, compute_cauchy_kernel(ages * (1 / SECONDS_PER_DAY)))
    store_vector(terms, Feature.VISITS_WEEK, 0, compute_cauchy_kernel(ages * (1 / SECONDS_PER_WEEK)))
    store_vector(terms, Feature.VISITS_MONTH, 0, compute_cauchy_kernel(ages * (1 / _SECONDS_PER_MONTH)))
    store_vector(terms, Feature.VISITS_SHORT_RANGE, 0, compute_cauchy_kernel(lags * (1 / 5)))
    store_vector(terms, Feature.VISITS_LONG_RANGE, 0, compute_cauchy_kernel(lags * (1 / 30)))
    store_vector(terms, Feature.VISITS_TODAY, 0, days == 0)
    store_vector(terms, Feature.VISIT_DAYS, 0, days != earlier_days)
    store_vector(terms, Feature.IN_NEXT_HOURS, 0, weights * compute_cauchy_kernel(hours * (1 / 2)))
    store_vector(terms, Feature.IN_NEXT_WEEKDAY, 0, weights * compute_cauchy_kernel(week_hours * (1 / 16)))


@compile_inline_kernel
def _compute_recency_weights(visit_count: int, columns: np.ndarray, start: int) -> np.ndarray:
    """Return the mean of two hyperbolic decays, by age and by the number of later visits, for a vector of visits."""
    by_age = 1 + load_visit_column(columns, VisitColumn.AGE, start) * (1 / (14 * SECONDS_PER_DAY))
    by_count = 1 + (visit_count - get_column_indices(start)) * (1 / 30)
    return 0.5 * (by_age + by_count) / (by_age * by_count)


@compile_inline_kernel
def _fill_transition_terms(visits: np.ndarray, columns: np.ndarray, start: int, terms: np.ndarray) -> None:
    """Fill the terms that weight each visit from `start` on by the similarity of its origin to the latest visit."""
    current, indices = visits[-1], get_column_indices(start)
    previous_index = visits[max(len(visits) - 2, 0)].user_poi_index
    has_origin = indices > 0
    weights = has_origin * _compute_recency_weights(len(visits), columns, start)
    gaps = load_visit_column(columns, VisitColumn.GAP, start)
    origin_offsets = load_visit_column(columns, VisitColumn.OFFSET, start - 1)
    hour_weights = compute_cauchy_kernel(wrap_offsets(origin_offsets, SECONDS_PER_DAY) * (1 / 1.5 / SECONDS_PER_HOUR))
    day_weights = weights * (0.3 + 0.7 * match_day_type(origin_offsets, current.local))
    is_from_current = has_origin * (load_visit_column(columns, VisitColumn.POI, start - 1) == current.user_poi_index)
    is_from_previous = (indices > 1) * (load_visit_column(columns, VisitColumn.POI, start - 2) == previous_index)
    is_to_current = load_visit_column(columns, VisitColumn.POI, start + 1) == current.user_poi_index
    next_weights = (indices < len(visits) - 1) * _compute_recency_weights(len(visits), columns, start + 1)
    proximities = load_visit_column(columns, VisitColumn.ORIGIN_PROXIMITY, start)
    same_category = load_visit_column(columns, VisitColumn.ORIGIN_SAME_CATEGORY, start)
    similarities = 0.05 + is_from_current + 0.3 * proximities + 0.1 * same_category
    spans_hour = wrap_offsets_forward(0 - origin_offsets, SECONDS_PER_DAY) < gaps
    spans_weekday = wrap_offsets_forward(0 - origin_offsets, SECONDS_PER_WEEK) < gaps
    app_overlaps = load_visit_column(columns, VisitColumn.ORIGIN_APP_OVERLAP, start) * np.float32(current.apps[0] != 0)
    after_current = load_visit_column(columns, VisitColumn.AFTER_CURRENT, start)
    after_previous = load_visit_column(columns, VisitColumn.AFTER_PREVIOUS, start)
    store_vector(terms, Feature.AFTER_CURRENT, 0, is_from_current)
    store_vector(terms, Feature.AFTER_CURRENT_RECENT, 0, is_from_current * weights)
    store_vector(terms, Feature.AFTER_LAST_TWO, 0, is_from_current * is_from_previous * weights)
    store_vector(terms, Feature.AFTER_CURRENT_AT_HOUR, 0, is_from_current * hour_weights * day_weights)
    store_vector(terms, Feature.SOON_AFTER_CURRENT, 0, weights * after_current)
    store_vector(terms, Feature.SOON_AFTER_PREVIOUS, 0, weights * after_previous)
    store_vector(terms, Feature.BEFORE_CURRENT, 0, is_to_current * next_weights)
    store_vector(terms, Feature.AFTER_CATEGORY, 0, weights * same_category)
    store_vector(terms, Feature.AFTER_NEARBY, 0, weights * proximities)
    store_vector(terms, Feature.AFTER_HOUR, 0, hour_weights * day_weights)
    store_vector(terms, Feature.AFTER_SIMILAR, 0, 2 * (0.1 + hour_weights) * day_weights * similarities)
    store_vector(terms, Feature.NEXT_ON_OTHER_DAYS, 0, spans_hour * day_weights)
    store_vector(terms, Feature.NEXT_IN_OTHER_WEEKS, 0, spans_weekday * weights)
    store_vector(terms, Feature.AFTER_SESSION_GAP, 0, weights * (gaps > SESSION_GAP_SECONDS - 1))
    store_vector(terms, Feature.AFTER_APPS, 0, app_overlaps * has_origin)
    store_vector(terms, Feature.AFTER_APPS_AT_CURRENT, 0, app_overlaps * is_from_current)


@compile_inline_kernel
def _add_latest_visit_features(
    visits: np.ndarray, columns: np.ndarray, last_indices: np.ndarray, features: np.ndarray
) -> None:
    """Fill the features of each POI's first and latest visit. `last_indices` is overwritten."""
    poi_count = 0
    for j in range(len(visits)):  # POIs are numbered by their first visit, which is the last to write that row.
        poi_index = visits[j].user_poi_index
        features[np.uint64(poi_count), Feature.POIS_SINCE] = j
        last_indices[np.uint32(poi_index)] = j
        poi_count += poi_index == poi_count
    for poi_index in range(poi_count):
        first, last = int(features[poi_index, Feature.POIS_SINCE]) + PADDING, last_indices[poi_index] + PADDING
        interval = columns[VisitColumn.OFFSET, last] - columns[VisitColumn.EARLIER_OFFSET, last]
        features[poi_index, Feature.LAST_INTERVAL] = interval * (interval < -NEVER / 2) / SECONDS_PER_HOUR
        features[poi_index, Feature.HOURS_SINCE_FIRST] = columns[VisitColumn.AGE, first] / SECONDS_PER_HOUR
        features[poi_index, Feature.HOURS_SINCE] = columns[VisitColumn.AGE, last] / SECONDS_PER_HOUR
        features[poi_index, Feature.VISITS_SINCE] = len(visits) - 1 - last_indices[poi_index]
    later_count = 0
    for j in range(
        len(visits) - 1, -1, -1
    ):  # Only a POI's latest visit writes its row. The others write the spare one.
        poi_index = np.uint32(visits[np.uint64(j)].user_poi_index)
        is_latest = last_indices[poi_index] == j
        features[np.uint64(poi_count + (poi_index - poi_count) * is_latest), Feature.POIS_SINCE] = later_count
        later_count += is_latest


@compile_internal_kernel
def fill_user_features(visits: np.ndarray, columns: np.ndarray, last_indices: np.ndarray, features: np.ndarray) -> None:
    """Write the feature columns before `USER_FEATURES_STOP` for each of the user's POIs to the rows of `features`.

    Args:
        visits: The resolved visits, which must not be empty.
        columns: The result of `fill_visit_columns`.
        last_indices: Integer scratch space for each POI.
        features: One row of `USER_FEATURES_WIDTH` columns for each POI, and a spare one.
    """
    terms = allocate_on_stack(_TERM_COUNT, SIMD_WIDTH, np.float32)
    terms_by_visit = allocate_on_stack(SIMD_WIDTH, _TERM_COUNT, np.float32)
    totals = allocate_on_stack(1, _TERM_COUNT, np.float32)
    fill_rows(terms, 0, _TERM_COUNT, 0.0)
    fill_rows(totals, 0, 1, 0.5)
    fill_rows(features, 0, len(features), 0.0)
    for start in range(0, len(visits), SIMD_WIDTH):
        _fill_visit_terms(visits, columns, start, terms)
        _fill_transition_terms(visits, columns, start, terms)
        transpose_matrix(terms_by_visit, terms)
        for element in range(min(SIMD_WIDTH, len(visits) - start)):
            poi_index = visits[np.uint64(start + element)].user_poi_index
            for column in range(0, _TERM_COUNT, SIMD_WIDTH):
                sums = load_vector(features, poi_index, column) + load_vector(terms_by_visit, element, column)
                store_vector(features, poi_index, column, sums)
    for poi_index in range(len(features) - 1):
        add_scaled_row(totals, 0, features, poi_index, 1.0)
    for fraction_column, source_column in _FRACTION_COLUMNS:
        scale = np.float32(1) / totals[0, source_column]
        for poi_index in range(len(features) - 1):
            features[poi_index, fraction_column] = features[poi_index, source_column] * scale
    _add_latest_visit_features(visits, columns, last_indices, features)
