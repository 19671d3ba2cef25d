import numpy as np
import pytest
from helpers import compute_numerical_gradient
from scipy import special

import rachel
from rachel.core.nn.network import get_layer_matrices
from rachel.games import Cards
from rachel.rl.kernels.ppo import compute_actor_gradient


def test_neural_q_gradient_with_slots_matches_finite_differences():
    """With gamma near 0 the target is the reward, so the loss is (Q(s, a) - r)² / 2."""
    agent = rachel.NeuralQ(seed=0, hidden=(5,), gamma=1e-9, batch_size=1, optimiser="sgd", learning_rate=1e-12)
    agent.prepare(Cards(3))
    agent.weights[:] = np.random.default_rng(0).normal(0, 0.3, agent.weights.size)
    observation = np.eye(4, dtype=np.float32)[[0, 2, 0]].ravel()
    agent.popart[2:] = 0, 1, 1e9  # a large update count gives PopArt its minimum rate
    for _ in range(300):
        agent.observe(observation, 1, 1.0, observation, True)
    expected = compute_numerical_gradient(lambda: (agent.q_values(observation)[1] - 1.0) ** 2 / 2, agent.weights, 1e-2)
    actual = agent._manual_trainer.learner.replay.optimizer.gradient
    np.testing.assert_allclose(actual / np.linalg.norm(actual), expected / np.linalg.norm(expected), atol=5e-3)


@pytest.mark.parametrize("env", ["tictactoe", "Pendulum-v1"])
def test_ppo_gradient_matches_finite_differences(env):
    rng, rows = np.random.default_rng(0), np.arange(6)
    agent = rachel.PPO(seed=0, hidden=(4,), entropy=0.1, clip=100)
    trainer = agent.create_trainer(env, 1000)
    trainer.advance(0)
    agent.weights[:] = rng.normal(0, 0.3, agent.weights.size)
    agent.weights[-1] = -0.3  # log_std has an entropy bonus only below 0
    rollout, buffer = trainer.learner.rollout, trainer.learner.rollout.buffer
    buffer.observations[rows], buffer.continuous_actions[rows] = rng.normal(size=buffer.observations[rows].shape), 0.4
    buffer.legal[rows] = np.arange(agent.spaces.action.count) % 3 != 1
    buffer.actions[rows], rollout.advantages[rows], rollout.log_probabilities[rows] = 2, rng.normal(size=6), -1
    advantages = (rollout.advantages[rows] - rollout.advantages[rows].mean()) / rollout.advantages[rows].std()
    sizes = agent.spaces.observation.size, 4, agent.spaces.action.count or 1

    def compute_loss():
        hidden, last = get_layer_matrices(sizes, agent.weights.astype(float))
        outputs = np.tanh(buffer.observations[rows] @ hidden[:-1] + hidden[-1]) @ last[:-1] + last[-1]
        if agent.spaces.action.continuous_dim:
            entropy = log_std = float(agent.weights[-1])
            log_probabilities = -(((0.4 - outputs[:, 0]) / np.exp(log_std)) ** 2) / 2 - log_std
        else:
            log_policy = special.log_softmax(np.where(buffer.legal[rows], outputs, -1e9), axis=1)
            log_probabilities, entropy = log_policy[:, 2], -(np.exp(log_policy) * log_policy).sum(axis=1).mean()
        return -(np.exp(log_probabilities + 1) * advantages).mean() - 0.1 * entropy

    compute_actor_gradient(trainer.learner.actor, rollout, rows, 1.0)
    expected = compute_numerical_gradient(compute_loss, agent.weights, 1e-2)
    np.testing.assert_allclose(rollout.actor_optimizer.gradient, expected, atol=2e-3)
