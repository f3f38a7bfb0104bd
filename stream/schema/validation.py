"""The event parser: every record from a file, a topic, HTTP or Python becomes an event in `validate_record`.

Every function here reports invalid input by raising `EventValidationError`. A field that an event's type does not
use is ignored, whatever it holds.
"""

import math
from collections.abc import Callable, Mapping
from datetime import tzinfo
from functools import lru_cache
from typing import Any, cast, get_args

import msgspec
import opening_hours
from xxhash import xxh3_64_hexdigest

from trailcast.stream.schema.events import (
    DAY_MS,
    MAX_ID_LENGTH,
    MAX_RADIUS_METERS,
    MAX_RECORD_BYTES,
    AppUse,
    Departure,
    ErasureEvent,
    Event,
    EventRecord,
    EventValidationError,
    PoiMerge,
    PoiMetadataEvent,
    Position,
    Retraction,
    UserMerge,
    Visibility,
    Visit,
)
from trailcast.stream.schema.records import RecordMapper
from trailcast.stream.schema.timestamps import TimeParser, get_raw_time, has_assumed_zone
from trailcast.stream.schema.values import (
    NULL_MARKERS,
    is_empty,
    log_ignored_field,
    parse_boolean,
    parse_coordinates,
    parse_id,
    parse_ids,
    parse_keyword,
    parse_names,
    parse_number,
    parse_text,
)

MAX_FUTURE_MS = DAY_MS
"""The maximum by which an event's timestamp may exceed the current time."""

STANDARD_MAPPER = RecordMapper()

_encode_json = msgspec.json.Encoder().encode
_get_time_parser = lru_cache(maxsize=16)(TimeParser)


def parse_event(raw: bytes | None, zone: tzinfo | None = None) -> Event:
    """Decode and validate the JSON record `raw`. `zone` is as in `TimeParser`.

    >>> parse_event(b'{"user": 7, "poi": "p9", "time": 1333476000, "lat": 40.7, "lon": -74.0}').time
    '2012-04-03T14:00:00-04:00'
    """
    return validate_record(STANDARD_MAPPER.map_json(validate_record_size(raw)), _get_time_parser(zone))


def convert_event(fields: Mapping[str, Any], zone: tzinfo | None = None) -> Event:
    """Validate the already decoded `fields` of a record. `zone` is as in `TimeParser`."""
    return validate_record(STANDARD_MAPPER.map_mapping(fields), _get_time_parser(zone))


def validate_record(record: EventRecord, time_parser: TimeParser) -> Event:
    """Return the event for `record`."""
    event_type = record.type
    if event_type == "visit" or (not event_type and record.poi):
        return _build_visit(record, time_parser)
    if not (build_event := _BUILDERS_BY_TYPE.get(event_type) if type(event_type) is str else None):
        build_event = _BUILDERS_BY_TYPE.get(parse_keyword(event_type) or _infer_type(record))
    if not build_event:
        raise EventValidationError("invalid", "type", f"type must be one of {', '.join(_BUILDERS_BY_TYPE)}")
    return build_event(record, time_parser)


def validate_record_size(raw: bytes | None) -> bytes:
    """Return `raw` if it has from 1 to `MAX_RECORD_BYTES` bytes."""
    if not raw:
        raise EventValidationError("malformed", None, "the record has no value")
    if len(raw) > MAX_RECORD_BYTES:
        raise EventValidationError("limit", None, f"the record has {len(raw)} bytes (maximum {MAX_RECORD_BYTES})")
    return raw


def reject_future_event(event: Event, now_ms: int) -> None:
    """Raise if a timestamp of `event` exceeds `now_ms` by more than `MAX_FUTURE_MS`."""
    limit_ms = now_ms + MAX_FUTURE_MS
    if (getattr(event, "timestamp_ms", 0) or 0) > limit_ms:
        raise EventValidationError("future", "time", "time is more than a day ahead of the clock")
    if type(event) is Visit and (event.end_ms or 0) > limit_ms:
        raise EventValidationError("future", "end", "end is more than a day ahead of the clock")


