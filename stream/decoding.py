"""The event parser with the input settings applied, for HTTP, Python and Kafka records."""

import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import tzinfo
from typing import Any

import msgspec

from trailcast.errors import UsageError
from trailcast.stream.schema.events import MAX_RECORD_BYTES, Event, EventRecord, EventValidationError
from trailcast.stream.schema.records import RecordMapper
from trailcast.stream.schema.time_formats import TimeFormat
from trailcast.stream.schema.timestamps import TimeParser, get_timezone
from trailcast.stream.schema.validation import STANDARD_MAPPER, parse_event, validate_record, validate_record_size
from trailcast.stream.settings.input import InputSettings

_REGISTRY_MAGIC = 0
_REGISTRY_HEADER_BYTES = 5
"""Schema Registry's framing: the magic byte and a four-byte schema id."""


class EventParser:
    """Parses the events of HTTP requests and Python calls. `columns` and `decoder` do not apply to them.

    Attributes:
        zone: The configured time zone, or UTC.
    """

    def __init__(self, settings: InputSettings) -> None:
        self.zone = get_timezone(settings.timezone)
        self._time_parser = _build_time_parser(settings)

    def parse_json(self, raw: bytes | None) -> Event:
        """Return the event in one JSON object, or raise `EventValidationError`."""
        return validate_record(STANDARD_MAPPER.map_json(validate_record_size(raw)), self._time_parser)

    def parse_fields(self, fields: Mapping[str, Any]) -> Event:
        """Return the event in `fields`, whose values may be datetimes and NumPy or pandas scalars."""
        return validate_record(STANDARD_MAPPER.map_mapping(fields), self._time_parser)


def build_decoder(settings: InputSettings) -> Callable[[bytes | None], Event | None]:
    """Return a function that converts a Kafka record value to an event, or raises `EventValidationError`.

    The function returns None if the custom decoder skips the record.

    >>> decode_record = build_decoder(InputSettings(columns=("user=member", "poi=venue.id")))
    >>> decode_record(b'{"member": 7, "venue": {"id": "p9"}, "time": 1333476000}').poi
    'p9'
    """
    mapper, time_parser = RecordMapper(settings.column_pairs), _build_time_parser(settings)
    deserialize_record = _import_decoder(settings.decoder) if settings.decoder else None
    is_customized = bool(settings.columns or settings.decoder or settings.time_format)

    def decode_record(raw: bytes | None) -> Event | None:
        if not raw or len(raw) > MAX_RECORD_BYTES:
            raw = validate_record_size(raw)
        # `publish` and the API write standard records to the same topic. These bypass the mapping, so that no
        # mapping can drop an erasure request.
        if is_customized and raw.startswith(b'{"type":"') and (event := _parse_own_record(raw, time_parser.zone)):
            return event
        if not deserialize_record:
            document = raw[_REGISTRY_HEADER_BYTES:] if raw[0] == _REGISTRY_MAGIC else raw
            return validate_record(mapper.map_json(document), time_parser)
        try:
            fields = deserialize_record(raw)
        except Exception as error:  # A custom decoder may raise any exception, whose message may quote the record.
            detail = f"the record could not be decoded ({type(error).__name__})"
            raise EventValidationError("malformed", None, detail) from None
        return None if fields is None else validate_record(mapper.map_mapping(fields), time_parser)

    return decode_record


def _parse_own_record(raw: bytes, zone: tzinfo | None) -> Event | None:
    """Return the event in `raw` if `encode_event` wrote it, which includes an id for each visit and app event."""
    with suppress(EventValidationError, ValueError, RecursionError):
        record, event = msgspec.json.decode(raw, type=EventRecord), parse_event(raw, zone)
        if msgspec.json.encode(record) == raw and record.id == getattr(event, "id", None):
            return event
    return None


def _build_time_parser(settings: InputSettings) -> TimeParser:
    return TimeParser(get_timezone(settings.timezone) if settings.timezone else None, TimeFormat(settings.time_format))


def _import_decoder(name: str) -> Callable[[bytes], Any]:
    try:
        decoder = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"--decoder {name}: {error}; expected MODULE:FUNCTION of a module on PYTHONPATH") from None
    if not callable(decoder):
        raise UsageError(f"--decoder {name} is not callable; expected MODULE:FUNCTION")
    return decoder
