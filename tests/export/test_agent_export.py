import json
import re
import shutil
import subprocess

import gymnasium
import numpy as np
import pandas as pd
import polars
import pytest
from export.onnx_runner import run_onnx
from gymnasium import spaces
from helpers import Bandit

import rachel
from rachel.games import Cards, GridWorld, TicTacToe


class Dice(rachel.Game):
    """Slots that are categories, with a shared value, and an action that belongs to no slot."""

    actions, observations, slots, compiled = 7, (6, 6, 6, 4), rachel.Slots(3, actions=2, shared=1), False

    def start(self, chance):
        return [chance.integer(6), chance.integer(6), chance.integer(6), chance.integer(4)]

    def move(self, state, action, chance):
        return state, state[action // 2] * (action % 2), True


def make_mixed_bandit():
    rng = np.random.default_rng(0)
    space = spaces.Tuple([spaces.Discrete(3, start=4), spaces.Box(-50, 50, (2,))])
    return Bandit(space, lambda c: (4 + c, rng.normal(c, 3, 2)), spaces.MultiDiscrete([2, 3], start=[1, -1]))


@pytest.mark.parametrize(
    "create_agent", [rachel.NeuralQ, rachel.PPO, lambda seed: rachel.NeuralQ.preset("paper", seed=seed)]
)
@pytest.mark.parametrize("env", [lambda: Cards(5), lambda: "CartPole-v1", GridWorld, Dice, make_mixed_bandit])
def test_agent_onnx_matches_act(create_agent, env, tmp_path):
    rng = np.random.default_rng(0)
    agent = create_agent(seed=0).learn(env(), 2500)
    codec, actions = agent.spaces.observation, agent.spaces.action.count
    rows = np.float32(
        codec.starts
        + np.where(
            codec.categories,
            rng.integers(10**6, size=(300, codec.size)) % np.maximum(codec.categories, 1),
            rng.normal(0, 3, (300, codec.size)),
        )
    )
    observations = [codec.decode(row - codec.starts) for row in rows]
    mask = (rng.random((300, actions)) < 0.5) | np.eye(actions, dtype=bool)[rng.integers(actions, size=300)]
    np.testing.assert_array_equal(run_onnx(agent, tmp_path, rows)[0], agent.act(observations))
    agent.has_masks = None  # as in a file of release 0.3.0, whose mask is optional
    np.testing.assert_array_equal(run_onnx(agent, tmp_path, rows)[0], agent.act(observations))
    np.testing.assert_array_equal(run_onnx(agent, tmp_path, rows, mask)[0], agent.act(observations, mask))
    if hasattr(agent, "q_values"):
        np.testing.assert_allclose(
            run_onnx(agent, tmp_path, rows)[1], agent.q_values(observations), rtol=1e-3, atol=1e-3
        )


@pytest.mark.parametrize(
    ("create_env", "expected"),
    [
        (lambda: "cards", ["observation"]),
        (lambda: "CartPole-v1", ["observation"]),
        (lambda: "tictactoe", ["observation", "mask"]),
        (lambda: "Taxi-v4", ["observation", "mask"]),
        (lambda: gymnasium.make_vec("Taxi-v4", 2), ["observation", "mask"]),
    ],
)
def test_mask_is_an_input_only_where_the_env_has_masks(create_env, expected, tmp_path, capfd):
    onnxruntime = pytest.importorskip("onnxruntime")
    rachel.NeuralQ(seed=0).learn(create_env(), 20, keep_best=False).save(tmp_path / "agent")
    rachel.export(rachel.load(tmp_path / "agent"), tmp_path / "agent.onnx")
    capfd.readouterr()
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    assert [(value.name, value.type[:6]) for value in session.get_inputs()] == [(name, "tensor") for name in expected]
    assert (session.get_overridable_initializers(), capfd.readouterr().err) == ([], "")


def test_documented_javascript_player_matches_act(root, tmp_path):
    packages = root / ".venv-node" / "node_modules"
    if not shutil.which("node") or not (packages / "onnxruntime-web").is_dir():
        pytest.skip("Node.js or onnxruntime-web is missing. With npm on the PATH, make test installs the latter")
    [source] = re.findall(r"^```js\n(.*?)^```", (root / "docs" / "export.md").read_text(), re.M | re.S)
    game, rng, boards, expected = TicTacToe(), np.random.default_rng(0), [], []
    agent = rachel.NeuralQ(seed=0).learn(game, 2500, keep_best=False)
    for seed in range(20):
        observation, terminated = game.reset(seed=seed)[0], False
        while not terminated:
            boards.append([[".XO"[cell] for cell in game.state[0].flat], "XO"[game.turn(game.state)]])
            expected.append(agent.act(observation, game.action_masks()))
            observation, _, terminated, _, _ = game.step(rng.choice(np.flatnonzero(game.action_masks())))
    rachel.export(agent, tmp_path / "tictactoe.onnx")
    (tmp_path / "node_modules").symlink_to(packages)
    loop = f"for (const position of {json.dumps(boards)}) console.log(await selectAction(...position));"
    (tmp_path / "player.mjs").write_text(source + loop)
    result = subprocess.run(["node", "player.mjs"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    assert [int(line) for line in result.stdout.split()][1:] == expected  # the first line is the example's own


def test_onnx_tie_breaking_and_action_clipping(cards_agent, tmp_path):
    rng = np.random.default_rng(0)
    hands = np.eye(4, dtype=np.float32)[rng.integers(4, size=(999, 4))].reshape(999, 16)
    np.testing.assert_array_equal(run_onnx(cards_agent, tmp_path, hands)[0], cards_agent.act(hands))
    agent, rows = rachel.PPO(seed=0).learn("Pendulum-v1", 5000), np.float32(rng.normal(0, 4, (200, 3)))
    np.testing.assert_allclose(run_onnx(agent, tmp_path, rows)[0], agent.act(rows), atol=1e-4)


def test_q_table_exports_csv_and_json(run_cli):
    agent = rachel.QLearning(seed=0, gamma=1).learn(GridWorld(map="S.G"), 20_000)
    agent.save("table")
    assert ".csv or .json" in run_cli("export", "table", "--out", "table.onnx").err
    for name in "table.csv", "table.json":
        run_cli("export", "table", "--out", name)
    with open("table.json") as file:  # noqa: PTH123
        assert json.load(file) == polars.read_csv("table.csv").to_dicts()
    assert pd.read_csv("table.csv").iloc[0].tolist() == pytest.approx([0, 1, 197, 198, 197, 197])
