"""Results depend neither on the scale of rewards nor on states that an optimal policy avoids."""

import itertools
import random
from fractions import Fraction

import pytest
from rl.solvers.tabular_game import TabularGame
from threadpoolctl import threadpool_info, threadpool_limits

import rachel
from rachel.errors import UnboundedError
from rachel.rl.solvers import mdp, minimax

STATE_COUNT = 4
NEARLY_ONE = 1 - Fraction(1, 10**60)
SCALES = [(1e-11,), (1e12,), (1, 1, 1, 1e12), (1e-11, 1e-11, 1e-11, 1, 1e12)]


def compute_exact_value(transitions, policy, gamma, restart=False, transform=lambda reward: reward):
    """Return state 0's value, by Gaussian elimination in rational arithmetic."""
    rows = [[Fraction(row == column) for column in range(len(policy) + 1)] for row in range(len(policy))]
    for state, action in enumerate(policy):
        outcomes = transitions[state][action]
        for next_state, reward in outcomes:
            rows[state][-1] += Fraction(transform(reward)) / len(outcomes)
            if next_state is not None or restart:
                rows[state][next_state or 0] -= Fraction(gamma) / len(outcomes)
    for pivot in reversed(range(len(policy))):
        for row in range(pivot):
            factor = rows[row][pivot] / rows[pivot][pivot]
            rows[row] = [left - factor * right for left, right in zip(rows[row], rows[pivot], strict=True)]
    return rows[0][-1] / rows[0][0]


def generate_transitions(rng, scales, rewards, always_terminates):
    def generate_outcomes():
        next_states = rng.choices([None, *range(STATE_COUNT), *range(STATE_COUNT)], k=rng.randint(1, 2))
        next_states += [None] if always_terminates else []
        return [(next_state, rng.choice(rewards) * rng.choice(scales)) for next_state in next_states]

    return [[generate_outcomes() for _ in range(2)] for _ in range(STATE_COUNT)]


def get_policy(solution):
    rows, actions, _ = solution.get_policy_table()
    reachable = dict(zip(rows[:, 0].tolist(), actions.tolist(), strict=True))
    return [reachable.get(state, 0) for state in range(STATE_COUNT)]


def check_against_brute_force(objective, scales, seed):
    rng, average = random.Random(seed), objective == "average"
    gamma = 0.875 if "discounted" in objective else 1
    acting_players = rng.choices([0, 1], k=STATE_COUNT) if "minimax" in objective else None
    rewards = [-2, -1, 0, 0] if objective == "costs" else [-2, -1, 0, 0, 3]
    transitions = generate_transitions(rng, scales, rewards, objective in ("total", "minimax"))

    def compute_value(policy, **options):
        value = compute_exact_value(transitions, policy, min(gamma, NEARLY_ONE), average, **options)
        return value * (1 - NEARLY_ONE) if average else value

    def get_first_player_actions(policy):
        return [action for state, action in enumerate(policy) if not (acting_players and acting_players[state])]

    values = {policy: compute_value(policy) for policy in itertools.product(range(2), repeat=STATE_COUNT)}

    def get_guaranteed_value(policy):
        actions = get_first_player_actions(policy)
        return min(value for other, value in values.items() if get_first_player_actions(other) == actions)

    expected, game = max(map(get_guaranteed_value, values)), TabularGame(transitions, acting_players)
    if expected < -1e30:
        with pytest.raises(UnboundedError):
            rachel.solve(game)
        return
    solution = rachel.solve(game, gamma, average=average)
    policy = get_policy(solution)
    tolerance = 1e-12 * float(compute_value(policy, transform=abs)) + 1e-30
    assert solution.value == pytest.approx(float(expected), rel=0, abs=tolerance)
    assert float(get_guaranteed_value(policy)) == pytest.approx(float(expected), rel=0, abs=tolerance)
    if not acting_players:
        assert solution.grade(solution).value == solution.value


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize("objective", ["total", "costs", "discounted", "average", "minimax", "discounted minimax"])
def test_matches_rational_brute_force(objective, scales):
    for seed in range(5):
        check_against_brute_force(objective, scales, seed)


def make_chain(reward, penalty, bonus=0, acting_players=None):
    """Action 1 earns `reward` on each of 10 steps, action 0 earns 0, and action 2 enters the penalty state."""
    chain = [[[(state + 1, 0)], [(state + 1, reward)], [(11, 0)]] for state in range(10)]
    return TabularGame([*chain, [[(None, bonus)]], [[(None, -penalty)]]], acting_players)


