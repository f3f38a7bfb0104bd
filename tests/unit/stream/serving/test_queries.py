from datetime import timedelta

import msgspec
import pytest

from tests.support.site import CENTER, START_TIME, Site
from trailcast.stream.serving.query_options import InvalidQueryError, QueryOptions
from trailcast.stream.serving.responses import ExplainedRecommendation

NORTH = {"lat": 51.53, "lon": -0.12}
ROUTINE = (
    (0, "bakery", "Bakery", CENTER),
    (3, "office", "Office", CENTER),
    (11, "bar", "Bar", NORTH),
    (13, "home", "Home", NORTH),
)
HISTORY = [
    {"poi": poi, "time": START_TIME + timedelta(days=day, hours=hours), "poi_categories": [category], **position}
    for day in range(6)
    for hours, poi, category, position in ROUTINE
][:-3]


@pytest.fixture(scope="module")
def site():
    """Six users follow `ROUTINE`, and are last seen at the bakery. The user `stranger` has been only there."""
    site = Site()
    site.send_event(type="poi", poi="bakery", tags=["wifi", "chain:acme"], opening_hours="Mo-Fr 07:00-15:00")
    site.send_event(type="poi", poi="bar", tags=["wifi"], opening_hours="18:00-02:00")
    site.send_event(type="poi", poi="gone", visibility="public", hidden=True)
    site.send_event(type="poi", poi="sushi", visibility="public", opening_hours="11:00-22:00", lat=35.68, lon=139.77)
    for visit in HISTORY:
        for index in range(6):
            site.send_event(user=f"u{index}", **visit)
    site.send_event(user="stranger", **HISTORY[-1])
    return site


def get_scores(recommendation):
    return {scored["poi"]: scored["score"] for scored in recommendation["pois"]}


def get_reasons(recommendation):
    explained = msgspec.convert(recommendation, ExplainedRecommendation)
    return {scored.poi: msgspec.to_builtins(scored.reasons) for scored in explained.pois}


@pytest.mark.parametrize("user", ["u0", "stranger", "unknown", None])
def test_rank_returns_exactly_the_requested_pois(site, user):
    scores = get_scores(site.queries.rank_pois(user, ["nowhere", "sushi", "bar", "office", "bar", "gone"]))
    assert scores.keys() == {"nowhere", "sushi", "bar", "office", "gone"}
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    assert sum(scores.values()) == pytest.approx(1) and scores["office"] > scores["nowhere"] == scores["gone"] > 0


@pytest.mark.parametrize("user", ["stranger", "unknown"])
def test_rank_treats_private_poi_as_unknown(site, user):
    options = QueryOptions(explain=True, position=(NORTH["lat"], NORTH["lon"]))
    with_private, with_unknown = (site.queries.rank_pois(user, [poi, "bar"], options) for poi in ("home", "nowhere"))
    assert repr(with_private).replace("'home'", "'nowhere'") == repr(with_unknown)


def test_rank_orders_own_private_poi_like_a_recommendation(site):
    expected = site.get_poi_ids("u0")
    assert "home" in expected
    assert list(get_scores(site.queries.rank_pois("u0", expected[::-1]))) == expected


@pytest.mark.parametrize(
    ("pois", "options", "field"),
    [([], {}, "pois"), (["p"] * 1001, {}, "pois"), (["p"], {"new": True}, "new"), (["p"], {"top": 3}, "top")],
)
def test_rank_rejects_invalid_arguments(site, pois, options, field):
    with pytest.raises(InvalidQueryError) as raised:
        site.queries.rank_pois("u0", pois, QueryOptions(**options))
    assert raised.value.field == field


@pytest.mark.parametrize("options", [{}, {"new": True}, {"at": "2024-03-09T20:00:00", "explain": True}])
def test_session_gets_ranking_of_stored_user_with_same_history(site, options):
    stored_rows = [store.rows.copy() for store in site.replay.stores]
    session = site.queries.get_recommendation(None, QueryOptions(**options), site.queries.parse_history(HISTORY[::-1]))
    stored = site.get_recommendation("u0", **options)
    assert session["pois"] and session | {"user": "u0", "after": stored["after"]} == stored
    site.replay.write_checkpoint()
    assert [store.rows for store in site.replay.stores] == stored_rows


@pytest.mark.parametrize("history", [[{"poi": "p"}], [3], [{"type": "forget"}], HISTORY[:1] * 1001])
def test_invalid_history_is_rejected(site, history):
    with pytest.raises(InvalidQueryError, match=r"^history: "):
        site.queries.parse_history(history)


