"""The preallocated working memory of the skip-gram kernel, which does not allocate."""

from typing import NamedTuple

import numpy as np

from trailcast.learners.kernels.alignment import allocate_aligned_rows, pad_to_simd_width, view_as_simd_rows

MAX_STEP_TOKENS = 96
"""The maximum number of tokens in one step. A trail with more tokens, or more distinct tokens than slots, takes several
steps."""


class Workspace(NamedTuple):
    """One thread's working memory. `kernel` describes steps and slots."""

    slot_by_row: np.ndarray  # The slot of each table row in this step, or 0.
    row_by_slot: np.ndarray  # The table row of each slot.
    slot_by_position: np.ndarray  # The slot of each token of the step.
    sampled_tokens: np.ndarray  # The tokens of one trail that survive subsampling.
    constants: np.ndarray  # The identity matrix, then a row of negative weights, then a row of window weights.
    one_hot_slots: np.ndarray  # Each token's slot as a one-hot row, with `window` zero rows on both sides.
    pairs: np.ndarray  # The weight of each pair of slots, and later its step size.
    logits: np.ndarray  # The dot product of each pair of slots.
    squared_norms: np.ndarray  # Row 0 for the center vectors, row 1 for the context vectors.
    centers: np.ndarray  # The center vectors before the step.


def allocate_workspace(
    *, row_count: int, dimension: int, window: int, negative_count: int, max_trail_length: int, negative_weight: float
) -> Workspace:
    """Allocate a workspace for tables of `row_count` rows and trails of up to `max_trail_length` tokens.

    `negative_weight` scales the gradient of each negative; 1 gives the standard objective.
    """
    slot_count = pad_to_simd_width(negative_count + window + 6)
    constants = allocate_aligned_rows(slot_count + 2, slot_count)
    constants[:slot_count] = np.eye(slot_count)
    constants[slot_count, :negative_count] = negative_weight
    constants[slot_count + 1, :window] = 1 - np.arange(window) / window
    return Workspace(
        slot_by_row=np.zeros(row_count, np.uint8),
        row_by_slot=np.zeros(slot_count + 1, np.uint32),
        slot_by_position=np.zeros(MAX_STEP_TOKENS, np.uint32),
        sampled_tokens=np.zeros(max_trail_length + 1, np.uint32),
        constants=view_as_simd_rows(constants),
        one_hot_slots=view_as_simd_rows(allocate_aligned_rows(MAX_STEP_TOKENS + 2 * window, slot_count)),
        pairs=view_as_simd_rows(allocate_aligned_rows(slot_count, slot_count)),
        logits=view_as_simd_rows(allocate_aligned_rows(slot_count, slot_count)),
        squared_norms=view_as_simd_rows(allocate_aligned_rows(2, slot_count)),
        centers=view_as_simd_rows(allocate_aligned_rows(slot_count, dimension)),
    )
