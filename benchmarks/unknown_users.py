"""Accuracy of the list for a user with no history, against site-wide visit counts.

A file has few first check-ins, and most are at its start. So a quarter of the users are left out of the replay, and
each of their check-ins is scored as if it were a first one. Each user has the same weight.
"""

import argparse
from collections import Counter, defaultdict
from itertools import compress
from pathlib import Path

import numpy as np

from benchmarks.cities import load_city_events
from benchmarks.markdown import print_table
from trailcast.learners.core.keys import hash_id
from trailcast.learners.serving.query import ANONYMOUS_USER, Query
from trailcast.ops.settings import build_settings
from trailcast.stream.intake import route_event
from trailcast.stream.offline.replay import Replay
from trailcast.stream.schema.event_batches import EventBatch
from trailcast.stream.schema.events import Visit
from trailcast.stream.state.pois.poi_statistics import apply_poi_row

FOLD_COUNT, BLOCK_VISIT_COUNT, TOP_K = 4, 1000, 10
FIFTHS = {"validation": 3, "test": 4}


def score_fold(visits: list[Visit], fold: int, fifth: int) -> dict[str, list[tuple[bool, bool, bool]]]:
    """Return, by left-out user, whether the baseline, the list, and the list with `at` had each visited POI."""
    replay, visit_counts, hits = Replay(build_settings({"text_encoder": "none"})), Counter[str](), defaultdict(list)
    catalog, scorer = replay.recommender.catalog, replay.recommender.scorer
    for start in range(0, len(visits) * (fifth + 1) // 5, BLOCK_VISIT_COUNT):
        block = visits[start : min(start + BLOCK_VISIT_COUNT, len(visits) * (fifth + 1) // 5)]
        if start >= len(visits) * fifth // 5:
            catalog.refresh_decayed_counts()
            pois = [poi for poi, _ in visit_counts.most_common(100)]
            popular_pois = list(compress(pois, catalog.get_public_mask(np.array(list(map(hash_id, pois))))))[:TOP_K]
            for visit in (visit for visit in block if hash_id(visit.user) % FOLD_COUNT == fold):
                times = None, (visit.timestamp_ms // 1000, visit.utc_offset_seconds)
                plain, timed = (dict(scorer.rank_query(Query(ANONYMOUS_USER, b"", at), TOP_K).pois) for at in times)
                hits[visit.user].append((visit.poi in popular_pois, visit.poi in plain, visit.poi in timed))
        block = [visit for visit in block if hash_id(visit.user) % FOLD_COUNT != fold]
        visit_counts.update(visit.poi for visit in block)
        count_visits(replay, block)
    return hits


def count_visits(replay: Replay, visits: list[Visit]) -> None:
    """Add `visits` to the state and the catalog of `replay`, without ranking or training."""
    for index, partition in enumerate(replay.partitions):
        batch = EventBatch([visit for visit in visits if route_event(visit, len(replay.partitions)) == index])
        partition.apply_batch(batch, partition.cursor.offset + 1, visits[-1].timestamp_ms)
        partition.take_effects()
        changes = partition.take_changes()
        replay.stores[index].write_rows(changes.get_rows())
        for key, row in changes.poi_rows:
            apply_poi_row(replay.recommender.catalog, index, key, row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory with CITY.csv.gz; without it the city is simulated")
    parser.add_argument("--cities", nargs="+", default=["nyc", "gowalla-california"])
    parser.add_argument("--split", choices=FIFTHS, default="test")
    args = parser.parse_args()
    rows = [["City", "Users", "Site-wide visit counts", "No context", "`at`", "Gain of `at`, with 95% interval"]]
    for city in args.cities:
        label, events = load_city_events(args.data, city)
        visits = [event for event in events if isinstance(event, Visit)]
        folds = (score_fold(visits, fold, FIFTHS[args.split]) for fold in range(FOLD_COUNT))
        accuracies = np.array([np.mean(user_hits, axis=0) for hits in folds for user_hits in hits.values()])
        gains = accuracies[:, 2] - accuracies[:, 0]
        interval = f"{gains.mean():+.4f} ± {1.96 * gains.std() / np.sqrt(len(gains)):.4f}"
        rows.append([label, f"{len(gains):,}", *(f"{mean:.4f}" for mean in accuracies.mean(axis=0)), interval])
    print_table(rows)


if __name__ == "__main__":
    main()
