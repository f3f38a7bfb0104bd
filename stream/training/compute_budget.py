"""A limit on the CPU time that a learner spends on rounds."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

BURST_CPU_SECONDS = 60.0
"""The CPU time that an idle learner accumulates. It covers the first compilation of kernels, or a small backfill."""


class ComputeBudget:
    """CPU time that accrues at `core_count` seconds per second, up to `BURST_CPU_SECONDS`. It starts full.

    The cost of a round is known only afterwards, so the balance may become negative.
    """

    def __init__(self, core_count: float) -> None:
        self._core_count = core_count
        self._balance_seconds = BURST_CPU_SECONDS
        self._balance_time = time.monotonic()

    @property
    def is_exhausted(self) -> bool:
        return self._compute_balance(time.monotonic()) < 0

    @contextmanager
    def charge_cpu_time(self) -> Iterator[None]:
        """Subtract the CPU time that the calling thread uses within the context."""
        start_time, start_cpu_seconds = time.monotonic(), time.thread_time()
        yield
        self._balance_seconds = self._compute_balance(start_time) - (time.thread_time() - start_cpu_seconds)
        self._balance_time = start_time

    def _compute_balance(self, now: float) -> float:
        return min(self._balance_seconds + self._core_count * (now - self._balance_time), BURST_CPU_SECONDS)
