"""Vectorized random sampling for the simulator."""

import numpy as np


def hash_to_uniform(seed: int, *keys: np.ndarray | int) -> np.ndarray:
    """Hash `seed` and the broadcast `keys` to values in [0, 1), so that per-user preferences need no storage."""
    state = np.array([seed], np.uint64)
    for key in keys:
        state = (state + np.asarray(key).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
        state ^= state >> np.uint64(29)
    return (state >> np.uint64(11)) / 2.0**53


class SegmentSampler:
    """Inverse transform sampling from many discrete distributions, each a segment of one weight array.

    Args:
        weights: The concatenated, unnormalized weights.
        segment_starts: The start index of each segment, followed by `len(weights)`.
    """

    def __init__(self, weights: np.ndarray, segment_starts: np.ndarray) -> None:
        self._cumulative_weights = np.cumsum(weights)
        self._segment_bounds = np.append(0, self._cumulative_weights)[segment_starts]
        self._last_nonzero_index = np.flatnonzero(weights)[-1]

    def sample_indices(self, segments: np.ndarray, uniform_samples: np.ndarray) -> np.ndarray:
        """Return one index into `weights` per element of `segments`, for `uniform_samples` in [0, 1).

        A segment with zero total weight yields the next index with a nonzero weight, or else the last such index.
        """
        lower, upper = self._segment_bounds[segments], self._segment_bounds[segments + 1]
        indices = np.searchsorted(self._cumulative_weights, lower + uniform_samples * (upper - lower), "right")
        return np.minimum(indices, self._last_nonzero_index)
