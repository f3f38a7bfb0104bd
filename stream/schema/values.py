"""Parsing of ids, lists, numbers and booleans, each from a JSON value or from the text of a cell."""

import logging
import re
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any
from unicodedata import normalize

import msgspec

from trailcast.stream.schema.events import (
    MAX_CATEGORIES,
    MAX_CATEGORY_LENGTH,
    MAX_ID_LENGTH,
    MAX_LIST_BYTES,
    EventValidationError,
)

NULL_MARKERS = frozenset({"", "-", "na", "n/a", "nan", "nat", "<na>", "null", "none", "\\n", "#n/a"})
"""How databases, R, pandas and spreadsheets print a missing value, in lowercase. They do not apply to ids."""

_BOOLEANS_BY_LITERAL = {
    **dict.fromkeys(("true", "yes", "y", "t", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0", "0.0"), False),
}
_MAX_EXACT_FLOAT = 2**53
_MAX_NFC_CONTRACTION = 4
_QUOTED_REGEX = r"""'(?:[^'\\]|\\.|'')*+'|"(?:[^"\\]|\\.)*+\""""
# The alternatives: brackets or braces; NumPy's repr; the constructors of R and Scala; a Python tuple.
_PRINTED_LIST_PATTERN = re.compile(
    rf"(?:ARRAY)?[\[{{]((?:\\.|{_QUOTED_REGEX}|[^\[\]{{}}])*+)[\]}}]"
    r"|array\(\[(.*)\](?:,\s*+dtype=[^\])]*+)?\)"
    r"|(?:c|list|List|ArraySeq|WrappedArray)\((.*)\)"
    r"""|\((['"].*|)\)""",
    re.DOTALL,
)
_LIST_ITEM_PATTERN = re.compile(rf"(?:np\.str_\(|[ub])?({_QUOTED_REGEX})\)?(?=[\s,]|$)|([^,\s][^,]*+)", re.DOTALL)
_ESCAPE_PATTERN = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-fA-F]{4}|U000[0-9a-f]{5}|.)", re.DOTALL)

log = logging.getLogger(__name__)


def is_empty(value: Any) -> bool:
    return value is None or value == ""


def format_scalar(value: Any) -> str:
    """Return a JSON scalar as text, and the name of the type for an array or an object."""
    return "" if value is None else type(value).__name__ if isinstance(value, list | dict) else str(value)


def parse_id(value: Any, field: str) -> str:
    """Return `value` as a string of 1 to `MAX_ID_LENGTH` characters. `field` names it in errors.

    >>> parse_id(7.0, "poi"), parse_id("7.0", "poi")
    ('7', '7.0')
    """
    if type(value) is not str:
        value = "" if value is None else _format_integer(value, field)
    if not value:
        raise EventValidationError("missing", field, f"{field} is missing")
    if len(value) > MAX_ID_LENGTH:
        raise _build_length_error(field, len(value))
    return value


def parse_ids(value: Any, field: str) -> tuple[str, ...]:
    """Return the distinct ids in a list, or in its printed form."""
    items = split_list(value) if type(value) is str else value if type(value) is list else [value]
    return _validate_list_size(tuple(dict.fromkeys(parse_id(item, field) for item in items)), field)


def parse_text(value: Any, field: str) -> str | None:
    """Return free text of up to `MAX_ID_LENGTH` characters, or None."""
    if value is None:
        return None
    if type(value) not in (str, int, float):
        raise _build_type_error(field, value)
    if len(text := str(value)) > MAX_ID_LENGTH:
        raise _build_length_error(field, len(text))
    return text


def parse_keyword(value: Any) -> str:
    """Return `value` as lowercase text, without full-width characters or surrounding whitespace."""
    return normalize("NFKC", format_scalar(value)[:MAX_ID_LENGTH]).strip().lower()


def parse_names(value: Any, field: str) -> tuple[str, ...]:
    """Return the normalized, distinct categories or tags in a list, or in its printed form."""
    if value is None:
        return ()
    try:
        return _parse_hashable_names(tuple(value) if type(value) is list else value, field)
    except TypeError:
        raise EventValidationError("invalid", field, f"{field} must be a list of strings") from None


def split_list(text: str) -> list[Any]:
    """Split `text` at `|`, unless it is a list as JSON, Python, NumPy, R, Spark or a database prints one.

    >>> split_list("['Home (private)' 'Building']") == split_list('{"Home (private)",Building}')
    True
    """
    if (text := text.strip()).lower() in NULL_MARKERS or text == "character(0)":
        return []
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text, type=list[Any])
    if not (list_match := _PRINTED_LIST_PATTERN.fullmatch(text)):
        return list(text.split("|"))
    items = _LIST_ITEM_PATTERN.findall(list_match[list_match.lastindex or 0])
    return [
        _decode_quoted_text(quoted) if quoted else unquoted.strip()
        for quoted, unquoted in items
        if quoted or unquoted.strip().lower() not in NULL_MARKERS
    ]


