"""Arithmetic on weights, and the rules that merge updates. Missing arrays and rows count as zero.

No function mutates its arguments, but a result may share arrays with them.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from trailcast.learners.core.keys import merge_sorted_keys
from trailcast.learners.core.weights import POI_TABLE_PREFIX, Rows, Weights

T = TypeVar("T")
Terms = Sequence[tuple[T, float]]
"""The terms of a weighted sum, as (value, coefficient) pairs."""


def merge_updates(base: Weights, updates: list[tuple[Weights, float]], rule: str) -> Weights:
    """Return `base` plus the combination of `updates`, which are (weight changes, example count) pairs.

    Dense arrays take the mean weighted by example count. Table rows do the same if `rule` is `average` (Eq. 5 of
    the LocationTrails paper), and follow `_compute_bounded_sum` if it is `bounded-sum`. In overwrite tables, the
    last update that has a row replaces it. Changed POI rows are rounded to float16, which halves their stored size.

    >>> def build_update(*row):
    ...     return Weights(tables={"t": Rows(np.array([7]), np.array([row], np.float32))}), 1.0
    >>> merge_updates(Weights(), [build_update(2, 0), build_update(0, 2)], "bounded-sum").tables["t"].values.tolist()
    [[2.0, 2.0]]
    >>> merge_updates(Weights(), [build_update(2, 0), build_update(2, 0)], "bounded-sum").tables["t"].values.tolist()
    [[2.0, 0.0]]
    """
    combine_rows = {"bounded-sum": _compute_bounded_sum, "average": _sum_rows}[rule]
    total_count = sum(count for _, count in updates)
    terms = [(update, count / total_count if total_count else 1 / len(updates)) for update, count in updates]
    change = _combine_weights(terms, combine_rows)
    poi_changes = {name: rows for name, rows in change.tables.items() if name.startswith(POI_TABLE_PREFIX)}
    poi_tables = {name: rows for name, rows in base.tables.items() if name.startswith(POI_TABLE_PREFIX)}
    poi_tables |= {name: _add_poi_rows(poi_tables.get(name), rows) for name, rows in poi_changes.items()}
    return add_weights(_omit_tables(base, poi_tables), _omit_tables(change, poi_tables)) | Weights(tables=poi_tables)


def add_weights(left: Weights, right: Weights) -> Weights:
    """Return `left` plus `right`. Rows of overwrite tables in `right` replace those in `left`."""
    return _combine_weights([(left, 1), (right, 1)], _sum_rows)


def subtract_weights(left: Weights, right: Weights) -> Weights:
    """Return `left` minus `right`, without zero rows. Overwrite tables keep the rows that `right` does not match."""
    dense_terms = _group_by_name([(left.dense, 1), (right.dense, -1)])
    table_terms = _group_by_name([(left.tables, 1), (right.tables, -1)])
    tables = {name: _drop_zero_rows(_sum_rows(terms)) for name, terms in table_terms.items()}
    overwrite_tables = {
        name: rows.select_changed_rows(right.overwrite_tables[name]) if name in right.overwrite_tables else rows
        for name, rows in left.overwrite_tables.items()
    }
    return Weights(
        dense={name: _sum_dense(terms) for name, terms in dense_terms.items()},
        tables=_drop_empty_tables(tables),
        overwrite_tables=_drop_empty_tables(overwrite_tables),
    )


def scale_weights(weights: Weights, factor: float) -> Weights:
    """Multiply dense arrays and table rows by `factor`. Overwrite tables are unchanged."""
    return Weights(
        dense={name: _scale_array(array, factor) for name, array in weights.dense.items()},
        tables={name: Rows(rows.keys, _scale_array(rows.values, factor)) for name, rows in weights.tables.items()},
        overwrite_tables=dict(weights.overwrite_tables),
    )


def filter_poi_rows(weights: Weights, predicate: Callable[[np.ndarray], np.ndarray]) -> Weights:
    """Keep the rows of POI tables for which `predicate(keys)` is true. Other tables are unchanged."""

    def filter_tables(tables: dict[str, Rows]) -> dict[str, Rows]:
        return {
            name: select_rows(rows, predicate(rows.keys)) if name.startswith(POI_TABLE_PREFIX) else rows
            for name, rows in tables.items()
        }

    return Weights(
        dense=dict(weights.dense),
        tables=filter_tables(weights.tables),
        overwrite_tables=filter_tables(weights.overwrite_tables),
    )


def collect_poi_keys(all_weights: Iterable[Weights]) -> np.ndarray:
    """Return the sorted, unique keys of the POIs that have a row in any of `all_weights`."""
    keys = [
        rows.keys
        for weights in all_weights
        for name, rows in (weights.tables | weights.overwrite_tables).items()
        if name.startswith(POI_TABLE_PREFIX)
    ]
    return merge_sorted_keys([np.zeros(0, np.int64), *keys])


def intersect_weights(weights: Weights, reference: Weights) -> Weights:
    """Return the dense arrays and table rows of `weights` that `reference` also has. Overwrite tables are omitted."""
    return _select_by_presence(weights, reference, is_present=True)


def overlay_weights(base: Weights, overlay: Weights) -> Weights:
    """Return `overlay`, with every array and row that it lacks taken from `base`."""
    remainder = _select_by_presence(base, overlay, is_present=False) | Weights(overwrite_tables=base.overwrite_tables)
    return add_weights(remainder, overlay)


def select_rows(rows: Rows, mask: np.ndarray) -> Rows:
    """Return the rows for which the boolean `mask` is true."""
    return rows if mask.all() else rows.select_rows(mask)


def bound_row_sums(total: np.ndarray, sum_of_squares: np.ndarray) -> None:
    """Multiply each row Σd of `total`, in place, by min(1, Σ‖d‖² / ‖Σd‖²). `sum_of_squares` has each row's Σ‖d‖²."""
    square_of_sum = _compute_squared_norms(total)
    factor = np.divide(
        sum_of_squares, square_of_sum, out=np.ones_like(sum_of_squares), where=square_of_sum > sum_of_squares
    )
    np.multiply(total.T, factor, out=total.T)


