"""The arrays through which a batch of envs and a policy exchange one step, and the episode statistics."""

import math
from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, kernel
from rachel.core.jit.intrinsics import cast_like

# Values of `StepBuffers.outcome`.
CONTINUES = 0
TERMINATED = 1
TRUNCATED = 2  # bootstrap from `last_observations`
SKIPPED = 3  # no action was taken: the env is inactive, or a vector env used the step for a reset
RESTARTED = 4  # no action was taken, and the env was reset in mid-episode


class StepBuffers(NamedTuple):
    """Envs reset automatically: after an episode's last step, `observations` is from the next episode."""

    observations: Array  # float32 (num_envs, observation_size)
    legal: Array  # bool (num_envs, actions)
    player: Array  # (num_envs,): the acting player
    active: Array  # (num_envs,): False once an env has played all its episodes
    actions: Array  # (num_envs,), written by the policy
    continuous_actions: Array  # float32 (num_envs, action_dim), written by the policy
    rewards: Array  # float64 (num_envs, players)
    outcome: Array  # (num_envs,)
    last_observations: Array  # the last_* arrays are written on truncation only
    last_legal: Array
    last_player: Array


def create_step_buffers(
    num_envs: int, observation_size: int, actions: int, action_dim: int, players: int
) -> StepBuffers:
    observations, legal = np.zeros((num_envs, observation_size), np.float32), np.ones((num_envs, actions), bool)
    return StepBuffers(
        observations=observations,
        legal=legal,
        player=np.zeros(num_envs, np.int64),
        active=np.ones(num_envs, bool),
        actions=np.zeros(num_envs, np.int64),
        continuous_actions=np.zeros((num_envs, action_dim), np.float32),
        rewards=np.zeros((num_envs, players)),
        outcome=np.full(num_envs, RESTARTED, np.int64),
        last_observations=observations.copy(),
        last_legal=legal.copy(),
        last_player=np.zeros(num_envs, np.int64),
    )


BAD_REWARD, BAD_OBSERVATION = -1, -2  # error codes of `update_episode_statistics`
# Indices into `EpisodeStatistics.totals`. Returns and rewards are those of player 0.
EPISODES, RETURNS, LENGTHS, REWARDS, RUNNING_RETURN, RUNNING_LENGTH = range(6)
_MOVING_AVERAGE_RATE = 0.01


class EpisodeStatistics(NamedTuple):
    returns: Array  # (num_envs, players), of the current episodes
    lengths: Array  # (num_envs,)
    totals: Array
    finished: Array  # (num_envs,): completed episodes
    # One row for each of the first episodes. Env i plays episodes i, i + num_envs, i + 2 · num_envs, ...
    logged_returns: Array
    logged_lengths: Array
    logged_outcomes: Array


def create_episode_statistics(buffers: StepBuffers, log_size: int = 0) -> EpisodeStatistics:
    num_envs, players = buffers.rewards.shape
    current = np.zeros((num_envs, players)), np.zeros(num_envs, np.int64)
    log = np.zeros((log_size, players)), np.zeros(log_size, np.int64), np.zeros(log_size, np.int64)
    return EpisodeStatistics(*current, np.zeros(6), np.zeros(num_envs, np.int64), *log)


@kernel
def are_observations_valid(observations: Array, categories: Array) -> bool:
    """Whether all values are finite, and categorical ones in range. `categories` is (observation_size,) or empty."""
    values, is_valid = observations.flat, True
    for i in range(observations.size):
        is_valid &= abs(values[i]) < cast_like(observations, math.inf)
    for column in range(categories.size):
        if categories[column] > 0:
            limit = cast_like(observations, categories[column])
            for row in range(len(observations)):
                value = observations[row, column]
                is_valid &= (value >= 0) & (value < limit) & (value == np.floor(value))
    return is_valid


@kernel
def _record_episode(statistics: EpisodeStatistics, env_index: int, outcome: int) -> None:
    returns, length, totals = statistics.returns[env_index], statistics.lengths[env_index], statistics.totals
    totals[EPISODES] += 1
    totals[RETURNS] += returns[0]
    totals[LENGTHS] += length
    weight = max(_MOVING_AVERAGE_RATE, 1 / totals[EPISODES])
    totals[RUNNING_RETURN] += weight * (returns[0] - totals[RUNNING_RETURN])
    totals[RUNNING_LENGTH] += weight * (length - totals[RUNNING_LENGTH])
    episode = statistics.finished[env_index] * len(statistics.lengths) + env_index
    statistics.finished[env_index] += 1
    if episode < len(statistics.logged_lengths):
        statistics.logged_lengths[episode], statistics.logged_outcomes[episode] = length, outcome
        for player in range(returns.size):
            statistics.logged_returns[episode, player] = returns[player]


@kernel
def update_episode_statistics(statistics: EpisodeStatistics, buffers: StepBuffers, categories: Array) -> int:
    """Validate and count the last step. Return the number of envs that took an action, or an error code."""
    step_count, first_player_rewards, any_truncated = 0, 0.0, False
    for env_index in range(len(buffers.outcome)):
        outcome = buffers.outcome[env_index]
        if outcome < SKIPPED:
            step_count += 1
            any_truncated |= outcome == TRUNCATED
            statistics.lengths[env_index] += 1
            first_player_rewards += buffers.rewards[env_index, 0]
            for player in range(buffers.rewards.shape[1]):
                if not abs(buffers.rewards[env_index, player]) < 1e30:
                    return BAD_REWARD
                statistics.returns[env_index, player] += buffers.rewards[env_index, player]
        if outcome != CONTINUES and outcome != SKIPPED:
            if outcome != RESTARTED:
                _record_episode(statistics, env_index, outcome)
            statistics.lengths[env_index] = 0
            for player in range(buffers.rewards.shape[1]):
                statistics.returns[env_index, player] = 0
    statistics.totals[REWARDS] += first_player_rewards
    if any_truncated and not are_observations_valid(buffers.last_observations, categories):
        return BAD_OBSERVATION
    return step_count if are_observations_valid(buffers.observations, categories) else BAD_OBSERVATION
