"""The compute budget, on simulated clocks."""

from types import SimpleNamespace

import pytest

from trailcast.stream.training import compute_budget
from trailcast.stream.training.compute_budget import BURST_CPU_SECONDS, ComputeBudget


@pytest.mark.parametrize("round_seconds", [0.1, 2, 100])
def test_continuous_demand_gets_the_burst_and_then_the_core_fraction(monkeypatch, round_seconds):
    clock = SimpleNamespace(wall_seconds=0.0, cpu_seconds=0.0)
    clocks = SimpleNamespace(monotonic=lambda: clock.wall_seconds, thread_time=lambda: clock.cpu_seconds)
    monkeypatch.setattr(compute_budget, "time", clocks)
    budget = ComputeBudget(core_count=0.25)
    clock.wall_seconds = 10_000  # Idle time does not accumulate beyond the burst.
    while clock.wall_seconds < 14_000:
        if budget.is_exhausted:
            clock.wall_seconds += 0.3
            continue
        with budget.charge_cpu_time():
            clock.wall_seconds += round_seconds
            clock.cpu_seconds += round_seconds
    assert clock.cpu_seconds == pytest.approx(BURST_CPU_SECONDS + 0.25 * 4000, abs=round_seconds)
