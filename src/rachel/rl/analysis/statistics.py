"""Confidence intervals for sampled games, and the test for a seat advantage."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri, stdtrit

from rachel.core.jit import Array

# Significance levels. The first two bound how often a fair game is called unfair, under either kind of play.
STRONG_PLAY_ALPHA, RANDOM_PLAY_ALPHA, CONCLUSION_ALPHA = 0.025, 0.005, 0.01
_MIN_RELATIVE_ADVANTAGE = 0.01  # of the root mean square advantage. For two seats it is a win rate of 50.5%


class Measurement(NamedTuple):
    """A value with its confidence interval, which is 95% in results. An exact value has an interval of width 0."""

    mean: float
    low: float
    high: float
    exact: bool = False

    @classmethod
    def from_exact(cls, value: float) -> Self:
        return cls(value, value, value, True)

    @property
    def margin(self) -> float:
        return max(self.high - self.mean, self.mean - self.low)


def estimate_mean(groups: Sequence[Array], alpha: float = 0.05, max_count: float = math.inf) -> Measurement:
    """Estimate a mean from one array for each independently trained player. The groups have equal weights.

    The margin is the larger of two: Student's t across all values, of which at most `max_count` are independent, and
    Student's t across the groups' means, which includes the noise of training.
    """
    means, values = np.array([group.mean() for group in groups]), np.concatenate(groups)
    count = min(len(groups) ** 2 / sum(1 / len(group) for group in groups), max_count)
    margin = _get_t_margin(values, count, alpha)
    if len(groups) > 1:
        margin = max(margin, _get_t_margin(means, len(means), alpha))
    mean = float(means.mean())
    return Measurement(mean, mean - margin, mean + margin)


def estimate_rate(groups: Sequence[Array], alpha: float = 0.05, max_count: float = math.inf) -> Measurement:
    """Like `estimate_mean` for boolean arrays, but never narrower than Wilson's interval."""
    mean, low, high, _ = estimate_mean(groups, alpha, max_count)
    wilson = _compute_wilson_bounds(mean, min(sum(map(len, groups)), max_count), alpha)
    return Measurement(mean, max(min(low, wilson[0]), 0.0), min(max(high, wilson[1]), 1.0))


def estimate_ratio(successes: Array, trials: Array, max_count: int, alpha: float = 0.05) -> Measurement | None:
    """Estimate Σ successes / Σ trials from independent clusters, within which trials may be correlated.

    It is Wilson's interval at the effective sample size. If no cluster varies, that is at most `max_count`.
    """
    if not (total := float(trials.sum())):
        return None
    rate, cluster_count = float(successes.sum()) / total, int(np.count_nonzero(trials))
    variance = float(((successes - rate * trials) ** 2).sum()) / total**2 * cluster_count / max(cluster_count - 1, 1)
    count = min(rate * (1 - rate) / variance if variance > 0 else max_count, total)
    return Measurement(rate, *_compute_wilson_bounds(rate, count, alpha))


def is_greater(first: Array, second: Array, alpha: float) -> bool:
    """Whether the mean of `first` exceeds that of `second`, by Welch's one-sided test with conservative freedom."""
    margins = (_get_t_margin(values, len(values), 2 * alpha) for values in (first, second))
    rounding_error = 1e-9 * abs(first.mean())
    return bool(first.mean() - second.mean() > math.hypot(*margins) + rounding_error)


def find_seat_advantages(groups: Sequence[Array], alpha: float, max_count: float = math.inf) -> list[int]:
    """Return 1 for each seat whose return is shown to exceed the mean of all seats, -1 if it is below, and else 0.

    Each group has the returns (games, players) of one independently trained player. In a fair game, the probability
    of any nonzero result is at most `alpha`, by Bonferroni's correction. Two seats need only one test.
    """
    advantages = [returns - returns.mean(axis=1, keepdims=True) for returns in groups]
    pooled, player_count = np.concatenate(advantages), groups[0].shape[1]
    alpha /= 1 if player_count == 2 else player_count
    # As in Wilson's interval, this term keeps a small sample with little variance from being significant.
    min_margin = float(ndtri(alpha / 2) ** 2 * np.abs(pooled).max()) / min(len(pooled), max_count)
    threshold, signs = get_min_advantage(np.concatenate(groups)), []
    for seat in range(player_count):
        columns = [advantage[:, seat] for advantage in advantages]
        estimate = estimate_mean(columns, alpha, max_count)
        # Training can settle on one of several equilibria, which is far from normal noise. So all groups must agree.
        is_unanimous = all(column.mean() * estimate.mean > 0 for column in columns)
        is_shown = is_unanimous and abs(estimate.mean) > max(math.hypot(estimate.margin, min_margin), threshold)
        signs.append(int(np.sign(estimate.mean)) if is_shown else 0)
    return signs


def get_min_advantage(returns: Array) -> float:
    """Return the least advantage that counts as unfair, given sampled returns (games, players)."""
    scale = math.sqrt(returns.var(axis=1).mean())
    return max(_MIN_RELATIVE_ADVANTAGE * scale, 1e-9 * float(np.abs(returns).max()))


def _get_t_margin(values: Array, count: float, alpha: float) -> float:
    if count < 2:
        return math.inf
    return float(stdtrit(count - 1, 1 - alpha / 2) * values.std(ddof=1)) / math.sqrt(count)


def _compute_wilson_bounds(rate: float, count: float, alpha: float) -> tuple[float, float]:
    correction = float(ndtri(alpha / 2)) ** 2 / count
    center = (rate + correction / 2) / (1 + correction)
    margin = math.sqrt(correction * rate * (1 - rate) + correction**2 / 4) / (1 + correction)
    return max(min(center - margin, rate), 0.0), min(max(center + margin, rate), 1.0)
