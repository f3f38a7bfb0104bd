"""A clock that advances with traffic, on which the ages of POI statistics are measured.

A UTC day lasts 24 hours on this clock if it had at least half the usual number of users, proportionally less if it had
fewer, and no time at all if it had one user or none. A misdated visit, or a gap between imported history and live
traffic, therefore ages nothing.
"""

from collections.abc import Mapping

import numpy as np

from trailcast.learners.core.local_time import SECONDS_PER_DAY
from trailcast.learners.kernels.jit import compile_kernel_without_refcount

DAY_COUNT = 2**32 // SECONDS_PER_DAY + 1  # Visit records hold 32-bit times.
_FULL_DAY_FRACTION = 0.5
_AVERAGING_DAYS = 14
_MAX_GROWTH_FACTOR = 4  # Limits the effect of one exceptional day on the usual number of users.


class TrafficClock:
    """Sums the partitions' daily user counts. `day_starts[d]` is the traffic time, in seconds, at which day d starts.

    >>> clock = TrafficClock()
    >>> clock.set_user_counts(0, {10: 50, 11: 50, 200: 1, 400: 50})
    >>> [get_traffic_seconds(clock.day_starts, day * SECONDS_PER_DAY) / SECONDS_PER_DAY for day in (11, 300, 999)]
    [1.0, 2.0, 3.0]
    """

    def __init__(self) -> None:
        self._counts_by_partition: dict[int, dict[int, int]] = {}
        self._user_counts = np.zeros(DAY_COUNT, np.int64)
        self._buffer = np.zeros(DAY_COUNT + 1)
        self._first_day, self._last_day = DAY_COUNT, 0
        self.day_starts = self._buffer[:2]

    def set_user_counts(self, partition_index: int, user_counts: Mapping[int, int]) -> None:
        """Replace one partition's number of distinct users for each UTC day."""
        previous_counts = self._counts_by_partition.get(partition_index, {})
        self._counts_by_partition[partition_index] = dict(user_counts)
        for day in {day for day, _ in user_counts.items() ^ previous_counts.items() if 0 <= day < DAY_COUNT}:
            self._user_counts[day] += user_counts.get(day, 0) - previous_counts.get(day, 0)
            if self._user_counts[day] > 1:
                self._first_day, self._last_day = min(self._first_day, day), max(self._last_day, day)
        accumulate_day_lengths(self._user_counts, self._first_day, self._last_day, self._buffer)
        self.day_starts = self._buffer[: self._last_day + 2]


@compile_kernel_without_refcount
def accumulate_day_lengths(user_counts: np.ndarray, first_day: int, last_day: int, day_starts: np.ndarray) -> None:
    """Fill `day_starts` from `first_day` to the end of `last_day`."""
    usual_count = elapsed_days = 0.0
    for day in range(first_day, last_day + 1):
        count, length_days = user_counts[day] - 1, 0.0
        if count > 0:
            usual_count = usual_count or count
            length_days = min(count / (_FULL_DAY_FRACTION * usual_count), 1.0)
            elapsed_days += length_days
            change = min(count, _MAX_GROWTH_FACTOR * usual_count) - usual_count
            usual_count += change * length_days / min(elapsed_days, _AVERAGING_DAYS)
        day_starts[day + 1] = day_starts[day] + length_days * SECONDS_PER_DAY


@compile_kernel_without_refcount
def get_traffic_seconds(day_starts: np.ndarray, utc_seconds: float) -> float:
    """Convert `utc_seconds` to traffic time."""
    days = utc_seconds / SECONDS_PER_DAY
    day = min(int(days), len(day_starts) - 2)
    return day_starts[day] + min(days - day, 1.0) * (day_starts[day + 1] - day_starts[day])


@compile_kernel_without_refcount
def has_traffic(day_starts: np.ndarray, day: int) -> bool:
    """Return whether more than one user had a visit on the UTC `day`."""
    return 0 <= day < len(day_starts) - 1 and day_starts[day + 1] > day_starts[day]
