"""Bounds the size of a model by evicting the least recently updated POIs."""

from collections.abc import Iterable

import numpy as np

from trailcast.fed_agg.merge import collect_poi_keys, filter_poi_rows
from trailcast.fed_agg.messages import Model
from trailcast.learners.core.keys import find_sorted_keys
from trailcast.learners.core.weights import Rows, Weights


def compute_last_updated_versions(
    weights: Weights, previous_versions: Rows, changes: Iterable[Weights], version: int
) -> Rows:
    """Map each POI in `weights` to the last model version that changed it.

    A POI gets `version` if it has a row in `changes` or is missing from `previous_versions`.
    """
    keys = collect_poi_keys([weights])
    versions = np.full(len(keys), version)
    indices, is_present = find_sorted_keys(previous_versions.keys, keys)
    versions[is_present] = previous_versions.take_values(indices[is_present])
    indices, is_present = find_sorted_keys(keys, collect_poi_keys(changes))
    versions[indices[is_present]] = version
    return Rows(keys, versions)


def evict_pois(model: Model, max_poi_count: int) -> Model:
    """Keep the `max_poi_count` most recently updated POIs. Among equally recent POIs, lower keys are kept."""
    keys, versions = model.last_updated_versions
    if len(keys) <= max_poi_count:
        return model
    retained_indices = np.sort(np.argsort(-versions, kind="stable")[:max_poi_count])
    retained_keys = keys[retained_indices]
    return Model(
        header=model.header,
        weights=filter_poi_rows(model.weights, lambda table_keys: find_sorted_keys(retained_keys, table_keys)[1]),
        last_updated_versions=Rows(retained_keys, versions[retained_indices]),
    )