def _omit_tables(weights: Weights, names: Container[str]) -> Weights:
    return replace(weights, tables={name: rows for name, rows in weights.tables.items() if name not in names})


def _add_poi_rows(table: Rows | None, change: Rows) -> Rows:
    """Return `table` plus `change`, reading and writing only the changed rows."""
    keys, values = _sum_rows([(table.intersect_keys(change.keys), 1), (change, 1)]) if table else change
    max_value = np.finfo(np.float16).max
    rows = Rows(keys, values.clip(-max_value, max_value).astype(np.float16).astype(np.float32))
    return table.replace_rows(rows) if table else rows


def _select_by_presence(weights: Weights, reference: Weights, is_present: bool) -> Weights:
    dense = {name: array for name, array in weights.dense.items() if (name in reference.dense) == is_present}
    tables = {}
    for name, rows in weights.tables.items():
        reference_keys = reference.tables[name].keys if name in reference.tables else rows.keys[:0]
        tables[name] = select_rows(rows, np.isin(rows.keys, reference_keys, assume_unique=True) == is_present)
    return Weights(dense=dense, tables=_drop_empty_tables(tables))


def _combine_weights(terms: Terms[Weights], combine_rows: Callable[[Terms[Rows]], Rows]) -> Weights:
    dense = _group_by_name((weights.dense, coefficient) for weights, coefficient in terms)
    tables = _group_by_name((weights.tables, coefficient) for weights, coefficient in terms)
    overwrite_tables = _group_by_name((weights.overwrite_tables, coefficient) for weights, coefficient in terms)
    return Weights(
        dense={name: _sum_dense(group) for name, group in dense.items()},
        tables={name: combine_rows(group) for name, group in tables.items()},
        overwrite_tables={name: _overwrite_rows(group) for name, group in overwrite_tables.items()},
    )


def _compute_bounded_sum(terms: Terms[Rows]) -> Rows:
    """Sum the changes d to each row, and multiply the sum by min(1, Σ‖d‖² / ‖Σd‖²).

    A change from a single shard is applied in full, and so are orthogonal changes. Identical changes are applied
    once. The coefficients are ignored, because a shard with more examples has already moved its rows further.
    """
    if len(terms) == 1:
        return terms[0][0]
    keys, total = _sum_rows([(rows, 1) for rows, _ in terms])
    sum_of_squares = np.zeros(len(keys), np.float32)
    for rows, _ in terms:
        sum_of_squares[np.searchsorted(keys, rows.keys)] += _compute_squared_norms(rows.values)
    bound_row_sums(total, sum_of_squares)
    return Rows(keys, total)


def _sum_rows(terms: Terms[Rows]) -> Rows:
    keys, total = _allocate_union_rows(terms)
    for term_index, (rows, coefficient) in enumerate(terms):
        indices = slice(None) if len(rows.keys) == len(keys) else np.searchsorted(keys, rows.keys)
        if term_index:
            total[indices] += _scale_array(rows.values, coefficient)
        else:
            total[indices] = _scale_array(rows.values, coefficient)
    return Rows(keys, total)


def _overwrite_rows(terms: Terms[Rows]) -> Rows:
    keys, values = _allocate_union_rows(terms)
    for rows, _ in terms:
        values[np.searchsorted(keys, rows.keys)] = rows.values
    return Rows(keys, values)


def _allocate_union_rows(terms: Terms[Rows]) -> Rows:
    """Return a zero row for every key of any term."""
    keys, template = merge_sorted_keys([rows.keys for rows, _ in terms]), terms[0][0].values
    return Rows(keys, np.zeros((len(keys), *template.shape[1:]), template.dtype))


def _group_by_name(terms: Iterable[tuple[dict[str, T], float]]) -> dict[str, list[tuple[T, float]]]:
    groups: dict[str, list[tuple[T, float]]] = {}
    for values_by_name, coefficient in terms:
        for name, value in values_by_name.items():
            groups.setdefault(name, []).append((value, coefficient))
    return groups


def _sum_dense(terms: Terms[np.ndarray]) -> np.ndarray:
    return np.asarray(sum(_scale_array(array, coefficient) for array, coefficient in terms))


def _scale_array(array: np.ndarray, factor: float) -> np.ndarray:
    return array if factor == 1 else np.asarray(array * np.float32(factor))


def _flatten_rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), int(np.prod(values.shape[1:])))


def _compute_squared_norms(values: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", _flatten_rows(values), _flatten_rows(values))


def _drop_zero_rows(rows: Rows) -> Rows:
    return select_rows(rows, np.count_nonzero(_flatten_rows(rows.values), axis=1) > 0)


def _drop_empty_tables(tables: dict[str, Rows]) -> dict[str, Rows]:
    return {name: rows for name, rows in tables.items() if len(rows.keys)}
