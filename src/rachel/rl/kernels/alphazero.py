"""AlphaZero's network: leaf evaluation, action selection, the replay buffer and the gradient step.

The outputs are a logit for each action, and then a value for each player, starting with the acting one. The loss is
the cross-entropy with the search's policy, plus the value loss: squared error, or log loss if values are bounded.
"""

import math
from typing import NamedTuple

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.jit.intrinsics import cast_like, copy, exp, tanh
from rachel.core.nn.optimizers import Optimizer, apply_optimizer_step, clip_gradient
from rachel.core.random import sample_index, uniform
from rachel.rl.kernels.action_selection import find_active_envs, find_greedy_action
from rachel.rl.kernels.mcts import SearchResults
from rachel.rl.kernels.mcts_tree import LEAF_COUNT, NONE, Wave
from rachel.rl.kernels.observation_encoding import (
    Workspace,
    backpropagate,
    compute_outputs,
    encode_observations,
    update_moments,
    update_normalizer,
)
from rachel.rl.kernels.step_buffers import CONTINUES, TERMINATED, StepBuffers

VALUE_SCALE, IS_BOUNDED = range(2)  # indices into `value_head`: value = scale · (tanh(output) or output)
_MIN_TRACE = 0.01
_MAX_GRADIENT_NORM = 5.0
_MAX_BOUNDED_VALUE = 0.999  # below a proven win


class Model(NamedTuple):
    workspace: Workspace
    weights: Array
    value_head: Array


class Replay(NamedTuple):
    """A ring buffer. Step t of env i is row (t · num_envs + i) % rows."""

    gamma: float
    centers_rewards: bool
    mirror_columns: Array  # see `find_mirror_columns`
    step_count: Array  # (1,) batch steps stored
    action_values: Array  # (num_envs, players): the search's Q-values of each env's last action
    is_expectation: Array  # (num_envs,): see `SearchResults`
    observations: Array
    legal: Array
    players: Array
    policies: Array  # (rows, actions)
    targets: Array  # (rows, players)
    traces: Array  # (rows,): λ, or 0 if the row's action was random or ended the episode


class Minibatch(NamedTuple):
    observations: Array
    legal: Array
    policies: Array
    targets: Array  # (samples, players), starting with the acting player


@inline_kernel
def _compute_softmax(logits: Array, legal: Array, probabilities: Array) -> None:
    max_logit, total = logits[find_greedy_action(logits[: legal.size], legal)], 0.0
    for action in range(legal.size):
        probabilities[action] = exp(logits[action] - max_logit) if legal[action] else 0
        total += probabilities[action]
    for action in range(legal.size):
        probabilities[action] /= total


@kernel
def fit_normalizer(workspace: Workspace, observations: Array) -> None:
    for row in range(len(observations)):
        update_moments(workspace, observations[row])
    update_normalizer(workspace.normalizer)


@kernel
def evaluate_leaves(model: Model, wave: Wave) -> None:
    """Write the logits and values of the leaves that have no winning action."""
    workspace, count, (_, action_count), (_, player_count) = model.workspace, 0, wave.legal.shape, wave.values.shape
    for leaf in range(wave.counts[LEAF_COUNT]):
        workspace.sample_indices[count] = leaf
        count += wave.winning_actions[leaf] == NONE
    if count:
        encode_observations(workspace, wave.observations, count)
        compute_outputs(workspace, model.weights, count)
    for sample in range(count):
        leaf, outputs = workspace.sample_indices[sample], workspace.outputs[sample]
        copy(outputs[:action_count], wave.logits[leaf])
        for offset in range(player_count):
            value = outputs[action_count + offset]
            value = _MAX_BOUNDED_VALUE * tanh(value) if model.value_head[IS_BOUNDED] else value
            wave.values[leaf, (wave.players[leaf] + offset) % player_count] = model.value_head[VALUE_SCALE] * value


@kernel
def select_actions(model: Model, buffers: StepBuffers, probabilities: Array, rng_state: Array, explore: bool) -> None:
    """Write each active env's `probabilities`, and its most probable action, or with `explore` a sampled one."""
    workspace = model.workspace
    count = find_active_envs(buffers, workspace.sample_indices)
    if count:
        encode_observations(workspace, buffers.observations, count)
        compute_outputs(workspace, model.weights, count)
    for sample in range(count):
        env_index = workspace.sample_indices[sample]
        legal, policy = buffers.legal[env_index], probabilities[env_index]
        _compute_softmax(workspace.outputs[sample], legal, policy)
        buffers.actions[env_index] = find_greedy_action(workspace.outputs[sample, : legal.size], legal)
        remainder = uniform(rng_state) if explore else -1.0
        for action in range(legal.size):
            if 0 <= remainder < policy[action]:
                buffers.actions[env_index] = action
            remainder -= policy[action]


