from functools import cache

import numpy as np
import pytest

import rachel
from rachel.games import TicTacToe
from rachel.rl.analysis import analysis, skill
from rachel.rl.analysis.analysis import analyze_game
from rachel.rl.envs.factory import resolve_env

pytestmark = pytest.mark.slow

UNLIMITED = 1000  # seconds. The limits on games then end each phase, so results do not depend on the machine


@pytest.fixture(autouse=True)
def limit_games(monkeypatch):
    def set_limit(count):
        monkeypatch.setattr(analysis, "_MAX_STRONG_GAMES", count)
        monkeypatch.setattr(analysis, "_MAX_RANDOM_GAMES", count)
        monkeypatch.setattr(skill, "_MAX_MATCH_GAMES", count // 6)

    set_limit(600)
    return set_limit


@pytest.fixture
def shared_game(shared_data):
    return lambda name, **options: resolve_env(f"{shared_data.parent}/games/{name}", options)


def assert_near(measurement, expected):
    assert abs(measurement.mean - expected) <= 2 * measurement.margin


def get_verdicts(result):
    return {action.name: (action.verdict, action.verdict_exact) for action in result.actions if action.verdict}


class Duel(rachel.Game):
    """Each player takes two turns, and the higher score wins. `bias` is a chance that the first seat wins anyway."""

    players, actions, bias = 2, 5, 0.06
    action_names = "safe", "bold", "boost", "stumble", "teleport"

    def start(self, chance):
        return 0, 0.0, chance.flip(0.3)  # the step, the first seat's lead, and whether boost is legal

    def turn(self, state):
        return state[0] % 2

    def legal(self, state, action):
        return action != 4 and (action != 2 or state[2])

    def move(self, state, action, chance):
        gain = (0.5, 0.0, 1.5, -0.5)[action] + (2 if action == 1 else 1) * chance.uniform()
        lead = state[1] + (gain if state[0] % 2 == 0 else -gain)
        if state[0] < 3:
            return (state[0] + 1, lead, chance.flip(0.3)), (0, 0), False
        return state, (1, 0) if chance.flip(self.bias) or lead > 0 else (0, 1), True


class ScoredPolicy:
    """Plays the legal action with the highest score."""

    def __init__(self, scores):
        self.scores = np.array(scores)

    def bind(self, batch, buffers, seed, explore=False):
        def select_actions():
            buffers.actions[buffers.active] = (buffers.legal * self.scores).argmax(axis=1)[buffers.active]

        return select_actions


@cache
def get_duel():
    return resolve_env(Duel)


def test_tic_tac_toe_is_a_draw():
    result = analyze_game("tictactoe", seconds=UNLIMITED)
    assert result.conclusions[0] == "With perfect play, the game is a draw."
    assert (result.balanced, result.random.balanced, result.strong.draw_rate) == (True, False, (1, 1, 1, True))
    assert (result.strong.mean_length.mean, result.strong.mean_choices.mean) == (9, 8)
    assert_near(result.random.seats[0].win_rate, 737 / 1260)
    assert_near(result.random.draw_rate, 8 / 63)
    assert result.ladder[-1].against_random.loss_rate.mean == 0
    assert result.ladder[-1].against_random.is_stronger
    assert get_verdicts(result) == {}


def test_pig_win_rate_is_exact(shared_game):
    values = np.zeros((10, 10, 10))  # the acting player's chance to win, by its score, the other's and the turn total
    for _ in range(40):
        for own, other, total in np.argwhere(np.add.outer(np.arange(10), np.zeros((10, 1)) + np.arange(10)) < 10):
            rolls = [1 if own + total + die >= 10 else values[own, other, total + die] for die in range(2, 7)]
            hold = 1 - values[other, own + total, 0] if total else 0
            values[own, other, total] = max((1 - values[other, own, 0] + sum(rolls)) / 6, hold)
    result = analyze_game(shared_game("pig.py:Pig", goal=10, compiled=False), seconds=UNLIMITED)
    rates = [values[0, 0, 0], 1 - values[0, 0, 0]]
    assert [seat.win_rate.mean for seat in result.seats] == pytest.approx(rates)
    assert [seat.mean_return.mean for seat in result.seats] == pytest.approx(rates)
    assert result.seats[0].win_rate.exact
    assert not result.balanced


def test_kuhn_return_is_exact_and_wins_are_sampled():
    result = analyze_game("kuhn", seconds=UNLIMITED)
    assert result.seats[0].mean_return.mean == pytest.approx(-1 / 18, abs=1e-6)
    assert (result.seats[0].mean_return.exact, result.seats[0].win_rate.exact) == (True, False)
    assert result.conclusions[0] == "With equilibrium play, the first seat's return is -0.05556, where 0 is fair."


def test_crazy_eights_seats_under_random_play(shared_game, limit_games):
    limit_games(6000)
    result = analyze_game(shared_game("crazy_eights.py:CrazyEights"), "random", UNLIMITED)
    for seat, expected in zip(result.random.seats, (0.29, 0.262, 0.236, 0.212), strict=True):
        assert_near(seat.win_rate, expected)
    assert not result.random.balanced
    assert "may be weak" in result.notes[0]


def test_planted_faults_are_found_by_sampling(limit_games):
    limit_games(12_000)
    result = analyze_game(get_duel(), ScoredPolicy([3, 2, 4, 1, 1]), UNLIMITED)
    assert_near(result.seats[0].win_rate, 0.53)
    assert [seat.advantage for seat in result.seats] == [1, -1]
    # The policy never plays "bold" either, but that is as good as "safe" whenever boost is not legal.
    verdicts = {name: verdict for name, (verdict, _) in get_verdicts(result).items() if name != "bold"}
    assert verdicts == {"boost": "nearly always best", "stumble": "never worth playing", "teleport": "never legal"}


class Race(rachel.Game):
    players, actions, compiled = 2, 4, False
    action_names = "walk", "run", "rest", "fly"

    def start(self, chance):
        return 0, 0, 0

    def turn(self, state):
        return state[2]

    def legal(self, state, action):
        return action != 3

    def move(self, state, action, chance):
        own, other, player = state
        own += (1, 1 + chance.integer(3), 0)[action]
        return (other, own, 1 - player), [(own >= 7) * (seat == player) for seat in range(2)], own >= 7


def test_planted_actions_are_found_exactly():
    assert get_verdicts(analyze_game(Race(), seconds=UNLIMITED)) == {
        "walk": ("never worth playing", True),
        "run": ("nearly always best", True),
        "rest": ("never worth playing", True),
        "fly": ("never legal", True),
    }


class Vault(rachel.Game):
    """Collect a coin at each step, and bank them at the last: collecting is frequent, but banking is essential."""

    actions, compiled = 2, False

    def start(self, chance):
        return 0, 0

    def move(self, state, action, chance):
        step, coins = state
        return (step + 1, coins + 1), action * coins**2, action == 1 or step == 12


def test_frequent_action_with_essential_exceptions_gets_no_verdict(limit_games):
    limit_games(300)
    result = analyze_game(Vault(), seconds=UNLIMITED)
    assert (result.seats[0].mean_return, get_verdicts(result)) == ((144, 144, 144, True), {})
    assert result.actions[0].chosen_rate.mean == pytest.approx(12 / 13)


class Lottery(rachel.Game):
    """The actions have no effect. One game in four never ends."""

    players, actions, compiled = 3, 2, False

    def start(self, chance):
        return chance.integer(4)

    def move(self, state, action, chance):
        return state, [int(state == seat) for seat in range(3)], state < 3


def test_endless_games_are_counted_and_arbitrary_preferences_get_no_verdict(monkeypatch):
    monkeypatch.setattr(analysis, "_MAX_STEP_LIMIT", 10)
    result = analyze_game(Lottery(), ScoredPolicy([2, 1]), UNLIMITED)
    assert_near(result.random.unfinished_rate, 0.25)
    assert (result.balanced, result.random.draw_rate.mean, get_verdicts(result)) == (True, 0, {})
    assert any("go on past 10 steps" in sentence for sentence in result.conclusions)


def test_repeated_game_gets_random_openings():
    result = analyze_game(TicTacToe(), ScoredPolicy(range(1, 10)), UNLIMITED)  # alone, it always wins as first seat
    assert 0.1 < result.seats[0].win_rate.mean < 0.9
    assert "random moves" in result.notes[0]


def test_deterministic_agent_is_not_used_with_hidden_information():
    result = analyze_game("kuhn", rachel.QLearning(seed=0).learn("kuhn", 100), UNLIMITED)
    assert (result.method, "never mixes" in result.notes[0]) == ("cfr", True)


def test_agents_are_trained_for_an_unsolvable_game():
    result = analyze_game(get_duel(), seconds=0.5)
    assert result.method in ("trained", "search")
    assert not result.seats[0].win_rate.exact
    assert_near(result.random.seats[0].win_rate, 0.53)


@pytest.mark.parametrize(("env", "seconds", "message"), [("Pendulum-v1", 1, "discrete"), ("kuhn", 0, "seconds")])
def test_invalid_arguments(env, seconds, message):
    with pytest.raises(rachel.RachelError, match=message):
        analyze_game(env, seconds=seconds)


def test_named_search_is_accepted():
    result = analyze_game("tictactoe", "mcts:20", UNLIMITED)
    assert (result.method, result.ladder[-1].against_random.is_stronger) == ("agent", True)


def test_alphazero_agent_searches():
    agent = rachel.AlphaZero(hidden=8, simulations=50, seed=0).learn("tictactoe", 50)  # its network is nearly random
    result = analyze_game("tictactoe", agent, UNLIMITED)
    assert result.strong_player == "the supplied agent, searching with 50 simulations"
    assert result.ladder[-1].against_random.win_rate.mean > 0.65  # random play wins 0.44
