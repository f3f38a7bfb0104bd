"""The shutdown signal and the watchdog of a role's main loop."""

from threading import Event

HEARTBEAT_INTERVAL_SECONDS = 0.5
_STARTUP_TIMEOUT_SECONDS = 1800


class RoleControl(Event):
    """An event that is set to request shutdown, with a watchdog that the main loop resets in each iteration.

    Until the first `reset_watchdog` the role is starting, and the longer startup timeout applies. The watchdog counts
    heartbeats instead of reading a clock, so it does not expire while the machine is suspended.
    """

    def __init__(self, iteration_timeout_seconds: float) -> None:
        super().__init__()
        self._iteration_timeout_seconds = iteration_timeout_seconds
        self.timeout_seconds: float = _STARTUP_TIMEOUT_SECONDS
        self._heartbeat_count = 0
        self.stall_cause = ""

    def report_progress(self, stall_cause: str) -> None:
        """Report why pending work is overdue, or an empty string if none is. A stalled role is not ready."""
        self.stall_cause = stall_cause

    def reset_watchdog(self) -> None:
        """Record that the main loop has begun another iteration."""
        self._heartbeat_count, self.timeout_seconds = 0, self._iteration_timeout_seconds

    def advance_watchdog(self) -> float:
        """Count one heartbeat and return the elapsed fraction of the timeout. Above 1, the watchdog has expired."""
        self._heartbeat_count += 1
        return self._heartbeat_count * HEARTBEAT_INTERVAL_SECONDS / self.timeout_seconds
