"""JSON Schemas of the public topics. Output schemas are generated from the types that the service encodes."""

from typing import Any, get_args

import msgspec

from trailcast.stream.schema import events
from trailcast.stream.schema.outputs import Recommendation, RejectedRecord, Trail

Schema = dict[str, Any]

DIALECT = "https://json-schema.org/draft/2020-12/schema"
STRING_ID_SCHEMA = {"type": "string", "minLength": 1, "maxLength": events.MAX_ID_LENGTH}

_ID_SCHEMA = STRING_ID_SCHEMA | {
    "type": ["string", "integer"],
    "description": "An integer is equivalent to its decimal string.",
}
_TIME_SCHEMA = {
    "type": ["string", "number"],
    "description": "ISO 8601, or epoch seconds, milliseconds or microseconds; at most a day ahead of the clock.",
}
_CATEGORIES_SCHEMA = {
    "type": ["array", "null"],
    "maxItems": events.MAX_CATEGORIES,
    "items": {"type": "string", "maxLength": events.MAX_CATEGORY_LENGTH},
}
_OPTIONAL_TIME_SCHEMA = _TIME_SCHEMA | {"type": ["string", "number", "null"]}
_TEXT_SCHEMA = {"type": ["string", "null"], "maxLength": events.MAX_ID_LENGTH}
_COORDINATE_PROPERTIES = {
    "lat": {"type": ["number", "null"], "minimum": -90, "maximum": 90},
    "lon": {"type": ["number", "null"], "minimum": -180, "maximum": 180},
}
_POI_PROPERTIES = {"poi": _ID_SCHEMA, "poi_categories": _CATEGORIES_SCHEMA} | _COORDINATE_PROPERTIES
_USER_TIME_PROPERTIES = {
    "user": _ID_SCHEMA,
    "time": _TIME_SCHEMA,
    "timezone": {"type": ["string", "null"], "description": "IANA zone, for a time with no offset or a zero offset."},
}
_APP_PROPERTIES = _USER_TIME_PROPERTIES | {
    "id": _ID_SCHEMA
    | {"type": ["string", "integer", "null"], "minLength": 0, "description": "Events are deduplicated by id."},
    "app_categories": _CATEGORIES_SCHEMA,
}
_VISIT_PROPERTIES = _APP_PROPERTIES | _POI_PROPERTIES | {"end": _OPTIONAL_TIME_SCHEMA}
_POSITION_PROPERTIES = (
    _USER_TIME_PROPERTIES
    | _COORDINATE_PROPERTIES
    | {"accuracy": {"type": ["number", "null"], "description": "Metres."}}
)
_POI_METADATA_PROPERTIES = _POI_PROPERTIES | {
    "name": _TEXT_SCHEMA,
    "hidden": {"type": ["boolean", "null"], "description": "A hidden POI is never recommended."},
    "visibility": {"enum": [*get_args(events.Visibility), None]},
    "tags": _CATEGORIES_SCHEMA,
    "opening_hours": _TEXT_SCHEMA | {"description": "In OpenStreetMap's syntax and the POI's zone."},
    "radius": {
        "type": ["number", "null"],
        "exclusiveMinimum": 0,
        "maximum": events.MAX_RADIUS_METERS,
        "description": "Metres within which a position belongs to the POI.",
    },
    "deleted": {"type": ["boolean", "null"], "description": "Removes all metadata that `poi` events have set."},
}


def _build_event_schema(event_type: str, description: str, properties: Schema, *required: str) -> Schema:
    type_values = [event_type] if "type" in required else [event_type, None]
    properties = {"type": {"enum": type_values}, **properties}
    return {
        "title": event_type,
        "description": description,
        "type": "object",
        "properties": properties,
        "required": required,
    }


def _build_correction_schema(event_type: str, description: str, properties: Schema) -> Schema:
    return _build_event_schema(
        event_type, description, properties | {"time": _OPTIONAL_TIME_SCHEMA}, "type", *properties
    )


_CORRECTION_SCHEMAS = [
    _build_correction_schema("forget", "Erases a user.", {"user": _ID_SCHEMA}),
    _build_correction_schema(
        "retract",
        "Removes visits by id.",
        {"user": _ID_SCHEMA, "ids": {"type": "array", "minItems": 1, "items": _ID_SCHEMA}},
    )
    | {"title": "retract ids"},
    _build_correction_schema(
        "retract",
        "Removes the visits from `from` up to, but not including, `to`.",
        {"user": _ID_SCHEMA, "from": _TIME_SCHEMA, "to": _TIME_SCHEMA},
    )
    | {"title": "retract range"},
    _build_correction_schema("merge", "Moves a user's history to another.", {"user": _ID_SCHEMA, "into": _ID_SCHEMA})
    | {"title": "merge users"},
    _build_correction_schema("merge", "Moves a POI's history to another.", {"poi": _ID_SCHEMA, "into": _ID_SCHEMA})
    | {"title": "merge POIs"},
]
EVENT_SCHEMA: Schema = {
    "title": "Event",
    "description": f"Up to {events.MAX_RECORD_BYTES} bytes. Unknown fields are ignored and never stored.",
    "anyOf": [
        _build_event_schema("visit", "A user at a POI.", _VISIT_PROPERTIES, "user", "poi", "time"),
        _build_event_schema(
            "app", "App usage, joined to the user's latest visit.", _APP_PROPERTIES, "user", "time", "app_categories"
        ),
        _build_event_schema(
            "departure", "Ends the user's latest visit.", _USER_TIME_PROPERTIES, "type", "user", "time"
        ),
        _build_event_schema("position", "A GPS fix.", _POSITION_PROPERTIES, "user", "time", "lat", "lon"),
        _build_event_schema(
            "poi", "POI metadata that overrides the values in visits.", _POI_METADATA_PROPERTIES, "type", "poi"
        ),
        *_CORRECTION_SCHEMAS,
    ],
}
HISTORY_VISIT_SCHEMA = _build_event_schema(
    "visit", "A visit of an anonymous session.", _VISIT_PROPERTIES, "poi", "time"
)


_PUBLISHED_TITLES = {
    "RejectedRecord": "Rejected",
    "RejectedEvent": "Refused",
    "ErrorResponse": "Error",
    "AcceptedResponse": "Accepted",
    "SimilarPoisResponse": "Similar",
    "ReadinessResponse": "Readiness",
    "UserResponse": "User",
    "PoiStatusResponse": "Poi",
}
"""Schema titles that differ from the class name. Client generators derive type names from titles."""


def build_schema(struct_type: Any) -> Schema:
    """Return the schema of `struct_type` with every `$ref` inlined, so that it can be embedded in any document."""
    schema = msgspec.json.schema(struct_type)
    definitions = schema.pop("$defs", {})
    for definition in definitions.values():
        definition["title"] = _PUBLISHED_TITLES.get(definition["title"], definition["title"])

    def inline_references(node: Any) -> Any:
        if isinstance(node, dict):
            if "$ref" in node:
                return inline_references(definitions[node["$ref"].rpartition("/")[2]])
            return {key: inline_references(value) for key, value in node.items()}
        return [inline_references(item) for item in node] if isinstance(node, list) else node

    return dict(inline_references(schema))


TOPIC_SCHEMAS: dict[str, Schema] = {
    name: {"$schema": DIALECT, **schema}
    for name, schema in {
        "events": EVENT_SCHEMA,
        "recommendations": build_schema(Recommendation),
        "trails": build_schema(Trail),
        "rejected": build_schema(RejectedRecord),
        "corrections": {"title": "Correction", "anyOf": _CORRECTION_SCHEMAS},
    }.items()
}
