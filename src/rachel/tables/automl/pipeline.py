"""The whole procedure for a table: choose the task and the split, tune, score held-out rows, and fit on all rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from rachel.core.validation import validate_choice, validate_int
from rachel.errors import RachelError
from rachel.tables.automl import diagnostics
from rachel.tables.automl.arrays import Array
from rachel.tables.automl.candidates import LINEAR, NETWORK
from rachel.tables.automl.encoding import get_label_indices
from rachel.tables.automl.fitted import FittedTable
from rachel.tables.automl.precompilation import start_precompilation
from rachel.tables.automl.scheme import AUTO, Scheme, choose_scheme, find_column, parse_key_column
from rachel.tables.automl.scores import CLASSIFICATION, METRICS, compute_row_losses, describe_untested_classes
from rachel.tables.automl.search import Problem, Search, select_kinds
from rachel.tables.automl.splitting import RANDOM, find_duplicate_units
from rachel.tables.automl.training import Experiment, run_experiment
from rachel.tables.io.options import LINE, format_line_numbers
from rachel.tables.schema.columns import DATE, IGNORED, NUMBER, Column
from rachel.tables.schema.table import Table

MIN_ROWS = 5
_MIN_TREND_GAIN = 0.2  # the fraction of the loss that a trend in time must remove in every validation period


@dataclass(frozen=True)
class FitSettings:
    """None leaves a choice to the data."""

    task: str | None = None
    model: str | None = None
    degree: int | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    metric: str | None = None
    split: str = AUTO
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    seed: int = 0


@dataclass
class FitResult:
    table: Table
    model: FittedTable
    task_reason: str
    scheme: Scheme
    experiment: Experiment  # under `scheme.split`
    random_experiment: Experiment | None  # if that split is not random
    notes: list[str]
    warnings: list[str]

    @cached_property
    def report(self) -> dict[str, Any]:
        """The JSON output of `rachel fit`, and an estimator's `report_`."""
        experiment, table, scheme, labels = self.experiment, self.table, self.scheme, self.model.label_texts
        trial, problem = experiment.best_trial, experiment.search.problem
        scores, baseline = experiment.compute_scores(labels), experiment.compute_baseline_scores(labels)
        coefficients = diagnostics.compute_coefficients(self.model.predictor) if trial.candidate.kind == LINEAR else {}
        test_lines = problem.values[LINE].gather(np.sort(experiment.test_rows))
        class_weights = self.model.predictor.class_weights
        has_threshold = class_weights is not None and len(labels) == 2
        return {
            "rows": table.values.height,
            "target": self.model.target.name,
            "task": self.model.task,
            "columns": {column.name: column.kind for column in table.columns},
            "ignored": {column.name: column.remark for column in table.columns if column.kind == IGNORED},
            "model": trial.candidate.to_dict(),
            "metric": problem.metric,
            "threshold": float(class_weights[0] / class_weights.sum()) if has_threshold else None,  # type: ignore
            "split": {
                "kind": scheme.split.kind,
                "group": scheme.group and scheme.group.columns,
                "time": scheme.time and scheme.time.columns,
                "cross_validated": scheme.split.is_cross_validated,
                "description": scheme.describe(),
            },
            "validation": {"score": trial.validation_score, "training_score": trial.training_score},
            "test": scores,
            "random_test": self.random_experiment and self.random_experiment.compute_scores(labels),
            "baseline": baseline,
            "diagnosis": diagnostics.diagnose_fit(experiment, scores, baseline),
            "importance": diagnostics.compute_importances(experiment),
            "coefficients": {name: row[0] if len(row) == 1 else row for name, row in coefficients.items()} or None,
            "classes": labels or None,
            "notes": self.notes,
            "warnings": self.warnings + describe_untested_classes(scores),
            "test_rows": (table.values[LINE].search_sorted(test_lines) + 1).to_list(),
        }


