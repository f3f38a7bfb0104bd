"""The baseline for every model: a user's most frequently visited POIs."""

import numpy as np

from trailcast.learners.kernels.jit import compile_kernel

UNRANKED = 10_000
"""The rank of a POI that is not in a ranking."""


@compile_kernel
def compute_frequency_ranks(visits: np.ndarray, visit_starts: np.ndarray) -> np.ndarray:
    """Return the 1-based rank of each history's last POI among its earlier visits, by count and then by recency.

    History `i` is the resolved `visits[visit_starts[i] : visit_starts[i + 1]]`. A first visit is `UNRANKED`.
    """
    ranks, scores = np.empty(len(visit_starts) - 1, np.int64), np.empty(len(visits), np.int64)
    for query in range(len(ranks)):
        history, poi_count = visits[visit_starts[query] : visit_starts[query + 1]], 0
        for index in range(len(history)):
            scores[index] = 0
        for index in range(len(history) - 1):  # The high half of a score is the count, and the low half the last index.
            poi_index = np.uint32(history[index].user_poi_index)
            scores[poi_index] = ((scores[poi_index] >> 32) + 1 << 32) + index
            poi_count = max(poi_count, poi_index + 1)  # type: ignore[assignment]
        target_score, rank = scores[history[-1].user_poi_index] if len(history) else 0, 1
        for index in range(poi_count):
            rank += scores[index] > target_score
        ranks[query] = rank if target_score else UNRANKED
    return ranks
