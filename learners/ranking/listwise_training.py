"""Training of a listwise network, with a softmax loss over the rows of each example."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch

from trailcast.learners.core.pass_schedule import PassSchedule
from trailcast.learners.core.training_buffer import TrainingBuffer
from trailcast.learners.core.weights import Weights
from trailcast.learners.ranking.listwise_gradient import Batch, add_gradient, apply_adam
from trailcast.learners.ranking.listwise_network import INPUT_SCALE, ListwiseLayout

BATCH_SIZE = 64
WHITENING_RIDGE = 0.1
WARM_UP_EXAMPLE_COUNT = 5000
"""A shard that has trained on few examples relative to this count takes more steps, at a higher learning rate."""


@dataclass(frozen=True)
class ListwiseTask:
    """A network, its stored examples and its hyperparameters.

    Attributes:
        pass_count: The approximate number of passes over each new example.
        converged_count: As in `PassSchedule`, which scales `pass_count`.
        sampling_exponent: Below 1, recent examples are sampled more often than old ones.
    """

    layout: ListwiseLayout
    example_dtype: np.dtype
    build_batch: Callable[[np.ndarray], Batch]
    pass_count: float
    converged_count: int = 18_000
    buffer_capacity: int = 12_000
    learning_rate: float = 4e-3
    weight_decay: float = 0.25
    sampling_exponent: float = 0.5


def _compute_whitening_basis(batch: Batch) -> np.ndarray:
    """Return a basis of the first layer's inputs and bias in which the inputs are centered and nearly uncorrelated.

    Many features are strongly correlated, so Adam converges slowly in the original basis.
    """
    rows = np.concatenate([batch.codes, np.repeat(batch.context[:, None], batch.codes.shape[1], axis=1)], axis=2)
    inputs = torch.from_numpy(rows[np.isfinite(batch.offsets)] * INPUT_SCALE)
    covariance = torch.cov(inputs.T, correction=0)
    covariance.diagonal().add_(WHITENING_RIDGE)
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    whitening = eigenvectors * eigenvalues.rsqrt() @ eigenvectors.T
    basis = torch.block_diag(whitening, whitening.new_ones(1, 1))
    basis[-1, :-1] = -inputs.mean(0) @ whitening
    return basis.numpy()


class ListwiseLearner:
    """Buffers one shard's recent examples of `task`, and trains in proportion to the new ones."""

    def __init__(self, task: ListwiseTask, seed: int) -> None:
        self._task, self._seed = task, seed
        self._moments = np.zeros((2, sum(task.layout.sizes)), np.float32)
        self._step_count = 0
        self._schedule = PassSchedule(1, WARM_UP_EXAMPLE_COUNT, task.converged_count)
        self.buffer = TrainingBuffer(task.example_dtype, task.buffer_capacity)

    def add_examples(self, examples: list[tuple[int, bytes]]) -> None:
        """Buffer (user key, example) pairs. An example of another size has other features, and is skipped."""
        dtype = self._task.example_dtype
        if compatible := [pair for pair in examples if len(pair[1]) == dtype.itemsize]:
            user_keys, records = zip(*compatible, strict=True)
            self.buffer.add_records(np.array(user_keys, np.int64), np.frombuffer(b"".join(records), dtype))

    def train_round(self, model: Weights, rng: np.random.Generator) -> Weights:
        """Train from `model` and return the difference from it.

        The result is a weighted mean of the iterates that favors later ones, which has less variance than the last.
        """
        trainable_count, new_count = self.buffer.start_round()
        if not new_count:
            return Weights()
        task, records, layout = self._task, self.buffer.records, self._task.layout
        parameters = layout.load_served_parameters(model, self._seed)
        gradient, mean_parameters = np.zeros_like(parameters), np.zeros_like(parameters)
        network, network_gradient = layout.view_network(parameters), layout.view_network(gradient)
        basis = _compute_whitening_basis(task.build_batch(records[rng.integers(trainable_count, size=2 * BATCH_SIZE)]))
        warm_up_fraction = self._schedule.compute_warm_up_fraction(self.buffer.trained_count)
        learning_rate = task.learning_rate * max(warm_up_fraction**0.5, 0.25)
        pass_count = task.pass_count * self._schedule.compute_pass_factor(self.buffer.trained_count)
        for step in range(ceil(pass_count * new_count / BATCH_SIZE)):
            indices = (trainable_count * rng.random(BATCH_SIZE) ** task.sampling_exponent).astype(int)
            self._step_count += 1
            gradient.fill(0)
            add_gradient(network, task.build_batch(records.take(indices)), network_gradient)
            apply_adam(gradient, self._moments, self._step_count, basis, network.bias.size)
            parameters -= learning_rate * (gradient + task.weight_decay * parameters)
            mean_parameters += 2 / (step + 2) * (parameters - mean_parameters)
        return Weights(dense=layout.to_dense_weights(mean_parameters - layout.load_flat_parameters(model, self._seed)))

    def compute_held_out_losses(self, model: Weights) -> np.ndarray:
        """Return the loss of `model` on each held-out example."""
        examples, layout = self.buffer.records[self.buffer.get_held_out_indices()], self._task.layout
        if not len(examples):
            return np.zeros(0, np.float32)
        parameters = layout.load_served_parameters(model, self._seed)
        unused_gradient = layout.view_network(np.zeros_like(parameters))
        return add_gradient(layout.view_network(parameters), self._task.build_batch(examples), unused_gradient)
