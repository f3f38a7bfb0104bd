"""What one user can change in the shared statistics, and what an erasure leaves."""

import pytest
from msgspec.structs import replace

from tests.support.partition import DAY_MS, HOUR_MS, MINUTE_MS, NOW_MS, make_app_event, make_visit
from tests.support.partition_group import PartitionGroup
from trailcast.learners.catalog.statistics import MAX_VISITS_PER_VISITOR
from trailcast.learners.core.keys import hash_id
from trailcast.stream.schema.events import AppUse, ErasureEvent, PoiMetadataEvent, Retraction
from trailcast.stream.state.users.votes import MAX_CATEGORY_NAMES

PAST_MS = NOW_MS - DAY_MS


def make_visits(poi, user_count, **fields):
    return [make_visit(poi, PAST_MS + index * 1000, f"user{index}", poi, **fields) for index in range(user_count)]


def is_public(group, poi):
    return group.catalog.get_description(hash_id(poi)).rule.is_public


def test_one_user_has_bounded_weight_and_erasure_withdraws_it():
    group = PartitionGroup().send_events(*make_visits("cafe", 6, poi_categories=["Café"], lat=1.5, lon=2.5))
    original = group.sum_statistics()
    fields = {"poi_categories": ["secret label"], "app_categories": ["secret app"], "lat": 50.25, "lon": 8.5}
    group.send_events(
        *(make_visit(str(index), PAST_MS + index * 9000, "bot", "cafe", **fields) for index in range(600))
    )
    assert group.sum_statistics()[hash_id("cafe"), "visit_count"] == 6 + MAX_VISITS_PER_VISITOR
    assert group.sum_statistics()[hash_id("cafe"), "position_votes", (50.25, 8.5)] == 1
    assert group.send_events(ErasureEvent("bot")).sum_statistics() == original
    assert b"secret" not in group.dump_rows()


def test_one_users_category_names_are_bounded_and_never_reject_a_visit():
    app_events = [
        make_app_event(str(index), PAST_MS + index, *(f"session {index}.{n}" for n in range(64)), user="bot")
        for index in range(352)
    ]
    group = PartitionGroup(1).send_events(*app_events, make_visit("v", PAST_MS, app_categories=["New"]))
    assert group.count_outcomes() == {"applied": 353}
    assert len(group.partitions[0].poi_tables.categories.read_all_values()) == MAX_CATEGORY_NAMES + 1


def test_longest_valid_events_keep_rows_within_a_kafka_record():
    def make_names(index):
        return tuple(f"{index}.{n}".ljust(128, "\U0001f600") for n in range(50))

    visit = make_visit("v", PAST_MS)
    app_events = [AppUse("u", str(index), "", PAST_MS - DAY_MS, make_names(index)) for index in range(200)]
    visits = [
        replace(
            visit,
            id=str(index).ljust(256, "\U0001f600"),
            poi=str(index).ljust(256, "\U0001f600"),
            timestamp_ms=PAST_MS - index // 28 * DAY_MS,
            poi_categories=make_names(index),
        )
        for index in range(400)
    ]
    group = PartitionGroup(1).send_events(*app_events, *visits)
    assert group.count_outcomes() == {"applied": 600}
    assert sum(len(row) for key, row in group.stores[0].rows.items() if key[:1] in b"uh") < 7 * 2**20


def test_home_stays_private_after_its_only_labeller_is_erased():
    visits = make_visits("home", 8, poi_categories=["Building"])
    group = PartitionGroup().send_events(*visits, make_visit("v", PAST_MS, "owner", "home", poi_categories=["Home"]))
    group.send_events(ErasureEvent("owner"))
    assert not is_public(group, "home")
    assert not is_public(PartitionGroup(7).send_events(*group.export_entries()), "home")


def test_retraction_withdraws_a_private_vote():
    group = PartitionGroup().send_events(*make_visits("shop", 8, poi_categories=["Shop"]))
    assert not is_public(group.send_events(make_visit("v", PAST_MS, "user0", "shop", poi_categories=["Home"])), "shop")
    assert is_public(group.send_events(Retraction("user0", ids=("v",))), "shop")


def test_repeated_labelling_and_erasure_does_not_hide_a_popular_poi():
    group = PartitionGroup().send_events(*make_visits("station", 30, poi_categories=["Station"]))
    for index in range(10):
        group.advance_time(MINUTE_MS)
        group.send_events(make_visit(str(index), group.stream_time, "bot", "station", poi_categories=["Home"]))
        assert group.get_visitor_count("station") == 31
        group.send_events(ErasureEvent("bot"))
    assert is_public(group, "station")


