"""Training of REVAMP's sequential recommender on a shard's recent visits."""

from math import ceil

import numpy as np
import torch

from trailcast.learners.core.optimizer import AdamW, to_tensor
from trailcast.learners.core.pass_schedule import PassSchedule
from trailcast.learners.core.training_buffer import TrainingBuffer
from trailcast.learners.core.weights import Rows, Weights
from trailcast.learners.revamp.objective import NEGATIVE_COUNT, Objective, TrainableTable
from trailcast.learners.revamp.parameters import build_layout
from trailcast.learners.revamp.sequences import RECORD_DTYPE, Timeline, Windows
from trailcast.learners.settings import EmbeddingSettings, ScorerSettings

BUFFER_CAPACITY_VISITS = 100_000
BATCH_SIZE_VISITS = 640
DENSE_LEARNING_RATE = 0.018
DENSE_WEIGHT_DECAY = 0.15
ROW_LEARNING_RATE = 0.03
ROW_WEIGHT_DECAY = 0.001
DROPOUT_PROBABILITY = 0.2
NEW_VISIT_FRACTION = 0.5
"""The fraction of windows whose last target is drawn from the new visits rather than from the whole buffer."""
MAX_EVALUATED_VISITS = 50
"""Each held-out visit needs a window of its own, so evaluating all of them would cost as much as training."""
PASS_SCHEDULE = PassSchedule(extra_factor=5, warm_up_count=10_000, converged_count=36_000)


class _RowAdagrad:
    """Adagrad with one accumulator for each table row. It is reset each round, so a shard has no per-POI state."""

    def __init__(self, table: TrainableTable) -> None:
        self._table = table
        self._accumulators = table.rows.new_zeros(len(table.rows), 1)

    @torch.no_grad()
    def step(self, row_indices: torch.Tensor | slice, gradient: torch.Tensor) -> None:
        gradient = gradient.nan_to_num(0, 0, 0)
        self._accumulators[row_indices] += gradient.square().mean(1, keepdim=True)
        delta = ROW_LEARNING_RATE * gradient / (self._accumulators[row_indices].sqrt() + 1e-3)
        self._table.rows[row_indices] = self._table.rows[row_indices] * (1 - ROW_WEIGHT_DECAY) - delta

    def compute_update(self) -> dict[str, Rows]:
        """Return the difference from the model of each row that received a gradient, except the padding row."""
        table = self._table
        is_trained = (self._accumulators[:, 0] > 0).cpu().numpy() & (table.keys != 0)
        delta = table.rows.detach().cpu().numpy() - table.initial_rows
        return {table.name: Rows(table.keys[is_trained], delta[is_trained])} if is_trained.any() else {}


class RevampLearner:
    """Buffers one shard's recent visits, and trains for a number of steps proportional to the new visits."""

    def __init__(self, settings: ScorerSettings, embedding: EmbeddingSettings, seed: int) -> None:
        self._settings = settings
        self._embedding = embedding
        self._seed = seed
        self._dense_optimizer = AdamW(sum(build_layout(settings, embedding).sizes), DENSE_WEIGHT_DECAY)
        self.buffer = TrainingBuffer(RECORD_DTYPE, BUFFER_CAPACITY_VISITS)

    def train_round(self, model: Weights, trainable_count: int, new_count: int, rng: np.random.Generator) -> Weights:
        """Train from `model` and return the update. The two counts are the result of `buffer.start_round()`."""
        length = self._settings.sequence_length
        batch_size = ceil(BATCH_SIZE_VISITS / length)
        pass_count = self._settings.revamp_passes * PASS_SCHEDULE.compute_pass_factor(self.buffer.trained_count)
        step_count = ceil(pass_count * new_count / (batch_size * length))
        min_indices = np.where(rng.random(step_count * batch_size) < NEW_VISIT_FRACTION, trainable_count - new_count, 0)
        objective, all_windows, negative_indices = self._build_objective(
            model,
            trainable_count,
            target_indices=rng.integers(min_indices, trainable_count),
            negative_indices=rng.integers(trainable_count, size=(step_count, NEGATIVE_COUNT)),
        )
        initial_parameters = objective.flat_parameters.cpu().numpy().copy()
        leaf_tensors = [objective.flat_parameters, objective.categories.rows, objective.apps.rows]
        for tensor in leaf_tensors:
            tensor.requires_grad_()
        poi_optimizer = _RowAdagrad(objective.pois)
        category_optimizer = _RowAdagrad(objective.categories)
        app_optimizer = _RowAdagrad(objective.apps)

        for step in range(step_count):
            windows = Windows(*(field[step * batch_size : (step + 1) * batch_size] for field in all_windows))
            is_retained = rng.random((batch_size, length, self._settings.revamp_dim), np.float32) >= DROPOUT_PROBABILITY
            dropout_mask = to_tensor(is_retained / np.float32(1 - DROPOUT_PROBABILITY))
            losses, poi_row_indices, poi_rows = objective.compute_losses(windows, negative_indices[step], dropout_mask)
            dense_gradient, category_gradient, app_gradient, poi_gradient = torch.autograd.grad(
                (losses * to_tensor(windows.loss_mask)).mean(), [*leaf_tensors, poi_rows]
            )
            self._dense_optimizer.step(objective.flat_parameters, dense_gradient, DENSE_LEARNING_RATE)
            category_optimizer.step(slice(None), category_gradient)
            app_optimizer.step(slice(None), app_gradient)
            poi_optimizer.step(poi_row_indices, poi_gradient)

        dense_delta = objective.flat_parameters.detach().cpu().numpy() - initial_parameters
        return Weights(
            dense=objective.layout.to_dense_weights(dense_delta),
            tables=poi_optimizer.compute_update()
            | category_optimizer.compute_update()
            | app_optimizer.compute_update(),
        )

    @torch.no_grad()
    def compute_held_out_losses(self, model: Weights) -> np.ndarray:
        """Return the loss of `model` on the latest held-out visits that have a predecessor by the same user."""
        held_out_indices, records = self.buffer.get_held_out_indices()[-MAX_EVALUATED_VISITS:], self.buffer.records
        if not len(held_out_indices):
            return np.zeros(0, np.float32)
        negative_indices = np.random.default_rng(self._seed).integers(len(records), size=NEGATIVE_COUNT)
        objective, windows, negative_indices = self._build_objective(
            model, len(records), held_out_indices, negative_indices
        )
        losses, _, _ = objective.compute_losses(windows, negative_indices)
        return losses.cpu().numpy()[windows.loss_mask[:, -1], -1]

    def _build_objective(
        self, model: Weights, record_count: int, target_indices: np.ndarray, negative_indices: np.ndarray
    ) -> tuple[Objective, Windows, np.ndarray]:
        """Return the objective, the windows that end at `target_indices`, and the negatives.

        The arguments index the first `record_count` buffered records. The objective holds only those in use, so that
        its cost does not depend on the size of the buffer, and the results index those.
        """
        records = self.buffer.records[:record_count]
        timeline = Timeline(self.buffer.users[:record_count], records["visit"]["seconds"])
        windows = timeline.build_windows(target_indices, self._settings.sequence_length)
        subset, remapped = np.unique(np.append(windows.visit_indices, negative_indices), return_inverse=True)
        visit_indices, remapped_negatives = np.split(remapped, [windows.visit_indices.size])
        return (
            Objective(model, records.take(subset), self._settings, self._embedding, self._seed),
            windows._replace(visit_indices=visit_indices.reshape(windows.visit_indices.shape)),
            remapped_negatives.reshape(negative_indices.shape),
        )
