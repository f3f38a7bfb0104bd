"""One user's events do not decide what other users are shown."""

import json
from datetime import timedelta

import pytest

from tests.support.site import CENTER, Site
from trailcast.stream.schema.event_batches import get_partition_index
from trailcast.stream.schema.outputs import encode_json


@pytest.fixture
def site():
    site = Site()
    site.send_visitors("cafe", 12)
    site.send_visit("stranger", "elsewhere")
    return site


def get_category_names(site, user):
    recommendation = site.get_recommendation(user, top=100)
    return {scored["category"] for scored in recommendation["poi_categories"] + recommendation["app_categories"]}


def get_rule(site, poi):
    return site.queries.get_poi_status(poi)["rule"]


def test_one_home_label_does_not_hide_popular_poi(site):
    for _ in range(3):
        site.send_visit("sender", "cafe", poi_categories=["Home"])
        assert "cafe" in site.get_poi_ids("stranger")
        site.erase_user("sender")
        assert "cafe" in site.get_poi_ids("stranger")
    assert site.queries.get_poi("cafe")["poi_categories"] == ("Café",)


@pytest.mark.parametrize("position", [{"lat": 51.5003, "lon": -0.1203}, {"lat": 10, "lon": 20}, {"lat": 0, "lon": 0}])
def test_one_visit_does_not_move_poi(site, position):
    site.send_visit("sender", "cafe", **position)
    assert site.queries.get_poi("cafe", "stranger").items() >= CENTER.items()


def test_category_name_is_shown_to_its_senders_until_it_is_common(site):
    names = {"HIV support", "My therapist"}
    for index in range(5):
        assert not names & (get_category_names(site, "stranger") | get_category_names(site, "u0"))
        (published,) = site.send_visit(
            f"sender{index}", "clinic", app_categories=["HIV support"], poi_categories=["My therapist"]
        )
        assert names <= get_category_names(site, f"sender{index}")
    assert "My therapist" in {scored.category for scored in published.poi_categories}
    assert names <= get_category_names(site, "stranger")
    site.erase_user("sender0")
    assert not names & get_category_names(site, "stranger")


def test_visitor_is_not_shown_what_the_only_other_visitor_sent(site):
    site.send_visit("sender", "corner", poi_categories=["My therapist"], lat=48.123, lon=11.456)
    (published,) = site.send_visit("stranger", "corner")
    shown = [
        site.get_recommendation("stranger"),
        site.queries.get_user("stranger"),
        site.queries.get_poi("corner", "stranger"),
    ]
    text = json.dumps(shown) + encode_json(published).decode()
    assert "corner" in text and "therapist" not in text and "48.123" not in text
    assert site.queries.get_poi("corner", "sender")["lat"] == 48.123
    assert site.queries.get_poi("corner", "u0") is None


def test_operator_category_is_public(site):
    site.send_event(type="poi", poi="cafe", poi_categories=["Tea Room"])
    assert "Tea Room" in get_category_names(site, "stranger")


def test_flood_of_category_names_affects_no_other_user(site):
    for index in range(100):
        site.send_visit("sender", "cafe", app_categories=[f"session {index} {slot}" for slot in range(64)])
    assert len(site.catalog.app_vocabulary.names) < 1000
    site.send_visitors("cafe", app_categories=["Music"])
    assert get_category_names(site, "stranger") == {"Café", "Music"}
    site.erase_user("sender")
    assert site.catalog.app_vocabulary.get_names(include_private=True) == {"Music"}


def test_flood_of_visits_does_not_make_poi_most_popular(site):
    site.send_visitors("kiosk")
    for _ in range(500):
        site.send_visit("sender", "kiosk")
    assert site.get_poi_ids("unknown") == ["cafe", "kiosk"]


