"""Outcomes, retractions, merges and imports, one behavior at a time."""

from msgspec.structs import replace

from tests.support.partition import DAY_MS, HOUR_MS, NOW_MS, SOURCE, PartitionDriver, make_app_event, make_visit
from tests.support.partition_group import PartitionGroup
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.visit_records import TrainingTrail, decode_visits
from trailcast.stream.schema.event_batches import EventBatch, ImportMarker, TrailHold
from trailcast.stream.schema.events import ErasureEvent, PoiMerge, PoiMetadataEvent, Retraction, UserMerge
from trailcast.stream.schema.training_records import Erasure, PoiReplacement
from trailcast.stream.state.totals import decode_totals

PAST_MS = NOW_MS - 5 * DAY_MS


def list_trail_visits(group):
    return sorted((trail.user, visit.id, visit.poi) for trail in group.effects.trails for visit in trail.visits)


def test_ids_are_per_type_and_other_content_is_a_conflict():
    visit = make_visit("1", PAST_MS)
    driver = PartitionDriver().send_events(visit, make_app_event("1", PAST_MS, "Maps"), visit, replace(visit, poi="q"))
    assert driver.partition.event_counts == {"visit": 1, "app": 1, "duplicate": 1, "rejected": 1}
    assert [(record.reason, record.field, record.offset) for record in driver.rejected] == [("conflict", "id", 3)]


def test_offsets_that_repeat_after_a_truncation_are_applied():
    driver = PartitionDriver()
    for visit_id, epoch, offset in (("a", 0, 29), ("b", 1, 10), ("resent", 0, 29), ("resent", 1, 10), ("c", 1, 11)):
        driver.apply_batch(EventBatch([make_visit(visit_id, PAST_MS)], replace(SOURCE, leader_epoch=epoch), [offset]))
    assert driver.send_events(stream_time=NOW_MS + HOUR_MS).get_trail_visit_ids() == {"u/2024-05-27/0": ["a", "b", "c"]}


def test_retraction_reaches_open_day_recommendation_and_learners_but_no_sent_trail():
    visits = [make_visit(name, PAST_MS + day * DAY_MS, poi=name) for day, name in enumerate("abc")]
    group = PartitionGroup().send_events(*visits)
    group.effects.training_records.clear()
    group.send_events(retraction := Retraction("u", ids=("a", "c"))).advance_time(HOUR_MS)
    assert list_trail_visits(group) == [("u", "a", "a"), ("u", "b", "b")]
    assert group.effects.requests[-1].latest_visit.time == visits[1].time
    erasure, trail = group.effects.training_records
    assert (erasure, decode_visits(trail.history)["poi"].tolist()) == (Erasure(hash_id("u")), [hash_id("b")])
    assert (group.effects.corrections, group.effects.erased_users) == ([retraction], [])
    group.send_events(Retraction("u", from_ms=PAST_MS, to_ms=NOW_MS))
    assert (group.get_user("u"), group.effects.erased_users) == (None, ["u"])


def test_user_merge_moves_open_visits_and_later_events():
    group = PartitionGroup().send_events(make_visit("1", PAST_MS, "old"), make_visit("1", PAST_MS + 1000, "new", "q"))
    group.send_events(UserMerge("old", "new"), make_visit("2", PAST_MS + 2000, "old")).advance_time(HOUR_MS)
    assert list_trail_visits(group) == [("new", "1", "p"), ("new", "1", "q"), ("new", "2", "p")]
    assert (group.get_user("old"), group.effects.erased_users) == (None, ["old"])
    assert sum(isinstance(record, TrainingTrail) for record in group.effects.training_records) == 1
    group.send_events(UserMerge("old", "new"), UserMerge("old", "other"))
    assert group.count_outcomes() == {"applied": 4, "duplicate": 1, "rejected": 1}


def test_erasure_under_either_id_erases_the_merged_user():
    for erased_id in ("secret-old", "secret-new"):
        visit = make_visit("1", PAST_MS, "secret-old")
        group = PartitionGroup().send_events(visit, UserMerge("secret-old", "secret-new"))
        group.send_events(ErasureEvent(erased_id)).send_events(visit)
        assert b"secret" not in group.dump_rows()


