"""Migrations of a table model's state."""

from typing import Any

import numpy as np

_BASES = {"plain": "identity", "terms": "polynomial", "pieces": "spline"}


def migrate_table_model(version: int, state: dict[str, Any]) -> None:
    if version < 2:
        state["estimators"] = [state.pop("estimator")]
    if version < 3:
        feature_count = len(state["encoder"]["features"])
        state["bases"] = ["terms" if each.n_features_in_ > feature_count else "plain" for each in state["estimators"]]
        state["encoder"] |= {"pieces": [], "piece_ends": np.zeros((2, 0))}
    if version < 4:
        _migrate_to_predictors(state)


def _migrate_to_predictors(state: dict[str, Any]) -> None:
    old, estimators, statistics = state.pop("encoder"), state.pop("estimators"), state.pop("memory")
    features = [[each["column"], each["how"], each["detail"], each["fill"]] for each in old["features"]]
    for column in state["inputs"]:
        column["labels"] = [label for name, how, label, _ in features if (name, how) == (column["name"], "label")]
    # An update did not extend the stored range. It moved the standardized means from 0, which rules clipping out.
    numbers = [index for index, feature in enumerate(features) if feature[1] == "value"]
    has_exact_range = bool(statistics) and bool((np.abs(statistics[1][numbers]) < 1e-6).all())
    encoder = {
        "features": features,
        "shift": old["shift"],
        "scale": old["spread"],
        "low": old["low"],
        "high": old["high"],
        "medians": np.zeros(len(features)),
        "robust_scale": np.ones(len(features)),
        "clips_inputs": has_exact_range,
        "terms": old["terms"],
        "term_scale": old["term_spread"],
        "bin_features": old["pieces"],
        "knots": old["piece_ends"],
    }
    members = [
        {"estimator": estimator, "basis": _BASES[basis], "weight": 1 / len(estimators)}
        for estimator, basis in zip(estimators, state.pop("bases"), strict=True)
    ]
    predictor = {"encoder": encoder, "members": members, "statistics": statistics or None}
    state["predictors"] = [predictor | dict.fromkeys(["target_range", "class_weights", "calibration"])]
    state |= {"scope": None, "options": {}, "report": None, "label_type": None, "has_names": True}
