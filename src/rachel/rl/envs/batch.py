"""The base class of all batches of environments."""

from collections.abc import Callable
from typing import Any

from rachel.core.jit import bind
from rachel.core.serialization.model_file import restore_arrays
from rachel.errors import TrainingError
from rachel.rl.compiler.runner import create_episode_state
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels.step_buffers import BAD_REWARD, create_episode_statistics, update_episode_statistics


class EnvBatch:
    """`num_envs` envs that reset automatically. A policy fills `buffers.actions`, and `advance()` steps them.

    With `episodes`, it plays and logs exactly that many, and episode k's seed depends only on `seed` and k.
    """

    step: Callable[[], object]
    has_masks = False  # whether any env has provided a mask so far

    def __init__(
        self, spaces: Spaces, num_envs: int, seed: int, max_steps: int | None = None, episodes: int | None = None
    ) -> None:
        self.spaces = spaces
        self.buffers = spaces.create_step_buffers(num_envs)
        self.episode_state = create_episode_state(num_envs, seed, max_steps, episodes)
        self.statistics = create_episode_statistics(self.buffers, episodes or 0)
        categories = spaces.observation.checked_categories
        self.update_statistics = bind(update_episode_statistics, self.statistics, self.buffers, categories)

    def __len__(self) -> int:
        return len(self.buffers.actions)

    def advance(self) -> int:
        """Step the envs, validate the results and update the statistics. Return the number of transitions."""
        return self._run_and_validate(self.step)

    def restart(self) -> None:
        """Abandon the current episodes, and start new ones."""
        self._run_and_validate(self._reset_envs)
        self.buffers.active[:] = self.episode_state.episodes < self.episode_state.episode_limit

    def stagger_episodes(self, rollout_length: int) -> None:
        """Restart some envs if many are at the same step of episodes that are longer than `rollout_length` steps."""

    def _run_and_validate(self, operation: Callable[[], object]) -> int:
        try:
            operation()
        except Exception as error:
            self._translate_error(error)
            raise
        if (step_count := self.update_statistics()) >= 0:
            return step_count
        if step_count == BAD_REWARD:
            raise TrainingError("The environment returned a reward that is NaN or infinite.")
        space = self.spaces.observation.space
        raise TrainingError(f"The environment returned an observation that is NaN, infinite or not in {space}.")

    def _translate_error(self, error: Exception) -> None:
        """Raise a more specific error than `error`, if there is one."""

    def get_checkpoint(self) -> dict[str, Any]:
        return {"episodes": self.episode_state.episodes, "totals": self.statistics.totals}

    def restore_checkpoint(self, checkpoint: dict[str, Any]) -> bool:
        """Resume from a checkpoint. Return False if its unfinished episodes had to be abandoned."""
        restore_arrays(self.get_checkpoint(), checkpoint)
        self.episode_state.episodes[:] += len(self)
        self.restart()
        return False

    def close(self) -> None:
        """Close the envs that were created for this batch."""

    def _reset_envs(self) -> None:
        raise NotImplementedError
