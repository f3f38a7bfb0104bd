from datetime import UTC, datetime

import pytest

import trailcast

ROUTE = (("cafe", "Café", 51.5), ("p1", "Bar", 51.51), ("1", "Park", 51.52), ("home", "Home", 51.53))
HISTORY = [
    {"poi": poi, "time": f"2024-03-04T1{hour}:00:00+01:00", "poi_categories": category, "lat": lat, "lon": -0.12}
    for hour, (poi, category, lat) in enumerate(ROUTE)
]


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "visits.csv"
    rows = [",".join(map(str, (user, *visit.values()))) for visit in HISTORY for user in range(5)]
    path.write_text("\n".join([",".join(("user", *HISTORY[0])), *rows]), encoding="utf-8")
    predictor = trailcast.replay(path, text_encoder="none")
    predictor.observe({"type": "poi", "poi": "cafe", "tags": ["wifi"], "opening_hours": "08:00-12:00"})
    return predictor


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude": "p1"}, {"cafe", "1", "home"}),
        ({"exclude": 1}, {"cafe", "p1", "home"}),
        ({"exclude": iter([1, "home"])}, {"cafe", "p1"}),
        ({"category": "Bar"}, {"p1"}),
        ({"category": ["Bar", "Park"]}, {"p1", "1"}),
        ({"tag": "wifi"}, {"cafe"}),
        ({"open": True, "at": datetime(2024, 3, 5, 9, tzinfo=UTC)}, {"cafe"}),
        ({"near": (51.501, -0.12)}, {"cafe"}),
        ({"near": (51.501, -0.12), "radius": 0}, set()),
    ],
)
def test_predict_filters(predictor, options, expected):
    assert {scored.poi for scored in predictor.predict(0, **options).pois} == expected


@pytest.mark.parametrize("options", [{"top": 0}, {"radius": -1}, {"at": "soon"}, {"history": HISTORY}])
def test_invalid_argument_raises_value_error(predictor, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}: "):
        predictor.predict(0, **options)


def test_session_is_ranked_like_stored_user(predictor):
    assert predictor.predict(None, history=HISTORY).pois == predictor.predict(0).pois
    assert predictor.rank(None, [1, "home"], history=HISTORY).pois == predictor.rank(0, [1, "home"]).pois


def test_rank_with_position_has_reasons(predictor):
    ranking = predictor.rank(0, ["cafe", 1], position=(51.521, -0.12), explain=True)
    assert isinstance(ranking, trailcast.ExplainedRecommendation)
    assert [scored.poi for scored in ranking.pois] == ["1", "cafe"]
    assert (ranking.pois[0].reasons[0].kind, ranking.pois[0].reasons[0].meters) == ("nearby", 110)


def test_describe_poi_gives_visibility_rule(predictor):
    assert [predictor.describe_poi(poi)["rule"] for poi in (1, "home")] == ["enough_visitors", "private_category"]
    with pytest.raises(KeyError):
        predictor.describe_poi("nowhere")