def test_user_with_history_is_rejected(site):
    with pytest.raises(InvalidQueryError, match="not both"):
        site.queries.get_recommendation("u0", history=site.queries.parse_history(HISTORY))


@pytest.mark.parametrize("user", ["stranger", "unknown"])
def test_position_changes_scores_without_filtering(site, user):
    assert site.get_poi_ids(user)[0] != "bar"
    poi_ids = site.get_poi_ids(user, position=(NORTH["lat"], NORTH["lon"]))
    assert poi_ids[0] == "bar" and set(poi_ids) == set(site.get_poi_ids(user))


def test_unknown_user_gets_popularity_for_the_hour(site):
    expected = {"09:10": "bakery", "12:10": "office", "20:10": "bar"}
    assert {time: site.get_poi_ids("unknown", at=f"2024-03-11T{time}:00")[0] for time in expected} == expected


@pytest.mark.parametrize("user", ["u0", "stranger", "unknown"])
@pytest.mark.parametrize("options", [{}, {"new": True}, {"position": (51.5, -0.12)}])
def test_scores_sum_to_at_most_one(user, options):
    site = Site()
    site.send_visitors("cafe", poi_categories=["Café", "Bar", "Deli"], app_categories=[f"a{i}" for i in range(30)])
    site.send_visit("stranger", "elsewhere")
    recommendation = site.get_recommendation(user, top=100, **options)
    assert len(recommendation["app_categories"]) == 30
    for name in ("pois", "poi_categories", "app_categories"):
        assert sum(scored["score"] for scored in recommendation[name]) <= 1 + 1e-6


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"categories": ["bar", "Office", "Zoo"]}, {"bar", "office"}),
        ({"categories": ["Home"]}, set()),
        ({"tags": ["WiFi"]}, {"bakery", "bar"}),
        ({"tags": ["wifi", "chain:acme"]}, {"bakery"}),
        ({"tags": ["wifi"], "categories": ["Bar"]}, {"bar"}),
        ({"is_open": True, "at": "2024-03-11T08:00:00Z"}, {"bakery", "sushi"}),
        ({"is_open": True, "at": "2024-03-11T14:00:00Z"}, {"bakery"}),
        ({"is_open": True, "at": "2024-03-10T01:00:00Z"}, {"bar"}),
        ({"near": (51.5, -0.12), "radius": 0}, {"bakery", "office"}),
        ({"near": (51.501, -0.12), "radius": 0}, set()),
    ],
)
@pytest.mark.parametrize("user", ["stranger", "unknown"])
def test_filters(site, user, options, expected):
    assert set(site.get_poi_ids(user, **options)) == expected


def test_open_filter_defaults_to_current_time(site, monkeypatch):
    monkeypatch.setattr("time.time", lambda: (START_TIME + timedelta(hours=14)).timestamp())
    assert site.get_poi_ids("stranger", is_open=True) == ["bar"]


@pytest.mark.parametrize(
    "options",
    [{"top": 0}, {"radius": -1}, {"radius": float("nan")}, {"position": (91, 0)}, {"near": (1,)}, {"at": "x"}],
)
def test_invalid_option_is_rejected(site, options):
    with pytest.raises(InvalidQueryError) as raised:
        site.get_recommendation("u0", **options)
    assert [raised.value.field] == list(options)


def test_reasons_state_the_counts_behind_a_score(site):
    own = get_reasons(site.get_recommendation("u0", explain=True, at="2024-03-09T12:00:00Z"))["office"]
    assert sorted(own, key=str) == [
        {"kind": "nearby", "poi": "bakery", "meters": 0},
        {"kind": "usual_time", "visits": 5},
        {"kind": "visited", "visits": 5},
    ]
    untimed = get_reasons(site.get_recommendation("u0", explain=True))["office"]
    assert {"kind": "follows", "poi": "bakery", "count": 5} in untimed
    shared = get_reasons(site.get_recommendation("stranger", explain=True))["office"]
    assert {"kind": "others_follow", "poi": "bakery", "count": 30} in shared
    assert get_reasons(site.get_recommendation("unknown", explain=True))["bar"] == [{"kind": "popular", "visitors": 6}]


def test_explaining_changes_no_score(site):
    assert get_scores(site.get_recommendation("u0", explain=True)) == get_scores(site.get_recommendation("u0"))
