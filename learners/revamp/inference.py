"""REVAMP's sequential recommender in Numba, for serving. It computes the last state of `compute_hidden_states`."""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from trailcast.learners.core.local_time import is_weekend
from trailcast.learners.core.visit_records import APP_SLOTS
from trailcast.learners.kernels.alignment import SIMD_WIDTH
from trailcast.learners.kernels.hash_index import find_key_index
from trailcast.learners.kernels.jit import compile_inline_kernel, compile_kernel, compile_kernel_without_refcount
from trailcast.learners.kernels.linalg import add_matrix_columns, add_scaled_row, fill_rows, transpose_matrix
from trailcast.learners.kernels.matrix_access import (
    allocate_on_stack,
    approximate_log2,
    get_column_indices,
    load_vector,
    store_vector,
)
from trailcast.learners.kernels.simd import elementwise_max, elementwise_min, find_max_element
from trailcast.learners.revamp import attention, parameters
from trailcast.learners.revamp.attention import AttentionScratch, RevampNetwork
from trailcast.learners.revamp.parameters import BUCKET_COUNT
from trailcast.learners.revamp.poi_vectors import PoiVectors, find_vector_row

register_jitable(is_weekend)  # `get_hour_row` calls it.
_get_hour_row = compile_inline_kernel(parameters.get_hour_row)


class CategoryVectors(NamedTuple):
    """Category vectors in the order of a catalog vocabulary, in which index 0 means no category."""

    hash_index: np.ndarray
    keys: np.ndarray
    learned: np.ndarray  # The projected Initiator vectors plus the learned offsets.
    initiated: np.ndarray  # The Initiator's frozen vectors.
    outputs: np.ndarray  # The weights of the category head.


@compile_kernel_without_refcount
def _add_means(
    vectors: CategoryVectors, indices: np.ndarray, learned: np.ndarray, initiated: np.ndarray, position: int
) -> None:
    """Add the mean vectors of the positive category `indices` (Eq. 11) to the row `position` of the two matrices."""
    count = 0
    for index in indices:
        count += index > 0
    for index in indices:
        if index > 0:
            add_scaled_row(learned, position, vectors.learned, np.int64(index), 1 / count)
            add_scaled_row(initiated, position, vectors.initiated, np.int64(index), 1 / count)


@compile_kernel_without_refcount
def _fill_distance_buckets(vectors: np.ndarray, length: int, scratch: AttentionScratch, buckets: np.ndarray) -> None:
    """Write the cosine distance bucket (Eq. 12) between each visit and each of its predecessors to `buckets`."""
    inverse_norms = scratch.weights
    transpose_matrix(scratch.transposed, vectors)
    fill_rows(buckets, 0, length, 0.0)
    add_matrix_columns(buckets[:length], vectors, scratch.transposed, np.int64(0), vectors.shape[1], len(vectors))
    for i in range(length):
        inverse_norms[0, i] = np.float32(1) / np.sqrt(buckets[i, i]) if buckets[i, i] else np.float32(0)
    for i in range(length):
        maxima = get_column_indices(0) * 0 + 1e-3
        for j in range(0, i + 1, SIMD_WIDTH):
            scales = load_vector(inverse_norms, 0, j) * inverse_norms[0, i] * (get_column_indices(j - i) < 1)
            distances = elementwise_max(1 - load_vector(buckets, i, j) * scales, 0.0) * (scales > 0)
            store_vector(buckets, i, j, distances)
            maxima = elementwise_max(maxima, distances)
        scale = np.float32(BUCKET_COUNT - 2) / find_max_element(maxima)
        for j in range(0, i + 1, SIMD_WIDTH):
            is_known = load_vector(inverse_norms, 0, j) * inverse_norms[0, i] > 0
            store_vector(buckets, i, j, math.floor(1.5 + load_vector(buckets, i, j) * scale) * is_known)


