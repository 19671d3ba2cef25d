"""Loading of rows into a network in standardized blocks, so that the data is never copied in full."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from rachel.core.jit import Array, get_entry_point
from rachel.core.nn.losses import compute_loss_and_gradient
from rachel.core.nn.network import create_inputs, create_layout, create_network
from rachel.estimators.chunking import Matrix, as_kernel_array, map_row_ranges
from rachel.estimators.kernels import descent
from rachel.estimators.kernels.descent import Block, Objective, add_penalty, compute_gradient, compute_loss
from rachel.estimators.kernels.rows import gather_one_hot, gather_rows, gather_sparse_rows

_BLOCK_VALUES = 1 << 15


class NetworkParameters(NamedTuple):
    """A network whose inputs are (x - x_shift) · x_scale, and whose targets are (y - y_shift) · y_scale."""

    sizes: tuple[int, ...]
    activation: str
    weights: Array
    x_shift: Array
    x_scale: Array
    y_shift: Array
    y_scale: Array


class Dataset(NamedTuple):
    X: Matrix  # from `to_row_indexable`
    targets: Array | None = None  # class indices (rows,), or values (rows, outputs)
    weights: Array | None = None


class NonFiniteError(Exception):
    """A row contains NaN or infinity, or overflows when it is scaled."""


def to_row_indexable(X: Matrix) -> Matrix:
    """Return X in a form that supports random row access, copying it only if necessary."""
    if sparse.issparse(X):
        return X
    if X.dtype.kind in "biu" and X.dtype.itemsize <= 2:
        X = X.astype(np.float32, order="C")  # exact, and half the size of float64
    return as_kernel_array(X)


def get_block_size(params: NetworkParameters) -> int:
    return int(np.clip(_BLOCK_VALUES // max(params.sizes), 128, 1024))


class BatchLoader:
    """One thread's workspace: a block of up to `capacity` rows, and a network for `batch_size` rows."""

    def __init__(
        self, params: NetworkParameters, is_sparse: bool, capacity: int, batch_size: int = 0, dropout: bool = False
    ) -> None:
        self.params, self.capacity, dtype, outputs = (params, capacity, params.weights.dtype, params.sizes[-1])
        self.network = create_network(params.sizes, params.activation, batch_size or capacity, dtype, dropout)
        self.inputs = create_inputs(0 if is_sparse else capacity, params.sizes[0], dtype)
        self.targets, no_indices = np.zeros((capacity, outputs), dtype), np.zeros(0, np.int64)
        empty_csr, losses = (no_indices, no_indices, np.zeros(0, dtype)), np.zeros(capacity * outputs, dtype)
        weights = np.ones(capacity, dtype)
        self.block = Block(self.inputs.ravel(), *empty_csr, self.targets.ravel(), weights, losses)
        self._entry_points: dict[object, Callable[..., Any]] = {}

    def load_rows(self, data: Dataset, indices: Array) -> None:
        """Fill the block with up to `capacity` rows."""
        params, X = self.params, data.X
        if type(X) is np.ndarray:
            if not gather_rows(X, indices, params.x_shift, params.x_scale, self.inputs):
                raise NonFiniteError
        else:
            indptr = np.zeros(len(indices) + 1, np.int64)
            np.cumsum(X.indptr[indices + 1] - X.indptr[indices], out=indptr[1:])
            columns, values = np.empty(indptr[-1], np.int64), np.empty(indptr[-1], params.weights.dtype)
            gather_sparse_rows((X.indptr, X.indices, X.data), indices, params.x_scale, (indptr, columns, values))
            self.block = self.block._replace(indptr=indptr, columns=columns, values=values)
        self.load_targets(data, indices)

    def load_targets(self, data: Dataset, indices: Array) -> None:
        """Fill the block's targets and weights, if `data` has targets."""
        params = self.params
        if data.targets is None:
            return
        if data.targets.ndim == 1:
            gather_one_hot(data.targets, indices, self.targets)
        else:
            gather_rows(data.targets, indices, params.y_shift, params.y_scale, self.targets)
        self.block.weights[: len(indices)] = 1 if data.weights is None else data.weights[indices]

    def call_kernel(self, kernel: Callable[..., Any], weights: Array, *arguments: object) -> Any:
        """Call a kernel of `descent` on the block. The argument types must be the same in every call."""
        if kernel not in self._entry_points:
            self._entry_points[kernel] = get_entry_point(kernel, self.network, weights, self.block, *arguments)
        return self._entry_points[kernel](self.network, weights, self.block, *arguments)

    def iter_blocks(self, data: Dataset, indices: Array) -> Iterator[tuple[int, int]]:
        """Load the rows block by block, and yield each block's offset and row count."""
        for start in range(0, len(indices), self.capacity):
            block_indices = indices[start : start + self.capacity]
            self.load_rows(data, block_indices)
            yield start, len(block_indices)


