"""The Curves tab's models. Each is fitted to points of shape (n, 3): x, y and the class index."""

import re
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import pairwise_distances_argmin
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import rachel
from rachel.core.jit import Array
from rachel.core.validation import validate_int
from rachel.errors import RachelError
from rachel.playground.controls import Settings
from rachel.playground.view import Curve

MAX_DEGREE = 12
_MIN_POINTS_FOR_VALIDATION = 12
_MIN_PROBABILITY = 1e-4  # bounds one point's log loss


class Split(NamedTuple):
    X: Array
    y: Array
    is_validation: Array
    is_regression: bool

    @classmethod
    def from_points(cls, points: Array, task: str) -> Split:
        """Every fourth point is for validation, if there are enough."""
        is_validation = (np.arange(len(points)) % 4 == 3) & (len(points) >= _MIN_POINTS_FOR_VALIDATION)
        if task == "curve":
            return cls(points[:, :1], points[:, 1], is_validation, True)
        return cls(points[:, :2], points[:, 2].astype(int), is_validation, False)

    def get_training_data(self) -> tuple[Array, Array]:
        return self.X[~self.is_validation], self.y[~self.is_validation]

    def get_classes(self) -> set[int]:
        return set() if self.is_regression else set(self.get_training_data()[1].tolist())

    def compute_losses(self, model: Any) -> Array:
        """Return each point's squared error or log loss."""
        if self.is_regression:
            return (model.predict(self.X) - self.y) ** 2
        probabilities = (model.predict_proba(self.X) * (self.y[:, None] == model.classes_)).sum(axis=1)
        return -np.log(np.maximum(probabilities, _MIN_PROBABILITY))


class SupervisedFit:
    """An estimator, with its training and validation loss by degree or by epoch."""

    def __init__(self) -> None:
        self.model: Any = None
        self.training_curve, self.validation_curve = Curve(), Curve()

    def _record_losses(self, x: int, model: Any, split: Split) -> None:
        losses = split.compute_losses(model)
        self.training_curve.add(x, losses[~split.is_validation].mean())
        if split.is_validation.any():
            self.validation_curve.add(x, losses[split.is_validation].mean())


class PolynomialFit(SupervisedFit):
    def __init__(self, split: Split, settings: Settings) -> None:
        super().__init__()
        penalty = float(settings["penalty"])
        for degree in range(1, MAX_DEGREE + 1):
            # Without a penalty, separable classes would drive the weights to infinity.
            estimator = (
                rachel.Ridge(penalty)
                if split.is_regression
                else rachel.LogisticRegression(C=1 / (penalty or 1e-6), tol=1e-4, max_iter=100)
            )
            features = PolynomialFeatures(degree, include_bias=False)
            model = make_pipeline(StandardScaler(), features, StandardScaler(), estimator)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                model.fit(*split.get_training_data())
            self._record_losses(degree, model, split)
            if degree == settings["degree"]:
                self.model = model


class NetworkFit(SupervisedFit):
    epoch = 0

    def train_epoch(self, split: Split, settings: Settings) -> None:
        model = self.model or (rachel.MLPRegressor if split.is_regression else rachel.MLPClassifier)(
            hidden_layer_sizes=parse_layers(settings["layers"]),
            activation=settings["activation"],
            batch_size=16,
            random_state=settings["seed"],
        )
        rate, penalty = float(settings["rate"]), float(settings["penalty"])
        model.set_params(learning_rate_init=rate, alpha=penalty, revive=settings["revive"])
        self.model = model.partial_fit(*split.get_training_data())
        self.epoch += 1
        self._record_losses(self.epoch, model, split)


def parse_layers(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*\d+(\s*[,\s-]\s*\d+){0,5}\s*", text):
        raise RachelError(f"Layers must be up to six sizes, such as 16,16, not {text!r}.")
    sizes = tuple(map(int, re.findall(r"\d+", text)))
    for size in sizes:
        validate_int("The size of a layer", size, 1, 64)
    return sizes


@dataclass(frozen=True)
class KMeansState:
    """Lloyd's algorithm, with the assignment and the update as separate steps, so that each can be seen."""

    centers: Array
    labels: Array | None = None
    phase: str = "initialized"  # then "assigned" and "moved" in turn, and finally "converged"
    losses: tuple[float, ...] = ()  # the mean squared distance to the center, after each step

    @classmethod
    def initialize(cls, X: Array, cluster_count: int, seed: int) -> KMeansState:
        return cls(np.random.default_rng(seed).choice(np.unique(X, axis=0), cluster_count, replace=False))

    def step(self, X: Array) -> KMeansState:
        if self.phase == "assigned":
            clusters = [X[self.labels == index] for index in range(len(self.centers))]
            means = [rows.mean(axis=0) if len(rows) else old for rows, old in zip(clusters, self.centers, strict=True)]
            return replace(self, centers=np.array(means), phase="moved")._record_loss(X)
        state = self.assign_points(X)
        return replace(self, phase="converged") if np.array_equal(state.labels, self.labels) else state  # type: ignore[arg-type]

    def assign_points(self, X: Array) -> KMeansState:
        origin = X.mean(axis=0)  # distances are computed from dot products, which lose precision far from 0
        labels = pairwise_distances_argmin(X - origin, self.centers - origin)
        return replace(self, labels=labels, phase="assigned")._record_loss(X)

    def _record_loss(self, X: Array) -> KMeansState:
        loss = float(((X - self.centers[self.labels]) ** 2).sum(axis=1).mean())
        return replace(self, losses=(*self.losses, loss))
