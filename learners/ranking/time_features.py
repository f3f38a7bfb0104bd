"""Features that depend on the prediction time, which is the time of the next visit."""

import numpy as np

from trailcast.learners.catalog.arrays import (
    compute_distance_km,
)
from trailcast.learners.core.local_time import SECONDS_PER_DAY, SECONDS_PER_HOUR
from trailcast.learners.kernels.hash_index import build_hash_index, find_key_index
from trailcast.learners.kernels.jit import compile_kernel
from trailcast.learners.ranking.features import (
    CONTEXT_COUNT,
    CONTEXT_SCALES,
    FEATURE_COUNT,
    FEATURE_SCALES,
    TIME_CONTEXT_START,
    TIME_FEATURES_START,
    Context,
    Feature,
    quantize_features,
)
from trailcast.learners.ranking.time_kernels import (
    SECONDS_PER_WEEK,
    compute_cauchy_kernel,
    compute_circular_distance_hours,
    encode_time_of_day,
    get_day_index,
    is_weekend_time,
)

_GAP_SMOOTHING_SECONDS = 300  # Added to gaps between visits, so that all gaps of a few minutes count as similar.


@compile_kernel
def _add_user_time_features(
    pois: np.ndarray, visits: np.ndarray, rows: np.ndarray, utc_seconds: int, local_seconds: int, features: np.ndarray
) -> float:
    """Sum the user's visits, weighted by their similarity to the prediction's time of day and preceding gap.

    Returns the weighted fraction of the visits that were near that time of day.
    """
    keys = rows + 1
    hash_index = build_hash_index(keys, len(keys))
    gap_seconds = max(utc_seconds - visits[-1].seconds, 0) + _GAP_SMOOTHING_SECONDS
    total_minute_weight = total_hour_weight = total_weight = 0.0
    max_category = 0
    for visit in visits:
        max_category = max(max_category, pois[visit.row].categories[0])
    category_weights, earlier_visit_counts = np.zeros(max_category + 1, np.float32), np.zeros(len(rows), np.float32)
    for j in range(len(visits)):
        visit = visits[j]
        age_seconds = max(utc_seconds - visit.seconds, 0)
        distance_hours = compute_circular_distance_hours(visit.local, local_seconds, SECONDS_PER_DAY)
        recency_weight = 0.5 / (1 + age_seconds / (14 * SECONDS_PER_DAY)) + 0.5 / (1 + (len(visits) - j) / 30)
        day_weight = 1.0 if is_weekend_time(visit.local) == is_weekend_time(local_seconds) else 0.3
        # Today's visits are near in time of day, but are no evidence of a routine.
        is_earlier_day = age_seconds > 12 * SECONDS_PER_HOUR
        minute_weight = is_earlier_day * recency_weight * day_weight * compute_cauchy_kernel(distance_hours / 0.3)
        hour_weight = is_earlier_day * compute_cauchy_kernel(distance_hours / 1.2)
        total_minute_weight = total_minute_weight + minute_weight
        total_hour_weight = total_hour_weight + recency_weight * day_weight * hour_weight
        total_weight = total_weight + recency_weight * day_weight
        category_weights[pois[visit.row].categories[0]] += recency_weight * day_weight * hour_weight
        candidate = find_key_index(hash_index, keys, visit.row + 1)
        if candidate < 0:
            continue
        earlier_visit_counts[candidate] += is_earlier_day
        features[candidate, Feature.AT_MINUTE] += minute_weight
        features[candidate, Feature.AT_HOUR] += hour_weight
        features[candidate, Feature.AT_HOUR_RECENT] += recency_weight * day_weight * hour_weight
        features[candidate, Feature.AT_HOUR_OF_WEEK] += (
            is_earlier_day
            * recency_weight
            * compute_cauchy_kernel(compute_circular_distance_hours(visit.local, local_seconds, SECONDS_PER_WEEK) / 2.5)
        )
        features[candidate, Feature.AT_DAY_TYPE] += recency_weight * (day_weight == 1)
        features[candidate, Feature.AT_SAME_DAY] += get_day_index(visit.local) == get_day_index(local_seconds)
        features[candidate, Feature.AT_HOURS_SINCE] = age_seconds / SECONDS_PER_HOUR
        if j:
            past_gap_seconds = max(visit.seconds - visits[j - 1].seconds, 0) + _GAP_SMOOTHING_SECONDS
            gap_similarity = (
                recency_weight * (min(gap_seconds, past_gap_seconds) / max(gap_seconds, past_gap_seconds)) ** 2
            )
            features[candidate, Feature.AT_GAP] += gap_similarity
            features[candidate, Feature.AT_GAP_AFTER_CURRENT] += gap_similarity * (
                visits[j - 1].user_poi_index == visits[-1].user_poi_index
            )
    for candidate, row in enumerate(rows):
        features[candidate, Feature.AT_MINUTE_FRACTION] = features[candidate, Feature.AT_MINUTE] / (
            total_minute_weight + 0.2
        )
        features[candidate, Feature.AT_HOUR_RECENT_FRACTION] = features[candidate, Feature.AT_HOUR_RECENT] / (
            total_hour_weight + 0.3
        )
        features[candidate, Feature.AT_USER_HOUR_FRACTION] = (features[candidate, Feature.AT_HOUR] + 0.15) / (
            earlier_visit_counts[candidate] + 1
        )
        category = pois[row].categories[0]
        if 0 < category <= max_category:
            features[candidate, Feature.AT_CATEGORY_FRACTION] = category_weights[category] / (total_hour_weight + 0.3)
    return total_hour_weight / (total_weight + 1)


