"""The Curves tab: regression curves, decision boundaries, k-means and PCA for points in a plane."""

import time
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

import rachel
from rachel.core.jit import Array
from rachel.core.validation import validate_float, validate_int
from rachel.errors import RachelError
from rachel.playground import datasets
from rachel.playground.controls import Control, Settings
from rachel.playground.datasets import MAX_CLASSES, Dataset, UploadedTable
from rachel.playground.fits import MAX_DEGREE, KMeansState, NetworkFit, PolynomialFit, Split, parse_layers
from rachel.playground.view import FRAME_SECONDS, Frame, View

_TASKS = {"curve": "Curve", "boundary": "Boundary", "clusters": "k-means"}
_MODELS = {"polynomial": "Polynomial", "network": "Network"}
_ACTIVATIONS = {"relu": "ReLU", "tanh": "Tanh", "sigmoid": "Sigmoid", "linear": "Linear"}
_RATES = {value: value for value in ("0.0001", "0.001", "0.003", "0.01", "0.03", "0.1", "0.3", "1")}
_PENALTIES = {value: value for value in ("0", "0.0001", "0.001", "0.01", "0.1", "1", "10", "100")}
_SUPERVISED = {"task": ["curve", "boundary"]}
_NETWORK, _POLYNOMIAL = _SUPERVISED | {"model": ["network"]}, _SUPERVISED | {"model": ["polynomial"]}
_MAX_POINTS = 2000
_REGION_COLUMNS, _REGION_ROWS = 96, 64
_EPOCHS_PER_FRAME = 4
_KMEANS_STEP_INTERVAL = 0.6  # seconds