@compile_inline_kernel
def _fill_time_buckets(steps: np.ndarray, ages: np.ndarray, buckets: np.ndarray) -> None:
    """Write the bucket of the interval (Eq. 13) between each visit and each other. Overwrites the row `ages[0]`."""
    for i in range(len(steps)):
        ages[0, i] = steps[-1].seconds - steps[i].seconds
    for i in range(len(steps)):
        for j in range(0, i + 1, SIMD_WIDTH):
            minutes = (elementwise_max(load_vector(ages, 0, j) - ages[0, i], 0.0) + 0.5) * (1 / 60)
            store_vector(buckets, i, j, elementwise_min(approximate_log2(1 + minutes, 0), BUCKET_COUNT - 1))


@compile_inline_kernel
def _fill_buckets(
    encoding_mask: np.ndarray, steps: np.ndarray, initiated: np.ndarray, has_apps: bool, scratch: AttentionScratch
) -> None:
    """Fill `scratch.buckets`. `initiated` holds the Initiator's mean vectors of the POI and the app categories."""
    for encoding in range(attention.ENCODING_COUNT if has_apps else attention.APP_ENCODING):
        buckets = scratch.buckets[encoding]
        if not encoding_mask[encoding]:
            fill_rows(buckets, 0, len(steps), 0.0)
        elif encoding == attention.TIME_ENCODING:
            _fill_time_buckets(steps, scratch.weights, buckets)
        else:
            _fill_distance_buckets(initiated[encoding - attention.CATEGORY_ENCODING], len(steps), scratch, buckets)


@compile_kernel_without_refcount
def _fill_last_states(
    network: RevampNetwork,
    pois: np.ndarray,
    poi_keys: np.ndarray,
    poi_vectors: PoiVectors,
    categories: CategoryVectors,
    apps: CategoryVectors,
    visits: np.ndarray,
    visit_starts: np.ndarray,
    scratch: AttentionScratch,
    initiated: np.ndarray,
    states: np.ndarray,
) -> None:
    hidden, offsets, block_count = scratch.hidden, scratch.offsets, len(network.query_weights)
    indices = allocate_on_stack(1, APP_SLOTS, np.int32)[0]
    for query in range(len(states)):
        stop = visit_starts[query + 1]
        steps, has_apps = visits[max(visit_starts[query], stop - len(network.position_values)) : stop], False
        for matrix in (hidden, offsets, initiated[0], initiated[1]):
            fill_rows(matrix, 0, len(steps), 0.0)
        for j in range(len(steps)):
            step = steps[j]
            _add_means(categories, pois[step.row].categories[:], offsets, initiated[0], j)
            if step.apps[0]:
                for slot in range(APP_SLOTS):
                    indices[slot] = find_key_index(apps.hash_index, apps.keys, np.int64(step.apps[slot]))
                _add_means(apps, indices, offsets, initiated[1], j)
                has_apps = True
            add_scaled_row(
                hidden, j, poi_vectors.revamp, np.int64(find_vector_row(poi_vectors, poi_keys[step.row])), 1.0
            )
            add_scaled_row(hidden, j, network.hour_embeddings, _get_hour_row(step.local), 1.0)
            add_scaled_row(hidden, j, offsets, j, 1.0)
            add_scaled_row(offsets, j, network.position_values, j, 1.0)
        if len(steps):
            _fill_buckets(network.encoding_mask, steps, initiated, has_apps, scratch)
            last = len(steps) - 1
            for block in range(block_count):  # The last block computes only the last position.
                attention.apply_block(network, block, scratch, last * (block == block_count - 1), len(steps), has_apps)
            attention.apply_layer_norm(network.layer_norms, 2 * block_count, hidden[last : last + 1], states[query:])


@compile_kernel
def compute_last_states(
    network: RevampNetwork,
    pois: np.ndarray,
    poi_keys: np.ndarray,
    poi_vectors: PoiVectors,
    categories: CategoryVectors,
    apps: CategoryVectors,
    visits: np.ndarray,
    visit_starts: np.ndarray,
) -> np.ndarray:
    """Return the hidden state after each history `visits[visit_starts[i] : visit_starts[i + 1]]`, or zeros if empty."""
    _, width, length = network.position_weights.shape
    states = np.zeros((len(visit_starts) - 1, width), np.float32)
    scratch = attention.allocate_attention_scratch(length, width)
    initiated = np.zeros((2, length, width), np.float32)
    _fill_last_states(
        network, pois, poi_keys, poi_vectors, categories, apps, visits, visit_starts, scratch, initiated, states
    )
    return states
