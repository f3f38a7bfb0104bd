"""`trailcast run` supervises the local broker that it starts."""

import subprocess
import sys

import psutil

from trailcast.ops.broker import find_free_port
from trailcast.ops.runtime.service_process import ServiceProcess


def test_killed_local_broker_is_restarted(tmp_path):
    service = ServiceProcess({"data_dir": tmp_path, "score": False}, log=tmp_path / "log")
    command = [sys.executable, "-m", "trailcast.ops", "run", "--role=intake", f"--port={find_free_port()}"]
    with service.log.open("wb") as log_file:
        service.process = subprocess.Popen([*command, *service.flags], stderr=log_file)
    try:
        service.wait_until(service.is_ready, "readiness")
        children = psutil.Process(service.process.pid).children()
        (broker_process,) = (child for child in children if "kafka.Kafka" in child.cmdline())
        broker_process.kill()
        service.wait_until(lambda: not service.is_ready(), "/readyz to fail")
        service.wait_until(service.is_ready, "the broker to restart")
    finally:
        service.kill()
