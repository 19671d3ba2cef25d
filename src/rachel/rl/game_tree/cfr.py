"""Searching a game tree for an equilibrium whose policy depends on the view alone."""

import math
from typing import Self

import numpy as np

from rachel.core.jit import Array, get_entry_point
from rachel.core.serialization.model_file import restore_arrays, validate_array
from rachel.rl.game_tree.strategy import MixedStrategy
from rachel.rl.game_tree.tree import GameTree, PolicyGrade
from rachel.rl.kernels import cfr as kernels
from rachel.rl.kernels.cfr import PolicyLayout, RegretState

DEFAULT_RELATIVE_TOLERANCE = 1e-5  # of the range of returns
_MAX_BLOCK_WORK = 30_000_000  # terminals and sequences visited in one kernel call
_MAX_WORK, _MAX_ITERATIONS = 10**11, 10**6  # of one variant
_DISCOUNTED_ONLY_ITERATIONS = 400
_LEADER_RATIO = 4  # the variant with the lower exploitability gets this many times the other's iterations
# A variant has stalled if quadrupling its iterations has not lowered its exploitability to this fraction.
_STALL_FRACTION, _MIN_STALL_ITERATIONS = 0.8, 2000
_RECALL_FACTOR = 10  # the observation is at fault if perfect recall lowers the exploitability by this factor


