"""Input columns of the ranking network. Each feature is a nonnegative value, quantized to a one-byte logarithmic code.

Column indices and scales are part of the stored formats of examples and models; member names are not.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from trailcast.learners.kernels.jit import compile_inline_kernel, compile_kernel_without_refcount
from trailcast.learners.kernels.matrix_access import approximate_log2
from trailcast.learners.kernels.simd import elementwise_max, elementwise_min

CODES_PER_DOUBLING = 16


class Feature(IntEnum):
    """Column indices of a candidate's features. CURRENT is the user's latest visit; RECENT means recency-weighted."""

    # Sums over the user's visits to the candidate
    VISITS = 0
    VISITS_DAY = 1  # This and the next two: weighted by age, with weight 0.5 at this interval.
    VISITS_WEEK = 2
    VISITS_MONTH = 3
    VISITS_SHORT_RANGE = 4  # This and the next: weighted by the number of later visits.
    VISITS_LONG_RANGE = 5
    VISITS_TODAY = 6
    VISIT_DAYS = 7
    HOURS_SINCE = 8
    VISITS_SINCE = 9
    POIS_SINCE = 10
    HOURS_SINCE_FIRST = 11
    LAST_INTERVAL = 12
    AFTER_CURRENT = 13
    AFTER_CURRENT_RECENT = 14
    AFTER_LAST_TWO = 15
    AFTER_CURRENT_AT_HOUR = 16
    SOON_AFTER_CURRENT = 17
    SOON_AFTER_PREVIOUS = 18
    BEFORE_CURRENT = 19
    AFTER_CATEGORY = 20
    AFTER_NEARBY = 21
    AFTER_HOUR = 22
    AFTER_SIMILAR = 23  # The preceding visit resembles the current one in POI, hour and day type; recency-weighted.
    NEXT_ON_OTHER_DAYS = 24  # The candidate was the first visit after the current time of day.
    NEXT_IN_OTHER_WEEKS = 25
    IN_NEXT_HOURS = 26
    IN_NEXT_WEEKDAY = 27
    AFTER_SESSION_GAP = 28
    AFTER_APPS = 29
    AFTER_APPS_AT_CURRENT = 30
    # Such sums as fractions of their total over the user's POIs
    VISITS_FRACTION = 31
    VISITS_WEEK_FRACTION = 32
    AFTER_CURRENT_FRACTION = 33
    AFTER_SIMILAR_FRACTION = 34
    NEXT_ON_OTHER_DAYS_FRACTION = 35
    AFTER_APPS_FRACTION = 36
    # The candidate's category in the user's history
    CATEGORY_FRACTION = 37
    CATEGORY_NEXT_FRACTION = 38
    CATEGORY_AFTER_APPS_FRACTION = 39
    CATEGORY_TODAY = 40
    SAME_CATEGORY = 41
    # Visits of all users
    VISITORS = 42
    OTHERS_VISITS = 43
    GLOBAL_FAST_DECAYED_VISITS = 44
    GLOBAL_SLOW_DECAYED_VISITS = 45
    INACTIVE_HOURS = 46
    MISSED_VISITS = 47  # Visits expected during the inactive period at the usual rate; high for a closed POI.
    POI_AGE_HOURS = 48
    GLOBAL_NEXT_HOURS_FRACTION = 49
    OTHERS_AFTER_CURRENT = 50
    GLOBAL_AFTER_CURRENT_FRACTION = 51
    GLOBAL_BEFORE_CURRENT = 52
    GLOBAL_TWO_HOP_FRACTION = 53
    GLOBAL_AFTER_RECENT_FRACTION = 54
    GLOBAL_AFTER_FREQUENT_FRACTION = 55
    # Geography
    LOCATED = 56
    KM_FROM_CURRENT = 57
    KM_FROM_PREVIOUS = 58
    KM_FROM_FREQUENT = 59
    BLOCK_FRACTION = 60  # This and the next two: the fraction of the user's visits near the candidate.
    DISTRICT_FRACTION = 61
    RECENT_NEARBY_FRACTION = 62
    GRAVITY_FRACTION = 63  # Popularity divided by distance, normalized over the candidates.
    IS_CURRENT = 64
    IS_OTHER = 65  # Marks the row that represents all POIs that are not candidates.
    # Outputs of REVAMP and LocationTrails
    REVAMP_PROBABILITY = 66
    REVAMP_CATEGORY_PROBABILITY = 67
    SIMILARITY_TO_CURRENT = 68
    SIMILARITY_TO_RECENT = 69
    # Relative to the prediction time; zero if the query has none
    AT_MINUTE = 70
    AT_HOUR = 71
    AT_HOUR_RECENT = 72
    AT_HOUR_OF_WEEK = 73
    AT_DAY_TYPE = 74
    AT_GAP = 75
    AT_GAP_AFTER_CURRENT = 76
    AT_SAME_DAY = 77
    AT_HOURS_SINCE = 78
    AT_MINUTE_FRACTION = 79
    AT_HOUR_RECENT_FRACTION = 80
    AT_USER_HOUR_FRACTION = 81
    AT_CATEGORY_FRACTION = 82
    AT_GLOBAL_HOUR_FRACTION = 83
    AT_GLOBAL_DAY_FRACTION = 84
    AT_SPEED = 85


class Context(IntEnum):
    """Column indices of the features that are common to all candidates of a query."""

    VISITS = 0
    POIS = 1
    NEW_FRACTION = 2
    NEW_RECENT_FRACTION = 3
    SELF_TRANSITION_FRACTION = 4  # Consecutive visits to the same POI.
    IN_SESSION_FRACTION = 5  # Transitions shorter than SESSION_GAP_SECONDS.
    VISITS_TODAY = 6
    VISITS_WEEK = 7
    LAST_GAP = 8
    LAST_KM = 9
    TYPICAL_KM = 10
    TYPICAL_GAP = 11
    IN_SESSION_AT_HOUR_FRACTION = 12
    VISITS_AT_CURRENT = 13
    IN_SESSION_FROM_CURRENT_FRACTION = 14
    NEW_FROM_CURRENT_FRACTION = 15
    GLOBAL_TRANSITIONS_FROM_CURRENT = 16
    VISITORS_AT_CURRENT = 17
    HAS_APPS = 18
    HOUR_SINE = 19
    HOUR_COSINE = 20
    WEEKEND = 21
    WEEKEND_TOMORROW = 22
    HAS_PREDICTION_TIME = 23
    AT_GAP_MINUTES = 24
    AT_GAP_DAYS = 25
    AT_SAME_DAY = 26
    AT_HOUR_SINE = 27
    AT_HOUR_COSINE = 28
    AT_WEEKEND = 29
    AT_TYPICAL_HOUR_FRACTION = 30
    # The latest stay; zero until the user has left
    HAS_LEFT = 31
    STAY_MINUTES = 32
    DEPARTURE_HOUR_SINE = 33
    DEPARTURE_HOUR_COSINE = 34
    AT_MINUTES_SINCE_DEPARTURE = 35


FEATURE_COUNT, CONTEXT_COUNT = len(Feature), len(Context)

# Column ranges that kernels process as blocks. A start is inclusive and a stop is exclusive.
USER_FEATURES_STOP = 37  # Feature columns before it are zero for a POI that the user has not visited.
MODEL_FEATURES_START = 66  # Feature columns from REVAMP and LocationTrails, up to the time features.
TIME_FEATURES_START = 70  # Feature columns that need the prediction time, up to the last column.
TIME_CONTEXT_START = 23  # Context columns that need the prediction time, up to the stay columns.
STAY_CONTEXT_START = 31  # Context columns that need the departure, up to the last column. Version 1 lacks them.

# The factor by which a value is multiplied before quantization. Stored examples and trained weights depend on it.
_DEFAULT_SCALE = 16.0
_FRACTION_SCALE = 512.0
_PROBABILITY_SCALE = 30_000.0
_SCALE_BY_FEATURE = {
    Feature.VISITS_FRACTION: _FRACTION_SCALE,
    Feature.VISITS_WEEK_FRACTION: _FRACTION_SCALE,
    Feature.AFTER_CURRENT_FRACTION: _FRACTION_SCALE,
    Feature.AFTER_SIMILAR_FRACTION: _FRACTION_SCALE,
    Feature.NEXT_ON_OTHER_DAYS_FRACTION: _FRACTION_SCALE,
    Feature.AFTER_APPS_FRACTION: _FRACTION_SCALE,
    Feature.CATEGORY_FRACTION: _FRACTION_SCALE,
    Feature.CATEGORY_NEXT_FRACTION: _FRACTION_SCALE,
    Feature.CATEGORY_AFTER_APPS_FRACTION: _FRACTION_SCALE,
    Feature.GLOBAL_NEXT_HOURS_FRACTION: _FRACTION_SCALE,
    Feature.GLOBAL_AFTER_CURRENT_FRACTION: _FRACTION_SCALE,
    Feature.GLOBAL_TWO_HOP_FRACTION: _FRACTION_SCALE,
    Feature.GLOBAL_AFTER_RECENT_FRACTION: _FRACTION_SCALE,
    Feature.GLOBAL_AFTER_FREQUENT_FRACTION: _FRACTION_SCALE,
    Feature.BLOCK_FRACTION: _FRACTION_SCALE,
    Feature.DISTRICT_FRACTION: _FRACTION_SCALE,
    Feature.RECENT_NEARBY_FRACTION: _FRACTION_SCALE,
    Feature.GRAVITY_FRACTION: _FRACTION_SCALE,
    Feature.REVAMP_PROBABILITY: _PROBABILITY_SCALE,
    Feature.REVAMP_CATEGORY_PROBABILITY: _PROBABILITY_SCALE,
    Feature.AT_MINUTE_FRACTION: _FRACTION_SCALE,
    Feature.AT_HOUR_RECENT_FRACTION: _FRACTION_SCALE,
    Feature.AT_USER_HOUR_FRACTION: _FRACTION_SCALE,
    Feature.AT_CATEGORY_FRACTION: _FRACTION_SCALE,
    Feature.AT_GLOBAL_HOUR_FRACTION: _FRACTION_SCALE,
    Feature.AT_GLOBAL_DAY_FRACTION: _FRACTION_SCALE,
}
_SCALE_BY_CONTEXT = {
    Context.NEW_FRACTION: _FRACTION_SCALE,
    Context.NEW_RECENT_FRACTION: _FRACTION_SCALE,
    Context.SELF_TRANSITION_FRACTION: _FRACTION_SCALE,
    Context.IN_SESSION_FRACTION: _FRACTION_SCALE,
    Context.IN_SESSION_AT_HOUR_FRACTION: _FRACTION_SCALE,
    Context.IN_SESSION_FROM_CURRENT_FRACTION: _FRACTION_SCALE,
    Context.NEW_FROM_CURRENT_FRACTION: _FRACTION_SCALE,
    Context.AT_TYPICAL_HOUR_FRACTION: _FRACTION_SCALE,
}
FEATURE_SCALES = np.array([_SCALE_BY_FEATURE.get(Feature(i), _DEFAULT_SCALE) for i in range(FEATURE_COUNT)], np.float32)
CONTEXT_SCALES = np.array([_SCALE_BY_CONTEXT.get(Context(i), _DEFAULT_SCALE) for i in range(CONTEXT_COUNT)], np.float32)


@compile_kernel_without_refcount
def quantize_features(values: np.ndarray, scales: np.ndarray, codes: np.ndarray, start_column: int) -> None:
    """Write about 16 × log2(1 + value × scale) to `codes`, from `start_column` on. Overwrites `values`.

    The code is the float32 exponent and the four highest mantissa bits, clipped to 0–255.

    >>> codes = np.zeros((1, 3), np.uint8)
    >>> quantize_features(np.array([[0, 3, 1e9]], np.float32), np.ones(3, np.float32), codes, 0)
    >>> codes.tolist()
    [[0, 32, 255]]
    """
    row_count, column_count = values.shape
    column_scales = scales[start_column:]
    for i in range(row_count):
        for j in range(column_count):
            values[i, j] = np.float32(1) + values[i, j] * column_scales[j]
    bits = values.view(np.int32)
    for i in range(row_count):
        row = codes[i, start_column:]
        for j in range(column_count):
            row[j] = min(max((bits[i, j] >> 19) - 127 * CODES_PER_DOUBLING, 0), 255)


@compile_inline_kernel
def quantize_vector(scaled_values: Any) -> Any:
    """Return the codes of `quantize_features` for a SIMD vector of values that are multiplied by their scales."""
    return elementwise_min(elementwise_max(approximate_log2(1 + scaled_values, 4), 0.0), 255.0)


def estimate_code(feature: Feature, value: float) -> int:
    """Return approximately the code that `quantize_features` assigns to `value` in the column `feature`.

    >>> estimate_code(Feature.VISITS, 3 / 16)
    32
    """
    return int(CODES_PER_DOUBLING * np.log2(1 + value * FEATURE_SCALES[feature]))
