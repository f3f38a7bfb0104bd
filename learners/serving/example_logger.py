"""Joins the features that were served for a user with that user's next visit, to form a training example."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from trailcast.learners.catalog.arrays import find_poi_row
from trailcast.learners.core.visit_records import VISIT_DTYPE, HistoryBatch, decode_visits, join_histories
from trailcast.learners.ranking.example_batch import complete_samples
from trailcast.learners.ranking.examples import RANKING_EXAMPLES
from trailcast.learners.ranking.features import CONTEXT_COUNT, FEATURE_COUNT
from trailcast.learners.serving.discovery import DiscoveryCandidates, DiscoveryOutcome
from trailcast.learners.serving.feature_extractor import FeatureBatch, FeatureExtractor
from trailcast.learners.serving.query import ANONYMOUS_USER, Query

MAX_CACHED_USER_COUNT = 8192
_VISIT_BYTES, _KEY_BYTES = VISIT_DTYPE.itemsize, VISIT_DTYPE["poi"].itemsize

ServedFeatures = tuple[bytes, bytes, bytes, bytes]
"""The last visit record of a history, and the bytes of its candidates' POI keys, codes and context.

The keys and the codes end with an entry for all other POIs, whose key is arbitrary.
"""


class ExampleLogger:
    """Caches the latest served features of up to `MAX_CACHED_USER_COUNT` users, and builds examples from them."""

    def __init__(self, extractor: FeatureExtractor, seed: int) -> None:
        self._extractor, self._seed = extractor, seed
        # Replacing a user's entry keeps its eviction order, unlike in cachetools.FIFOCache. The order determines
        # which examples are built from recomputed features.
        self._features_by_user: OrderedDict[int, ServedFeatures] = OrderedDict()

    def copy_features(self, histories: Sequence[bytes], batch: FeatureBatch) -> list[ServedFeatures]:
        """Return the features of each of `histories` in `batch`, which must not have time or stay features yet."""
        keys, contexts = self._extractor.catalog.arrays.keys.take(batch.rows).tobytes(), batch.contexts.tobytes()
        codes = batch.codes.reshape(-1).data
        return [
            (
                history[-_VISIT_BYTES:],
                keys[start * _KEY_BYTES : stop * _KEY_BYTES],
                codes[start * FEATURE_COUNT : stop * FEATURE_COUNT].tobytes(),
                contexts[offset : offset + CONTEXT_COUNT],
            )
            for history, (start, stop), offset in zip(
                histories, pairwise(batch.starts.tolist()), range(0, len(contexts), CONTEXT_COUNT), strict=True
            )
        ]

    def get_features(self, user_key: int, history: bytes) -> ServedFeatures | None:
        """Return the cached features of `user_key`, if they were served after the last visit of `history`."""
        served = self._features_by_user.get(user_key)
        return served if served is not None and history.endswith(served[0]) else None

    def find_features(self, user_key: int, history: bytes) -> ServedFeatures:
        """Return the features that were served for `history`, or recompute them if they are not cached.

        Call it before the catalog counts the next visit, so that recomputed features do not include the target.
        """
        if served := self.get_features(user_key, history):
            return served
        return self.copy_features([history], self._extractor.compute_batch(join_histories([history])))[0]

    def store_features(self, user_keys: Sequence[int], served: Sequence[ServedFeatures]) -> None:
        """Cache `served` for `user_keys`, evicting the oldest entries if the cache is full."""
        features_by_user = self._features_by_user
        for user_key, features in zip(user_keys, served, strict=True):
            features_by_user[user_key] = features
        for _ in range(len(features_by_user) - MAX_CACHED_USER_COUNT):
            features_by_user.popitem(last=False)

    def discard_features(self, user_key: int) -> None:
        """Remove the cached features of `user_key`, if there are any."""
        self._features_by_user.pop(user_key, None)

    def build_examples(
        self, user_keys: Sequence[int], histories: HistoryBatch, served: Sequence[ServedFeatures]
    ) -> list[bytes | None]:
        """Return the ranking network's example for the last visit of each history, or None if it had no candidates.

        `served` holds the features from before each of those visits, which is also the prediction time.
        """
        _, keys, encoded_codes, encoded_contexts = zip(*served, strict=True)
        starts = np.array([0, *accumulate(map(len, keys))]) // _KEY_BYTES
        contexts = np.frombuffer(bytearray().join(encoded_contexts), np.uint8).reshape(-1, CONTEXT_COUNT)
        samples, sizes, target_indices = complete_samples(
            self._extractor.catalog.arrays,
            *histories,
            np.frombuffer(b"".join(keys), np.int64),
            starts,
            np.frombuffer(bytearray().join(encoded_codes), np.uint8).reshape(-1, FEATURE_COUNT),
            contexts,
            np.array([(user_key ^ self._seed) & (2**63 - 1) for user_key in user_keys]),
        )
        candidate_counts = (len(encoded) // _KEY_BYTES - 1 for encoded in keys)
        return [
            RANKING_EXAMPLES.encode_example(samples[index, :size], contexts[index], target_index, count)
            if count
            else None
            for index, (size, target_index, count) in enumerate(
                zip(sizes.tolist(), target_indices.tolist(), candidate_counts, strict=True)
            )
        ]

    def is_discovery(self, history: bytes) -> bool:
        """Return whether the last visit of `history` is the first to its POI, and that POI is public."""
        encoded_key = history[-_VISIT_BYTES:][:_KEY_BYTES]
        if history.find(encoded_key) < len(history) - _VISIT_BYTES:
            return False
        arrays = self._extractor.catalog.arrays
        return (row := find_poi_row(arrays, int.from_bytes(encoded_key, "little"))) >= 0 and arrays.pois["public"][row]

    def build_discovery_outcome(self, history: bytes, stay_end: int = 0) -> DiscoveryOutcome | None:
        """Return the discovery ranker's candidates for the last visit of `history`, which satisfies `is_discovery`.

        `stay_end` is the UTC time at which the user left the previous POI, or 0. Call it before the catalog counts
        the visit. The result is None if no earlier POI of `history` is known.
        """
        extractor, (poi_key, utc_seconds, utc_offset_seconds, _) = self._extractor, decode_visits(history)[-1].item()
        query = Query(ANONYMOUS_USER, history[:-_VISIT_BYTES], new_only=True)
        features = extractor.compute_query_batch(query).get_query_features(0)
        if not len(features.visits):
            return None
        extractor.add_request_features(features, (utc_seconds, utc_offset_seconds), stay_end)
        arrays = extractor.catalog.arrays
        candidates = DiscoveryCandidates.from_features(arrays, extractor.model, features, query.visited_keys)
        return DiscoveryOutcome(candidates, find_poi_row(arrays, poi_key))
