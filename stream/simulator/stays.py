"""Simulated stay lengths and GPS fixes. They use hashes, so they do not affect the draws of any visit."""

import numpy as np

from trailcast.stream.simulator.sampling import hash_to_uniform

MIN_STAY_FRACTION, MAX_STAY_FRACTION = 0.7, 0.95
"""The part of the time between two visits that is spent at the first."""
MIN_ACCURACY_METERS, MAX_ACCURACY_METERS = 5, 25
JUMP_PROBABILITY, JUMP_ACCURACY_METERS = 0.03, 1500
"""The share of fixes that come from a cell tower, and their accuracy."""

_METERS_PER_DEGREE = np.array([111_195, 74_400])  # Latitude and longitude, at 48 degrees north.
_STAY_HASH_SALT, _FIX_HASH_SALT = 20, 21


def sample_stay_durations(
    seed: int, users: np.ndarray, times: np.ndarray, intervals: np.ndarray, min_seconds: int
) -> np.ndarray:
    """Return the length of each stay in seconds: below its interval, and otherwise at least `min_seconds`."""
    samples = hash_to_uniform(seed, _STAY_HASH_SALT, users, times)
    durations = intervals * (MIN_STAY_FRACTION + (MAX_STAY_FRACTION - MIN_STAY_FRACTION) * samples)
    return np.minimum(np.maximum(durations.astype(np.int64), min_seconds), intervals - 1)


def sample_fix_offsets(durations: np.ndarray, interval_seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each fix, its index into `durations` and its seconds since the start of that stay."""
    fix_counts = (durations // interval_seconds).astype(np.int64) + 1
    stay_indices = np.repeat(np.arange(len(durations)), fix_counts)
    fix_numbers = np.arange(len(stay_indices)) - (fix_counts.cumsum() - fix_counts)[stay_indices]
    return stay_indices, (fix_numbers * interval_seconds).astype(np.int64)


def sample_fix_errors(seed: int, users: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return one row per fix: the errors of latitude and longitude in degrees, and the accuracy in meters."""
    jump, quality, distance, direction = hash_to_uniform(seed, _FIX_HASH_SALT, users, times, np.arange(4)[:, None])
    accuracies = np.round(MIN_ACCURACY_METERS + (MAX_ACCURACY_METERS - MIN_ACCURACY_METERS) * quality)
    accuracies[jump < JUMP_PROBABILITY] = JUMP_ACCURACY_METERS
    # A Rayleigh distribution with 63% of its mass within the accuracy.
    distances, angles = accuracies * np.sqrt(-np.log1p(-distance)), 2 * np.pi * direction
    errors = np.stack([distances * np.cos(angles), distances * np.sin(angles)], axis=1) / _METERS_PER_DEGREE
    return np.column_stack([errors, accuracies])
