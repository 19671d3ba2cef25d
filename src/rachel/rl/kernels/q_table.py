"""Tabular Q-learning. A `state` is a row index into the table."""

from typing import NamedTuple

from rachel.core.jit import Array, inline_kernel, kernel
from rachel.core.jit.intrinsics import copy
from rachel.rl.kernels.action_selection import (
    ExplorationState,
    compute_state_value,
    find_greedy_action,
    select_epsilon_greedy,
)
from rachel.rl.kernels.hashing import RowIndex, index_row
from rachel.rl.kernels.step_buffers import CONTINUES, SKIPPED, TERMINATED, TRUNCATED, StepBuffers

NONE = -1  # the null index


class QTable(NamedTuple):
    """Dense or hashed. The last row is never updated: it holds the initial values, for unknown observations."""

    strides: Array  # dense: state = observation · strides. Empty in a hashed table
    state_index: RowIndex  # hashed: states are numbered in order of first visit
    values: Array  # (capacity + 1, actions), as are the next two
    visits: Array
    legal: Array  # the last mask observed in each state


class Transitions(NamedTuple):
    """A player's transition is pending until that player's next turn, or the end of the episode."""

    current_states: Array  # (num_envs,)
    acting_players: Array
    pending_states: Array  # (num_envs, players)
    pending_actions: Array
    pending_rewards: Array
    # (num_envs · players,): the transitions that the last step completed
    trajectories: Array  # env_index · players + player
    states: Array
    actions: Array
    rewards: Array
    next_states: Array  # NONE if terminal


class UpdateRule(NamedTuple):
    gamma: float
    constant_rate: float  # the learning rate α, unless `decay_by_visits`
    decay_by_visits: bool  # α = h / (h + visits)
    rate_horizon: Array  # (1,): h
    target_epsilon: float  # ε of the Expected SARSA target; 0 gives Q-learning
    awaits_first_reward: Array  # (1,): True until the first reward has replaced every initial value
    # The current episode of each env and player, for backward replay. The capacity is 0 if that is disabled
    episode_lengths: Array  # (num_envs · players,)
    episode_states: Array  # ring buffers, (num_envs · players, capacity)
    episode_actions: Array
    episode_rewards: Array


@inline_kernel
def _find_state(table: QTable, observation: Array, insert: bool) -> int:
    if table.strides.size == 0:
        state = index_row(table.state_index, observation, insert)
        return state if state >= 0 else len(table.values) - 1
    state = 0
    for i in range(table.strides.size):
        state += table.strides[i] * int(observation[i])
    return state


@inline_kernel
def get_free_capacity(table: QTable) -> int:
    return 2**62 if table.strides.size else len(table.state_index.keys) - table.state_index.size[0]


@inline_kernel
def _insert_state(table: QTable, observation: Array, legal: Array) -> int:
    state = _find_state(table, observation, True)
    copy(legal, table.legal[state])
    return state


@kernel
def select_actions(
    table: QTable, buffers: StepBuffers, exploration: ExplorationState, explore: bool, states: Array, masked: bool
) -> None:
    """Write each active env's action and state. Unless `masked`, use the masks observed in training."""
    for env_index in range(len(states)):
        if buffers.active[env_index]:
            states[env_index] = state = _find_state(table, buffers.observations[env_index], False)
            if not masked:
                copy(table.legal[state], buffers.legal[env_index])
            if explore:
                select_epsilon_greedy(exploration, buffers, env_index, table.values[state])
            else:
                buffers.actions[env_index] = find_greedy_action(table.values[state], buffers.legal[env_index])


@kernel
def select_training_actions(table: QTable, states: Array, buffers: StepBuffers, exploration: ExplorationState) -> None:
    for env_index in range(len(states)):
        select_epsilon_greedy(exploration, buffers, env_index, table.values[states[env_index]])


@kernel
def collect_transitions(table: QTable, transitions: Transitions, buffers: StepBuffers) -> int:
    """Add the last step to the pending transitions, and return how many it completed."""
    players, count = transitions.pending_states.shape[1], 0
    for env_index in range(len(transitions.current_states)):
        outcome, next_player = buffers.outcome[env_index], buffers.player[env_index]
        state, acting_player = transitions.current_states[env_index], transitions.acting_players[env_index]
        next_state = _insert_state(table, buffers.observations[env_index], buffers.legal[env_index])
        transitions.current_states[env_index], transitions.acting_players[env_index] = next_state, next_player
        if outcome == TRUNCATED:
            next_state = _insert_state(table, buffers.last_observations[env_index], buffers.last_legal[env_index])
            next_player = buffers.last_player[env_index]
        if outcome < SKIPPED:
            transitions.pending_states[env_index, acting_player] = state
            transitions.pending_actions[env_index, acting_player] = buffers.actions[env_index]
            transitions.pending_rewards[env_index, acting_player] = 0
        for player in range(players):
            transitions.pending_rewards[env_index, player] += buffers.rewards[env_index, player]
            is_complete = outcome == TERMINATED or (outcome < SKIPPED and player == next_player)
            if is_complete and transitions.pending_states[env_index, player] != NONE:
                transitions.trajectories[count] = env_index * players + player
                transitions.states[count] = transitions.pending_states[env_index, player]
                transitions.actions[count] = transitions.pending_actions[env_index, player]
                transitions.rewards[count] = transitions.pending_rewards[env_index, player]
                transitions.next_states[count] = NONE if outcome == TERMINATED else next_state
                count += 1
            if is_complete or outcome != CONTINUES:
                transitions.pending_states[env_index, player] = NONE
    return count


@inline_kernel
def _update_value(table: QTable, rule: UpdateRule, state: int, action: int, reward: float, next_state: int) -> None:
    """Q(s, a) ← (1 - α) Q(s, a) + α (r + γ V(s'))"""
    target, horizon = reward, rule.rate_horizon[0]
    if next_state != NONE:
        values, legal = table.values[next_state], table.legal[next_state]
        greedy_action = find_greedy_action(values, legal)
        target += rule.gamma * compute_state_value(values, legal, greedy_action, rule.target_epsilon)
    rate = horizon / (horizon + table.visits[state, action]) if rule.decay_by_visits else rule.constant_rate
    table.values[state, action] = (1 - rate) * table.values[state, action] + rate * target


@kernel
def _replay_backward(table: QTable, rule: UpdateRule, transitions: Transitions, index: int) -> None:
    """Update the episode's earlier transitions, last first, until a value is unchanged. Then append `index`."""
    trajectory, capacity = transitions.trajectories[index], rule.episode_states.shape[1]
    length, next_state = rule.episode_lengths[trajectory], transitions.states[index]
    for step in range(length - 1, max(length - capacity, 0) - 1, -1):
        entry = trajectory, step % capacity
        state, action = rule.episode_states[entry], rule.episode_actions[entry]
        old_value = table.values[state, action]
        _update_value(table, rule, state, action, rule.episode_rewards[entry], next_state)
        if table.values[state, action] == old_value:
            break
        next_state = state
    entry = trajectory, length % capacity
    rule.episode_states[entry], rule.episode_actions[entry] = transitions.states[index], transitions.actions[index]
    rule.episode_rewards[entry] = transitions.rewards[index]
    rule.episode_lengths[trajectory] += 1


@kernel
def update_table(table: QTable, transitions: Transitions, buffers: StepBuffers, rule: UpdateRule) -> int:
    """Learn from the last step, and return the table's free capacity."""
    count, backward_replay = collect_transitions(table, transitions, buffers), rule.episode_states.shape[1] > 0
    if count > 0 and rule.awaits_first_reward[0]:
        rule.awaits_first_reward[0], flat_values = False, table.values.flat
        for i in range(table.values.size):
            flat_values[i] = transitions.rewards[0]
    for i in range(count):
        state, action = transitions.states[i], transitions.actions[i]
        _update_value(table, rule, state, action, transitions.rewards[i], transitions.next_states[i])
        table.visits[state, action] += 1
        if backward_replay:
            _replay_backward(table, rule, transitions, i)
    for trajectory in range(len(rule.episode_lengths) if backward_replay else 0):
        if buffers.outcome[trajectory // buffers.rewards.shape[1]] != CONTINUES:
            rule.episode_lengths[trajectory] = 0
    return get_free_capacity(table)
