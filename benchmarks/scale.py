"""Intake and one worker under a million simulated users: memory as events pass, then recovery from a wiped disk.

Every user uploads once a day, in the same order. No user is still cached on the next day, so each upload reads a row
from RocksDB and writes it again. `--daily-visits 1` makes every event do so.
"""

import argparse
import random
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path

from confluent_kafka import Producer

from benchmarks.markdown import print_table
from benchmarks.running import (
    get_cpu_seconds,
    get_peak_memory_mb,
    get_role_processes,
    start_new_service,
    wait_for_checkpoints,
)
from trailcast.ops.runtime.service_process import ServiceProcess
from trailcast.stream.simulator.city import POI_CATEGORIES

POI_COUNT, POIS_PER_USER = 50_000, 4
_START_TIME = datetime.fromisoformat("2024-01-01T00:00:00+01:00")
_UPLOAD_MINUTES = 720
"""The users' first visits of a day are spread over this time. Their further visits follow at intervals of a minute."""
_USERS_PER_FLUSH = 20_000
_RECOVERY_TIMEOUT_SECONDS = 3600


@cache
def describe_pois() -> list[bytes]:
    """Return the JSON fields of each POI."""
    generator = random.Random(0)
    return [
        f'"poi":"p{index}","poi_categories":["{generator.choice(POI_CATEGORIES).name}"],'
        f'"lat":{48 + generator.random():.5f},"lon":{11 + generator.random():.5f}'.encode()
        for index in range(POI_COUNT)
    ]


def publish_day(service: ServiceProcess, day_index: int, user_count: int, daily_visit_count: int) -> None:
    """Publish one upload of each user. Records are formatted directly, which leaves the CPU to the service."""
    kafka, pois = service.settings.kafka, describe_pois()
    producer = Producer({"bootstrap.servers": kafka.broker, "enable.idempotence": True, "linger.ms": 50})
    times = [(_START_TIME + timedelta(day_index, minutes=minute)).isoformat().encode() for minute in range(1440)]
    choices = iter(random.Random(day_index).choices(range(POIS_PER_USER), k=user_count * daily_visit_count))
    topic = kafka.topic_names.events
    for index in range(user_count):
        user, first_minute = b"u%d" % index, index * _UPLOAD_MINUTES // user_count
        for minute in range(first_minute, first_minute + daily_visit_count):
            fields = (day_index, minute, user, times[minute], pois[(index + next(choices) * 7919) % POI_COUNT])
            producer.produce(topic, b'{"id":"v%d.%d","user":"%b","time":"%b",%b}' % fields, user)
        if not index % (_USERS_PER_FLUSH // daily_visit_count):
            producer.flush()
    producer.flush()


def get_size_mb(directory: Path) -> int:
    size_bytes = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):  # A compaction has deleted it.
            size_bytes += path.stat().st_size
    return size_bytes >> 20


def run_days(service: ServiceProcess, user_count: int, day_count: int, daily_visit_count: int) -> Iterator[list[str]]:
    """Yield the rows of a table, one after each day."""
    processes, event_count, start_time = get_role_processes(service), user_count * daily_visit_count, time.monotonic()
    intake, worker = processes["intake"], processes["worker"]
    yield ["Events", "Seconds", "Intake, CPU µs an event", "Worker, CPU µs", "Worker's MB", "Its peak MB", "Disk MB"]
    for day_index in range(day_count):
        intake_seconds, worker_seconds = get_cpu_seconds([intake]), get_cpu_seconds([worker])
        publish_day(service, day_index, user_count, daily_visit_count)
        wait_for_checkpoints(service)
        measurements = (
            (day_index + 1) * event_count,
            time.monotonic() - start_time,
            (get_cpu_seconds([intake]) - intake_seconds) * 1e6 / event_count,
            (get_cpu_seconds([worker]) - worker_seconds) * 1e6 / event_count,
            worker.memory_info().rss >> 20,
            get_peak_memory_mb(worker),
            get_size_mb(service.settings.service.data_dir),
        )
        yield [f"{measurement:,.0f}" for measurement in measurements]


def measure_recovery(service: ServiceProcess, user_ids: list[str], visit_count: int) -> float:
    """Return the seconds from a start without local state until the service is ready, with `user_ids` unchanged."""
    paths = [f"/v1/users/{user_id}" for user_id in user_ids]
    expected_users = [service.get_json(path) for path in paths]
    assert all(len(user["visits"]) == visit_count for user in expected_users), "a user has lost visits"
    service.stop()
    shutil.rmtree(service.settings.service.data_dir)
    start_time = time.monotonic()
    service.start(wait=False).wait_until(service.is_ready, "recovery", _RECOVERY_TIMEOUT_SECONDS)
    recovery_seconds = time.monotonic() - start_time
    service.wait_until(lambda: [service.get_json(path) for path in paths] == expected_users, "the same users", 30)
    return recovery_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--daily-visits", type=int, default=2, help="visits in each upload, at most 720")
    parser.add_argument("--cache-mb", type=int, default=256, help="lower it with --users to keep users uncached")
    parser.add_argument("--score", action="store_true", help="compute recommendations too, which takes far longer")
    args = parser.parse_args()
    day_count = args.events // args.users // args.daily_visits
    with start_new_service(("intake", "worker"), score=args.score, grace=3600, cache_mb=args.cache_mb) as service:
        print_table(run_days(service, args.users, day_count, args.daily_visits))
        user_ids = [f"u{index}" for index in range(0, args.users, args.users // 100 + 1)]
        recovery_seconds = measure_recovery(service, user_ids, day_count * args.daily_visits)
        memory_mb = get_peak_memory_mb(get_role_processes(service)["worker"])
        print(f"Ready again {recovery_seconds:.0f} s after its disk was wiped, with a peak of {memory_mb:,} MB.")


if __name__ == "__main__":
    main()
