"""One replay of the accuracy benchmark, and its result for each target."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import cast

import numpy as np
from msgspec.structs import astuple

from benchmarks import accuracy_targets as targets
from benchmarks.accuracy_targets import DEPTH, MISS, Dataset, find_rank
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.visit_records import decode_visits
from trailcast.learners.serving.query import Query
from trailcast.learners.settings import ModelComponent
from trailcast.ops.settings import build_settings
from trailcast.stream.intake import route_event
from trailcast.stream.offline.replay import Replay, attach_next_visit_times
from trailcast.stream.schema.events import Visit
from trailcast.stream.schema.outputs import Recommendation
from trailcast.stream.serving.queries import QueryService
from trailcast.stream.serving.query_options import QueryOptions
from trailcast.stream.settings import Settings
from trailcast.stream.stays.departures import split_departures

Columns = dict[str, np.ndarray]
COLD_START_ROW_COUNT = 5000
DISCOVERY_CITIES = ("nyc", "gowalla-california")
_SAMPLED_NEGATIVE_COUNT = 100


@dataclass(frozen=True)
class Trial:
    """A city and what differs from the default settings. A cold start replays and scores only the first rows."""

    city: str
    seed: int = 0
    known_time: bool = False
    is_cold_start: bool = False
    is_untrained: bool = False
    ablate: tuple[ModelComponent, ...] = ()

    @property
    def name(self) -> str:
        changes = [name for name, value in vars(self).items() if value is True] + [f"no-{part}" for part in self.ablate]
        return "_".join([self.city, f"seed{self.seed}", *changes])

    def build_settings(self) -> Settings:
        return build_settings({"top": DEPTH, "seed": self.seed, "ablate": self.ablate})


def get_history(replay: Replay, visit: Visit) -> bytes:
    """Return the current history of the user of `visit`."""
    user = replay.partitions[route_event(visit, len(replay.partitions))].get_user(visit.user)
    assert user is not None
    return user.history


def replay_visits(
    replay: Replay,
    visits: list[Visit],
    probe_ids: Container[str],
    probe: Callable[[Visit], None],
    known_time: bool = False,
) -> Iterator[Recommendation]:
    """Yield the recommendations after `visits`. After each of `probe_ids`, end the batch and call `probe`."""
    events, start = list(split_departures(visits)), 0
    timed_events = list(attach_next_visit_times(events)) if known_time else [(event, None) for event in events]
    for stop, event in enumerate(events, 1):
        is_probed = isinstance(event, Visit) and event.id in probe_ids
        if is_probed or stop == len(events):
            for outputs in replay.process_events(timed_events[start:stop]):
                yield from outputs.recommendations
            start = stop
        if is_probed:
            probe(cast(Visit, event))


def run_trial(trial: Trial, dataset: Dataset) -> Columns:
    """Replay `dataset`, and return the results of its targets."""
    if trial.is_cold_start:
        visits = dataset.visits[:COLD_START_ROW_COUNT]
        dataset = Dataset(visits, {visit.id for visit in visits})
    transitions = [
        (previous, visit, is_target) for previous, visit, is_target in dataset.iterate_transitions() if previous
    ]
    last_transitions = {visit.user: (previous.id, visit) for previous, visit, _ in transitions}
    has_queries = trial.city in DISCOVERY_CITIES and not trial.is_cold_start
    last_visits = dict(last_transitions.values()) if has_queries else {}
    discovery_targets = targets.iterate_discovery_targets(dataset) if has_queries else ()
    first_visits = {previous.id: (visit, baseline_rank) for previous, visit, baseline_rank in discovery_targets}
    replay = Replay(trial.build_settings(), 0 if trial.is_untrained else dataset.freeze_at)
    queries = QueryService(replay.settings, replay.partitions.__getitem__, replay.recommender)
    discovery_rows, sampled_ranks, rng = [], [], np.random.default_rng(trial.seed)

    def run_queries(visit: Visit) -> None:
        if visit.id in first_visits:
            target, baseline_rank = first_visits[visit.id]
            pois = queries.get_recommendation(visit.user, QueryOptions(new=True))["pois"]
            rank = find_rank(target.poi, [scored["poi"] for scored in pois])
            discovery_rows.append((hash_id(visit.user), rank, baseline_rank))
        if visit.id in last_visits:
            sampled_ranks.append(_compute_sampled_rank(replay, visit, hash_id(last_visits[visit.id].poi), rng))

    scored_ids = dataset.target_ids | {previous.id for previous, _, is_target in transitions if is_target}
    on_arrival, latest = dict[str, Recommendation](), dict[str, Recommendation]()
    for result in replay_visits(replay, dataset.visits, {*first_visits, *last_visits}, run_queries, trial.known_time):
        if result.after in scored_ids:
            on_arrival.setdefault(result.after, result)
            latest[result.after] = result
    pairs = [(latest.get(previous.id), visit) for previous, visit, is_target in transitions if is_target]
    discovery_columns = np.array(discovery_rows, np.int64).reshape(-1, 3).T
    return _score_next_visits(dataset, pairs) | {
        **dict(zip(("discovery user", "discovery rank", "discovery baseline rank"), discovery_columns, strict=True)),
        "sampled rank": np.array(sampled_ranks),
        "next visit": _score_durations(dataset, on_arrival, is_stay=False),
        "departure": _score_durations(dataset, on_arrival, is_stay=True),
    }


def _find_visit_rank(visit: Visit, result: Recommendation | None) -> int:
    return find_rank(visit.poi, [scored.poi for scored in result.pois] if result else [])


def _score_next_visits(dataset: Dataset, pairs: list[tuple[Recommendation | None, Visit]]) -> Columns:
    """Return columns with one value for each pair of a recommendation and the visit that followed it."""
    columns = {
        "user": np.array([hash_id(visit.user) for _, visit in pairs]),
        "rank": np.array([_find_visit_rank(visit, result) for result, visit in pairs]),
        "baseline rank": np.array(targets.rank_by_visit_counts(dataset)),
        "confidence": np.array([result.pois[0].score if result and result.pois else 0 for result, _ in pairs]),
    }
    for field in ("poi_categories", "app_categories"):
        hits = [
            any(scored.category in getattr(visit, field) for scored in getattr(result, field, [])[:1])
            for result, visit in pairs
        ]
        counter_hits = np.array(targets.score_category_counts(dataset, field), float)
        columns[field] = np.stack([hits, counter_hits], axis=1)[~np.isnan(counter_hits)]
    return columns


def _score_durations(dataset: Dataset, on_arrival: dict[str, Recommendation], is_stay: bool) -> np.ndarray:
    """Return the errors on ln(1 + minutes), as [target, served or the user's own, quantile]."""
    errors = []
    for origin, seconds, own_quantiles in targets.iterate_durations(dataset, is_stay):
        served = getattr(on_arrival.get(origin.id), "departure_in" if is_stay else "next_visit_in", None)
        quantiles = np.array([astuple(served) if served else (0, 0, 0), own_quantiles])
        errors.append(np.log1p(seconds / 60) - np.log1p(quantiles / 60))
    return np.array(errors)


def _compute_sampled_rank(replay: Replay, visit: Visit, target_key: int, rng: np.random.Generator) -> int:
    """Return the rank in the REVAMP paper's protocol: against POIs drawn from those that the user has not visited."""
    scorer, history = replay.recommender.scorer, get_history(replay, visit)
    if target_key not in scorer.catalog:
        return MISS
    unvisited_keys = np.setdiff1d(scorer.catalog.arrays.keys, [0, target_key, *decode_visits(history)["poi"]])
    keys = [target_key, *rng.permutation(unvisited_keys)[:_SAMPLED_NEGATIVE_COUNT].tolist()]
    probabilities = scorer.compute_poi_probabilities(Query(hash_id(visit.user), history), keys)
    return int((probabilities >= probabilities[0]).sum())


class TrialCache:
    """Runs each trial once, and keeps its columns in `output_directory`, so that an interrupted run resumes."""

    def __init__(self, data: Path | None, output_directory: Path, seed_count: int) -> None:
        self._data, self._seed_count = data, seed_count
        self._output_directory = output_directory / ("real" if data else "simulated")
        self._load_dataset = lru_cache(maxsize=1)(targets.load_dataset)

    def load_runs(self, trial: Trial) -> list[Columns]:
        """Return the columns of `trial` for each seed."""
        return [self.load_run(replace(trial, seed=seed)) for seed in range(self._seed_count)]

    def load_run(self, trial: Trial) -> Columns:
        path = self._output_directory / f"{trial.name}.npz"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, allow_pickle=False, **run_trial(trial, self._load_dataset(trial.city, self._data)))
        return dict(np.load(path))
