"""The arrays from which the catalog derives the POI records that the rankers read."""

import secrets
from typing import NamedTuple

import numpy as np

from trailcast.learners.catalog.input_store import InputStore, create_input_store, replace_input
from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.hash_index import find_key_index
from trailcast.learners.kernels.jit import compile_kernel_without_refcount
from trailcast.learners.kernels.key_table import KeyTable, add_key, create_key_table, remove_row

AUTO_VISIBILITY, PUBLIC_VISIBILITY, PRIVATE_VISIBILITY = 0, 1, 2
NO_POSITION, FIRST_VISITOR_POSITION, SHARED_POSITION = 0, 1, 2

SUMMARY_DTYPE = np.dtype(
    [
        ("lat", "f8"),
        ("lon", "f8"),
        ("id_start", "i8"),  # The byte range of the id in the input store, until the inputs change.
        ("id_length", "i4"),
        ("first_block", "i4"),
        ("reference_start", "i4"),
        ("reference_count", "i4"),
        ("reference_capacity", "i4"),
        ("schedule_index", "i4"),  # Set by the first query that needs the opening hours, or 0.
        ("successor_capacity", "u1"),
        ("position_source", "u1"),
        ("visibility", "u1"),
        ("rule_code", "u1"),  # 0 while no input has the POI's id.
        ("is_changed", "?"),
        ("is_summed", "?"),
        ("is_hidden", "?"),
        ("is_merged", "?"),
        ("is_private", "?"),  # By `had_private_category` or by the private votes. Names are classified later.
        ("is_vacated", "?"),
        ("was_vacated", "?"),
        ("is_categorized", "?"),  # Whether the active categories are declared or agreed.
        ("has_counted_days", "?"),  # Whether the days of version 1 statistics have been added to the clock.
    ],
    align=True,
)
"""What the inputs of one POI say besides its counts."""

CATEGORY_NAME, TAG_NAME, HOURS_NAME = 0, 1, 2
NAME_DTYPE = np.dtype(
    [
        ("text_start", "i8"),  # The byte range of a new name in the input store.
        ("text_length", "i4"),
        ("reference_count", "i4"),
        ("endorsement_count", "i4"),
        ("vote_index", "i4"),  # While a POI is summed, 1 + the index of its votes for this name, or 0.
        ("vocabulary_index", "i4"),
        ("label", "i4"),  # Shared by the names that a filter treats as equal.
        ("kind", "u1"),
        ("is_changed", "?"),
        ("is_private", "?"),
        ("is_public", "?"),
    ],
    align=True,
)
"""A category name, a tag or an opening hours expression."""

# A reference from a POI to a name is the name's row, shifted left by `FLAG_BIT_COUNT`, plus these flags.
DECLARED = 1  # A category from a `poi` event.
ENDORSED = 2  # Declared, or given by `min_visitors` visitors.
LEADING = 4  # Given by a tenth as many visitors as the leading category.
AGREED = 8  # Leading, and given by several visitors.
DECISIVE = 16  # Declared, or given by enough visitors to make the POI private if the name is.
ACTIVE = 32  # Filters and features use it.
FLAG_BIT_COUNT = 6

TOTALS_DTYPE = np.dtype(
    [
        ("changed_row_count", "i8"),
        ("changed_name_count", "i8"),
        ("allocated_reference_count", "i8"),
        ("allocated_successor_count", "i8"),
        ("reference_count", "i8"),
        ("legacy_row_count", "i8"),
        ("hash_seed", "i8"),
        ("min_visitor_count", "i8"),
        ("visitor_count", "f8"),
        ("hourly_counts", "f8", 24),
        ("rule_counts", "i8", 16),
    ]
)


class CatalogColumns(NamedTuple):
    """`summaries` has the rows of `poi_table`, and `names` those of `name_table`. `totals` has one record."""

    inputs: InputStore
    poi_table: KeyTable
    summaries: np.ndarray
    changed_rows: np.ndarray
    name_table: KeyTable
    names: np.ndarray
    changed_names: np.ndarray
    references: np.ndarray
    totals: np.ndarray


def create_columns(min_visitor_count: int) -> CatalogColumns:
    poi_table, name_table, totals = create_key_table(), create_key_table(), np.zeros(1, TOTALS_DTYPE)
    # Users choose category names, so the hash must be unpredictable. No result depends on it.
    totals["hash_seed"], totals["min_visitor_count"] = secrets.randbits(63), min_visitor_count
    return CatalogColumns(
        inputs=create_input_store(),
        poi_table=poi_table,
        summaries=np.zeros(len(poi_table.keys), SUMMARY_DTYPE),
        changed_rows=np.zeros(len(poi_table.keys), np.int32),
        name_table=name_table,
        names=np.zeros(len(name_table.keys), NAME_DTYPE),
        changed_names=np.zeros(len(name_table.keys), np.int32),
        references=np.zeros(0, np.int32),
        totals=totals,
    )


@compile_kernel_without_refcount
def _mark_row(columns: CatalogColumns, row: int) -> None:
    totals, summary = columns.totals[0], columns.summaries[row]
    if not summary.is_changed:
        summary.is_changed, columns.changed_rows[totals.changed_row_count] = True, row
        totals.changed_row_count += 1


@compile_kernel_without_refcount
def mark_keys(columns: CatalogColumns, keys: np.ndarray) -> None:
    """Add the known POIs among `keys` to `changed_rows`."""
    for key in keys:
        row = to_int(find_key_index(columns.poi_table.hash_index, columns.poi_table.keys, key))
        if row >= 0:
            _mark_row(columns, row)


@compile_kernel_without_refcount
def mark_named_rows(columns: CatalogColumns, is_name_selected: np.ndarray) -> None:
    """Add the POIs that refer to a selected name to `changed_rows`."""
    for row in range(columns.poi_table.counts[0]):
        start = columns.summaries[row].reference_start
        for index in range(start, start + columns.summaries[row].reference_count):
            if is_name_selected[columns.references[index] >> FLAG_BIT_COUNT]:
                _mark_row(columns, row)


@compile_kernel_without_refcount
def store_inputs(columns: CatalogColumns, fields: np.ndarray, data: np.ndarray, first_index: int) -> int:
    """Store inputs from `first_index` on, and return the index at which `poi_table` became full.

    Each row of `fields` has the POI key, the partition index, and the start and stop of the input in `data`.
    """
    table = columns.poi_table
    for index in range(first_index, len(fields)):
        key, partition_index, start, stop = fields[index, 0], fields[index, 1], fields[index, 2], fields[index, 3]
        if table.counts[0] - table.counts[1] == len(table.keys):
            return index
        if stop > start or find_key_index(table.hash_index, table.keys, key) >= 0:
            row = add_key(table, key)
            summary = columns.summaries[row]
            first_block = to_int(summary.first_block)
            summary.first_block = replace_input(columns.inputs, first_block, partition_index, data[start:stop])
            _mark_row(columns, row)
            if not summary.first_block and not summary.is_summed:
                remove_row(table, row)
    return len(fields)
