"""The optimal long-run reward per step, by multichain policy iteration (Puterman 1994, section 9.2)."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from rachel.core.jit import Array
from rachel.rl.kernels.bellman import SparseMDP, ValueEstimate
from rachel.rl.solvers.mdp import (
    ITERATION_ERROR,
    MDPSolution,
    evaluate_policy,
    find_ties,
    get_transitions,
    improve_policy,
    repeat_for_pairs,
    select_first_pairs,
)
from rachel.rl.solvers.sweeping import create_estimate, create_single_component, find_components


def solve_average_reward(mdp: SparseMDP, initial_distribution: Array | None) -> MDPSolution:
    """Maximize the gain. A terminated episode restarts from `initial_distribution`, or earns 0 if that is None."""
    state_count, pair_count = len(mdp.signs), len(mdp.rewards)
    durations = np.ones(state_count)
    if mdp.termination_probabilities.any():
        mdp = _add_terminal_state(mdp, initial_distribution)
        durations = np.r_[durations, 1.0 if initial_distribution is None else 0.0]  # a restart is not a step
    policy, visited = _select_initial_policy(mdp), set()
    gain_mdp = mdp._replace(rewards=np.zeros(len(mdp.rewards)))
    components = create_single_component(len(policy))
    while True:
        gains, biases = _evaluate_gain_and_bias(mdp, policy, durations)
        recurs = (key := hash(policy.tobytes())) in visited  # only rounding can make a policy recur
        visited.add(key)
        bias_mdp = mdp._replace(rewards=mdp.rewards - repeat_for_pairs(mdp, gains.values * durations))
        if np.ptp(gains.values):
            if not recurs and improve_policy(gain_mdp, 1.0, gains, policy, components) is not None:
                continue
            bias_mdp = bias_mdp._replace(allowed=find_ties(gain_mdp, 1.0, gains, policy))
        if recurs or improve_policy(bias_mdp, 1.0, biases, policy, components) is None:
            optimal = find_ties(bias_mdp, 1.0, biases, policy)[:pair_count]
            lengths = np.full(state_count, np.inf)
            return MDPSolution(gains.values[:state_count], gains.errors[:state_count], lengths, optimal)


def _select_initial_policy(mdp: SparseMDP) -> Array:
    """Run damped value iteration until its greedy policy is stable, which saves most policy evaluations."""
    transitions, rewards = get_transitions(mdp), np.where(mdp.allowed, mdp.rewards, -np.inf)
    values, policy = np.zeros(len(mdp.signs)), select_first_pairs(mdp, mdp.allowed)
    for iteration in range(1, 65):
        q_values = rewards + transitions @ values
        max_q_values = np.maximum.reduceat(q_values, mdp.pair_offsets[:-1])
        values = (values + max_q_values) / 2
        if iteration % 8 == 0:
            previous, policy = policy, select_first_pairs(mdp, q_values == repeat_for_pairs(mdp, max_q_values))
            if np.array_equal(policy, previous):
                break
    return policy


def _evaluate_gain_and_bias(mdp: SparseMDP, policy: Array, durations: Array) -> tuple[ValueEstimate, ValueEstimate]:
    """Solve g = P g and h = r - g + P h, with h = 0 at one reference state of each recurrent class.

    Entering a reference state ends a renewal cycle, and a class's gain is its cycle's reward over its duration.
    """
    transitions, rewards = get_transitions(mdp)[policy], mdp.rewards[policy]
    references = _select_reference_states(transitions)
    renewals = transitions[:, references]
    transitions.data[np.isin(transitions.indices, references)] = 0
    transitions.eliminate_zeros()
    chain = _create_mdp(np.arange(len(policy) + 1), rewards, renewals.sum(axis=1), transitions)
    states, components = np.arange(len(policy), dtype=np.int32), find_components(chain)

    def accumulate(values: Array, errors: Array | None = None) -> ValueEstimate:
        return evaluate_policy(chain._replace(rewards=values), 1.0, states, components, reward_errors=errors)

    def broadcast(class_values: Array) -> Array:
        """Weight one value for each class by each state's probability of ending in that class."""
        if not np.ptp(class_values):
            return np.full(len(policy), class_values[0])
        return accumulate(renewals @ class_values).values

    times, totals = accumulate(durations).values, accumulate(rewards)
    gains = broadcast(totals.values[references] / times[references])
    gain_errors = broadcast((totals.errors + ITERATION_ERROR * np.abs(totals.values))[references] / times[references])
    biases = accumulate(rewards - gains * durations, gain_errors)
    corrections = broadcast(biases.values[references] / times[references])  # one step of iterative refinement
    biases.values[:] -= corrections * times
    return create_estimate(gains + corrections, biases.relative_error)._replace(errors=gain_errors), biases


def _select_reference_states(transitions: sparse.csr_array) -> Array:
    """Return a frequently visited state of each recurrent class, so that renewal cycles are short."""
    class_count, labels = csgraph.connected_components(transitions, connection="strong")
    source_labels, recurrent = np.repeat(labels, np.diff(transitions.indptr)), np.ones(class_count, bool)
    recurrent[source_labels[source_labels != labels[transitions.indices]]] = False
    occupancy = recurrent[labels].astype(float)
    for _ in range(30):
        occupancy += occupancy @ transitions
    order = np.argsort(-occupancy, kind="stable")
    return order[np.unique(labels[order], return_index=True)[1]][recurrent]


def _add_terminal_state(mdp: SparseMDP, initial_distribution: Array | None) -> SparseMDP:
    """Redirect termination to a new last state, whose one pair restarts or loops."""
    last_row = np.r_[np.zeros(len(mdp.signs)), 1] if initial_distribution is None else np.r_[initial_distribution, 0]
    transitions = sparse.hstack([get_transitions(mdp), sparse.csr_array(mdp.termination_probabilities[:, None])])
    transitions = sparse.vstack([transitions, sparse.csr_array(last_row[None])], format="csr")
    rewards = np.r_[mdp.rewards, 0]
    extended = _create_mdp(np.r_[mdp.pair_offsets, len(rewards)], rewards, np.zeros(len(rewards)), transitions)
    return extended._replace(allowed=np.r_[mdp.allowed, True])


def _create_mdp(pair_offsets: Array, rewards: Array, terminations: Array, transitions: sparse.csr_array) -> SparseMDP:
    signs, allowed = np.ones(len(pair_offsets) - 1, np.int8), np.ones(len(rewards), bool)
    offsets, next_states = (array.astype(np.int32, copy=False) for array in (transitions.indptr, transitions.indices))
    pair_offsets = pair_offsets.astype(np.int32)
    return SparseMDP(pair_offsets, signs, rewards, terminations, allowed, offsets, next_states, transitions.data)
