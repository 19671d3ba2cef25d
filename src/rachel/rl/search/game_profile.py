"""The properties of a game that a search depends on, measured in a fixed sample of random episodes."""

import math
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np

from rachel.core.chance import ERROR_CODE, advance_enumeration
from rachel.core.jit import Array, bind
from rachel.core.random import create_rng_state
from rachel.games.chance import Chance
from rachel.games.game import Game
from rachel.games.sampling import iter_sample_states
from rachel.rl.compiler.runner import GameRunner
from rachel.rl.envs.game_batch import GameBatch
from rachel.rl.envs.spaces import Spaces
from rachel.rl.kernels.action_selection import select_random_actions
from rachel.rl.kernels.step_buffers import SKIPPED, TERMINATED

_EPISODES, _MAX_STEPS = 64, 300
_MAX_OBSERVATION_VALUES = 2**20
_MAX_ENUMERATED_OUTCOMES = 12
_SAMPLE_STATES, _SAMPLE_ACTIONS = 60, 4


@dataclass(frozen=True)
class GameProfile:
    is_constant_sum: bool  # the returns of decisive episodes have one sum, so rewards are centered
    win_value: float  # the centered reward of a win, if all wins pay the same and nothing else pays. Else infinity
    max_outcomes: int  # of the moves whose outcomes a search enumerates
    return_scale: float  # the root mean square of the returns
    mean_length: float
    observations: Array  # (samples, observation_size)


_profiles: WeakKeyDictionary[GameRunner, GameProfile] = WeakKeyDictionary()


def get_game_profile(runner: GameRunner, spaces: Spaces) -> GameProfile:
    if runner not in _profiles:
        _profiles[runner] = _measure_game(runner, spaces)
    return _profiles[runner]


def _measure_game(runner: GameRunner, spaces: Spaces) -> GameProfile:
    batch = GameBatch(runner, spaces, _EPISODES, 0, _MAX_STEPS, _EPISODES)
    buffers, statistics, observations = batch.buffers, batch.statistics, list[Array]()
    select_actions, has_step_rewards = bind(select_random_actions, buffers, create_rng_state(0)), False
    batch.restart()
    while buffers.active.any():
        if len(observations) * buffers.observations.size < _MAX_OBSERVATION_VALUES:
            observations.append(buffers.observations[buffers.active])
        select_actions()
        batch.advance()
        has_step_rewards |= buffers.rewards[(buffers.outcome < SKIPPED) & (buffers.outcome != TERMINATED)].any()
    returns = statistics.logged_returns
    decisive = returns[(statistics.logged_outcomes == TERMINATED) & (np.ptp(returns, axis=1) > 0)]
    tolerance = 1e-9 * np.abs(decisive).max(initial=0)
    is_constant_sum = bool(len(decisive) > 1 and np.ptp(decisive.sum(axis=1)) <= tolerance)
    win_value = math.inf
    if is_constant_sum:
        returns, wins = returns - returns.mean(axis=1, keepdims=True), decisive.max(axis=1) - decisive.mean(axis=1)
        if not has_step_rewards and np.ptp(wins) <= tolerance:
            win_value = float(wins.max())
    return GameProfile(
        is_constant_sum=is_constant_sum,
        win_value=win_value,
        max_outcomes=_count_max_outcomes(runner.game),
        return_scale=float(np.sqrt(np.mean(returns**2))) or 1.0,
        mean_length=float(statistics.logged_lengths.mean()),
        observations=np.concatenate(observations),
    )


def _count_max_outcomes(game: Game) -> int:
    """Return the most outcomes of a sampled move, ignoring moves with too many. 1 if any draw is continuous."""
    max_count, rng = 1, np.random.default_rng(0)
    for state in islice(iter_sample_states(game), _SAMPLE_STATES):
        legal_actions = (action for action in rng.permutation(game.actions).tolist() if game.legal(state, action))
        for action in islice(legal_actions, _SAMPLE_ACTIONS):
            chance = Chance(enumerating=True)
            for count in range(1, _MAX_ENUMERATED_OUTCOMES + 1):
                try:
                    game.move(deepcopy(state), action, chance)
                except Exception:  # the search reports an error in the rules, with its context
                    if chance.chance_state[ERROR_CODE]:
                        return 1
                    break
                if not advance_enumeration(chance.chance_state):
                    max_count = max(max_count, count)
                    break
    return max_count
