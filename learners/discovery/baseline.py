"""The formula that the discovery ranker is compared with."""

import math

import numpy as np

from trailcast.learners.discovery.retrieval import compute_squared_distances


def score_nearby_popular(pois: np.ndarray, current_row: int, rows: np.ndarray) -> np.ndarray:
    """Return visitors / (100 + meters from `current_row`) for each of the catalog `rows`."""
    (squared_km,) = compute_squared_distances(pois, np.array([current_row]), rows)
    return pois["visitor_count"][rows] / (100 + 1000 * np.sqrt(squared_km))


def compute_rank(scores: np.ndarray, is_target: np.ndarray) -> float:
    """Return the 1-based rank of the element at which `is_target` is set, last among ties, or infinity if none is."""
    return int((scores >= scores[is_target][0]).sum()) if is_target.any() else math.inf
