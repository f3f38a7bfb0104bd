"""Descriptions of stored users and POIs, for the responses of queries."""

from datetime import datetime, timedelta, timezone

import msgspec

from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.core.visit_records import decode_visits
from trailcast.stream.schema.events import Visit
from trailcast.stream.serving.responses import (
    AppEventResponse,
    HistoryVisitResponse,
    LatestVisitResponse,
    OpenVisitResponse,
    PoiResponse,
    PoiStatusResponse,
    UserResponse,
)
from trailcast.stream.state.users.user import LatestVisit, UserState


def describe_poi_status(catalog: Catalog, poi_key: int) -> PoiStatusResponse | None:
    """Return the operator's view of the POI `poi_key`, or None if it is unknown."""
    if not (description := catalog.get_description(poi_key)):
        return None
    metadata, rule = description.metadata, description.rule
    return PoiStatusResponse(
        poi=metadata.poi,
        name=metadata.name,
        poi_categories=metadata.categories,
        lat=metadata.lat,
        lon=metadata.lon,
        tags=metadata.tags,
        opening_hours=metadata.opening_hours or None,
        radius=metadata.radius,
        hidden=metadata.hidden,
        visitors=int(catalog.arrays.pois["visitor_count"][catalog.find_rows([poi_key])].sum()),
        visibility="public" if rule.is_public else "private",
        rule=rule,
    )


def describe_poi(catalog: Catalog | None, poi_key: int, user: UserState | None) -> PoiResponse:
    """Return the declared and agreed metadata of a POI, completed with what `user` said about it."""
    vote = user.get_vote(poi_key) if user else None
    poi, categories, position = (vote.poi, vote.categories, vote.position) if vote else ("", (), None)
    if catalog and vote and (legacy_votes := catalog.get_legacy_votes(poi_key)):
        categories = legacy_votes.categories if vote.has_legacy_categories else categories
        position = legacy_votes.position if vote.has_legacy_position else position
    lat, lon = position or (None, None)
    if not catalog or not (metadata := catalog.get_metadata(catalog.resolve_key(poi_key))):
        return PoiResponse(poi=poi or None, poi_categories=categories, lat=lat, lon=lon)
    if metadata.lat is not None:
        lat, lon = metadata.lat, metadata.lon
    return PoiResponse(metadata.poi, metadata.name, metadata.categories or categories, lat, lon)


def describe_user(catalog: Catalog | None, user: UserState) -> UserResponse:
    """Return all that is stored about `user`, whose visits have details. `catalog` is None if scoring is disabled."""
    visits = decode_visits(user.history)[["poi", "seconds", "offset"]].tolist()
    visited_keys = [int.from_bytes(key, "little") for key in user.get_poi_keys()]
    pois = {key: describe_poi(catalog, key, user) for key in {*visited_keys, *(key for key, _, _ in visits)}}
    return UserResponse(
        user=user.user_id,
        last_event=_format_time(user.last_event_time // 1000),
        latest=_describe_latest_visit(user.latest_visit) if user.latest_visit else None,
        visits=[
            HistoryVisitResponse(
                **msgspec.structs.asdict(pois[key]),
                time=_format_time(seconds, utc_offset_seconds),
                id=user.visits.details[index].id or None,
                end=_format_time(end, utc_offset_seconds) if (end := user.visits.get_stay_end(index)) else None,
            )
            for index, (key, seconds, utc_offset_seconds) in enumerate(visits)
        ],
        open_visits=[_describe_open_visit(visit) for day in user.window.days for visit in day.visits],
        recent_apps=[
            AppEventResponse(time=_format_time(timestamp_ms // 1000), app_categories=categories)
            for timestamp_ms, categories in user.window.app_events
        ],
        visited_pois=[pois[key].poi for key in visited_keys],
    )


def _describe_latest_visit(visit: LatestVisit) -> LatestVisitResponse:
    return LatestVisitResponse(
        id=visit.id,
        poi=visit.poi,
        time=visit.time,
        timestamp_ms=visit.timestamp_ms,
        utc_offset_seconds=visit.utc_offset_seconds,
        app_categories=visit.app_categories,
    )


def _describe_open_visit(visit: Visit) -> OpenVisitResponse:
    return OpenVisitResponse(
        user=visit.user,
        id=visit.id,
        poi=visit.poi,
        time=visit.time,
        timestamp_ms=visit.timestamp_ms,
        utc_offset_seconds=visit.utc_offset_seconds,
        poi_categories=visit.poi_categories,
        app_categories=visit.app_categories,
        lat=visit.lat,
        lon=visit.lon,
    )


def _format_time(epoch_seconds: int, utc_offset_seconds: int = 0) -> str:
    return datetime.fromtimestamp(epoch_seconds, timezone(timedelta(seconds=utc_offset_seconds))).isoformat()