def parse_number(value: Any, field: str) -> float | None:
    """Return `value` as a float, or None if it is missing. Text may have a decimal comma and a degree sign."""
    if type(value) is float or value is None:
        return value
    try:
        return _parse_number_text((value if type(value) is str else format_scalar(value))[:MAX_ID_LENGTH])
    except ValueError:
        raise EventValidationError("invalid", field, f"{field} must be a number") from None


def parse_boolean(value: Any, field: str) -> bool | None:
    if (keyword := parse_keyword(value)) in NULL_MARKERS:
        return None
    if keyword not in _BOOLEANS_BY_LITERAL:
        raise EventValidationError("invalid", field, f"{field} must be true or false")
    return _BOOLEANS_BY_LITERAL[keyword]


def parse_coordinates(lat: Any, lon: Any) -> tuple[float | None, float | None]:
    """Return the latitude and longitude. 0,0, which devices without a fix report, and non-numbers mean no position."""
    # Comparisons with float bounds are faster than with integers.
    if type(lat) is float and type(lon) is float and -90.0 <= lat <= 90.0 and -180.0 <= lon <= 180.0 and lat:
        return lat, lon
    try:
        lat, lon = parse_number(lat, "lat"), parse_number(lon, "lon")
    except EventValidationError as error:
        log_ignored_field(error.detail)
        return None, None
    if lat is not None and not -90 <= lat <= 90:
        raise EventValidationError("invalid", "lat", "lat must be from -90 to 90")
    if lon is not None and not -180 <= lon <= 180:
        raise EventValidationError("invalid", "lon", "lon must be from -180 to 180")
    return (None, None) if lat == 0 and lon == 0 else (lat, lon)


@cache
def log_ignored_field(detail: str) -> None:
    """Log the error `detail` of an optional field, once per process."""
    log.warning("%s; other values are treated as missing", detail)


def _format_integer(value: Any, field: str) -> str:
    if type(value) is int:
        return str(value)
    if type(value) is not float:
        raise _build_type_error(field, value)
    # pandas converts an integer column with missing values to floats.
    if not value.is_integer() or abs(value) >= _MAX_EXACT_FLOAT:
        detail = f"{field} is a float with a fraction or with lost digits; write it as text"
        raise EventValidationError("invalid", field, detail)
    return str(int(value))


@lru_cache(maxsize=65_536)
def _parse_number_text(text: str) -> float | None:
    if (keyword := parse_keyword(text)) in NULL_MARKERS:
        return None
    number = float(keyword.replace(",", ".").replace("−", "-").removesuffix("°"))
    return number if number == number else None


@lru_cache(maxsize=8192)
def _parse_hashable_names(value: Any, field: str) -> tuple[str, ...]:
    items = split_list(value) if type(value) is str else value if type(value) is tuple else (value,)
    names = tuple(dict.fromkeys(filter(None, map(_normalize_name, items))))
    max_length = max(map(len, names), default=0)
    if len(names) > MAX_CATEGORIES or max_length > MAX_CATEGORY_LENGTH:
        detail = (
            f"{field} has {len(names)} names (maximum {MAX_CATEGORIES}) "
            f"of up to {max_length} characters (maximum {MAX_CATEGORY_LENGTH})"
        )
        raise EventValidationError("limit", field, detail)
    return _validate_list_size(names, field)


def _normalize_name(item: Any) -> str:
    if isinstance(item, int | float):
        return f"{item:d}" if isinstance(item, int) else f"{item:.15g}"
    if item is not None and type(item) is not str:
        raise TypeError
    # Web pages contain no-break spaces, and macOS stores accented characters decomposed.
    name = " ".join((item or "").split())
    # Normalization can take quadratic time, and cannot bring a longer name within the limit.
    return normalize("NFC", name) if len(name) <= _MAX_NFC_CONTRACTION * MAX_CATEGORY_LENGTH else name


def _decode_quoted_text(quoted: str) -> str:
    def decode_escape(escape_match: re.Match[str]) -> str:
        escape = escape_match[1]
        return chr(int(escape[1:], 16)) if len(escape) > 1 else " " if escape in "nrt" else escape

    return _ESCAPE_PATTERN.sub(decode_escape, quoted[1:-1].replace("''", "'"))


def _validate_list_size(values: tuple[str, ...], field: str) -> tuple[str, ...]:
    try:
        byte_count = len(msgspec.json.encode(values))
    except UnicodeEncodeError:
        raise EventValidationError("invalid", field, f"{field} contains an unpaired surrogate") from None
    if byte_count > MAX_LIST_BYTES:
        raise EventValidationError("limit", field, f"{field} has {byte_count} bytes (maximum {MAX_LIST_BYTES})")
    return values


def _build_length_error(field: str, length: int) -> EventValidationError:
    return EventValidationError("limit", field, f"{field} has {length} characters (maximum {MAX_ID_LENGTH})")


def _build_type_error(field: str, value: Any) -> EventValidationError:
    return EventValidationError("invalid", field, f"{field} cannot be a {type(value).__name__}")
