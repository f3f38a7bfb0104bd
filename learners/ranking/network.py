"""Inference of the ranking network, which maps the candidates' feature codes to a probability distribution."""

import numpy as np

from trailcast.learners.kernels.jit import compile_kernel_without_refcount
from trailcast.learners.ranking.features import (
    CODES_PER_DOUBLING,
    CONTEXT_COUNT,
    FEATURE_COUNT,
    STAY_CONTEXT_START,
    Feature,
    estimate_code,
)
from trailcast.learners.ranking.listwise_network import (
    ListwiseLayout,
    ListwiseNetwork,
    compute_prior_weights,
)

# The prior ranker (the untrained network) scores a candidate by the product of (1 + value × scale) ** exponent.
_PRIOR_EXPONENTS = {
    Feature.VISITS_WEEK_FRACTION: 0.4,
    Feature.VISITS_LONG_RANGE: 0.35,
    Feature.HOURS_SINCE: 0.1,
    Feature.AFTER_CURRENT: 0.2,
    Feature.AFTER_SIMILAR_FRACTION: 0.1,
    Feature.IN_NEXT_HOURS: 0.15,
    Feature.GLOBAL_AFTER_CURRENT_FRACTION: 0.15,
    Feature.GLOBAL_SLOW_DECAYED_VISITS: 0.1,
    Feature.MISSED_VISITS: -0.05,
    Feature.KM_FROM_CURRENT: -0.2,
    Feature.IS_CURRENT: -0.35,
    Feature.AT_HOUR_RECENT_FRACTION: 0.3,
    Feature.IS_OTHER: 1.2,
}
# A stored model holds differences from these exponents, so they must not change.
_ORIGIN_EXPONENTS = {
    Feature.VISITS_SHORT_RANGE: 0.25,
    Feature.VISITS_WEEK_FRACTION: 0.25,
    Feature.AFTER_SIMILAR_FRACTION: 0.45,
    Feature.GLOBAL_AFTER_CURRENT_FRACTION: 0.25,
    Feature.GRAVITY_FRACTION: 0.3,
    Feature.GLOBAL_SLOW_DECAYED_VISITS: 0.1,
    Feature.MISSED_VISITS: -0.15,
    Feature.IS_CURRENT: -0.25,
    Feature.AT_HOUR_RECENT_FRACTION: 0.3,
    Feature.IS_OTHER: 1.6,
}
PRIOR_WEIGHTS = compute_prior_weights(FEATURE_COUNT, _PRIOR_EXPONENTS)

# A POI counts as closed when all three codes reach these thresholds.
_CLOSED_INACTIVE_HOURS_CODE = estimate_code(Feature.INACTIVE_HOURS, 7 * 24)
_CLOSED_VISITORS_CODE = estimate_code(Feature.VISITORS, 5)
_CLOSED_MISSED_VISITS_CODE = estimate_code(Feature.MISSED_VISITS, 12)


RankingNetwork = ListwiseNetwork
# The prefix is stored in models and seeds the initial weights, so it must not change.
RANKING_LAYOUT = ListwiseLayout(
    "habits",
    PRIOR_WEIGHTS,
    CONTEXT_COUNT,
    widths=(64, 32),
    added_context_count=CONTEXT_COUNT - STAY_CONTEXT_START,
    origin_weights=compute_prior_weights(FEATURE_COUNT, _ORIGIN_EXPONENTS),
)


@compile_kernel_without_refcount
def discount_closed_pois(codes: np.ndarray, scores: np.ndarray) -> None:
    """Reduce `scores` of POIs that had many visitors and no visit for a week, and renormalize, in place.

    The network learns most of this effect, but its loss barely penalizes a probability of 1%, which can still rank
    in the top ten.
    """
    total = np.float32(0)
    for candidate in range(len(scores)):
        if (
            (codes[candidate, Feature.INACTIVE_HOURS] >= _CLOSED_INACTIVE_HOURS_CODE)
            & (codes[candidate, Feature.VISITORS] >= _CLOSED_VISITORS_CODE)
            & (codes[candidate, Feature.MISSED_VISITS] > _CLOSED_MISSED_VISITS_CODE)
        ):
            doublings = (codes[candidate, Feature.MISSED_VISITS] - _CLOSED_MISSED_VISITS_CODE) / CODES_PER_DOUBLING
            scores[candidate] *= 0.25**doublings
        total += scores[candidate]
    for candidate in range(len(scores)):
        scores[candidate] /= total


@compile_kernel_without_refcount
def discount_closed_pois_in_lists(codes: np.ndarray, starts: np.ndarray, scores: np.ndarray) -> None:
    """Apply `discount_closed_pois` to each list from `starts[i]` to `starts[i + 1]`."""
    for index in range(len(starts) - 1):
        discount_closed_pois(codes[starts[index] : starts[index + 1]], scores[starts[index] : starts[index + 1]])
