"""Greedy, random and epsilon-greedy selection among legal actions. `values` and `legal` have shape (actions,)."""

import math
from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.jit.intrinsics import compute_masked_max
from rachel.core.random import create_rng_state, sample_index, uniform
from rachel.rl.kernels.step_buffers import CONTINUES, TERMINATED, StepBuffers

_MIN_VECTORIZED_ACTIONS = 32  # from this count on, two vectorized passes are faster than one scalar pass
_REWARD_SIGNALS = 100
_MAX_REPEAT = 100
_MEAN_REPEAT = sum(1 / n for n in range(1, _MAX_REPEAT + 1))


class ExplorationState(NamedTuple):
    """State of epsilon-greedy exploration. While rewards are sparse, each random action is repeated for a
    heavy-tailed number of steps (εz-greedy; Dabney, Ostrovski and Barreto 2021)."""

    epsilon: Array  # (1,)
    remaining_reward_signals: Array  # (1,): terminations or changes of reward until action repeats stop
    last_reward: Array  # (1,)
    rng_state: Array
    repeat_counts: Array  # (num_envs,): remaining repeats of the last action


def create_exploration_state(num_envs: int, seed: int, repeat_actions: bool = False) -> ExplorationState:
    signals = np.array([_REWARD_SIGNALS if repeat_actions else 0], np.float64)
    return ExplorationState(np.zeros(1), signals, np.zeros(1), create_rng_state(seed), np.zeros(num_envs, np.int64))


def get_reward_sparsity(state: ExplorationState) -> float:
    """Return (remaining_reward_signals / 100) ** 4, in [0, 1]."""
    return float(state.remaining_reward_signals[0] / _REWARD_SIGNALS) ** 4


@kernel
def _find_greedy_action_vectorized(values: Array, legal: Array) -> int:
    max_value, first = compute_masked_max(values, legal), values.size
    for action in range(values.size):
        first = min(first, action if legal[action] & (not values[action] < max_value) else values.size)
    return first % values.size


@inline_kernel
def find_greedy_action(values: Array, legal: Array) -> int:
    """Return the first legal action with the maximum value, or 0 if none is legal."""
    if values.size >= _MIN_VECTORIZED_ACTIONS:
        return _find_greedy_action_vectorized(values, legal)
    best, max_value = 0, -math.inf
    for action in range(values.size):
        is_better = legal[action] & (values[action] > max_value)
        best, max_value = (action, values[action]) if is_better else (best, max_value)
    return best


@inline_kernel
def compute_state_value(values: Array, legal: Array, greedy_action: int, epsilon: float) -> float:
    """V = (1 - ε) · values[greedy_action] + ε · mean(values[legal])"""
    if epsilon == 0:
        return values[greedy_action]
    total, count = 0.0, 0
    for action in range(values.size):
        if legal[action]:
            total, count = total + values[action], count + 1
    return (1 - epsilon) * values[greedy_action] + epsilon * total / max(count, 1)


@inline_kernel
def _sample_action(values: Array, legal: Array, min_value: float, rng_state: Array) -> int:
    """Sample uniformly from the legal actions whose value is at least `min_value`."""
    count, selected = 0, 0
    for action in range(legal.size):
        is_candidate = legal[action] & (not values[action] < min_value)
        count, selected = count + is_candidate, action if is_candidate else selected
    if count > 1:
        sampled_rank, rank = sample_index(rng_state, count), 0
        for action in range(legal.size):
            is_candidate = legal[action] & (not values[action] < min_value)
            selected, rank = action if is_candidate & (rank == sampled_rank) else selected, rank + is_candidate
    return selected


@inline_kernel
def start_action_repeat(state: ExplorationState, env_index: int) -> None:
    state.repeat_counts[env_index] = min(int(1 / (1 - uniform(state.rng_state))), _MAX_REPEAT) - 1


@inline_kernel
def advance_action_repeat(state: ExplorationState, buffers: StepBuffers, env_index: int) -> bool:
    """Decrement the env's repeat count, and return whether it repeats its last action."""
    state.repeat_counts[env_index] -= 1
    return state.repeat_counts[env_index] >= 0 and buffers.outcome[env_index] == CONTINUES


@inline_kernel
def select_epsilon_greedy(state: ExplorationState, buffers: StepBuffers, env_index: int, values: Array) -> None:
    """Write one env's action. Ties are broken at random."""
    legal, epsilon, signals = buffers.legal[env_index], state.epsilon[0], state.remaining_reward_signals
    if signals[0] > 0:
        signals[0] -= buffers.outcome[env_index] == TERMINATED or buffers.rewards[env_index, 0] != state.last_reward[0]
        state.last_reward[0] = buffers.rewards[env_index, 0]
        if legal[buffers.actions[env_index]] and advance_action_repeat(state, buffers, env_index):
            return
        state.repeat_counts[env_index] = 0
        epsilon /= epsilon + (1 - epsilon) * _MEAN_REPEAT  # so that repeats make up `epsilon` of all steps
    min_value = -math.inf
    if uniform(state.rng_state) >= epsilon:
        min_value = values[find_greedy_action(values, legal)]
    elif signals[0] > 0:
        start_action_repeat(state, env_index)
    buffers.actions[env_index] = _sample_action(values, legal, min_value, state.rng_state)


@kernel
def select_random_actions(buffers: StepBuffers, rng_state: Array) -> None:
    for env_index in range(len(buffers.actions)):
        if buffers.active[env_index]:
            legal = buffers.legal[env_index]
            buffers.actions[env_index] = _sample_action(legal, legal, 0.0, rng_state)
            for i in range(buffers.continuous_actions.shape[1]):
                buffers.continuous_actions[env_index, i] = 2 * uniform(rng_state) - 1


@kernel
def find_active_envs(buffers: StepBuffers, env_indices: Array) -> int:
    """Write the indices of the active envs into `env_indices`, and return their count."""
    count = 0
    for env_index in range(len(buffers.active)):
        env_indices[count] = env_index
        count += buffers.active[env_index]
    return count
