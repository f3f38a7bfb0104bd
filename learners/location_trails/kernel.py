"""Skip-gram with negative sampling (Eq. 3 of LocationTrails), computed as one small dense step for each trail.

A trail of n visits has 3n tokens, but at most n + 2 distinct ones. Each distinct token is assigned a slot. A pair of
slots is weighted by how often word2vec's dynamic window would draw it, and all pairs share the same negatives. A step
is then three small matrix products, and writes each table row once. In a step's matrices, the row is the slot of the
center token and the column is the slot of the context token. The first `negative_count` slots hold the negatives.

The tables `inputs` and `outputs` hold the center and context vectors, as returned by `view_as_simd_rows`. Indices are
cast to `np.uint64` to omit Numba's negative-index check.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import njit

from trailcast.learners.kernels.cache import compile_cached
from trailcast.learners.kernels.simd import (
    elementwise_max,
    elementwise_min,
    get_element,
    load_row,
    prefetch_row,
    set_element,
    store_row,
    sum_elements,
)
from trailcast.learners.location_trails.workspace import MAX_STEP_TOKENS, Workspace

MAX_LOGIT = 12.0
MAX_LOGIT_CHANGE = 4.0
"""The bound on how far a pair's own gradient moves its logit in one step. It prevents divergence at any rate."""
MERGE_SCALE = 1.7
"""The multiplier of a change that all threads made, since each saw only some trails. At 2 or more, rows oscillate."""

compile_training_kernel = partial(compile_cached, nogil=True, error_model="numpy", _nrt=False)
_compile_inline = njit(inline="always", error_model="numpy")


@_compile_inline
def _subsample_tokens(tokens: Any, start: int, stop: int, keep_thresholds: Any, rng_state: Any, out: Any) -> Any:
    """Copy the surviving `tokens[start:stop]` to `out`. Return their count and the next state of the 64-bit LCG."""
    count = 0
    for index in range(np.uint64(start), np.uint64(stop)):
        rng_state = rng_state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        out[np.uint64(count)] = tokens[index]
        count += rng_state >> np.uint64(48) <= keep_thresholds[tokens[index]]
    return count, rng_state


@_compile_inline
def _assign_slots(workspace: Any, start: int, stop: int, negative_count: int, window: int) -> tuple[int, int]:
    """Assign slots to `sampled_tokens[start:stop]` until the step is full. Return the token count and slot count."""
    token_count, slot_count, max_token_count = 0, negative_count, min(stop - start, MAX_STEP_TOKENS)
    while token_count < max_token_count and slot_count < len(workspace.pairs):
        row = workspace.sampled_tokens[np.uint64(start + token_count)]
        existing_slot = np.int64(workspace.slot_by_row[row])
        slot = existing_slot if existing_slot else slot_count
        workspace.row_by_slot[np.uint64(slot_count)] = row
        workspace.slot_by_row[row] = slot
        workspace.slot_by_position[np.uint64(token_count)] = slot
        store_row(workspace.one_hot_slots, window + token_count, load_row(workspace.constants, slot))
        store_row(workspace.pairs, slot_count, 0)
        slot_count += existing_slot == 0
        token_count += 1
    return token_count, slot_count


@_compile_inline
def _accumulate_pair_weights(workspace: Any, token_count: int, overlap_count: int, window: int) -> None:
    """Sum the probability that each pair falls in the window.

    Pairs among the first `overlap_count` tokens are skipped, because the previous step covered them.
    """
    one_hot, window_weights_row = workspace.one_hot_slots, len(workspace.pairs) + 1
    for position in range(window):
        store_row(one_hot, window + token_count + position, 0)
    for position in range(token_count):
        slot = workspace.slot_by_position[np.uint64(position)]
        weights = load_row(workspace.pairs, slot)
        if position >= overlap_count:
            for gap in range(window):
                contexts = load_row(one_hot, window + position - gap - 1) + load_row(
                    one_hot, window + position + gap + 1
                )
                weights = weights + contexts * get_element(workspace.constants, window_weights_row, gap)
        else:
            for gap in range(overlap_count - position - 1, window):
                right_context = load_row(one_hot, window + position + gap + 1)
                weights = weights + right_context * get_element(workspace.constants, window_weights_row, gap)
        store_row(workspace.pairs, slot, weights)


