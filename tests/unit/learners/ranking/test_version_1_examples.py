"""Ranking examples and networks of version 1, which have no stay columns."""

import numpy as np

from tests.support.synthetic_data import EMBEDDING_SETTINGS, SCORER_SETTINGS, SyntheticDataset
from trailcast.learners.core.weights import Weights
from trailcast.learners.ranking.features import STAY_CONTEXT_START
from trailcast.learners.ranking.network import RANKING_LAYOUT
from trailcast.learners.serving.query import Query
from trailcast.learners.trainer import Trainer

STAY_COLUMNS = slice(4 + STAY_CONTEXT_START, 4 + STAY_CONTEXT_START + 5)


def downgrade_example(example):
    return b"\1" + example[1 : STAY_COLUMNS.start] + example[STAY_COLUMNS.stop :]


def test_version_1_examples_and_checkpoint_fill_same_buffer():
    dataset = SyntheticDataset().generate_visits(user_count=3, step_count=5)
    expected_state = dataset.build_trainer().export_state()
    dataset.examples = [(user, downgrade_example(example)) for user, example in dataset.examples]
    assert {len(example) for _, example in dataset.examples} == {2099}
    np.testing.assert_equal(dataset.build_trainer().export_state(), expected_state)

    old_state = {name: array for name, array in expected_state.items() if name.startswith(("habits", "revamp"))}
    old_state["habits.records"] = np.frombuffer(b"".join(example for _, example in dataset.examples), np.uint8)
    restored = Trainer(SCORER_SETTINGS, EMBEDDING_SETTINGS, 0, 0)
    restored.restore_state(old_state)
    np.testing.assert_equal(restored.export_state(), expected_state)


def test_departure_changes_scores_only_through_added_weights():
    dataset, rng = SyntheticDataset().generate_visits(user_count=3, step_count=10), np.random.default_rng(0)
    dense = RANKING_LAYOUT.to_dense_weights(rng.normal(0, 0.1, sum(RANKING_LAYOUT.sizes)).astype(np.float32))
    old_dense = {name: array for name, array in dense.items() if name != "habits.added_context"}
    for weights, is_changed in ((old_dense, False), (dense, True)):
        dataset.scorer.load_model(dataset.scorer.prepare_model(Weights(weights)))
        before, after = (
            dataset.scorer.rank_query(Query(0, dataset.histories[0], stay_end=end), 5).pois for end in (0, 2**31)
        )
        assert (before != after) == is_changed
