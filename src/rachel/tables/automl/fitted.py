"""The fitted state of a table model: its schema, its predictors, and the rule that assigns rows to them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from rachel.core.validation import validate_choice, validate_float
from rachel.errors import RachelError
from rachel.tables.automl.arrays import Array
from rachel.tables.automl.encoding import get_label_indices, remove_margin
from rachel.tables.automl.predictor import Predictor, decide
from rachel.tables.automl.scores import CLASSIFICATION, MAX_CLASSES, REGRESSION
from rachel.tables.schema.columns import CATEGORY, Column

OUT_OF_RANGE, UNSEEN, MISSING = "out of range", "unseen", "missing"
_MAX_BATCH_VALUES = 4_000_000  # encoded at once


class Scope(NamedTuple):
    """The groups, or the period, of the training rows."""

    columns: list[str]
    keys: list[Any]  # the known values of one group column, or the first and last time
    coefficients: list[float]  # time = coefficients @ columns. Empty for groups

    def compute_times(self, values: pl.DataFrame) -> Array:
        terms = zip(self.columns, self.coefficients, strict=True)
        return np.sum([coefficient * values[name].to_numpy() for name, coefficient in terms], axis=0)

    def contains(self, values: pl.DataFrame) -> Array:
        if not self.coefficients:
            return values[self.columns[0]].is_in(self.keys).fill_null(False).to_numpy()
        times = self.compute_times(values)
        return (times >= self.keys[0]) & (times <= self.keys[1])

    def validate(self, kinds: Mapping[str, str]) -> None:
        has_labels = CATEGORY in [kinds[name] for name in self.columns]
        for coefficient in self.coefficients:
            validate_float("A coefficient of the time", coefficient)
        is_valid = all(isinstance(key, str if has_labels else float) for key in self.keys) and (
            len(self.columns) == len(self.coefficients) and len(self.keys) == 2 and not has_labels
            if self.coefficients
            else len(self.columns) == 1
        )
        if not is_valid:
            raise ValueError("the scope does not match the columns")


class Predictions(NamedTuple):
    outputs: Array  # (rows, 1), or class probabilities
    values: Array  # numbers, or indices of labels
    intervals: Array  # (rows, 2). NaN unless a coverage was given and the model is calibrated


@dataclass
class FittedTable:
    """If rows depend on each other, `predictor` is tuned for new groups or later rows, and `interpolator`, which is
    tuned on a random split, predicts the rows in `scope`."""

    inputs: list[Column]
    target: Column
    names: list[str]  # of all the training table's columns, for a later file without a header
    missing: tuple[str, ...]
    labels: list[Any]  # strings or floats. Empty for regression
    predictor: Predictor
    interpolator: Predictor | None = None
    scope: Scope | None = None

    @property
    def task(self) -> str:
        return CLASSIFICATION if self.labels else REGRESSION

    @property
    def predictors(self) -> list[Predictor]:
        return [self.predictor, self.interpolator] if self.interpolator else [self.predictor]

    @property
    def label_texts(self) -> list[str]:
        return [self.target.format_label(label) for label in self.labels]

    def get_target_column(self) -> Column:
        """Return the target with every class as a known spelling, including those that an update added."""
        return replace(self.target, labels=tuple(self.labels)) if self.target.kind == CATEGORY else self.target

    def get_batch_size(self) -> int:
        column_count = max(
            predictor.encoder.count_columns(member.basis)
            for predictor in self.predictors
            for member in predictor.members
        )
        return max(_MAX_BATCH_VALUES // max(column_count, len(self.labels)), 1)

    def predict(self, values: pl.DataFrame, coverage: float | None = None) -> Predictions:
        """`values` has the result of `apply_schema` for the inputs."""
        result = Predictions(
            np.empty((values.height, len(self.labels) or 1)),
            np.empty(values.height, int if self.labels else float),
            np.full((values.height, 2), np.nan),
        )
        start = 0
        for batch in values.iter_slices(self.get_batch_size()):
            assignments = self.scope.contains(batch) if self.scope else np.zeros(batch.height, bool)
            for predictor, mask in zip(self.predictors, (~assignments, assignments), strict=False):
                if not mask.any():
                    continue
                rows = start + np.flatnonzero(mask)
                matrix = predictor.encoder.transform(batch if mask.all() else batch.filter(mask))
                result.outputs[rows] = outputs = predictor.compute_outputs(matrix, len(self.labels))
                result.values[rows] = predicted = decide(outputs, predictor.class_weights)
                if coverage and predictor.calibration:
                    half_widths = predictor.calibration.compute_half_widths(predicted, coverage)
                    floor = 0 if predictor.get_output_bounds()[0] >= 0 else -np.inf
                    lower = np.maximum(predicted - half_widths, floor)
                    result.intervals[rows] = np.column_stack([lower, predicted + half_widths])
            start += batch.height
        if not np.isfinite(result.outputs).all():
            raise RachelError("A prediction is not finite: an input is too large to compute with.")
        return result

    def find_input_problems(self, values: pl.DataFrame) -> dict[tuple[str, str], Array]:
        """Return a row mask for each column and problem (OUT_OF_RANGE, UNSEEN or MISSING) that occurs."""
        encoder = self.predictors[-1].encoder  # an interpolator reads every input
        indices = np.flatnonzero(encoder.get_mask("value"))
        names, out_of_range = [encoder.features[index].column for index in indices], {}
        if names:
            low, high = remove_margin(encoder.low[indices], encoder.high[indices])
            low, high = np.array([low - 1e-9, high + 1e-9]) * encoder.scale[indices] + encoder.shift[indices]
            numbers = values[names].to_numpy()
            is_outside = (numbers < low) | (numbers > high)
            out_of_range = {names[index]: is_outside[:, index] for index in np.flatnonzero(is_outside.any(axis=0))}
        masks = {}
        for column in self.inputs:
            cells = values.get_column(column.name)
            if column.kind == CATEGORY:
                masks[column.name, UNSEEN] = (~cells.is_in(column.labels)).fill_null(False).to_numpy()
            elif column.name in out_of_range:
                masks[column.name, OUT_OF_RANGE] = out_of_range[column.name]
            if cells.has_nulls():
                masks[column.name, MISSING] = cells.is_null().to_numpy()
        return {key: mask for key, mask in masks.items() if mask.any()}

    def encode_targets(self, cells: pl.Series) -> tuple[Array, list[Any]]:
        """Return the targets as numbers or label indices, and the labels followed by any new ones."""
        if not self.labels:
            return cells.to_numpy(), []
        labels = self.labels + sorted(set(cells.unique()) - set(self.labels))
        if len(labels) > MAX_CLASSES:
            raise RachelError(f"With the new rows, the classes would exceed the limit of {MAX_CLASSES:,}.")
        return get_label_indices(cells, labels), labels

    def to_state(self) -> dict[str, Any]:
        return {
            "task": self.task,
            "inputs": [column.to_state() for column in self.inputs],
            "target": self.target.to_state(),
            "names": self.names,
            "missing": self.missing,
            "labels": self.labels,
            "predictors": [predictor.to_state() for predictor in self.predictors],
            "scope": self.scope
            and {"columns": self.scope.columns, "keys": self.scope.keys, "coefficients": self.scope.coefficients},
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        inputs, target = [Column.from_state(column) for column in state["inputs"]], Column.from_state(state["target"])
        labels, scope = list(state["labels"]), state["scope"]
        predictor, *others = (Predictor.from_state(predictor, len(labels)) for predictor in state["predictors"])
        model = cls(inputs, target, state["names"], state["missing"], labels, predictor)
        validate_choice("task", state["task"], [model.task])
        kinds = {column.name: column.kind for column in inputs}
        if scope is not None:
            (model.interpolator,), model.scope = (
                others,
                Scope(scope["columns"], list(scope["keys"]), scope["coefficients"]),
            )
            model.scope.validate(kinds)
        for feature in (feature for predictor in model.predictors for feature in predictor.encoder.features):
            if feature.transform != "missing" and (feature.transform == "label") != (kinds[feature.column] == CATEGORY):
                raise ValueError(f"a feature does not match the column {feature.column!r}")
            validate_choice("column", feature.column, kinds)
        if len(labels) == 1 or any(isinstance(label, str) != (target.kind == CATEGORY) for label in labels):
            raise ValueError("the labels do not match the target")
        if not all(isinstance(text, str) for text in (*model.names, *model.missing, *model.label_texts)):
            raise ValueError("a name is not a string")
        return model


def format_warnings(problems: Mapping[tuple[str, str], Array], row_count: int) -> pl.Series:
    """Return a string such as "area: out of range; town: unseen" for each row, or null."""
    texts, messages = np.full(row_count, None, object), defaultdict[int, list[str]](list)
    for (name, problem), mask in problems.items():
        message = f"{name}: {problem}"
        for row in np.flatnonzero(mask).tolist():
            messages[row].append(message)
    texts[list(messages)] = ["; ".join(parts) for parts in messages.values()]
    return pl.Series(texts.tolist(), dtype=pl.String)
