"""A weighted blend of fitted models together with their encoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from rachel.core.serialization.model_file import validate_array
from rachel.core.validation import validate_choice, validate_float, validate_int
from rachel.tables.automl.arrays import Array, Dataset
from rachel.tables.automl.conformal import Calibration
from rachel.tables.automl.dense import DenseModel
from rachel.tables.automl.encoding import BASES, POLYNOMIAL, RANGE_MARGIN, Encoder
from rachel.tables.automl.trees import BoostedTrees

type Model = BoostedTrees | DenseModel


class SufficientStatistics(NamedTuple):
    """The first two moments of the polynomial basis and, for regression, the target. An update needs no old rows."""

    row_count: float
    mean: Array
    products: Array  # centered cross products

    @classmethod
    def compute(cls, data: Dataset, is_regression: bool) -> Self:
        from rachel.estimators.linear.covariance import compute_cross_products  # imports Numba

        targets = data.y[:, None] if is_regression else np.zeros((len(data.y), 0))
        weights = np.ones(len(data.y)) if data.weights is None else data.weights
        result = compute_cross_products(data.features, targets, weights, True)
        return cls(result.weight, result.origin + result.offset, result.centered)

    def merge(self, other: SufficientStatistics) -> SufficientStatistics:
        row_count, delta = self.row_count + other.row_count, other.mean - self.mean
        correction = np.outer(delta, delta) * (self.row_count * other.row_count / row_count)
        mean = self.mean + delta * (other.row_count / row_count)
        return SufficientStatistics(row_count, mean, self.products + other.products + correction)


class Member(NamedTuple):
    model: Model
    basis: str
    weight: float = 1.0


@dataclass
class Predictor:
    encoder: Encoder
    members: list[Member]
    target_range: tuple[float, float] | None = None  # of the training rows, for regression
    statistics: SufficientStatistics | None = None  # None if all members are networks
    class_weights: Array | None = None  # the predicted class is argmax(class_weights * probabilities)
    calibration: Calibration | None = None

    def get_output_bounds(self) -> tuple[float, float]:
        """Return the target's range extended by RANGE_MARGIN, but keeping the sign if all targets share it."""
        if self.target_range is None:
            return -np.inf, np.inf
        low, high = self.target_range
        margin = RANGE_MARGIN * (high - low)
        return (
            max(low - margin, low / 100) if low >= 0 else low - margin,
            min(high + margin, high / 100) if high <= 0 else high + margin,
        )

    def compute_outputs(self, matrix: Array, class_count: int) -> Array:
        """`matrix` is the result of `encoder.transform`."""
        expanded = {basis: self.encoder.expand(matrix, basis) for basis in {member.basis for member in self.members}}
        outputs = np.zeros((len(matrix), class_count or 1))
        for model, basis, weight in self.members:
            outputs += weight * self.clip_outputs(compute_model_outputs(model, expanded[basis], class_count))
        return outputs

    def clip_outputs(self, outputs: Array) -> Array:
        return outputs if self.target_range is None else np.clip(outputs, *self.get_output_bounds())

    def to_state(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder.to_state(),
            "members": [
                {
                    "basis": basis,
                    "weight": weight,
                    "trees" if isinstance(model, BoostedTrees) else "dense": model.to_state(),
                }
                for model, basis, weight in self.members
            ],
            "target_range": self.target_range,
            "statistics": self.statistics and [*self.statistics],
            "class_weights": self.class_weights,
            "calibration": self.calibration and self.calibration.to_state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], class_count: int) -> Self:
        encoder, members = Encoder.from_state(state["encoder"]), []
        for member in state["members"]:
            model = _restore_member_model(member)
            validate_choice("basis", member["basis"], BASES)
            validate_float("A member's weight", member["weight"], 0, 1)
            column_count = encoder.count_columns(member["basis"])
            validate_int("A member's feature count", model.n_features_in_, column_count, column_count)
            validate_int("A member's class count", len(model.classes_), 1, class_count or 1)
            for index in model.classes_.tolist():
                validate_int("A class index", index, 0, max(class_count - 1, 0))
            members.append(Member(model, member["basis"], member["weight"]))
        validate_float("The sum of the members' weights", sum(member.weight for member in members), 0.999, 1.001)
        predictor = cls(
            encoder, members, calibration=state["calibration"] and Calibration.from_state(state["calibration"])
        )
        if state["target_range"] is not None:
            low, high = predictor.target_range = state["target_range"]
            validate_float("The target's minimum", low)
            validate_float("The target's maximum", high, low)
        if state["class_weights"] is not None:
            weights = validate_array(state["class_weights"], "class_weights", (class_count,), np.float64)
            validate_float("The lowest class weight", float(weights.min()), 0, exclusive_minimum=True)
            predictor.class_weights = weights
        if state["statistics"] is not None:
            row_count, mean, products = predictor.statistics = SufficientStatistics(*state["statistics"])
            size = encoder.count_columns(POLYNOMIAL) + (0 if class_count else 1)
            validate_float("The row count", row_count, 0, exclusive_minimum=True)
            validate_array(mean, "mean", (size,), np.float64)
            if not np.isfinite(validate_array(products, "products", (size, size), np.float64)).all():
                raise ValueError("the sufficient statistics are not finite")
        return predictor


def _restore_member_model(state: Mapping[str, Any]) -> Model:
    if "trees" in state:
        return BoostedTrees.from_state(state["trees"])
    # Formats 1 to 3 hold only the estimator.
    return DenseModel.from_state(
        state["dense"] if "dense" in state else DenseModel.from_estimator(state["estimator"]).to_state()
    )


def compute_model_outputs(model: Model, features: Array, class_count: int) -> Array:
    """Return predictions (rows, 1), or probabilities (rows, class_count). A class that the model lacks gets 0."""
    scores = model.compute_scores(features)
    if not class_count:
        return scores
    odds = np.ascontiguousarray(scores.T)  # NumPy reduces a short last axis slowly
    odds = np.exp(odds - odds.max(axis=0))
    outputs = np.zeros((class_count, len(features)))
    outputs[model.classes_] = odds / odds.sum(axis=0)
    return np.ascontiguousarray(outputs.T)


def decide(outputs: Array, class_weights: Array | None = None) -> Array:
    """Return the predicted numbers, or class indices."""
    if outputs.shape[1] == 1:
        return outputs[:, 0]
    return (outputs if class_weights is None else outputs * class_weights).argmax(axis=1)
