"""Detecting a game that is unchanged if its actions are numbered in reverse, as a board is by a mirror."""

import numpy as np

from rachel.core.jit import Array, bind
from rachel.core.random import create_rng_state
from rachel.rl.compiler.runner import GameRunner
from rachel.rl.envs.game_batch import GameBatch
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels.action_selection import select_random_actions

_EPISODES, _MAX_STEPS = 256, 300
_MIN_DECISIVE_EPISODES = 16  # equal rewards prove nothing if nearly all episodes have the same return


def find_mirror_columns(runner: GameRunner, spaces: Spaces) -> Array:
    """Return `columns` such that the mirrored state's observation is `observation[columns]`, or an empty array.

    Random episodes are played twice, the second time with action count - 1 - a for each action a. Both must have
    equal players, rewards and lengths, and reversed masks.
    """
    original, mirrored = batches = [GameBatch(runner, spaces, _EPISODES, 0, _MAX_STEPS, _EPISODES) for _ in range(2)]
    buffers, no_columns = (original.buffers, mirrored.buffers), np.zeros(0, np.int64)
    select_actions = bind(select_random_actions, original.buffers, create_rng_state(0))
    rng, hashes = np.random.default_rng(0), np.zeros((2, spaces.observation.size), np.uint64)
    for batch in batches:
        batch.restart()
    while (active := original.buffers.active.copy()).any():
        views = [np.c_[each.player, each.legal[:, ::step]][active] for each, step in zip(buffers, (1, -1), strict=True)]
        if not np.array_equal(*views):
            return no_columns
        multipliers = rng.integers(2**63, size=active.sum(), dtype=np.uint64)
        hashes += [multipliers @ (each.observations[active] + 0).view(np.uint32) for each in buffers]
        select_actions()
        mirrored.buffers.actions[:] = spaces.action.count - 1 - original.buffers.actions
        for batch in batches:
            batch.advance()
        if not np.array_equal(*(np.c_[each.outcome, each.rewards] for each in buffers)):
            return no_columns
    return_counts = np.unique(original.statistics.logged_returns, axis=0, return_counts=True)[1]
    if _EPISODES - return_counts.max() < _MIN_DECISIVE_EPISODES:
        return no_columns
    sorted_hashes, columns = np.unique(hashes[0], return_index=True)  # with equal columns, the mapping is ambiguous
    if not np.array_equal(sorted_hashes, np.sort(hashes[1])):
        return no_columns
    return columns[np.searchsorted(sorted_hashes, hashes[1])]