class FullBatchEvaluator:
    """Computes outputs, losses and gradients over all of `indices`, on several threads for large data."""

    def __init__(self, params: NetworkParameters, data: Dataset, indices: Array | None = None) -> None:
        self.params, self.data = params, data
        self.indices = np.arange(data.X.shape[0]) if indices is None else indices
        self.weight = float(len(self.indices) if data.weights is None else data.weights[self.indices].sum())
        self.is_sparse = sparse.issparse(data.X)
        # Each sparse block clears and adds a full gradient, so it is as large as memory allows.
        block_size = max(2**20 // max(params.sizes[1:]), 128) if self.is_sparse else get_block_size(params)
        self.capacity = min(block_size, len(self.indices))
        inputs = data.X.nnz // data.X.shape[0] if self.is_sparse else params.sizes[0]
        self.cost = (params.weights.size - (params.sizes[0] - inputs) * params.sizes[1]) + 4 * inputs
        self._loaders: dict[int, BatchLoader] = {}
        self._loaded: dict[int, slice | None] = {}

    @cached_property
    def _layout(self) -> Array:
        return create_layout(self.params.sizes, self.params.activation, 1)[0]

    def compute_outputs(self) -> Array:
        """Return the network's linear outputs, in standardized units."""
        outputs = np.empty((len(self.indices), self.params.sizes[-1]), self.params.weights.dtype)

        def process_range(shard: slice) -> None:
            for loader, start, count in self._iter_blocks(shard):
                loader.call_kernel(descent.compute_outputs, self.params.weights, 0, count)
                outputs[shard][start : start + count] = loader.network.outputs[:count]

        map_row_ranges(process_range, len(self.indices), self.cost)
        return outputs

    def compute_mean_loss(self, objective: Objective) -> float:
        """Return the weighted mean loss, without the penalty."""

        def process_range(shard: slice) -> float:
            weights, blocks = self.params.weights, self._iter_blocks(shard)
            return sum(loader.call_kernel(compute_loss, weights, objective, 0, n, 1.0) for loader, _, n in blocks)

        return sum(map_row_ranges(process_range, len(self.indices), self.cost)) / self.weight

    def compute_value_and_gradient(self, objective: Objective, weights: Array) -> tuple[float, Array]:
        def process_range(shard: slice) -> tuple[float, Array]:
            loss, total, gradient = 0.0, np.zeros_like(weights), np.empty_like(weights)
            for loader, _, count in self._iter_blocks(shard):
                loss += loader.call_kernel(compute_loss, weights, objective, 0, count, 1 / self.weight)
                loader.call_kernel(compute_gradient, weights, 0, count, gradient)
                total += gradient
            return loss, total

        return self._reduce_parts(map_row_ranges(process_range, len(self.indices), 2 * self.cost), objective, weights)

    def _reduce_parts(
        self, parts: list[tuple[float, Array]], objective: Objective, weights: Array
    ) -> tuple[float, Array]:
        """Sum the losses and gradients of the row ranges, and add the penalty."""
        (loss, gradient), *others = parts
        for part_loss, part_gradient in others:
            loss, gradient = loss + part_loss, gradient + part_gradient
        penalty = add_penalty(self._layout, weights, objective, self.weight, gradient)
        return loss / self.weight + penalty, gradient

    def _iter_blocks(self, shard: slice) -> Iterator[tuple[BatchLoader, int, int]]:
        indices, needs_loading = self.indices[shard], self._loaded.get(shard.start) != shard
        if shard.start not in self._loaders:
            self._loaders[shard.start] = BatchLoader(self.params, self.is_sparse, self.capacity)
        loader = self._loaders[shard.start]
        for start, count in loader.iter_blocks(self.data, indices) if needs_loading else [(0, len(indices))]:
            yield loader, start, count
        self._loaded[shard.start] = shard if len(indices) <= self.capacity else None  # a single block stays loaded


class InPlaceEvaluator(FullBatchEvaluator):
    """Evaluates a linear classifier on wide rows, where a standardized copy would cost more than the products.

    The scaling is applied to the weights instead, which loses digits if a column's mean is large.
    """

    @staticmethod
    def is_applicable(params: NetworkParameters, X: Matrix) -> bool:
        is_wide = type(X) is np.ndarray and X.dtype == np.float64 and X.shape[1] > 100 * params.sizes[1] + 200
        return is_wide and np.abs(params.x_shift * params.x_scale).max() < 100

    def compute_value_and_gradient(self, objective: Objective, weights: Array) -> tuple[float, Array]:
        params, (X, labels, w) = self.params, self.data
        assert w is not None and labels is not None
        matrix = weights.reshape(-1, params.sizes[1])
        coefficients = matrix[:-1] * params.x_scale[:, None]
        intercept = matrix[-1] - params.x_shift @ coefficients

        def process_range(shard: slice) -> tuple[float, Array]:
            scores = np.dot(X[shard], coefficients) + intercept
            targets, gradients, scratch = np.empty((3, *scores.shape))
            gather_one_hot(labels, self.indices[shard], targets)
            flat = scores.ravel(), targets.ravel(), w[shard], 1 / self.weight, gradients.ravel(), scratch.ravel()
            loss, total = compute_loss_and_gradient(objective.loss, 0.0, *flat), gradients.sum(axis=0)
            feature_gradient = np.dot(gradients.T, X[shard]).T - np.outer(params.x_shift, total)
            return loss, np.append(feature_gradient * params.x_scale[:, None], total)

        return self._reduce_parts(map_row_ranges(process_range, len(X), 2 * self.cost), objective, weights)
