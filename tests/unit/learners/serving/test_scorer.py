import subprocess
import sys

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from benchmarks.eager_network import compute_logits
from tests.support.synthetic_data import EMBEDDING_SETTINGS, SCORER_SETTINGS, START_SECONDS, SyntheticDataset
from trailcast.errors import TrailcastError
from trailcast.learners.catalog.statistics import PoiMetadata
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.visit_records import VISIT_DTYPE, decode_visits, encode_visit, join_histories
from trailcast.learners.core.weights import Rows, Weights
from trailcast.learners.location_trails.tables import POI_VECTORS, get_poi_vectors
from trailcast.learners.ranking.examples import EXAMPLE_DTYPE
from trailcast.learners.ranking.features import Feature
from trailcast.learners.ranking.listwise_network import ListwiseNetwork, apply_network
from trailcast.learners.ranking.network import PRIOR_WEIGHTS
from trailcast.learners.revamp import objective
from trailcast.learners.revamp.sequences import Timeline, build_visit_records
from trailcast.learners.serving.query import PoiFilter, Query, QueryBatch
from trailcast.learners.serving.scorer import Scorer


def build_trail_vector_weights(dataset):
    keys = np.array(sorted(dataset.statistics_by_key))
    values = np.random.default_rng(0).normal(size=(len(keys), EMBEDDING_SETTINGS.dimension)).astype(np.float32)
    return Weights(tables={POI_VECTORS: Rows(keys, values)})


def rank_batch(scorer, queries, top_k):
    user_keys, histories, times = zip(*(query[:3] for query in queries), strict=True)
    ranked = scorer.rank_batch(
        QueryBatch(user_keys, histories, join_histories(histories), times, [()] * len(times)), top_k
    )
    return [scorer.get_result(ranked.rankings, index) for index in range(len(queries))]


@pytest.fixture(scope="module")
def trained():
    dataset = SyntheticDataset().generate_visits()
    return dataset, dataset.train_model(build_trail_vector_weights(dataset))


def test_fallback_replaces_worse_network_until_better_model_loads(trained):
    dataset, model = trained
    scorer = Scorer(dataset.catalog, SCORER_SETTINGS, EMBEDDING_SETTINGS, 0)
    queries = [Query(user, history) for user, history in dataset.histories.items()]
    untrained = [result.pois for result in rank_batch(scorer, queries, 5)]
    scorer.load_model(scorer.prepare_model(Weights(dense={"habits.linear": -2 * PRIOR_WEIGHTS})))
    assert [result.pois for result in rank_batch(scorer, queries, 5)] != untrained
    for user, history, *_ in queries:
        served = scorer.example_logger.find_features(user, history[: -VISIT_DTYPE.itemsize])
        scorer.fallback_selector.record_outcomes([served], decode_visits(history)["poi"][-1:].tolist())
    assert [result.pois for result in rank_batch(scorer, queries, 5)] == untrained
    scorer.load_model(scorer.prepare_model(model))
    assert not scorer.fallback_selector.is_fallback_active
    assert [result.pois for result in rank_batch(scorer, queries, 5)] != untrained


def add_public_visits(dataset, poi, hours=0, categories=("Shop",), **metadata):
    for user in range(100, 106):
        dataset.add_visit(user, poi, hours, categories, **metadata)


@pytest.mark.parametrize("changes", [{}, {"revamp_blocks": 3, "sequence_length": 40, "ablate": ("time-encoding",)}])
def test_serving_matches_training_network(changes, monkeypatch):
    dataset = SyntheticDataset(replace(SCORER_SETTINGS, **changes)).generate_visits(user_count=6, step_count=45)
    for statistics in list(dataset.statistics_by_key.values())[:3]:
        dataset.add_visit(99, statistics.poi, 300, tuple(statistics.category_votes))
    model = dataset.train_model(build_trail_vector_weights(dataset))
    users, visits = build_visit_records(dataset.trails)
    states, compute_hidden_states = [], objective.compute_hidden_states
    monkeypatch.setattr(
        objective, "compute_hidden_states", lambda *args: states.append(compute_hidden_states(*args)) or states[-1]
    )
    network = objective.Objective(model, visits, dataset.settings, EMBEDDING_SETTINGS, 0)
    ranking_parameters = ListwiseNetwork(*map(torch.from_numpy, dataset.scorer.model.ranking_network))
    for user, history in dataset.histories.items():
        last = np.flatnonzero(users == user)[-1:]
        network.compute_losses(
            Timeline(users, visits["visit"]["seconds"]).build_windows(last, dataset.settings.sequence_length), last
        )
        features = dataset.scorer.compute_features(history[: -VISIT_DTYPE.itemsize])
        np.testing.assert_allclose(features.state[0], states[-1][0, -1].cpu(), atol=2e-4)
        logits = compute_logits(
            ranking_parameters, torch.from_numpy(features.codes)[None], torch.from_numpy(features.context)
        )
        probabilities = apply_network(dataset.scorer.model.ranking_network, features.codes, features.context)
        np.testing.assert_allclose(probabilities, logits[0].softmax(0), atol=1e-5)


