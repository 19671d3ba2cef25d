"""Linear models by stochastic gradient descent: a network with no hidden layer."""

import math
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.utils.metaestimators import available_if

from rachel.core.jit import Array
from rachel.core.nn import losses
from rachel.core.nn.network import allocate_aligned, count_weights
from rachel.core.nn.optimizers import ADAM, DESCENT, Optimizer, create_optimizer
from rachel.core.validation import validate_choice, validate_float
from rachel.errors import RachelError
from rachel.estimators.base import MatrixLike
from rachel.estimators.classes import ClassWeight, compute_probabilities, squeeze_binary_scores
from rachel.estimators.kernels.descent import Objective
from rachel.estimators.neural.batching import NetworkParameters
from rachel.estimators.neural.network import NetworkEstimator
from rachel.estimators.neural.scaling import Moments
from rachel.estimators.neural.targets import REGRESSION_LOSSES, NetworkClassifier, NetworkRegressor
from rachel.estimators.neural.training import TrainingConfig

_REGRESSION_LOSSES = REGRESSION_LOSSES | {"epsilon_insensitive": losses.ABSOLUTE}
_CLASS_LOSSES = {"hinge": losses.HINGE, "log_loss": losses.LOG, "perceptron": losses.PERCEPTRON}


@dataclass(repr=False, eq=False, kw_only=True)
class _SGD(NetworkEstimator):
    """Minimizes the mean loss + alpha |w|² / 2, with w in the units of X and y.

    `learning_rate="auto"` is Adam on mini-batches. scikit-learn's schedules use gradient descent, one row at a time
    unless `batch_size` says otherwise. The steps are taken on scaled values unless `scale` is off.
    """

    penalty: str | None = "l2"
    fit_intercept: bool = True
    max_iter: int = 1000
    eta0: float | str = "auto"
    early_stopping: bool = False
    verbose: bool | int = 0
    _is_linear = True

    def _validate_options(self) -> None:
        super()._validate_options()
        if self.penalty not in ("l2", None):
            raise RachelError(f"{type(self).__name__} offers only the L2 penalty, or none.")
        validate_choice("learning_rate", self.learning_rate, ("auto", "constant", "optimal", "invscaling", "adaptive"))
        validate_float("alpha", self.alpha, 0, exclusive_minimum=self.learning_rate == "optimal")
        validate_float("power_t", self.power_t)
        if self.eta0 != "auto":
            validate_float("eta0", self.eta0, 0, exclusive_minimum=True)

    def _prepare_warm_start(self) -> None:
        self._network.history.rows_seen = 0  # as in scikit-learn, each fit restarts the schedule

    def _create_weights(self, sizes: tuple[int, ...], seed: int, row_count: int, config: TrainingConfig) -> Array:
        return allocate_aligned(count_weights(sizes), np.float64)

    def _set_scaling(self, params: NetworkParameters, moments: list[Moments], center: bool) -> None:
        super()._set_scaling(params, moments, center and self.fit_intercept)
        if len(moments) > 1 and not self.fit_intercept:
            params.y_shift[:], params.y_scale[:] = 0, 1 / moments[1].get_scale(False)
        # A column of very small values would otherwise get a penalty too large for any learning rate.
        params.x_scale[:] = 1 / np.sqrt(params.x_scale**-2 + self._get_decay(params.y_scale).max())

    def _get_decay(self, y_scale: Array) -> Array:
        """Return each output's weight decay, in standardized target units."""
        return np.full(len(y_scale), 0 if self.penalty is None else self.alpha, float)

    def _create_penalized_objective(self, loss: int, margin: float = 0.0) -> Objective:
        params = self._network.params
        decays = np.outer(params.x_scale**2, self._get_decay(params.y_scale)).ravel()
        return Objective(loss, float(margin), 0.0, decays, bool(self.fit_intercept))

    def _create_config(self, row_count: int) -> TrainingConfig:
        uses_adam = self.learning_rate == "auto"
        max_batch_size = max(256, self.n_features_in_ // 25)  # each step updates every weight, even for sparse rows
        default_batch_size = max(min(row_count // 16, max_batch_size), min(row_count, 8)) if uses_adam else 1
        batch_size = min(default_batch_size if self.batch_size == "auto" else int(self.batch_size), row_count)
        # Adam adds similar noise to every weight, so many features need a lower rate.
        default_rate = max(0.05 * min(math.sqrt(2000 / self.n_features_in_), 1), 0.02) if uses_adam else 0.01
        rate = default_rate if self.eta0 == "auto" else self.eta0
        schedule, power, start = self.learning_rate, self.power_t, 1.0
        if schedule == "optimal":  # 1 / (alpha (t + t₀)), with Bottou's t₀
            schedule, rate, power, start = "invscaling", 1 / self.alpha, 1.0, math.pow(self.alpha, -0.75)
        stopping = self._get_stopping_criteria(3, 1e-3)
        config = TrainingConfig("sgd", schedule, float(rate), power, batch_size, self.max_iter, *stopping, self.shuffle)
        return replace(config, start_time=start, is_rate_automatic=uses_adam and self.eta0 == "auto")

    def _create_optimizer(self, weights: Array) -> Optimizer:
        method, momentum = (ADAM, 0.9) if self.learning_rate == "auto" else (DESCENT, 0.0)
        return create_optimizer(weights, method, momentum)

    def _cast_output(self, X: MatrixLike, values: Array) -> Array:
        """scikit-learn's SGD returns float32 only for multiclass data."""
        return super()._cast_output(X, values) if self.n_outputs_ > 1 and is_classifier(self) else values

    @property
    def coef_(self) -> Array:
        """The weights, in the units of X and y. Editing them changes the model."""
        coef = self._share_layers().coefs[0].T
        return coef[0] if len(coef) == 1 and not is_classifier(self) else coef

    @coef_.setter
    def coef_(self, coef: ArrayLike) -> None:
        self.coef_[...] = coef

    @property
    def intercept_(self) -> Array:
        return self._share_layers().intercepts[0]

    @intercept_.setter
    def intercept_(self, intercept: ArrayLike) -> None:
        self.intercept_[...] = intercept


@dataclass(repr=False, eq=False, kw_only=True)
class SGDRegressor(_SGD, NetworkRegressor):
    """`loss` is "squared_error", "absolute_error", "huber" or "epsilon_insensitive". `epsilon` is in y's units."""

    power_t: float = 0.25
    epsilon: float = 0.1

    def _validate_options(self) -> None:
        super()._validate_options()
        validate_choice("loss", self.loss, _REGRESSION_LOSSES)
        validate_float("epsilon", self.epsilon, 0)

    def _set_scaling(self, params: NetworkParameters, moments: list[Moments], center: bool) -> None:
        super()._set_scaling(params, moments, center)
        if self.loss in ("huber", "epsilon_insensitive"):  # all outputs share one margin
            params.y_scale[:] = params.y_scale.min()

    def _get_decay(self, y_scale: Array) -> Array:
        is_absolute = _REGRESSION_LOSSES[self.loss] == losses.ABSOLUTE  # the loss scales with y, not with y²
        return super()._get_decay(y_scale) / (y_scale if is_absolute else 1)

    def _create_objective(self) -> Objective:
        margin = 0.0 if self.loss == "absolute_error" else self.epsilon * self._network.params.y_scale[0]
        return self._create_penalized_objective(_REGRESSION_LOSSES[self.loss], margin)


@dataclass(repr=False, eq=False)
class SGDClassifier(_SGD, NetworkClassifier):
    """`loss` is "hinge", "log_loss" or "perceptron". Multiclass data is fitted one-vs-rest."""

    _multi_output = False

    loss: str = "hinge"
    _: KW_ONLY
    class_weight: ClassWeight = None

    def decision_function(self, X: MatrixLike) -> Array:
        return self._cast_output(X, squeeze_binary_scores(self._compute_outputs(X)))

    @available_if(lambda estimator: estimator.loss == "log_loss")
    def predict_proba(self, X: MatrixLike) -> Array:
        scores = self._compute_outputs(X)
        if len(self.classes_) == 1:
            return np.ones((len(scores), 1))
        return self._cast_output(
            X, compute_probabilities(scores if scores.shape[1] == 1 else -np.logaddexp(0, -scores))
        )

    @available_if(lambda estimator: estimator.loss == "log_loss")
    def predict_log_proba(self, X: MatrixLike) -> Array:
        return np.log(self.predict_proba(X))

    def _validate_options(self) -> None:
        super()._validate_options()
        validate_choice("loss", self.loss, _CLASS_LOSSES)

    def _create_objective(self) -> Objective:
        return self._create_penalized_objective(_CLASS_LOSSES[self.loss])
