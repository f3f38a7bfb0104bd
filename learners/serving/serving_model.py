"""A model's weights, converted to the arrays that the scorer's kernels read."""

import numpy as np

from trailcast.learners.catalog.visibility import FEDERATED_POIS
from trailcast.learners.catalog.vocabulary import Vocabulary
from trailcast.learners.core.parameters import gather_rows, get_table_keys
from trailcast.learners.core.weights import Weights
from trailcast.learners.discovery.network import DISCOVERY_LAYOUT
from trailcast.learners.kernels.alignment import copy_aligned
from trailcast.learners.kernels.hash_index import build_hash_index
from trailcast.learners.ranking.network import RANKING_LAYOUT
from trailcast.learners.revamp.attention import build_revamp_network
from trailcast.learners.revamp.inference import CategoryVectors
from trailcast.learners.revamp.parameters import (
    APP_INPUT_PROJECTION,
    APP_OFFSETS,
    APP_OUTPUT_PROJECTION,
    CATEGORY_INPUT_PROJECTION,
    CATEGORY_OFFSETS,
    CATEGORY_OUTPUT_PROJECTION,
    INITIATOR_APP_CATEGORIES,
    INITIATOR_POI_CATEGORIES,
    TRAIL_PROJECTION,
    build_layout,
    get_encoding_mask,
    get_initiator_vectors,
)
from trailcast.learners.revamp.poi_vectors import PoiVectors
from trailcast.learners.serving.poi_vector_table import PoiVectorTable
from trailcast.learners.settings import EmbeddingSettings, ScorerSettings
from trailcast.learners.timing.model import TIMING_LAYOUTS, TimeModel

LISTWISE_LAYOUTS = (RANKING_LAYOUT, DISCOVERY_LAYOUT, *TIMING_LAYOUTS)
"""All dense networks of a model besides REVAMP."""


class ServingModel:
    """Depends on weights alone, not on the catalog, so that one thread can build it while another ranks queries.

    With `poi_table`, the POI rows of `weights` are ignored. The caller updates the table, and then calls `attach_rows`,
    which makes earlier models with that table invalid.
    """

    def __init__(
        self,
        weights: Weights,
        settings: ScorerSettings,
        embedding_settings: EmbeddingSettings,
        seed: int,
        poi_table: PoiVectorTable | None = None,
    ) -> None:
        self._settings, self._seed = settings, seed
        revamp_layout = build_layout(settings, embedding_settings)
        self.dense = revamp_layout.split_parameters(revamp_layout.load_flat_parameters(weights, seed))
        offset_tables = {name: weights.tables[name] for name in weights.tables.keys() & {CATEGORY_OFFSETS, APP_OFFSETS}}
        self._category_weights = Weights(tables=offset_tables, overwrite_tables=weights.overwrite_tables)
        self.federated_keys = get_table_keys(weights.overwrite_tables, FEDERATED_POIS)
        self.ranking_network = RANKING_LAYOUT.load_network(weights, seed)
        self.discovery_network = DISCOVERY_LAYOUT.load_network(weights, seed)
        self.time_model = TimeModel(weights, seed)
        self.has_location_trails = "location-trails" not in settings.ablate
        self.revamp_network = build_revamp_network(self.dense, get_encoding_mask(settings))
        self.poi_table = poi_table or PoiVectorTable(settings, embedding_settings, seed)
        if not poi_table:
            self.poi_table.load_weights(weights)
            self.attach_rows()

    @property
    def poi_vectors(self) -> PoiVectors:
        return self.poi_table.vectors

    def attach_rows(self) -> None:
        self.poi_table.set_projection(copy_aligned(self.dense[TRAIL_PROJECTION] * self.has_location_trails))

    def build_poi_category_vectors(self, vocabulary: Vocabulary) -> CategoryVectors:
        """Return the vectors of the POI categories in `vocabulary`, in its order."""
        return self._build_category_vectors(
            vocabulary,
            INITIATOR_POI_CATEGORIES,
            CATEGORY_OFFSETS,
            self.dense[CATEGORY_INPUT_PROJECTION],
            self.dense[CATEGORY_OUTPUT_PROJECTION],
        )

    def build_app_category_vectors(self, vocabulary: Vocabulary) -> CategoryVectors:
        """Return the vectors of the app categories in `vocabulary`, in its order."""
        return self._build_category_vectors(
            vocabulary,
            INITIATOR_APP_CATEGORIES,
            APP_OFFSETS,
            self.dense[APP_INPUT_PROJECTION],
            self.dense[APP_OUTPUT_PROJECTION],
        )

    def _build_category_vectors(
        self,
        vocabulary: Vocabulary,
        initiator_table_name: str,
        offset_table_name: str,
        input_projection: np.ndarray,
        output_projection: np.ndarray,
    ) -> CategoryVectors:
        keys = np.array(vocabulary.keys, np.int64)
        initiated = get_initiator_vectors(
            self._category_weights, initiator_table_name, keys, self._settings, self._seed
        )
        learned = gather_rows(self._category_weights.tables, offset_table_name, keys, self._settings.revamp_dim)
        learned += initiated @ input_projection
        return CategoryVectors(
            hash_index=build_hash_index(keys, len(keys)),
            keys=keys,
            learned=copy_aligned(learned),
            initiated=copy_aligned(initiated),
            outputs=copy_aligned(learned @ output_projection.T),
        )
