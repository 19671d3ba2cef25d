import itertools
import math
import runpy

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rl.solvers.tabular_game import TabularGame

import rachel
from rachel.errors import UnboundedError, UnsolvableError
from rachel.games import Cards, GridWorld, TicTacToe
from rachel.rl.envs.factory import resolve_env
from rachel.rl.solvers import enumeration, solution


@pytest.mark.parametrize(
    ("env", "undiscounted", "discounted"),
    [
        ("FrozenLake-v1", 0.823529, 0.542026),
        ("FrozenLake8x8-v1", 1, 0.414640),
        ("Taxi-v4", 7.93, 6.327464),
        ("CliffWalking-v1", -13, -12.247898),
    ],
)
def test_toy_text_reference_values(env, undiscounted, discounted):
    optimum = rachel.solve(env)
    assert (optimum.value, rachel.solve(env, 0.99).value) == pytest.approx((undiscounted, discounted), abs=1e-6)
    evaluation = rachel.evaluate(optimum.act, resolve_env(env, {"max_episode_steps": -1}), 200)
    assert evaluation.capped == 0
    assert abs(evaluation.mean_return - optimum.value) <= np.ptp(evaluation.return_interval) + 1e-9
    assert abs(evaluation.mean_length - optimum.length) <= np.ptp(evaluation.length_interval) + 1e-9


@pytest.mark.parametrize(
    ("hand", "turns"), [(2, 4), (3, 4.75), (4, 7.3125), (5, 9.078125), (6, 12.027344), (7, 14.028320)]
)
def test_cards_reference_values(hand, turns):
    optimum = rachel.solve(Cards(hand))
    assert (optimum.value, optimum.length, optimum.states) == pytest.approx((1, turns, 4**hand), abs=1e-6)
    assert rachel.evaluate(optimum, Cards(hand), 20_000).mean_length == pytest.approx(turns, rel=0.02)


def test_inventory_average_cost(root):
    inventory = runpy.run_path(root / "examples" / "inventory.py")["Inventory"](max_steps=5000)
    optimum = rachel.solve(inventory, average=True)
    assert optimum.value == pytest.approx(-4.3953, abs=1e-4)
    assert rachel.evaluate(optimum, inventory, 100).mean_return / 5000 == pytest.approx(-4.3953, rel=0.01)
    with pytest.raises(UnboundedError, match="average"):
        rachel.solve(inventory)


def compute_brute_force_value(transitions, gamma):
    """Return the best total reward over 2**20 steps among all deterministic policies."""
    results = []
    for policy in itertools.product(range(2), repeat=len(transitions)):
        system = np.zeros((len(transitions) + 1,) * 2)
        system[-1, -1] = 1
        for state, action in enumerate(policy):
            for next_state, reward in transitions[state][action]:
                system[state, -1] += reward / len(transitions[state][action])
                if next_state is not None:
                    system[state, next_state] += gamma / len(transitions[state][action])
        results.append(np.linalg.matrix_power(system, 2**20)[0, -1])
    return max(results)


def generate_transitions(rewards):
    outcome = st.tuples(st.sampled_from([None, 0, 1, 2, 3]), st.sampled_from(rewards))
    return st.lists(st.tuples(*[st.lists(outcome, min_size=1, max_size=2)] * 2), min_size=4, max_size=4)


@given(generate_transitions([-2, -1, 0, 0, 3]), st.sampled_from([0.5, 0.99]))
def test_discounted_value_matches_brute_force(transitions, gamma):
    optimum = rachel.solve(TabularGame(transitions), gamma)
    assert optimum.value == pytest.approx(compute_brute_force_value(transitions, gamma), abs=1e-7)
    assert optimum.grade(optimum.act).value == pytest.approx(optimum.value, abs=1e-7)


@given(generate_transitions([-1, 0, 0]) | generate_transitions([0, 0, 0, 1]))
def test_undiscounted_value_matches_brute_force(transitions):
    expected = compute_brute_force_value(transitions, 1.0)
    if abs(expected) > 1000:
        with pytest.raises(UnboundedError, match="grow" if expected > 0 else "falls"):
            rachel.solve(TabularGame(transitions))
    else:
        optimum = rachel.solve(TabularGame(transitions))
        assert (optimum.value, optimum.grade(optimum.act).value) == pytest.approx((expected, expected), abs=1e-6)


