"""REVAMP's sequential recommender in PyTorch (Eq. 11–20), for training. `inference` is its Numba equivalent."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trailcast.learners.revamp import parameters
from trailcast.learners.revamp.parameters import BUCKET_COUNT

DenseParameters = dict[str, Tensor]


class Sequences(NamedTuple):
    """The network's inputs, each of shape `[batch, length, ...]`. A row may hold the visits of several users.

    Attributes:
        pois: POI vectors.
        categories: Mean POI category vectors (the net vectors of Eq. 11).
        apps: Mean app category vectors (Eq. 11).
        initiator_categories: The same as `categories`, from the Initiator's frozen vectors.
        initiator_apps: The same as `apps`, from the Initiator's frozen vectors.
        seconds: Unix times in seconds.
        hours: Rows of the hour embeddings.
        positions: Positions, which restart at 0 for each user.
    """

    pois: Tensor
    categories: Tensor
    apps: Tensor
    initiator_categories: Tensor
    initiator_apps: Tensor
    seconds: Tensor
    hours: Tensor
    positions: Tensor


def _compute_distance_buckets(vectors: Tensor, is_visible: Tensor) -> Tensor:
    """Return the cosine distance buckets of Eq. 12. Bucket 0 means that a vector is unknown.

    Distances are scaled by each visit's most distant predecessor, so that later visits do not affect them.
    """
    directions = functional.normalize(vectors, dim=-1)
    is_known = vectors.abs().sum(-1) > 0
    is_valid_pair = is_known[:, :, None] & is_known[:, None] & is_visible
    distances = (1 - directions @ directions.mT).clamp(min=0) * is_valid_pair
    scaled_distances = distances / distances.amax(-1, keepdim=True).clamp(min=1e-3)
    return (1.5 + scaled_distances * (BUCKET_COUNT - 2)).long() * is_valid_pair


def _compute_time_buckets(seconds: Tensor) -> Tensor:
    """Return the buckets of Eq. 13 as the clipped log2 of the elapsed minutes.

    The paper's ratio is unbounded, and divides by zero when two visits have equal times.
    """
    minutes = (seconds[:, :, None] - seconds[:, None]).clamp(min=0) // 60
    return (minutes + 1.5).log2().long().clamp(max=BUCKET_COUNT - 1)


def _apply_layer_norm(dense: DenseParameters, layer: int, hidden: Tensor) -> Tensor:
    """Apply Eq. 20."""
    weight, bias = dense[parameters.LAYER_NORM_WEIGHTS][layer], dense[parameters.LAYER_NORM_BIASES][layer]
    return functional.layer_norm(hidden, hidden.shape[-1:], weight, bias)


def compute_hidden_states(
    dense: DenseParameters, sequences: Sequences, encoding_mask: Tensor, dropout_mask: Tensor | None = None
) -> Tensor:
    """Return the hidden state `[batch, length, width]` after each visit.

    The relative tables are never expanded to the N×N×D tensors of Eq. 14. The key term is gathered from the product of
    the query and each table, and the value term is computed from the attention weight in each bucket.

    Args:
        dense: The parameters of `parameters.build_layout`, by name.
        sequences: The input visits.
        encoding_mask: 1 or 0 for each of `parameters.ENCODINGS`.
        dropout_mask: Multipliers of the input vectors, or `None` for no dropout.
    """
    batch_size, length, width = sequences.pois.shape
    columns = torch.arange(length, device=encoding_mask.device)
    lags = columns[:, None] - columns
    is_visible = (lags >= 0) & (lags <= sequences.positions[:, :, None])
    encodings = (
        _compute_distance_buckets(sequences.initiator_apps, is_visible),
        _compute_distance_buckets(sequences.initiator_categories, is_visible),
        _compute_time_buckets(sequences.seconds),
    )
    buckets = torch.cat([values * encoding_mask[i] + i * BUCKET_COUNT for i, values in enumerate(encodings)], dim=-1)
    attention_mask = torch.where(is_visible, 0.0, -torch.inf)
    category_means = sequences.categories + sequences.apps
    key_offsets = functional.embedding(sequences.positions, dense[parameters.POSITION_KEYS])
    value_offsets = functional.embedding(sequences.positions, dense[parameters.POSITION_VALUES]) + category_means
    hidden = sequences.pois + category_means + functional.embedding(sequences.hours, dense[parameters.HOUR_EMBEDDINGS])
    if dropout_mask is not None:
        hidden = hidden * dropout_mask
    for block in range(len(dense[parameters.ATTENTION_WEIGHTS])):
        # Self-attention: Eq. 16 and 17, then Eq. 15.
        normalized = _apply_layer_norm(dense, 2 * block, hidden)
        query, key, value = (normalized @ dense[parameters.ATTENTION_WEIGHTS][block]).chunk(3, dim=-1)
        bucket_logits = query @ dense[parameters.RELATIVE_KEYS].T
        relative_logits = bucket_logits.gather(-1, buckets).view(batch_size, length, -1, length).sum(2)
        weights = ((query @ (key + key_offsets).mT + relative_logits) * width**-0.5 + attention_mask).softmax(-1)
        bucket_weights = hidden.new_zeros(batch_size, length, len(encodings) * BUCKET_COUNT)
        bucket_weights = bucket_weights.scatter_add(-1, buckets, torch.cat([weights] * len(encodings), dim=-1))
        hidden = hidden + weights @ (value + value_offsets) + bucket_weights @ dense[parameters.RELATIVE_VALUES]
        # Feed-forward network: Eq. 18 and 19.
        normalized = _apply_layer_norm(dense, 2 * block + 1, hidden)
        inner = (normalized @ dense[parameters.INNER_WEIGHTS][block] + dense[parameters.INNER_BIASES][block]).relu()
        hidden = hidden + inner @ dense[parameters.OUTER_WEIGHTS][block] + dense[parameters.OUTER_BIASES][block]
    return _apply_layer_norm(dense, -1, hidden)
