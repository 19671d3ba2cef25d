"""Model files and checkpoints of each file format. `python test_saved_agents.py DIRECTORY` writes a new set."""

import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rachel
from rachel.games import Cards, GridWorld, TicTacToe

DIRECTORIES = sorted(Path(__file__).parent.glob("format_*"))


class PythonCards(Cards):
    compiled = False


NETWORK = {"hidden": 6, "replay_size": 256}
# name: (agent class, options, env, steps). A run with steps=None has an automatic budget.
CASES = {
    "neural_q_slots": (rachel.NeuralQ, NETWORK, Cards(3), None),
    "neural_q_python_game": (rachel.NeuralQ, NETWORK, PythonCards(3), 3000),
    "neural_q_gymnasium": (rachel.NeuralQ, NETWORK, "CartPole-v1", 4000),
    "neural_q_two_players": (rachel.NeuralQ, NETWORK | {"envs": 4}, TicTacToe(), 3000),
    "neural_q_paper": (rachel.NeuralQ.preset, NETWORK | {"name": "paper", "batch_size": 32}, Cards(3), 3000),
    "ppo_slots": (rachel.PPO, {"hidden": 6, "rollout_size": 128, "envs": 8}, Cards(3), 4000),
    "ppo_python_game": (rachel.PPO, {"hidden": 6, "rollout_size": 128}, PythonCards(3), 3000),
    "ppo_continuous": (rachel.PPO, {"hidden": 6, "rollout_size": 128, "envs": 2}, "Pendulum-v1", 11_000),
    "q_learning_dense": (rachel.QLearning, {"curiosity": "first"}, GridWorld(map="S..G"), 20_000),
    "q_learning_hashed": (rachel.QLearning, {"carry_back": True, "envs": 1}, Cards(3), 4000),
    "q_learning_python_game": (rachel.QLearning, {"learning_rate": 0.3}, PythonCards(3), 4000),
    "q_learning_gymnasium": (rachel.QLearning, {"expected": True}, "FrozenLake-v1", 3000),
    "dyna_q_hashed": (rachel.DynaQ, {}, Cards(3), 10_000),
    "dyna_q_python_game": (rachel.DynaQ, {}, PythonCards(3), None),
    "dyna_q_gymnasium": (rachel.DynaQ, {}, "FrozenLake-v1", 3000),
}
for_each_sample = pytest.mark.parametrize(
    ("directory", "name"),
    [pytest.param(directory, name, id=f"{directory.name}-{name}") for directory in DIRECTORIES for name in CASES],
)


def get_outputs(agent, observations):
    observations = np.array(observations)
    return {
        "steps": agent.steps,
        "seed": agent.seed,
        "history": [list(point.values()) for point in agent.history[-2:]],
        "actions": agent.act(observations).tolist(),
        "values": (agent.weights if isinstance(agent, rachel.PPO) else agent.q_values(observations)).tolist(),
    }


def assert_outputs_match(agent, observations, expected):
    for key, actual in get_outputs(agent, observations).items():
        np.testing.assert_allclose(actual, expected[key], rtol=1e-3, atol=1e-4, err_msg=key)


@for_each_sample
def test_model_file_gives_saved_outputs(directory, name, tmp_path):
    expected = json.loads((directory / "outputs.json").read_text())[name]
    agent = rachel.load(directory / f"{name}.rachel")
    agent.save(tmp_path / "model")
    for loaded in agent, rachel.load(tmp_path / "model"):
        assert not loaded.unfinished
        assert loaded.notes == expected["notes"]
        assert_outputs_match(loaded, expected["observations"], expected["final"])


@for_each_sample
def test_checkpoint_resumes_to_saved_outputs(directory, name):
    expected = json.loads((directory / "outputs.json").read_text())[name]
    agent = rachel.load(directory / f"{name}.checkpoint.rachel")
    assert_outputs_match(agent, expected["observations"], expected["checkpoint"])
    if name == "ppo_continuous":
        agent.entropy = 0.02  # the default of release 0.3.0, which wrote the expected outputs
    assert_outputs_match(agent.resume(CASES[name][2]), expected["observations"], expected["final"])


def sample_observations(env):
    env = gymnasium.make(env) if isinstance(env, str) else env
    if isinstance(env.observation_space, gymnasium.spaces.Discrete):
        return [0, 1, 2]
    return [np.asarray(env.reset(seed=seed)[0]).tolist() for seed in range(4)]


def write_samples(directory):
    directory.mkdir()
    outputs = {}
    for name, (create_agent, options, env, steps) in CASES.items():
        path, observations = directory / f"{name}.checkpoint.rachel", sample_observations(env)
        agent = create_agent(seed=1, **options)
        agent.learn(env, steps, checkpoint=path, callback=lambda now: now.fraction < 0.9 or now.stage == "round 1")
        final = rachel.load(path).resume(env)
        final.save(directory / f"{name}.rachel")
        outputs[name] = {
            "observations": observations,
            "notes": final.notes,
            "checkpoint": get_outputs(agent, observations),
            "final": get_outputs(final, observations),
        }
    (directory / "outputs.json").write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
