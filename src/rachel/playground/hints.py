"""The agent's opinion of each legal action on the user's turn. It depends only on what the seat observes."""

from collections.abc import Hashable
from typing import Any, TypedDict

import numpy as np

from rachel.games import Cards, ConnectFour, Game, TicTacToe
from rachel.playground.episode import Episode, SearchAgent
from rachel.rl.agents.base import Agent, ValueAgent


class Hint(TypedDict):
    text: str
    best: bool


def compute_hints(episode: Episode, agent: Agent, use_search: bool) -> dict[int, Hint]:
    """An action is best if it is the agent's choice, has the same text, or is equivalent to either by symmetry.

    No action of a mixed strategy is best. With `use_search`, an agent that can search chooses by searching.
    """
    game, observation, actions = episode.game.definition, episode.get_observation(), list(episode.action_names)
    if isinstance(agent, ValueAgent):
        scores, digits = agent.q_values(observation), 3 if game.players == 1 else 2
        texts = {action: f"Q {scores[action]:z.{digits}f}".replace("-", "−") for action in actions}
    else:
        scores = agent.get_action_probabilities(observation, episode.mask, episode.seat)
        texts = {action: f"{scores[action]:.0%}" for action in actions}
    if use_search and isinstance(agent, SearchAgent):
        chosen = [episode.select_action(agent)]
    else:
        best_text = texts[max(actions, key=lambda action: scores[action])]
        chosen = [] if agent.hidden_information else [action for action in actions if texts[action] == best_text]
    best = {_get_symmetry_class(game, episode.state, action) for action in chosen}
    return {
        action: Hint(text=text, best=_get_symmetry_class(game, episode.state, action) in best)
        for action, text in texts.items()
    }


def _get_symmetry_class(game: Game, state: Any, action: int) -> Hashable:
    """Return a key that is equal for equivalent actions. A subclass of a built-in game need not have its symmetries."""
    if type(game) is Cards:
        return int((state == state[action]).sum())
    if type(game) is TicTacToe or type(game) is ConnectFour:
        board = state[0].copy()
        board[game.get_cell(board, action)] = -1
        images = [board] if type(game) is ConnectFour else [np.rot90(board, turns) for turns in range(4)]
        return min((image.shape, image.tobytes()) for image in [*images, *map(np.fliplr, images)])
    return action
