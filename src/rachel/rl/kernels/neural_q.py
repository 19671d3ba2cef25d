"""Deep Q-learning from replay: double (van Hasselt 2016), dueling (Wang 2016) and n-step."""

from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.jit.intrinsics import sigmoid
from rachel.core.nn.optimizers import Optimizer, apply_optimizer_step, clip_gradient
from rachel.core.random import sample_index
from rachel.rl.kernels.action_selection import (
    ExplorationState,
    compute_state_value,
    find_active_envs,
    find_greedy_action,
    select_epsilon_greedy,
)
from rachel.rl.kernels.observation_encoding import (
    Workspace,
    backpropagate,
    compute_outputs,
    encode_observations,
    update_moments,
    update_normalizer,
)
from rachel.rl.kernels.popart import OFFSET, SCALE, preserve_outputs, update_popart_statistics
from rachel.rl.kernels.step_buffers import TERMINATED, StepBuffers
from rachel.rl.kernels.trajectory_buffer import NO_ACTION, TrajectoryBuffer, append_step, get_next_row

_MAX_GRADIENT_NORM = 5.0
_POPART_RATE = 0.01


class QNetwork(NamedTuple):
    workspace: Workspace
    weights: Array
    popart: Array
    sigmoid_output: bool  # Q = sigmoid(output) with log loss, in place of the dueling head
    values: Array  # (samples, actions), written by `compute_q_values`


class Replay(NamedTuple):
    """The hyperparameters and state of learning from replay."""

    gamma: float
    loss_scale: float
    n_step: int
    target_epsilon: float  # ε of the Expected SARSA target; 0 gives Q-learning
    target_rate: float  # τ of the target network's Polyak update
    weight_decay: float
    updates_per_step: float
    warmup_steps: int
    learning_rate: Array  # (1,), as are the next two
    step_count: Array
    update_count: Array
    buffer: TrajectoryBuffer
    is_greedy: Array  # (buffer rows,): whether the action was greedy when it was taken
    optimizer: Optimizer
    target_weights: Array
    reward_bounds: Array  # (2, 2): [min, max] of the rewards of nonterminal steps, and of terminal steps
    rows: Array  # these are (batch_size,), scratch
    discounts: Array
    next_actions: Array
    targets: Array


@kernel
def compute_q_values(q: QNetwork, weights: Array, count: int) -> None:
    """Q = offset + scale · (V + A - mean(A)), for the `count` observations that were last encoded."""
    compute_outputs(q.workspace, weights, count)
    actions, scale, offset = q.values.shape[1], np.float32(q.popart[SCALE]), np.float32(q.popart[OFFSET])
    outputs, values, inverse_count = q.workspace.outputs, q.values, np.float32(1 / actions)
    if q.sigmoid_output:
        for sample in range(count):
            for action in range(actions):
                values[sample, action] = sigmoid(outputs[sample, action])
        return
    for sample in range(count):
        total = np.float32(0)
        for action in range(actions):
            total += outputs[sample, action]
        baseline = outputs[sample, actions] - total * inverse_count
        for action in range(actions):
            values[sample, action] = offset + scale * (baseline + outputs[sample, action])


@kernel
def select_actions(q: QNetwork, buffers: StepBuffers, exploration: ExplorationState, explore: bool) -> None:
    """Write each active env's action. Row i of `q.values` is then for the i-th active env."""
    count = find_active_envs(buffers, q.workspace.sample_indices)
    if count > 0:
        encode_observations(q.workspace, buffers.observations, count)
        compute_q_values(q, q.weights, count)
    for sample in range(count):
        env_index = q.workspace.sample_indices[sample]
        if explore:
            select_epsilon_greedy(exploration, buffers, env_index, q.values[sample])
        else:
            buffers.actions[env_index] = find_greedy_action(q.values[sample], buffers.legal[env_index])


@inline_kernel
def _compute_n_step_return(replay: Replay, env_index: int, start: int, skip_head: bool) -> tuple[int, float, float]:
    """Sum the acting player's discounted rewards from row `start`, for `n_step` turns or until a non-greedy action.

    Return the row to bootstrap from (-1 if there is none), the sum, and that row's discount.
    """
    buffer = replay.buffer
    player, row, total, discount, turns = buffer.player[start], start, 0.0, 1.0, 0
    result = -1, 0.0, 0.0
    while buffer.outcome[row] != NO_ACTION:
        total += discount * buffer.rewards[row, player]
        if buffer.outcome[row] == TERMINATED:
            return row, total, 0.0
        row = get_next_row(buffer, env_index, row)
        if buffer.player[row] == player and not (skip_head and row == buffer.head_rows[env_index]):
            discount, turns = discount * replay.gamma, turns + 1
            result = row, total, discount
            if turns == replay.n_step or not replay.is_greedy[row]:
                break
    return result


@kernel
def sample_batch(replay: Replay, next_rows: Array, rng_state: Array, skip_head: bool) -> int:
    """Write `rows`, `next_rows`, `discounts` and the reward part of `targets`. Return the sample count."""
    buffer, count = replay.buffer, 0
    for _ in range(4 * len(replay.rows)):
        env_index = sample_index(rng_state, len(buffer.write_counts))
        row = env_index * buffer.capacity + sample_index(
            rng_state, min(buffer.write_counts[env_index] + 1, buffer.capacity)
        )
        next_row, total, discount = _compute_n_step_return(replay, env_index, row, skip_head)
        replay.rows[count], next_rows[count], replay.targets[count], replay.discounts[count] = (
            row,
            next_row,
            total,
            discount,
        )
        count += next_row >= 0
        if count == len(replay.rows):
            break
    return count


