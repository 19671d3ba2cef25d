"""`rachel.export`: the path's suffix selects the format."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeIs, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from rachel.core.files import PathLike, to_json, write_atomically, write_csv
from rachel.core.validation import import_extra
from rachel.errors import RachelError

if TYPE_CHECKING:
    from rachel.core.onnx_graph import Graph
    from rachel.rl.envs.observation_codec import ObservationCodec
    from rachel.rl.envs.spaces import Spaces
    from rachel.rl.game_tree.strategy import MixedStrategy

_PROBABILITY_DECIMALS = 8


@runtime_checkable
class PolicyTable(Protocol):
    """A tabular agent or an exact solution."""

    @property
    def spaces(self) -> Spaces: ...

    def get_policy_table(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Return each state's observation, greedy action, and value or Q-values."""


@runtime_checkable
class StrategyTable(Protocol):
    """A CFR agent or an equilibrium."""

    strategy: MixedStrategy


def is_table(model: object) -> TypeIs[PolicyTable | StrategyTable]:
    return isinstance(model, PolicyTable | StrategyTable)


def export(model: object, path: PathLike) -> None:
    """Write a network agent, an estimator or a fitted table's model as .onnx, and a table of Q-values, a CFR
    agent or a solution as .csv or .json. docs/export.md describes the inputs and outputs."""
    suffix, class_name = Path(path).suffix.lower(), type(model).__name__
    if not is_table(model):
        if suffix != ".onnx":
            raise RachelError(f"{class_name} exports to a file that ends in .onnx.")
        import_extra("onnx", "onnx")
        return write_atomically(path, _build_graph(model).to_bytes())
    if suffix not in (".csv", ".json"):
        raise RachelError(f"{class_name} is a table, so it exports to a file that ends in .csv or .json.")
    header, rows = _get_policy_rows(model) if isinstance(model, PolicyTable) else _get_strategy_rows(model.strategy)
    if suffix == ".csv":
        return write_csv(path, header, rows)
    write_atomically(path, to_json([dict(zip(header, row, strict=True)) for row in rows]))


def _build_graph(model: Any) -> Graph:
    """Dispatch on the package of the model's class. `isinstance` would import every package."""
    modules = [base.__module__ for base in type(model).__mro__]
    if any(module.startswith("rachel.rl.") for module in modules):
        from rachel.rl.export import build_agent_graph

        return build_agent_graph(model)
    if any(module.startswith("rachel.tables.") for module in modules):
        from rachel.tables.export import build_table_graph

        return build_table_graph(model)
    from rachel.estimators.export import build_estimator_graph

    return build_estimator_graph(model)


def _format_observations(codec: ObservationCodec, rows: NDArray[Any]) -> tuple[list[str], list[list[object]]]:
    from rachel.games.observations import format_observation  # a table model's export needs no game

    if codec.encoder.is_structured:
        return ["observation"], [[format_observation(codec.decode(row))] for row in rows]
    header = ["observation"] if codec.value_count == 1 else [f"observation_{i}" for i in range(codec.value_count)]
    return header, [[int(x) if x % 1 == 0 else x for x in codec.get_numbers(row)] for row in rows]


def _get_strategy_rows(strategy: MixedStrategy) -> tuple[list[str], list[list[object]]]:
    """Return a header and one row for each player and observation. An illegal action's probability is None."""
    (players, observations, legal), texts = strategy.views, strategy.observation_texts
    order = np.lexsort((*observations.T[::-1], players))
    observation_rows: list[list[object]]
    if texts:
        header, observation_rows = ["observation"], [[texts[index]] for index in order]
    else:
        header, observation_rows = _format_observations(strategy.spaces.observation, observations[order])
    header = ["player", *header, *(f"probability_{action}" for action in range(legal.shape[1]))]
    probabilities = np.ma.array(strategy.probabilities.round(_PROBABILITY_DECIMALS), mask=~legal)[order].tolist()
    rows = zip(players[order].tolist(), observation_rows, probabilities, strict=True)
    return header, [[player, *observation, *values] for player, observation, values in rows]


def _get_policy_rows(model: PolicyTable) -> tuple[list[str], list[list[object]]]:
    """Return a header and one row for each state, sorted by observation. A NaN value becomes None."""
    spaces, (observations, actions, values) = model.spaces, model.get_policy_table()
    codec, order = spaces.observation, np.lexsort(observations.T[::-1])
    header, observation_rows = _format_observations(codec, observations[order])
    header += ["action", "value"] if values.ndim == 1 else ["action", *(f"q_{i}" for i in range(values.shape[1]))]
    columns = spaces.action.table[actions[order]], values.reshape(len(order), -1)[order]
    return header, [
        [*observation, action, *(None if math.isnan(value) else value for value in state_values)]
        for observation, action, state_values in zip(
            observation_rows, *(column.tolist() for column in columns), strict=True
        )
    ]
