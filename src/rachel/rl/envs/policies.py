"""The policy protocol, and policies that do not learn."""

import inspect
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from rachel.core.jit import Array, bind
from rachel.core.random import create_rng_state, derive_seed
from rachel.errors import RachelError
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.game_batch import GameBatch
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels.action_selection import select_random_actions
from rachel.rl.kernels.step_buffers import StepBuffers


@runtime_checkable
class Policy(Protocol):
    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        """Return a function that writes the actions of the envs in `buffers.active`."""


@runtime_checkable
class TrainedPolicy(Policy, Protocol):
    """A policy that reads observations in one encoding."""

    @property
    def spaces(self) -> Spaces: ...


@runtime_checkable
class MixedPolicy(TrainedPolicy, Protocol):
    def compute_probabilities(self, rows: Array, legal: Array, players: Array) -> Array:
        """Return probabilities (count, actions) for encoded observations, their masks and their players."""


type PolicyLike = Policy | Callable[..., object] | str


@runtime_checkable
class CompositePolicy(Policy, Protocol):
    """A policy that delegates to others, and keeps all its own state in the function that `bind` returns."""

    @property
    def policies(self) -> Sequence[Policy]: ...


class RandomPolicy:
    """Uniform over the legal actions."""

    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        return bind(select_random_actions, buffers, create_rng_state(seed))


class ZeroActionPolicy:
    """Every continuous action is the center of its range."""

    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        return lambda: buffers.continuous_actions.fill(0)


class FunctionPolicy:
    """A user's function of the observation, and optionally of `mask` and `player`.

    It returns an action or, for a Discrete space, each action's probability.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # some built-in functions have no signature
            parameters = []
        self.takes_player = any(parameter.name == "player" for parameter in parameters[1:])
        others = [parameter for parameter in parameters[1:] if parameter.name != "player"]
        self.mask_parameter = next(
            (
                other.name
                for other in others[:1]
                if other.kind is other.POSITIONAL_OR_KEYWORD and (other.name == "mask" or other.default is other.empty)
            ),
            None,
        )

    def _call(self, observation: object, legal: Array, player: int) -> object:
        if not self.takes_player:
            return self.function(observation, legal.copy()) if self.mask_parameter else self.function(observation)
        mask = {self.mask_parameter: legal.copy()} if self.mask_parameter else {}
        return self.function(observation, player=player, **mask)

    def compute_distribution(self, observation: object, legal: Array, player: int) -> Array:
        """Return each action's probability. A function that returns an action plays it with probability 1."""
        result = self._call(observation, legal, player)
        if isinstance(result, int | np.integer):
            result = np.arange(len(legal)) == result
        return _validate_distribution(result, legal, observation)

    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        spaces, validates_actions = batch.spaces, isinstance(batch, GameBatch)  # a game's rules assume a legal move
        rng = np.random.default_rng(seed)
        is_discrete = spaces.action.count > 1 and spaces.action.space.shape == ()

        def get_observation(env_index: int) -> object:
            if isinstance(batch, GameBatch) and spaces.observation.has_custom_type:
                return batch.runner.game._observe_as(batch.get_state(env_index), int(buffers.player[env_index]))
            return spaces.observation.decode(buffers.observations[env_index])

        def select_actions() -> None:
            for env_index in np.flatnonzero(buffers.active).tolist():
                observation = get_observation(env_index)
                legal = buffers.legal[env_index]
                action = self._call(observation, legal, int(buffers.player[env_index]))
                if is_discrete and isinstance(action, list | tuple | np.ndarray) and np.shape(action) == legal.shape:
                    probabilities = _validate_distribution(action, legal, observation)
                    action = spaces.action.table[sample_actions(probabilities[None], rng)[0]]
                spaces.action.encode(action, buffers, env_index)
                if validates_actions and not buffers.legal[env_index, buffers.actions[env_index]]:
                    raise RachelError(
                        f"The policy chose action {action}, which is not legal for {observation}. A function "
                        "with a second parameter is given the mask of legal actions."
                    )

        return select_actions


def _validate_distribution(result: object, legal: Array, observation: object) -> Array:
    try:
        probabilities = np.asarray(result, np.float64)
    except TypeError, ValueError:
        probabilities = np.zeros(0)
    if probabilities.shape != legal.shape or not (probabilities.min() >= 0 and abs(probabilities.sum() - 1) < 1e-4):
        raise RachelError(
            f"The policy must return {len(legal)} probabilities that sum to 1. For {observation} it gave {result!r}."
        )
    if probabilities[~legal].any():
        raise RachelError(
            f"The policy can choose action {(probabilities * ~legal).argmax()}, which is not legal for {observation}. "
            "A function with a second parameter is given the mask of legal actions."
        )
    return probabilities / probabilities.sum()


def sample_actions(probabilities: Array, rng: np.random.Generator) -> Array:
    """Draw one action for each row of `probabilities`."""
    cumulative = probabilities.cumsum(axis=1)
    return (cumulative > rng.random((len(cumulative), 1)) * cumulative[:, -1:]).argmax(axis=1)


class JointPolicy:
    """One policy for each player. The first `opening` moves of each game are random."""

    def __init__(self, policies: Sequence[Policy], opening: int = 0) -> None:
        self.policies, self.opening = policies, opening

    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        acting = np.zeros_like(buffers.active)
        selectors = [
            policy.bind(batch, buffers._replace(active=acting), derive_seed(seed, index), explore)
            for index, policy in enumerate([*self.policies, RandomPolicy()])
        ]

        def select_actions() -> None:
            policy_indices = np.where(batch.statistics.lengths < self.opening, len(self.policies), buffers.player)
            for index, selector in enumerate(selectors):
                if np.logical_and(buffers.active, policy_indices == index, out=acting).any():
                    selector()

        return select_actions


def is_shardable(policy: Policy) -> bool:
    """Whether several batches may run `policy` at once. A user's function may have state, and a search has threads."""
    if isinstance(policy, CompositePolicy):
        return all(map(is_shardable, policy.policies))
    return isinstance(policy, RandomPolicy | TrainedPolicy) and not hasattr(policy, "search_action")


def get_default_opening_length(players: int, length: float) -> int:
    """Return the random moves that vary deterministic games: one per player, and at most `length` / 3."""
    return min(players, round(length) // 3)


def encode_players(player: ArrayLike, player_count: int, row_count: int) -> Array:
    """Validate a `player` argument, and return one index for each of `row_count` observations."""
    players = np.asarray(player)
    is_valid = players.dtype.kind in "iu" and players.shape in ((), (row_count,))
    if not is_valid or ((players < 0) | (players >= player_count)).any():
        raise RachelError(
            f"player must be an index from 0 to {player_count - 1}, or one for each observation, not {player!r}."
        )
    return np.broadcast_to(players, row_count)


def as_policy(policy: PolicyLike) -> Policy:
    if isinstance(policy, Policy):
        return policy
    if policy == "random":
        return RandomPolicy()
    if not callable(policy):
        raise RachelError(f"A policy is an agent, a solution, a function or 'random', not {policy!r}.")
    return FunctionPolicy(policy)
