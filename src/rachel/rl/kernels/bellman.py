"""Gauss-Seidel sweeps over a sparse MDP, one strongly connected component at a time (Dai et al. 2011).

A pair is a state with one of its legal actions. A policy is an int32 array (states,) of pair indices.
"""

from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, inline_kernel, strict_fp_kernel

ABSORBING = -1  # in a policy: the state cycles forever through pairs with zero reward
_TIE_FACTOR = 4.0  # two action values tie within this multiple of their summed errors
_MAX_PROBABILITY_ERROR = 1e-10  # a larger deviation of a pair's total probability from 1 is not rounding
_VALUE_RESOLUTION = 2.0**-52  # an evaluation has converged when no value changes by more than this fraction
_SMALL_COMPONENT_SWEEPS = 100
_INDEX_MASK = 2**31 - 1  # tells the compiler that an index is not negative

# The backups of `sweep_components`
EVALUATE, PROPAGATE_ERRORS, IMPROVE, MINIMAX, MARK_TERMINATING, MARK_NON_ABSORBING = range(6)
# Bits of a backup's result: the state's value changed; its pair changed. UNCONVERGED is for a component
CHANGED, SWITCHED, UNCONVERGED = 1, 2, 4
COMPONENT, SWEEP_COUNT, IS_REVERSED, FLAGS = range(4)  # the entries of a cursor
MAX_CACHED_STATES = 4096  # a larger component is swept in memory order, in alternating directions


class SparseMDP(NamedTuple):
    pair_offsets: Array  # int32 (states + 1,): state s has the pairs pair_offsets[s]:pair_offsets[s + 1]
    signs: Array  # int8 (states,): 1 where the acting player maximizes, -1 where it minimizes
    rewards: Array  # (pairs,), in expectation
    termination_probabilities: Array  # (pairs,)
    allowed: Array  # bool (pairs,)
    # The non-terminal transitions, as a CSR matrix (pairs, states)
    transition_offsets: Array
    next_states: Array
    probabilities: Array


class ValueEstimate(NamedTuple):
    """State values with their numerical errors. An error depends only on the states that the policy can reach."""

    values: Array  # (states,)
    errors: Array  # (states,)
    relative_error: float  # added by each backup
    absolute_error: float  # added by each backup
    reward_errors: Array  # (states,), added by each backup


class Components(NamedTuple):
    """A partition of the states. No allowed pair leads to a later component."""

    states: Array  # int32 (states,): component c has states[offsets[c]:offsets[c + 1]]
    offsets: Array  # int32 (components + 1,)
    is_cyclic: Array  # bool (states,): whether the state's component needs more than one sweep


@inline_kernel
def _compute_expectation(mdp: SparseMDP, pair: int, values: Array) -> float:
    """Σ p v. Unsigned indices omit the check for negative ones."""
    total = 0.0
    for i in range(np.uint32(mdp.transition_offsets[pair]), np.uint32(mdp.transition_offsets[pair + 1])):
        total += mdp.probabilities[i] * values[np.uint32(mdp.next_states[i])]
    return total


@inline_kernel
def _compute_action_value(mdp: SparseMDP, gamma: float, pair: int, values: Array) -> float:
    """q = r + γ Σ p v, or 0 for ABSORBING."""
    return 0.0 if pair < 0 else mdp.rewards[pair] + gamma * _compute_expectation(mdp, pair, values)


@inline_kernel
def _compute_action_error(mdp: SparseMDP, gamma: float, state: int, pair: int, estimate: ValueEstimate) -> float:
    """absolute errors + (relative_error + |Σ p - 1|) (|r| + γ Σ p |v|) + γ Σ p error, or 0 for ABSORBING."""
    if pair < 0:
        return 0.0
    total_probability, magnitude, propagated = mdp.termination_probabilities[pair], 0.0, 0.0
    for i in range(np.uint32(mdp.transition_offsets[pair]), np.uint32(mdp.transition_offsets[pair + 1])):
        probability, next_state = mdp.probabilities[i], np.uint32(mdp.next_states[i])
        total_probability += probability
        magnitude += probability * abs(estimate.values[next_state])
        propagated += probability * estimate.errors[next_state]
    relative_error = estimate.relative_error + min(abs(total_probability - 1), _MAX_PROBABILITY_ERROR)
    rounding = relative_error * (abs(mdp.rewards[pair]) + gamma * magnitude)
    return estimate.absolute_error + estimate.reward_errors[state] + rounding + gamma * propagated


