"""Ordinary least squares and ridge regression, in closed form."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, sparse
from scipy.sparse.linalg import lsmr
from sklearn.base import MultiOutputMixin, RegressorMixin

from rachel.core.jit import Array
from rachel.core.jit.blas import limit_blas_threads
from rachel.core.validation import validate_choice, validate_float, validate_int
from rachel.errors import RachelError
from rachel.estimators.base import MatrixLike, Rollback, Seed, validate_sample_weight
from rachel.estimators.chunking import Matrix, as_kernel_array, iter_row_chunks, map_row_ranges
from rachel.estimators.kernels.gram import add_residual_products
from rachel.estimators.linear.base import LinearModel
from rachel.estimators.linear.covariance import (
    CrossProducts,
    compute_cross_products,
    compute_square_root,
    create_centered_operator,
)
from rachel.estimators.linear.inverses import CholeskyInverse, PseudoInverse
from rachel.estimators.neural.scaling import compute_column_moments

_EPSILON = np.finfo(float).eps
_MAX_UNREFINED_CONDITION = 30  # below this, the normal equations lose three digits at most
_ALWAYS_REFINE_SIZE = 2000  # elements of X. Below this, refinement has negligible cost
_BLOCK_COLUMNS = 512
_RIDGE_SOLVERS = "auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"
_MIN_CHOLESKY_FEATURES = 150  # with more, try Cholesky before the slower eigendecomposition
_MAX_DIRECT_SPARSE_FEATURES = 500  # sparse data with more is solved iteratively


@dataclass(repr=False, eq=False, kw_only=True)
class _LeastSquares(MultiOutputMixin, RegressorMixin, LinearModel):
    fit_intercept: bool = True
    copy_X: bool = True
    tol: float = 1e-6
    positive: bool = False
    _fitted_keys = "coef_", "intercept_", "rank_", "n_iter_"

    def predict(self, X: MatrixLike) -> Array:
        return self._cast_output(X, self._compute_scores(X))

    @limit_blas_threads()
    def _fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None, alpha: Any) -> Self:
        self._validate_options()
        validate_float("tol", self.tol, 0)
        X, y = self._validate_input(X, y, reset=True, multi_output=True, y_numeric=True)
        weights, Y = validate_sample_weight(sample_weight, X.shape[0]), np.asarray(y, np.float64).reshape(len(y), -1)
        if np.size(alpha) not in (1, Y.shape[1]):
            raise RachelError(f"Number of targets ({Y.shape[1]}) and size of alpha ({len(alpha)}) do not correspond.")
        is_tall = np.count_nonzero(weights) > X.shape[1]
        solve = self._solve_tall if is_tall or self.positive else self._solve_wide
        if sparse.issparse(X) and X.shape[1] > _MAX_DIRECT_SPARSE_FEATURES and not self.positive:
            solve = self._solve_sparse
        if np.size(alpha) == 1:
            solution = solve(X, Y, weights, float(np.ravel(alpha)[0]))
        else:
            solution = np.hstack([solve(X, Y[:, [j]], weights, float(np.ravel(alpha)[j])) for j in range(Y.shape[1])])
        coef, intercepts = np.ascontiguousarray(solution[:-1].T), solution[-1].copy()
        self.coef_, self.intercept_ = (coef, intercepts) if y.ndim > 1 else (coef[0], intercepts[0])
        return self

    def _solve_tall(self, X: Matrix, Y: Array, weights: Array, alpha: float) -> Array:
        """Solve the normal equations, with iterative refinement if they are ill-conditioned."""
        features, products = X.shape[1], compute_cross_products(X, Y, weights, self.fit_intercept)
        self._require_finite(X, products.centered)
        inverse: PseudoInverse | CholeskyInverse | None = None
        if features > _MIN_CHOLESKY_FEATURES and not self.positive:
            inverse = CholeskyInverse.factorize(products.centered[:features, :features], alpha)
        if inverse is None:
            gram_factor = compute_square_root(X, weights, self.fit_intercept, products, alpha)
            inverse = PseudoInverse(gram_factor, products, X.dtype)
        self.rank_ = inverse.rank
        means = products.origin + products.offset
        coef = inverse(products.centered[:features, features:])
        if self.positive and isinstance(inverse, PseudoInverse):
            from scipy.optimize import nnls

            factor = gram_factor.to_matrix() * inverse.is_nonzero[:, None]
            coef = np.column_stack([nnls(factor, factor @ unconstrained)[0] for unconstrained in coef.T])
        solution = np.vstack([coef, means[features:] - means[:features] @ coef])
        max_condition = _MAX_UNREFINED_CONDITION * (100 if X.dtype == np.float32 else 1)
        if not self.positive and (inverse.condition > max_condition or X.shape[0] * features < _ALWAYS_REFINE_SIZE):
            for j in range(Y.shape[1]):
                solution[:, j] = self._refine(X, Y[:, j], weights, alpha, products, inverse, solution[:, j].copy())
        return solution

    def _refine(
        self,
        X: Matrix,
        y: Array,
        weights: Array,
        alpha: float,
        products: CrossProducts,
        inverse: PseudoInverse | CholeskyInverse,
        solution: Array,
    ) -> Array:
        origin, offset = products.origin[: X.shape[1]], products.offset[: X.shape[1]]

        def accumulate(shard: slice) -> Array:
            scratch, sums = np.empty((2, 64)), np.zeros((2, len(solution)))
            for rows, data in iter_row_chunks(X, shard):
                add_residual_products(data, as_kernel_array(y[rows]), weights[rows], origin, solution, scratch, sums)
            return sums

        for _ in range(8):
            parts = np.concatenate(map_row_ranges(accumulate, X.shape[0], 30 * X.shape[1]))
            sums = np.array([math.fsum(column) for column in parts.T.tolist()])
            step = inverse((sums[:-1] - offset * sums[-1] - alpha * solution[:-1])[:, None])[:, 0]
            solution[:-1] += step
            if self.fit_intercept:
                solution[-1] += sums[-1] / products.weight - (origin + offset) @ step
            # Each iteration multiplies the error by about ε times the squared condition number.
            remaining_error = np.abs(step * inverse.scale).max() * min(100 * _EPSILON * inverse.condition**2, 1)
            if remaining_error <= _EPSILON * np.abs(solution[:-1] * inverse.scale).min():
                break
        return solution

    def _solve_wide(self, X: Matrix, Y: Array, weights: Array, alpha: float) -> Array:
        """Solve the dual problem: with no more rows than columns, the minimum-norm solution is in the row space."""
        X = X.toarray() if sparse.issparse(X) else X
        if not weights.all():
            X, Y, weights = X[weights > 0], Y[weights > 0], weights[weights > 0]
        x_mean, y_mean = (compute_column_moments(values, weights).mean for values in (X, Y))
        self._require_finite(X, x_mean)
        x_mean, y_mean, sqrt_w = (x_mean * self.fit_intercept, y_mean * self.fit_intercept, np.sqrt(weights)[:, None])
        null_vector = self.fit_intercept * sqrt_w / math.sqrt(weights.sum())  # the null vector that centering creates

        def project(values: Array) -> Array:
            """Remove the component along `null_vector` that rounding of the means leaves."""
            return values - null_vector @ (null_vector.T @ values)

        def iter_blocks(shard: slice) -> Iterator[Array]:
            """Yield blocks of centered columns that fit in the CPU cache."""
            for start in range(shard.start, shard.stop, _BLOCK_COLUMNS):
                columns = slice(start, min(start + _BLOCK_COLUMNS, shard.stop))
                yield X[:, columns] - x_mean[columns]

        parts = map_row_ranges(lambda shard: sum(b @ b.T for b in iter_blocks(shard)), X.shape[1], len(X) ** 2 // 2)
        kernel, Y = project(project(sum(parts) * sqrt_w * sqrt_w.T).T), project((Y - y_mean) * sqrt_w)
        kernel += null_vector * null_vector.T * (np.trace(kernel) / len(X))  # nonsingular, with the same solution
        kernel[np.diag_indices_from(kernel)] += alpha
        factor, failed = linalg.lapack.dpotrf(kernel)
        self.rank_ = len(X) - self.fit_intercept
        if not failed and linalg.lapack.dpocon(factor, np.abs(kernel).sum(axis=0).max())[0] > 1e-7:
            dual_coef = sqrt_w * project(linalg.cho_solve((factor, False), Y))
            blocks = map_row_ranges(lambda shard: [b.T @ dual_coef for b in iter_blocks(shard)], X.shape[1], len(X))
            coef = np.vstack(list(chain(*blocks)))
        else:
            left, singular, right = linalg.svd(project((X - x_mean) * sqrt_w), full_matrices=False)
            is_nonzero = singular > 4 * math.sqrt(len(X)) * _EPSILON * singular[0]
            gains = singular[is_nonzero] / (singular[is_nonzero] ** 2 + alpha)
            coef = right[is_nonzero].T @ (gains[:, None] * (left[:, is_nonzero].T @ Y))
            self.rank_ = int(is_nonzero.sum())
        return np.vstack([coef, y_mean - x_mean @ coef])

    def _solve_sparse(self, X: Matrix, Y: Array, weights: Array, alpha: float) -> Array:
        """Solve by LSMR, centering within each product so that X stays sparse."""
        fractions, sqrt_w = self.fit_intercept * weights / weights.sum(), np.sqrt(weights)
        x_mean, y_mean = X.T @ fractions, fractions @ Y
        operator = create_centered_operator(X, x_mean, sqrt_w)
        options = {"atol": self.tol, "btol": self.tol, "conlim": 0, "maxiter": 20 * min(X.shape)}
        coef = np.column_stack([lsmr(operator, sqrt_w * y, math.sqrt(alpha), **options)[0] for y in (Y - y_mean).T])
        return np.vstack([coef, y_mean - x_mean @ coef])


@dataclass(repr=False, eq=False, kw_only=True)
class LinearRegression(_LeastSquares):
    """Ordinary least squares, accurate to the last digits that the data determine.

    `tol` matters only for sparse data of over 500 features, which is solved iteratively. `copy_X` and `n_jobs`
    have no effect: X is never modified.
    """

    n_jobs: int | None = None

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        if self.n_jobs is not None:
            validate_int("n_jobs", self.n_jobs, -(2**31))
        with Rollback(self):
            return self._fit(X, y, sample_weight, 0.0)


@dataclass(repr=False, eq=False)
class Ridge(_LeastSquares):
    """Minimises |y - Xw|² + alpha |w|². `alpha` may have one value for each output.

    It is solved as `LinearRegression` is, so `solver`, `max_iter`, `copy_X` and `random_state` have no effect.
    """

    alpha: float | Array = 1.0
    _: KW_ONLY
    max_iter: int | None = None
    tol: float = 1e-4
    solver: str = "auto"
    random_state: Seed = None

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        validate_choice("solver", self.solver, _RIDGE_SOLVERS)
        if self.max_iter is not None:
            validate_int("max_iter", self.max_iter)
        for alpha in np.ravel(self.alpha).tolist():
            validate_float("alpha", alpha, 0)
        with Rollback(self):
            self._fit(X, y, sample_weight, self.alpha)
        self.n_iter_ = 1
        return self
