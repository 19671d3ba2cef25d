"""Binary and multinomial logistic regression, by penalized maximum likelihood."""

import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, sparse
from scipy.linalg.blas import daxpy
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning

from rachel.core.jit import Array
from rachel.core.jit.blas import limit_blas_threads
from rachel.core.nn.losses import LOG, SOFTMAX
from rachel.core.validation import validate_bool, validate_choice, validate_float, validate_int
from rachel.errors import RachelError
from rachel.estimators.base import MatrixLike, Seed, rollback_on_error, validate_sample_weight
from rachel.estimators.chunking import Matrix
from rachel.estimators.classes import (
    ClassWeight,
    apply_class_weight,
    compute_probabilities,
    encode_labels,
    get_class_indices,
    squeeze_binary_scores,
)
from rachel.estimators.kernels.descent import Objective
from rachel.estimators.linear.base import LinearModel
from rachel.estimators.neural.batching import (
    Dataset,
    FullBatchEvaluator,
    InPlaceEvaluator,
    NetworkParameters,
    NonFiniteError,
    to_row_indexable,
)
from rachel.estimators.neural.scaling import compute_column_moments

_MAX_FULL_HESSIAN_WEIGHTS = 600
_MAX_SHARED_HESSIAN_FEATURES = 1000  # up to this many features, all classes share one matrix
_SOLVERS = "auto", "lbfgs", "liblinear", "newton-cd", "newton-cd-gram", "newton-cg", "newton-cholesky", "sag", "saga"
_DIAGONAL_SAMPLE_ROWS = 1000
_MAX_DENSE_SAMPLE_FEATURES = 300
_SAMPLE_ROWS_PER_WEIGHT = 100  # in the preconditioner's sample


