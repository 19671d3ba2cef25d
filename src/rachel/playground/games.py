"""The Games tab: train an agent on a built-in game or the user's own, watch it, and play against it."""

import time
from dataclasses import replace
from typing import ClassVar

import numpy as np

from rachel.core.serialization.model_file import from_bytes
from rachel.core.validation import validate_int
from rachel.errors import RachelError, RulesError
from rachel.games.observations import ObservationMismatchError
from rachel.playground.controls import Control, Settings
from rachel.playground.episode import Episode, LoadedGame
from rachel.playground.hints import Hint, compute_hints
from rachel.playground.training import Training
from rachel.playground.user_game import UserGame
from rachel.playground.view import Frame, View
from rachel.rl.agents.base import Agent
from rachel.rl.agents.cfr import CFR
from rachel.rl.envs.factory import make_from_spec, resolve_env
from rachel.rl.solvers.equilibrium import Equilibrium

_GAMES = {
    "cards": "Cards",
    "tictactoe": "Tic-tac-toe",
    "connect4": "Connect Four",
    "kuhn": "Kuhn poker",
    "leduc": "Leduc poker",
}
_USER_GAME = "user"
_TIMED_GAMES = ["connect4", _USER_GAME]
_SEATS = {str(index): f"Seat {index + 1}" for index in range(64)}
_MAX_ACTIONS = 40  # of a built-in game whose options come from a model file
_MAX_LOG_LENGTH = 200
_MOVE_INTERVAL = 0.7  # seconds between moves while watching


