"""Kernels for the features that depend on local time.

An *offset* is a local time minus a reference time, in seconds. As a float32, it is exact up to 194 days.
"""

import math
from typing import Any

import numpy as np

from trailcast.learners.core.local_time import SECONDS_PER_DAY, SECONDS_PER_HOUR, is_weekend
from trailcast.learners.kernels.jit import compile_inline_kernel

SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
_DAY_START_SECONDS = 4 * SECONDS_PER_HOUR  # Visits after midnight and before 04:00 belong to the previous day.
_MID_WEEKEND_SECONDS = 3 * SECONDS_PER_DAY + _DAY_START_SECONDS  # Sunday 04:00, from Thursday 00:00.

_is_weekend_day = compile_inline_kernel(is_weekend)


@compile_inline_kernel
def compute_cauchy_kernel(x: Any) -> Any:
    """Return 1 / (1 + x²): 1 at zero and 0.5 at ±1. It is cheaper than a Gaussian and has heavier tails."""
    return 1 / (1 + x * x)


@compile_inline_kernel
def compute_circular_distance_hours(first_seconds: int, second_seconds: int, period_seconds: int) -> float:
    """Return the shortest distance in hours between two times, modulo `period_seconds`."""
    forward_seconds = (first_seconds - second_seconds) % period_seconds
    return min(forward_seconds, period_seconds - forward_seconds) / SECONDS_PER_HOUR


@compile_inline_kernel
def get_day_index(local_seconds: int) -> int:
    """Return the index of the day that contains `local_seconds`, where days start at 04:00."""
    return (local_seconds - _DAY_START_SECONDS) // SECONDS_PER_DAY


@compile_inline_kernel
def is_weekend_time(local_seconds: int) -> bool:
    """Return whether `local_seconds` lies between Saturday 04:00 and Monday 04:00."""
    return _is_weekend_day(get_day_index(local_seconds))


@compile_inline_kernel
def encode_time_of_day(local_seconds: int) -> tuple[float, float]:
    """Return the sine and cosine of the time of day, exponentiated so that their codes are about linear in them."""
    angle = 2 * np.pi * (local_seconds % SECONDS_PER_DAY) / SECONDS_PER_DAY
    return 2 ** (3 * np.sin(angle)), 2 ** (3 * np.cos(angle))


@compile_inline_kernel
def wrap_offsets(offsets: Any, period_seconds: int) -> Any:
    """Return a SIMD vector of `offsets` modulo `period_seconds`, from minus to plus half of that period."""
    return offsets - period_seconds * math.floor(offsets * (1 / period_seconds) + 0.5)


@compile_inline_kernel
def wrap_offsets_forward(offsets: Any, period_seconds: int) -> Any:
    """Return a SIMD vector of `offsets` modulo `period_seconds`, from 0 to that period."""
    wrapped = wrap_offsets(offsets, period_seconds)
    return wrapped + period_seconds * (wrapped < 0)


@compile_inline_kernel
def get_day_offsets(offsets: Any, local_seconds: int) -> Any:
    """Return the differences of `get_day_index` for a SIMD vector of `offsets` from `local_seconds`."""
    return math.floor((offsets + ((local_seconds - _DAY_START_SECONDS) % SECONDS_PER_DAY + 0.5)) / SECONDS_PER_DAY)


@compile_inline_kernel
def match_day_type(offsets: Any, local_seconds: int) -> Any:
    """Return 1 for each of the `offsets` from `local_seconds` that has the same `is_weekend_time`, and otherwise 0."""
    wrapped = wrap_offsets(offsets + (local_seconds - _MID_WEEKEND_SECONDS) % SECONDS_PER_WEEK, SECONDS_PER_WEEK)
    return (abs(wrapped + 0.5) < SECONDS_PER_DAY) == np.float32(is_weekend_time(local_seconds))
