"""Queries about one user, session or POI, served from the state of a worker or of a saved replay."""

import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, timedelta, timezone, tzinfo
from typing import Any, NamedTuple

import msgspec
import numpy as np

from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.visit_records import decode_visits, encode_visit
from trailcast.learners.serving.query import ANONYMOUS_USER, PoiFilter, Query, RankingResult
from trailcast.stream.decoding import EventParser
from trailcast.stream.schema.event_batches import get_partition_index
from trailcast.stream.schema.events import EventValidationError, Visit
from trailcast.stream.schema.outputs import Recommendation, ScoredPoi
from trailcast.stream.schema.timestamps import find_timezone, parse_timestamp
from trailcast.stream.serving.descriptions import describe_poi, describe_poi_status, describe_user
from trailcast.stream.serving.query_options import (
    DEFAULT_OPTIONS,
    MAX_HISTORY_VISIT_COUNT,
    MAX_RANKED_POI_COUNT,
    InvalidQueryError,
    QueryOptions,
)
from trailcast.stream.serving.recommender import PredictionTime, Recommender, get_stay_end, get_visited_keys
from trailcast.stream.settings import Settings
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.users.user import LatestVisit, UserState
from trailcast.stream.state.users.visit_log import encode_stay_end

_SESSION_USER_ID = "session"


class QueryUnavailableError(Exception):
    """The user's partition is not assigned to this worker or is still recovering, or scoring is disabled.

    Attributes:
        user_id: The user whose partition is unavailable. It differs from the queried one after a merge.
    """

    def __init__(self, user_id: str = "") -> None:
        super().__init__()
        self.user_id = user_id


class _Subject(NamedTuple):
    """The user or anonymous session that a query is about. A session's `user_id` is empty."""

    user_id: str
    latest_visit: LatestVisit | None
    history: bytes
    stay_ends: bytes
    visited_keys: np.ndarray
    own_categories: tuple[str, ...]


