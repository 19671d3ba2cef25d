"""The base of QLearning and DynaQ: a Q-table that is dense for small discrete spaces, and hashed for others."""

import math
from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from rachel.core.jit import Array, bind
from rachel.core.serialization.model_file import restore_arrays, validate_array
from rachel.errors import RachelError, TrainingError
from rachel.rl.agents.base import ValueAgent
from rachel.rl.agents.inference import BoundPolicy
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.rollout import sample_observations
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels.action_selection import ExplorationState, create_exploration_state
from rachel.rl.kernels.hashing import create_row_index
from rachel.rl.kernels.q_table import NONE, QTable, Transitions, select_actions
from rachel.rl.kernels.step_buffers import StepBuffers
from rachel.rl.training.interfaces import IndexBounds, Learner, StateDict

MAX_DENSE_ELEMENTS = 2**22
MAX_TABLE_BYTES = 2**31
_MAX_SMALL_TABLE_ELEMENTS = 100_000


def has_discrete_observations(env_factory: EnvFactory) -> bool:
    """Whether the observations are integers, or at least half of a random sample are duplicates."""
    if all(np.issubdtype(leaf.dtype, np.integer) for _, leaf in env_factory.spaces.observation.leaves):
        return True
    sample = sample_observations(env_factory)
    return bool((sample == np.round(sample)).all()) or len(np.unique(sample, axis=0)) < 0.5 * len(sample)


def has_few_states(env_factory: EnvFactory) -> bool:
    """Whether states recur often enough for a table."""
    spaces = env_factory.spaces
    if (spaces.observation.state_count or math.inf) * spaces.action.count <= _MAX_SMALL_TABLE_ELEMENTS:
        return True
    if not has_discrete_observations(env_factory):
        return False
    # The fraction of singletons estimates the probability that the next observation is new (Good 1953).
    sample = sample_observations(env_factory, 400 if env_factory.game else 3000)
    return bool((np.unique(sample, axis=0, return_counts=True)[1] == 1).sum() < 0.1 * len(sample))


class TabularAgent(ValueAgent):
    table: QTable
    curiosity: float | str

    def describe(self) -> str:
        return f"a table of {int(self.table.visits.any(axis=1).sum()):,} states"

    def get_policy_table(self) -> tuple[Array, Array, Array]:
        """Return each visited state's observation, greedy action and Q-values, with NaN for illegal actions."""
        table, states = self.table, np.flatnonzero(self.table.visits.any(axis=1))
        if table.strides.size:
            observations = np.stack(np.unravel_index(states, tuple(self.spaces.observation.categories)), axis=1)
        else:
            observations = table.state_index.keys[states]
        values = np.where(table.legal[states], table.values[states], np.nan)
        return observations.astype(np.float32), np.nanargmax(values, axis=1), values

    def validate_env(self, env_factory: EnvFactory) -> None:
        super().validate_env(env_factory)
        if self._spaces is None and not has_discrete_observations(env_factory):
            raise RachelError(
                f"{type(self).__name__} keeps a table, but {env_factory.name}'s observations are continuous, so "
                "they rarely repeat. Use NeuralQ or PPO (--agent neural-q)."
            )

    def _initialize_parameters(self, spaces: Spaces) -> None:
        initial_value = 0.0 if self.curiosity == "first" else float(self.curiosity)
        self.table = _create_table(spaces, _get_spare_capacity(spaces), initial_value)

    def resize_table(self, capacity: int) -> None:
        """Reallocate a hashed table for `capacity` states."""
        if capacity * (4 * self.spaces.observation.size + 17 * self.spaces.action.count) > MAX_TABLE_BYTES:
            raise TrainingError(
                f"The table has {self.table.state_index.size[0]:,} states, and cannot grow past "
                f"{MAX_TABLE_BYTES // 2**30} GB. Use NeuralQ (--agent neural-q), which generalises."
            )
        self._rebuild_table(self.get_parameters(), capacity)

    def get_parameters(self) -> StateDict:
        keys = self.table.state_index.keys[: self.table.state_index.size[0]]
        return _get_used_rows(self.table) | {"keys": keys, "initial_value": float(self.table.values[-1, 0])}

    def set_parameters(self, parameters: StateDict) -> None:
        self._rebuild_table(parameters, len(parameters["keys"]) + _get_spare_capacity(self.spaces))
        if np.isnan(self.table.values).any() or not self.table.legal[self.table.visits.any(axis=1)].any(axis=1).all():
            raise ValueError("a state has a NaN value or no legal action")

    def _rebuild_table(self, parameters: StateDict, capacity: int) -> None:
        keys = validate_array(parameters["keys"], "keys", (None, self.spaces.observation.size), np.float32)
        validate_array(parameters["values"], "values", (None, self.spaces.action.count), np.float64)
        table = _create_table(self.spaces, capacity, float(parameters["initial_value"]), keys)
        restore_arrays(_get_used_rows(table), parameters)
        self.table = table
        self._clear_policy_cache()

    def _bind_policy(
        self, spaces: Spaces, buffers: StepBuffers, exploration: ExplorationState, explore: bool, masked: bool
    ) -> BoundPolicy:
        table, states = self.table, np.zeros(len(buffers.actions), np.int64)
        select = bind(select_actions, table, buffers, exploration, explore, states, masked)
        return BoundPolicy(buffers, exploration, select, lambda: table.values[states])


