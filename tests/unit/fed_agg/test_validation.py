import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.weights import (
    MODEL_CONFIG,
    POI_TABLE,
    assert_weights_equal,
    build_table,
    build_update,
    build_weights,
    complete_round,
    create_aggregator,
    get_dense_value,
    run_round,
)
from trailcast.errors import TrailcastError
from trailcast.fed_agg.messages import Update, UpdateOutcome
from trailcast.fed_agg.serialization import flatten_weights
from trailcast.learners.core.weights import Rows, Weights

ONES = np.ones((2, 2), np.float32)
INVALID_UPDATES = [
    ("non-finite", build_weights(np.nan), {}),
    ("non-finite", build_weights(1, {1: np.inf}), {}),
    ("non-finite", Weights(overwrite_tables={"test": build_table({1: np.nan})}), {}),
    ("too-large", build_weights(1000), {}),
    ("too-large", Weights(overwrite_tables={"test": build_table({1: 1e6})}), {}),
    ("settings", build_weights(1), {"model_config": MODEL_CONFIG | {"seed": "1"}}),
    ("malformed", build_weights(1), {"visit_count": -1}),
    ("malformed", build_weights(1), {"visit_count": 10**30}),
    ("malformed", Weights(tables={POI_TABLE: Rows(np.array([2, 1]), ONES)}), {}),
    ("malformed", Weights(tables={POI_TABLE: Rows(np.array([1, 1]), ONES)}), {}),
    ("malformed", Weights(tables={POI_TABLE: Rows(np.array([1]), ONES)}), {}),
    ("malformed", Weights(tables={POI_TABLE: Rows(np.array([1.0, 2.0]), ONES)}), {}),
    ("malformed", Weights(tables={POI_TABLE: Rows(np.array([1, 2]), ONES[0])}), {}),
    ("shape", Weights({"habits.bias": ONES}), {}),
    ("shape", Weights({"revamp.hours": ONES}), {}),
    ("shape", Weights(tables={"poi.revamp": build_table({1: 1})}), {}),
    ("shape", Weights(tables={"revamp.poi_categories": build_table({1: 1})}), {}),
    ("shape", Weights(overwrite_tables={"initiator.app_categories": build_table({1: 1})}), {}),
    ("shape", Weights(tables={"poi.contexts": Rows(np.array([1]), np.ones((1, 3), np.float32))}), {}),
    ("shape", Weights(tables={"poi.revamp": build_table({})}), {}),
]


@pytest.mark.parametrize(("outcome", "weights", "header_fields"), INVALID_UPDATES)
def test_invalid_update_is_rejected_and_counted_in_first_round(outcome, weights, header_fields):
    hub = create_aggregator()
    served = complete_round(
        hub,
        build_update(hub, "invalid", weights, **header_fields),
        build_update(hub, "valid", build_weights(1, {1: 1})),
    )
    assert hub.outcome_counts == {outcome: 1, "merged": 1}
    assert_weights_equal(served.weights, build_weights(1, {1: 1}))
    assert (served.header.sender_states["invalid"].outcome, served.header.visit_count) == (outcome, 100)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.data())
def test_corrupt_update_is_rejected_or_leaves_model_finite(data):
    hub = create_aggregator()
    run_round(hub, a=build_weights(0.01, {1: 0.01}), b=build_weights(0.01, {1: 0.01}))
    sent = build_update(hub, "a", build_weights(0.01, {1: 0.01, 2: 0.01}))
    raw = bytearray(sent.to_bytes())
    for index, byte in data.draw(
        st.dictionaries(st.integers(0, len(raw) - 1), st.integers(0, 255), max_size=3)
    ).items():
        raw[index] = byte
    try:
        decoded = Update.from_bytes(bytes(raw[: data.draw(st.none() | st.integers(0, len(raw)))]))
    except TrailcastError:
        decoded = Update(sent.header, Weights(), UpdateOutcome.MALFORMED)
    served = complete_round(hub, Update(sent.header, decoded.weights, decoded.read_error))
    assert all(np.isfinite(array).all() for array in flatten_weights(served.weights).values())
    assert get_dense_value(served) <= 0.05
