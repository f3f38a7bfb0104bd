"""Fingerprints of a user's recent events, by which duplicates and conflicts are recognized.

A record is an 8-byte hash of the event's id, one byte for its type, and a 3-byte hash of its content.
"""

from struct import Struct

import msgspec
from xxhash import xxh3_64_digest, xxh32_digest

from trailcast.stream.schema.events import AppUse, EventValidationError, Visit

ID_KEY_BYTES = 8
_RECORD = Struct(f"{ID_KEY_BYTES}sc3s")
EVENT_RECORD_BYTES = _RECORD.size
UNKNOWN_CONTENT = bytes(EVENT_RECORD_BYTES - ID_KEY_BYTES)
"""The type and content of the events that version 1 stored. It matches any event with the same id."""
_VISIT_TYPE, _APP_TYPE = b"v", b"a"
_TYPE_SLICE = slice(ID_KEY_BYTES, ID_KEY_BYTES + 1)
_encode_msgpack = msgspec.msgpack.Encoder().encode


def hash_event_id(event_id: str) -> bytes:
    return xxh3_64_digest(event_id.encode())


def build_visit_record(visit: Visit) -> bytes:
    """Return the event record of `visit`. Its `end` is not part of its content, because it may be sent later."""
    content = (visit.timestamp_ms, visit.poi, visit.poi_categories, visit.app_categories, visit.lat, visit.lon)
    return _RECORD.pack(xxh3_64_digest(visit.id.encode()), _VISIT_TYPE, xxh32_digest(_encode_msgpack(content)))


def build_app_record(event: AppUse) -> bytes:
    content = (event.timestamp_ms, event.app_categories)
    return _RECORD.pack(xxh3_64_digest(event.id.encode()), _APP_TYPE, xxh32_digest(_encode_msgpack(content)))


def is_duplicate_event(record: bytes, recent_records: bytes, archived_records: bytes) -> bool:
    """Return whether the event with `record` is among the given records.

    Raises:
        EventValidationError: An event of the same type has the same id and other content.
    """
    # Records are hashes, so a match that straddles two of them is as unlikely as a collision.
    # `in` is slower than `find`: it first tries its operand as an integer, which raises internally.
    id_key = record[:ID_KEY_BYTES]
    if recent_records.find(id_key) < 0 and archived_records.find(id_key) < 0:
        return False
    records = archived_records + recent_records
    if records.find(record) >= 0 or records.find(id_key + UNKNOWN_CONTENT) >= 0:
        return True
    if records.find(id_key + record[_TYPE_SLICE]) >= 0:
        detail = "the user already has an event of this type with the same id and different content"
        raise EventValidationError("conflict", "id", detail)
    return False


def get_visit_id_key(record: bytes) -> bytes | None:
    """Return the id key in `record`, or None if it is an app event's."""
    return None if record[_TYPE_SLICE] == _APP_TYPE else record[:ID_KEY_BYTES]


def split_records(records: bytes, record_size: int = EVENT_RECORD_BYTES) -> list[bytes]:
    return [records[start : start + record_size] for start in range(0, len(records), record_size)]
