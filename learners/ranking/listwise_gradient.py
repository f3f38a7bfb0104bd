"""Kernels that train a listwise network: the gradient of its softmax loss, and a preconditioned Adam step.

At these sizes they are several times as fast as PyTorch, because one example's activations stay in the CPU's cache.
"""

from typing import NamedTuple

import numpy as np

from trailcast.learners.kernels.gil import release_gil
from trailcast.learners.kernels.jit import compile_kernel, compile_kernel_without_refcount
from trailcast.learners.kernels.linalg import (
    add_matrix_product,
    add_scaled_row,
    apply_bias_relu,
    apply_softmax,
    dot_rows,
)
from trailcast.learners.ranking.listwise_network import INPUT_SCALE, ListwiseNetwork

_FIRST_MOMENT_DECAY, _SECOND_MOMENT_DECAY = 0.9, 0.99
_MAX_GRADIENT = np.float32(1e3)


class Batch(NamedTuple):
    """Decoded examples. All fields but `context` have one row for each example and one column for each of its rows.

    Attributes:
        offsets: Added to the logits: the log of the number of rows that a sampled row represents, or -inf for padding.
        is_target: The rows among which the outcome lies. There are several if the outcome is censored.
    """

    codes: np.ndarray
    context: np.ndarray
    offsets: np.ndarray
    is_target: np.ndarray


@compile_kernel
def _fill_zeros(array: np.ndarray) -> None:
    """Zero a contiguous `array`. Numba's own slice assignment does not vectorize."""
    flat_array = array.reshape(array.size)
    for i in range(len(flat_array)):
        flat_array[i] = 0


@compile_kernel_without_refcount
def _scale_codes(codes: np.ndarray, inputs: np.ndarray) -> None:
    for row in range(len(codes)):
        for column in range(codes.shape[1]):
            inputs[row, column] = np.float32(codes[row, column]) * INPUT_SCALE


@compile_kernel_without_refcount
def _backpropagate_relu(activations: np.ndarray, errors: np.ndarray, bias_gradient: np.ndarray) -> None:
    """Zero `errors` where `activations` are zero, and add the sum of their rows to `bias_gradient`."""
    for row in range(len(errors)):
        for column in range(errors.shape[1]):
            errors[row, column] = errors[row, column] if activations[row, column] > 0 else np.float32(0)
        add_scaled_row(bias_gradient, 0, errors, row, np.float32(1))


@compile_kernel_without_refcount
def _differentiate_loss(logits: np.ndarray, is_target: np.ndarray, weight: float) -> float:
    """Replace `logits` by `weight` times the derivatives of the loss, and return the loss."""
    apply_softmax(logits)
    target_probability = np.float32(0)
    for row in range(len(logits)):
        target_probability += logits[row] * is_target[row]
    for row in range(len(logits)):
        logits[row] *= weight * (1 - is_target[row] / target_probability)
    return -np.log(target_probability)


@release_gil
@compile_kernel
def add_gradient(network: ListwiseNetwork, batch: Batch, gradient: ListwiseNetwork) -> np.ndarray:
    """Add the gradient of the mean loss to `gradient`, and return the loss of each example.

    The loss is the negative log of the total probability of the target rows.
    """
    (example_count, row_count), feature_count = batch.offsets.shape, len(network.linear)
    first_width, second_width = network.hidden.shape
    losses, transposed_hidden = np.empty(example_count, np.float32), network.hidden.T.copy()
    inputs, context = np.empty((row_count, feature_count), np.float32), np.empty(batch.context.shape, np.float32)
    first_buffers = np.empty((2, row_count, first_width), np.float32)
    second_buffers = np.empty((2, row_count, second_width), np.float32)
    first_layer, first_errors = first_buffers[0], first_buffers[1]
    second_layer, second_errors = second_buffers[0], second_buffers[1]
    biases = np.zeros((example_count, first_width), np.float32)
    bias_errors = biases.copy()
    logits, start = np.empty(row_count, np.float32), np.int64(0)
    _scale_codes(batch.context, context)
    add_matrix_product(biases, context, network.context, start, context.shape[1])  # type: ignore[misc]
    for example in range(example_count):
        _scale_codes(batch.codes[example], inputs)
        _fill_zeros(first_buffers)
        _fill_zeros(second_buffers)
        add_scaled_row(biases, example, network.bias, 0, np.float32(1))
        add_matrix_product(first_layer, inputs, network.features, start, feature_count)
        apply_bias_relu(first_layer, biases, example)
        add_matrix_product(second_layer, first_layer, network.hidden, start, first_width)
        apply_bias_relu(second_layer, network.hidden_bias, start)
        for row in range(row_count):
            logit = dot_rows(second_layer, row, network.output, 0)
            for column in range(feature_count):
                logit += inputs[row, column] * network.linear[column]
            logits[row] = logit + batch.offsets[example, row]
        losses[example] = _differentiate_loss(logits, batch.is_target[example], np.float32(1 / example_count))
        for row, error in enumerate(logits):
            add_scaled_row(gradient.output, 0, second_layer, row, error)
            add_scaled_row(second_errors, row, network.output, 0, error)
            for column in range(feature_count):
                gradient.linear[column] += inputs[row, column] * error
        _backpropagate_relu(second_layer, second_errors, gradient.hidden_bias)
        add_matrix_product(gradient.hidden, first_layer.T, second_errors, start, row_count)
        add_matrix_product(first_errors, second_errors, transposed_hidden, start, second_width)
        _backpropagate_relu(first_layer, first_errors, bias_errors[example : example + 1])
        add_matrix_product(gradient.features, inputs.T, first_errors, start, row_count)
        add_scaled_row(gradient.bias, 0, bias_errors, example, np.float32(1))
    add_matrix_product(gradient.context, context.T, bias_errors, start, example_count)
    return losses


@compile_kernel
def _transform_first_layer(flat_values: np.ndarray, matrix: np.ndarray, width: int) -> None:
    """Multiply the first layer's weights and bias, which start `flat_values`, by `matrix` from the left, in place."""
    first_layer = flat_values[: len(matrix) * width].reshape(len(matrix), width)
    original = first_layer.copy()
    _fill_zeros(first_layer)
    add_matrix_product(first_layer, matrix, original, np.int64(0), len(matrix))


@release_gil
@compile_kernel
def apply_adam(gradient: np.ndarray, moments: np.ndarray, step_count: int, basis: np.ndarray, width: int) -> None:
    """Replace the flat `gradient` by Adam's direction, which for the first layer is computed in `basis`.

    It updates the two rows of `moments`. A non-finite gradient counts as zero, so that it cannot corrupt them.
    """
    _transform_first_layer(gradient, basis.T, width)
    first_moments, second_moments = moments[0], moments[1]
    first_scale = np.float32(1 / (1 - _FIRST_MOMENT_DECAY**step_count))
    second_scale = np.float32(1 / (1 - _SECOND_MOMENT_DECAY**step_count))
    for i in range(len(gradient)):
        value = gradient[i] if abs(gradient[i]) < _MAX_GRADIENT else np.float32(0)
        first_moments[i] += np.float32(1 - _FIRST_MOMENT_DECAY) * (value - first_moments[i])
        second_moments[i] += np.float32(1 - _SECOND_MOMENT_DECAY) * (value * value - second_moments[i])
        gradient[i] = first_scale * first_moments[i] / (np.sqrt(second_scale * second_moments[i]) + np.float32(1e-8))
    _transform_first_layer(gradient, basis, width)
