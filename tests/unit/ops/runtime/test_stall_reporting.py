"""A role's stall reaches readiness, the metric and the log."""

import time
from threading import Event

import pytest
from prometheus_client import REGISTRY

from trailcast.ops.runtime import role_process, supervisor
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.role_control import RoleControl


def test_stall_is_reported_until_progress_resumes(monkeypatch, tmp_path, caplog):
    control, ready, observations = RoleControl(120), Event(), []
    role_supervisor = supervisor.Supervisor(build_settings({"broker": "kafka:9092"}), ["learner"], tmp_path)
    assert role_supervisor.get_problems() == {"kafka": "no response from Kafka at kafka:9092"}
    monkeypatch.setattr(role_supervisor, "_is_kafka_available", lambda: True)
    actions = [ready.set, lambda: control.report_progress("an update is overdue"), lambda: control.report_progress("")]

    def observe_heartbeat(_seconds):
        stalled = REGISTRY.get_sample_value("trailcast_role_stalled", {"role": "learner"})
        observations.append((role_supervisor.get_problems(), stalled))
        actions.pop(0)()

    monkeypatch.setattr(time, "sleep", observe_heartbeat)
    monkeypatch.setattr(role_process.log, "handlers", [caplog.handler])
    with pytest.raises(IndexError):
        role_process._write_heartbeats("learner", tmp_path / "learner", control, ready)
    assert observations == [
        ({"learner": "starting or recovering"}, 0),
        ({}, 0),
        ({"learner": "an update is overdue"}, 1),
        ({}, 0),
    ]
    assert "learner is stalled: an update is overdue" in caplog.text
