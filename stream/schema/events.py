"""Event types: the public JSON record, its limits, and the validated events that the service processes."""

from datetime import UTC, datetime, timedelta, timezone
from typing import Any, Literal

import msgspec

MAX_RECORD_BYTES = 65_536
MAX_ID_LENGTH = 256
MAX_CATEGORIES = 64
MAX_CATEGORY_LENGTH = 128
MAX_LIST_BYTES = 28_000
"""The maximum size of a list as JSON. It keeps the encoded form of every valid event within `MAX_RECORD_BYTES`."""
MAX_RADIUS_METERS = 5000
DAY_MS = 86_400_000
UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Visibility = Literal["public", "private", "auto"]

_encode_json = msgspec.json.Encoder().encode


class EventValidationError(Exception):
    """A record violates the event schema or a limit.

    Attributes:
        reason: The public error code: `malformed`, `missing`, `invalid`, `future`, `limit`, `expired`
            or `conflict`.
        field: The offending field, or None if the error concerns the entire record.
        detail: The message. It must never quote a user id or a coordinate, which are personal data.
    """

    def __init__(self, reason: str, field: str | None, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.field, self.detail = reason, field, detail


# The event structs are stored as tagged arrays: never reorder their fields or change their tags.
# The entries of event batches that are not events use the tags 4, 5 and those from 20.


class Visit(msgspec.Struct, array_like=True, tag=0, gc=False):
    """A user's visit to a POI.

    Attributes:
        time: The user's local time, in ISO 8601.
        timestamp_ms: The same instant, in milliseconds since the Unix epoch.
        utc_offset_seconds: The offset of the local time, east of UTC.
        end_ms: The end of the stay, if it is known. It is not before `timestamp_ms`.
        has_assumed_zone: The time had no offset and no zone, and was read as UTC.
        sent_ms: The timestamp of the input record, or 0 if there was none.
    """

    user: str
    id: str
    poi: str
    time: str
    timestamp_ms: int
    utc_offset_seconds: int
    poi_categories: tuple[str, ...] = ()
    app_categories: tuple[str, ...] = ()
    lat: float | None = None
    lon: float | None = None
    end_ms: int | None = None
    has_assumed_zone: bool = False
    sent_ms: int = 0


class AppUse(msgspec.Struct, array_like=True, tag=1, gc=False):
    """App usage, which is joined to the user's preceding visit. The time fields are as in `Visit`."""

    user: str
    id: str
    time: str
    timestamp_ms: int
    app_categories: tuple[str, ...]
    has_assumed_zone: bool = False


class PoiMetadataEvent(msgspec.Struct, array_like=True, tag=2, gc=False):
    """A partial update of a POI's metadata. Omitted and None fields keep their stored values.

    Attributes:
        tags: An empty tuple removes all tags.
        opening_hours: In OpenStreetMap's syntax. An empty string removes them.
        radius: The distance in meters within which a position belongs to the POI.
        deleted: Removes all metadata that earlier events set. No other field is set with it.
    """

    poi: str
    name: str | None = None
    poi_categories: tuple[str, ...] = ()
    lat: float | None = None
    lon: float | None = None
    hidden: bool | None = None
    visibility: Visibility | None = None
    tags: tuple[str, ...] | None = None
    opening_hours: str | None = None
    radius: float | None = None
    deleted: bool = False


class ErasureEvent(msgspec.Struct, array_like=True, tag=3, gc=False):
    """A request to erase a user (type `forget`). Without a `timestamp_ms`, intake sets its input record's."""

    user: str
    timestamp_ms: int | None = None


class Departure(msgspec.Struct, array_like=True, tag=6, gc=False):
    """The end of the user's latest visit.

    Attributes:
        visit_id: The visit that ends, if the departure was derived from it. Public records do not have it.
    """

    user: str
    timestamp_ms: int
    visit_id: str | None = None


class Position(msgspec.Struct, array_like=True, tag=7, gc=False):
    """A GPS fix, with its `accuracy` in meters. The time fields are as in `Visit`."""

    user: str
    timestamp_ms: int
    utc_offset_seconds: int
    lat: float
    lon: float
    accuracy: float | None = None


class Retraction(msgspec.Struct, array_like=True, tag=8, gc=False):
    """A request to remove visits (type `retract`): either those in `ids`, or those in [`from_ms`, `to_ms`).

    `timestamp_ms` is as in `ErasureEvent`, and `sent_ms` as in `Visit`.
    """

    user: str
    ids: tuple[str, ...] = ()
    from_ms: int | None = None
    to_ms: int | None = None
    timestamp_ms: int | None = None
    sent_ms: int = 0


class UserMerge(msgspec.Struct, array_like=True, tag=9, gc=False):
    """A request to move the history of `user` to the user `into`. `timestamp_ms` is as in `ErasureEvent`."""

    user: str
    into: str
    timestamp_ms: int | None = None


class PoiMerge(msgspec.Struct, array_like=True, tag=10, gc=False):
    """A request to move the history of `poi` to the POI `into`. `timestamp_ms` is as in `ErasureEvent`."""

    poi: str
    into: str
    timestamp_ms: int | None = None


Correction = ErasureEvent | Retraction | UserMerge | PoiMerge
PoiEvent = PoiMetadataEvent | PoiMerge
Event = Visit | AppUse | Departure | Position | PoiMetadataEvent | Correction


class PoiEventReplica(msgspec.Struct, array_like=True, tag=11, gc=False):
    """A POI event in the log of a partition that does not own the POI. The input record is counted by the owner."""

    event: PoiEvent


class EventRecord(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """The public form of an event, before validation. Each field holds a JSON value or the text of a cell.

    Attributes:
        date: Is combined with a time of day in `time`.
        utc_time: Replaces `time`, and is in UTC even without an offset.
    """

    type: Any = None
    id: Any = None
    user: Any = None
    poi: Any = None
    time: Any = None
    timezone: Any = None
    name: Any = None
    poi_categories: Any = None
    app_categories: Any = None
    lat: Any = None
    lon: Any = None
    hidden: Any = None
    end: Any = None
    accuracy: Any = None
    visibility: Any = None
    tags: Any = None
    opening_hours: Any = None
    radius: Any = None
    deleted: Any = None
    ids: Any = None
    from_: Any = msgspec.field(default=None, name="from")
    to: Any = None
    into: Any = None
    date: Any = None
    utc_time: Any = None


INPUT_FIELDS: tuple[str, ...] = tuple(field.encode_name for field in msgspec.structs.fields(EventRecord))


def get_event_key(event: Event) -> str:
    """Return the id that `event` is partitioned by: the POI's for a POI event, and otherwise the user's."""
    return event.poi if isinstance(event, PoiEvent) else event.user


def format_timestamp(timestamp_ms: int, utc_offset_seconds: int = 0) -> str:
    """Return the local time at `timestamp_ms` in ISO 8601.

    >>> format_timestamp(1333476005000, -14400)
    '2012-04-03T14:00:05-04:00'
    """
    zone = timezone(timedelta(seconds=utc_offset_seconds))
    return (UNIX_EPOCH + timedelta(milliseconds=timestamp_ms)).astimezone(zone).isoformat()


def encode_event(event: Event) -> bytes:
    """Encode `event` as its public JSON record. `parse_event` is the inverse."""
    return _encode_json(build_record(event))


def build_record(event: Event) -> EventRecord:
    """Return the public record of `event`. Input settings affect only a time with an assumed zone."""
    match event:
        case Visit():
            record = EventRecord(
                type="visit",
                id=event.id,
                user=event.user,
                poi=event.poi,
                time=event.time,
                poi_categories=event.poi_categories or None,
                app_categories=event.app_categories or None,
                lat=event.lat,
                lon=event.lon,
                end=_format_optional(event.end_ms, event.utc_offset_seconds),
            )
        case AppUse():
            record = EventRecord(
                type="app", id=event.id, user=event.user, time=event.time, app_categories=event.app_categories
            )
        case Position():
            time = format_timestamp(event.timestamp_ms, event.utc_offset_seconds)
            record = EventRecord(
                type="position", user=event.user, time=time, lat=event.lat, lon=event.lon, accuracy=event.accuracy
            )
        case Departure():
            return EventRecord(type="departure", user=event.user, time=format_timestamp(event.timestamp_ms))
        case PoiMetadataEvent():
            return EventRecord(
                type="poi",
                poi=event.poi,
                name=event.name,
                poi_categories=event.poi_categories,
                lat=event.lat,
                lon=event.lon,
                hidden=event.hidden,
                visibility=event.visibility,
                tags=event.tags,
                opening_hours=event.opening_hours,
                radius=event.radius,
                deleted=event.deleted or None,
            )
        case _:
            return _build_correction_record(event)
    if record.time.endswith("+00:00"):
        if getattr(event, "has_assumed_zone", False):
            record.time, record.end = record.time[:-6], record.end and record.end[:-6]
        else:
            record.timezone = "UTC"  # A zero offset alone would leave the zone to the reader.
    return record


def _build_correction_record(event: Correction) -> EventRecord:
    time = _format_optional(event.timestamp_ms)
    match event:
        case ErasureEvent():
            return EventRecord(type="forget", user=event.user, time=time)
        case Retraction():
            start, stop = _format_optional(event.from_ms), _format_optional(event.to_ms)
            return EventRecord(type="retract", user=event.user, time=time, ids=event.ids or None, from_=start, to=stop)
        case UserMerge():
            return EventRecord(type="merge", user=event.user, time=time, into=event.into)
        case PoiMerge():
            return EventRecord(type="merge", poi=event.poi, time=time, into=event.into)


def _format_optional(timestamp_ms: int | None, utc_offset_seconds: int = 0) -> str | None:
    return None if timestamp_ms is None else format_timestamp(timestamp_ms, utc_offset_seconds)
