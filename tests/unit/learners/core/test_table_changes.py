import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trailcast.learners.core.table_changes import apply_table_change, compute_table_change
from trailcast.learners.core.weights import Rows

KEYS = st.integers(1, 40) | st.integers(2**63 - 40, 2**63 - 1)
STEPS = st.lists(st.tuples(st.dictionaries(KEYS, st.integers(0, 3)), st.sets(KEYS)), max_size=8)


def build_rows(values_by_key):
    keys = sorted(values_by_key)
    return Rows(np.array(keys, np.int64), np.array([values_by_key[key] for key in keys], np.float32).reshape(-1, 1))


def to_dict(rows):
    return dict(zip(rows.keys.tolist(), rows.values[:, 0].tolist(), strict=True))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(STEPS)
def test_changes_hold_only_changed_rows_and_reproduce_every_version(steps):
    versions, replica = [(build_rows({}), {})], None
    for written, removed in steps:
        previous, previous_values = versions[-1]
        table = previous.replace_rows(build_rows(written))
        table = table.select_rows(~np.isin(table.keys, np.array(list(removed), np.int64)))
        expected = {key: value for key, value in (previous_values | written).items() if key not in removed}
        change = compute_table_change(previous, table)
        assert to_dict(change.rows) == dict(expected.items() - previous_values.items())
        assert to_dict(replica := apply_table_change(replica, change)) == expected
        versions.append((table, expected))
    assert all(to_dict(table) == expected for table, expected in versions)
