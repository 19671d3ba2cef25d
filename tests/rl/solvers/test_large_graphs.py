"""The ordering, threading and limits that only games with many states use."""

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import csgraph
from threadpoolctl import threadpool_limits

import rachel
from rachel.errors import UnsolvableError
from rachel.games import Cards, GridWorld, TicTacToe
from rachel.rl.envs.factory import resolve_env
from rachel.rl.kernels.bellman import SparseMDP
from rachel.rl.solvers import enumeration, sweeping
from rachel.rl.solvers.solution import build_state_graph
from rachel.rl.solvers.timeout import limit_solver_time


@pytest.mark.parametrize("seed", range(5))
def test_components_match_scipy(seed):
    rng, state_count = np.random.default_rng(seed), 200
    transitions = sparse.random_array(
        (2 * state_count, state_count), density=0.004 + seed / 2000, format="csr", rng=rng
    )
    allowed, zeros = rng.random(2 * state_count) < 0.8, np.zeros(2 * state_count)
    pair_offsets, signs = np.arange(0, 2 * state_count + 1, 2, np.int32), np.ones(state_count, np.int8)
    arrays = transitions.indptr, transitions.indices, transitions.data
    states, offsets, is_cyclic = sweeping.find_components(
        SparseMDP(pair_offsets, signs, zeros, zeros, allowed, *arrays)
    )

    adjacency = (transitions.toarray() * allowed[:, None]).reshape(state_count, 2, -1).any(axis=1)
    expected = csgraph.connected_components(adjacency, connection="strong")[1]
    labels = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))[np.argsort(states)]
    np.testing.assert_array_equal(labels[:, None] == labels, expected[:, None] == expected)
    assert not (adjacency & (labels[:, None] < labels)).any()
    np.testing.assert_array_equal(is_cyclic, (np.bincount(expected)[expected] > 1) | adjacency.diagonal())


@pytest.mark.parametrize("gamma", [1, 0.999])
def test_large_component_matches_shortest_path(gamma, monkeypatch):
    monkeypatch.setattr(sweeping, "_TRANSITIONS_PER_CALL", 1000)
    world = GridWorld(width=90, height=90, trap_chance=0.2, seed=3, goal_reward=5000)
    steps, solution = world.compute_goal_distance(), rachel.solve(world, gamma)
    expected = 5000 * gamma ** (steps - 1) - (gamma ** np.arange(steps)).sum()
    assert solution.states > 4096
    assert (solution.value, solution.length) == pytest.approx((expected, steps), rel=1e-12)


@pytest.mark.parametrize("game", [Cards(4), TicTacToe()])
def test_graph_is_independent_of_threads_and_batches(game, monkeypatch):
    with threadpool_limits(1):
        expected = build_state_graph(resolve_env(game), enumeration.LIMITS)
    monkeypatch.setattr(enumeration, "_BATCH_OUTCOMES", 50)
    monkeypatch.setattr(enumeration, "get_thread_limit", lambda: 3)
    actual = build_state_graph(resolve_env(game), enumeration.LIMITS)
    np.testing.assert_equal(actual.mdp, expected.mdp)
    np.testing.assert_equal(actual.observation_indices, expected.observation_indices)


def test_unbounded_uncompiled_game_is_refused_without_enumerating_it(monkeypatch):
    moves = []

    class Climb(rachel.Game):
        compiled, actions = False, 2

        def start(self, chance):
            return 0

        def move(self, state, action, chance):
            moves.append(action)
            return state + 1, chance.integer(20), action == 1

    monkeypatch.setattr(enumeration, "_PROBE_OUTCOMES", 100)
    with pytest.raises(UnsolvableError, match="more than 10,000 states"):
        build_state_graph(resolve_env(Climb()), enumeration.REPORT_LIMITS)
    assert len(moves) < 30_000  # enumerating that many states takes 400,000


def test_time_limit_applies_only_within_its_context():
    with limit_solver_time(-1), pytest.raises(UnsolvableError, match="time limit"):
        rachel.solve(Cards(3))
    assert rachel.solve(Cards(3)).length == pytest.approx(4.75)
