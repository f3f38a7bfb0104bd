"""A network that maps a list of rows of feature codes, and their common context, to a probability distribution.

The next-visit ranker, the discovery ranker and the time models are instances of it.
"""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from trailcast.learners.core.parameters import Parameter, ParameterLayout
from trailcast.learners.core.weights import Weights
from trailcast.learners.kernels.alignment import SIMD_WIDTH, copy_aligned
from trailcast.learners.kernels.jit import compile_inline_kernel, compile_kernel, compile_kernel_without_refcount
from trailcast.learners.kernels.linalg import TILE_ROW_COUNT, apply_row_softmax, fill_rows
from trailcast.learners.kernels.matrix_access import allocate_on_stack, load_vector, store_vector
from trailcast.learners.kernels.prefetch import order_loads
from trailcast.learners.kernels.simd import elementwise_max, sum_elements
from trailcast.learners.ranking.features import CODES_PER_DOUBLING

INPUT_SCALE = np.float32(1 / 64)
_MAX_WIDTH = 144
"""The maximum number of inputs or outputs of a layer. It is no power of two, so that rows use different cache sets."""
_ACTIVE_CAPACITY = _MAX_WIDTH + 1
_MAXIMA_ROW = TILE_ROW_COUNT
_TILE_HEIGHT = TILE_ROW_COUNT + 1  # A tile holds the activations of several rows, and then each column's maximum.


class ListwiseNetwork(NamedTuple):
    """Two hidden layers and a linear path."""

    features: Any
    context: Any
    bias: Any
    hidden: Any
    hidden_bias: Any
    output: Any
    linear: Any


def compute_prior_weights(feature_count: int, exponents: Mapping[Any, float]) -> np.ndarray:
    """Return the linear weights that score a row by the product of (1 + value × scale) ** exponent."""
    weights = np.array([exponents.get(column, 0) for column in range(feature_count)], np.float32)
    weights *= np.log(2) / CODES_PER_DOUBLING / INPUT_SCALE
    return weights


class ListwiseLayout(ParameterLayout):
    """The parameters of a `ListwiseNetwork`. The output layer starts at zero, so the untrained network is linear.

    Args:
        prefix: The stored name of the network.
        prior_weights: The initial linear weight of each feature.
        context_count: The number of context columns.
        widths: The widths of the two hidden layers, which are multiples of `SIMD_WIDTH`.
        added_context_count: How many of the last context columns are missing from older models. Their weights are a
            separate parameter that starts at zero.
        origin_weights: The linear weights from which stored models are differences, if not `prior_weights`.
    """

    def __init__(
        self,
        prefix: str,
        prior_weights: np.ndarray,
        context_count: int,
        widths: tuple[int, int],
        added_context_count: int = 0,
        origin_weights: np.ndarray | None = None,
    ) -> None:
        feature_count, (first_width, second_width) = len(prior_weights), widths
        if (width := max(feature_count, *widths)) > _MAX_WIDTH:
            raise ValueError(f"a layer of {prefix} has the width {width}; expected at most {_MAX_WIDTH}")
        # The names are stored in models and seed the initial weights. Training relies on the first layer being first.
        parameters = {
            "features": Parameter((feature_count, first_width), std=feature_count**-0.5),
            "context": Parameter((context_count - added_context_count, first_width), std=feature_count**-0.5),
            "added_context": Parameter((added_context_count, first_width)),
            "bias": Parameter((1, first_width)),
            "hidden": Parameter((first_width, second_width), std=first_width**-0.5),
            "hidden_bias": Parameter((1, second_width)),
            "output": Parameter((1, second_width)),
            "linear": Parameter((feature_count,), mean=prior_weights if origin_weights is None else origin_weights),
        }
        super().__init__(prefix, {name: parameter for name, parameter in parameters.items() if prod(parameter.shape)})
        shapes = {name: parameters[name].shape for name in ListwiseNetwork._fields}
        self._field_shapes = list((shapes | {"context": (context_count, first_width)}).values())
        self._prior_weights = prior_weights

    def view_network(self, flat_parameters: np.ndarray) -> ListwiseNetwork:
        """Return the network whose fields are views of consecutive parts of `flat_parameters`."""
        segments = np.split(flat_parameters, np.cumsum([prod(shape) for shape in self._field_shapes[:-1]]))
        return ListwiseNetwork(*(part.reshape(shape) for part, shape in zip(segments, self._field_shapes, strict=True)))

    def load_served_parameters(self, model: Weights, seed: int) -> np.ndarray:
        """Return the result of `load_flat_parameters`, with the prior's linear weights if `model` is untrained."""
        flat_parameters = self.load_flat_parameters(model, seed)
        if not self.is_trained(model):
            self.view_network(flat_parameters).linear[:] = self._prior_weights
        return flat_parameters

    def load_network(self, model: Weights, seed: int) -> ListwiseNetwork:
        """Return the network of `model`, as aligned arrays for `apply_network`."""
        return ListwiseNetwork(*map(copy_aligned, self.view_network(self.load_served_parameters(model, seed))))

    def is_trained(self, model: Weights) -> bool:
        """Return whether `model` has learned anything for this network."""
        return bool(np.any(model.dense.get(f"{self.prefix}.linear", 0)))


