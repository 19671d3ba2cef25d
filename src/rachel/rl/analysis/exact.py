"""What an exact solution says about a game's results and actions."""

import numpy as np
from scipy import sparse

from rachel.core.jit import Array
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.kernels.hashing import index_rows
from rachel.rl.solvers.mdp import MDPSolution, get_transitions, repeat_for_pairs
from rachel.rl.solvers.solution import Solution
from rachel.rl.solvers.state_graph import StateGraph

_TOLERANCE = 1e-9  # relative


class ExactPlayer(Solution):
    """A decision matters if some legal action has a lower value than the best one.

    The masks `is_legal`, `is_never_needed` and `is_always_best` have shape (actions,), and cover all reachable states.
    """

    def __init__(self, env_factory: EnvFactory, graph: StateGraph) -> None:
        super().__init__(env_factory, graph, 1.0, False)
        mdp, values, optimal = graph.mdp, self._result.values, self._result.optimal
        with np.errstate(invalid="ignore"):
            q_values = mdp.rewards + get_transitions(mdp) @ values
        is_worse = ~np.isclose(q_values, repeat_for_pairs(mdp, values), _TOLERANCE, 0) & ~optimal
        is_worse &= ~np.isclose(q_values, repeat_for_pairs(mdp, values), 0, _TOLERANCE * np.abs(mdp.rewards).max())
        if self.spaces.players == 1:  # alone, a slower way to the same return is worse too
            is_worse = ~optimal
        matters = np.logical_or.reduceat(is_worse, mdp.pair_offsets[:-1])
        self._observation_matters = np.bincount(graph.observation_indices, matters) > 0
        is_offered, optimal_counts = repeat_for_pairs(mdp, matters), np.add.reduceat(1 * optimal, mdp.pair_offsets[:-1])

        def count_pairs(mask: Array) -> Array:
            return np.bincount(graph.actions[mask], minlength=self.spaces.action.count)

        offered_counts, best_counts = count_pairs(is_offered), count_pairs(is_offered & optimal)
        sole_best_counts = count_pairs(is_offered & optimal & repeat_for_pairs(mdp, optimal_counts == 1))
        self.is_legal = count_pairs(mdp.allowed) > 0
        is_dominated = self._find_dominated_actions(is_offered & optimal, is_offered & ~optimal)
        self.is_never_needed = ((offered_counts > 0) & (best_counts == 0)) | is_dominated
        self.is_always_best = (best_counts == offered_counts) & (2 * sole_best_counts > offered_counts)
        states = np.flatnonzero(graph.initial_distribution)
        advantage = float(graph.initial_distribution[states] @ values[states])  # half the difference of the returns
        returns = [self.value, self.value - 2 * advantage][: self.spaces.players]
        self.returns = [value if abs(value) > _TOLERANCE * np.abs(mdp.rewards).max() else 0.0 for value in returns]

    def _solve_mdp(self, allowed: Array) -> MDPSolution:
        self._result = super()._solve_mdp(allowed)
        return self._result

    def _find_dominated_actions(self, is_best: Array, is_worse: Array) -> Array:
        """Mark action a if some b is best wherever a is, and also somewhere that a is worse. Masks are of pairs."""
        pairs, shape = (self._graph.actions, self._graph.mdp.pair_offsets), (self.states, self.spaces.action.count)
        best, worse = (sparse.csr_array((mask.astype(np.int32), *pairs), shape) for mask in (is_best, is_worse))
        shared = (best.T @ best).multiply((worse.T @ best) > 0)
        best_counts = best.sum(axis=0)
        return (shared.max(axis=1).toarray() == best_counts) & (best_counts > 0)

    def filter_decisions(self, batch: EnvBatch, mask: Array) -> Array:
        """Narrow a mask of envs to those whose decision matters."""
        indices, result = np.empty(np.count_nonzero(mask), np.int32), mask.copy()
        index_rows(self._graph.observations, batch.buffers.observations[mask], indices, False)
        result[mask] = self._observation_matters[indices]
        return result

    def compute_outcome_probabilities(self, outcomes: Array) -> Array | None:
        """Return the exact probability of each distinct row of sampled returns, if the value determines it.

        It does for one outcome that equals the value, and for two if the rules pay nothing else.
        """
        if len(outcomes) == 1:
            return np.ones(1) if np.allclose(outcomes[0], self.returns, _TOLERANCE, 0) else None
        if len(outcomes) > 2 or outcomes[0, 0] == outcomes[1, 0]:
            return None
        graph, optimal = self._graph, self._result.optimal
        terminations, half_sums = graph.mdp.termination_probabilities[optimal], graph.compute_reward_sums()[optimal] / 2
        rewards = half_sums[:, None] + np.outer(graph.mdp.rewards[optimal], (1, -1))
        tolerances = _TOLERANCE * np.abs(rewards).max(axis=1, keepdims=True)
        matches = [(np.abs(rewards - np.outer(terminations, each)) <= tolerances).all(axis=1) for each in outcomes]
        if not np.logical_or(*matches).all():
            return None
        probability = (self.returns[0] - outcomes[1, 0]) / (outcomes[0, 0] - outcomes[1, 0])
        return np.array([probability, 1 - probability])
