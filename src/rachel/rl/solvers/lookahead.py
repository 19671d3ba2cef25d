"""Depth-limited expectimax search (max^n) with a game's rules. It reads the whole state."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from rachel.core.jit import Array, bind
from rachel.core.random import create_rng_state
from rachel.core.validation import validate_int
from rachel.errors import RachelError
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.game_batch import GameBatch
from rachel.rl.envs.policies import RandomPolicy
from rachel.rl.game_tree.expansion import Expander
from rachel.rl.kernels.action_selection import select_random_actions
from rachel.rl.kernels.step_buffers import SKIPPED, TERMINATED, StepBuffers
from rachel.rl.solvers.constant_sum import CompetitiveRewardCheck, ConstantSumCheck, center_rewards

_DISCOUNT = 0.999  # prefers an earlier win
_TIE_TOLERANCE = 1e-14  # relative to the expected absolute rewards of the two actions compared
_MAX_OUTCOMES = 5_000_000  # searched for one decision
_SAMPLE_EPISODES, _SAMPLE_MAX_STEPS = 32, 500


class LookAhead:
    """Each player maximizes its expected reward over the next `depth` steps. Ties are broken at random.

    In a constant-sum game that reward is relative to the players' mean, so a loss counts even if it pays 0.
    """

    def __init__(self, depth: int = 2) -> None:
        validate_int("depth", depth, 1, 12)
        self.depth = depth

    def bind(self, batch: EnvBatch, buffers: StepBuffers, seed: int, explore: bool = False) -> Callable[[], None]:
        if not isinstance(batch, GameBatch):
            raise RachelError("lookahead needs a game's rules, so it works only for a rachel.Game.")
        runner, optimal = batch.runner, buffers.legal.copy()
        is_constant_sum = batch.spaces.players > 1 and _is_constant_sum(batch)
        create_search = lru_cache(1)(lambda layout: _Search(batch, self.depth, is_constant_sum))
        sample_actions = bind(select_random_actions, buffers._replace(legal=optimal), create_rng_state(seed))

        def select_actions() -> None:
            search = create_search(runner.layout)
            for start in range(0, len(batch), search.capacity):
                env_indices = start + np.flatnonzero(buffers.active[start : start + search.capacity])
                search.remaining_outcomes = _MAX_OUTCOMES * len(env_indices)
                if len(env_indices):
                    states = runner.convert_states(batch.store, env_indices)
                    optimal[env_indices] = search.search_states(states, self.depth)[1]
            sample_actions()

        return partial(runner.run_until_stable, select_actions)


class _Search:
    """Depth first over chunks of outcomes, which bounds the memory. Each depth has its own Expander."""

    def __init__(self, batch: GameBatch, depth: int, constant_sum: bool) -> None:
        self.expanders = [Expander(batch.runner) for _ in range(depth)]
        self.capacity, self.remaining_outcomes = self.expanders[0].capacity, 0
        self.action_count, self.player_count = batch.runner.actions, batch.spaces.players
        self.constant_sum = constant_sum

    def search_states(self, states: Array, depth: int) -> tuple[Array, Array]:
        """Return the values (states, players + 1) and a mask of optimal actions (states, actions).

        The last column of the values is the expected sum of absolute rewards, which scales the rounding error.
        """
        expander, state_count = self.expanders[depth - 1], len(states)
        totals: Array = np.zeros((state_count * self.action_count, self.player_count + 1))
        for chunk in expander.expand(states):
            self.remaining_outcomes -= len(chunk.states)
            if self.remaining_outcomes < 0:
                raise RachelError(f"lookahead needs over {_MAX_OUTCOMES:,} outcomes for one move. Lower the depth.")
            rewards = center_rewards(chunk.rewards) if self.constant_sum else chunk.rewards
            returns = np.column_stack([rewards, np.abs(rewards) @ np.ones(self.player_count)])
            if depth > 1 and len(chunk.next_states):
                returns[~chunk.terminated] += _DISCOUNT * self.search_states(chunk.next_states, depth - 1)[0]
            pairs = chunk.states * self.action_count + chunk.actions
            for column in range(self.player_count + 1):
                totals[:, column] += np.bincount(pairs, chunk.probabilities * returns[:, column], len(totals))
        totals, rows = totals.reshape(state_count, self.action_count, -1), np.arange(state_count)
        legal, players = expander.outcomes.legal[:state_count], expander.outcomes.player[:state_count]
        q_values = np.where(legal, totals[rows, :, players], -np.inf)
        values = totals[rows, q_values.argmax(axis=1)]
        tolerances = _TIE_TOLERANCE * (totals[:, :, -1] + values[:, -1:])
        return values, q_values >= values[rows, players, None] - tolerances


def _is_constant_sum(template: GameBatch) -> bool:
    """Whether the rewards or the returns are constant-sum in a fixed sample of random episodes."""
    batch = GameBatch(template.runner, template.spaces, _SAMPLE_EPISODES, 0, _SAMPLE_MAX_STEPS, _SAMPLE_EPISODES)
    select_actions, buffers = RandomPolicy().bind(batch, batch.buffers, 0), batch.buffers
    reward_check, return_check = CompetitiveRewardCheck(), ConstantSumCheck()
    batch.restart()
    while buffers.active.any():
        select_actions()
        batch.advance()
        stepped = buffers.outcome < SKIPPED
        reward_check.update(buffers.rewards[stepped], buffers.outcome[stepped] == TERMINATED)
    returns = batch.statistics.logged_returns[batch.statistics.logged_outcomes == TERMINATED]
    return_check.update(returns)
    return reward_check.passed or (len(returns) > 1 and return_check.passed)
