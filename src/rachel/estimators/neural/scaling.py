"""Column moments, for standardizing inputs and targets."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from rachel.core.jit import Array
from rachel.estimators.chunking import Matrix, estimate_median, iter_row_chunks, map_row_ranges
from rachel.estimators.kernels.rows import add_moments, add_sparse_moments

_MAX_STANDARD_SCORE = 20


class Moments(NamedTuple):
    weight: float
    mean: Array
    variance: Array
    minimum: Array
    maximum: Array

    def merge(self, other: Moments) -> Moments:
        weight = self.weight + other.weight
        fraction, delta = other.weight / weight, other.mean - self.mean
        variance = (1 - fraction) * self.variance + fraction * other.variance + fraction * (1 - fraction) * delta**2
        bounds = np.minimum(self.minimum, other.minimum), np.maximum(self.maximum, other.maximum)
        return Moments(weight, self.mean + fraction * delta, variance, *bounds)

    def get_scale(self, center: bool) -> Array:
        """Return each column's divisor: its standard deviation, raised so that no value exceeds _MAX_STANDARD_SCORE.

        Without `center`, as for sparse data, and for a constant column, the divisor is the largest magnitude.
        """
        magnitude = np.maximum(-self.minimum, self.maximum)
        if not center:
            return np.where(magnitude > 0, magnitude, 1)
        max_deviation = np.maximum(self.mean - self.minimum, self.maximum - self.mean)
        is_varying = self.maximum - self.minimum > 1e-14 * magnitude
        std = np.maximum(np.sqrt(self.variance), max_deviation / _MAX_STANDARD_SCORE)
        return np.where(is_varying, std, np.maximum(magnitude, 1))


def compute_column_moments(X: Matrix, weights: Array) -> Moments:
    weight = float(weights.sum())
    if sparse.issparse(X):
        add_sparse_moments(X.indptr, X.indices, X.data, weights / weight, by_column := np.zeros((X.shape[1], 4)))
        mean, square, minimum, maximum = by_column.T.copy()
        return Moments(weight, mean, np.maximum(square - mean**2, 0), minimum, maximum)
    origin = estimate_median(X, weights)

    def accumulate(row_range: slice) -> Array:
        sums = np.zeros((4, X.shape[1]))
        for rows, data in iter_row_chunks(X, row_range):
            add_moments(data, weights[rows], origin, sums)
        return sums

    first, second, minimum, maximum = np.stack(map_row_ranges(accumulate, *X.shape), axis=1)
    offset = first.sum(axis=0) / weight
    with np.errstate(invalid="ignore"):  # the caller reports NaN and infinity
        variance = np.maximum(second.sum(axis=0) / weight - offset**2, 0)
        return Moments(weight, origin + offset, variance, origin + minimum.min(axis=0), origin + maximum.max(axis=0))
