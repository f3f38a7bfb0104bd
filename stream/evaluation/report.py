"""Accuracy of a replay's recommendations against two count-based baselines: the content of `report.json`.

Every visit after a user's first is scored against that user's latest recommendation. The headline metrics cover the
last 20% of the visits, so that they exclude the model's initial training.
"""

import itertools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from enum import IntEnum
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.ranking.replay_baselines import compute_baseline_ranks
from trailcast.stream.evaluation.ranking_metrics import (
    CUTOFFS,
    MAX_RANK,
    MISS_RANK,
    SERVED_RANKER,
    compare_rankers,
    compute_margin,
    compute_ranking_metrics,
    round_metric,
)
from trailcast.stream.evaluation.report_sections import DiscoveryScores, TimingScores, get_time_prediction
from trailcast.stream.schema.events import Visit
from trailcast.stream.schema.outputs import Recommendation, ScoredCategory

T = TypeVar("T")

FORMAT_VERSION = 1
# Keys of the baselines in `report.json`.
FREQUENCY_RANKER = "visit counter"
MARKOV_RANKER = "counter + Markov"

_WARM_UP_FRACTION = 0.8
_MAX_TIMELINE_POINTS = 40
_MIN_TARGETS_PER_TIMELINE_POINT = 100
_CALIBRATION_BIN_COUNT = 10


class _VisitType(IntEnum):
    IMMEDIATE_REPEAT = 0
    RETURN = 1
    FIRST_VISIT = 2


_VISIT_TYPE_KEYS = {
    _VisitType.IMMEDIATE_REPEAT: "immediate repeats",
    _VisitType.RETURN: "other returns",
    _VisitType.FIRST_VISIT: "first visits",
}


class _Scores(NamedTuple, Generic[T]):
    """The scores of one visit (floats) or of many (arrays). A category hit is NaN if the visit has no category."""

    visit_index: T
    user_index: T
    timestamp_ms: T
    model_version: T
    visit_type: T
    served_rank: T
    frequency_rank: T
    markov_rank: T
    top_score: T
    poi_category_hit: T
    poi_category_baseline_hit: T
    app_category_hit: T
    app_category_baseline_hit: T


class _Request(Protocol):
    """The fields of a partition's `PredictionRequest` that the evaluator reads."""

    user: str
    history: bytes
    previous_history: bytes
    visit: Visit | None
    stay_ends: bytes


