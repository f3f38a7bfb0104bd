"""Runs each role as a child process, restarts it when it exits or is unresponsive, and reports readiness."""

import asyncio
import json
import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kafka.errors import KafkaError, UnknownTopicOrPartitionError
from prometheus_client import multiprocess

from trailcast.errors import TrailcastError, UsageError
from trailcast.ops.broker import LocalBroker
from trailcast.ops.runtime import role_process
from trailcast.ops.runtime.role_process import LIVENESS_FILE_SUFFIX, USAGE_ERROR_STATUS
from trailcast.ops.settings import flatten_settings
from trailcast.stream import metrics
from trailcast.stream.kafka.admin import shared_settings, topics
from trailcast.stream.kafka.client import connection
from trailcast.stream.settings import Settings

log = logging.getLogger(__name__)

_INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30.0
_HEARTBEAT_MAX_AGE_SECONDS = 5
_PROBE_INTERVAL_SECONDS = 2
_SHARED_SETTINGS_INTERVAL_SECONDS = 15
_STOP_TIMEOUT_SECONDS = 20
_MIN_HEALTHY_SECONDS = 3
"""A role that was ready for this long is restarted with the initial backoff."""
_LIVENESS_TIMEOUT_SESSIONS = 6
_MIN_LIVENESS_TIMEOUT_SECONDS = 20
"""A process is killed after `_LIVENESS_TIMEOUT_SESSIONS` session timeouts without a heartbeat, but no sooner."""
_ROLE_ENVIRONMENT = {
    # One numeric thread per process, so that training leaves cores free for recommendations.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # By default glibc returns a large batch's memory to the kernel, and the next batch incurs the page faults.
    # A higher threshold would keep the arrays that a large catalog has outgrown.
    "MALLOC_MMAP_THRESHOLD_": str(2**23),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
}


