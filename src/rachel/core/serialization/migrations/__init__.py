"""Migrations of a model's state from each earlier file format to the current one, in place."""

from typing import Any

from rachel.core.serialization.migrations.agents import migrate_agent
from rachel.core.serialization.migrations.estimators import ESTIMATOR_TYPES, migrate_estimator
from rachel.core.serialization.migrations.tables import migrate_table_model

FORMAT_VERSION = 4


def migrate_state(version: int, model_type: str, state: dict[str, Any]) -> dict[str, Any]:
    if version < 1:
        raise ValueError(f"there is no format {version}")
    if model_type == "TableModel":
        migrate_table_model(version, state)
    elif model_type in ("NeuralQ", "QLearning", "DynaQ", "PPO"):
        migrate_agent(version, state)
    elif model_type in ESTIMATOR_TYPES:
        migrate_estimator(version, model_type, state)
    return state