def test_scorer_does_not_import_pytorch():
    code = "import sys, trailcast.learners.serving.scorer; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_scores_are_probabilities_independent_of_earlier_queries(trained):
    dataset, _ = trained
    queries = [
        Query(user, dataset.histories[user], (START_SECONDS + 10**6, 0) if user % 2 else None) for user in range(20)
    ]
    results = rank_batch(dataset.scorer, queries, 10)
    # Each reference comes from a new scorer, which has no cached features from other queries.
    for query, result in zip(queries, results, strict=True):
        scorer = Scorer(dataset.catalog, SCORER_SETTINGS, EMBEDDING_SETTINGS, 0)
        scorer.load_model(dataset.scorer.model)
        assert scorer.rank_query(query, 10) == result
    assert rank_batch(dataset.scorer, queries[::-1], 10) == results[::-1]
    for result in results:
        assert len(result.pois) == 10 and sum(score for _, score in result.pois) <= 1
        for ranking in result[:3]:
            scores = [score for _, score in ranking]
            assert scores == sorted(scores, reverse=True) and scores[-1] > 0 and sum(scores) <= 1 + 1e-6


def test_trained_model_is_calibrated():
    dataset = SyntheticDataset().generate_visits()
    dataset.train_model()
    extended_dataset, top_predictions = SyntheticDataset().generate_visits(step_count=70), []
    for trail in extended_dataset.trails[len(dataset.trails) :]:
        visit = np.frombuffer(trail.history, "i8")[0]
        poi, score = dataset.rank_for_user(trail.user).pois[0]
        top_predictions.append((hash_id(poi) == visit, score))
        dataset.histories[trail.user] += trail.history
    accuracy, confidence = np.mean(top_predictions, axis=0)
    assert accuracy > 0.75 and confidence == pytest.approx(accuracy, abs=0.12)


def test_private_pois_need_a_visit_and_hidden_pois_are_excluded():
    dataset = SyntheticDataset()
    add_public_visits(dataset, "cafe", categories=("Café",))
    add_public_visits(dataset, "house", categories=("Home",))
    add_public_visits(dataset, "gone")
    dataset.add_visit(100, "secret", 1, ("Secret club",))
    dataset.add_visit(1, "cafe", 2)
    dataset.catalog.set_metadata_override(hash_id("gone"), PoiMetadata("gone", hidden=True))
    dataset.scorer.load_model(dataset.scorer.prepare_model(build_trail_vector_weights(dataset)))
    for poi_filter in (None, PoiFilter()):
        assert (
            dataset.rank_poi_ids(1, poi_filter=poi_filter) == dataset.rank_poi_ids(2, poi_filter=poi_filter) == ["cafe"]
        )
        assert set(dataset.rank_poi_ids(100, poi_filter=poi_filter)) == {"cafe", "house", "secret"}
    assert [name for name, _ in dataset.rank_for_user(2).poi_categories] == ["Café"]
    assert "Secret club" not in dict(dataset.rank_for_user(1).poi_categories)
    assert (
        dataset.scorer.find_similar_pois(hash_id("cafe"), 5)
        == dataset.scorer.find_similar_pois(hash_id("secret"), 5)
        == []
    )