class Supervisor:
    """Supervises one process for each entry of `roles`. Repeated roles are named `worker`, `worker-2` and so on.

    The processes write their metrics and heartbeat files to `runtime_directory`.
    """

    def __init__(self, settings: Settings, roles: Sequence[str], runtime_directory: Path) -> None:
        self._settings, self._runtime_directory = settings, runtime_directory
        self._roles_by_name: dict[str, str] = {}
        for index, role in enumerate(roles):
            earlier_count = roles[:index].count(role)
            self._roles_by_name[f"{role}-{earlier_count + 1}" if earlier_count else role] = role
        self._last_probe_time = -float(_HEARTBEAT_MAX_AGE_SECONDS)
        self._unavailable_topics: list[str] = []

    def get_readiness(self) -> dict[str, bool]:
        """Return each process's readiness by name. None is ready without a recent successful probe of Kafka."""
        is_kafka_available = self._is_kafka_available()
        return {name: is_kafka_available and self._has_recent_heartbeat(name) for name in self._roles_by_name}

    def get_problems(self) -> dict[str, str]:
        """Return why the instance is not ready, by process name or under the key "kafka"."""
        if self._is_kafka_available():
            return {name: self._read_problem(name) for name, is_ready in self.get_readiness().items() if not is_ready}
        if self._unavailable_topics:
            return {"kafka": f"these topics are missing or have no leader: {', '.join(self._unavailable_topics)}"}
        return {"kafka": f"no response from Kafka at {self._settings.kafka.broker}"}

    async def run(self) -> None:
        """Run until cancelled or a service topic is deleted. Raise `UsageError` if a role rejects the settings."""
        tasks = [asyncio.ensure_future(self._supervise_role(name, role)) for name, role in self._roles_by_name.items()]
        tasks.append(asyncio.ensure_future(self._probe_topics()))
        if shared_settings.is_required(self._settings, self._roles_by_name.values()):
            tasks.append(asyncio.ensure_future(self._watch_shared_settings()))
        try:
            completed, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in completed:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _supervise_role(self, name: str, role: str) -> None:
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while True:
            exit_status, was_healthy = await self._run_role_once(name, role)
            if exit_status == USAGE_ERROR_STATUS:
                raise UsageError(f"the {role} cannot run with these settings; see its error above")
            if was_healthy:
                backoff_seconds = _INITIAL_BACKOFF_SECONDS
            log.warning("%s exited with status %s; restarting in %g s", name, exit_status, backoff_seconds)
            metrics.RESTARTS.labels(role).inc()
            await asyncio.sleep(backoff_seconds)
            backoff_seconds = min(backoff_seconds * 2, _MAX_BACKOFF_SECONDS)

    async def _run_role_once(self, name: str, role: str) -> tuple[int, bool]:
        """Return the exit status, and whether the role was ready for `_MIN_HEALTHY_SECONDS`."""
        readiness_file = self._runtime_directory / name
        # -P keeps the working directory off sys.path. A separate process group does not receive the terminal's SIGINT.
        command = (sys.executable, "-P", "-m", role_process.__name__, role, str(readiness_file))
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.PIPE, env=_build_role_environment(), process_group=0
        )
        try:
            assert process.stdin
            process.stdin.write(json.dumps(self._build_role_options(name), default=str).encode() + b"\n")
            if role in ("learner", "aggregator"):
                os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + 10)
            was_healthy = await self._monitor_process(name, process)
            return await process.wait(), was_healthy
        finally:
            await _stop_process(process)
            readiness_file.unlink(missing_ok=True)
            multiprocess.mark_process_dead(process.pid, str(self._runtime_directory))

    def _build_role_options(self, name: str) -> dict[str, Any]:
        """Return a process's settings. With a fixed `worker_port`, each further worker gets the next port."""
        options = flatten_settings(self._settings)
        worker_names = [other for other, role in self._roles_by_name.items() if role == "worker"]
        if name in worker_names and (first_port := self._settings.service.worker_port):
            options["worker_port"] = first_port + worker_names.index(name)
        return options

    async def _monitor_process(self, name: str, process: asyncio.subprocess.Process) -> bool:
        """Wait for `process` to exit, killing it if its heartbeats stop. Return whether it was healthy.

        Seconds are counted instead of read from a clock, so that suspending the machine does not kill the role.
        Before the first heartbeat, the timeout is ten times longer.
        """
        timeout_seconds = max(
            _LIVENESS_TIMEOUT_SESSIONS * self._settings.kafka.session_timeout, _MIN_LIVENESS_TIMEOUT_SECONDS
        )
        liveness_file = self._runtime_directory / (name + LIVENESS_FILE_SUFFIX)
        exit_task, ready_seconds, unresponsive_seconds = asyncio.ensure_future(process.wait()), 0, 0.0
        liveness_file.unlink(missing_ok=True)
        while not (await asyncio.wait([exit_task], timeout=1))[0]:
            ready_seconds += self._has_recent_heartbeat(name)
            if self._has_recent_heartbeat(liveness_file.name):
                unresponsive_seconds = 0
            else:
                unresponsive_seconds += 1 if liveness_file.exists() else 0.1
            if unresponsive_seconds > timeout_seconds:
                log.error("%s sent no heartbeat within its liveness timeout of %g s; killing it", name, timeout_seconds)
                process.kill()
                break
        return ready_seconds >= _MIN_HEALTHY_SECONDS

    async def _probe_topics(self) -> None:
        """Poll topic metadata, and return when a service topic is deleted.

        The roles must then restart, because their offsets are invalid in a new topic of the same name.
        """
        topic_names = [topic.name for topic in topics.plan_topics(self._settings, self._roles_by_name.values())]
        service_topics = set(topic_names) - set(topics.get_input_topics(self._settings.kafka))
        topic_ids: dict[str, Any] = {}
        while True:
            with suppress(KafkaError, connection.UnreachableError):
                admin = await asyncio.to_thread(connection.create_admin_client, self._settings.kafka)
                with admin:
                    while True:
                        descriptions = await asyncio.to_thread(admin.describe_topics, topic_names)
                        if deleted_topics := service_topics & _find_deleted_topics(descriptions, topic_ids):
                            log.error("restarting all roles after deletion of %s", ", ".join(sorted(deleted_topics)))
                            self._last_probe_time = -float(_HEARTBEAT_MAX_AGE_SECONDS)
                            return
                        self._unavailable_topics = [t["name"] for t in descriptions if not _is_topic_available(t)]
                        if not self._unavailable_topics:
                            self._last_probe_time = time.monotonic()
                        await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
            self._unavailable_topics = []
            await asyncio.sleep(0.5)

    async def _watch_shared_settings(self) -> None:
        """Raise `UsageError` if another instance, which started at the same time, has stored other settings."""
        while True:
            await asyncio.sleep(_SHARED_SETTINGS_INTERVAL_SECONDS)
            with suppress(KafkaError, connection.UnreachableError):
                await asyncio.to_thread(shared_settings.check_shared_settings, self._settings)

    def _is_kafka_available(self) -> bool:
        return time.monotonic() < self._last_probe_time + _HEARTBEAT_MAX_AGE_SECONDS

    def _read_problem(self, name: str) -> str:
        liveness_file = self._runtime_directory / (name + LIVENESS_FILE_SUFFIX)
        with suppress(FileNotFoundError):
            stall_cause = liveness_file.read_text()
            if not self._has_recent_heartbeat(liveness_file.name):
                return "the process has exited or does not respond"
            if stall_cause:
                return stall_cause
        return "starting or recovering"

    def _has_recent_heartbeat(self, file_name: str) -> bool:
        try:
            return time.time() - (self._runtime_directory / file_name).stat().st_mtime < _HEARTBEAT_MAX_AGE_SECONDS
        except FileNotFoundError:
            return False


