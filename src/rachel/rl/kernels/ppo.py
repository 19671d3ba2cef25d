"""Proximal policy optimization (Schulman and others 2017), for masked discrete and for continuous actions."""

import math
from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.jit.intrinsics import compute_masked_max, copy, exp
from rachel.core.nn.optimizers import Optimizer, apply_optimizer_step, clip_gradient
from rachel.core.random import normal, uniform
from rachel.rl.kernels.action_selection import (
    ExplorationState,
    advance_action_repeat,
    find_active_envs,
    find_greedy_action,
    start_action_repeat,
)
from rachel.rl.kernels.deduplication import Deduplicator, backpropagate_samples, compute_sample_outputs, encode_distinct
from rachel.rl.kernels.observation_encoding import Workspace, update_moments
from rachel.rl.kernels.popart import OFFSET, SCALE, preserve_outputs, update_popart_statistics
from rachel.rl.kernels.step_buffers import TERMINATED, StepBuffers
from rachel.rl.kernels.trajectory_buffer import NO_ACTION, TrajectoryBuffer, append_step

_MAX_GRADIENT_NORM = 0.5
_POPART_RATE = 0.2
_HAS_NEXT, _VALUE, _ADVANTAGE, _REWARDS = range(4)  # columns of `Rollout.next_turns`


class Actor(NamedTuple):
    """The outputs are the logits of discrete actions, or the means of Gaussian continuous actions."""

    workspace: Workspace
    weights: Array  # the network's weights, and then `log_std`
    log_std: Array  # (action_dim,)
    probabilities: Array  # (samples, actions), scratch
    repeat_actions: Array  # (1,): whether each sampled action is repeated for a random number of steps
    deduplicator: Deduplicator


class Critic(NamedTuple):
    """It shares no scratch array with the actor, so the two can be updated on separate threads."""

    workspace: Workspace
    weights: Array
    popart: Array
    deduplicator: Deduplicator


class Rollout(NamedTuple):
    gamma: float
    gae_lambda: float
    clip: float
    entropy_weight: Array  # (1,)
    kl_weight: Array  # (1,): 0 disables both terms of `_add_kl_gradients`
    barrier_weight: Array  # (1,)
    reference_weights: Array
    reference_probabilities: Array  # (samples, actions), scratch
    buffer: TrajectoryBuffer  # cleared after each update, so its rings never wrap
    actor_optimizer: Optimizer
    critic_optimizer: Optimizer
    log_probabilities: Array  # (buffer rows,): of each action when it was taken
    values: Array  # (buffer rows,), scratch, as is `advantages`
    advantages: Array
    rows: Array  # the rows that have an advantage
    targets: Array  # their value targets
    next_turns: Array  # (players, 4), scratch: each player's next turn, and the rewards until then


@kernel
def _compute_probabilities(actor: Actor, legal: Array, count: int) -> None:
    """probabilities = softmax(outputs) over the legal actions"""
    workspace, actions = actor.workspace, legal.shape[1]
    for i in range(count if actions else 0):
        logits = workspace.outputs[i]
        max_logit = compute_masked_max(logits, legal[workspace.sample_indices[i]])
        for action in range(actions):
            actor.probabilities[i, action] = logits[action] - max_logit
    flat_view = actor.probabilities.flat
    for i in range(count * actions):  # one flat loop vectorizes for any number of actions
        flat_view[i] = exp(flat_view[i])
    for i in range(count if actions else 0):
        probabilities, mask, total = actor.probabilities[i], legal[workspace.sample_indices[i]], np.float32(0)
        for action in range(actions):
            probability = probabilities[action] * np.float32(mask[action])
            probabilities[action], total = probability, total + probability
        factor = np.float32(1) / total
        for action in range(actions):
            probabilities[action] *= factor


@kernel
def select_actions(actor: Actor, buffers: StepBuffers, exploration: ExplorationState, explore: bool) -> None:
    """Write each active env's action: a sample from the policy if `explore`, and otherwise its mode."""
    workspace, log_std, rng_state = actor.workspace, actor.log_std, exploration.rng_state
    count = find_active_envs(buffers, workspace.sample_indices)
    if count > 0:
        encode_distinct(actor.deduplicator, workspace, buffers.observations, count)
        compute_sample_outputs(actor.deduplicator, workspace, actor.weights, count)
        _compute_probabilities(actor, buffers.legal, count)
    for i in range(count):
        env_index = workspace.sample_indices[i]
        if actor.repeat_actions[0]:
            if advance_action_repeat(exploration, buffers, env_index):
                continue
            start_action_repeat(exploration, env_index)
        for j in range(log_std.size):
            noise = exp(log_std[j]) * normal(rng_state) if explore else 0
            buffers.continuous_actions[env_index, j] = workspace.outputs[i, j] + noise
        if log_std.size == 0:
            selected = find_greedy_action(workspace.outputs[i], buffers.legal[env_index])
            remainder = uniform(rng_state) if explore else -1.0
            for action in range(buffers.legal.shape[1]):
                selected = action if 0 <= remainder < actor.probabilities[i, action] else selected
                remainder -= actor.probabilities[i, action]
            buffers.actions[env_index] = selected


