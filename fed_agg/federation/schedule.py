"""When the hub opens an attempt, and which sites may join it."""

import math
from collections import Counter
from collections.abc import Iterable

from trailcast.fed_agg.settings import RoundSettings

MAX_CONSECUTIVE_STALLS = 2
SUSPENDED_ATTEMPT_COUNT = 3
_MAX_INTERVAL_GROWTH = 4


class RoundSchedule:
    """Paces rounds by the visit rate of the previous sum, and suspends sites that join and then do not respond.

    An attempt that is aborted leaves `next_open_time` in the past, so it is retried at once. Times are in seconds.

    >>> schedule = RoundSchedule(RoundSettings())
    >>> for now in (0, 30):
    ...     sites = schedule.start_attempt(["a", "b", "c"], now)
    ...     schedule.record_sum(sites, visit_count=1000, next_round_size=2000)
    >>> schedule.next_open_time
    90.0
    """

    def __init__(self, settings: RoundSettings) -> None:
        self.next_open_time = -math.inf
        self._max_interval = settings.round_deadline
        self._interval = min(settings.merge_deadline, settings.round_deadline)
        self._open_time = 0.0
        self._last_commit_open_time: float | None = None
        self._stall_counts: Counter[str] = Counter()
        self._suspended_attempt_counts: Counter[str] = Counter()

    def start_attempt(self, sites: Iterable[str], now: float) -> set[str]:
        """Return those of `sites` that may join the attempt that opens at `now`."""
        self._open_time = now
        eligible_sites = set(sites) - self._suspended_attempt_counts.keys()
        self._suspended_attempt_counts -= Counter(self._suspended_attempt_counts.keys())
        return eligible_sites

    def record_stalls(self, sites: Iterable[str]) -> None:
        """Record that `sites` joined the attempt and then missed a deadline."""
        for site in sites:
            self._stall_counts[site] += 1
            if self._stall_counts[site] >= MAX_CONSECUTIVE_STALLS:
                self._suspended_attempt_counts[site] = SUSPENDED_ATTEMPT_COUNT
                del self._stall_counts[site]

    def record_sum(self, sites: Iterable[str], visit_count: int, next_round_size: int) -> None:
        """Schedule the next attempt for when `next_round_size` visits are expected to have arrived."""
        for site in sites:
            del self._stall_counts[site]
        if self._last_commit_open_time is not None:
            growth = min(next_round_size / visit_count, _MAX_INTERVAL_GROWTH) if visit_count else _MAX_INTERVAL_GROWTH
            self._interval = min((self._open_time - self._last_commit_open_time) * growth, self._max_interval)
        self.record_void()

    def record_void(self) -> None:
        """Schedule the next attempt after one that spent the sites' visits, at an unchanged interval."""
        self._last_commit_open_time, self.next_open_time = self._open_time, self._open_time + self._interval

    def postpone_attempt(self) -> None:
        """Schedule the next attempt, at a longer interval, after one that too few sites joined."""
        self._interval = min(self._interval * _MAX_INTERVAL_GROWTH, self._max_interval)
        self.next_open_time = self._open_time + self._interval
