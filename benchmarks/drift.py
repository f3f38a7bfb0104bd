"""Drift alarms and closed POIs in simulated cities, false alarms in real ones, and a simulated year."""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import psutil

from benchmarks import scenarios
from benchmarks.cities import load_city_events
from trailcast.ops.settings import build_settings
from trailcast.stream.evaluation.live_accuracy import LiveAccuracy
from trailcast.stream.offline.replay import Replay
from trailcast.stream.schema.events import DAY_MS, Event, Visit
from trailcast.stream.simulator import City, get_closed_pois, simulate_events

SETTINGS = build_settings({"text_encoder": "none"})
PARTS = ("shift", "steady", "small", "real", "year")
CITIES = ("calgary", "gowalla-california", "nyc")
MONTH = 30


class MonitoredReplay:
    """A replay with a worker's live accuracy. Days count from the first local midnight."""

    def __init__(self, closed: frozenset[str] = frozenset()) -> None:
        self.replay, self._closed = Replay(SETTINGS), closed
        self.accuracy = self.replay.recommender.accuracy = LiveAccuracy()
        self.alarms: list[float] = []
        self._days: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(5))
        self._recommended_pois: dict[str, list[str]] = {}
        self._start: int | None = None

    def process_events(self, events: Iterable[Event]) -> "MonitoredReplay":
        for visit in (event for event in events if isinstance(event, Visit)):
            local = visit.timestamp_ms + 1000 * visit.utc_offset_seconds
            self._start = self._start or local - local % DAY_MS
            day = (local - self._start) / DAY_MS
            totals = self._days[int(day)]
            if served := self._recommended_pois.get(visit.user):
                totals[:3] += 1, visit.poi == served[0], visit.poi in served
            for recommendation in self.replay.process_event(visit).recommendations:
                pois = self._recommended_pois[recommendation.user] = [scored.poi for scored in recommendation.pois]
                totals[3:] += len(pois), len(self._closed.intersection(pois))
            self.alarms += [day] * (self.accuracy.drift_alarm_count - len(self.alarms))
        return self

    def compute_metrics(self, first: int, days: int) -> tuple[float, float, float]:
        """Acc@1, Acc@10 and the closed POIs' share of the slots."""
        targets, best, hits, slots, closed = sum(self._days[day] for day in range(first, first + days))
        return best / targets, hits / targets, closed / slots


def replay_city(city: City) -> MonitoredReplay:
    return MonitoredReplay(get_closed_pois(city)).process_events(chain.from_iterable(simulate_events(city)))


def measure_shift() -> None:
    print("| Seed | Alarms, in days after the shift | Closed POIs before it | On the 15th day | In the third week |")
    print("|---|---|---|---|---|")
    for seed in scenarios.SEEDS:
        monitored, day = replay_city(scenarios.create_shifting_city(seed)), scenarios.SHIFT_DAY
        alarms = ", ".join(f"{alarm - day:.2f}" for alarm in monitored.alarms) or "none"
        shares = (monitored.compute_metrics(*span)[2] for span in ((day - 7, 7), (day + 14, 1), (day + 14, 7)))
        print(f"| {seed} | {alarms} |{''.join(f' {share:.2%} |' for share in shares)}", flush=True)


def print_alarms(cities: Iterable[tuple[str, MonitoredReplay]]) -> None:
    print("| City | Recommendations scored | Alarms, by day |\n|---|---|---|")
    for label, monitored in cities:
        alarms = ", ".join(f"{alarm:.0f}" for alarm in monitored.alarms) or "none"
        print(f"| {label} | {monitored.accuracy.scored_count:,} | {alarms} |", flush=True)


def measure_year() -> None:
    print("| Month | Acc@1 | Acc@10 | Model | Shards' checkpoints | Users and POIs | Process |\n" + "|---" * 7 + "|")
    monitored = MonitoredReplay()
    replay = monitored.replay
    for day, batch in enumerate(simulate_events(scenarios.YEAR), 1):
        monitored.process_events(batch)
        if day % MONTH == 0:
            sizes = (
                len(replay.aggregator.served.to_bytes()),
                sum(len(shard.create_checkpoint(0)) for shard in replay.shards),
                sum(len(key) + len(row) for store in replay.stores for key, row in store.rows.items()),
                psutil.Process().memory_info().rss,
            )
            best, hits, _ = monitored.compute_metrics(day - MONTH, MONTH)
            megabytes = "".join(f" {size / 1e6:.2f} MB |" for size in sizes)
            print(f"| {day // MONTH} | {best:.3f} | {hits:.3f} |{megabytes}", flush=True)
    print(f"\nModels: {replay.aggregator.served.version}. Alarms: {len(monitored.alarms)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory of real cities; without it, they are left out")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    for part in args.parts:
        if part == "steady":
            print_alarms(
                (f"simulated, seed {seed}", replay_city(scenarios.create_steady_city(seed))) for seed in scenarios.SEEDS
            )
        elif part == "small":
            print_alarms(
                (f"100 users, seed {seed}, shift on day {day}", replay_city(scenarios.create_small_city(seed, day)))
                for seed in scenarios.SEEDS
                for day in (scenarios.SHIFT_DAY, None)
            )
        elif part == "real" and args.data:
            print_alarms(
                (name, MonitoredReplay().process_events(load_city_events(args.data, name)[1])) for name in CITIES
            )
        elif part != "real":
            {"shift": measure_shift, "year": measure_year}[part]()
        print()


if __name__ == "__main__":
    main()
