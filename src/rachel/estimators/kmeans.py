"""k-means clustering, initialized by greedy k-means++ (Arthur and Vassilvitskii 2007)."""

import math
import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state

from rachel.core.jit import Array
from rachel.core.jit.blas import limit_blas_threads
from rachel.core.serialization.model_file import validate_array
from rachel.core.validation import validate_choice, validate_float, validate_int
from rachel.errors import RachelError
from rachel.estimators.base import MatrixLike, Seed, Transformer, rollback_on_error, validate_sample_weight
from rachel.estimators.chunking import Matrix, as_kernel_array, map_row_ranges
from rachel.estimators.kernels import clustering
from rachel.estimators.neural.scaling import compute_column_moments

_SAMPLE_ROWS = 10_000  # for estimating the mean and variance
_MIN_PRODUCT_COLUMNS = 16  # a narrower product is no faster
_MIN_MARGIN_ROWS = 2000  # with fewer, skipping rows saves less than it costs
_NO_MARGINS = np.zeros(0)


@dataclass(repr=False, eq=False)
class KMeans(ClusterMixin, Transformer):
    """Lloyd's algorithm, which skips the rows that cannot change cluster.

    An empty cluster takes the row that is farthest from its assigned center.
    `algorithm`, `copy_x` and `verbose` have no effect. X is never modified.
    """

    n_clusters: int = 8
    _: KW_ONLY
    init: str | ArrayLike | Callable[..., ArrayLike] = "k-means++"
    n_init: int | str = "auto"
    max_iter: int = 300
    tol: float = 1e-4
    verbose: int = 0
    random_state: Seed = None
    copy_x: bool = True
    algorithm: str = "lloyd"
    _fitted_keys = "cluster_centers_", "labels_", "inertia_", "n_iter_"

    @rollback_on_error
    @limit_blas_threads()
    def fit(self, X: MatrixLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        self._validate_options()
        validate_choice("algorithm", self.algorithm, ("lloyd", "elkan"))
        validate_int("n_clusters", self.n_clusters)
        validate_int("max_iter", self.max_iter)
        validate_float("tol", self.tol, 0)
        is_named = isinstance(self.init, str)
        if is_named:
            validate_choice("init", self.init, ("k-means++", "random"))
        is_random = self.init == "random" if is_named else callable(self.init)
        run_count: Any = (10 if is_random else 1) if self.n_init == "auto" else self.n_init
        validate_int("n_init", run_count)
        X = self._validate_input(X, reset=True)
        if X.shape[0] < self.n_clusters:
            raise RachelError(f"n_samples={X.shape[0]} should be >= n_clusters={self.n_clusters}.")
        weights, rng = validate_sample_weight(sample_weight, X.shape[0]), check_random_state(self.random_state)
        sample = np.flatnonzero(weights)[:: np.count_nonzero(weights) // _SAMPLE_ROWS + 1]
        moments = compute_column_moments(X[sample], weights[sample])
        self._require_finite(X, moments.variance)
        # With a large mean, the dot products lose the digits that distinguish rows.
        needs_centering = not sparse.issparse(X) and moments.mean @ moments.mean > 16 * moments.variance.sum()
        rows = _ShiftedData(X, weights, moments.mean if needs_centering else None, self._raise_non_finite)
        tolerance = self.tol * moments.variance.mean()
        run_count = run_count if is_named or callable(self.init) else 1
        runs = (self._run_lloyd(rows, self._initialize_centers(X, rows, rng), tolerance) for _ in range(run_count))
        self.inertia_, centers, self.labels_, self.n_iter_ = min(runs, key=lambda run: run[0])
        self.cluster_centers_ = (centers + rows.origin).astype(rows.origin.dtype)
        if (count := np.count_nonzero(np.bincount(self.labels_))) < self.n_clusters:
            message = f"Number of distinct clusters ({count}) found smaller than n_clusters ({self.n_clusters})."
            warnings.warn(f"{message} Possibly due to duplicate points in X.", ConvergenceWarning, stacklevel=3)
        return self

    def _initialize_centers(self, X: Matrix, rows: _ShiftedData, rng: np.random.RandomState) -> Array:
        if not isinstance(self.init, str):
            initial = self.init(X, self.n_clusters, random_state=rng) if callable(self.init) else self.init
            centers = check_array(initial, dtype=np.float64)
            if centers.shape != (self.n_clusters, X.shape[1]):
                raise RachelError(f"init has shape {centers.shape}, not {(self.n_clusters, X.shape[1])}.")
            return centers - rows.origin
        if self.init == "random":
            order = np.argsort(rng.exponential(size=len(rows.weights)) / np.maximum(rows.weights, 1e-300))
            return rows.get_rows(order[: self.n_clusters])
        nearest, chosen, sampling_weights = np.full(len(rows.weights), np.inf), list[int](), rows.weights
        for _ in range(self.n_clusters):
            totals = sampling_weights.cumsum()
            draws = rng.uniform(size=2 + int(math.log(self.n_clusters)) if chosen else 1) * totals[-1]
            candidates = np.minimum(totals.searchsorted(draws, side="right"), len(totals) - 1)
            distances = rows.compute_candidate_distances(rows.get_rows(candidates), nearest)
            best = np.einsum("ij,j->i", distances, rows.weights).argmin()
            nearest, sampling_weights = distances[best], distances[best] * rows.weights
            chosen.append(candidates[best])
        return rows.get_rows(np.array(chosen))

    def _run_lloyd(self, rows: _ShiftedData, centers: Array, tolerance: float) -> tuple[float, Array, Array, int]:
        labels, sums = (np.full(len(rows.weights), -1, np.int32), np.zeros((len(centers), centers.shape[1] + 1)))
        min_weight = rows.weights[rows.weights > 0].min()
        margins, previous = np.zeros(len(labels) if len(labels) >= _MIN_MARGIN_ROWS else 0), centers
        for iteration in range(1, self.max_iter + 1):
            if not rows.assign_labels(centers, labels, sums, margins, previous):
                break
            if (sums[:, -1] < min_weight / 2).any():
                margins[:] = 0
                self._relocate_empty_clusters(rows, centers, labels, sums, np.flatnonzero(sums[:, -1] < min_weight / 2))
            previous = centers
            centers = np.divide(sums[:, :-1], sums[:, -1:], out=centers.copy(), where=sums[:, -1:] >= min_weight / 2)
            if rows.origin.dtype == np.float32:  # round as cluster_centers_ is, so that labels_ equals predict(X)
                centers = np.subtract((centers + rows.origin).astype(np.float32), rows.origin, dtype=np.float64)
            if ((centers - previous) ** 2).sum() <= tolerance or iteration == self.max_iter:
                rows.assign_labels(centers, labels, None, margins, previous)
                break
        inertia = np.einsum("i,i", rows.compute_distances(centers, labels), rows.weights)
        return float(inertia), centers, labels, iteration

    def _relocate_empty_clusters(
        self, rows: _ShiftedData, centers: Array, labels: Array, sums: Array, empty: Array
    ) -> None:
        distances = np.where(rows.weights > 0, rows.compute_distances(centers, labels), 0)
        for cluster, row in zip(empty, np.argsort(-distances, kind="stable"), strict=False):
            if distances[row] > 1e-20 * (centers[labels[row]] ** 2).sum():
                sums[cluster] = rows.weights[row] * np.append(rows.get_rows(row[None])[0], 1)
                sums[labels[row]] -= sums[cluster]
                labels[row] = cluster

    def predict(self, X: MatrixLike) -> Array:
        return self._assign_nearest(X)[1]

    def score(self, X: MatrixLike, y: object = None, sample_weight: ArrayLike | None = None) -> float:
        """Return the negative weighted sum of squared distances to the nearest centers."""
        rows, labels = self._assign_nearest(X)
        distances = rows.compute_distances(rows.shift(self.cluster_centers_), labels)
        return -float(np.einsum("i,i", distances, validate_sample_weight(sample_weight, len(labels))))

    def transform(self, X: MatrixLike) -> Array:
        """Return each row's distance to each center."""
        rows = self._prepare_data(X)
        centers = rows.shift(self.cluster_centers_)
        squares = rows.compute_candidate_distances(centers, np.full(rows.data.shape[0], np.inf))
        if not math.isfinite(squares[0].sum()):
            self._require_finite(rows.data)
        return np.sqrt(squares.T, dtype=rows.data.dtype, order="C")

    def _prepare_data(self, X: MatrixLike) -> _ShiftedData:
        X, centers = self._validate_predict_input(X), np.asarray(self.cluster_centers_, np.float64)
        mean = centers.sum(axis=0) / len(centers)
        needs_centering = not sparse.issparse(X) and mean @ mean * len(centers) > 0.99 * np.vdot(centers, centers)
        return _ShiftedData(X, np.empty(0), mean if needs_centering else None, self._raise_non_finite)

    def _assign_nearest(self, X: MatrixLike) -> tuple[_ShiftedData, Array]:
        rows = self._prepare_data(X)
        labels = np.empty(rows.data.shape[0], np.int32)
        rows.assign_labels(rows.shift(self.cluster_centers_), labels)
        return rows, labels

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cluster_centers_")

    def _validate_fitted_attributes(self) -> None:
        super()._validate_fitted_attributes()
        dtype = np.float32 if self.cluster_centers_.dtype == np.float32 else np.float64
        validate_array(self.cluster_centers_, "cluster_centers_", (None, self.n_features_in_), dtype)
        validate_int("The number of clusters", len(self.cluster_centers_))


class _ShiftedData:
    """Dense or sparse data minus an origin. `weights` is needed only for the clusters' sums."""

    def __init__(
        self, X: Matrix, weights: Array, origin: Array | None, raise_non_finite: Callable[[Matrix], NoReturn]
    ) -> None:
        self.weights, self.is_sparse, self.raise_non_finite = weights, sparse.issparse(X), raise_non_finite
        dtype = np.float32 if X.dtype == np.float32 else np.float64
        # An origin in the data's dtype is subtracted exactly from nearby values.
        self.origin = np.zeros(X.shape[1], dtype) if origin is None else origin.astype(dtype)
        if self.is_sparse:
            self.data, self.norms = X, np.empty(X.shape[0])
            clustering.compute_sparse_norms(X.indptr, X.data, self.norms)
            if not np.isfinite(self.norms).all():
                raise_non_finite(X)
        else:
            self.data = as_kernel_array(X if origin is None else np.subtract(X, self.origin, order="C"))

    @cached_property
    def squared_norms(self) -> Array:
        """Of dense rows."""
        return self.compute_distances(np.zeros((1, self.data.shape[1])), np.zeros(len(self.data), np.int32))

    def shift(self, centers: Array) -> Array:
        return np.subtract(centers, self.origin, dtype=np.float64)

    def get_rows(self, row_indices: Array) -> Array:
        return (self.data[row_indices].toarray() if self.is_sparse else self.data[row_indices]).astype(np.float64)

    def compute_distances(self, centers: Array, labels: Array) -> Array:
        """Return each row's squared distance to its assigned center."""
        if self.is_sparse:
            return self._compute_sparse_distances(centers)[np.arange(len(labels)), labels]
        data, result = self.data, np.empty(len(labels))
        compute = clustering.compute_assigned_distances
        map_row_ranges(lambda shard: compute(data[shard], centers, labels[shard], result[shard]), *data.shape)
        return result

    def compute_candidate_distances(self, candidates: Array, nearest: Array) -> Array:
        if self.is_sparse:
            return np.minimum(self._compute_sparse_distances(candidates).T, nearest)
        data = self.data
        result, cast_candidates = np.empty((len(candidates), len(nearest))), candidates.astype(self.data.dtype)
        compute = partial(clustering.compute_candidate_distances, data, cast_candidates, nearest)
        map_row_ranges(lambda shard: compute(shard.start, shard.stop, result), len(data), cast_candidates.size)
        return result

    def assign_labels(
        self,
        centers: Array,
        labels: Array,
        sums: Array | None = None,
        margins: Array = _NO_MARGINS,
        previous: Array = _NO_MARGINS,
    ) -> int:
        """Update `labels` and the clusters' weighted `sums`, and return the count of changed labels.

        `margins`, which the kernel describes, must hold for the centers `previous`.
        """
        data, squares = self.data, np.einsum("ij,ij->i", centers, centers)
        if self.is_sparse:
            previous, labels[:] = labels.copy(), (self._compute_products(centers) - squares / 2).argmax(axis=1)
            if sums is not None:
                csr_arrays = data.indptr, data.indices, data.data
                clustering.move_sparse_rows(csr_arrays, self.weights, previous, labels, sums)
            return int(np.count_nonzero(previous != labels))
        max_norm = math.sqrt(squares.max())
        tolerance = 2 * math.sqrt(data.shape[1] + 4) * float(np.finfo(data.dtype).eps) * max_norm
        columns = np.zeros((data.shape[1], max(len(centers), _MIN_PRODUCT_COLUMNS)), data.dtype)
        with np.errstate(over="ignore"):  # the kernel then uses float64 distances
            columns[:, : len(centers)], half_squares = centers.T, (squares / 2).astype(data.dtype)
        losses = norms = margins
        if margins.size:
            shifts = np.linalg.norm(centers - previous, axis=1)
            losses, norms = shifts + shifts.max(), self.squared_norms
        kernel_centers = clustering.Centers(centers, columns.ravel(), half_squares, tolerance, max_norm, losses)
        # A block size that is a power of two causes cache conflicts.
        block_rows = clustering.RANKED_ROWS * min(len(data), 9 if centers.size < 7000 else 33)

        def assign_range(shard: slice) -> tuple[int, Array]:
            changes = np.zeros((0, 0) if sums is None else sums.shape)
            rows, products = (np.empty(block_rows * size, data.dtype) for size in columns.shape)
            scores = np.empty((3 + len(centers), block_rows), data.dtype)
            block = clustering.Block(np.empty(block_rows, np.int64), rows, products, scores, scores[3:].ravel())
            arguments = data[shard], data[shard].ravel(), self.weights[shard], kernel_centers, block
            return clustering.assign_labels(*arguments, labels[shard], norms[shard], margins[shard], changes), changes

        results = map_row_ranges(assign_range, len(data), centers.size)
        if any(changed_count < 0 for changed_count, _ in results):
            self.raise_non_finite(data)
        for _, changes in results if sums is not None else ():
            sums += changes
        return sum(changed_count for changed_count, _ in results)

    def _compute_sparse_distances(self, centers: Array) -> Array:
        return np.maximum(self.norms[:, None] ** 2 - 2 * self._compute_products(centers) + (centers**2).sum(axis=1), 0)

    def _compute_products(self, centers: Array) -> Array:
        columns = np.ascontiguousarray(centers.T)

        def multiply(shard: slice) -> Array:
            indptr = self.data.indptr[shard.start : shard.stop + 1]  # slicing the matrix would copy it
            stored = slice(indptr[0], indptr[-1])
            csr_arrays = self.data.data[stored], self.data.indices[stored], indptr - indptr[0]
            return sparse.csr_array(csr_arrays, (len(indptr) - 1, len(columns))) @ columns

        return np.vstack(map_row_ranges(multiply, len(self.norms), len(centers) * self.data.nnz // len(self.norms)))
