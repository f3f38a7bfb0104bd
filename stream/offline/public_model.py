"""Selection of the model rows that may be exported."""

import numpy as np

from trailcast.fed_agg.erasure import CATEGORY_TABLES
from trailcast.fed_agg.merge import filter_poi_rows, select_rows
from trailcast.fed_agg.messages import Model
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.visibility import FEDERATED_POIS
from trailcast.learners.core.parameters import get_table_keys
from trailcast.learners.core.weights import Rows, Weights


def select_public_model(model: Model, catalog: Catalog) -> Model:
    """Return `model` without the rows of the POIs and category names that are not public in `catalog`.

    `catalog` is first given the federated POIs of `model`.
    """
    catalog.set_federated_keys(get_table_keys(model.weights.overwrite_tables, FEDERATED_POIS))
    category_keys = catalog.get_known_category_keys(include_private=False)

    def filter_category_rows(tables: dict[str, Rows]) -> dict[str, Rows]:
        return {
            name: select_rows(rows, np.isin(rows.keys, category_keys)) if name in CATEGORY_TABLES else rows
            for name, rows in tables.items()
        }

    weights, versions = filter_poi_rows(model.weights, catalog.get_public_mask), model.last_updated_versions
    return Model(
        header=model.header,
        weights=Weights(
            weights.dense, filter_category_rows(weights.tables), filter_category_rows(weights.overwrite_tables)
        ),
        last_updated_versions=select_rows(versions, catalog.get_public_mask(versions.keys)),
    )
