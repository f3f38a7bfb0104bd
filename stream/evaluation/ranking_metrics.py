"""Ranking metrics with 95% confidence intervals. One user's visits are correlated, so intervals cluster by user."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

CUTOFFS = (1, 5, 10)
MAX_RANK = 20
MISS_RANK = 10_000
SERVED_RANKER = "served"
_Z_SCORE_95 = 1.96


def round_metric(value: Any) -> float:
    return round(float(value), 4)


def estimate_mean(values: np.ndarray, users: np.ndarray, lower_bound: float = 0) -> tuple[float, list[float]]:
    """Return the mean of `values` and its interval, from the cluster-robust variance over `users`.

    The mean must lie between `lower_bound` and 1. That whole range is the interval if there is only one user.

    >>> estimate_mean(np.tile([0, 1], 50), np.arange(100))
    (0.5, [0.4015, 0.5985])
    >>> estimate_mean(np.tile([0, 1], 50), np.arange(100) % 10)
    (0.5, [0.1733, 0.8267])
    """
    mean = values.mean()
    residuals = np.bincount(np.unique(users, return_inverse=True)[1], values - mean)
    margin = np.inf
    if (user_count := len(residuals)) > 1:
        margin = _Z_SCORE_95 * math.sqrt(residuals @ residuals * user_count / (user_count - 1)) / len(values)
    return round_metric(mean), [round_metric(max(mean - margin, lower_bound)), round_metric(min(mean + margin, 1))]


def compute_ranking_metrics(ranks: np.ndarray, users: np.ndarray) -> dict[str, Any]:
    """Return Acc@k, NDCG@k and MRR of the 1-based `ranks`, with their intervals under `intervals`."""
    if not len(ranks):
        return {"targets": 0, "users": 0}
    samples = {f"acc@{k}": ranks <= k for k in CUTOFFS}
    samples |= {f"ndcg@{k}": (ranks <= k) / np.log2(ranks + 1) for k in CUTOFFS[1:]}
    samples |= {f"mrr@{k}": (ranks <= k) / ranks for k in (CUTOFFS[-1], MAX_RANK)}
    means, intervals = {}, {}
    for name, values in samples.items():
        means[name], intervals[name] = estimate_mean(values, users)
    return {"targets": len(ranks), "users": len(np.unique(users)), **means, "intervals": intervals}


def compare_rankers(ranks_by_ranker: Mapping[str, np.ndarray], users: np.ndarray) -> dict[str, dict[str, Any]]:
    return {ranker: compute_ranking_metrics(ranks, users) for ranker, ranks in ranks_by_ranker.items()}


def compute_margin(ranks_by_ranker: Mapping[str, np.ndarray], users: np.ndarray, k: int) -> dict[str, Any] | None:
    """Return the paired difference in Acc@`k` between the served ranker and the best other, or None without targets."""
    if not len(users):
        return None
    hits = {ranker: (ranks <= k).astype(float) for ranker, ranks in ranks_by_ranker.items()}
    served_hits = hits.pop(SERVED_RANKER)
    baseline = max(hits, key=lambda ranker: hits[ranker].mean())
    difference, interval = estimate_mean(served_hits - hits[baseline], users, lower_bound=-1)
    return {"baseline": baseline, "metric": f"acc@{k}", "difference": difference, "interval": interval}