class QueryService:
    """Returns JSON-compatible values. `get_partition` returns None for a partition that is unavailable.

    Recommendations are for `user_id`, or for an anonymous session with the visits in `history` if `user_id` is None.
    An invalid parameter raises `InvalidQueryError`.
    """

    def __init__(
        self, settings: Settings, get_partition: Callable[[int], Partition | None], recommender: Recommender | None
    ) -> None:
        self._settings = settings
        self._get_partition = get_partition
        self._recommender = recommender
        self._parser = EventParser(settings.inputs)

    def parse_history(self, records: Sequence[Mapping[str, Any]]) -> list[Visit]:
        """Return the visits in `records`, which have the schema of events and need no `user`."""
        if len(records) > MAX_HISTORY_VISIT_COUNT:
            raise InvalidQueryError("history", f"at most {MAX_HISTORY_VISIT_COUNT} visits, not {len(records)}")
        visits = []
        for index, record in enumerate(records):
            if not isinstance(record, Mapping):
                raise InvalidQueryError("history", f"item {index} is not an object")
            try:
                event = self._parser.parse_fields({**record, "user": _SESSION_USER_ID})
            except EventValidationError as error:
                raise InvalidQueryError("history", f"item {index}: {error.detail}") from None
            if not isinstance(event, Visit):
                raise InvalidQueryError("history", f"item {index} is not a visit")
            visits.append(event)
        return visits

    def get_recommendation(
        self, user_id: str | None, options: QueryOptions = DEFAULT_OPTIONS, history: Sequence[Visit] = ()
    ) -> dict[str, Any]:
        """Return a `Recommendation` as a dictionary, or an `ExplainedRecommendation` if `options.explain` is set."""
        subject = self._find_subject(user_id, history)
        query, top_k = self._build_query(subject, options), options.top or self._settings.recommendations.top
        poi_filter = None
        if set(options.get_filter_names()) - {"new"}:
            poi_filter = PoiFilter(
                categories=options.categories,
                tags=options.tags,
                exclude=list(map(hash_id, options.exclude)),
                near=options.near,
                radius=options.radius,
                open_at=(query.at or self._parse_time(time.time(), subject, options)) if options.is_open else None,
            )
        result = self._require_recommender().scorer.rank_query(query, top_k, poi_filter)
        return _encode_recommendation(self._format_recommendation(subject, query, result), result)

    def rank_pois(
        self,
        user_id: str | None,
        pois: Sequence[str],
        options: QueryOptions = DEFAULT_OPTIONS,
        history: Sequence[Visit] = (),
    ) -> dict[str, Any]:
        """Return a recommendation of exactly the distinct `pois`, with scores that sum to 1."""
        if not 1 <= len(pois) <= MAX_RANKED_POI_COUNT:
            raise InvalidQueryError("pois", f"expected 1 to {MAX_RANKED_POI_COUNT} POIs, not {len(pois)}")
        for name in options.get_filter_names() + ["top"] * (options.top is not None):
            raise InvalidQueryError(name, "does not apply to a ranking, which holds exactly the given POIs")
        subject, poi_ids = self._find_subject(user_id, history), list(dict.fromkeys(pois))
        query = self._build_query(subject, options)
        result = self._require_recommender().scorer.rank_pois(
            query,
            poi_ids,
            np.fromiter(map(hash_id, poi_ids), np.int64, len(poi_ids)),
            subject.visited_keys,
            self._settings.recommendations.top,
        )
        recommendation = self._format_recommendation(subject, query, result._replace(pois=[]))
        recommendation.pois = [ScoredPoi(poi, score) for poi, score in result.pois]  # Rounding would change the sum.
        return _encode_recommendation(recommendation, result)

    def get_user(self, user_id: str) -> dict[str, Any] | None:
        """Return a `UserResponse` as a dictionary, or None for an unknown user."""
        if not (user := self._find_user(user_id, has_details=True)):
            return None
        return msgspec.to_builtins(describe_user(self._recommender.catalog if self._recommender else None, user))

    def find_similar_pois(self, poi: str, top: int | None = None) -> list[dict[str, Any]] | None:
        """Return the nearest public POIs with their cosine similarities, or None for an unknown `poi`."""
        recommender = self._require_recommender()
        if (poi_key := recommender.catalog.resolve_key(hash_id(poi))) not in recommender.catalog:
            return None
        neighbors = recommender.scorer.find_similar_pois(poi_key, top or self._settings.recommendations.top)
        return msgspec.to_builtins([ScoredPoi(neighbor, round(score, 6)) for neighbor, score in neighbors])

    def get_poi(self, poi: str, user_id: str | None = None) -> dict[str, Any] | None:
        """Return a `PoiResponse` as a dictionary, or None unless `poi` is public or `user_id` has visited it."""
        catalog, poi_key = self._require_recommender().catalog, hash_id(poi)
        user = self._find_user(user_id) if user_id else None
        if not self._require_recommender().is_visible(poi_key, user):
            return None
        return msgspec.to_builtins(describe_poi(catalog, poi_key, user)) | {"poi": poi}

    def get_poi_status(self, poi: str) -> dict[str, Any] | None:
        """Return a `PoiStatusResponse` as a dictionary, or None for an unknown `poi`. It may describe a private POI."""
        catalog = self._require_recommender().catalog
        return msgspec.to_builtins(describe_poi_status(catalog, catalog.resolve_key(hash_id(poi))))

    def _require_recommender(self) -> Recommender:
        if not self._recommender:
            raise QueryUnavailableError
        return self._recommender

    def _find_user(self, user_id: str, has_details: bool = False) -> UserState | None:
        """Return the state of `user_id`, or of the user that it was merged into."""
        visited_ids = set()
        while user_id and user_id not in visited_ids:  # Opposite merges form a cycle until their transfers arrive.
            visited_ids.add(user_id)
            if not (partition := self._get_partition(get_partition_index(user_id, self._settings.windows.partitions))):
                raise QueryUnavailableError(user_id)
            if user := partition.get_user(user_id, has_details):
                return user
            user_id = partition.get_merge_target(user_id) or ""
        return None

    def _find_subject(self, user_id: str | None, history: Sequence[Visit]) -> _Subject:
        if user_id is None:
            return _build_session(history, self._settings.windows.history)
        if history:
            raise InvalidQueryError("history", "pass either a user or a history, not both")
        user = self._find_user(user_id) or UserState()
        user_id = user.user_id or user_id
        return _Subject(
            user_id, user.latest_visit, user.history, user.stay_ends, get_visited_keys(user), user.poi_category_names
        )

    def _build_query(self, subject: _Subject, options: QueryOptions) -> Query:
        return Query(
            user=hash_id(subject.user_id) if subject.user_id else ANONYMOUS_USER,
            history=subject.history,
            at=None if options.at is None else self._parse_time(options.at, subject, options),
            position=options.position,
            own_categories=subject.own_categories,
            explain=options.explain,
            stay_end=get_stay_end(subject.stay_ends),
            new_only=options.new,
            visited_keys=subject.visited_keys,
        )

    def _format_recommendation(self, subject: _Subject, query: Query, result: RankingResult) -> Recommendation:
        recommender, at_seconds = self._require_recommender(), query.at[0] if query.at else 0
        times = recommender.scorer.model.time_model.predict_times(subject.history, subject.stay_ends, at_seconds)
        return recommender.format_recommendation(subject.user_id, subject.latest_visit, result, times)

    def _parse_time(self, value: str | float, subject: _Subject, options: QueryOptions) -> PredictionTime:
        try:
            _, timestamp_ms, utc_offset_seconds = parse_timestamp(value, self._find_zone(subject, options))
        except EventValidationError as error:
            raise InvalidQueryError("at", error.detail) from None
        return max(timestamp_ms // 1000, 0), utc_offset_seconds

    def _find_zone(self, subject: _Subject, options: QueryOptions) -> tzinfo:
        """Return the zone of the latest visit, the settings, the query's position, or else the most popular POI."""
        if subject.latest_visit:
            return timezone(timedelta(seconds=subject.latest_visit.utc_offset_seconds))
        if self._settings.inputs.timezone:
            return self._parser.zone
        position = options.position or options.near or self._require_recommender().catalog.find_popular_position()
        return find_timezone(*position) if position else UTC


def _build_session(visits: Sequence[Visit], max_visit_count: int) -> _Subject:
    """Return the subject that a stored user with `visits` would be."""
    ordered = sorted({visit.id: visit for visit in visits}.values(), key=lambda visit: visit.timestamp_ms)
    records = [
        encode_visit(hash_id(visit.poi), visit.timestamp_ms, visit.utc_offset_seconds, visit.app_categories)
        for visit in ordered
    ]
    latest_visit = None
    if ordered:
        last = ordered[-1]
        latest_visit = LatestVisit(
            last.id, last.poi, last.time, last.timestamp_ms, last.utc_offset_seconds, last.app_categories
        )
    return _Subject(
        user_id="",
        latest_visit=latest_visit,
        history=b"".join(records[-max_visit_count:]),
        stay_ends=b"".join(encode_stay_end(visit.end_ms) for visit in ordered[-max_visit_count:]),
        visited_keys=decode_visits(b"".join(records))["poi"].copy(),
        own_categories=tuple({name for visit in ordered for name in visit.poi_categories}),
    )


def _encode_recommendation(recommendation: Recommendation, result: RankingResult) -> dict[str, Any]:
    encoded = msgspec.to_builtins(recommendation)
    for scored_poi, reasons in zip(encoded["pois"], result.reasons, strict=False):
        scored_poi["reasons"] = msgspec.to_builtins(reasons)
    return encoded
