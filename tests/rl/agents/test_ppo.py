import pickle

import gymnasium
import numpy as np
import pytest
from helpers import compute_numerical_gradient
from threadpoolctl import threadpool_limits

import rachel
from rachel.core.nn.network import get_layer_matrices
from rachel.games import Cards


class FixedLengthGame(rachel.Game):
    """Only the first action is legal until step `forced_steps`."""

    actions, compiled = 2, False
    length, forced_steps = 40, 0

    def start(self, chance):
        return 0

    def legal(self, step, action):
        return action == 0 or step >= self.forced_steps

    def move(self, step, action, chance):
        return step + 1, float(action), step + 1 == self.length


def test_weights_are_independent_of_thread_count():
    agents = []
    for thread_count in 1, 2:
        with threadpool_limits(thread_count):
            agents.append(rachel.PPO(seed=0).learn(Cards(3), 20_000))
    np.testing.assert_array_equal(agents[0].weights, agents[1].weights)
    np.testing.assert_array_equal(agents[0].critic_weights, agents[1].critic_weights)


def test_rollout_covers_all_steps_of_fixed_length_episodes():
    trainer = rachel.PPO(seed=0, hidden=4, envs=20, rollout_size=80).create_trainer(FixedLengthGame(), 10**6)
    trainer.advance(120)
    observed_steps = set(trainer.learner.rollout.buffer.observations[:, 0].tolist())
    assert len(observed_steps) >= 30  # envs in lockstep would observe 5 of the 40
    assert trainer.get_progress().running_length == pytest.approx(40)  # a restarted episode is not counted


def test_forced_moves_train_only_critic():
    agent = rachel.PPO(seed=0, hidden=4, envs=4, rollout_size=64)
    trainer = agent.create_trainer(FixedLengthGame(forced_steps=40), 10**6)
    trainer.advance(50)
    assert trainer.learner.rollout.actor_optimizer.steps[0] == 0
    assert trainer.learner.rollout.critic_optimizer.steps[0] > 0


def test_critic_gradient_matches_finite_differences():
    rng, rows, agent = np.random.default_rng(0), np.arange(6), rachel.PPO(seed=0, hidden=4)
    trainer = agent.create_trainer(FixedLengthGame(), 1000)
    trainer.advance(0)
    rollout, observations, targets = trainer.learner.rollout, rng.normal(size=(6, 1)), rng.normal(size=6)
    rollout.buffer.observations[rows], rollout.values[rows] = observations, targets
    agent.critic_weights[:], agent.popart[:2] = rng.normal(0, 0.5, agent.critic_weights.size), (0.5, 2.0)

    def compute_loss():
        hidden, last = get_layer_matrices((1, 4, 1), agent.critic_weights.astype(float))
        outputs = np.tanh(observations @ hidden[:-1] + hidden[-1]) @ last[:-1] + last[-1]
        return ((outputs[:, 0] - (targets - 0.5) / 2.0) ** 2).mean() / 2

    trainer.learner._run_critic(rows, rollout.critic_optimizer.gradient)
    expected = compute_numerical_gradient(compute_loss, agent.critic_weights, 1e-2)
    np.testing.assert_allclose(rollout.critic_optimizer.gradient, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("env_id", "time_limit", "options", "expected"),
    [
        ("Pendulum-v1", 5, {}, (0.9, 0.98)),
        ("Pendulum-v1", 50, {}, (0.95, 0.98)),
        ("Pendulum-v1", 5000, {}, (0.996875, 0.98)),
        ("Pendulum-v1", -1, {}, (0.99, 0.98)),
        ("Pendulum-v1", 50, {"gamma": 0.99, "gae_lambda": 0}, (0.99, 0)),
        ("CartPole-v1", 50, {}, (0.99, 0.95)),
    ],
)
def test_default_discounts_follow_time_limit(env_id, time_limit, options, expected):
    agent = rachel.PPO(**options).prepare(gymnasium.make(env_id, max_episode_steps=time_limit))
    loaded = pickle.loads(pickle.dumps(agent))
    assert (loaded.gamma, loaded.gae_lambda) == pytest.approx(expected)
