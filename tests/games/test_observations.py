import itertools
from collections import Counter
from dataclasses import dataclass
from enum import Enum

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rachel
from rachel.core.chance import advance_enumeration
from rachel.games import Chance
from rachel.games.kuhn_poker import Card as PokerCard
from rachel.games.observations import ObservationEncoder, format_observation
from rachel.rl.compiler.checks import check_rules
from rachel.rl.envs.factory import resolve_env


def enumerate_results(function):
    chance, results = Chance(enumerating=True), []
    while True:
        chance.path_probability[0] = 1
        results.append((function(chance), chance.path_probability[0]))
        if not advance_enumeration(chance.chance_state):
            return results


def shuffle_copy(chance, items):
    chance.shuffle(items := list(items))
    return tuple(items)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda chance: shuffle_copy(chance, "aabc"), 4),
        (lambda chance: tuple(chance.sample("aabc", 2)), 2),
        (lambda chance: (chance.draw(list("aabc")),), 1),
    ],
)
def test_card_draws_are_uniform_and_merge_equal_items(function, count):
    counts = Counter(itertools.permutations("aabc", count))
    expected = {outcome: each / counts.total() for outcome, each in counts.items()}
    results = enumerate_results(function)
    assert len(results) == len(expected)
    assert dict(results) == pytest.approx(expected)
    chance = Chance(0)
    sampled = Counter(function(chance) for _ in range(6000))
    assert {outcome: each / 6000 for outcome, each in sampled.items()} == pytest.approx(expected, abs=0.02)


class Color(Enum):
    RED = 5
    GREEN = 1
    BLUE = 9


@dataclass
class View:
    color: Color | None
    phase: str
    history: list[int]


class Corridor(rachel.Game):
    """Action 1 continues. The history outgrows its sampled capacity, and the last step's phase is never sampled."""

    actions = 2

    def start(self, chance):
        return View([None, Color.RED, Color.BLUE][chance.integer(3)], "early", [])

    def move(self, state, action, chance):
        state.history.append(1)
        state.phase = "late" if len(state.history) > 38 else "early"
        return state, action if len(state.history) <= 40 else -action, action == 0 or len(state.history) == 45


def test_structured_observations_are_exact_beyond_the_samples(tmp_path):
    env_factory = resolve_env(Corridor())
    categories = env_factory.spaces.observation.categories
    assert (categories[1], env_factory.spaces.observation.size < 2 * 38) == (len(Color) + 1, True)
    solution = rachel.solve(env_factory)
    assert (solution.value, solution.upper_bound, solution.states, env_factory.compiled) == (40, False, 3 * 45, True)
    assert rachel.evaluate(solution, Corridor(compiled=False), 6).mean_return == 40
    views = [View(Color.RED, "late", [1] * length) for length in (39, 40)]
    assert solution.act(views).tolist() == [1, 0]
    agent = rachel.NeuralQ(seed=0).learn(env_factory, 2000)
    agent.save(tmp_path / "agent.rachel")
    np.testing.assert_array_equal(rachel.load(tmp_path / "agent.rachel").q_values(views), agent.q_values(views))
    assert rachel.evaluate(lambda view: int(view.phase == "early"), env_factory, 2).mean_return == 39


class Parity(rachel.Game):
    """The observation is large only after `delay` steps, which random play does not reach if `delay` is long."""

    actions, offset, delay = 2, 2**24, 0

    def start(self, chance):
        return 0 if self.delay else self.offset + chance.integer(2)

    def move(self, state, action, chance):
        if state >= self.offset:
            return state, float(action == state % 2), True
        return state + 1 if state + 1 < self.delay else self.offset + chance.integer(2), 0.0, action == 0


@pytest.mark.parametrize(("offset", "delay"), [(2**24, 0), (2**62, 0), (2**53, 30), (2**70, 0)])
def test_large_integer_observations_stay_distinct(offset, delay):
    game = Parity(offset=offset, delay=delay)
    solution = rachel.solve(game)
    assert (solution.value, solution.upper_bound) == (1, False)
    agent = rachel.DynaQ(seed=0, curiosity=2).learn(game, 5000)
    assert [agent.act(offset), agent.act(offset + 1)] == [0, 1]
    assert rachel.evaluate(agent, Parity(offset=offset, delay=delay), 20).mean_return == 1


class ParityEnv(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 2**60, (1,), np.int64), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.value = 2**59 + int(self.np_random.integers(2))
        return np.array([self.value]), {}

    def step(self, action):
        return np.array([self.value]), float(action == self.value % 2), True, False, {}


@pytest.mark.parametrize("agent_class", [rachel.QLearning, rachel.NeuralQ])
def test_large_integers_from_a_gymnasium_env_stay_distinct(agent_class):
    assert rachel.evaluate(agent_class(seed=0).learn(ParityEnv, 2000), ParityEnv, 20).mean_return == 1


class Pennies(rachel.SimultaneousGame):
    """Matching pennies for three rounds. In the last, player 1 may show only heads."""

    actions, max_steps = 2, 3

    def start(self, chance):
        return 0

    def legal(self, state, player, action):
        return state < 2 or player == 0 or action == 0

    def observe(self, state, player):
        return state, player

    def move(self, state, actions, chance):
        reward = 1 if actions[0] == actions[1] else -1
        return state + 1, [reward, -reward], False


def test_simultaneous_game_hides_pending_actions():
    env_factory = resolve_env(Pennies())
    report = check_rules(env_factory.runner, games=5)
    assert (report.problems, report.compiled, report.steps) == ([], True, 5 * 6)
    game, observations = Pennies(), []
    for first_action in 0, 1:
        game.reset(seed=0)
        observations.append(game.step(first_action)[0].tolist())
    assert observations == [[0, 1], [0, 1]]
    assert game.step(1)[4]["rewards"] == (1, -1)
    result = rachel.evaluate(lambda _: 0, env_factory, 4, opponent=lambda _: 0, opening=0)
    assert result.returns.tolist() == [3] * 4 + [-3] * 4


def test_gymnasium_interface_ends_on_illegal_actions_and_termination():
    game = rachel.games.TicTacToe()
    game.reset(seed=0)
    assert [game.step(0)[2:4] for _ in range(2)] == [(False, False), (False, True)]
    game = Parity()
    game.state = "the subclass's own"
    game.reset(seed=0)
    assert game.step(0)[2]
    with pytest.raises(gymnasium.error.ResetNeeded):
        game.step(0)


def test_plain_integer_is_encoded_as_equal_enum_member():
    encoder = ObservationEncoder.from_samples([{"card": card} for card in PokerCard])
    assert encoder.encode({"card": int(PokerCard.KING)}) == encoder.encode({"card": PokerCard.KING}) == [3]


def test_enum_members_are_formatted_by_name():
    assert format_observation({"hand": [PokerCard.KING, None], "bid": 2}) == "{'hand': [KING, None], 'bid': 2}"
