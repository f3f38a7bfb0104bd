"""Linear algebra on small float32 matrices whose row length is a multiple of `SIMD_WIDTH`. Nothing checks bounds.

At these sizes the overhead of a BLAS call exceeds its work, and Numba's auto-vectorized loops are too short to reach
their vector body.
"""

from typing import Any

import numpy as np

from trailcast.learners.kernels.alignment import SIMD_WIDTH
from trailcast.learners.kernels.jit import (
    compile_inline_kernel,
    compile_internal_kernel,
    compile_kernel,
    compile_kernel_without_refcount,
)
from trailcast.learners.kernels.matrix_access import (
    approximate_log2,
    get_column_indices,
    get_mantissas,
    load_vector,
    store_vector,
    transpose_block,
)
from trailcast.learners.kernels.simd import elementwise_max, find_max_element, sum_elements

TILE_ROW_COUNT = 6  # The accumulators of six rows fit in registers, even in the sixteen of AVX2.


@compile_inline_kernel
def fill_rows(matrix: np.ndarray, start_row: int, stop_row: int, value: float) -> None:
    """Compute `matrix[start_row:stop_row] = value`."""
    for row in range(start_row, stop_row):
        for column in range(0, matrix.shape[1], SIMD_WIDTH):
            store_vector(matrix, row, column, value)


@compile_internal_kernel
def transpose_matrix(out: np.ndarray, source: np.ndarray) -> None:
    """Compute `out = source.T`. Both dimensions must be multiples of 8."""
    for row in range(0, source.shape[0], 8):
        for column in range(0, source.shape[1], 8):
            transpose_block(out, source, row, column)


@compile_inline_kernel
def add_scaled_row(out: np.ndarray, out_row: int, source: np.ndarray, source_row: int, scale: float) -> None:
    """Compute `out[out_row] += scale * source[source_row]`."""
    for column in range(0, out.shape[1], SIMD_WIDTH):
        sums = load_vector(out, out_row, column) + load_vector(source, source_row, column) * scale
        store_vector(out, out_row, column, sums)


@compile_inline_kernel
def dot_rows(left: np.ndarray, left_row: int, right: np.ndarray, right_row: int) -> float:
    """Return `left[left_row] @ right[right_row]`."""
    sums = load_vector(left, left_row, 0) * load_vector(right, right_row, 0)
    for column in range(SIMD_WIDTH, left.shape[1], SIMD_WIDTH):
        sums = sums + load_vector(left, left_row, column) * load_vector(right, right_row, column)
    return sum_elements(sums)


@compile_kernel_without_refcount
def apply_bias_relu(matrix: np.ndarray, biases: np.ndarray, bias_row: int) -> None:
    """Compute `matrix = relu(matrix + biases[bias_row])` in place, in the columns that `biases` has."""
    for row in range(len(matrix)):
        for column in range(0, biases.shape[1], SIMD_WIDTH):
            sums = load_vector(matrix, row, column) + load_vector(biases, bias_row, column)
            store_vector(matrix, row, column, elementwise_max(sums, 0.0))


@compile_internal_kernel
def add_matrix_columns(
    out: np.ndarray, left: np.ndarray, right: np.ndarray, start: int, stop: int, column_count: int
) -> None:
    """Compute `out[:, :column_count] += left[:, start:stop] @ right[start:stop, :column_count]`."""
    tiled_row_count = len(out) - len(out) % TILE_ROW_COUNT
    for i in range(0, tiled_row_count, TILE_ROW_COUNT):
        for j in range(0, column_count, SIMD_WIDTH):
            sum0, sum1, sum2 = load_vector(out, i, j), load_vector(out, i + 1, j), load_vector(out, i + 2, j)
            sum3, sum4, sum5 = load_vector(out, i + 3, j), load_vector(out, i + 4, j), load_vector(out, i + 5, j)
            for k in range(np.uint64(start), np.uint64(stop)):  # Unsigned, to omit Numba's negative-index check.
                weights = load_vector(right, k, j)
                sum0 = sum0 + weights * left[i, k]
                sum1 = sum1 + weights * left[i + 1, k]
                sum2 = sum2 + weights * left[i + 2, k]
                sum3 = sum3 + weights * left[i + 3, k]
                sum4 = sum4 + weights * left[i + 4, k]
                sum5 = sum5 + weights * left[i + 5, k]
            for tile_row, sums in enumerate((sum0, sum1, sum2, sum3, sum4, sum5)):
                store_vector(out, i + tile_row, j, sums)
    for i in range(tiled_row_count, len(out)):
        for j in range(0, column_count, SIMD_WIDTH):
            sum0 = load_vector(out, i, j)
            sum1 = sum0 * 0  # A second accumulator halves the dependency chain.
            for k in range(start, stop - 1, 2):
                sum0 = sum0 + load_vector(right, k, j) * left[i, np.uint64(k)]
                sum1 = sum1 + load_vector(right, k + 1, j) * left[i, np.uint64(k + 1)]
            if (stop - start) % 2:
                sum0 = sum0 + load_vector(right, stop - 1, j) * left[i, stop - 1]
            store_vector(out, i, j, sum0 + sum1)


