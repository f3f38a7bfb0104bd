"""Departures and positions in a partition."""

import struct

import numpy as np

from tests.support.partition import DAY_MS, HOUR_MS, MINUTE_MS, NOW_MS, make_app_event, make_visit
from tests.support.partition_group import PartitionGroup
from trailcast.stream.schema.events import Departure, ErasureEvent, PoiMetadataEvent, Position, format_timestamp

START_MS = NOW_MS - 3 * HOUR_MS


def at_minute(minute):
    return START_MS + minute * MINUTE_MS


def make_fixes(minutes, lat, user="u"):
    return [Position(user, at_minute(minute), 0, lat, 20.0) for minute in minutes]


def close_trail_visits(group):
    return [visit for trail in group.advance_time(2 * DAY_MS).effects.trails for visit in trail.visits]


def get_stay_ends(request):
    return (np.frombuffer(request.stay_ends, "<u4").astype(int) * 1000).tolist()


def test_departure_ends_the_latest_visit_and_is_not_a_visit():
    group = PartitionGroup().send_events(
        make_visit("1", at_minute(0)), make_visit("2", at_minute(60)), Departure("u", at_minute(90))
    )
    assert list(map(get_stay_ends, group.effects.requests)) == [[0], [0, 0], [0, at_minute(90)]]
    assert [visit.end for visit in close_trail_visits(group)] == [None, format_timestamp(at_minute(90))]


def test_late_repeated_and_unmatched_departures_have_their_outcomes():
    visits = [make_visit(str(index), at_minute(index)) for index in range(40)]  # The first 32 are archived.
    late_departure = Departure("u", at_minute(0) + 1000)
    group = PartitionGroup().send_events(*visits, late_departure, late_departure, Departure("u", at_minute(-1)))
    assert group.count_outcomes() == {"applied": 41, "duplicate": 1, "skipped": 1}
    assert get_stay_ends(group.get_user("u")) == [late_departure.timestamp_ms] + [0] * 39


def test_visit_sent_again_with_an_end_closes_its_stay():
    group = PartitionGroup().send_events(make_visit("v", at_minute(0)), make_visit("v", at_minute(0), end=at_minute(9)))
    assert [visit.end for visit in close_trail_visits(group)] == [format_timestamp(at_minute(9))]


def test_app_events_join_a_visit_only_until_its_end():
    app_events = [make_app_event(name, at_minute(minute), name) for name, minute in (("During", 5), ("After", 15))]
    visit, departure = make_visit("v", at_minute(0)), Departure("u", at_minute(10))
    for events in ([visit, departure, *app_events], [*app_events, make_visit("v", at_minute(0), end=at_minute(10))]):
        group = PartitionGroup().send_events(*events)
        assert group.get_user("u").latest_visit.app_categories == ("During",)
        assert [visit.app_categories for visit in close_trail_visits(group)] == [("During",)]


def test_positions_snap_to_pois_in_every_partition_and_give_a_visit_before_it_ends():
    group, users = PartitionGroup().send_events(PoiMetadataEvent("cafe", lat=10.0, lon=20.0)), "abcdef"
    group.send_events(*(fix for user in users for fix in make_fixes((0, 3, 6), 10.0001, user)))
    assert [(request.visit.poi, get_stay_ends(request)) for request in group.effects.requests] == [("cafe", [0])] * 6
    group.send_events(*make_fixes((10, 13, 16), 11.0, "a"))
    assert get_stay_ends(group.get_user("a")) == [at_minute(6), 0]
    assert group.count_outcomes() == {"applied": 22}


def test_undecided_fixes_are_discarded_after_silence_and_on_erasure():
    fixes, encoded_lat = make_fixes((0, 3, 6), 10.0) + make_fixes((7,), 12.345678), struct.pack(">d", 12.345678)
    silent, erased = PartitionGroup().send_events(*fixes), PartitionGroup().send_events(*fixes)
    assert encoded_lat in silent.dump_rows()
    assert [visit.end for visit in close_trail_visits(silent)] == [format_timestamp(at_minute(6))]
    assert encoded_lat not in silent.dump_rows()
    assert encoded_lat not in erased.send_events(ErasureEvent("u"), *fixes).dump_rows()
    assert erased.get_user("u") is None


def test_day_waits_for_an_overnight_departure_only_if_the_user_sends_departures():
    first_stay = make_visit("1", at_minute(0), end=at_minute(9))
    group = PartitionGroup().send_events(first_stay, *(make_visit("2", at_minute(60), user) for user in "uv"))
    assert [trail.user for trail in group.advance_time(19 * HOUR_MS).effects.trails] == ["v"]
    group.send_events(Departure("u", morning_ms := group.stream_time)).advance_time(10 * MINUTE_MS)
    assert group.effects.trails[-1].visits[-1].end == format_timestamp(morning_ms)
