from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.partition import (
    DAY_MS,
    HOUR_MS,
    MINUTE_MS,
    NOW_MS,
    SOURCE,
    PartitionDriver,
    make_app_event,
    make_visit,
    parse_timestamp_ms,
)
from trailcast.learners.core import visit_records
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC, EventBatch, SourcePartition
from trailcast.stream.schema.events import ErasureEvent
from trailcast.stream.schema.outputs import encode_json
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.storage.memory_store import MemoryStore
from trailcast.stream.state.users import windows

deterministic = settings(derandomize=True, deadline=None, max_examples=100)
START = datetime(2024, 3, 8, tzinfo=UTC)
LATER_MS = NOW_MS + HOUR_MS


def format_time(minute, hours_east=0):
    return (START + timedelta(minutes=minute)).astimezone(timezone(timedelta(hours=hours_east))).isoformat()


visit_specs = st.tuples(
    st.sampled_from("ab"), st.integers(0, 8 * 24 * 2).map(lambda index: index * 30), st.sampled_from([-8, 0, 9])
)


@pytest.fixture(autouse=True, scope="module")
def archive_frequently():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trailcast.stream.state.users.user_editor.ARCHIVE_EVENT_COUNT", 3)
        yield


@deterministic
@given(st.lists(visit_specs, max_size=40), st.data())
def test_each_visit_is_in_one_trail_for_any_order_zone_and_duplicates(rows, data):
    visits = [
        make_visit(f"v{index}", format_time(minute, zone), user) for index, (user, minute, zone) in enumerate(rows)
    ]
    driver, stream_time = PartitionDriver(), NOW_MS
    for event in data.draw(st.permutations(visits + visits[::3])):
        stream_time += data.draw(st.sampled_from([0, MINUTE_MS, 10 * MINUTE_MS]))
        driver.send_events(event, stream_time=stream_time)
    driver.send_events(stream_time=stream_time + HOUR_MS)
    assert Counter(visit.id for trail in driver.trails for visit in trail.visits) == Counter(
        visit.id for visit in visits
    )
    assert len(driver.get_trail_visit_ids()) == len(driver.trails)
    assert driver.partition.cursor.open_day_count == 0
    for trail in driver.trails:
        times = [datetime.fromisoformat(visit.time) for visit in trail.visits]
        assert times == sorted(times)
        assert {time.date().isoformat() for time in times} == {trail.day}
        assert trail.weekend == (times[0].weekday() >= 5)
    for user in {event.user for event in visits}:
        seconds = visit_records.decode_visits(driver.partition.get_user(user).history)["seconds"].tolist()
        assert seconds == sorted(event.timestamp_ms // 1000 for event in visits if event.user == user)


@deterministic
@given(
    st.sets(st.integers(0, 1400), max_size=8),
    st.lists(st.tuples(st.integers(0, 1439), st.sampled_from("ABCDEF"))),
    st.data(),
)
def test_app_event_is_assigned_to_latest_preceding_visit_in_any_arrival_order(minutes, app_events, data):
    events = [make_visit(f"v{minute}", format_time(minute)) for minute in minutes]
    events += [
        make_app_event(f"a{index}", format_time(minute), name) for index, (minute, name) in enumerate(app_events)
    ]
    expected = defaultdict(set)
    for minute, name in app_events:
        if parent_minutes := [start for start in minutes if minute - 120 <= start <= minute]:
            expected[f"v{max(parent_minutes)}"].add(name)
    driver = PartitionDriver().send_events(*data.draw(st.permutations(events))).send_events(stream_time=LATER_MS)
    actual = {visit.id: set(visit.app_categories) for trail in driver.trails for visit in trail.visits}
    assert {id: names for id, names in actual.items() if names} == expected
    if minutes:
        assert set(driver.requests[-1].latest_visit.app_categories) == expected[f"v{max(minutes)}"]


@deterministic
@given(st.lists(st.lists(visit_specs, min_size=1, max_size=4), min_size=1, max_size=12), st.data())
def test_crash_after_any_checkpoint_row_preserves_trails_and_statistics(batches, data):
    source_offsets = iter(range(1000))
    log = [
        EVENT_BATCH_CODEC.encode(
            EventBatch(
                [make_visit(f"v{index}", format_time(row[1], row[2]), row[0], f"p{index % 3}") for index, row in batch],
                SOURCE,
                [index for index, _ in batch],
            )
        )
        for batch in ([(next(source_offsets), row) for row in rows] for rows in batches)
    ] + [EVENT_BATCH_CODEC.encode(EventBatch())]

    def run_with_crashes(crashes):
        store, trails = MemoryStore(), []
        for last in [*crashes, None]:
            partition = Partition(0, store, PartitionDriver().settings)
            for offset in range(partition.cursor.offset + 1, len(log) if last is None else last + 1):
                partition.apply_batch(
                    EVENT_BATCH_CODEC.decode(log[offset]),
                    offset,
                    NOW_MS + offset * 3 * MINUTE_MS + (offset == len(batches)) * DAY_MS,
                )
            rows = partition.take_changes().get_rows()
            store.write_rows(rows if last is None else rows[: data.draw(st.integers(0, len(rows)))])
            if last is None:
                partition.sweep_due_users()
                store.write_rows(partition.take_changes().get_rows())
            trails += partition.take_effects().trails
        sequences = [user.history for name in "ab" if (user := partition.get_user(name))]
        return trails, ({key: row for key, row in store.rows.items() if key[:1] == b"p"}, sequences)

    expected, expected_state = run_with_crashes([])
    sent, recovered_state = run_with_crashes(data.draw(st.lists(st.integers(0, len(log) - 1), max_size=3)))
    assert {trail.id: trail for trail in sent} == {trail.id: trail for trail in expected}
    assert all(trail in expected for trail in sent)
    assert recovered_state == expected_state


def test_next_day_closes_day_and_late_visit_creates_new_part():
    driver = PartitionDriver().send_events(
        make_visit("1", format_time(600)), make_visit("2", format_time(60)), make_visit("3", format_time(1500))
    )
    assert driver.get_trail_visit_ids() == {"u/2024-03-08/0": ["2", "1"]}
    driver.send_events(
        make_visit("4", format_time(30)), make_visit("5", format_time(1600)), make_visit("6", format_time(20))
    ).send_events(stream_time=LATER_MS)
    assert driver.get_trail_visit_ids()["u/2024-03-08/1"] == ["6", "4"]
    assert driver.get_trail_visit_ids()["u/2024-03-09/0"] == ["3", "5"]
    assert driver.requests[-1].latest_visit.id == "5"


def test_equal_timestamps_keep_arrival_order():
    driver = (
        PartitionDriver()
        .send_events(*(make_visit(id, format_time(60)) for id in "cab"))
        .send_events(stream_time=LATER_MS)
    )
    assert driver.get_trail_visit_ids() == {"u/2024-03-08/0": ["c", "a", "b"]}
    assert driver.requests[-1].latest_visit.id == "b"


def test_day_closes_only_after_end_time_and_grace_period():
    driver = PartitionDriver().send_events(
        make_visit("today", "2024-06-01T11:00:00Z"), make_visit("old", format_time(0), user="backfill")
    )
    assert not driver.send_events(stream_time=NOW_MS + 4 * MINUTE_MS).trails
    assert list(driver.send_events(stream_time=NOW_MS + 5 * MINUTE_MS).get_trail_visit_ids()) == [
        "backfill/2024-03-08/0"
    ]
    assert (
        len(
            driver.send_events(
                make_visit("ahead", "2024-06-02T09:00:00Z", user="other"), stream_time=NOW_MS + 11 * HOUR_MS
            ).trails
        )
        == 1
    )
    assert "u/2024-06-01/0" in driver.send_events(stream_time=NOW_MS + 13 * HOUR_MS).get_trail_visit_ids()


def test_25_hour_day_is_one_trail():
    first, last = "2024-11-03T00:30:00-04:00", "2024-11-03T23:45:00-05:00"
    driver = (
        PartitionDriver()
        .send_events(make_visit("1", first), stream_time=parse_timestamp_ms(first))
        .send_events(stream_time=parse_timestamp_ms(last) - MINUTE_MS)
    )
    driver.send_events(make_visit("2", last), stream_time=parse_timestamp_ms(last)).send_events(
        stream_time=parse_timestamp_ms(last) + DAY_MS
    )
    assert driver.get_trail_visit_ids() == {"u/2024-11-03/0": ["1", "2"]}


def test_visit_dated_1970_does_not_affect_open_day_or_latest_visit():
    driver = PartitionDriver().send_events(
        make_visit("1", format_time(60)), make_visit("0", "1969-12-31T19:00:05-05:00"), make_visit("2", format_time(90))
    )
    assert driver.send_events(stream_time=LATER_MS).get_trail_visit_ids() == {
        "u/1969-12-31/0": ["0"],
        "u/2024-03-08/0": ["1", "2"],
    }
    assert [request.latest_visit.id for request in driver.requests] == ["1", "1", "2"]


def test_only_new_app_category_requests_prediction():
    driver = PartitionDriver().send_events(
        make_visit("v", format_time(0), app_categories=["Music"]),
        make_app_event("1", format_time(1), "Music"),
        make_app_event("2", format_time(2), "Maps"),
    )
    driver.send_events(make_app_event("3", format_time(500), "Games"))
    assert [request.latest_visit.app_categories for request in driver.requests] == [("Music",), ("Music", "Maps")]


def test_unassigned_app_events_are_bounded():
    app_events = [make_app_event(str(index), format_time(index % 100), f"c{index % 7}") for index in range(1000)]
    driver = PartitionDriver().send_events(make_visit("v", format_time(0)), *app_events)
    assert len(driver.partition.get_user("u").window.app_events) == windows.MAX_UNASSIGNED_APP_EVENTS
    assert driver.send_events(stream_time=LATER_MS).trails[0].visits[0].app_categories == tuple(
        f"c{index}" for index in range(7)
    )


def test_resent_batch_is_dropped_unless_source_topic_was_recreated():
    def make_batch(topic_id, id):
        return EventBatch([make_visit(id, format_time(0))], SourcePartition("events", topic_id, 0), [7])

    driver = (
        PartitionDriver()
        .apply_batch(make_batch("first", "1"))
        .apply_batch(make_batch("first", "2"))
        .apply_batch(make_batch("second", "3"))
        .send_events(stream_time=LATER_MS)
    )
    assert driver.get_trail_visit_ids() == {"u/2024-03-08/0": ["1", "3"]}


@pytest.mark.parametrize("categories", [[], [f"{index:02}" + "é" * 126 for index in range(64)]])
def test_day_over_limit_rejects_visits_and_fits_in_record(categories):
    count = 100 if categories else windows.MAX_DAY_VISITS + 2
    driver = (
        PartitionDriver()
        .send_events(*(make_visit(str(index), format_time(0), poi_categories=categories) for index in range(count)))
        .send_events(stream_time=LATER_MS)
    )
    (trail,) = driver.trails
    assert len(encode_json(trail)) < 1_000_000
    assert [(record.reason, record.topic, record.offset) for record in driver.rejected] == [
        ("limit", "events", offset) for offset in range(len(trail.visits), count)
    ]
    assert driver.rejected


def test_erasure_deletes_open_day_and_drops_older_events():
    first = EventBatch([make_visit("secret-event", format_time(0), "secret-user", "secret-home")], SOURCE, [0])
    driver = PartitionDriver().apply_batch(first).apply_batch(EventBatch([ErasureEvent("secret-user")], SOURCE, [1]))
    driver.apply_batch(first).apply_batch(
        EventBatch([make_visit("old", format_time(5), "secret-user")], SOURCE, [2])
    ).send_events(stream_time=LATER_MS)
    assert (driver.trails, driver.erased_users, driver.partition.get_user("secret-user")) == ([], ["secret-user"], None)
    assert b"secret" not in b"".join(key + row for key, row in driver.store.rows.items())
    driver.apply_batch(EventBatch([make_visit("new", "2024-06-01T12:30:00Z", "secret-user")], SOURCE, [3]), LATER_MS)
    assert len(visit_records.decode_visits(driver.partition.get_user("secret-user").history)) == 1


def test_archive_is_not_rewritten_per_visit_and_is_erased():
    driver = PartitionDriver().send_events(
        *(make_visit(str(index), format_time((index - 400) * 1440), poi=f"p{index % 9}") for index in range(300))
    )
    driver.partition.apply_batch(EventBatch([make_visit("next", format_time(0))]), 1, NOW_MS)
    driver.store.write_rows((changes := driver.partition.take_changes()).get_rows())
    assert sum(len(row) for _, row in changes.user_rows) < 300 * visit_records.VISIT_DTYPE.itemsize / 3
    driver.send_events(ErasureEvent("u"))
    assert {key[:1] for key in driver.store.rows} <= {b"c", b"t", b"u", b"p"}
    assert sum(len(row) for key, row in driver.store.rows.items() if key[:1] == b"u") < 120


def test_idle_user_expires_and_leaves_no_row():
    driver = (
        PartitionDriver(idle_days=10)
        .send_events(make_visit("1", format_time(0)))
        .send_events(stream_time=NOW_MS + 9 * DAY_MS)
    )
    assert driver.partition.get_user("u")
    driver.send_events(stream_time=NOW_MS + 10 * DAY_MS)
    assert (driver.erased_users, len(driver.trails), sorted(driver.store.rows)) == (["u"], 1, [b"c", b"t"])


def test_history_is_bounded_and_returning_user_counts_as_one_visitor():
    driver = PartitionDriver(history=3).send_events(
        *(make_visit(str(index), format_time(index), poi=poi) for index, poi in enumerate("abcdea"))
    )
    assert len(visit_records.decode_visits(driver.partition.get_user("u").history)) == 3
    statistics = driver.partition.poi_tables.statistics
    assert {statistics.decode_row(row).visitor_count for key, row in driver.store.rows.items() if key[:1] == b"p"} == {
        1
    }
