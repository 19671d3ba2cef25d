"""Policy evaluation, policy improvement and reachability on a sparse MDP, in float64.

Every tolerance is relative to the rewards that a state's own policy can collect. So a result depends neither on
the scale of the rewards nor on states that the policy avoids.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from rachel.core.jit import Array
from rachel.rl.kernels import bellman
from rachel.rl.kernels.bellman import ABSORBING, Components, SparseMDP, ValueEstimate
from rachel.rl.solvers.sweeping import create_estimate, create_single_component, find_components, run_sweeps
from rachel.rl.solvers.timeout import check_deadline

# The relative error of one backup, for values that are exact up to rounding and for those of an iterative method
ROUNDING_ERROR, ITERATION_ERROR = 1e-15, 1e-13
MAX_RESIDUAL = 1e-14  # at which iterative methods stop, relative to the magnitude of each state's backup
_MAX_DIRECT_STATES = 500


class MDPSolution(NamedTuple):
    values: Array  # (states,). For the average reward, the gain
    errors: Array  # (states,), the numerical error of each value
    lengths: Array  # (states,), the expected steps to termination; infinite where termination is not certain
    optimal: Array  # bool (pairs,), whether an optimal policy may select the pair


def evaluate_policy(
    mdp: SparseMDP,
    gamma: float,
    policy: Array,
    components: Components | None = None,
    initial_values: Array | None = None,
    reward_errors: Array | None = None,
) -> ValueEstimate:
    """Return the values of `policy` with their errors. `components` must be valid for its pairs."""
    components = components or find_components(restrict_to_policy(mdp, policy))
    estimate = compute_values(mdp, gamma, policy, components, initial_values)
    if reward_errors is not None:
        estimate = estimate._replace(reward_errors=reward_errors)
    return propagate_errors(mdp, gamma, estimate, policy, components)


def compute_values(
    mdp: SparseMDP, gamma: float, policy: Array, components: Components, initial_values: Array | None = None
) -> ValueEstimate:
    """Solve v = r + γ P v: by sweeps if they converge, else by BiCGSTAB, else by LU factorization."""
    values = np.zeros(len(policy)) if initial_values is None else initial_values
    estimate = create_estimate(values, ROUNDING_ERROR)
    if len(policy) <= _MAX_DIRECT_STATES and components.is_cyclic.any():  # LU is more accurate than many sweeps
        components = create_single_component(len(policy))
    if not run_sweeps(bellman.EVALUATE, mdp, gamma, estimate, policy, components, 20) & bellman.UNCONVERGED:
        return estimate
    acting = policy != ABSORBING
    system = get_transitions(mdp)[np.maximum(policy, 0)]
    system.data *= np.repeat(np.where(acting, -gamma, 0.0), np.diff(system.indptr))
    system = system + sparse.eye_array(len(policy), format="csr")
    rewards = np.where(acting, mdp.rewards[policy], 0.0)
    if len(policy) > _MAX_DIRECT_STATES:
        negligible = get_negligible_value(mdp)
        estimate = estimate._replace(relative_error=ITERATION_ERROR, absolute_error=10 * negligible)
        if _solve_iteratively(system, rewards, values, negligible):
            return estimate
    # Diagonal pivots are stable for an M-matrix, and never mix in the rows of unreachable states.
    factorization = linalg.splu(system.tocsc(), diag_pivot_thresh=0)
    values[:] = factorization.solve(rewards)
    values += factorization.solve(rewards - system @ values)
    return estimate


def _solve_iteratively(system: sparse.csr_array, rewards: Array, values: Array, negligible: float) -> bool:
    """Refine `values` in place until each row's residual is small for that row. Return whether it converged."""
    magnitudes = sparse.csr_array((np.abs(system.data), system.indices, system.indptr), system.shape)
    previous_norm, stall_count = np.inf, 0
    max_residuals = MAX_RESIDUAL + np.finfo(float).eps * np.diff(system.indptr)
    for _ in range(12):
        residuals = rewards - system @ values
        # The rounding noise of converged rows with large values would hide the residuals of rows with small ones.
        tolerances = max_residuals * (np.abs(rewards) + magnitudes @ np.abs(values)) + negligible
        if (np.abs(residuals) <= tolerances).all():
            return True
        residuals[np.abs(residuals) <= tolerances / 8] = 0
        norm = np.abs(residuals).max()
        stall_count += not norm < previous_norm / 1000
        if stall_count == 3:
            break
        step = linalg.bicgstab(system, residuals / norm, rtol=1e-8, maxiter=400, callback=lambda _: check_deadline())[0]
        values += norm * np.nan_to_num(step)
        previous_norm = norm
    return False


