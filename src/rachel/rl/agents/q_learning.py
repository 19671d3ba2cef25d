"""Tabular Q-learning."""

import numpy as np

from rachel.core.jit import Array, bind
from rachel.core.validation import validate_bool, validate_float, validate_optional_float
from rachel.rl.agents.tabular import TabularAgent, TabularLearner
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.kernels.q_table import UpdateRule, select_training_actions, update_table
from rachel.rl.kernels.step_buffers import RUNNING_LENGTH
from rachel.rl.training.interfaces import IndexBounds, Learner, Schedule

_MAX_BACKWARD_REPLAY_STEPS = 1000


class QLearning(TabularAgent):
    """A tabular Q-learner, for observations that repeat exactly.

    By default, `learning_rate` decays with each state-action pair's visits, and `epsilon` decays over the run.
    `curiosity` is the initial Q-value, or "first" for the first reward received. `expected` selects Expected SARSA.
    `carry_back` replays the episode backward after each update.
    """

    command_name = "q-learning"

    def __init__(
        self,
        *,
        gamma: float = 0.99,
        learning_rate: float | None = None,
        epsilon: float | None = None,
        curiosity: float | str = 0.0,
        expected: bool = False,
        carry_back: bool = False,
        envs: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(gamma, seed, envs, epsilon)
        validate_optional_float("learning_rate", learning_rate, 0, 1, exclusive_minimum=True)
        if curiosity != "first":
            validate_float('curiosity, unless it is "first",', curiosity)
        validate_bool("expected", expected)
        validate_bool("carry_back", carry_back)
        self.learning_rate, self.curiosity = learning_rate, curiosity
        self.expected, self.carry_back = expected, carry_back

    def get_default_budget(self, game_defaults: bool, compiled: bool) -> int:
        return 2_000_000 if compiled else 150_000

    def get_num_envs(self, game_defaults: bool, expected_steps: int) -> int:
        return self.envs or max(1, min(256 if game_defaults else 16, expected_steps // 5000))

    def create_learner(self, batch: EnvBatch, game_defaults: bool, expected_steps: int, seed: int) -> Learner:
        return _QLearner(self, batch, seed)


class _QLearner(TabularLearner[QLearning]):
    def __init__(self, agent: QLearning, batch: EnvBatch, seed: int) -> None:
        self.totals = batch.statistics.totals
        shape = batch.buffers.rewards.size, _MAX_BACKWARD_REPLAY_STEPS if agent.carry_back else 0
        self.rule = UpdateRule(
            gamma=float(agent.gamma),
            constant_rate=float(agent.learning_rate or 0),
            decay_by_visits=agent.learning_rate is None,
            rate_horizon=np.zeros(1),
            target_epsilon=agent.inference_epsilon if agent.expected else 0.0,
            awaits_first_reward=np.array([agent.curiosity == "first" and not agent.table.visits.any()]),
            episode_lengths=np.zeros(shape[0], np.int64),
            episode_states=np.zeros(shape, np.int64),
            episode_actions=np.zeros(shape, np.int64),
            episode_rewards=np.zeros(shape),
        )
        super().__init__(agent, batch, seed)

    def _bind_kernels(self) -> None:
        table, transitions = self.agent.table, self.transitions
        self.act = bind(select_training_actions, table, transitions.current_states, self.buffers, self.exploration)
        self._update = bind(update_table, table, transitions, self.buffers, self.rule)

    def update_schedules(self, schedule: Schedule) -> None:
        # Values propagate back through a whole episode, so a longer one needs more weight on recent targets (Jin and
        # others 2018). Late in the round, a smaller rate averages out the noise.
        agent = self.agent
        horizon = min(self.totals[RUNNING_LENGTH] or 100, 1 / max(1 - agent.gamma, 1e-3))
        self.rule.rate_horizon[0] = 1 + horizon / 3 + (3 * horizon + 30) * (1 - schedule.fraction) ** 2
        # Self-play needs more random actions to cover the states that other opponents lead to.
        epsilon = schedule.interpolate(schedule.initial_epsilon, 0.1 if agent.spaces.players == 1 else 0.25, 0.8)
        self.exploration.epsilon[0] = epsilon if agent.epsilon is None else agent.epsilon

    def state_dict(self) -> dict[str, Array]:
        return super().state_dict() | {
            "rate_horizon": self.rule.rate_horizon,
            "awaits_first_reward": self.rule.awaits_first_reward,
            "episode_lengths": self.rule.episode_lengths,
            "episode_states": self.rule.episode_states,
            "episode_actions": self.rule.episode_actions,
            "episode_rewards": self.rule.episode_rewards,
        }

    def get_index_bounds(self) -> IndexBounds:
        bounds = super().get_index_bounds() | {"episode_lengths": (0, 2**62)}
        return bounds | {"episode_states": bounds["current_states"], "episode_actions": bounds["pending_actions"]}
