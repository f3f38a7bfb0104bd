"""The visits that the accuracy benchmarks predict, and the baselines that need no training."""

import csv
import gzip
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.cities import load_city_events
from trailcast.stream.schema.events import Visit
from trailcast.stream.simulator import City, simulate_events

DEPTH = 20
MISS = 10**6
PUBLISHED_SPLITS = ("nyc-exact", "tky-sthgcn")
QUANTILE_LEVELS = np.array([0.1, 0.5, 0.9])
_MIN_VISITORS = 5
_HOME_PREFIXES = ("home", "house", "apartment", "residen")
_METERS_PER_DEGREE = 111_195
_DURATION_WINDOW, _MIN_POI_DURATIONS = 30, 5
_SIMULATED = {"users": 200, "days": 42, "seed": 1, "app_events": False}
APP_CITIES = {
    "no-apps": City(**_SIMULATED, apps_per_visit=0),
    "linked-apps": City(**_SIMULATED, app_link=True),
    "unlinked-apps": City(**_SIMULATED, app_link=False),
}


class Dataset(NamedTuple):
    """A city's visits, the ids of those that are scored, and the time at which training stops."""

    visits: list[Visit]
    target_ids: set[str]
    freeze_at: int | None = None

    def iterate_transitions(self) -> Iterator[tuple[Visit | None, Visit, bool]]:
        """Yield each visit between its user's previous one and whether it is a target. A first visit is none."""
        latest_visits: dict[str, Visit] = {}
        for visit in self.visits:
            previous = latest_visits.get(visit.user)
            yield previous, visit, previous is not None and visit.id in self.target_ids
            latest_visits[visit.user] = visit


def load_dataset(city: str, data: Path | None) -> Dataset:
    """Return the published split of `city`, or else one whose targets are the last fifth."""
    events = chain(*simulate_events(APP_CITIES[city])) if city in APP_CITIES else load_city_events(data, city)[1]
    visits = [event for event in events if isinstance(event, Visit)]
    if data is None or city not in PUBLISHED_SPLITS:
        return Dataset(visits, {visit.id for visit in visits[math.ceil(0.8 * len(visits)) :]})
    with gzip.open(data / f"{city}.csv.gz", "rt", encoding="utf-8") as file:
        rows = [(row["id"], row["split"], row["target"]) for row in csv.DictReader(file)]
    training_ids = {visit_id for visit_id, split, _ in rows if split == "train"}
    target_ids = {visit_id for visit_id, split, is_target in rows if (split, is_target) == ("test", "1")}
    return Dataset(visits, target_ids, max(visit.timestamp_ms for visit in visits if visit.id in training_ids))


def find_rank(poi: str, ranking: list[str]) -> int:
    return ranking.index(poi) + 1 if poi in ranking else MISS


def rank_by_visit_counts(dataset: Dataset) -> list[int]:
    """Return each target's rank among its user's most visited POIs. Ties go to the latest."""
    counts_by_user, ranks = defaultdict[str, dict[str, int]](dict), []
    for _, visit, is_target in dataset.iterate_transitions():
        counts = counts_by_user[visit.user]
        if is_target:
            ranks.append(find_rank(visit.poi, sorted(counts, key=counts.__getitem__)[::-1][:DEPTH]))
        counts[visit.poi] = counts.pop(visit.poi, 0) + 1
    return ranks


def iterate_discovery_targets(dataset: Dataset) -> Iterator[tuple[Visit, Visit, int]]:
    """Yield the previous visit, the target and its rank by visitors / (100 + meters), for each discovery target.

    That is a user's first visit to a POI with at least `_MIN_VISITORS` earlier visitors and no home category.
    """
    indices = {poi: index for index, poi in enumerate(dict.fromkeys(visit.poi for visit in dataset.visits))}
    visitor_counts, is_home = np.zeros(len(indices)), np.zeros(len(indices), bool)
    coordinates, visited_indices = np.full((len(indices), 2), np.nan), defaultdict[str, set[int]](set)
    for previous, visit, is_target in dataset.iterate_transitions():
        index, visited = indices[visit.poi], visited_indices[visit.user]
        is_eligible = index not in visited and visitor_counts[index] >= _MIN_VISITORS and not is_home[index]
        if previous and is_target and is_eligible:
            origin = coordinates[indices[previous.poi]]
            offsets = (coordinates - origin) * (1, math.cos(math.radians(origin[0])))
            meters = np.nan_to_num(np.hypot(*offsets.T) * _METERS_PER_DEGREE, nan=1e7)
            scores = visitor_counts / (100 + meters) * (visitor_counts >= _MIN_VISITORS) * ~is_home
            scores[list(visited)] = 0
            yield previous, visit, int((scores >= scores[index]).sum())
        visitor_counts[index] += index not in visited
        is_home[index] |= any(name.casefold().startswith(_HOME_PREFIXES) for name in visit.poi_categories)
        coordinates[index] = visit.lat, visit.lon
        visited.add(index)


def iterate_durations(dataset: Dataset, is_stay: bool) -> Iterator[tuple[Visit, float, np.ndarray]]:
    """Yield the visit after which a duration is predicted, its seconds, and the quantiles of the user's latest ones.

    It is the length of the stay or else the gap to the next visit. Stays use those at the same POI if there are enough.
    """
    user_durations, poi_durations = defaultdict[str, list[float]](list), defaultdict[tuple[str, str], list[float]](list)
    for previous, visit, _ in dataset.iterate_transitions():
        origin, end_ms = (visit, visit.end_ms) if is_stay else (previous, visit.timestamp_ms)
        if origin is None or end_ms is None:
            continue
        seconds = (end_ms - origin.timestamp_ms) / 1000
        own, at_poi = user_durations[visit.user], poi_durations[visit.user, origin.poi]
        samples = (at_poi if is_stay and len(at_poi) >= _MIN_POI_DURATIONS else own)[-_DURATION_WINDOW:]
        if samples and visit.id in dataset.target_ids:
            yield origin, seconds, np.quantile(samples, QUANTILE_LEVELS, method="inverted_cdf")
        own.append(seconds)
        at_poi.append(seconds)


def score_category_counts(dataset: Dataset, field: str) -> list[float]:
    """Return whether each target has its user's most frequent name in `field`, or NaN if it has no names."""
    counts_by_user, hits = defaultdict[str, Counter[str]](Counter), []
    for _, visit, is_target in dataset.iterate_transitions():
        names, counts = getattr(visit, field), counts_by_user[visit.user]
        if is_target:
            hits.append(any(name in names for name, _ in counts.most_common(1)) if names else np.nan)
        counts.update(names)
    return hits