@pytest.mark.parametrize(("reward", "penalty", "bonus"), [(0.5, 1e12, 0), (1e-11, 1e12, 0), (0.5, 1, 1e12)])
@pytest.mark.parametrize("acting_players", [None, [0] * 12])
def test_small_rewards_beside_large_ones(reward, penalty, bonus, acting_players):
    solution = rachel.solve(make_chain(reward, penalty, bonus, acting_players))
    assert solution.value == pytest.approx(10 * reward + bonus, rel=1e-14, abs=0)
    assert [solution.act(state) for state in range(10)] == [1] * 10
    if not acting_players:
        assert solution.grade(lambda state: int(0 < state[0] < 10)).value < solution.value


@pytest.mark.parametrize("scale", [1e-11, 1, 1e12])
def test_rounded_tie_goes_to_fewer_steps(scale):
    solution = rachel.solve(TabularGame([[[(1, 0.1 * scale)], [(None, 0.3 * scale)]], [[(None, 0.2 * scale)]]]))
    assert (solution.act(0), solution.length) == (1, 1)


def test_repeatable_fair_bet_is_bounded():
    assert rachel.solve(TabularGame([[[(0, 0.1), (0, 0.2), (0, -0.3)], [(None, -1)]]])).value == 0


def test_average_reward_pays_huge_transient_cost():
    game = TabularGame([[[(0, 0)], [(1, -1e12)]], [[(1, 1e-3)], [(0, 0)]]])
    assert rachel.solve(game, average=True).value == pytest.approx(1e-3)


def test_minimax_avoids_unbounded_state(monkeypatch):
    monkeypatch.setattr(minimax, "_MAX_ROUND_SWEEPS", 100)
    transitions = [[[(1, 0)], [(None, -5e9)]], [[(1, -1)], [(None, 0)]]]
    solution = rachel.solve(TabularGame(transitions, [0, 1]))
    assert (solution.value, solution.act(0)) == (-5e9, 1)
    with pytest.raises(UnboundedError):
        rachel.solve(TabularGame(transitions, [1, 1]))


def test_minimax_avoids_reward_before_larger_penalty(monkeypatch):
    """In state 2 the first player may wait forever, or take 1 and enter the penalty state 1."""
    monkeypatch.setattr(minimax, "_MAX_ROUND_SWEEPS", 100)
    transitions = [[[(1, 0)], [(2, 0)]], [[(None, -1e9)]], [[(2, 0)], [(1, 1)]]]
    solution = rachel.solve(TabularGame(transitions, [0, 1, 0]))
    assert (solution.value, solution.act(0), solution.act(2)) == (0, 1, 0)


def make_random_walk(scale):
    """A fair walk on 0..600 from 0, which reflects at 0. Each step costs `scale`, and action 1 costs 1e12 later."""
    walk = [[[(abs(state - 1), -scale), (state + 1, -scale)], [(601, 0)]] for state in range(600)]
    return TabularGame([*walk, [[(None, 0)]], [[(601, -1e12), (0, -1e12)]]])


@pytest.mark.parametrize("scale", [1e-11, 1])
def test_iterative_evaluation_ignores_avoided_state(scale):
    solution = rachel.solve(make_random_walk(scale))
    assert (solution.value / scale, solution.length) == pytest.approx((-(600**2), 600**2 + 1), rel=1e-8)


def test_solver_uses_one_blas_thread(monkeypatch):
    thread_counts, bicgstab = set(), mdp.linalg.bicgstab

    def record_thread_counts(*args, **kwargs):
        thread_counts.update(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")
        return bicgstab(*args, **kwargs)

    monkeypatch.setattr(mdp.linalg, "bicgstab", record_thread_counts)
    with threadpool_limits(2):
        rachel.solve(make_random_walk(1))
    assert thread_counts == {1}


@pytest.mark.parametrize("scale", [1e-15, 1, 1e12])
def test_lookahead_ties_are_relative(scale):
    tied = [[(1, 0)], [(None, 0.1 * scale), (None, 0.2 * scale)], [(None, 0.15 * scale)]]
    game = TabularGame([[*tied, [(None, -1e12)]], [[(None, 0)]]], [0, 0])
    returns = rachel.evaluate("random", game, 60, opponent="lookahead").returns[60:]
    assert set((returns / -scale).round(2)) == {0.1, 0.15, 0.2}