class _UserHistory:
    """One user's POIs and category counts, and the user's latest recommendation."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.poi_indices: set[int] = set()
        self.last_poi_index = -1
        self.poi_category_counts: Counter[str] = Counter()
        self.app_category_counts: Counter[str] = Counter()
        self.recommendation: Recommendation | None = None
        self.recommendation_on_arrival: Recommendation | None = None


class ReplayEvaluator:
    """Scores recommendations against later visits. Record each visit before the recommendation that follows it.

    Args:
        discovery_catalog: The recommender's catalog, if the recommendations are of unvisited POIs only.
    """

    def __init__(self, discovery_catalog: Catalog | None = None) -> None:
        user_indices = itertools.count()
        self._users: dict[str, _UserHistory] = defaultdict(lambda: _UserHistory(next(user_indices)))
        self._timing_scores = TimingScores()
        self._discovery_scores = None if discovery_catalog is None else DiscoveryScores(discovery_catalog)
        self._poi_indices: dict[str, int] = {}
        self._visit_count = 0
        self._visit_buffer = array("q")  # The parameters of `compute_baseline_ranks` for each visit, concatenated.
        self._score_buffer = array("d")  # One `_Scores` per scored visit, concatenated.

    def record_requests(self, requests: Sequence[_Request], recommendations: Sequence[Recommendation]) -> None:
        """Record the visit of each of a replay's `requests`, and then its recommendation.

        This also scores the predicted times and the discovery ranking. The catalog must not have counted the visits.
        """
        for request, recommendation in zip(requests, recommendations, strict=True):
            if request.visit:
                if request.previous_history:
                    self._record_transition(request, request.visit.poi)
                self.record_visit(request.visit)
            self.record_recommendation(recommendation)

    def record_recommendation(self, recommendation: Recommendation) -> None:
        user = self._users[recommendation.user]
        if not user.recommendation or recommendation.after != user.recommendation.after:
            user.recommendation_on_arrival = recommendation
        user.recommendation = recommendation

    def record_visit(self, visit: Visit) -> None:
        """Score `visit` if its user has a recommendation, then add it to the baselines' counts."""
        user, poi_index = self._users[visit.user], self._poi_indices.setdefault(visit.poi, len(self._poi_indices))
        if user.recommendation:
            self._score_buffer.extend(self._score_visit(user, user.recommendation, visit, poi_index))
        self._visit_buffer.extend((user.index, poi_index, user.last_poi_index + 1 if user.recommendation else 0))
        user.poi_indices.add(poi_index)
        user.last_poi_index = poi_index
        for category in visit.poi_categories:
            user.poi_category_counts[category] += 1
        for category in visit.app_categories:
            user.app_category_counts[category] += 1
        self._visit_count += 1

    def erase_user(self, user: str) -> None:
        self._users.pop(user, None)

    def compute_metrics(self, ranker: str, first_visit_index: int) -> dict[str, Any]:
        """Return the ranking metrics of `ranker` on the visits from `first_visit_index` on."""
        all_scores = self._get_scores()
        scores = _select_scores(all_scores, all_scores.visit_index >= first_visit_index)
        return compute_ranking_metrics(_get_ranks(scores)[ranker], scores.user_index)

    def build_report(self) -> dict[str, Any]:
        all_scores, first_visit_index = self._get_scores(), _WARM_UP_FRACTION * self._visit_count
        scores = _select_scores(all_scores, all_scores.visit_index >= first_visit_index)
        report = {
            "format": FORMAT_VERSION,
            "visits": self._visit_count,
            "users": len(self._users),
            "pois": len(self._poi_indices),
            "accuracy": _compare_rankers(scores),
            "margin": compute_margin(_get_ranks(scores), scores.user_index, k=1),
            "by_kind": {
                key: _compare_rankers(_select_scores(scores, scores.visit_type == visit_type))
                for visit_type, key in _VISIT_TYPE_KEYS.items()
            },
            "all_visits": _compare_rankers(all_scores),
            "categories": {
                "poi": _compute_category_metrics(scores.poi_category_hit, scores.poi_category_baseline_hit),
                "app": _compute_category_metrics(scores.app_category_hit, scores.app_category_baseline_hit),
            },
            "calibration": _compute_calibration(scores.top_score, scores.served_rank == 1),
            "timeline": _build_timeline(all_scores),
            "timing": self._timing_scores.build_section(first_visit_index),
            "new": self._discovery_scores is not None,
        }
        if self._discovery_scores:
            ranks, users = self._discovery_scores.get_ranks(first_visit_index)
            report |= {"discovery": compare_rankers(ranks, users), "margin": compute_margin(ranks, users, k=10)}
        return report

    def _record_transition(self, request: _Request, poi: str) -> None:
        user = self._users[request.user]
        if user.recommendation and user.recommendation_on_arrival:
            times = get_time_prediction(user.recommendation_on_arrival)
            self._timing_scores.record_outcome(self._visit_count, times, request.history, request.stay_ends)
            if self._discovery_scores:
                served_pois = [scored.poi for scored in user.recommendation.pois]
                is_first_visitor = poi not in self._poi_indices
                self._discovery_scores.record_outcome(
                    self._visit_count, user.index, served_pois, request.history, is_first_visitor
                )

    def _get_scores(self) -> _Scores[np.ndarray]:
        scores = _Scores(*np.array(self._score_buffer).reshape(-1, len(_Scores._fields)).T)
        all_ranks = compute_baseline_ranks(*np.array(self._visit_buffer, np.int64).reshape(-1, 3).T.copy())
        ranks = all_ranks[:, scores.visit_index.astype(np.int64)]
        frequency_rank, markov_rank = np.where(ranks <= MAX_RANK, ranks, MISS_RANK)
        return scores._replace(frequency_rank=frequency_rank, markov_rank=markov_rank)

    def _score_visit(self, user: _UserHistory, served: Recommendation, visit: Visit, poi_index: int) -> _Scores[float]:
        """Return the scores of `visit`. The baselines' ranks are left to `_get_scores`."""
        if poi_index == user.last_poi_index:
            visit_type = _VisitType.IMMEDIATE_REPEAT
        else:
            visit_type = _VisitType.RETURN if poi_index in user.poi_indices else _VisitType.FIRST_VISIT
        served_pois = [scored.poi for scored in served.pois]
        return _Scores(
            self._visit_count,
            user.index,
            visit.timestamp_ms,
            served.model,
            visit_type,
            served_pois.index(visit.poi) + 1 if visit.poi in served_pois else MISS_RANK,
            MISS_RANK,
            MISS_RANK,
            served.pois[0].score if served_pois else 0.0,
            *_score_category(served.poi_categories, user.poi_category_counts, visit.poi_categories),
            *_score_category(served.app_categories, user.app_category_counts, visit.app_categories),
        )


