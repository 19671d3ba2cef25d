import csv
import pickle
import re
from functools import partial

import numpy as np
import pytest
from rl.game_tree.hidden_games import Forgetful, Goofspiel, Matrix, OpenGoofspiel

import rachel
from rachel.errors import UnsolvableError
from rachel.rl.envs.factory import resolve_env
from rachel.rl.evaluation import report
from rachel.rl.game_tree import builder

MATRIX = f"{__file__.replace('test_cfr', 'hidden_games')}:Matrix"


class Repeated(Matrix):
    """Matching pennies, repeated until it is truncated."""

    def move(self, state, actions, chance):
        reward = 1 if actions[0] == actions[1] else 0
        return state + 1, (reward, -reward), False


class CutOff(Repeated):
    def cut_off(self, state):
        return state == 3


@pytest.mark.parametrize(
    ("reference", "value", "random_exploitability"),
    [("kuhn.py:Kuhn", -1 / 18, 0.458333), ("leduc.py:Leduc", -0.0856064, 2.373611)],
)
def test_poker_matches_published_values(shared_data, reference, value, random_exploitability):
    game = resolve_env(f"{shared_data.parent / 'games' / reference}", {"compiled": False})
    solution = rachel.solve(game)
    assert solution.value == pytest.approx(value, abs=1e-5)
    assert rachel.compute_exploitability(solution, game) == pytest.approx(solution.exploitability)
    assert solution.exploitability < 3e-4
    for policy in "random", lambda obs, mask: mask / mask.sum():
        assert rachel.compute_exploitability(policy, game) == pytest.approx(random_exploitability, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "agent"),
    [
        ("kuhn_poker", rachel.CFR()),
        ("kuhn_poker", rachel.PPO(seed=0)),
        ("kuhn_poker(players=3)", rachel.CFR()),
        pytest.param("leduc_poker", rachel.CFR(), marks=pytest.mark.slow),
        pytest.param("leduc_poker", rachel.PPO(seed=0), marks=pytest.mark.slow),
    ],
)
def test_exploitability_matches_openspiel(name, agent):
    pyspiel = pytest.importorskip("pyspiel")
    from open_spiel.python import policy as policies
    from open_spiel.python.algorithms.exploitability import nash_conv

    game, env_factory = pyspiel.load_game(name), resolve_env(f"openspiel:{name}")
    agent.learn(env_factory, 20 if isinstance(agent, rachel.CFR) else 3000, keep_best=False)
    table = policies.TabularPolicy(game)
    for index, state in enumerate(table.states):
        observation = env_factory.game.get_observation(state, state.current_player())
        table.action_probability_array[index] = agent.get_action_probabilities(observation, state.legal_actions_mask())
    expected = nash_conv(game, table) / game.num_players()
    assert rachel.compute_exploitability(agent, env_factory) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("game", [Goofspiel, OpenGoofspiel])
def test_goofspiel_is_fair(game):
    solution = rachel.solve(game)
    assert (solution.value, solution.length) == pytest.approx((0, 8), abs=1e-4)
    assert solution.exploitability <= 2e-5


@pytest.mark.parametrize("game", [Repeated(max_steps=3), CutOff()])
def test_truncation_ends_tree(game):
    assert rachel.solve(game).value == pytest.approx(1.5, abs=1e-4)


def test_best_response_remembers_observations():
    # A uniform policy names the coin half of the time. Remembering it gains 1/2 for one of the two seats.
    assert rachel.compute_exploitability("random", Forgetful) == pytest.approx(0.25)


def test_forgetful_observation_is_reported():
    with pytest.raises(UnsolvableError, match=r"(?s)forgets.*'heads'.*'covered'.*'tails'.*'covered'"):
        rachel.solve(Forgetful)
    assert "forgets" in rachel.CFR().learn(Forgetful).notes[0]


def test_general_sum_game():
    dilemma = Matrix(payoffs=(((3, 3), (0, 5)), ((5, 0), (1, 1))))
    assert rachel.compute_exploitability(lambda obs: 0, dilemma) == 2
    assert rachel.compute_exploitability(lambda obs, player: [1 - player, player], dilemma) == 0.5
    assert rachel.solve(dilemma).returns == pytest.approx([1, 1], abs=1e-3)


@pytest.mark.parametrize("result", [[0.5, 0.6], [1.5, -0.5], [1], 2, "pass", [np.nan, 1]])
def test_invalid_probabilities_raise(result):
    with pytest.raises(rachel.RachelError, match="2 probabilities"):
        rachel.compute_exploitability(lambda obs: result, Matrix)


class Cyclic(Matrix):
    def move(self, state, actions, chance):
        return state, (actions[0], -actions[0]), actions[0] != actions[1]


def test_tree_limits(monkeypatch):
    with pytest.raises(UnsolvableError, match="repeat a state"):
        rachel.solve(Cyclic)
    with pytest.raises(UnsolvableError, match=r"too large|too many"):
        rachel.solve(Repeated)
    monkeypatch.setattr(builder, "MAX_NODES_PYTHON", 2000)
    with pytest.raises(UnsolvableError, match=r"limit is 2,000 nodes.*--agent ppo"):
        rachel.CFR().learn(Goofspiel)


