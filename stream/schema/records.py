"""Mapping of JSON documents and Python mappings to event records. Values are interpreted later, by `validation`."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

import msgspec

from trailcast.stream.schema.columns import TIME_FIELDS, match_columns
from trailcast.stream.schema.events import INPUT_FIELDS, EventRecord, EventValidationError

SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
"""Matches the result of undecodable bytes, which cannot be encoded as UTF-8."""

_ATTRIBUTES_BY_FIELD = dict(zip(INPUT_FIELDS, EventRecord.__struct_fields__, strict=True))
_MAX_CACHED_KEY_CHARACTERS = 4096
_MAX_LEARNED_KEYS = 100
_LEARNABLE_KEY_PATTERN = re.compile(r"[\w .:@$-]{1,64}", re.ASCII)
_decode_json = msgspec.json.Decoder().decode


class RecordMapper:
    """Finds the event fields among the keys of each record.

    Args:
        column_pairs: (field, key or dotted path) pairs that take precedence over the usual names.
    """

    def __init__(self, column_pairs: Iterable[tuple[str, str]] = ()) -> None:
        self._column_pairs = list(column_pairs)
        self._paths = [name for _, name in self._column_pairs if "." in name]
        last_names = dict(self._column_pairs)
        # Of several names for one field, the first that has a value applies.
        self._names_with_fallback = {name for field, name in self._column_pairs if name != last_names[field]}
        self._match_cached_keys = lru_cache(maxsize=256)(self._match_keys)
        self._learned_keys: list[str] = []
        self._decode_record = self._compile_decoder([])

    def map_json(self, document: bytes | str) -> EventRecord:
        """Return the record of one JSON object."""
        try:
            return self._decode_record(document)
        except (ValueError, RecursionError):
            pass  # The record has new keys, or it is not strict JSON.
        try:
            fields = _decode_json(document)
        except (ValueError, RecursionError):
            return self.map_mapping(decode_lenient_json(document))
        record = EventRecord(**self._select_values(fields))
        self._learn_keys(fields)
        return record

    def map_mapping(self, fields: Any) -> EventRecord:
        """Return the record of a mapping whose values may be any Python objects."""
        if isinstance(fields, Mapping):
            fields = {key: value for key, value in fields.items() if isinstance(key, str)}
        values = self._select_values(fields)
        return EventRecord(**{name: _convert_to_json(value, name.rstrip("_")) for name, value in values.items()})

    def flatten_paths(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return `fields` with a top-level key for each dotted path that has a value."""
        return fields | {path: value for path in self._paths if (value := get_nested_value(fields, path)) is not None}

    def _learn_keys(self, fields: dict[str, Any]) -> None:
        """Extend the compiled decoder to the keys of `fields`, where the mapping depends on the keys alone."""
        mapped_names = [name for _, name in self._column_pairs if name]
        if self._paths or self._names_with_fallback or len(set(mapped_names)) < len(mapped_names):
            return
        new_keys = [key for key in fields if key not in self._learned_keys and _LEARNABLE_KEY_PATTERN.fullmatch(key)]
        if new_keys and len(keys := self._learned_keys + new_keys) <= _MAX_LEARNED_KEYS:
            self._learned_keys, self._decode_record = keys, self._compile_decoder(keys)

    def _compile_decoder(self, keys: list[str]) -> Callable[[bytes | str], EventRecord]:
        """Return a decoder that maps any subset of `keys` as `_select_values` does, or raises `ValueError`.

        It is several times as fast, because it builds no dictionary and skips the values of other keys.
        """
        key_by_attribute = dict(self._match_keys(tuple(keys)))
        ignored_keys = [key for key in keys if key not in key_by_attribute.values()]
        # An ignored key would apply in the absence of the key that takes precedence, so that one is required.
        required = {attribute for key in ignored_keys for attribute, _ in self._match_keys((key,))}
        if required & TIME_FIELDS:
            required |= {*TIME_FIELDS, "timezone"}
        struct_fields: list[Any] = [
            (name, Any) if name in required and name in key_by_attribute else (name, Any, None)
            for name in EventRecord.__struct_fields__
        ]
        key_by_attribute = {name: f"/{name}" for name in EventRecord.__struct_fields__} | key_by_attribute
        for index, key in enumerate(ignored_keys):
            struct_fields.append((f"ignored_{index}", msgspec.Raw, None))
            key_by_attribute[f"ignored_{index}"] = key
        options: dict[str, Any] = {"kw_only": True, "forbid_unknown_fields": True, "gc": False}
        record_type: Any = msgspec.defstruct("Record", struct_fields, rename=key_by_attribute, **options)
        return msgspec.json.Decoder(record_type).decode

    def _select_values(self, fields: Any) -> dict[str, Any]:
        if type(fields) is not dict:
            raise EventValidationError("malformed", None, "the record is not a JSON object")
        if self._paths:
            fields = self.flatten_paths(fields)
        if self._names_with_fallback:
            fields = {
                key: value for key, value in fields.items() if value is not None or key not in self._names_with_fallback
            }
        is_cacheable = len("".join(fields)) <= _MAX_CACHED_KEY_CHARACTERS
        match_keys = self._match_cached_keys if is_cacheable else self._match_keys
        return {attribute: fields[key] for attribute, key in match_keys(tuple(fields))}

    def _match_keys(self, keys: tuple[str, ...]) -> list[tuple[str, str]]:
        column_indices = match_columns(keys, self._column_pairs)
        return [(_ATTRIBUTES_BY_FIELD[field], keys[index]) for field, index in column_indices.items()]


