"""A fitted linear model or network as matrices, which are evaluated without importing scikit-learn or Numba."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rachel.core.serialization import model_file
from rachel.core.serialization.model_file import validate_array
from rachel.core.validation import validate_bool, validate_choice, validate_int
from rachel.errors import ModelFileError
from rachel.tables.automl.arrays import Array

if TYPE_CHECKING:
    from rachel.estimators.base import Estimator

_ESTIMATOR_TYPES = "Ridge", "LogisticRegression", "MLPRegressor", "MLPClassifier"
_BLOCK_VALUES = 32_768  # activations of one layer, so that they stay in the CPU cache
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda values: values,
    "relu": lambda values: np.maximum(values, 0, out=values),
    "tanh": np.tanh,
    "sigmoid": lambda values: 0.5 + 0.5 * np.tanh(0.5 * values),
}


@dataclass
class DenseModel:
    layers: list[Array]  # float64 (inputs + 1, outputs), with the bias as the last row. The last layer is linear
    activation: str
    has_log_link: bool  # whether the score is the exponential of the last layer
    classes_: Array  # the label index of each score. [0] for regression
    source: Estimator | bytes  # the estimator that an update trains, or its model file

    @classmethod
    def from_estimator(cls, estimator: Estimator) -> Self:
        if type(estimator).__name__ not in _ESTIMATOR_TYPES:
            raise ValueError(f"a {type(estimator).__name__} cannot be a member")
        has_log_link = getattr(estimator, "loss", None) == "poisson"
        if network := getattr(estimator, "_network", None):
            layers, activation = network.get_layers(standardized_outputs=has_log_link), network.params.activation
            if has_log_link:
                layers[-1][-1] -= np.log(network.params.y_scale)
        else:
            coefficients = np.atleast_2d(estimator.coef_).T
            layers, activation = [np.vstack([coefficients, estimator.intercept_], dtype=np.float64)], "linear"
        classes = np.asarray(getattr(estimator, "classes_", [0]))
        if len(classes) == 2:  # the only output is the log-odds of the second class
            layers[-1] = np.pad(layers[-1], [(0, 0), (1, 0)])
        return cls(layers, activation, has_log_link, classes, estimator)

    @property
    def n_features_in_(self) -> int:
        return len(self.layers[0]) - 1

    def compute_scores(self, X: Array) -> Array:
        """Return the predictions (rows, 1), or the logits (rows, classes)."""
        scores, activate = np.empty((len(X), len(self.classes_))), _ACTIVATIONS[self.activation]
        block_size = max(_BLOCK_VALUES // max(layer.shape[1] for layer in self.layers), 128)
        with np.errstate(over="ignore", invalid="ignore"):  # the caller rejects a prediction that is not finite
            for start in range(0, len(X), block_size):
                values = X[start : start + block_size]
                for index, layer in enumerate(self.layers):
                    values = (activate(values) if index else values) @ layer[:-1]
                    values += layer[-1]
                scores[start : start + block_size] = np.exp(values) if self.has_log_link else values
        return scores

    def load_estimator(self) -> Estimator:
        if not isinstance(self.source, bytes):
            return self.source
        estimator = model_file.from_bytes(self.source, "A member of the model")
        if type(estimator).__name__ in _ESTIMATOR_TYPES:
            other = self.from_estimator(estimator)
            if other.n_features_in_ == self.n_features_in_ and np.array_equal(other.classes_, self.classes_):
                return estimator
        raise ModelFileError("The model is damaged: a member's estimator does not match its layers.")

    def to_state(self) -> dict[str, Any]:
        content = self.source if isinstance(self.source, bytes) else model_file.to_bytes(self.source)
        return {
            "layers": self.layers,
            "activation": self.activation,
            "has_log_link": self.has_log_link,
            "classes": self.classes_,
            "estimator": np.frombuffer(content, np.uint8),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        validate_choice("activation", state["activation"], _ACTIVATIONS)
        validate_bool("has_log_link", state["has_log_link"])
        validate_int("The layer count", len(layers := list(state["layers"])))
        row_count = None
        for layer in layers:
            validate_int("A layer's size", min(validate_array(layer, "layers", (row_count, None), np.float64).shape))
            row_count = layer.shape[1] + 1
        classes = validate_array(state["classes"], "classes", (layers[-1].shape[1],), np.int64)
        content = validate_array(state["estimator"], "estimator", (None,), np.uint8).tobytes()
        return cls(layers, state["activation"], state["has_log_link"], classes, content)
