"""Error rates of the tests and intervals, by simulation without any game."""

import numpy as np
import pytest

from rachel.rl.analysis.statistics import (
    RANDOM_PLAY_ALPHA,
    STRONG_PLAY_ALPHA,
    estimate_ratio,
    find_seat_advantages,
)


def draw_returns(rng, probabilities, count):
    return np.eye(len(probabilities))[rng.choice(len(probabilities), count, p=probabilities)]


@pytest.mark.parametrize(
    ("players", "games", "agents", "training_noise"), [(2, 8, 1, 0), (2, 300, 1, 0), (5, 300, 1, 0), (4, 100, 6, 0.3)]
)
def test_fair_game_is_rarely_called_unfair(players, games, agents, training_noise):
    rng, run_count, false_count = np.random.default_rng(0), 400, 0
    for _ in range(run_count):
        weights = np.exp(training_noise * rng.normal(size=(agents, players)))
        strong = [draw_returns(rng, row / row.sum(), games) for row in weights]
        random = [draw_returns(rng, np.full(players, 1 / players), games)]
        signs = find_seat_advantages(strong, STRONG_PLAY_ALPHA) + find_seat_advantages(random, RANDOM_PLAY_ALPHA)
        false_count += any(signs)
    assert false_count <= 0.05 * run_count


def test_one_dissenting_agent_prevents_a_verdict():
    first_wins, second_wins = np.tile([1.0, 0.0], (500, 1)), np.tile([0.45, 0.55], (500, 1))
    assert find_seat_advantages([first_wins] * 6, STRONG_PLAY_ALPHA) == [1, -1]
    assert find_seat_advantages([first_wins] * 5 + [second_wins], STRONG_PLAY_ALPHA) == [0, 0]


def test_advantage_of_three_points_is_found():
    rng = np.random.default_rng(1)
    groups = [draw_returns(rng, [0.28, 0.25, 0.25, 0.22], 4000) for _ in range(6)]
    assert find_seat_advantages(groups, STRONG_PLAY_ALPHA) == [1, 0, 0, -1]


def test_ratio_interval_covers_with_correlated_trials():
    rng, covered_count = np.random.default_rng(2), 0
    for _ in range(400):
        trials = rng.integers(20, 60, 128)
        estimate = estimate_ratio(rng.binomial(trials, rng.beta(0.3, 0.7, 128)), trials, 128)
        covered_count += estimate.low <= 0.3 <= estimate.high
    assert 0.92 <= covered_count / 400 <= 0.98
