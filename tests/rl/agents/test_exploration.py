from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rachel


class SparseGoal(gymnasium.Env):
    """Actions have a quadratic cost, and only a sustained positive action reaches the goal."""

    observation_space, action_space = spaces.Box(-30, 30, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, goal_reward=50):
        self.goal_reward = goal_reward

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        force = float(action[0])
        self.position, self.step_count = 0.95 * self.position + force, self.step_count + 1
        at_goal = self.position > 12
        return (
            np.float32([self.position]),
            self.goal_reward * at_goal - 0.1 * force**2,
            at_goal,
            self.step_count == 100,
            {},
        )


def test_ppo_repeats_actions_after_stalled_round(monkeypatch):
    monkeypatch.setattr(rachel.PPO, "get_default_budget", lambda *_: 10_000)
    agent = rachel.PPO(seed=0).learn(SparseGoal)
    assert rachel.evaluate(agent, SparseGoal, 3).mean_return > 45
    assert not any("learned nothing" in note for note in agent.notes)


def test_zero_action_policy_is_not_reported_as_learning(monkeypatch):
    monkeypatch.setattr(rachel.PPO, "get_default_budget", lambda *_: 3000)
    agent = rachel.PPO(seed=0).learn(SparseGoal(goal_reward=0))
    assert (
        rachel.evaluate(agent, SparseGoal(0), 3).mean_return
        > rachel.evaluate("random", SparseGoal(0), 3).mean_return / 2
    )
    assert any("learned nothing" in note and "standing still" in note for note in agent.notes)


def test_neural_q_keeps_epsilon_high_without_rewards(monkeypatch):
    monkeypatch.setattr(rachel.NeuralQ, "get_default_budget", lambda *_: 400)
    agent, final_epsilon = rachel.NeuralQ(seed=0), {}

    def record_epsilon(progress):
        if agent._trainer.state.round_steps:
            final_epsilon[progress.stage] = agent._trainer.learner.exploration.epsilon[0]

    agent.learn(lambda: gymnasium.make("MountainCar-v0", max_episode_steps=20), callback=record_epsilon)
    assert final_epsilon["round 1"] < 0.7 < 0.9 < final_epsilon["round 4"]


@pytest.mark.parametrize(("threshold", "rounds"), [(None, 2), (-13.1, 2), (10_000, 4)])
def test_automatic_budget_continues_below_reward_threshold(threshold, rounds, monkeypatch):
    monkeypatch.setattr(rachel.DynaQ, "get_default_budget", lambda *_: 2000)
    spec = replace(gymnasium.spec("CliffWalking-v1"), reward_threshold=threshold)
    agent = rachel.DynaQ(seed=0).learn(gymnasium.make(spec))
    assert agent.steps == 2000 * (2**rounds - 1)
    assert not any("still improving" in note for note in agent.notes)