def test_private_category_of_a_poi_event_outlasts_later_ones_until_deletion():
    group = PartitionGroup().send_events(*make_visits("flat", 8), PoiMetadataEvent("flat", poi_categories=("Home",)))
    building = PoiMetadataEvent("flat", poi_categories=("Building",))
    assert not is_public(group.send_events(building), "flat")
    assert is_public(group.send_events(PoiMetadataEvent("flat", deleted=True), building), "flat")


def test_poi_events_update_only_the_fields_that_they_have():
    first = PoiMetadataEvent("p", name="Café", visibility="public", tags=("wifi",), opening_hours="24/7", radius=40)
    group = PartitionGroup().send_events(first, PoiMetadataEvent("p", tags=(), opening_hours="", lat=1.5, lon=2.5))
    metadata = group.catalog.get_metadata(hash_id("p"))
    assert (metadata.name, metadata.visibility, metadata.radius, metadata.lat) == ("Café", "public", 40, 1.5)
    assert (metadata.tags, metadata.opening_hours) == ((), None)
    assert hash_id("p") not in group.send_events(PoiMetadataEvent("p", deleted=True)).catalog
    assert group.count_outcomes() == {"applied": 3}


HOME_AND_SHOP = (
    PoiMetadataEvent("secret-home", name="secret name", lat=1.5, lon=2.5),
    PoiMetadataEvent("shop", name="Corner shop", poi_categories=("Shop",)),
    make_visit("1", PAST_MS, "a", "secret-home", poi_categories=["Home"]),
    make_visit("2", PAST_MS + 1000, "a", "shop"),
)


def test_metadata_of_a_home_is_deleted_with_its_last_visitor():
    group = PartitionGroup().send_events(*HOME_AND_SHOP, make_visit("3", PAST_MS, "b", "secret-home"))
    assert b"secret name" in group.send_events(ErasureEvent("a")).dump_rows()
    assert b"secret" not in group.send_events(ErasureEvent("b")).dump_rows()
    assert hash_id("secret-home") not in group.catalog
    assert group.catalog.get_metadata(hash_id("shop")).name == "Corner shop"


def test_import_does_not_restore_an_erased_user_or_home():
    entries = PartitionGroup(2).send_events(*HOME_AND_SHOP).export_entries()
    group = PartitionGroup().send_events(ErasureEvent("a")).send_events(*entries)
    assert (group.get_user("a"), group.sum_statistics()) == (None, {})
    assert b"secret" not in group.dump_rows()


def test_imported_erasure_removes_older_live_visits():
    entries = PartitionGroup(2).send_events(ErasureEvent("u", PAST_MS)).export_entries()
    group = PartitionGroup().send_events(make_visit("old", PAST_MS - 1000, poi="a"), make_visit("new", NOW_MS, poi="b"))
    group.send_events(*entries)
    assert (group.get_visitor_count("a"), group.get_visitor_count("b")) == (0, 1)


def test_visit_dated_ahead_does_not_stay_the_latest():
    ahead, current = make_visit("ahead", NOW_MS + 23 * HOUR_MS, poi="a"), make_visit("now", NOW_MS - MINUTE_MS, poi="b")
    group = PartitionGroup().send_events(make_visit("first", PAST_MS), ahead, current)
    records, latest_id = group.get_histories()["u"]
    assert (latest_id, [poi_key for poi_key, _, _ in records]) == ("now", [hash_id(poi) for poi in "pab"])


def test_visit_dated_ahead_does_not_restore_an_erased_user():
    ahead = make_visit("v", NOW_MS + 23 * HOUR_MS)
    group = PartitionGroup().send_events(ahead, ErasureEvent("u", NOW_MS)).advance_time(DAY_MS).send_events(ahead)
    assert (group.get_user("u"), group.count_outcomes()["erased"]) == (None, 1)
    assert group.send_events(make_visit("v", NOW_MS + HOUR_MS)).get_user("u")


@pytest.mark.parametrize("erasure_ms", [NOW_MS - 2 * HOUR_MS, 946_684_800_000])
def test_erasure_that_is_applied_late_keeps_visits_after_its_date(erasure_ms):
    old_visit = make_visit("old", PAST_MS)
    new_visits = [make_visit(str(index), NOW_MS - HOUR_MS + index * 1000) for index in range(2)]
    group = PartitionGroup().send_events(old_visit, ErasureEvent("u", erasure_ms), old_visit, *new_visits)
    assert len(group.get_histories()["u"][0]) == 2
    assert group.effects.corrections == [ErasureEvent("u", erasure_ms)]


def test_older_local_time_without_a_zone_does_not_restore_an_erased_user():
    visit = replace(make_visit("v", NOW_MS + 8 * HOUR_MS), has_assumed_zone=True)  # One hour ago in Tokyo.
    assert PartitionGroup().send_events(ErasureEvent("u", NOW_MS), visit).get_user("u") is None
