"""The parts of a search that call a game's rules. They run compiled together with the game, or as plain Python."""

import math
from typing import Any, NamedTuple

from rachel.core.chance import LENGTH, POSITION, RNG_STATE, advance_enumeration
from rachel.games.chance import Chance
from rachel.games.game import Game
from rachel.games.observations import ObservationEncoder, write_numbers
from rachel.rl.compiler.state_layout import Store
from rachel.rl.compiler.step_loop import release_memory, write_view
from rachel.rl.kernels.mcts_tree import (
    ENUMERATED,
    LEAF_COUNT,
    NONE,
    REQUEST_COUNT,
    REQUESTED_ACTION,
    RESULT_COUNT,
    RESULT_KIND,
    SAMPLED,
    SOURCE_NODE,
    TOLERANCE,
    Wave,
)

_ROLLOUT_SEGMENT_STEPS = 32  # between calls of `release_memory`
_REJECTION_SAMPLES = 4


class LeafOptions(NamedTuple):
    gamma: float
    win_value: float
    rollout_steps: int  # 0 if a network evaluates the leaves


def simulate_wave(
    game: Game,
    encoder: ObservationEncoder,
    chance: Chance,
    enumerator: Chance,
    nodes: Store,
    outcomes: Store,
    wave: Wave,
    options: LeafOptions,
) -> int:
    """Expand the wave's requests or, once they are linked, inspect its leaves. One function compiles the rules once."""
    expands = wave.counts[LEAF_COUNT] == NONE
    for index in range(wave.counts[REQUEST_COUNT if expands else LEAF_COUNT]):
        release_memory()
        if expands:
            if wave.requests[index, SOURCE_NODE] != NONE:
                expand_edge(game, chance, enumerator, nodes, outcomes, wave, index)
            continue
        node = int(wave.leaf_nodes[index])
        write_view(game, encoder, nodes.load(node), wave.observations, wave.legal, wave.players, index)
        wave.winning_actions[index] = NONE
        if options.win_value < math.inf:
            find_winning_action(game, chance, nodes, wave, index, options.win_value)
        if options.rollout_steps > 0 and wave.winning_actions[index] == NONE:
            play_rollout(game, chance, nodes, outcomes, wave, index, options)
    return 0


def expand_edge(
    game: Game, chance: Chance, enumerator: Chance, nodes: Store, outcomes: Store, wave: Wave, index: int
) -> None:
    """Write all outcomes of request `index` if there are at most `max_outcomes`, and otherwise one sample."""
    node, action = int(wave.requests[index, SOURCE_NODE]), int(wave.requests[index, REQUESTED_ACTION])
    first_row = index * wave.max_outcomes
    if wave.max_outcomes > 1 and wave.requests[index, RESULT_KIND] != SAMPLED:
        enumerator.chance_state[POSITION], enumerator.chance_state[LENGTH] = 0, 0
        for count in range(wave.max_outcomes):
            enumerator.path_probability[0] = 1.0
            write_outcome(game, enumerator, nodes.load(node), action, outcomes, wave, first_row + count)
            if not advance_enumeration(enumerator.chance_state):
                wave.requests[index, RESULT_KIND], wave.requests[index, RESULT_COUNT] = ENUMERATED, count + 1
                return
    rng_state = chance.chance_state[RNG_STATE]
    write_outcome(game, chance, nodes.load(node), action, outcomes, wave, first_row)
    kind = ENUMERATED if chance.chance_state[RNG_STATE] == rng_state else SAMPLED
    wave.requests[index, RESULT_KIND], wave.requests[index, RESULT_COUNT] = kind, 1


def write_outcome(game: Game, chance: Chance, state: Any, action: int, outcomes: Store, wave: Wave, row: int) -> None:
    next_state, reward, terminated = game.move(state, action, chance)
    write_numbers(wave.rewards, row, reward)
    wave.probabilities[row], wave.terminated[row] = chance.path_probability[0], True
    if not terminated and not game.cut_off(next_state):
        wave.terminated[row] = False
        outcomes.save(row, next_state)


def find_winning_action(game: Game, chance: Chance, nodes: Store, wave: Wave, leaf: int, win_value: float) -> None:
    """Record the best action that wins without chance, and its rewards. `win_value` applies to centered rewards."""
    min_margin = win_value * (1 - TOLERANCE)
    for action in range(game.actions):
        if not wave.legal[leaf, action]:
            continue
        release_memory()
        rng_state = chance.chance_state[RNG_STATE]
        _, reward, terminated = game.move(nodes.load(int(wave.leaf_nodes[leaf])), action, chance)
        if terminated and chance.chance_state[RNG_STATE] == rng_state:
            write_numbers(wave.rewards, leaf, reward)
            margin = float(wave.rewards[leaf, wave.players[leaf]])
            for player in range(game.players):
                margin -= float(wave.rewards[leaf, player]) / game.players
            if margin > min_margin:
                wave.winning_actions[leaf], min_margin = action, margin
                write_numbers(wave.values, leaf, reward)


def play_rollout(
    game: Game, chance: Chance, nodes: Store, scratch: Store, wave: Wave, leaf: int, options: LeafOptions
) -> None:
    """Write the discounted returns of random play from `leaf`, over at most `rollout_steps` steps."""
    for player in range(game.players):
        wave.values[leaf, player] = 0.0
    discount = 1.0
    for start in range(0, options.rollout_steps, _ROLLOUT_SEGMENT_STEPS):
        release_memory()
        state = scratch.load(leaf) if start else nodes.load(int(wave.leaf_nodes[leaf]))
        for _ in range(min(_ROLLOUT_SEGMENT_STEPS, options.rollout_steps - start)):
            state, reward, terminated = game.move(state, sample_legal_action(game, state, chance), chance)
            write_numbers(wave.rewards, leaf, reward)
            for player in range(game.players):
                wave.values[leaf, player] += discount * wave.rewards[leaf, player]
            if terminated or game.cut_off(state):
                return
            discount *= options.gamma
        scratch.save(leaf, state)


def sample_legal_action(game: Game, state: Any, chance: Chance) -> int:
    """Uniform over the legal actions: by rejection sampling, and if that fails by reservoir sampling."""
    for _ in range(_REJECTION_SAMPLES):
        action = chance.integer(game.actions)
        if game.legal(state, action):
            return action
    selected, count = 0, 0
    for action in range(game.actions):
        if game.legal(state, action):
            count += 1
            selected = action if chance.integer(count) == 0 else selected
    if count == 0:
        raise ValueError("no move is legal, but the game is not over")
    return selected