class _Variant:
    """One run of discounted CFR or predictive CFR+, and its least exploitable policy so far."""

    def __init__(self, tree: GameTree, layout: PolicyLayout, is_predictive: bool) -> None:
        self.tree, self.layout, self.is_predictive = tree, layout, is_predictive
        self.policy = np.ones(int(layout.sizes.sum()))
        kernels.normalize_policy(layout, self.policy, self.policy, self.policy)
        plans = tree.compute_plans(self.policy, layout)
        policy_sum, regrets, new_regrets = np.zeros((3, len(self.policy)))
        self.state = RegretState(self.policy.copy(), policy_sum, regrets, new_regrets, plans, np.zeros_like(plans))
        self.grade, self.iterations = tree.grade_policy(self.policy, layout), 0
        get_entry_point(kernels.run_iterations, tree.form, layout, self.state, 0, 0, True)  # compiles before any timer
        self.curve = [(0, self.grade.exploitability)]
        self.work = tree.form.payoffs.size + tree.sequence_count  # of one iteration

    def advance(self, max_iterations: float) -> int:
        """Run a block of iterations, grade the result, and return their count."""
        count = int(min(max(10, self.iterations // 12), max(_MAX_BLOCK_WORK // self.work, 5), max_iterations))
        kernels.run_iterations(self.tree.form, self.layout, self.state, self.iterations, count, self.is_predictive)
        self.iterations += count
        average = np.empty_like(self.policy)
        kernels.normalize_policy(self.layout, self.state.policy_sum, self.state.policy, average)
        # Only the average is certain to converge, but the last predictive iterate is often far closer.
        for policy in [average, self.state.policy.copy()] if self.is_predictive else [average]:
            if (grade := self.tree.grade_policy(policy, self.layout)).exploitability < self.grade.exploitability:
                self.policy, self.grade = policy, grade
        self.curve.append((self.iterations, self.grade.exploitability))
        return count

    def _get_arrays(self) -> dict[str, Array]:
        policy, policy_sum, regrets, new_regrets, plans, _ = self.state
        return {
            "best_policy": self.policy,
            "policy": policy,
            "policy_sum": policy_sum,
            "regrets": regrets,
            "new_regrets": new_regrets,
            "plans": plans,
        }

    def state_dict(self) -> dict[str, Array]:
        return self._get_arrays() | {"curve": np.array(self.curve)}

    def load_state_dict(self, state: dict[str, Array]) -> Self:
        restore_arrays(self._get_arrays(), state)
        curve = validate_array(state["curve"], "curve", (None, 2), np.float64)
        self.curve += [(int(iterations), value) for iterations, value in curve[1:].tolist()]
        self.grade, self.iterations = self.tree.grade_policy(self.policy, self.layout), self.curve[-1][0]
        return self

    @property
    def has_stalled(self) -> bool:
        if self.iterations >= min(_MAX_ITERATIONS, _MAX_WORK / self.work):
            return True
        earlier = next(value for iterations, value in reversed(self.curve) if iterations <= self.iterations / 4)
        return self.iterations >= _MIN_STALL_ITERATIONS and self.grade.exploitability > _STALL_FRACTION * earlier


class _Portfolio:
    """Neither variant is faster on all games, so both run, and the better one gets most of the iterations."""

    def __init__(self, tree: GameTree, layout: PolicyLayout, tolerance: float) -> None:
        self.variants, self.tolerance = [_Variant(tree, layout, False)], tolerance

    @property
    def best(self) -> _Variant:
        return min(self.variants, key=lambda variant: variant.grade.exploitability)

    @property
    def is_finished(self) -> bool:
        return self.best.grade.exploitability <= self.tolerance or all(each.has_stalled for each in self.variants)

    def advance(self, max_iterations: float) -> int:
        running = [variant for variant in self.variants if not variant.has_stalled]
        leader = min(running, key=lambda variant: variant.grade.exploitability)
        lagging = [variant for variant in running if _LEADER_RATIO * variant.iterations < leader.iterations]
        count = (lagging[0] if lagging else leader).advance(max_iterations)
        if len(self.variants) == 1 and leader.iterations >= _DISCOUNTED_ONLY_ITERATIONS:
            self.variants.append(_Variant(leader.tree, leader.layout, True))
        return count


class EquilibriumSearch:
    """Call `advance` until `is_finished`. `grade` is exact, and its best responses have perfect recall.

    Information sets with one view share their regrets. If that stalls, CFR runs again with perfect recall. Its result,
    averaged over each view, is either an equilibrium too, or shows what the observation forgets.
    """

    def __init__(self, tree: GameTree, tolerance: float | None) -> None:
        self.tree, self.iterations = tree, 0
        self.tolerance = DEFAULT_RELATIVE_TOLERANCE * tree.return_range if tolerance is None else tolerance
        self._portfolio = _Portfolio(tree, tree.view_layout, self.tolerance)
        self._recall_portfolio: _Portfolio | None = None
        self.policy, self.grade = self._portfolio.best.policy, self._portfolio.best.grade

    @property
    def is_finished(self) -> bool:
        return self.grade.exploitability <= self.tolerance or (self._recall_portfolio or self._portfolio).is_finished

    @property
    def fraction(self) -> float:
        """An estimate of the progress, which assumes that the exploitability falls as 1 / iterations."""
        return 1.0 if self.is_finished else self.tolerance / self.grade.exploitability

    def advance(self, max_iterations: float = math.inf) -> None:
        if self._recall_portfolio:
            self.iterations += self._recall_portfolio.advance(max_iterations)
        else:
            self.iterations += self._portfolio.advance(max_iterations)
            self._keep_if_better(self._portfolio.best.policy, self._portfolio.best.grade)
            if self.is_finished and self.grade.exploitability > self.tolerance and not self.tree.has_perfect_recall:
                self._recall_portfolio = _Portfolio(self.tree, self.tree.history_layout, self.tolerance / 2)
        if self._recall_portfolio and self._recall_portfolio.is_finished:
            self.add_candidate(self._average_over_views(self._recall_portfolio.best.policy))

    def state_dict(self) -> list[list[dict[str, Array]]]:
        """Return the state of each variant of each portfolio."""
        portfolios = filter(None, (self._portfolio, self._recall_portfolio))
        return [[variant.state_dict() for variant in portfolio.variants] for portfolio in portfolios]

    def load_state_dict(self, state: list[list[dict[str, Array]]]) -> None:
        if len(state) > 1:
            self._recall_portfolio = _Portfolio(self.tree, self.tree.history_layout, self.tolerance / 2)
        for portfolio, variants in zip(filter(None, (self._portfolio, self._recall_portfolio)), state, strict=True):
            layout = portfolio.best.layout
            portfolio.variants = [
                _Variant(self.tree, layout, index > 0).load_state_dict(each) for index, each in enumerate(variants)
            ]
        self.iterations = sum(int(variant["curve"][-1, 0]) for variants in state for variant in variants)

    def add_candidate(self, policy: Array) -> None:
        """Grade a policy in `view_layout`, and keep it if it is the least exploitable."""
        self._keep_if_better(policy, self.tree.grade_policy(policy, self.tree.view_layout))

    def _keep_if_better(self, policy: Array, grade: PolicyGrade) -> None:
        if grade.exploitability < self.grade.exploitability:
            self.policy, self.grade = policy, grade

    def _average_over_views(self, history_policy: Array) -> Array:
        """Weight each information set by the probability that its player's own actions reach it."""
        tree, layout = self.tree, self.tree.view_layout
        order = np.argsort(tree.form.first_sequences)
        shifts = (layout.information_set_starts - tree.history_layout.starts)[order]
        targets = np.arange(len(history_policy)) + np.repeat(shifts, tree.form.action_counts[order])
        plans = tree.compute_plans(history_policy, tree.history_layout)[tree.spaces.players :]
        policy = np.empty_like(self.policy)
        kernels.normalize_policy(layout, np.bincount(targets, plans), self.policy, policy)
        return policy

    def create_strategy(self) -> MixedStrategy:
        return MixedStrategy.from_tree(self.tree, self.policy)

    def describe_shortfall(self) -> str | None:
        """Return why the exploitability is above the tolerance, if it is."""
        if self.grade.exploitability <= self.tolerance:
            return None
        text = f"CFR stopped at an exploitability of {self.grade.exploitability:.3g}, not {self.tolerance:.3g}."
        is_guaranteed = self.tree.spaces.players == 2 and self.tree.is_constant_sum
        return text if is_guaranteed else f"{text} It is certain to converge only for two players and a constant sum."

    def describe_forgetting(self) -> str | None:
        """If equilibrium play needs more than the observation, return a message with two histories that it confuses."""
        if self._recall_portfolio is None:
            return None
        best = self._recall_portfolio.best
        if self.grade.exploitability <= _RECALL_FACTOR * max(best.grade.exploitability, self.tolerance):
            return None
        first, second = _find_confused_information_sets(self.tree, best.policy)
        seat = self.tree.views.players[self.tree.view_indices[first]] + 1
        return (
            f"The observation forgets something that equilibrium play needs. Seat {seat} should play differently after "
            f"these two histories, but they end in the same observation:\n  1. {self.tree.format_history(first)}\n"
            f"  2. {self.tree.format_history(second)}\nWith perfect recall the first seat's return is "
            f"{best.grade.returns[0]:.4g}. The best policy found without it has an exploitability of "
            f"{self.grade.exploitability:.3g}. Add what distinguishes the histories to observe()."
        )


def _find_confused_information_sets(tree: GameTree, policy: Array) -> tuple[int, int]:
    """Return two information sets of one view that `policy` reaches often and plays differently."""
    form, layout = tree.form, tree.history_layout
    plans, values = tree.compute_plans(policy, layout), np.zeros(tree.sequence_count)
    reach = np.zeros(len(form.parents))
    for player in range(tree.spaces.players):
        kernels.compute_terminal_values(form, tree.terminal_probabilities, plans, player, values)
        kernels.back_up_values(form, layout, policy, player, values, np.zeros_like(policy))
        own = slice(*form.player_offsets[player : player + 2])
        reach[own] = values[form.first_sequences[own]] * plans[form.parents[own]]
    # Compare each information set with the most probable one of its view.
    order = np.lexsort((-reach, tree.view_indices))
    references = order[np.searchsorted(tree.view_indices[order], tree.view_indices)]
    distances = np.zeros(len(reach))
    for action in range(form.action_counts.max()):
        rows = np.flatnonzero(form.action_counts > action)
        distances[rows] += np.abs(
            policy[layout.starts[rows] + action] - policy[layout.starts[references[rows]] + action]
        )
    index = int(((reach + 1e-12) * distances).argmax())
    return int(references[index]), index
