"""The probability of the popular public POIs for a user with no history."""

import numpy as np

from trailcast.learners.catalog.arrays import CatalogArrays
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.visibility import HIDDEN_CODE
from trailcast.learners.core.local_time import SECONDS_PER_HOUR, is_weekend
from trailcast.learners.kernels.jit import compile_kernel, compile_kernel_without_refcount
from trailcast.learners.ranking.activity import compute_decayed_visit_count, estimate_current_time
from trailcast.learners.serving.filters import RowFilter
from trailcast.learners.serving.query import PoiFilter

NO_TIME = -(2**62)
_PRIOR_VISIT_COUNT = 24.0  # A POI's hourly and weekend shares are smoothed toward the site's with this many visits.
_MAX_VISITS_PER_VISITOR = 4
_UNVISITED_WEIGHT = 0.1
_POPULAR_COUNT = 256
_is_weekend = compile_kernel_without_refcount(is_weekend)


@compile_kernel_without_refcount
def _count_visits_at_hour(poi: np.void, hour: int) -> float:
    """Return the visits to `poi` in that hour of the day, averaged over five hours with triangular weights."""
    count = 0.0
    for offset in range(-2, 3):
        count += (3 - abs(offset)) * poi["hourly_counts"][(hour + offset) % 24]
    return count / 9


@compile_kernel
def compute_popularity_distribution(
    catalog: CatalogArrays,
    totals: np.ndarray,
    rows: np.ndarray,
    popular_count: int,
    current_time: float,
    local_seconds: int,
) -> np.ndarray:
    """Return the probabilities of `rows`, followed by that of all other POIs.

    A POI's weight is a weighted geometric mean of its recent visits and its visitors, so one user adds little to it.
    The first `popular_count` rows give the weight per visitor, from which that of the whole catalog is estimated.
    `local_seconds` is the local time of the visit, or `NO_TIME`.
    """
    hour, site = local_seconds // SECONDS_PER_HOUR, totals[0]
    hour_fraction = (_count_visits_at_hour(site, hour) + 1) / (site.hourly_counts.sum() + 24)
    weekend_count, visit_count = 2.0, 7.0
    for row in rows[:popular_count]:
        weekend_count += catalog.pois[row].weekend_count
        visit_count += catalog.pois[row].visit_count
    weights, popular_weight, popular_visitor_count = np.empty(len(rows) + 1, np.float32), 1e-6, 1e-6
    for index, row in enumerate(rows):
        poi = catalog.pois[row]
        recent_count = min(
            compute_decayed_visit_count(catalog.day_starts, poi, current_time),
            _MAX_VISITS_PER_VISITOR * poi.visitor_count,
        )
        weights[index] = np.cbrt(recent_count**2 * poi.visitor_count) + _UNVISITED_WEIGHT
        if local_seconds != NO_TIME:
            weights[index] *= (_count_visits_at_hour(poi, hour) / hour_fraction + _PRIOR_VISIT_COUNT) / (
                poi.visit_count + _PRIOR_VISIT_COUNT
            )
            weekend_fraction = (poi.weekend_count + _PRIOR_VISIT_COUNT * weekend_count / visit_count) / (
                poi.visit_count + _PRIOR_VISIT_COUNT
            )
            weights[index] *= weekend_fraction if _is_weekend(hour // 24) else 1 - weekend_fraction
        if index < popular_count:
            popular_weight += weights[index]
            popular_visitor_count += poi.visitor_count + _UNVISITED_WEIGHT
    poi_count = site.rule_counts[HIDDEN_CODE + 1 :].sum()
    total_weight = popular_weight / popular_visitor_count * (site.visitor_count + _UNVISITED_WEIGHT * poi_count)
    weights[-1] = max(total_weight - weights[:-1].sum(), 1e-6)
    return weights / weights.sum()


def predict_first_visit(
    catalog: Catalog, visits: np.ndarray, at: tuple[int, int] | None, required_rows: np.ndarray, min_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return at least `min_count` public rows, including `required_rows`, and their probabilities, then all others'."""
    arrays, no_filter = catalog.arrays, RowFilter(catalog, PoiFilter(), np.zeros(0, np.int64))
    popular_rows = no_filter.search_public_rows(None, max(_POPULAR_COUNT, min_count))
    other_rows = set(required_rows[arrays.pois["public"][required_rows]].tolist()).difference(popular_rows.tolist())
    rows = np.concatenate([popular_rows, np.array(sorted(other_rows), np.int64)])
    return rows, compute_popularity_distribution(
        arrays,
        catalog.storage.columns.totals,
        rows,
        min(len(popular_rows), _POPULAR_COUNT),
        estimate_current_time(arrays, visits),
        sum(at) if at else NO_TIME,
    )
