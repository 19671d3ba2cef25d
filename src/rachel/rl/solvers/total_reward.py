"""The optimal total or discounted reward of one player, by policy iteration."""

import numpy as np

from rachel.core.jit import Array
from rachel.errors import UnboundedError
from rachel.rl.kernels.bellman import (
    ABSORBING,
    MARK_NON_ABSORBING,
    MAX_CACHED_STATES,
    Components,
    SparseMDP,
    ValueEstimate,
)
from rachel.rl.solvers.average_reward import solve_average_reward
from rachel.rl.solvers.mdp import (
    MDPSolution,
    evaluate_policy,
    find_proper_policy,
    find_ties,
    improve_policy,
    restrict_to_policy,
    select_first_pairs,
)
from rachel.rl.solvers.shortest_paths import follow_shortest_paths, is_deterministic
from rachel.rl.solvers.sweeping import create_estimate, find_components, run_sweeps

_MAX_IMPROVEMENT_SWEEPS = 64


def solve_total_reward(mdp: SparseMDP, initial_distribution: Array, gamma: float) -> MDPSolution:
    """Maximize the expected return. Ties go to the fewest expected steps."""
    policy = absorbing_pairs = select_first_pairs(mdp, mdp.allowed)
    bounded, components = np.ones(len(policy), bool), find_components(mdp)
    if gamma == 1:
        mdp, bounded, policy = _restrict_to_bounded_returns(mdp, components, initial_distribution, absorbing_pairs)
    estimate = _iterate_policy(mdp, gamma, policy, components)
    tied_mdp = mdp._replace(allowed=find_ties(mdp, gamma, estimate, policy))
    lengths, optimal = _minimize_steps(tied_mdp)
    optimal[np.where(policy == ABSORBING, absorbing_pairs, policy)[np.isinf(lengths)]] = True
    estimate.values[~bounded] = -np.inf
    return MDPSolution(estimate.values, estimate.errors, lengths, optimal)


def _minimize_steps(mdp: SparseMDP) -> tuple[Array, Array]:
    """Return each state's fewest expected steps to termination, and the mask of the pairs that achieve them."""
    components = find_components(mdp)
    mdp, terminating, policy = find_proper_policy(mdp._replace(rewards=np.full(len(mdp.rewards), -1.0)), components)
    estimate = _iterate_policy(mdp, 1.0, policy, components)
    return np.where(terminating, -estimate.values, np.inf), find_ties(mdp, 1.0, estimate, policy)


def _restrict_to_bounded_returns(
    mdp: SparseMDP, components: Components, initial_distribution: Array, absorbing_pairs: Array
) -> tuple[SparseMDP, Array, Array]:
    """`find_proper_policy`, where zero-reward cycles are absorbing. Write their pairs into `absorbing_pairs`."""
    non_absorbing, zero_reward_mdp = np.zeros(len(mdp.signs)), mdp._replace(allowed=mdp.allowed & (mdp.rewards == 0))
    run_sweeps(MARK_NON_ABSORBING, zero_reward_mdp, 1.0, create_estimate(non_absorbing), absorbing_pairs, components)
    restricted, bounded, policy = find_proper_policy(mdp, components, non_absorbing == 0)
    if not bounded.all() and (mdp.rewards[mdp.allowed & ~restricted.allowed] >= 0).any():
        average = solve_average_reward(mdp, None)
        if (average.values > average.errors)[initial_distribution > 0].any():
            raise _create_unbounded_error("can grow without limit")
    if initial_distribution[~bounded].any():
        raise _create_unbounded_error("falls without limit, or does not converge, under every policy")
    return restricted, bounded, policy


def _iterate_policy(mdp: SparseMDP, gamma: float, policy: Array, components: Components) -> ValueEstimate:
    """Make `policy` optimal in place, and return its values. At gamma 1 the initial policy must be proper."""
    is_cyclic = components.is_cyclic.any()  # if so, a policy's own components may be smaller
    if np.diff(components.offsets).max() > MAX_CACHED_STATES and is_deterministic(mdp):
        follow_shortest_paths(mdp, policy)
    values, visited = None, set[int]()
    while True:
        policy_mdp = restrict_to_policy(mdp, policy)
        policy_components = find_components(policy_mdp) if is_cyclic else components
        # Each switch was a strict improvement, so a cycle that the policy now has is one of positive reward.
        may_cycle = gamma == 1 and visited and policy_components.is_cyclic.any()
        if may_cycle and not find_proper_policy(policy_mdp, policy_components, policy == ABSORBING)[1].all():
            raise _create_unbounded_error("can grow without limit")
        estimate = evaluate_policy(mdp, gamma, policy, policy_components, values)
        if (key := hash(policy.tobytes())) in visited:  # only rounding can make a policy recur
            return estimate
        visited.add(key)
        # Early policies gain most from an exact evaluation, and later ones from more sweeps.
        max_sweeps = min(4 ** len(visited), _MAX_IMPROVEMENT_SWEEPS)
        if (values := improve_policy(mdp, gamma, estimate, policy, components, max_sweeps)) is None:
            return estimate


def _create_unbounded_error(behavior: str) -> UnboundedError:
    return UnboundedError(
        f"The value is unbounded: the total reward {behavior}. Solve for the average reward of a step "
        "(--average, or average=True), or with a gamma below 1."
    )
