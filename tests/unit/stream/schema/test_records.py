import json

from hypothesis import given, settings
from hypothesis import strategies as st

from trailcast.stream.schema.events import EventRecord
from trailcast.stream.schema.records import RecordMapper

KEYS = [
    "user",
    "User",
    "device_id",
    "id",
    "venue",
    "time",
    "created_at",
    "utc_time",
    "tz",
    "type",
    "from",
    "note",
    'a"b',
]
key_lists = st.lists(st.sampled_from(KEYS), unique=True, max_size=6)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(key_lists, max_size=6), st.sampled_from([[], [("user", "id"), ("type", "")], [("time", "note")]]))
def test_mapping_does_not_depend_on_earlier_records(records, column_pairs):
    mapper = RecordMapper(column_pairs)
    for keys in records * 2:
        fields = {key: key for key in keys}
        actual, expected = mapper.map_json(json.dumps(fields)), RecordMapper(column_pairs).map_mapping(fields)
        for name in EventRecord.__struct_fields__:
            assert getattr(actual, name) == getattr(expected, name), name
