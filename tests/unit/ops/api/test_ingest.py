"""An event that the API accepts reaches intake unchanged."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from trailcast.ops.api.ingest import RequestParser
from trailcast.ops.api.responses import ApiError
from trailcast.stream.decoding import build_decoder
from trailcast.stream.schema.events import encode_event
from trailcast.stream.settings.input import InputSettings

# U+1D160 and U+FDFA grow under normalization, and control characters grow when they are encoded as JSON.
TEXT = st.text('a7 |["\\\x01é\U0001d160\ufdfa', min_size=1, max_size=8)
LONG_NAMES = st.builds(
    lambda character, length, count: [f"{index}{character * length}" for index in range(count)],
    st.sampled_from("a\x01\U0001d160\ufdfa"),
    st.sampled_from([1, 7, 42, 126]),
    st.sampled_from([1, 64]),
)
NAMES = st.lists(TEXT, max_size=3) | TEXT | LONG_NAMES
IDS = TEXT | st.integers(0, 9) | st.just(7.0)
TIMES = st.sampled_from(
    ["2024-03-04T09:00:00", "2024-03-04T09:00:00Z", "2024-03-04 09:00:00.123456+00:00", "2024-03-04T19:00-08:00"]
) | st.sampled_from([1709542800, 1709542800123, 1709542800.5, "20240601", "1970-01-01T00:00:00+01:00"])
COMMON_FIELDS = {"id": IDS, "timezone": st.sampled_from(["Asia/Tokyo", "UTC"]), "app_categories": NAMES}
COORDINATES = {"lat": st.sampled_from([0, 40.7, "40,7"]), "lon": st.sampled_from([0, -74.0])}


def build_records(event_type, required, optional):
    return st.fixed_dictionaries({"type": st.just(event_type)} | required, optional=optional)


RECORDS = st.one_of(
    build_records(
        "visit",
        {"user": IDS, "poi": IDS, "time": TIMES},
        COMMON_FIELDS | COORDINATES | {"poi_categories": NAMES, "end": TIMES},
    ),
    build_records("app", {"user": IDS, "time": TIMES, "app_categories": NAMES}, {"id": IDS}),
    build_records("position", {"user": IDS, "time": TIMES} | COORDINATES, {"accuracy": st.integers(-1, 9)}),
    build_records("departure", {"user": IDS, "time": TIMES}, {}),
    build_records("poi", {"poi": IDS}, COORDINATES | {"poi_categories": NAMES, "tags": NAMES, "name": TEXT}),
    build_records("retract", {"user": IDS, "ids": NAMES}, {"time": TIMES}),
    build_records("merge", {"user": IDS, "into": IDS}, {"time": TIMES}),
    build_records("forget", {"user": IDS}, {"time": TIMES}),
)


@pytest.mark.parametrize(
    "input_settings",
    [InputSettings(), InputSettings(timezone="America/Los_Angeles", columns=("user=member", "time=meta.at"))],
    ids=["default", "mapped columns"],
)
@settings(max_examples=250, derandomize=True, deadline=None)
@given(record=RECORDS)
@example(record={"user": "u", "time": 1709542800, "app_categories": [f"{i}" + "\U0001d160" * 126 for i in range(64)]})
def test_accepted_event_is_decoded_unchanged_by_intake(input_settings, record):
    try:
        [event] = RequestParser(input_settings).parse_events(json.dumps(record, ensure_ascii=False).encode())
    except ApiError as error:
        assert error.status == 400
    else:
        assert encode_event(build_decoder(input_settings)(encode_event(event))) == encode_event(event)


def test_rejections_are_kept_for_the_status_page():
    parser = RequestParser(InputSettings())
    for body in (b'[{"type": "forget", "user": "u"}, {"user": "u", "poi": "p"}]', b"[{"):
        with pytest.raises(ApiError):
            parser.parse_events(body)
    assert [(rejection.reason, rejection.field, rejection.offset) for rejection in parser.latest_rejections] == [
        ("missing", "time", 1),
        ("malformed", None, None),
    ]
