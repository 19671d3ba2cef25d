"""`rachel.solve`: a game's optimal values and policy, and the exact value of other policies."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from rachel.core.jit import Array, bind
from rachel.core.jit.blas import limit_blas_threads
from rachel.core.random import create_rng_state
from rachel.core.validation import validate_float
from rachel.errors import RachelError, UnboundedError, UnsolvableError
from rachel.rl.compiler.runner import GameRunner
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory, resolve_env
from rachel.rl.envs.policies import PolicyLike, as_policy
from rachel.rl.game_tree.information import detect_information, has_hidden_information
from rachel.rl.kernels.action_selection import select_random_actions
from rachel.rl.kernels.hashing import index_rows
from rachel.rl.kernels.step_buffers import StepBuffers
from rachel.rl.solvers.average_reward import solve_average_reward
from rachel.rl.solvers.enumeration import LIMITS, ProgressCallback, SizeLimits, enumerate_states
from rachel.rl.solvers.equilibrium import Equilibrium, solve_equilibrium
from rachel.rl.solvers.mdp import MDPSolution, repeat_for_pairs, restrict_to_policy, select_first_pairs
from rachel.rl.solvers.minimax import solve_zero_sum
from rachel.rl.solvers.state_graph import StateGraph
from rachel.rl.solvers.total_reward import solve_total_reward
from rachel.rl.solvers.transition_table import read_transition_table

_OPTIMALITY_FACTOR = 16  # a graded value equals the optimum within this multiple of their summed errors


class Grade(NamedTuple):
    """A policy's exact expected return, or average reward, and its expected number of steps."""

    value: float
    length: float


def solve(
    env: object,
    gamma: float = 1.0,
    *,
    average: bool = False,
    tolerance: float | None = None,
    on_progress: ProgressCallback | None = None,
) -> Solution | Equilibrium:
    """Solve a game whose chance is discrete, or an env with a table `P`. Time limits are ignored.

    The objective is the total reward, discounted by `gamma`, or with `average` the long-run reward per step.
    A two-player game must be zero-sum or constant-sum, apart from its draws. Each player maximizes its return
    minus the other's, and `value` is the first player's own return.

    With several players and hidden information, the result is an equilibrium of the total reward, within `max_steps`.
    `tolerance` is the exploitability to reach, by default 1e-5 of the range of returns.
    `on_progress` repeatedly receives a description of the current phase.
    """
    validate_float("gamma", gamma, 0, 1, exclusive_minimum=True)
    if tolerance is not None:
        validate_float("tolerance", tolerance, 0, exclusive_minimum=True)
    env_factory = resolve_env(env)
    if gamma == 1 and not average and has_hidden_information(env_factory):
        try:
            return solve_equilibrium(env_factory, tolerance, on_progress)
        except UnsolvableError:
            if not detect_information(env_factory).is_doubtful:  # otherwise minimax decides whether it matters
                raise
    graph = build_state_graph(env_factory, LIMITS, on_progress)
    if on_progress:
        on_progress(f"computing the values of {len(graph.initial_distribution):,} states")
    return Solution(env_factory, graph, gamma, average)


@limit_blas_threads()
def build_state_graph(
    env_factory: EnvFactory, limits: SizeLimits, on_progress: ProgressCallback | None = None
) -> StateGraph:
    if (player_count := env_factory.spaces.players) > 2:
        raise UnsolvableError(f"{env_factory.name} has {player_count} players. The solver takes one or two.")
    if env_factory.runner is None:
        return read_transition_table(env_factory)

    def enumerate_variant() -> StateGraph:
        runner = env_factory.runner
        assert runner is not None
        if (variant := runner.game.get_solver_variant()) is not runner.game:
            runner = GameRunner(variant, runner.encoder, runner.observation_size)
        return enumerate_states(runner, limits, on_progress)

    return env_factory.run_with_widening(enumerate_variant)


