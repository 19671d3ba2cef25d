import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rachel
from rachel.rl.compiler.checks import check_rules
from rachel.rl.envs.factory import resolve_env

POSITION, SIDES = spaces.Discrete(4), spaces.Box(0, 1, (2,))


class Ladder(rachel.Game):
    """The right action alternates, so a player who mixes up the observation's parts fails."""

    actions = 2
    max_steps = 20
    compiled = False
    observations = spaces.Tuple([POSITION, SIDES])

    def start(self, chance):
        return 0

    def move(self, position, action, chance):
        position = position + 1 if action == position % 2 else 0
        return position, -1, position == 3

    def observe(self, position):
        return position, (position % 2, 0.5)


class CompiledLadder(Ladder):
    compiled = True


class DictLadder(Ladder):
    observations = spaces.Dict([("sides", SIDES), ("position", POSITION)])

    def observe(self, position):
        return {"sides": np.array([position % 2, 0.5]), "position": position}


@pytest.mark.parametrize("game_class", [CompiledLadder, DictLadder])
def test_declared_tuple_and_dict_spaces(game_class):
    game, runner = game_class(), resolve_env(game_class).runner
    assert (check_rules(runner, games=3).problems, runner.compiled) == ([], game_class.compiled)
    for player in rachel.QLearning(seed=0).learn(game, 2000), rachel.solve(game):
        observation, _ = game.reset(seed=0)
        for _ in range(3):
            assert observation in game.observation_space
            observation, _, terminated, _, _ = game.step(player.act(observation))
        assert terminated


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Tuple([spaces.Discrete(4, start=1), SIDES]), "count from 0"),
        (spaces.Tuple([POSITION]), "gave 3 numbers"),
    ],
)
def test_mismatched_space_is_refused(space, message):
    with pytest.raises(rachel.RachelError, match=message):
        type("Wrong", (Ladder,), {"observations": space})().reset()


def test_render_mode():
    spec = gymnasium.envs.registration.EnvSpec("Ladder-v0", Ladder)
    for env in Ladder(render_mode="ansi"), gymnasium.make(spec, render_mode="ansi"):
        env.reset(seed=0)
        assert env.render() == "0"
    with pytest.raises(rachel.RachelError, match="ansi"):
        Ladder(render_mode="rgb_array")
