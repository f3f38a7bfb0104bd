"""Detection of process pauses long enough for the group to reassign the worker's partitions."""

import time
from threading import Thread

from trailcast.errors import TrailcastError

_SESSION_TIMEOUT_FRACTION = 0.75


class PauseDetector:
    """A background thread records heartbeats, and stops at the first gap over the limit: detection is permanent."""

    def __init__(self, session_timeout_seconds: float) -> None:
        self._session_timeout_seconds = session_timeout_seconds
        self._limit_seconds = session_timeout_seconds * _SESSION_TIMEOUT_FRACTION
        self._last_heartbeat_time = time.monotonic()
        Thread(target=self._record_heartbeats, daemon=True).start()

    def raise_if_paused(self) -> None:
        """Raise `TrailcastError` if the process has ever been paused for longer than the limit."""
        if (pause_seconds := time.monotonic() - self._last_heartbeat_time) > self._limit_seconds:
            raise TrailcastError(
                f"the worker was paused for {pause_seconds:.0f} s, over the {self._limit_seconds:g} s limit "
                f"({_SESSION_TIMEOUT_FRACTION} × session_timeout={self._session_timeout_seconds:g}); "
                "its partitions may have been reassigned"
            )

    def _record_heartbeats(self) -> None:
        while (now := time.monotonic()) - self._last_heartbeat_time <= self._limit_seconds:
            self._last_heartbeat_time = now
            time.sleep(self._limit_seconds / 10)