def propagate_errors(
    mdp: SparseMDP, gamma: float, estimate: ValueEstimate, policy: Array, components: Components
) -> ValueEstimate:
    """Fill `estimate.errors`. The horizon is limited, because distant errors cancel when actions are compared."""
    max_sweeps = 100 if estimate.relative_error == ROUNDING_ERROR and len(policy) <= _MAX_DIRECT_STATES else 6
    run_sweeps(bellman.PROPAGATE_ERRORS, mdp, gamma, estimate, policy, components, max_sweeps)
    return estimate


def improve_policy(
    mdp: SparseMDP, gamma: float, estimate: ValueEstimate, policy: Array, components: Components, max_sweeps: int = 50
) -> Array | None:
    """Improve `policy` in place. Return lower bounds on its new values, or None if it is already greedy."""
    improved = estimate._replace(values=estimate.values.copy(), errors=estimate.errors.copy())
    flags = run_sweeps(bellman.IMPROVE, mdp, gamma, improved, policy, components, max_sweeps)
    return improved.values if flags & bellman.SWITCHED else None


def find_ties(mdp: SparseMDP, gamma: float, estimate: ValueEstimate, policy: Array) -> Array:
    """Return a mask of the allowed pairs that are as good as those of `policy`."""
    tied = np.zeros(len(mdp.rewards), bool)
    bellman.mark_ties(mdp, gamma, estimate, tied)
    return tied | get_policy_mask(mdp, policy)


def find_proper_policy(
    mdp: SparseMDP, components: Components | None = None, absorbing: Array | None = None
) -> tuple[SparseMDP, Array, Array]:
    """Find where termination, or entry into an `absorbing` state, can be made certain.

    Return the MDP restricted to the pairs that keep it possible, the mask of such states, and a policy that does it.
    """
    components = components or create_single_component(len(mdp.signs))
    while True:
        marks = np.zeros(len(mdp.signs)) if absorbing is None else absorbing.astype(float)
        policy = np.full(len(marks), ABSORBING, np.int32)
        run_sweeps(bellman.MARK_TERMINATING, mdp, 1.0, create_estimate(marks), policy, components)
        if (is_marked := marks > 0).all():
            return mdp, is_marked, policy
        safe = mdp.allowed & repeat_for_pairs(mdp, is_marked) & (get_transitions(mdp) @ (1 - marks) == 0)
        if np.array_equal(safe, mdp.allowed):
            return mdp, is_marked, policy
        mdp = mdp._replace(allowed=safe)


def get_negligible_value(mdp: SparseMDP) -> float:
    """Return the magnitude below which an iterative method treats a value as 0."""
    rewards = mdp.rewards
    minimum = min(rewards.min(where=rewards > 0, initial=np.inf), -rewards.max(where=rewards < 0, initial=-np.inf))
    return 1e-30 * float(minimum) if minimum < np.inf else 0.0


def get_transitions(mdp: SparseMDP) -> sparse.csr_array:
    arrays = mdp.probabilities, mdp.next_states, mdp.transition_offsets
    return sparse.csr_array(arrays, (len(mdp.rewards), len(mdp.signs)), copy=False)


def repeat_for_pairs(mdp: SparseMDP, state_values: Array) -> Array:
    return np.repeat(state_values, np.diff(mdp.pair_offsets))


def select_first_pairs(mdp: SparseMDP, mask: Array) -> Array:
    """Return the policy that selects each state's first pair in `mask`. Every state must have one."""
    policy = mdp.pair_offsets[:-1].copy()
    states = np.flatnonzero(~mask[policy])
    while len(states):
        policy[states] += 1
        states = states[~mask[policy[states]]]
    return policy


def restrict_to_policy(mdp: SparseMDP, policy: Array) -> SparseMDP:
    return mdp._replace(allowed=get_policy_mask(mdp, policy))


def get_policy_mask(mdp: SparseMDP, policy: Array) -> Array:
    mask = np.zeros(len(mdp.rewards), bool)
    mask[policy[policy != ABSORBING]] = True
    return mask
