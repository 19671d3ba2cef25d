"""What `rachel.solve` returns for a game with hidden information."""

import logging
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from rachel.core.files import PathLike
from rachel.core.jit import Array
from rachel.core.serialization import model_file
from rachel.core.validation import validate_int
from rachel.errors import RachelError, UnsolvableError
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.policies import encode_players, sample_actions
from rachel.rl.envs.spaces import Spaces
from rachel.rl.game_tree.builder import build_game_tree
from rachel.rl.game_tree.cfr import EquilibriumSearch
from rachel.rl.game_tree.strategy import ANY_PLAYER, MixedStrategy
from rachel.rl.kernels.step_buffers import StepBuffers
from rachel.rl.solvers.enumeration import ProgressCallback

log = logging.getLogger("rachel")


def solve_equilibrium(
    env_factory: EnvFactory, tolerance: float | None, on_progress: ProgressCallback | None = None
) -> Equilibrium:
    if on_progress:
        on_progress("building the game tree")
    tree = build_game_tree(env_factory)
    search = EquilibriumSearch(tree, tolerance)
    while not search.is_finished:
        search.advance()
        if on_progress:
            on_progress(f"iteration {search.iterations:,}, exploitability {search.grade.exploitability:.3g}")
    if message := search.describe_forgetting():
        raise UnsolvableError(message)
    if message := search.describe_shortfall():
        log.warning("%s", message)
    statistics = search.grade.exploitability, tree.compute_length(search.policy), tree.node_count, search.iterations
    return Equilibrium(search.create_strategy(), env_factory.env_spec, search.grade.returns.tolist(), *statistics)


class Equilibrium:
    """A mixed strategy for every seat. `returns` has each seat's expected return, and `value` is the first one's.

    `states` counts the nodes of the game tree.
    """

    gamma, average, upper_bound = 1.0, False, False

    def __init__(
        self,
        strategy: MixedStrategy,
        env_spec: dict[str, Any] | None,
        returns: list[float],
        exploitability: float,
        length: float,
        states: int,
        iterations: int,
    ) -> None:
        self.strategy, self.spaces, self.env_spec = strategy, strategy.spaces, env_spec
        self.returns, self.value, self.exploitability = returns, returns[0], exploitability
        self.length, self.states, self.iterations = length, states, iterations
        self._rng = np.random.default_rng()

    def __repr__(self) -> str:
        return (
            f"<Equilibrium of {self.states:,} nodes: value {self.value:.6g}, exploitability {self.exploitability:.3g}>"
        )

    def get_action_probabilities(self, obs: object, mask: object = None, player: ArrayLike | None = None) -> Array:
        """Return each action's probability, for one observation or for each of a batch.

        `player` counts from 0, and is needed only where two seats can have the same observation.
        """
        rows, is_batch = self.spaces.observation.encode(obs)
        legal = None if mask is None else self.spaces.action.legal(mask, len(rows))
        if legal is not None and not legal.any(axis=1).all():
            raise RachelError("The mask allows no action.")
        players = (
            np.full(len(rows), ANY_PLAYER) if player is None else encode_players(player, self.spaces.players, len(rows))
        )
        probabilities = self.strategy.compute_probabilities(rows, legal, players)
        return probabilities if is_batch else probabilities[0]

    def act(self, obs: object, mask: object = None, explore: bool = False, player: ArrayLike | None = None) -> Any:
        """Draw an action from `get_action_probabilities`."""
        probabilities = self.get_action_probabilities(obs, mask, player)
        actions = sample_actions(np.atleast_2d(probabilities), self._rng)
        return actions if probabilities.ndim == 2 else int(actions[0])

    def compute_probabilities(self, rows: Array, legal: Array, players: Array) -> Array:
        return self.strategy.compute_probabilities(rows, legal, players)

    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        if not self.spaces.is_compatible(batch.spaces):
            raise RachelError(f"This solution is for {self.spaces}, but the env has {batch.spaces}.")
        rng = np.random.default_rng(seed)

        def select_actions() -> None:
            self.strategy.select_actions(buffers, rng)

        return select_actions

    def save(self, path: PathLike) -> None:
        """Write a model file, which `rachel.load` and the commands play, evaluate and export read."""
        model_file.save(self, path)

    def _to_state(self) -> dict[str, Any]:
        return {
            "spaces": self.spaces.to_state(),
            "env": self.env_spec,
            "strategy": self.strategy.to_state(),
            "returns": self.returns,
            "exploitability": self.exploitability,
            "length": self.length,
            "nodes": self.states,
            "iterations": self.iterations,
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        strategy, spec = MixedStrategy.from_state(Spaces.from_state(state["spaces"]), state["strategy"]), state["env"]
        for name in "nodes", "iterations":
            validate_int(name, state[name], 0)
        env_spec = {"name": str(spec["name"]), "options": {**spec["options"]}} if spec else None
        statistics = float(state["exploitability"]), float(state["length"]), state["nodes"], state["iterations"]
        return cls(strategy, env_spec, [*map(float, state["returns"])], *statistics)

    def __reduce__(self) -> tuple[Any, ...]:
        return model_file.reduce_model(self)
