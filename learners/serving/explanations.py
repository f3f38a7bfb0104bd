"""Reasons for a POI's score, found by occlusion.

A group of the ranking network's inputs is replaced by its value for a typical unvisited candidate. The group is a
reason if that lowers the POI's score. Reasons state only the user's own counts and those of public POIs.
"""

from collections.abc import Iterator

import numpy as np

from trailcast.learners.catalog.arrays import get_successor_range
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.statistics import MAX_VISITS_PER_VISITOR
from trailcast.learners.core.local_time import SECONDS_PER_DAY, SECONDS_PER_HOUR
from trailcast.learners.core.visit_records import decode_visits
from trailcast.learners.discovery.features import SHARED_FEATURES
from trailcast.learners.discovery.features import Feature as DiscoveryFeature
from trailcast.learners.ranking.features import Feature
from trailcast.learners.ranking.history import resolve_visits
from trailcast.learners.ranking.listwise_network import apply_network
from trailcast.learners.ranking.network import RankingNetwork
from trailcast.learners.revamp.poi_vectors import PoiVectors, find_vector_row
from trailcast.learners.serving.model_features import RECENT_VISIT_COUNT
from trailcast.learners.serving.position import HALF_WEIGHT_KM, compute_distances_km, measure_distances_km
from trailcast.learners.serving.query import Query, Reason

MAX_REASON_COUNT = 3
_MIN_SCORE_RATIO = 1.05
_MIN_SIMILARITY = 0.3
_MAX_NEARBY_KM = 2.0


def _select_columns(first: Feature, last: Feature, *others: Feature) -> list[int]:
    return [*range(first, last + 1), *others]


_COLUMNS_BY_KIND = {
    "visited": _select_columns(Feature.VISITS, Feature.AFTER_APPS_FRACTION),
    "follows": _select_columns(
        Feature.AFTER_CURRENT,
        Feature.SOON_AFTER_CURRENT,
        Feature.AFTER_SIMILAR,
        Feature.AFTER_CURRENT_FRACTION,
        Feature.AFTER_SIMILAR_FRACTION,
    ),
    "usual_time": _select_columns(
        Feature.AT_MINUTE, Feature.AT_HOUR_OF_WEEK, Feature.AT_MINUTE_FRACTION, Feature.AT_HOUR_RECENT_FRACTION
    ),
    "others_follow": _select_columns(Feature.OTHERS_AFTER_CURRENT, Feature.GLOBAL_AFTER_CURRENT_FRACTION),
    "similar": _select_columns(Feature.SIMILARITY_TO_CURRENT, Feature.SIMILARITY_TO_RECENT),
    "popular": _select_columns(Feature.VISITORS, Feature.GLOBAL_SLOW_DECAYED_VISITS),
    "nearby": _select_columns(Feature.KM_FROM_CURRENT, Feature.KM_FROM_PREVIOUS, Feature.GRAVITY_FRACTION),
}
_DISCOVERY_FEATURES_BY_KIND = {
    "similar": range(DiscoveryFeature.SIMILARITY_TO_MEAN, DiscoveryFeature.WEIGHTED_SIMILARITY + 1),
    "popular": range(DiscoveryFeature.WEEK_DECAYED_VISITS, DiscoveryFeature.QUARTER_DECAYED_VISITS + 1),
    "nearby": range(DiscoveryFeature.KM_FROM_NEAREST, DiscoveryFeature.DENSITY_3_KM + 1),
}
_DISCOVERY_COLUMNS_BY_KIND = {
    kind: [
        *(index for index, feature in enumerate(SHARED_FEATURES) if feature in _COLUMNS_BY_KIND[kind]),
        *(len(SHARED_FEATURES) + feature for feature in _DISCOVERY_FEATURES_BY_KIND.get(kind, ())),
    ]
    for kind in ("others_follow", "similar", "popular", "nearby")
}


def find_influential_kinds(
    network: RankingNetwork,
    codes: np.ndarray,
    context: np.ndarray,
    candidate_rows: np.ndarray,
    rows: list[int],
    is_discovery: bool = False,
) -> dict[int, list[str]]:
    """Return for each candidate among `rows` the kinds of reason whose inputs raise its score, strongest first.

    `is_discovery` says that `network` and `codes` are the discovery ranker's.
    """
    unvisited_codes = codes[:-1] if is_discovery else codes[:-1][codes[:-1, Feature.VISITS] == 0]
    baseline = np.median(unvisited_codes, axis=0) if len(unvisited_codes) else np.zeros(codes.shape[1])
    columns_by_kind = _DISCOVERY_COLUMNS_BY_KIND if is_discovery else _COLUMNS_BY_KIND
    return {
        int(candidate_rows[index]): _rank_kinds(network, codes[index], context, baseline, columns_by_kind)
        for index in np.flatnonzero(np.isin(candidate_rows, rows))
    }


def _rank_kinds(
    network: RankingNetwork,
    codes: np.ndarray,
    context: np.ndarray,
    baseline: np.ndarray,
    columns_by_kind: dict[str, list[int]],
) -> list[str]:
    variants = np.repeat(codes[None], len(columns_by_kind) + 1, axis=0)  # The last is unchanged.
    for variant, columns in zip(variants, columns_by_kind.values(), strict=False):
        variant[columns] = baseline[columns]
    *occluded_scores, score = apply_network(network, variants, context).tolist()
    effects = sorted(zip(occluded_scores, columns_by_kind, strict=True))
    return [kind for occluded_score, kind in effects if score >= occluded_score * _MIN_SCORE_RATIO]


