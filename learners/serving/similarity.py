"""Nearest-neighbor search over the LocationTrails vectors of public POIs."""

import numpy as np

from trailcast.learners.catalog.arrays import CatalogArrays
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.core.table_changes import TableChange
from trailcast.learners.core.weights import Rows
from trailcast.learners.kernels.hash_index import find_key_index
from trailcast.learners.kernels.jit import compile_kernel
from trailcast.learners.kernels.linalg import dot_rows
from trailcast.learners.kernels.prefetch import CACHE_LINE_BYTES, prefetch_item
from trailcast.learners.location_trails.tables import POI_VECTORS
from trailcast.learners.revamp.poi_vectors import TRAIL_PART, PoiVectors, find_vector_row
from trailcast.learners.serving.poi_vector_table import PoiVectorTable
from trailcast.learners.serving.vector_index import VectorIndex, find_candidate_rows, pack_signs
from trailcast.learners.settings import EmbeddingSettings, ScorerSettings

_MIN_CANDIDATE_COUNT = 512
_CANDIDATES_PER_RESULT = 32
_SEARCH_GROWTH_FACTOR = 4
_EXTRA_RESULT_COUNT = 6  # The 8-bit scores may put a few POIs in the wrong order.
_QUERY_SCALE = 16_384
_PREFETCH_ROW_COUNT = 12


@compile_kernel
def select_nearest_rows(
    catalog: CatalogArrays, vectors: PoiVectors, rows: np.ndarray, poi_key: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the catalog rows and cosines of the `count` public POIs among the vector `rows` nearest to `poi_key`."""
    query_row, codes = find_vector_row(vectors, poi_key), vectors.codes
    query, scores = np.empty(vectors.trails.shape[1], np.int16), np.empty(len(rows), np.float32)
    for column in range(len(query)):
        query[column] = vectors.trails[query_row, column] * _QUERY_SCALE
    for index, row in enumerate(rows):
        later_row = np.int64(rows[min(index + _PREFETCH_ROW_COUNT, len(rows) - 1)])
        prefetch_item(vectors.scales, later_row, 0)
        for byte_offset in range(0, len(query) + CACHE_LINE_BYTES, CACHE_LINE_BYTES):
            prefetch_item(codes, later_row, byte_offset)
        total = np.int32(0)
        for column in range(len(query)):
            total = np.int32(total + np.int32(codes[row, column]) * np.int32(query[column]))
        scores[index] = total
    for index, row in enumerate(rows):
        scale = vectors.scales[row, TRAIL_PART]
        scores[index] = scores[index] * scale + _QUERY_SCALE * 2 if scale else 0
    catalog_rows, cosines = np.zeros(count + 1, np.int64), np.zeros(count + 1, np.float32)
    result_count = 0
    for index, score in enumerate(scores):
        if score > cosines[count - 1] and vectors.keys[rows[index]] != poi_key:
            row = find_key_index(catalog.hash_index, catalog.keys, vectors.keys[rows[index]])
            if row >= 0 and catalog.pois[row].public:
                rank, result_count = result_count, min(result_count + 1, count)
                while rank and cosines[rank - 1] < score:
                    catalog_rows[rank], cosines[rank] = catalog_rows[rank - 1], cosines[rank - 1]
                    rank -= 1
                catalog_rows[rank], cosines[rank] = row, score
    for rank in range(result_count):
        vector_row = find_vector_row(vectors, catalog.keys[catalog_rows[rank]])
        cosines[rank] = min(dot_rows(vectors.trails, vector_row, vectors.trails, query_row), 1)
    return catalog_rows[:result_count], cosines[:result_count]


def find_similar_pois(catalog: Catalog, table: PoiVectorTable, poi_key: int, top_k: int) -> list[tuple[str, float]]:
    """Return the ids and cosine similarities of the `top_k` public POIs nearest to `poi_key`, in descending order.

    The result is empty if `poi_key` is private or hidden, or has no trained vector. With an index, it is approximate.
    """
    arrays, vectors, index = catalog.arrays, table.vectors, table.index
    query, row = (
        vectors.trails[find_vector_row(vectors, poi_key)],
        find_key_index(arrays.hash_index, arrays.keys, poi_key),
    )
    if row < 0 or not arrays.pois[row]["public"] or not query.any():
        return []
    count = min(top_k, table.row_count) + _EXTRA_RESULT_COUNT
    candidate_count = max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_RESULT * top_k)
    while index and candidate_count < table.row_count:
        rows, cosines = select_nearest_rows(
            arrays, vectors, find_candidate_rows(index, query, candidate_count), poi_key, count
        )
        if len(rows) == count:
            break
        candidate_count *= _SEARCH_GROWTH_FACTOR
    else:
        rows, cosines = select_nearest_rows(arrays, vectors, np.arange(table.row_count, dtype=np.int32), poi_key, count)
    neighbors = zip(map(catalog.poi_ids.get_id, rows.tolist()), cosines.tolist(), strict=True)
    return sorted(neighbors, key=lambda neighbor: -neighbor[1])[:top_k]


def warm_up_kernels(catalog: Catalog) -> None:
    """Compile or load the kernels of a search, and of a change to the vectors."""
    table, keys = PoiVectorTable(ScorerSettings(), EmbeddingSettings(dimension=2), seed=0), np.ones(1, np.int64)
    change = TableChange(Rows(keys, np.ones((1, 2), np.float32)), np.array([[1, 1]]))
    table.apply_changes(table.encode_changes({POI_VECTORS: change}))
    centroids, rows = np.zeros((1, 2), np.float32), np.zeros(1, np.int32)
    index = VectorIndex(centroids, centroids[0], np.arange(2), rows, pack_signs(centroids), 0)
    find_candidate_rows(index, centroids[0], 1)
    select_nearest_rows(catalog.arrays, table.vectors, rows, 1, 1)
