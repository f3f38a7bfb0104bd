"""REVAMP's attention blocks in Numba, for serving.

Linear maps are rearranged so that keys and values are never computed. The query and key weights are multiplied when a
model is loaded, and the value weights are applied after the attention weights. The last block, which computes one
position, then costs no product for the other positions.
"""

from typing import NamedTuple

import numpy as np

from trailcast.learners.kernels.alignment import SIMD_WIDTH, copy_aligned, pad_to_simd_width
from trailcast.learners.kernels.jit import (
    compile_inline_kernel,
    compile_internal_kernel,
    compile_kernel,
)
from trailcast.learners.kernels.linalg import (
    add_matrix_columns,
    add_scaled_row,
    apply_bias_relu,
    apply_row_softmax,
    fill_rows,
    transpose_matrix,
)
from trailcast.learners.kernels.matrix_access import load_vector, store_vector
from trailcast.learners.kernels.simd import sum_elements
from trailcast.learners.revamp import parameters
from trailcast.learners.revamp.parameters import BUCKET_COUNT

# The order of the encodings in the kernels. That of apps is last, so that a sequence without apps can skip it.
_ENCODING_ORDER = [parameters.ENCODINGS.index(f"{name}-encoding") for name in ("time", "category", "app")]
TIME_ENCODING, CATEGORY_ENCODING, APP_ENCODING, ENCODING_COUNT = range(4)
_TABLE_WIDTH = ENCODING_COUNT * BUCKET_COUNT


class RevampNetwork(NamedTuple):
    """The dense parameters, in the memory layout that the kernels read. Most are stacked by block."""

    hour_embeddings: np.ndarray
    position_values: np.ndarray
    layer_norms: np.ndarray  # [(weights, biases), layer, width].
    position_weights: np.ndarray  # From a normalized state to the logit of each position.
    query_weights: np.ndarray  # To the vector that multiplies other normalized states, then the logit of each bucket.
    value_weights: np.ndarray  # From the weighted normalized states, then the weight of each bucket.
    feed_forward_weights: np.ndarray  # [block, (inner, outer), width, width].
    feed_forward_biases: np.ndarray  # [(inner, outer), block, width].
    encoding_mask: np.ndarray


class AttentionScratch(NamedTuple):
    """The activations of one sequence, with a row for each position. All sequences of a batch reuse them."""

    hidden: np.ndarray
    offsets: np.ndarray  # What is added to each position's value: its position vector and category means.
    buckets: np.ndarray  # [encoding, position, earlier position], as float32.
    normalized: np.ndarray
    transposed: np.ndarray
    projected: np.ndarray
    weights: np.ndarray


def build_revamp_network(dense: dict[str, np.ndarray], encoding_mask: np.ndarray) -> RevampNetwork:
    """Convert `dense`, the parameters of `parameters.build_layout` by name, to aligned arrays."""
    queries, keys, values = np.split(dense[parameters.ATTENTION_WEIGHTS], 3, axis=-1)
    (block_count, width, _), length = queries.shape, len(dense[parameters.POSITION_KEYS])
    queries = queries * width**-0.5
    relative_keys, relative_values = (
        dense[name].reshape(ENCODING_COUNT, BUCKET_COUNT, width)[_ENCODING_ORDER].reshape(_TABLE_WIDTH, width)
        for name in (parameters.RELATIVE_KEYS, parameters.RELATIVE_VALUES)
    )
    position_keys = np.pad(dense[parameters.POSITION_KEYS], ((0, pad_to_simd_width(length) - length), (0, 0)))
    arrays = (
        dense[parameters.HOUR_EMBEDDINGS],
        dense[parameters.POSITION_VALUES],
        np.stack([dense[parameters.LAYER_NORM_WEIGHTS], dense[parameters.LAYER_NORM_BIASES]]),
        queries @ position_keys.T,
        np.concatenate([queries @ keys.swapaxes(1, 2), queries @ relative_keys.T], axis=2),
        np.concatenate([values, np.stack([relative_values] * block_count)], axis=1),
        np.stack([dense[parameters.INNER_WEIGHTS], dense[parameters.OUTER_WEIGHTS]], axis=1),
        np.stack([dense[parameters.INNER_BIASES], dense[parameters.OUTER_BIASES]]),
        encoding_mask[_ENCODING_ORDER],
    )
    return RevampNetwork(*map(copy_aligned, arrays))


@compile_kernel
def allocate_attention_scratch(length: int, width: int) -> AttentionScratch:
    """Return zero activations for `length` positions, a multiple of `SIMD_WIDTH`."""
    return AttentionScratch(
        hidden=np.zeros((length, width), np.float32),
        offsets=np.zeros((length, width), np.float32),
        buckets=np.zeros((ENCODING_COUNT, length, length), np.float32),
        normalized=np.zeros((length, width), np.float32),
        transposed=np.zeros((width, length), np.float32),
        projected=np.zeros((length, width + _TABLE_WIDTH), np.float32),
        weights=np.zeros((length, length), np.float32),
    )


