"""Conformal prediction intervals from held-out residuals, with a width that depends on the prediction."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from rachel.core.serialization.model_file import validate_array
from rachel.core.validation import validate_float
from rachel.tables.automl.arrays import Array

DEFAULT_COVERAGE = 0.9
_MAX_SCORES = 1999
_MIN_BIN_ROWS = 150
_MAX_BINS = 8


def validate_coverage(coverage: float) -> None:
    validate_float("coverage", coverage, 0, 0.999, exclusive_minimum=True)


class Calibration(NamedTuple):
    """The nonconformity score is |residual| / scale(prediction), where scale interpolates linearly between knots."""

    knots: Array
    scales: Array
    scores: Array  # sorted

    @classmethod
    def fit(cls, predicted: Array, y: Array) -> Self:
        order, errors = np.argsort(predicted), np.abs(y - predicted)
        bins = np.array_split(order, min(max(len(y) // _MIN_BIN_ROWS, 1), _MAX_BINS))
        knots = np.array([predicted[rows].mean() for rows in bins])
        scales = np.array([np.quantile(errors[rows], 0.8) for rows in bins]) + (0.1 * errors.mean() or 1.0)
        scores = np.sort(errors / np.interp(predicted, knots, scales))
        if len(scores) > _MAX_SCORES:
            scores = np.quantile(scores, np.arange(1, _MAX_SCORES + 1) / (_MAX_SCORES + 1), method="weibull")
        return cls(knots, scales, scores)

    def compute_half_widths(self, predicted: Array, coverage: float) -> Array:
        """Use the score of rank ceil((n + 1) * coverage). Beyond rank n the interval is unbounded."""
        rank = math.ceil((len(self.scores) + 1) * coverage - 1e-9)
        score = self.scores[max(rank, 1) - 1] if rank <= len(self.scores) else np.inf
        return score * np.interp(predicted, self.knots, self.scales)

    def to_state(self) -> dict[str, Any]:
        return {"knots": self.knots, "scales": self.scales, "scores": self.scores}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        knots, scores = (validate_array(state[key], key, (None,), np.float64) for key in ("knots", "scores"))
        scales = validate_array(state["scales"], "scales", knots.shape, np.float64)
        if not (len(knots) and np.isfinite(np.r_[knots, scales, scores]).all() and np.r_[scales, scores].min() >= 0):
            raise ValueError("the calibration has an invalid value")
        return cls(knots, scales, scores)
