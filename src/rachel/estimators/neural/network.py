"""The base class of the MLP and SGD estimators: `fit` and `partial_fit` on one network."""

import warnings
from abc import abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from rachel.core.jit import Array
from rachel.core.nn.network import count_weights
from rachel.core.nn.optimizers import Optimizer
from rachel.core.validation import validate_bool, validate_float, validate_int
from rachel.errors import RachelError
from rachel.estimators.base import Estimator, MatrixLike, Rollback, Seed, validate_sample_weight
from rachel.estimators.chunking import Matrix
from rachel.estimators.kernels.descent import DescentState, Objective
from rachel.estimators.linear_scores import compute_linear_scores
from rachel.estimators.neural.batching import (
    Dataset,
    FullBatchEvaluator,
    NetworkParameters,
    NonFiniteError,
    to_row_indexable,
)
from rachel.estimators.neural.fitted_network import FittedNetwork, SharedLayers
from rachel.estimators.neural.scaling import Moments, compute_column_moments
from rachel.estimators.neural.training import Trainer, TrainingConfig, fit_full_batch, show_progress

type FitMode = Literal["fit", "partial_fit", "validation"]

_SCALING_ROWS = 50  # partial_fit updates the scaling until it has seen this many rows
_MIN_HOLDOUT_ROWS = 200
MAX_WEIGHTS = 500_000_000