class GamesView(View):
    controls: ClassVar = [
        Control("game", "Game", "cards", choices=_GAMES, group="Game"),
        Control("hand", "Cards in hand", 4, 2, 13, group="Game", when={"game": ["cards"]}),
        Control("seat", "You play", "0", choices=_SEATS, group="Game"),
        Control("hints", "Show hints", True, group="Game"),
        Control("seconds", "Seconds", 20, 1, 600, 10, group="Training", when={"game": _TIMED_GAMES}),
        Control("seed", "Seed", 0, 0, 999_999, group="Training"),
    ]
    user_game: ClassVar[UserGame | None] = None

    training: Training
    episode: Episode

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.episode_count, self.watching, self.error = 0, False, ""
        self.other_games: dict[tuple[str, int], tuple[Training, Episode]] = {}
        self.game_key = self._get_game_key()
        self._hints: tuple[object, dict[int, Hint]] = None, {}  # with the key of the position and the agent
        self._create_game()

    @classmethod
    def with_user_game(cls, game: UserGame) -> type[GamesView]:
        """Return a subclass whose menu starts with `game`."""
        game_control = replace(cls.controls[0], default=_USER_GAME, choices={_USER_GAME: game.latest.name} | _GAMES)

        class UserGamesView(GamesView):
            controls: ClassVar = [game_control, *GamesView.controls[1:]]
            user_game = game

        return UserGamesView

    def _get_game_key(self) -> tuple[str, int]:
        return self.settings["game"], self.settings["hand"] if self.settings["game"] == "cards" else 0

    def _create_game(self) -> None:
        name, hand = self.game_key
        if self.user_game and name == _USER_GAME:
            game = self._load_user_game(self.user_game) or self.user_game.latest
        else:
            game = LoadedGame(resolve_env(name, {"hand": hand} if hand else None))
        self.training = Training(game)
        self._start_episode()

    def _load_user_game(self, user_game: UserGame) -> LoadedGame | None:
        try:
            return user_game.load()
        except RachelError as error:
            self.error = f"{error}\nThe page keeps the last version that loaded."
            return None

    def _switch_game(self) -> None:
        """Store the current game's agent and episode, and restore those of the game that the settings name."""
        self.pause()
        self.other_games = self.other_games | {self.game_key: (self.training, self.episode)}
        self.game_key, self.error = self._get_game_key(), ""
        if self.game_key in self.other_games:
            self.training, self.episode = self.other_games.pop(self.game_key)
            self.settings = self.settings | {"seat": str(self.episode.seat)}  # an episode never changes its seat
        else:
            self._create_game()

    @property
    def has_work(self) -> bool:
        states = [(self.training, self.episode), *self.other_games.values()]
        return any(training.agent or episode.has_user_moves for training, episode in states)

    @property
    def is_active(self) -> bool:
        return self.running or self.watching

    def pause(self) -> None:
        self.running = self.watching = False
        self._play_opponent_moves()

    def get_agent(self) -> Agent | None:
        return self.training.agent

    def apply_settings(self, changed: set[str]) -> None:
        """The agent is kept. `seconds` applies to the current run, and `seed` to the next."""
        if self._get_game_key() != self.game_key:
            self._switch_game()
        elif "seat" in changed or ("seed" in changed and not self.episode.get_log()):
            self.episode_count = 0 if "seed" in changed else self.episode_count
            self.do_deal()

    def do_reload(self) -> None:
        """Run the user's file again. The agent is kept if it can still play."""
        if self.user_game is None or self.settings["game"] != _USER_GAME:
            raise RachelError("Only the game that --env names can be reloaded.")
        self.error = ""
        if game := self._load_user_game(self.user_game):
            training, message = Training(game), ""
            try:
                if agent := self.training.agent:
                    training.set_agent(agent, "This agent was trained before the rules were reloaded.")
            except RachelError as error:
                if isinstance(error, RulesError) and not isinstance(error, ObservationMismatchError):
                    message = str(error)
                else:
                    training = Training(game)
                    training.description = "The previous agent does not fit the new rules."
            self._replace_training(training, "reloading the rules")
            self.error = message

    def do_upload(self, name: str, content: bytes) -> None:
        agent = from_bytes(content, name)
        if isinstance(agent, Equilibrium):
            agent = CFR.from_strategy(agent.strategy, agent.env_spec, agent.iterations)
        if not isinstance(agent, Agent):
            raise RachelError(f"{name} holds a model of data, not an agent.")
        if agent.env_spec and agent.env_spec["name"] in _GAMES:
            game = LoadedGame(make_from_spec(agent.env_spec))
            validate_int("The number of cards or moves on the page", game.rules.actions, 1, _MAX_ACTIONS)
            hand = getattr(game.rules, "hand", self.settings["hand"])
            self.settings = self.settings | {"game": agent.env_spec["name"], "hand": hand}
            self._switch_game()
        elif self.user_game:
            self.settings = self.settings | {"game": _USER_GAME}
            self._switch_game()
            game = self.training.game
        else:
            raise RachelError(f"{name} is not an agent for a game on this page. Start the playground with its --env.")
        training = Training(game)
        training.set_agent(agent, f"This {type(agent).__name__} agent comes from a file.")
        self._replace_training(training, f"opening {name}")

    def _replace_training(self, training: Training, undo_label: str) -> None:
        if self.training.agent or self.episode.has_user_moves:
            self.undo_label = undo_label
        self.training, self.running, self.watching, self.error = training, False, False, ""
        self._start_episode()

    def do_toggle(self) -> None:
        """Pause or resume the unfinished run, or train a new agent."""
        if not self.training.is_unfinished:
            training, is_timed = Training(self.training.game), self.settings["game"] in _TIMED_GAMES
            try:
                training.start(self.settings["seed"], self.settings["seconds"] if is_timed else None)
            except RulesError as error:
                self.error = str(error)
                return
            self._replace_training(training, "training again" if self.training.agent else "training")
        self.running = not self.running

    def do_deal(self) -> None:
        if self.episode.has_user_moves and not self.episode.done:
            self.undo_label = "starting a new game"
        self._start_episode()

    def _start_episode(self) -> None:
        game, self.episode_count = self.training.game, self.episode_count + 1
        seat = min(int(self.settings["seat"]), game.rules.players - 1)
        self.settings = self.settings | {"seat": str(seat)}
        self.episode = Episode(game, seat, self.settings["seed"] * 10**6 + self.episode_count)
        self._play_opponent_moves()

    def do_watch(self) -> None:
        if self.training.agent is None:
            raise RachelError("Train an agent first, or open a saved one.")
        self.watching = not self.watching
        if self.watching and self.episode.done:
            self._start_episode()
        self._play_opponent_moves()

    def do_move(self, action: int) -> None:
        episode = self.episode
        validate_int("action", action, 0, episode.game.rules.actions - 1)
        if episode.done:
            raise RachelError("The game is over. Start a new one.")
        if not episode.is_user_turn:
            raise RachelError("It is the agent's turn. Stop watching to take over.")
        if action not in episode.action_names:
            raise RachelError("That move is not legal.")
        self.watching, episode.has_user_moves = False, True
        episode.play(action)
        self._play_opponent_moves()

    def _play_opponent_moves(self) -> None:
        """While the user watches a game of perfect information, `advance` plays them one at a time instead."""
        if not self.watching or self.episode.is_private:
            self.episode.play_opponent_moves(self.training.agent)

    def advance(self) -> bool:
        is_changed = self.running
        if self.running:
            try:
                self.training.advance(self.settings["seconds"])
            except RulesError as error:
                self.error = str(error)
            self.running, episode = self.training.is_unfinished, self.episode
            if not self.running and episode.moves and not (episode.has_user_moves or episode.was_watched):
                self._start_episode()  # the opening moves came from the untrained agent
        episode = self.episode
        if self.watching and time.monotonic() - episode.move_time > _MOVE_INTERVAL:
            if not episode.done:
                episode.was_watched |= episode.is_user_turn
                episode.play_agent_move(self.training.agent)
                self._play_opponent_moves()
            self.watching, is_changed = not episode.done, True
        return is_changed

    def _format_status(self) -> str:
        episode, rules = self.episode, self.episode.game.rules
        if episode.error:
            return "Stopped by an error"
        if not episode.done:
            if self.watching:
                return "The agent plays" if rules.players == 1 else "The agent plays every seat"
            return "Your move" if self.training.agent or rules.players == 1 else "Your move, against random play"
        if rules.players == 1 or (episode.truncated and not np.ptp(episode.returns)):
            length = f"{len(episode.moves)} {rules.step_name}{'' if len(episode.moves) == 1 else 's'}"
            return f"{'Stopped' if episode.truncated else 'Over'} after {length}"
        winners = np.flatnonzero(episode.returns == episode.returns.max()).tolist()
        if len(winners) == rules.players:
            return "A draw"
        if len(winners) > 1:
            return f"A tie for first: {', '.join(map(episode.format_seat, winners))}"
        if episode.was_watched:
            return f"Seat {winners[0] + 1} wins"
        return "You won" if winners == [episode.seat] else f"Seat {winners[0] + 1} wins: you lost"

    def _format_returns(self) -> str:
        episode = self.episode
        if (episode.is_private and not episode.done) or not episode.returns.any():
            return ""
        texts = [f"{value:z.6g}".replace("-", "−") for value in episode.returns]
        if len(texts) == 1:
            return f"Return: {texts[0]}"
        return "Returns: " + ", ".join(
            f"{text} for {episode.format_seat(seat).lower()}" for seat, text in enumerate(texts)
        )

    def _get_hints(self) -> dict[int, Hint]:
        episode, agent = self.episode, self.training.agent
        if agent is None or not episode.is_user_turn or not self.settings["hints"]:
            return {}
        if self._hints[0] != (key := (episode, len(episode.moves), agent, agent.steps, self.running)):
            self._hints = key, {}
            with episode.end_on_error("observing"):
                self._hints = key, compute_hints(episode, agent, use_search=not self.running)
        return self._hints[1]

    def render(self) -> Frame:
        hints, episode = self._get_hints(), self.episode
        game, log, is_user_game = episode.game, episode.get_log(), self.settings["game"] == _USER_GAME
        return self.training.render() | {
            "choices": {"seat": list(_SEATS.items())[: game.rules.players]},
            "downloadName": game.name.lower() if is_user_game else self.settings["game"],
            "canReload": is_user_game,
            "error": self.error or episode.error,
            "notice": game.get_notice(),
            "watching": self.watching,
            "status": self._format_status(),
            "returns": self._format_returns(),
            "scene": episode.parts,
            "actions": list(episode.action_names.items()),
            "hints": hints,
            "withholdsMoves": episode.is_private and not episode.done,
            "moveCount": len(log),
            "log": log[-_MAX_LOG_LENGTH:],
        }