@dataclass(repr=False, eq=False, kw_only=True)
class LogisticRegression(ClassifierMixin, LinearModel):
    """Minimizes Σ log loss + alpha |w|² / 2. `C` is 1 / alpha, so `alpha=0` and `C=np.inf` disable the penalty.

    The features need no scaling. There is one solver, so `solver`, `dual`, `intercept_scaling`, `verbose` and
    `random_state` have no effect. Only the L2 penalty is supported.
    """

    alpha: float = 1.0
    C: float | str = "deprecated"
    l1_ratio: float = 0.0
    dual: bool | str = "deprecated"
    tol: float = 1e-5
    fit_intercept: bool = True
    intercept_scaling: float | str = "deprecated"
    class_weight: ClassWeight = None
    random_state: Seed = None
    solver: str = "auto"
    max_iter: int = 1000
    verbose: int = 0
    warm_start: bool = False
    _fitted_keys = "coef_", "intercept_", "classes_", "n_iter_"

    @rollback_on_error
    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        self._validate_options()
        X, y = self._validate_input(X, y, reset=True)
        classes, labels = encode_labels(y)
        if len(classes) < 2:
            raise RachelError(f"LogisticRegression needs at least 2 classes, but the data has one class: {classes[0]}")
        weights = apply_class_weight(self.class_weight, classes, labels, validate_sample_weight(sample_weight, len(y)))
        decay = (self.alpha if self.C == "deprecated" else 1 / float(self.C)) / weights.sum()
        data, outputs = Dataset(to_row_indexable(X), labels, weights), 1 if len(classes) == 2 else len(classes)
        sample = _sample_rows(data, (X.shape[1] + 1) * outputs)
        params = self._initialize_parameters(data, sample, classes, decay)
        decays = np.repeat(decay * params.x_scale**2, outputs)  # the penalty is on the coefficients in X's units
        objective = Objective(LOG if outputs == 1 else SOFTMAX, 0.0, 0.0, decays, bool(self.fit_intercept))
        preconditioner = _Preconditioner(params, data, sample, decays, self.fit_intercept)
        try:
            with limit_blas_threads():
                if 4 * len(sample) < len(y):  # an approximate solution on the sample saves most full passes
                    evaluator = FullBatchEvaluator(params, data, sample)
                    self._minimize(evaluator, objective, preconditioner, max(self.tol, 1e-3))
                in_place = InPlaceEvaluator.is_applicable(params, data.X)
                evaluator = (InPlaceEvaluator if in_place else FullBatchEvaluator)(params, data)
                if in_place and len(sample) < len(y):
                    self._require_finite(X)
                steps, converged = self._minimize(evaluator, objective, preconditioner, self.tol)
        except NonFiniteError:
            self._raise_non_finite(X)
        if not converged:
            message = f"LogisticRegression did not converge in {steps} steps. Increase max_iter or alpha."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        matrix = params.weights.reshape(-1, outputs)
        matrix = matrix - matrix.mean(axis=1, keepdims=True) if outputs > 1 else matrix
        self.coef_ = np.ascontiguousarray(matrix[:-1].T * params.x_scale)
        self.intercept_ = matrix[-1] - self.coef_ @ params.x_shift
        self.classes_, self.n_iter_ = classes, np.array([steps])
        return self

    def _validate_options(self) -> None:
        super()._validate_options()
        validate_float("alpha", self.alpha, 0)
        if self.C != "deprecated" and self.alpha != 1:
            raise RachelError(f"Set either alpha or C, not both: alpha={self.alpha!r}, C={self.C!r}.")
        if self.C not in ("deprecated", np.inf):
            validate_float("C", self.C, 0, exclusive_minimum=True)
        if self.l1_ratio:
            raise RachelError(f"LogisticRegression supports only the L2 penalty, not l1_ratio={self.l1_ratio!r}.")
        validate_float("tol", self.tol, 0)
        validate_int("max_iter", self.max_iter)
        validate_choice("solver", self.solver, _SOLVERS)
        if self.dual != "deprecated":
            validate_bool("dual", self.dual)
        if self.intercept_scaling != "deprecated":
            validate_float("intercept_scaling", self.intercept_scaling, 0, exclusive_minimum=True)

    def _initialize_parameters(self, data: Dataset, sample: Array, classes: Array, decay: float) -> NetworkParameters:
        weights = data.weights
        assert weights is not None
        moments = compute_column_moments(data.X[sample] if len(sample) < len(weights) else data.X, weights[sample])
        self._require_finite(data.X, moments.variance)
        center = self.fit_intercept and not sparse.issparse(data.X)
        shift = np.where(center, moments.mean, 0.0)
        scale = np.sqrt(moments.variance + (moments.mean - shift) ** 2 + decay)
        scale = np.where(scale > 1e-14 * np.abs(shift), scale, np.maximum(np.abs(shift), 1))
        matrix = np.zeros((len(shift) + 1, 1 if len(classes) == 2 else len(classes)))
        if self.warm_start and hasattr(self, "coef_"):
            if not np.array_equal(classes, self.classes_) or self.coef_.shape[1] != len(shift):
                raise RachelError("warm_start needs the same classes and features as the last fit.")
            matrix[:-1] = (self.coef_ * scale).T
            matrix[-1] = self.intercept_ + self.coef_ @ shift if self.fit_intercept else 0
        sizes = len(shift), matrix.shape[1]
        return NetworkParameters(sizes, "linear", matrix.ravel(), shift, 1 / scale, shift[:0], shift[:0])

    def _minimize(
        self, evaluator: FullBatchEvaluator, objective: Objective, preconditioner: _Preconditioner, tol: float
    ) -> tuple[int, bool]:
        """Run L-BFGS (Nocedal 1980) in place, and return the iteration count and whether it converged.

        The initial inverse Hessian comes from `preconditioner`, which SciPy's L-BFGS cannot take.
        """
        weights, evaluate = evaluator.params.weights, partial(evaluator.compute_value_and_gradient, objective)
        corrections: deque[tuple[Array, Array, float]] = deque(maxlen=20 if weights.size < 10**5 else 8)
        value, gradient = evaluate(weights)
        solve, refresh_value = preconditioner.compute_inverse(), value
        for steps in range(1, self.max_iter + 1):
            if value < 0.8 * refresh_value or steps in (8, 16, 32, 64, 128):  # the preconditioner is stale
                solve, refresh_value = preconditioner.compute_inverse(), value
                if not preconditioner.diagonal_only:  # a diagonal is less accurate than the stored corrections
                    corrections.clear()
            direction = -_apply_two_loop_recursion(gradient, corrections, solve)
            slope, step_size = direction @ gradient, 1.0
            if np.abs(gradient).max() <= tol and -slope <= tol**1.5:
                weights += direction
                return steps, True
            while True:
                new_value, new_gradient = evaluate(weights + step_size * direction)
                if new_value <= value + 1e-4 * step_size * slope + 1e-14 * value:
                    break
                step_size /= 3
                if step_size < 1e-15:
                    return steps, True
            change = new_gradient - gradient
            if change @ direction > 0:
                corrections.append((step_size * direction, change, 1 / (step_size * (change @ direction))))
            weights += step_size * direction
            value, gradient = new_value, new_gradient
            if -slope < 1e-24:
                return steps, True
        return self.max_iter, False

    def decision_function(self, X: MatrixLike) -> Array:
        return self._cast_output(X, squeeze_binary_scores(self._compute_scores(X)))

    def predict(self, X: MatrixLike) -> Array:
        scores = self._compute_scores(X)
        return self.classes_[get_class_indices(scores)]

    def predict_proba(self, X: MatrixLike) -> Array:
        return self._cast_output(X, compute_probabilities(self._compute_scores(X)))

    def predict_log_proba(self, X: MatrixLike) -> Array:
        return self._cast_output(X, np.log(compute_probabilities(self._compute_scores(X))))

    def _validate_fitted_attributes(self) -> None:
        super()._validate_fitted_attributes()
        if self.coef_.ndim != 2 or len(self.classes_) != max(len(self.coef_), 2):
            raise ValueError("coef_ does not match classes_")


