"""The features that are common to all candidates of a query: the user's mobility, current POI and current time."""

import math

import numpy as np

from trailcast.learners.core.local_time import SECONDS_PER_DAY, SECONDS_PER_HOUR
from trailcast.learners.kernels.alignment import SIMD_WIDTH
from trailcast.learners.kernels.jit import (
    compile_inline_kernel,
    compile_internal_kernel,
)
from trailcast.learners.kernels.matrix_access import get_column_indices
from trailcast.learners.kernels.simd import elementwise_max, sum_elements
from trailcast.learners.ranking.features import Context
from trailcast.learners.ranking.time_kernels import (
    SECONDS_PER_WEEK,
    compute_cauchy_kernel,
    encode_time_of_day,
    get_day_offsets,
    is_weekend_time,
    wrap_offsets,
)
from trailcast.learners.ranking.visit_columns import (
    NEVER,
    PADDING,
    SESSION_GAP_SECONDS,
    VisitColumn,
    load_visit_column,
)


@compile_inline_kernel
def _add_recent_means(visit_count: int, columns: np.ndarray, context: np.ndarray) -> None:
    """Fill the recency-weighted means over all transitions."""
    total = new = repeats = in_session = distances = durations = get_column_indices(0) * 0
    for start in range(1, visit_count, SIMD_WIDTH):
        lags, gaps = visit_count - get_column_indices(start), load_visit_column(columns, VisitColumn.GAP, start)
        weights = (lags > 0) * compute_cauchy_kernel(lags * (1 / 15))
        origins = load_visit_column(columns, VisitColumn.POI, start - 1)
        total += weights
        new += weights * (load_visit_column(columns, VisitColumn.EARLIER_OFFSET, start) == NEVER)
        repeats += weights * (load_visit_column(columns, VisitColumn.POI, start) == origins)
        in_session += weights * (gaps < SESSION_GAP_SECONDS)
        distances += weights * math.sqrt(
            math.sqrt(math.sqrt(load_visit_column(columns, VisitColumn.SQUARED_KM, start)))
        )
        durations += weights * math.sqrt(math.sqrt(elementwise_max(gaps, 0.0) * (1 / SECONDS_PER_HOUR)))
    scale = 1 / (1 + sum_elements(total))
    context[Context.NEW_RECENT_FRACTION] = sum_elements(new) * scale
    context[Context.SELF_TRANSITION_FRACTION] = sum_elements(repeats) * scale
    context[Context.IN_SESSION_FRACTION] = sum_elements(in_session) * scale
    context[Context.TYPICAL_KM] = (sum_elements(distances) * scale) ** 4
    context[Context.TYPICAL_GAP] = (sum_elements(durations) * scale) ** 4


@compile_inline_kernel
def _add_origin_counts(visits: np.ndarray, columns: np.ndarray, context: np.ndarray) -> None:
    """Fill the counts and means over the transitions whose origin resembles the latest visit."""
    current = visits[-1]
    today = week = at_hour = in_session_at_hour = get_column_indices(0) * 0
    from_current = in_session_from_current = new_from_current = today
    for start in range(1, len(visits), SIMD_WIDTH):
        is_visit = get_column_indices(start) < len(visits)
        offsets = load_visit_column(columns, VisitColumn.OFFSET, start - 1)
        is_in_session = load_visit_column(columns, VisitColumn.GAP, start) < SESSION_GAP_SECONDS
        is_from_current = is_visit * (load_visit_column(columns, VisitColumn.POI, start - 1) == current.user_poi_index)
        hours = wrap_offsets(offsets, SECONDS_PER_DAY) * (1 / SECONDS_PER_HOUR)
        hour_weights = is_visit * compute_cauchy_kernel(hours * (1 / 1.5))
        today += is_visit * (get_day_offsets(offsets, current.local) == 0)
        week += is_visit * (load_visit_column(columns, VisitColumn.AGE, start - 1) < SECONDS_PER_WEEK)
        at_hour += hour_weights
        in_session_at_hour += hour_weights * is_in_session
        from_current += is_from_current
        in_session_from_current += is_from_current * is_in_session
        new_from_current += is_from_current * (load_visit_column(columns, VisitColumn.EARLIER_OFFSET, start) == NEVER)
    context[Context.VISITS_TODAY], context[Context.VISITS_WEEK] = sum_elements(today), sum_elements(week)
    context[Context.IN_SESSION_AT_HOUR_FRACTION] = sum_elements(in_session_at_hour) / (0.5 + sum_elements(at_hour))
    context[Context.VISITS_AT_CURRENT] = count = sum_elements(from_current)
    context[Context.IN_SESSION_FROM_CURRENT_FRACTION] = sum_elements(in_session_from_current) / (count + 1)
    context[Context.NEW_FROM_CURRENT_FRACTION] = sum_elements(new_from_current) / (count + 1)


@compile_internal_kernel
def fill_context(
    pois: np.ndarray, visits: np.ndarray, poi_count: int, columns: np.ndarray, context: np.ndarray
) -> None:
    """Write the `Context` columns before the time columns. `columns` is the result of `fill_visit_columns`."""
    current, current_poi, last = visits[-1], pois[visits[-1].row], len(visits) - 1 + PADDING
    _add_recent_means(len(visits), columns, context)
    _add_origin_counts(visits, columns, context)
    context[Context.VISITS], context[Context.POIS] = len(visits), poi_count
    context[Context.NEW_FRACTION] = poi_count / len(visits)
    context[Context.LAST_GAP] = columns[VisitColumn.GAP, last] / SECONDS_PER_HOUR
    context[Context.LAST_KM] = math.sqrt(columns[VisitColumn.SQUARED_KM, last])
    context[Context.GLOBAL_TRANSITIONS_FROM_CURRENT] = current_poi.transition_count
    context[Context.VISITORS_AT_CURRENT] = current_poi.visitor_count
    context[Context.HAS_APPS] = current.apps[0] != 0
    context[Context.HOUR_SINE], context[Context.HOUR_COSINE] = encode_time_of_day(current.local)
    context[Context.WEEKEND] = is_weekend_time(current.local)
    context[Context.WEEKEND_TOMORROW] = is_weekend_time(current.local + SECONDS_PER_DAY)
