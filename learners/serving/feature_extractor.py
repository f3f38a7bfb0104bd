"""Computes the candidates and features of queries, from the catalog and the loaded model."""

from typing import NamedTuple

import numpy as np

from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.core.visit_records import HistoryBatch, decode_visits, join_histories
from trailcast.learners.discovery.retrieval import CANDIDATE_COUNT, retrieve_new_rows
from trailcast.learners.ranking.feature_batch import compute_candidate_features
from trailcast.learners.ranking.stay_features import add_stay_features
from trailcast.learners.ranking.time_features import add_time_features
from trailcast.learners.revamp.inference import compute_last_states
from trailcast.learners.serving.model_features import add_model_features
from trailcast.learners.serving.query import Query, QueryFeatures
from trailcast.learners.serving.serving_model import ServingModel
from trailcast.learners.settings import ScorerSettings

NO_ROWS = np.zeros(0, np.int64)


class FeatureBatch(NamedTuple):
    """The `QueryFeatures` of several queries.

    Attributes:
        visit_starts: The index in `visits` at which each query starts, and then the total.
        starts: The same for `rows` and `codes`. A query's last entry in both represents all other POIs.
    """

    visits: np.ndarray
    visit_starts: np.ndarray
    rows: np.ndarray
    starts: np.ndarray
    codes: np.ndarray
    contexts: np.ndarray
    states: np.ndarray
    category_probabilities: np.ndarray

    def get_query_features(self, index: int) -> QueryFeatures:
        """Return views of the arrays of one query."""
        start, stop = self.starts[index : index + 2].tolist()
        visit_start, visit_stop = self.visit_starts[index : index + 2].tolist()
        return QueryFeatures(
            visits=self.visits[visit_start:visit_stop],
            rows=self.rows[start : stop - 1],
            codes=self.codes[start:stop],
            context=self.contexts[index : index + 1],
            state=self.states[index : index + 1],
            category_probabilities=self.category_probabilities[index],
        )


class FeatureExtractor:
    """Holds the loaded `model`, and its category vectors for the catalog's current vocabularies."""

    def __init__(self, catalog: Catalog, settings: ScorerSettings, model: ServingModel) -> None:
        self.catalog = catalog
        self._enabled_models = "revamp" not in settings.ablate, "location-trails" not in settings.ablate
        self.load_model(model)

    def load_model(self, model: ServingModel) -> None:
        self.model = model
        self._poi_vocabulary_version = self._app_vocabulary_version = -1
        self.synchronize_catalog()

    def synchronize_catalog(self) -> None:
        """Bring the decayed counts and the category vectors up to date with the catalog."""
        self.catalog.refresh_decayed_counts()
        poi_vocabulary, app_vocabulary = self.catalog.poi_vocabulary, self.catalog.app_vocabulary
        if self._poi_vocabulary_version != poi_vocabulary.version:
            self._poi_vocabulary_version = poi_vocabulary.version
            self.poi_category_vectors = self.model.build_poi_category_vectors(poi_vocabulary)
        if self._app_vocabulary_version != app_vocabulary.version:
            self._app_vocabulary_version = app_vocabulary.version
            self.app_category_vectors = self.model.build_app_category_vectors(app_vocabulary)

    def compute_batch(
        self, histories: HistoryBatch, required_rows: np.ndarray = NO_ROWS, min_candidate_count: int = 0
    ) -> FeatureBatch:
        """Retrieve the candidates of each history, and compute their features, except for the time and stay features.

        The candidates include the catalog rows `required_rows`, and number `min_candidate_count` if enough exist.
        A history with no known POI has none.
        """
        self.synchronize_catalog()
        arrays, categories, poi_vectors = self.catalog.arrays, self.poi_category_vectors, self.model.poi_vectors
        records, _, record_starts, record_stops = histories
        visits, visit_starts, rows, starts, codes, contexts = compute_candidate_features(
            arrays, len(categories.keys), records, record_starts, record_stops, required_rows, min_candidate_count
        )
        inputs = arrays.pois, arrays.keys, poi_vectors, categories
        step_starts = visit_starts if self._enabled_models[0] else np.zeros_like(visit_starts)
        states = compute_last_states(self.model.revamp_network, *inputs, self.app_category_vectors, visits, step_starts)
        category_probabilities = add_model_features(
            *inputs, visits, visit_starts, rows, starts, codes, states, self._enabled_models
        )
        return FeatureBatch(visits, visit_starts, rows, starts, codes, contexts, states, category_probabilities)

    def compute_query_batch(
        self, query: Query, required_rows: np.ndarray = NO_ROWS, min_candidate_count: int = 0
    ) -> FeatureBatch:
        """Call `compute_batch` for one `query`. If it is `new_only`, the candidates include the discovery ranker's."""
        if query.new_only:
            self.synchronize_catalog()
            history, count = decode_visits(query.history), max(CANDIDATE_COUNT, min_candidate_count)
            new_rows = retrieve_new_rows(self.catalog.arrays, history, query.visited_keys, count)
            required_rows = np.concatenate([new_rows, required_rows])
        return self.compute_batch(join_histories([query.history]), required_rows, min_candidate_count)

    def add_request_features(self, features: QueryFeatures, at: tuple[int, int] | None, stay_end: int = 0) -> None:
        """Fill the time features if there is a prediction time `at`, and the stay's if it has ended, in place."""
        if not len(features.visits):
            return
        if at is not None:
            pois = self.catalog.arrays.pois
            add_time_features(pois, features.visits, features.rows, *at, features.codes, features.context)
        if stay_end:
            add_stay_features(features.visits, stay_end, at[0] if at else 0, features.context)
