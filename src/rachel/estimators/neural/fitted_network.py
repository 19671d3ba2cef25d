"""The network that a fitted MLP or SGD estimator holds: its weights, scaling and training state."""

import threading
from typing import Any, NamedTuple

import numpy as np

from rachel.core.jit import Array
from rachel.core.nn.network import ACTIVATIONS, allocate_aligned, count_weights, get_layer_matrices, get_layer_rows
from rachel.core.nn.optimizers import create_optimizer
from rachel.core.random import create_rng_state
from rachel.core.serialization.model_file import restore_arrays, validate_array
from rachel.core.validation import validate_choice, validate_float, validate_int
from rachel.errors import RachelError
from rachel.estimators.chunking import Matrix
from rachel.estimators.kernels.descent import compute_outputs
from rachel.estimators.neural.batching import (
    BatchLoader,
    Dataset,
    FullBatchEvaluator,
    NetworkParameters,
    get_block_size,
)
from rachel.estimators.neural.scaling import Moments
from rachel.estimators.neural.training import Trainer, TrainingHistory

_SMALL_BATCH_INDICES = np.arange(8)  # a batch of up to this many rows is predicted in a cached workspace


class SharedLayers(NamedTuple):
    """The arrays that the estimator's `coefs_` and `intercepts_` returned, which the user may edit."""

    coefs: list[Array]
    intercepts: list[Array]
    unedited: list[Array]  # as from `get_layers`


