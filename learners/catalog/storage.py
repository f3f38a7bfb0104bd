"""Ownership of the catalog's arrays: it runs the kernels that update them, and enlarges them when they lack room."""

from collections.abc import Iterator

import numpy as np

from trailcast.learners.catalog.arrays import (
    CELL_CAPACITY,
    CELL_DEGREES,
    POI_DTYPE,
    POPULAR_CAPACITY,
    POPULARITY_ENTRY_DTYPE,
    SUCCESSOR_DTYPE,
    CatalogArrays,
)
from trailcast.learners.catalog.columns import create_columns, mark_keys, store_inputs
from trailcast.learners.catalog.description import NOTICE_COLUMN_COUNT, describe_changed_rows
from trailcast.learners.catalog.input_store import reserve_input_bytes
from trailcast.learners.catalog.names import NameRegistry
from trailcast.learners.catalog.search_tree import LEAVES_PER_INSERTION, NODES_PER_INSERTION, create_search_tree
from trailcast.learners.catalog.summation import sum_changed_rows
from trailcast.learners.catalog.traffic_clock import DAY_COUNT
from trailcast.learners.catalog.workspace import allocate_workspace
from trailcast.learners.kernels.hash_index import allocate_hash_index, build_hash_index
from trailcast.learners.kernels.key_table import extend_array, reserve_keys

_INITIAL_CELL_COUNT = 256
_NOTICE_CAPACITY = 16_384
_TOLERATED_ENTRY_COUNT = 256
_GROWTH_FACTOR = 8  # Unused rows take no memory, but the allocator keeps outgrown arrays.


