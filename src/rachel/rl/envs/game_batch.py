"""A batch of `rachel.Game` episodes."""

import math
import threading
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from rachel.core.chance import derive_episode_seed
from rachel.core.jit import Array
from rachel.core.serialization.model_file import restore_arrays, validate_array
from rachel.errors import RachelError
from rachel.games.chance import Chance
from rachel.games.game import Game
from rachel.games.simultaneous import SimultaneousGame
from rachel.rl.compiler.runner import GameRunner, wrap_rules_error
from rachel.rl.compiler.state_layout import ObjectStore, RowStore
from rachel.rl.compiler.step_loop import step_games
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels.step_buffers import CONTINUES, RUNNING_LENGTH

_recovery_lock = threading.Lock()  # batches on several threads share a runner


class GameBatch(EnvBatch):
    replay_hint = ""  # tells the user how to reproduce an error in the rules

    def __init__(
        self, runner: GameRunner, spaces: Spaces, num_envs: int, seed: int, max_steps: int | None, episodes: int | None
    ) -> None:
        step_limit = min(filter(None, (max_steps, runner.game.max_steps)), default=None)
        super().__init__(spaces, num_envs, seed, step_limit, episodes)
        self.runner, self.store = runner, runner.create_store(num_envs)
        self.has_masks = type(runner.game._definition).legal not in (Game.legal, SimultaneousGame.legal)
        # A checkpoint cannot hold arbitrary objects, so an uncompiled state is restored by replaying its actions.
        # A history is None for an episode that began compiled.
        self._action_histories: list[list[int] | None] = [None] * num_envs
        self._bind_step()

    def _bind_step(self) -> None:
        self._step_games = self.runner.bind(step_games, Chance(), self.store, self.buffers, self.episode_state)

    def get_state(self, env_index: int) -> Any:
        return deepcopy(self.store.load(env_index))

    def _reset_envs(self) -> None:
        self.episode_state.steps[:], self.episode_state.current_env_index[0], self.buffers.active[:] = -1, 0, True
        self.step()

    def stagger_episodes(self, rollout_length: int) -> None:
        """Each call restarts one rollout's share of the envs, until the rollouts cover all stages of an episode."""
        steps, episode_length = self.episode_state.steps, self.statistics.totals[RUNNING_LENGTH]
        if episode_length > 2 * rollout_length:
            restart_count = math.ceil(len(self) * rollout_length / episode_length)
            values, counts = np.unique_counts(steps)
            if counts.max() > max(2 * restart_count, len(self) // 8):
                steps[np.flatnonzero(steps == values[counts.argmax()])[:restart_count]] = -1

    def step(self) -> None:
        if isinstance(self.store, ObjectStore):
            return self._step_in_python()
        try:
            self._step_games()
        except Exception as error:
            with _recovery_lock:
                self.runner.recover(error, self.store.layout)
                self._rebuild_store()
            self.step()  # resumes at the env that failed
            self.runner.log_fallback()

    def _rebuild_store(self) -> None:
        started = np.flatnonzero(self.episode_state.steps >= 0)
        states, self.store = self.runner.convert_states(self.store, started), self.runner.create_store(len(self))
        self.store.states[started] = states
        self._bind_step()

    def _step_in_python(self) -> None:
        self._step_games()
        histories, actions = self._action_histories, self.buffers.actions.tolist()
        for env_index, outcome in enumerate(self.buffers.outcome.tolist()):
            if outcome != CONTINUES:
                histories[env_index] = []
            elif (history := histories[env_index]) is not None:
                history.append(actions[env_index])

    def _translate_error(self, error: Exception) -> None:
        env_index = int(self.episode_state.current_env_index[0])
        if not isinstance(error, RachelError):
            action = f"playing action {self.buffers.actions[env_index]}"
            context = "starting a game" if self.episode_state.steps[env_index] < 0 else action
            raise wrap_rules_error(self.runner.name, error, context, self.replay_hint) from error

    def get_checkpoint(self) -> dict[str, Any]:
        if isinstance(self.store, RowStore):
            return self._get_arrays() | {"states": self.store.states, "layout": self.runner.layout_key}
        histories = [np.array(history, np.int64) for history in self._action_histories if history is not None]
        return self._get_arrays() | ({"moves": histories} if len(histories) == len(self) else {})

    def _restore_states(self, checkpoint: dict[str, Any]) -> bool:
        """Return False if the checkpoint's states are not in a form that this batch can use."""
        if "moves" in checkpoint:
            self._action_histories = [history.tolist() for history in checkpoint["moves"]]
            for env_index, episode in enumerate(self.episode_state.episodes):
                chance = Chance(derive_episode_seed(self.episode_state.seed, episode))
                state = deepcopy(self.runner.game.start(chance))
                for action in checkpoint["moves"][env_index].tolist():
                    state = self.runner.game.move(state, action, chance)[0]
                try:
                    self.store.save(env_index, state)
                except ValueError, TypeError, OverflowError:  # it does not fit the compiled layout
                    return False
            return True
        layout = self.runner.layout
        if layout is None or "states" not in checkpoint:
            return False
        rows = validate_array(checkpoint["states"], "states", (len(self), None), np.int64)
        if checkpoint.get("layout") == self.runner.layout_key and rows.shape[1] > layout.row_size:
            self.runner.layout = replace(layout, row_size=rows.shape[1])
            self._rebuild_store()
        if (
            checkpoint.get("layout", self.runner.layout_key) != self.runner.layout_key
            or rows.shape != self.store.states.shape
        ):
            return False
        self.store.states[:] = rows
        for env_index in range(len(self)):  # decoding validates a row before compiled code reads it
            self.store.load(env_index)
        return True

    def restore_checkpoint(self, checkpoint: dict[str, Any]) -> bool:
        restore_arrays(self._get_arrays(), checkpoint)
        if not self._restore_states(checkpoint):
            self.episode_state.episodes[:] += len(self)
            self.restart()
            return False
        buffers = self.buffers
        limits = [(buffers.player, self.spaces.players), (buffers.last_player, self.spaces.players)]
        limits += [(buffers.actions, self.runner.actions), (self.statistics.finished, 2**50)]
        if not buffers.active.all() or any(values.min() < 0 or values.max() >= limit for values, limit in limits):
            raise ValueError("a player, action or episode count is out of range")
        return True

    def _get_arrays(self) -> dict[str, Array]:
        """The keys are part of the model file format."""
        buffers, statistics = self.buffers, self.statistics
        return {
            "observations": buffers.observations,
            "legal": buffers.legal,
            "player": buffers.player,
            "active": buffers.active,
            "actions": buffers.actions,
            "continuous_actions": buffers.continuous_actions,
            "rewards": buffers.rewards,
            "outcome": buffers.outcome,
            "last_observations": buffers.last_observations,
            "last_legal": buffers.last_legal,
            "last_player": buffers.last_player,
            "returns": statistics.returns,
            "lengths": statistics.lengths,
            "totals": statistics.totals,
            "finished": statistics.finished,
            "logged_returns": statistics.logged_returns,
            "logged_lengths": statistics.logged_lengths,
            "logged_outcomes": statistics.logged_outcomes,
            "rng_states": self.episode_state.rng_states,
            "episodes": self.episode_state.episodes,
            "steps": self.episode_state.steps,
        }
