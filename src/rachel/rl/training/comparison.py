"""Paired comparison of policies on the same episodes.

Scores have shape (episodes, 2): the return, and a tie-breaker that is higher if positive returns come sooner.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rachel.core.jit import Array
from rachel.core.random import derive_seed
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.policies import JointPolicy, Policy, get_default_opening_length
from rachel.rl.envs.rollout import play_episodes

Z_THRESHOLD = 2.0
MIN_EPISODES, _MAX_EPISODES = 6, 20_000


@dataclass
class Evaluator:
    """Plays the evaluation episodes at one point of a run, and counts their steps."""

    env_factory: EnvFactory
    seed: int
    trained_steps: int  # in this run
    episode_length: float  # the moving average in training
    game_defaults: bool
    should_stop: Callable[[], bool]
    hidden_information: bool = False  # whether the policies are mixed equilibrium strategies
    step_count: int = 0

    @property
    def max_steps(self) -> int:
        length = self.episode_length
        return max(200, int(6 * length)) if self.game_defaults else max(1000, int(10 * length))

    def get_episode_count(self, fraction: float, minimum: int = MIN_EPISODES, length: float | None = None) -> int:
        """Return how many episodes of `length` steps cost `fraction` of the training steps."""
        return int(min(max(fraction * self.trained_steps / (length or self.episode_length), minimum), _MAX_EPISODES))

    def score_policy(self, policy: Policy, episodes: int, seed: int, player: int = 0) -> Array:
        seed = derive_seed(self.seed, seed, 1)
        results = play_episodes(policy, self.env_factory, episodes, seed, self.max_steps, self.should_stop)
        self.step_count += int(results.lengths.sum())
        returns, is_single_player = results.returns[:, player], self.env_factory.spaces.players == 1
        tie_breakers = -np.sign(returns) * results.lengths if is_single_player else np.zeros(episodes)
        return np.column_stack([returns, tie_breakers])

    def score_pair(self, first: Policy, second: Policy, episodes: int) -> tuple[Array, Array]:
        """Score both policies. With several players, each plays every position against copies of the other."""
        return self._score_against(first, second, episodes), self._score_against(second, first, episodes)

    def _score_against(self, policy: Policy, opponent: Policy, episodes: int) -> Array:
        players = self.env_factory.spaces.players
        if players == 1:
            return self.score_policy(policy, episodes, self.trained_steps)
        opening = 0 if self.hidden_information else get_default_opening_length(players, self.episode_length)
        scores = []
        for player in range(players):
            joint = JointPolicy([policy if index == player else opponent for index in range(players)], opening)
            scores.append(self.score_policy(joint, math.ceil(episodes / (2 * players)), self.trained_steps, player))
        return np.concatenate(scores)


def compute_paired_z_score(scores: Array, baseline: Array, margins: Array | tuple[float, float] = (0.0, 0.0)) -> float:
    """(mean(scores - baseline) - margin) / standard error: of returns, or of tie-breakers if 99% of returns tie."""
    gains = scores - baseline
    column = 0 if np.count_nonzero(gains[:, 0]) > 0.01 * len(gains) else 1
    mean, error = gains[:, column].mean() - margins[column], gains[:, column].std() / np.sqrt(len(gains))
    return float(mean / error) if error > 0 else float(np.sign(mean)) * 1e9
