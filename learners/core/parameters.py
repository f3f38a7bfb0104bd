"""Conversion between `Weights` and the arrays that networks compute with: flat parameter vectors and table rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod, sqrt
from typing import Any

import numpy as np

from trailcast.errors import TrailcastError
from trailcast.learners.core.keys import find_sorted_keys, hash_id
from trailcast.learners.core.seeding import generate_seeded_rows
from trailcast.learners.core.weights import Rows, Weights


@dataclass(frozen=True)
class Parameter:
    """The shape of a parameter array, and the standard deviation and mean of its uniform initial values."""

    shape: tuple[int, ...]
    std: float = 0.0
    mean: float | np.ndarray = 0.0


class ParameterLayout:
    """The order and shapes of a network's parameters within one flat vector.

    `<prefix>.<name>` is a parameter's key in `Weights.dense`, and also seeds its initial values. Both strings are
    therefore part of the stored format: a model trained under another name loses that parameter without an error.

    >>> layout = ParameterLayout("demo", {"scale": Parameter((2,), mean=1), "matrix": Parameter((2, 3), std=0.1)})
    >>> model = Weights(dense={"demo.scale": np.array([0.5, 0], np.float32)})
    >>> layout.split_parameters(layout.load_flat_parameters(model, seed=0))["scale"].tolist()
    [1.5, 1.0]
    """

    def __init__(self, prefix: str, parameters: Mapping[str, Parameter]) -> None:
        self.prefix = prefix
        self.parameters = dict(parameters)
        self.sizes = [prod(parameter.shape) for parameter in self.parameters.values()]

    def load_flat_parameters(self, model: Weights, seed: int) -> np.ndarray:
        """Return the flat float32 vector of the initial values for `seed` plus the learned differences in `model`."""
        segments = []
        for (name, parameter), size in zip(self.parameters.items(), self.sizes, strict=True):
            stored_name = f"{self.prefix}.{name}"
            noise = _generate_noise(stored_name, size, seed).reshape(parameter.shape)
            learned = model.dense.get(stored_name, np.zeros(parameter.shape))
            _check_shape(stored_name, learned.shape, parameter.shape)
            # Uniform noise of width 1 has the standard deviation 1 / sqrt(12).
            segments.append((parameter.mean + sqrt(12) * parameter.std * noise + learned).ravel())
        return np.concatenate(segments, dtype=np.float32)

    def split_parameters(self, flat_parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return each parameter by name, as a view of `flat_parameters`."""
        return self.reshape_parameters(np.split(flat_parameters, np.cumsum(self.sizes)[:-1]))

    def reshape_parameters(self, segments: Any) -> dict[str, Any]:
        """Name and reshape `segments`, the consecutive arrays or tensors of lengths `sizes`."""
        return {
            name: segment.reshape(parameter.shape)
            for (name, parameter), segment in zip(self.parameters.items(), segments, strict=True)
        }

    def to_dense_weights(self, flat_delta: np.ndarray) -> dict[str, np.ndarray]:
        """Return a difference of two flat vectors in the form of `Weights.dense`."""
        return {f"{self.prefix}.{name}": delta for name, delta in self.split_parameters(flat_delta).items()}


@lru_cache(maxsize=256)
def _generate_noise(stored_name: str, size: int, seed: int) -> np.ndarray:
    return generate_seeded_rows(np.array([hash_id(stored_name)]), size, seed, salt=0)


def gather_rows(tables: dict[str, Rows], name: str, keys: np.ndarray, width: int) -> np.ndarray:
    """Return the rows of the table `name` for `keys`. A missing key or table gives rows of `width` zeros."""
    table = tables.get(name)
    if table is None or not len(table.keys):
        return np.zeros((len(keys), width), np.float32)
    _check_shape(name, table.row_shape, (width,))
    indices, is_present = find_sorted_keys(table.keys, keys)
    return np.where(is_present[:, None], table.take_values(indices), np.float32(0))


def get_table_keys(tables: dict[str, Rows], name: str) -> np.ndarray:
    """Return the keys of the table `name`, or an empty array if the table is missing."""
    return tables[name].keys if name in tables else np.zeros(0, np.int64)


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Return `rows` scaled to unit L2 norm. Zero rows stay zero."""
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), np.float32(1e-12))


def _check_shape(name: str, actual_shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> None:
    if actual_shape != expected_shape:
        raise TrailcastError(
            f"the model's {name} has shape {actual_shape}, but the settings require {expected_shape}; run with the"
            " --revamp-dim, --revamp-blocks, --sequence-length and --dimension that it was trained with"
        )
