"""A whole city through the running service, checked against its replay.

Published at once, it shows wall time and memory. With --rate, two workers get it slowly enough for the learners to
keep up, which shows that the service is as accurate as a replay.
"""

import argparse
import json
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from benchmarks.cities import load_city_events
from benchmarks.running import get_peak_memory_mb, get_role_processes, start_new_service, wait_for_checkpoints
from tests.support.service import publish_events, read_json_values, read_latest_recommendations
from trailcast.stream.evaluation.report import ReplayEvaluator
from trailcast.stream.kafka.admin.topics import ROLES
from trailcast.stream.offline.replay import Replay
from trailcast.stream.schema.events import Event, Visit
from trailcast.stream.schema.outputs import Recommendation, encode_json


def format_accuracy(visits: list[Visit], recommendations: Iterable[Recommendation]) -> str:
    """Over the last fifth. A visit whose recommendation was skipped is scored against the previous one."""
    evaluator, after = (
        ReplayEvaluator(),
        {(recommendation.user, recommendation.after): recommendation for recommendation in recommendations},
    )
    for visit in visits:
        evaluator.record_visit(visit)
        if recommendation := after.get((visit.user, visit.id)):
            evaluator.record_recommendation(recommendation)
    accuracy = evaluator.build_report()["accuracy"]["served"]
    return " / ".join(f"{accuracy[f'acc@{k}']:.3f}" for k in (1, 5, 10))


def limit_rate(events: list[Event], rate: float) -> Iterable[Event]:
    start = time.monotonic()
    for index, event in enumerate(events):
        if index % 20 == 0:
            time.sleep(max(start + index / rate - time.monotonic(), 0))
        yield event


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory with nyc.csv.gz; without it the city is simulated")
    parser.add_argument("--rate", type=float, help="events a second")
    args = parser.parse_args()
    name, events = load_city_events(args.data, "nyc")
    visits = [event for event in events if isinstance(event, Visit)]
    latest = {visit.user: visit.id for visit in visits}
    # Paced, a user's events are seconds apart in the middle of a day, which must not close it.
    with start_new_service((*ROLES, "worker") if args.rate else (), grace=300 if args.rate else 20) as service:
        start = time.monotonic()
        publish_events(service, limit_rate(events, args.rate) if args.rate else events)
        wait_for_checkpoints(service)
        seconds = time.monotonic() - start
        assert {
            user: recommendation["after"] for user, recommendation in read_latest_recommendations(service).items()
        } == latest
        if not args.rate:
            service.wait_until(lambda: not service.get_metric("trailcast_open_windows"), "the last days to close")
            service.wait_until(
                lambda: not service.get_metric("trailcast_lag_records", role="learner"), "the learner", 900
            )
        learned = time.monotonic() - start
        memory = ", ".join(
            f"{role} {get_peak_memory_mb(process)}" for role, process in get_role_processes(service).items()
        )
        trails = {trail["id"]: trail for trail in read_json_values(service, "trails")}
        recommendations = msgspec.convert(read_json_values(service, "recommendations"), list[Recommendation])
        models = service.get_metric("trailcast_model_number", role="worker")
    replay = Replay(service.settings, freeze_at=None if args.rate else 0)
    outputs = [*map(replay.process_event, events), replay.finish_stream()]
    expected = {trail.id: json.loads(encode_json(trail)) for output in outputs for trail in output.trails}
    equal = sum(expected.get(id) == trail for id, trail in trails.items())
    print(f"| {name}: {len(events):,} events | |\n|---|---|")
    print(f"| Until every user had a last recommendation | {seconds:.0f} s |")
    print(f"| Until the learner had read every trail | {learned:.0f} s |")
    print(f"| Trails equal to the replay's | {equal:,} of {len(trails):,} sent; the replay has {len(expected):,} |")
    print(
        f"| Recommendations | {len(recommendations):,}, from {len({a.model for a in recommendations})} models; "
        f"model {models:.0f} at the end |"
    )
    print(f"| Peak memory, MB | {memory} |\n| Acc@1 / 5 / 10, service | {format_accuracy(visits, recommendations)} |")
    if args.rate:
        print(
            f"| Acc@1 / 5 / 10, replay | {format_accuracy(visits, (a for o in outputs for a in o.recommendations))} |"
        )


if __name__ == "__main__":
    main()
