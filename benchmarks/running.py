"""Process and offset helpers for benchmarks of the running service."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self

import psutil
from kafka import TopicPartition

from tests.support.service import publish_events
from trailcast.ops.broker import LocalBroker
from trailcast.ops.runtime.service_process import ServiceProcess
from trailcast.stream.kafka.client import connection
from trailcast.stream.settings import Settings


class BaselineService(ServiceProcess):
    """The service of version 0.1.0, run from the directory `checkout`, which has its own `.venv`."""

    def __init__(
        self, checkout: Path, options: Mapping[str, Any], roles: Sequence[str] = (), log: Path | None = None
    ) -> None:
        super().__init__(options, roles, log)
        self._interpreter = checkout.resolve() / ".venv/bin/python"
        self.extra_environment["PYTHONPATH"] = str(checkout.resolve())

    def start(self, wait: bool = True) -> Self:
        role_flags = [f"--role={role}" for role in self.roles]
        command = [str(self._interpreter), "-P", "-m", "ops", "run", *self.flags, *role_flags]
        with (self.log or Path(os.devnull)).open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.environment)
        if wait:
            self.wait_until(self.is_ready, "the baseline to be ready")
        return self


def create_service(
    baseline: Path | None, options: Mapping[str, Any], roles: Sequence[str], log: Path
) -> ServiceProcess:
    """Return this checkout's service or, if `baseline` is set, that of the checkout in that directory."""
    return BaselineService(baseline, options, roles, log) if baseline else ServiceProcess(options, roles, log)


@contextmanager
def start_new_service(
    roles: Sequence[str] = (), baseline: Path | None = None, **options: Any
) -> Iterator[ServiceProcess]:
    """Start the result of `create_service` on a new local broker."""
    with tempfile.TemporaryDirectory() as directory, LocalBroker(Path(directory) / "kafka", port=0) as broker:
        options |= {"broker": broker.address, "data_dir": Path(directory) / "data"}
        with create_service(baseline, options, roles, Path(directory) / "log") as service:
            yield service


def get_role_processes(service: ServiceProcess) -> dict[str, psutil.Process]:
    assert service.process
    supervisor = psutil.Process(service.process.pid)
    return {"supervisor": supervisor} | {Path(child.cmdline()[-1]).name: child for child in supervisor.children()}


def get_cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def get_peak_memory_mb(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024


def create_commit_check(settings: Settings, group: str, topic: str) -> Callable[[], bool]:
    """Whether a group has committed all that a topic holds now."""
    with closing(connection.create_consumer(settings.kafka)) as reader:
        ends = reader.end_offsets([TopicPartition(topic, index) for index in reader.partitions_for_topic(topic)])

    def is_committed() -> bool:
        with connection.create_admin_client(settings.kafka) as admin:
            (committed,) = admin.list_group_offsets([settings.kafka.prefix + group]).values()
        return all(not end or (tp in committed and committed[tp].offset >= end) for tp, end in ends.items())

    return is_committed


def wait_for_checkpoints(service: ServiceProcess) -> None:
    """Wait until the workers' checkpoints hold all that has been published."""
    for group, topic in (("intake", "events"), ("worker", "packs")):
        service.wait_until(
            create_commit_check(service.settings, group, service.settings.kafka.prefix + topic), group, 1800
        )


def measure_cpu_seconds(service: ServiceProcess, events: Iterable[object]) -> float:
    """Publish `events`, and return the CPU seconds that intake and the worker use until they are checkpointed."""
    processes = get_role_processes(service)
    roles = [processes["intake"], processes["worker"]]
    start_seconds = get_cpu_seconds(roles)
    publish_events(service, events)
    wait_for_checkpoints(service)
    return get_cpu_seconds(roles) - start_seconds
