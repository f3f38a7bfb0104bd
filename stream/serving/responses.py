"""The results of queries. Their field names and order are the HTTP API, independent of the stored structs."""

from typing import Literal

import msgspec

from trailcast.learners.catalog.visibility import VisibilityRule
from trailcast.learners.serving.query import Reason
from trailcast.stream.schema.outputs import Recommendation, ScoredPoi


class ExplainedPoi(ScoredPoi, gc=False):
    """A scored POI with the inputs that raised its score, strongest first."""

    reasons: list[Reason]


class ExplainedRecommendation(Recommendation, gc=False):
    """A recommendation whose POIs have reasons."""

    pois: list[ExplainedPoi]  # type: ignore[assignment]


class PoiResponse(msgspec.Struct, frozen=True):
    """A POI's metadata. All fields are empty for a POI that is not in the catalog."""

    poi: str | None = None
    name: str | None = None
    poi_categories: tuple[str, ...] = ()
    lat: float | None = None
    lon: float | None = None


class PoiStatusResponse(PoiResponse, frozen=True, kw_only=True):
    """A POI's declared and agreed metadata, whether users who have not visited it may see it, and the deciding rule."""

    tags: tuple[str, ...]
    opening_hours: str | None
    radius: float | None
    hidden: bool
    visitors: int
    visibility: Literal["public", "private"]
    rule: VisibilityRule


class HistoryVisitResponse(PoiResponse, frozen=True):
    time: str = ""
    id: str | None = None
    end: str | None = None


class LatestVisitResponse(msgspec.Struct, frozen=True):
    id: str
    poi: str
    time: str
    timestamp_ms: int = msgspec.field(name="ms")
    utc_offset_seconds: int = msgspec.field(name="offset")
    app_categories: tuple[str, ...]


class OpenVisitResponse(msgspec.Struct, frozen=True):
    user: str
    id: str
    poi: str
    time: str
    timestamp_ms: int = msgspec.field(name="ms")
    utc_offset_seconds: int = msgspec.field(name="offset")
    poi_categories: tuple[str, ...]
    app_categories: tuple[str, ...]
    lat: float | None
    lon: float | None


class AppEventResponse(msgspec.Struct, frozen=True):
    time: str
    app_categories: tuple[str, ...]


class UserResponse(msgspec.Struct, frozen=True):
    """All data that a worker stores about a user."""

    user: str
    last_event: str
    latest: LatestVisitResponse | None
    visits: list[HistoryVisitResponse]
    open_visits: list[OpenVisitResponse]
    recent_apps: list[AppEventResponse]
    visited_pois: list[str | None] = msgspec.field(name="places")
