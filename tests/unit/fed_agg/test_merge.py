import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trailcast.fed_agg.merge import add_weights, filter_poi_rows, merge_updates, scale_weights, subtract_weights
from trailcast.learners.core.weights import Rows, Weights

property_settings = settings(derandomize=True, max_examples=60, deadline=None)
ROW_VALUES = st.lists(st.integers(-8, 8), min_size=3, max_size=3)


def build_rows(by_key):
    keys = sorted(by_key)
    return Rows(np.array(keys, np.int64), np.array([by_key[key] for key in keys], np.float32).reshape(-1, 3))


TABLES = st.dictionaries(
    st.sampled_from(["poi.a", "b"]), st.dictionaries(st.integers(1, 6), ROW_VALUES).map(build_rows)
)
DENSE_ARRAYS = st.dictionaries(st.sampled_from("xy"), ROW_VALUES.map(lambda values: np.array(values, np.float32)))
WEIGHTS = st.builds(Weights, DENSE_ARRAYS, TABLES, TABLES)
UPDATES = st.lists(st.tuples(WEIGHTS, st.integers(1, 9)), max_size=4)


def index_rows(tables):
    return {
        (name, int(key)): value.tolist() for name, table in tables.items() for key, value in zip(*table, strict=True)
    }


def index_nonzero_values(weights):
    all_values = index_rows(weights.tables) | {name: array.tolist() for name, array in weights.dense.items()}
    return {name: values for name, values in all_values.items() if any(values)}


@property_settings
@given(WEIGHTS, UPDATES, st.sampled_from(["bounded-sum", "average"]))
def test_merge_matches_row_by_row_reference(base, updates, rule):
    original_arguments = copy.deepcopy((base, updates))
    merged = merge_updates(base, updates, rule)
    assert repr(original_arguments) == repr((base, updates))
    coefficients = np.array([count for _, count in updates]) / sum(count for _, count in updates)
    changes, initial, actual = (
        [index_nonzero_values(update) for update, _ in updates],
        index_nonzero_values(base),
        index_nonzero_values(merged),
    )
    for name in set().union(initial, actual, *changes):
        deltas = np.array([change.get(name, [0, 0, 0]) for change in changes], float).reshape(-1, 3)
        step = coefficients @ deltas
        if rule == "bounded-sum" and isinstance(name, tuple):
            step = deltas.sum(axis=0) * min(1, (deltas**2).sum() / max((deltas.sum(axis=0) ** 2).sum(), 1e-9))
        rounding_error = 2**-11 if name[0] == "poi.a" else 0  # POI rows are rounded to float16.
        assert actual.get(name, [0, 0, 0]) == pytest.approx(initial.get(name, 0) + step, rounding_error, 1e-4)
    expected_overwrites = index_rows(base.overwrite_tables)
    for update, _ in updates:
        expected_overwrites |= index_rows(update.overwrite_tables)
    assert index_rows(merged.overwrite_tables) == expected_overwrites
    for keys, values in merged.tables.values():
        assert (np.diff(keys) > 0).all() and (keys.dtype, values.dtype) == (np.int64, np.float32)


@property_settings
@given(WEIGHTS, WEIGHTS)
def test_subtraction_inverts_addition_and_holds_only_changes(left, right):
    change = subtract_weights(left, right)
    assert index_nonzero_values(add_weights(right, change)) == index_nonzero_values(left)
    assert all(map(any, index_rows(change.tables).values()))
    assert index_rows(change.overwrite_tables) == {
        row_id: values
        for row_id, values in index_rows(left.overwrite_tables).items()
        if index_rows(right.overwrite_tables).get(row_id) != values
    }


@property_settings
@given(WEIGHTS)
def test_scaling_leaves_overwrite_tables_unchanged(weights):
    assert index_nonzero_values(scale_weights(weights, 2)) == index_nonzero_values(add_weights(weights, weights))
    assert index_rows(scale_weights(weights, 2).overwrite_tables) == index_rows(weights.overwrite_tables)


@property_settings
@given(WEIGHTS)
def test_filter_affects_only_poi_tables(weights):
    filtered = filter_poi_rows(weights, lambda keys: keys % 2 == 0)
    for original, actual in ((weights.tables, filtered.tables), (weights.overwrite_tables, filtered.overwrite_tables)):
        assert index_rows(actual) == {
            row_id: values for row_id, values in index_rows(original).items() if row_id[0] == "b" or row_id[1] % 2 == 0
        }


def test_updates_without_examples_have_equal_weight():
    one, three = (Weights({"x": np.full(2, value, np.float32)}) for value in (1, 3))
    assert merge_updates(Weights(), [(one, 0), (three, 0)], "average").dense["x"].tolist() == [2, 2]
