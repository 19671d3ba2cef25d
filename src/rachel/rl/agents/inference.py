"""The inference half of an agent: from observations to actions and their probabilities."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rachel.core.jit import Array
from rachel.core.jit.blas import limit_blas_threads
from rachel.core.jit.threads import map_on_threads
from rachel.core.random import derive_seed
from rachel.errors import RachelError
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.policies import encode_players
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels.action_selection import ExplorationState, create_exploration_state
from rachel.rl.kernels.step_buffers import StepBuffers, are_observations_valid
from rachel.rl.training.manual import ManualTrainer

DEFAULT_EPSILON = 0.05
_MAX_INFERENCE_ROWS = 256  # a larger batch is split into chunks that fit the CPU cache
_MIN_THREADED_ROWS = 2048
_MAX_UNLIMITED_ROWS = 32  # for fewer rows, setting the BLAS thread limit takes longer than the products
_THREADED_CHUNK_ROWS = 1024  # amortizes the handover of the GIL


class BoundPolicy(NamedTuple):
    """An agent's parameters, bound to step buffers."""

    buffers: StepBuffers
    exploration: ExplorationState
    select_actions: Callable[[], None]
    get_scores: Callable[[], Array]  # (num_envs, actions): Q-values or probabilities from the last selection


type _ResultGetter = Callable[[BoundPolicy], Sequence[Array]]


