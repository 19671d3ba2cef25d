"""A policy's optimality gap, where the game supplies its optimum or is small enough to solve."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rachel.errors import UnboundedError, UnsolvableError
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.policies import PolicyLike
from rachel.rl.evaluation.evaluation import Evaluation

if TYPE_CHECKING:
    from rachel.rl.solvers.solution import Solution


@dataclass(frozen=True)
class Gap:
    measure: str  # "return", "discounted return", "reward per step" or, where returns tie, "length"
    optimal: float
    achieved: float
    exact: bool  # whether `achieved` was computed, without any time limit. If not, it is a mean over episodes
    upper_bound: bool = False  # whether `optimal` is for a player who sees the whole state

    @property
    def shortfall(self) -> float:
        return self.achieved - self.optimal if self.measure == "length" else self.optimal - self.achieved

    @property
    def percent(self) -> float:
        return 100 * self.shortfall / abs(self.optimal) if self.optimal else math.nan


def solve_for_report(env_factory: EnvFactory, gamma: float = 0.99) -> Solution:
    """Solve a small game for the total reward or, if it is unbounded, the average or discounted reward."""
    if env_factory.game is None and not hasattr(getattr(env_factory.env, "unwrapped", None), "P"):
        raise UnsolvableError(f"{env_factory.name} is not a rachel.Game and has no transition table to solve.")
    from rachel.rl.solvers.enumeration import REPORT_LIMITS
    from rachel.rl.solvers.solution import Solution, build_state_graph

    graph = build_state_graph(env_factory, REPORT_LIMITS)
    try:
        return Solution(env_factory, graph, 1.0, False)
    except UnboundedError:
        continuing = not graph.mdp.termination_probabilities.any() and env_factory.spaces.players == 1
        return Solution(env_factory, graph, 1.0 if continuing else gamma, continuing)


def compute_optimality_gap(policy: PolicyLike, env_factory: EnvFactory, evaluation: Evaluation) -> Gap | None:
    """For games of one player. `evaluation` is the policy's, and is used where the game supplies its optimum.

    Raise UnsolvableError, with the reason, if the optimum is unknown.
    """
    if env_factory.spaces.players > 1:
        return None
    if env_factory.game and (optimum := env_factory.game.optimum()):
        if np.isclose(evaluation.returns, optimum.value, atol=0).sum() + evaluation.capped >= evaluation.episodes:
            return Gap("length", optimum.length, evaluation.mean_length, exact=False)
        return Gap("return", optimum.value, evaluation.mean_return, exact=False)
    solution = solve_for_report(env_factory, getattr(policy, "gamma", None) or 0.99)
    value, length = solution.grade(policy)
    if value == solution.value and 1.000001 * solution.length < length < math.inf:
        return Gap("length", solution.length, length, True, solution.upper_bound)
    measure = "reward per step" if solution.average else "return" if solution.gamma == 1 else "discounted return"
    return Gap(measure, solution.value, value, True, solution.upper_bound)
