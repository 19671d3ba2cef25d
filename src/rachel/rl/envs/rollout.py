"""Playing a fixed number of episodes with a policy that does not learn."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rachel.core.jit import Array
from rachel.core.jit.threads import map_on_threads
from rachel.core.random import derive_seed
from rachel.rl.envs.batch import EnvBatch
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.envs.policies import Policy, RandomPolicy, is_shardable
from rachel.rl.kernels.step_buffers import EPISODES, TRUNCATED

_MIN_SHARD_EPISODES, _MAX_SHARD_EPISODES = 500, 16_384
# A shard's kernel calls must be long, so that threads seldom wait for the GIL.
_MIN_SHARD_ENVS, _MAX_SHARD_ENVS, _EPISODES_PER_ENV = 1024, 4096, 4
_GAME_ENVS, _PYTHON_ENVS, _MAX_MASK_ELEMENTS = 256, 8, 2**18


class EpisodeResults(NamedTuple):
    """One row for each episode."""

    returns: Array  # (episodes, players)
    lengths: Array
    capped: Array  # whether `max_steps` truncated it


class RolloutInterrupted(Exception):
    """`should_stop` returned True."""


@dataclass
class Rollout:
    """One batch's share of the episodes. Each env plays a fixed number, which avoids a bias toward short ones."""

    batch: EnvBatch
    episodes: int
    select_actions: Callable[[], None]
    should_stop: Callable[[], bool]

    def iter_steps(self) -> Iterator[None]:
        """Yield whenever the actions are selected. The caller then advances the batch."""
        self.batch.restart()
        while self.batch.statistics.totals[EPISODES] < self.episodes:
            if self.should_stop():
                raise RolloutInterrupted
            self.select_actions()
            yield


def run_rollouts[Result](
    play: Callable[[Rollout], Result],
    policy: Policy,
    env_factory: EnvFactory,
    episodes: int,
    seed: int,
    max_steps: int,
    should_stop: Callable[[], bool] = bool,
    explore: bool = False,
    is_parallel: bool = False,
) -> list[Result]:
    """Call `play` on consecutive shards of the episodes. Each shard starts at a multiple of the player count.

    With `is_parallel`, many episodes of a compiled game are split, in the same way for any number of threads.
    """
    shard_size, num_envs, spaces = episodes, _GAME_ENVS if env_factory.game else _PYTHON_ENVS, env_factory.spaces
    if is_parallel and episodes >= 2 * _MIN_SHARD_EPISODES and env_factory.compiled and is_shardable(policy):
        shard_count = 2 * math.ceil(episodes / (2 * _MAX_SHARD_EPISODES))
        shard_size = math.ceil(episodes / (shard_count * spaces.players)) * spaces.players
        num_envs = min(max(shard_size // _EPISODES_PER_ENV, _MIN_SHARD_ENVS), _MAX_SHARD_ENVS)
    num_envs = min(num_envs, max(_MAX_MASK_ELEMENTS // max(spaces.action.count, 1), _PYTHON_ENVS))
    bind_lock, errors = threading.Lock(), dict[int, BaseException]()

    def is_stopped() -> bool:
        return bool(errors) or should_stop()

    def play_shard(start: int) -> Result:
        count = min(shard_size, episodes - start)
        try:
            with bind_lock:
                batch = env_factory.create_batch(min(num_envs, count), seed, max_steps, start + count)
            with closing(batch):
                batch.episode_state.episodes[:] += start  # selects the episodes' seeds. The logs still start at row 0
                with bind_lock:
                    policy_seed = derive_seed(seed, start) if start else derive_seed(seed)
                    select_actions = policy.bind(batch, batch.buffers, policy_seed, explore)
                return play(Rollout(batch, count, select_actions, is_stopped))
        except BaseException as error:  # the other shards stop at their next step
            errors[start] = error
            raise

    try:
        return map_on_threads(play_shard, range(0, episodes, shard_size))
    except RolloutInterrupted:
        raise next(iter(errors.values())) from None


def play_episodes(
    policy: Policy,
    env_factory: EnvFactory,
    episodes: int,
    seed: int,
    max_steps: int,
    should_stop: Callable[[], bool] = bool,
    explore: bool = False,
    is_parallel: bool = False,
) -> EpisodeResults:
    def play(rollout: Rollout) -> EpisodeResults:
        for _ in rollout.iter_steps():
            rollout.batch.advance()
        statistics, rows = rollout.batch.statistics, slice(rollout.episodes)
        lengths = statistics.logged_lengths[rows].copy()
        capped = (statistics.logged_outcomes[rows] == TRUNCATED) & (lengths >= max_steps)
        return EpisodeResults(statistics.logged_returns[rows].copy(), lengths, capped)

    shards = run_rollouts(play, policy, env_factory, episodes, seed, max_steps, should_stop, explore, is_parallel)
    return EpisodeResults._make(map(np.concatenate, zip(*shards, strict=True)))


def sample_observations(env_factory: EnvFactory, steps: int = 100) -> Array:
    """Return the observations of a random policy, as rows."""
    with closing(env_factory.create_batch(64 if env_factory.game else 1, 0)) as batch:
        select_actions, observations = RandomPolicy().bind(batch, batch.buffers, 0), []
        batch.restart()
        for _ in range(steps):
            observations.append(batch.buffers.observations.copy())
            select_actions()
            batch.advance()
    return np.concatenate(observations)
