import pickle
from functools import cache

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import rachel
from rachel.games import ConnectFour, TicTacToe
from rachel.games.chance import Chance
from rachel.rl.envs.factory import resolve_env
from rachel.rl.envs.policies import RandomPolicy
from rachel.rl.search.symmetry import find_mirror_columns
from rachel.rl.search.tree_search import TreeSearch, create_halving_schedule


class DiceRace(rachel.Game):
    """Three players, rewards along the way, dice, and a second move after action 2."""

    players, actions = 3, 3

    def start(self, chance):
        return 0, 0

    def turn(self, state):
        return state[0]

    def move(self, state, action, chance):
        player, step = state
        rewards = [0.0, 0.0, 0.0]
        rewards[player] = [1.0 + step, 0.9 * chance.integer(4), 0.1][action]
        next_player = player if action == 2 else (player + 1 + chance.integer(2)) % 3
        return (next_player, step + 1), rewards, step == 2


class Gamble(rachel.Game):
    """Action 0 pays 1 at once, and action 1 pays a uniform number up to `high` one step later."""

    actions, high, compiled, perfect_information = 2, 3.0, False, True

    def observe(self, state):
        return 0

    def start(self, chance):
        return 0.0

    def move(self, state, action, chance):
        if state > 0:
            return state, state, True
        return (chance.uniform(0, self.high), 0.0, False) if action else (state, 1.0, True)


class RareBonus(rachel.Game):
    """Any move wins 1, except that the last action twice wins 5. The sample of random play misses that."""

    players, actions, compiled = 2, 60, False

    def start(self, chance):
        return 0

    def move(self, state, action, chance):
        if action < 59:
            return state, (1, -1), True
        return (state, (5, -5), True) if state == 1 else (state + 1, (0, 0), False)


def search_states(env_factory, store, count, simulations):
    options = rachel.MCTS().create_options(env_factory.spaces, simulations)
    return TreeSearch(env_factory.runner, env_factory.spaces, options, count).search_states(store, np.arange(count), 0)


def sample_states(game, count, steps):
    env_factory = resolve_env(game)
    batch = env_factory.create_batch(count, 0)
    select_actions = RandomPolicy().bind(batch, batch.buffers, 0)
    batch.restart()
    for _ in range(steps):
        select_actions()
        batch.advance()
    return env_factory, batch.store


def play_moves(game, actions):
    state = game.start(Chance())
    for action in actions:
        state = game.move(state, action, Chance())[0]
    return state


def test_values_equal_expectimax():
    @cache
    def get_values(player, step):
        def get_q_values(reward, next_players):
            future = np.mean([get_values(each, step + 1) for each in next_players], axis=0)
            return np.eye(3)[player] * reward + future

        if step == 3:
            return np.zeros(3)
        others = [(player + 1) % 3, (player + 2) % 3]
        options = get_q_values(1 + step, others), get_q_values(1.35, others), get_q_values(0.1, [player])
        return max(options, key=lambda values: values[player])

    results = search_states(*sample_states(DiceRace(compiled=False), 1, 0), 1, 300)
    assert results.action_values[0] == pytest.approx(get_values(0, 0))


def test_proven_values_equal_minimax():
    game = TicTacToe()

    def get_value(state):
        outcomes = [game.move((state[0].copy(), state[1]), a, None) for a in range(9) if game.legal(state, a)]
        values = [rewards[0] if terminated else get_value(child) for child, rewards, terminated in outcomes]
        return max(values) if game.turn(state) == 0 else min(values)

    env_factory, store = sample_states(game, 12, 4)
    expected = [get_value(store.load(index)) for index in range(12)]
    assert len(set(expected)) > 1
    assert search_states(env_factory, store, 12, 2000).action_values[:, 0].tolist() == expected


def test_results_ignore_compilation_and_thread_count():
    game, results = TicTacToe(), []
    for thread_count in 1, 2:
        with threadpool_limits(thread_count):
            results.append(search_states(*sample_states(game, 100, 1), 100, 30))
    np.testing.assert_equal(*results)
    compiled = search_states(*sample_states(game, 2, 1), 2, 60)
    game.compiled = False
    np.testing.assert_equal(search_states(*sample_states(game, 2, 1), 2, 60), compiled)


def test_search_action_wins_soonest_and_blocks():
    game, policy = ConnectFour(), pickle.loads(pickle.dumps(rachel.MCTS(seed=0)))
    assert policy.search_action(game, play_moves(game, [2, 2, 3, 3])) in (1, 4)
    assert policy.search_action(game, play_moves(game, [0, 6, 0, 6, 0, 6]), simulations=1) == 0
    state = play_moves(game, [0, 3, 0, 3, 0])
    assert policy.search_action(game, state) == 0
    assert np.count_nonzero(state[0]) == 5


def test_continuous_chance_and_changed_option():
    game, policy = Gamble(), rachel.MCTS(300, seed=0)
    assert policy.search_action(game, 0.0) == 1
    game.high = 1.5
    assert policy.search_action(game, 0.0) == 0


def test_proven_win_does_not_hide_larger_reward():
    assert rachel.MCTS(300, seed=0).search_action(RareBonus(), 0) == 59


def test_rules_error_names_its_line():
    with pytest.raises(rachel.RachelError, match=r"Gamble's rules failed while searching: TypeError(.|\n)*state > 0"):
        rachel.MCTS().search_action(Gamble(), "text")


@pytest.mark.parametrize(
    ("policy", "env", "message"),
    [
        ("mcts:10", "kuhn", "MCTS searches from the whole state.*hidden information"),
        ("mcts:10", "CartPole-v1", "needs a rachel.Game"),
        ("mcts:0", "tictactoe", "simulations"),
        ("mcts:many", "tictactoe", "Unknown policy"),
    ],
)
def test_invalid_search_is_rejected(policy, env, message):
    with pytest.raises(rachel.RachelError, match=message):
        rachel.evaluate(policy, env, 1)


def test_halving_schedule():
    assert create_halving_schedule(4, 16) == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert create_halving_schedule(1, 3) == [0, 1, 2]


def test_mirror_columns():
    symmetric, asymmetric = resolve_env(ConnectFour()), resolve_env(DiceRace(compiled=False))
    expected = np.arange(84).reshape(12, 7)[:, ::-1].ravel()
    assert find_mirror_columns(symmetric.runner, symmetric.spaces).tolist() == expected.tolist()
    assert find_mirror_columns(asymmetric.runner, asymmetric.spaces).size == 0
