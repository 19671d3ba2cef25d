"""Text summaries of fitted table models, clusterings and principal components."""

from itertools import batched
from typing import TYPE_CHECKING

from rachel.reports.summary import MAX_ROWS, Summary, format_number
from rachel.tables.automl.pipeline import FitResult
from rachel.tables.automl.scores import Scores
from rachel.tables.schema.columns import CATEGORY, IGNORED, NUMBER, Column
from rachel.tables.schema.table import Table

if TYPE_CHECKING:
    from rachel.tables.automl.unsupervised import Clustering, Components

_SCORE_NAMES = {
    "r2": "R²",
    "rmse": "Root mean squared error",
    "mae": "Mean absolute error",
    "coverage": "Coverage of the 90% intervals",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "f1": "F1",
    "auc": "AUC",
    "log_loss": "Log loss",
}
_MAX_COEFFICIENT_OUTPUTS = 5
_MAX_IMPORTANCE_ROWS = 10
_CLUSTERS_PER_TABLE = 10


def summarize_table(table: Table, notes: list[str]) -> Summary:
    summary = Summary()
    summary.add_text(f"Read {table.values.height:,} rows and {len(table.names):,} columns.", style="headline")
    summary.add_text(*notes)
    columns = [*table.columns, *filter(None, [table.target])]
    rows = [[column.name, column.kind, _describe_column(table, column)] for column in columns]
    if len(rows) > MAX_ROWS:  # the table is truncated, so ignored columns, the target and remarks come first
        rows.sort(key=lambda row: (row[1] != IGNORED and not row[2].startswith("the target"), not row[2]))
    summary.add_table(["Column", "Kind", "Remarks"], rows, 3)
    return summary


def _describe_column(table: Table, column: Column) -> str:
    remarks = ["the target" if column is table.target else "", column.remark]
    if column.kind != IGNORED:
        values = table.values[column.name]
        if column.kind == CATEGORY:
            remarks.append(f"{values.drop_nulls().n_unique():,} labels")
        if column.kind == NUMBER and column.decimal == ",":
            remarks.append("decimal comma")
        if column.day_first is not None:
            remarks.append("day first" if column.day_first else "month first")
        if values.has_nulls():
            remarks.append(f"{values.null_count():,} missing")
    return ", ".join(filter(None, remarks))


def summarize_fit(result: FitResult) -> Summary:
    summary, report, labels = summarize_table(result.table, result.notes), result.report, result.model.label_texts
    summary.add_text(*report["warnings"], style="warning")
    summary.add_text(f"The task is {result.model.task} ({result.task_reason}), and the metric is {report['metric']}.")
    summary.add_text(*_describe_split(result))
    _add_model_selection(summary, result)
    if report["threshold"] is not None:
        summary.add_text(f"It predicts {labels[1]!r} above a probability of {report['threshold']:.3g}.")
    description, comparisons = result.scheme.describe(), {}
    if report["random_test"]:
        comparisons["On random rows"] = report["random_test"]
    comparisons["Always the most frequent" if labels else "Always the mean"] = report["baseline"]
    title = f"On {description.partition(' (')[0]}" if report["random_test"] else "On held-out rows"
    _add_scores(summary, title, report["test"], comparisons)
    summary.add_text(report["diagnosis"])
    importances = list(report["importance"].items())
    header = [f"Importance, top {min(len(importances), _MAX_IMPORTANCE_ROWS)} of {len(result.model.inputs)} columns"]
    header.append("Rise of log loss if shuffled" if labels else "Fall of R² if shuffled")
    summary.add_table(header, [[name, f"{value:.3f}"] for name, value in importances[:_MAX_IMPORTANCE_ROWS]])
    if coefficients := report["coefficients"]:
        outputs = [f"Log-odds of {label}" for label in (labels[1:] if len(labels) == 2 else labels)]
        outputs = outputs or [f"Change in {result.model.target.name}"]
        if len(outputs) > _MAX_COEFFICIENT_OUTPUTS:
            summary.add_text(f"--json lists the coefficients of all {len(outputs)} classes.", style="aside")
        else:
            rows = [[name, *(values if len(outputs) > 1 else [values])] for name, values in coefficients.items()]
            summary.add_table(["For one more unit of", *outputs], rows)
    return summary


