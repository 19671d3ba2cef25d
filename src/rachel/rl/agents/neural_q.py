"""Q-learning with a neural network."""

from typing import Any, NamedTuple, Self

import numpy as np

from rachel.core.jit import Array, bind
from rachel.core.nn.optimizers import ADAM, DESCENT, create_optimizer
from rachel.core.serialization.model_file import validate_array
from rachel.core.validation import (
    validate_bool,
    validate_choice,
    validate_float,
    validate_optional_float,
    validate_optional_int,
)
from rachel.rl.agents.base import ValueAgent
from rachel.rl.agents.inference import BoundPolicy
from rachel.rl.agents.networks import (
    NetworkAgent,
    copy_aligned,
    get_buffer_arrays,
    get_buffer_bounds,
    get_optimizer_arrays,
    validate_layers,
)
from rachel.rl.agents.presets import PRESETS
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels import neural_q as kernels
from rachel.rl.kernels.action_selection import ExplorationState, create_exploration_state, get_reward_sparsity
from rachel.rl.kernels.step_buffers import StepBuffers
from rachel.rl.kernels.stored_targets import store_step_and_values, update_from_stored_values
from rachel.rl.kernels.trajectory_buffer import create_trajectory_buffer
from rachel.rl.training.interfaces import IndexBounds, Learner, Schedule, StateDict

_MAX_DEFAULT_REPLAY_BYTES = 200_000_000


class _Defaults(NamedTuple):
    """The values of options left at None. docs/agents.md has the results."""

    num_envs: int
    batch_size: int
    replay_ratio: float  # sampled transitions for each env step
    replay_size: int
    learning_rate: float
    target_rate: float
    exploration_fraction: float  # of a round, over which epsilon decays
    final_epsilon: float = 0.05
    n_step: int = 3
    weight_decay: float = 0.0


def _get_defaults(game_defaults: bool, players: int) -> _Defaults:
    if game_defaults:
        defaults = _Defaults(64, 128, 2, 20_000, learning_rate=3e-3, target_rate=0.1, exploration_fraction=0.8)
    else:
        defaults = _Defaults(8, 64, 16, 100_000, learning_rate=1e-3, target_rate=0.02, exploration_fraction=0.6)
    if players == 1:
        return defaults
    # Self-play needs more random actions to cover the states that other opponents lead to.
    defaults = defaults._replace(final_epsilon=0.25, exploration_fraction=0.2)
    defaults = defaults._replace(learning_rate=1e-3, n_step=5, weight_decay=1e-4, replay_size=100_000)
    return defaults._replace(num_envs=128, replay_ratio=1) if game_defaults else defaults