def test_zero_reward_cycle_beats_negative_return():
    optimum = rachel.solve(TabularGame([([(0, 0)], [(1, 1)]), ([(None, -2)],) * 2]))
    assert (optimum.value, optimum.length, optimum.act(0)) == (0, math.inf, 0)


def test_average_reward_ignores_transient_cost():
    optimum = rachel.solve(TabularGame([([(0, 0)], [(1, -1000)]), ([(2, 3)],) * 2, ([(1, -1)],) * 2]), average=True)
    assert (optimum.value, optimum.act(0)) == pytest.approx((1, 1))


def test_stochastic_cyclic_zero_sum_game():
    """Each may pass, or shoot and hit half the time: v = 1/2 - v/2."""
    game = TabularGame([([(1, 0)], [(None, 1), (1, 0)]), ([(0, 0)], [(None, -1), (0, 0)])], [0, 1])
    optimum = rachel.solve(game)
    assert (optimum.value, optimum.length, optimum.act(0), optimum.act(1)) == pytest.approx((1 / 3, 2, 1, 1))


def test_leading_player_terminates():
    optimum = rachel.solve(TabularGame([([(1, 0)], [(None, 1)]), ([(0, 0)],) * 2], [0, 1]))
    assert (optimum.value, optimum.act(0)) == (1, 1)


def test_exact_and_deep_lookahead_never_lose():
    assert rachel.solve(TicTacToe()).value == 0
    assert rachel.solve(TicTacToe(3, 4)).value == 1
    for opponent in "exact", "lookahead:9":
        evaluation = rachel.evaluate("random", TicTacToe(), 300 if opponent == "exact" else 3, opponent=opponent)
        assert evaluation.returns.max() <= 0
        assert evaluation.seats[1].losses.mean > 0.6


def test_hidden_state_gives_upper_bound():
    class Guess(rachel.Game):
        compiled, actions = False, 2

        def start(self, chance):
            return chance.integer(2)

        def observe(self, state):
            return 0

        def move(self, state, action, chance):
            return state, state == action, True

    optimum = rachel.solve(Guess())
    assert (optimum.value, optimum.upper_bound, optimum.grade(lambda _: 0).value) == (1, True, 0.5)
    with pytest.raises(rachel.RachelError, match="upper bound"):
        optimum.act(0)


def test_gridworld_solver_variant():
    optimum = rachel.solve(GridWorld(map="S.X./.XG./....", reward_rng=5))
    assert (optimum.value, optimum.length, optimum.states) == (195, 5, 9)


def test_unsolvable_env_errors(monkeypatch):
    class Noisy(TabularGame):
        def start(self, chance):
            return int(chance.uniform())

    scaled = gymnasium.wrappers.TransformReward(gymnasium.make("CliffWalking-v1"), lambda reward: 2 * reward)
    for env, message in (
        ("CartPole-v1", "table of transitions"),
        (scaled, "wrapper"),
        (Noisy([([(None, 0)],) * 2]), "uniform"),
    ):
        with pytest.raises(UnsolvableError, match=message):
            rachel.solve(env)
    monkeypatch.setattr(solution, "LIMITS", enumeration.REPORT_LIMITS)
    with pytest.raises(UnsolvableError, match="too large to solve"):
        rachel.solve(Cards(30))


def test_evaluation_uses_common_random_numbers():
    def discard_rarest_suit(observation):
        hand = observation.reshape(-1, 4)
        return int((hand @ hand.sum(axis=0)).argmin())

    rule, optimum = (rachel.evaluate(policy, Cards(4), 500) for policy in (discard_rarest_suit, rachel.solve(Cards(4))))
    np.testing.assert_array_equal(rule.lengths, optimum.lengths)
    assert rule.gain_over(optimum) == (0, 0, 0)
