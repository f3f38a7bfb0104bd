"""The discovery ranker, which serves `new=true`."""

from datetime import timedelta

import numpy as np
import pytest

from tests.support.site import CENTER, Site
from trailcast.learners.discovery.network import DISCOVERY_LAYOUT
from trailcast.stream.evaluation.live_accuracy import LiveAccuracy
from trailcast.stream.evaluation.report import ReplayEvaluator
from trailcast.stream.schema.training_records import NetworkExample


def declare_poi(site, poi, km_north=0.0, category="Café"):
    position = {"lat": CENTER["lat"] + km_north / 111, "lon": CENTER["lon"]}
    site.send_event(type="poi", poi=poi, visibility="public", poi_categories=[category], **position)


def test_new_pois_are_public_unvisited_and_near():
    site = Site(history=2)
    for poi, km_north in (("old", 0), ("current", 0), ("near", 0.2), ("far", 8), ("hidden", 0.1)):
        declare_poi(site, poi, km_north)
    site.send_event(type="poi", poi="hidden", hidden=True)
    site.send_visitors("home", poi_categories=["Home"])
    for poi in ("old", "current", "current"):
        site.send_visit("u", poi)
    assert site.get_poi_ids("u", new=True) == ["near", "far"]
    assert site.get_poi_ids("u", new=True, exclude=["near"]) == ["far"]
    assert site.get_poi_ids("u", new=True, position=(CENTER["lat"] + 8 / 111, CENTER["lon"])) == ["far", "near"]
    near, far = site.get_recommendation("u", new=True, explain=True)["pois"]
    assert near["reasons"] == [{"kind": "nearby", "poi": "current", "meters": 200}] and far["reasons"] == []
    assert 0 < near["score"] + far["score"] <= 1


def test_list_is_filled_beyond_default_candidate_count():
    site = Site()
    for index in range(130):
        declare_poi(site, f"p{index}", km_north=index / 10)
    site.send_visit("u", "p0")
    assert len(site.get_poi_ids("u", new=True, top=100)) == 100


def test_only_first_visits_to_public_pois_are_examples(monkeypatch):
    site, examples = Site(is_training=True), []
    build_recommendations = site.replay.recommender.build_recommendations

    def record_examples(*arguments):
        results = build_recommendations(*arguments)
        records = [record for result in results for record in result.training_records]
        examples.extend(record.network for record in records if isinstance(record, NetworkExample))
        return results

    monkeypatch.setattr(site.replay.recommender, "build_recommendations", record_examples)
    declare_poi(site, "a")
    declare_poi(site, "b")
    site.send_visit("other", "private")
    for poi, expected_count in (("a", 0), ("b", 1), ("a", 1), ("private", 1), ("unknown", 1)):
        site.send_visit("u", poi)
        assert examples.count(DISCOVERY_LAYOUT.prefix) == expected_count


@pytest.mark.parametrize("ablate", [(), ("revamp", "location-trails")])
def test_training_learns_category_preference_that_prior_lacks(ablate):
    site, rng = Site(is_training=True, ablate=ablate, dimension=16), np.random.default_rng(0)
    recommender, evaluator = site.replay.recommender, ReplayEvaluator(site.catalog)
    recommender.new_only, site.evaluator = True, evaluator
    recommender.accuracy = LiveAccuracy()
    for index in range(60):
        declare_poi(site, f"p{index}", km_north=rng.random(), category=f"c{index % 6}")
    for user in range(150):
        for index in rng.permutation(10)[:5]:
            site.send_visit(f"u{user}", f"p{6 * index + user % 6}")
        site.time += timedelta(hours=2)
    assert DISCOVERY_LAYOUT.is_trained(site.replay.aggregator.served.weights)
    report, live = evaluator.build_report(), recommender.accuracy.compute_discovery_accuracy()
    assert report["discovery"]["served"]["targets"] == 120  # The last fifth of the first visits.
    assert report["margin"]["baseline"] == "popular" and report["margin"]["interval"][0] > 0.4
    assert live["model", 10] > live["popular", 10] + 0.3  # The window includes the untrained model.
    site.send_visit("newcomer", "p3")
    assert {int(poi[1:]) % 6 for poi in site.get_poi_ids("newcomer", new=True, top=9)} == {3}
