"""`NeuralQ(stored_targets=True)`, from the 2017 paper: bootstrap from the value that a state had when it was visited.

`stored_values` has one element for each row of the replay buffer.
"""

import numpy as np

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.rl.kernels.action_selection import compute_state_value, find_greedy_action
from rachel.rl.kernels.neural_q import (
    QNetwork,
    Replay,
    compute_q_values,
    fit_targets,
    get_value_bounds,
    sample_batch,
    store_step,
)
from rachel.rl.kernels.observation_encoding import encode_observations
from rachel.rl.kernels.step_buffers import RESTARTED, TRUNCATED, StepBuffers


@inline_kernel
def _store_value(replay: Replay, stored_values: Array, row: int, values: Array) -> None:
    legal = replay.buffer.legal[row]
    stored_values[row] = compute_state_value(values, legal, find_greedy_action(values, legal), replay.target_epsilon)


@kernel
def store_step_and_values(q: QNetwork, replay: Replay, buffers: StepBuffers, stored_values: Array) -> int:
    """`store_step`, with each state's value. A truncated episode's last state needs its own forward pass."""
    buffer, last_rows, count = replay.buffer, q.workspace.sample_indices, 0
    for env_index in range(len(buffers.outcome)):
        _store_value(replay, stored_values, buffer.head_rows[env_index], q.values[env_index])
    due = store_step(q, replay, buffers)
    for env_index in range(len(buffers.outcome)):
        if buffers.outcome[env_index] == TRUNCATED or buffers.outcome[env_index] == RESTARTED:
            last_rows[count] = env_index * buffer.capacity + (buffer.write_counts[env_index] - 1) % buffer.capacity
            count += 1
    if count > 0:
        encode_observations(q.workspace, buffer.observations, count)
        compute_q_values(q, q.weights, count)
    for i in range(count):
        _store_value(replay, stored_values, last_rows[i], q.values[i])
    return due


@kernel
def update_from_stored_values(q: QNetwork, replay: Replay, rng_state: Array, stored_values: Array) -> None:
    """Take one gradient step with target = rewards + discount · stored_values[s']. Head rows have no value yet."""
    next_rows = q.workspace.sample_indices
    count = sample_batch(replay, next_rows, rng_state, True)
    low, high = get_value_bounds(replay)
    for i in range(count):
        replay.targets[i] += replay.discounts[i] * min(max(np.float64(stored_values[next_rows[i]]), low), high)
    if count > 0:
        fit_targets(q, replay, count)
