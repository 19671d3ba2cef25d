"""Proximal policy optimization."""

import math
import operator
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, bind, get_entry_point
from rachel.core.jit.threads import map_on_threads
from rachel.core.nn.optimizers import create_optimizer
from rachel.core.random import shuffle
from rachel.core.validation import validate_bool, validate_float, validate_optional_float, validate_optional_int
from rachel.rl.agents.inference import BoundPolicy
from rachel.rl.agents.networks import (
    NetworkAgent,
    copy_aligned,
    get_buffer_arrays,
    get_buffer_bounds,
    get_optimizer_arrays,
    validate_layers,
)
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels import ppo as kernels
from rachel.rl.kernels.action_selection import ExplorationState, create_exploration_state
from rachel.rl.kernels.deduplication import create_deduplicator
from rachel.rl.kernels.observation_encoding import update_normalizer
from rachel.rl.kernels.popart import SCALE
from rachel.rl.kernels.step_buffers import RUNNING_LENGTH, StepBuffers
from rachel.rl.kernels.trajectory_buffer import NO_ACTION, create_trajectory_buffer
from rachel.rl.training.interfaces import IndexBounds, Learner, Schedule, StateDict

_EQUILIBRIUM_LAYERS = 64, 64  # mixed strategies need many samples more than they need capacity
_GAMMA, _GAE_LAMBDA, _CONTINUOUS_GAE_LAMBDA = 0.99, 0.95, 0.98
_HORIZON_FRACTION, _MIN_HORIZON, _MAX_HORIZON = 0.4, 10, 320  # of the time limit; in steps
_LONG_HORIZON_GAMMA, _LONG_HORIZON_ROLLOUT_SIZE = 0.995, 4096
_INITIAL_LOG_STD = -0.5  # actions are scaled to [-1, 1]
_NO_GRADIENT = np.zeros(0, np.float32)


class Defaults(NamedTuple):
    """The values of the options that are left at None. Weights are in standard deviations of the advantage."""

    rollout_size: int
    batch_size: int
    epochs: int
    final_entropy: float
    extra_entropy: float = 0.0  # added at the start of each round, and annealed to 0
    deduplicate: bool = False  # pays in large minibatches


_EQUILIBRIUM_DEFAULTS = Defaults(8192, 1024, 1, final_entropy=0.02, deduplicate=True)
SHORT_RUN_STEPS = 1_000_000  # a shorter run takes more gradient steps per sample
_SHORT_RUN_DEFAULTS = _EQUILIBRIUM_DEFAULTS._replace(rollout_size=2048, batch_size=256, epochs=2)
_KL_WEIGHT = 0.2  # of the KL divergence from the reference policy
_MAX_REGULARIZED_TURNS = 3  # per player and episode. More turns share the weights of this many
_SCALE_DECAY_EXPONENT = 6
_INITIAL_BARRIER, _FINAL_BARRIER = 0.1, 0.005  # it decays geometrically in each round
# The reference policy averages about this fraction of the gradient steps so far, up to a maximum.
_REFERENCE_HORIZON_FRACTION, _MAX_REFERENCE_HORIZON = 0.1, 600


def _get_default_discounts(env_factory: EnvFactory) -> tuple[float, float]:
    """Return gamma and gae_lambda. For continuous actions, the horizon 1 / (1 - gamma) follows the time limit.

    A horizon beyond the limit depends on values that the critic can only extrapolate. One far below it hides the
    reward for ending the episode.
    """
    if not env_factory.spaces.action.continuous_dim:
        return _GAMMA, _GAE_LAMBDA
    time_limit = getattr(getattr(env_factory.env, "spec", None), "max_episode_steps", None)
    gamma = 1 - 1 / min(max(_HORIZON_FRACTION * time_limit, _MIN_HORIZON), _MAX_HORIZON) if time_limit else _GAMMA
    return gamma, _CONTINUOUS_GAE_LAMBDA