@compile_internal_kernel
def apply_layer_norm(layer_norms: np.ndarray, layer: int, hidden: np.ndarray, out: np.ndarray) -> None:
    """Write the layer normalization (Eq. 20) of each row of `hidden` to `out`."""
    width, weights, biases = hidden.shape[1], layer_norms[0], layer_norms[1]
    inverse_width = np.float32(1 / width)
    for row in range(len(hidden)):
        sums = load_vector(hidden, row, 0)
        squares = sums * sums
        for column in range(SIMD_WIDTH, width, SIMD_WIDTH):
            values = load_vector(hidden, row, column)
            sums, squares = sums + values, squares + values * values
        mean = sum_elements(sums) * inverse_width
        variance = max(sum_elements(squares) * inverse_width - mean * mean, np.float32(0))
        inverse_std = np.float32(1) / np.sqrt(variance + np.float32(1e-5))
        for column in range(0, width, SIMD_WIDTH):
            scaled = (load_vector(hidden, row, column) - mean) * inverse_std * load_vector(weights, layer, column)
            store_vector(out, row, column, scaled + load_vector(biases, layer, column))


@compile_inline_kernel
def _apply_attention_weights(scratch: AttentionScratch, start: int, length: int, encoding_count: int) -> None:
    """Add the buckets' logits to `weights` and normalize it. Then replace `projected` with the buckets' weights."""
    projected, weights, buckets, width = scratch.projected, scratch.weights, scratch.buckets, scratch.hidden.shape[1]
    for encoding in range(encoding_count):
        for i in range(start, length):
            logits = projected[i, width + encoding * BUCKET_COUNT :]
            for j in range(i + 1):
                weights[np.uint64(i), j] += logits[np.uint64(np.int32(buckets[encoding, np.uint64(i), j]))]
    for i in range(start, length):
        apply_row_softmax(weights, i, np.int64(0), i + 1)
        for column in range(pad_to_simd_width(i + 1), weights.shape[1], SIMD_WIDTH):
            store_vector(weights, i, column, 0.0)
    fill_rows(projected, start, length, 0.0)
    for i in range(start, length if encoding_count < ENCODING_COUNT else 0):
        projected[i, width + APP_ENCODING * BUCKET_COUNT] = 1
    for j in range(length):  # Consecutive iterations write to different rows, so none waits for the previous sum.
        for encoding in range(encoding_count):
            for i in range(np.uint64(max(start, j)), np.uint64(length)):
                column = np.uint64(width + encoding * BUCKET_COUNT + np.int32(buckets[encoding, i, j]))  # type: ignore[assignment]
                projected[i, column] += weights[i, j]


@compile_internal_kernel
def apply_block(
    network: RevampNetwork, block: int, scratch: AttentionScratch, start: int, length: int, has_apps: bool
) -> None:
    """Apply one attention block (Eq. 15–19) to the rows of `scratch.hidden` from `start` to `length`, in place.

    Unless `has_apps` is set, all app buckets are the first, and are not read.
    """
    hidden, normalized = scratch.hidden[start:length], scratch.normalized[start:length]
    projected, weights, width = scratch.projected[start:length], scratch.weights[start:length], scratch.hidden.shape[1]
    encoding_count, zero = ENCODING_COUNT if has_apps else APP_ENCODING, np.int64(0)
    apply_layer_norm(network.layer_norms, 2 * block, scratch.hidden[:length], scratch.normalized)
    transpose_matrix(scratch.transposed, scratch.normalized)
    fill_rows(scratch.projected, start, length, 0.0)
    fill_rows(scratch.weights, start, length, 0.0)
    add_matrix_columns(
        projected, normalized, network.query_weights[block], zero, width, width + encoding_count * BUCKET_COUNT
    )
    add_matrix_columns(weights, normalized, network.position_weights[block], zero, width, weights.shape[1])
    add_matrix_columns(weights, projected, scratch.transposed, zero, width, weights.shape[1])
    _apply_attention_weights(scratch, start, length, encoding_count)
    add_matrix_columns(projected, weights, scratch.normalized, zero, length, width)
    input_count = width + min(encoding_count * BUCKET_COUNT + 1, _TABLE_WIDTH)
    add_matrix_columns(hidden, projected, network.value_weights[block], zero, input_count, width)
    add_matrix_columns(hidden, weights, scratch.offsets, zero, length, width)

    apply_layer_norm(network.layer_norms, 2 * block + 1, hidden, normalized)
    fill_rows(scratch.projected, start, length, 0.0)
    add_matrix_columns(projected, normalized, network.feed_forward_weights[block, 0], zero, width, width)
    apply_bias_relu(projected, network.feed_forward_biases[0], block)
    add_matrix_columns(hidden, projected, network.feed_forward_weights[block, 1], zero, width, width)
    for row in range(len(hidden)):
        add_scaled_row(hidden, row, network.feed_forward_biases[1], block, 1.0)
