"""Parsing of path ids, query parameters and query bodies. The OpenAPI document is generated from the same types."""

import re
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from trailcast.ops.api.responses import ApiError
from trailcast.stream.schema.events import MAX_ID_LENGTH, EventValidationError
from trailcast.stream.schema.values import parse_id
from trailcast.stream.serving.query_options import (
    DEFAULT_OPTIONS,
    MAX_HISTORY_VISIT_COUNT,
    MAX_RANKED_POI_COUNT,
    Position,
    QueryOptions,
)

MAX_TOP = 100
LIST_PARAMETERS = ("category", "tag", "exclude")
"""May be repeated in a query string."""

Query = TypeVar("Query", bound=Struct)
Id = str | int | float
Names = tuple[str, ...] | str
Coordinates = str | tuple[float, float]


class EmptyQuery(Struct):
    """The query of a route that accepts no parameters."""


class SimilarQuery(Struct, forbid_unknown_fields=True):
    top: (
        Annotated[int, Meta(ge=1, le=MAX_TOP, description="Length of the list. Default: the `top` setting.")] | None
    ) = None


class RecommendationQuery(SimilarQuery):
    at: Annotated[str | float | None, Meta(description="Prediction time, written like an event's `time`.")] = None
    position: Annotated[Coordinates | None, Meta(description="LAT,LON. Where the user is now; changes scores.")] = None
    category: Annotated[Names | None, Meta(description="Only POIs with any of these categories.")] = None
    tag: Annotated[Names | None, Meta(description="Only POIs with all of these tags.")] = None
    open: Annotated[bool, Meta(description="Only POIs that are open at `at`, or else now.")] = False
    exclude: Annotated[tuple[Id, ...] | str | None, Meta(description="POIs to exclude.")] = None
    new: Annotated[bool, Meta(description="Only POIs that the user has not visited.")] = False
    near: Annotated[Coordinates | None, Meta(description="LAT,LON. Only POIs within `radius` of it.")] = None
    radius: Annotated[float, Meta(ge=0, le=40_000_000, description="Metres from `near`. Default: 1000.")] | None = None
    details: Annotated[bool, Meta(description="Add each POI's name, categories and position.")] = False
    explain: Annotated[bool, Meta(description="Add each POI's reasons.")] = False

    def build_options(self) -> QueryOptions:
        if self.radius is not None and not self.near:
            raise ApiError(400, "radius requires near=LAT,LON")
        return QueryOptions(
            top=self.top,
            at=None if self.at == "" else self.at,
            position=_parse_position(self.position, "position"),
            explain=self.explain,
            categories=_convert_to_tuple(self.category),
            tags=_convert_to_tuple(self.tag),
            is_open=self.open,
            exclude=[parse_request_id(poi, "exclude") for poi in _convert_to_tuple(self.exclude)],
            new=self.new,
            near=_parse_position(self.near, "near"),
            radius=DEFAULT_OPTIONS.radius if self.radius is None else self.radius,
        )


class RecommendationRequest(RecommendationQuery):
    """Pass `user` or `history`. With neither, the result is for a session that has no visits."""

    user: Id | None = None
    history: Annotated[list[dict[str, Any]], Meta(max_length=MAX_HISTORY_VISIT_COUNT)] = []

    def parse_user(self) -> str | None:
        return None if self.user is None else parse_request_id(self.user, "user")


class RankRequest(RecommendationRequest, kw_only=True):
    """Pass `user` or `history`. The result holds exactly `pois`, so `top` and filters are rejected."""

    pois: Annotated[list[Id], Meta(min_length=1, max_length=MAX_RANKED_POI_COUNT)]


def parse_query(request: web.Request, query_type: type[Query]) -> Query:
    """Parse the query string as `query_type`. An empty parameter counts as absent.

    An unknown parameter is rejected, because a misspelled filter would otherwise be silently ignored.
    """
    fields: dict[str, Any] = {}
    for name, value in request.query.items():
        if name not in query_type.__struct_fields__:
            raise ApiError(
                400, f"unknown parameter {name!r}; expected {', '.join(query_type.__struct_fields__) or 'none'}"
            )
        if not value:
            continue
        if name == "exclude":
            # A comma may separate ids or be part of one, so both interpretations are excluded.
            candidates = {value, *map(str.strip, value.split(","))}
            fields.setdefault(name, []).extend(poi for poi in candidates if 0 < len(poi) <= MAX_ID_LENGTH)
        elif name in LIST_PARAMETERS:
            fields.setdefault(name, []).append(value)
        elif name in fields:
            raise ApiError(400, f"{name} is given more than once")
        else:
            # An unescaped plus sign in a UTC offset is decoded as a space.
            fields[name] = re.sub(r"(?<=:\d\d)(\.\d+)? (?=\d\d(:?\d\d)?$)", r"\1+", value) if name == "at" else value
    try:
        return msgspec.convert(fields, query_type, strict=False)
    except msgspec.ValidationError as error:
        raise _build_validation_error(error) from None


def parse_body(body: bytes, request_type: type[Query]) -> Query:
    """Parse a JSON object as `request_type`. Unknown fields are rejected, as in `parse_query`."""
    try:
        return msgspec.json.decode(body, type=request_type, strict=False)
    except msgspec.ValidationError as error:
        raise _build_validation_error(error) from None
    except (ValueError, RecursionError):
        raise ApiError(400, "the body must be a JSON object") from None


def parse_request_id(value: Id, name: str) -> str:
    """Parse an id as in an event, so that the number 7 is the id "7"."""
    try:
        return parse_id(value, name)
    except EventValidationError as error:
        raise ApiError(400, error.detail) from None


def parse_path_id(request: web.Request, name: str) -> str:
    """Decode the user or POI id strictly: aiohttp's router would accept invalid UTF-8 as a different id."""
    try:
        return parse_request_id(unquote(request.rel_url.raw_parts[3].encode(), errors="strict"), name)
    except UnicodeError:
        raise ApiError(400, f"{name} must be percent-encoded UTF-8") from None


def _build_validation_error(error: msgspec.ValidationError) -> ApiError:
    return ApiError(400, str(error).replace("$.", "").replace(" | null", ""))


def _convert_to_tuple(value: tuple[Any, ...] | str | None) -> tuple[Any, ...]:
    return (value,) if value and isinstance(value, str) else tuple(value or ())


def _parse_position(value: Coordinates | None, name: str) -> Position | None:
    if not isinstance(value, str):
        return value
    try:
        lat, lon = map(float, value.split(","))
    except ValueError:
        raise ApiError(400, f"{name} must be LAT,LON in degrees, such as 40.73,-74.0") from None
    return lat, lon