def test_filters_retrieve_from_entire_catalog():
    dataset = SyntheticDataset()
    for index in range(300):
        add_public_visits(
            dataset, f"p{index}", index, categories=("Bar" if index < 30 else "Shop",), location=(index / 100, 0.0)
        )
    dataset.add_visit(1, "p299", 301)
    assert len(dataset.rank_poi_ids(1, 100)) == 100
    bars = dataset.rank_poi_ids(1, 20, PoiFilter(categories=["bar"], exclude={hash_id("p29")}))
    assert len(bars) == 20 and set(bars) <= {f"p{index}" for index in range(29)}
    assert set(dataset.rank_poi_ids(1, 20, PoiFilter(near=(1.0, 0.0), radius=1200))) == {"p99", "p100", "p101"}
    assert dataset.rank_poi_ids(1, 20, PoiFilter(categories=["Zoo"])) == []


def test_poi_unknown_to_model_is_recommended():
    dataset = SyntheticDataset().generate_visits()
    dataset.train_model()
    for user in range(10):
        dataset.add_visit(user, "p1", 305)
        dataset.add_visit(user, "opening", 306, ("New kind",))
    dataset.add_visit(500, "p1", 307)
    assert "opening" in dataset.rank_poi_ids(500, 5)


def test_closed_poi_is_not_recommended():
    dataset = SyntheticDataset()
    for day in range(40):
        for index in range(12):
            if day < 25:
                add_public_visits(dataset, "closed", day * 24 + index)
            add_public_visits(dataset, f"p{index}", day * 24 + index)
        if day == 24:
            assert "closed" in dataset.rank_poi_ids(100, 2)
    assert "closed" not in dataset.rank_poi_ids(100)


def test_prediction_time_favors_poi_of_that_hour():
    dataset = SyntheticDataset()
    for day in range(20):
        for hour, poi in ((0, "hub"), (1, "early"), (6, "hub"), (12, "late")):
            dataset.add_visit(1, poi, day * 24 + hour)
    dataset.add_visit(1, "hub", 20 * 24)
    early, late = (
        dict(dataset.rank_for_user(1, prediction_time=(START_SECONDS + (20 * 24 + hour) * 3600, 0)).pois)
        for hour in (1, 12)
    )
    assert early["early"] > late["early"] and late["late"] > early["late"]


def test_example_contains_features_as_served():
    dataset = SyntheticDataset()
    add_public_visits(dataset, "cafe")
    dataset.add_visit(1, "cafe", 1)
    served = dataset.scorer.compute_features(dataset.histories[1]).codes[0, Feature.VISITORS]
    dataset.rank_for_user(1)
    for user in range(200, 230):
        dataset.add_visit(user, "cafe", 2)
    dataset.rank_for_user(1)
    example = np.frombuffer(dataset.build_example(1, encode_visit(hash_id("cafe"), 2**41, 0)), EXAMPLE_DTYPE)[0]
    assert example["codes"][example["target"], Feature.VISITORS] == served


def test_unknown_pois_in_history_are_skipped(trained):
    dataset, _ = trained
    padded = encode_visit(12345, 0, 0) + dataset.histories[3]
    assert rank_batch(dataset.scorer, [Query(3, padded)], 10) == [dataset.rank_for_user(3)]


def test_similar_pois_are_ranked_by_cosine(trained):
    dataset, model = trained
    keys = np.array(list(dataset.statistics_by_key))
    public_keys = keys[dataset.catalog.get_public_mask(keys)]
    vectors = get_poi_vectors(model, public_keys, EMBEDDING_SETTINGS, 0).astype(float)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = {
        dataset.statistics_by_key[key].poi: vector @ vectors[0]
        for key, vector in zip(public_keys[1:], vectors[1:], strict=True)
    }

    actual = dataset.scorer.find_similar_pois(int(public_keys[0]), 100)

    assert len(expected) > 3 and dict(actual) == pytest.approx(expected, abs=3e-5)  # Vectors have 16 bits.
    assert [poi for poi, _ in actual] == sorted(expected, key=expected.get, reverse=True)
    assert dataset.scorer.find_similar_pois(int(public_keys[0]), 3) == actual[:3]


def test_model_with_different_dimensions_is_rejected(trained):
    dataset, model = trained
    with pytest.raises(TrailcastError, match="--revamp-dim"):
        Scorer(dataset.catalog, replace(SCORER_SETTINGS, revamp_dim=16), EMBEDDING_SETTINGS, 0).prepare_model(model)