@compile_kernel
def add_time_features(
    pois: np.ndarray,
    visits: np.ndarray,
    rows: np.ndarray,
    utc_seconds: int,
    utc_offset_seconds: int,
    codes: np.ndarray,
    context_codes: np.ndarray,
) -> None:
    """Fill the time columns of `codes` and `context_codes` for a next visit at `utc_seconds`."""
    local_seconds = utc_seconds + utc_offset_seconds
    features, context = np.zeros((len(rows), FEATURE_COUNT), np.float32), np.zeros((1, CONTEXT_COUNT), np.float32)
    hour = local_seconds // SECONDS_PER_HOUR % 24
    previous_hour = (local_seconds // SECONDS_PER_HOUR - 1) % 24
    next_hour = (local_seconds // SECONDS_PER_HOUR + 1) % 24
    hour_fraction = local_seconds % SECONDS_PER_HOUR / SECONDS_PER_HOUR
    for candidate, row in enumerate(rows):
        poi = pois[row]
        interpolated_count = (
            (1 - hour_fraction) * poi.hourly_counts[previous_hour]
            + poi.hourly_counts[hour]
            + hour_fraction * poi.hourly_counts[next_hour]
        )
        features[candidate, Feature.AT_GLOBAL_HOUR_FRACTION] = (interpolated_count + 0.3) / (poi.visit_count + 3)
        daily_count = (
            (poi.weekend_count + 0.6) / 2
            if is_weekend_time(local_seconds)
            else (poi.visit_count - poi.weekend_count + 1.4) / 5
        )
        features[candidate, Feature.AT_GLOBAL_DAY_FRACTION] = daily_count / (poi.visit_count + 2)
    if len(visits):
        context[0, Context.AT_TYPICAL_HOUR_FRACTION] = _add_user_time_features(
            pois, visits, rows, utc_seconds, local_seconds, features
        )
        gap_seconds, current_poi = max(utc_seconds - visits[-1].seconds, 0), pois[visits[-1].row]
        for candidate, row in enumerate(rows):
            if current_poi.located and pois[row].located:
                features[candidate, Feature.AT_SPEED] = (
                    compute_distance_km(current_poi, pois[row]) * SECONDS_PER_HOUR / (gap_seconds + 60)
                )
        context[0, Context.AT_GAP_MINUTES] = gap_seconds / 60 / 16
        context[0, Context.AT_GAP_DAYS] = gap_seconds / SECONDS_PER_DAY
        context[0, Context.AT_SAME_DAY] = get_day_index(visits[-1].local) == get_day_index(local_seconds)
    context[0, Context.HAS_PREDICTION_TIME], context[0, Context.AT_WEEKEND] = 1, is_weekend_time(local_seconds)
    context[0, Context.AT_HOUR_SINE], context[0, Context.AT_HOUR_COSINE] = encode_time_of_day(local_seconds)
    quantize_features(features[:, TIME_FEATURES_START:].copy(), FEATURE_SCALES, codes, TIME_FEATURES_START)
    quantize_features(context[:, TIME_CONTEXT_START:].copy(), CONTEXT_SCALES, context_codes, TIME_CONTEXT_START)
