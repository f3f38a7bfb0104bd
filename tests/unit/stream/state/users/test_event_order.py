"""Visits and corrections that arrive in another order than they were sent."""

import itertools
import random

import pytest
from msgspec.structs import replace

from tests.support.partition import DAY_MS, HOUR_MS, NOW_MS, make_visit
from tests.support.partition_group import PartitionGroup
from tests.unit.stream.state.test_state_properties import generate_corrected_stream, send_one_by_one
from trailcast.stream.schema.event_batches import EventBatch, SourcePartition, get_partition_index
from trailcast.stream.schema.events import ErasureEvent, Retraction, UserMerge, Visit

PAST_MS = NOW_MS - 5 * DAY_MS
BACKFILL = SourcePartition("trailcast.backfill", "backfill", 0)
SOURCE_OFFSETS = itertools.count()


def set_send_times(*events):
    """Return `events` with the times that intake gives records that were sent a millisecond apart."""
    stamped = []
    for sent_ms, event in enumerate(events, NOW_MS - len(events)):
        times = {"sent_ms": sent_ms} if isinstance(event, Visit | Retraction) else {}
        stamped.append(replace(event, **times | ({} if isinstance(event, Visit) else {"timestamp_ms": sent_ms})))
    return stamped


def send_backfill(group, *events):
    for event in events:
        index = get_partition_index(event.user, len(group.logs))
        group.append_batch(index, EventBatch([event], BACKFILL, [next(SOURCE_OFFSETS)]))
    return group.send_events()


def list_trail_visits(group):
    trails = group.advance_time(HOUR_MS).effects.trails
    return sorted((trail.user, visit.id, visit.poi) for trail in trails for visit in trail.visits)


@pytest.mark.parametrize("retraction", [Retraction("u", ids=("1",)), Retraction("u", from_ms=0, to_ms=PAST_MS + 1)])
def test_retraction_removes_a_visit_that_waits_in_backfill_but_not_its_resend(retraction):
    visit = make_visit("1", PAST_MS)
    old, other, retraction, resend = set_send_times(
        visit, make_visit("2", PAST_MS + 1000), retraction, replace(visit, poi="q")
    )
    group = send_backfill(PartitionGroup().send_events(retraction), old, other, resend)
    assert list_trail_visits(group) == [("u", "1", "q"), ("u", "2", "p")]
    assert group.count_outcomes() == {"applied": 3, "erased": 1}


def test_erasure_removes_a_future_visit_that_waits_in_backfill():
    visit, erasure = set_send_times(make_visit("1", NOW_MS + 60_000, "secret"), ErasureEvent("secret"))
    assert b"secret" not in send_backfill(PartitionGroup().send_events(erasure), visit).dump_rows()


def test_merge_moves_visits_that_wait_in_backfill_without_id_conflicts():
    kept, retracted, *live_events = set_send_times(
        make_visit("1", PAST_MS, "old"),
        make_visit("2", PAST_MS + 1000, "old"),
        make_visit("1", PAST_MS + 2000, "new", "q"),
        Retraction("old", ids=("2",)),
        UserMerge("old", "new"),
    )
    group = send_backfill(PartitionGroup().send_events(*live_events), kept, retracted)
    assert list_trail_visits(group) == [("new", "1", "p"), ("new", "1", "q")]


@pytest.mark.parametrize("resent_poi", ["p", "q"])
@pytest.mark.parametrize("is_merge_complete", [True, False])
def test_resend_under_new_id_survives_earlier_retraction_under_old_id(resent_poi, is_merge_complete):
    visit = make_visit("1", PAST_MS, "old")
    visit, merge, retraction, resend = set_send_times(
        visit, UserMerge("old", "new"), Retraction("old", ids=("1",)), replace(visit, user="new", poi=resent_poi)
    )
    group = PartitionGroup(1).append_entries(visit, merge)
    (group.send_events() if is_merge_complete else group).send_events(retraction, resend)
    assert list_trail_visits(group) == [("new", "1", resent_poi)]
    assert +group.count_outcomes() == {"applied": 4}
    assert group.send_events(resend).count_outcomes()["duplicate"] == 1


def test_duplicate_that_precedes_a_forwarded_retraction_is_not_restored():
    visit = make_visit("1", PAST_MS, "secret")
    *events, duplicate, retraction = set_send_times(
        UserMerge("old", "secret"), visit, visit, Retraction("old", ids=("1",))
    )
    group = PartitionGroup().send_events(*events).send_events(duplicate).send_events(retraction)
    assert (list_trail_visits(group), group.get_user("secret")) == ([], None)


@pytest.mark.parametrize("seed", range(12))
def test_corrections_that_overtake_all_visits_give_the_state_of_the_corrected_events(seed):
    events, corrected_visits = generate_corrected_stream(random.Random(seed))
    events = set_send_times(*events)
    actual = send_one_by_one(PartitionGroup(), [event for event in events if not isinstance(event, Visit)])
    for visit in (event for event in events if isinstance(event, Visit)):
        send_backfill(actual, visit)
    expected = PartitionGroup().send_events(*corrected_visits)
    assert actual.get_histories() == expected.get_histories()
    assert actual.sum_statistics() == expected.sum_statistics()
