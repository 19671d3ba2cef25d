"""The game protocol, and the built-in games."""

from typing import Any

import gymnasium

from rachel.core.validation import construct_from_options, validate_choice
from rachel.games.cards import Cards
from rachel.games.chance import Chance
from rachel.games.connect_four import ConnectFour
from rachel.games.game import Game, Optimum, Slots
from rachel.games.grid_world import GridWorld
from rachel.games.kuhn_poker import KuhnPoker
from rachel.games.leduc_poker import LeducPoker
from rachel.games.tic_tac_toe import TicTacToe

__all__ = [
    "Cards",
    "Chance",
    "ConnectFour",
    "Game",
    "GridWorld",
    "KuhnPoker",
    "LeducPoker",
    "Optimum",
    "Slots",
    "TicTacToe",
]
BUILT_IN_GAMES = {
    "cards": "Cards",
    "gridworld": "GridWorld",
    "tictactoe": "TicTacToe",
    "connect4": "ConnectFour",
    "kuhn": "KuhnPoker",
    "leduc": "LeducPoker",
}


def make_builtin_game(name: str, render_mode: str | None = None, **options: Any) -> Game:
    validate_choice("game", name, BUILT_IN_GAMES)
    game: Game = construct_from_options(globals()[BUILT_IN_GAMES[name]], options)
    game.render_mode = render_mode
    return game


make_builtin_game.metadata = Game.metadata  # type: ignore[attr-defined]  # gymnasium.make reads it
for _name, _class_name in BUILT_IN_GAMES.items():
    gymnasium.register(f"rachel/{_class_name}-v0", "rachel.games:make_builtin_game", kwargs={"name": _name})
