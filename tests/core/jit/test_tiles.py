from itertools import product

import numpy as np
import pytest

from rachel.core.jit.tiles import multiply_tiles, transpose


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_product_matches_numpy_and_writes_no_padding(dtype):
    rng = np.random.default_rng(0)
    for m, n, k, is_transposed, padding in product([1, 7, 20], [2, 7, 8, 11, 18, 29], [1, 5], [False, True], [0, 3]):
        a, b = rng.integers(-9, 9, (m, k)).astype(dtype), rng.integers(-9, 9, (k, n + 2)).astype(dtype)
        c, expected = np.full((2, m + 1, n + padding), np.nan, dtype)
        expected[:m, :n] = a @ b[:, :n]
        stored_a = (a.T.ravel(), 1, m) if is_transposed else (a.ravel(), k, 1)
        multiply_tiles((m, n, k), *stored_a, b.ravel(), n + 2, c.ravel(), n + padding)
        np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_transpose_matches_numpy_and_writes_no_padding(dtype):
    for rows, columns in product([3, 8, 21], repeat=2):
        source = np.arange(rows * (columns + 1), dtype=dtype).reshape(rows, -1)
        target, expected = np.full((2, columns + 1, rows + 2), np.nan, dtype)
        expected[:columns, :rows] = source[:, :columns].T
        transpose(rows, columns, source.ravel(), columns + 1, target.ravel(), rows + 2)
        np.testing.assert_array_equal(target, expected)
