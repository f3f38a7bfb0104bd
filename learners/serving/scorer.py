"""Ranks a user's next POIs and categories, from the catalog and the loaded model. It must not import PyTorch."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.core.visit_records import decode_visits, join_histories
from trailcast.learners.core.weights import Weights
from trailcast.learners.ranking.feature_batch import OTHER_ROW
from trailcast.learners.ranking.history import resolve_visits
from trailcast.learners.ranking.listwise_network import apply_network_to_lists
from trailcast.learners.ranking.network import discount_closed_pois_in_lists
from trailcast.learners.serving import rankings as lists
from trailcast.learners.serving import similarity
from trailcast.learners.serving.discovery import DiscoveryCandidates
from trailcast.learners.serving.example_logger import ExampleLogger, ServedFeatures
from trailcast.learners.serving.explanations import ReasonBuilder, find_influential_kinds
from trailcast.learners.serving.fallback import FallbackSelector
from trailcast.learners.serving.feature_extractor import NO_ROWS, FeatureBatch, FeatureExtractor
from trailcast.learners.serving.filters import RowFilter
from trailcast.learners.serving.given_pois import gather_scores, select_visible_rows
from trailcast.learners.serving.popularity import predict_first_visit
from trailcast.learners.serving.position import apply_position
from trailcast.learners.serving.query import (
    ANONYMOUS_USER,
    PoiFilter,
    Query,
    QueryBatch,
    QueryFeatures,
    Ranking,
    RankingResult,
    Reason,
)
from trailcast.learners.serving.rankings import Rankings
from trailcast.learners.serving.serving_model import ServingModel
from trailcast.learners.settings import EmbeddingSettings, ScorerSettings

_MIN_FILTERED_CANDIDATE_COUNT = 64
_MIN_OTHER_POI_COUNT = 1000


class RankedBatch(NamedTuple):
    """The top lists of a batch of queries, their features, and a copy of those without the time and stay features."""

    rankings: Rankings
    features: FeatureBatch
    served: list[ServedFeatures]


class _Distribution(NamedTuple):
    """One query's probabilities of `rows` and, last, of all other POIs. `features` are the inputs of its ranker."""

    rows: np.ndarray
    scores: np.ndarray
    batch: FeatureBatch
    features: QueryFeatures