@kernel
def store_step(replay: Replay, buffers: StepBuffers, results: SearchResults, traces: Array) -> None:
    """Add each env's searched state, and update the value targets of its earlier states.

    target(t) = V(t) + λ · (r + γ · target(t + 1) - Q(t)), where V and Q are the search's values of the state and of
    the action taken. Subtracting Q rather than V removes the effect of exploration. Where Q is the mean of the
    network's estimates over a move's outcomes, the actual outcome's estimate replaces it, which removes the luck.
    """
    (num_envs, player_count), row_count, step = buffers.rewards.shape, len(replay.traces), replay.step_count[0]
    for env_index in range(num_envs):
        row, outcome = (step * num_envs + env_index) % row_count, buffers.outcome[env_index]
        previous, mean_reward = (row - num_envs) % row_count, 0.0
        for player in range(player_count if replay.centers_rewards else 0):
            mean_reward += buffers.rewards[env_index, player] / player_count
        for player in range(player_count if outcome in (CONTINUES, TERMINATED) else 0):
            error = buffers.rewards[env_index, player] - mean_reward - replay.action_values[env_index, player]
            error += replay.gamma * results.values[env_index, player] if outcome == CONTINUES else 0.0
            if replay.is_expectation[env_index]:
                correction = results.values[env_index, player] - results.estimates[env_index, player]
                error = replay.gamma * correction if outcome == CONTINUES else 0.0
            earlier, weight = previous, replay.traces[previous] * 1.0
            while weight > _MIN_TRACE and earlier != row:
                replay.targets[earlier, player] += weight * error
                earlier = (earlier - num_envs) % row_count
                weight *= replay.gamma * replay.traces[earlier]
        if outcome != CONTINUES:
            replay.traces[previous] = 0
        copy(buffers.observations[env_index], replay.observations[row])
        copy(buffers.legal[env_index], replay.legal[row])
        copy(results.policies[env_index], replay.policies[row])
        copy(results.values[env_index], replay.targets[row])
        copy(results.action_values[env_index], replay.action_values[env_index])
        replay.is_expectation[env_index] = results.is_expectation[env_index]
        replay.players[row], replay.traces[row] = buffers.player[env_index], traces[env_index]
    replay.step_count[0] += 1


@kernel
def sample_minibatch(replay: Replay, minibatch: Minibatch, rng_state: Array, start: int, end: int) -> None:
    """Sample from the stored positions `start` to `end`. In a symmetric game, half of the samples are mirrored."""
    (_, action_count), (_, player_count) = replay.legal.shape, replay.targets.shape
    for sample in range(len(minibatch.targets)):
        row = (start + sample_index(rng_state, end - start)) % len(replay.traces)
        is_mirrored = replay.mirror_columns.size > 0 and uniform(rng_state) < 0.5
        source, observation = replay.observations[row], minibatch.observations[sample]
        copy(source, observation)
        for column in range(source.size if is_mirrored else 0):
            observation[column] = source[replay.mirror_columns[column]]
        for action in range(action_count):
            source_action = action_count - 1 - action if is_mirrored else action
            minibatch.legal[sample, action] = replay.legal[row, source_action]
            minibatch.policies[sample, action] = replay.policies[row, source_action]
        for offset in range(player_count):
            minibatch.targets[sample, offset] = replay.targets[row, (replay.players[row] + offset) % player_count]


@kernel
def compute_gradient(model: Model, minibatch: Minibatch, gradient: Array) -> None:
    """Write the gradient of the minibatch's mean loss."""
    workspace, (count, action_count), (_, player_count) = (
        model.workspace,
        minibatch.legal.shape,
        minibatch.targets.shape,
    )
    for sample in range(count):
        workspace.sample_indices[sample] = sample
    encode_observations(workspace, minibatch.observations, count)
    compute_outputs(workspace, model.weights, count)
    for sample in range(count):
        outputs, gradients = workspace.outputs[sample], workspace.output_gradients[sample]
        _compute_softmax(outputs, minibatch.legal[sample], gradients)
        for action in range(action_count):
            error = gradients[action] - minibatch.policies[sample, action]
            gradients[action] = error / count if abs(error) > 1e-9 else 0  # subnormal arithmetic is slow
        for offset in range(player_count):
            value = outputs[action_count + offset]
            target = minibatch.targets[sample, offset] / model.value_head[VALUE_SCALE]
            if model.value_head[IS_BOUNDED]:
                value, target = tanh(value), min(max(target, -1.0), 1.0)
            gradients[action_count + offset] = 2 * (value - target) / (count * player_count)
    backpropagate(workspace, model.weights, gradient, count)


@kernel
def train_network(model: Model, minibatch: Minibatch, optimizer: Optimizer, rate: float, decay: float) -> None:
    """Take one AdamW step."""
    compute_gradient(model, minibatch, optimizer.gradient)
    clip_gradient(optimizer.gradient, _MAX_GRADIENT_NORM)
    factor = cast_like(model.weights, math.exp(-rate * decay))
    for i in range(model.weights.size):
        model.weights[i] *= factor
    apply_optimizer_step(optimizer, model.workspace.network.layout, model.weights, rate, 0.0)