def _is_wide_sparse(X: Matrix) -> bool:
    """Return whether even a sample of X is too wide to convert to a dense array."""
    return sparse.issparse(X) and X.shape[1] > _MAX_DENSE_SAMPLE_FEATURES


def _sample_rows(data: Dataset, weight_count: int) -> Array:
    assert data.weights is not None
    rows, sample_size = len(data.weights), min(max(_SAMPLE_ROWS_PER_WEIGHT * weight_count, 5000), 15_000)
    if rows <= 2 * sample_size or _is_wide_sparse(data.X):
        return np.arange(rows)
    candidates = np.flatnonzero(data.weights)
    sample_size = min(sample_size, len(candidates))
    return np.sort(np.random.default_rng(0).choice(candidates, sample_size, replace=False, shuffle=False))


def _apply_two_loop_recursion(
    gradient: Array, corrections: deque[tuple[Array, Array, float]], solve: Callable[[Array], Array]
) -> Array:
    direction, alphas = gradient.copy(), []
    for step, change, rho in reversed(corrections):
        alphas.append(rho * (step @ direction))
        direction = daxpy(change, direction, a=-alphas[-1])
    direction = solve(direction)
    if corrections:
        _, change, rho = corrections[-1]
        direction /= rho * (change @ solve(change))
    for (step, change, rho), alpha in zip(corrections, reversed(alphas), strict=True):
        direction = daxpy(step, direction, a=alpha - rho * (change @ direction))
    return direction


