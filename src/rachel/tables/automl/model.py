"""`TableRegressor` and `TableClassifier`: scikit-learn estimators for data frames with text, dates and gaps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from rachel.core.files import PathLike
from rachel.core.serialization import model_file
from rachel.core.validation import validate_choice, validate_int
from rachel.errors import RachelError
from rachel.estimators.base import validate_sample_weight
from rachel.tables.automl.arrays import Array
from rachel.tables.automl.conformal import DEFAULT_COVERAGE, validate_coverage
from rachel.tables.automl.fitted import FittedTable, Predictions, format_warnings
from rachel.tables.automl.pipeline import FitResult, FitSettings, fit_table
from rachel.tables.automl.scores import CLASSIFICATION, REGRESSION
from rachel.tables.io.options import ReadOptions
from rachel.tables.schema.columns import CATEGORY, NUMBER, Column
from rachel.tables.schema.frames import convert_frame, convert_series, get_time_index
from rachel.tables.schema.inference import apply_schema
from rachel.tables.schema.table import Table, build_table

type Frame = Any  # a pandas or Polars data frame, or a 2-D array
_LABEL_TYPES = "str", "bool", "int", "float"


@dataclass(eq=False, repr=False, kw_only=True)
class TableModel(BaseEstimator):
    """The base of `TableRegressor` and `TableClassifier`. docs/tables.md describes the parameters."""

    model: str | None = None
    degree: int | None = None
    model_params: Mapping[str, Any] | None = None
    metric: str | None = None
    split: str = "auto"
    group: str | None = None
    time: str | None = None
    ignore: Sequence[str] = ()
    kinds: Mapping[str, str] | None = None
    missing: Sequence[str] = ()
    not_missing: Sequence[str] = ()
    decimal: str | None = None
    day_first: bool | None = None
    case_sensitive: bool | None = None
    random_state: int | np.random.RandomState | None = 0

    _task: ClassVar[str]

    def fit(self, X: Frame, y: ArrayLike | str, sample_weight: ArrayLike | None = None) -> Self:
        """`y` holds the targets, or names the column of `X` that does. Rows without a target are left out."""
        frame, has_names = convert_frame(X)
        if isinstance(y, str):
            if y not in frame.columns:
                raise RachelError(f"y={y!r} names no column of X.")
            targets, frame = convert_series(frame[y]), frame.drop(y)
        else:
            targets = _convert_targets(y, frame.height)
        names, ignore = frame.columns, _as_strings(self.ignore)
        target_name = y if isinstance(y, str) else _find_unused_name(getattr(y, "name", None) or "target", names)
        if (index := get_time_index(X)) is not None:  # it can order the rows, but is no input
            ignore += (_find_unused_name(X.index.name or "index", [*names, target_name]),)
            frame = frame.with_columns(index.alias(ignore[-1]))
        kinds = {str(name): kind for name, kind in (self.kinds or {}).items()}
        table = build_table(
            frame.with_columns(targets.alias(target_name)), self._get_options(), target_name, ignore, kinds
        )
        table.names = [*names, target_name]
        label_type = _set_class_labels(table, targets) if self._task == CLASSIFICATION else None
        if isinstance(seed := self.random_state, int | np.integer):
            validate_int("random_state", seed, 0, 2**32 - 1)
        else:
            seed = check_random_state(seed).randint(2**31)
        if not isinstance(self.model_params, Mapping | None):
            raise RachelError(f"model_params must be a dict, not {self.model_params!r}.")
        settings = FitSettings(
            task=self._task,
            model=self.model,
            degree=self.degree,
            parameters=self.model_params or {},
            metric=self.metric,
            split=self.split,
            group=self.group,
            time=self.time,
            seed=int(seed),
        )
        weights = None if sample_weight is None else validate_sample_weight(sample_weight, frame.height)
        result = fit_table(table, settings, weights)
        self._set_fitted(result.model, result.report, label_type, has_names)
        return self

    def predict(self, X: Frame) -> Array:
        values = self._predict(X).values
        return self.classes_[values] if self.fitted_.labels else values

    def get_warnings(self, X: Frame) -> list[str]:
        """Return a string for each row that names its out-of-range, unseen and missing inputs. It may be empty."""
        values = self._parse_inputs(X)
        return format_warnings(self.fitted_.find_input_problems(values), values.height).fill_null("").to_list()

    def save(self, path: PathLike) -> None:
        """Write the fitted model as data only. `rachel.load` and the commands open it."""
        check_is_fitted(self)
        model_file.save(self, path)

    @property
    def classes_(self) -> Array:
        if not (labels := self.fitted_.labels):
            raise AttributeError("A regressor has no classes_.")
        if self._label_type == "bool" and set(labels) == {"false", "true"}:
            return np.array(labels) == "true"
        if self._label_type == "int" and all(str(label).removesuffix(".0").lstrip("-").isdecimal() for label in labels):
            return np.array([int(label) for label in labels])
        return np.array(labels, object if isinstance(labels[0], str) else float)

    def _get_options(self) -> ReadOptions:
        markers = {"missing": _as_strings(self.missing), "not_missing": _as_strings(self.not_missing)}
        options = ReadOptions(decimal=self.decimal, day_first=self.day_first, case_sensitive=self.case_sensitive)
        return replace(options, **markers)  # type: ignore[arg-type]

    def _parse_inputs(self, X: Frame) -> pl.DataFrame:
        check_is_fitted(self)
        model, (frame, has_names) = self.fitted_, convert_frame(X)
        if not (has_names and self._has_names):
            if frame.width != self.n_features_in_:
                raise RachelError(
                    f"X has {frame.width} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                    "features as input."
                )
            frame = frame.rename(dict(zip(frame.columns, self._get_input_names(), strict=True)))
        return apply_schema(frame, model.inputs, replace(self._get_options(), missing=model.missing))

    def _predict(self, X: Frame, coverage: float | None = None) -> Predictions:
        values = self._parse_inputs(X)
        return self.fitted_.predict(values, coverage)

    def _get_input_names(self) -> list[str]:
        return [name for name in self.fitted_.names if name != self.fitted_.target.name]

    def _set_fitted(
        self, model: FittedTable, report: dict[str, Any] | None, label_type: str | None = None, has_names: bool = True
    ) -> None:
        self.fitted_, self.report_, self._has_names = model, report, has_names
        self._label_type: str = label_type or ("str" if model.target.kind == CATEGORY else "int")
        self.n_features_in_ = len(self._get_input_names())
        self.__dict__.pop("feature_names_in_", None)
        if has_names:
            self.feature_names_in_ = np.array(self._get_input_names(), object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __reduce_ex__(self, protocol: Any) -> Any:
        return model_file.reduce_model(self) if "fitted_" in vars(self) else super().__reduce_ex__(protocol)

    def _to_state(self) -> dict[str, Any]:
        options = self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState):
            options["random_state"] = None
        options |= {name: _as_strings(options[name]) for name in ("ignore", "missing", "not_missing")}
        report = self.report_ and {key: value for key, value in self.report_.items() if key != "test_rows"}
        state = {"options": options, "report": report, "label_type": self._label_type, "has_names": self._has_names}
        return self.fitted_.to_state() | state

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> TableModel:
        model = FittedTable.from_state(state)
        estimator = _ESTIMATOR_CLASSES[model.task](**state["options"])
        estimator._get_options()
        if state["label_type"] is not None:
            validate_choice("label_type", state["label_type"], _LABEL_TYPES)
        estimator._set_fitted(model, state["report"], state["label_type"], bool(state["has_names"]))
        return estimator


class TableRegressor(RegressorMixin, TableModel):
    """Predicts a number from a data frame. It selects and tunes a model, and reports its score in `report_`."""

    _task = REGRESSION

    def predict_interval(self, X: Frame, coverage: float = DEFAULT_COVERAGE) -> Array:
        """Return conformal prediction intervals, (rows, 2), that contain a fraction `coverage` of new targets."""
        validate_coverage(coverage)
        intervals = self._predict(X, coverage).intervals
        if not self.fitted_.predictor.calibration:
            raise RachelError("This model was saved by release 0.3.0 or earlier, without intervals. Fit it again.")
        return intervals


class TableClassifier(ClassifierMixin, TableModel):
    """Predicts a class from a data frame. It selects and tunes a model, and reports its score in `report_`."""

    _task = CLASSIFICATION

    def predict_proba(self, X: Frame) -> Array:
        """Return the probabilities, (rows, classes), in the order of `classes_`."""
        return self._predict(X).outputs


_ESTIMATOR_CLASSES: dict[str, type[TableModel]] = {REGRESSION: TableRegressor, CLASSIFICATION: TableClassifier}


def fit_estimator(
    table: Table, settings: FitSettings, report_progress: Callable[[str], None] = lambda status: None
) -> tuple[TableModel, FitResult]:
    """Return a fitted estimator for a table that was read from a file. The target decides which class it has."""
    result, options = fit_table(table, settings, report_progress=report_progress), table.options
    estimator = _ESTIMATOR_CLASSES[result.model.task](
        model=settings.model,
        degree=settings.degree,
        model_params=dict(settings.parameters) or None,
        metric=settings.metric,
        split=settings.split,
        group=settings.group,
        time=settings.time,
        ignore=tuple(result.report["ignored"]),
        missing=options.missing,
        not_missing=options.not_missing,
        case_sensitive=options.case_sensitive,
        random_state=settings.seed,
    )
    estimator._set_fitted(result.model, result.report)
    return estimator, result


def _as_strings(values: object) -> tuple[str, ...]:
    """Accept a list of names or markers, a single one, or None."""
    return () if values is None else tuple(map(str, np.atleast_1d(np.array(values, object))))


def _find_unused_name(name: object, names: Sequence[str]) -> str:
    return _find_unused_name(f"{name}_", names) if str(name) in names else str(name)


def _convert_targets(y: Any, row_count: int) -> pl.Series:
    if y is None:
        raise RachelError("A table model requires y to be passed, but the target y is None.")
    shape = np.shape(y)
    if shape not in ((row_count,), (row_count, 1)):
        raise RachelError(f"y must have one value for each of the {row_count:,} rows of X, but its shape is {shape}.")
    if len(shape) == 2 or isinstance(y, pl.Series):
        return convert_series(convert_frame(y)[0].to_series() if len(shape) == 2 else y)
    return convert_series(y.astype(object) if getattr(getattr(y, "dtype", None), "name", "") == "category" else y)


def _set_class_labels(table: Table, targets: pl.Series) -> str:
    """Make the target's values the classes exactly as they are, without parsing or merging. Return their type."""
    assert table.target is not None
    name, dtype = table.target.name, targets.dtype
    if dtype.is_float() or (dtype.is_integer() and targets.cast(pl.Float64).abs().lt(2**53).all()):
        table.target, values = Column(name, NUMBER), targets.cast(pl.Float64)
    else:
        values = targets.cast(pl.String)
        table.target = Column(name, CATEGORY, labels=tuple(values.drop_nulls().unique().sort()), case_sensitive=True)
    table.values = table.values.with_columns(values.alias(name))
    return "bool" if dtype == pl.Boolean else "int" if dtype.is_integer() else "float" if dtype.is_float() else "str"