def _get_used_rows(table: QTable) -> dict[str, Array]:
    count = len(table.values) - 1 if table.strides.size else table.state_index.size[0]
    return {"values": table.values[:count], "visits": table.visits[:count], "legal": table.legal[:count]}


def _get_spare_capacity(spaces: Spaces) -> int:
    """Large rows get less spare capacity, so that a small file cannot cause a large allocation."""
    return min(1024, MAX_DENSE_ELEMENTS // (spaces.observation.size + spaces.action.count))


def _create_table(spaces: Spaces, capacity: int, initial_value: float, keys: Array | None = None) -> QTable:
    codec, strides = spaces.observation, np.zeros(0, np.int64)
    if codec.state_count and codec.state_count * spaces.action.count <= MAX_DENSE_ELEMENTS:
        strides = np.array([math.prod(codec.categories[i + 1 :].tolist()) for i in range(codec.size)])
        index, capacity = create_row_index(codec.size, np.float32, 0), codec.state_count
    else:
        index = create_row_index(codec.size, np.float32, capacity, keys)
    shape = capacity + 1, spaces.action.count
    return QTable(strides, index, np.full(shape, initial_value), np.zeros(shape, np.int64), np.ones(shape, bool))


class TabularLearner[AgentType: TabularAgent](Learner):
    _update: Callable[[], int]  # returns the free capacity

    def __init__(self, agent: AgentType, batch: EnvBatch, seed: int) -> None:
        self.agent, self.buffers = agent, batch.buffers
        num_envs, players = shape = batch.buffers.rewards.shape
        self.exploration = create_exploration_state(num_envs, seed, agent.epsilon is None and players == 1)
        self.min_free_capacity = 2 * num_envs  # a step can add a final and an initial state for each env
        current_states, acting_players = np.zeros((2, num_envs), np.int64)
        pending = np.full(shape, NONE), np.zeros(shape, np.int64), np.zeros(shape)
        trajectories, states, actions, next_states = np.zeros((4, num_envs * players), np.int64)
        completed = trajectories, states, actions, np.zeros(num_envs * players), next_states
        self.transitions = Transitions(current_states, acting_players, *pending, *completed)
        self._ensure_capacity()

    def learn(self) -> None:
        if self._update() < self.min_free_capacity:
            self._ensure_capacity()

    def _ensure_capacity(self) -> None:
        index = self.agent.table.state_index
        if not self.agent.table.strides.size and len(index.keys) - index.size[0] < self.min_free_capacity:
            self.agent.resize_table(2 * len(index.keys) + self.min_free_capacity)
        self._bind_kernels()

    @abstractmethod
    def _bind_kernels(self) -> None:
        """Set `act` and `_update`. This runs again whenever the table is reallocated."""

    def state_dict(self) -> dict[str, Array]:
        return super().state_dict() | {
            "current_states": self.transitions.current_states,
            "acting_players": self.transitions.acting_players,
            "pending_states": self.transitions.pending_states,
            "pending_actions": self.transitions.pending_actions,
            "pending_rewards": self.transitions.pending_rewards,
        }

    def get_index_bounds(self) -> IndexBounds:
        states, actions = self.agent.table.values.shape
        return {
            "current_states": (0, states - 1),
            "acting_players": (0, self.buffers.rewards.shape[1] - 1),
            "pending_states": (NONE, states - 1),
            "pending_actions": (0, actions - 1),
        }
