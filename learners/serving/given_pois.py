"""Kernels for ranking a list of POIs that the caller provides."""

import numpy as np

from trailcast.learners.catalog.arrays import CatalogArrays, find_poi_row, find_poi_rows
from trailcast.learners.kernels.hash_index import build_hash_index, find_key_index
from trailcast.learners.kernels.jit import compile_kernel


@compile_kernel
def select_visible_rows(catalog: CatalogArrays, keys: np.ndarray, visited_keys: np.ndarray) -> np.ndarray:
    """Return the row of each of `keys`, or -1 if the POI is unknown, hidden, or private and not in `visited_keys`."""
    own_keys = find_poi_rows(catalog, visited_keys) + 1
    hash_index, rows = build_hash_index(own_keys, len(own_keys)), np.full(len(keys), -1, np.int64)
    for index, key in enumerate(keys):
        row = find_poi_row(catalog, key)
        if row < 0 or catalog.pois[row].hidden:
            continue
        if catalog.pois[row].public or find_key_index(hash_index, own_keys, row + 1) >= 0:
            rows[index] = row
    return rows


@compile_kernel
def gather_scores(candidate_rows: np.ndarray, scores: np.ndarray, rows: np.ndarray, unknown_score: float) -> np.ndarray:
    """Return the `scores` of `rows`, or `unknown_score` for those not in `candidate_rows`, scaled to sum to 1."""
    keys = candidate_rows + 1
    hash_index, gathered = build_hash_index(keys, len(keys)), np.empty(len(rows), np.float64)
    for index, row in enumerate(rows):
        candidate = find_key_index(hash_index, keys, row + 1) if row >= 0 else -1
        gathered[index] = (scores[candidate] if candidate >= 0 else unknown_score) + 1e-30
    return gathered / gathered.sum()