@pytest.mark.parametrize(
    "categories",
    [
        ["Community and Government > Residential Building > Home (private)"],
        ["detached"],
        ["Zuhause"],
        ["4bf58dd8d48988d103941735"],
        ["Shelter"],
        [],
    ],
)
def test_home_is_shown_only_to_its_visitors(categories):
    site = Site(private_categories=["Shelter"])
    site.send_visitors("steakhouse", poi_categories=["Steakhouse"])
    site.send_visitors("home", 6, poi_categories=categories)
    site.send_visit("stranger", "steakhouse")
    assert site.get_poi_ids("stranger") == site.get_poi_ids("unknown") == ["steakhouse"]
    assert "home" in site.get_poi_ids("u0")
    assert get_rule(site, "home") == ("private_category" if categories else "uncategorized")


def test_home_stays_private_until_declared_public(site):
    site.send_visit("owner", "home", poi_categories=["Home"])
    site.send_visitors("home", 6, poi_categories=[])
    site.send_event(type="poi", poi="home", poi_categories=["Building"])
    assert get_rule(site, "home") == "private_category"
    site.erase_user("owner")
    assert get_rule(site, "home") == "private_category" and "home" not in site.get_poi_ids("stranger")
    site.send_event(type="poi", poi="home", visibility="public")
    assert "home" in site.get_poi_ids("stranger")


def test_declared_poi_is_recommended_before_its_first_visit(site):
    site.send_event(type="poi", poi="opening", visibility="public", name="Opening", tags=["wifi"], **CENTER)
    assert all("opening" in site.get_poi_ids(user) for user in ("u0", "stranger", "unknown"))
    assert (
        site.queries.get_poi_status("opening").items()
        >= {
            "name": "Opening",
            "tags": ("wifi",),
            "visitors": 0,
            "visibility": "public",
            "rule": "declared_public",
        }.items()
    )
    site.send_event(type="poi", poi="opening", deleted=True)
    assert site.queries.get_poi_status("opening") is None and "opening" not in site.get_poi_ids("u0")


@pytest.mark.parametrize(
    ("fields", "is_outdated_for_visitor"), [({"hidden": True}, True), ({"visibility": "private"}, False)]
)
def test_stored_recommendation_is_outdated_when_poi_is_withdrawn(site, fields, is_outdated_for_visitor):
    stored = {user: encode_json(site.send_visit(user, "elsewhere")[0]) for user in ("stranger", "u0")}

    def is_outdated(user):
        partition = site.replay.partitions[get_partition_index(user, len(site.replay.partitions))]
        return site.replay.recommender.is_outdated(stored[user], partition.get_user(user))

    assert not is_outdated("stranger") and not site.catalog.take_withdrawn_names()
    site.send_event(type="poi", poi="cafe", **fields)
    assert site.catalog.take_withdrawn_names() == {"cafe"}
    assert is_outdated("stranger") and is_outdated("u0") == is_outdated_for_visitor


def test_merged_poi_id_resolves_in_queries(site):
    site.send_visit("stranger", "duplicate")
    site.send_event(type="merge", poi="duplicate", into="cafe", time=site.time)
    assert set(site.get_poi_ids("stranger")) == {"cafe", "elsewhere"}
    assert site.get_poi_ids("stranger", exclude=["duplicate"]) == ["elsewhere"]
    assert site.get_poi_ids("stranger", new=True) == []
    assert site.queries.get_poi_status("duplicate")["poi"] == "cafe"
    assert [scored["score"] for scored in site.queries.rank_pois("u0", ["duplicate", "cafe"])["pois"]] == [0.5, 0.5]


def test_area_with_older_traffic_does_not_look_closed():
    site, paris = Site(), {"lat": 48.85, "lon": 2.35}
    for day in range(30):
        site.time += timedelta(days=1)
        for index in range(6):
            if day < 8:
                site.send_visit(f"parisian{index}", "bistro", poi_categories=["Café"], **paris)
            site.send_visit(f"u{index}", "cafe", poi_categories=["Café"], **CENTER)
    site.send_visit("newcomer", "flat", time=site.time - timedelta(days=22), **paris)
    assert site.get_poi_ids("newcomer", new=True) == ["bistro", "cafe"]
