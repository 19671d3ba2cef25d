import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import rachel
from rachel.games import Cards, TicTacToe
from rachel.rl.envs.factory import resolve_env
from rachel.rl.envs.policies import RandomPolicy
from rachel.rl.envs.rollout import sample_observations
from rachel.rl.evaluation.ladder import play_ladder
from rachel.rl.kernels import alphazero as kernels

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def env_factory():
    return resolve_env(TicTacToe())


@pytest.fixture(scope="module")
def agent(env_factory):
    return rachel.AlphaZero(hidden=(64, 64), simulations=200, seed=0).learn(env_factory, 20_000)


def test_network_learns_and_search_never_loses(agent, env_factory):
    network = rachel.evaluate(agent.act, env_factory, 100)
    assert network.seats[0].wins.mean > 0.9 and network.seats[1].wins.mean > 0.75
    search = rachel.evaluate(agent, env_factory, 30, opponent="exact")
    assert [seat.losses.mean for seat in search.seats] == [0, 0]


def test_evaluate_searches(env_factory):
    untrained = rachel.AlphaZero(hidden=8, simulations=3000, seed=0).learn(env_factory, 0)
    assert rachel.evaluate(untrained, env_factory, 4, opponent="exact").mean_return == 0
    assert rachel.evaluate(untrained.act, env_factory, 4, opponent="exact").mean_return < 0


def test_one_player_game_with_slots_and_chance():
    game = resolve_env(Cards(3))
    agent = rachel.AlphaZero(hidden=16, simulations=30, replay_ratio=64, seed=0).learn(game, 4000)
    assert rachel.evaluate(agent, game, 200).mean_length < 6  # the optimum is 4.75, and random play takes 20.5


def test_resumed_run_equals_whole_run_on_any_thread_count(env_factory, tmp_path):
    def create_agent():
        return rachel.AlphaZero(hidden=8, envs=100, training_simulations=4, seed=3)

    with threadpool_limits(1):
        expected = create_agent().learn(env_factory, 2000)
    create_agent().learn(env_factory, 2000, callback=lambda progress: progress.steps < 1000, checkpoint=tmp_path / "a")
    with threadpool_limits(2):
        resumed = rachel.load(tmp_path / "a").resume(env_factory)
    assert np.abs(expected.weights[-10:]).max() > 0
    np.testing.assert_array_equal(resumed.weights, expected.weights)


def test_saved_and_exported_agent_act_alike(agent, env_factory, tmp_path):
    observations = sample_observations(env_factory, 5)
    masks = observations[:, :9] + observations[:, 9:] == 0
    expected = agent.act(observations, masks)
    agent.save(tmp_path / "agent.rachel")
    loaded, game = rachel.load(tmp_path / "agent.rachel"), TicTacToe()
    np.testing.assert_array_equal(loaded.act(observations, masks), expected)
    assert loaded.search_action(game, (np.array([[1, 1, 0], [0, 2, 0], [0, 0, 0]]), 3)) == 2
    onnxruntime = pytest.importorskip("onnxruntime")
    rachel.export(agent, tmp_path / "agent.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    np.testing.assert_array_equal(session.run(["action"], {"observation": observations, "mask": masks})[0], expected)


def test_board_of_piece_codes_is_one_hot_encoded(tmp_path):
    class CodedBoard(TicTacToe):
        compiled, perfect_information = False, True

        def observe(self, state):
            return np.r_[state[0].ravel(), [state[1]] * 9]

    game = CodedBoard()
    game.observations = None
    rachel.AlphaZero(hidden=4).learn(game, 0).save(tmp_path / "agent.rachel")
    assert rachel.load(tmp_path / "agent.rachel").network_spec.normalizer.categories.tolist() == [3] * 9 + [0] * 9


def test_gradient_matches_finite_differences(env_factory):
    agent, rng = rachel.AlphaZero(hidden=5, activation="tanh", seed=0).learn(env_factory, 0), np.random.default_rng(0)
    agent.weights[:] = rng.normal(0, 0.3, agent.weights.size)
    legal, model = np.tile(np.arange(9) != 4, (3, 1)), agent._create_model(agent.spaces, 3, agent.weights)
    policies = np.insert(rng.dirichlet(np.ones(8), 3), 4, 0, axis=1).astype(np.float32)
    minibatch = kernels.Minibatch(rng.random((3, 18), np.float32), legal, policies, rng.uniform(-1, 1, (3, 2)))
    gradient, direction = np.zeros_like(agent.weights), rng.normal(0, 1e-3, agent.weights.size).astype(np.float32)

    def compute_loss(offset):
        kernels.compute_gradient(model._replace(weights=agent.weights + offset), minibatch, gradient)
        logits, values = np.split(model.workspace.outputs.astype(float), [9], axis=1)
        policy_loss = np.log((np.exp(logits) * legal).sum(axis=1)) - (policies * logits).sum(axis=1)
        return np.mean(policy_loss + 2 * (np.log(np.cosh(values)) - minibatch.targets * values).mean(axis=1))

    expected = (compute_loss(direction) - compute_loss(-direction)) / 2
    compute_loss(0 * direction)
    assert gradient @ direction == pytest.approx(expected, rel=5e-3)


def test_ladder_stops_at_stronger_opponent_or_timeout(env_factory):
    rungs = play_ladder(RandomPolicy(), env_factory)
    assert [(rung.simulations, rung.games) for rung in rungs] == [(10, 40)]
    assert rungs[0].score.high < 0.5
    assert play_ladder(RandomPolicy(), env_factory, timeout=0) == []


def test_named_policies_and_opponent_lists(env_factory):
    assert rachel.evaluate("lookahead:2", env_factory, 50).mean_return > 0.5
    result = rachel.evaluate("random", env_factory, 30, opponent=["mcts:300", "random"], opening=0)
    assert result.seats[0].wins.mean > 0.3 and result.seats[1].wins.mean == 0
    with pytest.raises(rachel.RachelError, match="needs 2 entries"):
        rachel.evaluate("random", env_factory, opponent=["random"] * 3)


@pytest.mark.parametrize(("env", "message"), [("kuhn", "hidden information"), ("CartPole-v1", "needs a rachel.Game")])
def test_unsearchable_env_is_rejected(env, message):
    with pytest.raises(rachel.RachelError, match=message):
        rachel.AlphaZero().learn(env, 10)
