"""Learning from transitions that the user's own loop supplies."""

import numpy as np

from rachel.core.jit import Array
from rachel.core.random import derive_seed
from rachel.errors import RachelError
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.kernels.step_buffers import CONTINUES, RESTARTED, SKIPPED, TERMINATED, TRUNCATED, are_observations_valid
from rachel.rl.training.history import History
from rachel.rl.training.interfaces import INITIAL_EPSILON, RESTART_EPSILON, Schedule, Trainable

_SCHEDULE_INTERVAL = 64  # steps between updates of the schedules and the history
_MAX_FRACTION = 0.9  # schedules stop here, because the user's loop may continue past its budget

type EncodedObservation = tuple[Array, Array | bool]  # the observation as one row, and its mask


class ManualTrainer:
    """Write each transition passed to `Agent.observe` into step buffers with num_envs=1, and call `Learner.learn`."""

    def __init__(self, agent: Trainable, history: History, budget: int) -> None:
        if agent.spaces.players > 1:
            raise RachelError("observe is for games of one player. Use learn for self-play.")
        self.agent, self.history, self.budget, self.step_count = agent, history, budget, 0
        self.initial_epsilon = RESTART_EPSILON if agent.steps else INITIAL_EPSILON
        self.batch = EnvBatch(agent.spaces, 1, 0)
        self.batch.statistics.totals[:] = history.get_totals()
        seed = derive_seed(agent.seed, agent.steps)
        self.learner = agent.create_learner(self.batch, False, max(budget, 100_000), seed)
        self.learner.update_schedules(Schedule(0.0 if budget > 1 else _MAX_FRACTION, self.initial_epsilon))
        self.needs_reset = True

    def encode_observation(self, observation: object, mask: object) -> EncodedObservation:
        spaces = self.agent.spaces
        rows, is_batch = spaces.observation.encode(observation)
        if is_batch or not are_observations_valid(rows, spaces.observation.checked_categories):
            raise RachelError(f"observe takes one finite observation from {spaces.observation.space}.")
        mask = spaces.extract_mask(observation) if mask is None else mask
        legal = None if mask is None else spaces.action.legal(mask, 1)
        self.agent.has_masks = self.agent.has_masks or legal is not None
        return rows, legal if legal is not None and np.any(legal) else True

    def add_transition(
        self,
        start: EncodedObservation,
        action: object,
        reward: float,
        end: EncodedObservation,
        terminated: bool,
        truncated: bool,
    ) -> None:
        buffers = self.batch.buffers
        self.agent.spaces.action.encode(action, buffers, 0)
        encoded_action = buffers.actions[0], buffers.continuous_actions[0].copy()
        if not abs(reward) < 1e30:
            raise RachelError(f"The reward must be a finite number, not {reward!r}.")

        if self.needs_reset or buffers.observations.tobytes() != start[0].tobytes():
            self._submit_step(start, SKIPPED if self.needs_reset else RESTARTED)
        self.learner.act()  # computes the Q-values or probabilities that the learner stores with the user's action
        buffers.actions[0], buffers.continuous_actions[0] = encoded_action
        buffers.rewards[0, 0] = reward
        buffers.last_observations[:], buffers.last_legal[:] = end
        self._submit_step(end, TERMINATED if terminated else TRUNCATED if truncated else CONTINUES)
        self.needs_reset = bool(terminated or truncated)

        self.step_count += 1
        self.agent.steps += 1
        if self.step_count % _SCHEDULE_INTERVAL == 0:
            fraction = min(self.step_count / self.budget, _MAX_FRACTION)
            self.learner.update_schedules(Schedule(fraction, self.initial_epsilon))
            self.history.add(self.agent.steps, self.batch.statistics.totals)

    def _submit_step(self, observation: EncodedObservation, outcome: int) -> None:
        buffers = self.batch.buffers
        (buffers.observations[:], buffers.legal[:]), buffers.outcome[0] = observation, outcome
        self.batch.update_statistics()
        self.learner.learn()
