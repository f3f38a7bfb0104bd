"""Cross-shard negative sampling. Only `trailcast embed --shards` uses it; the streaming service does not.

In central training, every user is a negative for every POI. A shard holds only its own users' vectors, so it also loads
a sample of remote POIs, which other shards train on, and applies its users to them as negatives. No user vector leaves
its shard.
"""

import numpy as np

from trailcast.learners.core.keys import find_sorted_keys
from trailcast.learners.core.weights import Weights
from trailcast.learners.kernels.simd import load_row, store_row, sum_elements
from trailcast.learners.location_trails.corpus import NO_KEYS, NOISE_EXPONENT, Corpus, Trails, sample_systematic
from trailcast.learners.location_trails.kernel import (
    MAX_LOGIT,
    MAX_LOGIT_CHANGE,
    approximate_sigmoid,
    compile_training_kernel,
)
from trailcast.learners.location_trails.learner import LocationTrails
from trailcast.learners.location_trails.skipgram import SkipGram
from trailcast.learners.location_trails.tables import POI_CONTEXTS
from trailcast.learners.settings import EmbeddingSettings

MAX_REMOTE_POIS_PER_VISIT = 2


class CrossShardLocationTrails(LocationTrails):
    """A learner that approximates central training as one of `shard_count` shards."""

    def __init__(self, settings: EmbeddingSettings, seed: int, shard_index: int, shard_count: int) -> None:
        super().__init__(settings, seed, shard_index)
        self._shard_count = shard_count
        self._active_poi_keys = NO_KEYS  # The POIs that any shard trained on to produce the loaded model.

    def load_model(self, model: Weights) -> None:
        if len(trained_keys := _find_trained_pois(self._model, model)):
            self._active_poi_keys = trained_keys
        super().load_model(model)

    def _build_skipgram(self, trails: Trails, thread_count: int, rng: np.random.Generator) -> SkipGram:
        remote_count = min(len(self._active_poi_keys), MAX_REMOTE_POIS_PER_VISIT * len(trails.pois))
        remote_keys = rng.choice(self._active_poi_keys, remote_count, replace=False)
        corpus = _ShardCorpus(trails, self.settings.trail_form, remote_keys, self._shard_count)
        if not remote_count:
            return SkipGram(corpus, self._model, self.settings, self.seed, thread_count)
        return _CrossShardSkipGram(corpus, self._model, self.settings, self.seed, thread_count)


class _ShardCorpus(Corpus):
    """A corpus whose sampling distributions estimate those of all shards together.

    A shard has all visits of its users, but only its fraction of the week tokens. Users, and the POIs that they
    frequent, are therefore `shard_count` times rarer globally than locally.
    """

    def __init__(self, trails: Trails, trail_form: str, remote_keys: np.ndarray, shard_count: int) -> None:
        super().__init__(trails, trail_form, extra_poi_keys=remote_keys)
        self.shard_count = shard_count
        self.remote_rows, _ = find_sorted_keys(self.poi_keys, remote_keys)

    def _compute_threshold_ratios(self, threshold_count: float) -> np.ndarray:
        ratios = super()._compute_threshold_ratios(threshold_count * self.shard_count)
        ratios[self.week_rows] /= self.shard_count
        return ratios

    def _compute_noise_weights(self) -> np.ndarray:
        weights = super()._compute_noise_weights()
        weights[self.week_rows] *= self.shard_count ** (NOISE_EXPONENT - 1)
        return weights


class _CrossShardSkipGram(SkipGram):
    """A skip-gram that applies users as negatives in a separate pass, which includes the remote POIs."""

    _corpus: _ShardCorpus

    def __init__(
        self, corpus: _ShardCorpus, model: Weights, settings: EmbeddingSettings, seed: int, thread_count: int
    ) -> None:
        super().__init__(corpus, model, settings, seed, thread_count)
        self._noise_distribution, self._user_noise = np.split(self._noise_distribution, [corpus.first_user_row])
        self._user_noise_fraction = float(self._user_noise.sum())
        self._negative_weight = 1 - self._user_noise_fraction

    def _finish_interval(self, learning_rate_sum: float, rng: np.random.Generator) -> None:
        if not self._user_noise_fraction:  # The trail form has no user tokens.
            return
        corpus = self._corpus
        center_weights = corpus.token_counts * self._keep_probabilities
        poi_weights = center_weights[: len(corpus.poi_keys)]  # A view: the next lines modify `center_weights`.
        remote_weight = poi_weights.sum() * (1 - 1 / corpus.shard_count)
        poi_weights /= corpus.shard_count
        poi_weights[corpus.remote_rows] += remote_weight / len(corpus.remote_rows)

        sample_count = len(corpus.tokens) * 2
        user_rows = sample_systematic(self._user_noise, sample_count, rng) + np.uint32(corpus.first_user_row)
        center_rows = sample_systematic(center_weights, sample_count, rng)
        learning_rate = float(learning_rate_sum * self._settings.negatives * self._user_noise_fraction / sample_count)
        apply_negative_updates(self._inputs, self._outputs, center_rows, user_rows, learning_rate)


@compile_training_kernel
def apply_negative_updates(
    inputs: np.ndarray, outputs: np.ndarray, center_rows: np.ndarray, negative_rows: np.ndarray, learning_rate: float
) -> None:
    """Apply only the negative term of Eq. 3 to each pair `(center_rows[i], negative_rows[i])`."""
    for index in range(len(center_rows)):
        center, negative = load_row(inputs, center_rows[index]), load_row(outputs, negative_rows[index])
        limit = MAX_LOGIT_CHANGE / (sum_elements(center * center + negative * negative) + MAX_LOGIT_CHANGE)
        logit = max(min(sum_elements(center * negative), MAX_LOGIT), -MAX_LOGIT)
        step_size = min(learning_rate * approximate_sigmoid(logit), limit)
        store_row(inputs, center_rows[index], center - negative * step_size)
        store_row(outputs, negative_rows[index], negative - center * step_size)


def _find_trained_pois(previous_model: Weights, model: Weights) -> np.ndarray:
    """Return the keys of the POIs whose context vector differs between the two models.

    Training as a remote POI leaves the context vector unchanged, so a POI that is no longer visited is excluded.
    """
    previous, current = previous_model.tables.get(POI_CONTEXTS), model.tables.get(POI_CONTEXTS)
    if current is None:
        return NO_KEYS
    if previous is None or not len(previous.keys):
        return current.keys
    indices, is_present = find_sorted_keys(previous.keys, current.keys)
    return current.keys[~is_present | (previous.values[indices, 0] != current.values[:, 0])]
