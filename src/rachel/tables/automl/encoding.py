"""Encoding of typed columns as a feature matrix, and the basis expansions that estimators read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement, pairwise
from typing import Any, Self

import numpy as np
import polars as pl

from rachel.core.serialization.model_file import validate_array
from rachel.core.validation import validate_bool, validate_choice, validate_float, validate_int
from rachel.errors import RachelError
from rachel.tables.automl.arrays import Array
from rachel.tables.schema.columns import CATEGORY, DATE, Column
from rachel.tables.schema.labels import sort_by_frequency

MAX_LABELS = 100  # one-hot features of a column. Rarer labels are encoded as all zeros
MAX_FEATURES = 20_000
MAX_MATRIX_VALUES = 300_000_000
RANGE_MARGIN = 0.25  # fraction of a training range by which inputs and predictions may exceed it
SQUASH_LIMIT = 3.0
WAVE_RESOLUTION = 1e4
_DAYS_PER_YEAR = 365.2425
_MAX_BINS_PER_FEATURE = 8
_MAX_BINS = 256
_BLOCK_VALUES = 16_384  # expanded at once, so that temporary arrays stay in the CPU cache
_WEEKDAY_NAMES = "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"

IDENTITY = "identity"
POLYNOMIAL = "polynomial"  # the features and their products
SPLINE = "spline"  # the features and a linear spline basis of each number
ROBUST = "robust"  # numbers scaled by median and interquartile range, then squashed into ±SQUASH_LIMIT
ROBUST_SPLINE = "robust_spline"
ROUNDED = "rounded"  # sines and cosines rounded, so that a tree cannot split on their rounding errors
BASES = IDENTITY, POLYNOMIAL, SPLINE, ROBUST, ROBUST_SPLINE, ROUNDED


@dataclass
class Feature:
    """One column of the feature matrix, computed by `transform` from the table's `column`.

    "value" is the number, or the date in days. "missing" indicates null. "label" indicates the label `argument`, and
    "weekday" that day (Monday is 0). "sin" and "cos" have a period of `argument` days.
    """

    column: str
    transform: str
    argument: Any = None
    fill: float = 0.0  # replaces a missing value

    def __post_init__(self) -> None:
        validate_choice("transform", self.transform, ("value", "missing", "label", "weekday", "sin", "cos"))
        validate_float("A feature's fill", self.fill)
        if self.transform == "weekday":
            validate_int("A weekday", self.argument, 0, 6)
        elif self.transform in ("sin", "cos"):
            validate_float("A period", self.argument, 1)
        elif self.transform == "label" and not isinstance(self.argument, str):
            raise ValueError("a label is not a string")

    @property
    def name(self) -> str:
        match self.transform:
            case "value":
                return self.column
            case "missing":
                return f"{self.column} is missing"
            case "label":
                return f"{self.column} = {self.argument}"
            case "weekday":
                return f"{self.column} = {_WEEKDAY_NAMES[self.argument]}"
        return f"{self.column} ({self.transform} of the time of {'day' if self.argument == 1 else 'year'})"


@dataclass
class Encoder:
    """Imputes, one-hot encodes and standardizes. All arrays but `shift` and `scale` are in standardized units."""

    features: list[Feature]
    shift: Array  # (features,), like the next five
    scale: Array
    low: Array  # the training range, extended by RANGE_MARGIN
    high: Array
    medians: Array
    robust_scale: Array
    clips_inputs: bool = True  # to [low, high]. Polynomial terms are clipped in any case
    terms: list[list[int]] = field(default_factory=list)  # the feature indices of each product
    term_scale: Array = field(default_factory=lambda: np.zeros(0))
    bin_features: list[int] = field(default_factory=list)  # the feature index of each spline bin
    knots: Array = field(default_factory=lambda: np.zeros((2, 0)))  # the lower and upper end of each bin

    @classmethod
    def fit(cls, columns: Sequence[Column], rows: pl.DataFrame, detrended_column: str | None = None) -> Self:
        """`detrended_column` is a date column that contributes only the periodic features that repeat in `rows`."""
        features = [
            feature
            for column in columns
            for feature in _create_features(column, rows[column.name], column.name != detrended_column)
        ]
        if len(features) > MAX_FEATURES or len(features) * rows.height > MAX_MATRIX_VALUES:
            raise RachelError(
                f"{rows.height:,} rows of {len(features):,} features are too many. Ignore columns, or use fewer rows."
            )
        matrix = _compute_raw_matrix(features, rows)
        is_number = np.array([feature.transform == "value" for feature in features], bool)
        shift, scale = np.where(is_number, matrix.mean(axis=0), 0), np.where(is_number, matrix.std(axis=0), 1)
        scale[scale <= 1e-14 * np.abs(shift)] = 1
        low, high = (matrix.min(axis=0) - shift) / scale, (matrix.max(axis=0) - shift) / scale
        margin = RANGE_MARGIN * (high - low)
        sample = (matrix[:: max(len(matrix) // 20_000, 1)] - shift) / scale
        lower, medians, upper = np.quantile(sample, [0.25, 0.5, 0.75], axis=0)
        robust_scale = np.where(is_number & (upper > lower), upper - lower, np.maximum((high - low) / 2, 1))
        return cls(features, shift, scale, low - margin, high + margin, medians, robust_scale)

    def get_mask(self, *transforms: str) -> Array:
        return np.array([feature.transform in transforms for feature in self.features], bool)

    def get_clip_bounds(self) -> tuple[Array, Array]:
        is_clipped = self.get_mask("value") & self.clips_inputs
        return np.where(is_clipped, self.low, -np.inf), np.where(is_clipped, self.high, np.inf)

    def count_columns(self, basis: str) -> int:
        extra_columns: dict[str, Sequence[object]] = {
            POLYNOMIAL: self.terms,
            SPLINE: self.bin_features,
            ROBUST_SPLINE: self.bin_features,
        }
        return len(self.features) + len(extra_columns.get(basis, ()))

    def count_terms(self, degree: int) -> int:
        factor_count = len(self._get_factors())
        return math.comb(factor_count + degree, degree) - 1 - factor_count

    def with_degree(self, degree: int, matrix: Array) -> Self:
        """Return a copy with every product of up to `degree` features. `matrix` encodes the training rows."""
        products = (
            term for size in range(2, degree + 1) for term in combinations_with_replacement(self._get_factors(), size)
        )
        terms = [list(term) for term in products if not self._is_redundant(term)]
        encoder = replace(self, terms=terms, term_scale=np.ones(len(terms)))
        term_std = encoder.expand(matrix, POLYNOMIAL)[:, len(self.features) :].std(axis=0)
        encoder.term_scale = np.maximum(term_std, 1.0)  # a sparse product is not amplified
        return encoder

    def with_spline_bins(self, matrix: Array) -> Self:
        """Return a copy with knots at quantiles of each number. `matrix` encodes the training rows."""
        number_indices = np.flatnonzero(self.get_mask("value")).tolist()
        total_count = min(_MAX_BINS, MAX_MATRIX_VALUES // 4 // len(matrix))
        bin_count = min(_MAX_BINS_PER_FEATURE, total_count // max(len(number_indices), 1))
        bin_features: list[int] = []
        bounds: list[tuple[float, float]] = []
        for index in number_indices if bin_count > 1 else ():
            knots = np.unique(np.quantile(matrix[:, index], np.linspace(0, 1, bin_count + 1), method="nearest"))
            if len(knots) > 2:
                bin_features += [index] * (len(knots) - 1)
                bounds += pairwise(knots)
        return replace(self, bin_features=bin_features, knots=np.reshape(bounds, (-1, 2)).T.copy())

    def extend_range(self, rows: pl.DataFrame) -> None:
        """Widen `low` and `high` so that the training range includes `rows`."""
        matrix = (_compute_raw_matrix(self.features, rows) - self.shift) / self.scale
        low, high = remove_margin(self.low, self.high)
        low, high = np.minimum(low, matrix.min(axis=0)), np.maximum(high, matrix.max(axis=0))
        self.low, self.high = low - RANGE_MARGIN * (high - low), high + RANGE_MARGIN * (high - low)

    def transform(self, rows: pl.DataFrame) -> Array:
        matrix, (low, high) = _compute_raw_matrix(self.features, rows), self.get_clip_bounds()
        matrix -= self.shift
        matrix /= self.scale
        return np.minimum(np.maximum(matrix, low, out=matrix), high, out=matrix)  # faster than np.clip

    def expand(self, matrix: Array, basis: str) -> Array:
        """Return the input of an estimator with this `basis`, from the result of `transform`."""
        if basis == POLYNOMIAL and self.terms:
            return self._add_terms(matrix)
        if basis == ROUNDED and (is_wave := self.get_mask("sin", "cos")).any():
            return np.where(is_wave, np.round(matrix * WAVE_RESOLUTION), matrix)
        if basis not in (ROBUST, ROBUST_SPLINE, SPLINE):
            return matrix
        expanded = np.empty((len(matrix), self.count_columns(basis)))
        block_size = max(_BLOCK_VALUES // expanded.shape[1], 1)
        for start in range(0, len(matrix), block_size):
            block, out = matrix[start : start + block_size], expanded[start : start + block_size]
            out[:, : matrix.shape[1]] = block if basis == SPLINE else self._squash(block)
            if basis != ROBUST:
                bins = block.take(self.bin_features, axis=1)
                np.minimum(np.maximum(bins, self.knots[0], out=bins), self.knots[1], out=out[:, matrix.shape[1] :])
        return expanded

    def _squash(self, matrix: Array) -> Array:
        scaled = (matrix - self.medians) / self.robust_scale
        return scaled / np.sqrt(1 + scaled * scaled * SQUASH_LIMIT**-2)

    def _add_terms(self, matrix: Array) -> Array:
        factors = np.clip(matrix, self.low, self.high).T.copy()
        columns = np.empty((self.count_columns(POLYNOMIAL), len(matrix)))
        columns[: len(self.features)] = matrix.T
        for product, term, scale in zip(columns[len(self.features) :], self.terms, self.term_scale, strict=True):
            np.divide(factors[term[0]], scale, out=product)
            for index in term[1:]:
                product *= factors[index]
        return np.ascontiguousarray(columns.T)

    def _get_factors(self) -> list[int]:
        """Return the indices of the numbers, and of the labels of columns with at most 3 features."""
        columns = [feature.column for feature in self.features]
        return [
            index
            for index, feature in enumerate(self.features)
            if feature.transform == "value" or (feature.transform == "label" and columns.count(feature.column) <= 3)
        ]

    def _is_redundant(self, term: tuple[int, ...]) -> bool:
        """The product of two indicators of one column is 0, or the indicator itself."""
        columns = [self.features[index].column for index in term if self.features[index].transform == "label"]
        return len(set(columns)) < len(columns)

    def to_state(self) -> dict[str, Any]:
        return {
            "features": [[each.column, each.transform, each.argument, each.fill] for each in self.features],
            "shift": self.shift,
            "scale": self.scale,
            "low": self.low,
            "high": self.high,
            "medians": self.medians,
            "robust_scale": self.robust_scale,
            "clips_inputs": self.clips_inputs,
            "terms": self.terms,
            "term_scale": self.term_scale,
            "bin_features": self.bin_features,
            "knots": self.knots,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        features = [Feature(*fields) for fields in state["features"]]
        terms, bin_features = state["terms"], state["bin_features"]
        if any(len(set(labels)) < len(labels) for labels in group_labels_by_column(features).values()):
            raise ValueError("a label is listed twice")
        for index in [*bin_features, *(index for term in terms for index in term or [-1])]:
            validate_int("A feature index", index, 0, len(features) - 1)
        validate_bool("clips_inputs", state["clips_inputs"])

        def read_vector(key: str, length: int = len(features)) -> Array:
            values = validate_array(state[key], key, (length,), np.float64)
            if np.isnan(values).any() or (key.endswith("scale") and not values.all()):
                raise ValueError(f"{key} has an invalid value")
            return values

        knots = validate_array(state["knots"], "knots", (2, len(bin_features)), np.float64)
        if not (knots[0] < knots[1]).all():
            raise ValueError("a spline bin is empty")
        shift, scale, low, high, medians, robust_scale = map(
            read_vector, ("shift", "scale", "low", "high", "medians", "robust_scale")
        )
        encoder = cls(features, shift, scale, low, high, medians, robust_scale, state["clips_inputs"], terms)
        return replace(
            encoder, term_scale=read_vector("term_scale", len(terms)), bin_features=bin_features, knots=knots
        )


def remove_margin(low: Array, high: Array) -> tuple[Array, Array]:
    """Return the training range, from bounds that include RANGE_MARGIN."""
    margin = (high - low) * RANGE_MARGIN / (1 + 2 * RANGE_MARGIN)
    return low + margin, high - margin


def _create_features(column: Column, values: pl.Series, has_trend: bool) -> list[Feature]:
    name, present = column.name, values.drop_nulls()
    missing = [Feature(name, "missing")] if values.has_nulls() else []
    if column.kind == CATEGORY:
        return [Feature(name, "label", label) for label in sorted(sort_by_frequency(present)[:MAX_LABELS])] + missing
    numbers = present.to_numpy() if len(present) else np.zeros(1)
    features = [Feature(name, "value", fill=float(np.median(numbers))), *missing] if has_trend else missing
    if column.kind == DATE:
        span = np.ptp(numbers)
        periods = [1.0] if np.ptp(numbers % 1) > 0 else []
        if span > (180 if has_trend else _DAYS_PER_YEAR):
            periods.append(_DAYS_PER_YEAR)
        features += [Feature(name, wave, period) for period in periods for wave in ("sin", "cos")]
        if span > 13 and np.median(np.diff(np.unique(numbers))) < 7:
            features += [Feature(name, "weekday", int(day)) for day in np.unique(_compute_weekdays(numbers))]
    return features


def _compute_weekdays(days: Array) -> Array:
    return (np.floor(days) + 3) % 7  # 1970-01-01 was a Thursday


def get_label_indices(cells: pl.Series, labels: Sequence[str | float]) -> Array:
    """Return each cell's index in `labels`, or -1."""
    indices = pl.Series(range(len(labels)), dtype=pl.Int64)
    keys = pl.Series(labels, dtype=cells.dtype)
    return cells.replace_strict(keys, indices, default=-1, return_dtype=pl.Int64).to_numpy()


def group_labels_by_column(features: list[Feature]) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = {}
    for feature in features:
        if feature.transform == "label":
            labels.setdefault(feature.column, []).append(feature.argument)
    return labels


def _compute_raw_matrix(features: list[Feature], rows: pl.DataFrame) -> Array:
    labels, matrix = group_labels_by_column(features), np.empty((len(features), rows.height))
    label_indices = {name: get_label_indices(rows[name], column_labels) for name, column_labels in labels.items()}
    for values, feature in zip(matrix, features, strict=True):
        cells = rows.get_column(feature.column)
        if feature.transform == "label":
            values[:] = label_indices[feature.column] == labels[feature.column].index(feature.argument)
        elif feature.transform == "missing":
            values[:] = cells.is_null().to_numpy()
        elif feature.transform == "weekday":
            values[:] = _compute_weekdays(cells.to_numpy()) == feature.argument
        else:
            values[:] = cells.to_numpy()
            if feature.transform != "value":
                values[:] = (np.sin if feature.transform == "sin" else np.cos)(values * (math.tau / feature.argument))
            if cells.has_nulls():
                values[np.isnan(values)] = feature.fill
    return np.ascontiguousarray(matrix.T)
