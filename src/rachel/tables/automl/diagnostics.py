"""The choice of task, and diagnostics of a table and its model."""

import numpy as np
import polars as pl

from rachel.core.validation import validate_choice
from rachel.errors import RachelError
from rachel.tables.automl.arrays import Array
from rachel.tables.automl.candidates import TREES
from rachel.tables.automl.dense import DenseModel
from rachel.tables.automl.encoding import Encoder
from rachel.tables.automl.predictor import Predictor
from rachel.tables.automl.scores import CLASSIFICATION, MAX_CLASSES, REGRESSION, Scores, compute_loss_and_score
from rachel.tables.automl.training import Experiment
from rachel.tables.schema.columns import CATEGORY, DATE, Column

MAX_IMPORTANCE_COLUMNS = 200
_SAMPLE_ROWS = 5000


def choose_task(target: Column, inputs: list[Column], values: pl.DataFrame, requested: str | None) -> tuple[str, str]:
    """Return the task and the reason for it."""
    cells = values[target.name]
    name, value_count = repr(target.name), cells.n_unique()
    if value_count < 2:
        content = f"only one value, {cells[0]!r}: one class" if value_count else "no values"
        raise RachelError(f"The target {name} has {content}, so there is nothing to learn.")
    if target.kind == DATE:
        raise RachelError(f"The target {name} holds dates. Predict a number of days instead.")
    if requested is not None:
        validate_choice("task", requested, (REGRESSION, CLASSIFICATION))
        task, reason = requested, "as requested"
    elif target.kind == CATEGORY or value_count == 2:
        task = CLASSIFICATION
        reason = f"the target has {value_count:,} {'labels' if target.kind == CATEGORY else 'values'}"
    elif value_count > 10 or len(cells) < 5 * value_count or (cells != cells.round()).any():
        task, reason = REGRESSION, "the target is a number"
    elif _is_ordinal(inputs, values.gather_every(max(values.height // _SAMPLE_ROWS, 1)), target.name):
        task, reason = REGRESSION, "the target looks like a rating or a count"
    else:
        task, reason = CLASSIFICATION, f"the target has only {value_count} integer values"
    if task == REGRESSION and target.kind == CATEGORY:
        raise RachelError(f"Regression needs a target of numbers, but {name} has labels such as {cells[0]!r}.")
    if task == CLASSIFICATION and value_count > min(MAX_CLASSES, max(len(cells) / 2, 10)):
        raise RachelError(
            f"The target {name} has {value_count:,} classes in {len(cells):,} rows, too many to learn (the limit is "
            f"{MAX_CLASSES:,}, with two rows for each). Is it an ID, or free text?"
        )
    return task, reason


def _is_ordinal(inputs: list[Column], values: pl.DataFrame, target: str) -> bool:
    """Return whether the histogram has one clear peak, or the class means lie along a line in the order of the values.

    Three values must also look like a count, because three class codes are often in order by chance.
    """
    levels, y, counts = np.unique(values[target].to_numpy(), return_inverse=True, return_counts=True)
    is_unimodal = not (np.diff(np.sign(np.diff(counts))) > 0).any() and counts.max() > 3 * counts.min()
    if len(levels) > 3 and is_unimodal:
        return True
    if len(levels) <= 3 and not (is_unimodal and levels.tolist() == [0, 1, 2] and counts.argmax() == 0):
        return False
    matrix = Encoder.fit(inputs[:100], values).transform(values)
    matrix -= matrix.mean(axis=0)
    class_means = np.array([matrix[y == level].mean(axis=0) for level in range(len(levels))])
    covariance = matrix.T @ matrix / len(y) + 0.01 * np.eye(matrix.shape[1])
    weighted_means = class_means * np.sqrt(counts / len(y))[:, None]
    # Canonical correlations between the features and the class indicators, less their expectation under independence.
    correlations, scores = np.linalg.eigh(weighted_means @ np.linalg.solve(covariance, weighted_means.T))
    correlations = np.maximum(correlations - matrix.shape[1] / len(y), 0)
    positions = scores[:, -1] / np.sqrt(counts)
    is_monotonic = abs(np.corrcoef(positions[y], y)[0, 1]) > 0.9
    return bool(is_monotonic and correlations[-1] > 0.6 * correlations.sum())


def find_target_leakage(columns: list[Column], values: pl.DataFrame, y: Array, task: str) -> list[str]:
    """Return the columns that alone predict the target almost perfectly."""
    stride = max(len(y) // _SAMPLE_ROWS, 1)
    values, y = values.gather_every(stride), y[::stride]
    if len(y) < 30 or len(columns) == 1:
        return []
    return [column.name for column in columns if _determines_target(values[column.name], y, task)]


def _determines_target(cells: pl.Series, y: Array, task: str) -> bool:
    """Return whether the target is nearly equal in rows that are adjacent when sorted by `cells`."""
    if cells.dtype == pl.String and cells.n_unique() > len(y) / 4:
        return False
    shuffled = np.random.default_rng(0).permutation(len(y))  # the order of the file must not break ties
    order = shuffled[cells.gather(shuffled).arg_sort().to_numpy()]
    if task == REGRESSION:
        return bool(np.mean(np.diff(y[order]) ** 2) / 2 < (0.004 + 12 / len(y) ** 1.5) * y.var())
    change_count, frequencies = np.count_nonzero(np.diff(y[order])), np.bincount(y) / len(y)
    return bool(change_count - np.count_nonzero(frequencies) + 1 <= 0.01 * len(y) * (1 - frequencies @ frequencies))


def diagnose_fit(experiment: Experiment, scores: Scores, baseline: Scores) -> str:
    trial, is_regression = experiment.best_trial, "r2" in scores
    name, key = ("R²", "r2") if is_regression else ("accuracy", "accuracy")
    training, validation = trial.training_score, trial.validation_score
    evidence = f"its {name} is {training:.3f} on training rows and {validation:.3f} on validation rows"
    trivial = 0.0 if is_regression else baseline[key]
    if scores["rows"] < 10:
        return f"With only {scores['rows']} of the rows tested, the test score says little. In tuning, {evidence}."
    has_gap = training - validation > max(0.1 * (1 - trivial), 0.05)
    has_trees = any(member.kind == TREES for member in trial.candidate.members)
    if has_gap and not has_trees:
        return f"The model overfits: {evidence}. More rows, fewer columns or a higher penalty would help."
    is_near_baseline = not scores[f"{key}_interval"][0] > max(baseline[key], trivial)
    if is_near_baseline and validation < trivial + 0.1 * (1 - trivial) and not scores.get("auc", 0) > 0.7:
        return "The model is not clearly better than the baseline: these columns say little about the target."
    if has_gap:
        return f"Boosted trees fit their training rows closely, so a gap is normal: {evidence}."
    if training - trivial < 0.5 * (1 - trivial):
        kinds = {trial.candidate.kind for trial in experiment.search.trials}
        advice = "More informative columns would help most." if len(kinds) > 1 else "Try another kind of model."
        return f"The model underfits: it removes less than half of the baseline's error, and {evidence}. {advice}"
    return f"The model neither overfits nor underfits much: {evidence}."


def compute_coefficients(predictor: Predictor) -> dict[str, list[float]]:
    """Return a linear model's intercept and coefficients in the table's units, with a value for each output."""
    encoder, model = predictor.encoder, predictor.members[0].model
    assert isinstance(model, DenseModel)
    layer = model.layers[0][:, 1:] if len(model.classes_) == 2 else model.layers[0]
    slopes = layer[:-1].T / encoder.scale
    intercept = layer[-1] - slopes @ encoder.shift
    by_feature = {feature.name: values.tolist() for feature, values in zip(encoder.features, slopes.T, strict=True)}
    return {"(intercept)": np.ravel(intercept).tolist()} | by_feature


def compute_importances(experiment: Experiment) -> dict[str, float]:
    """Return each column's permutation importance on held-out rows: the decrease of R², or increase of the log loss.

    Of more than 200 columns, those that correlate most with the model's output are measured.
    """
    problem, rng = experiment.search.problem, np.random.default_rng(0)
    names = [column.name for column in problem.columns]
    row_count = min(max(20_000 // len(names), 200), 1000) // len(experiment.test_predictors)
    increases: dict[str, float] = {}
    for predictor, rows in experiment.test_predictors:
        rows = rng.permutation(rows)[:row_count]
        matrix, order = predictor.encoder.transform(problem.values[rows]), rng.permutation(len(rows))
        columns = np.array([feature.column for feature in predictor.encoder.features], object)
        outputs = predictor.compute_outputs(matrix, problem.class_count)
        if len(names) > MAX_IMPORTANCE_COLUMNS:
            covariances = np.abs(matrix.T @ (outputs - outputs.mean(axis=0))).max(axis=1)
            names = list(dict.fromkeys(columns[np.argsort(-covariances)]))[:MAX_IMPORTANCE_COLUMNS]
        arguments = problem.y[rows], problem.task, problem.get_weights(rows)
        loss, permuted = compute_loss_and_score(outputs, *arguments)[0], matrix[order]
        for name in names:
            outputs = predictor.compute_outputs(np.where(columns == name, permuted, matrix), problem.class_count)
            increases[name] = increases.get(name, 0) + compute_loss_and_score(outputs, *arguments)[0] - loss
    scale = len(experiment.test_predictors) * (1 if problem.class_count else problem.y[experiment.test_rows].var() or 1)
    return {name: float(increases[name] / scale) for name in sorted(increases, key=lambda name: -increases[name])}
