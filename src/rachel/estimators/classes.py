"""Class labels, class weights, and conversion of scores to probabilities."""

import numpy as np
from scipy.special import expit
from sklearn.utils.multiclass import check_classification_targets

from rachel.core.jit import Array
from rachel.errors import RachelError

type ClassWeight = dict[object, float] | str | None


def encode_labels(y: Array) -> tuple[Array, Array]:
    """Return the sorted classes, and each row's class index."""
    if y.dtype.kind in "iu" and y.min() >= 0 and y.max() < 1000:  # counting is much faster than sorting
        present = np.bincount(y.astype(np.int64, copy=False)) > 0
        return np.flatnonzero(present).astype(y.dtype), (present.cumsum() - 1)[y]
    check_classification_targets(y)
    classes = np.array(sorted(set(y.tolist())), y.dtype) if y.dtype.kind in "OU" else np.unique(y)
    return classes, np.searchsorted(classes, y)


def apply_class_weight(class_weight: ClassWeight, classes: Array, labels: Array, weights: Array) -> Array:
    """Return each row's weight times the weight of its class."""
    if class_weight is None:
        return weights
    if class_weight == "balanced":
        totals = np.bincount(labels, weights, len(classes))
        return weights * (totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1))[labels]
    if not isinstance(class_weight, dict):
        raise RachelError(f"class_weight must be None, 'balanced' or a dict, not {class_weight!r}.")
    valid_labels = classes.tolist()
    unknown = [label for label in class_weight if label not in valid_labels]
    if unknown and any(label not in class_weight for label in valid_labels):
        raise RachelError(f"class_weight names {unknown}, which are not among the classes {valid_labels}.")
    class_weights = np.array([class_weight.get(label, 1.0) for label in valid_labels], np.float64)
    if (
        not (class_weights >= 0).all()
        or not np.isfinite(class_weights).all()
        or not (weights * class_weights[labels]).any()
    ):
        raise RachelError("Class weights must be finite and not negative, and some row needs a weight above 0.")
    return weights * class_weights[labels]


def compute_probabilities(scores: Array) -> Array:
    """Return the softmax of each row. A single column is the log-odds of the second of two classes."""
    if scores.shape[1] == 1:
        return expit(scores * np.array([-1.0, 1.0]))
    probabilities = np.exp(scores - scores.max(axis=1, keepdims=True), dtype=np.float64)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return probabilities


def squeeze_binary_scores(scores: Array) -> Array:
    """Return scores in the shape of `decision_function`: (rows,) for two classes."""
    return scores[:, 0] if scores.shape[1] == 1 else scores


def get_class_indices(scores: Array) -> Array:
    return (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)