class CatalogStorage:
    """`arrays`, `columns` and `tree` are replaced when one of their arrays grows."""

    def __init__(self, names: NameRegistry, min_visitor_count: int, day_starts: np.ndarray) -> None:
        self.columns = create_columns(min_visitor_count)
        self.totals = self.columns.totals[0]
        self.tree = create_search_tree()
        self.arrays = CatalogArrays(
            hash_index=self.columns.poi_table.hash_index,
            keys=self.columns.poi_table.keys,
            pois=np.zeros(len(self.columns.summaries), POI_DTYPE),
            day_starts=day_starts,
            successors=np.zeros(0, SUCCESSOR_DTYPE),
            **_allocate_popularity_lists(),
        )
        self.legacy_day_counts = np.zeros(DAY_COUNT, np.int32)
        self.names = names
        self._workspace = allocate_workspace(0)
        self._notices = np.zeros((_NOTICE_CAPACITY, NOTICE_COLUMN_COUNT), np.int64)

    def store_batch(self, fields: np.ndarray, data: bytes) -> None:
        """Store inputs as `store_inputs` does, and mark their POIs as changed."""
        reserve_input_bytes(self.columns.inputs, len(fields), len(data))
        index = 0
        while (index := store_inputs(self.columns, fields, np.frombuffer(data, np.uint8), index)) < len(fields):
            table, columns = reserve_keys(self.columns.poi_table, 1), self.columns
            self.columns = columns._replace(
                poi_table=table,
                summaries=extend_array(columns.summaries, len(table.keys)),
                changed_rows=extend_array(columns.changed_rows, len(table.keys)),
            )
            pois = extend_array(self.arrays.pois, len(table.keys))
            self.arrays = self.arrays._replace(hash_index=table.hash_index, keys=table.keys, pois=pois)

    def update_changed_rows(self, federated_keys: np.ndarray) -> Iterator[np.ndarray]:
        """Sum, describe and index the changed POIs, and yield the notices of `describe_changed_rows`."""
        # 1. Sum the inputs.
        index, required_count = 0, 1
        while required_count:
            index, required_count = sum_changed_rows(
                self.arrays, self.columns, self._workspace, self.legacy_day_counts, index
            )
            if required_count:
                self._reserve_items(required_count)
        # 2. Update the vocabulary. The POIs that this marks keep their sums.
        if self.totals["changed_name_count"] or self.names.outdated_categories:
            self.names.synchronize_names(self.columns)
        if self.names.label_count > len(self.tree.roots):
            self.tree = self.tree._replace(roots=_reserve_rows(self.tree.roots, self.names.label_count))
        # 3. Describe.
        index, row_count = 0, int(self.totals["changed_row_count"])
        if row_count > _NOTICE_CAPACITY:
            self._sort_by_position(self.columns.changed_rows[:row_count])
        while index < row_count:
            index, notice_count, insertion_count = describe_changed_rows(
                self.arrays, self.columns, self.tree, federated_keys, self._notices, index
            )
            if notice_count:
                yield self._notices[:notice_count]
            if insertion_count:
                self._reserve_insertions(insertion_count)
        self.totals["changed_row_count"] = 0

    def has_outdated_indexes(self) -> bool:
        """Return whether the indexes hold many more entries than the current POIs can account for."""
        used_count, free_count = self.columns.poi_table.counts.tolist()
        poi_count = used_count - free_count
        return bool(
            self.arrays.cell_keys[0] > len(CELL_DEGREES) * poi_count + _TOLERATED_ENTRY_COUNT
            or self.tree.counts[2] > 2 * (poi_count + self.totals["reference_count"]) + _TOLERATED_ENTRY_COUNT
        )

    def invalidate_rows(self) -> None:
        """Clear the indexes, and mark every POI as changed."""
        self.tree, self.arrays = create_search_tree(), self.arrays._replace(**_allocate_popularity_lists())
        mark_keys(self.columns, self.arrays.keys[self.arrays.keys != 0])

    def _sort_by_position(self, rows: np.ndarray) -> None:
        """Sort `rows` in place, so that consecutive POIs update the same parts of the indexes."""
        lat, lon = (self.columns.summaries[name][rows] for name in ("lat", "lon"))
        rows[:] = rows[np.argsort(np.floor(lat / CELL_DEGREES[0]) * 360 + lon)]

    def _reserve_items(self, count: int) -> None:
        columns, name_table = self.columns, reserve_keys(self.columns.name_table, count)
        self.columns = columns._replace(
            name_table=name_table,
            names=extend_array(columns.names, len(name_table.keys)),
            changed_names=extend_array(columns.changed_names, len(name_table.keys)),
            references=_reserve_rows(columns.references, self.totals["allocated_reference_count"] + count),
        )
        successors = _reserve_rows(self.arrays.successors, self.totals["allocated_successor_count"] + count)
        self.arrays = self.arrays._replace(successors=successors)
        if count > len(self._workspace.items):
            self._workspace = allocate_workspace(2 * count)

    def _reserve_insertions(self, count: int) -> None:
        tree, arrays = self.tree, self.arrays
        self.tree = tree._replace(
            nodes=_reserve_rows(tree.nodes, tree.counts[0] + NODES_PER_INSERTION * count),
            leaves=_reserve_rows(tree.leaves, tree.counts[1] + LEAVES_PER_INSERTION * count),
        )
        if (cell_count := arrays.cell_keys[0]) + len(CELL_DEGREES) >= len(arrays.cell_keys):
            keys = extend_array(arrays.cell_keys, 2 * len(arrays.cell_keys))
            keys[0] = 0  # The count of cells is not a key.
            hash_index, keys[0] = build_hash_index(keys, len(keys)), cell_count
            cells = extend_array(arrays.cells, len(keys))
            self.arrays = arrays._replace(cell_hash_index=hash_index, cell_keys=keys, cells=cells)


def _reserve_rows(array: np.ndarray, length: int) -> np.ndarray:
    return array if len(array) >= length else extend_array(array, _GROWTH_FACTOR * length)


def _allocate_popularity_lists() -> dict[str, np.ndarray]:
    return {
        "cell_hash_index": allocate_hash_index(_INITIAL_CELL_COUNT),
        "cell_keys": np.zeros(_INITIAL_CELL_COUNT, np.int64),
        "cells": np.zeros((_INITIAL_CELL_COUNT, CELL_CAPACITY), POPULARITY_ENTRY_DTYPE),
        "popular": np.zeros(POPULAR_CAPACITY, POPULARITY_ENTRY_DTYPE),
    }
