import numpy as np
import pytest
from helpers import compute_numerical_gradient
from scipy import special

import rachel
from rachel.core.nn.network import get_layer_matrices
from rachel.errors import RachelError
from rachel.rl.envs.factory import resolve_env
from rachel.rl.evaluation.best_response import estimate_exploitability
from rachel.rl.kernels.ppo import compute_actor_gradient


class BiasedMatrixGame(rachel.SimultaneousGame):
    """Rock-paper-scissors in which rock wins double. The equilibrium is (1/4, 1/2, 1/4)."""

    actions, scale, compiled = 3, 1.0, False

    def start(self, chance):
        return 0

    def move(self, state, actions, chance):
        payoff = self.scale * ((0, -1, 2), (1, 0, -1), (-2, 1, 0))[actions[0]][actions[1]]
        return state, (payoff, -payoff), True


@pytest.fixture(scope="module")
def kuhn():
    return resolve_env("kuhn")


def test_kuhn_self_play_approaches_equilibrium(kuhn):
    agent = rachel.PPO(seed=0, hidden=(32,)).learn(kuhn, 900_000)
    assert rachel.compute_exploitability(agent, kuhn) < 0.06  # a pure strategy has at least 1/6


def test_policy_is_independent_of_reward_scale():
    agents = [rachel.PPO(seed=0, hidden=(8,)).learn(BiasedMatrixGame(scale=scale), 5000) for scale in (1e-3, 1e3)]
    small, large = (agent.get_action_probabilities(0) for agent in agents)
    np.testing.assert_allclose(small, large, atol=1e-3)
    assert small[0] > small[2]  # rock beats the uniform policy


def test_tie_with_random_policy_is_not_reported_as_failure(monkeypatch):
    monkeypatch.setattr(rachel.PPO, "get_default_budget", lambda *arguments: 500)
    monkeypatch.setattr("rachel.rl.training.trainer._MAX_ROUNDS_PYTHON", 2)
    agent = rachel.PPO(seed=0, hidden=(8,)).learn(BiasedMatrixGame(scale=0.0))
    assert not any("learned nothing" in note for note in agent.notes)


def test_checkpoint_resumes_exactly(kuhn, tmp_path):
    expected = rachel.PPO(seed=0, hidden=(8,)).learn(kuhn, 60_000)
    path = tmp_path / "checkpoint"
    rachel.PPO(seed=0, hidden=(8,)).learn(kuhn, 60_000, checkpoint=path, callback=lambda at: at.steps < 30_000)
    np.testing.assert_array_equal(rachel.load(path).resume(kuhn).weights, expected.weights)


def test_regularized_gradient_with_duplicates_matches_finite_differences():
    rng, rows = np.random.default_rng(0), np.arange(6)
    agent = rachel.PPO(seed=0, hidden=(4,), entropy=0, clip=100)
    trainer = agent.create_trainer(BiasedMatrixGame(), 1000)
    trainer.advance(0)
    rollout, buffer = trainer.learner.rollout, trainer.learner.rollout.buffer
    agent.weights[:], rollout.reference_weights[:] = rng.normal(0, 0.5, (2, agent.weights.size))
    buffer.observations[rows, 0], rollout.barrier_weight[0] = [1, 1, -1, 0.5, -1, 1], 0.4
    buffer.legal[rows], buffer.legal[1, 0] = True, False
    buffer.actions[rows], rollout.advantages[rows], rollout.log_probabilities[rows] = 2, rng.normal(size=6), -1
    advantages = (rollout.advantages[rows] - rollout.advantages[rows].mean()) / rollout.advantages[rows].std()
    legal = buffer.legal[rows]

    def compute_log_policy(weights):
        hidden, last = get_layer_matrices((1, 4, 3), weights.astype(float))
        outputs = np.tanh(buffer.observations[rows] @ hidden[:-1] + hidden[-1]) @ last[:-1] + last[-1]
        return special.log_softmax(np.where(legal, outputs, -1e9), axis=1)

    def compute_loss():
        log_policy = compute_log_policy(agent.weights)
        targets = 0.2 * np.exp(compute_log_policy(rollout.reference_weights))
        targets += 0.4 * legal / legal.sum(axis=1, keepdims=True)
        return -(np.exp(log_policy[:, 2] + 1) * advantages + (targets * log_policy).sum(axis=1)).mean()

    compute_actor_gradient(trainer.learner.actor, rollout, rows, 1.0)
    expected = compute_numerical_gradient(compute_loss, agent.weights, 1e-2)
    np.testing.assert_allclose(rollout.actor_optimizer.gradient, expected, atol=2e-3)


def test_trained_best_response_matches_exact_gain(kuhn):
    estimate = estimate_exploitability("random", kuhn, 600_000)
    assert estimate.mean == pytest.approx(0.458333, abs=0.03)
    assert estimate.low < estimate.mean < estimate.high


def test_best_response_leaves_agent_unchanged(kuhn):
    agent = rachel.PPO(seed=0, hidden=(16,)).learn(kuhn, 50_000)
    weights, exact = agent.weights.copy(), rachel.compute_exploitability(agent, kuhn)
    assert estimate_exploitability(agent, kuhn, 600_000).mean == pytest.approx(exact, abs=0.04)
    np.testing.assert_array_equal(agent.weights, weights)


def test_best_response_needs_opponent():
    with pytest.raises(RachelError, match="one player"):
        estimate_exploitability("random", "gridworld")


@pytest.mark.parametrize(
    ("create_policy", "expected"),
    [
        (lambda game: "exact", 0),
        (rachel.solve, 0),
        (lambda game: rachel.CFR().learn(game), 0),
        (lambda game: lambda observation: 0, 1),
        (lambda game: lambda observation, mask: [0, 0.5, 0.5], 0.5),
    ],
    ids=["name", "solution", "agent", "action function", "probability function"],
)
def test_best_response_accepts_any_policy(create_policy, expected):
    game = BiasedMatrixGame()
    assert estimate_exploitability(create_policy(game), game, 9000).mean == pytest.approx(expected, abs=0.15)


class Fuse(rachel.Game):
    """Each step ends the episode with probability 0.1, and then pays every player 1."""

    players, actions, compiled, perfect_information = 4, 2, False, True

    def start(self, chance):
        return 0

    def turn(self, state):
        return state

    def move(self, state, action, chance):
        terminated = chance.flip(0.1)
        return (state + 1) % 4, [float(terminated)] * 4, terminated


def test_short_rollouts_give_unbiased_value_targets():
    trainer = rachel.PPO(seed=0, gae_lambda=0, envs=1000, rollout_size=8000).create_trainer(Fuse(), 8000)
    trainer.advance(0)
    learner, is_full = trainer.learner, False
    while not is_full:
        learner.act()
        trainer.batch.advance()
        is_full = learner._store_step()
    targets = learner.rollout.targets[: learner._compute_advantages()]  # the critic has not run, so values are 0
    assert targets.mean() == pytest.approx(1 - 0.9**4, abs=0.03)
