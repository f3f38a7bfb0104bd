"""Turning prediction requests into recommendations and into training examples."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from trailcast.fed_agg.messages import Model, validate_model_config
from trailcast.learners.catalog.arrays import CATEGORY_SLOTS, find_poi_rows
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.statistics import PoiStatistics
from trailcast.learners.core.keys import hash_category, hash_id
from trailcast.learners.core.visit_records import VISIT_DTYPE, TrainingTrail, decode_visits, join_histories
from trailcast.learners.ranking.frequency_baseline import compute_frequency_ranks
from trailcast.learners.serving.given_pois import select_visible_rows
from trailcast.learners.serving.query import QueryBatch, RankingResult
from trailcast.learners.serving.rankings import POIS
from trailcast.learners.serving.scorer import RankedBatch, Scorer
from trailcast.learners.serving.serving_model import ServingModel
from trailcast.learners.timing.evaluation import score_times
from trailcast.learners.timing.model import TimePrediction
from trailcast.stream.evaluation.live_accuracy import LiveAccuracy
from trailcast.stream.schema.event_batches import get_partition_index
from trailcast.stream.schema.events import Visit
from trailcast.stream.schema.outputs import DurationQuantiles, Recommendation, ScoredCategory, ScoredPoi
from trailcast.stream.schema.training_records import TrainingRecord
from trailcast.stream.serving.encoding import SCORE_SCALE, RecommendationEncoder
from trailcast.stream.serving.example_builder import ExampleBuilder
from trailcast.stream.serving.token_bucket import TokenBucket
from trailcast.stream.settings import Settings
from trailcast.stream.state.effects import Effects, PredictionRequest
from trailcast.stream.state.users.user import LatestVisit, UserState
from trailcast.stream.state.users.visit_log import STAY_END

PredictionTime = tuple[int, int]
"""The time of the predicted visit: seconds since the epoch, and the UTC offset in seconds."""

MAX_BATCH_SIZE = 256
"""The number of requests that one kernel call ranks. It bounds the memory of their features."""
DISCOVERY_EXAMPLES_PER_REQUEST, MAX_DISCOVERY_BURST = 1 / 16, 12_000
"""Beyond this rate and burst, first visits are sampled. An example costs as much as five recommendations."""
_FALLBACK_SAMPLE_INTERVAL, _TIME_SAMPLE_INTERVAL = 17, 3
"""The fallback selector, and the live accuracy of the time models, each evaluate one in this many requests."""
_MAX_FALLBACK_SAMPLE_COUNT, _MAX_TIME_SAMPLE_COUNT = 4, 1
"""The limits of those samples in one batch. Batches are large only if there are many more requests than they need."""
_MAX_CATEGORIZED_VISITS = 3000
"""Visits per trail that receive the catalog's categories. With the longest names, more would not fit in a record."""
_VISIT_BYTES = VISIT_DTYPE.itemsize
decode_recommendation = msgspec.json.Decoder(Recommendation).decode


class PreparedModel(NamedTuple):
    version: int
    serving_model: ServingModel


class PredictionResult(NamedTuple):
    """The user id and the JSON of one recommendation per request, and the effects' training records and examples."""

    records: list[tuple[bytes, bytes]]
    training_records: list[TrainingRecord]