@pytest.mark.parametrize("create_policy", [rachel.solve, lambda game: rachel.CFR(seed=0).learn(game)])
def test_seats_sample_own_probabilities(create_policy, tmp_path):
    game = Matrix(payoffs=(((3, -3), (0, 0)), ((-1, 1), (1, -1))))  # the equilibrium is (0.4, 0.6) against (0.2, 0.8)
    policy = create_policy(game)
    policy.save(tmp_path / "policy.rachel")
    for copy in policy, rachel.load(tmp_path / "policy.rachel"), pickle.loads(pickle.dumps(policy)):
        probabilities = copy.get_action_probabilities([[0], [0]], player=[0, 1])
        np.testing.assert_allclose(probabilities, [[0.4, 0.6], [0.2, 0.8]], atol=1e-3)
        assert copy.act(np.zeros((4000, 1)), player=1).mean() == pytest.approx(0.8, abs=0.05)
        assert copy.act(0, [1, 0], player=1) == 0
    with pytest.raises(rachel.RachelError, match="Pass player"):
        policy.act(0)
    assert rachel.evaluate(policy, game, 2000, opponent=policy).seats[0].returns.mean == pytest.approx(0.6, abs=0.1)
    rachel.export(policy, tmp_path / "policy.csv")
    header, *rows = csv.reader((tmp_path / "policy.csv").read_text().splitlines())
    assert header == ["player", "observation", "probability_0", "probability_1"]
    np.testing.assert_allclose(np.array(rows, float), [[0, 0, 0.4, 0.6], [1, 0, 0.2, 0.8]], atol=1e-3)


def test_further_training_keeps_better_policy():
    agent = rachel.CFR().learn(Matrix)
    assert rachel.compute_exploitability(agent.learn(Matrix, 1), Matrix) < 1e-4


def test_lookahead_is_refused():
    with pytest.raises(rachel.RachelError, match="reads the whole state"):
        rachel.evaluate("random", Matrix, 10, opponent="lookahead:2")


def test_onnx_export_samples(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    agent = rachel.PPO(seed=0).learn(Matrix, 0)
    rachel.export(agent, tmp_path / "agent.onnx")
    session, inputs = onnxruntime.InferenceSession(tmp_path / "agent.onnx"), {"observation": np.zeros((4000, 1), "f4")}
    actions, probabilities = session.run(["action", "probabilities"], inputs)
    np.testing.assert_allclose(probabilities[0], agent.get_action_probabilities(0), atol=1e-6)
    assert actions.mean() == pytest.approx(probabilities[0, 1], abs=0.05)


def test_game_without_tree_gets_ppo_and_lower_bound(run_cli, monkeypatch):
    monkeypatch.setattr(builder, "MAX_NODES_PYTHON", 3)
    monkeypatch.setattr(report, "estimate_exploitability", partial(report.estimate_exploitability, steps=4000))
    result = run_cli("train", MATRIX, "--steps", 0, "--episodes", 50, "--json").json
    assert (result["agent"], result["exploitability_is_lower_bound"]) == ("ppo", True)
    assert result["exploitability_interval"][0] <= 0.25  # the exact value for uniform play


def test_commands_report_exploitability(run_cli):
    result = run_cli("train", MATRIX, "--out", "agent.rachel", "--episodes", 50, "--report", "r.html", "--json").json
    assert (result["agent"], result["exploitability_is_lower_bound"]) == ("cfr", False)
    assert (result["game_value"], result["exploitability"]) == pytest.approx((0.2, 0), abs=1e-4)
    assert run_cli("solve", MATRIX, "--out", "solution.rachel", "--json").json["value"] == pytest.approx(0.2, abs=1e-4)
    assert "exact exploitability" in run_cli("evaluate", "solution.rachel", "--env", MATRIX, "--episodes", 50).out
    for path in ["policy.csv", "policy.json"] * 2:  # the second export replaces the first
        assert run_cli("export", "solution.rachel", "--out", path).status == 0
    result = run_cli("train", MATRIX, "--agent", "q-learning", "--steps", 500, "--episodes", 50, "--json").json
    assert result["exploitability"] >= 1  # as for every pure strategy
    assert list(result["against"]) == ["random", "exact", "itself"]


def test_play_hides_other_seats(run_cli, shared_data, monkeypatch):
    game = f"{shared_data.parent / 'games'}/kuhn.py:Kuhn"
    run_cli("solve", game, "--out", "kuhn.rachel")
    monkeypatch.setattr("builtins.input", lambda prompt: "1")
    during, after = run_cli("play", "kuhn.rachel", "--env", game, "--seat", 2, "--seed", 0).out.split("The moves were")
    assert [len(re.findall("JACK|QUEEN|KING", text)) for text in (during, after)] == [1, 2]
    assert "player 1: moved" in during
    assert "player 1: action" in after


@pytest.mark.parametrize("stop_step", [50, 450])  # before and after the second variant starts
def test_resumed_run_equals_uninterrupted_run(stop_step, tmp_path):
    expected = rachel.CFR().learn("leduc", 600)
    rachel.CFR().learn("leduc", 600, checkpoint=tmp_path / "model", callback=lambda now: now.steps < stop_step)
    agent = rachel.load(tmp_path / "model")
    assert agent.unfinished
    assert agent.steps < 600
    assert agent.resume("leduc").steps == 600
    assert not agent.unfinished
    assert rachel.compute_exploitability(agent, "leduc") == pytest.approx(expected.history[-1]["exploitability"])
    np.testing.assert_array_equal(agent.strategy.probabilities, expected.strategy.probabilities)
