"""Merging enumerated outcomes into the rows of a sparse MDP, with one row for each state-action pair."""

from typing import NamedTuple

from rachel.core.jit import Array, inline_kernel, kernel, strict_fp_kernel
from rachel.core.jit.intrinsics import copy
from rachel.rl.kernels.hashing import RowIndex, index_rows

# The entries of `GraphArrays.counts`. STATE and ACTION identify the last pair, which has had PAIR_OUTCOMES so far
PAIRS, TRANSITIONS, REWARD_ROWS, STATE, ACTION, PAIR_OUTCOMES, MAX_PAIR_OUTCOMES = range(7)
_SUM, _COMPENSATION, _MAGNITUDE = range(3)  # the columns of `GraphArrays.sums`
_ROUNDING_ERROR = 1e-15
_RECENT_REWARD_ROWS = 4


class OutcomeArrays(NamedTuple):
    """Outcomes, sorted by state and action."""

    states: Array  # int64
    actions: Array  # int64
    probabilities: Array
    rewards: Array  # (outcomes, players)
    terminated: Array
    next_states: Array  # int32, one for each outcome that is not terminated


class GraphArrays(NamedTuple):
    """Arrays with spare capacity. The root, whose outcomes are the initial states, is state -1 and has pair 0."""

    counts: Array
    sums: Array  # (players + 1, 3): the last pair's expected rewards, and its probability of termination
    reward_rows: Array  # (rows, 3): two players' rewards and the termination flag, without recent duplicates
    # For each state
    pair_ends: Array
    last_transitions: Array  # 1 + the index of the last transition into the state
    # For each pair
    actions: Array
    rewards: Array  # with two players, half the first's reward minus half the second's
    reward_sums: Array  # written only with two players
    termination_probabilities: Array
    transition_ends: Array
    # For each transition
    next_states: Array
    probabilities: Array


@inline_kernel
def _accumulate(sums: Array, row: int, term: float) -> None:
    """Add `term` by Knuth's compensated summation, since one pair can have millions of outcomes."""
    total = sums[row, _SUM] + term
    rounded_term = total - sums[row, _SUM]
    sums[row, _COMPENSATION] += (sums[row, _SUM] - (total - rounded_term)) + (term - rounded_term)
    sums[row, _SUM] = total
    sums[row, _MAGNITUDE] += abs(term)


@inline_kernel
def _cancel_rounding(total: float, magnitude: float) -> float:
    """A sum that cancels up to rounding is exactly 0, as that of a fair bet is."""
    return 0.0 if abs(total) < _ROUNDING_ERROR * magnitude else total


@inline_kernel
def _get_sum(sums: Array, row: int) -> float:
    return _cancel_rounding(sums[row, _SUM] + sums[row, _COMPENSATION], sums[row, _MAGNITUDE])


@inline_kernel
def _write_pair(graph: GraphArrays, pair: int) -> None:
    first = graph.rewards[pair] = _get_sum(graph.sums, 0)
    graph.termination_probabilities[pair] = _get_sum(graph.sums, len(graph.sums) - 1)
    if len(graph.sums) == 3:
        second = _get_sum(graph.sums, 1)
        graph.rewards[pair] = _cancel_rounding(first - second, abs(first)) / 2
        graph.reward_sums[pair] = _cancel_rounding(first + second, abs(first))


@inline_kernel
def _log_rewards(graph: GraphArrays, outcomes: OutcomeArrays, index: int) -> None:
    rows, count = graph.reward_rows, graph.counts[REWARD_ROWS]
    first, second, terminated = outcomes.rewards[index, 0], outcomes.rewards[index, 1], outcomes.terminated[index]
    for row in range(max(count - _RECENT_REWARD_ROWS, 0), count):
        if rows[row, 0] == first and rows[row, 1] == second and rows[row, 2] == terminated:
            return
    rows[count, 0], rows[count, 1], rows[count, 2] = first, second, terminated
    graph.counts[REWARD_ROWS] += 1


@strict_fp_kernel
def append_outcomes(graph: GraphArrays, outcomes: OutcomeArrays, count: int, first_state: int) -> None:
    """Append `count` outcomes, whose `states` are relative to `first_state`. They may continue the last pair.

    A pair's reward is Σ p r, and its outcomes with the same next state become one transition.
    """
    counts, sums, player_count = graph.counts, graph.sums, outcomes.rewards.shape[1]
    pair, transition_count, pair_outcomes, next_index = counts[PAIRS] - 1, counts[TRANSITIONS], counts[PAIR_OUTCOMES], 0
    last_state, last_action, row_start = (
        counts[STATE],
        counts[ACTION],
        graph.transition_ends[pair - 1] if pair > 0 else 0,
    )
    for index in range(count):
        state, action, probability = (
            first_state + outcomes.states[index],
            outcomes.actions[index],
            outcomes.probabilities[index],
        )
        if state != last_state or action != last_action:
            _write_pair(graph, pair)
            counts[MAX_PAIR_OUTCOMES] = max(counts[MAX_PAIR_OUTCOMES], pair_outcomes)
            for row in range(player_count + 1):
                sums[row, _SUM] = sums[row, _COMPENSATION] = sums[row, _MAGNITUDE] = 0.0
            graph.transition_ends[pair], graph.actions[pair + 1], graph.pair_ends[state] = (
                transition_count,
                action,
                pair + 1,
            )
            pair, row_start, pair_outcomes, last_state, last_action = pair + 1, transition_count, 0, state, action
        pair_outcomes += 1
        if state >= 0:
            for player in range(player_count):
                if outcomes.rewards[index, player] != 0:
                    _accumulate(sums, player, probability * outcomes.rewards[index, player])
            if player_count == 2:
                _log_rewards(graph, outcomes, index)
        if outcomes.terminated[index]:
            _accumulate(sums, player_count, probability)
            continue
        next_state, next_index = outcomes.next_states[next_index], next_index + 1
        if graph.last_transitions[next_state] > row_start:
            graph.probabilities[graph.last_transitions[next_state] - 1] += probability
        else:
            graph.next_states[transition_count], graph.probabilities[transition_count] = next_state, probability
            transition_count += 1
            graph.last_transitions[next_state] = transition_count
    _write_pair(graph, pair)
    graph.transition_ends[pair] = counts[TRANSITIONS] = transition_count
    counts[PAIRS], counts[STATE], counts[ACTION], counts[PAIR_OUTCOMES] = (
        pair + 1,
        last_state,
        last_action,
        pair_outcomes,
    )
    counts[MAX_PAIR_OUTCOMES] = max(counts[MAX_PAIR_OUTCOMES], pair_outcomes)


@kernel
def index_next_states(states: RowIndex, rows: Array, terminated: Array, indices: Array, count: int) -> int:
    """Insert the rows[:count] that are not terminated, and write their `indices` consecutively. It overwrites `rows`.

    Return the number of states.
    """
    kept_count = 0
    for index in range(count):
        if not terminated[index]:
            if kept_count < index:
                copy(rows[index], rows[kept_count])
            kept_count += 1
    index_rows(states, rows[:kept_count], indices, True)
    return states.size[0]