@inline_kernel
def _update_value(mdp: SparseMDP, gamma: float, values: Array, policy: Array, state: int) -> int:
    """v[s] ← q(policy[s])."""
    previous, value = values[state], _compute_action_value(mdp, gamma, policy[state], values)
    values[state] = value
    return 0 if abs(value - previous) <= _VALUE_RESOLUTION * abs(value) else CHANGED


@inline_kernel
def _update_error(mdp: SparseMDP, gamma: float, estimate: ValueEstimate, policy: Array, state: int) -> int:
    """errors[s] ← the error of q(policy[s]). Growth by 1% or less is not a change."""
    previous, error = estimate.errors[state], _compute_action_error(mdp, gamma, state, policy[state], estimate)
    estimate.errors[state] = error
    return CHANGED if error > 1.01 * previous else 0


@inline_kernel
def _improve_state(mdp: SparseMDP, gamma: float, estimate: ValueEstimate, policy: Array, state: int) -> int:
    """Switch to a pair whose q is higher by more than both errors, and update the state's value and error."""
    flags, values, error = 0, estimate.values, estimate.errors[state]
    value = _compute_action_value(mdp, gamma, policy[state], values)
    if value != values[state]:
        error = _compute_action_error(mdp, gamma, state, policy[state], estimate)
        flags = CHANGED if abs(value - values[state]) > error else 0
    for pair in range(np.uint32(mdp.pair_offsets[state]), np.uint32(mdp.pair_offsets[state + 1])):
        if mdp.allowed[pair]:
            action_value = _compute_action_value(mdp, gamma, pair, values)
            if action_value - value > error:
                action_error = _compute_action_error(mdp, gamma, state, pair, estimate)
                if action_value - value > error + action_error:
                    policy[state], value, error, flags = pair, action_value, action_error, SWITCHED
    values[state], estimate.errors[state] = value, error
    return flags


@inline_kernel
def _update_minimax_value(
    mdp: SparseMDP, gamma: float, estimate: ValueEstimate, policy: Array, state: int, flags: int
) -> int:
    """v[s] ← max or min of q, by signs[s]. A change is one above the backup's error, unless `flags` has one already."""
    values, sign, best_value = estimate.values, float(mdp.signs[state]), -np.inf
    for pair in range(np.uint32(mdp.pair_offsets[state]), np.uint32(mdp.pair_offsets[state + 1])):
        if mdp.allowed[pair]:
            signed_value = sign * _compute_action_value(mdp, gamma, pair, values)
            if signed_value > best_value:
                policy[state], best_value = pair, signed_value
    difference = abs(sign * best_value - values[state])
    if flags == 0 and difference > 0 and difference > _compute_action_error(mdp, gamma, state, policy[state], estimate):
        flags = CHANGED
    values[state] = sign * best_value
    return flags


@inline_kernel
def _mark_terminating_state(mdp: SparseMDP, marks: Array, policy: Array, state: int) -> int:
    """Mark the state if an allowed pair may terminate or enter a marked state, and select the likeliest."""
    max_probability = 0.0
    for pair in range(mdp.pair_offsets[state], mdp.pair_offsets[state + 1]):
        if mdp.allowed[pair]:
            probability = mdp.termination_probabilities[pair] + _compute_expectation(mdp, pair, marks)
            if probability > max_probability:
                max_probability, policy[state] = probability, pair
    marks[state] = max_probability > 0
    return SWITCHED if max_probability > 0 else 0