class Scorer:
    """Ranks POIs, POI categories and app categories. Until a model is loaded, it uses the prior ranker.

    A single query runs the same kernels as a batch, and gets the same result.

    >>> from trailcast.learners.catalog.statistics import PoiStatistics
    >>> from trailcast.learners.core.visit_records import encode_visit
    >>> from trailcast.learners.settings import PrivacySettings
    >>> catalog = Catalog(PrivacySettings())
    >>> catalog.set_statistics(0, 9, PoiStatistics("p9", visitor_count=1))
    >>> scorer = Scorer(catalog, ScorerSettings(), EmbeddingSettings(), seed=0)
    >>> [[poi for poi, _ in scorer.rank_query(Query(1, history), 3).pois] for history in (encode_visit(9, 0, 0), b"")]
    [['p9'], []]
    """

    def __init__(
        self, catalog: Catalog, scorer_settings: ScorerSettings, embedding_settings: EmbeddingSettings, seed: int
    ) -> None:
        self.catalog = catalog
        self._settings, self._embedding_settings, self._seed = scorer_settings, embedding_settings, seed
        self.extractor = FeatureExtractor(catalog, scorer_settings, self.prepare_model(Weights()))
        self.example_logger = ExampleLogger(self.extractor, seed)
        self.fallback_selector = FallbackSelector(self.model.ranking_network)

    @property
    def model(self) -> ServingModel:
        return self.extractor.model

    def prepare_model(self, weights: Weights) -> ServingModel:
        """Convert `weights` for `load_model`. This is the slow part of a model switch; it may run in another thread."""
        return ServingModel(weights, self._settings, self._embedding_settings, self._seed)

    def load_model(self, model: ServingModel) -> None:
        self.extractor.load_model(model)
        self.fallback_selector.load_network(model.ranking_network)

    def rank_batch(self, queries: QueryBatch, top_k: int) -> RankedBatch:
        """Return the `top_k` lists to publish for each of `queries`, and cache their features for training examples."""
        features = self.extractor.compute_batch(queries.joined, min_candidate_count=top_k)
        served = self.example_logger.copy_features(queries.histories, features)
        self.example_logger.store_features(queries.user_keys, served)
        for index in queries.list_timed_indices():
            at, stay_end = queries.prediction_times[index], queries.get_stay_end(index)
            self.extractor.add_request_features(features.get_query_features(index), at, stay_end)
        scores = self._compute_scores(features)
        rankings = self._select_rankings(features, scores, scores, queries.own_categories, top_k)
        # The discovery ranker, and the popularity for a history with no known POI, have candidates of their own.
        is_separate = (features.visit_starts[1:] == features.visit_starts[:-1]) | queries.new_only
        for index in is_separate.nonzero()[0].tolist():
            query = queries.get_query(index)
            distribution = self._predict_distribution(query, min_candidate_count=top_k)
            labels, top_scores = self._select_query_rankings(query, distribution, distribution.scores, top_k)
            rankings.labels[:, index], rankings.scores[:, index] = labels[:, 0], top_scores[:, 0]
        return RankedBatch(rankings, features, served)

    def rank_query(self, query: Query, top_k: int, poi_filter: PoiFilter | None = None) -> RankingResult:
        """Return the `top_k` most probable POIs that pass `poi_filter`, POI categories and app categories."""
        catalog = self.catalog
        self.extractor.synchronize_catalog()
        top_k = min(top_k, len(catalog.poi_ids) + len(catalog.poi_vocabulary.keys) + len(catalog.app_vocabulary.keys))
        if poi_filter is None and query.position is None:
            distribution = self._predict_distribution(query, min_candidate_count=top_k, is_published=not query.new_only)
            poi_scores = distribution.scores
        else:
            row_filter = RowFilter(
                catalog, poi_filter or PoiFilter(), query.visited_keys if query.new_only else NO_ROWS
            )
            _, user_rows = resolve_visits(catalog.arrays, decode_visits(query.history))
            rows = row_filter.retrieve_rows(user_rows, query.position, max(top_k, _MIN_FILTERED_CANDIDATE_COUNT))
            distribution = self._predict_distribution(query, rows)
            poi_scores = distribution.scores.copy()
            poi_scores[:-1] *= row_filter.test_rows(distribution.rows)
        rankings = self._select_query_rankings(query, distribution, poi_scores, top_k)
        top_rows = [row for row in rankings.labels[lists.POIS, 0].tolist() if row >= 0]
        return self.get_result(rankings, 0)._replace(reasons=self._explain_rows(query, distribution.features, top_rows))

    def rank_pois(
        self, query: Query, poi_ids: Sequence[str], keys: np.ndarray, visited_keys: np.ndarray, top_k: int
    ) -> RankingResult:
        """Rank exactly `poi_ids`, whose keys are `keys`, with scores that sum to 1. Ties keep their order.

        A POI that is hidden, or private and not among the user's `visited_keys`, is treated as unknown before anything
        is computed. An unknown POI has the mean probability of the POIs that are not candidates. `top_k` limits the
        categories.
        """
        self.extractor.synchronize_catalog()
        rows = select_visible_rows(self.catalog.arrays, keys, visited_keys)
        distribution = self._predict_distribution(query, rows[rows >= 0])
        public_count = sum(count for rule, count in self.catalog.count_pois_by_rule().items() if rule.is_public)
        unknown_score = distribution.scores[-1] / max(public_count, _MIN_OTHER_POI_COUNT)
        scores = gather_scores(distribution.rows, distribution.scores, rows, unknown_score)
        order = np.argsort(-scores, kind="stable")
        result = self.get_result(self._select_query_rankings(query, distribution, distribution.scores, top_k), 0)
        return result._replace(
            pois=list(zip(map(poi_ids.__getitem__, order.tolist()), scores[order].tolist(), strict=True)),
            reasons=self._explain_rows(query, distribution.features, rows[order].tolist()),
        )

    def get_result(self, rankings: Rankings, index: int) -> RankingResult:
        """Return the lists of the query `index` with ids and names. The catalog must not have changed since."""
        catalog = self.catalog
        name_getters: list[Callable[[int], str]] = [catalog.poi_ids.get_id]
        name_getters += catalog.poi_vocabulary.names.__getitem__, catalog.app_vocabulary.names.__getitem__
        pois, poi_categories, app_categories = (
            [(get_name(label), score) for label, score in zip(labels, scores, strict=True) if label >= 0]
            for get_name, labels, scores in zip(
                name_getters, rankings.labels[:, index].tolist(), rankings.scores[:, index].tolist(), strict=True
            )
        )
        return RankingResult(pois, poi_categories, app_categories)

    def compute_features(self, history: bytes) -> QueryFeatures:
        """Return the candidates for `history` and their features, except for the time and stay features."""
        return self.extractor.compute_batch(join_histories([history])).get_query_features(0)

    def compute_poi_probabilities(self, query: Query, keys: Sequence[int]) -> np.ndarray:
        """Return the probabilities of the known POIs `keys`, ignoring retrieval and privacy. For evaluation only."""
        required_rows = self.catalog.find_rows(keys)
        rows, scores, *_ = self._predict_distribution(query, required_rows)
        order = np.argsort(rows)
        return scores[order[np.searchsorted(rows, required_rows, sorter=order)]]

    def find_similar_pois(self, poi_key: int, top_k: int) -> Ranking:
        """Return the `top_k` public POIs nearest to `poi_key` in the loaded model, with their cosine similarities."""
        return similarity.find_similar_pois(self.catalog, self.model.poi_table, poi_key, top_k)

    def _compute_scores(self, features: FeatureBatch) -> np.ndarray:
        """Return the active ranking network's probability of each entry of `features.rows`."""
        network = self.fallback_selector.active_network
        scores = apply_network_to_lists(network, features.codes, features.starts, features.contexts)
        discount_closed_pois_in_lists(features.codes, features.starts, scores)
        return scores

    def _predict_distribution(
        self,
        query: Query,
        required_rows: np.ndarray = NO_ROWS,
        min_candidate_count: int = 0,
        is_published: bool = False,
    ) -> _Distribution:
        """Return the distribution of one of the two rankers, or popularity if no POI of the history is known.

        If `is_published`, the features are cached for a training example, unless a ranking of this history has been.
        """
        catalog, logger = self.catalog, self.example_logger
        batch = self.extractor.compute_query_batch(query, required_rows, min_candidate_count)
        features = batch.get_query_features(0)
        is_cached = is_published and query.user != ANONYMOUS_USER and len(features.visits) > 0
        if is_cached and not logger.get_features(query.user, query.history):
            logger.store_features([query.user], logger.copy_features([query.history], batch))
        self.extractor.add_request_features(features, query.at, query.stay_end)
        if not len(features.visits):
            rows, scores = predict_first_visit(catalog, features.visits, query.at, required_rows, min_candidate_count)
        elif query.new_only:
            candidates = DiscoveryCandidates.from_features(catalog.arrays, self.model, features, query.visited_keys)
            features = candidates.features._replace(codes=candidates.codes)
            rows, scores = features.rows, candidates.compute_scores(self.model)
        else:
            rows, scores = features.rows, self._compute_scores(batch)
        if query.position is not None:
            scores = apply_position(catalog, rows, scores, query.position)
        return _Distribution(rows, scores.astype(np.float32, copy=False), batch, features)

    def _select_query_rankings(
        self, query: Query, distribution: _Distribution, poi_scores: np.ndarray, top_k: int
    ) -> Rankings:
        rows = np.concatenate((distribution.rows, (OTHER_ROW,)))
        batch = distribution.batch._replace(rows=rows, starts=np.array([0, len(rows)]))
        return self._select_rankings(batch, distribution.scores, poi_scores, [query.own_categories], top_k)

    def _select_rankings(
        self,
        batch: FeatureBatch,
        probabilities: np.ndarray,
        poi_scores: np.ndarray,
        own_categories: Sequence[Collection[str]],
        top_k: int,
    ) -> Rankings:
        """Select POIs by `poi_scores`, and categories by `probabilities`. Both have an entry for each of `batch.rows`.

        A POI category must be public, or among the query's `own_categories`.
        """
        names, apps, rows, starts = self.catalog.poi_vocabulary, self.catalog.app_vocabulary, batch.rows, batch.starts
        rankings, is_public = lists.allocate_rankings(len(own_categories), top_k), names.is_public
        is_visible = is_public[None, : len(names.keys)].repeat(len(own_categories), axis=0)
        for index, mask in enumerate(map(names.get_visible_mask, own_categories)):
            if mask is not is_public:
                is_visible[index] = mask
        pois = self.catalog.arrays.pois
        lists.select_pois(rows, starts, poi_scores, *rankings)
        lists.select_poi_categories(
            pois, rows, starts, probabilities, batch.category_probabilities, is_visible, *rankings
        )
        if len(apps.keys) > 1:
            app_inputs = self.extractor.app_category_vectors, apps.is_public, apps.user_counts
            user_inputs = batch.states, batch.visits, batch.visit_starts
            lists.select_app_categories(*app_inputs, *user_inputs, rows, starts, probabilities, *rankings)
        return rankings

    def _explain_rows(self, query: Query, features: QueryFeatures, rows: list[int]) -> tuple[list[Reason], ...]:
        """Return the reasons of each of the catalog `rows`, if `query` asks for them. An unknown POI has the row -1."""
        if not query.explain:
            return ()
        kinds_by_row = {row: ["popular"] for row in rows}
        if len(features.visits):
            network = self.model.discovery_network if query.new_only else self.fallback_selector.active_network
            kinds_by_row = find_influential_kinds(
                network, features.codes, features.context, features.rows, rows, query.new_only
            )
        builder = ReasonBuilder(self.catalog, self.model.poi_vectors, query)
        return tuple(
            builder.build_reasons(row, kinds_by_row[row]) if row in kinds_by_row and row >= 0 else [] for row in rows
        )
