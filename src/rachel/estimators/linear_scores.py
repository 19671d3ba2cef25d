"""The affine function that linear models and networks without hidden layers share."""

import numpy as np

from rachel.core.jit import Array
from rachel.estimators.base import Estimator
from rachel.estimators.chunking import Matrix, map_row_ranges

_BLOCK_VALUES = 1 << 16


def compute_linear_scores(model: Estimator, X: Matrix, coefficients: Array, intercept: Array | float) -> Array:
    """Return X · coefficients + intercept, in float64."""
    with np.errstate(invalid="ignore"):
        if type(X) is not np.ndarray or X.size <= _BLOCK_VALUES:
            scores = X @ coefficients
        else:  # NumPy would use BLAS threads, and convert all of X to float64 first
            scores = np.empty((len(X), *coefficients.shape[1:]))
            capacity = len(X) if X.dtype == np.float64 else max(_BLOCK_VALUES // X.shape[1], 32)

            def multiply_rows(row_range: slice) -> None:
                for start in range(row_range.start, row_range.stop, capacity):
                    rows = slice(start, min(start + capacity, row_range.stop))
                    with np.errstate(invalid="ignore"):
                        np.matmul(X[rows].astype(np.float64, copy=False), coefficients, out=scores[rows])

            map_row_ranges(multiply_rows, len(X), coefficients.size)
        scores = np.add(scores, intercept, out=scores if scores.dtype == np.float64 else None)
    # NaN or infinity in X propagates to every output, unless BLAS skips a product with 0.
    is_finite = np.isfinite(scores.reshape(len(scores), -1)[:, 0].sum())
    if not is_finite or (type(X) is np.ndarray and not coefficients.all()):
        model._require_finite(X)
    return scores
