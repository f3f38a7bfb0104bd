"""One shard's training of the scorer's models: the Embedding Initiator, REVAMP, the rankers and the time models."""

from itertools import chain

import msgspec
import numpy as np

from trailcast.learners.core.optimizer import use_single_thread
from trailcast.learners.core.visit_records import TrainingTrail
from trailcast.learners.core.weights import Rows, Weights
from trailcast.learners.discovery.training import DISCOVERY_TASK
from trailcast.learners.ranking.examples import upgrade_examples
from trailcast.learners.ranking.listwise_training import ListwiseLearner
from trailcast.learners.ranking.training import create_ranking_task
from trailcast.learners.revamp.initiator import Initiator, TextEncoderFunction
from trailcast.learners.revamp.sequences import build_visit_records
from trailcast.learners.revamp.training import RevampLearner
from trailcast.learners.settings import EmbeddingSettings, ScorerSettings
from trailcast.learners.timing.training import TIMING_TASKS

MAX_LOSS = 1e3

# Keys in a shard's checkpoint.
_RANKING_STATE_PREFIX = "habits"
_REVAMP_STATE_PREFIX = "revamp"
_CATEGORY_NAMES_KEY = "revamp.names"


class Trainer:
    """Buffers trails and examples, and trains in proportion to their number. Shard 0 refreshes the Initiator."""

    def __init__(
        self,
        scorer_settings: ScorerSettings,
        embedding_settings: EmbeddingSettings,
        seed: int,
        shard_index: int,
        text_encoder: TextEncoderFunction | None = None,
    ) -> None:
        self._ablated, self._seed, self._shard_index = scorer_settings.ablate, seed, shard_index
        self._ranking = ListwiseLearner(create_ranking_task(scorer_settings.habit_passes), seed)
        self._networks = {task.layout.prefix: ListwiseLearner(task, seed) for task in (DISCOVERY_TASK, *TIMING_TASKS)}
        self._revamp = RevampLearner(scorer_settings, embedding_settings, seed)
        self._initiator = Initiator(scorer_settings.revamp_dim, seed, text_encoder, refreshes=shard_index == 0)
        self._buffers = {_RANKING_STATE_PREFIX: self._ranking.buffer, _REVAMP_STATE_PREFIX: self._revamp.buffer}
        self._buffers |= {name: learner.buffer for name, learner in self._networks.items()}
        self._model = Weights()

    @property
    def trained_example_count(self) -> int:
        return self._ranking.buffer.trained_count

    def add_training_data(self, trails: list[TrainingTrail], examples: list[tuple[int, bytes]]) -> None:
        """Buffer `trails`, and (user key, example) pairs from `Scorer.build_example`, for the next round."""
        self._ranking.add_examples([(user_key, upgrade_examples(example)) for user_key, example in examples])
        trails = [trail for trail in trails if trail.history]
        if trails and "revamp" not in self._ablated:
            self._revamp.buffer.add_records(*build_visit_records(trails))
            name_lists = chain.from_iterable(chain(trail.poi_categories, trail.app_categories) for trail in trails)
            self._initiator.register_names(dict.fromkeys(chain.from_iterable(name_lists)))

    def add_network_examples(self, network: str, examples: list[tuple[int, bytes]]) -> None:
        """Buffer (user key, example) pairs for the discovery ranker or the time model whose prefix is `network`."""
        self._networks[network].add_examples(examples)

    @use_single_thread()
    def train_round(self) -> Weights:
        """Train from the loaded model, in proportion to the new data, and return the difference from that model."""
        buffer, model = self._revamp.buffer, self._model
        rng = np.random.default_rng(
            [self._seed, self._shard_index, self._ranking.buffer.trained_count, buffer.trained_count]
        )
        update = self._ranking.train_round(model, rng)
        for learner, network_rng in zip(self._networks.values(), rng.spawn(len(self._networks)), strict=True):
            update |= learner.train_round(model, network_rng)
        trainable_count, new_count = buffer.start_round()
        if not new_count:
            return update
        if "initiator" not in self._ablated:
            initiator_tables = self._initiator.compute_vectors(
                model, buffer.records[:trainable_count], buffer.trained_count - new_count, buffer.trained_count
            )
            update |= Weights(overwrite_tables=initiator_tables)
            model = _overwrite_rows(model, initiator_tables)
        return update | self._revamp.train_round(model, trainable_count, new_count, rng)

    def load_model(self, weights: Weights) -> None:
        """Set the model from which the next round starts."""
        self._model = weights

    @use_single_thread()
    def compute_held_out_losses(self, weights: Weights) -> np.ndarray:
        """Return the loss of `weights` on each held-out example and visit. NaN and larger losses become `MAX_LOSS`.

        The results of two calls are paired element by element if the buffers did not change between them.
        """
        learners: list[ListwiseLearner | RevampLearner] = [self._ranking, self._revamp, *self._networks.values()]
        losses = np.concatenate([learner.compute_held_out_losses(weights) for learner in learners])
        return np.nan_to_num(losses, nan=MAX_LOSS).clip(0, MAX_LOSS)

    def erase_user(self, user_key: int) -> None:
        """Erase the buffered visits and examples of `user_key`, and category names that no remaining visit uses."""
        for buffer in self._buffers.values():
            buffer.erase_user(user_key)
        self._initiator.prune_names(self._revamp.buffer.records)

    def replace_poi(self, poi_key: int, new_key: int) -> None:
        """Replace `poi_key` by `new_key` in the buffered visits. Examples hold no POI keys."""
        poi_keys = self._revamp.buffer.records["visit"]["poi"]
        poi_keys[poi_keys == poi_key] = new_key

    def export_state(self) -> dict[str, np.ndarray]:
        """Return the buffers, for a checkpoint. Adam's moments are omitted, because a few steps rebuild them."""
        state = {
            _CATEGORY_NAMES_KEY: np.frombuffer(msgspec.json.encode(list(self._initiator.names.values())), np.uint8)
        }
        for prefix, buffer in self._buffers.items():
            state |= buffer.export_state(prefix)
        return state

    def restore_state(self, state: dict[str, np.ndarray]) -> None:
        """Restore the buffers from the result of `export_state`. Version 1 has only those of ranking and REVAMP."""
        records_key = f"{_RANKING_STATE_PREFIX}.records"
        state = state | {records_key: np.frombuffer(upgrade_examples(state[records_key].tobytes()), np.uint8)}
        for prefix, buffer in self._buffers.items():
            if f"{prefix}.records" in state:
                buffer.restore_state(prefix, state)
        self._initiator.register_names(msgspec.json.decode(state[_CATEGORY_NAMES_KEY].tobytes(), type=list[str]))


def _overwrite_rows(model: Weights, tables: dict[str, Rows]) -> Weights:
    """Return `model` with the rows of `tables` added to its overwrite tables, replacing rows that have the same key."""
    merged = dict(model.overwrite_tables)
    for name, new_rows in tables.items():
        old_rows = merged.get(name, new_rows)
        keys, first_indices = np.unique(np.concatenate([new_rows.keys, old_rows.keys]), return_index=True)
        merged[name] = Rows(keys=keys, values=np.concatenate([new_rows.values, old_rows.values])[first_indices])
    return Weights(dense=model.dense, tables=model.tables, overwrite_tables=merged)
