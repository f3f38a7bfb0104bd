"""A Kafka KRaft node as a child process."""

import base64
import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Self

from trailcast.errors import TrailcastError
from trailcast.ops.broker import java

HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 20

SINGLE_NODE_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "log.dirs": "log",
    "auto.create.topics.enable": False,
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "group.coordinator.append.linger.ms": 0,
    # After a kill, the node cannot register again until its previous session expires.
    "broker.session.timeout.ms": 4000,
    "broker.heartbeat.interval.ms": 500,
    # A small heap and few threads.
    "log.cleaner.dedupe.buffer.size": 32 << 20,
    "num.network.threads": 2,
    "num.io.threads": 2,
    "background.threads": 2,
    "group.coordinator.threads": 1,
}

# The shell execs the command and leaves a subshell that kills the process group at end of file on standard input, which
# occurs however the parent exits. PR_SET_PDEATHSIG is unsuitable: it fires when the spawning thread exits.
_EXIT_WITH_PARENT_WRAPPER = ("/bin/sh", "-c", 'exec 3<&0; (read -r _ <&3; kill -s KILL 0) & exec "$@" 3<&-', "sh")


class LocalBroker:
    """Apache Kafka on loopback, which exits with this process. It can be restarted after `stop` or `kill`.

    `config` overrides server properties. The nodes of one cluster share a `cluster_id`, and `format_arguments` are
    passed to Kafka's StorageTool. Port 0 selects a free port.
    """

    def __init__(
        self,
        data_dir: Path | str,
        port: int = 9092,
        config: Mapping[str, object] | None = None,
        *,
        cluster_id: str | None = None,
        format_arguments: Sequence[str] = (),
    ) -> None:
        self.data_dir = Path(data_dir).absolute()
        self.port = port or find_free_port()
        self.address = f"{HOST}:{self.port}"
        self.log_file = self.data_dir / "kafka.log"
        self._config = dict(config or {})
        cluster_id = cluster_id or base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        self._format_arguments = [f"--cluster-id={cluster_id}", *format_arguments]
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int | None:
        """The id of the Java process, or None if it is not running."""
        return self._process.pid if self._process and self._process.poll() is None else None

    def start(self) -> Self:
        """Format the directory if it is new, start Kafka, and wait until it accepts requests."""
        self.data_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (self.data_dir / "lock").open("w") as lock_file:
            self._acquire_lock(lock_file)
            self._check_port()
            command = java.build_java_command()
            self._write_properties()
            if self.log_file.exists():
                self.log_file.replace(self.log_file.with_suffix(".previous.log"))
            try:
                if not (self.data_dir / "log" / "meta.properties").exists():
                    tool = ["kafka.tools.StorageTool", "format", "--config=server.properties", *self._format_arguments]
                    if self._spawn_process(command + tool, lock_file).wait():
                        raise self._build_startup_error("could not format its directory")
                self._wait_until_ready(self._spawn_process([*command, "kafka.Kafka", "server.properties"], lock_file))
            except BaseException:
                self.kill()
                raise
        return self

    def stop(self) -> None:
        """Shut down cleanly, so that the next start has no log to recover."""
        try:
            if self._process:
                self._process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(STOP_TIMEOUT_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        """Send SIGKILL to the broker's process group."""
        if process := self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            self._process = None

    def _spawn_process(self, command: list[str], lock_file: IO[str]) -> subprocess.Popen[bytes]:
        """Start `command` with the lock inherited, in a new process group so that only the parent receives Ctrl-C."""
        self.kill()
        with self.log_file.open("ab") as log_stream:
            self._process = subprocess.Popen(
                [*_EXIT_WITH_PARENT_WRAPPER, *command],
                cwd=self.data_dir,
                stdin=subprocess.PIPE,
                stdout=log_stream,
                stderr=log_stream,
                pass_fds=[lock_file.fileno()],
                process_group=0,
            )
        return self._process

    def _acquire_lock(self, lock_file: IO[str]) -> None:
        """Retry for one second: a broker whose parent was just killed may still hold the lock."""
        if not self.pid:
            self.kill()
        for _ in range(20):
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.05)
        raise TrailcastError(f"{self.data_dir} is in use by another broker; stop it, or pass another --data-dir")

    def _check_port(self) -> None:
        try:
            socket.create_server((HOST, self.port)).close()
        except OSError as error:
            raise TrailcastError(
                f"the local broker cannot listen on {self.address}: {os.strerror(error.errno or 0)}. "
                f"If Kafka runs there, use it with --broker {self.address}; "
                "otherwise free the port, or run `trailcast broker --port N` and pass its address as --broker"
            ) from None

    def _write_properties(self) -> None:
        controller = f"{HOST}:{find_free_port()}"
        listeners = {
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "controller.quorum.voters": f"1@{controller}",
        }
        properties = {**SINGLE_NODE_PROPERTIES, **listeners, **self._config}
        lines = (f"{key}={str(value).lower() if type(value) is bool else value}\n" for key, value in properties.items())
        (self.data_dir / "server.properties").write_text("".join(lines))

    def _wait_until_ready(self, process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while b"Kafka Server started" not in self.log_file.read_bytes():
            if process.poll() is not None:
                raise self._build_startup_error(f"exited with status {process.returncode}")
            if time.monotonic() > deadline:
                raise self._build_startup_error(f"was not ready after {START_TIMEOUT_SECONDS} s")
            time.sleep(0.05)

    def _build_startup_error(self, reason: str) -> TrailcastError:
        lines = [line for line in self.log_file.read_text(errors="replace").splitlines() if line[:1].strip()]
        return TrailcastError("\n".join([f"the local broker {reason}. Last lines of {self.log_file}:", *lines[-4:]]))


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as server:
        return int(server.getsockname()[1])
