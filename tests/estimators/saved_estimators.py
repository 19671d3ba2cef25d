"""Write a release's estimators, with their outputs, as test data: `python saved_estimators.py OUTPUT_DIRECTORY`.

Only public names are used, so that any release can run it. Never regenerate the files of a released format.
"""

import json
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import rachel

ROWS = np.arange(80)
X = np.c_[np.sin(ROWS), 100 + 7 * np.cos(3 * ROWS), ROWS % 7]
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
VALUES = 2 * X[:, 0] + X[:, 1] / 7 + np.sin(5 * ROWS) / 4
LABELS = np.array(["x", "y", "z"])[(X[:, 0] > 0).astype(int) + (X[:, 2] > 3)]
MULTILABEL = (X[:, [0, 2]] > [0, 3]).astype(int)
SGD = {"max_iter": 5, "random_state": 0}
MLP = SGD | {"hidden_layer_sizes": (4, 3)}

# Name: (parameters, X, y). A "partial" case is saved after 20 rows of partial_fit, before its scaling is fixed.
CASES = {
    "LinearRegression": ({}, FRAME, VALUES),
    "Ridge": ({"alpha": np.array([0.5, 2])}, X, np.c_[VALUES, -VALUES]),
    "Ridge_float32": ({}, np.float32(X), VALUES),
    "LogisticRegression": ({"C": 0.3, "class_weight": {"x": 2}, "warm_start": True}, X, LABELS),
    "LogisticRegression_unpenalized": ({"C": np.inf}, X, ROWS % 2),
    "SGDRegressor": (SGD, X, VALUES),
    "SGDRegressor_partial": (SGD | {"learning_rate": "invscaling"}, X, VALUES),
    "SGDClassifier": (SGD, X, LABELS),
    "SGDClassifier_partial": (SGD | {"loss": "log_loss"}, X, LABELS),
    "MLPRegressor": (MLP | {"early_stopping": True, "dropout": 0.1}, FRAME, VALUES),
    "MLPRegressor_partial": (MLP | {"solver": "sgd"}, X, VALUES),
    "MLPClassifier": (MLP | {"dtype": "float32"}, X, LABELS),
    "MLPClassifier_multilabel": (MLP | {"solver": "lbfgs", "warm_start": True}, X, MULTILABEL),
    "MLPClassifier_partial": (MLP, X, LABELS),
    "PCA": ({"n_components": 2, "whiten": True}, FRAME, None),
    "KMeans": ({"n_clusters": 3, "random_state": 0}, X, None),
}
METHODS = "predict", "predict_proba", "decision_function", "transform"
ATTRIBUTES = (
    *("n_features_in_", "feature_names_in_", "n_iter_", "coef_", "intercept_", "rank_", "classes_", "n_outputs_"),
    *("loss_curve_", "validation_loss_curve_", "t_", "n_revived_", "cluster_centers_", "labels_", "inertia_"),
    *("components_", "mean_", "n_components_", "n_samples_", "singular_values_", "explained_variance_"),
    *("explained_variance_ratio_", "noise_variance_"),
)


def fit_case(name):
    parameters, X, y = CASES[name]
    estimator = getattr(rachel, name.split("_")[0])(**parameters)
    return estimator.partial_fit(X[:20], y[:20]) if name.endswith("partial") else estimator.fit(X, y)


def continue_training(estimator, name):
    _, X, y = CASES[name]
    return getattr(estimator, "partial_fit", estimator.fit)(X[20:], None if y is None else y[20:])


def get_outputs(estimator, name):
    outputs = {
        method: getattr(estimator, method)(CASES[name][1][:6]) for method in METHODS if hasattr(estimator, method)
    }
    outputs |= {key: getattr(estimator, key) for key in ATTRIBUTES if hasattr(estimator, key)}
    return {key: np.asarray(value).tolist() for key, value in outputs.items()}


def write_cases(output_directory):
    output_directory.mkdir(parents=True)
    expected = {}
    for name in CASES:
        estimator = fit_case(name)
        estimator.save(output_directory / f"{name}.rachel")
        (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(estimator))
        expected[name] = {"saved": get_outputs(estimator, name)}
        expected[name]["continued"] = get_outputs(continue_training(estimator, name), name)
    (output_directory / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        write_cases(Path(sys.argv[1]))
