"""Metrics of held-out predictions, with 95% confidence intervals.

Outputs have the shape (rows, 1) for regression, and are class probabilities (rows, classes) for classification.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rachel.tables.automl.arrays import Array

REGRESSION, CLASSIFICATION = "regression", "classification"
# The first metric of each task is its default.
METRICS = {
    REGRESSION: ("r2", "rmse", "mae"),
    CLASSIFICATION: ("log_loss", "accuracy", "balanced_accuracy", "f1", "auc"),
}
MAX_CLASSES = 1000
MIN_PROBABILITY = 1e-4  # bounds the log loss of one row in model selection
_BOOTSTRAP_SAMPLES = 500
_MAX_BOOTSTRAP_BLOCKS = 2000
type Scores = dict[str, Any]


def compute_loss_and_score(outputs: Array, y: Array, task: str, weights: Array | None = None) -> tuple[float, float]:
    """Return the mean squared error twice, or the log loss and the accuracy."""
    loss = float(np.average(compute_row_losses(outputs, y, METRICS[task][0]), weights=weights))
    return loss, loss if task == REGRESSION else float(np.average(outputs.argmax(axis=1) == y, weights=weights))


def compute_row_losses(outputs: Array, y: Array, metric: str) -> Array:
    """Return the loss of each row that model selection minimizes. Metrics of hard predictions use the log loss."""
    if metric in METRICS[REGRESSION]:
        return np.abs(outputs[:, 0] - y) if metric == "mae" else (outputs[:, 0] - y) ** 2
    if metric != "auc":
        return -np.log(np.maximum(outputs[np.arange(len(y)), y], MIN_PROBABILITY))
    # The fraction of the opposite rows that each row is misordered with. Its mean is 1 - AUC (one against the rest).
    losses, classes = np.zeros(len(y)), np.unique(y)
    for label in classes if len(classes) > 1 else ():
        is_positive = y == label
        for rows, scores in (is_positive, outputs[:, label]), (~is_positive, -outputs[:, label]):
            opposite = np.sort(scores[~rows])
            ranks = np.searchsorted(opposite, scores[rows], "left") + np.searchsorted(opposite, scores[rows], "right")
            losses[rows] += 1 - ranks / (2 * len(opposite))
    return losses / len(classes)


def compute_class_metrics(predicted: Array, y: Array, weights: Array, class_count: int) -> dict[str, Array]:
    """Return the precision, recall and F1 score of each class. An undefined one is NaN."""
    correct = np.bincount(y, weights * (predicted == y), class_count)
    actual, claimed = np.bincount(y, weights, class_count), np.bincount(predicted, weights, class_count)
    with np.errstate(invalid="ignore"):
        return {"precision": correct / claimed, "recall": correct / actual, "f1": 2 * correct / (actual + claimed)}


def compute_decision_scores(predicted: Array, y: Array, weights: Array, class_count: int) -> dict[str, float]:
    """F1 is that of the rarer of two classes, and otherwise the mean over the classes."""
    metrics, counts = compute_class_metrics(predicted, y, weights, class_count), np.bincount(y, minlength=class_count)
    return {
        "accuracy": float(np.average(predicted == y, weights=weights)),
        "balanced_accuracy": float(np.nanmean(metrics["recall"])),
        "f1": float(metrics["f1"][int(counts[1] <= counts[0])] if class_count == 2 else np.nanmean(metrics["f1"])),
    }


def compute_test_scores(
    outputs: Array,
    predicted: Array,
    y: Array,
    labels: Sequence[str],
    weights: Array | None = None,
    clusters: Array | None = None,
) -> Scores:
    """`labels` is empty for regression. Rows with the same value in `clusters` are resampled together."""
    weights = np.ones(len(y)) if weights is None else weights
    if labels:
        return _score_classification(outputs, predicted, y, labels, weights, clusters) | {"rows": len(y)}
    errors, centered = predicted - y, y - y.mean()
    statistics = np.column_stack([errors**2, np.abs(errors), centered, centered**2])
    squared_error, absolute_error, mean, mean_square = _bootstrap_means(statistics, weights, clusters).T
    variance = np.where(mean_square - mean**2 > 1e-12 * mean_square, mean_square - mean**2, np.nan)
    scores: Scores = {}
    for name, values in ("r2", 1 - squared_error / variance), ("rmse", np.sqrt(squared_error)), ("mae", absolute_error):
        samples = values[1:][np.isfinite(values[1:])]
        interval = np.quantile(samples, [0.025, 0.975]).tolist() if len(y) > 2 and len(samples) else [np.nan, np.nan]
        scores |= {name: float(values[0]), f"{name}_interval": interval}
    return scores | {"rows": len(y)}


def describe_untested_classes(scores: Scores) -> list[str]:
    labels = [repr(label) for label, metrics in scores.get("classes", {}).items() if not metrics["rows"]]
    text = ", ".join(labels[:20]) + (f" and {len(labels) - 20} more" if len(labels) > 20 else "")
    return [f"The test rows lack these classes, so the scores say nothing about them: {text}."] if labels else []


def _score_classification(
    outputs: Array, predicted: Array, y: Array, labels: Sequence[str], weights: Array, clusters: Array | None
) -> Scores:
    from sklearn.metrics import roc_auc_score

    from rachel.core.statistics import compute_wilson_interval  # imports SciPy

    scores: Scores = {**compute_decision_scores(predicted, y, weights, len(labels))}
    accuracy, sample_size = scores["accuracy"], weights.sum() ** 2 / (weights**2).sum()  # Kish's effective size
    if clusters is not None:
        variance = _bootstrap_means((predicted == y)[:, None], weights, clusters)[1:].var()
        cluster_size = accuracy * (1 - accuracy) / variance if variance > 1e-20 else len(np.unique(clusters))
        sample_size = min(sample_size, cluster_size)
    sample_size = max(round(sample_size), 1)
    scores["accuracy_interval"] = list(compute_wilson_interval(accuracy * sample_size, sample_size)[1:])
    true_probabilities = np.maximum(outputs[np.arange(len(y)), y], np.finfo(float).eps)
    scores["log_loss"] = float(np.average(-np.log(true_probabilities), weights=weights))
    classes = np.unique(y)
    areas = [
        roc_auc_score(y == label, outputs[:, label], sample_weight=weights)
        for label in (classes if len(classes) > 1 else ())
    ]
    scores["auc"] = float(np.mean(areas)) if areas else np.nan
    metrics = compute_class_metrics(predicted, y, weights, len(labels))
    counts = np.bincount(y, minlength=len(labels))
    scores["classes"] = {
        label: {name: float(values[index]) for name, values in metrics.items()} | {"rows": int(counts[index])}
        for index, label in enumerate(labels)
    }
    return scores


def _bootstrap_means(statistics: Array, weights: Array, clusters: Array | None) -> Array:
    """Return weighted column means, (1 + samples, columns): of all rows, then of each bootstrap sample.

    Clusters are merged at random into at most 2,000 blocks, so that the cost does not grow with the row count.
    """
    rng = np.random.default_rng(0)
    codes = np.arange(len(weights)) if clusters is None else np.unique(clusters, return_inverse=True)[1]
    blocks = rng.permutation(codes.max() + 1)[codes] % _MAX_BOOTSTRAP_BLOCKS
    sums = np.column_stack([np.bincount(blocks, weights * column) for column in (1, *statistics.T)])
    draws = rng.integers(len(sums), size=(_BOOTSTRAP_SAMPLES, len(sums)))
    totals = np.vstack([sums.sum(axis=0), np.transpose([column.take(draws).sum(axis=1) for column in sums.T])])
    return totals[:, 1:] / totals[:, :1]
