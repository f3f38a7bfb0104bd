from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from trailcast.stream.schema.timestamps import parse_timestamp

CANONICAL_TIME = "2012-04-03T14:00:00-04:00"
deterministic = settings(derandomize=True, deadline=None, max_examples=200)
utc_offsets = st.integers(-56, 56).filter(bool).map(lambda quarters: timezone(timedelta(minutes=15 * quarters)))
aware_datetimes = st.datetimes(datetime(1970, 1, 1), datetime(2100, 1, 1), timezones=utc_offsets)


@deterministic
@given(aware_datetimes, st.booleans())
def test_parse_timestamp_matches_datetime(local_time, is_whole_second):
    local_time = local_time.replace(microsecond=0 if is_whole_second else local_time.microsecond // 1000 * 1000)
    expected = local_time.isoformat(), round(local_time.timestamp() * 1000), local_time.utcoffset().total_seconds()
    assert parse_timestamp(local_time.isoformat(), ZoneInfo("Asia/Tokyo")) == expected


@deterministic
@given(st.integers(0, 24), st.sampled_from("0123456789:-+TWZ. x٣"))
@example(5, "W")
def test_mutated_iso_timestamp_matches_datetime(index, character):
    text = CANONICAL_TIME[:index] + character + CANONICAL_TIME[index + 1 :]
    with suppress(ValueError):
        local_time = datetime.fromisoformat(text)
        assume(1969 <= local_time.year <= 2105)
        time, timestamp_ms, _ = parse_timestamp(text, UTC)
        assert timestamp_ms == round(local_time.replace(tzinfo=local_time.tzinfo or UTC).timestamp() * 1000)
        assert time[:10] == local_time.date().isoformat()


@deterministic
@given(
    st.sampled_from(["America/Los_Angeles", "Asia/Kolkata", "Australia/Lord_Howe", "Europe/London"]).map(ZoneInfo),
    st.integers(1_700_000_000, 1_740_000_000),
)
@example(ZoneInfo("Australia/Lord_Howe"), 1_712_416_000)
@example(ZoneInfo("America/Los_Angeles"), 1_730_625_000)
def test_every_form_of_an_instant_gets_the_local_time_of_the_zone(zone, seconds):
    local_time, utc_text = datetime.fromtimestamp(seconds, zone), f"{datetime.fromtimestamp(seconds, UTC):%F %T}"
    expected = local_time.isoformat(), seconds * 1000, local_time.utcoffset().total_seconds()
    numbers = [seconds, float(seconds), str(seconds), seconds * 10**3, seconds * 10**6, seconds * 10**9]
    for value in [*numbers, *(utc_text + suffix for suffix in ("Z", "+00", "+00:00", "-00:00", ".000Z", " UTC"))]:
        assert parse_timestamp(value, zone) == expected
