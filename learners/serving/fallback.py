"""Falls back to the prior ranker while the trained ranking network performs worse on recent visits.

Shards evaluate a model on examples like its training data. During a backfill, recommendations are made for visits
months later than those examples, so that evaluation is not sufficient.
"""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from trailcast.learners.ranking.features import CONTEXT_COUNT, FEATURE_COUNT
from trailcast.learners.ranking.listwise_network import apply_network_to_lists
from trailcast.learners.ranking.network import RankingNetwork
from trailcast.learners.serving.example_logger import ServedFeatures

OUTCOME_WINDOW_SIZE = 256
RECIPROCAL_RANK_TOLERANCE = 5.0
"""The deficit against the prior ranker, in reciprocal rank summed over the window, that is attributed to noise."""


class _Outcome(NamedTuple):
    codes: bytes
    context: bytes
    target_index: int


def _compute_reciprocal_ranks(network: RankingNetwork, outcomes: Sequence[_Outcome]) -> np.ndarray:
    codes, contexts, target_indices = zip(*outcomes, strict=True)
    starts = np.array([0, *accumulate(map(len, codes))]) // FEATURE_COUNT
    scores = apply_network_to_lists(
        network,
        np.frombuffer(bytearray().join(codes), np.uint8).reshape(-1, FEATURE_COUNT),
        starts,
        np.frombuffer(bytearray().join(contexts), np.uint8).reshape(-1, CONTEXT_COUNT),
    )
    is_as_high = scores >= scores[starts[:-1] + target_indices].repeat(starts[1:] - starts[:-1])
    is_as_high[starts[1:] - 1] = False  # The entry for all other POIs has no rank.
    return 1 / np.maximum(np.add.reduceat(is_as_high, starts[:-1]), 1)


class FallbackSelector:
    """Selects the trained or the prior network. It keeps recent visits' features, without user ids or POI ids."""

    def __init__(self, prior_network: RankingNetwork) -> None:
        self._prior_network = self._trained_network = prior_network
        self._outcomes: deque[_Outcome] = deque(maxlen=OUTCOME_WINDOW_SIZE)
        self._prior_scores: deque[float] = deque(maxlen=OUTCOME_WINDOW_SIZE)
        self._trained_scores: deque[float] = deque(maxlen=OUTCOME_WINDOW_SIZE)
        self.is_fallback_active = False

    @property
    def active_network(self) -> RankingNetwork:
        """The network to rank with."""
        return self._prior_network if self.is_fallback_active else self._trained_network

    def load_network(self, network: RankingNetwork) -> None:
        """Replace the trained network, and evaluate `network` on the recorded outcomes."""
        self._trained_network = network
        if self._outcomes:
            self._trained_scores.clear()
            self._score_trained_network(self._outcomes)

    def record_outcomes(self, served: Sequence[ServedFeatures], poi_keys: Sequence[int]) -> None:
        """Record the reciprocal rank of each visited POI that was a candidate, under the trained and prior rankers."""
        outcomes = [
            _Outcome(codes, context, keys.index(poi_key))
            for (_, encoded_keys, codes, context), poi_key in zip(served, poi_keys, strict=True)
            if poi_key in (keys := memoryview(encoded_keys).cast("q")[:-1].tolist())
        ]
        if outcomes:
            self._outcomes += outcomes
            self._prior_scores += _compute_reciprocal_ranks(self._prior_network, outcomes).tolist()
            self._score_trained_network(outcomes)

    def _score_trained_network(self, outcomes: Sequence[_Outcome]) -> None:
        self._trained_scores += _compute_reciprocal_ranks(self._trained_network, outcomes).tolist()
        self.is_fallback_active = sum(self._trained_scores) - sum(self._prior_scores) < -RECIPROCAL_RANK_TOLERANCE
