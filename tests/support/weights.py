"""Builders of small weights, updates and aggregators. Tables use the real names where the rules depend on them."""

import numpy as np

from trailcast.fed_agg.aggregator import Aggregator
from trailcast.fed_agg.messages import EvaluationResult, Update, UpdateHeader
from trailcast.fed_agg.serialization import flatten_weights
from trailcast.fed_agg.settings import RoundSettings
from trailcast.learners.core.weights import Rows, Weights
from trailcast.ops.settings import build_settings

MODEL_CONFIG = build_settings({"dimension": 2}).get_model_config()
POI_TABLE = "poi.vectors"
DENSE_ARRAY = "test"


def build_table(values_by_key):
    """Return a table of width 2 in which each row repeats its key's value."""
    keys = sorted(values_by_key)
    values = np.array([[values_by_key[key]] * 2 for key in keys], np.float32).reshape(-1, 2)
    return Rows(np.array(keys, np.int64), values)


def build_weights(dense_value=None, poi_values=None):
    """Return weights with one dense array filled with `dense_value`, and one POI table."""
    return Weights(
        dense={} if dense_value is None else {DENSE_ARRAY: np.full(3, dense_value, np.float32)},
        tables={POI_TABLE: build_table(poi_values)} if poi_values else {},
    )


def get_dense_value(source):
    """Return the dense value of a model, an update or any other object with `weights`."""
    return float(source.weights.dense[DENSE_ARRAY][0])


def get_poi_values(source):
    keys, values = source.weights.tables.get(POI_TABLE, build_table({}))
    return dict(zip(keys.tolist(), values[:, 0].tolist(), strict=True))


def assert_weights_equal(actual, expected):
    actual_arrays, expected_arrays = flatten_weights(actual), flatten_weights(expected)
    assert actual_arrays.keys() == expected_arrays.keys()
    for name, array in actual_arrays.items():
        assert np.array_equal(array, expected_arrays[name]), name


def create_aggregator(served=None, **settings):
    return Aggregator(RoundSettings(**settings), MODEL_CONFIG, served)


def build_update(aggregator, sender, weights, **header_fields):
    """Return the next update from `sender`, based on the served model."""
    defaults = {
        "sequence": aggregator.latest.header.get_last_sequence(sender) + 1,
        "base_version": aggregator.served.version,
        "visit_count": 100,
        "model_config": MODEL_CONFIG,
        "is_evaluator": False,
    }
    return Update(UpdateHeader(sender=sender, **defaults | header_fields), weights)


def build_evaluation(sender, candidate_version, loss_differences):
    """Return the result for examples on which the served model's loss is 2."""
    return EvaluationResult(
        sender=sender,
        candidate_version=candidate_version,
        example_count=len(loss_differences),
        loss_difference_sum=float(loss_differences.sum()),
        squared_loss_difference_sum=float(loss_differences @ loss_differences),
        served_loss_sum=2.0 * len(loss_differences),
    )


def complete_round(aggregator, *updates):
    """Merge `updates` and serve the candidate. Returns None if no update was new."""
    for update in updates:
        aggregator.submit_update(update, 0)
    aggregator.advance_round(0, force=True)
    return aggregator.advance_round(0, force=True)


def run_round(aggregator, **weights_by_sender):
    """Complete a round with one update from each named sender."""
    updates = (build_update(aggregator, sender, weights) for sender, weights in weights_by_sender.items())
    return complete_round(aggregator, *updates)
