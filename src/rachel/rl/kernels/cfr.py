"""Counterfactual regret minimization and best responses on the sequence form of a game.

A sequence is one action in one information set, and sequence p is player p's empty sequence. A realization plan gives
each sequence the product of its player's action probabilities along it. Returns are linear in each player's plan.
"""

import math
from typing import NamedTuple

from rachel.core.jit import Array, kernel


class SequenceForm(NamedTuple):
    """Information sets are sorted by player, and each comes after its parent."""

    player_offsets: Array  # (players + 1,): each player's range of information sets
    parents: Array  # (information_sets,): the player's previous sequence
    first_sequences: Array  # (information_sets,)
    action_counts: Array  # (information_sets,)
    terminal_sequences: Array  # (players, terminals): each player's last sequence
    payoffs: Array  # (players, terminals): Σ chance probability · return, over the episodes with those sequences


class PolicyLayout(NamedTuple):
    """A policy is a flat array with one segment for each decision. Information sets may share a decision."""

    player_offsets: Array  # (players + 1,): each player's range of decisions
    starts: Array  # (decisions,)
    sizes: Array  # (decisions,)
    information_set_starts: Array  # (information_sets,): the start of each one's segment


class RegretState(NamedTuple):
    policy: Array  # the first four have the policy's layout
    policy_sum: Array
    regrets: Array
    new_regrets: Array
    plans: Array  # (sequences,)
    values: Array  # (sequences,)


@kernel
def compute_plan(form: SequenceForm, layout: PolicyLayout, policy: Array, player: int, plans: Array) -> None:
    """plans[sequence] = plans[parent] · policy[action], for one player."""
    plans[player] = 1.0
    for index in range(form.player_offsets[player], form.player_offsets[player + 1]):
        reach, first, start = (
            plans[form.parents[index]],
            form.first_sequences[index],
            layout.information_set_starts[index],
        )
        for action in range(form.action_counts[index]):
            plans[first + action] = reach * policy[start + action]


@kernel
def compute_terminal_values(form: SequenceForm, payoffs: Array, plans: Array, player: int, values: Array) -> None:
    """values[sequence] = Σ payoffs · Π (the other players' plans), over the terminals that follow it directly."""
    sequences, own = form.terminal_sequences, form.terminal_sequences[player]
    for sequence in range(values.size):
        values[sequence] = 0.0
    if len(sequences) == 2:
        opposing = sequences[1 - player]
        for terminal in range(payoffs.size):
            values[own[terminal]] += payoffs[terminal] * plans[opposing[terminal]]
        return
    for terminal in range(payoffs.size):
        value = payoffs[terminal]
        for other in range(len(sequences)):
            if other != player:
                value *= plans[sequences[other, terminal]]
        values[own[terminal]] += value


@kernel
def compute_best_response_value(form: SequenceForm, player: int, values: Array) -> float:
    """Back up the maximum of each information set through `values`, from `compute_terminal_values`."""
    for index in range(form.player_offsets[player + 1] - 1, form.player_offsets[player] - 1, -1):
        first, best = form.first_sequences[index], -math.inf
        for action in range(form.action_counts[index]):
            best = max(best, values[first + action])
        values[form.parents[index]] += best
    return values[player]


@kernel
def back_up_values(
    form: SequenceForm, layout: PolicyLayout, policy: Array, player: int, values: Array, regrets: Array
) -> None:
    """Turn terminal values into counterfactual values q, and add q - Σ policy · q to `regrets`."""
    for index in range(form.player_offsets[player + 1] - 1, form.player_offsets[player] - 1, -1):
        first, start, value = form.first_sequences[index], layout.information_set_starts[index], 0.0
        for action in range(form.action_counts[index]):
            value += policy[start + action] * values[first + action]
        for action in range(form.action_counts[index]):
            regrets[start + action] += values[first + action] - value
        values[form.parents[index]] += value


@kernel
def _match_regrets(layout: PolicyLayout, state: RegretState, player: int, iteration: int, is_predictive: bool) -> None:
    """Add the new regrets r to the cumulative ones R, and set the policy in proportion to positive weights.

    Discounted CFR (Brown and Sandholm 2019) weights by R, then multiplies it by t^1.5 / (t^1.5 + 1) if positive and by
    1/2 otherwise. Predictive CFR+ (Farina, Kroer and Sandholm 2021) clips R at 0, and weights by R + r.
    """
    positive_discount = 1.0 if is_predictive else 1 - 1 / (iteration**1.5 + 1)
    negative_discount, prediction = (0.0, 1.0) if is_predictive else (0.5, 0.0)
    policy, regrets, new_regrets = state.policy, state.regrets, state.new_regrets
    for decision in range(layout.player_offsets[player], layout.player_offsets[player + 1]):
        start, size, total = layout.starts[decision], layout.sizes[decision], 0.0
        for index in range(start, start + size):
            regret = regrets[index] + new_regrets[index]
            policy[index] = max(max(regret, 0.0) + prediction * new_regrets[index], 0.0)
            total += policy[index]
            regret *= positive_discount if regret > 0 else negative_discount
            regrets[index], new_regrets[index] = regret if abs(regret) > 1e-150 else 0.0, 0.0  # avoids subnormals
        scale, offset = (1 / total, 0.0) if total > 1e-300 else (0.0, 1 / size)
        for index in range(start, start + size):
            policy[index] = policy[index] * scale + offset


@kernel
def run_iterations(
    form: SequenceForm, layout: PolicyLayout, state: RegretState, completed: int, count: int, is_predictive: bool
) -> None:
    """Update the players in turn, and add iteration t's plans to `policy_sum` with the weight t²."""
    policy, plans, policy_sum = state.policy, state.plans, state.policy_sum
    for iteration in range(completed + 1, completed + count + 1):
        weight = float(iteration) ** 2
        for player in range(len(form.payoffs)):
            compute_terminal_values(form, form.payoffs[player], plans, player, state.values)
            back_up_values(form, layout, policy, player, state.values, state.new_regrets)
            _match_regrets(layout, state, player, iteration, is_predictive)
            for index in range(form.player_offsets[player], form.player_offsets[player + 1]):
                reach, first = plans[form.parents[index]], form.first_sequences[index]
                start = layout.information_set_starts[index]
                for action in range(form.action_counts[index]):
                    plans[first + action] = probability = reach * policy[start + action]
                    policy_sum[start + action] += weight * probability


@kernel
def normalize_policy(layout: PolicyLayout, weights: Array, fallback: Array, policy: Array) -> None:
    """Scale each segment of `weights` to a sum of 1, or copy `fallback` where its sum is 0."""
    for decision in range(layout.starts.size):
        start, end, total = layout.starts[decision], layout.starts[decision] + layout.sizes[decision], 0.0
        for index in range(start, end):
            total += weights[index]
        for index in range(start, end):
            policy[index] = weights[index] / total if total > 0 else fallback[index]
