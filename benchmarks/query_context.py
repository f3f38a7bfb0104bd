"""Accuracy and cost of queries with context: a position, an unknown user, and a caller's list of POIs.

Each query is made just before the visit that it is scored against, during one replay.
"""

import argparse
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from benchmarks.cities import load_city_events
from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.learners.core.keys import hash_id
from trailcast.learners.serving.position import compute_distances_km
from trailcast.ops.settings import build_settings
from trailcast.stream.offline.replay import Replay
from trailcast.stream.schema.events import Event, PoiMetadataEvent, Visit
from trailcast.stream.serving.queries import QueryService
from trailcast.stream.serving.query_options import QueryOptions

FIX_RADIUS_METERS = 500
METERS_PER_DEGREE = 111_195
SPLITS = ("training", "training", "training", "validation", "test")
TIMED_USER_COUNT = 200


class ContextEvaluator:
    """Records the rank of each visited POI under each kind of query, by split."""

    def __init__(self, replay: Replay, seed: int) -> None:
        self.queries = QueryService(replay.settings, replay.partitions.__getitem__, replay.recommender)
        self.ranks: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.visited_pois: dict[str, set[str]] = defaultdict(set)
        self.latest_rankings: dict[str, list[str]] = {}
        self._catalog = replay.recommender.catalog
        self._visit_counts = Counter[str]()
        self._random = np.random.default_rng(seed)

    def evaluate_visit(self, visit: Visit, split: str) -> None:
        if visit.user not in self.visited_pois:
            self._evaluate_unknown_user(visit)
        elif split != "training":
            self._record_rank(split, "next visit", visit, self.latest_rankings.get(visit.user, []))
            if visit.poi not in self.visited_pois[visit.user] and self._is_public(visit.poi):
                self._evaluate_position(visit, split)
        self.visited_pois[visit.user].add(visit.poi)
        self._visit_counts[visit.poi] += 1

    def _evaluate_unknown_user(self, visit: Visit) -> None:
        if popular_pois := [poi for poi, _ in self._visit_counts.most_common(100) if self._is_public(poi)]:
            self._record_rank("all", "first check-in: site-wide visit counts", visit, popular_pois)
            self._record_query("all", "first check-in: no context", visit, QueryOptions())
            self._record_query("all", "first check-in: at", visit, QueryOptions(at=visit.time))
            if position := self._draw_position(visit):
                options = QueryOptions(at=visit.time, position=position)
                self._record_query("all", "first check-in: at, position", visit, options)

    def _evaluate_position(self, visit: Visit, split: str) -> None:
        if not (position := self._draw_position(visit)):
            return
        catalog = self._catalog
        pois, rows = catalog.arrays.pois[: len(catalog.poi_ids)], np.arange(len(catalog.poi_ids))
        scores = pois["public"] * pois["visitor_count"] / (100 + 1000 * compute_distances_km(catalog, rows, position))
        scores[catalog.find_rows(map(hash_id, self.visited_pois[visit.user]))] = 0
        ranking = [catalog.poi_ids.get_id(row) for row in np.argsort(-scores)[:10]]
        self._record_rank(split, "first visit: visitors / (100 + meters)", visit, ranking)
        self._record_query(split, "first visit: new, position", visit, QueryOptions(new=True, position=position))

    def _draw_position(self, visit: Visit) -> tuple[float, float] | None:
        """Return a position drawn uniformly from the disc of `FIX_RADIUS_METERS` around `visit`."""
        if visit.lat is None or visit.lon is None:
            return None
        degrees = FIX_RADIUS_METERS * math.sqrt(self._random.random()) / METERS_PER_DEGREE
        angle = 2 * math.pi * self._random.random()
        lon_degrees = degrees / math.cos(math.radians(visit.lat))
        return visit.lat + degrees * math.sin(angle), visit.lon + lon_degrees * math.cos(angle)

    def _is_public(self, poi: str) -> bool:
        description = self._catalog.get_description(hash_id(poi))
        return bool(description and description.rule.is_public)

    def _record_query(self, split: str, name: str, visit: Visit, options: QueryOptions) -> None:
        ranking = [scored["poi"] for scored in self.queries.get_recommendation(visit.user, options)["pois"]]
        self._record_rank(split, name, visit, ranking)

    def _record_rank(self, split: str, name: str, visit: Visit, ranking: list[str]) -> None:
        self.ranks[split, name].append(ranking.index(visit.poi) + 1 if visit.poi in ranking else math.inf)


