"""The skip-gram's tables in a model: their stored names, initial values and row lookup."""

import numpy as np

from trailcast.errors import TrailcastError
from trailcast.learners.core.keys import find_sorted_keys
from trailcast.learners.core.seeding import generate_seeded_rows
from trailcast.learners.core.weights import Weights
from trailcast.learners.settings import EmbeddingSettings

# The table names and the salt are part of the stored model format.
POI_VECTORS = "poi.vectors"
POI_CONTEXTS = "poi.contexts"
WEEK_VECTORS = "week.vectors"
WEEK_CONTEXTS = "week.contexts"
_SEED_SALT = 0x7A11


def generate_initial_rows(keys: np.ndarray, dimension: int, seed: int) -> np.ndarray:
    """Return the untrained input vectors of `keys`. Context vectors start at zero instead."""
    rows = generate_seeded_rows(keys, dimension, seed, _SEED_SALT)
    rows *= np.float32(2 / dimension)
    return rows


def get_model_rows(model: Weights, table_name: str, keys: np.ndarray, dimension: int, seed: int) -> np.ndarray:
    """Return the rows of `table_name` for `keys`: the initial values plus the learned differences in `model`."""
    if table_name in (POI_VECTORS, WEEK_VECTORS):
        rows = generate_initial_rows(keys, dimension, seed)
    else:
        rows = np.zeros((len(keys), dimension), np.float32)
    table = model.tables.get(table_name)
    if table is None or not len(table.keys):
        return rows
    if (actual_dimension := table.row_shape[0]) != dimension:
        raise TrailcastError(
            f"the model's vectors have dimension {actual_dimension}, not {dimension};"
            f" pass --dimension {actual_dimension}"
        )
    indices, is_present = find_sorted_keys(table.keys, keys)
    learned = table.take_values(indices)
    learned[~is_present] = 0
    rows += learned
    return rows


def get_poi_vectors(model: Weights, keys: np.ndarray, embedding_settings: EmbeddingSettings, seed: int) -> np.ndarray:
    """Return the vectors of the POI `keys`, which need not be sorted. An unknown POI gets its small initial vector."""
    return get_model_rows(model, POI_VECTORS, np.asarray(keys, np.int64), embedding_settings.dimension, seed)
