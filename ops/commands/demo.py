"""`trailcast demo`: run a simulated city through the service, in a temporary directory and on free ports."""

import argparse
import itertools
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from trailcast.ops.broker import JarsUnavailableError
from trailcast.ops.demo.backends import KafkaBackend, ReplayBackend
from trailcast.stream.evaluation.report import ReplayEvaluator
from trailcast.stream.schema.events import DAY_MS, Event, Visit
from trailcast.stream.schema.outputs import Recommendation
from trailcast.stream.settings import Settings
from trailcast.stream.simulator import City, simulate_events

SETTINGS_GROUPS = ()
CITY = City(users=200, days=24, places=300)
DAYS_PER_BATCH = 2

RecommendationsByVisit = dict[tuple[str, str | None], Recommendation]
"""Keyed by the user and the id of the visit that triggered the recommendation."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stay", action="store_true", help="keep the service and its status page running until Ctrl-C")


def run(args: argparse.Namespace, settings: Settings) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        data_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trailcast-demo-")))
        print("Starting Apache Kafka and the service...", flush=True)
        backend: KafkaBackend | ReplayBackend
        try:
            backend = KafkaBackend(data_directory, stack)
            print(f"Running. Status page: {backend.service.url}")
        except JarsUnavailableError as error:
            print(f"Kafka cannot be started: {error}\nContinuing in this process, with no broker.")
            backend = ReplayBackend()
        _print_examples(*_run_simulation(backend))
        if args.stay and isinstance(backend, KafkaBackend):
            print(f"\nThe status page is served at {backend.service.url} until Ctrl-C.", flush=True)
            with suppress(KeyboardInterrupt):
                time.sleep(365 * 86400)


def _run_simulation(backend: KafkaBackend | ReplayBackend) -> tuple[list[Visit], RecommendationsByVisit]:
    """Send the city's events in batches, printing each batch's accuracy. Return the visits sent and the results."""
    print(f"\nA simulated city: {CITY.users} users, {CITY.days} days. Each visit is predicted before it is learned.\n")
    print(f"{'days':>7} {'visits':>7} {'model':>6} {'Acc@1':>7} {'Acc@5':>7} {'Acc@10':>7}   Acc@1 of counting visits")
    events: list[Event] = list(itertools.chain.from_iterable(simulate_events(CITY)))
    visits = [event for event in events if isinstance(event, Visit)]
    start_ms = visits[0].timestamp_ms - (visits[0].timestamp_ms + visits[0].utc_offset_seconds * 1000) % DAY_MS

    def get_batch_index(event: Event) -> int:
        return (getattr(event, "timestamp_ms", start_ms) - start_ms) // (DAYS_PER_BATCH * DAY_MS)

    evaluator, recommendations, visit_count = ReplayEvaluator(), RecommendationsByVisit(), 0
    for batch_index, batch_events in itertools.groupby(events, get_batch_index):
        if batch_index * DAYS_PER_BATCH >= CITY.days:
            break
        batch = list(batch_events)
        recommendations |= {(result.user, result.after): result for result in backend.process_events(batch)}
        batch_visits = [event for event in batch if isinstance(event, Visit)]
        for visit in batch_visits:
            evaluator.record_visit(visit)
            if recommendation := recommendations.get((visit.user, visit.id)):
                evaluator.record_recommendation(recommendation)
        metrics, baseline = (evaluator.compute_metrics(ranker, visit_count) for ranker in ("served", "visit counter"))
        visit_count += len(batch_visits)
        model_version = max(recommendation.model for recommendation in recommendations.values())
        days = f"{batch_index * DAYS_PER_BATCH + 1}-{(batch_index + 1) * DAYS_PER_BATCH}"
        accuracy = " ".join(f"{metrics[f'acc@{k}']:7.3f}" for k in (1, 5, 10))
        print(f"{days:>7} {visit_count:7,} {model_version:6} {accuracy}   {baseline['acc@1']:.3f}", flush=True)
    return visits[:visit_count], recommendations


def _print_examples(visits: list[Visit], recommendations: RecommendationsByVisit) -> None:
    """For the users of the last three visits, print the predicted POIs and time, and the actual ones."""
    labels = {visit.poi: f"{visit.poi} ({', '.join(visit.poi_categories)})" for visit in visits}
    for user in dict.fromkeys(visit.user for visit in visits[-3:]):
        *_, previous_visit, last_visit = (visit for visit in visits if visit.user == user)
        print(f"\n{user} was at {labels[previous_visit.poi]} at {previous_visit.time[11:16]}. Next:")
        recommendation = recommendations[user, previous_visit.id]
        for scored_poi in recommendation.pois[:3]:
            print(f"  {scored_poi.score:4.0%}  {labels[scored_poi.poi]}")
        if quantiles := recommendation.next_visit_in:
            p10, p50, p90 = map(_format_duration, (quantiles.p10, quantiles.p50, quantiles.p90))
            print(f"  Predicted in {p50} (80% interval: {p10} to {p90}).")
        elapsed = _format_duration((last_visit.timestamp_ms - previous_visit.timestamp_ms) / 1000)
        print(f"  They went to {labels[last_visit.poi]} after {elapsed}.")


def _format_duration(seconds: float) -> str:
    """Return `seconds` in minutes, or in hours from two hours on.

    >>> _format_duration(600), _format_duration(40_000)
    ('10 min', '11.1 h')
    """
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