def declare_public_pois(visits: Iterable[Visit]) -> list[Event]:
    """Return a `poi` event with `visibility: public` for each POI to which no visit gives a private category."""
    private_categories, first_visits, private_pois = PrivateCategories(), dict[str, Visit](), set()
    for visit in visits:
        first_visits.setdefault(visit.poi, visit)
        if private_categories.has_private_name(visit.poi_categories):
            private_pois.add(visit.poi)
    return [
        PoiMetadataEvent(poi, poi_categories=visit.poi_categories, lat=visit.lat, lon=visit.lon, visibility="public")
        for poi, visit in first_visits.items()
        if poi not in private_pois
    ]


def print_query_costs(evaluator: ContextEvaluator, poi_ids: list[str]) -> None:
    """Print the least CPU time per query over five interleaved passes."""
    queries, users = evaluator.queries, list(evaluator.visited_pois)[:TIMED_USER_COUNT]
    calls: dict[str, Callable[[str], object]] = {
        "recommendation": queries.get_recommendation,
        f"rank {len(poi_ids)} POIs": lambda user: queries.rank_pois(user, poi_ids),
        "new": lambda user: queries.get_recommendation(user, QueryOptions(new=True)),
        "explain": lambda user: queries.get_recommendation(user, QueryOptions(explain=True)),
    }
    seconds = dict.fromkeys(calls, math.inf)
    for name, call in list(calls.items()) * 5:
        start_seconds = time.thread_time()
        for user in users:
            call(user)
        seconds[name] = min(seconds[name], (time.thread_time() - start_seconds) / len(users))
    print("\n| Query | µs | Against a recommendation |\n|---|---|---|")
    for name, query_seconds in seconds.items():
        print(f"| {name} | {query_seconds * 1e6:.0f} | {query_seconds / seconds['recommendation']:.2f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory with CITY.csv.gz; without it the city is simulated")
    parser.add_argument("--city", default="nyc")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--text-encoder", help="as for `trailcast replay`")
    parser.add_argument("--declare-public", action="store_true", help="first declare every POI public but homes")
    args = parser.parse_args()
    label, events = load_city_events(args.data, args.city)
    if args.declare_public:
        events = declare_public_pois(event for event in events if isinstance(event, Visit)) + events
    encoder_settings = {"text_encoder": args.text_encoder} if args.text_encoder else {}
    replay = Replay(build_settings({"seed": args.seed, **encoder_settings}))
    evaluator = ContextEvaluator(replay, args.seed)
    visit_count, visit_index = sum(isinstance(event, Visit) for event in events), 0
    for event in events:
        if isinstance(event, Visit):
            evaluator.evaluate_visit(event, SPLITS[len(SPLITS) * visit_index // visit_count])
            visit_index += 1
        for recommendation in replay.process_event(event).recommendations:
            evaluator.latest_rankings[recommendation.user] = [scored.poi for scored in recommendation.pois]
    print(f"| {label} | Rows | Targets | Acc@1 | Acc@10 |\n|---|---|---|---|---|")
    for (split, name), ranks in sorted(evaluator.ranks.items()):
        acc_at_1, acc_at_10 = (np.mean(np.array(ranks) <= k) for k in (1, 10))
        print(f"| {name} | {split} | {len(ranks):,} | {acc_at_1:.4f} | {acc_at_10:.4f} |")
    catalog = replay.recommender.catalog
    public_rows = np.flatnonzero(catalog.arrays.pois["public"])
    print_query_costs(
        evaluator, [catalog.poi_ids.get_id(row) for row in np.random.default_rng(0).permutation(public_rows)[:100]]
    )


if __name__ == "__main__":
    main()