def decode_lenient_json(document: bytes | str) -> Any:
    """Decode JSON that may start with a byte order mark, or hold the NaN that Python writes for a missing number."""
    try:
        text = document if isinstance(document, str) else document.decode()
        return json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        raise EventValidationError("malformed", None, "the record is not valid JSON in UTF-8") from None


def get_nested_value(record: Any, path: str) -> Any:
    """Return the value at the dotted `path` in `record`, or None. A key equal to `path` takes precedence.

    >>> get_nested_value({"venue": {"point": [-74.0, 40.7]}}, "venue.point.1")
    40.7
    """
    if isinstance(record, Mapping) and path in record:
        return record[path]
    for segment in path.split("."):
        if isinstance(record, list) and segment.isdecimal() and int(segment) < len(record):
            record = record[int(segment)]
        else:
            record = record.get(segment) if isinstance(record, Mapping) else None
    return record


def validate_encoding(field: str, text: str) -> str:
    """Return `text` unless it was decoded from invalid bytes."""
    if not text.isascii() and SURROGATE_PATTERN.search(text):
        detail = f"{field} contains undecodable bytes; for a file, pass --encoding, such as cp1252"
        raise EventValidationError("malformed", field, detail)
    return text


def _convert_to_json(value: Any, field: str, is_list_item: bool = False) -> Any:
    """Return the JSON value that is equivalent to a Python, NumPy or pandas `value`."""
    if hasattr(value, "tolist"):
        # NumPy would convert a nanosecond datetime to an integer, which loses that it has no zone.
        value = str(value) if type(value).__name__ == "datetime64" else value.tolist()
    match value:
        case None | bool():
            return value
        case str():
            return validate_encoding(field, str.__str__(value))
        case bytes():
            return validate_encoding(field, value.decode(errors="surrogateescape"))
        case int() if value.bit_length() <= 1024:
            return int(value)
        case float():
            return float(value) if value == value else None
        case Decimal():
            return str(value)
        case date() | time():
            return value.isoformat() if value == value else None  # pandas' NaT is a datetime.
        case UUID():
            return str(value)
        case list() | tuple() | set() | frozenset() if not is_list_item:
            items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
            return [_convert_to_json(item, field, is_list_item=True) for item in items]
    # No field accepts an object, so the record is rejected only if its type uses this field.
    return None if type(value).__name__ == "NAType" else {}
