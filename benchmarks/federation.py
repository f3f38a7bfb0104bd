"""A city's users split over sites: alone, federated, pooled, and federated with dropouts or a faulty site."""

import argparse
from collections import Counter, defaultdict
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score
from sklearn.preprocessing import normalize

from benchmarks.cities import load_city_events
from benchmarks.sites import Federation
from trailcast.fed_agg.federation.agreement import DirectoryEntry
from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.weights import Weights
from trailcast.learners.revamp.parameters import get_trail_vectors
from trailcast.ops.settings import build_settings
from trailcast.stream.offline.replay import MAX_BATCH_DURATION_MS, Replay
from trailcast.stream.schema.events import PoiMetadataEvent, Visit
from trailcast.stream.settings import Settings

CLASS_SIZES = range(50, 601)
RUNS = ("alone", "federated", "pooled", "dropouts", "noise")
DROPOUT_PROBABILITY = 0.1
Metrics = dict[str, Any]


def get_site_index(user: str, site_count: int) -> int:
    """Assigned by a hash of the id. Its low bits choose the shard, so these are others."""
    return (hash_id(user) >> 20) % site_count


def recommend_after_visits(
    visits: list[Visit], replays: list[Replay], federation: Federation | None
) -> dict[tuple[str, str | None], list[str]]:
    """Feed each site its visits by the hour, as `replay` does, and return the POIs served after each user's visit."""
    served = {}
    for _, hour_visits in groupby(visits, lambda visit: visit.timestamp_ms // MAX_BATCH_DURATION_MS):
        visits_by_replay = defaultdict(list)
        for visit in hour_visits:
            if federation and not visits_by_replay:
                federation.advance_clock(visit.timestamp_ms / 1000)
            visits_by_replay[replays[get_site_index(visit.user, len(replays))]].append((visit, None))
        for replay, timed_visits in visits_by_replay.items():
            for outputs in replay.process_events(timed_visits):
                for recommendation in outputs.recommendations:
                    served[recommendation.user, recommendation.after] = [scored.poi for scored in recommendation.pois]
    return served


def rank_visits(visits: list[Visit], served: dict[tuple[str, str | None], list[str]]) -> np.ndarray:
    """Return the relative position, first-visit flag and rank of each visit that is not its user's first."""
    previous_ids: dict[str, str | None] = {}
    seen: set[tuple[str, str]] = set()
    rows = []
    for index, visit in enumerate(visits):
        if visit.user in previous_ids:
            pois = served[visit.user, previous_ids[visit.user]]
            rank = pois.index(visit.poi) + 1 if visit.poi in pois else np.inf
            rows.append((index / len(visits), (visit.user, visit.poi) not in seen, rank))
        seen.add((visit.user, visit.poi))
        previous_ids[visit.user] = visit.id
    return np.array(rows)


def compute_embedding_f1(
    visits: list[Visit], site: int, site_count: int, weights: Weights, settings: Settings
) -> float:
    """Micro-F1 of predicting the category from the vector, over the POIs that this site's users went to."""
    labels = {visit.poi: visit.poi_categories[0] for visit in visits if visit.poi_categories}
    sizes = Counter(labels.values())
    own = {visit.poi for visit in visits if get_site_index(visit.user, site_count) == site}
    own_sizes = Counter(labels[poi] for poi in own & labels.keys())
    # A stratified split needs two POIs of each class.
    pois = sorted(
        poi for poi in own & labels.keys() if sizes[labels[poi]] in CLASS_SIZES and own_sizes[labels[poi]] > 1
    )
    vectors = get_trail_vectors(
        weights, np.array([hash_id(poi) for poi in pois]), settings.embedding, settings.random.seed
    )
    splits = StratifiedShuffleSplit(20, test_size=0.5, random_state=0)
    classifier = LogisticRegression(C=3, max_iter=500)
    return cross_val_score(classifier, normalize(vectors), [labels[poi] for poi in pois], cv=splits).mean()


def list_directory_pois(visits: list[Visit], settings: Settings) -> list[PoiMetadataEvent]:
    """Return a `poi` event, with the first visit's categories and position, for each POI without a private category."""
    has_private_name = PrivateCategories(settings.privacy.private_categories).has_private_name
    first_visits = {visit.poi: visit for visit in reversed(visits)}
    return [
        PoiMetadataEvent(poi, poi_categories=visit.poi_categories, lat=visit.lat, lon=visit.lon)
        for poi, visit in sorted(first_visits.items())
        if not has_private_name(visit.poi_categories)
    ]


def run_scenario(name: str, visits: list[Visit], settings: Settings, site_count: int) -> Metrics:
    pois, federation = list_directory_pois(visits, settings), None
    if name in ("alone", "pooled"):
        replays = [Replay(settings)] * site_count if name == "pooled" else [Replay(settings) for _ in range(site_count)]
    else:
        entries = [DirectoryEntry(poi.poi, poi.poi_categories) for poi in pois]
        federation = Federation(site_count, settings, entries, DROPOUT_PROBABILITY * (name == "dropouts"))
        federation.members[-1].learns_noise = name == "noise"
        replays = [member.replay for member in federation.members]
    for replay, poi in product(dict.fromkeys(replays), pois):
        replay.process_event(poi)
    progress, is_first, rank = rank_visits(visits, recommend_after_visits(visits, replays, federation)).T
    weights = [replay.aggregator.served.weights for replay in replays]
    f1_scores = [compute_embedding_f1(visits, n, site_count, weights[n], settings) for n in range(site_count)]
    metrics = {
        "F1": np.mean(f1_scores),
        **({"F1 at sites without noise": np.mean(f1_scores[:-1])} if name == "noise" else {}),
        "first Acc@10": np.mean(rank[(is_first == 1) & (progress >= 0.2)] <= 10),
        "Acc@1": np.mean(rank[progress >= 0.8] == 1),
        "Acc@10": np.mean(rank[progress >= 0.8] <= 10),
    }
    return {key: round(float(value), 4) for key, value in metrics.items()} | (
        federation.get_statistics() if federation else {}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory of cities; without it, a simulated city")
    parser.add_argument("--city", default="nyc")
    parser.add_argument("--sites", type=int, default=5)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="values of the `seed` setting")
    args = parser.parse_args()
    label, events = load_city_events(args.data, args.city)
    visits = [event for event in events if isinstance(event, Visit)]
    print(f"{label}, {len(visits):,} visits, {args.sites} sites\n\n| Run | Seed | Results |\n|---|---|---|")
    for name, seed in product(args.runs, args.seeds):
        metrics = run_scenario(name, visits, build_settings({"text_encoder": "none", "seed": seed}), args.sites)
        print(f"| {name} | {seed} | {', '.join(f'{key} {value}' for key, value in metrics.items())} |", flush=True)


if __name__ == "__main__":
    main()