def test_corrections_that_overtake_a_merge_apply_to_the_transferred_visits():
    visits = [make_visit(str(index), PAST_MS + index * 1000, "old") for index in range(2)]
    merge = UserMerge("old", "secret", NOW_MS - 2)
    group = PartitionGroup(1).send_events(*visits, merge, Retraction("secret", ids=("1",), timestamp_ms=NOW_MS - 1))
    assert group.get_user("secret").latest_visit.id == "0"
    assert b"secret" not in PartitionGroup(1).send_events(*visits, merge, ErasureEvent("secret", NOW_MS)).dump_rows()


def test_merges_in_both_directions_end_in_one_user():
    group = PartitionGroup().send_events(make_visit("1", PAST_MS, "a"), make_visit("2", PAST_MS + 1000, "b"))
    group.send_events(UserMerge("a", "b"), UserMerge("b", "a"))
    group.send_events(make_visit("3", PAST_MS + 2000, "a"), make_visit("4", PAST_MS + 3000, "b"))
    assert [len(records) for records, _ in group.get_histories().values()] == [4]


def test_poi_merge_moves_visitors_metadata_and_later_events():
    visits = [make_visit(poi, PAST_MS + index * 1000, poi=poi) for index, poi in enumerate(("new", "old"))]
    group = PartitionGroup().send_events(*visits, PoiMetadataEvent("old", name="Café", visibility="private"))
    group.send_events(PoiMerge("old", "new")).send_events(make_visit("later", PAST_MS, "other", "old"))
    group.send_events(PoiMetadataEvent("old", tags=("wifi",)), PoiMerge("new", "old")).advance_time(HOUR_MS)
    assert (group.get_visitor_count("old"), group.get_visitor_count("new")) == (0, 2)
    assert {poi for _, _, poi in list_trail_visits(group)} == {"new"}
    metadata = group.catalog.get_metadata(hash_id("new"))
    assert (metadata.name, metadata.visibility, metadata.tags) == ("Café", "private", ("wifi",))
    assert group.effects.training_records.count(PoiReplacement(hash_id("old"), hash_id("new"))) == 1
    assert (group.effects.corrections, group.count_outcomes()["duplicate"]) == ([PoiMerge("old", "new")], 1)


def test_import_reports_its_counts_and_honors_retractions():
    visits = [make_visit(str(index), PAST_MS + index * 1000, "live") for index in range(4)]
    saved = PartitionGroup(2).send_events(*visits, make_visit("0", PAST_MS, "new"), make_visit("0", PAST_MS, "erased"))
    group = PartitionGroup(1).send_events(
        visits[0], replace(visits[1], poi="other"), Retraction("live", ids=("2",)), ErasureEvent("erased")
    )
    group.send_events(ImportMarker("id"), *saved.export_entries(), ImportMarker("id", is_complete=True))
    report = decode_totals(group.stores[0].get(b"t")).import_report
    assert (report.import_id, report.is_complete, report.counts.pop("added_visits")) == ("id", True, 2)
    user_counts = dict.fromkeys(("new_users", "merged_users", "erased_users"), 1)
    visit_counts = dict.fromkeys(("duplicate_visits", "conflicting_visits", "retracted_visits", "erased_visits"), 1)
    assert report.counts == user_counts | visit_counts


def test_restore_continues_open_days_part_numbers_and_merges():
    original = PartitionGroup().send_events(make_visit("1", PAST_MS), UserMerge("old", "u"), PoiMerge("q", "p"))
    original.advance_time(HOUR_MS).send_events(make_visit("2", PAST_MS + 1000))
    restored = PartitionGroup(2).send_events(*original.export_entries(is_restore=True))
    restored.send_events(make_visit("3", PAST_MS + 2000, "old", "q")).advance_time(2 * HOUR_MS)
    assert list_trail_visits(restored) == [("u", "2", "p"), ("u", "3", "p")]
    assert [trail.part for trail in restored.effects.trails] == [1]


def test_hold_keeps_days_open_until_its_release():
    visits = [make_visit(str(day), PAST_MS - day * DAY_MS) for day in reversed(range(6))]
    group = PartitionGroup().send_events(TrailHold(is_held=True), *visits).advance_time(DAY_MS)
    assert not group.effects.trails
    assert len(group.send_events(TrailHold(is_held=False)).effects.trails) == 6
