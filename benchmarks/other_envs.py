"""A step of PPO on Gymnasium envs of other shapes, with the same network, rollouts and updates. The envs do no work."""

import gymnasium
import numpy as np
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

import rachel
from benchmarks.harness import measure_seconds, print_row

STEPS = 8192
BOX, DISCRETE = spaces.Box(-1, 1, (16,)), spaces.Discrete(4)


class NoOpEnv(gymnasium.Env):
    def __init__(self, observations, actions, masked=False):
        self.observation_space, self.action_space = observations, actions
        self.samples, self.steps = [observations.sample() for _ in range(50)], 0
        self.info = {"action_mask": np.arange(actions.n) % 3 > 0} if masked else {}

    def reset(self, seed=None, options=None):
        return self.samples[0], dict(self.info)

    def step(self, action):
        self.steps += 1
        return self.samples[self.steps % 50], float(self.steps % 3), self.steps % 100 == 0, False, dict(self.info)


def benchmark_ppo(label: str, observations, actions, masked: bool = False) -> None:
    def make_env() -> NoOpEnv:
        return NoOpEnv(observations, actions, masked)

    options = {"rollout_size": 1024, "batch_size": 128, "epochs": 10, "envs": 8, "clip": 100}  # no step is skipped
    rachel_time = measure_seconds(lambda: rachel.PPO(seed=0, **options).learn(make_env, STEPS, keep_best=False), 3)
    policy = "MultiInputPolicy" if isinstance(observations, spaces.Dict) else "MlpPolicy"
    peer = stable_baselines3.PPO(policy, make_vec_env(make_env, 8), n_steps=128, batch_size=128, n_epochs=10)
    peer_time = measure_seconds(lambda: peer.learn(STEPS), 1)
    print_row(label, rachel_time / STEPS, {"SB3 PPO": peer_time / STEPS}, "the peer ignores the mask" if masked else "")


if __name__ == "__main__":
    benchmark_ppo("A step of `PPO`: 16 numbers, 4 actions", BOX, DISCRETE)
    benchmark_ppo("... a Dict observation", spaces.Dict(a=BOX, b=spaces.Discrete(9), c=spaces.MultiBinary(6)), DISCRETE)
    benchmark_ppo("... 1,000 numbers", spaces.Box(-1, 1, (1000,)), DISCRETE)
    benchmark_ppo("... 500 actions", BOX, spaces.Discrete(500))
    benchmark_ppo("... 500 actions with a mask", BOX, spaces.Discrete(500), masked=True)
    benchmark_ppo("... 20 continuous actions", BOX, spaces.Box(-1, 1, (20,)))
