"""Kernels over rows of data: column moments, and standardized copies of selected rows."""

import math

import numpy as np

from rachel.core.jit import Array, kernel
from rachel.core.jit.intrinsics import cast_like, prefetch_row

_PREFETCH_DISTANCE = 4  # rows. Hardware prefetching cannot follow a shuffled order


@kernel
def add_moments(data: Array, weights: Array, origin: Array, sums: Array) -> None:
    """Update `sums` (4, features) with each column's Σ w d, Σ w d², min d and max d, where d = data - origin."""
    linear, squares, minimum, maximum = sums[0], sums[1], sums[2], sums[3]
    for row in range(len(data)):
        values, weight = data[row], weights[row]
        for j in range(values.size):
            deviation = values[j] - origin[j]
            linear[j] += weight * deviation
            squares[j] += weight * deviation * deviation
        for j in range(values.size):
            deviation = values[j] - origin[j]
            minimum[j] = deviation if deviation < minimum[j] else minimum[j]
            maximum[j] = deviation if deviation > maximum[j] else maximum[j]


@kernel
def add_sparse_moments(indptr: Array, columns: Array, values: Array, weights: Array, sums: Array) -> None:
    """`add_moments` for CSR data and origin 0. `sums` is (features, 4), because columns are accessed at random."""
    for row in range(weights.size):
        for index in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column, value = np.uint64(columns[index]), np.float64(values[index])
            sums[column, 0] += weights[row] * value
            sums[column, 1] += weights[row] * value * value
            sums[column, 2], sums[column, 3] = min(sums[column, 2], value), max(sums[column, 3], value)


@kernel
def gather_rows(data: Array, row_indices: Array, shift: Array, scale: Array, block: Array) -> bool:
    """block[i] = (data[row_indices[i]] - shift) · scale, computed in float64. Return whether all are finite."""
    finite = True
    for row in range(row_indices.size):
        values, target = data[row_indices[row]], block[row]
        prefetch_row(data[row_indices[min(row + _PREFETCH_DISTANCE, row_indices.size - 1)]])
        for j in range(values.size):
            target[j] = scaled = cast_like(block, (values[j] - shift[j]) * scale[j])
            finite &= abs(scaled) < cast_like(block, math.inf)
    return finite


@kernel
def gather_sparse_rows(
    source: tuple[Array, Array, Array], row_indices: Array, scale: Array, target: tuple[Array, ...]
) -> None:
    """target[i] = source[row_indices[i]] · scale. Both are CSR (indptr, indices, data); target's indptr is filled."""
    (source_indptr, source_columns, source_values), (indptr, columns, values) = source, target
    for row in range(row_indices.size):
        next_row = row_indices[min(row + _PREFETCH_DISTANCE, row_indices.size - 1)]
        prefetch_row(source_columns[source_indptr[next_row] : source_indptr[next_row + 1]])
        prefetch_row(source_values[source_indptr[next_row] : source_indptr[next_row + 1]])
        start, index = np.uint64(source_indptr[row_indices[row]]), np.uint64(indptr[row])
        for i in range(np.uint64(indptr[row + 1] - indptr[row])):
            columns[index + i] = column = source_columns[start + i]
            values[index + i] = source_values[start + i] * scale[np.uint64(column)]


@kernel
def gather_one_hot(labels: Array, row_indices: Array, block: Array) -> None:
    """block[i] = one_hot(labels[row_indices[i]]). With one column, block[i] is the label itself."""
    flat_view, outputs = block.flat, block.shape[1]
    for i in range(row_indices.size * outputs):
        flat_view[i] = 0
    for row in range(row_indices.size):
        if outputs == 1:
            block[row, 0] = labels[row_indices[row]]
        else:
            block[row, labels[row_indices[row]]] = 1
