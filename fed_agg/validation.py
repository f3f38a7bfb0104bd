"""Validation of updates and models: table structure, value range and array shapes."""

import math
from collections.abc import Iterator

import msgspec
import numpy as np

from trailcast.fed_agg.messages import Update, UpdateOutcome
from trailcast.learners.core.weights import Rows, Weights
from trailcast.learners.location_trails.tables import POI_CONTEXTS, POI_VECTORS, WEEK_CONTEXTS, WEEK_VECTORS
from trailcast.learners.revamp.parameters import (
    APP_OFFSETS,
    CATEGORY_OFFSETS,
    INITIATOR_APP_CATEGORIES,
    INITIATOR_POI_CATEGORIES,
    POI_EMBEDDINGS,
    build_layout,
)
from trailcast.learners.serving.serving_model import LISTWISE_LAYOUTS
from trailcast.learners.settings import EmbeddingSettings, ScorerSettings

MAX_WEIGHT_CHANGE = 100.0
"""The largest absolute value in a valid update. Training never changes a weight this much in one round."""
MAX_VISIT_COUNT = 2**40

_ArrayId = tuple[str, str]
"""An array's group (dense, table or overwrite table) and its name."""
_Shape = tuple[int, ...]
_DENSE, _TABLE, _OVERWRITE_TABLE = "dense", "table", "overwrite table"


def find_update_error(update: Update, model_config: dict[str, str], base: Weights) -> UpdateOutcome | None:
    """Return the reason why `update` cannot be merged into `base`, or None if it is valid."""
    if update.read_error:
        return update.read_error
    if update.header.model_config != model_config:
        return UpdateOutcome.CONFIG_MISMATCH
    if not 0 <= update.header.visit_count <= MAX_VISIT_COUNT:
        return UpdateOutcome.MALFORMED
    return find_weights_error(update.weights, model_config, base, MAX_WEIGHT_CHANGE)


def find_weights_error(
    weights: Weights, model_config: dict[str, str], base: Weights, max_magnitude: float = math.inf
) -> UpdateOutcome | None:
    """Return the reason why `weights` are invalid, or None if they are valid.

    Args:
        weights: The weights of an update or a model.
        model_config: The settings that determine the expected array shapes.
        base: Weights that are known to be valid. An array that both have must have the same shape in both.
        max_magnitude: The largest absolute value allowed.
    """
    if not all(map(_is_well_formed, [*weights.tables.values(), *weights.overwrite_tables.values()])):
        return UpdateOutcome.MALFORMED
    magnitude = np.max([0, *(np.abs(array).max(initial=0) for array in _iterate_arrays(weights))])
    if not np.isfinite(magnitude):
        return UpdateOutcome.NON_FINITE
    if magnitude > max_magnitude:
        return UpdateOutcome.TOO_LARGE
    actual_shapes, base_shapes = _get_shapes(weights), _get_shapes(base)
    if _has_shape_mismatch(actual_shapes, base_shapes):
        return UpdateOutcome.SHAPE_MISMATCH
    has_new_arrays = not actual_shapes.keys() <= base_shapes.keys()
    if has_new_arrays and _has_shape_mismatch(actual_shapes, _compute_expected_shapes(model_config)):
        return UpdateOutcome.SHAPE_MISMATCH
    return None


def compute_dense_shapes(model_config: dict[str, str]) -> dict[str, _Shape]:
    """Return the shape of each dense array, by name."""
    return {name: shape for (group, name), shape in _compute_expected_shapes(model_config).items() if group == _DENSE}


def compute_table_widths(model_config: dict[str, str]) -> dict[str, int]:
    """Return the row width of each table that is merged row by row, by name."""
    shapes = _compute_expected_shapes(model_config)
    return {name: shape[0] for (group, name), shape in shapes.items() if group == _TABLE}


def _compute_expected_shapes(model_config: dict[str, str]) -> dict[_ArrayId, _Shape]:
    """Return the shape of each dense array, and the row shape of each table, that scorers and learners load."""
    sizes = {name: int(value) for name, value in model_config.items() if value.isdecimal() and name != "text_encoder"}
    embedding_settings = msgspec.convert(sizes, EmbeddingSettings)
    scorer_settings = msgspec.convert(sizes, ScorerSettings)
    shapes: dict[_ArrayId, _Shape] = {
        (_DENSE, f"{layout.prefix}.{name}"): parameter.shape
        for layout in (build_layout(scorer_settings, embedding_settings), *LISTWISE_LAYOUTS)
        for name, parameter in layout.parameters.items()
    }
    for name in (POI_VECTORS, POI_CONTEXTS, WEEK_VECTORS, WEEK_CONTEXTS):
        shapes[_TABLE, name] = (embedding_settings.dimension,)
    for name in (POI_EMBEDDINGS, CATEGORY_OFFSETS, APP_OFFSETS):
        shapes[_TABLE, name] = (scorer_settings.revamp_dim,)
    for name in (INITIATOR_POI_CATEGORIES, INITIATOR_APP_CATEGORIES):
        shapes[_OVERWRITE_TABLE, name] = (scorer_settings.revamp_dim,)
    return shapes


def _has_shape_mismatch(actual_shapes: dict[_ArrayId, _Shape], expected_shapes: dict[_ArrayId, _Shape]) -> bool:
    return any(expected_shapes.get(array_id, shape) != shape for array_id, shape in actual_shapes.items())


def _iterate_arrays(weights: Weights) -> Iterator[np.ndarray]:
    yield from weights.dense.values()
    yield from (rows.values for rows in (*weights.tables.values(), *weights.overwrite_tables.values()))


def _get_shapes(weights: Weights) -> dict[_ArrayId, _Shape]:
    """Return the shape of each dense array, and the shape of one row of each table."""
    shapes: dict[_ArrayId, _Shape] = {(_DENSE, name): array.shape for name, array in weights.dense.items()}
    shapes |= {(_TABLE, name): rows.row_shape for name, rows in weights.tables.items()}
    return shapes | {(_OVERWRITE_TABLE, name): rows.row_shape for name, rows in weights.overwrite_tables.items()}


def _is_well_formed(rows: Rows) -> bool:
    """Return whether the keys are int64 and strictly increasing, with one row of a 2-D array for each."""
    keys, values = rows
    if keys.dtype != np.int64 or values.ndim != 2 or keys.shape != values.shape[:1]:
        return False
    return bool(np.all(keys[1:] > keys[:-1]))
