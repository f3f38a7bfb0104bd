"""Running the windowing job of a peer, Quix Streams or Kafka Streams, and measuring its CPU time."""

import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from benchmarks.running import create_commit_check, get_cpu_seconds
from tests.support.service import publish_events
from trailcast.ops.runtime.service_process import ServiceProcess
from trailcast.stream.kafka.admin import topics
from trailcast.stream.kafka.client import connection
from trailcast.stream.schema.events import Visit

QUIX_COMMAND = (sys.executable, "-m", "benchmarks.throughput_quix")
_JAVA_SOURCES = Path(__file__).with_name("kafka_streams")


def build_kafka_streams_job(directory: Path) -> tuple[str, ...]:
    """Compile the Java job into `directory`, and return its command. It needs Maven and a JDK of version 17."""
    classpath_file = directory / "classpath"
    goal = ("dependency:build-classpath", f"-Dmdep.outputFile={classpath_file}")
    subprocess.run(["mvn", "--quiet", "--batch-mode", "--file", _JAVA_SOURCES / "pom.xml", *goal], check=True)
    classpath = f"{directory}:{classpath_file.read_text()}"
    subprocess.run(["javac", "-cp", classpath, "-d", directory, _JAVA_SOURCES / "WindowingJob.java"], check=True)
    return "java", "-cp", classpath, "WindowingJob"


def measure_peer(
    command: Sequence[str], routing: str, service: ServiceProcess, setup_events: Iterable[object], visits: list[Visit]
) -> float:
    """Return the CPU seconds that the job takes for `visits`, after it has committed `setup_events`.

    `routing` is "keyed" if the job may assume that records are keyed by user. `service` is never started: it provides
    the settings.
    """
    settings, prefix = service.settings, service.settings.kafka.prefix

    def publish_and_wait(events: Iterable[object]) -> None:
        publish_events(service, events)
        service.wait_until(create_commit_check(settings, "peer", prefix + "events"), "the peer's commit", 1800)
        with connection.create_admin_client(settings.kafka) as admin:
            repartition_topics = [
                topic
                for topic in admin.list_topics()
                if topic.startswith(f"repartition__{prefix}") or topic == f"{prefix}peer-users-repartition"
            ]
        for topic in repartition_topics:
            service.wait_until(create_commit_check(settings, "peer", topic), "the peer's commit", 1800)

    topics.ensure_topics(settings)
    arguments = (settings.kafka.broker, prefix, str(settings.service.data_dir), str(settings.windows.history), routing)
    job = psutil.Popen([*command, *arguments])
    try:
        publish_and_wait(setup_events)
        start_seconds = get_cpu_seconds([job])
        publish_and_wait(visits)
        return get_cpu_seconds([job]) - start_seconds
    finally:
        job.terminate()
        job.wait()
