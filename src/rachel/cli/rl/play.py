"""`rachel play`: one episode in the terminal."""

import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import deepcopy

import numpy as np
from gymnasium.spaces import Discrete

from rachel.cli.output import print_line
from rachel.core.jit import Array
from rachel.core.validation import validate_int
from rachel.errors import RachelError
from rachel.games.game import Game, accepts_player
from rachel.games.observations import format_observation
from rachel.rl.agents.alphazero import AlphaZero
from rachel.rl.agents.base import Agent, ValueAgent
from rachel.rl.envs.action_names import get_observable_names, sample_states
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.game_tree.information import detect_information
from rachel.rl.kernels.step_buffers import TERMINATED

_MAX_STEPS = 2000
_MAX_SAMPLE_LINES, _SAMPLE_SIMULATIONS = 15, 32


def play_episode(
    agent: Agent, env_factory: EnvFactory, human: bool | None, seat: int, speed: float, seed: int | None
) -> None:
    env_factory.adopt_encoding(agent.spaces)
    spaces, game = env_factory.spaces, env_factory.game
    agent.validate_spaces(spaces)
    validate_int("--seat", seat, 1, spaces.players)
    seed = secrets.randbelow(2**31) if seed is None else seed
    human = spaces.players > 1 if human is None else human
    if human and spaces.action.continuous_dim:
        raise RachelError("These actions are continuous, so you can only watch.")
    human_index, delay = seat - 1 if human else None, 1 / speed if sys.stdout.isatty() and not human else 0
    if game:
        lines = _play_game(agent, game, seed, human_index, is_private=human and _needs_private_view(game, env_factory))
    else:
        lines = _play_env(agent, env_factory, seed, human_index)
    try:
        for line in lines:
            print_line(line)
            time.sleep(delay / 2)  # a step prints two lines
    except EOFError:
        print_line("\nGame abandoned.")


def format_sample_episode(agent: Agent, game: Game, seed: int) -> list[str]:
    """Play one episode, and return its first and last steps as text."""
    initial_state, *lines = _play_game(agent, game, seed, None, show_states=False)
    if len(lines) > _MAX_SAMPLE_LINES:
        lines[_MAX_SAMPLE_LINES - 6 : -5] = ["     ..."]
    return [initial_state, *lines]


def _needs_private_view(game: Game, env_factory: EnvFactory) -> bool:
    """With one player, a game's own `show` is that player's view."""
    return (game.players > 1 or type(game).show is Game.show) and detect_information(env_factory).is_hidden


def _play_game(
    agent: Agent, game: Game, seed: int, human_index: int | None, show_states: bool = True, is_private: bool = False
) -> Iterator[str]:
    """With `is_private`, only the human's view is shown until the end. Any other player's action may be a secret."""
    game.reset(seed=seed)
    formatter, returns, rng = game.create_formatter(seed), np.zeros(game.players), np.random.default_rng(seed)
    shows_observations, transcript = is_private and not accepts_player(type(game._definition), "show"), []
    samples = sample_states(game) if is_private else []
    if not shows_observations:
        yield formatter.show(game.state, human_index)
    for step in range(1, _MAX_STEPS + 1):
        previous_state, player, mask = deepcopy(game.state), game.turn(game.state), game.action_masks()
        observation = game._observe_as(game.state, player)
        if isinstance(agent, AlphaZero):
            action = agent.search_action(game, game.state, None if show_states else _SAMPLE_SIMULATIONS)
        elif agent.hidden_information:
            action = int(rng.choice(len(mask), p=agent.get_action_probabilities(observation, mask, player)))
        else:
            action = agent.act(observation, mask, player=player)
        if player == human_index:
            if shows_observations:
                yield f"You observe: {format_observation(observation)}"
            actions = np.flatnonzero(mask).tolist()
            if is_private:
                names = get_observable_names(game, game.state, actions, samples)
            else:
                names = {each: formatter.name_action(game.state, each) for each in actions}
            action = _prompt_action(agent, observation, mask, action, names.__getitem__)
        _, reward, terminated, truncated, info = game.step(action)
        returns += info.get("rewards", reward)
        prefix = "" if game.players == 1 else "you: " if player == human_index else f"player {player + 1}: "
        transcript.append(f"{step:3}. {prefix}{formatter.format_transition(previous_state, action, game.state)}")
        if not is_private:
            yield transcript[-1]
        else:
            name = names[action] if player == human_index else "moved"
            yield f"{step:3}. {prefix}{name}"
        if terminated or truncated:
            yield from ["The moves were:", *transcript] if is_private and game.players > 1 else []
            yield formatter.show(game.state, human_index)
            break
        if show_states and not shows_observations:
            yield formatter.show(game.state, human_index)
    yield _format_outcome(returns, step, game.step_name, terminated, human_index)


