"""Batches with one env object for each index."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from rachel.core.chance import derive_episode_seed
from rachel.rl.compiler.runner import NO_LIMIT
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.masks import MaskReader, write_mask
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels.step_buffers import CONTINUES, RESTARTED, SKIPPED, TERMINATED, TRUNCATED


def get_reset_seed(batch: EnvBatch, env_index: int) -> int:
    """Return the seed of an env's current episode. Gymnasium accepts only non-negative Python ints."""
    return derive_episode_seed(batch.episode_state.seed, batch.episode_state.episodes[env_index]) % 2**31


class EnvListBatch(EnvBatch):
    """The base class of the Gymnasium and PettingZoo batches. It closes `envs` only if it `owns_envs`."""

    def __init__(
        self,
        envs: Sequence[Any],
        owns_envs: bool,
        spaces: Spaces,
        seed: int,
        max_steps: int | None,
        episodes: int | None,
    ) -> None:
        super().__init__(spaces, len(envs), seed, max_steps, episodes)
        self.envs, self.owns_envs, self.step_counts = envs, owns_envs, [0] * len(envs)
        self.write_observation = spaces.observation.create_writer(self.buffers.observations)

    def close(self) -> None:
        for env in self.envs if self.owns_envs else ():
            env.close()

    def _reset_envs(self) -> None:
        for env_index in range(len(self)):
            self._reset_env(env_index, get_reset_seed(self, env_index))
        self.buffers.outcome[:] = RESTARTED

    def _reset_env(self, env_index: int, seed: int | None) -> None:
        raise NotImplementedError

    def _end_episode(self, env_index: int, terminated: bool) -> None:
        buffers, episode_state = self.buffers, self.episode_state
        buffers.outcome[env_index] = TERMINATED if terminated else TRUNCATED
        if not terminated:
            buffers.last_observations[env_index] = buffers.observations[env_index]
            buffers.last_legal[env_index] = buffers.legal[env_index]
            buffers.last_player[env_index] = buffers.player[env_index]
        episode_state.episodes[env_index] += len(self)
        if episode_state.episode_limit == NO_LIMIT:
            self._reset_env(env_index, None)  # seeding takes longer than most steps, and training does not need it
        elif episode_state.episodes[env_index] < episode_state.episode_limit:
            self._reset_env(env_index, get_reset_seed(self, env_index))
        else:
            buffers.active[env_index] = False


class GymnasiumBatch(EnvListBatch):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._mask_readers: dict[int, MaskReader] = {}
        self._rewards, codec = self.buffers.rewards[:, 0], self.spaces.action
        self._action_table = None
        if isinstance(codec.space, gymnasium.spaces.Discrete):
            # Python ints are fastest, but only an int64 space is certain to contain them.
            self._action_table = codec.table.tolist() if codec.table.dtype == np.int64 else list(codec.table)

    def step(self) -> None:
        buffers, step_counts, table = self.buffers, self.step_counts, self._action_table
        codec, max_steps = self.spaces.action, self.episode_state.max_steps
        actions = buffers.actions.tolist() if table else codec.decode(buffers.actions, buffers.continuous_actions)
        for env_index, active in enumerate(buffers.active.tolist()):
            if not active:
                buffers.outcome[env_index] = SKIPPED
                continue
            action = table[actions[env_index]] if table else actions[env_index]
            observation, self._rewards[env_index], terminated, truncated, info = self.envs[env_index].step(action)
            step_counts[env_index] += 1
            done = terminated or truncated or step_counts[env_index] >= max_steps
            if not terminated:
                self.write_observation(env_index, observation)
                if self.has_masks or "action_mask" in info:
                    self._update_mask(env_index, observation, info, done)
            if done:
                self._end_episode(env_index, terminated)
            else:
                buffers.outcome[env_index] = CONTINUES

    def _reset_env(self, env_index: int, seed: int | None) -> None:
        observation, info = self.envs[env_index].reset(seed=seed)
        if seed is not None:
            self.spaces.observation.encode(observation)  # validates the shape, which `write_observation` does not
            self._mask_readers[env_index] = reader = MaskReader(self.envs[env_index], self.spaces, observation)
            self.has_masks |= reader.fallback is not None
        self.step_counts[env_index] = 0
        self.write_observation(env_index, observation)
        if self.has_masks or "action_mask" in info:
            self._update_mask(env_index, observation, info, False)

    def _update_mask(self, env_index: int, observation: object, info: dict[str, Any], done: bool) -> None:
        self.has_masks, mask = True, self._mask_readers[env_index].read_mask(observation, info)
        write_mask(self.buffers.legal[env_index], mask, self.spaces.action, done)
