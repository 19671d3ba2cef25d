"""The Gram matrix of centered columns and its square root, for least squares and PCA."""

from functools import reduce
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator

from rachel.core.jit import Array
from rachel.estimators.chunking import Matrix, as_kernel_array, estimate_median, iter_row_chunks, map_row_ranges
from rachel.estimators.kernels.gram import add_products

_MIN_EIGENVALUE_RATIO = 1e-10  # a smaller eigenvalue, relative to the largest, has few correct digits
_MAX_ROW_COST = 5000  # limits the shards of wide data, each of which allocates a Gram matrix


class CrossProducts(NamedTuple):
    """Cross products of the columns of [X, Y]. Products of two different targets are undefined."""

    weight: float
    origin: Array  # subtracted from each row before multiplying
    offset: Array  # the column means minus `origin`
    centered: Array  # Σ w (x - mean) (x - mean)ᵀ


def compute_cross_products(
    X: Matrix,
    Y: Array,
    weights: Array,
    center: bool,
    transform: Array | None = None,
    origin: Array | None = None,
    dtype: type[np.floating] = np.float64,
) -> CrossProducts:
    """Compute them in one pass. With `transform`, the centered X is first multiplied by that matrix.

    Each chunk's products have precision `dtype`. Centering and the sum over the chunks are in float64.
    """
    features, columns = X.shape[1], X.shape[1] + Y.shape[1] + 1
    if origin is None:
        origin = np.r_[estimate_median(X, weights), estimate_median(Y, weights)] if center else np.zeros(columns - 1)
    padded = np.zeros((0, 0), dtype)
    if transform is not None:
        padded = np.eye(columns, dtype=dtype)
        padded[:features, :features] = transform
    capacity = min(X.shape[0], 128 if columns <= 128 else 384)

    def accumulate(row_range: slice) -> Array:
        scratch, products = np.empty((2, capacity * columns), dtype), np.zeros((columns, columns))
        partial = products if dtype is np.float64 else np.zeros(products.shape, dtype)
        for rows, data in iter_row_chunks(X, row_range):
            add_products(data, as_kernel_array(Y[rows]), weights[rows], origin, padded.ravel(), scratch, partial)
            if partial is not products:
                with np.errstate(invalid="ignore"):
                    products += partial
                partial.fill(0)
        return products

    with np.errstate(invalid="ignore", over="ignore"):  # the caller reports NaN and infinity
        lower = np.tril(
            reduce(iadd, map_row_ranges(accumulate, X.shape[0], min(columns * columns // 4, _MAX_ROW_COST)))
        )
        products = lower + lower.T
        np.fill_diagonal(products, lower.diagonal())
        weight = products[-1, -1]
        offset = products[-1, :-1] / weight if center else np.zeros(columns - 1)
        return CrossProducts(weight, origin, offset, products[:-1, :-1] - weight * np.outer(offset, offset))


def create_centered_operator(X: Matrix, mean: Array, sqrt_weights: Array | float = 1.0) -> LinearOperator:
    """Return sqrt_weights · (X - mean) as an operator that centers within each product, so that X stays sparse."""
    columns = X.T

    def forward(vector: Array) -> Array:
        return sqrt_weights * (X @ vector.ravel() - mean @ vector.ravel())

    def backward(vector: Array) -> Array:
        weighted = sqrt_weights * vector.ravel()
        return columns @ weighted - mean * weighted.sum()

    return LinearOperator(X.shape, matvec=forward, rmatvec=backward, dtype=float)


class GramFactor(NamedTuple):
    """The singular values and right singular vectors of the centered X / scale."""

    scale: Array
    singular: Array  # ascending
    vectors: Array  # in columns

    def to_matrix(self) -> Array:
        """Return R such that RᵀR is the Gram matrix."""
        return self.singular[:, None] * self.vectors.T * self.scale


def compute_square_root(
    X: Matrix, weights: Array, center: bool, products: CrossProducts, alpha: float = 0.0
) -> GramFactor:
    """Factor the Gram matrix of X, from `products`, with `alpha` added to its diagonal.

    Forming it squares the condition number. If that loses a small eigenvalue, a second pass over X in the basis
    of the eigenvectors recovers it, as accurately as a QR factorization.
    """
    features = X.shape[1]
    gram = products.centered[:features, :features] + alpha * np.eye(features)
    scale, values, vectors = compute_scaled_eigendecomposition(gram)
    if values[0] > _MIN_EIGENVALUE_RATIO * values[-1]:
        return GramFactor(scale, np.sqrt(values), vectors)
    transform, means = vectors / scale[:, None], (products.origin + products.offset)[:features]
    gram = compute_cross_products(X, np.zeros((X.shape[0], 0)), weights, center, transform, means).centered
    second_scale, values, second_vectors = compute_scaled_eigendecomposition(gram + alpha * transform.T @ transform)
    factor = GramFactor(second_scale, np.sqrt(np.maximum(values, 0)), second_vectors).to_matrix() @ vectors.T
    _, singular, right = np.linalg.svd(factor)
    return GramFactor(scale, singular[::-1], right[::-1].T)


def compute_scaled_eigendecomposition(products: Array) -> tuple[Array, Array, Array]:
    """Return each column's norm, and the eigenvalues and eigenvectors of the Gram matrix of the normalized columns."""
    scale = np.sqrt(np.maximum(products.diagonal(), 0))
    scale[scale == 0] = 1
    return scale, *np.linalg.eigh(products / scale / scale[:, None])