def _play_env(agent: Agent, env_factory: EnvFactory, seed: int, human_index: int | None) -> Iterator[str]:
    """Yield the env's "ansi" rendering if it has one, and otherwise its observations, with each action's number.

    Such an env does not say what it hides, so a human with opponents gets only that seat's observations and actions.
    """
    with closing(env_factory.create_batch(1, seed, _MAX_STEPS, episodes=1)) as batch:
        env, buffers, spaces = getattr(batch, "envs", [env_factory.env])[0], batch.buffers, env_factory.spaces
        is_private = human_index is not None and spaces.players > 1
        if renders_text := not is_private and "ansi" in env.metadata.get("render_modes", ()):
            env.unwrapped.render_mode = "ansi"
        select_actions = agent.bind(batch, buffers, seed)
        batch.restart()
        first_number = int(spaces.action.space.start) if isinstance(spaces.action.space, Discrete) else 0

        def get_name(action: int) -> str:
            return f"action {spaces.action.table[action]}"

        for step in range(1, _MAX_STEPS + 1):
            observation = spaces.observation.decode(buffers.observations[0])
            if is_visible := not is_private or buffers.player[0] == human_index:
                yield _strip_ansi(str(env.render())) if renders_text else f"Observation: {observation}"
            select_actions()
            if buffers.player[0] == human_index:
                mask, hint = buffers.legal[0], buffers.actions[0]
                buffers.actions[0] = _prompt_action(agent, observation, mask, hint, get_name, first_number)
            action = spaces.action.decode(buffers.actions, buffers.continuous_actions)[0]
            yield f"{step:3}. action {action}" if is_visible else f"{step:3}. player {buffers.player[0] + 1}: moved"
            batch.advance()
            if not buffers.active[0]:
                break
        terminated = batch.statistics.logged_outcomes[0] == TERMINATED
        yield _format_outcome(batch.statistics.logged_returns[0], step, "step", terminated, human_index)


def _strip_ansi(text: str) -> str:
    """Remove color codes, which `print_line` would escape. A character with a background color becomes @."""
    text = re.sub(r"\x1b\[4\d[\d;]*m(?:\x1b\[[\d;]*m)*(.)", "@", text)
    return re.sub(r"\x1b\[[\d;]*m", "", text).rstrip()


def _prompt_action(
    agent: Agent, observation: object, mask: Array, hint: int, get_name: Callable[[int], str], first_number: int = 0
) -> int:
    """Read an action's name or number. A name takes precedence, since it may look like a number or like "q"."""
    q_values = agent.q_values(observation) if isinstance(agent, ValueAgent) else None
    legal_actions = np.flatnonzero(mask).tolist()
    for action in legal_actions:
        q_text = "" if q_values is None else f"  (Q = {q_values[action]:.3f})"
        print_line(f"  {action + first_number:3}  {get_name(action)}{q_text}{'  <- hint' if action == hint else ''}")
    numbers = {str(action + first_number): action for action in legal_actions}
    while answer := input("Your move (a name or a number, Enter for the hint, q to quit): ").casefold().split():
        named = [action for action in legal_actions if str(get_name(action)).casefold().split() == answer]
        if len(named) == 1:
            return named[0]
        if answer in (["q"], ["quit"]):
            raise EOFError
        if (number := " ".join(answer)) in numbers:
            return numbers[number]
        problem = "Several actions have that name. Choose one by number" if named else "Choose a name or one of"
        print_line(f"{problem}: {', '.join(numbers)}.")
    return hint


def _format_outcome(returns: Array, steps: int, step_name: str, terminated: bool, human_index: int | None) -> str:
    length = f"{'Over' if terminated else 'Stopped'} after {steps} {step_name}{'' if steps == 1 else 's'}"
    if len(returns) == 1:
        return f"{length}, with a return of {returns[0]:g}."
    winner = int(returns.argmax())
    if (returns == returns[winner]).sum() > 1:
        return f"{length}: a draw."
    return f"{length}: {'you win' if winner == human_index else f'player {winner + 1} wins'}."