def resolve_event_id(provided_id: Any, poi: str | None, timestamp_ms: int, app_categories: tuple[str, ...]) -> str:
    """Return the validated `provided_id` or, if it is empty, a hash of the other arguments."""
    if provided_id is None or provided_id == "":
        return xxh3_64_hexdigest(_encode_json((poi, timestamp_ms, app_categories)))
    return parse_id(provided_id, "id")


def _infer_type(record: EventRecord) -> str:
    if not is_empty(record.poi):
        return "visit"
    if parse_names(record.app_categories, "app_categories"):
        return "app"
    return "visit" if is_empty(record.lat) and is_empty(record.lon) else "position"


def _build_visit(record: EventRecord, time_parser: TimeParser) -> Visit:
    user, poi = record.user, record.poi
    # This is the hot path of intake, and valid string ids need no call.
    if not (type(user) is type(poi) is str and user and poi and len(user) + len(poi) <= MAX_ID_LENGTH):
        user, poi = parse_id(user, "user"), parse_id(poi, "poi")
    lat, lon = parse_coordinates(record.lat, record.lon)
    time, timestamp_ms, utc_offset_seconds = start = time_parser.parse_time(record, lat, lon)
    poi_categories = parse_names(record.poi_categories, "poi_categories")
    app_categories = () if record.app_categories is None else parse_names(record.app_categories, "app_categories")
    if not (type(event_id := record.id) is str and 0 < len(event_id) <= MAX_ID_LENGTH):
        event_id = resolve_event_id(event_id, poi, timestamp_ms, app_categories)
    end_ms = None if record.end is None else time_parser.parse_end(record, start)
    if is_assumed := not utc_offset_seconds and has_assumed_zone(time):
        time += "+00:00"
    return Visit(
        user,
        event_id,
        poi,
        time,
        timestamp_ms,
        utc_offset_seconds,
        poi_categories,
        app_categories,
        lat,
        lon,
        end_ms,
        is_assumed,
    )


def _build_app_use(record: EventRecord, time_parser: TimeParser) -> AppUse:
    user = parse_id(record.user, "user")
    time, timestamp_ms, utc_offset_seconds = time_parser.parse_time(record)
    if not (app_categories := parse_names(record.app_categories, "app_categories")):
        raise EventValidationError("missing", "app_categories", "an app event requires app_categories")
    if is_assumed := not utc_offset_seconds and has_assumed_zone(time):
        time += "+00:00"
    event_id = resolve_event_id(record.id, None, timestamp_ms, app_categories)
    return AppUse(user, event_id, time, timestamp_ms, app_categories, is_assumed)


def _build_departure(record: EventRecord, time_parser: TimeParser) -> Departure:
    return Departure(user=parse_id(record.user, "user"), timestamp_ms=time_parser.parse_time(record)[1])


def _build_position(record: EventRecord, time_parser: TimeParser) -> Position:
    user = parse_id(record.user, "user")
    lat, lon = parse_coordinates(record.lat, record.lon)
    if lat is None or lon is None:
        raise EventValidationError("missing", "lat", "a position event requires lat and lon, other than 0,0")
    _, timestamp_ms, utc_offset_seconds = time_parser.parse_time(record, lat, lon)
    try:
        accuracy = parse_number(record.accuracy, "accuracy")
    except EventValidationError as error:
        log_ignored_field(error.detail)
        accuracy = None
    # Android reports an unknown accuracy as 0, and iOS as a negative number.
    accuracy = accuracy if accuracy is not None and 0 < accuracy < math.inf else None
    return Position(user, timestamp_ms, utc_offset_seconds, lat, lon, accuracy)