class Recommender:
    """The catalog and the scorer of one worker, shared by all its partitions.

    Attributes:
        new_only: Whether `build_recommendations` ranks only unvisited POIs, as `replay --new` does.
        isolates_new_pois: Whether a batch ends before each visit to an unknown POI. That POI and its categories then
            cannot affect an earlier recommendation, which a replay guarantees.
    """

    def __init__(self, settings: Settings, accuracy: LiveAccuracy | None = None) -> None:
        self.catalog = Catalog(settings.privacy)
        self.scorer = Scorer(self.catalog, settings.scorer, settings.embedding, settings.random.seed)
        self.accuracy = accuracy
        self.model_version = 0
        self.new_only = self.isolates_new_pois = False
        self._encoder = RecommendationEncoder(self.catalog)
        self._partition_count = settings.windows.partitions
        self._seed = settings.random.seed
        self._request_count = 0
        self._discovery_tokens = TokenBucket(DISCOVERY_EXAMPLES_PER_REQUEST, MAX_DISCOVERY_BURST)
        self._top_k = settings.recommendations.top
        self._model_config = settings.get_model_config()

    def prepare_model(self, model: Model) -> PreparedModel:
        """Do the slow part of a model switch. It may run in another thread while requests are served."""
        validate_model_config("the served model", model.header.model_config, self._model_config)
        return PreparedModel(model.version, self.scorer.prepare_model(model.weights))

    def activate_model(self, prepared: PreparedModel) -> None:
        self.model_version = prepared.version
        self.catalog.set_federated_keys(prepared.serving_model.federated_keys)
        self.scorer.load_model(prepared.serving_model)

    def build_recommendations(
        self,
        effects_list: Sequence[Effects],
        prediction_times: Sequence[PredictionTime | None] = (),
        max_example_count: float = math.inf,
    ) -> list[PredictionResult]:
        """Rank the requests of all of `effects_list` in order, and return a result for each. They are not modified.

        Args:
            effects_list: The effects of any partitions. A user must not be erased after a request in an earlier one.
            prediction_times: Empty, or the time to predict for the requests of each of `effects_list`.
            max_example_count: Only this many of the first requests yield training examples.
        """
        # 1. Drop cached data of erased users, who may reappear among the requests.
        for user_key in (hash_id(user_id) for effects in effects_list for user_id in effects.erased_users):
            self.scorer.example_logger.discard_features(user_key)
            if self.accuracy:
                self.accuracy.erase_user(user_key)
        # 2. Complete the training trails with the catalog's categories.
        results = [PredictionResult([], records) for records in self._add_catalog_categories(effects_list)]
        # 3. Rank the requests in batches.
        requests = [request for effects in effects_list for request in effects.requests]
        owners = [index for index, effects in enumerate(effects_list) for _ in effects.requests]
        times = [prediction_times[owner] for owner in owners] if prediction_times else [None] * len(requests)
        new_visits, records = self._find_new_visits(requests), []
        starts = {*range(0, len(requests), MAX_BATCH_SIZE), *(new_visits if self.isolates_new_pois else ())}
        for start, stop in pairwise(sorted({*starts, len(requests)})):
            batch_visits = {index - start: visit for index, visit in new_visits.items() if start <= index < stop}
            batch = requests[start:stop], times[start:stop], batch_visits, max_example_count - start
            batch_records, examples = self._process_batch(*batch)
            records += batch_records
            for index, example in examples:
                results[owners[start + index]].training_records.append(example)
        for owner, request, record in zip(owners, requests, records, strict=True):
            results[owner].records.append((request.user.encode(), record))
        return results

    def format_recommendation(
        self, user_id: str, latest_visit: LatestVisit | None, result: RankingResult, times: TimePrediction
    ) -> Recommendation:
        scale = SCORE_SCALE
        return Recommendation(
            user=user_id,
            after=latest_visit.id if latest_visit else None,
            time=latest_visit.time if latest_visit else None,
            model=self.model_version,
            pois=[ScoredPoi(poi, int(score * scale) / scale) for poi, score in result.pois],
            poi_categories=[ScoredCategory(name, int(score * scale) / scale) for name, score in result.poi_categories],
            app_categories=[ScoredCategory(name, int(score * scale) / scale) for name, score in result.app_categories],
            next_visit_in=DurationQuantiles(*times.next_visit) if times.next_visit else None,
            departure_in=DurationQuantiles(*times.departure) if times.departure else None,
        )

    def is_visible(self, poi_key: int, user: UserState | None) -> bool:
        """Return whether `user`, or any user if it is None, may be shown the POI `poi_key`."""
        visited_keys = get_visited_keys(user or UserState())
        return select_visible_rows(self.catalog.arrays, np.array([poi_key], np.int64), visited_keys)[0] >= 0

    def is_outdated(self, encoded_recommendation: bytes, user: UserState | None) -> bool:
        """Return whether a stored recommendation lists a merged POI, or anything that `user` may no longer see."""
        recommendation = decode_recommendation(encoded_recommendation)
        catalog, user = self.catalog, user or UserState()
        keys = np.array([hash_id(scored.poi) for scored in recommendation.pois], np.int64)
        rows = select_visible_rows(catalog.arrays, keys, get_visited_keys(user))
        own_app_keys = decode_visits(user.history)["apps"]
        return (
            bool(((rows < 0) | (catalog.arrays.keys[rows] != keys)).any())
            or any(
                not catalog.poi_vocabulary.is_public_name(scored.category)
                and scored.category not in user.poi_category_names
                for scored in recommendation.poi_categories
            )
            or any(
                not catalog.app_vocabulary.is_public_name(scored.category)
                and hash_category(scored.category) not in own_app_keys
                for scored in recommendation.app_categories
            )
        )

    def _process_batch(
        self,
        requests: Sequence[PredictionRequest],
        prediction_times: Sequence[PredictionTime | None],
        new_visits: dict[int, Visit],
        max_example_count: float,
    ) -> tuple[list[bytes], list[tuple[int, TrainingRecord]]]:
        """Return the JSON for each request, and each example after the index of its request."""
        histories = [request.history for request in requests]
        queries = QueryBatch(
            user_keys=[hash_id(request.user) for request in requests],
            histories=histories,
            joined=join_histories(histories, [request.stay_ends for request in requests]),
            prediction_times=prediction_times,
            own_categories=[request.own_categories for request in requests],
            new_only=self.new_only,
            visited_keys=[request.visited_keys for request in requests] if self.new_only else (),
        )
        is_outcome = [bool(request.previous_history) and len(request.history) > _VISIT_BYTES for request in requests]
        fallback_indices = self._sample_indices(is_outcome, _FALLBACK_SAMPLE_INTERVAL, _MAX_FALLBACK_SAMPLE_COUNT)
        # 1. Take the features from before each visit, and only then add the visit's POI to the catalog.
        builder, last_indices = ExampleBuilder(self.scorer, queries, self.accuracy, self._seed), dict[int, int]()
        for index, user_key in enumerate(queries.user_keys):
            if is_outcome[index] and (index < max_example_count or index in fallback_indices):
                builder.capture_features(index, last_indices.get(user_key), is_example=index < max_example_count)
                if index < max_example_count and self._take_discovery_token(histories[index]):
                    builder.add_discovery_example(index)
            if index in new_visits:
                self._register_visit(new_visits[index])
            last_indices[user_key] = index
        # 2. Rank, which replaces the cached features.
        ranked = self.scorer.rank_batch(queries, self._top_k)
        times = self.scorer.model.time_model.predict_batch(queries.joined)
        header_fields = [(request.user, request.latest_visit.id, request.latest_visit.time) for request in requests]
        records = self._encoder.encode_records(header_fields, self.model_version, ranked.rankings, times)
        # 3. Evaluate and log each visit against the previous prediction.
        examples = builder.build_examples(ranked.served)
        builder.record_fallback_outcomes(fallback_indices)
        if self.accuracy:
            self._track_accuracy(self.accuracy, queries, is_outcome, ranked)
            for index in self._sample_indices(is_outcome, _TIME_SAMPLE_INTERVAL, _MAX_TIME_SAMPLE_COUNT):
                self._track_time_accuracy(self.accuracy, requests[index])
        self._request_count += len(requests)
        return records, examples

    def _take_discovery_token(self, history: bytes) -> bool:
        """Return whether the last visit of `history` becomes an example for the discovery ranker."""
        is_discovery = self.scorer.example_logger.is_discovery(history)
        return is_discovery and self._discovery_tokens.take_tokens(1, now=self._request_count) > 0

    def _sample_indices(self, is_outcome: Sequence[bool], interval: int, max_count: int) -> list[int]:
        indices = range(-(self._request_count + 1) % interval, len(is_outcome), interval)[:max_count]
        return [index for index in indices if is_outcome[index]]

    def _track_accuracy(
        self, accuracy: LiveAccuracy, queries: QueryBatch, is_outcome: Sequence[bool], ranked: RankedBatch
    ) -> None:
        ranks = compute_frequency_ranks(ranked.features.visits, ranked.features.visit_starts).tolist()
        baseline_ranks = [rank if is_scored else None for rank, is_scored in zip(ranks, is_outcome, strict=True)]
        rows, scores = ranked.rankings.labels[POIS], ranked.rankings.scores[POIS]
        top_keys = self.catalog.arrays.keys.take(rows) * (rows >= 0)
        accuracy.record_batch(queries, baseline_ranks, top_keys, scores, self.model_version)

    def _track_time_accuracy(self, accuracy: LiveAccuracy, request: PredictionRequest) -> None:
        """Score the times that the model predicts on arrival at the visit before the latest."""
        history, stay_ends = request.history, request.stay_ends
        ends_on_arrival = stay_ends and stay_ends[: -2 * STAY_END.size] + STAY_END.pack(0)
        times = self.scorer.model.time_model.predict_times(history[:-_VISIT_BYTES], ends_on_arrival)
        accuracy.record_time_scores(score_times(times, history, stay_ends))

    def _add_catalog_categories(self, effects_list: Sequence[Effects]) -> list[list[TrainingRecord]]:
        """Return the training records, with copies of the trails that have the categories used in serving."""
        record_lists = [list(effects.training_records) for effects in effects_list]
        trails = [
            (records, index, record)
            for records in record_lists
            for index, record in enumerate(records)
            if isinstance(record, TrainingTrail)
        ]
        if trails:
            histories = [trail.history[: _MAX_CATEGORIZED_VISITS * _VISIT_BYTES] for _, _, trail in trails]
            shared = self.catalog.get_shared_categories(decode_visits(b"".join(histories))["poi"])
            bounds = pairwise(accumulate((len(history) // _VISIT_BYTES for history in histories), initial=0))
            for (records, index, trail), (start, stop) in zip(trails, bounds, strict=True):
                pairs = zip(shared[start:stop], trail.poi_categories, strict=False)
                categories = [names[:CATEGORY_SLOTS] or own_names for names, own_names in pairs]
                categories += trail.poi_categories[stop - start :]
                records[index] = msgspec.structs.replace(trail, poi_categories=categories)
        return record_lists

    def _find_new_visits(self, requests: Sequence[PredictionRequest]) -> dict[int, Visit]:
        """Return the first visit to each POI that the catalog lacks, by the index of its request."""
        visits = [(index, request.visit) for index, request in enumerate(requests) if request.visit]
        if not visits:
            return {}
        rows = find_poi_rows(self.catalog.arrays, np.array([hash_id(visit.poi) for _, visit in visits]))
        return dict({visits[i][1].poi: visits[i] for i in reversed((rows < 0).nonzero()[0].tolist())}.values())

    def _register_visit(self, visit: Visit) -> None:
        """Add a new POI to the catalog now: its state row replaces these statistics one checkpoint later."""
        if (poi_key := hash_id(visit.poi)) not in self.catalog:
            statistics = PoiStatistics(
                visit.poi, visitor_count=1, category_votes=dict.fromkeys(visit.poi_categories, 1)
            )
            if visit.lat is not None and visit.lon is not None:
                statistics.position_votes[visit.lat, visit.lon] = 1
            statistics.add_visit(max(visit.timestamp_ms // 1000, 0), visit.utc_offset_seconds)
            self.catalog.set_statistics(get_partition_index(visit.user, self._partition_count), poi_key, statistics)


def get_stay_end(stay_ends: bytes) -> int:
    """Return the UTC end of the latest stay, or 0 if it is unknown."""
    return STAY_END.unpack_from(stay_ends, -STAY_END.size)[0] if stay_ends else 0


def get_visited_keys(user: UserState) -> np.ndarray:
    """Return the keys of all POIs that `user`, a result of `Partition.get_user`, has visited. Keys may repeat."""
    return np.append(np.fromiter(user.votes, np.int64), decode_visits(user.history)["poi"])
