"""The description of a model to try, and how it is fitted."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rachel.core.validation import get_option_names, validate_bool, validate_float, validate_int
from rachel.errors import RachelError
from rachel.estimators.linear.least_squares import Ridge
from rachel.estimators.linear.logistic import LogisticRegression
from rachel.estimators.neural.mlp import MLPClassifier, MLPRegressor
from rachel.tables.automl.arrays import Dataset
from rachel.tables.automl.dense import DenseModel
from rachel.tables.automl.encoding import IDENTITY, ROBUST_SPLINE
from rachel.tables.automl.precompilation import finish_precompilation
from rachel.tables.automl.predictor import Model
from rachel.tables.automl.trees import PARAMETER_NAMES, BoostedTrees

LINEAR, POLYNOMIAL, NETWORK, TREES = KINDS = "linear", "polynomial", "network", "trees"
BLEND = "blend"
_MAX_ROUNDS = 600


@dataclass(frozen=True)
class Candidate:
    kind: str
    parameters: dict[str, Any] = field(default_factory=dict)
    basis: str = IDENTITY
    degree: int = 1
    blended: tuple[Candidate, ...] = ()
    weight: float = 1.0  # in a blend

    @property
    def members(self) -> tuple[Candidate, ...]:
        return self.blended or (self,)

    @property
    def family(self) -> tuple[object, ...]:
        """Equal for candidates that differ only in their penalty."""
        others = sorted((name, str(value)) for name, value in self.parameters.items() if name not in ("alpha", "C"))
        return self.kind, self.degree, self.basis, *others

    @property
    def penalty(self) -> float:
        return 1 / self.parameters["C"] if "C" in self.parameters else self.parameters.get("alpha", 0.0)

    def __str__(self) -> str:
        if self.blended:
            return f"blend of {len(self.blended)} models"
        if self.kind == TREES:
            rounds, leaves = self.parameters["n_estimators"], self.parameters["num_leaves"]
            return f"boosted trees, {rounds} rounds of {leaves} leaves"
        name = "linear model" if self.kind == LINEAR else f"polynomial of degree {self.degree}"
        if self.kind == NETWORK:
            layers = "-".join(map(str, np.ravel(self.parameters.get("hidden_layer_sizes", ()))))
            name = f"{self.parameters.get('activation', '')} network {layers}".strip()
        return f"{name}{' on splines' if self.basis == ROBUST_SPLINE else ''}, penalty {self.penalty:g}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "degree": self.degree,
            "parameters": self.parameters,
            "blended": [member.to_dict() for member in self.blended],
            "pieces": self.basis == ROBUST_SPLINE,
            "weight": self.weight,
        }


def get_estimator_class(kind: str, is_classification: bool) -> Any:
    if kind == NETWORK:
        return MLPClassifier if is_classification else MLPRegressor
    return LogisticRegression if is_classification else Ridge


def get_parameter_names(kind: str, is_classification: bool) -> list[str]:
    return list(PARAMETER_NAMES) if kind == TREES else get_option_names(get_estimator_class(kind, is_classification))


def fit_candidate(candidate: Candidate, data: Dataset, class_count: int, seed: int) -> Model:
    if candidate.kind == NETWORK:
        finish_precompilation()
    try:
        if candidate.kind == TREES:
            return fit_trees(candidate, data, class_count, seed)[0]
        defaults: dict[str, object] = {"random_state": seed}
        if candidate.kind == NETWORK and "solver" not in candidate.parameters:
            defaults["dtype"] = "float32"  # few rows would select float64, for which the kernels compile again
        estimator = get_estimator_class(candidate.kind, class_count > 0)(**defaults | candidate.parameters)
        if class_count and not hasattr(estimator, "predict_proba"):
            raise ValueError(f"loss={estimator.loss!r} gives no probabilities")
        return DenseModel.from_estimator(estimator.fit(*data))
    except (ValueError, TypeError) as error:
        raise RachelError(f"Cannot fit the {candidate.kind} model: {error}") from error


def fit_trees(
    candidate: Candidate, data: Dataset, class_count: int, seed: int, validation: Dataset | None = None
) -> tuple[BoostedTrees, int]:
    """Return the model and its best number of rounds. It stops early on `validation` unless n_estimators is set."""
    parameters = dict(candidate.parameters)
    for name, low, high in ("n_estimators", 0, 10**5), ("num_leaves", 2, 10**5), ("max_depth", 1, 32):
        validate_int(name, parameters.get(name, low), low, high)
    validate_int("max_bin", parameters.get("max_bin", 2), 2, 65_535)
    validate_int("min_data_in_leaf", parameters.get("min_data_in_leaf", 1), 1, 10**9)
    validate_float("lambda_l2", parameters.get("lambda_l2", 0), 0)
    validate_bool("extra_trees", parameters.get("extra_trees", False))
    for name in "learning_rate", "feature_fraction_bynode":
        validate_float(name, parameters.get(name, 1), 0, 1, exclusive_minimum=True)
    round_count = parameters.pop("n_estimators", None)
    model = BoostedTrees.create(data, class_count, parameters)
    if round_count is None:
        return model, model.boost(data, _MAX_ROUNDS, seed, validation)
    return model, model.boost(data, round_count, seed)