class CurvesView(View):
    controls: ClassVar = [
        Control("points", "Points", "sine", choices=datasets.NAMES, group="Data"),
        Control("seed", "Seed", 0, 0, 999_999, group="Data"),
        Control("task", "Task", "curve", choices=_TASKS, group="Data"),
        Control("axes", "Show PCA's axes", False, group="Data"),
        Control("model", "Model", "polynomial", choices=_MODELS, group="Model", when=_SUPERVISED),
        Control("degree", "Degree", 3, 1, MAX_DEGREE, group="Model", when=_POLYNOMIAL),
        Control("layers", "Layers", "16,16", high=30, group="Model", when=_NETWORK),
        Control("activation", "Activation", "relu", choices=_ACTIVATIONS, group="Model", when=_NETWORK),
        Control("rate", "Learning rate", "0.01", choices=_RATES, group="Model", when=_NETWORK),
        Control("penalty", "Regularisation", "0", choices=_PENALTIES, group="Model", when=_SUPERVISED),
        Control("revive", "Revive dead units", False, group="Model", when=_NETWORK | {"activation": ["relu"]}),
        Control("k", "Clusters", 3, 1, MAX_CLASSES, group="Model", when={"task": ["clusters"]}),
    ]

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.table: UploadedTable | None = None
        self.columns = "", "", ""  # the table's columns for x, y and the class
        self.clicked_points = np.zeros((0, 3))
        self.fit: PolynomialFit | NetworkFit | KMeansState | None = None  # None if there are too few points
        self.step_time = 0.0
        if settings["points"] == "file":  # a link cannot carry the file
            self.settings = settings | {"points": "empty"}
        self._load_dataset()
        self.do_reset()

    @classmethod
    def get_dependent_defaults(cls, settings: Settings) -> Settings:
        task = datasets.DEFAULT_TASKS.get(settings["points"])
        return {"task": task} if task else {}

    @classmethod
    def validate_settings(cls, settings: Settings) -> None:
        parse_layers(settings["layers"])

    @property
    def points(self) -> Array:
        return np.vstack([self.dataset.points, self.clicked_points])

    @property
    def split(self) -> Split:
        return Split.from_points(self.points, self.settings["task"])

    @property
    def is_trained(self) -> bool:
        if isinstance(self.fit, KMeansState):
            return bool(self.fit.losses)
        return isinstance(self.fit, NetworkFit) and self.fit.epoch > 0

    @property
    def has_work(self) -> bool:
        return bool(self.is_trained or len(self.clicked_points) or self.table)

    def apply_settings(self, changed: set[str]) -> None:
        if "points" in changed and len(self.clicked_points):
            self.clicked_points, self.undo_label = np.zeros((0, 3)), "changing the points"
        if changed & {"points", "seed"}:
            self._load_dataset()
        live = {"axes"} if isinstance(self.fit, PolynomialFit) else {"axes", "rate", "penalty", "revive"}
        if changed - live:
            self.do_reset()

    def _load_dataset(self) -> None:
        if self.settings["points"] != "file":
            self.dataset: Dataset = datasets.generate_dataset(self.settings["points"], self.settings["seed"])
        elif self.table:
            self.dataset = self.table.select_columns(*self.columns)
        else:
            raise RachelError("Open a CSV file first.")

    def do_upload(self, name: str, content: bytes) -> None:
        had_work, self.table = self.has_work, UploadedTable(name, content)
        x, y, *_ = self.table.numbers
        self.do_columns(x, y, "")
        self.undo_label = f"opening {name}" if had_work else ""

    def do_columns(self, x: str, y: str, label: str) -> None:
        if len(self.clicked_points):
            self.undo_label = "changing the columns"
        task = self.settings["task"].replace("boundary", "curve")
        if label and (label != self.columns[2] or task != "clusters"):
            task = "boundary"
        self.settings = self.settings | {"points": "file", "task": task}
        self.columns, self.clicked_points = (x, y, label), np.zeros((0, 3))
        self._load_dataset()
        self.do_reset()
        self.undo_label = self.undo_label and "changing the columns"

    def do_add(self, x: float, y: float, label: int) -> None:
        """Add a point. A network or k-means continues, unless the classes or the validation set are new."""
        validate_float("x", x)
        validate_float("y", y)
        validate_int("label", label, 0, len(self.dataset.class_names) - 1)
        validate_int("The number of points", len(self.points) + 1, 1, _MAX_POINTS)
        before = self.split
        self.clicked_points = np.vstack([self.clicked_points, [x, y, label]])
        after = self.split
        is_compatible = (
            before.get_classes() == after.get_classes() and before.is_validation.any() == after.is_validation.any()
        )
        if isinstance(self.fit, KMeansState):
            self.fit = self.fit.assign_points(after.X) if self.is_trained else self.fit
        elif not (isinstance(self.fit, NetworkFit) and is_compatible):
            self.do_reset()
        self.undo_label = "adding a point"

    def do_reset(self) -> None:
        if self.is_trained:
            self.undo_label = "Reset"
        split, settings = self.split, self.settings
        self.fit = None
        if settings["task"] == "clusters":
            if len(np.unique(split.X, axis=0)) >= settings["k"]:
                self.fit = KMeansState.initialize(split.X, settings["k"], settings["seed"])
        elif len(split.X) >= 2 and (split.is_regression or len(split.get_classes()) >= 2):
            self.fit = NetworkFit() if settings["model"] == "network" else PolynomialFit(split, settings)
        self.running = self.running and isinstance(self.fit, NetworkFit | KMeansState)

    def do_toggle(self) -> None:
        self._require_iterative_fit()
        self.running = not self.running

    def do_step(self) -> None:
        self._require_iterative_fit()
        self.running = False
        self._take_step()

    def _require_iterative_fit(self) -> None:
        if not isinstance(self.fit, NetworkFit | KMeansState):
            raise RachelError("A polynomial is fitted at once." if self.fit else "Add more points first.")

    def _take_step(self) -> None:
        if isinstance(self.fit, NetworkFit):
            self.fit.train_epoch(self.split, self.settings)
        elif isinstance(self.fit, KMeansState):
            self.fit, self.step_time = self.fit.step(self.split.X), time.monotonic()
            self.running = self.running and self.fit.phase != "converged"

    def advance(self) -> bool:
        start_time, is_network = time.monotonic(), isinstance(self.fit, NetworkFit)
        if not is_network and start_time - self.step_time < _KMEANS_STEP_INTERVAL:
            return False
        for _ in range(_EPOCHS_PER_FRAME if is_network else 1):
            self._take_step()
            if time.monotonic() > start_time + FRAME_SECONDS:
                break
        return True

    def _compute_bounds(self, has_equal_scales: bool) -> Array:
        """Return the plot's lower left and upper right corners. They fit the dataset, and include all clicks."""
        points = self.dataset.points[:, :2]
        low, high = (points.min(axis=0), points.max(axis=0)) if len(points) else (-np.ones(2), np.ones(2))
        center, radius = (low + high) / 2, np.where(high > low, 0.62 * (high - low), 1)
        radius = np.vstack([radius, 1.02 * np.abs(self.clicked_points[:, :2] - center)]).max(axis=0)
        if has_equal_scales:
            aspect = np.array([_REGION_COLUMNS / _REGION_ROWS, 1])
            radius = aspect * (radius / aspect).max()
        return np.array([center - radius, center + radius])

    def render(self) -> Frame:
        fit, points, task = self.fit, self.points, self.settings["task"]
        has_equal_scales = self.settings["axes"] or task == "clusters"  # so that angles and distances are true
        bounds = self._compute_bounds(has_equal_scales)
        frame: Frame = {
            "points": points.tolist(),
            "isValidation": (self.split.is_validation & (task != "clusters")).tolist(),
            "bounds": bounds.tolist(),
            "hasEqualScales": has_equal_scales,
            "axisLabels": self.dataset.axis_labels,
            "classNames": self.dataset.class_names,
            "messages": self.dataset.messages,
            "hasFit": fit is not None,
            "training": [],
            "validation": [],
        }
        if self.table and self.settings["points"] == "file":
            choices = {"numbers": list(self.table.numbers), "labels": ["", *self.table.labels]}
            frame["columns"] = choices | {"selected": self.columns}
        if self.settings["axes"] and len(np.unique(points[:, :2], axis=0)) > 2:
            frame["principalAxes"] = _compute_principal_axes(points[:, :2])
        if isinstance(fit, KMeansState):
            frame |= {"centers": fit.centers.tolist(), "phase": fit.phase, "training": list(enumerate(fit.losses, 1))}
            frame["labels"] = None if fit.labels is None else fit.labels.tolist()
        elif fit and fit.model:
            frame |= {"training": fit.training_curve.points, "validation": fit.validation_curve.points}
            if isinstance(fit, NetworkFit):
                dead_counts = fit.model.count_dead_units(self.split.get_training_data()[0])
                frame["layers"] = list(zip(parse_layers(self.settings["layers"]), dead_counts, strict=True))
            if task == "curve":
                x = np.linspace(bounds[0, 0], bounds[1, 0], 200)
                curve = np.column_stack([x, fit.model.predict(x[:, None])])
                frame["curve"] = curve[np.isfinite(curve[:, 1])].tolist()
            else:
                frame["regions"] = _compute_decision_regions(fit.model, bounds)
        return frame


