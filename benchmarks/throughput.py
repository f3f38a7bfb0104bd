"""Throughput per CPU-second of intake plus one worker, beside version 0.1.0, Quix Streams and Kafka Streams.

In the workloads `city` and `crowd` the scorer is off, and all jobs must give the same trails. `scoring` compares only
the two versions of Trailcast. All jobs get the same records on the same broker. The clock is the CPU time of their
own processes, from when they are ready until their offsets show the last event as durable.
"""

import argparse
import itertools
import json
import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from msgspec.structs import replace

from benchmarks.cities import load_city_events
from benchmarks.markdown import print_table
from benchmarks.running import create_service, measure_cpu_seconds, wait_for_checkpoints
from benchmarks.throughput_peers import QUIX_COMMAND, build_kafka_streams_job, measure_peer
from benchmarks.throughput_scoring import ServiceFactory, compare_scoring
from tests.support.service import read_json_values
from trailcast.ops.broker import LocalBroker
from trailcast.ops.runtime.service_process import ServiceProcess
from trailcast.stream.kafka.admin.batch_writer import BatchWriter
from trailcast.stream.schema.event_batches import EventBatch, ImportedUser, UserAddress, compute_routing_hash
from trailcast.stream.schema.events import DAY_MS, Visit
from trailcast.stream.schema.validation import convert_event
from trailcast.stream.settings import Settings
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.routing import route_entries
from trailcast.stream.state.state_export import iterate_state_entries
from trailcast.stream.state.storage.memory_store import MemoryStore
from trailcast.stream.state.storage.rows import USER_TAG
from trailcast.stream.state.users.user_table import hash_user_id

HISTORY = 100
WARM_UP_PREFIX = "warm-up "
START_MS = 1_704_096_000_000
_runs = itertools.count()


def build_history(user: int) -> list[Visit]:
    pois = random.Random(user).choices(range(50_000), k=HISTORY)
    return [Visit(f"u{user}", f"past{n}", f"p{poi}", "", START_MS - DAY_MS + n * 1000, 0) for n, poi in enumerate(pois)]


def import_histories(settings: Settings, user_count: int) -> None:
    """Give each user a history: publishing twenty million visits would take Quix Streams over half an hour."""
    template = Partition(0, store := MemoryStore(), settings)
    template.apply_batch(EventBatch([*build_history(0)]), 0, START_MS)
    template.close_open_days([USER_TAG + hash_user_id("u0")])
    store.write_rows(template.take_changes().get_rows())
    (state,) = (entry.state for entry in iterate_state_entries(store, settings) if isinstance(entry, ImportedUser))
    entries = (
        ImportedUser(UserAddress(hash_user_id(user_id), compute_routing_hash(user_id)), user_id, state)
        for user_id in map("u{}".format, range(user_count))
    )
    with closing(BatchWriter(settings.kafka)) as writer:
        writer.send_batches(route_entries(entries, writer.partition_count))


def run_trailcast(service: ServiceProcess, visits: list[Visit], user_count: int) -> float:
    with service:
        if user_count:
            import_histories(service.settings, user_count)
            wait_for_checkpoints(service)
        return measure_cpu_seconds(service, visits)


