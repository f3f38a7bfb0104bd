"""A LightGBM LambdaRank baseline on count features, trained once where the training rows end.

It ranks Trailcast's candidates, so it has the same retrieval and the same rule for private POIs.
"""

import argparse
from collections import deque
from pathlib import Path

import lightgbm
import numpy as np

from benchmarks.accuracy import METRICS, format_metrics
from benchmarks.accuracy_targets import MISS, PUBLISHED_SPLITS, Dataset, load_dataset
from benchmarks.accuracy_trials import get_history, replay_visits
from benchmarks.markdown import print_table
from trailcast.learners.core.keys import hash_id
from trailcast.learners.ranking.features import Context, Feature
from trailcast.ops.settings import build_settings
from trailcast.stream.offline.replay import Replay
from trailcast.stream.schema.events import Visit

FEATURES = [
    Feature.VISITS,
    Feature.VISITS_WEEK,
    Feature.VISITS_MONTH,
    Feature.VISITS_TODAY,
    Feature.VISITS_FRACTION,
    Feature.HOURS_SINCE,
    Feature.VISITS_SINCE,
    Feature.AFTER_CURRENT,
    Feature.AFTER_CURRENT_FRACTION,
    Feature.AFTER_CATEGORY,
    Feature.AFTER_HOUR,
    Feature.IN_NEXT_HOURS,
    Feature.CATEGORY_FRACTION,
    Feature.VISITORS,
    Feature.GLOBAL_SLOW_DECAYED_VISITS,
    Feature.GLOBAL_NEXT_HOURS_FRACTION,
    Feature.GLOBAL_AFTER_CURRENT_FRACTION,
    Feature.KM_FROM_CURRENT,
    Feature.IS_CURRENT,
]
CONTEXT = [Context.VISITS, Context.POIS, Context.LAST_GAP, Context.HOUR_SINE, Context.HOUR_COSINE, Context.WEEKEND]
TRAINING_VISIT_COUNT = 40_000
NEGATIVE_FRACTION = 0.3
PARAMETERS = {"objective": "lambdarank", "learning_rate": 0.07, "min_data_in_leaf": 100, "verbose": -1}
TREE_COUNT = 150
Group = tuple[np.ndarray, np.ndarray]
"""The features of one query's candidates, and whether each is the visited POI."""


def collect_groups(dataset: Dataset, visit_ids: set[str]) -> dict[str, Group]:
    """Return the group of each of `visit_ids` that has a previous visit, as the features stood after that one."""
    transitions = dataset.iterate_transitions()
    next_visits = {previous.id: visit for previous, visit, _ in transitions if previous and visit.id in visit_ids}
    replay, groups = Replay(build_settings({"ablate": ["revamp", "location-trails"]}), freeze_at=0), {}

    def add_group(visit: Visit) -> None:
        features, target = replay.recommender.scorer.compute_features(get_history(replay, visit)), next_visits[visit.id]
        context = features.context[:, CONTEXT].repeat(len(features.rows), axis=0)
        labels = replay.recommender.catalog.arrays.keys[features.rows] == hash_id(target.poi)
        groups[target.id] = np.hstack([features.codes[:-1, FEATURES], context]), labels

    deque(replay_visits(replay, dataset.visits, next_visits, add_group), maxlen=0)
    return groups


def train_ranker(groups: list[Group]) -> lightgbm.Booster:
    """Train on the `groups` that contain their target, with a uniform sample of the other candidates."""
    rng, samples = np.random.default_rng(0), []
    for features, labels in groups:
        if labels.any():
            is_kept = labels | (rng.random(len(labels)) < NEGATIVE_FRACTION)
            samples.append((features[is_kept], labels[is_kept]))
    all_features, all_labels = (np.concatenate(column).astype(np.float32) for column in zip(*samples, strict=True))
    dataset = lightgbm.Dataset(all_features, all_labels, group=[len(labels) for _, labels in samples])
    return lightgbm.train(PARAMETERS, dataset, TREE_COUNT)


def build_row(city: str, data: Path | None) -> list[str]:
    visits, target_ids, freeze_at = dataset = load_dataset(city, data)
    end_ms = freeze_at or visits[4 * len(visits) // 5 - 1].timestamp_ms
    training_visits = [visit for visit in visits if visit.timestamp_ms <= end_ms and visit.id not in target_ids]
    groups = collect_groups(dataset, target_ids | {visit.id for visit in training_visits[-TRAINING_VISIT_COUNT:]})
    ranker, ranks = train_ranker([group for visit_id, group in groups.items() if visit_id not in target_ids]), []
    for features, labels in (groups[visit_id] for visit_id in target_ids & groups.keys()):
        order = np.argsort(-np.asarray(ranker.predict(features)), kind="stable")
        ranks.append(labels[order].argmax() + 1 if labels.any() else MISS)
    return [f"`{city}`" if data else "simulated", f"{len(ranks):,}", *format_metrics([np.array(ranks)])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory with CITY.csv.gz; without it the city is simulated")
    parser.add_argument("--cities", nargs="+", default=PUBLISHED_SPLITS)
    args = parser.parse_args()
    cities = args.cities if args.data else args.cities[:1]
    print_table([["LightGBM LambdaRank", "Targets", *METRICS], *(build_row(city, args.data) for city in cities)])


if __name__ == "__main__":
    main()