def _compute_principal_axes(X: Array) -> Mapping[str, Any]:
    """Return the mean, each component scaled to one standard deviation, and the explained variance ratios."""
    pca = rachel.PCA().fit(X)
    vectors = pca.components_ * np.sqrt(pca.explained_variance_)[:, None]
    return {"mean": pca.mean_.tolist(), "vectors": vectors.tolist(), "ratios": pca.explained_variance_ratio_.tolist()}


def _compute_decision_regions(model: Any, bounds: Array) -> Mapping[str, Any]:
    """Return one digit per pixel, from the top left, for the predicted class and for its margin (0 to 9)."""
    (left, bottom), (right, top) = bounds
    x = np.linspace(left, right, 2 * _REGION_COLUMNS + 1)[1::2]
    y = np.linspace(top, bottom, 2 * _REGION_ROWS + 1)[1::2]
    probabilities = model.predict_proba(np.column_stack([np.tile(x, len(y)), np.repeat(y, len(x))]))
    margins = 9.99 * np.diff(np.sort(probabilities)[:, -2:]).ravel()
    return {
        "classes": _encode_digits(model.classes_[probabilities.argmax(axis=1)]),
        "margins": _encode_digits(margins),
        "size": (_REGION_COLUMNS, _REGION_ROWS),
    }


def _encode_digits(values: Array) -> str:
    return (values.astype(np.uint8) + ord("0")).tobytes().decode()
