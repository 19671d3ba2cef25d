"""Playing games for a given time, and recording their results, lengths and actions."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array, bind
from rachel.core.random import derive_seed
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.policies import Policy
from rachel.rl.envs.rollout import Rollout, run_rollouts
from rachel.rl.kernels.game_records import GameRecords, begin_step, record_step
from rachel.rl.kernels.hashing import create_row_index
from rachel.rl.kernels.step_buffers import TRUNCATED

_FIRST_ROUND_GAMES, _MAX_ROUND_GAMES = 8, 131_072
_MIN_GAMES, _NEGLIGIBLE_SECONDS = 160, 0.005  # even past its deadline, a sample grows while its rounds are this quick
_SMALL_ROUND_GAMES = 2048  # below this, rounds grow faster
_CLUSTER_COUNT = 128

type DecisionFilter = Callable[[EnvBatch, Array], Array]  # narrows a mask of the envs whose decisions count


class Games(NamedTuple):
    """One row for each game."""

    returns: Array  # (games, players)
    lengths: Array
    choices: Array  # the steps with several legal actions
    truncated: Array  # by the game's own limit
    unfinished: Array  # stopped at the sampler's `max_steps`
    hashes: Array  # of the observations and actions
    winners: Array  # bool (games, players). A win is the sole highest return of a finished game
    draws: Array

    def count_distinct(self) -> int:
        return len(find_distinct_rows(np.column_stack([self.hashes.view(np.int64), self.returns.view(np.int64)])))


def find_distinct_rows(rows: Array) -> Array:
    index = create_row_index(rows.shape[1], rows.dtype, len(rows), rows)
    return index.keys[: index.size[0]]


class ActionCounts(NamedTuple):
    """Each row is a cluster of whole games, so rows are independent."""

    steps: Array  # (clusters, 1)
    legal: Array  # (clusters, actions)
    offered: Array  # legal in a decision that counts
    chosen: Array  # in such a decision


class Sample(NamedTuple):
    games: Games
    actions: ActionCounts


def merge_samples(samples: Sequence[Sample]) -> Sample:
    games, counts = zip(*samples, strict=True)
    return Sample(
        Games._make(map(np.concatenate, zip(*games, strict=True))),
        ActionCounts._make(np.sum(arrays, axis=0) for arrays in zip(*counts, strict=True)),
    )


def get_episode_indices(batch: EnvBatch) -> Array:
    return batch.statistics.finished * len(batch) + np.arange(len(batch))


@dataclass
class Sampler:
    """Each call of `sample_games` uses new seeds, so its games are independent of all earlier ones."""

    env_factory: EnvFactory
    seed: int
    max_steps: int
    call_count: int = 0

    def sample_each(
        self, policies: Sequence[Policy], seconds: float, max_games: int, decision_filter: DecisionFilter | None = None
    ) -> list[Sample]:
        """Share `seconds` and `max_games` among similar policies. Each starts at the previous sample's size."""
        deadline, count, samples = time.monotonic() + seconds, _FIRST_ROUND_GAMES, []
        for index, policy in enumerate(policies):
            seconds = (deadline - time.monotonic()) / (len(policies) - index)
            samples.append(self.sample_games(policy, seconds, max_games // len(policies), decision_filter, count))
            count = min(len(samples[-1].games.lengths), _SMALL_ROUND_GAMES)
        return samples

    def sample_games(
        self,
        policy: Policy,
        seconds: float,
        max_games: int,
        decision_filter: DecisionFilter | None = None,
        count: int = _FIRST_ROUND_GAMES,
    ) -> Sample:
        """Play rounds of growing size, from `count` games. Each is completed, which avoids a bias toward short games.

        A round's size is a multiple of the player count, so game k of the result can use seat k % players.
        """
        self.call_count += 1
        deadline, player_count = time.monotonic() + seconds, self.env_factory.spaces.players
        samples: list[Sample] = []
        total, record = 0, partial(self._record_games, decision_filter=decision_filter)
        while count >= _FIRST_ROUND_GAMES:
            start_time, start_cpu_time = time.monotonic(), time.process_time()
            count, seed = (
                -(-count // player_count) * player_count,
                derive_seed(self.seed, self.call_count, len(samples)),
            )
            samples += run_rollouts(record, policy, self.env_factory, count, seed, self.max_steps, is_parallel=True)
            total, now = total + count, time.monotonic()
            affordable = count * (deadline - now) / max(now - start_time, 1e-6)
            if time.process_time() - start_cpu_time < _NEGLIGIBLE_SECONDS:
                affordable = max(affordable, _MIN_GAMES - total)
            if affordable < count / 4:  # a much smaller round would be mostly overhead
                break
            count = int(min(4 * count if count < _SMALL_ROUND_GAMES else 2 * count, _MAX_ROUND_GAMES, affordable))
            count = min(count, max_games - total)
        return merge_samples(samples)

    def _record_games(self, rollout: Rollout, decision_filter: DecisionFilter | None) -> Sample:
        batch, count = rollout.batch, rollout.episodes
        buffers, statistics, num_envs = batch.buffers, batch.statistics, len(batch)
        counts = ActionCounts(
            np.zeros((_CLUSTER_COUNT, 1), np.int64), *np.zeros((3, _CLUSTER_COUNT, buffers.legal.shape[1]), np.int64)
        )
        records = GameRecords(
            np.zeros(num_envs, np.int64),
            np.zeros_like(buffers.legal),
            np.zeros(num_envs, bool),
            np.zeros(num_envs, bool),
            np.zeros(num_envs, np.uint64),
            buffers.observations.view(np.uint32),
            np.random.default_rng(0).integers(2**32, size=(buffers.observations.shape[1],), dtype=np.uint32) | 1,
            np.zeros(count, np.int64),
            np.zeros(count, np.uint64),
            *counts,
        )
        begin, record = bind(begin_step, records, buffers, statistics), bind(record_step, records, buffers)
        for _ in rollout.iter_steps():
            begin()
            if decision_filter:
                records.is_counted[:] = decision_filter(batch, records.is_counted)
            batch.advance()
            record()
        truncated, lengths = statistics.logged_outcomes[:count] == TRUNCATED, statistics.logged_lengths[:count]
        unfinished = truncated & (lengths >= self.max_steps)
        returns = statistics.logged_returns[:count]
        is_highest = returns == reduce(np.maximum, returns.T)[:, None]
        has_winner = (is_highest @ np.ones(returns.shape[1], np.uint8) == 1) & ~unfinished
        outcomes = is_highest & has_winner[:, None], ~has_winner & ~unfinished
        games = Games(returns, lengths, records.choices, truncated & ~unfinished, unfinished, records.hashes, *outcomes)
        return Sample(games, counts)
