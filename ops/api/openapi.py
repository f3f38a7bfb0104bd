"""The OpenAPI document, served at /openapi.json."""

from functools import cache
from importlib.metadata import version
from typing import Any

from msgspec import Struct, field

from trailcast.ops.api import queries, schemas
from trailcast.ops.api.ingest import RejectedEvent
from trailcast.ops.api.schemas import Schema
from trailcast.ops.api.server import MAX_BODY_BYTES
from trailcast.ops.api.uploads import UPLOAD_TIMEOUT_SECONDS
from trailcast.stream.schema.outputs import ScoredPoi

_TOKEN_DESCRIPTION = "TRAILCAST_API_TOKEN. TRAILCAST_API_READ_TOKEN allows recommendations, ranking and similar POIs."


class ErrorResponse(Struct):
    """`refused` is returned only by POST /v1/events."""

    error: str
    rejected_events: list[RejectedEvent] = field(name="refused", default_factory=list)


class AcceptedResponse(Struct):
    accepted: int


class SimilarPoisResponse(Struct):
    """Scores are cosine similarities. The list is empty for a POI that is private, hidden or not yet trained."""

    poi: str
    pois: list[ScoredPoi]


class ReadinessResponse(Struct):
    ready: bool
    roles: dict[str, bool]
    problems: dict[str, str]


class PoiDetails(Struct):
    """`poi` is null while the POI is not in the worker's catalog."""

    poi: str | None
    name: str | None
    poi_categories: list[str]
    lat: float | None
    lon: float | None


class PastVisit(PoiDetails):
    """`id` is null for a visit that version 0.1.0 stored, and `end` if the departure is unknown."""

    time: str
    id: str | None
    end: str | None


class UserResponse(Struct):
    """`visits` is the recent history, oldest first; `open_visits` are in no trail yet.

    `places` lists all visited POIs.
    """

    user: str
    last_event: str
    latest: dict[str, Any] | None
    visits: list[PastVisit]
    open_visits: list[dict[str, Any]]
    recent_apps: list[dict[str, Any]]
    visited_pois: list[str | None] = field(name="places")


@cache
def build_openapi_document() -> Schema:
    return {
        "openapi": "3.1.0",
        "info": {"title": "Trailcast", "version": version("trailcast"), "summary": "Where each user goes next."},
        "paths": _build_data_paths() | _build_monitoring_paths(),
        "components": {
            "schemas": _build_component_schemas(),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": _TOKEN_DESCRIPTION}},
        },
    }


def _build_component_schemas() -> Schema:
    # This module loads Numba, which the gateway does not otherwise need.
    from trailcast.stream.serving.responses import ExplainedPoi, PoiStatusResponse

    response_types = {
        "Error": ErrorResponse,
        "Accepted": AcceptedResponse,
        "Similar": SimilarPoisResponse,
        "Readiness": ReadinessResponse,
        "User": UserResponse,
        "Poi": PoiStatusResponse,
        "RecommendationRequest": queries.RecommendationRequest,
        "RankRequest": queries.RankRequest,
    }
    response_schemas = {name: schemas.build_schema(response_type) for name, response_type in response_types.items()}
    recommendation = schemas.build_schema(schemas.Recommendation)
    scored_poi = recommendation["properties"]["pois"]["items"]
    # `details=true` and `explain=true` add these properties.
    scored_poi["properties"] = (
        schemas.build_schema(PoiDetails)["properties"] | schemas.build_schema(ExplainedPoi)["properties"]
    )
    for name in ("RecommendationRequest", "RankRequest"):
        response_schemas[name]["properties"]["history"]["items"] = schemas.HISTORY_VISIT_SCHEMA
    return response_schemas | {"Event": schemas.EVENT_SCHEMA, "Recommendation": recommendation}