def _build_poi_metadata_event(record: EventRecord, time_parser: TimeParser) -> PoiMetadataEvent:
    poi = parse_id(record.poi, "poi")
    if parse_boolean(record.deleted, "deleted"):
        return PoiMetadataEvent(poi=poi, deleted=True)
    if (hours := parse_text(record.opening_hours, "opening_hours")) and not opening_hours.validate(hours):
        detail = "opening_hours must be in OpenStreetMap's syntax, such as Mo-Fr 08:00-18:00"
        raise EventValidationError("invalid", "opening_hours", detail)
    if (visibility := parse_keyword(record.visibility)) not in (*NULL_MARKERS, *get_args(Visibility)):
        raise EventValidationError("invalid", "visibility", "visibility must be public, private or auto")
    if (radius := parse_number(record.radius, "radius")) is not None and not 0 < radius <= MAX_RADIUS_METERS:
        raise EventValidationError("invalid", "radius", f"radius must be above 0 and at most {MAX_RADIUS_METERS} m")
    lat, lon = parse_coordinates(record.lat, record.lon)
    return PoiMetadataEvent(
        poi=poi,
        name=parse_text(record.name, "name"),
        poi_categories=parse_names(record.poi_categories, "poi_categories"),
        lat=lat,
        lon=lon,
        hidden=parse_boolean(record.hidden, "hidden"),
        visibility=None if visibility in NULL_MARKERS else cast(Visibility, visibility),
        tags=None if parse_keyword(record.tags) in NULL_MARKERS else parse_names(record.tags, "tags"),
        opening_hours=hours,
        radius=radius,
    )


def _build_erasure_event(record: EventRecord, time_parser: TimeParser) -> ErasureEvent:
    return ErasureEvent(parse_id(record.user, "user"), _parse_correction_time(record, time_parser))


def _build_retraction(record: EventRecord, time_parser: TimeParser) -> Retraction:
    user, timestamp_ms = parse_id(record.user, "user"), _parse_correction_time(record, time_parser)
    from_ms = time_parser.parse_optional_time(record, record.from_, "from")
    to_ms = time_parser.parse_optional_time(record, record.to, "to")
    if record.ids is not None and (ids := parse_ids(record.ids, "ids")):
        if from_ms is not None or to_ms is not None:
            raise EventValidationError("invalid", "ids", "a retract event takes either ids, or from and to")
        return Retraction(user, ids=ids, timestamp_ms=timestamp_ms)
    if from_ms is None or to_ms is None:
        raise EventValidationError("missing", "ids", "a retract event requires ids, or both from and to")
    if to_ms <= from_ms:
        raise EventValidationError("invalid", "to", "to must be after from")
    return Retraction(user, from_ms=from_ms, to_ms=to_ms, timestamp_ms=timestamp_ms)


def _build_merge(record: EventRecord, time_parser: TimeParser) -> UserMerge | PoiMerge:
    is_user_merge = is_empty(record.poi)
    if not is_user_merge and not is_empty(record.user):
        raise EventValidationError("invalid", "poi", "a merge event takes either user or poi")
    source = parse_id(record.user, "user") if is_user_merge else parse_id(record.poi, "poi")
    if (into := parse_id(record.into, "into")) == source:
        raise EventValidationError("invalid", "into", "into must differ from the id that is merged")
    return (UserMerge if is_user_merge else PoiMerge)(source, into, _parse_correction_time(record, time_parser))


def _parse_correction_time(record: EventRecord, time_parser: TimeParser) -> int | None:
    return time_parser.parse_optional_time(record, get_raw_time(record), "time")


_BUILDERS_BY_TYPE: dict[str, Callable[[EventRecord, TimeParser], Event]] = {
    "visit": _build_visit,
    "app": _build_app_use,
    "departure": _build_departure,
    "position": _build_position,
    "poi": _build_poi_metadata_event,
    "forget": _build_erasure_event,
    "retract": _build_retraction,
    "merge": _build_merge,
}
