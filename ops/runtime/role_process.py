"""Entry point of a role process: `python -m trailcast.ops.runtime.role_process ROLE READINESS_FILE`.

The supervisor writes the settings to standard input as one line of JSON and keeps the pipe open. End of file means
that the supervisor has exited, so the role exits too.
"""

import asyncio
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from threading import Event, Thread

from kafka.errors import KafkaError

from trailcast.errors import TrailcastError, UsageError
from trailcast.ops import logs
from trailcast.ops.runtime import gc_config
from trailcast.ops.settings import build_settings
from trailcast.stream import metrics
from trailcast.stream.kafka.admin import acls, topics
from trailcast.stream.kafka.role_control import HEARTBEAT_INTERVAL_SECONDS, RoleControl
from trailcast.stream.settings import Settings

log = logging.getLogger("trailcast.ops.runtime.role_process")  # `__name__` is "__main__" here.

LIVENESS_FILE_SUFFIX = ".alive"
"""Appended to the readiness file's name. Every heartbeat touches that file, whether or not the role is ready.

It holds the cause of the current stall, if there is one.
"""
USAGE_ERROR_STATUS = 2
"""The exit status for invalid settings. The supervisor does not restart a role that exits with it."""

_ITERATION_TIMEOUT_SECONDS = {"intake": 120, "worker": 120, "learner": 1800, "aggregator": 1800}
_TRAINING_MODULES = ("torch", "transformers")
_NOT_READY_TIMEOUT_FRACTION = 1 / 6
"""A role is reported as not ready once a loop iteration has used this fraction of its timeout."""


def main(role: str, readiness_file: Path) -> int:
    """Run `role` until SIGTERM or a failure, and return the exit status."""
    control, ready = RoleControl(_ITERATION_TIMEOUT_SECONDS[role]), Event()
    signal.signal(signal.SIGTERM, lambda *_: control.set() if ready.is_set() else os._exit(0))
    settings = build_settings(json.loads(sys.stdin.readline()))
    logs.configure_logging(settings.service.log_json)
    Thread(target=_exit_with_supervisor, daemon=True).start()
    Thread(target=_write_heartbeats, args=(role, readiness_file, control, ready), daemon=True).start()
    try:
        with acls.explain_authorization_errors(settings.kafka, topics.list_acls(settings, [role])):
            run_role = _import_entry_point(role)
            gc_config.configure_gc()
            run_role(settings, control, ready)
    except TrailcastError as error:
        log.error("%s: %s", role, str(error))
        return USAGE_ERROR_STATUS if isinstance(error, UsageError) else 1
    except ModuleNotFoundError as error:
        if error.name not in _TRAINING_MODULES:
            log.exception("%s failed", role)
            return 1
        log.error("%s requires %s, which the serving install omits; use the training image", role, error.name)
        return USAGE_ERROR_STATUS
    except KafkaError as error:
        log.error("%s: Kafka request failed: %s", role, error)
        return 1
    except Exception:
        log.exception("%s failed", role)
        return 1
    return 0


def _import_entry_point(role: str) -> Callable[[Settings, RoleControl, Event], None]:
    """Import only the modules of `role`: a worker must not load PyTorch, and the supervisor loads no role."""
    match role:
        case "intake":
            from trailcast.stream.kafka.intake.process import run_intake

            return run_intake
        case "worker":
            from trailcast.ops.api.worker_routes import serve_queries
            from trailcast.stream.kafka.worker.process import run_worker

            return lambda settings, control, ready: asyncio.new_event_loop().run_until_complete(
                run_worker(settings, control, ready, serve_queries)
            )
        case "learner":
            from trailcast.stream.kafka.learner.process import run as run_learner

            return run_learner
        case "aggregator":
            from trailcast.stream.kafka.aggregator import process

            return process.run
    raise ValueError(f"unknown role {role!r}")


def _exit_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _write_heartbeats(role: str, readiness_file: Path, control: RoleControl, ready: Event) -> None:
    """Touch the liveness file, and the readiness file while the role is ready. Exit if the watchdog expires."""
    liveness_file = readiness_file.with_name(readiness_file.name + LIVENESS_FILE_SUFFIX)
    reported_cause = ""
    metrics.STALLED.labels(role).set(0)
    while True:
        if (elapsed_fraction := control.advance_watchdog()) > 1:
            log.error("%s made no progress within its watchdog timeout of %g s; exiting", role, control.timeout_seconds)
            os._exit(1)
        cause = control.stall_cause
        if elapsed_fraction >= _NOT_READY_TIMEOUT_FRACTION:
            cause = f"its main loop has been blocked for {control.timeout_seconds * _NOT_READY_TIMEOUT_FRACTION:g} s"
        if cause != reported_cause:
            reported_cause = cause
            liveness_file.write_text(cause)
            metrics.STALLED.labels(role).set(bool(cause))
            if cause:
                log.error("%s is stalled: %s", role, cause)
            else:
                log.info("%s is making progress again", role)
        liveness_file.touch()
        if ready.is_set() and not cause:
            readiness_file.touch()
        else:
            readiness_file.unlink(missing_ok=True)
        time.sleep(HEARTBEAT_INTERVAL_SECONDS)


if __name__ == "__main__":
    # The Kafka clients leave non-daemon threads that would block a normal exit.
    os._exit(main(sys.argv[1], Path(sys.argv[2])))
