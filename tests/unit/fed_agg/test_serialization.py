import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.weights import (
    assert_weights_equal,
    build_table,
    build_update,
    build_weights,
    complete_round,
    create_aggregator,
)
from trailcast.errors import TrailcastError
from trailcast.fed_agg import serialization
from trailcast.fed_agg.messages import Model, Update
from trailcast.learners.core.weights import Weights

TABLES = st.dictionaries(st.integers(1, 2**63 - 1), st.floats(-50, 50, width=16), max_size=5)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.floats(-50, 50, width=16), TABLES, TABLES)
def test_update_and_model_round_trip(value, rows, overwrite_rows):
    hub = create_aggregator()
    sent = build_update(
        hub, "sité", build_weights(value, rows) | Weights(overwrite_tables={"test": build_table(overwrite_rows)})
    )
    decoded = Update.from_bytes(sent.to_bytes())
    assert decoded.header == sent.header
    assert_weights_equal(decoded.weights, sent.weights)
    model = Model.from_bytes(complete_round(hub, decoded).to_bytes())
    assert model.header == hub.served.header
    assert_weights_equal(model.weights, hub.served.weights)
    assert model.last_updated_versions.keys.tolist() == sorted(rows)


def test_newer_format_version_is_rejected():
    newer = serialization.serialize_arrays(Model().header, {}, serialization.FORMAT_VERSION + 1)
    with pytest.raises(TrailcastError, match="format"):
        Model.from_bytes(newer)