@compile_inline_kernel
def _load_tile(codes: np.ndarray, first_row: int, last_row: int, tile: np.ndarray) -> None:
    """Fill `tile` with the scaled `codes` from `first_row` on, repeating `last_row`. Later columns are arbitrary."""
    for column in range(0, codes.shape[1], SIMD_WIDTH):
        maxima = load_vector(tile, _MAXIMA_ROW, column) * 0
        for tile_row in range(TILE_ROW_COUNT):
            row = min(first_row + tile_row, last_row)
            if row * codes.shape[1] + column + SIMD_WIDTH <= codes.size:
                store_vector(tile, tile_row, column, load_vector(codes, row, column) * INPUT_SCALE)
            else:  # A vector would extend past the end of the array.
                for index in range(column, min(column + SIMD_WIDTH, codes.shape[1])):
                    tile[tile_row, index] = codes[row, index] * INPUT_SCALE
            maxima = elementwise_max(maxima, load_vector(tile, tile_row, column))
        store_vector(tile, _MAXIMA_ROW, column, maxima)


@compile_inline_kernel
def _apply_layer(inputs: np.ndarray, weights: np.ndarray, bias: np.ndarray, outputs: np.ndarray) -> None:
    """Compute the tile `outputs = relu(inputs @ weights + bias)`, skipping the columns of `inputs` that are zero."""
    active_columns, active_count = allocate_on_stack(1, _ACTIVE_CAPACITY, np.uint64), np.uint64(0)
    for column in range(len(weights)):
        active_columns[0, active_count] = column
        active_count += np.uint64(inputs[_MAXIMA_ROW, column] > 0)
    active_columns[0, active_count] = _MAX_WIDTH  # A sentinel.
    for column in range(0, weights.shape[1], SIMD_WIDTH):
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = load_vector(bias, 0, column)
        index, k = np.uint64(0), active_columns[0, 0]
        while k != np.uint64(_MAX_WIDTH):
            row = load_vector(weights, k, column)
            order_loads()  # Otherwise all six inputs are loaded first, which spills the accumulators.
            sum0 += row * inputs[0, k]
            sum1 += row * inputs[1, k]
            sum2 += row * inputs[2, k]
            sum3 += row * inputs[3, k]
            sum4 += row * inputs[4, k]
            sum5 += row * inputs[5, k]
            index += np.uint64(1)
            k = active_columns[0, index]
        maxima = sum0
        for tile_row, sums in enumerate((sum0, sum1, sum2, sum3, sum4, sum5)):
            store_vector(outputs, tile_row, column, elementwise_max(sums, 0.0))
            maxima = elementwise_max(maxima, sums)
        store_vector(outputs, _MAXIMA_ROW, column, maxima)


@compile_kernel_without_refcount
def _fill_probabilities(
    network: ListwiseNetwork, codes: np.ndarray, starts: np.ndarray, contexts: np.ndarray, results: np.ndarray
) -> None:
    inputs = allocate_on_stack(_TILE_HEIGHT, _MAX_WIDTH, np.float32)
    first_layer = allocate_on_stack(_TILE_HEIGHT, _MAX_WIDTH, np.float32)
    second_layer = allocate_on_stack(_TILE_HEIGHT, _MAX_WIDTH, np.float32)
    bias, linear = allocate_on_stack(1, _MAX_WIDTH, np.float32), allocate_on_stack(1, _MAX_WIDTH, np.float32)
    fill_rows(inputs, 0, _TILE_HEIGHT, 0.0)
    fill_rows(linear, 0, 1, 0.0)
    for column in range(len(network.linear)):
        linear[0, column] = network.linear[column]
    for index in range(len(contexts)):
        start, stop = starts[index], starts[index + 1]
        for column in range(0, network.bias.shape[1], SIMD_WIDTH):
            sums = load_vector(network.bias, 0, column)
            for k in range(contexts.shape[1]):
                sums += load_vector(network.context, k, column) * (np.float32(contexts[index, k]) * INPUT_SCALE)
            store_vector(bias, 0, column, sums)
        for first_row in range(start, stop, TILE_ROW_COUNT):
            _load_tile(codes, first_row, stop - 1, inputs)
            _apply_layer(inputs, network.features, bias, first_layer)
            _apply_layer(first_layer, network.hidden, network.hidden_bias, second_layer)
            for tile_row in range(min(TILE_ROW_COUNT, stop - first_row)):
                sums = load_vector(inputs, tile_row, 0) * load_vector(linear, 0, 0)
                for column in range(SIMD_WIDTH, codes.shape[1], SIMD_WIDTH):
                    sums += load_vector(inputs, tile_row, column) * load_vector(linear, 0, column)
                for column in range(0, network.output.shape[1], SIMD_WIDTH):
                    sums += load_vector(second_layer, tile_row, column) * load_vector(network.output, 0, column)
                results[0, first_row + tile_row] = sum_elements(sums)
        apply_row_softmax(results, np.int64(0), start, stop)


@compile_kernel
def apply_network_to_lists(
    network: ListwiseNetwork, codes: np.ndarray, starts: np.ndarray, contexts: np.ndarray
) -> np.ndarray:
    """Return the probability of each row of `codes` within its list.

    List `i` is `codes[starts[i] : starts[i + 1]]`, and has the context codes `contexts[i]`.
    """
    results = np.zeros((1, len(codes) + SIMD_WIDTH), np.float32)
    _fill_probabilities(network, codes, starts, contexts, results)
    return results[0, : len(codes)]


def apply_network(network: ListwiseNetwork, codes: np.ndarray, context: np.ndarray) -> np.ndarray:
    """Return the probability of each row of `codes`, which are one list. `context` has one row."""
    return apply_network_to_lists(network, codes, np.array([0, len(codes)]), context)
