"""Processing of a matrix's rows in chunks and on threads."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from rachel.core.jit import Array
from rachel.core.jit.threads import map_on_threads

type Matrix = Any  # a validated 2-D array or CSR array. SciPy has no type annotations

FLOAT_DTYPES = np.dtype(np.float64), np.dtype(np.float32)
_CHUNK_VALUES = 1 << 20  # elements per kernel call
_MIN_SHARD_COST = 2_000_000  # multiplications
_MIN_SHARD_ROWS = 2048  # amortizes a shard's partial result, such as a Gram matrix
_MAX_SHARDS = 32


def as_kernel_array(X: Array) -> Array:
    """Return a C-contiguous float view. It is always read-only, so that one compiled signature serves all data."""
    view = np.require(X, X.dtype if X.dtype in FLOAT_DTYPES else np.float64, ["C", "A"]).view()
    view.flags.writeable = False
    return view


def iter_row_chunks(X: Matrix, row_range: slice = slice(None)) -> Iterator[tuple[slice, Array]]:
    """Yield dense chunks of rows for kernels, so that data in another format is never copied in full."""
    first, end, _ = row_range.indices(X.shape[0])
    size = max(_CHUNK_VALUES // X.shape[1], 512)
    for start in range(first, end, size):
        rows = slice(start, min(start + size, end))
        yield rows, as_kernel_array(X[rows].toarray() if sparse.issparse(X) else X[rows])


def map_row_ranges[Result](function: Callable[[slice], Result], rows: int, row_cost: int) -> list[Result]:
    """Call `function` on consecutive row ranges, on threads. `row_cost` is in multiplications.

    The ranges do not depend on the thread count, so neither does the rounding of a sum over them.
    """
    cost = rows * row_cost
    if cost < 100_000:  # too small for BLAS to use threads either
        return [function(slice(0, rows))]
    count, max_count = 1, min(max(rows // _MIN_SHARD_ROWS, 2), rows, _MAX_SHARDS)
    while 2 * count <= max_count and 2 * count**2 * _MIN_SHARD_COST <= cost:
        count *= 2
    return map_on_threads(function, [slice(i * rows // count, (i + 1) * rows // count) for i in range(count)])


def estimate_median(X: Matrix, weights: Array) -> Array:
    """Return the column medians of a sample. Each is a value of its column, so a constant column cancels exactly."""
    candidates = np.flatnonzero(weights) if not weights.all() else range(X.shape[0])
    sample = X[np.asarray(candidates[:: max(len(candidates) // 31, 1)])]
    ordered = np.sort(sample.toarray() if sparse.issparse(sample) else sample, axis=0)
    return ordered[len(ordered) // 2].astype(np.float64)
