"""Offline LocationTrails training on a complete set of visits, either centrally or in shards."""

from collections.abc import Callable, Iterator

import numpy as np

from trailcast.fed_agg.merge import merge_updates
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.local_time import SECONDS_PER_DAY, is_weekend
from trailcast.learners.core.weights import Weights
from trailcast.learners.location_trails.corpus import Trails
from trailcast.learners.location_trails.cross_shard_sampling import CrossShardLocationTrails
from trailcast.learners.location_trails.learner import LocationTrails
from trailcast.learners.settings import EmbeddingSettings
from trailcast.stream.files import VisitArrays

FINAL_RATE_FRACTION = 0.05
"""The learning rate decays linearly toward this fraction of `embedding_rate`."""

# Vectors change fastest in the first epochs. Shards that merge rarely then never converge on one embedding space.
_EARLY_EPOCH_COUNT = 4
_ROUNDS_PER_EARLY_EPOCH = 24
_ROUNDS_PER_LATE_EPOCH = 3


def hash_ids(ids: list[str]) -> np.ndarray:
    """Return the int64 key of each of `ids`."""
    return np.fromiter(map(hash_id, ids), np.int64, len(ids))


def build_trails(visits: VisitArrays) -> Trails:
    """Group time-ordered `visits` into one trail for each user and local day, sorted by day."""
    day_indices = (visits.timestamps_ms + visits.utc_offsets_seconds.astype(np.int64) * 1000) // (
        SECONDS_PER_DAY * 1000
    )
    trail_keys = day_indices * len(visits.users) + visits.user_indices
    order = np.argsort(trail_keys, kind="stable")
    starts = np.flatnonzero(np.diff(trail_keys[order], prepend=trail_keys.min(initial=0) - 1))
    first_visits = order[starts]
    return Trails(
        users=hash_ids(visits.users)[visits.user_indices[first_visits]],
        weekends=is_weekend(day_indices[first_visits]),
        lengths=np.diff(starts, append=len(order)),
        pois=hash_ids(visits.pois)[visits.poi_indices[order]],
    )


def train_embeddings(
    trails: Trails,
    settings: EmbeddingSettings,
    seed: int = 0,
    *,
    shards: int = 1,
    rule: str = "bounded-sum",
    threads: int = 1,
    on_epoch: Callable[[], object] = lambda: None,
) -> Weights:
    """Train a model on `trails` for `settings.epochs` epochs.

    Args:
        trails: The training data.
        settings: The skip-gram's hyperparameters.
        seed: The seed of the initial vectors and of sampling.
        shards: The number of shards that the users are split across. 1 trains centrally.
        rule: The merge rule that combines the shards' updates after each round.
        threads: The number of training threads.
        on_epoch: Called after each epoch.
    """
    if not len(trails):
        return Weights()
    rng = np.random.default_rng(seed)
    learning_rates = generate_learning_rates(settings, on_epoch)
    if shards == 1:
        shuffled_trails = trails.select_trails(rng.permutation(len(trails)))
        return LocationTrails(settings, seed, shard_index=0).train_epochs(shuffled_trails, learning_rates, threads)

    learners = [CrossShardLocationTrails(settings, seed, shard_index, shards) for shard_index in range(shards)]
    model = Weights()
    for epoch, learning_rate in enumerate(learning_rates):
        round_count = _ROUNDS_PER_EARLY_EPOCH if epoch < _EARLY_EPOCH_COUNT else _ROUNDS_PER_LATE_EPOCH
        for trail_indices in np.array_split(rng.permutation(len(trails)), round_count):
            shard_indices = trails.users[trail_indices] % shards
            weighted_updates = []
            for learner in learners:
                learner.load_model(model)
                shard_trails = trails.select_trails(trail_indices[shard_indices == learner.shard_index])
                if len(shard_trails):
                    update = learner.train_epochs(shard_trails, [learning_rate], threads)
                    weighted_updates.append((update, float(len(shard_trails.pois))))
            model = merge_updates(model, weighted_updates, rule)
    return model


def generate_learning_rates(
    settings: EmbeddingSettings, on_epoch: Callable[[], object] = lambda: None
) -> Iterator[float]:
    """Yield the linearly decaying learning rate of each epoch, and call `on_epoch` when the consumer resumes."""
    for epoch in range(settings.epochs):
        yield settings.embedding_rate * (1 - (1 - FINAL_RATE_FRACTION) * epoch / settings.epochs)
        on_epoch()
