"""Selection of the k highest scores, for use inside Numba kernels."""

import numpy as np

from trailcast.learners.kernels.jit import (
    compile_inline_kernel,
    compile_internal_kernel,
    compile_kernel,
    compile_kernel_without_refcount,
)


@compile_kernel
def select_top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of the `k` highest positive `scores` in descending order. The lower index wins a tie.

    >>> select_top_k(np.array([0.1, 0.0, 0.7, 0.1], np.float32), 9).tolist()
    [2, 0, 3]
    """
    selected = np.empty(k, np.int64)
    return selected[: fill_top_k(scores, selected)]


@compile_internal_kernel
def fill_top_k(scores: np.ndarray, selected: np.ndarray) -> int:
    """Write the result of `select_top_k` for `k = len(selected)` to the start of `selected`, and return its length."""
    selected_count, threshold, k = 0, np.float32(0), len(selected)
    for index in range(len(scores) if k else 0):
        score = scores[index]
        if score > threshold:
            selected_count = min(selected_count + 1, k)
            rank = selected_count - 1
            while rank > 0 and scores[np.uint64(selected[rank - 1])] < score:
                selected[rank] = selected[rank - 1]
                rank -= 1
            selected[rank] = index
            if selected_count == k:
                threshold = scores[selected[k - 1]]
    return selected_count


@compile_kernel_without_refcount
def mark_top_k(scores: np.ndarray, k: int, mask: np.ndarray) -> int:
    """Set `mask` at the indices that `select_top_k` would return, without sorting, and return their count.

    `scores` must be float32 and non-negative, so that their bit patterns have the same order as their values.

    >>> mask = np.zeros(4, bool)
    >>> mark_top_k(np.array([0.1, 0.0, 0.7, 0.1], np.float32), 2, mask), mask.tolist()
    (2, [True, False, True, False])
    """
    score_bits = scores.view(np.int32)
    threshold, above_count = np.int32(0), np.int32(0)
    # Binary search for the highest threshold that `k` scores reach.
    for bit in range(30 if _count_at_least(score_bits, np.int32(1)) > k else -1, -1, -1):
        trial_threshold = np.int32(threshold | 1 << bit)
        reached_count = _count_at_least(score_bits, trial_threshold)
        if reached_count == k:
            threshold, above_count = np.int32(trial_threshold - 1), reached_count
            break
        if reached_count > k:
            threshold = trial_threshold
        else:
            above_count = reached_count
    marked_count = 0
    for index in range(len(score_bits)):
        mask[index] |= score_bits[index] > threshold
        marked_count += score_bits[index] > threshold
    for index in range(len(score_bits) if threshold and above_count < k else 0):
        if score_bits[index] == threshold and marked_count < k:
            mask[index] = True
            marked_count += 1
    return marked_count


@compile_inline_kernel
def _count_at_least(values: np.ndarray, threshold: int) -> np.int32:
    count = np.int32(0)
    for index in range(len(values)):
        count = np.int32(count + (values[index] >= threshold))
    return count
