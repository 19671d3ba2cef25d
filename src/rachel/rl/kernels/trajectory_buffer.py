"""The recent steps of each env, in order: the replay buffer of NeuralQ, and the rollout buffer of PPO."""

from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.jit.intrinsics import copy
from rachel.rl.kernels.step_buffers import RESTARTED, SKIPPED, TRUNCATED, StepBuffers

NO_ACTION = SKIPPED  # the outcome of a row with only an observation: a head row, or the last of a truncated episode


class TrajectoryBuffer(NamedTuple):
    """Env i has the ring of `capacity` rows from i · capacity on. A row's next observation is in the next row."""

    capacity: int
    write_counts: Array  # (num_envs,): rows written before the head row
    head_rows: Array  # (num_envs,): the row of the current observation
    observations: Array  # these have num_envs · capacity rows, shaped like those of StepBuffers
    legal: Array
    player: Array
    actions: Array
    continuous_actions: Array
    rewards: Array
    outcome: Array


def create_trajectory_buffer(buffers: StepBuffers, capacity: int) -> TrajectoryBuffer:
    num_envs = len(buffers.actions)

    def create_column(example: Array, dtype: type) -> Array:
        return np.zeros((num_envs * capacity, *example.shape[1:]), dtype)

    return TrajectoryBuffer(
        capacity=capacity,
        write_counts=np.zeros(num_envs, np.int64),
        head_rows=np.arange(num_envs) * capacity,
        observations=create_column(buffers.observations, np.float32),
        legal=create_column(buffers.legal, bool),
        player=create_column(buffers.player, np.int8),
        actions=create_column(buffers.actions, np.int32),
        continuous_actions=create_column(buffers.continuous_actions, np.float32),
        rewards=create_column(buffers.rewards, np.float32),
        outcome=np.full(num_envs * capacity, NO_ACTION, np.int8),
    )


@inline_kernel
def get_next_row(buffer: TrajectoryBuffer, env_index: int, row: int) -> int:
    return row + 1 if row + 1 < (env_index + 1) * buffer.capacity else env_index * buffer.capacity


@inline_kernel
def _advance_head(buffer: TrajectoryBuffer, env_index: int) -> None:
    buffer.head_rows[env_index] = get_next_row(buffer, env_index, buffer.head_rows[env_index])
    buffer.write_counts[env_index] += 1


@inline_kernel
def _write_head(buffer: TrajectoryBuffer, env_index: int, observations: Array, legal: Array, player: Array) -> None:
    row = buffer.head_rows[env_index]
    copy(observations[env_index], buffer.observations[row])
    copy(legal[env_index], buffer.legal[row])
    buffer.player[row], buffer.outcome[row] = player[env_index], NO_ACTION


@kernel
def append_step(buffer: TrajectoryBuffer, step: StepBuffers) -> int:
    """Append each env's last step, and return the number of transitions added."""
    count = 0
    for env_index in range(len(step.outcome)):
        outcome = step.outcome[env_index]
        if outcome < SKIPPED:
            row = buffer.head_rows[env_index]
            buffer.actions[row], buffer.outcome[row] = step.actions[env_index], outcome
            copy(step.continuous_actions[env_index], buffer.continuous_actions[row])
            copy(step.rewards[env_index], buffer.rewards[row])
            _advance_head(buffer, env_index)
            count += 1
        if outcome == TRUNCATED:
            _write_head(buffer, env_index, step.last_observations, step.last_legal, step.last_player)
        if outcome == TRUNCATED or outcome == RESTARTED:
            _advance_head(buffer, env_index)
        _write_head(buffer, env_index, step.observations, step.legal, step.player)
    return count
