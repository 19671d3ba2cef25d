"""One game on the page, as one seat sees it. All that the page learns about a position comes from this module."""

import random
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from rachel.errors import RachelError, RulesError
from rachel.games.chance import Chance
from rachel.games.game import Game, accepts_player
from rachel.games.observations import write_numbers
from rachel.games.scene import SceneProvider
from rachel.playground.scenes import Part, encode_fields, encode_scene, encode_text, mark_changed_cells
from rachel.rl.agents.base import Agent
from rachel.rl.compiler.runner import wrap_rules_error
from rachel.rl.envs.action_names import get_observable_names, sample_states
from rachel.rl.envs.factory import EnvFactory
from rachel.rl.game_tree.information import has_hidden_information

_MAX_OPPONENT_MOVES = 2000  # in a row. Then the episode is truncated


@runtime_checkable
class SearchAgent(Protocol):
    def search_action(self, game: object, state: object) -> int: ...


class LoadedGame:
    """A game's rules, and what follows from them about the information that a seat may receive."""

    def __init__(self, env_factory: EnvFactory) -> None:
        if env_factory.game is None:
            raise RachelError(f"The playground plays a rachel.Game, and {env_factory.name} is another type of env.")
        self.env_factory, self.name = env_factory, env_factory.name
        self.rules: Game = env_factory.game
        self.definition = self.rules._definition

    @cached_property
    def has_hidden_information(self) -> bool:
        try:
            return has_hidden_information(self.env_factory)
        except RachelError:  # play or training reports the error in the rules
            return self.rules.players > 1

    @cached_property
    def sample_states(self) -> list[Any]:
        return sample_states(self.rules)

    def create_env_factory(self) -> EnvFactory:
        """Return a new factory, whose observation encoding can change without affecting `env_factory`."""
        return EnvFactory(self.definition, None, self.env_factory.env_spec)

    def overrides(self, method_name: str) -> bool:
        return getattr(type(self.definition), method_name, None) is not getattr(Game, method_name, None)

    def is_safe_to_call(self, method_name: str) -> bool:
        """Whether the game has the method, and its result may be shown to a seat before the episode ends."""
        return self.overrides(method_name) and (
            accepts_player(type(self.definition), method_name)
            or not self.overrides("observe")
            or not self.has_hidden_information
        )

    def get_notice(self) -> str:
        for name in "get_scene", "show":
            if self.is_safe_to_call(name):
                break
            if self.overrides(name):
                return (
                    f"{name}(state) takes no player, so it could reveal another seat's hidden state, and is not used "
                    f"during play. Write {name}(state, player) instead."
                )
        if not (self.overrides("get_scene") or self.overrides("show")):
            return "The game has no show or get_scene method, so the page lists what observe returns."
        return ""


class Move(NamedTuple):
    player: int
    text: str


