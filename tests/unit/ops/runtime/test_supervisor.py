"""Restart back-off and cancellation of the supervisor."""

import asyncio

import pytest

from trailcast.errors import UsageError
from trailcast.ops.runtime import supervisor
from trailcast.stream.settings import Settings


def test_backoff_doubles_until_role_runs_healthily(monkeypatch, tmp_path):
    # Each outcome is an exit status, and whether the role had become healthy. Status 2 is a usage error.
    outcomes = [(1, False)] * 8 + [(1, True), (1, False), (2, False)]
    delays_seconds = []

    async def run_role_once(*_):
        return outcomes.pop(0)

    async def record_delay(seconds):
        delays_seconds.append(seconds)

    role_supervisor = supervisor.Supervisor(Settings(), ["worker"], tmp_path)
    monkeypatch.setattr(role_supervisor, "_run_role_once", run_role_once)
    monkeypatch.setattr(asyncio, "sleep", record_delay)
    with pytest.raises(UsageError):
        asyncio.run(role_supervisor._supervise_role("worker", "worker"))
    assert delays_seconds == [0.5, 1, 2, 4, 8, 16, 30, 30, 0.5, 1]


@pytest.mark.parametrize("iteration_count", range(1, 6))
def test_cancellation_during_role_exit_is_propagated(iteration_count):
    class ExitedProcess:
        returncode = 1

        async def wait(self):
            await asyncio.sleep(0)

    async def supervise_process():
        await supervisor._stop_process(ExitedProcess())
        await asyncio.sleep(1)

    async def cancel_supervision():
        task = asyncio.ensure_future(supervise_process())
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel_supervision())