class Solution:
    """`value` and `length` are expectations over the initial state. Ties go to the fewest expected steps.

    If the optimal action depends on hidden state, `upper_bound` is True: `value` is then that of a player who
    observes the whole state, and the solution cannot act.
    """

    exploitability = 0.0

    @limit_blas_threads()
    def __init__(self, env_factory: EnvFactory, graph: StateGraph, gamma: float, average: bool) -> None:
        self.spaces, self.gamma, self.average, self._graph = env_factory.spaces, float(gamma), average, graph
        self.states = len(graph.initial_distribution)
        if average and (gamma != 1 or self.spaces.players > 1):
            raise RachelError("The average reward is for games of one player, and takes no gamma.")
        result = self._solve_mdp(graph.mdp.allowed)

        # An action is optimal for an observation if it is optimal in every state with that observation.
        self._optimal_actions = self._to_action_mask(result.optimal)
        if (observation_count := int(graph.observations.size[0])) < self.states:  # otherwise their indices are equal
            states, actions = np.nonzero(~self._optimal_actions)
            self._optimal_actions = np.ones((observation_count, self.spaces.action.count), bool)
            self._optimal_actions[graph.observation_indices[states], actions] = False
        self.upper_bound = not self._optimal_actions.any(axis=1).all()
        if self.upper_bound and self.spaces.players > 1:
            raise UnsolvableError(
                f"{env_factory.name} hides something from its players, so it has no minimax value. "
                "An equilibrium is computed only at gamma 1, and unless perfect_information is True."
            )

        self._acting_player_values = result.values * graph.mdp.signs
        if np.any(graph.reward_sums):  # constant-sum, but not zero-sum
            result = self._evaluate_first_player(result)
            with np.errstate(invalid="ignore"):
                second_player_values = result.values + 2 * self._acting_player_values
            self._acting_player_values = np.where(graph.mdp.signs > 0, result.values, second_player_values)
        self.value, self._error, self.length = self._average_over_initial_states(result)

    def __repr__(self) -> str:
        bound = "at most " if self.upper_bound else ""
        return f"<Solution of {self.states:,} states: value {bound}{self.value:.6g}, {self.length:.6g} steps>"

    def act(
        self, obs: object, mask: ArrayLike | None = None, explore: bool = False, player: ArrayLike | None = None
    ) -> Any:
        """Return an optimal action for one observation, or for each of a batch. It is always legal."""
        rows, is_batch = self.spaces.observation.encode(obs)
        actions = self.spaces.action.decode(self._get_optimal_actions(rows).argmax(axis=1), rows)
        return actions if is_batch else actions[0].item()

    def get_action_probabilities(
        self, obs: object, mask: ArrayLike | None = None, player: ArrayLike | None = None
    ) -> Array:
        """Return 1 for the action of `act` and 0 for the others, for one observation or for each of a batch."""
        rows, is_batch = self.spaces.observation.encode(obs)
        probabilities = self.compute_probabilities(rows)
        return probabilities if is_batch else probabilities[0]

    def compute_probabilities(self, rows: Array, legal: Array | None = None, players: Array | None = None) -> Array:
        return 1.0 * (self._get_optimal_actions(rows).argmax(axis=1)[:, None] == np.arange(self.spaces.action.count))

    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        """With two players, it samples uniformly among the optimal actions."""
        if not self.spaces.is_compatible(batch.spaces):
            raise RachelError(f"This solution is for {self.spaces}, but the env has {batch.spaces}.")
        optimal = buffers.legal.copy()
        sample_actions = bind(select_random_actions, buffers._replace(legal=optimal), create_rng_state(seed))

        def select_actions() -> None:
            optimal[buffers.active] = self._get_optimal_actions(buffers.observations[buffers.active])
            if self.spaces.players > 1:
                sample_actions()
            else:
                buffers.actions[:] = optimal.argmax(axis=1)

        return select_actions

    @limit_blas_threads()
    def grade(self, policy: PolicyLike) -> Grade:
        """Evaluate a policy exactly, with the same objective and no time limit.

        A value that differs from the optimum only by rounding is returned as the optimum.
        """
        if self.spaces.players > 1:
            raise RachelError("Only a policy for one player has a value of its own. Use evaluate with an opponent.")
        graph, batch = self._graph, EnvBatch(self.spaces, min(self.states, 1024), 0)
        select_actions, buffers = as_policy(policy).bind(batch, batch.buffers, 0), batch.buffers
        legal, actions = self._to_action_mask(graph.mdp.allowed), np.zeros(self.states, np.int64)
        for start in range(0, self.states, len(batch)):
            states = np.minimum(np.arange(start, start + len(batch)), self.states - 1)
            buffers.observations[:] = graph.observations.keys[graph.observation_indices[states]]
            buffers.legal[:] = legal[states]
            select_actions()
            actions[states] = buffers.actions
        if not legal[np.arange(self.states), actions].all():
            raise RachelError("The policy chose an action that is not legal.")
        try:
            result = self._solve_mdp(graph.actions == repeat_for_pairs(graph.mdp, actions))
        except UnboundedError:  # the optimum is bounded, so this policy's return diverges downward
            return Grade(-math.inf, math.inf)
        value, error, length = self._average_over_initial_states(result)
        is_optimal = abs(value - self.value) <= _OPTIMALITY_FACTOR * (error + self._error)
        return Grade(self.value if is_optimal else value, length)

    def get_policy_table(self) -> tuple[Array, Array, Array]:
        """Return each observation's row, the index of an optimal action, and the value to the acting player."""
        rows = self._graph.observations.keys[: len(self._optimal_actions)]
        values = np.zeros(len(rows))
        values[self._graph.observation_indices] = self._acting_player_values
        return rows, self._get_optimal_actions(rows).argmax(axis=1), values + 0.0  # adding 0 turns -0 into 0

    def _evaluate_first_player(self, result: MDPSolution) -> MDPSolution:
        """Convert a solution for half the difference of the returns into one for the first player's return."""
        graph = self._graph
        if isinstance(graph.reward_sums, float) and self.gamma == 1 and np.isfinite(result.lengths).all():
            return result._replace(values=result.values + graph.reward_sums / 2)
        policy_mdp = restrict_to_policy(graph.mdp, select_first_pairs(graph.mdp, result.optimal))
        policy_mdp = policy_mdp._replace(rewards=graph.mdp.rewards + graph.compute_reward_sums() / 2)
        return solve_total_reward(policy_mdp, graph.initial_distribution, self.gamma)

    def _solve_mdp(self, allowed: Array) -> MDPSolution:
        mdp, initial_distribution = self._graph.mdp._replace(allowed=allowed), self._graph.initial_distribution
        if self.average:
            return solve_average_reward(mdp, initial_distribution)
        solver = solve_zero_sum if self.spaces.players > 1 else solve_total_reward
        return solver(mdp, initial_distribution, self.gamma)

    def _average_over_initial_states(self, result: MDPSolution) -> tuple[float, float, float]:
        """Return the expected value, its error and the expected length. A value within its error of 0 is 0."""
        states = np.flatnonzero(self._graph.initial_distribution)
        weights = self._graph.initial_distribution[states]
        value, error, length = (float(weights @ array[states]) for array in result[:3])
        return value if abs(value) > error else 0.0, error, length

    def _to_action_mask(self, pair_mask: Array) -> Array:
        shape = self.states, self.spaces.action.count
        return sparse.csr_array((pair_mask, self._graph.actions, self._graph.mdp.pair_offsets), shape).toarray()

    def _get_optimal_actions(self, rows: Array) -> Array:
        if self.upper_bound:
            raise RachelError(
                "The optimal action depends on state that the observation hides, so the value is an upper bound "
                "and the solution cannot act."
            )
        indices = np.empty(len(rows), np.int32)
        index_rows(self._graph.observations, rows, indices, False)
        if (indices < 0).any():
            observation = self.spaces.observation.decode(rows[indices.argmin()])
            raise RachelError(f"The observation {observation} does not occur in play.")
        return self._optimal_actions[indices]
