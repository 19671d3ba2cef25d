"""Migrations of an estimator's state."""

import math
from typing import Any

ESTIMATOR_TYPES: tuple[str, ...] = ("LinearRegression", "Ridge", "LogisticRegression", "PCA", "KMeans")
ESTIMATOR_TYPES += ("SGDRegressor", "SGDClassifier", "MLPRegressor", "MLPClassifier")


def migrate_estimator(version: int, model_type: str, state: dict[str, Any]) -> None:
    if version >= 4:
        return
    state["input_precision"] = "any"
    if model_type == "LogisticRegression":
        options = state["options"]
        options.pop("n_jobs", None)  # a subclass's file may lack these two
        if options.pop("penalty", "l2") is None:
            options["C"] = math.inf
    if network := state.get("network"):
        network["rng_state"], network["received_gradient"] = network.pop("stream"), network.pop("alive")
        network["history"] = network.pop("record")
        network["history"]["reinitialized_count"] = network["history"].pop("revived")
