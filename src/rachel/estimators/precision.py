"""The floating-point precision that an estimator's training data had, or needed."""

from typing import Literal

import numpy as np

from rachel.estimators.chunking import Matrix

type Precision = Literal["float32", "float64", "any"]

PRECISIONS = "float32", "float64", "any"
MAX_OFFSET_RATIO = 1e-4 * 2**24  # magnitude / range, above which float32 rounds by more than 1e-4 of the range
_MAX_FLOAT32_INTEGER = 2**24
_SAMPLE_ROWS = 8


def infer_precision(X: Matrix) -> Precision:
    """Return "float32" for float32 data, "float64" if float32 would lose a column's detail, and otherwise "any".

    A column loses detail if its values are large relative to their range, or all exceed 2²⁴, as timestamps do.
    """
    if X.dtype == np.float32:
        return "float32"
    if type(X) is not np.ndarray:
        values = X.data[: X.indptr[min(_SAMPLE_ROWS, X.shape[0])]]
        return "float64" if np.abs(values).max(initial=0) > _MAX_FLOAT32_INTEGER else "any"
    sample = np.abs(X[:: max(len(X) // _SAMPLE_ROWS, 1)], dtype=np.float64)
    high, low = np.maximum.reduce(sample), np.minimum.reduce(sample)
    has_offset = (low > _MAX_FLOAT32_INTEGER) | ((low < high) & (low > high * (1 - 1 / MAX_OFFSET_RATIO)))
    if not has_offset.any():
        return "any"
    with np.errstate(over="ignore"):
        return "float64" if (sample.astype(np.float32) != sample)[:, has_offset].any() else "any"
