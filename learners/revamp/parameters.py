"""The names, shapes and initial values of REVAMP's parameters, shared by training and inference."""

from typing import Any

import numpy as np

from trailcast.learners.core.keys import find_sorted_keys
from trailcast.learners.core.local_time import SECONDS_PER_DAY, SECONDS_PER_HOUR, is_weekend
from trailcast.learners.core.parameters import Parameter, ParameterLayout, gather_rows, get_table_keys, normalize_rows
from trailcast.learners.core.seeding import generate_seeded_rows
from trailcast.learners.core.weights import Weights
from trailcast.learners.location_trails.tables import POI_VECTORS, get_poi_vectors
from trailcast.learners.settings import EmbeddingSettings, ScorerSettings

BUCKET_COUNT = 16
"""The number of values of each relative encoding: the clipping constant of Eq. 12 and 13."""
ENCODINGS = ("app-encoding", "category-encoding", "time-encoding")
"""The relative encodings by their names in the `ablate` setting, in the order of their rows in the relative tables."""
HOUR_ROW_COUNT = 48
"""The 24 hours of a weekday, then the 24 hours of a weekend day."""
APP_BIAS = -2.0
"""The logit of an app category that the model has not been trained on."""

# The strings and the salt below are part of the stored model format, and the dense names also seed the initial values.
# The constants can be renamed; their values cannot change.
POI_EMBEDDINGS = "poi.revamp"
CATEGORY_OFFSETS = "revamp.poi_categories"
APP_OFFSETS = "revamp.app_categories"
INITIATOR_POI_CATEGORIES = "initiator.poi_categories"
INITIATOR_APP_CATEGORIES = "initiator.app_categories"
_CATEGORY_SEED_SALT = 0xCA7

DENSE_PREFIX = "revamp"
TRAIL_PROJECTION = "from_trails"
CATEGORY_INPUT_PROJECTION = "from_category"
APP_INPUT_PROJECTION = "from_app"
HOUR_EMBEDDINGS = "hours"
POSITION_KEYS = "position_keys"
POSITION_VALUES = "position_values"
RELATIVE_KEYS = "relative_keys"
RELATIVE_VALUES = "relative_values"
LAYER_NORM_WEIGHTS = "gains"
LAYER_NORM_BIASES = "shifts"
ATTENTION_WEIGHTS = "attention"
INNER_WEIGHTS = "inner"
INNER_BIASES = "inner_bias"
OUTER_WEIGHTS = "outer"
OUTER_BIASES = "outer_bias"
CATEGORY_OUTPUT_PROJECTION = "to_category"
APP_OUTPUT_PROJECTION = "to_app"

_EMBEDDING_STD = 0.02


def build_layout(settings: ScorerSettings, embedding: EmbeddingSettings) -> ParameterLayout:
    """Return the layout of the dense parameters. Block parameters are stacked; all blocks share the position tables."""
    width, block_count = settings.revamp_dim, settings.revamp_blocks
    std = width**-0.5
    return ParameterLayout(
        DENSE_PREFIX,
        {
            TRAIL_PROJECTION: Parameter((embedding.dimension, width), std),
            CATEGORY_INPUT_PROJECTION: Parameter((width, width), std),
            APP_INPUT_PROJECTION: Parameter((width, width), std),
            HOUR_EMBEDDINGS: Parameter((HOUR_ROW_COUNT, width), _EMBEDDING_STD),
            POSITION_KEYS: Parameter((settings.sequence_length, width), _EMBEDDING_STD),
            POSITION_VALUES: Parameter((settings.sequence_length, width), _EMBEDDING_STD),
            RELATIVE_KEYS: Parameter((len(ENCODINGS) * BUCKET_COUNT, width), _EMBEDDING_STD),
            RELATIVE_VALUES: Parameter((len(ENCODINGS) * BUCKET_COUNT, width), _EMBEDDING_STD),
            LAYER_NORM_WEIGHTS: Parameter((2 * block_count + 1, width), mean=1),
            LAYER_NORM_BIASES: Parameter((2 * block_count + 1, width)),
            ATTENTION_WEIGHTS: Parameter((block_count, width, 3 * width), std / 2),
            INNER_WEIGHTS: Parameter((block_count, width, width), std),
            INNER_BIASES: Parameter((block_count, width)),
            OUTER_WEIGHTS: Parameter((block_count, width, width), std / 4),
            OUTER_BIASES: Parameter((block_count, width)),
            CATEGORY_OUTPUT_PROJECTION: Parameter((width, width), std / 4),
            APP_OUTPUT_PROJECTION: Parameter((width, width), std / 4),
        },
    )


def get_hour_row(local_seconds: Any) -> Any:
    """Return the row of `HOUR_EMBEDDINGS` for a local time or an array of them. `inference` also compiles this."""
    return local_seconds // SECONDS_PER_HOUR % 24 + 24 * is_weekend(local_seconds // SECONDS_PER_DAY)


def get_encoding_mask(settings: ScorerSettings) -> np.ndarray:
    """Return 1 for each of `ENCODINGS` that is enabled, and 0 for each that is ablated."""
    return np.array([name not in settings.ablate for name in ENCODINGS], np.int64)


def get_initiator_vectors(
    model: Weights, table_name: str, keys: np.ndarray, settings: ScorerSettings, seed: int
) -> np.ndarray:
    """Return the Initiator's vectors of category `keys`. An unknown key gets a seeded vector, and the key 0 zeros."""
    rows = gather_rows(model.overwrite_tables, table_name, keys, settings.revamp_dim)
    is_missing = ~rows.any(axis=1) & (keys != 0)
    seeded_rows = generate_seeded_rows(keys[is_missing], settings.revamp_dim, seed, _CATEGORY_SEED_SALT)
    rows[is_missing] = normalize_rows(seeded_rows)
    return rows


def get_trail_vectors(model: Weights, keys: np.ndarray, embedding: EmbeddingSettings, seed: int) -> np.ndarray:
    """Return the normalized LocationTrails vectors of the POI `keys`, with zeros for untrained POIs."""
    vectors = normalize_rows(get_poi_vectors(model, keys, embedding, seed))
    _, is_trained = find_sorted_keys(get_table_keys(model.tables, POI_VECTORS), keys)
    vectors[~is_trained] = 0
    return vectors
