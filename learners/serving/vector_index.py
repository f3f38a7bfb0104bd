"""An inverted file over the LocationTrails vectors, which holds the sign bits of each cluster's rows side by side.

A search compares the bits of the nearest clusters' rows, and returns those with the least Hamming distance.
"""

from typing import NamedTuple

import numpy as np

from trailcast.learners.core.parameters import normalize_rows
from trailcast.learners.kernels.jit import compile_kernel, compile_kernel_without_refcount

MAX_UNINDEXED_ROW_COUNT = 16_384
_SAMPLES_PER_CENTROID = 32
_ITERATION_COUNT = 5
_BLOCK_ROW_COUNT = 2048
_COMPARED_ROWS_PER_CANDIDATE = 64
_WORD_BIT_COUNT = 64


class VectorIndex(NamedTuple):
    """Cluster `c` has `rows[starts[c] : starts[c + 1]]`.

    Attributes:
        center: The mean vector. A bit of `signs` tells whether a value exceeds the mean.
        signs: The bits of `rows`, as `[word, position]`.
        remaining_count: The number of changed rows after which the centroids are trained again.
    """

    centroids: np.ndarray
    center: np.ndarray
    starts: np.ndarray
    rows: np.ndarray
    signs: np.ndarray
    remaining_count: int


def build_index(
    codes: np.ndarray, scales: np.ndarray, clusters: np.ndarray, previous: VectorIndex | None
) -> VectorIndex | None:
    """Index the rows of `codes` whose scale is positive. Returns None if they are few enough to scan.

    `clusters` has 1 + the cluster of each row, or 0 if the row has changed since `previous`. It is filled in.
    """
    clusters[scales == 0] = 0
    if (row_count := int(np.count_nonzero(scales))) <= MAX_UNINDEXED_ROW_COUNT:
        return None
    signs = np.zeros((-(-codes.shape[1] // _WORD_BIT_COUNT), len(codes)), np.int64)
    changed_rows = np.flatnonzero((clusters == 0) & (scales > 0))
    if previous and len(changed_rows) <= previous.remaining_count:
        centroids, center = previous.centroids, previous.center
        signs[:, previous.rows], remaining_count = previous.signs, previous.remaining_count - len(changed_rows)
    else:
        changed_rows, remaining_count = np.flatnonzero(scales), row_count
        centroids, center = _train_centroids(codes, changed_rows)
    for start in range(0, len(changed_rows), _BLOCK_ROW_COUNT):
        rows = changed_rows[start : start + _BLOCK_ROW_COUNT]
        vectors = codes[rows] * scales[rows, None] - center
        clusters[rows], signs[:, rows] = 1 + (vectors @ centroids.T).argmax(axis=1), pack_signs(vectors)
    starts = np.cumsum(np.bincount(clusters, minlength=len(centroids) + 1))
    rows = np.argsort(clusters.astype(np.uint16), kind="stable")[starts[0] :].astype(np.int32)  # A radix sort.
    return VectorIndex(centroids, center, starts - starts[0], rows, signs.take(rows, axis=1), remaining_count)


def _train_centroids(codes: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroids of spherical k-means on a centered sample of `rows`, and the center."""
    count, rng = round(np.sqrt(len(rows)) / 2), np.random.default_rng(0)
    samples = normalize_rows(
        codes[rows[rng.integers(len(rows), size=count * _SAMPLES_PER_CENTROID)]].astype(np.float32)
    )
    samples -= (center := samples.mean(axis=0))
    centroids = normalize_rows(samples[:count])
    for _ in range(_ITERATION_COUNT):
        sums = np.float32(1e-3) * centroids
        for block in np.array_split(samples, 1 + len(samples) // _BLOCK_ROW_COUNT):
            sums += ((block @ centroids.T).argmax(axis=1) == np.arange(count)[:, None]).astype(np.float32) @ block
        centroids = normalize_rows(sums)
    return centroids, center


@compile_kernel
def pack_signs(vectors: np.ndarray) -> np.ndarray:
    """Return the bits that tell which values of `vectors` are positive, as `[word, row]`."""
    signs = np.zeros((-(-vectors.shape[1] // _WORD_BIT_COUNT), len(vectors)), np.int64)
    for row in range(len(vectors)):
        for column in range(vectors.shape[1]):
            signs[column // _WORD_BIT_COUNT, row] |= np.int64(vectors[row, column] > 0) << column % _WORD_BIT_COUNT
    return signs


@compile_kernel_without_refcount
def _add_distances(signs: np.ndarray, query_signs: int, distances: np.ndarray) -> None:
    for index in range(len(signs)):
        bits = np.uint64(signs[index] ^ query_signs)
        bits -= bits >> np.uint64(1) & np.uint64(0x5555555555555555)  # LLVM recognizes this population count.
        bits = (bits & np.uint64(0x3333333333333333)) + (bits >> np.uint64(2) & np.uint64(0x3333333333333333))
        bits = bits + (bits >> np.uint64(4)) & np.uint64(0x0F0F0F0F0F0F0F0F)
        distances[index] += np.int16(bits * np.uint64(0x0101010101010101) >> np.uint64(56))


@compile_kernel
def find_candidate_rows(index: VectorIndex, vector: np.ndarray, count: int) -> np.ndarray:
    """Return about `count` rows that are likely to be the nearest to `vector`."""
    query, scores = (vector - index.center).reshape(1, -1), np.empty(len(index.centroids), np.float32)
    for cluster in range(len(scores)):
        score = np.float32(0)
        for column in range(query.shape[1]):
            score -= index.centroids[cluster, column] * query[0, column]
        scores[cluster] = score
    distances = np.zeros(min(count * _COMPARED_ROWS_PER_CANDIDATE, len(index.rows)), np.int16)
    query_signs, clusters, offset = pack_signs(query), np.argsort(scores), 0
    for cluster in clusters:
        start = index.starts[cluster]
        length = min(index.starts[cluster + 1] - start, len(distances) - offset)
        for word in range(len(query_signs) if length else 0):
            _add_distances(index.signs[word, start : start + length], query_signs[word, 0], distances[offset:])
        offset += length
    threshold = 0  # A binary search for the largest distance that at most `count` rows stay below.
    for bit in range(9, -1, -1):
        trial_threshold, below_count = np.int16(threshold | 1 << bit), np.int32(0)
        for position in range(len(distances) if trial_threshold <= query.shape[1] else 0):
            below_count = np.int32(below_count + (distances[position] < trial_threshold))
        if below_count <= count and trial_threshold <= query.shape[1]:
            threshold |= 1 << bit
    rows, row_count, offset = np.empty(2 * count, np.int32), 0, 0
    for cluster in clusters:
        cluster_rows = index.rows[index.starts[cluster] : index.starts[cluster + 1]]
        for position, distance in enumerate(distances[offset : offset + len(cluster_rows)]):
            if distance <= threshold and row_count < (len(rows) if distance < threshold else count):
                rows[row_count], row_count = cluster_rows[position], row_count + 1
        offset += len(cluster_rows)
        if offset >= len(distances):
            break
    return rows[:row_count]