@_compile_inline
def approximate_sigmoid(logits: Any) -> Any:
    """Return the logistic function to within 0.002 up to `MAX_LOGIT`, with exp as the 16th power of a short series."""
    x = logits * (-1 / 16)
    exponential = 1 + x * (1 + x * 0.5)
    for _ in range(4):
        exponential = exponential * exponential
    return 1 / (1 + exponential)


@_compile_inline
def _compute_logits(inputs: Any, outputs: Any, workspace: Any, negative_count: int, slot_count: int) -> None:
    """Fill `logits`, `squared_norms` and `centers` of the workspace."""
    for context_slot in range(slot_count):
        context = load_row(outputs, workspace.row_by_slot[np.uint64(context_slot)])
        set_element(workspace.squared_norms, 1, context_slot, sum_elements(context * context))
    for slot in range(negative_count, slot_count):
        center = load_row(inputs, workspace.row_by_slot[np.uint64(slot)])
        store_row(workspace.centers, slot, center)
        set_element(workspace.squared_norms, 0, slot, sum_elements(center * center))
        for context_slot in range(slot_count):
            logit = sum_elements(center * load_row(outputs, workspace.row_by_slot[np.uint64(context_slot)]))
            set_element(workspace.logits, slot, context_slot, logit)


@_compile_inline
def _compute_step_sizes(workspace: Any, negative_count: int, slot_count: int, learning_rate: float) -> float:
    """Replace each pair's weight with its step size, and return the sum of the weights.

    The weight of a negative is the sum of the weights of the center's positive pairs.
    """
    weight_sum = 0.0
    for slot in range(negative_count, slot_count):
        positive_weights = load_row(workspace.pairs, slot)
        weight_sum += sum_elements(positive_weights)
        weights = positive_weights + load_row(workspace.constants, len(workspace.pairs)) * sum_elements(
            positive_weights
        )
        logits = elementwise_max(elementwise_min(load_row(workspace.logits, slot), MAX_LOGIT), -MAX_LOGIT)
        step_sizes = (positive_weights - weights * approximate_sigmoid(logits)) * learning_rate
        norms = workspace.squared_norms
        limits = MAX_LOGIT_CHANGE / (load_row(norms, 1) + (get_element(norms, 0, slot) + np.float32(MAX_LOGIT_CHANGE)))
        store_row(workspace.pairs, slot, elementwise_max(elementwise_min(step_sizes, limits), 0 - limits))
    return weight_sum


@_compile_inline
def _update_rows(inputs: Any, outputs: Any, workspace: Any, negative_count: int, slot_count: int) -> None:
    """Apply the step to both tables, and release the slots."""
    rows = workspace.row_by_slot
    for slot in range(negative_count, slot_count):
        center = load_row(workspace.centers, slot)
        for context_slot in range(slot_count):
            context = load_row(outputs, rows[np.uint64(context_slot)])
            center = center + context * get_element(workspace.pairs, slot, context_slot)
        store_row(inputs, rows[np.uint64(slot)], center)
        workspace.slot_by_row[rows[np.uint64(slot)]] = 0
    for context_slot in range(slot_count):
        context = load_row(outputs, rows[np.uint64(context_slot)])
        for slot in range(negative_count, slot_count):
            context = context + load_row(workspace.centers, slot) * get_element(workspace.pairs, slot, context_slot)
        store_row(outputs, rows[np.uint64(context_slot)], context)