def _describe_split(result: FitResult) -> list[str]:
    split, lines = result.scheme.split, []
    if result.random_experiment:
        familiar_rows = "known groups" if result.scheme.group else "the training period"
        lines.append(
            f"The score and the tuning are for {result.scheme.describe()}. The score on random rows holds only for "
            f"more rows from {familiar_rows}{', which a second model predicts' if result.model.scope else ''}."
        )
    if split.is_cross_validated:
        rows = f"{len(result.experiment.test_rows):,} are scored by {len(split.folds)}-fold cross-validation"
    else:
        rows = f"{len(split.development):,} to train and validate, and {len(split.test):,} to test"
    return [*lines, f"Rows: {rows}. The saved model is then fitted on all rows."]


def _add_model_selection(summary: Summary, result: FitResult) -> None:
    best, trials = result.experiment.best_trial, result.experiment.search.trials
    best_by_kind = {best.candidate.kind: best}
    for trial in sorted(trials, key=lambda trial: trial.loss):
        best_by_kind.setdefault(trial.candidate.kind, trial)
    name = "accuracy" if result.model.labels else "R²"
    summary.add_table(
        [f"Best of each kind, from {len(trials)} tried", f"Training {name}", f"Validation {name}"],
        [
            [str(trial.candidate), f"{trial.training_score:.3f}", f"{trial.validation_score:.3f}"]
            for trial in best_by_kind.values()
        ],
    )
    summary.add_text(f"The winner is the {best.candidate}.", style="headline")
    if members := best.candidate.blended:
        summary.add_text(f"It averages these: {'; '.join(f'{each} ({each.weight:.0%})' for each in members)}.")
    elif any(trial.validation_score > best.validation_score + 0.001 for trial in best_by_kind.values()):
        summary.add_text("It is the simplest model that no other beats by more than chance.")


def _add_scores(summary: Summary, title: str, scores: Scores, comparisons: dict[str, Scores]) -> None:
    rows = [
        [name, scores[key], " to ".join(map(format_number, scores.get(f"{key}_interval", ())))]
        + [other[key] for other in comparisons.values()]
        for key, name in _SCORE_NAMES.items()
        if key in scores
    ]
    summary.add_table([title, "Model", "95% interval", *comparisons], rows)
    if classes := scores.get("classes"):
        rows = [[label, each["precision"], each["recall"], f"{each['rows']:,}"] for label, each in classes.items()]
        summary.add_table(["Class", "Precision", "Recall", "Rows"], rows)


def summarize_evaluation(target: str, scores: Scores, notes: list[str]) -> Summary:
    summary = Summary()
    summary.add_text(f"Scored the predictions of {target!r} on {scores['rows']:,} rows.", style="headline")
    summary.add_text(*notes)
    _add_scores(summary, "Score", scores, {})
    return summary


def summarize_clustering(result: Clustering) -> Summary:
    summary = summarize_table(result.table, result.table.notes)
    summary.add_text(result.verdict, style="headline")
    for profiles in batched(result.compute_profiles(), _CLUSTERS_PER_TABLE, strict=False):
        rows = [["rows", *(f"{profile['rows']:,}" for profile in profiles)]]
        rows += [[name, *(profile["typical"][name] for profile in profiles)] for name in profiles[0]["typical"]]
        summary.add_table(["Cluster", *(str(profile["cluster"]) for profile in profiles)], rows)
    summary.add_text(
        "A cell is the cluster's mean, or its most frequent label. Numbers were standardized for clustering.",
        style="aside",
    )
    return summary


def summarize_components(result: Components) -> Summary:
    summary, fractions = summarize_table(result.table, result.table.notes), result.pca.explained_variance_ratio_
    summary.add_text(
        f"{result.count} of {len(fractions)} components hold {fractions[: result.count].sum():.1%} of the variance.",
        style="headline",
    )
    rows = []
    for index, fraction in enumerate(fractions[: result.count]):
        weights = ", ".join(f"{weight:+.2f} {name}" for name, weight in result.get_largest_weights(index, 3).items())
        rows.append([index + 1, weights, f"{fraction:.1%}"])
    summary.add_table(["Component", "Largest weights", "Variance"], rows, 2)
    summary.add_text("Numbers were standardized first.", style="aside")
    return summary