def generate_setup_events(user_count: int, warm_up_visits: list[Visit]) -> Iterator[object]:
    """Yield the events that give a peer's users their histories, then visits of other users that warm it up."""
    history = [[visit.id, visit.poi, visit.timestamp_ms // 1000] for visit in build_history(0)]
    for index in range(user_count):
        yield {"user": f"u{index}", "id": "x", "poi": "p", "time": "x", "history": history}
    for visit in warm_up_visits:
        yield replace(visit, user=WARM_UP_PREFIX + visit.user)


def simulate_visits(user_count: int) -> list[Visit]:
    """Return `user_count` visits by users drawn at random, over two days."""
    generator = random.Random(0)
    fields: dict[str, Any] = {"poi_categories": ["Coffee Shop"], "lat": 40.7, "lon": -74.0}
    events = (
        convert_event(
            {
                "id": index,
                "user": f"u{generator.randrange(user_count)}",
                "poi": f"p{generator.randrange(50_000)}",
                "time": START_MS // 1000 + index * 2 * 86_400 // user_count,
                **fields,
            }
        )
        for index in range(user_count)
    )
    return [event for event in events if isinstance(event, Visit)]


def measure_jobs(
    create_job_service: ServiceFactory, visits: list[Visit], user_count: int, java: Sequence[str], baseline: Path | None
) -> dict[str, float]:
    """Return each job's events per CPU-second by its name."""
    run_service = partial(run_trailcast, visits=visits, user_count=user_count)
    jobs = {"Trailcast": (None, run_service)}
    if baseline and not user_count:  # It cannot import the histories.
        jobs["Trailcast 0.1.0"] = (baseline, run_service)
    # The JVM compiles its hot paths over a whole copy of the workload. Quix Streams only needs its partitions.
    for name, command, warm_up in (("Kafka Streams", java, visits), ("Quix Streams", QUIX_COMMAND, visits[:100])):
        for routing, suffix in (("any", ""), ("keyed", ", input keyed by user")):
            setup = generate_setup_events(user_count, warm_up)
            jobs[name + suffix] = (None, partial(measure_peer, command, routing, setup_events=setup, visits=visits))
    options = {"score": False, "history": HISTORY, "duplicate_horizon": HISTORY, "grace": 86_400}
    rates, outputs = {}, []
    for name, (checkout, run_job) in jobs.items():
        service = create_job_service(checkout, options)
        rates[name] = len(visits) / run_job(service)
        trails = (trail for trail in read_json_values(service, "trails") if WARM_UP_PREFIX not in trail["user"])
        outputs.append(sorted(json.dumps(trail, sort_keys=True) for trail in trails))
    assert all(output == outputs[0] for output in outputs), "the jobs gave different trails"
    return rates


def print_rates(title: str, repeats: list[dict[str, float]]) -> None:
    rates = {name: median(repeat[name] for repeat in repeats) for name in repeats[0]}
    rows = ([name, f"{rate:,.0f}", f"{rates['Trailcast'] / rate:.1f}×"] for name, rate in rates.items())
    print_table([[title, "Events per CPU-second", "Trailcast's ratio"], *rows])


def create_isolated_service(
    broker: str, directory: Path, checkout: Path | None, options: dict[str, Any]
) -> ServiceProcess:
    """Return an intake and a worker with topics and a data directory of their own."""
    name = f"run{next(_runs)}"
    options = options | {"broker": broker, "prefix": f"{name}.", "data_dir": directory / name}
    return create_service(checkout, options, ("intake", "worker"), directory / "log")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory with nyc.csv.gz; without it the city is simulated")
    parser.add_argument("--baseline", type=Path, help="directory with a checkout of version 0.1.0 and its .venv")
    parser.add_argument("--only", nargs="+", choices=("city", "scoring", "crowd"), default=("city", "scoring"))
    parser.add_argument("--users", type=int, default=200_000, help="users with a history in the workload crowd")
    parser.add_argument("--events", type=int, help="use only this many of a city's first events")
    parser.add_argument("--repeats", type=int, default=1, help="runs of the workload city, for the median")
    args = parser.parse_args()
    name, events = load_city_events(args.data, "nyc")
    with tempfile.TemporaryDirectory() as directory, LocalBroker(Path(directory) / "kafka", port=0) as broker:
        create_job_service = partial(create_isolated_service, broker.address, Path(directory))
        if "scoring" in args.only:
            print_table(compare_scoring(create_job_service, args.baseline, {name: events}, args.events))
        if set(args.only) == {"scoring"}:
            return
        java = build_kafka_streams_job(Path(directory))
        measure_rates = partial(measure_jobs, create_job_service, java=java, baseline=args.baseline)
        if "city" in args.only:
            visits = [event for event in events[: args.events] if isinstance(event, Visit)]
            print_rates(f"{name}, {len(visits):,} visits", [measure_rates(visits, 0) for _ in range(args.repeats)])
        if "crowd" in args.only:
            title = f"{args.users:,} simulated users with {HISTORY}-visit histories"
            print_rates(title, [measure_rates(simulate_visits(args.users), args.users)])


if __name__ == "__main__":
    main()
