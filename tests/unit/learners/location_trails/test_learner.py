import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.trails import SMALL_SETTINGS, compute_neighbor_accuracy, generate_clustered_trails
from trailcast.errors import TrailcastError
from trailcast.fed_agg import serialization
from trailcast.fed_agg.merge import add_weights, filter_poi_rows, merge_updates
from trailcast.fed_agg.messages import UpdateHeader
from trailcast.learners.core.visit_records import TrainingTrail, encode_visit
from trailcast.learners.core.weights import Weights
from trailcast.learners.location_trails.cross_shard_sampling import CrossShardLocationTrails
from trailcast.learners.location_trails.learner import LocationTrails
from trailcast.learners.location_trails.tables import get_poi_vectors

with_each_learner_type = pytest.mark.parametrize("cross_shard", [False, True], ids=["service", "cross_shard"])


def build_trail(user_key, poi_keys, weekend=False):
    history = b"".join(encode_visit(int(poi_key), 0, 0) for poi_key in poi_keys)
    return TrainingTrail(
        id=0, user=int(user_key), weekend=bool(weekend), history=history, poi_categories=[], app_categories=[]
    )


def generate_trails(cluster_count=8, trail_count=4000):
    trails = generate_clustered_trails(cluster_count, trail_count)
    return list(map(build_trail, trails.users, np.split(trails.pois, trails.starts[1:-1]), trails.weekends))


def run_rounds(learners, trails, model=None, trails_per_round=200):
    """Return the final model and the updates of the last round."""
    model, updates = model or Weights(), []
    for start in range(0, len(trails), trails_per_round):
        batch = trails[start : start + trails_per_round]
        for learner in learners:
            learner.load_model(model)
            learner.add_trails([trail for trail in batch if trail.user % len(learners) == learner.shard_index])
        updates = [learner.train_round() for learner in learners]
        model = merge_updates(model, [(update, 1) for update in updates], "bounded-sum")
    return model, updates


def create_learners(count, settings=SMALL_SETTINGS, cross_shard=False):
    if cross_shard:
        return [CrossShardLocationTrails(settings, 0, shard_index, count) for shard_index in range(count)]
    return [LocationTrails(settings, 0, shard_index) for shard_index in range(count)]


@with_each_learner_type
def test_stream_learns_late_pois_and_users(cross_shard):
    learners = create_learners(2, cross_shard=cross_shard)
    model, _ = run_rounds(learners, generate_trails(4, 2000))
    assert compute_neighbor_accuracy(model) < 0.7
    assert compute_neighbor_accuracy(run_rounds(learners, generate_trails(), model)[0]) > 0.95


@with_each_learner_type
def test_serialized_weights_contain_no_user_data(cross_shard):
    learners, user_base = create_learners(2, cross_shard=cross_shard), 0x1234_5678_9ABC_0000
    trails = [replace(trail, user=user_base + trail.user) for trail in generate_trails(trail_count=1000)]
    model, updates = run_rounds(learners, trails)
    user_vectors = (
        np.concatenate([learner.export_state()["user_vectors"] for learner in learners]).reshape(-1, 24).astype(float)
    )
    user_vectors /= np.linalg.norm(user_vectors, axis=1, keepdims=True)
    for weights in (model, *updates):
        payload = serialization.serialize_arrays(
            UpdateHeader("shard", 1, 0, 0, {}), serialization.flatten_weights(weights)
        )
        decoded = serialization.unflatten_weights(
            serialization.deserialize_arrays(payload, "an update", UpdateHeader)[1]
        )
        assert not decoded.dense and not decoded.overwrite_tables
        assert set(decoded.tables) == {"poi.vectors", "poi.contexts", "week.vectors", "week.contexts"}
        for name, (keys, values) in decoded.tables.items():
            assert set(keys) <= set(range(160 if name.startswith("poi.") else 2))
            assert (
                not np.isclose(values[:, None] / np.linalg.norm(values, axis=1)[:, None, None], user_vectors, atol=2e-3)
                .all(2)
                .any()
            )
        assert not any(trail.user.to_bytes(8, "little") in payload for trail in trails)


