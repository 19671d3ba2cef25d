"""Files of the agents that format 4 introduced. `python test_saved_game_agents.py DIRECTORY` writes a new set."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import rachel
from rachel.games import KuhnPoker, LeducPoker, TicTacToe

DIRECTORY = Path(__file__).with_name("format_4")
# name: (agent class, options, game, steps)
CASES = {
    "alphazero": (rachel.AlphaZero, {"hidden": 6, "batch_size": 16}, TicTacToe(), 400),
    "cfr": (rachel.CFR, {}, KuhnPoker(), 100),
    "ppo_hidden_information": (rachel.PPO, {"hidden": 6, "rollout_size": 128, "envs": 8}, LeducPoker(), 8000),
}


def get_probabilities(agent, game):
    states = [game.start(rachel.games.Chance(seed)) for seed in range(4)]
    return [agent.get_action_probabilities(game._observe_as(state, 0), player=0).tolist() for state in states]


@pytest.mark.parametrize("name", CASES)
def test_checkpoint_gives_saved_outputs_and_resumes(name):
    agent, (_, _, game, steps) = rachel.load(DIRECTORY / f"{name}.checkpoint.rachel"), CASES[name]
    expected = json.loads((DIRECTORY / "probabilities.json").read_text())[name]
    np.testing.assert_allclose(get_probabilities(agent, game), expected, atol=1e-5)
    assert agent.steps < steps <= agent.resume(game).steps


def write_samples(directory):
    outputs = {}
    for name, (agent_class, options, game, steps) in CASES.items():
        agent, path = agent_class(seed=1, **options), directory / f"{name}.checkpoint.rachel"
        agent.learn(game, steps, checkpoint=path, callback=lambda now: now.fraction < 0.3)
        outputs[name] = get_probabilities(agent, game)
    (directory / "probabilities.json").write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