@inline_kernel
def _compute_log_probability(actor: Actor, sample: int, action: int, continuous_action: Array) -> float:
    """Return log π(action), or the log density of `continuous_action` up to a constant."""
    if actor.log_std.size == 0:
        return math.log(actor.probabilities[sample, action] + np.float32(1e-30))
    total = 0.0
    for j in range(actor.log_std.size):
        z_score = (continuous_action[j] - actor.workspace.outputs[sample, j]) * exp(-actor.log_std[j])
        total -= 0.5 * z_score * z_score + actor.log_std[j]
    return total


@kernel
def store_step(actor: Actor, buffer: TrajectoryBuffer, log_probabilities: Array, step: StepBuffers) -> bool:
    """Store the step that followed `select_actions`, and return whether the buffer is full."""
    for i in range(len(buffer.head_rows)):
        log_probability = _compute_log_probability(actor, i, step.actions[i], step.continuous_actions[i])
        log_probabilities[buffer.head_rows[i]] = log_probability
    append_step(buffer, step)
    max_count = 0
    for env_index in range(len(buffer.write_counts)):
        max_count = max(max_count, buffer.write_counts[env_index])
        if env_index % 8 == 0:
            update_moments(actor.workspace, step.observations[env_index])
    return max_count + 3 > buffer.capacity


@kernel
def run_critic(critic: Critic, observations: Array, values: Array, rows: Array, gradient: Array) -> None:
    """With an empty `gradient`, write values[rows] = offset + scale · output.

    Otherwise values[rows] are targets: write the gradient of the outputs' mean half squared error.
    One kernel does both, because each entry point compiles its own copy of the forward pass.
    """
    workspace, offset, scale = critic.workspace, critic.popart[OFFSET], critic.popart[SCALE]
    copy(rows, workspace.sample_indices)
    encode_distinct(critic.deduplicator, workspace, observations, rows.size)
    compute_sample_outputs(critic.deduplicator, workspace, critic.weights, rows.size)
    for i in range(rows.size):
        if gradient.size:
            workspace.output_gradients[i, 0] = (
                workspace.outputs[i, 0] - (values[rows[i]] - offset) / scale
            ) / rows.size
        else:
            values[rows[i]] = offset + scale * workspace.outputs[i, 0]
    if gradient.size:
        backpropagate_samples(critic.deduplicator, workspace, critic.weights, gradient, rows.size)


@kernel
def compute_advantages(rollout: Rollout, popart: Array, critic_layout: Array, critic_weights: Array) -> int:
    """GAE (Schulman and others 2016): A = r + γ (V' + λ A') - V, where ' is the same player's next turn.

    Return the number of `rows` written.
    """
    buffer, next_turns, count = rollout.buffer, rollout.next_turns, 0
    for env_index in range(len(buffer.write_counts)):
        first_row = env_index * buffer.capacity
        head_row = first_row + buffer.write_counts[env_index]
        for row in range(head_row, first_row - 1, -1):
            outcome, turn = buffer.outcome[row], next_turns[buffer.player[row]]
            for player in range(len(next_turns)):
                if outcome == NO_ACTION or outcome == TERMINATED:
                    next_turns[player, _HAS_NEXT], next_turns[player, _VALUE] = outcome == TERMINATED, 0
                    next_turns[player, _ADVANTAGE], next_turns[player, _REWARDS] = 0, 0
                next_turns[player, _REWARDS] += buffer.rewards[row, player]
            advantage = 0.0
            # Nearer the head, a turn has a successor only if the episode ends, so using it would bias the estimates.
            if turn[_HAS_NEXT] and row + len(next_turns) <= head_row:
                next_return = turn[_VALUE] + rollout.gae_lambda * turn[_ADVANTAGE]
                advantage = turn[_REWARDS] + rollout.gamma * next_return - rollout.values[row]
                rollout.rows[count], rollout.targets[count] = row, rollout.values[row] + advantage
                count += 1
            rollout.advantages[row] = advantage
            turn[_HAS_NEXT], turn[_VALUE], turn[_ADVANTAGE], turn[_REWARDS] = 1, rollout.values[row], advantage, 0
    if count > 0:
        correction = update_popart_statistics(popart, rollout.targets[:count], _POPART_RATE)
        preserve_outputs(critic_layout, critic_weights, correction)
    return count