def _score_category(served: list[ScoredCategory], counts: Counter[str], actual: tuple[str, ...]) -> tuple[float, float]:
    """Return whether the first of `served`, and whether the most frequent category in `counts`, is among `actual`."""
    if not actual:
        return math.nan, math.nan
    return bool(served) and served[0].category in actual, max(counts, key=counts.__getitem__, default=None) in actual


def _select_scores(scores: _Scores[np.ndarray], selector: np.ndarray) -> _Scores[np.ndarray]:
    return _Scores(*(column[selector] for column in scores))


def _get_ranks(scores: _Scores[np.ndarray]) -> dict[str, np.ndarray]:
    return {
        SERVED_RANKER: scores.served_rank,
        FREQUENCY_RANKER: scores.frequency_rank,
        MARKOV_RANKER: scores.markov_rank,
    }


def _compare_rankers(scores: _Scores[np.ndarray]) -> dict[str, dict[str, Any]]:
    return compare_rankers(_get_ranks(scores), scores.user_index)


def _compute_category_metrics(model_hits: np.ndarray, baseline_hits: np.ndarray) -> dict[str, float]:
    """Return Acc@1 of the predicted category and of the user's most frequent category."""
    has_category = ~np.isnan(model_hits)
    if not has_category.any():
        return {"targets": 0}
    return {
        "targets": int(has_category.sum()),
        "served": round_metric(model_hits[has_category].mean()),
        "most frequent": round_metric(baseline_hits[has_category].mean()),
    }


def _compute_calibration(top_scores: np.ndarray, hits: np.ndarray) -> dict[str, Any]:
    """Return the top POI's hit rate per score bin, and the expected calibration error."""
    bin_indices = np.minimum(top_scores * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    bins = [
        {
            "targets": int(mask.sum()),
            "score": round_metric(top_scores[mask].mean()),
            "hit": round_metric(hits[mask].mean()),
        }
        for mask in (bin_indices == bin_index for bin_index in np.unique(bin_indices))
    ]
    error = sum(row["targets"] * abs(row["score"] - row["hit"]) for row in bins) / max(len(hits), 1)
    return {"error": round_metric(error), "bins": bins}


def _build_timeline(all_scores: _Scores[np.ndarray]) -> list[dict[str, Any]]:
    """Return Acc@k for consecutive, equally sized groups of visits."""
    target_count = len(all_scores.visit_index)
    if not target_count:
        return []
    point_count = max(min(_MAX_TIMELINE_POINTS, target_count // _MIN_TARGETS_PER_TIMELINE_POINT), 1)
    points = []
    for indices in np.array_split(np.arange(target_count), point_count):
        scores = _select_scores(all_scores, indices)
        points.append(
            {
                "time": datetime.fromtimestamp(scores.timestamp_ms[-1] / 1000, UTC).isoformat(timespec="seconds"),
                "model": int(scores.model_version.max()),
                "targets": len(indices),
                SERVED_RANKER: _compute_accuracies(scores.served_rank),
                FREQUENCY_RANKER: _compute_accuracies(scores.frequency_rank),
            }
        )
    return points


def _compute_accuracies(ranks: np.ndarray) -> dict[str, float]:
    return {f"acc@{k}": round_metric(np.mean(ranks <= k)) for k in CUTOFFS}
