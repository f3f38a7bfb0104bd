"""Removal of the model rows of POIs and category names that no user has any more."""

import numpy as np

from trailcast.fed_agg.merge import select_rows
from trailcast.fed_agg.messages import Model
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.core.keys import find_sorted_keys, merge_sorted_keys
from trailcast.learners.core.weights import POI_TABLE_PREFIX, Rows, Weights
from trailcast.learners.revamp.parameters import (
    APP_OFFSETS,
    CATEGORY_OFFSETS,
    INITIATOR_APP_CATEGORIES,
    INITIATOR_POI_CATEGORIES,
)

NO_KEYS = np.zeros(0, np.int64)
CATEGORY_TABLES = (CATEGORY_OFFSETS, APP_OFFSETS, INITIATOR_POI_CATEGORIES, INITIATOR_APP_CATEGORIES)


def collect_row_keys(weights: Weights) -> np.ndarray:
    """Return the sorted keys of the POIs and categories that have a row in `weights`."""
    tables = weights.tables | weights.overwrite_tables
    return merge_sorted_keys([NO_KEYS, *(rows.keys for name, rows in tables.items() if _is_erasable(name))])


def select_unreferenced_keys(keys: np.ndarray, catalog: Catalog, retained_keys: np.ndarray = NO_KEYS) -> np.ndarray:
    """Return the `keys` that are not a POI with a visitor, a known category name, or in the sorted `retained_keys`."""
    keys = keys[~catalog.get_visited_mask(keys)]
    keys = keys[~find_sorted_keys(retained_keys, keys)[1]]
    return keys[~np.isin(keys, catalog.get_known_category_keys())] if len(keys) else keys


def erase_unreferenced_rows(model: Model, catalog: Catalog, retained_keys: np.ndarray = NO_KEYS) -> Model:
    """Return `model`, under the same version, without the rows of erased POIs and categories.

    `retained_keys` are those whose rows came from an import or from the hub, and not from this service's users.
    The result is `model` itself if there is nothing to erase.
    """
    return erase_rows(model, select_unreferenced_keys(collect_row_keys(model.weights), catalog, np.sort(retained_keys)))


def erase_rows(model: Model, erased_keys: np.ndarray) -> Model:
    """Return `model` without the POI rows and category rows of `erased_keys`."""
    if not len(erased_keys):
        return model

    def filter_rows(rows: Rows) -> Rows:
        return select_rows(rows, ~np.isin(rows.keys, erased_keys))

    def filter_tables(tables: dict[str, Rows]) -> dict[str, Rows]:
        return {name: filter_rows(rows) if _is_erasable(name) else rows for name, rows in tables.items()}

    weights = model.weights
    return Model(
        header=model.header,
        weights=Weights(weights.dense, filter_tables(weights.tables), filter_tables(weights.overwrite_tables)),
        last_updated_versions=filter_rows(model.last_updated_versions),
    )


def _is_erasable(table_name: str) -> bool:
    return table_name.startswith(POI_TABLE_PREFIX) or table_name in CATEGORY_TABLES