@kernel
def _compute_logit_gradients(actor: Actor, sample: int, action: int, weight: float, entropy_weight: float) -> None:
    """Write the gradient of -weight · log π(action) - entropy_weight · entropy with respect to the logits."""
    probabilities, logits = actor.probabilities[sample], actor.workspace.outputs[sample]
    gradients, mean_logit = actor.workspace.output_gradients[sample], np.float32(0)
    for other in range(probabilities.size):
        mean_logit += probabilities[other] * logits[other]
    offset, slope = np.float32(weight), np.float32(entropy_weight)
    for other in range(probabilities.size):
        gradients[other] = probabilities[other] * (offset + slope * (logits[other] - mean_logit))
    gradients[action] -= weight


@kernel
def _add_kl_gradients(actor: Actor, rollout: Rollout, rows: Array) -> None:
    """Add the gradients of kl_weight · KL(reference ‖ π) and of barrier_weight · KL(uniform ‖ π), averaged over `rows`.

    The gradient of KL(p ‖ π) with respect to the logits is π - p. Unlike the entropy's, it does not vanish with π.
    """
    kl_weight = np.float32(rollout.kl_weight[0] / rows.size)
    barrier_weight = np.float32(rollout.barrier_weight[0] / rows.size)
    for i in range(rows.size):
        probabilities, reference = actor.probabilities[i], rollout.reference_probabilities[i]
        gradients, legal, legal_count = actor.workspace.output_gradients[i], rollout.buffer.legal[rows[i]], 0
        for action in range(legal.size):
            legal_count += legal[action]
        uniform_probability = np.float32(1 / legal_count)
        for action in range(legal.size):
            gradients[action] += kl_weight * (probabilities[action] - reference[action])
            gradients[action] += barrier_weight * (
                probabilities[action] - np.float32(legal[action]) * uniform_probability
            )


@kernel
def compute_actor_gradient(actor: Actor, rollout: Rollout, rows: Array, value_scale: float) -> float:
    """Write the gradient of the clipped surrogate loss over `rows`. `value_scale` is the std of the value targets.

    Return the approximate KL divergence from the behavior policy: mean(ratio - 1 - log ratio).
    """
    buffer, count, approximate_kl, entropy_weight = rollout.buffer, rows.size, 0.0, rollout.entropy_weight[0]
    copy(rows, actor.workspace.sample_indices)
    encode_distinct(actor.deduplicator, actor.workspace, buffer.observations, count)
    if rollout.kl_weight[0] > 0:
        compute_sample_outputs(actor.deduplicator, actor.workspace, rollout.reference_weights, count)
        _compute_probabilities(actor, buffer.legal, count)
        for i in range(count):
            copy(actor.probabilities[i], rollout.reference_probabilities[i])
    compute_sample_outputs(actor.deduplicator, actor.workspace, actor.weights, count)
    _compute_probabilities(actor, buffer.legal, count)
    mean, mean_square = 0.0, 0.0
    for row in rows:
        mean, mean_square = mean + rollout.advantages[row] / count, mean_square + rollout.advantages[row] ** 2 / count
    advantage_scale = 1 / (count * (math.sqrt(max(mean_square - mean * mean, 0.0)) + 1e-8 * value_scale))
    log_std, gradient = actor.log_std, rollout.actor_optimizer.gradient
    log_std_gradient = gradient[gradient.size - log_std.size :]
    for j in range(log_std.size):
        log_std_gradient[j] = -entropy_weight if log_std[j] < 0 else 0.0  # std 1 already spans the action range
    for i in range(count):
        row = rows[i]
        advantage = advantage_scale * (rollout.advantages[row] - mean)
        log_probability = _compute_log_probability(actor, i, buffer.actions[row], buffer.continuous_actions[row])
        log_ratio = min(log_probability - rollout.log_probabilities[row], 10.0)
        ratio = exp(np.float32(log_ratio))
        approximate_kl += (ratio - 1 - log_ratio) / count
        is_clipped = ratio > 1 + rollout.clip if advantage > 0 else ratio < 1 - rollout.clip
        weight = 0.0 if is_clipped else advantage * ratio
        if log_std.size == 0:
            _compute_logit_gradients(actor, i, buffer.actions[row], weight, entropy_weight / count)
        for j in range(log_std.size):
            z_score = (buffer.continuous_actions[row, j] - actor.workspace.outputs[i, j]) * exp(-log_std[j])
            actor.workspace.output_gradients[i, j] = -weight * z_score * exp(-log_std[j])
            log_std_gradient[j] -= weight * (z_score * z_score - 1)
    if rollout.kl_weight[0] > 0:
        _add_kl_gradients(actor, rollout, rows)
    backpropagate_samples(actor.deduplicator, actor.workspace, actor.weights, gradient, count)
    return approximate_kl


@kernel
def apply_gradient(optimizer: Optimizer, layout: Array, weights: Array, learning_rate: float) -> None:
    clip_gradient(optimizer.gradient, _MAX_GRADIENT_NORM)
    apply_optimizer_step(optimizer, layout, weights, learning_rate, 0.0)
