"""Recognizing games that are equivalent to zero-sum games."""

import numpy as np

from rachel.core.jit import Array
from rachel.rl.kernels.bellman import SparseMDP
from rachel.rl.solvers.mdp import evaluate_policy, find_proper_policy, find_ties

_RELATIVE_TOLERANCE = 1e-12


def center_rewards(rewards: Array) -> Array:
    """Subtract the players' mean from each row of `rewards` (outcomes, players), which makes it zero-sum."""
    return rewards - rewards.mean(axis=1, keepdims=True)


class ConstantSumCheck:
    """Whether all rows of rewards passed to `update` have the same sum, up to each row's rounding error."""

    def __init__(self) -> None:
        self.low, self.high = -np.inf, np.inf

    def update(self, rewards: Array) -> None:
        ones = np.ones(rewards.shape[1])
        sums, tolerances = rewards @ ones, _RELATIVE_TOLERANCE * (np.abs(rewards) @ ones)
        self.low = (sums - tolerances).max(initial=self.low)
        self.high = (sums + tolerances).min(initial=self.high)

    @property
    def passed(self) -> bool:
        return bool(self.low <= self.high)


class CompetitiveRewardCheck:
    """Whether the rewards of non-terminal steps have one sum, and those of decisive terminal steps have one sum.

    A draw gives all players one fixed reward, which may be anything from a loser's reward to a winner's.
    """

    def __init__(self) -> None:
        self.steps, self.decisive, self.draws = ConstantSumCheck(), ConstantSumCheck(), ConstantSumCheck()
        self.max_loss, self.min_win = -np.inf, np.inf
        self.draw_reward: float | None = None
        self._terminal_sums, self._terminal_sum = ConstantSumCheck(), 0.0

    def update(self, rewards: Array, terminated: Array) -> None:
        self.steps.update(rewards[~terminated])
        final = rewards[terminated]
        losses, wins = final.min(axis=1), final.max(axis=1)
        drawn = losses == wins
        self._terminal_sums.update(final)
        if len(final):
            self._terminal_sum = float(final[0].sum())
        self.decisive.update(final[~drawn])
        self.draws.update(final[drawn])
        self.max_loss, self.min_win = losses[~drawn].max(initial=self.max_loss), wins[~drawn].min(initial=self.min_win)
        if drawn.any():
            self.draw_reward = wins[drawn][0]

    @property
    def passed(self) -> bool:
        ordered = self.draw_reward is None or self.max_loss <= self.draw_reward <= self.min_win
        return ordered and self.steps.passed and self.decisive.passed and self.draws.passed

    @property
    def terminal_sum(self) -> float | None:
        """The sum of the rewards of every terminal step, if there is one such sum and that of other steps is 0."""
        if not (self._terminal_sums.passed and self.steps.low <= 0 <= self.steps.high):
            return None
        return 0.0 if self._terminal_sums.low <= 0 <= self._terminal_sums.high else self._terminal_sum


def is_return_policy_independent(mdp: SparseMDP) -> bool:
    """Whether termination is always possible, and all terminating policies have the same expected total reward."""
    _, terminating, policy = find_proper_policy(mdp)
    return bool(terminating.all() and find_ties(mdp, 1.0, evaluate_policy(mdp, 1.0, policy), policy).all())
