"""Prequential accuracy: each recommendation is scored against the user's next visit, before training on that visit."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from river.stats import Mean
from river.utils import Rolling

from trailcast.learners.core.visit_records import VISIT_DTYPE
from trailcast.learners.ranking.frequency_baseline import UNRANKED
from trailcast.learners.serving.query import QueryBatch
from trailcast.learners.timing.evaluation import TimeScore
from trailcast.stream.evaluation.drift import DriftDetector
from trailcast.stream.evaluation.ranking_metrics import CUTOFFS

WINDOW_SIZE = 2000
MAX_TRACKED_USERS = 100_000
# Values of the `ranker` label of `trailcast_accuracy_ratio`.
MODEL_RANKER = "model"
BASELINE_RANKER = "counter"
DISCOVERY_BASELINE_RANKER = "popular"
# Values of the `predictor` label of the time metrics.
_TIME_PREDICTORS = (MODEL_RANKER, "user")
_VISIT_BYTES, _KEY_BYTES = VISIT_DTYPE.itemsize, VISIT_DTYPE["poi"].itemsize

_ServedRanking = tuple[bytes, bytes, float, int]
"""The last visit record of the history, the top POI keys, the sum of their scores, and the model version."""


class LiveAccuracy:
    """Rolling Acc@k of the model and of the visit-frequency baseline, with drift detection.

    It also keeps the latest scores of the time models and of the discovery ranker.

    Attributes:
        scored_count: Total number of scored visits.
        model_versions: The version of the model that made each of the last `WINDOW_SIZE` scored recommendations.
    """

    def __init__(self) -> None:
        self.scored_count = 0
        self.model_versions: deque[int] = deque(maxlen=WINDOW_SIZE)
        self._time_scores: dict[str, list[Any]] = defaultdict(
            lambda: [Rolling(Mean, WINDOW_SIZE) for _ in TimeScore._fields]
        )
        self._discovery_ranks: deque[tuple[float, float]] = deque(maxlen=WINDOW_SIZE)
        self._served_rankings: OrderedDict[int, _ServedRanking] = OrderedDict()
        self._ranks: deque[tuple[int, int]] = deque(maxlen=WINDOW_SIZE)
        self._drift_detector = DriftDetector()

    @property
    def drift_alarm_count(self) -> int:
        return self._drift_detector.alarm_count

    def record_batch(
        self,
        queries: QueryBatch,
        baseline_ranks: Sequence[int | None],
        top_keys: np.ndarray,
        top_scores: np.ndarray,
        model_version: int,
    ) -> None:
        """Score the last visit of each query against the user's previous ranking, and then store the new one, in order.

        A visit is scored only if that ranking was computed directly after the visit before it.

        Args:
            queries: The ranked queries.
            baseline_ranks: The frequency baseline's rank of each last visit, or None if it is not a new visit.
            top_keys: The recommended POI keys of each query, padded with zeros.
            top_scores: Their scores, padded with zeros.
            model_version: The version of the model that ranked them.
        """
        served_rankings, record_outcome = self._served_rankings, self._drift_detector.record_outcome
        top_keys, expected_rates = top_keys[:, : CUTOFFS[-1]], top_scores[:, : CUTOFFS[-1]].sum(axis=1).tolist()
        encoded_keys, row_bytes = top_keys.tobytes(), top_keys.shape[1] * _KEY_BYTES
        offsets, times = range(0, len(encoded_keys), row_bytes), queries.joined.get_last_visits()["seconds"].tolist()
        for user_key, history, baseline_rank, offset, expected_rate, seconds in zip(
            queries.user_keys, queries.histories, baseline_ranks, offsets, expected_rates, times, strict=True
        ):
            visit, served = history[-_VISIT_BYTES:], served_rankings.pop(user_key, None)
            served_rankings[user_key] = visit, encoded_keys[offset : offset + row_bytes], expected_rate, model_version
            if served and baseline_rank and history.endswith(served[0], 0, -_VISIT_BYTES):
                rank = served[1].find(visit[:_KEY_BYTES]) // _KEY_BYTES + 1
                self._ranks.append((rank or UNRANKED, baseline_rank))
                self.model_versions.append(served[3])
                self.scored_count += 1
                record_outcome(rank > 0, served[2], seconds)
        for _ in range(len(served_rankings) - MAX_TRACKED_USERS):
            served_rankings.popitem(last=False)

    def record_time_scores(self, scores: dict[str, TimeScore]) -> None:
        """Record the result of `score_times`."""
        for target, score in scores.items():
            for mean, value in zip(self._time_scores[target], score, strict=True):
                mean.update(value)

    def record_discovery_ranks(self, model_rank: float, baseline_rank: float) -> None:
        """Record the ranks of a first visit's POI among the unvisited candidates."""
        self._discovery_ranks.append((model_rank, baseline_rank))

    def compute_time_metrics(self) -> dict[tuple[str, str], tuple[float, float]]:
        """Return the mean loss and coverage by target and predictor, for the targets that have been scored."""
        metrics = {}
        for target, rolling_means in self._time_scores.items():
            means = [mean.get() for mean in rolling_means]
            for predictor, loss, coverage in zip(_TIME_PREDICTORS, means[::2], means[1::2], strict=True):
                metrics[target, predictor] = loss, coverage
        return metrics

    def compute_accuracy(self) -> dict[tuple[str, int], float]:
        """Return Acc@k of the last `WINDOW_SIZE` scored visits by ranker and k, or nothing before the first."""
        return _compute_hit_rates((MODEL_RANKER, BASELINE_RANKER), self._ranks)

    def compute_discovery_accuracy(self) -> dict[tuple[str, int], float]:
        """Return Acc@k on first visits to public POIs by ranker and k, or nothing before the first such visit."""
        return _compute_hit_rates((MODEL_RANKER, DISCOVERY_BASELINE_RANKER), self._discovery_ranks)

    def erase_user(self, user_key: int) -> None:
        self._served_rankings.pop(user_key, None)


def _compute_hit_rates(rankers: tuple[str, str], ranks: Sequence[tuple[float, float]]) -> dict[tuple[str, int], float]:
    columns = zip(rankers, np.array(ranks).T, strict=False)
    return {(ranker, k): float(np.mean(column <= k)) for ranker, column in columns for k in CUTOFFS}
