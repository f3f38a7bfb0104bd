"""The watchdog of a role's main loop."""

from trailcast.stream.kafka.role_control import HEARTBEAT_INTERVAL_SECONDS, RoleControl


def test_watchdog_uses_startup_timeout_before_first_iteration():
    control = RoleControl(iteration_timeout_seconds=4 * HEARTBEAT_INTERVAL_SECONDS)
    assert max(control.advance_watchdog() for _ in range(100)) < 1


def test_watchdog_expires_after_iteration_timeout():
    control = RoleControl(iteration_timeout_seconds=4 * HEARTBEAT_INTERVAL_SECONDS)
    for _ in range(2):
        control.reset_watchdog()
        assert [control.advance_watchdog() > 1 for _ in range(5)] == [False] * 4 + [True]
    assert not control.is_set()