@kernel
def get_value_bounds(replay: Replay) -> tuple[float, float]:
    """Return the range of returns that the observed rewards allow. Clipping to it prevents divergence."""
    steps, bounds = replay.buffer.rewards.shape[1] / max(1 - replay.gamma, 1e-6), replay.reward_bounds
    return steps * bounds[0, 0] + bounds[1, 0], steps * bounds[0, 1] + bounds[1, 1]


@kernel
def _add_bootstrap_values(q: QNetwork, replay: Replay, count: int) -> None:
    """targets += discounts · Q_target(s', argmax Q(s', ·))"""
    next_rows, legal = q.workspace.sample_indices, replay.buffer.legal
    encode_observations(q.workspace, replay.buffer.observations, count)
    compute_q_values(q, q.weights, count)
    for i in range(count):
        replay.next_actions[i] = find_greedy_action(q.values[i], legal[next_rows[i]])
    if replay.target_rate < 1:
        compute_q_values(q, replay.target_weights, count)
    low, high = get_value_bounds(replay)
    for i in range(count):
        value = compute_state_value(q.values[i], legal[next_rows[i]], replay.next_actions[i], replay.target_epsilon)
        replay.targets[i] += replay.discounts[i] * min(max(value, low), high)


@kernel
def _compute_gradient(q: QNetwork, replay: Replay, count: int) -> None:
    """Write the gradient of mean((Q(s, a) - target)² / 2) in normalized units, or of the log loss."""
    workspace, actions = q.workspace, q.values.shape[1]
    for i in range(count):
        workspace.sample_indices[i] = replay.rows[i]
    encode_observations(workspace, replay.buffer.observations, count)
    compute_q_values(q, q.weights, count)
    factor = replay.loss_scale / (q.popart[SCALE] * count)
    for i in range(count):
        action, gradients = replay.buffer.actions[replay.rows[i]], workspace.output_gradients[i]
        td_gradient = np.float32(factor * (q.values[i, action] - replay.targets[i]))
        value_gradient = np.float32(0) if q.sigmoid_output else td_gradient
        mean_gradient = -value_gradient / np.float32(actions)
        for other in range(actions):
            gradients[other] = mean_gradient
        gradients[action] += td_gradient
        gradients[actions] = value_gradient
    backpropagate(workspace, q.weights, replay.optimizer.gradient, count)


@kernel
def fit_targets(q: QNetwork, replay: Replay, count: int) -> None:
    """Take one gradient step towards `targets[:count]`, and update the target network."""
    weights, target_weights, layout = q.weights, replay.target_weights, q.workspace.network.layout
    if not q.sigmoid_output:
        correction = update_popart_statistics(q.popart, replay.targets[:count], _POPART_RATE)
        preserve_outputs(layout, weights, correction)
        preserve_outputs(layout, target_weights, correction)
    _compute_gradient(q, replay, count)
    clip_gradient(replay.optimizer.gradient, _MAX_GRADIENT_NORM)
    apply_optimizer_step(replay.optimizer, layout, weights, replay.learning_rate[0], replay.weight_decay)
    rate = np.float32(replay.target_rate)
    for i in range(weights.size if rate < 1 else 0):
        target_weights[i] += rate * (weights[i] - target_weights[i])


@kernel
def update_network(q: QNetwork, replay: Replay, rng_state: Array) -> None:
    count = sample_batch(replay, q.workspace.sample_indices, rng_state, False)
    if count > 0:
        _add_bootstrap_values(q, replay, count)
        fit_targets(q, replay, count)


@kernel
def store_step(q: QNetwork, replay: Replay, buffers: StepBuffers) -> int:
    """Store the step that followed `select_actions`, and return the number of updates that are now due."""
    buffer, bounds, updates = replay.buffer, replay.reward_bounds, replay.update_count[0]
    for env_index in range(len(buffers.actions)):
        values, row = q.values[env_index], buffer.head_rows[env_index]
        greedy_action = find_greedy_action(values, buffer.legal[row])
        replay.is_greedy[row] = values[buffers.actions[env_index]] == values[greedy_action]
        terminal = int(buffers.outcome[env_index] == TERMINATED)
        for player in range(buffers.rewards.shape[1]):
            bounds[terminal, 0] = min(bounds[terminal, 0], buffers.rewards[env_index, player])
            bounds[terminal, 1] = max(bounds[terminal, 1], buffers.rewards[env_index, player])
    steps = replay.step_count[0] + append_step(buffer, buffers)
    for env_index in range(0, len(buffers.actions), 1 if steps < 4096 else 32):
        update_moments(q.workspace, buffers.observations[env_index])
    due = max(int((steps - replay.warmup_steps) * replay.updates_per_step) - updates, 0)
    if due > 0 and (updates < 64 or (updates + due) // 16 > updates // 16):
        update_normalizer(q.workspace.normalizer)
    replay.step_count[0], replay.update_count[0] = steps, updates + due
    return due