class ReasonBuilder:
    """Looks up the counts behind each kind of reason, for one query."""

    def __init__(self, catalog: Catalog, poi_vectors: PoiVectors, query: Query) -> None:
        self._catalog, self._poi_vectors, self._query = catalog, poi_vectors, query
        self._visits, _ = resolve_visits(catalog.arrays, decode_visits(query.history))
        self._pois = catalog.arrays.pois

    def build_reasons(self, row: int, kinds: list[str]) -> list[Reason]:
        """Return the reasons of the catalog `row`: its closeness to the position, then those `kinds` that apply."""
        return list(self._iterate_reasons(row, kinds))[:MAX_REASON_COUNT]

    def _iterate_reasons(self, row: int, kinds: list[str]) -> Iterator[Reason]:
        if (position := self._query.position) is not None:
            (distance_km,) = compute_distances_km(self._catalog, np.array([row]), position)
            if distance_km <= 2 * HALF_WEIGHT_KM:
                yield Reason("nearby", meters=_round_meters(distance_km))
        describers = {
            "visited": self._describe_visits,
            "follows": self._describe_own_transitions,
            "usual_time": self._describe_visit_times,
            "others_follow": self._describe_shared_transitions,
            "similar": self._describe_similarity,
            "popular": self._describe_popularity,
            "nearby": self._describe_distance,
        }
        yield from filter(None, (describers[kind](row) for kind in kinds))

    def _get_current_poi(self) -> tuple[int, str | None]:
        """Return the row of the latest visit, and its id unless the POI is hidden."""
        row = int(self._visits[-1]["row"])
        return row, None if self._pois[row]["hidden"] else self._catalog.poi_ids.get_id(row)

    def _count_own_transitions(self, row: int) -> int:
        rows = self._visits["row"]
        return int(((rows[:-1] == rows[-1]) & (rows[1:] == row)).sum())

    def _describe_visits(self, row: int) -> Reason | None:
        visit_count = int((self._visits["row"] == row).sum())
        return Reason("visited", visits=visit_count) if visit_count else None

    def _describe_own_transitions(self, row: int) -> Reason | None:
        (_, poi), count = self._get_current_poi(), self._count_own_transitions(row)
        return Reason("follows", poi=poi, count=count) if poi and count else None

    def _describe_visit_times(self, row: int) -> Reason | None:
        """Count the user's visits within an hour of the time of day of `at`."""
        if self._query.at is None:
            return None
        offsets = (self._visits["local"][self._visits["row"] == row] - sum(self._query.at)) % SECONDS_PER_DAY
        visit_count = int((np.minimum(offsets, SECONDS_PER_DAY - offsets) <= SECONDS_PER_HOUR).sum())
        return Reason("usual_time", visits=visit_count) if visit_count else None

    def _describe_shared_transitions(self, row: int) -> Reason | None:
        """Count other users' transitions, if there are more than one user can contribute."""
        current_row, poi = self._get_current_poi()
        origin = self._pois[current_row]
        successors = self._catalog.arrays.successors[slice(*get_successor_range(self._catalog.arrays, current_row))]
        total_count = successors["count"][successors["key"] == self._catalog.arrays.keys[row]].sum()
        count = int(total_count) - min(self._count_own_transitions(row), MAX_VISITS_PER_VISITOR)
        is_shareable = origin["public"] and self._pois[row]["public"] and count > MAX_VISITS_PER_VISITOR
        return Reason("others_follow", poi=poi, count=count) if is_shareable else None

    def _describe_similarity(self, row: int) -> Reason | None:
        """Find the recently visited POI whose LocationTrails vector is nearest."""
        recent_rows = np.setdiff1d(self._visits["row"][-RECENT_VISIT_COUNT:], [row])
        recent_rows = recent_rows[~self._pois["hidden"][recent_rows]]
        vectors, keys = self._poi_vectors, self._catalog.arrays.keys[[row, *recent_rows]].tolist()
        matrix = vectors.trails[[find_vector_row(vectors, key) for key in keys]]
        cosines = matrix[1:] @ matrix[0]
        if cosines.max(initial=0) < _MIN_SIMILARITY:
            return None
        poi = self._catalog.poi_ids.get_id(recent_rows[cosines.argmax()])
        return Reason("similar", poi=poi, similarity=round(min(float(cosines.max()), 1.0), 2))

    def _describe_popularity(self, row: int) -> Reason | None:
        visitor_count = int(self._pois[row]["visitor_count"])
        is_shareable = self._pois[row]["public"] and visitor_count >= self._catalog.min_visitor_count
        return Reason("popular", visitors=visitor_count) if is_shareable else None

    def _describe_distance(self, row: int) -> Reason | None:
        current_row, poi = self._get_current_poi()
        if not poi or row == current_row or not self._pois[current_row]["located"]:
            return None
        (distance_km,) = measure_distances_km(self._pois, np.array([row]), self._pois["xyz"][current_row].copy())
        return Reason("nearby", poi=poi, meters=_round_meters(distance_km)) if distance_km <= _MAX_NEARBY_KM else None


def _round_meters(distance_km: float) -> int:
    return 10 * round(float(distance_km) * 100)
