"""Recognition of the formats in which dates and times are written. An ambiguous date order is an error."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import Any

from trailcast.stream.schema.events import EventValidationError

# Date orders. A date is unambiguous if it has a month name or starts with a four-digit year.
DAY_FIRST, MONTH_FIRST, YEAR_FIRST, UNAMBIGUOUS = "%d/%m/%Y", "%m/%d/%Y", "%y/%m/%d", ""
_MONTH_NAME_FORMATS = ("%d %B %Y", "%B %d %Y", "%d %B %y", "%Y %B %d")
_DATE_FORMATS_BY_ORDER = {
    UNAMBIGUOUS: ["%Y %m %d", *(template.replace("B", code) for template in _MONTH_NAME_FORMATS for code in "bB")],
    DAY_FIRST: ["%d %m %Y", "%d %m %y"],
    MONTH_FIRST: ["%m %d %Y", "%m %d %y"],
    YEAR_FIRST: ["%y %m %d"],
}
_NUMBER_PATTERN = re.compile(r"-?\d+([.,]\d+)?([eE]\+\d\d)?")
_EPOCH_PATTERN = re.compile(r"\d{10}(\d{3})*(\.\d+)?")
_BASIC_ISO_PATTERN = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(T?\d{4}(\d\d)?(Z|[+-]\d{4})?)?")
_TIME_OF_DAY_PATTERN = re.compile(
    r"T?(?<!\d)(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?\s*(?:(?P<am_pm>[AP])\.?M\b\.?)?"
    r"\s*(?P<utc>Z|UTC|GMT)?\s*(?:(?P<offset>[+-]\d\d?(?::?\d\d)?)(?:\s*\([A-Z ]+\))?)?"
)
# Weekday names, "at", ordinal suffixes, the T of "Sept", and punctuation.
_IGNORED_DATE_TOKEN_PATTERN = re.compile(
    r"\b(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|\bAT\b|(?<=\d)(ST|ND|RD|TH)\b|(?<=SEP)T\b|[\W_]"
)
_MAX_TIME_LENGTH = 100
# A spreadsheet serial date counts days since this epoch. The accepted range is 1982 to 2064.
_SERIAL_DATE_EPOCH = datetime(1899, 12, 30)
_MIN_SERIAL_DATE, _MAX_SERIAL_DATE = 30_000, 60_000
_DAY_FRACTION_PATTERN = re.compile(r"0([.,]\d+)?")


class TimeFormat:
    """Resolves what a time value leaves open from that value alone. A file's subclass uses all of its values.

    Args:
        strptime_format: The format that is tried first, or "" to detect the format.
    """

    def __init__(self, strptime_format: str = "") -> None:
        self.strptime_format = strptime_format

    def get_date_order(self, date_text: str) -> str:
        """Return the order of day, month and year in `date_text`."""
        return infer_date_order([date_text])

    def is_serial_date(self, number_text: str) -> bool:
        """Return whether a number in the range of spreadsheet serial dates is one."""
        return are_serial_dates([number_text])

    def parse_value(self, value: Any) -> datetime | float:
        """Return the naive or aware datetime that `value` denotes, or its number of time units since the epoch."""
        text = str(value).strip() if type(value) in (str, int, float) else ""
        if self.strptime_format:
            with suppress(ValueError):
                return _parse_formatted_time(text, self.strptime_format)
        with suppress(KeyError, ValueError, OverflowError):
            if len(text) <= _MAX_TIME_LENGTH:
                return self._detect_format(text)
        if self.strptime_format:
            raise EventValidationError("invalid", "time", f"time does not match --time-format {self.strptime_format}")
        raise EventValidationError("invalid", "time", "time is not a date; write it in ISO 8601, or pass --time-format")

    def _detect_format(self, text: str) -> datetime | float:
        if not _NUMBER_PATTERN.fullmatch(text):
            with suppress(ValueError):
                return datetime.fromisoformat(text)
        if self.strptime_format and not _EPOCH_PATTERN.fullmatch(text):
            raise ValueError
        if _BASIC_ISO_PATTERN.fullmatch(text):
            return datetime.fromisoformat(f"{text[:8]}T{text[8:].removeprefix('T') or '00'}")
        if _NUMBER_PATTERN.fullmatch(text):
            if _is_in_serial_date_range(text) and self.is_serial_date(text):
                return datetime.fromisoformat(_convert_serial_date(text))
            return int(text) if text.isdigit() else float(text.replace(",", "."))
        date_text, time_match = _split_date_and_time(text)
        dates_by_order = _parse_date_candidates(date_text)
        order = UNAMBIGUOUS if UNAMBIGUOUS in dates_by_order or not dates_by_order else self.get_date_order(date_text)
        return datetime.fromisoformat(f"{dates_by_order[order]}T{_format_time_of_day(time_match)}")


def extract_numeric_date(text: str) -> str | None:
    """Return the date in the time `text` if its meaning depends on the order of day, month and year."""
    date_text, _ = _split_date_and_time(text)
    dates_by_order = _parse_date_candidates(date_text)
    return date_text if dates_by_order and UNAMBIGUOUS not in dates_by_order else None


def infer_date_order(date_texts: Sequence[str], default_order: str = "") -> str:
    """Return the one order that matches all `date_texts`, or `default_order` if it is among several that do."""
    candidates = list(map(_parse_date_candidates, date_texts))
    orders = [order for order in _DATE_FORMATS_BY_ORDER if all(order in dates for dates in candidates)]
    if orders and all(len({dates[order] for order in orders}) == 1 for dates in candidates):
        return orders[0]
    # No locale writes dot-separated dates with the month first.
    if all(re.fullmatch(r"\d+\.\d+\.\d{4}", text) for text in date_texts):
        default_order = DAY_FIRST
    if default_order in orders:
        return default_order
    description = "is ambiguous" if orders else "is among dates with inconsistent day and month order"
    detail = f"{description}; pass --time-format, such as '{DAY_FIRST} %H:%M' or '{MONTH_FIRST} %H:%M'"
    raise EventValidationError("invalid", "time", f"the date {detail}")


def are_serial_dates(texts: Iterable[str]) -> bool:
    """Return whether the numbers among `texts` are serial dates. As epoch seconds, all would be on 1970-01-01."""
    numbers = list(filter(_NUMBER_PATTERN.fullmatch, texts))
    return all(map(_is_in_serial_date_range, numbers)) and not all(map(str.isdigit, numbers))


def is_time_of_day(text: str) -> bool:
    return 0 < len(text) < 7 or bool(
        _DAY_FRACTION_PATTERN.fullmatch(text) or _TIME_OF_DAY_PATTERN.fullmatch(text.upper())
    )


def join_date_and_time(date_text: str, time_text: str) -> str:
    """Prefix `time_text` with `date_text`, unless it has a date of its own."""
    date_text, time_text = date_text[:_MAX_TIME_LENGTH], time_text[:_MAX_TIME_LENGTH]
    if time_text and not is_time_of_day(time_text):
        return time_text
    if _NUMBER_PATTERN.fullmatch(date_text) and _is_in_serial_date_range(date_text):
        date_text = _convert_serial_date(date_text).removesuffix("T00:00:00")
    if _DAY_FRACTION_PATTERN.fullmatch(time_text):
        time_text = _convert_serial_date(time_text)[11:]
    return f"{date_text} {time_text}".strip()


def _parse_formatted_time(text: str, strptime_format: str) -> datetime:
    parsed_time = datetime.strptime(text, strptime_format)
    # strptime discards a Z, UTC or GMT that is a literal in the format.
    has_literal_utc = parsed_time.tzinfo is None and re.search(r"\dZ$|UTC|GMT", text)
    return parsed_time.replace(tzinfo=UTC) if has_literal_utc else parsed_time


def _is_in_serial_date_range(text: str) -> bool:
    return _MIN_SERIAL_DATE <= float(text.replace(",", ".")) < _MAX_SERIAL_DATE


def _convert_serial_date(text: str) -> str:
    return (_SERIAL_DATE_EPOCH + timedelta(seconds=round(float(text.replace(",", ".")) * 86_400))).isoformat()


def _split_date_and_time(text: str) -> tuple[str, re.Match[str] | None]:
    """Return `text` in uppercase without its time of day, and the match of the time of day."""
    text = text[:_MAX_TIME_LENGTH].upper()
    if time_match := _TIME_OF_DAY_PATTERN.search(text):
        text = f"{text[: time_match.start()]} {text[time_match.end() :]}"
    return text.strip(" ,"), time_match


@lru_cache(maxsize=16_384)
def _parse_date_candidates(text: str) -> dict[str, date]:
    """Return the date that `text` denotes under each date order that matches it."""
    tokens = _IGNORED_DATE_TOKEN_PATTERN.sub(" ", text).split()
    dates_by_order: dict[str, date] = {}
    if len(tokens) != 3:
        return dates_by_order
    for order, date_formats in _DATE_FORMATS_BY_ORDER.items():
        for date_format in date_formats:
            with suppress(ValueError):
                dates_by_order[order] = datetime.strptime(" ".join(tokens), date_format).date()
                break
        if UNAMBIGUOUS in dates_by_order:
            break
    return dates_by_order


def _format_time_of_day(time_match: re.Match[str] | None) -> str:
    if not time_match:
        return "00:00"
    hour = int(time_match["hour"])
    if time_match["am_pm"]:
        hour = hour % 12 + 12 * (time_match["am_pm"] == "P" or hour > 12)
    if time_match["offset"]:
        suffix = re.sub(r"^([+-])(\d)(?=:|$|\d\d$)", r"\g<1>0\2", time_match["offset"])  # Zero-pad the hours.
    else:
        suffix = "Z" if time_match["utc"] else ""
    return f"{hour:02}:{time_match['minute']}:{time_match['second'] or '00'}{suffix}"
