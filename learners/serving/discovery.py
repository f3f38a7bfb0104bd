"""Applies the discovery ranker to a query's candidates, and builds its training examples."""

from typing import NamedTuple

import numpy as np

from trailcast.learners.catalog.arrays import CatalogArrays
from trailcast.learners.discovery.baseline import compute_rank, score_nearby_popular
from trailcast.learners.discovery.features import compute_discovery_codes
from trailcast.learners.discovery.network import DISCOVERY_EXAMPLES
from trailcast.learners.discovery.retrieval import select_new_candidates
from trailcast.learners.ranking.listwise_network import apply_network
from trailcast.learners.ranking.network import discount_closed_pois
from trailcast.learners.serving.query import QueryFeatures
from trailcast.learners.serving.serving_model import ServingModel


class DiscoveryCandidates(NamedTuple):
    """The unvisited candidates of a query. `features` has the next-visit ranker's codes, and `codes` this ranker's."""

    features: QueryFeatures
    codes: np.ndarray

    @classmethod
    def from_features(
        cls, catalog: CatalogArrays, model: ServingModel, features: QueryFeatures, visited_keys: np.ndarray
    ) -> "DiscoveryCandidates":
        """Keep the public candidates of `features` that are neither in its history nor in `visited_keys`."""
        rows, ranking_codes = select_new_candidates(catalog, features.rows, features.codes, visited_keys)
        codes = compute_discovery_codes(
            catalog, model.poi_vectors, features.visits, rows, ranking_codes, model.has_location_trails
        )
        return cls(features._replace(rows=rows, codes=ranking_codes), codes)

    def compute_scores(self, model: ServingModel) -> np.ndarray:
        """Return each candidate's probability, given a first visit to a public POI, and last that of all others."""
        scores = apply_network(model.discovery_network, self.codes, self.features.context)
        discount_closed_pois(self.features.codes, scores)
        return scores


class DiscoveryOutcome(NamedTuple):
    """The candidates before a first visit, and the catalog row of the visited POI, which need not be among them."""

    candidates: DiscoveryCandidates
    target_row: int

    def build_example(self, seed: int) -> bytes:
        (features, codes), rows = self.candidates, self.candidates.features.rows.tolist()
        target_index = rows.index(self.target_row) if self.target_row in rows else -1
        indices = [*DISCOVERY_EXAMPLES.sample_candidates(codes, target_index, seed).tolist(), -1]
        sample_index = indices.index(target_index) if target_index >= 0 else -1
        return DISCOVERY_EXAMPLES.encode_example(codes[indices], features.context, sample_index, len(rows))

    def compute_ranks(self, catalog: CatalogArrays, model: ServingModel) -> tuple[float, float]:
        """Return the target's rank under `model` and under `score_nearby_popular`, or infinity if it is missing."""
        features = self.candidates.features
        model_scores = self.candidates.compute_scores(model)[:-1]
        baseline_scores = score_nearby_popular(catalog.pois, int(features.visits[-1]["row"]), features.rows)
        is_target = features.rows == self.target_row
        return compute_rank(model_scores, is_target), compute_rank(baseline_scores, is_target)