@inline_kernel
def _mark_non_absorbing_state(mdp: SparseMDP, marks: Array, policy: Array, state: int) -> int:
    """Mark the state if all allowed pairs may enter a marked state. Otherwise select a pair that cannot."""
    for pair in range(mdp.pair_offsets[state], mdp.pair_offsets[state + 1]):
        if mdp.allowed[pair] and _compute_expectation(mdp, pair, marks) == 0:
            policy[state] = pair
            return 0
    marks[state] = 1
    return SWITCHED


@inline_kernel
def _sweep_states(
    backup: int, mdp: SparseMDP, gamma: float, estimate: ValueEstimate, policy: Array, states: Array, is_reversed: bool
) -> int:
    """Apply `backup` to each of `states`, and return the union of the results."""
    flags, values = 0, estimate.values
    for i in range(states.size):
        state = states[states.size - 1 - i if is_reversed else i] & _INDEX_MASK
        if backup == EVALUATE:
            flags |= _update_value(mdp, gamma, values, policy, state)
        elif backup == MINIMAX:
            flags |= _update_minimax_value(mdp, gamma, estimate, policy, state, flags)
        elif backup == IMPROVE:
            flags |= _improve_state(mdp, gamma, estimate, policy, state)
        elif backup == PROPAGATE_ERRORS:
            flags |= _update_error(mdp, gamma, estimate, policy, state)
        elif values[state] == 0 and backup == MARK_TERMINATING:
            flags |= _mark_terminating_state(mdp, values, policy, state)
        elif values[state] == 0:
            flags |= _mark_non_absorbing_state(mdp, values, policy, state)
    return flags


@strict_fp_kernel
def sweep_components(
    backup: int,
    mdp: SparseMDP,
    gamma: float,
    estimate: ValueEstimate,
    policy: Array,
    components: Components,
    max_sweeps: int,
    cursor: Array,
    max_backups: int,
) -> None:
    """Sweep each component until it converges or has had `max_sweeps`. Pause at `cursor` after about `max_backups`.

    The marking backups keep their marks, 0 or 1, in `estimate.values`. For a component with most of the states a linear
    solver converges faster, so policy iteration gives more sweeps only to the others.
    """
    component, sweep_count, is_reversed = cursor[COMPONENT], cursor[SWEEP_COUNT], cursor[IS_REVERSED] > 0
    while component + 1 < components.offsets.size and max_backups > 0:
        states = components.states[components.offsets[component] : components.offsets[component + 1]]
        flags = _sweep_states(backup, mdp, gamma, estimate, policy, states, is_reversed)
        cursor[FLAGS] |= flags
        sweep_count, max_backups, sweep_limit = sweep_count + 1, max_backups - states.size, max_sweeps
        if 4 * states.size <= policy.size and (backup == EVALUATE or backup == IMPROVE):
            sweep_limit = _SMALL_COMPONENT_SWEEPS
        elif backup == IMPROVE:
            flags &= SWITCHED
        if flags and components.is_cyclic[states[0]]:
            if sweep_count < sweep_limit:
                is_reversed = not is_reversed and (flags >= SWITCHED or states.size > MAX_CACHED_STATES)
                continue
            cursor[FLAGS] |= UNCONVERGED
        component, sweep_count, is_reversed = component + 1, 0, False
    cursor[COMPONENT], cursor[SWEEP_COUNT], cursor[IS_REVERSED] = component, sweep_count, is_reversed


@strict_fp_kernel
def mark_ties(mdp: SparseMDP, gamma: float, estimate: ValueEstimate, tied: Array) -> None:
    """tied[pair] ← the pair is allowed, and its q equals its state's value within their errors."""
    for state in range(estimate.values.size):
        for pair in range(mdp.pair_offsets[state], mdp.pair_offsets[state + 1]):
            if mdp.allowed[pair]:
                difference = abs(_compute_action_value(mdp, gamma, pair, estimate.values) - estimate.values[state])
                error = estimate.errors[state]
                if difference > _TIE_FACTOR * error:
                    error += _compute_action_error(mdp, gamma, state, pair, estimate)
                tied[pair] = difference <= _TIE_FACTOR * error
