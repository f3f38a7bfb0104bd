"""The features of the time models that are means, over each bin's interval, of a rate by hour of the week."""

import numpy as np

from trailcast.learners.core.local_time import SECONDS_PER_HOUR
from trailcast.learners.kernels.jit import compile_inline_kernel
from trailcast.learners.kernels.matrix_access import allocate_on_stack

HOURS_PER_WEEK = 168
_DAY_TYPE_HOUR_COUNT = 48  # The hours of a weekday, then those of a weekend day.
_EDGE_COUNT = HOURS_PER_WEEK + 1
_SMOOTHING_WEIGHT = 0.03
_HOURS_OF_DAY = np.arange(HOURS_PER_WEEK) % 24
_DAY_TYPE_HOURS = _HOURS_OF_DAY + 24 * np.isin((np.arange(HOURS_PER_WEEK) - 4) // 24, (2, 3))  # From Thursday 00:00.
_DAY_TYPE_HOURS = _DAY_TYPE_HOURS.astype(np.uint8)
# The hours of night and of afternoon before each hour of the week.
_NIGHT_INTEGRALS = np.cumsum([0, *((_HOURS_OF_DAY >= 1) & (_HOURS_OF_DAY < 7))], dtype=np.float64)
_AFTERNOON_INTEGRALS = np.cumsum([0, *((_HOURS_OF_DAY >= 12) & (_HOURS_OF_DAY < 20))], dtype=np.float64)


@compile_inline_kernel
def _integrate_rates(hourly_weights: np.ndarray, daily: np.ndarray, weekly: np.ndarray) -> None:
    """Write the integrals, up to each hour of the week, of the user's relative rate by day type and by weekday."""
    sums = allocate_on_stack(2, _DAY_TYPE_HOUR_COUNT, np.float32)
    total = np.float32(0)
    for hour in range(_DAY_TYPE_HOUR_COUNT):
        sums[0, hour] = 0
    for hour in range(HOURS_PER_WEEK):
        sums[0, _DAY_TYPE_HOURS[hour]] += hourly_weights[hour]
    for hour in range(24):
        weekday, weekend = sums[0, hour] * np.float32(1 / 5), sums[0, hour + 24] * np.float32(1 / 2)
        sums[1, hour], sums[1, hour + 24] = 0.75 * weekday + 0.25 * weekend, 0.75 * weekend + 0.25 * weekday
        total += sums[0, hour] + sums[0, hour + 24]
    scale = np.float32(1 / (total / HOURS_PER_WEEK + _SMOOTHING_WEIGHT))
    smoothing, previous = np.float32(_SMOOTHING_WEIGHT), hourly_weights[HOURS_PER_WEEK - 1]
    hourly_weights[HOURS_PER_WEEK] = hourly_weights[0]
    daily[0] = weekly[0] = daily_sum = weekly_sum = 0.0
    for hour in range(HOURS_PER_WEEK):
        weight = hourly_weights[hour]
        smoothed, previous = (previous + weight + weight + hourly_weights[hour + 1]) * np.float32(1 / 4), weight
        daily[hour + 1] = daily_sum = daily_sum + (sums[1, _DAY_TYPE_HOURS[hour]] + smoothing) * scale
        weekly[hour + 1] = weekly_sum = weekly_sum + (smoothed + smoothing) * scale


@compile_inline_kernel
def _integrate_until(integrals: np.ndarray, week_count: int, hour: int, fraction: float) -> float:
    return week_count * integrals[HOURS_PER_WEEK] + integrals[hour] + fraction * (integrals[hour + 1] - integrals[hour])


@compile_inline_kernel
def fill_rate_features(
    hourly_weights: np.ndarray, local_seconds: int, edge_hours: np.ndarray, features: np.ndarray, column: int
) -> None:
    """Fill `features[bin]` from `column` on with the columns of `Feature` from DAILY_RATE on.

    Bin `i` covers `edge_hours[i]` to `edge_hours[i + 1]` after `local_seconds`. `hourly_weights` has a weight for each
    hour of the week, and a spare element.
    """
    integrals = allocate_on_stack(2, _EDGE_COUNT, np.float64)
    _integrate_rates(hourly_weights, integrals[0], integrals[1])
    start_hours, first_value = local_seconds % (HOURS_PER_WEEK * SECONDS_PER_HOUR) / SECONDS_PER_HOUR, 0.0
    previous = 0.0, 0.0, 0.0, 0.0
    for edge in range(len(edge_hours)):
        hours = start_hours + edge_hours[edge]
        whole_hours = np.uint32(hours)
        week_count, hour = whole_hours // np.uint32(HOURS_PER_WEEK), whole_hours % np.uint32(HOURS_PER_WEEK)
        position = np.int64(week_count), np.int64(hour), hours - whole_hours
        values = (
            _integrate_until(integrals[0], *position),
            _integrate_until(integrals[1], *position),
            _integrate_until(_NIGHT_INTEGRALS, *position),
            _integrate_until(_AFTERNOON_INTEGRALS, *position),
        )
        if edge:
            inverse_width = 1 / (edge_hours[edge] - edge_hours[edge - 1])
            for index in range(4):
                features[edge - 1, column + index] = (values[index] - previous[index]) * inverse_width
            features[edge - 1, column + 4] = previous[0] - first_value
            features[edge - 1, column + 5] = 60 * edge_hours[edge]
        else:
            first_value = values[0]
        previous = values
