"""Time to the first checkpoint that averages the threshold over 100 episodes, on Gymnasium's own envs.

Rachel runs on its defaults, and Stable-Baselines3 on the RL Zoo's settings for each env. Testing a checkpoint is
not counted. Rachel's own tests of its policy are.
"""

import time
from statistics import median

import gymnasium
import numpy as np
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rachel
from benchmarks.harness import print_row

THRESHOLDS = {"CartPole-v1": 475, "Acrobot-v1": -100, "Pendulum-v1": -200}
SEEDS, EVALUATION_INTERVAL = range(100, 103), 2048
WIDE_NETWORK = {"policy_kwargs": {"net_arch": [256, 256]}}
ZOO = {  # num_envs, steps, normalize, hyperparameters
    (PPO, "CartPole-v1"): (
        8,
        100_000,
        False,
        {
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "learning_rate": lambda progress_remaining: 1e-3 * progress_remaining,
            "clip_range": lambda progress_remaining: 0.2 * progress_remaining,
        },
    ),
    (PPO, "Acrobot-v1"): (16, 1_000_000, True, {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}),
    (PPO, "Pendulum-v1"): (
        4,
        100_000,
        False,
        {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4},
    ),
    (DQN, "CartPole-v1"): (
        1,
        50_000,
        False,
        WIDE_NETWORK
        | {
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "buffer_size": 100_000,
            "learning_starts": 1000,
            "target_update_interval": 10,
            "train_freq": 256,
            "gradient_steps": 128,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
        },
    ),
    (DQN, "Acrobot-v1"): (
        1,
        100_000,
        False,
        WIDE_NETWORK
        | {
            "learning_rate": 6.3e-4,
            "batch_size": 128,
            "buffer_size": 50_000,
            "learning_starts": 0,
            "target_update_interval": 250,
            "train_freq": 4,
            "gradient_steps": -1,
            "exploration_fraction": 0.12,
            "exploration_final_eps": 0.1,
        },
    ),
}


class ThresholdTimer:
    """Time one run until it reaches the threshold, excluding evaluation."""

    def __init__(self, name: str, timeout: float) -> None:
        self.name, self.timeout, self.env_seconds, self.evaluation_index = name, timeout, 0.0, 0
        self.result = (np.inf, np.inf)  # total seconds, and seconds outside env.step
        self.evaluation_envs = [gymnasium.make_vec(name, count, "sync") for count in (5, 100)]
        self.start_time = time.perf_counter()

    def make_env(self) -> gymnasium.Env:
        env = gymnasium.make(self.name, disable_env_checker=True)
        step = env.step

        def timed_step(action):
            start_time = time.perf_counter()
            result = step(action)
            self.env_seconds += time.perf_counter() - start_time
            return result

        env.step = timed_step
        return env

    def should_continue(self, steps: int, act) -> bool:
        if steps // EVALUATION_INTERVAL == self.evaluation_index:
            return True
        now, threshold, self.evaluation_index = time.perf_counter(), THRESHOLDS[self.name], steps // EVALUATION_INTERVAL
        # A five-episode evaluation rejects a policy that is far below the threshold.
        if (
            compute_mean_return(self.evaluation_envs[0], act)
            > threshold - abs(threshold) * (0.3 if threshold > 0 else 1)
            and compute_mean_return(self.evaluation_envs[1], act) >= threshold
        ):
            self.result = now - self.start_time, now - self.start_time - self.env_seconds
            return False
        self.start_time += time.perf_counter() - now
        return time.perf_counter() - self.start_time < self.timeout


def compute_mean_return(envs, act) -> float:
    observations, returns, active = (envs.reset(seed=12345)[0], np.zeros(envs.num_envs), np.ones(envs.num_envs, bool))
    while active.any():
        observations, rewards, terminated, truncated, _ = envs.step(act(observations))
        returns += rewards * active
        active &= ~(terminated | truncated)
    return returns.mean()


def measure_rachel(agent_class, name: str, seed: int) -> tuple[float, float]:
    timer = ThresholdTimer(name, 60)
    agent_class(seed=seed).learn(
        timer.make_env, callback=lambda progress: timer.should_continue(progress.steps, progress.agent.act)
    )
    return timer.result


def measure_peer(agent_class, name: str, seed: int, timeout: float) -> tuple[float, float]:
    timer, (count, steps, normalize, settings) = ThresholdTimer(name, timeout), ZOO[agent_class, name]
    envs = DummyVecEnv([timer.make_env] * count)
    envs = VecNormalize(envs) if normalize else envs
    model, preprocess = (
        agent_class("MlpPolicy", envs, seed=seed, **settings),
        envs.normalize_obs if normalize else np.asarray,
    )

    class ThresholdCallback(BaseCallback):
        def _on_step(self) -> bool:
            return timer.should_continue(
                self.num_timesteps, lambda rows: model.predict(preprocess(rows), deterministic=True)[0]
            )

    model.learn(steps, ThresholdCallback())
    return timer.result


def compute_medians(results) -> list[float]:
    return [median(column) for column in zip(*results, strict=True)]


measure_peer(PPO, "CartPole-v1", 0, 0.1)
for name in THRESHOLDS:
    peer_times = {"SB3 PPO": compute_medians(measure_peer(PPO, name, seed, 60) for seed in SEEDS)}
    agent_classes, note = [rachel.PPO], ""
    if (DQN, name) in ZOO:  # once it has taken longer than PPO, it cannot be the faster
        agent_classes, dqn_times = (
            [rachel.NeuralQ, rachel.PPO],
            compute_medians(measure_peer(DQN, name, seed, peer_times["SB3 PPO"][0]) for seed in SEEDS),
        )
        peer_times |= {"SB3 DQN": dqn_times} if np.isfinite(dqn_times[0]) else {}
        note = "" if "SB3 DQN" in peer_times else "SB3 DQN is slower than its PPO"
    for agent_class in agent_classes:
        agent_class().learn(name, 3000).act(gymnasium.make_vec(name, 2).reset()[0])
        times = compute_medians(measure_rachel(agent_class, name, seed) for seed in SEEDS)
        for index, label in enumerate([f"`{agent_class.__name__}` on {name}", "... leaving out `env.step`"]):
            print_row(
                label,
                times[index],
                {peer: peer_result[index] for peer, peer_result in peer_times.items()},
                note if index == 0 else "",
            )
