"""The streaming LocationTrails learner of one shard."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from trailcast.errors import check_format_version
from trailcast.learners.core.visit_records import VISIT_DTYPE, TrainingTrail, decode_visits
from trailcast.learners.core.weights import Weights
from trailcast.learners.location_trails.corpus import Corpus, Trails
from trailcast.learners.location_trails.skipgram import SkipGram
from trailcast.learners.settings import EmbeddingSettings

CHECKPOINT_FORMAT_VERSION = 1
MAX_REPLAY_FRACTION = 1.0
"""The maximum number of replayed trails in a round, as a fraction of the buffered trails."""
MAX_ROUND_POI_COUNT = 3500
MAX_ROUND_POIS_PER_VISIT = 3
"""A round trains at most the larger of these two numbers of distinct POIs, which bounds the size of its update."""
STREAMING_RATE_FACTOR = 0.5
"""A stream has no final epoch to decay toward, so it uses this fraction of the rate, the mean of a run on a file."""

# The last element of the seed of each random generator, which makes the two independent.
_TRAINING_RNG_ID = 0
_SELECTION_RNG_ID = 1


class LocationTrails:
    """Holds the data that never leaves a shard: user vectors and recent trails. POI rows exist only in the model."""

    def __init__(self, settings: EmbeddingSettings, seed: int, shard_index: int) -> None:
        self.settings = settings
        self.seed = seed
        self.shard_index = shard_index
        self._model = Weights()
        self._user_vectors: OrderedDict[int, np.ndarray] = OrderedDict()  # Least recently used first.
        self._trail_batches = [Trails.create_empty()]  # Oldest first.
        self._untrained_count = 0  # The untrained trails are a suffix of the buffer.
        self._step_budget = 0  # Replay steps that were deferred to later rounds.
        self._round_count = 0

    def add_trails(self, trails: list[TrainingTrail]) -> None:
        """Buffer the non-empty `trails` for the next round."""
        if trails := [trail for trail in trails if trail.history]:
            batch = Trails(
                users=np.array([trail.user for trail in trails], np.int64),
                weekends=np.array([trail.weekend for trail in trails], bool),
                lengths=np.array([len(trail.history) // VISIT_DTYPE.itemsize for trail in trails], np.int64),
                pois=decode_visits(b"".join(trail.history for trail in trails))["poi"].copy(),
            )
            self._trail_batches.append(batch)
            self._untrained_count += len(trails)

    def train_round(self) -> Weights:
        """Train from the loaded model on new and replayed trails, and return the update to the POI and week rows."""
        if not self._untrained_count:
            return Weights()
        trails = self._consolidate_trails()
        selected_trails = trails.select_trails(self._sample_trail_indices(trails))
        update = self.train_epochs(selected_trails, [self.settings.embedding_rate * STREAMING_RATE_FACTOR])
        self._untrained_count = 0
        self._evict_excess()
        return update

    def train_epochs(self, trails: Trails, learning_rates: Iterable[float], thread_count: int = 1) -> Weights:
        """Train from the loaded model for one epoch over `trails` at each learning rate, and return the update."""
        rng = self._create_rng(_TRAINING_RNG_ID)
        skipgram = self._build_skipgram(trails, thread_count, rng)
        user_keys = skipgram.user_keys.tolist()
        for user_key, rows in zip(user_keys, skipgram.user_rows, strict=True):
            if user_key in self._user_vectors:
                rows[:] = self._user_vectors.pop(user_key)
        skipgram.train_epochs(learning_rates, rng)
        self._user_vectors.update(zip(user_keys, map(np.copy, skipgram.user_rows), strict=True))
        self._round_count += 1
        return skipgram.compute_update()

    def load_model(self, model: Weights) -> None:
        """Start subsequent rounds from `model`."""
        self._model = model

    def erase_user(self, user_key: int) -> None:
        """Delete the vectors and buffered trails of `user_key`."""
        self._user_vectors.pop(user_key, None)
        trails = self._consolidate_trails()
        if (is_erased := trails.users == user_key).any():
            self._untrained_count -= int(is_erased[len(trails) - self._untrained_count :].sum())
            self._trail_batches = [trails.select_trails(np.flatnonzero(~is_erased))]

    def replace_poi(self, poi_key: int, new_key: int) -> None:
        """Replace `poi_key` by `new_key` in the buffered trails."""
        trails = self._consolidate_trails()
        self._trail_batches = [replace(trails, pois=np.where(trails.pois == poi_key, new_key, trails.pois))]

    def export_state(self) -> dict[str, np.ndarray]:
        """Return the checkpoint arrays: all that a restart needs except the model. User vectors become float16."""
        trails = self._consolidate_trails()
        user_vectors = np.array(list(self._user_vectors.values()), np.float16)
        return {
            "format": np.array([CHECKPOINT_FORMAT_VERSION]),
            "progress": np.array([self._untrained_count, self._step_budget, self._round_count]),
            "user_keys": np.array(list(self._user_vectors), np.int64),
            "user_vectors": user_vectors.reshape(-1, 2, self.settings.dimension),
            "trail_users": trails.users,
            "trail_weekends": trails.weekends,
            "trail_lengths": trails.lengths,
            "trail_pois": trails.pois,
        }

    def restore_state(self, state: dict[str, np.ndarray]) -> None:
        """Replace the learner's state with the result of `export_state`."""
        check_format_version("the LocationTrails checkpoint", int(state["format"][0]), CHECKPOINT_FORMAT_VERSION)
        self._untrained_count, self._step_budget, self._round_count = state["progress"].tolist()
        user_vectors = (rows.astype(np.float32) for rows in state["user_vectors"])
        self._user_vectors = OrderedDict(zip(state["user_keys"].tolist(), user_vectors, strict=True))
        trails = Trails(
            users=state["trail_users"],
            weekends=state["trail_weekends"],
            lengths=state["trail_lengths"],
            pois=state["trail_pois"],
        )
        self._trail_batches = [trails]

    def _build_skipgram(self, trails: Trails, thread_count: int, rng: np.random.Generator) -> SkipGram:
        """Return the skip-gram of one round. Subclasses may draw from `rng`."""
        return SkipGram(Corpus(trails, self.settings.trail_form), self._model, self.settings, self.seed, thread_count)

    def _create_rng(self, rng_id: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.shard_index, self._round_count, rng_id])

    def _consolidate_trails(self) -> Trails:
        """Concatenate the buffered batches into one, and return it."""
        if len(self._trail_batches) > 1:
            self._trail_batches = [Trails.concatenate_batches(self._trail_batches)]
        return self._trail_batches[0]

    def _sample_trail_indices(self, trails: Trails) -> np.ndarray:
        """Return a round's shuffled trail indices: each new trail, plus replayed trails biased toward recent ones.

        Each new trail adds `epochs - 1` replay steps to the budget. Shards that repeat a few trails many times between
        two merges never converge on one embedding space, so steps are deferred until enough trails are buffered.
        Trails beyond the limit on distinct POIs are replaced by repetitions of the others.
        """
        rng, trail_count = self._create_rng(_SELECTION_RNG_ID), len(trails)
        added_steps = self._untrained_count * (self.settings.epochs - 1)
        replay_count = min(self._step_budget + added_steps, int(MAX_REPLAY_FRACTION * trail_count), 2 * added_steps)
        self._step_budget = min(self._step_budget + added_steps - replay_count, self.settings.epochs * trail_count)
        replay_ages = (trail_count * rng.random(replay_count) ** 2).astype(np.int64)
        indices = trail_count - 1 - np.concatenate([np.arange(self._untrained_count), replay_ages])
        new_visit_count = int(trails.lengths[trail_count - self._untrained_count :].sum())
        max_poi_count = max(MAX_ROUND_POI_COUNT, MAX_ROUND_POIS_PER_VISIT * new_visit_count)
        retained_indices = indices[_mask_trails_of_first_pois(trails.select_trails(indices), max_poi_count)]
        return rng.permutation(np.resize(retained_indices, len(indices)))

    def _evict_excess(self) -> None:
        """Enforce the `trail_buffer` and `trail_users` limits."""
        trails = self._consolidate_trails()
        evicted_count = int(np.searchsorted(trails.starts, len(trails.pois) - self.settings.trail_buffer))
        self._trail_batches = [trails.select_last(len(trails) - evicted_count)]
        while len(self._user_vectors) > self.settings.trail_users:
            self._user_vectors.popitem(last=False)


def _mask_trails_of_first_pois(trails: Trails, poi_count: int) -> np.ndarray:
    """Return whether each of the non-empty `trails` has only POIs that are among the first `poi_count` to occur."""
    _, first_indices, poi_indices = np.unique(trails.pois, return_index=True, return_inverse=True)
    max_first_index = np.sort(first_indices)[:poi_count][-1]
    return np.maximum.reduceat(first_indices[poi_indices], trails.starts[:-1]) <= max_first_index