def test_empty_round_preserves_state():
    [learner] = create_learners(1)
    run_rounds([learner], generate_trails(trail_count=100))
    initial_state = learner.export_state()
    learner.add_trails([build_trail(1, [])])
    assert learner.train_round() == Weights()
    assert all(np.array_equal(array, initial_state[name]) for name, array in learner.export_state().items())


@with_each_learner_type
def test_updates_omit_stale_pois_and_state_is_bounded(cross_shard):
    learners = create_learners(2, replace(SMALL_SETTINGS, trail_buffer=300, trail_users=50), cross_shard)
    model, updates = run_rounds(learners, [build_trail(n, [n, n + 1, n + 2]) for n in range(1, 4000)])
    assert len(model.tables["poi.vectors"].keys) == 4001
    assert all(update.tables[name].keys.min() > 3300 for update in updates for name in ("poi.vectors", "poi.contexts"))
    state = learners[0].export_state()
    assert len(state["trail_pois"]) <= 300 and len(state["user_keys"]) == 50


def test_evicted_poi_restarts_from_initial_vector():
    [learner] = create_learners(1)
    model, _ = run_rounds([learner], generate_trails(trail_count=400))
    model, key = filter_poi_rows(model, lambda keys: keys != 7), np.array([7])
    assert np.array_equal(
        get_poi_vectors(model, key, SMALL_SETTINGS, 0), get_poi_vectors(Weights(), key, SMALL_SETTINGS, 0)
    )
    learner.load_model(model)
    learner.add_trails([build_trail(1000, [7, 8, 7])] * 50)
    assert 7 in add_weights(model, learner.train_round()).tables["poi.vectors"].keys


def test_erasure_deletes_user_vector_and_trails():
    [learner] = create_learners(1)
    run_rounds([learner], [build_trail(1, [10, 11]), build_trail(2, [20, 21])] * 50)
    learner.add_trails([build_trail(1, [12, 13])] * 50)
    learner.erase_user(1)
    assert learner.train_round() == Weights()
    state = learner.export_state()
    assert state["user_keys"].tolist() == [2] and set(state["trail_pois"]) == {20, 21}


def test_restored_learner_produces_same_update():
    [original], [restored], trails = create_learners(1), create_learners(1), generate_trails(trail_count=1000)
    model, _ = run_rounds([original], trails[:800])
    original.add_trails(trails[800:])
    restored.restore_state(original.export_state())
    for learner in (original, restored):
        learner.load_model(model)
    np.testing.assert_allclose(
        *(learner.train_round().tables["poi.vectors"].values for learner in (original, restored)), atol=0.01
    )


def test_newer_format_and_mismatched_dimension_are_rejected():
    [learner] = create_learners(1)
    with pytest.raises(TrailcastError, match="upgrade"):
        learner.restore_state(learner.export_state() | {"format": np.array([99])})
    with pytest.raises(TrailcastError, match="--dimension 24"):
        get_poi_vectors(
            run_rounds([learner], [build_trail(1, [1, 2])] * 50)[0],
            np.array([1]),
            replace(SMALL_SETTINGS, dimension=8),
            0,
        )


def test_round_updates_a_bounded_number_of_pois():
    learner = LocationTrails(SMALL_SETTINGS, seed=0, shard_index=0)
    trails = [build_trail(index, [2 * index, 2 * index + 1]) for index in range(1, 8001)]
    _, updates = run_rounds([learner], trails, trails_per_round=500)
    poi_keys = updates[-1].tables["poi.vectors"].keys
    assert 3400 < len(poi_keys) <= 3500 and np.isin(np.arange(15_002, 16_002), poi_keys).all()