@dataclass(repr=False, eq=False, kw_only=True)
class NetworkEstimator(Estimator):
    """Subclasses define the targets, the architecture and the optimizer through the last methods."""

    alpha: float = 1e-4
    batch_size: int | str = "auto"
    learning_rate: str = "auto"
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Seed = None
    tol: float | str | None = "auto"
    verbose: bool | int = False
    warm_start: bool = False
    early_stopping: bool | str = "auto"
    validation_fraction: float = 0.1
    n_iter_no_change: int | str = "auto"
    scale: bool = True
    _multi_output, _is_linear = True, False
    _fitted_keys = "n_outputs_", "n_iter_", "classes_", "multilabel_", "fixed_classes_"

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: MatrixLike = None,
        y_val: ArrayLike | None = None,
    ) -> Self:
        """`X_val` and `y_val` are an optional validation set, which is never trained on."""
        self._validate_options()
        if (X_val is None) != (y_val is None):
            raise RachelError("X_val and y_val must be passed together.")
        is_warm = self.warm_start and self.__sklearn_is_fitted__()
        with self._begin_update(copy_arrays=True) if is_warm else Rollback(self):
            data = self._create_dataset(X, y, sample_weight, not is_warm, "fit")
            rng, config = check_random_state(self.random_state), self._create_config(data.X.shape[0])
            if is_warm:
                self._prepare_warm_start()
                self._network.prepare_for_input(data.X)
            else:
                self._initialize_network(data, rng, config)
            if y_val is None:
                row_indices, validation = self._split_validation(data, config, rng)
            else:
                validation_data = self._create_dataset(X_val, y_val, None, False, "validation")
                self._require_finite(validation_data.X)
                self._network.prepare_for_input(validation_data.X)
                row_indices = _get_weighted_rows(data)
                validation = FullBatchEvaluator(self._network.params, validation_data)
            history, restore_best = self._network.history, self.early_stopping not in ("auto", False)
            initial_epoch, name = len(history.losses), type(self).__name__
            progress = show_progress(name, config.epochs, history) if self.verbose else nullcontext(lambda epoch: None)
            try:
                with progress as report:
                    monitoring = validation, restore_best, report
                    if config.solver in ("lbfgs", "cg"):
                        evaluator = FullBatchEvaluator(self._network.params, data, row_indices)
                        converged = fit_full_batch(evaluator, self._create_objective(), config, history, *monitoring)
                    else:
                        converged = self._create_trainer(config, data).fit(data, row_indices, *monitoring)
            except NonFiniteError:
                self._raise_non_finite(data.X)
            self.n_iter_, self._network.cached_trainer = len(history.losses) - initial_epoch, None
            if not converged:
                message = f"{name} reached max_iter={self.max_iter} while its loss was still decreasing."
                warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _partial_fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None, classes: ArrayLike | None = None
    ) -> Self:
        if is_fitted := self.__sklearn_is_fitted__():
            # A single row is one atomic optimizer step, so the arrays need no copy once the scaling is fixed.
            is_atomic = getattr(X, "shape", ())[:1] == (1,) and self._network.moments is None
            rollback = self._begin_update(copy_arrays=not is_atomic)
        else:
            self._validate_options()
            rollback = Rollback(self)
        with rollback:
            data = self._create_dataset(X, y, sample_weight, not is_fitted, "partial_fit", classes)
            if not is_fitted:
                self._initialize_network(data, check_random_state(self.random_state), self._create_config(10**6))
            network, history, row_count = self._network, self._network.history, data.X.shape[0]
            network.prepare_for_input(data.X)
            if network.moments is not None and history.rows_seen:
                self._update_scaling(data)
            trainer = self._get_online_trainer(data)
            if trainer.config.revive and history.rows_seen % 2000 < row_count < history.rows_seen:
                self._require_finite(data.X)
                trainer.reinitialize_dead_units()
            try:
                trainer.run_epoch(data, np.arange(row_count))
            except NonFiniteError:
                self._raise_non_finite(data.X)
            self.n_iter_ = 1
        if len(history.losses) > 100_000:  # bounds the memory of an endless stream
            del history.losses[:50_000]
        return self

    def _begin_update(self, copy_arrays: bool) -> Rollback:
        """Return a rollback for training that modifies the fitted network in place."""
        network, history = self._network, self._network.history
        network.apply_edits(release=True)
        rollback = Rollback(self, network, history)
        loss_count, validation_count = len(history.losses), len(history.validation_losses)
        copies = [(array, array.copy()) for array in network.get_arrays().values()] if copy_arrays else []

        def undo() -> None:
            del history.losses[loss_count:], history.validation_losses[validation_count:]
            for array, saved in copies:
                array[...] = saved

        rollback.undo = undo
        return rollback

    def set_params(self, **params: object) -> Self:
        if self.__sklearn_is_fitted__():
            self._network.cached_trainer = None
        return super().set_params(**params)

    def _create_dataset(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        reset: bool,
        mode: FitMode,
        classes: ArrayLike | None = None,
    ) -> Dataset:
        X, targets = self._validate_input(X, y, reset=reset, multi_output=self._multi_output)
        weights = None if sample_weight is None else validate_sample_weight(sample_weight, len(targets))
        return self._encode_targets(to_row_indexable(X), targets, weights, reset, mode, classes)

    def _initialize_network(self, data: Dataset, rng: np.random.RandomState, config: TrainingConfig) -> None:
        sizes = (self.n_features_in_, *self._get_hidden_sizes(), self.n_outputs_)
        if count_weights(sizes) > MAX_WEIGHTS:
            raise RachelError(f"A network of sizes {sizes} would have more than {MAX_WEIGHTS:,} weights.")
        seed = rng.randint(2**31)
        weights = self._create_weights(sizes, seed, data.X.shape[0], config)
        self._network: FittedNetwork = FittedNetwork(sizes, self._get_activation(), weights, seed)
        self._update_scaling(data)

    def _update_scaling(self, data: Dataset) -> None:
        network, row_count = self._network, data.X.shape[0]
        weights = np.ones(row_count) if data.weights is None else data.weights
        matrices: list[Matrix] = [data.X] if is_classifier(self) else [data.X, data.targets]
        if not weights.all():
            matrices, weights = [matrix[weights > 0] for matrix in matrices], weights[weights > 0]
        moments = [compute_column_moments(matrix, weights) for matrix in matrices]
        self._require_finite(data.X, moments[0].variance)
        if network.moments:
            moments = [old.merge(new) for old, new in zip(network.moments, moments, strict=True)]
        if self.scale:
            self._set_scaling(network.params, moments, center=not sparse.issparse(data.X))
        network.moments = moments if self.scale and network.history.rows_seen + row_count < _SCALING_ROWS else None
        network.cached_trainer = None

    def _split_validation(
        self, data: Dataset, config: TrainingConfig, rng: np.random.RandomState
    ) -> tuple[Array, FullBatchEvaluator | None]:
        """Return the training rows, and an evaluator of the held-out rows if there are any."""
        indices = _get_weighted_rows(data)
        can_stop = config.schedule == "auto" and config.solver in ("adam", "sgd")
        is_useful = can_stop and config.n_iter_no_change < config.epochs * 2 // 3 and len(indices) >= _MIN_HOLDOUT_ROWS
        if not (is_useful if self.early_stopping == "auto" else self.early_stopping):
            return indices, None
        indices = indices[rng.permutation(len(indices))]
        held_out = np.diff(np.floor(np.arange(len(indices) + 1) * self.validation_fraction)) > 0
        if data.targets is not None and data.targets.ndim == 1:  # stratify by class
            indices = indices[np.argsort(data.targets[indices], kind="stable")]
        if not held_out.any():
            raise RachelError(f"validation_fraction={self.validation_fraction} holds out none of {len(indices)} rows.")
        return np.sort(indices[~held_out]), FullBatchEvaluator(self._network.params, data, np.sort(indices[held_out]))

    def _create_trainer(self, config: TrainingConfig, data: Dataset) -> Trainer:
        network = self._network
        hyperparameters = self._create_optimizer(network.params.weights[:0])[:4]
        optimizer, dropout = Optimizer(*hyperparameters, *network.optimizer[4:]), float(config.dropout)
        state = DescentState(config.batch_size, dropout, optimizer, network.rng_state, network.received_gradient)
        return Trainer(network.params, self._create_objective(), config, state, network.history, data.X)

    def _get_online_trainer(self, data: Dataset) -> Trainer:
        network, is_single_row = self._network, data.X.shape[0] == 1
        key = type(data.X) is np.ndarray, is_single_row
        if network.cached_trainer is None or network.cached_trainer[0] != key:
            self._validate_options()
            config = self._create_config(10**6)
            batch_size = min(config.batch_size, 32) if self.batch_size == "auto" else config.batch_size
            rate = config.rate / 3 if config.is_rate_automatic else config.rate  # partial_fit never anneals
            config = replace(config, batch_size=1 if is_single_row else batch_size, rate=rate)
            network.cached_trainer = key, self._create_trainer(config, data)
        return network.cached_trainer[1]

    def _compute_outputs(self, X: MatrixLike) -> Array:
        """Return the network's linear outputs, in standardized units."""
        X = self._validate_predict_input(X, trust_csr=self._is_linear)
        self._network.apply_edits()
        if type(X) is not np.ndarray and len(self._network.params.sizes) == 2:
            (layer,) = self._network.get_layers(standardized_outputs=True)
            return compute_linear_scores(self, X, layer[:-1], layer[-1])
        try:
            return self._network.compute_outputs(to_row_indexable(X))
        except NonFiniteError:
            self._raise_non_finite(X)

    def _share_layers(self) -> SharedLayers:
        if not self.__sklearn_is_fitted__():
            raise AttributeError(f"This {type(self).__name__} is not fitted yet.")
        return self._network.share_layers()

    @property
    def loss_curve_(self) -> list[float]:
        """The training objective of each epoch, on scaled targets."""
        return self._network.history.losses

    @property
    def validation_loss_curve_(self) -> list[float]:
        """The validation loss of each epoch that had a validation set."""
        return self._network.history.validation_losses

    @property
    def loss_(self) -> float:
        return self._network.history.losses[-1]

    @property
    def t_(self) -> int:
        return self._network.history.rows_seen

    def __sklearn_is_fitted__(self) -> bool:
        return "_network" in vars(self)

    def _to_state(self) -> dict[str, Any]:
        return super()._to_state() | {"network": self._network.__getstate__()}

    def _set_state(self, state: dict[str, Any]) -> None:
        super()._set_state(state)
        self._network = FittedNetwork.__new__(FittedNetwork)
        self._network.__setstate__(state["network"])

    def _validate_fitted_attributes(self) -> None:
        super()._validate_fitted_attributes()
        sizes, moments = self._network.params.sizes, self._network.moments
        if (sizes[0], sizes[-1]) != (self.n_features_in_, self.n_outputs_):
            raise ValueError("the network does not match n_features_in_ and n_outputs_")
        if moments is not None and len(moments) != (1 if is_classifier(self) else 2):
            raise ValueError("moments has the wrong length")

    def _validate_options(self) -> None:
        super()._validate_options()
        validate_int("max_iter", self.max_iter)
        validate_bool("scale", self.scale)
        if self.early_stopping != "auto":
            validate_bool('early_stopping, unless it is "auto",', self.early_stopping)
        validate_float("validation_fraction", self.validation_fraction, 0, 0.99, exclusive_minimum=True)
        if self.n_iter_no_change not in ("auto", np.inf):
            validate_int('n_iter_no_change, unless it is "auto",', self.n_iter_no_change)
        if self.batch_size != "auto":
            validate_int('batch_size, unless it is "auto",', self.batch_size)
        if self.tol not in (None, "auto"):
            validate_float("tol", self.tol, 0)

    def _get_stopping_criteria(self, default_epochs: int, default_tolerance: float) -> tuple[int, float, float]:
        """Return n_iter_no_change, and the absolute and relative tolerance."""
        if self.tol is None:  # as in scikit-learn's SGD: run every epoch
            return self.max_iter, 0.0, 0.0
        epochs = default_epochs if self.n_iter_no_change == "auto" else float(self.n_iter_no_change)
        absolute, relative = (default_tolerance, 0.005) if self.tol == "auto" else (float(self.tol), 0.0)
        return int(min(epochs, self.max_iter)), absolute, relative

    def _prepare_warm_start(self) -> None:
        if self._network.params.activation != self._get_activation():
            self._network.set_parameters(self._network.params._replace(activation=self._get_activation()))

    def _set_scaling(self, params: NetworkParameters, moments: list[Moments], center: bool) -> None:
        params.x_shift[:], params.x_scale[:] = (moments[0].mean if center else 0, 1 / moments[0].get_scale(center))
        if len(moments) > 1:
            params.y_shift[:], params.y_scale[:] = moments[1].mean, 1 / moments[1].get_scale(True)

    def _get_hidden_sizes(self) -> tuple[int, ...]:
        return ()

    def _get_activation(self) -> str:
        return "linear"

    @abstractmethod
    def _encode_targets(
        self, X: Matrix, y: Array, weights: Array | None, reset: bool, mode: FitMode, classes: ArrayLike | None
    ) -> Dataset:
        """With `reset`, also set `n_outputs_`."""

    @abstractmethod
    def _create_weights(self, sizes: tuple[int, ...], seed: int, row_count: int, config: TrainingConfig) -> Array: ...

    @abstractmethod
    def _create_config(self, row_count: int) -> TrainingConfig: ...

    @abstractmethod
    def _create_optimizer(self, weights: Array) -> Optimizer: ...

    @abstractmethod
    def _create_objective(self) -> Objective: ...


def _get_weighted_rows(data: Dataset) -> Array:
    return np.arange(data.X.shape[0]) if data.weights is None else np.flatnonzero(data.weights)