class NeuralQ(NetworkAgent, ValueAgent):
    """A deep Q-learner for discrete actions. docs/reference.md describes every option.

    An option left at None depends on the env: a game's transitions are replayed about twice, and other envs' 16 times.
    """

    command_name = "neural-q"

    def __init__(
        self,
        *,
        gamma: float = 0.99,
        hidden: tuple[int, ...] | int | None = None,
        activation: str | None = None,
        output: str = "dueling",
        slots: bool = True,
        optimiser: str = "adam",
        learning_rate: float | None = None,
        anneal: bool = True,
        alpha: float = 1.0,
        weight_decay: float | None = None,
        epsilon: float | None = None,
        expected: bool = False,
        replay_size: int | None = None,
        batch_size: int | None = None,
        update_every: float | None = None,
        horizon: int | None = None,
        target_rate: float | None = None,
        stored_targets: bool = False,
        envs: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(gamma, seed, envs, epsilon)
        self.hidden, self.activation = validate_layers(hidden, activation or "relu"), activation
        validate_choice("output", output, ("dueling", "sigmoid"))
        validate_choice("optimiser", optimiser, ("adam", "sgd"))
        validate_bool("slots", slots)
        validate_bool("anneal", anneal)
        validate_bool("expected", expected)
        validate_bool("stored_targets", stored_targets)
        validate_float("alpha", alpha, 0, 1, exclusive_minimum=True)
        validate_optional_float("weight_decay", weight_decay, 0)
        validate_optional_float("learning_rate", learning_rate, 0, 1e6, exclusive_minimum=True)
        validate_optional_float("target_rate", target_rate, 0, 1, exclusive_minimum=True)
        validate_optional_float("update_every", update_every, 0.01)
        validate_optional_int("replay_size", replay_size, 1, 10**8)
        validate_optional_int("batch_size", batch_size, 1, 65_536)
        validate_optional_int("horizon", horizon, 1, 1000)
        self.output, self.slots, self.optimiser, self.learning_rate = output, slots, optimiser, learning_rate
        self.anneal, self.alpha, self.weight_decay, self.stored_targets = anneal, alpha, weight_decay, stored_targets
        self.expected, self.replay_size, self.batch_size = expected, replay_size, batch_size
        self.update_every, self.horizon, self.target_rate = update_every, horizon, target_rate

    @classmethod
    def preset(cls, name: str, **options: Any) -> Self:
        """Create an agent from a named set of options. "paper" reproduces the 2017 paper's program."""
        validate_choice("preset", name, PRESETS)
        return cls(**PRESETS[name] | options)

    def get_output_count(self) -> int:
        return self.network_spec.slot_actions + self.network_spec.global_actions + 1  # the last is the state value

    def _initialize_parameters(self, spaces: Spaces) -> None:
        # Slots have similar values, whose small differences a smooth activation learns from fewer steps.
        activation = self.activation or ("tanh" if self.slots and spaces.slots else "relu")
        self._create_network_spec(spaces, self.hidden, activation)
        rng, self.reward_bounds = np.random.default_rng(self.seed), np.zeros((2, 2))
        self.weights = self.network_spec.create_weights(self.get_output_count(), rng, self.output == "dueling")

    def get_parameters(self) -> StateDict:
        return super().get_parameters() | {"reward_bounds": self.reward_bounds}

    def set_parameters(self, parameters: StateDict) -> None:
        super().set_parameters(parameters)
        self.weights = self.network_spec.load_weights(parameters["weights"], self.get_output_count())
        self.reward_bounds = validate_array(parameters["reward_bounds"], "reward_bounds", (2, 2), np.float64).copy()

    def has_finite_weights(self) -> bool:
        return bool(np.isfinite(self.weights).all() and np.isfinite(self.popart).all())

    def create_network(self, spaces: Spaces, samples: int) -> kernels.QNetwork:
        spec, values = self.network_spec, np.zeros((samples, spaces.action.count), np.float32)
        workspace = spec.create_workspace(spaces, samples, spec.slot_actions, spec.global_actions + 1)
        return kernels.QNetwork(workspace, self.weights, self.popart, self.output == "sigmoid", values)

    def _bind_policy(
        self, spaces: Spaces, buffers: StepBuffers, exploration: ExplorationState, explore: bool, masked: bool
    ) -> BoundPolicy:
        network = self.create_network(spaces, len(buffers.actions))
        select = bind(kernels.select_actions, network, buffers, exploration, explore)
        return BoundPolicy(buffers, exploration, select, lambda: network.values)

    def get_default_budget(self, game_defaults: bool, compiled: bool) -> int:
        steps = 250_000 if self.spaces.players > 1 else 16_000 if self.network_spec.slots else 200_000
        return steps if compiled else min(steps, 80_000) if game_defaults else 30_000

    def get_num_envs(self, game_defaults: bool, expected_steps: int) -> int:
        max_envs = _get_defaults(game_defaults, self.spaces.players).num_envs
        return self.envs or max(1, min(max_envs, expected_steps // 200))

    def create_learner(self, batch: EnvBatch, game_defaults: bool, expected_steps: int, seed: int) -> Learner:
        learner_class = _StoredTargetLearner if self.stored_targets else _ReplayLearner
        return learner_class(self, batch, _get_defaults(game_defaults, batch.spaces.players), expected_steps, seed)


class _ReplayLearner(Learner):
    def __init__(self, agent: NeuralQ, batch: EnvBatch, defaults: _Defaults, expected_steps: int, seed: int) -> None:
        self.agent, self.defaults, spaces = agent, defaults, batch.spaces
        batch_size = agent.batch_size or defaults.batch_size
        max_replay_size = _MAX_DEFAULT_REPLAY_BYTES // (4 * spaces.observation.size + spaces.action.count + 16)
        replay_size = agent.replay_size or min(expected_steps + 1000, max_replay_size, defaults.replay_size)
        buffer = create_trajectory_buffer(batch.buffers, max(replay_size // len(batch), 2 * spaces.players + 2))
        method, momentum = (DESCENT, 0.0) if agent.optimiser == "sgd" else (ADAM, 0.9)
        self.exploration = create_exploration_state(len(batch), seed, agent.epsilon is None and spaces.players == 1)
        self.replay = kernels.Replay(
            gamma=float(agent.gamma),
            loss_scale=float(agent.alpha),
            n_step=agent.horizon or (1 if agent.expected else defaults.n_step),
            target_epsilon=agent.inference_epsilon if agent.expected else 0.0,
            target_rate=float(agent.target_rate or defaults.target_rate),
            weight_decay=float(defaults.weight_decay if agent.weight_decay is None else agent.weight_decay),
            updates_per_step=1 / (agent.update_every or batch_size / defaults.replay_ratio),
            warmup_steps=min(max(batch_size, 256), expected_steps // 10),
            learning_rate=np.zeros(1),
            step_count=np.zeros(1, np.int64),
            update_count=np.zeros(1, np.int64),
            buffer=buffer,
            is_greedy=np.zeros(len(buffer.actions), bool),
            optimizer=create_optimizer(agent.weights, method, momentum),
            target_weights=copy_aligned(agent.weights),
            reward_bounds=agent.reward_bounds,
            rows=np.zeros(batch_size, np.int64),
            discounts=np.zeros(batch_size),
            next_actions=np.zeros(batch_size, np.int64),
            targets=np.zeros(batch_size),
        )
        network = agent.create_network(spaces, max(batch_size, len(batch)))
        self.act = bind(kernels.select_actions, network, batch.buffers, self.exploration, True)
        self._bind_kernels(network, batch.buffers)

    def _bind_kernels(self, network: kernels.QNetwork, buffers: StepBuffers) -> None:
        self._store_step = bind(kernels.store_step, network, self.replay, buffers)
        self._update = bind(kernels.update_network, network, self.replay, self.exploration.rng_state)

    def learn(self) -> None:
        for _ in range(self._store_step()):
            self._update()

    def update_schedules(self, schedule: Schedule) -> None:
        agent, defaults = self.agent, self.defaults
        rate = agent.learning_rate or defaults.learning_rate
        self.replay.learning_rate[0] = rate * (1 - schedule.fraction) if agent.anneal else rate
        epsilon = schedule.interpolate(schedule.initial_epsilon, defaults.final_epsilon, defaults.exploration_fraction)
        if schedule.stalled:  # keep epsilon high until reward signals arrive
            epsilon = max(epsilon, get_reward_sparsity(self.exploration))
        self.exploration.epsilon[0] = epsilon if agent.epsilon is None else agent.epsilon

    def state_dict(self) -> dict[str, Array]:
        return {
            **super().state_dict(),
            **get_buffer_arrays(self.replay.buffer),
            **get_optimizer_arrays("optimizer", self.replay.optimizer),
            "learning_rate": self.replay.learning_rate,
            "step_count": self.replay.step_count,
            "update_count": self.replay.update_count,
            "is_greedy": self.replay.is_greedy,
            "target_weights": self.replay.target_weights,
        }

    def get_index_bounds(self) -> IndexBounds:
        return get_buffer_bounds(self.replay.buffer, 2**62) | {"step_count": (0, 2**50), "update_count": (0, 2**50)}

    def load_state_dict(self, state: dict[str, Array]) -> None:
        super().load_state_dict(state)
        replay = self.replay
        if int((replay.step_count[0] - replay.warmup_steps) * replay.updates_per_step) > replay.update_count[0] + 1:
            raise ValueError("update_count is too small for step_count")


class _StoredTargetLearner(_ReplayLearner):
    """Bootstraps from stored state values in place of a target network, as the 2017 paper does."""

    def _bind_kernels(self, network: kernels.QNetwork, buffers: StepBuffers) -> None:
        replay = self.replay = self.replay._replace(target_rate=1.0)
        values = self.stored_values = np.zeros(len(replay.is_greedy), np.float32)
        self._store_step = bind(store_step_and_values, network, replay, buffers, values)
        self._update = bind(update_from_stored_values, network, replay, self.exploration.rng_state, values)

    def state_dict(self) -> dict[str, Array]:
        return super().state_dict() | {"stored_values": self.stored_values}
