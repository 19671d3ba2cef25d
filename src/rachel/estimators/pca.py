"""Principal component analysis."""

from dataclasses import KW_ONLY, dataclass
from functools import reduce
from numbers import Integral
from operator import iadd
from typing import Self

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, svds
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from rachel.core.jit import Array
from rachel.core.jit.blas import limit_blas_threads
from rachel.core.serialization.model_file import validate_array
from rachel.core.validation import validate_choice, validate_float, validate_int
from rachel.errors import RachelError
from rachel.estimators.base import MatrixLike, Seed, Transformer, rollback_on_error
from rachel.estimators.chunking import Matrix, estimate_median, iter_row_chunks, map_row_ranges
from rachel.estimators.kernels.rows import gather_rows
from rachel.estimators.linear.covariance import (
    CrossProducts,
    compute_cross_products,
    compute_square_root,
    create_centered_operator,
)

_MIN_VARIANCE_RATIO = 1e-7  # a smaller variance, relative to the largest, needs a second pass or an SVD
_MIN_ITERATIVE_SIZE = 1500  # with more rows and columns, a few components are computed iteratively
_MIN_WIDE_FEATURES = 128  # with more, the products and the eigendecomposition dominate the time
_MAX_FLOAT32_AMPLIFICATION = 100  # of the products' relative rounding error, in a variance