def fit_table(
    table: Table,
    settings: FitSettings,
    sample_weight: Array | None = None,
    report_progress: Callable[[str], None] = lambda status: None,
) -> FitResult:
    assert table.target is not None
    target, notes = table.target, list(table.notes)
    if settings.degree is not None:
        validate_int("degree", settings.degree, 1, 20)
    if settings.weight is not None:
        table, sample_weight = _extract_weights(table, find_column(table, "weight", settings.weight))
    mask = table.values[target.name].is_not_null().to_numpy()
    if lines := table.values[LINE].filter(~mask).to_list():
        rows = f"{len(lines):,} of the rows" if table.options.source == "frame" else format_line_numbers(lines)
        notes.append(f"Left out {rows}, where the target is missing.")
    weights = None
    if sample_weight is not None:
        mask = mask & (sample_weight > 0)
        weights = sample_weight[mask] / (sample_weight[mask].mean() if mask.any() else 1)
    values, inputs = table.values.filter(mask), table.inputs
    task, task_reason = diagnostics.choose_task(target, inputs, values, settings.task)
    validate_choice(f"{task} metric", metric := settings.metric or METRICS[task][0], METRICS[task])
    labels = values[target.name].unique().sort().to_list() if task == CLASSIFICATION else []
    y = get_label_indices(values[target.name], labels) if labels else values[target.name].to_numpy()
    problem = Problem(inputs, values, y, weights, len(labels), metric, settings.seed)
    kinds = select_kinds(problem, settings.model, settings.degree, settings.parameters)
    if NETWORK in kinds:
        start_precompilation()

    units = _find_units(problem, notes)
    report_progress("splits")
    scheme = choose_scheme(table, mask, problem, units, settings.split, settings.group, settings.time)
    scope, is_dependent = scheme.create_scope(problem), scheme.split.kind != RANDOM

    def run(search: Search, fits_all_rows: bool = True) -> Experiment:
        search.tune(kinds, settings.degree, report_progress)
        report_progress("the selected model on all rows")
        return run_experiment(search, len(kinds) > 1, fits_all_rows)

    experiment = run(Search(_remove_keys(problem, scheme), scheme.split, settings.parameters))
    assert experiment.predictor is not None
    model = FittedTable(inputs, target, table.names, table.options.missing, labels, experiment.predictor)
    random_experiment = None
    if is_dependent:
        random_experiment = run(Search(problem, scheme.random_split, settings.parameters), scope is not None)
        model.interpolator, model.scope = random_experiment.predictor, scope
    warnings = [
        f"The column {name!r} alone almost determines the target. If it will not be known when you predict, add "
        f"{table.options.format_option('ignore', [name], f'--ignore {name!r}')}."
        for name in diagnostics.find_target_leakage(experiment.search.problem.columns, values, y, task)
    ]
    return FitResult(table, model, task_reason, scheme, experiment, random_experiment, notes, warnings)


def _extract_weights(table: Table, name: str) -> tuple[Table, Array]:
    """Return the table with the column `name` ignored, and that column's values."""
    column, cells = parse_key_column(table, name)
    if column.kind != NUMBER or cells.has_nulls() or (cells < 0).any() or not (cells > 0).any():
        raise RachelError(f"The weight column {name!r} needs a number of at least 0 in every row, and one above 0.")
    ignored = Column(name, IGNORED, remark="it holds the weights")
    table = replace(table, columns=[ignored if column.name == name else column for column in table.columns])
    if not table.inputs:
        raise RachelError(f"The table has no column to learn from other than the weights, {name!r}.")
    return table, cells.to_numpy()


def _find_units(problem: Problem, notes: list[str]) -> Array:
    inputs = problem.values[[column.name for column in problem.columns]]
    units, duplicate_count = find_duplicate_units(inputs, problem.y)
    if len(units) - duplicate_count < MIN_ROWS and len(units) < 4 * MIN_ROWS:
        raise RachelError(f"Training and testing need at least {MIN_ROWS} different rows, and the table has fewer.")
    if duplicate_count:
        handling = "Copies stay on one side of the split."
        if len(np.unique(units)) == len(units):
            handling = "New rows will repeat them too, so they are split like any others."
        notes.append(f"{duplicate_count:,} rows repeat another row. {handling}")
    return units


def _remove_keys(problem: Problem, scheme: Scheme) -> Problem:
    """Remove the inputs that identify training rows, but do not generalize to new groups or later rows.

    That is a group's key, and the time itself unless a linear trend clearly lowers the validation loss.
    """
    group = scheme.group
    if group and len(group.columns) == 1 and len(problem.columns) > 1:
        columns = [column for column in problem.columns if column.name != group.columns[0]]
        if group.is_identifier or scheme.create_scope(problem):
            problem = replace(problem, columns=columns)
    name = scheme.time.columns[0] if scheme.time and scheme.time.columns else None
    others = [column for column in problem.columns if column.name != name]
    if not 0 < len(others) < len(problem.columns):
        return problem
    is_date = any(column.name == name and column.kind == DATE for column in problem.columns)
    detrended = replace(problem, detrended_column=name) if is_date else replace(problem, columns=others)
    losses = []
    for variant in problem, detrended:
        search = Search(variant, scheme.split, {})
        search.tune([LINEAR], None, lambda status: None)
        outputs, rows = min(search.trials, key=lambda trial: trial.loss).outputs, search.validation_rows
        losses.append(np.bincount(search.fold_indices, compute_row_losses(outputs, problem.y[rows], problem.metric)))
    return problem if (losses[0] < (1 - _MIN_TREND_GAIN) * losses[1]).all() else detrended
