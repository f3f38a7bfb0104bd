"""The POI vectors of a served model: quantized rows, and a cache of the float32 rows that kernels read.

REVAMP's POI embedding includes a projection of the LocationTrails vector, and every round changes that projection.
The cache applies it on first use, so that a model switch costs nothing for the rows that did not change.
"""

from typing import NamedTuple

import numpy as np

from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.hash_index import find_key_index
from trailcast.learners.kernels.jit import compile_kernel, compile_kernel_without_refcount
from trailcast.learners.kernels.key_table import KeyTable, add_key, remove_row
from trailcast.learners.kernels.linalg import add_scaled_row

CACHE_ROW_COUNT = 65_536
PRECISE_ROW_COUNT = 65_536
"""This many rows have 16 bits for each value. In a larger model, the others have 8."""
TRAIL_PART, EMBEDDING_PART = 0, 1
_MAX_CODE, _RESIDUAL_STEP_COUNT = 127, 254


class PoiVectors(NamedTuple):
    """Read `revamp` and `trails` only at a row from `find_vector_row`. Their last row is zero, for unknown POIs.

    Attributes:
        codes: For each of `keys`, the int8 LocationTrails vector and then the learned part of REVAMP's embedding.
        residuals: The rounding errors of the first rows of `codes`.
        scales: The factor of each of those two parts, or 0 if the model lacks it.
        stamps: For each row, the number of rows that had been cached when it last was. The last is the current number.
        revamp: REVAMP's POI embeddings.
        trails: Normalized LocationTrails vectors.
    """

    hash_index: np.ndarray
    keys: np.ndarray
    codes: np.ndarray
    residuals: np.ndarray
    scales: np.ndarray
    stamps: np.ndarray
    projection: np.ndarray
    revamp: np.ndarray
    trails: np.ndarray


class QuantizedRows(NamedTuple):
    keys: np.ndarray
    codes: np.ndarray
    residuals: np.ndarray
    scales: np.ndarray


@compile_kernel
def quantize_rows(keys: np.ndarray, values: np.ndarray) -> QuantizedRows:
    codes, residuals = np.empty(values.shape, np.int8), np.empty(values.shape, np.int8)
    scales, magnitude_bits = np.empty(len(keys), np.float32), values.view(np.int32)
    for row in range(len(keys)):
        max_bits = np.int32(0)
        for column in range(values.shape[1]):  # An integer maximum vectorizes.
            max_bits = max(max_bits, np.int32(magnitude_bits[row, column] & 0x7FFFFFFF))
        scales[row] = max(np.int32(max_bits).view(np.float32), np.float32(1e-30)) / _MAX_CODE
        factor = np.float32(1) / scales[row]
        for column in range(values.shape[1]):
            scaled = values[row, column] * factor
            code = np.rint(scaled)
            codes[row, column] = np.int32(code)
            residuals[row, column] = np.int32(np.rint((scaled - code) * np.float32(_RESIDUAL_STEP_COUNT)))
    return QuantizedRows(keys, codes, residuals, scales)


@compile_kernel_without_refcount
def write_rows(vectors: PoiVectors, table: KeyTable, clusters: np.ndarray, part: int, rows: QuantizedRows) -> None:
    """Store `rows` as one part of their POIs' rows. `table` must have room for them."""
    start = vectors.trails.shape[1] * part
    for index, key in enumerate(rows.keys):
        row = add_key(table, key)
        vectors.scales[row, part], codes = rows.scales[index], vectors.codes[row, start:]
        clusters[row] *= part != TRAIL_PART
        for column in range(rows.codes.shape[1]):
            codes[column] = rows.codes[index, column]
        for column in range(rows.codes.shape[1] if row < len(vectors.residuals) else 0):
            vectors.residuals[row, start + column] = rows.residuals[index, column]


@compile_kernel_without_refcount
def clear_rows(vectors: PoiVectors, table: KeyTable, part: int, rows: np.ndarray) -> None:
    """Remove one part of `rows`, and free those that have no other."""
    start, stop = (
        (0, vectors.trails.shape[1]) if part == TRAIL_PART else (vectors.trails.shape[1], vectors.codes.shape[1])
    )
    for row in rows:
        vectors.scales[row, part], vectors.codes[row, start:stop] = 0, 0
        if row < len(vectors.residuals):
            vectors.residuals[row, start:stop] = 0
        if table.keys[row] and not vectors.scales[row, 1 - part]:
            remove_row(table, row)


@compile_kernel_without_refcount
def _decode_part(vectors: PoiVectors, row: int, start: int, scale: np.floating, out: np.ndarray) -> None:
    codes = vectors.codes[row, start:]
    for column in range(len(out)):
        out[column] = np.float32(codes[column]) * scale
    if row < len(vectors.residuals):
        residuals, step = vectors.residuals[row, start:], scale / np.float32(_RESIDUAL_STEP_COUNT)
        for column in range(len(out)):
            out[column] += np.float32(residuals[column]) * step


@compile_kernel_without_refcount
def _cache_row(vectors: PoiVectors, row: int) -> None:
    vectors.stamps[-1] += 1
    vectors.stamps[row], cache_row = vectors.stamps[-1], vectors.stamps[-1] % CACHE_ROW_COUNT
    trail_width = vectors.trails.shape[1]
    _decode_part(vectors, row, to_int(0), vectors.scales[row, TRAIL_PART], vectors.trails[cache_row])
    _decode_part(vectors, row, trail_width, vectors.scales[row, EMBEDDING_PART], vectors.revamp[cache_row])
    for column in range(len(vectors.projection)):
        add_scaled_row(vectors.revamp, cache_row, vectors.projection, column, vectors.trails[cache_row, column])


@compile_kernel_without_refcount
def find_vector_row(poi_vectors: PoiVectors, poi_key: int) -> int:
    """Return the cache row of `poi_key`, or the zero row if the model lacks that POI.

    The cache is a ring whose older half counts as expired, so the row stays valid for `CACHE_ROW_COUNT / 2` lookups.
    """
    row, stamps = to_int(find_key_index(poi_vectors.hash_index, poi_vectors.keys, poi_key)), poi_vectors.stamps
    if row < 0:
        return CACHE_ROW_COUNT
    if stamps[-1] - stamps[row] >= CACHE_ROW_COUNT // 2:
        _cache_row(poi_vectors, row)
    return stamps[row] & (CACHE_ROW_COUNT - 1)
