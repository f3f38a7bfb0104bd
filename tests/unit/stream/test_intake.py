import json
from types import SimpleNamespace

from tests.support.partition import NOW_MS, SOURCE
from trailcast.stream.intake import Intake
from trailcast.stream.schema.event_batches import get_partition_index
from trailcast.stream.schema.events import PoiEventReplica
from trailcast.stream.schema.outputs import encode_json
from trailcast.stream.schema.validation import parse_event


def test_invalid_records_are_rejected_without_content():
    valid_fields = {"user": "private-user", "poi": "p", "time": "2024-01-01T10:00:00Z"}
    values = [
        None,
        b"\xff",
        b"[" * 50_000,
        b'{"lat": NaN}',
        valid_fields | {"time": "2099-01-01"},
        valid_fields | {"poi": None},
        valid_fields,
    ]
    records = [
        SimpleNamespace(
            offset=offset, timestamp=NOW_MS, value=json.dumps(value).encode() if isinstance(value, dict) else value
        )
        for offset, value in enumerate(values)
    ]
    batches, rejected = Intake(parse_event, 4).route_records(SOURCE, records, NOW_MS)
    assert {partition_index: batch.offsets for partition_index, batch in batches.items()} == {
        get_partition_index("private-user", 4): [6]
    }
    assert [record.offset for record in rejected] == [0, 1, 2, 3, 4, 5]
    assert [(record.reason, record.field) for record in rejected[-2:]] == [("future", "time"), ("missing", "poi")]
    assert b"private" not in encode_json(rejected)


def test_poi_event_reaches_every_partition_and_has_one_owner():
    record = SimpleNamespace(offset=3, timestamp=NOW_MS, value=b'{"type": "poi", "poi": "p", "lat": 1, "lon": 2}')
    batches, _ = Intake(parse_event, 4).route_records(SOURCE, [record], NOW_MS)
    event = parse_event(record.value)
    expected = {index: [PoiEventReplica(event)] for index in range(4)} | {get_partition_index("p", 4): [event]}
    assert {index: batch.events for index, batch in batches.items()} == expected
    assert all(batch.offsets == [3] for batch in batches.values())


def test_correction_without_time_is_dated_by_its_record():
    values = [b'{"type": "forget", "user": "u"}'] * 3 + [b'{"type": "forget", "user": "u", "time": 5}']
    timestamps = [NOW_MS - 60_000, NOW_MS + 60_000, -1, NOW_MS]
    records = [
        SimpleNamespace(offset=offset, timestamp=timestamps[offset], value=value) for offset, value in enumerate(values)
    ]
    batches, _ = Intake(parse_event, 1).route_records(SOURCE, records, NOW_MS)
    assert [event.timestamp_ms for event in batches[0].events] == [NOW_MS - 60_000, NOW_MS, NOW_MS, 5000]
