"""`trailcast run` as a child process, for the demo, tests and benchmarks."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from prometheus_client.parser import text_string_to_metric_families

from trailcast.errors import TrailcastError
from trailcast.ops import settings
from trailcast.ops.broker import find_free_port

T = TypeVar("T")


class ServiceProcess:
    """Controls a service process.

    `options` maps setting names to values; `http` defaults to a free loopback port. Empty `roles` runs all roles.
    The process's output is appended to the file `log`, if given.
    """

    def __init__(self, options: Mapping[str, Any], roles: Sequence[str] = (), log: Path | None = None) -> None:
        self.options = {"http": f"127.0.0.1:{find_free_port()}", **options}
        self.settings = settings.build_settings(self.options)
        self.url, self.roles, self.log = f"http://{self.settings.service.http}", roles, log
        self.extra_environment: dict[str, str] = {}
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def flags(self) -> list[str]:
        """The options as flags, except secrets: any user of the machine can read a command line."""
        public_settings = {setting.name: setting for setting in settings.iter_settings() if not setting.is_secret}
        return [
            public_settings[name].format_argument(value)
            for name, value in self.options.items()
            if name in public_settings
        ]

    @property
    def environment(self) -> dict[str, str]:
        """The environment of the child process, which carries the secret options."""
        secrets = (
            setting for setting in settings.iter_settings() if setting.is_secret and setting.name in self.options
        )
        return (
            dict(os.environ)
            | self.extra_environment
            | {setting.environment_variable: self.options[setting.name] for setting in secrets}
        )

    def start(self, wait: bool = True) -> Self:
        """Start the process and, if `wait` is set, block until it is ready."""
        role_flags = [f"--role={role}" for role in self.roles]
        command = [sys.executable, "-P", "-m", "trailcast.ops", "run", *self.flags, *role_flags]
        log_stream: IO[bytes] | None = self.log.open("ab") if self.log else None
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log_stream, stderr=log_stream, env=self.environment
        )
        if log_stream:
            log_stream.close()
        if wait:
            self.wait_until(self.is_ready, "the service to be ready")
        return self

    def stop(self) -> int | None:
        """Send SIGTERM and return the exit status, or None if the process was never started."""
        if self.process:
            self.process.terminate()
        return self.process.wait() if self.process else None

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def wait_until(self, condition: Callable[[], T], description: str, timeout_seconds: float = 180) -> T:
        """Poll `condition` and return its first truthy value. Raise on timeout, or if the process exits."""
        deadline = time.monotonic() + timeout_seconds
        while not (value := condition()):
            has_exited = self.process and self.process.poll() is not None
            if has_exited or time.monotonic() > deadline:
                log_tail = self.log.read_text(errors="replace")[-3000:] if self.log else ""
                reason = "the service exited" if has_exited else f"timed out after {timeout_seconds:g} s"
                raise TrailcastError(f"{reason} while waiting for {description}\n{log_tail}")
            time.sleep(0.1)
        return value

    def is_ready(self) -> bool:
        return self.get("/readyz")[0] == 200

    def get(self, path: str) -> tuple[int, bytes]:
        """Send an HTTP GET and return the status and body. The status is 0 if the request fails."""
        connection = HTTPConnection(self.settings.service.http, timeout=10)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()
        except (OSError, HTTPException):
            return 0, b""
        finally:
            connection.close()

    def get_json(self, path: str) -> Any:
        status, body = self.get(path)
        return json.loads(body) if status == 200 else None

    def get_metric(self, name: str, **labels: str) -> float:
        """Return the sum of the samples of metric `name` that match `labels`."""
        families = text_string_to_metric_families(self.get("/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )
