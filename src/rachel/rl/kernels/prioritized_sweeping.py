"""Planning on a learned model by prioritized sweeping with small backups (van Seijen and Sutton 2013).

The model counts transitions (s, a, s'). The invariant is Q(s, a) = mean reward + γ · mean U(s'), where U is
`propagated_values`. A backup takes the state with the largest |max Q(s, ·) - U(s)|, and updates its predecessors.
"""

from typing import NamedTuple

from rachel.core.jit import Array, kernel
from rachel.rl.kernels.action_selection import ExplorationState, find_greedy_action, select_epsilon_greedy
from rachel.rl.kernels.hashing import RowIndex, index_row
from rachel.rl.kernels.q_table import NONE, QTable, Transitions, collect_transitions, get_free_capacity
from rachel.rl.kernels.step_buffers import StepBuffers

_RELATIVE_TOLERANCE = 1e-6  # a smaller change of a state's value is not queued


class PriorityQueue(NamedTuple):
    """A binary max-heap of states. Each array but `size` is (states,)."""

    size: Array  # (1,)
    heap: Array
    positions: Array  # each state's index in `heap`, or NONE
    priorities: Array


class Planner(NamedTuple):
    gamma: float
    edges: RowIndex  # keys are (state, action, next state)
    edge_counts: Array  # (edge capacity,)
    next_edges: Array  # (edge capacity,): linked lists of the edges with the same next state
    head_edges: Array  # (states,): the head of each list
    propagated_values: Array  # (states,)
    key: Array  # (3,), scratch
    queue: PriorityQueue


@kernel
def _sift(queue: PriorityQueue, state: int, index: int) -> None:
    """Sift `state` up or down from the free position `index`."""
    priority = queue.priorities[state]
    while True:
        other = (index - 1) // 2
        if index == 0 or not queue.priorities[queue.heap[other]] < priority:  # `not` ends the loop for NaN
            other = 2 * index + 1
            if other + 1 < queue.size[0]:
                other += queue.priorities[queue.heap[other + 1]] > queue.priorities[queue.heap[other]]
            if other >= queue.size[0] or not queue.priorities[queue.heap[other]] > priority:
                break
        queue.heap[index] = queue.heap[other]
        queue.positions[queue.heap[index]], index = index, other
    queue.heap[index], queue.positions[state] = state, index


@kernel
def _get_max_value(table: QTable, state: int) -> float:
    return table.values[state, find_greedy_action(table.values[state], table.legal[state])]


@kernel
def _enqueue(table: QTable, propagated_values: Array, queue: PriorityQueue, state: int) -> None:
    value = _get_max_value(table, state)
    queue.priorities[state] = abs(value - propagated_values[state])
    if queue.positions[state] != NONE:
        _sift(queue, state, queue.positions[state])
    elif queue.priorities[state] > _RELATIVE_TOLERANCE * abs(value):
        queue.size[0] += 1
        _sift(queue, state, queue.size[0] - 1)


@kernel
def run_backups(table: QTable, planner: Planner, max_backups: int) -> None:
    """For the top state s', and each edge into it: Q(s, a) += γ · ΔU(s') · count(s, a, s') / visits(s, a)"""
    queue = planner.queue
    for _ in range(max_backups):
        if queue.size[0] == 0:
            return
        next_state = queue.heap[0]
        queue.size[0] -= 1
        if queue.size[0] > 0:
            _sift(queue, queue.heap[queue.size[0]], 0)
        queue.positions[next_state] = NONE
        delta = _get_max_value(table, next_state) - planner.propagated_values[next_state]
        planner.propagated_values[next_state] += delta
        edge = planner.head_edges[next_state]
        while edge != NONE:
            state, action = planner.edges.keys[edge, 0], planner.edges.keys[edge, 1]
            table.values[state, action] += (
                planner.gamma * delta * planner.edge_counts[edge] / table.visits[state, action]
            )
            _enqueue(table, planner.propagated_values, queue, state)
            edge = planner.next_edges[edge]


@kernel
def update_model(table: QTable, transitions: Transitions, buffers: StepBuffers, planner: Planner, backups: int) -> int:
    """Add the last step to the model, with `backups` per transition. Return the free capacity for states or edges."""
    count = collect_transitions(table, transitions, buffers)
    for i in range(count):
        state, action, next_state = transitions.states[i], transitions.actions[i], transitions.next_states[i]
        target = transitions.rewards[i]
        if next_state != NONE:
            planner.key[0], planner.key[1], planner.key[2] = state, action, next_state
            edge = index_row(planner.edges, planner.key, True)
            if planner.edge_counts[edge] == 0:
                planner.next_edges[edge], planner.head_edges[next_state] = planner.head_edges[next_state], edge
            planner.edge_counts[edge] += 1
            target += planner.gamma * planner.propagated_values[next_state]
        table.visits[state, action] += 1
        table.values[state, action] += (target - table.values[state, action]) / table.visits[state, action]
        _enqueue(table, planner.propagated_values, planner.queue, state)
    run_backups(table, planner, backups * count)
    return min(get_free_capacity(table), len(planner.edges.keys) - planner.edges.size[0])


@kernel
def select_training_actions(table: QTable, states: Array, buffers: StepBuffers, exploration: ExplorationState) -> None:
    """Epsilon-greedy, except that a legal action with no visits has priority."""
    for env_index in range(len(states)):
        state = states[env_index]
        select_epsilon_greedy(exploration, buffers, env_index, table.values[state])
        if table.visits[state, buffers.actions[env_index]] > 0:
            for action in range(buffers.legal.shape[1]):
                if buffers.legal[env_index, action] and table.visits[state, action] == 0:
                    buffers.actions[env_index] = action


@kernel
def link_edges(planner: Planner) -> None:
    """Rebuild `next_edges` and `head_edges`, in the order that `update_model` gives."""
    for edge in range(planner.edges.size[0]):
        state = planner.edges.keys[edge, 2]
        planner.next_edges[edge], planner.head_edges[state] = planner.head_edges[state], edge
