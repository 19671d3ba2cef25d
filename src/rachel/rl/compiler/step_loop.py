"""Stepping a batch of games, and enumerating every outcome of a move.

This code is written once and runs both ways: compiled together with a game, and as plain Python. `store` keeps
states by index, with `load(index)` and `save(index, state)`.
"""

from typing import Any, NamedTuple

from rachel.core.chance import RNG_STATE, advance_enumeration, derive_episode_seed
from rachel.core.jit import Array
from rachel.games.chance import Chance
from rachel.games.game import Game
from rachel.games.observations import ObservationEncoder, write_numbers
from rachel.rl.compiler.state_layout import Store
from rachel.rl.kernels.step_buffers import CONTINUES, RESTARTED, SKIPPED, TERMINATED, TRUNCATED, StepBuffers

ROOT = -1  # the index of a virtual state whose outcomes are the initial states


def release_memory() -> None:
    """In compiled code, free every list, record and array. Call it only where none is in use."""


class EpisodeState(NamedTuple):
    """What a batch of games keeps beside their states."""

    seed: int
    max_steps: int
    episode_limit: int  # an env becomes inactive once its next episode would have this index or a higher one
    rng_states: Array  # (num_envs,)
    episodes: Array  # (num_envs,) the index of each env's episode
    steps: Array  # (num_envs,) within that episode. -1 requests a reset
    current_env_index: Array  # (1,) the env being stepped, from which an interrupted step resumes


def step_games(
    game: Game,
    encoder: ObservationEncoder,
    chance: Chance,
    store: Store,
    buffers: StepBuffers,
    episode_state: EpisodeState,
) -> int:
    """Play each active env's action, and reset it if its episode ends.

    An env's stored state changes only after all its rules have run, so that a failed step can be repeated.
    """
    for env_index in range(episode_state.current_env_index[0], len(buffers.actions)):
        episode_state.current_env_index[0] = env_index
        if not buffers.active[env_index]:
            buffers.outcome[env_index] = SKIPPED
            continue
        release_memory()
        episode, steps, outcome = episode_state.episodes[env_index], episode_state.steps[env_index] + 1, RESTARTED
        if steps > 0:
            chance.chance_state[RNG_STATE] = episode_state.rng_states[env_index]
            state, reward, terminated = game.move(store.load(env_index), int(buffers.actions[env_index]), chance)
            write_numbers(buffers.rewards, env_index, reward)
            if terminated:
                outcome = TERMINATED
            elif steps >= episode_state.max_steps or game.cut_off(state):
                outcome = TRUNCATED
                write_view(
                    game, encoder, state, buffers.last_observations, buffers.last_legal, buffers.last_player, env_index
                )
            else:
                outcome = CONTINUES
                write_view(game, encoder, state, buffers.observations, buffers.legal, buffers.player, env_index)
                store.save(env_index, state)
            if outcome != CONTINUES:
                episode += len(buffers.actions)
        if outcome != CONTINUES:
            steps = 0
            chance.chance_state[RNG_STATE] = derive_episode_seed(episode_state.seed, episode)
            first = store.adopt(game.start(chance))
            write_view(game, encoder, first, buffers.observations, buffers.legal, buffers.player, env_index)
            store.save_start(env_index, first)
        episode_state.rng_states[env_index] = chance.chance_state[RNG_STATE]
        episode_state.episodes[env_index], episode_state.steps[env_index] = episode, steps
        buffers.outcome[env_index], buffers.active[env_index] = outcome, episode < episode_state.episode_limit
    episode_state.current_env_index[0] = 0
    return 0


def write_view(
    game: Game, encoder: ObservationEncoder, state: Any, observations: Array, legal: Array, players: Array, index: int
) -> None:
    """Write the acting player, its observation and its mask to row `index`."""
    player = game.turn(state)
    if not 0 <= player < game.players:
        raise ValueError(f"turn() must return a player's index from 0 to {game.players - 1}, not {player!r}")
    players[index] = player
    encoder.write(observations, index, game._observe_as(state, player))
    mask, has_legal_action = legal[index], False
    for action in range(len(mask)):
        is_legal = bool(game.legal(state, action))
        mask[action] = is_legal
        has_legal_action |= is_legal
    if not has_legal_action:
        raise ValueError("no move is legal, but the game is not over")


class Outcomes(NamedTuple):
    """A chunk of outcomes. Outcome i's next state has index i in `next_store`."""

    cursor: Array  # (2,) the state and the action to enumerate next
    end: Array  # (1,) the state to stop at
    # For each state, once it is reached
    observations: Array
    legal: Array
    player: Array
    # For each outcome
    state: Array
    action: Array
    probability: Array
    rewards: Array
    terminated: Array


def enumerate_outcomes(
    game: Game, encoder: ObservationEncoder, chance: Chance, store: Store, next_store: Store, outcomes: Outcomes
) -> int:
    """Replay each legal move of each state for every draw, until `outcomes` is full. Return their count."""
    index, action, count, viewed_index = int(outcomes.cursor[0]), int(outcomes.cursor[1]), 0, ROOT
    while index < outcomes.end[0] and count < len(outcomes.terminated):
        outcomes.cursor[0], outcomes.cursor[1], chance.path_probability[0] = index, action, 1.0
        release_memory()
        if index == ROOT:
            next_store.save_start(count, next_store.adopt(game.start(chance)))
            outcomes.terminated[count] = False
        else:
            if viewed_index != index:
                write_view(
                    game, encoder, store.load(index), outcomes.observations, outcomes.legal, outcomes.player, index
                )
                viewed_index = index
            while action < game.actions and not outcomes.legal[index, action]:
                action += 1
            if action == game.actions:
                index, action = index + 1, 0
                continue
            next_state, reward, terminated = game.move(store.load(index), action, chance)
            write_numbers(outcomes.rewards, count, reward)
            outcomes.terminated[count] = bool(terminated)
            if not terminated:
                next_store.save(count, next_state)
        outcomes.state[count], outcomes.action[count] = index, action
        outcomes.probability[count] = chance.path_probability[0]
        count += 1
        if not advance_enumeration(chance.chance_state):
            if index == ROOT:
                index = 0
                break
            action += 1
    outcomes.cursor[0], outcomes.cursor[1] = index, action
    return count