class _Preconditioner:
    """The Hessian over a sample of rows: full, shared by all classes, or diagonal, depending on its size."""

    def __init__(self, params: NetworkParameters, data: Dataset, sample: Array, decays: Array, intercept: bool) -> None:
        assert data.weights is not None
        self.matrix = params.weights.reshape(-1, params.sizes[-1])
        self.decays = np.r_[decays[:: params.sizes[-1]], 0.0] + 1e-10
        self.diagonal_only = _is_wide_sparse(data.X) or params.sizes[0] > _MAX_SHARED_HESSIAN_FEATURES
        if self.diagonal_only and not sparse.issparse(data.X):  # standardized columns have similar curvature
            sample = sample[data.weights[sample] > 0]
            sample = sample[:: len(sample) // _DIAGONAL_SAMPLE_ROWS + 1]
        self.weights = data.weights[sample] / data.weights[sample].sum()
        self.intercept = intercept
        ones = np.full((len(sample), 1), float(intercept))
        if _is_wide_sparse(data.X):
            values = data.X.data * params.x_scale[data.X.indices]
            scaled = sparse.csr_array((values, data.X.indices, data.X.indptr), data.X.shape)
            self.rows = sparse.hstack([scaled, sparse.csr_array(ones)], format="csr")
        else:
            self.rows = np.hstack([data.X[sample].toarray() if sparse.issparse(data.X) else data.X[sample], ones])
            self.rows[:, :-1] -= params.x_shift
            self.rows[:, :-1] *= params.x_scale

    @cached_property
    def _squares(self) -> Matrix:
        return self.rows**2

    def compute_inverse(self) -> Callable[[Array], Array]:
        rows, outputs = self.rows, self.matrix.shape[1]
        probabilities = compute_probabilities(rows @ self.matrix)[:, -outputs:]
        curvatures = self.weights[:, None] * probabilities * (1 - probabilities)
        if self.diagonal_only:
            return self._invert_centered_diagonal(curvatures)
        if outputs == 1 or self.matrix.size > _MAX_FULL_HESSIAN_WEIGHTS:
            weighted = rows * np.sqrt(curvatures.mean(axis=1, keepdims=True))
            hessian = weighted.T @ weighted + np.diag(self.decays)
        else:
            hessian = self._compute_softmax_hessian(probabilities)
        factor = linalg.cho_factor(hessian + 1e-12 * np.diag(hessian.diagonal()), check_finite=False)[0]
        return lambda gradient: linalg.lapack.dpotrs(factor, gradient.reshape(len(hessian), -1))[0].ravel()

    def _invert_centered_diagonal(self, curvatures: Array) -> Callable[[Array], Array]:
        """Invert the diagonal Hessian of the centered features. Sparse features are not centered in the data."""
        diagonal = self._squares.T @ curvatures + self.decays[:, None]
        means = self.rows.T @ curvatures / diagonal[-1] if self.intercept else np.zeros_like(diagonal)
        means[-1] = 0
        inverse = 1 / np.maximum(diagonal - diagonal[-1] * means**2, 1e-6 * diagonal)

        def solve(gradient: Array) -> Array:
            gradients = gradient.reshape(means.shape)
            step = (gradients - means * gradients[-1]) * inverse
            step[-1] -= np.einsum("ij,ij->j", means, step)
            return step.ravel()

        return solve

    def _compute_softmax_hessian(self, probabilities: Array) -> Array:
        """Σ w · x xᵀ ⊗ (diag(p) - p pᵀ)"""
        features, outputs = self.matrix.shape
        stride = max(len(probabilities) // (12 * self.matrix.size + 500), 1)
        rows, probabilities, weights = self.rows[::stride], probabilities[::stride], self.weights[::stride]
        weighted = rows * np.sqrt(weights / weights.sum())[:, None]
        kronecker = (weighted[:, :, None] * probabilities[:, None, :]).reshape(len(rows), -1)
        hessian, diagonal = -(kronecker.T @ kronecker).reshape(features, outputs, features, outputs), np.arange(outputs)
        blocks = (kronecker.T @ weighted).reshape(features, outputs, features)
        hessian[:, diagonal, :, diagonal] += blocks.transpose(1, 0, 2)
        # Adding a constant to all scores leaves the loss unchanged, so that direction may have any curvature.
        hessian += np.eye(features)[:, None, :, None] / outputs
        return hessian.reshape(self.matrix.size, -1) + np.diag(np.repeat(self.decays, outputs))