def _get_standard_defaults(spaces: Spaces, game_defaults: bool) -> Defaults:
    if spaces.action.continuous_dim:  # the noise must vanish, because the trained policy acts without it
        return Defaults(1024, 128, 10, final_entropy=0.0, extra_entropy=0.05)
    entropy = 0.05 if spaces.players > 1 else 0.01
    if not game_defaults:
        return Defaults(1024, 128, 10, entropy)
    # Each round starts with a high entropy weight, so that rare rewards are found before convergence.
    return Defaults(2048, 128, 3, entropy, extra_entropy=0.2 if spaces.players == 1 else 0.0)


class PPO(NetworkAgent):
    """A policy-gradient agent for masked discrete actions and for continuous ones.

    It collects `rollout_size` steps, and then trains on them for `epochs` in minibatches of `batch_size`. An option
    left at None depends on the env. docs/reference.md describes every option. With hidden information,
    self-play is regularized so that it approaches an equilibrium.
    """

    command_name = "ppo"
    has_stochastic_policy = True

    def __init__(
        self,
        *,
        gamma: float | None = None,
        hidden: tuple[int, ...] | int | None = None,
        activation: str = "tanh",
        slots: bool = True,
        learning_rate: float = 2e-3,
        gae_lambda: float | None = None,
        clip: float = 0.2,
        entropy: float | None = None,
        rollout_size: int | None = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        envs: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(_GAMMA if gamma is None else gamma, seed, envs)
        self.gamma = gamma  # type: ignore[assignment]
        self.hidden, self.activation = validate_layers(hidden, activation), activation
        validate_bool("slots", slots)
        validate_float("learning_rate", learning_rate, 0, exclusive_minimum=True)
        validate_optional_float("gae_lambda", gae_lambda, 0, 1)
        validate_float("clip", clip, 0, exclusive_minimum=True)
        validate_optional_float("entropy", entropy, 0)
        validate_optional_int("rollout_size", rollout_size, 2, 10**7)
        validate_optional_int("batch_size", batch_size, 2, 65_536)
        validate_optional_int("epochs", epochs, 1, 1000)
        self.slots, self.learning_rate, self.gae_lambda, self.clip = slots, learning_rate, gae_lambda, clip
        self.entropy, self.rollout_size, self.batch_size, self.epochs = entropy, rollout_size, batch_size, epochs

    def validate_env(self, env_factory: EnvFactory) -> None:
        """PPO accepts every supported action space."""

    def _attach_env(self, env: object) -> EnvFactory:
        """The first env sets a `gamma` or `gae_lambda` of None. They are then saved, as the critic depends on them."""
        env_factory = super()._attach_env(env)
        gamma, gae_lambda = _get_default_discounts(env_factory)
        if self.gamma is None and gamma > _LONG_HORIZON_GAMMA:  # a rollout must span several horizons
            self.rollout_size = self.rollout_size or _LONG_HORIZON_ROLLOUT_SIZE
        self.gamma, self.gae_lambda = self.gamma or gamma, gae_lambda if self.gae_lambda is None else self.gae_lambda
        return env_factory

    def get_output_count(self) -> int:
        return self.network_spec.slot_actions + self.network_spec.global_actions

    def _initialize_parameters(self, spaces: Spaces) -> None:
        is_default_size = self.hidden is None and self.hidden_information and not (self.slots and spaces.slots)
        self._create_network_spec(spaces, _EQUILIBRIUM_LAYERS if is_default_size else self.hidden, self.activation)
        rng, log_std = np.random.default_rng(self.seed), np.full(spaces.action.continuous_dim, _INITIAL_LOG_STD)
        self.weights = copy_aligned(np.r_[self.network_spec.create_weights(self.get_output_count(), rng), log_std])
        self.critic_weights = self.network_spec.create_weights(1, rng)

    def get_parameters(self) -> StateDict:
        return super().get_parameters() | {"critic_weights": self.critic_weights}

    def set_parameters(self, parameters: StateDict) -> None:
        super().set_parameters(parameters)
        spec, action_dim = self.network_spec, self.spaces.action.continuous_dim
        self.weights = spec.load_weights(parameters["weights"], self.get_output_count(), action_dim)
        self.critic_weights = spec.load_weights(parameters["critic_weights"], 1)

    def has_finite_weights(self) -> bool:
        return bool(np.isfinite(self.weights).all() and np.isfinite(self.critic_weights).all())

    def create_actor(self, spaces: Spaces, samples: int, deduplicate: bool = False) -> kernels.Actor:
        spec, probabilities = self.network_spec, np.zeros((samples, spaces.action.count), np.float32)
        workspace = spec.create_workspace(spaces, samples, spec.slot_actions, spec.global_actions)
        log_std = self.weights[self.weights.size - spaces.action.continuous_dim :]
        deduplicator = create_deduplicator(spaces.observation.size, samples if deduplicate else 0)
        return kernels.Actor(workspace, self.weights, log_std, probabilities, np.zeros(1, bool), deduplicator)

    def _bind_policy(
        self, spaces: Spaces, buffers: StepBuffers, exploration: ExplorationState, explore: bool, masked: bool
    ) -> BoundPolicy:
        actor = self.create_actor(spaces, len(buffers.actions), self.hidden_information)
        select = bind(kernels.select_actions, actor, buffers, exploration, explore)
        return BoundPolicy(buffers, exploration, select, lambda: actor.probabilities)

    def get_default_budget(self, game_defaults: bool, compiled: bool) -> int:
        if not compiled:
            return 100_000 if game_defaults else 50_000
        if self.hidden_information:
            return 1_000_000
        return 500_000 if self.spaces.players > 1 else 100_000 if self.network_spec.slots else 300_000

    def get_num_envs(self, game_defaults: bool, expected_steps: int) -> int:
        if self.hidden_information:  # large batches contain more duplicate observations
            return self.envs or min(max(expected_steps // 4000, 64), 512)
        return self.envs or (64 if game_defaults else 8)

    def create_learner(self, batch: EnvBatch, game_defaults: bool, expected_steps: int, seed: int) -> Learner:
        if self.hidden_information:
            return EquilibriumLearner(self, batch, expected_steps, seed)
        return RolloutLearner(self, batch, _get_standard_defaults(batch.spaces, game_defaults), seed)


class RolloutLearner(Learner):
    def __init__(self, agent: PPO, batch: EnvBatch, defaults: Defaults, seed: int) -> None:
        self.agent, self.batch, spaces = agent, batch, batch.spaces
        self.batch_size, self.epochs = agent.batch_size or defaults.batch_size, agent.epochs or defaults.epochs
        self.learning_rate, self.exploration = np.zeros(1), create_exploration_state(len(batch), seed)
        self.final_entropy = defaults.final_entropy if agent.entropy is None else agent.entropy
        self.extra_entropy = defaults.extra_entropy if agent.entropy is None else 0.0

        samples = max(self.batch_size, len(batch))
        actor = self.actor = agent.create_actor(spaces, samples, defaults.deduplicate)
        workspace = agent.network_spec.create_workspace(spaces, samples, 0, 1)
        critic = kernels.Critic(workspace, agent.critic_weights, agent.popart, deepcopy(actor.deduplicator))

        rollout_size = agent.rollout_size or defaults.rollout_size
        buffer = create_trajectory_buffer(batch.buffers, max(rollout_size // len(batch), 2 * spaces.players) + 2)
        row_count = len(buffer.actions)
        rollout = self.rollout = kernels.Rollout(
            gamma=float(agent.gamma),
            gae_lambda=float(agent.gae_lambda or 0),
            clip=float(agent.clip),
            entropy_weight=np.zeros(1),
            kl_weight=np.zeros(1),
            reference_weights=copy_aligned(agent.weights),
            barrier_weight=np.zeros(1),
            reference_probabilities=np.zeros_like(actor.probabilities),
            buffer=buffer,
            actor_optimizer=create_optimizer(agent.weights, epsilon=1e-6),
            critic_optimizer=create_optimizer(agent.critic_weights, epsilon=1e-6),
            log_probabilities=np.zeros(row_count, np.float32),
            values=np.zeros(row_count),
            advantages=np.zeros(row_count),
            rows=np.zeros(row_count, np.int64),
            targets=np.zeros(row_count),
            next_turns=np.zeros((spaces.players, 4)),
        )
        self.act = bind(kernels.select_actions, actor, batch.buffers, self.exploration, True)
        self._store_step = bind(kernels.store_step, actor, buffer, rollout.log_probabilities, batch.buffers)
        arguments = critic, buffer.observations, rollout.values
        run_critic = get_entry_point(kernels.run_critic, *arguments, rollout.rows, _NO_GRADIENT)
        self._run_critic = partial(run_critic, *arguments)
        layout = workspace.network.layout
        self._compute_advantages = bind(kernels.compute_advantages, rollout, agent.popart, layout, critic.weights)
        self._compute_actor_gradient = get_entry_point(
            kernels.compute_actor_gradient, actor, rollout, rollout.rows, 0.0
        )
        self._actor_arguments = rollout.actor_optimizer, actor.workspace.network.layout, agent.weights
        self._critic_arguments = rollout.critic_optimizer, layout, critic.weights
        self._apply_gradient = get_entry_point(kernels.apply_gradient, *self._actor_arguments, 0.0)

    def learn(self) -> None:
        if not self._store_step():
            return
        rollout, buffer, normalizer = self.rollout, self.rollout.buffer, self.actor.workspace.normalizer
        if rollout.actor_optimizer.steps[0] == 0 and self.agent.steps < len(buffer.actions):
            update_normalizer(normalizer)  # the initial policy ignores its inputs, so log_probabilities stay valid
        value_rows = self._get_value_rows()
        for start in range(0, len(value_rows), self.batch_size):
            self._run_critic(value_rows[start : start + self.batch_size], _NO_GRADIENT)
        self._update_networks(rollout.rows[: self._compute_advantages()])
        update_normalizer(normalizer)
        # Clear the buffer. Each env's head row, which has no action yet, becomes its first row.
        first_rows = np.arange(len(buffer.head_rows)) * buffer.capacity
        for column in buffer.observations, buffer.legal, buffer.player:
            column[first_rows] = column[buffer.head_rows]
        buffer.outcome[first_rows], buffer.write_counts[:], buffer.head_rows[:] = NO_ACTION, 0, first_rows
        self.batch.stagger_episodes(buffer.capacity - 2)

    def _get_value_rows(self) -> Array:
        """Return the buffer rows whose values the advantages need."""
        buffer = self.rollout.buffer
        return np.flatnonzero(np.arange(buffer.capacity) <= buffer.write_counts[:, None])

    def _update_networks(self, rows: Array) -> None:
        """Update the actor and the critic, on two threads if allowed. Neither reads what the other writes."""
        rollout, rng_state = self.rollout, self.exploration.rng_state
        rollout.values[rows] += rollout.advantages[rows]  # the critic's targets
        legal = rollout.buffer.legal
        # A forced move has no policy gradient.
        actor_rows = rows[np.count_nonzero(legal[rows], axis=1) > 1] if self.batch.has_masks else rows
        actor_batches = self._iterate_minibatches(actor_rows.copy(), rng_state.copy())
        critic_batches = self._iterate_minibatches(rows, rng_state)
        updates = partial(self._update_critic, critic_batches), partial(self._update_actor, actor_batches)
        map_on_threads(operator.call, updates)

    def _iterate_minibatches(self, rows: Array, rng_state: Array) -> Iterator[Array]:
        batch_count = max(math.ceil(len(rows) / self.batch_size), 1)
        for _ in range(self.epochs if len(rows) >= 2 * batch_count else 0):
            shuffle(rng_state, rows)
            for i in range(batch_count):
                yield rows[i * len(rows) // batch_count : (i + 1) * len(rows) // batch_count]

    def _update_actor(self, minibatches: Iterator[Array]) -> None:
        rate, value_scale = float(self.learning_rate[0]), float(self.agent.popart[SCALE])
        for rows in minibatches:
            # Clipping zeroes the gradient but not Adam's momentum, so the KL divergence is limited too.
            if self._compute_actor_gradient(self.actor, self.rollout, rows, value_scale) < self.rollout.clip / 4:
                self._apply_gradient(*self._actor_arguments, rate)

    def _update_critic(self, minibatches: Iterator[Array]) -> None:
        rate = float(self.learning_rate[0])
        for rows in minibatches:
            self._run_critic(rows, self.rollout.critic_optimizer.gradient)
            self._apply_gradient(*self._critic_arguments, rate)

    def update_schedules(self, schedule: Schedule) -> None:
        self.learning_rate[0] = self.agent.learning_rate * (1 - schedule.fraction)
        # Noise beyond the action bounds is clipped and so costs no return: the bonus alone would raise a high std.
        is_std_high = self.actor.log_std.sum() > _INITIAL_LOG_STD * self.actor.log_std.size
        extra_entropy = 0.0 if is_std_high else self.extra_entropy * schedule.interpolate(1, 0, 0.8)
        self.rollout.entropy_weight[0] = self.final_entropy + extra_entropy
        # Independent noise averages out over steps, and a control cost shrinks it. So after a stalled round, repeat
        # each action and keep the std high.
        self.actor.repeat_actions[0] = schedule.stalled and self.actor.log_std.size > 0 and schedule.fraction < 0.4
        if self.actor.repeat_actions[0]:
            np.maximum(self.actor.log_std, _INITIAL_LOG_STD, out=self.actor.log_std)

    def state_dict(self) -> dict[str, Array]:
        return {
            **super().state_dict(),
            **get_buffer_arrays(self.rollout.buffer),
            **get_optimizer_arrays("actor_optimizer", self.rollout.actor_optimizer),
            **get_optimizer_arrays("critic_optimizer", self.rollout.critic_optimizer),
            "learning_rate": self.learning_rate,
            "entropy_weight": self.rollout.entropy_weight,
            "repeat_actions": self.actor.repeat_actions,
            "log_probabilities": self.rollout.log_probabilities,
        }

    def get_index_bounds(self) -> IndexBounds:
        return get_buffer_bounds(self.rollout.buffer, self.rollout.buffer.capacity - 3)


class EquilibriumLearner(RolloutLearner):
    """Self-play that is regularized towards a reference policy, whose weights are a moving average of the policy's.

    Plain self-play cycles around a mixed equilibrium. As in magnetic mirror descent (Sokota and others 2023), a KL
    penalty damps the cycle, and keeps the fixed point because the reference follows the policy. A decaying log
    barrier keeps every legal action in play, so that the replies to it are still learned.
    """

    def __init__(self, agent: PPO, batch: EnvBatch, expected_steps: int, seed: int) -> None:
        defaults = _SHORT_RUN_DEFAULTS if expected_steps < SHORT_RUN_STEPS else _EQUILIBRIUM_DEFAULTS
        super().__init__(agent, batch, defaults, seed)

    def _update_networks(self, rows: Array) -> None:
        steps, reference = self.rollout.actor_optimizer.steps, self.rollout.reference_weights
        previous_steps = int(steps[0])
        super()._update_networks(rows)
        horizon = min(1 + _REFERENCE_HORIZON_FRACTION * previous_steps, _MAX_REFERENCE_HORIZON)
        # The reference slows with the learning rate: it damps the cycle only while it is slower than the policy.
        rate = float(self.learning_rate[0]) / self.agent.learning_rate / horizon
        reference -= math.expm1(-rate * (int(steps[0]) - previous_steps)) * (self.agent.weights - reference)

    def update_schedules(self, schedule: Schedule) -> None:
        super().update_schedules(schedule)
        # Each turn's regularization costs return, so the weights are limited per episode.
        turn_count = self.batch.statistics.totals[RUNNING_LENGTH] / self.agent.spaces.players
        scale, rollout = _MAX_REGULARIZED_TURNS / max(turn_count, _MAX_REGULARIZED_TURNS), self.rollout
        if self.agent.spaces.players > 2:  # an equilibrium then guarantees no return, so in long games they decay too
            scale **= 1 + _SCALE_DECAY_EXPONENT * schedule.fraction**2
        if self.agent.entropy is None:
            rollout.entropy_weight[0] *= scale
        rollout.kl_weight[0] = scale * _KL_WEIGHT
        rollout.barrier_weight[0] = scale * _INITIAL_BARRIER * (_FINAL_BARRIER / _INITIAL_BARRIER) ** schedule.fraction

    def state_dict(self) -> dict[str, Array]:
        return super().state_dict() | {
            "reference_weights": self.rollout.reference_weights,
            "kl_weight": self.rollout.kl_weight,
            "barrier_weight": self.rollout.barrier_weight,
        }
