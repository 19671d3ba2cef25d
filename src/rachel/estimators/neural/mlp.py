"""Multi-layer perceptrons for regression and classification."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from rachel.core.jit import Array
from rachel.core.nn import losses
from rachel.core.nn.network import ACTIVATIONS, create_weights, get_layer_matrices
from rachel.core.nn.optimizers import ADAM, DESCENT, NESTEROV, Optimizer, create_optimizer
from rachel.core.validation import validate_bool, validate_choice, validate_float, validate_int
from rachel.estimators.base import MatrixLike
from rachel.estimators.classes import ClassWeight, compute_probabilities, squeeze_binary_scores
from rachel.estimators.kernels import descent
from rachel.estimators.neural.batching import NetworkParameters, to_row_indexable
from rachel.estimators.neural.network import NetworkEstimator
from rachel.estimators.neural.scaling import Moments
from rachel.estimators.neural.targets import REGRESSION_LOSSES, NetworkClassifier, NetworkRegressor
from rachel.estimators.neural.training import TrainingConfig

_SKLEARN_ACTIVATIONS = {"logistic": "sigmoid", "identity": "linear"}
_REGRESSION_LOSSES = REGRESSION_LOSSES | {"poisson": losses.POISSON}
_MAX_FLOAT64_ROWS = 200  # with fewer rows, float64 costs little


@dataclass(repr=False, eq=False)
class _MLP(NetworkEstimator):
    """The options are scikit-learn's, and a few more. docs/estimators.md lists where the defaults differ."""

    hidden_layer_sizes: int | Sequence[int] = (128, 128)
    activation: str = "relu"
    _: KW_ONLY
    solver: str = "adam"
    learning_rate_init: float | str = "auto"
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    max_fun: int = 15_000
    dropout: float = 0.0
    revive: bool = True
    dtype: str = "auto"

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weights, in the units of X and y. Editing them changes the model."""
        return self._share_layers().coefs

    @coefs_.setter
    def coefs_(self, coefs: Sequence[ArrayLike]) -> None:
        self._share_layers().coefs[:] = [np.array(coef, np.float64) for coef in coefs]

    @property
    def intercepts_(self) -> list[Array]:
        return self._share_layers().intercepts

    @intercepts_.setter
    def intercepts_(self, intercepts: Sequence[ArrayLike]) -> None:
        self._share_layers().intercepts[:] = [np.array(intercept, np.float64) for intercept in intercepts]

    @property
    def n_layers_(self) -> int:
        return len(self._network.params.sizes)

    @property
    def n_revived_(self) -> int:
        """The number of times that training reinitialized a dead unit."""
        return self._network.history.reinitialized_count

    def count_dead_units(self, X: MatrixLike) -> list[int]:
        """Count, for each hidden layer, the ReLU units that are 0 on every row of X."""
        return [int(dead.sum()) for dead in self._find_dead_units(X)]

    def remove_dead_units(self, X: MatrixLike) -> Self:
        """Remove the units that are dead on X. The predictions on X are unchanged."""
        masks, params = [~dead for dead in self._find_dead_units(X)], self._network.params
        for units in masks:
            units[0] |= not units.any()  # a layer cannot be empty
        inputs, outputs = np.ones(params.sizes[0], bool), np.ones(params.sizes[-1], bool)
        layers = zip(get_layer_matrices(params.sizes, params.weights), [inputs, *masks], [*masks, outputs], strict=True)
        parts = [matrix[np.append(rows, True)][:, columns].ravel() for matrix, rows, columns in layers]
        sizes = (params.sizes[0], *(int(units.sum()) for units in masks), params.sizes[-1])
        self._network.resize(sizes, np.concatenate(parts))
        return self

    def _find_dead_units(self, X: MatrixLike) -> list[Array]:
        X = to_row_indexable(self._validate_predict_input(X))
        self._require_finite(X)
        return self._network.find_dead_units(X)

    def _validate_options(self) -> None:
        super()._validate_options()
        for unit_count in self._get_hidden_sizes():
            validate_int("Each of hidden_layer_sizes", unit_count)
        validate_choice("activation", self.activation, [*ACTIVATIONS, *_SKLEARN_ACTIVATIONS])
        validate_choice("solver", self.solver, ("adam", "sgd", "lbfgs", "cg"))
        validate_choice("learning_rate", self.learning_rate, ("auto", "constant", "invscaling", "adaptive"))
        validate_choice("dtype", self.dtype, ("auto", "float32", "float64"))
        if self.learning_rate_init != "auto":
            validate_float("learning_rate_init", self.learning_rate_init, 0, exclusive_minimum=True)
        for name in "alpha", "power_t", "epsilon":
            validate_float(name, getattr(self, name), 0)
        for name in "momentum", "beta_1", "beta_2", "dropout":
            validate_float(name, getattr(self, name), 0, 1 - 1e-9)
        validate_bool("revive", self.revive)
        validate_bool("nesterovs_momentum", self.nesterovs_momentum)
        validate_int("max_fun", self.max_fun)
        if self.dropout and self.solver in ("lbfgs", "cg"):
            raise ValueError("dropout needs the solver 'adam' or 'sgd'.")

    def _get_hidden_sizes(self) -> tuple[int, ...]:
        return tuple(np.ravel(self.hidden_layer_sizes).tolist())

    def _get_activation(self) -> str:
        return _SKLEARN_ACTIVATIONS.get(self.activation, self.activation)

    def _create_weights(self, sizes: tuple[int, ...], seed: int, row_count: int, config: TrainingConfig) -> Array:
        dtype = self.dtype
        if dtype == "auto":
            is_small = row_count < _MAX_FLOAT64_ROWS and config.batch_size < _MAX_FLOAT64_ROWS
            dtype = "float64" if is_small or self.solver in ("lbfgs", "cg") else "float32"
        return create_weights(sizes, self._get_activation(), np.random.default_rng(seed), np.dtype(dtype))

    def _create_config(self, row_count: int) -> TrainingConfig:
        default_batch_size = row_count if row_count <= 64 else 32 << bisect((2000, 8000, 10**5), row_count)
        batch_size = min(default_batch_size if self.batch_size == "auto" else int(self.batch_size), row_count)
        rate = self.learning_rate_init
        if rate == "auto":  # Adam's steps have similar size for all weights, so a wide layer needs a lower rate
            max_units = max(min(self.n_features_in_, 1000), *self._get_hidden_sizes(), 128)
            rate = 0.005 * 128 / max_units if self.solver == "adam" else 0.02
        # As in scikit-learn, Adam ignores the schedules of solver="sgd".
        schedule = self.learning_rate if self.solver == "sgd" or self.learning_rate == "auto" else "constant"
        n_iter_no_change = min(max(400 * batch_size // row_count, 4), 30)  # small data has short epochs
        stopping = self._get_stopping_criteria(n_iter_no_change, 1e-6)
        revive = self.revive and self._get_activation() == "relu"
        config = TrainingConfig(self.solver, schedule, float(rate), self.power_t, batch_size, self.max_iter, *stopping)
        config = replace(config, shuffle=self.shuffle, dropout=self.dropout, revive=revive)
        return replace(config, max_evaluations=self.max_fun, is_rate_automatic=self.learning_rate_init == "auto")

    def _create_optimizer(self, weights: Array) -> Optimizer:
        if self.solver == "sgd":
            return create_optimizer(weights, NESTEROV if self.nesterovs_momentum else DESCENT, self.momentum)
        return create_optimizer(weights, ADAM, self.beta_1, self.beta_2, self.epsilon)

    def _create_penalized_objective(self, loss: int, margin: float = 0.0) -> descent.Objective:
        return descent.Objective(loss, float(margin), float(self.alpha), self._network.params.weights[:0])


@dataclass(repr=False, eq=False, kw_only=True)
class MLPRegressor(_MLP, NetworkRegressor):
    """A regression network. `loss` is "squared_error", "absolute_error", "huber" or "poisson".

    `huber_delta` is in standard deviations of the target, unless `scale` is off.
    """

    huber_delta: float = 0.5

    def _validate_options(self) -> None:
        super()._validate_options()
        validate_choice("loss", self.loss, _REGRESSION_LOSSES)
        validate_float("huber_delta", self.huber_delta, 0, exclusive_minimum=True)

    def _set_scaling(self, params: NetworkParameters, moments: list[Moments], center: bool) -> None:
        super()._set_scaling(params, moments, center)
        if self.loss == "poisson":  # counts can be rescaled, but not shifted
            params.y_shift[:], params.y_scale[:] = 0, 1 / np.where(moments[1].mean > 0, moments[1].mean, 1)

    def _create_objective(self) -> descent.Objective:
        margin = self.huber_delta if self.loss == "huber" else 0.0
        return self._create_penalized_objective(_REGRESSION_LOSSES[self.loss], margin)


@dataclass(repr=False, eq=False, kw_only=True)
class MLPClassifier(_MLP, NetworkClassifier):
    """A multiclass or multilabel network. `loss` is "log_loss" or "hinge"."""

    loss: str = "log_loss"
    class_weight: ClassWeight = None

    @available_if(lambda estimator: estimator.loss == "hinge")
    def decision_function(self, X: MatrixLike) -> Array:
        """Return the margins, for calibration, one-vs-rest and ranking metrics."""
        return self._cast_output(X, squeeze_binary_scores(self._compute_outputs(X)))

    @available_if(lambda estimator: estimator.loss == "log_loss")
    def predict_proba(self, X: MatrixLike) -> Array:
        scores = self._compute_outputs(X)
        if self.multilabel_:
            return self._cast_output(X, expit(scores))
        return self._cast_output(X, compute_probabilities(scores) if len(self.classes_) > 1 else np.ones_like(scores))

    @available_if(lambda estimator: estimator.loss == "log_loss")
    def predict_log_proba(self, X: MatrixLike) -> Array:
        return np.log(self.predict_proba(X))

    def _validate_options(self) -> None:
        super()._validate_options()
        validate_choice("loss", self.loss, ("log_loss", "hinge"))

    def _create_objective(self) -> descent.Objective:
        log_loss = losses.SOFTMAX if self.n_outputs_ > 1 and not self.multilabel_ else losses.LOG
        return self._create_penalized_objective(losses.HINGE if self.loss == "hinge" else log_loss)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
