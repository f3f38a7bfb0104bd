"""Turns a batch of prediction requests into training examples, and into samples that evaluate the served model."""

from collections.abc import Sequence

from trailcast.learners.core.visit_records import VISIT_DTYPE
from trailcast.learners.discovery.network import DISCOVERY_LAYOUT
from trailcast.learners.serving.example_logger import ServedFeatures
from trailcast.learners.serving.query import QueryBatch
from trailcast.learners.serving.scorer import Scorer
from trailcast.learners.timing.examples import build_timing_examples
from trailcast.stream.evaluation.live_accuracy import LiveAccuracy
from trailcast.stream.schema.training_records import NetworkExample, RankingExample, TrainingRecord

_VISIT_BYTES = VISIT_DTYPE.itemsize


class ExampleBuilder:
    """Collects the examples of one batch. The outcome of each is the last visit of a query's history.

    Call `capture_features` for each such query before its visit reaches the catalog, and before `queries` is ranked,
    which replaces the cached features. Then call `build_examples`.
    """

    def __init__(self, scorer: Scorer, queries: QueryBatch, accuracy: LiveAccuracy | None, seed: int) -> None:
        self._scorer, self._queries, self._accuracy, self._seed = scorer, queries, accuracy, seed
        self._served_by_index: dict[int, ServedFeatures] = {}
        self._earlier_indices: dict[int, int] = {}
        self._example_indices: list[int] = []
        self._examples: list[tuple[int, TrainingRecord]] = []

    def capture_features(self, index: int, earlier_index: int | None, is_example: bool) -> None:
        """Take the features that were served before the last visit of the query `index`.

        `earlier_index` is the same user's previous query in this batch, if there is one. Unless `is_example` is set,
        the features serve only `record_fallback_outcomes`, and are not recomputed.
        """
        logger, queries = self._scorer.example_logger, self._queries
        user_key, history_before = queries.user_keys[index], queries.histories[index][:-_VISIT_BYTES]
        if earlier_index is not None and history_before.endswith(queries.histories[earlier_index][-_VISIT_BYTES:]):
            self._earlier_indices[index] = earlier_index
        elif served := (logger.find_features if is_example else logger.get_features)(user_key, history_before):
            self._served_by_index[index] = served
        if is_example:
            self._example_indices.append(index)

    def add_discovery_example(self, index: int) -> None:
        """Log the last visit of the query `index`, which satisfies `is_discovery`, before it reaches the catalog."""
        scorer, queries = self._scorer, self._queries
        history, user_key = queries.histories[index], queries.user_keys[index]
        if outcome := scorer.example_logger.build_discovery_outcome(history, queries.get_stay_end(index, lag=1)):
            seconds = int(queries.joined.records["seconds"][queries.joined.stops[index] - 1])
            example = outcome.build_example(seed=user_key ^ seconds ^ self._seed)
            self._examples.append((index, NetworkExample(user_key, DISCOVERY_LAYOUT.prefix, example)))
            if self._accuracy:
                self._accuracy.record_discovery_ranks(*outcome.compute_ranks(scorer.catalog.arrays, scorer.model))

    def build_examples(self, served: Sequence[ServedFeatures]) -> list[tuple[int, TrainingRecord]]:
        """Return each example after the index of its query. `served` holds the features of the ranked batch."""
        self._served_by_index |= {index: served[earlier] for index, earlier in self._earlier_indices.items()}
        if not (indices := self._example_indices):
            return []
        histories = self._queries.joined.select_histories(indices)
        user_keys, features = [self._queries.user_keys[i] for i in indices], [self._served_by_index[i] for i in indices]
        ranking_examples = self._scorer.example_logger.build_examples(user_keys, histories, features)
        self._examples += [
            (index, RankingExample(user_key, example))
            for index, user_key, example in zip(indices, user_keys, ranking_examples, strict=True)
            if example
        ]
        self._examples += [
            (indices[position], NetworkExample(user_keys[position], network, example))
            for position, network, example in build_timing_examples(histories)
        ]
        return self._examples

    def record_fallback_outcomes(self, indices: Sequence[int]) -> None:
        """Pass the queries `indices` to the fallback selector. Call it after `build_examples`."""
        if indices := [index for index in indices if index in self._served_by_index]:
            poi_keys = self._queries.joined.select_histories(indices).get_last_visits()["poi"].tolist()
            self._scorer.fallback_selector.record_outcomes([self._served_by_index[i] for i in indices], poi_keys)