@dataclass(repr=False, eq=False)
class PCA(Transformer):
    """`n_components` is a count, a fraction of the variance to keep, or None for all.

    The components are exact, so the options of scikit-learn's approximate solvers have no effect.
    """

    n_components: int | float | None = None
    _: KW_ONLY
    copy: bool = True
    whiten: bool = False
    svd_solver: str = "auto"
    tol: float = 0.0
    iterated_power: int | str = "auto"
    n_oversamples: int = 10
    power_iteration_normalizer: str = "auto"
    random_state: Seed = None
    _fitted_keys = (
        "components_",
        "mean_",
        "n_components_",
        "n_samples_",
        "singular_values_",
        "explained_variance_",
        "explained_variance_ratio_",
        "noise_variance_",
    )

    def _validate_options(self) -> None:
        super()._validate_options()
        validate_choice("svd_solver", self.svd_solver, ("auto", "full", "covariance_eigh", "arpack", "randomized"))
        validate_choice("power_iteration_normalizer", self.power_iteration_normalizer, ("auto", "QR", "LU", "none"))
        validate_float("tol", self.tol, 0)
        validate_int("n_oversamples", self.n_oversamples)
        if self.iterated_power != "auto":
            validate_int("iterated_power", self.iterated_power, 0)

    @rollback_on_error
    @limit_blas_threads()
    def fit(self, X: MatrixLike, y: object = None) -> Self:
        self._validate_options()
        X = self._validate_input(X, reset=True, ensure_min_samples=2)
        (rows, features), max_count, requested = X.shape, min(X.shape), self.n_components
        if isinstance(requested, Integral):
            validate_int("n_components, which cannot exceed n_samples or n_features,", requested, 1, max_count)
        elif requested is not None:
            validate_float("n_components, as a fraction of the variance,", requested, 0, 1, exclusive_minimum=True)
            if requested == 1:
                raise RachelError("n_components=1.0 is ambiguous. Pass 1 for one component, or None for all.")
        count = int(requested) if isinstance(requested, Integral) else max_count
        if max_count > _MIN_ITERATIVE_SIZE and count < max_count // 20:
            decompose = self._decompose_iteratively
        else:
            decompose = self._decompose_covariance if rows >= features else self._decompose_gram
        mean, squares, components, total = decompose(X, count)
        ratios = squares / total if total > 0 else np.zeros(len(squares))
        if requested is not None and not isinstance(requested, Integral):
            count = min(int(np.searchsorted(ratios.cumsum(), requested, side="right")) + 1, max_count)
        components = components[:count]
        largest = components[np.arange(count), np.abs(components).argmax(axis=1)]
        self.components_ = np.ascontiguousarray(components * np.sign(largest)[:, None])  # scikit-learn's signs
        self.mean_, self.n_components_, self.n_samples_ = mean, count, rows
        self.singular_values_, self.explained_variance_ratio_ = np.sqrt(squares[:count]), ratios[:count]
        self.explained_variance_ = squares[:count] / (rows - 1)
        residual_variance = max(total - squares[:count].sum(), 0.0) / (rows - 1)
        self.noise_variance_ = residual_variance / (max_count - count) if count < max_count else 0.0
        return self

    # Each _decompose method returns the mean, the squared singular values (descending), the components and the total.

    def _decompose_covariance(self, X: Matrix, count: int) -> tuple[Array, Array, Array, float]:
        weights, no_targets = np.ones(X.shape[0]), np.zeros((X.shape[0], 0))
        if X.dtype == np.float32 and X.shape[1] > _MIN_WIDE_FEATURES and X.shape[0] >= 10 * X.shape[1]:
            products = compute_cross_products(X, no_targets, weights, True, dtype=np.float32)
            if result := _decompose_float32_products(products, count):
                return result
        products = compute_cross_products(X, no_targets, weights, True)
        self._require_finite(X, products.centered)
        squares, components = _compute_top_eigenpairs(products.centered, count)
        varying_count = int(np.count_nonzero(products.centered.diagonal()))
        if squares[min(count, varying_count) - 1] < _MIN_VARIANCE_RATIO * squares[0]:
            root = compute_square_root(X, weights, True, products).to_matrix() * (products.centered.diagonal() > 0)
            order = np.argsort(-products.centered.diagonal())  # large columns first keeps small values accurate
            _, singular, right = linalg.svd(linalg.qr(root[:, order], mode="r")[0], lapack_driver="gesvd")
            squares, components = singular**2, right[:, np.argsort(order)]
        return (products.origin + products.offset, np.maximum(squares, 0), components, np.trace(products.centered))

    def _decompose_gram(self, X: Matrix, count: int) -> tuple[Array, Array, Array, float]:
        mean, centered = self._center_data(X)
        parts = map_row_ranges(
            lambda shard: centered[:, shard] @ centered[:, shard].T, X.shape[1], len(centered) ** 2 // 2
        )
        products = reduce(iadd, parts)
        values, vectors = linalg.eigh(products, subset_by_index=(len(products) - count, len(products) - 1))
        rank = min(count, len(products) - 1)  # centering removes one dimension
        if not values[-rank] > _MIN_VARIANCE_RATIO * values[-1]:
            _, singular, components = linalg.svd(centered, full_matrices=False)
            return mean, singular**2, components, np.trace(products)
        squares, components = np.zeros(count), np.zeros((count, X.shape[1]))
        squares[:rank] = values[::-1][:rank]
        components[:rank] = (vectors[:, ::-1][:, :rank] / np.sqrt(squares[:rank])).T @ centered
        if rank < count:  # complete the basis with an orthogonal unit vector
            axis = np.einsum("ij,ij->j", components, components).argmin()
            components[-1] = np.eye(1, X.shape[1], axis)[0] - components[:, axis] @ components
            components[-1] /= np.linalg.norm(components[-1])
        return mean, squares, components, np.trace(products)

    def _decompose_iteratively(self, X: Matrix, count: int) -> tuple[Array, Array, Array, float]:
        if sparse.issparse(X):
            X = X.astype(np.float64, copy=False)
            mean = X.mean(axis=0)
            centered = create_centered_operator(X, mean)
            total = X.data @ X.data - X.shape[0] * mean @ mean
        else:
            mean, data = self._center_data(X)
            centered, total = _create_threaded_operator(data), np.vdot(data, data)
        _, singular, components = svds(centered, count, tol=1e-6, return_singular_vectors="vh", rng=0)
        order = np.argsort(-singular)
        return mean, singular[order] ** 2, components[order], total

    def _center_data(self, X: Matrix) -> tuple[Array, Array]:
        origin = estimate_median(X, np.ones(X.shape[0]))
        centered = X - origin
        offset = centered.mean(axis=0)
        self._require_finite(X, offset)
        centered -= offset
        return origin + offset, centered

    def transform(self, X: MatrixLike) -> Array:
        X = self._validate_predict_input(X)
        axes = (self.components_ / self._get_whitening_scale()[:, None]).T
        scores = np.empty((X.shape[0], axes.shape[1]), np.float32 if X.dtype == np.float32 else np.float64)
        if sparse.issparse(X):
            return np.subtract(X @ axes, self.mean_ @ axes, out=scores)

        axes = axes.astype(scores.dtype)  # centering, which could lose digits, stays in float64

        def project(row_range: slice) -> None:
            capacity = min(max(2**15 // X.shape[1], 128), X.shape[0])
            block = np.empty((capacity, X.shape[1]), scores.dtype)
            row_indices, ones = np.arange(capacity), np.ones(X.shape[1])
            for rows, data in iter_row_chunks(X, row_range):
                for start in range(0, len(data), capacity):
                    count = min(capacity, len(data) - start)
                    if not gather_rows(data[start:], row_indices[:count], self.mean_, ones, block):
                        self._require_finite(X)
                    scores[rows][start : start + count] = block[:count] @ axes

        map_row_ranges(project, X.shape[0], axes.size)
        return scores

    @limit_blas_threads()
    def inverse_transform(self, X: MatrixLike) -> Array:
        check_is_fitted(self)
        scores = check_array(X)
        if scores.shape[1] != self.n_components_:
            raise RachelError(f"X has {scores.shape[1]} columns, but there are {self.n_components_} components.")
        return self._cast_output(scores, scores * self._get_whitening_scale() @ self.components_ + self.mean_)

    def get_covariance(self) -> Array:
        """Return the covariance under probabilistic PCA (Tipping and Bishop 1999)."""
        check_is_fitted(self)
        signal = self._compute_signal_variance()
        return self.components_.T * signal @ self.components_ + self.noise_variance_ * np.eye(self.n_features_in_)

    @limit_blas_threads()
    def score_samples(self, X: MatrixLike) -> Array:
        """Return each row's log-likelihood under probabilistic PCA."""
        X = self._validate_predict_input(X)
        self._require_finite(X)
        centered = X - self.mean_
        scores = centered @ self.components_.T
        floor = np.finfo(float).eps * max(self.explained_variance_[0], 1e-290)
        variances, noise = (
            np.maximum(self._compute_signal_variance() + self.noise_variance_, floor),
            max(self.noise_variance_, floor),
        )
        deviance = (scores**2 / variances).sum(axis=1) + np.log(2 * np.pi * variances).sum()
        if residual_count := self.n_features_in_ - self.n_components_:
            residuals = centered - scores @ self.components_
            deviance += (residuals**2).sum(axis=1) / noise + residual_count * np.log(2 * np.pi * noise)
        return self._cast_output(X, -deviance / 2)

    def score(self, X: MatrixLike, y: object = None) -> float:
        return float(self.score_samples(X).mean())

    def _compute_signal_variance(self) -> Array:
        """Return the variance along each component, without noise. With `whiten`, scikit-learn scales it again."""
        signal = np.maximum(self.explained_variance_ - self.noise_variance_, 0)
        return signal * self.explained_variance_ if self.whiten else signal

    def _get_whitening_scale(self) -> Array:
        if not self.whiten:
            return np.ones(self.n_components_)
        scale = np.sqrt(self.explained_variance_)
        return np.where(scale > 1e-14 * scale[0], scale, 1)  # do not scale a component of zero variance

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "components_")

    def _validate_fitted_attributes(self) -> None:
        super()._validate_fitted_attributes()
        validate_int("n_components_", self.n_components_)
        validate_array(np.asarray(self.noise_variance_), "noise_variance_", (), np.float64)
        validate_array(self.mean_, "mean_", (self.n_features_in_,), np.float64)
        validate_array(self.components_, "components_", (self.n_components_, self.n_features_in_), np.float64)
        validate_array(self.explained_variance_, "explained_variance_", (self.n_components_,), np.float64)


def _compute_top_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """Return at least the `count` largest eigenvalues, descending, and their eigenvectors in rows."""
    size = len(matrix)
    if size > _MIN_WIDE_FEATURES and count < size // 5:
        values, vectors = linalg.eigh(matrix, subset_by_index=(size - count, size - 1), check_finite=False)
    else:
        values, vectors = np.linalg.eigh(matrix)
    return values[::-1], vectors.T[::-1]


def _decompose_float32_products(products: CrossProducts, count: int) -> tuple[Array, Array, Array, float] | None:
    """Return None if float32 rounding, overflow or underflow would show in a kept variance or in the residual one.

    The rounding error of the variance along v is proportional to Σ vⱼ² · column_squaresⱼ.
    """
    if not np.isfinite(products.centered).all():
        return None
    squares, components = _compute_top_eigenpairs(products.centered, count)
    column_squares = products.centered.diagonal() + products.weight * (products.offset**2 + 1e-30)
    total, variances, error_scales = (
        np.trace(products.centered),
        squares[:count],
        components[:count] ** 2 @ column_squares,
    )
    if count < len(column_squares):
        variances, error_scales = np.r_[variances, total - variances.sum()], np.r_[error_scales, column_squares.sum()]
    if (error_scales > _MAX_FLOAT32_AMPLIFICATION * variances).any():
        return None
    return products.origin + products.offset, squares, components, total


def _create_threaded_operator(matrix: Array) -> LinearOperator:
    def forward(vectors: Array) -> Array:
        return np.concatenate(map_row_ranges(lambda rows: np.dot(matrix[rows], vectors), *matrix.shape))

    def backward(vectors: Array) -> Array:
        return np.sum(map_row_ranges(lambda rows: np.dot(matrix[rows].T, vectors[rows]), *matrix.shape), axis=0)

    return LinearOperator(matrix.shape, matvec=forward, rmatvec=backward, matmat=forward, rmatmat=backward, dtype=float)
