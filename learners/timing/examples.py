"""Training examples of the time models. All examples of a visit are built when the user's next visit arrives."""

import numpy as np

from trailcast.learners.core.visit_records import HistoryBatch
from trailcast.learners.kernels.jit import compile_kernel
from trailcast.learners.timing.features import (
    BIN_COUNT,
    CONTEXT_COUNT,
    FEATURE_COUNT,
    GAP,
    STAY,
    TRAVEL,
    compute_bin_features,
    get_interval,
    has_departures,
    to_bin_position,
)
from trailcast.learners.timing.model import TIMING_LAYOUTS

EXAMPLE_DTYPE = np.dtype(
    [
        ("first_bin", "u1"),  # This and the next: the inclusive range of bins that contains the duration.
        ("last_bin", "u1"),
        ("context", "u1", CONTEXT_COUNT),
        ("codes", "u1", (BIN_COUNT, FEATURE_COUNT)),
    ]
)
_TARGET_COUNT = len(TIMING_LAYOUTS)


@compile_kernel
def find_outcome_bins(records: np.ndarray, ends: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return `[target, history]`: whether the second-to-last visit has an outcome, and its first and last bin."""
    bins = np.zeros((_TARGET_COUNT, len(starts), 3), np.uint8)
    for index in range(len(starts)):
        history, own_ends = records[starts[index] : stops[index]], ends[starts[index] : stops[index]]
        for target in range(_TARGET_COUNT if len(history) > 1 else 0):
            _, seconds = get_interval(history, own_ends, len(history) - 2, target)
            outcome = bins[target, index]
            if seconds >= 0:
                outcome[0] = 1
                outcome[1] = outcome[2] = int(to_bin_position(seconds))
            elif target == STAY and has_departures(own_ends[:-1]):
                outcome[0], outcome[2] = 1, bins[GAP, index, 2]
    return bins


def build_timing_examples(histories: HistoryBatch) -> list[tuple[int, str, bytes]]:
    """Return the examples of the second-to-last visit of each history, each after its history's index and its network.

    A stay that is still open is censored: it ended at some time before the next arrival. It yields an example only if
    the user has sent other departures.
    """
    records, ends, starts, stops = histories
    examples = []
    for target, bins in zip((GAP, STAY, TRAVEL), find_outcome_bins(*histories), strict=True):
        if len(indices := bins[:, 0].nonzero()[0]):
            codes, contexts = compute_bin_features(records, ends, starts[indices], stops[indices] - 1, target)
            rows = np.concatenate((bins[indices, 1:], contexts, codes.reshape(len(indices), -1)), axis=1)
            name = TIMING_LAYOUTS[target].prefix
            examples += [(index, name, row.tobytes()) for index, row in zip(indices.tolist(), rows, strict=True)]
    return examples
