"""Visits served per CPU-second of intake plus one worker that serves a trained model."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.running import create_service, measure_cpu_seconds, wait_for_checkpoints
from tests.support.service import publish_events, read_records
from trailcast.ops.runtime.service_process import ServiceProcess
from trailcast.stream.schema.events import Event, Visit
from trailcast.stream.simulator import City, simulate_events

ServiceFactory = Callable[[Path | None, dict[str, Any]], ServiceProcess]
"""Returns an intake and a worker, given the baseline's directory or None, and options."""
CITY_WITH_APPS = City(users=1000, days=20)
TRAINING_EVENT_COUNT = 8000
_OPTIONS = {"text_encoder": "none", "grace": 86_400}


class RecommendationHeader(msgspec.Struct, frozen=True):
    user: str
    after: str | None
    model: int


def train_model(service: ServiceProcess, checkout: Path | None, events: list[Event]) -> None:
    """Run a learner and an aggregator beside `service` until its worker serves a model trained on `events`."""
    assert service.log
    options = {name: value for name, value in service.options.items() if name != "http"}
    options["data_dir"] = f"{options['data_dir']}-training"
    with create_service(checkout, options, ("learner", "aggregator"), service.log) as training:
        publish_events(service, events)
        wait_for_checkpoints(service)
        training.wait_until(lambda: service.get_metric("trailcast_model_number", role="worker"), "a trained model")


def measure_scoring(service: ServiceProcess, checkout: Path | None, events: list[Event]) -> tuple[int, float]:
    """Return how many visits after the training events got a recommendation, and the CPU seconds for those events."""
    timed_events, kafka = events[TRAINING_EVENT_COUNT:], service.settings.kafka
    with service:
        train_model(service, checkout, events[:TRAINING_EVENT_COUNT])
        cpu_seconds = measure_cpu_seconds(service, timed_events)
    decode_header = msgspec.json.Decoder(RecommendationHeader).decode
    headers = (decode_header(record.value()) for record in read_records(kafka.broker, kafka.prefix + "recommendations"))
    served = {(header.user, header.after) for header in headers if header.model}
    return sum(isinstance(event, Visit) and (event.user, event.id) in served for event in timed_events), cpu_seconds


def compare_scoring(
    create_job_service: ServiceFactory, baseline: Path | None, cities: dict[str, list[Event]], max_count: int | None
) -> Iterator[list[str]]:
    """Yield the rows of a table, for the first `max_count` events of `cities` and of a simulated city with apps."""
    simulated_events = list(itertools.chain.from_iterable(simulate_events(CITY_WITH_APPS)))
    yield ["City", "Version", "Visits served", "CPU µs each", "Per CPU-second", "This version's ratio"]
    for name, all_events in (cities | {"simulated city with apps": simulated_events}).items():
        events, rates = all_events[:max_count], []
        visit_count = sum(isinstance(event, Visit) for event in events[TRAINING_EVENT_COUNT:])
        for checkout in (None, baseline) if baseline else (None,):
            served_count, cpu_seconds = measure_scoring(create_job_service(checkout, _OPTIONS), checkout, events)
            rates.append(rate := served_count / cpu_seconds)
            version, counts = "0.1.0" if checkout else "This one", f"{served_count:,} of {visit_count:,}"
            yield [name, version, counts, f"{1e6 / rate:.0f}", f"{rate:,.0f}", f"{rates[0] / rate:.1f}×"]