class BasePolicy(ABC):
    """Implements `Policy` and `MixedPolicy` on top of a subclass's `_bind_policy`."""

    # If True, `get_scores` gives probabilities, and a policy bound with `explore` samples from them.
    has_stochastic_policy = False
    epsilon: float | None = None
    _default_player: int | Array = 0  # what a bound policy receives if the caller names no player

    def __init__(self, seed: int) -> None:
        self.seed, self.steps = seed, 0
        # Whether it learns a mixed strategy for a game of several players, and so samples its actions by default.
        self.hidden_information = False
        self._sampling_rng = np.random.default_rng(seed)
        self._spaces: Spaces | None = None
        self._manual_trainer: ManualTrainer | None = None
        self._clear_policy_cache()

    @property
    def spaces(self) -> Spaces:
        if self._spaces is None:
            raise RachelError("This agent has no env yet. Call learn(env) or prepare(env) first.")
        return self._spaces

    @property
    def inference_epsilon(self) -> float:
        """The probability of a random action under `explore=True`, for value-based agents."""
        return DEFAULT_EPSILON if self.epsilon is None else float(self.epsilon)

    def act(self, obs: object, mask: object = None, explore: bool = False, player: ArrayLike | None = None) -> Any:
        """Return the action for one observation, or an array of actions for a batch. `mask` marks the legal ones.

        With hidden information it is drawn from `get_action_probabilities`.
        """
        spaces, (actions, continuous_actions), is_batch = self._run_policy(obs, mask, explore, _get_actions, player)
        decoded = spaces.action.decode(actions, continuous_actions)
        if is_batch:
            return decoded
        return int(decoded[0]) if decoded.ndim == 1 and decoded.dtype == np.int64 else decoded[0]

    def get_action_probabilities(self, obs: object, mask: object = None, player: ArrayLike | None = None) -> Array:
        """Return each action's probability, for one observation or for each of a batch.

        `player` counts from 0, and is needed only where two seats can have the same observation.
        """
        _, (probabilities,), is_batch = self._run_policy(obs, mask, False, self._get_probabilities, player)
        return probabilities if is_batch else probabilities[0]

    def compute_probabilities(self, rows: Array, legal: Array, players: Array) -> Array:
        """Implement `MixedPolicy`: `get_action_probabilities` for a batch of encoded observations."""
        return self._run_batch(self.spaces, rows, legal, players, False, self._get_probabilities)[0]

    def _get_probabilities(self, policy: BoundPolicy) -> tuple[Array]:
        if not self.spaces.action.count:
            raise RachelError(f"Action probabilities need discrete actions, not {self.spaces.action.space}.")
        if not self.has_stochastic_policy:
            return (1.0 * (policy.buffers.actions[:, None] == np.arange(policy.buffers.legal.shape[1])),)
        scores = policy.get_scores().astype(np.float64)
        return (scores / np.maximum(scores.sum(axis=1, keepdims=True), np.finfo(float).tiny),)

    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        """Implement `Policy`: return a function that writes the actions of the active envs into `buffers`."""
        self.validate_spaces(batch.spaces)
        exploration = create_exploration_state(len(buffers.actions), seed)
        exploration.epsilon[0] = self.inference_epsilon
        explore = explore or self.hidden_information
        return self._bind_policy(batch.spaces, buffers, exploration, explore, True).select_actions

    def validate_spaces(self, spaces: Spaces) -> None:
        if not self.supports(spaces):
            raise RachelError(f"This agent was trained on {self.spaces}, but the env has {spaces}.")

    def _run_policy(
        self, obs: object, mask: object, explore: bool, get_results: _ResultGetter, player: ArrayLike | None = None
    ) -> tuple[Spaces, Sequence[Array], bool]:
        """Return the spaces of `obs`, the arrays from `get_results`, and whether `obs` is a batch."""
        spaces = self._infer_spaces(obs)
        rows, is_batch = spaces.observation.encode(obs)
        if not are_observations_valid(rows, spaces.observation.checked_categories):
            raise RachelError(f"The observation is NaN, infinite or not in {spaces.observation.space}.")
        mask = spaces.extract_mask(obs) if mask is None else mask
        legal = None if mask is None or not spaces.action.count else spaces.action.legal(mask, len(rows))
        if legal is not None and not legal.any(axis=1).all():
            raise RachelError("The mask allows no action.")
        players = self._default_player if player is None else encode_players(player, spaces.players, len(rows))
        if is_batch:
            players = np.broadcast_to(players, len(rows))
            return spaces, self._run_batch(spaces, rows, legal, players, explore, get_results), True
        policy = self._get_cached_policy(spaces, 1, explore, legal is not None)
        policy.buffers.observations[:] = rows
        if spaces.players > 1:
            policy.buffers.player[:] = players
        if legal is not None:
            policy.buffers.legal[:] = legal
        policy.select_actions()
        return spaces, get_results(policy), False

    def _run_batch(
        self,
        spaces: Spaces,
        rows: Array,
        legal: Array | None,
        players: Array,
        explore: bool,
        get_results: _ResultGetter,
    ) -> Sequence[Array]:
        # A sampling policy has one random stream, so its chunks run in order.
        uses_threads = len(rows) >= _MIN_THREADED_ROWS and not (explore or self.hidden_information)
        max_rows = _THREADED_CHUNK_ROWS if uses_threads else _MAX_INFERENCE_ROWS
        chunk_size = max(1, min(max_rows, 2**18 // max(spaces.observation.size, spaces.action.count)))

        def run_chunk(start: int) -> list[Array]:
            policy = self._get_cached_policy(spaces, chunk_size, explore, legal is not None)
            count = min(chunk_size, len(rows) - start)
            policy.buffers.observations[:count] = rows[start : start + count]
            policy.buffers.player[:count] = players[start : start + count]
            if legal is not None:
                policy.buffers.legal[:count] = legal[start : start + count]
            policy.buffers.active[:count], policy.buffers.active[count:] = True, False
            policy.select_actions()
            return [result[:count].copy() for result in get_results(policy)]

        starts = range(0, max(len(rows), 1), chunk_size)
        with limit_blas_threads() if len(rows) > _MAX_UNLIMITED_ROWS else nullcontext():
            chunks = map_on_threads(run_chunk, starts) if uses_threads else [*map(run_chunk, starts)]
        return [np.concatenate(results) for results in zip(*chunks, strict=True)]

    def _get_cached_policy(self, spaces: Spaces, num_envs: int, explore: bool, masked: bool) -> BoundPolicy:
        cache, explore = vars(self._policy_cache), explore or self.hidden_information
        key: Any = spaces.observation.size, num_envs, explore, masked
        if key not in cache:
            # Only sampling policies count, because which greedy ones a thread has bound depends on timing.
            sampler_count = sum(1 for cached_key in cache if cached_key[2])
            stream = int(self._sampling_rng.integers(2**63)) if self.hidden_information else sampler_count
            exploration = create_exploration_state(num_envs, derive_seed(self.seed, self.steps, stream))
            cache[key] = self._bind_policy(spaces, spaces.create_step_buffers(num_envs), exploration, explore, masked)
        if explore:  # in a manual loop, epsilon follows the learner's schedule
            manual = self._manual_trainer
            cache[key].exploration.epsilon[0] = (
                manual.learner.exploration.epsilon[0] if manual else self.inference_epsilon
            )
        return cache[key]

    def _clear_policy_cache(self) -> None:
        """Call this after replacing the parameter arrays. Each thread has its own cache of bound policies."""
        self._policy_cache = threading.local()

    def supports(self, spaces: Spaces) -> bool:
        """Whether the current parameters can act in `spaces`."""
        return self.spaces.is_compatible(spaces)

    def _infer_spaces(self, observation: object) -> Spaces:
        return self.spaces

    @abstractmethod
    def _bind_policy(
        self, spaces: Spaces, buffers: StepBuffers, exploration: ExplorationState, explore: bool, masked: bool
    ) -> BoundPolicy:
        """`masked` is False if the caller writes no masks into `buffers`."""


def _get_actions(policy: BoundPolicy) -> tuple[Array, Array]:
    return policy.buffers.actions, policy.buffers.continuous_actions
