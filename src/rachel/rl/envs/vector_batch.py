"""A batch over a Gymnasium vector env, in any autoreset mode."""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rachel.core.jit import Array
from rachel.errors import TrainingError
from rachel.rl.compiler.runner import NO_LIMIT
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.gymnasium_batch import get_reset_seed
from rachel.rl.envs.masks import EMPTY_MASK_MESSAGE, MaskReader, write_mask
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels.step_buffers import CONTINUES, RESTARTED, SKIPPED, TERMINATED, TRUNCATED

type VectorInfo = dict[str, Any] | list[dict[str, Any]]  # a list under the wrapper DictInfoToList


class VectorBatch(EnvBatch):
    """A sub-env needs an explicit reset at `max_steps`, and before every episode of an evaluation, to seed it.

    Some wrappers reject `reset_mask` and some vector envs ignore it. There such a sub-env waits until the others
    have ended their episodes, and all are reset together.
    """

    def __init__(
        self, env: VectorEnv[Any, Any, Any], spaces: Spaces, seed: int, max_steps: int | None, episodes: int | None
    ) -> None:
        super().__init__(spaces, env.num_envs, seed, max_steps, episodes)
        self.env, self.mode = env, AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._seeds_episodes = self.episode_state.episode_limit != NO_LIMIT
        self._uses_reset_mask = self.mode == AutoresetMode.DISABLED or (
            self._seeds_episodes and isinstance(env, SyncVectorEnv | AsyncVectorEnv)
        )
        self._autoresetting = np.zeros(len(self), bool)  # sub-envs whose next step is only a reset
        self._awaiting_reset = np.zeros(len(self), bool)  # sub-envs whose steps are discarded
        self._all_envs = np.ones(len(self), bool)
        self._write_last_observation = spaces.observation.create_writer(self.buffers.last_observations)

    def _get_seeds(self) -> Any:
        """Return one seed for each sub-env where Gymnasium accepts that, and otherwise one for the vector env."""
        if self._seeds_episodes and isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return [get_reset_seed(self, env_index) for env_index in range(len(self))]
        return get_reset_seed(self, 0)

    def _reset_envs(self) -> None:
        observations, info = self.env.reset(seed=self._get_seeds())
        self._mask_reader = MaskReader(self.env, self.spaces, observations)
        self.buffers.outcome[:] = RESTARTED
        self._start_episodes(observations, info, self._all_envs)

    def _start_episodes(self, observations: object, info: VectorInfo, selected: Array) -> None:
        self._autoresetting[selected] = self._awaiting_reset[selected] = self.episode_state.steps[selected] = 0
        self._write_results(observations, _merge_infos(info), selected, ~selected)

    def step(self) -> None:
        buffers, episode_state = self.buffers, self.episode_state
        if self.spaces.action.count and not buffers.active.all():  # inactive sub-envs are stepped too
            buffers.actions[~buffers.active] = buffers.legal[~buffers.active].argmax(axis=1)
        actions = self.spaces.action.decode(buffers.actions, buffers.continuous_actions)
        observations, buffers.rewards[:, 0], terminated, truncated, info = self.env.step(actions)
        stepped, info = ~(self._autoresetting | self._awaiting_reset), _merge_infos(info)
        episode_state.steps[:] += stepped
        env_done = np.logical_or(terminated, truncated)
        done = env_done | (episode_state.steps >= episode_state.max_steps)
        self._write_results(observations, info, self._all_envs, done)
        buffers.outcome[:] = np.where(stepped & buffers.active, CONTINUES, SKIPPED)
        self._autoresetting = env_done & (self.mode == AutoresetMode.NEXT_STEP)
        if done.any():
            self._end_episodes(done, env_done, np.asarray(terminated, bool), info)

    def _end_episodes(self, done: Array, env_done: Array, terminated: Array, info: dict[str, Any]) -> None:
        """`done` also includes the sub-envs that reached `max_steps`, and `env_done` does not."""
        buffers, episode_state, truncated = self.buffers, self.episode_state, done & ~terminated
        buffers.last_observations[truncated] = buffers.observations[truncated]
        buffers.last_legal[truncated] = buffers.legal[truncated]
        if self.mode == AutoresetMode.SAME_STEP:
            final_masks = info.get("final_info", {}).get("action_mask")
            for env_index in np.flatnonzero(truncated & env_done).tolist():
                self._write_last_observation(env_index, observation := info["final_obs"][env_index])
                mask = self.spaces.extract_mask(observation) if final_masks is None else final_masks[env_index]
                write_mask(buffers.last_legal[env_index], mask, self.spaces.action, True)
        finished = done & buffers.active & ~self._awaiting_reset
        buffers.outcome[finished] = np.where(terminated, TERMINATED, TRUNCATED)[finished]
        episode_state.episodes[finished] += len(self)
        episode_state.steps[done] = 0
        buffers.active[:] = episode_state.episodes < episode_state.episode_limit
        seeds: Any = self._get_seeds() if self._seeds_episodes else None
        if self._uses_reset_mask:
            if isinstance(seeds, int):  # a shared seed would repeat across partial resets
                seeds = None
            self._start_episodes(*self.env.reset(seed=seeds, options={"reset_mask": done}), done)
        elif self._seeds_episodes or self._awaiting_reset.any() or (finished & ~env_done).any():
            self._awaiting_reset |= done
            if (self._awaiting_reset | ~buffers.active).all():
                self._start_episodes(*self.env.reset(seed=seeds), self._all_envs)

    def _write_results(self, observations: object, info: dict[str, Any], selected: Array, done: Array) -> None:
        """Write the observations and masks of the `selected` sub-envs. Those `done` may have an empty mask."""
        np.copyto(self.buffers.observations, self.spaces.observation.encode(observations)[0], where=selected[:, None])
        codec, masks = self.spaces.action, self._mask_reader.read_mask(observations, info)
        self.has_masks |= masks is not None
        if masks is None or not codec.count:
            self.buffers.legal[selected] = True
        elif isinstance(masks, list) or getattr(masks, "dtype", None) == np.object_:
            for env_index in np.flatnonzero(selected).tolist():
                write_mask(self.buffers.legal[env_index], masks[env_index], codec, done[env_index])
        else:  # Gymnasium stacks array masks, with zeros for a sub-env that has none
            legal = codec.legal(masks, len(self))
            empty = ~legal.any(axis=1)
            if (empty & ~done & info.get("_action_mask", True)).any():
                raise TrainingError(EMPTY_MASK_MESSAGE)
            np.copyto(self.buffers.legal, legal | empty[:, None], where=selected[:, None])


def _merge_infos(info: VectorInfo) -> dict[str, Any]:
    if not isinstance(info, list):
        return info
    merged: dict[str, Any] = {key: [env_info.get(key) for env_info in info] for key in set().union(*info)}
    if "final_info" in merged:
        merged["final_info"] = _merge_infos([env_info or {} for env_info in merged["final_info"]])
    return merged
