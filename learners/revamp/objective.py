"""REVAMP's three output heads and their joint loss (Eq. 21–23), over the table rows that a set of visits uses."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trailcast.learners.core.optimizer import to_tensor
from trailcast.learners.core.parameters import gather_rows
from trailcast.learners.core.weights import Weights
from trailcast.learners.revamp import parameters
from trailcast.learners.revamp.network import Sequences, compute_hidden_states
from trailcast.learners.revamp.sequences import Windows
from trailcast.learners.settings import EmbeddingSettings, ScorerSettings

CATEGORY_LOSS_WEIGHT = 0.5
"""Kappa in Eq. 23."""
NEGATIVE_COUNT = 256
_ACCIDENTAL_HIT_LOGIT = np.float32(-50)  # Masks a sampled negative that equals the target.


class TrainableTable:
    """A trainable copy of the rows of the model's table `name` that the visits' `keys` refer to.

    Attributes:
        keys: The sorted distinct keys. Row 0 has the padding key 0.
        row_indices: The `keys` argument, with each key replaced by its row index.
        initial_rows: The rows in the model.
        rows: The rows under training.
    """

    def __init__(self, model: Weights, name: str, keys: np.ndarray, width: int) -> None:
        self.name = name
        self.keys, row_indices = np.unique(np.append(keys, 0).astype(np.int64), return_inverse=True)
        self.row_indices = row_indices[:-1].reshape(keys.shape)
        self.initial_rows = gather_rows(model.tables, name, self.keys, width)
        self.rows = to_tensor(self.initial_rows.copy())


class CategoryTable(TrainableTable):
    """POI or app categories: the Initiator's frozen vectors, and a trainable offset for each in `rows`."""

    def __init__(
        self,
        model: Weights,
        offset_table_name: str,
        initiator_table_name: str,
        keys: np.ndarray,
        settings: ScorerSettings,
        seed: int,
    ) -> None:
        super().__init__(model, offset_table_name, keys, settings.revamp_dim)
        self.initiator_vectors = to_tensor(
            parameters.get_initiator_vectors(model, initiator_table_name, self.keys, settings, seed)
        )
        is_present = self.row_indices > 0
        self._mean_weights = (is_present / np.maximum(is_present.sum(1, keepdims=True), 1)).astype(np.float32)
        self._slot_count = max(int(is_present.any(0).sum()), 1)

    def get_visit_categories(self, visit_indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the row indices of each visit's categories, and their weights in the visit's mean."""
        return (
            to_tensor(self.row_indices[visit_indices, : self._slot_count]),
            to_tensor(self._mean_weights[visit_indices, : self._slot_count]),
        )

    def compute_means(self, vectors: Tensor, visit_indices: np.ndarray) -> Tensor:
        """Return the mean of `vectors` over each visit's categories (Eq. 11)."""
        row_indices, weights = self.get_visit_categories(visit_indices)
        return (functional.embedding(row_indices, vectors) * weights[..., None]).sum(-2)


class Objective:
    """The loss of `model` on windows of `records`. Its parameters are copies, which an optimizer may modify."""

    def __init__(
        self, model: Weights, records: np.ndarray, settings: ScorerSettings, embedding: EmbeddingSettings, seed: int
    ) -> None:
        visits = records["visit"]
        self.layout = parameters.build_layout(settings, embedding)
        self.flat_parameters = to_tensor(self.layout.load_flat_parameters(model, seed))
        self.pois = TrainableTable(model, parameters.POI_EMBEDDINGS, visits["poi"], settings.revamp_dim)
        self.categories = CategoryTable(
            model,
            parameters.CATEGORY_OFFSETS,
            parameters.INITIATOR_POI_CATEGORIES,
            records["categories"],
            settings,
            seed,
        )
        self.apps = CategoryTable(
            model, parameters.APP_OFFSETS, parameters.INITIATOR_APP_CATEGORIES, visits["apps"], settings, seed
        )
        trail_vectors = parameters.get_trail_vectors(model, self.pois.keys, embedding, seed)
        self._trail_vectors = to_tensor(trail_vectors * ("location-trails" not in settings.ablate))
        self._encoding_mask = to_tensor(parameters.get_encoding_mask(settings))
        self._seconds = visits["seconds"].astype(np.int64)
        self._hour_rows = parameters.get_hour_row(self._seconds + visits["offset"])
        # The log probability that a POI is among the negatives, which the sampled softmax subtracts from its logit.
        poi_frequencies = np.bincount(self.pois.row_indices).clip(min=1) / len(records)
        self._log_inclusion = np.log(-np.expm1(-NEGATIVE_COUNT * poi_frequencies)).astype(np.float32)

    def compute_losses(
        self, windows: Windows, negative_indices: np.ndarray, dropout_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Evaluate Eq. 23 at each position of `windows`.

        The POI head uses a sampled softmax over the POIs of the records `negative_indices`, where the paper uses one
        negative. The category heads score all categories.

        Returns:
            The losses `[batch, length]`, the indices of the POI rows that were read, and those rows as the leaf tensor
            to differentiate with respect to.
        """
        dense = self.layout.reshape_parameters(self.flat_parameters.split(self.layout.sizes))
        inputs, targets = windows.visit_indices[:, :-1], windows.visit_indices[:, 1:]
        negative_rows, first_occurrences = np.unique(self.pois.row_indices[negative_indices], return_index=True)
        visit_rows = self.pois.row_indices[windows.visit_indices]
        batch_rows, batch_indices = np.unique(np.append(visit_rows, negative_rows), return_inverse=True)
        batch_row_indices = to_tensor(batch_rows)
        poi_offsets = self.pois.rows[batch_row_indices].requires_grad_(self.flat_parameters.requires_grad)
        poi_vectors = functional.embedding(
            to_tensor(batch_indices),
            torch.addmm(poi_offsets, self._trail_vectors[batch_row_indices], dense[parameters.TRAIL_PROJECTION]),
        )
        visit_vectors = poi_vectors[: visit_rows.size].view(*visit_rows.shape, -1)
        category_vectors = torch.addmm(
            self.categories.rows, self.categories.initiator_vectors, dense[parameters.CATEGORY_INPUT_PROJECTION]
        )
        app_vectors = torch.addmm(self.apps.rows, self.apps.initiator_vectors, dense[parameters.APP_INPUT_PROJECTION])
        category_means = self.categories.compute_means(category_vectors, windows.visit_indices)
        sequences = Sequences(
            pois=visit_vectors[:, :-1],
            categories=category_means[:, :-1],
            apps=self.apps.compute_means(app_vectors, inputs),
            initiator_categories=self.categories.compute_means(self.categories.initiator_vectors, inputs),
            initiator_apps=self.apps.compute_means(self.apps.initiator_vectors, inputs),
            seconds=to_tensor(self._seconds[inputs]),
            hours=to_tensor(self._hour_rows[inputs]),
            positions=to_tensor(windows.positions),
        )
        states = compute_hidden_states(dense, sequences, self._encoding_mask, dropout_mask)

        # The POI head: Eq. 21.
        negative_vectors = poi_vectors[visit_rows.size :] + self.categories.compute_means(
            category_vectors, negative_indices[first_occurrences]
        )
        target_rows = visit_rows[:, 1:]
        target_logits = (states * (visit_vectors + category_means)[:, 1:]).sum(-1)
        target_logits = target_logits - to_tensor(self._log_inclusion[target_rows])
        corrections = np.where(
            target_rows[..., None] == negative_rows, _ACCIDENTAL_HIT_LOGIT, -self._log_inclusion[negative_rows]
        )
        logits = torch.cat([target_logits[..., None], states @ negative_vectors.T + to_tensor(corrections)], dim=-1)
        losses = -logits.log_softmax(-1)[..., 0]

        if len(category_vectors) > 1:
            category_logits = states @ dense[parameters.CATEGORY_OUTPUT_PROJECTION] @ category_vectors[1:].T
            losses = losses + CATEGORY_LOSS_WEIGHT * self._compute_category_losses(category_logits, targets)
        if len(app_vectors) > 1:
            app_logits = states @ dense[parameters.APP_OUTPUT_PROJECTION] @ app_vectors.T
            losses = losses + CATEGORY_LOSS_WEIGHT * self._compute_app_losses(app_logits, targets)
        return losses, batch_row_indices, poi_offsets

    def _compute_category_losses(self, logits: Tensor, targets: np.ndarray) -> Tensor:
        """Return the mean cross-entropy over each target's POI categories. `logits` omits the padding row."""
        row_indices, weights = self.categories.get_visit_categories(targets)
        return -(logits.log_softmax(-1).gather(-1, (row_indices - 1).clamp(min=0)) * weights).sum(-1)

    def _compute_app_losses(self, logits: Tensor, targets: np.ndarray) -> Tensor:
        """Return the binary cross-entropy over all app categories (Eq. 22), or 0 for a target without any."""
        row_indices, weights = self.apps.get_visit_categories(targets)
        labels = torch.zeros_like(logits).scatter_(-1, row_indices, 1.0)
        losses = functional.binary_cross_entropy_with_logits(logits + parameters.APP_BIAS, labels, reduction="none")
        return losses[..., 1:].sum(-1) * weights.sum(-1)
