import pytest

import rachel
from rachel.rl.envs.factory import resolve_env
from rachel.rl.game_tree.information import detect_information


class Nim(rachel.Game):
    """The state also has a token that nobody observes. The token 777 doubles the stake."""

    players, actions, compiled, sticks, token_count = 2, 2, False, 6, 2

    def start(self, chance):
        return self.sticks, 0, chance.integer(self.token_count)

    def turn(self, state):
        return state[1]

    def observe(self, state):
        return state[0]

    def move(self, state, action, chance):
        sticks, player, token = state[0] - action - 1, state[1], state[2]
        reward = 0 if sticks > 0 else (1 - 2 * player) * (2 if token == 777 else 1)
        return (sticks, 1 - player, token), (reward, -reward), sticks <= 0


class RareNim(Nim):
    def start(self, chance):
        return self.sticks, 0, (0, 777)[chance.flip(1e-9)] if chance.integer(500) == 123 else 0


@pytest.mark.parametrize(
    ("game", "is_hidden"),
    [
        (Nim(token_count=1), False),
        (Nim(), False),
        (RareNim(), True),
        (Nim(token_count=1, sticks=5000), False),
        (Nim(sticks=5000), True),
        (Nim(sticks=5000, perfect_information=True), False),
        (Nim(token_count=1, perfect_information=False), True),
    ],
    ids=["observed", "irrelevant", "rare", "large", "doubt", "set_true", "set_false"],
)
def test_detect_information(game, is_hidden):
    assert detect_information(resolve_env(game)).is_hidden == is_hidden


@pytest.mark.parametrize(
    ("reference", "is_hidden"),
    [
        ("pig.py:Pig", False),
        ("kalah.py:Kalah", False),
        ("kuhn.py:Kuhn", True),
        ("leduc.py:Leduc", True),
        ("crazy_eights.py:CrazyEights", True),
        ("rock_paper_scissors.py:RockPaperScissors", True),
    ],
)
def test_detect_information_in_user_games(shared_data, reference, is_hidden):
    env_factory = resolve_env(f"{shared_data.parent / 'games' / reference}", {"compiled": False})
    assert detect_information(env_factory).is_hidden == is_hidden
