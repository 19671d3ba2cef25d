"""Target encoding and prediction for network regressors and classifiers."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.metaestimators import available_if

from rachel.core.jit import Array
from rachel.core.nn import losses
from rachel.core.nn.network import count_weights, get_layer_matrices
from rachel.errors import RachelError
from rachel.estimators.base import MatrixLike
from rachel.estimators.chunking import Matrix, as_kernel_array
from rachel.estimators.classes import ClassWeight, apply_class_weight, encode_labels, get_class_indices
from rachel.estimators.neural.batching import Dataset
from rachel.estimators.neural.network import FitMode, NetworkEstimator

REGRESSION_LOSSES = {"squared_error": losses.SQUARED, "absolute_error": losses.ABSOLUTE, "huber": losses.HUBER}


def _supports_partial_fit(estimator: NetworkEstimator) -> bool:
    if (solver := vars(estimator).get("solver")) in ("lbfgs", "cg"):
        raise AttributeError(f"partial_fit needs solver='adam' or 'sgd', not {solver!r}.")
    return True


@dataclass(repr=False, eq=False)
class NetworkRegressor(RegressorMixin, NetworkEstimator):
    loss: str = "squared_error"

    @available_if(_supports_partial_fit)
    def partial_fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train for one epoch on these rows."""
        return self._partial_fit(X, y, sample_weight)

    def predict(self, X: MatrixLike) -> Array:
        outputs, params = self._compute_outputs(X), self._network.params
        values = (np.exp(outputs) if self.loss == "poisson" else outputs) / params.y_scale + params.y_shift
        return self._cast_output(X, values[:, 0] if values.shape[1] == 1 else values)

    def _encode_targets(
        self, X: Matrix, y: Array, weights: Array | None, reset: bool, mode: FitMode, classes: ArrayLike | None
    ) -> Dataset:
        values = as_kernel_array(np.asarray(y, np.float64).reshape(len(y), -1))
        if self.loss == "poisson" and values.min() < 0:
            raise RachelError("The Poisson loss needs targets that are not negative.")
        if reset:
            self.n_outputs_ = values.shape[1]
        elif values.shape[1] != self.n_outputs_:
            raise RachelError(f"y has {values.shape[1]} outputs, but the model has {self.n_outputs_}.")
        return Dataset(X, values, weights)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags


class NetworkClassifier(ClassifierMixin, NetworkEstimator):
    class_weight: ClassWeight
    classes_: Array
    multilabel_: bool
    fixed_classes_: bool  # whether `classes` was passed, which makes a new class an error

    @available_if(_supports_partial_fit)
    def partial_fit(
        self, X: MatrixLike, y: ArrayLike, classes: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Train for one epoch on these rows. Without `classes`, a new class adds an output."""
        return self._partial_fit(X, y, sample_weight, classes)

    def predict(self, X: MatrixLike) -> Array:
        scores = self._compute_outputs(X)
        if self.multilabel_:
            return (scores > 0).astype(np.int64)
        return self.classes_[get_class_indices(scores) if len(self.classes_) > 1 else np.zeros(len(scores), np.intp)]

    def _encode_targets(
        self, X: Matrix, y: Array, weights: Array | None, reset: bool, mode: FitMode, classes: ArrayLike | None
    ) -> Dataset:
        if y.ndim > 1 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        if reset:
            self.multilabel_, self.fixed_classes_ = y.ndim > 1, False
        if self.multilabel_ or y.ndim > 1:
            return Dataset(X, self._encode_multilabel(y, reset), weights)
        if classes is not None and (reset or not np.array_equal(classes, self.classes_)):
            classes = encode_labels(np.asarray(classes))[0]
            if not reset and not np.array_equal(classes, self.classes_):
                if self.fixed_classes_ or not np.isin(self.classes_, classes).all():
                    raise RachelError(
                        f"classes={classes.tolist()} is not the same as before: {self.classes_.tolist()}."
                    )
                self._add_classes(classes)
        self.fixed_classes_ |= classes is not None
        if reset:
            self.classes_ = encode_labels(y)[0] if classes is None else np.asarray(classes)
            self.n_outputs_ = _count_outputs(self.classes_)
        labels = self._get_class_indices(X, y, self.fixed_classes_ or mode == "validation")
        if self.class_weight is None:
            return Dataset(X, labels, weights)
        if self.class_weight == "balanced" and mode == "partial_fit":
            raise RachelError("partial_fit does not support class_weight='balanced'. Use a dict of weights.")
        weights = np.ones(len(y)) if weights is None else weights
        return Dataset(X, labels, apply_class_weight(self.class_weight, self.classes_, labels, weights))

    def _get_class_indices(self, X: Matrix, y: Array, fixed: bool) -> Array:
        if (y.dtype.kind in "OUS") != (self.classes_.dtype.kind in "OUS"):
            raise RachelError(f"Mix of label input types (string and number): {y[0]!r} and {self.classes_[0]!r}.")
        labels = self.classes_.searchsorted(y)
        unknown = self.classes_.take(labels, mode="clip") != y
        if not unknown.any():
            return labels
        new = encode_labels(y[unknown])[0]
        if fixed:
            raise RachelError(f"y has the classes {new.tolist()}, which are not in {self.classes_.tolist()}.")
        self._require_finite(X)  # before the model changes
        self._add_classes(np.union1d(self.classes_, new))
        return self.classes_.searchsorted(y)

    def _encode_multilabel(self, y: Array, reset: bool) -> Array:
        if y.ndim != 2 or not self.multilabel_ or not np.isin(y, (0, 1)).all():
            raise RachelError("Unknown label type: y must be one column of classes throughout, or columns of 0 and 1.")
        if self.class_weight is not None:
            raise RachelError("class_weight needs one class for each row. Use sample_weight with several labels.")
        if reset:
            self.classes_, self.n_outputs_ = np.arange(y.shape[1]), y.shape[1]
        elif y.shape[1] != self.n_outputs_:
            raise RachelError(f"y has {y.shape[1]} labels, but the model has {self.n_outputs_}.")
        return as_kernel_array(y)

    def _add_classes(self, classes: Array) -> None:
        """Add outputs for new classes, preserving the odds between the existing classes."""
        params = self._network.params
        last = get_layer_matrices(params.sizes, params.weights)[-1]
        if len(self.classes_) <= 2:  # the single output is the log-odds of the second class
            last = last * np.array([-0.5, 0.5])[: len(self.classes_)] * (len(self.classes_) - 1)
        extended = np.repeat(last.mean(axis=1, keepdims=True), len(classes), axis=1)
        extended[-1] -= 1  # a class that appears late is probably rare
        extended[:, classes.searchsorted(self.classes_)] = last
        extended = extended[:, 1:] - extended[:, :1] if len(classes) == 2 else extended
        sizes = (*params.sizes[:-1], extended.shape[1])
        self.classes_, self.n_outputs_ = classes, sizes[-1]
        self._network.resize(sizes, np.r_[params.weights[: count_weights(sizes[:-1])], extended.ravel()])

    def _validate_fitted_attributes(self) -> None:
        super()._validate_fitted_attributes()
        expected = len(self.classes_) if self.multilabel_ else _count_outputs(self.classes_)
        if self.n_outputs_ != expected or self.classes_.ndim != 1 or self.fixed_classes_ not in (True, False):
            raise ValueError("n_outputs_ does not match classes_")


def _count_outputs(classes: Array) -> int:
    return 1 if len(classes) <= 2 else len(classes)
