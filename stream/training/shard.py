"""Training on one shard of users: it produces an update per round and an evaluation result per candidate model."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
import numpy as np

from trailcast.fed_agg import serialization
from trailcast.fed_agg.messages import EvaluationResult, Model, Update, UpdateHeader, validate_model_config
from trailcast.learners.core.optimizer import use_single_thread
from trailcast.learners.core.visit_records import TrainingTrail
from trailcast.learners.location_trails.learner import LocationTrails
from trailcast.learners.trainer import Trainer
from trailcast.stream.schema.training_records import (
    Erasure,
    NetworkExample,
    PoiReplacement,
    RankingExample,
    TrainingRecord,
)
from trailcast.stream.settings import Settings
from trailcast.stream.training.round_trigger import PendingCounts

T = TypeVar("T")
RECENT_TRAIL_COUNT = 100_000
"""At least this many recent trail ids are deduplicated. A worker that crashed resends its last second's trails."""
_MAX_LOSS = 1e6
"""Replaces a NaN or infinite loss."""

# Names of the arrays in a stored checkpoint.
_EMBEDDER_SECTION = "embedder"
_TRAINER_SECTION = "recommender"
_RECENT_TRAILS_ARRAY = "seen"


class ShardHeader(msgspec.Struct):
    """A checkpoint's header. `offset` is that of the next record to read from the shard's `examples` partition."""

    offset: int
    pending_visit_count: int = msgspec.field(name="pending")
    model_config: dict[str, str] = msgspec.field(name="shape")


