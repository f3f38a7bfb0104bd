"""The POI rows of a worker's model, which successive versions update in place."""

from typing import NamedTuple

import numpy as np

from trailcast.learners.core.parameters import gather_rows, normalize_rows
from trailcast.learners.core.table_changes import TableChange, TableChanges, find_removed_keys
from trailcast.learners.core.weights import Weights
from trailcast.learners.kernels.alignment import allocate_aligned_rows
from trailcast.learners.kernels.key_table import create_key_table, extend_array, reserve_keys
from trailcast.learners.location_trails.tables import POI_VECTORS, get_poi_vectors
from trailcast.learners.revamp.parameters import POI_EMBEDDINGS
from trailcast.learners.revamp.poi_vectors import (
    CACHE_ROW_COUNT,
    EMBEDDING_PART,
    PRECISE_ROW_COUNT,
    TRAIL_PART,
    PoiVectors,
    QuantizedRows,
    clear_rows,
    quantize_rows,
    write_rows,
)
from trailcast.learners.serving.vector_index import VectorIndex, build_index
from trailcast.learners.settings import EmbeddingSettings, ScorerSettings

SERVING_TABLES = {POI_VECTORS: TRAIL_PART, POI_EMBEDDINGS: EMBEDDING_PART}
"""The POI tables that scoring needs."""
_BLOCK_ROW_COUNT = 4096


class EncodedChanges(NamedTuple):
    """The table's rows to clear and the rows to write, each with its part."""

    removals: list[tuple[int, np.ndarray]]
    blocks: list[tuple[int, QuantizedRows]]


class PoiVectorTable:
    """One thread may call `encode_changes` or `update_index` while another ranks queries."""

    def __init__(self, settings: ScorerSettings, embedding_settings: EmbeddingSettings, seed: int) -> None:
        self._embedding_settings, self._seed = embedding_settings, seed
        self._key_table = create_key_table()
        trails = allocate_aligned_rows(CACHE_ROW_COUNT + 1, embedding_settings.dimension)
        capacity, width = len(self._key_table.keys), trails.shape[1] + settings.revamp_dim
        self.vectors = PoiVectors(
            hash_index=self._key_table.hash_index,
            keys=self._key_table.keys,
            codes=np.zeros((capacity, width), np.int8),
            residuals=np.zeros((PRECISE_ROW_COUNT, width), np.int8),
            scales=np.zeros((capacity, 2), np.float32),
            stamps=np.zeros(capacity + 1, np.int64),
            projection=np.zeros((0, settings.revamp_dim), np.float32),
            revamp=allocate_aligned_rows(CACHE_ROW_COUNT + 1, settings.revamp_dim),
            trails=trails,
        )
        self.index: VectorIndex | None = None
        self._clusters = np.zeros(capacity, np.int32)

    @property
    def row_count(self) -> int:
        """The exclusive upper bound of the rows in use."""
        return int(self._key_table.counts[0])

    def load_weights(self, weights: Weights) -> None:
        """Add the POI rows of `weights`."""
        for name in sorted(SERVING_TABLES.keys() & weights.tables.keys()):
            self.apply_changes(self.encode_changes({name: TableChange(weights.tables[name])}))

    def encode_changes(self, changes: TableChanges) -> EncodedChanges:
        """Do the slow part of `apply_changes`. The table must not change in between."""
        encoded = EncodedChanges([], [])
        for name in sorted(SERVING_TABLES.keys() & changes.keys()):
            (rows, removed_ranges), part = changes[name], SERVING_TABLES[name]
            if len(removed_ranges):
                is_removed = find_removed_keys(self.vectors.keys[: self.row_count], removed_ranges)
                encoded.removals.append((part, np.flatnonzero(is_removed)))
            for start in range(0, len(rows.keys), _BLOCK_ROW_COUNT):
                block = {name: rows.select_rows(slice(start, start + _BLOCK_ROW_COUNT))}
                keys = block[name].keys.copy()
                if part == TRAIL_PART:
                    values = get_poi_vectors(Weights(tables=block), keys, self._embedding_settings, self._seed)
                    values = normalize_rows(values)
                else:
                    values = gather_rows(block, name, keys, self.vectors.revamp.shape[1])
                encoded.blocks.append((part, quantize_rows(keys, values)))
        return encoded

    def apply_changes(self, changes: EncodedChanges) -> None:
        for part, removed_rows in changes.removals:
            clear_rows(self.vectors, self._key_table, part, removed_rows)
        for part, rows in changes.blocks:
            self._reserve_rows(len(rows.keys))
            write_rows(self.vectors, self._key_table, self._clusters, part, rows)
        self.set_projection(self.vectors.projection)

    def set_projection(self, projection: np.ndarray) -> None:
        """Set the matrix that maps LocationTrails vectors into REVAMP's space, and expire the cached rows."""
        self.vectors = self.vectors._replace(projection=projection)
        self.vectors.stamps[-1] += CACHE_ROW_COUNT

    def update_index(self) -> None:
        """Bring `index` up to date. Without it, a search for similar POIs scans all rows."""
        vectors, row_count = self.vectors, self.row_count
        codes, scales = vectors.codes[:row_count, : vectors.trails.shape[1]], vectors.scales[:row_count, TRAIL_PART]
        self.index = build_index(codes, scales, self._clusters[:row_count], self.index)

    def _reserve_rows(self, count: int) -> None:
        if (table := reserve_keys(self._key_table, count)) is not self._key_table:
            vectors, capacity, self._key_table = self.vectors, len(table.keys), table
            stamps = np.zeros(capacity + 1, np.int64)
            stamps[-1], self._clusters = vectors.stamps[-1], extend_array(self._clusters, capacity)
            self.vectors = vectors._replace(
                hash_index=table.hash_index,
                keys=table.keys,
                codes=extend_array(vectors.codes, capacity),
                scales=extend_array(vectors.scales, capacity),
                stamps=stamps,
            )
