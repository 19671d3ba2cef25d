"""OpenSpiel's games as `rachel.Game`s. `pyspiel` is imported only to load a game by name."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Self

import numpy as np
from gymnasium.spaces import Box

from rachel.core.validation import format_suggestion, import_extra
from rachel.errors import RachelError
from rachel.games.chance import Chance
from rachel.games.game import Game

if TYPE_CHECKING:
    import pyspiel

OPENSPIEL_PREFIX = "openspiel:"
_NO_OP = 0  # the action of a player who has no legal action


class OpenSpielState:
    """An immutable decision or terminal node. Its identity is its history, over which it iterates."""

    __slots__ = "legal_actions", "node", "pending_actions", "player", "returns"

    def __init__(self, node: pyspiel.State, returns: list[float], pending_actions: tuple[int, ...] = ()) -> None:
        self.node, self.returns = node, returns  # `returns` is the sum of the rewards that `move` has returned
        self.pending_actions = pending_actions  # of the players who have chosen at a simultaneous node
        self.player: int = len(pending_actions) if node.is_simultaneous_node() else max(node.current_player(), 0)
        self.legal_actions: list[int] = node.legal_actions(self.player) or [_NO_OP]

    def __iter__(self) -> Iterator[int]:
        return iter((*self.node.history(), *self.pending_actions))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenSpielState) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"OpenSpielState(history={list(self)})"


class OpenSpielGame(Game):
    """Chance nodes are resolved within a move. At a simultaneous node the players choose in turn, unobserved."""

    compiled = False

    def __init__(self, game: pyspiel.Game) -> None:
        game_type, self._game = game.get_type(), game
        self.env_id = OPENSPIEL_PREFIX + str(game).removesuffix("()")
        if game_type.dynamics.name == "MEAN_FIELD":
            raise RachelError(f"{self.env_id} is a mean-field game. Only turn-based and simultaneous games work.")
        if game_type.chance_mode.name == "SAMPLED_STOCHASTIC":
            raise RachelError(f"{self.env_id} samples its own chance outcomes, so they cannot be seeded or enumerated.")
        self.actions, self.players = game.num_distinct_actions(), game.num_players()
        is_sequential = game_type.dynamics.name == "SEQUENTIAL"
        self._is_state_public = game_type.information.name == "PERFECT_INFORMATION"
        if self.players > 1:
            self.perfect_information = is_sequential and self._is_state_public
        self._has_observation_string = game_type.provides_observation_string
        self._has_information_string = game_type.provides_information_state_string
        self._uses_information_tensor = game_type.provides_information_state_tensor and not (
            is_sequential and self._is_state_public and game_type.provides_observation_tensor
        )
        # An observation tensor need not identify the observer, so the player's index is appended to it.
        self._appends_player = not self._uses_information_tensor and self.players > 1
        if self._uses_information_tensor:
            self.observations = Box(-np.inf, np.inf, (math.prod(game.information_state_tensor_shape()),))
        elif game_type.provides_observation_tensor:
            size = math.prod(game.observation_tensor_shape()) + (1 if self._appends_player else 0)
            self.observations = Box(-np.inf, np.inf, (size,))
        elif not (self._has_information_string or self._has_observation_string or self._is_state_public):
            raise RachelError(f"{self.env_id} provides no observation and no information state.")

    def start(self, chance: Chance) -> OpenSpielState:
        return OpenSpielState(_resolve_chance(self._game.new_initial_state(), chance), [0.0] * self.players)

    def turn(self, state: OpenSpielState) -> int:
        return state.player

    def legal(self, state: OpenSpielState, action: int) -> bool:
        return action in state.legal_actions

    def move(self, state: OpenSpielState, action: int, chance: Chance) -> tuple[OpenSpielState, list[float], bool]:
        node = state.node
        if node.is_simultaneous_node():
            actions = (*state.pending_actions, action)
            if len(actions) < self.players:
                return OpenSpielState(node, state.returns, actions), [0.0] * self.players, False
            node = node.clone()
            node.apply_actions(actions)
        elif not node.is_terminal():  # chance alone can end a game before its first decision
            node = node.child(action)
        returns = _resolve_chance(node, chance).returns()
        rewards = [total - previous for total, previous in zip(returns, state.returns, strict=True)]
        return OpenSpielState(node, returns), rewards, node.is_terminal()

    def observe(self, state: OpenSpielState, player: int) -> list[float] | str:  # type: ignore[override]
        return self.get_observation(state.node, player)

    def get_observation(self, node: pyspiel.State, player: int) -> list[float] | str:
        """Return `player`'s observation of a `pyspiel` state, in the form that an agent's `act` takes."""
        if self._uses_information_tensor:
            return node.information_state_tensor(player)
        if self.observations is not None:
            return node.observation_tensor(player) + ([float(player)] if self._appends_player else [])
        if self._has_information_string:
            return node.information_state_string(player)
        return node.observation_string(player) if self._has_observation_string else str(node)

    def show(self, state: OpenSpielState, player: int) -> str:  # type: ignore[override]
        node = state.node
        if self._is_state_public or node.is_terminal():
            return str(node)
        if self._has_information_string:
            return node.information_state_string(player)
        return node.observation_string(player) if self._has_observation_string else str(self.observe(state, player))

    def name_action(self, state: OpenSpielState, action: int) -> str:
        is_legal = action in state.node.legal_actions(state.player)  # OpenSpiel may raise for any other action
        return state.node.action_to_string(state.player, action) if is_legal else f"action {action}"


def _resolve_chance(node: pyspiel.State, chance: Chance) -> pyspiel.State:
    """Advance `node` in place to the next decision or terminal node, and return it."""
    while node.is_chance_node():
        outcomes, probabilities = zip(*node.chance_outcomes(), strict=True)
        node.apply_action(outcomes[chance.choice(probabilities)])
    return node


def is_openspiel_game(env: object) -> bool:
    return "pyspiel" in sys.modules and isinstance(env, sys.modules["pyspiel"].Game)


def load_openspiel_game(env_id: str, options: Mapping[str, object], allow_files: bool = True) -> OpenSpielGame:
    """Load `openspiel:NAME(parameter=value)`. `options` override its parameters."""
    pyspiel = import_extra("pyspiel", "openspiel")
    try:
        parameters = pyspiel.game_parameters_from_string(env_id.removeprefix(OPENSPIEL_PREFIX)) | dict(options)
        name, names = parameters.pop("name", ""), pyspiel.registered_names()
        if name not in names:
            raise RachelError(f"OpenSpiel has no game {name!r}. {format_suggestion(str(name), names)}")
        if not allow_files and _has_file_parameter(parameters):
            raise RachelError(f"A model file cannot name an env that reads a file, so pass it: --env {env_id!r}")
        return OpenSpielGame(pyspiel.load_game(name, parameters))
    except RachelError:
        raise
    except (RuntimeError, TypeError, ValueError, LookupError) as error:  # pybind11's translations of C++ exceptions
        raise RachelError(f"Cannot load {env_id}: {str(error).splitlines()[0]}") from error


def _has_file_parameter(parameters: Mapping[str, object]) -> bool:
    return any(
        _has_file_parameter(value) if isinstance(value, dict) else "file" in name and value != ""
        for name, value in parameters.items()
    )
