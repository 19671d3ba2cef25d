"""Playing random games in plain Python to find broken rules."""

import time
from collections.abc import Hashable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np

from rachel.core.chance import derive_episode_seed
from rachel.errors import RulesError
from rachel.games.chance import Chance
from rachel.games.observations import ObservationMismatchError, flatten_numbers, unflatten_observation
from rachel.rl.compiler.runner import GameRunner, create_episode_state, to_hashable, wrap_rules_error
from rachel.rl.compiler.state_layout import ObjectStore, RowStore
from rachel.rl.compiler.step_loop import step_games
from rachel.rl.kernels.step_buffers import CONTINUES, TERMINATED, StepBuffers

_MAX_EPISODE_STEPS = 2000


@dataclass
class CheckReport:
    """The field names are the keys of `rachel check --json`."""

    games: int = 0
    ended: int = 0
    steps: int = 0
    compiled: bool = False
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def check_rules(runner: GameRunner, games: int = 200, seed: int = 0, seconds: float = 5.0) -> CheckReport:
    """Game k is played from the seed `seed + k`, so that any failure can be reproduced on its own."""
    game, report = runner.game, CheckReport()
    was_legal, has_reward = np.zeros(runner.actions, bool), False
    try:
        report.compiled = runner.compiled
        attributes, deadline = _get_attributes(runner), time.monotonic() + seconds
        while report.games < games and time.monotonic() < deadline:
            for step, buffers in enumerate(_play_checked_episode(runner, seed + report.games, runner.compiled)):
                report.steps += step > 0
                report.ended += int(buffers.outcome[0] == TERMINATED)
                was_legal |= buffers.legal[0]
                has_reward |= bool(buffers.rewards.any())
            report.games += 1
        _validate_attributes(runner, attributes)
    except ObservationMismatchError:
        raise
    except RulesError as error:
        failed_seed = seed + report.games
        report.problems.append(f"{error}\nThe seed {failed_seed} replays it (rachel check --seed {failed_seed}).")
        return report
    report.compiled = runner.compiled
    report.remarks += game.get_warnings()
    if runner.fallback_reason:
        report.remarks.append(f"It runs uncompiled, and so more slowly: {runner.fallback_reason}")
    if not report.ended and game.max_steps is None:
        report.remarks.append(f"No random game ended within {_MAX_EPISODE_STEPS:,} steps. If none can, set max_steps.")
    if not has_reward:
        report.remarks.append("Random play met no reward, so learning may be slow. `easier` versions can help.")
    if not was_legal.all():
        report.remarks.append(f"These actions were never legal: {np.flatnonzero(~was_legal)[:20].tolist()}.")
    return report


def validate_determinism(runner: GameRunner | None) -> None:
    """Reject uncompiled rules that keep state or draw random numbers of their own. Compiled rules can do neither."""
    if runner and not runner.compiled:
        attributes = _get_attributes(runner)
        for seed in range(3):
            list(islice(_play_checked_episode(runner, seed, False), 30))
        _validate_attributes(runner, attributes)


def _get_attributes(runner: GameRunner) -> dict[str, Hashable]:
    """Return the game's attributes, except those that start with an underscore, which marks a cache."""
    attributes = vars(runner.game._definition).items()
    return {
        name: to_hashable(value)
        for name, value in attributes
        if name[0] != "_" and not name.endswith(("_space", "observations"))
    }


def _validate_attributes(runner: GameRunner, expected: dict[str, Hashable]) -> None:
    for name, value in _get_attributes(runner).items():
        if value != expected.get(name):
            raise RulesError(
                f"{runner.name} changes self.{name} during play. Many games share one object, so keep it in the state."
            )


class _SingleEnv:
    def __init__(self, runner: GameRunner, seed: int, is_compiled: bool) -> None:
        self.buffers, self.store = (
            runner.create_step_buffers(1),
            runner.create_store(1) if is_compiled else ObjectStore(1),
        )
        arguments = Chance(), self.store, self.buffers, create_episode_state(1, seed, runner.game.max_steps)
        self.step = (
            runner.bind(step_games, *arguments)
            if is_compiled
            else partial(step_games, runner.game, runner.encoder, *arguments)
        )

    def has_same_outputs(self, other: _SingleEnv) -> bool:
        return all(
            map(bytes.__eq__, *([(array + 0).tobytes() for array in env.buffers] for env in (self, other)), strict=True)
        )


def _play_checked_episode(runner: GameRunner, seed: int, is_compiled: bool) -> Iterator[StepBuffers]:
    """Play one random episode twice in Python, and with `is_compiled` compiled too. Yield after each step."""
    env, duplicate = _SingleEnv(runner, seed, False), _SingleEnv(runner, seed, False)
    compiled = _SingleEnv(runner, seed, True) if is_compiled else None
    buffers, action_chance = env.buffers, Chance(derive_episode_seed(seed, -2))
    action, previous_state = 0, None
    for step in range(_MAX_EPISODE_STEPS + 1):
        context = f"playing action {action} in the state {previous_state!r}" if step else "starting a game"
        try:
            env.step()
            duplicate.step()
            previous_state = deepcopy(env.store.load(0))
            _validate_outputs(runner, previous_state, buffers)
        except ObservationMismatchError:
            raise
        except Exception as error:
            raise wrap_rules_error(runner.name, error, context) from error
        if not env.has_same_outputs(duplicate) or to_hashable(previous_state) != to_hashable(duplicate.store.load(0)):
            raise RulesError(
                f"{runner.name} gave two results for the same draws while {context}. All chance must come from "
                "`chance`, and all that changes must be in the state."
            )
        if compiled and isinstance(compiled.store, RowStore):
            try:
                compiled.step()
            except Exception as error:
                runner.recover(error, compiled.store.layout)
                compiled = None
        if compiled and not env.has_same_outputs(compiled):
            raise RulesError(f"Compiled, {runner.name} gives another result while {context}. Set compiled = False.")
        yield buffers
        if step and buffers.outcome[0] != CONTINUES:
            return
        legal_actions = np.flatnonzero(buffers.legal[0])
        action = legal_actions[action_chance.integer(len(legal_actions))]
        for each in env, duplicate, compiled or env:
            each.buffers.actions[0] = action


def _validate_outputs(runner: GameRunner, state: object, buffers: StepBuffers) -> None:
    game, player = runner.game, int(buffers.player[0])
    game._show_as(state, player)
    if not np.isfinite(buffers.rewards).all():
        raise ValueError(f"the reward is {buffers.rewards[0].tolist()}")
    if game.observations is None:
        if not np.isfinite(buffers.observations).all():
            raise ValueError(f"the observation {game._observe_as(state, player)!r} is not finite")
        return
    space, numbers = game.observation_space, flatten_numbers(game._observe_as(state, player))
    observation = unflatten_observation(np.array(numbers), space)
    if not np.allclose(flatten_numbers(observation), numbers) or not space.contains(observation):
        raise ValueError(f"the observation {numbers} is not in {space}")