async def supervise_broker(broker: LocalBroker) -> None:
    """Restart the local broker whenever it exits, with exponential backoff after a failed start."""
    backoff_seconds = _INITIAL_BACKOFF_SECONDS
    while True:
        await asyncio.sleep(backoff_seconds)
        if not broker.pid:
            log.warning("the local broker exited; restarting it")
            try:
                await asyncio.to_thread(broker.start)
                backoff_seconds = _INITIAL_BACKOFF_SECONDS
            except (TrailcastError, OSError) as error:
                log.error("%s", str(error))
                backoff_seconds = min(backoff_seconds * 2, _MAX_BACKOFF_SECONDS)


def _build_role_environment() -> dict[str, str]:
    """Return this process's environment, without the variables that Faust reads when it is imported."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FAUST_", "F_LOOP"))}
    return _ROLE_ENVIRONMENT | inherited


def _find_deleted_topics(descriptions: list[dict[str, Any]], topic_ids: dict[str, Any]) -> set[str]:
    """Return the topics that are missing or whose id differs from `topic_ids`. Add new topics to `topic_ids`."""
    missing = {topic["name"] for topic in descriptions if topic["error_code"] == UnknownTopicOrPartitionError.errno}
    actual_ids = {topic["name"]: topic.get("topic_id") for topic in descriptions if not topic["error_code"]}
    return missing | {name for name, topic_id in actual_ids.items() if topic_ids.setdefault(name, topic_id) != topic_id}


def _is_topic_available(topic: dict[str, Any]) -> bool:
    return not topic["error_code"] and all(partition["leader_id"] >= 0 for partition in topic["partitions"])


async def _stop_process(process: asyncio.subprocess.Process) -> None:
    """Send SIGTERM, then SIGKILL after `_STOP_TIMEOUT_SECONDS`."""
    with suppress(ProcessLookupError):
        if process.returncode is None:
            process.terminate()
        try:
            async with asyncio.timeout(_STOP_TIMEOUT_SECONDS):
                await process.wait()
        except TimeoutError:
            process.kill()
            await process.wait()
