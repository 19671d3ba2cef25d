"""Stable-Baselines3's DQN, tuned for the card game. As a script, it does the job of `rachel train cards`."""

import gymnasium
import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv


class GymnasiumCards(gymnasium.Env):
    """The card game as a user would write it for that library, with as little overhead as possible."""

    def __init__(self, hand: int) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 1, (4 * hand,), np.float32)
        self.action_space, self.hand, self.eye = (gymnasium.spaces.Discrete(hand), hand, np.eye(4, dtype=np.float32))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.suits = self.np_random.integers(4, size=self.hand).tolist()
        return self.eye[self.suits].ravel(), {}

    def step(self, action):
        self.suits[action] = int(4 * self.np_random.random())
        won = len(set(self.suits)) == 1
        return self.eye[self.suits].ravel(), float(won), won, False, {}


def train_dqn(hand: int, steps: int, seed: int) -> DQN:
    settings = {"gamma": 0.9, "batch_size": 128, "train_freq": 2, "target_update_interval": 1000}
    settings |= {"exploration_fraction": 0.4, "exploration_final_eps": 0.1, "policy_kwargs": {"net_arch": [50, 50]}}
    envs = DummyVecEnv([lambda: GymnasiumCards(hand)] * 16)
    return DQN(
        "MlpPolicy", envs, learning_rate=lambda progress_remaining: 2e-3 * progress_remaining, seed=seed, **settings
    ).learn(steps)


if __name__ == "__main__":
    model = train_dqn(4, 50_000, 0)
    envs = DummyVecEnv([lambda: gymnasium.wrappers.TimeLimit(GymnasiumCards(4), 100)] * 16)
    print(np.mean(evaluate_policy(model, envs, 1000, return_episode_rewards=True, warn=False)[1]))
    model.save("cards")
