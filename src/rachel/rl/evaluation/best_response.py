"""A lower bound on exploitability, for games too large for a tree: train a best response to the frozen policy."""

from copy import deepcopy

import numpy as np

from rachel.core.jit import Array
from rachel.core.random import derive_seed
from rachel.core.statistics import Estimate, compute_mean_interval
from rachel.core.validation import validate_int
from rachel.errors import RachelError
from rachel.rl.agents.ppo import PPO, SHORT_RUN_STEPS, Defaults, RolloutLearner
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory, resolve_env
from rachel.rl.envs.policies import JointPolicy, Policy, PolicyLike, TrainedPolicy
from rachel.rl.envs.rollout import play_episodes
from rachel.rl.evaluation.opponents import resolve_policy
from rachel.rl.training.interfaces import Learner
from rachel.rl.training.trainer import validate_budget

# The gains are small beside the returns' std. So a long run relies on the critic, and its entropy bonus keeps the
# policy from settling on an action before the critic has ranked them. Only the most probable action is graded.
_DEFAULTS = Defaults(8192, 1024, 1, final_entropy=0.03, extra_entropy=0.15, deduplicate=True)
_LONG_RUN_LEARNING_RATE, _LONG_RUN_GAE_LAMBDA = 6e-3, 0.4
_SHORT_RUN_DEFAULTS = Defaults(2048, 128, 2, final_entropy=0.0, extra_entropy=0.1, deduplicate=True)
_MIN_STEPS_COMPILED, _MIN_STEPS_PYTHON = 1_000_000, 50_000
_TRAINING_FRACTION = 0.75  # the default budget, relative to the steps that trained the policy
_EVALUATION_FRACTION = 0.5  # evaluation steps, relative to the steps that trained the best responses
_MIN_EPISODES, _MAX_EPISODES, _MAX_EPISODE_STEPS = 100, 1_000_000, 10_000


def estimate_exploitability(
    policy: PolicyLike, env: object, steps: int | None = None, *, seconds: float | None = None, seed: int = 0
) -> Estimate:
    """Return the mean over players of what a trained best response gains over `policy`, with a 95% interval.

    This is a lower bound on NashConv / players. `policy` is anything that `evaluate` accepts. `steps` or `seconds` is
    the training budget of all players together.
    """
    env_factory = resolve_env(env)
    validate_budget(steps, seconds)
    validate_int("seed", seed, 0)
    if steps is not None and seconds is not None:
        raise RachelError("Give a budget in steps or in seconds, not both.")
    if env_factory.spaces.players == 1:
        raise RachelError(f"{env_factory.name} has one player, so there is no opponent to exploit.")
    frozen = resolve_policy(policy, env_factory)
    if isinstance(frozen, TrainedPolicy):
        env_factory.adopt_encoding(frozen.spaces)
    if steps is None and seconds is None:
        steps = _MIN_STEPS_COMPILED if env_factory.compiled else _MIN_STEPS_PYTHON
        steps = max(steps, int(_TRAINING_FRACTION * frozen.steps)) if isinstance(frozen, PPO) else steps
    return env_factory.run_with_widening(lambda: _estimate_gain(frozen, env_factory, steps, seconds, seed))


def _estimate_gain(
    frozen: Policy, env_factory: EnvFactory, steps: int | None, seconds: float | None, seed: int
) -> Estimate:
    players = range(env_factory.spaces.players)
    budget = steps and steps // len(players), seconds and seconds / len(players)
    responses = [
        train_best_response(frozen, env_factory, player, *budget, derive_seed(seed, player)) for player in players
    ]

    def play(policy: Policy, episodes: int) -> tuple[Array, Array]:
        return play_episodes(policy, env_factory, episodes, derive_seed(seed), _MAX_EPISODE_STEPS)[:2]

    # Every player gets the same deals, which cancels much of their luck.
    step_budget = _EVALUATION_FRACTION * sum(response.steps for response in responses) / (len(players) + 1)
    episodes = int(np.clip(step_budget / play(frozen, _MIN_EPISODES)[1].mean(), _MIN_EPISODES, _MAX_EPISODES))
    gains = -play(frozen, episodes)[0]
    for player, response in enumerate(responses):
        joint = JointPolicy([response if index == player else frozen for index in players])
        gains[:, player] += play(joint, episodes)[0][:, player]
    # A player can always keep the policy, so the true gain is at least 0.
    return Estimate(*(max(bound, 0.0) for bound in compute_mean_interval(gains.mean(axis=1))))


def train_best_response(
    frozen: Policy, env_factory: EnvFactory, player: int, steps: int | None, seconds: float | None, seed: int
) -> PPO:
    """Return a greedy agent for `player`, trained while `frozen` plays all others. It starts from a PPO's weights."""
    agent = _BestResponse(frozen, player, seed)
    trainer = agent.create_trainer(env_factory, steps, seconds, keep_best=False)
    if isinstance(frozen, PPO):
        agent.set_parameters(deepcopy(frozen.get_parameters()))
    trainer.stages = [env_factory]  # `frozen` need not support the curriculum's games
    trainer.train(None, None, 0.0)
    return agent


class _BestResponse(PPO):
    has_stochastic_policy = False  # a best response is pure, so it has no reference policy and acts greedily

    def __init__(self, frozen: Policy, player: int, seed: int) -> None:
        slots = frozen.slots if isinstance(frozen, PPO) else True
        super().__init__(gamma=1.0, slots=slots, seed=seed)
        self.frozen, self.player = frozen, player

    def get_num_envs(self, game_defaults: bool, expected_steps: int) -> int:
        return 64 if expected_steps < SHORT_RUN_STEPS else 512

    def create_learner(self, batch: EnvBatch, game_defaults: bool, expected_steps: int, seed: int) -> Learner:
        if expected_steps < SHORT_RUN_STEPS:
            return _BestResponseLearner(self, batch, _SHORT_RUN_DEFAULTS, seed)
        self.learning_rate, self.gae_lambda = _LONG_RUN_LEARNING_RATE, _LONG_RUN_GAE_LAMBDA
        return _BestResponseLearner(self, batch, _DEFAULTS, seed)


class _BestResponseLearner(RolloutLearner):
    """The frozen policy overwrites the other players' actions, and their rows are left out of the updates."""

    def __init__(self, agent: _BestResponse, batch: EnvBatch, defaults: Defaults, seed: int) -> None:
        super().__init__(agent, batch, defaults, seed)
        self.player, buffers, select_own_actions = agent.player, batch.buffers, self.act
        is_opponent = np.zeros_like(buffers.active)
        select_opponent_actions = agent.frozen.bind(batch, buffers._replace(active=is_opponent), derive_seed(seed))

        def select_actions() -> None:
            select_own_actions()
            if np.not_equal(buffers.player, self.player, out=is_opponent).any():
                select_opponent_actions()

        self.act = select_actions

    def _select_own_rows(self, rows: Array) -> Array:
        return rows[self.rollout.buffer.player[rows] == self.player]

    def _get_value_rows(self) -> Array:
        return self._select_own_rows(super()._get_value_rows())

    def _update_networks(self, rows: Array) -> None:
        super()._update_networks(self._select_own_rows(rows))
