import numpy as np
import pytest

from tests.support.synthetic_data import EMBEDDING_SETTINGS, SCORER_SETTINGS, SyntheticDataset
from trailcast.fed_agg.merge import add_weights
from trailcast.learners.core.keys import hash_category
from trailcast.learners.core.training_buffer import TrainingBuffer
from trailcast.learners.core.weights import Weights
from trailcast.learners.revamp.parameters import INITIATOR_APP_CATEGORIES, INITIATOR_POI_CATEGORIES
from trailcast.learners.trainer import Trainer


@pytest.fixture(scope="module")
def dataset():
    return SyntheticDataset().generate_visits()


def collect_arrays(weights):
    return weights.dense | {name: rows.values for name, rows in (weights.tables | weights.overwrite_tables).items()}


def get_category_vector(update, table, name):
    keys, values = update.overwrite_tables[table]
    return values[keys.tolist().index(hash_category(name))]


def test_round_without_new_data_returns_empty_update():
    trainer = Trainer(SCORER_SETTINGS, EMBEDDING_SETTINGS, 0, 0)
    assert trainer.train_round() == Weights() and not len(trainer.compute_held_out_losses(Weights()))


def test_held_out_losses_fall_with_training_and_rise_with_corruption(dataset):
    trainer = dataset.build_trainer()
    model = trainer.train_round()
    trained = trainer.compute_held_out_losses(model)
    assert trained.mean() < 0.9 * trainer.compute_held_out_losses(Weights()).mean()
    for prefix in ("habits", "revamp"):
        for corrupt_value in (3, np.nan):
            corruption = {
                name: np.full_like(array, corrupt_value)
                for name, array in model.dense.items()
                if name.startswith(prefix)
            }
            assert (
                trainer.compute_held_out_losses(add_weights(model, Weights(corruption))).mean() > 1.2 * trained.mean()
            )
    np.testing.assert_array_equal(trainer.compute_held_out_losses(model), trained)


def test_restored_trainer_produces_same_update(dataset):
    first, second = dataset.build_trainer(), Trainer(SCORER_SETTINGS, EMBEDDING_SETTINGS, 0, 0)
    second.restore_state(first.export_state())
    np.testing.assert_equal(collect_arrays(first.train_round()), collect_arrays(second.train_round()))


def test_erase_user_removes_all_user_data(dataset):
    other_users = SyntheticDataset()
    other_users.trails = [trail for trail in dataset.trails if trail.user != 3]
    other_users.examples = [example for example in dataset.examples if example[0] != 3]
    trainer = dataset.build_trainer()
    trainer.erase_user(3)
    state, expected = trainer.export_state(), other_users.build_trainer().export_state()
    assert sorted(bytes(state.pop("revamp.names"))) == sorted(bytes(expected.pop("revamp.names")))
    np.testing.assert_equal(state, expected)


def test_training_buffer_keeps_latest_records():
    buffer = TrainingBuffer(np.dtype("i8"), capacity=100)
    for index in range(1000):
        buffer.add_records(np.array([1]), np.array([index]))
    assert buffer.records.tolist() == list(range(900, 1000)) and buffer.start_round() == (90, 90)


def test_initiator_vectors_reflect_name_similarity_and_cooccurrence():
    dataset, rng = SyntheticDataset(), np.random.default_rng(0)
    text_vectors = {name: rng.normal(size=64) for name in ("Café", "Gym", "Zoo", "News", "Fitness")}
    text_vectors["Coffee Shop"] = text_vectors["Café"] + 0.2 * rng.normal(size=64)
    category_usage = [("Café", ["News"]), ("Gym", ["Fitness"]), ("Coffee Shop", []), ("Zoo", [])]
    for step in range(1200):
        category, apps = category_usage[step % 4]
        dataset.add_visit(step % 7, category, step, (category,), apps)
    dataset.examples.clear()
    update = dataset.build_trainer(lambda names: np.stack([text_vectors[name] for name in names])).train_round()
    cafe, coffee, gym, zoo = (
        get_category_vector(update, INITIATOR_POI_CATEGORIES, name) for name in ("Café", "Coffee Shop", "Gym", "Zoo")
    )
    news_vector = get_category_vector(update, INITIATOR_APP_CATEGORIES, "News")
    assert cafe @ coffee > zoo @ coffee + 0.3
    assert news_vector @ cafe > news_vector @ gym + 0.3