@compile_training_kernel
def train_trails(
    inputs: np.ndarray,
    outputs: np.ndarray,
    tokens: np.ndarray,
    starts: np.ndarray,
    keep_thresholds: np.ndarray,
    noise_tokens: np.ndarray,
    workspace: Workspace,
    window: int,
    negative_count: int,
    learning_rate: float,
    seed: int,
) -> tuple[float, int]:
    """Make one pass over the trails `tokens[starts[i]:starts[i + 1]]`.

    A token survives subsampling with probability `(keep_thresholds[token] + 1) / 65536`. The negatives are a window
    that slides along `noise_tokens`, so that each is fetched from memory once and serves several steps.

    Returns:
        The expected number of positive pairs as word2vec counts them, and the number of dot products computed.
    """
    rng_state, pair_weight_sum, product_count = np.uint64(seed), 0.0, 0
    noise_offset = seed % (len(noise_tokens) - negative_count - 2)
    for trail in range(len(starts) - 1):
        if trail + 2 < len(starts):  # Prefetch the next trail's user and first ten POIs, assuming the full form.
            for index in range(starts[trail + 1] + 1, min(starts[trail + 2], starts[trail + 1] + 30), 3):
                prefetch_row(inputs, tokens[np.uint64(index)])
                prefetch_row(outputs, tokens[np.uint64(index)])
            prefetch_row(inputs, tokens[np.uint64(starts[trail + 1])])
            prefetch_row(outputs, tokens[np.uint64(starts[trail + 1])])
        sampled_count, rng_state = _subsample_tokens(
            tokens, starts[trail], starts[trail + 1], keep_thresholds, rng_state, workspace.sampled_tokens
        )
        start = overlap_count = 0
        while sampled_count > 1 and start + overlap_count < sampled_count:
            noise_offset = noise_offset + 1 if noise_offset + negative_count + 2 < len(noise_tokens) else 0
            prefetch_row(outputs, noise_tokens[np.uint64(noise_offset + negative_count + 1)])
            for slot in range(negative_count):
                workspace.row_by_slot[np.uint64(slot)] = noise_tokens[np.uint64(noise_offset + slot)]
            token_count, slot_count = _assign_slots(workspace, start, sampled_count, negative_count, window)
            _accumulate_pair_weights(workspace, token_count, overlap_count, window)
            _compute_logits(inputs, outputs, workspace, negative_count, slot_count)
            pair_weight_sum += _compute_step_sizes(workspace, negative_count, slot_count, learning_rate)
            _update_rows(inputs, outputs, workspace, negative_count, slot_count)
            product_count += (slot_count - negative_count) * slot_count
            overlap_count = min(window, token_count)
            start += token_count - overlap_count
    return pair_weight_sum, product_count


@compile_training_kernel
def copy_rows(table: np.ndarray, rows: np.ndarray, replica_start: int) -> None:
    """Copy `table[rows]` to the consecutive rows from `replica_start`."""
    for index in range(len(rows)):
        store_row(table, replica_start + index, load_row(table, rows[index]))


@compile_training_kernel
def merge_replicas(table: np.ndarray, rows: np.ndarray, replica_starts: np.ndarray) -> None:
    """Add to `table[rows]` the changes d of their replicas: Σd × min(1, MERGE_SCALE × Σ‖d‖² / ‖Σd‖²)."""
    for index in range(len(rows)):
        original = load_row(table, rows[index])
        delta_sum, squared_norm_sum = original * 0, 0.0
        for thread_index in range(len(replica_starts)):
            if index + 4 < len(rows):
                prefetch_row(table, replica_starts[thread_index] + index + 4)
            delta = load_row(table, replica_starts[thread_index] + index) - original
            delta_sum, squared_norm_sum = delta_sum + delta, squared_norm_sum + sum_elements(delta * delta)
        scale = min(MERGE_SCALE * squared_norm_sum / max(sum_elements(delta_sum * delta_sum), 1e-30), 1)
        store_row(table, rows[index], original + delta_sum * scale)