def _build_data_paths() -> Schema:
    user, poi = _build_path_parameter("user"), _build_path_parameter("poi")
    accepted = {"202": _build_json_response("Kafka acknowledged the events.", "Accepted")}
    body = {"anyOf": [_build_reference("Event"), {"type": "array", "items": _build_reference("Event")}]}
    recommendation = {
        "200": _build_json_response("As on the recommendations topic.", "Recommendation"),
        "404": _build_error_response("Scoring is disabled."),
    }
    return {
        "/v1/users/{user}/recommendations": {
            "get": _build_authorized_operation(
                "recommend",
                "A user's next POIs and categories. An unknown user gets popular POIs.",
                [user, *_build_query_parameters(queries.RecommendationQuery)],
                recommendation,
            )
        },
        "/v1/recommendations": _build_post_path(
            "recommendForSession",
            "A recommendation for the visits of an anonymous session, or for a user. Nothing is stored.",
            _build_reference("RecommendationRequest"),
            recommendation,
        ),
        "/v1/rank": _build_post_path(
            "rank", "Rank exactly the given POIs. Scores sum to 1.", _build_reference("RankRequest"), recommendation
        ),
        "/v1/pois/{poi}": {
            "get": _build_authorized_operation(
                "getPoi",
                "A POI's metadata, visitor count and visibility, and the rule that decided the visibility.",
                [poi],
                {
                    "200": _build_json_response("The POI, even if it is private.", "Poi"),
                    "404": _build_error_response("The POI is not known."),
                },
            )
        },
        "/v1/pois/{poi}/similar": {
            "get": _build_authorized_operation(
                "similar",
                "The nearest public POIs by LocationTrails vector.",
                [poi, *_build_query_parameters(queries.SimilarQuery)],
                {
                    "200": _build_json_response("Nearest first.", "Similar"),
                    "404": _build_error_response("The POI is not known."),
                },
            )
        },
        "/v1/events": _build_post_path(
            "publish", "Publish one event or a list. If any event is invalid, none is accepted.", body, accepted
        ),
        "/v1/users/{user}": {
            "get": _build_authorized_operation(
                "getUser",
                "All data stored for a user.",
                [user],
                {
                    "200": _build_json_response("The user's state.", "User"),
                    "404": _build_error_response("No data is stored for the user."),
                },
            ),
            "delete": _build_authorized_operation(
                "forget", "Erase a user, as a `forget` event does.", [user], accepted
            ),
        },
    }


def _build_monitoring_paths() -> Schema:
    topic = _build_path_parameter("topic") | {"schema": {"enum": list(schemas.TOPIC_SCHEMAS)}}
    readiness = {
        "200": _build_json_response("All roles are ready.", "Readiness"),
        "503": _build_json_response("At least one role is not ready.", "Readiness"),
    }
    operations = {
        "/": _build_operation("statusPage", "The status page.", [], _build_document_responses("text/html")),
        "/metrics": _build_operation(
            "metrics", "Prometheus metrics of this instance.", [], _build_document_responses("text/plain")
        ),
        "/healthz": _build_operation(
            "health", "Whether this instance is alive.", [], _build_document_responses("application/json")
        ),
        "/readyz": _build_operation("readiness", "Whether the roles of this instance are ready.", [], readiness),
        "/schemas/{topic}.json": _build_operation(
            "schema",
            "The JSON Schema of a topic's values.",
            [topic],
            _build_document_responses("application/json") | {"404": _build_error_response("There is no such topic.")},
        ),
    }
    return {path: {"get": operation} for path, operation in operations.items()}


def _build_post_path(name: str, summary: str, body_schema: Schema, responses: Schema) -> Schema:
    upload_failures = {
        "408": _build_error_response(f"The body was not received within {UPLOAD_TIMEOUT_SECONDS} s."),
        "413": _build_error_response(f"The body exceeds {MAX_BODY_BYTES} bytes."),
    }
    request_body = {"required": True, "content": {"application/json": {"schema": body_schema}}}
    operation = _build_authorized_operation(name, summary, [], responses | upload_failures)
    return {"post": operation | {"requestBody": request_body}}


def _build_authorized_operation(name: str, summary: str, parameters: list[Schema], responses: Schema) -> Schema:
    retry_header = {"Retry-After": {"required": True, "description": "Seconds to wait.", "schema": {"type": "integer"}}}
    failures = {
        "400": _build_error_response("A parameter or an event is invalid."),
        "401": _build_error_response("The token is missing or invalid."),
        "403": _build_error_response("The token is read-only, or no token is set and the request is not local."),
        "503": _build_error_response("No worker is available, Kafka is unreachable, or too many requests are pending.")
        | {"headers": retry_header},
    }
    return _build_operation(name, summary, parameters, responses | failures) | {"security": [{"token": []}]}


def _build_operation(name: str, summary: str, parameters: list[Schema], responses: Schema) -> Schema:
    return {"operationId": name, "summary": summary, "parameters": parameters, "responses": responses}


def _build_query_parameters(query_type: type[Struct]) -> list[Schema]:
    parameters = []
    for name, property_schema in schemas.build_schema(query_type)["properties"].items():
        # In a query string null is an absent parameter, a list is a repeated one, and a pair is LAT,LON.
        schemas_by_type = {schema["type"]: schema for schema in property_schema.get("anyOf", [property_schema])}
        schema = schemas_by_type.get("string") or next(iter(schemas_by_type.values()))
        description = schema.pop("description", None) or property_schema["description"]
        if name in queries.LIST_PARAMETERS:
            schema = {"type": "array", "items": schema}
        parameters.append({"name": name, "in": "query", "description": description, "schema": schema})
    return parameters


def _build_path_parameter(name: str) -> Schema:
    return {"name": name, "in": "path", "required": True, "schema": schemas.STRING_ID_SCHEMA}


def _build_reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _build_json_response(description: str, name: str) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": _build_reference(name)}}}


def _build_error_response(description: str) -> Schema:
    return _build_json_response(description, "Error")


def _build_document_responses(media_type: str) -> Schema:
    return {"200": {"description": "OK", "content": {media_type: {}}}}
