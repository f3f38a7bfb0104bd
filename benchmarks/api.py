"""How long the HTTP API takes, through the gateway, the owning worker and the model, while events arrive."""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote

import numpy as np

from trailcast.ops.broker import LocalBroker
from trailcast.ops.runtime.service_process import ServiceProcess
from trailcast.stream.files import read_events
from trailcast.stream.kafka.client.publisher import Publisher
from trailcast.stream.schema.events import Visit, encode_event
from trailcast.stream.settings.input import InputSettings
from trailcast.stream.simulator import City, simulate_events

HISTORY = 30_000
REQUESTS = 3000
READS_PER_VISIT = 10
Request = tuple[str, str, bytes | None]


def load_visits(data: Path | None) -> list[Visit]:
    batches = (
        read_events([data / "nyc.csv.gz"], InputSettings())
        if data
        else simulate_events(City(1000, 12, 5000, app_events=False))
    )
    return [event for event in itertools.chain.from_iterable(batches) if isinstance(event, Visit)]


async def publish_visits(service: ServiceProcess, visits: list[Visit]) -> None:
    async with Publisher(service.settings) as publisher:
        await publisher.publish_events(visits)


def wait_for_training(service: ServiceProcess) -> None:
    """Wait until the history is applied, and the learners have gone through it."""
    service.wait_until(lambda: service.get_metric("trailcast_events_total") >= HISTORY, "the history")
    model, newest = (
        0.0,
        service.wait_until(lambda: service.get_metric("trailcast_model_number", role="worker"), "a model"),
    )
    while newest > model:
        time.sleep(8)
        model, newest = newest, service.get_metric("trailcast_model_number", role="worker")


def time_request(connection: HTTPConnection, request: Request) -> float:
    started = time.perf_counter()
    connection.request(*request)
    response = connection.getresponse()
    body = response.read()
    elapsed = time.perf_counter() - started
    assert response.status < 300, json.loads(body)
    return elapsed * 1000


def measure_requests(service: ServiceProcess, history: list[Visit], later: Iterator[Visit]) -> None:
    """One client on one connection. Users are drawn by their visits, so those with long histories come most."""
    choose = random.Random(0).choice
    connection = HTTPConnection(service.settings.service.http)

    def get_recommendations_path(visit: Visit) -> str:
        return f"/v1/users/{quote(visit.user, safe='')}/recommendations"

    paths: dict[str, Callable[[Visit], str]] = {
        "Recommendation": get_recommendations_path,
        "Recommendation with `at`": lambda visit: (
            f"{get_recommendations_path(visit)}?at={visit.timestamp_ms + 3_600_000}"
        ),
        "Recommendation with `new` and `near`": lambda visit: (
            f"{get_recommendations_path(visit)}?new=true&near={visit.lat},{visit.lon}"
        ),
        "Similar POIs": lambda visit: f"/v1/pois/{quote(visit.poi, safe='')}/similar",
    }
    times: dict[str, list[float]] = {name: [] for name in [*paths, "Posting a visit"]}
    for index, (name, path) in enumerate(list(paths.items()) * REQUESTS):
        times[name].append(time_request(connection, ("GET", path(choose(history)), None)))
        if index % READS_PER_VISIT == 0:
            times["Posting a visit"].append(time_request(connection, ("POST", "/v1/events", encode_event(next(later)))))
    print("| Request | Count | p50, ms | p99, ms | Most, ms |\n|---|---:|---:|---:|---:|")
    for name, samples in times.items():
        print(f"| {name} | {len(samples):,} |", *(f"{ms:.1f} |" for ms in np.percentile(samples, [50, 99, 100])))
    print(f"\n{sum(map(len, times.values())) / sum(map(sum, times.values())) * 1000:,.0f} requests a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="directory with nyc.csv.gz; default: a simulated city")
    visits = load_visits(parser.parse_args().data)
    with tempfile.TemporaryDirectory() as directory, LocalBroker(Path(directory, "kafka"), port=0) as broker:
        options = {"broker": broker.address, "data_dir": directory, "text_encoder": "none"}
        with ServiceProcess(options, log=Path(directory, "service.log")) as service:
            asyncio.run(publish_visits(service, visits[:HISTORY]))
            wait_for_training(service)
            measure_requests(service, visits[:HISTORY], iter(visits[HISTORY:]))


if __name__ == "__main__":
    main()