class FittedNetwork:
    def __init__(self, sizes: tuple[int, ...], activation: str, weights: Array, seed: int) -> None:
        self.history, self.rng_state = TrainingHistory(), create_rng_state(seed)
        self.moments: list[Moments] | None = None  # of X and a regressor's y, while the scaling may still change
        scaling = np.zeros(sizes[0]), np.ones(sizes[0]), np.zeros(sizes[-1]), np.ones(sizes[-1])
        self.set_parameters(NetworkParameters(sizes, activation, weights, *scaling))

    def set_parameters(self, params: NetworkParameters) -> None:
        """Replace the parameters, and reset the optimizer."""
        self.params, self._thread_local = params, threading.local()
        self.optimizer = create_optimizer(params.weights)  # a Trainer sets its method and hyperparameters
        self._shared: SharedLayers | None = None
        self.received_gradient = np.zeros(params.weights.size, bool)
        self.cached_trainer: tuple[object, Trainer] | None = None  # with its key, between calls of partial_fit

    def resize(self, sizes: tuple[int, ...], weights: Array) -> None:
        """Change the layer sizes. Only a classifier changes its output count, and its targets are not scaled."""
        params = self.params._replace(sizes=sizes, weights=allocate_aligned(weights.size, self.params.weights.dtype))
        params.weights[:] = weights
        if sizes[-1] != self.params.sizes[-1]:
            params = params._replace(y_shift=np.zeros(sizes[-1]), y_scale=np.ones(sizes[-1]))
        self.set_parameters(params)

    def prepare_for_input(self, X: Matrix) -> None:
        """If X is sparse, move x_shift into the first layer's bias, because shifted rows would be dense."""
        params = self.params
        if type(X) is not np.ndarray and params.x_shift.any():
            first = get_layer_matrices(params.sizes, params.weights)[0]
            first[-1] -= (params.x_shift * params.x_scale) @ first[:-1]
            params.x_shift[:] = 0

    def compute_outputs(self, X: Matrix) -> Array:
        """Return the linear outputs in standardized units, as float64."""
        data, params = Dataset(X), self.params
        if type(X) is np.ndarray and len(X) <= len(_SMALL_BATCH_INDICES):
            if (loader := vars(self._thread_local).get("loader")) is None:
                loader = self._thread_local.loader = BatchLoader(params, False, len(_SMALL_BATCH_INDICES))
            loader.load_rows(data, _SMALL_BATCH_INDICES[: len(X)])
            loader.call_kernel(compute_outputs, params.weights, 0, len(X))
            return loader.network.outputs[: len(X)].astype(np.float64)
        if type(X) is not np.ndarray and params.x_shift.any():
            params = params._replace(weights=params.weights.copy())
            bias = self.get_layers(standardized_outputs=True)[0][-1]
            get_layer_matrices(params.sizes, params.weights)[0][-1] = bias
        return FullBatchEvaluator(params, data).compute_outputs().astype(np.float64, copy=False)

    def find_dead_units(self, X: Matrix) -> list[Array]:
        """Return, for each hidden layer, a mask of the ReLU units that are 0 on every row of X."""
        self.apply_edits(release=True)
        self.prepare_for_input(X)
        params = self.params
        loader = BatchLoader(params, type(X) is not np.ndarray, get_block_size(params))
        masks = [np.full(unit_count, params.activation == "relu") for unit_count in params.sizes[1:-1]]
        for _, row_count in loader.iter_blocks(Dataset(X), np.arange(X.shape[0])):
            loader.call_kernel(compute_outputs, params.weights, 0, row_count)
            for layer, mask in enumerate(masks, 1):
                activations = get_layer_rows(loader.network.layout, loader.network.activations, layer, row_count)
                mask &= ~activations[:, : len(mask)].any(axis=0)
        return masks

    def get_layers(self, standardized_outputs: bool = False) -> list[Array]:
        """Return a float64 copy of each layer's matrix, in the units of X and y. The last row is the bias."""
        params = self.params
        layers = [matrix.astype(np.float64) for matrix in get_layer_matrices(params.sizes, params.weights)]
        layers[0][:-1] *= params.x_scale[:, None]
        layers[0][-1] -= params.x_shift @ layers[0][:-1]
        if not standardized_outputs:
            layers[-1] /= params.y_scale
            layers[-1][-1] += params.y_shift
        return layers

    def share_layers(self) -> SharedLayers:
        """Return the weights and biases in the units of X and y. Edits to them take effect until the next training."""
        if self._shared is None:
            layers = self.get_layers()
            self._shared = SharedLayers(
                [layer[:-1].copy() for layer in layers], [layer[-1].copy() for layer in layers], layers
            )
        return self._shared

    def apply_edits(self, release: bool = False) -> None:
        """Copy edits of the shared layers into the weights. `release` ends the sharing, before the weights change."""
        if (shared := self._shared) is None:
            return
        params = self.params
        for index, (coef, intercept, unedited) in enumerate(zip(*shared, strict=True)):
            if np.array_equal(coef, unedited[:-1]) and np.array_equal(intercept, unedited[-1]):
                continue
            if (np.shape(coef), np.shape(intercept)) != (shapes := (unedited[:-1].shape, unedited[-1].shape)):
                raise RachelError(f"The weights and biases of layer {index} must have the shapes {shapes}.")
            edited = np.vstack([coef, intercept], dtype=np.float64)
            layer = edited.copy()
            if index == len(shared.coefs) - 1:
                layer[-1] -= params.y_shift
                layer *= params.y_scale
            if index == 0:
                layer[-1] += params.x_shift @ layer[:-1]
                layer[:-1] /= params.x_scale[:, None]
            get_layer_matrices(params.sizes, params.weights)[index][:], unedited[:] = layer, edited
        if release:
            self._shared = None

    def get_arrays(self) -> dict[str, Array]:
        """Return the arrays that training modifies in place, by their keys in the model file."""
        params, optimizer = self.params, self.optimizer
        arrays = {"weights": params.weights, "x_shift": params.x_shift, "x_scale": params.x_scale}
        arrays |= {"y_shift": params.y_shift, "y_scale": params.y_scale}
        arrays |= {"velocity": optimizer.velocity, "squares": optimizer.squares, "steps": optimizer.steps}
        return arrays | {"rng_state": self.rng_state, "received_gradient": self.received_gradient}

    def __getstate__(self) -> dict[str, Any]:
        """Return the value of the key "network" in the model file."""
        self.apply_edits()
        history = self.history
        counters = {"rows_seen": history.rows_seen, "reinitialized_count": history.reinitialized_count}
        curves = {"losses": history.losses, "validation_losses": history.validation_losses}
        moments = [[m.weight, m.mean, m.variance, m.minimum, m.maximum] for m in self.moments or []] or None
        state = {"sizes": self.params.sizes, "activation": self.params.activation, "moments": moments}
        return state | self.get_arrays() | {"history": counters | curves}

    def __setstate__(self, state: dict[str, Any]) -> None:
        sizes, dtype = tuple(state["sizes"]), np.float32 if state["weights"].dtype == np.float32 else np.float64
        validate_int("The layer count", len(sizes), 2)
        for size in sizes:
            validate_int("Each of sizes", size)
        validate_choice("activation", state["activation"], ACTIVATIONS)
        weight_count = validate_array(state["weights"], "weights", (count_weights(sizes),), dtype).size
        FittedNetwork.__init__(self, sizes, state["activation"], allocate_aligned(weight_count, dtype), 0)
        restore_arrays(self.get_arrays(), state)
        history = state["history"]
        validate_int("rows_seen", history["rows_seen"], 0, 2**62)
        validate_int("reinitialized_count", history["reinitialized_count"], 0)
        losses, validation_losses = (list(map(float, history[key])) for key in ("losses", "validation_losses"))
        self.history = TrainingHistory(history["rows_seen"], losses, validation_losses, history["reinitialized_count"])
        if state["moments"] is not None:
            self.moments = [
                _restore_moments(values, (sizes[0], sizes[-1])[index]) for index, values in enumerate(state["moments"])
            ]


def _restore_moments(state: list[Any], column_count: int) -> Moments:
    weight, *arrays = state
    validate_float("The weight of moments", weight, 0, exclusive_minimum=True)
    return Moments(weight, *(validate_array(array, "moments", (column_count,), np.float64) for array in arrays))