class Shard:
    """`pending` counts the records that were added since the last round."""

    def __init__(self, index: int, settings: Settings, encode_text: Callable[[list[str]], np.ndarray] | None) -> None:
        seed = settings.random.seed
        self.name = f"shard-{index}"
        self.pending = PendingCounts()
        self.model = Model()
        self.embedder = LocationTrails(settings.embedding, seed, index)
        self.trainer = Trainer(settings.scorer, settings.embedding, seed, index, encode_text)
        self._model_config = settings.get_model_config()
        self._shard_count = settings.rounds.shards
        self._users_by_trail: dict[int, int] = {}

    @property
    def trained_visit_count(self) -> int:
        """An estimate of the visits that the model was trained on, in trails or as examples, over all shards."""
        return max(self.model.header.visit_count, self._shard_count * self.trainer.trained_example_count)

    def add_records(self, records: list[TrainingRecord]) -> bool:
        """Apply `records` in order, and return whether any of them erased a user.

        A retraction or a merge of users arrives as an erasure, followed by the trails of the corrected history.
        """
        trails: list[TrainingTrail] = []
        examples: list[RankingExample | NetworkExample] = []
        later_trail_ids: dict[int, set[int]] = {}  # For each erased user, the trails since the last erasure.
        for record in records:
            if isinstance(record, TrainingTrail):
                user_trail_ids = later_trail_ids.get(record.user)
                if record.id not in (self._users_by_trail if user_trail_ids is None else user_trail_ids):
                    self._users_by_trail[record.id] = record.user
                    trails.append(record)
                    if user_trail_ids is not None:
                        user_trail_ids.add(record.id)
            elif isinstance(record, Erasure | PoiReplacement):
                self._buffer_records(trails, examples)
                trails, examples = [], []
                for learner in (self.embedder, self.trainer):
                    if isinstance(record, Erasure):
                        later_trail_ids[record.user] = set()
                        learner.erase_user(record.user)
                    else:
                        learner.replace_poi(record.poi, record.into)
            else:
                examples.append(record)
        self._buffer_records(trails, examples)
        if later_trail_ids:  # A trail id, even hashed, reveals a day on which its user was active.
            self._users_by_trail = {
                trail_id: user
                for trail_id, user in self._users_by_trail.items()
                if user not in later_trail_ids or trail_id in later_trail_ids[user]
            }
        return bool(later_trail_ids)

    def train_round(self) -> Update:
        """Train from the loaded model. Call it again only after loading a model that acknowledges this update."""
        header = UpdateHeader(
            sender=self.name,
            sequence=self.model.header.get_last_sequence(self.name) + 1,
            base_version=self.model.version,
            visit_count=self.pending.trail_visit_count,
            model_config=self._model_config,
        )
        self.pending = PendingCounts()
        self._trim_trail_ids()
        return Update(header, self.embedder.train_round() | self.trainer.train_round())

    def evaluate_candidate(self, candidate: Model) -> EvaluationResult:
        """Compare `candidate` with the loaded model, on held-out examples."""
        served_losses = self._compute_losses(self.model)
        differences = self._compute_losses(candidate) - served_losses
        return EvaluationResult(
            sender=self.name,
            candidate_version=candidate.version,
            example_count=len(differences),
            loss_difference_sum=float(differences.sum()),
            squared_loss_difference_sum=float(differences @ differences),
            served_loss_sum=float(served_losses.sum()),
        )

    def load_model(self, model: Model) -> None:
        validate_model_config("the served model", model.header.model_config, self._model_config)
        self.model = model
        self.embedder.load_model(model.weights)
        self.trainer.load_model(model.weights)

    def create_checkpoint(self, offset: int) -> bytes:
        """Serialize the state that is not in the model, user vectors and buffers, with the next `offset` to read."""
        arrays = serialization.add_section_prefix(_EMBEDDER_SECTION, self.embedder.export_state())
        arrays |= serialization.add_section_prefix(_TRAINER_SECTION, self.trainer.export_state())
        trail_ids, users = list(self._users_by_trail), list(self._users_by_trail.values())
        arrays[_RECENT_TRAILS_ARRAY] = np.array([trail_ids, users], np.int64)
        header = ShardHeader(
            offset=offset, pending_visit_count=self.pending.trail_visit_count, model_config=self._model_config
        )
        return serialization.serialize_arrays(header, arrays)

    def restore_checkpoint(self, checkpoint: bytes) -> int:
        """Load `checkpoint`, and return the next offset to read."""
        header, arrays = serialization.deserialize_arrays(checkpoint, "a shard checkpoint", ShardHeader)
        validate_model_config(f"the checkpoint of {self.name}", header.model_config, self._model_config)
        self.embedder.restore_state(serialization.extract_section(arrays, _EMBEDDER_SECTION))
        self.trainer.restore_state(serialization.extract_section(arrays, _TRAINER_SECTION))
        self._users_by_trail = dict(zip(*arrays[_RECENT_TRAILS_ARRAY].tolist(), strict=True))
        self.pending = PendingCounts(trail_visit_count=header.pending_visit_count)
        return header.offset

    def _compute_losses(self, model: Model) -> np.ndarray:
        losses = self.trainer.compute_held_out_losses(model.weights).astype(float)
        return np.nan_to_num(losses, nan=_MAX_LOSS, posinf=_MAX_LOSS)

    def _buffer_records(self, trails: list[TrainingTrail], examples: list[RankingExample | NetworkExample]) -> None:
        if trails:
            self.embedder.add_trails(trails)
        ranking_examples = []
        examples_by_network: dict[str, list[tuple[int, bytes]]] = {}
        for example in examples:
            if isinstance(example, RankingExample):
                ranking_examples.append((example.user, example.features))
            else:
                examples_by_network.setdefault(example.network, []).append((example.user, example.features))
        self.trainer.add_training_data(trails, ranking_examples)
        for network, network_examples in examples_by_network.items():
            self.trainer.add_network_examples(network, network_examples)
        self.pending.add_records([*trails, *examples])

    def _trim_trail_ids(self) -> None:
        if len(self._users_by_trail) > 2 * RECENT_TRAIL_COUNT:
            self._users_by_trail = dict(list(self._users_by_trail.items())[-RECENT_TRAIL_COUNT:])


def map_shards(function: Callable[[Shard], T], shards: Sequence[Shard]) -> list[T]:
    """Call `function` for each of `shards` in parallel. Shards share no mutable state, so the results are the same."""
    # PyTorch's thread count is global, so it is set here. Otherwise the threads would race to restore it.
    with use_single_thread(), ThreadPoolExecutor(os.cpu_count()) as executor:
        return list(executor.map(function, shards))