class Episode:
    """An exception from the rules or the agent ends the episode, because its message may quote hidden state."""

    def __init__(self, game: LoadedGame, seat: int, seed: int) -> None:
        self.game, self.seat, self.is_private = game, seat, game.has_hidden_information
        seed = secrets.randbits(62) if self.is_private else seed  # or the page's Seed would determine the deal
        self._chance, self._generator = Chance(seed), random.Random(seed)
        self.returns = np.zeros(game.rules.players)
        self.done = self.truncated = self.has_user_moves = self.was_watched = False
        self.error, self.move_time = "", time.monotonic()
        self.current_player = 0
        self.parts: list[Part] = []  # the seat's view
        self.action_names: dict[int, str] = {}  # of the legal actions, on the seat's turn
        self.moves: list[Move] = []
        self._visible_moves: list[Move] = []
        with self.end_on_error("starting a game"):
            self.state = deepcopy(game.rules.start(self._chance))
            self._formatter = game.rules.create_formatter(seed)
            self._update_position()

    @property
    def is_user_turn(self) -> bool:
        return not self.done and self.current_player == self.seat

    @contextmanager
    def end_on_error(self, context: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_wrapped = isinstance(error, RulesError)
            self.error = str(error if is_wrapped else wrap_rules_error(self.game.name, error, context))
            self.done, self.action_names = True, {}

    def get_log(self) -> list[str]:
        """With hidden information, even the order and number of the other seats' moves are withheld until the end."""
        moves = self._visible_moves if self.is_private and not self.done else self.moves
        if self.game.rules.players == 1:
            return [move.text for move in moves]
        return [f"{self.format_seat(move.player)}: {move.text}" for move in moves]

    def format_seat(self, player: int) -> str:
        return "You" if player == self.seat and not self.was_watched else f"Seat {player + 1}"

    def get_observation(self) -> object:
        return self.game.rules._observe_as(self.state, self.current_player)

    def select_action(self, agent: Agent | None) -> int:
        """Return the acting player's action: the agent's, or without an agent a random one."""
        if agent is None:
            return self._generator.choice(np.flatnonzero(self.mask).tolist())
        if isinstance(agent, SearchAgent):
            return agent.search_action(self.game.definition, self.state)
        return int(agent.act(self.get_observation(), self.mask, player=self.current_player))

    def play_agent_move(self, agent: Agent | None) -> None:
        with self.end_on_error("observing"):
            self.play(self.select_action(agent))

    def play_opponent_moves(self, agent: Agent | None) -> None:
        move_limit = len(self.moves) + _MAX_OPPONENT_MOVES
        while not self.done and not self.is_user_turn:
            self.play_agent_move(agent)
            if len(self.moves) == move_limit and not self.done:
                self.done = self.truncated = True
                with self.end_on_error("showing the state"):
                    self._update_position()

    def play(self, action: int) -> None:
        rules, player = self.game.rules, self.current_player
        with self.end_on_error(f"playing action {action}"):
            next_state, reward, terminated = rules.move(deepcopy(self.state), action, self._chance)
            rewards = np.zeros((1, rules.players))
            write_numbers(rewards, 0, reward)
            self.returns += rewards[0]
            self.moves.append(Move(player, str(self._formatter.format_transition(self.state, action, next_state))))
            if player == self.seat:
                self._visible_moves.append(Move(player, self.action_names[action]))
            self.state, self.move_time = next_state, time.monotonic()
            self.truncated = not terminated and bool(len(self.moves) == rules.max_steps or rules.cut_off(next_state))
            self.done = bool(terminated or self.truncated)
        if not self.error:
            with self.end_on_error("showing the state"):
                self._update_position()

    def _update_position(self) -> None:
        rules, state, self.action_names = self.game.rules, self.state, {}
        if not self.done:
            self.current_player = int(rules.turn(state))
            if not 0 <= self.current_player < rules.players:
                raise ValueError(f"turn() returns {self.current_player}, but players is {rules.players}")
            self.mask = np.array([bool(rules.legal(state, action)) for action in range(rules.actions)])
            if not self.mask.any():
                raise ValueError(f"seat {self.current_player + 1} has no legal action, and the game is not over")
        if self.is_user_turn:
            actions = np.flatnonzero(self.mask).tolist()
            if self.is_private:
                self.action_names = get_observable_names(rules, state, actions, self.game.sample_states)
            else:
                self.action_names = {action: str(self._formatter.name_action(state, action)) for action in actions}
        if self.done or self.is_user_turn or not self.is_private:
            parts = self._describe_view()
            mark_changed_cells(parts, self.parts)
            self.parts = parts + (self._describe_hidden_state() if self.done and self.is_private else [])

    def _describe_view(self) -> list[Part]:
        game, definition = self.game, self.game.definition
        if isinstance(definition, SceneProvider) and (self.done or game.is_safe_to_call("get_scene")):
            provider = self._formatter if isinstance(self._formatter, SceneProvider) else definition
            arguments = [self.seat] if accepts_player(type(provider), "get_scene") else []
            return encode_scene(provider.get_scene(self._get_own_state(), *arguments))
        if game.is_safe_to_call("show") or (self.done and game.overrides("show")):
            return [encode_text(self._formatter.show(self.state, self.seat))]
        if self.done:
            return [encode_fields(self._get_own_state(), "The final state")]
        title = "You observe" if self.is_user_turn else f"Seat {self.current_player + 1} observes"
        return [encode_fields(self.get_observation(), title)]

    def _describe_hidden_state(self) -> list[Part]:
        """Return what `_describe_view` omits from the final state."""
        game, parts = self.game, list[Part]()
        if game.overrides("show") and accepts_player(type(game.definition), "show"):
            for player in range(game.rules.players):
                with suppress(Exception):  # a game need not show a terminal state
                    if player != self.seat:
                        parts.append(encode_text(self._formatter.show(self.state, player), f"Seat {player + 1} saw"))
        elif game.overrides("get_scene"):
            parts.append(encode_fields(self._get_own_state(), "The final state"))
        return parts

    def _get_own_state(self) -> Any:
        """Return the state without the pending actions of a simultaneous move."""
        return self.state if self.game.definition is self.game.rules else self.state[0]
