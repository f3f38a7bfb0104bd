import json
from datetime import UTC
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trailcast.stream.schema.events import INPUT_FIELDS, AppUse, EventValidationError, encode_event
from trailcast.stream.schema.validation import parse_event, reject_future_event

deterministic = settings(derandomize=True, deadline=None, max_examples=200)
VISIT_FIELDS = {"user": "u", "poi": "p", "time": "2012-04-03T14:00:00-04:00"}
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
field_values = (
    scalars
    | st.lists(scalars, max_size=2)
    | st.sampled_from(["app", "poi", "forget", "position", "departure", "retract", "Asia/Tokyo", ["Bar"]])
)


def parse_visit(zone=UTC, **fields):
    return parse_event(json.dumps(VISIT_FIELDS | fields).encode(), zone)


@deterministic
@given(st.dictionaries(st.sampled_from(INPUT_FIELDS), field_values, max_size=3))
def test_record_is_rejected_or_round_trips(fields):
    try:
        parsed = parse_visit(**fields)
    except EventValidationError as error:
        assert error.reason in ("malformed", "missing", "invalid", "limit", "future")
    else:
        assert parse_event(encode_event(parsed)) == parsed


@pytest.mark.parametrize("time", [1333476000, 1333476000000, "1333476000", "2012-04-03T18:00:00Z", "2012-04-03 14:00"])
def test_timezone_applies_without_numeric_offset(time):
    assert parse_visit(ZoneInfo("America/New_York"), time=time) == parse_visit()
    assert parse_visit(ZoneInfo("Asia/Tokyo"), time=time, timezone="america/new_york") == parse_visit()


@pytest.mark.parametrize(
    ("raw", "reason", "field"),
    [
        (None, "malformed", None),
        (b"\xff\xfe", "malformed", None),
        (b'{"user": "\xff"}', "malformed", None),
        (b'{"x":' + b"[" * 30_000 + b"]" * 30_000 + b"}", "malformed", None),
        (b" " * 70_000, "limit", None),
        ({"user": None}, "missing", "user"),
        ({"user": True}, "invalid", "user"),
        ({"poi": "secret" * 50}, "limit", "poi"),
        ({"poi": 7.5}, "invalid", "poi"),
        ({"poi": 2.0**53}, "invalid", "poi"),
        ({"user": "secret\ud800"}, "malformed", "user"),
        ({"time": "3/4/2012 14:00"}, "invalid", "time"),
        ({"end": "secret"}, "invalid", "end"),
        ({"end": "2012-04-03T13:59:59-04:00"}, "invalid", "end"),
        ({"app_categories": ["\U0001d160" * 128]}, "limit", "app_categories"),
        ({"app_categories": ["\1" * 120 + str(index) for index in range(64)]}, "limit", "app_categories"),
        ({"type": "position", "lat": 0, "lon": 0}, "missing", "lat"),
        ({"type": "poi", "visibility": "secret"}, "invalid", "visibility"),
        ({"type": "poi", "opening_hours": "secret"}, "invalid", "opening_hours"),
        ({"type": "poi", "radius": 0}, "invalid", "radius"),
        ({"type": "retract", "from": 5}, "missing", "ids"),
        ({"type": "retract", "from": 5, "to": 5}, "invalid", "to"),
        ({"type": "retract", "from": 5, "to": 6, "ids": ["secret"]}, "invalid", "ids"),
        ({"type": "merge", "into": "secret"}, "invalid", "poi"),
        ({"type": "merge", "poi": None, "user": "secret", "into": "secret"}, "invalid", "into"),
        ({"lon": 181}, "invalid", "lon"),
        ({"time": "secret"}, "invalid", "time"),
        ({"time": 1e300}, "invalid", "time"),
        ({"timezone": "../secret"}, "invalid", "timezone"),
        ({"timezone": "__init__/secret"}, "invalid", "timezone"),
        ({"type": "secret"}, "invalid", "type"),
        ({"poi_categories": [f"secret{index}" for index in range(65)]}, "limit", "poi_categories"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_validation_error_names_field_and_omits_value(raw, reason, field):
    with pytest.raises(EventValidationError) as error_info:
        parse_visit(**raw) if isinstance(raw, dict) else parse_event(raw)
    assert (error_info.value.reason, error_info.value.field) == (reason, field)
    assert "secret" not in error_info.value.detail


def test_type_and_id_defaults_and_category_normalization():
    assert isinstance(parse_visit(poi=None, app_categories=["Music"]), AppUse)
    assert parse_visit(user=7) == parse_visit(user="7")
    assert parse_visit().id != parse_visit(poi="q").id
    assert parse_visit(poi_categories=["Cafe\u0301\xa0Bar ", "Café Bar", ""]).poi_categories == ("Café Bar",)


def test_future_limit_is_one_day():
    reject_future_event(parse_visit(), parse_visit().timestamp_ms - 86_400_000)
    with pytest.raises(EventValidationError, match="ahead of the clock"):
        reject_future_event(parse_visit(), parse_visit().timestamp_ms - 86_400_001)
