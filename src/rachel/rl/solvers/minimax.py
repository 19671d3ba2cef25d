"""The minimax values of a two-player zero-sum game, by value iteration."""

import numpy as np

from rachel.core.jit import Array
from rachel.errors import UnboundedError
from rachel.rl.kernels.bellman import (
    EVALUATE,
    MAX_CACHED_STATES,
    MINIMAX,
    UNCONVERGED,
    Components,
    SparseMDP,
    ValueEstimate,
)
from rachel.rl.solvers.mdp import (
    ITERATION_ERROR,
    MAX_RESIDUAL,
    ROUNDING_ERROR,
    MDPSolution,
    compute_values,
    find_proper_policy,
    find_ties,
    get_negligible_value,
    propagate_errors,
    repeat_for_pairs,
    restrict_to_policy,
    select_first_pairs,
)
from rachel.rl.solvers.sweeping import create_estimate, create_single_component, find_components, run_sweeps

# A component gets four rounds of sweeps to converge. A round visits about this many transitions, within these bounds
_ROUND_TRANSITIONS, _MIN_ROUND_SWEEPS, _MAX_ROUND_SWEEPS = 5e9, 500, 50_000
_MAX_RESTARTS = 4
_DIVERGED_VALUE = 1e200  # a finite substitute for infinity, so that sums of both signs are not NaN
_MAX_FINITE_VALUE = 1e100
_UNBOUNDED_MESSAGE = "The value is unbounded: one player's return can grow without limit. Solve with a gamma below 1."


def solve_zero_sum(mdp: SparseMDP, initial_distribution: Array, gamma: float) -> MDPSolution:
    """Solve for the first player's return. Play that never terminates adds 0 to it."""
    values, components = np.zeros(len(mdp.signs)), find_components(mdp)
    for _ in range(_MAX_RESTARTS):
        estimate, policy = _iterate_values(mdp, gamma, values, components)
        optimal, diverged = find_ties(mdp, gamma, estimate, policy), np.abs(values) > _MAX_FINITE_VALUE
        if initial_distribution[diverged].any():
            raise UnboundedError(_UNBOUNDED_MESSAGE)
        tied_mdp = mdp._replace(allowed=optimal)
        if gamma < 1 or (optimal.sum() == len(values) and find_proper_policy(tied_mdp, components)[1].all()):
            break
        # A cycle preserves a positive value without collecting it, so the leading player also minimizes the steps.
        decisive = (np.abs(values) > estimate.errors) & ~diverged
        counted = repeat_for_pairs(mdp, decisive)
        signs = np.where(decisive & (mdp.signs * values < 0), np.int8(1), np.int8(-1))
        step_mdp = tied_mdp._replace(rewards=counted.astype(float), signs=signs)
        step_estimate, step_policy = _iterate_values(step_mdp, 1.0, np.zeros(len(values)), components)
        # A value that can never be collected is an early overestimate, which a zero-reward cycle has preserved.
        if not (stale := step_estimate.values > _MAX_FINITE_VALUE).any():
            optimal = np.where(counted, find_ties(step_mdp, 1.0, step_estimate, step_policy), optimal)
            del step_mdp, step_estimate, step_policy
            break
        values[stale] = 0
    else:
        raise UnboundedError("The value does not converge, because play can cycle forever. Solve with a gamma below 1.")
    values[diverged] *= np.inf
    lengths = _compute_lengths(restrict_to_policy(mdp, select_first_pairs(mdp, optimal)), components)
    return MDPSolution(values, estimate.errors, lengths, optimal)


def _compute_lengths(policy_mdp: SparseMDP, components: Components) -> Array:
    """Return the expected steps to termination of an MDP with one allowed pair for each state."""
    if np.diff(components.offsets).max() > MAX_CACHED_STATES:
        components = find_components(policy_mdp)
    step_mdp = policy_mdp._replace(rewards=np.ones(len(policy_mdp.rewards)))
    step_mdp, terminating, policy = find_proper_policy(step_mdp, components)
    return np.where(terminating, compute_values(step_mdp, 1.0, policy, components).values, np.inf)


def _iterate_values(mdp: SparseMDP, gamma: float, values: Array, components: Components) -> tuple[ValueEstimate, Array]:
    """Update `values` in place, and return them with a greedy policy. A divergent value becomes ±_DIVERGED_VALUE."""
    policy, negligible = np.empty(len(values), np.int32), get_negligible_value(mdp)
    estimate = create_estimate(values, MAX_RESIDUAL, negligible)
    affordable_sweeps = max(_ROUND_TRANSITIONS / (len(mdp.probabilities) + len(mdp.rewards)), _MIN_ROUND_SWEEPS)
    max_sweeps, snapshots = int(min(affordable_sweeps, _MAX_ROUND_SWEEPS)) // 2 * 2, []
    while run_sweeps(MINIMAX, mdp, gamma, estimate, policy, components, max_sweeps) & UNCONVERGED:
        snapshots.append(values.copy())
        if len(snapshots) == 4:
            raise UnboundedError(_UNBOUNDED_MESSAGE)
        if len(snapshots) == 3 and gamma == 1:  # linear growth diverges, but the opponent may avoid those states
            earlier, later = np.diff(snapshots, axis=0)
            diverged = (np.abs(later) > 1e-9 * np.abs(values)) & np.isclose(earlier, later, rtol=1e-3, atol=0)
            values[diverged] = np.copysign(_DIVERGED_VALUE, later[diverged])
    is_inexact = components.is_cyclic.any() and _has_residual(mdp, gamma, values, policy)
    relative_error = ITERATION_ERROR if is_inexact else ROUNDING_ERROR
    estimate = estimate._replace(relative_error=relative_error, absolute_error=1000 * negligible)
    return propagate_errors(mdp, gamma, estimate, policy, components), policy


def _has_residual(mdp: SparseMDP, gamma: float, values: Array, policy: Array) -> bool:
    """Whether one more sweep of `policy` changes a value."""
    components = create_single_component(len(values))
    return bool(run_sweeps(EVALUATE, mdp, gamma, create_estimate(values), policy, components, 1))
