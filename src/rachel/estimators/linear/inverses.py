"""Two solvers of the normal equations. Each has a `rank`, a `condition` number and the columns' `scale`."""

from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from rachel.core.jit import Array
from rachel.estimators.linear.covariance import CrossProducts, GramFactor

_EPSILON = np.finfo(float).eps


class PseudoInverse:
    """Solve by singular value decomposition. Collinear columns get the minimum-norm solution."""

    def __init__(self, gram_factor: GramFactor, products: CrossProducts, dtype: np.dtype) -> None:
        self.scale, singular, vectors = gram_factor
        # A singular value counts as zero if it is within the rounding error of the data.
        means = (products.origin + products.offset)[: len(singular)]
        is_varying = products.centered.diagonal()[: len(means)] > 0
        magnitudes = np.sqrt(1 + products.weight * np.where(is_varying, means / self.scale, 0) ** 2)
        epsilon = float(np.finfo(dtype).eps) if dtype.kind == "f" else _EPSILON
        noise = np.maximum(epsilon, 4 * _EPSILON) * np.sqrt(vectors.T**2 @ magnitudes**2) + 20 * _EPSILON * singular[-1]
        self.is_nonzero = singular > np.minimum(noise, 1e-4 * singular[-1])
        self.rank = int(self.is_nonzero.sum())
        self.condition = singular[-1] / singular[self.is_nonzero][0] if self.rank else 1.0
        self._inverse_factor = vectors[:, self.is_nonzero] / singular[self.is_nonzero] / self.scale[:, None]
        self._null_space = vectors[:, ~self.is_nonzero]
        if self._null_space.size:
            cleaned = np.where(np.abs(self._null_space) > 1e-13, self._null_space, 0)
            self._null_space = np.linalg.qr(cleaned / self.scale[:, None])[0]

    def __call__(self, right_sides: Array) -> Array:
        solutions = self._inverse_factor @ (self._inverse_factor.T @ right_sides)
        return solutions - self._null_space @ (self._null_space.T @ solutions) if self._null_space.size else solutions


class CholeskyInverse(NamedTuple):
    """Solve by Cholesky factorization, which is much faster. `factorize` returns None if it is ill-conditioned."""

    factor: Array
    scale: Array
    rank: int
    condition: float

    @classmethod
    def factorize(cls, products: Array, alpha: float) -> Self | None:
        scale = np.sqrt(np.maximum(products.diagonal(), 0) + alpha)
        if not scale.all():
            return None
        scaled = products / scale / scale[:, None]
        np.fill_diagonal(scaled, 1)
        norm = np.abs(scaled).sum(axis=0).max()
        factor, failed = linalg.lapack.dpotrf(scaled.T, overwrite_a=True)
        if failed or not (reciprocal := linalg.lapack.dpocon(factor, norm)[0]) > 1e-7:
            return None
        return cls(factor, scale, len(scale), reciprocal**-0.5)

    def __call__(self, right_sides: Array) -> Array:
        return linalg.lapack.dpotrs(self.factor, right_sides / self.scale[:, None])[0] / self.scale[:, None]