@compile_kernel_without_refcount
def add_matrix_product(out: np.ndarray, left: np.ndarray, right: np.ndarray, start: int, stop: int) -> None:
    """Compute `out += left[:, start:stop] @ right[start:stop]`. The rows of `left` may have any length.

    >>> left, right = np.arange(21, dtype=np.float32).reshape(7, 3), np.ones((3, 32), np.float32)
    >>> out = np.ones((7, 32), np.float32)
    >>> add_matrix_product(out, left, right, 1, 3)
    >>> bool((out == 1 + left[:, 1:] @ right[1:]).all())
    True
    """
    add_matrix_columns(out, left, right, np.int64(start), np.int64(stop), out.shape[1])


@compile_inline_kernel
def compute_exponentials(exponents: Any) -> Any:
    """Return exp(x) for a SIMD vector of `exponents` up to 60, as the Taylor series of exp(x / 64), squared six times.

    An exponent below -60 counts as -60.
    """
    x = elementwise_max(exponents, -60.0) * (1 / 64)
    result = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))))))
    for _ in range(6):
        result = result * result
    return result


@compile_inline_kernel
def compute_logarithms(values: Any) -> Any:
    """Return ln(x) for a SIMD vector of positive `values`, within 2e-6. The series is that of 2 artanh(z)."""
    mantissas = get_mantissas(values)
    z = (mantissas - 1) / (mantissas + 1)
    square = z * z
    series = 2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
    return approximate_log2(values, 0) * np.log(2) + z * series


@compile_kernel_without_refcount
def apply_row_softmax(matrix: np.ndarray, row: int, start: int, stop: int) -> None:
    """Convert the logits `matrix[row, start:stop]` to strictly positive probabilities in place.

    The following elements, up to a multiple of `SIMD_WIDTH` from `start`, must be finite, and are set to zero.

    >>> logits = np.zeros((1, 16), np.float32)
    >>> logits[0, :3] = 0.5, -2, -30
    >>> expected = np.exp(logits[0, :3]) / np.exp(logits[0, :3]).sum()
    >>> apply_row_softmax(logits, 0, 0, 3)
    >>> np.allclose(logits[0], [*expected, *[0] * 13], rtol=1e-4, atol=0)
    True
    """
    sums = get_column_indices(0) * 0
    maxima = sums - 1e30
    for column in range(start, stop, SIMD_WIDTH):
        is_padding = get_column_indices(column - stop) > -1
        maxima = elementwise_max(maxima, load_vector(matrix, row, column) - 1e30 * is_padding)
    max_logit = find_max_element(maxima)
    for column in range(start, stop, SIMD_WIDTH):
        is_logit = get_column_indices(column - stop) < 0
        exponentials = is_logit * compute_exponentials(is_logit * (load_vector(matrix, row, column) - max_logit))
        store_vector(matrix, row, column, exponentials)
        sums += exponentials
    scale = np.float32(1) / sum_elements(sums)
    for column in range(start, stop, SIMD_WIDTH):
        store_vector(matrix, row, column, load_vector(matrix, row, column) * scale)


@compile_kernel
def apply_softmax(logits: np.ndarray) -> None:
    """Call `apply_row_softmax` for a vector of `logits` that has no padding."""
    padded = np.zeros((1, len(logits) + SIMD_WIDTH), np.float32)
    for index in range(len(logits)):
        padded[0, index] = logits[index]
    apply_row_softmax(padded, np.int64(0), np.int64(0), len(logits))
    for index in range(len(logits)):
        logits[index] = padded[0, index]
