"""Predicted times in recommendations and queries."""

from datetime import timedelta

import msgspec

from tests.support.site import START_TIME, Site
from trailcast.stream.evaluation.live_accuracy import LiveAccuracy
from trailcast.stream.evaluation.report import ReplayEvaluator
from trailcast.stream.serving.query_options import QueryOptions


def build_stays(stay_count):
    """Return stays of 40 minutes that start every three hours."""
    arrivals = [START_TIME + timedelta(hours=3 * index) for index in range(stay_count)]
    return [
        {"poi": f"p{index % 2}", "time": arrival, "end": arrival + timedelta(minutes=40)}
        for index, arrival in enumerate(arrivals)
    ]


def test_times_follow_arrival_elapsed_time_and_departure():
    site, (*stays, last_stay) = Site(), build_stays(20)
    for stay in stays:
        site.send_event(user="u", **stay)
    (on_arrival,) = site.send_event(user="u", poi=last_stay["poi"], time=last_stay["time"])
    assert 1800 < on_arrival.departure_in.p50 < 3000 and 9000 < on_arrival.next_visit_in.p50 < 13_000
    assert site.get_recommendation("u")["departure_in"] == msgspec.to_builtins(on_arrival.departure_in)

    later = site.get_recommendation("u", at=(last_stay["time"] + timedelta(hours=5)).isoformat())
    assert later["next_visit_in"]["p10"] >= later["departure_in"]["p10"] >= 5 * 3600

    (on_departure,) = site.send_event(type="departure", user="u", time=last_stay["time"] + timedelta(hours=4))
    assert on_departure.departure_in is None and on_departure.next_visit_in.p10 >= 4 * 3600


def test_session_gets_times_and_scores_of_stored_user():
    site, stays = Site(), build_stays(10)
    for stay in stays:
        site.send_event(user="u", **stay)
    session = site.queries.get_recommendation(None, QueryOptions(), site.queries.parse_history(stays))
    stored = site.get_recommendation("u")
    assert stored["next_visit_in"] and (session["next_visit_in"], session["pois"]) == (
        stored["next_visit_in"],
        stored["pois"],
    )


def test_unknown_user_and_service_without_departures_have_null_times():
    site = Site()
    (recommendation,) = site.send_visit("u", "p")
    assert recommendation.next_visit_in and recommendation.departure_in is None
    assert site.get_recommendation("unknown")["next_visit_in"] is None


def test_report_and_live_accuracy_score_prediction_made_on_arrival():
    site, evaluator, accuracy = Site(), ReplayEvaluator(), LiveAccuracy()
    site.replay.recommender.accuracy = accuracy
    site.evaluator = evaluator
    for stay in build_stays(20):
        site.send_event(user="u", poi=stay["poi"], time=stay["time"])
        site.send_event(type="departure", user="u", time=stay["end"])
    timing, live = evaluator.build_report()["timing"], accuracy.compute_time_metrics()
    for target in ("next_visit", "departure"):
        assert timing[target]["targets"] == 4  # The last fifth of the visits.
        assert timing[target]["user quantiles"] == {"loss": 0, "coverage": 1} and live[target, "user"] == (0, 1)
        assert 0 < timing[target]["served"]["loss"] < 0.15 and 0 < live[target, "model"][0] < 0.15
