"""Parsing of event timestamps, and the choice of the time zone that decides their local time."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import tzfpy

from trailcast.stream.schema.events import DAY_MS, UNIX_EPOCH, EventRecord, EventValidationError
from trailcast.stream.schema.time_formats import TimeFormat, is_time_of_day, join_date_and_time
from trailcast.stream.schema.values import NULL_MARKERS, format_scalar, is_empty, parse_keyword

ParsedTimestamp = tuple[str, int, int]
"""Local time in ISO 8601, milliseconds since the Unix epoch, and the UTC offset in seconds.

If no zone is known for a time without an offset, UTC is assumed, and the text has no offset.
"""

DETECTED_FORMAT = TimeFormat()

_MIN_YEAR, _MAX_YEAR = 1969, 2105
# The magnitude gives an epoch number's unit: 1e11 is in the year 5138 as seconds, and in 1973 as milliseconds.
_MIN_EPOCH_MS, _MIN_EPOCH_US, _MIN_EPOCH_NS = 10**11, 10**14, 10**17
_MILLISECOND = timedelta(milliseconds=1)
_HOUR_PATTERN = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:(Z|[+-]\d\d(:[0-5]\d)?)?", re.ASCII)
_MAX_CACHED_LENGTH = len("2012-04-03T14:00:00-04:00")
_HOUR_SUFFIXES = [f":{second // 60:02}:{second % 60:02}" for second in range(3600)]
_MS_BY_HOUR_SUFFIX = {suffix: second * 1000 for second, suffix in enumerate(_HOUR_SUFFIXES)}
_UTC_OFFSET_PATTERN = re.compile(r"(?:UTC|GMT)?([+-]?)(\d+(?:\.\d+)?)(?::(\d\d))?")
_MAX_UTC_OFFSET_HOURS = 14
_MAX_ZONE_LENGTH = 64


class TimeParser:
    """Parses the time fields of records.

    Args:
        zone: The zone of records that have neither a nonzero offset nor a `timezone`. If it is None, the coordinates
            give the local time of an instant, and a time without an offset is in UTC.
    """

    def __init__(self, zone: tzinfo | None = None, time_format: TimeFormat = DETECTED_FORMAT) -> None:
        self.zone, self.time_format = zone, time_format

    def parse_time(self, record: EventRecord, lat: float | None = None, lon: float | None = None) -> ParsedTimestamp:
        """Return the time of `record`, whose validated coordinates are `lat` and `lon`."""
        if record.timezone is None and record.date is None and record.utc_time is None:
            value, zone = record.time, self.zone
            if zone is None and type(value) is str and value[-1:] == "Z" and lat and lon:
                zone = find_timezone(lat, lon)  # This avoids parsing the most common instants twice.
            parsed = parse_timestamp(value, zone, self.time_format)
        else:
            zone = _parse_timezone_field(record.timezone) or self.zone
            parsed = self._parse_value(get_raw_time(record), record)
        # Times without an offset stay in UTC, so that they keep their order with events that have no coordinates.
        if parsed[2] or zone is not None or lat is None or lon is None or has_assumed_zone(parsed[0]):
            return parsed
        return parse_timestamp(parsed[0], find_timezone(lat, lon))

    def parse_optional_time(self, record: EventRecord, value: Any, field: str) -> int | None:
        """Return `value`, which is `field` of `record`, in epoch milliseconds, or None if it is missing."""
        if parse_keyword(value) in NULL_MARKERS:
            return None
        try:
            return self._parse_value(value, record)[1]
        except EventValidationError as error:
            if error.field != "time":
                raise
            raise EventValidationError(error.reason, field, re.sub("^time", field, error.detail)) from None

    def parse_end(self, record: EventRecord, start: ParsedTimestamp) -> int | None:
        """Return the `end` of a visit in epoch milliseconds. A time of day is its first occurrence from `start`."""
        start_time, start_ms, _ = start
        text = format_scalar(record.end).strip()
        if text.isdigit() or text.lower() in NULL_MARKERS or not is_time_of_day(text):
            end_ms = self.parse_optional_time(record, record.end, "end")
        elif end_ms := self.parse_optional_time(record, join_date_and_time(start_time[:10], text), "end"):
            end_ms = start_ms + (end_ms - start_ms) % DAY_MS
        if end_ms is not None and end_ms < start_ms:
            raise EventValidationError("invalid", "end", "end must not be before time")
        return end_ms

    def _parse_value(self, value: Any, record: EventRecord) -> ParsedTimestamp:
        record_zone = _parse_timezone_field(record.timezone)
        zone = record_zone or self.zone
        parsed = parse_timestamp(value, zone if is_empty(record.utc_time) else UTC, self.time_format)
        # A numeric `timezone` takes precedence over the offset in the time.
        is_numeric_zone = isinstance(record_zone, timezone) and record_zone is not UTC
        if is_numeric_zone or not (parsed[2] or is_empty(record.utc_time)):
            return _describe_time(datetime.fromisoformat(parsed[0]).astimezone(zone or UTC))
        return parsed


def has_assumed_zone(time: str) -> bool:
    """Return whether the text of a `ParsedTimestamp` with a zero offset was given no offset and no zone."""
    return time[-6] != "+"


def get_raw_time(record: EventRecord) -> Any:
    """Return the unparsed time of `record`, combined from `date`, `time` and `utc_time`."""
    value = record.time if is_empty(record.utc_time) else record.utc_time
    if is_empty(record.date):
        return value
    return join_date_and_time(format_scalar(record.date), format_scalar(value))


@lru_cache(maxsize=1024)
def get_timezone(name: str) -> tzinfo:
    """Return the time zone with the case-insensitive IANA `name`, or raise `EventValidationError`. "" gives UTC."""
    if (lowercase_name := name.lower()) in ("", "utc"):
        return UTC
    # ZoneInfo treats its argument as a file path, so it must receive known names only.
    if lowercase_name not in _load_timezone_names():
        raise EventValidationError("invalid", "timezone", "timezone must be an IANA name, such as Europe/Paris")
    return ZoneInfo(_load_timezone_names()[lowercase_name])


@lru_cache(maxsize=16_384)
def find_timezone(lat: float, lon: float) -> tzinfo:
    """Return the time zone at a position, or UTC if the time zone database does not know it."""
    name = tzfpy.get_tz(lon, lat)
    return get_timezone(name) if name.lower() in _load_timezone_names() else UTC


def parse_timestamp(value: Any, zone: tzinfo | None, time_format: TimeFormat = DETECTED_FORMAT) -> ParsedTimestamp:
    """Parse a time, or raise `EventValidationError`. `zone` gives the local time unless `value` has a nonzero offset.

    >>> parse_timestamp("2012-04-03T14:00:05-04:00", UTC)
    ('2012-04-03T14:00:05-04:00', 1333476005000, -14400)
    """
    # Parsing and formatting would dominate the cost of validation, so ISO 8601 and epoch seconds are cached per hour.
    if time_format.strptime_format:
        return _parse_uncached(value, zone, time_format)
    if type(value) is str and len(value) <= _MAX_CACHED_LENGTH:
        ms = _MS_BY_HOUR_SUFFIX.get(hour_suffix := value[13:19])
        if ms is not None and (hour := _parse_hour(value[:14] + value[19:], zone)):
            return f"{hour[0]}{hour_suffix}{hour[1]}", hour[2] + ms, hour[3]
    elif type(value) is int and 10**9 <= value < 4 * 10**9 and (hour := _parse_epoch_hour(value // 3600, zone)):
        return f"{hour[0]}{_HOUR_SUFFIXES[value % 3600]}{hour[1]}", value * 1000, hour[3]
    return _parse_uncached(value, zone, time_format)


@cache
def _load_timezone_names() -> dict[str, str]:
    """Return the IANA names, keyed by their lowercase form."""
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


@lru_cache(maxsize=32_768)
def _parse_hour(text: str, zone: tzinfo | None) -> tuple[str, str, int, int] | None:
    """Parse ISO 8601 `text` whose minutes and seconds were removed.

    Returns:
        The local time's text before and after the minutes and seconds, the hour's start in epoch milliseconds, and
        the UTC offset. None if `text` has another format, or if it is not one whole local hour.
    """
    if not _HOUR_PATTERN.fullmatch(text):
        return None
    first, first_ms, offset = _parse_uncached(f"{text[:13]}:00:00{text[14:]}", zone, DETECTED_FORMAT)
    has_own_offset = bool(text[15:].strip("0:"))  # No zone applies to it, so it cannot change within the hour.
    if not has_own_offset and _parse_uncached(f"{text[:13]}:59:59{text[14:]}", zone, DETECTED_FORMAT)[2] != offset:
        return None
    return (first[:13], first[19:], first_ms, offset) if first[13:19] == ":00:00" else None


@lru_cache(maxsize=32_768)
def _parse_epoch_hour(hour_index: int, zone: tzinfo | None) -> tuple[str, str, int, int] | None:
    return _parse_hour(f"{UNIX_EPOCH + timedelta(hours=hour_index):%Y-%m-%dT%H}:Z", zone)


def _parse_uncached(value: Any, zone: tzinfo | None, time_format: TimeFormat) -> ParsedTimestamp:
    if is_empty(value):
        raise EventValidationError("missing", "time", "time is missing")
    parsed = time_format.parse_value(value)
    try:
        if not isinstance(parsed, datetime):
            parsed = UNIX_EPOCH + _convert_epoch_to_ms(parsed) * _MILLISECOND
        if parsed.tzinfo is None:
            parsed = parsed.replace(tzinfo=zone)
        elif not parsed.utcoffset():
            parsed = parsed.astimezone(zone or UTC)
    except (ValueError, OverflowError):
        raise EventValidationError("invalid", "time", f"time must be from {_MIN_YEAR} to {_MAX_YEAR}") from None
    return _describe_time(parsed)


def _describe_time(local_time: datetime) -> ParsedTimestamp:
    if not _MIN_YEAR <= local_time.year <= _MAX_YEAR:
        reason = "future" if local_time.year > _MAX_YEAR else "invalid"
        raise EventValidationError(reason, "time", f"time must be from {_MIN_YEAR} to {_MAX_YEAR}")
    utc_offset_seconds = int((local_time.utcoffset() or timedelta()).total_seconds())
    elapsed = (local_time if local_time.tzinfo else local_time.replace(tzinfo=UTC)) - UNIX_EPOCH
    return local_time.isoformat(), elapsed // _MILLISECOND, utc_offset_seconds


def _convert_epoch_to_ms(number: float) -> int:
    if abs(number) >= _MIN_EPOCH_US:
        return int(number // (10**6 if abs(number) >= _MIN_EPOCH_NS else 1000))
    return round(number if abs(number) >= _MIN_EPOCH_MS else number * 1000)


def _parse_timezone_field(value: Any) -> tzinfo | None:
    if is_empty(value):
        return None
    text = format_scalar(value)[:_MAX_ZONE_LENGTH]
    return _parse_utc_offset(text) or get_timezone(text)


@lru_cache(maxsize=1024)
def _parse_utc_offset(text: str) -> timezone | None:
    """Parse an offset such as -05:00, or a number of hours, minutes or seconds. Return None for other text.

    The magnitude determines the unit: every nonzero UTC offset is over 14 minutes and at most 14 hours.
    """
    if not (offset_match := _UTC_OFFSET_PATTERN.fullmatch(text.replace("−", "-"))):
        return None
    sign, digits, minutes = offset_match.groups("")
    if sign and len(digits) == 4 and digits.isdigit() and digits < "1401" and digits[2:] in ("00", "30", "45"):
        digits, minutes = digits[:2], digits[2:]  # The format is HHMM.
    number = float(digits)
    unit_seconds = 3600 if number <= _MAX_UTC_OFFSET_HOURS else 60 if number <= _MAX_UTC_OFFSET_HOURS * 60 else 1
    seconds = number * unit_seconds + int(minutes or 0) * 60
    if seconds > _MAX_UTC_OFFSET_HOURS * 3600 or seconds % (15 * 60):
        detail = "timezone must be an IANA name, or an offset such as -05:00 or -300"
        raise EventValidationError("invalid", "timezone", detail)
    # The name distinguishes a zero offset from the zone UTC.
    return timezone(timedelta(seconds=-seconds if sign == "-" else seconds), "offset")
