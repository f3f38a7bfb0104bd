"""The effect of real app usage and of departures on next-visit accuracy, in StudentLife's stays.

The `app_categories` column of the stays is known only at their end, so it is replaced by the separate app events.
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.cities import load_city_events
from benchmarks.markdown import print_table
from trailcast.learners.core.keys import hash_id
from trailcast.ops.settings import build_settings
from trailcast.stream.evaluation.ranking_metrics import MISS_RANK, estimate_mean
from trailcast.stream.offline.replay import Replay
from trailcast.stream.schema.events import AppUse, Event, Visit
from trailcast.stream.stays.departures import split_departures

CUTOFFS = (1, 5)


def compute_hits(events: Iterable[Event], target_ids: set[str], seed: int) -> np.ndarray:
    """Return whether each target was within each of `CUTOFFS` in its user's latest recommendation."""
    replay, rankings, ranks = Replay(build_settings({"seed": seed})), dict[str, list[str]](), []
    for event in events:
        if isinstance(event, Visit) and event.id in target_ids:
            ranking = rankings.get(event.user, [])
            ranks.append(ranking.index(event.poi) + 1 if event.poi in ranking else MISS_RANK)
        for recommendation in replay.process_event(event).recommendations:
            rankings[recommendation.user] = [scored.poi for scored in recommendation.pois]
    return np.array(ranks)[:, None] <= CUTOFFS


def build_table(data: Path, seed_count: int) -> Iterator[list[str]]:
    stays, app_events = (load_city_events(data, name)[1] for name in ("studentlife", "studentlife-apps"))
    visits = [replace(event, app_categories=()) for event in stays if isinstance(event, Visit)]
    app_uses = [event for event in app_events if isinstance(event, AppUse)]
    targets = visits[4 * len(visits) // 5 :]
    target_ids, users = {visit.id for visit in targets}, np.array([hash_id(visit.user) for visit in targets])
    timed_events: list[Visit | AppUse] = [*visits, *app_uses]
    inputs: dict[str, list[Event]] = {
        "arrivals": [replace(visit, end_ms=None) for visit in visits],
        "and departures": list(split_departures(visits)),
        "and app events": list(split_departures(sorted(timed_events, key=lambda event: event.timestamp_ms))),
    }
    yield [f"{len(targets):,} targets", *(name for k in CUTOFFS for name in (f"Acc@{k}", "Paired change"))]
    previous_hits = None
    for label, events in inputs.items():
        hits, row = np.mean([compute_hits(events, target_ids, seed) for seed in range(seed_count)], axis=0), [label]
        for column in range(len(CUTOFFS)):
            row += [f"{hits[:, column].mean():.3f}", ""]
            if previous_hits is not None:
                change, (low, high) = estimate_mean((hits - previous_hits)[:, column], users, lower_bound=-1)
                row[-1] = f"{change:+.3f} [{low:+.3f}, {high:+.3f}]"
        previous_hits = hits
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="directory with the StudentLife files")
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds to average")
    args = parser.parse_args()
    print_table(build_table(args.data, args.seeds))


if __name__ == "__main__":
    main()
